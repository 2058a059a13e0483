"""Python functions, aggregates and collations that SQLite calls while it runs a statement.

Each invocation is two calls. The result of `function_call` holds the arguments that SQLite passed, and
the arguments of `function_result` hold what the function returned. A replay runs the current function
between the two, so a changed one is a miss. They precede the statement's own call, which ends after them.
"""

import sqlite3
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Final, TypeVar

from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import SCALAR_TYPES
from shadowcap._errors import ReplayError
from shadowcap._interrupts import ContextOverride, reraise_interrupt
from shadowcap._journal.format.events import READ_ONLY
from shadowcap._runtime.context import CallContext, override_context
from shadowcap._runtime.engine import ReplayEngine
from shadowcap._runtime.operation import Operation
from shadowcap._runtime.patching import Hook
from shadowcap.adapters._sql.class_patching import patch_c_attributes
from shadowcap.adapters._sql.operations import CallFields, Method, get_operation, internal_mode
from shadowcap.adapters._sql.sqlite3.connection_state import (
    SqliteConnectionState,
    connection_states,
    get_connection_state,
    is_internal_query,
    list_registered_functions,
)
from shadowcap.adapters._sql.statement_cache import StatementAnalysis

__tracebackhide__ = True  # pytest shows the application's frames, not these


_T = TypeVar("_T")

MAX_CAPTURED_INVOCATIONS = 10_000  # for each execute or fetch
_PREEXISTING_FUNCTION_REASON: Final = "it was registered before the session"

# The parameters of each method that registers a callback, up to the callback itself.
_REGISTRATION_PARAMETERS: Final = {
    "create_function": ("name", "narg", "func"),
    "create_aggregate": ("name", "n_arg", "aggregate_class"),
    "create_window_function": ("name", "num_params", "aggregate_class"),
    "create_collation": ("name", "callback"),
}

_active_recorder: ContextVar["InvocationRecorder | None"] = ContextVar("shadowcap_sql_function", default=None)


class FunctionNotRegistered(LookupError):
    """The replayed program has not registered a recorded SQL function. The miss reports this class name."""


class InvocationRecorder:
    """Records the invocations of one execute or fetch."""

    def __init__(
        self, state: SqliteConnectionState, context: CallContext, analysis: StatementAnalysis
    ) -> None:
        self.connection_state, self.context, self._analysis = state, context, analysis
        self._invocation_count = 0
        self._unchecked_names: set[str] = set()

    def run_statement(self, live: Callable[[], _T]) -> _T:
        with ContextOverride(_active_recorder, self):
            return live()

    def should_record(self, name: str, arguments: tuple[object, ...]) -> bool:
        engine = self.context.engine
        if internal_mode.get() is not None:
            return False
        if reason := self._find_secret_risk(name, arguments):
            if name not in self._unchecked_names:
                self._unchecked_names.add(name)
                _report_unchecked(self.connection_state, self.context, name, reason)
            return False
        self._invocation_count += 1
        if engine.is_capturing and self._invocation_count == MAX_CAPTURED_INVOCATIONS + 1:
            reason = f"more than {MAX_CAPTURED_INVOCATIONS} calls of SQL functions"
            engine.report_unrecorded_io(
                self.context, "database", f"{self.connection_state.database.resource} ({reason})"
            )
        return not engine.is_capturing or self._invocation_count <= MAX_CAPTURED_INVOCATIONS

    def _find_secret_risk(self, name: str, arguments: tuple[object, ...]) -> str | None:
        """Return why the invocation could expose a secret, or None if it can be recorded.

        `arguments` have no column names, so only the statement can show that none is a secret column.
        """
        if self._analysis.secrets.has_secret_name:
            return "its statement names a secret column"
        if not self._analysis.statement.has_word(name):
            return "it was called by a trigger, a view or a table's definition"
        packed = encode(list(arguments))[0]
        # A placeholder would change the function's result.
        if self.context.engine.redactor.redact_received(packed) != packed:
            return "a secret is among its arguments"
        return None

    def invoke_function(self, invocation: CallFields, function: Method) -> object:
        """Record one invocation. `function` is application code, so it runs outside the statement's call."""
        state, outer_context = self.connection_state, self.context
        with ContextOverride(_active_recorder, None), override_context(None):
            context = CallContext(
                outer_context.engine, outer_context.branch, outer_context.scope_stack, is_continuation=True
            ).install()
            state.make_call(context, (_get_read_operation(state, "function_call"), {}), lambda *_: invocation)
            return _call_and_record_outcome(state, context, invocation, function)


def _report_unchecked(state: SqliteConnectionState, context: CallContext, name: str, reason: str) -> None:
    target = f"SQL function {name} of {state.database.resource}, as {reason}"
    context.engine.report_unrecorded_io(context, "unchecked", target, is_allowed=True)


def report_unhooked_functions(
    state: SqliteConnectionState, context: CallContext, connection: sqlite3.Connection
) -> None:
    """Report functions that were registered before the session, whose invocations no hook sees."""
    if state.unhooked_functions is None:
        hooked = {key.partition("/")[0] for key in state.functions}
        state.unhooked_functions = ", ".join(sorted(list_registered_functions(connection) - hooked))
    if state.unhooked_functions:
        _report_unchecked(state, context, state.unhooked_functions, _PREEXISTING_FUNCTION_REASON)


def _get_read_operation(state: SqliteConnectionState, name: str) -> Operation:
    return get_operation(state.database.resource, name, READ_ONLY)


