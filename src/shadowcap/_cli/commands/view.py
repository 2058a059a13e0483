"""`shadowcap view`: writes a journal as a self-contained HTML page."""

import os

import click

from shadowcap._cli.output import ExitCode, escape_for_stdout, get_exit_code, print_error
from shadowcap._journal.reader import open_journal
from shadowcap._tools.files import create_private_file


@click.command()
@click.argument("path", metavar="JOURNAL", type=click.Path(readable=False))
@click.option("-o", "--output", default="shadowcap.html", metavar="FILE", help="[default: shadowcap.html]")
@click.option(
    "--report", "reports", metavar="FILE", multiple=True, help="JSON Lines of verify or shadow; repeatable."
)
@click.option("--run", metavar="ID", help="Only this run.")
@click.option("--overwrite", is_flag=True, help="Replace an existing file.")
def view(path: str, output: str, reports: tuple[str, ...], run: str | None, overwrite: bool) -> ExitCode:
    """Write one HTML page with a journal's runs, calls and payloads, which works offline."""
    from shadowcap._tools.viewer import build_page_data, render_page, summarize_report

    if reports:
        from shadowcap.shadow import evidence
    journal = open_journal(path)
    with create_private_file(output, overwrite) as file:
        data = build_page_data(
            journal,
            run,
            [summarize_report(os.path.basename(item), evidence.read_evidence(item)) for item in reports],
        )
        file.write(render_page(data))
    print(escape_for_stdout(os.path.abspath(output)))
    for problem in data["problems"]:
        print_error(f"{journal.path}: {problem}")
    return get_exit_code(journal, data["problems"])
