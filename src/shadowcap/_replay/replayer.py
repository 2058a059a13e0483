"""The engine that takes the result of every call from a journal, and blocks live I/O."""

import time
from collections.abc import Callable
from typing import Any

from shadowcap._config import Profile
from shadowcap._errors import LiveCallBlocked
from shadowcap._journal.format.events import RESULT
from shadowcap._journal.reader import Journal
from shadowcap._ports.arguments import pack_entry_arguments
from shadowcap._replay.calls import CallReplayer
from shadowcap._replay.clock_and_random import ClockAndRandomReplayer
from shadowcap._replay.keys import LiveCall
from shadowcap._replay.order import MatchedCall
from shadowcap._replay.outcomes import OutcomeChecker
from shadowcap._replay.state import BranchState
from shadowcap._replay.streams import RecordedBodySource
from shadowcap._replay.timers import TimerReplayer
from shadowcap._runtime.branches import ActiveRun, Branch
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.engine import EngineSettings, Keywords, Positionals, ScheduleTimer
from shadowcap._runtime.operation import CallTarget, Operation

__tracebackhide__ = True  # pytest shows the application's frames, not these


class Replayer(CallReplayer):
    """Replays `journal`, or only its run number `run`.

    It adds runs, branches, timers, clock reads, bodies and unrecorded I/O to the call path of its base class.
    """

    def __init__(self, journal: Journal, run: int | None, profile: Profile, settings: EngineSettings) -> None:
        super().__init__(journal, run, profile, settings)
        self.outcomes = OutcomeChecker(self)
        self.clock_and_random = ClockAndRandomReplayer(self.event_index, self.fidelity_builder)
        self.clock_offset = self.event_index.get_start_time_ns() / 1e9 - time.time()
        self._timers = TimerReplayer(self.event_index, self.order, self.fidelity_builder)
        if self._runs_real_code:
            self.event_index.load_all()  # raises before the program starts if nested calls are missing
        self.root_branch.state = self.matcher.branch_matcher.assign_main_branch(self.root_branch)
        self._live_branch_states = self.order.deadlock_resolver.live_branch_states
        self._live_branch_states.add(self.root_branch.state)
        self._run_callers: dict[int, BranchState] = {}

    def start_run(
        self,
        context: CallContext[BranchState],
        operation: Operation,
        args: Positionals,
        kwargs: Keywords,
        inbound: bool = False,
    ) -> Branch[BranchState]:
        redact = self.redactor.redact_received if inbound else self.redactor.redact_sent
        with self.failures:
            arguments = redact(pack_entry_arguments(self, operation, args, kwargs)[0], operation.secret)
        matched_call = self._match_call(LiveCall(context, operation, None, b"", arguments), None)
        assert isinstance(matched_call, MatchedCall)
        branch: Branch[BranchState] = Branch(
            ActiveRun(self.event_index.read_number(matched_call.event, RESULT)), is_transient=False
        )
        with self.scheduler.lock:
            branch.state = self.matcher.branch_matcher.assign_main_branch(branch)
            self._live_branch_states.add(branch.state)
            caller = self._run_callers[branch.run.number] = context.branch.state
            caller.open_run_count += 1
        self.outcomes.active_runs[branch.run.number] = operation
        return branch

    def end_run(
        self,
        context: CallContext[BranchState],
        operation: Operation,
        outcome: Any,
        raised: bool,
        failed: bool = False,
    ) -> None:
        if not self.is_closed:
            self.input_streams.execute_remaining_steps(context.branch)
            with self.scheduler.lock, self.failures:
                self._run_callers.pop(context.run.number).open_run_count -= 1
                self.outcomes.check_outcome(context.run, operation, outcome, raised)
            self.on_branch_end(context.branch)

    def read_source(
        self, context: CallContext[BranchState], source: str, caller: str, read_live: Callable[[], Any]
    ) -> Any:
        # The live read advances a seeded generator, so that its unrecorded reads stay reproducible.
        live_value = read_live()
        with self.scheduler.lock, self.failures:
            return self.clock_and_random.replay_read(context.branch.state, source, caller, live_value)

    def sleep(
        self, context: CallContext[BranchState], caller: str, delay: float, sleep: Callable[[float], None]
    ) -> None:
        if self.is_sleep_live is not None and self.is_sleep_live(context):
            self.scheduler.release_token()
            return sleep(delay)
        self._timers.replay_sleep(context.branch.state, caller, delay, sleep)

    def set_timer(
        self,
        context: CallContext[BranchState],
        caller: str,
        delay: float,
        schedule: ScheduleTimer,
        callback: Callable[[], None],
        wakeup_future: Any,
    ) -> Any:
        return self._timers.set_timer(context.branch.state, caller, delay, schedule, callback, wakeup_future)

    async def run_checkpoint(self, context: CallContext[BranchState], caller: str) -> None:
        await self._timers.replay_checkpoint(context.branch.state, caller)

    def report_unrecorded_io(
        self, context: CallContext[BranchState] | None, kind: str, target: str, is_allowed: bool = False
    ) -> None:
        effect = f"{kind} {self.redactor.mask_secrets(target)}"
        if kind == "file" and not self.protects_files:
            self.fidelity_builder.add_deviation(
                "coverage", "files", f"{effect} was changed, and is not compared"
            )
            return
        if kind == "unchecked":  # application code that a replay cannot run
            self.fidelity_builder.add_deviation("coverage", "unchecked", effect)
            return
        if is_allowed or self.is_io_allowed(kind, target):
            self.has_live_io = True
            self.fidelity_builder.add_deviation("isolation", "allowed", f"{effect} was live, as allowed")
            return
        self.fidelity_builder.add_failure("isolation", "blocked", f"{effect} was blocked")
        with self.failures:
            error = LiveCallBlocked(
                self.messages.describe_blocked_io(kind, effect, target, is_context_lost=context is None)
            )
        raise self.failures.add_failure(error, context.branch.state if context else None)

    def create_body_source(
        self, context: CallContext[BranchState], operation: Operation, number: int
    ) -> RecordedBodySource:
        with self.failures:
            return RecordedBodySource(self, context, operation, number)

    def on_branch_start(self, branch: Branch[BranchState]) -> None:
        with self.scheduler.lock, self.failures:
            branch.state = self.matcher.branch_matcher.assign_spawned_branch(branch)
            self._live_branch_states.add(branch.state)
            self.scheduler.acquire_token()

    def on_branch_end(self, branch: Branch[BranchState]) -> None:
        with self.scheduler.lock:
            branch.state.has_ended = True
            self._live_branch_states.discard(branch.state)
            self.scheduler.reschedule()

    def report_uncompared(self, reason: str) -> None:
        self.fidelity_builder.add_deviation("outcome", "not compared", reason)

    def on_handle_drop(self, target: CallTarget) -> None:
        self.fidelity_builder.add_count("streams", "dropped")
