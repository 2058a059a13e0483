import json
import os
import pty
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from xml.etree import ElementTree

import pytest

import shadowcap
from shadowcap._codec.decoder import decode
from shadowcap._tools.application.worker_process import Build, replay_in_subprocess
from shadowcap._tools.verify import verify
from tests.support.commands import record_jobs, run_shadowcap

pytestmark = pytest.mark.usefixtures("in_app_directory")
VERIFY_ARGUMENTS = ("verify", "jobs.scap", "--app", "jobs")


@pytest.fixture(scope="module")
def app_directory(tmp_path_factory):
    app_directory = tmp_path_factory.mktemp("verify")
    record_jobs(app_directory, "for item in range(10): price(item)")
    statements = "asyncio.run(basket(1, 22, extra=5, gift=True)); audit(database); consumer.consume('hi')"
    record_jobs(
        app_directory, statements + "\nwith suppress(KeyError): order('tea')", "record('shapes.scap')"
    )
    record_jobs(app_directory, "price(1); audit(database, lock); crash()", "record('crashed.scap')")
    for rate in "35":
        record_jobs(app_directory, "for item in range(120): price(item)", "capture('captures')", RATE=rate)
    return app_directory


def get_verdicts(verification):
    return [result.verdict for result in verification.results]


def test_every_entry_point_signature_is_called_as_recorded():
    verification = verify("shapes.scap", app="jobs")
    assert [item.name for item in verification.results] == [
        "basket",
        "price",
        "price",
        "audit",
        "consume",
        "order",
    ]
    assert verification.passed, verification.causes
    assert all(result.fidelity.passed for result in verification.results)


def test_each_recorded_process_gets_its_own_start_up():
    progress_calls = []
    verification = verify(
        "captures", app="jobs", jobs=3, progress=lambda *counts: progress_calls.append(counts)
    )
    assert get_verdicts(verification) == ["passed"] * 240
    assert [item.run for item in verification.results] == [
        run.id for run in shadowcap.open_journal("captures").runs()
    ]
    assert progress_calls == [(finished_count, 240) for finished_count in range(241)]


def test_failures_are_grouped_by_cause_in_every_report(monkeypatch, tmp_path):
    monkeypatch.setenv("BUILD", "other-key other-total raise-8")
    result = run_shadowcap(
        *VERIFY_ARGUMENTS, "--jsonl", tmp_path / "found.jsonl", "--junit", tmp_path / "found.xml"
    )
    *runs, summary = map(json.loads, (tmp_path / "found.jsonl").read_text().splitlines())
    assert result.status == 1
    assert [(item["count"], item["cause"].partition(", at jobs.py:")[0]) for item in summary["causes"]] == [
        (5, "MissingCall: db.read was not recorded with these arguments: key"),
        (1, "OutcomeChanged: the outcome of price is not the recorded one: return.total"),
        (1, "OutcomeChanged: the outcome of price is not the recorded one: it raises ValueError"),
    ]
    assert [index for index, run in enumerate(runs) if run["verdict"] == "passed"] == [0, 2, 6]
    assert runs[1]["fidelity"]["dimensions"]["matching"]["status"] == "failed"
    assert "5 runs failed: MissingCall" in result.out
    assert f"shadowcap extract jobs.scap {runs[1]['run']} --app jobs" in result.out
    assert result.out.endswith("failed: 10 runs; 3 passed, 7 failed, 0 incomplete\n")
    assert "\x1b" not in result.out and "noise on stdout" not in result.out
    suite = ElementTree.parse(tmp_path / "found.xml").getroot()[0]
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("*/failure"))) == ("10", "7", 7)
    assert (tmp_path / "found.jsonl").stat().st_mode & 0o777 == 0o600


