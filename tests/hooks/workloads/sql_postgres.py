import asyncio
import io
from contextlib import closing, contextmanager

import asyncpg
import psycopg
import psycopg2
import psycopg_pool
import pytest
from psycopg2 import extras, pool

from tests.adapters.sql import asyncpg_scenarios, psycopg_scenarios
from tests.support.databases import start_postgres

STREAM = "arguments", "A file or an iterator is wrapped, so that it is copied as the driver reads it."
EXCEPTIONS = {
    "psycopg2.extensions.cursor.copy_*": STREAM,
    "asyncpg.protocol.protocol.Protocol.copy_*": STREAM,
    "asyncpg.protocol.protocol.Protocol.bind_execute_many": STREAM,
    "psycopg._cursor_base.BaseCursor._executemany_gen_pipeline": STREAM,
    "psycopg.*Connection.wait": ("arguments", "Its generator is wrapped, so that each exchange is a call."),
}


@contextmanager
def start_services():
    with start_postgres() as server:
        yield server.url


def exercise_psycopg(url):
    scenarios = (
        psycopg_scenarios.statements_become_prepared,
        psycopg_scenarios.transactions_nest,
        psycopg_scenarios.pipelines_run,
        psycopg_scenarios.server_cursors_fetch_in_batches,
        psycopg_scenarios.streams_run,
        psycopg_scenarios.copies_run,
        psycopg_scenarios.notices_and_notifications_arrive,
    )
    return [scenario(url) for scenario in scenarios]


async def exercise_psycopg_async(url):
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        await connection.execute("LISTEN news; NOTIFY news")
        channels = [item.channel async for item in connection.notifies(timeout=0.01)]
        channels += [item.channel async for item in connection.notifies(timeout=0.01)]
    return channels, await psycopg_scenarios.async_connections_run(url)


def exercise_psycopg_pool(url):
    with psycopg_scenarios.create_pool(url, 1) as connections:
        connections.wait()
        with connections.connection() as connection:
            row = psycopg.ClientCursor(connection).execute(query="SELECT %s", params=[1]).fetchone()
        connections.check()
    return row


async def exercise_psycopg_async_pool(url):
    async with psycopg_scenarios.create_pool(url, 1, psycopg_pool.AsyncConnectionPool) as connections:
        await connections.wait()
        async with connections.connection() as connection:
            row = await (await connection.execute("SELECT 1")).fetchone()
        await connections.check()
    return row


def exercise_libpq(url):
    cls, conninfo = psycopg.pq.PGconn, url.encode()
    pgconn = cls.connect(conninfo)
    pgconn.exec_(b"BEGIN; CREATE ROLE visitor")
    pgconn.change_password(b"visitor", b"hush")
    pgconn.prepare(b"one", b"SELECT 1")
    results = pgconn.exec_prepared(b"one", None), pgconn.exec_params(b"SELECT $1::int", [b"2"])
    pgconn.exec_(b"ROLLBACK")
    pgconn.finish()
    return type(pgconn) is cls, cls.ping(conninfo), [result.get_value(0, 0) for result in results]


def exercise_psycopg2_cursors(url):
    with closing(psycopg2.connect(url)) as connection, connection, connection.cursor() as cursor:
        cursor.execute(query="CREATE TEMP TABLE items (id int)")
        cursor.executemany("INSERT INTO items VALUES (%s)", vars_list=[(1,), (2,), (3,)])
        cursor.copy_from(io.StringIO("4\n"), "items")
        cursor.copy_to(output := io.StringIO(), "items")
        cursor.copy_expert("COPY items TO STDOUT", output)
        seen = [output.getvalue(), cursor.callproc("abs", [-1]), cursor.fetchall()]
        for name in (None, "named"):
            with connection.cursor(name, cursor_factory=extras.DictCursor) as reader:
                reader.execute("SELECT id FROM items WHERE id > %s", vars=[0])
                reader.scroll(1, mode="relative")
                seen += [reader.fetchone(), reader.fetchmany(size=1), list(reader), reader.fetchall()]
    return seen


def exercise_psycopg2_connections(url):
    connections = pool.ThreadedConnectionPool(1, 1, url)
    connection = connections.getconn()
    connection.set_session(readonly=False)
    connection.set_client_encoding("LATIN1")
    connection.cursor().execute("CREATE TYPE pg_temp.span AS RANGE (subtype = float8)")
    extras.RangeCaster("span", "Span", 1_000_000, 701)
    connection.lobject().unlink()
    connection.set_isolation_level(3)
    seen = [connection.get_transaction_status(), connection.poll(), connection.cancel(), connection.reset()]
    for end in (connection.tpc_commit, connection.tpc_rollback):
        connection.tpc_begin("transfer")
        connection.tpc_prepare()
        end()
    seen.append(connection.tpc_recover())
    connection.cursor().execute("SELECT 1")
    connections.putconn(connection)
    connections.closeall()
    return seen


async def exercise_asyncpg(url):
    scenarios = (
        asyncpg_scenarios.codecs_run,
        asyncpg_scenarios.prepared_statements_run,
        asyncpg_scenarios.transactions_nest,
        asyncpg_scenarios.cursors_fetch_in_batches,
        asyncpg_scenarios.copies_run,
        asyncpg_scenarios.notices_and_notifications_arrive,
        asyncpg_scenarios.pool_serves_tasks,
    )
    seen = [await scenario(url) for scenario in scenarios]
    connection = await asyncpg.connect(url)
    await connection.execute("CREATE TYPE pg_temp.mood AS ENUM ('glad')")
    await connection.set_builtin_type_codec(
        "mood",
        schema=await connection.fetchval("SELECT pg_my_temp_schema()::regnamespace::text"),
        codec_name="text",
    )
    connection.terminate()
    await asyncio.sleep(0)
    with pytest.raises(asyncpg.InterfaceError):
        await connection.execute("SELECT 1")
    return seen
