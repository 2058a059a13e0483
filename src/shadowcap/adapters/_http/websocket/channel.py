"""The client-independent WebSocket model.

The handshake is recorded as an HTTP request, and each send and receive as a call. On replay, the client's
protocol code runs on an offline transport or socket.
"""

import asyncio
import base64
import hashlib
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import TypeVar
from weakref import WeakKeyDictionary

from shadowcap._codec.encoder import encode
from shadowcap._instrumentation.socket_address import is_recording_suppressed, report_connection
from shadowcap._journal.format.events import OperationInfo
from shadowcap._ports.dispatch import MissingImplementation, create_dispatcher
from shadowcap._runtime.context import active_engines, get_call_context
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.operation import CallTarget, Operation, SerializedValue
from shadowcap.adapters._http import HttpInterceptor, HttpRequest, ResponseHead, create_interceptor
from shadowcap.adapters._http.model import get_header, parse_json_container
from shadowcap.adapters.channel import AdapterOperation

T = TypeVar("T")
MessageArguments = Mapping[str, object]

_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455, section 1.3
_VALID_ACCEPT_MARKER = "valid"
_UNBOUND_ADDRESS = ("0.0.0.0", 0)


def build_message_arguments(data: bytes, is_text: bool) -> MessageArguments:
    """Return the call arguments of a message. JSON is compared by structure, even in a binary message."""
    content: object = data
    with suppress(ValueError):
        text = data.decode()
        content = text if is_text else data
        if (structure := parse_json_container(text)) is not None:
            content = structure
    return {"text" if is_text else "binary": content}


class _WebSocketOperation(AdapterOperation):
    """A send, receive or control call on a connection."""

    __slots__ = ()
    may_return_coroutine = True


@lru_cache(4096)
def _create_operation(resource: str, name: str, is_async: bool) -> Operation:
    return _WebSocketOperation(OperationInfo(resource, name), is_async=is_async)


class WebSocketChannel:
    """Records or replays one connection's calls in one session. `is_offline` means a replay opened it."""

    def __init__(
        self, interceptor: HttpInterceptor, connection_key: dict[str, int], is_offline: bool
    ) -> None:
        self.engine = engine = interceptor.engine
        self.interceptor = interceptor
        self.is_offline = is_offline
        self._target = CallTarget()
        self._target.key, self._target.owner = encode(connection_key)[0], engine

    def get_operation(self, name: str, is_async: bool = False) -> Operation:
        return _create_operation(self.interceptor.resource, name, is_async)

    def call(
        self, name: str, arguments: MessageArguments | Callable[[], MessageArguments], live: Callable[[], T]
    ) -> T:
        """Record or replay one call. `arguments` is a function if they are known only after `live`."""
        if not self.interceptor.is_recorded:
            with self.interceptor.suppress_recording():
                return live()
        return self._dispatch_call(self.get_operation(name), arguments, live)

    async def call_async(
        self,
        name: str,
        arguments: MessageArguments | Callable[[], MessageArguments],
        live: Callable[[], Awaitable[T]],
    ) -> T:
        if not self.interceptor.is_recorded:
            with self.interceptor.suppress_recording():
                return await live()
        return await self._dispatch_call(self.get_operation(name, is_async=True), arguments, live)

    def _dispatch_call(
        self,
        operation: Operation,
        arguments: MessageArguments | Callable[[], MessageArguments],
        live: Callable[[], T],
    ) -> T:
        def serialize_arguments() -> bytes:
            return encode(arguments() if callable(arguments) else arguments)[0]

        function = MissingImplementation(operation, self._target) if self.is_offline else lambda _: live()
        packed = SerializedValue(
            serialize_arguments, is_deferred=callable(arguments) and not self.interceptor.is_replaying
        )
        result: T = create_dispatcher(operation, self._target, function)(packed)
        return result

    def disconnect(self) -> None:
        if (disconnect := self.engine.close_callbacks.pop(self, None)) is not None:
            with self.interceptor.suppress_recording():
                disconnect()


