"""The transparent proxy that an application holds instead of a wrapped client or a handle.

A proxy refers to its target, and the target refers back only weakly. The live object is therefore released
at the same time as it would be without the proxy.
"""

import copy
import copyreg
import sys
import weakref
from collections.abc import Coroutine
from functools import cache, partial, update_wrapper
from operator import attrgetter
from types import FunctionType
from typing import Any, SupportsIndex

from shadowcap._codec.introspection import defines_attribute
from shadowcap._errors import IncompleteCapture
from shadowcap._ports.dispatch import MissingImplementation, create_dispatcher
from shadowcap._ports.operation_spec import (
    IMPLICIT_METHODS,
    MISSING,
    NEXT_METHODS,
    ORIGINAL_ATTRIBUTE,
    OWN_ITERATOR,
    PortTarget,
    get_bound_method,
    get_class_member,
)
from shadowcap._runtime.context import get_context
from shadowcap._runtime.engine import Function, ReplayEngine
from shadowcap._runtime.operation import NO_LIVE_OBJECT, Operation

_SPECIAL_METHOD_PREFIX = "_shadowcap"  # special methods are cached in the instance under this prefix
_AWAIT_ITERATOR_ATTRIBUTE = "_shadowcap_steps"
_EXPORT_PREFIXES = ("__array_interface__", "__array__", "__arrow_c_", "__dlpack__")
_set_raw_attribute = object.__setattr__


class PortProxy:
    """The base class of the proxy classes, which `_create_proxy_class()` creates per wrapped class."""

    __slots__ = ("__dict__", "__weakref__", "_shadowcap_")
    __shadowcap_live__ = True
    _shadowcap_: PortTarget

    def __getattr__(self, name: str) -> Any:
        target = self._shadowcap_
        if name.startswith("__") and name.endswith("__"):
            return _get_special_attribute(target, name)
        public_name = name.removeprefix(_SPECIAL_METHOD_PREFIX)
        operation = target.operations.get_method(public_name) or _find_recorded_method(target, public_name)
        if operation is None:
            return _read_attribute(target, public_name)
        method = _create_method(target, operation, public_name)
        _set_raw_attribute(self, name, method)
        if public_name in NEXT_METHODS:
            target.is_reading = True
        return method

    def __setattr__(self, name: str, value: object) -> None:
        _access_attribute(
            self._shadowcap_,
            "set",
            name,
            lambda live_object, value: setattr(live_object, name, get_live_object(value)),
            value,
        )

    def __delattr__(self, name: str) -> None:
        _access_attribute(self._shadowcap_, "delete", name, lambda live_object: delattr(live_object, name))

    def __dir__(self) -> list[str]:
        target = self._shadowcap_
        return dir(target.operations.cls if target.live_object is NO_LIVE_OBJECT else target.live_object)

    def __repr__(self) -> str:
        target = self._shadowcap_
        operations = target.operations
        if operations.is_handle and "__repr__" in operations.protocols and _can_dispatch(target, "__repr__"):
            return str(getattr(self, _SPECIAL_METHOD_PREFIX + "__repr__")())
        if target.live_object is NO_LIVE_OBJECT:
            return f"<{operations.cls.__qualname__} of {operations.port.resource}, replayed>"
        return repr(target.live_object)

    def __str__(self) -> str:
        target = self._shadowcap_
        return (
            repr(self)
            if target.operations.is_handle or target.live_object is NO_LIVE_OBJECT
            else str(target.live_object)
        )

    def __format__(self, specification: str) -> str:
        target = self._shadowcap_
        if target.operations.is_handle or target.live_object is NO_LIVE_OBJECT:
            return object.__format__(self, specification)
        return format(target.live_object, specification)

    def __eq__(self, other: object) -> Any:
        live_object = get_live_object(self)
        return self is other if live_object is self else live_object == get_live_object(other)

    def __ne__(self, other: object) -> Any:
        live_object = get_live_object(self)
        if live_object is self or self._shadowcap_.operations.is_handle:
            return object.__ne__(self, other)  # the inverse of `__eq__`, which a handle may record
        return live_object != get_live_object(other)

    def __hash__(self) -> int:
        target = self._shadowcap_
        return hash(target if target.live_object is NO_LIVE_OBJECT else target.live_object)

    def __copy__(self) -> object:
        return _copy_proxy(self._shadowcap_, "__copy__", copy.copy)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return _copy_proxy(self._shadowcap_, "__deepcopy__", partial(copy.deepcopy, memo=memo))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        target = self._shadowcap_
        if target.operations.is_handle and (
            state := _dispatch_getter(target, "__getstate__", _get_pickle_state)
        ):
            return copyreg.__newobj__, *state  # type: ignore[attr-defined]
        if target.live_object is NO_LIVE_OBJECT:
            raise TypeError(f"cannot pickle {self!r}: it has no live object")
        return target.live_object.__reduce_ex__(protocol)


