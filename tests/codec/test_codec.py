"""Values round-trip with their types, and a value that cannot be encoded is marked opaque."""

import array
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import gc
import ipaddress
import os
import pathlib
import struct
import subprocess
import sys
import threading
import time
import types
import typing
import uuid
import zoneinfo

import attrs
import freezegun
import msgpack
import numpy as np
import pydantic
import pytest
from google.protobuf import descriptor_pb2, struct_pb2, timestamp_pb2
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowcap._codec.comparison import find_differences, find_opaque_paths, get_comparison_key
from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.formatting import format_packed
from shadowcap._codec.introspection import find_class
from shadowcap._codec.json_codec import dump_plain_payloads, from_json, to_json
from shadowcap._codec.msgpack_io import PACKER_POOL, create_packer, unpack_tree
from shadowcap._codec.mutation import overwrite_in_place, replace_objects
from shadowcap._codec.registry import register_codec
from shadowcap._codec.substitutes import Opaque, Reference
from shadowcap._errors import JournalError
from shadowcap._native import ffi, lib

quick_settings = settings(derandomize=True, database=None, deadline=None, max_examples=150)
executed_hooks = []


class Colour(enum.Enum):
    RED = 1
    BLUE = (2, "b")

    @classmethod
    def _missing_(cls, value):
        executed_hooks.append("_missing_")


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(typing.NamedTuple):
    x: int
    y: object


@dataclasses.dataclass
class Order:
    number: int
    lines: object = None

    def __post_init__(self):
        executed_hooks.append("__post_init__")

    @functools.cached_property
    def total(self):
        return 5


@dataclasses.dataclass(frozen=True, slots=True)
class Sku:
    code: object


@attrs.frozen(cache_hash=True)
class Price:
    _cents: object


class User(pydantic.BaseModel, extra="allow"):
    name: typing.Any
    age: int = 3
    _seen: int = 0

    @pydantic.field_validator("name")
    @classmethod
    def _check(cls, name):
        executed_hooks.append("validator")
        return name


class Page(pydantic.BaseModel, typing.Generic[typing.AnyStr]):
    items: list[typing.AnyStr]


class Numbers(pydantic.RootModel[list[int]]):
    pass


class Name(str):
    pass


class Count(int):
    pass


class Rows(list):
    pass


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Ordered(collections.OrderedDict):
    pass


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Socket:
    pass


def set_flag():
    executed_hooks.append("set_flag")


def round_trip(value):
    data, has_opaque = encode(value)
    assert not has_opaque, format_packed(data)
    substituted_names = []
    result = decode(data, substituted_names=substituted_names)
    assert substituted_names == []
    return result


def encode_renamed(value, old, new):
    data = encode(value)[0]
    assert old in data
    assert len(old) == len(new)
    return data.replace(old, new)


PARIS = zoneinfo.ZoneInfo("Europe/Paris")
VALUES = [
    *(
        None,
        True,
        0,
        -(2**63),
        2**64 - 1,
        2**64,
        -(10**400),
        -0.0,
        float("inf"),
        1 + 2j,
        "é",
        "\ud800",
        b"\xc7",
    ),
    *("\ud83d\ude00", (), (1, [2, (3,)]), {1, 2}, frozenset({(1, 2)}), {1: 2, None: 3, (1, 2): 4, b"k": 5}),
    *(bytearray(b"ab"), range(1, 9, 2), slice(1, None), ..., NotImplemented, {"$map": 1}, {"$a": 1, "b": 2}),
    *(collections.deque([1], 3), collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1])),
    *(collections.Counter("aab"), types.SimpleNamespace(a=1), array.array("d", [1.5]), time.gmtime(0)),
    *(dt.datetime(2024, 1, 2, 3, 4, 5, 6), dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=PARIS), dt.UTC),
    *(
        dt.date(1, 1, 1),
        dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=-3), "X")),
        dt.timedelta(-1, 2, 3),
    ),
    *(decimal.Decimal("1.10"), decimal.Decimal("-1E+30"), fractions.Fraction(1, 3), uuid.UUID(int=7)),
    *(pathlib.Path("/a/b"), pathlib.PureWindowsPath("c:/a"), ipaddress.ip_interface("10.0.0.1/8")),
    *(Colour.BLUE, Access.READ | Access.WRITE, Access(0), Point(1, (2,)), Order(1, [Sku("a")]), Price(5)),
    *(User(name="a", more=1), Page[str](items=["a"]), Numbers([1]), pydantic.SecretStr("s"), int, Order),
    *(Name("a"), Count(3), Rows([1]), Pair(1, 2), Ordered(b=1, a=2), Dotted(a=1), os.stat(".")),
    *(msgpack.ExtType(1, b""), msgpack.Timestamp(1, 2), np.float32(1.5), np.int8(3), np.str_("a"), np.True_),
    *(pydantic.HttpUrl("https://shop/a"), pydantic.PostgresDsn("postgres://ann@a,b/shop")),
    timestamp_pb2.Timestamp(seconds=5),
    struct_pb2.Struct(fields={"a": struct_pb2.Value(number_value=1)}),
    descriptor_pb2.FileDescriptorProto(name="f", dependency=["a"], message_type=[{"name": "M"}]),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_round_trips_with_its_type(value):
    result = round_trip(value)
    assert (type(result), result, repr(result)) == (type(value), value, repr(value))


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_matches_itself_and_round_trips_through_json(value):
    data = encode(value)[0]
    assert find_differences(unpack_tree(data), unpack_tree(data)) == []
    assert get_comparison_key(unpack_tree(data)) == get_comparison_key(unpack_tree(encode(decode(data))[0]))
    assert from_json(to_json(data)) == data
    assert format_packed(data).isprintable()


