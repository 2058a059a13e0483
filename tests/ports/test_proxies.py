"""The proxies of `wrap()` and of handles, while recording and on replay."""

import asyncio
import collections.abc as abc
import contextlib
import copy
import dataclasses
import functools
import gc
import inspect
import io
import json
import logging
import math
import pickle
import sqlite3
import weakref

import pytest

import shadowcap
from tests.support.fakes import Store, create_store


class Plain:
    """A plain object."""

    def __init__(self, name="plain"):
        self.name = name

    def who(self, uppercase: bool = False) -> str:
        """Say who."""
        return type(self).__name__

    async def later(self):
        return 1

    def itself(self):
        return self

    def __eq__(self, other):
        return isinstance(other, Plain) and self.name == other.name

    def __hash__(self):
        return hash(self.name)

    def __repr__(self):
        return f"Plain({self.name!r})"


class Factory:
    @shadowcap.operation(returns_handle=True)
    def make(self, name):
        return Plain(name)

    @shadowcap.operation(returns_handle=True)
    def nested(self):
        return {"items": [Plain("a"), 1], "pair": (Plain("b"), 2)}

    def data(self):
        return {"a": [1, 2]}


def test_a_proxy_behaves_like_its_object():
    raw = Plain()
    port = shadowcap.wrap(raw, resource="plain")
    assert isinstance(port, Plain)
    assert (repr(port), str(port), hash(port), port.__doc__) == (repr(raw), str(raw), hash(raw), raw.__doc__)
    assert port == raw
    assert vars(port) is vars(raw)
    assert dir(port) == dir(raw)
    assert port.who is port.who
    assert inspect.signature(port.who) == inspect.signature(raw.who)
    assert (port.who.__name__, port.who.__doc__) == ("who", "Say who.")
    assert inspect.iscoroutinefunction(port.later)
    assert not inspect.iscoroutinefunction(port.who)
    assert shadowcap.unwrap(port) is raw
    assert shadowcap.wrap(port, resource="other") is port


@pytest.mark.parametrize(
    "raw",
    [Plain(), [1], {"a": 1}, io.BytesIO(b"x"), iter([1]), len, contextlib.nullcontext(), math],
    ids=type,
)
def test_a_proxy_has_exactly_the_protocols_of_its_object(raw):
    port = shadowcap.wrap(raw, resource="thing")
    protocols = [abc.Iterable, abc.Iterator, abc.Awaitable, abc.Sized, abc.Hashable, abc.AsyncIterable]
    protocols += [contextlib.AbstractContextManager, contextlib.AbstractAsyncContextManager]
    assert [issubclass(type(port), item) for item in protocols] == [
        isinstance(raw, item) for item in protocols
    ]
    assert callable(port) == callable(raw)
    assert inspect.isawaitable(port) == inspect.isawaitable(raw)


def test_the_method_gets_the_original_object_and_self_comes_back_as_the_proxy(record_and_replay):
    port = shadowcap.wrap(Plain(), resource="plain")
    assert port.itself() is port
    assert record_and_replay(lambda: (port.who(), port.itself() is port)) == ("Plain", True)


def test_with_no_session_results_are_untouched():
    assert type(shadowcap.wrap(Factory(), resource="factory").make("a")) is Plain


def test_plain_data_is_the_same_object_that_the_service_returned(path):
    original = {"a": (1, 2)}
    with shadowcap.record(path):
        assert shadowcap.wrap(lambda: original, name="get")() is original


def test_what_a_port_returns_can_be_encoded_copied_and_pickled(record_and_replay):
    factory = shadowcap.wrap(Factory(), resource="factory")

    def scenario():
        data, handle = factory.data(), factory.make("a")
        return (
            json.dumps(data),
            pickle.loads(pickle.dumps(data)),
            json.dumps(handle, default=vars),
            copy.deepcopy(handle).name,
            copy.copy(handle).name,
            pickle.loads(pickle.dumps(handle)),
            f"{handle!r} {handle}",
            handle == factory.make("a"),
            len({handle, factory.make("a"), factory.make("b")}),
        )

    expected = (
        '{"a": [1, 2]}',
        {"a": [1, 2]},
        '{"name": "a"}',
        "a",
        "a",
        Plain("a"),
        "Plain('a') Plain('a')",
        True,
        2,
    )
    assert record_and_replay(scenario) == expected


