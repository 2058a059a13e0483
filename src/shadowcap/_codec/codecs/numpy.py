"""Codecs for numpy's arrays and scalars. numpy is used only if the application has loaded it."""

import sys
from collections.abc import Sequence
from typing import Any, Final

from shadowcap._codec import tags
from shadowcap._codec.codecs.stdlib import BuildFunction, EncodingPlan
from shadowcap._codec.introspection import get_class_name, inherits_from
from shadowcap._codec.msgpack_io import MAX_SIZE
from shadowcap._codec.substitutes import DecodeContext
from shadowcap._codec.tags import Tag

# Arrays of these dtype kinds (text and objects) are encoded per item, so that redaction can search them.
_ITEM_KINDS: Final = "OSUT"


def is_numpy_class(cls: type) -> bool:
    name = get_class_name(cls)
    return name == "numpy/ndarray" or (name.startswith("numpy/") and inherits_from(cls, "numpy/generic"))


def get_value_plan(value: Any) -> EncodingPlan:
    if value.dtype.kind in _ITEM_KINDS:
        return tags.ITEM_ARRAY, _split_items
    return tags.NDARRAY, _split_buffer


def _get_shape(value: Any) -> list[int] | None:
    """Return the shape of an array, or None for a scalar."""
    return list(value.shape) if type(value) is sys.modules["numpy"].ndarray else None


def _split_items(value: Any) -> Sequence[object]:
    dtype = "T" if value.dtype.kind == "T" else value.dtype.str
    return dtype, _get_shape(value), sys.modules["numpy"].ravel(value).tolist()


def _split_buffer(value: Any) -> Sequence[object]:
    if value.dtype.hasobject:
        raise TypeError("a structured array holds objects")
    descriptor = sys.modules["numpy"].lib.format.dtype_to_descr(value.dtype)
    return descriptor, _get_shape(value), value.tobytes()


def _apply_shape(flat: Any, shape: list[int] | None) -> object:
    return flat[0] if shape is None else flat.reshape(shape)


def _create_substitute(
    context: DecodeContext, tag: Tag, dtype: object, shape: list[int] | None, data: object
) -> object:
    fields = {"dtype": dtype, "shape": tuple(shape or ()), "data": data}
    return context.create_substitute("numpy/ndarray", fields, tag, dtype, shape, data)


def _build_buffer(context: DecodeContext, descriptor: object, shape: list[int] | None, raw: bytes) -> object:
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return _create_substitute(context, tags.NDARRAY, descriptor, shape, raw)
    return _apply_shape(numpy.frombuffer(raw, numpy.lib.format.descr_to_dtype(descriptor)).copy(), shape)


def _build_items(context: DecodeContext, code: str, shape: list[int] | None, items: list[Any]) -> object:
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return _create_substitute(context, tags.ITEM_ARRAY, code, shape, items)
    dtype = numpy.dtype(str.strip(code))
    if dtype.kind in "SU":
        # A placeholder may be longer than the secret that it replaced.
        max_length = max(map(len, items), default=0)
        dtype = max(dtype, numpy.dtype(f"{dtype.kind}{max_length}"), key=lambda item: item.itemsize)
    if dtype.kind not in _ITEM_KINDS or dtype.itemsize * len(items) > MAX_SIZE:
        raise ValueError(code)
    flat = numpy.empty(len(items), dtype)
    for index, item in enumerate(list.copy(items)):
        flat[index] = item
    return _apply_shape(flat, shape)


BUILDERS: Final[dict[Tag, BuildFunction]] = {tags.NDARRAY: _build_buffer, tags.ITEM_ARRAY: _build_items}
