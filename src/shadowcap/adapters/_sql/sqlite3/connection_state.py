"""The state of each sqlite3 connection, and the adapter's own queries on it.

The state is stored by `id()`, because a connection has no `__dict__` and supports no weak references.
"""

import os
import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, Final

from shadowcap._interrupts import ContextOverride
from shadowcap._journal.concurrency import unpatched_thread
from shadowcap._runtime.context import CallContext, active_engines, get_call_context, report_unrecorded_io
from shadowcap._runtime.engine import Engine
from shadowcap.adapters._sql.operations import Method
from shadowcap.adapters._sql.resources import MEMORY_DATABASE, resolve_database_path, resolve_file_resource
from shadowcap.adapters._sql.result_set import DbApiConnectionState
from shadowcap.adapters._sql.statement_parser import SQLITE

__tracebackhide__ = True  # pytest shows the application's frames, not these

# The original methods, read before any hook is installed.
unpatched_init: Final = sqlite3.Connection.__init__
unpatched_close: Final = sqlite3.Connection.close
get_in_transaction: Final[Callable[[sqlite3.Connection], bool]] = vars(sqlite3.Connection)[
    "in_transaction"
].__get__
unpatched_execute: Final = sqlite3.Cursor.execute
_unpatched_fetchall: Final = sqlite3.Cursor.fetchall

get_ident = unpatched_thread.get_ident  # sqlite3 checks OS threads, also under gevent

_DEVELOPMENT_TOOLS: Final = frozenset({"coverage", "pytest_cov", "testmon", "hypothesis", "mypy", "IPython"})

connection_states: dict[int, "SqliteConnectionState"] = {}
is_internal_query: ContextVar[bool] = ContextVar("shadowcap_is_internal_query", default=False)


class SqliteConnectionState(DbApiConnectionState):
    """Adds the thread check, the registered SQL functions and the decision whether the file stays live."""

    error_class = sqlite3.Error

    def __init__(self, path: str) -> None:
        super().__init__("sqlite3", SQLITE, path)
        self.is_development_tool = _get_caller_package() in _DEVELOPMENT_TOOLS  # never recorded
        self.thread_id: int | None = None  # the only thread that may use the connection, if known
        self.detect_types: int | None = None  # unknown for a connection that was made before the session
        self.functions: dict[str, Method] = {}  # by name and number of arguments
        # The comma-separated names of the functions registered before the session. None until queried.
        self.unhooked_functions: str | None = None
        self.aggregates: dict[int, object] = {}  # on replay, the instances that are not yet finalized
        self._checked_engine: Engine | None = None
        self._is_unrecorded = False

    def resolve_resource(self, engine: Engine) -> str | None:
        resource = resolve_file_resource(engine, self.name)
        if resource is not None and engine.is_allow_listed(resource):
            report_unrecorded_io("database", resource)
            return None
        return resource

    def get_address(self) -> str:
        """SQLite reports an open database's path with symbolic links resolved."""
        return self.name if self.name == MEMORY_DATABASE else os.path.realpath(self.name)

    def _is_unrecorded_database(self, engine: Engine) -> bool:
        if engine is not self._checked_engine:
            self._is_unrecorded, self._checked_engine = (
                resolve_file_resource(engine, self.name) is None,
                engine,
            )
        return self._is_unrecorded

    def on_session_entered(self, engine: Engine) -> None:
        self.transaction_status = 0

    def convert_parameter(self, value: object) -> object:
        return sqlite3.adapt(value, sqlite3.PrepareProtocol, value)

    def get_usable_context(self) -> CallContext | None:
        """Like `get_context()`, but raise if a replayed connection is used outside a replay."""
        if self.is_replayed:
            return self._get_replay_context()
        if self.is_development_tool or all(map(self._is_unrecorded_database, active_engines)):
            return None
        if self.thread_id not in (None, get_ident()):
            return None  # sqlite3 rejects the call
        return self.get_context()

    def _get_replay_context(self) -> CallContext:
        if (context := self.get_context()) is None or not context.engine.is_replaying:
            raise sqlite3.ProgrammingError("Cannot operate on a closed database.")
        if self.thread_id not in (None, get_ident()):
            raise sqlite3.ProgrammingError("SQLite objects can only be used in the thread that created them.")
        return context

    def check_attachment(self, sql: str, values: object) -> None:
        """Report an ATTACH through which a live database would reach a file without being recorded."""
        is_exempt = self.is_development_tool or MEMORY_DATABASE in f"{sql}{values}" or self.engine is not None
        if (
            not is_exempt
            and (context := get_call_context()) is not None
            and self.adapter in context.engine.adapters
        ):
            report_unrecorded_io("database", "attached to one that is not recorded")

    def is_in_transaction(self, connection: sqlite3.Connection) -> bool:
        """Return whether a transaction is open."""
        is_replaying = self.engine is not None and self.engine.is_replaying and not self.engine.is_closed
        if not is_replaying:
            return get_in_transaction(connection)
        # With autocommit=False, a transaction is always open.
        return bool(self.transaction_status) or getattr(connection, "autocommit", None) is False


def get_connection_state(connection: sqlite3.Connection) -> SqliteConnectionState:
    state = connection_states.get(id(connection))
    if state is None:
        state = SqliteConnectionState(MEMORY_DATABASE)
        if not state.is_development_tool:
            state.name = _query_database_path(connection)
        state.is_connected = True
        connection_states[id(connection)] = state
    return state


def _query_database_path(connection: sqlite3.Connection) -> str:
    try:
        return resolve_database_path(
            run_internal_query(connection, "PRAGMA database_list")[0][2], is_uri=False
        )
    except sqlite3.ProgrammingError:  # closed or in another thread: the application's call would raise it too
        raise
    except (sqlite3.Error, IndexError):  # an authorizer may deny the pragma
        return "sqlite"


def query_column_names(connection: sqlite3.Connection, table: str) -> list[str] | None:
    schema, dot, name = table.rpartition(".")
    try:
        return [
            column[1] for column in run_internal_query(connection, f"PRAGMA {schema}{dot}table_info({name})")
        ]
    except sqlite3.Error:
        return None


def list_registered_functions(connection: sqlite3.Connection) -> set[str]:
    """Return the names of the functions and collations that a new connection lacks."""
    with suppress(sqlite3.Error):  # an authorizer may deny the pragmas
        return {name for name, *_ in _list_functions(connection) - _list_default_functions()}
    return set()


def _list_functions(connection: sqlite3.Connection) -> set[tuple[Any, ...]]:
    collations = {(name.lower(),) for _, name in run_internal_query(connection, "PRAGMA collation_list")}
    return collations.union(run_internal_query(connection, "PRAGMA function_list"))


@cache
def _list_default_functions() -> set[tuple[Any, ...]]:
    connection = sqlite3.Connection.__new__(sqlite3.Connection)
    unpatched_init(connection, MEMORY_DATABASE)
    try:
        return _list_functions(connection)
    finally:
        unpatched_close(connection)


def run_internal_query(connection: sqlite3.Connection, sql: str) -> list[Any]:
    """Run `sql` without recording it or passing it to the trace callback."""
    factory, connection.text_factory = connection.text_factory, str
    try:
        with ContextOverride(is_internal_query, True), closing(sqlite3.Cursor(connection)) as cursor:
            return list(_unpatched_fetchall(unpatched_execute(cursor, sql)))
    finally:
        connection.text_factory = factory


def _get_caller_package() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("shadowcap."):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
