"""The drivers that are intercepted at the protocol level: psycopg, asyncpg and PyMySQL."""

import asyncio
import io
import signal
import threading
import time
from contextlib import asynccontextmanager, closing, suppress
from copy import copy

import asyncpg
import psycopg
import psycopg_pool
import pymysql
import pytest
import sqlalchemy
import zstandard

import shadowcap
from tests.adapters.sql.driver_pymysql import connect_pymysql
from tests.support.databases import find_free_port, start_mariadb, start_postgres


@pytest.fixture(scope="module")
def postgres_server():
    with start_postgres() as server:
        yield server


@pytest.fixture(scope="module")
def mysql_server():
    with start_mariadb() as server:
        yield server


class PsycopgClient:
    error_class = psycopg.OperationalError

    def __init__(self, server):
        self.connection = psycopg.connect(server.url, autocommit=True)
        self.cursor = self.connection.cursor()

    def fetch_rows(self, sql):
        self.cursor.execute(sql)
        return [tuple(row) for row in self.cursor.fetchall()] if self.cursor.description else []

    def is_closed(self):
        return self.connection.closed

    def close(self):
        self.connection.close()


class PyMySQLClient(PsycopgClient):
    error_class = pymysql.OperationalError

    def __init__(self, server):
        self.connection = connect_pymysql(server, autocommit=True)
        self.cursor = self.connection.cursor()

    def is_closed(self):
        return not self.connection.open


class AsyncpgClient:
    error_class = asyncpg.InterfaceError

    def __init__(self, server):
        self.loop = asyncio.new_event_loop()
        self.connection = self.loop.run_until_complete(asyncpg.connect(server.url))

    def fetch_rows(self, sql):
        return list(map(tuple, self.loop.run_until_complete(self.connection.fetch(sql))))

    def is_closed(self):
        return self.connection.is_closed()

    def close(self):
        self.loop.run_until_complete(self.connection.close())
        self.loop.close()


@pytest.fixture(params=[PsycopgClient, AsyncpgClient, PyMySQLClient])
def connect(request):
    server, clients = (
        request.getfixturevalue("mysql_server" if request.param is PyMySQLClient else "postgres_server"),
        [],
    )

    def create_client():
        clients.append(request.param(server))
        return clients[-1]

    yield create_client
    for client in clients:
        client.close()


def add_row(client):
    client.fetch_rows("INSERT INTO marks (n) VALUES (1)")
    return client.fetch_rows("SELECT count(*) FROM marks")


def test_a_live_connection_is_served_by_the_replay_and_is_live_again_after_it(connect, path):
    client = connect()
    client.fetch_rows("CREATE TEMPORARY TABLE marks (n integer)")
    with shadowcap.record(path):
        assert add_row(client) == [(1,)]
    for _ in range(2):
        with shadowcap.replay(path):
            assert add_row(client) == [(1,)]
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        client.fetch_rows("DELETE FROM marks")
    assert add_row(client) == [(2,)]


def test_a_replayed_connection_follows_the_session_and_is_closed_outside_one(connect, tmp_path):
    for number in (1, 2):
        with shadowcap.record(tmp_path / f"{number}.scap"):
            connect().fetch_rows(f"SELECT {number}")
    with shadowcap.replay(tmp_path / "1.scap"):
        client, other = connect(), connect()
        assert client.fetch_rows("SELECT 1") == [(1,)]
    assert client.is_closed()
    with shadowcap.replay(tmp_path / "2.scap"):
        assert not client.is_closed()
        assert client.fetch_rows("SELECT 2") == [(2,)]
    with pytest.raises(client.error_class):
        client.fetch_rows("SELECT 1")
    with shadowcap.record(tmp_path / "3.scap"), pytest.raises(other.error_class):
        other.fetch_rows("SELECT 1")


