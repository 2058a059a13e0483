"""Allocates the ring's memory, mirrors it to a file, and recovers unflushed records from that file."""

import mmap
import struct
from contextlib import suppress
from typing import Final, NamedTuple

from shadowcap._foreign_guards import real_os as os
from shadowcap._journal import files
from shadowcap._journal.ring import (
    MAX_RING_BYTES,
    MIN_RING_BYTES,
    RING_HEADER_BYTES,
    RecordRange,
    Ring,
    is_network_file,
    read_records,
)

_HEADER_STRUCT: Final = struct.Struct("<8sQQQQ")
_IDENTITY_BYTES: Final = 24  # the magic number, the session and the capacity


class RingFile:
    """A mirror of the ring that survives a crash. Damage to it loses nothing while the process is alive."""

    def __init__(self, path: str, ring: Ring, memory: mmap.mmap) -> None:
        self._path = path
        self._ring = ring
        self._identity, self._size = memory[:_IDENTITY_BYTES], len(memory)
        self._inode = 0
        self._is_supported = True

    def ensure_mapped(self, min_free_space: int = 0) -> None:
        """Create the file, unless it is intact or on a network file system. Raises OSError."""
        if not self._is_supported or self._is_intact():
            return
        self._ring.set_mirror(None)
        files.remove_file(self._path)
        try:
            with files.create_locked_file(self._path) as file:
                file.min_free_space = min_free_space
                self._is_supported = not is_network_file(file)
                if self._is_supported:
                    file.allocate(self._size)
                    self._inode = os.fstat(file.fileno()).st_ino
                    self._ring.set_mirror(mmap.mmap(file.fileno(), self._size))
        except ValueError as error:  # from mmap
            raise OSError(f"{self._path} was truncated before it was mapped") from error
        finally:
            if not self._ring.is_mirrored:
                files.remove_file(self._path)

    def _is_intact(self) -> bool:
        with suppress(FileNotFoundError), files.open_for_reading(self._path) as file:
            status = os.fstat(file.fileno())
            is_same_file = (status.st_ino, status.st_size) == (self._inode, self._size)
            return is_same_file and self._ring.is_mirrored and file.read(_IDENTITY_BYTES) == self._identity
        return False


def map_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, RING_HEADER_BYTES + size, flags=mmap.MAP_PRIVATE)


def read_image(path: str) -> bytes | None:
    """Return the contents of the ring file at `path`, or None if it cannot be read."""
    try:
        with files.open_for_reading(path) as file:
            return file.read(min(os.fstat(file.fileno()).st_size, RING_HEADER_BYTES + MAX_RING_BYTES))
    except OSError:
        return None


class UnflushedRecords(NamedTuple):
    """The records that are in a ring file but not in the journal."""

    record_ranges: list[RecordRange]
    is_overwritten: bool = False  # records between the journal's last frame and the ring's tail are lost
    is_damaged: bool = False


def read_unflushed_records(image: bytes, session: int, position: int) -> UnflushedRecords:
    """Return the records in the ring file contents `image`, starting at `position`."""
    if len(image) < RING_HEADER_BYTES + MIN_RING_BYTES:
        return UnflushedRecords([], is_damaged=True)
    magic, image_session, capacity, head, tail = _HEADER_STRUCT.unpack_from(image)
    if (magic, image_session, capacity) != (b"SCAPRING", session, len(image) - RING_HEADER_BYTES):
        return UnflushedRecords([], is_damaged=True)
    record_ranges, end = _read_record_ranges(image, session, position)
    is_overwritten = end < tail
    if is_overwritten:
        later_ranges, end = _read_record_ranges(image, session, tail)
        record_ranges += later_ranges
    return UnflushedRecords(record_ranges, is_overwritten, is_damaged=end < head)


def _read_record_ranges(image: bytes, session: int, start: int) -> tuple[list[RecordRange], int]:
    record_ranges: list[RecordRange] = []
    while True:
        # Entry checksums determine the end. The head position is only used to detect missing entries.
        records, end, summary = read_records(image, session, start, start + len(image))
        if not records:
            return record_ranges, start
        record_ranges.append((records, summary, start, end))
        start = end