class _SpecialMethod(property):
    """Looks up a cached method in C, and can be called on the class, as contextlib does."""

    def __call__(self, proxy: PortProxy, /, *args: object, **kwargs: object) -> object:
        return self.__get__(proxy)(*args, **kwargs)


def get_proxy(target: PortTarget) -> object:
    """Return the proxy of `target`, and create it if the application holds none."""
    proxy = target.proxy_ref and target.proxy_ref()
    if proxy is None:
        operations = target.operations
        proxy = object.__new__(
            _create_proxy_class(operations.cls, operations.protocols, operations.is_handle)
        )
        _set_raw_attribute(proxy, "_shadowcap_", target)
        target.proxy_ref = weakref.ref(proxy)
    return proxy


def get_live_object(port: Any) -> Any:
    """Return the live object behind a port or a handle. Return any other value unchanged."""
    if issubclass(type(port), PortProxy):
        live_object = port._shadowcap_.live_object
        return port if live_object is NO_LIVE_OBJECT else live_object
    return vars(port).get(ORIGINAL_ATTRIBUTE, port) if type(port) is FunctionType else port


@cache
def _create_proxy_class(cls: type, protocols: tuple[str, ...], is_handle: bool) -> type[PortProxy]:
    """Create a proxy class that has exactly the special methods in `protocols`."""
    members: dict[str, object] = {
        "__slots__": (),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__class__": property(lambda self: cls),
        "__dict__": property(lambda self: _read_vars(self._shadowcap_)),
        "__doc__": property(lambda self: _get_special_attribute(self._shadowcap_, "__doc__")),
        "__hash__": None if get_class_member(cls, "__hash__") is None else PortProxy.__hash__,
    }
    for name in protocols:
        if name == OWN_ITERATOR:
            members["__iter__" if "__next__" in protocols else "__aiter__"] = lambda self: self
        elif name == "__await__":
            members[name] = lambda self: getattr(self, _SPECIAL_METHOD_PREFIX + "__await__")().__await__()
        elif name == "__str__" and is_handle:
            members[name] = _format_handle
        elif name not in IMPLICIT_METHODS or (is_handle and name != "__repr__"):
            members[name] = _SpecialMethod(attrgetter(_SPECIAL_METHOD_PREFIX + name))
    if "__await__" in protocols:
        members |= _build_awaitable_members(cls)
    if issubclass(cls, type):
        members["__instancecheck__"] = lambda self, other: isinstance(other, get_live_object(self))
        members["__subclasscheck__"] = lambda self, other: issubclass(other, get_live_object(self))
    return type(cls.__name__, (PortProxy,), members)


def _format_handle(proxy: PortProxy) -> object:
    """Implement `__str__`, with a fallback for `logging`, so that the log level cannot fail a replay."""
    target = proxy._shadowcap_
    is_logged = (
        target.live_object is NO_LIVE_OBJECT and sys._getframe(1).f_globals.get("__name__") == "logging"
    )
    if is_logged and not _can_dispatch(target, "__str__"):
        return repr(proxy)
    return getattr(proxy, _SPECIAL_METHOD_PREFIX + "__str__")()


