"""Wrappers for the methods of aiohttp's connector, protocol, writer and WebSocket client.

A WebSocket's handshake is recorded as an ordinary request.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shadowcap.adapters import Hook
from shadowcap.adapters._http import HttpInterceptor, create_interceptor
from shadowcap.adapters._http.aiohttp import streams
from shadowcap.adapters._http.aiohttp.exchange import (
    AiohttpExchange,
    LiveAiohttpExchange,
    ReplayedAiohttpExchange,
    describe_unsent_request,
    get_exchange,
)
from shadowcap.adapters._http.patching import (
    BoundCall,
    Method,
    MethodWrappers,
    call_unrecorded,
    is_replaced,
    patch_methods,
)
from shadowcap.adapters._http.websocket.channel import (
    MessageArguments,
    WebSocketChannel,
    build_message_arguments,
    get_channel,
    open_channel,
)

if TYPE_CHECKING:
    from aiohttp import BaseConnector, ClientRequest, ClientWebSocketResponse
    from aiohttp.client_proto import ResponseHandler
    from aiohttp.http_writer import StreamWriter
    from yarl import URL

_TEXT_OPCODE, _BINARY_OPCODE = 1, 2
_ABNORMAL_CLOSURE = 1006
_CLOSE_STATE_FIELDS = ("closed", "closing", "close_code", "exception")

# Older aiohttp versions lack these.
_OPTIONAL_METHODS = ("_writelines", "send_frame")
_CONNECTING_METHODS = ("_create_connection", "_resolve_host")


def _get_handshake_exchange(websocket: ClientWebSocketResponse) -> AiohttpExchange | None:
    return get_exchange(websocket._conn and websocket._conn.protocol)


def _get_channel(websocket: ClientWebSocketResponse) -> WebSocketChannel | None:
    return get_channel(websocket, "aiohttp", lambda: str(websocket._response.url))


def _handle_websocket_init(
    call_original: BoundCall, websocket: ClientWebSocketResponse, *_: object, **__: object
) -> None:
    call_original()
    if (exchange := _get_handshake_exchange(websocket)) is not None:
        open_channel(
            websocket, exchange.interceptor, exchange.body_number, partial(_disconnect_offline, websocket)
        )


def _disconnect_offline(websocket: ClientWebSocketResponse) -> None:
    websocket._closed = True
    websocket._writer.transport.close()
    websocket._response.close()


def _handle_reset_heartbeat(call_original: BoundCall, websocket: ClientWebSocketResponse) -> None:
    if not isinstance(_get_handshake_exchange(websocket), ReplayedAiohttpExchange):
        call_unrecorded(call_original)


async def _send_message(
    name: str,
    arguments: MessageArguments | None,
    websocket: ClientWebSocketResponse,
    live: Callable[[], Awaitable[None]],
) -> None:
    """Record or replay a send. `arguments` is None if aiohttp rejects the data's type."""
    channel = _get_channel(websocket)
    await (live() if channel is None or arguments is None else channel.call_async(name, arguments, live))


def _describe_frame(data: object, opcode: int) -> MessageArguments | None:
    if not isinstance(data, bytes | bytearray | memoryview):
        return None
    if opcode in (_TEXT_OPCODE, _BINARY_OPCODE):
        return build_message_arguments(bytes(data), is_text=opcode == _TEXT_OPCODE)
    return {"opcode": int(opcode), "data": bytes(data)}


def _handle_send_frame(
    call_original: BoundCall,
    websocket: ClientWebSocketResponse,
    message: object,
    opcode: int,
    compress: int | None = None,
) -> object:
    return _send_message("send", _describe_frame(message, opcode), websocket, call_original)


def _handle_send_str(
    call_original: BoundCall, websocket: ClientWebSocketResponse, data: object, compress: int | None = None
) -> object:
    arguments = _describe_frame(data.encode(), _TEXT_OPCODE) if isinstance(data, str) else None
    return _send_message("send", arguments, websocket, call_original)


