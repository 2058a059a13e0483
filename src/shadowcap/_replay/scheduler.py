"""Releases call results and timers in their recorded completion order, and detects stalls.

Each has a sequence number. The last one released holds the execution token until its effects have run. A
thread holds it until its next call or until it blocks. An event loop holds it until the next event's
recorded iteration, or until it is idle. docs/architecture.md lists the states and invariants.
"""

import sys
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextvars import Context
from time import process_time
from types import FrameType
from typing import Any

from shadowcap._journal.concurrency import sleep_unpatched, unpatched_thread
from shadowcap._journal.format.events import FLAGS, FLAGS_MASK, MAX_LOOP_ITERATION, LoopTiming
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._replay.state import ReplayEvent, Waiter
from shadowcap._runtime.branches import get_running_loop, iteration_counter
from shadowcap._runtime.context import SuppressedContext, current_context

get_ident = unpatched_thread.get_ident
_MAX_LOOP_ITERATIONS = 32  # a task that spins on sleep(0) never lets the loop go idle
_MAX_OPAQUE_LOOP_ITERATIONS = 12  # for a loop without a ready queue to inspect, such as uvloop


_NS_PER_SECOND = 1e9
_MAX_TOKEN_HOLD_NS = 0.25 * _NS_PER_SECOND
_IDLE_SECONDS = 0.2
_BUSY_TIME_WEIGHT = 0.1  # a CPU-bound program gets ten times the stall timeout
_DEBUGGER_PACKAGES = ("bdb", "pdb", "pydevd", "_pydevd_bundle")


class ExecutionToken:
    """Identifies the one thread, or event loop, whose waiters may be released now."""

    __slots__ = (
        "is_driven",
        "is_running",
        "loop",
        "recorded_iteration",
        "start_iteration",
        "start_time_ns",
        "thread_id",
    )

    def __init__(self, thread_id: int, loop: AbstractEventLoop | None, *, is_running: bool) -> None:
        self.thread_id = thread_id
        self.loop = loop
        self.is_running = is_running  # False until the woken thread or loop has started to run
        self.is_driven = False  # `_drive_loop` is scheduled for the end of each iteration
        self.start_time_ns = get_monotonic_ns()
        self.start_iteration = iteration_counter.iteration  # the live iteration of the last release
        self.recorded_iteration = 0  # the recorded iteration of the last release

    def mark_released(self, event: ReplayEvent) -> None:
        self.is_running, self.start_time_ns = True, get_monotonic_ns()
        self.start_iteration, self.recorded_iteration = (
            iteration_counter.iteration,
            LoopTiming.from_flags(event[FLAGS]).iteration,
        )

    @property
    def iteration_count(self) -> int:
        return iteration_counter.iteration - self.start_iteration

    def is_due(self, event: ReplayEvent) -> bool:
        """Return whether the loop has run as many iterations since the last release as `event` recorded."""
        iteration = LoopTiming.from_flags(event[FLAGS]).iteration
        return (
            bool(iteration and self.recorded_iteration)
            and (iteration - self.recorded_iteration) % MAX_LOOP_ITERATION <= self.iteration_count
        )

    @property
    def is_quiescent(self) -> bool:
        """Whether the effects of the last release are assumed to have finished."""
        limit = _MAX_LOOP_ITERATIONS if hasattr(self.loop, "_ready") else _MAX_OPAQUE_LOOP_ITERATIONS
        return not self.is_running or self.iteration_count >= limit or is_loop_idle(self.loop)


def is_loop_idle(loop: AbstractEventLoop | None) -> bool:
    return not getattr(loop, "_ready", True)


