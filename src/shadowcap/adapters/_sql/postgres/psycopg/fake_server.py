"""A real libpq connection to a private, in-process socket.

psycopg's C code accepts only real connections and results, and reads the time zone, the encoding and the
quoting rules directly from libpq. So a replay sends libpq the recorded server messages.
"""

import _socket
import os
from collections.abc import Mapping
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Final

from psycopg import OperationalError, pq
from psycopg.conninfo import make_conninfo
from psycopg.pq.abc import PGresult

from shadowcap._errors import ShadowcapError
from shadowcap._runtime.context import suppress_recording
from shadowcap.adapters._sql.postgres import wire

IDLE, ACTIVE, INTRANS, INERROR, UNKNOWN = range(5)  # libpq's transaction statuses
COPY_OUT, COPY_IN = int(pq.ExecStatus.COPY_OUT), int(pq.ExecStatus.COPY_IN)

_WRITE_CHUNK_BYTES: Final = 8192  # libpq can always read this much at once
_READY_MESSAGES: Final = {
    IDLE: wire.encode_ready_for_query(b"I"),
    INTRANS: wire.encode_ready_for_query(b"T"),
    INERROR: wire.encode_ready_for_query(b"E"),
}
# Explicit values, so that no PG* environment variable can redirect libpq or start a negotiation.
_CONNECTION_OPTIONS: Final = {
    "channel_binding": "disable",
    "gssencmode": "disable",
    "hostaddr": "",
    "max_protocol_version": "3.0",
    "min_protocol_version": "3.0",
    "require_auth": "",
    "requirepeer": "",
    "sslcertmode": "allow",
    "sslmode": "disable",
    "sslnegotiation": "postgres",
    "sslrootcert": "",
    "target_session_attrs": "any",
}


class PsycopgFakeServer:
    """Owns both ends of the connection: `pgconn` is the client, and `send_response` acts as the server."""

    def __init__(self, database: str, user: str, port: str, settings: Mapping[str, str]) -> None:
        port = port if port.isdecimal() and 0 < int(port) < 65536 else "5432"
        identity = {"dbname": database, "user": user, "port": str(int(port))}
        supported_options = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
        options = {name: value for name, value in _CONNECTION_OPTIONS.items() if name in supported_options}
        with suppress_recording(None), TemporaryDirectory() as directory:
            listener = _socket.socket(_socket.AF_UNIX)
            try:
                listener.bind(os.path.join(directory, f".s.PGSQL.{identity['port']}"))
                listener.listen(1)
                self.pgconn = pq.PGconn.connect_start(
                    make_conninfo(host=directory, **identity, **options).encode()
                )
                self._socket = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
            finally:
                listener.close()
        self._socket.setblocking(False)
        self._descriptor = self._socket.fileno()
        os.write(self._descriptor, wire.encode_startup_response({"client_encoding": "UTF8", **settings}))
        while (polled := self.pgconn.connect_poll()) != pq.PollingStatus.OK:
            if polled == pq.PollingStatus.FAILED:
                message = self.pgconn.error_message.decode(errors="replace")
                raise ShadowcapError(f"libpq refused a replayed connection: {message}")
        self.pgconn.nonblocking = 1

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()

    def send_response(self, messages: bytes, status: int) -> list[PGresult]:
        """Send `messages`, return the resulting `PGresult` objects, and set the transaction `status`.

        The messages respond to psycopg's pending request or, if there is none, to an empty query.
        """
        pgconn = self.pgconn
        if pgconn.pipeline_status:
            self._exit_pipeline_mode()
            results = self.send_response(messages, IDLE if status == ACTIVE else status)
            pgconn.enter_pipeline_mode()
        else:
            if pgconn.transaction_status != ACTIVE:
                pgconn.send_query(b"")
            results = self._deliver_messages(messages + _READY_MESSAGES.get(status, _READY_MESSAGES[IDLE]))
        if status == ACTIVE:
            self._set_active_status()
        elif status == UNKNOWN:
            self.shut_down()
            with suppress(OperationalError):
                pgconn.consume_input()
        return results

    def shut_down(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(_socket.SHUT_RDWR)

    def _set_active_status(self) -> None:
        if self.pgconn.pipeline_status:
            self.pgconn.send_query_params(b"", None)
        else:
            self.pgconn.send_query(b"")

    def _exit_pipeline_mode(self) -> None:
        if self.pgconn.transaction_status == ACTIVE:
            self.pgconn.pipeline_sync()
            self._deliver_messages(wire.encode_message(b"I") + _READY_MESSAGES[IDLE])
        while self.pgconn.transaction_status == ACTIVE:
            self.pgconn.get_result()
        self.pgconn.exit_pipeline_mode()

    def _deliver_messages(self, messages: bytes) -> list[PGresult]:
        """Buffer all `messages` in libpq before reading results, so that libpq never blocks."""
        pgconn = self.pgconn
        results: list[PGresult] = []
        for start in range(0, len(messages), _WRITE_CHUNK_BYTES):
            # The socket guard does not intercept os.write().
            os.write(self._descriptor, messages[start : start + _WRITE_CHUNK_BYTES])
            pgconn.consume_input()
        while True:
            while pgconn.flush():
                self._socket.recv(1 << 18)  # discard libpq's output when the socket buffer is full
            if (result := pgconn.get_result()) is None:
                return results
            results.append(result)
            if (status := result.status) == COPY_IN:
                pgconn.put_copy_end()
            elif status == COPY_OUT:
                pgconn.get_copy_data(1)
