"""Queues the events of a recording or a capture on the ring. An overflow policy handles a full ring."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import ClassVar, Final

from shadowcap._interrupts import reraise_interrupt
from shadowcap._journal.concurrency import sleep_unpatched, unpatched_thread
from shadowcap._journal.format.events import (
    FLAGS,
    KIND,
    LOSS,
    PAYLOAD_FIELDS,
    RUN,
    RUN_END,
    SHARED,
    Event,
    EventContext,
    OperationInfo,
)
from shadowcap._journal.format.frames import pack_record
from shadowcap._journal.format.payloads import MAX_PAYLOAD_BYTES, PayloadStore, Record
from shadowcap._journal.ring import ACCEPTED, CLOSED, FULL, MALFORMED, TOO_LARGE, Ring, get_monotonic_ns

POLL_INTERVAL_SECONDS: Final = 0.0005
_STALL_TIMEOUT_NS: Final = 2_000_000_000
_MAX_RUN_NUMBER: Final = 2**63 - 1
_MAX_REASON_LENGTH: Final = 500

# Status codes that a policy returns, in addition to those of the ring.
EXCEEDS_FORMAT_LIMIT: Final = -1
EXCEEDS_SPILL_LIMIT: Final = -2
HAS_UNWRITTEN_DROPS: Final = -3

_DROP_REASONS: Final = {
    FULL: "the buffer was full",
    HAS_UNWRITTEN_DROPS: "the buffer was full",
    MALFORMED: "an event was malformed",
    TOO_LARGE: "the names of a call's scope, branch and operation did not fit in a frame",
    EXCEEDS_FORMAT_LIMIT: "a payload was larger than 4 GiB",
    EXCEEDS_SPILL_LIMIT: "a payload was too large for the buffer",
}


class OverflowPolicy(ABC):
    """The slow path of a `RingProducer`: `BlockPolicy` for a recording, or `DropPolicy` for a capture."""

    can_drop: ClassVar[bool]  # whether a full ring drops events, rather than blocking the caller
    suppressed_error: ClassVar[type[Exception]]  # counted as a drop, and not raised to the application

    def check_event(self, kind: int, run: int, flags: int) -> int:
        """Return ACCEPTED to try the fast path. Called for shared and RUN_END events, if `can_drop`."""
        return ACCEPTED

    @abstractmethod
    def should_retry(self, status: int) -> bool:
        """Return whether `put_event()` might queue an event that the fast path rejected with `status`."""

    @abstractmethod
    def put_event(self, event: Event) -> int:
        """Queue `event`, splitting its large payloads into chunks, and return a status code."""

    @abstractmethod
    def record_drop(self, run: int, reason: str, is_end: bool) -> None:
        """Record, without blocking, that an event of `run` was dropped. `is_end` is true for its RUN_END."""


class RingProducer:
    """Queues each event, or records it as dropped. Safe in any thread, signal handler or finalizer."""

    def __init__(self, ring: Ring, policy: OverflowPolicy) -> None:
        self._ring = ring
        self._policy = policy
        self._can_drop = policy.can_drop

    def append(
        self,
        kind: int,
        run: int,
        event_context: bytes,
        operation_info: bytes,
        target: bytes,
        start: int,
        flags: int,
        arguments: bytes,
        result: bytes,
    ) -> None:
        """Queue an event of any size. Raises only what a signal handler raises."""
        ring, status = self._ring, ACCEPTED
        try:
            if self._can_drop and (flags & SHARED or kind == RUN_END):
                status = self._policy.check_event(kind, run, flags)
            if not status and not (
                status := ring.put_event(
                    kind, run, event_context, operation_info, target, start, flags, arguments, result
                )
            ):
                return
            if self._policy.should_retry(status):
                times = _compute_event_times(ring, start)
                header = kind, run, event_context, operation_info, target
                status = self._policy.put_event(Event((*header, *times, int(flags), arguments, result)))
            if status not in (ACCEPTED, CLOSED):
                self.record_drop(run, _DROP_REASONS[status], is_end=kind == RUN_END)
        except self._policy.suppressed_error as error:
            self.record_drop(run, f"{type(error).__name__} was raised while an event was being stored")
            reraise_interrupt(error)
        except BaseException:
            # The fast path is atomic, so a recording counts a drop only if the slow path was interrupted.
            if status or self._can_drop:
                self.record_drop(run, "the program was interrupted while an event was being stored")
            raise

    def record_drop(self, run: int, reason: str, *, is_end: bool = False) -> None:
        """Record that an event of `run` is not in the journal. Never blocks."""
        if self._ring.is_accepting:
            is_valid_run = type(run) is int and 0 < run < _MAX_RUN_NUMBER
            self._policy.record_drop(run if is_valid_run else 0, reason, is_end)


class BlockPolicy(OverflowPolicy):
    """Blocks the caller until the writer thread has made space in the ring."""

    can_drop = False
    suppressed_error = MemoryError

    def __init__(self, ring: Ring) -> None:
        self.dropped_count = 0
        self.writer_thread_id: int | None = None
        self._ring = ring
        self._payloads = PayloadStore(ring)

    def should_retry(self, status: int) -> bool:
        return status in (FULL, TOO_LARGE)

    def put_event(self, event: Event) -> int:
        if any(len(event[index]) > MAX_PAYLOAD_BYTES for index in PAYLOAD_FIELDS):
            return EXCEEDS_FORMAT_LIMIT
        for index in PAYLOAD_FIELDS:
            event[index] = self._payloads.store_payload(event[index], self._put_record)
        return self._put_record(event, event[RUN], event[FLAGS])

    def record_drop(self, run: int, reason: str, is_end: bool) -> None:
        self.dropped_count += 1
        with suppress(MemoryError):
            event = create_loss_event(run, get_monotonic_ns() - self._ring.epoch, 1, reason)
            self._ring.put_record(pack_record(event), LOSS, run, 0, True)

    def _put_record(self, record: Record, run: int = 0, flags: int = 0) -> int:
        packed = pack_record(record)
        # A finalizer can run on the writer thread, which must not wait for itself. It can also block that
        # thread on a lock that the caller holds, so a record spills to the heap if the ring stalls.
        force = unpatched_thread.get_ident() == self.writer_thread_id
        while (status := self._ring.put_record(packed, record[KIND], run, flags, force)) == FULL:
            if force:
                raise MemoryError
            force = not self._wait_for_progress()
        return status

    def _wait_for_progress(self) -> bool:
        """Wait until the writer thread releases space. Return False if it has stalled."""
        ring = self._ring
        released, deadline = ring.released_position, get_monotonic_ns() + _STALL_TIMEOUT_NS
        while ring.is_accepting and released == ring.released_position < ring.position:
            if get_monotonic_ns() > deadline:
                return False
            sleep_unpatched(POLL_INTERVAL_SECONDS)
        return True


def create_loss_event(run: int, start: int, count: int, reason: str) -> Event:
    header_fields = EventContext().pack(), OperationInfo("", "").pack(), b""
    payloads = pack_record(count), pack_record(reason[:_MAX_REASON_LENGTH])
    return Event((LOSS, run, *header_fields, start, 0, 0, *payloads))


def _compute_event_times(ring: Ring, start: int) -> tuple[int, int]:
    """Return an event's START and DURATION fields, computed as the native ring computes them."""
    start = max(start, ring.epoch)
    return start - ring.epoch, max(get_monotonic_ns() - start, 0)
