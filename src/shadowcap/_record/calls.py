"""The recorder's hot path: makes a live call, and writes its event."""

from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from functools import lru_cache, partial
from types import CoroutineType, coroutine
from typing import Any
from weakref import WeakKeyDictionary

from shadowcap._codec.encoder import encode, is_valid_encoding
from shadowcap._codec.msgpack_io import PACKER_POOL, SCALAR_TYPES, create_packer
from shadowcap._codec.sizes import OVERSIZED, estimate_size, limit_size
from shadowcap._codec.substitutes import Reference
from shadowcap._interrupts import reraise_interrupt
from shadowcap._journal.format.events import (
    ARGUMENTS_MUTATED,
    ARGUMENTS_REDACTED,
    AWAITED,
    CALL,
    CANCELLED,
    HAS_NESTED_CALLS,
    RAISED,
    RERAISED,
    RESULT_OPAQUE,
    RESULT_REDACTED,
    SHARED,
    SUSPENDED,
    format_nested_scope,
)
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._ports.arguments import get_port_reference, pack_scalars, pack_target, redact_result
from shadowcap._ports.dispatch import create_deferred_call
from shadowcap._ports.handles import Handle, get_stream_end_reason, pack_reference
from shadowcap._ports.operation_spec import PortTarget
from shadowcap._record.arguments import LiveArguments
from shadowcap._record.event_writer import INTERRUPTED_REASON, PACKED_NONE, EventWriter, JournalOutput
from shadowcap._record.results import HandleRegistry
from shadowcap._runtime.branches import get_current_task
from shadowcap._runtime.context import (
    CallContext,
    ScopeEntry,
    SuppressedContext,
    current_context,
    ensure_owned_context,
    fallback_dispatcher,
    get_context,
    inherit_context,
    override_context,
)
from shadowcap._runtime.engine import EngineSettings, Function, Keywords, Positionals, RecordingEngine
from shadowcap._runtime.operation import CallTarget, Operation, SerializedValue, match_resource


class BlockingCall(partial[object]):
    """The function of a `call_async` that a blocking loop drives. The call is recorded as synchronous."""


async def await_as_coroutine(awaitable: Awaitable[object]) -> object:
    return await awaitable


@coroutine
def resume_coroutine(
    started: Coroutine[object, object, object], yielded: object, yield_count: list[int]
) -> Generator[object, object, object]:
    """Finish awaiting `started`, whose first `send()` returned `yielded`.

    `yield_count[0]` counts its bare yields to the event loop, and becomes -1 once it awaits a future.
    """
    advance: Function
    value: Any
    while True:
        yield_count[0] = yield_count[0] + 1 if yielded is None and yield_count[0] >= 0 else -1
        try:
            advance, value = started.send, (yield yielded)
        except GeneratorExit:
            started.close()
            raise
        except BaseException as error:
            advance, value = started.throw, error
        try:
            yielded = advance(value)
        except StopIteration as stop:
            return stop.value
        finally:
            del value  # breaks the reference cycle between an exception and this frame


def is_cancellation(error: BaseException) -> bool:
    """Return whether `error` is a cancellation by the caller, and not an error of the call itself."""
    if isinstance(error, GeneratorExit):
        return True
    if isinstance(error, Exception) or type(error).__name__ != "CancelledError":
        return False
    task = get_current_task()
    return task is not None and bool(task.cancelling())


class InnerCallFilter:
    """Implements `inner_calls`: records the calls that a port makes, so that either level can be replayed."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._matches_resource: Callable[[str], bool] = lru_cache(4096)(
            lambda resource: match_resource(resource, patterns)
        )

    def records_inner_calls(self, operation: Operation, target: CallTarget) -> bool:
        """Return whether to record inside this call. An adapter has no code that a replay could run."""
        return isinstance(target, PortTarget) and self._matches_resource(operation.resource)

    @staticmethod
    def wrap_function(
        context: CallContext, operation: Operation, function: Function, is_async: bool
    ) -> Function:
        """Return a wrapper that runs `function` in a nested scope instead of a `SuppressedContext`."""

        def call(*args: object, **kwargs: object) -> object:
            with override_context(None):
                _install_inner_scope(context, operation)
                return function(*args, **kwargs)

        async def call_async(*args: object, **kwargs: object) -> object:
            with override_context(None):
                _install_inner_scope(context, operation)
                return await function(*args, **kwargs)

        return call_async if is_async else call


def _install_inner_scope(context: CallContext, operation: Operation) -> None:
    CallContext(
        context.engine,
        context.branch,
        (*context.scope_stack, ScopeEntry(format_nested_scope(operation.resource))),
    ).install()


# Resetting a context's token makes its `inner_context` current. See `CallContext`.
_enter_port = current_context.reset
_leave_port = current_context.set
_RecordedArguments = bytes | LiveArguments | SerializedValue | None
"""A call's arguments: packed, in a snapshot, to be packed after the call, or None if they were dropped."""

