"""`shadowcap verify`: replays all recorded runs and reports the failures by cause."""

import math
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING, Any, Final

import click

from shadowcap._cli.options import (
    app_dir_option,
    app_option,
    drop_unset_options,
    host_option,
    ignore_option,
    secret_name_option,
)
from shadowcap._cli.output import ExitCode, create_colorizer, escape_for_stdout, format_count
from shadowcap._errors import ShadowcapError
from shadowcap._journal.files import remove_file
from shadowcap._tools.files import create_private_file

if TYPE_CHECKING:
    from shadowcap._tools.verify import Verification

_EXIT_CODES: Final = {"passed": ExitCode.OK, "failed": ExitCode.FINDING, "incomplete": ExitCode.UNDECIDED}
_STYLES: Final = {"passed": "green", "failed": "red", "incomplete": "yellow"}
_MAX_LISTED_CAUSES: Final = 20


@click.command()
@click.argument("captures")
@app_option(required=True)
@app_dir_option
@ignore_option
@host_option
@secret_name_option
@click.option(
    "--allow", metavar="TARGET", multiple=True, help="A host or program that stays live; repeatable."
)
@click.option("--jsonl", metavar="FILE", help="Write each result and a summary as JSON Lines; - is stdout.")
@click.option("--junit", metavar="FILE", help="Write JUnit XML; - is stdout.")
@click.option(
    "--jobs", "-j", type=click.IntRange(1), help="The number of worker processes.  [default: one per CPU]"
)
@click.option("--scheduler", metavar="ADDRESS", help="Use the Dask cluster at this address instead.")
@click.option(
    "--timeout",
    type=click.FloatRange(0.001, 86_400),
    default=60,
    help="The timeout of each run, in seconds.  [default: 60]",
)
def verify(
    captures: str, jsonl: str | None, junit: str | None, ignore: tuple[str, ...], **settings: Any
) -> ExitCode:
    """Replay every recorded run against the current code, with live I/O blocked.

    Exits 0 if all pass, 1 if any fails, and otherwise 3 if a run is incomplete or there are none.
    """
    from shadowcap._config import Profile
    from shadowcap._tools.verify import verify as verify_captures
    from shadowcap._tools.verify_reports import write_json_lines, write_junit

    if jsonl is not None and jsonl == junit:
        raise click.UsageError("--jsonl and --junit need different files.")
    if math.isnan(settings["timeout"]):
        raise click.UsageError("--timeout takes a number of seconds.")
    with ExitStack() as files:
        reports = [
            (write, sys.stdout.buffer if path == "-" else files.enter_context(_create_report_file(path)))
            for path, write in ((jsonl, write_json_lines), (junit, write_junit))
            if path is not None
        ]
        with _show_progress_bar() as progress:
            profile = Profile(ignore=ignore)
            verification = verify_captures(
                captures, profile=profile, progress=progress, **drop_unset_options(settings)
            )
        for write, file in reports:
            write(verification, file)
    if "-" not in (jsonl, junit):
        _print_verification(verification, settings["app_dir"])
    return _EXIT_CODES[verification.verdict]


@contextmanager
def _create_report_file(path: str) -> Iterator[IO[bytes]]:
    if path.endswith(".scap"):
        raise ShadowcapError(f"{path} ends in .scap, which is reserved for journals; choose another name")
    with create_private_file(path, overwrite=True) as file:
        remove_file(path)  # an interrupted verification must not leave an earlier passing report behind
        yield file


@contextmanager
def _show_progress_bar() -> Iterator[Callable[[int, int], object]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("Replaying", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _print_verification(verification: "Verification", app_dir: str) -> None:
    colorize = create_colorizer()
    for verdict, cause, results in verification.causes[:_MAX_LISTED_CAUSES]:
        example = results[0]
        print(
            colorize(f"{format_count(len(results), 'run')} {verdict}:", _STYLES[verdict]),
            escape_for_stdout(cause),
        )
        for line in example.message.split("\n")[1:]:
            print(f"  {escape_for_stdout(line)}")
        command = ["shadowcap", "extract", verification.captures, example.run, "--app", verification.app]
        command += ["--app-dir", app_dir] * (app_dir != ".")
        print(escape_for_stdout(f"  For example {example.name}: {shlex.join(command)}"), end="\n\n")
    if (omitted_count := len(verification.causes) - _MAX_LISTED_CAUSES) > 0:
        print(f"and {format_count(omitted_count, 'more cause')}, which --jsonl lists\n")
    for problem in verification.problems:
        print(escape_for_stdout(problem))
    totals = ", ".join(f"{verification.counts[verdict]:,} {verdict}" for verdict in _EXIT_CODES)
    overall_verdict = colorize(verification.verdict, _STYLES[verification.verdict])
    print(f"{overall_verdict}: {format_count(len(verification.results), 'run')}; {totals}")
