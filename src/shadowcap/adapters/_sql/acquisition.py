"""Records connection attempts and pool checkouts.

Whether a run opens a connection depends on the state of its pool, so a success is not an event of the run.
A failure is: the application sees it, and a replay must raise it at the same point.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from inspect import iscoroutinefunction
from typing import Any, Final, NoReturn, TypeVar

from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._runtime.context import CallContext, active_engines, get_context, suppress_recording
from shadowcap._runtime.engine import Engine, ReplayEngine
from shadowcap._runtime.operation import CallTarget
from shadowcap.adapters._sql.operations import (
    DEFAULT_TARGET,
    UNRECORDED_MODE,
    CallFields,
    Method,
    get_operation,
    internal_mode,
    make_shared_call,
)

__tracebackhide__ = True  # pytest shows the application's frames, not these

_T = TypeVar("_T")

ServerInfo = dict[str, Any]
"""The server parameters that a replay needs in order to simulate a connection."""

ErrorClasses = tuple[type[BaseException], ...]

_ACQUIRE_OPERATION: Final = get_operation("pool", "acquire")


def _create_server_info_cache(_: Engine) -> dict[tuple[str, str], ServerInfo]:
    """Return the session's latest recorded `ServerInfo` for each resource and connection settings."""
    return {}


class SqlConnectAttempt:
    """One call of a driver's `connect()`. The `live` argument connects and returns the `ServerInfo`."""

    def __init__(self, context: CallContext, resource: str, target: CallTarget, settings: CallFields) -> None:
        self._context = context
        self._engine = context.engine
        self._resource = resource
        self._target = target
        self._settings = settings
        self._failure_operation = get_operation(resource, "connect")
        self._is_unrecorded = internal_mode.get() is UNRECORDED_MODE
        # A success writes no call to the run, so a failure records how many successes directly preceded it.
        self._counts, self._success_count_key = context.branch.counters, ("connections", resource)
        is_consecutive = (
            self._engine.is_replaying or self._counts.get(self._failure_operation) == context.run.event_count
        )
        self._success_count = self._counts.get(self._success_count_key, 0) if is_consecutive else 0

    def connect(self, live: Callable[[], ServerInfo]) -> ServerInfo:
        if self._engine.is_replaying:
            if self._is_failure_next():
                self._make_failure_call(self._engine.call)
            return self._replay_server_info()
        try:
            with suppress_recording(self._engine):
                server_info = live()
        except Exception as error:
            if not self._is_unrecorded:
                with _preserve_traceback(error):
                    self._make_failure_call(self._engine.call, error)
            raise
        return self._record_success(server_info)

    async def connect_async(self, live: Callable[[], Awaitable[ServerInfo]]) -> ServerInfo:
        if self._engine.is_replaying:
            if self._is_failure_next():
                await self._make_failure_call(self._engine.call_async)
            return self._replay_server_info()
        try:
            with suppress_recording(self._engine):
                server_info = await live()
        except BaseException as error:
            if not (self._is_unrecorded or isinstance(error, GeneratorExit)):
                with _preserve_traceback(error):
                    await self._make_failure_call(self._engine.call_async, error)
            raise
        return self._record_success(server_info)

    def record_server_info(self, server_info: ServerInfo) -> ServerInfo:
        """Write `server_info` as a shared call. A capture is long-lived, so it writes only changes."""
        recorded_info = self._engine.session_state[_create_server_info_cache]
        key = self._resource, repr(self._settings)
        if not self._engine.is_capturing or recorded_info.get(key) != server_info:
            recorded_info[key] = server_info
            make_shared_call(self._context, self._resource, "connect", self._settings, lambda: server_info)
        return server_info

    def _is_failure_next(self) -> bool:
        """Return whether this attempt is the one that failed in the recording."""
        if self._is_unrecorded or not isinstance(self._engine, ReplayEngine):
            return False
        if (expected := self._engine.peek_next_call(self._context, self._failure_operation)) is None:
            return False
        is_next: bool = self._success_count >= unpack_tree(expected[0])["after"]
        self._counts[self._success_count_key] = 0 if is_next else self._success_count + 1
        return is_next

    def _replay_server_info(self) -> ServerInfo:
        return make_shared_call(self._context, self._resource, "connect", self._settings, dict) or {}

    def _record_success(self, server_info: ServerInfo) -> ServerInfo:
        self.record_server_info(server_info)
        self._counts[self._success_count_key] = self._success_count + (not self._is_unrecorded)
        self._counts[self._failure_operation] = self._context.run.event_count
        return server_info

    def _make_failure_call(self, call: Callable[..., _T], error: BaseException | None = None) -> _T:
        """Record `error` through `call`, or replay the recorded failure. Either way it is raised."""

        def raise_error(**_: object) -> NoReturn:
            raise error or RuntimeError("the live function was called during a replay")

        return call(
            self._context,
            self._failure_operation,
            self._target,
            raise_error,
            (),
            {"after": self._success_count},
        )