class Scheduler:
    """Releases waiters in the order of their sequence numbers.

    Args:
        is_abandoned: Returns whether a due sequence number without a waiter may be skipped.
        on_wait: Called, with the lock held, whenever a waiter is added.
    """

    def __init__(self, is_abandoned: Callable[[int], bool], on_wait: Callable[[], None]) -> None:
        self.lock = unpatched_thread.RLock()
        self.next_sequence = 0
        self.is_single_branch = True  # no second branch has started, so no token is needed
        self.is_disabled = False
        self.has_late_calls = False  # it has skipped a call that may still be made
        self.waiters: dict[int, Waiter] = {}
        self.token: ExecutionToken | None = None
        self.last_released_sequence = -1
        self._activity_count = 0
        self._completed_sequences: set[int] = set()
        self._is_abandoned = is_abandoned
        self._on_wait = on_wait

    @property
    def progress(self) -> int:
        """A counter that increases with all activity. The watchdog detects a stall by it."""
        return self._activity_count + self.next_sequence

    def is_taken(self, sequence_number: int) -> bool:
        """Return whether `sequence_number` has completed or already has a waiter."""
        return (
            sequence_number < self.next_sequence
            or sequence_number in self._completed_sequences
            or sequence_number in self.waiters
        )

    def try_advance_unlocked(self) -> bool:
        """Complete `next_sequence` without the lock, if no other thread can be released meanwhile."""
        token = self.token
        if (
            self.waiters
            or self._completed_sequences
            or self.has_late_calls
            or not (self.is_single_branch or (token and token.thread_id == get_ident()))
        ):
            return False
        self.next_sequence += 1
        if self.waiters:  # another thread added one since the check
            self.reschedule()
        return True

    def try_advance(
        self,
        sequence_number: int,
        event: ReplayEvent,
        loop: AbstractEventLoop | None,
        must_yield: bool = False,
    ) -> bool:
        """Complete `sequence_number` without waiting. Return False if the caller must add a waiter.

        With `must_yield`, the recorded call was suspended, so the other ready callbacks of `loop` run first.
        """
        with self.lock:
            if must_yield and not is_loop_idle(loop):
                return False
            if (
                self.is_disabled
                or sequence_number < self.next_sequence
                or sequence_number in self._completed_sequences
            ):
                return True
            token, thread_id = self.token, get_ident()
            if sequence_number != self.next_sequence or (token and token.thread_id != thread_id):
                return False
            if token is None or token.loop is not loop or not token.is_running:
                token = self.token = ExecutionToken(thread_id, loop, is_running=True)
            if must_yield or event[FLAGS] > FLAGS_MASK:
                token.mark_released(event)
            token.start_time_ns, self.last_released_sequence = get_monotonic_ns(), sequence_number
            self.skip_sequence(sequence_number)
            return True

    def add_waiter(self, waiter: Waiter) -> None:
        """Queue `waiter`, or wake it at once if its sequence number is taken or ordering is disabled."""
        with self.lock:
            self._activity_count += 1
            if not waiter.awaits_cancellation and (self.is_disabled or self.is_taken(waiter.sequence_number)):
                return _wake_waiter(waiter)
            self.waiters[waiter.sequence_number] = waiter
            token = self.token
            if waiter.loop is None:
                if token is not None and token.thread_id == waiter.thread_id:
                    self.token = None
            elif token is None or (token.thread_id == waiter.thread_id and token.loop is not waiter.loop):
                self.token = ExecutionToken(waiter.thread_id, waiter.loop, is_running=True)
            self._on_wait()
            self._release_waiters()

    def mark_resumed(self) -> None:
        """Mark the token as running. A thread calls this after it was woken."""
        token = self.token
        if token is not None and token.thread_id == get_ident():
            token.is_running, token.start_time_ns = True, get_monotonic_ns()
            if loop := get_running_loop():
                token.loop = loop
                self.reschedule()

    def skip_sequence(self, sequence_number: int) -> None:
        """Mark `sequence_number` as completed, whether or not it is due, and remove its waiter."""
        with self.lock:
            self._activity_count += 1
            self.waiters.pop(sequence_number, None)
            if sequence_number >= self.next_sequence:
                self._completed_sequences.add(sequence_number)
            self._release_waiters()

    def release_early(self, waiter: Waiter) -> None:
        """Wake `waiter` before its sequence number is due."""
        with self.lock:
            if self.waiters.get(waiter.sequence_number) is waiter:
                _wake_waiter(waiter)
                self.skip_sequence(waiter.sequence_number)

    def acquire_token(self) -> None:
        """Leave single-branch mode before a child branch starts, and take the token if it is free."""
        with self.lock:
            self.is_single_branch = False
            self.token = self.token or ExecutionToken(get_ident(), get_running_loop(), is_running=True)

    def revoke_token(self, token: ExecutionToken) -> None:
        """Free `token` if it is still the current one, and release the next waiter."""
        with self.lock:
            if self.token is token:
                self.token = None
                self._release_waiters()

    def release_token(self) -> None:
        """Free the token if the calling thread, which is about to block, holds it."""
        token = self.token
        if token is not None and token.thread_id == get_ident():
            self.revoke_token(token)

    def reschedule(self) -> None:
        with self.lock:
            self._release_waiters()

    def disable_ordering(self, error: BaseException) -> None:
        """Wake all waiters, and stop ordering. Those that await a cancellation receive `error`."""
        with self.lock:
            self.is_disabled = True
            waiters, self.waiters = self.waiters, {}
            for _, waiter in sorted(waiters.items()):
                waiter.error = waiter.error or (error if waiter.awaits_cancellation else None)
                _wake_waiter(waiter)

    def _find_next_waiter(self, can_skip: bool) -> Waiter | None:
        """Advance past completed sequence numbers, and return the due waiter if it can be released.

        With `can_skip`, also advance past abandoned ones.
        """
        while True:
            if self.next_sequence in self._completed_sequences:
                self._completed_sequences.remove(self.next_sequence)
            elif not (
                can_skip
                and self.waiters
                and self.next_sequence not in self.waiters
                and self._is_abandoned(self.next_sequence)
            ):
                waiter = self.waiters.get(self.next_sequence)
                return None if waiter is None or waiter.awaits_cancellation else waiter
            self.next_sequence += 1

    def _pop_waiter(self, waiter: Waiter) -> None:
        del self.waiters[waiter.sequence_number]
        self.last_released_sequence = waiter.sequence_number
        self.next_sequence += 1

    def _release_waiters(self) -> None:
        """Give a free token to the due waiter. Wake a thread directly, and a loop through `_drive_loop`."""
        while (
            waiter := self._find_next_waiter(can_skip=self.token is None)
        ) is not None and self.token is None:
            self.token = ExecutionToken(waiter.thread_id, waiter.loop, is_running=False)
            if waiter.loop is None or waiter.loop.is_closed():
                self._pop_waiter(waiter)
                _wake_waiter(waiter)
        token = self.token
        if self.waiters and token is not None and token.loop is not None and not token.is_driven:
            token.is_driven = True
            _call_at_iteration_end(token.loop, self._drive_loop, token)

    def _drive_loop(self, token: ExecutionToken) -> None:
        """At the end of a loop iteration, release the waiters that completed in it when recorded."""
        if not hasattr(token.loop, "_run_once"):  # no hook counts this loop's iterations
            token.start_iteration -= 1
        try:
            while (waiter := self._pop_due_waiter(token)) is not None:
                waiter.wake()
        finally:
            if token.is_quiescent:
                self.revoke_token(token)
            elif self.token is token and token.loop is not None:
                _call_at_iteration_end(token.loop, self._drive_loop, token)

    def _pop_due_waiter(self, token: ExecutionToken) -> Waiter | None:
        with self.lock:
            is_quiescent = token.is_quiescent
            waiter = self._find_next_waiter(can_skip=is_quiescent) if self.token is token else None
            if (
                waiter is None
                or waiter.loop is not token.loop
                or not (is_quiescent or token.is_due(waiter.event))
            ):
                return None
            self._pop_waiter(waiter)
            self._find_next_waiter(can_skip=False)
            token.mark_released(waiter.event)
            return waiter


