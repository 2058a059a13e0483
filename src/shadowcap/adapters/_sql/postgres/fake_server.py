"""An in-process PostgreSQL server that completes the handshake with libpq and then disconnects.

psycopg2 quotes, encodes and registers types in C, using the server parameters that libpq received.
"""

import _socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from shadowcap._journal.concurrency import unpatched_thread
from shadowcap.adapters._sql.postgres.wire import encode_startup_response


def _serve_handshake(listener: _socket.socket, messages: bytes) -> None:
    with suppress(OSError):
        peer = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        try:
            peer.recv(65536)
            peer.sendall(messages)
        finally:
            peer.close()


@contextmanager
def start_handshake_server(
    parameters: Mapping[str, str], database: str, user: str
) -> Iterator[dict[str, str]]:
    """Yield the libpq options for one connection to a server that reports `parameters`."""
    # The length of a Unix socket path is limited, and TMPDIR may be long.
    with tempfile.TemporaryDirectory(prefix="shadowcap-", dir="/tmp") as directory:
        listener = _socket.socket(_socket.AF_UNIX)
        try:
            listener.bind(f"{directory}/.s.PGSQL.5432")
            listener.listen()
            unpatched_thread.start_new_thread(
                _serve_handshake, (listener, encode_startup_response(parameters))
            )
            # libpq would read any omitted option from the environment.
            yield {
                "host": directory,
                "hostaddr": "",
                "port": "5432",
                "dbname": database,
                "user": user,
                "target_session_attrs": "any",
            }
        finally:
            listener.close()
