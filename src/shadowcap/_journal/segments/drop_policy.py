"""A capture's overflow policy, which drops events when the ring is full, and the count of those drops."""

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Final

from shadowcap._journal.concurrency import compute_deadline, wait_until
from shadowcap._journal.format.events import (
    FLAGS,
    KIND,
    LOSS,
    PAYLOAD_FIELDS,
    RUN,
    RUN_END,
    SHARED,
    Event,
    PayloadReference,
    copy_to_root,
)
from shadowcap._journal.format.frames import pack_record
from shadowcap._journal.format.payloads import MAX_CACHED_DIGESTS, split_payloads
from shadowcap._journal.ring import (
    ACCEPTED,
    CLOSED,
    FULL,
    MALFORMED,
    STALE,
    TOO_LARGE,
    Ring,
    get_monotonic_ns,
    summarize_records,
)
from shadowcap._journal.segments.shared_checkpoint import SharedCallCheckpoint
from shadowcap._journal.write.frame_writer import FrameWriter
from shadowcap._journal.write.producer import (
    EXCEEDS_SPILL_LIMIT,
    HAS_UNWRITTEN_DROPS,
    OverflowPolicy,
    create_loss_event,
)
from shadowcap._journal.write.rewrite import FrameBuilder

_MIN_SPILL_BYTES: Final = 16 << 20
_SPILL_TO_CAPACITY_RATIO: Final = 4
_STALL_TIMEOUT_SECONDS: Final = 0.25
_MAX_POSITION: Final = 2**63 - 1
RUN_END_MERGE_THRESHOLD: Final = 1024
MAX_PENDING_RUNS: Final = 16384
_MAX_REASONS: Final = 64
_OTHER_REASON: Final = "other reasons"


class _PendingDrop:
    __slots__ = ("count", "reason")

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.count = 0


DropSnapshot = list[tuple[int, _PendingDrop, int]]  # (run, entry, count at the time of the snapshot)


class DropCounter:
    """Counts drops, and holds the LOSS events that do not fit in the ring for the writer thread.

    It takes no lock. An entry is removed only after it is written, so a race can only overcount.
    """

    def __init__(self, ring: Ring) -> None:
        self.reasons: Counter[str] = Counter()
        self.queued_loss_count = 0
        self.pending: dict[int, _PendingDrop] = {}
        self._ring = ring
        self._untracked_runs: tuple[int, int] | None = None  # the range of runs beyond MAX_PENDING_RUNS

    def record_drop(self, run: int, reason: str, *, is_end: bool = False) -> None:
        self.reasons[
            reason if reason in self.reasons or len(self.reasons) < _MAX_REASONS else _OTHER_REASON
        ] += 1
        if run not in self.pending and self._try_queue_loss(run, 1, reason):
            return
        count = 1
        if is_end and len(self.pending) > RUN_END_MERGE_THRESHOLD:
            # A run without its end is incomplete anyway, so its drops can be attributed to the root.
            previous_drop = self.pending.pop(run, None)
            run, count = 0, 1 + (previous_drop.count if previous_drop else 0)
        elif run not in self.pending and len(self.pending) >= MAX_PENDING_RUNS:
            low, high = self._untracked_runs or (run, run)
            self._untracked_runs, run = (min(low, run), max(high, run)) if run else self._untracked_runs, 0
        self.pending.setdefault(run, _PendingDrop(reason)).count += count

    def try_flush_run(self, run: int) -> bool:
        """Queue the pending LOSS of `run`. On False, drop its RUN_END too: a crash could hide the loss."""
        if self._untracked_runs and self._untracked_runs[0] <= run <= self._untracked_runs[1]:
            return False
        pending_drop = self.pending.get(run)
        if pending_drop and self._try_queue_loss(run, count := pending_drop.count, pending_drop.reason):
            self._mark_written(run, pending_drop, count)
            return True
        return not pending_drop

    def take_snapshot(self) -> DropSnapshot:
        return [(run, pending_drop, pending_drop.count) for run, pending_drop in self.pending.copy().items()]

    def write_pending(self, frame_writer: FrameWriter, position: int, drop_snapshot: DropSnapshot) -> None:
        if untracked_runs := self._untracked_runs:
            frame_writer.write_lost_range(
                "too many runs lost events to record each loss", (0, 0, *untracked_runs)
            )
            self._untracked_runs = None if self._untracked_runs is untracked_runs else self._untracked_runs
        if drop_snapshot:
            frame_builder = FrameBuilder(frame_writer)
            frame_builder.add_events(
                (
                    self._create_event(run, count, pending_drop.reason)
                    for run, pending_drop, count in drop_snapshot
                ),
                position,
                position,
            )
            frame_builder.flush()
        for entry in drop_snapshot:
            self._mark_written(*entry)

    def _try_queue_loss(self, run: int, count: int, reason: str) -> bool:
        with suppress(MemoryError):
            packed = pack_record(self._create_event(run, count, reason))
            if not self._ring.put_record(packed, LOSS, run, 0, False):
                self.queued_loss_count += 1
                return True
        return False

    def _create_event(self, run: int, count: int, reason: str) -> Event:
        return create_loss_event(run, get_monotonic_ns() - self._ring.epoch, count, reason)

    def _mark_written(self, run: int, pending_drop: _PendingDrop, count: int) -> None:
        pending_drop.count -= count
        if pending_drop.count <= 0:
            self.pending.pop(run, None)


