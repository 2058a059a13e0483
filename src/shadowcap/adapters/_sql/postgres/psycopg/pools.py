"""Records psycopg_pool's failed checkouts, and marks its connection maintenance as internal."""

from contextvars import ContextVar
from types import ModuleType

from shadowcap._interrupts import ContextOverride
from shadowcap.adapters import Hook, patch

is_pool_worker: ContextVar[bool] = ContextVar("shadowcap_pool_worker", default=False)
"""Whether the pool is adding a connection. The number of failures depends on timing, so none is recorded."""


def _enter_pool_worker() -> ContextOverride:
    return ContextOverride(is_pool_worker, True)


def create_pool_hooks(library: ModuleType) -> list[Hook]:
    from asyncio import CancelledError

    from shadowcap.adapters._sql.acquisition import wrap_checkout
    from shadowcap.adapters._sql.operations import enter_setup_mode, enter_unrecorded_mode, wrap_in_mode

    modes = {
        "_add_connection": _enter_pool_worker,
        "_connect": enter_setup_mode,
        "_check_connection": enter_unrecorded_mode,
        "_reset_connection": enter_unrecorded_mode,
        "check": enter_unrecorded_mode,
    }
    checkout_errors = library.PoolTimeout, library.TooManyRequests, CancelledError
    replacements = {name: wrap_in_mode(enter_mode) for name, enter_mode in modes.items()}
    replacements["getconn"] = replacements["wait"] = wrap_checkout(lambda _: checkout_errors)
    return [
        patch(pool, name, replace)
        for pool in (library.ConnectionPool, library.AsyncConnectionPool)
        for name, replace in replacements.items()
    ]
