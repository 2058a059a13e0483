"""The handshake, message and connection state logic of both websockets clients, asyncio and sync."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

from shadowcap._errors import LiveCallBlocked
from shadowcap._runtime.context import CallContext, active_engines, get_call_context, get_context
from shadowcap._runtime.engine import BodyChunk, RecordingEngine, ReplayEngine
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters._http import (
    HttpInterceptor,
    HttpRequest,
    HttpResponse,
    ResponseHead,
    create_interceptor,
)
from shadowcap.adapters._http.chunked import frame_chunk
from shadowcap.adapters._http.model import serialize_head
from shadowcap.adapters._http.patching import BoundCall
from shadowcap.adapters._http.websocket.channel import (
    MessageArguments,
    WebSocketChannel,
    build_message_arguments,
    get_channel,
    is_chunked,
    normalize_accept_header,
    open_channel,
    restore_accept_header,
)

if TYPE_CHECKING:
    from websockets.asyncio import client as asyncio_client
    from websockets.datastructures import HeadersLike
    from websockets.sync import client as sync_client
    from websockets.uri import WebSocketURI

    ClientConnection = asyncio_client.ClientConnection | sync_client.ClientConnection

_DATA_TYPES = (str, bytes, bytearray, memoryview)
_PROPERTY_TYPES: dict[str, Callable[[Any], Any]] = {"state": State, "close_code": int, "close_reason": str}


def format_url(uri: WebSocketURI) -> str:
    host = f"[{uri.host}]" if ":" in uri.host else uri.host
    return f"{'wss' if uri.secure else 'ws'}://{host}:{uri.port}{uri.resource_name}"


def create_uri_interceptor(uri: WebSocketURI) -> HttpInterceptor | None:
    return create_interceptor("websockets", format_url(uri))


def describe_unsent_request(connector: asyncio_client.connect | sync_client.reconnect) -> HttpRequest:
    """Return the handshake request that `connector` would send, as the key of a connect error."""
    headers = Headers(connector.additional_headers or ())
    return HttpRequest("GET", format_url(connector.ws_uri), list(headers.raw_items()))


class OpeningHandshake:
    """The opening handshake as an HTTP request. It takes the arguments of the clients' `handshake` method."""

    def __init__(
        self,
        interceptor: HttpInterceptor,
        connection: ClientConnection,
        additional_headers: HeadersLike | None = None,
        user_agent_header: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self._interceptor = interceptor
        self._connection = connection
        self._protocol_request = protocol_request = connection.protocol.connect()
        protocol_request.headers.update(additional_headers or ())
        if user_agent_header is not None:
            protocol_request.headers.setdefault("User-Agent", user_agent_header)
        self.request = HttpRequest(
            "GET", format_url(connection.protocol.uri), list(protocol_request.headers.raw_items())
        )

    @contextmanager
    def guard_live_handshake(self) -> Iterator[None]:
        """Suppress a rejection, which is recorded as a response and raised by `complete_handshake`."""
        if self._interceptor.is_replaying:
            raise LiveCallBlocked(f"cannot open a live WebSocket to {self._interceptor.resource} in a replay")
        try:
            yield
        except Exception as error:
            if self._connection.response is None or error is not self._connection.protocol.handshake_exc:
                raise

    def get_live_head(self) -> ResponseHead:
        response = self._connection.response
        assert response is not None
        head = ResponseHead(
            response.status_code, response.reason_phrase, "HTTP/1.1", list(response.headers.raw_items())
        )
        return normalize_accept_header(head, self.request)

    def complete_handshake(self, response: HttpResponse, disconnect: Callable[[], None]) -> None:
        connection = self._connection
        if self._interceptor.is_replaying:
            self._replay_response(response)
        else:
            assert connection.response is not None
            response.body.add_buffered_data(
                bytes(connection.response.body), is_last=True, was_suspended=False
            )
        if connection.protocol.handshake_exc is not None:
            raise connection.protocol.handshake_exc
        open_channel(connection, self._interceptor, response.body_number, disconnect)

    def _replay_response(self, response: HttpResponse) -> None:
        """Feed the recorded response to the client's protocol, which validates it."""
        connection, protocol = self._connection, self._connection.protocol
        body = b"".join(iter(lambda: response.body.read(bytes), b""))
        if is_chunked(response.head):
            body = (body and frame_chunk(body)) + frame_chunk(b"")
        connection.request = self._protocol_request
        protocol.receive_data(serialize_head(restore_accept_header(response.head, self.request)) + body)
        if response.head.status != 101:
            protocol.receive_eof()
        for event in protocol.events_received():
            connection.process_event(event)


def get_connection_channel(connection: ClientConnection) -> WebSocketChannel | None:
    return get_channel(connection, "websockets", lambda: format_url(connection.protocol.uri))


def build_recv_arguments(decode: bool | None) -> MessageArguments:
    return {} if decode is None else {"decode": decode}


def build_control_arguments(data: object) -> MessageArguments:
    return {"data": _convert_to_bytes(data) if isinstance(data, _DATA_TYPES) else data}


def get_close_state(connection: ClientConnection) -> dict[str, object]:
    """Return the close frames, under the attribute names of `ConnectionClosed`."""
    protocol = connection.protocol
    return {
        "rcvd": protocol.close_rcvd,
        "sent": protocol.close_sent,
        "rcvd_then_sent": protocol.close_rcvd_then_sent,
    }


def restore_close_state(
    channel: WebSocketChannel, connection: ClientConnection, close_state: Mapping[str, Any]
) -> None:
    """Restore the recorded state, close code and close reason of an offline connection."""
    if channel.is_offline:
        protocol = connection.protocol
        protocol.close_rcvd, protocol.close_sent = close_state["rcvd"], close_state["sent"]
        protocol.close_rcvd_then_sent = close_state["rcvd_then_sent"]
        channel.disconnect()


@contextmanager
def restore_close_state_on_error(channel: WebSocketChannel, connection: ClientConnection) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, ConnectionClosed):
            restore_close_state(channel, connection, vars(error))
        raise


