"""sqlite3 and psycopg2 connections that outlive or predate a session, and calls that are not recorded."""

import gc
import io
import sqlite3
import tempfile
import tracemalloc
import uuid
import weakref
from contextlib import closing, suppress

import psycopg2
import pytest
import sqlalchemy

import shadowcap
from tests.support.databases import start_postgres
from tests.support.fakes import read_journal_bytes


@pytest.fixture(scope="module")
def server():
    with start_postgres() as started:
        yield started


@pytest.fixture(params=["sqlite3", "psycopg2"])
def connect(request, tmp_path):
    def open_connection():
        return sqlite3.connect(tmp_path / "shop.db") if url is None else psycopg2.connect(url)

    url = request.getfixturevalue("server").url if request.param == "psycopg2" else None
    with closing(open_connection()) as connection:
        run_statements(connection, "DROP TABLE IF EXISTS t", "CREATE TABLE t (n integer)")
    return open_connection


def run_statements(connection, *statements):
    cursor = connection.cursor()
    for statement in statements:
        cursor.execute(statement)
    rows = cursor.fetchall() if cursor.description else None
    connection.commit()
    return rows


def add_row(connection):
    return run_statements(connection, "INSERT INTO t (n) VALUES (1)", "SELECT count(*) FROM t")


def get_resources(path):
    return {call.resource for call in shadowcap.open_journal(path).calls()}


def test_a_live_connection_does_not_go_live_in_a_replay(connect, path):
    with closing(connect()) as connection:
        with shadowcap.record(path):
            assert add_row(connection) == [(1,)]
        with shadowcap.replay(path):
            assert add_row(connection) == [(1,)]
        assert add_row(connection) == [(2,)]


def test_a_method_that_was_bound_before_the_session_does_not_go_live(connect, record_and_replay):
    with closing(connect()) as connection:
        cursor = connection.cursor()
        execute, fetchall, commit = cursor.execute, cursor.fetchall, connection.commit

        def add_one():
            execute("INSERT INTO t (n) VALUES (1)")
            commit()
            execute("SELECT count(*) FROM t")
            return fetchall()

        assert record_and_replay(add_one) == [(1,)]
        assert add_one() == [(2,)]


def test_a_replay_connection_follows_sessions_and_is_closed_between_them(connect, path):
    with shadowcap.record(path), closing(connect()) as live:
        add_row(live)
    with shadowcap.replay(path):
        add_row(connection := connect())
    assert getattr(connection, "closed", True)
    with shadowcap.replay(path):
        assert add_row(connection) == [(1,)]
    with pytest.raises(connection.Error, match="closed"), shadowcap.record(path, overwrite=True):
        add_row(connection)
    with pytest.raises(connection.Error, match="closed"):
        add_row(connection)


def test_rows_stay_readable_and_hooks_are_removed_after_a_recording(connect, path):
    with closing(connect()) as connection:
        cursor = connection.cursor()
        execute = type(cursor).execute
        with shadowcap.record(path):
            cursor.execute("SELECT 1 UNION SELECT 2 ORDER BY 1")
            assert cursor.fetchone() == (1,)
        assert list(cursor) == [(2,)]
    assert type(cursor).execute is execute
    with pytest.raises(TypeError, match="immutable"):
        type(cursor).execute = None


def test_a_closed_cursor_fails_on_replay_as_it_did(connect, record_and_replay):
    def use_closed_cursor():
        with closing(connect()) as connection:
            cursor = connection.cursor()
            cursor.execute("SELECT 1")
            cursor.close()
            for call in (cursor.fetchall, lambda: cursor.execute("SELECT 1")):
                with pytest.raises(connection.Error, match="closed"):
                    call()

    record_and_replay(use_closed_cursor)


def test_a_repeated_read_is_recorded_like_the_first(connect, path):
    with shadowcap.record(path), closing(connect()) as connection:
        for _ in range(3):
            assert run_statements(connection, "SELECT 1 AS n") == [(1,)]
            with pytest.raises(connection.DatabaseError) as raised:
                run_statements(connection, "SELECT nothing FROM t")
            assert raised.value.__context__ is None
            assert "details" not in vars(raised.value)
            connection.rollback()
    calls = [call for call in shadowcap.open_journal(path).calls() if call.operation == "execute"]
    assert [call.arguments for call in calls] == [call.arguments for call in calls[:2]] * 3
    assert [call.result["columns"] for call in calls[::2]] == [calls[0].result["columns"]] * 3


def test_a_failure_keeps_no_cursor_alive(connect, path):
    gc.disable()
    try:
        with shadowcap.record(path), closing(connect()) as connection:
            for _ in range(2):
                cursor = connection.cursor()
                with suppress(connection.Error):
                    cursor.execute("SELECT nothing FROM t")
                cursor = weakref.ref(cursor)
                assert cursor() is None
    finally:
        gc.enable()


