"""Codecs for pydantic's models, secrets, URLs and validation errors."""

import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Final

from shadowcap._codec import tags
from shadowcap._codec.codecs.objects import is_live_class
from shadowcap._codec.codecs.stdlib import BuildFunction, EncodingPlan
from shadowcap._codec.introspection import get_class_name, get_layout, inherits_from
from shadowcap._codec.secret_names import is_secret_name
from shadowcap._codec.substitutes import DecodeContext
from shadowcap._codec.tags import Tag

_get_attribute = object.__getattribute__
_set_attribute = object.__setattr__


@lru_cache(maxsize=1024)
def is_model_class(cls: type) -> bool:
    bases = ("pydantic.main/BaseModel", "pydantic.v1.main/BaseModel")
    return any(inherits_from(cls, base) for base in bases) and not is_live_class(cls)


def _is_version_1(cls: type) -> bool:
    return "__fields_set__" in get_layout(cls).slots


def _is_secret_class(cls: type) -> bool:
    bases = ("pydantic.types/_SecretBase", "pydantic.types/SecretField", "pydantic.v1.types/SecretField")
    return any(inherits_from(cls, base) for base in bases)


def _is_url_class(cls: type) -> bool:
    return inherits_from(cls, "pydantic.networks/_BaseUrl") or inherits_from(
        cls, "pydantic.networks/_BaseMultiHostUrl"
    )


def get_class_plan(cls: type) -> EncodingPlan | None:
    name = get_class_name(cls)
    if is_model_class(cls):
        return tags.MODEL, partial(_split_model, name, get_layout(cls).transient_names)
    if _is_secret_class(cls):
        # The redactor removes the value because the field is named "secret".
        return tags.SECRET, lambda value: (name, {"secret": _get_attribute(value, "_secret_value")})
    return (tags.URL, partial(_split_url, name)) if _is_url_class(cls) else None


def _split_model(name: str, transient_names: frozenset[str], model: object) -> Sequence[object]:
    fields = _get_attribute(model, "__dict__")
    if not transient_names.isdisjoint(fields):
        fields = {field: value for field, value in fields.items() if field not in transient_names}
    if _is_version_1(type(model)):
        # pydantic 1 stores extra fields in `__dict__`, and private attributes in slots.
        state: dict[str, Any] = get_layout(type(model)).read_state(model)
        fields_set, extra = state.pop("__fields_set__"), None
        private = {field: value for field, value in state.items() if field not in fields} or None
    else:
        fields_set = _get_attribute(model, "__pydantic_fields_set__")
        extra, private = (
            _get_attribute(model, "__pydantic_extra__"),
            _get_attribute(model, "__pydantic_private__"),
        )
    return name, fields, {field: True for field in fields if field not in fields_set}, extra, private


def _build_model(
    context: DecodeContext,
    name: str,
    fields: dict[str, object],
    unset: dict[str, bool],
    extra: dict[str, object] | None,
    private: dict[str, object] | None,
) -> object:
    cls = context.find_class(name, is_model_class)
    if cls is None:
        attributes = fields | extra if extra else fields
        return context.create_substitute(name, attributes, tags.MODEL, name, fields, unset, extra, private)
    model = object.__new__(cls)
    fields_set = set(dict.keys(fields)).difference(dict.keys(unset)).union(dict.keys(extra or {}))
    if _is_version_1(cls):
        get_layout(cls).write_state(
            model, {**fields, **(extra or {}), **(private or {}), "__fields_set__": fields_set}
        )
        return model
    _set_attribute(model, "__dict__", fields)
    _set_attribute(model, "__pydantic_fields_set__", fields_set)
    slots = get_layout(cls).slots  # A RootModel shadows these two slots with class attributes.
    slots["__pydantic_extra__"].__set__(model, extra)
    slots["__pydantic_private__"].__set__(model, private)
    return model


def _build_secret(context: DecodeContext, name: str, fields: dict[str, object]) -> object:
    cls = context.find_class(name, _is_secret_class)
    if cls is None:
        return context.create_substitute(name, fields, tags.SECRET, name, fields)
    secret = object.__new__(cls)
    _set_attribute(secret, "_secret_value", fields["secret"])
    return secret


def _split_url(name: str, url: object) -> Sequence[object]:
    parsed = _get_attribute(url, "_url")
    return name, type(parsed).__name__ == "MultiHostUrl", str(parsed)


def _build_url(context: DecodeContext, name: str, is_multi_host: bool, text: str) -> object:
    cls = context.find_class(name, _is_url_class)
    if cls is None:
        return context.create_substitute(name, {"url": text}, tags.URL, name, is_multi_host, text)
    url, core = object.__new__(cls), sys.modules["pydantic_core"]
    try:
        _set_attribute(url, "_url", (core.MultiHostUrl if is_multi_host else core.Url)(text))
    except ValueError:
        return text  # The entire URL was a secret, and `text` is its placeholder.
    return url


BUILDERS: Final[dict[Tag, BuildFunction]] = {
    tags.MODEL: _build_model,
    tags.SECRET: _build_secret,
    tags.URL: _build_url,
}


# pydantic 2's `ValidationError` is written in Rust and has no attributes, so it needs its own codec.
VALIDATION_ERROR: Final = "pydantic_core._pydantic_core/ValidationError"
DETAILS_FIELD: Final = "__validation__"  # the field that holds the result of `describe_validation_error`

# By exception class, including pydantic 1's: the fields whose content the error's message repeats.
MESSAGE_SOURCE_FIELDS: Final = {
    VALIDATION_ERROR: (DETAILS_FIELD,),
    "pydantic.error_wrappers/ValidationError": ("raw_errors", "_error_cache"),
    "pydantic.v1.error_wrappers/ValidationError": ("raw_errors", "_error_cache"),
}


def describe_validation_error(error: Any) -> dict[str, object]:
    hides_input = "input_value=" not in str(error)
    entries = []
    for entry in error.errors(include_url=False):
        # The input is stored under its field's name, by which redaction recognises a secret.
        names = [part for part in entry["loc"] if type(part) is str] or ["input"]
        name = next(filter(is_secret_name, names), names[-1])
        entries.append(entry | {"input": {name: None if hides_input else entry["input"]}})
    return {"title": error.title, "hides_input": hides_input, "errors": entries}


def build_validation_error(cls: Any, details: dict[str, Any], fields: dict[str, Any]) -> BaseException:
    entries = [_build_error_entry(cls, entry) for entry in details["errors"]]
    error: BaseException = cls.from_exception_data(
        details["title"], entries, hide_input=details["hides_input"]
    )
    error.__cause__ = fields.pop("__cause__", None)
    vars(error).update({name: value for name, value in fields.items() if name != "args"})
    return error


def _build_error_entry(cls: Any, recorded: dict[str, Any]) -> dict[str, object]:
    (value,) = recorded["input"].values()
    entry = recorded | {"input": value}
    try:
        if cls.from_exception_data("", [entry]).errors()[0]["msg"] == entry["msg"]:
            return entry
    except (KeyError, TypeError):
        pass  # The application defined this error type.
    custom_type = sys.modules["pydantic_core"].PydanticCustomError(
        entry["type"], entry["msg"], entry.get("ctx")
    )
    return entry | {"type": custom_type}
