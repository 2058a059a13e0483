"""Records the raw cells of a psycopg2 cursor, and passes them to its typecasters on replay.

A client-side cursor has all its rows in memory. Their cells are copied from libpq one page at a time, and the
application fetches from psycopg2 as usual. For a named cursor, each fetch is a call.
"""

import ctypes
import gc
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Final

import psycopg2
from psycopg2 import _psycopg, extensions

from shadowcap._runtime.context import CallContext
from shadowcap.adapters._sql.class_patching import attach_state
from shadowcap.adapters._sql.connection_state import SqlCall
from shadowcap.adapters._sql.operations import Method, ResultData
from shadowcap.adapters._sql.postgres import result_set
from shadowcap.adapters._sql.postgres.psycopg2.connection_state import (
    UNPATCHED_CURSOR,
    Psycopg2ConnectionState,
)
from shadowcap.adapters._sql.postgres.wire import Cell
from shadowcap.adapters._sql.result_set import (
    CursorSource,
    Row,
    decode_rows,
    get_result_schema,
    parse_columns,
)
from shadowcap.adapters._sql.statement_cache import StatementAnalysis

if TYPE_CHECKING:
    from psycopg2.extras import CompositeCaster

__tracebackhide__ = True  # pytest shows the application's frames, not these

Typecaster = Callable[[Cell, extensions.cursor], object]
CellDecoder = Callable[[Cell], object]

_FIRST_USER_OID: Final = 16384
_ELEMENT_OIDS: Final = {1001: result_set.BYTEA, 1009: 25, 1015: 1043}  # of bytea[], text[] and varchar[]
_UNQUOTED_ELEMENT: Final = re.compile(rb'(?i)(?!null\Z)[^{},"\\\s]+')
_get_pgresult: Final = UNPATCHED_CURSOR.pgresult_ptr.__get__

PAGE_ROW_COUNT: Final = 1000
_COLUMN_FIELDS: Final = (
    "name",
    "type_code",
    "internal_size",
    "precision",
    "scale",
    "table_oid",
    "table_column",
)
_get_column_fields: Final = attrgetter(*_COLUMN_FIELDS)
_get_description: Final = UNPATCHED_CURSOR.description.__get__
_get_rowcount: Final = UNPATCHED_CURSOR.rowcount.__get__
_get_rownumber: Final = UNPATCHED_CURSOR.rownumber.__get__
_get_status_message: Final = UNPATCHED_CURSOR.statusmessage.__get__

# By id() of the cursor. A recording tracks only cursors whose fetches may be calls.
cursor_results: dict[int, "Psycopg2CursorResult"] = {}


def _load_libpq_function(
    name: str, result_type: type[ctypes.c_char_p | ctypes.c_void_p | ctypes.c_int], index_count: int
) -> Method:
    """Return the function `name` of the libpq that psycopg2 is linked to. Calls do not release the GIL."""
    prototype = ctypes.PYFUNCTYPE(result_type, ctypes.c_void_p, *[ctypes.c_int] * index_count)
    return prototype((name, ctypes.PyDLL(_psycopg.__file__)))


_get_text: Final = _load_libpq_function("PQgetvalue", ctypes.c_char_p, 2)
_get_address: Final = _load_libpq_function("PQgetvalue", ctypes.c_void_p, 2)
_get_length: Final = _load_libpq_function("PQgetlength", ctypes.c_int, 2)
_is_null: Final = _load_libpq_function("PQgetisnull", ctypes.c_int, 2)
_is_binary: Final = _load_libpq_function("PQbinaryTuples", ctypes.c_int, 0)


def read_rows(
    cursor: extensions.cursor,
    analysis: StatementAnalysis,
    columns: Sequence[extensions.Column],
    indexes: range,
) -> list[list[object]]:
    """Return the rows at `indexes` for the journal, with secret cells marked. No typecaster runs."""
    secret_indexes = analysis.secrets.get_secret_indexes(tuple(column.name for column in columns))
    is_binary = any(map(_is_binary, map(_get_pgresult, [cursor])))
    column_values: list[Sequence[object]] = []
    for index, column in enumerate(columns):
        oid, values = column.type_code, _read_column(cursor, index, indexes, is_binary)
        decode_cell = _create_cell_decoder(cursor, analysis, oid, index in secret_indexes)
        column_values.append(values if decode_cell is None else list(map(decode_cell, values)))
    return list(map(list, zip(*column_values, strict=True))) if column_values else [[] for _ in indexes]