def open_channel(
    connection: object, interceptor: HttpInterceptor, handshake_number: int, disconnect: Callable[[], None]
) -> None:
    """Register a new connection, whose calls are keyed by the body number of its handshake response.

    `disconnect` shuts down an offline connection when it closes, or at the latest when the replay ends.
    """
    channel = WebSocketChannel(
        interceptor, {"handshake": handshake_number}, is_offline=interceptor.is_replaying
    )
    interceptor.engine.session_state[_create_channel_table][connection] = channel
    if channel.is_offline:
        interceptor.engine.close_callbacks[channel] = disconnect


def get_channel(connection: object, adapter: str, get_url: Callable[[], str]) -> WebSocketChannel | None:
    """Return the channel of `connection`, or None if the adapter must call the client directly."""
    context = get_call_context() if active_engines else None
    if context is None:
        return None
    engine, channels = context.engine, context.engine.session_state[_create_channel_table]
    if connection not in channels:
        interceptor = create_interceptor(adapter, get_url())
        if interceptor is None:
            return None
        # A connection opened before the session is identified by the order of first use.
        number = next(
            engine.session_state[_create_preexisting_connection_counters].setdefault(
                interceptor.resource, count(1)
            )
        )
        channels[connection] = WebSocketChannel(interceptor, {"earlier": number}, is_offline=False)
    return channels[connection]


def _create_channel_table(_: Engine) -> WeakKeyDictionary[object, WebSocketChannel]:
    """Return a session's channels, by connection."""
    return WeakKeyDictionary()


def _create_preexisting_connection_counters(_: Engine) -> dict[str, Iterator[int]]:
    """Return a session's counters for connections that predate it, by resource."""
    return {}


def normalize_accept_header(head: ResponseHead, request: HttpRequest) -> ResponseHead:
    """Replace a valid Sec-WebSocket-Accept, which differs per connection, with a marker.

    An invalid value is kept, so that the handshake fails again on replay.
    """
    if head.status != 101:
        return head
    return _replace_accept_value(head, _compute_accept_value(request), _VALID_ACCEPT_MARKER)


def restore_accept_header(head: ResponseHead, request: HttpRequest) -> ResponseHead:
    """Replace the marker with the Sec-WebSocket-Accept value that is valid for `request`."""
    if head.status != 101:
        return head
    return _replace_accept_value(head, _VALID_ACCEPT_MARKER, _compute_accept_value(request))


def _compute_accept_value(request: HttpRequest) -> str:
    key = get_header(request.headers, "sec-websocket-key") + _WEBSOCKET_GUID
    return base64.b64encode(hashlib.sha1(key.encode(), usedforsecurity=False).digest()).decode()


def _replace_accept_value(head: ResponseHead, old: str, new: str) -> ResponseHead:
    headers = [
        (name, new if (name.lower(), value) == ("sec-websocket-accept", old) else value)
        for name, value in head.headers
    ]
    return head._replace(headers=headers)


def is_chunked(head: ResponseHead) -> bool:
    return any(
        name.lower() == "transfer-encoding" and "chunked" in value.lower() for name, value in head.headers
    )


class OfflineTransport(asyncio.Transport):
    """A transport with no I/O. A write that bypasses the adapter is reported as unrecorded I/O."""

    def __init__(self, peer: tuple[str, int]) -> None:
        super().__init__({"peername": peer, "sockname": _UNBOUND_ADDRESS})
        self._is_closing = False

    def close(self) -> None:
        self._is_closing = True

    def is_closing(self) -> bool:
        return self._is_closing

    def can_write_eof(self) -> bool:
        return False

    def get_write_buffer_size(self) -> int:
        return 0

    def write(self, data: object) -> None:
        if not is_recording_suppressed():
            report_connection(self.get_extra_info("peername"))

    def _ignore_call(self, *args: object, **kwargs: object) -> None:
        pass

    abort = close
    pause_reading = resume_reading = set_write_buffer_limits = _ignore_call


class OfflineWebSocket(socket.socket):
    """An unconnected socket that can be polled. A send is reported as unrecorded I/O."""

    def __init__(self, peer: tuple[str, int]) -> None:
        super().__init__(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._peer = peer

    def sendall(self, *args: object) -> None:
        report_connection(self._peer)

    def getpeername(self) -> tuple[str, int]:
        return self._peer

    def getsockname(self) -> tuple[str, int]:
        return _UNBOUND_ADDRESS
