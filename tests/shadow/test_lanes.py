import asyncio
import dataclasses
import json
import secrets
import sys
import threading
import tracemalloc
from collections import OrderedDict

import attrs
import pytest

from shadowcap.shadow import ShadowError, ShadowRunConfig, ShadowVerdict, compare, frame_checksum
from tests.shadow.models import (
    CappedCounter,
    Counter,
    capture_one_frame,
    create_view_model,
    run_counting_scenario,
)

MATCH, DIVERGED = ShadowVerdict.MATCH, ShadowVerdict.DIVERGED


def compare_frames(config, old, new):
    return compare(config, create_view_model(lambda: old), capture_one_frame, create_view_model(lambda: new))


@pytest.mark.parametrize(
    ("text", "checksum"),
    [
        ("", 0xCBF29CE484222325),
        ("a", 0xAF63DC4C8601EC8C),
        ("a\0", 0x089BE207B544F1E4),
        ("foobar", 0x85944171F73967E8),
    ],
)
def test_the_checksum_gives_the_published_vectors(text, checksum):
    assert frame_checksum(text) == frame_checksum(text.encode()) == checksum


def test_the_checksum_of_text_is_that_of_its_utf_8():
    expected = 0xCBF29CE484222325
    for byte in "né ▌😀".encode():
        expected = (expected ^ byte) * 0x100000001B3 % 2**64
    assert frame_checksum("né ▌😀") == expected


def test_equal_models_match(config):
    result, replayed_response = (
        compare(config, Counter, run_counting_scenario),
        compare(config, Counter, run_counting_scenario),
    )
    assert (result.verdict, result.scenario_name, result.seed) == (MATCH, "counting", 42)
    assert (result.first_divergence, result.frames_compared, result.diverged_count) == (None, 4, 0)
    assert (result.match_ratio, result.baseline_label, result.candidate_label) == (1, "baseline", "candidate")
    checksum = frame_checksum("80x24\ncount 4\nticks 4")
    assert result.frame_comparisons[-1] == (3, checksum, checksum, True)
    assert result.candidate.frames[3] == (3, 64, checksum)
    assert replayed_response.run_total == result.run_total + 1


def test_a_divergence_shows_what_differed(config):
    result = compare(
        attrs.evolve(config, lane_labels=("old", "new")), Counter, run_counting_scenario, CappedCounter
    )
    assert (result.verdict, result.first_divergence, result.match_ratio) == (DIVERGED, 2, 0.5)
    assert [comparison.matched for comparison in result.frame_comparisons] == [True, True, False, False]
    assert str(result).splitlines() == [
        "DIVERGED: counting, seed 42; 2 of 4 frames match",
        "  frame 2, line 2, column 7",
        "    old  'count 3'",
        "    new  'count 2'",
    ]


@pytest.mark.parametrize("counts", [(3, 2), (2, 3), (0, 1)])
def test_unequal_frame_counts_diverge(config, counts):
    lengths = iter(counts)
    result = compare(config, Counter, lambda session: run_counting_scenario(session, next(lengths)))
    assert (result.verdict, result.first_divergence, result.diverged_count) == (DIVERGED, min(counts), 1)
    assert None in result.frame_comparisons[-1] and result.match_ratio < 1


@pytest.mark.parametrize("fail", [lambda: 1 / 0, sys.exit])
def test_lanes_that_raise_diverge_even_with_the_same_error(config, fail):
    result = compare(config, Counter, lambda session: (run_counting_scenario(session), fail()))
    assert (result.verdict, result.first_divergence) == (DIVERGED, 4)
    assert result.baseline.error.startswith(("ZeroDivisionError", "SystemExit"))
    assert "test_lanes.py" in result.candidate.anomalies[0]
    assert compare(config, fail, run_counting_scenario).verdict is DIVERGED


def test_a_vacuous_comparison_is_an_error(config):
    model = Counter()
    with pytest.raises(ShadowError, match="same object"):
        compare(config, lambda: model, run_counting_scenario)
    with pytest.raises(ShadowError, match="captured no frame"):
        compare(config, Counter, lambda session: session.send("up"))
    with pytest.raises(ShadowError, match="every frame is None"):
        compare(config, create_view_model(lambda: None), run_counting_scenario)
    with pytest.raises(TypeError, match="a model factory must be"):
        compare(config, model, run_counting_scenario)


@pytest.mark.parametrize(
    "wrong",
    [
        {"seed": "1"},
        {"viewport": (0, 24)},
        {"time_step_ms": 0},
        {"lane_labels": ("a", "a")},
        {"scenario_name": ""},
    ],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ShadowError, match=next(iter(wrong))):
        ShadowRunConfig(**{"prefix": "p", "scenario_name": "s", "seed": 1} | wrong)


def test_a_session_delivers_in_order_and_keeps_a_log(config):
    class Starting(Counter):
        def init(self):
            return "up"

    def scenario(session):
        session.init()
        session.inject_event({"key": "x"})
        session.inject_events(iter(["twice"]))
        session.tick()
        session.send("quit")
        session.send("up")
        assert session.capture_frame_at(3, 2) == (0, 16, frame_checksum("3x2\ncount 5\nticks 1"))
        assert (session.now_ms, len(session.frame_records), session.has_quit) == (16, 1, True)
        assert session.event_log[2].message == {"key": "x"}

    result = compare(config, Starting, scenario)
    assert result.verdict is MATCH, result
    kinds = "init follow-up event event follow-up follow-up tick message follow-up quit"
    assert [event.kind for event in result.baseline.events] == kinds.split()
    assert result.baseline.anomalies == ("messages were dropped, since the model had quit",)


