"""Hooks for `sqlite3.Connection`: opening, closing, transactions and unsupported methods.

A replayed connection is an empty in-memory database, which is open only during a session.
"""

import sqlite3
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import GetSetDescriptorType
from typing import Any

from shadowcap._runtime.context import CallContext, report_unrecorded_io
from shadowcap._runtime.patching import Hook
from shadowcap.adapters._sql.class_patching import forward_to, patch_bound_methods, patch_c_attributes
from shadowcap.adapters._sql.connection_state import SqlCall
from shadowcap.adapters._sql.operations import Method, ResultData
from shadowcap.adapters._sql.resources import MEMORY_DATABASE, resolve_database_path
from shadowcap.adapters._sql.sqlite3.connection_state import (
    SqliteConnectionState,
    connection_states,
    get_connection_state,
    get_ident,
    get_in_transaction,
    unpatched_close,
    unpatched_init,
)

__tracebackhide__ = True  # pytest shows the application's frames, not these

_CONNECT_PARAMETERS = (
    "database",
    "timeout",
    "detect_types",
    "isolation_level",
    "check_same_thread",
    "factory",
    "cached_statements",
    "uri",
)
_PRESERVED_ATTRIBUTES = ("row_factory", "text_factory", "isolation_level")

# By id(): each replayed connection, and the attributes to restore when it is reopened.
_replay_connections: dict[int, tuple[sqlite3.Connection, dict[str, object]]] = {}


def _wrap_init(original: Method) -> Method:
    def open_database(self: sqlite3.Connection, *args: object, **kwargs: object) -> None:
        arguments: dict[str, Any] = dict(zip(_CONNECT_PARAMETERS, args, strict=False), **kwargs)
        try:
            state = SqliteConnectionState(
                resolve_database_path(arguments["database"], arguments.get("uri", False))
            )
        except (KeyError, TypeError):
            return original(self, *args, **kwargs)  # type: ignore[no-any-return]
        context = state.get_usable_context()
        if context is None:
            original(self, *args, **kwargs)
        else:
            state.connect(context, partial(original, self, *args, **kwargs))
            if context.engine.is_replaying:
                original(self, **arguments | {"database": MEMORY_DATABASE, "check_same_thread": False})
                state.is_replayed = True
                _replay_connections[id(self)] = self, {}
        state.thread_id = get_ident() if arguments.get("check_same_thread", True) else None
        state.detect_types = int(arguments.get("detect_types", 0))
        state.unhooked_functions = ""
        state.is_connected, connection_states[id(self)] = True, state

    return open_database


def _call_transaction_end(
    state: SqliteConnectionState,
    context: CallContext,
    call: SqlCall,
    connection: sqlite3.Connection,
    live: Callable[[], object],
) -> None:
    def execute_live() -> ResultData:
        live()
        return {}

    if context.engine.is_replaying:
        state.replay_call(context, call, 0)
    else:
        state.record_call(context, call, execute_live, partial(_get_transaction_status, connection))


def _get_transaction_status(connection: sqlite3.Connection) -> int:
    return 0 if _is_closed(connection) else int(get_in_transaction(connection))


def _end_transaction(name: str, connection: sqlite3.Connection, live: Callable[[], object]) -> None:
    state = get_connection_state(connection)
    if (context := state.get_usable_context()) is None or (
        not context.engine.is_replaying and _is_closed(connection)
    ):
        live()
        return
    get_in_transaction(connection)  # raises if it is closed
    _call_transaction_end(state, context, state.build_transaction_end_call(context, name), connection, live)


def _is_closed(connection: sqlite3.Connection) -> bool:
    try:
        get_in_transaction(connection)
    except sqlite3.ProgrammingError:
        return True
    return False


def _handle_exit(
    connection: sqlite3.Connection,
    live: Callable[[], object],
    error_class: type[BaseException] | None,
    error: object,
    traceback: object,
) -> bool:
    try:
        _end_transaction("commit" if error_class is None else "rollback", connection, live)
    except sqlite3.Error:
        if error_class is None:  # sqlite3 has rolled back after the failed commit
            _end_transaction("rollback", connection, lambda: None)
        raise
    return False


