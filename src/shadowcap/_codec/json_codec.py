"""Converts payloads to strict JSON and back, without loss."""

import struct
from _json import encode_basestring_ascii, make_encoder
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable
from math import isfinite
from typing import Any, Final

import msgpack

from shadowcap._codec import tags
from shadowcap._codec.msgpack_io import (
    SCALAR_TYPES,
    TaggedNode,
    Tree,
    pack_tree,
    to_bytes,
    to_text,
    unpack_tree,
)
from shadowcap._errors import JournalError
from shadowcap._native import lib

_TAGS_BY_KEY: Final = {f"${tag.name}": tag for tag in tags.BY_CODE.values()}
_FLOAT_BITS: Final = {"nan": "7ff8000000000000", "inf": "7ff0000000000000", "-inf": "fff0000000000000"}
_FLOAT_NAMES: Final = {bits: name for name, bits in _FLOAT_BITS.items()}
# json.dumps creates an encoder for each call, which takes longer than encoding a small value.
_encode_chunks: Final = make_encoder(None, repr, encode_basestring_ascii, None, ":", ",", False, False, True)
_PACKED_NAN: Final = b"\xcb" + bytes.fromhex(_FLOAT_BITS["nan"])
_get_shape_flags: Final = lib.sc_get_shape
_unpackb: Final = msgpack.unpackb


def to_json(data: bytes) -> Any:
    """Return a JSON-compatible value. Any other type becomes an object whose only key starts with `$`."""
    if not _get_shape_flags(data, len(data)):
        try:
            return _unpackb(data)
        except UnicodeDecodeError:
            pass  # A lone surrogate, which is escaped below.
    return _escape_value(unpack_tree(data))


def dump_json(value: object) -> str:
    return "".join(_encode_chunks(value, 0))


def dump_plain_payloads(payloads: Iterable[bytes]) -> dict[bytes, str]:
    """Return the JSON text of each payload that needs no escaping, or an empty dict on any ambiguity.

    Converting the payloads in one batch halves the time.
    """
    plain = [data for data in payloads if not _get_shape_flags(data, len(data))]
    # A plain value has no NaN, so NaN is the separator. A string that contains ",NaN," changes the count.
    joined = b"\xdd" + (2 * len(plain)).to_bytes(4) + _PACKED_NAN.join([*plain, b""])
    try:
        *texts, _ = f"{dump_json(_unpackb(joined))[1:-1]},".split(",NaN,")
    except UnicodeDecodeError:
        return {}
    return dict(zip(plain, texts, strict=True)) if len(texts) == len(plain) else {}


def from_json(value: object) -> bytes:
    """Return the payload for a result of `to_json`, or raise JournalError."""
    try:
        data = pack_tree(_unescape_value(value))
    except (TypeError, ValueError, KeyError, OverflowError, RecursionError, struct.error) as error:
        raise JournalError(f"the JSON is not a valid encoded value ({type(error).__name__})") from error
    unpack_tree(data)  # Checks the depth, and each tag's parts.
    return data


def _escape_value(value: Any) -> object:
    cls = type(value)
    if cls is str:
        return value if _is_valid_unicode(value) else {"$text": _encode_base64(to_bytes(value))}
    if cls is dict:
        if all(type(key) is str and _is_valid_unicode(key) for key in value) and not _is_escape_object(value):
            return {key: _escape_value(item) for key, item in value.items()}
        return {"$map": [[_escape_value(key), _escape_value(item)] for key, item in value.items()]}
    if cls is list:
        return list(map(_escape_value, value))
    if cls is TaggedNode:
        return {f"${value.tag.name}": list(map(_escape_value, value.parts))}
    if cls is bytes:
        return {"$bytes": _encode_base64(value)}
    if cls is float and not isfinite(value):
        bits = struct.pack(">d", value).hex()
        return {"$float": _FLOAT_NAMES.get(bits, bits)}
    return value


def _unescape_value(value: object) -> Tree:
    if type(value) is list:
        return list(map(_unescape_value, value))
    if type(value) is not dict:
        if value is None or (isinstance(value, str | int | float) and type(value) in SCALAR_TYPES):
            return value
        raise TypeError(type(value))
    if not _is_escape_object(value):
        return {key: _unescape_value(item) for key, item in value.items()}
    [(kind, content)] = value.items()
    if kind == "$map":
        return {_unescape_value(key): _unescape_value(item) for key, item in content}
    if kind == "$float":
        number: float = struct.unpack(">d", bytes.fromhex(_FLOAT_BITS.get(content) or content))[0]
        return number
    if kind in ("$bytes", "$text"):
        raw = a2b_base64(content, strict_mode=True)
        return raw if kind == "$bytes" else to_text(raw)
    return TaggedNode(_TAGS_BY_KEY[kind], list(map(_unescape_value, list.copy(content))))


def _is_escape_object(value: dict[str, object]) -> bool:
    return len(value) == 1 and str.startswith(next(iter(value)), "$")


def _is_valid_unicode(text: str) -> bool:
    return text.isascii() or text.encode("utf-8", "ignore") == to_bytes(text)


def _encode_base64(raw: bytes) -> str:
    return b2a_base64(raw, newline=False).decode()
