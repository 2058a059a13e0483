"""A server's notices quote values as its errors do, so they are redacted in the same way."""

import asyncio

import asyncpg
import psycopg
import psycopg2
import pytest

import shadowcap
from tests.support.databases import start_postgres
from tests.support.fakes import read_journal_bytes

SHORT_SECRET = "zq7x"  # too short to be recognised where it recurs
INSERT = "INSERT INTO accounts (name, password) VALUES ({}, {})"
SCHEMA = """
    CREATE TABLE accounts (name text, password text);
    CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN RAISE NOTICE 'adding % with %', NEW.name, NEW.password; RETURN NEW; END $$;
    CREATE TRIGGER announce BEFORE INSERT ON accounts FOR EACH ROW EXECUTE FUNCTION announce()
"""


@pytest.fixture(scope="module")
def url():
    with start_postgres() as server:
        with psycopg.connect(server.url) as connection:
            connection.execute(SCHEMA)
        yield server.url


def insert_with_psycopg(url, notices):
    with psycopg.connect(url) as connection:
        connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        connection.execute(INSERT.format("%s", "%s"), ("ada", SHORT_SECRET))


def insert_many_with_psycopg(url, notices):
    with psycopg.connect(url) as connection:
        connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        connection.cursor().executemany(INSERT.format("%s", "%s"), [("ada", SHORT_SECRET)])


def insert_with_psycopg2(url, notices):
    connection = psycopg2.connect(url)
    connection.cursor().execute(INSERT.format("%s", "%s"), ("ada", SHORT_SECRET))
    notices += connection.notices
    connection.close()


def insert_with_asyncpg(url, notices, is_batch=False):
    async def insert_row():
        connection = await asyncpg.connect(url)
        connection.add_log_listener(lambda _, notice: notices.append(notice.message))
        if is_batch:
            await connection.executemany(INSERT.format("$1", "$2"), iter([("ada", SHORT_SECRET)]))
        else:
            await connection.execute(INSERT.format("$1", "$2"), "ada", SHORT_SECRET)
        await asyncio.sleep(0)  # listeners run in a later iteration of the loop
        await connection.close()

    asyncio.run(insert_row())


def insert_many_with_asyncpg(url, notices):
    insert_with_asyncpg(url, notices, is_batch=True)


@pytest.mark.parametrize(
    "insert_row",
    [
        insert_with_psycopg,
        insert_many_with_psycopg,
        insert_with_psycopg2,
        insert_with_asyncpg,
        insert_many_with_asyncpg,
    ],
)
def test_a_bound_secret_is_redacted_from_a_notice(url, path, insert_row):
    live_notices, replayed_notices = [], []
    with shadowcap.record(path):
        insert_row(url, live_notices)
    with shadowcap.replay(path):
        insert_row(url, replayed_notices)
    (live,), (replayed,) = live_notices, replayed_notices
    assert f"adding ada with {SHORT_SECRET}" in live
    assert "adding ada with " in replayed
    assert SHORT_SECRET.encode() not in read_journal_bytes(path)
