"""`shadowcap shadow`: compares two builds on recorded runs."""

from collections.abc import Callable
from typing import Any, Final

import click

from shadowcap._cli.options import drop_unset_options, ignore_option, secret_name_option, validate_app
from shadowcap._cli.output import ExitCode, escape_for_stdout

_EXIT_CODES: Final = {"MATCH": ExitCode.OK, "DIVERGED": ExitCode.FINDING, "UNDECIDED": ExitCode.UNDECIDED}
_LANES: Final = ("baseline", "candidate")


def _add_build_options(command: Callable[..., ExitCode]) -> Callable[..., ExitCode]:
    directory = click.Path(exists=True, file_okay=False)
    for lane in reversed(_LANES):
        for decorator in (
            click.option(f"--{lane}-python", metavar="PATH", help="Its interpreter, which needs shadowcap."),
            click.option(
                f"--{lane}-dir", default=".", type=directory, help="The directory to import it from."
            ),
            click.option(
                f"--{lane}",
                metavar="MODULE[:OBJECT]",
                required=True,
                callback=validate_app,
                help=f"The {lane} application.",
            ),
        ):
            command = decorator(command)
    return command


@click.command()
@click.argument("captures")
@_add_build_options
@ignore_option
@secret_name_option
@click.option(
    "--allow", metavar="TARGET", multiple=True, help="A host or program that stays live; repeatable."
)
@click.option("--timeout", default=60.0, help="The timeout of each run, in seconds.  [default: 60]")
@click.option("--jsonl", metavar="FILE", help="Write the evidence to FILE, for `shadowcap scorecard`.")
def shadow(captures: str, jsonl: str | None, timeout: float, **settings: Any) -> ExitCode:
    """Replay recorded runs in two builds, and compare their outcomes and calls.

    The baseline runs twice, and differences between those are reported as noise. Exits 0 if all match, 1 if
    any diverges, and otherwise 3 if one cannot be decided or there are none.
    """
    from shadowcap.shadow import Build, compare_traffic

    builds = [Build(*(settings.pop(lane + part) for part in ("", "_dir", "_python"))) for lane in _LANES]
    result = compare_traffic(
        captures, *builds, timeout=timeout, evidence=jsonl, **drop_unset_options(settings)
    )
    print(*map(escape_for_stdout, str(result).split("\n")), sep="\n")
    return _EXIT_CODES[result.verdict]
