"""The path of a replayed call: match it, wait for its sequence number, and rebuild its result."""

import sys
from collections.abc import Awaitable
from contextlib import nullcontext
from functools import partial
from typing import Any

from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import try_pack_data
from shadowcap._config import Profile
from shadowcap._errors import (
    AmbiguousCall,
    LiveCallBlocked,
    MissingCall,
    OutOfOrder,
    ReplayError,
    UnusedCalls,
)
from shadowcap._foreign_guards import hide_running_loop
from shadowcap._interrupts import reraise_interrupt
from shadowcap._journal.format.events import (
    ARGUMENTS,
    ARGUMENTS_REDACTED,
    AWAITED,
    CANCELLED,
    EVENT_CONTEXT,
    FLAGS,
    FLAGS_MASK,
    HAS_NESTED_CALLS,
    OPERATION_INFO,
    RAISED,
    READ_ONLY,
    RESULT,
    SHARED,
    SUSPENDED,
    TARGET,
)
from shadowcap._journal.reader import Journal
from shadowcap._ports.arguments import ArgumentSnapshot, pack_scalars
from shadowcap._ports.dispatch import MissingImplementation, create_deferred_call
from shadowcap._ports.operation_spec import PortTarget
from shadowcap._replay.base import ReplayerBase
from shadowcap._replay.call_targets import CallTargetIndex
from shadowcap._replay.keys import LiveCall
from shadowcap._replay.matcher import CallOverrides
from shadowcap._replay.order import MatchedCall
from shadowcap._replay.results import ResultBuilder
from shadowcap._replay.scheduler import is_loop_idle
from shadowcap._replay.state import SEQUENCE_NUMBER, USED, BranchState, ReplayEvent
from shadowcap._replay.streams import InputStreamReplayer
from shadowcap._runtime.branches import Branch, get_running_loop
from shadowcap._runtime.context import (
    CallContext,
    ensure_owned_context,
    fallback_dispatcher,
    get_context,
    suppress_recording,
)
from shadowcap._runtime.engine import Engine, EngineSettings, Function, Keywords, Positionals
from shadowcap._runtime.operation import CallTarget, Operation
from shadowcap._runtime.scopes import mark_live_block

__tracebackhide__ = True  # pytest shows the application's frames, not these

_FAST_PATH_FLAGS = READ_ONLY | HAS_NESTED_CALLS  # these require only decoding the result
_ASYNC_FAST_PATH_FLAGS = _FAST_PATH_FLAGS | AWAITED | SUSPENDED | ~FLAGS_MASK


