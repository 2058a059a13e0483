import json
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

import shadowcap
from shadowcap._cli import shadowcap as cli
from shadowcap.shadow import Build, RolloutScorecard, ShadowError, compare_traffic
from tests.shadow import traffic_app as app


def create_build(directory, name):
    (directory / name).mkdir()
    shutil.copy(app.__file__, directory / name / "app.py")
    return Build("app", str(directory / name))


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    directory = tmp_path_factory.mktemp("traffic")
    with shadowcap.record(directory / "runs.scap"):
        for entry in (
            app.steady,
            app.noisy,
            app.other_result,
            app.other_call,
            app.other_trace,
            app.dropped_noise,
        ):
            entry()
        for entry in app.all_noise, app.not_data, app.changed_since_recording, app.dropped_call, app.crashing:
            entry()
        app.reordered()
        app.small_sets()
        app.dropped_trace()
        app.broken_in_both()
        with pytest.raises(PermissionError):
            app.always_refusing()
        app.own_rule(0)
        app.own_rule(5)
        app.shuffled(False)
        app.shuffled(True)
    builds = create_build(directory, "deployed"), create_build(directory, "changed")
    return compare_traffic(
        directory / "runs.scap", *builds, evidence=directory / "out.jsonl"
    ), directory / "out.jsonl"


@pytest.mark.parametrize(
    ("name", "verdict", "cause"),
    [
        ("steady", "MATCH", ""),
        ("noisy", "MATCH", ""),
        ("small_sets", "MATCH", ""),
        ("other_result", "DIVERGED", "outcome return.cents differs"),
        ("other_call", "DIVERGED", "MissingCall: ledger.post"),
        ("other_trace", "DIVERGED", "MissingCall: ledger.post"),
        ("dropped_trace", "DIVERGED", "ledger.post trace differs"),
        ("dropped_call", "DIVERGED", "ledger.read was recorded and not made"),
        ("dropped_noise", "DIVERGED", "outcome return.worker differs"),
        ("reordered", "DIVERGED", "outcome return (order) differs"),
        ("crashing", "DIVERGED", "exit code 7"),
        ("always_refusing", "MATCH", ""),
        ("broken_in_both", "UNDECIDED", "succeeded when recorded, and the baseline raises FileNotFoundError"),
        ("all_noise", "UNDECIDED", "all of return varies by itself"),
        ("not_data", "UNDECIDED", "return.lock is object"),
        ("changed_since_recording", "UNDECIDED", "the baseline does not replay it"),
    ],
)
def test_only_changes_in_the_candidate_diverge(compared, name, verdict, cause):
    (run,) = (run for run in compared[0].runs if run.name == name)
    assert run.verdict == verdict and cause in run.cause, run


def test_a_list_in_a_varying_order_must_keep_its_items(compared):
    assert [run.verdict for run in compared[0].runs if run.name == "shuffled"] == ["MATCH", "DIVERGED"]


def test_the_ignore_rule_of_an_entry_point_applies(compared):
    causes = [run.cause for run in compared[0].runs if run.name == "own_rule"]
    assert causes == ["", "outcome return.cents differs"]


def test_noise_is_reported(compared):
    assert {(noise.frame, noise.path) for noise in compared[0].noise if noise.name == "noisy"} == {
        ("ledger.post", "trace"),
        ("ledger.read", "trace"),
        ("outcome", "return[*].worker"),
    }
    assert "outcome return.cents   baseline 5   candidate 6" in str(compared[0])


def test_the_evidence_has_no_secret_and_gives_the_scorecard_the_same_reasons(compared):
    result, evidence = compared
    assert "hunter" not in str(result) + evidence.read_text()
    from_result, from_file = RolloutScorecard(), RolloutScorecard()
    from_result.add_shadow_result(result)
    from_file.add_evidence(evidence)
    assert from_file.evaluate() == "NO_GO" and from_file.reasons == from_result.reasons


WEB = """
import json, os, sys, urllib.request
from shadowcap.adapters.wsgi import ShadowcapMiddleware

@ShadowcapMiddleware
def app(environ, start_response):
    with urllib.request.urlopen(f"http://127.0.0.1:PORT/?from={os.getpid()}") as answer:
        body = {"upstream": answer.status, "worker": os.getpid(), "python": os.environ.get("WHICH_PYTHON")}
    start_response("200 OK", [("Content-Type", "application/json"), ("X-Request-Id", str(os.getpid()))])
    return [json.dumps(body).encode()]
"""
SERVE = """
    import shadowcap, web, werkzeug.test
    with shadowcap.capture("captures", policy=shadowcap.Policy(sample_rate=1.0)):
        assert werkzeug.test.Client(web.app).get("/quote", buffered=True).json["upstream"] == 200
"""


def run_command(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), standalone_mode=False, catch_exceptions=False)
    return result.return_value, result.output


def test_the_command_compares_captured_requests_with_the_service_stopped(tmp_path, run_python, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = [sys.executable, "-um", "http.server", "0", "--bind", "127.0.0.1"]
    with subprocess.Popen(server, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as upstream:
        try:
            (tmp_path / "web.py").write_text(WEB.replace("PORT", upstream.stdout.readline().split()[5]))
            run_python(SERVE)
        finally:
            upstream.kill()
    other = tmp_path / "other-python"
    other.write_text(f'#!/bin/sh\nWHICH_PYTHON=other exec "{sys.executable}" "$@"\n')
    other.chmod(0o700)
    shadow = "shadow", "captures", "--baseline", "web:app", "--candidate", "web:app", "--jsonl", "out.jsonl"

    status, output = run_command(*shadow, "--candidate-python", other)
    assert status == 1 and "return.body.python   baseline None   candidate 'other'" in output, output
    assert "query.from" in output and "outcome return.body.worker" in output

    status, output = run_command(*shadow, "--ignore", "query.from")
    assert (status, output.splitlines()[-1]) == (0, "MATCH: 1 run; 1 match, 0 undecided, 0 diverged")
    assert run_command("scorecard", "out.jsonl") == (
        3,
        "INCONCLUSIVE\n  shadow traffic: the candidate was the baseline itself\n",
    )

    assert run_command("verify", "captures", "--app", "web:app", "--jsonl", "verify.jsonl")[0] == 1
    status, output = run_command("scorecard", "verify.jsonl")
    assert status == 1 and "verify of web:app: 1 of 1 runs failed" in output
    summary = json.loads((tmp_path / "verify.jsonl").read_text().splitlines()[-1])
    for verdict, expected in ("passed", "GO"), ("incomplete", "INCONCLUSIVE"):
        card = RolloutScorecard(0)
        card.add_verify_result(summary | {"failed": 0, "verdict": verdict, verdict: 1})
        assert card.evaluate() == expected


def test_no_runs_is_no_match(path, tmp_path):
    assert compare_traffic(tmp_path, "old:app", "new:app").verdict == "UNDECIDED"
    with shadowcap.record(path):
        pass
    assert compare_traffic(path, "old:app", "new:app").verdict == "UNDECIDED"


def test_a_directory_without_the_build_does_not_fall_back_on_an_installed_one(path, tmp_path):
    with pytest.raises(ShadowError, match="no module json in"):
        compare_traffic(path, Build("json.tool:main", str(tmp_path)), "json.tool:main")
