import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from shadowcap._cli import shadowcap as cli
from shadowcap.shadow import ShadowError, compare
from tests.shadow.models import Counter, run_counting_scenario
from tests.shadow.test_scorecard import write_benchmark_file

ROOT = Path(__file__).parents[2]


def run_scorecard(*arguments):
    result = CliRunner().invoke(
        cli, ["scorecard", *map(str, arguments)], standalone_mode=False, catch_exceptions=False
    )
    return result.return_value, result.output


def test_the_scorecard_gates_on_benchmarks_and_writes_markdown(config, tmp_path):
    evidence, summary = compare(config, Counter, run_counting_scenario).evidence_path, tmp_path / "summary.md"
    now = "--benchmark", write_benchmark_file(tmp_path / "now.json", {"a.py::test_draw[n=1]": 1.2})
    before = (
        "--benchmark-baseline",
        write_benchmark_file(tmp_path / "before.json", {"a.py::test_draw[n=1]": 1.0}),
    )
    assert run_scorecard(evidence, *now, *before, "--markdown", summary)[0] == 1
    assert run_scorecard(evidence, *now, *before, "--tolerance", "0.25", "--markdown", summary)[0] == 0
    assert re.findall("^## (.*)", summary.read_text(), re.MULTILINE) == ["Rollout: NO_GO", "Rollout: GO"]
    assert run_scorecard(evidence, *now, "--budget", "test_draw[n=1]=1")[0] == 1
    assert (
        run_scorecard(evidence, "--budget", "test_draw=1")[0]
        == run_scorecard(evidence, "--require-benchmark")[0]
        == 3
    )
    assert run_scorecard()[0] == 3
    with pytest.raises(ShadowError, match="cannot read"):
        run_scorecard(tmp_path / "absent.jsonl")


def test_the_demo_passes_one_rewrite_and_stops_the_other():
    output = subprocess.check_output([sys.executable, ROOT / "examples/rollout/demo.py"], text=True)
    assert re.findall("exit code (.*)", output) == ["0", "0", "0", "1", "1"]
    assert re.findall("^[A-Z_]{2,}", output, re.MULTILINE) == ["MATCH", "MATCH", "GO", "DIVERGED", "NO_GO"]
    assert "outcome return.tax   baseline 190   candidate 189" in output


def test_the_tutorial_prints_what_it_shows(run_python):
    blocks = re.findall(r"```(?:python|text)\n(.*?)```", (ROOT / "docs/rollouts.md").read_text(), re.DOTALL)
    assert run_python(blocks[0]).stdout == blocks[1]