class CallReplayer(ReplayerBase):
    """The methods of `Replayer` that handle the calls of ports and adapters."""

    def __init__(self, journal: Journal, run: int | None, profile: Profile, settings: EngineSettings) -> None:
        super().__init__(journal, run, profile, settings)
        self.results = ResultBuilder(self)
        self.input_streams = InputStreamReplayer(self)
        self.overrides = CallOverrides(self.event_index, self.scheduler, self.fidelity_builder)
        self.fast_path_call_count = 0  # added to the fidelity when the replay ends
        self._call_targets = CallTargetIndex(self)

    def call(
        self,
        context: CallContext[BranchState],
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> Any:
        if self.is_closed:
            return fallback_dispatcher.call(context, operation, target, function, args, kwargs)
        if self._runs_real_code and self._should_run_real_code(operation, target):
            return target.wrap_result(function(*args, **kwargs))
        try:  # `with self.failures` would slow down the fast path
            context = ensure_owned_context(context)
            packed = pack_scalars(operation, args, kwargs) or try_pack_data(
                operation.bind_arguments(args, kwargs)
            )
            event = self._try_fast_path(context, operation, target, packed, _FAST_PATH_FLAGS)
            if event is not None:
                result: bytes = event[RESULT]  # type: ignore[assignment]  # the fast path has checked it
                return self.results.decode_result(result, target, function, event[FLAGS])
            live_call = self._create_live_call(context, operation, target, packed, args, kwargs)
            with self.scheduler.lock:
                is_awaited = operation.may_return_coroutine and self.matcher.is_awaited(live_call)
        except BaseException as error:
            self.failures.add_internal_error(error)
            raise
        if is_awaited:
            return create_deferred_call(
                operation, partial(self._replay_deferred_call, live_call, function, args, kwargs)
            )
        matched_call = self._match_call(live_call, function)
        if not isinstance(matched_call, MatchedCall):
            return matched_call(*args, **kwargs)
        for step in self.input_streams.get_due_steps(matched_call, can_await=False):
            step.execute()
        self.order.wait_for_release(matched_call)
        self._check_late_calls(live_call, matched_call)
        return self.results.return_or_raise(live_call, function, matched_call.event)

    async def call_async(
        self,
        context: CallContext[BranchState],
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> Any:
        if self.is_closed:
            return await fallback_dispatcher.call_async(context, operation, target, function, args, kwargs)
        if self._runs_real_code and self._should_run_real_code(operation, target):
            return target.wrap_result(await function(*args, **kwargs))
        try:
            context = ensure_owned_context(context)
            packed = pack_scalars(operation, args, kwargs) or try_pack_data(
                operation.bind_arguments(args, kwargs)
            )
            event = (
                self._try_fast_path(context, operation, target, packed, _ASYNC_FAST_PATH_FLAGS)
                if is_loop_idle(get_running_loop())
                else None
            )
            if event is not None:
                result: bytes = event[RESULT]  # type: ignore[assignment]  # the fast path has checked it
                return self.results.decode_result(result, target, function, event[FLAGS])
            live_call = self._create_live_call(context, operation, target, packed, args, kwargs)
        except BaseException as error:
            self.failures.add_internal_error(error)
            raise
        return await self._replay_call_async(live_call, function, args, kwargs)

    def _should_run_real_code(self, operation: Operation, target: CallTarget) -> bool:
        if not isinstance(target, PortTarget) or not (
            self._runs_real_code and self._runs_real_code(operation.resource)
        ):
            return False
        self.fidelity_builder.add_deviation(
            "matching", "real code", f"{operation.resource} ran its real code, with its nested calls replayed"
        )
        return True

    def _replay_deferred_call(
        self, live_call: LiveCall, function: Function, args: Positionals, kwargs: Keywords
    ) -> Awaitable[Any]:
        context = get_context()
        if not self.is_own_context(context):
            raise LiveCallBlocked(
                f"{live_call.operation} was awaited outside the replay of {self.name}, which made it"
            )
        live_call.context = context
        return self._replay_call_async(live_call, function, args, kwargs)

    async def _replay_call_async(
        self, live_call: LiveCall, function: Function, args: Positionals, kwargs: Keywords
    ) -> Any:
        matched_call = self._match_call(live_call, function)
        if not isinstance(matched_call, MatchedCall):
            with (
                mark_live_block() if isinstance(matched_call, _LiveFunction) else nullcontext(),
                suppress_recording(self),
            ):
                result = matched_call(*args, **kwargs)
                return await result if isinstance(matched_call, _LiveFunction) else result
        for step in self.input_streams.get_due_steps(matched_call, can_await=True):
            await step.execute_async() if step.is_async else step.execute()
        if matched_call.event[FLAGS] & CANCELLED:
            self.results.count_stream_end(live_call, CANCELLED, None)
        await self.order.wait_for_release_async(matched_call)
        self._check_late_calls(live_call, matched_call)
        return self.results.return_or_raise(live_call, function, matched_call.event)

    def _check_late_calls(self, live_call: LiveCall, matched_call: MatchedCall) -> None:
        """Raise if this call depends on a call that the scheduler has skipped."""
        if self.scheduler.has_late_calls and not (self.scheduler.is_disabled or live_call.is_shared):
            with self.scheduler.lock, self.failures:
                if error := self.order.deadlock_resolver.find_violation(
                    matched_call.event, is_tentative=matched_call.is_tentative
                ):
                    raise self._fail_call(live_call, error)

    def _try_fast_path(
        self,
        context: CallContext[BranchState],
        operation: Operation,
        target: CallTarget,
        packed: bytes | None,
        allowed_flags: int,
    ) -> ReplayEvent | None:
        """Consume the branch's next call without the lock, if it is due and equal byte for byte.

        Return None if the call needs the general path, as one with flags outside `allowed_flags` does.
        """
        branch_state, scheduler = context.branch.state, self.scheduler
        recorded_branch = branch_state.recorded_branch
        if recorded_branch is None or not branch_state.is_confirmed or self.observed:
            return None
        if not recorded_branch.calls:
            with scheduler.lock:
                if (
                    context.flags
                    or operation.flags & SHARED
                    or self.event_index.peek_next_call(recorded_branch) is None
                ):
                    return None
        event = recorded_branch.calls[0]
        event_context = event[EVENT_CONTEXT]
        if (
            event[FLAGS] & ARGUMENTS_REDACTED
            and packed
            and operation.has_no_declared_secret
            and not self.matcher.has_bound_secrets
            and not operation.takes_item_name
        ):
            packed, allowed_flags = self.redactor.redact_sent(packed), allowed_flags | ARGUMENTS_REDACTED
        if (
            event[ARGUMENTS] == packed
            and event[OPERATION_INFO] == operation.packed_info
            and event[SEQUENCE_NUMBER] == scheduler.next_sequence
            and event[TARGET]
            == (
                target.key
                if target.owner in (None, self)
                else self._call_targets.get_expected_key(target, context.run.number)
            )
            and event_context.scope == context.scope
            and event_context.attempt == context.attempt
            and not (
                event[FLAGS] & ~allowed_flags
                or context.flags
                or event[USED]
                or self.input_streams.open_streams
            )
            and operation.has_no_declared_secret
            and type(event[RESULT]) is bytes
            and scheduler.try_advance_unlocked()
        ):
            recorded_branch.calls.popleft()
            event[USED] = True
            self.fast_path_call_count += 1
            if allowed_flags & ARGUMENTS_REDACTED:
                self.matcher.bind_secrets(operation, event[ARGUMENTS], event[ARGUMENTS])
            return event
        return None

    def _create_live_call(
        self,
        context: CallContext[BranchState],
        operation: Operation,
        target: CallTarget,
        packed: bytes | None,
        args: Positionals,
        kwargs: Keywords,
    ) -> LiveCall:
        snapshot = None
        if packed is None or pack_scalars(operation, args, kwargs) is None:
            snapshot = ArgumentSnapshot(context, operation, args, kwargs)
            packed = snapshot.packed
            if snapshot.callbacks and not operation.allows_callbacks:
                self.failures.report_skipped_callback(operation, snapshot.callbacks[0])
        redact = self.redactor.redact_sent_entry if operation.takes_item_name else self.redactor.redact_sent
        arguments = redact(packed, operation.secret)
        key = self._call_targets.get_key(target, bool((operation.flags | context.flags) & SHARED))
        return LiveCall(context, operation, target, key, arguments, snapshot)

    def _match_call(self, live_call: LiveCall, function: Function | None) -> MatchedCall | Function:
        """Return the matching recorded call, or a function to call instead. Raise if there is neither."""
        if self.observed:
            self.observed.calls.append(live_call)
        with self.scheduler.lock, self.failures:
            try:
                matched_call = self.matcher.match_call(live_call)
            except ReplayError as error:
                # A new call can have the same key as a later recorded one.
                if (
                    function is not None
                    and type(error) is OutOfOrder
                    and (provided := self.overrides.find_provided_result(live_call))
                ):
                    return provided
                raise self._fail_call(live_call, error) from None
            if matched_call is not None:
                if live_call.snapshot is not None and live_call.snapshot.streams:
                    self.input_streams.register_streams(
                        live_call,
                        live_call.snapshot,
                        self.matcher.get_key_index(live_call),
                        matched_call.event,
                    )
                return matched_call
            self._stop_if_outlived(live_call.context.branch)
            if function is not None:
                if (provided := self.overrides.find_provided_result(live_call)) is not None:
                    return provided
                if live_call.operation.is_optional:
                    self.fidelity_builder.add_count("matching", "not recorded")
                    return lambda *args, **kwargs: None
                if self.profile.on_miss == "live" and not isinstance(function, MissingImplementation):
                    reason = f"{live_call.operation} went live: {self.profile.authority}"
                    self.fidelity_builder.add_deviation("matching", "live", reason)
                    self.fidelity_builder.add_deviation("isolation", "live calls", reason)
                    return _LiveFunction(self, function, live_call.target)
            raise self._fail_missing_call(live_call)

    def _fail_missing_call(self, live_call: LiveCall) -> BaseException:
        """Return the error for a miss. It is stored even if the mismatch report fails to read the journal."""
        error = MissingCall(f"{live_call.operation} was not recorded")
        try:
            with hide_running_loop():
                error = self.matcher.explain_miss(live_call)
        except Exception as cause:
            reraise_interrupt(cause)
            error.__cause__ = cause
        finally:
            failure = self._fail_call(live_call, error)
        return failure

    def _stop_if_outlived(self, branch: Branch[BranchState]) -> None:
        """End a task or thread whose remaining calls were made after its run ended, and so not captured."""
        recorded_branch = branch.state.recorded_branch
        if (
            recorded_branch is not None
            and recorded_branch.has_outlived_run
            and self.event_index.peek_next_call(recorded_branch) is None
        ):
            raise sys.modules["asyncio"].CancelledError if get_running_loop() else SystemExit

    def _fail_call(self, live_call: LiveCall, error: ReplayError) -> BaseException:
        """Add `error` to the fidelity and the failures, and return the exception to raise."""
        drop_events = self.event_index.dropped_shared_calls
        drop_event = drop_events.get(live_call.operation.resource) or drop_events.get("*")
        if drop_event and live_call.is_shared and type(error) is MissingCall:
            self.failures.recording_problems.append(
                str(decode(self.event_index.read_payload(drop_event, RESULT)))
            )
        dimension, counter_name = {
            MissingCall: ("matching", "missing"),
            AmbiguousCall: ("matching", "ambiguous"),
            UnusedCalls: ("matching", "unused"),
        }.get(type(error), ("order", "broken"))
        self.fidelity_builder.add_failure(dimension, counter_name, str(error).partition("\n")[0])
        return self.failures.add_failure(error, live_call.context.branch.state)

    def is_next_operation(self, context: CallContext[BranchState], operation: Operation) -> bool:
        return self.peek_next_call(context, operation) is not None

    def peek_next_call(
        self, context: CallContext[BranchState], operation: Operation
    ) -> tuple[bytes, bytes | None] | None:
        recorded_branch, read_payload = context.branch.state.recorded_branch, self.event_index.read_payload
        with self.scheduler.lock, self.failures:
            event = None if recorded_branch is None else self.event_index.peek_next_call(recorded_branch)
        if event is None or event[OPERATION_INFO] != operation.packed_info:
            return None
        result = None if event[FLAGS] & (RAISED | CANCELLED) else read_payload(event, RESULT)
        return read_payload(event, ARGUMENTS), result

    def get_recorded_operation(self, target: CallTarget, name: str) -> Operation | None:
        with self.scheduler.lock, self.failures:
            if self.is_closed or not isinstance(target, PortTarget):
                return None
            return self._call_targets.find_recorded_operation(target, name)


class _LiveFunction:
    """Calls the live implementation of an unrecorded call, under `Profile(on_miss="live")`."""

    def __init__(self, engine: Engine, function: Function, target: CallTarget | None) -> None:
        self._engine = engine
        self._function = function
        self._target = target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        assert self._target is not None
        with mark_live_block(), suppress_recording(self._engine):
            return self._target.wrap_result(self._function(*args, **kwargs))
