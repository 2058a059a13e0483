"""The layout of an event. Each event is self-contained, so a lost frame never invalidates another frame."""

from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, Self, overload

import msgpack

# Indexes of the fields of an Event.
KIND: Final = 0
RUN: Final = 1  # 0 is the session's root; runs are numbered from 1
EVENT_CONTEXT: Final = 2  # a packed EventContext
OPERATION_INFO: Final = 3  # a packed OperationInfo
TARGET: Final = 4  # payload; empty for a plain port
START: Final = 5  # nanoseconds since the session began
DURATION: Final = 6  # nanoseconds
FLAGS: Final = 7
ARGUMENTS: Final = 8  # payload
RESULT: Final = 9  # payload

PayloadIndex = Literal[4, 8, 9]
PAYLOAD_FIELDS: Final[tuple[PayloadIndex, ...]] = (TARGET, ARGUMENTS, RESULT)

# [digest, size, start, end]: a large payload whose chunks lie between two ring positions. A segment's
# FileReader appends itself as a fifth item.
PayloadReference = list[Any]
PayloadField = bytes | PayloadReference  # a packed value, or a reference to one

if TYPE_CHECKING:

    class Event(tuple[int, int, bytes, bytes, PayloadField, int, int, int, PayloadField, PayloadField]):
        """An event record, constructed from one tuple of its ten fields.

        At run time it is a plain list, which is what msgpack decodes and what the native code validates.
        Declaring it as a tuple lets mypy check each constant index and the type of its field.
        """

        def __new__(
            cls,
            fields: tuple[int, int, bytes, bytes, PayloadField, int, int, int, PayloadField, PayloadField],
            /,
        ) -> Self: ...

        @overload
        def __setitem__(self, index: Literal[0, 1, 5, 6, 7], value: int, /) -> None: ...
        @overload
        def __setitem__(self, index: Literal[2, 3], value: bytes, /) -> None: ...
        @overload
        def __setitem__(self, index: PayloadIndex, value: PayloadField, /) -> None: ...
        def __setitem__(self, index: int, value: object, /) -> None: ...

        def copy(self) -> "Event": ...

else:
    Event = list

# Event kinds. Each comment gives the contents of ARGUMENTS, then of RESULT.
CALL: Final = 1  # {parameter: value}; the result or the exception
ENTRY: Final = 2  # {parameter: value}; the number of the run that it started. Belongs to the calling run
RUN_START: Final = 3  # {parameter: value}; the number of the calling run
RUN_END: Final = 4  # the number of the run's earlier events; its result or exception
TIMER_SET: Final = 5  # its index among the branch's timers of that operation; its delay in seconds
TIMER_FIRED: Final = 6  # that index; nil
ENTROPY: Final = 7  # the calling function; the clock or random value
INPUT_STREAM: Final = 8  # the service's read of the stream argument in TARGET; what the read returned
STREAM_DROPPED: Final = 9  # nil; nil. The stream in TARGET was abandoned before its end
UNRECORDED_IO: Final = 10  # the source line; a description of I/O that bypassed the ports
LOSS: Final = 11  # the number of dropped events; the reason
SPAWN: Final = 12  # nil; nil. EVENT_CONTEXT is a new branch, which may have no other event
BODY: Final = 13  # [the body number that its call returned, the read sizes, how it ended]; the content
ENDPOINT: Final = 14  # {"address": ..., "role": ...}; nil. The session's first use of an endpoint
DEPENDENCY: Final = 15  # [run, branch path or nil for all]; nil. This branch waited for that one until START

