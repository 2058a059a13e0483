"""Scenarios for asyncpg. Each takes a database URL and returns the values that it observed."""

import asyncio
import contextlib
import datetime as dt
import io
import ipaddress
import json
import uuid
from decimal import Decimal

import asyncpg
import pytest

VALUES = {
    "bool": True,
    "int2": -3,
    "int8": 2**40,
    "float8": 1.5,
    "numeric": Decimal("1.10"),
    "text": "é'\\",
    "bytea": b"\0\0\0\0",
    "date": dt.date(2020, 2, 29),
    "timestamptz": dt.datetime(2020, 1, 2, 3, 4, 5, 6, tzinfo=dt.UTC),
    "interval": dt.timedelta(days=1, seconds=2),
    "uuid": uuid.UUID(int=7),
    "int4[]": [[1, 2], [3, None]],
    "text[]": [],
    "inet": ipaddress.ip_address("10.0.0.1"),
    "jsonb": '{"a": 1}',
    "int4range": asyncpg.Range(1, 5),
    "varbit": asyncpg.BitString("101"),
    "point": asyncpg.Point(1, 2),
}


class AttributeRecord(asyncpg.Record):
    def __getattr__(self, name):
        return self[name]


@contextlib.asynccontextmanager
async def open_connection(url, **options):
    connection = await asyncpg.connect(url, **options)
    try:
        await connection.execute("CREATE TEMP TABLE items (id int PRIMARY KEY, name text)")
        yield connection
    finally:
        await connection.close()


def describe_error(error):
    return type(error), str(error), *(getattr(error, name, None) for name in ("sqlstate", "constraint_name"))


async def types_round_trip(url):
    async with open_connection(url) as connection:
        observed = [await connection.fetchval(f"SELECT $1::{name}", value) for name, value in VALUES.items()]
        observed.append(await connection.fetchval("SELECT $1::uuid", observed[10]))
        await connection.execute(
            "CREATE TYPE pg_temp.mood AS ENUM ('glad'); INSERT INTO items VALUES (1, 'a')"
        )
        query = "SELECT items, 'glad'::pg_temp.mood, '{glad}'::pg_temp.mood[], ROW(1, NULL), NULL FROM items"
        return (
            observed,
            await connection.fetchrow(query),
            connection.get_server_version(),
            connection.get_settings().TimeZone,
        )


async def rows_are_asyncpg_records(url):
    async with open_connection(url, statement_cache_size=0) as connection:
        row = await connection.fetchrow("SELECT 1 AS a, 2 AS a, 'x' AS b")
        custom_record = await connection.fetchrow("SELECT 1 AS a", record_class=AttributeRecord)
        return (
            type(row) is asyncpg.Record,
            list(row.items()),
            type(custom_record),
            custom_record.a,
            await connection.fetch("SELECT WHERE false"),
        )


async def codecs_run(url):
    async with open_connection(url) as connection:
        observed = [await connection.fetchval("SELECT '[1]'::json")]
        await connection.set_type_codec("json", schema="pg_catalog", encoder=json.dumps, decoder=json.loads)
        await connection.set_type_codec("int4", schema="pg_catalog", encoder=str, decoder=float)
        return (
            observed,
            await connection.fetchval("SELECT '[1]'::json"),
            await connection.fetchrow("SELECT $1::json, 1234, 5", {"a": 1}),
        )


async def prepared_statements_run(url):
    async with open_connection(url) as connection:
        insert = await connection.prepare("INSERT INTO items VALUES ($1, $2) RETURNING id")
        with pytest.raises(asyncpg.PostgresSyntaxError) as raised:
            await connection.prepare("SELEKT")
        observed = [
            await insert.fetchval(1, "a"),
            insert.get_statusmsg(),
            await getattr(insert, "fetchmany", insert.executemany)([(2, "b"), (3, "c")]),  # new in 0.30
        ]
        observed.append(
            await connection.executemany("DELETE FROM items WHERE id = $1", ((n,) for n in (1, 2)))
        )
        return observed, insert.get_attributes(), insert.get_parameters(), describe_error(raised.value)


