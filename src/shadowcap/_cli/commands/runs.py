"""`shadowcap runs`: lists and filters runs."""

import heapq
import json
import re
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Final

import click

from shadowcap._cli.output import (
    Colorizer,
    ExitCode,
    create_colorizer,
    escape_for_stdout,
    format_duration,
    print_error,
)
from shadowcap._journal.reader import open_journal

if TYPE_CHECKING:
    from shadowcap._tools.run_summary import RunSummary

_DURATION_PATTERN: Final = re.compile(r"(\d+\.?\d*|\.\d+) ?(ms|s|)")
_TRACE_ID_PATTERN: Final = re.compile(r"(?:[0-9a-f]{2}-)?([0-9a-f]{32})(?:-[0-9a-f]{16}-[0-9a-f]{2})?")
_ERROR_STATES: Final = ("failed", "crashed")
_MAX_ERROR_LENGTH: Final = 200


def _parse_duration(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if (match := _DURATION_PATTERN.fullmatch(text)) is None:
        raise click.BadParameter(f"{text!r} is not a duration; write 0.25 or 250ms.")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def _parse_trace_id(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    if (match := _TRACE_ID_PATTERN.fullmatch(text.strip().lower())) is None:
        raise click.BadParameter("write the 32 hex digits of a trace id, or a complete traceparent header.")
    return match[1]


@click.command()
@click.argument("captures")
@click.option("--errors", is_flag=True, help="Only runs that raised, returned 5xx or whose process crashed.")
@click.option(
    "--slow",
    metavar="[TIME]",
    is_flag=False,
    flag_value="1s",
    callback=_parse_duration,
    help="Only runs that took at least TIME, such as 250ms.  [default: 1s]",
)
@click.option("--name", metavar="PATTERN", help="Only this entry point or route, such as 'POST /orders*'.")
@click.option("--trace", metavar="ID", callback=_parse_trace_id, help="Only requests with this W3C trace id.")
@click.option("--format", "output_format", type=click.Choice(["text", "jsonl"]), default="text")
def runs(
    captures: str, errors: bool, slow: float | None, name: str | None, trace: str | None, output_format: str
) -> ExitCode:
    """List the runs in a journal or a capture, oldest first."""
    from shadowcap._tools.run_summary import get_run_state, summarize_run

    journal = open_journal(captures)
    # The --errors and --slow filters decode no payloads, so they are applied first.
    merged = heapq.merge(*(part.runs() for part in journal.parts()), key=lambda run: run.started)
    selected = (run for run in merged if not errors or get_run_state(run, journal) in _ERROR_STATES)
    selected = (run for run in selected if slow is None or (run.duration or 0) >= slow)
    colorize, is_empty = create_colorizer(), True
    for summary in (summarize_run(run, journal) for run in selected):
        if (name is None or _matches_name(summary, name)) and trace in (None, summary.trace_id):
            print(_format_json(summary) if output_format == "jsonl" else _format_text(summary, colorize))
            is_empty = False
    if is_empty:
        print_error(
            f"{journal.path} has no {'such ' * bool(errors or name or trace or slow is not None)}runs"
        )
    return ExitCode.OK


def _matches_name(summary: "RunSummary", pattern: str) -> bool:
    """Whether `pattern` matches the route or the path of `summary`, with or without the HTTP method."""
    names = {summary.name, summary.entry}
    names |= {name[name.index(" /") + 1 :] for name in names if " /" in name}
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)


def _format_json(summary: "RunSummary") -> str:
    return json.dumps(summary._asdict() | {"started": summary.started.isoformat()})


def _format_text(summary: "RunSummary", colorize: Colorizer) -> str:
    duration = "" if summary.duration is None else format_duration(summary.duration)
    state = colorize(
        f"{summary.status or summary.state:<7}", "red" if summary.state in _ERROR_STATES else "none"
    )
    notes = [(summary.error or "")[:_MAX_ERROR_LENGTH], "" if summary.complete else "(incomplete)"]
    description = escape_for_stdout("  ".join(filter(None, [summary.name, *notes])))
    return f"{summary.run:<22}  {summary.started:%Y-%m-%d %H:%M:%SZ}  {duration:>11}  {state}  {description}"
