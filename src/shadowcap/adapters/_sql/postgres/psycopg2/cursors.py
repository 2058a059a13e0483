"""Hooks for psycopg2's cursor methods, including COPY. The cursors in `psycopg2.extras` inherit them."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import GetSetDescriptorType, SimpleNamespace
from typing import IO, Any

import psycopg2
from psycopg2 import extensions

from shadowcap._runtime.context import CallContext, report_unrecorded_io
from shadowcap._runtime.patching import Hook
from shadowcap.adapters._sql.class_patching import (
    Replacement,
    attach_state,
    forward_to,
    patch_bound_methods,
    patch_c_attributes,
)
from shadowcap.adapters._sql.connection_state import SqlCall
from shadowcap.adapters._sql.copy_format import CopyCodec
from shadowcap.adapters._sql.operations import Method, ResultData
from shadowcap.adapters._sql.parameter_stream import CaptureBudget, ParameterStream, report_oversize_input
from shadowcap.adapters._sql.postgres.psycopg2.connection_state import (
    IN_TRANSACTION,
    UNPATCHED_CURSOR,
    LatestMessages,
    Psycopg2ConnectionState,
    get_connection_state,
    get_latest_messages,
)
from shadowcap.adapters._sql.postgres.psycopg2.results import (
    Psycopg2CursorResult,
    cursor_results,
    serialize_execution,
)
from shadowcap.adapters._sql.statement_cache import StatementAnalysis
from shadowcap.adapters._sql.statement_parser import BEGIN, COMMIT, ROLLBACK

__tracebackhide__ = True  # pytest shows the application's frames, not these

CopyFile = IO[Any]  # text or binary
LiveCall = partial[Any]
_STATUS_AFTER = {BEGIN: IN_TRANSACTION, COMMIT: 0, ROLLBACK: 0}  # used if a test provides the result
# A pool resets a mode by setting its default, so a warm connection has these where a cold one has none.
_DEFAULT_MODES = (
    ("isolation_level", extensions.ISOLATION_LEVEL_READ_COMMITTED),
    ("readonly", False),
    ("deferrable", False),
)


def _analyze_query(
    cursor: extensions.cursor, query: object
) -> tuple[Psycopg2ConnectionState, CallContext, StatementAnalysis] | None:
    """Analyze `query`. Return None if it passes through unrecorded, or if psycopg2 will reject it."""
    connection = cursor.connection
    state = get_connection_state(connection)
    context = state.get_usable_context()
    if context is not None and cursor.closed:
        if context.engine.is_replaying:
            raise psycopg2.InterfaceError("cursor already closed")
        return None
    cursor_results.pop(id(cursor), None)
    if context is None:
        return None
    if hasattr(query, "as_string"):
        query = query.as_string(cursor)
    elif isinstance(query, bytes):
        query = query.decode(extensions.encodings[connection.encoding], "backslashreplace")
    return (
        (state, context, state.analyze_statement(context, str.__str__(query)))
        if query and isinstance(query, str)
        else None
    )


def build_statement_call(
    state: Psycopg2ConnectionState,
    context: CallContext,
    analysis: StatementAnalysis,
    values: object,
    name: str,
) -> SqlCall:
    call = state.build_statement_call(context, analysis, values, state.is_in_transaction(), name)
    if state.modes and analysis.kind not in (COMMIT, ROLLBACK):
        call[1].update(mode for mode in state.modes.items() if mode not in _DEFAULT_MODES)
    return call


def run_statement(
    state: Psycopg2ConnectionState,
    context: CallContext,
    analysis: StatementAnalysis,
    call: SqlCall,
    cursor: extensions.cursor,
    live: Callable[[], ResultData | None],
    previous_messages: LatestMessages | None = None,
) -> ResultData:
    def execute_live() -> ResultData:
        return (live() or {}) | serialize_execution(state, context, analysis, call, cursor)

    if not context.engine.is_replaying:
        return state.record_or_replay(context, call, execute_live, previous_messages=previous_messages)
    result = attach_state(cursor_results, cursor, Psycopg2CursorResult(state, context, analysis))
    result_data = state.record_or_replay(context, call, execute_live, _STATUS_AFTER.get(analysis.kind))
    result.start_result(cursor, context, call, result_data)
    return result_data


def _handle_execute(cursor: extensions.cursor, live: LiveCall, query: object, vars: object = None) -> object:
    if (prepared := _analyze_query(cursor, query)) is None:
        return live()
    state, context, analysis = prepared
    call = build_statement_call(state, context, analysis, vars, "execute")
    if cursor.name is not None:
        call[1]["server_side"] = True
    run_statement(state, context, analysis, call, cursor, live)
    if context.engine.is_replaying:
        cursor_results[id(cursor)].query = query, vars
    return None


def _handle_executemany(
    cursor: extensions.cursor, live: LiveCall, query: object, vars_list: Iterable[object]
) -> object:
    if (prepared := _analyze_query(cursor, query)) is None:
        return live()
    previous_messages = get_latest_messages(cursor.connection)
    parameter_stream = ParameterStream(
        *prepared[:2], vars_list, lambda rows: live() if rows is vars_list else live.func(cursor, query, rows)
    )
    parameter_stream.run_call(
        lambda send: run_statement(
            *prepared,
            build_statement_call(*prepared, parameter_stream.items, "executemany"),
            cursor,
            send,
            previous_messages,
        )
    )
    return None


def _handle_callproc(
    cursor: extensions.cursor, live: LiveCall, procname: str, parameters: Any = None, /
) -> object:
    is_named = isinstance(parameters, dict)
    placeholders = [f"{name} := %({name})s" if is_named else "%s" for name in parameters or ()]
    if (prepared := _analyze_query(cursor, f"SELECT * FROM {procname}({','.join(placeholders)})")) is None:
        return live()
    run_statement(
        *prepared, build_statement_call(*prepared, parameters, "execute"), cursor, lambda: live() and None
    )
    return None if is_named else parameters


def _get_result(cursor: extensions.cursor) -> Psycopg2CursorResult | None:
    """Return the tracked result. A named cursor can also fetch from a cursor that SQL declared."""
    result = cursor_results.get(id(cursor))
    if cursor.name is not None and (result is None or result.engine.is_closed):
        if (prepared := _analyze_query(cursor, f'FETCH FROM "{cursor.name}"')) is None:
            return None
        state, context, analysis = prepared
        result = attach_state(cursor_results, cursor, Psycopg2CursorResult(state, context, analysis))
        result.start_result(
            cursor, context, build_statement_call(state, context, analysis, None, "execute"), {"cursor": 0}
        )
    if result is not None and cursor.closed:
        if result.is_replayed:
            raise psycopg2.InterfaceError("cursor already closed")
        return None
    return result


def _fetch_as_list(fetch: Method, cursor: extensions.cursor) -> list[object]:
    """Call `fetch`, which signals the end with None or StopIteration, and return zero or one rows."""
    try:
        row = fetch(cursor)
    except StopIteration:
        return []
    return [] if row is None else [row]


def _wrap_fetchone(original: Method) -> Method:
    is_iteration = original.__name__ == "__next__"

    def fetchone(self: extensions.cursor) -> object:
        if (id(self) not in cursor_results and self.name is None) or (result := _get_result(self)) is None:
            return original(self)
        for row in result.fetch_rows(self, 1, partial(_fetch_as_list, original, self)):
            return row
        if is_iteration:
            raise StopIteration
        return None

    return fetchone


def _handle_fetchmany(cursor: extensions.cursor, live: LiveCall, size: int | None = None) -> object:
    if (result := _get_result(cursor)) is None:
        return live()
    row_count = cursor.arraysize if size is None else size
    return result.fetch_rows(cursor, None if row_count < 0 else row_count, live)


def _handle_fetchall(cursor: extensions.cursor, live: LiveCall) -> object:
    return live() if (result := _get_result(cursor)) is None else result.fetch_rows(cursor, None, live)


def _handle_scroll(cursor: extensions.cursor, live: LiveCall, value: int, mode: str = "relative") -> None:
    if (result := _get_result(cursor)) is None:
        live()
    else:
        result.scroll_cursor(cursor, value, mode, live)


def _wrap_close(original: Method) -> Method:
    """Closing a named cursor sends CLOSE to the server, so a replay only marks it as closed."""

    def close(self: extensions.cursor) -> None:
        context = (
            None if self.name is None or self.closed else get_connection_state(self.connection).get_context()
        )
        if context is None or not context.engine.is_replaying:
            original(self)
        elif (result := _get_result(self)) is not None:
            result.closed = True

    return close


def _wrap_result_attribute(original: GetSetDescriptorType) -> property:
    name, live = original.__name__, original.__get__

    def get_attribute(self: extensions.cursor) -> object:
        result = cursor_results.get(id(self))
        if result is None or not result.is_replayed:
            return live(self)
        if name == "query":
            return result.query and UNPATCHED_CURSOR.mogrify(self, *result.query)
        return (result.closed or live(self)) if name == "closed" else getattr(result, name)

    return property(get_attribute)


def _redirect_prebound_method(name: str, cursor: extensions.cursor, arguments: tuple[object, ...]) -> object:
    """Put the query first in `arguments`: keyword arguments arrive without names, in either order."""
    ordered = sorted(
        arguments, key=lambda item: not isinstance(item, str | bytes) and not hasattr(item, "as_string")
    )
    return getattr(extensions.cursor, name)(cursor, *ordered)


def _clear_results() -> bool:
    cursor_results.clear()
    return True


def create_cursor_hooks() -> list[Hook]:
    methods: dict[str, Replacement] = {
        "execute": forward_to(_handle_execute),
        "executemany": forward_to(_handle_executemany),
        "callproc": forward_to(_handle_callproc),
        "fetchone": _wrap_fetchone,
        "__next__": _wrap_fetchone,
        "fetchmany": forward_to(_handle_fetchmany),
        "fetchall": forward_to(_handle_fetchall),
        "scroll": forward_to(_handle_scroll),
        "close": _wrap_close,
        **dict.fromkeys(
            ["description", "rowcount", "rownumber", "statusmessage", "query", "closed"],
            _wrap_result_attribute,
        ),
    }
    return [
        Hook("psycopg2 results", lambda: None, _clear_results),
        *patch_c_attributes(extensions.cursor, methods),
        *patch_bound_methods(extensions.cursor, "callproc fetchone fetchmany fetchall"),
        *patch_bound_methods(extensions.cursor, "execute executemany", _redirect_prebound_method),
    ]


def _read_blocks(file: CopyFile, size: int, encoding: str) -> Iterator[bytes]:
    while block := file.read(size):
        yield block.encode(encoding) if isinstance(block, str) else block


def _create_block_reader(blocks: Iterator[bytes]) -> object:
    # psycopg2 requires `readline` but never calls it
    return SimpleNamespace(read=lambda _: next(blocks, b""), readline=None)


class _TeeWriter:
    """Forwards COPY output to the application's file, and keeps a copy while it fits in `budget`."""

    def __init__(self, file: CopyFile, encoding: str, budget: CaptureBudget) -> None:
        self._file = file
        self._encoding = encoding
        self.budget = budget
        self.blocks: list[bytes] = []

    def write(self, block: bytes) -> None:
        if self.budget.try_reserve(block):
            self.blocks.append(block)
        else:
            self.blocks.clear()
        self._file.write(block.decode(self._encoding) if isinstance(self._file, io.TextIOBase) else block)


