"""Explains why a live call has no match. The journal is read again, so that used calls are compared too."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from shadowcap._codec.comparison import Difference, find_opaque_paths
from shadowcap._codec.formatting import format_packed
from shadowcap._journal.format.events import (
    ARGUMENTS,
    CALL,
    EVENT_CONTEXT,
    FLAGS,
    KIND,
    OPERATION_INFO,
    RUN,
    SHARED,
    START,
    Event,
    EventContext,
)
from shadowcap._ports.handles import Handle
from shadowcap._ports.operation_spec import NEXT_METHODS
from shadowcap._replay.error_messages import (
    ErrorMessages,
    can_suggest_ignore,
    format_diff_rows,
    format_ignore_list,
    format_message,
    format_times,
)
from shadowcap._replay.event_index import EventIndex, parse_event_context, parse_operation_info
from shadowcap._replay.keys import KeyIndex, LiveCall
from shadowcap._replay.state import ReplayEvent, get_first_unused

_MAX_CANDIDATES = 5000
_MAX_EARLIER_RUNS = 4
_MAX_EARLIER_FRAMES = 4


class CandidateCall(NamedTuple):
    """A recorded call of the same operation, with its differences from the live call."""

    number: int
    event: Event | ReplayEvent
    event_context: EventContext
    mismatches: list[Difference]


class MismatchReport:
    """The message of one MissingCall error: the closest recorded call, its differences, and hints."""

    def __init__(
        self, event_index: EventIndex, messages: ErrorMessages, live_call: LiveCall, key_index: KeyIndex
    ) -> None:
        self._event_index = event_index
        self._messages = messages
        self._live_call = live_call
        self._key_index = key_index
        self._live_fields = key_index.get_live_fields(live_call)
        self.opaque_arguments = find_opaque_paths(self._live_fields, key_index.ignored_paths)
        self.is_past_stream_end = live_call.operation.name in NEXT_METHODS and isinstance(
            live_call.target, Handle
        )

    def format_message(self) -> str:
        summary, *details = self._build_lines()
        return format_message(
            f"{self._live_call.operation} {summary}",
            self._messages.format_call_site(self._live_call),
            *details,
        )

    def _build_lines(self) -> list[str]:
        live_call, record_hint = self._live_call, self._messages.format_record_hint()
        if self.opaque_arguments:
            return self._describe_opaque_arguments(self.opaque_arguments)
        candidates = list(self._find_candidates())
        if self._replaces_next_call():
            candidates = [candidate for candidate in candidates if self._is_in_run(candidate.event)]
        if not candidates:
            return [
                "was not recorded",
                f"arguments  {format_packed(live_call.arguments)}",
                self._format_expected_call(),
                self._format_local_server_hint() or self._format_resources_hint(),
                record_hint,
                self._format_provide_hint(),
            ]
        equal = [candidate for candidate in candidates if not candidate.mismatches]
        in_run = [candidate for candidate in equal if self._is_in_run(candidate.event)]
        exact = [candidate for candidate in in_run if self._is_in_scope(candidate.event_context)]
        if exact:
            return self._describe_exhausted_calls(exact)
        if in_run:
            recorded, context = in_run[0].event_context, live_call.context
            return [
                "was recorded in another " + ("scope" if recorded.scope != context.scope else "attempt"),
                f"recorded   in scope {recorded.scope or '(root)'}, attempt {recorded.attempt or 'unset'}",
                f"now        in scope {context.scope or '(root)'}, attempt {context.attempt or 'unset'}",
                record_hint,
            ]
        if equal:
            return self._describe_other_run(equal[0])
        return self._describe_closest_call(candidates)

    def _replaces_next_call(self) -> bool:
        """Return whether the call replaces the next recorded one, as a commit replaces a rollback.

        Its arguments then identify nothing, so equal calls in other runs are not relevant.
        """
        next_event, operation = self._get_next_event(), self._live_call.operation
        if operation.name in ("commit", "rollback"):
            return True
        if (
            next_event is None
            or self._live_call.is_shared
            or parse_operation_info(next_event[OPERATION_INFO]).resource != operation.resource
        ):
            return False
        is_other = parse_operation_info(next_event[OPERATION_INFO]).operation != operation.name
        return is_other and self._event_index.read_payload(next_event, ARGUMENTS) == self._live_call.arguments

    def _find_candidates(self) -> Iterator[CandidateCall]:
        """Yield the calls of this operation: those of this run, and then a bounded number of the rest."""
        live_call, operation = self._live_call, self._live_call.operation
        name = operation.resource, operation.name, operation.style
        own_calls: list[tuple[int, Event]] = []
        other_calls: list[tuple[int, Event]] = []
        next_event = self._get_next_event()
        number = 0
        for event in chain.from_iterable(self._read_batches()):
            number += event[KIND] == CALL
            if event[KIND] == live_call.kind and parse_operation_info(event[OPERATION_INFO])[:3] == name:
                destination = own_calls if self._is_in_run(event) else other_calls
                if len(destination) < _MAX_CANDIDATES or (
                    next_event is not None and event[START] == next_event[START]
                ):
                    destination.append((number, event))
        if (
            live_call.kind != CALL
            and self._event_index.selected_runs
            and next_event is not None
            and next_event[KIND] != CALL
        ):
            if parse_operation_info(next_event[OPERATION_INFO])[:3] == name:
                mismatches = self._key_index.find_differences(next_event, self._live_fields)
                yield CandidateCall(0, next_event, next_event[EVENT_CONTEXT], mismatches)
            return
        for number, event in own_calls + other_calls:
            yield CandidateCall(
                number,
                event,
                parse_event_context(event[EVENT_CONTEXT]),
                self._key_index.find_differences(event, self._live_fields),
            )

    def _read_batches(self) -> Iterator[list[Event]]:
        """Yield the replayed runs and a sample of the others: a capture may be huge."""
        journal, runs = self._event_index.journal, self._event_index.selected_runs
        if not runs:
            yield from journal.iter_event_batches()
            return
        earlier = [run for run in range(max(runs[0] - _MAX_EARLIER_RUNS, 1), runs[0]) if run not in runs]
        first = [run for run in range(1, _MAX_EARLIER_RUNS) if run not in (*runs, *earlier)]
        for run in (*runs, *earlier, *first, 0):
            for batch in islice(
                journal.iter_event_batches(run), None if run in runs else _MAX_EARLIER_FRAMES
            ):
                yield [event for event in batch if run == runs[0] or not event[FLAGS] & SHARED]

    def _is_in_run(self, event: Event | ReplayEvent) -> bool:
        if self._live_call.is_shared or event[FLAGS] & SHARED:
            return self._live_call.is_shared and bool(event[FLAGS] & SHARED)
        number = self._live_call.context.run.number
        return bool(event[RUN] == number) and (
            number != 0 or not self._event_index.selected_runs or event[KIND] != CALL
        )

    def _is_in_scope(self, event_context: EventContext) -> bool:
        context = self._live_call.context
        return self._key_index.get_scope_key(
            event_context.scope, event_context.attempt
        ) == self._key_index.get_scope_key(context.scope, context.attempt)

    def _describe_exhausted_calls(self, exact: list[CandidateCall]) -> list[str]:
        recorded_branch = self._live_call.context.branch.state.recorded_branch
        own_calls = [
            candidate
            for candidate in exact
            if recorded_branch and candidate.event_context.branch == recorded_branch.event_context.branch
        ] or exact
        record_hint = self._messages.format_record_hint()
        if self.is_past_stream_end:
            times = format_times(len(own_calls))
            return [
                f"reads past what was recorded: the stream was advanced {times}, and no further",
                record_hint,
            ]
        return [
            f"was recorded {format_times(len(own_calls))}, asked {format_times(len(own_calls) + 1)}",
            f"arguments  {format_packed(self._live_call.arguments)}",
            record_hint,
            "If one result may serve many calls:      @operation(reusable=True)",
        ]

    def _describe_other_run(self, candidate: CandidateCall) -> list[str]:
        event = candidate.event
        if event[FLAGS] & SHARED or (
            self._live_call.is_shared and event[RUN] == self._live_call.context.run.number
        ):
            recorded_negation, live_negation = ("", " not") if event[FLAGS] & SHARED else (" not", "")
            return [
                f"was{recorded_negation} recorded as a shared call, and is{live_negation} shared now",
                self._messages.format_record_hint(),
            ]
        run = (
            f"run {self._event_index.journal.format_run_id(event[RUN])}"
            if event[RUN]
            else "the session's root, outside any run"
        )
        return [
            f"was not recorded in this run, but in {run}",
            self._format_expected_call(),
            "If runs share it, as through a cache, make it a shared call, and record again:",
            '  with shadowcap.scope("cache", shared=True): ...    or    @operation(reusable=True)',
        ]

    def _describe_closest_call(self, candidates: list[CandidateCall]) -> list[str]:
        unused_start_times = {event[START] for event in self._event_index.get_unused_calls()}

        def get_distance(candidate: CandidateCall) -> tuple[bool, bool, bool, int]:
            is_other_target = any(difference.path == "self" for difference in candidate.mismatches)
            return (
                not self._is_in_run(candidate.event),
                is_other_target,
                candidate.event[START] not in unused_start_times,
                len(candidate.mismatches),
            )

        closest = min(candidates, key=get_distance)
        paths = [difference.path for difference in closest.mismatches]
        call_name = f"call {closest.number}" if self._live_call.kind == CALL else "a run"
        location = self._messages.path
        if self._event_index.selected_runs and self._live_call.kind == CALL:
            run_id = self._event_index.journal.format_run_id(self._event_index.selected_runs[0])
            location = f"run {run_id} in {location}"
        lines = [
            f"closest    {call_name} of {location}",
            *format_diff_rows(closest.mismatches),
            self._messages.format_record_hint(),
        ]
        if opaque := find_opaque_paths(
            self._key_index.get_recorded_fields(closest.event), self._key_index.ignored_paths
        ):
            self.opaque_arguments = opaque
            return self._describe_opaque_arguments(opaque)
        if paths == ["self"]:
            return ["was not recorded on this object", *lines]
        if not can_suggest_ignore(paths):
            return ["was not recorded with these arguments", *lines]
        return [
            "was not recorded with these arguments",
            *lines,
            f"If the field is noise, ignore it:        {self._format_ignore_rule(paths)}",
        ]

    def _describe_opaque_arguments(self, opaque: list[tuple[str, str]]) -> list[str]:
        return [
            "has an argument that cannot be compared",
            *(f"  {path or 'arguments'}   {description}" for path, description in islice(opaque, 8)),
            f"If it does not affect the result:  {self._format_ignore_rule([path for path, _ in opaque])}",
            "If it does, register its type with register_codec, and record again.",
        ]

    def _format_ignore_rule(self, paths: list[str]) -> str:
        if self._live_call.kind != CALL:
            return self._live_call.operation.format_outcome_ignore_hint(format_ignore_list(paths))
        if all(path.startswith("self.") for path in paths):
            return f"@port(ignore={format_ignore_list(path[5:] for path in paths)})"
        if self._messages.setting_template:
            return self._messages.format_setting(f"ignore={format_ignore_list(paths)}")
        return self._live_call.operation.format_ignore_hint(format_ignore_list(paths))

    def _format_local_server_hint(self) -> str:
        resource = self._live_call.operation.resource
        if not any(
            parse_operation_info(event[OPERATION_INFO])[:2] == ("own server", resource)
            for event in self._event_index.unrecorded_io_events
        ):
            return ""
        return f'A server in the same process is not recorded, unless named: hosts={{"{resource}": "api"}}'

    def _format_resources_hint(self) -> str:
        event_index, resource = self._event_index, self._live_call.operation.resource
        event_index.load_all()
        resources = {name[2] for name in event_index.by_name if name[1] == CALL} | {
            name[0] for name in event_index.shared_calls
        }
        if self._live_call.kind != CALL or resource in resources or not resources:
            return ""
        return f"resources  the recording has {', '.join(sorted(resources)[:8])}, and no {resource}"

    def _format_provide_hint(self) -> str:
        operation = self._live_call.operation
        if self._live_call.kind != CALL:
            return ""
        arguments = f"{operation.resource!r}, {operation.name!r}, result=..."
        return (
            f"To provide a result in this test:        {self._messages.session_variable}.provide({arguments})"
        )

    def _get_next_event(self) -> ReplayEvent | None:
        recorded_branch = self._live_call.context.branch.state.recorded_branch
        return None if recorded_branch is None else get_first_unused(recorded_branch.calls)

    def _format_expected_call(self) -> str:
        next_event = self._get_next_event()
        return "" if next_event is None else f"expected   {self._messages.describe_event(next_event)}"