def _build_awaitable_members(cls: type) -> dict[str, object]:
    """Return the members that make asyncio await the proxy, and not use a future's private attributes."""
    members: dict[str, object] = {"_asyncio_future_blocking": None}  # asyncio's marker for "not a future"
    if issubclass(cls, Coroutine):
        members["send"] = lambda self, value: _get_await_iterator(self).send(value)
        members["throw"] = lambda self, *error: _get_await_iterator(self).throw(*error)
    return members


def _get_await_iterator(proxy: PortProxy) -> Any:
    """Return the cached `__await__` iterator of a coroutine proxy that a task is driving."""
    try:
        return object.__getattribute__(proxy, _AWAIT_ITERATOR_ATTRIBUTE)
    except AttributeError:
        _set_raw_attribute(proxy, _AWAIT_ITERATOR_ATTRIBUTE, iterator := proxy.__await__())
        return iterator


def _create_method(target: PortTarget, operation: Operation, name: str) -> Function:
    """Return the dispatching wrapper that the proxy caches for the method `name`."""
    live_object = target.live_object
    original: Any
    if live_object is NO_LIVE_OBJECT:
        original = get_bound_method(target.operations.cls, name)
        function: Function = MissingImplementation(operation, target)
    elif name == "__await__":
        original, function = None, lambda: live_object
    else:
        original = function = live_object if name == "__call__" else _bind_method(live_object, name)
        if isinstance(original, type) and original is not live_object and not target.operations.is_handle:
            return _create_class_port(target, original, name)
        is_native = type(getattr(function, "__func__", function)) is not FunctionType
        if target.operations.is_handle and not name.startswith("__"):
            # The object may rebind the method later, as a state machine does.
            function = lambda *args, **kwargs: getattr(live_object, name)(*args, **kwargs)  # noqa: E731
        if is_native:
            function = _wrap_with_live_arguments(function)
    method = create_dispatcher(operation, target, function)
    if original is not None and not target.operations.is_handle:
        return update_wrapper(method, original, updated=())
    method.__name__ = name
    if original is not None:
        method.__wrapped__ = original  # type: ignore[attr-defined]
    return method


def _create_class_port(module: PortTarget, cls: type, name: str) -> Function:
    """Wrap a class of a wrapped module as a port, so that its attributes and `isinstance` work."""
    operations = module.operations.port.get_operations(type(cls), cls)
    operations.call_name = name
    return PortTarget(operations, cls).get_proxy()  # type: ignore[no-any-return]


def _bind_method(live_object: object, name: str) -> Any:
    if name.startswith("__") and isinstance(live_object, type):
        return partial(getattr(type(live_object), name), live_object)
    return getattr(live_object, name)


def _wrap_with_live_arguments(function: Function) -> Function:
    """Wrap a C function so that it gets live objects, since it checks the real types of its arguments."""

    def call(*args: object, **kwargs: object) -> object:
        for argument in (*args, *kwargs.values()) if kwargs else args:
            if issubclass(type(argument), PortProxy):
                return function(
                    *map(get_live_object, args),
                    **{name: get_live_object(item) for name, item in kwargs.items()},
                )
        return function(*args, **kwargs)

    return call


def _find_recorded_method(target: PortTarget, name: str) -> Operation | None:
    """Look up `name` in the journal, for a replayed handle that is a function or has no loaded class."""
    engine = target.owner
    if getattr(target, "pool_id", 0) and (context := get_context()) is not None:
        engine = context.engine
    is_known = (
        target.live_object is not NO_LIVE_OBJECT
        or get_class_member(target.operations.cls, name) is not MISSING
    )
    if is_known and name != "__call__":
        return None
    recorded = engine.get_recorded_operation(target, name) if isinstance(engine, ReplayEngine) else None
    if recorded is None and (name in target.operations.protocols):
        return target.operations.build_method(name, None)
    return recorded if recorded is not None and recorded.style == "call" else None


def _can_dispatch(target: PortTarget, name: str) -> bool:
    """Return whether an implicit call of `name` would be recorded, or is available for replay."""
    context = get_context()
    if context is None or target.live_object is not NO_LIVE_OBJECT:
        return context is not None and not context.engine.is_replaying
    engine = context.engine
    return (
        engine is target.owner
        and isinstance(engine, ReplayEngine)
        and engine.get_recorded_operation(target, name) is not None
    )


