"""`shadowcap record`: runs a program under a recording session."""

import atexit
import os
import sys
from typing import Any, NoReturn

import click

from shadowcap._cli.options import (
    PROGRAM_CONTEXT_SETTINGS,
    add_program_options,
    check_overwrite,
    drop_unset_options,
    overwrite_option,
)
from shadowcap._cli.output import format_count, write_process_stderr
from shadowcap._journal.read.validation import validate_journal
from shadowcap._journal.reader import open_journal


@click.command(context_settings=PROGRAM_CONTEXT_SETTINGS)
@click.option("-o", "--output", required=True, metavar="JOURNAL", help="The journal to write.")
@overwrite_option
@add_program_options
def record(output: str, program: tuple[str, ...], is_module: bool, **settings: Any) -> NoReturn:
    """Run a Python program and record its calls.

    The exit code is the program's own, or 2 if the journal cannot be written.
    """
    from shadowcap._session.record import record as create_recording
    from shadowcap._tools.program import Program

    check_overwrite(output, settings["overwrite"])
    path, parent_pid = os.path.abspath(output), os.getpid()
    session = create_recording(output, **drop_unset_options(settings))
    runner = Program(program, is_module)
    with session:
        atexit.unregister(session.stop)  # a write error in an exit handler would not set the exit code
        program_exit = runner.run()
        if not runner.has_started:
            session.discard()
            sys.exit(program_exit.status)
    if os.getpid() == parent_pid:
        write_process_stderr(_summarize_recording(output, path))
    sys.exit(program_exit.status)


def _summarize_recording(name: str, path: str) -> str:
    journal = open_journal(path)
    report = validate_journal(journal)
    problems = journal.problems + report.problems
    if report.run_problems:
        problems.append(f"{format_count(len(report.run_problems), 'run')} did not end")
    notes = [f"  incomplete: {problem}" for problem in problems]
    return "\n".join([f"shadowcap: recorded {format_count(report.call_count, 'call')} in {name}", *notes])
