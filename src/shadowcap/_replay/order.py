"""Enforces the recorded order: program order within each branch, and completion order across branches."""

import _thread
from asyncio import AbstractEventLoop, CancelledError, Task, sleep
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from shadowcap._errors import OutOfOrder, ReplayError, UnusedCalls
from shadowcap._foreign_guards import hide_running_loop
from shadowcap._journal.format.events import (
    CALL,
    CANCELLED,
    DURATION,
    FLAGS,
    KIND,
    OPERATION_INFO,
    READ_ONLY,
    START,
    SUSPENDED,
    TIMER_FIRED,
    LoopTiming,
)
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._replay.deadlocks import DeadlockResolver
from shadowcap._replay.error_messages import ErrorMessages
from shadowcap._replay.event_index import EventIndex, parse_operation_info
from shadowcap._replay.fidelity_builder import FidelityBuilder
from shadowcap._replay.scheduler import Scheduler, StallWatchdog, complete_future_inline, get_ident
from shadowcap._replay.state import (
    NO_SEQUENCE_NUMBER,
    RECORDED_BRANCH,
    SEQUENCE_NUMBER,
    USED,
    BranchState,
    RecordedBranch,
    ReplayEvent,
    Waiter,
    get_first_unused,
)
from shadowcap._runtime.branches import get_current_task, get_running_loop
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.operation import Operation

_LOOP_BLOCK_TIMEOUT_NS = 250_000_000  # how long a blocking call may stall an event loop for a thread
_RACE_WINDOW_NS = 25_000_000  # completions this close together may race with each other's effects


class MatchedCall(NamedTuple):
    """A recorded call or timer that was matched with a live one, and has yet to be released."""

    event: ReplayEvent
    sequence_number: int = NO_SEQUENCE_NUMBER
    is_tentative: bool = False  # `sequence_number` depends on an unconfirmed branch assignment
    has_earlier_writes: bool = False  # earlier writes of its recorded branch are still unused
    branch_state: BranchState | None = None  # the branch that is blocked until the release, if known


