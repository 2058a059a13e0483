"""The ASGI middleware, which records HTTP requests as runs and the lifespan as shared calls."""

from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from functools import lru_cache
from typing import Any

from shadowcap._ports.entry import enter_if_declined, restore_context
from shadowcap._runtime.branches import get_running_loop, iteration_counter
from shadowcap._runtime.context import (
    CallContext,
    active_captures,
    active_engines,
    current_context,
)
from shadowcap._runtime.scopes import scope
from shadowcap.adapters.inbound.exchange import REQUEST_KEY, InboundExchange, begin_exchange, is_subrequest
from shadowcap.adapters.inbound.middleware import BaseMiddleware
from shadowcap.adapters.inbound.runs import (
    ConnectionInfo,
    HeaderMap,
    RecordedRequest,
    flatten_headers,
    group_headers,
)

__tracebackhide__ = True  # pytest shows the application's frames, not these

STARTUP_SCOPE_NAME = "start-up"

# Applications and servers may add any key or message type, so these match the types that frameworks declare.
AsgiScope = MutableMapping[str, Any]
AsgiMessage = MutableMapping[str, Any]
AsgiReceive = Callable[[], Awaitable[AsgiMessage]]
AsgiSend = Callable[[AsgiMessage], Awaitable[None]]
AsgiApplication = Callable[..., Awaitable[object]]


class ShadowcapMiddleware(BaseMiddleware):
    """ASGI middleware that records each HTTP request as a run.

    The lifespan runs in the shared scope "start-up". WebSocket connections pass through, and so does
    everything else while no session is active. The middleware is a transparent proxy: `isinstance` sees the
    application's class, and every attribute except `app` is read, set and deleted on the application.

    Args:
        app: The ASGI 3 application. Other middleware should be inside it, to be part of the run.

    Attributes:
        app: The wrapped application.
    """

    __slots__ = ()

    async def __call__(self, scope: AsgiScope, receive: AsgiReceive, send: AsgiSend) -> None:
        """Call the application with `scope`, `receive` and `send`. Its exceptions propagate unchanged."""
        if not active_engines:
            await self.app(scope, receive, send)
            return
        outer_context = current_context.get()
        try:
            if scope["type"] == "lifespan":
                await serve_lifespan(self.app, scope, receive, send)
            elif scope["type"] != "http" or (
                type(outer_context) is CallContext and is_subrequest(outer_context)
            ):
                await self.app(scope, receive, send)
            elif (
                REQUEST_KEY in scope
                or (token := enter_if_declined(f"{scope['method']} {scope['path']}")) is None
            ):
                await _serve_request(self.app, scope, receive, send)
            else:
                await self.app(scope, receive, send)
                current_context.reset(token)
        except BaseException as error:
            restore_context(outer_context, error)
            raise


async def _serve_request(
    app: AsgiApplication, scope: AsgiScope, receive: AsgiReceive, send: AsgiSend
) -> None:
    exchange = begin_exchange(_read_request, scope)
    if exchange is None:
        await app(scope, receive, send)
        return
    observer, error = _AsgiMessageObserver(exchange, receive, send), None
    path = scope["path"].removeprefix(scope.get("root_path") or "")  # a mount rewrites both in the scope
    try:
        await app(scope, observer.receive, observer.send)
        await observer.wait_for_file()
    except BaseException as raised:
        error = raised
        if isinstance(error, Exception):  # a cancelled or garbage-collected coroutine must not await
            await observer.wait_for_file()
        raise
    finally:
        scope.pop(REQUEST_KEY, None)
        if type(template := getattr(scope.get("route"), "path", None)) is str:
            exchange.route = _get_route_prefix(scope, path, template) + template
        exchange.finish_run(error)
        del error  # break the reference cycle through the traceback and this frame


def _get_route_prefix(scope: AsgiScope, path: str, template: str) -> str:
    """Return the prefix of `path` that routers and mounts matched, which `template` does not include."""
    depth = template.count("/")
    if path.count("/") == depth:
        return ""
    path_params = {name: str(value) for name, value in scope.get("path_params", {}).items()}
    depth += sum(value.count("/") for value in path_params.values())
    outer_params = {
        value: f"{{{name}}}" for name, value in path_params.items() if f"{{{name}" not in template
    }
    return "/".join(outer_params.get(segment, segment) for segment in path.rsplit("/", depth)[0].split("/"))


def _read_request(scope: AsgiScope) -> RecordedRequest:
    connection: ConnectionInfo = {
        "asgi": scope.get("asgi"),
        "version": scope.get("http_version"),
        "scheme": scope.get("scheme"),
        "client": list(scope.get("client") or ()),
        "server": list(scope.get("server") or ()),
        "root": scope.get("root_path"),
    }
    if b"%" in (raw_path := scope.get("raw_path") or b""):
        connection["raw_path"] = raw_path.partition(b"?")[0].decode("latin-1")
    if extensions := scope.get("extensions"):
        connection["extensions"] = list(extensions)
    request: RecordedRequest = {
        "method": scope["method"],
        "path": scope["path"],
        "headers": _read_headers(scope),
        "connection": connection,
    }
    if query := scope.get("query_string"):
        request["query"] = "?" + query.decode("latin-1")
    return request


@lru_cache(1024)
def _decode_header_name(raw_name: bytes) -> str:
    return raw_name.decode("latin-1").lower()


def _materialize_list(message: AsgiMessage, key: str) -> list[Any]:
    """Return `message[key]` as a list. An iterator in `message` is replaced by that list."""
    values = message.get(key) or []
    if isinstance(values, Iterator):  # reading exhausts it, and the server has not seen the message yet
        values = message[key] = list(values)
    return values if type(values) is list else list(values)


