"""Finds the result for a live call: a recorded call, a shared call, or a result that the test provides."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from shadowcap._codec.comparison import find_differences
from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._config import Profile
from shadowcap._errors import AmbiguousCall, MissingCall
from shadowcap._journal.format.events import (
    ARGUMENTS,
    ARGUMENTS_OPAQUE,
    ARGUMENTS_REDACTED,
    AWAITED,
    CALL,
    ENTRY,
    EVENT_CONTEXT,
    FLAGS,
    KIND,
    OPERATION_INFO,
    RAISED,
    READ_ONLY,
    RESULT,
    RUN,
    SHARED,
    START,
)
from shadowcap._ports.handles import Handle
from shadowcap._ports.operation_spec import NEXT_METHODS
from shadowcap._redaction.redactor import Redactor
from shadowcap._replay.branch_matcher import AmbiguousBranchError, BranchMatcher
from shadowcap._replay.endpoints import EndpointBinder
from shadowcap._replay.error_messages import ErrorMessages, format_message
from shadowcap._replay.event_index import EventIndex, parse_operation_info
from shadowcap._replay.fidelity_builder import FidelityBuilder
from shadowcap._replay.keys import KeyIndex, LiveCall
from shadowcap._replay.mismatch_report import MismatchReport
from shadowcap._replay.order import MatchedCall, OrderEnforcer
from shadowcap._replay.scheduler import Scheduler
from shadowcap._replay.state import (
    SEQUENCE_NUMBER,
    USED,
    BranchState,
    CallGroup,
    ReplayEvent,
    get_first_unused,
)
from shadowcap._runtime.engine import Function
from shadowcap._runtime.operation import Operation


class CallMatcher:
    """Matches live calls with recorded calls. Its methods are called with the scheduler's lock held."""

    def __init__(
        self,
        event_index: EventIndex,
        profile: Profile,
        redactor: Redactor,
        order: OrderEnforcer,
        fidelity_builder: FidelityBuilder,
        messages: ErrorMessages,
    ) -> None:
        self._event_index = event_index
        self._profile = profile
        self._redactor = redactor
        self._order = order
        self._fidelity_builder = fidelity_builder
        self._messages = messages
        self._key_indexes: dict[tuple[Operation, int], KeyIndex] = {}
        self.shared_calls = SharedCallMatcher(event_index, fidelity_builder)
        # By run: the live secret for each wildcard in the run's recorded arguments.
        self._bound_secrets: dict[int, dict[bytes, bytes]] = {}
        self.has_bound_secrets = False
        self.endpoints = EndpointBinder(event_index, messages)
        self.branch_matcher = BranchMatcher(
            event_index, order.release_tentative_waiters, self._report_moved_call
        )

    def get_key_index(self, live_call: LiveCall) -> KeyIndex:
        key = live_call.operation, live_call.kind
        if key not in self._key_indexes:
            self._key_indexes[key] = KeyIndex(
                self._event_index, live_call.operation, live_call.target, self._profile
            )
        return self._key_indexes[key]

    def match_call(self, live_call: LiveCall) -> MatchedCall | None:
        """Consume and return the recorded call that matches `live_call`, or return None.

        Raises:
            ReplayError: The call is ambiguous or out of order, or has the wrong secret or credentials.
        """
        branch_state = live_call.context.branch.state
        event = self._match_next_call(branch_state, live_call) or self._match_by_key(branch_state, live_call)
        if event is None:
            return None
        if event[FLAGS] & ARGUMENTS_REDACTED:
            self._check_secrets(live_call, event)
        self._count_match(live_call, event)
        if live_call.is_shared:
            self.shared_calls.mark_served(live_call, event)
        return (
            MatchedCall(event)
            if live_call.is_shared
            else self._order.consume_event(branch_state, live_call.operation, event)
        )

    def is_awaited(self, live_call: LiveCall) -> bool:
        """Return whether the recorded call of this synchronous function returned a coroutine."""
        branch_state = live_call.context.branch.state
        if (event := self._match_next_call(branch_state, live_call)) is not None:
            return bool(event[FLAGS] & AWAITED)
        key_index = self.get_key_index(live_call)
        if not key_index.was_ever_awaited(live_call):
            return False
        group = key_index.find_group(live_call)
        if group is None:
            return True
        own_event = (
            get_first_unused(group.by_branch[branch_state.recorded_branch])
            if branch_state.recorded_branch in group.by_branch
            else None
        )
        return bool((own_event or get_first_unused(group.unused_events) or group.events[-1])[FLAGS] & AWAITED)

    def explain_miss(self, live_call: LiveCall) -> MissingCall:
        """Return the error for a call without a match, and fail any dimension that caused the miss."""
        if message := self.endpoints.explain_miss(live_call, self.get_key_index(live_call)):
            return MissingCall(message)
        report = MismatchReport(self._event_index, self._messages, live_call, self.get_key_index(live_call))
        error = MissingCall(report.format_message())
        if report.opaque_arguments:
            self._fidelity_builder.add_failure(
                "values", "opaque", f"an argument of {live_call.operation} was not captured"
            )
        if report.is_past_stream_end:
            self._fidelity_builder.add_failure(
                "streams",
                "read too far",
                f"a stream of {live_call.operation.resource} was read further than recorded",
            )
        return error

    def _match_next_call(self, branch_state: BranchState, live_call: LiveCall) -> ReplayEvent | None:
        """Return the branch's next call if it equals `live_call` byte for byte, which needs no key."""
        recorded_branch, context = branch_state.recorded_branch, live_call.context
        event_index = self._event_index
        if recorded_branch is None or not branch_state.is_confirmed or live_call.is_shared:
            return None
        event = event_index.peek_next_call(recorded_branch)
        if (
            event is None
            or event[KIND] != live_call.kind
            or event[OPERATION_INFO] != live_call.operation.packed_info
        ):
            return None
        is_same = (
            event[EVENT_CONTEXT][:2] == (context.scope, context.attempt)
            and event_index.read_payload(event, ARGUMENTS) == live_call.arguments
            and not event[FLAGS] & ARGUMENTS_OPAQUE
            and self.endpoints.match_target(live_call, self.get_key_index(live_call), event)
        )
        return event if is_same else None

    def _match_by_key(self, branch_state: BranchState, live_call: LiveCall) -> ReplayEvent | None:
        key_index = self.get_key_index(live_call)
        group = key_index.find_group(live_call)
        if group is None:
            return None
        return self.endpoints.choose_event(
            live_call, key_index, group, partial(self._choose_event, branch_state, live_call)
        )

    def _choose_event(
        self, branch_state: BranchState, live_call: LiveCall, group: CallGroup
    ) -> ReplayEvent | None:
        if live_call.is_shared:
            return self.shared_calls.choose_event(live_call, group)
        try:
            return self.branch_matcher.choose_event(branch_state, group)
        except AmbiguousBranchError as error:
            raise AmbiguousCall(self._messages.describe_ambiguous_call(live_call, str(error))) from None

    def _count_match(self, live_call: LiveCall, event: ReplayEvent) -> None:
        if live_call.kind != CALL:
            return
        key_index, fidelity_builder = self.get_key_index(live_call), self._fidelity_builder
        if key_index.ignored_paths and find_differences(
            key_index.get_recorded_fields(event), key_index.get_live_fields(live_call)
        ):
            fidelity_builder.add_deviation(
                "matching",
                "by rule",
                f"{live_call.operation} matched with {', '.join(key_index.ignore_rules)} ignored",
            )
        else:
            fidelity_builder.add_count("matching", "shared" if live_call.is_shared else "exact")

    def bind_secrets(self, operation: Operation, recorded: bytes, live: bytes) -> list[tuple[bytes, bytes]]:
        """Pair each wildcard in the `recorded` arguments with its value in the `live` arguments."""
        self._fidelity_builder.add_deviation(
            "values", "redacted", f"secrets were removed from the arguments of {operation}"
        )
        return self._redactor.bind_wildcards(recorded, live)

    def _check_secrets(self, live_call: LiveCall, event: ReplayEvent) -> None:
        """Raise MissingCall unless each wildcard matches the live secret bound at the start of the run."""
        recorded = self._event_index.read_payload(event, ARGUMENTS)
        live_secrets = dict(self.bind_secrets(live_call.operation, recorded, live_call.arguments))
        bound_secrets = self._bound_secrets.get(live_call.context.run.number, {})
        if bound_secrets and any(
            bound_secrets.get(wildcard, live) != live for wildcard, live in live_secrets.items()
        ):
            summary = f"{live_call.operation} was sent another secret than the one that its run was given"
            raise MissingCall(
                format_message(
                    summary, self._messages.format_call_site(live_call), self._messages.format_record_hint()
                )
            )
        if live_call.kind == ENTRY:
            self.has_bound_secrets = True
            self._bound_secrets[self._event_index.read_number(event, RESULT)] = live_secrets

    def _report_moved_call(self, event: ReplayEvent) -> None:
        self._fidelity_builder.add_deviation(
            "order",
            "moved",
            f"{self._messages.describe_event(event)} was made by another branch than recorded",
        )


