"""The engine of `capture()`, and its lazily opened output."""

from _thread import RLock
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from itertools import count
from os import getpid
from random import Random
from typing import Any

from shadowcap._codec.sizes import limit_size
from shadowcap._config import Policy, Rule
from shadowcap._foreign_guards import hide_running_loop
from shadowcap._interrupts import ContextOverride, reraise_interrupt
from shadowcap._journal.files import describe_error
from shadowcap._journal.format.events import (
    IO_ALLOWED,
    OUTLIVED_RESOURCE,
    PROVISIONAL,
    UNRECORDED_IO,
    OperationInfo,
)
from shadowcap._journal.ring import CLOSED
from shadowcap._journal.segments import SegmentStore
from shadowcap._journal.segments.health_log import logger
from shadowcap._journal.write.retroactive_redaction import JournalRedactor
from shadowcap._record.capture.policy import PolicyRules, RateLimiter, RouteRules
from shadowcap._record.capture.policy_filter import CapturedRun, PolicyEventWriter
from shadowcap._record.recorder import Recorder
from shadowcap._record.results import CaptureHandleRegistry
from shadowcap._runtime.branches import ActiveRun, Branch
from shadowcap._runtime.call_site import get_call_site
from shadowcap._runtime.context import (
    CallContext,
    ScopeEntry,
    UnsampledContext,
    current_context,
    get_guarded_call_context,
    override_context,
    suppress_recording,
)
from shadowcap._runtime.engine import CaptureEngineBase, EngineSettings, Function, Keywords, Positionals
from shadowcap._runtime.operation import CallTarget, Operation

SegmentOpener = Callable[[SegmentStore | None], SegmentStore]
"""Opens this process's segment store, given the previous one, such as that of the parent process."""


_is_opening = ContextVar("shadowcap is opening segments", default=False)


def reject_push(*event: object) -> int:
    """Replace the ring's `push`, so that every event takes the general path."""
    return CLOSED


class LazySegmentOutput:
    """Opens the process's segments at its first event, so that importing or forking starts no thread."""

    ring: Any = None

    def __init__(
        self, path: str, open_segments: SegmentOpener, on_open: Callable[[SegmentStore], None]
    ) -> None:
        self.path = path
        self.push: Callable[..., int] = reject_push
        self.segments: SegmentStore | None = None
        self.error: str | None = None
        self._open_segments = open_segments
        self._on_open = on_open
        self._parent: SegmentStore | None = None
        self._lock = RLock()
        self._starting_pid = getpid()
        self._may_open = True

    def append(self, *event: Any) -> None:
        if segments := self.segments or self._ensure_open():
            segments.append(*event)

    def record_drop(self, run: int, reason: str) -> None:
        if segments := self.segments or self._ensure_open():
            segments.record_drop(run, reason)

    def flush(self) -> None:
        if self.segments is not None:
            with hide_running_loop():
                self.segments.flush()

    def close(self, redactor: JournalRedactor | None = None) -> None:
        self._may_open = False
        if self.segments is not None:
            self.segments.close(redactor)

    def allow_reopen(self) -> None:
        self._parent, self.segments = self.segments or self._parent, None
        self._lock, self._may_open = RLock(), True

    def _ensure_open(self) -> SegmentStore | None:
        with suppress_recording(None), hide_running_loop(), self._lock:
            # An event from a signal handler during opening is lost, which its run's event count reveals.
            if self.segments is None and self._may_open and not _is_opening.get():
                with ContextOverride(_is_opening, True):
                    self._create_segments()
        return self.segments

    def _create_segments(self) -> None:
        try:
            self.segments, self._parent = self._open_segments(self._parent), None
        except Exception as error:  # no memory for the ring; the next event tries again
            reraise_interrupt(error)
            had_failed = self.error is not None
            self.error = f"cannot begin to capture: {describe_error(error)}"
            if not had_failed:
                logger.warning("capture into %s: %s", self.path, self.error)
            return
        self._on_open(self.segments)
        if self.error is not None:
            self.segments.record_drop(0, f"earlier events were dropped: {self.error}")
            self.error = None
            logger.warning("capture into %s: writing has recovered", self.path)
        self.segments.wait_until_open(is_forked=getpid() != self._starting_pid)


STARTUP_SCOPE = ScopeEntry("start-up", shared=True)


