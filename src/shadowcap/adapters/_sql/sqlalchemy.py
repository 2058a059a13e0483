"""Marks SQLAlchemy's internal statements, and records its dialect probes and failed pool checkouts."""

from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import exc, util
from sqlalchemy.engine import Dialect, Engine, default
from sqlalchemy.pool import base as pool

from shadowcap._codec.msgpack_io import SCALAR_TYPES
from shadowcap._runtime.context import CallContext, get_call_context
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters._sql.acquisition import wrap_checkout
from shadowcap.adapters._sql.operations import (
    Method,
    ResultData,
    enter_setup_mode,
    enter_unrecorded_mode,
    make_shared_call,
    wrap_in_mode,
)
from shadowcap.adapters._sql.resources import resolve_orm_resource

__tracebackhide__ = True  # pytest shows the application's frames, not these

_ADAPTERS_BY_DRIVER = {"pysqlite": "sqlite3", "aiosqlite": "sqlite3"}
_PROBED_SETTINGS = frozenset({"is_mariadb", "max_identifier_length"})


class _SqlAlchemyState:
    """The resource of each SQLAlchemy engine in one session, and the dialects that it has recorded."""

    def __init__(self, _: object) -> None:
        self.resources: WeakKeyDictionary[Engine, str | None] = WeakKeyDictionary()
        self.recorded_dialects: set[tuple[str, str]] = set()  # (resource, driver)


def _wrap_raw_connection(original: Method) -> Method:
    """Record the dialect's probed attributes, and restore them in a replay that has no recorded probes.

    A dialect probes the server once per process, possibly before the recording began.
    """

    @wraps(original)
    def raw_connection(self: Engine) -> object:
        context, dialect = get_call_context(), self.dialect
        is_uninitialized = dialect.server_version_info is None
        if context is None and is_uninitialized:
            context = get_call_context(shared=True)
        if context is None or (resource := _get_resource(context, self)) is None:
            return original(self)
        make_dialect_call = partial(
            make_shared_call, context, resource, "dialect", {"name": dialect.name, "driver": dialect.driver}
        )
        if not context.engine.is_replaying:
            connection = original(self)
            recorded_dialects = context.engine.session_state[_SqlAlchemyState].recorded_dialects
            if (resource, dialect.driver) not in recorded_dialects:
                recorded_dialects.add((resource, dialect.driver))
                make_dialect_call(lambda: {} if is_uninitialized else _get_probed_attributes(dialect))
            return connection
        if is_uninitialized and (attributes := make_dialect_call(dict)):
            vars(dialect)["initialize"] = partial(_initialize_dialect, dialect, attributes)
        return original(self)

    return raw_connection


def _get_resource(context: CallContext, engine: Engine) -> str | None:
    resources = context.engine.session_state[_SqlAlchemyState].resources
    if engine not in resources:
        url, driver = engine.url, engine.dialect.driver
        adapter = _ADAPTERS_BY_DRIVER.get(driver, driver)
        resources[engine] = resolve_orm_resource(
            context.engine, adapter, url.database or "", url.host or "", url.port
        )
    return resources[engine]


def _get_probed_attributes(dialect: Dialect) -> ResultData:
    """Return the attributes that probing set. Omit application settings, so that a change is detected."""
    cls = type(dialect)
    settings = util.get_cls_kwargs(cls) - _PROBED_SETTINGS
    return {
        name: value
        for name, value in vars(dialect).items()
        if (type(value) in SCALAR_TYPES or name == "server_version_info")
        and name not in settings
        and not hasattr(getattr(cls, name, None), "__get__")  # a memoized property is recomputed
    }


def _initialize_dialect(dialect: Any, attributes: ResultData, connection: object) -> None:
    del dialect.initialize
    if attributes.get("is_mariadb"):
        dialect._set_mariadb(True, attributes["server_version_info"])
    for name, value in attributes.items():
        if vars(dialect).get(name) is None or name in _PROBED_SETTINGS or name.endswith("_returning"):
            vars(dialect)[name] = value
    if attributes.get("_server_ansiquotes"):
        dialect.identifier_preparer = dialect.preparer(dialect, server_ansiquotes=True)


def create_hooks(_: object) -> list[Hook]:
    return [
        patch(Engine, "raw_connection", _wrap_raw_connection),
        patch(pool.Pool, "connect", wrap_checkout(lambda _: (exc.TimeoutError,))),
        patch(pool._ConnectionRecord, "_ConnectionRecord__connect", wrap_in_mode(enter_setup_mode)),
        patch(pool._ConnectionFairy, "_reset", wrap_in_mode(enter_unrecorded_mode)),
        patch(default.DefaultDialect, "_do_ping_w_event", wrap_in_mode(enter_unrecorded_mode)),
    ]