def _handle_send_bytes(
    call_original: BoundCall, websocket: ClientWebSocketResponse, data: object, compress: int | None = None
) -> object:
    return _send_message("send", _describe_frame(data, _BINARY_OPCODE), websocket, call_original)


def _handle_control_frame(
    name: str, call_original: BoundCall, websocket: ClientWebSocketResponse, message: object = b""
) -> object:
    return _send_message(name, {"data": message}, websocket, call_original)


async def _handle_receive(
    call_original: BoundCall, websocket: ClientWebSocketResponse, timeout: float | None = None
) -> object:
    return await _call_with_close_state("receive", {}, websocket, call_original)


async def _handle_close(
    call_original: BoundCall,
    websocket: ClientWebSocketResponse,
    *,
    code: int = 1000,
    message: bytes | str = b"",
) -> object:
    arguments = {"code": int(code), "reason": message if isinstance(message, str) else _decode_text(message)}
    return await _call_with_close_state("close", arguments, websocket, call_original)


def _decode_text(data: bytes) -> str:
    return bytes(data).decode(errors="surrogateescape")


async def _call_with_close_state(
    name: str,
    arguments: MessageArguments,
    websocket: ClientWebSocketResponse,
    live: Callable[[], Awaitable[object]],
) -> object:
    """Make a call that may close `websocket`. If it does, the close state is recorded with the result."""
    channel = _get_channel(websocket)
    if channel is None:
        return await live()

    async def call_and_get_state() -> object:
        result = await live()
        state = {field: getattr(websocket, f"_{field}") for field in _CLOSE_STATE_FIELDS}
        return {"result": result, **state} if websocket._closed or websocket._closing else result

    try:
        outcome = await channel.call_async(name, arguments, call_and_get_state)
    except (CancelledError, TimeoutError):
        if channel.is_offline:
            websocket._close_code = _ABNORMAL_CLOSURE
        raise
    if not isinstance(outcome, dict):
        return outcome
    if channel.is_offline:
        vars(websocket).update({f"_{field}": outcome[field] for field in _CLOSE_STATE_FIELDS})
        if websocket._closed:
            channel.disconnect()
    return outcome["result"]


_WEBSOCKET_WRAPPERS: dict[str, Method] = {
    "__init__": _handle_websocket_init,
    "_reset_heartbeat": _handle_reset_heartbeat,
    "send_frame": _handle_send_frame,
    "send_str": _handle_send_str,
    "send_bytes": _handle_send_bytes,
    "ping": partial(_handle_control_frame, "ping"),
    "pong": partial(_handle_control_frame, "pong"),
    "receive": _handle_receive,
    "close": _handle_close,
}


def create_method_hooks(aiohttp: ModuleType) -> list[Hook]:
    wrappers: MethodWrappers = {
        # Pool maintenance is not recorded, so a journal does not depend on connection reuse.
        aiohttp.BaseConnector: {
            "connect": partial(_handle_connect, aiohttp),
            "close": call_unrecorded,
            "_release": call_unrecorded,
        },
        aiohttp.client_proto.ResponseHandler: {
            "read": _handle_read,
            "_reschedule_timeout": _handle_reschedule_timeout,
        },
        aiohttp.http_writer.StreamWriter: {
            "write": _handle_write,
            "write_eof": _handle_write_eof,
            "_write": _handle_transport_write,
            "_writelines": _handle_transport_write,
        },
        aiohttp.StreamReader: {"__init__": _handle_stream_init, **streams.READER_WRAPPERS},
        aiohttp.http_parser.DeflateBuffer: {"feed_data": streams.handle_encoded_data},
        aiohttp.ClientWebSocketResponse: dict(_WEBSOCKET_WRAPPERS),
    }
    for cls, methods in wrappers.items():
        for name in _OPTIONAL_METHODS:
            if not hasattr(cls, name):
                methods.pop(name, None)
    return patch_methods(wrappers)


