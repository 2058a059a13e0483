"""Encodes and parses the messages that a PostgreSQL server sends."""

from collections.abc import Iterable, Mapping, Sequence
from struct import Struct
from typing import Final, TypedDict

Cell = bytes | None
ColumnDescription = tuple[bytes, int, int, int, int]
"""The column name, the type's OID, size and modifier, and the format code (1 for binary)."""

HEADER: Final = Struct("!cI")  # the message type, and the length excluding the type
UINT16: Final = Struct("!H")
INT32: Final = Struct("!i")
NULL_LENGTH: Final = INT32.pack(-1)
_COLUMN_FIELDS: Final = Struct("!7xIhih")  # the padding terminates the name and sets no source table

_BODY_OFFSET: Final = HEADER.size
_unpack_header: Final = HEADER.unpack_from
_unpack_length: Final = INT32.unpack_from


def encode_message(kind: bytes, body: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(body) + 4) + body


def encode_ready_for_query(transaction_status: bytes) -> bytes:
    """`transaction_status` is b"I" outside a transaction, b"T" in one, and b"E" in a failed one."""
    return b"Z\0\0\0\5" + transaction_status


def encode_command_complete(tag: bytes) -> bytes:
    return encode_message(b"C", tag + b"\0")


def encode_parameter_statuses(values: Iterable[tuple[bytes, bytes | None]]) -> bytes:
    return b"".join(
        encode_message(b"S", b"%b\0%b\0" % (name, value)) for name, value in values if value is not None
    )


def encode_startup_response(values: Mapping[str, str]) -> bytes:
    """Return the messages that accept a client without a password and report the settings `values`."""
    reported = encode_parameter_statuses((name.encode(), value.encode()) for name, value in values.items())
    return (
        encode_message(b"R", bytes(4))
        + reported
        + encode_message(b"K", bytes(8))
        + encode_ready_for_query(b"I")
    )


def encode_row_description(columns: Sequence[ColumnDescription]) -> bytes:
    parts = [
        name + _COLUMN_FIELDS.pack(oid, size, modifier, binary)
        for name, oid, size, modifier, binary in columns
    ]
    return encode_message(b"T", UINT16.pack(len(columns)) + b"".join(parts))


def encode_data_rows(rows: Sequence[Sequence[Cell]]) -> bytes:
    if not rows:
        return b""
    count, pack_length, pack_header = UINT16.pack(len(rows[0])), INT32.pack, HEADER.pack
    parts = []
    for row in rows:
        body = b"".join([NULL_LENGTH if cell is None else pack_length(len(cell)) + cell for cell in row])
        parts.append(pack_header(b"D", len(body) + 6) + count + body)
    return b"".join(parts)


def encode_error_or_notice(kind: bytes, fields: Mapping[str, bytes]) -> bytes:
    """Encode an error (b"E") or a notice (b"N"). The keys of `fields` are one-letter codes."""
    return encode_message(
        kind, b"".join(b"%b%b\0" % (code.encode(), text) for code, text in fields.items()) + b"\0"
    )


def encode_copy_response(kind: bytes, column_count: int, binary: int) -> bytes:
    """Encode the start of a COPY to the server (b"G") or from it (b"H")."""
    return encode_message(
        kind, bytes([binary]) + UINT16.pack(column_count) + UINT16.pack(binary) * column_count
    )


def parse_command_status(data: bytes) -> tuple[bytes | None, bool]:
    """Return the command tag in `data`, and whether the statement completed."""
    offset = 0
    while offset + _BODY_OFFSET <= len(data):
        kind, size = _unpack_header(data, offset)
        if kind in (b"C", b"I"):
            return data[offset + _BODY_OFFSET : offset + size] or None, True
        offset += size + 1
    return None, False


class AsyncMessages(TypedDict, total=False):
    """The messages that a server sends without a request, as the journal stores them."""

    notices: list[dict[str, bytes]]
    settings: list[list[bytes]]


def parse_response(data: bytes) -> tuple[list[list[Cell]], AsyncMessages]:
    """Return the rows in `data`, and the notices and settings that the server sent asynchronously."""
    rows: list[list[Cell]] = []
    async_messages: AsyncMessages = {}
    offset, total = 0, len(data)
    while offset + _BODY_OFFSET <= total:
        kind, size = _unpack_header(data, offset)
        if (end := offset + size + 1) > total:
            break  # an asynchronous message that has not fully arrived
        if kind == b"D":
            row: list[Cell] = []
            offset += _BODY_OFFSET + 2
            while offset < end:
                (size,) = _unpack_length(data, offset)
                offset += 4
                row.append(None if size < 0 else data[offset : (offset := offset + size)])
            rows.append(row)
        elif kind == b"N":
            fields = data[offset + _BODY_OFFSET : end].split(b"\0")
            async_messages.setdefault("notices", []).append(
                {chr(field[0]): field[1:] for field in fields if field}
            )
        elif kind == b"S":
            async_messages.setdefault("settings", []).append(
                data[offset + _BODY_OFFSET : end].split(b"\0")[:2]
            )
        offset = end
    return rows, async_messages
