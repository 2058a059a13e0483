"""Lists, locks, renames and expires the segments of a capture directory that several processes share."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from heapq import merge
from io import FileIO
from itertools import takewhile
from typing import Final, NamedTuple

from shadowcap._foreign_guards import real_os as os
from shadowcap._journal import files
from shadowcap._journal.format.segment_name import (
    SegmentEntry,
    SegmentName,
    SegmentState,
    group_entries_by_session,
)
from shadowcap._journal.segments.config import StorageLimits


class ListedFile(NamedTuple):
    """A file in a `DirectoryListing`. `segment` is None unless its name is a segment name."""

    size: int
    modified_ns: int  # Unix time
    segment: SegmentEntry | None


class DirectoryListing:
    """A snapshot of the files in a capture directory."""

    def __init__(self, directory: str, previous_listing: "DirectoryListing | None" = None) -> None:
        """Sealed segments that are in `previous_listing` are reused without another `stat` call."""
        self.directory = directory
        self.files: dict[str, ListedFile] = {}  # by path
        with suppress(FileNotFoundError, NotADirectoryError):
            # Listed twice, since one listing can miss a file that is being renamed.
            for name in {*os.listdir(directory), *os.listdir(directory)}:
                path = f"{directory}/{name}"
                previous_file = previous_listing and previous_listing.files.get(path)
                if (
                    previous_file
                    and previous_file.segment
                    and previous_file.segment.name.state is not SegmentState.OPEN
                ):
                    self.files[path] = previous_file
                else:
                    self._add_file(path, name)
        self.sessions = group_entries_by_session(file.segment for file in self.files.values() if file.segment)

    def refresh(self) -> "DirectoryListing":
        return DirectoryListing(self.directory, self)

    def _add_file(self, path: str, name: str) -> None:
        with suppress(FileNotFoundError):
            status, segment_name = os.stat(path), SegmentName.parse(name)
            self.files[path] = ListedFile(
                status.st_size, status.st_mtime_ns, segment_name and SegmentEntry(segment_name, path)
            )

    def filter_by_state(self, *states: SegmentState) -> list[SegmentEntry]:
        return [
            entry
            for entries in self.sessions.values()
            for entry in entries.values()
            if entry.name.state in states
        ]

    def filter_owned(self, session: str, state: SegmentState) -> list[SegmentEntry]:
        """Return the segments in `state` that belong to `session` or to a process that has exited."""
        active_sessions = {
            entry.name.session for entry in self.filter_by_state(SegmentState.OPEN) if is_in_use(entry.path)
        } - {session}
        return [entry for entry in self.filter_by_state(state) if entry.name.session not in active_sessions]


def is_in_use(path: str) -> bool:
    try:
        with files.open_for_reading(path) as file:
            return files.is_being_written(file)
    except FileNotFoundError:  # another process has just renamed it
        return True


@contextmanager
def try_lock_file(path: str) -> Iterator[bool]:
    """Try to lock `path` exclusively for the block, without waiting. Yield whether that succeeded."""
    try:
        file = FileIO(path, "r+")  # NFS locks only a file that is open for writing
    except FileNotFoundError:
        yield False
        return
    files.locked_files.add(file)
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield files.is_file_at_path(file, path)
    finally:
        files.close_file(file)


def rename_segment(segment_entry: SegmentEntry, name: SegmentName) -> SegmentEntry:
    path = os.path.join(os.path.dirname(segment_entry.path), str(name))
    os.rename(segment_entry.path, path)
    return SegmentEntry(name, path)


def supersede_segment(old_path: str, new_path: str) -> None:
    """Remove `old_path`, and copy its modification time, which determines expiry, to `new_path`."""
    with suppress(FileNotFoundError):
        status = os.stat(old_path)
        os.utime(new_path, ns=(status.st_atime_ns, status.st_mtime_ns))
        if old_path != new_path:
            os.unlink(old_path)


MAX_FILE_COUNT: Final = 20_000  # bounds the cost of a directory listing
_MAX_DEFAULT_RESERVE_BYTES: Final = 1 << 30
_MIN_ORPHAN_RING_LIMIT: Final = 8
_OPEN_SEGMENT_BUDGET_DIVISOR: Final = 4  # open segments may use a quarter of the budget in total


class RetentionResult(NamedTuple):
    """Whether the directory has space for more events, and the size at which segments should now rotate."""

    has_capacity: bool
    segment_size: int


def compute_segment_size(limits: StorageLimits, capacity: int, writer_count: int) -> int:
    return max(min(limits.segment_size, capacity // (_OPEN_SEGMENT_BUDGET_DIVISOR * max(writer_count, 1))), 1)


def get_min_free_space(directory: str, limits: StorageLimits) -> int:
    """Return the bytes to keep free on the volume: by default a tenth of its size, up to 1 GiB."""
    if limits.min_free_space is not None:
        return limits.min_free_space
    volume = os.statvfs(directory)
    return min(volume.f_blocks * volume.f_frsize // 10, _MAX_DEFAULT_RESERVE_BYTES)


def has_too_many_orphan_rings(directory: str, limits: StorageLimits) -> bool:
    """Return whether dead processes' rings accumulate faster than crash recovery removes them."""
    max_count = max(limits.disk_budget // 2 // limits.buffer_size, _MIN_ORPHAN_RING_LIMIT)
    if sum(name.endswith(".ring") for name in os.listdir(directory)) <= max_count:
        return False
    open_segments = DirectoryListing(directory).filter_by_state(SegmentState.OPEN)
    return sum(not is_in_use(entry.path) for entry in open_segments) > max_count


def enforce_retention(listing: DirectoryListing, limits: StorageLimits) -> RetentionResult:
    """Delete the oldest segments until the directory is within `limits.disk_budget` and MAX_FILE_COUNT.

    A session's segments are deleted strictly in order, so a partly expired run always lacks its start.
    """
    ring_bytes = sum(file.size for path, file in listing.files.items() if path.endswith(".ring"))
    capacity = max(limits.disk_budget - ring_bytes, limits.disk_budget // 2)
    size = compute_segment_size(limits, capacity, len(listing.filter_by_state(SegmentState.OPEN)))
    used_bytes = sum(
        max(listing.files[path].size, size * (name.state is SegmentState.OPEN))
        for name, path in listing.filter_by_state(*SegmentState)
    )
    # Segments awaiting compaction will shrink, so they must not evict all the already compacted ones.
    backlog = max(
        sum(listing.files[entry.path].size for entry in listing.filter_by_state(SegmentState.RAW))
        - capacity // _OPEN_SEGMENT_BUDGET_DIVISOR,
        0,
    )
    file_count = len(listing.files)
    for _, path in _iter_expirable(listing, limits):
        if used_bytes - backlog <= capacity and file_count <= MAX_FILE_COUNT:
            break
        files.remove_file(path)
        used_bytes, file_count = used_bytes - listing.files[path].size, file_count - 1
    has_pending = (
        listing.filter_by_state(SegmentState.RAW, SegmentState.FINAL)
        if limits.export_to
        else listing.filter_by_state(SegmentState.RAW)
    )
    return RetentionResult((used_bytes <= capacity and file_count <= MAX_FILE_COUNT) or not has_pending, size)


def _iter_expirable(listing: DirectoryListing, limits: StorageLimits) -> Iterator[SegmentEntry]:
    min_state = SegmentState.SENT if limits.export_to else SegmentState.FINAL
    expirable_by_session = (
        takewhile(lambda entry: entry.name.state >= min_state, entries.values())
        for entries in listing.sessions.values()
    )
    return iter(merge(*expirable_by_session, key=lambda entry: listing.files[entry.path].modified_ns))
