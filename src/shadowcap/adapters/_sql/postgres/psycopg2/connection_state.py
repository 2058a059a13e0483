"""The state of each psycopg2 connection."""

import getpass
import os
from collections import deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from types import SimpleNamespace
from typing import Final, TypeVar

import psycopg2
from psycopg2 import extensions

from shadowcap._runtime.context import CallContext, report_unrecorded_io
from shadowcap._runtime.engine import Engine
from shadowcap.adapters._sql.acquisition import ServerInfo
from shadowcap.adapters._sql.class_patching import attach_state
from shadowcap.adapters._sql.connection_state import SqlCall
from shadowcap.adapters._sql.operations import ResultData
from shadowcap.adapters._sql.postgres.psycopg2.values import adapt_parameter
from shadowcap.adapters._sql.postgres.result_set import COLUMN_NAMES_QUERY, is_valid_table_name
from shadowcap.adapters._sql.resources import format_postgres_role
from shadowcap.adapters._sql.result_set import DbApiConnectionState
from shadowcap.adapters._sql.statement_parser import POSTGRES_FORMAT

__tracebackhide__ = True  # pytest shows the application's frames, not these

# The original attributes, read before any hook is installed.
UNPATCHED_CONNECTION: Final = SimpleNamespace(**vars(extensions.connection))
UNPATCHED_CURSOR: Final = SimpleNamespace(**vars(extensions.cursor))

IN_TRANSACTION: Final = extensions.TRANSACTION_STATUS_INTRANS
_CONNECTION_LOST: Final = extensions.TRANSACTION_STATUS_UNKNOWN
_SERVER_PARAMETERS: Final = (
    *("client_encoding", "DateStyle", "integer_datetimes", "IntervalStyle", "server_encoding"),
    *("server_version", "standard_conforming_strings", "TimeZone"),
)
DIAGNOSTIC_FIELDS: Final = tuple(name for name in vars(extensions.Diagnostics) if not name.startswith("_"))
TRANSACTION_MODES: Final = ("isolation_level", "readonly", "deferrable")
_SEQUENCE_TYPES: Final = (list, deque)  # an application may substitute any object that has append()

_T = TypeVar("_T")

LatestMessages = tuple[object, object]
"""The latest notice and the latest notification of a connection, or None for each that it lacks."""

connection_states: dict[int, "Psycopg2ConnectionState"] = {}

replayed_diagnostics: dict[int, SimpleNamespace] = {}  # by id() of the replayed error


