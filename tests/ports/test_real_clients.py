"""Real clients behind a bare wrap(), replayed in a new process with the service gone."""

import asyncio
import sqlite3
from types import SimpleNamespace

import pytest
import redis
import redis.asyncio

import shadowcap

connect = shadowcap.wrap(sqlite3.connect, resource="orders-db")


def use_sqlite(file):
    connection = connect(file)
    connection.execute("create table orders (id integer primary key, item text unique, photo blob)")
    with connection:
        connection.executemany("insert into orders (item) values (?)", ((name,) for name in "abc"))
        last = connection.execute("insert into orders values (9, 'z', ?)", [b"\0\xff"]).lastrowid
    try:
        with connection:
            connection.execute("insert into orders (item) values ('a')")
    except sqlite3.IntegrityError as error:
        error_details = str(error), error.sqlite_errorname
    connection.row_factory = sqlite3.Row
    cursor = connection.cursor()
    rows = [dict(row) for row in cursor.execute("select * from orders")]
    found = last, error_details, rows, cursor.description[0][0], cursor.connection is connection
    connection.close()
    return found


def test_sqlite(replay_in_subprocess, tmp_path):
    file = tmp_path / "orders.db"
    report = replay_in_subprocess(SimpleNamespace(port=str(file), stop=file.unlink), use_sqlite)
    assert report.live[:2] == (9, ("UNIQUE constraint failed: orders.item", "SQLITE_CONSTRAINT_UNIQUE"))
    assert report.live[2][-1] == {"id": 9, "item": "z", "photo": b"\0\xff"}
    assert not file.exists()


def test_each_route_to_a_cursor_records_once(path):
    with shadowcap.record(path), connect(":memory:") as connection:
        connection.execute("select 1").fetchone()
        connection.cursor().execute("select 2").connection.execute("select 3")
    operations = [call.operation for call in shadowcap.open_journal(path).calls()]
    expected = "connect __enter__ execute fetchone cursor execute connection execute __exit__"
    assert operations == expected.split()


def test_a_build_that_reads_the_other_cursor_never_gets_the_first_ones_rows(path):
    def create_cursors():
        connection = connect(":memory:")
        return connection.execute("select 'first'"), connection.execute("select 'second'")

    with shadowcap.record(path):
        create_cursors()[0].fetchall()
    with pytest.raises(shadowcap.MissingCall, match="not recorded on this object"), shadowcap.replay(path):
        create_cursors()[1].fetchall()


def use_redis(port):
    cache = shadowcap.wrap(redis.Redis(port=port, host="127.0.0.1"), resource="cache")
    cache.set("visits", 1)
    cache.hset("user", mapping={"name": "Ann"})
    with cache.pipeline() as pipeline:
        batch = pipeline.incr("visits").hgetall("user").execute()
    with cache.pipeline() as pipeline:
        pipeline.watch("visits")
        seen = int(pipeline.get("visits"))
        pipeline.multi()
        pipeline.set("visits", seen * 10)
        pipeline.execute()
    try:
        cache.incr("user")
    except redis.ResponseError as error:
        error_details = str(error)[:9]
    with cache.lock("guard", timeout=5):
        cache["flag"] = "up"
    return batch, cache.get("visits"), sorted(cache.scan_iter()), error_details, "flag" in cache


def test_redis_with_its_pipelines(replay_in_subprocess, redis_server):
    live = replay_in_subprocess(redis_server, use_redis).live
    assert live == ([2, {b"name": b"Ann"}], b"20", [b"flag", b"user", b"visits"], "WRONGTYPE", True)


async def use_async_redis(port):
    cache = shadowcap.wrap(redis.asyncio.Redis(port=port, host="127.0.0.1"), resource="cache")
    tickets = await asyncio.gather(*(cache.incr("ticket") for _ in range(5)))
    async with cache.pipeline() as pipeline:
        await pipeline.watch("ticket")
        seen = await pipeline.get("ticket")
        pipeline.multi()
        batch = await (await pipeline.set("a", 1)).get("a").execute()
    keys = sorted([key async for key in cache.scan_iter()])
    await cache.aclose()
    return tickets, seen, batch, keys


def test_async_redis_with_its_pipeline(replay_in_subprocess, redis_server):
    tickets, *rest = replay_in_subprocess(redis_server, use_async_redis).live
    assert (sorted(tickets), rest) == ([1, 2, 3, 4, 5], [b"5", [True, b"1"], [b"a", b"ticket"]])
