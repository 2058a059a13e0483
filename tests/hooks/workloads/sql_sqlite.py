import sqlite3
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import aiosqlite
import django
import sqlalchemy
from django.conf import settings

CALLBACK = "arguments", "The callback is wrapped."
EXCEPTIONS = {
    "sqlite3.Connection.create_*": CALLBACK,
    "sqlite3.Connection.set_trace_callback": CALLBACK,
    "aiosqlite.core.Connection._execute": CALLBACK,
}


class Total:
    total = 0

    def step(self, number):
        self.total += number

    def inverse(self, number):
        self.total -= number

    def finalize(self):
        return self.total

    value = finalize


@contextmanager
def start_services():
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "shop.db"))
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": path, "CONN_HEALTH_CHECKS": True}
        settings.configure(DATABASES={"default": database}, DEBUG=True)
        django.setup()
        yield path


def exercise_statements(path):
    traced = []
    with closing(sqlite3.connect(path, timeout=1)) as connection, closing(connection.cursor()) as cursor:
        connection.set_trace_callback(traced.append)
        connection.executescript("DROP TABLE IF EXISTS items; CREATE TABLE items (id)")
        with connection:
            connection.executemany("INSERT INTO items VALUES (?)", [(1,), (2,)])
            cursor.executemany("INSERT INTO items VALUES (?)", [(3,), (4,)])
        with suppress(KeyError), connection:
            connection.execute("DELETE FROM items")
            raise KeyError
        cursor.execute("DELETE FROM items WHERE id = ?", [0])
        connection.isolation_level = None
        connection.commit()
        connection.rollback()
        cursor.execute("SELECT id FROM items")
        return cursor.fetchone(), next(cursor), cursor.fetchmany(size=1), cursor.fetchall(), traced


def exercise_functions(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.create_function("twice", 1, lambda number: 2 * number, deterministic=True)
        connection.create_aggregate("total", 1, Total)
        connection.create_window_function("running", 1, Total)
        connection.create_collation("any_order", lambda first, second: 0)
        return connection.execute(
            "SELECT twice(total(1)), running(2) OVER (), 'a' = 'b' COLLATE any_order"
        ).fetchall()


def exercise_unrecorded_methods(path):
    with closing(sqlite3.connect(path)) as connection, closing(sqlite3.connect(":memory:")) as copy:
        connection.executescript("CREATE TABLE IF NOT EXISTS blobs AS SELECT x'01' AS content")
        connection.backup(target=copy)
        copy.deserialize(connection.serialize())
        with connection.blobopen("blobs", "content", 1, readonly=True) as blob:
            return blob.read()


def exercise_temporary_files(_):
    with tempfile.TemporaryDirectory() as directory, tempfile.NamedTemporaryFile(dir=directory) as file:
        return Path(file.name).exists()


async def exercise_aiosqlite(path):
    async with aiosqlite.connect(path) as connection, connection.execute("SELECT 1") as cursor:
        return await cursor.fetchall()


def exercise_sqlalchemy(path):
    engine = sqlalchemy.create_engine(f"sqlite:///{path}", pool_pre_ping=True)
    seen = []
    for number in range(2):
        with engine.connect() as connection:
            seen.append(connection.scalar(sqlalchemy.text("SELECT :number"), {"number": number}))
    engine.dispose()
    return seen


def exercise_django(_):
    from django.db import close_old_connections, connection

    with connection.cursor() as cursor:
        row = cursor.execute("SELECT %s", [1]).fetchone()
    close_old_connections()
    return row, connection.queries[-1]["sql"]
