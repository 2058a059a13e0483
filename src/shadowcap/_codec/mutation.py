"""Replaces objects inside live values, and overwrites mutable arguments with their recorded contents."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from shadowcap._codec import tags
from shadowcap._codec.codecs.plain_objects import is_plain_class
from shadowcap._codec.codecs.protobuf import is_message_class
from shadowcap._codec.codecs.stdlib import ELEMENT_CLASS_NAMES, overwrite_element
from shadowcap._codec.introspection import get_class_name, get_layout, inherits_from
from shadowcap._codec.msgpack_io import MAX_DEPTH, SCALAR_TYPES
from shadowcap._codec.registry import BUILDERS, get_encoding_plan
from shadowcap._codec.substitutes import DecodeContext
from shadowcap._errors import JournalError
from shadowcap._interrupts import reraise_interrupt

# The encoder creates no references inside values with these tags.
_REFERENCE_FREE_TAGS = (tags.EXCEPTION, tags.ENUM, tags.MESSAGE)


def replace_objects(value: object, replacements: dict[int, object]) -> Any:
    """Return `value` with `replacements` applied by id(). Only the enclosing containers are copied."""
    return _ObjectReplacer(replacements).visit_value(value, 0)


class ReversibleReplacement:
    """`replace_objects` for a call's arguments, which can apply the callee's mutations to the originals."""

    def __init__(self, value: object, replacements: dict[int, object]) -> None:
        replacer = _ObjectReplacer(replacements)
        self.value: Any = replacer.visit_value(value, 0)
        pairs = [(original, copy) for original, copy in replacer.visited.values() if copy is not original]
        self._pairs = pairs  # A strong reference prevents reuse of each copy's id.
        self._originals = {id(copy): original for original, copy in pairs}
        self._copies = [
            (original, copy, _list_members(copy))
            for original, copy in pairs
            if id(original) not in replacements and not issubclass(type(copy), tuple | frozenset)
        ]

    def get_original(self, value: object) -> Any:
        return self._originals.get(id(value), value)

    def copy_back(self) -> None:
        """Apply each mutation of a copied container to the caller's original."""
        for original, copy, members in self._copies:
            if list(map(id, _list_members(copy))) != list(map(id, members)):
                restorer = _ObjectReplacer(self._originals)
                overwrite_in_place(original, restorer.rebuild_value(copy, 1))


def _list_members(container: Any) -> list[object]:
    attributes = get_layout(type(container)).read_state(container)
    members = [*attributes, *attributes.values()]
    if issubclass(type(container), dict):
        return [*members, *dict.keys(container), *dict.values(container)]
    return [*members, *container] if issubclass(type(container), list | set | deque) else members


class _ObjectReplacer:
    """Applies `replacements` recursively, and rebuilds only the containers whose contents change."""

    def __init__(self, replacements: dict[int, object]) -> None:
        self.replacements = replacements
        # By id: the original and its replacement. The strong reference prevents reuse of the id.
        self.visited: dict[int, tuple[object, object]] = {}

    def visit_value(self, value: object, depth: int) -> object:
        identity = id(value)
        if identity in self.replacements:
            self.visited[identity] = (value, self.replacements[identity])
            return self.replacements[identity]
        if type(value) in SCALAR_TYPES or depth > MAX_DEPTH:
            return value
        if identity not in self.visited:
            self.visited[identity] = (value, value)
            self.visited[identity] = (value, self.rebuild_value(value, depth + 1))
        return self.visited[identity][1]

    def replace_items(self, items: Iterable[object], depth: int) -> list[object] | None:
        """Return `items` with the replacements applied, or None if none of them changed."""
        before = list(items)
        after = [self.visit_value(item, depth) for item in before]
        return None if list(map(id, before)) == list(map(id, after)) else after

    def rebuild_value(self, value: object, depth: int) -> object:
        if type(value) is list:
            return self.replace_items(value, depth) or value
        if type(value) in (dict, defaultdict):
            return self.rebuild_mapping(value, depth)
        try:
            return self.rebuild_object(value, depth)
        except Exception as error:
            reraise_interrupt(error)
            return value  # Its codec failed, so the encoder has marked it opaque.

    def rebuild_mapping(self, value: Any, depth: int) -> object:
        entries = self.replace_items([part for entry in value.copy().items() for part in entry], depth)
        if entries is None:
            return value
        pairs = zip(entries[::2], entries[1::2], strict=True)
        return dict(pairs) if type(value) is dict else defaultdict(value.default_factory, pairs)

    def rebuild_object(self, value: object, depth: int) -> object:
        plan = get_encoding_plan(value)
        if plan is None or plan[0].shape == tags.ATOM or plan[0] in _REFERENCE_FREE_TAGS:
            return value
        tag, split = plan
        parts = self.replace_items(split(value), depth)
        if parts is None:
            return value
        context = DecodeContext()
        context.classes[get_class_name(type(value))] = type(value)
        return BUILDERS[tag](context, *parts)


def overwrite_in_place(target: Any, value: Any) -> None:
    """Replace the contents of the mutable `target` with those of `value`."""
    cls = type(target)
    if cls is memoryview:
        _overwrite_view(target, memoryview(value))
    elif issubclass(cls, list | bytearray) or inherits_from(cls, "array/array"):
        target[:] = value
    elif inherits_from(cls, "numpy/ndarray"):
        target[...] = value
    elif issubclass(cls, dict | set | deque):
        target.clear()
        (target.extend if issubclass(cls, deque) else target.update)(value)
    elif get_class_name(cls) in ELEMENT_CLASS_NAMES:
        overwrite_element(target, value)
    elif is_message_class(cls):
        target.CopyFrom(value)
    else:
        _overwrite_fields(target, value)


def _overwrite_view(target: memoryview, value: memoryview) -> None:
    if target.nbytes != value.nbytes:
        raise JournalError(f"the {value.nbytes} recorded bytes do not fit a buffer of {target.nbytes}")
    if target.ndim == 1:
        target[:] = value
    else:
        target.cast("B")[:] = value.cast("B")


def _overwrite_fields(target: object, value: object) -> None:
    layout = get_layout(type(target))
    if not (get_encoding_plan(target) or is_plain_class(type(target))) or not (
        layout.has_dict or layout.slots
    ):
        raise TypeError(f"a {type(target).__name__} cannot be overwritten in place")
    fields = get_layout(type(value)).read_state(value)
    fields.pop("__shadowcap_recorded__", None)
    fields.pop("__shadowcap_fail__", None)
    if layout.has_dict:
        object.__getattribute__(target, "__dict__").clear()
    layout.write_state(target, fields)
