"""`shadowcap pack`: converts an edited JSON Lines dump to a journal."""

import os

import click

from shadowcap._cli.jsonl_input import parse_json_lines
from shadowcap._cli.options import check_overwrite, overwrite_option, secret_name_option
from shadowcap._cli.output import ExitCode, describe_journal, escape_for_stdout
from shadowcap._errors import JournalError
from shadowcap._tools.pack import pack_journal


@click.command()
@click.argument("path", metavar="FILE")
@click.option("-o", "--output", metavar="JOURNAL", help="The journal to write.  [default: NAME.scap]")
@overwrite_option
@secret_name_option
def pack(path: str, output: str | None, overwrite: bool, secret_names: tuple[str, ...]) -> ExitCode:
    """Turn edited JSON Lines back into a journal.

    FILE is what `dump --format jsonl` printed, or - for standard input. Secrets are removed, and the journal
    is marked as edited.
    """
    if path == "-" and output is None:
        raise click.UsageError("Name the journal with --output.")
    output = output or f"{os.path.splitext(path)[0]}.scap"
    check_overwrite(output, overwrite)
    try:
        with click.open_file(path, encoding="utf-8-sig") as lines:
            edited = parse_json_lines(path, lines)
    except OSError as error:
        raise JournalError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise JournalError(f"{path} is not UTF-8 text") from error
    pack_journal(edited, output, secret_names)
    for line in describe_journal(output):
        print(escape_for_stdout(line))
    return ExitCode.OK
