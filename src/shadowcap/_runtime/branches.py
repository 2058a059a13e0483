"""Runs, their branches (tasks, threads and executor jobs), and the event loop state that identifies them."""

import sys
import weakref
from _thread import get_ident
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from enum import Enum
from itertools import count, islice
from typing import TYPE_CHECKING, Any, Generic, NamedTuple
from zlib import crc32

from shadowcap._codec.secret_names import is_secret_name
from shadowcap._interrupts import reraise_interrupt
from shadowcap._journal.format.events import MAX_LOOP_ITERATION
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._redaction.message_masking import mask_secrets

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from typing_extensions import TypeVar

    StateT = TypeVar("StateT", covariant=True, default=object)
    """The type of `Branch.state`. Only the engine that sets it knows more than `object`."""
else:
    from typing import TypeVar  # which has no `default` before Python 3.13

    StateT = TypeVar("StateT", covariant=True)

# Bounds the branch path of a task that respawns itself indefinitely.
_MAX_PATH_LENGTH = 240
_MAX_ARGUMENT_HASHES = 32
_MAX_HASHED_ITEMS = 12
_MAX_HASHED_TEXT_LENGTH = 256
_MAX_SENDERS = 32
_MAX_HOLDERS = 1024
_MAX_HELD_ITEMS = 32

_branch_ids = count(1)
# Parameter names in any `secret=`. They are never hashed: the CRC of a card number would reveal it.
declared_secrets: set[str] = set()
job_branch_paths: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
"""The branch path of each executor job, by its future."""


class BranchSignal(NamedTuple):
    """A point in a branch that other branches can wait for, such as its end."""

    run_number: int
    branch_path: str | None  # None means all branches
    time: int  # from `get_monotonic_ns()`
    is_item: bool = False  # sent with a queue item, which may be a worker's next job


class ActiveRun:
    """One invocation of an entry point, or the session's root run (number 0).

    Attributes:
        number: The run number in the journal.
        start_ns: When recording, the monotonic time at which the run started.
        event_count: The number of events written for the run.
        generated_values: The latest values from the system's random generator, which are never
            recorded. None until the run reads from that generator.
        has_unscanned_value: Whether a value was too large to be scanned for secrets.
        sync_states: The state of each synchronization primitive that the run has used.
        redact_outcome: An adapter's callback that removes the secrets it knows from the packed outcome.
        is_finished: Whether a captured run has ended. A context that still refers to it is in no run.
        request: The inbound middleware's exchange, if the run is a request.
        sent_arguments: If not None, collects the redacted arguments of each call on the general path.
    """

    __slots__ = (
        "event_count",
        "generated_values",
        "has_unscanned_value",
        "is_finished",
        "number",
        "redact_outcome",
        "request",
        "sent_arguments",
        "start_ns",
        "sync_states",
    )

    def __init__(self, number: int) -> None:
        self.number = number
        self.event_count = 0
        self.generated_values: list[bytes] | None = None
        self.has_unscanned_value = False
        self.sync_states: weakref.WeakKeyDictionary[object, PrimitiveState] | None = None
        self.redact_outcome: Callable[[bytes], bytes] | None = None
        self.is_finished = False
        self.request: object = None
        self.sent_arguments: deque[bytes] | None = None
        self.start_ns = 0