class Psycopg2ConnectionState(DbApiConnectionState):
    """Adds the session settings, which a replay tracks itself, and the notices and notifications."""

    error_class = psycopg2.Error

    def __init__(self, dsn: dict[str, str], is_async: bool) -> None:
        self.dsn = dsn
        self.user = dsn.get("user") or os.environ.get("PGUSER", "")
        name = dsn.get("dbname") or os.environ.get("PGDATABASE") or self.user
        host = dsn.get("host") or dsn.get("hostaddr") or os.environ.get("PGHOST", "localhost")
        port = dsn.get("port") or os.environ.get("PGPORT", "5432")
        session_attributes = dsn.get("target_session_attrs") or os.environ.get("PGTARGETSESSIONATTRS")
        role = format_postgres_role(self.user or getpass.getuser(), session_attributes)
        super().__init__("psycopg2", POSTGRES_FORMAT, name, host, port, role)
        self._is_unsupported = is_async or "replication" in dsn
        self.modes: dict[str, object] = {}  # the TRANSACTION_MODES that differ from the server's default
        # Raised by a column lookup, and re-raised by the next statement.
        self._pending_errors: list[Exception] = []
        self.autocommit = False
        self.is_in_with_block = False  # `with connection` begins a transaction, in autocommit too

    @property
    def is_replaying(self) -> bool:
        return self.engine is not None and self.engine.is_replaying and not self.engine.is_closed

    def resolve_resource(self, engine: Engine) -> str | None:
        resource = super().resolve_resource(engine)
        if resource is not None and self._is_unsupported:
            report_unrecorded_io(
                "database", f"{resource} (an asynchronous or replication connection of psycopg2)"
            )
            return None
        return resource

    def on_session_entered(self, engine: Engine) -> None:
        self.transaction_status, self.is_in_with_block = 0, False
        if self.is_connected and not self.is_replayed:
            self.read_settings()

    def read_settings(self) -> None:
        connection = self.owner_ref()
        self.autocommit = UNPATCHED_CONNECTION.autocommit.__get__(connection)
        values = {name: getattr(UNPATCHED_CONNECTION, name).__get__(connection) for name in TRANSACTION_MODES}
        self.modes = {name: value for name, value in values.items() if value is not None}

    def get_server_info(self) -> ServerInfo:
        connection = self.owner_ref()
        values = {
            name: connection.get_parameter_status(name)
            for name in _SERVER_PARAMETERS
            if not connection.closed
        }
        return {name: value for name, value in values.items() if value is not None}

    def query_column_names(self, table: str) -> list[str] | None:
        connection = self.owner_ref()
        if self.get_transaction_status() not in (0, IN_TRANSACTION) or not is_valid_table_name(table):
            return None
        cursor = extensions.cursor(connection)
        extensions.register_type(extensions.UNICODE, cursor)  # override the application's typecaster
        try:
            UNPATCHED_CURSOR.execute(cursor, COLUMN_NAMES_QUERY.replace("$1", "%s"), [table])
        except psycopg2.Error as error:
            self._pending_errors.append(error)
            return None
        return [name for (name,) in UNPATCHED_CURSOR.fetchall(cursor)]

    def convert_parameter(self, value: object) -> object:
        return adapt_parameter(value, self.owner_ref())

    def get_usable_context(self) -> CallContext | None:
        """Like `get_context()`, but raise if a replayed connection is used outside a replay."""
        context = self.get_context()
        if self.is_replayed and (context is None or not context.engine.is_replaying):
            raise psycopg2.InterfaceError("connection already closed")
        return context

    def get_transaction_status(self) -> int:
        return (
            self.transaction_status
            if self.is_replaying
            else int(UNPATCHED_CONNECTION.get_transaction_status(self.owner_ref()))
        )

    def is_in_transaction(self) -> bool:
        """Return whether the next statement will run in a transaction."""
        return (
            not self.autocommit
            or self.is_in_with_block
            or self.get_transaction_status() not in (0, _CONNECTION_LOST)
        )

    def record_or_replay(
        self,
        context: CallContext,
        call: SqlCall,
        live: Callable[[], ResultData],
        transaction_status: int | None = None,
        previous_messages: LatestMessages | None = None,
    ) -> ResultData:
        """Record or replay `call`, with the notices and notifications that follow `previous_messages`.

        `transaction_status` is the status to assume if a test provides the result.
        """
        connection = self.owner_ref()
        if context.engine.is_replaying:
            if transaction_status is None:
                transaction_status = IN_TRANSACTION * self.is_in_transaction()
            result = self.replay_call(context, call, transaction_status)
            for notice in result.get("notices", ()):
                connection.notices.append(notice)
            for fields in result.get("notifies", ()):
                connection.notifies.append(
                    extensions.Notify(fields["pid"], fields["channel"], fields["payload"])
                )
            return result

        def call_and_collect_messages() -> ResultData:
            if self._pending_errors:
                raise self._pending_errors.pop()
            start = previous_messages or get_latest_messages(connection)
            return live() | _collect_new_messages(self, call, start)

        return self.record_call(context, call, call_and_collect_messages, self.get_transaction_status)

    def get_error_details(self, error: psycopg2.Error, redact: Callable[[str], str]) -> ResultData:
        values = {name: redact(value) for name in DIAGNOSTIC_FIELDS if (value := getattr(error.diag, name))}
        return {
            "pgcode": error.pgcode,
            "pgerror": redact(error.pgerror),
            "diag": values,
            "closed": self.owner_ref().closed,
        }

    def restore_error_details(self, error: psycopg2.Error, details: ResultData) -> None:
        error.__setstate__({name: details.get(name) for name in ("pgcode", "pgerror")})
        if details.get("diag"):
            attach_state(
                replayed_diagnostics,
                error,
                SimpleNamespace(**dict.fromkeys(DIAGNOSTIC_FIELDS) | details["diag"]),
            )
        if details.get("closed") and self.is_replayed:
            UNPATCHED_CONNECTION.close(self.owner_ref())


def get_latest_messages(connection: extensions.connection) -> LatestMessages:
    """Return the latest notice and notification."""
    return _get_last_item(connection.notices), _get_last_item(connection.notifies)


def _collect_new_messages(
    state: Psycopg2ConnectionState, call: SqlCall, previous_messages: LatestMessages
) -> ResultData:
    connection = state.owner_ref()
    messages: ResultData = {}
    if notices := _get_items_after(connection.notices, previous_messages[0]):
        messages["notices"] = [state.redact_message(item, call) for item in notices]
    if notifies := _get_items_after(connection.notifies, previous_messages[1]):
        messages["notifies"] = [{"pid": n.pid, "channel": n.channel, "payload": n.payload} for n in notifies]
    return messages


def _get_last_item(items: Sequence[_T]) -> _T | None:
    return items[-1] if type(items) in _SEQUENCE_TYPES and items else None


def _get_items_after(items: Sequence[_T], last: object) -> list[_T]:
    if _get_last_item(items) is last:
        return []
    return list(takewhile(lambda item: item is not last, reversed(items)))[::-1]


def get_connection_state(connection: extensions.connection) -> Psycopg2ConnectionState:
    state = connection_states.get(id(connection))
    if state is None:
        dsn = {} if connection.closed else connection.get_dsn_parameters()
        state = attach_state(
            connection_states, connection, Psycopg2ConnectionState(dsn, bool(connection.async_))
        )
        state.is_connected = True
    return state
