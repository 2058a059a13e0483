"""The wrappers that replace a port's methods, and dispatch each call to the current engine."""

from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from shadowcap._errors import LiveCallBlocked
from shadowcap._runtime.context import active_engines, current_context, fallback_dispatcher
from shadowcap._runtime.engine import Function
from shadowcap._runtime.operation import CallTarget, Operation

__tracebackhide__ = True  # pytest shows the application's frames, not these

_get_current_context = current_context.get


def create_dispatcher(operation: Operation, target: CallTarget, function: Function) -> Function:
    """Return a wrapper of `function` that is async if and only if `operation` is."""
    wrapped_object = target.live_object

    def call(*args: object, **kwargs: object) -> object:
        context = _get_current_context()
        if context is not None:
            return context.engine.call(context, operation, target, function, args, kwargs)
        if active_engines:
            return fallback_dispatcher.call(None, operation, target, function, args, kwargs)
        # A call without unpacking is much faster, and one argument is the most common case.
        result = function(args[0]) if len(args) == 1 and not kwargs else function(*args, **kwargs)
        return target.get_proxy() if result is wrapped_object else result

    async def call_async(*args: object, **kwargs: object) -> object:
        context = _get_current_context()
        if context is not None:
            return await context.engine.call_async(context, operation, target, function, args, kwargs)
        if active_engines:
            return await fallback_dispatcher.call_async(None, operation, target, function, args, kwargs)
        result = await function(*args, **kwargs)
        return target.get_proxy() if result is wrapped_object else result

    return call_async if operation.is_async else call


def create_deferred_call(operation: Operation, resume: Callable[[], Awaitable[object]]) -> object:
    """Return the coroutine for a sync function that returned one. The call is dispatched when awaited."""

    async def await_call() -> object:
        return await resume()

    coroutine: Any = await_call()
    coroutine.__name__ = coroutine.__qualname__ = operation.name
    return coroutine


class MissingImplementation:
    """Replaces the live function of a stand-in or a replayed handle, and raises `LiveCallBlocked`."""

    __slots__ = ("_operation", "_target")

    def __init__(self, operation: Operation, target: CallTarget) -> None:
        self._operation = operation
        self._target = target

    def __call__(self, /, *args: object, **kwargs: object) -> NoReturn:
        replay_name = getattr(self._target.owner, "name", None)
        description = "a stand-in" if replay_name is None else f"a handle from the replay of {replay_name}"
        raise LiveCallBlocked(f"{self._operation} was called on {description}, which has no live object")
