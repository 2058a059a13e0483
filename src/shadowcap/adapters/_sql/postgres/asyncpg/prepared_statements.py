"""Hooks for asyncpg's prepared statements.

A successful prepare is not a call, since a warm connection has the statement cached. A failed one is.
"""

import re
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Final, NoReturn

from asyncpg import Connection, types
from asyncpg.prepared_stmt import PreparedStatement
from asyncpg.protocol.protocol import PreparedStatementState

from shadowcap._runtime.context import CallContext, suppress_recording
from shadowcap._runtime.engine import Engine
from shadowcap.adapters import Hook, patch
from shadowcap.adapters._sql.connection_state import SqlCall
from shadowcap.adapters._sql.operations import (
    Method,
    ResultData,
    get_operation,
    internal_mode,
    is_next_operation,
    make_shared_call,
)
from shadowcap.adapters._sql.postgres.asyncpg.connection_state import DRIVER_ERRORS, AsyncpgConnectionState
from shadowcap.adapters._sql.postgres.asyncpg.connections import (
    get_connection_state,
    get_usable_context,
)
from shadowcap.adapters._sql.statement_cache import StatementAnalysis
from shadowcap.adapters._sql.statement_parser import POSTGRES

__tracebackhide__ = True  # pytest shows the application's frames, not these

_MAX_CACHED_DESCRIPTIONS: Final = 4096


def create_hooks() -> list[Hook]:
    return [
        patch(Connection, "_get_statement", _wrap_get_statement),
        patch(PreparedStatement, "get_attributes", partial(_wrap_description_getter, part="attributes")),
        patch(PreparedStatement, "get_parameters", partial(_wrap_description_getter, part="parameters")),
    ]


def _wrap_get_statement(original: Method) -> Method:
    @wraps(original)
    def get_statement(connection: Connection, query: str, timeout: object, **options: Any) -> object:
        record_class = options.get("record_class") or connection._protocol.get_record_class()
        key = query, record_class, options.get("ignore_custom_codec", False)
        entry = options.get("use_cache", True) and connection._stmt_cache._entries.get(key)
        is_cached = entry and not entry._statement.closed  # nothing will be sent
        return (original if is_cached else prepare_statement)(connection, query, timeout, **options)

    async def prepare_statement(
        connection: Connection, query: str, timeout: object, **options: Any
    ) -> object:
        connection_state = get_connection_state(connection)
        if connection_state is None or (context := get_usable_context(connection_state)) is None:
            return await original(connection, query, timeout, **options)
        if context.engine.is_replaying:
            await _replay_failure(connection_state, context, query)
            return _create_unprepared_state(connection, query, **options)
        try:
            with suppress_recording(context.engine):
                return await original(connection, query, timeout, **options)
        except GeneratorExit:
            raise
        except BaseException as error:
            await _record_failure(connection_state, context, query, error)
            raise

    return get_statement


def _create_unprepared_state(
    connection: Connection,
    query: str,
    named: bool | str = False,
    record_class: type | None = None,
    **options: object,
) -> PreparedStatementState:
    connection._stmts_to_close.clear()
    protocol = connection._protocol
    name = named if isinstance(named, str) else connection._get_unique_id("stmt") if named else ""
    record_class = record_class or protocol.get_record_class()
    return PreparedStatementState(
        name, query, protocol, record_class, options.get("ignore_custom_codec", False)
    )


def _build_prepare_call(connection_state: AsyncpgConnectionState, analysis: StatementAnalysis) -> SqlCall:
    secrets = {"secrets": analysis.secrets.literals} if analysis.secrets.literals else {}
    return get_operation(connection_state.database.resource, "prepare"), {"sql": analysis.text, **secrets}


async def _record_failure(
    connection_state: AsyncpgConnectionState, context: CallContext, query: str, error: BaseException
) -> None:
    if internal_mode.get() is not None:
        return
    # Do not make a cancelled task wait for a column lookup.
    analysis = (
        await connection_state.analyze_query(context, query)
        if isinstance(error, DRIVER_ERRORS)
        else connection_state.analyze_statement(context, query)
    )
    call, traceback = _build_prepare_call(connection_state, analysis), error.__traceback__

    async def raise_error(*_: object, **__: object) -> NoReturn:
        raise connection_state.copy_redacted_error(error, call) if isinstance(error, DRIVER_ERRORS) else error

    make_shared_call(
        context, connection_state.database.resource, "refused", _build_shared_key(query), lambda: True
    )
    with suppress(type(error)):
        await connection_state.make_call_async(context, call, raise_error)
    error.__traceback__ = traceback


async def _replay_failure(connection_state: AsyncpgConnectionState, context: CallContext, query: str) -> None:
    resource = connection_state.database.resource
    is_failure_next = internal_mode.get() is None and is_next_operation(
        context, get_operation(resource, "prepare")
    )
    if is_failure_next and make_shared_call(context, resource, "refused", _build_shared_key(query), bool):
        await connection_state.replay_call(
            context,
            _build_prepare_call(connection_state, await connection_state.analyze_query(context, query)),
        )


def _build_shared_key(query: str) -> dict[str, str]:
    """Return the key of a shared call for `query`. Every run can read it, so literals are removed."""
    return {"sql": re.sub(r"(?<![\w$])\d+", "0", POSTGRES.strip_strings_and_comments(query))}


def _wrap_description_getter(original: Method, part: str) -> Method:
    @wraps(original)
    def get_description(statement: PreparedStatement) -> object:
        connection_state = get_connection_state(statement._connection)
        if connection_state is None or (context := get_usable_context(connection_state)) is None:
            return original(statement)
        if not context.engine.is_replaying:
            record_description(connection_state, context, statement._state, is_requested=True)
            return original(statement)
        statement._check_conn_validity(original.__name__)
        resource, key = connection_state.database.resource, _build_shared_key(statement._state.query)
        description = make_shared_call(context, resource, "describe", key, dict) or {}
        if part == "parameters":
            return tuple(types.Type(*item) for item in description.get(part, ()))
        return tuple(types.Attribute(name, types.Type(*item)) for name, *item in description.get(part, ()))

    return get_description


def _create_description_cache(_: Engine) -> dict[str, dict[str, ResultData]]:
    """Return the session's recorded statement descriptions, by resource and then by SQL."""
    return {}


def record_description(
    connection_state: AsyncpgConnectionState,
    context: CallContext,
    state: PreparedStatementState,
    is_requested: bool = False,
) -> None:
    """Record the description of the prepared statement `state`, which a cold connection will request."""
    descriptions = context.engine.session_state[_create_description_cache].setdefault(
        connection_state.database.resource, {}
    )
    if state.query in descriptions and not is_requested:
        return
    with suppress(*DRIVER_ERRORS):  # the connection has dropped its type codecs
        description = {
            "attributes": [[item.name, *item.type] for item in state._get_attributes()],
            "parameters": list(map(list, state._get_parameters())),
        }
        if descriptions.get(state.query) != description or not context.engine.is_capturing:
            if len(descriptions) >= _MAX_CACHED_DESCRIPTIONS:
                descriptions.clear()
            descriptions[state.query] = description
            make_shared_call(
                context,
                connection_state.database.resource,
                "describe",
                _build_shared_key(state.query),
                lambda: description,
            )
