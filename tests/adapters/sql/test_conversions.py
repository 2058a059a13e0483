"""Typecasters, converters and SQL functions run once while recording, and again on replay."""

import json
import pickle
import random
import sqlite3
import time
import zlib
from contextlib import closing

import psycopg2
import pytest
import zstandard
from psycopg2 import extensions, extras

import shadowcap
from tests.support.databases import start_postgres


@pytest.fixture(scope="module")
def server():
    with start_postgres() as started:
        yield started


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "MONEY", int)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.executescript(
            "CREATE TABLE items (id integer, price money, name text, password text);"
            "INSERT INTO items VALUES (5, 5, 'b', 'hush1'), (6, NULL, 'A', 'hush2')"
        )
    return tmp_path / "shop.db"


def read_journal_bytes(path):
    with zstandard.open(path) as file:
        return file.read()


@pytest.mark.parametrize("cursor_name", [None, "named"])
def test_a_typecaster_runs_once_for_each_fetched_cell_in_both_sessions(server, path, cursor_name):
    def fetch_rows(factor):
        observed = []

        def cast_cell(text, _):
            observed.append(text)
            return "null" if text is None else int(text) * factor

        with closing(psycopg2.connect(server.url)) as connection:
            extensions.register_type(extensions.new_type((23,), "SCALED", cast_cell), connection)
            cursor = connection.cursor(cursor_name)
            cursor.execute("SELECT nullif(n, 2), '' FROM generate_series(1, 5) n")
            return cursor.fetchmany(3), observed

    expected = [(10, ""), ("null", ""), (30, "")], ["1", None, "3"]
    with shadowcap.record(path):
        assert fetch_rows(10) == expected
    with shadowcap.replay(path):
        assert fetch_rows(10) == expected
    with shadowcap.replay(path):
        assert fetch_rows(100)[0] == [(100, ""), ("null", ""), (300, "")]


def test_psycopg2s_description_keeps_every_field(server, record_and_replay):
    def describe_columns():
        with closing(psycopg2.connect(server.url)) as connection, connection.cursor() as cursor:
            cursor.execute("SELECT relname, 1.5::numeric(4, 2) FROM pg_class LIMIT 1")
            return [(*column, column.table_oid, column.table_column) for column in cursor.description]

    assert record_and_replay(describe_columns)[0][-2:] == (1259, 2)


def test_a_secret_attribute_of_a_registered_composite_is_redacted(server, path):
    def fetch_rows():
        with closing(psycopg2.connect(server.url)) as connection, connection.cursor() as cursor:
            extras.register_composite("login", connection)
            cursor.execute("SELECT owner FROM accounts")
            return cursor.fetchone()[0]

    with closing(psycopg2.connect(server.url)) as connection, connection:
        connection.cursor().execute(
            "CREATE TYPE login AS (id int, note text, name text, password text);"
            r"""CREATE TABLE accounts AS SELECT (1, NULL, 'a "b", \c', 'hush')::login AS owner"""
        )
    with shadowcap.record(path):
        recorded = fetch_rows()
    with shadowcap.replay(path):
        replayed = fetch_rows()
    assert recorded == (1, None, 'a "b", \\c', "hush")
    assert replayed[:3] == recorded[:3]
    assert b"hush" not in read_journal_bytes(path)


@pytest.fixture(scope="module")
def select_cell(server):
    def run_select(expression):
        with closing(psycopg2.connect(server.url)) as connection, connection.cursor() as cursor:
            extras.register_hstore(connection)
            for name in "credential", "profile":
                extras.register_composite(name, connection)
            cursor.execute(f"SELECT {expression} FROM planted")
            return cursor.fetchone()[0]

    with closing(psycopg2.connect(server.url)) as connection, connection:
        connection.cursor().execute(
            "CREATE EXTENSION hstore; CREATE TYPE credential AS (id int, password text);"
            "CREATE TYPE profile AS (settings jsonb, tags text[], photo bytea);"
            "CREATE TABLE planted AS SELECT 'password' AS label, 'hush' AS content"
        )
    return run_select


NESTED_SECRETS = {
    "(jsonb_build_object(label, content), NULL, NULL)::profile": lambda x: ({"password": x}, None, None),
    "ARRAY[(1, content)::credential, NULL]": lambda x: [(1, x), None],
    "ARRAY[[label, content], ['a', 'b']]": lambda x: [["password", x], ["a", "b"]],
    "ARRAY[label, content]": lambda x: ["password", x],
    "ARRAY[content] AS api_key": lambda x: [x],
    "hstore(ARRAY['a=>', 'b'], ARRAY[content, NULL]) AS api_key": lambda x: {"a=>": x, "b": None},
}


@pytest.mark.parametrize("expression", NESTED_SECRETS)
def test_a_secret_within_a_structured_cell_is_redacted(select_cell, path, expression):
    make_expected = NESTED_SECRETS[expression]
    with shadowcap.record(path):
        assert select_cell(expression) == make_expected("hush")
    with shadowcap.replay(path):
        assert select_cell(expression) == make_expected("shadowcap-secret-000000001")
    assert b"hush" not in read_journal_bytes(path)


