"""`shadowcap export`: converts a journal to Parquet, HAR or a Perfetto trace."""

import os

import click

from shadowcap._cli.output import ExitCode, get_exit_code, print_error
from shadowcap._errors import ShadowcapError
from shadowcap._journal.reader import open_journal
from shadowcap._tools.files import create_private_file

_FORMAT_BY_SUFFIX = {".parquet": "parquet", ".har": "har", ".json": "perfetto"}


@click.command()
@click.argument("path", metavar="JOURNAL", type=click.Path(readable=False))
@click.option(
    "-o", "--output", required=True, metavar="FILE", help="Ends in .parquet, .har, or .json for a trace."
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(list(_FORMAT_BY_SUFFIX.values())),
    help="Overrides the suffix of --output.",
)
@click.option("--run", metavar="ID", help="Only this run.")
@click.option("--overwrite", is_flag=True, help="Replace an existing file.")
def export(path: str, output: str, output_format: str | None, run: str | None, overwrite: bool) -> ExitCode:
    """Write a journal as a Parquet table, an HTTP Archive or a trace for Perfetto."""
    from shadowcap._tools.call_view import get_problems, iter_calls
    from shadowcap._tools.exporters import format_har, format_trace

    output_format = output_format or _FORMAT_BY_SUFFIX.get(os.path.splitext(output)[1].lower())
    if output_format is None:
        raise click.UsageError(f"{output} does not end in {', '.join(_FORMAT_BY_SUFFIX)}; pass --format.")
    journal = open_journal(path)
    with create_private_file(output, overwrite) as file:
        if output_format == "parquet":
            try:
                from shadowcap._tools.parquet_exporter import write_parquet
            except ModuleNotFoundError as error:
                raise ShadowcapError(
                    f"Parquet needs {error.name}: install shadowcap's 'parquet' extra"
                ) from None
            write_parquet(iter_calls(journal, run), file)
        else:
            format_calls = format_har if output_format == "har" else format_trace
            file.writelines(map(str.encode, format_calls(iter_calls(journal, run))))
    problems = get_problems(journal, run)
    for problem in problems:
        print_error(f"{journal.path}: {problem}")
    return get_exit_code(journal, problems)
