"""Hooks for the PyMySQL methods that connect, send a command or read a result."""

import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from inspect import signature
from typing import Final

from pymysql import Error
from pymysql.connections import Connection, MySQLResult
from pymysql.cursors import Cursor
from pymysql.protocol import MysqlPacket

from shadowcap._errors import JournalError
from shadowcap._runtime.context import CallContext, active_engines, suppress_recording
from shadowcap.adapters import Hook, patch
from shadowcap.adapters._sql.class_patching import create_same_name_subclass, forward_to
from shadowcap.adapters._sql.connection_state import copy_parameters
from shadowcap.adapters._sql.operations import Method, internal_mode, is_next_operation
from shadowcap.adapters._sql.pymysql.connection_state import (
    STATE_ATTRIBUTE,
    ExecuteManyBatch,
    NullSocket,
    PyMySQLConnectionState,
    get_connection_state,
    get_state_and_context,
)

__tracebackhide__ = True  # pytest shows the application's frames, not these


def create_connection_hooks() -> list[Hook]:
    return [
        patch(Connection, "connect", _wrap_connect),
        patch(Connection, "close", _wrap_close),
        patch(Connection, "_read_packet", _wrap_read_packet),
        patch(Connection, "_write_bytes", _wrap_write_bytes),
    ]


def _wrap_connect(original: Method) -> Method:
    @wraps(original)
    def connect(connection: Connection, *args: object, **kwargs: object) -> None:
        state = get_connection_state(connection)
        state.is_connected = False
        if (context := state.get_context()) is None:
            original(connection, *args, **kwargs)
            state.is_connected = True
            return
        server_info = state.connect(context, lambda: original(connection, *args, **kwargs))
        if context.engine.is_replaying:
            state.simulate_connect(server_info)
            connection.__class__ = _get_replay_class(connection.__class__)

    return connect


@cache
def _get_replay_class(cls: type) -> type:
    """Return a subclass of `cls` with the behavior that must persist after the hooks are removed."""

    def is_open(connection: Connection) -> bool:
        return (
            any(engine.is_replaying for engine in active_engines)
            if type(connection._sock) is NullSocket
            else connection._sock is not None
        )

    return (
        cls
        if hasattr(cls, "_is_replayed")
        else create_same_name_subclass(cls, {"open": property(is_open), "_is_replayed": True})
    )


def _wrap_close(original: Method) -> Method:
    @wraps(original)
    def close(connection: Connection) -> None:
        state, context = get_state_and_context(connection)
        try:
            if context is not None:
                state.make_call(context, state.build_close_call(context), lambda *_: None)
        finally:
            with suppress_recording(None):  # the COM_QUIT packet is not part of the run
                original(connection)

    return close


def _wrap_read_packet(original: Method) -> Method:
    def read_packet(connection: Connection, *packet_type: type[MysqlPacket]) -> object:
        state = connection.__dict__.get(STATE_ATTRIBUTE)
        if state is not None and state.replayed_packets is not None:
            if (data := next(state.replayed_packets, None)) is None:
                raise JournalError(
                    f"the recorded MySQL result from {state.database.resource} is truncated: "
                    "PyMySQL requested more packets than were recorded"
                )
            return (packet_type[0] if packet_type else MysqlPacket)(data, connection.encoding)
        packet = original(connection, *packet_type)
        if state is not None and state.received_packets is not None:
            if state.is_discarding:
                state.received_packets.clear()
            state.received_packets.append(packet.get_all_data())
        return packet

    return read_packet


def _wrap_write_bytes(original: Method) -> Method:
    def write_bytes(connection: Connection, data: bytes) -> None:
        state = connection.__dict__.get(STATE_ATTRIBUTE)
        if state is None or state.replayed_packets is None:
            original(connection, data)

    return write_bytes


# The SQL that each method is equivalent to, as a function of the connection and the method's arguments.
_SQL_BY_METHOD: Final[dict[str, Callable[..., str]]] = {
    "begin": lambda _: "BEGIN",
    "commit": lambda _: "COMMIT",
    "rollback": lambda _: "ROLLBACK",
    "select_db": lambda _, db: f"USE {db}",
    "set_character_set": lambda _, charset, collation=None: (
        f"SET NAMES {charset} COLLATE {collation or 'DEFAULT'}"
    ),
    "show_warnings": lambda _: "SHOW WARNINGS",
    "_send_autocommit_mode": lambda connection: f"SET AUTOCOMMIT = {connection.autocommit_mode:d}",
    "query": lambda connection, sql, unbuffered=False: _decode_sql(connection, sql),
}


def create_command_hooks() -> list[Hook]:
    return [
        *(
            patch(Connection, name, partial(_wrap_command, get_sql=get_sql))
            for name, get_sql in _SQL_BY_METHOD.items()
        ),
        patch(Connection, "ping", _wrap_ping),
        patch(Connection, "next_result", _wrap_next_result),
        patch(MySQLResult, "_read_rowdata_packet_unbuffered", partial(_wrap_unbuffered_read, name="fetch")),
        patch(MySQLResult, "_finish_unbuffered_query", partial(_wrap_unbuffered_read, name="discard")),
        patch(Cursor, "execute", forward_to(_handle_execute)),
        patch(Cursor, "executemany", forward_to(_handle_executemany)),
        # PyMySQL passes each row of a bulk INSERT to this method, which 1.2 renamed.
        patch(Cursor, "_mogrify", partial(_wrap_format_row, row_index=1))
        if hasattr(Cursor, "_mogrify")
        else patch(Cursor, "_escape_args", partial(_wrap_format_row, row_index=0)),
    ]


