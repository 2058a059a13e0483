"""The interface between the code that observes a program (ports, adapters, hooks) and the engines."""

import re
import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeGuard, TypeVar

from shadowcap._runtime.branches import ActiveRun, Branch, BranchSignal, StateT
from shadowcap._runtime.operation import CallTarget, Operation

if TYPE_CHECKING:
    from shadowcap._redaction.redactor import Redactor
    from shadowcap._runtime.context import CallContext, UnsampledContext


T = TypeVar("T")

Function = Callable[..., Any]
"""A live function of the application or of a client library, with any signature."""
Positionals = tuple[Any, ...]
Keywords = dict[str, Any]
ScheduleTimer = Callable[[float, Callable[[], None]], Any]
"""Schedules a real event loop timer, given a delay and a callback, and returns its handle."""

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_LOCAL_ADDRESS_PATTERN = re.compile(r"(127(\.\d+){3}|\[::1\]|localhost|0\.0\.0\.0):|[/@]")


class BodyChunk(NamedTuple):
    """Consecutive reads of a byte stream that follows a call, such as an HTTP response body.

    Chunks are separate events, and are not matched, since the network determines their boundaries.
    """

    content: Any = b""  # or the exception, if `end_reason` is "failed"
    read_sizes: Sequence[int] = ()  # the size of each read; 0 for a cancelled one
    end_reason: str | None = None  # "exhausted", "closed", "failed" or "cancelled"
    is_ordered: bool = False  # its last read has a position in the completion order
    was_suspended: bool = False  # that read yielded to the event loop
    is_redacted: bool = False  # a secret was removed from it
    event: Any = None  # on replay, the recorded event


class BodySink(Protocol):
    """Records the chunks of one body."""

    number: int

    def write_chunk(self, chunk: BodyChunk) -> None:
        """Redact and record `chunk`."""

    def write_cancellation(self) -> None:
        """Record a cancelled read in the completion order, before the chunk that contains it."""

    def record_drop(self, reason: str) -> None: ...


class BodySource(Protocol):
    """Replays the chunks of one body."""

    is_redacted: bool  # a secret was removed from it

    def peek_chunks(self) -> list[BodyChunk]:
        """Return all chunks, without consuming them."""

    def peek_error(self) -> BaseException | None:
        """Return the error in the next chunk, if it has one, without consuming it."""

    def take_cancellation(self) -> BodyChunk | None:
        """Return the event that the next cancelled read must wait for."""

    def take_chunk(self) -> BodyChunk:
        """Consume the next chunk. Raise `MissingCall` if the recording read no further."""

    def wait_for_chunk(self, chunk: BodyChunk) -> None: ...

    async def wait_for_chunk_async(self, chunk: BodyChunk) -> None: ...

    def close(self) -> None: ...


class EngineSettings(NamedTuple):
    """The session options that an engine needs."""

    redactor: "Redactor"
    allow: tuple[str, ...]
    allow_local: bool
    hosts: Mapping[str, str]
    adapters: frozenset[str]


class SessionState(dict[object, object]):
    """The per-session state of adapters and hooks, keyed by the class or function that creates it.

    `state[factory]` returns the session's one value of `factory(engine)`, and calls it on first use.
    `state.get(factory)` never creates a value. Both are plain dict lookups, typed by the factory's result.
    """

    __slots__ = ("_engine_ref",)

    def __init__(self, engine: "Engine") -> None:
        self._engine_ref = weakref.ref(engine)

    def __missing__(self, factory: Callable[["Engine"], object]) -> object:
        engine = self._engine_ref()
        assert engine is not None
        return self.setdefault(factory, factory(engine))  # another thread may have been first

    if TYPE_CHECKING:

        def __getitem__(self, factory: Callable[["Engine"], T]) -> T: ...  # type: ignore[override]

        def get(self, factory: Callable[["Engine"], T], /) -> T | None: ...  # type: ignore[override]