def _run_copy(
    cursor: extensions.cursor, sql: object, file: CopyFile, size: int, live: Callable[[object], None]
) -> None:
    if (prepared := _analyze_query(cursor, sql)) is None:
        return live(file)
    state, context, analysis = prepared
    engine, copy_codec = context.engine, CopyCodec(state.database, analysis)
    encoding = extensions.encodings[cursor.connection.encoding]
    previous_messages = get_latest_messages(cursor.connection)

    def send_data(finish_send: Callable[[], None]) -> None:
        call = build_statement_call(state, context, analysis, None, "copy")
        call[1]["data"] = copy_codec.encode_block(b"".join(parameter_stream.items), is_last=True)
        run_statement(state, context, analysis, call, cursor, finish_send, previous_messages)

    def receive_data() -> ResultData:
        live(tee)
        if not tee.budget.is_exceeded:
            return {"data": copy_codec.encode_block(b"".join(tee.blocks), is_last=True)}
        report_oversize_input(state, context, "COPY")
        return {}

    if re.search(r"(?i)\bfrom\s+stdin\b", state.dialect.strip_strings_and_comments(analysis.text)):
        parameter_stream = ParameterStream(
            state,
            context,
            _read_blocks(file, size, encoding),
            lambda blocks: live(_create_block_reader(blocks)),
            "COPY",
        )
        return parameter_stream.run_call(send_data)
    tee = _TeeWriter(file, encoding, CaptureBudget(context))
    call = build_statement_call(state, context, analysis, None, "copy")
    result_data = run_statement(state, context, analysis, call, cursor, receive_data)
    if engine.is_replaying and result_data.get("data"):
        tee.write(copy_codec.decode_block(result_data["data"]))
    return None


