"""Exit codes and terminal output. Recorded text is always escaped, so that it cannot control the terminal."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import IntEnum

from shadowcap._journal import files
from shadowcap._journal.reader import Journal, open_journal

Colorizer = Callable[[str, str], str]


class ExitCode(IntEnum):
    """The exit codes of all commands."""

    OK = 0
    FINDING = 1  # a failure, a difference, damage or a secret was found
    ERROR = 2  # invalid usage, or a file cannot be read or written
    UNDECIDED = 3  # the data is insufficient for a result
    INTERRUPTED = 130


def get_exit_code(journal: Journal, problems: list[str]) -> ExitCode:
    """Return the exit code for `problems`. In a journal that is still being written, they are not final."""
    if not problems:
        return ExitCode.OK
    return ExitCode.UNDECIDED if journal.status == "live" else ExitCode.FINDING


def escape_control_characters(text: str) -> str:
    """Replace line breaks, escape codes and other unprintable characters with backslash escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_for_stdout(text: str) -> str:
    """Escape unprintable characters, and those that the encoding of stdout cannot represent."""
    text = escape_control_characters(text)
    if text.isascii():
        return text
    encoding = sys.stdout.encoding
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_error(message: str) -> None:
    print(f"shadowcap: {escape_for_stdout(message)}", file=sys.stderr)


def write_process_stderr(message: str) -> None:
    """Write `message` to file descriptor 2, even if the program has replaced or closed `sys.stderr`."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    text = "".join(f"{escape_control_characters(line)}\n" for line in message.split("\n"))
    with suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def create_colorizer() -> Colorizer:
    """Return a function of (text, style) that escapes the text, and colors it if stdout is a terminal."""
    if not sys.stdout.isatty():
        return lambda text, style: escape_for_stdout(text)

    from rich.console import Console
    from rich.style import Style

    console = Console()
    if console.no_color or not console.color_system:
        return lambda text, style: escape_for_stdout(text)
    return lambda text, style: Style.parse(style).render(escape_for_stdout(text))


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_temporary_files(path: str) -> list[str]:
    """Return a note for each temporary file left by an interrupted overwrite of `path`."""
    return [
        f"an unfinished recording that was to replace it is in {temporary_path}; "
        f"read it with: shadowcap recover {shlex.quote(temporary_path)}"
        for temporary_path in files.find_temporary_files(path)
    ]


def describe_journal(path: str) -> list[str]:
    """Return the status lines of the journal that was just written to `path`."""
    journal = open_journal(path)
    event_count = sum(batch.summary[1] for batch in journal.reader.batches)
    state = "complete" if journal.complete else "incomplete"
    heading = f"{path}: {journal.status}, {state}; {format_count(event_count, 'event')}"
    return [heading, *(f"  {problem}" for problem in journal.problems)]


def format_duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.0009995 else f"{seconds * 1e6:.3g} us"


def format_size(byte_count: int) -> str:
    unit, scale = next(
        pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if byte_count >= pair[1]
    )
    return f"{byte_count / scale:.1f} {unit}" if scale else f"{byte_count} B"


def print_table(headers: list[str], rows: Sequence[Sequence[object]], text_column_count: int) -> None:
    """Print a table whose first `text_column_count` columns are left-aligned, and the rest right-aligned."""
    lines = [headers, *([escape_for_stdout(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        cells = (
            cell.ljust(widths[index]) if index < text_column_count else cell.rjust(widths[index])
            for index, cell in enumerate(line)
        )
        print("  ".join(cells))
