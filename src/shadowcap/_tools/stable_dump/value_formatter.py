"""Formats values in full as Python-like text, with run-specific values masked."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from hashlib import sha256
from typing import Any, Final

from shadowcap._codec import placeholders, tags
from shadowcap._codec.comparison import normalize_node
from shadowcap._codec.formatting import escape_unprintable
from shadowcap._codec.msgpack_io import TaggedNode
from shadowcap._tools.normalize_ids import format_id_token, strip_identities

# Text that may be a placeholder, a UUID, a timestamp, or a clock or random number.
_VOLATILE_CANDIDATE: Final = re.compile(
    r"shadowcap-(?:secret|any)-[0-9]{9}"
    r"|(?<![0-9a-f])[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(?![0-9a-f])"
    r"|[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]{6}"
    r"|(?<![0-9.])(?:[0-9]+\.[0-9]+(?:e-[0-9]+)?|[0-9]{10,})"
)
_MIN_RANDOM_INTEGER: Final = 1 << 40  # a smaller random integer could equal another value by chance
_QUARTER_HOUR_MICROSECONDS: Final = 900 * 10**6  # every UTC offset is a multiple of this
_EPOCH: Final = datetime(1970, 1, 1)
_MAX_LINE_LENGTH: Final = 80
_MAX_BINARY_BYTES: Final = 64

Lines = list[str]


class VolatileValues:
    """Masks placeholders, and the recorded clock and random values, wherever they occur in text.

    Only values with too many digits to match by coincidence are masked.
    """

    def __init__(self) -> None:
        self._replacements: dict[str, str] = {}
        self._timestamps: dict[int, int] = {}  # clock reads in microseconds, by offset within a quarter hour

    def add_value(self, source: str, value: object) -> None:
        if source == "uuid4" and type(value) is str:
            self._replacements[value] = format_id_token("uuid", value)
            self._replacements[value.replace("-", "")] = format_id_token("uuid", value) + ".hex"
        elif source in ("time", "monotonic") and type(value) is int:
            self._add_clock_read(source, value)
        elif type(value) is float or (type(value) is int and value >= _MIN_RANDOM_INTEGER):
            self._replacements[repr(value)] = format_id_token("random", value)

    def mask_text(self, text: str) -> str:
        return _VOLATILE_CANDIDATE.sub(lambda match: self._get_replacement(match[0]), text)

    def _add_clock_read(self, source: str, nanoseconds: int) -> None:
        # Two clock reads may or may not be equal, so they are not numbered.
        self._replacements[repr(nanoseconds / 10**9)] = f"<{source}>"
        self._replacements[str(nanoseconds)] = f"<{source} in ns>"
        if source == "time":
            microseconds = nanoseconds // 1000
            self._replacements[repr(microseconds / 10**6)] = "<time>"
            self._replacements[str(microseconds // 1000)] = "<time in ms>"
            self._replacements[str(microseconds // 10**6)] = "<time in s>"
            self._timestamps[microseconds % _QUARTER_HOUR_MICROSECONDS] = microseconds

    def _get_replacement(self, text: str) -> str:
        if placeholders.PLACEHOLDER_PATTERN().fullmatch(text.encode()):
            return format_id_token(
                "any secret" if placeholders.has_wildcard(text.encode()) else "secret", text
            )
        return self._mask_timestamp(text) if ":" in text else self._replacements.get(text, text)

    def _mask_timestamp(self, text: str) -> str:
        """Return "<now>", with any offset, if the ISO timestamp `text` derives from a clock read."""
        try:
            microseconds = (datetime.fromisoformat(text) - _EPOCH) // timedelta(microseconds=1)
        except ValueError:
            return text
        clock_microseconds = self._timestamps.get(microseconds % _QUARTER_HOUR_MICROSECONDS)
        if clock_microseconds is None:
            return text
        offset_microseconds = microseconds - clock_microseconds
        return f"<now{offset_microseconds / 3600e6:+g}h>" if offset_microseconds else "<now>"


class Verbatim(str):
    """Printable text that is output without quotes or escapes."""


class ValueFormatter:
    """Formats unpacked value trees. Dict entries and set items are sorted."""

    def __init__(self, volatile_values: VolatileValues) -> None:
        self.pooled_handles: set[int] = set()  # from shared calls; interchangeable, so not numbered
        self._volatile_values = volatile_values

    def format_value(self, value: Any) -> Lines:
        value_type = type(value)
        if value_type is dict:
            entries = (self._format_dict_entry(key, item) for key, item in value.items())
            return _format_container("{", sorted(entries, key=_get_sort_key), "}")
        if value_type is list:
            return _format_container("[", map(self.format_value, value), "]")
        if value_type is TaggedNode:
            return self._format_node(normalize_node(value))
        if value_type is bytes and len(value) > _MAX_BINARY_BYTES and not is_text(value):
            return [describe_binary(len(value), sha256(value).hexdigest())]
        if value_type is str or value_type is bytes:
            lines = [
                self._volatile_values.mask_text(repr(line)) for line in value.splitlines(True) or [value]
            ]
            return lines if len(lines) == 1 else ["(", *indent_lines(lines), ")"]
        return [self._volatile_values.mask_text(value if value_type is Verbatim else repr(value))]

    def format_labeled(self, label: str, value: object) -> Lines:
        first, *rest = self.format_value(value)
        return [label + first, *rest]

    def _format_dict_entry(self, key: object, item: object) -> Lines:
        *before, last = self.format_value(key)
        return [*before, *self.format_labeled(f"{last}: ", item)]

    def _format_node(self, node: TaggedNode) -> Lines:
        tag, parts = node.tag, node.parts
        if tag is tags.REFERENCE and type(parts[1]) is list:
            return [self._format_reference(parts[0], parts[1])]
        if tag is tags.BIG_INT:
            return self.format_value(Verbatim(_format_big_integer(parts[0])))
        if tag is tags.EXCEPTION:
            return _format_container(f"{_format_class_name(parts[0])}(", [self.format_value(parts[2])], ")")
        items = list(map(self.format_value, parts))
        if tag.shape == tags.UNORDERED:
            items.sort(key=_get_sort_key)
        return _format_container("(" if tag is tags.TUPLE else f"{tag.name}(", items, ")")

    def _format_reference(self, kind: object, fields: Sequence[object]) -> str:
        if kind == "handle" and len(fields) > 1 and type(fields[0]) is int:
            name = escape_unprintable(str(fields[1]))
            return f"<{name}>" if fields[0] in self.pooled_handles else format_id_token(name, fields[0])
        return escape_unprintable(f"<{' '.join(map(str, [kind] if kind == 'stream' else [kind, *fields]))}>")


def is_text(content: bytes) -> bool:
    try:
        return "\0" not in content.decode()
    except UnicodeDecodeError:
        return False


def describe_binary(size: int, digest: str) -> Verbatim:
    return Verbatim(f"<{size} bytes, sha256 {digest}>")


def indent_lines(lines: Iterable[str]) -> Lines:
    return [f"  {line}" for line in lines]


def _format_container(opening: str, formatted_items: Iterable[Lines], closing: str) -> Lines:
    """Join the items on one line if they fit, and otherwise put each on its own lines."""
    items = list(formatted_items)
    if all(len(item) == 1 for item in items):
        line = ", ".join(item[0] for item in items)
        if len(items) < 2 or len(strip_identities(line)) <= _MAX_LINE_LENGTH:
            return [opening + line + closing]
    if len(items) == 1 and opening != "{":
        return [opening + items[0][0], *items[0][1:-1], items[0][-1] + closing]
    return [opening, *indent_lines(line for item in items for line in [*item[:-1], f"{item[-1]},"]), closing]


def _get_sort_key(lines: Lines) -> str:
    return strip_identities("\n".join(lines))


def _format_class_name(name: object) -> str:
    return escape_unprintable(str(name).removeprefix("builtins/").replace("/", "."))


def _format_big_integer(digits: Any) -> str:
    try:
        return str(int(digits, 16))
    except (TypeError, ValueError):  # exceeds Python's limit for int-to-str conversion
        return escape_unprintable(str(digits))