def test_a_miss_cannot_go_live_on_a_live_connection(connect, path):
    client = connect()
    client.fetch_rows("CREATE TEMPORARY TABLE marks (n integer)")
    with shadowcap.record(path):
        pass
    profile = shadowcap.Profile(on_miss="live", authority="a test")
    with pytest.raises(shadowcap.LiveCallBlocked), shadowcap.replay(path, profile=profile):
        add_row(client)
    assert client.fetch_rows("SELECT count(*) FROM marks") == [(0,)]


def test_a_capture_of_some_requests_on_a_warm_connection_replays_each_alone(connect, tmp_path):
    client = connect()

    @shadowcap.entry("double")
    def select_double(number):
        return client.fetch_rows(f"SELECT {number} * 2")

    with shadowcap.capture(tmp_path, policy=shadowcap.Policy(sample_rate=0.5)):
        assert [select_double(number) for number in range(40)] == [[(2 * number,)] for number in range(40)]
    journal = shadowcap.open_journal(tmp_path)
    run = list(journal.runs())[-1]
    assert len(list(journal.runs())) < 40
    with shadowcap.replay(tmp_path, run=run.id) as replay:
        client = connect()
        select_double(**run.arguments)
    assert replay.fidelity.passed


def open_streams(request, driver):
    if driver == "psycopg":
        connections = [
            psycopg.connect(request.getfixturevalue("postgres_server").url, autocommit=True) for _ in "ab"
        ]
        return connections, [
            connection.cursor().stream(f"SELECT {n} UNION ALL SELECT {n}")
            for n, connection in enumerate(connections)
        ]
    connections = [connect_pymysql(request.getfixturevalue("mysql_server"), autocommit=True) for _ in "ab"]
    cursors = [connection.cursor(pymysql.cursors.SSCursor) for connection in connections]
    for n, cursor in enumerate(cursors):
        cursor.execute(f"SELECT {n} UNION ALL SELECT {n}")
    return connections, cursors


@pytest.mark.parametrize("driver", ["psycopg", "pymysql"])
def test_a_stream_never_gets_another_connections_rows(request, driver, path):
    def read_streams(order, observed):
        connections, streams = open_streams(request, driver)
        with closing(connections[0]), closing(connections[1]), closing(streams[0]), closing(streams[1]):
            observed += [(n, next(streams[n])[0]) for n in (0, 1, *order)]
            for stream in streams:
                list(stream)

    request.getfixturevalue("postgres_server" if driver == "psycopg" else "mysql_server")
    with shadowcap.record(path):
        read_streams([0, 1], [])
    with pytest.raises(shadowcap.ReplayError), shadowcap.replay(path):
        read_streams([1, 0], observed := [])
    assert observed == []


@pytest.mark.parametrize("method", ["exec_", "send_query"])
def test_a_statement_sent_directly_to_libpq_is_unrecorded_io_and_is_blocked(postgres_server, path, method):
    with shadowcap.record(path), closing(psycopg.connect(postgres_server.url)) as connection:
        getattr(connection.pgconn, method)(b"SELECT 1")
    with pytest.raises(shadowcap.LiveCallBlocked, match=f"pgconn.{method}"), shadowcap.replay(path):
        getattr(psycopg.connect(postgres_server.url).pgconn, method)(b"SELECT 1")
    with pytest.raises(shadowcap.ReplayError), shadowcap.replay(path) as replay:
        psycopg.connect(postgres_server.url).close()  # a program that has dropped the statement must not pass
    assert replay.fidelity.coverage.status == "failed"


def test_psycopg_reaches_libpq_unreported_for_an_allowed_server(postgres_server, path):
    for session in (shadowcap.record, shadowcap.replay):
        with (
            session(path, allow=[f"{postgres_server.host}:{postgres_server.port}"]),
            psycopg.connect(postgres_server.url) as connection,
        ):
            assert connection.execute("SELECT pg_backend_pid()").fetchone() == (connection.info.backend_pid,)


