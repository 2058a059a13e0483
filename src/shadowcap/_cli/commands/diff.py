"""`shadowcap diff`: compares two journals."""

import json

import click

from shadowcap._cli.options import ignore_option
from shadowcap._cli.output import ExitCode, create_colorizer, escape_for_stdout, format_count, print_error
from shadowcap._journal.reader import open_journal

_MAX_LISTED_FIELDS = 12
_STYLES = {"only in A": "red", "only in B": "green"}


@click.command()
@click.argument("first", metavar="A", type=click.Path(readable=False))
@click.argument("second", metavar="B", type=click.Path(readable=False))
@click.option("--runs", nargs=2, metavar="ID ID", help="Compare one run of A with one run of B.")
@ignore_option
@click.option("--format", "output_format", type=click.Choice(["text", "jsonl"]), default="text")
def diff(
    first: str, second: str, runs: tuple[str, str] | None, ignore: tuple[str, ...], output_format: str
) -> ExitCode:
    """Show how the runs and calls of two journals differ.

    Exits 1 if they do, and 3 if no difference is found but a value was not captured.
    """
    from shadowcap._tools.call_view import get_problems, iter_calls
    from shadowcap._tools.diff import JournalComparison

    sides = list(zip(map(open_journal, (first, second)), runs or (None, None), strict=True))
    comparison, colorize, change_count = JournalComparison(ignore), create_colorizer(), 0
    calls = [iter_calls(journal, run, with_streams=True) for journal, run in sides]
    for change in comparison.find_changes(calls[0], calls[1], is_single_run=bool(runs)):
        change_count += 1
        if output_format == "jsonl":
            fields = [dict(zip(("path", "a", "b"), difference, strict=True)) for difference in change.fields]
            print(json.dumps(change._asdict() | {"fields": fields}))
            continue
        description = f"{change.call or f'run {change.run}'} {change.shown}"
        run_suffix = f"  in run {change.run}" if change.run and change.call else ""
        print(
            colorize(f"{change.kind:<9}", _STYLES.get(change.kind, "yellow")),
            escape_for_stdout(description + run_suffix),
        )
        for difference in change.fields[:_MAX_LISTED_FIELDS]:
            print(escape_for_stdout(f"    {difference.path}   A {difference.recorded}   B {difference.now}"))
        if len(change.fields) > _MAX_LISTED_FIELDS:
            print(f"    and {len(change.fields) - _MAX_LISTED_FIELDS} more")
    if output_format == "text":
        call_count = format_count(comparison.aligned_call_count, "call")
        run_count = format_count(comparison.aligned_run_count, "run")
        print(f"{format_count(change_count, 'difference')}; {call_count} and {run_count} aligned")
    problems = [
        f"{journal.path}: {problem}" for journal, run in sides for problem in get_problems(journal, run)
    ]
    if comparison.uncaptured_count:
        location_count = format_count(comparison.uncaptured_count, "location")
        problems.append(f"data that was not captured was not compared, in {location_count}")
    for problem in problems:
        print_error(problem)
    return ExitCode.FINDING if change_count else ExitCode.UNDECIDED if problems else ExitCode.OK