def _read_attribute(target: PortTarget, name: str) -> object:
    # Libraries probe for private attributes, so a missing one is not recorded.
    if name.startswith("_") and not _may_have_attribute(target, name):
        raise AttributeError(f"{target.operations.cls.__name__!r} object has no attribute {name!r}")
    return _access_attribute(target, "get", name, lambda live_object: getattr(live_object, name))


def _may_have_attribute(target: PortTarget, name: str) -> bool:
    cls = target.operations.cls
    if get_class_member(cls, name) is not MISSING:
        return True
    if target.live_object is NO_LIVE_OBJECT:
        return _can_dispatch(target, name)
    return get_class_member(cls, "__getattr__") is not MISSING or hasattr(target.live_object, name)


def _read_vars(target: PortTarget) -> object:
    if target.operations.is_handle and not callable(target.get_proxy()):
        return _access_attribute(target, "get", "__dict__", attrgetter("__dict__"))
    return _get_special_attribute(target, "__dict__")


def _get_special_attribute(target: PortTarget, name: str) -> object:
    """Return a dunder attribute. One that only describes the object is never recorded."""
    live_object, cls = target.live_object, target.operations.cls
    if name == "__signature__" and callable(target.get_proxy()):
        import inspect

        subject = get_bound_method(cls, "__call__") if live_object is NO_LIVE_OBJECT else live_object
        try:
            return inspect.signature(subject)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise AttributeError(name) from None
    if target.operations.is_handle and name.startswith(_EXPORT_PREFIXES) and defines_attribute(cls, name):
        return _read_export(target, name)
    if live_object is not NO_LIVE_OBJECT:
        return getattr(live_object, name)
    member = get_class_member(cls, name)
    if member is MISSING or hasattr(type(member), "__get__"):
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    return member


def _read_export(target: PortTarget, name: str) -> object:
    """Record a read of an array export attribute. Without it, numpy would build an array of one object."""
    exported = _dispatch_getter(target, name, attrgetter(name))
    if (
        target.live_object is NO_LIVE_OBJECT
        and type(exported) is dict
        and type(exported.get("data")) is not bytes
    ):
        raise IncompleteCapture(
            f"the recorded {name} of a {target.operations.cls.__name__} is a memory address"
        )
    return exported


def _access_attribute(target: PortTarget, style: str, name: str, action: Function, *args: Any) -> object:
    if style != "get" and target.proxy_ref is not None:
        _evict_cached_method(target.proxy_ref(), name)
    return _dispatch_action(target, target.operations.get_attribute(style, name), action, *args)


def _evict_cached_method(proxy: object, name: str) -> None:
    _set_raw_attribute(proxy, name, None)
    object.__delattr__(proxy, name)


def _dispatch_getter(target: PortTarget, name: str, action: Function) -> Any:
    return _dispatch_action(target, target.operations.get_attribute("get", name), action)


def _dispatch_action(target: PortTarget, operation: Operation, action: Function, *args: object) -> object:
    live_object = target.live_object
    function = (
        MissingImplementation(operation, target)
        if live_object is NO_LIVE_OBJECT
        else partial(action, live_object)
    )
    return create_dispatcher(operation, target, function)(*args)


def _copy_proxy(target: PortTarget, name: str, copy_function: Function) -> object:
    if target.operations.is_handle:
        return _dispatch_getter(target, name, copy_function)
    # A copy of a port must be a port too, or its calls would not be recorded.
    live_object = (
        target.live_object if target.live_object is NO_LIVE_OBJECT else copy_function(target.live_object)
    )
    return PortTarget(target.operations, live_object).get_proxy()


def _get_pickle_state(live_object: object) -> tuple[object, ...] | None:
    """Return the constructor arguments and the state from an ordinary instance's `__reduce_ex__`."""
    reduced = live_object.__reduce_ex__(2)
    is_ordinary = reduced[0] is copyreg.__newobj__ and not any(reduced[3:])  # type: ignore[attr-defined]
    return tuple(reduced[1:3]) if is_ordinary else None
