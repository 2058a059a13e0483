import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import shadowcap
from shadowcap._cli import shadowcap as cli
from shadowcap.definitions import DefinitionError, StoreError
from tests.definitions.support import MemoryStore, build_workflow, create_stage_record

ROOT = Path(__file__).parents[2]
STORE = MemoryStore().add(build_workflow("a b"), [create_stage_record("a")])
LONGER, SHORTER = [build_workflow("a b c")], build_workflow("a")
ANNOUNCED = []
announce = shadowcap.wrap(lambda news: ANNOUNCED.append(news), resource="chat", name="announce")


def run_command(*arguments):
    completed = CliRunner().invoke(
        cli, list(map(str, arguments)), standalone_mode=False, catch_exceptions=False
    )
    return completed.return_value


@pytest.fixture(autouse=True)
def register_team_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "team", sys.modules[__name__])
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("team:STORE --candidate team:LONGER --steps", 0),
        ("team:STORE --candidate team:SHORTER", 1),
        ("team:STORE --candidate team:SHORTER --run run-1", 1),
        ("team:STORE --candidate team:SHORTER --status FAILED", 0),
        ("team:STORE --candidate team:SHORTER --accept SNAPSHOT_DRIFT", 0),
        (". --candidate team:LONGER", 3),
        (". --candidate team:LONGER --allow-empty", 0),
    ],
)
def test_the_exit_code_and_the_evidence_agree(tmp_path, monkeypatch, arguments, status):
    monkeypatch.chdir(tmp_path)
    assert run_command("definitions", *arguments.split(), "--jsonl", "out.jsonl") == status
    assert run_command("scorecard", "out.jsonl", "--min-scenarios", "0") == status


def test_a_check_that_fails_leaves_no_earlier_pass(tmp_path):
    evidence = tmp_path / "out.jsonl"
    run_command("definitions", "team:STORE", "--candidate", "team:LONGER", "--jsonl", evidence)
    with pytest.raises(StoreError):
        run_command(
            "definitions", f"sqlite:///{tmp_path}/absent", "--candidate", "team:LONGER", "--jsonl", evidence
        )
    assert run_command("scorecard", evidence, "--min-scenarios", "0") == 3
    with pytest.raises(DefinitionError, match="cannot load team:ABSENT"):
        run_command("definitions", "team:STORE", "--candidate", "team:ABSENT")


def test_importing_a_candidate_makes_no_live_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "eager.py").write_text("import team\nteam.announce('imported')\nfrom team import LONGER")
    check = "definitions", "team:STORE", "--candidate", "eager:LONGER"
    with pytest.raises(DefinitionError, match="cannot load eager: MissingCall.*--start-up"):
        run_command(*check)
    assert not ANNOUNCED
    with shadowcap.record("start.scap"), shadowcap.scope("start-up", shared=True):
        announce("imported")
    assert run_command(*check, "--start-up", "start.scap") == 0 and ANNOUNCED == ["imported"]
    del sys.modules["eager"]


def test_the_demo_passes_one_change_and_stops_two():
    frame_writer = subprocess.check_output([sys.executable, ROOT / "examples/pipeline/demo.py"], text=True)
    assert re.findall("exit code (.*)", frame_writer) == ["0", "0", "1", "1", "0"]
    assert "STAGE_INSERTED_BEFORE_CURSOR: new stage check fraud" in frame_writer
    assert "STEP_KEY_CHANGED: stage charge does not reach its recorded step 'hold'" in frame_writer
    assert frame_writer.count("holding 333 cents") == 1 and "shipping, paid by hold-1" in frame_writer


def test_the_tutorial_prints_what_it_shows(run_python):
    blocks = re.findall(
        r"```(?:python|text)\n(.*?)```", (ROOT / "docs/definitions.md").read_text(), re.DOTALL
    )
    assert re.sub("sha256-[0-9a-f]+", "sha256-…", run_python(blocks[0]).stdout) == blocks[1]
