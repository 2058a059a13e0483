"""The blocks that change the current context: `scope()`, `attempt()` and `bypass()`."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Self, TypeVar, cast

from shadowcap._runtime.context import (
    CallContext,
    ScopeEntry,
    SuppressedContext,
    UnsampledContext,
    current_context,
    get_context,
    get_unsampled_context,
)

F = TypeVar("F", bound=Callable[..., Any])


class ContextDecoratorBase(ABC):
    """A context manager that is also an async context manager and a decorator."""

    @abstractmethod
    def _create_copy(self) -> Self:
        """Return an unused instance with the same settings, for one call of a decorated function."""

    @abstractmethod
    def __enter__(self) -> object: ...

    @abstractmethod
    def __exit__(self, *exc_info: object) -> None: ...

    async def __aenter__(self) -> object:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__(*exc_info)

    def __call__(self, function: F) -> F:
        if is_async_function(function):

            async def async_wrapper(*args: object, **kwargs: object) -> object:
                with self._create_copy():
                    return await function(*args, **kwargs)

            return cast(F, wraps(function)(async_wrapper))

        def wrapper(*args: object, **kwargs: object) -> object:
            with self._create_copy():
                return function(*args, **kwargs)

        return cast(F, wraps(function)(wrapper))


def is_async_function(function: Callable[..., object]) -> bool:
    """Return whether the decorated `function` is async. Raise TypeError for a generator or a non-function."""
    import inspect

    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__qualname__} is a generator: decorate the function that consumes it")
    if inspect.isclass(function) or not callable(function):
        raise TypeError(f"only a function can be decorated, not {function!r}")
    return inspect.iscoroutinefunction(function)


# The open blocks in which a replay intentionally runs live: `bypass()`, and a call that `on_miss` allows.
# A thread that a C library starts has no context, so it counts as live while any such block is open.
open_live_blocks: set[object] = set()
live_block_callbacks: list[Callable[[], None]] = []


@contextmanager
def mark_live_block() -> Iterator[None]:
    """Run `live_block_callbacks`, and list the `with` block in `open_live_blocks`."""
    for callback in live_block_callbacks:
        callback()
    block = object()
    try:
        open_live_blocks.add(block)
        yield
    finally:
        open_live_blocks.discard(block)


# A signal handler can raise before the first statement of `__exit__`. The block is then collected once the
# exception has been handled, and a weak reference callback exits it. A normal exit drops the reference.
_exit_finalizers: dict[int, "weakref.ref[object]"] = {}


def _exit_when_collected(block: object, exit_block: Callable[[], None]) -> None:
    key = id(block)

    def exit_on_collection(_: object) -> None:
        _exit_finalizers.pop(key, None)
        exit_block()

    _exit_finalizers[key] = weakref.ref(block, exit_on_collection)


class _ScopeBlock(ContextDecoratorBase):
    """Pushes one entry on the scope stack."""

    def __init__(self, scope_entry: ScopeEntry) -> None:
        self._scope_entry = scope_entry

    def _create_copy(self) -> Self:
        return type(self)(ScopeEntry(*self._scope_entry))

    def __enter__(self) -> None:
        _exit_when_collected(self, partial(_remove_scope_entry, self._scope_entry))
        context = get_context()
        if context is not None:
            CallContext(context.engine, context.branch, (*context.scope_stack, self._scope_entry)).install()
        elif (unsampled := get_unsampled_context()) is not None:
            _set_unsampled_scopes(unsampled, (*unsampled.scope_stack, self._scope_entry))

    def __exit__(self, *exc_info: object) -> None:
        _remove_scope_entry(self._scope_entry)
        _exit_finalizers.pop(id(self), None)


def _remove_scope_entry(removed: ScopeEntry) -> None:
    # A generator may be closed late and in another context, so remove only this entry, by identity.
    context = current_context.get()
    if not isinstance(context, CallContext | UnsampledContext):
        return
    indexes = [index for index, scope_entry in enumerate(context.scope_stack) if scope_entry is removed]
    if not indexes:
        return
    scope_stack = context.scope_stack[: indexes[-1]] + context.scope_stack[indexes[-1] + 1 :]
    if isinstance(context, UnsampledContext):
        _set_unsampled_scopes(context, scope_stack)
    elif not (context.engine.is_closed or context.run.is_finished) and (context := get_context()) is not None:
        CallContext(context.engine, context.branch, scope_stack).install()


def _set_unsampled_scopes(unsampled: UnsampledContext, scope_stack: tuple[ScopeEntry, ...]) -> None:
    assert unsampled.owner is not None
    current_context.set(UnsampledContext(unsampled.owner, scope_stack, unsampled.declined_rules))


def scope(name: str, *, shared: bool = False) -> _ScopeBlock:
    """Name a part of the run. The name becomes part of the key of each call made in it.

    Args:
        name: The scope's name. Nested names are joined with "/".
        shared: Whether the calls in the scope are shared calls, such as connecting or filling a cache.
            They serve every run, and may be replayed any number of times.

    Returns:
        A context manager, for `with` or `async with`, that can also decorate a function.

    Raises:
        ValueError: If `name` is not a non-empty string.
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"a scope's name must be a non-empty string, not {name!r}")
    return _ScopeBlock(ScopeEntry(name, shared))


def attempt(number: int) -> _ScopeBlock:
    """Mark the calls in a block as one attempt of a retry. The number becomes part of their keys.

    Args:
        number: The attempt number, counted from 1.

    Returns:
        A context manager, for `with` or `async with`, that can also decorate a function.

    Raises:
        ValueError: If `number` is not an int from 1 to 2**31 - 1.
    """
    if type(number) is not int or not 1 <= number < 2**31:
        raise ValueError(f"an attempt number must be an int from 1, not {number!r}")
    return _ScopeBlock(ScopeEntry(attempt=number))


class _BypassBlock(ContextDecorator):
    """Suppresses recording and replay until it exits."""

    def _recreate_cm(self) -> Self:
        return type(self)()

    def __enter__(self) -> None:
        context = get_context()
        if context is not None:
            context.engine.report_unrecorded_io(context, "bypass", "block", is_allowed=True)
        suppressed, self._stack = SuppressedContext(None), ExitStack()
        self._restore_context = partial(_leave_bypass, suppressed, current_context.get())
        _exit_when_collected(self, self._restore_context)
        if context is not None and context.engine.is_replaying:
            self._stack.enter_context(mark_live_block())
        current_context.set(suppressed)

    def __exit__(self, *exc_info: object) -> None:
        self._restore_context()
        self._stack.close()
        _exit_finalizers.pop(id(self), None)


def _leave_bypass(suppressed: SuppressedContext, outer: CallContext | SuppressedContext | None) -> None:
    if current_context.get() is suppressed:  # a generator may be closed from another context
        current_context.set(outer)


def bypass() -> _BypassBlock:
    """Run a block live and unrecorded, also during a replay. The replay's fidelity reports the bypass.

    Returns:
        A context manager that can also decorate a synchronous function.
    """
    return _BypassBlock()