def test_an_interrupted_psycopg_statement_is_cancelled_and_the_connection_stays_usable(postgres_server, path):
    def run_statements():
        with psycopg.connect(postgres_server.url, autocommit=True) as connection:
            with pytest.raises(KeyboardInterrupt):
                connection.execute("SELECT pg_sleep(60)")
            return connection.execute("SELECT 1").fetchall()

    def interrupt_once_sleeping():
        with psycopg.connect(postgres_server.url, autocommit=True) as observer:
            while not observer.execute("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'").rowcount:
                time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    thread = threading.Thread(target=shadowcap.bypass()(interrupt_once_sleeping))
    thread.start()
    with shadowcap.record(path):
        assert run_statements() == [(1,)]
    thread.join()
    with shadowcap.replay(path):
        assert run_statements() == [(1,)]


def test_a_wrapper_of_psycopgs_execute_runs_for_every_statement(
    postgres_server, record_and_replay, monkeypatch
):
    original = psycopg.Cursor.execute
    monkeypatch.setattr(
        psycopg.Cursor, "execute", lambda cursor, sql, values: original(cursor, sql, [values[0] + 100])
    )

    def select_numbers():
        with psycopg.connect(postgres_server.url) as connection:
            return [connection.cursor().execute("SELECT %s::int", [n]).fetchone()[0] for n in (1, 2, 3)]

    assert record_and_replay(select_numbers) == [101, 102, 103]


def test_connecting_directly_through_libpq_is_unrecorded_io_and_is_blocked(postgres_server, path):
    with shadowcap.record(path):
        pgconn = psycopg.pq.PGconn.connect(postgres_server.url.encode())
        assert isinstance(pgconn, psycopg.pq.PGconn)
        pgconn.finish()
    with pytest.raises(shadowcap.ReplayError), shadowcap.replay(path) as replay:
        with pytest.raises(shadowcap.LiveCallBlocked):
            psycopg.pq.PGconn.connect(postgres_server.url.encode())
    assert replay.fidelity.to_dict()["dimensions"]["coverage"]["status"] == "failed"


def test_a_connect_imported_before_the_session_is_hooked(postgres_server, path, monkeypatch):
    early_connect = psycopg.connect
    with shadowcap.record(path), early_connect(postgres_server.url) as connection:
        connection.execute("SELECT 1")
    monkeypatch.setenv("PGSSLMODE", "require")
    monkeypatch.setenv("PGHOSTADDR", postgres_server.host)
    with shadowcap.replay(path), early_connect(postgres_server.url, password="wrong") as connection:
        assert connection.execute("SELECT 1").fetchall() == [(1,)]


def test_a_local_file_that_mysql_loads_is_unrecorded_io(mysql_server, path, tmp_path):
    (tmp_path / "rows").write_text("1\n")
    with (
        shadowcap.record(path),
        connect_pymysql(mysql_server, local_infile=True) as connection,
        connection.cursor() as cursor,
    ):
        cursor.execute("CREATE TEMPORARY TABLE loaded (n integer)")
        assert cursor.execute("LOAD DATA LOCAL INFILE %s INTO TABLE loaded", [str(tmp_path / "rows")]) == 1
    with zstandard.open(path) as journal:
        assert b"unrecorded result" in journal.read()


async def iterate_async(rows):
    for row in rows:
        yield row


LOAD_METHODS = {
    "executemany": lambda connection, rows: connection.executemany(
        "INSERT INTO loaded VALUES ($1, $2)", rows
    ),
    "records": lambda connection, rows: connection.copy_records_to_table("loaded", records=rows),
    "async records": lambda connection, rows: connection.copy_records_to_table(
        "loaded", records=iterate_async(rows)
    ),
    "blocks": lambda connection, rows: connection.copy_to_table(
        "loaded", source=iterate_async(f"{n}\t{text}\n".encode() for n, text in rows)
    ),
    "file": lambda connection, rows: connection.copy_to_table(
        "loaded", source=io.BytesIO("".join(f"{n}\t{text}\n" for n, text in rows).encode())
    ),
}


