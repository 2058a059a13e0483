"""The `shadowcap` command."""

import gc
import os
import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import NoReturn

import click

from shadowcap._cli import commands
from shadowcap._cli.output import ExitCode, print_error
from shadowcap._errors import ShadowcapError

# These commands run no user code, and allocate many lists but almost no reference cycles.
_READ_ONLY_COMMANDS = frozenset({"check", "diff", "dump", "export", "runs", "scan", "stats", "view"})
_GC_THRESHOLD = 100_000


def _list_command_modules() -> dict[str, str]:
    """Map each command name to its module name, which has a trailing underscore if it is a keyword."""
    return {module.name.rstrip("_"): module.name for module in iter_modules(commands.__path__)}


class _LazyCommandGroup(click.Group):
    """Imports a command's module only when the command is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_list_command_modules())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _list_command_modules().get(cmd_name)
        return getattr(import_module(f"{commands.__name__}.{module}"), module) if module else None


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="shadowcap", message="shadowcap %(version)s")
def shadowcap() -> None:
    """Record and replay Python programs, and work with their journals."""


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its exit code."""
    if not _READ_ONLY_COMMANDS.isdisjoint(sys.argv[1:2]):
        gc.set_threshold(_GC_THRESHOLD)
    try:
        status = _run_command(sys.argv[1:] or ["--help"])
        sys.stdout.flush()
    except OSError as error:
        # The interpreter flushes stdout at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = ExitCode.OK if isinstance(error, BrokenPipeError) else ExitCode.ERROR
        if status:
            print_error(f"cannot write the output: {error.strerror}")
    sys.exit(status)


def _run_command(arguments: list[str]) -> int:
    try:
        with shadowcap.make_context("shadowcap", arguments) as context:
            return int(shadowcap.invoke(context))
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "shadowcap"
        print_error(f"{' '.join(error.format_message().split())} See '{command} --help'.")
    except ShadowcapError as error:
        print_error(str(error))
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    return ExitCode.ERROR
