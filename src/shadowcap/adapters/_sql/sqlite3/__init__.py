"""The adapter for sqlite3, and for aiosqlite on top of it."""

from types import ModuleType

from shadowcap._runtime.patching import Hook
from shadowcap.adapters._sql import create_orm_hooks
from shadowcap.adapters.library_hook import hook_library


def _create_driver_hooks(_: ModuleType) -> list[Hook]:
    from shadowcap.adapters._sql import resources
    from shadowcap.adapters._sql.sqlite3 import connections, cursors, functions

    return [
        *connections.create_hooks(),
        *cursors.create_statement_hooks(),
        *cursors.create_fetch_hooks(),
        *functions.create_hooks(),
        *resources.create_tempfile_hooks(),
    ]


def _create_aiosqlite_hooks(core: ModuleType) -> list[Hook]:
    from shadowcap.adapters._sql.sqlite3 import aiosqlite

    return aiosqlite.create_hooks(core)


def create_hooks() -> list[Hook]:
    return [
        hook_library("sqlite3", "sqlite3", _create_driver_hooks, doors=["connect", "dbapi2.connect"]),
        hook_library(
            "sqlite3",
            "aiosqlite.core",
            _create_aiosqlite_hooks,
            versions=("0.20", "1"),
            doors=["Connection.__await__", "Connection._execute"],
        ),
        *create_orm_hooks("sqlite3"),
    ]