async def errors_keep_the_driver_class(url):
    observed = []
    async with open_connection(url, statement_cache_size=0) as connection:
        for query, *values in [
            ("INSERT INTO items VALUES (1, $1), (1, $1)", "a"),
            ("SELECT * FROM nowhere WHERE id = $1", 1),
            ("SELECT $1::int", "one"),
            ("SELECT pg_terminate_backend(pg_backend_pid())",),
        ]:
            with pytest.raises((asyncpg.PostgresError, asyncpg.InterfaceError)) as raised:
                await connection.execute(query, *values)
            observed.append((describe_error(raised.value), connection.is_closed()))
    with pytest.raises(asyncpg.InvalidPasswordError) as raised:
        await asyncpg.connect(url, password="wrong-password-of-ours")
    return observed, describe_error(raised.value)


async def transactions_nest(url):
    async with open_connection(url) as connection:
        async with connection.transaction(isolation="serializable"):
            await connection.execute("INSERT INTO items VALUES ($1, $2)", 1, "a")
            with contextlib.suppress(asyncpg.UniqueViolationError):
                async with connection.transaction():
                    await connection.execute("INSERT INTO items VALUES ($1, $2)", 1, "b")
            was_in_transaction = connection.is_in_transaction()
        return (
            was_in_transaction,
            connection.is_in_transaction(),
            await connection.fetch("SELECT * FROM items"),
        )


async def cursors_fetch_in_batches(url):
    async with open_connection(url) as connection, connection.transaction():
        observed = [
            row async for row in connection.cursor("SELECT generate_series(1, $1::int)", 7, prefetch=3)
        ]
        cursor = await connection.cursor("SELECT generate_series(1, 9)")
        return observed, await cursor.fetchrow(), await cursor.forward(2), await cursor.fetch(20)


async def copies_run(url):
    async with open_connection(url) as connection:
        observed = [
            await connection.copy_records_to_table("items", records=((n, str(n)) for n in range(3))),
            await connection.copy_to_table("items", source=io.BytesIO(b"7,seven\n"), format="csv"),
            await connection.copy_from_table("items", output=(table := io.BytesIO())),
            await connection.copy_from_query(
                "SELECT $1::int", 5, output=(query := io.BytesIO()), format="binary"
            ),
        ]
        with pytest.raises(asyncpg.UniqueViolationError):
            await connection.copy_to_table("items", source=memoryview(b"1\tagain\n"))
        return observed, table.getvalue(), query.getvalue()


async def connection_is_usable_after_cancellation_and_timeout(url):
    async with open_connection(url) as connection:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(connection.fetch("SELECT pg_sleep(60)"), 0.2)
        first = await connection.fetchval("SELECT 1")
        with pytest.raises(TimeoutError):
            await connection.execute("SELECT pg_sleep(60)", timeout=0.1)
        return first, await connection.fetchval("SELECT 1")


async def notices_and_notifications_arrive(url):
    received = asyncio.Queue()
    async with open_connection(url) as connection, open_connection(url) as other:
        connection.add_log_listener(lambda _, message: received.put_nowait(message.message))
        await connection.execute("DO $$ BEGIN RAISE NOTICE 'hello'; END $$")
        observed = [await received.get()]
        await connection.add_listener("news", lambda *notification: received.put_nowait(notification[2:]))
        for payload in "ab":
            await other.execute("SELECT pg_notify('news', $1)", payload)
            observed.append(await received.get())
        return observed


async def pool_serves_tasks(url, size=2, tasks=6):
    async def initialize_connection(connection):
        await connection.set_type_codec("json", schema="pg_catalog", encoder=json.dumps, decoder=json.loads)
        await connection.execute("SET application_name = 'shop'")

    async def select_square(pool, n):
        async with pool.acquire(timeout=60) as connection, connection.transaction():
            return await connection.fetchrow("SELECT to_json($1::int * $1), ARRAY[$1]", n)

    async with asyncpg.create_pool(url, min_size=size, max_size=size, init=initialize_connection) as pool:
        return await asyncio.gather(*(select_square(pool, n) for n in range(tasks))), await pool.fetchval(
            "SELECT 1"
        )


SCENARIOS = [
    types_round_trip,
    rows_are_asyncpg_records,
    codecs_run,
    prepared_statements_run,
    errors_keep_the_driver_class,
    transactions_nest,
    cursors_fetch_in_batches,
    copies_run,
    connection_is_usable_after_cancellation_and_timeout,
    notices_and_notifications_arrive,
    pool_serves_tasks,
]
