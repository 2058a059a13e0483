import collections
import json
import math
import os
import signal
from datetime import UTC, datetime, timedelta
from functools import partial

import attrs
import pytest

from shadowcap.definitions import shadow_versions
from shadowcap.shadow import BenchmarkGate, RolloutScorecard, RolloutVerdict, ShadowError, compare
from tests.definitions.support import MemoryStore, build_workflow, create_stage_record
from tests.shadow.models import CappedCounter, Counter, run_counting_scenario

GO, NO_GO, INCONCLUSIVE = RolloutVerdict.GO, RolloutVerdict.NO_GO, RolloutVerdict.INCONCLUSIVE
DAY = timedelta(days=1)


@pytest.fixture
def shadow(config):
    def run(candidate=Counter, scenario=run_counting_scenario, **changes):
        return compare(attrs.evolve(config, **changes), Counter, scenario, candidate)

    return run


def create_scorecard(*results, **settings):
    card = RolloutScorecard(**settings)
    for result in results:
        card.add_shadow_result(result)
    return card


def load_scorecard(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content)
    card = RolloutScorecard(**settings)
    card.add_evidence(path)
    return card


def test_go_needs_enough_distinct_scenarios(shadow):
    repeats = create_scorecard(shadow(), shadow(), shadow(seed=2), min_shadow_scenarios=2)
    assert (repeats.evaluate(), repeats.reasons) == (
        INCONCLUSIVE,
        ["distinct shadow scenarios: 1, of the 2 needed"],
    )
    assert create_scorecard(shadow(), shadow(scenario_name="other"), min_shadow_scenarios=2).evaluate() is GO
    assert create_scorecard(min_shadow_scenarios=0).evaluate() is INCONCLUSIVE


def test_a_proven_failure_outweighs_missing_evidence(shadow):
    card = create_scorecard(shadow(CappedCounter), min_shadow_scenarios=5, require_benchmark_pass=True)
    assert card.evaluate() is NO_GO
    assert "frame 2, line 2, column 7: 'count 3' became 'count 2'" in card.reasons[0]


def test_the_ratio_holds_for_each_result_and_never_excuses_a_crash(shadow):
    half = shadow(CappedCounter)
    assert create_scorecard(half, min_match_ratio=0.5).evaluate() is GO
    assert create_scorecard(half, *[shadow()] * 50, min_match_ratio=0.51).evaluate() is NO_GO
    crashed = shadow(scenario=lambda session: (run_counting_scenario(session), 1 / 0))
    assert crashed.match_ratio == 1 and create_scorecard(crashed, min_match_ratio=0).evaluate() is NO_GO


@pytest.mark.parametrize("wrong", [math.nan, 99, -1])
def test_a_ratio_that_is_no_fraction_is_refused(wrong):
    with pytest.raises(ShadowError, match="min_match_ratio"):
        RolloutScorecard(1, wrong)


@pytest.mark.parametrize(
    ("measured", "limits", "verdict"),
    [
        ({"draw": 2}, {"budgets": {"draw": 2}}, GO),
        ({"draw": 2.01}, {"budgets": {"draw": 2}}, NO_GO),
        ({"draw": math.inf}, {"budgets": {"draw": 2}}, NO_GO),
        ({"draw": 0.84}, {"baseline": {"draw": 0.7}, "tolerance": 0.2}, GO),
        ({"draw": 0.85}, {"baseline": {"draw": 0.7}, "tolerance": 0.2}, NO_GO),
        ({"draw": math.nan}, {"budgets": {"draw": 2}}, INCONCLUSIVE),
        ({"draw": -1}, {"budgets": {"draw": 2}}, INCONCLUSIVE),
        ({"draw": 1}, {"baseline": {"draw": math.nan}}, INCONCLUSIVE),
        ({"draw": 1}, {"baseline": {"draw": 1, "dropped": 1}}, INCONCLUSIVE),
        ({"draw": 1}, {"baseline": {}, "budgets": {"draw": 2}}, INCONCLUSIVE),
        ({"draw": 1}, {}, INCONCLUSIVE),
    ],
)
def test_the_benchmark_gate(shadow, measured, limits, verdict):
    card = create_scorecard(shadow(), require_benchmark_pass=True)
    assert card.evaluate() is INCONCLUSIVE
    card.set_benchmark_gate(BenchmarkGate(measured, **limits))
    assert card.evaluate() is verdict


def write_benchmark_file(path, medians, timestamp=None):
    benchmarks = [
        {"name": name.rpartition("::")[2], "fullname": name, "stats": {"median": median, "mean": 9}}
        for name, median in medians.items()
    ]
    path.write_text(
        json.dumps({"benchmarks": benchmarks, "datetime": timestamp or datetime.now(UTC).isoformat()})
    )
    return path