def test_batched_json_texts_equal_the_individual_ones():
    def dump_texts(*values):
        return list(dump_plain_payloads([encode(value)[0] for value in values]).values())

    assert dump_texts({"a": [1, "é"]}, b"bin", float("nan"), (1,), "NaN", 1.5) == [
        '{"a":[1,"\\u00e9"]}',
        '"NaN"',
        "1.5",
    ]
    assert dump_texts("a,NaN,b", 1) == dump_texts("\ud800", 1) == dump_texts() == []


def test_distinct_values_have_distinct_comparison_keys():
    assert len({get_comparison_key(unpack_tree(encode(value)[0])) for value in VALUES}) == len(VALUES)


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.array(1.5),
        np.zeros((0, 2)),
        np.array(["a", "bcd"], dtype="U7"),
        np.array([(1,), None], dtype=object),
        np.array(["2024-01-01"], dtype="datetime64[D]"),
        np.array([(1, [2.0, 3.0])], dtype=[("a", "i4"), ("b", "f8", (2,))]),
    ],
)
def test_an_array_keeps_its_dtype_and_shape(value):
    result = round_trip(value)
    assert (result.dtype, result.shape, repr(result)) == (value.dtype, value.shape, repr(value))
    assert result.flags.writeable


def test_a_memoryview_keeps_its_format():
    for view in memoryview(b"ab"), memoryview(bytearray(8)).cast("i"):
        result = round_trip(view)
        assert (result.format, result.readonly, result.tolist()) == (
            view.format,
            view.readonly,
            view.tolist(),
        )


def test_a_nan_keeps_its_bits():
    data = encode(struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0])[0]
    assert struct.pack(">d", decode(from_json(to_json(data)))).hex() == "fff8000000000123"


def test_a_message_keeps_its_unknown_fields():
    serialized = timestamp_pb2.Timestamp(seconds=5).SerializeToString() + b"\x48\x07"
    assert round_trip(timestamp_pb2.Timestamp.FromString(serialized)).SerializeToString() == serialized


def test_a_model_keeps_which_fields_were_set_and_its_private_state():
    user = User(name="a", more=1)
    user._seen = 4
    result = round_trip(user)
    assert (result.model_dump(exclude_unset=True), result._seen) == ({"name": "a", "more": 1}, 4)


def test_a_zone_without_a_codec_keeps_its_offset_and_is_reported_as_substituted():
    value = pydantic.TypeAdapter(dt.datetime).validate_python("2024-01-01T00:00:00+02:00")
    data, substituted_names = encode(value)[0], []
    result = decode(data, substituted_names=substituted_names)
    assert (result.isoformat(), len(substituted_names), encode(result)[0]) == (
        "2024-01-01T00:00:00+02:00",
        1,
        data,
    )


