"""`shadowcap import`: converts cassettes and HAR files to journals."""

import os
from collections import Counter
from typing import Any

import click

from shadowcap._cli.options import (
    check_overwrite,
    drop_unset_options,
    host_option,
    ignore_option,
    overwrite_option,
    secret_name_option,
)
from shadowcap._cli.output import ExitCode, escape_for_stdout, format_count, print_error
from shadowcap._errors import JournalError
from shadowcap._tools.files import find_input_files
from shadowcap._tools.journal_names import get_journal_path_for_cassette


@click.command("import")
@click.argument("paths", metavar="FILES...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    help="A .scap file, or a directory.  [default: NAME.scap, beside each file]",
)
@click.option(
    "--pytest", "for_pytest", is_flag=True, help="Write each journal where the pytest plugin looks for it."
)
@overwrite_option
@click.option(
    "--only", metavar="PATTERN", multiple=True, help="Only URLs that match, such as '*/api/*'; repeatable."
)
@ignore_option
@host_option
@secret_name_option
def import_(paths: tuple[str, ...], output: str | None, for_pytest: bool, **settings: Any) -> ExitCode:
    """Convert vcrpy and cassetter cassettes and HAR files.

    FILES may be directories. Secrets are removed, and the files are not changed.
    """
    if for_pytest and output:
        raise click.UsageError("--pytest determines the output paths, so it cannot be used with --output.")
    targets = _resolve_output_paths(paths, output)
    if for_pytest:
        targets = {path: get_journal_path_for_cassette(path) for path in targets}
    for target, source_count in Counter(targets.values()).items():
        if source_count > 1:
            raise click.UsageError(
                f"{source_count} files would all become {target}; import them one at a time."
            )
    return max([_import_cassette(path, target, settings) for path, target in targets.items()])


def _resolve_output_paths(paths: tuple[str, ...], output: str | None) -> dict[str, str]:
    """Map each input file to its journal path."""
    from shadowcap._tools.importers.readers import CASSETTE_SUFFIXES

    targets = {}
    for argument in paths:
        for path in find_input_files(argument, CASSETTE_SUFFIXES):
            name = os.path.basename(path) if path == argument else os.path.relpath(path, argument)
            default_target = os.path.splitext(os.path.join(output, name) if output else path)[0] + ".scap"
            targets[path] = output if output and output.endswith(".scap") else default_target
    return targets


def _import_cassette(path: str, target: str, settings: dict[str, Any]) -> ExitCode:
    from shadowcap._tools.importers import import_file

    try:
        check_overwrite(target, settings["overwrite"])
        cassette = import_file(path, target, **drop_unset_options(settings))
    except JournalError as error:
        print_error(str(error))
        return ExitCode.ERROR
    call_count = format_count(len(cassette.interactions), "call")
    print(escape_for_stdout(f"{target}: {call_count} from {cassette.source}"))
    for kind, number in Counter(cassette.skipped).items():
        print(f"  left out: {format_count(number, kind)}")
    return ExitCode.OK
