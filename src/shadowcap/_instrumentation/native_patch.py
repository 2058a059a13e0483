"""Patches functions in place, so that references taken before the session are affected too.

A built-in function gets a new C function pointer, and a Python function gets a new `__code__`.
"""

import sys
import warnings
from collections.abc import Callable
from functools import cache, cached_property, partial
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, unwrap
from types import CodeType, FunctionType, ModuleType
from typing import Any

from shadowcap._native import lib
from shadowcap._runtime.context import SuppressedContext, current_context
from shadowcap._runtime.patching import Hook

Arguments = tuple[Any, ...]
BeforeCallback = Callable[[Any, Arguments], object]
GuardCallback = Callable[[Any, Arguments, dict[str, object]], object]
AfterCallback = Callable[[Any, Arguments, Any], object]

_GENERATOR_FLAGS = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_native: Any = ModuleType("shadowcap._native.function_patch")
if lib.sc_function_patch_export(id(_native)):
    raise MemoryError

get_builtin: Callable[[ModuleType, str], Callable[..., Any]] = _native.get_builtin
"""Returns a module's original built-in function, even if its attribute has been replaced."""


class BuiltinPatch(Hook):
    """A patch of a built-in function. It is prepared on installation, so a missing one is only skipped."""

    def __init__(self, name: str, prepare: Callable[[], int]) -> None:
        get_patch_index = cache(prepare)
        super().__init__(
            name,
            lambda: _native.install_patch(get_patch_index()),
            lambda: _native.uninstall_patch(get_patch_index()),
        )

    def reinstall(self) -> None:
        """Install the C stub again, if another library has removed it while it was in use."""
        if self.installed:
            self._install()


def patch_builtin(
    owner: ModuleType | type,
    name: str,
    *,
    before: BeforeCallback | None = None,
    after: AfterCallback | None = None,
    ignored: set[str] | None = None,
    inside_ports: bool = True,
) -> BuiltinPatch:
    """Return a hook on a built-in function or method. The C stubs are limited, so create each hook once.

    `before(self, arguments)` returns the result, or NotImplemented to let the function run.
    `after(self, arguments, result)` returns the result. Neither sees calls from a module in `ignored`,
    nor, unless `inside_ports` is set, calls for which recording is suppressed.
    """
    ignored = set() if ignored is None else ignored
    skipped_context_type = None if inside_ports else SuppressedContext
    prepare = partial(
        _native.create_patch, owner, name, before, after, ignored, current_context, skipped_context_type
    )
    return BuiltinPatch(f"{owner.__name__}.{name}", prepare)


def guard_builtin(
    owner: ModuleType | type, name: str, check: GuardCallback, after: AfterCallback | None = None
) -> BuiltinPatch:
    """Return a hook that calls `check(self, args, kwargs)` first, which may raise, or acts as `before` does.

    The guard on C libraries skips the built-in's own system calls, since `check` has allowed them.
    """
    prepare = partial(_native.create_patch, owner, name, check, after, set(), current_context, None, True)
    return BuiltinPatch(f"{owner.__name__}.{name}", prepare)


class CodePatch(Hook):
    """Turns a Python function into `handler(original, *args, **kwargs)`, by replacing its code."""

    def __init__(self, function: Any, handler: Callable[..., object]) -> None:
        # Another library's wrapper may be removed later, and stays above the hook until then.
        self._function = function = unwrap(function)
        name = f"{function.__module__}.{getattr(function, '__qualname__', function)}"
        super().__init__(name, self._replace_code, self._restore_code)
        self.handler = handler

    @cached_property
    def _original(self) -> Any:
        function = self._function
        original = FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        original.__kwdefaults__ = function.__kwdefaults__
        return original

    def _replace_code(self) -> None:
        function, original = self._function, self._original
        keywords = (original.__kwdefaults__ or {}) | {"_shadowcap": partial(self.handler, original)}
        function.__kwdefaults__, function.__wrapped__ = keywords, original
        _set_code(function, _compile_forwarder(len(original.__code__.co_freevars)))

    def _restore_code(self) -> bool:
        function, original = self._function, self._original
        _set_code(function, original.__code__)
        function.__kwdefaults__ = original.__kwdefaults__
        vars(function).pop("__wrapped__", None)
        return True


def patch_code(function: Any, handler: Callable[..., object]) -> Hook:
    """Return a hook that turns a Python function into `handler(original, *args, **kwargs)`."""
    return CodePatch(function, handler)


def _set_code(function: Any, code: CodeType) -> None:
    if (function.__code__.co_flags ^ code.co_flags) & _GENERATOR_FLAGS and sys.version_info >= (3, 13):
        with warnings.catch_warnings(action="ignore"):  # Python warns, though both return the same type
            function.__code__ = code
    else:
        function.__code__ = code


@cache
def _compile_forwarder(cell_count: int) -> CodeType:
    """A function's code can only be replaced by code that has as many free variables."""
    cells = "".join(f"cell{index}, " for index in range(cell_count))
    source = (
        f"lambda {cells}: lambda *args, _shadowcap, **kwargs: _shadowcap(*args, **kwargs) if 1 else ({cells})"
    )
    forwarder: FunctionType = eval(compile(source, __file__, "eval"))(*[None] * cell_count)
    return forwarder.__code__.replace(co_name="_forward", co_qualname="_forward")