async def _handle_connect(
    aiohttp: ModuleType,
    call_original: BoundCall,
    connector: BaseConnector,
    req: ClientRequest,
    *_: object,
    **__: object,
) -> object:
    interceptor = create_interceptor("aiohttp", str(req.url))
    if interceptor is None:
        return await call_original()
    describe_request = partial(describe_unsent_request, aiohttp, req)
    # A recording detects a mock by its transport and writes no call, so a replay expects none.
    may_be_mocked = _is_connector_patched(call_original, connector) and interceptor.engine.format_version > 1
    if interceptor.is_replaying and may_be_mocked and not interceptor.is_request_expected(req.method):
        if (pass_through := await _resolve_to_live_host(connector, req.url)) is None:
            return await call_original()
        interceptor, may_be_mocked = pass_through, False
    if interceptor.is_replaying:
        await interceptor.replay_connect_error_async(describe_request)
        exchange = ReplayedAiohttpExchange(aiohttp, interceptor, req, call_original)
        return exchange.create_offline_connection(connector)
    try:
        with interceptor.suppress_recording():
            connection = await call_original()
    except (Exception, CancelledError) as error:
        await interceptor.record_connect_error_async(error, describe_request)
        raise
    if may_be_mocked:
        match connection.transport and connection.transport.get_extra_info("peername"):
            case (str(host), int(port), *_):
                interceptor = _create_pass_through_interceptor(host, port) or interceptor
            case str() | bytes():  # a Unix socket
                pass
            case _:
                return connection
    LiveAiohttpExchange(aiohttp, interceptor, req).attach_to_connection(connection)
    return connection


def _is_connector_patched(connect: BoundCall, connector: BaseConnector) -> bool:
    methods = {name: getattr(connector, name) for name in _CONNECTING_METHODS if hasattr(connector, name)}
    methods["connect"] = connect.func
    return any(is_replaced(method, connector, name) for name, method in methods.items())


async def _resolve_to_live_host(connector: BaseConnector, url: URL) -> HttpInterceptor | None:
    """Return an interceptor if a patched resolver maps `url` to an unrecorded host, such as a mock server."""
    if not hasattr(connector, "_resolve_host") or not is_replaced(
        connector._resolve_host, connector, "_resolve_host"
    ):
        return None
    address, *_ = await connector._resolve_host(url.raw_host, url.port)
    return _create_pass_through_interceptor(address["host"], address["port"])


def _create_pass_through_interceptor(host: str, port: int) -> HttpInterceptor | None:
    interceptor = create_interceptor(
        "aiohttp", f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    )
    return None if interceptor is None or interceptor.is_recorded else interceptor


def _handle_read(call_original: BoundCall, protocol: ResponseHandler) -> object:
    exchange = get_exchange(protocol)
    return call_original() if exchange is None else exchange.read_head(call_original)


def _handle_reschedule_timeout(call_original: BoundCall, protocol: ResponseHandler) -> None:
    """Do not record the read timer, which restarts for each packet. The error that it causes is recorded."""
    if not isinstance(get_exchange(protocol), ReplayedAiohttpExchange):
        call_unrecorded(call_original)


def _handle_write(call_original: BoundCall, writer: StreamWriter, chunk: bytes, **_: object) -> object:
    exchange = get_exchange(writer.protocol)
    return call_original() if exchange is None else exchange.write_body(chunk, call_original)


def _handle_write_eof(call_original: BoundCall, writer: StreamWriter, *_: object, **__: object) -> object:
    if (exchange := get_exchange(writer.protocol)) is not None:
        exchange.mark_body_sent()
    return call_original()


def _handle_transport_write(
    call_original: BoundCall, writer: StreamWriter, *_: object, **__: object
) -> object:
    exchange = get_exchange(writer.protocol)
    return call_original() if exchange is None else exchange.interceptor.call_live(call_original)


def _handle_stream_init(
    call_original: BoundCall, stream: Any, protocol: ResponseHandler, *_: object, **__: object
) -> None:
    call_original()
    if (exchange := get_exchange(protocol)) is not None:
        stream._protocol = exchange.create_payload_observer(protocol)
