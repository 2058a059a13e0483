"""Handlers for each psycopg generator that communicates with the server.

In a pipeline, which `executemany()` also uses, each round trip is a call whose result lists what arrived.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import ClientCursor, errors, pq
from psycopg.pq.abc import PGconn, PGresult
from psycopg.sql import Composable

from shadowcap._journal.format.events import READ_ONLY
from shadowcap.adapters import Hook, patch
from shadowcap.adapters._sql.connection_state import SqlCall
from shadowcap.adapters._sql.copy_format import CopyCodec
from shadowcap.adapters._sql.operations import Method, ResultData, get_operation
from shadowcap.adapters._sql.postgres import wire
from shadowcap.adapters._sql.postgres.psycopg.connection_state import (
    PsycopgConnectionState,
    PsycopgGenerator,
    decode_notifications,
)
from shadowcap.adapters._sql.postgres.psycopg.fake_server import ACTIVE
from shadowcap.adapters._sql.postgres.psycopg.generator_driver import (
    STATE_ATTRIBUTE,
    GeneratorFunction,
    active_states,
    get_pgconn,
    patch_generator,
)
from shadowcap.adapters._sql.postgres.psycopg.internals import (
    BaseConnection,
    BaseCursor,
    BasePipeline,
    PsycopgConnection,
    PsycopgCursor,
    PsycopgPipeline,
    ServerCursorMixin,
    ServerSideCursor,
    find_importing_modules,
    get_encoding,
)
from shadowcap.adapters._sql.postgres.psycopg.parameters import convert_parameters, get_sql_and_parameters
from shadowcap.adapters._sql.postgres.psycopg.results import (
    COMMAND_OK,
    EMPTY_QUERY,
    TUPLES_OK,
    serialize_pgresult,
)
from shadowcap.adapters._sql.postgres.result_set import ResultSet, encode_result_description
from shadowcap.adapters._sql.statement_cache import StatementAnalysis

if TYPE_CHECKING:
    from psycopg._queries import PostgresQuery

__tracebackhide__ = True  # pytest shows the application's frames, not these

_SERVER_CURSOR_CLASSES = (psycopg.ServerCursor, psycopg.AsyncServerCursor)


def create_statement_hooks() -> list[Hook]:
    generator_handlers: dict[str, GeneratorFunction] = {
        "execute": _handle_sent_statement,
        "send": _handle_stream_start,
        "copy_from": _handle_copy_out,
        "copy_to": _handle_copy_in,
        "copy_end": _handle_copy_end,
        "notifies": _handle_notifies,
    }
    return [
        *(
            patch(cls, "_convert_query", _wrap_convert_query)
            for cls in ClientCursor.__mro__
            if "_convert_query" in vars(cls)
        ),
        patch(BaseCursor, "_maybe_prepare_gen", _wrap_maybe_prepare),
        patch_generator(BaseCursor, "_stream_fetchone_gen", _handle_stream_fetch, _get_cursor_pgconn),
        patch_generator(ServerCursorMixin, "_describe_gen", _handle_describe, _get_cursor_pgconn),
        patch_generator(BaseConnection, "_exec_command", _handle_command, get_pgconn),
        # Before 3.2, psycopg sends DEALLOCATE as a command.
        *(
            [patch_generator(BaseConnection, "_deallocate", _handle_deallocate, get_pgconn)]
            if hasattr(BaseConnection, "_deallocate")
            else []
        ),
        *(
            patch_generator(module, name, handler, lambda pgconn: pgconn)
            for name, handler in generator_handlers.items()
            for module in find_importing_modules(name)
        ),
    ]


def _get_cursor_pgconn(cursor: PsycopgCursor) -> PGconn:
    return cursor._conn.pgconn


def _wrap_convert_query(original: Method) -> Method:
    def convert_query(cursor: PsycopgCursor, query: object, *params: object) -> object:
        converted = original(cursor, query, *params)
        if (state := active_states.get(cursor._conn.pgconn)) is not None:
            state.is_in_transaction()  # cache the status now: a COPY is sent before its call is made
            text, values = get_sql_and_parameters(query, params[0] if params else None, converted)
            analysis = state.analyze_statement(state.context, text)
            state.next_statement = analysis, values
            if state.fake_server is not None:
                state.redirect_cursor(cursor)
            if isinstance(cursor, _SERVER_CURSOR_CLASSES):
                state.declared_cursors[cursor] = analysis
        return converted

    return convert_query


def _wrap_maybe_prepare(original: GeneratorFunction) -> GeneratorFunction:
    """Intercept above the prepare step, since whether that runs depends on the connection's history."""

    def run_statement(
        cursor: PsycopgCursor, converted: "PostgresQuery", **options: object
    ) -> PsycopgGenerator:
        state = active_states.get(cursor._conn.pgconn)
        if state is None:
            return original(cursor, converted, **options)
        if cursor._conn._pipeline:
            return enqueue_statement(state, cursor, converted, original, options)
        if state.fake_server is not None:
            return _replay_statement(state, cursor, converted)
        return _record_statement(state, cursor, original(cursor, converted, **options))

    return run_statement