class Branch(Generic[StateT]):
    """One sequence of execution in a run: a task, a thread or an executor job.

    Attributes:
        id: A number that is unique in the process.
        parent_id: The `id` of the spawning branch, or 0 for the first branch of a run.
        path: The spawn path, such as "main/fetch#2".
        argument_hashes: Checksums of the spawn arguments of this branch and of its ancestors.
        duplicate_index: The index among the siblings with the same function and `argument_hashes`.
        is_waiting_for_pool: Whether the branch is blocked on checking out a pooled connection.
        has_spawn_order: False if the spawn was not observed, so that the index in `path` is arbitrary.
        is_threaded: False if the branch runs on an event loop.
        is_transient: Whether the thread or task predates the session, and so may run live after it.
        executor_id: The result of `get_executor_id()` in the branch, or None until it starts.
        counters: The per-branch counters of `next_index()`.
        spawner: When recording a task, the branch that created it. Cleared when the task ends.
        state: The engine's state for the branch. An engine that uses it sets it when the branch starts.
    """

    __slots__ = (
        "argument_hashes",
        "counters",
        "duplicate_index",
        "executor_id",
        "has_spawn_order",
        "id",
        "is_threaded",
        "is_transient",
        "is_waiting_for_pool",
        "parent_id",
        "path",
        "run",
        "spawner",
        "state",
    )

    def __init__(self, run: ActiveRun, *, is_transient: bool, is_threaded: bool = True) -> None:
        self.run = run
        self.id = next(_branch_ids)
        self.parent_id = 0
        self.path = "main"
        self.argument_hashes: tuple[int, ...] = ()
        self.duplicate_index = 0
        self.is_waiting_for_pool = False
        self.has_spawn_order = True
        self.is_threaded = is_threaded
        self.is_transient = is_transient
        self.executor_id: object = None
        self.counters: dict[object, int] = {}
        self.spawner: Branch | None = None
        self.state: StateT = None  # type: ignore[assignment]

    def next_index(self, counter_key: object) -> int:
        """Return the number of earlier calls with `counter_key` on this branch."""
        index = self.counters.get(counter_key, 0)
        self.counters[counter_key] = index + 1
        return index

    def create_child(
        self, function_name: str, arguments: Iterable[tuple[str, object]], *, is_threaded: bool
    ) -> "Branch[StateT]":
        """Return a new branch whose path and hashes derive from `function_name` and `arguments`."""
        child: Branch[StateT] = Branch(self.run, is_transient=self.is_transient, is_threaded=is_threaded)
        child.parent_id = self.id
        prefix = self.path
        if len(prefix) > _MAX_PATH_LENGTH:
            prefix = f"~{_compute_checksum(prefix):08x}"
        child.path = f"{prefix}/{function_name}#{self.next_index(function_name)}"
        argument_hashes = (*self.argument_hashes, self.duplicate_index, *_hash_arguments(arguments))
        if len(argument_hashes) > _MAX_ARGUMENT_HASHES:
            argument_hashes = (
                _compute_checksum(repr(argument_hashes[: 1 - _MAX_ARGUMENT_HASHES])),
                *argument_hashes[1 - _MAX_ARGUMENT_HASHES :],
            )
        child.argument_hashes = argument_hashes
        child.duplicate_index = self.next_index(hash((function_name, argument_hashes)))
        return child


class PrimitiveState:
    """The observed signals and holders of one thread, future, event, queue or semaphore."""

    __slots__ = ("holders", "signal_times")

    def __init__(self) -> None:
        self.holders: dict[int, list[int]] = {}  # by branch id: the ids of items taken and not returned
        self.signal_times: dict[tuple[int, str | None], int] = {}  # the latest, by run and branch path

    def send_signal(self, branch: Branch) -> None:
        if len(self.signal_times) >= _MAX_SENDERS:
            # Merging all senders into one wildcard bounds memory. It can only add dependencies.
            self.signal_times = {(0, None): get_monotonic_ns()}
        self.signal_times[branch.run.number, branch.path] = get_monotonic_ns()

    def get_signals(self) -> list[BranchSignal]:
        return [BranchSignal(*sender, time) for sender, time in self.signal_times.copy().items()]

    def record_acquire(self, branch: Branch, item: object) -> None:
        """Record that `branch` took `item`, which is None for a semaphore permit."""
        if len(self.holders) >= _MAX_HOLDERS:  # consumers never return their items
            self.holders = {}
        item_ids = self.holders.setdefault(branch.id, [])
        item_ids.append(id(item))
        del item_ids[:-_MAX_HELD_ITEMS]

    def record_release(self, branch: Branch, item: object) -> None:
        """Record that `branch` put `item`.

        If the branch holds an item, it is returning it to a pool, where None is an empty slot. Any other
        item is a message, and sends a signal.
        """
        item_ids = self.holders.get(branch.id, [])
        # A new tuple often has the id of one that was unpacked and freed.
        is_returned = id(item) in item_ids and type(item) is not tuple
        if is_returned or (item_ids and (item is None or id(None) in item_ids)):
            # a finalizer or a signal handler may have changed the list
            with suppress(ValueError, IndexError):
                item_ids.remove(id(item) if is_returned else item_ids[-1])
            if not item_ids:
                self.holders.pop(branch.id, None)
        else:
            self.send_signal(branch)


def get_running_loop() -> Any:
    """Return the running event loop or None, without importing asyncio."""
    asyncio = sys.modules.get("asyncio.events")
    return asyncio and asyncio._get_running_loop()


def get_current_task() -> Any:
    """Return the running asyncio task or None, without importing asyncio."""
    loop = get_running_loop()
    return loop and sys.modules["asyncio.tasks"].current_task(loop)


