"""Scenarios that every DB-API driver must pass."""

import datetime
import threading
from contextlib import closing, suppress
from decimal import Decimal
from itertools import chain

import pytest

import shadowcap
from tests.adapters.sql.suite import scenario


def make_table_setup(name, columns, *rows):
    """Return a `setup` function that creates and fills a table."""

    def create_table(db):
        with closing(db.connect()) as connection:
            db.execute(connection, f"CREATE TABLE {name} ({columns})")
            if rows:
                placeholders = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
                db.execute(connection, f"INSERT INTO {name} VALUES {placeholders}", *chain(*rows))
            connection.commit()

    return create_table


def make_items_setup(name, count=5):
    return make_table_setup(
        name, "id integer PRIMARY KEY, name varchar(20)", *[(n, f"item {n}") for n in range(count)]
    )


@scenario(setup=make_items_setup("fetched"), changes=["value", "type", "text"])
def every_fetch_style(db):
    minimum_id = {"value": 1, "type": "0"}.get(db.change, 0)
    query = f"SELECT id, name FROM fetched WHERE id >= ? ORDER BY id{' DESC' * (db.change == 'text')}"
    with closing(db.connect()) as connection:
        cursor = db.execute(connection, query, minimum_id)
        observed = [[tuple(column) for column in cursor.description], cursor.rowcount, cursor.fetchone()]
        observed += [
            cursor.fetchmany(2),
            cursor.fetchmany(),
            cursor.fetchall(),
            cursor.fetchone(),
            cursor.fetchall(),
        ]
        observed += [list(db.execute(connection, query, 3)), db.fetch_rows(connection, query, 9)]
    assert observed[2] == (0, "item 0")
    return observed


@scenario()
def rows_keep_their_types(db):
    blob = "bytea" if db.driver.kind == "postgresql" else "blob"
    values = [1, 2.5, "snow ☃ 'quoted' \\ 100%", b"\x00\xff", None]
    columns = f"a bigint, b double precision, c text, d {blob}, e integer"
    if db.driver.kind != "sqlite":
        values += [Decimal("1.10"), datetime.date(2020, 2, 29), datetime.datetime(2020, 1, 2, 3, 4, 5)]
        columns += ", f decimal(5, 2), g date, h timestamp"
    with closing(db.connect()) as connection:
        db.execute(connection, f"CREATE TABLE typed ({columns})")
        db.execute(connection, f"INSERT INTO typed VALUES ({', '.join('?' * len(values))})", *values)
        [row] = db.fetch_rows(connection, "SELECT * FROM typed")
        connection.commit()
    assert [bytes(item) if type(item) is memoryview else item for item in row] == values
    return [type(item) for item in row]


@scenario(setup=make_items_setup("batched", 0), changes=["row", "count"])
def batches_and_counts(db):
    rows = ((n, "other" if db.change == "row" and n == 2 else "x") for n in range(4 + (db.change == "count")))
    with closing(db.connect()) as connection:
        cursor = connection.cursor()
        cursor.executemany(db.format_sql("INSERT INTO batched (id, name) VALUES (?, ?)"), rows)
        counts = [
            cursor.rowcount,
            db.execute(connection, "UPDATE batched SET name = ? WHERE id < 3", "y").rowcount,
        ]
        inserted = db.execute(connection, "INSERT INTO batched VALUES (41, 'z')")
        connection.commit()
        assert counts == [4, 3]
        return inserted.description, getattr(inserted, "lastrowid", None)


@scenario(setup=make_items_setup("refused"))
def errors_keep_the_driver_class(db):
    observed = []
    with closing(db.connect()) as connection:
        for statement in [
            "INSERT INTO refused VALUES (1, 'again')",
            "SELECT nothing FROM refused",
            "SELEC 1",
        ]:
            with pytest.raises(db.module.DatabaseError) as raised:
                db.execute(connection, statement)
            error, codes = raised.value, ("sqlstate", "pgcode", "pgerror", "sqlite_errorname")
            assert type(error).__module__.startswith(db.driver.module)
            observed.append(
                [
                    id(type(error)) == id(_import_error_class(error)),
                    repr(error),
                    [getattr(error, c, None) for c in codes],
                ]
            )
            connection.rollback()
    return observed


def _import_error_class(error):
    return getattr(__import__(type(error).__module__, fromlist=["_"]), type(error).__name__)


@scenario(setup=make_items_setup("raising"))
def an_error_is_the_outcome_of_a_run(db):
    @shadowcap.entry("insert")
    def insert_duplicate():
        with closing(db.connect()) as connection:
            db.execute(connection, "INSERT INTO raising VALUES (1, 'again')")

    with pytest.raises(db.module.IntegrityError):
        insert_duplicate()


_CHANGES = [
    "swapped",
    "other connection",
    "wrong commit",
    "no commit",
    "rollback",
    "early commit",
    "lost write",
]


