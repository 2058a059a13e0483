"""`shadowcap replay`: runs a program under a replay session."""

import os
import shlex
import sys
from typing import Any, NoReturn

import click

from shadowcap._cli.options import (
    PROGRAM_CONTEXT_SETTINGS,
    add_program_options,
    drop_unset_options,
    ignore_option,
)
from shadowcap._cli.output import ExitCode, write_process_stderr
from shadowcap._errors import IncompleteCapture, ReplayError


class _JournalFirstCommand(click.Command):
    """Accepts options before and after the journal argument, but not after the program name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        positional = self.make_parser(ctx).parse_args(list(args))[0].get("program")
        if isinstance(positional, tuple) and positional:
            index = len(args) - len(positional)
            args = ["--journal", args[index], *args[:index], *args[index + 1 :]]
        return super().parse_args(ctx, args)


@click.command(
    cls=_JournalFirstCommand, context_settings=PROGRAM_CONTEXT_SETTINGS, options_metavar="[OPTIONS] JOURNAL"
)
@click.option("--journal", hidden=True)
@click.option("--run", metavar="ID", help="Only this run, which the program must start itself.")
@ignore_option
@add_program_options
def replay(
    journal: str, ignore: tuple[str, ...], program: tuple[str, ...], is_module: bool, **settings: Any
) -> NoReturn:
    """Run a Python program with its calls replayed from a journal.

    The fidelity goes to stderr. If it passes, the exit code is the program's own. Otherwise it is 1, or 3 if
    the recording was incomplete.
    """
    from shadowcap._config import Profile
    from shadowcap._session.replay import replay as create_replay
    from shadowcap._tools.program import Program

    record_command = shlex.join(
        ["shadowcap", "record", "--overwrite", "-o", journal, *["-m"] * is_module, program[0]]
    )
    record_command += " ..." * (len(program) > 1)  # the arguments may contain a secret
    session = create_replay(
        journal, profile=Profile(ignore=ignore), record_again=record_command, **drop_unset_options(settings)
    )
    runner, parent_pid = Program(program, is_module), os.getpid()
    session.start()
    status, uncaught = runner.run()
    if os.getpid() != parent_pid:
        sys.exit(status)
    failure = uncaught
    try:
        session.__exit__(type(uncaught), uncaught, None)
    except ReplayError as error:
        failure = error
        write_process_stderr(f"shadowcap.{type(error).__name__}: {error}")
    write_process_stderr(str(session.fidelity))
    if not session.fidelity.passed and not isinstance(uncaught, KeyboardInterrupt):
        status = ExitCode.UNDECIDED if isinstance(failure, IncompleteCapture) else ExitCode.FINDING
    sys.exit(status)
