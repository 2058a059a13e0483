"""The background thread that recovers, compacts, redacts and expires the segments of a capture directory."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

from shadowcap._errors import JournalError
from shadowcap._foreign_guards import real_os as os
from shadowcap._journal import files
from shadowcap._journal.concurrency import ThreadContext, WorkerThread, compute_deadline
from shadowcap._journal.format.events import Event
from shadowcap._journal.format.segment_name import SegmentEntry, SegmentState
from shadowcap._journal.read.file_reader import FileReader
from shadowcap._journal.read.frame_reader import RecordBatch
from shadowcap._journal.read.segment_reader import SegmentReader
from shadowcap._journal.read.storage import JOURNAL_SUFFIX, FileSnapshot, LocalStorage
from shadowcap._journal.ring import get_monotonic_ns, get_wall_clock_ns
from shadowcap._journal.segments.compaction import (
    CompactionDeferred,
    TailSampler,
    compact_segment,
    merge_empty_segments,
)
from shadowcap._journal.segments.config import StorageLimits
from shadowcap._journal.segments.directory import (
    DirectoryListing,
    compute_segment_size,
    enforce_retention,
    get_min_free_space,
    rename_segment,
    supersede_segment,
    try_lock_file,
)
from shadowcap._journal.segments.exporter import SegmentExporter, prepare_export
from shadowcap._journal.segments.health_log import HealthLog
from shadowcap._journal.write.retroactive_redaction import (
    JournalRedactor,
    inspect_event,
    passes_prefilter,
    redact_event,
)
from shadowcap._journal.write.rewrite import write_segment

REDACTION_TIMEOUT_SECONDS: Final = 2.0  # spent at exit, which must leave time for the final export
_IDLE_INTERVAL_SECONDS: Final = 10.0
_BUSY_INTERVAL_SECONDS: Final = 0.5
_LOG_TIMEOUT_SECONDS: Final = 0.5
_RING_NAME_PATTERN: Final = re.compile(r"shadowcap-([0-9a-f]{16})\.ring")
_TEMPORARY_NAME_PATTERN: Final = re.compile(r"[0-9a-f]{16}-[0-9]+\.scap\.[0-9a-f]{16}\.part")
_MIN_ORPHAN_AGE_NS: Final = 5 * 10**9  # a new file is briefly unlocked after its creation


def recover_segment(segment_entry: SegmentEntry, listing: DirectoryListing, min_free_space: int = 0) -> None:
    """Seal an open segment whose process has died, including the records left in its ring."""
    directory, name = os.path.dirname(segment_entry.path), segment_entry.name
    with try_lock_file(segment_entry.path) as is_locked:
        segments = listing.refresh().sessions.get(name.session, {}) if is_locked else {}
        if segments.get(name.number) != segment_entry:
            return
        reader = SegmentReader(LocalStorage(directory), segments, {}).get_segment(name.number)
        if reader is None:  # unreadable; retention will delete it
            rename_segment(segment_entry, name._replace(state=SegmentState.FINAL))
            return
        state = SegmentState.RAW if "keep" in reader.segment else SegmentState.FINAL
        path = write_segment(reader, directory, name._replace(state=state), min_free_space=min_free_space)
        supersede_segment(segment_entry.path, path)
        if name.number == max(segments):
            files.remove_file(reader.snapshot.ring_path)


def remove_orphan_files(listing: DirectoryListing) -> None:
    """Remove the superseded segments, temporary files and rings that a crashed process left behind."""
    current_paths = {entry.path for entry in listing.filter_by_state(*SegmentState)}
    other_names = {path: os.path.basename(path) for path, file in listing.files.items() if not file.segment}
    orphan_paths = [
        path for path, file in listing.files.items() if file.segment and path not in current_paths
    ]
    open_sessions = {entry.name.session for entry in listing.filter_by_state(SegmentState.OPEN)}
    has_recordings = any(
        JOURNAL_SUFFIX in name and not _TEMPORARY_NAME_PATTERN.fullmatch(name)
        for name in other_names.values()
    )
    for path, name in other_names.items():
        session = ring[1] if (ring := _RING_NAME_PATTERN.fullmatch(name)) else None
        is_orphan_ring = (
            ring and session not in open_sessions and (session in listing.sessions or not has_recordings)
        )
        is_old = get_wall_clock_ns() - listing.files[path].modified_ns > _MIN_ORPHAN_AGE_NS
        if is_old and (is_orphan_ring or _TEMPORARY_NAME_PATTERN.fullmatch(name)):
            orphan_paths.append(path)
    for path in orphan_paths:
        with try_lock_file(path) as is_locked:
            if is_locked:
                files.remove_file(path)


class MaintenanceWorker:
    """Runs the maintenance jobs periodically, and owns the exporter and health log threads."""

    def __init__(self, directory: str, session: str, limits: StorageLimits) -> None:
        self.directory, self.session, self.limits = directory, session, limits
        self.has_capacity = True
        self.segment_size = compute_segment_size(limits, limits.disk_budget // 2, 1)
        self.error: str | None = None
        self.cycle_count = 0
        self.health = HealthLog(directory)
        self._worker = WorkerThread(self._run_cycle)
        self.wake = self._worker.wake
        self._listing: DirectoryListing | None = None
        self.exporter = SegmentExporter(
            directory, session, limits, self._worker, self._list_directory, self.health
        )
        self._samplers: dict[str, TailSampler] = defaultdict(partial(TailSampler, self._worker.yield_gil))
        self._errors: list[str] = []
        self._redactor: JournalRedactor | None = None
        self._has_deferred_work = False

    def start(self, context: ThreadContext) -> None:
        with suppress(JournalError):  # the exporter will report it
            prepare_export(self.limits)
        try:
            self.health.worker.start(context)
            self._worker.start(context)
            if self.limits.export_to:
                self.exporter.worker.start(context)
        except RuntimeError as error:
            self.error = f"cannot start a thread: {error}"

    def stop(self, redactor: JournalRedactor | None, deadline: int) -> None:
        """Run a final cycle and export until `deadline`. `redactor` is applied to this session's segments."""
        self._redactor = redactor
        self._worker.stop(deadline)
        self.exporter.worker.stop(deadline)
        self.health.worker.stop(compute_deadline(_LOG_TIMEOUT_SECONDS))

    def _run_cycle(self) -> float:
        self._errors, self._has_deferred_work = [], False
        for job in (
            self._recover_segments,
            self._compact_segments,
            self._redact_segments,
            self._merge_segments,
            self._enforce_retention,
        ):
            self._try_job(job)
        self.error = self._errors[0] if self._errors else None
        self.health.report_status("segment maintenance", self.error)
        self.cycle_count += 1
        if not self._worker.is_stopping:
            self.exporter.worker.wake()
        return (
            _BUSY_INTERVAL_SECONDS
            if self._has_deferred_work or not self.has_capacity
            else _IDLE_INTERVAL_SECONDS
        )

    def _try_job(self, job: Callable[[], None]) -> bool:
        try:
            job()
            return True
        except CompactionDeferred:
            self._has_deferred_work = True
        except Exception as error:
            self._errors.append(f"cannot maintain {self.directory}: {files.describe_error(error)}")
        return False

    def _list_directory(self) -> DirectoryListing:
        self._listing = listing = DirectoryListing(self.directory, self._listing)
        return listing

    def _get_min_free_space(self) -> int:
        return get_min_free_space(self.directory, self.limits)

    def _recover_segments(self) -> None:
        listing = self._list_directory()
        remove_orphan_files(listing)
        for segment_entry in listing.filter_by_state(SegmentState.OPEN):
            self._try_job(partial(recover_segment, segment_entry, listing, self._get_min_free_space()))

    def _compact_segments(self) -> None:
        pending, blocked_sessions = self._list_directory().filter_owned(self.session, SegmentState.RAW), set()
        for segment_entry in pending:
            session = segment_entry.name.session
            if session not in blocked_sessions and not self._try_job(
                partial(self._compact_segment, segment_entry)
            ):
                blocked_sessions.add(session)
        for session in self._samplers.keys() - blocked_sessions - {self.session}:
            del self._samplers[session]

    def _compact_segment(self, segment_entry: SegmentEntry) -> None:
        session = segment_entry.name.session
        is_live = session == self.session and not self._worker.is_stopping
        with try_lock_file(segment_entry.path) as is_locked:
            if not is_locked:
                raise CompactionDeferred
            compact_segment(
                segment_entry,
                self._list_directory(),
                self._samplers[session],
                is_live=is_live,
                min_free_space=self._get_min_free_space(),
            )
        self._enforce_retention()
        self.exporter.worker.wake()

    def _redact_segments(self) -> None:
        """Redact secrets that were identified late from this session's segments, newest first."""
        redactor, self._redactor = self._redactor, None
        if redactor:
            deadline = compute_deadline(REDACTION_TIMEOUT_SECONDS)
            for segment_entry in reversed(self._list_directory().sessions.get(self.session, {}).values()):
                if get_monotonic_ns() < deadline:
                    self._try_job(partial(self._redact_segment, redactor, segment_entry, deadline))

    def _redact_segment(self, redactor: JournalRedactor, segment_entry: SegmentEntry, deadline: int) -> None:
        reader = FileReader(FileSnapshot(segment_entry.path, keep_open=True, include_ring=False))
        if passes_prefilter(redactor, reader):
            return
        match_count = 0
        for events in reader.iter_event_batches():
            match_count += sum(inspect_event(redactor, reader, event) for event in events)
            if get_monotonic_ns() >= deadline:
                break

        def redact_batch(batch: RecordBatch) -> list[Event]:
            return [redact_event(redactor, reader, event) for event in reader.read_events(batch)]

        if reader.index and match_count:
            supersede_segment(
                segment_entry.path, write_segment(reader, self.directory, segment_entry.name, redact_batch)
            )

    def _merge_segments(self) -> None:
        if self.session in self._samplers:
            merge_empty_segments(
                self._list_directory(),
                self.session,
                SegmentState.SENT if self.limits.export_to else SegmentState.FINAL,
            )

    def _enforce_retention(self) -> None:
        self.has_capacity, self.segment_size = enforce_retention(self._list_directory(), self.limits)
