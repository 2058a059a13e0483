"""A lane's clock, entropy, runtime and ports."""

import asyncio
import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import attrs
import pytest

import shadowcap
from shadowcap.adapters.wsgi import ShadowcapMiddleware
from shadowcap.shadow import ShadowError, ShadowVerdict, compare, frame_checksum, run_lane
from tests.adapters.inbound.support import call_wsgi
from tests.shadow.models import Counter, capture_one_frame, create_view_model, run_counting_scenario

MATCH, DIVERGED = ShadowVerdict.MATCH, ShadowVerdict.DIVERGED


def draw_random_values():
    deck = list(range(52))
    random.shuffle(deck)
    many = random.sample(range(100), 40), random.choices("abc", k=40)
    return deck, many, random.randint(1, 10**9), random.gauss(), random.Random().random(), uuid.uuid4()


def test_entropy_follows_the_seed_and_preserves_the_callers_state(config):
    before = random.getstate()
    first, other = (
        compare(attrs.evolve(config, seed=seed), create_view_model(draw_random_values), capture_one_frame)
        for seed in (1, 2)
    )
    assert first.verdict is other.verdict is MATCH
    assert first.baseline.frames != other.baseline.frames
    assert random.getstate() == before


def test_the_clock_moves_only_with_ticks(config):
    clock_reads = []
    model = create_view_model(
        lambda: clock_reads.append((datetime.now(UTC).isoformat(), time.monotonic())) or ""
    )
    assert compare(config, model, lambda session: run_counting_scenario(session, 2)).verdict is MATCH
    assert (
        clock_reads
        == [("2024-01-01T00:00:00.016000+00:00", 0.016), ("2024-01-01T00:00:00.032000+00:00", 0.032)] * 2
    )
    assert datetime.now().year > 2024


def test_a_seed_set_by_the_model_takes_effect(config):
    def create_seeded_model(seed):
        return create_view_model(lambda: random.seed(seed) or random.random())

    def create_threaded_model(seed):
        def draw():
            generator = random.Random(seed)
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(lambda: generator.random()).result()

        return create_view_model(draw)

    assert (
        compare(config, create_seeded_model(1), capture_one_frame, create_threaded_model(1)).verdict is MATCH
    )
    assert (
        compare(config, create_seeded_model(1), capture_one_frame, create_seeded_model(2)).verdict is DIVERGED
    )
    assert (
        compare(config, create_threaded_model(1), capture_one_frame, create_threaded_model(2)).verdict
        is DIVERGED
    )


def test_waiting_for_the_clock_ends_in_an_error(config, monkeypatch):
    monkeypatch.setattr("shadowcap.shadow.lane_engine.STALL_TIMEOUT_SECONDS", 0.01)

    def wait():
        while time.monotonic() < 1:
            time.sleep(0.001)

    assert (
        "moves only when the scenario calls tick()"
        in compare(config, create_view_model(wait), capture_one_frame).baseline.error
    )


class RandomCounter(Counter):
    def update(self, message):
        self.count += random.randrange(1000)
        self.location = threading.current_thread().name


class AsyncRandomCounter(RandomCounter):
    async def update(self, message):
        await asyncio.sleep(0)
        await asyncio.gather(asyncio.to_thread(super().update, message))
        self.location = type(asyncio.get_running_loop()).__module__


async def run_counting_scenario_async(session):
    await session.init()
    for _ in range(4):
        await session.send("up")
        await session.tick()
        session.capture_frame()


@pytest.mark.parametrize("scenario", [run_counting_scenario, run_counting_scenario_async])
@pytest.mark.parametrize(
    ("baseline", "runtimes", "location_prefixes"),
    [
        (RandomCounter, ("threads", "asyncio"), ("shadowcap-lane", "asyncio")),
        (AsyncRandomCounter, ("asyncio", "uvloop"), ("asyncio", "uvloop")),
        (RandomCounter, (None, None), (threading.main_thread().name, "asyncio")),
    ],
)
def test_each_lane_has_its_own_runtime(config, scenario, baseline, runtimes, location_prefixes):
    models = []

    def record_model(session):
        models.append(session.model)
        return scenario(session)

    result = compare(config, baseline, record_model, AsyncRandomCounter, runtimes=runtimes)
    assert (result.verdict, result.frames_compared) == (MATCH, 4), result
    assert [
        model.location.startswith(prefix) for model, prefix in zip(models, location_prefixes, strict=True)
    ] == [
        True,
        True,
    ]