def test_the_gate_reads_pytest_benchmarks_json(tmp_path, shadow):
    now = write_benchmark_file(tmp_path / "now.json", {"a.py::test_draw": 1.0, "b.py::test_draw": 3.0})
    before = write_benchmark_file(
        tmp_path / "old.json", {"a.py::test_draw": 1.0}, "2020-01-01T00:00:00+00:00"
    )
    assert BenchmarkGate(now, baseline=before, budgets={"test_draw": 3}).passed
    assert not BenchmarkGate(now, budgets={"test_draw": 2}).passed
    card = create_scorecard(shadow(), max_age=DAY)
    card.set_benchmark_gate(before, budgets={"test_draw": 2})
    assert card.evaluate() is INCONCLUSIVE and "is stale" in card.reasons[0]
    now.write_text('{"benchmarks": [')
    with pytest.raises(ShadowError, match="is not the JSON that pytest"):
        BenchmarkGate(now)


def test_definition_reports_count(shadow):
    store = MemoryStore().add(build_workflow("a b"), [create_stage_record("a")])
    reports = {
        GO: (store, build_workflow("a b c")),
        NO_GO: (store, build_workflow("b")),
        INCONCLUSIVE: (MemoryStore(), build_workflow("a")),
    }
    for verdict, arguments in reports.items():
        card = create_scorecard(shadow())
        card.add_definition_report(shadow_versions(*arguments))
        assert card.evaluate() is verdict
    with pytest.raises(ShadowError, match="not a well-formed summary"):
        card.add_definition_report({"compatible": True})


def test_files_give_the_verdict_of_their_results(shadow, tmp_path):
    assert load_scorecard(tmp_path).evaluate() is INCONCLUSIVE
    good = shadow().evidence_path.read_bytes()
    assert load_scorecard(tmp_path).evaluate() is GO
    bad = shadow(CappedCounter, lane_labels=("a", "b")).evidence_path.read_bytes()
    assert load_scorecard(tmp_path).evaluate() is NO_GO
    assert (
        load_scorecard(tmp_path / "saved", b"\xef\xbb\xbf" + good.replace(b"\n", b"\r\n\r\n")).evaluate()
        is GO
    )
    assert load_scorecard(tmp_path / "joined", good + good, min_shadow_scenarios=2).evaluate() is INCONCLUSIVE
    assert load_scorecard(tmp_path / "joined", bad[: bad.rindex(b'{"type"')] + good).evaluate() is NO_GO


def test_truncated_evidence_or_a_missing_frame_is_never_go(shadow, tmp_path):
    complete = shadow().evidence_path.read_bytes()
    lines = complete.splitlines(keepends=True)
    truncated = [complete[:size] for size in range(0, len(complete) - 1, 37)]
    for content in *truncated, b"".join(lines[:-2] + lines[-1:]), complete + lines[0], lines[0] + complete:
        assert load_scorecard(tmp_path / "cut", content, min_shadow_scenarios=0).evaluate() is INCONCLUSIVE
    assert load_scorecard(tmp_path / "edited", complete.replace(b"true", b"false", 1)).evaluate() is NO_GO
    for content in b"hello\n", b"[]\n", complete.replace(b'"diverged_count": 0', b'"diverged_count": NaN'):
        with pytest.raises(ShadowError, match="wrong"):
            load_scorecard(tmp_path / "wrong", content)


def test_a_match_does_not_replace_another_comparisons_divergence(shadow, tmp_path):
    for model in CappedCounter, Counter:
        shadow(partial(model))
    assert load_scorecard(tmp_path).evaluate() is NO_GO


def test_a_program_that_is_run_again_and_interrupted_does_not_leave_its_last_verdict(shadow, monkeypatch):
    path = shadow().evidence_path
    monkeypatch.setattr("shadowcap.shadow.evidence._comparison_counts", collections.Counter())
    monkeypatch.setattr(Counter, "update", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        shadow()
    assert load_scorecard(path).evaluate() is INCONCLUSIVE


def test_old_evidence_is_stale_however_new_its_file(shadow):
    path = shadow().evidence_path
    old = path.read_bytes().replace(b'"finished": "2', b'"finished": "1')
    assert "is stale" in load_scorecard(path, old, max_age=DAY).reasons[0]
    assert load_scorecard(path).evaluate() is GO
    path.write_bytes(old.replace(b'"finished"', b'"other"'))
    os.utime(path, (0, 0))
    assert load_scorecard(path, max_age=DAY).evaluate() is INCONCLUSIVE


def test_names_are_escaped_and_redacted_in_markdown(shadow):
    card = create_scorecard(shadow(scenario_name="``<img src=x>\n# password=hunter2 \x1b"))
    heading, _, section, _, item = card.to_markdown().splitlines()
    assert (heading, section) == ("## Rollout: GO", "### Passed")
    assert item.startswith("- ``` ") and item.endswith("4 of 4 match ```")
    assert "hunter2" not in item and "\x1b" not in item
