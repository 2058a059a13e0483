"""Advances the scheduler past a recorded call that cannot be made while later calls wait for it.

Either its branch needs a lock that a waiting branch holds, or the program no longer makes the call at this
point. The recorded happens-before relation then decides whether the new order is a failure.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, lru_cache
from math import inf
from typing import NamedTuple, Protocol

from shadowcap._codec.decoder import decode
from shadowcap._errors import JournalError, OutOfOrder, ReplayError, UnusedCalls
from shadowcap._journal.format.events import (
    ARGUMENTS,
    CALL,
    DURATION,
    ENTRY,
    KIND,
    OPERATION_INFO,
    RESULT,
    RUN,
    SPAWN,
    START,
    TIMER_FIRED,
)
from shadowcap._replay.error_messages import ErrorMessages
from shadowcap._replay.event_index import EventIndex, parse_operation_info
from shadowcap._replay.fidelity_builder import FidelityBuilder
from shadowcap._replay.scheduler import Scheduler
from shadowcap._replay.stack_inspection import FramePositions, StackSnapshot, WaitState
from shadowcap._replay.state import (
    RECORDED_BRANCH,
    SEQUENCE_NUMBER,
    USED,
    BranchState,
    RecordedBranch,
    ReplayEvent,
    get_first_unused,
)
from shadowcap._runtime.engine import Engine

# The number of consecutive watchdog samples, about 5 ms apart, that must give the same diagnosis.
_SAMPLES_IF_CERTAIN = 2
_SAMPLES_IF_LIKELY = 10
_SAMPLES_IF_POSSIBLE = 40
_SAMPLES_IF_RUNNING = 200

DeadlockResolution = Callable[[ReplayEvent], None]


class DependencyEdge(NamedTuple):
    """From `time` on, a branch depends on everything that `source` did up to `source_time`."""

    time: float
    source: RecordedBranch | None  # None means all branches
    source_time: float


class DependencyGraph:
    """The happens-before relation of a recording, built from its spawns, joins and signals."""

    def __init__(self, event_index: EventIndex) -> None:
        event_index.load_all()
        self._event_index = event_index
        self._by_path = {
            (recorded_branch.run_number, recorded_branch.event_context.path): recorded_branch
            for recorded_branch in event_index.recorded_branches.values()
        }
        self._edges: dict[RecordedBranch, list[DependencyEdge]] = defaultdict(list)
        for event in event_index.synchronization_events:
            self._add_edges(event)
        for edges in self._edges.values():
            edges.sort(key=_get_edge_time)
        self._get_vector_clock = lru_cache(256)(self._compute_vector_clock)

    def happens_before(self, earlier: ReplayEvent, later: ReplayEvent) -> bool:
        """Return whether `earlier`, in another branch, was guaranteed to finish before `later` started."""
        recorded_branch = later[RECORDED_BRANCH]
        vector_clock = self._get_vector_clock(
            recorded_branch, self._count_edges(recorded_branch, later[START])
        )
        latest_time = max(vector_clock.get(earlier[RECORDED_BRANCH], -inf), vector_clock.get(None, -inf))
        return earlier[RECORDED_BRANCH] is not recorded_branch and bool(
            earlier[START] + earlier[DURATION] <= latest_time
        )

    def _count_edges(self, recorded_branch: RecordedBranch, time: float) -> int:
        return bisect_right(self._edges[recorded_branch], time, key=_get_edge_time)

    def _compute_vector_clock(
        self, recorded_branch: RecordedBranch, edge_count: int
    ) -> dict[RecordedBranch | None, float]:
        """Return, by branch, the latest time that precedes the branch's first `edge_count` edges."""
        vector_clock: dict[RecordedBranch | None, float] = {}
        visited_counts = {recorded_branch: edge_count}
        pending = self._edges[recorded_branch][:edge_count]
        while pending:
            _, source, time = pending.pop()
            vector_clock[source] = max(time, vector_clock.get(source, -inf))
            if source is not None:
                start, stop = visited_counts.get(source, 0), self._count_edges(source, time)
                pending += self._edges[source][start:stop]
                visited_counts[source] = max(start, stop)
        return vector_clock

    def _add_edges(self, event: ReplayEvent) -> None:
        event_index, recorded_branch, start = self._event_index, event[RECORDED_BRANCH], event[START]
        end = start + event[DURATION]
        if event[KIND] == SPAWN:
            parent = event_index.recorded_branches.get(
                (recorded_branch.run_number, recorded_branch.event_context.parent)
            )
            if parent is None and not recorded_branch.event_context.path.startswith("outside"):
                parent = event_index.recorded_branches.get((recorded_branch.run_number, 0))
            if parent is not None:
                self._edges[recorded_branch].append(DependencyEdge(-inf, parent, start))
        elif event[KIND] == ENTRY:
            if (
                callee := event_index.recorded_branches.get((event_index.read_number(event, RESULT), 0))
            ) is not None:
                self._edges[callee].append(DependencyEdge(-inf, recorded_branch, start))
                self._edges[recorded_branch].append(DependencyEdge(start + 1, callee, inf))
        elif parse_operation_info(event[OPERATION_INFO]).resource == "entropy":
            # The result names the jobs that wait() or as_completed() returned.
            paths = decode(event_index.read_payload(event, RESULT))
            for path in paths if type(paths) is list else [paths]:
                if type(path) is str and (event[RUN], path) in self._by_path:
                    self._edges[recorded_branch].append(
                        DependencyEdge(end, self._by_path[event[RUN], path], inf)
                    )
        else:
            match decode(event_index.read_payload(event, ARGUMENTS)):
                case [int(), None]:
                    self._edges[recorded_branch].append(DependencyEdge(end, None, start))
                case [int(run), str(path)]:
                    if (run, path) in self._by_path:
                        self._edges[recorded_branch].append(
                            DependencyEdge(end, self._by_path[run, path], start)
                        )
                case _:
                    raise JournalError(f"{event_index.journal.path} contains a malformed dependency event")