def test_a_frozen_clock_does_not_change_the_bytes():
    expected = encode(dt.datetime(2020, 1, 1))
    with freezegun.freeze_time("2020-01-01"):
        assert encode(dt.datetime.now()) == expected


def test_a_cached_property_or_hash_does_not_change_the_bytes():
    order, price = Order(1), Price(1)
    before = encode([order, price])
    assert order.total == 5
    assert hash(round_trip(price)) == hash(price)
    assert encode([order, price]) == before


def test_decoding_runs_no_constructor_or_validator():
    data = encode([Order(1), User(name="a")])[0]
    renamed_data = encode_renamed(Colour.RED, b"RED", b"TAN")
    executed_hooks.clear()
    decode(data)
    assert decode(renamed_data).name == "TAN"
    assert executed_hooks == []


def test_a_tag_that_names_a_function_does_not_call_it():
    executed_hooks.clear()
    for kind in "dataclass", "attrs", "namedtuple", "custom", "secret":
        substituted_names = []
        result = decode(
            from_json({f"${kind}": [f"{__name__}/set_flag", {"a": 1}]}), substituted_names=substituted_names
        )
        assert (result.a, substituted_names) == (1, [f"{__name__}.set_flag"])
    assert executed_hooks == []


def test_decoding_neither_imports_a_module_nor_calls_its_getattr(monkeypatch):
    lazy = types.ModuleType("lazy_module")
    lazy.__getattr__ = executed_hooks.append
    monkeypatch.setitem(sys.modules, "lazy_module", lazy)
    executed_hooks.clear()
    for name in "lazy_module/Thing", "this/Thing":
        assert type(decode(from_json({"$dataclass": [name, {}]}))).__name__ == "Thing"
    assert "this" not in sys.modules
    assert executed_hooks == []


def test_a_class_of_another_kind_is_not_built():
    result = decode(from_json({"$dataclass": ["subprocess/Popen", {"pid": 1}]}))
    assert not isinstance(result, subprocess.Popen)


def test_a_journal_cannot_select_an_arbitrary_defaultdict_factory():
    result = decode(from_json({"$defaultdict": [f"{__name__}/Socket", {"a": 1}]}))
    assert result == {"a": 1}
    with pytest.raises(KeyError):
        result["b"]


@pytest.mark.parametrize(
    ("value", "attribute"),
    [
        (Order(1), "number"),
        (Point(1, 2), "x"),
        (User(name=1), "name"),
        (Colour.RED, "value"),
        (Count(1), "real"),
    ],
)
def test_a_substitute_has_the_fields_and_encodes_as_the_original(value, attribute):
    data, substituted_names = encode_renamed(value, b"test_codec", b"test_moved"), []
    result = decode(data, substituted_names=substituted_names)
    assert (getattr(result, attribute), type(result).__name__) == (1, type(value).__name__)
    assert len(substituted_names) == 1
    assert encode(result) == (data, False)


def test_a_class_defined_in_a_function_is_found_while_it_is_the_only_one():
    def define_class():
        @dataclasses.dataclass
        class Local:
            a: int

        return Local

    first = define_class()
    assert find_class(__name__, first.__qualname__) is first
    second = define_class()
    assert find_class(__name__, first.__qualname__) is None
    assert type(round_trip(second(1))) is second