def test_a_copy_of_a_port_is_still_a_port(record_and_replay):
    port = shadowcap.wrap([5], resource="list")
    assert record_and_replay(lambda: copy.deepcopy(port).pop()) == 5


def test_live_objects_inside_a_result_become_handles(record_and_replay, path):
    factory = shadowcap.wrap(Factory(), resource="factory")

    def scenario():
        found = factory.nested()
        return found["items"][0].name, found["pair"][0].who(), isinstance(found["pair"][0], Plain)

    assert record_and_replay(scenario) == ("a", "Plain", True)
    assert [call.operation for call in shadowcap.open_journal(path).calls()] == ["nested", "name", "who"]


def test_a_sentinel_keeps_its_identity_while_recording(path):
    missing = object()
    lookup = shadowcap.wrap(lambda: missing, name="lookup")
    with shadowcap.record(path):
        assert lookup() is missing
    with pytest.raises(shadowcap.IncompleteCapture, match="register_codec"), shadowcap.replay(path):
        lookup()


def test_attributes_and_properties_are_read_from_the_journal(path):
    class Device:
        level = 1

        @property
        def temperature(self):
            return 20 + self.level

    raw = Device()
    device = shadowcap.wrap(raw, resource="device")

    def scenario():
        device.level = 2
        return device.level, device.temperature, hasattr(device, "colour"), hasattr(device, "_probe")

    with shadowcap.record(path):
        assert scenario() == (2, 22, False, False)
    raw.level = 9
    with shadowcap.replay(path):
        assert scenario() == (2, 22, False, False)
    assert raw.level == 9


def test_a_private_method_is_recorded_too(path):
    port = create_store()
    with shadowcap.record(path):
        result = port._create_result("x")
    with shadowcap.replay(path):
        assert port._create_result("x") == result
    assert shadowcap.unwrap(port).calls == 1


@dataclasses.dataclass(frozen=True, slots=True)
class Query:
    filters: tuple = ()

    def where(self, text):
        return Query((*self.filters, text))

    def run(self):
        return " and ".join(self.filters)


def test_a_frozen_builder_is_returned_as_a_handle(record_and_replay, path):
    query = shadowcap.wrap(Query(), resource="query")
    assert record_and_replay(lambda: query.where("a").where("b").run()) == "a and b"
    assert [call.operation for call in shadowcap.open_journal(path).calls()] == ["where", "where", "run"]


def test_operators_and_items_are_recorded(path):
    mapping = shadowcap.wrap({"a": 1}, resource="mapping")

    def scenario():
        mapping["b"] = 2
        del mapping["a"]
        return mapping["b"], "a" in mapping, len(mapping), list(mapping), mapping | {"c": 3}

    with shadowcap.record(path):
        live = scenario()
    with shadowcap.replay(path):
        assert scenario() == live == (2, False, 1, ["b"], {"b": 2, "c": 3})


class AwaitableContextManager:
    """Like an HTTP client's request: await it, or enter it."""

    def __await__(self):
        yield from asyncio.sleep(0).__await__()
        return "awaited"

    async def __aenter__(self):
        return "entered"

    async def __aexit__(self, *error):
        return False


def test_an_object_that_is_awaitable_and_a_context_manager(record_and_replay):
    request = shadowcap.wrap(lambda: AwaitableContextManager(), name="request")

    async def scenario():
        async with request() as entered, contextlib.AsyncExitStack() as stack:
            return entered, await request(), await stack.enter_async_context(request())

    assert record_and_replay(scenario) == ("entered", "awaited", "entered")


def test_a_plain_function_that_returns_a_coroutine_is_one_call(record_and_replay, path):
    async def fetch(key):
        await asyncio.sleep(0.001)
        return key * 2

    get = shadowcap.wrap(lambda key: fetch(key) if key else "at once", name="get")

    async def scenario():
        return get(0), await get(1), await asyncio.gather(get(2), asyncio.create_task(get(3)))

    assert record_and_replay(scenario) == ("at once", 2, [4, 6])
    assert len(list(shadowcap.open_journal(path).calls())) == 4