def test_run_that_hangs_exits_or_crashes_does_not_affect_other_runs(monkeypatch):
    monkeypatch.setenv("BUILD", "hang-0 exit-2 die-5 segfault-7")
    results = verify("jobs.scap", app="jobs", timeout=3).results
    assert {index: item.cause for index, item in enumerate(results) if item.verdict != "passed"} == {
        0: "price did not end within 3 s",
        2: "OutcomeChanged: the outcome of price is not the recorded one: it raises SystemExit",
        5: "price ended the process with exit code 0",
        7: "price ended the process with signal 11 (Segmentation fault)",
    }
    assert "in _inject_fault" in results[0].message and "in _inject_fault" in results[7].message


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_hung_worker_exits_with_its_parent(tmp_path, signal_number, status):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"connection = socket.create_connection({server.getsockname()})"
        (tmp_path / "hanging.py").write_text(f"from jobs import *\nwith shadowcap.bypass(): {connect}")
        command = [sys.executable, "-m", "shadowcap", "verify", "jobs.scap", "--app", "hanging"]
        command += ["--timeout", "3600"]
        with subprocess.Popen(
            command,
            env=os.environ | {"BUILD": "hang-0", "PYTHONPATH": str(tmp_path)},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        ) as parent:
            connection, _ = server.accept()
            parent.send_signal(signal_number)
    with connection:
        assert (connection.recv(1), parent.returncode) == (b"", status)


def test_blocked_connection_fails_the_run_even_if_the_error_is_caught(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("BUILD", "connect-9")
        monkeypatch.setenv("PORT", str(server.getsockname()[1]))
        verification = verify("jobs.scap", app="jobs")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert get_verdicts(verification) == ["passed"] * 9 + ["failed"]
    assert verification.causes[0].cause.startswith("LiveCallBlocked")


def test_unrecorded_call_from_a_startup_thread_is_blocked_and_does_not_pass(monkeypatch):
    monkeypatch.setenv("BUILD", "worker")
    verification = verify("jobs.scap", app="jobs")
    assert get_verdicts(verification) == ["passed"] * 3 + ["incomplete"] + ["passed"] * 6
    assert verification.causes[0].cause.startswith("outside any run: MissingCall: db.vacuum")


def test_ignore_rule_excludes_a_nondeterministic_field(monkeypatch):
    monkeypatch.setenv("BUILD", "noisy exit-handler")
    assert run_shadowcap(*VERIFY_ARGUMENTS).status == 1
    result = run_shadowcap(*VERIFY_ARGUMENTS, "--ignore", "return.build", "--jsonl", "-")
    assert (result.status, json.loads(result.out.splitlines()[-1])["passed"]) == (0, 10)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        ("new-start-up", "start-up: MissingCall: db.read was not recorded with these arguments"),
        ("broken", "start-up: RuntimeError: no settings"),
        ("exits-on-import", "start-up ended the process with exit code 4"),
    ],
)
def test_startup_failure_fails_every_run(monkeypatch, build, cause):
    monkeypatch.setenv("BUILD", build)
    (group,) = verify("jobs.scap", app="jobs").causes
    assert (group.verdict, len(group.results)) == ("failed", 10)
    assert group.cause.startswith(cause)


def test_incomplete_run_neither_passes_nor_fails():
    result = run_shadowcap("verify", "crashed.scap", "--app", "jobs", "--junit", "-")
    cases = ElementTree.fromstring(result.out).iter("testcase")
    assert result.status == 3
    assert [[item.tag for item in case] for case in cases][:3] == [[], ["error"], ["error"]]
    assert "context was not captured" in result.out


def test_capture_without_runs_does_not_pass(tmp_path):
    (tmp_path / "empty").mkdir()
    with shadowcap.record(tmp_path / "none.scap"):
        pass
    for name in ("empty", "none.scap"):
        result = run_shadowcap("verify", tmp_path / name, "--app", "jobs", "--junit", tmp_path / "found.xml")
        assert result.status == 3 and "has no runs" in result.out
        assert ElementTree.parse(tmp_path / "found.xml").find("*/*/error") is not None


