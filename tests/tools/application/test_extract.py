import ast
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import shadowcap
from shadowcap.testing import RecordedRun
from tests.support.commands import record_jobs, run_shadowcap

pytestmark = pytest.mark.usefixtures("in_app_directory")
SPECIAL_TEXT = "'''\"\"\"\nraise SystemExit  # $run \\ \x00 \u2028 é"


@pytest.fixture(scope="module")
def app_directory(tmp_path_factory):
    app_directory = tmp_path_factory.mktemp("extract")
    statements = "for item in range(500): price(item)\n"
    statements += f"with suppress(KeyError): order({SPECIAL_TEXT!r})\ncrash()"
    record_jobs(app_directory, f"with suppress(KeyError): nested()\n{statements}", "capture('captures')")
    return app_directory


@pytest.fixture(scope="module")
def run_ids(app_directory):
    return {run.name: run.id for run in shadowcap.open_journal(app_directory / "captures").runs()}


def run_extract(run, *arguments):
    return run_shadowcap("extract", "captures", run, "--app", "jobs", *arguments)


def run_pytest(path, *arguments, build="", stdin_text=""):
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "-p", "no:cacheprovider", *arguments, path]
    environment = os.environ | {"BUILD": build, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, env=environment, input=stdin_text, capture_output=True, text=True)


def test_generated_tests_reproduce_the_failure_and_detect_the_fix(run_ids, tmp_path):
    assert run_extract(run_ids["order"], "-o", tmp_path / "new/test_order.py").status == 0
    assert [run.id for run in shadowcap.open_journal(tmp_path / "new/test_order.scap").runs()] == [
        run_ids["order"]
    ]

    before = run_pytest(tmp_path / "new", "--pdb", build="exit-handler", stdin_text="p len(name)\nc\n")
    assert "PASSED" in next(line for line in before.stdout.splitlines() if "::test_reproduces" in line)
    assert "1 failed, 1 passed" in before.stdout and "raise KeyError(name)" in before.stdout
    assert f"(Pdb) {len(SPECIAL_TEXT)}" in before.stdout

    after = run_pytest(tmp_path / "new", build="fixed")
    assert "PASSED" in next(line for line in after.stdout.splitlines() if "::test_the_failure_is" in line)
    assert "1 failed, 1 passed" in after.stdout


def test_recorded_text_is_only_a_literal_in_the_test_file(tmp_path, path):
    @shadowcap.entry(f"../{SPECIAL_TEXT}")
    def job():
        raise ValueError(SPECIAL_TEXT)

    with shadowcap.record(path), pytest.raises(ValueError):
        job()
    run = next(shadowcap.open_journal(path).runs())
    result = run_shadowcap("extract", path, run.id, "--app", "jobs", "-o", tmp_path / "out")
    (test_file,) = (tmp_path / "out").glob("*.py")
    nodes = list(ast.walk(ast.parse(test_file.read_text())))
    assert result.status == 0 and test_file.stem.isidentifier()
    assert not any(isinstance(node, ast.Raise) for node in nodes)
    assert any(isinstance(node, ast.Constant) and SPECIAL_TEXT in str(node.value) for node in nodes)


@pytest.mark.parametrize("name", ["test_order.py", "test_order.scap"])
def test_existing_files_are_replaced_only_with_overwrite(run_ids, tmp_path, name):
    (tmp_path / name).write_bytes(b"mine")
    result = run_extract(run_ids["order"], "-o", tmp_path / "test_order.py")
    assert result.status == 2 and "--overwrite" in result.err
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"mine"]
    assert run_extract(run_ids["order"], "-o", tmp_path / "test_order.py", "--overwrite").status == 0
    assert (tmp_path / name).read_bytes() != b"mine"


def test_unknown_run_is_rejected_and_incomplete_run_is_reported(run_ids, tmp_path):
    assert run_extract("nothing-7", "-o", tmp_path).status == 2
    assert not list(tmp_path.iterdir())
    result = run_extract(run_ids["crash"], "-o", tmp_path)
    assert result.status == 3 and "incomplete" in result.err


@pytest.fixture
def failed_run(run_ids, monkeypatch, request):
    """A RecordedRun of the failed run. A test appends flags to `build` to change the application."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("atexit.register", lambda function: function)
    with RecordedRun("captures", run_ids[getattr(request, "param", "order")], app="jobs") as run:
        run.build = importlib.import_module("jobs").BUILD
        yield run
    del sys.modules["jobs"]


@pytest.mark.parametrize(
    "defect",
    [
        "no-mail",
        "other-write",
        "no-commit",
        "still-rolls-back",
        "commits-the-draft",
        "commits-early",
        "new-call",
    ],
)
def test_a_fix_may_change_only_the_last_rollback(failed_run, defect):
    failed_run.build.append("fixed")
    with failed_run.replay_fixed():
        assert failed_run.invoke().result == "ordered"
    failed_run.build.append(defect)
    with pytest.raises(shadowcap.ReplayError), failed_run.replay_fixed():
        failed_run.invoke()


@pytest.mark.parametrize("failed_run", ["nested"], indirect=True)
def test_a_fix_releases_the_savepoint_that_the_failure_rolled_back_to(failed_run):
    with failed_run.replay_fixed():
        assert isinstance(failed_run.invoke().error, KeyError)
    failed_run.build.append("swallowed")
    with pytest.raises(shadowcap.UnusedCalls, match="still rolls back"), failed_run.replay_fixed():
        failed_run.invoke()
    failed_run.build.append("fixed")
    with failed_run.replay_fixed():
        assert not failed_run.invoke().failed


def test_provide_and_skip_allow_further_changes(failed_run):
    failed_run.build += ["fixed", "no-mail", "new-call", "still-rolls-back"]
    with failed_run.replay_fixed():
        failed_run.skip("mail", "send")
        failed_run.provide("db", "read", 3, arguments={"key": "stock"})
        failed_run.skip("db", "rollback", times=2)
        failed_run.provide("db", "rollback", times=2)
        assert failed_run.invoke().result == "ordered"


def test_live_calls_are_blocked_between_runs(failed_run):
    with pytest.raises(shadowcap.ReplayError):
        sys.modules["jobs"].database.vacuum()
    with failed_run.replay():
        assert isinstance(failed_run.invoke().error, KeyError)
    with pytest.raises(shadowcap.ShadowcapError, match="inside"):
        failed_run.invoke()
    assert not Path("live.log").exists()
