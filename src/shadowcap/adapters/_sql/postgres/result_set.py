"""The journal form of a PostgreSQL result: a command tag, the columns as one JSON string, and rows of cells.

Most cells are stored as the server sent them. A cell is decoded if its encoding would hide a secret (hex), or
if replacing a secret would corrupt it (length prefixes in arrays, and types that must still parse).

The drivers also share the column lookup query and the names of the server settings that are defined here.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from struct import error as StructError
from typing import Any, Final
from uuid import UUID

from shadowcap.adapters._sql.operations import ResultData
from shadowcap.adapters._sql.postgres import wire
from shadowcap.adapters._sql.postgres.wire import INT32, NULL_LENGTH, Cell
from shadowcap.adapters._sql.statement_cache import StatementAnalysis

BYTEA, INT8, JSON, UUID_TYPE, JSONB = 17, 20, 114, 2950, 3802
INTEGER_SIZES: Final = {21: 2, 23: 4, INT8: 8}
TEXT_OIDS: Final = frozenset({18, 19, 25, 705, 1042, 1043})
_ZERO_VALUES: Final = {700: bytes(4), 701: bytes(8), 1700: bytes(8)}  # floats and numeric have no placeholder
# A boolean or a time under a secret name is metadata about the credential, not the credential.
_NEVER_SECRET_OIDS: Final = frozenset({16, 1082, 1083, 1114, 1184, 1186, 1266})
_SCALAR_OIDS: Final = TEXT_OIDS | _NEVER_SECRET_OIDS | _ZERO_VALUES.keys() | {JSON, JSONB, BYTEA}
_MEMBER: Final = re.compile(rb'("(?:[^"\\]|\\.|"")*"|(?<=[{(,])(?!NULL[,}])[^{}(),"]+)')
_HSTORE: Final = re.compile(rb'"(?:[^"\\]|\\.)*"=>')

_Container = tuple[bytes, int | list[int], list[Cell]]
"""A binary container's header, the OID of all its members or of each one, and the members."""

SecretMarker = Callable[[object], object]
"""Marks a value as a secret by wrapping it in a dict."""

# This cannot fail if `is_valid_table_name` is true. to_regclass() can, which would abort the transaction.
COLUMN_NAMES_QUERY: Final = (
    "SELECT attname::text FROM pg_catalog.parse_ident($1, false) AS p, pg_catalog.pg_class AS c "
    "JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace "
    "JOIN pg_catalog.pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped "
    "WHERE relname = p[cardinality(p)]::name AND CASE coalesce(p[cardinality(p) - 1], '') "
    "WHEN '' THEN pg_table_is_visible(c.oid) WHEN 'pg_temp' THEN n.oid = pg_my_temp_schema() "
    "ELSE nspname = p[cardinality(p) - 1]::name END ORDER BY attnum"
)
_IDENTIFIER: Final = r'(?:[^\W\d][\w$]*+|(?:"[^"]+")++)'

# The settings that affect the decoding of cells, and all the settings that a server reports.
DECODING_SETTINGS: Final = ("TimeZone", "DateStyle", "IntervalStyle", "client_encoding")
REPORTED_SETTINGS: Final = (
    *DECODING_SETTINGS,
    "crdb_version",
    "default_transaction_read_only",
    "in_hot_standby",
    "integer_datetimes",
    "is_superuser",
    "server_encoding",
    "server_version",
    "standard_conforming_strings",
)

ResultSet = ResultData


def needs_decoding(oid: int, binary: int) -> bool:
    """Return whether `decode_cell` may change a cell of a column that is not secret."""
    return oid not in _SCALAR_OIDS if binary else oid == BYTEA