def _copy_message(message: AsgiMessage) -> dict[str, object]:
    """Copy `message`, with its headers as a mapping so that the redactor finds secret header names."""
    copy = {
        key: list(_materialize_list(message, key)) if isinstance(value, Iterator | list | tuple) else value
        for key, value in list(message.items())
    }
    return copy | {"headers": _read_headers(message)} if "headers" in copy else copy


def _read_headers(message: AsgiMessage) -> HeaderMap:
    header_pairs = _materialize_list(message, "headers")
    header_map: HeaderMap = {
        _decode_header_name(name): value.decode("latin-1") for name, value in header_pairs
    }
    if len(header_map) == len(header_pairs):
        return header_map
    return group_headers((_decode_header_name(name), value.decode("latin-1")) for name, value in header_pairs)


def _was_suspended(iteration: int, poll_index: int) -> bool:
    """Return whether a `receive()` call that began in event loop iteration `iteration` was suspended.

    uvloop's iterations are not counted. Under uvloop, the first call after the body (`poll_index` 0) is
    assumed to block, and later calls to poll.
    """
    return (
        iteration_counter.iteration != iteration
        if hasattr(get_running_loop(), "_run_once")
        else poll_index == 0
    )


class _AsgiMessageObserver:
    """Wraps `receive` and `send` of one request, and reports each message to the exchange."""

    __slots__ = ("_exchange", "_has_response_started", "_is_sending", "_poll_count", "_receive", "_send")

    def __init__(self, exchange: InboundExchange, receive: AsgiReceive, send: AsgiSend) -> None:
        self._exchange = exchange
        self._receive = receive
        self._send = send
        self._poll_count = -1  # receive() calls since the body ended, or -1 before its end
        self._has_response_started = self._is_sending = False

    async def receive(self) -> AsgiMessage:
        exchange, poll_index, iteration = self._exchange, self._poll_count, iteration_counter.iteration
        self._poll_count += poll_index >= 0
        message = await self._receive()
        message_type = message.get("type")
        if message_type == "http.request":
            data, is_last = message.get("body", b""), not message.get("more_body")
            if (data or is_last) and exchange.should_record_body:
                exchange.record_received(data, is_last)
            self._poll_count = 0 if is_last else -1
        # A server also sends http.disconnect after a complete response, which is not a client disconnect.
        elif message_type == "http.disconnect" and not exchange.is_complete:
            if exchange.should_record_body:
                exchange.record_receive_error(ConnectionAbortedError("the client has disconnected"))
            if exchange.record_disconnect(
                poll=poll_index, answered=self._has_response_started, sending=self._is_sending
            ):
                await exchange.sequence_disconnect(_was_suspended(iteration, poll_index))
        return message

    async def wait_for_file(self) -> None:
        """Wait until a file that the server sends has been hashed."""
        if (hasher := self._exchange.hasher) is not None:
            await hasher.wait_async()

    async def send(self, message: AsgiMessage) -> None:
        exchange = self._exchange
        try:
            if exchange.hasher is not None and (message.get("body") or "file" in message):
                await self.wait_for_file()
            self._record_message(message)
        except Exception as error:
            exchange.report_internal_error(error)
        self._is_sending = True
        try:
            return await self._send(message)
        except OSError:
            exchange.record_disconnect(refused=True)
            raise
        finally:
            self._is_sending = False

    def _record_message(self, message: AsgiMessage) -> None:
        exchange, message_type = self._exchange, message.get("type")
        response = exchange.response
        if message_type == "http.response.start" and response is None:
            self._has_response_started = True
            response = exchange.start_response(int(message["status"]), _read_headers(message))
            response.trailers = [] if message.get("trailers") else None
        elif message_type == "http.response.body":
            exchange.is_complete = not message.get("more_body")
            exchange.record_sent(message.get("body", b""))
        elif message_type in ("http.response.pathsend", "http.response.zerocopysend"):
            exchange.is_complete = not message.get("more_body")
            file = message["path" if message_type == "http.response.pathsend" else "file"]
            if not exchange.record_sent_file(file, message.get("offset"), message.get("count")):
                raise OSError("the response's file cannot be read")
        elif (
            message_type == "http.response.trailers"
            and response is not None
            and response.trailers is not None
        ):
            response.trailers += flatten_headers(_read_headers(message))
        elif message_type != "http.response.debug":  # it only passes a template context to test clients
            exchange.add_message(_copy_message(message))


async def serve_lifespan(
    app: AsgiApplication, lifespan_scope: AsgiScope, receive: AsgiReceive, send: AsgiSend
) -> None:
    """Run the lifespan of `app` in a shared scope, and finalize the active capture at shutdown.

    The capture cannot rely on `atexit`, because uvicorn exits by re-raising a signal. If `app` does not
    support the lifespan protocol, the middleware completes it so that it still sees the shutdown.
    """
    has_called_receive = False

    async def receive_event() -> AsgiMessage:
        nonlocal has_called_receive
        has_called_receive = True
        return await receive()

    async def send_reply(message: AsgiMessage) -> None:
        if active_captures and message.get("type", "").startswith("lifespan.shutdown."):
            active_captures[-1].finalize_segments()
        await send(message)

    with scope(STARTUP_SCOPE_NAME, shared=True):
        try:
            await app(lifespan_scope, receive_event, send_reply)
        except Exception as error:
            # Django rejects the scope with an error that names the scope type.
            if has_called_receive or not active_captures or "lifespan" not in str(error):
                raise
    for event in ("startup", "shutdown") if active_captures and not has_called_receive else ():
        await receive()
        await send_reply({"type": f"lifespan.{event}.complete"})
