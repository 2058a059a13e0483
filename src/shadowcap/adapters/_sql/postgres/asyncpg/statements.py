"""Handlers for the asyncpg protocol methods that run statements, cursors and COPY.

The input of a COPY is an argument of one call. Its output is one call per block.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any, Final, TypeVar

from asyncpg import Record
from asyncpg.protocol.protocol import PreparedStatementState, _create_record

from shadowcap._codec.encoder import try_pack_data
from shadowcap._runtime.context import CallContext, override_context, suppress_recording
from shadowcap.adapters import Hook
from shadowcap.adapters._sql.connection_state import SqlCall, copy_parameters
from shadowcap.adapters._sql.copy_format import CopyCodec
from shadowcap.adapters._sql.error_redaction import ErrorSecretTracker
from shadowcap.adapters._sql.operations import Method, ResultData, is_next_operation
from shadowcap.adapters._sql.parameter_stream import CaptureBudget, report_oversize_input
from shadowcap.adapters._sql.postgres.asyncpg.connection_state import AsyncpgConnectionState, RowsResult
from shadowcap.adapters._sql.postgres.asyncpg.connections import patch_protocol_method
from shadowcap.adapters._sql.postgres.asyncpg.prepared_statements import record_description
from shadowcap.adapters._sql.result_set import normalize_provided_result, parse_columns
from shadowcap.adapters._sql.secret_columns import mark_secret_cells
from shadowcap.adapters._sql.statement_cache import StatementAnalysis

__tracebackhide__ = True  # pytest shows the application's frames, not these

_T = TypeVar("_T")

LiveCall = partial[Awaitable[Any]]
"""The original protocol method, with the arguments of the intercepted call."""

_MAX_RETAINED_ROWS: Final = 2000  # an error may quote a row that was sent much earlier


def create_statement_hooks() -> list[Hook]:
    return [
        patch_protocol_method("query", _handle_query),
        patch_protocol_method("bind_execute", _handle_bind_execute),
        patch_protocol_method("bind_execute_many", _handle_bind_execute_many),
        patch_protocol_method("bind", _handle_bind),
        patch_protocol_method("execute", _handle_execute),
        patch_protocol_method("close_portal", _handle_close_portal),
    ]


async def _analyze_prepared(
    connection_state: AsyncpgConnectionState, context: CallContext, state: PreparedStatementState
) -> StatementAnalysis:
    analysis = await connection_state.analyze_query(context, state.query)
    if analysis.statement.tables and not state.name:
        state.mark_unprepared()  # the column lookup replaces the server's unnamed statement
    return analysis


async def _handle_query(
    connection_state: AsyncpgConnectionState, context: CallContext, live: Method, query: str, timeout: object
) -> object:
    analysis = await connection_state.analyze_query(context, query)
    call = connection_state.build_statement_call(
        context, analysis, None, connection_state.was_in_transaction(context)
    )
    return await call_for_tag(connection_state, context, call, analysis, live)


async def call_for_tag(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    call: SqlCall,
    analysis: StatementAnalysis | None,
    live: Method,
) -> object:
    """Make a call whose result is a command tag or None."""
    if not context.engine.is_replaying:
        return await connection_state.record_call(context, call, live, _serialize_tag)
    result_data = await connection_state.replay_call(context, call, analysis)
    return (
        result_data["tag"]
        if "tag" in result_data
        else _convert_provided_result(result_data["provided"])[1].decode()
    )


def _serialize_tag(tag: object, _: object) -> ResultData:
    return {"tag": tag}


def _call_for_rows(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    call: SqlCall,
    analysis: StatementAnalysis,
    state: PreparedStatementState,
    live: Method,
) -> Awaitable[RowsResult]:
    """Record or replay a call that returns rows."""
    if context.engine.is_replaying:
        return _replay_rows(connection_state, context, call, analysis, state)
    if state.refs:
        record_description(connection_state, context, state)
    return connection_state.record_call(
        context, call, live, partial(connection_state.serialize_rows, analysis, state)
    )


async def _replay_rows(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    call: SqlCall,
    analysis: StatementAnalysis,
    state: PreparedStatementState,
) -> RowsResult:
    result_data = await connection_state.replay_call(context, call, analysis)
    if "provided" in result_data:
        return _convert_provided_result(result_data["provided"])
    return (
        connection_state.replay_protocol.decode_records(result_data, state, connection_state.protocol),
        result_data["tag"],
        not result_data["more"],
    )


def _convert_provided_result(result_data: object) -> tuple[list[Record], bytes, bool]:
    """Convert a result that a test provided to `(records, tag, is_complete)`."""
    provided = normalize_provided_result(result_data)
    positions = {name: index for index, (name,) in enumerate(parse_columns(provided.get("columns", "[]")))}
    rows = [_create_record(positions, tuple(row)) for row in provided.get("rows", ())]
    return rows, b"%b %d" % (b"SELECT" if rows else b"UPDATE", provided.get("rowcount", len(rows))), True


async def _handle_bind_execute(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    live: LiveCall,
    state: PreparedStatementState,
    args: object,
    portal_name: str,
    limit: int,
    return_extra: bool,
    timeout: object,
) -> object:
    analysis = await _analyze_prepared(connection_state, context, state)
    call = connection_state.build_statement_call(
        context, analysis, args, connection_state.was_in_transaction(context)
    )
    if limit:
        call[1]["limit"] = limit
    if portal_name:
        call[1]["cursor"] = connection_state.normalize_generated_name(context, "declare", portal_name)

    async def execute_with_status() -> object:
        """Record the tag too, since another caller of the same statement may request it."""
        return await live(), *connection_state.read_status()

    result = await _call_for_rows(
        connection_state, context, call, analysis, state, live if return_extra else execute_with_status
    )
    return result if return_extra else result[0]


async def _handle_bind_execute_many(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    live: LiveCall,
    state: PreparedStatementState,
    args: Any,
    portal_name: str,
    timeout: object,
    return_rows: bool = False,  # asyncpg 0.29 has no such parameter
) -> object:
    analysis = await _analyze_prepared(connection_state, context, state)
    rows = copy_rows(connection_state, context, args) if is_reiterable(args) else None
    call = connection_state.build_statement_call(
        context, analysis, rows, connection_state.was_in_transaction(context), "executemany"
    )
    if rows is None and isinstance(args, Iterable):
        args = AsyncpgRowStream(
            connection_state,
            context,
            call,
            args,
            lambda row: analysis.secrets.mark_parameters(copy_parameters(row)),
        )

    async def execute_batch(copies: object = None) -> object:
        if type(args) is not AsyncpgRowStream:
            return await live(), None, True
        if "args" in live.keywords:
            return await live(args=args.iter_items(copies)), None, True
        items = args.iter_items(copies)
        return await live.func(*live.args[:2], items, *live.args[3:], **live.keywords), None, True

    result = (await _call_for_rows(connection_state, context, call, analysis, state, execute_batch))[0]
    return result if return_rows or not context.engine.is_replaying else None


async def _handle_bind(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    live: Method,
    state: PreparedStatementState,
    args: object,
    portal: str,
    _: object,
) -> object:
    analysis = await _analyze_prepared(connection_state, context, state)
    call = connection_state.build_statement_call(
        context, analysis, args, connection_state.was_in_transaction(context)
    )
    call[1]["cursor"] = connection_state.normalize_generated_name(context, "declare", portal)
    return await call_for_tag(connection_state, context, call, analysis, live)


async def _handle_execute(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    live: Method,
    state: PreparedStatementState,
    portal: str,
    limit: int,
    *_: object,
) -> object:
    arguments = {
        "cursor": connection_state.normalize_generated_name(context, "fetch", portal),
        "limit": limit,
    }
    call = connection_state.build_call(
        context, "fetch", arguments, connection_state.was_in_transaction(context)
    )
    return await _call_for_rows(
        connection_state, context, call, connection_state.analyze_statement(context, state.query), state, live
    )


async def _handle_close_portal(
    connection_state: AsyncpgConnectionState, context: CallContext, live: Method, portal: str, _: object
) -> object:
    arguments = {"cursor": connection_state.normalize_generated_name(context, "close", portal)}
    call = connection_state.build_call(
        context, "close", arguments, connection_state.was_in_transaction(context)
    )
    return await call_for_tag(connection_state, context, call, None, live)


def create_copy_hooks() -> list[Hook]:
    return [
        patch_protocol_method("copy_out", _handle_copy_out),
        patch_protocol_method("copy_in", _handle_copy_in),
    ]


async def _handle_copy_out(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    live: LiveCall,
    sql: str,
    sink: Method,
    timeout: object,
) -> object:
    analysis = await connection_state.analyze_query(context, sql)
    call = connection_state.build_statement_call(
        context, analysis, None, connection_state.was_in_transaction(context)
    )
    copy_codec = CopyCodec(connection_state.database, analysis)
    await call_for_tag(connection_state, context, call, analysis, _do_nothing)
    read_call, end_call = (
        connection_state.build_call(context, name, {"sql": analysis.text}, None)
        for name in ("copy_read", "copy_end")
    )
    if not context.engine.is_replaying:
        send = partial(live.func, connection_state.protocol, sql, timeout=timeout)
        return await _record_blocks(connection_state, context, read_call, end_call, copy_codec, send, sink)
    while read_call[0] is not None and is_next_operation(context, read_call[0]):
        if data := copy_codec.decode_block((await connection_state.replay_call(context, read_call))["data"]):
            await sink(bytearray(data))
    result = await connection_state.replay_call(context, end_call)
    if data := copy_codec.decode_block(result.get("data")):
        await sink(bytearray(data))
    return result.get("tag", "COPY 0")


async def _record_blocks(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    read_call: SqlCall,
    end_call: SqlCall,
    copy_codec: CopyCodec,
    send: Method,
    sink: Method,
) -> object:
    """Record each block as a call. `sink` is application code, so it runs between calls and is recorded."""
    is_in_sink, completion = False, asyncio.get_running_loop().create_future()

    async def record_and_forward(block: bytearray) -> None:
        nonlocal is_in_sink
        with override_context(None):
            sink_context = CallContext(context.engine, context.branch, context.scope_stack, True).install()
            await connection_state.record_call(
                sink_context,
                read_call,
                _do_nothing,
                lambda *_: {"data": copy_codec.encode_block(bytes(block))},
                False,
            )
            is_in_sink = True
            await sink(block)
            is_in_sink = False

    try:
        with suppress_recording(context.engine):
            completion.set_result(await send(record_and_forward))
    except (Exception, asyncio.CancelledError) as error:
        if is_in_sink:  # the sink will raise it again on replay
            raise
        completion.set_exception(error)
    return await connection_state.record_call(
        context,
        end_call,
        lambda: completion,
        lambda tag, _: {"tag": tag, "data": copy_codec.encode_block(b"", True)},
        False,
    )


async def _do_nothing() -> None:
    pass


async def _handle_copy_in(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    live: LiveCall,
    sql: str,
    reader: AsyncIterable[bytes] | None,
    data: bytes,
    records: Any,
    state: PreparedStatementState,
    timeout: object,
) -> object:
    analysis = await connection_state.analyze_query(context, sql)
    call = connection_state.build_statement_call(
        context, analysis, None, connection_state.was_in_transaction(context)
    )
    copy_codec = CopyCodec(connection_state.database, analysis)
    source = None
    if reader is not None:
        source = AsyncpgRowStream(
            connection_state,
            context,
            call,
            reader,
            lambda block: copy_codec.encode_block(bytes(block)),
            copy_codec,
        )
    elif state is None:
        call[1]["data"] = copy_codec.encode_block(
            b"".join(map(bytes, copy_rows(connection_state, context, [memoryview(data)]))), True
        )
    elif is_reiterable(records):
        call[1]["values"] = mark_secret_cells(
            copy_rows(connection_state, context, records), copy_codec.secret_indexes
        )
    else:
        source = AsyncpgRowStream(
            connection_state,
            context,
            call,
            records,
            lambda row: mark_secret_cells([row], copy_codec.secret_indexes)[0],
        )

    def send_data(copies: object = None) -> object:
        if source is None:
            return live()
        items = source.iter_items(copies)
        inputs = (None, data, items) if reader is None else (items, data, None)
        return live.func(connection_state.protocol, sql, *inputs, state, timeout)

    return await call_for_tag(connection_state, context, call, analysis, send_data)


def is_reiterable(items: object) -> bool:
    return isinstance(items, Sized) and isinstance(items, Iterable) and not isinstance(items, Iterator)


def copy_rows(connection_state: AsyncpgConnectionState, context: CallContext, rows: Iterable[_T]) -> list[_T]:
    """Return a copy of `rows`. If they exceed the capture budget, report that and return an empty list."""
    if CaptureBudget(context).try_reserve_all(rows):
        return list(rows)
    report_oversize_input(connection_state, context, "input")
    return []


class AsyncpgRowStream:
    """Records an iterator while asyncpg consumes it.

    The call's `source` argument is an input stream of copies whose secrets are marked. Reading a copy
    releases the original item to asyncpg. Unlike `ParameterStream`, the items are read during the call, and
    can be async.
    """

    def __init__(
        self,
        connection_state: AsyncpgConnectionState,
        context: CallContext,
        call: SqlCall,
        items: Any,
        mark: Callable[[Any], object],
        copy_codec: CopyCodec | None = None,
    ) -> None:
        self._connection_state, self._mark = connection_state, mark
        self._copy_codec = copy_codec  # set if the items are COPY blocks
        self._current_item: list[object] = []
        self._is_async = isinstance(items, AsyncIterable) and call[1]["sql"].startswith("COPY")
        self._iterator: Any = aiter(items) if self._is_async else iter(items)
        self._copies = call[1]["source"] = (
            self._iter_copies_async() if self._is_async else map(self._copy_item, self._iterator)
        )
        self._context, self._budget = context, CaptureBudget(context)
        connection_state.streamed_rows = []
        ErrorSecretTracker.track_statement(context, {"values": connection_state.streamed_rows})

    def iter_items(self, copies: Any) -> object:
        """Return the iterator for asyncpg. `copies` is the engine's wrapper of `source`, or None."""
        copies = self._copies if copies is None else copies
        return self._iter_originals_async(copies) if self._is_async else self._iter_originals(copies)

    def _copy_item(self, item: object) -> object:
        self._current_item[:] = [item]
        marked = self._mark(item)
        if try_pack_data(marked) is None:
            marked = self._connection_state.convert_opaque_values(marked)
        if self._copy_codec is None:
            self._connection_state.streamed_rows.append(marked)
            if len(self._connection_state.streamed_rows) > _MAX_RETAINED_ROWS:
                del self._connection_state.streamed_rows[: _MAX_RETAINED_ROWS // 2]
        return marked

    async def _iter_copies_async(self) -> AsyncIterator[object]:
        async for item in self._iterator:
            yield self._copy_item(item)
        if self._copy_codec is not None:
            yield self._copy_codec.encode_block(b"", True)

    def _is_over_budget(self, item: object) -> bool:
        """Count `item`, and return whether the capture budget is exceeded. If so, report unrecorded I/O."""
        if not self._budget.try_reserve(item):
            report_oversize_input(self._connection_state, self._context, "input")
        return self._budget.is_exceeded

    def _iter_originals(self, copies: Iterable[object]) -> Iterator[object]:
        for _ in copies:
            yield (item := self._current_item.pop())
            if self._is_over_budget(item):
                yield from self._iterator
                return

    async def _iter_originals_async(self, copies: AsyncIterable[object]) -> AsyncIterator[object]:
        async for _ in copies:
            if not self._current_item:
                continue
            yield (item := self._current_item.pop())
            if self._is_over_budget(item):
                async for item in self._iterator:
                    yield item
                return
