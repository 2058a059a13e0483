"""The life cycle of every session: opening an engine, installing the hooks, and reverting both."""

import os
from abc import abstractmethod
from functools import cache
from typing import Any, Self, Unpack

from shadowcap._cpython import GIL_REQUIRED_MESSAGE, is_gil_disabled
from shadowcap._errors import ShadowcapError
from shadowcap._foreign_guards import suspend_foreign_guards
from shadowcap._instrumentation import get_all_hooks, native_guard
from shadowcap._record.recorder import NestedRecorder
from shadowcap._runtime.branches import get_current_task
from shadowcap._runtime.context import (
    CallContext,
    active_captures,
    active_engines,
    current_context,
    get_context,
    suppress_recording,
)
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.patching import HookGroup, HookHandle
from shadowcap._runtime.scopes import ContextDecoratorBase
from shadowcap._runtime.synchronization import peek_context
from shadowcap._session.options import SessionOptions, validate_options
from shadowcap.adapters.registry import ADAPTERS, get_adapter_hooks


def _notify_engines_of_fork() -> None:
    for engine in active_engines:
        engine.on_fork()


os.register_at_fork(after_in_child=_notify_engines_of_fork)


@cache
def _get_hook_group(adapters: tuple[str, ...]) -> HookGroup:
    return HookGroup(get_all_hooks() + get_adapter_hooks(adapters))


class Session(ContextDecoratorBase):
    """The base class of sessions. Use one with `with` or `async with`, as a decorator, or by `start()`.

    Attributes:
        path: The journal file, or the capture directory.
    """

    is_independent = False
    """Whether a tool owns the session, so that an enclosing session neither records nor replays it."""

    def __init__(self, path: str | os.PathLike[str], **options: Unpack[SessionOptions]) -> None:
        self.path = os.fspath(path)
        self._hook_handles: list[HookHandle] = []
        self._options = validate_options(options)
        self._engine: Engine | None = None
        self._is_open = False
        self._latest_invocation: Self | None = None  # set if the session is used as a decorator

    @abstractmethod
    def _open_engine(self) -> Engine: ...

    @abstractmethod
    def _close_engine(self, error: BaseException | None) -> None:
        """Close the engine. `error` is the exception that is propagating from the block, if any."""

    @property
    def receipts(self) -> list[HookHandle]:
        """One handle per hook that the session installed, with the hook's `name` and `state`."""
        if self._hook_handles and self._group_handle.state == "shared":
            return [HookHandle(handle.hook, "shared") for handle in self._hook_handles]
        return self._hook_handles

    def start(self) -> Self:
        """Open the session in the current context.

        Returns:
            This session.

        Raises:
            ShadowcapError: If it has been started before, or if the GIL is disabled.
            JournalError: If the journal cannot be opened.
        """
        if is_gil_disabled():
            raise ShadowcapError(GIL_REQUIRED_MESSAGE)
        if self._engine is not None:
            raise ShadowcapError(f"this session of {self.path} has been started before; create a new one")
        self._caller_context = None if self.is_independent or peek_context() is None else get_context()
        with suppress_recording(None), suspend_foreign_guards():
            self.hook_group = _get_hook_group(tuple(self._options.get("adapters", ADAPTERS)))
            engine = self._engine = self._open_engine()
            if not self.is_independent:
                self._report_displaced_sessions(engine)
            self._group_handle = self.hook_group.acquire()
            self._hook_handles = self.hook_group.handles
            native_guard.open_session(engine)
        self._is_open, self._outer_context = True, current_context.get()
        engine.root_branch.is_threaded = get_current_task() is None
        active_engines.append(engine)
        self._enter_context(engine)
        return self

    def _report_displaced_sessions(self, engine: Engine) -> None:
        """Mark as incomplete each journal whose calls will go to `engine` instead."""
        reason = f"the calls inside a nested {type(self).__name__.lower()} session are not in this journal"
        if self._caller_context is not None and not (
            engine.is_capturing or isinstance(engine, NestedRecorder)
        ):
            self._caller_context.engine.report_loss(self._caller_context, reason)
        # Only the latest session gets the runs that start from now on.
        if active_captures and not engine.is_replaying:
            active_captures[-1].report_loss(active_captures[-1].root_context, reason)

    def _enter_context(self, engine: Engine) -> None:
        CallContext(engine, engine.root_branch).install()

    def stop(self) -> None:
        """Close the session and release its hooks. Do nothing if it is not open.

        Raises:
            JournalError: If a recording could not be written.
            ReplayError: If a replay did not pass.
        """
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self.start()

    async def __aenter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: Any) -> None:
        engine = self._engine
        if engine is None or not self._is_open:
            return
        self._is_open = False
        try:
            if not engine.is_forked:
                with suppress_recording(None), suspend_foreign_guards():
                    self._close_engine(exc_info[1])
        finally:
            engine.is_closed = True
            active_engines.remove(engine)
            self._leave_context(engine)
            native_guard.close_session(engine)
            self._group_handle.release()

    def _leave_context(self, engine: Engine) -> None:
        context, outer = current_context.get(), self._outer_context
        if isinstance(context, CallContext) and context.engine is engine:
            if isinstance(outer, CallContext) and not outer.engine.is_closed:
                CallContext(outer.engine, outer.branch, outer.scope_stack).install()
            else:
                current_context.set(None if isinstance(outer, CallContext) else outer)

    def _create_copy(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), _engine=None, _is_open=False, _latest_invocation=None)
        self._latest_invocation = duplicate
        return duplicate
