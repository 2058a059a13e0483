"""The frame format, and the ranges of run numbers that describe a frame's contents.

A frame is a checksummed header in a zstd skippable frame, followed by one zstd frame of msgpack records.
"""

import struct
import zlib
from _thread import _local
from collections.abc import Iterable, Sequence
from heapq import nlargest
from typing import Final, Generic, NamedTuple, Self, TypedDict, TypeVar

import msgpack
import zstandard

from shadowcap._journal.ring import RecordSummary

VERSION: Final = 2
READABLE_VERSIONS: Final = range(1, VERSION + 1)
MAX_RECORDS_BYTES: Final = 1 << 20
MAX_BODY_BYTES: Final = MAX_RECORDS_BYTES + (1 << 16)

# Record kinds other than events.
CHUNK: Final = 64
HEADER: Final = 65
INDEX: Final = 66
FOOTER: Final = 67
LOST_RANGE: Final = 68
CATALOG: Final = 69

# Bits of FrameHeader.content_flags. The first four describe events and payload chunks.
CONTAINS_ROOT: Final = 1
CONTAINS_SHARED: Final = 2
CONTAINS_CHUNKS: Final = 4
CONTAINS_LOSS: Final = 8
CONTAINS_HEADER: Final = 16
CONTAINS_INDEX: Final = 32
CONTAINS_FOOTER: Final = 64
CONTAINS_LOST_RANGE: Final = 128  # the other header fields describe what the lost frames could have contained
CONTAINS_CATALOG: Final = 256
CONTAINS_CHECKPOINT: Final = 512  # copies of shared events from earlier in the session
METADATA_MASK: Final = (
    CONTAINS_HEADER | CONTAINS_INDEX | CONTAINS_FOOTER | CONTAINS_LOST_RANGE | CONTAINS_CATALOG
)

MAX_CATALOG_RANGES: Final = 32  # run ranges per frame

_HEADER_STRUCT: Final = struct.Struct("<HQIHIQQQQIII")
FRAME_HEADER_BYTES: Final = 12 + _HEADER_STRUCT.size + 4
MAGIC: Final = struct.pack("<II4s", 0x184D2A5C, FRAME_HEADER_BYTES - 8, b"SCAP")

# Summaries of lost records that affect no run, and that may affect every run.
NO_RUNS: Final[RecordSummary] = (0, 0, 0, 0)
ANY_RUN: Final[RecordSummary] = (CONTAINS_ROOT | CONTAINS_SHARED | CONTAINS_CHUNKS, 0, 1, 2**63 - 1)


class RetentionRules(TypedDict):
    """Which provisional runs compaction retains."""

    failed: bool
    slower_than: float | None  # seconds


class SegmentInfo(TypedDict, total=False):
    """The `segment` entry of a segment's header. docs/format.md specifies the keys."""

    number: int
    position: int
    events_before: int
    previous: "RunRanges"
    keep: RetentionRules
    left_out: int


class JournalHeader(TypedDict, total=False):
    """The record in frame 0. docs/format.md specifies the keys. A reader's is empty if that frame is lost."""

    version: int
    session: str
    collector: str
    started: int
    artifacts: dict[str, str]
    ring: str
    segment: SegmentInfo


class FrameHeader(NamedTuple):
    """The metadata of a frame, which is readable without decompressing its body."""

    version: int
    session: int
    number: int
    content_flags: int
    event_count: int
    min_run: int  # excludes the root (run 0); 0 if the frame has no other run
    max_run: int
    start: int  # ring positions
    end: int
    records_size: int
    body_size: int
    body_checksum: int

    @property
    def summary(self) -> RecordSummary:
        return self.content_flags, self.event_count, self.min_run, self.max_run

    @property
    def size(self) -> int:
        return FRAME_HEADER_BYTES + self.body_size

    def matches_body(self, body: bytes) -> bool:
        return len(body) == self.body_size and zlib.crc32(body) == self.body_checksum

    def pack(self) -> bytes:
        packed = MAGIC + _HEADER_STRUCT.pack(*self)
        return packed + zlib.crc32(packed).to_bytes(4, "little")

    @classmethod
    def unpack(cls, packed: bytes) -> Self | None:
        """Parse `packed`. Return None if its size, magic number, checksum or declared sizes are invalid."""
        if len(packed) != FRAME_HEADER_BYTES or not packed.startswith(MAGIC):
            return None
        if zlib.crc32(packed[:-4]) != int.from_bytes(packed[-4:], "little"):
            return None
        frame_header = cls._make(_HEADER_STRUCT.unpack_from(packed, len(MAGIC)))
        is_within_limits = (
            frame_header.records_size <= MAX_RECORDS_BYTES and frame_header.body_size <= MAX_BODY_BYTES
        )
        return frame_header if is_within_limits or frame_header.version > VERSION else None


