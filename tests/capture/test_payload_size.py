"""`max_payload_size` bounds the memory that a large value costs, and only its run is incomplete."""

import array
import dataclasses
import functools
import io
import tracemalloc
from collections import deque
from types import MappingProxyType

import numpy
import pytest

import shadowcap
from shadowcap import Policy, capture
from shadowcap._codec.encoder import encode
from shadowcap._codec.sizes import TOO_DEEP, estimate_size
from shadowcap.adapters.wsgi import ShadowcapMiddleware
from tests.capture.support import job, read_runs, read_segment_bytes, shop

LIMIT = 1 << 20
SIZE = 40 << 20


@dataclasses.dataclass
class Pair:
    left: object
    right: object


def share_references(combine, leaf=1):
    return functools.reduce(lambda inner, _: combine(inner), range(40), leaf)


VALUES = {
    "bytes": lambda: bytes(SIZE),
    "str": lambda: "é" * SIZE,
    "bytearray": lambda: bytearray(SIZE),
    "memoryview": lambda: memoryview(bytes(SIZE)),
    "array": lambda: array.array("B", bytes(SIZE)),
    "ndarray": lambda: numpy.zeros(SIZE, "u1"),
    "deque": lambda: deque([0.5] * (SIZE // 8)),
    "mapping proxy": lambda: MappingProxyType(dict.fromkeys(range(2 * LIMIT))),
    "exception arguments": lambda: ValueError("x" * SIZE, 500),
    "floats": lambda: [0.5] * (SIZE // 8),
    "repeated text": lambda: Pair({1}, ["x" * 10_000] * 10_000),
    "shared lists": lambda: share_references(lambda inner: [inner, inner]),
    "shared tuples": lambda: share_references(lambda inner: (inner, inner)),
    "shared dicts": lambda: share_references(lambda inner: {"a": inner, "b": inner}),
    "shared objects": lambda: share_references(lambda inner: Pair(inner, inner)),
    "shared objects with a set": lambda: share_references(lambda inner: Pair(inner, inner), {1}),
}


def raise_with_attribute(value):
    error = ValueError("too large")
    error.value = value
    raise error


def pass_everywhere(value):
    """Return functions that each make one run with `value` in one position."""
    declare = shadowcap.entry("large")

    def call_failing_port():
        with pytest.raises(ValueError, match="too large"):
            shadowcap.wrap(lambda: raise_with_attribute(value), "store", name="fail")()

    return [
        declare(lambda: shadowcap.wrap(lambda data: 1, "store", name="put")(value)),
        declare(lambda: shadowcap.wrap(lambda: value, "store", name="get")() is value or 1 / 0),
        declare(call_failing_port),
        functools.partial(declare(lambda data: 1), value),
        declare(lambda: value),
    ]


@pytest.mark.parametrize("create_value", VALUES.values(), ids=VALUES)
def test_a_large_value_is_omitted_without_being_copied(directory, create_value):
    functions = pass_everywhere(create_value())
    with capture(directory, policy=Policy(max_payload_size=LIMIT)):
        job("before")
        tracemalloc.start()
        try:
            for function in functions:
                function()
            peak_size = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        job("after")
    runs = read_runs(directory)
    assert peak_size < 12 * LIMIT
    assert [run.complete for run in runs] == [True, *[False] * len(functions), True]
    assert all("max_payload_size" in " ".join(run.problems) for run in runs[1:-1])


def test_a_plain_object_with_a_large_attribute_is_searched_without_being_copied(directory):
    class Page:
        def __init__(self):
            self.rows = [0.5] * (SIZE // 8)

    page = Page()
    get_page = shadowcap.wrap(lambda: page, "store", name="get")
    with capture(directory, policy=Policy(max_payload_size=LIMIT)):
        job("before")
        tracemalloc.start()
        try:
            assert shadowcap.entry("large")(lambda: get_page() is page)()
            assert tracemalloc.get_traced_memory()[1] < 12 * LIMIT
        finally:
            tracemalloc.stop()


def test_a_value_just_below_the_limit_is_stored(directory):
    value = Pair({1}, [[index] for index in range(100)] + ["x" * (LIMIT - 1000)])
    get_value = shadowcap.wrap(lambda: value, "store", name="get")
    with capture(directory, policy=Policy(max_payload_size=len(encode(value)[0]))):
        shadowcap.entry("job")(lambda: get_value() and 1)()
    [run] = read_runs(directory)
    assert (run.complete, [call.result for call in run.calls()]) == (True, [value])


def test_a_rule_can_raise_the_limit(directory):
    policy = Policy(max_payload_size=1000, rules=[{"operation": "get", "max_payload_size": "3 MiB"}])
    get_value = shadowcap.wrap(lambda: bytes(2 << 20), "store", name="get")
    with capture(directory, policy=policy):
        shadowcap.entry("job")(lambda: len(get_value()))()
    assert [run.complete for run in read_runs(directory)] == [True]


def test_a_secret_beside_a_large_field_is_still_redacted_where_it_recurs(directory):
    log_in = shadowcap.wrap(
        lambda: {"blob": bytes(SIZE), "password": "correct-horse-battery"}, "auth", name="log_in"
    )
    with capture(directory, policy=Policy(max_payload_size=LIMIT)):
        passwords = []
        shadowcap.entry("log in")(lambda: passwords.append(log_in()["password"]))()
        shadowcap.entry("job")(lambda: shop.put("note " + passwords[0]))()
    assert b"note " in read_segment_bytes(directory)
    assert b"correct-horse-battery" not in read_segment_bytes(directory)


def test_a_secret_deep_in_a_large_value_is_not_stored_where_it_recurs_in_the_run(directory):
    rows = [{"id": index, "password": f"correct-horse-{index:08}"} for index in range(100_000)]
    list_users = shadowcap.wrap(lambda: rows, "auth", name="list_users")

    @shadowcap.entry("job")
    def copy_last_password():
        password = list_users()[-1]["password"]
        shop.put(password)
        return password

    with capture(directory, policy=Policy(max_payload_size=LIMIT)):
        assert copy_last_password() == "correct-horse-00099999"
    assert [len(list(run.calls())) for run in read_runs(directory)] == [2]
    assert b"correct-horse" not in read_segment_bytes(directory)


def test_a_large_read_from_a_stream_argument_is_omitted(directory):
    upload = shadowcap.wrap(lambda file: len(file.read()), "store", name="upload")
    with capture(directory, policy=Policy(max_payload_size=LIMIT)):
        assert shadowcap.entry("job")(lambda: upload(io.BytesIO(bytes(2 * LIMIT))))() == 2 * LIMIT
    assert [run.complete for run in read_runs(directory)] == [False]


def test_shared_references_are_opaque_under_record():
    assert encode(share_references(lambda inner: Pair([inner], (inner,))))[1]


@pytest.mark.parametrize(
    "value", [None, -(2**15), 2**16, 2**70, 0.5, "é" * 40, b"", [[], {}, ()], {"a": [["x" * 300]] * 3}]
)
def test_the_size_estimate_is_a_lower_bound(value):
    assert 0 < estimate_size(LIMIT, value) <= len(encode(value)[0])


def test_the_size_estimate_stops_at_a_cycle():
    value = []
    value += [value, value]
    assert estimate_size(LIMIT, value) == TOO_DEEP


def test_one_large_read_of_a_body_is_omitted_without_being_copied(directory):
    body = b'{"token": "abcdefgh12345678"},' * (SIZE // 30)

    def application(environ, start_response):
        environ["wsgi.input"].read(len(body))
        start_response("204 No Content", [])
        return []

    environ = {"REQUEST_METHOD": "POST", "CONTENT_LENGTH": str(len(body)), "wsgi.input": io.BytesIO(body)}
    with capture(directory, policy=Policy(max_payload_size=LIMIT)):
        job("before")
        tracemalloc.start()
        try:
            ShadowcapMiddleware(application)(environ, lambda *arguments: None)
            peak_size = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak_size < 12 * LIMIT
    assert [run.complete for run in read_runs(directory)] == [True, False]