def _read_column(cursor: extensions.cursor, column: int, rows: range, is_binary: bool) -> list[Cell]:
    def call_per_row(function: Method) -> Iterable[Any]:
        # No bytecode runs between reading the pointer and using it, so no other thread can free the result.
        return map(function, map(_get_pgresult, repeat(cursor)), rows, repeat(column))

    if is_binary:
        values = list(map(ctypes.string_at, call_per_row(_get_address), call_per_row(_get_length)))
    else:
        values = list(call_per_row(_get_text))
    if all(values):
        return [*values]
    return [None if is_null else cell for cell, is_null in zip(values, call_per_row(_is_null), strict=True)]


def _find_typecaster(cursor: extensions.cursor, oid: int) -> Typecaster:
    typecaster: Typecaster = extensions.UNICODE
    for registry in (cursor.string_types, cursor.connection.string_types, extensions.string_types):
        if registry and oid in registry:
            typecaster = registry[oid]
            break
    return typecaster


def _find_composite(typecaster: object) -> "CompositeCaster | None":
    """Return the `CompositeCaster` behind a typecaster, or behind that of its array's elements."""
    for referent in gc.get_referents(typecaster):
        if isinstance(referent, type(extensions.UNICODE)):
            return _find_composite(referent)
        if hasattr(owner := getattr(referent, "__self__", None), "attnames"):
            return owner
    return None


def _create_cell_decoder(
    cursor: extensions.cursor, analysis: StatementAnalysis, oid: int, is_secret: bool
) -> CellDecoder | None:
    """Return a function that exposes a cell's members to the redactor, or None if the cell needs none.

    In the text format, a key-value pair in an array is not recognizable, and a composite has no attribute
    names and doubles its quotes.
    """
    typecaster = _find_typecaster(cursor, oid)
    composite = _find_composite(typecaster) if oid >= _FIRST_USER_OID else None
    if composite is not None and oid == composite.oid:
        secret_indexes = analysis.secrets.get_secret_indexes(tuple(composite.attnames))
        decoders = [
            _create_cell_decoder(cursor, analysis, attribute_oid, is_secret or index in secret_indexes)
            for index, attribute_oid in enumerate(composite.atttypes)
        ]
        return partial(_decode_composite, composite, decoders)
    element_oid = _ELEMENT_OIDS.get(oid) if composite is None else composite.oid
    if element_oid is not None:
        return partial(
            _decode_array, cursor, element_oid, _create_cell_decoder(cursor, analysis, element_oid, is_secret)
        )
    if is_secret or oid == result_set.BYTEA:
        return partial(
            result_set.decode_cell,
            oid=oid,
            binary=False,
            mark_secret=result_set.mark_secret_value if is_secret else None,
        )
    return None


def _decode_composite(composite: "CompositeCaster", decoders: list[CellDecoder | None], cell: Cell) -> object:
    if cell is None:
        return None
    texts = composite.tokenize(cell.decode("latin-1"))
    attributes = [None if text is None else text.encode("latin-1") for text in texts]
    decoded = [decoder(item) if decoder else item for decoder, item in zip(decoders, attributes, strict=True)]
    return {"attributes": decoded, "oids": list(composite.atttypes)}


def _decode_array(
    cursor: extensions.cursor, element_oid: int, decoder: CellDecoder | None, cell: Cell
) -> object:
    def decode_element(element: Any) -> object:
        if type(element) is list:
            return {"array": [element_oid, list(map(decode_element, element))]}
        return decoder(element) if decoder else element

    return None if cell is None else decode_element(extensions.BYTESARRAY(cell, cursor))


class RowCaster:
    """Converts recorded rows with the typecasters that are registered when it is created."""

    def __init__(self, cursor: extensions.cursor, columns: Sequence[extensions.Column]) -> None:
        self._columns = [(item.type_code, _find_typecaster(cursor, item.type_code)) for item in columns]

    def cast_row(self, cursor: extensions.cursor, row: Row) -> Row:
        return tuple(
            [
                _cast_null(typecaster, cursor)
                if cell is None
                else typecaster(_encode_cell(cell, oid), cursor)
                for cell, (oid, typecaster) in zip(row, self._columns, strict=True)
            ]
        )


def _encode_cell(cell: object, oid: int) -> Cell:
    if type(cell) is bytes:
        return cell
    match cell:
        case {"attributes": attributes, "oids": oids}:
            texts = map(_encode_cell, attributes, oids)
            return b"(%b)" % b",".join(b"" if text is None else _quote_text(text, b'""') for text in texts)
        case {"array": [element_oid, elements]}:
            return b"{%b}" % b",".join(_encode_element(item, element_oid) for item in elements)
    return result_set.encode_cell(cell, oid, False)


