import datetime
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.adapters.sql.scenarios_dbapi import make_items_setup
from tests.adapters.sql.suite import Driver, find_scenarios, scenario


def create_database_file():
    directory = tempfile.mkdtemp()
    path = os.path.join(directory, "shop.db")
    address = {
        "host": "",
        "port": 0,
        "user": "",
        "password": "",
        "database": path,
        "url": f"sqlite:///{path}",
    }
    return SimpleNamespace(**address, stop=lambda: shutil.rmtree(directory))


@scenario(setup=make_items_setup("shaped"))
def row_factories_and_shortcuts(db):
    with closing(db.connect()) as connection:
        connection.row_factory = sqlite3.Row
        row = connection.execute(
            'SELECT id, name AS "the name" FROM shaped WHERE id = :id', {"id": 1}
        ).fetchone()
        connection.row_factory = lambda cursor, row: {
            c[0]: v for c, v in zip(cursor.description, row, strict=True)
        }
        connection.create_function("twice", 1, lambda number: 2 * number)
        return (
            type(row),
            dict(row),
            row["THE NAME"],
            list(connection.execute("SELECT twice(id) AS n FROM shaped")),
        )


@scenario(setup=make_items_setup("blocks"), changes=["raises"])
def a_with_block_ends_the_transaction(db):
    with closing(db.connect()) as connection:
        with connection:
            states = [
                connection.in_transaction,
                connection.execute("DELETE FROM blocks WHERE id = 1").rowcount,
            ]
            states.append(connection.in_transaction)
            if db.change:
                raise KeyError
        with pytest.raises(KeyError), connection:
            connection.executemany("DELETE FROM blocks WHERE id = ?", [(2,), (3,)])
            raise KeyError
        connection.execute("DELETE FROM blocks WHERE id = 4")
        connection.isolation_level = None
        return states, connection.in_transaction, connection.total_changes, list(connection.iterdump())[:1]


class Point:
    def __init__(self, x):
        self.x = x

    def __conform__(self, protocol):
        return f"point {self.x}"


@scenario(changes=["point"])
def scripts_adapters_and_converters(db):
    sqlite3.register_converter("day", lambda text: datetime.date.fromisoformat(text.decode()))
    with closing(sqlite3.connect(db.address.database, detect_types=sqlite3.PARSE_DECLTYPES)) as connection:
        connection.executescript(
            "CREATE TABLE logins (at day, password text); INSERT INTO logins VALUES ('2020-02-29', 'hush');"
        )
        point = connection.execute("SELECT ?", [Point(2 if db.change else 1)]).fetchall()
        return point, connection.execute("SELECT at FROM logins").fetchall()


@scenario(setup=make_items_setup("lazy"))
def rows_are_not_read_ahead(db):
    with closing(db.connect()) as connection:
        observed = []
        connection.create_function("see", 1, observed.append)
        connection.execute("SELECT see(id) FROM lazy").fetchone()
        assert observed == [0, 1]  # sqlite3 itself keeps one row ahead


DRIVERS = [
    Driver(
        "sqlite3",
        "sqlite3",
        create_database_file,
        lambda address: sqlite3.connect(address.database, check_same_thread=False),
        kind="sqlite",
        sqlalchemy="sqlite",
        sqlalchemy_async="sqlite+aiosqlite",
        django="sqlite3",
        scenarios=find_scenarios(sys.modules[__name__]),
    )
]
