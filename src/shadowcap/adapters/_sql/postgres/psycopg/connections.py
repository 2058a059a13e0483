"""Hooks for psycopg's `connect`, `wait` and `close`, and guards against the direct use of libpq.

A replayed connection is a real `Connection` whose `PGconn` is connected to a fake server.
"""

import getpass
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any, Final
from weakref import WeakSet

import psycopg
from psycopg import AsyncConnection, Connection, pq
from psycopg.adapt import AdaptersMap
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import FinishedPGconn
from psycopg.pq.abc import PGconn

from shadowcap._codec.registry import CUSTOM_ENCODERS, register_codec
from shadowcap._instrumentation.native_patch import patch_code
from shadowcap._runtime.context import (
    CallContext,
    active_engines,
    current_context,
    get_context,
    is_suppressed,
    report_unrecorded_io,
    suppress_recording,
)
from shadowcap.adapters import Hook, patch
from shadowcap.adapters._sql.acquisition import ServerInfo
from shadowcap.adapters._sql.class_patching import Replacement, create_same_name_subclass, patch_c_attributes
from shadowcap.adapters._sql.operations import Method
from shadowcap.adapters._sql.postgres.psycopg.connection_state import PsycopgConnectionState, PsycopgGenerator
from shadowcap.adapters._sql.postgres.psycopg.fake_server import IDLE, UNKNOWN, PsycopgFakeServer
from shadowcap.adapters._sql.postgres.psycopg.generator_driver import (
    STATE_ATTRIBUTE,
    GeneratorDriver,
    active_states,
)
from shadowcap.adapters._sql.postgres.psycopg.internals import PsycopgConnection, PsycopgCursor
from shadowcap.adapters._sql.postgres.psycopg.pools import is_pool_worker
from shadowcap.adapters._sql.resources import format_postgres_role

__tracebackhide__ = True  # pytest shows the application's frames, not these

_CLIENT_OPTIONS = ("autocommit", "prepare_threshold", "context", "row_factory", "cursor_factory")

_CONNECT_METHODS: Final = ("connect", "connect_start", "ping")
_SEND_METHODS: Final = (
    "change_password",
    "exec_",
    "exec_params",
    "exec_prepared",
    "prepare",
    "send_prepare",
    "send_query",
    "send_query_params",
    "send_query_prepared",
)


def create_connection_hooks() -> list[Hook]:
    if FinishedPGconn not in CUSTOM_ENCODERS:  # a connection error holds one, and it contains the password
        register_codec(FinishedPGconn, _encode_finished_pgconn, _decode_finished_pgconn)
    return [
        patch_code(vars(Connection)["connect"].__func__, _connect),
        patch_code(vars(AsyncConnection)["connect"].__func__, _connect_async),
        patch(Connection, "wait", partial(_wrap_wait, run=GeneratorDriver.drive)),
        patch(AsyncConnection, "wait", partial(_wrap_wait, run=GeneratorDriver.drive_async)),
        patch(Connection, "close", _wrap_close),
        patch(AsyncConnection, "close", _wrap_close_async),
    ]


def _encode_finished_pgconn(pgconn: FinishedPGconn) -> list[bool]:
    return [pgconn.needs_password, pgconn.used_password]


def _decode_finished_pgconn(password_flags: list[bool]) -> FinishedPGconn:
    return FinishedPGconn(needs_password=password_flags[0], used_password=password_flags[1])


def _wrap_wait(original: Method, run: Method) -> Method:
    @wraps(original)
    def wait(connection: PsycopgConnection, gen: PsycopgGenerator, *args: object, **kwargs: object) -> object:
        state = connection.__dict__.get(STATE_ATTRIBUTE) or _create_state(connection)
        if state is None or (context := _get_context(connection, state)) is None:
            return original(connection, gen, *args, **kwargs)
        return run(
            GeneratorDriver(state, context, gen),
            lambda generator: original(connection, generator, *args, **kwargs),
        )

    return wait


def _create_state(connection: PsycopgConnection) -> PsycopgConnectionState | None:
    """Attach state to a connection that was opened outside any session."""
    pgconn = connection.pgconn
    if pgconn.status != pq.ConnStatus.OK:
        return None
    options = {option.keyword: option.val for option in pgconn.info}
    role = format_postgres_role(
        _decode_text(pgconn.user), _decode_text(options.get(b"target_session_attrs") or b"")
    )
    state = vars(connection)[STATE_ATTRIBUTE] = PsycopgConnectionState(
        _decode_text(pgconn.db), _decode_text(pgconn.host), _decode_text(pgconn.port), role
    )
    state.is_connected = True
    state.attach_pgconn(pgconn)
    return state


def _decode_text(value: bytes) -> str:
    return value.decode(errors="replace")