def _encode_element(element: object, oid: int) -> bytes:
    if (text := _encode_cell(element, oid)) is None:
        return b"NULL"
    is_subarray = type(element) is dict and "array" in element
    return text if is_subarray or _UNQUOTED_ELEMENT.fullmatch(text) else _quote_text(text, b'\\"')


def _quote_text(text: bytes, escaped_quote: bytes) -> bytes:
    return b'"%b"' % text.replace(b"\\", b"\\\\").replace(b'"', escaped_quote)


def _cast_null(typecaster: Typecaster, cursor: extensions.cursor) -> object:
    """A fetch passes NULL to a Python typecaster. A direct call does not, but an array's parser does."""
    return extensions.new_array_type((0,), "NULL", typecaster)(b"{NULL}", cursor)[0]


def _serialize_cursor(
    cursor: extensions.cursor, analysis: StatementAnalysis, start: int, row_count: int = PAGE_ROW_COUNT
) -> ResultData:
    """Serialize a live cursor, with at most `row_count` of its rows from the index `start`."""
    result: ResultData = {"rowcount": _get_rowcount(cursor), "status": _get_status_message(cursor)}
    if (description := _get_description(cursor)) is not None:
        indexes = range(start, min(start + row_count, result["rowcount"]))
        result["columns"] = get_result_schema(
            analysis, tuple(map(_get_column_fields, description))
        ).columns_json
        result["rows"], result["is_raw"] = read_rows(cursor, analysis, description, indexes), True
    return result


def serialize_execution(
    state: Psycopg2ConnectionState,
    context: CallContext,
    analysis: StatementAnalysis,
    call: SqlCall,
    cursor: extensions.cursor,
) -> ResultData:
    """Serialize a live cursor after a statement, and track it if later fetches will be calls."""
    result = _serialize_cursor(cursor, analysis, 0)
    if cursor.name is not None or ("columns" in result and result["rowcount"] > PAGE_ROW_COUNT):
        result["cursor"] = CursorSource.allocate_number(context)
        attach_state(cursor_results, cursor, Psycopg2CursorResult(state, context, analysis)).start_result(
            cursor, context, call, result
        )
    return result


@lru_cache(1024)
def _build_description(columns: str) -> tuple[extensions.Column, ...]:
    return tuple(
        extensions.Column(**dict(zip(_COLUMN_FIELDS, item, strict=False))) for item in parse_columns(columns)
    )