class SharedCallMatcher:
    """Matches shared calls, which any run may make any number of times."""

    def __init__(self, event_index: EventIndex, fidelity_builder: FidelityBuilder) -> None:
        self._fidelity_builder = fidelity_builder
        self._event_index = event_index
        self._served_counts: Counter[tuple[CallGroup, int]] = Counter()
        self._events_by_run: dict[CallGroup, dict[int, list[ReplayEvent]]] = {}

    def choose_event(self, live_call: LiveCall, group: CallGroup) -> ReplayEvent | None:
        """Return the run's own calls in order, repeating the last. If it has none, the latest before it."""
        if isinstance(live_call.target, Handle):
            return self._choose_handle_event(live_call, live_call.target, group)
        run = live_call.context.run.number
        if group not in self._events_by_run:
            self._events_by_run[group] = {}
            for event in group.events:
                self._events_by_run[group].setdefault(event[RUN], []).append(event)
        run_events = self._events_by_run[group].get(run)
        if run_events and (run or not self._event_index.selected_runs):
            self._served_counts[group, run] += 1
            return run_events[min(self._served_counts[group, run], len(run_events)) - 1]
        start = self._event_index.run_starts.get(run or next(iter(self._event_index.selected_runs), 0))
        start_time = start[START] if start else 0
        return next((event for event in reversed(group.events) if event[START] < start_time), group.events[0])

    def mark_served(self, live_call: LiveCall, event: ReplayEvent) -> None:
        if event[USED] and not live_call.operation.flags & (SHARED | READ_ONLY):
            reason = f"{live_call.operation}, in a shared scope, was made more often than recorded"
            self._fidelity_builder.add_deviation("matching", "shared writes repeated", reason)
        event[USED] = True

    def report_skipped_writes(self) -> None:
        """Add a deviation for each recorded write in a shared scope that the replay did not make."""
        event_index = self._event_index
        for name, events in event_index.shared_calls.items():
            for event in events:
                is_replayed_run = not event_index.selected_runs or event[RUN] in event_index.selected_runs
                if (
                    is_replayed_run
                    and not (event[USED] or event[FLAGS] & READ_ONLY)
                    and self._has_own_scope(event)
                ):
                    reason = (
                        f"{name[0]}.{name[1]}, in the shared scope {event[EVENT_CONTEXT].scope}, was not made"
                    )
                    self._fidelity_builder.add_deviation("matching", "shared writes skipped", reason)

    def _has_own_scope(self, event: ReplayEvent) -> bool:
        """Return whether `event` is in a shared scope, not just a reusable operation in its run's scope."""
        start = self._event_index.run_starts.get(event[RUN])
        scope, run_scope = event[EVENT_CONTEXT].scope, start[EVENT_CONTEXT].scope if start else ""
        return bool(scope) and not (run_scope and f"{scope}/".startswith(f"{run_scope}/"))

    @staticmethod
    def _choose_handle_event(live_call: LiveCall, handle: Handle, group: CallGroup) -> ReplayEvent | None:
        """Return the next call on `handle`. Each match of a shared call creates new handles, from index 0."""
        index = handle.shared_call_positions[group] = handle.shared_call_positions.get(group, -1) + 1
        if index < len(group.events):
            return group.events[index]
        last = group.events[-1]
        return None if live_call.operation.name in NEXT_METHODS and not last[FLAGS] & RAISED else last