@scenario(setup=make_items_setup("ledger"), changes=_CHANGES)
def writes_stay_in_their_transaction(db):
    first, second = db.connect(), db.connect()
    if db.replay:
        first, second = second, first  # a connection's identity is not in the key
    for step, number in enumerate([2, 1] if db.change == "swapped" else [1, 2]):
        connection = second if step and db.change == "other connection" else first
        db.execute(connection, "UPDATE ledger SET name = 'paid' WHERE id = ?", number)
        if not step and db.change == "early commit":
            first.commit()
        if not step and db.change == "lost write":
            first.close()
            first = db.connect()
    ends = {"wrong commit": second.commit, "no commit": first.close, "rollback": first.rollback}
    ends.get(db.change, first.commit)()
    return (
        db.fetch_rows(second, "SELECT count(*) FROM ledger WHERE name = 'paid'"),
        first.close(),
        second.close(),
    )


@scenario(setup=make_items_setup("handed"), changes=["wrong one"])
def a_transaction_is_ended_by_another_branch(db):
    def update_row(connection, number):
        db.execute(connection, "UPDATE handed SET name = 'paid' WHERE id = ?", number)

    connections = [db.connect() for _ in range(1 if db.driver.kind == "sqlite" else 2)]
    for number, connection in enumerate(connections):
        thread = threading.Thread(target=update_row, args=(connection, number))
        thread.start()
        thread.join()
    connections.append(db.connect())
    connections[db.change == "wrong one"].commit()
    for connection in connections:
        connection.rollback()
        connection.close()


@scenario(setup=make_items_setup("fixed"))
def a_fix_turns_a_rollback_into_a_commit(db):
    with closing(db.connect()) as connection:
        if db.replay:
            db.replay.skip(db.resource, "rollback")
            db.replay.provide(db.resource, "commit", None)
        db.execute(connection, "DELETE FROM fixed WHERE id = ?", 1)
        connection.commit() if db.replay else connection.rollback()
        db.execute(connection, "DELETE FROM fixed WHERE id = ?", 2)
        connection.commit()


@scenario(setup=make_items_setup("forgotten"))
def a_fix_adds_a_forgotten_commit_and_a_query(db):
    with closing(db.connect()) as connection:
        db.execute(connection, "DELETE FROM forgotten WHERE id = ?", 1)
        if db.replay:
            db.replay.skip(db.resource, "rollback")
            db.replay.provide(db.resource, "commit")
            db.replay.provide(db.resource, "execute", [(7, "seven")])
            assert db.fetch_rows(connection, "SELECT id, name FROM forgotten") == [(7, "seven")]
            connection.commit()


@scenario(setup=make_items_setup("saved"), changes=["outer"])
def generated_savepoint_names_are_normalized(db):
    outer, inner = ("s999_x7", "s999_x8") if db.replay else ("s123_x1", "s123_x2")
    with closing(db.connect()) as connection:
        for number, name in enumerate([outer, inner]):
            db.execute(connection, "DELETE FROM saved WHERE id = ?", number)
            db.execute(connection, f"SAVEPOINT {name}")
        db.execute(connection, f"ROLLBACK TO SAVEPOINT {outer if db.change else inner}")
        db.execute(connection, f"RELEASE SAVEPOINT {outer}")
        return db.fetch_rows(connection, "SELECT count(*) FROM saved"), connection.commit()


@scenario(setup=make_items_setup("shuffled"), changes=["past a write"])
def plain_reads_may_be_reordered(db):
    with closing(db.connect()) as connection:
        if db.change:
            db.execute(connection, "DELETE FROM shuffled")
        order = [3, 1, 2] if db.replay else [1, 2, 3]
        names = {n: db.fetch_rows(connection, "SELECT name FROM shuffled WHERE id = ?", n) for n in order}
        if not db.change:
            db.execute(connection, "DELETE FROM shuffled")
        return sorted(names.items()), connection.commit()


@scenario(setup=make_items_setup("paired"))
def another_cursor_never_gets_the_first_ones_rows(db):
    with closing(db.connect()) as connection:
        cursors = [
            db.execute(connection, "SELECT name FROM paired WHERE id = ?", number) for number in (1, 2)
        ]
        rows = {n: cursors[n].fetchall() for n in ([1, 0] if db.replay else [0, 1])}
        return sorted(rows.items())


@scenario(setup=make_items_setup("large", 3500))
def a_large_result_in_batches(db):
    with closing(db.connect()) as connection:
        cursor = db.execute(connection, "SELECT id, name FROM large ORDER BY id")
        batches = list(iter(lambda: list(cursor.fetchmany(700)), []))
        all_rows = db.fetch_rows(connection, "SELECT id, name FROM large ORDER BY id")
        abandoned = db.execute(connection, "SELECT id FROM large ORDER BY id").fetchone()
    assert [row for batch in batches for row in batch] == all_rows == [(n, f"item {n}") for n in range(3500)]
    return abandoned