def decode_cell(cell: Cell, oid: int, binary: int, mark_secret: SecretMarker | None = None) -> object:
    """Convert a wire `cell` to its journal form. `mark_secret` is given for a secret column."""
    if cell is None or oid in _NEVER_SECRET_OIDS:
        return cell
    value: object = cell
    if binary and INTEGER_SIZES.get(oid) == len(cell):
        value = int.from_bytes(cell, signed=True)
    elif binary and oid == UUID_TYPE and len(cell) == 16:
        value = str(UUID(bytes=cell))
    elif (
        binary
        and oid not in _SCALAR_OIDS
        and cell[:1] == b"\0"
        and (parts := _split_container(cell)) is not None
    ):
        header, types, cells = parts
        members = zip(cells, types if isinstance(types, list) else [types] * len(cells), strict=True)
        return [
            header,
            types,
            [decode_cell(member, member_oid, True, mark_secret) for member, member_oid in members],
        ]
    elif not binary and oid == BYTEA and cell.startswith(b"\\x"):
        return [_mark_value(bytes.fromhex(cell[2:].decode()), mark_secret)]
    elif mark_secret and oid in (JSON, JSONB):
        return [
            b"\1" if cell[0] == 1 else b"",
            mark_secret(json.loads(cell.lstrip(b"\1").decode(errors="replace"))),
        ]
    elif mark_secret and not binary and oid not in TEXT_OIDS and oid != BYTEA and cell[:1] in (b"{", b"("):
        return [
            mark_secret(_unquote_member(chunk)) if index % 2 else chunk
            for index, chunk in enumerate(_MEMBER.split(cell))
        ]
    elif mark_secret and not binary and oid not in TEXT_OIDS and _HSTORE.match(cell):
        chunks = pairwise([b"", *_MEMBER.split(cell)])
        return [
            mark_secret(_unquote_member(chunk)) if previous == b"=>" else chunk for previous, chunk in chunks
        ]
    return _mark_value(value, mark_secret)


def encode_cell(value: Any, oid: int, binary: int) -> Cell:
    """Convert a value from `decode_cell` back to the wire format."""
    if type(value) is dict:
        if binary and oid in _ZERO_VALUES:
            return _ZERO_VALUES[oid]
        value = _unmark_value(value)
    if type(value) is int:
        size = INTEGER_SIZES[oid]
        return value.to_bytes(8, signed=True)[-size:]
    if type(value) is str:
        return UUID(value).bytes
    if type(value) is not list:
        return value  # type: ignore[no-any-return]
    if oid in (JSON, JSONB):
        return value[0] + json.dumps(_unmark_value(value[1])).encode()  # type: ignore[no-any-return]
    if binary:
        return _join_container(*value)
    if oid == BYTEA:
        return b"\\x" + _unmark_value(value[0]).hex().encode()  # type: ignore[no-any-return]
    return b"".join(_quote_member(_unmark_value(chunk)) if type(chunk) is dict else chunk for chunk in value)


def _unquote_member(member: bytes) -> bytes:
    return re.sub(rb'(?s)["\\](.)', rb"\1", member[1:-1]) if member.startswith(b'"') else member


def _quote_member(member: bytes) -> bytes:
    """Always quote, since a replay may restore the application's secret, which can hold any character."""
    return b'"%b"' % re.sub(rb'(["\\])', rb"\\\1", member)


def _mark_value(value: object, mark_secret: SecretMarker | None) -> object:
    return value if mark_secret is None else mark_secret(value)


def _unmark_value(value: object) -> Any:
    return next(iter(value.values())) if type(value) is dict else value


def _split_container(cell: bytes) -> _Container | None:
    """Split a binary array, row or hstore into its header, its member OIDs and its members."""
    for split in (_split_array, _split_row, _split_hstore):
        try:
            header, types, cells = split(cell, INT32.unpack_from(cell)[0])
        except (StructError, ValueError):
            continue
        return header, types, cells
    return None


def _split_array(cell: bytes, dimensions: int) -> _Container:
    if not 0 < dimensions <= 6:
        raise ValueError
    start = 12 + 8 * dimensions
    return cell[:start], int.from_bytes(cell[8:12]), _read_members(cell, start, 0)[1]