def _decode_sql(connection: Connection, sql: str | bytes) -> str:
    return str.__str__(sql) if isinstance(sql, str) else str(sql, connection.encoding, "backslashreplace")


def _wrap_command(original: Method, get_sql: Callable[..., str]) -> Method:
    @wraps(original)
    def run_command(connection: Connection, *args: object, **kwargs: object) -> object:
        state, context = get_state_and_context(connection)
        if context is None:
            return original(connection, *args, **kwargs)
        _drain_results(connection)
        text, values, name = state.next_statement or (get_sql(connection, *args, **kwargs), None, "execute")
        state.active_analysis = analysis = state.analyze_statement(context, text)
        call = state.build_statement_call(context, analysis, values, state.is_in_transaction(), name)
        state.active_arguments = {key: call[1][key] for key in ("sql", "values") if key in call[1]}
        if values and name == "executemany":
            values.clear()  # a long batch is sent in parts
        return state.record_or_replay(
            context, call, analysis, partial(original, connection, *args, **kwargs), state.serialize_result
        )

    return run_command


def _drain_results(connection: Connection) -> None:
    """Drain earlier results. PyMySQL would do so inside the next command, and mix them into its result."""
    if connection._result is not None and connection._result.unbuffered_active:
        warnings.warn("Previous unbuffered result was left incomplete", stacklevel=3)
        connection._result._finish_unbuffered_query()
    while connection._result is not None and connection._result.has_next:
        connection.next_result()


def _wrap_ping(original: Method) -> Method:
    """A ping is recorded only if the application made it and it failed."""

    default_reconnect = signature(original).parameters["reconnect"].default

    @wraps(original)
    def ping(connection: Connection, *args: object, **kwargs: object) -> object:
        if connection._sock is None and (args[0] if args else kwargs.get("reconnect", default_reconnect)):
            connection.connect()  # reconnect first, since a closed connection has no context
        state, context = get_state_and_context(connection)
        live = partial(original, connection, *args, **kwargs)
        if context is None:
            return live()
        _drain_results(connection)
        failure_call = (
            state.build_call(context, "ping", {}, None) if internal_mode.get() is None else (None, {})
        )
        if failure_call[0] is not None and is_next_operation(context, failure_call[0]):
            return state.record_or_replay(context, failure_call, None, live, state.serialize_result)
        try:
            return state.record_or_replay(context, (None, {}), None, live, state.serialize_result)
        except Error as error:
            state.pending_errors.append(error)
        return state.record_or_replay(context, failure_call, None, live, state.serialize_result)

    return ping


def _wrap_next_result(original: Method) -> Method:
    @wraps(original)
    def next_result(connection: Connection, *args: object, **kwargs: object) -> object:
        state, context = get_state_and_context(connection)
        live = partial(original, connection, *args, **kwargs)
        return (
            live()
            if context is None
            else _continue_statement(state, context, "next_result", live, state.serialize_result)
        )

    return next_result


def _wrap_unbuffered_read(original: Method, name: str) -> Method:
    def read_rows(result: MySQLResult) -> object:
        if not result.unbuffered_active:
            return original(result)
        state, context = get_state_and_context(result.connection)
        if context is None:
            return original(result)
        state.is_discarding = name == "discard"
        try:
            return _continue_statement(state, context, name, partial(original, result), state.serialize_rows)
        finally:
            state.is_discarding = False

    return read_rows


def _continue_statement(
    state: PyMySQLConnectionState,
    context: CallContext,
    name: str,
    live: Callable[[], object],
    serialize: Method,
) -> object:
    """Make a call that continues the active statement, keyed so that no other statement matches."""
    return state.record_or_replay(
        context,
        state.build_call(context, name, dict(state.active_arguments), state.is_in_transaction()),
        None,
        live,
        serialize,
    )


def _handle_execute(
    cursor: Cursor, live: Callable[[], object], query: str | bytes, args: object = None
) -> object:
    """Key the call by `query` and `args`, and not by the SQL that PyMySQL formats from them."""
    if (connection := cursor.connection) is None:
        return live()
    state = get_connection_state(connection)
    outer = state.next_statement
    if args is not None:
        state.next_statement = (
            _decode_sql(connection, query),
            args if isinstance(args, tuple | list | dict) else [args],
            "execute",
        )
    elif (batch := state.batch) is not None and batch.cursor is cursor and batch.rows:
        state.next_statement = batch.sql, batch.rows, "executemany"
    try:
        return live()
    finally:
        state.next_statement = outer


def _handle_executemany(
    cursor: Cursor, live: Callable[[], object], query: str | bytes, args: object
) -> object:
    if (connection := cursor.connection) is None:
        return live()
    state, context = get_state_and_context(connection)
    if context is None:
        return live()
    outer, state.batch = state.batch, ExecuteManyBatch(cursor, _decode_sql(connection, query), [])
    try:
        return live()
    finally:
        state.batch = outer


def _wrap_format_row(original: Method, row_index: int) -> Method:
    """Collect the rows of a bulk INSERT, which is sent as one text. Other statements call `execute`."""

    @wraps(original)
    def format_row(cursor: Cursor, *args: object, **kwargs: object) -> object:
        state = vars(cursor.connection).get(STATE_ATTRIBUTE) if cursor.connection is not None else None
        if (
            state is not None
            and state.next_statement is None
            and state.batch is not None
            and state.batch.cursor is cursor
        ):
            row = args[row_index]
            state.batch.rows.append(copy_parameters(row) if isinstance(row, tuple | list | dict) else [row])
        return original(cursor, *args, **kwargs)

    return format_row
