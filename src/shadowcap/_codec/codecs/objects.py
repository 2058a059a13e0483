"""Codecs for enums, dataclasses, attrs classes, named tuples and subclasses of built-in types.

No constructor, validator or hook of the application's class runs.
"""

import enum
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, Final

from shadowcap._codec import tags
from shadowcap._codec.codecs.stdlib import BuildFunction, EncodingPlan
from shadowcap._codec.introspection import (
    defines_attribute,
    get_class_attribute,
    get_class_name,
    get_layout,
    get_mro,
    get_namespace,
    get_native_base,
)
from shadowcap._codec.substitutes import DecodeContext, Substitute
from shadowcap._codec.tags import Tag

_LIVE_PROTOCOLS: Final = ("__next__", "__anext__", "__await__", "__enter__", "__aenter__")

# By base class: copies an instance of a subclass into the base type without calling its overrides.
_BASE_COPIERS: Final[dict[type, Callable[[Any], object]]] = {
    str: str.__str__,
    bytes: lambda value: bytes(memoryview(value)),
    bytearray: lambda value: bytearray(memoryview(value)),
    int: int.__int__,
    float: float.__float__,
    tuple: lambda value: tuple(tuple.__iter__(value)),
    list: list.copy,
    set: lambda value: set(set.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
    dict: lambda value: dict(dict.items(value)),
    OrderedDict: lambda value: OrderedDict(OrderedDict.items(value)),
    defaultdict: lambda value: defaultdict(value.default_factory, dict.items(value)),
    deque: lambda value: deque(deque.__iter__(value), value.maxlen),
}


def is_live_class(cls: type) -> bool:
    """Return whether instances are proxies or have behaviour that a copy of their fields would lose."""
    return defines_attribute(cls, "__shadowcap_live__") or any(
        defines_attribute(cls, name) for name in _LIVE_PROTOCOLS
    )


@lru_cache(maxsize=1024)
def _get_tag(cls: type) -> Tag | None:
    """Return the tag for instances of `cls`, or None if this module has no codec for it."""
    if issubclass(cls, enum.Enum):
        return tags.ENUM
    if is_live_class(cls):
        return None
    native = get_native_base(cls)
    if native is object:
        if defines_attribute(cls, "__dataclass_fields__"):
            return tags.DATACLASS
        return tags.ATTRS if defines_attribute(cls, "__attrs_attrs__") else None
    if issubclass(cls, tuple) and defines_attribute(cls, "n_sequence_fields"):
        return tags.STRUCT if native is cls else None  # sys.version_info, for one, cannot be instantiated.
    if native is tuple and type(get_class_attribute(cls, "_fields")) is tuple:
        return tags.NAMEDTUPLE
    return tags.SUBCLASS if native in _BASE_COPIERS else None


@cache
def _create_tag_predicate(tag: Tag) -> Callable[[type], bool]:
    return lru_cache(maxsize=1024)(lambda cls: _get_tag(cls) is tag)


def get_class_plan(cls: type) -> EncodingPlan | None:
    tag, name = _get_tag(cls), get_class_name(cls)
    if tag is None:
        return None
    if tag is tags.ENUM:
        return tag, lambda member: (name, member._name_, member._value_)
    if tag is tags.STRUCT:
        return tag, lambda value: (name, *value.__reduce__()[1])
    if tag is tags.NAMEDTUPLE:
        return tag, partial(_split_namedtuple, name, get_class_attribute(cls, "_fields"))
    if tag is tags.SUBCLASS:
        return tag, partial(_split_subclass, name, _get_builtin_base(cls))
    read_state = get_layout(cls).read_state
    return tag, lambda value: (name, read_state(value))


def _create_fields_builder(tag: Tag) -> BuildFunction:
    has_tag = _create_tag_predicate(tag)

    def build_instance(context: DecodeContext, name: str, fields: dict[str, object]) -> object:
        cls = context.find_class(name, has_tag)
        if cls is None or not (layout := get_layout(cls)).can_store(fields):
            return context.create_substitute(name, fields, tag, name, fields)
        instance = object.__new__(cls)
        layout.write_state(instance, fields)
        if tag is tags.ATTRS and _has_cached_hash(cls):
            object.__setattr__(instance, "_attrs_cached_hash", None)
        return instance

    return build_instance


@lru_cache(maxsize=1024)
def _has_cached_hash(cls: type) -> bool:
    """Return whether attrs created `cls` with cache_hash=True, so that `__hash__` reads an attribute."""
    code = getattr(get_class_attribute(cls, "__hash__"), "__code__", None)
    return code is not None and "_attrs_cached_hash" in code.co_names


def _build_enum_member(context: DecodeContext, name: str, member_name: str | None, value: object) -> object:
    cls = context.find_class(name, _create_tag_predicate(tags.ENUM))
    if cls is not None:
        members = get_namespace(cls)["_member_map_"]
        if member_name in members:
            return members[member_name]
        if issubclass(cls, enum.Flag) and type(value) is int:
            # Call the standard library's implementation, not an override.
            return vars(enum.Flag)["_missing_"].__func__(cls, value)
    fields = {"name": member_name, "value": value}
    return context.create_substitute(name, fields, tags.ENUM, name, member_name, value)


def _split_namedtuple(name: str, names: tuple[str, ...], value: tuple[object, ...]) -> Sequence[object]:
    fields = dict(zip(names, tuple.__iter__(value), strict=True))
    return name, fields | get_layout(type(value), tuple).read_state(value)


@lru_cache(maxsize=1024)
def _create_namedtuple_base(names: tuple[str, ...]) -> type:
    return namedtuple("Row", names, rename=True)


def _build_namedtuple(context: DecodeContext, name: str, fields: dict[str, object]) -> object:
    cls, names = context.find_class(name, _create_tag_predicate(tags.NAMEDTUPLE)), tuple(dict.keys(fields))
    if cls is not None and names == cls._fields:
        return tuple.__new__(cls, fields.values())
    if cls is None or names[: len(cls._fields)] != cls._fields or not get_layout(cls, tuple).has_dict:
        cls = context.create_substitute_class(name, _create_namedtuple_base(names))
    instance = tuple.__new__(cls, [fields[field] for field in names[: len(cls._fields)]])
    get_layout(cls, tuple).write_state(
        instance, {field: fields[field] for field in names[len(cls._fields) :]}
    )
    return instance


def _build_struct(
    context: DecodeContext, name: str, items: tuple[object, ...], fields: dict[str, object]
) -> object:
    cls = context.find_class(name, _create_tag_predicate(tags.STRUCT))
    if cls is None:
        return context.create_substitute(name, fields, tags.STRUCT, name, items, fields)
    return cls(items[: cls.n_fields], fields)


def _get_builtin_base(cls: type) -> type:
    base: type = next(base for base in get_mro(cls) if base in _BASE_COPIERS)
    return base


def _split_subclass(name: str, base: type, value: object) -> Sequence[object]:
    layout = get_layout(type(value), base)
    is_own_dict = layout.has_dict and object.__getattribute__(value, "__dict__") is value
    return name, _BASE_COPIERS[base](value), None if is_own_dict else layout.read_state(value)


def _build_subclass(
    context: DecodeContext, name: str, base_value: object, fields: dict[str, object] | None
) -> object:
    base = type(base_value)
    if base not in _BASE_COPIERS:
        return context.create_substitute(name, {"value": base_value}, tags.SUBCLASS, name, base_value, fields)
    cls = context.find_class(name, _create_tag_predicate(tags.SUBCLASS))
    if cls is None or _get_builtin_base(cls) is not base or not get_layout(cls, base).can_store(fields or {}):
        cls = context.create_substitute_class(name, base)
    instance = _create_subclass_instance(cls, base, base_value)
    if fields is None:
        object.__setattr__(instance, "__dict__", instance)
    else:
        get_layout(cls, base).write_state(instance, fields)
    return instance


def _create_subclass_instance(cls: type, base: Any, base_value: Any) -> object:
    instance = base.__new__(cls, base_value)
    if base is OrderedDict:
        for key, item in base_value.items():
            OrderedDict.__setitem__(instance, key, item)
    elif base is defaultdict:
        base.__init__(instance, base_value.default_factory, base_value)
    elif base is deque:
        base.__init__(instance, base_value, base_value.maxlen)
    elif base in (list, set, dict, bytearray):
        base.__init__(instance, base_value)
    return instance


def _build_class(context: DecodeContext, name: str) -> object:
    cls = context.find_class(name, lambda _: True)
    return context.create_substitute_class(name, Substitute) if cls is None else cls


BUILDERS: Final[dict[Tag, BuildFunction]] = {
    tags.CLASS: _build_class,
    tags.ENUM: _build_enum_member,
    tags.NAMEDTUPLE: _build_namedtuple,
    tags.STRUCT: _build_struct,
    tags.SUBCLASS: _build_subclass,
    tags.DATACLASS: _create_fields_builder(tags.DATACLASS),
    tags.ATTRS: _create_fields_builder(tags.ATTRS),
}
