"""The adapter for PyMySQL. A replay passes recorded packets to the driver's reader, so its converters run."""

from types import ModuleType

from shadowcap.adapters import Hook, hook_library
from shadowcap.adapters._sql import create_orm_hooks

_GUARDED_FUNCTIONS = ("connections.Connection.connect", "connections.Connection._execute_command")


def create_hooks() -> list[Hook]:
    return [
        hook_library(
            "pymysql",
            "pymysql",
            _create_driver_hooks,
            versions=("1.1", "2"),
            doors=_GUARDED_FUNCTIONS,
            version_of=_get_version,
        ),
        *create_orm_hooks("pymysql"),
    ]


def _get_version(pymysql: ModuleType) -> str:
    return str(pymysql.VERSION_STRING)  # __version__ imitates mysqlclient's, for Django


def _create_driver_hooks(_: ModuleType) -> list[Hook]:
    from shadowcap.adapters._sql.pymysql import patches

    return [*patches.create_connection_hooks(), *patches.create_command_hooks()]