def _format_copy_statement(
    table: str, columns: Iterable[str] | None, direction: str, sep: str, null: str
) -> str:
    def quote_text(text: str, quote: str = '"') -> str:
        return quote + text.replace(quote, quote * 2) + quote

    column_list = f"({','.join(map(quote_text, columns))})" if columns else ""
    options = " NULL AS ".join(quote_text(item, "'") for item in (sep, null))
    return f"COPY {quote_text(table)}{column_list} {direction} WITH DELIMITER AS {options}"


def _wrap_copy_expert(original: Method) -> Method:
    def copy_expert(self: extensions.cursor, sql: object, file: CopyFile, size: int = 8192) -> None:
        _run_copy(self, sql, file, size, lambda file: original(self, sql, file, size))

    return copy_expert


def _wrap_copy_from(original: Method) -> Method:
    def copy_from(
        self: extensions.cursor,
        file: CopyFile,
        table: str,
        sep: str = "\t",
        null: str = "\\N",
        size: int = 8192,
        columns: Iterable[str] | None = None,
    ) -> None:
        names = columns and list(columns)
        sql = _format_copy_statement(table, names, "FROM stdin", sep, null)
        _run_copy(self, sql, file, size, lambda file: original(self, file, table, sep, null, size, names))

    return copy_from


def _wrap_copy_to(original: Method) -> Method:
    def copy_to(
        self: extensions.cursor,
        file: CopyFile,
        table: str,
        sep: str = "\t",
        null: str = "\\N",
        columns: Iterable[str] | None = None,
    ) -> None:
        names = columns and list(columns)
        sql = _format_copy_statement(table, names, "TO stdout", sep, null)
        _run_copy(self, sql, file, 0, lambda file: original(self, file, table, sep, null, names))

    return copy_to


def _report_prebound_method(name: str, cursor: extensions.cursor, _: object) -> object:
    if (state := get_connection_state(cursor.connection)).get_usable_context() is not None:
        report_unrecorded_io(
            "database", f"{state.database.resource} (a {name} that was bound before the session)"
        )
    return NotImplemented


def create_copy_hooks() -> list[Hook]:
    methods = {"copy_expert": _wrap_copy_expert, "copy_from": _wrap_copy_from, "copy_to": _wrap_copy_to}
    return patch_c_attributes(extensions.cursor, methods) + patch_bound_methods(
        extensions.cursor, " ".join(methods), _report_prebound_method
    )
