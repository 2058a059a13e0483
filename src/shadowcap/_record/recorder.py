"""The recording engine: runs, timers, bodies, branches, unrecorded I/O and nested recordings.

Its base class, in calls.py, records the calls of ports and adapters.
"""

import mmap
import threading
import weakref
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import pack_plain
from shadowcap._codec.sizes import OVERSIZED, limit_size
from shadowcap._journal.format import events
from shadowcap._journal.format.events import (
    ARGUMENTS_OPAQUE,
    ARGUMENTS_REDACTED,
    BODY,
    CANCELLED,
    DEPENDENCY,
    ORDERED,
    RAISED,
    RESULT_OPAQUE,
    RESULT_REDACTED,
    RUN_START,
    SHARED,
    SUSPENDED,
    TIMER_FIRED,
    TIMER_SET,
    OperationInfo,
)
from shadowcap._journal.ring import CLOSED, get_monotonic_ns
from shadowcap._journal.write.retroactive_redaction import JournalRedactor
from shadowcap._ports.arguments import get_port_reference, pack_entry_arguments, redact_result
from shadowcap._ports.handles import Handle
from shadowcap._record.calls import CallRecorder
from shadowcap._record.event_writer import PACKED_NONE, EventWriter, JournalOutput, pack_operation_info
from shadowcap._redaction.retroactive import RetroactiveRedactor
from shadowcap._runtime.branches import ActiveRun, Branch, BranchSignal, get_current_task, get_running_loop
from shadowcap._runtime.call_site import get_call_site
from shadowcap._runtime.context import REQUEST_SCOPE, CallContext, ScopeEntry
from shadowcap._runtime.engine import BodyChunk, EngineSettings, Keywords, Positionals, ScheduleTimer
from shadowcap._runtime.operation import CallTarget, Operation
from shadowcap._runtime.patching import skipped_hooks
from shadowcap._runtime.synchronization import get_primitive_state, peek_context


class BodyWriter:
    """The recorder's `BodySink`: redacts and writes the chunks of one body."""

    __slots__ = ("_context", "_engine", "_operation_info", "number")

    def __init__(self, engine: "Recorder", context: CallContext, operation: Operation, number: int) -> None:
        self._engine = engine
        self._context = context
        self._operation_info = operation.packed_info
        self.number = number

    def write_chunk(self, chunk: BodyChunk) -> None:
        content, read_sizes, end_reason, is_ordered, was_suspended, is_redacted, _ = chunk
        event_writer = self._engine.event_writer
        if type(content) is bytes and len(content) <= event_writer.max_encoded_size:
            packed = pack_plain(content)
        else:
            with limit_size(event_writer.max_encoded_size):
                packed = encode(content)[0]
        if packed == OVERSIZED or event_writer.redactor.may_contain_secret(packed):
            content = event_writer.redact_payload(
                self._context, event_writer.redactor.redact_received, packed
            )
            is_redacted, packed = is_redacted or content is not packed, content
        flags = (RESULT_REDACTED if is_redacted else 0) | (RAISED if end_reason == "failed" else 0)
        self._write_event(flags, is_ordered, was_suspended, [self.number, [*read_sizes], end_reason], packed)

    def write_cancellation(self) -> None:
        self._write_event(CANCELLED, True, False, [self.number, [], None], pack_plain(b""))

    def _write_event(
        self, flags: int, is_ordered: bool, was_suspended: bool, details: list[object], content: bytes
    ) -> None:
        event_writer, context = self._engine.event_writer, self._context
        if context.flags & SHARED:
            flags |= SHARED
        elif is_ordered:
            flags |= ORDERED | (was_suspended and SUSPENDED | event_writer.get_loop_timing_flags())
        event_writer.write_event(
            BODY, context, self._operation_info, b"", get_monotonic_ns(), flags, pack_plain(details), content
        )

    def record_drop(self, reason: str) -> None:
        self._engine.event_writer.record_drop(self._context, reason)


class DecodingRedactor:
    """A retroactive redactor that also scans compressed payloads.

    The result of `decode_payload` replaces a payload only if it contains a secret.
    """

    def __init__(self, redactor: RetroactiveRedactor, decode_payload: Callable[[bytes], bytes]) -> None:
        self._redactor = redactor
        self._decode_payload = decode_payload

    def may_need_redaction(self, payloads: bytes, /) -> bool:
        return self._redactor.may_need_redaction(payloads)

    def inspect_payload(self, payload: bytes, is_received: bool, /) -> bool:
        return self._redactor.inspect_payload(self._decode_payload(payload), is_received)

    def redact_payload(self, payload: bytes, /) -> bytes:
        decoded = self._decode_payload(payload)
        redacted = self._redactor.redact_payload(decoded)
        return payload if redacted == decoded else redacted


