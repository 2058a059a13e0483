import datetime as dt
import sys
from contextlib import closing

import pymysql
import pytest
from pymysql import converters, cursors
from pymysql.constants import CLIENT, FIELD_TYPE

from tests.adapters.sql.scenarios_dbapi import make_items_setup, make_table_setup
from tests.adapters.sql.suite import Driver, find_scenarios, scenario
from tests.support.databases import start_mariadb


def connect_pymysql(address, **options):
    login = {"user": address.user, "password": address.password, "database": address.database}
    return pymysql.connect(host=address.host, port=address.port, ssl_disabled=True, **login, **options)


@scenario(setup=make_items_setup("shaped"))
def cursor_classes_and_converters_run(db):
    observed = []
    conversions = converters.conversions | {FIELD_TYPE.LONG: lambda text: f"#{text}"}
    with connect_pymysql(db.address, conv=conversions) as connection:
        for cls in (cursors.DictCursor, cursors.SSCursor, cursors.SSDictCursor):
            with connection.cursor(cls) as cursor:
                cursor.execute("SELECT id, name FROM shaped WHERE id IN %(ids)s", {"ids": (1, 2, 3, 4)})
                observed += [cursor.fetchone(), cursor.fetchmany(2), cursor.rownumber]
                if cls is not cursors.SSCursor:  # that one is closed with a row unread
                    observed.append(cursor.fetchall())
        observed += db.fetch_rows(
            connection, "SELECT repeat('x', 70000) = ?, length(repeat('x', 300)), ?", "", dt.time(1, 2)
        )
        observed.append(len(db.fetch_rows(connection, "SELECT repeat('x', 70000)")[0][0]))
        assert observed[0] == {"id": "#1", "name": "item 1"}
        return observed, connection.get_server_info(), connection.open, connection.character_set_name()


@scenario(
    setup=make_table_setup("counted", "id integer AUTO_INCREMENT PRIMARY KEY, n tinyint"),
    changes=["autocommit", "argument"],
)
def several_results_and_the_other_commands(db):
    with (
        connect_pymysql(db.address, client_flag=CLIENT.MULTI_STATEMENTS) as connection,
        connection.cursor() as cursor,
    ):
        connection.autocommit(db.change != "autocommit")
        connection.ping()
        connection.select_db(db.address.database)
        connection.begin()
        cursor.execute("INSERT INTO counted (n) VALUES (1), (2); SELECT n FROM counted; SELECT 1 / 0")
        observed = [
            cursor.lastrowid,
            cursor.rowcount,
            cursor.nextset(),
            cursor.fetchall(),
            connection.show_warnings(),
        ]
        connection.commit()
        cursor.execute("CREATE PROCEDURE twice(n int) SELECT 2 * n")
        observed += [cursor.callproc("twice", [5 if db.change == "argument" else 4]), cursor.fetchall()]
        cursor.max_stmt_length = 60
        observed.append(cursor.executemany("INSERT INTO counted (n) VALUES (%s)", [(n,) for n in range(30)]))
        observed.append(cursor.executemany("DELETE FROM counted WHERE n = %s", [1, 2]))
        return observed, connection.get_autocommit()


@scenario()
def a_lost_connection_reconnects(db):
    with closing(db.connect()) as connection:
        errors = []
        for statement in ("KILL CONNECTION_ID()", "SELECT 1", "SELECT 2"):
            with pytest.raises(pymysql.Error) as raised:
                db.execute(connection, statement)
            errors.append((repr(raised.value), connection.open))
        connection.connect()
        return errors, db.fetch_rows(connection, "SELECT 3")


@scenario(setup=make_table_setup("shapes", "id integer, password blob, secret json, has_password bool"))
def secrets_of_any_type_are_redacted_and_still_decode(db):
    with closing(db.connect()) as connection:
        db.execute(connection, "INSERT INTO shapes VALUES (?, ?, ?, ?)", 1, b"hush1", '{"a": "hush2"}', False)
        with connection.cursor(cursors.SSCursor) as cursor:
            cursor.execute("SELECT id, password p, secret, has_password FROM shapes")
            [row] = cursor.fetchall()
        connection.commit()
    return list(map(type, row)), row[2][:6], row[3]


DRIVERS = [
    Driver(
        "pymysql",
        "pymysql",
        start_mariadb,
        connect_pymysql,
        kind="mysql",
        sqlalchemy="mysql+pymysql",
        django="mysql",
        initialize=pymysql.install_as_MySQLdb,
        scenarios=find_scenarios(sys.modules[__name__]),
    )
]