def test_rows_before_an_iterators_failure_are_written(connect, path):
    def rows():
        yield ()
        raise KeyError

    with shadowcap.record(path), closing(connect()) as connection:
        with pytest.raises(KeyError):
            connection.cursor().executemany("INSERT INTO t VALUES (7)", rows())
        assert run_statements(connection, "SELECT n FROM t") == [(7,)]


def test_an_iterator_is_consumed_only_as_far_as_the_driver_reads_it(connect, record_and_replay):
    def load_rows():
        with closing(connect()) as connection:
            run_statements(connection, "CREATE UNIQUE INDEX one_each ON t (n)")
            cursor, counts = connection.cursor(), []
            insert = f"INSERT INTO t VALUES ({'?' if isinstance(cursor, sqlite3.Cursor) else '%s'})"

            def rows():
                for number in (1, 1, 2, 3):
                    (other := connection.cursor()).execute("SELECT count(*) FROM t")
                    counts.extend(other.fetchone())
                    yield (number,)

            with pytest.raises(connection.IntegrityError):
                cursor.executemany(insert, remaining_rows := rows())
            connection.rollback()
            cursor.executemany(insert, remaining_rows)
            return counts, cursor.rowcount, run_statements(connection, "SELECT n FROM t ORDER BY n")

    assert record_and_replay(load_rows) == ([0, 1, 0, 1], 2, [(2,), (3,)])


def test_a_copys_file_is_read_only_as_the_driver_reads_it(server, record_and_replay):
    def load_rows():
        with closing(psycopg2.connect(server.url)) as connection:
            with pytest.raises(psycopg2.errors.UndefinedTable):
                connection.cursor().copy_from(file := io.StringIO("1\n"), "loaded")
            connection.rollback()
            run_statements(connection, "CREATE TABLE loaded (n integer)")
            connection.cursor().copy_from(file, "loaded")
            rows = run_statements(connection, "SELECT n FROM loaded")
            file.close()
            with pytest.raises(psycopg2.errors.QueryCanceled, match="closed file"):
                connection.cursor().copy_from(file, "loaded")
            return rows

    assert record_and_replay(load_rows) == [(1,)]


def test_a_row_is_not_redacted_as_a_key_value_pair(connect, record_and_replay):
    def select_stock():
        with closing(connect()) as connection:
            return run_statements(connection, "SELECT 'cookie', 3 UNION SELECT 'auth', 4 ORDER BY 2")

    assert record_and_replay(select_stock) == [("cookie", 3), ("auth", 4)]


@pytest.mark.skipif(not hasattr(sqlite3.Connection, "autocommit"), reason="needs Python 3.12")
def test_sqlites_autocommit_attribute(tmp_path, record_and_replay):
    def switch_autocommit():
        with closing(sqlite3.connect(tmp_path / "shop.db", autocommit=False)) as connection:
            states = [
                connection.in_transaction,
                run_statements(connection, "CREATE TABLE t (n)"),
                connection.in_transaction,
            ]
            connection.autocommit = True
            return states, connection.in_transaction, add_row(connection)

    assert record_and_replay(switch_autocommit) == ([True, None, True], False, [(1,)])


def test_an_opaque_value_never_matches(tmp_path, path):
    def run_query():
        with pytest.raises(sqlite3.Error), closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
            connection.execute("SELECT ?", [object()])

    with shadowcap.record(path):
        run_query()
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        run_query()


def test_a_sampled_run_replays_alone_from_a_shared_connection(connect, tmp_path):
    request = shadowcap.entry("request")(lambda: add_row(connection))
    with closing(connect()) as connection:
        with shadowcap.capture(tmp_path / "captures", policy=shadowcap.Policy(sample_rate=0.5)):
            for _ in range(60):
                request()
    runs = list(shadowcap.open_journal(tmp_path / "captures").runs())
    assert 1 < len(runs) < 60
    with shadowcap.replay(tmp_path / "captures", run=runs[-1].id), closing(connect()) as connection:
        assert request()[0][0] > 1


def capture_and_get_coverage(directory, function):
    request = shadowcap.entry("request")(function)
    with shadowcap.capture(directory, policy=shadowcap.Policy(sample_rate=1)):
        request()
    [captured] = shadowcap.open_journal(directory).runs()
    with pytest.raises(shadowcap.ReplayError), shadowcap.replay(directory, run=captured.id) as replay:
        request()
    return str(replay.fidelity.coverage)


