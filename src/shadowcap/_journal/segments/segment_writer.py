"""The capture's writer thread, which drains the ring into rotating segments and retries after any error."""

from collections.abc import Callable
from mmap import mmap
from typing import Final, NamedTuple

from shadowcap._foreign_guards import real_os as os
from shadowcap._journal import files, ring_file
from shadowcap._journal.concurrency import sleep_unpatched
from shadowcap._journal.format import frames
from shadowcap._journal.format.events import Event
from shadowcap._journal.format.frames import JournalHeader, SegmentInfo
from shadowcap._journal.format.segment_name import MAX_NAME_RANGES, SegmentName, SegmentState
from shadowcap._journal.ring import Ring, generate_random_id, get_monotonic_ns
from shadowcap._journal.segments.directory import get_min_free_space, has_too_many_orphan_rings
from shadowcap._journal.segments.drop_policy import DropPolicy, DropSnapshot
from shadowcap._journal.segments.maintenance import MaintenanceWorker
from shadowcap._journal.segments.shared_checkpoint import SharedCallCheckpoint
from shadowcap._journal.write.frame_writer import FrameWriter
from shadowcap._journal.write.rewrite import FrameBuilder

_MAX_RAW_EVENTS: Final = 250_000  # bounds the memory of compaction, which grows with the number of runs
_IDLE_TIMEOUT_MILLISECONDS: Final = 250
_RETRY_DELAY_SECONDS: Final = 0.02
_MAX_BACKOFF_STEPS: Final = 12
_CHECKPOINT_INTERVAL_BYTES: Final = 2 << 20  # bounds how far back a reader searches for shared events
_INTERVAL_TO_CHECKPOINT_RATIO: Final = 8


class SegmentFile:
    """The segment that is currently being written."""

    def __init__(
        self, directory: str, header: JournalHeader, checkpoint_events: list[Event], min_free_space: int
    ) -> None:
        """Create the file under a temporary name, and rename it once it has its header and checkpoint."""
        self._name = SegmentName(header["session"], header["segment"]["number"])
        self._state = SegmentState.RAW if "keep" in header["segment"] else SegmentState.FINAL
        self.path = os.path.join(directory, str(self._name))
        self.drained_count = 0  # events
        self._first_event_ns: int | None = None
        temporary_path = files.get_temporary_path(self.path, generate_random_id())
        self._file = files.create_locked_file(temporary_path)
        self._file.min_free_space = min_free_space
        files.locked_files.add(self._file)
        try:
            self.frame_writer = FrameWriter(self._file, int(header["session"], 16), catalog=True)
            self.frame_writer.write_header(header)
            self.write_checkpoint(checkpoint_events, header["segment"]["position"])
            os.rename(temporary_path, self.path)
        except BaseException:
            self.close()
            files.remove_file(temporary_path)
            raise
        self._initial_size = self.frame_writer.size

    @property
    def is_intact(self) -> bool:
        return files.is_file_at_path(self._file, self.path) and self.frame_writer.is_intact()

    def set_min_free_space(self, size: int) -> None:
        self._file.min_free_space = size

    def needs_rotation(self, max_size: int, max_age: float) -> bool:
        """Return whether a size or age limit is reached. A segment without events never rotates."""
        if self.frame_writer.size == self._initial_size:
            return False
        self._first_event_ns = self._first_event_ns or get_monotonic_ns()
        if self._state is SegmentState.RAW and self.drained_count >= _MAX_RAW_EVENTS:
            return True
        return (
            self.frame_writer.size - self._initial_size >= max_size
            or get_monotonic_ns() - self._first_event_ns >= max_age * 1e9
        )

    def drain_ring(self, ring: Ring, memory: mmap, stop: int) -> None:
        previous_count = self.frame_writer.event_count
        try:
            self.frame_writer.drain_ring(ring, memory, stop)
        finally:
            self.drained_count += self.frame_writer.event_count - previous_count

    def write_checkpoint(self, events: list[Event], position: int) -> None:
        frame_builder = FrameBuilder(self.frame_writer)
        frame_builder.add_events(events, position, position, frames.CONTAINS_CHECKPOINT)
        frame_builder.flush()

    def sync_file(self) -> None:
        files.sync_file(self._file)
        files.sync_directory(self.path)

    def finalize(self, *, is_continued: bool) -> None:
        """Write the footer and rename the file. On error it is left unlocked, for crash recovery."""
        try:
            self.frame_writer.write_footer(0, continued=is_continued)
            files.sync_file(self._file)
            self._rename_to_state(self._state)
            files.sync_directory(self.path)
        finally:
            self.close()

    def close_damaged(self) -> None:
        """Close a segment that was damaged or deleted. Its name then limits the damage to its own runs."""
        try:
            if files.is_file_at_path(self._file, self.path):
                self._rename_to_state(SegmentState.FINAL)
        finally:
            self.close()

    def _rename_to_state(self, state: SegmentState) -> None:
        name = self._name._replace(state=state, run_ranges=self.frame_writer.get_run_ranges(MAX_NAME_RANGES))
        os.rename(self.path, os.path.join(os.path.dirname(self.path), str(name)))

    def close(self) -> None:
        files.close_file(self._file)


