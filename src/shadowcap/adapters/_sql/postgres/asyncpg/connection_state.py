"""The state of one asyncpg connection, through which all its calls are recorded and replayed."""

import asyncio
import typing
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final
from uuid import UUID

import asyncpg
from asyncpg import Connection, Record
from asyncpg.connect_utils import _ConnectionParameters
from asyncpg.protocol.protocol import BaseProtocol, PreparedStatementState, Protocol

from shadowcap._codec.msgpack_io import pack_plain
from shadowcap._errors import LiveCallBlocked
from shadowcap._interrupts import reraise_interrupt
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.operation import SerializedValue
from shadowcap.adapters._sql.acquisition import ServerInfo
from shadowcap.adapters._sql.connection_state import SqlCall, SqlConnectionState
from shadowcap.adapters._sql.error_redaction import redact_notices
from shadowcap.adapters._sql.operations import ResultData
from shadowcap.adapters._sql.postgres import wire
from shadowcap.adapters._sql.postgres.asyncpg.data_types import TypeRow, describe_types
from shadowcap.adapters._sql.postgres.asyncpg.replay_protocol import AsyncpgReplayProtocol, ServerAddress
from shadowcap.adapters._sql.postgres.result_set import (
    COLUMN_NAMES_QUERY,
    REPORTED_SETTINGS,
    ResultLayout,
    is_valid_table_name,
)
from shadowcap.adapters._sql.postgres.wire import Cell, parse_command_status, parse_response
from shadowcap.adapters._sql.statement_cache import StatementAnalysis
from shadowcap.adapters._sql.statement_parser import POSTGRES

__tracebackhide__ = True  # pytest shows the application's frames, not these

RowsResult = tuple[list[Record], bytes | None, bool]
"""The records, the command tag, and whether the statement is complete."""

ResultSerializer = Callable[[Any, list[list[Cell]]], Any]
"""Converts a statement's result and its raw rows to `ResultData`, or to an awaitable of it."""

STATE_ATTRIBUTE: Final = "_shadowcap"  # set on the protocol object
DRIVER_ERRORS: Final = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

_MAX_CACHED_LAYOUTS: Final = 256
_IN_TRANSACTION_AFTER: Final = {"begin": True, "commit": False, "rollback": False}


class NotificationListener(typing.Protocol):
    """Records or replays the notifications of one connection."""

    pending_deliveries: "asyncio.Queue[partial[None]]"

    def stop(self) -> None: ...