def _get_edge_time(edge: DependencyEdge) -> float:
    return edge.time


class OrderRules(Protocol):
    """The methods of `OrderEnforcer` that a `DeadlockResolver` calls."""

    def is_read(self, event: ReplayEvent) -> bool: ...

    def get_first_write(self, recorded_branch: RecordedBranch) -> ReplayEvent | None: ...

    def skip_timer(self, timer: ReplayEvent) -> None: ...

    def relax_sibling_order(self) -> None: ...


class DeadlockResolver:
    """Decides when the scheduler may skip a call, and checks the calls that are made after a skip.

    Its methods are called with the scheduler's lock held.
    """

    def __init__(
        self,
        engine: Engine,
        order: OrderRules,
        scheduler: Scheduler,
        event_index: EventIndex,
        fidelity_builder: FidelityBuilder,
        messages: ErrorMessages,
    ) -> None:
        self.live_branch_states: set[BranchState] = set()
        self._engine = engine
        self._order = order
        self._scheduler = scheduler
        self._event_index = event_index
        self._fidelity_builder = fidelity_builder
        self._messages = messages
        self._late_branches: set[RecordedBranch] = set()  # the scheduler skipped one of their calls
        self._lock_waiters: set[RecordedBranch] = set()
        self._omitted_calls: dict[int, ReplayEvent] = {}  # by id of an omitted call: the event that waited
        self._positions: FramePositions = {}
        self._diagnosis: tuple[int, DeadlockResolution | None] = (-1, None)
        self._sample_count = 0

    def add_late_call(self, event: ReplayEvent) -> None:
        """Record that the scheduler skips `event`, so that `find_violation` checks later calls against it."""
        self._late_branches.add(event[RECORDED_BRANCH])
        self._scheduler.has_late_calls = True

    def can_skip(self, event: ReplayEvent) -> bool:
        """Return whether the scheduler may skip `event`, which is due, without inspecting the stacks."""
        recorded_branch = event[RECORDED_BRANCH]
        branch_state, next_event = recorded_branch.branch_state, get_first_unused(recorded_branch.calls)
        if next_event is None or branch_state is None:
            return False
        if next_event[SEQUENCE_NUMBER] < event[SEQUENCE_NUMBER] and recorded_branch in self._lock_waiters:
            return True
        if branch_state.has_ended and id(next_event) in self._omitted_calls:
            self._omitted_calls[id(event)] = self._omitted_calls[id(next_event)]
            return True
        if recorded_branch.is_mixed or not (
            self.is_waiting_on_scheduler(branch_state) and self._order.is_read(event)
        ):
            return False
        if branch_state.waiter and self._is_write(branch_state.waiter.event):
            return False
        # A branch would wait forever for its own read, such as the body of an earlier response.
        self._skip_read(event)
        return True

    def is_waiting_on_scheduler(self, branch_state: BranchState) -> bool:
        waiter = branch_state.waiter
        if waiter is None or self._scheduler.waiters.get(waiter.sequence_number) is not waiter:
            return False
        return not (waiter.future and waiter.future.done())

    def find_violation(self, event: ReplayEvent, *, is_tentative: bool) -> ReplayError | None:
        """Return an error if `event` was omitted earlier, or depends on a skipped and unused call."""
        if (waiting_event := self._omitted_calls.get(id(event))) is not None:
            return OutOfOrder(self._messages.describe_late_call(event, waiting_event))
        for recorded_branch in () if is_tentative else list(self._late_branches):
            next_event = get_first_unused(recorded_branch.calls)
            if next_event is None or next_event[SEQUENCE_NUMBER] >= max(
                self._scheduler.next_sequence, event[SEQUENCE_NUMBER]
            ):
                self._late_branches.remove(recorded_branch)
                self._lock_waiters.discard(recorded_branch)
                continue
            earlier = (
                self._order.get_first_write(recorded_branch) if self._order.is_read(event) else next_event
            )
            if (
                earlier
                and id(earlier) not in self._omitted_calls
                and self._dependency_graph.happens_before(earlier, event)
            ):
                if recorded_branch.branch_state is not None and recorded_branch.branch_state.has_ended:
                    return UnusedCalls(self._messages.describe_unused_calls([earlier]))
                return OutOfOrder(self._messages.describe_broken_dependency(event, earlier))
        return None

    def sample_branches(self) -> None:
        """Inspect the stacks of the live branches once, and skip the due calls that none can make."""
        scheduler = self._scheduler
        if self._get_due_event() is None:
            return
        branch_states = [
            branch_state for branch_state in self.live_branch_states if not branch_state.open_run_count
        ]
        snapshot = StackSnapshot(
            self._engine, [branch_state.branch for branch_state in branch_states], self._positions
        )
        self._positions = snapshot.positions
        states = {
            branch_state: WaitState.ON_SCHEDULER
            if self.is_waiting_on_scheduler(branch_state)
            else snapshot.get_state(branch_state.branch)
            for branch_state in branch_states
        }
        waiter_count, is_first = len(scheduler.waiters), True
        while len(scheduler.waiters) == waiter_count and (event := self._get_due_event()) is not None:
            resolve, required_samples = self._choose_resolution(event, states)
            if is_first:
                is_same = self._diagnosis == (scheduler.progress, resolve)
                self._sample_count = self._sample_count + 1 if is_same else 1
                self._diagnosis, is_first = (scheduler.progress, resolve), False
            if resolve is None or resolve != self._diagnosis[1] or self._sample_count < required_samples:
                return
            resolve(event)

    def _get_due_event(self) -> ReplayEvent | None:
        """Return the event that blocks all waiters, or None if the scheduler can still advance by itself."""
        scheduler = self._scheduler
        if (
            scheduler.token is not None
            or scheduler.next_sequence in scheduler.waiters
            or not scheduler.waiters
        ):
            return None
        return self._event_index.by_sequence.get(scheduler.next_sequence)

    def _choose_resolution(
        self, event: ReplayEvent, states: dict[BranchState, WaitState]
    ) -> tuple[DeadlockResolution | None, int]:
        """Return the resolution for `event`, or None, and the number of samples that it requires."""
        recorded_branch, wait_states = event[RECORDED_BRANCH], set(states.values()) - {WaitState.ENDED}
        due_state = recorded_branch.branch_state and states.get(recorded_branch.branch_state)
        if WaitState.ON_LOCK in wait_states:
            # Format 1 has no join events, so it cannot prove that two calls were concurrent.
            if self._engine.format_version < 2:
                return None, 0
            if due_state is WaitState.RUNNING:  # it may be polling for the work of a blocked branch
                return self._defer_call, _SAMPLES_IF_RUNNING
            if WaitState.RUNNING in wait_states or (
                due_state is WaitState.UNKNOWN and not recorded_branch.is_mixed
            ):
                return self._defer_call, _SAMPLES_IF_POSSIBLE
            return (
                self._defer_call,
                _SAMPLES_IF_LIKELY if WaitState.UNKNOWN in wait_states else _SAMPLES_IF_CERTAIN,
            )
        if wait_states <= {WaitState.ON_SCHEDULER, WaitState.ON_BRANCH} and not self._can_new_branch_start():
            return (
                self._omit_call,
                _SAMPLES_IF_LIKELY if WaitState.ON_BRANCH in wait_states else _SAMPLES_IF_CERTAIN,
            )
        return None, 0

    def _can_new_branch_start(self) -> bool:
        """Return whether a thread from before the session may still call, or a timer's order is tentative."""
        if any(
            waiter.is_tentative and waiter.event[KIND] == TIMER_FIRED
            for waiter in self._scheduler.waiters.values()
        ):
            return True
        return any(recorded_branch.branch_state is None for recorded_branch in self._unspawned_branches)

    def _defer_call(self, event: ReplayEvent) -> None:
        """Skip `event`, whose branch is expected to make the call once a lock is released."""
        path = event[RECORDED_BRANCH].event_context.path
        reason = f"{path} acquired a lock or a pooled item later than recorded"
        self._fidelity_builder.add_deviation("order", "lock order", reason)
        self._lock_waiters.add(event[RECORDED_BRANCH])
        self.add_late_call(event)
        self._scheduler.skip_sequence(self._scheduler.next_sequence)

    def _omit_call(self, event: ReplayEvent) -> None:
        """Skip `event` without failing: only the rest of the replay shows whether it was removed or moved."""
        scheduler = self._scheduler
        progress = scheduler.progress
        self._order.relax_sibling_order()
        if scheduler.progress != progress:
            return
        waiting_event = min(scheduler.waiters.items(), key=lambda item: (item[0] < 0, item[0]))[1].event
        if event[KIND] == TIMER_FIRED:
            self._order.skip_timer(event)
        elif event[USED] or (self._order.is_read(event) and not self._is_write(waiting_event)):
            self._skip_read(event)
        else:
            self._omitted_calls[id(event)] = waiting_event
            self.add_late_call(event)
        scheduler.skip_sequence(scheduler.next_sequence)

    def _skip_read(self, event: ReplayEvent) -> None:
        reason = f"{self._messages.get_operation_name(event)} was read in another order"
        self._fidelity_builder.add_deviation("order", "reads reordered", reason)
        self.add_late_call(event)

    def _is_write(self, event: ReplayEvent) -> bool:
        return event[KIND] in (CALL, ENTRY) and not self._order.is_read(event)

    @cached_property
    def _dependency_graph(self) -> DependencyGraph:
        return DependencyGraph(self._event_index)

    @cached_property
    def _unspawned_branches(self) -> list[RecordedBranch]:
        """The recorded branches whose spawn was not observed."""
        recorded_branches = self._event_index.recorded_branches.values()
        return [
            recorded_branch
            for recorded_branch in recorded_branches
            if not recorded_branch.event_context.has_spawn_order
            or recorded_branch.event_context.path == "outside"
        ]
