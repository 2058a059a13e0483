"""Method wrappers for `websockets.sync.client`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from shadowcap._runtime.context import SuppressedContext, current_context
from shadowcap._runtime.patching import Hook
from shadowcap.adapters._http import ResponseHead
from shadowcap.adapters._http.patching import BoundCall, call_unrecorded, patch_methods
from shadowcap.adapters._http.websocket.channel import OfflineWebSocket
from shadowcap.adapters._http.websocket.websockets_common import (
    IncomingMessage,
    OpeningHandshake,
    OutgoingMessage,
    build_control_arguments,
    build_recv_arguments,
    create_incoming_message,
    create_uri_interceptor,
    describe_unsent_request,
    get_close_state,
    get_connection_channel,
    restore_close_state,
    restore_close_state_on_error,
)

if TYPE_CHECKING:
    from websockets.sync.client import ClientConnection, reconnect

    from shadowcap.adapters._http.websocket.channel import MessageArguments

T = TypeVar("T")


def create_client_hooks(client: ModuleType) -> list[Hook]:
    return patch_methods(
        {
            getattr(client, "reconnect", object): {
                "open_socket": _handle_open_socket,
                "enable_tls": _handle_enable_tls,
            },
            client.ClientConnection: {
                "__init__": call_unrecorded,  # it starts the receiver thread
                "handshake": _handle_handshake,
                "start_keepalive": _handle_start_keepalive,
                "send_data": _handle_send_data,
                "send": _handle_send,
                "recv": _handle_recv,
                "recv_streaming": _handle_recv_streaming,
                "ping": _handle_ping,
                "pong": _handle_pong,
                "close": _handle_close,
                "wait_closed": _handle_wait_closed,
            },
        }
    )


def _handle_open_socket(call_original: BoundCall, connector: reconnect, deadline: object) -> object:
    uri = connector.ws_uri
    return _run_connect_step(connector, call_original, lambda: OfflineWebSocket((uri.host, uri.port)))


def _handle_enable_tls(
    call_original: BoundCall, connector: reconnect, sock: object, deadline: object
) -> object:
    return _run_connect_step(connector, call_original, lambda: sock)


def _run_connect_step(
    connector: reconnect, live: Callable[[], object], get_offline_socket: Callable[[], object]
) -> object:
    interceptor = create_uri_interceptor(connector.ws_uri)
    describe_request = partial(describe_unsent_request, connector)
    if interceptor is None:
        return live()
    if interceptor.is_replaying:
        interceptor.replay_connect_error(describe_request)
        return get_offline_socket()
    try:
        with interceptor.suppress_recording():
            return live()
    except Exception as error:
        interceptor.record_connect_error(error, describe_request)
        raise


def _handle_handshake(
    call_original: BoundCall, connection: ClientConnection, *args: Any, **kwargs: Any
) -> None:
    interceptor = create_uri_interceptor(connection.protocol.uri)
    if interceptor is None:
        call_original()
        return
    handshake = OpeningHandshake(interceptor, connection, *args, **kwargs)

    def perform_handshake() -> ResponseHead:
        with handshake.guard_live_handshake():
            call_original()
        return handshake.get_live_head()

    handshake.complete_handshake(
        interceptor.send_request(handshake.request, perform_handshake),
        partial(_disconnect_offline, connection),
    )


def _disconnect_offline(connection: ClientConnection) -> None:
    connection.close_socket()
    connection.recv_events_thread.join()


def _handle_start_keepalive(call_original: BoundCall, connection: ClientConnection) -> None:
    if not isinstance(connection.socket, OfflineWebSocket):
        call_unrecorded(call_original)


def _suppress_background_thread(connection: ClientConnection) -> None:
    """Suppress recording on the connection's own threads, which may predate the session."""
    if threading.current_thread() in (connection.recv_events_thread, connection.keepalive_thread):
        current_context.set(SuppressedContext(None))


