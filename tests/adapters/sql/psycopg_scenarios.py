"""Scenarios for psycopg. Each takes a database URL and returns the values that it observed."""

import asyncio
import datetime as dt
import ipaddress
import threading
import uuid
from dataclasses import dataclass
from decimal import Decimal

import psycopg
import psycopg_pool
import pytest
from psycopg import rows, sql
from psycopg.adapt import Loader
from psycopg.types.json import Jsonb
from psycopg.types.range import Range

HAS_3_2_API = hasattr(psycopg, "RawCursor")

VALUES = [
    None,
    True,
    -(2**40),
    1.5,
    Decimal("1.10"),
    "é'\\%s",
    b"\0\xff",
    dt.date(2020, 2, 29),
    dt.datetime(2020, 1, 2, 3, 4, 5, 6, tzinfo=dt.UTC),
    dt.timedelta(days=1, seconds=2),
    uuid.UUID(int=7),
    [[1, 2], [3, None]],
    ipaddress.ip_address("10.0.0.1"),
    Jsonb({"a": [1, None]}),
    Range(1, 5),
]


@dataclass
class Item:
    id: int
    name: str


def connect_with_items_table(url, **options):
    connection = psycopg.connect(url, **options)
    connection.execute("CREATE TEMP TABLE items (id int PRIMARY KEY, name text)")
    connection.commit()
    return connection


def describe_error(error):
    return type(error), str(error), error.sqlstate, error.diag.constraint_name, error.diag.message_detail


def types_round_trip(url):
    observed = []
    with psycopg.connect(url) as connection:
        connection.execute("SET TIME ZONE 'Asia/Tokyo'")
        for cursor in (connection.cursor(), connection.cursor(binary=True), psycopg.ClientCursor(connection)):
            for value in VALUES:
                cast = "::text" if value is None or type(value) is str else ""
                observed.append(cursor.execute(f"SELECT %s{cast}", [value]).fetchone())
        observed.append(
            connection.execute("SELECT ROW(1, 'a', NULL), ARRAY['x', 'y']", binary=True).fetchall()
        )
        observed.append(psycopg.ClientCursor(connection).mogrify("%s %s", [b"\0", "a\\'"]))
        if HAS_3_2_API:
            observed.append(
                psycopg.RawCursor(connection).execute("SELECT $2::int, $1::text", ["a", 2]).fetchone()
            )
        observed.append(
            connection.execute(sql.SQL("SELECT {} AS {}").format("x", sql.Identifier("a b"))).fetchone()
        )
        return (
            observed,
            connection.info.timezone,
            connection.info.server_version,
            connection.info.dbname,
            connection.info.host,
        )


def factories_and_loaders_run(url):
    class UppercaseLoader(Loader):
        def load(self, data):
            return bytes(data).upper()

    query = "SELECT 1 AS id, 'a'::text AS name"
    with psycopg.connect(url, row_factory=rows.dict_row) as connection:
        observed = [connection.execute(query).fetchall()]
        for factory in (rows.namedtuple_row, rows.class_row(Item), rows.kwargs_row(dict)):
            observed.append(connection.cursor(row_factory=factory).execute(query).fetchone())
        connection.adapters.register_loader("text", UppercaseLoader)
        cursor = connection.execute("SELECT 1.5::numeric(4, 2) AS price, 'a'::text; SELECT 2 WHERE false")
        observed += [
            list(map(tuple, cursor.description)),
            cursor.fetchall(),
            cursor.nextset(),
            cursor.rowcount,
        ]
        return observed, connection.execute("").statusmessage


def statements_become_prepared(url):
    with psycopg.connect(url, prepare_threshold=1) as connection:
        connection.prepared_max = 1
        observed = [connection.execute(f"SELECT %s + {n // 3}", [n]).fetchone() for n in range(9)]
        connection.rollback()
        with pytest.raises(psycopg.errors.UndefinedTable) as raised:
            connection.execute("SELECT * FROM nowhere", prepare=True)
        connection.rollback()
        return observed, describe_error(raised.value)


