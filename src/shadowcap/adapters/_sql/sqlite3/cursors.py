"""Hooks for `sqlite3.Cursor`, and for the `execute` and `executemany` shortcuts of `sqlite3.Connection`.

SQLite computes each row on demand, so each fetch is a call and none reads ahead.
"""

import re
import sqlite3
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import EllipsisType, GetSetDescriptorType
from typing import Any, Final

from shadowcap._runtime.context import CallContext, report_unrecorded_io
from shadowcap._runtime.patching import Hook
from shadowcap.adapters._sql.class_patching import (
    attach_state,
    forward_to,
    patch_bound_methods,
    patch_c_attributes,
)
from shadowcap.adapters._sql.connection_state import SqlCall
from shadowcap.adapters._sql.operations import Method, ResultData, internal_mode
from shadowcap.adapters._sql.parameter_stream import ParameterStream
from shadowcap.adapters._sql.resources import MEMORY_DATABASE
from shadowcap.adapters._sql.result_set import (
    ColumnDescriptions,
    CursorSource,
    ResultSchema,
    Row,
    decode_rows,
    get_result_schema,
    parse_columns,
)
from shadowcap.adapters._sql.sqlite3.connection_state import (
    SqliteConnectionState,
    get_connection_state,
    get_in_transaction,
    query_column_names,
    run_internal_query,
    unpatched_close,
    unpatched_execute,
    unpatched_init,
)
from shadowcap.adapters._sql.sqlite3.converters import (
    convert_rows,
    describe_converters,
    fetch_tagged,
    fetch_untagged,
    find_converter_change,
    split_rows,
    unwrap_converters,
    wrap_converters,
)
from shadowcap.adapters._sql.sqlite3.functions import (
    InvocationRecorder,
    replay_invocations,
    report_unhooked_functions,
)
from shadowcap.adapters._sql.statement_cache import StatementAnalysis
from shadowcap.adapters._sql.statement_parser import BEGIN, COMMIT, ROLLBACK

__tracebackhide__ = True  # pytest shows the application's frames, not these

get_description: Final = vars(sqlite3.Cursor)["description"].__get__
get_rowcount: Final = vars(sqlite3.Cursor)["rowcount"].__get__
_unpatched_fetchone: Final = sqlite3.Cursor.fetchone

LiveCall = partial[sqlite3.Cursor]
_get_lastrowid: Final = vars(sqlite3.Cursor)["lastrowid"].__get__
_PROBE_STATEMENT: Final = re.compile(r"(?i)\s*(select|pragma)\b")
_ATTACH: Final = re.compile(r"(?i)\s*attach\b")
_DESCRIPTION_PADDING: Final = (None,) * 6


class SqliteCursorResult:
    """The result of a cursor's latest statement. On replay it supplies the cursor's attributes."""

    __slots__ = (
        "analysis",
        "description",
        "is_closed",
        "is_replayed",
        "lastrowid",
        "owner_ref",
        "rowcount",
        "rows",
        "schema",
        "source",
    )

    owner_ref: Callable[[], object]

    def __init__(self, is_replayed: bool) -> None:
        self.is_replayed = is_replayed
        self.is_closed = False
        self.source: CursorSource | None = None
        self.schema: ResultSchema
        self.analysis: StatementAnalysis
        self.description: ColumnDescriptions | None = None
        self.rowcount = -1
        self.lastrowid: int | None = None
        self.rows: deque[Row] = deque()  # rows that a test provided


cursor_results: dict[int, SqliteCursorResult] = {}


def _execute_on_cursor(
    name: str, cursor: sqlite3.Cursor, live: LiveCall, /, *args: object, **kwargs: object
) -> object:
    previous_result = cursor_results.get(id(cursor))
    if kwargs or (previous_result and previous_result.is_closed):
        return live()  # raises the driver's error
    cursor_results.pop(id(cursor), None)
    return _execute_statement(name, cursor.connection, cursor, previous_result, live, args)


def _execute_on_connection(
    name: str, connection: sqlite3.Connection, live: LiveCall, /, *args: object, **kwargs: object
) -> object:
    """Handle a connection's shortcut method, which calls the cursor's C code without its hooks."""
    return live() if kwargs else _execute_statement(name, connection, None, None, live, args)


