"""The state that a replay keeps for each recorded event, recorded branch and live branch.

These types refer to each other. The branch matcher, the order checks and the scheduler update them.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Final, Literal, Self, overload

from shadowcap._journal.concurrency import unpatched_thread
from shadowcap._journal.format.events import (
    CANCELLED,
    FLAGS,
    HAS_INPUT_STREAM,
    RAISED,
    RESULT,
    START,
    EventContext,
    PayloadField,
)
from shadowcap._runtime.branches import Branch
from shadowcap._runtime.operation import EndpointId

# The fields that a ReplayEvent has after the ten of an Event.
SEQUENCE_NUMBER: Final = 10  # its index in the recorded completion order
RECORDED_BRANCH: Final = 11
USED: Final = 12  # a live call or timer has been matched with it

NO_SEQUENCE_NUMBER: Final = -1

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

    _ReplayEventFields = tuple[
        int,
        int,
        EventContext,
        bytes,
        PayloadField,
        int,
        int,
        int,
        PayloadField,
        PayloadField,
        int,
        "RecordedBranch",
        bool,
    ]

    class ReplayEvent(_ReplayEventFields):
        """An `Event` that has been indexed: its EVENT_CONTEXT is parsed, and it has three more fields.

        At run time it is the event's own list, extended in place, because an object per event would slow the
        fast path. Declaring it as a tuple lets mypy check each constant index and the type of its field.
        """

        def __new__(cls, fields: _ReplayEventFields, /) -> Self: ...

        @overload
        def __setitem__(self, index: Literal[10], value: int, /) -> None: ...
        @overload
        def __setitem__(self, index: Literal[12], value: bool, /) -> None: ...
        def __setitem__(self, index: int, value: int, /) -> None: ...

else:
    ReplayEvent = list

RecordedChunk = tuple[ReplayEvent, list[int], str | None]
"""A BODY event, the sizes of its reads, and the reason why the body ended, if it did."""


def get_first_unused(events: deque[ReplayEvent]) -> ReplayEvent | None:
    """Drop the used events from the front of `events`, and return the first remaining one."""
    while events and events[0][USED]:
        events.popleft()
    return events[0] if events else None


class RecordedBranch:
    """The events of one task, thread or job in the recording, and how far the replay has used them."""

    __slots__ = (
        "branch_state",
        "calls",
        "entropy_reads",
        "event_context",
        "fired_timers",
        "has_outlived_run",
        "input_streams",
        "is_mixed",
        "is_started",
        "owner",
        "queue_item_times",
        "run_number",
        "sequence_numbers",
        "timers",
        "writes",
    )

    def __init__(self, run: int, event_context: EventContext) -> None:
        self.run_number = run
        self.event_context = event_context
        self.calls: deque[ReplayEvent] = deque()  # in program order; used ones are dropped from the front
        self.writes: deque[ReplayEvent] = deque()  # like `calls`, but reads are dropped from the front too
        self.sequence_numbers: deque[int] = deque()
        self.entropy_reads: dict[tuple[bytes, bytes], deque[ReplayEvent]] = {}
        # By calling function and index: the delay, and the TIMER_FIRED event if there is one.
        self.timers: dict[tuple[str, float], tuple[float, ReplayEvent | None]] = {}
        self.fired_timers: deque[ReplayEvent] = deque()
        self.queue_item_times: list[int] = []  # the times at which it took an item from a queue
        self.input_streams: dict[bytes, deque[ReplayEvent]] = {}
        self.branch_state: BranchState | None = None  # the live branch that was last assigned to it
        self.owner: BranchState | None = None  # the live branch that received a result specific to it
        self.is_started = False  # a live branch has matched one of its calls
        self.has_outlived_run = False  # it made further calls after its run had ended
        self.is_mixed = False  # several live branches have made its calls


class CallGroup:
    """The recorded calls that have one key, on any endpoint."""

    def __init__(self) -> None:
        self.events: list[ReplayEvent] = []
        self.by_branch: dict[RecordedBranch, deque[ReplayEvent]] = {}
        self.by_endpoint: dict[EndpointId, list[ReplayEvent]] = {}
        self._subgroups: dict[frozenset[EndpointId], CallGroup] = {}

    def add_event(self, event: ReplayEvent, endpoint: EndpointId | None = None) -> None:
        self.events.append(event)
        self.by_branch.setdefault(event[RECORDED_BRANCH], deque()).append(event)
        if endpoint is not None:
            self.by_endpoint.setdefault(endpoint, []).append(event)

    def filter_endpoints(self, endpoints: frozenset[EndpointId]) -> "CallGroup":
        """Return the group of the calls to `endpoints`, which are a subset of `by_endpoint`."""
        if len(endpoints) == len(self.by_endpoint):
            return self
        if endpoints not in self._subgroups:
            subgroup = self._subgroups[endpoints] = CallGroup()
            for event in sorted(chain(*map(self.by_endpoint.__getitem__, endpoints)), key=itemgetter(START)):
                subgroup.add_event(event)
        return self._subgroups[endpoints]

    @cached_property
    def unused_events(self) -> deque[ReplayEvent]:
        return deque(self.events)

    @cached_property
    def unstarted_branches(self) -> deque[RecordedBranch]:
        return deque(self.by_branch)

    @cached_property
    def has_conflicting_results(self) -> bool:
        """Whether the result of a call depends on which recorded branch it is matched with."""
        if len(self.by_branch) < 2:
            return False
        results: list[object] = []
        call_counts = dict.fromkeys(self.by_branch, 0)
        for event in self.events:
            result = event[FLAGS] & (RAISED | CANCELLED), event[RESULT]
            index = call_counts[event[RECORDED_BRANCH]]
            call_counts[event[RECORDED_BRANCH]] += 1
            if index == len(results):
                results.append(result)
            if results[index] != result or event[FLAGS] & HAS_INPUT_STREAM:
                return True
        return False


class Waiter:
    """A call or a timer that waits for its sequence number."""

    __slots__ = (
        "awaits_cancellation",
        "error",
        "event",
        "future",
        "is_tentative",
        "loop",
        "sequence_number",
        "thread_id",
        "wake",
    )

    def __init__(
        self,
        sequence_number: int,
        event: ReplayEvent,
        wake: Callable[[], None],
        loop: "AbstractEventLoop | None",
        *,
        is_tentative: bool,
    ) -> None:
        self.sequence_number = sequence_number
        self.event = event
        self.wake = wake  # runs on its loop, if it has one
        self.loop = loop  # None for a thread that blocks
        self.is_tentative = is_tentative  # its sequence number may be abandoned
        self.thread_id = unpatched_thread.get_ident()
        self.awaits_cancellation = False  # it was cancelled in the recording, so it is never released
        # The future of a sleep. A cancellation can complete it while the timer still waits.
        self.future: Future[object] | None = None
        self.error: BaseException | None = None


class SiblingGroup:
    """The recorded and live branches of one run whose spawn paths are equal except for the indexes."""

    def __init__(self) -> None:
        self.recorded_branches: list[RecordedBranch] = []
        self.branch_states: list[BranchState] = []
        self.has_reassignment = False  # a branch's calls contradicted its name
        self.is_reordered = False  # argument hashes show a different spawn order
        self.is_unordered = False  # the scheduler no longer enforces their completion order
        # Unconfirmed branches that received one of several conflicting results because of their name.
        self.tentative_branches: set[BranchState] = set()
        self._by_argument_hashes: dict[object, list[RecordedBranch]] = defaultdict(list)
        self._by_path: dict[str, RecordedBranch] = {}
        self._by_unique_argument: dict[int, dict[int, RecordedBranch]] = {}
        self._distinguishing_indexes: list[int] = []

    def build_index(self) -> None:
        """Index `recorded_branches` by path and by argument hashes."""
        branches = self.recorded_branches
        # An argument that is equal for all siblings identifies none, and may differ between runs.
        columns = zip(*(branch.event_context.argument_hashes for branch in branches), strict=False)
        self._distinguishing_indexes = [index for index, column in enumerate(columns) if len(set(column)) > 1]
        for index in self._distinguishing_indexes:
            by_hash = {branch.event_context.argument_hashes[index]: branch for branch in branches}
            if len(by_hash) == len(branches):
                self._by_unique_argument[index] = by_hash
        for branch in sorted(branches, key=lambda branch: branch.event_context.duplicate_index):
            hashes = self._get_distinguishing_hashes(branch.event_context.argument_hashes)
            self._by_argument_hashes[hashes].append(branch)
            if branch.event_context.has_spawn_order:
                self._by_path[branch.event_context.path] = branch

    def find_by_name(self, branch_state: "BranchState") -> RecordedBranch | None:
        """Return the recorded branch with the live branch's argument hashes, or else with its spawn index."""
        branch = branch_state.branch
        by_path = self._by_path.get(branch.path) if branch.has_spawn_order else None
        if (
            by_path is not None
            and self._distinguishing_indexes
            and by_path.event_context.argument_hashes == branch.argument_hashes
        ):
            return by_path
        candidates = self._by_argument_hashes.get(self._get_distinguishing_hashes(branch.argument_hashes))
        candidates = candidates or self._find_by_unique_argument(branch.argument_hashes, by_path)
        if not candidates or (by_path is not None and not self._distinguishing_indexes):
            branch_state.is_matched_by_order = True
            return by_path
        recorded_branch: RecordedBranch | None = candidates[0]
        if len(candidates) > 1:
            has_valid_index = (
                branch.has_spawn_order
                and branch.duplicate_index < len(candidates)
                and candidates[branch.duplicate_index].event_context.has_spawn_order
            )
            recorded_branch = candidates[branch.duplicate_index] if has_valid_index else None
        self.is_reordered |= by_path is not recorded_branch
        return recorded_branch

    def has_equal_sibling(self, branch_state: "BranchState") -> bool:
        """Return whether only the spawn order distinguishes `branch_state` from a sibling."""
        hashes = self._get_distinguishing_hashes(branch_state.branch.argument_hashes)
        return branch_state.is_matched_by_order or len(self._by_argument_hashes.get(hashes, ())) > 1

    def _find_by_unique_argument(
        self, argument_hashes: tuple[int, ...], by_path: RecordedBranch | None
    ) -> list[RecordedBranch]:
        """Find the branch by one argument that was unique per sibling, for when other arguments changed."""
        candidates = {
            by_hash.get(argument_hashes[index])
            for index, by_hash in self._by_unique_argument.items()
            if index < len(argument_hashes)
        } - {None}
        # An index from enumerate() only repeats the spawn order, so any other argument takes precedence.
        matches = [branch for branch in candidates - {by_path} or candidates if branch is not None]
        return matches if len(matches) == 1 else []

    def _get_distinguishing_hashes(self, argument_hashes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            argument_hashes[index] for index in self._distinguishing_indexes if index < len(argument_hashes)
        )


