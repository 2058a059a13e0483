"""Handles: live objects that calls return, and the references that represent them in a journal."""

from contextvars import copy_context

from shadowcap._codec.encoder import encode
from shadowcap._codec.substitutes import Reference
from shadowcap._journal.format.events import CANCELLED, RAISED
from shadowcap._ports.operation_spec import CLOSE_METHODS, OperationTable, PortTarget
from shadowcap._runtime.context import SuppressedContext, current_context
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.operation import NO_LIVE_OBJECT, CallTarget, Operation

SELF_REFERENCE = Reference("self", ())
ROOT_REFERENCE = Reference("root", ())


def pack_reference(reference: Reference) -> bytes:
    return encode(object(), lambda _: reference)[0]


class Handle(PortTarget):
    """A target that a call returned. Its `number` is unique in the session, and keys every call on it.

    A handle that a shared call returned, such as a pooled connection, is keyed by `pool_id` instead, which is
    a checksum of that call. The handles of one pool are interchangeable, across processes and sessions.

    Attributes:
        own_key: The key by `number`, which shared calls use even on a pooled handle.
        creation_site: The run number and the packed event context of the call that returned the handle.
        shared_call_positions: On replay, the read position in each of the handle's shared calls.
    """

    __slots__ = ("creation_site", "number", "own_key", "pool_id", "reference", "shared_call_positions")
    owner: Engine

    def __init__(
        self,
        engine: Engine,
        parent: CallTarget,
        number: int,
        operations: OperationTable,
        live_object: object,
        pool_id: int = 0,
    ) -> None:
        super().__init__(operations, live_object)
        self.owner = engine
        self.root = parent.root or parent
        self.number = number
        self.reference = Reference("handle", (number, operations.cls.__qualname__))
        self.key = self.own_key = pack_reference(self.reference)
        self.pool_id = pool_id
        if pool_id:
            self.reference = Reference("pooled", (pool_id, operations.cls.__qualname__))
            self.key = pack_reference(self.reference)
        self.creation_site: tuple[int, bytes] = (0, b"")
        self.shared_call_positions: dict[object, int] = {}

    def build_definition(self, is_new: bool) -> Reference:
        """Return a reference from which a replay can build the proxy without loading the object's class."""
        cls, protocols = self.operations.cls, " ".join(self.operations.protocols)
        fields = self.number, cls.__qualname__, cls.__module__, protocols, is_new
        return Reference("handle", (*fields, self.pool_id) if self.pool_id else fields)

    def __del__(self) -> None:
        if self.owner.is_closed:
            return
        if self.is_reading:
            self.owner.on_handle_drop(self)
        # The object's finalizer, such as a generator's `finally`, is port code and must not be recorded.
        # Garbage collection can interrupt a change to the context, so a copy of the context is used.
        copy_context().run(self._release_live_object)

    def _release_live_object(self) -> None:
        current_context.set(SuppressedContext(self.owner))
        self.live_object = NO_LIVE_OBJECT


def get_stream_end_reason(operation: Operation, flags: int, outcome: object) -> str | None:
    """Return how the call ended its stream, or None if it did not."""
    if flags & CANCELLED:
        return "cancelled"
    if flags & RAISED:
        return "exhausted" if isinstance(outcome, StopIteration | StopAsyncIteration) else "failed"
    return "closed" if operation.name in CLOSE_METHODS else None
