"""The codec for plain objects: instances of Python classes whose entire state is their attributes.

They are recorded by value only in a port's result, or in an argument whose class a port has returned.
None of their methods runs while they are encoded or rebuilt.
"""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from struct import calcsize
from types import FunctionType
from typing import Any, Final
from weakref import WeakSet

from shadowcap._codec import tags
from shadowcap._codec.codecs.objects import is_live_class
from shadowcap._codec.codecs.stdlib import BuildFunction, EncodingPlan
from shadowcap._codec.introspection import (
    defines_attribute,
    format_class_name,
    get_class_attribute,
    get_class_name,
    get_layout,
    get_mro,
    get_namespace,
    get_native_base,
    register_encoded_class,
)
from shadowcap._codec.msgpack_io import SCALAR_TYPES, TaggedNode, Tree, unpack_tree
from shadowcap._codec.secret_names import is_secret_name
from shadowcap._codec.substitutes import DecodeContext, Reference
from shadowcap._codec.tags import Tag
from shadowcap._cpython import TPFLAGS_DISALLOW_INSTANTIATION, TPFLAGS_HEAPTYPE, TPFLAGS_IMMUTABLETYPE
from shadowcap._lazy import import_cached

# The `Reference.kind` for an object that occurs earlier in the same payload.
BACK_REFERENCE_KIND: Final = "repeat"
# pydantic 1's ValidationError stores its errors as instances of these classes.
ERROR_WRAPPERS: Final = ("pydantic.error_wrappers/ErrorWrapper", "pydantic.v1.error_wrappers/ErrorWrapper")

_SECRET_SUFFIX: Final = ":secret"  # The redactor removes the value of a field whose name ends in it.
_CONTENT_NAMES: Final = frozenset({"value", "key", "raw", "text", "data"})
_MASK_STRINGS: Final = ("***", "redacted", "<hidden>")
_NATIVE_FLAGS: Final = TPFLAGS_DISALLOW_INSTANTIATION | TPFLAGS_IMMUTABLETYPE
_POINTER_SIZE: Final = calcsize("P")
_get_flags: Final = type.__dict__["__flags__"].__get__
_get_basic_size: Final = type.__dict__["__basicsize__"].__get__
_get_attribute = object.__getattribute__

_returned_classes: Final[WeakSet[type]] = WeakSet()


def _check_plain_class(cls: type) -> bool:
    """Return whether copying the attributes copies an instance. A `__del__` would also run on the copy."""
    bases = get_mro(cls)[:-1]
    if not bases or any(map(_has_native_state, bases)):
        return False
    pointer_count = len(get_layout(cls).slots) + 2  # with __dict__ and __weakref__
    return (
        get_native_base(cls) is object
        and _get_basic_size(cls) <= object.__basicsize__ + pointer_count * _POINTER_SIZE
        and not is_live_class(cls)
        and not defines_attribute(cls, "__del__")
    )


is_plain_class: Final[Callable[[type], bool]] = lru_cache(maxsize=1024)(_check_plain_class)


def _has_native_state(cls: type) -> bool:
    is_native = _get_flags(cls) & (TPFLAGS_HEAPTYPE | _NATIVE_FLAGS) != TPFLAGS_HEAPTYPE
    return is_native and get_class_name(cls) != "typing/Generic"  # It is written in C from Python 3.12.


class ResultObjects:
    """Numbers the plain objects of one result, so that shared and cyclic references are preserved."""

    def __init__(self) -> None:
        self._indexes: dict[int, int] = {}
        self._constant_names: dict[type, dict[int, str]] = {}  # by class, then by the constant's id
        self.values: list[object] = []  # A strong reference prevents reuse of each id.

    def create_reference(self, value: object) -> Reference | EncodingPlan:
        """Return an encoding plan at the first occurrence of `value`, and a back reference afterwards."""
        cls = type(value)
        if id(value) in self._indexes:
            return Reference(BACK_REFERENCE_KIND, (get_class_name(cls), self._indexes[id(value)]))
        index = self._indexes[id(value)] = len(self.values)
        self.values.append(value)
        if cls not in _returned_classes:
            _returned_classes.add(cls)
            register_encoded_class(cls)
        if cls not in self._constant_names:
            # Programs compare a sentinel such as `NOT_FOUND` by identity.
            constants = _get_constants(cls).items()
            self._constant_names[cls] = {
                id(constant): name for name, constant in constants if type(constant) is cls
            }
        return tags.OBJECT, partial(_split_object, index, self._constant_names[cls].get(id(value)))


