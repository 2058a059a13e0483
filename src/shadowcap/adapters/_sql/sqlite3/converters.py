"""Records the bytes that SQLite passes to converters and to `text_factory`, so that a replay runs them."""

import sqlite3
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, Final, NamedTuple

from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import SCALAR_TYPES
from shadowcap._interrupts import ContextOverride
from shadowcap._redaction.redactor import Redactor
from shadowcap.adapters._sql.operations import ResultData
from shadowcap.adapters._sql.result_set import Row

__tracebackhide__ = True  # pytest shows the application's frames, not these

Converter = Callable[[bytes], object]

_TEXT_FACTORY: Final = ""  # the converter name that denotes `text_factory`
_SCALAR_TYPES: Final = (SCALAR_TYPES - {str, bytes}) | {date, datetime, time, Decimal}

_is_tagging: ContextVar[bool] = ContextVar("shadowcap_is_tagging_cells", default=False)


class _ConvertedCell(NamedTuple):
    """A converter's input and output for one cell."""

    converter_name: str
    raw: bytes
    value: object


class _TaggingConverter:
    """Calls `function` once for each cell. Within a recorded fetch, it returns the input with the result."""

    def __init__(self, name: str, function: Converter) -> None:
        self.name, self.function = name, function

    def __call__(self, raw: bytes) -> object:
        value = self.function(raw)
        return _ConvertedCell(self.name, raw, value) if _is_tagging.get() else value


def wrap_converters() -> None:
    """Call this before a statement is executed, which is when its cursor looks the converters up."""
    for name, function in list(sqlite3.converters.items()):
        if type(function) is not _TaggingConverter:
            sqlite3.converters[name] = _TaggingConverter(name, function)


def unwrap_converters() -> bool:
    sqlite3.converters.update(
        {name: _unwrap_converter(converter) for name, converter in list(sqlite3.converters.items())}
    )
    return True


def _unwrap_converter(function: Converter) -> Converter:
    return function.function if type(function) is _TaggingConverter else function


def fetch_tagged(connection: sqlite3.Connection, fetch: Callable[[], list[Row]]) -> list[Row]:
    """Return the rows of `fetch`, with a `_ConvertedCell` for each converted value."""
    text_factory = _unwrap_converter(connection.text_factory)
    try:
        if text_factory is not str:
            connection.text_factory = _TaggingConverter(_TEXT_FACTORY, text_factory)
        with ContextOverride(_is_tagging, True):
            return fetch()
    finally:
        connection.text_factory = text_factory


def fetch_untagged(fetch: Callable[[], list[Row]]) -> list[Row]:
    """Call `fetch` without tagging. A converter or an SQL function may query within a recorded fetch."""
    with ContextOverride(_is_tagging, False):
        return fetch()


def split_rows(
    rows: list[Row], secret_indexes: Sequence[int], redactor: Redactor
) -> tuple[list[Row], Sequence[Sequence[object]]]:
    """Return two versions of the tagged `rows`: one for the application, and one for the journal."""
    if not any(_ConvertedCell in map(type, row) for row in rows):
        return rows, rows

    def store_cell(cell: _ConvertedCell, index: int) -> object:
        if index in secret_indexes:
            return cell.value
        if _may_contain_encoded_secret(cell, redactor):
            return {"converted": cell.value}
        return {"raw": cell.raw, "converter": cell.converter_name}

    return (
        [tuple([cell.value if type(cell) is _ConvertedCell else cell for cell in row]) for row in rows],
        [
            [
                store_cell(cell, index) if type(cell) is _ConvertedCell else cell
                for index, cell in enumerate(row)
            ]
            for row in rows
        ],
    )


def _may_contain_encoded_secret(cell: _ConvertedCell, redactor: Redactor) -> bool:
    """Return whether `cell.raw` may hold a secret that the redactor cannot find, as in pickled bytes."""
    if type(cell.value) in _SCALAR_TYPES or (type(cell.value) is bytes and cell.value == cell.raw):
        return False
    packed, is_opaque = encode(cell.value)
    return redactor.redact_received(packed) != packed or (
        is_opaque and not cell.raw.decode("latin-1").isprintable()
    )


def convert_rows(connection: sqlite3.Connection, result: ResultData, rows: list[Row]) -> list[Row]:
    """Pass replayed cells to the current converters and `text_factory`."""
    text_factory, secret_indexes = connection.text_factory, result.get("hidden", ())
    if text_factory is str and "has_raw_cells" not in result:
        return rows

    def convert_cell(cell: Any, index: int) -> object:
        if index in secret_indexes or type(cell) not in (str, dict):
            return cell
        if type(cell) is str:
            cell = {"raw": cell.encode(), "converter": _TEXT_FACTORY}
        elif "raw" not in cell:  # a test may provide any dict
            return cell.get("converted", cell)
        function = sqlite3.converters.get(cell["converter"], text_factory)
        return cell["raw"].decode() if function is str else function(cell["raw"])

    return [tuple([convert_cell(cell, index) for index, cell in enumerate(row)]) for row in rows]


def describe_converters(detect_types: int) -> ResultData:
    """Return the settings that select converters. SQLite does not expose a column's declared type."""
    return {"detect_types": detect_types, "names": " ".join(sqlite3.converters) if detect_types else ""}


def find_converter_change(recorded: ResultData, detect_types: int | None) -> str | None:
    """Describe a converter change that cannot be replayed, since the journal may lack the raw cells."""
    if detect_types not in (None, recorded["detect_types"]):
        return f"detect_types={detect_types}, recorded with detect_types={recorded['detect_types']}"
    added = sqlite3.converters.keys() - recorded["names"].split() if detect_types else None
    return f"the converter {min(added)}, which the recording did not have" if added else None