def _record_statement(
    state: PsycopgConnectionState, cursor: PsycopgCursor, live: PsycopgGenerator
) -> PsycopgGenerator:
    """psycopg 3.1 returns the results, unchecked. Later releases check them and store them in the cursor."""
    analysis = state.next_statement[0]

    def check_results() -> PsycopgGenerator:
        if (results := (yield from live)) is not None:
            cursor._check_results(results)
        return results

    def serialize_result(results: list[PGresult] | None) -> ResultData:
        return {"results": [serialize_pgresult(item, analysis) for item in results or cursor._results]}

    return (yield state.build_next_statement_call(), check_results(), serialize_result)


def _replay_statement(
    state: PsycopgConnectionState, cursor: PsycopgCursor, converted: "PostgresQuery"
) -> PsycopgGenerator:
    cursor._query = converted
    result_data = yield from state.replay_exchange(state.build_next_statement_call(), state.next_statement[0])
    results = state.apply_result(result_data, result_data["results"])
    return cursor._set_results(results) if hasattr(cursor, "_set_results") else results


def _exchange_results(
    state: PsycopgConnectionState,
    live: PsycopgGenerator,
    call: SqlCall,
    analysis: StatementAnalysis | None,
    source_analysis: StatementAnalysis | None,
) -> PsycopgGenerator:
    """Record or replay `live`, which returns results. `source_analysis` identifies their secret columns."""
    if state.fake_server is None:
        return (
            yield (
                call,
                _raise_fatal_error(state, live),
                lambda results: {"results": [serialize_pgresult(item, source_analysis) for item in results]},
            )
        )
    result_data = yield from state.replay_exchange(call, analysis)
    return state.apply_result(result_data, result_data["results"])


def _raise_fatal_error(state: PsycopgConnectionState, live: PsycopgGenerator) -> PsycopgGenerator:
    results = yield from live
    results = results if type(results) is list else [results]
    if len(results) == 1 and results[0].status == pq.ExecStatus.FATAL_ERROR:
        raise errors.error_from_result(results[0], encoding=get_encoding(state.pgconn))
    return results


def _handle_command(
    state: PsycopgConnectionState,
    live: PsycopgGenerator,
    connection: PsycopgConnection,
    command: str | bytes | Composable,
    *_: object,
    **__: object,
) -> PsycopgGenerator:
    connection._check_connection_ok()
    command = command.as_bytes(connection) if isinstance(command, Composable) else command
    text = command if isinstance(command, str) else command.decode(get_encoding(connection.pgconn))
    if text.startswith("DEALLOCATE"):
        return (yield from _handle_deallocate(state, live))
    analysis = source_analysis = state.analyze_statement(state.context, text)
    call = state.build_statement_call(state.context, analysis, None, state.is_in_transaction())
    if connection._pipeline:
        yield from live  # this only queues the command
        return (yield from _exchange_queued_command(state, call))
    if text.startswith("FETCH"):
        source_analysis = next(
            (item for cursor, item in state.declared_cursors.items() if f'"{cursor.name}"' in text), analysis
        )
    return (yield from _exchange_results(state, live, call, analysis, source_analysis))[0]


def _exchange_queued_command(state: PsycopgConnectionState, call: SqlCall) -> PsycopgGenerator:
    yield from _exchange_call(state, _yield_nothing(), call, lambda _: {})


def _yield_nothing() -> PsycopgGenerator:
    yield from ()


def _handle_deallocate(state: PsycopgConnectionState, live: PsycopgGenerator, *_: object) -> PsycopgGenerator:
    yield (None, {}), live, None


def _handle_sent_statement(
    state: PsycopgConnectionState, live: PsycopgGenerator, _: object
) -> PsycopgGenerator:
    """Handle a COPY or a DECLARE, which psycopg has already sent."""
    analysis = state.next_statement[0]
    results = yield from _exchange_results(state, live, state.build_next_statement_call(), analysis, analysis)
    state.copy_codec = (
        CopyCodec(state.database, analysis) if state.pgconn.transaction_status == ACTIVE else None
    )
    return results


