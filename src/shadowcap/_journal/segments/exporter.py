"""Uploads sealed segments through fsspec, oldest first, and retries until the destination confirms each."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from io import FileIO
from typing import Any, Final

from shadowcap._config import PAYLOAD_CLASSES
from shadowcap._errors import JournalError
from shadowcap._foreign_guards import real_os as os
from shadowcap._journal import files
from shadowcap._journal.concurrency import WorkerThread, compute_deadline
from shadowcap._journal.format import frames
from shadowcap._journal.format.events import FLAGS, RUN, SHARED, START, Event
from shadowcap._journal.format.segment_name import SegmentEntry, SegmentState
from shadowcap._journal.read.file_reader import FileReader
from shadowcap._journal.read.frame_reader import RecordBatch
from shadowcap._journal.read.storage import (
    FileSnapshot,
    import_fsspec,
    open_filesystem,
    redact_url,
    translate_remote_errors,
)
from shadowcap._journal.ring import get_monotonic_ns, get_wall_clock_ns
from shadowcap._journal.segments.config import ExportStatistics, StorageLimits
from shadowcap._journal.segments.directory import (
    DirectoryListing,
    get_min_free_space,
    rename_segment,
    try_lock_file,
)
from shadowcap._journal.segments.health_log import HealthLog
from shadowcap._journal.write.payload_filter import filter_payloads, mask_event_header
from shadowcap._journal.write.producer import create_loss_event
from shadowcap._journal.write.rewrite import copy_footer, copy_journal, create_temporary_file

INITIAL_RETRY_SECONDS: Final = 0.25
_MAX_RETRY_SECONDS: Final = 60.0
_IDLE_INTERVAL_SECONDS: Final = 10.0
_FILTERED_PAYLOAD_REASON: Final = "its payload is of a class that the policy does not export"


def write_filtered_segment(
    reader: FileReader, file: FileIO, allowed_classes: frozenset[str], yield_gil: Callable[[], None]
) -> None:
    """Copy a segment to `file`, replacing payloads outside `allowed_classes` and recording them as losses."""
    has_filtered_shared = False

    def filter_batch(batch: RecordBatch) -> Iterator[Event]:
        nonlocal has_filtered_shared
        events = reader.read_events(batch)
        filtered_events = [event for event in events if filter_payloads(event, allowed_classes)]
        for event in () if "plain" in allowed_classes else events:
            mask_event_header(event)
        has_filtered_shared |= any(event[FLAGS] & SHARED for event in filtered_events)
        yield from events
        for run, count in Counter(event[RUN] for event in filtered_events if not batch.is_checkpoint).items():
            yield create_loss_event(run, events[-1][START], count, _FILTERED_PAYLOAD_REASON)
        yield_gil()

    frame_writer = copy_journal(reader, file, filter_batch)
    if has_filtered_shared:
        frame_writer.write_lost_range(
            f"a shared event is missing: {_FILTERED_PAYLOAD_REASON}", (frames.CONTAINS_SHARED, 0, 0, 0)
        )
    copy_footer(reader, frame_writer)


def prepare_export(limits: StorageLimits) -> None:
    """Import the fsspec implementation for `limits.export_to`, or raise JournalError. Makes no connection.

    Importing early matters: a child that is forked during another thread's import cannot import that module.
    """
    if limits.export_to:
        with translate_remote_errors(limits.export_to):
            fsspec = import_fsspec(limits.export_to)
            fsspec.get_filesystem_class(fsspec.utils.get_protocol(limits.export_to.rpartition("::")[2]))


class SegmentExporter:
    """Exports finalized segments on a background thread, with exponential backoff after a failure."""

    def __init__(
        self,
        directory: str,
        session: str,
        limits: StorageLimits,
        maintenance_worker: WorkerThread,
        list_directory: Callable[[], DirectoryListing],
        health: HealthLog,
    ) -> None:
        self.statistics = ExportStatistics()
        self.worker = WorkerThread(self._export_all)
        self._directory = directory
        self._session = session
        self._limits = limits
        self._maintenance_worker = maintenance_worker
        self._list_directory = list_directory
        self._health = health
        self._target: tuple[Any, str] | None = None
        self._retry_delay = 0.0
        self._retry_time_ns = 0
        self._unreadable_paths: set[str] = set()

    def _export_all(self) -> float:
        try:
            pending = self._list_directory().filter_owned(self._session, SegmentState.FINAL)
            self._update_statistics(pending=len(pending))
            if get_monotonic_ns() < self._retry_time_ns and not self.worker.is_stopping:
                return max(self._retry_time_ns - get_monotonic_ns(), 0) / 1e9
            skipped_sessions = set()
            for segment_entry in pending:
                with try_lock_file(segment_entry.path) as is_locked:
                    if not is_locked:  # another process is exporting this session's segments
                        skipped_sessions.add(segment_entry.name.session)
                    elif (
                        segment_entry.name.session not in skipped_sessions
                        and segment_entry.path not in self._unreadable_paths
                    ):
                        self._export_segment(segment_entry)
        except Exception as error:
            self._record_failure(error)
            self._target = None
            self._retry_delay = min(self._retry_delay * 2 or INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
            self._retry_time_ns = compute_deadline(self._retry_delay)
            return self._retry_delay
        return _IDLE_INTERVAL_SECONDS

    def _export_segment(self, segment_entry: SegmentEntry) -> None:
        with ExitStack() as stack:
            path = segment_entry.path
            if not self._limits.export_payloads.issuperset(PAYLOAD_CLASSES):
                stem = os.path.join(
                    self._directory, str(segment_entry.name._replace(state=SegmentState.OPEN))
                )
                file, path = stack.enter_context(
                    create_temporary_file(stem, get_min_free_space(self._directory, self._limits))
                )
                try:
                    reader = FileReader(FileSnapshot(segment_entry.path, include_ring=False))
                    stack.callback(reader.clear_caches)
                    write_filtered_segment(reader, file, self._limits.export_payloads, self.worker.yield_gil)
                except JournalError as error:  # neither export it unfiltered nor block later segments
                    self._unreadable_paths.add(segment_entry.path)
                    return self._record_failure(error)
            self._upload_file(path, str(segment_entry.name))
        if self._limits.delete_exported:
            files.remove_file(segment_entry.path)
        else:
            rename_segment(segment_entry, segment_entry.name._replace(state=SegmentState.SENT))
        self._retry_delay, previous = 0.0, self.statistics
        self._update_statistics(
            exported=previous.exported + 1,
            pending=previous.pending - 1,
            last_error=None,
            last_success=get_wall_clock_ns() / 1e9,
        )
        self._maintenance_worker.wake()

    def _upload_file(self, path: str, name: str) -> None:
        url = self._limits.export_to or ""
        filesystem, root = self._target = self._target or open_filesystem(url, self._limits.export_options)
        target, size = f"{root.rstrip('/')}/{name}", os.path.getsize(path)
        with translate_remote_errors(url):
            if getattr(filesystem, "local_file", False):
                os.makedirs(root, mode=0o700, exist_ok=True)
                with suppress(FileExistsError):
                    files.create_locked_file(target).close()  # the copy then has mode 0600
            filesystem.put_file(path, target)
            filesystem.invalidate_cache(target)
            if (stored_size := filesystem.size(target)) != size:
                raise JournalError(f"{redact_url(url)} has {stored_size} of the {size} bytes of {name}")

    def _record_failure(self, error: Exception) -> None:
        self._update_statistics(failures=self.statistics.failures + 1, last_error=files.describe_error(error))

    def _update_statistics(self, **changes: Any) -> None:
        self.statistics = self.statistics._replace(**changes)
        self._health.report_status("export", self.statistics.last_error)
