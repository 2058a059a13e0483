"""Replays sleeps and timers, which fire in their recorded order instead of after their delay."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from shadowcap._journal.format.events import CANCELLED, FLAGS
from shadowcap._replay.event_index import EventIndex
from shadowcap._replay.fidelity_builder import FidelityBuilder
from shadowcap._replay.order import MatchedCall, OrderEnforcer
from shadowcap._replay.scheduler import complete_future_inline, is_debugging
from shadowcap._replay.state import SEQUENCE_NUMBER, USED, BranchState, Waiter
from shadowcap._runtime.branches import get_current_task, get_running_loop
from shadowcap._runtime.engine import ScheduleTimer

_MAX_DELAY_SECONDS = 365 * 24 * 3600.0


class TimerReplayer:
    """Matches each timer by branch, calling function and index, and passes it to the scheduler."""

    def __init__(
        self, event_index: EventIndex, order: OrderEnforcer, fidelity_builder: FidelityBuilder
    ) -> None:
        self._event_index = event_index
        self._order = order
        self._fidelity_builder = fidelity_builder

    def replay_sleep(
        self, branch_state: BranchState, caller: str, delay: float, sleep: Callable[[float], None]
    ) -> None:
        _, matched_call = self._match_timer(branch_state, caller, delay)
        if matched_call is not None:
            self._order.wait_for_release(matched_call)
        elif not branch_state.failure_count:  # after a failure, a retry loop should reach its limit quickly
            self._order.scheduler.release_token()
            sleep(delay)

    def set_timer(
        self,
        branch_state: BranchState,
        caller: str,
        delay: float,
        schedule_timer: ScheduleTimer,
        callback: Callable[[], None],
        future: Any,
    ) -> object:
        """Schedule `callback`, and return its timer handle. `future` is the one that it completes, if any."""
        was_set, matched_call = self._match_timer(branch_state, caller, delay)
        if matched_call is None:
            return (
                self._defer_timeout(delay, schedule_timer, callback)
                if was_set
                else schedule_timer(delay, callback)
            )
        if matched_call.event[FLAGS] & CANCELLED:
            self._defer_cancellation(matched_call, future)
            return self._defer_timeout(delay, schedule_timer, callback)
        handle, context = schedule_timer(_MAX_DELAY_SECONDS, callback), copy_context()
        apply_deferred_cancellations = self._fire_before_cancel(matched_call, future)

        def fire_timer() -> None:
            if not handle.cancelled():
                handle.cancel()
                complete_future_inline(future, lambda: context.run(callback))
                apply_deferred_cancellations()

        waiter = Waiter(
            matched_call.sequence_number,
            matched_call.event,
            fire_timer,
            get_running_loop(),
            is_tentative=matched_call.is_tentative,
        )
        if getattr(getattr(callback, "func", None), "__name__", "") == "_set_result_unless_cancelled":
            waiter.future = future  # asyncio.sleep; no other timer blocks its task
            self._order.block_branch(matched_call, waiter)
        else:
            self._order.scheduler.add_waiter(waiter)
        return handle

    async def replay_checkpoint(self, branch_state: BranchState, caller: str) -> None:
        _, matched_call = self._match_timer(branch_state, caller, 0.0)
        if matched_call is not None:
            await self._order.wait_for_release_async(matched_call)

    def _match_timer(
        self, branch_state: BranchState, caller: str, delay: float
    ) -> tuple[bool, MatchedCall | None]:
        """Return whether the timer was recorded, and the event of its firing or cancellation, if any."""
        key = caller, branch_state.branch.next_index(("timer", caller))
        with self._order.scheduler.lock:
            self._event_index.load_all()
            recorded = branch_state.clock_branch.timers.pop(key, None) if branch_state.clock_branch else None
            if recorded is None:
                self._fidelity_builder.add_deviation(
                    "order",
                    "timers not recorded",
                    f"a timer in {caller} was not recorded, so it ran in real time",
                )
                return False, None
            fired_event = recorded[1]
            if abs(delay - recorded[0]) > _get_delay_tolerance(recorded[0]):
                self._fidelity_builder.add_deviation(
                    "order",
                    "timers changed",
                    f"a timer in {caller} was {recorded[0]:g} s, and is {delay:g} s now",
                )
            else:
                self._fidelity_builder.add_count("order", "timers")
            if fired_event is None:
                return True, None
            # A cancelled timer becomes used, and blocks the scheduler, only once it is cancelled again.
            fired_event[USED] = not fired_event[FLAGS] & CANCELLED
            if not branch_state.is_confirmed and not branch_state.is_name_reliable:
                self._order.scheduler.skip_sequence(fired_event[SEQUENCE_NUMBER])
            return True, MatchedCall(
                fired_event,
                fired_event[SEQUENCE_NUMBER],
                is_tentative=not branch_state.is_confirmed,
                branch_state=branch_state,
            )

    def _defer_cancellation(self, matched_call: MatchedCall, future: Any) -> None:
        """Delay the cancellation of a sleep's `future` until its recorded sequence number is due."""

        def cancel(*args: object, **kwargs: object) -> bool:
            del future.cancel
            if future.done():
                return False
            matched_call.event[USED] = True
            wake = partial(complete_future_inline, future, partial(future.cancel, *args, **kwargs))
            self._order.scheduler.add_waiter(
                Waiter(
                    matched_call.sequence_number,
                    matched_call.event,
                    wake,
                    future.get_loop(),
                    is_tentative=matched_call.is_tentative,
                )
            )
            return True

        if future is not None:
            future.cancel = cancel

    def _fire_before_cancel(self, matched_call: MatchedCall, future: Any) -> Callable[[], None]:
        """Defer a cancellation of `future` that arrives in the iteration in which the timer is due.

        A timer is released last in its iteration, but it fired before that cancellation in the recording.
        Return the function that applies the deferred cancellations.
        """
        scheduler, task = self._order.scheduler, get_current_task()
        deferred_messages: list[object] = []

        def cancel(msg: object = None) -> bool:
            del future.cancel
            if (
                scheduler.next_sequence == matched_call.sequence_number
                and scheduler.token is not None
                and scheduler.token.is_due(matched_call.event)
            ):
                deferred_messages.append(msg)
                return True
            return bool(future.cancel(msg=msg))

        def apply_deferred_cancellations() -> None:
            for msg in deferred_messages:
                task.uncancel()
                task.cancel(msg)

        if future is not None and task is not None:
            future.cancel = cancel
        return apply_deferred_cancellations

    def _defer_timeout(
        self, delay: float, schedule_timer: ScheduleTimer, callback: Callable[[], None]
    ) -> object:
        """Schedule a timeout that did not expire when recorded. It fires only if the replay stalls."""
        scheduler, stall_timeout = self._order.scheduler, self._order.stall_timeout
        progress = None

        def check_progress() -> None:
            nonlocal progress
            if handle.cancelled():
                return
            if not scheduler.is_disabled and (progress != scheduler.progress or is_debugging()):
                progress = scheduler.progress
                schedule_timer(stall_timeout, check_progress)
            else:
                callback()

        handle = schedule_timer(delay, check_progress)
        return handle


def _get_delay_tolerance(delay: float) -> float:
    """Deadlines vary slightly between runs, and aiohttp rounds long ones up to a whole second."""
    return 0.05 + delay / 10 + (delay >= 5)