@pytest.mark.parametrize("load_method", LOAD_METHODS)
def test_asyncpg_input_is_captured_as_it_passes_and_must_match(postgres_server, tmp_path, load_method):
    numbers = [1, 2, 3]

    @shadowcap.entry("load")
    async def load_rows():
        connection = await asyncpg.connect(postgres_server.url)
        await connection.execute("CREATE TEMP TABLE loaded (n integer, password text)")
        await LOAD_METHODS[load_method](connection, ((n, f"hush{n}") for n in numbers))
        total = await connection.fetchval("SELECT sum(n) FROM loaded WHERE length(password) = 5")
        await connection.close()
        return total

    with shadowcap.capture(tmp_path):
        assert asyncio.run(load_rows()) == 6
    for segment in (segments := list(tmp_path.rglob("*.scap"))):
        with zstandard.open(segment) as file:
            assert b"hush" not in file.read()
    assert segments
    [run] = shadowcap.open_journal(tmp_path).runs()
    with shadowcap.replay(tmp_path, run=run.id):
        assert asyncio.run(load_rows()) == 6
    for numbers[:] in ([1, 2, 4], [1, 2], [1, 2, 3, 4]):
        with pytest.raises(shadowcap.MissingCall), shadowcap.replay(tmp_path, run=run.id):
            asyncio.run(load_rows())


@pytest.mark.parametrize("load_method", ["records", "async records"])
def test_a_capture_reports_an_oversize_bulk_load(postgres_server, tmp_path, monkeypatch, load_method):
    monkeypatch.setattr("shadowcap.adapters._sql.parameter_stream.MAX_CAPTURED_ROWS", 2)

    @shadowcap.entry("load")
    async def load_rows():
        connection = await asyncpg.connect(postgres_server.url)
        await connection.execute("CREATE TEMP TABLE loaded (n integer, name text)")
        status = await LOAD_METHODS[load_method](connection, ((n, "a") for n in range(9)))
        await connection.close()
        return status

    with shadowcap.capture(tmp_path):
        assert asyncio.run(load_rows()) == "COPY 9"
    [run] = shadowcap.open_journal(tmp_path).runs()
    with pytest.raises(shadowcap.ReplayError), shadowcap.replay(tmp_path, run=run.id) as replay:
        asyncio.run(load_rows())
    assert replay.fidelity.to_dict()["dimensions"]["coverage"]["status"] == "failed"


def test_a_capture_does_not_copy_an_oversize_asyncpg_batch(postgres_server, tmp_path, monkeypatch):
    monkeypatch.setattr("shadowcap.adapters._sql.parameter_stream.MAX_CAPTURED_BYTES", 1000)

    @shadowcap.entry("load")
    async def load_rows():
        connection = await asyncpg.connect(postgres_server.url)
        await connection.execute("CREATE TEMP TABLE loaded (n integer, name text)")
        await LOAD_METHODS["executemany"](connection, [(n, "a" * 600) for n in range(3)])
        row_count = await connection.fetchval("SELECT count(*) FROM loaded")
        await connection.close()
        return row_count

    with shadowcap.capture(tmp_path):
        assert asyncio.run(load_rows()) == 3
    [run] = shadowcap.open_journal(tmp_path).runs()
    with pytest.raises(shadowcap.ReplayError), shadowcap.replay(tmp_path, run=run.id) as replay:
        asyncio.run(load_rows())
    assert "very large input" in str(replay.fidelity.coverage)


def test_asyncpg_input_is_not_read_ahead(postgres_server, path):
    async def load_rows():
        connection, rows = await asyncpg.connect(postgres_server.url), iter([(1,), ("two",), (3,)])
        with pytest.raises(asyncpg.DataError):
            await connection.executemany("SELECT $1::int", rows)
        await connection.close()
        return list(rows)

    for session in (shadowcap.record, shadowcap.replay):
        with session(path):
            assert asyncio.run(load_rows()) == [(3,)]


