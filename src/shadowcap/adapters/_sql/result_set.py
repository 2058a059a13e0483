"""DB-API results and errors in their journal form, for the drivers that are intercepted at the cursor."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from shadowcap._codec.encoder import try_pack_data
from shadowcap._errors import JournalError
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.operation import SerializedValue
from shadowcap.adapters._sql.connection_state import SqlCall, SqlConnectionState
from shadowcap.adapters._sql.operations import ResultData, internal_mode
from shadowcap.adapters._sql.secret_columns import mark_secret_cells, unmark_secret_cells
from shadowcap.adapters._sql.statement_cache import StatementAnalysis
from shadowcap.adapters._sql.statement_parser import Dialect

__tracebackhide__ = True  # pytest shows the application's frames, not these

Row = tuple[object, ...]
ColumnDescriptions = tuple[tuple[Any, ...], ...]  # each starts with the column name


class ResultSchema(NamedTuple):
    """The columns of a result, cached per statement."""

    columns: ColumnDescriptions
    # One string, because the redactor would treat a (name, type) pair as a key and its value.
    columns_json: str
    secret_indexes: list[int]

    def store_rows(self, result: ResultData, rows: Iterable[Sequence[object]]) -> ResultData:
        result["rows"] = mark_secret_cells(rows, self.secret_indexes)
        if self.secret_indexes:
            result["hidden"] = self.secret_indexes
        return result


def get_result_schema(analysis: StatementAnalysis, columns: ColumnDescriptions) -> ResultSchema:
    schema: ResultSchema | None = analysis.result_cache
    if schema is None or schema.columns != columns:
        names = tuple(column[0] for column in columns)
        text = json.dumps(columns, ensure_ascii=False, separators=(",", ":"))
        schema = analysis.result_cache = ResultSchema(
            columns, text, analysis.secrets.get_secret_indexes(names)
        )
    return schema


@lru_cache(1024)
def parse_columns(text: str) -> ColumnDescriptions:
    return tuple(map(tuple, json.loads(text)))


def decode_rows(result: ResultData) -> list[Row]:
    rows = result["rows"]
    return list(map(tuple, unmark_secret_cells(rows, result["hidden"]) if "hidden" in result else rows))


def normalize_provided_result(result: Any) -> ResultData:
    """Normalize a provided `result`: None, a list of rows, or a dict of "rows", "columns" and "rowcount"."""
    if isinstance(result, list | tuple):
        result = {"rows": result}
    if not isinstance(result := result or {}, dict) or not all(
        isinstance(row, list | tuple | dict) for row in result.get("rows", ())
    ):
        raise JournalError(f"a SQL result must be None or rows, such as [(1, 'ann')], not {result!r}")
    if "rows" not in result:
        return dict(result)
    rows = result["rows"]
    first = rows[0] if rows else ()
    names = result.get("columns") or (
        first if type(first) is dict else [f"column{n + 1}" for n in range(len(first))]
    )
    rows = [[row[name] for name in names] if type(row) is dict else row for row in rows]
    return {"rowcount": len(rows), **result, "rows": rows, "columns": json.dumps([[name] for name in names])}


class DbApiConnectionState(SqlConnectionState):
    """Records the transaction status with each result and error, so that a replay can report it."""

    error_class: type[Exception]  # the base of the driver's errors

    owner_ref: Callable[[], Any]  # a weak reference to the connection, set by `attach_state()`

    def __init__(
        self, adapter: str, dialect: Dialect, name: str, host: str = "", port: object = "", role: str = ""
    ) -> None:
        super().__init__(adapter, dialect, name, host, port, role)
        self.transaction_status = 0  # on replay: the driver's transaction status, where 0 is idle
        self.is_replayed = False  # opened during a replay, so it never had a server or a file

    def get_error_details(self, error: Exception, redact: Callable[[str], str]) -> ResultData:
        """Return the details of a live `error` that the codec cannot read from its attributes."""
        return {}

    def restore_error_details(self, error: Exception, details: ResultData) -> None:
        """Apply the `details` from `get_error_details` to a replayed `error`."""

    def record_call(
        self,
        context: CallContext,
        call: SqlCall,
        live: Callable[[], ResultData],
        get_status: Callable[[], int],
    ) -> ResultData:
        """Record `call` and return the result of `live`. The caller gets the original error, not the copy."""
        result: ResultData = {}

        def execute_live(*_: object, **__: object) -> object:
            nonlocal result
            try:
                result = live()
            except self.error_class as error:
                raise self.copy_redacted_error(error, call, get_status()) from None
            result["state"] = self._observe_status(get_status())
            packed = try_pack_data(result)
            return result if packed is None else SerializedValue.from_bytes(packed)

        try:
            self.make_call(context, call, execute_live)
        except self.error_class as copy:
            raised = [get_original_error(copy)]
        else:
            return result
        raise raised.pop()

    def copy_redacted_error(self, error: Exception, call: SqlCall, transaction_status: int) -> Exception:
        """Return a redacted copy of `error` for the journal. The application's error is not modified."""

        def redact_text(text: Any) -> Any:
            return self.redact_message(text, call) if type(text) is str else text

        copy = type(error).__new__(type(error))
        copy.args = tuple(map(redact_text, error.args))
        vars(copy).update(
            vars(error),
            details={
                "state": self._observe_status(transaction_status),
                **self.get_error_details(error, redact_text),
            },
        )
        return copy

    def replay_call(self, context: CallContext, call: SqlCall, transaction_status: int) -> ResultData:
        """Replay `call`. `transaction_status` is the status to assume if a test provides the result."""
        try:
            result = self.make_call(context, call, self._reject_live_call)
        except self.error_class as error:
            details = self.restore_secrets(vars(error).pop("details", {}))
            error.args = tuple(
                self.restore_secrets(item) if type(item) is str else item for item in error.args
            )
            self.transaction_status = self._observe_status(details.get("state", transaction_status))
            self.restore_error_details(error, details)
            raise
        if result is None and internal_mode.get() is not None:
            result = {"rows": [], "is_unrecorded": True}
        if type(result) is not dict or "state" not in result:
            result = {**normalize_provided_result(result), "state": transaction_status}
        self.transaction_status = self._observe_status(result["state"])
        return result  # type: ignore[no-any-return]

    def _reject_live_call(self, *_: object, **__: object) -> None:
        raise JournalError(
            f"{self.database.resource} cannot make a live call on a miss: its earlier calls were replayed"
        )

    def _observe_status(self, transaction_status: int) -> int:
        if not transaction_status:
            self.end_transaction()
        return transaction_status