def test_generators_take_send_and_throw(record_and_replay):
    def converse():
        received = yield "hello"
        try:
            yield received.upper()
        except ValueError:
            yield "caught"

    start = shadowcap.wrap(converse)

    def scenario():
        generator, own_error = start(), KeyError("own_error")
        yielded = [next(generator), generator.send("hi"), generator.throw(ValueError())]
        with pytest.raises(KeyError) as raised:
            generator.throw(own_error)
        return yielded, raised.value is own_error, inspect.isgenerator(generator)

    assert record_and_replay(scenario) == (["hello", "HI", "caught"], True, True)


def test_a_context_manager_sees_the_exception_and_may_suppress_it(record_and_replay):
    suppress_key_error = shadowcap.wrap(lambda: contextlib.suppress(KeyError), name="suppress_key_error")

    def scenario():
        with suppress_key_error():
            raise KeyError("gone")
        with pytest.raises(OSError, match="stays"), suppress_key_error():
            raise OSError("stays")
        return "finished"

    assert record_and_replay(scenario) == "finished"


def test_a_returned_function_is_a_handle_with_its_own_signature(path):
    def create_login():
        return lambda user, password: len(password)

    port = shadowcap.wrap(create_login)
    with shadowcap.record(path):
        assert port()("ann", "hunter2") == 7
    with shadowcap.replay(path):
        assert port()(user="ann", password="dummy") == 7
    assert "hunter2" not in str([call.arguments for call in shadowcap.open_journal(path).calls()])


def test_a_handle_replays_when_its_class_is_never_loaded(run_python):
    source = """
        import sys, shadowcap
        @shadowcap.operation(returns_handle=True)
        def connect():
            import fractions, mailbox
            return mailbox.Message("Subject: hi")
        connect = shadowcap.wrap(connect)
        with getattr(shadowcap, sys.argv[1])("run.scap"):
            message = connect()
            print(message.get(name="Subject"), message["Subject"], len(message), message.preamble)
        print("mailbox" in sys.modules)
    """
    assert run_python(source, "record").stdout == "hi hi 1 None\nTrue\n"
    assert run_python(source, "replay").stdout == "hi hi 1 None\nFalse\n"


def test_a_handle_releases_its_object_as_soon_as_it_is_dropped(path):
    factory = shadowcap.wrap(Factory(), resource="factory")
    gc.disable()
    try:
        with shadowcap.record(path):
            handle = factory.make("a")
            handle.who()
            reference = weakref.ref(shadowcap.unwrap(handle))
            del handle
            assert reference() is None
    finally:
        gc.enable()


def test_c_code_gets_the_real_object_behind_a_handle(record_and_replay):
    connect = shadowcap.wrap(sqlite3.connect, resource="db")

    def scenario():
        source, target = connect(":memory:"), connect(":memory:")
        source.execute("create table t as select 7")
        source.backup(target)
        return target.execute("select * from t").fetchall()

    assert record_and_replay(scenario) == [(7,)]


def test_a_module_and_a_class_can_be_wrapped(record_and_replay):
    math_port, new_plain = shadowcap.wrap(math), shadowcap.wrap(Plain, resource="plain")
    assert record_and_replay(lambda: (math_port.sqrt(9), math_port.pi, new_plain("x").name)) == (
        3.0,
        math.pi,
        "x",
    )
    assert isinstance(Plain(), new_plain)


@pytest.mark.parametrize("function", [lambda: 1, functools.partial(int, "1")], ids=["lambda", "partial"])
def test_an_anonymous_callable_needs_a_name(function, record_and_replay):
    with pytest.raises(TypeError, match="name="):
        shadowcap.wrap(function, resource="one")
    assert record_and_replay(shadowcap.wrap(function, resource="one", name="get")) == 1


