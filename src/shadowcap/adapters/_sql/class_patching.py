"""Patches driver classes, including immutable C types, and attaches state to their instances.

Patching the class also intercepts the connections that were opened before the session.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial, wraps
from types import CodeType
from typing import Any, Final, Protocol, TypeVar
from weakref import ref

from shadowcap._cpython import TPFLAGS_IMMUTABLETYPE
from shadowcap._instrumentation.native_patch import Arguments, patch_builtin
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters._sql.operations import Method
from shadowcap.adapters.library_hook import Unsupported

_FLAGS_OFFSET: Final = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)  # of PyTypeObject.tp_flags

Replacement = Callable[[Any], object]
"""Takes the original method or descriptor, and returns the one to install."""

BoundCallHandler = Callable[[str, Any, Arguments], object]

_adapter_modules: set[str] = set()  # calls from these modules reach the unpatched C function


class _OwnedState(Protocol):
    """State that holds a weak reference to the driver object that it describes."""

    owner_ref: Callable[[], Any]


_StateT = TypeVar("_StateT", bound=_OwnedState)


@contextmanager
def _make_mutable(cls: type) -> Iterator[None]:
    """Clear `Py_TPFLAGS_IMMUTABLETYPE` temporarily, so that `setattr` can update slots and type caches."""
    flags = ctypes.c_ulong.from_address(id(cls) + _FLAGS_OFFSET)
    if flags.value != cls.__flags__:
        raise Unsupported("PyTypeObject.tp_flags is not at the expected offset in this interpreter")
    immutable = flags.value & TPFLAGS_IMMUTABLETYPE
    flags.value &= ~TPFLAGS_IMMUTABLETYPE
    try:
        yield
    finally:
        flags.value |= immutable


def patch_c_type(cls: type, attribute: str, replace: Replacement) -> Hook:
    """Like `patch`, for an immutable type. A replacement method gets the original's name and signature."""

    def create_replacement(original: Method) -> object:
        wrapper: Any = replace(original)
        return wrapper if isinstance(wrapper, property | classmethod) else wraps(original)(wrapper)

    hook = patch(cls, attribute, create_replacement)

    def install_hook() -> None:
        with _make_mutable(cls):
            hook.acquire()

    def remove_hook() -> bool:
        with _make_mutable(cls):
            hook.release()
        return not hook.installed

    return Hook(hook.name, install_hook, remove_hook)


def forward_to(handler: Method) -> Callable[[Method], Method]:
    """Return a replacement for `patch` that calls `handler(self, live, *args, **kwargs)`.

    `live` is a `partial` of the original method, with the arguments as they were given.
    """

    def wrap_method(original: Method) -> Method:
        @wraps(original)
        def call_handler(self: object, /, *args: object, **kwargs: object) -> object:
            return handler(self, partial(original, self, *args, **kwargs), *args, **kwargs)

        return call_handler

    return wrap_method


def patch_c_attributes(cls: type, replacements: Mapping[str, Replacement]) -> list[Hook]:
    return [patch_c_type(cls, name, replace) for name, replace in replacements.items()]


def patch_bound_methods(cls: type, names: str, handler: BoundCallHandler | None = None) -> list[Hook]:
    """Intercept methods that were bound before the session, as in `run = cursor.execute`.

    Such a method bypasses the hooks on `cls`. Each call of one of the space-separated `names` is redirected
    to the hook, or to `handler(name, self, arguments)`. Keyword arguments are passed as values, without
    names.
    """
    _adapter_modules.update(name for name in list(sys.modules) if name.startswith("shadowcap.adapters."))
    return [_patch_c_function(cls, name, handler) for name in names.split()]


@cache
def _patch_c_function(cls: type, name: str, handler: BoundCallHandler | None) -> Hook:
    def redirect_call(self: object, arguments: Arguments) -> object:
        method = getattr(cls, name)
        if _is_wrapper_of(method, sys._getframe(1).f_code):
            return NotImplemented
        return handler(name, self, arguments) if handler else method(self, *arguments)

    return patch_builtin(cls, name, before=redirect_call, ignored=_adapter_modules)


def _is_wrapper_of(method: object, code: CodeType) -> bool:
    """Return whether `code` is a third-party wrapper below our hook, which has then already seen the call."""
    while method is not None and getattr(method, "__code__", None) is not code:
        method = getattr(method, "__wrapped__", None)
    return method is not None


def attach_state(registry: dict[int, _StateT], owner: object, state: _StateT) -> _StateT:
    """Store `state` in `registry` under `id(owner)` until `owner`, which has no `__dict__`, is collected."""
    key = id(owner)
    state.owner_ref = ref(owner, partial(registry.pop, key))
    registry[key] = state
    return state


def create_same_name_subclass(cls: type, members: dict[str, object]) -> type:
    """Return a subclass of `cls` with the same name and layout, for assignment to an instance's `__class__`.

    A replayed connection can outlive the hooks, so behavior that must persist is defined in `members`.
    """
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__slots__": ()}
    return type(cls)(cls.__name__, (cls,), members | names)
