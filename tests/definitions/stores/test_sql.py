import uuid

import pytest
import sqlalchemy as sql
from sqlalchemy.dialects.postgresql import JSONB

from shadowcap.definitions import RunsTable, SQLStore, StagesTable, StoreError, shadow_runs, shadow_versions
from tests.definitions.support import Order, OrderWithRegion, Receipt, build_workflow, get_finding_codes
from tests.support.databases import PASSWORD, start_postgres

JSON = sql.JSON().with_variant(JSONB(), "postgresql")
PINNED = build_workflow("a b c", a={"config": Order, "output": Receipt})


@pytest.fixture(scope="module")
def postgres_url():
    with start_postgres() as server:
        yield server.url.replace("postgresql", "postgresql+psycopg")


class Database:
    def __init__(self, url):
        self.url, self.engine, self.metadata = url, sql.create_engine(url), sql.MetaData()

    def create_table(self, name, rows, **types):
        columns = (sql.Column(column, types.get(column, sql.Text)) for column in rows[0])
        table = sql.Table(name, self.metadata, *columns)
        with self.engine.begin() as connection:
            table.create(connection)
            connection.execute(table.insert(), rows)

    def insert_runs(self, statuses):
        """Each run has completed stage a, and is in stage b."""
        identity = {"workflow_id": "orders", "version": PINNED.version}
        a = {"stage_id": "a", "status": "completed", "config": {"sku": "tea"}, "output": {"cents": 5}}
        b = {"stage_id": "b", "status": "running", "config": None, "output": None}
        self.create_table("workflow_snapshots", [identity | {"snapshot": PINNED.snapshot}], snapshot=JSON)
        self.create_table(
            "workflow_runs", [identity | {"id": run, "status": status} for run, status in statuses.items()]
        )
        stages = [stage | {"run_id": run} for stage in (a, b) for run in statuses]
        self.create_table("workflow_stages", stages, config=JSON, output=JSON)
        self.create_table(
            "workflow_steps", [{"run_id": run, "stage_id": "b", "step_key": "pay"} for run in statuses]
        )


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    database = Database(
        f"sqlite:///{tmp_path}/my #1.db" if is_sqlite else request.getfixturevalue("postgres_url")
    )
    yield database
    database.metadata.drop_all(database.engine)
    database.engine.dispose()


def test_it_reads_the_default_tables(database):
    special_id = "o'brien); -- 100% :x %(y)s \\ é"
    database.insert_runs({special_id: "running", "two": "Suspended", "done": "COMPLETED"})
    store, candidate = (
        SQLStore(database.url),
        build_workflow("a c", a={"config": OrderWithRegion, "output": Receipt}),
    )
    assert shadow_versions(
        store, build_workflow("a b x c", a={"config": Order, "output": Receipt})
    ).compatible
    report = shadow_versions(store, candidate, step_ledger=store)
    assert report == shadow_runs(store, candidate, [special_id, "two"], store)
    assert report.versions[0].counts == {"RUNNING": 1, "SUSPENDED": 1}
    assert get_finding_codes(report.runs[0]) == [
        "CONFIG_REJECTED a",
        "STAGE_REMOVED b",
        "STEP_LEDGER_ORPHANED b",
    ]
    assert (report.runs[0].cursor, report.runs[0].recorded_steps) == (1, {"b": ["pay"]})
    with pytest.raises(StoreError, match="no run 'three'"):
        shadow_runs(store, candidate, ["two", "three"])


def test_it_reads_custom_table_names_and_column_types(database):
    job, waiting = uuid.uuid4(), uuid.uuid4()
    identity = {"workflow_id": "orders", "version": PINNED.version}
    database.create_table("workflow_snapshots", [identity | {"snapshot": PINNED.snapshot}], snapshot=JSON)
    jobs = [{"pk": job, "state": "busy", "order": None}, {"pk": waiting, "state": "busy", "order": {"a": {}}}]
    database.create_table(
        "Jobs", [identity | item for item in jobs], pk=sql.Uuid, state=sql.Enum("busy", name="s"), order=JSON
    )
    tasks = [{"job": job, "stage_id": "a", "status": 2, "group": 1, "output": None}]
    database.create_table("tasks", tasks, job=sql.Uuid, status=sql.Integer, group=sql.Integer)
    store = SQLStore(
        database.engine,
        runs=RunsTable("Jobs", id="pk", status="state", config="order"),
        stages=StagesTable("tasks", run_id="job", group="group", config=None, first_number=1),
        statuses={"busy": "RUNNING", 2: "COMPLETED"},
    )
    runs = {uuid.UUID(run.run_id): run for run in shadow_versions(store, PINNED).runs}
    assert (runs[job].cursor, get_finding_codes(runs[job])) == (0, ["OUTPUT_REJECTED a"])
    assert (runs[waiting].cursor, get_finding_codes(runs[waiting])) == (None, ["CONFIG_REJECTED a"])
    assert shadow_runs(store, PINNED, [runs[job].run_id]).runs == (runs[job],)


def test_the_number_of_queries_does_not_grow_and_each_only_reads(database):
    live = [f"run-{number}" for number in range(2100)]
    database.insert_runs({"alone": "FAILED"} | dict.fromkeys(live, "RUNNING"))
    store, statements = SQLStore(database.engine), []

    def count_statements(check, *args, **options):
        statements.clear()
        return len(check(store, build_workflow("a b"), *args, step_ledger=store, **options).runs), len(
            statements
        )

    sql.event.listen(database.engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    assert count_statements(shadow_runs, ["alone"]) == (1, 3)
    assert count_statements(shadow_runs, live) == (2100, 3)
    assert count_statements(shadow_versions, statuses=["FAILED"]) == (1, 4)
    assert count_statements(shadow_versions) == (2100, 4)
    assert all(statement.startswith("SELECT") for statement in statements)


def test_a_run_that_changes_its_status_during_the_check_is_not_missed(database):
    database.insert_runs({"one": "PENDING"})
    runs = SQLStore(database.url).runs_with_statuses(["PENDING", "RUNNING"])
    with database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE workflow_runs SET status = 'RUNNING'")
    assert [run.status for run in runs] == ["RUNNING"]


def test_an_unknown_status_table_or_column_is_an_error(database):
    database.insert_runs({"one": "waiting"})
    with pytest.raises(StoreError, match="has the status 'waiting'"):
        shadow_versions(SQLStore(database.url), PINNED)
    for wrong in {"runs": RunsTable("absent")}, {"stages": StagesTable(output="Absent")}:
        with pytest.raises(StoreError, match="(?i)cannot read the store .*absent") as raised:
            shadow_versions(SQLStore(database.url, statuses={"waiting": "PENDING"}, **wrong), PINNED)
        assert PASSWORD not in str(raised.value)


def test_a_missing_database_is_an_error_and_is_not_created(tmp_path, postgres_url):
    wrong_password = postgres_url.replace(PASSWORD, "hunter2")
    for url in f"sqlite:///{tmp_path}/absent.db", wrong_password, "nosuch://u:hunter2@host/db":
        with pytest.raises(StoreError) as raised:
            shadow_versions(SQLStore(url), PINNED)
        assert "hunter2" not in str(raised.value)
    assert not list(tmp_path.iterdir())