def _handle_send_data(call_original: BoundCall, connection: ClientConnection) -> None:
    _suppress_background_thread(connection)
    call_original()


def _call_channel(
    connection: ClientConnection,
    name: str,
    arguments: MessageArguments | Callable[[], MessageArguments],
    live: Callable[[], T],
) -> T:
    channel = get_connection_channel(connection)
    if channel is None:
        return live()
    with restore_close_state_on_error(channel, connection):
        return channel.call(name, arguments, live)


def _handle_send(
    call_original: BoundCall, connection: ClientConnection, message: object, *, text: bool | None = None
) -> None:
    channel = get_connection_channel(connection)
    if channel is None:
        call_original()
        return
    outgoing = OutgoingMessage(message, text)
    if outgoing.is_fragmented and channel.interceptor.is_replaying:
        outgoing.message = list(outgoing.message)
    _call_channel(connection, "send", outgoing.build_arguments, outgoing.bind_send(call_original, connection))


def _handle_recv(
    call_original: BoundCall,
    connection: ClientConnection,
    timeout: float | None = None,
    decode: bool | None = None,
) -> object:
    return _call_channel(connection, "recv", build_recv_arguments(decode), call_original)


def _handle_recv_streaming(
    call_original: BoundCall, connection: ClientConnection, decode: bool | None = None
) -> object:
    incoming, live = create_incoming_message(connection), call_original()
    return live if incoming is None else _iterate_fragments(incoming, connection, decode, live)


def _iterate_fragments(
    incoming: IncomingMessage,
    connection: ClientConnection,
    decode: bool | None,
    live: Generator[str | bytes, None, None],
) -> Iterator[str | bytes]:
    def describe_next() -> dict[str, int] | None:
        return incoming.describe_fragment(next(live, None))

    with closing(live), closing(incoming):
        while not incoming.is_finished:
            yield from incoming.get_fragments(
                _call_channel(connection, "recv_streaming", build_recv_arguments(decode), describe_next)
            )


def _handle_ping(
    call_original: BoundCall, connection: ClientConnection, data: object = None, **_: object
) -> object:
    _suppress_background_thread(connection)
    pong = _PongEvent(connection)

    def send_ping() -> None:
        pong.live_event = call_original()

    _call_channel(connection, "ping", build_control_arguments(data), send_ping)
    return pong.live_event if get_connection_channel(connection) is None else pong


class _PongEvent(threading.Event):
    """The event that `ping()` returns. Each check for the pong is recorded as a call."""

    def __init__(self, connection: ClientConnection) -> None:
        super().__init__()
        self._connection = connection
        self.live_event = threading.Event()

    def wait(self, timeout: float | None = None) -> bool:
        return bool(_call_channel(self._connection, "wait_pong", {}, lambda: self.live_event.wait(timeout)))

    def is_set(self) -> bool:
        return self.wait(0)


def _handle_pong(call_original: BoundCall, connection: ClientConnection, data: object = b"") -> None:
    _call_channel(connection, "pong", build_control_arguments(data), call_original)


def _handle_close(
    call_original: BoundCall, connection: ClientConnection, code: int = 1000, reason: str = ""
) -> None:
    arguments = {"code": code and int(code), "reason": reason}
    _call_with_close_state(connection, "close", arguments, call_original)


def _handle_wait_closed(
    call_original: BoundCall, connection: ClientConnection, timeout: float | None = None
) -> bool:
    return _call_with_close_state(connection, "wait_closed", {}, call_original)


def _call_with_close_state(
    connection: ClientConnection,
    name: str,
    arguments: MessageArguments | Callable[[], MessageArguments],
    live: Callable[[], bool | None],
) -> bool:
    """Return whether the connection closed. `live` returns False on a timeout."""
    channel = get_connection_channel(connection)
    if channel is None:
        return live() is not False
    close_state = channel.call(
        name, arguments, lambda: None if live() is False else get_close_state(connection)
    )
    if close_state is not None:
        restore_close_state(channel, connection, close_state)
    return close_state is not None