def test_a_plain_model_runs_inside_the_loop_that_is_named(config):
    class Asks(Counter):
        def update(self, message):
            self.count = type(asyncio.get_running_loop()).__module__

    assert (
        "uvloop"
        in compare(config, Asks, run_counting_scenario, runtimes=("asyncio", "uvloop"))
        .differences[0]
        .candidate
    )
    with pytest.raises(ShadowError, match="a runtime must be"):
        compare(config, Asks, run_counting_scenario, runtimes=("trio", None))


@pytest.mark.filterwarnings("error")
def test_a_step_that_is_not_awaited_cannot_match(config):
    async def skip_await(session):
        session.capture_frame()
        session.send("up")

    assert "must await each step" in compare(config, AsyncRandomCounter, skip_await).baseline.error


def test_it_can_be_called_from_async_code(config):
    async def main():
        return compare(config, AsyncRandomCounter, run_counting_scenario_async)

    assert asyncio.run(main()).verdict is MATCH


class Prices:
    def __init__(self):
        self.calls = 0

    def quote(self, item, request_id):
        self.calls += 1
        return self.calls * 100


def create_shopper_model(prices, item="tea"):
    class Shopper(Counter):
        def update(self, message):
            try:
                self.count = prices.quote(item, str(uuid.uuid4()))
            except Exception:
                self.count += 100

    return Shopper


def test_ports_are_live_without_a_journal(config):
    assert (
        compare(config, create_shopper_model(shadowcap.wrap(Prices())), run_counting_scenario).verdict
        is DIVERGED
    )


def test_a_journal_serves_both_lanes_and_a_failed_replay_diverges(config, path):
    with shadowcap.record(path):
        live = run_lane(
            config, create_shopper_model(shadowcap.wrap(Prices(), resource="prices")), run_counting_scenario
        )
    stub = shadowcap.stand_in(Prices, resource="prices")
    served = compare(
        config,
        create_shopper_model(stub),
        run_counting_scenario,
        journal=path,
        runtimes=("threads", "uvloop"),
    )
    assert served.verdict is MATCH and served.candidate.fidelity.passed
    assert served.candidate.frames == live.frames

    swallowed = compare(
        config,
        create_shopper_model(stub),
        run_counting_scenario,
        create_shopper_model(stub, "coffee"),
        journal=path,
    )
    assert (swallowed.verdict, swallowed.diverged_count) == (DIVERGED, 0)
    assert swallowed.candidate.error.startswith("MissingCall")
    unused = compare(
        config, create_shopper_model(stub), lambda session: run_counting_scenario(session, 1), journal=path
    )
    assert unused.verdict is DIVERGED and unused.baseline.error.startswith("UnusedCalls")
    with pytest.raises(shadowcap.JournalError):
        compare(config, Counter, run_counting_scenario, journal=path.with_name("absent.scap"))


def test_a_lane_inside_a_replay_does_not_go_live(config, path):
    prices = Prices()
    with shadowcap.record(path):
        pass
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        compare(config, create_shopper_model(shadowcap.wrap(prices)), run_counting_scenario)
    assert prices.calls == 0


def test_a_model_can_post_to_an_application_with_the_middleware(config):
    @ShadowcapMiddleware
    def echo_body(environ, start_response):
        start_response("200 OK", [])
        return [environ["wsgi.input"].read()]

    model = create_view_model(lambda: call_wsgi(echo_body, "/", "POST", b"text"))
    assert run_lane(config, model, capture_one_frame).frames[0].checksum == frame_checksum(b"text")
