"""The codec for protobuf messages. Fields are encoded by name, so field paths and secret names apply."""

import sys
from collections.abc import Sequence
from typing import Any, Final

from shadowcap._codec import tags
from shadowcap._codec.codecs.stdlib import BuildFunction, EncodingPlan
from shadowcap._codec.introspection import inherits_from, iter_subclasses
from shadowcap._codec.msgpack_io import SCALAR_TYPES
from shadowcap._codec.placeholders import PLACEHOLDER_INTS
from shadowcap._codec.substitutes import DecodeContext
from shadowcap._codec.tags import Tag
from shadowcap._lazy import import_cached

_ANY_TYPE_NAME: Final = "google.protobuf.Any"


def is_message_class(cls: type) -> bool:
    return inherits_from(cls, "google.protobuf.message/Message")


def get_class_plan(cls: type) -> EncodingPlan | None:
    return (tags.MESSAGE, _split_message) if is_message_class(cls) else None


def _split_message(message: Any) -> Sequence[object]:
    set_fields = message.ListFields()
    fields = {
        field.name: _convert_field_value(value) for field, value in set_fields if not field.is_extension
    }
    if message.DESCRIPTOR.full_name == _ANY_TYPE_NAME and (inner := _unpack_any(message)) is not None:
        fields["value"] = inner
    has_remainder = len(fields) < len(set_fields) or len(_get_unknown_fields(message))
    return message.DESCRIPTOR.full_name, fields, _serialize_without(message, fields) if has_remainder else b""


def _unpack_any(any_message: Any) -> object:
    """Return the message inside a `google.protobuf.Any`, or None if its type is not loaded."""
    cls: Any = _find_registered_class(any_message.type_url.rpartition("/")[2])
    try:
        return None if cls is None else cls.FromString(any_message.value)
    except import_cached("google.protobuf.message").DecodeError:
        return None


def _get_unknown_fields(message: object) -> Any:
    return import_cached("google.protobuf.unknown_fields").UnknownFieldSet(message)


def _convert_field_value(value: Any) -> object:
    if type(value) in SCALAR_TYPES or hasattr(type(value), "ListFields"):
        return value
    return dict(sorted(value.items())) if hasattr(value, "items") else list(value)


def _serialize_without(message: Any, fields: dict[str, object]) -> bytes:
    """Serialize what `fields` does not cover: extensions and unknown fields."""
    remainder = type(message)()
    remainder.CopyFrom(message)
    for name in fields:
        remainder.ClearField(name)
    serialized: bytes = remainder.SerializePartialToString(deterministic=True)
    return serialized


def _find_loaded_class(full_name: str) -> type | None:
    if "google.protobuf.message" not in sys.modules:
        return None
    classes: list[Any] = list(iter_subclasses(sys.modules["google.protobuf.message"].Message))
    matches = [cls for cls in classes if getattr(cls.DESCRIPTOR, "full_name", None) == full_name]
    return matches[0] if len(matches) == 1 else None


def _resolve_class(context: DecodeContext, full_name: str) -> type | None:
    if full_name not in context.classes:
        context.classes[full_name] = _find_registered_class(full_name) or _find_loaded_class(full_name)
    cls: type | None = context.find_class(full_name, is_message_class)
    return cls


def _find_registered_class(full_name: str) -> type | None:
    pool_module = sys.modules.get("google.protobuf.descriptor_pool")
    try:
        descriptor = pool_module and pool_module.Default().FindMessageTypeByName(full_name)
    except KeyError:
        return None
    return getattr(descriptor, "_concrete_class", None)


def _build_message(
    context: DecodeContext, full_name: str, fields: dict[str, Any], remainder: bytes
) -> object:
    cls = _resolve_class(context, full_name)
    if full_name == _ANY_TYPE_NAME and is_message_class(type(inner := fields.get("value", b""))):
        fields = fields | {"value": inner.SerializePartialToString(deterministic=True)}
    message = None if cls is None else _create_message(cls, fields, remainder)
    if cls is not None and message is None:
        message = _create_message(
            cls, {name: _narrow_placeholder(value) for name, value in fields.items()}, remainder
        )
    if message is None:
        return context.create_substitute(full_name, fields, tags.MESSAGE, full_name, fields, remainder)
    return message


def _narrow_placeholder(value: object) -> object:
    """Reduce an integer placeholder to its sequence number, which fits a 32-bit field."""
    return value % 10**9 if type(value) is int and value in PLACEHOLDER_INTS else value


def _create_message(cls: type, fields: dict[str, object], remainder: bytes) -> object:
    """Return None if `fields` no longer match the message's schema."""
    try:
        message = cls(**fields)
        message.MergeFromString(remainder)
    except (TypeError, ValueError, import_cached("google.protobuf.message").DecodeError):
        return None
    return message


BUILDERS: Final[dict[Tag, BuildFunction]] = {tags.MESSAGE: _build_message}