def _get_context(connection: PsycopgConnection, state: PsycopgConnectionState) -> CallContext | None:
    """Return None to pass the call to psycopg, which rejects the use of a closed connection."""
    if state.pgconn.transaction_status == UNKNOWN:
        return None
    context = state.get_context()
    if context is not None and context.engine.is_replaying:
        if state.fake_server is None:
            attach_fake_server(connection, state, context)
    elif state.fake_server is not None:
        state.pgconn.finish()
        return None
    return context


def read_connection_settings(conninfo: str, **keywords: Any) -> dict[str, str]:
    """Return libpq's settings with their defaults. Of several hosts and ports, only the first is kept."""
    settings = {
        option.keyword.decode(): option.val.decode() for option in pq.Conninfo.get_defaults() if option.val
    }
    with suppress(psycopg.Error):  # connect() will report the error
        settings |= {
            name: str(value) for name, value in conninfo_to_dict(conninfo, **keywords).items() if value
        }
    host, port = (settings.get(name, "").partition(",")[0] for name in ("host", "port"))
    return settings | {"host": host or settings.get("hostaddr", ""), "port": port}


class _PsycopgConnectCall:
    """The arguments of one `connect()` call, and the live or replayed connection that it produces."""

    def __init__(self, cls: Any, conninfo: str = "", **keywords: Any) -> None:
        self._cls = cls
        self._options = {name: keywords.pop(name) for name in _CLIENT_OPTIONS if name in keywords}
        settings = read_connection_settings(conninfo, **keywords)
        self._user = settings.get("user") or getpass.getuser()
        role = format_postgres_role(self._user, settings.get("target_session_attrs"))
        self.connection_state = PsycopgConnectionState(
            settings.get("dbname") or self._user, settings["host"], settings["port"], role
        )
        self.connection: PsycopgConnection | None = None

    def set_connection(self, connection: PsycopgConnection) -> None:
        self.connection, vars(connection)[STATE_ATTRIBUTE] = connection, self.connection_state
        self.connection_state.attach_pgconn(connection.pgconn)

    def get_connection(self, server_info: ServerInfo) -> object:
        """Return the live connection, or on replay create one on a fake server."""
        if self.connection is not None:
            return self.connection
        state, options = self.connection_state, self._options
        fake_server = PsycopgFakeServer(state.name, self._user, str(state.port), server_info)
        connection = self._cls(fake_server.pgconn)
        connection.__class__, vars(connection)[STATE_ATTRIBUTE] = get_replay_class(self._cls), state
        state.set_backend(fake_server, fake_server.pgconn)
        connection._autocommit = bool(options.get("autocommit"))
        connection.row_factory = options.get("row_factory") or connection.row_factory
        connection.cursor_factory = options.get("cursor_factory") or connection.cursor_factory
        connection.prepare_threshold = options.get("prepare_threshold", connection.prepare_threshold)
        if context := options.get("context"):
            connection._adapters = AdaptersMap(context.adapters)
        return connection


def _connect(original: Method, *args: Any, **kwargs: Any) -> object:
    connect_call = _PsycopgConnectCall(*args, **kwargs)
    if (context := connect_call.connection_state.get_context()) is None:
        return original(*args, **kwargs)

    def connect_live() -> None:
        if connect_call.connection is None:
            connect_call.set_connection(original(*args, **kwargs))

    if is_pool_worker.get() and not context.engine.is_replaying:
        with suppress_recording(context.engine):
            connect_live()
    return connect_call.get_connection(connect_call.connection_state.connect(context, connect_live))


async def _connect_async(original: Method, *args: Any, **kwargs: Any) -> object:
    """Journals can store this coroutine's name in a branch path, so it must not change."""
    connect_call = _PsycopgConnectCall(*args, **kwargs)
    if (context := connect_call.connection_state.get_context()) is None:
        return await original(*args, **kwargs)

    async def connect_live() -> None:
        if connect_call.connection is None:
            connect_call.set_connection(await original(*args, **kwargs))

    if is_pool_worker.get() and not context.engine.is_replaying:
        with suppress_recording(context.engine):
            await connect_live()
    return connect_call.get_connection(
        await connect_call.connection_state.connect_async(context, connect_live)
    )


def _get_close_context(connection: PsycopgConnection) -> tuple[PsycopgConnectionState, CallContext] | None:
    """Return None unless closing discards an open transaction, which makes it a call."""
    state = vars(connection).get(STATE_ATTRIBUTE)
    if state is None or connection.pgconn.transaction_status in (IDLE, UNKNOWN) or connection.closed:
        return None
    if getattr(getattr(connection, "_pool", None), "close_returns", False):
        return None
    context = state.get_context()
    return context and (state, context)


def _wrap_close(original: Method) -> Method:
    @wraps(original)
    def close(connection: PsycopgConnection) -> None:
        try:
            if state_and_context := _get_close_context(connection):
                state, context = state_and_context
                state.make_call(context, state.build_close_call(context), lambda *_: None)
        finally:
            original(connection)

    return close


