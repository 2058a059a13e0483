"""File operations for journals: paths, locking, syncing, the free space limit and atomic replacement."""

import errno
import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from typing import TYPE_CHECKING

from shadowcap._foreign_guards import real_os as os
from shadowcap._interrupts import reraise_interrupt
from shadowcap._journal.format.frames import FRAME_HEADER_BYTES, FrameHeader

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class BoundedFile(FileIO):
    """An append-only file that raises ENOSPC rather than leave under `min_free_space` bytes on its volume."""

    min_free_space = 0

    def write(self, data: "ReadableBuffer", /) -> int:
        with self._check_growth(memoryview(data).nbytes):
            return super().write(data)

    def allocate(self, size: int) -> None:
        """Extend an empty file to `size` bytes, and reserve its blocks where the platform can."""
        with self._check_growth(size):
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.fileno(), 0, size)
            else:
                self.truncate(size)

    @contextmanager
    def _check_growth(self, size: int) -> Iterator[None]:
        """Several processes can pass the first check together, so the second one undoes an overshoot."""
        if not self.min_free_space:
            yield
            return
        old_size = self.tell()
        if self._has_free_space(size):
            yield
            if self._has_free_space(0):
                return
            self.truncate(self.seek(old_size))
        raise OSError(
            errno.ENOSPC, f"free disk space would fall below {self.min_free_space} bytes (min_free_space)"
        )

    def _has_free_space(self, size: int) -> bool:
        volume = os.fstatvfs(self.fileno())
        is_unlimited = not volume.f_blocks  # as ramfs and some FUSE file systems report
        return is_unlimited or volume.f_bavail * volume.f_frsize - size >= self.min_free_space


locked_files: set[FileIO] = set()


def _close_inherited_files() -> None:
    # A lock that a forked child retained would make a dead parent's journal appear live.
    while locked_files:
        locked_files.pop().close()


os.register_at_fork(after_in_child=_close_inherited_files)


def format_session_id(session: int) -> str:
    return f"{session:016x}"


def get_ring_path(journal_path: str, session: int) -> str:
    # The name depends only on the session, so the ring is still found after the journal is renamed.
    return os.path.join(os.path.dirname(journal_path), f"shadowcap-{format_session_id(session)}.ring")


def get_temporary_path(journal_path: str, session: int) -> str:
    """Return the path that `session` writes to while another file exists at `journal_path`."""
    return f"{_get_temporary_stem(journal_path)}.{format_session_id(session)}.part"


def find_temporary_files(journal_path: str) -> list[str]:
    """Return the paths of unfinished recordings whose destination was `journal_path`."""
    directory, stem = os.path.split(_get_temporary_stem(os.path.realpath(journal_path)))
    pattern = re.compile(re.escape(stem) + r"\.[0-9a-f]{16}\.part")
    try:
        return sorted(
            os.path.join(directory, name) for name in os.listdir(directory) if pattern.fullmatch(name)
        )
    except OSError:
        return []


def _get_temporary_stem(journal_path: str) -> str:
    directory, name = os.path.split(journal_path)
    while len(os.fsencode(name)) > 230:  # the suffix must fit in a 255-byte file name
        name = name[:-1]
    return os.path.join(directory, name)


def create_locked_file(path: str) -> BoundedFile:
    """Create `path` with mode 0600. `is_being_written()` reports its lock until the file is closed."""
    file = BoundedFile(path, "x+", opener=lambda name, flags: os.open(name, flags, 0o600))
    with suppress(OSError):  # some network file systems have no locks
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def close_file(file: FileIO) -> None:
    locked_files.discard(file)
    with suppress(OSError):  # the file was already synced, or another error is being reported
        file.close()


def open_for_reading(path: str) -> FileIO:
    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
    return FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def is_being_written(file: FileIO) -> bool:
    """Return whether a writer holds the exclusive lock on `file`."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def is_file_at_path(file: FileIO, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


def remove_file(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def sync_file(file: FileIO) -> None:
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's cache
        with suppress(OSError):
            fcntl.fcntl(file, full_sync)
            return
    os.fsync(file)


def sync_directory(path: str) -> None:
    """Sync the directory that contains `path`, so that its entry survives a power loss."""
    try:
        directory = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
    except OSError as error:  # not every directory can be opened or synced
        reraise_interrupt(error)


def replace_journal(temporary_path: str, journal_path: str) -> None:
    """Rename `temporary_path` to `journal_path`.

    If the existing journal is still being written, it is first moved to its own temporary path. Otherwise its
    ring file is removed.
    """
    frame_header, is_live = None, False
    with suppress(OSError), open_for_reading(journal_path) as old_file:
        frame_header = FrameHeader.unpack(old_file.read(FRAME_HEADER_BYTES))
        is_live = is_being_written(old_file)
    if frame_header and is_live:
        with suppress(FileNotFoundError):
            os.rename(journal_path, get_temporary_path(journal_path, frame_header.session))
    os.replace(temporary_path, journal_path)
    if frame_header and not is_live:
        remove_file(get_ring_path(journal_path, frame_header.session))


def describe_error(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