def test_a_registered_codec_is_used_and_its_failure_is_opaque():
    class Money:
        def __init__(self, cents):
            self.cents = cents

    register_codec(
        Money, lambda money: (100 // money.cents,), lambda state: Money(100 // state[0]), name="money"
    )
    assert round_trip([Money(5)])[0].cents == 5
    data, has_opaque = encode([Money(0)])
    assert has_opaque
    assert "ZeroDivisionError" in decode(data)[0].description
    with pytest.raises(ValueError, match="plain data"):
        register_codec(str, str, str)


def test_an_object_without_a_codec_becomes_a_reference_at_any_depth():
    socket = Socket()
    data, has_opaque = encode({"a": [Order(1, socket)]}, lambda _: Reference("handle", (7, "x")))
    assert not has_opaque
    assert decode(data)["a"][0].lines == Reference("handle", (7, "x"))
    assert decode(data, lambda reference: reference.fields)["a"][0].lines == (7, "x")


def test_an_object_without_a_reference_is_opaque_and_not_consumed():
    iterator = iter([1, 2])
    data, has_opaque = encode({"a": iterator, "b": set_flag})
    assert has_opaque
    assert find_opaque_paths(unpack_tree(data)) == [("a", "list_iterator"), ("b", "function")]
    assert type(decode(data)["a"]) is Opaque
    assert list(iterator) == [1, 2]


def test_encoding_reads_no_attribute_of_a_proxy():
    class Proxy(dict):
        __shadowcap_live__ = True

        def __getattribute__(self, name):
            executed_hooks.append(name)
            return dict

    executed_hooks.clear()
    assert decode(encode([Proxy()], lambda _: Reference("port", ()))[0]) == [Reference("port", ())]
    assert executed_hooks == []


@pytest.mark.parametrize("protocol", ["__next__", "__await__", "__enter__", "__aenter__", "__anext__"])
def test_a_dataclass_with_behaviour_is_not_data(protocol):
    assert encode(type("Live", (Order,), {protocol: None})(1))[1]


def test_only_a_cyclic_argument_is_opaque():
    cyclic_list = []
    cyclic_list += [cyclic_list, cyclic_list]
    data, has_opaque = encode({"loop": cyclic_list, "size": 2})
    assert has_opaque
    assert (decode(data)["loop"].description, decode(data)["size"]) == ("list: cyclic", 2)


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {"a": v}, lambda v: Order(1, v), ValueError])
def test_a_value_of_any_depth_round_trips_or_is_opaque(wrap):
    value = 1
    for depth in range(1, 140):
        value = wrap(value)
        if depth in (1, 30, 42, 43, 63, 64, 65, 127, 128, 129, 139):
            data, has_opaque = encode(value)
            decode(data)
            assert has_opaque or find_differences(unpack_tree(data), unpack_tree(data)) == []
            assert has_opaque or get_comparison_key(unpack_tree(data)) == get_comparison_key(
                unpack_tree(from_json(to_json(data)))
            )
            assert not (has_opaque and depth < 43)


@pytest.mark.parametrize("cell", [b"a", bytearray(b"a"), memoryview(b"a")])
def test_bytes_like_objects_keep_their_types_at_any_depth(cell):
    value = {"rows": [(1, dt.date.min, b"b"), (2, None, {3: [cell]})]}
    assert type(decode(encode(value)[0])["rows"][1][2][3][0]) is type(cell)


def test_a_value_above_the_size_limit_is_opaque(monkeypatch):
    monkeypatch.setattr("shadowcap._codec.encoder.MAX_SIZE", 2**20)
    data, has_opaque = encode([b"x" * 2**10] * 2000)
    assert (decode(data).description, has_opaque) == ("list: too large", True)


def test_the_native_scan_flags_every_value_that_a_pooled_packer_encodes_incorrectly():
    deep = functools.reduce(lambda inner, _: [inner], range(200), 1)
    for value in (
        bytearray(1),
        memoryview(b"a"),
        [msgpack.ExtType(1, b"")],
        msgpack.Timestamp(1),
        deep,
        "x" * 2**21,
    ):
        data = create_packer().pack(value)
        assert lib.sc_scan_payload(ffi.NULL, data, len(data)) & lib.SC_SCAN_BINARY


def test_a_packer_with_a_large_buffer_is_removed_from_the_pool():
    PACKER_POOL.append(create_packer())
    encode("x" * 2**21)
    assert PACKER_POOL == []


def test_a_finaliser_may_encode_during_encoding():
    inner = []

    class Garbage:
        def __del__(self):
            inner.append(decode(encode((1, 2))[0]))

    def create_reference(_):
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        gc.collect(0)
        return Reference("x", ())

    assert decode(encode((1, Socket()), create_reference)[0]) == (1, Reference("x", ()))
    assert inner == [(1, 2)]


def test_a_set_packs_the_same_in_any_order():
    assert encode({0, 8, 16}) == encode({16, 8, 0})


scalar_values = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text() | st.binary()
plain_values = st.recursive(
    scalar_values | st.floats(),
    lambda inner: st.lists(inner) | st.dictionaries(scalar_values, inner),
    max_leaves=8,
)


@quick_settings
@given(plain_values)
def test_plain_data_is_plain_msgpack(value):
    data = create_packer().pack(value)
    assert encode(value) == (data, False)
    assert repr(decode(data)) == repr(value)
    assert from_json(to_json(data)) == data


