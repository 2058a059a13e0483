"""Serializes the frames that a model renders, computes their checksums, and diffs two frames."""

from collections.abc import Iterator
from itertools import islice, takewhile, zip_longest
from operator import eq
from typing import Final, NamedTuple

from shadowcap._codec import tags
from shadowcap._codec.comparison import find_differences, find_opaque_paths
from shadowcap._codec.encoder import encode
from shadowcap._codec.formatting import escape_unprintable
from shadowcap._codec.msgpack_io import TaggedNode, Tree, pack_tree, to_bytes, to_text, unpack_tree
from shadowcap._errors import JournalError
from shadowcap._native import lib
from shadowcap._redaction.redactor import Redactor
from shadowcap.shadow.config import ShadowError

# UTF-8 never contains this byte, so the packed number 65 differs from the text "A".
_PACKED_VALUE_PREFIX: Final = b"\xc1"
_MAX_DIFFERENCES: Final = 20
_EXCERPT_LEAD_COLUMNS: Final = 40
_EXCERPT_COLUMNS: Final = 120


class FrameDifference(NamedTuple):
    """One difference between the baseline and the candidate, with secrets redacted.

    Attributes:
        where: The line and column in a text frame, or the path of a field.
        baseline: An excerpt of the baseline's value.
        candidate: An excerpt of the candidate's value.
    """

    where: str
    baseline: str
    candidate: str


def compute_fnv1a(data: bytes) -> int:
    checksum: int = lib.sc_fnv1a(data, len(data))
    return checksum


def frame_checksum(frame: object) -> int:
    """Return the checksum by which `frame` is compared.

    Args:
        frame: Bytes, text, or any other value that shadowcap can record.

    Returns:
        The 64-bit FNV-1a hash of the bytes, of the text in UTF-8, or of the packed value with sorted keys.

    Raises:
        ShadowError: `frame` contains an object that has no codec.
    """
    return compute_fnv1a(serialize_frame(frame))


def serialize_frame(frame: object) -> bytes:
    if isinstance(frame, str):
        return to_bytes(frame)
    if isinstance(frame, bytes | bytearray | memoryview):
        return bytes(frame)
    packed, is_opaque = encode(frame)
    if is_opaque:
        path, description = find_opaque_paths(unpack_tree(packed))[0]
        raise ShadowError(
            f"a frame cannot be compared: {path or 'it'} is {description}, which is not data; "
            "return data from view(), or use shadowcap.register_codec"
        )
    return _PACKED_VALUE_PREFIX + pack_tree(_sort_keys(unpack_tree(packed)))


def _sort_keys(value: Tree) -> Tree:
    """Return the tree `value` with the keys of each map sorted, except those of an `OrderedDict`."""
    if type(value) is dict:
        keys = sorted(value, key=str if {str}.issuperset(map(type, value)) else pack_tree)
        return {key: _sort_keys(value[key]) for key in keys}
    if type(value) is list:
        return list(map(_sort_keys, value))
    if type(value) is not TaggedNode:
        return value
    if value.tag is tags.ORDERED_DICT and type(entries := value.parts[0]) is dict:
        return value.with_contents([{key: _sort_keys(item) for key, item in entries.items()}])
    return TaggedNode(value.tag, list(map(_sort_keys, value.parts)))


def diff_frames(baseline: bytes, candidate: bytes, redactor: Redactor) -> tuple[FrameDifference, ...]:
    """Return the differences between two unequal serialized frames, with secrets redacted."""
    packed = [redactor.redact_sent(_pack_frame(frame)) for frame in (baseline, candidate)]
    # Redact twice: a value may have a secret name in one frame, and appear without a name in the other.
    old, new = (unpack_tree(redactor.redact_sent(packed_frame)) for packed_frame in packed)
    if type(old) is type(new) is str:
        frame_differences = list(islice(_diff_lines(old, new), _MAX_DIFFERENCES))
    else:
        changes = find_differences(old, new)[:_MAX_DIFFERENCES]
        frame_differences = [FrameDifference(path or "the frame", *sides) for path, *sides in changes]
    return tuple(frame_differences) or (
        FrameDifference("a secret, or the order of an OrderedDict", "...", "..."),
    )


def _pack_frame(frame: bytes) -> bytes:
    try:
        if not frame.startswith(_PACKED_VALUE_PREFIX):
            return pack_tree(to_text(frame))
        unpack_tree(frame[1:])
        return frame[1:]
    except (UnicodeDecodeError, JournalError):
        return pack_tree(frame)


def _diff_lines(old: str, new: str) -> Iterator[FrameDifference]:
    for line_number, pair in enumerate(zip_longest(old.split("\n"), new.split("\n")), 1):
        if pair[0] != pair[1]:
            column = sum(takewhile(bool, map(eq, pair[0] or "", pair[1] or "")))
            sides = (_format_excerpt(line, max(column - _EXCERPT_LEAD_COLUMNS, 0)) for line in pair)
            yield FrameDifference(f"line {line_number}, column {column + 1}", *sides)


def _format_excerpt(line: str | None, start: int) -> str:
    if line is None:
        return "absent"
    return f"{'...' * (start > 0)}'{escape_unprintable(line[start : start + _EXCERPT_COLUMNS])}'"
