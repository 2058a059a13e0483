"""The placeholders that replace secrets.

A must-match placeholder replaces a secret that the application received: on replay it must send the same one.
A wildcard replaces any other secret, and matches any live value.

A placeholder has the shape of its secret (text, number or UUID), so that the application can still parse it.
An int and its decimal string get the same placeholder.
"""

import re
from typing import Final

from shadowcap._lazy import LazyPattern

_DIGIT_COUNT: Final = 9
_NUMBER_COUNT: Final = 10**_DIGIT_COUNT

TEXT_SHAPE, NUMBER_SHAPE, UUID_SHAPE = range(3)

# Indexed by shape. The placeholder's number follows the prefix.
_MUST_MATCH_PREFIXES: Final = (b"shadowcap-secret-", b"7310520946", b"5ec2e75c-a900-4000-8000-5ec")
_WILDCARD_PREFIXES: Final = (b"shadowcap-any-", b"7310520947", b"5ec2e75c-a900-4000-8000-a11")

_FIRST_MUST_MATCH_INT: Final = int(_MUST_MATCH_PREFIXES[1]) * _NUMBER_COUNT
FIRST_WILDCARD_INT: Final = int(_WILDCARD_PREFIXES[1]) * _NUMBER_COUNT
WILDCARD_INTS: Final = range(FIRST_WILDCARD_INT, FIRST_WILDCARD_INT + _NUMBER_COUNT)
PLACEHOLDER_INTS: Final = range(_FIRST_MUST_MATCH_INT, WILDCARD_INTS.stop)
UINT64_TYPE_BYTE: Final = 0xCF  # starts every packed placeholder that is an int
MIN_PLACEHOLDER_LENGTH: Final = len(_WILDCARD_PREFIXES[1]) + _DIGIT_COUNT


def _create_packed_pattern(prefixes: tuple[bytes, ...], ints: range) -> LazyPattern[bytes]:
    """Return a pattern for placeholders in packed data. An int matches by its type byte and high 32 bits."""
    int_prefixes = {b"\xcf" + number.to_bytes(8)[:4] for number in (ints[0], ints[-1])}
    return LazyPattern(b"|".join(map(re.escape, [*prefixes, *int_prefixes])))


def _create_text_pattern(prefixes: tuple[bytes, ...]) -> LazyPattern[bytes]:
    return LazyPattern(b"((?:%b)[0-9]{%d})" % (b"|".join(prefixes), _DIGIT_COUNT))


PLACEHOLDER_PATTERN: Final = _create_text_pattern(_MUST_MATCH_PREFIXES + _WILDCARD_PREFIXES)
MUST_MATCH_PATTERN: Final = _create_text_pattern(_MUST_MATCH_PREFIXES)
WILDCARD_PATTERN: Final = _create_text_pattern(_WILDCARD_PREFIXES)
_PACKED_PLACEHOLDER_PATTERN: Final = _create_packed_pattern(
    _MUST_MATCH_PREFIXES + _WILDCARD_PREFIXES, PLACEHOLDER_INTS
)
_PACKED_WILDCARD_PATTERN: Final = _create_packed_pattern(_WILDCARD_PREFIXES, WILDCARD_INTS)

_NUMBER_PATTERN: Final = LazyPattern(rb"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+][0-9]+)?")
_UUID_PATTERN: Final = LazyPattern(rb"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


def get_shape(text: bytes) -> int:
    if _NUMBER_PATTERN().fullmatch(text):
        return NUMBER_SHAPE
    return UUID_SHAPE if _UUID_PATTERN().fullmatch(text) else TEXT_SHAPE


def create_placeholder(secret: bytes, number: int, must_match: bool) -> bytes:
    prefix = (_MUST_MATCH_PREFIXES if must_match else _WILDCARD_PREFIXES)[get_shape(secret)]
    return b"%b%0*d" % (prefix, _DIGIT_COUNT, number % _NUMBER_COUNT)


def find_text_placeholders(data: bytes) -> list[bytes]:
    """Return the placeholders that occur as text in `data`. A substring search rules out most payloads."""
    return (
        PLACEHOLDER_PATTERN().findall(data)
        if b"shadowcap-" in data or b"731052094" in data or b"5ec2e75c" in data
        else []
    )


def has_wildcard(data: bytes) -> bool:
    """Return whether the payload `data` contains a wildcard placeholder."""
    return _PACKED_WILDCARD_PATTERN().search(data) is not None


def has_placeholder(data: bytes) -> bool:
    return _PACKED_PLACEHOLDER_PATTERN().search(data) is not None
