"""The state of one psycopg connection: the statement in progress, and the status that the server reported."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final
from weakref import WeakKeyDictionary, WeakSet

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult

from shadowcap._codec.msgpack_io import pack_plain
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.operation import SerializedValue
from shadowcap.adapters._sql.acquisition import ServerInfo
from shadowcap.adapters._sql.connection_state import SqlCall, SqlConnectionState
from shadowcap.adapters._sql.copy_format import CopyCodec
from shadowcap.adapters._sql.error_redaction import redact_notices
from shadowcap.adapters._sql.operations import CallFields, ResultData
from shadowcap.adapters._sql.postgres import wire
from shadowcap.adapters._sql.postgres.psycopg import results
from shadowcap.adapters._sql.postgres.psycopg.fake_server import (
    ACTIVE,
    IDLE,
    INERROR,
    INTRANS,
    UNKNOWN,
    PsycopgFakeServer,
)
from shadowcap.adapters._sql.postgres.psycopg.internals import PsycopgCursor, ServerSideCursor, get_encoding
from shadowcap.adapters._sql.postgres.result_set import (
    COLUMN_NAMES_QUERY,
    DECODING_SETTINGS,
    REPORTED_SETTINGS,
    ResultSet,
    is_valid_table_name,
)
from shadowcap.adapters._sql.statement_cache import StatementAnalysis
from shadowcap.adapters._sql.statement_parser import POSTGRES_FORMAT

__tracebackhide__ = True  # pytest shows the application's frames, not these

PsycopgGenerator = Generator[Any, Any, Any]

# Any statement may change these.
_DECODING_SETTINGS: Final = tuple(name.encode() for name in DECODING_SETTINGS)
_STATUS_AFTER: Final = {"begin": INTRANS, "commit": IDLE, "rollback": IDLE}


class PsycopgConnectionState(SqlConnectionState):
    """References the `PGconn` but not the `Connection`, which must remain collectable."""

    def __init__(self, name: str, host: str, port: str, role: str) -> None:
        super().__init__("psycopg", POSTGRES_FORMAT, name, host, port, role)
        self.pgconn: PGconn  # set once the connection is open
        self.fake_server: PsycopgFakeServer | None = None
        self.context: CallContext
        # The statement that a cursor is about to send, and its parameters.
        self.next_statement: tuple[StatementAnalysis, object]
        self.active_analysis: StatementAnalysis | None = None  # the statement whose rows are being received
        self.active_arguments: CallFields = {}  # the call arguments of that statement
        self.declared_cursors: WeakKeyDictionary[ServerSideCursor, StatementAnalysis] = WeakKeyDictionary()
        self.copy_codec: CopyCodec | None = None
        self.notice_buffer = NoticeBuffer()
        # The cursors of a live connection that use the fake server during a replay.
        self.redirected_cursors: WeakSet[PsycopgCursor] | None = None
        # Pipeline state:
        self.batch_row: object = None  # the current row of executemany()
        self.queued_call: SqlCall | None = None  # the statement to send next
        self.pending_analyses: deque[StatementAnalysis] = deque()  # the statements that await results
        self.delivered_results: list[ResultSet | None] = []
        self._in_transaction = False
        self._decoding_settings: list[bytes | None] = []

    def attach_pgconn(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn
        pgconn.notice_handler = partial(self.notice_buffer.handle_notice, pgconn.notice_handler)
        pgconn.notify_handler = partial(self.notice_buffer.handle_notification, pgconn.notify_handler)

    def get_server_info(self) -> ServerInfo:
        values = ((name, self.pgconn.parameter_status(name.encode())) for name in REPORTED_SETTINGS)
        return {name: value.decode() for name, value in values if value is not None}

    def query_column_names(self, table: str) -> Sequence[str] | None:
        pgconn = self.pgconn
        self.is_in_transaction()  # cache the status now, in case the lookup finds the connection lost
        if not is_valid_table_name(table):
            return None
        with suppress(psycopg.Error):
            if pgconn.transaction_status != ACTIVE:  # if active, a pipeline has statements in progress
                return _query_column_names(pgconn, table)
        return None

    def is_in_transaction(self) -> bool:
        """Return the transaction status, or the last known one while libpq reports ACTIVE or UNKNOWN."""
        if (status := self.pgconn.transaction_status) not in (ACTIVE, UNKNOWN):
            self._in_transaction = status != IDLE
        return self._in_transaction

    def build_next_statement_call(self) -> SqlCall:
        analysis, values = self.next_statement
        call = self.build_statement_call(self.context, analysis, values, self.is_in_transaction())
        self.active_analysis, self.active_arguments = analysis, call[1]
        return call

    def build_continuation_call(self, name: str, **arguments: object) -> SqlCall:
        """Return a call that continues the active statement, keyed so that no other statement matches."""
        arguments.update(
            (key, self.active_arguments[key]) for key in ("sql", "values") if key in self.active_arguments
        )
        return self.build_call(self.context, name, arguments, self.is_in_transaction())

    def get_copy_codec(self) -> CopyCodec:
        return self.copy_codec or CopyCodec(self.database, self.analyze_statement(self.context, "COPY"))

    def serialize_result(self, result_data: ResultData, call: SqlCall) -> SerializedValue:
        """Add the connection status to `result_data`, which must be plain data, and serialize it."""
        return SerializedValue.from_bytes(pack_plain(self.add_connection_status(result_data, call)))

    def report_unrecorded_result(self, context: CallContext, call: SqlCall) -> None:
        context.engine.report_unrecorded_io(context, "unrecorded result", f"of {call[0]}")

    def add_connection_status(self, result_data: ResultData, call: SqlCall) -> ResultData:
        pgconn = self.pgconn
        result_data["status"] = status = pgconn.transaction_status
        if status != UNKNOWN:
            result_data["settings"] = list(map(pgconn.parameter_status, _DECODING_SETTINGS))
        if messages := self.notice_buffer.messages:
            assert self.engine is not None
            redact_notices([item for item in messages if type(item) is dict], call[1], self.engine.redactor)
            result_data["heard"] = messages
        return result_data

    def copy_redacted_error(self, error: psycopg.Error, call: SqlCall) -> psycopg.Error:
        """Return a redacted copy of `error` for the journal, with the connection status attached."""
        redact = partial(self.redact_message, call=call)
        copy = results.copy_detached_error(error, redact)
        result_data: ResultData = (
            {"fields": results.get_diagnostic_fields(error.pgresult, redact)} if error.pgresult else {}
        )
        if self.pgconn.pipeline_status:
            result_data["delivered"] = self.delivered_results
        vars(copy)["answer"] = self.add_connection_status(result_data, call)
        return copy

    def replay_exchange(self, call: SqlCall, analysis: StatementAnalysis | None = None) -> PsycopgGenerator:
        """Replay `call` and return its result data, which the caller must pass to `apply_result`."""
        try:
            result_data = yield call, None, None
        except BaseException as error:
            self.apply_failure(error, analysis)
            raise
        return self.normalize_result(result_data, analysis)

    def normalize_result(self, result_data: object, analysis: StatementAnalysis | None) -> ResultData:
        """Convert a result that a test provided, or the None of an unrecorded internal statement."""
        if type(result_data) is dict and "status" in result_data:
            return result_data
        return {
            "results": [results.convert_provided_result(result_data, analysis)],
            "status": self._predict_status(analysis),
            "is_made_up": True,
        }

    def _predict_status(self, analysis: StatementAnalysis | None, open_status: int = INTRANS) -> int:
        return _STATUS_AFTER.get(
            analysis.kind if analysis else "", open_status if self.is_in_transaction() else IDLE
        )

    def apply_result(
        self, result_data: ResultData, result_sets: Sequence[ResultSet] = (), trailing_messages: bytes = b""
    ) -> list[PGresult]:
        """Give the fake server's connection the recorded status, and return a `PGresult` per result set."""
        assert self.fake_server is not None
        messages = b"".join(map(results.encode_result_set, result_sets)) + trailing_messages
        if (settings := result_data.get("settings", self._decoding_settings)) != self._decoding_settings:
            self._decoding_settings = settings
            messages = (
                wire.encode_parameter_statuses(zip(_DECODING_SETTINGS, settings, strict=True)) + messages
            )
        if "heard" not in result_data:
            return self.fake_server.send_response(messages, result_data["status"])
        notices = b"".join(
            wire.encode_error_or_notice(b"N", item)
            for item in self.restore_secrets(result_data["heard"])
            if type(item) is dict
        )
        pgresults = self.fake_server.send_response(notices + messages, result_data["status"])
        for notification in decode_notifications(result_data):
            if handler := self.pgconn.notify_handler:
                handler(notification)
        return pgresults

    def _restore_error(self, error: psycopg.Error) -> None:
        """Attach a real `PGresult` to a replayed `error`, since `error.diag` reads from it."""
        result_data = vars(error).pop("answer", None) or {"status": self._predict_status(None, INERROR)}
        self.delivered_results = result_data.get("delivered", [])
        error.args = self.restore_secrets(error.args)
        response = b""
        if "fields" in result_data:
            response = wire.encode_error_or_notice(b"E", self.restore_secrets(result_data["fields"]))
        pgresults = self.apply_result(result_data, trailing_messages=response)
        if pgresults:
            error._info = pgresults[-1]

    def apply_failure(self, error: BaseException, analysis: StatementAnalysis | None) -> None:
        if isinstance(error, psycopg.Error):
            self._restore_error(error)
        elif not isinstance(error, GeneratorExit):
            # psycopg cancels the statement of a cancelled task, which aborts the transaction.
            self.apply_result({"status": self._predict_status(analysis, INERROR)})

    def set_backend(self, fake_server: PsycopgFakeServer | None, pgconn: PGconn) -> None:
        self.fake_server, self.pgconn, self._decoding_settings = fake_server, pgconn, []

    def redirect_cursor(self, cursor: PsycopgCursor) -> None:
        if self.redirected_cursors is not None:
            cursor._pgconn = self.pgconn
            self.redirected_cursors.add(cursor)


