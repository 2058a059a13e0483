"""The codec for exceptions, which are rebuilt without their constructors."""

from abc import ABCMeta
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Final

from shadowcap._codec import tags
from shadowcap._codec.codecs import pydantic
from shadowcap._codec.codecs.stdlib import BuildFunction, EncodingPlan
from shadowcap._codec.introspection import (
    SUBSTITUTE_ATTRIBUTE,
    find_class,
    format_class_name,
    get_class_attribute,
    get_class_name,
    get_layout,
    get_mro,
    get_namespace,
    get_native_base,
)
from shadowcap._codec.sizes import exceeds_limit
from shadowcap._codec.substitutes import DecodeContext, create_substitute_class
from shadowcap._codec.tags import Tag
from shadowcap._cpython import TPFLAGS_BASETYPE
from shadowcap._interrupts import reraise_interrupt

MESSAGE_FIELD: Final = "__str__"  # holds str(error) if that differs from the only argument

_ARGS_DESCRIPTOR: Final = vars(BaseException)["args"]
_CAUSE_DESCRIPTOR: Final = vars(BaseException)["__cause__"]


def get_class_plan(cls: type) -> EncodingPlan:
    name = get_class_name(cls)
    bases = [get_class_name(base) for base in get_mro(cls)[1:] if issubclass(base, BaseException)]
    bases = [base for base in bases if base != name]
    return tags.EXCEPTION, lambda error: (name, bases, _read_fields(error))


def _read_fields(error: BaseException) -> dict[str, object]:
    cls, args = type(error), _ARGS_DESCRIPTOR.__get__(error)
    layout = get_layout(cls)
    fields = {"args": list(args)} | {
        name: value
        for name, value in layout.read_state(error).items()
        if not _is_omitted(layout.slots.get(name), value)
    }
    if issubclass(cls, BaseExceptionGroup) and _has_redundant_args(args, fields):
        del fields["args"]
    if issubclass(cls, BlockingIOError) and hasattr(error, "characters_written"):
        fields["characters_written"] = error.characters_written
    if (cause := _CAUSE_DESCRIPTOR.__get__(error)) is not None:
        fields["__cause__"] = cause
    if get_class_name(cls) == pydantic.VALIDATION_ERROR:
        fields[pydantic.DETAILS_FIELD] = pydantic.describe_validation_error(error)
    text = None if exceeds_limit(fields) else _get_message(error)  # The text may repeat a huge argument.
    if text is not None and not _is_default_message(args, text):
        fields[MESSAGE_FIELD] = text
    return fields


def _is_omitted(slot: Any, value: object) -> bool:
    """Return whether to skip the attribute that the member descriptor `slot` stores."""
    # The members of psycopg2's exceptions are read-only, and its adapter records their values.
    if slot is not None and slot.__objclass__.__module__ == "psycopg2":
        return value is None or slot.__name__ == "cursor"
    if slot is None or slot.__objclass__.__module__ != "builtins":
        return False
    # An unset C member reads as None, and setting it to None would change str(error).
    return value is None or slot is vars(AttributeError)["obj"]


def _has_redundant_args(args: tuple[object, ...], fields: dict[str, Any]) -> bool:
    """Return whether an exception group's `args` only repeat its `message` and `exceptions`."""
    if len(args) != 2 or args[0] is not fields["message"] or type(args[1]) is not list:
        return False
    return list(map(id, args[1])) == list(map(id, fields["exceptions"]))


def _get_message(error: BaseException) -> str | None:
    try:
        return str.__str__(str(error))
    except Exception as failure:
        reraise_interrupt(failure)
        return None


def _is_default_message(args: tuple[object, ...] | list[object], text: str) -> bool:
    """Return whether `BaseException.__str__` would produce `text` from `args`."""
    return (len(args) == 1 and type(args[0]) is str and args[0] == text) or not (args or text)


def _is_exception_class(cls: type) -> bool:
    return issubclass(cls, BaseException)


