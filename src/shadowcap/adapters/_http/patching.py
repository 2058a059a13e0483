"""Helpers that patch the methods of HTTP client libraries, including private methods."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import iscoroutinefunction, signature
from typing import Any, TypeVar

from shadowcap._runtime.context import suppress_recording
from shadowcap._runtime.patching import Hook, patch

T = TypeVar("T")
Method = Callable[..., Any]
BoundCall = partial[Any]
"""The original method, bound to the caller's arguments exactly as they were passed."""
MethodWrappers = dict[type, dict[str, Method]]
"""Wrappers by class and method name. Each takes a `BoundCall`, followed by the method's arguments."""


def patch_methods(wrappers: MethodWrappers) -> list[Hook]:
    patch_targets = [
        (cls, name, wrapper) for cls, methods in wrappers.items() for name, wrapper in methods.items()
    ]
    return [patch(cls, name, partial(wrap_method, wrapper)) for cls, name, wrapper in patch_targets]


def wrap_method(wrapper: Method, original: Method) -> Method:
    if not hasattr(type(original), "__get__"):  # a `Mock`, which is code under test and takes no `self`
        return original

    def call_wrapper(*args: object, **kwargs: object) -> object:
        return wrapper(partial(original, *args, **kwargs), *args, **kwargs)

    async def call_wrapper_async(*args: object, **kwargs: object) -> object:
        return await wrapper(partial(original, *args, **kwargs), *args, **kwargs)

    replacement = wraps(original)(call_wrapper_async if iscoroutinefunction(original) else call_wrapper)
    vars(replacement)["__signature__"] = signature(original)  # `getfullargspec` ignores `__wrapped__`
    return replacement


def is_replaced(method: object, instance: object, name: str) -> bool:
    """Whether `method` is not `name` as defined by a class of `instance`, and has no `__wrapped__`."""
    names = (f"{cls.__qualname__}.{name}" for cls in type(instance).__mro__)
    return not hasattr(method, "__wrapped__") and getattr(method, "__qualname__", "") not in names


def call_unrecorded(function: Callable[[], T], /, *_: object, **__: object) -> T:
    """Call `function` without recording it or the timers, tasks and threads that it starts."""
    with suppress_recording(None):
        return function()
