"""Converts MySQL server packets to their journal form, and back."""

import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Final

from pymysql.connections import _lenenc_int
from pymysql.constants import FIELD_TYPE
from pymysql.converters import escape_item
from pymysql.protocol import FieldDescriptorPacket, MysqlPacket, OKPacketWrapper

from shadowcap.adapters._sql.operations import ResultData
from shadowcap.adapters._sql.result_set import normalize_provided_result, parse_columns
from shadowcap.adapters._sql.statement_cache import StatementAnalysis

_NULL_MARKER: Final = 0xFB
_EOF_PACKET: Final = b"\xfe\0\0\0\0"
_LENGTH_SIZES: Final = {0xFC: 2, 0xFD: 3, 0xFE: 8}
# A boolean or a time under a secret name is metadata about the credential, not the credential.
_NEVER_SECRET_TYPES: Final = frozenset(
    getattr(FIELD_TYPE, name) for name in ("TINY", "BIT", "DATE", "DATETIME", "TIME", "TIMESTAMP", "YEAR")
)
_PROVIDED_TYPES: Final = {
    "bool": FIELD_TYPE.TINY,
    "bytes": FIELD_TYPE.BLOB,
    "date": FIELD_TYPE.DATE,
    "datetime": FIELD_TYPE.DATETIME,
    "Decimal": FIELD_TYPE.NEWDECIMAL,
    "float": FIELD_TYPE.DOUBLE,
    "int": FIELD_TYPE.LONGLONG,
    "timedelta": FIELD_TYPE.TIME,
}


def is_eof_packet(packet: bytes) -> bool:
    return packet[:1] == b"\xfe" and len(packet) < 9


def get_secret_indexes(analysis: StatementAnalysis, columns: list[bytes]) -> list[int]:
    """Return the indexes of the secret `columns`, by their aliases and by their original names."""
    if analysis.result_cache is None or analysis.result_cache[0] != columns:
        fields = [FieldDescriptorPacket(column, "latin-1") for column in columns]
        secret_indexes = {
            index
            for name in ("name", "org_name")
            for index in analysis.secrets.get_secret_indexes(tuple(getattr(field, name) for field in fields))
            if fields[index].type_code not in _NEVER_SECRET_TYPES
        }
        analysis.result_cache = columns, sorted(secret_indexes)
    return analysis.result_cache[1]  # type: ignore[no-any-return]


def decode_ok_packet(packet: bytes) -> ResultData:
    ok = OKPacketWrapper(MysqlPacket(packet, "latin-1"))
    return {
        "rowcount": ok.affected_rows,
        "lastrowid": ok.insert_id,
        "status": ok.server_status,
        "warnings": ok.warning_count,
        "message": ok.message,
    }


def decode_row_packets(packets: list[bytes], secret_indexes: Sequence[int]) -> ResultData:
    """Decode row `packets`, of which the last may be the EOF packet."""
    result: ResultData = {"end": packets.pop()} if packets and is_eof_packet(packets[-1]) else {}
    result["rows"] = rows = list(map(_decode_cells, packets))
    for index in secret_indexes:
        for row in rows:
            row[index] = row[index] and _mark_secret(row[index])
    return result


def _decode_cells(packet: bytes) -> list[Any]:
    cells: list[bytes | None] = []
    offset = 0
    while offset < len(packet):
        size = packet[offset]
        offset += 1
        if size == _NULL_MARKER:
            cells.append(None)
            continue
        if size > _NULL_MARKER:
            size = int.from_bytes(packet[offset : (offset := offset + _LENGTH_SIZES[size])], "little")
        cells.append(packet[offset : (offset := offset + size)])
    return cells


def _mark_secret(cell: bytes) -> dict[str, object]:
    if cell[:1] in b'{["':
        with suppress(ValueError, RecursionError):
            return {"secret": json.loads(cell), "json": True}
    return {"secret": cell}


def encode_packets(result: ResultData) -> Iterator[bytes]:
    if "rowcount" in result:
        counts = _lenenc_int(result["rowcount"]) + _lenenc_int(result["lastrowid"])
        yield b"\0" + counts + struct.pack("<HH", result["status"], result["warnings"]) + result["message"]
    if "columns" in result:
        yield from (_lenenc_int(len(result["columns"])), *result["columns"], _EOF_PACKET)
    for row in result.get("rows", ()):
        yield b"".join(map(_encode_cell, row))
    if "end" in result:
        yield result["end"]


def _encode_cell(cell: Any) -> bytes:
    if cell is None:
        return b"\xfb"
    if type(cell) is dict:
        cell = json.dumps(cell["secret"]).encode() if "json" in cell else cell["secret"]
    return _lenenc_int(len(cell)) + cell  # type: ignore[no-any-return]


def convert_provided_result(result: object, is_read: bool, status: int) -> ResultData:
    """Convert a result that a test provided to the journal form of an OK packet or a result set."""
    provided = normalize_provided_result(result)
    rows = provided.get("rows", ())
    names = [name for (name,) in parse_columns(provided.get("columns", "[]"))] or ["column1"] * is_read
    if not names:
        counts = {"rowcount": provided.get("rowcount", 0), "lastrowid": provided.get("lastrowid", 0)}
        return {**counts, "status": status, "warnings": 0, "message": b""}
    columns = [
        _encode_column(name, next((row[index] for row in rows if row[index] is not None), ""))
        for index, name in enumerate(names)
    ]
    return {"columns": columns, "rows": [list(map(_format_value, row)) for row in rows], "end": _EOF_PACKET}


def _encode_column(name: str, sample: object) -> bytes:
    kind = _PROVIDED_TYPES.get(type(sample).__name__, FIELD_TYPE.VAR_STRING)
    names = b"".join(map(_encode_cell, (b"def", b"", b"", b"", name.encode(), b"")))
    return names + struct.pack("<BHIBHBxx", 12, 63 if kind == FIELD_TYPE.BLOB else 45, 255, kind, 0, 0)


def _format_value(value: object) -> bytes | None:
    if value is None or type(value) is bytes:
        return value
    return (value if isinstance(value, str) else escape_item(value, "utf8").strip("'")).encode()