class OutgoingMessage:
    """A message being sent. Fragments are copied as they are consumed, and matched as one message."""

    def __init__(self, message: object, text: bool | None) -> None:
        self._is_text = text
        self._fragments: list[bytes] = []
        self.is_fragmented = not isinstance(message, (*_DATA_TYPES, Mapping))
        self.message: Any = message
        self._original_message = message
        if not self.is_fragmented:
            self._add_fragment(message)
        elif isinstance(message, list | tuple):
            for fragment in message:
                self._add_fragment(fragment)
        elif isinstance(message, Iterable):
            self.message = map(self._add_fragment, message)
        elif isinstance(message, AsyncIterable):
            self.message = self._add_async_fragments(message)
        else:
            self.is_fragmented = False

    def bind_send(self, send: BoundCall, connection: ClientConnection) -> Callable[[], Any]:
        """Return the live `send`. A single-use iterator argument is replaced with the copying one."""
        if self.message is self._original_message:
            return send
        keywords = {name: value for name, value in send.keywords.items() if name != "message"}
        return partial(send.func, connection, self.message, **keywords)

    def build_arguments(self) -> MessageArguments:
        return build_message_arguments(b"".join(self._fragments), bool(self._is_text))

    def _add_fragment(self, data: object) -> object:
        if isinstance(data, _DATA_TYPES):
            self._is_text = isinstance(data, str) if self._is_text is None else self._is_text
            self._fragments.append(_convert_to_bytes(data))
        return data

    async def _add_async_fragments(self, fragments: AsyncIterable[object]) -> AsyncIterator[object]:
        async for data in fragments:
            yield self._add_fragment(data)


def create_incoming_message(connection: ClientConnection) -> IncomingMessage | None:
    channel, context = get_connection_channel(connection), get_call_context()
    return None if channel is None or context is None else IncomingMessage(channel, context)


class IncomingMessage:
    """A message that is received in fragments.

    Each call records only a fragment's size. The content is stored as one body, since a secret may span
    fragments.
    """

    def __init__(self, channel: WebSocketChannel, context: CallContext) -> None:
        self.is_finished = False
        self._engine = channel.engine
        self._context = context
        self._operation = channel.get_operation("recv_streaming")
        self._is_recorded = channel.interceptor.is_recorded
        self._body_number = 0
        self._live_fragments: list[Any] = []
        self._remaining_content: Any = None

    def describe_fragment(self, fragment: str | bytes | None) -> dict[str, int] | None:
        """Buffer a live `fragment`, and return the result to record. None marks the end of the message."""
        if fragment is None:
            return None
        if self._is_recorded and not self._live_fragments and isinstance(self._engine, RecordingEngine):
            self._body_number = self._engine.allocate_body_number()
            self._engine.close_callbacks[self] = self.close
        self._live_fragments.append(fragment)
        return {"size": len(fragment), "body": self._body_number}

    def get_fragments(self, description: dict[str, int] | None) -> list[str | bytes]:
        """Return the fragments that the application receives for one call's `description`."""
        if description is None:
            self.is_finished = True
            # A placeholder may be longer than its secret, which leaves extra content.
            return [self._remaining_content] if self._remaining_content else []
        if self._live_fragments:
            return self._live_fragments[-1:]
        if self._remaining_content is None:
            assert isinstance(self._engine, ReplayEngine)
            source = self._engine.create_body_source(self._context, self._operation, description["body"])
            self._remaining_content = source.take_chunk().content
        size = description["size"]
        fragment, self._remaining_content = self._remaining_content[:size], self._remaining_content[size:]
        return [fragment]

    def close(self) -> None:
        if self._engine.close_callbacks.pop(self, None) is not None:
            assert isinstance(self._engine, RecordingEngine)
            content = self._live_fragments[0][:0].join(self._live_fragments)
            sink = self._engine.create_body_sink(self._context, self._operation, self._body_number)
            sink.write_chunk(BodyChunk(content, end_reason="exhausted"))


def _convert_to_bytes(data: str | bytes | bytearray | memoryview) -> bytes:
    return data.encode(errors="surrogatepass") if isinstance(data, str) else bytes(data)


def create_state_hooks(connection_class: type) -> list[Hook]:
    """Record each read of the state properties, which the peer can change between the application's calls."""
    return [patch(connection_class, name, partial(_wrap_property, name)) for name in _PROPERTY_TYPES]


def _wrap_property(name: str, original: Any) -> property:
    def get_value(connection: ClientConnection) -> object:
        value = original.fget(connection)
        context = get_context() if active_engines else None
        channel = context and get_connection_channel(connection)
        if (
            not (context and channel and channel.interceptor.is_recorded)
            or context.engine.format_version == 1
        ):
            return value
        engine = context.engine
        stored: str | int | None = None
        if value is not None:
            stored = engine.redactor.mask_secrets(value) if isinstance(value, str) else int(value)
        [recorded] = engine.read_source(context, "websocket", name, lambda: [stored])
        if not engine.is_replaying or recorded == stored:
            return value
        return None if recorded is None else _PROPERTY_TYPES[name](recorded)

    return property(get_value, doc=original.__doc__)