def test_closing_asyncpg_after_a_cancelled_begin_replays(postgres_server, path):
    async def cancel_begin():
        connection = await asyncpg.connect(postgres_server.url)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await connection.execute("BEGIN; SELECT pg_sleep(60)")
        await asyncio.sleep(0.05)
        with suppress(asyncpg.InFailedSQLTransactionError):
            await connection.execute("SELECT 1")
        await connection.close()

    for session in (shadowcap.record, shadowcap.replay):
        with session(path):
            asyncio.run(cancel_begin())


def test_types_introspected_before_the_session_replay_and_built_in_ones_need_no_query(postgres_server, path):
    queries = "SELECT ARRAY[1, 2], ARRAY[1.5], numrange(1, 3), '{[1,2)}'::int8multirange", "SELECT (1, 2)::xy"
    with closing(AsyncpgClient(postgres_server)) as client:
        client.fetch_rows("CREATE TYPE xy AS (x int, y int)")
        rows, sent = list(map(client.fetch_rows, queries)), client.connection._protocol.queries_count
        with shadowcap.record(path):
            assert client.fetch_rows(queries[0]) == rows[0]
            assert client.connection._protocol.queries_count == sent + 1
            assert client.fetch_rows(queries[1]) == rows[1]
    with shadowcap.replay(path), closing(AsyncpgClient(postgres_server)) as client:
        assert list(map(client.fetch_rows, queries)) == rows


def test_a_version_that_cannot_be_hooked_is_refused(postgres_server, run_python):
    source = """
        import sys, psycopg, shadowcap
        psycopg.__version__ = "9.0"
        with shadowcap.record("run.scap"):
            psycopg.connect(sys.argv[1])
    """
    assert "cannot hook psycopg 9.0" in run_python(source, postgres_server.url, check=False).stderr


def test_a_pool_refuses_at_once_if_psycopg_cannot_be_hooked(postgres_server, run_python):
    source = """
        import sys, psycopg, psycopg_pool, shadowcap
        psycopg.__version__ = "9.0"
        with shadowcap.record("run.scap"), psycopg_pool.ConnectionPool(sys.argv[1], open=False) as pool:
            pool.getconn()
    """
    last_error = run_python(source, postgres_server.url, check=False).stderr.rpartition("Traceback")[2]
    assert "ShadowcapError" in last_error
    assert "it uses psycopg 9.0" in last_error


@asynccontextmanager
async def open_psycopg_pool(url, size):
    async with psycopg_pool.AsyncConnectionPool(url, min_size=size, open=False) as pool:
        await pool.wait()
        yield pool.connection


@asynccontextmanager
async def open_asyncpg_pool(url, size):
    async with asyncpg.create_pool(url, min_size=size, max_size=size) as pool:
        yield pool.acquire


@pytest.mark.parametrize("open_pool", [open_psycopg_pool, open_asyncpg_pool])
def test_a_run_that_held_five_connections_at_once_replays_on_a_pool_of_two(postgres_server, path, open_pool):
    async def run_queries(acquire, number):
        async with acquire() as connection:
            for step in range(3):
                await connection.execute(f"SELECT {number}, {step}")

    async def run_workload(size):
        async with open_pool(postgres_server.url, size) as acquire:
            await asyncio.gather(*(run_queries(acquire, number) for number in range(5)))

    with shadowcap.record(path):
        asyncio.run(run_workload(5))
    with shadowcap.replay(path) as replay:
        asyncio.run(run_workload(2))
    assert replay.fidelity.to_dict()["dimensions"]["order"]["status"] == "qualified"


@pytest.mark.parametrize("open_pool", [open_psycopg_pool, open_asyncpg_pool])
@pytest.mark.parametrize("timeouts", [(0.01, None), (None, 0.01)], ids=["its timeout", "the caller's"])
def test_a_checkout_timeout_replays_on_a_pool_with_free_capacity(postgres_server, path, open_pool, timeouts):
    async def run_workload(size):
        async with open_pool(postgres_server.url, size) as acquire, acquire():
            with pytest.raises((TimeoutError, psycopg_pool.PoolTimeout)) as caught:
                async with asyncio.timeout(timeouts[1]), acquire(timeout=timeouts[0]):
                    pass
        return repr(caught.value)

    with shadowcap.record(path):
        recorded = asyncio.run(run_workload(1))
    with shadowcap.replay(path):
        assert asyncio.run(run_workload(2)) == recorded


