"""A wrapper installed before the session, and one installed after it, each run exactly once per call."""

import json
import subprocess
import sys
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import pytest

from tests.conftest import ROOT

WORKLOADS = sorted(path.stem for path in Path(__file__).with_name("workloads").glob("*.py"))


@cache
def run_harness(*arguments):
    command = [sys.executable, "-m", "tests.hooks.harness", *arguments]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def is_excepted(name, rule, reports):
    exceptions = (item for report in reports for item in report["exceptions"].items())
    return any(fnmatchcase(name, pattern) and rule == allowed for pattern, (allowed, _) in exceptions)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_each_hook_calls_the_original_once_with_the_same_arguments(workload):
    report = run_harness(workload)
    reports = [report, run_harness("concurrency")]  # every workload uses tasks or threads
    violations = [
        f"{name}: {message}"
        for name, rule, message in report["violations"]
        if not (rule == "arguments" and is_excepted(name, rule, reports))
    ]
    assert report["reached"]
    assert not violations, "\n".join(violations)


@pytest.mark.timeout(600)
def test_the_workloads_reach_every_patched_function():
    inventory, reports = run_harness(), [run_harness(workload) for workload in WORKLOADS]
    reached = {name for report in reports for name in report["reached"]}
    unreached = [
        name
        for name in inventory["hooks"]
        if name not in reached and not is_excepted(name, "unreached", reports)
    ]
    assert inventory["skipped"] == {}
    assert len(inventory["hooks"]) > 100
    assert not unreached, "\n".join(unreached)
