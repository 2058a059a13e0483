"""Locates, validates and decompresses the frames of one file, and the unflushed records in its ring."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from shadowcap._errors import JournalError
from shadowcap._journal.concurrency import cached_property
from shadowcap._journal.format import frames, record_decoder
from shadowcap._journal.format.events import KIND, RUN, Event, PayloadReference
from shadowcap._journal.format.frames import CONTAINS_CHECKPOINT, FrameHeader, JournalHeader, SegmentInfo
from shadowcap._journal.format.payloads import Chunk
from shadowcap._journal.read.integrity_scan import IntegrityScan, LostRange, read_index
from shadowcap._journal.read.shared_call_index import SharedCallIndex
from shadowcap._journal.read.storage import FileSnapshot
from shadowcap._journal.ring import RecordSummary


class RecordBatch(NamedTuple):
    """The unit of reading: the events and chunks of one data frame, or of a range of the ring."""

    summary: RecordSummary
    start: int  # ring positions
    end: int
    events_before: int
    source: FrameHeader | bytes  # the frame, or packed records from the ring
    batch_index: int  # within the file
    checkpoint_index: int  # incremented at each checkpoint of shared calls after the first

    @property
    def is_checkpoint(self) -> bool:
        return bool(self.summary[0] & frames.CONTAINS_CHECKPOINT)


class DecodedBatch:
    """The records of a batch, separated into events by run and payload chunks."""

    def __init__(self, batch: RecordBatch, records: list[Any]) -> None:
        self.events: list[Event] = records
        self.chunks: list[Chunk] = []
        if batch.summary[0] & frames.CONTAINS_CHUNKS:
            self.events = [record for record in records if record[KIND] != frames.CHUNK]
            self.chunks = [record for record in records if record[KIND] == frames.CHUNK]
        self.events_by_run: dict[int, list[tuple[int, Event]]] = defaultdict(list)
        for indexed_event in enumerate(self.events, batch.events_before + 1):
            self.events_by_run[indexed_event[1][RUN]].append(indexed_event)

    def get_run_events(self, run: int) -> list[tuple[int, Event]]:
        return self.events_by_run.get(run, [])


class CheckpointEvents:
    """The shared events from one checkpoint to the next, each with its index in the journal."""

    def __init__(
        self, indexed_events: list[tuple[int, Event]], read_payload: Callable[[PayloadReference], bytes]
    ) -> None:
        self.indexed_events = indexed_events
        self.call_index = SharedCallIndex([event for _, event in indexed_events], read_payload)

    def select_for_run(self, start_time: int) -> list[tuple[int, Event]]:
        return (
            list(map(self.indexed_events.__getitem__, self.call_index.select_for_run(start_time)))
            if self.indexed_events
            else []
        )


_T = TypeVar("_T")


class FrameReader:
    """Reads the header and the frame index on construction, and frame bodies on demand."""

    def __init__(self, snapshot: FileSnapshot, end_position: int | None = None) -> None:
        """`end_position` is the ring position at which the next segment begins, if there is one."""
        self.snapshot = snapshot
        self.end_position = end_position
        with snapshot.open_view() as view:
            self.index = index = read_index(view, snapshot.version, snapshot.session)
            self._bodies = index and index.bodies
            frame_header = index.frame_headers[0] if index and self._bodies else view.read_frame_header(0)
            body = None
            if frame_header and frame_header.content_flags == frames.CONTAINS_HEADER:
                body = self._bodies[0] if self._bodies else view.read_frame_body(0, frame_header)
        self.header: JournalHeader = (
            self._decode_frame(record_decoder.unpack_header, frame_header, body)
            if frame_header and body
            else {}
        )
        self.segment: SegmentInfo = self.header.get("segment", {})
        self._frame_headers = (
            self.index.frame_headers if self.index else sorted(self.scan.frame_headers.values())
        )
        self._valid_frames: set[int] = set()

    @cached_property
    def _indexed_offsets(self) -> list[int]:
        return [0, *accumulate(frame_header.size for frame_header in self._frame_headers)]

    @cached_property
    def scan(self) -> IntegrityScan:
        is_ring_in_memory, start = self.header.get("ring") == "memory", self.segment.get("position", 0)
        return IntegrityScan(
            self.snapshot, self.index, ring_in_memory=is_ring_in_memory, start=start, end=self.end_position
        )

    @cached_property
    def batches(self) -> list[RecordBatch]:
        record_ranges: list[tuple[FrameHeader | bytes, RecordSummary, int, int]] = [
            (frame_header, frame_header.summary, frame_header.start, frame_header.end)
            for frame_header in self._frame_headers
            if not frame_header.content_flags & frames.METADATA_MASK
        ]
        if not self.index:
            record_ranges += self.scan.unflushed_ranges
        batches, event_count = [], self.segment.get("events_before", 0)
        checkpoint_index, previous_checkpoint_flag = 0, CONTAINS_CHECKPOINT
        for batch_index, (source, summary, start, end) in enumerate(record_ranges):
            checkpoint_index += summary[0] & CONTAINS_CHECKPOINT > previous_checkpoint_flag
            previous_checkpoint_flag = summary[0] & CONTAINS_CHECKPOINT
            batches.append(
                RecordBatch(summary, start, end, event_count, source, batch_index, checkpoint_index)
            )
            event_count += summary[1]
        return batches

    @cached_property
    def recorded_lost_ranges(self) -> list[LostRange]:
        """The losses that were already known when the file was written."""
        lost_ranges = self._iter_metadata_records(
            frames.CONTAINS_LOST_RANGE, record_decoder.unpack_lost_range
        )
        return [LostRange(reason, frame_header.summary) for frame_header, reason in lost_ranges]

    def read_packed_records(self, batch: RecordBatch) -> bytes | None:
        """Return the records of `batch` as msgpack, or None if its frame is damaged."""
        if isinstance(batch.source, bytes):
            return batch.source
        body = self._read_body(batch.source)
        return self._decode_frame(frames.decompress_body, batch.source, body) if body is not None else None

    def _are_batches_valid(self, batches: list[RecordBatch]) -> bool:
        frame_headers = (batch.source for batch in batches if isinstance(batch.source, FrameHeader))
        return all(
            frame_header.number in self._valid_frames or self._read_body(frame_header)
            for frame_header in frame_headers
        )

    def _iter_metadata_records(
        self, content_flags: int, unpack: Callable[[FrameHeader, bytes], _T]
    ) -> Iterator[tuple[FrameHeader, _T]]:
        for frame_header in self._frame_headers:
            if frame_header.content_flags & content_flags and (body := self._read_body(frame_header)):
                yield frame_header, self._decode_frame(unpack, frame_header, body)

    def _read_body(self, frame_header: FrameHeader) -> bytes | None:
        if self._bodies:
            return self._bodies[frame_header.number]
        with self.snapshot.open_view() as view:
            body = (
                view.read_frame_body(self._indexed_offsets[frame_header.number], frame_header)
                if self.index
                else None
            )
            if body is None and frame_header.number in self.scan.offsets:
                body = view.read_frame_body(self.scan.offsets[frame_header.number], frame_header)
                if body is None:
                    raise self.snapshot.create_changed_error()
        if body is not None:
            self._valid_frames.add(frame_header.number)
        elif frame_header.number in self._valid_frames:
            raise self.snapshot.create_changed_error()
        return body

    def _decode_frame(
        self, unpack: Callable[[FrameHeader, bytes], _T], frame_header: FrameHeader, body: bytes
    ) -> _T:
        try:
            return unpack(frame_header, body)
        except ValueError as error:
            raise self._create_malformed_error(frame_header) from error

    def _create_malformed_error(self, source: FrameHeader | bytes) -> JournalError:
        location = f"frame {source.number}" if isinstance(source, FrameHeader) else "its ring"
        return JournalError(f"{self.snapshot.path} has malformed records in {location}")
