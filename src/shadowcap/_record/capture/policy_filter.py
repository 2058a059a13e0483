"""Applies a capture's policy to each event, and deduplicates and buffers shared calls outside runs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Final

from shadowcap._codec.msgpack_io import MAX_SIZE
from shadowcap._codec.sizes import OVERSIZED
from shadowcap._journal.format.events import (
    ARGUMENTS,
    CALL,
    DURATION,
    ENDPOINT,
    FLAGS,
    KIND,
    OPERATION_INFO,
    RESULT,
    RUN_END,
    SHARED,
    START,
    TARGET,
    Event,
    PayloadField,
    PayloadIndex,
)
from shadowcap._journal.format.record_decoder import unpack_operation_info
from shadowcap._journal.read.shared_call_index import find_result_handles, parse_target_handle
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._journal.segments.shared_checkpoint import (
    ANY_RESOURCE,
    MAX_CHECKPOINT_EVENTS,
    create_missing_shared_event,
    get_event_size,
)
from shadowcap._journal.write.payload_filter import (
    VALUE_FIELDS_BY_KIND,
    filter_payloads,
    mask_event_header,
    omit_payload,
)
from shadowcap._record.capture.policy import OperationPolicy, PolicyRules, RateLimiter, RouteRules
from shadowcap._record.event_writer import EventWriter, JournalOutput
from shadowcap._redaction.redactor import Redactor
from shadowcap._runtime.branches import ActiveRun
from shadowcap._runtime.context import CallContext

_MAX_CACHED_RESULTS: Final = 4096
_MAX_CACHED_EVENT_BYTES: Final = 8 << 10
MAX_BUFFERED_BYTES: Final = 4 << 20
_EVENT_OVERHEAD_BYTES: Final = 512  # the approximate memory of an event, without its payloads


class SharedCallBuffer:
    """Deduplicates the shared calls made outside runs, and buffers them while the capture is off."""

    def __init__(self, append_event: Callable[[Event], None]) -> None:
        self.has_dropped = False
        self._append_event = append_event
        self._last_results: dict[Hashable, PayloadField] = {}
        self._startup_events: OrderedDict[Hashable, Event] = OrderedDict()
        self._later_events: OrderedDict[Hashable, Event] = OrderedDict()
        self._buffered_bytes = 0

    def write_if_changed(self, scope: str, event: Event) -> None:
        self.flush_buffer()
        if key := _get_call_key(scope, event):
            if self._last_results.pop(key, None) != event[RESULT]:
                self._append_event(event)
            if len(self._last_results) >= _MAX_CACHED_RESULTS:
                self._last_results.clear()
            if get_event_size(event) < _MAX_CACHED_EVENT_BYTES:
                self._last_results[key] = event[RESULT]
        else:
            self._append_event(event)

    def buffer_event(self, scope: str, event: Event, is_startup: bool) -> None:
        """Buffer `event`. Above MAX_BUFFERED_BYTES, evict the oldest events, and start-up events last."""
        self.invalidate_call(scope, event)
        buffered = self._startup_events if is_startup else self._later_events
        buffered[_get_call_key(scope, event) or object()] = event
        self._buffered_bytes += get_event_size(event) + _EVENT_OVERHEAD_BYTES
        while self._buffered_bytes > MAX_BUFFERED_BYTES and self._pop_oldest(
            self._later_events or self._startup_events
        ):
            self.has_dropped = True

    def invalidate_call(self, scope: str, event: Event) -> None:
        """Discard the cached and buffered result of the call in `event`, which has a newer one."""
        key = _get_call_key(scope, event)
        self._last_results.pop(key, None)
        if buffered := self._later_events.pop(key, None):
            self._buffered_bytes -= get_event_size(buffered) + _EVENT_OVERHEAD_BYTES

    def flush_buffer(self) -> None:
        while event := self._pop_oldest(self._startup_events or self._later_events):
            event[START] = get_monotonic_ns()  # it may be older than the session's clock
            self._append_event(event)

    def _pop_oldest(self, buffered: OrderedDict[Hashable, Event]) -> Event | None:
        try:
            event = buffered.popitem(last=False)[1]
        except KeyError:
            self._buffered_bytes = 0
            return None
        self._buffered_bytes -= get_event_size(event) + _EVENT_OVERHEAD_BYTES
        return event


def _get_payload(event: Event, index: PayloadIndex) -> bytes:
    payload = event[index]
    assert isinstance(payload, bytes)  # only the writer thread replaces a payload with a reference
    return payload


def _get_call_key(scope: str, event: Event) -> Hashable:
    """Return the deduplication key, or None if each occurrence is kept, as for the reads of a cursor."""
    if event[KIND] != CALL or parse_target_handle(_get_payload(event, TARGET)):
        return None
    return scope, event[OPERATION_INFO], _get_payload(event, TARGET), _get_payload(event, ARGUMENTS)


_MAX_TRACKED_HANDLES: Final = 1 << 16
_MAX_OMITTED_RESOURCES: Final = 256
# A smaller payload is always redacted in full, so that all its secrets are registered.
_MIN_ENCODING_LIMIT_BYTES: Final = 1 << 20


class CapturedRun(ActiveRun):
    """A run with its policy state. A provisional run is kept only if tail sampling selects it."""

    __slots__ = ("drop_reasons", "is_provisional", "rules")

    def __init__(self, number: int, rules: RouteRules) -> None:
        super().__init__(number)
        self.rules = rules
        self.is_provisional = False
        self.drop_reasons: set[str] = set()


class PolicyEventWriter(EventWriter):
    """An event writer that applies payload rules and rate limits."""

    def __init__(
        self, output: JournalOutput, redactor: Redactor, policy_rules: PolicyRules, rate_limiter: RateLimiter
    ) -> None:
        super().__init__(output, redactor)
        limits = [
            rule.max_payload_size for rule in policy_rules.rules if isinstance(rule.max_payload_size, int)
        ]
        self.max_encoded_size = min(
            max(policy_rules.policy.max_payload_size, _MIN_ENCODING_LIMIT_BYTES, *limits), MAX_SIZE - 1
        )
        self._rate_limiter = rate_limiter
        self._root_run = CapturedRun(0, policy_rules.default)
        self._shared_calls = SharedCallBuffer(self._append_event)
        self._handle_policies: OrderedDict[bytes | None, OperationPolicy] = OrderedDict()
        self._omitted_shared_calls: dict[str, str] = {}  # the reason for the omission, by resource
        self._reported_omission_count = 0
        # Start-up is bounded, so that the policy also applies to a process that never starts a run.
        self.remaining_startup_events = MAX_CHECKPOINT_EVENTS
        self.first_run = 1  # earlier runs belong to other files, such as those of a parent process
        self.max_unfiltered_bytes = -1  # no rule or limit applies to payloads up to this size

    def write_event(
        self,
        kind: int,
        context: CallContext,
        operation_info: bytes,
        target_key: bytes,
        start: int,
        flags: int,
        arguments: bytes,
        result: bytes,
    ) -> None:
        run = context.run
        is_unfiltered = (
            run.number >= self.first_run
            and len(arguments) + len(result) <= self.max_unfiltered_bytes
            and OVERSIZED not in (target_key, arguments, result)
            and not run.has_unscanned_value
        )
        if is_unfiltered and not flags & SHARED:
            run.event_count += 1
            self.output.append(
                kind,
                run.number,
                context.event_context,
                operation_info,
                target_key,
                start,
                flags,
                arguments,
                result,
            )
        elif run.number >= self.first_run or (not run.number and kind in VALUE_FIELDS_BY_KIND):
            event = Event(
                (
                    kind,
                    run.number,
                    context.event_context,
                    operation_info,
                    target_key,
                    start,
                    0,
                    flags,
                    arguments,
                    result,
                )
            )
            if flags & SHARED and run.number:
                self._shared_calls.invalidate_call(context.scope, event)
            if is_unfiltered or self._apply_rules(context, event):
                self._apply_limits(context, event)
            if flags & SHARED and (run.number or self._rate_limiter.get_state() != "off"):
                self._write_omissions()

    def _omit_oversized(self, context: CallContext) -> bytes:
        context.run.has_unscanned_value = context.run.number > 0
        return OVERSIZED  # `write_event` reports it, with the limit of the applicable rule

    def begin_run(self) -> None:
        self._shared_calls.flush_buffer()
        if self._shared_calls.has_dropped:
            self._omitted_shared_calls.setdefault(
                ANY_RESOURCE, "the buffer was full while the capture was off"
            )
        self._write_omissions()

    def reset_runs(self, first_run: int) -> None:
        self.first_run, self.max_unfiltered_bytes = first_run, -1
        self._root_run.drop_reasons.clear()

    def _apply_rules(self, context: CallContext, event: Event) -> bool:
        """Remove from `event` the payloads that may not be stored. Return False to drop the whole event."""
        rules = (context.run if isinstance(context.run, CapturedRun) else self._root_run).rules
        operation_info = event[OPERATION_INFO]
        if "plain" not in rules.run_policy.store:
            mask_event_header(event)
        if event[KIND] not in VALUE_FIELDS_BY_KIND:
            return True
        operation_policy = self._get_operation_policy(rules, operation_info, event)
        if not operation_policy.record or (context.run.number and not rules.record):
            is_needed = context.run.number or event[FLAGS] & SHARED
            if is_needed:
                self._record_omission(
                    context, event, f"the policy leaves out {unpack_operation_info(operation_info).resource}"
                )
            return False
        if removed := filter_payloads(event, operation_policy.store, operation_policy.max_payload_size):
            self._record_omission(context, event, f"the policy does not store {removed}")
        # A secret in the unscanned value could recur in a later payload, under a non-secret name.
        if context.run.has_unscanned_value and not event[FLAGS] & SHARED:
            filter_payloads(event, allowed_classes=())
        return True

    def _get_operation_policy(
        self, rules: RouteRules, operation_info: bytes, event: Event
    ) -> OperationPolicy:
        """Return the policy for `event`. A rule for a call also applies to the handles that it returned."""
        operation_policy, handle_policies = rules.get_operation_policy(operation_info), self._handle_policies
        if handle_policies and (
            inherited := handle_policies.get(handle := parse_target_handle(_get_payload(event, TARGET)))
        ):
            operation_policy = operation_policy.intersect(inherited)
            handle_policies[handle] = handle_policies.pop(handle, inherited)
        if event[KIND] == CALL and operation_policy != rules.run_policy:
            handle_policies.update(
                dict.fromkeys(find_result_handles(_get_payload(event, RESULT)), operation_policy)
            )
            while len(handle_policies) > _MAX_TRACKED_HANDLES:
                handle_policies.popitem(last=False)
        return operation_policy

    def _apply_limits(self, context: CallContext, event: Event) -> None:
        rate_limiter, is_shared = self._rate_limiter, event[FLAGS] & SHARED
        if is_shared and not context.run.number:
            return self._write_shared_call(context, event)
        # Shared calls are exempt from rates: dropping one would leave later runs with a stale result.
        is_metered = rate_limiter.has_limits and (not is_shared or rate_limiter.get_state() == "expired")
        if is_metered and (reason := rate_limiter.admit_event(len(event[ARGUMENTS]) + len(event[RESULT]))):
            self._record_drop_once(context, reason)
            if event[KIND] != RUN_END:
                return
            omit_payload(event, RESULT)  # keep the end event, or the run would look like a crash
        context.run.event_count += 1
        self._append_event(event)

    def _write_shared_call(self, context: CallContext, event: Event) -> None:
        is_startup = self.remaining_startup_events > 0
        self.remaining_startup_events -= is_startup
        if self._rate_limiter.get_state() == "off":
            self._shared_calls.buffer_event(context.scope, event, is_startup)
        else:
            self._shared_calls.write_if_changed(context.scope, event)

    def _append_event(self, event: Event) -> None:
        self.output.append(*event[:DURATION], *event[FLAGS:])

    def _record_omission(self, context: CallContext, event: Event, reason: str) -> None:
        if event[KIND] == ENDPOINT:  # no run is incomplete without it
            return
        if event[FLAGS] & SHARED:
            has_capacity = len(self._omitted_shared_calls) < _MAX_OMITTED_RESOURCES
            self._omitted_shared_calls.setdefault(
                unpack_operation_info(event[OPERATION_INFO]).resource if has_capacity else ANY_RESOURCE,
                reason,
            )
        if context.run.number or not event[FLAGS] & SHARED:
            self._record_drop_once(context, reason)

    def _record_drop_once(self, context: CallContext, reason: str) -> None:
        run = context.run
        drop_reasons = (run if run.number and isinstance(run, CapturedRun) else self._root_run).drop_reasons
        if reason not in drop_reasons:
            drop_reasons.add(reason)
            self.record_drop(context, reason)

    def _write_omissions(self) -> None:
        """Write one marker for each resource whose shared calls were omitted since the last call."""
        if self._reported_omission_count < len(self._omitted_shared_calls):
            omissions = list(self._omitted_shared_calls.items())
            unreported = omissions[self._reported_omission_count :]
            self._reported_omission_count = len(omissions)
            for resource, reason in unreported:
                self._append_event(create_missing_shared_event(resource, reason, get_monotonic_ns()))
                self.output.record_drop(0, reason)
