"""Format 1 holds the Python values of sqlite3 and psycopg2. The journal is never written again."""

import datetime
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg2
from psycopg2 import extras

import shadowcap

JOURNAL = Path(__file__).with_name("version-1.scap")


def query_sqlite(path):
    sqlite3.register_converter("money", lambda raw: int(raw) / 100)
    with closing(sqlite3.connect(path, detect_types=sqlite3.PARSE_DECLTYPES)) as connection:
        connection.text_factory = lambda raw: raw.decode() + "!"
        connection.create_function("twice", 1, lambda number: 2 * number)
        connection.execute("CREATE TABLE items (price money, name text)")
        with connection:
            connection.executemany("INSERT INTO items VALUES (?, ?)", [(150, "a")])
        assert connection.execute("SELECT price, name, twice(2) FROM items").fetchone() == (1.5, "a!", 4)


def query_postgres(url):
    with closing(psycopg2.connect(url)) as connection:
        for name in (None, "named"):
            cursor = connection.cursor(name, cursor_factory=extras.RealDictCursor)
            cursor.execute("SELECT n, date '2020-02-29' AS day FROM generate_series(1, 1500) n")
            assert cursor.fetchall()[-1] == {"n": 1500, "day": datetime.date(2020, 2, 29)}
        cursor = connection.cursor()
        cursor.execute("SELECT date '9999-12-31' + n FROM generate_series(0, 1) n")
        assert cursor.fetchone() == (datetime.date.max,)


def test_a_format_1_journal_replays(tmp_path, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "MONEY", None)
    assert shadowcap.open_journal(JOURNAL).version == 1
    with shadowcap.replay(JOURNAL):
        query_sqlite(tmp_path / "shop.db")
        query_postgres("postgresql://shop_user@127.0.0.1:9/shop")
