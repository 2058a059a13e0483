"""Estimates a value's encoded size, so that a limit applies before memory and time are spent."""

import sys
from array import array
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Final

from shadowcap._codec import tags
from shadowcap._codec.codecs.numpy import is_numpy_class
from shadowcap._codec.codecs.stdlib import ELEMENT_CLASS_NAMES, estimate_element_size
from shadowcap._codec.introspection import get_class_name
from shadowcap._codec.msgpack_io import MAX_SIZE, pack_tree
from shadowcap._interrupts import ContextOverride
from shadowcap._native import lib

TOO_DEEP: Final = sys.maxsize
OVERSIZED: Final = pack_tree([tags.OPAQUE.marker, "a value above max_payload_size"])

_SIZED_TYPES: Final[tuple[Any, ...]] = (
    *(str, bytes, bytearray, list, tuple, dict, set, frozenset, deque),
    *(MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
)

size_limit: Final[ContextVar[int]] = ContextVar("shadowcap size limit")

if TYPE_CHECKING:

    def estimate_size(limit: int, /, *values: object) -> int:
        """Return a lower bound of the packed size, `limit + 1` if that exceeds `limit`, or TOO_DEEP.

        Only exact lists, tuples and dicts are traversed. Every other object counts as one byte.
        """


if lib.sc_size_export(__name__.encode()):
    raise ImportError("shadowcap's native estimate_size function could not be created")


class OversizedPayload(bytes):
    """Equals OVERSIZED. `sample` is a packed prefix of the value, from which its secrets are registered."""

    sample: bytes


def limit_size(max_size: int) -> ContextOverride:
    """Return a context manager in which `encode` returns an `OversizedPayload` above `max_size` bytes."""
    return ContextOverride(size_limit, max_size)


def exceeds_limit(value: object) -> bool:
    """Return whether the lists, tuples, dicts and strings in `value` exceed the limit set by `limit_size`."""
    limit = size_limit.get(MAX_SIZE)
    return limit < MAX_SIZE and limit < estimate_size(limit, value) < TOO_DEEP


def get_shallow_size(value: object) -> int:
    """Return a lower bound of the packed size of a collection or buffer that its codec would copy."""
    cls: type = type(value)
    get_size = _find_size_function(cls)
    return 0 if get_size is None else get_size(value)


@lru_cache(2048)
def _find_size_function(cls: type) -> Callable[[Any], int] | None:
    if cls is memoryview or cls is array:
        return lambda value: memoryview(value).nbytes
    if is_numpy_class(cls):
        return lambda value: int(value.size if value.dtype.kind in "OSUT" else value.nbytes)
    if get_class_name(cls) in ELEMENT_CLASS_NAMES:
        return lambda value: estimate_element_size(value, size_limit.get(MAX_SIZE))
    return next((base.__len__ for base in _SIZED_TYPES if issubclass(cls, base)), None)
