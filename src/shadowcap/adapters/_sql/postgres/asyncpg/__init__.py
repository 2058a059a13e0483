"""The adapter for asyncpg and its pool.

A recording copies the bytes that the server sends. A replay passes them to a real protocol object without a
transport, so the rows are real `Record` objects, decoded by the connection's own codecs.
"""

from types import ModuleType
from typing import TYPE_CHECKING

from shadowcap.adapters import Hook, hook_library, patch
from shadowcap.adapters._sql import create_orm_hooks
from shadowcap.adapters._sql.operations import enter_setup_mode, enter_unrecorded_mode, wrap_in_mode

if TYPE_CHECKING:
    from asyncpg import Pool

_GUARDED_FUNCTIONS = ("connect", "connection.connect", "create_pool", "Connection._check_open")


def create_hooks() -> list[Hook]:
    return [
        hook_library(
            "asyncpg", "asyncpg", _create_driver_hooks, versions=("0.29", "0.33"), doors=_GUARDED_FUNCTIONS
        ),
        *create_orm_hooks("asyncpg"),
    ]


def _create_driver_hooks(asyncpg: ModuleType) -> list[Hook]:
    from shadowcap.adapters._sql.acquisition import wrap_checkout
    from shadowcap.adapters._sql.postgres.asyncpg import (
        connections,
        data_types,
        notifications,
        prepared_statements,
        statements,
    )

    data_types.register_record_codec()
    return [
        *connections.create_hooks(),
        *prepared_statements.create_hooks(),
        *statements.create_statement_hooks(),
        *statements.create_copy_hooks(),
        *notifications.create_hooks(),
        patch(asyncpg.Pool, "_acquire", wrap_checkout(_get_checkout_errors)),
        patch(asyncpg.Pool, "_get_new_connection", wrap_in_mode(enter_setup_mode)),
        patch(asyncpg.Connection, "_introspect_type", wrap_in_mode(enter_setup_mode)),
        patch(asyncpg.pool.PoolConnectionHolder, "release", wrap_in_mode(enter_unrecorded_mode)),
    ]


def _get_checkout_errors(pool: "Pool") -> tuple[type[BaseException], ...]:
    """Record a timeout only if the pool is exhausted. Otherwise the connect call records the failure."""
    from asyncio import CancelledError

    return (TimeoutError, CancelledError) if pool._queue is not None and pool._queue.empty() else ()
