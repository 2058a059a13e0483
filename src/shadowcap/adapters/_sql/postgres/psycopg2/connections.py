"""Hooks for psycopg2's connection class: connecting, transactions, session settings and status.

A replay keeps the settings and the status in `Psycopg2ConnectionState`, without changing libpq's.
"""

from collections.abc import Callable
from functools import cache, partial
from types import GetSetDescriptorType
from typing import Any, Final

import psycopg2
from psycopg2 import extensions

from shadowcap._runtime.context import active_engines, report_unrecorded_io, suppress_recording
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters._sql.class_patching import (
    attach_state,
    create_same_name_subclass,
    forward_to,
    patch_bound_methods,
    patch_c_attributes,
    patch_c_type,
)
from shadowcap.adapters._sql.operations import Method, ResultData
from shadowcap.adapters._sql.postgres.fake_server import start_handshake_server
from shadowcap.adapters._sql.postgres.psycopg2.connection_state import (
    TRANSACTION_MODES,
    UNPATCHED_CONNECTION,
    Psycopg2ConnectionState,
    connection_states,
    get_connection_state,
    replayed_diagnostics,
)

__tracebackhide__ = True  # pytest shows the application's frames, not these

_UNRECORDED_METHODS: Final = (
    "lobject",
    "tpc_begin",
    "tpc_prepare",
    "tpc_commit",
    "tpc_rollback",
    "tpc_recover",
)
_DEFAULT_SERVER_INFO: Final = {"client_encoding": "UTF8", "DateStyle": "ISO, MDY", "server_version": "15.0"}

_SETTINGS: Final = (*TRANSACTION_MODES, "autocommit")  # in the order of set_session's parameters
_ISOLATION_LEVELS: Final = {
    "read committed": 1,
    "repeatable read": 2,
    "serializable": 3,
    "read uncommitted": 4,
}


def _is_replay_active() -> bool:
    return any(engine.is_replaying for engine in active_engines)


def _get_closed(self: extensions.connection) -> int:
    return int(
        UNPATCHED_CONNECTION.closed.__get__(self)
        or (get_connection_state(self).is_replayed and not _is_replay_active())
    )


def _get_dsn(self: extensions.connection) -> str:
    dsn = get_connection_state(self).dsn
    return str(extensions.make_dsn(**dsn | ({"password": "xxx"} if "password" in dsn else {})))


def _get_dsn_parameters(self: extensions.connection) -> dict[str, str]:
    return {name: value for name, value in get_connection_state(self).dsn.items() if name != "password"}


@cache
def _get_replay_class(base: type) -> type:
    members = {
        "closed": property(_get_closed),
        "dsn": property(_get_dsn),
        "get_dsn_parameters": _get_dsn_parameters,
    }
    return create_same_name_subclass(base, members)


def _wrap_connect(original: Method) -> Method:
    def connect(dsn: str, /, *args: object, **kwargs: object) -> object:
        factory = kwargs.get("connection_factory") or extensions.connection
        if _is_replay_active() and isinstance(factory, type):
            kwargs["connection_factory"] = _get_replay_class(factory)
        return original(dsn, *args, **kwargs)

    return connect


def _wrap_init(original: Method) -> Method:
    def initialize_connection(self: extensions.connection, dsn: str, *args: object, **kwargs: object) -> None:
        live = partial(original, self, dsn, *args, **kwargs)
        try:
            parsed = extensions.parse_dsn(dsn)
        except (psycopg2.Error, TypeError):
            return live()  # type: ignore[no-any-return]
        state = attach_state(
            connection_states, self, Psycopg2ConnectionState(parsed, any([*args, *kwargs.values()]))
        )
        if (context := state.get_context()) is None:
            live()
        else:
            server_info = state.connect(context, live)
            if context.engine.is_replaying:
                state.is_replayed = True
                with (
                    suppress_recording(context.engine),
                    start_handshake_server(
                        _DEFAULT_SERVER_INFO | server_info, state.name, state.user
                    ) as options,
                ):
                    original(self, extensions.make_dsn(**options))
        state.is_connected = True

    return initialize_connection


def _call_without_result(method: Method, *args: object) -> ResultData:
    method(*args)
    return {}


