"""A run gets the latest result of a shared call, or `IncompleteCapture` if the capture lacks it."""

import pytest

import shadowcap
from shadowcap import IncompleteCapture, MissingCall, Policy, Rule, capture
from shadowcap._runtime.context import active_captures
from tests.capture.support import job, read_runs, replay_run, shop

cache = {}


@pytest.fixture(autouse=True)
def empty_cache():
    cache.clear()


def fill_cache(key):
    with shadowcap.scope("cache", shared=True):
        cache[key] = shop.get(key)


@shadowcap.entry
def get_cached(key):
    if key not in cache:
        fill_cache(key)
    return cache[key]


def replay_with_empty_cache(directory, position=-1):
    cache.clear()
    return replay_run(directory, read_runs(directory)[position], get_cached)


def test_an_evicted_shared_call_raises_incomplete_capture(directory, monkeypatch):
    monkeypatch.setattr("shadowcap._journal.segments.shared_checkpoint.MAX_CHECKPOINT_EVENTS", 4)
    with capture(directory) as session:
        job("first")
        for key in range(20):
            fill_cache(key)
        session.flush()
        assert session.statistics().evicted
        active_captures[-1].finalize_segments()
        get_cached(0), get_cached(19)
    position = next(index for index, run in enumerate(read_runs(directory)) if run.arguments == {"key": 0})
    assert replay_with_empty_cache(directory, position + 1).passed
    with pytest.raises(IncompleteCapture, match="the checkpoint size limit was exceeded"):
        replay_with_empty_cache(directory, position)


@pytest.mark.parametrize("setting", [{"store": []}, {"record": False}])
def test_a_shared_call_that_the_policy_omits_raises_incomplete_capture(directory, setting):
    with capture(directory, policy=Policy(rules=[Rule(operation="get", **setting)])):
        fill_cache("rate")
        get_cached("rate"), job("other")
    with pytest.raises(IncompleteCapture, match="shared calls were not retained: the policy"):
        replay_with_empty_cache(directory, 0)
    assert replay_run(directory, read_runs(directory)[1]).passed
    with pytest.raises(MissingCall):
        replay_run(directory, read_runs(directory)[1], shadowcap.entry("job")(lambda key: shop.put("new")))


def test_after_a_long_pause_runs_are_served_the_latest_results(directory, monkeypatch):
    monkeypatch.setattr("shadowcap._record.capture.policy_filter.MAX_BUFFERED_BYTES", 10_000)
    with capture(directory) as session:
        job("first")
        fill_cache("token")
        session.pause()
        for key in range(100):
            fill_cache(key), fill_cache("token")
        session.resume()
        get_cached(0), get_cached("token")
    assert replay_with_empty_cache(directory).passed
    with pytest.raises(IncompleteCapture, match="while the capture was off"):
        replay_with_empty_cache(directory, -2)


def test_a_rate_limit_does_not_drop_shared_calls(directory):
    @shadowcap.entry
    def flood():
        for key in range(300):
            shop.put(key)
        fill_cache("token")

    with capture(directory, policy=Policy(events_per_second=50)):
        fill_cache("token")
        flood()
    results = [call.result for call in shadowcap.open_journal(directory).calls() if call.operation == "get"]
    assert results[1:] == [cache["token"]]
