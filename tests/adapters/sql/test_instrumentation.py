"""The SQL hooks compose with Sentry's and OpenTelemetry's, whichever are installed first."""

import json
import subprocess
import sys

import pytest

from tests.adapters.sql.suite import ADDRESS_FIELDS
from tests.conftest import ROOT
from tests.support.databases import start_mariadb, start_postgres

ORDERS = ("before", "after")


def run_program(mode, order, directory, addresses):
    journal = directory / f"{order}.scap"
    command = [
        sys.executable,
        "-m",
        "tests.adapters.sql.instrumented_program",
        mode,
        order,
        journal,
        addresses,
    ]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("instrumented")
    with start_postgres() as postgres_server, start_mariadb() as mysql_server:
        servers = [
            {name: getattr(item, name) for name in ADDRESS_FIELDS} for item in (postgres_server, mysql_server)
        ]
        addresses = json.dumps([*servers, str(directory / "shop.db")])
        live = run_program("live", "before", directory, addresses)
        recorded = {order: run_program("record", order, directory, addresses) for order in ORDERS}
    return directory, addresses, live, recorded


@pytest.mark.parametrize("order", ORDERS)
def test_recording_changes_no_row_span_or_breadcrumb(recordings, order):
    _, _, live, recorded = recordings
    assert len({scope for scope, _ in live["spans"]}) == 6
    assert {"SELECT $1::int", "SELECT 5", "SELECT %s"} <= set(live["breadcrumbs"])
    assert recorded[order] == live


@pytest.mark.parametrize("order", ORDERS)
def test_an_instrumented_program_replays_with_the_servers_stopped(recordings, order):
    directory, addresses, live, _ = recordings
    replayed = run_program("replay", order, directory, addresses)
    assert (replayed["rows"], replayed["spans"]) == (live["rows"], live["spans"])
