"""Reads the events and payloads of one journal file and its ring, one frame at a time."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, Literal, TypeVar

from shadowcap._errors import JournalError
from shadowcap._journal.concurrency import cached_property
from shadowcap._journal.format import frames, record_decoder
from shadowcap._journal.format.events import (
    KIND,
    LOSS,
    PAYLOAD_FIELDS,
    SHARED,
    Event,
    EventContext,
    OperationInfo,
    PayloadField,
    PayloadReference,
)
from shadowcap._journal.format.frames import (
    CONTAINS_CHUNKS,
    CONTAINS_LOSS,
    CONTAINS_SHARED,
    FrameHeader,
    RunRangeIndex,
    RunRanges,
    build_run_ranges,
    contains_run,
)
from shadowcap._journal.format.payloads import Chunk, ReferenceKey, assemble_payload
from shadowcap._journal.read.completeness import count_losses
from shadowcap._journal.read.frame_reader import CheckpointEvents, DecodedBatch, FrameReader, RecordBatch
from shadowcap._journal.read.integrity_scan import LostRange
from shadowcap._journal.read.shared_call_index import get_event_identity
from shadowcap._journal.read.storage import FileSnapshot
from shadowcap._journal.ring import filter_records, find_event_indexes

_MAX_CACHE_ENTRIES: Final = 4  # per cache: decoded batches, and checkpoints

JournalStatus = Literal["sealed", "live", "unsealed", "corrupt"]
_T = TypeVar("_T")


class FileReader(FrameReader):
    """Decodes records on demand, and caches the most recently used batches."""

    def __init__(self, snapshot: FileSnapshot, end_position: int | None = None) -> None:
        super().__init__(snapshot, end_position)
        self._batch_cache: dict[int, DecodedBatch] = {}
        self._shared_cache: dict[int, CheckpointEvents] = {}
        self._observed_ranges: dict[int, RunRanges] = {}
        self._checkpoint_validity: dict[int, bool] = {}
        self._verified_payloads: set[ReferenceKey] = set()

    def get_status(self) -> JournalStatus:
        if self.scan.errors or (self.index and (self.scan.lost_ranges or not self.header)):
            return "corrupt"
        if self.index:
            return "sealed"
        return "live" if self.snapshot.is_live else "unsealed"

    def get_problems(self) -> list[str]:
        problems = [lost_range.reason for lost_range in self.recorded_lost_ranges + self.scan.lost_ranges]
        problems += self.scan.errors
        if not self.header:
            problems.append("the header is lost")
        if not self.index:
            is_live = self.snapshot.is_live
            problems.append("the journal is still being written" if is_live else "the journal has no seal")
        return problems

    def count_losses(self) -> Counter[str]:
        """Return the number of events that the recorder dropped, by reason."""
        batches = (batch for batch in self.batches if batch.summary[0] & CONTAINS_LOSS)
        losses = count_losses(event for batch in batches for event in self.filter_events(batch, [LOSS]))
        if self.index and self.index.lost_count > losses.total():
            losses["the reason could not be written"] = self.index.lost_count - losses.total()
        return losses

    def find_lost_ranges(self, run: int, checkpoint_indexes: Iterable[int]) -> list[LostRange]:
        """Return the losses that may affect `run`. The full scan is skipped if its frames are valid."""
        is_valid = (
            self.index
            and self._are_batches_valid(self._run_index.find_items(run))
            and all(map(self._is_checkpoint_valid, checkpoint_indexes))
        )
        lost_ranges = (
            self.recorded_lost_ranges if is_valid else self.recorded_lost_ranges + self.scan.lost_ranges
        )
        return [lost_range for lost_range in lost_ranges if frames.may_affect_run(lost_range.summary, run)]

    def iter_files(self) -> Iterator["FileReader"]:
        yield self

    def iter_run_files(self, run: int) -> Iterator["FileReader"]:
        yield self

    def find_run_batches(self, run: int) -> list[RecordBatch]:
        # One long run widens every frame header's range, so prefer the runs seen when the batch was decoded.
        observed_ranges, batches = self._observed_ranges, self._run_index.find_items(run)
        return [
            batch
            for batch in batches
            if batch.batch_index not in observed_ranges
            or contains_run(observed_ranges[batch.batch_index], run)
        ]

    def has_run(self, run: int) -> bool:
        """Return whether the file has an event of `run`, or a lost range that specifically covers it."""
        summaries = (
            lost_range.summary
            for lost_range in self.recorded_lost_ranges
            if lost_range.summary != frames.ANY_RUN
        )
        return any(frames.may_contain_run(summary, run) for summary in summaries) or any(
            self.enumerate_events(run)
        )

    def enumerate_events(self, run: int | None) -> Iterator[tuple[int, Event]]:
        """Yield (1-based index, event) for `run`, or for all runs if None. Do not mutate the events."""
        for batch in self.find_run_batches(run) if run else self.batches:
            if run is None:
                yield from enumerate(self.read_events(batch), batch.events_before + 1)
            elif frames.may_contain_run(batch.summary, run):
                yield from self.get_decoded_batch(batch).get_run_events(run)

    def iter_event_batches(self) -> Iterator[list[Event]]:
        return filter(None, map(self.read_events, self.batches))

    def read_events(self, batch: RecordBatch) -> list[Event]:
        """Return newly decoded events, or an empty list if the frame is damaged."""
        content_flags, count, _, _ = batch.summary
        records = self._read_records(batch) if count else []
        return (
            [record for record in records if record[KIND] != frames.CHUNK]
            if content_flags & CONTAINS_CHUNKS
            else records
        )

    def filter_events(
        self, batch: RecordBatch, kinds: Iterable[int] = (), flags: int = 0, runs: set[int] | None = None
    ) -> list[Event]:
        """Return newly decoded events that match any of `kinds`, `flags` or `runs`."""
        return self._filter_records(
            batch, self.read_packed_records(batch), sum(1 << kind for kind in kinds), flags, runs
        )

    def get_decoded_batch(self, batch: RecordBatch) -> DecodedBatch:
        """Return the cached records of `batch`, which the caller must not mutate."""
        return _get_or_create_cached(self._batch_cache, batch.batch_index, lambda: self._decode_batch(batch))

    def get_shared_events(self, checkpoint_index: int) -> CheckpointEvents:
        return _get_or_create_cached(
            self._shared_cache, checkpoint_index, lambda: self._load_shared_events(checkpoint_index)
        )

    def read_payload(self, field: PayloadField) -> bytes:
        """Return the bytes that `field` contains or references. Raise JournalError if they are lost."""
        if isinstance(field, bytes):
            return field
        payload = self._assemble_payload(field)
        if payload is None:
            raise JournalError(
                f"{self.snapshot.path} has lost a payload of {field[1]} bytes ({field[0][:6].hex()})"
            )
        return payload

    def find_lost_payloads(self, references: set[ReferenceKey]) -> Iterator[str]:
        """Yield a problem description for each of `references` that cannot be assembled."""
        for reference in sorted(references, key=lambda reference: reference[2]):
            verified = (reference[4] if len(reference) > 4 else self)._verified_payloads
            if reference[:4] not in verified and self._assemble_payload(list(reference)) is None:
                yield f"a payload of {reference[1]} bytes is lost"
            else:
                verified.add(reference[:4])

    def decode_event_header(self, event: Event) -> tuple[EventContext, OperationInfo]:
        return record_decoder.decode_event_header(event, self.snapshot.path)

    def clear_caches(self) -> None:
        """Release memory and the open file. The caches form reference cycles, and events may outlive them."""
        self._batch_cache.clear()
        self._shared_cache.clear()
        self.snapshot.release_file()

    @cached_property
    def _run_index(self) -> RunRangeIndex[RecordBatch]:
        catalog: dict[int, RunRanges] = {}
        for _, entries in self._iter_metadata_records(frames.CONTAINS_CATALOG, record_decoder.unpack_catalog):
            catalog |= entries

        def get_run_ranges(batch: RecordBatch) -> RunRanges:
            catalog_ranges = (
                catalog.get(batch.source.number) if isinstance(batch.source, FrameHeader) else None
            )
            return catalog_ranges or (batch.summary[2:],)

        return RunRangeIndex((get_run_ranges(batch), batch) for batch in self.batches if batch.summary[3])

    @cached_property
    def _shared_batches(self) -> dict[int, list[RecordBatch]]:
        """Batches with shared events, by checkpoint index.

        A shared event that was dropped from a full ring is in the checkpoint that follows the loss.
        """
        batches, checkpoints_with_loss = defaultdict(list), set()
        for batch in self.batches:
            if batch.summary[0] & CONTAINS_LOSS:
                checkpoints_with_loss.add(batch.checkpoint_index)
            if batch.summary[0] & CONTAINS_SHARED:
                batches[batch.checkpoint_index].append(batch)
            if batch.is_checkpoint and batch.checkpoint_index - 1 in checkpoints_with_loss:
                batches[batch.checkpoint_index - 1].append(batch)
        return batches

    def _load_shared_events(self, checkpoint_index: int) -> CheckpointEvents:
        indexed_events: list[tuple[int, Event]] = []
        for batch in self._shared_batches[checkpoint_index]:
            packed = self.read_packed_records(batch)
            events = self._filter_records(batch, packed, 0, SHARED, None)
            indexed_events += zip(
                find_event_indexes(packed or b"", SHARED, batch.events_before + 1), events, strict=True
            )
        if self.segment:  # an event can appear both in a checkpoint and at its original position
            by_identity = {get_event_identity(item[1]): item for item in indexed_events}
            indexed_events = sorted(by_identity.values())
        return CheckpointEvents(indexed_events, self.read_payload)

    def _is_checkpoint_valid(self, checkpoint_index: int) -> bool:
        if checkpoint_index not in self._checkpoint_validity:
            self._checkpoint_validity[checkpoint_index] = self._are_batches_valid(
                self._shared_batches[checkpoint_index]
            )
        return self._checkpoint_validity[checkpoint_index]

    def _decode_batch(self, batch: RecordBatch) -> DecodedBatch:
        decoded_batch = DecodedBatch(batch, self._read_records(batch))
        if batch.batch_index not in self._observed_ranges and len(self.batches) > _MAX_CACHE_ENTRIES:
            self._observed_ranges[batch.batch_index] = build_run_ranges(
                set(decoded_batch.events_by_run), frames.MAX_CATALOG_RANGES
            )
        return decoded_batch

    def _assemble_payload(self, reference: PayloadReference) -> bytes | None:
        _, _, start, end, *bound_readers = reference
        return assemble_payload(
            reference[:4], (bound_readers[0] if bound_readers else self)._iter_chunks(start, end)
        )

    def _iter_chunks(self, start: int, end: int) -> Iterator[Chunk]:
        for index in range(bisect_left(self.batches, start, key=lambda batch: batch.end), len(self.batches)):
            batch = self.batches[index]
            if batch.start >= end:
                return
            if batch.summary[0] & CONTAINS_CHUNKS:
                yield from self.get_decoded_batch(batch).chunks

    def _read_records(self, batch: RecordBatch) -> list[Any]:
        packed = self.read_packed_records(batch)
        try:
            return (
                self._bind_references(record_decoder.unpack_records(packed, batch.summary))
                if packed is not None
                else []
            )
        except ValueError as error:
            raise self._create_malformed_error(batch.source) from error

    def _filter_records(
        self, batch: RecordBatch, packed: bytes | None, kinds: int, flags: int, runs: set[int] | None
    ) -> list[Event]:
        try:
            return self._bind_references(
                record_decoder.unpack_records(filter_records(packed or b"", kinds, flags, runs))
            )
        except ValueError as error:
            raise self._create_malformed_error(batch.source) from error

    def _bind_references(self, records: list[Any]) -> list[Any]:
        """Append this reader to each payload reference, since events of several segments get combined."""
        for record in records if self._needs_bound_references else ():
            for index in PAYLOAD_FIELDS if record[KIND] != frames.CHUNK else ():
                if type(record[index]) is list:
                    record[index].append(self)
        return records

    @cached_property
    def _needs_bound_references(self) -> bool:
        return any(batch.summary[0] & CONTAINS_CHUNKS for batch in self.batches) and (
            bool(self.segment) or not self.header
        )


def _get_or_create_cached(cache: dict[int, _T], key: int, create_value: Callable[[], _T]) -> _T:
    """Look up `key` in a small LRU cache, calling `create_value` on a miss."""
    cache[key] = value = cache.pop(key, None) or create_value()
    for stale_key in list(cache)[:-_MAX_CACHE_ENTRIES]:
        cache.pop(stale_key, None)
    return value