class TimerRecorder:
    """Records one timer: when it is set, and when its firing takes effect."""

    __slots__ = ("_context", "_event_writer", "_number", "_operation_info")

    def __init__(self, event_writer: EventWriter, context: CallContext, caller: str, delay: float) -> None:
        self._event_writer = event_writer
        self._context = context
        self._operation_info = pack_operation_info("timer", caller)
        self._number = context.branch.next_index(("timer", caller))
        event_writer.write_internal_event(
            TIMER_SET, context, self._operation_info, self._number, float(delay)
        )

    def record_firing(self, flags: int = 0) -> None:
        self._event_writer.write_internal_event(
            TIMER_FIRED,
            self._context,
            self._operation_info,
            self._number,
            None,
            flags | self._event_writer.get_loop_timing_flags(),
        )

    def wrap_callback(self, callback: Callable[[], None], wakeup_future: Any) -> Callable[[], None]:
        """Return the function that the event loop calls instead of `callback`."""
        sleeping_task, has_fired = get_current_task(), False

        def on_fire() -> None:
            nonlocal has_fired
            if wakeup_future is None:
                self.record_firing()
            else:
                has_fired = not wakeup_future.done()
            callback()

        def before_next_step(_: object) -> None:
            if wakeup_future.cancelled() or getattr(sleeping_task, "_must_cancel", False):
                self.record_firing(CANCELLED)
            elif has_fired:
                self.record_firing()

        if wakeup_future is not None:
            wakeup_future.add_done_callback(before_next_step)
        return on_fire


