"""The adapter for psycopg 3, sync and async, and for its pools.

psycopg implements the protocol in generators, which `Connection.wait` drives. Each exchange with the server
is patched at the generator level, once for sync and async, and the patched `wait` turns it into a call.
"""

import sys
from types import ModuleType

from shadowcap._instrumentation.import_hook import get_version
from shadowcap.adapters import Hook, hook_library
from shadowcap.adapters._sql import create_orm_hooks
from shadowcap.adapters._sql.postgres.psycopg.pools import create_pool_hooks
from shadowcap.adapters.library_hook import Unsupported

_GUARDED_FUNCTIONS = (
    "connect",
    "Connection.connect",
    "AsyncConnection.connect",
    "Connection.wait",
    "AsyncConnection.wait",
)

_VERSIONS = "3.1", "3.4"

_is_driver_supported = False

_GUARDED_POOL_FUNCTIONS = [
    f"{pool}.{method}" for pool in ("ConnectionPool", "AsyncConnectionPool") for method in ("getconn", "wait")
]


def create_hooks() -> list[Hook]:
    return [
        hook_library(
            "psycopg", "psycopg", _create_driver_hooks, versions=_VERSIONS, doors=_GUARDED_FUNCTIONS
        ),
        hook_library(
            "psycopg",
            "psycopg_pool",
            _create_pool_hooks_if_supported,
            versions=("3.2", "4"),
            doors=_GUARDED_POOL_FUNCTIONS,
        ),
        *create_orm_hooks("psycopg"),
    ]


def _create_driver_hooks(_: ModuleType) -> list[Hook]:
    global _is_driver_supported
    from shadowcap.adapters._sql.postgres.psycopg import connections, generator_patches

    driver_hooks = [
        *connections.create_connection_hooks(),
        *generator_patches.create_statement_hooks(),
        *generator_patches.create_pipeline_hooks(),
        *connections.create_pgconn_guard_hooks(),
    ]
    _is_driver_supported = True
    return driver_hooks


def _create_pool_hooks_if_supported(library: ModuleType) -> list[Hook]:
    """Reject the pool of an unsupported driver, whose error on a pool worker would surface as a timeout."""
    if not _is_driver_supported:
        raise Unsupported(
            f"it uses psycopg {get_version(sys.modules['psycopg'])}, which cannot be hooked",
            "Install psycopg>={},<{}, or upgrade shadowcap.".format(*_VERSIONS),
        )
    return create_pool_hooks(library)