def test_a_stand_in_replays_with_no_live_object(path):
    with shadowcap.record(path):
        live = create_store().put("a", 1), list(create_store().rows(2))
    fake = shadowcap.stand_in(Store, resource="store")
    assert isinstance(fake, Store)
    with shadowcap.replay(path):
        assert (fake.put("a", 1), list(fake.rows(2))) == live
    with pytest.raises(shadowcap.LiveCallBlocked, match="stand-in"):
        fake.put("a", 1)


def test_a_replayed_handle_cannot_outlive_its_block(path):
    factory = shadowcap.wrap(Factory(), resource="factory")
    with shadowcap.record(path):
        factory.make("a")
    with shadowcap.replay(path):
        handle = factory.make("a")
    with pytest.raises(shadowcap.LiveCallBlocked, match="run.scap"):
        handle.who()


def test_a_call_mutates_its_argument_on_replay_too(path):
    file = shadowcap.wrap(io.BytesIO(b"abcdef"), resource="file")
    collect = shadowcap.wrap(lambda into, notes: (into.append(1), notes.update(seen=True))[0], name="collect")

    def scenario(filler):
        buffer, other, items, notes = bytearray(filler * 2), bytearray(filler * 3), [0], {}
        file.readinto(buffer)
        file.readinto(memoryview(other)[1:])
        collect(items, notes=notes)
        return buffer, other[1:], items, notes

    with shadowcap.record(path):
        live = scenario(b"?")
    with shadowcap.replay(path):
        assert scenario(b"!") == live == (b"ab", b"cd", [0, 1], {"seen": True})


class Request(abc.Coroutine):
    """AwaitableContextManager a coroutine and an object of its own, as aiohttp's requests are."""

    def __init__(self, steps):
        self.steps = steps

    def send(self, value):
        return self.steps.send(value)

    def throw(self, *error):
        return self.steps.throw(*error)

    def __await__(self):
        return self.steps.__await__()


@pytest.mark.parametrize("kind", [asyncio.ensure_future, Request])
def test_a_returned_future_or_coroutine_can_be_gathered_and_timed_out(record_and_replay, kind):
    start = shadowcap.wrap(lambda delay: kind(asyncio.sleep(delay, delay)), "jobs", name="start")

    async def scenario():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(start(30), 0.01)
        return await asyncio.gather(start(0.02), start(0.01)), await asyncio.wait_for(start(0.001), 30)

    assert record_and_replay(scenario) == ([0.02, 0.01], 0.001)


def test_a_wrapped_modules_classes_are_still_classes(record_and_replay):
    db = shadowcap.wrap(sqlite3, "db")

    def scenario():
        connection = db.Connection(":memory:")
        try:
            connection.execute("nonsense")
        except db.OperationalError:
            return isinstance(connection, db.Connection), db.Date.fromordinal(1).year

    assert scenario() == record_and_replay(scenario) == (True, 1)


class Reply:
    status = 503

    def __init__(self):
        self.lines = iter(["unavailable"])

    def raise_for_status(self):
        error = OSError("unavailable")
        error.response = self
        raise error


def test_a_handle_that_an_error_holds_is_still_that_handle(record_and_replay, path):
    get = shadowcap.wrap(lambda: Reply(), "web", name="get")

    def scenario():
        reply = get()
        try:
            reply.raise_for_status()
        except OSError as error:
            return error.response is reply, error.response.status

    @shadowcap.entry
    def failing():
        get().raise_for_status()

    assert record_and_replay(scenario) == (True, 503)
    assert any(call.error for call in shadowcap.open_journal(path).calls())
    for session in shadowcap.record(path, overwrite=True), shadowcap.replay(path):
        with session, pytest.raises(OSError, match="unavailable"):
            failing()


class Address:
    def __str__(self):
        return "10 High Street"


def test_a_handle_may_be_logged_only_on_replay(path, caplog):
    find = shadowcap.wrap(
        lambda: Address(), "maps", name="find", operations={"find": shadowcap.operation(returns_handle=True)}
    )
    for session, level in (shadowcap.record(path), logging.INFO), (shadowcap.replay(path), logging.DEBUG):
        with caplog.at_level(level), session:
            logging.getLogger().debug("found %s", find())
    assert caplog.messages == ["found <Address of maps, replayed>"]
