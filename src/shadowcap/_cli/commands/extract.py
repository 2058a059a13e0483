"""`shadowcap extract`: writes a journal and a pytest module for one run."""

import shlex
from pathlib import Path

import click

from shadowcap._cli.options import app_dir_option, app_option, check_overwrite
from shadowcap._cli.output import ExitCode, escape_for_stdout, print_error
from shadowcap._errors import ShadowcapError
from shadowcap._journal.reader import open_journal


@click.command()
@click.argument("captures")
@click.argument("run_id", metavar="RUN")
@app_option(required=True)
@app_dir_option
@click.option(
    "--output",
    "-o",
    default=".",
    metavar="PATH",
    help="The test file, or its directory; by default the current one. The journal goes beside it.",
)
@click.option("--overwrite", is_flag=True, help="Replace the test file and the journal if they exist.")
def extract(captures: str, run_id: str, app: str, app_dir: str, output: str, overwrite: bool) -> ExitCode:
    """Turn one run into a small journal and a pytest file, without importing the application.

    One test reproduces the failure, and another fails until it is fixed. Exits 3 if the run is incomplete.
    """
    from shadowcap._journal.write.journal_builder import extract_run
    from shadowcap._tools.extract import generate_test_module, get_default_test_name
    from shadowcap._tools.run_summary import summarize_run

    journal = open_journal(captures)
    run = journal.run(run_id)
    run_summary = summarize_run(run, journal)
    test_file = Path(output) if output.endswith(".py") else Path(output, get_default_test_name(run_summary))
    journal_file = test_file.with_suffix(".scap")
    if journal_file.resolve() == Path(captures).resolve():
        raise ShadowcapError(f"{journal_file} is the journal being read; choose another --output")
    for path in (test_file, journal_file):
        check_overwrite(str(path), overwrite)
    try:
        test_file.parent.mkdir(parents=True, exist_ok=True)
        extract_run(journal, run_id, journal_file)
        test_file.write_text(
            generate_test_module(run_summary, test_file, journal_file, app, app_dir), "ascii"
        )
    except OSError as error:
        raise ShadowcapError(f"cannot write {error.filename or test_file}: {error.strerror}") from error
    print(
        escape_for_stdout(f"Wrote {test_file} and {journal_file}. Run: pytest {shlex.quote(str(test_file))}")
    )
    if run.complete:
        return ExitCode.OK
    print_error(f"the run is incomplete, so it can be debugged but cannot pass: {'; '.join(run.problems)}")
    return ExitCode.UNDECIDED
