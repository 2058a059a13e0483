import asyncio
import io
import sys

import asyncpg
import uvloop

import shadowcap
from tests.adapters.sql.asyncpg_scenarios import SCENARIOS, pool_serves_tasks
from tests.adapters.sql.live_comparison import compare_with_live_run
from tests.adapters.sql.suite import Driver, find_scenarios, scenario
from tests.support.databases import start_postgres
from tests.support.scenarios import call_scenario


class BlockingConnection:
    """The subset of DB-API that the shared scenarios need to create their tables."""

    def __init__(self, address):
        self._runner = asyncio.Runner()
        self._connection = self._runner.run(asyncpg.connect(address.url))

    def _number_placeholders(self, sql):
        return sql % tuple(f"${n + 1}" for n in range(sql.count("%s")))

    def cursor(self):
        return self

    def execute(self, sql, values=()):
        self._runner.run(self._connection.execute(self._number_placeholders(sql), *values))

    def executemany(self, sql, rows):
        self._runner.run(self._connection.executemany(self._number_placeholders(sql), rows))

    def commit(self):
        pass

    def close(self):
        self._runner.run(self._connection.close())
        self._runner.close()


def run_on_connection(db, run_queries):
    async def connect_and_run():
        connection = await asyncpg.connect(db.address.url)
        try:
            return await run_queries(connection)
        finally:
            await connection.close()

    return asyncio.run(connect_and_run())


@scenario(changes=["value", "type", "text", "row", "record", "limit", "range", "swapped", "no commit"])
def every_sent_value_is_in_the_key(db):
    def select_value(change, changed, default):
        return changed if db.change == change else default

    async def run_queries(connection):
        await connection.execute("CREATE TEMP TABLE items (id int, span int4range)")
        await (transaction := connection.transaction()).start()
        for number in select_value("swapped", [2, 1], [1, 2]):
            await connection.execute(
                "INSERT INTO items VALUES ($1, $2)", number, asyncpg.Range(1, select_value("range", 3, 2))
            )
        await connection.executemany(
            "INSERT INTO items (id) VALUES ($1)", [(3,), (select_value("row", 5, 4),)]
        )
        await connection.copy_records_to_table("items", records=[(select_value("record", 7, 6), None)])
        await select_value("no commit", transaction.rollback, transaction.commit)()
        query = f"SELECT id FROM items WHERE id > $1 {select_value('text', 'LIMIT 9', '')}"
        return await select_value("limit", connection.fetchrow, connection.fetch)(
            query, select_value("value", 1, select_value("type", False, 0))
        )

    return run_on_connection(db, run_queries)


@scenario()
def secrets_of_any_type_are_redacted_and_still_decode(db):
    async def run_queries(connection):
        await connection.execute(
            "CREATE TEMP TABLE shapes (id int, password text UNIQUE, api_key uuid DEFAULT gen_random_uuid(), "
            "api_token text[], secret jsonb, pin_token int, has_password bool, doc jsonb)"
        )
        values = [1, "hush1", ["hush2"], '{"a": "hush3"}', 4711, True, '{"password": "hush4"}']
        await connection.execute("INSERT INTO shapes VALUES ($1, $2, DEFAULT, $3, $4, $5, $6, $7)", *values)
        await connection.copy_records_to_table("shapes", records=[(2, "hush5")], columns=["id", "password"])
        await connection.copy_to_table("shapes", source=memoryview(b"3\thush6\n"), columns=["id", "password"])
        await connection.copy_from_query("SELECT id, password FROM shapes", output=io.BytesIO())
        for failing in (
            "INSERT INTO shapes (password) VALUES ('hush1')",
            "SELEKT 1 WHERE password = 'hush7'",
        ):
            try:
                await connection.fetch(failing)
            except asyncpg.PostgresError as error:
                values.append(error.sqlstate)
        row = await connection.fetchrow("SELECT * FROM shapes")
        assert len(row["api_token"]) == 1 and row["has_password"] is True
        return list(map(type, row)), values[-2:]

    return run_on_connection(db, run_queries)


@scenario()
def a_pool_changes_size(db):
    return [
        call_scenario(pool_serves_tasks, db.address.url, size, 2)
        for size in ((5, 2) if db.replay else (2, 5))
    ]


async def _query_array_and_range(pool):
    async with pool.acquire() as connection:
        statement = await connection.prepare("SELECT ARRAY[$1::int], int4range(1, 3)")
        return (
            await statement.fetch(1),
            await connection.fetch(statement.get_query(), 2),
            statement.get_attributes(),
        )


def _create_warm_pool(db):
    async def create_pool():
        return await asyncpg.create_pool(db.address.url, min_size=2, max_size=2)

    runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
    pool = runner.run(create_pool())
    runner.run(_query_array_and_range(pool))
    return runner, pool


@scenario(setup=_create_warm_pool)
def a_warm_pool_under_uvloop_replays_on_a_cold_one(db):
    async def query_cold_pool():
        async with asyncpg.create_pool(db.address.url, min_size=5) as pool:
            return await _query_array_and_range(pool)

    if db.replay:
        return asyncio.run(query_cold_pool())
    runner, pool = db.setup_result
    with runner:
        observed = runner.run(_query_array_and_range(pool))
        runner.run(pool.close())
    return observed


@scenario(changes=["column"])
def a_record_is_the_outcome_of_a_run(db):
    @shadowcap.entry("find")
    def find_row():
        query = "SELECT gen_random_uuid() AS id, 'hush' AS password, ROW(1, 2) AS pair"
        row = run_on_connection(db, lambda connection: connection.fetchrow(query))
        return row["id"] if db.change else row

    return find_row()["id"]


@scenario()
def a_fix_adds_a_query(db):
    async def run_queries(connection):
        if db.replay:
            db.replay.provide(db.resource, "execute", [{"id": 7}])
            assert await connection.fetchval("SELECT id FROM forgotten WHERE name = $1", "a") == 7

    run_on_connection(db, run_queries)


DRIVERS = [
    Driver(
        "asyncpg",
        "asyncpg",
        start_postgres,
        BlockingConnection,
        kind="postgresql",
        sqlalchemy_async="postgresql+asyncpg",
        scenarios=[*find_scenarios(sys.modules[__name__]), *map(compare_with_live_run, SCENARIOS)],
        excluded=("scenarios_dbapi", "scenarios_compliance"),
    )
]
