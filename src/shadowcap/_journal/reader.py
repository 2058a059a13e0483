"""The entry point for reading: opens a path or a URL as the matching kind of `Journal`."""

from os import PathLike

from shadowcap._foreign_guards import real_os as os
from shadowcap._journal.read.file_reader import FileReader
from shadowcap._journal.read.models import Journal
from shadowcap._journal.read.session_journal import SessionJournal
from shadowcap._journal.read.storage import open_storage

__all__ = ["Journal", "open_journal"]


def open_journal(source: str | PathLike[str]) -> Journal:
    """Open a journal or a capture directory for reading. It may be sealed, being written, or damaged.

    Args:
        source: The path or fsspec URL of a journal file, or of a directory, which is searched recursively.

    Returns:
        The journal. It does not need to be closed.

    Raises:
        JournalError: `source` does not exist, cannot be read, is not a journal, is in a newer format, or is
            a directory without journals; or it is a URL and fsspec is not installed.
    """
    storage = open_storage(os.fspath(source))
    if storage.is_directory():
        from shadowcap._journal.read.directory_reader import DirectoryJournal

        return DirectoryJournal(storage)
    reader = FileReader(storage.open_snapshot(storage.root))
    if reader.segment:
        from shadowcap._journal.read.directory_reader import SegmentJournal

        return SegmentJournal.from_file(reader)
    return SessionJournal.from_file(reader)