class Recorder(CallRecorder):
    """The engine of `record()`, and the base class of the capture engine."""

    def __init__(
        self, writer: JournalOutput, settings: EngineSettings, inner_calls: Iterable[str] = ()
    ) -> None:
        super().__init__(writer, settings, inner_calls)
        self._run_numbers = count(1)
        self._body_numbers = count(1)
        self.nested_recording_count = 0
        self.shared_settings: list[object] | None = None  # a nested recording shares events if these match
        self._child_call_flag = mmap.mmap(-1, 1)  # shared with forked children

    def close(self) -> None:
        """Record a drop for each kind of unfinished work, and close the output."""
        for close in list(self.close_callbacks.values()):
            close()
        if not self.is_capturing:
            self._record_skipped_hooks(CallContext(self, self.root_branch).build_event_context())
        self.is_closed = True
        if self._active_call_count:
            self.writer.record_drop(
                0, f"{self._active_call_count} call(s) had not returned when the recording ended"
            )
        if self.nested_recording_count:
            self.writer.record_drop(0, "a recording that was started inside this one had not ended")
        if self._child_call_flag[0]:
            self.writer.record_drop(0, "a forked process made calls, which are not recorded")
        self.writer.close(self._create_retroactive_redactor())

    def _create_retroactive_redactor(self) -> JournalRedactor | None:
        redactor = self.redactor.create_retroactive_redactor() if self.redactor.has_late_secrets else None
        return (
            DecodingRedactor(redactor, self.decode_payload) if redactor and self.decode_payload else redactor
        )

    def start_run(
        self,
        context: CallContext,
        operation: Operation,
        args: Positionals,
        kwargs: Keywords,
        inbound: bool = False,
    ) -> Branch:
        event_writer, run = self.event_writer, self._create_run(next(self._run_numbers))
        branch = Branch(run, is_transient=False)
        run.start_ns = start = get_monotonic_ns()
        run_context = CallContext(
            self, branch, (REQUEST_SCOPE if inbound else ScopeEntry(operation.name),)
        ).build_event_context()
        with event_writer.catch_errors(run_context):
            flags = self._on_run_start(context, run, operation)
            packed, opaque = (
                encode(kwargs) if inbound else pack_entry_arguments(self, operation, args, kwargs)
            )
            redact = self.redactor.redact_received if inbound else self.redactor.redact_sent
            arguments = event_writer.redact_payload(run_context, redact, packed, operation.secret)
            flags |= (opaque and ARGUMENTS_OPAQUE) | (arguments is not packed and ARGUMENTS_REDACTED)
            operation_info = operation.packed_info
            if not context.run.is_finished:
                event_writer.write_event(
                    events.ENTRY, context, operation_info, b"", start, flags, arguments, encode(run.number)[0]
                )
            event_writer.write_event(
                events.RUN_START,
                run_context,
                operation_info,
                b"",
                start,
                flags,
                arguments,
                pack_plain(context.run.number),
            )
        return branch

    def _create_run(self, number: int) -> ActiveRun:
        return ActiveRun(number)

    def _on_run_start(self, caller: CallContext, run: ActiveRun, operation: Operation) -> int:
        """Return additional flags for the run's start event."""
        return 0

    def end_run(
        self, context: CallContext, operation: Operation, outcome: object, raised: bool, failed: bool = False
    ) -> None:
        event_writer = self.event_writer
        with event_writer.catch_errors(context):
            packed, opaque = encode(outcome, lambda value: get_port_reference(self, value))
            adapter_redacted = context.run.redact_outcome(packed) if context.run.redact_outcome else packed
            result = event_writer.redact_payload(
                context, redact_result, self.redactor.redact_sent, operation, adapter_redacted
            )
            flags = (
                (raised and RAISED)
                | (failed and events.FAILED)
                | (opaque and RESULT_OPAQUE)
                | (result is not packed and RESULT_REDACTED)
            )
            self._record_skipped_hooks(context)
            event_count = pack_plain(context.run.event_count)
            event_writer.write_event(
                events.RUN_END,
                context,
                operation.packed_info,
                b"",
                context.run.start_ns,
                flags,
                event_count,
                result,
            )

    def _record_skipped_hooks(self, context: CallContext) -> None:
        for name, reason in list(skipped_hooks.items()):
            text = f"the hook on {name} was not installed while recording: {reason}"
            self.event_writer.write_internal_event(
                events.UNRECORDED_IO,
                context,
                pack_operation_info("skipped hook", name),
                "",
                text,
                events.IO_ALLOWED,
            )

    def read_source(
        self, context: CallContext, source: str, caller: str, read_live: Callable[[], Any]
    ) -> object:
        value = read_live()
        self.event_writer.write_internal_event(
            events.ENTROPY, context, pack_operation_info("entropy", source), caller, value
        )
        return value

    def sleep(self, context: CallContext, caller: str, delay: float, sleep: Callable[[float], None]) -> None:
        if self.is_sleep_live is not None and self.is_sleep_live(context):
            return sleep(delay)
        timer = TimerRecorder(self.event_writer, context, caller, delay)
        sleep(delay)
        timer.record_firing()

    def set_timer(
        self,
        context: CallContext,
        caller: str,
        delay: float,
        schedule: ScheduleTimer,
        callback: Callable[[], None],
        wakeup_future: Any,
    ) -> object:
        return schedule(
            delay,
            TimerRecorder(self.event_writer, context, caller, delay).wrap_callback(callback, wakeup_future),
        )

    async def run_checkpoint(self, context: CallContext, caller: str) -> None:
        TimerRecorder(self.event_writer, context, caller, 0.0).record_firing()

    def report_unrecorded_io(
        self, context: CallContext | None, kind: str, target: str, is_allowed: bool = False
    ) -> None:
        if self.is_forked:
            self._child_call_flag[0] |= not (
                is_allowed or kind == "process" or self.is_io_allowed(kind, target)
            )
            return
        self.has_live_io |= kind not in ("file", "unchecked")
        context = context or CallContext(self, self.orphan_parent).build_event_context()
        if context.branch.next_index(("unrecorded_io", kind, target)) == 0:
            flags = events.IO_ALLOWED if is_allowed or self.is_io_allowed(kind, target) else 0
            target = self.redactor.mask_secrets(target)
            self.event_writer.write_internal_event(
                events.UNRECORDED_IO,
                context,
                events.OperationInfo(kind, target).pack(),
                get_call_site(),
                f"{kind} {target}",
                flags,
            )

    def allocate_body_number(self) -> int:
        return next(self._body_numbers)

    def create_body_sink(self, context: CallContext, operation: Operation, number: int) -> BodyWriter:
        return BodyWriter(self, context, operation, number)

    def on_branch_start(self, branch: Branch) -> None:
        self.event_writer.has_branches = True
        if not branch.is_threaded and (context := peek_context()) is not None:
            branch.spawner = context.branch
        self.event_writer.write_event(
            events.SPAWN,
            CallContext(self, branch).build_event_context(),
            pack_operation_info("", ""),
            b"",
            get_monotonic_ns(),
            0,
            PACKED_NONE,
            PACKED_NONE,
        )

    def on_branch_end(self, branch: Branch) -> None:
        parent, branch.spawner = branch.spawner, None
        if self.is_closed or branch.run.is_finished:
            return
        if branch.is_threaded:
            get_primitive_state(self, branch, threading.current_thread()).send_signal(branch)
            return
        task = branch.executor_id() if isinstance(branch.executor_id, weakref.ref) else None
        signal = BranchSignal(branch.run.number, branch.path, get_monotonic_ns())
        ready_handles = getattr(get_running_loop(), "_ready", None)
        # uvloop does not expose its ready queue, so assume that the parent waits for the task.
        if ready_handles is None and parent is not None:
            self.record_dependency(parent, signal)
        # This is the task's first done callback, so those of its waiters are next in the ready queue.
        for index in range(len(ready_handles or ())):
            handle = ready_handles[index]  # type: ignore[index]
            if not handle._args or handle._args[0] is not task:
                break
            if (context := peek_context(handle._context)) is not None and context.engine is self:
                self.record_dependency(context.branch, signal)

    def record_dependency(self, branch: Branch, signal: BranchSignal) -> None:
        context = CallContext(self, branch).build_event_context()
        sender = encode([signal.run_number, signal.branch_path])[0]
        operation_info = pack_operation_info("", "item" if signal.is_item else "")
        self.event_writer.write_event(
            events.DEPENDENCY, context, operation_info, b"", signal.time, 0, sender, PACKED_NONE
        )

    def on_handle_drop(self, target: CallTarget) -> None:
        assert isinstance(target, Handle)
        run, event_context = target.creation_site
        operation_info = pack_operation_info(target.operations.port.resource, "drop")
        self.writer.append(
            events.STREAM_DROPPED,
            run,
            event_context,
            operation_info,
            target.key,
            get_monotonic_ns(),
            0,
            PACKED_NONE,
            PACKED_NONE,
        )


