"""Serializes values to msgpack payloads.

The fast path lets msgpack traverse the value. The general path converts it in Python first, and also handles
sets, exceptions, references, cycles and unencodable objects.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from gc import get_referents
from itertools import islice
from typing import Any, Final

import msgpack

from shadowcap._codec import tags
from shadowcap._codec.codecs.plain_objects import BACK_REFERENCE_KIND, is_plain_class, is_safe_to_store
from shadowcap._codec.codecs.stdlib import EncodingPlan
from shadowcap._codec.introspection import format_class_name, get_class_name
from shadowcap._codec.msgpack_io import MAX_DEPTH, MAX_SIZE, PACKER_POOL, SCALAR_TYPES, TaggedNode, pack_tree
from shadowcap._codec.registry import get_encoding_plan
from shadowcap._codec.sizes import (
    OVERSIZED,
    OversizedPayload,
    estimate_size,
    exceeds_limit,
    get_shallow_size,
    size_limit,
)
from shadowcap._codec.substitutes import Reference
from shadowcap._interrupts import reraise_interrupt
from shadowcap._native import lib

_MAX_SAMPLE_BYTES: Final = 1 << 20
_SAMPLE_ITEM_COST: Final = 256  # so a sample has about 4,000 items
_MAX_SAMPLE_DEPTH: Final = 16
_MAX_SAMPLE_ITEMS: Final = 256
_MAX_SAMPLE_TEXT_LENGTH: Final = 16 << 10
_MIN_SAMPLE_TEXT_LENGTH: Final = 512


def create_oversized(value: object) -> OversizedPayload:
    """Return the marker for a value above the size limit, with a sample from which to register secrets."""
    oversized = OversizedPayload(OVERSIZED)
    oversized.sample = pack_tree(_ValueSampler().truncate_value(value, 0))
    return oversized


class _ValueSampler:
    """Truncates every container and string, so that a small field beside a huge one is kept."""

    def __init__(self) -> None:
        self._remaining_size = _MAX_SAMPLE_BYTES

    def truncate_value(self, value: Any, depth: int) -> object:
        cls = type(value)
        self._remaining_size -= _SAMPLE_ITEM_COST
        if cls is str or cls is bytes:
            text = value[: _MAX_SAMPLE_TEXT_LENGTH if self._remaining_size > 0 else _MIN_SAMPLE_TEXT_LENGTH]
            self._remaining_size -= len(text)
            return text
        if cls in SCALAR_TYPES:
            return value
        # Keep the containers nearest the root even after the sample's budget is exhausted.
        if depth > (_MAX_SAMPLE_DEPTH if self._remaining_size > 0 else 1):
            return None
        if issubclass(cls, dict):
            items = list(islice(dict.items(value), _MAX_SAMPLE_ITEMS))
            return {
                key[:256]: self.truncate_value(item, depth + 1) for key, item in items if type(key) is str
            }
        if cls is list or cls is tuple:
            return [self.truncate_value(item, depth + 1) for item in value[:_MAX_SAMPLE_ITEMS]]
        plan = get_encoding_plan(value)
        if plan is None or get_shallow_size(value) > _MAX_SAMPLE_BYTES:
            return None
        parts = islice(plan[1](value), _MAX_SAMPLE_ITEMS)
        return [plan[0].marker, *(self.truncate_value(part, depth + 1) for part in parts)]


ReferenceFactory = Callable[[Any], Reference | EncodingPlan | None]

MAX_ITEMS: Final = 20_000_000

_MAX_PARAMETERS: Final = 256
_LARGE_PAYLOAD_BYTES: Final[int] = lib.SC_LARGE_PAYLOAD
# Each container counts as this many items, so that a graph of shared empty lists hits MAX_ITEMS in seconds.
_CONTAINER_ITEM_COST: Final = 4
_MIN_MEMOIZED_ITEMS: Final = 256
_SAMPLING_INTERVAL: Final = 61  # a prime, to avoid aliasing with a periodic structure
_MIN_SAMPLE_COUNT: Final = 256

_TUPLE_MARKER: Final = tags.TUPLE.marker
_are_scalars: Final = SCALAR_TYPES.issuperset
_CONTAINER_TYPES: Final = frozenset({list, tuple, dict})
_PLAIN_TYPES: Final = SCALAR_TYPES | _CONTAINER_TYPES
_BUFFER_FREE_CLASS_NAMES: Final = frozenset(
    [
        "decimal/Decimal",
        "uuid/UUID",
        *(f"datetime/{name}" for name in ("date", "datetime", "time", "timedelta")),
    ]
)
_GENERAL_PATH_TAGS: Final = (tags.EXCEPTION, tags.OPAQUE)
_get_shape_flags: Final = lib.sc_get_shape
_SHAPE_INVALID: Final[int] = lib.SC_SHAPE_INVALID
_SHAPE_BIN: Final[int] = lib.SC_SHAPE_BIN
_SHAPE_TAGGED: Final[int] = lib.SC_SHAPE_TAGGED
_TAG_PREFIX: Final = b"\xc7\x00"


class _Unencodable(Exception):
    """Aborts the encoding of one argument, because continuing might not terminate."""


class _LimitExceeded(Exception):
    """Aborts the encoding of the entire value, which exceeds the limit set by `limit_size`."""


def encode(value: object, create_reference: ReferenceFactory | None = None) -> tuple[bytes, bool]:
    """Return a packed snapshot of `value`, and whether any part of it is opaque.

    `create_reference` is called for each object without a codec. If it returns None, the object is opaque.
    Only an exception from a signal handler propagates.
    """
    packed = try_pack_data(value)
    return (packed, False) if packed is not None else _encode_general(value, create_reference)


def try_pack_data(value: object) -> bytes | None:
    """Pack `value` on the fast path. Return None if it needs the general path."""
    limit = size_limit.get(MAX_SIZE)
    size = estimate_size(limit, value)
    if size > limit:
        return None
    try:
        packer = _fast_packer_pool.pop()
    except IndexError:
        packer = _FastPacker()
    packer.tag_count, packer.remaining_size = 0, limit - size
    try:
        packed: bytes = packer.pack(value)
    except _Unencodable:
        if (
            packer.tag_count < _SAMPLING_INTERVAL
            and size < _LARGE_PAYLOAD_BYTES
            and packer.remaining_size >= 0
        ):
            _fast_packer_pool.append(packer)
        return None
    except Exception as error:
        reraise_interrupt(error)
        return None
    packer.sampled.clear()
    shape = _get_shape_flags(packed, len(packed))
    # A surplus tag prefix is the application's own ExtType.
    needs_general_path = shape and (
        shape & _SHAPE_INVALID
        or (shape & _SHAPE_TAGGED and packed.count(_TAG_PREFIX) > packer.tag_count)
        or (shape & _SHAPE_BIN and not _has_only_bytes_buffers(value))
    )
    if len(packed) < _LARGE_PAYLOAD_BYTES:
        _fast_packer_pool.append(packer)
    else:
        PACKER_POOL.clear()  # The pooled packer that first tried this value has a buffer of its size.
    return None if needs_general_path or len(packed) > limit else packed


def is_valid_encoding(value: object, packed: bytes) -> bool:
    """Return whether `packed`, from a packer without hooks, equals what `encode(value)` would produce."""
    shape = _get_shape_flags(packed, len(packed))
    is_altered = shape & (_SHAPE_INVALID | _SHAPE_TAGGED) or (
        shape & _SHAPE_BIN and not _has_only_bytes_buffers(value)
    )
    return not is_altered and len(packed) <= MAX_SIZE


class _FastPacker:
    """A reusable packer whose `default` hook splits one tagged value at a time."""

    __slots__ = ("pack", "remaining_size", "sampled", "tag_count")

    def __init__(self) -> None:
        self.tag_count = self.remaining_size = 0
        self.sampled: dict[int, object] = {}  # by id
        self.pack = msgpack.Packer(default=self._split_value, strict_types=True, buf_size=1024).pack

    def _split_value(self, value: object) -> list[object]:
        self.tag_count += 1
        if type(value) is tuple:
            return [_TUPLE_MARKER, *value]
        plan = get_encoding_plan(value)
        if plan is None or plan[0] in _GENERAL_PATH_TAGS or plan[0].shape == tags.UNORDERED:
            raise _Unencodable
        if get_shallow_size(value) > self.remaining_size:
            raise _Unencodable
        parts = [plan[0].marker, *plan[1](value)]
        self.remaining_size -= estimate_size(self.remaining_size, parts)
        if self.remaining_size < 0 or (
            not self.tag_count % _SAMPLING_INTERVAL and self._is_repetitive(value)
        ):
            raise _Unencodable
        return parts

    def _is_repetitive(self, value: object) -> bool:
        """Detect a graph of shared objects, which `_ValueEncoder` measures without expanding it."""
        self.sampled[id(value)] = value
        return self.tag_count // _SAMPLING_INTERVAL > _MIN_SAMPLE_COUNT + 16 * len(self.sampled)


_fast_packer_pool: Final[list[_FastPacker]] = []


def _has_only_bytes_buffers(value: object) -> bool:
    """Return False if `value` may contain a bytearray or a memoryview, which msgpack packs like bytes.

    `gc.get_referents` lists the items of each level without a Python loop.
    """
    level = [value]
    for _ in range(MAX_DEPTH):
        classes = set(map(type, level))
        if other_classes := classes - _PLAIN_TYPES:
            if not _BUFFER_FREE_CLASS_NAMES.issuperset(map(get_class_name, other_classes)):
                return False
            level = [item for item in level if type(item) in _CONTAINER_TYPES]
        if classes.isdisjoint(_CONTAINER_TYPES):
            return True
        level = get_referents(*level)
    return False


def _encode_general(value: object, create_reference: ReferenceFactory | None) -> tuple[bytes, bool]:
    limit = size_limit.get(MAX_SIZE)
    encoder = _ValueEncoder(create_reference, limit)
    try:
        if exceeds_limit(value):
            raise _LimitExceeded
        packed = pack_tree(encoder.convert_payload(value))
        if limit < min(len(packed), MAX_SIZE):
            raise _LimitExceeded
        if len(packed) > MAX_DEPTH and lib.sc_get_shape(packed, len(packed)) & lib.SC_SHAPE_INVALID:
            raise _Unencodable("nested too deeply")
        if len(packed) > _LARGE_PAYLOAD_BYTES:
            PACKER_POOL.clear()  # The pooled packer that first tried this value has a buffer of its size.
        if create_reference and encoder.instance_count and not is_safe_to_store(packed):
            return _encode_general(value, partial(_create_non_object_reference, create_reference))
        return packed, encoder.has_opaque
    except _LimitExceeded:
        return _pack_oversized(value), True
    except Exception as error:
        PACKER_POOL.clear()
        return pack_tree([tags.OPAQUE.marker, _describe_failure(value, error)]), True


def _create_non_object_reference(create_reference: ReferenceFactory, value: object) -> Reference | None:
    """Call `create_reference`, but leave each plain object opaque."""
    reference = create_reference(value)
    return reference if isinstance(reference, Reference) and reference.kind != BACK_REFERENCE_KIND else None


def _pack_oversized(value: object) -> bytes:
    try:
        return create_oversized(value)
    except Exception as error:  # raised by a codec while sampling
        reraise_interrupt(error)
        return OVERSIZED


def _describe_failure(value: object, error: Exception) -> str:
    reraise_interrupt(error)
    # Any other exception's message may quote the value, and therefore a secret.
    reason = str(error) if type(error) is _Unencodable else f"encoding raised {type(error).__name__}"
    return f"{format_class_name(get_class_name(type(value)))}: {reason}"


class _ValueEncoder:
    """Converts one value into lists, dicts and scalars that msgpack can pack directly."""

    __slots__ = (
        "ancestor_ids",
        "create_reference",
        "has_opaque",
        "instance_count",
        "is_stubbing",
        "item_count",
        "limit",
        "memo",
        "size",
    )

    def __init__(self, create_reference: ReferenceFactory | None, limit: int) -> None:
        self.create_reference = create_reference
        self.limit = limit
        # By id and `is_stubbing`: a large value, its converted form, its size and its item count.
        self.memo: dict[tuple[int, bool], tuple[object, object, int, int]] = {}
        self.ancestor_ids: set[int] = set()
        self.item_count = self.size = self.instance_count = 0
        self.has_opaque = self.is_stubbing = False

    def convert_payload(self, value: Any) -> object:
        """Convert each entry of an arguments dict separately, so that an unencodable one can be ignored."""
        if type(value) is not dict or len(value) > _MAX_PARAMETERS:
            return self.convert_value(value)
        self.ancestor_ids.add(id(value))
        return {
            name if type(name) is str else self.convert_key(name): self.convert_or_mark(item)
            for name, item in value.copy().items()
        }

    def convert_or_mark(self, value: object) -> object:
        """Convert `value`, or return an opaque or stub marker if it is unencodable."""
        size = self.size
        try:
            return self.convert_value(value)
        except (_Unencodable, RecursionError) as error:
            self.size = size
            return self.create_marker(value, _describe_failure(value, error))

    def convert_value(self, value: Any) -> object:
        cls: type = type(value)
        if cls is str or cls is bytes:
            self.size += len(value)
            if self.size > self.limit:
                raise self.create_size_error()
            return value
        if cls in SCALAR_TYPES:
            return value
        if self.memo and (memo_entry := self.memo.get((id(value), self.is_stubbing))):
            self.add_size(memo_entry[2], memo_entry[3])
            return memo_entry[1]
        size, item_count, instance_count = self.size, self.item_count, self.instance_count
        if (cls is tuple or cls is list or cls is dict) and size + len(value) > self.limit:
            raise self.create_size_error()
        if cls is tuple and self.is_flat(value):
            return [_TUPLE_MARKER, *value]
        if cls is list and self.is_flat(copy := value.copy()):
            return copy
        if cls is dict and self.is_flat([*(copy := value.copy()), *copy.values()]):
            return copy
        ancestor_ids, identity = self.ancestor_ids, id(value)
        if identity in ancestor_ids:
            # A plain object may contain itself, if `create_reference` has numbered it.
            if (
                self.create_reference
                and is_plain_class(cls)
                and type(repeat := self.create_reference(value)) is Reference
            ):
                return self.convert_tagged(repeat)
            raise _Unencodable("cyclic")
        if len(ancestor_ids) >= MAX_DEPTH:
            raise _Unencodable("nested too deeply")
        ancestor_ids.add(identity)
        try:
            if cls is dict:
                converted: object = self.convert_mapping(value)
            elif cls is list or cls is tuple:
                converted = self.convert_sequence([_TUPLE_MARKER] if cls is tuple else [], value)
            else:
                converted = self.convert_tagged(value)
        finally:
            ancestor_ids.discard(identity)
        # An object with a plan from `create_reference` becomes a back reference at its next occurrence.
        if self.item_count - item_count >= _MIN_MEMOIZED_ITEMS and self.instance_count == instance_count:
            self.memo[identity, self.is_stubbing] = (
                value,
                converted,
                self.size - size,
                self.item_count - item_count,
            )
        return converted

    def is_flat(self, items: Sequence[object]) -> bool:
        """Return whether `items` are all scalars, and if so add their size. This needs no Python loop."""
        if not _are_scalars(map(type, items)):
            return False
        self.add_size(estimate_size(self.limit + 1, items) - 1, len(items) + _CONTAINER_ITEM_COST)
        return True

    def count_container(self, length: int) -> None:
        self.add_size(length, length + _CONTAINER_ITEM_COST)

    def add_size(self, size: int, item_count: int) -> None:
        self.size += size
        self.item_count += item_count
        if self.item_count > MAX_ITEMS or self.size > self.limit:
            raise self.create_size_error()

    def create_size_error(self) -> Exception:
        return _LimitExceeded() if self.limit < MAX_SIZE else _Unencodable("too large")

    def convert_sequence(self, converted: list[object], items: Sequence[object]) -> list[object]:
        self.count_container(len(items))
        converted += map(self.convert_value, tuple(items))
        return converted

    def convert_mapping(self, value: dict[object, object]) -> dict[object, object]:
        self.count_container(len(value))
        convert, converted = self.convert_value, {}
        for name, item in value.copy().items():  # Another thread may be changing the original.
            converted[name if type(name) is str else self.convert_key(name)] = convert(item)
        return converted

    def convert_key(self, value: object) -> object:
        """Convert a map key. A list is unhashable, so a tagged key becomes a `TaggedNode`."""
        converted = self.convert_value(value)
        if type(converted) is list:
            return TaggedNode(tags.BY_CODE[converted[0].code], converted[1:])
        return converted

    def convert_tagged(self, value: object) -> object:
        try:
            plan = get_encoding_plan(value)
            if plan is None:
                return self.convert_reference(value)
            return self.convert_parts(value, plan)
        except (_Unencodable, _LimitExceeded, RecursionError):
            raise
        except Exception as error:
            return self.create_marker(value, _describe_failure(value, error))

    def convert_parts(self, value: object, plan: EncodingPlan) -> list[object]:
        if self.size + get_shallow_size(value) > self.limit:
            raise self.create_size_error()
        tag, split = plan
        if tag is tags.EXCEPTION:
            name, bases, fields = split(value)
            return [
                tag.marker,
                name,
                bases,
                dict(zip(fields, self.convert_with_stubs(fields.values()), strict=True)),
            ]
        if tag is tags.ENUM:
            return [tag.marker, *self.convert_with_stubs(split(value))]
        converted = self.convert_sequence([tag.marker], split(value))
        if tag.shape == tags.UNORDERED:
            converted[1:] = sorted(converted[1:], key=pack_tree)  # The same bytes under any hash seed.
        elif tag is tags.OPAQUE:
            self.has_opaque = True
        return converted

    def convert_with_stubs(self, values: Iterable[object]) -> list[object]:
        """Convert the attributes of an exception or enum. An object without a codec becomes a stub there."""
        was_stubbing, self.is_stubbing = self.is_stubbing, True
        try:
            return [self.convert_or_mark(value) for value in values]
        finally:
            self.is_stubbing = was_stubbing

    def convert_reference(self, value: object) -> list[object]:
        # A port's proxy is always recorded as a reference.
        is_stub = self.is_stubbing and not hasattr(type(value), "_shadowcap_")
        reference = None if is_stub or self.create_reference is None else self.create_reference(value)
        if reference is None:
            return self.create_marker(value, format_class_name(get_class_name(type(value))))
        if isinstance(reference, tuple):
            self.instance_count += 1
            return self.convert_parts(value, reference)
        return [tags.REFERENCE.marker, reference.kind, self.convert_sequence([], reference.fields)]

    def create_marker(self, value: object, description: str) -> list[object]:
        if self.is_stubbing:
            return [tags.STUB.marker, get_class_name(type(value))]
        self.has_opaque = True
        return [tags.OPAQUE.marker, description]
