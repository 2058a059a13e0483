"""Reports psycopg and psycopg2 connections while their adapters are disabled.

libpq opens its sockets in C, where the socket guard does not see them.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial, wraps
from itertools import cycle
from types import ModuleType
from typing import Any

from shadowcap._instrumentation.socket_address import report_connection
from shadowcap._runtime.context import active_engines, get_context
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters.library_hook import hook_library

__tracebackhide__ = True  # pytest shows the application's frames, not these

Method = Callable[..., Any]  # `operations` defines it too, but is imported lazily
AddressGetter = Callable[[Any], list[tuple[str, str]]]  # hosts and ports, from a method's first argument

_SEND_METHODS = ("execute", "executemany", "callproc", "copy_expert", "copy_from", "copy_to")


@cache
def create_hooks() -> list[Hook]:
    drivers = {"psycopg": _create_psycopg_hooks, "psycopg2": _create_psycopg2_hooks}
    return [hook_library(name, name, make_hooks, doors=[]) for name, make_hooks in drivers.items()]


def _create_psycopg_hooks(psycopg: ModuleType) -> list[Hook]:
    guard_connect = partial(_guard_method, "psycopg", _get_configured_addresses)
    guard_wait = partial(_guard_method, "psycopg", _get_connection_addresses)
    modules = psycopg.connection, psycopg.connection_async
    return [
        # psycopg calls this with the connection settings before any attempt to connect.
        *(patch(module, "timeout_from_conninfo", guard_connect) for module in modules),
        *(patch(owner, "wait", guard_wait) for owner in (psycopg.Connection, psycopg.AsyncConnection)),
    ]


def _create_psycopg2_hooks(psycopg2: ModuleType) -> list[Hook]:
    from shadowcap.adapters._sql.class_patching import patch_c_attributes

    types, guard = psycopg2.extensions, partial(_guard_method, "psycopg2")
    guard_send = partial(guard, lambda cursor: _get_connection_addresses(cursor.connection))
    return [
        patch(
            psycopg2, "_connect", partial(guard, lambda dsn: _get_configured_addresses(types.parse_dsn(dsn)))
        ),
        *patch_c_attributes(types.cursor, dict.fromkeys(_SEND_METHODS, guard_send)),
        *patch_c_attributes(types.connection, {"commit": partial(guard, _get_connection_addresses)}),
    ]


def _get_connection_addresses(connection: Any) -> list[tuple[str, str]]:
    return [] if connection.closed else [(connection.info.host, str(connection.info.port))]


def _get_configured_addresses(settings: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return each host and port that libpq may try. A service name is reported as the host."""

    def get_setting(name: str) -> str:
        return str(settings.get(name) or os.environ.get(f"PG{name.upper()}", ""))

    hosts = get_setting("hostaddr") or settings.get("host") or get_setting("service") or get_setting("host")
    return list(zip(hosts.split(","), cycle(get_setting("port").split(","))))


def _guard_method(driver: str, get_addresses: AddressGetter, original: Method) -> Method:
    @wraps(original)
    def call_guarded(first_argument: object, /, *args: object, **kwargs: object) -> object:
        for engine in active_engines:
            if driver not in engine.adapters:
                _report_connections(driver, get_addresses, first_argument)
                break
        return original(first_argument, *args, **kwargs)

    return call_guarded


def _report_connections(driver: str, get_addresses: AddressGetter, first_argument: object) -> None:
    addresses = []
    if (context := get_context()) is None or driver not in context.engine.adapters:
        with suppress(Exception):  # the driver raises its own error for a malformed DSN
            addresses = get_addresses(first_argument)
    for host, port in addresses:
        is_socket = not host or host.startswith(("/", "@"))
        report_connection(f"{host}/.s.PGSQL.{port or 5432}" if is_socket else (host, port or 5432))
