"""`shadowcap scan`: reports likely secrets in journals."""

from fnmatch import fnmatchcase

import click

from shadowcap._cli.options import secret_name_option
from shadowcap._cli.output import ExitCode, escape_for_stdout, print_error
from shadowcap._errors import JournalError
from shadowcap._journal.reader import Journal, open_journal
from shadowcap._tools.scan import JournalScanner

_EXIT_CODES_BY_SEVERITY = [ExitCode.OK, ExitCode.UNDECIDED, ExitCode.ERROR, ExitCode.FINDING]


@click.command()
@click.argument("paths", metavar="JOURNALS...", nargs=-1, required=True)
@secret_name_option
@click.option(
    "--ignore",
    "ignored",
    metavar="PATTERN",
    multiple=True,
    help="Ignore the findings whose line matches, where * is any text; repeatable.",
)
def scan(paths: tuple[str, ...], secret_names: tuple[str, ...], ignored: tuple[str, ...]) -> ExitCode:
    """Look for likely secrets in journals, or in directories of them, by path or URL.

    Exits 1 if it finds one, 2 if a file cannot be read, and 3 if part of one cannot be searched. The secret
    itself is never printed.
    """
    return max(
        [_scan_journal(path, secret_names, ignored) for path in paths], key=_EXIT_CODES_BY_SEVERITY.index
    )


def _scan_journal(path: str, secret_names: tuple[str, ...], ignored: tuple[str, ...]) -> ExitCode:
    try:
        journal = open_journal(path)
    except JournalError as error:
        print_error(str(error))
        return ExitCode.ERROR
    exit_codes = [_scan_part(part, secret_names, ignored) for part in journal.parts()]
    for reason in journal.read_errors:
        print_error(reason)
        exit_codes.append(ExitCode.ERROR)
    return max(exit_codes, key=_EXIT_CODES_BY_SEVERITY.index)


def _scan_part(part: Journal, secret_names: tuple[str, ...], ignored: tuple[str, ...]) -> ExitCode:
    try:
        scanner = JournalScanner(part, secret_names)
        lines = [
            f"{path}: event {event}, {field}: {description}"
            for path, event, field, description in scanner.find_secrets()
        ]
    except JournalError as error:
        print_error(str(error))
        return ExitCode.ERROR
    patterns = [f"*{pattern.replace('[', '[[]')}*" for pattern in ignored if pattern]
    lines = [line for line in lines if not any(fnmatchcase(line, pattern) for pattern in patterns)]
    for line in lines:
        print(escape_for_stdout(line))
    for reason in scanner.scan_errors:
        print_error(f"{part.path} was not searched in full: {reason}")
    return ExitCode.FINDING if lines else ExitCode.UNDECIDED if scanner.scan_errors else ExitCode.OK