def _wrap_close_async(original: Method) -> Method:
    @wraps(original)
    async def close(connection: PsycopgConnection) -> None:
        try:
            if state_and_context := _get_close_context(connection):
                state, context = state_and_context
                await state.make_call_async(context, state.build_close_call(context), _do_nothing)
        finally:
            await original(connection)

    return close


async def _do_nothing(*_: object, **__: object) -> None:
    pass


def attach_fake_server(
    connection: PsycopgConnection, state: PsycopgConnectionState, context: CallContext
) -> None:
    """Redirect a live connection to a fake server until the replay ends."""
    live_pgconn = connection.pgconn
    cls: type = connection.__class__
    if live_pgconn.transaction_status != IDLE:
        report_unrecorded_io("connection", f"to {state.name} whose transaction began before the replay")
    fake_server = PsycopgFakeServer(
        state.name, live_pgconn.user.decode(errors="replace"), str(state.port), state.get_server_info()
    )
    fake_server.pgconn.notice_handler = live_pgconn.notice_handler
    fake_server.pgconn.notify_handler = live_pgconn.notify_handler
    redirected_cursors: WeakSet[PsycopgCursor] = WeakSet()
    state.redirected_cursors = redirected_cursors

    def set_pgconn(fake_server: PsycopgFakeServer | None, pgconn: PGconn, new_class: type) -> None:
        state.set_backend(fake_server, pgconn)
        connection.pgconn, connection.__class__ = pgconn, new_class
        for cursor in redirected_cursors:
            cursor._pgconn = pgconn
        if connection._pipeline:
            connection._pipeline.pgconn = pgconn

    def restore_live_pgconn() -> None:
        set_pgconn(None, live_pgconn, cls)
        state.redirected_cursors = None
        if connection._closed:
            live_pgconn.finish()

    set_pgconn(fake_server, fake_server.pgconn, get_replay_class(cls))
    context.engine.close_callbacks[state] = restore_live_pgconn


@cache
def get_replay_class(cls: Any) -> type:
    """Return a subclass of `cls` with the behavior that must persist after the hooks are removed."""

    def is_closed(connection: PsycopgConnection) -> bool:
        return connection.pgconn.status != pq.ConnStatus.OK or not any(
            engine.is_replaying for engine in active_engines
        )

    def wait(connection: PsycopgConnection, *args: object, **kwargs: object) -> object:
        if not active_engines:
            connection.pgconn.finish()
        return cls.wait(connection, *args, **kwargs)

    def get_info(connection: PsycopgConnection) -> object:
        connection_info = cls.info.fget(connection)
        connection_info.__class__ = _get_info_class(connection_info.__class__)
        connection_info.known_host = vars(connection)[STATE_ATTRIBUTE].host
        return connection_info

    members = {
        "closed": property(is_closed),
        "broken": property(lambda connection: connection.closed and not connection._closed),
        "info": property(get_info),
        "wait": wait,
        "cancel": lambda _: None,
        "_should_cancel": lambda _: False,
    }
    return create_same_name_subclass(cls, members)


@cache
def _get_info_class(cls: type) -> type:
    return create_same_name_subclass(cls, {"host": property(lambda info: info.known_host)})


def create_pgconn_guard_hooks() -> list[Hook]:
    """Return hooks that report direct calls on `psycopg.pq.PGconn`, which are not recorded."""
    guards: dict[str, Replacement] = {
        **{name: partial(_guard_connect, name) for name in _CONNECT_METHODS},
        **{name: partial(_guard_send, name) for name in _SEND_METHODS if hasattr(pq.PGconn, name)},
    }
    return patch_c_attributes(pq.PGconn, guards)


def _guard_connect(name: str, original: Method) -> object:
    def connect_guarded(cls: type, /, *args: bytes, **kwargs: bytes) -> object:
        if not is_suppressed(current_context.get()):
            settings = {}
            with suppress(TypeError, ValueError):  # libpq reports the bad argument
                settings = read_connection_settings(b"".join([*args, *kwargs.values()]).decode())
            _report_direct_call(name, settings.get("host", ""), settings.get("port", ""))
        return original(*args, **kwargs)

    return classmethod(connect_guarded)


def _guard_send(name: str, original: Method) -> Method:
    def send_guarded(pgconn: PGconn, /, *args: object, **kwargs: object) -> object:
        is_recorded = pgconn in active_states or is_suppressed(current_context.get())
        if not is_recorded and pgconn.status == pq.ConnStatus.OK:
            _report_direct_call(name, pgconn.host.decode(), pgconn.port.decode())
        return original(pgconn, *args, **kwargs)

    return send_guarded


def _report_direct_call(name: str, host: str, port: str) -> None:
    """Report the call, unless the server stays live, in which case psycopg makes such calls itself."""
    context = get_context()
    if context is None or (
        "psycopg" in context.engine.adapters and not context.engine.is_allow_listed(f"{host}:{port}")
    ):
        report_unrecorded_io("call", f"psycopg's pgconn.{name}")
