"""The state of one PyMySQL connection, through which all its calls are recorded and replayed."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, NamedTuple

import pymysql
from pymysql.connections import Connection
from pymysql.constants.SERVER_STATUS import SERVER_STATUS_AUTOCOMMIT, SERVER_STATUS_IN_TRANS
from pymysql.cursors import Cursor

from shadowcap._codec.msgpack_io import pack_plain
from shadowcap._errors import LiveCallBlocked
from shadowcap._interrupts import reraise_interrupt
from shadowcap._runtime.context import CallContext, active_engines, report_unrecorded_io
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.operation import SerializedValue
from shadowcap.adapters._sql.acquisition import ServerInfo
from shadowcap.adapters._sql.connection_state import SqlCall, SqlConnectionState
from shadowcap.adapters._sql.operations import CallFields, ResultData
from shadowcap.adapters._sql.pymysql import packets
from shadowcap.adapters._sql.statement_cache import StatementAnalysis
from shadowcap.adapters._sql.statement_parser import MYSQL

__tracebackhide__ = True  # pytest shows the application's frames, not these

STATE_ATTRIBUTE: Final = "_shadowcap"  # set on the connection

_SERVER_ATTRIBUTES: Final = (
    "protocol_version",
    "server_version",
    "server_capabilities",
    "server_language",
    "server_charset",
)


class NullSocket:
    """The socket of a replayed connection. Hooked commands never reach it."""

    def sendall(self, _: bytes) -> None:
        if any(engine.is_replaying for engine in active_engines):
            report_unrecorded_io("call", "on a replayed PyMySQL connection's socket")
        raise BrokenPipeError("the connection belongs to a replay")

    def read(self, _: int) -> bytes:
        return b""

    def settimeout(self, _: object) -> None:
        pass

    def close(self) -> None:
        pass


class ExecuteManyBatch(NamedTuple):
    """An `executemany` in progress. `rows` are those that have been formatted and not yet sent."""

    cursor: Cursor
    sql: str
    rows: list[object]


class PyMySQLConnectionState(SqlConnectionState):
    """Collects the packets that a live connection reads, or supplies recorded ones."""

    def __init__(self, connection: Connection) -> None:
        name = (
            connection.db.decode(connection.encoding) if isinstance(connection.db, bytes) else connection.db
        )
        user = (
            connection.user.decode(connection.encoding)
            if isinstance(connection.user, bytes)
            else connection.user
        )
        super().__init__(
            "pymysql",
            MYSQL,
            name or "",
            connection.unix_socket or connection.host,
            connection.port,
            user or "",
        )
        self.is_connected = connection._sock is not None
        self._connection_ref: Callable[[], Connection] = weakref.ref(connection)
        self.received_packets: list[bytes] | None = None  # while a call is being recorded
        self.replayed_packets: Iterator[bytes] | None = None  # while a call is being replayed
        # The SQL, parameters and operation name of the statement that a cursor is about to send.
        self.next_statement: tuple[str, Any, str] | None = None
        self.batch: ExecuteManyBatch | None = None
        # The statement whose results are being received.
        self.active_analysis: StatementAnalysis | None = None
        self.active_arguments: CallFields = {}  # the SQL and parameters of that statement
        self.is_discarding = False
        self.pending_errors: list[Exception] = []  # already raised, and re-raised by the next call
        self._secret_indexes: Sequence[int] = ()

    def get_server_info(self) -> ServerInfo:
        connection = self._connection_ref()
        status = connection.server_status & ~SERVER_STATUS_IN_TRANS
        return {
            "server_status": status,
            **{name: getattr(connection, name, None) for name in _SERVER_ATTRIBUTES},
        }

    def simulate_connect(self, server_info: ServerInfo) -> None:
        """Set the attributes that a real `connect()` would set."""
        connection = self._connection_ref()
        vars(connection).update(
            {name: server_info.get(name) for name in _SERVER_ATTRIBUTES},
            server_status=server_info.get("server_status", 0),
        )
        connection.server_status = self._apply_autocommit(connection.server_status)
        connection._sock = connection._rfile = NullSocket()
        connection._closed = False
        connection._current_timeout = connection._read_timeout
        connection.server_thread_id = (0,)
        connection.host_info = (
            "Localhost via UNIX socket"
            if connection.unix_socket
            else f"socket {connection.host}:{connection.port}"
        )
        for name in ("user", "db"):
            if isinstance(value := getattr(connection, name), str):
                setattr(connection, name, value.encode(connection.encoding))

    def _apply_autocommit(self, status: int) -> int:
        mode = self._connection_ref().autocommit_mode
        return (
            status
            if mode is None
            else status & ~SERVER_STATUS_AUTOCOMMIT | SERVER_STATUS_AUTOCOMMIT * bool(mode)
        )

    def on_session_entered(self, engine: Engine) -> None:
        connection = self._connection_ref()
        if engine.is_replaying and connection._sock is not None and type(connection._sock) is not NullSocket:
            # The live server sees none of the replay, so restore the client's view of it afterwards.
            saved_attributes = {
                name: getattr(connection, name) for name in ("server_status", "autocommit_mode", "_result")
            }
            engine.close_callbacks[self] = lambda: vars(connection).update(saved_attributes)

    def query_column_names(self, table: str) -> Sequence[str] | None:
        connection = self._connection_ref()
        try:
            with Cursor(connection) as cursor:
                cursor.execute(f"SHOW COLUMNS FROM {table}")
                return [row[0] if type(row[0]) is str else row[0].decode() for row in cursor.fetchall()]
        except pymysql.Error as error:
            self.pending_errors = [error] if connection._sock is None else []
            return None

    def convert_parameter(self, value: object) -> object:
        return self._connection_ref().escape(value)

    def is_in_transaction(self) -> bool:
        status: int = self._connection_ref().server_status
        return bool(status & SERVER_STATUS_IN_TRANS or not status & SERVER_STATUS_AUTOCOMMIT)

    def record_or_replay(
        self,
        context: CallContext,
        call: SqlCall,
        analysis: StatementAnalysis | None,
        live: Callable[[], object],
        serialize: Callable[[list[bytes]], ResultData],
    ) -> object:
        """Return the result of `live`. `serialize` converts the packets that it reads to `ResultData`."""
        if context.engine.is_replaying:
            return self._run_with_packets(self._replay_result(context, call, analysis), live)
        outcome: list[Any] = []

        def execute_live(*_: object, **__: object) -> object:
            self.received_packets = received = list[bytes]()
            try:
                if self.pending_errors:
                    raise self.pending_errors.pop()
                outcome.append(live())
            except pymysql.Error as error:
                outcome.append(error)
                raise self._copy_redacted_error(error, call) from None
            finally:
                self.received_packets = None
            try:
                return SerializedValue.from_bytes(pack_plain(serialize(received))) if call[0] else None
            except Exception as error:
                reraise_interrupt(error)
                context.engine.report_unrecorded_io(context, "unrecorded result", f"of {call[0]}")
                return None

        try:
            self.make_call(context, call, execute_live)
        except pymysql.Error:
            if not outcome:
                raise
        else:
            return outcome[0]
        raise outcome.pop()

    def serialize_result(self, received: list[bytes]) -> ResultData:
        """Serialize a statement's result, or the part of it that an unbuffered cursor has read."""
        if received[0][0] == 0:
            return packets.decode_ok_packet(received[0]) | {"kept": True}
        # LOAD DATA LOCAL has no EOF packet, so this raises and the caller reports an unrecorded result.
        end = next(index for index, packet in enumerate(received) if packets.is_eof_packet(packet))
        assert self.active_analysis is not None
        self._secret_indexes = packets.get_secret_indexes(self.active_analysis, columns := received[1:end])
        return {"columns": columns} | self.serialize_rows(received[end + 1 :])

    def serialize_rows(self, received: list[bytes]) -> ResultData:
        return packets.decode_row_packets(received, self._secret_indexes) | {"kept": True}

    def _copy_redacted_error(self, error: Exception, call: SqlCall) -> Exception:
        """Return a copy of `error` for the journal, with the secrets of `call` redacted from its text."""
        copy = type(error).__new__(type(error))
        copy.args = tuple(
            self.redact_message(item, call) if type(item) is str else item for item in error.args
        )
        vars(copy).update(vars(error), closed=self._connection_ref()._sock is None)
        return copy

    def _replay_result(
        self, context: CallContext, call: SqlCall, analysis: StatementAnalysis | None
    ) -> ResultData:
        connection = self._connection_ref()
        try:
            result = self.make_call(context, call, _reject_live_call)
        except BaseException as error:
            if connection._result is not None:
                connection._result.unbuffered_active = connection._result.has_next = False
            if isinstance(error, pymysql.Error):
                error.args = self.restore_secrets(error.args)
                if vars(error).pop("closed", False):
                    connection._force_close()
            raise
        if type(result) is dict and "kept" in result:
            return result
        status = self._apply_autocommit(connection.server_status)
        if analysis is not None and analysis.kind in ("begin", "commit", "rollback"):
            status = status & ~SERVER_STATUS_IN_TRANS | SERVER_STATUS_IN_TRANS * (analysis.kind == "begin")
        return packets.convert_provided_result(result, analysis is not None and analysis.is_read, status)

    def _run_with_packets(self, result: ResultData, live: Callable[[], object]) -> object:
        outer, self.replayed_packets = self.replayed_packets, packets.encode_packets(result)
        try:
            return live()
        finally:
            self.replayed_packets = outer


def get_connection_state(connection: Connection) -> PyMySQLConnectionState:
    attributes = connection.__dict__
    state: PyMySQLConnectionState = attributes.get(STATE_ATTRIBUTE) or attributes.setdefault(
        STATE_ATTRIBUTE, PyMySQLConnectionState(connection)
    )
    return state


def get_state_and_context(connection: Connection) -> tuple[PyMySQLConnectionState, CallContext | None]:
    """Return the state and the context. The context is None if closed, so that PyMySQL raises its error."""
    state = get_connection_state(connection)
    context = None if connection._sock is None else state.get_context()
    if context is not None and type(connection._sock) is NullSocket and not context.engine.is_replaying:
        return state, None
    return state, context


def _reject_live_call(*_: object, **__: object) -> None:
    raise LiveCallBlocked("a replayed PyMySQL connection cannot make a live call")