# Bits of FLAGS.
RAISED: Final = 1
CANCELLED: Final = 2
SUSPENDED: Final = 4  # the awaited call yielded to the event loop
AWAITED: Final = 8
READ_ONLY: Final = 16
SHARED: Final = 32  # a shared call, which is available to every run
ARGUMENTS_REDACTED: Final = 64
RESULT_REDACTED: Final = 128
ARGUMENTS_OPAQUE: Final = 256
RESULT_OPAQUE: Final = 512
ARGUMENTS_MUTATED: Final = 1024  # RESULT is [result, {parameter: its value after the call}]
RERAISED: Final = 2048  # the exception is the one that the caller passed in
HAS_INPUT_STREAM: Final = 4096  # an argument is a stream, whose content is in INPUT_STREAM events
IO_ALLOWED: Final = 8192  # UNRECORDED_IO that bypass() or an allow-list permitted
STREAM_UNRECORDED: Final = 16384  # the service read a stream argument in a way that could not be recorded
ORDERED: Final = 32768  # a BODY chunk whose last read is part of the completion order
FAILED: Final = 65536  # a RUN_END whose run failed without raising, such as with HTTP status 500
PROVISIONAL: Final = 131072  # a RUN_START whose run is retained only if it fails or is slow
HAS_NESTED_CALLS: Final = 262144  # a CALL whose inner calls are recorded too; see format_nested_scope()

# The bits of FLAGS from LOOP_TIMING_SHIFT upwards contain a LoopTiming.
LOOP_TIMING_SHIFT: Final = 20
MAX_LOOP_ITERATION: Final = 65535
FLAGS_MASK: Final = (1 << LOOP_TIMING_SHIFT) - 1

# The resource of the UNRECORDED_IO event for a branch that made calls after its run had ended.
OUTLIVED_RESOURCE: Final = "outlived"
_ESCAPED_SLASH: Final = "\N{DIVISION SLASH}"  # "/" separates scope names


class LoopTiming(NamedTuple):
    """When an awaited call or a timer completed, relative to its event loop."""

    yield_count: int = 0  # how often a call that never blocked yielded, as with sleep(0); at most 15
    iteration: int = 0  # the loop iteration, wrapping from MAX_LOOP_ITERATION to 1; 0 if unknown

    @property
    def bits(self) -> int:
        return (self.yield_count | self.iteration << 4) << LOOP_TIMING_SHIFT

    @classmethod
    def from_flags(cls, flags: int) -> Self:
        return cls(flags >> LOOP_TIMING_SHIFT & 15, flags >> LOOP_TIMING_SHIFT + 4)


def copy_to_root(event: Event) -> Event:
    """Return a copy of `event` that belongs to the root (run 0)."""
    event = event.copy()
    event[RUN] = 0
    return event


def format_nested_scope(resource: str) -> str:
    """Return the name of the scope for calls that are made inside a call to `resource`."""
    return f"<in {resource.replace('/', _ESCAPED_SLASH)}>"


def parse_nested_scope(scope_name: str) -> str | None:
    """Return the resource in a name from `format_nested_scope()`, or None for any other scope."""
    return (
        scope_name[4:-1].replace(_ESCAPED_SLASH, "/")
        if scope_name.startswith("<in ") and scope_name.endswith(">")
        else None
    )


class OperationInfo(NamedTuple):
    """The operation that an event belongs to."""

    resource: str
    operation: str
    style: str = "call"  # "call", "get", "set" or "delete"; the last three are attribute access
    parameters: tuple[str, ...] = ()  # a handle method's positional names; the last may be "*rest"
    defaults: tuple[tuple[str, Any], ...] = ()  # scalar defaults; ARGUMENTS omits them

    def pack(self) -> bytes:
        return _pack_fields(self)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(*_unpack_fields(packed))


class EventContext(NamedTuple):
    """The scope and the branch in which an event occurred."""

    scope: str = ""  # names joined by "/", starting with the run's; empty at the root
    attempt: int = 0  # 0 unless set by attempt(n)
    branch: int = 0  # unique in the session
    parent: int = 0  # the branch that spawned it
    path: str = "main"  # the spawn path, such as "main/worker#2"
    argument_hashes: tuple[int, ...] = ()  # checksums of its ancestors' and its own spawn arguments
    duplicate_index: int = 0  # the number of earlier siblings with the same argument_hashes
    has_spawn_order: bool = True  # whether path and duplicate_index follow the spawn order
    is_thread: bool = True  # a thread or an executor job, rather than a task

    def pack(self) -> bytes:
        return _pack_fields(self)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(*_unpack_fields(packed))


def _pack_fields(fields: tuple[object, ...]) -> bytes:
    packed: bytes = msgpack.packb(fields, unicode_errors="surrogatepass", buf_size=256)
    return packed


def _unpack_fields(packed: bytes) -> Any:
    return msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass")
