"""Python bindings for native/ring.c, which adds the functions declared below to this module on import."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final

from shadowcap._native import ffi, lib

# Status codes returned by push_call() and the Ring.put_* methods.
ACCEPTED: Final = 0
MAY_CONTAIN_SECRET: Final = 1  # the prefilter matched, so the event must be redacted in Python
FULL: Final = 2
TOO_LARGE: Final = 3
CLOSED: Final = 4
MALFORMED: Final = 5
STALE: Final = 6  # the event references chunks from before the last start_segment()

RING_HEADER_BYTES: Final = 64
MIN_RING_BYTES: Final = 4096
MAX_RING_BYTES: Final = 1 << 30

RecordSummary = tuple[int, int, int, int]  # content flags, event count, lowest run, highest run
RecordRange = tuple[bytes, RecordSummary, int, int]  # packed records, summary, start and end ring positions

if TYPE_CHECKING:
    from io import FileIO
    from mmap import mmap

    class Ring:
        """A ring buffer of records in `memory`. A position is the total number of bytes queued before it."""

        epoch: int  # get_monotonic_ns() at creation
        wake_threshold: int  # the number of queued bytes at which the writer thread is woken
        event_count: int  # accepted so far
        spilled_bytes: int  # queued on the heap, because the ring was full
        position: int  # of the next record
        released_position: int  # every record before this position has been written to the journal
        max_inline: int  # a larger payload is stored by reference
        is_mirrored: bool  # becomes false if a store to the mirror faults
        is_accepting: bool
        is_inherited: bool  # created by the parent process, before a fork

        def __init__(self, memory: mmap, session: int, get_address: Callable[[object], int], /) -> None: ...

        def put_event(self, kind: int, /, *fields: int | bytes) -> int:
            """Queue an event without the prefilter. `fields` are those of `push_call`, from `run`."""

        def put_record(self, packed: bytes, kind: int, run: int, flags: int, force: bool, /) -> int:
            """Queue a packed record. With `force`, spill it to the heap if the ring is full."""

        def put_group(
            self, records: list[bytes], kind: int, run: int, flags: int, overflow: int, oldest: int, /
        ) -> int:
            """Queue payload chunks and their event atomically, spilling at most `overflow` bytes.

            `oldest` is the lowest position of any previously queued chunk that the event references.
            """

        def start_segment(self) -> int:
            """Return the current position. Later groups that reference chunks before it are STALE."""

        def set_mirror(self, mapping: mmap | None, /) -> None:
            """Copy all queued and future records to `mapping`, which must have the size of `memory`."""

        def release(self, position: int, /) -> None: ...

        def wait(self, milliseconds: int, /) -> None:
            """Block until `wake_threshold` bytes are queued, `wake_writer` is called, or the timeout."""

        def wake_writer(self) -> None: ...

        def close(self) -> None:
            """Reject further records."""

        def detach(self) -> None:
            """Close the ring and release its reference to `memory`."""

    def push_call(
        ring: Ring,
        prefilter: object,
        run: int,
        event_context: bytes,
        operation_info: bytes,
        target: bytes,
        start: int,
        flags: int,
        arguments: bytes,
        result: bytes,
        is_encoded: bool = False,
        /,
    ) -> int:
        """Queue a CALL event, if its payloads pass `prefilter` and it fits without waiting."""

    def read_records(
        image: bytes | mmap, session: int, start: int, stop: int, /
    ) -> tuple[bytes, int, RecordSummary]:
        """Return up to one frame of valid records from `image`, their end position and their summary."""

    def summarize_records(records: Sequence[object], /) -> RecordSummary | None:
        """Return the summary of `records`, or None unless each is a well-formed event or chunk."""

    def filter_records(packed: bytes, kinds: int, flags: int, runs: set[int] | None, /) -> bytes:
        """Return the records that match any of `kinds` (a bit mask by kind), `flags` or `runs`.

        Bit 0 of `kinds` selects chunks. Raises ValueError unless `packed` consists of events and chunks.
        """

    def find_event_indexes(packed: bytes, flags: int, first: int, /) -> list[int]:
        """Return the indexes, counting from `first`, of the events that have any of `flags`."""

    def collect_run_numbers(packed: bytes, /) -> set[int]:
        """Return the run numbers of the events. Raises ValueError as `filter_records` does."""

    def get_monotonic_ns() -> int:
        """Return the monotonic time in nanoseconds. Clock patches do not affect it."""

    def get_wall_clock_ns() -> int:
        """Return the nanoseconds since the Unix epoch. Clock patches do not affect it."""

    def generate_random_id() -> int: ...

    def is_network_file(file: FileIO, /) -> bool: ...


if lib.sc_ring_export(__name__.encode()):
    raise ImportError("shadowcap's native Ring type could not be created")


def get_address(pointer: object) -> int:
    return int(ffi.cast("uintptr_t", pointer))
