"""Method wrappers for `websockets.asyncio.client`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, closing
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from shadowcap._runtime.context import SuppressedContext, current_context
from shadowcap._runtime.patching import Hook
from shadowcap.adapters._http import ResponseHead
from shadowcap.adapters._http.patching import BoundCall, Method, call_unrecorded, patch_methods
from shadowcap.adapters._http.websocket.channel import OfflineTransport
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
    from websockets.asyncio.client import ClientConnection, connect

    from shadowcap.adapters._http.websocket.channel import MessageArguments

T = TypeVar("T")


def create_client_hooks(client: ModuleType) -> list[Hook]:
    methods: dict[str, Method] = {
        "handshake": _handle_handshake,
        "start_keepalive": _handle_start_keepalive,
        "data_received": call_unrecorded,  # it responds to ping and close frames
        "send": _handle_send,
        "recv": _handle_recv,
        "recv_streaming": _handle_recv_streaming,
        "ping": _handle_ping,
        "pong": _handle_pong,
        "close": _handle_close,
        "wait_closed": _handle_wait_closed,
    }
    return patch_methods(
        {client.ClientConnection: methods, client.connect: {"open_tcp_connection": _handle_connect}}
    )


async def _handle_connect(call_original: BoundCall, connector: connect) -> object:
    uri = connector.ws_uri
    interceptor = create_uri_interceptor(uri)
    if interceptor is None:
        return await call_original()
    if interceptor.is_replaying:
        await interceptor.replay_connect_error_async(partial(describe_unsent_request, connector))
        connection = call_unrecorded(partial(connector.factory, uri))
        connection.connection_made(OfflineTransport((uri.host, uri.port)))
        return connection
    try:
        with interceptor.suppress_recording():
            return await call_original()
    except (Exception, asyncio.CancelledError) as error:
        await interceptor.record_connect_error_async(error, partial(describe_unsent_request, connector))
        raise


async def _handle_handshake(
    call_original: BoundCall, connection: ClientConnection, *args: Any, **kwargs: Any
) -> None:
    interceptor = create_uri_interceptor(connection.protocol.uri)
    if interceptor is None:
        await call_original()
        return
    handshake = OpeningHandshake(interceptor, connection, *args, **kwargs)

    async def perform_handshake() -> ResponseHead:
        with handshake.guard_live_handshake():
            await call_original()
        return handshake.get_live_head()

    handshake.complete_handshake(
        await interceptor.send_request_async(handshake.request, perform_handshake),
        partial(_disconnect_offline, connection),
    )


def _disconnect_offline(connection: ClientConnection) -> None:
    connection.transport.close()
    connection.connection_lost(None)


def _handle_start_keepalive(call_original: BoundCall, connection: ClientConnection) -> None:
    if not isinstance(connection.transport, OfflineTransport):
        call_unrecorded(call_original)


async def _call_channel(
    connection: ClientConnection,
    name: str,
    arguments: MessageArguments | Callable[[], MessageArguments],
    live: Callable[[], Awaitable[T]],
) -> T:
    channel = get_connection_channel(connection)
    if channel is None:
        return await live()
    with restore_close_state_on_error(channel, connection):
        return await channel.call_async(name, arguments, live)


async def _handle_send(
    call_original: BoundCall, connection: ClientConnection, message: object, *, text: bool | None = None
) -> None:
    channel = get_connection_channel(connection)
    if channel is None:
        await call_original()
        return
    outgoing = OutgoingMessage(message, text)
    if outgoing.is_fragmented and channel.interceptor.is_replaying:
        fragments = outgoing.message
        outgoing.message = (
            [*fragments] if isinstance(fragments, Iterable) else [fragment async for fragment in fragments]
        )
    await _call_channel(
        connection, "send", outgoing.build_arguments, outgoing.bind_send(call_original, connection)
    )


def _handle_recv(
    call_original: BoundCall, connection: ClientConnection, decode: bool | None = None
) -> object:
    return _call_channel(connection, "recv", build_recv_arguments(decode), call_original)


def _handle_recv_streaming(
    call_original: BoundCall, connection: ClientConnection, decode: bool | None = None
) -> object:
    incoming, live = create_incoming_message(connection), call_original()
    return live if incoming is None else _iterate_fragments(incoming, connection, decode, live)


async def _iterate_fragments(
    incoming: IncomingMessage,
    connection: ClientConnection,
    decode: bool | None,
    live: AsyncGenerator[str | bytes, None],
) -> AsyncIterator[str | bytes]:
    async def describe_next() -> dict[str, int] | None:
        return incoming.describe_fragment(await anext(live, None))

    async with aclosing(live):
        with closing(incoming):
            while not incoming.is_finished:
                for fragment in incoming.get_fragments(
                    await _call_channel(
                        connection, "recv_streaming", build_recv_arguments(decode), describe_next
                    )
                ):
                    yield fragment


async def _handle_ping(call_original: BoundCall, connection: ClientConnection, data: object = None) -> object:
    if asyncio.current_task() is connection.keepalive_task:
        current_context.set(SuppressedContext(None))  # the task may predate the session
    channel = get_connection_channel(connection)
    if channel is None:
        return await call_original()
    pong_future: Any = None

    async def send_ping() -> None:
        nonlocal pong_future
        pong_future = await call_original()

    await _call_channel(connection, "ping", build_control_arguments(data), send_ping)
    pong_task = asyncio.create_task(channel.call_async("wait_pong", {}, lambda: pong_future))
    # Like the future that this task replaces, it must not log an unretrieved exception.
    pong_task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return pong_task


def _handle_pong(call_original: BoundCall, connection: ClientConnection, data: object = b"") -> object:
    return _call_channel(connection, "pong", build_control_arguments(data), call_original)


def _handle_close(
    call_original: BoundCall, connection: ClientConnection, code: int = 1000, reason: str = ""
) -> object:
    return _call_with_close_state(
        connection,
        "close",
        {"code": code and int(code), "reason": reason},
        call_original,
    )


def _handle_wait_closed(call_original: BoundCall, connection: ClientConnection) -> object:
    return _call_with_close_state(connection, "wait_closed", {}, call_original)


async def _call_with_close_state(
    connection: ClientConnection,
    name: str,
    arguments: MessageArguments | Callable[[], MessageArguments],
    live: Callable[[], Awaitable[None]],
) -> None:
    async def call_and_get_state() -> dict[str, object]:
        await live()
        return get_close_state(connection)

    channel = get_connection_channel(connection)
    if channel is None:
        await live()
    else:
        restore_close_state(
            channel, connection, await channel.call_async(name, arguments, call_and_get_state)
        )
