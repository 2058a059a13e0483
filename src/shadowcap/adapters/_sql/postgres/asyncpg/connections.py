"""Hooks for opening and closing an asyncpg connection, and for keeping its state up to date."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

from asyncpg import Connection, InterfaceError, connect_utils
from asyncpg.connect_utils import _ConnectionParameters
from asyncpg.protocol.protocol import BaseProtocol, Protocol

from shadowcap._runtime.context import CallContext, suppress_recording
from shadowcap.adapters import Hook, patch
from shadowcap.adapters._sql.operations import Method, get_operation, internal_mode, is_next_operation
from shadowcap.adapters._sql.postgres.asyncpg.connection_state import STATE_ATTRIBUTE, AsyncpgConnectionState
from shadowcap.adapters._sql.postgres.asyncpg.data_types import TypeRow
from shadowcap.adapters._sql.postgres.asyncpg.replay_protocol import (
    AsyncpgReplayProtocol,
    NullTransport,
    ServerAddress,
)

__tracebackhide__ = True  # pytest shows the application's frames, not these

ProtocolHandler = Callable[..., Awaitable[object]]


def create_hooks() -> list[Hook]:
    return [
        patch(connect_utils, "_connect_addr", _wrap_connect),
        patch(Connection, "is_closed", _wrap_is_closed),
        patch(Connection, "_check_open", _wrap_check_open),
        patch(Connection, "_introspect_types", _wrap_introspect_types),
        patch(Connection, "_drop_local_statement_cache", _wrap_drop_statements),
        patch(Protocol, "is_in_transaction", _wrap_is_in_transaction),
        patch(Protocol, "close", _wrap_close),
        patch(Protocol, "abort", _wrap_abort),
    ]


def patch_protocol_method(name: str, handler: ProtocolHandler) -> Hook:
    """Redirect the method `name` to `handler(connection_state, context, live, *args)` in a session."""

    def wrap_method(original: Method) -> Method:
        def call_handler(protocol: Protocol, *args: object, **kwargs: object) -> object:
            connection_state = protocol.__dict__.get(STATE_ATTRIBUTE)
            if connection_state is None or (context := get_usable_context(connection_state)) is None:
                return original(protocol, *args, **kwargs)
            return handler(
                connection_state, context, partial(original, protocol, *args, **kwargs), *args, **kwargs
            )

        return call_handler

    return patch(Protocol, name, wrap_method)


def get_usable_context(connection_state: AsyncpgConnectionState) -> CallContext | None:
    """Like `get_context()`, but raise if a replayed connection is used outside a replay."""
    context = connection_state.get_context()
    if type(connection_state.protocol) is AsyncpgReplayProtocol and (
        context is None or not context.engine.is_replaying
    ):
        raise InterfaceError("connection is closed")
    return context


def get_connection_state(connection: Connection) -> AsyncpgConnectionState | None:
    connection_state: AsyncpgConnectionState | None = getattr(connection._protocol, STATE_ATTRIBUTE, None)
    return connection_state


def _wrap_connect(original: Method) -> Method:
    @wraps(original)
    async def connect(
        *, addr: ServerAddress, loop: object, params: _ConnectionParameters, config: object, **classes: Any
    ) -> object:
        connection_state, connections = AsyncpgConnectionState(addr, params), []

        async def connect_live() -> None:
            connections.append(await original(addr=addr, loop=loop, params=params, config=config, **classes))
            connection_state.attach_connection(connections[0])

        if (context := connection_state.get_context()) is None:
            return await original(addr=addr, loop=loop, params=params, config=config, **classes)
        server_info = await connection_state.connect_async(context, connect_live)
        if not connections:
            protocol = AsyncpgReplayProtocol(addr, params, classes["record_class"], server_info)
            connections.append(
                classes["connection_class"](protocol, NullTransport(), loop, addr, config, params)
            )
            protocol.set_connection(connections[0])
            connection_state.attach_connection(connections[0])
        return connections.pop()

    return connect


def _wrap_is_closed(original: Method) -> Method:
    """Attach state to a connection that predates the session. Every use of one calls `is_closed` first."""

    @wraps(original)
    def is_closed(connection: Connection) -> object:
        if not (closed := original(connection)) and STATE_ATTRIBUTE not in connection._protocol.__dict__:
            connection_state = AsyncpgConnectionState(connection._addr, connection._params)
            connection_state.is_connected = True
            connection_state.attach_connection(connection)
        return closed

    return is_closed


def _wrap_check_open(original: Method) -> Method:
    """Record a connection that was lost between statements: the next one fails here, before it is sent."""

    def check_open(connection: Connection) -> None:
        connection_state = get_connection_state(connection)
        if (
            connection_state is not None
            and connection_state.is_replaying
            and (context := _get_context_if_disconnect_is_next(connection_state))
        ):
            _call_connection_lost(connection_state, context)
            if type(connection_state.protocol) is AsyncpgReplayProtocol:
                connection_state.protocol.connection_lost(None)
            raise InterfaceError("connection is closed")
        try:
            original(connection)
        except InterfaceError:
            is_unexpected = connection_state is not None and not (
                connection._aborted or connection_state.is_replaying or internal_mode.get()
            )
            if connection_state is not None and is_unexpected and (context := connection_state.get_context()):
                _call_connection_lost(connection_state, context)
            raise

    return check_open


def _get_context_if_disconnect_is_next(connection_state: AsyncpgConnectionState) -> CallContext | None:
    context = None if internal_mode.get() else get_usable_context(connection_state)
    if context is None:
        return None
    lost_operation = get_operation(connection_state.database.resource, "lost")
    return context if is_next_operation(context, lost_operation) else None


def _call_connection_lost(connection_state: AsyncpgConnectionState, context: CallContext) -> None:
    connection_state.make_call(
        context, (get_operation(connection_state.database.resource, "lost"), {}), lambda *_: None
    )


def _wrap_is_in_transaction(original: Method) -> Method:
    def is_in_transaction(protocol: Protocol) -> object:
        connection_state = protocol.__dict__.get(STATE_ATTRIBUTE)
        return (
            connection_state.is_in_transaction()
            if connection_state is not None and connection_state.is_replaying
            else original(protocol)
        )

    return is_in_transaction


def _wrap_introspect_types(original: Method) -> Method:
    @wraps(original)
    async def introspect_types(connection: Connection, *args: object, **kwargs: object) -> object:
        result = await original(connection, *args, **kwargs)
        if (connection_state := get_connection_state(connection)) is not None:
            rows: list[TypeRow] = [
                {name: _decode_bytes(value) for name, value in row.items()} for row in result[0]
            ]
            connection_state.known_types.update(dict.fromkeys((row["oid"] for row in rows), rows))
        return result

    return introspect_types


def _decode_bytes(value: object) -> object:
    return value.decode() if type(value) is bytes else value


def _wrap_drop_statements(original: Method) -> Method:
    @wraps(original)
    def drop_statements(connection: Connection) -> None:
        original(connection)
        if (connection_state := get_connection_state(connection)) is not None:
            connection_state.clear_codec_cache()

    return drop_statements


def _wrap_close(original: Method) -> Method:
    async def close(protocol: Protocol, *args: object, **kwargs: object) -> None:
        connection_state = protocol.__dict__.get(STATE_ATTRIBUTE)
        try:
            if (
                connection_state is not None
                and connection_state.transaction
                and (context := connection_state.get_context())
                and connection_state.was_in_transaction(context)
            ):
                await connection_state.make_call_async(
                    context, connection_state.build_close_call(context), _do_nothing
                )
        finally:
            with suppress_recording(None):  # the Terminate message is not part of the run
                if type(protocol) is AsyncpgReplayProtocol:
                    BaseProtocol.abort(protocol)
                else:
                    await original(protocol, *args, **kwargs)

    return close


async def _do_nothing(*_: object, **__: object) -> None:
    pass


def _wrap_abort(original: Method) -> Method:
    def abort(protocol: Protocol) -> None:
        if (connection_state := protocol.__dict__.get(STATE_ATTRIBUTE)) is not None:
            connection_state.end_transaction()
        with suppress_recording(None):
            original(protocol)

    return abort
