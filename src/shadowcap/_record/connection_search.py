"""Decides whether an object holds a live connection, from its references and without running its code."""

import weakref
from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from gc import get_referents
from itertools import islice
from sys import stdlib_module_names
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any, Final

from shadowcap._codec.introspection import (
    defines_attribute,
    get_class_attribute,
    get_class_name,
    get_mro,
    get_namespace,
    get_native_base,
    inherits_from,
)
from shadowcap._codec.msgpack_io import SCALAR_TYPES
from shadowcap._ports.class_port import PORT_CLASS_ATTRIBUTE
from shadowcap._ports.operation_spec import SPEC_ATTRIBUTE

MAX_REFERENCES: Final = 100_000  # the limit of the breadth-first search from one object

_MUTABLE_CONTAINERS: Final = frozenset({"dict", "list", "set", "deque", "OrderedDict", "defaultdict"})
# These refer to process-wide state, and to nothing that the object owns.
_GLOBAL_TYPES: Final = (type, ModuleType, CodeType, FrameType, TracebackType, Enum)
_IGNORED_CLASSES: Final = frozenset(
    {"logging/Logger", "_io/BytesIO", "_io/StringIO", "itertools/count", "itertools/cycle"}
)
# A channel to a peer, a thread or a task, that has no `close` method of its own.
_CHANNEL_CLASSES: Final = frozenset(
    {
        "_ssl/_SSLContext",
        "threading/Condition",
        "_queue/SimpleQueue",
        "_thread/_local",
        "asyncio.mixins/_LoopBoundMixin",
        "weakref/ProxyType",  # Its referent cannot be read, and is usually the object's owner.
        "weakref/CallableProxyType",
    }
)


class Reachability(Enum):
    """The most significant kind of state that is reachable from an object."""

    PYTHON_STATE = auto()
    NATIVE_STATE = auto()  # of a third-party extension, as in a DataFrame
    CONNECTION = auto()


@lru_cache(maxsize=4096)
def is_declared_service(cls: type) -> bool:
    """Return whether `cls` has `@port`, or a method with `@operation`."""
    members = (member for base in get_mro(cls) for member in list(get_namespace(base).values()))
    return defines_attribute(cls, PORT_CLASS_ATTRIBUTE) or any(
        type(member) is FunctionType and SPEC_ATTRIBUTE in vars(member) for member in members
    )


@lru_cache(maxsize=4096)
def _classify_type(cls: type) -> Reachability | None:
    """Classify an instance of `cls` without its referents. Return None if the search is to skip it."""
    names, is_service = set(map(get_class_name, get_mro(cls))), is_declared_service(cls)
    if cls in SCALAR_TYPES or issubclass(cls, _GLOBAL_TYPES) or not names.isdisjoint(_IGNORED_CLASSES):
        return None
    if is_service or not names.isdisjoint(_CHANNEL_CLASSES) or _is_resource(cls):
        return Reachability.CONNECTION
    package = get_class_name(get_native_base(cls)).partition("/")[0].partition(".")[0]
    return Reachability.PYTHON_STATE if package in stdlib_module_names else Reachability.NATIVE_STATE


def _get_close_method(cls: type) -> object:
    member = get_class_attribute(cls, "close") or get_class_attribute(cls, "aclose")
    return member if callable(member) else None


def _is_resource(cls: type) -> bool:
    """Return whether `cls` is a socket, a file, a stream, or a client that may not have connected yet."""
    if any(defines_attribute(cls, name) for name in ("__next__", "__anext__", "__await__")):
        return True
    is_managed = any(defines_attribute(cls, name) for name in ("fileno", "__enter__", "__aenter__"))
    return is_managed and _get_close_method(cls) is not None


@lru_cache(maxsize=4096)
def _is_native_resource(cls: type) -> bool:
    """Return whether `cls` is an extension type with `close`. `gc` cannot list its referents."""
    method = _get_close_method(cls)
    return method is not None and type(method) is not FunctionType and get_native_base(cls) is not object


@lru_cache(maxsize=4096)
def _is_entity_state(cls: type) -> bool:
    """SQLAlchemy links an entity to its session by the number `session_id`, and not by a reference."""
    return inherits_from(cls, "sqlalchemy.orm.state/InstanceState")


def _list_referents(objects: list[Any]) -> list[object]:
    ordinary, found = [], list[object]()
    for item in objects:
        if type(item) is FunctionType:  # without its globals
            found += item.__closure__, item.__defaults__, item.__kwdefaults__
        elif issubclass(type(item), weakref.ref):
            found.append(weakref.ref.__call__(item))
        elif type(item) in (list, tuple) and len(item) > MAX_REFERENCES:
            found += item[:MAX_REFERENCES]
        else:
            ordinary.append(item)
    return found + get_referents(*ordinary)


def list_attribute_values(owner: object) -> list[object]:
    """Return what `owner` stores in its `__dict__` and slots."""
    values = get_referents(owner)
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return values
    return [*values, *attributes.values()]


class ConnectionSearch:
    """A breadth-first search from each non-data object of one result.

    `clients` are the live objects behind the port that was called. `is_handle_target` recognises
    the live objects of other handles.
    """

    def __init__(self, clients: list[object], is_handle_target: Callable[[object], bool]) -> None:
        self._is_handle_target = is_handle_target
        self._attributes = [value for client in clients for value in list_attribute_values(client)]
        # An object that shares a mutable container with the client can change the client's state.
        shared = (item for item in self._attributes if type(item).__name__ in _MUTABLE_CONTAINERS)
        self._client_ids = {*map(id, clients), *map(id, shared)}
        self._unconnected: dict[int, object] = {}
        self._connected_classes: set[type] = set()

    def is_client_attribute(self, value: object) -> bool:
        return id(value) in map(id, self._attributes)

    def is_known_unconnected(self, value: object) -> bool:
        """Return whether an earlier search visited `value` and found no connection."""
        return id(value) in self._unconnected

    def _is_connected_instance(self, value: Any) -> bool:
        cls: type = type(value)
        if _is_entity_state(cls):
            return value.session_id is not None
        return id(value) in self._client_ids or self._is_handle_target(value)

    def find_reachability(self, value: object) -> Reachability:
        cls: type = type(value)
        if cls in self._connected_classes or _is_native_resource(cls):
            return Reachability.CONNECTION
        reachability, level, remaining = Reachability.PYTHON_STATE, [value], MAX_REFERENCES
        visited: dict[int, object] = {}
        while level and remaining > 0:
            followed = []
            for item in islice(level, remaining):
                item_class: type = type(item)
                kind = _classify_type(item_class)
                if kind is None or id(item) in visited or id(item) in self._unconnected:
                    continue
                if kind is Reachability.CONNECTION or self._is_connected_instance(item):
                    self._connected_classes.add(cls)
                    return Reachability.CONNECTION
                if kind is Reachability.NATIVE_STATE:
                    reachability = kind
                visited[id(item)] = item
                followed.append(item)
            remaining -= len(level)
            level = _list_referents(followed)
        self._unconnected |= visited
        return reachability