class AsyncpgConnectionState(SqlConnectionState):
    """Intercepts the bytes that a live protocol receives, or holds the protocol that replays them."""

    def __init__(self, address: ServerAddress, params: _ConnectionParameters) -> None:
        host, port = (address, "") if isinstance(address, str) else address[:2]
        super().__init__("asyncpg", POSTGRES, params.database, host, port, params.user)
        self.connection_ref: Callable[[], Connection] = lambda: None
        self.protocol: Protocol = None
        self.known_types: dict[int, list[TypeRow]] = {}  # introspection rows, by type OID
        self.listener: NotificationListener | None = None
        # Raised by a column lookup, and re-raised by the next statement.
        self._pending_errors: list[BaseException] = []
        self._replay_protocol: AsyncpgReplayProtocol | None = None
        self.streamed_rows: list[object] = []  # the latest rows that a statement consumed from an iterator
        self._in_transaction = False  # the status according to the journal
        self._interrupted_run: object = None  # the run whose last statement ended without a response
        self._received: list[bytes] | None = None
        self._layouts: dict[PreparedStatementState, tuple[ResultLayout, str]] = {}

    def attach_connection(self, connection: Connection) -> None:
        self.connection_ref, self.protocol = weakref.ref(connection), connection._protocol
        setattr(self.protocol, STATE_ATTRIBUTE, self)
        if isinstance(self.protocol, AsyncpgReplayProtocol):
            self._replay_protocol = self.protocol
        else:
            self.protocol.data_received = self._data_received
            with suppress(AttributeError, RuntimeError):  # uvloop looks the method up only once
                connection._transport.set_protocol(self.protocol)

    def _data_received(self, data: bytes) -> None:
        # The end of a cancelled statement's response may arrive after the next statement has started.
        if self._received is not None and not self.protocol._is_cancelling():
            self._received.append(data)
        BaseProtocol.data_received(self.protocol, data)

    def read_status(self) -> tuple[bytes | None, bool]:
        """Return the tag of the statement that is being recorded, and whether it completed."""
        return parse_command_status(b"".join(self._received or ()))

    def on_session_entered(self, engine: Engine) -> None:
        self._layouts, self._in_transaction = {}, False

    def get_server_info(self) -> ServerInfo:
        settings = self.protocol.get_settings()
        return {
            name: value for name in REPORTED_SETTINGS if (value := getattr(settings, name, None)) is not None
        }

    def convert_parameter(self, value: object) -> object:
        if isinstance(value, UUID):
            return UUID(str(value))
        if isinstance(value, asyncpg.Range):
            parts = [value.lower, value.upper, value.lower_inc, value.upper_inc, value.isempty]
            return {"range": self.convert_opaque_values(parts)}
        if isinstance(value, asyncpg.Record | asyncpg.Path):
            return self.convert_opaque_values(list(value))
        return value.as_string() if isinstance(value, asyncpg.BitString) else value

    @property
    def is_replaying(self) -> bool:
        return self.engine is not None and self.engine.is_replaying and not self.engine.is_closed

    def is_in_transaction(self) -> bool:
        return self._in_transaction if self.is_replaying else BaseProtocol.is_in_transaction(self.protocol)

    @property
    def replay_protocol(self) -> AsyncpgReplayProtocol:
        """The protocol that decodes replayed rows. A live connection gets one in addition to its own."""
        if self._replay_protocol is None:
            connection = self.connection_ref()
            self._replay_protocol = AsyncpgReplayProtocol(
                connection._addr, connection._params, asyncpg.Record, self.get_server_info()
            )
            self._replay_protocol.set_connection(connection)
        return self._replay_protocol

    def clear_codec_cache(self) -> None:
        if self._replay_protocol is not None:
            self._replay_protocol.statement_states.clear()

    async def analyze_query(self, context: CallContext, sql: str) -> StatementAnalysis:
        return await self.analyze_statement_async(context, sql, self._query_column_names_async)

    async def _query_column_names_async(self, table: str) -> Sequence[str] | None:
        if not is_valid_table_name(table):
            return None
        try:
            state = await self.connection_ref()._get_statement(
                COLUMN_NAMES_QUERY, None, use_cache=False, ignore_custom_codec=True
            )
            return [row[0] for row in await self.protocol.bind_execute(state, [table], "", 0, False, None)]
        except (*DRIVER_ERRORS, OSError) as error:
            self._pending_errors = [error] if self.protocol.is_closed() else []
            return None

    def was_in_transaction(self, context: CallContext) -> bool:
        """Return the transaction status for a call's key. It ignores the effect of a cancelled statement."""
        if not context.engine.is_replaying and self._interrupted_run is not context.run:
            self._in_transaction = BaseProtocol.is_in_transaction(self.protocol)
        return self._in_transaction

    async def record_call(
        self,
        context: CallContext,
        call: SqlCall,
        live: Callable[..., Awaitable[object]],
        serialize: ResultSerializer,
        should_capture_bytes: bool = True,
    ) -> Any:
        """Record `call` and return the result of `live`. `serialize` builds the journal form of it."""
        outcome: list[Any] = []

        async def execute_live(*_: object, source: object = None, **__: object) -> object:
            received: list[bytes] = []
            outer, self._received = self._received, received if should_capture_bytes else None
            self._interrupted_run = context.run
            try:
                if self._pending_errors:
                    raise self._pending_errors.pop()
                outcome.append(value := await (live() if source is None else live(source)))
            except DRIVER_ERRORS as error:
                self._interrupted_run = None
                outcome.append(error)
                raise self.copy_redacted_error(error, call)  # noqa: B904 - the copy keeps the cause
            finally:
                self._received = outer
            self._interrupted_run = None
            if call[0] is None:
                return None
            try:
                rows, async_messages = parse_response(b"".join(received))
                if notices := async_messages.get("notices"):
                    redact_notices(notices, self._add_streamed_rows(call)[1], context.engine.redactor)
                result_data = serialize(value, rows)
                if type(result_data) is not dict:
                    result_data = await result_data
                result_data["in_transaction"] = BaseProtocol.is_in_transaction(self.protocol)
                return SerializedValue.from_bytes(
                    pack_plain(result_data | async_messages if async_messages else result_data)
                )
            except Exception as error:
                reraise_interrupt(error)
                context.engine.report_unrecorded_io(context, "unrecorded result", f"of {call[0]}")
                return None

        try:
            await self.make_call_async(context, call, execute_live)
        except DRIVER_ERRORS:
            if not outcome:
                raise
        else:
            return outcome[0]
        raise outcome.pop()

    def _add_streamed_rows(self, call: SqlCall) -> SqlCall:
        """Return `call` with the rows that its iterator argument has produced as its values."""
        return (call[0], {**call[1], "values": self.streamed_rows}) if "source" in call[1] else call

    def copy_redacted_error(self, error: BaseException, call: SqlCall) -> BaseException:
        """Return a copy of `error` for the journal, with the secrets of `call` redacted from its text."""
        sent = self._add_streamed_rows(call)

        def redact_value(value: object) -> object:
            return self.redact_message(value, sent) if type(value) is str else value

        copy = type(error).__new__(type(error))
        copy.args = tuple(map(redact_value, error.args))
        vars(copy).update({name: redact_value(value) for name, value in vars(error).items()})
        if isinstance(cause := error.__cause__, DRIVER_ERRORS):
            copy.__cause__ = self.copy_redacted_error(cause, call)
            del vars(copy.__cause__)["answer"]
        elif cause is not None:
            copy.__cause__ = cause
        vars(copy)["answer"] = {
            "in_transaction": self.is_in_transaction(),
            "closed": self.protocol.is_closed(),
        }
        return copy

    async def replay_call(
        self, context: CallContext, call: SqlCall, analysis: StatementAnalysis | None = None
    ) -> ResultData:
        try:
            result_data = await self.make_call_async(context, call, _reject_live_call)
        except DRIVER_ERRORS as error:
            self._apply_result(vars(error).pop("answer", {}))
            error.args = self.restore_secrets(error.args)
            vars(error).update(self.restore_secrets(vars(error)))
            raise
        if type(result_data) is not dict or "in_transaction" not in result_data:
            is_open = _IN_TRANSACTION_AFTER.get(analysis.kind if analysis else "", self._in_transaction)
            result_data = {"provided": result_data, "in_transaction": is_open}
        self._apply_result(result_data)
        return result_data

    def _apply_result(self, result_data: ResultData) -> None:
        """Apply the recorded transaction status, notices, settings and disconnect to the connection."""
        self._in_transaction = result_data.get("in_transaction", self._in_transaction)
        if "notices" in result_data or "settings" in result_data:
            notices = b"".join(
                map(
                    partial(wire.encode_error_or_notice, b"N"),
                    self.restore_secrets(result_data.get("notices", ())),
                )
            )
            self.replay_protocol.data_received(
                notices + wire.encode_parameter_statuses(result_data.get("settings", ()))
            )
        if result_data.get("closed") and type(self.protocol) is AsyncpgReplayProtocol:
            self.protocol.connection_lost(None)

    def serialize_rows(
        self,
        analysis: StatementAnalysis,
        state: PreparedStatementState,
        result: RowsResult,
        rows: list[list[Cell]],
    ) -> object:
        """Return the `ResultData` for `result`, or an awaitable of it the first time `state` has rows."""
        if not result[0]:
            return {"tag": result[1], "rows": [], "more": not result[2]}
        if (cached := self._layouts.get(state)) is None:
            return self._serialize_first_rows(analysis, state, result, rows)
        result_set = cached[0].build_result_set(result[1], rows)
        result_set["more"] = not result[2]
        if cached[1]:
            result_set["types"] = cached[1]
        return result_set

    async def _serialize_first_rows(
        self,
        analysis: StatementAnalysis,
        state: PreparedStatementState,
        result: RowsResult,
        rows: list[list[Cell]],
    ) -> object:
        if len(self._layouts) >= _MAX_CACHED_LAYOUTS:
            self._layouts.clear()
        attributes = state._get_attributes()
        layout = ResultLayout(
            analysis, [(attribute.name.encode(), attribute.type.oid, -1, -1, 1) for attribute in attributes]
        )
        self._layouts[state] = (
            layout,
            await describe_types(
                self.connection_ref(), self.known_types, [attribute.type for attribute in attributes]
            ),
        )
        return self.serialize_rows(analysis, state, result, rows)


async def _reject_live_call(*_: object, **__: object) -> None:
    raise LiveCallBlocked("a replayed asyncpg connection cannot make a live call")
