"""Read access to journal files, on the local file system or at an fsspec URL."""

import re
import stat
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from io import FileIO
from typing import Any, Final

from shadowcap._errors import JournalError
from shadowcap._foreign_guards import real_os as os
from shadowcap._journal import files, ring_file
from shadowcap._journal.format import frames
from shadowcap._journal.format.frames import FRAME_HEADER_BYTES, MAGIC, FrameHeader

_SEARCH_CHUNK_BYTES: Final = 1 << 16
_MAX_PRELOAD_BYTES: Final = 256 << 10


class JournalNotFoundError(JournalError):
    """The journal file does not exist."""


class FileView:
    """Random access to the first `size` bytes of an open file, or of its preloaded contents."""

    def __init__(self, file: FileIO | bytes, size: int) -> None:
        self._file = file
        self.size = size
        self.preloaded = file if isinstance(file, bytes) else b""

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        if size <= 0 or offset < 0:
            return b""
        if isinstance(self._file, bytes):
            return self._file[offset : offset + size]
        return os.pread(self._file.fileno(), size, offset)

    def read_frame_header(self, offset: int) -> FrameHeader | None:
        return FrameHeader.unpack(self.read(offset, FRAME_HEADER_BYTES))

    def read_frame_body(self, offset: int, frame_header: FrameHeader) -> bytes | None:
        """Return the body of the frame at `offset`, or None unless it exactly matches `frame_header`."""
        frame = self.read(offset, frame_header.size)
        body = frame[FRAME_HEADER_BYTES:]
        return body if frame.startswith(frame_header.pack()) and frame_header.matches_body(body) else None

    def find_frame_header(self, offset: int, stop: int) -> tuple[int, FrameHeader] | None:
        """Return the offset and value of the first valid frame header from `offset` up to `stop`."""
        if frame_header := self.read_frame_header(offset):
            return offset, frame_header
        for base in range(offset, stop, _SEARCH_CHUNK_BYTES):
            chunk = self.read(base, _SEARCH_CHUNK_BYTES + FRAME_HEADER_BYTES)
            chunk_offset = -1
            while (chunk_offset := chunk.find(MAGIC, chunk_offset + 1)) >= 0:
                if frame_header := FrameHeader.unpack(
                    chunk[chunk_offset : chunk_offset + FRAME_HEADER_BYTES]
                ):
                    return base + chunk_offset, frame_header
        return None


class FileSnapshot:
    """A journal file and its ring as they were when opened.

    A small file is preloaded. A large one is reopened for each read, unless `keep_open` is set.
    """

    def __init__(
        self, path: str, *, name: str | None = None, keep_open: bool = False, include_ring: bool = True
    ) -> None:
        """`name` replaces `path` in messages. With `keep_open`, reads survive a rename or a deletion."""
        self.path = name or path
        self.real_path = (
            os.path.realpath(path) if os.path.islink(path) else os.path.join(_get_base_directory(path), path)
        )
        self._retained_view: FileView | None = None
        self.ring_image: bytes | None
        with self._open_file() as file:
            self._stat_result = os.fstat(file.fileno())
            self.size = self._stat_result.st_size
            is_small = self.size <= _MAX_PRELOAD_BYTES and stat.S_ISREG(self._stat_result.st_mode)
            view = FileView(os.pread(file.fileno(), self.size, 0) if is_small else file, self.size)
            first_header = self._read_first_header(view)
            self.version, self.session = first_header.version, first_header.session
            if _ends_with_footer(view.preloaded):
                self._retained_view, self.is_live, self.ring_image = view, False, None
                return
            # Ring first, then lock, then size: a live writer moves records from ring to file, then unlocks.
            self.ring_image = ring_file.read_image(self.ring_path) if include_ring else None
            self.is_live = files.is_being_written(file)
            self.size = os.fstat(file.fileno()).st_size
            self._initial_bytes = FileView(file, self.size).read(
                0, self.size if self.size <= _MAX_PRELOAD_BYTES else FRAME_HEADER_BYTES
            )
            if self.size <= _MAX_PRELOAD_BYTES:
                self._retained_view = FileView(self._initial_bytes, len(self._initial_bytes))
            elif keep_open:
                retained_file = FileIO(os.dup(file.fileno()))
                self._retained_view = FileView(retained_file, self.size)
                weakref.finalize(self._retained_view, retained_file.close)

    @property
    def ring_path(self) -> str:
        return files.get_ring_path(self.real_path, self.session)

    def release_file(self) -> None:
        """Close a large file that was kept open, provided that it can be reopened."""
        if self.size > _MAX_PRELOAD_BYTES and os.path.exists(self.real_path):
            self._retained_view = None

    def open_view(self) -> AbstractContextManager[FileView]:
        return nullcontext(self._retained_view) if self._retained_view else self._reopen_view()

    @contextmanager
    def _reopen_view(self) -> Iterator[FileView]:
        with self._open_file() as file:
            view = FileView(file, self.size)
            is_same_file = os.path.samestat(self._stat_result, os.fstat(file.fileno()))
            if not is_same_file or view.read(0, FRAME_HEADER_BYTES) != self._initial_bytes:
                raise self.create_changed_error()
            yield view

    def create_changed_error(self) -> JournalError:
        return JournalError(f"{self.path} has changed since it was opened; open it again")

    @contextmanager
    def _open_file(self) -> Iterator[FileIO]:
        try:
            with files.open_for_reading(self.real_path) as file:
                yield file
        except FileNotFoundError:
            temporary_paths = files.find_temporary_files(self.real_path)
            hint = f"; an unfinished recording of it is in {temporary_paths[0]}" if temporary_paths else ""
            raise JournalNotFoundError(f"{self.path} does not exist{hint}") from None
        except OSError as error:
            raise JournalError(f"cannot read {self.path}: {files.describe_error(error)}") from None

    def _read_first_header(self, view: FileView) -> FrameHeader:
        if not stat.S_ISREG(self._stat_result.st_mode):
            raise JournalError(f"{self.path} is not a regular file")
        if not view.size:
            raise JournalError(f"{self.path} is empty")
        found = view.find_frame_header(0, min(view.size, 4 * frames.MAX_BODY_BYTES))
        if found is None and MAGIC.startswith(view.read(0, len(MAGIC))):
            raise JournalError(f"{self.path} is truncated or damaged before its first frame")
        if found is None:
            raise JournalError(f"{self.path} is not a shadowcap journal")
        _, frame_header = found
        if frame_header.version not in frames.READABLE_VERSIONS:
            raise JournalError(
                f"{self.path} is in journal format {frame_header.version}, and this shadowcap reads formats "
                f"1 to {frames.VERSION}; upgrade shadowcap"
            )
        return frame_header


