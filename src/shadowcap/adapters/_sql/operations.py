"""Database operations, and the modes that mark the internal statements of a pool or an ORM.

Internal statements differ between a warm process and a cold one, so they are never events of a run.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import lru_cache, wraps
from inspect import iscoroutinefunction
from typing import Any, Final

from shadowcap._interrupts import ContextOverride
from shadowcap._journal.format.events import SHARED, OperationInfo
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.engine import ReplayEngine
from shadowcap._runtime.operation import CallTarget, Operation

Method = Callable[..., Any]
"""A driver's method, or a hook that replaces one. Its signature depends on the driver's version."""

CallFields = dict[str, Any]
"""The arguments of a call as the journal stores them. They include the application's parameter values."""

ResultData = dict[str, Any]
"""The result of a call as the journal stores it. The keys depend on the driver."""

DEFAULT_TARGET = CallTarget()

SETUP_MODE: Final = "setup"
UNRECORDED_MODE: Final = "unrecorded"

internal_mode: ContextVar[str | None] = ContextVar("shadowcap_sql_internal_mode", default=None)


class _DatabaseOperation(Operation):
    """An operation on a database resource."""

    __slots__ = ()
    may_return_coroutine = False

    def format_ignore_hint(self, paths: str) -> str:
        return f"Profile(ignore={paths})"


class _OptionalDatabaseOperation(_DatabaseOperation):
    """A shared call that succeeds if it was not recorded: a cold pool makes calls that a warm one did not."""

    __slots__ = ()
    is_optional = True


@lru_cache(4096)
def get_operation(resource: str, name: str, flags: int = 0) -> Operation:
    is_optional = flags & SHARED and name != "connect"
    return (_OptionalDatabaseOperation if is_optional else _DatabaseOperation)(
        OperationInfo(resource, name), flags=flags
    )


def is_next_operation(context: CallContext, operation: Operation) -> bool:
    """Return whether this is a replay and the next recorded call of the branch is a call of `operation`."""
    engine = context.engine
    return isinstance(engine, ReplayEngine) and engine.is_next_operation(context, operation)


def enter_setup_mode() -> AbstractContextManager[None]:
    """Mark connection setup. Its statements are shared calls, and succeed on replay if not recorded."""
    return ContextOverride(internal_mode, SETUP_MODE)


def enter_unrecorded_mode() -> AbstractContextManager[None]:
    """Mark a ping or a reset. Its statements are not recorded, and they succeed on replay."""
    return ContextOverride(internal_mode, UNRECORDED_MODE)


def make_shared_call(
    context: CallContext, resource: str, name: str, arguments: CallFields, get_value: Callable[[], object]
) -> Any:
    """Record the result of `get_value` as a shared call. A replay returns it, or None if it is missing."""
    shared_operation = get_operation(resource, name, SHARED)
    return context.engine.call(
        context, shared_operation, DEFAULT_TARGET, lambda **_: get_value(), (), arguments
    )


def wrap_in_mode(enter_mode: Callable[[], AbstractContextManager[None]]) -> Callable[[Method], Method]:
    """Return a `patch` replacement that runs a sync or async method inside `enter_mode()`."""

    def wrap_method(original: Method) -> Method:
        def call_in_mode(*args: object, **kwargs: object) -> object:
            with enter_mode():
                return original(*args, **kwargs)

        async def call_in_mode_async(*args: object, **kwargs: object) -> object:
            with enter_mode():
                return await original(*args, **kwargs)

        return wraps(original)(call_in_mode_async if iscoroutinefunction(original) else call_in_mode)

    return wrap_method
