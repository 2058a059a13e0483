"""Follows docs/tutorial.md, from requests in production to a verified fix."""

import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import zstandard

import shadowcap
from tests.support import databases
from tests.support.commands import run_shadowcap
from tests.support.orders import JWT_SECRET, start_dependencies, start_uvicorn

TUTORIAL = (Path(__file__).parent.parent / "docs" / "tutorial.md").read_text()
APP = ("--app", "production:app")


def test_a_failure_in_production_becomes_a_test(tmp_path):
    def run_python(*arguments, status=0):
        process = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == status, process.stdout + process.stderr
        return process.stdout

    def run_command(*arguments):
        with chdir(tmp_path):
            process = run_shadowcap(*arguments)
        assert process.status == 0, process.err
        return process.out

    def run_generated_tests():
        report = run_python("-m", "pytest", "-v", "-p", "no:cacheprovider", status=1)
        outcomes = dict(re.findall(r"::(\w+) (PASSED|FAILED|ERROR)", report))
        assert outcomes.pop("test_replays_as_recorded") == "PASSED", report
        return outcomes, report

    with (
        start_dependencies(tmp_path) as environment,
        start_uvicorn("production:app", tmp_path, environment, 2) as server,
    ):
        assert run_python("traffic.py", server.url) == "{200: 198, 500: 1}\n"
    # Every service has stopped, and a developer has none of production's secrets.
    environment = {name: value for name, value in environment.items() if name != "JWT_SECRET"}
    environment["DATABASE_URL"] = environment["DATABASE_URL"].replace(databases.PASSWORD, "dummy")
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    assert len(shadowcap.open_journal(tmp_path / "captures").parts()) == 2

    (failure,) = run_command("runs", "captures", "--errors").splitlines()
    assert failure.endswith("500      POST /orders  KeyError: 'card'")
    run_command("extract", "captures", failure.split()[0], *APP, "-o", "test_wallet.py")
    # Such tests add up, and then share one import of the application.
    success = run_command("runs", "captures", "--name", "GET *").split()[0]
    run_command("extract", "captures", success, *APP, "-o", "test_success.py")
    assert (tmp_path / "test_wallet.scap").stat().st_size < 10_000
    for journal in tmp_path.rglob("*.scap"):
        content = (
            zstandard.ZstdDecompressor().stream_reader(journal.read_bytes(), read_across_frames=True).read()
        )
        assert not re.search(f"{JWT_SECRET}|{databases.PASSWORD}|Bearer ey".encode(), content)

    outcomes, report = run_generated_tests()
    assert outcomes == {"test_reproduces_the_failure": "PASSED", "test_the_failure_is_fixed": "FAILED"}, (
        report
    )
    assert "KeyError: 'card'" in report
    verified = run_python("-m", "shadowcap", "verify", "captures", *APP)
    assert verified == "passed: 199 runs; 199 passed, 0 failed, 0 incomplete\n" and verified in TUTORIAL

    bug, fix = re.search(r"```diff\n-(.*)\n\+(.*)\n", TUTORIAL).groups()
    service = tmp_path / "orders.py"
    service.write_text(service.read_text().replace(bug, fix))
    outcomes, report = run_generated_tests()
    assert outcomes == {"test_reproduces_the_failure": "FAILED", "test_the_failure_is_fixed": "PASSED"}, (
        report
    )
    verified = run_python("-m", "shadowcap", "verify", "captures", *APP, status=1)
    assert failure.split()[0] in verified
    assert verified.partition("\n")[0].replace(databases.DATABASE, "orders") in TUTORIAL
    assert verified.endswith("failed: 199 runs; 198 passed, 1 failed, 0 incomplete\n")
    assert len(shadowcap.open_journal(tmp_path / "captures").parts()) == 2, "a replay was captured"