def get_returned_object_plan(value: object) -> EncodingPlan | None:
    """Return the plan for an argument or an outcome, if a port has returned an instance of its class."""
    return OBJECT_PLAN if type(value) in _returned_classes else None


class _RecreatedAttribute:
    """Describes a lock or a logger, which cannot be serialized and is recreated on replay."""

    def __init__(self, kind: str, name: str | None = None) -> None:
        self.parts = kind, name


def _replace_lock_or_logger(value: Any) -> object:
    if type(value) in SCALAR_TYPES:
        return value
    match get_class_name(type(value)):
        case "_thread/lock" if not value.locked():
            return _RecreatedAttribute("lock")
        case "_thread/RLock":
            return _RecreatedAttribute("rlock")
        case "logging/Logger" | "logging/RootLogger":
            return _RecreatedAttribute("logger", value.name)
    return value


def _build_lock_or_logger(_: object, kind: str, name: str | None) -> object:
    if kind == "logger":
        return import_cached("logging").getLogger(name)
    return {"lock": import_cached("threading").Lock, "rlock": import_cached("threading").RLock}[kind]()


def _read_state(value: object) -> dict[str, object]:
    """Return all attributes, including `cached_property` values, whose computation may have needed I/O."""
    layout = get_layout(type(value))
    return (dict.copy(_get_attribute(value, "__dict__")) if layout.has_dict else {}) | layout.read_state(
        value
    )


def _split_object(index: int | None, constant_name: str | None, value: object) -> Sequence[object]:
    state = _read_state(value)
    fields = {name: _replace_lock_or_logger(item) for name, item in state.items() if name != "__orig_class__"}
    if _is_secret_class(type(value)):
        fields = {
            name + _SECRET_SUFFIX if len(fields) == 1 or _is_content_name(name) else name: item
            for name, item in fields.items()
        }
    return get_class_name(type(value)), index, constant_name, fields


def _check_secret_class(cls: type) -> bool:
    """Return whether `cls` has a secret name, such as `Cookie`, or masks its content in `repr` or `str`."""
    names = (get_class_name(base).rpartition("/")[2].rpartition(".")[2] for base in get_mro(cls))
    methods = (get_class_attribute(cls, name) for name in ("__repr__", "__str__"))
    constants = (
        constant
        for method in methods
        if type(method) is FunctionType
        for constant in method.__code__.co_consts
    )
    # A class named just `Token` is usually a lexer's.
    return any(name != "Token" and is_secret_name(name) for name in names) or any(
        mask in constant.lower() for constant in constants if type(constant) is str for mask in _MASK_STRINGS
    )


_is_secret_class: Final[Callable[[type], bool]] = lru_cache(maxsize=1024)(_check_secret_class)


def _is_content_name(name: str) -> bool:
    """Return whether `name` is like `value`, `_value` or the mangled `_Secret__value`."""
    return name.rpartition("__")[2].lstrip("_") in _CONTENT_NAMES


def _get_constants(cls: type) -> dict[str, object]:
    """Return the globals of the class's module, and its class attributes."""
    loaded_module = sys.modules.get(get_class_name(cls).partition("/")[0])
    return {
        **(_get_attribute(loaded_module, "__dict__") if loaded_module is not None else {}),
        **get_namespace(cls),
    }


def allocate_object(context: DecodeContext, name: str, index: int | None) -> Any:
    """Return the payload's object number `index`. Inside a cycle, its attributes are set later."""
    if index in context.objects:
        return context.objects[index]
    cls = context.find_class(name, is_plain_class)
    if cls is None:
        instance = context.create_substitute(name, {}, tags.OBJECT, name, None, None, {})
        module_name = name.partition("/")[0]
        context.guard_attributes(
            instance,
            f"the class {format_class_name(name)} is not loaded; import {module_name} before the call",
        )
    else:
        instance = object.__new__(cls)
        _returned_classes.add(cls)
    if index is not None:
        context.objects[index] = instance
    return instance


def _build_object(
    context: DecodeContext, name: str, index: int | None, constant_name: str | None, fields: dict[str, object]
) -> object:
    instance = allocate_object(context, name, index)
    cls = type(instance)
    if context.find_class(name, is_plain_class) is not cls:
        instance.__dict__ = fields
        instance.__shadowcap_recorded__ = tags.OBJECT, (name, None, None, fields)
        return instance
    fields = {field.removesuffix(_SECRET_SUFFIX): item for field, item in fields.items()}
    constant = _get_constants(cls).get(constant_name) if constant_name else None
    if index is not None and type(constant) is cls and _has_scalar_state(constant, fields):
        context.objects[index] = constant
        return constant
    get_layout(cls).write_state(instance, fields)
    return instance