def errors_keep_the_driver_class(url):
    with connect_with_items_table(url) as connection:
        connection.execute("INSERT INTO items VALUES (1, 'a')")
        with pytest.raises(psycopg.IntegrityError) as duplicate:
            connection.execute("INSERT INTO items VALUES (%s, %s)", [1, "b"])
        status = connection.info.transaction_status
        with pytest.raises(psycopg.errors.InFailedSqlTransaction):
            connection.execute("SELECT 1")
        connection.rollback()
        with pytest.raises(psycopg.OperationalError) as lost:
            connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        with pytest.raises(psycopg.OperationalError) as closed:
            connection.commit()
        return (
            describe_error(duplicate.value),
            duplicate.value.pgresult.status,
            status,
            describe_error(lost.value),
            describe_error(closed.value),
            connection.broken,
        )


def refused_login_is_raised(url):
    with pytest.raises(psycopg.OperationalError) as raised:
        psycopg.connect(url, password="wrong-password-of-ours")
    return str(raised.value)


def transactions_nest(url):
    with connect_with_items_table(url, autocommit=True) as connection:
        connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        with connection.transaction():
            connection.execute("INSERT INTO items VALUES (1, 'a')")
            with connection.transaction():
                connection.execute("INSERT INTO items VALUES (2, 'b')")
                raise psycopg.Rollback
        return connection.execute("SELECT * FROM items").fetchall(), connection.info.transaction_status


def batches_run(url):
    with connect_with_items_table(url) as connection, connection.cursor() as cursor:
        cursor.executemany("INSERT INTO items VALUES (%s, %s)", ((n, str(n)) for n in range(300)))
        observed = [cursor.rowcount, cursor.statusmessage]
        cursor.executemany(
            "DELETE FROM items WHERE id = %(id)s RETURNING name", [{"id": 1}, {"id": 2}], returning=True
        )
        observed += [cursor.fetchall(), cursor.nextset(), cursor.fetchall(), cursor.nextset()]
        with pytest.raises(psycopg.errors.UniqueViolation) as raised:
            cursor.executemany("INSERT INTO items VALUES (%s, 'x')", [(n,) for n in range(1, 2000)])
        connection.rollback()
        return observed, describe_error(raised.value)


def pipelines_run(url):
    with connect_with_items_table(url, autocommit=True) as connection:
        with connection.pipeline() as pipeline:
            connection.execute("INSERT INTO items VALUES (%s, %s)", [1, "a"])
            first, second = connection.execute("SELECT name FROM items"), connection.execute("SELECT 2")
            observed = [second.fetchall(), first.fetchall()]
            with connection.transaction():
                connection.execute("UPDATE items SET name = 'b'")
            with pytest.raises(psycopg.errors.DivisionByZero):
                connection.execute("SELECT 1 / 0")
                pipeline.sync()
            pipeline.sync()
            last = connection.execute("SELECT name FROM items")
        return observed, last.fetchall(), connection.info.transaction_status


def server_cursors_fetch_in_batches(url):
    with (
        psycopg.connect(url) as connection,
        connection.cursor(f"c_{id(connection)}", scrollable=True) as cursor,
    ):
        cursor.itersize = 4
        cursor.execute("SELECT n FROM generate_series(1, %s) n", [12])
        observed = [cursor.description[0].name, cursor.rowcount, cursor.fetchone(), cursor.fetchmany(2)]
        cursor.scroll(-2)
        return observed, list(cursor), cursor.execute("SELECT 'again'").fetchall()


def streams_run(url):
    with psycopg.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        observed = [list(cursor.stream("SELECT generate_series(1, 5)"))]
        if HAS_3_2_API and psycopg.capabilities.has_stream_chunked():
            observed.append(list(cursor.stream("SELECT generate_series(1, 5)", size=2)))
        abandoned = cursor.stream("SELECT generate_series(1, 50)")
        observed.append(next(abandoned))
        abandoned.close()
        with pytest.raises(psycopg.errors.DivisionByZero):
            observed.extend(cursor.stream("SELECT 2 / (2 - n) FROM generate_series(1, 3) n"))
        return observed, list(cursor.stream("SELECT 1 WHERE false")), cursor.execute("SELECT 1").fetchall()


