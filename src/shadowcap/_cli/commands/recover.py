"""`shadowcap recover`: copies the readable data of a damaged journal to a new one."""

import os

import click

from shadowcap._cli.output import ExitCode, describe_journal, describe_temporary_files, escape_for_stdout
from shadowcap._errors import JournalError
from shadowcap._journal.read.directory_reader import DirectoryJournal
from shadowcap._journal.read.storage import is_url
from shadowcap._journal.reader import open_journal
from shadowcap._journal.write import rewrite


@click.command()
@click.argument("path", metavar="JOURNAL", type=click.Path(readable=False))
@click.option(
    "-o", "--output", type=click.Path(), help="The new file or directory.  [default: NAME.recovered.scap]"
)
def recover(path: str, output: str | None) -> ExitCode:
    """Write a sealed journal from a damaged or unfinished one.

    The new file has the undamaged frames, the events from the ring file, and a record of each loss. The old
    files are not changed. A capture directory is copied to a new one, segment by segment.
    """
    journal = open_journal(path)
    is_directory = isinstance(journal, DirectoryJournal)
    if journal.complete and output is None:
        lines = [f"{journal.path} is complete, so there is nothing to recover"]
    else:
        output = output or _get_default_output(journal.path, is_directory)
        if is_url(output):
            raise JournalError("--output takes a path on this machine, not a URL")
        if os.path.lexists(output):
            raise JournalError(f"{output} already exists; name a new file with --output")
        (rewrite.recover_directory if is_directory else rewrite.recover_journal)(journal, output)
        lines = _describe_directory(output) if is_directory else describe_journal(output)
        lines += [f"  not recovered: {reason}" for reason in journal.read_errors]
    for line in lines + [f"  {note}" for note in describe_temporary_files(path)]:
        print(escape_for_stdout(line))
    return ExitCode.OK


def _get_default_output(source: str, is_directory: bool) -> str:
    """Return an output path beside `source`, or in the working directory if `source` is a URL."""
    source = source.rstrip("/")
    path = source.rpartition("/")[2] if is_url(source) else source
    if is_directory:
        return f"{os.path.abspath(path) if os.path.basename(path) in ('.', '..') else path}.recovered"
    return f"{os.path.splitext(path)[0]}.recovered.scap"


def _describe_directory(path: str) -> list[str]:
    journal = open_journal(path)
    heading = f"{path}: {journal.status}, {'complete' if journal.complete else 'incomplete'}"
    return [heading, *(f"  {problem}" for problem in journal.problems)]