def _build_exception(
    context: DecodeContext, name: str, bases: list[str], fields: dict[str, Any]
) -> BaseException:
    text = dict.pop(fields, MESSAGE_FIELD, None)
    cls = context.find_class(name, _is_exception_class)
    details = dict.pop(fields, pydantic.DETAILS_FIELD, None) if name == pydantic.VALIDATION_ERROR else None
    if cls is not None and details is not None:
        return pydantic.build_validation_error(cls, details, fields)
    error = None if cls is None else _create_instance(cls, fields)
    # With every attribute restored, str(error) is as recorded. Only a stub can change it.
    if error is not None and (text is None or not context.has_stubs or _get_message(error) == text):
        return error
    context.report_substitution(name)
    if error is not None and not _is_safe_to_subclass(cls):
        return error  # Matching `except` clauses matters more than the exact message.
    for base in _iter_candidate_bases(context, [name, *bases]):
        error = _create_instance(_create_exception_substitute(name, base), fields)
        if error is not None:
            if text is not None:
                vars(error)[MESSAGE_FIELD] = text
            return error
    raise ValueError(f"{name} has no base class that can be built")


def find_lost_class(error: BaseException) -> str | None:
    """Return the name of a loaded class that `error`, or a group member, replaces but does not inherit."""
    if isinstance(error, BaseExceptionGroup) and (
        lost := next(filter(None, map(find_lost_class, error.exceptions)), None)
    ):
        return lost
    name = get_namespace(type(error)).get(SUBSTITUTE_ATTRIBUTE)
    cls = None if name is None else find_class(*name.split("/", 1))
    return format_class_name(name) if cls is not None and cls not in get_mro(type(error)) else None


def _iter_candidate_bases(context: DecodeContext, names: list[str]) -> Iterator[type]:
    for name in names:
        cls = context.find_class(name, _is_exception_class)
        if cls is not None and _is_safe_to_subclass(cls):
            yield cls
    yield Exception


def _is_safe_to_subclass(cls: type) -> bool:
    """Return whether `cls` can be subclassed without running a metaclass or `__init_subclass__` hook."""
    is_final = not type.__dict__["__flags__"].__get__(cls) & TPFLAGS_BASETYPE
    has_hook = get_class_attribute(cls, "__init_subclass__") is not get_namespace(object)["__init_subclass__"]
    return type(cls) in (type, ABCMeta) and not is_final and not has_hook


@lru_cache(maxsize=1024)
def _create_exception_substitute(name: str, base: type) -> type:
    cls: type = create_substitute_class(name, base)
    type.__setattr__(cls, "__str__", _get_recorded_message)
    return cls


def _get_recorded_message(error: BaseException) -> str:
    text: str = vars(error).get(MESSAGE_FIELD, BaseException.__str__(error))
    return text


def _create_instance(cls: type, recorded: dict[str, Any]) -> BaseException | None:
    """Create an instance without `__init__`. Return None if a native class rejects the `recorded` fields."""
    fields = dict(recorded)
    try:
        is_group = issubclass(cls, BaseExceptionGroup)
        members = (fields.pop("message"), list(fields.pop("exceptions"))) if is_group else ()
        error: BaseException = get_native_base(cls).__new__(cls, *members)
        if type(args := fields.pop("args", None)) is list:
            _ARGS_DESCRIPTOR.__set__(error, args)
        if issubclass(type(cause := fields.pop("__cause__", None)), BaseException):
            _CAUSE_DESCRIPTOR.__set__(error, cause)
        if issubclass(cls, BlockingIOError) and "characters_written" in fields:
            vars(OSError)["characters_written"].__set__(error, fields.pop("characters_written"))
        _write_fields(error, fields)
    except (TypeError, AttributeError, KeyError):
        return None
    return error


def _write_fields(error: BaseException, fields: dict[str, object]) -> None:
    cls = type(error)
    for name, value in fields.items():
        try:
            get_layout(cls).write_state(error, {name: value})
        except AttributeError:
            if SUBSTITUTE_ATTRIBUTE not in get_namespace(cls):
                raise
            type.__setattr__(cls, name, None)  # Shadow the native class's read-only member.
            vars(error)[name] = value


def _build_stub(context: DecodeContext, name: str) -> object:
    context.has_stubs = True
    stub = context.create_substitute(name, {}, tags.STUB, name)
    context.guard_attributes(
        stub, "an exception's attribute is recorded only if it is data; use register_codec for its class"
    )
    return stub


BUILDERS: Final[dict[Tag, BuildFunction]] = {tags.EXCEPTION: _build_exception, tags.STUB: _build_stub}
