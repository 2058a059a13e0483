"""Selects the codec for a class, and holds the codecs that users register."""

from collections.abc import Callable
from typing import Any, Final, TypeVar

from shadowcap._codec import tags
from shadowcap._codec.codecs import (
    datetime,
    exceptions,
    numpy,
    objects,
    plain_objects,
    protobuf,
    pydantic,
    stdlib,
)
from shadowcap._codec.codecs.stdlib import BuildFunction, EncodingPlan
from shadowcap._codec.introspection import (
    defines_attribute,
    get_class_name,
    get_namespace,
    register_encoded_class,
)
from shadowcap._codec.msgpack_io import SCALAR_TYPES
from shadowcap._codec.substitutes import DecodeContext, Opaque, Reference, Substitute
from shadowcap._codec.tags import Tag

T = TypeVar("T")

CUSTOM_ENCODERS: Final[dict[type, Callable[[Any], tuple[str, object]]]] = {}
CUSTOM_DECODERS: Final[dict[str, Callable[[Any], object]]] = {}


def register_codec(
    cls: type[T], encode: Callable[[T], object], decode: Callable[[Any], T], *, name: str | None = None
) -> None:
    """Register how to record and rebuild instances of a class.

    A later registration for the same class or name replaces the earlier one.

    Args:
        cls: The class. The codec does not apply to its subclasses.
        encode: Returns recordable data for an instance. If it raises, the instance is recorded as opaque.
        decode: Rebuilds an instance from that data, in which placeholders have replaced any secrets.
        name: The type's name in journals; by default "module/qualname". Pass one so that existing
            journals remain readable if the class is moved or renamed.

    Raises:
        TypeError: `cls` is not a class, or `encode` or `decode` is not callable.
        ValueError: `cls` is NoneType, bool, int, float, str, bytes, list, dict or tuple.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise TypeError("register_codec takes a class and two functions")
    if cls in SCALAR_TYPES or cls in (list, dict, tuple):
        raise ValueError(f"{cls.__name__} is plain data and cannot have a codec; register a subclass")
    type_name = name or f"{cls.__module__}/{cls.__qualname__}"
    CUSTOM_DECODERS[type_name] = decode
    CUSTOM_ENCODERS[cls] = lambda value: (type_name, encode(value))


PlanFactory = Callable[[Any], EncodingPlan | None]

_MAX_CACHED_PLANS: Final = 2048  # Some programs create an unbounded number of classes.
_LIVE_ATTRIBUTE: Final = "__shadowcap_live__"

_plans_by_class_name: Final[dict[str, EncodingPlan | PlanFactory]] = {
    **stdlib.PARSER_PLANS,
    **stdlib.PLANS,
    **datetime.PLANS,
    **plain_objects.PLANS,
    get_class_name(Reference): (tags.REFERENCE, lambda reference: (reference.kind, list(reference.fields))),
    get_class_name(Opaque): (tags.OPAQUE, lambda opaque: (opaque.description,)),
}
# By class: one plan for all instances, a factory of per-instance plans, or None if it has no codec.
_plan_cache: Final[dict[type, EncodingPlan | PlanFactory | None]] = {}


def get_encoding_plan(value: object) -> EncodingPlan | None:
    """Return the tag and the split function for a non-primitive `value`, or None if it has no codec."""
    cls = type(value)
    if cls in CUSTOM_ENCODERS and not defines_attribute(cls, _LIVE_ATTRIBUTE):
        return tags.CUSTOM, CUSTOM_ENCODERS[cls]
    try:
        plan = _plan_cache[cls]
    except KeyError:
        if len(_plan_cache) >= _MAX_CACHED_PLANS:
            _plan_cache.clear()
        plan = _plan_cache[cls] = _find_class_plan(cls)
    # A class can become a port after its plan was cached.
    if plan is None or _LIVE_ATTRIBUTE in get_namespace(cls):
        return None
    return plan if isinstance(plan, tuple) else plan(value)


def _find_class_plan(cls: type) -> EncodingPlan | PlanFactory | None:
    if defines_attribute(cls, _LIVE_ATTRIBUTE):
        return None
    if issubclass(cls, Substitute):
        return _get_substitute_plan
    if cls is memoryview:
        return stdlib.get_memoryview_plan
    if issubclass(cls, type):
        return tags.CLASS, _split_class
    if numpy.is_numpy_class(cls):
        return numpy.get_value_plan
    return _plans_by_class_name.get(get_class_name(cls)) or _find_user_class_plan(cls)


def _find_user_class_plan(cls: type) -> EncodingPlan | None:
    if issubclass(cls, BaseException):
        plan: EncodingPlan | None = exceptions.get_class_plan(cls)
    else:
        plan = pydantic.get_class_plan(cls) or protobuf.get_class_plan(cls) or objects.get_class_plan(cls)
    if plan is not None:
        register_encoded_class(cls)
    return plan


def _split_class(cls: type) -> tuple[str]:
    register_encoded_class(cls)
    return (get_class_name(cls),)


def _get_substitute_plan(substitute: Substitute) -> EncodingPlan:
    tag, parts = substitute.__shadowcap_recorded__
    return tag, lambda _: parts


def _build_custom(context: DecodeContext, name: str, state: object) -> object:
    if decode := CUSTOM_DECODERS.get(name, stdlib.PARSER_DECODERS.get(name)):
        return decode(state)
    fields = state if type(state) is dict else {"value": state}
    return context.create_substitute(name, fields, tags.CUSTOM, name, state)


BUILDERS: Final[dict[Tag, BuildFunction]] = {
    **stdlib.BUILDERS,
    **datetime.BUILDERS,
    **objects.BUILDERS,
    **plain_objects.BUILDERS,
    **exceptions.BUILDERS,
    **pydantic.BUILDERS,
    **protobuf.BUILDERS,
    **numpy.BUILDERS,
    tags.CUSTOM: _build_custom,
    tags.OPAQUE: lambda _, description: Opaque(description),
}
