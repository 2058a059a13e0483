"""Hooks `connect()`, which opens an offline socket on replay, and urllib3's connection pool.

A replayed connection serves one request. Pools therefore connect for every request, so a recorded connect
error is raised at its recorded position, and they never give an offline connection to a live request.
"""

import os
import socket
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

from shadowcap._runtime.context import active_engines, report_unrecorded_io, suppress_recording
from shadowcap._runtime.patching import Hook, HookHandle, patch
from shadowcap.adapters._http import HttpInterceptor, HttpRequest, create_interceptor
from shadowcap.adapters._http.http_client.errors import record_connect_failure, replay_connect_failure
from shadowcap.adapters._http.interceptor import DescribeRequest
from shadowcap.adapters._http.patching import BoundCall, is_replaced, patch_methods, wrap_method

# Describes the request that urllib3's pool is sending. It is the key of a connect error, because urllib3
# opens a TLS connection before it passes the request to http.client.
_current_pool_request: ContextVar[Callable[[], HttpRequest] | None] = ContextVar(
    "shadowcap.urlopen", default=None
)

ADAPTER_NAME = "http.client"
_HTTPS_PORT = 443


def _handle_pool_urlopen(
    call_original: BoundCall,
    pool: Any,
    method: str,
    url: str,
    body: object = None,
    headers: Any = None,
    *_: object,
    **__: object,
) -> object:
    if not active_engines:
        return call_original()
    token = _current_pool_request.set(partial(_describe_pool_request, pool, method, url, body, headers))
    try:
        return call_original()
    finally:
        _current_pool_request.reset(token)


def _describe_pool_request(
    pool: Any, method: str, url: str, body: object, headers: Mapping[Any, Any] | None
) -> HttpRequest:
    fields = (pool.headers if headers is None else headers).items()
    return HttpRequest(
        _decode_field(method),
        f"{pool.scheme}://{pool.host}{url}" if url.startswith("/") else url,
        [(_decode_field(name), _decode_field(value)) for name, value in fields],
        get_buffered_body(body),
    )