def _handle_describe(
    state: PsycopgConnectionState, live: PsycopgGenerator, cursor: ServerSideCursor
) -> PsycopgGenerator:
    name = state.normalize_generated_name(state.context, "fetch", cursor.name)
    call = state.build_call(
        state.context, "describe", {"cursor": name}, state.is_in_transaction(), is_read=True
    )

    def serialize_result(_: object) -> ResultData:
        assert cursor.pgresult is not None
        return {"results": [serialize_pgresult(cursor.pgresult, None)]}

    if state.fake_server is None:
        yield call, live, serialize_result
        return
    state.redirect_cursor(cursor)
    result_data = yield from state.replay_exchange(call)
    columns = result_data["results"][0].get("columns")
    state.pgconn.send_describe_portal(b"")
    description = encode_result_description(columns) if columns else wire.encode_message(b"n")
    cursor._results = state.apply_result(result_data, trailing_messages=description)
    cursor._select_current_result(0, format=cursor._format)
    cursor._described = True


def _exchange_call(
    state: PsycopgConnectionState,
    live: PsycopgGenerator,
    call: SqlCall,
    serialize_result: Callable[[Any], ResultData],
) -> PsycopgGenerator:
    """Return the value of `live`, or on replay the `ResultData`, which the caller must convert."""
    if state.fake_server is None:
        return (yield call, live, serialize_result)
    return (yield from state.replay_exchange(call))


def _handle_stream_start(
    state: PsycopgConnectionState, live: PsycopgGenerator, _: object
) -> PsycopgGenerator:
    result_data = yield from _exchange_call(state, live, state.build_next_statement_call(), lambda _: {})
    if state.fake_server is not None:
        state.apply_result(result_data)


def _handle_stream_fetch(
    state: PsycopgConnectionState, live: PsycopgGenerator, cursor: PsycopgCursor, first: bool
) -> PsycopgGenerator:
    def serialize_result(result: PGresult) -> ResultData:
        return {"results": [] if result is None else [serialize_pgresult(result, state.active_analysis)]}

    outcome = yield from _exchange_call(state, live, state.build_continuation_call("fetch"), serialize_result)
    if state.fake_server is None:
        return outcome
    if not (results := state.apply_result(outcome, outcome["results"])) or "is_made_up" in outcome:
        return None
    cursor.pgresult = results[0]
    cursor._tx.set_pgresult(results[0], set_loaders=first)
    if first:
        cursor._make_row = cursor._make_row_maker()
    return results[0]


def _handle_copy_out(state: PsycopgConnectionState, live: PsycopgGenerator, _: object) -> PsycopgGenerator:
    copy_codec = state.get_copy_codec()

    def serialize_result(block: memoryview | PGresult) -> ResultData:
        if isinstance(block, memoryview):
            return {"data": copy_codec.encode_block(bytes(block))}
        return {"results": [serialize_pgresult(block, None)]}

    outcome = yield from _exchange_call(
        state, live, state.build_continuation_call("copy_read"), serialize_result
    )
    if state.fake_server is None:
        return outcome
    return (
        memoryview(copy_codec.decode_block(outcome["data"]))
        if "data" in outcome
        else _build_first_result(state, outcome)
    )


def _handle_copy_in(
    state: PsycopgConnectionState, live: PsycopgGenerator, _: object, block: bytes, **__: object
) -> PsycopgGenerator:
    call = state.build_continuation_call("copy_write", data=state.get_copy_codec().encode_block(bytes(block)))
    yield from _exchange_call(state, live, call, lambda _: {})


def _handle_copy_end(
    state: PsycopgConnectionState, live: PsycopgGenerator, _: object, error: bytes | None
) -> PsycopgGenerator:
    call = state.build_continuation_call(
        "copy_end", data=state.get_copy_codec().encode_block(b"", True), abort=error is not None
    )
    outcome = yield from _exchange_call(
        state, live, call, lambda result: {"results": [serialize_pgresult(result, None)]}
    )
    return outcome if state.fake_server is None else _build_first_result(state, outcome)


def _build_first_result(state: PsycopgConnectionState, result_data: ResultData) -> object:
    return state.apply_result(result_data, result_data["results"])[0]


def _handle_notifies(state: PsycopgConnectionState, live: PsycopgGenerator, _: object) -> PsycopgGenerator:
    def serialize_result(received: list[pq.PGnotify]) -> ResultData:
        """Early releases return notifications without passing them to the handler, which records them."""
        if decode_notifications({"heard": state.notice_buffer.messages}):
            return {}
        return {"notifications": [[item.relname, item.be_pid, item.extra] for item in received]}

    call = state.build_call(state.context, "notifies", {}, state.is_in_transaction())
    outcome = yield from _exchange_call(state, live, call, serialize_result)
    if state.fake_server is None:
        return outcome
    state.apply_result(outcome)
    return decode_notifications(outcome) + [pq.PGnotify(*item) for item in outcome.get("notifications", ())]


def create_pipeline_hooks() -> list[Hook]:
    return [
        patch_generator(BasePipeline, "_enter_gen", _handle_pipeline_enter, get_pgconn),
        patch_generator(BasePipeline, "_communicate_gen", _handle_round_trip, get_pgconn),
        patch_generator(BasePipeline, "_fetch_gen", _handle_round_trip, get_pgconn),
        patch(BasePipeline, "_process_results", _wrap_process_results),
        patch(BaseCursor, "_executemany_gen_pipeline", _wrap_executemany),
    ]