def test_a_sqlalchemy_checkout_timeout_replays_on_a_pool_with_free_capacity(postgres_server, path):
    def run_workload(size):
        url = postgres_server.url.replace(":", "+psycopg:", 1)
        engine = sqlalchemy.create_engine(url, pool_size=size, max_overflow=0, pool_timeout=0.01)
        with engine.connect(), pytest.raises(sqlalchemy.exc.TimeoutError):
            engine.connect()
        engine.dispose()

    with shadowcap.record(path):
        run_workload(1)
    with shadowcap.replay(path):
        run_workload(2)


@pytest.mark.parametrize("scheme", ["postgresql+psycopg", "mysql+pymysql"])
@pytest.mark.parametrize("is_raised", [True, False])
def test_a_short_secret_in_an_error_stays_out_of_the_runs_outcome(request, path, scheme, is_raised):
    server = request.getfixturevalue("mysql_server" if "mysql" in scheme else "postgres_server")
    engine = sqlalchemy.create_engine(
        f"{scheme}:{server.url.partition(':')[2]}", poolclass=sqlalchemy.NullPool
    )

    @shadowcap.entry("register")
    def register_user(password):
        with engine.connect() as connection:
            connection.exec_driver_sql(
                "CREATE TEMPORARY TABLE users (password varchar(40) UNIQUE, pin_token int)"
            )
            try:
                for _ in range(2):
                    connection.exec_driver_sql("INSERT INTO users VALUES (%s, %s)", (password, 7654321))
            except sqlalchemy.exc.IntegrityError as error:
                assert password in str(error.orig)
                if is_raised:
                    raise
                return {"error": str(error)}

    with shadowcap.record(path), suppress(sqlalchemy.exc.IntegrityError):
        register_user("hush's")
    with zstandard.open(path) as file:
        journal = file.read()
    assert not any(item in journal for item in (b"hush", b"7654321", (7654321).to_bytes(4)))
    [run] = shadowcap.open_journal(path).runs()
    for arguments in (run.arguments, {"password": "dummy"}):
        with shadowcap.replay(path, run=run.id), suppress(sqlalchemy.exc.IntegrityError):
            register_user(**arguments)


def record_and_replay_entry(path, function):
    """Return the outcome of `function`. Check that it replays, and that the journal holds no secret."""
    run, observed = shadowcap.entry("run")(function), []
    for session in (shadowcap.record, shadowcap.replay):
        with session(path):
            try:
                observed.append(run())
            except Exception as error:
                observed.append(type(error))
    with zstandard.open(path) as file:
        assert b"hush" not in file.read()
    assert observed[0] == observed[1]
    return observed[0]


@pytest.mark.parametrize("driver", [PsycopgClient, PyMySQLClient])
@pytest.mark.parametrize("is_down", [True, False])
def test_a_failure_to_connect_is_a_runs_outcome(request, path, driver, is_down):
    server = copy(request.getfixturevalue("mysql_server" if driver is PyMySQLClient else "postgres_server"))
    server.port, server.password = find_free_port() if is_down else server.port, "hush"
    server.url = f"postgresql://{server.user}:hush@{server.host}:{server.port}/shop"
    assert record_and_replay_entry(path, lambda: driver(server)) is driver.error_class


def test_a_pool_that_cannot_connect_times_out_again(path):
    url = f"postgresql://user:hush@127.0.0.1:{find_free_port()}/shop"

    def run_workload():
        with psycopg_pool.ConnectionPool(url, timeout=0.05, open=False) as pool, pool.connection():
            pass

    assert record_and_replay_entry(path, run_workload) is psycopg_pool.PoolTimeout


