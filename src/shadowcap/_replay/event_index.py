"""Loads a journal's events, and indexes them by recorded branch, operation and sequence number.

While a single branch makes its calls in the recorded order, frames are loaded on demand and used events are
dropped, so memory use is constant. Any lookup by key, and any concurrency, loads the rest of the journal.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any, Final, cast

from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._errors import IncompleteCapture, JournalError
from shadowcap._foreign_guards import hide_running_loop
from shadowcap._journal.format.events import (
    ARGUMENTS,
    BODY,
    CALL,
    DEPENDENCY,
    DURATION,
    ENTROPY,
    ENTRY,
    EVENT_CONTEXT,
    FLAGS,
    HAS_NESTED_CALLS,
    INPUT_STREAM,
    KIND,
    OPERATION_INFO,
    ORDERED,
    OUTLIVED_RESOURCE,
    RESULT,
    RUN,
    RUN_END,
    RUN_START,
    SHARED,
    SPAWN,
    START,
    STREAM_DROPPED,
    TARGET,
    TIMER_FIRED,
    TIMER_SET,
    UNRECORDED_IO,
    Event,
    EventContext,
    OperationInfo,
    PayloadIndex,
    parse_nested_scope,
)
from shadowcap._journal.format.record_decoder import (
    unpack_event_context,
    unpack_operation_info,
    unpack_scalar,
)
from shadowcap._journal.reader import Journal
from shadowcap._replay.state import (
    NO_SEQUENCE_NUMBER,
    SEQUENCE_NUMBER,
    USED,
    RecordedBranch,
    RecordedChunk,
    ReplayEvent,
    get_first_unused,
)
from shadowcap._runtime.operation import match_resource

_JOB_WAIT_OPERATIONS: Final = (
    OperationInfo("entropy", "finished job").pack(),
    OperationInfo("entropy", "finished jobs").pack(),
)

CallName = tuple[int, int, str, str, str]  # run, kind, resource, operation, style


@lru_cache(4096)
def parse_operation_info(packed: bytes) -> OperationInfo:
    try:
        return unpack_operation_info(packed)
    except ValueError as error:
        raise JournalError("the journal has an event with a malformed operation info") from error


def parse_event_context(packed: bytes) -> EventContext:
    try:
        return unpack_event_context(packed)
    except ValueError as error:
        raise JournalError("the journal has an event with a malformed event context") from error


class SubstitutionFilter:
    """Selects which calls are replayed where a journal holds both a port's calls and those nested in them."""

    def __init__(self, journal: Journal, substitute: tuple[str, ...] | None) -> None:
        self._path = journal.path
        self._decode_event_header = journal.reader.decode_event_header
        self._substitute = ("*",) if substitute is None else substitute
        self._inner_call_patterns = (
            json.loads(journal.artifacts["inner_calls"]) if "inner_calls" in journal.artifacts else []
        )
        self._is_enabled = bool(self._inner_call_patterns) or substitute is not None

    def filter_batches(self, batches: Iterator[list[Event]]) -> Iterator[list[Event]]:
        return self._filter_batches(batches) if self._is_enabled else batches

    def _filter_batches(self, batches: Iterator[list[Event]]) -> Iterator[list[Event]]:
        remove_port_scopes = lru_cache(4096)(self._remove_port_scopes)
        skipped_runs: set[int | None] = set()  # started, directly or not, by a substituted port
        for batch in batches:
            replayed_events = []
            for event in batch:
                self._decode_event_header(event)  # raises if the event is malformed
                packed = remove_port_scopes(event[EVENT_CONTEXT])
                if packed is not None and (event[RUN] not in skipped_runs or event[FLAGS] & SHARED):
                    event[EVENT_CONTEXT] = packed
                    replayed_events += [event] if self._is_replayed(event) else []
                elif event[KIND] == ENTRY:
                    skipped_runs.add(unpack_scalar(event[RESULT], int))
            yield replayed_events

    def runs_real_code(self, resource: str) -> bool:
        """Return whether the port `resource` executes, with its nested calls replayed."""
        return match_resource(resource, self._inner_call_patterns) and not match_resource(
            resource, self._substitute
        )

    def _remove_port_scopes(self, packed: bytes) -> bytes | None:
        """Remove the ports' scopes from a packed EventContext. Return None if such a port is substituted."""
        event_context, names = EventContext.unpack(packed), []
        for name in event_context.scope.split("/"):
            if (resource := parse_nested_scope(name)) is None:
                names.append(name)
            elif not self.runs_real_code(resource):
                return None
        return event_context._replace(scope="/".join(names)).pack()

    def _is_replayed(self, event: Event) -> bool:
        if event[KIND] not in (CALL, INPUT_STREAM, STREAM_DROPPED):
            return True
        resource = OperationInfo.unpack(event[OPERATION_INFO]).resource
        if event[KIND] != CALL or event[FLAGS] & HAS_NESTED_CALLS:
            return not self.runs_real_code(resource)
        if not (event[FLAGS] & SHARED or match_resource(resource, self._substitute)):
            raise IncompleteCapture(
                f"{self._path} does not hold the calls inside {resource}, so its real code cannot run\n"
                f"  Add {resource!r} to substitute=, or record again with inner_calls=[{resource!r}]"
            )
        return True


