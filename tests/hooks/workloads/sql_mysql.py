from pymysql import cursors
from pymysql.constants import CLIENT

from tests.adapters.sql.driver_pymysql import connect_pymysql
from tests.support.databases import start_mariadb

start_services = start_mariadb


def exercise_pymysql(server):
    with (
        connect_pymysql(server, client_flag=CLIENT.MULTI_STATEMENTS) as connection,
        connection.cursor() as cursor,
    ):
        connection.select_db(db=server.database)
        connection.set_character_set("utf8mb4")
        connection.autocommit(True)
        connection.begin()
        cursor.execute("CREATE TEMPORARY TABLE items (id int)")
        cursor.executemany("INSERT INTO items (id) VALUES (%s)", args=[(1,), (2,), (3,)])
        cursor.executemany("UPDATE items SET id = id + %s", ((step,) for step in (1, 2)))
        connection.commit()
        cursor.execute(query="SELECT %s; SELECT 2", args=[1])
        seen = [cursor.fetchall(), cursor.nextset(), cursor.fetchall(), connection.show_warnings()]
        with connection.cursor(cursors.SSCursor) as unbuffered:
            unbuffered.execute("SELECT id FROM items")
            seen.append(unbuffered.fetchone())
        connection.ping()
        connection.rollback()
    return seen