class NoticeBuffer:
    """Collects the notices and notifications that arrive during an exchange."""

    messages: list[object] | None = None  # a list while an exchange is being recorded

    def handle_notice(self, handler: Callable[[PGresult], None] | None, result: PGresult) -> None:
        if self.messages is not None:
            self.messages.append(results.get_diagnostic_fields(result, str))
        if handler:
            handler(result)

    def handle_notification(
        self, handler: Callable[[pq.PGnotify], None] | None, notification: pq.PGnotify
    ) -> None:
        if self.messages is not None:
            self.messages.append([notification.relname, notification.be_pid, notification.extra])
        if handler:
            handler(notification)


def decode_notifications(result_data: ResultData) -> list[pq.PGnotify]:
    return [pq.PGnotify(*item) for item in result_data.get("heard", ()) if type(item) is list]


def _query_column_names(pgconn: PGconn, table: str) -> list[str] | None:
    is_pipeline = pgconn.pipeline_status
    if is_pipeline:
        pgconn.exit_pipeline_mode()
    try:
        result = pgconn.exec_params(
            COLUMN_NAMES_QUERY.encode(), [table.encode(get_encoding(pgconn), "replace")]
        )
    finally:
        if is_pipeline:
            pgconn.enter_pipeline_mode()
    if result.status != results.TUPLES_OK:
        return None
    return [(result.get_value(row, 0) or b"").decode(errors="replace") for row in range(result.ntuples)]