def test_infinite_follow_ups_are_stopped(config, monkeypatch):
    monkeypatch.setattr("shadowcap.shadow.scenario_driver._MAX_FOLLOW_UPS", 100)
    looping_model = type("Circling", (Counter,), {"update": lambda self, message: message})
    assert (
        "in an infinite loop"
        in compare(config, Counter, run_counting_scenario, looping_model).candidate.error
    )


@dataclasses.dataclass
class Cart:
    lines: list


@pytest.mark.parametrize(
    ("old", "new"),
    [({"a": 1, 2: {"x": 1, "y": 2}}, {2: {"y": 2, "x": 1}, "a": 1}), (float("nan"),) * 2, ("\ud800",) * 2],
)
def test_equivalent_values_match(config, old, new):
    assert compare_frames(config, old, new).verdict is MATCH


@pytest.mark.parametrize(
    ("old", "new", "where"),
    [
        (Cart([{"quantity": 1}]), Cart([{"quantity": 2}]), "lines[0].quantity"),
        (1, 1.0, "the frame"),
        (65, "A", "the frame"),
        (b"\xc1\xff\xff", b"\xff", "the frame"),
        ("a", "a\n", "line 2, column 1"),
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), "order"),
    ],
)
def test_different_values_diverge(config, old, new, where):
    result = compare_frames(config, old, new)
    assert result.verdict is DIVERGED and where in result.differences[0].where


def test_frames_that_are_not_data_never_match(config):
    result = compare_frames(config, {"widget": object()}, {"widget": object()})
    assert result.verdict is DIVERGED and "widget is object, which is not data" in result.baseline.error


def test_escape_codes_in_a_frame_stay_text(config):
    assert "\\x1b[2J" in str(compare_frames(config, "a", "\x1b[2J"))


def test_all_evidence_is_written_as_json_lines(config):
    result = compare(
        attrs.evolve(config, scenario_name="../a b"), Counter, run_counting_scenario, CappedCounter
    )
    assert str(result.evidence_path).startswith(f"{config.prefix}-a-b-42-")
    assert result.evidence_path.stat().st_mode & 0o077 == 0
    lines = [json.loads(line) for line in result.evidence_path.read_text().splitlines()]
    assert [line["type"] for line in lines] == ["start", *["event"] * 18, *["frame"] * 4, "summary"]
    assert int(lines[-2]["candidate"]["checksum"], 16) == result.candidate.frames[3].checksum
    assert lines[-1]["differences"][0]["candidate"] == "'count 2'"


def test_secrets_reach_neither_the_evidence_nor_the_report(config, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "from-the-environment")
    tokens = []

    class Leaky(Counter):
        def view(self, width, height):
            tokens.append(secrets.token_hex(16))
            return f"{len(tokens)} password=hunter{len(tokens)} " + (
                f"from-the-environment named-only-later {tokens[-1]}"
            )

    def scenario(session):
        session.send("named-only-later")
        session.send({"password": "named-only-later", "pin": "pin-0000"})
        session.capture_frame()
        raise ValueError("bad named-only-later, from-the-environment")

    result = compare(config, Leaky, scenario, secret_names=["pin"])
    output = f"{result} {result!r} {result.evidence_path.read_text()}"
    assert result.differences[0].where == "line 1, column 1"
    for secret in ["from-the-environment", "named-only-later", "hunter", "pin-0000", *tokens]:
        assert secret not in output


def test_a_long_run_uses_bounded_memory_and_reports_its_divergence(config):
    class Wide(Counter):
        wrong_at = None

        def view(self, width, height):
            return f"{self.count} {self.count == self.wrong_at}\n" + "x" * 20_000

    tracemalloc.start()
    try:
        result = compare(
            config, Wide, lambda s: run_counting_scenario(s, 2000), type("W", (Wide,), {"wrong_at": 1234})
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.differences == (("line 1, column 6", "'1234 False'", "'1234 True'"),)
    assert result.baseline.events[-1].timestamp_ms == 2000 * 16
    assert peak < 2000 * 20_000 / 4


@pytest.mark.parametrize("runtime", ["asyncio", "uvloop"])
@pytest.mark.parametrize(
    ("where", "verdict"),
    [("task", DIVERGED), ("callback", DIVERGED), ("thread", DIVERGED), ("awaited", MATCH)],
)
def test_failed_background_work_diverges(config, runtime, where, verdict):
    async def fail():
        raise ZeroDivisionError

    class Careless(Counter):
        async def update(self, message):
            if where == "thread":
                (thread := threading.Thread(target=lambda: 1 / 0)).start()
                thread.join()
            elif where == "callback":
                asyncio.get_running_loop().call_soon(lambda: 1 / 0)
            else:
                self.task = asyncio.create_task(fail())
            await asyncio.sleep(0.001)
            if where == "awaited":
                await asyncio.gather(self.task, return_exceptions=True)
            super().update(message)

    result = compare(config, Counter, run_counting_scenario, Careless, runtimes=(None, runtime))
    assert (result.verdict, result.diverged_count) == (verdict, 0)
    assert verdict is MATCH or result.candidate.error.startswith("ZeroDivisionError")


def test_an_async_scenario_may_await_a_capture(config):
    async def scenario(session):
        await session.tick()
        assert await session.capture_frame() == (0, 16, session.capture_frame().checksum)

    assert compare(config, Counter, scenario).verdict is MATCH


def test_a_model_that_quits_in_one_lane_only_diverges(config):
    class Stays(Counter):
        def update(self, message):
            self.count += 1

    result = compare(config, Counter, lambda session: (session.send("quit"), session.capture_frame()), Stays)
    assert (result.verdict, result.diverged_count, result.faults) == (DIVERGED, 0, ["only baseline quit"])
