"""A port, its handles and its stream arguments behave as the originals do, with or without a session."""

import contextlib
import copy
import dataclasses
import hashlib
import io
import mmap
import traceback
from decimal import Decimal

import numpy
import pyarrow.parquet
import pytest

import shadowcap


@pytest.fixture(params=["none", "record", "capture"])
def run(request, tmp_path):
    """Call a function as an entry point, under each kind of session."""

    def run_in_session(function):
        sessions = {"none": contextlib.nullcontext, "record": shadowcap.record, "capture": shadowcap.capture}
        with sessions[request.param](tmp_path / "run.scap"):
            return shadowcap.entry("scenario")(function)()

    return run_in_session


def create_port(function):
    return shadowcap.wrap(function, "service", name="call")


class Echo:
    def method(self, /, **keywords):
        return keywords

    __call__ = method

    @classmethod
    def create(cls, /, **keywords):
        return keywords

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


@shadowcap.port(resource="echo")
class EchoPort(Echo):
    def __init__(self, /, **keywords):
        pass


KEYWORDS = dict.fromkeys(["self", "cls", "function", "proxy", "args", "kwargs", "context", "name"], 1)


def call_with_keywords():
    port, handle = shadowcap.wrap(Echo(), "echo"), create_port(lambda: Echo())()
    instance = EchoPort(**KEYWORDS)
    functions = [
        port,
        port.method,
        port.create,
        handle,
        handle.method,
        instance,
        instance.method,
        instance.create,
    ]
    return [*(function(**KEYWORDS) for function in functions), type(port).__call__(port, **KEYWORDS)]


def test_any_keyword_reaches_the_service(run):
    assert run(call_with_keywords) == [KEYWORDS] * 9


def test_any_keyword_replays(record_and_replay):
    assert record_and_replay(call_with_keywords) == [KEYWORDS] * 9


def test_numeric_protocols_and_comparisons_give_the_objects_own_results(run):
    price, vector = shadowcap.wrap(Decimal("2.567"), "price"), shadowcap.wrap(numpy.array([1, 2]), "vector")

    def scenario():
        return f"{price:.1f}", round(price, 1), divmod(price, 2), list(vector != 1), list(vector == vector)

    assert run(scenario) == ("2.6", Decimal("2.6"), (1, Decimal("0.567")), [False, True], [True, True])


def test_a_handle_calls_the_method_that_its_object_has_now(run):
    class Connection(Echo):
        def send(self):
            self.send = lambda: "connected"
            return "connecting"

    def scenario():
        connection = create_port(lambda: Connection())()
        return connection.send(), connection.send()

    assert run(scenario) == ("connecting", "connected")


def test_an_exception_keeps_its_identity_cause_and_frames(run):
    error = KeyError("missing")

    def raise_error():
        raise error from OSError("cause")

    with pytest.raises(KeyError) as raised:
        run(lambda: create_port(raise_error)())
    assert (raised.value, type(error.__cause__), error.__context__) == (error, OSError, None)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "raise_error"


@dataclasses.dataclass
class Upload:
    file: object
    size: int = 0


def change_containers():
    def send(form, upload):
        form["files"].append(form["files"][0].read())
        del form["temporary"]
        upload.size = len(upload.file.read())

    file = io.BytesIO(b"ab")
    form, upload = {"files": [file], "temporary": 1}, Upload(io.BytesIO(b"abc"))
    create_port(send)(form, upload)
    return list(form), form["files"][0] is file, form["files"][1], upload.size, type(upload.file)


def test_a_change_to_a_container_that_holds_a_stream_reaches_the_caller(run):
    assert run(change_containers) == (["files"], True, b"ab", 3, io.BytesIO)


def test_a_change_to_a_container_that_holds_a_stream_replays(record_and_replay):
    assert record_and_replay(change_containers) == (["files"], True, b"ab", 3, io.BytesIO)


def return_arguments():
    echo = create_port(lambda value: value)
    return [echo(value) is value for value in ([1], {"a": 1}, Upload("name"), io.BytesIO(b"x"), iter([1]))]


def test_a_returned_argument_is_the_callers_own_object(run):
    assert run(return_arguments) == [True] * 5


def test_a_returned_argument_is_the_callers_own_object_on_replay(record_and_replay):
    assert record_and_replay(return_arguments) == [True] * 5


class Chunks(io.BytesIO):
    """Iterating rewinds it, as it does Django's files."""

    _stream = "own"

    def __iter__(self):
        self.seek(0)
        return iter(lambda: self.read(2), b"")

    def __getitem__(self, index):
        return self.getvalue()[index]


def read_chunks(content=b"abcde"):
    file = Chunks(content)
    file.read()
    return create_port(lambda file: (list(file), file._stream))(file)


def test_a_stream_argument_is_iterated_by_its_own_method(run):
    assert run(read_chunks) == ([b"ab", b"cd", b"e"], "own")


def test_the_items_of_a_streams_own_iterator_are_compared(record_and_replay, path):
    record_and_replay(read_chunks)
    with pytest.raises(shadowcap.MissingCall, match="stream"), shadowcap.replay(path):
        read_chunks(b"abcdX")


@pytest.mark.parametrize("read", [lambda file: file[0], lambda file: copy.deepcopy(file).read()[0]])
def test_content_that_is_read_without_an_observed_method_fails_the_replay(path, read):
    with shadowcap.record(path):
        assert create_port(read)(Chunks(b"a")) == 97
    with pytest.raises(shadowcap.IncompleteCapture, match="no copy"), shadowcap.replay(path):
        create_port(read)(Chunks(b"b"))


def test_extension_code_gets_a_real_buffer_and_a_real_file(run):
    def scenario():
        with mmap.mmap(-1, 2) as memory:
            digest = create_port(lambda buffer: hashlib.sha256(buffer).digest())(memory)
        sink = pyarrow.BufferOutputStream()
        create_port(lambda sink: pyarrow.parquet.write_table(pyarrow.table({"n": [1]}), sink))(sink)
        return digest, sink.getvalue().to_pybytes()[:4]

    assert run(scenario) == (hashlib.sha256(b"\0\0").digest(), b"PAR1")


def test_a_generator_argument_takes_send_and_throw(run):
    def respond():
        try:
            yield (yield "ready") * 2
        except KeyError:
            yield "caught"

    drive = create_port(lambda steps: [next(steps), steps.send(4), steps.throw(KeyError())])
    assert run(lambda: drive(respond())) == ["ready", 8, "caught"]
