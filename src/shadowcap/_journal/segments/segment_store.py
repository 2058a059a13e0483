"""The storage of one process's capture, and its interface to the recorder."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from types import MappingProxyType
from typing import Final

from shadowcap._foreign_guards import real_os as os
from shadowcap._interrupts import is_interrupt
from shadowcap._journal import concurrency, files, ring_file
from shadowcap._journal.concurrency import ThreadContext, compute_deadline, wait_until
from shadowcap._journal.format.frames import JournalHeader
from shadowcap._journal.ring import (
    MAX_RING_BYTES,
    MIN_RING_BYTES,
    Ring,
    generate_random_id,
    get_address,
    get_monotonic_ns,
    get_wall_clock_ns,
    push_call,
)
from shadowcap._journal.segments.config import StorageLimits, StorageStatistics
from shadowcap._journal.segments.drop_policy import DropPolicy
from shadowcap._journal.segments.health_log import logger
from shadowcap._journal.segments.maintenance import MaintenanceWorker
from shadowcap._journal.segments.segment_writer import SegmentWriter
from shadowcap._journal.segments.shared_checkpoint import SharedCallCheckpoint
from shadowcap._journal.write.producer import RingProducer
from shadowcap._journal.write.retroactive_redaction import JournalRedactor
from shadowcap._journal.write.writer import create_journal_header

_OPEN_TIMEOUT_SECONDS: Final = 0.1  # delays the request that produces the first event
DISK_TIMEOUT_SECONDS: Final = 3.0
CLOSE_TIMEOUT_SECONDS: Final = 10.0  # includes the final compaction and export


class SegmentStore:
    """The capture counterpart of `JournalWriter`. A disk error neither raises nor delays an event."""

    def __init__(
        self,
        directory: str,
        limits: StorageLimits,
        *,
        artifacts: Callable[[], dict[str, str]],
        parent: "SegmentStore | None" = None,
        thread_context: ThreadContext = nullcontext,
    ) -> None:
        """`parent` is the store of the parent process, after a fork. Threads run inside `thread_context`."""
        if not MIN_RING_BYTES <= limits.buffer_size <= MAX_RING_BYTES:
            raise ValueError(
                f"buffer_size must be from {MIN_RING_BYTES} to {MAX_RING_BYTES} bytes, "
                f"not {limits.buffer_size}"
            )
        session_id, memory = generate_random_id(), ring_file.map_memory(limits.buffer_size)
        self.path = os.path.abspath(directory)
        self.session = files.format_session_id(session_id)
        self.push = push_call
        self.ring = Ring(memory, session_id, get_address)
        self._start_time_ns: int = get_wall_clock_ns() - (get_monotonic_ns() - self.ring.epoch)
        self._checkpoint: SharedCallCheckpoint = (
            self._inherit_checkpoint(parent) if parent else SharedCallCheckpoint()
        )
        self._get_artifacts, self._cached_artifacts = artifacts, artifacts()
        self._drop_policy = DropPolicy(self.ring, limits.buffer_size, self._checkpoint)
        producer = RingProducer(self.ring, self._drop_policy)
        self.append = producer.append
        self.record_drop = producer.record_drop
        self._maintenance = MaintenanceWorker(self.path, self.session, limits)
        self._segment_writer: SegmentWriter = SegmentWriter(
            self.ring, memory, self._drop_policy, self._checkpoint, self._maintenance, self._create_header
        )
        self.ring.wake_threshold = min(self.ring.wake_threshold, self._maintenance.segment_size)
        self._start_threads(thread_context)

    def wait_until_open(self, *, is_forked: bool) -> None:
        """Wait, for at most `_OPEN_TIMEOUT_SECONDS`, until an event would survive a crash."""
        deadline, segment_writer = compute_deadline(_OPEN_TIMEOUT_SECONDS), self._segment_writer
        wait_until(
            lambda: segment_writer.segment_count or segment_writer.step_count or segment_writer.has_finished,
            deadline,
        )
        # A process that is forked for a single job would otherwise exit before recovering its predecessor.
        if is_forked:
            wait_until(lambda: self._maintenance.cycle_count or segment_writer.has_finished, deadline)

    def set_before_write(self, callback: Callable[[], None]) -> None:
        """Register `callback` to run on the writer thread before each write, several times a second."""
        self._segment_writer.before_write = callback

    def get_statistics(self) -> StorageStatistics:
        drops = self._drop_policy.drops
        reasons, accepted = dict(drops.reasons), self.ring.event_count - drops.queued_loss_count
        return StorageStatistics(
            accepted=accepted,
            durable=min(
                max(accepted - (self.ring.event_count - self._segment_writer.drained_count), 0), accepted
            ),
            dropped=sum(reasons.values()),
            drop_reasons=MappingProxyType(reasons),
            segments=self._segment_writer.segment_count,
            evicted=self._checkpoint.evicted_count,
            last_error=self._segment_writer.error,
            maintenance_error=self._maintenance.error,
            exporter=self._maintenance.exporter.statistics,
        )

    def flush(self) -> None:
        """Wait until all events so far are synced to disk, a write fails, or the timeout expires."""
        segment_writer = self._segment_writer
        if not self.ring.is_accepting:
            return
        segment_writer.syncs_requested = requested = segment_writer.syncs_requested + 1
        # The current step may have started before the disk recovered, so wait for the next one too.
        retry_step = segment_writer.step_count + 2
        self.ring.wake_writer()
        wait_until(
            lambda: (
                segment_writer.syncs_completed >= requested
                or segment_writer.has_finished
                or (segment_writer.error and segment_writer.step_count >= retry_step)
            ),
            compute_deadline(DISK_TIMEOUT_SECONDS),
        )

    def close(self, redactor: JournalRedactor | None = None) -> None:
        """Seal the last segment, then compact and export. A later process completes any unfinished work."""
        if not self.ring.is_accepting:
            return
        deadline = compute_deadline(CLOSE_TIMEOUT_SECONDS)
        self.ring.close()
        is_sealed = wait_until(
            lambda: self._segment_writer.has_finished, compute_deadline(DISK_TIMEOUT_SECONDS)
        )
        self._maintenance.stop(redactor, deadline if is_sealed else get_monotonic_ns())

    def _inherit_checkpoint(self, parent: "SegmentStore") -> SharedCallCheckpoint:
        """Copy the checkpoint and clock of `parent`, so that its shared calls precede the new events."""
        self.ring.epoch, self._start_time_ns = parent.ring.epoch, parent._start_time_ns
        if parent.ring.is_inherited:
            parent.ring.detach()
            parent._segment_writer.memory.close()
        return SharedCallCheckpoint(parent._checkpoint.events)

    def _start_threads(self, context: ThreadContext) -> None:
        try:
            concurrency.start_thread_in_context(
                partial(self._segment_writer.run_loop, partial(self._maintenance.start, context)), context
            )
        except BaseException as error:
            if isinstance(error, RuntimeError) and not is_interrupt(error):
                self._segment_writer.error = f"cannot start the writer: {error}"
                self._segment_writer.has_finished = True
                logger.warning("capture into %s: %s", self.path, self._segment_writer.error)
                return
            self.ring.close()  # the caller never receives this object, so its threads must end
            self._maintenance.stop(None, get_monotonic_ns())
            raise

    def _create_header(self) -> JournalHeader:
        with suppress(Exception):  # the application may be importing modules concurrently
            if self._segment_writer.segment_count:
                self._cached_artifacts = self._get_artifacts()
        header = create_journal_header(self.session, self._cached_artifacts, "")
        header["started"] = self._start_time_ns
        return header