def test_arrays_and_composites_keep_their_members(select_cell, record_and_replay):
    texts = ["", "NULL", None, 'a "b", \\c', "{é}", " "]
    array = r"""ARRAY['', 'NULL', NULL, 'a "b", \c', '{é}', ' ']"""

    def run_select():
        [(settings, tags, photo)] = select_cell(rf"""ARRAY[('[""]', {array}, '\x00ff')::profile]""")
        return settings, tags, bytes(photo), select_cell(array), select_cell("'{}'::text[]")

    assert record_and_replay(run_select) == ([""], texts, b"\x00\xff", texts, [])


def select_items(database, text_factory=str, detect_types=sqlite3.PARSE_DECLTYPES):
    with closing(sqlite3.connect(database, detect_types=detect_types)) as connection:
        connection.text_factory = text_factory
        return connection.execute("SELECT id, price, name FROM items").fetchall()


def test_a_changed_converter_changes_the_replayed_rows(database, path):
    with shadowcap.record(path):
        assert select_items(database) == [(5, 5, "b"), (6, None, "A")]
    assert sqlite3.converters["MONEY"] is int
    sqlite3.register_converter("money", lambda raw: int(raw) * 100)
    with shadowcap.replay(path):
        assert select_items(database) == [(5, 500, "b"), (6, None, "A")]


@pytest.mark.parametrize(("recorded", "replayed"), [(str, bytes), (bytes, str), (bytes.upper, bytes.lower)])
def test_the_current_text_factory_runs_on_replay(database, path, recorded, replayed):
    with shadowcap.record(path):
        select_items(database, recorded)
    with shadowcap.replay(path):
        rows = select_items(database, replayed)
    assert rows == select_items(database, replayed)


def test_a_conversion_that_the_recording_did_not_have_fails_the_replay(database, path, monkeypatch):
    with shadowcap.record(path):
        select_items(database)
    with pytest.raises(shadowcap.ReplayError, match="detect_types=0"), shadowcap.replay(path):
        select_items(database, detect_types=0)
    monkeypatch.setitem(sqlite3.converters, "INTEGER", float)
    with pytest.raises(shadowcap.ReplayError, match="converter INTEGER"), shadowcap.replay(path):
        select_items(database)


def test_a_secret_in_a_converters_binary_input_is_redacted(database, path, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "MONEY", pickle.loads)
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE items SET price = ?", [pickle.dumps({"password": "hush"})])
    with shadowcap.record(path):
        assert select_items(database)[0][1] == {"password": "hush"}
    assert b"hush" not in read_journal_bytes(path)


def test_a_secret_in_text_that_a_converter_decompresses_is_redacted(database, path, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "MONEY", lambda raw: zlib.decompress(raw).decode())
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE items SET price = ?", [zlib.compress(b'{"password": "hush"}')])
    with shadowcap.record(path):
        select_items(database, bytes)
    with shadowcap.replay(path):
        assert select_items(database, bytes)[0] == (5, '{"password": "shadowcap-secret-000000001"}', b"b")


def test_a_converter_may_query_another_database(database, record_and_replay):
    def look_up(raw):
        with closing(sqlite3.connect(":memory:", detect_types=sqlite3.PARSE_COLNAMES)) as other:
            return str(other.execute('''SELECT '2020-02-29' AS "day [text]"''').fetchone())

    sqlite3.register_converter("money", look_up)
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setitem(sqlite3.converters, "TEXT", bytes.decode)
        assert record_and_replay(select_items, database)[0][1] == "('2020-02-29',)"


def make_total(factor):
    class Total:
        total = 0

        def step(self, number):
            self.total += number * factor

        def finalize(self):
            return self.total

    return Total


QUERIES = {
    "function": "SELECT scale(id) FROM items",
    "filter": "SELECT id FROM items WHERE scale(id) > 0",
    "write": "UPDATE items SET id = scale(id)",
    "aggregate": "SELECT scaled_total(id), scaled_total(id + 1) FROM items",
    "collation": "SELECT name FROM items ORDER BY name COLLATE directed",
}


def run_with_functions(database, sql, factor):
    with closing(sqlite3.connect(database)) as connection:
        connection.create_function("scale", 1, lambda number: number * factor)
        connection.create_aggregate("scaled_total", 1, make_total(factor))
        connection.create_collation("directed", lambda first, second: factor if first > second else -factor)
        return connection.execute(sql).fetchall()


@pytest.mark.parametrize("sql", QUERIES.values(), ids=QUERIES)
def test_a_changed_sql_function_is_a_miss(database, path, sql):
    expected = run_with_functions(database, sql, 2)
    for session in (shadowcap.record, shadowcap.replay):
        with session(path):
            assert run_with_functions(database, sql, 2) == expected
    with pytest.raises(shadowcap.MissingCall, match="function_result") as raised, shadowcap.replay(path):
        run_with_functions(database, sql, -2)
    assert "ignore=" not in str(raised.value)


