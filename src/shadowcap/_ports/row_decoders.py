"""Rebuilds the row objects of database libraries, from their column names and cells."""

from contextlib import closing
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from shadowcap._codec.codecs.stdlib import SQLALCHEMY_MAPPING, SQLALCHEMY_ROW, SQLITE_ROW
from shadowcap._lazy import import_cached
from shadowcap._runtime.context import suppress_recording

if TYPE_CHECKING:
    import sqlite3


Columns = list[dict[str, object]]


def _split_columns(columns: Columns) -> tuple[tuple[str, ...], tuple[object, ...]]:
    # The unbound methods reject any other type, whose own methods must not run.
    pairs = [pair for column in list.copy(columns) for pair in dict.items(column)]
    return tuple(name for name, _ in pairs), tuple(cell for _, cell in pairs)


def _build_sqlalchemy_row(columns: Columns) -> Any:
    names, cells = _split_columns(columns)
    return import_cached("sqlalchemy.engine.result").result_tuple(names)(cells)


def _build_sqlite_row(columns: Columns) -> object:
    names, cells = _split_columns(columns)
    return import_cached("sqlite3").Row(_create_cursor(names), cells)


@lru_cache(256)
def _create_cursor(names: tuple[str, ...]) -> "sqlite3.Cursor":
    """Return a cursor with the columns `names`, which a `sqlite3.Row` can only take from a real cursor."""
    outputs = ", ".join('NULL AS "{}"'.format(name.replace('"', '""')) for name in names)
    with suppress_recording(None), closing(import_cached("sqlite3").connect(":memory:")) as connection:
        cursor: sqlite3.Cursor = connection.execute(f"SELECT {outputs}")
        cursor.fetchall()
    return cursor


ROW_DECODERS = {
    SQLITE_ROW: _build_sqlite_row,
    SQLALCHEMY_ROW: _build_sqlalchemy_row,
    SQLALCHEMY_MAPPING: lambda columns: _build_sqlalchemy_row(columns)._mapping,
}