def _execute_statement(
    name: str,
    connection: sqlite3.Connection,
    cursor: sqlite3.Cursor | None,
    previous_result: SqliteCursorResult | None,
    live: LiveCall,
    args: tuple[Any, ...],
) -> object:
    """Return the cursor. `cursor` is None if `live` creates one."""
    if not 0 < len(args) <= 2 or not isinstance(args[0], str):
        return live()  # raises the driver's error
    sql, *values = args
    state = get_connection_state(connection)
    if (context := state.get_usable_context()) is None:
        if _ATTACH.match(sql):
            state.check_attachment(sql, values)
        return live()
    get_in_transaction(connection)  # raises if it is closed
    analysis = state.analyze_statement(context, str.__str__(sql), partial(query_column_names, connection))
    in_transaction = _begins_transaction(connection, analysis) or state.is_in_transaction(connection)

    def send_rows(rows: object = None) -> None:
        nonlocal cursor
        wrap_converters()
        statement = live if rows is None or rows is values[0] else partial(live.func, live.args[0], sql, rows)
        cursor = InvocationRecorder(state, context, analysis).run_statement(statement)

    def record_or_replay(bound: object, send_statement: Callable[[], object]) -> None:
        nonlocal cursor
        call = state.build_statement_call(context, analysis, bound, in_transaction, name)
        if context.engine.is_replaying:
            cursor = sqlite3.Connection.cursor(connection) if cursor is None else cursor
            _replay_statement(state, context, analysis, call, cursor, previous_result)
            return
        report_unhooked_functions(state, context, connection)

        def execute_live() -> ResultData:
            send_statement()
            assert cursor is not None
            return _serialize_cursor(state, context, analysis, call, cursor)

        state.record_call(context, call, execute_live, lambda: int(get_in_transaction(connection)))

    if name == "executemany" and values:
        state.transaction_status = int(in_transaction)  # for statements that the iterator itself runs
        parameter_stream = ParameterStream(state, context, values[0], send_rows)
        parameter_stream.run_call(partial(record_or_replay, parameter_stream.items))
    else:
        record_or_replay(values[0] if values else None, send_rows)
    return cursor


def _begins_transaction(connection: sqlite3.Connection, analysis: StatementAnalysis) -> bool:
    is_legacy = type(getattr(connection, "autocommit", None)) is not bool
    return is_legacy and not analysis.is_read and connection.isolation_level is not None


def _serialize_cursor(
    state: SqliteConnectionState,
    context: CallContext,
    analysis: StatementAnalysis,
    call: SqlCall,
    cursor: sqlite3.Cursor,
) -> ResultData:
    result_data: ResultData = {"rowcount": get_rowcount(cursor)}
    if not analysis.is_read:
        result_data["lastrowid"] = _get_lastrowid(cursor)
    result = attach_state(cursor_results, cursor, SqliteCursorResult(is_replayed=False))
    if (description := get_description(cursor)) is not None:
        result.schema = get_result_schema(analysis, tuple([column[:1] for column in description]))
        result.source = CursorSource(
            state, context, call, analysis.is_read, CursorSource.allocate_number(context)
        )
        result.analysis = analysis
        result_data.update(columns=result.schema.columns_json, cursor=result.source.number)
        if state.detect_types is not None:
            result_data["converters"] = describe_converters(state.detect_types)
    return result_data


