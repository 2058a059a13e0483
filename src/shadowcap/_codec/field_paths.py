"""Parses field paths such as `items[*].quantity`, and removes the selected fields from trees."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Final

from shadowcap._codec import tags
from shadowcap._codec.msgpack_io import TaggedNode, Tree
from shadowcap._lazy import LazyPattern

_ANY_KEY: Final = object()
_ANY_DEPTH: Final = object()
IGNORED: Final = TaggedNode(tags.ELLIPSIS, [])  # Preserves the indexes of the items after an ignored one.

_STEP_PATTERN: Final = LazyPattern(
    r"""\[(?:(?P<index>[0-9]+)|(?P<any>\*)|"(?P<double>[^"]*)"|'(?P<single>[^']*)')\]"""
    r"""|\.(?P<name>\*\*?|[^.\[\]*\s](?:[^.\[\]*]*[^.\[\]*\s])?)"""
)
_PLAIN_NAME: Final = LazyPattern(r"[\w-]+")

PathSteps = tuple[object, ...]


class FieldPaths:
    """A set of parsed patterns, relative to one value. `is_match` is true if a pattern selects that value."""

    __slots__ = ("_suffixes", "is_match")

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        if isinstance(patterns, str):
            patterns = [patterns]
        self._set_suffixes([_parse_path(pattern) for pattern in patterns])

    def __bool__(self) -> bool:
        return bool(self._suffixes)

    def descend_into(self, key: object) -> "FieldPaths | None":
        """Return the patterns relative to the child `key`, or None. The key of a set item is None."""
        name = get_key_name(key)
        if name is not None:
            key = name
        suffixes = []
        for suffix in self._suffixes:
            if suffix and suffix[0] is _ANY_DEPTH:
                suffixes.append(suffix)
            elif suffix and (suffix[0] is _ANY_KEY or _is_step_match(suffix[0], key)):
                suffixes.append(suffix[1:])
        if not suffixes:
            return None
        child_paths = FieldPaths.__new__(FieldPaths)
        child_paths._set_suffixes(suffixes)
        return child_paths

    def _set_suffixes(self, suffixes: list[PathSteps]) -> None:
        self._suffixes = {
            *suffixes,
            *(suffix[1:] for suffix in suffixes if suffix and suffix[0] is _ANY_DEPTH),
        }
        self.is_match = () in self._suffixes


def _is_step_match(step: object, key: object) -> bool:
    return type(step) is type(key) and step == key


def _parse_path(pattern: str) -> PathSteps:
    text = pattern if pattern.startswith("[") else f".{pattern}"
    steps: list[object] = []
    position = 0
    while position < len(text) and (match := _STEP_PATTERN().match(text, position)):
        kind, position = match.lastgroup or "", match.end()
        step = {"*": _ANY_KEY, "**": _ANY_DEPTH}.get(match[kind]) if kind in ("name", "any") else None
        steps.append(step or (int(match[kind]) if kind == "index" else match[kind]))
    has_repeated_globstar = any(left is right is _ANY_DEPTH for left, right in pairwise(steps))
    if position < len(text) or steps[-1] is _ANY_DEPTH or has_repeated_globstar:
        raise ValueError(
            f"{pattern!r} is not a field path; write one like 'items[*].quantity' or '**.trace_id'"
        )
    return tuple(steps)


def get_key_name(key: object) -> str | None:
    """Return the text of a key that is a str, bytes, or a subclass or enum of those; otherwise None."""
    if type(key) is TaggedNode and key.tag in (tags.SUBCLASS, tags.ENUM):
        key = key.contents[0]
    if type(key) is bytes:
        return key.decode("utf-8", "replace")
    return key if type(key) is str else None


def join_path(path: str, key: str | int) -> str:
    """Return the field path of `key` inside `path`."""
    if isinstance(key, int):
        return f"{path}[{key}]"
    if _PLAIN_NAME().fullmatch(key):
        return f"{path}.{key}" if path else key
    return f"{path}[{key!r}]"


def remove_fields(value: Tree, ignore: FieldPaths | None) -> Tree:
    """Return the tree `value` without the fields that `ignore` selects."""
    if not ignore:
        return value
    if type(value) is dict:
        entries = ((key, item, ignore.descend_into(key)) for key, item in value.items())
        return {
            key: remove_fields(item, child_paths)
            for key, item, child_paths in entries
            if not (child_paths and child_paths.is_match)
        }
    if type(value) is list:
        return _remove_items(value, range(len(value)), ignore)
    if type(value) is not TaggedNode or value.tag.shape == tags.ATOM:
        return value
    contents = value.contents
    if value.tag.shape == tags.WRAPPER:
        return value.with_contents([remove_fields(part, ignore) for part in contents])
    keys = range(len(contents)) if value.tag.shape == tags.SEQUENCE else [None] * len(contents)
    return value.with_contents(_remove_items(contents, keys, ignore))


def _remove_items(items: list[Tree], keys: Iterable[int | None], ignore: FieldPaths) -> list[Tree]:
    remaining = [
        IGNORED if child_paths and child_paths.is_match else remove_fields(item, child_paths)
        for item, child_paths in zip(items, map(ignore.descend_into, keys), strict=True)
    ]
    while remaining and remaining[-1] is IGNORED:
        remaining.pop()
    return remaining
