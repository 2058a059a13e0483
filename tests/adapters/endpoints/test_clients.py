"""Each real client tells its endpoints apart. One server has two addresses, or two roles."""

import asyncio
import sqlite3
import threading
import urllib.request
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import asyncpg
import grpc
import psycopg
import psycopg2
import pymysql
import pytest
import redis

import shadowcap
from tests.support import databases
from tests.support.grpc_shop import Item, create_stub

LOOPBACK = "127.0.0.1"
UNUSED_PORTS = 1, 2


def check_binding(path, send, recorded, in_ci, stop_server=lambda: None):
    """`send(endpoint, is_write)` makes a call. `recorded` and `in_ci` each hold a primary and a replica."""

    def place_order(primary, replica):
        return send(replica, False), send(primary, True)

    with shadowcap.record(path):
        expected = place_order(*recorded)
    stop_server()
    for primary, replica in recorded, in_ci:
        with shadowcap.replay(path):
            assert place_order(primary, replica) == expected
        with pytest.raises(shadowcap.MissingCall, match="another endpoint"), shadowcap.replay(path):
            place_order(replica, replica)
    with pytest.raises(shadowcap.MissingCall, match="another endpoint"), shadowcap.replay(path):
        place_order(*reversed(recorded))


@pytest.fixture(scope="module")
def postgres():
    with databases.start_postgres() as server:
        with psycopg.connect(server.url) as connection:
            connection.execute("CREATE TABLE orders (id int)")
            connection.execute(f"CREATE ROLE reader LOGIN SUPERUSER PASSWORD '{server.password}'")
        yield server


@pytest.fixture(scope="module")
def mariadb():
    with databases.start_mariadb() as server:
        with closing(connect_sql("pymysql", LOOPBACK, server.port, server.user)) as connection:
            connection.cursor().execute("CREATE TABLE orders (id int)")
            connection.cursor().execute(f"CREATE USER reader@'{LOOPBACK}' IDENTIFIED BY '{server.password}'")
            grant = "INSERT INTO mysql.db (Host, Db, User, Select_priv) VALUES (%s, 'shop', 'reader', 'Y')"
            connection.cursor().execute(grant, [LOOPBACK])
            connection.cursor().execute("FLUSH PRIVILEGES")
        yield server


def connect_sql(driver, host, port, user):
    module = {"psycopg": psycopg, "psycopg2": psycopg2, "pymysql": pymysql, "asyncpg": asyncpg}[driver]
    database = {"dbname" if driver == "psycopg" else "database": databases.DATABASE}
    return module.connect(host=host, port=port, user=user, password=databases.PASSWORD, **database)


def get_statement(is_write):
    return "INSERT INTO orders (id) VALUES (1)" if is_write else "SELECT count(*) FROM orders"


@pytest.mark.parametrize("difference", ["address", "role"])
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg", "pymysql"])
def test_sql_drivers(request, path, driver, difference):
    server = request.getfixturevalue("mariadb" if driver == "pymysql" else "postgres")

    async def send_async(endpoint, statement):
        connection = await connect_sql(driver, *endpoint)
        try:
            return await connection.execute(statement)
        finally:
            await connection.close()

    def send(endpoint, is_write):
        if driver == "asyncpg":
            return asyncio.run(send_async(endpoint, get_statement(is_write)))
        with closing(connect_sql(driver, *endpoint)) as connection:
            cursor = connection.cursor()
            cursor.execute(get_statement(is_write))
            connection.commit()
            return cursor.rowcount

    replica = (
        ("localhost", server.port, server.user)
        if difference == "address"
        else (LOOPBACK, server.port, "reader")
    )
    in_ci = [(LOOPBACK, port, "ci") for port in UNUSED_PORTS]
    check_binding(path, send, [(LOOPBACK, server.port, server.user), replica], in_ci)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_an_existing_and_a_new_connection_are_one_endpoint(path, postgres, driver):
    def connect():
        return closing(connect_sql(driver, LOOPBACK, postgres.port, postgres.user))

    with connect() as warm, shadowcap.record(path), connect() as new:
        warm.autocommit = new.autocommit = True
        warm.cursor().execute("SELECT 1"), new.cursor().execute("SELECT 2")
    with shadowcap.replay(path), connect() as only:
        only.autocommit = True
        only.cursor().execute("SELECT 1"), only.cursor().execute("SELECT 2")