class DropPolicy(OverflowPolicy):
    """Drops an event if the ring is full, so that a slow disk does not delay the application.

    The exception is a large payload, which may not fit even in an empty ring. It spills to the heap, as do
    the events after it, up to a limit.
    """

    can_drop = True
    suppressed_error = Exception

    def __init__(self, ring: Ring, capacity: int, checkpoint: SharedCallCheckpoint) -> None:
        self.drops = DropCounter(ring)
        self.dropped_shared_count = 0
        self._ring = ring
        self._capacity = capacity
        self._checkpoint = checkpoint
        self._max_spill_bytes = max(_SPILL_TO_CAPACITY_RATIO * capacity, _MIN_SPILL_BYTES)
        self._large_event_end = 0
        self._references: dict[bytes, PayloadReference] = {}

    def check_event(self, kind: int, run: int, flags: int) -> int:
        if kind == RUN_END and self.drops.pending and not self.drops.try_flush_run(run):
            return HAS_UNWRITTEN_DROPS
        if flags & SHARED:  # it must go through put_event(), which adds it to the checkpoint
            return TOO_LARGE if self._ring.is_accepting else CLOSED
        return ACCEPTED

    def should_retry(self, status: int) -> bool:
        return status == TOO_LARGE or (status == FULL and self._has_large_backlog)

    def record_drop(self, run: int, reason: str, is_end: bool) -> None:
        self.drops.record_drop(run, reason, is_end=is_end)

    def put_event(self, event: Event) -> int:
        if summarize_records([event]) is None:
            return MALFORMED
        size = sum(len(event[index]) for index in PAYLOAD_FIELDS)
        is_shared = event[FLAGS] & SHARED
        if is_shared:
            self._checkpoint.add_event(copy_to_root(event))
        if size > self._max_spill_bytes:
            self.dropped_shared_count += bool(is_shared)
            return EXCEEDS_SPILL_LIMIT
        is_large = size > self._capacity // 2
        max_spill_bytes = self._max_spill_bytes if is_large or self._has_large_backlog else 0
        had_backlog = bool(self._ring.spilled_bytes)
        while (status := self._put_group(event, max_spill_bytes)) == STALE:
            self._references = {}
        if is_large and not status:
            self._large_event_end = self._ring.position
        self.dropped_shared_count += bool(is_shared and status)
        if not had_backlog:  # otherwise the writer is stalled, or another thread is waiting for it
            self._wait_for_spilled()
        return status

    @property
    def _has_large_backlog(self) -> bool:
        return bool(self._ring.spilled_bytes) or self._ring.released_position < self._large_event_end

    def _wait_for_spilled(self) -> None:
        """Wait while the writer makes progress, since a crash would lose the records spilled to the heap."""
        ring, end, released = self._ring, self._ring.position, -1
        while (
            ring.position - ring.spilled_bytes < end
            and ring.released_position > released
            and ring.is_accepting
        ):
            released = ring.released_position
            wait_until(partial(self._has_released_beyond, released), compute_deadline(_STALL_TIMEOUT_SECONDS))

    def _has_released_beyond(self, position: int) -> bool:
        return self._ring.released_position > position

    def _put_group(self, resolved_event: Event, max_spill_bytes: int) -> int:
        ring, references = self._ring, self._references
        event, chunks, new_references = split_payloads(
            resolved_event, ring.max_inline, (ring.position, _MAX_POSITION), references
        )
        referenced_positions = [
            field[2] for field in event if type(field) is list and field[0] not in new_references
        ]
        records = list(map(pack_record, (*chunks, event)))
        status = ring.put_group(
            records,
            event[KIND],
            event[RUN],
            event[FLAGS],
            max_spill_bytes,
            min(referenced_positions, default=_MAX_POSITION),
        )
        if new_references and not status:
            self._references = references = {} if len(references) >= MAX_CACHED_DIGESTS else references
            references.update(new_references)
        return status
