"""Which results become handles, which are recorded by value, and which are returned untouched."""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
import logging
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import boto3
import duckdb
import httpx
import numpy
import openai
import pyarrow
import pytest
import requests
import sqlalchemy
from sqlalchemy import orm
from starlette.datastructures import Secret

import shadowcap
from shadowcap._codec import tags
from shadowcap._codec.decoder import decode
from shadowcap._codec.msgpack_io import pack_tree
from shadowcap._record import connection_search
from tests.support.fakes import read_journal_bytes


class Node:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def describe(self):
        return f"node {self.name}"


class Slotted:
    __slots__ = ("close", "unset")

    def __init__(self, close):
        self.close = close


class Ticket:
    def close(self):
        return "closed"


class Finalized:
    finalized_count = 0

    def __del__(self):
        Finalized.finalized_count += 1


class Masked:
    def __init__(self, content):
        self.content = content

    def __repr__(self):
        return "Masked(***)"


class Intercepting:
    calls = []  # noqa: RUF012

    def record_call(self, *args):
        self.calls.append(args)
        raise ValueError

    __hash__ = __eq__ = __add__ = __index__ = __complex__ = __iter__ = __getattr__ = record_call
    __fspath__ = __str__ = record_call


NOT_FOUND = Node(name="not found")


def create_port(function):
    return shadowcap.wrap(function, "service", name="load")


def is_handle(value):
    return shadowcap.unwrap(value) is not value