def end_transaction(name: str, connection: extensions.connection, live: Callable[[], object]) -> None:
    """Record or replay a "commit" or a "rollback", which `live` performs."""
    state = get_connection_state(connection)
    if (context := state.get_usable_context()) is None or connection.closed:
        live()
        return
    # In autocommit mode these do nothing, even if a BEGIN statement opened a transaction.
    is_idle = state.autocommit and not state.is_in_with_block
    call = (
        state.build_call(context, name, {}, None)
        if is_idle
        else state.build_transaction_end_call(context, name)
    )
    state.record_or_replay(
        context, call, partial(_call_without_result, live), state.transaction_status * is_idle
    )


def _wrap_close(original: Method) -> Method:
    def close(self: extensions.connection) -> None:
        state = connection_states.get(id(self))
        if state is not None and state.transaction and (context := state.get_context()) is not None:
            state.record_or_replay(
                context, state.build_close_call(context), partial(_call_without_result, original, self), 0
            )
        original(self)

    return close


def _wrap_server_method(original: Method) -> Method:
    """Wrap a method that contacts the server and returns no data: poll, reset or set_client_encoding."""
    name = original.__name__

    def call_method(self: extensions.connection, *args: object) -> object:
        state = get_connection_state(self)
        if (context := state.get_usable_context()) is None or self.closed:
            return original(self, *args)
        is_poll = name == "poll"
        call = state.build_call(context, name, {"values": list(args)} if args else {}, None, is_poll)
        state.record_or_replay(
            context,
            call,
            partial(_call_without_result, original, self, *args),
            state.transaction_status * is_poll,
        )
        if name == "reset":
            state.modes, state.autocommit = {}, False
        return extensions.POLL_OK if is_poll else None

    return call_method


def _wrap_unrecorded_method(original: Method) -> Method:
    def report_and_call(self: extensions.connection, *args: object, **kwargs: object) -> object:
        if (state := get_connection_state(self)).get_usable_context() is not None:
            report_unrecorded_io("database", f"{state.database.resource} ({original.__name__})")
        return original(self, *args, **kwargs)

    return report_and_call


def _wrap_cancel(original: Method) -> Method:
    """Skip `cancel()` on replay. Its effect is recorded in the outcome of the cancelled statement."""

    def cancel(self: extensions.connection) -> None:
        state = get_connection_state(self)
        if not (state.is_replayed or state.is_replaying):
            original(self)

    return cancel


def _wrap_diag(original: GetSetDescriptorType) -> property:
    return property(lambda self: replayed_diagnostics.get(id(self)) or original.__get__(self))


def create_connection_hooks() -> list[Hook]:
    methods: dict[str, Method] = {
        "__init__": _wrap_init,
        "commit": forward_to(partial(end_transaction, "commit")),
        "rollback": forward_to(partial(end_transaction, "rollback")),
        "close": _wrap_close,
        "cancel": _wrap_cancel,
        **dict.fromkeys(["poll", "reset", "set_client_encoding"], _wrap_server_method),
        **dict.fromkeys(_UNRECORDED_METHODS, _wrap_unrecorded_method),
    }
    return [
        patch(psycopg2, "_connect", _wrap_connect),
        patch_c_type(psycopg2.Error, "diag", _wrap_diag),
        *patch_c_attributes(extensions.connection, methods),
        *patch_bound_methods(extensions.connection, "commit rollback"),
    ]


def _wrap_enter(original: Method) -> Method:
    def enter_block(self: extensions.connection) -> object:
        state, result = get_connection_state(self), original(self)
        state.get_context()
        state.is_in_with_block = True
        return result

    return enter_block


def _wrap_exit(original: Method) -> Method:
    def exit_block(self: extensions.connection, *exc_info: object) -> object:
        try:
            return original(self, *exc_info)
        finally:
            get_connection_state(self).is_in_with_block = False

    return exit_block