def _wrap_executemany(original: GeneratorFunction) -> GeneratorFunction:
    def executemany(
        cursor: PsycopgCursor, query: object, rows: Iterable[object], returning: bool
    ) -> PsycopgGenerator:
        state = active_states.get(cursor._conn.pgconn)
        yield from original(cursor, query, rows if state is None else _track_rows(state, rows), returning)

    return executemany


def _track_rows(state: PsycopgConnectionState, rows: Iterable[object]) -> Iterator[object]:
    for state.batch_row in rows:
        yield state.batch_row
    state.batch_row = None


def enqueue_statement(
    state: PsycopgConnectionState,
    cursor: PsycopgCursor,
    converted: "PostgresQuery",
    original: GeneratorFunction,
    options: dict[str, object],
) -> PsycopgGenerator:
    """Queue a statement in the pipeline. Its call becomes the key of the next round trip."""
    analysis = state.next_statement[0]
    if cursor._execmany_returning is not None:
        state.next_statement = analysis, convert_parameters(state.batch_row, converted)
    call_operation, arguments = state.build_next_statement_call()
    # Results are assigned by position, so even reads must keep their order.
    state.queued_call = (
        call_operation
        and get_operation(call_operation.resource, call_operation.name, call_operation.flags & ~READ_ONLY),
        arguments,
    )
    pipeline = cursor._conn._pipeline
    assert pipeline is not None
    if state.fake_server is not None:
        cursor._query = converted
        pipeline.result_queue.append((cursor, None))  # type: ignore[arg-type]  # not prepared
        return
    if not pipeline.result_queue:
        state.pending_analyses.clear()
    state.pending_analyses.append(analysis)
    yield from original(cursor, converted, **options)


def _handle_pipeline_enter(
    state: PsycopgConnectionState, live: PsycopgGenerator, pipeline: PsycopgPipeline
) -> PsycopgGenerator:
    if not pipeline.level:
        state.active_arguments = {}
    yield from live


def _handle_round_trip(
    state: PsycopgConnectionState, live: PsycopgGenerator, pipeline: PsycopgPipeline, **_: object
) -> PsycopgGenerator:
    call, state.queued_call = state.queued_call or state.build_continuation_call("sync"), None
    if state.fake_server is None:
        state.delivered_results = []
        yield call, live, lambda _: {"delivered": state.delivered_results}
        return
    pipeline.command_queue.clear()
    while pipeline.result_queue and pipeline.result_queue[-1] is None:
        pipeline.result_queue.pop()
    try:
        result_data = yield from state.replay_exchange(call)
    except psycopg.Error:
        _deliver_results(
            state, pipeline, state.delivered_results, {"status": state.pgconn.transaction_status}
        )
        raise
    _deliver_results(state, pipeline, result_data.get("delivered", ()), result_data)


def _deliver_results(
    state: PsycopgConnectionState,
    pipeline: PsycopgPipeline,
    delivered: Sequence[ResultSet | None],
    result_data: ResultData,
) -> None:
    """Pass replayed results to the queued cursors. An entry of `delivered` is None for a failure."""
    queue = pipeline.result_queue
    result_sets = [result_set for result_set in delivered if result_set]
    is_unchanged = (
        not result_sets
        and result_data["status"] == state.pgconn.transaction_status
        and "heard" not in result_data
    )
    pgresults = iter(() if is_unchanged else state.apply_result(result_data, result_sets))
    for result_set in delivered:
        while queue and queue[0] is None:
            queue.popleft()
        queued = queue.popleft() if queue else None
        cursor = queued[0] if queued else None
        if result_set and (result := next(pgresults)) and cursor:
            _store_results(cursor, [result])


def _store_results(cursor: Any, results: list[PGresult]) -> None:
    """Pass `results` to `cursor`. In psycopg 3.1, the method is named `_set_results_from_pipeline`."""
    (getattr(cursor, "_set_results", None) or cursor._set_results_from_pipeline)(results)


def _wrap_process_results(original: Callable[..., None]) -> Callable[..., None]:
    def process_results(pipeline: PsycopgPipeline, queued: object, results: list[PGresult]) -> None:
        state = vars(pipeline._conn).get(STATE_ATTRIBUTE)
        if queued is not None and state is not None and state.notice_buffer.messages is not None:
            analysis = state.pending_analyses.popleft() if state.pending_analyses else state.next_statement[0]
            is_success = results[-1].status in (COMMAND_OK, TUPLES_OK, EMPTY_QUERY)
            state.delivered_results.append(serialize_pgresult(results[-1], analysis) if is_success else None)
        original(pipeline, queued, results)

    return process_results