def copies_run(url):
    with connect_with_items_table(url) as connection, connection.cursor() as cursor:
        with cursor.copy("COPY items FROM STDIN") as copy:
            for n in range(5000):
                copy.write_row((n, f"name\t{n}"))
        observed = [cursor.rowcount]
        with cursor.copy("COPY (SELECT * FROM items WHERE id < %s) TO STDOUT (FORMAT binary)", [3]) as copy:
            copy.set_types(["int4", "text"])
            observed += copy.rows()
        with cursor.copy("COPY (SELECT 1, 'a,b') TO STDOUT CSV") as copy:
            observed += [b"".join(copy), cursor.rowcount]
        with pytest.raises(psycopg.errors.UniqueViolation), cursor.copy("COPY items FROM STDIN") as copy:
            copy.write("1\tagain\n")
        connection.rollback()
        with pytest.raises(KeyError), cursor.copy("COPY items FROM STDIN"):
            raise KeyError
        connection.rollback()
        return observed


def notices_and_notifications_arrive(url):
    observed = []
    with psycopg.connect(url, autocommit=True) as connection, psycopg.connect(url, autocommit=True) as other:
        connection.add_notice_handler(
            lambda notice: observed.append((notice.severity, notice.message_primary))
        )
        connection.execute("DO $$ BEGIN RAISE NOTICE 'hello'; END $$")
        connection.execute("LISTEN news")
        connection.execute("NOTIFY news, 'own'")
        other.execute("NOTIFY news, 'other'")
        for notification in connection.notifies():  # early releases drop one that arrived during a statement
            observed.append(notification.payload)
            if notification.payload == "other":
                break
        return observed, HAS_3_2_API and list(connection.notifies(timeout=0.01))


async def async_connections_run(url):
    async with await psycopg.AsyncConnection.connect(url) as connection, connection.cursor() as cursor:
        await cursor.execute("CREATE TEMP TABLE items (id int, name text)")
        await cursor.executemany("INSERT INTO items VALUES (%s, %s)", [(1, "a"), (2, "b")])
        async with connection.transaction(), cursor.copy("COPY items FROM STDIN") as copy:
            await copy.write_row((3, "c"))
        observed = [row async for row in cursor.stream("SELECT * FROM items")]
        async with connection.cursor("named") as named:
            await named.execute("SELECT name FROM items")
            return observed, await named.fetchall()


async def cancellation_fails_the_transaction(url):
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await connection.execute("SELECT 1")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(connection.execute("SELECT pg_sleep(60)"), 0.2)
        status = connection.info.transaction_status
        await connection.rollback()
        return status, await (await connection.execute("SELECT 2")).fetchone()


def another_thread_cancels(url):
    with psycopg.connect(url, autocommit=True) as connection:
        done = threading.Event()

        def cancel_until_done():
            while not done.wait(0.05):
                connection.cancel_safe() if HAS_3_2_API else connection.cancel()

        thread = threading.Thread(target=cancel_until_done)
        thread.start()
        with pytest.raises(psycopg.errors.QueryCanceled) as raised:
            connection.execute("SELECT pg_sleep(60)")
        done.set()
        thread.join()
        return raised.value.sqlstate


def create_pool(url, size, cls=psycopg_pool.ConnectionPool, **options):
    return cls(url, min_size=size, check=cls.check_connection, open=False, **options)


async def async_pool_serves_tasks(url, size=2, tasks=6):
    async def configure_connection(connection):
        await connection.execute("SET TIME ZONE 'UTC'")
        await connection.commit()

    async def select_square(pool, n):
        async with pool.connection() as connection:
            return await (await connection.execute("SELECT %s::int * %s", [n, n])).fetchone()

    async with create_pool(
        url, size, psycopg_pool.AsyncConnectionPool, configure=configure_connection
    ) as pool:
        return await asyncio.gather(*(select_square(pool, n) for n in range(tasks)))


SCENARIOS = [
    types_round_trip,
    factories_and_loaders_run,
    statements_become_prepared,
    errors_keep_the_driver_class,
    refused_login_is_raised,
    transactions_nest,
    batches_run,
    pipelines_run,
    server_cursors_fetch_in_batches,
    streams_run,
    copies_run,
    notices_and_notifications_arrive,
    async_connections_run,
    cancellation_fails_the_transaction,
    another_thread_cancels,
    async_pool_serves_tasks,
]
