"""Compresses records into frames and appends them to a journal file."""

import zlib
from collections.abc import Iterable
from io import FileIO
from itertools import chain
from mmap import mmap
from typing import Final

import zstandard

from shadowcap._foreign_guards import real_os as os
from shadowcap._journal.format import frames
from shadowcap._journal.format.frames import (
    FrameHeader,
    JournalHeader,
    RunRanges,
    build_run_ranges,
    merge_ranges,
    pack_record,
)
from shadowcap._journal.ring import RecordRange, RecordSummary, Ring, collect_run_numbers, read_records

_INDEX_FRAME_BYTES: Final = 8192 * frames.FRAME_HEADER_BYTES
_CATALOG_ENTRIES_PER_FRAME: Final = 1024
_CHECKSUM_CHUNK_BYTES: Final = 5 << 10
_FRAMES_PER_WRITE: Final = 4  # each write releases the GIL, but ring space is freed only after a write


class FrameWriter:
    """Writes the header, data frames, index and footer of one file. Not thread-safe."""

    def __init__(self, file: FileIO, session: int, *, catalog: bool = False) -> None:
        self.size = 0
        self.event_count = 0
        self._catalog: dict[int, RunRanges] | None = {} if catalog else None  # by frame number
        self._lost_run_ranges: list[tuple[int, int]] = []
        self._has_partial_write = False
        self._file = file
        self._session = session
        self._version = frames.VERSION
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._frame_headers = bytearray()

    def write_header(self, header: JournalHeader) -> None:
        # A copy keeps the version of its source, since the version defines what its events mean.
        if header.get("version") in frames.READABLE_VERSIONS:
            self._version = int(header["version"])
        self._write_record(frames.HEADER, header, frames.CONTAINS_HEADER)

    def write_frames(self, record_ranges: Iterable[RecordRange]) -> int:
        """Write one frame per item of `record_ranges`, and return the bytes written. Safe to retry."""
        record_ranges, first_number = list(record_ranges), self._frame_count
        built_frames = [
            self._build_frame(number, *record_range)
            for number, record_range in enumerate(record_ranges, first_number)
        ]
        size = self._append_bytes(b"".join([part for frame in built_frames for part in frame]))
        for number, (records, (content_flags, event_count, _, max_run), _, _) in enumerate(
            record_ranges, first_number
        ):
            self._frame_headers += built_frames[number - first_number][0]
            self.event_count += event_count
            if self._catalog is not None and max_run and not content_flags & frames.METADATA_MASK:
                self._catalog[number] = build_run_ranges(
                    collect_run_numbers(records), frames.MAX_CATALOG_RANGES
                )
        return size

    def drain_ring(self, ring: Ring, memory: mmap, stop: int | None = None) -> None:
        """Write the ring's records up to position `stop`, by default all of them, and release their space."""
        stop = ring.position if stop is None else stop
        while (start := ring.released_position) < stop:
            record_ranges: list[RecordRange] = []
            while start < stop and len(record_ranges) < _FRAMES_PER_WRITE:
                records, end, summary = read_records(memory, self._session, start, stop)
                if not records:
                    break
                record_ranges.append((records, summary, start, end))
                start = end
            if not record_ranges:
                raise OSError(f"the ring has no valid entry at position {start}")
            self.write_frames(record_ranges)
            ring.release(start)

    def is_intact(self) -> bool:
        """Return False if something else has truncated the file, extended it or overwritten its start."""
        descriptor, first_header = self._file.fileno(), self._frame_headers[: frames.FRAME_HEADER_BYTES]
        file_size = os.fstat(descriptor).st_size
        has_expected_size = file_size >= self.size if self._has_partial_write else file_size == self.size
        return has_expected_size and os.pread(descriptor, len(first_header), 0) == first_header

    def write_lost_range(self, reason: str, summary: RecordSummary) -> None:
        content_flags, _, min_run, max_run = summary
        record = pack_record([frames.LOST_RANGE, reason])
        self.write_frames([(record, (content_flags | frames.CONTAINS_LOST_RANGE, 0, min_run, max_run), 0, 0)])
        if max_run and summary != frames.ANY_RUN:
            self._lost_run_ranges.append((min_run, max_run))

    def get_run_ranges(self, max_count: int) -> RunRanges:
        """Return at most `max_count` ranges that cover the runs in the frames and in the lost ranges."""
        return merge_ranges(chain(self._lost_run_ranges, *(self._catalog or {}).values()), max_count)

    def write_footer(self, lost_count: int, **extra_fields: object) -> None:
        """Seal the file by writing the catalog, the index and the footer."""
        catalog = list((self._catalog or {}).items())
        for offset in range(0, len(catalog), _CATALOG_ENTRIES_PER_FRAME):
            self._write_record(
                frames.CATALOG, catalog[offset : offset + _CATALOG_ENTRIES_PER_FRAME], frames.CONTAINS_CATALOG
            )
        frame_headers = bytes(self._frame_headers)
        index_size = sum(
            self._write_record(
                frames.INDEX, frame_headers[offset : offset + _INDEX_FRAME_BYTES], frames.CONTAINS_INDEX
            )
            for offset in range(0, len(frame_headers), _INDEX_FRAME_BYTES)
        )
        totals = {
            "frames": self._frame_count,
            "events": self.event_count,
            "lost": lost_count,
            "index_size": index_size,
        }
        self._write_record(frames.FOOTER, totals | extra_fields, frames.CONTAINS_FOOTER)

    @property
    def _frame_count(self) -> int:
        return len(self._frame_headers) // frames.FRAME_HEADER_BYTES

    def _write_record(self, kind: int, content: object, content_flags: int) -> int:
        return self.write_frames([(pack_record([kind, content]), (content_flags, 0, 0, 0), 0, 0)])

    def _build_frame(
        self, number: int, records: bytes, summary: RecordSummary, start: int, end: int
    ) -> tuple[bytes, bytes]:
        body = self._compressor.compress(records)
        sizes = len(records), len(body), _compute_checksum(body)
        return FrameHeader(self._version, self._session, number, *summary, start, end, *sizes).pack(), body

    def _append_bytes(self, data: bytes) -> int:
        if self._has_partial_write:
            self._file.truncate(self.size)
            self._file.seek(self.size)
        self._has_partial_write = True
        written, view = 0, memoryview(data)
        while written < len(data):
            written += self._file.write(view[written:])
        self._has_partial_write = False
        self.size += written
        return written


def _compute_checksum(body: bytes) -> int:
    # zlib releases the GIL for inputs above 5 KiB, and reacquiring it from a busy thread takes 5 ms.
    checksum, view = 0, memoryview(body)
    for offset in range(0, len(body), _CHECKSUM_CHUNK_BYTES):
        checksum = zlib.crc32(view[offset : offset + _CHECKSUM_CHUNK_BYTES], checksum)
    return checksum
