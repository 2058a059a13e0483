"""Reads the segments of one session as a single sequence of events."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Final

from shadowcap._errors import JournalError
from shadowcap._journal.concurrency import cached_property
from shadowcap._journal.format.events import (
    FLAGS,
    RUN,
    SHARED,
    Event,
    EventContext,
    OperationInfo,
    PayloadField,
)
from shadowcap._journal.format.frames import ALL_RUNS, JournalHeader, RunRangeIndex, RunRanges
from shadowcap._journal.format.record_decoder import decode_event_header
from shadowcap._journal.format.segment_name import SegmentEntry, SegmentState, group_paths_by_session
from shadowcap._journal.read.file_reader import FileReader
from shadowcap._journal.read.frame_reader import RecordBatch
from shadowcap._journal.read.shared_call_index import get_event_identity
from shadowcap._journal.read.storage import FileSnapshot, JournalNotFoundError, LocalStorage

_MAX_OPEN_SEGMENTS: Final = 8
_MAX_OPEN_ATTEMPTS: Final = 4
_UNKNOWN_END: Final = -1

# The open segments of a capture by (session, number), least recently used first.
SegmentCache = dict[tuple[str, int], FileReader]


class SegmentReader:
    """Opens segments on demand, by which time they may have been compacted, renamed or deleted."""

    def __init__(self, storage: LocalStorage, entries: dict[int, SegmentEntry], cache: SegmentCache) -> None:
        self.entries = entries
        self.session = next(iter(entries.values())).name.session
        self.read_errors: dict[int, str] = {}
        self._storage = storage
        self._cache = cache
        self.last_number = max(entries)

    @cached_property
    def header(self) -> JournalHeader:
        """The header of any readable segment. Headers differ only in `segment` and in late artifacts."""
        return self._header_segment.header

    @property
    def snapshot(self) -> FileSnapshot:
        return self._header_segment.snapshot

    @property
    def batches(self) -> list[RecordBatch]:
        return [batch for reader in self.iter_files() for batch in reader.batches if not batch.is_checkpoint]

    @property
    def missing_ranges(self) -> list[tuple[int, int]]:
        """The first and last segment number of each range of missing segments."""
        neighbors = pairwise(
            [(0, 0), *((entry.name.first_number, number) for number, entry in self.entries.items())]
        )
        return [(before + 1, after - 1) for (_, before), (after, _) in neighbors if after > before + 1]

    def iter_files(self) -> Iterator[FileReader]:
        return filter(None, map(self.get_segment, list(self.entries)))

    def iter_run_files(self, run: int) -> Iterator[FileReader | str]:
        """Yield each segment that may contain `run`, or the reason why that segment is unavailable."""
        for number in self._run_index.find_items(run):
            reader = self.get_segment(number)
            # The active segment is incomplete, so it is relevant only if it has an event of `run`.
            if self._is_active_segment(number) and not (reader and reader.has_run(run)):
                continue
            yield reader or self.read_errors.get(
                number, f"segment {number}, which may hold part of it, is missing"
            )

    def enumerate_events(self, run: int | None) -> Iterator[tuple[int, Event]]:
        if not run:
            return (
                item
                for indexed_events in self._iter_indexed_batches()
                for item in indexed_events
                if run is None or not item[1][RUN]
            )
        readers = (reader for reader in self.iter_run_files(run) if isinstance(reader, FileReader))
        return (item for reader in readers for item in reader.enumerate_events(run))

    def iter_event_batches(self) -> Iterator[list[Event]]:
        return (
            [event for _, event in indexed_events]
            for indexed_events in self._iter_indexed_batches()
            if indexed_events
        )

    def read_payload(self, field: PayloadField) -> bytes:
        if isinstance(field, bytes):
            return field
        reader: FileReader = field[4] if len(field) > 4 else self._header_segment
        return reader.read_payload(field)

    def decode_event_header(self, event: Event) -> tuple[EventContext, OperationInfo]:
        return decode_event_header(event, self._storage.name)

    def get_segment(self, number: int) -> FileReader | None:
        """Return segment `number`, or None if it was deleted or is unreadable (see `read_errors`)."""
        key = self.session, number
        if number in self.read_errors or number not in self.entries:
            return None
        try:
            self._cache[key] = reader = self._cache.pop(key, None) or self._open_segment(number)
        except JournalNotFoundError:
            del self.entries[number]
            return None
        except JournalError as error:
            self.read_errors[number] = str(error)
            return None
        for stale_key in list(self._cache)[:-_MAX_OPEN_SEGMENTS]:
            if evicted := self._cache.pop(stale_key, None):
                evicted.clear_caches()
        return reader

    def _open_segment(self, number: int) -> FileReader:
        for _ in range(_MAX_OPEN_ATTEMPTS):
            path, is_last = self.entries[number].path, self._is_active_segment(number)
            try:
                snapshot = self._storage.open_snapshot(path, keep_open=True, include_ring=is_last)
            except JournalNotFoundError:
                if self._refresh_entries()[number].path == path:
                    raise
                continue
            reader = FileReader(snapshot, None if is_last else self._get_end_position(number))
            lacks_ring = is_last and not reader.index and snapshot.ring_image is None
            if lacks_ring and self._refresh_entries()[number].path != path:
                continue  # crash recovery has just sealed the segment and removed its ring
            if (f"{snapshot.session:016x}", reader.segment.get("number", number)) != (self.session, number):
                raise JournalError(
                    f"{snapshot.path} has a session or segment number that differs from its name"
                )
            return reader
        raise JournalNotFoundError

    def _is_active_segment(self, number: int) -> bool:
        return (
            number == self.last_number
            and number in self.entries
            and self.entries[number].name.state is SegmentState.OPEN
        )

    def _refresh_entries(self) -> dict[int, SegmentEntry]:
        latest_entries = group_paths_by_session(self._storage.list_journals()).get(self.session, {})
        self.entries.update(
            {number: latest_entries[number] for number in self.entries if number in latest_entries}
        )
        return self.entries

    def _get_end_position(self, number: int) -> int:
        """Return where segment `number` should end. A crash during rotation can leave it without a footer."""
        is_unsealed = self.entries[number].name.state is SegmentState.OPEN and number + 1 in self.entries
        next_reader = self.get_segment(number + 1) if is_unsealed else None
        return int(next_reader.segment.get("position", _UNKNOWN_END)) if next_reader else _UNKNOWN_END

    @property
    def _header_segment(self) -> FileReader:
        """A segment with a readable header, preferably one that is already open."""
        cached_readers = [reader for (session, _), reader in self._cache.items() if session == self.session]
        for reader in chain(
            reversed(cached_readers), map(self.get_segment, sorted(self.entries, reverse=True))
        ):
            if reader and reader.header:
                return reader
        reason = next(iter(self.read_errors.values()), "their headers are lost")
        raise JournalError(
            f"no segment of session {self.session} in {self._storage.name} can be read: {reason}"
        )

    @cached_property
    def _run_index(self) -> RunRangeIndex[int]:
        run_ranges = {number: segment_entry.name.run_ranges for number, segment_entry in self.entries.items()}
        # Missing leading segments are ignored, since a run that began in one lacks its start anyway.
        run_ranges |= {
            first: self._estimate_missing_runs(first, last)
            for first, last in self.missing_ranges
            if first > 1
        }
        return RunRangeIndex((run_ranges[number], number) for number in sorted(run_ranges))

    def _estimate_missing_runs(self, first: int, last: int) -> RunRanges:
        next_reader = self.get_segment(last + 1)
        if next_reader and next_reader.segment and first == last:
            return [(low, high) for low, high in next_reader.segment["previous"]]
        earlier_runs = (
            high
            for number, entry in self.entries.items()
            if number < first
            for _, high in entry.name.run_ranges
        )
        return ((1, max(earlier_runs, default=ALL_RUNS[0][1])),)

    def _iter_indexed_batches(self) -> Iterator[list[tuple[int, Event]]]:
        """Yield each shared event once: only the first checkpoint has events that are not also elsewhere."""
        initial_identities: set[object] = set()
        for file_index, reader in enumerate(self.iter_files()):
            for batch in reader.batches:
                if batch.is_checkpoint and (file_index or batch.checkpoint_index):
                    continue
                indexed_events = list(enumerate(reader.read_events(batch), batch.events_before + 1))
                if batch.is_checkpoint:
                    initial_identities.update(get_event_identity(event) for _, event in indexed_events)
                elif initial_identities and not file_index:
                    indexed_events = [
                        item
                        for item in indexed_events
                        if not (item[1][FLAGS] & SHARED and get_event_identity(item[1]) in initial_identities)
                    ]
                yield indexed_events
