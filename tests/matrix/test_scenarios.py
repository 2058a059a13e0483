"""Recording changes no result and no telemetry, and every scenario replays with its services stopped."""

import json
import os
import subprocess
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import sqlalchemy

import shadowcap
from tests.conftest import ROOT
from tests.matrix.scenarios import SCENARIOS
from tests.matrix.services import start_services

pytestmark = pytest.mark.timeout(600)

REFUSED = {"sqlalchemy"} if sqlalchemy.__version__.startswith("1.") else set()
each_supported_scenario = pytest.mark.parametrize("name", sorted(SCENARIOS.keys() - REFUSED))


@pytest.fixture(scope="module", params=["absent", "before", "after"])
def reports(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)

    def run_scenarios(mode):
        command = [sys.executable, "-m", "tests.matrix.runner", mode, request.param, json.dumps(services)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        stderr[mode] = process.stderr
        return json.loads(process.stdout)

    stderr = {}
    with start_services() as services:
        by_mode = {mode: run_scenarios(mode) for mode in ("live", "record", "capture")}
    by_mode |= {mode: run_scenarios(mode) for mode in ("replay-record", "replay-capture")}
    return SimpleNamespace(by_mode=by_mode, order=request.param, directory=directory, stderr=stderr)


@each_supported_scenario
@pytest.mark.parametrize("mode", ["record", "capture"])
def test_recording_changes_neither_the_result_nor_the_telemetry(reports, mode, name):
    report = reports.by_mode[mode][name]
    assert "error" not in report, report["error"]
    assert report == reports.by_mode["live"][name]


@each_supported_scenario
@pytest.mark.parametrize("mode", ["replay-record", "replay-capture"])
def test_the_unchanged_program_replays_and_a_changed_one_fails(reports, mode, name):
    report = reports.by_mode[mode][name]
    assert "error" not in report, report["error"]
    assert report["result"] == reports.by_mode["live"][name]["result"]
    assert report["changed"]["error"].startswith("MissingCall")


def test_the_instrumentation_is_active_exactly_when_it_was_started(reports):
    for name in "requests", "redis":
        kinds = {line.split()[0] for line in reports.by_mode["capture"][name]["telemetry"]}
        expected = (
            {"breadcrumb", "span"} if entry_points(group="opentelemetry_instrumentor") else {"breadcrumb"}
        )
        assert kinds == (set() if reports.order == "absent" else expected)


def test_only_refused_libraries_are_logged_and_leave_runs_incomplete(reports):
    runs = shadowcap.open_journal(reports.directory / "captures").runs()
    assert {run.name for run in runs if not run.complete} == REFUSED
    assert reports.stderr["capture"].count("cannot hook") == len(REFUSED)
    assert "could not be installed" not in reports.stderr["capture"]
    for name in REFUSED:
        assert reports.by_mode["capture"][name] == reports.by_mode["live"][name]
        refusal = reports.by_mode["record"][name]["error"]
        assert f"sqlalchemy {sqlalchemy.__version__}" in refusal
        assert "sqlalchemy>=2.0" in refusal
