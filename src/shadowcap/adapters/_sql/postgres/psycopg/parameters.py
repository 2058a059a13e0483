"""Converts a psycopg query and its parameters to the form that is used in a call's key."""

import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Final
from uuid import UUID

from psycopg.dbapi20 import Binary
from psycopg.sql import Composable

from shadowcap._codec.msgpack_io import SCALAR_TYPES

if TYPE_CHECKING:
    from psycopg._queries import PostgresQuery
    from psycopg.abc import Buffer

_PLAIN_TYPES: Final = SCALAR_TYPES | {date, datetime, time, timedelta, Decimal, UUID}


def get_sql_and_parameters(query: object, values: object, converted: "PostgresQuery") -> tuple[str, object]:
    """Return the SQL as the application wrote it, and its parameters. `converted` is psycopg's query."""
    if not _is_raw_query(converted):
        if isinstance(query, str):
            return str.__str__(query), convert_parameters(values, converted)
        if isinstance(query, bytes | Composable):
            encoded = query if isinstance(query, bytes) else query.as_bytes(converted._tx)
            return _decode_query(encoded, converted), convert_parameters(values, converted)
    # A raw query or a template numbers its parameters.
    text = re.sub(r"\$(\d+)", r"%(\1)s", _decode_query(converted.query, converted))
    if values:
        return text, convert_parameters(values, converted)
    return text, _number_parameters(map(_decode_dumped, converted.params or ()))


def convert_parameters(values: Any, converted: "PostgresQuery") -> object:
    """Keep values of plain types, and represent any other by the bytes that psycopg dumped for it."""
    if not values:
        return None
    if converted._order is not None and isinstance(values, Mapping):
        names = converted._order
        return dict(zip(names, _convert_values([values[name] for name in names], converted), strict=True))
    converted_values = _convert_values(values, converted)
    return _number_parameters(converted_values) if _is_raw_query(converted) else converted_values


def _is_raw_query(converted: "PostgresQuery") -> bool:
    return type(converted).__name__ == "PostgresRawQuery"


def _convert_values(values: Iterable[object], converted: "PostgresQuery") -> Iterable[object]:
    for value in values:
        if type(value) not in _PLAIN_TYPES:
            return list(map(_convert_value, values, converted.params or ()))
    return values


def _convert_value(value: object, dumped: "Buffer | None") -> object:
    if type(value) is Binary:
        value = value.obj
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if type(value) in _PLAIN_TYPES or (
        type(value) is list and all(type(item) in _PLAIN_TYPES for item in value)
    ):
        return value
    return int(value) if isinstance(value, int) else _decode_dumped(dumped)


def _decode_dumped(dumped: "Buffer | None") -> object:
    if not dumped:
        return dumped
    try:
        return str(dumped, "utf-8")
    except UnicodeDecodeError:
        return bytes(dumped)


def _number_parameters(values: Iterable[object]) -> dict[str, object]:
    return {str(number): value for number, value in enumerate(values, 1)}


def _decode_query(query: bytes, converted: "PostgresQuery") -> str:
    return str(query, converted._tx.encoding, "backslashreplace")
