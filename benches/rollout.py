"""The release checks: frames a second in a lane, and the check of a store with many live runs."""

import json
import sqlite3
import time
from contextlib import closing

FRAME_COUNT = 100_000
RUN_COUNT = 100_000
JOURNAL_RUN_COUNT = 500


class Screen:
    """A model with precomputed frames, so that its own cost is negligible."""

    frames = tuple("\n".join(f"{row * n:>8} {n:x} ".ljust(80, ".") for row in range(24)) for n in range(997))

    def __init__(self):
        self.count = 0

    def update(self, message):
        self.count += 1

    def view(self, width, height):
        return self.frames[self.count % 997]


def time_call(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def bench_lanes():
    from shadowcap.shadow import ShadowRunConfig, compare

    def send_ticks(session):
        for _ in range(FRAME_COUNT):
            session.tick()
            session.capture_frame()

    def send_keys(session):
        for number in range(FRAME_COUNT):
            session.send({"key": number})
            session.capture_frame()

    for scenario, description in (send_ticks, "a tick"), (send_keys, "a message"):
        result, seconds = time_call(compare, ShadowRunConfig("bench", description, 1), Screen, scenario)
        assert result.verdict == "MATCH" and result.frames_compared == FRAME_COUNT
        rate = 2 * FRAME_COUNT / seconds
        work = f"Shadow lane: {description} and an 80x24 frame, with evidence"
        yield work, f"{rate:,.0f} frames/s", "", "", "50,000 frames/s", rate >= 50_000


def create_workflows():
    from pydantic import BaseModel

    from shadowcap.definitions import Stage, Workflow

    class Order(BaseModel):
        sku: str
        quantity: int

    stages = [Stage(name, Order, Order) for name in ("reserve", "charge", "ship", "notify")]
    return Workflow("orders", stages[:3]), Workflow("orders", stages)


def populate_database(database, pinned):
    order = json.dumps({"sku": "tea", "quantity": 2})
    stages = ("reserve", "COMPLETED", order, order), ("charge", "RUNNING", order, None)
    ids = [f"run-{number}" for number in range(RUN_COUNT)]
    tables = {
        "workflow_runs (id PRIMARY KEY, workflow_id, version, status)": [
            (run, "orders", pinned.version, "RUNNING") for run in ids
        ],
        "workflow_stages (run_id, stage_id, status, config, output)": [
            (run, *stage) for run in ids for stage in stages
        ],
        "workflow_steps (run_id, stage_id, step_key)": [(run, "charge", "hold") for run in ids],
        "workflow_snapshots (workflow_id, version, snapshot)": [
            ("orders", pinned.version, json.dumps(pinned.snapshot))
        ],
    }
    for table, rows in tables.items():
        database.execute(f"CREATE TABLE {table}")
        database.executemany(f"INSERT INTO {table.split()[0]} VALUES ({','.join('?' * len(rows[0]))})", rows)
    database.commit()


def bench_sql_store():
    from shadowcap.definitions import SQLStore, shadow_versions

    pinned, candidate = create_workflows()
    with closing(sqlite3.connect("runs.db")) as database:
        populate_database(database, pinned)
    store = SQLStore("sqlite:///runs.db")
    report, seconds = time_call(shadow_versions, store, candidate, step_ledger=store)
    assert report.compatible and len(report.runs) == RUN_COUNT
    yield (
        f"Check {RUN_COUNT:,} live runs in SQLite, with steps",
        f"{seconds:.1f} s",
        "",
        "",
        "10 s",
        seconds < 10,
    )


def bench_journal_store():
    from shadowcap.definitions import JournalStore, shadow_versions

    (pinned, candidate), store = create_workflows(), JournalStore("runs")
    order = {"sku": "tea", "quantity": 2}
    for number in range(JOURNAL_RUN_COUNT):
        with store.run(pinned, f"run-{number}") as run:
            with run.stage("reserve", order) as stage, stage.step("hold"):
                stage.output = order
            run.suspend()
    report, seconds = time_call(shadow_versions, store, candidate, step_ledger=store)
    assert report.compatible and len(report.runs) == JOURNAL_RUN_COUNT
    seconds_per_run = seconds / JOURNAL_RUN_COUNT
    yield (
        "Check a live run in a journal store",
        f"{seconds_per_run * 1e6:.0f} µs",
        "",
        "",
        "100 µs",
        seconds_per_run < 10 / RUN_COUNT,
    )


BENCHMARKS = [bench_lanes, bench_sql_store, bench_journal_store]