def test_a_capture_reports_an_oversize_batch_as_unrecorded_io(connect, tmp_path, monkeypatch):
    monkeypatch.setattr("shadowcap.adapters._sql.parameter_stream.MAX_CAPTURED_ROWS", 3)
    with closing(connect()) as live:
        coverage = capture_and_get_coverage(
            tmp_path / "captures", lambda: live.cursor().executemany("INSERT INTO t VALUES (1)", [()] * 9)
        )
        assert "very large executemany" in coverage
        assert add_row(live) == [(10,)]


def test_a_capture_releases_the_rows_of_a_batch_that_has_too_many_bytes(connect, tmp_path):
    def load_rows():
        sql = "UPDATE t SET n = length(?)" if isinstance(live, sqlite3.Connection) else "SELECT length(%s)"
        live.cursor().executemany(sql, ((str(n).ljust(1 << 20),) for n in range(48)))
        peaks.append(tracemalloc.get_traced_memory()[1])

    peaks = []
    with closing(connect()) as live:
        tracemalloc.start()
        try:
            with shadowcap.capture(tmp_path / "captures"):
                tracemalloc.reset_peak()
                shadowcap.entry("load")(load_rows)()
        finally:
            tracemalloc.stop()
        [captured] = shadowcap.open_journal(tmp_path / "captures").runs()
        with (
            pytest.raises(shadowcap.ReplayError),
            shadowcap.replay(tmp_path / "captures", run=captured.id) as replay,
        ):
            shadowcap.entry("load")(load_rows)()
    assert peaks[0] < 32 << 20
    assert "very large executemany" in str(replay.fidelity.coverage)


def test_a_capture_reports_an_oversize_copy_as_unrecorded_io(server, tmp_path, monkeypatch):
    monkeypatch.setattr("shadowcap.adapters._sql.parameter_stream.MAX_CAPTURED_BYTES", 10)
    text, received = "".join(f"{n}\n" for n in range(50)), io.StringIO()

    def copy():
        live.cursor().copy_from(io.StringIO(text), "big", size=8)
        live.cursor().copy_to(received, "big")

    with closing(psycopg2.connect(server.url)) as live:
        run_statements(live, "CREATE TABLE big (n integer)")
        assert "very large COPY" in capture_and_get_coverage(tmp_path / "captures", copy)
    assert received.getvalue() == text


@pytest.mark.parametrize("pattern", ["shop*", "127.0.0.1/shop"])
def test_a_database_is_renamed_by_its_name_and_not_with_http_hosts(server, path, pattern):
    hosts = {"127.0.0.1:*": "api", pattern: "orders"}
    with shadowcap.record(path, hosts=hosts), closing(psycopg2.connect(server.url)) as connection:
        run_statements(connection, "SELECT 1")
    assert get_resources(path) == {"orders"}


def test_an_allowed_server_stays_live(server, path):
    for session in (shadowcap.record, shadowcap.replay):
        with session(path, allow=[f"127.0.0.1:{server.port}"]), closing(psycopg2.connect(server.url)) as live:
            assert run_statements(live, "SELECT pg_backend_pid()") == [(live.get_backend_pid(),)]
    assert not get_resources(path)


def test_two_drivers_on_one_database_have_separate_shared_calls(server, record_and_replay):
    def run_query():
        for driver in ("psycopg", "psycopg2", "psycopg"):
            engine = sqlalchemy.create_engine(server.url.replace(":", f"+{driver}:", 1))
            with engine.connect() as connection:
                yield connection.scalar(sqlalchemy.text("SELECT 7"))
            engine.dispose()

    @shadowcap.entry("both")
    def run_both():
        return list(run_query())

    assert record_and_replay(lambda: [run_both(), run_both()]) == [[7, 7, 7]] * 2


def build_unrecorded_calls(server, directory):
    def fetch_earlier():
        return earlier.fetchall()

    earlier = sqlite3.connect(directory / "shop.db").execute("SELECT 1")
    copy = psycopg2.connect(server.url).cursor().copy_expert
    return {
        "earlier copy": lambda: copy("COPY (SELECT 1) TO STDOUT", io.StringIO()),
        "backup": lambda: sqlite3.connect(directory / "shop.db").backup(sqlite3.connect(":memory:")),
        "attach": lambda: sqlite3.connect(":memory:").execute(
            "ATTACH ? AS other", [str(directory / "other.db")]
        ),
        "earlier cursor": fetch_earlier,
        "large object": lambda: psycopg2.connect(server.url).lobject(),
        "asynchronous": lambda: psycopg2.connect(server.url, async_=True),
    }


