"""The SQL adapters, and the connection, statement and result model that they share.

This module is imported in every session, so it must not import its submodules, which would slow down the
startup of a program without a database.
"""

from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Final

from shadowcap._runtime.patching import Hook
from shadowcap.adapters.library_hook import hook_library

_VERSIONS: Final = {"sqlalchemy": ("2.0", "2.2"), "django": ("4.2", "6.2")}
# The module to wait for, the name of our hook factory, and the method to guard if the version is unsupported.
_MODULES: Final = (
    ("sqlalchemy", "create_hooks", "engine.Engine.raw_connection"),
    ("django.db.backends.base.base", "create_hooks", "BaseDatabaseWrapper.cursor"),
    ("django.db.backends.mysql.base", "create_probe_hooks", "DatabaseWrapper.create_cursor"),
    ("django.db.backends.sqlite3.base", "create_sqlite_hooks", "DatabaseWrapper.create_cursor"),
)


@cache
def _get_shared_hooks(orm: str, factory_name: str, library: ModuleType) -> list[Hook]:
    """Return the same `Hook` objects to every driver's adapter, so that they are installed only once."""
    hooks: list[Hook] = getattr(import_module(f"{__package__}.{orm}"), factory_name)(library)
    return hooks


def create_orm_hooks(adapter: str) -> list[Hook]:
    """Return the hooks that separate an ORM's internal statements from the application's."""
    return [
        hook_library(
            adapter,
            module,
            partial(_get_shared_hooks, orm, factory_name),
            versions=_VERSIONS[orm],
            doors=[guarded_function],
        )
        for module, factory_name, guarded_function in _MODULES
        for orm in [module.partition(".")[0]]
    ]