def _connect_before_recording(db):
    make_items_setup("earlier")(db)
    return db.connect()


@scenario(setup=_connect_before_recording)
def a_connection_from_before_the_recording(db):
    with closing(db.setup_result or db.connect()) as connection:
        return db.fetch_rows(connection, "SELECT name FROM earlier WHERE id = 1")


@scenario(setup=make_items_setup("reached"))
def a_failure_to_connect(db):
    with closing(db.connect()) as connection:
        valid_address, db.address = db.address, type(db.address)(**vars(db.address))
        db.address.password = "hush-wrong"
        db.address.url = valid_address.url.replace(valid_address.password, db.address.password)
        if db.driver.kind == "sqlite":
            db.address.database = valid_address.database.replace("shop.db", "missing/shop.db")
        with pytest.raises(db.module.OperationalError) as raised:
            db.connect()
        return repr(raised.value), db.fetch_rows(connection, "SELECT count(*) FROM reached")


_ACCOUNTS = "id integer PRIMARY KEY, name varchar(20), password varchar(40) UNIQUE, pin_token bigint"


@scenario(
    setup=make_table_setup("accounts", _ACCOUNTS, (1, "ann", "hush1", 4711), (2, "bob", "hush2", None)),
    changes=["name", "tenant"],
)
def secret_columns_are_redacted(db):
    def select_secret(secret):
        return f"dummy{secret[-1]}" if db.replay else secret

    with closing(db.connect()) as connection:
        ann, bob = db.fetch_rows(connection, "SELECT * FROM accounts ORDER BY id")
        assert [type(item) for item in (*ann, *bob)] == [int, str, str, int, int, str, str, type(None)]
        db.fetch_rows(connection, "SELECT password AS p, upper(name) AS password_1 FROM accounts")
        db.fetch_rows(
            connection,
            "SELECT id FROM accounts WHERE password = ?",
            (bob if db.change == "tenant" else ann)[2],
        )
        name = "eve" if db.change == "name" else "cy"
        db.execute(connection, "INSERT INTO accounts VALUES (?, ?, ?, NULL)", 3, name, select_secret("hush3"))
        db.execute(
            connection,
            f"INSERT INTO accounts (password, id) VALUES (?, 4), ('{select_secret('hush5')}', 5)",
            select_secret("hush4"),
        )
        db.execute(
            connection,
            "UPDATE accounts SET name = ?, password = ? WHERE id = 2",
            "bo",
            select_secret("hush6"),
        )
        batch_rows = [(7, select_secret("hush7")), (8, select_secret("hush8"))]
        connection.cursor().executemany(
            db.format_sql("INSERT INTO accounts (id, password) VALUES (?, ?)"), batch_rows
        )
        assert db.fetch_rows(connection, "SELECT password FROM accounts WHERE id = 8") == [
            (select_secret("hush8"),)
        ]
        with suppress(db.module.IntegrityError):  # whose message quotes the value
            db.execute(
                connection, "INSERT INTO accounts (id, password) VALUES (9, ?)", select_secret("hush8")
            )
        connection.rollback()
        return db.fetch_rows(connection, "SELECT count(password), min(name) FROM accounts")


@scenario(changes=["value"])
def a_table_may_change_its_columns(db):
    with closing(db.connect()) as connection:
        with pytest.raises(db.module.DatabaseError):
            db.execute(connection, "INSERT INTO changing VALUES (?, ?)", "a", "b")
        connection.rollback()
        for columns, values in [
            ("password text, b text", ("hush", "b")),
            ("a text, b text", (db.change or "a", "b")),
        ]:
            db.execute(connection, f"CREATE TABLE changing ({columns})")
            db.execute(connection, "INSERT INTO changing VALUES (?, ?)", *values)
            db.execute(connection, "DROP TABLE changing")
        connection.commit()


_LOGINS = "name varchar(20) NOT NULL, password varchar(200) UNIQUE"


@scenario(setup=make_table_setup("quoted", _LOGINS, ("ann", "hush1"), ("bob", "hush2-of-some-length")))
def secrets_are_redacted_from_error_messages(db):
    @shadowcap.entry("change")
    def run_failing_statement(number):
        is_postgres = db.driver.kind == "postgresql"  # MySQL names only the index of a duplicate
        long_secret = "dummy" if db.replay else "hush-" * 30
        statement, *values = [
            ["UPDATE quoted SET name = NULL"],
            ["UPDATE quoted SET password = (SELECT max(password) FROM quoted)"] if is_postgres else ["SELEC"],
            ["UPDATE quoted SET password = ?", long_secret],
            ["UPDATE quoted SET SET password = ?", long_secret],
        ][number]
        with closing(db.connect()) as connection:
            db.execute(connection, statement, *values)

    for number in range(4):
        with pytest.raises(db.module.DatabaseError):
            run_failing_statement(number)