@pytest.mark.parametrize(
    "name", ["backup", "attach", "earlier cursor", "earlier copy", "large object", "asynchronous"]
)
def test_an_unsupported_call_is_unrecorded_io_and_is_blocked(server, tmp_path, path, name):
    call = build_unrecorded_calls(server, tmp_path)[name]
    with shadowcap.record(path):
        call()
    with pytest.raises(shadowcap.LiveCallBlocked), shadowcap.replay(path) as replay:
        call()
    assert replay.fidelity.coverage.status == "failed"


@pytest.mark.parametrize(
    "name",
    [
        lambda _: ":memory:",
        lambda _: "file:shared?mode=memory&cache=shared",
        lambda directory: tempfile.mkstemp(".db", dir=directory)[1],
        lambda directory: tempfile.mkstemp(prefix="cache-", dir=directory)[1],
        lambda directory: f"{tempfile.mkdtemp(dir=directory)}/{uuid.uuid4()}.db",
    ],
    ids=["memory", "memory URI", "mkstemp", "mkstemp with a prefix", "uuid"],
)
def test_a_database_inside_the_process_stays_live(tmp_path, path, name):
    for session in (shadowcap.record, shadowcap.replay):
        with session(path):
            run_statements(
                connection := sqlite3.connect(name(tmp_path), uri=True), "CREATE TABLE t (n integer)"
            )
        assert add_row(connection) == [(1,)]
        connection.close()
    assert not get_resources(path)


@pytest.mark.parametrize(
    "create_path",
    [
        lambda directory: tempfile.mkstemp(".db", dir=directory)[1],
        lambda directory: str(directory / f"{uuid.uuid4()}.db"),
    ],
    ids=["mkstemp", "uuid"],
)
def test_a_replay_does_not_change_a_temporary_file_that_the_run_did_not_create(tmp_path, path, create_path):
    for session, row_count in ((shadowcap.record, 1), (shadowcap.replay, 0)):
        with closing(sqlite3.connect(database := create_path(tmp_path))) as observer:
            run_statements(observer, "CREATE TABLE t (n integer)")
            with session(path), closing(sqlite3.connect(database)) as connection:
                assert add_row(connection) == [(1,)]
            assert run_statements(observer, "SELECT count(*) FROM t") == [(row_count,)]
    assert get_resources(path) == {"temporary.db"}


def test_a_development_tools_database_stays_live(tmp_path, path):
    tool = {"__name__": "coverage.sqlitedb", "sqlite3": sqlite3}
    exec("def save(file, name): sqlite3.connect(file).execute(f'CREATE TABLE {name} (n)')", tool)
    with shadowcap.record(path):
        pass
    with shadowcap.replay(path):
        tool["save"](tmp_path / "lines", "t")
    with closing(sqlite3.connect(tmp_path / "lines")) as connection:
        assert add_row(connection) == [(1,)]


def test_an_in_memory_database_is_recorded_if_hosts_names_it(path):
    def select_random():
        return sqlite3.connect(":memory:").execute("SELECT random()").fetchone()

    with shadowcap.record(path, hosts={":memory:": "dice"}):
        recorded = select_random()
    with shadowcap.replay(path):
        assert select_random() == recorded
    assert get_resources(path) == {"dice"}


@pytest.mark.parametrize("library", ["psycopg2", "sqlalchemy"])
def test_a_version_that_cannot_be_hooked_is_refused(run_python, library):
    process = run_python(
        f"""
        import psycopg2, sqlalchemy, shadowcap
        {library}.__version__ = "9.0"
        engine = sqlalchemy.create_engine("sqlite:///shop.db")
        with shadowcap.record("run.scap"):
            engine.connect()
            psycopg2.connect("not a dsn")
        """,
        check=False,
    )
    assert f"cannot hook {library} 9.0" in process.stderr


def test_an_aiosqlite_that_cannot_be_hooked_is_refused(run_python):
    source = """
        import asyncio, aiosqlite, shadowcap
        aiosqlite.__version__ = "0.19.0"
        async def query():
            async with aiosqlite.connect("shop.db") as connection:
                await connection.execute("SELECT 1")
        with shadowcap.record("run.scap"):
            asyncio.run(query())
    """
    assert (
        "ShadowcapError: the sqlite3 adapter cannot hook aiosqlite 0.19.0"
        in run_python(source, check=False).stderr
    )


def test_values_for_a_table_that_does_not_exist_count_as_secret(connect, path):
    def insert_user():
        with closing(connect()) as connection, pytest.raises((sqlite3.Error, psycopg2.Error)):
            connection.cursor().execute("INSERT INTO not_yet_migrated VALUES (1, 'hush')")

    with shadowcap.record(path):
        insert_user()
    assert b"hush" not in read_journal_bytes(path)
    with shadowcap.replay(path):
        insert_user()
