"""psycopg2 against a real PostgreSQL on loopback."""

import time
import tracemalloc
from contextlib import closing, contextmanager, nullcontext
from statistics import median

import shadowcap
from benches.ports import compare_overhead, compare_speedup

QUERY_COUNT = 2_000
ROUND_COUNT = 25
POINT_QUERY = "SELECT id, name, price FROM items WHERE id = %s"
ROWS_QUERY = "SELECT n, 'row ' || n FROM generate_series(1, %s) n"


@contextmanager
def start_database():
    import psycopg2

    from tests.support.databases import start_postgres

    with start_postgres() as server, closing(psycopg2.connect(server.url)) as connection:
        connection.cursor().execute(
            "CREATE TABLE items (id integer PRIMARY KEY, name text, price integer);"
            "INSERT INTO items SELECT n, 'item ' || n, n FROM generate_series(1, 10000) n; ANALYZE items"
        )
        connection.commit()
        yield connection


def time_in_session(session, work, *args):
    with session:
        start = time.perf_counter()
        work(*args)
        return time.perf_counter() - start


def create_sessions():
    return nullcontext(), shadowcap.record("sql.scap", overwrite=True), shadowcap.replay("sql.scap")


def run_point_queries(connection):
    cursor = connection.cursor()
    for number in range(1, QUERY_COUNT + 1):
        cursor.execute(POINT_QUERY, (number,))
        assert cursor.fetchone()[0] == number


def format_per_query(seconds):
    return f"{seconds / QUERY_COUNT * 1e6:.1f} µs"


def bench_psycopg2_point_query():
    with start_database() as connection:
        rounds = [
            [time_in_session(session, run_point_queries, connection) for session in create_sessions()]
            for _ in range(ROUND_COUNT)
        ]
    live, recorded, replayed = map(median, zip(*rounds, strict=True))
    yield compare_overhead("Record a psycopg2 point query", recorded, "live", live, 1.1, format_per_query)
    yield compare_speedup("Replay a psycopg2 point query", replayed, "live", live, 2, format_per_query)


def fetch_batches(connection, count):
    with connection.cursor("rows") as cursor:
        cursor.execute(ROWS_QUERY, (count,))
        assert sum(map(len, iter(lambda: cursor.fetchmany(1000), []))) == count


def measure_peak_megabytes(session, *args):
    tracemalloc.start()
    time_in_session(session, fetch_batches, *args)
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return size / 2**20


def bench_psycopg2_million_rows():
    with start_database() as connection:
        tenth, million = (
            [time_in_session(session, fetch_batches, connection, n) for session in create_sessions()]
            for n in (10**5, 10**6)
        )
        half, large = (
            [measure_peak_megabytes(session, connection, n) for session in create_sessions()[1:]]
            for n in (500_000, 10**6)
        )
    for index, verb in enumerate(["Record", "Replay"]):
        work = f"{verb} a million rows in batches"
        yield compare_overhead(
            work, million[index + 1], "10 x 100,000", tenth[index + 1] * 10, 1.3, "{:.2f} s".format
        )
        yield compare_overhead(
            f"{work}: memory", large[index], "half as many", half[index], 1.3, "{:.1f} MB".format
        )


BENCHMARKS = [bench_psycopg2_point_query, bench_psycopg2_million_rows]
