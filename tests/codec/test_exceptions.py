"""Exceptions keep their class, arguments, attributes, cause and text."""

import io
import json
import sqlite3
import subprocess
import urllib.error

import pydantic
import pydantic_core
import pytest

from shadowcap._codec.comparison import get_comparison_key
from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.json_codec import from_json
from shadowcap._codec.msgpack_io import unpack_tree


class Declined(KeyError):
    __slots__ = ("slot",)

    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code = self.slot = code


class HookedError(Exception):
    def __init_subclass__(cls):
        raise AssertionError("a hook ran")


class Connection:
    pass


def catch_exception(action):
    with pytest.raises(Exception) as caught:
        action()
    return caught.value


def round_trip(error, substituted_names=None):
    data, opaque = encode(error, lambda _: pytest.fail("create_reference was called"))
    assert not opaque
    return decode(data, substituted_names=substituted_names)


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (ValueError(), ""),
        (Declined(code=7), "code slot"),
        (OSError("plain"), "errno filename"),
        (OSError(2, "gone", "a", None, "b"), "errno strerror filename filename2"),
        (BlockingIOError(11, "later", 5), "characters_written"),
        (StopIteration((1, 2)), "value"),
        (SystemExit(3), "code"),
        (ImportError("no", name="m"), "name msg"),
        (subprocess.CalledProcessError(1, ["ls"], b"out"), "returncode cmd output"),
        (catch_exception(lambda: b"\xff".decode()), "encoding object start end reason"),
        (catch_exception(lambda: json.loads("{")), "pos lineno doc"),
        (catch_exception(lambda: compile("a b", "f", "exec")), "lineno offset text"),
        (
            catch_exception(lambda: sqlite3.connect(":memory:").execute("x")),
            "sqlite_errorcode sqlite_errorname",
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_exception_round_trips_with_its_attributes(error, attributes):
    substituted_names = []
    result = round_trip(error, substituted_names)
    assert (type(result), result.args, str(result), substituted_names) == (
        type(error),
        error.args,
        str(error),
        [],
    )
    for name in attributes.split():
        assert getattr(result, name) == getattr(error, name)


def test_groups_causes_and_notes_round_trip():
    error = ExceptionGroup("many", [Declined(code=1), ExceptionGroup("inner", [OSError(2, "gone")])])
    error.__cause__ = TimeoutError("slow")
    error.add_note("while paying")
    result = round_trip(error)
    assert (repr(result), str(result), result.__notes__) == (repr(error), str(error), ["while paying"])
    assert repr(result.__cause__) == "TimeoutError('slow')"
    assert result.subgroup(OSError).exceptions[0].exceptions[0].errno == 2


def test_an_attribute_that_is_not_data_becomes_a_stub():
    error = urllib.error.HTTPError("http://shop/", 404, "Not Found", None, io.BytesIO())
    error.itself = error.__cause__ = error
    substituted_names = []
    result = round_trip(error, substituted_names)
    assert (type(result), result.code, str(result)) == (type(error), 404, "HTTP Error 404: Not Found")
    assert type(result.fp).__name__ == "BytesIO"
    assert "_io.BytesIO" in substituted_names


def test_the_message_is_preserved_if_it_includes_a_stubbed_object():
    first, second = (OSError(Connection(), "refused") for _ in range(2))
    result = round_trip(first)
    assert isinstance(result, OSError)
    assert str(result) == str(first) != str(second)
    assert get_comparison_key(unpack_tree(encode(result)[0])) == get_comparison_key(
        unpack_tree(encode(second)[0])
    )


def test_a_missing_class_becomes_a_subclass_of_its_nearest_loaded_base():
    data, substituted_names = encode(Declined(code=7))[0].replace(b"Declined", b"Deplaned"), []
    result = decode(data, substituted_names=substituted_names)
    assert (type(result).__name__, type(result).__bases__, result.code) == ("Deplaned", (KeyError,), 7)
    assert (str(result), substituted_names) == ("'declined with 7'", [f"{__name__}.Deplaned"])


def test_a_substitute_runs_no_hook_of_a_base_class():
    data = from_json({"$exception": ["gone/Error", [f"{__name__}/HookedError"], {"args": ["x"]}]})
    assert type(decode(data)).__bases__ == (Exception,)


def test_a_native_class_that_cannot_be_built_is_substituted():
    error, substituted_names = pydantic_core.PydanticCustomError("code", "message"), []
    result = round_trip(error, substituted_names)
    assert isinstance(result, ValueError)
    assert (type(result).__name__, str(result), len(substituted_names)) == (
        "PydanticCustomError",
        str(error),
        1,
    )


def test_a_validation_error_keeps_its_class_and_its_entries():
    error, substituted_names = catch_exception(lambda: pydantic.TypeAdapter(int).validate_python("x")), []
    result = round_trip(error, substituted_names)
    assert (type(result), str(result), result.errors(), substituted_names) == (
        type(error),
        str(error),
        error.errors(),
        [],
    )
