"""`shadowcap dump`: prints a journal as a timeline, JSON Lines or a stable dump."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Final, NamedTuple

import click

from shadowcap._cli.jsonl import JsonLinesFormatter
from shadowcap._cli.output import ExitCode, escape_for_stdout, get_exit_code, print_error
from shadowcap._cli.timeline import TimelineFormatter
from shadowcap._journal.format.events import FAILED, FLAGS, RAISED, Event
from shadowcap._journal.reader import Journal, open_journal

_LINES_PER_WRITE: Final = 32


class DumpFilter(NamedTuple):
    """The event filter that the options select. Empty fields match every event."""

    run: int | None
    resources: tuple[str, ...]
    operations: tuple[str, ...]
    only_errors: bool

    def select_events(self, journal: Journal) -> Iterator[tuple[int, Event]]:
        indexed_events = journal.reader.enumerate_events(self.run)
        if self.only_errors:
            indexed_events = (pair for pair in indexed_events if pair[1][FLAGS] & (RAISED | FAILED))
        if self.resources or self.operations:
            indexed_events = (pair for pair in indexed_events if self._matches_names(journal, pair[1]))
        return indexed_events

    def _matches_names(self, journal: Journal, event: Event) -> bool:
        _, operation_info = journal.reader.decode_event_header(event)
        return (not self.resources or operation_info.resource in self.resources) and (
            not self.operations or operation_info.operation in self.operations
        )


@click.command()
@click.argument("path", metavar="JOURNAL", type=click.Path(readable=False))
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "jsonl"]),
    default="text",
    help="A timeline with long values shortened (the default), or lossless JSON Lines.",
)
@click.option(
    "--stable", is_flag=True, help="Text for review, the same for two recordings of the same behaviour."
)
@click.option("--run", metavar="ID", help="Only this run.")
@click.option(
    "--resource", "resources", metavar="NAME", multiple=True, help="Only this resource; repeatable."
)
@click.option(
    "--operation", "operations", metavar="NAME", multiple=True, help="Only this operation; repeatable."
)
@click.option("--errors", is_flag=True, help="Only calls that raised and runs that failed.")
def dump(
    path: str,
    output_format: str,
    stable: bool,
    run: str | None,
    resources: tuple[str, ...],
    operations: tuple[str, ...],
    errors: bool,
) -> ExitCode:
    """Print a journal's events in order of completion, and a capture directory's process by process."""
    if stable and (output_format != "text" or run or resources or operations or errors):
        raise click.UsageError("--stable prints the whole journal, and takes no other option.")
    journal = open_journal(path)
    if stable:
        return _dump_stable(journal)
    parts = journal.parts() if run is None else [journal.part(run)]
    event_filter = DumpFilter(
        None if run is None else parts[0].get_run_number(run), resources, operations, errors
    )
    problems = [problem for part in parts for problem in _dump_part(part, event_filter, output_format)]
    if not run:
        problems += [error for error in journal.read_errors if not any(error in known for known in problems)]
    for problem in problems:
        print_error(f"{journal.path}: {problem}")
    return get_exit_code(journal, problems)


def _dump_part(journal: Journal, event_filter: DumpFilter, output_format: str) -> list[str]:
    """Print one session, and return its problems."""
    formatter = (
        JsonLinesFormatter(journal, event_filter.run)
        if output_format == "jsonl"
        else TimelineFormatter(journal)
    )
    write = sys.stdout.write
    write(formatter.format_header())
    lines = formatter.format_events(event_filter.select_events(journal))
    while chunk := _join_next_lines(lines):
        write(chunk)
    recorded_problems = journal.get_run_problems(event_filter.run) if event_filter.run else journal.problems
    problems = recorded_problems + list(formatter.read_errors)
    write(formatter.format_footer(problems))
    sys.stdout.flush()
    return problems


def _dump_stable(journal: Journal) -> ExitCode:
    from shadowcap._tools.stable_dump import format_stable_dump

    lines = (f"{escape_for_stdout(line)}\n" for part in journal.parts() for line in format_stable_dump(part))
    while chunk := _join_next_lines(lines):
        sys.stdout.write(chunk)
    return ExitCode.OK  # the output lists the problems, and git aborts if a textconv command fails


def _join_next_lines(lines: Iterator[str]) -> str:
    # If stdout is unbuffered, as in most containers, each write is a system call.
    return "".join(islice(lines, _LINES_PER_WRITE))
