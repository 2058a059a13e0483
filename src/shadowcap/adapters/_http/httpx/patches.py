"""Hooks httpcore at several layers, and records at the highest one that has no patched code below it.

That is usually the connection pool. A mock of the pool or of a connection is indistinguishable from a
wrapper that forwards every request. So if either is patched, its code also runs on replay, and a request is
recorded only if it reaches a protocol connection or a proxy tunnel. The same applies to a patched network
backend, where the returned stream shows whether it is a mock. Every layer writes the same events.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from traceback import walk_tb
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

from shadowcap._errors import LiveCallBlocked
from shadowcap._runtime.context import active_engines, get_context
from shadowcap.adapters import Hook
from shadowcap.adapters._http import HttpInterceptor, create_interceptor
from shadowcap.adapters._http.httpx.exchange import HttpxExchange, get_url, make_exchange_class
from shadowcap.adapters._http.patching import BoundCall, MethodWrappers, patch_methods

if TYPE_CHECKING:
    from types import ModuleType

    import httpcore
    import httpx

__tracebackhide__ = True  # pytest shows the application's frames, not these

_RESERVED_MARKER_ATTRIBUTE = "_shadowcap_is_reserved"
_TUNNEL_CLASSES = {"http_proxy": "TunnelHTTPConnection", "socks_proxy": "Socks5Connection"}
_MOCK_MARKER_ATTRIBUTE = "_shadowcap_is_mocked"
_CONNECT_METHODS = ("connect_tcp", "connect_unix_socket")
_SOCKET_BACKEND = re.compile(r"httpcore2?\._?backends\.(anyio|asyncio|sync|trio)")


def _is_unpatched(*methods: object) -> bool:
    # `wraps` copies `__module__`, so only `__globals__` shows where a function was defined.
    return all(
        type(method) is FunctionType and method.__globals__.get("__name__", "").startswith("httpcore")
        for method in methods
    )


def _is_backend_patched(httpcore: ModuleType, backend: object) -> bool:
    """Return whether `backend` may be a mock. An application's own backend class counts as a real one."""
    cls = type(backend)
    if not cls.__module__.startswith("httpcore"):
        return cls.__module__ == "unittest.mock"
    owners = (backend, httpcore.AnyIOBackend) if cls.__name__ == "AutoBackend" else (backend,)
    methods = [getattr(owner, name, None) for owner in owners for name in _CONNECT_METHODS]
    return not _is_unpatched(*[getattr(method, "__func__", method) for method in methods if method])


def _is_marked_mock(stream: object) -> bool:
    return _MOCK_MARKER_ATTRIBUTE in getattr(stream, "__dict__", ())


def _should_record_failure(interceptor: HttpInterceptor, is_patched: bool, error: BaseException) -> bool:
    """Return whether to record `error`. A mock's own error is not recorded, since it recurs on replay."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return not interceptor.is_replaying and (not is_patched or any(map(_SOCKET_BACKEND.fullmatch, names)))


def _mark_if_mocked(stream: Any) -> Any:
    """Return `stream`, marked if it has no socket. The family is checked since a `MagicMock` returns one."""
    with suppress(AttributeError, LookupError, NotImplementedError):
        if not isinstance(getattr(stream.get_extra_info("socket"), "family", None), int):
            setattr(stream, _MOCK_MARKER_ATTRIBUTE, True)
    return stream


class _OfflineNetworkStream:
    """A connection's network stream on replay."""

    def __init__(self, interceptor: HttpInterceptor) -> None:
        self._resource = interceptor.resource

    def raise_live_call_blocked(self, *_: object, **__: object) -> NoReturn:
        raise LiveCallBlocked(f"cannot send the request to {self._resource} live while httpcore is patched")

    read = write = raise_live_call_blocked

    def get_extra_info(self, info: str) -> None:
        return None

    def close(self) -> None:
        pass

    async def aclose(self) -> None:
        pass