def test_unreadable_file_makes_the_verdict_incomplete(tmp_path):
    shutil.copy("jobs.scap", tmp_path)
    (tmp_path / "other.scap").write_bytes(b"no journal")
    verification = verify(tmp_path, app="jobs")
    assert (get_verdicts(verification), verification.verdict) == (["passed"] * 10, "incomplete")
    assert "other.scap" in verification.problems[0]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["jobs.scap", "--app", "nothing.here"], "there is no module nothing.here"),
        (["jobs.scap", "--app", "jobs:app"], "the module jobs has no app"),
        (["jobs.scap", "--app", "src/jobs.py"], "write MODULE:OBJECT"),
        (["absent", "--app", "jobs"], "absent"),
        (["jobs.scap", "--app", "jobs", "--junit", "jobs.scap"], "jobs.scap ends in .scap"),
        (["jobs.scap", "--app", "jobs", "--jsonl", "absent/found"], "cannot write absent/found"),
        (["jobs.scap", "--app", "jobs", "--timeout", "nan"], "timeout"),
    ],
)
def test_invalid_usage_is_reported(arguments, expected_message):
    result = run_shadowcap("verify", *arguments)
    assert (result.status, result.out) == (2, "")
    assert expected_message in result.err


def test_a_terminal_gets_a_progress_bar():
    controller_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-m", "shadowcap", *VERIFY_ARGUMENTS]
    output = b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal_fd, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal_fd)
        with suppress(OSError), open(controller_fd, "rb", 0) as terminal:
            while chunk := terminal.read(4096):
                output += chunk
        assert process.stdout.read() == b"passed: 10 runs; 10 passed, 0 failed, 0 incomplete\n"
    assert b"10/10" in output


def test_dask_cluster_replays_the_shards(monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setenv("BUILD", "other-total die-119")
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "processes": False}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        verification = verify("captures", app="jobs", scheduler=cluster.scheduler_address)
        assert cluster.scheduler.n_tasks == 2
    assert [len(cause.results) for cause in verification.causes] == [2, 2]
    assert dict(verification.counts) == {"passed": 236, "failed": 4}


def test_a_builds_calls_and_outcome_can_be_observed(monkeypatch):
    monkeypatch.setenv("BUILD", "other-key")
    run_ids = [run.id for run in shadowcap.open_journal("jobs.scap").runs()][:2]
    same, changed = replay_in_subprocess(Build("jobs"), "jobs.scap", run_ids, observe=True)
    assert decode(same.outcome.packed) == {"total": 2, "build": False}
    assert changed.outcome.raised
    assert [(call.operation, decode(call.arguments)) for call in changed.calls][-1] == ("read", {"key": "1!"})


def test_uncaptured_value_makes_the_run_incomplete(tmp_path):
    (tmp_path / "locking.py").write_text(
        "import shadowcap, threading\n"
        "take = shadowcap.wrap(lambda value: None, name='take')\n"
        "job = shadowcap.entry('job')(lambda size: take('x' * size if size else threading.Lock()))\n"
        "twice = shadowcap.entry('twice')(lambda: [take('x' * 500), take('x' * 500)])"
    )
    app = runpy.run_path(tmp_path / "locking.py")
    with shadowcap.capture(tmp_path / "captures", policy=shadowcap.Policy(max_payload_size=400)):
        app["job"](0), app["job"](1), app["job"](500), app["twice"]()
    verification = verify(tmp_path / "captures", app="locking", app_dir=tmp_path)
    assert get_verdicts(verification) == ["incomplete", "passed", "incomplete", "incomplete"]
    assert len(verification.causes[0].results) == 2 and verification.causes[0].cause.endswith("400 bytes")


def test_runs_that_share_a_cache_pass_on_any_number_of_cores(tmp_path):
    (tmp_path / "caching.py").write_text(
        "import functools, shadowcap\n"
        "rate = functools.cache(shadowcap.wrap(lambda: 3, name='rate'))\n"
        "job = shadowcap.entry('job')(lambda count: count * rate())"
    )
    job = runpy.run_path(tmp_path / "caching.py")["job"]
    with shadowcap.capture(tmp_path / "captures"):
        list(map(job, range(102)))
    assert (
        get_verdicts(verify(tmp_path / "captures", app="caching", app_dir=tmp_path, jobs=2))
        == ["passed"] * 102
    )
