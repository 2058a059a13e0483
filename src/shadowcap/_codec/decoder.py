"""Rebuilds values from msgpack payloads."""

from collections.abc import Callable
from typing import Any, Final

import msgpack

from shadowcap._codec import tags
from shadowcap._codec.codecs.plain_objects import BACK_REFERENCE_KIND, allocate_object, has_evaluated_object
from shadowcap._codec.msgpack_io import SMALL_PAYLOAD_BYTES, TAG_BYTE, unpack_tree, unpack_with
from shadowcap._codec.registry import BUILDERS
from shadowcap._codec.substitutes import DecodeContext, ErrorFactory, Reference
from shadowcap._codec.tags import Tag
from shadowcap._errors import JournalError
from shadowcap._interrupts import reraise_interrupt

ReferenceResolver = Callable[[Reference], object]

_unpackb: Final = msgpack.unpackb


def decode(
    data: bytes,
    resolve: ReferenceResolver | None = None,
    substituted_names: list[str] | None = None,
    create_error: ErrorFactory | None = None,
) -> Any:
    """Return a new value built from the payload `data`, or raise JournalError if that is malformed.

    Args:
        data: A payload that `encode` produced.
        resolve: Returns the live object for a `Reference`. By default the reference itself is kept.
        substituted_names: Receives the name of each class that had to be substituted.
        create_error: Called by a substitute when the program uses something that was not recorded.
    """
    if len(data) <= SMALL_PAYLOAD_BYTES and TAG_BYTE not in data:
        try:
            return _unpackb(data, max_ext_len=0)
        except Exception as error:
            # The general path distinguishes non-string keys, surrogates and corruption.
            reraise_interrupt(error)
    decoder = _ValueDecoder(substituted_names, create_error)
    decoder.resolve, decoder.unchecked_data = resolve, data
    return unpack_with(data, decoder.build_value)


class _ValueDecoder(DecodeContext):
    """The msgpack list hook that rebuilds the tagged values of one payload."""

    __slots__ = ("resolve", "unchecked_data")
    resolve: ReferenceResolver | None
    unchecked_data: bytes | None

    def build_value(self, items: list[Any]) -> object:
        if not items or type(items[0]) is not Tag:
            return items
        tag = items[0]
        if tag is tags.TUPLE:
            return tuple(items[1:])
        if tag is tags.REFERENCE:
            _, kind, fields = items
            if kind == BACK_REFERENCE_KIND:
                self._check_objects()
                return allocate_object(self, *fields)
            reference = Reference(kind, tuple(list.copy(fields)))
            return reference if self.resolve is None else self.resolve(reference)
        if tag is tags.OBJECT:
            self._check_objects()
        items[0] = self
        return BUILDERS[tag](*items)

    def _check_objects(self) -> None:
        """Validate the entire payload once, before its first plain object is created."""
        data, self.unchecked_data = self.unchecked_data, None
        if data is not None and has_evaluated_object(unpack_tree(data)):
            raise JournalError(
                "a recorded value has a plain object as a set member, a dict key or a builder's operand"
            )