def get_original_error(error_copy: BaseException) -> BaseException:
    """Return the error in whose handler `error_copy` was raised.

    Raise it outside any handler and without binding it to a variable: a reference cycle would keep the cursor
    and its locks alive.
    """
    return error_copy.__context__ or error_copy


class CursorSource:
    """Identifies the statement that later fetches read from, so that reading another cursor is a miss."""

    __slots__ = ("_arguments", "_branch", "_is_read", "connection_state", "number")

    def __init__(
        self, state: DbApiConnectionState, context: CallContext, call: SqlCall, is_read: bool, number: int
    ) -> None:
        self.connection_state, self.number = state, number
        self._arguments, self._branch, self._is_read = call[1], context.branch, is_read

    @staticmethod
    def allocate_number(context: CallContext) -> int:
        """Return a new cursor number. A replay reads the number from the statement's result instead."""
        return 0 if internal_mode.get() else context.branch.next_index("cursors") + 1

    def build_call(self, context: CallContext, name: str, **extra_arguments: object) -> SqlCall:
        arguments = {"sql": self._arguments.get("sql"), "cursor": self.number, **extra_arguments}
        if context.branch is not self._branch:  # cursor numbers are per branch
            arguments["values"] = self._arguments.get("values")
        return self.connection_state.build_call(context, name, arguments, None, self._is_read)
