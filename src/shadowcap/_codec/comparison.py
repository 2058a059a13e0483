"""Compares recorded and live trees: by a hashable canonical key, or by listing their differences."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import compress, count, zip_longest
from operator import ne
from typing import Any, Final, NamedTuple, TypeAlias

from shadowcap._codec import tags
from shadowcap._codec.codecs.exceptions import MESSAGE_FIELD
from shadowcap._codec.codecs.pydantic import MESSAGE_SOURCE_FIELDS
from shadowcap._codec.field_paths import FieldPaths, get_key_name, join_path, remove_fields
from shadowcap._codec.formatting import escape_unprintable, format_tree
from shadowcap._codec.msgpack_io import TaggedNode, Tree, to_bytes
from shadowcap._codec.placeholders import (
    FIRST_WILDCARD_INT,
    MIN_PLACEHOLDER_LENGTH,
    MUST_MATCH_PATTERN,
    PLACEHOLDER_INTS,
    PLACEHOLDER_PATTERN,
    WILDCARD_INTS,
    WILDCARD_PATTERN,
)
from shadowcap._lazy import LazyPattern

_MEMORY_ADDRESS: Final = LazyPattern(r" at 0x[0-9a-f]+")


def get_comparison_key(tree: Any, ignore: FieldPaths | None = None) -> Hashable:
    """Return the canonical key of `tree` without the fields that `ignore` selects."""
    return get_canonical_key(remove_fields(tree, ignore))


def get_canonical_key(value: Tree) -> Hashable:
    """Return a hashable key. Two trees have equal keys exactly if they are equivalent.

    Types are significant. The order of map entries and set members, and wildcard numbers, are not.
    """
    if type(value) is str or type(value) is bytes:
        return value if len(value) < MIN_PLACEHOLDER_LENGTH else _get_text_key(value)
    if type(value) is int:
        return FIRST_WILDCARD_INT if value in WILDCARD_INTS else value
    if type(value) is dict:
        return _get_multiset_key(
            list(zip(map(get_canonical_key, value), map(get_canonical_key, value.values()), strict=True))
        )
    if type(value) is list:
        return (list, *map(get_canonical_key, value))
    if type(value) is TaggedNode:
        return _get_node_key(normalize_node(value))
    if type(value) is float:
        return ("float", value.hex())
    return ("bool", value) if type(value) is bool else None


def normalize_node(node: TaggedNode) -> TaggedNode:
    """Drop what may differ between equivalent exceptions: base classes and memory addresses.

    Format 1 stores neither a zone's key nor a ValidationError's details, so those are dropped too.
    """
    if node.tag is tags.VARIABLE_ZONE:
        return TaggedNode(tags.OTHER_ZONE, node.parts[:3])
    if node.tag is not tags.EXCEPTION:
        return node
    name, _, fields = node.parts
    if type(name) is str and name in MESSAGE_SOURCE_FIELDS and type(fields) is dict:
        fields = {field: value for field, value in fields.items() if field not in MESSAGE_SOURCE_FIELDS[name]}
    if type(fields) is dict and type(message := fields.get(MESSAGE_FIELD)) is str:
        fields = fields | {MESSAGE_FIELD: _MEMORY_ADDRESS().sub("", message)}
    return TaggedNode(node.tag, [name, None, fields])


def _get_text_key(text: str | bytes) -> Hashable:
    chunks = WILDCARD_PATTERN().split(to_bytes(text))
    return text if len(chunks) == 1 else (type(text), *chunks[::2])


def _get_node_key(node: TaggedNode) -> Hashable:
    if node.tag is tags.OPAQUE:
        return object()
    if node.tag.shape == tags.UNORDERED:
        return (node.tag, _get_multiset_key(list(map(get_canonical_key, node.parts))))
    return (node.tag, *map(get_canonical_key, node.parts))


def _get_multiset_key(items: list[Hashable]) -> Hashable:
    distinct = frozenset(items)
    # Wildcards and NaNs can give distinct items equal keys, and then their count matters.
    return distinct if len(distinct) == len(items) else (Counter, frozenset(Counter(items).items()))


_TEXT_TYPES: Final = (str, bytes)
_MAX_VALUE_WIDTH: Final = 60
_CONTEXT_LENGTH: Final = 20  # characters of a long string that are shown before its first difference


class _Absent:
    """The side of a comparison that lacks the field."""


_ABSENT: Final = _Absent()

_Side: TypeAlias = "Tree | _Absent"
_Entry = tuple[Tree, Tree]  # a key and its value, or a set member and None


class Difference(NamedTuple):
    """A field path, with its recorded and live values formatted for display."""

    path: str
    recorded: str
    now: str


def find_differences(
    recorded_tree: Any, live_tree: Any, ignore: FieldPaths | None = None
) -> list[Difference]:
    """Return the differences outside `ignore`. The list is empty exactly if the trees match."""
    comparison = _TreeComparison()
    comparison.compare_values("", remove_fields(recorded_tree, ignore), remove_fields(live_tree, ignore))
    return [Difference(path, *_format_pair(recorded, live)) for path, recorded, live in comparison.mismatches]


def find_wildcard_matches(recorded_tree: Tree, live_tree: Tree) -> list[tuple[bytes, bytes]]:
    """Return each wildcard of `recorded_tree` with the text at its position in `live_tree`."""
    comparison = _TreeComparison()
    comparison.compare_values("", recorded_tree, live_tree)
    return comparison.wildcard_matches


def find_opaque_paths(tree: Any, ignore: FieldPaths | None = None) -> list[tuple[str, str]]:
    """Return the field path and the description of each opaque marker outside `ignore`."""
    return list(_iter_opaque_paths("", remove_fields(tree, ignore)))


def _iter_opaque_paths(path: str, value: Tree) -> Iterator[tuple[str, str]]:
    if type(value) is dict:
        for key, item in value.items():
            yield from _iter_opaque_paths(path, key)
            yield from _iter_opaque_paths(_get_key_path(path, key), item)
    elif type(value) is list:
        for index, item in enumerate(value):
            yield from _iter_opaque_paths(join_path(path, index), item)
    elif type(value) is TaggedNode and value.tag is tags.OPAQUE:
        yield path, escape_unprintable(str(value.parts[0]))
    elif type(value) is TaggedNode and value.tag.shape == tags.SEQUENCE:
        yield from _iter_opaque_paths(path, value.parts)
    elif type(value) is TaggedNode:
        for part in value.parts:
            yield from _iter_opaque_paths(f"{path}[*]" if value.tag.shape == tags.UNORDERED else path, part)


def _get_key_path(path: str, key: Tree) -> str:
    name = key if type(key) is int else get_key_name(key)
    return f"{path}[{format_tree(key, _MAX_VALUE_WIDTH)}]" if name is None else join_path(path, name)


class _TreeComparison:
    """Traverses two trees, and collects their mismatches and the live values that match wildcards."""

    def __init__(self) -> None:
        self.mismatches: list[tuple[str, _Side, _Side]] = []
        self.wildcard_matches: list[tuple[bytes, bytes]] = []

    def compare_values(self, path: str, recorded: _Side, live: _Side) -> None:
        if type(recorded) is not type(live):
            self.mismatches.append((path, recorded, live))
        elif type(recorded) is dict and type(live) is dict:
            self.compare_maps(path, recorded, live)
        elif type(recorded) is list and type(live) is list:
            self.compare_items(path, recorded, live)
        elif type(recorded) is TaggedNode and type(live) is TaggedNode:
            self.compare_nodes(path, normalize_node(recorded), normalize_node(live))
        elif not self.is_scalar_match(recorded, live):
            self.mismatches.append((path, recorded, live))

    def compare_items(self, path: str, recorded: list[Tree], live: list[Tree]) -> None:
        for index, pair in enumerate(zip_longest(recorded, live, fillvalue=_ABSENT)):
            self.compare_values(join_path(path, index), *pair)

    def compare_maps(self, path: str, recorded: dict[Tree, Tree], live: dict[Tree, Tree]) -> None:
        for recorded_entry, live_entry in self.pair_entries(list(recorded.items()), list(live.items())):
            key, _ = recorded_entry or live_entry or (None, None)
            self.compare_values(
                _get_key_path(path, key),
                recorded_entry[1] if recorded_entry else _ABSENT,
                live_entry[1] if live_entry else _ABSENT,
            )

    def compare_nodes(self, path: str, recorded: TaggedNode, live: TaggedNode) -> None:
        tag = recorded.tag
        if (
            tag is not live.tag
            or tag is tags.OPAQUE
            or get_canonical_key(recorded.metadata) != get_canonical_key(live.metadata)
        ):
            self.mismatches.append((path, recorded, live))
        elif tag.shape == tags.SEQUENCE:
            self.compare_items(path, recorded.parts, live.parts)
        elif tag.shape == tags.UNORDERED:
            pairs = self.pair_entries(
                [(item, None) for item in recorded.parts], [(item, None) for item in live.parts]
            )
            for recorded_entry, live_entry in pairs:
                if recorded_entry is None or live_entry is None:
                    self.mismatches.append(
                        (
                            f"{path}[*]",
                            recorded_entry[0] if recorded_entry else _ABSENT,
                            live_entry[0] if live_entry else _ABSENT,
                        )
                    )
        else:
            for pair in zip(recorded.contents, live.contents, strict=True):
                self.compare_values(path, *pair)

    def pair_entries(
        self, recorded: list[_Entry], live: list[_Entry]
    ) -> Iterator[tuple[_Entry | None, _Entry | None]]:
        """Pair (key, value) entries by their keys: equal keys first, then those that a wildcard matches."""
        unpaired: dict[Hashable, list[_Entry]] = {}
        for entry in live:
            unpaired.setdefault(get_canonical_key(entry[0]), []).append(entry)
        unmatched = []
        for entry in recorded:
            counterpart = self.pop_match(entry, unpaired.get(get_canonical_key(entry[0]), []))
            if counterpart is None:
                unmatched.append(entry)
            else:
                yield entry, counterpart
        remaining = [entry for entries in unpaired.values() for entry in entries]
        for entry in unmatched:
            yield entry, self.pop_match(entry, remaining) if _may_contain_wildcard(entry[0]) else None
        for entry in remaining:
            yield None, entry

    def pop_match(self, entry: _Entry, candidates: list[_Entry]) -> _Entry | None:
        """Remove and return a candidate whose key matches; of several, one whose value matches too."""
        matching_indexes = [index for index, other in enumerate(candidates) if _is_match(entry[0], other[0])]
        if not matching_indexes:
            return None
        best = (
            index
            for index in matching_indexes
            if len(matching_indexes) > 1 and _is_match(entry[1], candidates[index][1])
        )
        counterpart = candidates.pop(next(best, matching_indexes[0]))
        self.compare_values("", entry[0], counterpart[0])
        return counterpart

    def is_scalar_match(self, recorded: _Side, live: _Side) -> bool:
        if isinstance(recorded, _TEXT_TYPES) and isinstance(live, _TEXT_TYPES):
            return self.is_text_match(to_bytes(recorded), to_bytes(live))
        if type(recorded) is int and type(live) is int and recorded in WILDCARD_INTS:
            self.wildcard_matches.append((b"%d" % recorded, b"%d" % live))
            return live in WILDCARD_INTS or live not in PLACEHOLDER_INTS
        return (
            recorded.hex() == live.hex()
            if type(recorded) is float and type(live) is float
            else recorded == live
        )

    def is_text_match(self, recorded: bytes, live: bytes) -> bool:
        chunks = WILDCARD_PATTERN().split(recorded)
        if len(chunks) == 1:
            return recorded == live
        live_chunks = WILDCARD_PATTERN().split(live)
        wildcard_values = (
            live_chunks[1::2]
            if live_chunks[::2] == chunks[::2]
            else _extract_wildcard_values(chunks[::2], live)
        )
        if wildcard_values is None:
            return False
        self.wildcard_matches += zip(chunks[1::2], wildcard_values, strict=True)
        return True


def _is_match(recorded: Tree, live: Tree) -> bool:
    comparison = _TreeComparison()
    comparison.compare_values("", recorded, live)
    return not comparison.mismatches


def _may_contain_wildcard(key: Tree) -> bool:
    if isinstance(key, _TEXT_TYPES):
        return bool(WILDCARD_PATTERN().search(to_bytes(key)))
    if type(key) is TaggedNode:
        return any(map(_may_contain_wildcard, key.parts))
    if type(key) is dict:
        return any(map(_may_contain_wildcard, [*key, *key.values()]))
    if type(key) is list:
        return any(map(_may_contain_wildcard, key))
    return type(key) is int and key in WILDCARD_INTS


def _extract_wildcard_values(literals: list[bytes], live: bytes) -> list[bytes] | None:
    """Return the text between the `literals` in `live`, or None if a wildcard cannot match it."""
    first, *middle, last = literals
    if not live.startswith(first) or not live.endswith(last):
        return None
    wildcard_values, start, end = [], len(first), len(live) - len(last)
    for literal in middle:
        index = live.find(literal, start + 1, end)
        if index < 0:
            return None
        wildcard_values.append(live[start:index])
        start = index + len(literal)
    wildcard_values.append(live[start:end])
    is_entire_text = not any(literals)
    return (
        wildcard_values
        if all(_is_valid_wildcard_value(wildcard_value, is_entire_text) for wildcard_value in wildcard_values)
        else None
    )


def _is_valid_wildcard_value(wildcard_value: bytes, is_entire_text: bool) -> bool:
    if not wildcard_value or MUST_MATCH_PATTERN().search(wildcard_value):
        return False
    # If redaction has delimited the live secret, adjacent text, such as another parameter, is a change.
    return (
        is_entire_text
        or not PLACEHOLDER_PATTERN().search(wildcard_value)
        or bool(WILDCARD_PATTERN().fullmatch(wildcard_value))
    )


def _format_pair(recorded: _Side, live: _Side) -> tuple[str, str]:
    if type(recorded) is type(live) and isinstance(recorded, _TEXT_TYPES) and isinstance(live, _TEXT_TYPES):
        mismatch_indexes = compress(count(), map(ne, recorded, live))
        start = next(mismatch_indexes, min(len(recorded), len(live))) - _CONTEXT_LENGTH
        if start > 0 and max(len(recorded), len(live)) > _MAX_VALUE_WIDTH - 3:
            return (
                f"...{format_tree(recorded[start:], _MAX_VALUE_WIDTH)}",
                f"...{format_tree(live[start:], _MAX_VALUE_WIDTH)}",
            )
    return _format_side(recorded), _format_side(live)


def _format_side(value: _Side) -> str:
    return "absent" if isinstance(value, _Absent) else format_tree(value, _MAX_VALUE_WIDTH)