def _change_settings(
    connection: extensions.connection, live: Callable[[], None], changes: dict[str, object]
) -> None:
    """Apply `changes`. `live` may send a SET statement, so a replay updates only the state."""
    state = get_connection_state(connection)
    context = state.get_usable_context()
    if context is None or not context.engine.is_replaying or connection.closed:
        live()
        return state.read_settings()
    if (
        state.transaction_status
        and state.is_in_transaction()
        and (not state.autocommit or state.is_in_with_block)
    ):
        raise psycopg2.ProgrammingError("set_session cannot be used inside a transaction")
    state.autocommit = bool(changes.pop("autocommit", state.autocommit))
    modes = state.modes | {name: _normalize_mode(name, value) for name, value in changes.items()}
    state.modes = {name: value for name, value in modes.items() if value is not None}


def _normalize_mode(name: str, value: Any) -> object:
    if value is None or str(value).lower() == "default":
        return None
    if name != "isolation_level":
        return bool(value)
    level = _ISOLATION_LEVELS.get(value.lower()) if isinstance(value, str) else int(value)
    if level not in _ISOLATION_LEVELS.values():
        raise ValueError(f"bad value for isolation_level: {value!r}")
    return level


def _wrap_set_session(original: Method) -> Method:
    def set_session(self: extensions.connection, *args: object, **kwargs: object) -> None:
        arguments = dict(zip(_SETTINGS, args, strict=False), **kwargs)
        changes = {name: value for name, value in arguments.items() if value is not None}
        _change_settings(self, partial(original, self, *args, **kwargs), changes)

    return set_session


def _wrap_set_isolation_level(original: Method) -> Method:
    def set_isolation_level(self: extensions.connection, level: int | None) -> None:
        state = get_connection_state(self)
        live: Callable[[], None] = partial(original, self, level)
        if (
            (context := state.get_usable_context()) is not None
            and not self.closed
            and state.get_transaction_status()
        ):
            end_transaction("rollback", self, live)  # psycopg2 rolls back first
            if not context.engine.is_replaying:
                return state.read_settings()
        changes: dict[str, object] = (
            {"autocommit": True} if level == 0 else {"autocommit": False, "isolation_level": level}
        )
        return _change_settings(self, live, changes)

    return set_isolation_level


def _wrap_setting(original: GetSetDescriptorType) -> property:
    name = original.__name__

    def get_setting(self: extensions.connection) -> object:
        state = connection_states.get(id(self))
        if state is None or not (state.is_replayed or state.is_replaying):
            return original.__get__(self)
        return state.autocommit if name == "autocommit" else state.modes.get(name)

    return property(
        get_setting,
        lambda self, value: _change_settings(self, partial(original.__set__, self, value), {name: value}),
    )


def _wrap_status(original: GetSetDescriptorType) -> property:
    def get_status(self: extensions.connection) -> int:
        state = connection_states.get(id(self))
        if state is None or not state.is_replaying:
            return int(original.__get__(self))
        has_begun = state.transaction_status and (not state.autocommit or state.is_in_with_block)
        return int(extensions.STATUS_BEGIN if has_begun else extensions.STATUS_READY)

    return property(get_status)


def _get_transaction_status(connection: extensions.connection, live: Callable[[], int]) -> int:
    state = connection_states.get(id(connection))
    return state.transaction_status if state is not None and state.is_replaying else live()


class _ReplayConnectionInfo(extensions.ConnectionInfo):  # type: ignore[misc]
    """Reports the replayed status and the original address instead of the fake server's."""

    connection_state: Psycopg2ConnectionState
    transaction_status = property(lambda self: self.connection_state.transaction_status)
    host = property(lambda self: self.connection_state.host)
    port = property(lambda self: int(self.connection_state.port))


def _wrap_info(original: GetSetDescriptorType) -> property:
    def get_info(self: extensions.connection) -> object:
        state = connection_states.get(id(self))
        if state is None or not state.is_replaying or self.closed:
            return original.__get__(self)
        replayed = _ReplayConnectionInfo(self)
        replayed.connection_state = state
        return replayed

    return property(get_info)


def create_settings_hooks() -> list[Hook]:
    methods: dict[str, Method] = {
        "__enter__": _wrap_enter,
        "__exit__": _wrap_exit,
        "set_session": _wrap_set_session,
        "set_isolation_level": _wrap_set_isolation_level,
        "status": _wrap_status,
        "info": _wrap_info,
        "get_transaction_status": forward_to(_get_transaction_status),
        **dict.fromkeys(_SETTINGS, _wrap_setting),
    }
    return patch_c_attributes(extensions.connection, methods)