class HttpxPatches:
    """The method wrappers for one pair of modules: httpx and httpcore, or httpx2 and httpcore2."""

    def __init__(self, httpx: ModuleType, httpcore: ModuleType) -> None:
        self._httpx = httpx
        self._httpcore = httpcore
        self._exchange_class = make_exchange_class(httpx, httpcore)
        self._mock_classes = tuple(
            getattr(httpcore, f"{prefix}Mock{suffix}")
            for prefix in ("", "Async")
            for suffix in ("Backend", "Stream")
        )

    def create_hooks(self) -> list[Hook]:
        httpx, httpcore = self._httpx, self._httpcore
        wrappers: MethodWrappers = {
            httpx.HTTPTransport: {"handle_request": self._handle_at_transport},
            httpx.AsyncHTTPTransport: {"handle_async_request": self._handle_at_transport_async},
            httpcore.ConnectionPool: {"handle_request": self._handle_at_pool},
            httpcore.AsyncConnectionPool: {"handle_async_request": self._handle_at_pool_async},
            httpcore.HTTPConnection: {"_connect": self._handle_connect},
            httpcore.AsyncHTTPConnection: {"_connect": self._handle_connect_async},
        }
        for protocol in "HTTP11Connection", "HTTP2Connection":
            # Without the package h2, the HTTP/2 classes are stubs.
            if hasattr(cls := getattr(httpcore, protocol), "handle_request"):
                wrappers[cls] = {"handle_request": self._handle_at_protocol}
            if hasattr(cls := getattr(httpcore, f"Async{protocol}"), "handle_async_request"):
                wrappers[cls] = {"handle_async_request": self._handle_at_protocol_async}
        for module_name, class_name in _TUNNEL_CLASSES.items():
            # The SOCKS modules need the package socksio.
            if module := sys.modules.get(f"{httpcore.__name__}._sync.{module_name}"):
                wrappers[getattr(module, class_name)] = {"handle_request": self._handle_at_tunnel}
            if module := sys.modules.get(f"{httpcore.__name__}._async.{module_name}"):
                cls = getattr(module, f"Async{class_name}")
                wrappers[cls] = {"handle_async_request": self._handle_at_tunnel_async}
        return patch_methods(wrappers)

    def _handle_at_pool(
        self,
        call_original: BoundCall,
        pool: httpcore.ConnectionPool | httpcore.AsyncConnectionPool,
        request: httpcore.Request,
    ) -> object:
        interceptor = self._create_pool_interceptor(
            pool, request, call_original.func, self._httpcore.HTTPConnection.handle_request
        )
        if interceptor is None:
            return call_original()
        return self._exchange_class(interceptor, request).send_request(call_original)

    async def _handle_at_pool_async(
        self,
        call_original: BoundCall,
        pool: httpcore.ConnectionPool | httpcore.AsyncConnectionPool,
        request: httpcore.Request,
    ) -> object:
        connection_method = self._httpcore.AsyncHTTPConnection.handle_async_request
        interceptor = self._create_pool_interceptor(pool, request, call_original.func, connection_method)
        if interceptor is None:
            return await call_original()
        return await self._exchange_class(interceptor, request).send_request_async(call_original)

    def _create_pool_interceptor(
        self,
        pool: httpcore.ConnectionPool | httpcore.AsyncConnectionPool,
        request: httpcore.Request,
        *methods: object,
    ) -> HttpInterceptor | None:
        """Return None if one of `methods` or the backend is patched, so that a lower layer records."""
        if not active_engines:
            return None
        if _is_unpatched(*methods) and not _is_backend_patched(self._httpcore, pool._network_backend):
            return self._create_interceptor(request, pool._network_backend)
        _remove_connection_limit(pool)
        return None

    def _handle_connect(self, call_original: BoundCall, connection: Any, request: httpcore.Request) -> object:
        if (interceptor := self._create_interceptor(request, connection._network_backend)) is None:
            return call_original()
        is_patched = _is_backend_patched(self._httpcore, connection._network_backend)
        # The journal has no call for a request that a mock handled.
        if interceptor.is_replaying and (
            not is_patched or interceptor.is_request_expected(request.method.decode())
        ):
            return _OfflineNetworkStream(interceptor)
        try:
            stream = call_original() if interceptor.is_replaying else interceptor.call_live(call_original)
        except Exception as error:
            if _should_record_failure(interceptor, is_patched, error):
                self._exchange_class(interceptor, request).record_error(error)
            raise
        return _mark_if_mocked(stream) if is_patched else stream

    async def _handle_connect_async(
        self, call_original: BoundCall, connection: Any, request: httpcore.Request
    ) -> object:
        if (interceptor := self._create_interceptor(request, connection._network_backend)) is None:
            return await call_original()
        is_patched = _is_backend_patched(self._httpcore, connection._network_backend)
        if interceptor.is_replaying and (
            not is_patched or interceptor.is_request_expected(request.method.decode())
        ):
            return _OfflineNetworkStream(interceptor)
        try:
            with nullcontext() if interceptor.is_replaying else interceptor.suppress_recording():
                stream = await call_original()
        except GeneratorExit:
            raise
        except BaseException as error:  # includes cancellation
            if _should_record_failure(interceptor, is_patched, error):
                await self._exchange_class(interceptor, request).record_error_async(error)
            raise
        return _mark_if_mocked(stream) if is_patched else stream

    def _handle_at_tunnel(self, call_original: BoundCall, tunnel: Any, request: httpcore.Request) -> object:
        if (interceptor := self._create_tunnel_interceptor(tunnel, request)) is None:
            return call_original()
        if _is_busy(tunnel._connection):
            raise self._httpcore.ConnectionNotAvailable
        with _reserve_connection(interceptor, tunnel._connection or tunnel):
            return self._exchange_class(interceptor, request).send_request(call_original)

    async def _handle_at_tunnel_async(
        self, call_original: BoundCall, tunnel: Any, request: httpcore.Request
    ) -> object:
        if (interceptor := self._create_tunnel_interceptor(tunnel, request)) is None:
            return await call_original()
        if _is_busy(tunnel._connection):
            async with tunnel._connection._state_lock:
                raise self._httpcore.ConnectionNotAvailable
        with _reserve_connection(interceptor, tunnel._connection or tunnel):
            return await self._exchange_class(interceptor, request).send_request_async(call_original)

    def _create_tunnel_interceptor(self, tunnel: Any, request: httpcore.Request) -> HttpInterceptor | None:
        """The proxy handshake and the tunnelled TLS handshake are part of the call for `request`."""
        connection = tunnel._connection or tunnel
        network = getattr(connection, "_network_backend", None) or connection._network_stream
        interceptor = self._create_interceptor(request, network)
        if interceptor is not None and interceptor.is_replaying:
            connection._connect_failed = True  # so that the pool discards a tunnel that stays unopened
        return interceptor

    def _handle_at_protocol(
        self, call_original: BoundCall, connection: Any, request: httpcore.Request
    ) -> object:
        stream = connection._network_stream
        if (interceptor := self._create_interceptor(request, stream)) is None:
            return call_original()
        if _is_busy(connection):
            raise self._httpcore.ConnectionNotAvailable
        if isinstance(stream, _OfflineNetworkStream):
            connection.close()  # so that the pool discards it
            return self._exchange_class(interceptor, request).send_request(stream.raise_live_call_blocked)
        with _reserve_connection(interceptor, connection):
            return self._exchange_class(interceptor, request).send_request(call_original)

    async def _handle_at_protocol_async(
        self, call_original: BoundCall, connection: Any, request: httpcore.Request
    ) -> object:
        stream = connection._network_stream
        if (interceptor := self._create_interceptor(request, stream)) is None:
            return await call_original()
        if _is_busy(connection):
            async with connection._state_lock:  # lets the request that owns the connection proceed first
                raise self._httpcore.ConnectionNotAvailable
        if isinstance(stream, _OfflineNetworkStream):
            await connection.aclose()
            return await self._exchange_class(interceptor, request).send_request_async(
                stream.raise_live_call_blocked
            )
        with _reserve_connection(interceptor, connection):
            return await self._exchange_class(interceptor, request).send_request_async(call_original)

    def _handle_at_transport(
        self, call_original: BoundCall, transport: object, request: httpx.Request
    ) -> object:
        """Replay format 1, which was recorded at this layer and so includes the responses of lower mocks."""
        if (exchange := self._begin_format_1_exchange(request)) is None:
            return call_original()
        return self._convert_to_httpx(
            exchange.send_request(lambda: self._convert_to_httpcore(call_original()))
        )

    async def _handle_at_transport_async(
        self, call_original: BoundCall, transport: object, request: httpx.Request
    ) -> object:
        if (exchange := self._begin_format_1_exchange(request)) is None:
            return await call_original()

        async def send_live() -> Any:
            return self._convert_to_httpcore(await call_original())

        return self._convert_to_httpx(await exchange.send_request_async(send_live))

    def _begin_format_1_exchange(self, request: httpx.Request) -> HttpxExchange | None:
        if all(engine.format_version > 1 for engine in active_engines):
            return None
        interceptor = create_interceptor("httpx", url := str(request.url))
        if interceptor is None or interceptor.engine.format_version > 1 or not interceptor.is_replaying:
            return None
        converted = self._httpcore.Request(
            request.method, url, headers=request.headers.raw, content=request.stream
        )
        converted.url.target = request.url.raw_path
        return self._exchange_class(interceptor, converted)

    def _convert_to_httpcore(self, response: httpx.Response) -> Any:
        return self._httpcore.Response(
            response.status_code,
            headers=response.headers.raw,
            content=response.stream,
            extensions=response.extensions,
        )

    def _convert_to_httpx(self, response: httpcore.Response) -> object:
        return self._httpx.Response(
            response.status, headers=response.headers, stream=response.stream, extensions=response.extensions
        )

    def _create_interceptor(self, request: httpcore.Request, network: object) -> HttpInterceptor | None:
        """`network` is the backend or the stream that the request would be sent through."""
        if not active_engines or isinstance(network, self._mock_classes) or _is_marked_mock(network):
            return None
        return create_interceptor("httpx", get_url(request))


def _remove_connection_limit(pool: httpcore.ConnectionPool | httpcore.AsyncConnectionPool) -> None:
    """Remove the limit of `pool` during a replay, where it could block the next recorded request."""
    context = get_context()
    if context is not None and context.engine.is_replaying and pool not in context.engine.close_callbacks:
        context.engine.close_callbacks[pool] = partial(
            setattr, pool, "_max_connections", pool._max_connections
        )
        pool._max_connections = sys.maxsize


def _is_busy(connection: Any) -> bool:
    """Return whether another request took an HTTP/1.1 connection first. The pool's retry is not recorded."""
    return hasattr(connection, "_h11_state") and (
        hasattr(connection, _RESERVED_MARKER_ATTRIBUTE) or connection._state.name not in ("NEW", "IDLE")
    )


@contextmanager
def _reserve_connection(interceptor: HttpInterceptor, connection: Any) -> Iterator[None]:
    """Mark `connection` as busy at once. Its own state changes only after awaiting a lock."""
    if not interceptor.is_replaying:
        setattr(connection, _RESERVED_MARKER_ATTRIBUTE, True)
    try:
        yield
    finally:
        vars(connection).pop(_RESERVED_MARKER_ATTRIBUTE, None)