def _call_and_record_outcome(
    state: SqliteConnectionState, context: CallContext, invocation: CallFields, function: Method
) -> object:
    outcome = dict(invocation)
    try:
        result = function(*invocation["arguments"])
        if isinstance(result, bytes | bytearray | memoryview):
            outcome["result"] = bytes(result)
        elif invocation.get("method") not in ("step", "inverse"):  # SQLite ignores what these return
            outcome["result"] = result if type(result) in SCALAR_TYPES else _convert_to_scalar(result)
        return result
    except Exception as error:
        outcome["error"] = type(error).__name__
        raise
    finally:
        state.make_call(
            context, (_get_read_operation(state, "function_result"), outcome), lambda *_, **__: None
        )


def _convert_to_scalar(value: object) -> object:
    """SQLite accepts subclasses of its types, and rejects everything else."""
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return str.__str__(value)
    return {"unsupported": type(value).__name__}


def replay_invocations(state: SqliteConnectionState, context: CallContext) -> None:
    """Run the application's functions with the arguments that the next statement or fetch passed them."""
    engine = context.engine
    assert isinstance(engine, ReplayEngine)
    call, result = _get_read_operation(state, "function_call"), _get_read_operation(state, "function_result")
    while engine.is_next_operation(context, call):
        invocation = state.make_call(context, (call, {}), lambda *_: None)
        is_unknown = invocation["function"] not in state.functions and not state.is_replayed
        if is_unknown and (expected := engine.peek_next_call(context, result)) is not None:
            _report_unchecked(state, context, invocation["function"], _PREEXISTING_FUNCTION_REASON)
            state.make_call(context, (result, decode(expected[0])), lambda *_: None)
            continue
        try:
            _call_and_record_outcome(state, context, invocation, partial(_call_registered, state, invocation))
        except Exception as error:
            reraise_interrupt(error)
            if isinstance(error, ReplayError):
                raise


def _call_registered(state: SqliteConnectionState, invocation: CallFields, *arguments: object) -> object:
    if (function := state.functions.get(invocation["function"])) is None:
        raise FunctionNotRegistered(invocation["function"])
    if (method := invocation.get("method")) is None:
        return function(*arguments)
    key = invocation["instance"]
    instance = state.aggregates.pop(key) if key in state.aggregates else function()
    if method != "finalize":
        state.aggregates[key] = instance
    return getattr(instance, method)(*arguments)


def _find_recorder(connection_id: int, name: str, arguments: tuple[object, ...]) -> InvocationRecorder | None:
    """Return None for an invocation that is not to be recorded."""
    recorder = _active_recorder.get()
    is_active = recorder is not None and recorder.connection_state is connection_states.get(connection_id)
    return recorder if recorder and is_active and recorder.should_record(name, arguments) else None


def _invoke_function(connection_id: int, name: str, key: str, function: Method, *args: object) -> object:
    if (recorder := _find_recorder(connection_id, name, args)) is None:
        return function(*args)
    return recorder.invoke_function({"function": key, "arguments": list(args)}, function)


class _AggregateProxy:
    """Wraps one instance of the application's aggregate class, and records its method calls."""

    def __init__(self, connection_id: int, name: str, key: str, aggregate_class: Method) -> None:
        recorder = _active_recorder.get()
        number = recorder.context.branch.next_index("SQL aggregates") if recorder else 0
        self._identity = {"function": key, "instance": number}
        self._find_recorder = partial(_find_recorder, connection_id, name)
        self._is_recorded = True
        self._instance = aggregate_class()

    def __getattr__(self, method: str) -> Method:
        return partial(self._invoke_method, method, getattr(self._instance, method))

    def _invoke_method(self, method: str, function: Method, *args: object) -> object:
        if self._is_recorded and (recorder := self._find_recorder(args)) is not None:
            return recorder.invoke_function(
                {**self._identity, "method": method, "arguments": list(args)}, function
            )
        self._is_recorded = False  # a replayed instance would lack this invocation's effect on its state
        return function(*args)


def _wrap_registration(method_name: str, original: Method) -> Method:
    *identifying, callback_parameter = parameters = _REGISTRATION_PARAMETERS[method_name]

    def register_callback(self: sqlite3.Connection, /, *args: object, **kwargs: object) -> object:
        arguments, state = dict(zip(parameters, args, strict=False), **kwargs), get_connection_state(self)
        name, callback = str(arguments.get("name")).lower(), arguments.get(callback_parameter)
        key = "/".join(str(arguments.get(parameter)).lower() for parameter in identifying)
        if state.is_development_tool or not callable(callback):
            state.functions.pop(key, None)
            return original(self, *args, **kwargs)
        state.functions[key] = callback
        if callback_parameter == "aggregate_class":
            wrapper: Method = partial(_AggregateProxy, id(self), name, key, callback)
        else:
            wrapper = partial(_invoke_function, id(self), name, key, callback)
        if callback_parameter in kwargs:
            return original(self, *args, **kwargs | {callback_parameter: wrapper})
        return original(self, *args[: len(identifying)], wrapper, *args[len(parameters) :], **kwargs)

    return register_callback


def _wrap_set_trace_callback(original: Method) -> Method:
    def wrap_callback(callback: object) -> object:
        return (lambda sql: is_internal_query.get() or callback(sql)) if callable(callback) else callback

    def set_trace_callback(self: sqlite3.Connection, /, *args: object, **kwargs: object) -> object:
        return original(
            self,
            *map(wrap_callback, args),
            **{key: wrap_callback(callback) for key, callback in kwargs.items()},
        )

    return set_trace_callback


def create_hooks() -> list[Hook]:
    methods = {name: partial(_wrap_registration, name) for name in _REGISTRATION_PARAMETERS}
    return patch_c_attributes(sqlite3.Connection, {**methods, "set_trace_callback": _wrap_set_trace_callback})
