"""Marks Django's connection setup and health checks as internal, and records its cached feature probes."""

from collections.abc import Iterable
from functools import partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Final

from shadowcap._runtime.context import CallContext, get_call_context
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters._sql.operations import (
    Method,
    enter_setup_mode,
    enter_unrecorded_mode,
    make_shared_call,
    wrap_in_mode,
)
from shadowcap.adapters._sql.resources import resolve_orm_resource

if TYPE_CHECKING:
    from django.db.backends.base.base import BaseDatabaseWrapper
    from django.db.backends.base.features import BaseDatabaseFeatures
    from django.db.backends.base.operations import BaseDatabaseOperations
    from django.utils.functional import cached_property

__tracebackhide__ = True  # pytest shows the application's frames, not these

_ADAPTERS: Final = {"mysql": "pymysql", "sqlite": "sqlite3"}
# The cached properties of a connection, or of its features, that run a query.
_PROBE_PROPERTIES: Final = ("mysql_server_data", "_mysql_storage_engine", "supports_json_field")


def _get_context_and_resource(database: "BaseDatabaseWrapper") -> tuple[CallContext, str] | None:
    if database.vendor not in _ADAPTERS or (context := get_call_context()) is None:
        return None
    name, host, port = (database.settings_dict[key] for key in ("NAME", "HOST", "PORT"))
    resource = resolve_orm_resource(context.engine, _ADAPTERS[database.vendor], str(name), host, port)
    return None if resource is None else (context, resource)


def _create_recorded_probes(_: Engine) -> set[tuple[str, str]]:
    """Return the session's set of the `(resource, property name)` pairs that are recorded."""
    return set()


def _record_probe_results(database: "BaseDatabaseWrapper") -> None:
    """Record the cached probe results as shared calls. The probes may have run before the recording."""
    if (target := _get_context_and_resource(database)) is None or target[0].engine.is_replaying:
        return
    context, resource = target
    cached_values = vars(database) | vars(database.features)
    recorded_probes = context.engine.session_state[_create_recorded_probes]
    for name in _PROBE_PROPERTIES:
        if name in cached_values and (resource, name) not in recorded_probes:
            recorded_probes.add((resource, name))
            make_shared_call(context, resource, "feature", {"name": name}, partial(cached_values.get, name))


def _wrap_probe(original: Method) -> Method:
    @wraps(original)
    def run_probe(self: "BaseDatabaseWrapper | BaseDatabaseFeatures") -> object:
        database, name = self if hasattr(self, "vendor") else self.connection, original.__name__
        if (target := _get_context_and_resource(database)) is None:
            return original(self)
        if (
            target[0].engine.is_replaying
            and (result := make_shared_call(*target, "feature", {"name": name}, dict)) is not None
        ):
            return result
        if target[0].engine.is_replaying:
            return original(self)  # not recorded: the miss reports the probe's query
        with enter_unrecorded_mode():
            vars(self)[name] = result = original(self)
        _record_probe_results(database)
        return result

    return run_probe


def _wrap_cursor(original: Method) -> Method:
    @wraps(original)
    def create_cursor(self: "BaseDatabaseWrapper", *args: object, **kwargs: object) -> object:
        _record_probe_results(self)
        return original(self, *args, **kwargs)

    return create_cursor


def _wrap_quote_params(original: Method) -> Method:
    """For its query log, Django has SQLite quote each parameter, which would record secrets unmarked."""

    @wraps(original)
    def quote_params(self: "BaseDatabaseOperations", values: Iterable[object]) -> object:
        target = _get_context_and_resource(self.connection)
        if target is not None and target[0].engine.is_replaying:
            return tuple("NULL" if value is None else repr(value) for value in values)
        with enter_unrecorded_mode():
            return original(self, values)

    return quote_params


def _wrap_probe_property(cached: "cached_property") -> object:
    replacement = type(cached)(_wrap_probe(cached.real_func))
    replacement.__set_name__(None, cached.name)
    return replacement


def create_probe_hooks(backend: ModuleType) -> list[Hook]:
    return [
        patch(cls, name, _wrap_probe_property)
        for cls in (backend.DatabaseWrapper, backend.DatabaseFeatures)
        for name in _PROBE_PROPERTIES
        if hasattr(vars(cls).get(name), "real_func")
    ]


def create_sqlite_hooks(backend: ModuleType) -> list[Hook]:
    quote_hook = patch(
        backend.DatabaseOperations, "_quote_params_for_last_executed_query", _wrap_quote_params
    )
    return [quote_hook, *create_probe_hooks(backend)]


def create_hooks(base: ModuleType) -> list[Hook]:
    wrapper = base.BaseDatabaseWrapper
    return [
        patch(wrapper, "connect", wrap_in_mode(enter_setup_mode)),
        patch(wrapper, "close_if_health_check_failed", wrap_in_mode(enter_unrecorded_mode)),
        patch(wrapper, "close_if_unusable_or_obsolete", wrap_in_mode(enter_unrecorded_mode)),
        patch(wrapper, "_cursor", _wrap_cursor),
    ]