@pytest.mark.parametrize(
    "data",
    [
        *(
            b"",
            b"\xc1",
            b"\x01\x02",
            b"\xdd\xff\xff\xff\xff",
            b"\x91" * 5000 + b"\x01",
            b"\xc7\x00\x01",
            b"\xa1\xff",
        ),
        *(b"\x92\x01\xc7\x00\x01", b"\x91\xc7\x00\x7f", b"\xd6\xff\0\0\0\0", b"\xd4\x01a", b"\x81\x90\x01"),
        b"\x91\xc7\x00\x05",
    ],
    ids=lambda data: data[:6].hex(),
)
def test_malformed_data_is_a_journal_error(data):
    for read in decode, unpack_tree, format_packed, to_json:
        with pytest.raises(JournalError):
            read(data)


@pytest.mark.filterwarnings("ignore")
def test_any_corrupt_byte_gives_a_value_or_a_journal_error():
    error = OSError(2, "gone")
    error.__cause__ = ExceptionGroup("many", [KeyError(1)])
    for value in [*VALUES, error, np.array(["a"]), np.arange(2)]:
        data = encode(value)[0][:150]
        for index in range(len(data)):
            for byte in (0x01, 0x80, 0x90, 0xA0, 0xC0, data[index] ^ 1):
                damaged = data[:index] + bytes([byte]) + data[index + 1 :]
                for read in (
                    decode,
                    format_packed,
                    lambda data: find_differences(unpack_tree(data), unpack_tree(data)),
                ):
                    try:
                        read(damaged)
                    except JournalError:
                        continue


def test_replace_objects_copies_only_the_enclosing_containers():
    socket, lock, sibling = Socket(), threading.Lock(), [1]
    containers = [
        Order(1, socket),
        Sku(socket),
        Price(socket),
        User(name=socket),
        Point(1, socket),
        Rows([socket]),
    ]
    value = {"holders": (*containers, collections.deque([socket]), {socket}), "beside": sibling, "lock": lock}
    result = replace_objects(value, {id(socket): "proxy"})
    assert result["holders"] == (
        *(Order(1, "proxy"), Sku("proxy"), Price("proxy"), User(name="proxy"), Point(1, "proxy")),
        *(["proxy"], collections.deque(["proxy"]), {"proxy"}),
    )
    assert (result["beside"] is sibling, result["lock"] is lock, containers[0].lines is socket) == (True,) * 3
    assert replace_objects(sibling, {id(socket): 1}) is sibling


@pytest.mark.parametrize(
    ("target", "value"),
    [
        (bytearray(2), bytearray(b"ab")),
        (memoryview(bytearray(4))[1:3], memoryview(b"ab")),
        (array.array("i", [0]), array.array("i", [5])),
        (np.zeros(1), np.ones(1)),
        ([1], [2, 3]),
        ({"a": 1}, {"b": 2}),
        ({1}, {2}),
        (collections.deque([1]), collections.deque([2])),
        (Order(1), Order(2, [3])),
        (Sku(1), Sku(2)),
        (User(name=1, old=1), User(name=2, age=9)),
        (timestamp_pb2.Timestamp(nanos=1), timestamp_pb2.Timestamp(seconds=2)),
    ],
)
def test_overwrite_in_place_mutates_an_argument(target, value):
    overwrite_in_place(target, round_trip(value))
    assert target == value


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, typing, msgpack, shadowcap; before = set(sys.modules);"
        "from shadowcap._codec import comparison, decoder, encoder, json_codec, mutation;"
        "from shadowcap._redaction import message_masking, redactor;"
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    heavy = {"attrs", "inspect", "dataclasses", "decimal", "uuid", "pathlib", "json", "numpy", "pydantic"}
    assert heavy.isdisjoint(loaded.split())


def test_an_applications_empty_ext_type_is_not_decoded_as_a_tag():
    for value in [msgpack.ExtType(1, b""), 2], ([msgpack.ExtType(1, b""), 2],):
        assert repr(decode(encode(value)[0])) == repr(value)


def test_an_asyncpg_uuid_encodes_as_a_standard_uuid():
    from asyncpg.pgproto.pgproto import UUID

    plain = uuid.UUID(int=7)
    assert encode(UUID(plain.bytes)) == encode(plain)
