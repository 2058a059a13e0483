"""Decides which databases are recorded as resources, and names them.

A SQLite file that `tempfile` created during the run belongs to the code under test and stays live, so this
module also tracks those paths.
"""

import os
import re
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, wraps
from pathlib import Path
from typing import Final
from urllib.parse import unquote

from shadowcap._instrumentation.native_patch import patch_code
from shadowcap._runtime.context import get_context
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.patching import Hook, patch

_MAX_TEMPORARY_PATHS: Final = 4096

MEMORY_DATABASE = ":memory:"
_DEFAULT_SOCKET_DIRECTORIES = ("", "/run/postgresql", "/var/run/postgresql", "/tmp")
_GENERATED_FILE_NAME = re.compile(r"^tmp(?=[a-z_]*\d|[a-z_]{8}\b)\w{8}|[0-9a-f]{8}(-?[0-9a-f]{4}){3}")


def resolve_orm_resource(engine: Engine, adapter: str, database: str, host: str, port: object) -> str | None:
    """Return the resource for an ORM's database settings, or None if the session does not record it."""
    if adapter not in engine.adapters:
        return None
    if adapter == "sqlite3":
        return resolve_file_resource(engine, resolve_database_path(database, is_uri=True))
    return resolve_server_resource(engine, database, host, port)


def resolve_server_resource(engine: Engine, database: str, host: str, port: object) -> str:
    """Return the resource name. A pattern for HTTP, such as "127.0.0.1:*", must not match a database."""
    for pattern, resource in engine.hosts.items():
        address, _, name = pattern.rpartition("/")
        is_address_match = not address or any(
            fnmatchcase(candidate, address) for candidate in (f"{host}:{port}", host)
        )
        if (
            is_address_match and pattern != "*" and fnmatchcase(database, name)
        ) or pattern == f"{host}:{port}":
            return resource
    return database


def format_address(host: str, port: object) -> str:
    """Return the canonical form of an address, which is the same for every driver and connection phase."""
    host, _, socket_port = host.partition("/.s.PGSQL.")
    return f"{'default-socket' if host in _DEFAULT_SOCKET_DIRECTORIES else host}:{socket_port or port}"


def format_postgres_role(user: str, session_attributes: str | None) -> str:
    """Return the endpoint role: `user`, and any `target_session_attrs` that selects a primary or standby."""
    return user if session_attributes in (None, "", "any") else f"{user}({session_attributes})"


def resolve_database_path(database: str | bytes | os.PathLike[str], is_uri: bool) -> str:
    name = os.fsdecode(database)
    if is_uri and name.startswith("file:"):
        name, _, query = name.removeprefix("file:").partition("?")
        name = MEMORY_DATABASE if re.search(r"(^|&)(mode=memory|vfs=memdb)\b", query) else unquote(name)
    return MEMORY_DATABASE if name in ("", MEMORY_DATABASE) else os.path.abspath(name)


def resolve_file_resource(engine: Engine, path: str) -> str | None:
    """Return the resource name, or None for a database that is part of the code under test."""
    name = os.path.basename(path)
    for pattern, resource in engine.hosts.items():
        if pattern != "*" and (fnmatchcase(name, pattern) or fnmatchcase(path, pattern)):
            return resource
    if path == MEMORY_DATABASE:
        return None
    if not _is_generated_temporary_file(path, name):
        return name
    # Format 1 left every such file live, so its journals have no calls for one.
    return None if is_created_in_run(path) or engine.format_version == 1 else "temporary.db"


def _is_generated_temporary_file(path: str, name: str) -> bool:
    """Return whether `path` is a temporary file whose name differs in every process."""
    directory = os.path.realpath(tempfile.gettempdir())
    if not os.path.realpath(path).startswith(directory + os.sep):
        return False
    is_private = os.path.exists(path) and os.stat(path).st_mode & 0o777 == 0o600  # the mode that mkstemp sets
    return _GENERATED_FILE_NAME.search(name) is not None or (
        is_private and re.search(r"\w{8}", name) is not None
    )


def _create_temporary_path_registry(_: Engine) -> OrderedDict[str, int]:
    """Return the session's map from each temporary path to the number of the run that created it."""
    return OrderedDict()


def is_created_in_run(path: str) -> bool:
    """Return whether `tempfile` created `path`, or a directory above it, in the caller's run."""
    if (context := get_context()) is None:
        return False
    run_numbers = context.engine.session_state[_create_temporary_path_registry]
    return any(
        run_numbers.get(str(candidate)) == context.run.number for candidate in (path, *Path(path).parents)
    )


def _track_temporary_path(path: str | bytes) -> None:
    if (context := get_context()) is not None:
        run_numbers = context.engine.session_state[_create_temporary_path_registry]
        run_numbers[os.path.abspath(os.fsdecode(path))] = context.run.number
        if len(run_numbers) > _MAX_TEMPORARY_PATHS:
            run_numbers.popitem(last=False)


def _wrap_mkstemp(original: Callable[..., tuple[int, str]]) -> Callable[..., tuple[int, str]]:
    @wraps(original)
    def create_file(*args: object, **kwargs: object) -> tuple[int, str]:
        created = original(*args, **kwargs)
        _track_temporary_path(created[1])
        return created

    return create_file


def _create_directory(original: Callable[..., str], /, *args: object, **kwargs: object) -> str:
    path = original(*args, **kwargs)
    _track_temporary_path(path)
    return path


@cache
def create_tempfile_hooks() -> list[Hook]:
    return [patch(tempfile, "_mkstemp_inner", _wrap_mkstemp), patch_code(tempfile.mkdtemp, _create_directory)]
