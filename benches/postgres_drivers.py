"""psycopg and asyncpg against a real PostgreSQL on loopback."""

import asyncio
import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

import shadowcap

JOURNAL = "drivers.scap"
QUERY_COUNT, ROUND_COUNT = 2000, 11
POINT_QUERY = "SELECT id, name, price FROM items WHERE id = {}"
SETUP = """
CREATE TABLE items AS SELECT n AS id, 'item ' || n AS name, n * 1.5 AS price FROM generate_series(0, 999) n;
ALTER TABLE items ADD PRIMARY KEY (id)
"""


@contextlib.contextmanager
def start_database():
    import psycopg

    from tests.support.databases import start_postgres

    with start_postgres() as server:
        with psycopg.connect(server.url) as connection:
            connection.execute(SETUP)
        yield server.url


def time_psycopg_queries(url):
    import psycopg

    query = POINT_QUERY.format("%s")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(query, [0], prepare=True)
        start = time.perf_counter()
        for number in range(QUERY_COUNT):
            connection.execute(query, [number % 1000]).fetchone()
        return time.perf_counter() - start


def time_asyncpg_queries(url):
    import asyncpg

    async def time_queries():
        connection, query = await asyncpg.connect(url), POINT_QUERY.format("$1")
        await connection.fetchrow(query, 0)
        start = time.perf_counter()
        for number in range(QUERY_COUNT):
            await connection.fetchrow(query, number % 1000)
        elapsed = time.perf_counter() - start
        await connection.close()
        return elapsed

    return asyncio.run(time_queries())


def time_in_session(session, time_queries, url):
    with session:
        return time_queries(url)


def compare_point_queries(name, time_queries):
    from benches.ports import compare_overhead, compare_speedup, format_microseconds

    def format_value(seconds):
        return format_microseconds(seconds, QUERY_COUNT)

    with start_database() as url:
        rounds = [
            [
                time_in_session(session(), time_queries, url)
                for session in (
                    contextlib.nullcontext,
                    lambda: shadowcap.record(JOURNAL, overwrite=True),
                    lambda: shadowcap.replay(JOURNAL),
                )
            ]
            for _ in range(ROUND_COUNT)
        ]
    live, recorded, replayed = map(statistics.median, zip(*rounds, strict=True))
    yield compare_overhead(f"Record a point query, {name}", recorded, "live", live, 1.1, format_value)
    yield compare_speedup(f"Replay a point query, {name}", replayed, "live", live, 2, format_value)


def bench_psycopg_point_query():
    yield from compare_point_queries("psycopg", time_psycopg_queries)


def bench_asyncpg_point_query():
    yield from compare_point_queries("asyncpg", time_asyncpg_queries)


def fetch_in_batches(mode, url, rows):
    """Runs in a process of its own, and prints its CPU seconds and its peak megabytes."""
    import psycopg

    start = time.process_time()
    session = shadowcap.record(JOURNAL, overwrite=True) if mode == "record" else shadowcap.replay(JOURNAL)
    with session, psycopg.connect(url) as connection, connection.cursor("all") as cursor:
        cursor.execute("SELECT n, md5(n::text) FROM generate_series(1, %s) n", [int(rows)])
        assert sum(map(len, iter(lambda: cursor.fetchmany(1000), []))) == int(rows)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(time.process_time() - start, int(peak) / 1024)


def bench_psycopg_million_rows():
    from benches.ports import compare_overhead

    def measure_process(*arguments):
        root = str(Path(__file__).parents[1])
        code = f"import sys; sys.path[0] = {root!r}; import benches.postgres_drivers as module"
        command = [sys.executable, "-c", f"{code}; module.fetch_in_batches{arguments!r}"]
        return tuple(map(float, subprocess.check_output(command).split()))

    with start_database() as url:
        quarter, million = (
            {mode: measure_process(mode, url, rows) for mode in ("record", "replay")}
            for rows in (250_000, 1_000_000)
        )
    for mode in million:
        name = f"{mode.capitalize()} a million rows in batches"
        yield compare_overhead(name, million[mode][0], "250,000 rows", quarter[mode][0], 5, "{:.2f} s".format)
        yield compare_overhead(
            f"{name}, memory", million[mode][1], "250,000 rows", quarter[mode][1], 1.5, "{:.0f} MB".format
        )


BENCHMARKS = [bench_psycopg_point_query, bench_asyncpg_point_query, bench_psycopg_million_rows]
