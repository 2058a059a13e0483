import io
import sys
import uuid
from contextlib import closing

import psycopg2
import pytest
from psycopg2 import errors, extensions, extras, pool, sql

from tests.adapters.sql.scenarios_dbapi import make_items_setup, make_table_setup
from tests.adapters.sql.suite import Driver, find_scenarios, scenario
from tests.support.databases import start_postgres


@scenario(setup=make_items_setup("shaped"))
def cursor_factories(db):
    observed = []
    with closing(db.connect()) as connection:
        for factory in (extras.DictCursor, extras.RealDictCursor, extras.NamedTupleCursor):
            for name in (None, f"c_{id(db):x}_1"):
                with connection.cursor(name, cursor_factory=factory) as cursor:
                    cursor.execute("SELECT id, name FROM shaped ORDER BY id")
                    observed += [cursor.fetchone(), cursor.fetchmany(2), list(cursor), cursor.rownumber]
                observed.append(cursor.closed)
    assert observed[0]["name"] == "item 0"
    return observed


@scenario(setup=make_items_setup("scrolled", 2500), changes=["scroll"])
def cursors_scroll(db):
    observed = []
    with closing(db.connect()) as connection:
        for cursor in (connection.cursor(), connection.cursor("mine", scrollable=True)):
            cursor.execute("SELECT id FROM scrolled ORDER BY id")
            observed.append(cursor.description)
            cursor.scroll(1998 if db.change and cursor.name else 1999, "absolute")
            observed += [cursor.fetchmany(2), cursor.rownumber, cursor.rowcount, cursor.statusmessage]
            cursor.scroll(-2000)
            observed.append(cursor.fetchone())
    return observed


@scenario(
    setup=make_table_setup("documents", "id uuid, body jsonb, span int4range, note text"), changes=["json"]
)
def quoting_and_types_in_c(db):
    with closing(db.connect()) as connection:
        extras.register_uuid(conn_or_curs=connection)
        extensions.register_type(extensions.UNICODE, connection)
        cursor = connection.cursor()
        body = extras.Json({"count": 2 if db.change else 1, "api_key": "hush"})
        query = sql.SQL("INSERT INTO {} VALUES (%s, %s, %s, %s)").format(sql.Identifier("documents"))
        cursor.execute(query, [uuid.UUID(int=7), body, extras.NumericRange(1, 5), "a\\b"])
        extras.execute_values(
            cursor, "INSERT INTO documents (note) VALUES %s", [("back\\slash ☃",), ("it's",)]
        )
        extras.execute_batch(cursor, "UPDATE documents SET note = note || %s", [("!",), ("?",)])
        cursor.execute(
            "SELECT id, body -> 'count', span, note FROM documents WHERE id IS DISTINCT FROM %s", ["0" * 32]
        )
        quoted = (
            extensions.quote_ident('we"ird', connection),
            cursor.mogrify("%s %s", ["\\", b"\xff"]),
            cursor.query,
        )
        server_info = (
            connection.server_version,
            connection.encoding,
            connection.info.parameter_status("TimeZone"),
        )
        return cursor.fetchall(), quoted, server_info, connection.get_dsn_parameters()["dbname"]


@scenario(setup=make_table_setup("copied", "id integer, password text, note text"), changes=["data"])
def copy_methods_replay(db):
    text, binary = io.StringIO(), io.BytesIO()
    with closing(db.connect()) as connection:
        cursor = connection.cursor()
        cursor.copy_from(io.StringIO(f"1\thush1\t{db.change}\n2\t\\N\tb\\tc"), "copied")
        cursor.copy_expert(
            "COPY copied (password, id) FROM STDIN CSV HEADER", io.BytesIO(b'password,id\n"hush,3",3\n')
        )
        counts = [cursor.rowcount]
        cursor.execute("CREATE TABLE pins (id integer, pin_token integer); SAVEPOINT clean")
        for invalid_data in ("1\thush4\n", "1\thush5\textra\n"):
            with pytest.raises(psycopg2.DataError):
                cursor.copy_from(io.StringIO(invalid_data), "pins")
            cursor.execute("ROLLBACK TO clean")
        cursor.copy_to(text, "copied")
        cursor.copy_expert("COPY (SELECT id, password AS p FROM copied) TO STDOUT (FORMAT binary)", binary)
    return counts, [line.split("\t")[::2] for line in text.getvalue().splitlines()], binary.getvalue()[:29]