class Psycopg2CursorResult:
    """The result of a cursor's latest statement. On replay it supplies the cursor's attributes."""

    __slots__ = (
        "analysis",
        "caster",
        "closed",
        "connection_state",
        "description",
        "engine",
        "is_paged",
        "is_replayed",
        "owner_ref",
        "page_index",
        "query",
        "rowcount",
        "rownumber",
        "rows",
        "source",
        "statusmessage",
    )

    owner_ref: Callable[[], extensions.cursor]

    def __init__(
        self, state: Psycopg2ConnectionState, context: CallContext, analysis: StatementAnalysis
    ) -> None:
        self.connection_state, self.analysis, self.engine = state, analysis, context.engine
        self.is_replayed = context.engine.is_replaying
        self.is_paged = True
        self.page_index = self.rownumber = 0
        self.rowcount = -1
        self.rows: list[Row] = []
        self.source: CursorSource | None = None
        self.description: tuple[extensions.Column, ...] | None = None
        self.query: tuple[object, object] | None = None  # the arguments of execute()
        self.statusmessage = None
        self.closed = False
        # None if the rows are already Python values, because a test provided them or the format is 1.
        self.caster: RowCaster | None = None

    def start_result(
        self, cursor: extensions.cursor, context: CallContext, call: SqlCall, result: ResultData
    ) -> None:
        self.apply_result(cursor, result)
        if "cursor" in result:
            self.source = CursorSource(
                self.connection_state, context, call, self.analysis.is_read, result["cursor"]
            )
            self.is_paged = "rows" in result

    def apply_result(self, cursor: extensions.cursor, result: ResultData) -> None:
        if self.is_replayed:
            self.rowcount, self.statusmessage = result.get("rowcount", -1), result.get("status")
            self.description = _build_description(result["columns"]) if "columns" in result else None
            self.rows = decode_rows(result) if "rows" in result else []
            self.caster = RowCaster(cursor, self.description or ()) if "is_raw" in result else None

    def fetch_rows(
        self, cursor: extensions.cursor, size: int | None, live: Callable[[], list[Any]]
    ) -> Sequence[object]:
        """Return the next `size` rows, or all remaining rows if `size` is None."""
        if self.source is None:  # a replay in which all rows are loaded
            if self.description is None:
                raise psycopg2.ProgrammingError("no results to fetch")
            start = self.rownumber
            rows = self.rows[start : None if size is None else start + size]
            self.rownumber += len(rows)
        elif (context := self.connection_state.get_usable_context()) is None:
            return live()
        elif (
            self.is_paged
            and (paged := self._fetch_from_pages(context, self.source, cursor, size)) is not None
        ):
            if not self.is_replayed:
                return live()
            rows = paged
        else:
            rows = self.make_fetch_call(
                context, self.source.build_call(context, "fetch", size=size), cursor, live
            )
        return self._build_rows(cursor, rows) if self.is_replayed else rows

    def _build_rows(self, cursor: extensions.cursor, rows: list[Row]) -> list[object]:
        built: list[object] = []
        try:
            for row in rows:
                values = row if self.caster is None else self.caster.cast_row(cursor, row)
                built.append(values if cursor.row_factory is None else _apply_row_factory(cursor, values))
        except BaseException:
            self.rownumber -= len(rows) - len(built) - 1  # psycopg2 stops after the row that failed
            raise
        return built

    def _fetch_from_pages(
        self, context: CallContext, source: CursorSource, cursor: extensions.cursor, size: int | None
    ) -> list[Row] | None:
        start, total = (
            (self.rownumber, self.rowcount)
            if self.is_replayed
            else (_get_rownumber(cursor), _get_rowcount(cursor))
        )
        stop = total if size is None else min(start + size, total)
        rows: list[Row] = []
        for page in range(start // PAGE_ROW_COUNT, -(-stop // PAGE_ROW_COUNT)) if start < stop else ():
            if page != self.page_index and not self._load_page(
                context, source, cursor, page * PAGE_ROW_COUNT
            ):
                self.is_paged = False
                return None
            rows += self.rows[max(start - page * PAGE_ROW_COUNT, 0) : stop - page * PAGE_ROW_COUNT]
        self.rownumber = max(start, stop)
        return rows

    def _load_page(
        self, context: CallContext, source: CursorSource, cursor: extensions.cursor, start: int
    ) -> bool:
        call = source.build_call(context, "fetch", start=start)
        result = self.connection_state.record_or_replay(
            context,
            call,
            lambda: _serialize_cursor(cursor, self.analysis, start),
            self.connection_state.transaction_status,
        )
        self.page_index = start // PAGE_ROW_COUNT
        self.apply_result(cursor, result)
        return "rows" in result

    def make_fetch_call(
        self,
        context: CallContext,
        call: SqlCall,
        cursor: extensions.cursor,
        live: Callable[[], list[Row] | None],
    ) -> list[Row]:
        """Record or replay one fetch or scroll on the server, with the application's own arguments."""

        def fetch_live() -> ResultData:
            self.rows = live() or []
            end, row_count = _get_rownumber(cursor), len(self.rows)
            return _serialize_cursor(cursor, self.analysis, end - row_count, row_count) | {"rownumber": end}

        result = self.connection_state.record_or_replay(
            context, call, fetch_live, self.connection_state.transaction_status
        )
        self.apply_result(cursor, result)
        rows, self.rows, self.rownumber = self.rows, [], result.get("rownumber", 0)
        return rows

    def scroll_cursor(
        self, cursor: extensions.cursor, value: int, mode: str, live: Callable[[], None]
    ) -> None:
        if (
            not self.is_paged
            and self.source is not None
            and (context := self.connection_state.get_usable_context()) is not None
        ):
            self.make_fetch_call(
                context, self.source.build_call(context, "scroll", value=value, mode=mode), cursor, live
            )
        elif not self.is_replayed:
            live()
        elif mode not in ("relative", "absolute"):
            raise psycopg2.ProgrammingError("scroll mode must be 'relative' or 'absolute'")
        elif 0 <= (position := value + self.rownumber * (mode == "relative")) < self.rowcount:
            self.rownumber = position
        else:
            raise psycopg2.ProgrammingError("scroll destination out of bounds")


def _apply_row_factory(cursor: extensions.cursor, values: Row) -> object:
    row = cursor.row_factory(cursor)
    for index, value in enumerate(values):
        row[index] = value
    return row
