"""Rebuilds the outcome of a recorded call: values, handles, exceptions and mutated arguments."""

from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

from shadowcap._codec.codecs.exceptions import find_lost_class
from shadowcap._codec.comparison import find_opaque_paths
from shadowcap._codec.decoder import decode
from shadowcap._codec.introspection import find_class
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._codec.mutation import overwrite_in_place
from shadowcap._codec.registry import CUSTOM_DECODERS
from shadowcap._codec.substitutes import Reference
from shadowcap._errors import IncompleteCapture, JournalError, OutOfOrder
from shadowcap._journal.format.events import (
    ARGUMENTS_MUTATED,
    CANCELLED,
    FLAGS,
    RAISED,
    RERAISED,
    RESULT,
    RESULT_OPAQUE,
    RESULT_REDACTED,
    SHARED,
)
from shadowcap._ports.arguments import ArgumentSnapshot
from shadowcap._ports.class_port import InstanceTarget
from shadowcap._ports.handles import Handle, get_stream_end_reason
from shadowcap._ports.operation_spec import (
    IMPLICIT_METHODS,
    OWN_ITERATOR,
    PROTOCOL_METHODS,
    OperationTable,
    Port,
    PortTarget,
    get_protocols,
)
from shadowcap._ports.row_decoders import ROW_DECODERS
from shadowcap._replay.base import ReplayerBase
from shadowcap._replay.error_messages import format_message
from shadowcap._replay.keys import LiveCall
from shadowcap._replay.state import ReplayEvent
from shadowcap._runtime.engine import Function
from shadowcap._runtime.operation import NO_LIVE_OBJECT, CallTarget

_KNOWN_PROTOCOLS = PROTOCOL_METHODS | IMPLICIT_METHODS | {OWN_ITERATOR}
_HANDLE_HINT = "Or record the calls on the object instead: operation(returns_handle=True)"

# A codec that the program has registered takes precedence.
CUSTOM_DECODERS.update(ROW_DECODERS | CUSTOM_DECODERS)


@cache
def _create_unloaded_class(module: str, qualname: str) -> type:
    name = qualname.rpartition(".")[2].replace("\0", "")
    return type(name, (), {"__module__": module, "__qualname__": qualname})