@scenario(setup=make_items_setup("diagnosed"))
def diagnostics_and_status(db):
    with closing(db.connect()) as connection:
        states = [(connection.status, connection.info.transaction_status)]
        with pytest.raises(errors.UniqueViolation) as raised:
            db.execute(connection, "INSERT INTO diagnosed VALUES (1, 'again')")
        states.append((connection.status, connection.get_transaction_status()))
        with pytest.raises(psycopg2.ProgrammingError):
            connection.autocommit = True
        connection.rollback()
        connection.autocommit = True
        db.execute(connection, "DO $$BEGIN RAISE NOTICE 'hello'; END$$; LISTEN news; NOTIFY news, 'extra'")
        connection.poll()
        with pytest.raises(psycopg2.OperationalError):
            db.execute(connection, "SELECT pg_terminate_backend(pg_backend_pid())")
        diag = raised.value.diag
        return (
            states,
            diag.constraint_name,
            diag.message_detail,
            diag.message_hint,
            connection.notices[:1],
            connection.notifies,
            bool(connection.closed),
        )


@scenario(setup=make_items_setup("isolated"), changes=["isolation", "autocommit"])
def session_settings_are_in_the_key(db):
    with closing(db.connect()) as connection:
        connection.set_session("read committed" if db.change == "isolation" else "SERIALIZABLE")
        connection.autocommit = db.change != "autocommit"
        db.execute(connection, "DELETE FROM isolated WHERE id = 1")
        with connection:
            db.execute(connection, "DELETE FROM isolated WHERE id = 2")
        return connection.isolation_level, connection.autocommit, connection.readonly


@scenario(setup=make_items_setup("unreadable", 1500))
def a_row_that_cannot_be_read_fails_when_it_is_fetched(db):
    observed = []
    with closing(db.connect()) as connection:
        for invalid_index in (1, 1200):
            query = "SELECT date '9999-12-31' + (id = ?)::int FROM unreadable ORDER BY id"
            cursor = db.execute(connection, query, invalid_index)
            observed.append(len(cursor.fetchmany(invalid_index)))
            with pytest.raises(ValueError, match="10000"):
                cursor.fetchone()
    return observed


@scenario(setup=lambda db: pool.ThreadedConnectionPool(2, 2, db.address.url))
def psycopg2_pool_replays(db):
    connections = db.setup_result or pool.ThreadedConnectionPool(0, 5, db.address.url)
    rows = []
    for number in range(3):
        connection = connections.getconn()
        rows += db.fetch_rows(connection, "SELECT ?", number)
        connections.putconn(connection)
    return rows, connections.closeall()


@scenario()
def registered_types_round_trip(db):
    with closing(db.connect()) as connection:
        db.execute(
            connection, "CREATE TYPE spot AS (x int, y text); CREATE TYPE span AS RANGE (subtype = float8)"
        )
        extras.register_composite("spot", connection)
        span = extras.register_range("span", "Span", connection).range
        [row] = db.fetch_rows(connection, "SELECT (1, 'a')::spot, '[1,2)'::span")
        assert (row[0].y, row[1], type(row[1])) == ("a", span(1, 2), span)


def create_restricted_tables(db):
    with closing(db.connect()) as connection:
        db.execute(
            connection, "CREATE ROLE guest; CREATE SCHEMA vault; CREATE TABLE vault.keys (password text)"
        )
        db.execute(connection, "CREATE TABLE logins (id integer, password text)")
        connection.commit()
    return collect_errors(db)


def collect_errors(db):
    def describe_error(statement, *values):
        with pytest.raises(psycopg2.Error) as raised:
            db.execute(connection, statement, *values)
        return type(raised.value), raised.value.pgcode, connection.get_transaction_status()

    with closing(db.connect()) as connection, closing(db.connect()) as other:
        observed = [describe_error("INSERT INTO another.database.keys VALUES (?)", "hush1")]
        observed.append(describe_error("INSERT INTO logins VALUES (1, ?)", "hush2"))
        connection.rollback()
        db.execute(
            connection,
            "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; INSERT INTO logins SELECT * FROM logins",
        )
        db.execute(connection, "SET LOCAL ROLE guest")
        observed.append(describe_error("INSERT INTO vault.keys VALUES (?)", "hush3"))
        connection.rollback()
        [(backend_pid,)] = db.fetch_rows(connection, "SELECT pg_backend_pid()")
        db.execute(other, "SELECT pg_terminate_backend(?, 60000)", backend_pid)
        return [*observed, describe_error("INSERT INTO logins VALUES (2, ?)", "hush4")]


@scenario(setup=create_restricted_tables)
def column_lookup_changes_no_error(db):
    observed = collect_errors(db)
    assert db.replay or observed == db.setup_result


def block_psycopg_3_import():
    sys.modules["psycopg"] = None  # Django would prefer it


DRIVERS = [
    Driver(
        "psycopg2",
        "psycopg2",
        start_postgres,
        lambda address: psycopg2.connect(address.url),
        kind="postgresql",
        sqlalchemy="postgresql+psycopg2",
        django="postgresql",
        initialize=block_psycopg_3_import,
        scenarios=find_scenarios(sys.modules[__name__]),
    )
]
