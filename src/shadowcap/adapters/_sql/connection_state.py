"""Per-connection state that all drivers share. It turns statements into calls on the engine."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode, try_pack_data
from shadowcap._journal.format.events import READ_ONLY, SHARED
from shadowcap._record.endpoints import create_endpoint_target
from shadowcap._runtime.branches import ActiveRun, Branch
from shadowcap._runtime.context import (
    CallContext,
    active_engines,
    current_context,
    get_call_context,
    is_suppressed,
    report_unrecorded_io,
    suppress_recording,
)
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.operation import CallTarget, Operation, SerializedValue
from shadowcap.adapters._sql.acquisition import ServerInfo, SqlConnectAttempt
from shadowcap.adapters._sql.error_redaction import ErrorSecretTracker, redact_server_message
from shadowcap.adapters._sql.operations import (
    DEFAULT_TARGET,
    SETUP_MODE,
    UNRECORDED_MODE,
    CallFields,
    Method,
    get_operation,
    internal_mode,
    make_shared_call,
)
from shadowcap.adapters._sql.resources import format_address, resolve_server_resource
from shadowcap.adapters._sql.statement_cache import UNKNOWN_COLUMNS, DatabaseState, StatementAnalysis
from shadowcap.adapters._sql.statement_parser import BEGIN, COMMIT, ROLLBACK, Dialect, ParsedStatement

__tracebackhide__ = True  # pytest shows the application's frames, not these

SqlCall = tuple[Operation | None, CallFields]
"""An operation and its arguments. The operation is None for a call that is not to be recorded."""

ColumnNames = Sequence[str] | None
"""A table's column names: empty if the table does not exist, and None if the lookup was not possible."""

_SAVEPOINT_VERBS = ("savepoint", "release", "rollback")


class TransactionState:
    """An open transaction that has executed something other than a plain read.

    Which connection a pool returns is arbitrary, so a call's key identifies the transaction instead. Each
    branch numbers its own open transactions, which makes the numbers repeat on replay.
    """

    __slots__ = ("_counter_key", "_numbers", "last_write", "run", "savepoints", "writer")

    def __init__(self, run: ActiveRun, resource: str) -> None:
        self.run = run
        self.writer: Branch | None = None
        self.last_write: CallFields = {}
        self.savepoints: list[str] = []
        self._counter_key = "transactions", resource
        self._numbers: dict[Branch, int] = {}

    def get_number(self, branch: Branch) -> int:
        """Return the lowest number that was unused when `branch` first used this transaction."""
        if branch not in self._numbers:
            used_mask = branch.counters.get(self._counter_key, 0)
            bit = ~used_mask & (used_mask + 1)
            branch.counters[self._counter_key], self._numbers[branch] = used_mask | bit, bit.bit_length()
        return self._numbers[branch]

    def release_numbers(self) -> None:
        for branch, number in self._numbers.items():
            branch.counters[self._counter_key] &= ~(1 << number - 1)

    def normalize_savepoint(self, verb: str, name: str) -> str:
        """Update the savepoint stack for `verb`, and return a name that depends only on the depth."""
        stack = self.savepoints
        if verb == "savepoint":
            stack.append(name)
        elif name not in stack:
            return name
        depth = len(stack) - stack[::-1].index(name)
        del stack[depth - (verb == "release") :]
        return f"savepoint_{depth}"


class GeneratedNames:
    """Deterministic names for the cursors and prepared statements that one run created on one connection."""

    def __init__(self, run: ActiveRun) -> None:
        self.run = run
        self._names: dict[str, str] = {}

    def register_name(self, context: CallContext, kind: str, name: str) -> str:
        self._names[name] = f"{kind}_{context.branch.next_index(('generated', kind)) + 1}"
        return self._names[name]

    def normalize_name(self, context: CallContext, verb: str, name: str) -> str:
        if verb in ("declare", "prepare"):
            return self.register_name(context, "cursor" if verb == "declare" else "statement", name)
        return self._names.pop(name, name) if verb in ("close", "deallocate") else self._names.get(name, name)