class ResultBuilder:
    """Decodes recorded results, and keeps the handles that they refer to."""

    def __init__(self, engine: ReplayerBase) -> None:
        self._engine = engine
        self._handles: WeakValueDictionary[int, Handle] = WeakValueDictionary()
        self._tables: dict[object, OperationTable] = {}

    def return_or_raise(self, live_call: LiveCall, function: Function, event: ReplayEvent) -> Any:
        """Return the recorded result of `event`, or raise its recorded exception."""
        with self._engine.failures:
            outcome = self._build_outcome(live_call, function, event)
        if event[FLAGS] & RAISED:
            raise outcome
        return outcome

    def _build_outcome(self, live_call: LiveCall, function: Function, event: ReplayEvent) -> Any:
        engine, flags, target = self._engine, event[FLAGS], live_call.target
        assert target is not None
        packed = engine.event_index.read_payload(event, RESULT)
        if flags & RESULT_OPAQUE:
            paths = find_opaque_paths(unpack_tree(packed))
            engine.fidelity_builder.add_failure(
                "values", "opaque", f"the result of {live_call.operation} was not captured"
            )
            message = engine.messages.describe_opaque_result(live_call.operation, paths)
            raise engine.failures.add_failure(IncompleteCapture(f"{message}\n  {_HANDLE_HINT}"))
        if flags & RESULT_REDACTED:
            engine.fidelity_builder.add_deviation(
                "values", "redacted", f"secrets were removed from the result of {live_call.operation}"
            )
            packed = engine.redactor.restore_wildcards(packed)
        else:
            engine.fidelity_builder.add_count("values", "exact")
        engine.fidelity_builder.add_count("order", "calls")
        outcome = self.decode_result(packed, target, function, flags, live_call.snapshot)
        if flags & ARGUMENTS_MUTATED:
            outcome = self._apply_mutations(live_call, outcome)
        self.count_stream_end(live_call, flags, outcome)
        if flags & CANCELLED:
            raise engine.failures.add_failure(
                OutOfOrder(f"{live_call.operation} was cancelled in the recording, but is not cancelled now")
            )
        if flags & RAISED:
            return self._build_error(live_call, flags, outcome)
        return self._get_argument(live_call, outcome) if flags & RERAISED else outcome

    def _get_argument(self, live_call: LiveCall, recorded: object) -> object:
        """Return the live argument that the reference `recorded` names."""
        arguments = live_call.snapshot.arguments if live_call.snapshot else {}
        match recorded:
            case Reference(kind="argument", fields=(str(name),)) if name in arguments:
                return arguments[name]
        raise self._fail_unrecorded(f"{live_call.operation} returned an argument that this call did not pass")

    def count_stream_end(self, live_call: LiveCall, flags: int, outcome: object) -> None:
        """Count the end of the target's stream, if this call ended it."""
        target = live_call.target
        if (
            target
            and target.is_reading
            and (end := get_stream_end_reason(live_call.operation, flags, outcome))
        ):
            target.is_reading = False
            self._engine.fidelity_builder.add_count("streams", end)

    def decode_result(
        self,
        packed: bytes,
        target: CallTarget,
        function: Function,
        flags: int,
        snapshot: ArgumentSnapshot | None = None,
    ) -> Any:
        create_error = self._fail_unrecorded if self._is_strict(target) else None
        if create_error and type(target) is InstanceTarget and target.callback_parameters:
            self._report_constructor_callback(target)
        return decode(
            packed,
            partial(self._resolve_reference, target, function, flags, snapshot),
            self._engine.substituted_class_names,
            create_error,
        )

    def _is_strict(self, target: CallTarget) -> bool:
        """Return whether a value that cannot be rebuilt fails the replay.

        Adapters complete their own substitutes, and format 1 lacks the data to rebuild some values.
        """
        return isinstance(target, PortTarget) and self._engine.format_version > 1

    def _report_constructor_callback(self, target: InstanceTarget) -> None:
        name, failures = target.callback_parameters[0], self._engine.failures
        cls = target.operations.cls.__qualname__
        reason = f"{cls} was constructed with a callback as {name}, which a replay does not run"
        self._engine.fidelity_builder.add_failure("coverage", "callbacks", reason)
        hint = f'If its effects do not matter, declare it: @port(ignore=["{name}"])'
        failures.coverage_error = failures.coverage_error or IncompleteCapture(format_message(reason, hint))

    def _fail_unrecorded(self, description: str) -> BaseException:
        error = IncompleteCapture(description)
        if self._engine.is_closed:
            return error
        self._engine.fidelity_builder.add_failure("values", "not captured", description)
        return self._engine.failures.add_failure(error)

    def _resolve_reference(
        self,
        target: CallTarget,
        function: Function,
        flags: int,
        snapshot: ArgumentSnapshot | None,
        reference: Reference,
    ) -> Any:
        """Return the live object for a `reference` in a result, and create a handle on first use."""
        match reference.kind, reference.fields:
            case "self", _:
                is_own_proxy = target.proxy_ref is None and hasattr(function, "__self__")
                return function.__self__ if is_own_proxy else target.get_proxy()  # type: ignore[attr-defined]
            case "argument", _:
                return reference
            case "stream", _ if snapshot is not None:  # inside an argument that the call mutated
                for stream, stream_reference in snapshot.streams.values():
                    if stream_reference == reference:
                        return stream
            case "root", _:
                return (target.root or target).get_proxy()
            case "handle", (int(number), str(qualname), str(module), str(protocols), is_new, *pool) if (
                isinstance(target, PortTarget)
            ):
                handle = self._handles.get(number)
                if handle is None or (is_new and flags & SHARED):
                    table = self._get_operation_table(
                        target.operations.port, module, qualname, protocols, flags
                    )
                    handle = self._handles[number] = Handle(
                        self._engine, target, number, table, NO_LIVE_OBJECT, *pool[:1]
                    )
                return handle.get_proxy()
            case "handle", (int(number), _) if number in self._handles:
                return self._handles[number].get_proxy()
        raise JournalError(
            f"{self._engine.name} contains a result that refers to an unknown {reference.kind!r}"
        )

    def _get_operation_table(
        self, port: Port, module: str, qualname: str, protocols: str, flags: int
    ) -> OperationTable:
        key = port, module, qualname, protocols, flags
        if key not in self._tables:
            recorded = tuple(name for name in protocols.split() if name in _KNOWN_PROTOCOLS)
            cls = find_class(module, qualname) or _find_builtin_class(module, qualname)
            if cls is not None and get_protocols(cls) == recorded:
                self._tables[key] = port.get_operations(cls, creator_flags=flags)
            else:
                self._tables[key] = OperationTable(
                    port, cls or _create_unloaded_class(module, qualname), recorded, flags
                )
        return self._tables[key]

    def _apply_mutations(self, live_call: LiveCall, recorded: Any) -> Any:
        """Apply the recorded mutations to the live arguments, and return the call's own outcome."""
        outcome, mutated_arguments = recorded
        arguments = live_call.snapshot.arguments if live_call.snapshot else {}
        for name in mutated_arguments.keys() & arguments.keys():
            overwrite_in_place(arguments[name], mutated_arguments[name])
        return outcome

    def _build_error(self, live_call: LiveCall, flags: int, recorded: object) -> BaseException:
        if flags & RERAISED and live_call.snapshot is not None:
            # As in a generator's throw(), raise the same exception object that the caller passed.
            for value in live_call.snapshot.passed_args:
                if issubclass(type(value), BaseException):
                    return value  # type: ignore[no-any-return]
        if not isinstance(recorded, BaseException):
            raise JournalError(
                f"{self._engine.name} has an error of {live_call.operation} that is not an exception"
            )
        lost_class = find_lost_class(recorded)
        if lost_class is not None and live_call.target and self._is_strict(live_call.target):
            return self._fail_unrecorded(
                f"{live_call.operation} raised {lost_class}, which cannot be rebuilt, so `except` would not "
                "catch it; give the class a codec with register_codec, and record again"
            )
        return recorded


def _find_builtin_class(module: str, qualname: str) -> type | None:
    """Find a built-in class that `builtins` does not expose, such as that of generators."""
    import types

    classes = (item for item in vars(types).values() if isinstance(item, type))
    return next((cls for cls in classes if (cls.__module__, cls.__qualname__) == (module, qualname)), None)
