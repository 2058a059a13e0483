"""The registry of built-in adapters and of those in the entry-point group `shadowcap.adapters`."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from io import FileIO
from typing import TYPE_CHECKING

from shadowcap._instrumentation.import_hook import create_import_hook
from shadowcap._runtime.patching import Hook
from shadowcap.adapters._sql.postgres import libpq_guard

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "shadowcap.adapters"

_HTTP_ADAPTERS = ("aiohttp", "http.client", "httpx", "websockets")
_SQL_ADAPTERS = ("asyncpg", "psycopg", "psycopg2", "pymysql", "sqlite3")
_ORM_PACKAGES = ("django.db", "sqlalchemy")
# The packages that each built-in adapter hooks. Importing any of them loads the adapter.
_BUILT_IN_ADAPTERS = {
    "aiohttp": ("aiohttp",),
    "asyncpg": ("asyncpg", *_ORM_PACKAGES),
    "grpc": ("grpc",),
    "http.client": ("http.client", "botocore", "urllib3"),
    "httpx": ("httpx", "httpx2"),
    "psycopg": ("psycopg", "psycopg_pool", *_ORM_PACKAGES),
    "psycopg2": ("psycopg2", *_ORM_PACKAGES),
    "pymysql": ("pymysql", *_ORM_PACKAGES),
    "redis": ("redis",),
    "sqlite3": ("sqlite3", "aiosqlite", *_ORM_PACKAGES),
    "verifiers": (
        "argon2",
        "bcrypt",
        "django",
        "flask",
        "itsdangerous",
        "jwt",
        "passlib",
        "pwdlib",
        "werkzeug",
    ),
    "websockets": ("websockets",),
}
# The module that exports each built-in adapter's `create_hooks()`, relative to this package.
_ADAPTER_MODULES = {
    "aiohttp": "_http.aiohttp",
    "asyncpg": "_sql.postgres.asyncpg",
    "grpc": "_grpc",
    "http.client": "_http.http_client",
    "httpx": "_http.httpx",
    "psycopg": "_sql.postgres.psycopg",
    "psycopg2": "_sql.postgres.psycopg2",
    "pymysql": "_sql.pymysql",
    "redis": "_redis",
    "sqlite3": "_sql.sqlite3",
    "verifiers": "_auth",
    "websockets": "_http.websocket",
}
_ALIASES = {
    alias: names
    for aliases, names in {
        "http": _HTTP_ADAPTERS,
        "sql sqlalchemy": _SQL_ADAPTERS,
        "django": ("psycopg", "psycopg2", "pymysql", "sqlite3"),
        "postgres postgresql": ("asyncpg", "psycopg", "psycopg2"),
        "psycopg3": ("psycopg",),
        "mysql mariadb": ("pymysql",),
        "sqlite aiosqlite": ("sqlite3",),
        "httpx2 openai anthropic": ("httpx",),
        "requests urllib urllib3 boto3 botocore": ("http.client",),
        "aiobotocore": ("aiohttp",),
        "grpcio": ("grpc",),
        "redis-py": ("redis",),
    }.items()
    for alias in aliases.split()
}


class _AdapterNames(Iterable[str]):
    """All adapter names, computed on each iteration because `sys.path` may change after import."""

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*_BUILT_IN_ADAPTERS, *_find_entry_points(tuple(sys.path))}))


ADAPTERS = _AdapterNames()


def resolve_adapter_names(names: Iterable[str]) -> list[str]:
    """Expand the aliases and groups in `names` to a sorted list of adapter names."""
    available_names = list(ADAPTERS)
    expansions = {**_ALIASES, "all": tuple(available_names), **{name: (name,) for name in available_names}}
    resolved_names: set[str] = set()
    for name in names:
        if not (expansion := expansions.get(name) or expansions.get(name.lower())):
            raise ValueError(
                f"there is no adapter {name!r}; there are {', '.join(available_names)}, or http, sql and all"
            )
        resolved_names.update(expansion)
    return sorted(resolved_names)


def get_adapter_hooks(names: Iterable[str]) -> list[Hook]:
    """Return the hooks of the adapters in `names`.

    The socket guards cannot observe clients written in C, so gRPC and libpq are always hooked.
    """
    hooks = [hook for name in dict.fromkeys([*names, "grpc"]) for hook in _load_adapter_hooks(name)]
    return hooks + libpq_guard.create_hooks()


@cache
def _load_adapter_hooks(name: str) -> list[Hook]:
    if name in _BUILT_IN_ADAPTERS:
        return [
            create_import_hook(package, partial(_select_package_hooks, name, package))
            for package in _BUILT_IN_ADAPTERS[name]
        ]
    entry_point = _find_entry_points(tuple(sys.path))[name]
    try:
        return list(entry_point.load()())
    except Exception:  # a faulty plugin must not stop the application; the guards report its I/O
        import logging

        logging.getLogger("shadowcap").exception(
            "the adapter %s (%s) could not be loaded", name, entry_point.value
        )
        return []


def _select_package_hooks(name: str, package: str, _: object) -> list[Hook]:
    """Return only the hooks of adapter `name` on `package`; its other packages may be partially imported."""
    return [hook for hook in _create_built_in_hooks(name) if f"{hook.name}.".startswith(f"{package}.")]


@cache
def _create_built_in_hooks(name: str) -> list[Hook]:
    return list(import_module(f"{__package__}.{_ADAPTER_MODULES[name]}").create_hooks())


@cache
def _find_entry_points(directories: tuple[str, ...]) -> "dict[str, EntryPoint]":
    # importlib.metadata would parse every installed distribution, so pass it only those with the group.
    entry_points: dict[str, EntryPoint] = {}
    for path in _find_metadata_directories(reversed(directories)):
        from importlib.metadata import Distribution

        with suppress(TypeError, ValueError):  # a malformed file
            entry_points |= {
                entry_point.name: entry_point
                for entry_point in Distribution.at(path).entry_points.select(group=ENTRY_POINT_GROUP)
            }
    return entry_points


def _find_metadata_directories(directories: Iterable[str]) -> Iterator[str]:
    for directory in directories:
        with suppress(OSError):
            paths = (
                os.path.join(directory, name)
                for name in os.listdir(directory or ".")
                if name.endswith("-info")
            )
            yield from filter(_has_entry_point_group, paths)


def _has_entry_point_group(path: str) -> bool:
    try:
        with FileIO(os.path.join(path, "entry_points.txt")) as file:  # a test may have mocked open()
            return ENTRY_POINT_GROUP.encode() in file.read()
    except OSError:
        return False