def _wake_waiter(waiter: Waiter) -> None:
    if waiter.loop is None:
        waiter.wake()
    else:
        _call_at_iteration_end(waiter.loop, waiter.wake)


def _call_at_iteration_end(loop: AbstractEventLoop, callback: Callable[..., None], *args: object) -> None:
    if loop.is_closed():
        return
    if loop is not get_running_loop():
        loop.call_soon_threadsafe(callback, *args, context=Context())
        return
    # Due timers run last in an iteration, as I/O completions did. This timer must not be recorded.
    reset_token = current_context.set(SuppressedContext(None))
    try:
        loop.call_later(0, callback, *args, context=Context())
    finally:
        current_context.reset(reset_token)


def complete_future_inline(future: Any, complete: Callable[[], object]) -> None:
    """Call `complete`, and run the callbacks of `future` now instead of in the next loop iteration."""
    callbacks = list(getattr(future, "_callbacks", None) or ())
    for callback, _ in callbacks:
        future.remove_done_callback(callback)
    complete()
    for callback, context in callbacks:
        context.run(callback, future)


class StallWatchdog:
    """A thread that runs while the scheduler has waiters, so that a replay cannot hang.

    It revokes a stale token and calls `on_sample` every few milliseconds. Without progress, it calls
    `on_idle` after `_IDLE_SECONDS` and `on_stall` after `stall_timeout` seconds.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        stall_timeout: float,
        on_sample: Callable[[], None],
        on_idle: Callable[[], None],
        on_stall: Callable[[], None],
    ) -> None:
        self._scheduler = scheduler
        self._stall_timeout = stall_timeout
        self._on_sample = on_sample
        self._on_idle = on_idle
        self._on_stall = on_stall
        self._is_running = False
        self._last_position: object = None

    def ensure_started(self) -> None:
        """Start the thread unless it is running. The caller holds the scheduler's lock."""
        if not self._is_running:
            self._is_running = True
            unpatched_thread.start_new_thread(self._monitor_scheduler, ())

    def _monitor_scheduler(self) -> None:
        scheduler = self._scheduler
        progress, stalled_seconds = scheduler.progress, 0.0
        last_time_ns, last_cpu_time = get_monotonic_ns(), process_time()
        while True:
            token = scheduler.token
            sleep_unpatched(0.001 if token is not None and token.loop is None else 0.005)
            with scheduler.lock:
                if not scheduler.waiters:
                    self._is_running = False
                    return
                elapsed_seconds = (get_monotonic_ns() - last_time_ns) / _NS_PER_SECOND
                cpu_seconds = process_time() - last_cpu_time
                last_time_ns, last_cpu_time = get_monotonic_ns(), process_time()
                if scheduler.token is not None and self._is_token_stale(scheduler.token):
                    scheduler.revoke_token(scheduler.token)
                self._on_sample()
                stalled_seconds += elapsed_seconds * (
                    _BUSY_TIME_WEIGHT if cpu_seconds > elapsed_seconds / 2 else 1
                )
                if scheduler.progress != progress:
                    progress, stalled_seconds = scheduler.progress, 0.0
                elif stalled_seconds > self._stall_timeout:
                    stalled_seconds = 0.0
                    if not is_debugging():
                        self._on_stall()
                elif stalled_seconds > min(_IDLE_SECONDS, self._stall_timeout / 2):
                    self._on_idle()

    def _is_token_stale(self, token: ExecutionToken) -> bool:
        """Return whether the holder has ended, has timed out, or has not moved since the last sample."""
        frame = sys._current_frames().get(token.thread_id)
        if frame is None or get_monotonic_ns() - token.start_time_ns > _MAX_TOKEN_HOLD_NS:
            return not is_debugging()
        if not token.is_running or token.loop is not None:
            return False
        previous, self._last_position = self._last_position, (token, id(frame), frame.f_lasti)
        return previous == self._last_position


def is_debugging() -> bool:
    """Return whether an IDE's debugger is attached, or a thread is stopped in a debugger such as pdb."""
    pydevd = sys.modules.get("pydevd")
    if pydevd is not None and getattr(pydevd, "get_global_debugger", lambda: None)() is not None:
        return True
    return any(map(_is_in_debugger, sys._current_frames().values()))


def _is_in_debugger(frame: FrameType | None) -> bool:
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name in ("interaction", "trace_dispatch", "do_wait_suspend") and (
            module.partition(".")[0] in _DEBUGGER_PACKAGES
        ):
            return True
        frame = frame.f_back
    return False
