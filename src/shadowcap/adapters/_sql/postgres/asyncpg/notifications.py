"""LISTEN/NOTIFY for asyncpg. Each notification is a call, made by one task per connection."""

import asyncio
from contextlib import suppress
from functools import partial, wraps

from asyncpg import Connection

from shadowcap._runtime.context import get_context
from shadowcap.adapters import Hook, patch
from shadowcap.adapters._sql.connection_state import SqlCall
from shadowcap.adapters._sql.operations import Method, ResultData, get_operation, is_next_operation
from shadowcap.adapters._sql.postgres.asyncpg.connection_state import AsyncpgConnectionState
from shadowcap.adapters._sql.postgres.asyncpg.connections import get_connection_state

_unpatched_process_notification = Connection._process_notification  # read before the hook is installed


def create_hooks() -> list[Hook]:
    return [
        patch(Connection, "add_listener", _wrap_add_listener),
        patch(Connection, "_process_notification", _wrap_process_notification),
        patch(Connection, "_cleanup", _wrap_cleanup),
    ]


class _Listener:
    """The task that records or replays a connection's notifications and delivers them to its listeners."""

    def __init__(self, connection_state: AsyncpgConnectionState) -> None:
        self._connection_state = connection_state
        # Deferred calls of asyncpg's `_process_notification`.
        self.pending_deliveries: asyncio.Queue[partial[None]] = asyncio.Queue()
        self._task = asyncio.ensure_future(self._listen())

    async def _listen(self) -> None:
        """Journals store this coroutine's name in the branch path, so it must not change."""
        connection_state = self._connection_state
        operation = get_operation(connection_state.database.resource, "notification")
        call: SqlCall = operation, {}
        while (context := get_context()) is not None:
            if context.engine.is_replaying and not is_next_operation(context, operation):
                return
            if not context.engine.is_replaying:
                deliver = await self.pending_deliveries.get()
                await connection_state.make_call_async(
                    context, call, partial(_serialize_notification, deliver.args[1:])
                )
                deliver()
                continue
            notification = await connection_state.make_call_async(
                context, call, partial(_serialize_notification, ())
            )
            if (connection := connection_state.connection_ref()) is not None:
                _unpatched_process_notification(
                    connection, notification["pid"], notification["channel"], notification["payload"]
                )

    def stop(self) -> None:
        self._connection_state.listener = None
        with suppress(RuntimeError):  # the loop has closed
            self._task.get_loop().call_soon_threadsafe(self._cancel_and_flush)

    def _cancel_and_flush(self) -> None:
        self._task.cancel()
        while not self.pending_deliveries.empty():
            self.pending_deliveries.get_nowait()()


async def _serialize_notification(notification: tuple[object, ...], *_: object, **__: object) -> ResultData:
    return dict(zip(("pid", "channel", "payload"), notification, strict=True))


def _wrap_add_listener(original: Method) -> Method:
    @wraps(original)
    async def add_listener(connection: Connection, *args: object, **kwargs: object) -> None:
        await original(connection, *args, **kwargs)
        connection_state = get_connection_state(connection)
        if (
            connection_state is None
            or connection_state.listener is not None
            or (context := connection_state.get_context()) is None
        ):
            return
        if context.engine.is_capturing:  # a listener outlives its run
            context.engine.report_unrecorded_io(context, "unrecorded call", "asyncpg add_listener")
        else:
            connection_state.listener = _Listener(connection_state)
            context.engine.close_callbacks[connection_state.listener] = connection_state.listener.stop

    return add_listener


def _wrap_process_notification(original: Method) -> Method:
    def process_notification(connection: Connection, *notification: object) -> None:
        connection_state = get_connection_state(connection)
        if connection_state is None or connection_state.listener is None:
            original(connection, *notification)
        else:
            connection_state.listener.pending_deliveries.put_nowait(
                partial(original, connection, *notification)
            )

    return process_notification


def _wrap_cleanup(original: Method) -> Method:
    def cleanup(connection: Connection) -> None:
        connection_state = get_connection_state(connection)
        if connection_state is not None and connection_state.listener is not None:
            connection_state.listener.stop()
        original(connection)

    return cleanup
