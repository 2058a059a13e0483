"""Tracks the session, branch and scopes of the running code, in the variable `current_context`.

Its value is one of:

- `CallContext`: the code is in a session, and its port calls go to that session's engine.
- `SuppressedContext`: the code runs live and unrecorded, inside a port or a `bypass()` block.
- `UnsampledContext`: a capture is open, but the code is in none of its recorded runs.
- None: the code has no context. It may still be attributed to a session by `get_context()`.
"""

from _thread import _local
from collections.abc import Iterable
from contextvars import ContextVar, Token
from typing import Any, Generic, NamedTuple, cast
from weakref import WeakKeyDictionary

from shadowcap._codec.msgpack_io import pack_plain
from shadowcap._errors import LiveCallBlocked
from shadowcap._interrupts import ContextOverride, reraise_interrupt
from shadowcap._journal.format.events import SHARED, EventContext
from shadowcap._runtime.branches import (
    Branch,
    StateT,
    describe_coroutine,
    get_current_task,
    get_executor_id,
    get_running_loop,
)
from shadowcap._runtime.engine import (
    CallDispatcher,
    CaptureEngineBase,
    Engine,
    Function,
    Keywords,
    Positionals,
)
from shadowcap._runtime.operation import CallTarget, Operation

current_context: ContextVar["CallContext | SuppressedContext | None"] = ContextVar("shadowcap", default=None)
active_engines: list[Engine] = []
active_captures: list[CaptureEngineBase] = []  # a subset of `active_engines`; the last one gets new runs

# The call contexts of tasks and executor jobs that run in a `contextvars.Context` supplied by other code.
pending_task_contexts: "WeakKeyDictionary[object, CallContext]" = WeakKeyDictionary()
pending_job = _local()

_USED_TOKEN = current_context.set(None)
current_context.reset(_USED_TOKEN)


class ScopeEntry(NamedTuple):
    """One `scope()` or `attempt()` block on a scope stack."""

    name: str = ""
    shared: bool = False
    attempt: int = 0


REQUEST_SCOPE = ScopeEntry("request")


class CallContext(Generic[StateT]):
    """The engine, branch and scopes of the running code, owned by one `contextvars.Context`.

    `token` can be reset only in the `contextvars.Context` that created it. That distinguishes the owner from
    a task or thread that inherited a copy. The reset also makes `inner_context` current, so one operation
    both checks ownership and enters a port.

    Attributes:
        is_continuation: Whether a task that inherits this context continues `branch` while its parent waits.
        inner_context: The value of `current_context` inside a port. Set by `install()`.
        event_context: The packed `EventContext` of this context's events. It is set, with `scope`, `attempt`
            and `flags`, by `build_event_context()`.
    """

    __slots__ = (
        "attempt",
        "branch",
        "engine",
        "event_context",
        "flags",
        "inner_context",
        "is_continuation",
        "run",
        "scope",
        "scope_stack",
        "token",
    )

    def __init__(
        self,
        engine: Engine[StateT],
        branch: Branch[StateT],
        scope_stack: tuple[ScopeEntry, ...] = (),
        is_continuation: bool = False,
    ) -> None:
        self.engine = engine
        self.branch = branch
        self.run = branch.run
        self.scope_stack = scope_stack
        self.is_continuation = is_continuation
        self.token: Token[CallContext | SuppressedContext | None] = _USED_TOKEN

    def install(self) -> "CallContext[StateT]":
        """Make this the current context, owned by the calling `contextvars.Context`, and return it."""
        if self.branch.executor_id is None:
            self.branch.executor_id = get_executor_id()
        # A replay never suppresses: a signal handler that ran in a SuppressedContext would make live calls.
        self.inner_context: CallContext | SuppressedContext = (
            CallContext(self.engine, self.branch, self.scope_stack)
            if self.engine.is_replaying
            else SuppressedContext(self.engine)
        )
        return self.build_event_context().activate()

    def build_event_context(self) -> "CallContext[StateT]":
        """Compute `scope`, `attempt`, `flags` and `event_context`, and return this context."""
        branch = self.branch
        self.flags = self.attempt = 0
        names: list[str] = []
        for scope_entry in self.scope_stack:
            if scope_entry.shared:
                # A shared call serves every run, so the enclosing scopes are not part of its key.
                self.flags, self.attempt, names = SHARED, 0, []
            if scope_entry.name:
                names.append(
                    scope_entry.name
                    if scope_entry is REQUEST_SCOPE
                    else self.engine.redactor.mask_secrets(scope_entry.name)
                )
            self.attempt = scope_entry.attempt or self.attempt
        self.scope = "/".join(names)
        fields = [
            self.scope,
            self.attempt,
            branch.id,
            branch.parent_id,
            branch.path,
            [*branch.argument_hashes],
        ]
        fields += branch.duplicate_index, branch.has_spawn_order, branch.is_threaded
        try:
            self.event_context = pack_plain(fields)  # three times as fast as EventContext.pack()
        except UnicodeEncodeError:
            self.event_context = EventContext._make(fields).pack()
        return self

    def activate(self) -> "CallContext[StateT]":
        """Make an installed context current again, with a new `token`."""
        try:
            current_context.set(self.inner_context)
            self.token = current_context.set(self)
        except BaseException:  # a signal handler raised; `inner_context` would suppress every later call
            current_context.set(self)
            raise
        return self

    def spawn_branch(
        self, function_name: str, arguments: Iterable[tuple[str, object]], *, is_threaded: bool
    ) -> "CallContext[StateT]":
        """Create a child branch, and return its context. The task or thread that runs it installs it."""
        branch = self.branch.create_child(function_name, arguments, is_threaded=is_threaded)
        self.engine.on_branch_start(branch)
        return CallContext(self.engine, branch, self.scope_stack)