class BranchState:
    """The replay state of a live branch, which is stored in `Branch.state`."""

    __slots__ = (
        "branch",
        "clock_branch",
        "failure_count",
        "has_ended",
        "is_confirmed",
        "is_matched_by_name",
        "is_matched_by_order",
        "open_run_count",
        "recorded_branch",
        "sibling_group",
        "tentative_calls",
        "waiter",
    )

    def __init__(self, branch: Branch["BranchState"], sibling_group: SiblingGroup | None = None) -> None:
        self.branch = branch
        self.sibling_group = sibling_group or SiblingGroup()
        self.recorded_branch: RecordedBranch | None = None  # supplies its calls
        self.clock_branch: RecordedBranch | None = None  # supplies its clock reads and timers
        self.is_matched_by_name = False  # `recorded_branch` was chosen by spawn path and arguments
        self.is_matched_by_order = False  # the arguments did not identify it, so the spawn index was used
        self.is_confirmed = False  # a call has identified `recorded_branch`
        self.tentative_calls: list[tuple[CallGroup, ReplayEvent]] = []  # matched while unconfirmed
        self.has_ended = False
        self.failure_count = 0
        self.waiter: Waiter | None = None  # the latest one that blocked this branch
        self.open_run_count = 0  # runs that it has entered; each has its own BranchState

    @property
    def is_name_reliable(self) -> bool:
        """Whether the branch was matched by name, and no sibling has contradicted its own name."""
        sibling_group = self.sibling_group
        return (
            self.is_matched_by_name
            and not sibling_group.has_reassignment
            and not (self.is_matched_by_order and sibling_group.is_reordered)
        )

    def confirm_assignment(self, recorded_branch: RecordedBranch) -> None:
        self.recorded_branch, self.is_confirmed = recorded_branch, True
        self.clock_branch = self.clock_branch or recorded_branch
        self.tentative_calls.clear()
        self.sibling_group.tentative_branches.discard(self)
        recorded_branch.owner = recorded_branch.branch_state = self
