"""Converts libpq results and errors to their journal form, and from there to wire protocol messages."""

from collections.abc import Callable
from itertools import repeat
from typing import Final

import psycopg
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq.abc import PGresult
from psycopg.types.json import Jsonb

from shadowcap.adapters._sql.operations import internal_mode
from shadowcap.adapters._sql.postgres import wire
from shadowcap.adapters._sql.postgres.psycopg.fake_server import COPY_IN, COPY_OUT
from shadowcap.adapters._sql.postgres.result_set import (
    ResultLayout,
    ResultSet,
    encode_result_description,
    encode_result_rows,
)
from shadowcap.adapters._sql.result_set import normalize_provided_result, parse_columns
from shadowcap.adapters._sql.statement_cache import StatementAnalysis

EMPTY_QUERY, COMMAND_OK, TUPLES_OK = (
    int(pq.ExecStatus.EMPTY_QUERY),
    int(pq.ExecStatus.COMMAND_OK),
    int(pq.ExecStatus.TUPLES_OK),
)

_DIAGNOSTIC_FIELDS: Final = [int(field) for field in pq.DiagnosticField]
_TEXT_OID: Final = 25
_FIRST_ROW_INDEXES: Final = repeat(0)


def serialize_pgresult(result: PGresult, analysis: StatementAnalysis | None) -> ResultSet:
    status, column_count = result.status, result.nfields
    if not column_count and status != TUPLES_OK:
        return {"tag": None if status == EMPTY_QUERY else result.command_status}
    if status in (COPY_IN, COPY_OUT):
        return {
            "copy": "in" if status == COPY_IN else "out",
            "width": column_count,
            "binary": result.binary_tuples,
        }
    indexes = range(column_count)
    signature = [
        result.binary_tuples,
        *map(result.fname, indexes),
        *map(result.ftype, indexes),
        *map(result.fmod, indexes),
    ]
    cached = analysis and analysis.result_cache
    if not cached or cached[0] != signature:
        cached = signature, ResultLayout(analysis, _describe_columns(result))
        if analysis:
            analysis.result_cache = cached
    get_value, row_count = result.get_value, result.ntuples
    rows = (
        [[*map(get_value, _FIRST_ROW_INDEXES, indexes)]]
        if row_count == 1
        else _read_rows(get_value, row_count, indexes)
    )
    return cached[1].build_result_set(result.command_status, rows)


def _describe_columns(result: PGresult) -> list[wire.ColumnDescription]:
    binary = result.binary_tuples
    return [
        (result.fname(index) or b"", result.ftype(index), result.fsize(index), result.fmod(index), binary)
        for index in range(result.nfields)
    ]


def _read_rows(
    get_value: Callable[[int, int], wire.Cell], row_count: int, indexes: range
) -> list[list[wire.Cell]]:
    return [[get_value(row, index) for index in indexes] for row in range(row_count)]


def encode_result_set(result_set: ResultSet) -> bytes:
    if "columns" in result_set:
        return (
            encode_result_description(result_set["columns"])
            + encode_result_rows(result_set)
            + wire.encode_command_complete(result_set["tag"] or b"")
        )
    if "copy" not in result_set:
        return (
            wire.encode_message(b"I")
            if result_set["tag"] is None
            else wire.encode_command_complete(result_set["tag"])
        )
    if result_set["copy"] == "in":
        return wire.encode_copy_response(b"G", result_set["width"], result_set["binary"])
    copy_done = wire.encode_message(b"c")
    return wire.encode_copy_response(b"H", result_set["width"], result_set["binary"]) + copy_done


def get_diagnostic_fields(result: PGresult, redact: Callable[[str], str]) -> dict[str, bytes]:
    """Return the fields of an error or a notice, by their one-letter codes."""
    fields = ((chr(code), result.error_field(code)) for code in _DIAGNOSTIC_FIELDS)
    return {
        code: redact(text.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        for code, text in fields
        if text is not None
    }


def copy_detached_error(error: psycopg.Error, redact: Callable[[str], str]) -> psycopg.Error:
    """Return a redacted copy of `error` that references neither a `PGresult` nor a `PGconn`."""
    copy = type(error).__new__(type(error))
    copy.args = tuple(redact(item) if type(item) is str else item for item in error.args)
    vars(copy).update(vars(error), _info=None, _pgconn=None)
    return copy


def convert_provided_result(result_data: object, analysis: StatementAnalysis | None) -> ResultSet:
    """Convert a result that a test provided to a `ResultSet` in the text format."""
    provided = normalize_provided_result(result_data)
    rows = [list(row) for row in provided.get("rows", ())]
    names = [name for (name,) in parse_columns(provided.get("columns", "[]"))]
    row_count = provided.get("rowcount", 0)
    if "rows" not in provided and not (analysis and analysis.is_read) and internal_mode.get() is None:
        return {"tag": b"UPDATE %d" % row_count}
    columns, get_dumper = [], Transformer().get_dumper
    for index, name in enumerate(names):
        oid = _TEXT_OID
        for row in (row for row in rows if row[index] is not None):
            value = Jsonb(row[index]) if isinstance(row[index], dict) else row[index]
            dumper = get_dumper(value, PyFormat.TEXT)
            oid, row[index] = dumper.oid or _TEXT_OID, bytes(dumper.dump(value) or b"")
        columns.append((name.encode(), oid, -1, -1, 0))
    return ResultLayout(None, columns).build_result_set(b"SELECT %d" % row_count, rows)