# Not an ABC: ABCMeta would make `isinstance(engine, ReplayEngine)` several times slower.
class CallDispatcher:
    """Dispatches a port call. `function` is the live implementation.

    `context` is the value of `current_context` whose `engine` is this object, so each subclass narrows it.
    """

    @abstractmethod
    def call(
        self,
        context: Any,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> Any: ...

    @abstractmethod
    def call_async(
        self,
        context: Any,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> Awaitable[Any]: ...


class Engine(CallDispatcher, Generic[StateT]):
    """The state and behavior of one session. `StateT` is the type that it stores in `Branch.state`.

    A `caller` parameter is the name of the application function that read the clock or set the timer.

    Attributes:
        session_state: The state of adapters and hooks.
        close_callbacks: Called when the session closes. The keys let adapters remove their callbacks.
        decode_payload: Decompresses a payload for retroactive redaction.
        clock_offset: The seconds from now to the time of the recording.
        hint_providers: Return notes to add to a failed replay's error.
        is_sleep_live: Decides whether a sleep in a context is real and unrecorded.
        has_live_io: Whether the session has allowed any unrecorded I/O.
        orphan_parent: The parent branch of threads and tasks that have no context.
    """

    is_replaying: bool
    is_capturing = False
    protects_files = False  # True for a replay that must not change a real file
    keeps_seeds = False  # True if reads of a seeded generator are never recorded or replayed, in any branch

    def __init__(self, name: str, settings: EngineSettings) -> None:
        self.name = name
        self.redactor, self.allow, self.allow_local, self.hosts, self.adapters = settings
        self.session_state = SessionState(self)
        self.close_callbacks: dict[object, Callable[[], None]] = {}
        self.decode_payload: Callable[[bytes], bytes] | None = None
        self.clock_offset = 0.0
        self.hint_providers: list[Callable[[], Iterable[str]]] = []
        self.is_sleep_live: Callable[[CallContext], bool] | None = None
        self.has_live_io = False
        self.is_closed = False
        self.is_forked = False
        self.root_branch: Branch[StateT] = Branch(ActiveRun(0), is_transient=False)
        self.orphan_parent: Branch[StateT] = Branch(self.root_branch.run, is_transient=True)
        self.orphan_parent.path = "outside"

    @cached_property
    def format_version(self) -> int:
        """The journal format version. A replay overrides it with that of its journal."""
        from shadowcap._journal.format.frames import VERSION  # imports zstandard

        return VERSION

    def is_own_context(self, context: "CallContext | None") -> "TypeGuard[CallContext[StateT]]":
        """Return whether `context` belongs to this engine, which gives its branch state a type."""
        return context is not None and context.engine is self

    def is_allow_listed(self, target: str) -> bool:
        """Return whether `allow` covers `target`: "host:port", a socket path or a program name."""
        host, _, port = target.rpartition(":")
        hosts = _LOOPBACK_HOSTS if host in _LOOPBACK_HOSTS else (host,)
        names = (
            target,
            *(name for alias in hosts if alias for name in (f"{alias}:{port}", alias.strip("[]"))),
        )
        return any(
            name == pattern or fnmatchcase(name, pattern) for pattern in self.allow for name in names if name
        )

    def is_io_allowed(self, kind: str, target: str) -> bool:
        """Return whether the session's options permit this unrecorded I/O."""
        if kind == "file" and not self.protects_files:
            return True
        is_local = kind == "process" or (
            kind == "connection" and _LOCAL_ADDRESS_PATTERN.match(target) is not None
        )
        return (self.allow_local and is_local) or self.is_allow_listed(target)

    @abstractmethod
    def start_run(
        self,
        context: "CallContext[StateT]",
        operation: Operation,
        args: Positionals,
        kwargs: Keywords,
        inbound: bool = False,
    ) -> Branch[StateT]:
        """Start a run, and return its first branch. If `inbound`, the arguments were received from a peer."""

    @abstractmethod
    def end_run(
        self,
        context: "CallContext[StateT]",
        operation: Operation,
        outcome: object,
        raised: bool,
        failed: bool = False,
    ) -> None: ...

    @abstractmethod
    def read_source(
        self, context: "CallContext[StateT]", source: str, caller: str, read_live: Callable[[], Any]
    ) -> Any:
        """Read a clock or a source of entropy. "time" and "monotonic" give integer nanoseconds."""

    @abstractmethod
    def sleep(
        self, context: "CallContext[StateT]", caller: str, delay: float, sleep: Callable[[float], None]
    ) -> None: ...

    @abstractmethod
    def set_timer(
        self,
        context: "CallContext[StateT]",
        caller: str,
        delay: float,
        schedule: ScheduleTimer,
        callback: Callable[[], None],
        wakeup_future: Any,
    ) -> Any:
        """Set a timer on the running event loop, and return its handle.

        `wakeup_future` is the future that `callback` resolves, if it does nothing else, as for a sleep.
        """

    @abstractmethod
    async def run_checkpoint(self, context: "CallContext[StateT]", caller: str) -> None:
        """Add to the completion order the point at which a task inspects the state of its siblings."""

    @abstractmethod
    def report_unrecorded_io(
        self, context: "CallContext[StateT] | None", kind: str, target: str, is_allowed: bool = False
    ) -> None:
        """Report I/O outside any port. `context` is None if the caller may belong to another session."""

    def report_loss(self, context: "CallContext[StateT]", reason: str) -> None:
        """Mark the run of `context` as incomplete. Only a recorder stores `reason`."""

    def report_uncompared(self, reason: str) -> None:
        """Report that part of an outcome cannot be compared. A replay qualifies `outcome` with `reason`."""

    def record_dependency(self, branch: Branch[StateT], signal: BranchSignal) -> None:
        """Record that `branch` has waited for `signal`. Only a recorder stores it."""

    def on_fork(self) -> None:
        """Called in the child process."""
        self.is_closed = self.is_forked = True

    def on_branch_start(self, branch: Branch[StateT]) -> None:
        """Called by the parent when it spawns a branch."""

    def on_branch_end(self, branch: Branch[StateT]) -> None:
        """Called when a branch whose start was observed has finished."""

    def on_handle_drop(self, target: CallTarget) -> None:
        """Called when the application drops its last reference to a stream that has not ended."""


class RecordingEngine(Engine[object]):
    """The methods that only a recording or a capture has."""

    is_replaying = False

    @abstractmethod
    def allocate_body_number(self) -> int:
        """Return a new body number, by which a call's result refers to its body."""

    @abstractmethod
    def create_body_sink(self, context: "CallContext", operation: Operation, number: int) -> BodySink:
        """Return the writer for the body `number` of a call of `operation`."""


class ReplayEngine(Engine[StateT]):
    """The methods that only a replay has."""

    is_replaying = True

    @abstractmethod
    def create_body_source(
        self, context: "CallContext[StateT]", operation: Operation, number: int
    ) -> BodySource:
        """Return the reader for the recorded body `number` of a call of `operation`."""

    @abstractmethod
    def is_next_operation(self, context: "CallContext[StateT]", operation: Operation) -> bool:
        """Return whether the next recorded call of the context's branch is a call of `operation`."""

    @abstractmethod
    def peek_next_call(
        self, context: "CallContext[StateT]", operation: Operation
    ) -> tuple[bytes, bytes | None] | None:
        """Return the packed arguments and result of the next recorded call, if it is of `operation`.

        The result is None if that call raised or was cancelled.
        """

    @abstractmethod
    def get_recorded_operation(self, target: CallTarget, name: str) -> Operation | None:
        """Return how the member `name` of a replayed handle was recorded, for when its class is unknown."""


class CaptureEngineBase(RecordingEngine):
    """An engine that samples runs, and observes only port calls outside them."""

    is_capturing = True
    unsampled_context: "UnsampledContext"
    root_context: "CallContext"  # the caller of every top-level run

    @abstractmethod
    def decline_run(self, name: str) -> "UnsampledContext | None":
        """Return the context to run `name` in if it is not to be recorded, or else None."""

    @abstractmethod
    def finalize_segments(self) -> None:
        """Finalize this process's segments, since it may exit without `atexit`. A later run opens more."""

    @abstractmethod
    def get_context_outside_run(self, unsampled: "UnsampledContext", shared: bool) -> "CallContext | None":
        """Return the context for a call outside any recorded run, or None if it is not to be recorded."""