def _has_scalar_state(constant: object, fields: dict[str, object]) -> bool:
    state = _read_state(constant)
    return SCALAR_TYPES.issuperset(map(type, [*state.values(), *fields.values()])) and state == fields


OBJECT_PLAN: Final[EncodingPlan] = (tags.OBJECT, partial(_split_object, None, None))
PLANS: Final[dict[str, EncodingPlan]] = {
    get_class_name(_RecreatedAttribute): (tags.HELPER, lambda attribute: attribute.parts),
    **dict.fromkeys(ERROR_WRAPPERS, OBJECT_PLAN),
}
BUILDERS: Final[dict[Tag, BuildFunction]] = {tags.OBJECT: _build_object, tags.HELPER: _build_lock_or_logger}


# The builders of these tags only store the values of a map, and call no method on them.
_MAP_TAGS: Final = frozenset(
    {tags.ORDERED_DICT, tags.DEFAULT_DICT, tags.DICT_VIEW, tags.NAMESPACE, tags.NAMEDTUPLE, tags.STRUCT}
    | {tags.SUBCLASS, tags.DATACLASS, tags.ATTRS, tags.OBJECT, tags.MODEL, tags.SECRET}
)


def is_safe_to_store(packed: bytes) -> bool:
    """Return whether the plain objects in `packed` can be redacted, and rebuilt without running code."""
    unpacked = unpack_tree(packed)
    return not has_evaluated_object(unpacked) and not _has_unnamed_secret(unpacked)


def has_evaluated_object(value: Tree, is_evaluated: bool = False) -> bool:
    """Return whether rebuilding the tree would hash, convert or iterate a plain object, running its code."""
    if type(value) is dict:
        return has_evaluated_object(list(value), True) or has_evaluated_object(
            list(value.values()), is_evaluated
        )
    if type(value) is list:
        return any(
            has_evaluated_object(item, is_evaluated) for item in value if type(item) not in SCALAR_TYPES
        )
    if type(value) is not TaggedNode:
        return False
    return (is_evaluated and _is_plain_object_node(value)) or any(
        has_evaluated_object(part, is_evaluated or not _is_stored_part(value, index))
        for index, part in enumerate(value.parts)
        if type(part) not in SCALAR_TYPES
    )


def _is_plain_object_node(value: Tree) -> bool:
    if type(value) is not TaggedNode:
        return False
    if value.tag is tags.OBJECT:
        return value.parts[0] not in ERROR_WRAPPERS
    return value.tag is tags.REFERENCE and value.parts[0] == BACK_REFERENCE_KIND


def _is_stored_part(node: TaggedNode, index: int) -> bool:
    """Return whether the builder of `node` only stores the objects in `node.parts[index]`."""
    tag, part = node.tag, node.parts[index]
    if index < tag.metadata_count:
        return False
    if tag in (tags.TUPLE, tags.SLICE, tags.CUSTOM):
        return True
    if type(part) is dict:
        return tag in _MAP_TAGS
    if tag in (tags.SUBCLASS, tags.STRUCT):
        return index == 1 and not _is_plain_object_node(part)
    return type(part) is list and (tag is tags.DEQUE or (tag is tags.DICT_VIEW and node.parts[0] == "values"))


def _has_unnamed_secret(value: Tree, is_in_object: bool = False) -> bool:
    """Detect a secret in private state whose layout redaction does not recognise, as in httpx's headers."""
    if type(value) is dict:
        if is_in_object and type(value.get("userinfo")) in (str, bytes) and value["userinfo"]:
            return True
        return any(_has_unnamed_secret(item, is_in_object) for item in value.values())
    if type(value) is TaggedNode:
        is_row = value.tag is tags.TUPLE and len(value.parts) > 2
        if (
            is_in_object
            and is_row
            and isinstance(value.parts[0], str | bytes)
            and is_secret_name(value.parts[0])
        ):
            return True
        is_in_object = is_in_object or value.tag is tags.OBJECT
        value = value.parts
    return type(value) is list and any(_has_unnamed_secret(item, is_in_object) for item in value)
