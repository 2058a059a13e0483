"""Serializes a call's arguments, identically for recording and for replay."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from shadowcap._codec import tags
from shadowcap._codec.codecs.plain_objects import get_returned_object_plan
from shadowcap._codec.codecs.stdlib import EncodingPlan
from shadowcap._codec.encoder import encode
from shadowcap._codec.field_paths import FieldPaths
from shadowcap._codec.msgpack_io import PACKER_POOL, SCALAR_TYPES, TaggedNode, create_packer, unpack_tree
from shadowcap._codec.placeholders import has_wildcard
from shadowcap._codec.substitutes import Reference
from shadowcap._interrupts import reraise_interrupt
from shadowcap._journal.format.events import ARGUMENTS_OPAQUE, HAS_INPUT_STREAM
from shadowcap._ports.class_port import InstanceTarget, get_port_target
from shadowcap._ports.handles import Handle, pack_reference
from shadowcap._ports.input_streams import is_stream
from shadowcap._ports.operation_spec import PortTarget
from shadowcap._ports.proxy import PortProxy
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.engine import Engine, Keywords, Positionals
from shadowcap._runtime.operation import NO_LIVE_OBJECT, CallTarget, Operation, SerializedValue

_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType, MethodType, partial)
_RETURN_KEY = encode({"return": None})[0][:-1]


def pack_scalars(operation: Operation, args: Positionals, kwargs: Keywords) -> bytes | None:
    """Pack the arguments if all are scalars. Return None if they need an `ArgumentSnapshot`."""
    for value in args:
        if type(value) not in SCALAR_TYPES:
            return value.packed if type(value) is SerializedValue else None
    if kwargs:
        for value in kwargs.values():
            if type(value) not in SCALAR_TYPES:
                return None
    try:
        packer = PACKER_POOL.pop() if PACKER_POOL else create_packer()
        packed: bytes = packer.pack(operation.bind_arguments(args, kwargs))
    except Exception as error:  # a huge integer or a lone surrogate
        reraise_interrupt(error)
        return None
    if len(packed) < 65536:  # a packer keeps its largest buffer
        PACKER_POOL.append(packer)
    return packed


class ArgumentSnapshot:
    """The arguments before the call, and the handles, streams and callbacks among them."""

    __slots__ = ("arguments", "callbacks", "context", "flags", "handles", "packed", "passed_args", "streams")

    def __init__(
        self, context: CallContext, operation: Operation, args: Positionals, kwargs: Keywords
    ) -> None:
        self.context = context
        self.passed_args = args
        self.callbacks: list[str] = []
        self.handles: dict[int, object] = {}  # the live object of each handle, by the id of its proxy
        self.streams: dict[int, tuple[object, Reference]] = {}
        self.arguments = operation.bind_arguments(args, kwargs)
        key_arguments = (
            self.arguments
            if operation.keys_as_passed
            else _get_key_arguments(operation, args, self.arguments)
        )
        self.packed, opaque = encode(key_arguments, self.get_reference)
        self.flags = (ARGUMENTS_OPAQUE if opaque else 0) | (HAS_INPUT_STREAM if self.streams else 0)

    def get_reference(self, value: Any) -> Reference | EncodingPlan | None:
        """Return how the encoder represents `value`, which is not data, or None if it is opaque."""
        value_type: Any = type(value)
        if issubclass(value_type, PortProxy):
            target = value._shadowcap_
            if isinstance(target, Handle) and target.live_object is not NO_LIVE_OBJECT:
                self.handles[id(value)] = target.live_object
        if (port_reference := get_port_reference(self.context.engine, value)) is not None:
            return (
                _add_constructor_arguments(self.context.engine, value, port_reference)
                if isinstance(port_reference, Reference)
                else port_reference
            )
        if issubclass(value_type, _FUNCTION_TYPES):
            self.callbacks.append(str(getattr(value, "__qualname__", "a partial")))
            return Reference("callback", ())
        if is_stream(value_type):
            if id(value) not in self.streams:
                self.streams[id(value)] = (
                    value,
                    Reference("stream", (self.context.branch.next_index(HAS_INPUT_STREAM),)),
                )
            return self.streams[id(value)][1]
        return None


def _add_constructor_arguments(engine: Engine, value: object, reference: Reference) -> Reference:
    """Extend `reference` with the scalar constructor arguments that identify a port class instance."""
    target = get_port_target(value)
    if not isinstance(target, InstanceTarget) or target.constructor_arguments is None:
        return reference
    constructor_arguments = unpack_tree(pack_target(engine, target))
    # A reference is compared as a unit, so it must not contain wildcards or ignored arguments.
    identifying_arguments = [
        (name, item)
        for name, item in (constructor_arguments.items() if type(constructor_arguments) is dict else ())
        if type(item) in SCALAR_TYPES
        and not has_wildcard(encode(item)[0])
        and f"self.{name}" not in target.ignore
    ]
    return Reference(reference.kind, (*reference.fields, *chain(*sorted(identifying_arguments))))


def _get_key_arguments(
    operation: Operation, args: Positionals, arguments: dict[str, object]
) -> dict[str, object]:
    """Return the arguments that key an `__exit__` or `readinto` call."""
    if operation.name in ("__exit__", "__aexit__") and len(args) == 3:
        return {"raised": args[0] and args[0].__name__}
    # The initial content of an output buffer is arbitrary, so only its size counts.
    return {name: _describe_buffer(value) for name, value in arguments.items()}


def _describe_buffer(value: Any) -> object:
    try:
        with memoryview(value) as view:
            return value if view.readonly else f"a buffer of {view.nbytes} bytes"
    except (TypeError, ValueError):
        return value


def get_port_reference(engine: Engine, value: object) -> Reference | EncodingPlan | None:
    """Return the reference for a port or a handle, or the plan for a plain object that a port returned."""
    target = get_port_target(value)
    if target is None:
        return get_returned_object_plan(value)
    if isinstance(target, Handle):
        return target.reference if target.owner is engine or target.pool_id else None
    return Reference("port", (target.operations.port.resource,))


def pack_target(engine: Engine, target: CallTarget) -> bytes:
    """Return the redacted key of a `target` that `engine` did not create."""
    if isinstance(target, Handle) and target.pool_id:
        return target.key
    if not isinstance(target, InstanceTarget):
        assert isinstance(target, PortTarget)
        return pack_reference(Reference("earlier handle", (target.operations.cls.__qualname__,)))
    secret = FieldPaths(target.secret) if target.secret else None
    return engine.redactor.redact_sent(target.constructor_arguments or encode(None)[0], secret)


def redact_result(redact: Callable[..., bytes], operation: Operation, packed: bytes) -> bytes:
    """Apply `redact` to the `packed` result, with the "return" secret paths of `operation`."""
    is_bare_secret = operation.returns_secret and _lacks_field_names(unpack_tree(packed))
    if not (operation.has_secret_result or is_bare_secret):
        return redact(packed)
    paths = FieldPaths(["return"]) if is_bare_secret else operation.secret
    redacted = redact(_RETURN_KEY + packed, paths)[len(_RETURN_KEY) :]
    return packed if redacted == packed else redacted


def _lacks_field_names(result: object) -> bool:
    """Return whether `result` has no public field names to locate a secret by, as a string or an object."""
    return type(result) in (str, bytes) or (type(result) is TaggedNode and result.tag is tags.OBJECT)


def pack_entry_arguments(
    engine: Engine, operation: Operation, args: Positionals, kwargs: Keywords
) -> tuple[bytes, bool]:
    """Pack an entry point's arguments without `self` or `cls`. Return them, and whether they are opaque."""
    arguments = dict(operation.bind_arguments(args, kwargs))
    if operation.positional_names[:1] in (("self",), ("cls",)):
        arguments.pop(operation.positional_names[0], None)
    return encode(arguments, partial(get_port_reference, engine))