class EventIndex:
    """The recorded events of one replay: those of the whole journal, or of `run` and the runs it started."""

    def __init__(self, journal: Journal, run: int | None, substitution: SubstitutionFilter) -> None:
        self.journal = journal
        self.recorded_branches: dict[tuple[int, int], RecordedBranch] = {}
        self.shared_calls: dict[tuple[str, str, str], list[ReplayEvent]] = defaultdict(list)
        self.run_starts: dict[int, ReplayEvent] = {}
        self.run_ends: dict[int, ReplayEvent] = {}
        self.unrecorded_io_events: list[ReplayEvent] = []
        self.synchronization_events: list[ReplayEvent] = []  # spawns, entries and dependencies
        # By resource: the events by which a capture reports that it dropped shared calls.
        self.dropped_shared_calls: dict[str, ReplayEvent] = {}
        self.bodies: dict[int, list[RecordedChunk]] = {}
        self.ended_bodies: set[int] = set()
        self.dropped_handle_count = 0
        self.unused_read_count = 0  # clock and random reads that have not been replayed
        self.selected_runs: list[int] = []  # empty if the whole journal is replayed
        self.by_name: dict[CallName, list[ReplayEvent]] = defaultdict(list)
        self.by_sequence: dict[int, ReplayEvent] = {}
        self.is_fully_loaded = False
        self._sequence_count = 0
        self._substitution = substitution
        self._load_error: JournalError | None = None
        self._has_all_shared = False
        self._is_exhausted = False
        self._batches = substitution.filter_batches(
            journal.iter_event_batches() if run is None else self._read_run_batches(run)
        )

    def get_main_branch(self, run: int) -> RecordedBranch:
        """Return the first branch of `run`."""
        if (run, 0) not in self.recorded_branches:
            self.recorded_branches[run, 0] = RecordedBranch(run, EventContext())
        return self.recorded_branches[run, 0]

    def read_payload(self, event: Event | ReplayEvent, field: PayloadIndex) -> bytes:
        packed = event[field]
        if type(packed) is bytes:
            return packed
        with hide_running_loop():
            return self.journal.read_payload(packed)

    def read_number(self, event: Event | ReplayEvent, field: PayloadIndex) -> int:
        """Decode a numeric field. It is an integer, except for the delay of a timer."""
        value: int = decode(self.read_payload(event, field))
        if type(value) not in (int, float):
            raise JournalError(
                f"{self.journal.path} contains a malformed event: field {field} is not a number"
            )
        return value

    def get_start_time_ns(self) -> int:
        """Return the wall-clock time, in nanoseconds, at which the replayed part was recorded."""
        start = self.run_starts.get(self.selected_runs[0]) if self.selected_runs else None
        return int(self.journal.reader.header.get("started", 0) + (start[START] if start else 0))

    def peek_next_call(self, recorded_branch: RecordedBranch) -> ReplayEvent | None:
        """Return the branch's first unused call, and load frames until there is one."""
        while (event := get_first_unused(recorded_branch.calls)) is None and self.load_next_frame():
            pass
        return event

    def load_next_frame(self) -> bool:
        """Load and index one frame. Return False at the end of the journal."""
        # The program may have swallowed the error, and the rest of that frame is lost.
        if self._load_error is not None:
            raise self._load_error
        if self._is_exhausted:
            return False
        try:
            with hide_running_loop():
                if (batch := next(self._batches, None)) is not None:
                    self._index_batch(batch)
                self._is_exhausted = batch is None
        except JournalError as error:
            self._load_error = error
            raise
        return batch is not None

    def _index_batch(self, batch: list[Event]) -> None:
        resolved_contexts: dict[bytes, tuple[EventContext, RecordedBranch]] = {}
        packed, sequence_number = None, self._sequence_count
        for fields in cast("list[Any]", batch):  # each Event becomes a ReplayEvent
            event: ReplayEvent = fields
            if fields[EVENT_CONTEXT] != packed:
                packed = fields[EVENT_CONTEXT]
                if packed not in resolved_contexts:
                    resolved_contexts[packed] = self._resolve_branch(fields)
                event_context, recorded_branch = resolved_contexts[packed]
                calls = recorded_branch.calls
            fields[EVENT_CONTEXT] = event_context
            fields += (sequence_number, recorded_branch, False)
            if event[KIND] == CALL and not event[FLAGS] & SHARED:
                calls.append(event)
                sequence_number += 1
            else:
                sequence_number += self._index_event(event, recorded_branch)
        self._sequence_count = sequence_number

    def load_shared_calls(self) -> None:
        """Load all shared calls. A long journal is read in a separate pass, to keep memory use constant."""
        if self._has_all_shared or not (self.load_next_frame() and self.load_next_frame()):
            return
        self.shared_calls.clear()
        recorded_branch = RecordedBranch(0, EventContext())
        with hide_running_loop():
            for event in chain.from_iterable(
                self._substitution.filter_batches(self.journal.iter_event_batches())
            ):
                if event[FLAGS] & SHARED and event[KIND] == CALL:
                    context = parse_event_context(event[EVENT_CONTEXT])
                    fields = (*event[:EVENT_CONTEXT], context, *event[OPERATION_INFO:])
                    self.shared_calls[parse_operation_info(event[OPERATION_INFO])[:3]].append(
                        ReplayEvent((*fields, NO_SEQUENCE_NUMBER, recorded_branch, False))
                    )
        self._has_all_shared = True

    def load_all(self) -> None:
        """Load the remaining frames, and build `by_name` and `by_sequence`."""
        if self.is_fully_loaded:
            return
        while self.load_next_frame():
            pass
        self.is_fully_loaded = True
        for recorded_branch in self.recorded_branches.values():
            get_first_unused(recorded_branch.calls)
            recorded_branch.writes.extend(recorded_branch.calls)
            for event in recorded_branch.calls:
                name = parse_operation_info(event[OPERATION_INFO])[:3]
                self.by_name[(recorded_branch.run_number, event[KIND], *name)].append(event)
                if event[SEQUENCE_NUMBER] != NO_SEQUENCE_NUMBER:
                    recorded_branch.sequence_numbers.append(event[SEQUENCE_NUMBER])
            self.by_sequence.update(
                (event[SEQUENCE_NUMBER], event)
                for event in chain(recorded_branch.calls, recorded_branch.fired_timers)
            )

    def get_unused_calls(self) -> list[ReplayEvent]:
        self.load_all()
        events = {
            id(event): event
            for recorded_branch in self.recorded_branches.values()
            for event in recorded_branch.calls
            if not event[USED]
        }
        return sorted(events.values(), key=lambda event: event[START])

    def _resolve_branch(self, event: Event) -> tuple[EventContext, RecordedBranch]:
        event_context = parse_event_context(event[EVENT_CONTEXT])
        key = event[RUN], 0 if event_context.path == "main" else event_context.branch
        if key not in self.recorded_branches:
            self.recorded_branches[key] = RecordedBranch(event[RUN], event_context)
        recorded_branch = self.recorded_branches[key]
        if event[KIND] != RUN_START:
            recorded_branch.event_context = event_context
        return event_context, recorded_branch

    def _index_event(self, event: ReplayEvent, recorded_branch: RecordedBranch) -> bool:
        """Index any event but an unshared call. Return whether it consumes a sequence number."""
        kind = event[KIND]
        if kind == BODY:
            return self._index_body_chunk(event)
        if kind == CALL:
            if not self._has_all_shared:
                self.shared_calls[parse_operation_info(event[OPERATION_INFO])[:3]].append(event)
        elif kind == ENTRY:
            event[SEQUENCE_NUMBER] = NO_SEQUENCE_NUMBER
            recorded_branch.calls.append(event)
            self.synchronization_events.append(ReplayEvent((*event[:ARGUMENTS], b"", *event[RESULT:])))
        elif kind in (SPAWN, DEPENDENCY):
            self.synchronization_events.append(event)
            if parse_operation_info(event[OPERATION_INFO]).operation == "item":
                recorded_branch.queue_item_times.append(event[START] + event[DURATION])
        elif kind == RUN_START:
            self.run_starts[event[RUN]] = event
        elif kind == RUN_END:
            self.run_ends[event[RUN]] = event
        elif kind == ENTROPY:
            recorded_branch.entropy_reads.setdefault(
                (event[OPERATION_INFO], self.read_payload(event, ARGUMENTS)), deque()
            ).append(event)
            self.unused_read_count += 1
            if event[OPERATION_INFO] in _JOB_WAIT_OPERATIONS:
                self.synchronization_events.append(event)
        elif kind in (TIMER_SET, TIMER_FIRED):
            return self._index_timer(event, recorded_branch)
        elif kind == INPUT_STREAM:
            recorded_branch.input_streams.setdefault(self.read_payload(event, TARGET), deque()).append(event)
        elif kind == UNRECORDED_IO and event[FLAGS] & SHARED:
            self.dropped_shared_calls[parse_operation_info(event[OPERATION_INFO]).operation] = event
        elif kind == UNRECORDED_IO:
            self.unrecorded_io_events.append(event)
            recorded_branch.has_outlived_run |= (
                parse_operation_info(event[OPERATION_INFO]).resource == OUTLIVED_RESOURCE
            )
        elif kind == STREAM_DROPPED:
            self.dropped_handle_count += 1
        return False

    def _index_body_chunk(self, event: ReplayEvent) -> bool:
        match decode(self.read_payload(event, ARGUMENTS)):
            case [int(number), list(sizes), str() | None as end] if set(map(type, sizes)) <= {int}:
                self.bodies.setdefault(number, []).append((event, sizes, end))
            case _:
                raise JournalError(f"{self.journal.path} contains a malformed body chunk")
        if end is not None:
            self.ended_bodies.add(number)
        return bool(event[FLAGS] & ORDERED)

    def _index_timer(self, event: ReplayEvent, recorded_branch: RecordedBranch) -> bool:
        key = parse_operation_info(event[OPERATION_INFO]).operation, self.read_number(event, ARGUMENTS)
        if event[KIND] == TIMER_SET:
            recorded_branch.timers[key] = self.read_number(event, RESULT), None
            return False
        recorded_branch.timers[key] = recorded_branch.timers.get(key, (0.0,))[0], event
        recorded_branch.fired_timers.append(event)
        return True

    def _read_run_batches(self, run: int) -> Iterator[list[Event]]:
        """Yield the events of `run` and the runs it started, with an ENTRY event as if the root called it."""
        self.selected_runs.append(run)
        events: list[Event] = []
        for number in self.selected_runs:
            for event in chain.from_iterable(self.journal.iter_event_batches(number)):
                if event[FLAGS] & SHARED:
                    events += [event] if number == run else []
                    continue
                events.append(event)
                if event[KIND] == ENTRY:
                    self.selected_runs += {self.read_number(event, RESULT)} - set(self.selected_runs)
                elif event[KIND] == RUN_START and number == run:
                    events.append(
                        Event(
                            (ENTRY, 0, EventContext().pack(), *event[OPERATION_INFO:RESULT], encode(run)[0])
                        )
                    )
        if len(self.selected_runs) > 1:
            events.sort(key=lambda event: event[START] + event[DURATION])
        yield events