@contextmanager
def _preserve_traceback(error: BaseException) -> Iterator[None]:
    """Suppress the re-raise of `error` that records it, and restore its original traceback."""
    traceback = error.__traceback__
    with suppress(type(error)):
        yield
    error.__traceback__ = traceback


def wrap_checkout(select_error_classes: Callable[..., ErrorClasses]) -> Callable[[Method], Method]:
    """Return a `patch` replacement for a pool's sync or async checkout method.

    `select_error_classes(pool)` is called before each checkout, and returns the exception classes to record.
    """

    def wrap_method(original: Method) -> Method:
        def check_out(pool: object, *args: object, **kwargs: object) -> object:
            if (checkout := _PoolCheckout.create_if_recorded()) is None:
                return original(pool, *args, **kwargs)
            if checkout.is_failure_next():
                checkout.make_failure_call(checkout.engine.call)
            error_classes = () if checkout.engine.is_replaying else select_error_classes(pool)
            try:
                with checkout:
                    return original(pool, *args, **kwargs)
            except error_classes as error:
                with suppress(type(error)):
                    checkout.make_failure_call(checkout.engine.call, error)
                raise

        async def check_out_async(pool: object, *args: object, **kwargs: object) -> object:
            if (checkout := _PoolCheckout.create_if_recorded()) is None:
                return await original(pool, *args, **kwargs)
            if checkout.is_failure_next():
                await checkout.make_failure_call(checkout.engine.call_async)
            error_classes = () if checkout.engine.is_replaying else select_error_classes(pool)
            try:
                with checkout:
                    return await original(pool, *args, **kwargs)
            except error_classes as error:
                with suppress(type(error)):
                    await checkout.make_failure_call(checkout.engine.call_async, error)
                raise

        return wraps(original)(check_out_async if iscoroutinefunction(original) else check_out)

    return wrap_method


class _PoolCheckout:
    """One checkout. A success is not recorded, so a failure records its checkout number in the branch."""

    def __init__(self, context: CallContext) -> None:
        self._context, self.engine = context, context.engine
        self._number = context.branch.next_index(_ACQUIRE_OPERATION) + 1

    @classmethod
    def create_if_recorded(cls) -> "_PoolCheckout | None":
        context = get_context() if active_engines and internal_mode.get() is None else None
        return None if context is None or context.flags else cls(context)

    def is_failure_next(self) -> bool:
        if not isinstance(self.engine, ReplayEngine):
            return False
        expected = self.engine.peek_next_call(self._context, _ACQUIRE_OPERATION)
        if expected is None or (number := unpack_tree(expected[0])["number"]) > self._number:
            return False
        self._number = number  # a worker thread may have run other jobs before this one
        return True

    def make_failure_call(self, call: Callable[..., _T], error: BaseException | None = None) -> _T:
        def raise_error(**_: object) -> None:
            raise error or RuntimeError("the live function was called during a replay")

        return call(
            self._context, _ACQUIRE_OPERATION, DEFAULT_TARGET, raise_error, (), {"number": self._number}
        )

    def __enter__(self) -> None:
        """Tell the scheduler about the wait: a pool smaller than the recorded one can force another order."""
        self._context.branch.is_waiting_for_pool = True

    def __exit__(self, *_: object) -> None:
        self._context.branch.is_waiting_for_pool = False
