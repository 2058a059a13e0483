"""The encodings in which a secret may occur: percent-encoding, JSON and XML escapes, and base64."""

from binascii import Error, a2b_base64, b2a_base64
from collections.abc import Callable
from functools import lru_cache
from typing import Final

from shadowcap._lazy import LazyPattern, import_cached

_RESERVED: Final = LazyPattern(rb"[^\w.~-]")
_UNRESERVED: Final = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.~-"
_PERCENT_ESCAPE: Final = LazyPattern(rb"%[0-9A-F]{2}")
_MARKUP_CHARACTER: Final = LazyPattern(rb"[&<>]")  # Go escapes these in JSON
_BASE64_RUNS: Final = (LazyPattern(rb"[A-Za-z0-9+/]*"), LazyPattern(rb"[\w-]*"))
_TO_URLSAFE: Final = bytes.maketrans(b"+/", b"-_")
_FROM_URLSAFE: Final = bytes.maketrans(b"-_", b"+/")
# By the secret's offset in a 3-byte group: the number of base64 characters that depend on preceding bytes.
_SHARED_CHARACTERS: Final = (0, 2, 3)


def list_escaped_variants(secret: bytes) -> set[bytes]:
    """Return the percent-encoded and escaped forms of `secret`; none if it has only unreserved bytes."""
    reserved_bytes = secret.translate(None, _UNRESERVED)
    if not reserved_bytes:
        return set()
    if not reserved_bytes.isascii():
        return _escape_secret(secret)
    template = _RESERVED().sub(b"%b", secret)
    return {
        template % tuple(map(escapes.get, reserved_bytes))
        for escapes in _build_escape_tables(frozenset(reserved_bytes))
    }


@lru_cache(256)
def _build_escape_tables(reserved_bytes: frozenset[int]) -> list[dict[int, bytes]]:
    """Return one byte-to-escape table for each escaping style. Similar tokens share the cached tables.

    No escape sequence contains an underscore, so that serves as the separator.
    """
    ordered = list(reserved_bytes)
    escaped_variants = _escape_secret(b"_".join(bytes([byte]) for byte in ordered))
    return [dict(zip(ordered, escapes.split(b"_"), strict=True)) for escapes in escaped_variants]


def _escape_secret(secret: bytes) -> set[bytes]:
    quote = import_cached("urllib.parse").quote_from_bytes
    quoted = {quote(secret, safe).encode() for safe in ("", "/", "!*'()", "!$&'()*+,/:;=?@")}
    quoted |= {variant.replace(b"%20", b"+") for variant in quoted}
    quoted |= {_PERCENT_ESCAPE().sub(lambda match: match[0].lower(), variant) for variant in quoted}
    text = secret.decode("utf-8", "replace")
    in_json = {
        import_cached("json").dumps(text, ensure_ascii=is_ascii)[1:-1].encode() for is_ascii in (True, False)
    }
    in_json |= {variant.replace(b"/", b"\\/") for variant in in_json}
    in_json |= {
        _MARKUP_CHARACTER().sub(lambda match: b"\\u%04x" % ord(match[0]), variant) for variant in in_json
    }
    in_xml = {import_cached("html").escape(text, quotes) for quotes in (True, False)}
    in_xml |= {
        variant.replace("&#x27;", apostrophe) for variant in in_xml for apostrophe in ("'", "&#39;", "&apos;")
    }
    return (
        quoted
        | in_json
        | set(map(str.encode, in_xml))
        | {repr(text)[1:-1].encode(), repr(secret)[2:-1].encode()}
    )


def list_base64_variants(secret: bytes) -> dict[bytes, int]:
    """Return the substrings that base64 data contains if `secret` occurs at any offset in its input.

    Each maps to its distance from the start of its 4-character group.
    """
    variants = {}
    for offset, shared_count in enumerate(_SHARED_CHARACTERS):
        core = b2a_base64(bytes(offset) + secret)[shared_count : (offset + len(secret)) * 4 // 3]
        variants[core] = variants[core.translate(_TO_URLSAFE)] = shared_count
    return variants


def decode_percent(raw: bytes) -> bytes:
    decoded: bytes = import_cached("urllib.parse").unquote_to_bytes(raw) if b"%" in raw else raw
    return decoded


def decode_backslashes(raw: bytes) -> bytes:
    """Decode the JSON escapes in the content of a quoted string. Return `raw` if they are invalid."""
    if b"\\" not in raw:
        return raw
    try:
        decoded: bytes = import_cached("json").loads(b'"%b"' % raw, strict=False).encode()
    except ValueError:
        return raw
    return decoded


def decode_base64(run: bytes) -> bytes | None:
    """Decode standard or URL-safe base64, padded or not. Return None if `run` is invalid."""
    try:
        return a2b_base64(
            run.translate(_FROM_URLSAFE).rstrip(b"=") + b"=" * (-len(run.rstrip(b"=")) % 4), strict_mode=True
        )
    except Error:
        return None


def encode_base64(raw: bytes) -> bytes:
    return b2a_base64(raw, newline=False)


def rewrite_base64(text: bytes, start: int, rewrite: Callable[[bytes], bytes]) -> tuple[bytes, int] | None:
    """Apply `rewrite` to the decoded content of the base64 run at `start`.

    Return the new run and the end offset of the old one, or None if it is invalid or unchanged.
    """
    standard, urlsafe = (match[0] for run in _BASE64_RUNS if (match := run().match(text, start)))
    run = max(standard, urlsafe, key=len)
    end = start + len(run)
    padding = -len(run) % 4
    is_padded = text[end : end + padding] == b"=" * padding
    decoded = decode_base64(run)
    if decoded is None or (rewritten := rewrite(decoded)) == decoded:
        return None
    encoded = encode_base64(rewritten) if run is standard else encode_base64(rewritten).translate(_TO_URLSAFE)
    return (encoded, end + padding) if is_padded else (encoded.rstrip(b"="), end)