def _ends_with_footer(data: bytes) -> bool:
    offset = data.rfind(MAGIC)
    frame_header = FrameHeader.unpack(data[offset : offset + FRAME_HEADER_BYTES])
    if frame_header is None:
        return False
    return frame_header.content_flags == frames.CONTAINS_FOOTER and offset + frame_header.size == len(data)


def _get_base_directory(path: str) -> str:
    return "" if os.path.isabs(path) else os.getcwd()


JOURNAL_SUFFIX: Final = ".scap"
_URL_PATTERN: Final = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_CREDENTIALS_PATTERN: Final = re.compile(r"(?<=://)[^/]*@|\?.*")


def is_url(text: str) -> bool:
    return bool(_URL_PATTERN.match(text)) and not os.path.lexists(text)


def redact_url(url: str) -> str:
    """Return `url` without its credentials and query string, which may contain a signature."""
    return _CREDENTIALS_PATTERN.sub("", url) if is_url(url) else url


def import_fsspec(url: str) -> Any:
    try:
        import fsspec
    except ImportError:
        raise JournalError(f"{redact_url(url)} needs fsspec: pip install 'shadowcap[fsspec]'") from None
    return fsspec


def open_filesystem(url: str, options: Mapping[str, object]) -> tuple[Any, str]:
    """Return the fsspec file system for `url`, and the path within it."""
    with translate_remote_errors(url):
        # An uncached instance shares neither the application's connections nor its stale listings.
        filesystem, path = import_fsspec(url).core.url_to_fs(url, **{"skip_instance_cache": True, **options})
    return filesystem, path


@contextmanager
def translate_remote_errors(url: str) -> Iterator[None]:
    """Convert any exception to a JournalError whose message has no credentials from `url`."""
    try:
        yield
    except JournalError:
        raise
    except FileNotFoundError:
        raise JournalNotFoundError(f"{redact_url(url)} does not exist") from None
    except Exception as error:  # each fsspec implementation has its own exception types
        reason = files.describe_error(error).replace(url, redact_url(url))
        raise JournalError(f"cannot reach {redact_url(url)}: {reason}") from None


class LocalStorage:
    """A journal file or a capture directory on the local file system."""

    def __init__(self, path: str) -> None:
        self.name = self.root = path

    def is_directory(self) -> bool:
        return os.path.isdir(self.root)

    def list_journals(self) -> list[str]:
        """List journals recursively. The tree is walked twice, since one walk can miss a renamed file."""
        self.root = os.path.abspath(self.root)
        walks = [*os.walk(self.root), *os.walk(self.root)]
        return sorted(
            {
                f"{directory}/{name}"
                for directory, _, names in walks
                for name in names
                if name.endswith(JOURNAL_SUFFIX)
            }
        )

    def get_display_name(self, path: str) -> str:
        return (
            self.name
            if path == self.root
            else f"{self.name.rstrip('/')}/{path[len(self.root) :].lstrip('/')}"
        )

    def open_snapshot(self, path: str, *, keep_open: bool = False, include_ring: bool = True) -> FileSnapshot:
        return FileSnapshot(
            path, name=self.get_display_name(path), keep_open=keep_open, include_ring=include_ring
        )


class RemoteStorage(LocalStorage):
    """An fsspec URL. Each file is downloaded in full, because a replay forbids later network access."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._filesystem, self.root = open_filesystem(url, {})
        self.name = redact_url(url)

    def is_directory(self) -> bool:
        with translate_remote_errors(self._url):
            return not self.name.endswith(JOURNAL_SUFFIX) and not self._filesystem.isfile(self.root)

    def list_journals(self) -> list[str]:
        with translate_remote_errors(self._url):
            self._filesystem.invalidate_cache()
            return sorted(path for path in self._filesystem.find(self.root) if path.endswith(JOURNAL_SUFFIX))

    def open_snapshot(self, path: str, *, keep_open: bool = False, include_ring: bool = True) -> FileSnapshot:
        import tempfile  # deferred, to keep CLI start-up fast

        with (
            translate_remote_errors(self.get_display_name(path)),
            tempfile.TemporaryDirectory(prefix="shadowcap-") as directory,
        ):
            self._filesystem.get_file(path, local_path := f"{directory}/copy{JOURNAL_SUFFIX}")
            return FileSnapshot(
                local_path, name=self.get_display_name(path), keep_open=True, include_ring=False
            )


def open_storage(location: str) -> LocalStorage:
    if location.startswith("file://"):
        return LocalStorage(location.removeprefix("file://"))
    return RemoteStorage(location) if is_url(location) else LocalStorage(location)