def _replay_statement(
    state: SqliteConnectionState,
    context: CallContext,
    analysis: StatementAnalysis,
    call: SqlCall,
    cursor: sqlite3.Cursor,
    previous_result: SqliteCursorResult | None,
) -> None:
    unpatched_execute(cursor, "")  # reset any live statement
    result = attach_state(cursor_results, cursor, SqliteCursorResult(is_replayed=True))
    result.lastrowid = previous_result.lastrowid if previous_result else None
    is_open = analysis.kind == BEGIN or (
        analysis.kind not in (COMMIT, ROLLBACK) and (state.transaction_status or "transaction" in call[1])
    )
    replay_invocations(state, context)
    result_data = state.replay_call(context, call, int(is_open))
    is_comparable = "converters" in result_data and internal_mode.get() is None
    if is_comparable and (change := find_converter_change(result_data["converters"], state.detect_types)):
        context.engine.report_unrecorded_io(context, "database", f"{state.database.resource} (with {change})")
    result.rowcount = result_data.get("rowcount", -1)
    result.lastrowid = result_data.get("lastrowid", result.lastrowid)
    if "is_unrecorded" in result_data and state.is_replayed and _PROBE_STATEMENT.match(analysis.text):
        # An ORM's probe is about SQLite itself, so the empty database can run it.
        with suppress(sqlite3.Error):
            result.rows.extend(run_internal_query(cursor.connection, analysis.text))
            result.description = (("", *_DESCRIPTION_PADDING),) * len(result.rows[0]) if result.rows else None
    elif "columns" in result_data:
        result.description = _build_description(result_data["columns"])
    if "cursor" in result_data:
        result.source = CursorSource(state, context, call, analysis.is_read, result_data["cursor"])
    elif "rows" in result_data:
        result.rows.extend(decode_rows(result_data))


@lru_cache(1024)
def _build_description(columns: str) -> ColumnDescriptions:
    return tuple(column + _DESCRIPTION_PADDING for column in parse_columns(columns))


def _wrap_close(original: Method) -> Method:
    def close(self: sqlite3.Cursor) -> None:
        original(self)
        result = cursor_results.get(id(self)) or attach_state(
            cursor_results, self, SqliteCursorResult(is_replayed=False)
        )
        result.is_closed = True

    return close


def _wrap_result_attribute(original: GetSetDescriptorType) -> property:
    name, live = original.__name__, original.__get__

    def get_attribute(self: sqlite3.Cursor) -> object:
        result = cursor_results.get(id(self))
        return getattr(result, name) if result is not None and result.is_replayed else live(self)

    return property(get_attribute)


def _clear_results() -> bool:
    cursor_results.clear()
    return True


def create_statement_hooks() -> list[Hook]:
    methods: dict[str, Method] = {
        **{
            name: forward_to(partial(_execute_on_cursor, name))
            for name in ("execute", "executemany", "executescript")
        },
        "close": _wrap_close,
        "description": _wrap_result_attribute,
        "rowcount": _wrap_result_attribute,
        "lastrowid": _wrap_result_attribute,
    }
    # Connection.executescript looks up the cursor's method, and so reaches that hook.
    connection_methods = {
        name: forward_to(partial(_execute_on_connection, name)) for name in ("execute", "executemany")
    }
    return [
        Hook("sqlite3 results", lambda: None, _clear_results),
        Hook("sqlite3 converters", lambda: None, unwrap_converters),
        *patch_c_attributes(sqlite3.Connection, connection_methods),
        *patch_bound_methods(sqlite3.Connection, " ".join(connection_methods)),
        *patch_c_attributes(sqlite3.Cursor, methods),
        *patch_bound_methods(sqlite3.Cursor, "execute executemany executescript"),
    ]


def _get_transaction_status(cursor: sqlite3.Cursor) -> int:
    return int(get_in_transaction(cursor.connection))


def _fetch_rows(cursor: sqlite3.Cursor, size: int | None, live: Callable[[], list[Row]]) -> Sequence[object]:
    """Return the next `size` rows, or all remaining rows if `size` is None."""
    result = cursor_results.get(id(cursor))
    state = get_connection_state(cursor.connection)
    if (result and result.is_closed) or (context := state.get_usable_context()) is None:
        return fetch_untagged(live)
    if result is None or result.is_replayed != context.engine.is_replaying:
        if get_description(cursor) is not None:
            report_unrecorded_io("database", f"{state.database.resource} (a cursor from outside the session)")
        return live()
    if result.is_replayed:
        get_in_transaction(cursor.connection)  # raises if it is closed
        rows = _replay_rows(result, context, size, cursor)
    elif result.source is None:
        return live()
    else:
        rows = _record_rows(result, result.source, context, size, cursor, live)
    if (factory := cursor.row_factory) is None:
        return rows
    is_native = result.is_replayed and isinstance(factory, type) and issubclass(factory, sqlite3.Row)
    row_cursor = _create_described_cursor(result.description) if is_native and rows else cursor
    return list(map(partial(factory, row_cursor), rows))