_FAST_PATH_RESULT_TYPES = SCALAR_TYPES | {dict, list, SerializedValue}


class CallRecorder(RecordingEngine):
    """The part of the recording engine that handles port and adapter calls."""

    def __init__(
        self, writer: JournalOutput, settings: EngineSettings, inner_calls: Iterable[str] = ()
    ) -> None:
        super().__init__(writer.path, settings)
        redactor = self.redactor
        self.writer = writer
        self._push, self._ring, self._prefilter = writer.push, writer.ring, redactor.prefilter_pointer
        redactor.mark_started()
        self.event_writer = EventWriter(writer, redactor)
        self._max_encoded_size = self.event_writer.max_encoded_size
        self._handles = HandleRegistry()
        self._target_keys: WeakKeyDictionary[CallTarget, bytes] = WeakKeyDictionary()
        self._active_call_count = 0
        self._inner_call_filter = InnerCallFilter(inner_calls) if inner_calls else None

    def call(
        self,
        context: CallContext,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> object:
        if self.is_closed or context.run.is_finished:
            return self._call_outside_run(operation, target, function, args, kwargs)
        is_recorded = False
        self._active_call_count += 1
        try:
            limit = self._max_encoded_size
            arguments: _RecordedArguments = None
            if estimate_size(limit, args, kwargs) <= limit:
                arguments = pack_scalars(operation, args, kwargs)
            if arguments is None:
                context = ensure_owned_context(context)
                arguments, args, kwargs = self._snapshot_arguments(context, operation, args, kwargs)
            try:
                _enter_port(context.token)
            except (ValueError, RuntimeError) as error:
                reraise_interrupt(error)
                context = inherit_context(context)
                _enter_port(context.token)
            live_function, flags = function, 0
            if self._inner_call_filter and self._inner_call_filter.records_inner_calls(operation, target):
                live_function = self._inner_call_filter.wrap_function(
                    context, operation, function, is_async=False
                )
                flags = HAS_NESTED_CALLS
            start = get_monotonic_ns()
            try:
                result = live_function(*args, **kwargs)
            except BaseException as error:
                context.token = _leave_port(context)
                self._write_call(
                    context, operation, target, function, arguments, start, flags | RAISED, error
                )
                is_recorded = True
                raise
            context.token = _leave_port(context)
            return self._record_result(context, operation, target, function, arguments, start, flags, result)
        except BaseException:
            if not is_recorded:
                self._abort_call(context)
            raise
        finally:
            self._active_call_count -= 1

    def call_async(
        self,
        context: CallContext,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> Awaitable[object]:
        if self.is_closed or context.run.is_finished:
            return self._call_outside_run_async(operation, target, function, args, kwargs)
        limit = self._max_encoded_size
        arguments: _RecordedArguments = None
        if estimate_size(limit, args, kwargs) <= limit:
            arguments = pack_scalars(operation, args, kwargs)
        if arguments is None:
            context = ensure_owned_context(context)
            arguments, args, kwargs = self._snapshot_arguments(context, operation, args, kwargs)
        return self._await_call(context, operation, target, function, arguments, args, kwargs)

    def report_loss(self, context: CallContext, reason: str) -> None:
        self.event_writer.record_drop(context, reason)

    def _abort_call(self, context: CallContext) -> None:
        """Leave the port and record a drop, after a signal handler has raised inside the recorder."""
        if type(current_context.get()) is SuppressedContext:
            context.token = _leave_port(context)
        self.event_writer.record_drop(context, INTERRUPTED_REASON)

    def _call_outside_run(
        self,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> object:
        """Dispatch a call whose context belongs to a closed session or a finished run."""
        return fallback_dispatcher.call(None, operation, target, function, args, kwargs)

    def _call_outside_run_async(
        self,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> Awaitable[object]:
        return fallback_dispatcher.call_async(None, operation, target, function, args, kwargs)

    async def _await_call(
        self,
        context: CallContext,
        operation: Operation,
        target: CallTarget,
        function: Function,
        arguments: _RecordedArguments,
        args: Positionals,
        kwargs: Keywords,
    ) -> object:
        """Await and record a call. Its first step is driven here, to detect whether it suspends."""
        # The handlers repeat those of `call()`. A shared helper would add a point, at its entry, where a
        # signal handler could raise and leave the context suppressed.
        is_recorded = False
        self._active_call_count += 1
        try:
            try:
                _enter_port(context.token)
            except (ValueError, RuntimeError) as error:
                reraise_interrupt(error)
                context = inherit_context(context)
                _enter_port(context.token)
            live_function, flags = function, 0 if type(function) is BlockingCall else AWAITED
            if self._inner_call_filter and self._inner_call_filter.records_inner_calls(operation, target):
                live_function = self._inner_call_filter.wrap_function(
                    context, operation, function, is_async=True
                )
                flags |= HAS_NESTED_CALLS
            start = get_monotonic_ns()
            try:
                coroutine = live_function(*args, **kwargs)
                if type(coroutine) is not CoroutineType:
                    coroutine = await_as_coroutine(coroutine)
                try:
                    yielded = coroutine.send(None)
                except StopIteration as stop:
                    result = stop.value
                else:
                    flags |= SUSPENDED if flags & AWAITED else 0
                    yield_count = [0]
                    try:
                        result = await resume_coroutine(coroutine, yielded, yield_count)
                    finally:
                        flags |= self.event_writer.get_loop_timing_flags(
                            yield_count[0] if 0 < yield_count[0] < 16 else 0
                        )
            except BaseException as error:
                # An unfinished coroutine is finalized in an unrelated context.
                if current_context.get() is context.inner_context:
                    context.token = _leave_port(context)
                flags |= CANCELLED if is_cancellation(error) else RAISED
                self._write_call(context, operation, target, function, arguments, start, flags, error)
                is_recorded = True
                raise
            context.token = _leave_port(context)
            return self._record_result(context, operation, target, function, arguments, start, flags, result)
        except BaseException:
            if not is_recorded:
                self._abort_call(context)
            raise
        finally:
            self._active_call_count -= 1

    def _snapshot_arguments(
        self, context: CallContext, operation: Operation, args: Positionals, kwargs: Keywords
    ) -> tuple[LiveArguments | None, Positionals, Keywords]:
        """Return the snapshot, or None if it failed, and the `args` and `kwargs` for the live call."""
        try:
            with limit_size(self._max_encoded_size):
                arguments = LiveArguments(self.event_writer, context, operation, args, kwargs)
        except Exception as error:
            self.event_writer.record_dropped_call(context, operation, error)
            return None, args, kwargs
        return arguments, arguments.args, arguments.kwargs

    def _record_result(
        self,
        context: CallContext,
        operation: Operation,
        target: CallTarget,
        function: Function,
        arguments: _RecordedArguments,
        start: int,
        flags: int,
        result: object,
    ) -> object:
        """Record a call that returned `result`, and return the value for its caller.

        The fast path pushes msgpack-serializable data directly to the ring. If the secret prefilter or the
        ring rejects the event, `_write_call()` handles it.
        """
        limit = self._max_encoded_size
        if type(arguments) is LiveArguments and type(result) is not CoroutineType:
            with limit_size(limit):
                is_argument = isinstance(target, PortTarget) and arguments.find_argument(result)
                if not is_argument and arguments.is_unmodified_data():
                    arguments = arguments.packed
        if (
            type(result) in _FAST_PATH_RESULT_TYPES
            and type(arguments) is bytes
            and operation.has_no_declared_secret
            and estimate_size(limit, result) <= limit
        ):
            try:
                owner = target.owner
                key = target.key if owner is None or owner is self else self._target_keys[target]
                packer = PACKER_POOL.pop() if PACKER_POOL else create_packer()
                packed = result.packed if type(result) is SerializedValue else packer.pack(result)
            except Exception as error:
                reraise_interrupt(error)
            else:
                run = context.run
                operation_info, event_flags = operation.packed_info, flags | operation.flags | context.flags
                # A capture must see each shared call in Python, to copy it into later segments.
                if (
                    result is not target.live_object
                    and not (event_flags & SHARED or run.has_unscanned_value)
                    and not self._push(
                        self._ring,
                        self._prefilter,
                        run.number,
                        context.event_context,
                        operation_info,
                        key,
                        start,
                        event_flags,
                        arguments,
                        packed,
                        type(result) is SerializedValue,
                    )
                ):
                    PACKER_POOL.append(packer)
                    run.event_count += 1
                    return result
                if len(packed) < 65536:  # a packer keeps its largest buffer
                    PACKER_POOL.append(packer)
                del packer
                is_data = result is not target.live_object and type(result) is not SerializedValue
                if is_data and not target.is_reading and is_valid_encoding(result, packed):
                    outcome = SerializedValue.from_bytes(packed)
                    self._write_call(context, operation, target, function, arguments, start, flags, outcome)
                    return result
        elif type(result) is CoroutineType and not flags & AWAITED:
            return create_deferred_call(
                operation, lambda: self._await_deferred(operation, target, arguments, result)
            )
        return self._write_call(context, operation, target, function, arguments, start, flags, result)

    def _await_deferred(
        self, operation: Operation, target: CallTarget, arguments: _RecordedArguments, coroutine: Any
    ) -> Awaitable[object]:
        context = get_context()
        if context is None or context.engine is not self:
            return fallback_dispatcher.call_async(None, operation, target, lambda: coroutine, (), {})
        return self._await_call(context, operation, target, lambda: coroutine, arguments, (), {})

    def _write_call(
        self,
        context: CallContext,
        operation: Operation,
        target: CallTarget,
        function: Function,
        arguments: _RecordedArguments,
        start: int,
        flags: int,
        outcome: Any,
    ) -> object:
        """The general path: redact and write any call, and return the value for its caller."""
        event_writer, redactor = self.event_writer, self.redactor
        flags |= operation.flags | context.flags
        try:
            with limit_size(self._max_encoded_size):
                if isinstance(arguments, LiveArguments):
                    arguments.copy_back()
                if self.is_closed or arguments is None:
                    return target.wrap_result(outcome)
                if target.is_reading and get_stream_end_reason(operation, flags, outcome):
                    target.is_reading = False
                mutated = returned_name = None
                if isinstance(arguments, LiveArguments):
                    flags |= arguments.get_final_flags()
                    if flags & RAISED and any(outcome is item for item in arguments.passed_args):
                        flags |= RERAISED
                    elif (
                        not flags & (RAISED | CANCELLED)
                        and operation.has_no_declared_secret
                        and isinstance(target, PortTarget)
                    ):
                        returned_name = arguments.find_argument(outcome)
                        outcome = outcome if returned_name is None else arguments.arguments[returned_name]
                    mutated = arguments.get_mutated_arguments(operation)
                    arguments = arguments.packed
                elif isinstance(arguments, SerializedValue):
                    arguments = arguments.pack()
                key = self._get_target_key(context, target, flags)
                redact_sent: Callable[..., bytes] = redactor.redact_sent
                redact_received: Callable[..., bytes] = redactor.redact_received
                if operation.takes_item_name:
                    redact_sent = redactor.redact_sent_entry
                    redact_received = partial(redactor.redact_received_entry, arguments)
                sent = event_writer.redact_payload(context, redact_sent, arguments, operation.secret)
                if context.run.sent_arguments is not None:
                    context.run.sent_arguments.append(sent)
                if flags & (RAISED | CANCELLED):
                    packed, opaque = (
                        (PACKED_NONE, False) if flags & CANCELLED else self._handles.pack_error(outcome)
                    )
                    redacted_result = event_writer.redact_payload(context, redactor.redact_received, packed)
                elif returned_name is not None:
                    redacted_result = packed = pack_reference(Reference("argument", (returned_name,)))
                    flags, opaque = flags | RERAISED, False
                else:
                    packed, opaque, outcome = self._handles.pack_result(
                        context, operation, target, function, flags, key + sent, outcome
                    )
                    redacted_result = event_writer.redact_payload(
                        context, redact_result, redact_received, operation, packed
                    )
                flags |= (sent is not arguments and ARGUMENTS_REDACTED) | (
                    redacted_result is not packed and RESULT_REDACTED
                )
                if mutated:
                    changes, has_opaque_changes = encode(
                        mutated, lambda value: get_port_reference(self, value)
                    )
                    changes = event_writer.redact_payload(
                        context, redactor.redact_received, changes, operation.secret
                    )
                    # 0x92 is the header of a msgpack array with two items.
                    redacted_result = (
                        OVERSIZED
                        if OVERSIZED in (redacted_result, changes)
                        else b"\x92" + redacted_result + changes
                    )
                    flags, opaque = flags | ARGUMENTS_MUTATED, opaque or has_opaque_changes
                event_writer.write_event(
                    CALL,
                    context,
                    operation.packed_info,
                    key,
                    start,
                    flags | (opaque and RESULT_OPAQUE),
                    sent,
                    redacted_result,
                )
        except Exception as error:
            event_writer.record_dropped_call(context, operation, error)
        return outcome

    def _get_target_key(self, context: CallContext, target: CallTarget, flags: int) -> bytes:
        if flags & SHARED and isinstance(target, Handle) and target.pool_id:
            return target.own_key
        if target.owner is None or target.owner is self:
            return target.key
        if target not in self._target_keys:
            self._target_keys[target] = self.event_writer.redact_payload(context, pack_target, self, target)
        return self._target_keys[target]