def pack_record(record: object) -> bytes:
    packed: bytes = msgpack.packb(record, unicode_errors="backslashreplace", buf_size=1024)
    return packed


def may_contain_run(summary: RecordSummary, run: int) -> bool:
    content_flags, _, min_run, max_run = summary
    return min_run <= run <= max_run if run else bool(content_flags & CONTAINS_ROOT)


def may_affect_run(summary: RecordSummary, run: int) -> bool:
    """Return whether the summarized records may include an event of `run` or a shared event."""
    return bool(summary[0] & CONTAINS_SHARED) or may_contain_run(summary, run)


class _DecompressorState(_local):
    """One decompressor per thread, since a decompressor is not thread-safe."""

    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()


_thread_state: Final = _DecompressorState()


def decompress_body(frame_header: FrameHeader, body: bytes) -> bytes:
    """Decompress `body`. Raise ValueError unless it is one zstd frame of the size in `frame_header`."""
    try:
        # Checked first, because zstandard allocates whatever size the body declares.
        if zstandard.frame_content_size(body) != frame_header.records_size:
            raise ValueError("the decompressed size differs from the frame header")
        return _thread_state.decompressor.decompress(body, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error


# Sorted, inclusive (low, high) ranges of run numbers. With a single range, one long run would appear to be in
# every frame.
RunRanges = Sequence[tuple[int, int]]
ALL_RUNS: Final[RunRanges] = ((0, 2**63 - 1),)
_BUCKET_BITS: Final = 8
_MAX_CACHED_BUCKETS: Final = 1024

_T = TypeVar("_T")


def build_run_ranges(runs: set[int], max_count: int) -> RunRanges:
    """Return at most `max_count` ranges that cover `runs`, excluding the root (run 0)."""
    lows = sorted(run for run in runs if run and (run == 1 or run - 1 not in runs))
    highs = sorted(run for run in runs if run and run + 1 not in runs)
    return merge_ranges(zip(lows, highs, strict=True), max_count)


def merge_ranges(run_ranges: Iterable[tuple[int, int]], max_count: int) -> RunRanges:
    """Return at most `max_count` ranges that cover `run_ranges`, split at the widest gaps."""
    sorted_ranges = sorted(run_ranges)
    if not sorted_ranges:
        return ()
    gaps, max_end = [], sorted_ranges[0][1]
    for low, high in sorted_ranges:
        if low > max_end + 1:
            gaps.append((max_end, low))
        max_end = max(max_end, high)
    widest_gaps = sorted(nlargest(max_count - 1, gaps, key=lambda gap: gap[1] - gap[0]))
    bounds = [sorted_ranges[0][0], *(bound for gap in widest_gaps for bound in gap), max_end]
    return tuple(zip(bounds[::2], bounds[1::2], strict=True))


def contains_run(run_ranges: RunRanges, run: int) -> bool:
    return any(low <= run <= high for low, high in run_ranges)


class RunRangeIndex(Generic[_T]):
    """Finds the items whose ranges contain a run. Runs in one bucket share a single scan of the ranges."""

    def __init__(self, items: Iterable[tuple[RunRanges, _T]]) -> None:
        self._ranges = [(low, high, item) for run_ranges, item in items for low, high in run_ranges]
        self._buckets: dict[int, list[tuple[int, int, _T]]] = {}

    def find_items(self, run: int) -> list[_T]:
        bucket = run >> _BUCKET_BITS
        candidates = self._buckets.get(bucket)
        if candidates is None:
            if len(self._buckets) >= _MAX_CACHED_BUCKETS:
                self._buckets.clear()
            first, stop = bucket << _BUCKET_BITS, bucket + 1 << _BUCKET_BITS
            candidates = self._buckets[bucket] = [
                entry for entry in self._ranges if entry[0] < stop and entry[1] >= first
            ]
        return [item for low, high, item in candidates if low <= run <= high]