@pytest.mark.parametrize(
    ("create_value", "type_name"),
    [
        (lambda: pyarrow.table({"n": [1]}), "pyarrow.lib.Table"),
        (lambda: numpy.ma.array([1]), "MaskedArray"),
        (lambda: hashlib.sha256(), "HASH"),
        (lambda: Node(keys={Node(): 1}.keys()), "test_results.Node"),
        (lambda: Node(table=pyarrow.table({"n": [1]})), "test_results.Node"),
        (lambda: Node(members={Node()}), "test_results.Node"),
        (Finalized, "Finalized"),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_unrecordable_result_is_untouched_and_its_replay_names_the_type(
    path, create_value, type_name, is_nested
):
    value = create_value()
    result = {"items": [value]} if is_nested else value
    load = create_port(lambda: result)
    with shadowcap.record(path):
        assert load() is result
    expected = f"(?s){type_name}.*register_codec.*returns_handle"
    with pytest.raises(shadowcap.IncompleteCapture, match=expected), shadowcap.replay(path):
        try:
            load()
        except Exception:
            logging.info("swallowed")


def test_a_plain_object_keeps_its_type_and_replays_by_value(record_and_replay, path):
    def create_objects():
        node = Node(name="a", lock=threading.Lock(), log=logging.getLogger("shop"), price=Slotted(9.5))
        return [node, Ticket()]

    load = create_port(create_objects)

    def scenario():
        node, ticket = load()
        with node.lock:
            return (
                type(node),
                node.describe(),
                node.log.name,
                type(node.price),
                node.price.close,
                ticket.close(),
            )

    assert record_and_replay(scenario) == (Node, "node a", "shop", Slotted, 9.5, "closed")
    assert [call.operation for call in shadowcap.open_journal(path).calls()] == ["load"]


def test_shared_cyclic_and_constant_objects_keep_their_identity(record_and_replay):
    def create_tree():
        parent = Node(children=[])
        parent.children += Node(parent=parent), Node(parent=parent)
        return parent, parent.children[1], NOT_FOUND, Node(name="not found")

    load = create_port(create_tree)

    def scenario():
        parent, child, constant, equal_copy = load()
        return (
            child.parent is parent,
            parent.children[1] is child,
            constant is NOT_FOUND,
            equal_copy is NOT_FOUND,
        )

    assert record_and_replay(scenario) == (True, True, True, False)


def test_a_cached_property_is_not_computed_again_on_replay(record_and_replay):
    class Report:
        @functools.cached_property
        def total(self):
            return next(totals)

    def create_report():
        report = Report()
        assert report.total == 1
        return report

    totals, load = iter([1, 2]), create_port(create_report)
    assert record_and_replay(lambda: load().total) == 1


class Repository:
    def load(self):
        return Node(name="a")

    def save(self, node):
        node.revision = 2


def test_a_plain_object_that_is_passed_back_is_compared_and_mutated(path):
    repository = shadowcap.wrap(Repository(), "repository")

    @shadowcap.entry
    def rename(name):
        node = repository.load()
        node.name = name + suffix
        repository.save(node)
        return node

    suffix = ""
    with shadowcap.record(path):
        rename("b")
    with shadowcap.replay(path):
        assert vars(rename("b")) == {"name": "b", "revision": 2}
    suffix = "!"
    with pytest.raises(shadowcap.MissingCall, match="node.name"), shadowcap.replay(path):
        rename("b")


def test_a_method_of_an_unloaded_class_fails_the_replay_and_names_the_import(run_python):
    source = """
        import sys, shadowcap
        @shadowcap.port(resource="mail")
        def fetch():
            import mailbox
            return mailbox.Message("Subject: hi")
        with getattr(shadowcap, sys.argv[1])("run.scap"):
            print(fetch().preamble)
            print(hasattr(fetch(), "get"))
    """
    assert run_python(source, "record").stdout == "None\nTrue\n"
    replayed = run_python(source, "replay", check=False)
    assert replayed.stdout == "None\n"
    assert "import mailbox before the call" in replayed.stderr


def test_decoding_never_creates_a_finalizer_or_hashes_an_object():
    def create_tree(cls):
        return [tags.OBJECT.marker, f"{__name__}/{cls.__name__}", 0, None, {}]

    assert type(decode(pack_tree(create_tree(Node)))) is Node
    assert not isinstance(decode(pack_tree(create_tree(Finalized))), Finalized)
    with pytest.raises(shadowcap.JournalError, match="set member"):
        decode(pack_tree([tags.SET.marker, create_tree(Node)]))


@pytest.mark.parametrize(
    "create_tree",
    [
        lambda node: [tags.SET.marker, node],
        lambda node: [tags.DICT_VIEW.marker, "keys", [node]],
        lambda node: [tags.FRACTION.marker, 1, node],
        lambda node: [tags.COMPLEX.marker, node, 1],
        lambda node: [tags.DEQUE.marker, node, []],
        lambda node: [tags.PATH.marker, "PurePosixPath", node],
        lambda node: [tags.UUID.marker, node],
        lambda node: [tags.OBJECT.marker, f"{__name__}/Node", 1, None, [[node, 1]]],
        lambda node: [
            tags.EXCEPTION.marker,
            "builtins/ExceptionGroup",
            [],
            {"message": "", "exceptions": node},
        ],
        lambda node: [tags.CUSTOM.marker, "re/Pattern", node],
        lambda node: [tags.CUSTOM.marker, "re/Pattern", ["a", node]],
    ],
)
@pytest.mark.parametrize(
    "node",
    [
        [tags.OBJECT.marker, f"{__name__}/Intercepting", 0, None, {}],
        [tags.REFERENCE.marker, "repeat", [f"{__name__}/Intercepting", 0]],
    ],
)
def test_decoding_calls_no_method_of_a_plain_object(create_tree, node):
    assert type(decode(pack_tree(node))) is Intercepting
    Intercepting.calls.clear()
    with pytest.raises(shadowcap.JournalError):
        decode(pack_tree(create_tree(node)))
    assert Intercepting.calls == []


def test_a_secret_wrapper_replays_with_a_placeholder_that_must_match(path):
    load = create_port(lambda: requests.cookies.create_cookie("sid", "hunter2-secret"))
    send = shadowcap.wrap(lambda value: 1, "service", name="send")
    with shadowcap.record(path):
        send(load().value)
    with shadowcap.replay(path):
        cookie = load()
        assert (cookie.name, send(cookie.value)) == ("sid", 1)
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        send(load().name)


def test_the_private_state_of_an_argument_leaks_no_secret(path):
    send = shadowcap.wrap(lambda url, count: count, "service", name="send")
    with shadowcap.record(path):
        create_port(lambda: httpx.URL("https://shop.example/"))()
        send(httpx.URL("https://ann:hunter2-secret@shop.example/"), 7)
    assert b"hunter2" not in read_journal_bytes(path)
    assert list(shadowcap.open_journal(path).calls())[-1].arguments["count"] == 7


def test_an_unchanged_argument_beside_a_mutated_one_is_unchanged(record_and_replay):
    append_day = create_port(lambda days, date: days.append(date.day))

    def scenario():
        append_day(days := [], datetime.date(2024, 5, 6))
        return days

    assert record_and_replay(scenario) == [6]


@pytest.mark.parametrize("start_session", [shadowcap.record, shadowcap.capture])
def test_a_change_to_a_returned_container_of_the_clients_reaches_the_client(tmp_path, start_session):
    @dataclasses.dataclass
    class Cursor:
        rows: object
        size: int = 1

    class Pool:
        def __init__(self):
            self.streams, self.cursor = [iter("a")], Cursor(iter("b"))

        def get_streams(self):
            return self.streams

        def get_cursor(self):
            return self.cursor

    pool = shadowcap.wrap(raw := Pool(), "pool")

    @shadowcap.entry
    def configure():
        pool.get_streams().append("added")
        pool.get_cursor().size = 5

    with start_session(tmp_path / "run"):
        configure()
    assert (raw.streams[1:], raw.cursor.size) == (["added"], 5)


@pytest.mark.parametrize(
    "create_value",
    [
        lambda: Node(_password="hunter2-secret"),
        lambda: Secret("hunter2-secret"),
        lambda: Masked("hunter2-secret"),
        lambda: requests.cookies.create_cookie("sid", "hunter2-secret"),
        lambda: httpx.Headers({"X-Api-Key": "hunter2-secret"}),
        lambda: httpx.URL("https://ann:hunter2-secret@shop.example/"),
    ],
)
def test_the_private_state_of_a_result_leaks_no_secret(path, create_value):
    with shadowcap.record(path):
        assert not is_handle(create_port(create_value)())
    assert b"hunter2" not in read_journal_bytes(path)


def test_a_plain_object_from_an_operation_with_a_secret_name_is_redacted(path):
    get_credentials = shadowcap.wrap(lambda: Node(key="hunter2-secret"), "vault", name="get_credentials")
    with shadowcap.record(path):
        assert get_credentials().key == "hunter2-secret"
    assert b"hunter2" not in read_journal_bytes(path)


class Client:
    def __init__(self):
        self.rows = {}
        self.options = Node(timeout=1)
        self.hooks = [print]
        self.table = pyarrow.table({"n": [1]})

    def create(self, kind):
        return {
            "client": lambda: Node(parts=[Node(owner=self)]),
            "closure": lambda: Node(refresh=lambda: self),
            "state": lambda: Node(rows=self.rows),
            "socket": lambda: Node(transport=Node(socket=self.socket)),
            "generator": lambda: Node(pages=(page for page in "ab")),
            "unconnected client": lambda: Node(http=requests.Session()),
            "event": lambda: Node(done=threading.Event()),
        }[kind]()


@pytest.mark.parametrize(
    "kind", ["client", "closure", "state", "socket", "generator", "unconnected client", "event"]
)
def test_an_object_that_reaches_a_connection_is_a_handle(path, kind):
    client = shadowcap.wrap(raw := Client(), "service")
    with socket.socket() as raw.socket, shadowcap.record(path):
        assert is_handle(client.create(kind))


def test_the_search_for_a_connection_is_bounded_and_runs_no_code_of_the_object(path, monkeypatch):
    accesses = []

    class Instrumented(Node):
        def __getattribute__(self, name):
            accesses.append(name)
            return super().__getattribute__(name)

        def __eq__(self, other):
            accesses.append("==")

    class Chain:
        def create(self, length):
            node = self
            for _ in range(length):
                node = Instrumented(next=node)
            accesses.clear()
            return node

    monkeypatch.setattr(connection_search, "MAX_REFERENCES", 1000)
    chain = shadowcap.wrap(Chain(), "chain")
    with shadowcap.record(path):
        assert (is_handle(chain.create(50)), accesses) == (True, [])
        assert (is_handle(chain.create(1001)), accesses) == (False, [])


def test_a_change_to_a_clients_attribute_reaches_the_client_and_is_compared(path):
    client = shadowcap.wrap(raw := Client(), "service")

    def configure(timeout):
        client.options.timeout = timeout
        client.hooks.insert(0, "first")

    with shadowcap.record(path):
        configure(5)
    assert (raw.options.timeout, raw.hooks) == (5, ["first", print])
    with shadowcap.replay(path):
        configure(5)
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        configure(6)
    with shadowcap.record(path, overwrite=True):
        assert client.table is raw.table


def test_sub_clients_relations_and_futures_replay(record_and_replay):
    llm = shadowcap.wrap(openai.OpenAI(api_key="test", base_url="http://127.0.0.1:1"), "llm")
    credentials = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    storage = shadowcap.wrap(
        boto3.resource("s3", "eu-west-1", endpoint_url="http://127.0.0.1:1", **credentials), "s3"
    )
    connect = shadowcap.wrap(duckdb.connect, "warehouse")

    def start_job():
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(int, "3")

    start = create_port(start_job)

    def scenario():
        completions, bucket = llm.chat.completions, storage.Bucket("files")
        relation, future = connect().sql("select 7"), start()
        kinds = [hasattr(type(item), "_shadowcap_") for item in (completions, bucket, relation, future)]
        return kinds, bucket.name, relation.fetchall(), future.result()

    assert record_and_replay(scenario) == ([True] * 4, "files", [(7,)], 3)


def test_an_entity_in_a_session_is_a_handle_whose_changes_are_compared(path):
    class User(orm.declarative_base()):
        __tablename__ = "users"
        id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)
        name = sqlalchemy.Column(sqlalchemy.String)

    engine = sqlalchemy.create_engine("sqlite://")
    User.metadata.create_all(engine)

    def rename(name):
        user = session.get(User, 1)
        old_name, user.name = user.name, name
        session.commit()
        return old_name

    with orm.Session(engine) as raw:
        raw.add(User(id=1, name="ann"))
        raw.commit()
        session = shadowcap.wrap(raw, "users")
        with shadowcap.record(path):
            assert rename("bob") == "ann"
    with shadowcap.replay(path):
        assert rename("bob") == "ann"
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        rename("eve")


def test_a_cursors_description_replays(record_and_replay):
    connect = shadowcap.wrap(duckdb.connect, "warehouse")
    assert record_and_replay(
        lambda: [str(item) for item in connect().execute("select 1 as n").description[0][:2]]
    ) == [
        "n",
        "INTEGER",
    ]


class Image(contextlib.nullcontext):
    def __init__(self, data):
        self.data = data

    @property
    def __array_interface__(self):
        return {"shape": (1,), "typestr": "|u1", "version": 3, "data": self.data}


def test_a_handle_converts_to_an_array_on_replay_but_never_from_an_address(record_and_replay, path):
    assert record_and_replay(lambda: numpy.asarray(create_port(lambda: Image(b"\7"))()).tolist()) == [7]
    pixels = numpy.array([7], "u1")
    load = create_port(lambda: Image((pixels.ctypes.data, True)))
    with shadowcap.record(path, overwrite=True):
        assert numpy.asarray(load()).tolist() == [7]
    with pytest.raises(shadowcap.IncompleteCapture, match="memory address"), shadowcap.replay(path):
        numpy.asarray(load())


def test_database_rows_keep_their_types(record_and_replay):
    connect = shadowcap.wrap(sqlite3.connect, "orders")
    create_engine = shadowcap.wrap(sqlalchemy.create_engine, "reports")

    def scenario():
        connection = connect(":memory:")
        connection.row_factory = sqlite3.Row
        row = connection.execute('select 1 as id, 2 as id, \'x\' as "a""b"').fetchone()
        with create_engine("sqlite://").connect() as other:
            other_row = other.exec_driver_sql("select 3 as total").one()
            mapping = other.exec_driver_sql("select 4 as total").mappings().one()
        return type(row), row.keys(), tuple(row), type(other_row), other_row.total, dict(mapping)

    assert record_and_replay(scenario) == (
        sqlite3.Row,
        ["id", "id", 'a"b'],
        (1, 2, "x"),
        sqlalchemy.Row,
        3,
        {"total": 4},
    )


def test_a_registered_codec_replaces_the_built_in_one_for_rows(run_python):
    source = """
        import sqlite3, sys, shadowcap
        shadowcap.register_codec(sqlite3.Row, dict, dict)
        connection = sqlite3.connect(":memory:")
        connection.row_factory = sqlite3.Row
        row = connection.execute("select 1 as id").fetchone()
        with getattr(shadowcap, sys.argv[1])("run.scap"):
            print(shadowcap.wrap(lambda: row, "orders", name="load")()["id"])
    """
    assert [run_python(source, mode).stdout for mode in ("record", "replay")] == ["1\n", "1\n"]


def test_capture_records_a_plain_object_and_leaves_a_connected_one_untouched(tmp_path):
    repository, client = shadowcap.wrap(Repository(), "repository"), shadowcap.wrap(Client(), "service")
    load = shadowcap.entry("load")(lambda: repository.load().name)
    create = shadowcap.entry("create")(lambda: type(client.create("client")) is Node)
    with shadowcap.capture(tmp_path):
        assert (load(), create()) == ("a", True)
    first, second = shadowcap.open_journal(tmp_path).runs()
    with shadowcap.replay(tmp_path, run=first.id):
        assert load() == "a"
    with pytest.raises(shadowcap.IncompleteCapture, match="Node"), shadowcap.replay(tmp_path, run=second.id):
        create()
