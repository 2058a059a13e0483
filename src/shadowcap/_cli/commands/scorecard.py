"""`shadowcap scorecard`: combines evidence files into a rollout verdict."""

from datetime import timedelta
from typing import Any

import click

from shadowcap._cli.output import ExitCode, escape_for_stdout

_EXIT_CODES = {"GO": ExitCode.OK, "NO_GO": ExitCode.FINDING, "INCONCLUSIVE": ExitCode.UNDECIDED}


def _parse_budgets(_: click.Context, __: click.Parameter, rules: tuple[str, ...]) -> dict[str, float]:
    try:
        return {name: float(limit) for name, limit in (rule.rsplit("=", 1) for rule in rules)}
    except ValueError:
        raise click.BadParameter("write NAME=SECONDS, as in test_render=0.002.") from None


def _parse_hours(_: click.Context, __: click.Parameter, hours: float | None) -> timedelta | None:
    if hours is not None and not 0 < hours < 1e6:
        raise click.BadParameter("expected a number of hours between 0 and 1,000,000.")
    return None if hours is None else timedelta(hours=hours)


@click.command(context_settings={"show_default": True})
@click.argument("evidence", nargs=-1, type=click.Path(readable=False))
@click.option("--min-scenarios", default=1, help="The minimum number of distinct shadow scenarios.")
@click.option("--min-match-ratio", default=1.0, help="The fraction of a scenario's frames that must match.")
@click.option("--require-benchmark", is_flag=True, help="Report INCONCLUSIVE without --benchmark.")
@click.option("--benchmark", metavar="FILE", help="Measurements, from pytest --benchmark-json.")
@click.option(
    "--benchmark-baseline", "baseline", metavar="FILE", help="Earlier measurements, in that format."
)
@click.option("--tolerance", default=0.1, help="How far above its baseline a median may be, as a fraction.")
@click.option(
    "--budget",
    "budgets",
    metavar="NAME=SECONDS",
    multiple=True,
    callback=_parse_budgets,
    help="The maximum median of a benchmark; repeatable.",
)
@click.option(
    "--max-age", metavar="HOURS", type=float, callback=_parse_hours, help="Treat older evidence as stale."
)
@click.option(
    "--markdown", metavar="FILE", help="Append a summary to FILE, such as $GITHUB_STEP_SUMMARY; - is stdout."
)
def scorecard(
    evidence: tuple[str, ...],
    min_scenarios: int,
    min_match_ratio: float,
    require_benchmark: bool,
    benchmark: str | None,
    max_age: timedelta | None,
    markdown: str | None,
    **limits: Any,
) -> ExitCode:
    """Decide a rollout from evidence files, or directories of them.

    They come from compare(), shadow, verify and definitions. Exits 0 for GO, 1 for NO_GO, 2 if a file cannot
    be read, and 3 for INCONCLUSIVE.
    """
    from shadowcap.shadow import RolloutScorecard
    from shadowcap.shadow.evidence import write_lines

    is_required = require_benchmark or bool(limits["budgets"] or limits["baseline"])
    card = RolloutScorecard(min_scenarios, min_match_ratio, is_required, max_age=max_age)
    for path in evidence:
        card.add_evidence(path)
    if benchmark is not None:
        card.set_benchmark_gate(benchmark, **limits)
    text = card.to_markdown().rstrip() if markdown == "-" else str(card)
    print(*map(escape_for_stdout, text.split("\n")), sep="\n")
    if markdown not in (None, "-"):
        write_lines(str(markdown), [card.to_markdown()], "a")
    return _EXIT_CODES[card.evaluate()]