def _split_row(cell: bytes, column_count: int) -> _Container:
    types, cells = _read_members(cell, 4, 4)
    if len(cells) != column_count:
        raise ValueError
    return cell[:4], types, cells


def _split_hstore(cell: bytes, pair_count: int) -> _Container:
    cells = _read_members(cell, 4, 0)[1]
    if len(cells) != 2 * pair_count:
        raise ValueError
    return cell[:4], 25, cells


def _read_members(cell: bytes, offset: int, type_size: int) -> tuple[list[int], list[Cell]]:
    types: list[int] = []
    cells: list[Cell] = []
    while offset < len(cell):
        types.append(int.from_bytes(cell[offset : offset + type_size]))
        (size,) = INT32.unpack_from(cell, offset + type_size)
        if size < -1:
            raise ValueError
        offset += type_size + 4
        cells.append(None if size < 0 else cell[offset : offset + size])
        offset += max(size, 0)
    if offset != len(cell):
        raise ValueError
    return types, cells


def _join_container(header: bytes, types: int | list[int], values: list[object]) -> bytes:
    parts = [header]
    for index, value in enumerate(values):
        oid = types[index] if isinstance(types, list) else types
        cell = encode_cell(value, oid, True)
        parts.append(oid.to_bytes(4) if type(types) is list else b"")
        parts.append(NULL_LENGTH if cell is None else INT32.pack(len(cell)) + cell)
    return b"".join(parts)


def is_valid_table_name(table: str) -> bool:
    return re.fullmatch(rf"{_IDENTIFIER}(?:\.{_IDENTIFIER})*", table) is not None


class ResultLayout:
    """The column descriptions of a result, and which of its columns need decoding."""

    __slots__ = ("_decoded_columns", "columns_json")

    def __init__(self, analysis: StatementAnalysis | None, columns: Sequence[wire.ColumnDescription]) -> None:
        names = tuple(column[0].decode(errors="surrogateescape") for column in columns)
        secret_indexes = analysis.secrets.get_secret_indexes(names) if analysis else ()
        self._decoded_columns = [
            (index, oid, binary, mark_secret_value if index in secret_indexes else None)
            for index, (_, oid, _, _, binary) in enumerate(columns)
            if index in secret_indexes or needs_decoding(oid, binary)
        ]
        descriptions = [[name, *column[1:]] for name, column in zip(names, columns, strict=True)]
        for index in secret_indexes:
            # An integer placeholder needs 8 bytes.
            if descriptions[index][4] and descriptions[index][1] in INTEGER_SIZES:
                descriptions[index][1:3] = INT8, 8
        self.columns_json = json.dumps(
            [descriptions, [entry[0] for entry in self._decoded_columns]], separators=(",", ":")
        )

    def build_result_set(self, tag: bytes | None, rows: list[list[Any]]) -> ResultSet:
        for index, oid, binary, mark_secret in self._decoded_columns:
            for row in rows:
                row[index] = decode_cell(row[index], oid, binary, mark_secret)
        return {"tag": tag, "columns": self.columns_json, "rows": rows}


def mark_secret_value(value: object) -> object:
    return {"secret": value}


@lru_cache(1024)
def _parse_layout(text: str) -> tuple[bytes, list[tuple[int, int, int]]]:
    descriptions, decoded_indexes = json.loads(text)
    columns = [(name.encode(errors="surrogateescape"), *rest) for name, *rest in descriptions]
    return wire.encode_row_description(columns), [
        (index, columns[index][1], columns[index][4]) for index in decoded_indexes
    ]


def encode_result_description(columns: str) -> bytes:
    return _parse_layout(columns)[0]


def encode_result_rows(result_set: ResultSet) -> bytes:
    """Return the DataRow messages for `result_set`, whose rows are modified in place."""
    rows = result_set["rows"]
    for index, oid, binary in _parse_layout(result_set["columns"])[1]:
        for row in rows:
            row[index] = encode_cell(row[index], oid, binary)
    return wire.encode_data_rows(rows)