class _FallbackDispatcher(CallDispatcher):
    """Dispatches a call that has no usable `CallContext`: finds its session, or calls it live."""

    def call(
        self,
        context: object,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> Any:
        found = get_guarded_call_context(operation)
        if found is None:
            return target.wrap_result(function(*args, **kwargs))
        return found.engine.call(found, operation, target, function, args, kwargs)

    async def call_async(
        self,
        context: object,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> Any:
        found = get_guarded_call_context(operation)
        if found is None:
            return target.wrap_result(await function(*args, **kwargs))
        return await found.engine.call_async(found, operation, target, function, args, kwargs)


fallback_dispatcher: CallDispatcher = _FallbackDispatcher()


class SuppressedContext:
    """Marks code that runs live and unrecorded: inside a port, or in a `bypass()` block.

    It applies while `owner` is open, or indefinitely if `owner` is None.
    """

    __slots__ = ("owner",)
    engine = fallback_dispatcher

    def __init__(self, owner: Engine | None) -> None:
        self.owner = owner


class UnsampledContext(SuppressedContext):
    """Marks code outside a capture's recorded runs.

    The instrumentation treats it as suppressed, but a port call may still be recorded, as a shared call is.
    `declined_rules` are the policy rules of the enclosing run, if the capture declined that run.
    """

    __slots__ = ("declined_rules", "scope_stack")

    def __init__(
        self, owner: Engine, scope_stack: tuple[ScopeEntry, ...] = (), declined_rules: object = None
    ) -> None:
        self.owner = owner
        self.scope_stack = scope_stack
        self.declined_rules = declined_rules


def override_context(value: CallContext | SuppressedContext | None) -> ContextOverride:
    """Set `current_context` to `value` for a `with` block, and restore it on every exit path."""
    return ContextOverride(current_context, value)


def suppress_recording(owner: Engine | None) -> ContextOverride:
    """Run a `with` block live and unrecorded, while `owner` is open or, if it is None, unconditionally."""
    return ContextOverride(current_context, SuppressedContext(owner))


def get_context() -> CallContext | None:
    """Return the caller's context in an open session, or None if it has none.

    A task or thread that does not own a context yet is given one, which may start a branch.
    """
    context = current_context.get()
    if isinstance(context, CallContext) and not (context.engine.is_closed or context.run.is_finished):
        return ensure_owned_context(context)
    if not active_engines or is_suppressed(context):
        return None
    if (pending := _install_pending_context()) is not None:
        return pending
    if len(active_engines) - len(active_captures) != 1:
        return None
    engine = next(engine for engine in active_engines if not engine.is_capturing)
    return (
        _create_orphan_context(engine.orphan_parent, engine, ())
        if not engine.is_closed and is_orphan()
        else None
    )


def get_unsampled_context() -> UnsampledContext | None:
    """For a caller without a `CallContext`, return its unsampled context if only captures are open."""
    if not active_captures or len(active_captures) != len(active_engines):
        return None
    context = current_context.get()
    if type(context) is UnsampledContext and context.owner is active_captures[-1]:
        return context
    is_recording_suppressed = type(context) is SuppressedContext and is_suppressed(context)
    return (
        None if is_recording_suppressed or _get_outlived_replay() else active_captures[-1].unsampled_context
    )


def get_call_context(shared: bool = False) -> CallContext | None:
    """Return the context for a port call, or None if the call is to pass through unrecorded."""
    context = get_context()
    if context is None and active_captures and (unsampled := get_unsampled_context()) is not None:
        return active_captures[-1].get_context_outside_run(unsampled, shared)
    return context


def get_guarded_call_context(operation: Operation) -> CallContext | None:
    """Like `get_call_context()`, but raise `LiveCallBlocked` if a replay forbids passing through."""
    context = get_call_context(bool(operation.flags & SHARED))
    if context is None and not is_suppressed(current_context.get()):
        report_unrecorded_io("call", str(operation))
    return context


def report_unrecorded_io(kind: str, target: str) -> None:
    """Report I/O that no port or adapter records. Raise `LiveCallBlocked` if a replay forbids it."""
    context = get_context()
    if context is not None:
        context.engine.report_unrecorded_io(context, kind, target)
    elif (closed_replay := _get_outlived_replay()) is not None:
        if closed_replay.is_io_allowed(kind, target):
            return
        raise LiveCallBlocked(
            f"{kind} {target} was reached by a thread, task or process that outlived its block: "
            f"the replay of {closed_replay.name} is closed"
        )
    elif is_orphan():
        for engine in sorted(active_engines, key=lambda engine: engine.is_replaying):
            engine.report_unrecorded_io(None, kind, target)


def is_orphan() -> bool:
    """Return whether the caller belongs neither to an open session nor to a closed replay."""
    context = current_context.get()
    if isinstance(context, CallContext):
        return (context.engine.is_closed or context.run.is_finished) and _get_outlived_replay() is None
    return not is_suppressed(context)


def is_suppressed(context: CallContext | SuppressedContext | None) -> bool:
    if not isinstance(context, SuppressedContext):
        return False
    if type(context) is UnsampledContext and len(active_engines) != len(active_captures):
        return False  # other sessions see an orphan, which a replay must not let run live
    return context.owner is None or not context.owner.is_closed


def _get_outlived_replay() -> Engine | None:
    """Return the closed replay that the caller still belongs to, and that must block its live I/O."""
    context = current_context.get()
    if not isinstance(context, CallContext) or not (context.engine.is_closed and context.engine.is_replaying):
        return None
    engine = context.engine
    is_block_owner = (
        context.branch is engine.root_branch and engine.root_branch.executor_id == get_executor_id()
    )
    may_run_live = (context.branch.is_transient or is_block_owner) and not engine.is_forked
    return None if may_run_live else engine


def ensure_owned_context(context: CallContext[StateT]) -> CallContext[StateT]:
    """Return `context` if the calling task or thread owns it, or else install and return a new one."""
    try:
        current_context.reset(context.token)
        context.token = current_context.set(context)
    except BaseException as error:
        # A signal handler may have raised between the two statements above.
        if context.token is not _USED_TOKEN and current_context.get() is context.inner_context:
            current_context.set(context)
        if not isinstance(error, ValueError | RuntimeError):
            raise
        reraise_interrupt(error)
        return inherit_context(context)
    return context


def inherit_context(parent: CallContext[StateT]) -> CallContext[StateT]:
    """Install and return a context for a task or thread that inherited a copy of `parent`."""
    executor_id = parent.branch.executor_id
    if executor_id is None or parent.is_continuation or executor_id == get_executor_id():
        return CallContext(parent.engine, parent.branch, parent.scope_stack).install()
    context = _install_pending_context(parent) or _create_orphan_context(
        parent.branch, parent.engine, parent.scope_stack
    )
    return cast("CallContext[StateT]", context)  # the pending contexts are stored without their type


def _install_pending_context(inherited: CallContext | None = None) -> CallContext | None:
    """Install the context that this task or job was spawned with, unless `inherited` is of a newer branch."""
    task = get_current_task()
    context = getattr(pending_job, "context", None) if task is None else pending_task_contexts.get(task)
    if not isinstance(context, CallContext) or context.engine.is_closed or context.run.is_finished:
        return None
    if inherited is not None and inherited.branch.id > context.branch.id:
        return None
    return CallContext(context.engine, context.branch, context.scope_stack).install()


def _create_orphan_context(
    parent: Branch, engine: Engine, scope_stack: tuple[ScopeEntry, ...]
) -> CallContext:
    """Start a child branch of `parent` for a task or thread whose spawn was not observed."""
    task = get_current_task()
    name, arguments = (
        ("callback" if get_running_loop() else "thread", ())
        if task is None
        else describe_coroutine(task.get_coro())
    )
    branch = parent.create_child(name, arguments, is_threaded=not get_running_loop())
    branch.has_spawn_order = False
    engine.on_branch_start(branch)
    return CallContext(engine, branch, scope_stack).install()