class _CheckpointState(NamedTuple):
    """The ring position and the shared event counts when the last checkpoint was taken."""

    position: int
    added_count: int
    dropped_count: int


class _Boundary(NamedTuple):
    """A position between two events at which a segment can begin or a checkpoint can be written."""

    state: _CheckpointState
    checkpoint_events: list[Event]
    drop_snapshot: DropSnapshot


class SegmentWriter:
    """Writes, checkpoints and rotates segments. `run_loop()` is the body of the writer thread."""

    def __init__(
        self,
        ring: Ring,
        memory: mmap,
        drop_policy: DropPolicy,
        checkpoint: SharedCallCheckpoint,
        maintenance: MaintenanceWorker,
        create_header: Callable[[], JournalHeader],
    ) -> None:
        self.error: str | None = None
        self.step_count = 0  # completed steps, including failed ones
        self.segment_count = 0
        self.syncs_requested = self.syncs_completed = 0
        self.has_finished = False
        self.before_write: Callable[[], None] = lambda: None
        self._ring, self.memory = ring, memory
        self._drop_policy = drop_policy
        self._checkpoint = checkpoint
        self._maintenance = maintenance
        self._create_header = create_header
        self._segment: SegmentFile | None = None
        self._drained_before = self._events_before = self._failure_count = 0
        self._reserved_bytes = self._min_free_space = (
            0  # free bytes required for any write, and for new events
        )
        self._checkpoint_state = _CheckpointState(0, 0, 0)
        self._ring_path = files.get_ring_path(
            os.path.join(maintenance.directory, ""), int(maintenance.session, 16)
        )
        self._ring_file = ring_file.RingFile(self._ring_path, ring, memory)

    @property
    def drained_count(self) -> int:
        """The number of the ring's events that have been written to segments."""
        return self._drained_before + (segment.drained_count if (segment := self._segment) else 0)

    def run_loop(self, start_other_threads: Callable[[], None]) -> None:
        try:
            self._try_step(self._write_step)
            start_other_threads()
            while self._ring.is_accepting:
                if not self._try_step(self._write_step):
                    self._back_off()
                elif not self._needs_rotation():
                    self._ring.wait(
                        min(_IDLE_TIMEOUT_MILLISECONDS, int(self._maintenance.limits.segment_age * 500) + 1)
                    )
            self._try_step(self._finalize_last_segment)
        finally:
            if self._segment:
                self._segment.close()
            self._ring.detach()
            self.memory.close()
            self.has_finished = True

    def _back_off(self) -> None:
        """Delay the retry, since each one recompresses the ring. A flush or a close ends the delay."""
        requested = self.syncs_requested
        for _ in range(min(self._failure_count, _MAX_BACKOFF_STEPS)):
            if self._ring.is_accepting and requested == self.syncs_requested:
                sleep_unpatched(_RETRY_DELAY_SECONDS)

    def _try_step(self, step: Callable[[], None]) -> bool:
        try:
            step()
            self.error, self._failure_count = None, 0
        except Exception as error:
            self._failure_count += 1
            self.error = f"cannot write in {self._maintenance.directory}: {files.describe_error(error)}"
        self._maintenance.health.report_status("writing", self.error)
        self.step_count += 1
        return self.error is None

    def _write_step(self) -> None:
        requested = self.syncs_requested
        self.before_write()
        self._checkpoint.prune_if_needed()
        segment = self._ensure_segment()
        if not self._maintenance.has_capacity:
            raise OSError("the disk budget is exhausted by segments awaiting compaction or export")
        if self._needs_rotation():
            segment = self._rotate_segment(segment)
        elif self._needs_checkpoint():
            self._write_events(segment, boundary := self._create_boundary())
            segment.write_checkpoint(boundary.checkpoint_events, boundary.state.position)
            self._checkpoint_state = boundary.state
        self._write_events(segment)
        if requested > self.syncs_completed:
            segment.sync_file()
            self.syncs_completed = requested

    def _finalize_last_segment(self) -> None:
        segment = self._ensure_segment()
        segment.set_min_free_space(self._reserved_bytes)
        self._write_events(segment)
        segment.finalize(is_continued=False)
        files.remove_file(self._ring_path)

    def _write_events(self, segment: SegmentFile, boundary: _Boundary | None = None) -> None:
        """Drain the ring up to `boundary`, or completely, and write the pending LOSS events.

        The drops are snapshotted first, so that no LOSS is in a segment that expires before its run's start.
        """
        drop_snapshot, stop = (
            (boundary.drop_snapshot, boundary.state.position)
            if boundary
            else (self._drop_policy.drops.take_snapshot(), self._ring.position)
        )
        segment.drain_ring(self._ring, self.memory, stop)
        self._drop_policy.drops.write_pending(segment.frame_writer, stop, drop_snapshot)

    def _needs_rotation(self) -> bool:
        segment, maintenance = self._segment, self._maintenance
        return segment is not None and segment.needs_rotation(
            maintenance.segment_size, maintenance.limits.segment_age
        )

    def _needs_checkpoint(self) -> bool:
        position, added_count, dropped_count = self._checkpoint_state
        interval_bytes = max(
            _CHECKPOINT_INTERVAL_BYTES, _INTERVAL_TO_CHECKPOINT_RATIO * self._checkpoint.size
        )
        is_interval_elapsed = (
            added_count != self._checkpoint.added_count and self._ring.position - position >= interval_bytes
        )
        return is_interval_elapsed or dropped_count != self._drop_policy.dropped_shared_count

    def _create_boundary(self) -> _Boundary:
        counts = self._checkpoint.added_count, self._drop_policy.dropped_shared_count
        self._checkpoint.prune_events()
        drop_snapshot, position = self._drop_policy.drops.take_snapshot(), self._ring.start_segment()
        return _Boundary(_CheckpointState(position, *counts), self._checkpoint.events.copy(), drop_snapshot)

    def _rotate_segment(self, old_segment: SegmentFile) -> SegmentFile:
        self._write_events(old_segment, boundary := self._create_boundary())
        if boundary.state.dropped_count != self._checkpoint_state.dropped_count:
            old_segment.write_checkpoint(boundary.checkpoint_events, boundary.state.position)
            self._checkpoint_state = boundary.state
        new_segment = self._open_segment(boundary)  # first, so that an open segment always owns the ring
        try:
            old_segment.set_min_free_space(self._reserved_bytes)
            old_segment.finalize(is_continued=True)
        finally:
            self._maintenance.wake()
        return new_segment

    def _ensure_segment(self) -> SegmentFile:
        old_segment = self._segment
        if old_segment and old_segment.is_intact:
            self._map_ring()
            return old_segment
        new_segment = self._open_segment(self._create_boundary())
        if old_segment:
            old_segment.close_damaged()
        return new_segment

    def _open_segment(self, boundary: _Boundary) -> SegmentFile:
        directory, old_segment, limits = self._maintenance.directory, self._segment, self._maintenance.limits
        os.makedirs(directory, mode=0o700, exist_ok=True)
        if not self.segment_count and has_too_many_orphan_rings(directory, limits):
            raise OSError("the disk budget is exhausted by the ring files of dead processes")
        self._reserved_bytes = get_min_free_space(directory, limits)
        # New events need an extra margin, so that sealing and compaction, which frees space, can still write.
        self._min_free_space = self._reserved_bytes + min(self._reserved_bytes // 4, limits.segment_size)
        self._map_ring()
        segment_fields: SegmentInfo = {
            "number": self.segment_count + 1,
            "position": self._ring.released_position,
            "events_before": self._events_before
            + (old_segment.frame_writer.event_count if old_segment else 0),
            "previous": old_segment.frame_writer.get_run_ranges(MAX_NAME_RANGES) if old_segment else (),
        }
        if limits.keep_failed or limits.keep_slower_than is not None:
            segment_fields["keep"] = {"failed": limits.keep_failed, "slower_than": limits.keep_slower_than}
        header = self._create_header()
        header["ring"] = "mapped" if self._ring.is_mirrored else "memory"
        header["segment"] = segment_fields
        new_segment = SegmentFile(directory, header, boundary.checkpoint_events, self._min_free_space)
        self._segment, self._drained_before = new_segment, self.drained_count
        self.segment_count, self._events_before = segment_fields["number"], segment_fields["events_before"]
        self._checkpoint_state = boundary.state
        return new_segment

    def _map_ring(self) -> None:
        """Events still reach the segment without the ring file, so its failure is only logged."""
        error = None
        try:
            self._ring_file.ensure_mapped(self._min_free_space)
        except OSError as failure:
            error = (
                f"{files.describe_error(failure)}; until then, killing the process loses its latest events"
            )
        self._maintenance.health.report_status("creating the ring file", error)