def terminate_connection(client, other):
    """Close the server side of `client`, as a server restart does."""
    if isinstance(client, PyMySQLClient):
        [(number,)] = client.fetch_rows("SELECT connection_id()")
        other.fetch_rows(f"KILL {number}")
        while other.fetch_rows(f"SELECT 1 FROM information_schema.processlist WHERE id = {number}"):
            time.sleep(0.001)
    else:
        [(number,)] = client.fetch_rows("SELECT pg_backend_pid()")
        other.fetch_rows(f"SELECT pg_terminate_backend({number}, 60000)")


def test_a_connection_that_was_lost_while_idle_fails_its_next_statement_again(connect, path):
    def run_workload():
        terminate_connection(client := connect(), connect())
        if isinstance(client, AsyncpgClient):
            client.loop.run_until_complete(asyncio.sleep(0.01))
        client.fetch_rows("INSERT INTO whole_rows VALUES (1)")

    assert issubclass(record_and_replay_entry(path, run_workload), connect().error_class)


def test_pymysqls_ping_fails_and_reconnects_as_it_did(mysql_server, path):
    def run_workload():
        with closing(PyMySQLClient(mysql_server)) as client, closing(PyMySQLClient(mysql_server)) as other:
            terminate_connection(client, other)
            with pytest.raises(pymysql.OperationalError):
                client.connection.ping(False)
            with pytest.deprecated_call():
                client.connection.ping(True)
            return client.fetch_rows("SELECT 1")

    assert record_and_replay_entry(path, run_workload) == [(1,)]


@pytest.mark.parametrize("driver", [PsycopgClient, AsyncpgClient])
@pytest.mark.parametrize("table", ["other.public.t", "a.b.c.d", "1..t", "pg_toast.t"])
def test_a_column_lookup_changes_no_error(postgres_server, path, driver, table):
    def get_sqlstate():
        client.fetch_rows("BEGIN; SET LOCAL ROLE pg_monitor" if driver is PsycopgClient else "BEGIN")
        with pytest.raises((psycopg.Error, asyncpg.PostgresError)) as caught:
            client.loop.run_until_complete(
                client.connection.execute(sql)
            ) if driver is AsyncpgClient else client.fetch_rows(sql)
        client.fetch_rows("ROLLBACK")
        return caught.value.sqlstate

    with closing(driver(postgres_server)) as client:
        sql = f"INSERT INTO {table} VALUES (1)"
        live_sqlstate = get_sqlstate()
        with shadowcap.record(path):
            assert get_sqlstate() == live_sqlstate


def test_an_insert_whose_columns_cannot_be_read_is_unrecorded_io(postgres_server, path):
    def insert_row(connection, name):
        with connection.pipeline():
            connection.execute("SELECT pg_sleep(0.05)")
            connection.execute("INSERT INTO piped VALUES (%s, %s)", [name, "hush"])

    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        connection.execute("CREATE TABLE piped (name text, password text)")
        with shadowcap.record(path):
            insert_row(connection, "ann")
        with pytest.raises(shadowcap.ReplayError), shadowcap.replay(path) as replay:
            insert_row(connection, "bob")
    assert "columns of piped" in str(replay.fidelity.coverage)
    with zstandard.open(path) as file:
        assert b"hush" not in file.read()


def test_the_sink_of_an_asyncpg_copy_may_make_calls(postgres_server, path):
    async def export_rows():
        source, other, sizes = (
            await asyncpg.connect(postgres_server.url),
            await asyncpg.connect(postgres_server.url),
            [],
        )

        async def sink(block):
            sizes.append(await other.fetchval("SELECT $1::int", len(block)))

        status = await source.copy_from_query("SELECT generate_series(1, 3)", output=sink, timeout=60)
        await asyncio.gather(source.close(), other.close())
        return status, sum(sizes)

    assert record_and_replay_entry(path, lambda: asyncio.run(export_rows())) == ("COPY 3", 6)