def _decode_field(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def get_buffered_body(body: object) -> bytes:
    """Return an in-memory `body` as bytes, or b"" for a stream, which is read only after connecting."""
    if isinstance(body, str):
        return body.encode(errors="surrogatepass")
    return bytes(body) if isinstance(body, bytes | bytearray | memoryview) else b""


class NoOpSocket:
    """Accepts and ignores the socket configuration calls that clients make."""

    def _ignore_call(self, *_: object) -> None:
        pass

    settimeout = setblocking = setsockopt = shutdown = close = _ignore_call


class OfflineHttpSocket(NoOpSocket):
    """A connection's socket on replay, from `connect()` until the response."""

    def __init__(self, connection: Any) -> None:
        self._connection: Any = weakref.proxy(connection)
        self.failure_offset: int | None = None  # the request body size at which a send must fail

    def fileno(self) -> int:
        """Return a readable descriptor, because a pool discards an idle connection that is readable."""
        return _get_readable_descriptor()

    def sendall(self, data: bytes) -> None:
        """Send live, as unrecorded I/O. This is reached only after the replay, or by non-HTTP data."""
        connection = self._connection
        connection.sock = None
        report_unrecorded_io("connection", f"{connection.host}:{connection.port}")
        with suppress_recording(None):
            connection.connect()
            connection.sock.sendall(data)


@cache
def _get_readable_descriptor() -> int:
    return os.open(os.devnull, os.O_RDONLY)


def get_origin(connection: Any) -> str:
    host, port = connection.host, connection.port
    if connection._tunnel_host:
        host, port = connection._tunnel_host, connection._tunnel_port
    scheme = "https" if connection.default_port == _HTTPS_PORT else "http"
    return f"{scheme}://[{host.strip('[]')}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


class _ConnectAttempt:
    """A `connect()` that is made to send a request."""

    def __init__(
        self, interceptor: HttpInterceptor, connection: Any, describe_request: Callable[[], HttpRequest]
    ) -> None:
        self.interceptor = interceptor
        self.connection = connection
        self.describe_request = describe_request
        self.has_reached_hook = False
        self.is_mocked = False


_current_attempt: ContextVar[_ConnectAttempt | None] = ContextVar("shadowcap.connect", default=None)


def connect_for_request(
    interceptor: HttpInterceptor, connection: Any, describe_request: Callable[[], HttpRequest]
) -> bool:
    """Call `connection.connect()`. Return False if a mock handled the call in place of the client."""
    attempt = _ConnectAttempt(interceptor, connection, describe_request)
    token = _current_attempt.set(attempt)
    try:
        connection.connect()
    finally:
        _current_attempt.reset(token)
    return attempt.has_reached_hook and not attempt.is_mocked


def connect_offline(
    interceptor: HttpInterceptor, connection: Any, describe_request: DescribeRequest
) -> OfflineHttpSocket:
    """Return the connection's offline socket, or raise the connect error that was recorded next."""
    failure_offset = replay_connect_failure(
        interceptor, connection, _current_pool_request.get() or describe_request
    )
    sock = connection.sock
    if not isinstance(sock, OfflineHttpSocket):
        if sock is not None:
            sock.close()
        sock = connection.sock = OfflineHttpSocket(connection)
        if hasattr(connection, "is_verified"):
            _mark_connected(connection)
    if failure_offset is not None:
        sock.failure_offset = failure_offset
    return sock


def _mark_connected(connection: Any) -> None:
    """Set the attributes that urllib3's `connect()` sets, which determine its warnings and error classes."""
    connection._has_connected_to_proxy = bool(getattr(connection, "proxy", None))
    if hasattr(connection, "cert_reqs"):
        from urllib3.util import resolve_cert_reqs

        is_required = resolve_cert_reqs(connection.cert_reqs) == resolve_cert_reqs("REQUIRED")
        connection.is_verified = is_required or bool(connection.assert_fingerprint)


def create_connection_hooks(library: ModuleType) -> list[Hook]:
    """Hook `connect()` on every current and future subclass, since few of them call `super().connect()`."""
    base = library.HTTPConnection
    patch_handles: list[HookHandle] = []

    def patch_class_tree(cls: Any) -> None:
        if not hasattr(cls.connect, "_shadowcap_is_hooked"):
            patch_handles.append(patch(cls, "connect", _wrap_connect).acquire())
        for subclass in cls.__subclasses__():
            patch_class_tree(subclass)

    def release_patches() -> bool:
        while patch_handles:
            patch_handles.pop().release()
        return True

    def wrap_init_subclass(original: Any) -> Any:
        def init_subclass(cls: Any, /, **options: object) -> None:
            if hasattr(original, "__func__"):  # another library's classmethod, bound to `base`
                original.__func__(cls, **options)
            else:
                super(base, cls).__init_subclass__(**options)
            patch_class_tree(cls)

        return classmethod(init_subclass)

    return [
        Hook("http.client.HTTPConnection.connect", lambda: patch_class_tree(base), release_patches),
        patch(base, "__init_subclass__", wrap_init_subclass),
    ]


def _wrap_connect(original: Callable[..., Any]) -> Callable[..., Any]:
    connect = wrap_method(_handle_connect, original)
    vars(connect)["_shadowcap_is_hooked"] = True
    return connect


def _handle_connect(call_original: BoundCall, connection: Any, *_: object, **__: object) -> object:
    attempt = _current_attempt.get()
    if attempt is None or attempt.connection is not connection or attempt.has_reached_hook:
        interceptor = create_interceptor(ADAPTER_NAME, get_origin(connection))
        if interceptor is None:
            return call_original()
        return _open_connection(call_original, interceptor, connection, None)
    attempt.has_reached_hook, interceptor = True, attempt.interceptor
    if not is_replaced(call_original.func, connection, "connect") or interceptor.engine.format_version == 1:
        return _open_connection(call_original, interceptor, connection, attempt.describe_request)
    # `connect` may be a mock. A recording detects one by its socket and writes no call, so a replay
    # expects none.
    if interceptor.is_replaying and not interceptor.is_request_expected(attempt.describe_request().method):
        attempt.is_mocked = True
        return call_original()
    result = _open_connection(call_original, interceptor, connection, attempt.describe_request)
    attempt.is_mocked = not (interceptor.is_replaying or isinstance(connection.sock, socket.socket))
    return result


def _open_connection(
    call_original: BoundCall, interceptor: HttpInterceptor, connection: Any, describe_request: DescribeRequest
) -> Any:
    if interceptor.is_replaying:
        connect_offline(interceptor, connection, describe_request)
        return None
    try:
        with interceptor.suppress_recording():
            return call_original()
    except Exception as error:
        record_connect_failure(
            interceptor, connection, error, _current_pool_request.get() or describe_request
        )
        raise


def create_pool_hooks(library: ModuleType) -> list[Hook]:
    def wrap_dropped_check(original: Callable[..., bool]) -> Callable[..., bool]:
        @wraps(original)
        def is_connection_dropped(*args: object, **kwargs: object) -> bool:
            return original(*args, **kwargs) or _is_live_tls_in_replay(*args, *kwargs.values())

        return is_connection_dropped

    return [
        patch(library, "is_connection_dropped", wrap_dropped_check),
        *patch_methods({library.HTTPConnectionPool: {"urlopen": _handle_pool_urlopen}}),
    ]


def _is_live_tls_in_replay(connection: Any) -> bool:
    """Return whether a replay must discard `connection`: urllib3 skips its TLS phase if it is open."""
    if getattr(connection, "sock", None) is None or connection.default_port != _HTTPS_PORT:
        return False
    interceptor = create_interceptor(ADAPTER_NAME, get_origin(connection))
    return interceptor is not None and interceptor.is_replaying