def _record_rows(
    result: SqliteCursorResult,
    source: CursorSource,
    context: CallContext,
    size: int | None,
    cursor: sqlite3.Cursor,
    live: Callable[[], list[Row]],
) -> list[Row]:
    rows: list[Row] = []

    def fetch_live() -> ResultData:
        recorder = InvocationRecorder(get_connection_state(cursor.connection), context, result.analysis)
        factory, cursor.row_factory = cursor.row_factory, None
        try:
            tagged = fetch_tagged(cursor.connection, partial(recorder.run_statement, live))
        finally:
            cursor.row_factory = factory
        rows[:], stored = split_rows(tagged, result.schema.secret_indexes, context.engine.redactor)
        result_data: ResultData = {} if stored is tagged else {"has_raw_cells": True}
        if (rowcount := get_rowcount(cursor)) >= 0:
            result_data["rowcount"] = rowcount
        return result.schema.store_rows(result_data, stored)

    get_in_transaction(cursor.connection)  # raises if it is closed
    source.connection_state.record_call(
        context,
        source.build_call(context, "fetch", size=size),
        fetch_live,
        partial(_get_transaction_status, cursor),
    )
    return rows


def _replay_rows(
    result: SqliteCursorResult, context: CallContext, size: int | None, cursor: sqlite3.Cursor
) -> list[Row]:
    if (source := result.source) is None:
        row_count = len(result.rows) if size is None else min(size, len(result.rows))
        return [result.rows.popleft() for _ in range(row_count)]
    replay_invocations(get_connection_state(cursor.connection), context)
    result_data = source.connection_state.replay_call(
        context, source.build_call(context, "fetch", size=size), source.connection_state.transaction_status
    )
    result.rowcount = result_data.get("rowcount", result.rowcount)
    rows = decode_rows(result_data) if "rows" in result_data else []
    # Format 1 holds the values that the converters and text_factory returned.
    return rows if context.engine.format_version == 1 else convert_rows(cursor.connection, result_data, rows)


@lru_cache(256)
def _create_described_cursor(description: ColumnDescriptions) -> sqlite3.Cursor:
    """Return a real cursor with the column names in `description`, which `sqlite3.Row` requires."""
    connection = sqlite3.Connection.__new__(sqlite3.Connection)
    unpatched_init(connection, MEMORY_DATABASE)
    outputs = ", ".join('NULL AS "{}"'.format(column[0].replace('"', '""')) for column in description)
    cursor = unpatched_execute(sqlite3.Cursor(connection), f"SELECT {outputs}")
    _unpatched_fetchone(cursor)
    unpatched_close(connection)
    return cursor


def _handle_fetchone(cursor: sqlite3.Cursor, live: Callable[[], Row | None]) -> object:
    rows = _fetch_rows(cursor, 1, lambda: [] if (row := live()) is None else [row])
    return rows[0] if rows else None


def _handle_next(cursor: sqlite3.Cursor, live: Callable[[], Row]) -> object:
    def fetch_as_list() -> list[Row]:
        try:
            return [live()]
        except StopIteration:
            return []

    for row in _fetch_rows(cursor, 1, fetch_as_list):
        return row
    raise StopIteration


def _handle_fetchmany(
    cursor: sqlite3.Cursor, live: Callable[[], list[Row]], size: int | EllipsisType = ...
) -> Sequence[object]:
    return _fetch_rows(cursor, cursor.arraysize if isinstance(size, EllipsisType) else size, live)


def _handle_fetchall(cursor: sqlite3.Cursor, live: Callable[[], list[Row]]) -> Sequence[object]:
    return _fetch_rows(cursor, None, live)


def create_fetch_hooks() -> list[Hook]:
    methods: dict[str, Method] = {
        "fetchone": forward_to(_handle_fetchone),
        "fetchmany": forward_to(_handle_fetchmany),
        "fetchall": forward_to(_handle_fetchall),
        "__next__": forward_to(_handle_next),
    }
    return patch_c_attributes(sqlite3.Cursor, methods) + patch_bound_methods(
        sqlite3.Cursor, "fetchone fetchmany fetchall"
    )
