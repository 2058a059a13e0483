"""Records arguments that are not only data: handles, input streams, and values that the call mutates."""

from enum import Enum
from functools import partial

from shadowcap._codec.encoder import encode, try_pack_data
from shadowcap._codec.msgpack_io import SCALAR_TYPES, pack_tree, unpack_tree
from shadowcap._codec.mutation import ReversibleReplacement, replace_objects
from shadowcap._codec.sizes import OVERSIZED, limit_size
from shadowcap._journal.format.events import (
    ARGUMENTS_OPAQUE,
    INPUT_STREAM,
    RAISED,
    RESULT_OPAQUE,
    RESULT_REDACTED,
    SHARED,
    STREAM_UNRECORDED,
)
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._ports.arguments import ArgumentSnapshot, get_port_reference
from shadowcap._ports.handles import pack_reference
from shadowcap._ports.input_streams import (
    CONTENT_METHODS,
    InputStream,
    create_stream_proxy,
    describe_stream_call,
    get_stream_call_content,
)
from shadowcap._record.event_writer import EventWriter
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.engine import Function, Keywords, Positionals
from shadowcap._runtime.operation import Operation


class RecordedInputStream(InputStream):
    """Writes a stream argument's content to the journal as the service reads it."""

    def __init__(
        self,
        event_writer: EventWriter,
        context: CallContext,
        operation: Operation,
        stream: object,
        key: bytes,
    ) -> None:
        super().__init__(context, stream, key)
        self._event_writer = event_writer
        self._operation = operation
        self._called_methods: set[str] = set()
        self._has_unobserved_access = False

    @property
    def is_complete(self) -> bool:
        """False if the service accessed the content through a method that is not recorded."""
        return not self._has_unobserved_access and (
            "fileno" not in self._called_methods or bool(self._called_methods & CONTENT_METHODS)
        )

    def report_unobserved(self, name: str) -> None:
        self._has_unobserved_access = True

    def call_method(self, name: str, method: Function, args: Positionals, kwargs: Keywords) -> object:
        start = get_monotonic_ns()
        try:
            with self.enter_branch():
                result = method(*args, **kwargs)
        except BaseException as error:
            self._write_call(name, args, kwargs, start, RAISED, error)
            raise
        self._write_call(name, args, kwargs, start, 0, result)
        return result

    async def call_method_async(
        self, name: str, method: Function, args: Positionals, kwargs: Keywords
    ) -> object:
        start = get_monotonic_ns()
        try:
            with self.enter_branch():
                result = await method(*args, **kwargs)
        except Exception as error:  # a cancelled read gave the service no content
            self._write_call(name, args, kwargs, start, RAISED, error)
            raise
        self._write_call(name, args, kwargs, start, 0, result)
        return result

    def _write_call(
        self, name: str, args: Positionals, kwargs: Keywords, start: int, flags: int, outcome: object
    ) -> None:
        self._called_methods.add(name)
        event_writer, context = self._event_writer, self.caller_context
        with event_writer.catch_errors(context), limit_size(event_writer.max_encoded_size):
            content = outcome if flags else get_stream_call_content(name, args, outcome)
            request = event_writer.redactor.redact_received(
                encode(describe_stream_call(name, args, kwargs))[0]
            )
            unredacted, opaque = encode(content, partial(get_port_reference, context.engine))
            packed = event_writer.redact_payload(context, event_writer.redactor.redact_sent, unredacted)
            flags |= (packed is not unredacted and RESULT_REDACTED) | (opaque and RESULT_OPAQUE)
            flags |= (self._operation.flags | context.flags) & SHARED
            event_writer.write_event(
                INPUT_STREAM, context, self._operation.packed_info, self.key, start, flags, request, packed
            )


class LiveArguments(ArgumentSnapshot):
    """A snapshot whose `args` and `kwargs` are passed to the service: live objects and stream proxies."""

    __slots__ = ("_input_streams", "_replacement", "args", "kwargs")

    def __init__(
        self,
        event_writer: EventWriter,
        context: CallContext,
        operation: Operation,
        args: Positionals,
        kwargs: Keywords,
    ) -> None:
        super().__init__(context, operation, args, kwargs)
        self._input_streams: list[RecordedInputStream] = []
        self._replacement: ReversibleReplacement | None = None
        if self.handles or self.streams:
            replacements = dict(self.handles)
            for key, (stream, reference) in self.streams.items():
                self._input_streams.append(
                    RecordedInputStream(event_writer, context, operation, stream, pack_reference(reference))
                )
                replacements[key] = create_stream_proxy(stream, self._input_streams[-1])
            self._replacement = ReversibleReplacement((args, kwargs), replacements)
            args, kwargs = self._replacement.value
        self.args, self.kwargs = args, kwargs

    def copy_back(self) -> None:
        """Apply the service's changes to the caller's containers, where it was given copies of them."""
        if self._replacement is not None:
            self._replacement.copy_back()

    def find_argument(self, result: object) -> str | None:
        """Return the name of the argument that is `result`, if a replay can return its own argument."""
        if (
            type(result) in SCALAR_TYPES
            or self.flags & ARGUMENTS_OPAQUE
            or issubclass(type(result), type | Enum)
        ):
            return None
        original = result if self._replacement is None else self._replacement.get_original(result)
        if id(original) in self.handles:
            return None
        return next((name for name, value in self.arguments.items() if value is original), None)

    def is_unmodified_data(self) -> bool:
        return not (self.flags or self.handles) and try_pack_data(self.arguments) == self.packed

    def get_final_flags(self) -> int:
        for input_stream in self._input_streams:
            if not input_stream.is_complete:
                return self.flags | STREAM_UNRECORDED
        return self.flags

    def get_mutated_arguments(self, operation: Operation) -> dict[str, object]:
        """Return the arguments that the call changed in place."""
        if self.flags & ARGUMENTS_OPAQUE or operation.name in ("__exit__", "__aexit__", "throw", "athrow"):
            return {}
        after, _ = encode(self.arguments, self.get_reference)
        if after == OVERSIZED:
            return dict(self.arguments)
        if after == self.packed:
            return {}
        before_tree, after_tree = unpack_tree(self.packed), unpack_tree(after)
        changed = {
            name: value
            for name, value in self.arguments.items()
            if type(value) not in SCALAR_TYPES
            and type(after_tree) is dict
            and pack_tree(after_tree[name]) != pack_tree(before_tree[name])
        }
        return replace_objects(changed, {key: reference for key, (_, reference) in self.streams.items()})  # type: ignore[no-any-return]
