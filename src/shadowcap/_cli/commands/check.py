"""`shadowcap check`: validates journals."""

from typing import Final

import click

from shadowcap._cli.output import (
    Colorizer,
    ExitCode,
    create_colorizer,
    describe_temporary_files,
    escape_for_stdout,
    format_count,
    get_exit_code,
    print_error,
)
from shadowcap._errors import JournalError
from shadowcap._journal.read.validation import ValidationResult, validate_journal
from shadowcap._journal.reader import Journal, open_journal

_MAX_LISTED_RUNS: Final = 10
_EXIT_CODES_BY_SEVERITY: Final = [ExitCode.OK, ExitCode.UNDECIDED, ExitCode.FINDING, ExitCode.ERROR]


@click.command()
@click.argument("journals", nargs=-1, required=True, type=click.Path(readable=False))
def check(journals: tuple[str, ...]) -> ExitCode:
    """Check that journals or capture directories are undamaged and complete.

    Exits 0 if all are, 1 if something is lost or damaged, 2 if a file cannot be read, and 3 if one is still
    being written.
    """
    colorize = create_colorizer()
    return max([_check_journal(path, colorize) for path in journals], key=_EXIT_CODES_BY_SEVERITY.index)


def _check_journal(path: str, colorize: Colorizer) -> ExitCode:
    try:
        journal = open_journal(path)
        reports = {part: validate_journal(part) for part in journal.parts()}
        problems = journal.problems + [problem for report in reports.values() for problem in report.problems]
        problems += _format_run_problems(reports)
    except JournalError as error:
        print_error(str(error))
        return ExitCode.ERROR
    state = colorize("incomplete", "red") if problems else colorize("complete", "green")
    call_count = sum(report.call_count for report in reports.values())
    run_count = sum(report.run_count for report in reports.values())
    totals = f"{format_count(call_count, 'call')}, {format_count(run_count, 'run')}"
    print(f"{escape_for_stdout(journal.path)}: {journal.status}, {state}; {totals}")
    for line in problems + describe_temporary_files(path):
        print(f"  {escape_for_stdout(line)}")
    return get_exit_code(journal, problems)


def _format_run_problems(reports: dict[Journal, ValidationResult]) -> list[str]:
    runs = [(part, *item) for part, report in reports.items() for item in report.run_problems.items()]
    lines = [
        f"run {part.format_run_id(run)}: {'; '.join(problems)}"
        for part, run, problems in runs[:_MAX_LISTED_RUNS]
    ]
    if (omitted_count := len(runs) - _MAX_LISTED_RUNS) > 0:
        lines.append(f"and {format_count(omitted_count, 'more incomplete run')}")
    return lines