NESTED_RECORDING_OPERATION = Operation(OperationInfo("entry", "shadowcap.record"))


class NestedRecorder(Recorder):
    """A recording inside another recording, whose events go to both journals.

    In the outer journal the inner block is a run. Like the inner session, it starts with a new branch path
    and no scope, so the two copies of an event differ only in their run numbers.
    """

    def __init__(self, writer: JournalOutput, settings: EngineSettings, caller_context: CallContext) -> None:
        assert isinstance(caller_context.engine, Recorder)
        outer = self._outer = caller_context.engine
        self._outer_branch = outer.start_run(caller_context, NESTED_RECORDING_OPERATION, (), {})
        outer.nested_recording_count += 1
        output = _TeeOutput(writer, outer, self._outer_branch.run.number)
        super().__init__(output, settings._replace(redactor=outer.redactor))
        # Run, body and handle numbers must be unique in the outer journal.
        self._run_numbers, self._body_numbers = outer._run_numbers, outer._body_numbers
        self._handles._numbers = outer._handles._numbers

    def end_outer_run(self) -> None:
        outer, branch = self._outer, self._outer_branch
        outer.nested_recording_count -= 1
        outer.decode_payload = outer.decode_payload or self.decode_payload
        if not outer.is_closed:
            branch.run.event_count += self.root_branch.run.event_count
            outer.end_run(
                CallContext(outer, branch).build_event_context(),
                NESTED_RECORDING_OPERATION,
                None,
                raised=False,
            )


class _TeeOutput:
    """Appends each event to `writer` and to the outer recording, where run 0 becomes `outer_run`."""

    def __init__(self, writer: JournalOutput, outer: Recorder, outer_run: int) -> None:
        self.path, self.ring, self.flush, self.close = writer.path, writer.ring, writer.flush, writer.close
        self.push: Callable[..., int] = lambda *event: CLOSED  # so that every event goes through `append`
        self._writer = writer
        self._outer = outer
        self._outer_run = outer_run

    def append(self, kind: int, run: int, *fields: Any) -> None:
        self._writer.append(kind, run, *fields)
        *header_fields, arguments, result = fields
        if kind == RUN_START:
            result = encode(decode(result) or self._outer_run)[0]
        elif kind == DEPENDENCY:
            sender_run, sender_path = decode(arguments)
            arguments = encode([sender_run or self._outer_run, sender_path])[0]
        if not self._outer.is_closed:
            self._outer.writer.append(kind, run or self._outer_run, *header_fields, arguments, result)

    def record_drop(self, run: int, reason: str) -> None:
        self._writer.record_drop(run, reason)
        if not self._outer.is_closed:
            self._outer.writer.record_drop(run or self._outer_run, reason)