def _wrap_close(original: Method) -> Method:
    def close(self: sqlite3.Connection) -> None:
        state = connection_states.get(id(self))
        context = state.get_context() if state is not None and state.transaction else None
        if state is not None and context is not None:
            _call_transaction_end(
                state, context, state.build_close_call(context), self, partial(original, self)
            )
        original(self)
        _replay_connections.pop(id(self), None)
        connection_states.pop(id(self), None)

    return close


def _wrap_autocommit_setting(original: GetSetDescriptorType, value_that_commits: object) -> property:
    """Wrap a property that commits the open transaction when it is set to `value_that_commits`."""

    def set_value(self: sqlite3.Connection, value: object) -> None:
        live = partial(original.__set__, self, value)
        if value is value_that_commits and (state := get_connection_state(self)).is_in_transaction(self):
            _end_transaction("commit", self, live)
            state.transaction_status = 0
            if state.engine is None or not state.engine.is_replaying:
                return
        live()

    return property(original.__get__, set_value)


def _wrap_in_transaction(original: GetSetDescriptorType) -> property:
    def in_transaction(self: sqlite3.Connection) -> bool:
        is_open, state = original.__get__(self), connection_states.get(id(self))
        return bool(is_open if state is None else state.is_in_transaction(self))

    return property(in_transaction)


def _wrap_total_changes(original: GetSetDescriptorType) -> property:
    def total_changes(self: sqlite3.Connection) -> int:
        live, state = original.__get__(self), get_connection_state(self)
        if (context := state.get_usable_context()) is None:
            return int(live)
        return int(
            state.make_call(
                context, state.build_call(context, "total_changes", {}, None, True), lambda *_: live
            )
            or 0
        )

    return property(total_changes)


def _wrap_unrecorded_method(original: Method) -> Method:
    def report_and_call(self: sqlite3.Connection, *args: object, **kwargs: object) -> object:
        for argument in (self, *args, *kwargs.values()):
            if (
                isinstance(argument, sqlite3.Connection)
                and (state := get_connection_state(argument)).get_usable_context() is not None
            ):
                report_unrecorded_io("database", f"{state.database.resource} ({original.__name__})")
        return original(self, *args, **kwargs)

    return report_and_call


def _reopen_replay_connections() -> None:
    for connection, settings in _replay_connections.values():
        unpatched_init(connection, MEMORY_DATABASE, check_same_thread=False)
        for name, value in settings.items():
            setattr(connection, name, value)


def _close_replay_connections() -> bool:
    for key in list(_replay_connections):
        connection, settings = _replay_connections[key]
        with suppress(sqlite3.Error):
            settings.update({name: getattr(connection, name) for name in _PRESERVED_ATTRIBUTES})
            unpatched_close(connection)
        if sys.getrefcount(connection) <= 3:  # the registry, the local variable and the argument
            del _replay_connections[key]
    # Without the hooks, an id() could be reused by a new connection undetected.
    for key in connection_states.keys() - _replay_connections.keys():
        del connection_states[key]
    return True


def create_hooks() -> list[Hook]:
    methods: dict[str, Method] = {
        "__init__": _wrap_init,
        "__exit__": forward_to(_handle_exit),
        "commit": forward_to(partial(_end_transaction, "commit")),
        "rollback": forward_to(partial(_end_transaction, "rollback")),
        "close": _wrap_close,
        "isolation_level": lambda original: _wrap_autocommit_setting(original, None),
        "autocommit": lambda original: _wrap_autocommit_setting(original, True),
        "in_transaction": _wrap_in_transaction,
        "total_changes": _wrap_total_changes,
        **dict.fromkeys(["backup", "blobopen", "serialize", "deserialize"], _wrap_unrecorded_method),
    }
    supported_methods = {
        name: method for name, method in methods.items() if hasattr(sqlite3.Connection, name)
    }
    return [
        Hook("sqlite3 replay connections", _reopen_replay_connections, _close_replay_connections),
        *patch_c_attributes(sqlite3.Connection, supported_methods),
        *patch_bound_methods(sqlite3.Connection, "commit rollback"),
    ]
