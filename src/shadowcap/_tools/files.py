"""Finds the input files of commands, and creates their output files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from shadowcap._errors import JournalError
from shadowcap._journal import files


def find_input_files(path: str, suffixes: tuple[str, ...]) -> list[str]:
    """Return `[path]` for a file, or all files below the directory `path` that have one of `suffixes`."""
    if not os.path.isdir(path):
        return [path]
    paths = sorted(
        str(candidate)
        for candidate in Path(path).rglob("*")
        if candidate.suffix in suffixes and candidate.is_file()
    )
    if not paths:
        raise JournalError(f"{path} has no {' or '.join(suffixes)} files")
    return paths


@contextmanager
def create_private_file(path: str, overwrite: bool) -> Iterator[IO[bytes]]:
    """Open a temporary file with mode 0600, and rename it to `path` if the block succeeds.

    Output that is derived from a journal contains production data, so only the owner may read it.
    """
    from tempfile import NamedTemporaryFile

    if os.path.lexists(path) and not (overwrite and os.path.isfile(path)):
        remedy = "; pass --overwrite to replace it" if os.path.isfile(path) else ", and is not a regular file"
        raise JournalError(f"{path} already exists{remedy}")
    try:
        with NamedTemporaryFile(dir=os.path.dirname(path) or ".", prefix=".shadowcap-", delete=False) as file:
            try:
                yield file
                file.flush()
                os.replace(file.name, path)
            finally:
                files.remove_file(file.name)
    except OSError as error:
        raise JournalError(f"cannot write {path}: {files.describe_error(error)}") from None
