"""The adapter for psycopg2."""

from types import ModuleType

from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters._sql import create_orm_hooks
from shadowcap.adapters.library_hook import hook_library


def _create_driver_hooks(_: ModuleType) -> list[Hook]:
    from shadowcap.adapters._sql.postgres.psycopg2 import connections, cursors

    return (
        connections.create_connection_hooks()
        + connections.create_settings_hooks()
        + cursors.create_cursor_hooks()
        + cursors.create_copy_hooks()
    )


def _create_extras_hooks(extras: ModuleType) -> list[Hook]:
    from shadowcap.adapters._sql.postgres.psycopg2.values import create_extras_hooks

    return create_extras_hooks(extras)


def _create_pool_hooks(pool: ModuleType) -> list[Hook]:
    from shadowcap.adapters._sql.operations import enter_unrecorded_mode, wrap_in_mode

    return [patch(pool.AbstractConnectionPool, "_putconn", wrap_in_mode(enter_unrecorded_mode))]


def create_hooks() -> list[Hook]:
    versions = "2.9", "3"
    return [
        hook_library("psycopg2", "psycopg2", _create_driver_hooks, versions=versions, doors=["connect"]),
        hook_library("psycopg2", "psycopg2.extras", _create_extras_hooks, versions=versions, doors=[]),
        hook_library(
            "psycopg2",
            "psycopg2.pool",
            _create_pool_hooks,
            versions=versions,
            doors=["AbstractConnectionPool._getconn"],
        ),
        *create_orm_hooks("psycopg2"),
    ]