def get_executor_id() -> object:
    """Return a key for the running task, greenlet or thread that does not keep it alive."""
    task = get_current_task()
    if task is not None:
        return weakref.ref(task)
    if get_running_loop():
        return "callbacks", get_ident()
    greenlet = sys.modules.get("greenlet")
    if greenlet is not None and greenlet.getcurrent().parent is not None:
        return weakref.ref(greenlet.getcurrent())
    return get_ident()


def describe_coroutine(coroutine: object) -> tuple[str, Iterable[tuple[str, object]]]:
    """Return the function name and the arguments of a coroutine."""
    if hasattr(type(coroutine), "__shadowcap_live__"):  # an attribute read on a handle is a recorded call
        return type(coroutine).__name__, ()
    frame = getattr(coroutine, "cr_frame", None)
    name = getattr(coroutine, "__name__", type(coroutine).__name__)
    return name, () if frame is None else frame.f_locals.items()


def _hash_arguments(arguments: Iterable[tuple[str, object]]) -> list[int]:
    """Return one checksum per argument, so that a nondeterministic argument does not affect the others."""
    try:
        return [
            _compute_checksum(_summarize_value(name, value, 2))
            for name, value in islice(arguments, _MAX_HASHED_ITEMS)
        ]
    except Exception as error:  # a descriptor or a metaclass raised; the branch must still start
        reraise_interrupt(error)
        return []


def _summarize_value(name: object, value: Any, depth: int) -> str:
    """Return the text to hash for `value`, without running its code.

    A string is included only under a `name` that is known not to be a secret name.
    """
    value_type = type(value)
    if type(name) is str and (name in declared_secrets or is_secret_name(name)):
        return ""
    if value_type in (int, float, bool):
        return str(hash(value)) if value == value else ""
    if value_type is str:
        return "" if name in (None, "args") else mask_secrets(value[:_MAX_HASHED_TEXT_LENGTH])
    if depth == 0 or hasattr(value_type, "__shadowcap_live__"):
        return ""
    if issubclass(value_type, Enum):
        return str(value._name_)
    if issubclass(value_type, tuple | list):
        # Lists are often shared and mutated, so only tuples identify a branch.
        items = islice(tuple.__iter__(value), _MAX_HASHED_ITEMS) if issubclass(value_type, tuple) else ()
        return ",".join(_summarize_value(None, item, depth - 1) for item in items)
    if value_type is dict:
        fields = [
            (key, item) for key, item in list(islice(value.items(), _MAX_HASHED_ITEMS)) if type(key) is str
        ]
    else:
        names = islice(getattr(value_type, "__match_args__", ()), _MAX_HASHED_ITEMS)
        fields = [(field, get_stored_field(value, field)) for field in names]
    return ",".join(_summarize_value(key, item, depth - 1) for key, item in fields)


def get_stored_field(value: object, name: str) -> object:
    """Return the stored attribute `name` of `value`, or None if it is missing or a property."""
    if isinstance(getattr(type(value), name, None), property):
        return None
    try:
        return object.__getattribute__(value, name)
    except AttributeError:
        return None


def _compute_checksum(text: str) -> int:
    return crc32(text.encode(errors="surrogatepass"))


# How many iterations of a loop without `_run_once` (uvloop) are counted after an event.
_POLLED_ITERATIONS = 8


class _IterationCounter:
    """Counts event loop iterations, so that a replay can reproduce the spacing of events.

    One iteration often decides whether a cancellation precedes a completion. All loops share one counter,
    since a second loop can only increase the apparent distance between events.
    """

    iteration = 0
    polled_loop_id: int | None = None
    remaining_polls = 0


iteration_counter = _IterationCounter()


def get_loop_iteration(loop: "AbstractEventLoop") -> int:
    """Return the current iteration, from 1 to MAX_LOOP_ITERATION.

    A hook on `_run_once` counts for asyncio's loops. Other loops are polled for `_POLLED_ITERATIONS`.
    """
    if not hasattr(loop, "_run_once"):
        iteration_counter.remaining_polls = _POLLED_ITERATIONS
        if iteration_counter.polled_loop_id != id(loop):
            iteration_counter.polled_loop_id = id(loop)
            loop.call_soon(_poll_iteration, loop, context=Context())
    return iteration_counter.iteration % MAX_LOOP_ITERATION + 1


def _poll_iteration(loop: "AbstractEventLoop") -> None:
    iteration_counter.remaining_polls -= 1
    if iteration_counter.remaining_polls > 0:
        iteration_counter.iteration += 1
        loop.call_soon(_poll_iteration, loop, context=Context())
    else:
        iteration_counter.iteration += 100  # polling stops, so assume that many iterations follow
        iteration_counter.polled_loop_id = None