class CallSelector:
    """Selects up to `times` calls by resource, operation and a subset of their arguments."""

    def __init__(
        self, resource: str, operation: str, arguments: Mapping[str, object] | None, times: int | None
    ) -> None:
        if times is not None and (type(times) is not int or times < 1):
            raise ValueError(f"times must be a positive integer, or None for no limit, not {times!r}")
        self._name = resource, operation
        self._expected_arguments = unpack_tree(encode(dict(arguments or {}))[0])
        self._max_count = times
        self.match_count = 0

    def __str__(self) -> str:
        return ".".join(self._name)

    def try_match(
        self, resource: str, operation: str, arguments: bytes, defaults: Mapping[str, object]
    ) -> bool:
        """Return whether the call is selected, and count it if so."""
        if (resource, operation) != self._name or self.match_count == self._max_count:
            return False
        passed, expected = unpack_tree(arguments), self._expected_arguments
        actual = {**defaults, **passed} if type(passed) is dict else {}
        if find_differences({name: actual[name] for name in expected if name in actual}, expected):
            return False
        self.match_count += 1
        return True


class CallOverrides:
    """Implements `Replay.provide()` and `Replay.skip()`, by which a test declares an intended change."""

    def __init__(
        self, event_index: EventIndex, scheduler: Scheduler, fidelity_builder: FidelityBuilder
    ) -> None:
        self._event_index = event_index
        self._scheduler = scheduler
        self._fidelity_builder = fidelity_builder
        self._provided_results: list[tuple[CallSelector, Function]] = []

    def add_provided_result(
        self, selector: CallSelector, result: object, error: BaseException | None
    ) -> None:
        def return_result(*args: object, **kwargs: object) -> object:
            if error is not None:
                raise error
            return result

        self._provided_results.append((selector, return_result))

    def find_provided_result(self, live_call: LiveCall) -> Function | None:
        """Return a function that returns or raises the result provided for `live_call`, or None."""
        operation = live_call.operation
        for selector, return_result in self._provided_results:
            if selector.try_match(
                operation.resource, operation.name, live_call.arguments, operation.defaults
            ):
                self._fidelity_builder.add_deviation(
                    "matching", "provided", f"{operation} got a result that the test provided"
                )
                return return_result
        return None

    def skip_calls(self, selector: CallSelector) -> None:
        """Mark the selected unused calls as used. Raise ValueError if there is none."""
        with self._scheduler.lock:
            for event in self._event_index.get_unused_calls():
                operation_info = parse_operation_info(event[OPERATION_INFO])
                arguments = self._event_index.read_payload(event, ARGUMENTS)
                if event[KIND] == CALL and selector.try_match(
                    *operation_info[:2], arguments, dict(operation_info.defaults)
                ):
                    event[USED] = True
                    self._scheduler.skip_sequence(event[SEQUENCE_NUMBER])
                    self._fidelity_builder.add_deviation(
                        "matching", "skipped", f"{selector} was skipped by the test"
                    )
        if not selector.match_count:
            raise ValueError(
                f"there is no such unused call of {selector} in {self._event_index.journal.path} to skip"
            )

    def report_unused_results(self) -> None:
        for selector, _ in self._provided_results:
            if not selector.match_count:
                self._fidelity_builder.add_deviation(
                    "matching", "provided in vain", f"the result provided for {selector} was not used"
                )