class CaptureEngine(Recorder, CaptureEngineBase):
    """A recorder that samples runs and filters events according to a `Policy`."""

    event_writer: PolicyEventWriter

    def __init__(
        self, directory: str, policy: Policy, settings: EngineSettings, open_segments: SegmentOpener
    ) -> None:
        self.output = LazySegmentOutput(directory, open_segments, self._on_segments_open)
        super().__init__(self.output, settings, policy.inner_calls)
        self.policy = policy
        self.rate_limiter = RateLimiter(policy, directory)
        self.run_counts: Counter[str] = Counter()
        self._policy_rules = PolicyRules(policy)
        self.event_writer = PolicyEventWriter(
            self.output, self.redactor, self._policy_rules, self.rate_limiter
        )
        self._max_encoded_size = self.event_writer.max_encoded_size
        self._has_reported_rules = False
        self._handles = CaptureHandleRegistry(policy.handles)
        self._random = Random()  # private, so that the application's random sequence is unchanged
        self._has_tail_sampling = policy.keep_failed or policy.keep_slower_than is not None
        # A call outside any run may come from a thread that belongs to a run that the policy excludes.
        self._records_outside_runs = (
            self._policy_rules.records_all_runs if policy.outside_runs is None else policy.outside_runs
        )
        self.unsampled_context = UnsampledContext(self)
        self._get_declined_context: Callable[[RouteRules], UnsampledContext] = cache(
            partial(UnsampledContext, self, ())
        )
        self.root_branch.run.is_finished = True
        self.root_context = CallContext(self, self.root_branch).build_event_context()

    def decline_run(self, name: str) -> UnsampledContext | None:
        self.event_writer.remaining_startup_events = 0
        rules = self._policy_rules.get_route_rules(name)
        is_selected = rules.record and (self._has_tail_sampling or self._is_sampled(rules.sample_rate))
        decision = self.rate_limiter.get_state() if is_selected else "unsampled"
        self.run_counts[decision] += 1
        if decision == "on":
            return None
        if self._policy_rules.restricts_calls and (enclosing_rules := self._get_restricting_rules()):
            rules = self._policy_rules.get_route_rules(name, enclosing_rules)
        return self._get_declined_context(rules)

    def get_context_outside_run(self, unsampled: UnsampledContext, shared: bool) -> CallContext | None:
        self._record_if_outlived()
        scope_stack, declined = unsampled.scope_stack, unsampled.declined_rules
        if self.event_writer.remaining_startup_events:
            scope_stack = (STARTUP_SCOPE, *scope_stack)
        elif not (shared or any(scope_entry.shared for scope_entry in scope_stack)) and (
            declined or not self._records_outside_runs or self.rate_limiter.get_state() != "on"
        ):
            return None
        if self.rate_limiter.get_state() == "expired":
            return None
        rules = self._get_restricting_rules()
        branch = self._create_runless_branch(rules) if rules else self.root_branch
        return CallContext(self, branch, scope_stack).build_event_context()

    def start_run(
        self,
        context: CallContext,
        operation: Operation,
        args: Positionals,
        kwargs: Keywords,
        inbound: bool = False,
    ) -> Branch:
        with limit_size(self._max_encoded_size):
            return super().start_run(context, operation, args, kwargs, inbound)

    def end_run(
        self, context: CallContext, operation: Operation, outcome: object, raised: bool, failed: bool = False
    ) -> None:
        with limit_size(self._max_encoded_size):
            super().end_run(context, operation, outcome, raised, failed)
        context.run.is_finished = True

    def report_unrecorded_io(
        self, context: CallContext | None, kind: str, target: str, is_allowed: bool = False
    ) -> None:
        if context is not None and context.run.number:
            super().report_unrecorded_io(context, kind, target, is_allowed)

    def get_unmatched_rules(self) -> tuple[Rule, ...]:
        return self._policy_rules.get_unmatched_rules()

    def close(self) -> None:
        self._log_unmatched_rules()
        super().close()

    def _log_unmatched_rules(self) -> None:
        """Warn once about unmatched rules, unless the process was idle, as a server's parent process is."""
        if self._has_reported_rules or not (
            self.run_counts or self._policy_rules.matched_rules or self.output.segments
        ):
            return
        self._has_reported_rules = True
        for rule in self.get_unmatched_rules():
            patterns = {"route": rule.route, "resource": rule.resource, "operation": rule.operation}
            logger.warning(
                "capture into %s: rules[%d] of the policy (%s) matched nothing in this process",
                self.output.path,
                self._policy_rules.rules.index(rule),
                ", ".join(f"{key} = {pattern!r}" for key, pattern in patterns.items() if pattern),
            )

    def finalize_segments(self) -> None:
        self._abandon_runs()
        with suppress_recording(None), hide_running_loop():
            self._log_unmatched_rules()
            self.output.close(self._create_retroactive_redactor())
        self.output.allow_reopen()

    def _abandon_runs(self) -> None:
        """Discard later events of the runs in progress, whose start events are in other files."""
        self._push, self.rate_limiter.is_polled_by_writer = reject_push, False
        self.event_writer.reset_runs(next(self._run_numbers))
        self._run_numbers = count(self.event_writer.first_run)

    def on_fork(self) -> None:
        self._abandon_runs()
        self.output.allow_reopen()
        self._active_call_count = 0
        self._random.seed()
        self.run_counts.clear()
        if isinstance(context := current_context.get(), CallContext) and context.engine is self:
            context.run.is_finished = True

    def _is_sampled(self, rate: float) -> bool:
        return rate == 1 or (rate > 0 and self._random.random() < rate)

    def _get_restricting_rules(self) -> RouteRules | None:
        """Return the rules of the caller's declined or finished run, if they restrict payloads."""
        context = current_context.get()
        rules: object = None
        if type(context) is UnsampledContext and context.owner is self:
            rules = context.declined_rules
        elif (
            isinstance(context, CallContext)
            and context.engine is self
            and isinstance(context.run, CapturedRun)
        ):
            rules = context.run.rules
        return rules if isinstance(rules, RouteRules) and rules.restricts_payloads else None

    def _create_runless_branch(self, rules: RouteRules | None) -> Branch:
        """Return a copy of the root branch for calls outside any run, to which `rules` apply."""
        branch = Branch(CapturedRun(0, rules) if rules else ActiveRun(0), is_transient=True)
        branch.id, branch.run.is_finished = self.root_branch.id, True
        return branch

    def _on_segments_open(self, segments: SegmentStore) -> None:
        """Enable the recorder's fast path if the policy has no per-event rules or limits."""
        segments.set_before_write(self.rate_limiter.poll_switch_file)
        self.rate_limiter.is_polled_by_writer = True
        if not (self._policy_rules.restricts_calls or self.rate_limiter.has_limits):
            self.event_writer.max_unfiltered_bytes = self.policy.max_payload_size
            if segments.ring.max_inline <= self.policy.max_payload_size:
                self._ring, self._push = segments.ring, segments.push

    def _create_run(self, number: int) -> CapturedRun:
        return CapturedRun(number, self._policy_rules.default)

    def _on_run_start(self, caller: CallContext, run: ActiveRun, operation: Operation) -> int:
        assert isinstance(run, CapturedRun)
        self.event_writer.begin_run()
        parent = caller.run if isinstance(caller.run, CapturedRun) else None
        # An inbound request does not inherit rules from a leaked context.
        enclosing_rules = self._get_restricting_rules() if operation.resource == "entry" else None
        rules = self._policy_rules.get_route_rules(
            operation.name, parent.rules if parent else enclosing_rules
        )
        if not rules.record:  # an excluded run inside a recorded one: filter every event from now on
            self._push, self.event_writer.max_unfiltered_bytes = reject_push, -1
        run.rules = rules
        if parent is None:
            run.is_provisional = self._has_tail_sampling and not self._is_sampled(rules.sample_rate)
        else:
            run.is_provisional = parent.is_provisional
        return PROVISIONAL if run.is_provisional else 0

    def _record_if_outlived(self) -> None:
        """Record, once per branch, that this task or thread made a call after its run had ended."""
        context = current_context.get()
        if (
            isinstance(context, CallContext)
            and context.engine is self
            and context.run.number
            and context.branch.parent_id
            and not context.branch.next_index(OUTLIVED_RESOURCE)
        ):
            description = f"{context.branch.path}, which outlived its run,"
            self.event_writer.write_internal_event(
                UNRECORDED_IO,
                context.build_event_context(),
                OperationInfo(OUTLIVED_RESOURCE, "").pack(),
                get_call_site(),
                description,
                IO_ALLOWED,
            )

    def _call_outside_run(
        self,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> object:
        context = get_guarded_call_context(operation)
        if context is None:
            return target.wrap_result(function(*args, **kwargs))
        if not context.run.is_finished:
            return context.engine.call(context, operation, target, function, args, kwargs)
        branch = self._create_runless_branch(_get_run_rules(context.run))
        try:
            with override_context(None):
                return self.call(
                    self._install_temporary_context(branch, context),
                    operation,
                    target,
                    function,
                    args,
                    kwargs,
                )
        finally:
            branch.run.is_finished = True

    async def _call_outside_run_async(
        self,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> object:
        context = get_guarded_call_context(operation)
        if context is None:
            return target.wrap_result(await function(*args, **kwargs))
        if not context.run.is_finished:
            return await context.engine.call_async(context, operation, target, function, args, kwargs)
        branch = self._create_runless_branch(_get_run_rules(context.run))
        try:
            with override_context(None):
                return await self.call_async(
                    self._install_temporary_context(branch, context),
                    operation,
                    target,
                    function,
                    args,
                    kwargs,
                )
        finally:
            branch.run.is_finished = True

    def _install_temporary_context(self, branch: Branch, context: CallContext) -> CallContext:
        """Install a `CallContext` for one call that is made outside any run."""
        branch.run.is_finished = False
        return CallContext(self, branch, context.scope_stack).install()


def _get_run_rules(run: ActiveRun) -> RouteRules | None:
    return run.rules if isinstance(run, CapturedRun) else None
