"""Packs and unpacks msgpack payloads as trees, in which no application class is instantiated."""

from collections.abc import Callable
from typing import Any, Final, TypeAlias

import msgpack

from shadowcap._codec import tags
from shadowcap._codec.tags import Tag
from shadowcap._errors import JournalError, ShadowcapError
from shadowcap._interrupts import reraise_interrupt
from shadowcap._native import lib

MAX_DEPTH: Final[int] = lib.SC_MAX_DEPTH
MAX_SIZE: Final = 1 << 30

# A payload of this size can neither exceed MAX_DEPTH nor allocate much memory.
SMALL_PAYLOAD_BYTES: Final = MAX_DEPTH
TAG_BYTE: Final = 0xC7  # Every tag starts with it.

SCALAR_TYPES: Final = frozenset({type(None), bool, int, float, str, bytes})

# A caller pops a packer for exclusive use, so that a finalizer or signal handler cannot re-enter it.
PACKER_POOL: Final[list[msgpack.Packer]] = []

_get_shape_flags = lib.sc_get_shape
_unpackb = msgpack.unpackb
_SHAPE_INVALID: Final[int] = lib.SC_SHAPE_INVALID
_SHAPE_TAGGED: Final[int] = lib.SC_SHAPE_TAGGED


# An unpacked payload. A map key is a scalar or a TaggedNode.
Tree: TypeAlias = "bool | int | float | str | bytes | list[Tree] | dict[Tree, Tree] | TaggedNode | None"


class TaggedNode:
    """A tagged value in a tree. It hashes by identity, so any node can be a map key."""

    __slots__ = ("parts", "tag")

    def __init__(self, tag: Tag, parts: list[Tree]) -> None:
        self.tag = tag
        self.parts = parts

    def __repr__(self) -> str:
        return f"TaggedNode({self.tag.name}, {self.parts!r})"

    @property
    def metadata(self) -> list[Tree]:
        return self.parts[: self.tag.metadata_count]

    @property
    def contents(self) -> list[Tree]:
        return self.parts[self.tag.metadata_count :]

    def with_contents(self, contents: list[Tree]) -> "TaggedNode":
        return TaggedNode(self.tag, self.metadata + contents)


def create_packer() -> msgpack.Packer:
    return msgpack.Packer(strict_types=True, buf_size=4096)


def pack_plain(value: object) -> bytes:
    """Pack a value that is known to contain only None, numbers, str, bytes, lists and dicts."""
    packer = PACKER_POOL.pop() if PACKER_POOL else create_packer()
    packed: bytes = packer.pack(value)
    if len(packed) < 65536:  # a packer keeps its largest buffer
        PACKER_POOL.append(packer)
    return packed


def pack_tree(value: object) -> bytes:
    """Pack a tree, in which an int may have any size."""
    packer = msgpack.Packer(
        default=_to_tagged_list, strict_types=True, unicode_errors="surrogatepass", buf_size=512
    )
    packed: bytes = packer.pack(value)
    return packed


def unpack_tree(data: bytes) -> Any:
    """Return the `Tree` for `data`, without looking up any class. Raise JournalError if it is malformed.

    As with `json.loads`, the result is untyped because most callers know the payload's schema.
    """
    return unpack_with(data, _to_node)


def unpack_with(data: bytes, build: Callable[[list[Any]], object]) -> Any:
    """Unpack with `build` applied to each array, innermost first, if any array is tagged."""
    shape = _get_shape_flags(data, len(data))
    if shape & _SHAPE_INVALID:
        raise JournalError(f"a recorded value is malformed, or nested more than {MAX_DEPTH} deep")
    try:
        if not shape & _SHAPE_TAGGED:
            return _unpackb(data, strict_map_key=False, unicode_errors="surrogatepass")
        return _unpackb(
            data, strict_map_key=False, unicode_errors="surrogatepass", ext_hook=_get_tag, list_hook=build
        )
    except ShadowcapError:
        raise
    except Exception as error:
        reraise_interrupt(error)
        raise JournalError(f"a recorded value cannot be rebuilt ({type(error).__name__})") from error


def to_bytes(text: str | bytes) -> bytes:
    return text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text


def to_text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _get_tag(code: int, _: bytes) -> Tag:
    if code not in tags.BY_CODE:
        raise JournalError(f"a recorded value has the unknown tag {code}; a newer shadowcap may read it")
    return tags.BY_CODE[code]


def _to_tagged_list(value: TaggedNode | int) -> list[object]:
    """The packer's `default` hook, which receives nodes and ints wider than 64 bits."""
    return [tags.BIG_INT.marker, hex(value)] if isinstance(value, int) else [value.tag.marker, *value.parts]


def _to_node(items: list[Any]) -> Tree:
    if not items or type(items[0]) is not Tag:
        return items
    tag = items.pop(0)
    if tag.part_count is not None and tag.part_count != len(items):
        raise JournalError(f"a recorded {tag.name} has {len(items)} parts instead of {tag.part_count}")
    return TaggedNode(tag, items)
