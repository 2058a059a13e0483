"""The checkpoint of shared calls that is copied into every segment, so that each segment replays alone."""

from collections.abc import Iterable
from typing import Final

from shadowcap._codec.encoder import encode
from shadowcap._journal.concurrency import unpatched_thread
from shadowcap._journal.format.events import (
    ARGUMENTS,
    EVENT_CONTEXT,
    INPUT_STREAM,
    IO_ALLOWED,
    KIND,
    OPERATION_INFO,
    RESULT,
    SHARED,
    START,
    TARGET,
    UNRECORDED_IO,
    Event,
    EventContext,
    OperationInfo,
)
from shadowcap._journal.read.shared_call_index import SharedCallIndex, get_scope_and_branch

MAX_CHECKPOINT_EVENTS: Final = 10_000
MAX_CHECKPOINT_BYTES: Final = 8 << 20
ANY_RESOURCE: Final = "*"
_MAX_PENDING_STREAM_EVENTS: Final = 256
_MIN_EVENTS_TO_PRUNE: Final = 256
_STARTUP_SCOPE: Final = "start-up"


def get_event_size(event: Event) -> int:
    return sum(
        map(
            len, (event[EVENT_CONTEXT], event[OPERATION_INFO], event[TARGET], event[ARGUMENTS], event[RESULT])
        )
    )


def create_missing_shared_event(resource: str, reason: str, start: int) -> Event:
    """Return a marker that makes a replay report a missing shared call as an incomplete capture."""
    header_fields = EventContext().pack(), OperationInfo("unkept", resource).pack(), b""
    payloads = encode("capture")[0], encode(f"some shared calls were not retained: {reason}")[0]
    return Event((UNRECORDED_IO, 0, *header_fields, start, 0, SHARED | IO_ALLOWED, *payloads))


class SharedCallCheckpoint:
    """The retained shared events. Each update of `events` is atomic, so a fork always copies a valid list."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.events = list(events)
        self.size = self._pruned_size = sum(map(get_event_size, self.events))
        self.added_count = 0
        self.evicted_count = 0
        self._pruned_count = 0
        self._prune_lock = unpatched_thread.allocate_lock()

    def add_event(self, event: Event) -> None:
        self.events.append(event)
        self.size += get_event_size(event)
        self.added_count += 1
        # The writer thread normally prunes, so these limits are reached only if it has stalled.
        if len(self.events) > 3 * MAX_CHECKPOINT_EVENTS or self.size > 3 * MAX_CHECKPOINT_BYTES:
            self.prune_events()

    def prune_if_needed(self) -> None:
        if (
            len(self.events) > 2 * self._pruned_count + _MIN_EVENTS_TO_PRUNE
            or self.size > self._pruned_size + MAX_CHECKPOINT_BYTES
        ):
            self.prune_events()

    def prune_events(self) -> None:
        """Discard superseded calls, and evict others until the checkpoint is within its limits."""
        if len(self.events) == self._pruned_count or not self._prune_lock.acquire(blocking=False):
            return
        try:
            events, was_complete = self.events.copy(), not self.evicted_count
            retained_events = [
                events[index] for index in sorted(self._select_events(SharedCallIndex(events)))
            ]
            if was_complete and self.evicted_count:
                reason = "the checkpoint size limit was exceeded"
                retained_events.append(create_missing_shared_event(ANY_RESOURCE, reason, events[-1][START]))
            self.events[: len(events)] = retained_events
            self.size = self._pruned_size = sum(map(get_event_size, self.events))
            self._pruned_count = len(retained_events)
        finally:
            self._prune_lock.release()

    def _select_events(self, shared_index: SharedCallIndex) -> set[int]:
        """Select start-up calls first, and then the newest calls, up to the count and size limits."""
        events, call_indexes = shared_index.events, shared_index.select_latest()
        startup_calls = [
            call_index
            for call_index in call_indexes
            if get_scope_and_branch(events[call_index][EVENT_CONTEXT])[0][0].startswith(_STARTUP_SCOPE)
        ]
        # An input stream's events precede their call, which may not have completed yet.
        stream_indexes = [
            index for index in shared_index.find_orphans() if events[index][KIND] == INPUT_STREAM
        ]
        selected = {index for index in call_indexes if events[index][KIND] == UNRECORDED_IO}
        size = 0
        for call_index in dict.fromkeys(
            [*startup_calls, *reversed(call_indexes), *sorted(stream_indexes)[-_MAX_PENDING_STREAM_EVENTS:]]
        ):
            group = shared_index.add_dependents([call_index])
            indexes = set(group[: MAX_CHECKPOINT_EVENTS // 2]) - selected
            self.evicted_count += len(group[MAX_CHECKPOINT_EVENTS // 2 :])
            group_size = sum(get_event_size(events[index]) for index in indexes)
            if (
                len(selected) + len(indexes) <= MAX_CHECKPOINT_EVENTS
                and size + group_size <= MAX_CHECKPOINT_BYTES
            ):
                selected |= indexes
                size += group_size
            else:
                self.evicted_count += len(indexes)
        return selected
