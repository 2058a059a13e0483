import sys
from contextlib import closing

import psycopg
import psycopg_pool
from psycopg.types.json import Jsonb

from tests.adapters.sql.live_comparison import compare_with_live_run
from tests.adapters.sql.psycopg_scenarios import SCENARIOS, async_pool_serves_tasks, create_pool
from tests.adapters.sql.scenarios_dbapi import make_items_setup, make_table_setup
from tests.adapters.sql.suite import Driver, find_scenarios, scenario
from tests.support.databases import start_postgres
from tests.support.scenarios import call_scenario

_SECRET_TYPE_COLUMNS = (
    "id int, password bytea, api_key uuid, api_token text[], secret jsonb, "
    "pin_token int, has_password bool, doc jsonb"
)


@scenario(setup=make_table_setup("shapes", _SECRET_TYPE_COLUMNS), changes=["json"])
def secrets_of_any_type_are_redacted_and_still_decode(db):
    values = [1, b"hush1", ["hush2", "hush, 3"], Jsonb({"a": ["hush4"]}), 4711, True]
    values.append(Jsonb({"password": "hush5", "count": 2 if db.change else 1}))
    with psycopg.connect(db.address.url) as connection:
        insert = "INSERT INTO shapes VALUES (%s, %s, gen_random_uuid(), %s, %s, %s, %s, %s)"
        for cursor in (connection.cursor(), psycopg.ClientCursor(connection)):
            cursor.execute(insert, values)
        rows = [
            connection.execute("SELECT * FROM shapes", binary=binary).fetchone() for binary in (False, True)
        ]
        with connection.cursor("paged") as cursor:
            rows.append(cursor.execute("SELECT password AS p FROM shapes").fetchone())
        with connection.pipeline():
            connection.execute("SELECT 1")
            connection.execute("INSERT INTO shapes VALUES (%s, %s)", [2, b"hush6"])
        with connection.cursor().copy("COPY shapes (id, password) FROM STDIN") as copy:
            copy.write_row((3, "hush7"))
        with connection.cursor().copy("COPY (SELECT id, api_token FROM shapes) TO STDOUT") as copy:
            rows += [row[:1] for row in copy.rows()]
    assert all(len(row[3]) == 2 and row[6] is True and row[7]["count"] == 1 for row in rows[:2])
    return [list(map(type, row)) for row in rows]


@scenario(setup=make_items_setup("isolated"), changes=["isolation", "autocommit", "copied", "pipelined"])
def every_sent_value_is_in_the_key(db):
    with closing(psycopg.connect(db.address.url, autocommit=db.change == "autocommit")) as connection:
        connection.isolation_level = 2 if db.change == "isolation" else 4
        with connection.cursor().copy("COPY isolated FROM STDIN") as copy:
            copy.write_row((9, "b" if db.change == "copied" else "a"))
        with connection.pipeline():
            connection.execute("DELETE FROM isolated WHERE id = %s", [2 if db.change == "pipelined" else 1])
        connection.commit()


@scenario(changes=["swapped"])
def pipelined_reads_keep_their_order(db):
    with psycopg.connect(db.address.url) as connection, connection.pipeline():
        cursors = {
            n: connection.execute("SELECT %s::int", [n]) for n in ([2, 1, 3] if db.change else [1, 2, 3])
        }
        return [cursors[n].fetchall() for n in (3, 2, 1)]


def _run_queries(pool):
    with pool:
        for n in range(8):  # enough for a warm connection to prepare its statement
            with pool.connection() as connection:
                yield connection.execute("SELECT %s::int", [n]).fetchone()


def _create_warm_pool(db):
    pool = create_pool(
        db.address.url, 2, reset=lambda connection: connection.execute("RESET ALL") and connection.commit()
    )
    pool.open(wait=True)
    return pool


@scenario(setup=_create_warm_pool)
def a_warm_pool_of_two_replays_on_a_cold_one_of_five(db):
    return list(_run_queries(db.setup_result or create_pool(db.address.url, 5)))


@scenario()
def a_cold_pool_of_five_replays_on_a_warm_one_of_two(db):
    return list(_run_queries(_create_warm_pool(db) if db.replay else create_pool(db.address.url, 5)))


@scenario()
def an_async_pool_changes_size(db):
    return [
        call_scenario(async_pool_serves_tasks, db.address.url, size, 2)
        for size in ((5, 2) if db.replay else (2, 5))
    ]


@scenario()
def a_null_pool_replays(db):
    return list(_run_queries(psycopg_pool.NullConnectionPool(db.address.url, open=False)))


DRIVERS = [
    Driver(
        "psycopg",
        "psycopg",
        start_postgres,
        lambda address: psycopg.connect(address.url),
        kind="postgresql",
        sqlalchemy="postgresql+psycopg",
        sqlalchemy_async="postgresql+psycopg",
        django="postgresql",
        scenarios=[*find_scenarios(sys.modules[__name__]), *map(compare_with_live_run, SCENARIOS)],
    )
]