class OrderEnforcer:
    """Checks each call's program order, and blocks it in the `Scheduler` until its sequence number is due."""

    def __init__(
        self,
        engine: Engine,
        event_index: EventIndex,
        fidelity_builder: FidelityBuilder,
        messages: ErrorMessages,
        stall_timeout: float,
        on_failure: Callable[[ReplayError], None],
    ) -> None:
        self.client_disconnect_time = 0  # the recorded START of an inbound client's disconnect
        self._event_index = event_index
        self._fidelity_builder = fidelity_builder
        self._messages = messages
        self._on_failure = on_failure
        self._read_only_operations: set[tuple[str, str]] = set()  # as the live program declares them
        self.stall_timeout = stall_timeout
        self.scheduler = Scheduler(self._is_abandoned, lambda: self._watchdog.ensure_started())
        self.deadlock_resolver = DeadlockResolver(
            engine, self, self.scheduler, event_index, fidelity_builder, messages
        )
        # The latest call that each live branch matched ahead of unused writes of a recorded branch.
        self._early_calls: dict[tuple[BranchState, RecordedBranch], ReplayEvent] = {}
        self._watchdog = StallWatchdog(
            self.scheduler, stall_timeout, self._sample_branches, self.relax_sibling_order, self._handle_stall
        )

    def consume_event(
        self, branch_state: BranchState, operation: Operation, event: ReplayEvent
    ) -> MatchedCall:
        """Mark `event` as used, and assign its sequence number.

        Raises:
            OutOfOrder: It precedes a call of its recorded branch that it must follow.
        """
        recorded_branch = event[RECORDED_BRANCH]
        next_event = get_first_unused(recorded_branch.calls)
        assert next_event is not None
        if operation.flags & READ_ONLY:
            self._read_only_operations.add((operation.resource, operation.name))
        sequence_number, has_earlier_writes = event[SEQUENCE_NUMBER], False
        later = self._early_calls.get((branch_state, recorded_branch)) if self._early_calls else None
        if later is not None and later[START] > event[START] and not self.is_read(event):
            # The branch skipped this write, which a sibling could have made, and now makes it late.
            raise OutOfOrder(self._messages.describe_late_call(event, later))
        if event is not next_event:
            blocker = self.get_first_write(recorded_branch) if self.is_read(event) else next_event
            has_earlier_writes = blocker is not None and blocker[START] < event[START]
            # A branch without recorded siblings is new code, not a worker that took a sibling's job.
            is_new_branch = (
                branch_state.branch.has_spawn_order
                and branch_state.branch.parent_id
                and not branch_state.sibling_group.recorded_branches
            )
            if (
                blocker
                and has_earlier_writes
                and (
                    is_new_branch
                    or not (
                        recorded_branch.is_mixed or self._can_sibling_make_call(branch_state, blocker, event)
                    )
                )
            ):
                raise OutOfOrder(self._messages.describe_early_call(operation, event, blocker))
            if has_earlier_writes:
                self._early_calls[branch_state, recorded_branch] = event
            else:
                self._fidelity_builder.add_deviation(
                    "order", "reads reordered", f"{operation} was read in another order"
                )
        if (
            self._event_index.is_fully_loaded
            and sequence_number != NO_SEQUENCE_NUMBER
            and not has_earlier_writes
            and not recorded_branch.is_mixed
        ):
            # Reordered reads also exchange their sequence numbers.
            sequence_number = self._pop_sequence_number(recorded_branch, sequence_number)
        event[USED] = True
        get_first_unused(recorded_branch.calls)  # the fast path checks only `calls[0]`
        self._skip_earlier_timers(recorded_branch, sequence_number)
        is_tentative = (
            not branch_state.is_confirmed
            and branch_state not in branch_state.sibling_group.tentative_branches
        )
        if is_tentative and not branch_state.is_name_reliable and sequence_number != NO_SEQUENCE_NUMBER:
            self._abandon_sequence(sequence_number)
            sequence_number = NO_SEQUENCE_NUMBER
        return MatchedCall(event, sequence_number, is_tentative, has_earlier_writes, branch_state)

    def wait_for_release(self, matched_call: MatchedCall) -> None:
        """Block the calling thread until the scheduler releases `matched_call`."""
        loop = get_running_loop()
        if matched_call.sequence_number == NO_SEQUENCE_NUMBER or self.scheduler.try_advance(
            matched_call.sequence_number, matched_call.event, loop
        ):
            return
        self._event_index.load_all()
        wake_lock = _thread.allocate_lock()  # looked up late, since gevent replaces it
        wake_lock.acquire()
        waiter = Waiter(
            matched_call.sequence_number,
            matched_call.event,
            wake_lock.release,
            None,
            is_tentative=matched_call.is_tentative,
        )
        self.block_branch(matched_call, waiter)
        try:
            with hide_running_loop():
                if loop is not None and not matched_call.has_earlier_writes:
                    self._wait_on_loop(waiter, wake_lock, loop)
                else:
                    # gevent reports a wait without a timeout as a deadlock.
                    while not wake_lock.acquire(timeout=1):
                        pass
        except BaseException:
            self.scheduler.skip_sequence(matched_call.sequence_number)
            raise
        self.scheduler.mark_resumed()
        if waiter.error is not None:
            raise waiter.error

    async def wait_for_release_async(self, matched_call: MatchedCall) -> None:
        """Suspend the calling task until `matched_call` is released, or is cancelled as recorded."""
        loop, flags = get_running_loop(), matched_call.event[FLAGS]
        if loop is None:  # a loop other than asyncio's, or a manually driven coroutine
            return self.wait_for_release(matched_call)
        if not flags & CANCELLED:
            yield_count = LoopTiming.from_flags(flags).yield_count
            try:
                for _ in range(yield_count):
                    await sleep(0)
            except BaseException:
                self._handle_cancellation(matched_call.sequence_number, matched_call.event)
                raise
            must_yield = bool(flags & SUSPENDED) and not yield_count
            if matched_call.sequence_number == NO_SEQUENCE_NUMBER or self.scheduler.try_advance(
                matched_call.sequence_number, matched_call.event, loop, must_yield
            ):
                return
        self._event_index.load_all()
        released = loop.create_future()

        def wake() -> None:
            complete_future_inline(released, lambda: released.done() or released.set_result(None))

        waiter = Waiter(
            matched_call.sequence_number,
            matched_call.event,
            wake,
            loop,
            is_tentative=matched_call.is_tentative,
        )
        if flags & CANCELLED:
            waiter.awaits_cancellation = True
            if matched_call.sequence_number == NO_SEQUENCE_NUMBER:
                waiter.sequence_number = -2 - id(waiter)  # never due, but visible to the watchdog
        self.block_branch(matched_call, waiter)
        task, is_cancellation_deferred, is_repeated = get_current_task(), False, False
        while True:
            try:
                await released
                break
            except BaseException as error:
                if (
                    waiter.awaits_cancellation
                    and isinstance(error, CancelledError)
                    and self._is_before_due(waiter)
                ):
                    # The order in which tasks receive their cancellations is recorded too.
                    waiter.awaits_cancellation, released = False, loop.create_future()
                    self.scheduler.reschedule()
                    try:
                        await released
                    finally:
                        self.scheduler.skip_sequence(waiter.sequence_number)
                    raise
                if not self._completed_after_disconnect(waiter, task) and (
                    is_cancellation_deferred or not self._completed_before_cancellation(waiter, task)
                ):
                    self._handle_cancellation(waiter.sequence_number, waiter.event)
                    raise
                is_cancellation_deferred, released = True, loop.create_future()
                task.uncancel()
                is_repeated = "cancel scope" in str(error)  # anyio cancels until the task has left it
                if self.scheduler.waiters.get(waiter.sequence_number) is not waiter:
                    break  # it was released in the same loop iteration
        if is_cancellation_deferred and not is_repeated:
            loop.call_soon(task.cancel)
        if waiter.error is not None:
            raise waiter.error

    def block_branch(self, matched_call: MatchedCall, waiter: Waiter) -> None:
        """Add `waiter` to the scheduler, and mark its branch as blocked on it."""
        with self.scheduler.lock:
            if matched_call.branch_state is not None:
                matched_call.branch_state.waiter = waiter
            self.scheduler.add_waiter(waiter)

    def release_tentative_waiters(self) -> None:
        """Release the waiters that were ordered by name. After a reassignment they could deadlock."""
        for waiter in list(self.scheduler.waiters.values()):
            if waiter.is_tentative and not waiter.awaits_cancellation:
                self._report_lost_order()
                self.scheduler.release_early(waiter)

    def _abandon_sequence(self, sequence_number: int) -> None:
        self._report_lost_order()
        self.scheduler.skip_sequence(sequence_number)

    def _report_lost_order(self) -> None:
        self._fidelity_builder.add_deviation(
            "order", "out of turn", "indistinguishable branches got equal results without waiting"
        )

    def is_read(self, event: ReplayEvent) -> bool:
        return (
            bool(event[FLAGS] & READ_ONLY)
            or parse_operation_info(event[OPERATION_INFO])[:2] in self._read_only_operations
        )

    def get_first_write(self, recorded_branch: RecordedBranch) -> ReplayEvent | None:
        """Return the first unused call of `recorded_branch` that is not read-only."""
        writes = recorded_branch.writes
        while writes and (writes[0][USED] or self.is_read(writes[0])):
            writes.popleft()
        return writes[0] if writes else None

    @staticmethod
    def _can_sibling_make_call(branch_state: BranchState, earlier: ReplayEvent, event: ReplayEvent) -> bool:
        """Return whether a sibling can make `earlier`: it belongs to another worker or another job."""
        recorded_branch = event[RECORDED_BRANCH]
        item_times = recorded_branch.queue_item_times
        is_other_job = bisect(item_times, earlier[START]) < bisect(item_times, event[START])
        has_siblings = len(branch_state.sibling_group.recorded_branches) > 1
        return has_siblings and (branch_state.clock_branch is not recorded_branch or is_other_job)

    def _pop_sequence_number(self, recorded_branch: RecordedBranch, default: int) -> int:
        """Remove and return the branch's lowest free sequence number, or `default` if it has none."""
        numbers = recorded_branch.sequence_numbers
        while numbers and self.scheduler.is_taken(numbers[0]):
            numbers.popleft()
        return numbers.popleft() if numbers else default

    def _skip_earlier_timers(self, recorded_branch: RecordedBranch, sequence_number: int) -> None:
        """Skip the branch's unused timers before `sequence_number`, which it can no longer set."""
        while (
            recorded_branch.fired_timers
            and recorded_branch.fired_timers[0][SEQUENCE_NUMBER] < sequence_number
            and not recorded_branch.is_mixed
        ):
            timer = recorded_branch.fired_timers.popleft()
            if not timer[USED]:
                self.skip_timer(timer)
                self.scheduler.skip_sequence(timer[SEQUENCE_NUMBER])

    def skip_timer(self, timer: ReplayEvent) -> None:
        timer[USED] = True
        if timer[FLAGS] & CANCELLED:
            return
        self._fidelity_builder.add_deviation(
            "order",
            "timers not set",
            f"a timer in {parse_operation_info(timer[OPERATION_INFO]).operation} was not set again",
        )

    def _is_abandoned(self, sequence_number: int) -> bool:
        """Return whether the scheduler may skip `sequence_number`, which is due and has no waiter."""
        event = self._event_index.by_sequence.get(sequence_number)
        if event is None:  # a body chunk, which is ordered only while a reader waits for it
            return self._event_index.is_fully_loaded
        branch_state = event[RECORDED_BRANCH].branch_state
        if branch_state is not None and branch_state.sibling_group.is_unordered:
            self.deadlock_resolver.add_late_call(event)
            return True
        if event[KIND] != TIMER_FIRED:
            return self.deadlock_resolver.can_skip(event)
        if event[USED]:
            return False
        if event[FLAGS] & CANCELLED:
            return True
        if (
            branch_state is not None
            and not branch_state.has_ended
            and branch_state.clock_branch is event[RECORDED_BRANCH]
            and not self.deadlock_resolver.is_waiting_on_scheduler(branch_state)
        ):
            return False
        self.skip_timer(event)
        return True

    def _wait_on_loop(self, waiter: Waiter, wake_lock: _thread.LockType, loop: AbstractEventLoop) -> None:
        """Wait in a call that blocks `loop`. It can wait for other threads, but not for the loop's tasks."""
        scheduler, deadline = self.scheduler, get_monotonic_ns() + _LOOP_BLOCK_TIMEOUT_NS
        while not wake_lock.acquire(timeout=0.001 if self._is_waiting_for_thread(waiter, loop) else 0):
            if get_monotonic_ns() > deadline or not self._is_waiting_for_thread(waiter, loop):
                with scheduler.lock:
                    if (
                        scheduler.waiters.get(waiter.sequence_number) is waiter
                        and scheduler.next_sequence < waiter.sequence_number
                    ):
                        name = self._messages.describe_event(waiter.event)
                        self._fidelity_builder.add_deviation(
                            "order", "out of turn", f"{name} blocks the event loop, so it could not wait"
                        )
                        for sequence_number in range(scheduler.next_sequence, waiter.sequence_number):
                            if skipped := self._event_index.by_sequence.get(sequence_number):
                                self.deadlock_resolver.add_late_call(skipped)
                    scheduler.release_early(waiter)

    def _is_waiting_for_thread(self, waiter: Waiter, loop: AbstractEventLoop) -> bool:
        """Return whether the scheduler can advance towards `waiter` while `loop` is blocked."""
        next_sequence, token = self.scheduler.next_sequence, self.scheduler.token
        if token is not None and token.loop is loop and not token.is_running:
            return False
        next_waiter, event = (
            self.scheduler.waiters.get(next_sequence),
            self._event_index.by_sequence.get(next_sequence),
        )
        if next_sequence >= waiter.sequence_number or event is None:
            return True
        if next_waiter is not None:
            return next_waiter.loop is not loop
        branch_state = event[RECORDED_BRANCH].branch_state
        return bool(event[RECORDED_BRANCH].event_context.is_thread) and (
            branch_state is None or branch_state.branch.executor_id != get_ident()
        )

    def _completed_before_cancellation(self, waiter: Waiter, task: Task[object] | None) -> bool:
        """Return whether the call had finished, when recorded, before the previous event cancelled it.

        Within one loop iteration a replay runs the effects of earlier events first, whereas the recording
        may have had the completion first.
        """
        cause = self._event_index.by_sequence.get(self.scheduler.last_released_sequence)
        is_waiting = self.scheduler.waiters.get(waiter.sequence_number) is waiter
        if (
            waiter.awaits_cancellation
            or cause is None
            or task is None
            or not task.cancelling()
            or not is_waiting
        ):
            return False
        interval_ns = waiter.event[START] + waiter.event[DURATION] - cause[START] - cause[DURATION]
        if (
            not 0 <= interval_ns < _RACE_WINDOW_NS
            or self.scheduler.token is None
            or cause[RECORDED_BRANCH] is waiter.event[RECORDED_BRANCH]
        ):
            return False
        self._fidelity_builder.add_deviation(
            "order",
            "cancellations delayed",
            f"{self._messages.describe_event(waiter.event)} finished just before it was cancelled",
        )
        return True

    def _completed_after_disconnect(self, waiter: Waiter, task: Task[object] | None) -> bool:
        """Return whether the call started by the time of a client's disconnect, and still finished."""
        if waiter.awaits_cancellation or not (self.client_disconnect_time and task and task.cancelling()):
            return False
        if waiter.event[START] >= self.client_disconnect_time + _RACE_WINDOW_NS:
            return False
        reason = f"{self._messages.describe_event(waiter.event)} finished after the client disconnected"
        self._fidelity_builder.add_deviation("order", "cancellations delayed", reason)
        return True

    def _is_before_due(self, waiter: Waiter) -> bool:
        return (
            self.scheduler.waiters.get(waiter.sequence_number) is waiter
            and self.scheduler.next_sequence < waiter.sequence_number
        )

    def _handle_cancellation(self, sequence_number: int, event: ReplayEvent) -> None:
        self.scheduler.skip_sequence(sequence_number)
        if not event[FLAGS] & CANCELLED and not self.scheduler.is_disabled and event[KIND] == CALL:
            self._on_failure(OutOfOrder(self._messages.describe_early_cancellation(event)))

    def relax_sibling_order(self) -> None:
        """Stop ordering siblings that were spawned in another order, or that queue for a smaller pool."""
        blocker = self._event_index.by_sequence.get(self.scheduler.next_sequence)
        branch_state = blocker and blocker[RECORDED_BRANCH].branch_state
        if branch_state and branch_state.branch.is_waiting_for_pool:
            branch_state.sibling_group.is_unordered = True
            self._fidelity_builder.add_deviation(
                "order", "out of turn", f"{branch_state.branch.path} had to wait for a smaller pool"
            )
            return self.scheduler.reschedule()
        if (
            not blocker
            or not branch_state
            or branch_state.has_ended
            or not (branch_state.sibling_group.is_reordered or branch_state.sibling_group.has_reassignment)
        ):
            return
        # If no sibling is queued, the program runs them sequentially and has changed their order.
        if any(
            not other.has_ended
            and (other.recorded_branch is blocker[RECORDED_BRANCH] or not other.is_confirmed)
            for other in branch_state.sibling_group.branch_states
        ):
            branch_state.sibling_group.is_unordered = True
        elif all(map(self.is_read, [blocker, *(waiter.event for waiter in self.scheduler.waiters.values())])):
            self.deadlock_resolver.add_late_call(blocker)
            self.scheduler.skip_sequence(self.scheduler.next_sequence)
        else:
            return
        reason = f"{branch_state.branch.path} and its siblings started and finished in another order"
        self._fidelity_builder.add_deviation("order", "out of turn", reason)
        self.scheduler.reschedule()

    def _sample_branches(self) -> None:
        # The stacks change while they are read. The watchdog must survive that, to enforce the stall timeout.
        with suppress(Exception):
            self.deadlock_resolver.sample_branches()

    def _handle_stall(self) -> None:
        """Skip a blocking timer or release a tentative one. If there is neither, fail the replay."""
        scheduler = self.scheduler
        blocker = self._event_index.by_sequence.get(scheduler.next_sequence)
        if (
            blocker is not None
            and blocker[KIND] == TIMER_FIRED
            and scheduler.next_sequence not in scheduler.waiters
        ):
            self.skip_timer(blocker)
            scheduler.skip_sequence(scheduler.next_sequence)
            return
        sorted_waiters = [waiter for _, waiter in sorted(scheduler.waiters.items())]
        tentative_timer = next(
            (
                other
                for other in sorted_waiters
                if other.is_tentative and not other.awaits_cancellation and other.event[KIND] == TIMER_FIRED
            ),
            None,
        )
        if tentative_timer is not None:
            self._report_lost_order()
            scheduler.release_early(tentative_timer)
            return
        waiter = next(
            (other for other in sorted_waiters if other.event[KIND] != TIMER_FIRED), sorted_waiters[0]
        )
        error: ReplayError = OutOfOrder(self._messages.describe_stall(waiter, blocker, self.stall_timeout))
        if (
            blocker
            and not blocker[USED]
            and (branch_state := blocker[RECORDED_BRANCH].branch_state)
            and branch_state.has_ended
        ):
            error = UnusedCalls(self._messages.describe_unused_calls([blocker]))
        waiter.error = None if waiter.event[KIND] == TIMER_FIRED else error
        self._on_failure(error)
        scheduler.disable_ordering(error)
