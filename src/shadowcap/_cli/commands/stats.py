"""`shadowcap stats`: prints statistics by operation."""

import json

import click

from shadowcap._cli.output import (
    ExitCode,
    escape_for_stdout,
    format_count,
    format_duration,
    format_size,
    get_exit_code,
    print_table,
)
from shadowcap._journal.reader import open_journal
from shadowcap._tools.stats import JournalStats, OperationStats, compute_stats

_METRIC_COLUMNS = ["errors", "p50", "p95", "p99", "slowest", "total"]


@click.command()
@click.argument("path", metavar="JOURNAL", type=click.Path(readable=False))
@click.option("--format", "output_format", type=click.Choice(["text", "json"]), default="text")
def stats(path: str, output_format: str) -> ExitCode:
    """Show counts, errors, latency and bytes by operation, with losses and repeated queries."""
    journal = open_journal(path)
    journal_stats = compute_stats(journal)
    if output_format == "json":
        tables = {
            name: [row._asdict() for row in getattr(journal_stats, name)]
            for name in ("operations", "runs", "repeats")
        }
        print(json.dumps(journal_stats._asdict() | tables))
    else:
        _print_stats(journal_stats)
    return get_exit_code(journal, journal_stats.problems)


def _print_stats(journal_stats: JournalStats) -> None:
    call_count = sum(row.calls for row in journal_stats.operations)
    run_count = sum(row.calls for row in journal_stats.runs)
    print(f"{format_count(call_count, 'call')}, {format_count(run_count, 'finished run')}")
    if journal_stats.runs:
        print_table(
            ["run", "count", *_METRIC_COLUMNS],
            [[row.operation, *_format_metrics(row)] for row in journal_stats.runs],
            1,
        )
    if journal_stats.operations:
        rows = [
            [*row[:2], *_format_metrics(row), format_size(row.sent), format_size(row.received)]
            for row in journal_stats.operations
        ]
        print_table(["resource", "operation", "calls", *_METRIC_COLUMNS, "sent", "received"], rows, 2)
    if journal_stats.repeats:
        print("\nRepeated within a run (N+1):")
    for repeat in journal_stats.repeats[:20]:
        location = (
            f"in {format_count(repeat.runs, 'run')}, as in {repeat.example}"
            if repeat.example
            else "outside runs"
        )
        print(escape_for_stdout(f"  {repeat.resource}.{repeat.operation} {repeat.pattern[:160]}".rstrip()))
        distinct_count = format_count(repeat.distinct, "different argument")
        print(f"    up to {repeat.most:,} times, with {distinct_count}, {location}")
    if journal_stats.problems:
        print(
            "\nMissing from these statistics:",
            *(f"  {escape_for_stdout(line)}" for line in journal_stats.problems[:20]),
            sep="\n",
        )


def _format_metrics(row: OperationStats) -> list[str]:
    return [
        f"{row.calls:,}",
        f"{row.errors:,}",
        *map(format_duration, (row.p50, row.p95, row.p99, row.slowest, row.total)),
    ]
