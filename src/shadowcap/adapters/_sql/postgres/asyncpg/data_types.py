"""Data type support for asyncpg: introspection rows for non-builtin types, and a codec for `Record`."""

import json
from typing import Any, Final

from asyncpg import Connection
from asyncpg.protocol.protocol import BUILTIN_TYPE_NAME_MAP, BUILTIN_TYPE_OID_MAP, Record, _create_record
from asyncpg.types import Type

from shadowcap._codec.registry import CUSTOM_ENCODERS, register_codec

TypeRow = dict[str, Any]

_OPTIONAL_FIELDS: Final = ("elemtype", "range_subtype", "basetype", "attrtypoids", "elemdelim")
_RANGE_SUBTYPES: Final = {
    "date": "date",
    "int4": "int4",
    "int8": "int8",
    "num": "numeric",
    "ts": "timestamp",
    "tstz": "timestamptz",
}


async def describe_types(
    connection: Connection, known_types: dict[int, list[TypeRow]], types: list[Type]
) -> str:
    """Return, as JSON, the introspection rows that asyncpg needs to decode `types` on replay.

    `known_types` caches the rows that `connection` has fetched while it was hooked.
    """
    rows_by_oid: dict[int, TypeRow] = {}
    for column_type in (column_type for column_type in types if column_type.oid not in BUILTIN_TYPE_OID_MAP):
        if column_type.oid not in known_types and (row := _infer_type_row(column_type)):
            known_types[column_type.oid] = [row]
        elif column_type.oid not in known_types:  # it was introspected before the session
            await connection._introspect_types({column_type.oid}, None)
        rows_by_oid |= {row["oid"]: row for row in known_types.get(column_type.oid, ())}
    return json.dumps(list(rows_by_oid.values())) if rows_by_oid else ""


def _infer_type_row(type_: Type) -> TypeRow | None:
    """Build the row without a query, for a type that is decoded as text or a builtin array or range."""
    row = dict.fromkeys(_OPTIONAL_FIELDS) | {
        "oid": type_.oid,
        "name": type_.name,
        "ns": type_.schema,
        "kind": "b",
    }
    if type_.kind == "scalar":
        return row
    name = type_.name.removesuffix("[]" if type_.kind == "array" else type_.kind)
    member_oid = BUILTIN_TYPE_NAME_MAP.get(name if type_.kind == "array" else _RANGE_SUBTYPES.get(name))
    if member_oid is None or type_.schema != "pg_catalog":
        return None
    if type_.kind == "array":
        return row | {"name": name, "elemtype": member_oid, "elemtype_name": name}
    return row | {"kind": type_.kind[0], "range_subtype": member_oid}


def register_record_codec() -> None:
    """Register a codec for `Record`, which an application may return from a run or pass to a port."""
    if Record not in CUSTOM_ENCODERS:
        register_codec(Record, _encode_record, _decode_record)


def _encode_record(record: Record) -> object:
    """Return a dict, or a list of pairs if two columns have the same name."""
    named = dict(record.items())
    return named if len(named) == len(record) else list(map(list, record.items()))


def _decode_record(parts: dict[str, object] | list[tuple[str, object]]) -> Record:
    pairs = list(parts.items() if isinstance(parts, dict) else parts)
    positions = {name: index for index, (name, _) in enumerate(pairs)}
    return _create_record(positions, tuple(value for _, value in pairs))
