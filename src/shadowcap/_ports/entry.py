"""Marks a function as an entry point, so that each invocation is a run."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Token
from functools import wraps
from typing import Any, TypeVar, cast, overload
from weakref import WeakValueDictionary

from shadowcap._ports.operation_spec import OperationSpec, build_operation, get_operation_spec
from shadowcap._runtime.branches import get_running_loop
from shadowcap._runtime.context import (
    REQUEST_SCOPE,
    CallContext,
    ScopeEntry,
    SuppressedContext,
    active_captures,
    active_engines,
    current_context,
    get_context,
    get_unsampled_context,
)
from shadowcap._runtime.engine import Function, Keywords, Positionals
from shadowcap._runtime.operation import Operation
from shadowcap._runtime.scopes import is_async_function

F = TypeVar("F", bound=Callable[..., Any])

_REQUEST_SCOPE_STACK = (REQUEST_SCOPE,)
_RUN_INTERRUPTED_REASON = "an exception from a signal handler interrupted the start or the end of a run"
_CONTEXT_LOST_REASON = "an exception from a signal handler left the rest of the run unrecorded"
_entry_points: WeakValueDictionary[str, Function] = WeakValueDictionary()


@overload
def entry(name: F, /) -> F: ...


@overload
def entry(
    name: str | None = None, *, ignore: Iterable[str] = (), secret: Iterable[str] = ()
) -> Callable[[F], F]: ...


def entry(name: object = None, *, ignore: Iterable[str] = (), secret: Iterable[str] = ()) -> object:
    """Mark a function as an entry point. Use it as `@entry` or `@entry(...)`.

    Each invocation is a run, which is recorded with its arguments and outcome, and can be replayed alone.

    Args:
        name: The name of the runs. The default is the function's name.
        ignore: Parameters or field paths that are not compared. "return" is the result.
        secret: Parameters or field paths that are redacted. "return" is the result.

    Returns:
        The wrapped function, or a decorator for a sync or async function.

    Raises:
        ValueError: If `name` is not a non-empty string, or a field path is malformed.
        TypeError: If the decorated object is a class or a generator function, if `ignore` or `secret` is a
            single string, or if `secret` names no parameter.
    """
    if callable(name):
        return entry()(name)
    if name is not None and (not isinstance(name, str) or not name):
        raise ValueError(f"an entry point's name must be a non-empty string, not {name!r}")
    entry_spec = OperationSpec(name, ignore, secret)

    def decorate(function: F) -> F:
        is_async = is_async_function(function)
        entry_spec.validate_secret_paths(function)
        function_spec = get_operation_spec(function)
        spec = OperationSpec(
            entry_spec.name or function_spec.name,
            entry_spec.ignore + function_spec.ignore,
            entry_spec.secret + function_spec.secret,
        )
        operation = build_operation("entry", function.__name__, function, spec)

        def run_sync(*args: object, **kwargs: object) -> object:
            outer_context = current_context.get()
            if outer_context is None and not active_engines:
                return function(*args, **kwargs)
            try:
                with RunContextManager(operation, args, kwargs) as run_manager:
                    run_manager.result = function(*args, **kwargs)
                    return run_manager.result
            except BaseException as error:
                restore_context(outer_context, error)
                raise

        async def run_async(*args: object, **kwargs: object) -> object:
            outer_context = current_context.get()
            try:
                with RunContextManager(operation, args, kwargs) as run_manager:
                    run_manager.result = await function(*args, **kwargs)
                    return run_manager.result
            except BaseException as error:
                restore_context(outer_context, error)
                raise

        wrapper = _entry_points[operation.name] = wraps(function)(run_async if is_async else run_sync)
        return cast(F, wrapper)

    return decorate


def get_declared_entries() -> dict[str, Function]:
    """Return the entry points that exist in this process, by name."""
    return dict(_entry_points)


def enter_if_declined(name: str) -> Token[CallContext | SuppressedContext | None] | None:
    """Enter an `UnsampledContext` if a capture declines the run `name`.

    Return the token to pass to `current_context.reset` after the run, or None if the run is not declined.
    """
    unsampled = (
        active_captures[-1].decline_run(name)
        if active_captures and len(active_captures) == len(active_engines)
        else None
    )
    return None if unsampled is None else current_context.set(unsampled)


def restore_context(outer_context: CallContext | SuppressedContext | None, error: BaseException) -> None:
    """Leave the run that raised `error`, if a signal handler interrupted `RunContextManager`.

    `outer_context` is the value that `current_context` had before the run.
    """
    context = current_context.get()
    # An unfinished coroutine is finalized in an unrelated context.
    if context is outer_context or isinstance(error, GeneratorExit):
        return
    if isinstance(context, CallContext):
        if not context.run.number or (
            isinstance(outer_context, CallContext) and context.run is outer_context.run
        ):
            return
        current_context.set(outer_context)
        if not context.branch.parent_id:  # a child branch is a job that was only just attributed to its run
            context.engine.report_loss(context, _RUN_INTERRUPTED_REASON)
            context.run.is_finished = context.engine.is_capturing
    else:
        current_context.set(outer_context)


class RunContextManager:
    """Starts and ends one run around a `with` block, which stores its return value in `result`.

    `caller_context` is None if no session observes the run. For an `inbound` run, the middleware has
    already called `enter_if_declined()`, and a context leaked from another request is ignored.
    """

    __slots__ = ("_outer_context", "_token", "caller_context", "context", "failed", "operation", "result")

    def __init__(
        self, operation: Operation, args: Positionals, kwargs: Keywords, *, inbound: bool = False
    ) -> None:
        self.operation = operation
        self.failed = False
        self.result: object = None
        self._token: Token[CallContext | SuppressedContext | None] | None = None
        self.caller_context = caller_context = (
            _get_inbound_caller_context() if inbound else self._find_caller_context()
        )
        if caller_context is not None:
            self._outer_context = current_context.get()
            branch = caller_context.engine.start_run(caller_context, operation, args, kwargs, inbound)
            if self._outer_context is caller_context:
                branch.executor_id = caller_context.branch.executor_id
                branch.is_threaded = caller_context.branch.is_threaded
            else:
                branch.is_threaded = not get_running_loop()
            branch.is_transient = caller_context.branch.is_transient
            scope_stack = _REQUEST_SCOPE_STACK if inbound else (ScopeEntry(operation.name),)
            self.context = CallContext(caller_context.engine, branch, scope_stack).install()

    def _find_caller_context(self) -> CallContext | None:
        caller_context = get_context()
        if caller_context is None and get_unsampled_context() is not None:
            self._token = enter_if_declined(self.operation.name)
            return None if self._token else active_captures[-1].root_context
        return caller_context

    def __enter__(self) -> "RunContextManager":
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self.caller_context is None:
            if self._token is not None:
                with suppress(ValueError):  # an unfinished coroutine, finalized in another context
                    current_context.reset(self._token)
            return
        try:
            outcome = self.result if error is None else error
            # A request or an unfinished coroutine can end in a finalizer, inside an unrelated port's call.
            is_own_context = self.context.scope_stack is not _REQUEST_SCOPE_STACK and not isinstance(
                error, GeneratorExit
            )
            if is_own_context and type(current_context.get()) is SuppressedContext:
                current_context.set(self.context)  # otherwise later runs would be suppressed too
                self.context.engine.report_loss(self.context, _CONTEXT_LOST_REASON)
            self.caller_context.engine.end_run(
                self.context, self.operation, outcome, error is not None, self.failed
            )
        finally:
            # An unfinished coroutine is finalized in an unrelated context.
            context = current_context.get()
            if isinstance(context, CallContext) and context.branch is self.context.branch:
                if self._outer_context is self.caller_context:
                    self.caller_context.activate()
                else:
                    current_context.set(self._outer_context)


def _get_inbound_caller_context() -> CallContext | None:
    if active_captures and len(active_captures) == len(active_engines):
        return active_captures[-1].root_context
    caller_context = get_context()
    if (
        caller_context is not None
        and caller_context.run.number
        and not caller_context.engine.is_replaying
        and _has_leaked(caller_context)
    ):
        return CallContext(caller_context.engine, caller_context.engine.orphan_parent).build_event_context()
    return caller_context


def _has_leaked(context: CallContext) -> bool:
    """Return whether `context` was inherited from another request, as when a server reuses its context."""
    return context.scope_stack[:1] == _REQUEST_SCOPE_STACK and context.branch.parent_id != 0