class SqlConnectionState:
    """The state of one live or replayed connection, across any number of sessions.

    A driver overrides `get_server_info` and, where it can, `query_column_names` and `convert_parameter`.
    """

    def __init__(
        self, adapter: str, dialect: Dialect, name: str, host: str = "", port: object = "", role: str = ""
    ) -> None:
        self.adapter, self.dialect = adapter, dialect
        self.name, self.host, self.port, self.role = name, host, port, role
        self._target = DEFAULT_TARGET
        self.settings: CallFields = {}  # the connection options that affect `get_server_info()`
        self.is_connected = False  # the adapter sets it for a connection that predates this object
        self.engine: Engine | None = None
        self.database: DatabaseState
        self.transaction: TransactionState | None = None  # None until the transaction does more than read
        self._generated_names: GeneratedNames | None = None
        self._masked_table: str | None = None  # set by `build_statement_call()` for the next call

    def get_server_info(self) -> ServerInfo:
        """Return the live server's parameters that a replay needs."""
        return {}

    def query_column_names(self, table: str) -> ColumnNames:
        """Query the live server for the columns of `table`, which is written as in the statement."""
        return ()

    def convert_parameter(self, value: object) -> object:
        """Return serializable data that represents a bound `value` for which there is no codec."""
        return value

    def on_session_entered(self, engine: Engine) -> None:
        """Called when the connection is first used in a session."""

    def resolve_resource(self, engine: Engine) -> str | None:
        """Return the resource name, or None if the database is not recorded and stays live."""
        address = f"{self.host}:{self.port}"
        if engine.is_allow_listed(address):
            report_unrecorded_io("connection", address)
            return None
        return resolve_server_resource(engine, self.name or self.dialect.name, self.host, self.port)

    def get_address(self) -> str:
        """Return the address that distinguishes this connection's endpoint within its resource."""
        return format_address(self.host, self.port)

    def get_context(self) -> CallContext | None:
        """Return the context for the next call, or None if the call passes through unrecorded."""
        context = get_call_context(internal_mode.get() is SETUP_MODE) if active_engines else None
        if context is None:
            if not is_suppressed(current_context.get()):
                report_unrecorded_io("database", self.name)
        elif context.engine is not self.engine:
            return self._enter_session(context)
        return context

    def _enter_session(self, context: CallContext) -> CallContext | None:
        engine = context.engine
        resource = self.resolve_resource(engine) if self.adapter in engine.adapters else None
        if resource is None:
            return None
        self.database = DatabaseState.get_or_create(engine, self.adapter, resource, self.dialect)
        self._target = create_endpoint_target(engine, resource, self.get_address(), self.role)
        self.engine, self.transaction = engine, None
        self.on_session_entered(engine)
        if self.is_connected and not engine.is_replaying:
            # The connection already exists, but a cold pool will have to connect on replay.
            with suppress_recording(engine):
                server_info = self.get_server_info()
            self._create_connect_attempt(context).record_server_info(server_info)
        return context

    def _create_connect_attempt(self, context: CallContext) -> SqlConnectAttempt:
        return SqlConnectAttempt(
            context, self.database.resource, self._target, {"driver": self.adapter, **self.settings}
        )

    def connect(self, context: CallContext, live: Callable[[], object]) -> ServerInfo:
        """Call `live` and return the server info. On replay, return or raise the recorded outcome."""

        def connect_live() -> ServerInfo:
            live()
            return self.get_server_info()

        server_info = self._create_connect_attempt(context).connect(connect_live)
        self.is_connected, self.transaction = True, None
        return server_info

    async def connect_async(self, context: CallContext, live: Callable[[], Awaitable[object]]) -> ServerInfo:
        async def connect_live() -> ServerInfo:
            await live()
            return self.get_server_info()

        server_info = await self._create_connect_attempt(context).connect_async(connect_live)
        self.is_connected, self.transaction = True, None
        return server_info

    def analyze_statement(
        self, context: CallContext, sql: str, get_columns: Callable[[str], ColumnNames] | None = None
    ) -> StatementAnalysis:
        """Return the cached analysis of `sql`. `get_columns` overrides `query_column_names`."""
        database = self.database
        if (analysis := database.analyses.get(sql)) is not None:
            return analysis
        statement = ParsedStatement(sql, self.dialect)
        query_columns = (
            (lambda _: None) if statement.forbids_prior_query else get_columns or self.query_column_names
        )
        tables = {name: self._get_table_columns(context, name, query_columns) for name in statement.tables}
        if not statement.is_ddl:  # a missing table, as before a migration, may have any columns
            tables = {name: columns or UNKNOWN_COLUMNS for name, columns in tables.items()}
        return database.cache_analysis(sql, StatementAnalysis(database, sql, statement, tables))

    async def analyze_statement_async(
        self, context: CallContext, sql: str, get_columns: Callable[[str], Awaitable[ColumnNames]]
    ) -> StatementAnalysis:
        if (analysis := self.database.analyses.get(sql)) is not None:
            return analysis
        columns_by_table: dict[str, ColumnNames] = dict(self.database.tables)
        statement = ParsedStatement(sql, self.dialect)
        for table in () if context.engine.is_replaying or statement.forbids_prior_query else statement.tables:
            with suppress_recording(context.engine):
                columns_by_table[table] = columns_by_table.get(table) or await get_columns(table)
        return self.analyze_statement(context, sql, columns_by_table.__getitem__)

    def _get_table_columns(
        self, context: CallContext, table: str, get_columns: Callable[[str], ColumnNames]
    ) -> Sequence[str]:
        """Look up the columns of `table` in a shared call: implicit column lists can include secrets."""
        database = self.database
        if (columns := database.tables.get(table)) is None:
            with suppress_recording(context.engine):
                live_columns = None if context.engine.is_replaying else get_columns(table)
            columns = make_shared_call(
                context,
                database.resource,
                "columns",
                {"table": table},
                lambda: live_columns and [*live_columns],
            )
            if columns:
                database.tables[table] = columns
        return UNKNOWN_COLUMNS if columns is None else columns

    def build_statement_call(
        self,
        context: CallContext,
        analysis: StatementAnalysis,
        values: Any,
        in_transaction: bool,
        name: str = "execute",
    ) -> SqlCall:
        """Return the call for a statement, with its secret values marked.

        `in_transaction` is true if a transaction is open or this statement implicitly begins one. `values`
        holds one row of parameters if `name` is "execute", and a list of rows otherwise.
        """
        if analysis.kind in (COMMIT, ROLLBACK):
            return self.build_transaction_end_call(context, analysis.kind)
        arguments: CallFields = {"sql": analysis.text}
        secrets = analysis.secrets
        self._masked_table = analysis.find_masked_table() if analysis.tables else None
        if values is not None:
            rows = map(copy_parameters, [values] if name == "execute" else values)
            marked_rows = list(map(secrets.mark_parameters, rows) if secrets.parameters else rows)
            bound = marked_rows[0] if name == "execute" else marked_rows
            if type(bound) not in (list, dict) or bound:
                arguments["values"] = bound
        if secrets.literals:
            arguments["secrets"] = secrets.literals
        if secrets.literals or secrets.parameters:
            ErrorSecretTracker.track_statement(context, arguments)
        in_transaction = in_transaction or analysis.kind == BEGIN
        call = self.build_call(context, name, arguments, in_transaction, analysis.is_read)
        if analysis.statement.generated_name:
            verb, generated, offset = analysis.statement.generated_name
            arguments["sql"] = (
                analysis.text[:offset]
                + self.normalize_generated_name(context, verb, generated)
                + analysis.text[offset + len(generated) :]
            )
        return call

    def build_call(
        self,
        context: CallContext,
        name: str,
        arguments: CallFields,
        in_transaction: bool | None,
        is_read: bool = False,
    ) -> SqlCall:
        """Return a call named `name`. It includes the transaction number unless `in_transaction` is None."""
        resource, flags = self.database.resource, READ_ONLY if is_read else 0
        if (mode := internal_mode.get()) is not None:
            # Two drivers may share a database, and each has its own result format.
            arguments["driver"] = self.adapter
            if mode is UNRECORDED_MODE:
                return None, arguments
            return get_operation(resource, name, flags | SHARED), arguments
        if in_transaction is None:
            pass
        elif not in_transaction:
            self.end_transaction()
        elif not is_read:
            transaction = self._get_open_transaction(context) or self._begin_transaction(context)
            transaction.writer, transaction.last_write = context.branch, arguments
            arguments["transaction"] = transaction.get_number(context.branch)
        else:
            write_transaction = self._get_open_transaction(context)
            arguments["transaction"] = (
                write_transaction.get_number(context.branch) if write_transaction else 0
            )
        return get_operation(resource, name, flags), arguments

    def build_transaction_end_call(self, context: CallContext, name: str) -> SqlCall:
        """Return a "commit" or "rollback" call. If it ends the run's writes, it is recorded in any mode."""
        transaction = self._get_open_transaction(context)
        if transaction is None:
            return self.build_call(context, name, {}, False)
        arguments: CallFields = {"transaction": transaction.get_number(context.branch)}
        # Transaction numbers are per branch, so another branch's transaction is identified by its last write.
        if transaction.writer is not context.branch:
            last_write = transaction.last_write
            arguments["after"] = {key: last_write[key] for key in ("sql", "values") if key in last_write}
        self.end_transaction()
        return get_operation(self.database.resource, name), arguments

    def build_close_call(self, context: CallContext) -> SqlCall:
        """Return the call for closing the connection: a rollback if the run has uncommitted writes."""
        return (
            self.build_transaction_end_call(context, ROLLBACK)
            if self._get_open_transaction(context)
            else (None, {})
        )

    def end_transaction(self) -> None:
        """Mark the current transaction, if any, as ended."""
        if (transaction := self.transaction) is not None:
            self.transaction = None
            transaction.release_numbers()

    def normalize_generated_name(self, context: CallContext, verb: str, name: str) -> str:
        """Return the deterministic form of `name`, which follows a `verb` such as "declare" or "fetch"."""
        if internal_mode.get() is not None:
            return "generated"
        if verb in _SAVEPOINT_VERBS:
            transaction = self._get_open_transaction(context) or self._begin_transaction(context)
            return transaction.normalize_savepoint(verb, name)
        if self._generated_names is None or self._generated_names.run is not context.run:
            self._generated_names = GeneratedNames(context.run)
        return self._generated_names.normalize_name(context, verb, name)

    def _get_open_transaction(self, context: CallContext) -> TransactionState | None:
        transaction = self.transaction
        return transaction if transaction is not None and transaction.run is context.run else None

    def _begin_transaction(self, context: CallContext) -> TransactionState:
        self.transaction = TransactionState(context.run, self.database.resource)
        return self.transaction

    def make_call(self, context: CallContext, call: SqlCall, live: Method) -> Any:
        """Record the result of `live`, or replay it. A result of None means success without data.

        `live` must accept and ignore any arguments.
        """
        call_operation, arguments = call
        engine = context.engine
        if call_operation is not None:
            table, self._masked_table = self._masked_table, None
            result = engine.call(
                context,
                call_operation,
                self._get_target(call_operation),
                live,
                *self._serialize_arguments(arguments),
            )
            self._report_masked_table(context, table)
            return result
        with suppress_recording(engine):
            return None if engine.is_replaying else live()

    async def make_call_async(
        self, context: CallContext, call: SqlCall, live: Callable[..., Awaitable[object]]
    ) -> Any:
        call_operation, arguments = call
        engine = context.engine
        if call_operation is not None:
            table, self._masked_table = self._masked_table, None
            result = await engine.call_async(
                context,
                call_operation,
                self._get_target(call_operation),
                live,
                *self._serialize_arguments(arguments),
            )
            self._report_masked_table(context, table)
            return result
        with suppress_recording(engine):
            return None if engine.is_replaying else await live()

    def _get_target(self, call_operation: Operation) -> CallTarget:
        """Return the call target. A shared call has no endpoint: a cold pool may open other connections."""
        return DEFAULT_TARGET if call_operation.flags & SHARED else self._target

    def _report_masked_table(self, context: CallContext, table: str | None) -> None:
        """Report a statement whose values all became wildcards, since a replay cannot check them."""
        if table is not None and not context.engine.is_replaying:
            reason = f"the columns of {table} could not be read; name them in the statement"
            context.engine.report_unrecorded_io(context, "database", f"{self.database.resource} ({reason})")

    def _serialize_arguments(self, arguments: CallFields) -> tuple[tuple[SerializedValue, ...], CallFields]:
        packed = try_pack_data(arguments)
        if packed is None:
            arguments = {key: self.convert_opaque_values(value) for key, value in arguments.items()}
            packed, is_opaque = encode(arguments)
            if is_opaque:  # pass it unserialized, or any two opaque values would match
                return (), arguments
        return (SerializedValue.from_bytes(packed),), {}

    def convert_opaque_values(self, value: Any) -> object:
        """Return a copy of `value` in which `convert_parameter` has replaced each opaque value."""
        if type(value) is dict:
            return {key: self.convert_opaque_values(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.convert_opaque_values, value))
        return self.convert_parameter(value) if encode(value)[1] else value

    def redact_message(self, text: str, call: SqlCall) -> str:
        """Redact the secrets of `call` from `text`, a server message about that call."""
        assert self.engine is not None
        return redact_server_message(text, call[1], self.engine.redactor, self.convert_opaque_values)

    def restore_secrets(self, data: object) -> Any:
        """On replay, put the application's secrets back into `data`, undoing `redact_message`."""
        assert self.engine is not None
        return decode(self.engine.redactor.restore_wildcards(encode(data)[0]))


def copy_parameters(values: object) -> object:
    """Copy one statement's bound values into a list or a dict."""
    if type(values) is tuple or type(values) is list:
        return list(values)
    if isinstance(values, Mapping):
        return dict(values)
    return list(values) if isinstance(values, Iterable) and hasattr(values, "__getitem__") else values
