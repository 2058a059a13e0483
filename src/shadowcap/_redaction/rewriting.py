"""Applies a bytes-to-bytes function to every string and integer placeholder in a payload."""

from collections.abc import Callable

from shadowcap._codec import tags
from shadowcap._codec.msgpack_io import TaggedNode, Tree, pack_tree, to_bytes, to_text, unpack_tree
from shadowcap._codec.placeholders import PLACEHOLDER_INTS, UUID_SHAPE, get_shape
from shadowcap._native import lib

RewriteFunction = Callable[[bytes], bytes]

_UTF16_ENCODINGS = {1: "utf-16-le", 2: "utf-16-be"}
_MAX_INT_DIGITS = 4300  # the default limit of int()


def rewrite_payload(data: bytes, rewrite: RewriteFunction) -> bytes:
    """Return the rewritten payload, or the object `data` itself if nothing changed."""
    rewritten = pack_tree(_rewrite_tree(unpack_tree(data), rewrite))
    return data if rewritten == data else rewritten


def rewrite_text(text: str | bytes, rewrite: RewriteFunction) -> str | bytes:
    raw = to_bytes(text)
    byte_order = lib.sc_detect_utf16(raw, len(raw))
    rewritten = _rewrite_utf16(raw, _UTF16_ENCODINGS[byte_order], rewrite) if byte_order else rewrite(raw)
    if rewritten is raw:
        return text
    return rewritten if type(text) is bytes else _decode_text(rewritten)


def _rewrite_utf16(raw: bytes, encoding: str, rewrite: RewriteFunction) -> bytes:
    """Rewrite `raw` as UTF-16, and then as bytes, since the UTF-16 detection may be wrong."""
    size = len(raw) & ~1
    utf8 = to_bytes(raw[:size].decode(encoding, "surrogatepass"))
    if (rewritten := rewrite(utf8)) != utf8:
        raw = str(_decode_text(rewritten)).encode(encoding, "surrogatepass") + raw[size:]
    return rewrite(raw)


def _decode_text(raw: bytes) -> str:
    try:
        return to_text(raw)
    except UnicodeDecodeError:
        return raw.decode("utf-8", "replace")  # A binary secret began or ended inside a character.


def _rewrite_tree(value: Tree, rewrite: RewriteFunction) -> Tree:
    if type(value) is str or type(value) is bytes:
        return rewrite_text(value, rewrite)
    if type(value) is dict:
        return {_rewrite_tree(key, rewrite): _rewrite_tree(item, rewrite) for key, item in value.items()}
    if type(value) is list:
        return [_rewrite_tree(item, rewrite) for item in value]
    if type(value) is int and value in PLACEHOLDER_INTS:
        digits = rewrite(b"%d" % value)
        return int(digits) if digits.removeprefix(b"-").isdigit() and len(digits) < _MAX_INT_DIGITS else value
    if type(value) is not TaggedNode:
        return value
    if value.tag is tags.UUID and type(value.parts[0]) is str:
        text = rewrite_text(value.parts[0], rewrite)
        return TaggedNode(tags.UUID, [text]) if get_shape(to_bytes(text)) == UUID_SHAPE else text
    return value.with_contents([_rewrite_tree(part, rewrite) for part in value.contents])