def test_a_miss_does_not_suggest_ignoring_the_statement(database, path):
    with shadowcap.record(path):
        run_with_functions(database, "SELECT id FROM items", 1)
    with pytest.raises(shadowcap.MissingCall, match="sql +recorded") as raised, shadowcap.replay(path):
        run_with_functions(database, "SELECT name FROM items", 1)
    assert "ignore=" not in str(raised.value)


UNCHECKED_QUERIES = {
    "names a secret column": "SELECT scale(id), password FROM items",
    "a trigger, a view": "SELECT * FROM scaled_items",
}


@pytest.mark.parametrize("reason", UNCHECKED_QUERIES)
def test_a_function_that_cannot_be_checked_qualifies_coverage(database, path, reason):
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("CREATE VIEW scaled_items AS SELECT scale(id) FROM items")
    with shadowcap.record(path):
        run_with_functions(database, UNCHECKED_QUERIES[reason], 2)
    with shadowcap.replay(path) as replay:
        run_with_functions(database, UNCHECKED_QUERIES[reason], 2)
    assert (replay.fidelity.coverage.status, replay.fidelity.isolation.status) == ("qualified", "exact")
    [reported] = replay.fidelity.coverage.reasons
    assert "SQL function scale of shop.db" in reported
    assert reason in reported


@pytest.mark.parametrize(("name", "status"), [("scale", "qualified"), ("abs", "qualified"), (None, "exact")])
def test_a_function_that_was_registered_before_the_session_qualifies_coverage(database, path, name, status):
    with closing(sqlite3.connect(database)) as connection:
        if name:
            connection.create_function(name, 1, abs)
        for session in shadowcap.record(path), (replay := shadowcap.replay(path)):
            with session:
                assert connection.execute(f"SELECT {name or 'abs'}(id) FROM items").fetchall() == [(5,), (6,)]
    assert replay.fidelity.coverage.status == status


@pytest.mark.parametrize(("name", "expected"), [("measure", [(20,), (1,)]), ("total_size", [(21,)])])
def test_a_function_whose_argument_holds_a_secret_replays(database, record_and_replay, path, name, expected):
    class TotalSize(list):
        step = list.append

        def finalize(self):
            return sum(map(len, self))

    def run_query():
        with closing(sqlite3.connect(database)) as connection:
            connection.create_function("measure", 1, len)
            connection.create_aggregate("total_size", 1, TotalSize)
            return connection.execute(f"SELECT {name}(name) FROM items").fetchall()

    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE items SET name = ? WHERE id = 5", [json.dumps({"password": "hush"})])
    assert record_and_replay(run_query) == expected
    assert b"hush" not in read_journal_bytes(path)


def test_an_sql_function_may_read_the_clock_and_may_fail(database, record_and_replay):
    def run_select():
        with closing(sqlite3.connect(database)) as connection:
            connection.create_function("noise", 0, lambda: time.time() + random.random())
            connection.create_function("invert", 1, lambda number: 1 / number)
            with pytest.raises(sqlite3.OperationalError):
                connection.execute("SELECT invert(0)")
            return connection.execute("SELECT noise() FROM items").fetchall()

    assert len(set(record_and_replay(run_select))) == 2


def test_a_secret_column_that_is_passed_to_an_sql_function_is_not_recorded(database, record_and_replay, path):
    def run_query():
        with closing(sqlite3.connect(database)) as connection:
            connection.create_function("is_long", 1, lambda text: len(text) > 4)
            return connection.execute("SELECT id FROM items WHERE is_long(password)").fetchall()

    assert record_and_replay(run_query) == [(5,), (6,)]
    assert b"hush" not in read_journal_bytes(path)


def test_a_function_that_was_registered_in_an_earlier_session_replays(database, path):
    with shadowcap.record(path):
        connection = sqlite3.connect(database)
        connection.create_function("scale", 1, lambda number: number * 2)
        connection.execute(QUERIES["function"]).fetchall()
    with shadowcap.replay(path) as replay, closing(connection):
        assert connection.execute(QUERIES["function"]).fetchall() == [(10,), (12,)]
    assert "registered before the session" in replay.fidelity.coverage.reasons[0]


def test_a_capture_limits_the_invocations_that_it_records(database, tmp_path, monkeypatch):
    monkeypatch.setattr("shadowcap.adapters._sql.sqlite3.functions.MAX_CAPTURED_INVOCATIONS", 1)
    request = shadowcap.entry("request")(lambda: run_with_functions(database, QUERIES["aggregate"], 2))
    with shadowcap.capture(tmp_path / "captures"):
        assert request() == [(22, 26)]
    [run] = shadowcap.open_journal(tmp_path / "captures").runs()
    with pytest.raises(shadowcap.ReplayError), shadowcap.replay(tmp_path / "captures", run=run.id) as replay:
        request()
    assert "calls of SQL functions" in str(replay.fidelity.coverage)
