"""Replays streams: recorded bodies that the program reads, and input streams that it passes to a call."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from math import inf
from typing import Any

from shadowcap._codec.comparison import find_differences
from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._codec.substitutes import Opaque
from shadowcap._errors import IncompleteCapture, JournalError, LiveCallBlocked, MissingCall
from shadowcap._journal.format.events import (
    ARGUMENTS,
    CANCELLED,
    FLAGS,
    ORDERED,
    RESULT,
    RESULT_REDACTED,
    SHARED,
    START,
    STREAM_UNRECORDED,
    SUSPENDED,
)
from shadowcap._ports.arguments import ArgumentSnapshot, get_port_reference
from shadowcap._ports.handles import pack_reference
from shadowcap._ports.input_streams import (
    STREAM_METHODS,
    InputStream,
    get_stream_call_content,
    is_async_stream_method,
)
from shadowcap._replay.base import ReplayerBase
from shadowcap._replay.error_messages import format_message
from shadowcap._replay.keys import KeyIndex, LiveCall
from shadowcap._replay.order import MatchedCall
from shadowcap._replay.state import (
    NO_SEQUENCE_NUMBER,
    RECORDED_BRANCH,
    SEQUENCE_NUMBER,
    BranchState,
    RecordedChunk,
    ReplayEvent,
)
from shadowcap._runtime.branches import Branch, get_executor_id
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.engine import BodyChunk
from shadowcap._runtime.operation import Operation

_BIN_HEADER_BYTES = {0xC4: 2, 0xC5: 3, 0xC6: 5}  # by msgpack's first byte


class RecordedBodySource:
    """Returns the recorded chunks of body `number`, in their recorded order."""

    __slots__ = (
        "_cancellations",
        "_chunks",
        "_context",
        "_engine",
        "_executor_id",
        "_operation",
        "is_redacted",
    )

    def __init__(
        self, engine: ReplayerBase, context: CallContext[BranchState], operation: Operation, number: int
    ) -> None:
        self._engine = engine
        self._context = context
        self._executor_id = get_executor_id()
        self._operation = operation
        event_index = engine.event_index
        if number not in event_index.ended_bodies:
            with engine.scheduler.lock:
                while number not in event_index.ended_bodies and event_index.load_next_frame():
                    pass
        if context.flags & SHARED:  # a shared call may be matched again
            chunks = event_index.bodies.get(number, ())
        else:
            chunks = event_index.bodies.pop(number, ())
            event_index.ended_bodies.discard(number)
        # Both lists are reversed, so that pop() returns the next chunk.
        self._chunks: list[RecordedChunk] = []
        self._cancellations: list[RecordedChunk] = []
        self.is_redacted = False
        for chunk in reversed(chunks):
            flags = chunk[0][FLAGS]
            (self._cancellations if flags & CANCELLED else self._chunks).append(chunk)
            if flags & RESULT_REDACTED:
                self.is_redacted = True

    def peek_chunks(self) -> list[BodyChunk]:
        self._engine.fidelity_builder.add_deviation(
            "values", "redacted", f"a body of {self._operation} had secrets removed, or was edited"
        )
        return [self._create_chunk(chunk) for chunk in reversed(self._chunks)]

    def take_chunk(self) -> BodyChunk:
        if self._engine.is_closed or not self._chunks:
            raise self._create_read_error()
        chunk = self._create_chunk(self._chunks.pop())
        if chunk.end_reason is not None:
            self._engine.fidelity_builder.add_count("streams", chunk.end_reason)
        return chunk

    def peek_error(self) -> BaseException | None:
        if not self._chunks or self._chunks[-1][2] != "failed":
            return None
        content = self._decode_content(self._chunks[-1][0])
        return content if isinstance(content, BaseException) else None

    def take_cancellation(self) -> BodyChunk | None:
        return self._create_chunk(self._cancellations.pop()) if self._cancellations else None

    def wait_for_chunk(self, chunk: BodyChunk) -> None:
        sequence_number, scheduler = chunk.event[SEQUENCE_NUMBER], self._engine.scheduler
        if chunk.is_ordered and not (
            sequence_number == scheduler.next_sequence and scheduler.try_advance_unlocked()
        ):
            self._engine.order.wait_for_release(self._create_matched_call(chunk.event, sequence_number))

    async def wait_for_chunk_async(self, chunk: BodyChunk) -> None:
        event, scheduler = chunk.event, self._engine.scheduler
        if event[FLAGS] & (CANCELLED | SUSPENDED) or not (
            event[SEQUENCE_NUMBER] == scheduler.next_sequence and scheduler.try_advance_unlocked()
        ):
            await self._engine.order.wait_for_release_async(
                self._create_matched_call(
                    event, event[SEQUENCE_NUMBER] if chunk.is_ordered else NO_SEQUENCE_NUMBER
                )
            )
        if chunk.is_ordered and chunk.end_reason == "closed":
            self._engine.order.client_disconnect_time = event[START]

    def _create_matched_call(self, event: ReplayEvent, sequence_number: int) -> MatchedCall:
        """The calling branch counts as blocked only if it is also the one that reads the body."""
        return MatchedCall(
            event,
            sequence_number,
            branch_state=self._context.branch.state if self._executor_id == get_executor_id() else None,
        )

    def close(self) -> None:
        engine, unread_chunks = self._engine, self._chunks
        if unread_chunks and not engine.is_closed:
            _, sizes, ends = zip(*unread_chunks, strict=True)
            if any(sizes) and not engine.failures.first_error:
                engine.fidelity_builder.add_deviation(
                    "streams", "read less", f"a body of {self._operation} was not read as far as recorded"
                )
            else:
                engine.fidelity_builder.add_count(
                    "streams", "cancelled" if ends[0] == "cancelled" else "closed"
                )
        unread_chunks.clear()

    def _create_read_error(self) -> BaseException:
        engine = self._engine
        if engine.is_closed:
            return LiveCallBlocked(
                f"a body of {self._operation} was read after the replay of {engine.name} ended"
            )
        summary = f"the body of {self._operation} is read further than it was in the recording"
        engine.fidelity_builder.add_failure("streams", "read too far", summary)
        error = MissingCall(
            format_message(summary, engine.messages.format_call_site(), engine.messages.format_record_hint())
        )
        return engine.failures.add_failure(error, self._context.branch.state)

    def _create_chunk(self, chunk: RecordedChunk) -> BodyChunk:
        event, sizes, end = chunk
        flags, packed = event[FLAGS], event[RESULT]
        content: object
        if (
            type(packed) is bytes
            and packed
            and packed[0] in _BIN_HEADER_BYTES
            and not flags & RESULT_REDACTED
        ):
            content = packed[_BIN_HEADER_BYTES[packed[0]] :]
        else:
            with self._engine.failures:
                content = self._decode_content(event)
        return BodyChunk(content, sizes, end, flags & ORDERED != 0, False, False, event)

    def _decode_content(self, event: ReplayEvent) -> object:
        engine = self._engine
        packed = engine.event_index.read_payload(event, RESULT)
        if event[FLAGS] & RESULT_REDACTED:
            packed = engine.redactor.restore_wildcards(packed)
        content = decode(packed, None, engine.substituted_class_names)
        if type(content) is Opaque:
            engine.fidelity_builder.add_failure(
                "values", "opaque", f"a body of {self._operation} was not captured"
            )
            raise engine.failures.add_failure(
                IncompleteCapture(f"a body of {self._operation} was not captured")
            )
        return content


class InputStreamStep:
    """One recorded method call on an input stream. It is repeated on the live stream, and compared."""

    def __init__(self, input_stream: "ReplayedInputStream", event: ReplayEvent) -> None:
        self._input_stream = input_stream
        self._event = event
        engine = input_stream.engine
        recorded_step = decode(
            engine.redactor.restore_wildcards(engine.event_index.read_payload(event, ARGUMENTS))
        )
        match recorded_step:
            case [str(name), list(args), dict(kwargs)] if name in STREAM_METHODS:
                self._name, self._args, self._kwargs = name, tuple(args), kwargs
            case _:
                raise JournalError(f"{engine.name} contains a malformed step of a stream argument")
        if name.startswith("readinto"):
            self._args = (bytearray(min(args[0], 1 << 30)),)
        self._method = getattr(input_stream.stream, name, None)
        self.is_async = is_async_stream_method(name, self._method)

    def execute(self) -> None:
        try:
            with self._input_stream.enter_branch():
                content = get_stream_call_content(self._name, self._args, self._call_method())
        except Exception as error:
            content = error
        with self._input_stream.engine.failures:
            self._compare_content(content)

    async def execute_async(self) -> None:
        try:
            with self._input_stream.enter_branch():
                content = get_stream_call_content(self._name, self._args, await self._call_method())
        except Exception as error:
            content = error
        with self._input_stream.engine.failures:
            self._compare_content(content)

    def _call_method(self) -> Any:
        input_stream = self._input_stream
        owner = input_stream.iterator if self._name in ("__next__", "__anext__") else input_stream.stream
        result = getattr(owner, self._name)(*self._args, **self._kwargs)
        if self._name in ("__iter__", "__aiter__"):
            input_stream.iterator = result
        return result

    def _compare_content(self, content: object) -> None:
        input_stream, engine = self._input_stream, self._input_stream.engine
        recorded = engine.event_index.read_payload(self._event, RESULT)
        packed, opaque = encode(content, partial(get_port_reference, engine))
        live = engine.redactor.redact_sent(packed)
        mismatches = (
            find_differences(unpack_tree(recorded), unpack_tree(live)) if opaque or live != recorded else []
        )
        input_stream.step_count += 1
        if mismatches:
            input_stream.steps.clear()
            engine.fidelity_builder.add_failure(
                "streams",
                "arguments changed",
                f"a stream passed to {input_stream.operation} has different content",
            )
            raise engine.failures.add_failure(
                MissingCall(
                    engine.messages.describe_stream_mismatch(
                        input_stream.operation, input_stream.step_count, mismatches
                    )
                )
            )


class ReplayedInputStream(InputStream[BranchState]):
    """A live stream argument, and the recorded steps that have yet to be repeated on it."""

    def __init__(
        self, engine: ReplayerBase, live_call: LiveCall, event: ReplayEvent, stream: Any, key: bytes
    ) -> None:
        super().__init__(live_call.context, stream, key)
        self.engine = engine
        self.operation = live_call.operation
        self.steps: deque[ReplayEvent] = event[RECORDED_BRANCH].input_streams.pop(key, deque())
        self.iterator = stream
        self.step_count = 0


class InputStreamReplayer:
    """Reads stream arguments as the recorded service did, and checks that their content is unchanged."""

    def __init__(self, engine: ReplayerBase) -> None:
        self._engine = engine
        self.open_streams: list[ReplayedInputStream] = []

    def register_streams(
        self, live_call: LiveCall, snapshot: ArgumentSnapshot, key_index: KeyIndex, event: ReplayEvent
    ) -> None:
        """Open a `ReplayedInputStream` for each stream argument of `live_call` that is not ignored."""
        self._engine.event_index.load_all()
        compared_streams = _find_compared_streams(snapshot, key_index)
        for stream, reference in snapshot.streams.values():
            if compared_streams is None or reference in compared_streams:
                if event[FLAGS] & STREAM_UNRECORDED:
                    raise self._fail_uncaptured_stream(live_call)
                self._engine.fidelity_builder.add_count("streams", "arguments")
                self.open_streams.append(
                    ReplayedInputStream(self._engine, live_call, event, stream, pack_reference(reference))
                )

    def _fail_uncaptured_stream(self, live_call: LiveCall) -> BaseException:
        summary = f"{live_call.operation} read a stream argument in a way that left no copy to compare"
        self._engine.fidelity_builder.add_failure("streams", "not captured", summary)
        hint = "Pass the content itself, or name the argument in @operation(ignore=[...])."
        error = IncompleteCapture(
            format_message(summary, self._engine.messages.format_call_site(live_call), hint)
        )
        return self._engine.failures.add_failure(error)

    def get_due_steps(self, matched_call: MatchedCall, can_await: bool) -> Iterable[InputStreamStep]:
        """Return the steps that were recorded before `matched_call` completed."""
        return (
            self._iterate_steps(matched_call.event[SEQUENCE_NUMBER], can_await, None)
            if self.open_streams
            else ()
        )

    def execute_remaining_steps(self, branch: Branch[BranchState] | None) -> None:
        """Execute the remaining synchronous steps for `branch`, or for all branches if it is None."""
        for step in self._iterate_steps(inf, False, branch):
            step.execute()

    def _iterate_steps(
        self, sequence_number: float, can_await: bool, branch: Branch[BranchState] | None
    ) -> Iterator[InputStreamStep]:
        for input_stream in list(self.open_streams):
            if branch is not None and input_stream.caller_context.branch is not branch:
                continue
            while input_stream.steps and input_stream.steps[0][SEQUENCE_NUMBER] <= sequence_number:
                with self._engine.failures:
                    step = InputStreamStep(input_stream, input_stream.steps[0])
                if step.is_async and not can_await:
                    break
                input_stream.steps.popleft()
                yield step
            if not input_stream.steps and input_stream in self.open_streams:
                self.open_streams.remove(input_stream)
                self._engine.on_branch_end(input_stream.context.branch)


def _find_compared_streams(snapshot: ArgumentSnapshot, key_index: KeyIndex) -> list[object] | None:
    """Return the streams outside ignored arguments, or None when that is all of them."""
    if not key_index.ignore_rules:
        return None
    references: list[object] = []
    compared_arguments = {
        name: value for name, value in snapshot.arguments.items() if name not in key_index.ignore_rules
    }
    encode(compared_arguments, lambda value: references.append(snapshot.get_reference(value)))
    return references
