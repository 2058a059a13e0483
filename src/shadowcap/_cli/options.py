"""Options and option validators that several commands share."""

import os
from collections.abc import Callable
from typing import Any, Final, TypeVar

import click

from shadowcap._codec.field_paths import FieldPaths
from shadowcap._errors import JournalError

_Command = TypeVar("_Command", bound=Callable[..., object])


def validate_app(_: click.Context, __: click.Parameter, app: str | None) -> str | None:
    if app is not None and not all(name.isidentifier() for name in app.replace(":", ".", 1).split(".")):
        raise click.BadParameter(
            "write MODULE:OBJECT, as in shop.main:app, or only MODULE for @entry functions."
        )
    return app


def app_option(*, required: bool) -> Callable[[_Command], _Command]:
    help_text = "The ASGI or WSGI application, or a module that imports the @entry functions."
    return click.option(
        "--app", metavar="MODULE[:OBJECT]", required=required, callback=validate_app, help=help_text
    )


app_dir_option: Final = click.option(
    "--app-dir",
    default=".",
    type=click.Path(exists=True, file_okay=False),
    help="The directory to import the application from.  [default: .]",
)


def _parse_host_rules(_: click.Context, __: click.Parameter, rules: tuple[str, ...]) -> dict[str, str]:
    pairs = [rule.rpartition("=")[::2] for rule in rules]
    if not all(pattern and name for pattern, name in pairs):
        raise click.BadParameter("write PATTERN=NAME, as in '127.0.0.1:*=api'.")
    return dict(pairs)


def _validate_secret_names(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    if not all(any(map(str.isalnum, name)) for name in names):
        raise click.BadParameter("a name needs at least one letter or digit.")
    return names


def _validate_field_paths(_: click.Context, __: click.Parameter, paths: tuple[str, ...]) -> tuple[str, ...]:
    try:
        FieldPaths(paths)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from error
    return paths


ignore_option: Final = click.option(
    "--ignore",
    metavar="FIELD",
    multiple=True,
    callback=_validate_field_paths,
    help="Exclude a field from matching, such as headers.x-trace; repeatable.",
)
host_option: Final = click.option(
    "--host",
    "hosts",
    metavar="PATTERN=NAME",
    multiple=True,
    callback=_parse_host_rules,
    help="Map the hosts that match PATTERN to the resource NAME; repeatable.",
)
secret_name_option: Final = click.option(
    "--secret-name",
    "secret_names",
    metavar="NAME",
    multiple=True,
    callback=_validate_secret_names,
    help="Also treat values with this name as secrets; repeatable.",
)
overwrite_option: Final = click.option(
    "--overwrite", is_flag=True, help="Replace an existing journal, once the new one is sealed."
)


def drop_unset_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` without empty values, so that they do not override the recorded settings."""
    return {name: value for name, value in settings.items() if value}


def check_overwrite(path: str, overwrite: bool) -> None:
    """Raise JournalError if `path` exists and `overwrite` is false."""
    if os.path.lexists(path) and not overwrite:
        raise JournalError(f"{path} already exists; pass --overwrite to replace it")


# Arguments after the program name belong to the program.
PROGRAM_CONTEXT_SETTINGS: Final = {"allow_interspersed_args": False}


def add_program_options(command: _Command) -> _Command:
    """Add the arguments and options that `record` and `replay` share."""
    allow_help = "A host or program that may be used outside ports; repeatable."
    for decorator in (
        click.argument("program", nargs=-1, required=True, metavar="SCRIPT [ARGS]..."),
        click.option("-m", "is_module", is_flag=True, help="Run a module, as `python -m` does."),
        secret_name_option,
        host_option,
        click.option("--allow", metavar="TARGET", multiple=True, help=allow_help),
    ):
        command = decorator(command)
    return command