def test_sqlite_files_that_share_a_base_name(path, tmp_path):
    def send(directory, is_write):
        with closing(sqlite3.connect(tmp_path / directory / "shop.db")) as connection, connection:
            return connection.execute(get_statement(is_write)).fetchall()

    for directory in "primary", "replica":
        (tmp_path / directory).mkdir()
        with closing(sqlite3.connect(tmp_path / directory / "shop.db")) as connection:
            connection.execute("CREATE TABLE orders (id int)")
    check_binding(path, send, ["primary", "replica"], ["ci-1", "ci-2"])


def send_to_redis(options, is_write):
    client = redis.Redis(**options)
    return client.pipeline().incr("orders").execute() if is_write else client.get("stock")


@pytest.mark.parametrize("replica", [{"host": "localhost"}, {"username": "reader", "password": "any"}])
def test_redis(path, redis_server, replica):
    primary = {"host": LOOPBACK, "port": redis_server.port}
    redis.Redis(**primary).execute_command("ACL SETUSER reader on nopass allkeys +@all")
    in_ci = [{"host": LOOPBACK, "port": port} for port in UNUSED_PORTS]
    check_binding(path, send_to_redis, [primary, primary | replica], in_ci, redis_server.stop)


def test_grpc_shards(path, stoppable_server):
    def send(target, is_write):
        with grpc.insecure_channel(target) as channel:
            return create_stub(channel).Get(Item(name="order" if is_write else "stock"))

    recorded = [f"{host}:{stoppable_server.port}" for host in (LOOPBACK, "localhost")]
    check_binding(
        path, send, recorded, [f"{LOOPBACK}:{port}" for port in UNUSED_PORTS], stoppable_server.stop
    )


def fetch(address, name):
    with urllib.request.urlopen(f"http://{address}/{name}") as response:
        return response.status


def test_http_hosts_that_share_a_resource(path, tmp_path):
    for name in "ab":
        (tmp_path / name).touch()
    server = ThreadingHTTPServer((LOOPBACK, 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    first, second = (f"{host}:{server.server_port}" for host in (LOOPBACK, "localhost"))
    with shadowcap.record(path, hosts={"*": "api"}):
        fetch(first, "a"), fetch(second, "b")
    server.shutdown(), server.server_close()
    # The number of loopback test servers may change.
    for addresses in (first, second), ("a.invalid", "b.invalid"), (f"{LOOPBACK}:1", f"{LOOPBACK}:1"):
        with shadowcap.replay(path):
            fetch(addresses[0], "a"), fetch(addresses[1], "b")
    for addresses in (first, first), (second, first), ("a.invalid", "a.invalid"):
        with pytest.raises(shadowcap.MissingCall, match="another endpoint"), shadowcap.replay(path):
            fetch(addresses[0], "a"), fetch(addresses[1], "b")


def use_two_redis_servers(first_port, second_port):
    first, second = redis.Redis(LOOPBACK, first_port), redis.Redis(LOOPBACK, second_port)
    return first.set("a", 1), second.incr("a"), first.get("a"), second.pipeline().get("a").execute()


def test_a_format_1_journal_replays_with_its_server_numbers():
    journal = Path(__file__).with_name("format-1-redis.scap")
    assert shadowcap.open_journal(journal).version == 1
    with shadowcap.replay(journal):
        assert use_two_redis_servers(*UNUSED_PORTS) == (True, 2, b"2", [b"2"])
    with pytest.raises(shadowcap.MissingCall, match="server"), shadowcap.replay(journal):
        use_two_redis_servers(1, 1)
    with shadowcap.replay(journal, profile=shadowcap.Profile(ignore=["server"])):
        use_two_redis_servers(1, 1)


def call_every_blocking_shape(port):
    with grpc.insecure_channel(f"{LOOPBACK}:{port}") as channel:
        stub = create_stub(channel)
        item, call = stub.Get.with_call(Item(name="tea"))
        total = stub.Sum(iter([Item(count=1), Item(count=2)])).count
        return (
            item.name,
            call.initial_metadata()[0],
            total,
            [reply.count for reply in stub.List(Item(count=2))],
        )


def test_a_format_1_grpc_journal_replays():
    with shadowcap.replay(Path(__file__).with_name("format-1-grpc.scap")):
        assert call_every_blocking_shape(1) == ("tea", ("shop", "none"), 3, [0, 1])
