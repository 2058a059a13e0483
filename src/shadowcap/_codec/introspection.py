"""Names and finds classes, and accesses instance attributes, without running the application's code."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from types import BuiltinFunctionType, MemberDescriptorType, ModuleType
from typing import Any, Final
from weakref import WeakValueDictionary

SUBSTITUTE_ATTRIBUTE: Final = "__shadowcap_substitute__"

# Format 1 journals contain these names of shadowcap's own exception classes. Each maps to the current name.
_FORMAT_1_CLASS_NAMES: Final = {
    "shadowcap.adapters.grpc.messages/RpcFailed": "shadowcap.adapters._grpc.messages/RpcFailed",
    "shadowcap.adapters.verifiers.django/_Refused": (
        "shadowcap.adapters._auth.django/_PasswordValidationError"
    ),
    **{
        f"shadowcap.adapters.http_client.failures/{name}": (
            f"shadowcap.adapters._http.http_client.errors/{name}"
        )
        for name in ("SendFailed", "FailedBeyondProxy", "ResponseNotAwaited")
    },
}

# These descriptors bypass the attribute hooks of a metaclass.
get_namespace: Final = type.__dict__["__dict__"].__get__
get_mro: Final = type.__dict__["__mro__"].__get__
_get_qualname: Final = type.__dict__["__qualname__"].__get__
_get_module_name: Final = type.__dict__["__module__"].__get__

# If several classes share a name, the one that this process encoded last is used.
_encoded_classes: Final[WeakValueDictionary[str, type]] = WeakValueDictionary()
_search_cache: Final[WeakValueDictionary[tuple[str, int, int], type]] = WeakValueDictionary()
_last_found_classes: Final[WeakValueDictionary[str, type]] = WeakValueDictionary()


def get_class_name(cls: type) -> str:
    """Return "module/qualname", the name of `cls` in a journal."""
    try:
        module = _get_module_name(cls)
    except AttributeError:
        module = None
    return f"{module if type(module) is str else ''}/{_get_qualname(cls)}"


def format_class_name(name: str) -> str:
    """Convert a name from `get_class_name` to dotted form, for messages."""
    return name.removeprefix("builtins/").replace("/", ".", 1)


def register_encoded_class(cls: type) -> None:
    if SUBSTITUTE_ATTRIBUTE not in get_namespace(cls):
        name = get_class_name(cls)
        _encoded_classes[name] = cls
        _last_found_classes.pop(name, None)


def defines_attribute(cls: type, attribute: str) -> bool:
    return any(attribute in get_namespace(base) for base in get_mro(cls))


def get_class_attribute(cls: type, attribute: str) -> Any:
    namespaces = map(get_namespace, get_mro(cls))
    return next((namespace[attribute] for namespace in namespaces if attribute in namespace), None)


def inherits_from(cls: type, name: str) -> bool:
    return any(get_class_name(base) == name for base in get_mro(cls))


def get_native_base(cls: type) -> Any:
    """Return the nearest base class written in C, which allocates instances of `cls`."""
    while type(get_namespace(cls).get("__new__")) is not BuiltinFunctionType:
        cls = type.__dict__["__base__"].__get__(cls)
    return cls


def find_class(module: str, qualname: str) -> type | None:
    """Return the loaded class with this name, or None if it is missing or ambiguous. Nothing is imported."""
    loaded_module = sys.modules.get(module)
    if loaded_module is None:
        name = f"{module}/{qualname}"
        if name in _FORMAT_1_CLASS_NAMES:
            return find_class(*_FORMAT_1_CLASS_NAMES[name].split("/"))
        return _encoded_classes.get(name)
    if type(loaded_module) is ModuleType and type(found := loaded_module.__dict__.get(qualname)) is type:
        return found
    found = _resolve_qualname(loaded_module, qualname)
    return _find_unexported_class(f"{module}/{qualname}", qualname) if found is None else found


def iter_subclasses(root: type) -> Iterator[type]:
    seen: set[int] = set()
    pending = [root]
    cls: type
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls


def _resolve_qualname(module: object, qualname: str) -> type | None:
    try:
        namespace: Mapping[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return None
    found = None
    for component in qualname.split("."):
        found = namespace.get(component)
        if not issubclass(type(found), type):
            return None
        namespace = get_namespace(found)
    return found


def _find_unexported_class(name: str, qualname: str) -> type | None:
    """Find a class that is not an attribute of its module, such as one defined in a function."""
    found = _last_found_classes.get(name)
    if found is not None and _search_cache.get(_get_search_cache_key(name, found)) is found:
        return found
    matches = [
        cls for cls in iter_subclasses(object) if _get_qualname(cls) == qualname and _has_name(cls, name)
    ]
    found = matches[0] if len(matches) == 1 else _encoded_classes.get(name)
    if found is not None:
        _last_found_classes[name] = _search_cache[_get_search_cache_key(name, found)] = found
    return found


def _has_name(cls: type, name: str) -> bool:
    return SUBSTITUTE_ATTRIBUTE not in get_namespace(cls) and get_class_name(cls) == name


def _get_search_cache_key(name: str, cls: type) -> tuple[str, int, int]:
    """Return a key that changes when `cls` gains a sibling class, as when its definition runs again."""
    siblings = type.__subclasses__(get_mro(cls)[1])
    return name, len(siblings), id(siblings[-1])


# Caches and interpreter state, which are not part of an instance's value.
_TRANSIENT_ATTRIBUTES: Final = frozenset(
    {"__dict__", "__weakref__", "__orig_class__", "__suppress_context__", "_attrs_cached_hash"}
)

_get_attribute = object.__getattribute__


class InstanceLayout:
    """The slots and `__dict__` that `cls` adds to `excluded_base`. Access bypasses properties and hooks."""

    __slots__ = ("has_dict", "slots", "transient_names")

    def __init__(self, cls: type, excluded_base: type = object) -> None:
        namespaces = [
            get_namespace(base) for base in reversed(get_mro(cls)) if base not in get_mro(excluded_base)
        ]
        attributes = [entry for namespace in namespaces for entry in namespace.items()]
        self.transient_names = _TRANSIENT_ATTRIBUTES | {
            name for name, attribute in attributes if type(attribute) is cached_property
        }
        self.slots = {
            name: slot
            for name, slot in attributes
            if type(slot) is MemberDescriptorType and name not in self.transient_names
        }
        self.has_dict = bool(type.__dict__["__dictoffset__"].__get__(cls))

    def read_state(self, instance: object) -> dict[str, object]:
        state: dict[str, object] = dict.copy(_get_attribute(instance, "__dict__")) if self.has_dict else {}
        if not self.transient_names.isdisjoint(state):
            state = {name: value for name, value in state.items() if name not in self.transient_names}
        for name, slot in self.slots.items():
            try:
                state.setdefault(name, slot.__get__(instance))
            except AttributeError:
                continue  # The slot was never set.
        return state

    def can_store(self, state: dict[str, object]) -> bool:
        return self.has_dict or state.keys() <= self.slots.keys()

    def write_state(self, instance: object, state: dict[str, object]) -> None:
        if not self.slots:
            if state:
                _get_attribute(instance, "__dict__").update(state)
            return
        for name, value in state.items():
            if name in self.slots:
                self.slots[name].__set__(instance, value)
            else:
                _get_attribute(instance, "__dict__")[name] = value


get_layout: Final[Callable[..., InstanceLayout]] = lru_cache(maxsize=1024)(InstanceLayout)
