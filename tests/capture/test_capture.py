"""Sampling, rate limits, start-up calls and forking under `capture`."""

import asyncio
import contextvars
import os
import random
import threading
import time
from datetime import UTC, datetime

import pytest

import shadowcap
from shadowcap import IncompleteCapture, Policy, Rule, capture, open_journal
from shadowcap._foreign_guards import real_os
from shadowcap._runtime.context import active_captures
from tests.capture.support import get_completeness, job, read_runs, read_segment_bytes, replay_run, shop
from tests.support.fakes import Store


def test_each_run_replays_alone(directory):
    with capture(directory) as session:
        live = [job(key) for key in "abc"]
    calls = shadowcap.unwrap(shop).calls
    assert [run.result for run in read_runs(directory)] == live
    assert all(replay_run(directory, run).passed for run in read_runs(directory))
    assert shadowcap.unwrap(shop).calls == calls
    statistics = session.statistics()
    assert (statistics.runs_recorded, statistics.accepted, statistics.durable, statistics.dropped) == (
        3,
        9,
        9,
        0,
    )


def test_a_capture_is_replayed_a_run_at_a_time(directory):
    with capture(directory):
        job("a")
    with pytest.raises(shadowcap.JournalError, match="run="), shadowcap.replay(directory):
        job("a")


def test_sampling_selects_entire_runs_without_using_the_global_generator(directory):
    state = random.getstate()
    with capture(directory, policy=Policy(sample_rate=0.25)) as session:
        for key in range(2000):
            job(key)
    runs = read_runs(directory)
    assert random.getstate() == state
    assert 350 < len(runs) == 2000 - session.statistics().runs_unsampled < 650
    assert [call.run for call in open_journal(directory).calls()] == [run.id for run in runs]


def test_failed_and_slow_runs_are_kept_whatever_the_rate(directory):
    slow = shadowcap.entry("slow")(lambda: time.sleep(0.6))
    with capture(directory, policy=Policy(sample_rate=0, keep_failed=True, keep_slower_than=0.5)):
        job("fine")
        with pytest.raises(ValueError):
            job("broken", fails=True)
        slow()
    assert [(run.name, run.failed, run.complete) for run in read_runs(directory)] == [
        ("job", True, True),
        ("slow", False, True),
    ]


def test_shared_calls_bypass_sampling(directory):
    cache = {}

    def get_rate():
        if not cache:
            with shadowcap.scope("cache", shared=True):
                cache["rate"] = shop.get("rate")
        return cache["rate"], shop.put("seen")

    first, second = shadowcap.entry("first")(get_rate), shadowcap.entry("second")(get_rate)
    with capture(directory, policy=Policy(rules=[Rule(route="first", sample_rate=0)])):
        first(), second()
    cache.clear()
    (run,) = read_runs(directory)
    assert replay_run(directory, run, second).passed


def test_start_up_is_served_to_any_run(directory):
    with capture(directory):
        with shadowcap.scope("settings"):
            settings = shop.get("settings")
        job("a")
        shop.put("between runs")
    with shadowcap.replay(directory, run=read_runs(directory)[0].id):
        with shadowcap.scope("start-up", shared=True), shadowcap.scope("settings"):
            assert shop.get("settings") == settings
        job("a")
    last = list(open_journal(directory).calls())[-1]
    assert (last.run, last.arguments) == (None, {"key": "between runs"})


def test_a_context_that_leaks_from_a_closed_run_belongs_to_no_run(directory):
    leaked = []

    @shadowcap.entry
    def request():
        leaked.append(contextvars.copy_context())

    with capture(directory):
        request()
        leaked[0].run(shop.put, "later")
        leaked[0].run(job, "next")
    first, second = read_runs(directory)
    assert (list(first.calls()), second.parent) == ([], None)


def test_a_task_that_outlives_its_run_is_cancelled_on_replay(directory):
    tasks = []

    async def notify():
        shop.put("mail")

    @shadowcap.entry
    async def request():
        tasks.append(asyncio.create_task(notify()))

    async def serve():
        await request()
        await asyncio.wait(tasks[-1:])

    with capture(directory):
        asyncio.run(serve())
    with shadowcap.replay(directory, run=read_runs(directory)[0].id) as replay:
        asyncio.run(serve())
    assert tasks[-1].cancelled()
    assert "outlived its run" in str(replay.fidelity.coverage.reasons)


@pytest.mark.parametrize(
    ("policy", "complete"),
    [
        (Policy(rules=[Rule(resource="store", operation="put", record=False)]), False),
        (Policy(rules=[Rule(resource="other", record=False)]), True),
        (Policy(rules=[Rule(route="job", sample_rate=1), Rule(resource="st*", store=[])]), False),
        (Policy(max_payload_size=50), False),
    ],
)
def test_a_payload_that_the_policy_omits_makes_the_run_incomplete(directory, policy, complete):
    request = shadowcap.entry("job")(lambda: len(shop.put("private" * 20)))
    with capture(directory, policy=policy):
        assert request() == 2
    assert get_completeness(directory) == [complete]
    assert (b"private" in read_segment_bytes(directory)) is complete
    if not complete:
        with pytest.raises(IncompleteCapture, match="policy"):
            replay_run(directory, read_runs(directory)[0], request)


def test_only_the_listed_classes_of_payload_are_stored(directory):
    with capture(directory, policy=Policy(store=["plain"])):
        job("public")
        job({"password": "hunter2hunter2", "name": "private"})
    assert get_completeness(directory) == [True, False]
    assert b"private" not in read_segment_bytes(directory)


def test_an_excluded_run_stores_nothing_in_its_parent_run(directory):
    outer = shadowcap.entry("outer")(lambda: job("private") and None)
    with capture(directory, policy=Policy(rules=[Rule(route="job", record=False)])):
        outer()
    assert get_completeness(directory) == [False]
    assert b"private" not in read_segment_bytes(directory)


def test_a_rate_limit_declines_entire_runs(directory):
    with capture(directory, policy=Policy(events_per_second=30)) as session:
        for key in range(300):
            job(key)
    assert 10 <= len(read_runs(directory)) == 300 - session.statistics().runs_throttled < 100
    assert all(get_completeness(directory))


def test_one_run_cannot_exceed_a_rate_limit(directory):
    flood = shadowcap.entry("flood")(lambda: len([shop.put("x" * 100) for _ in range(1000)]))
    with capture(directory, policy=Policy(bytes_per_second=2000)):
        assert flood() == 1000
    (run,) = read_runs(directory)
    assert (run.complete, run.ended) == (False, True)
    assert len(list(run.calls())) < 100


def test_expiry_truncates_the_current_run_and_starts_no_other(directory):
    @shadowcap.entry
    def wait_for_expiry():
        while session.statistics().state != "expired":
            threading.Event().wait(0.02)
        return job("private")[0]

    with capture(directory, policy=Policy(duration=1)) as session:
        job("early")
        assert wait_for_expiry() == "private"
        job("private")
    assert get_completeness(directory) == [True, False]
    assert b"private" not in read_segment_bytes(directory)


def test_an_expired_policy_writes_nothing(directory):
    with capture(directory, policy=Policy(expires_at=datetime(2020, 1, 1, tzinfo=UTC))):
        shop.ping()
        assert job("a")[0] == "a"
    assert list(directory.iterdir()) == []


def test_the_switch_works_while_running_and_start_up_calls_are_buffered(directory):
    with capture(directory, policy=Policy(enabled=False)) as session:
        shop.get("settings")
        job("off")
        assert list(directory.iterdir()) == []
        session.resume()
        job("on")
        session.pause()
        job("off")
    assert [call.arguments["key"] for call in open_journal(directory).calls()] == ["settings", "on"]


def test_a_file_switches_off_every_process_and_no_run_polls_it(directory, monkeypatch):
    with capture(directory) as session:
        job("on")
        polling_threads, access = set(), os.access
        monkeypatch.setattr("shadowcap._record.capture.policy._NS_PER_SECOND", 0)
        monkeypatch.setattr(
            real_os, "access", lambda *args: polling_threads.add(threading.get_ident()) or access(*args)
        )
        active_captures[-1].rate_limiter.poll_switch_file(), polling_threads.clear()
        (directory / "OFF").touch()
        while session.statistics().state != "off":
            time.sleep(0.05)
        job("off")
        assert threading.get_ident() not in polling_threads
    assert len(read_runs(directory)) == 1


class Report:
    pass


class Reports:
    def make(self):
        report = Report()
        report.client = self
        return report

    def lines(self):
        yield "one"


@pytest.mark.parametrize("handles", [[], ["*.Report"]])
def test_only_streams_and_declared_types_become_handles(directory, handles):
    reports = shadowcap.wrap(Reports())
    request = shadowcap.entry("request")(lambda: [list(reports.lines()), type(reports.make()) is Report])
    with capture(directory, policy=Policy(handles=handles)):
        assert request() == [["one"], not handles]
    if handles:
        replay_run(directory, read_runs(directory)[0], request)
    else:
        with pytest.raises(IncompleteCapture, match="not captured"):
            replay_run(directory, read_runs(directory)[0], request)


def test_a_capture_is_inert_during_a_replay_and_lets_no_thread_go_live(directory, path):
    service, go, errors = shadowcap.wrap(Store(), resource="store"), threading.Event(), []

    def work():
        go.wait()
        try:
            service.put("live")
        except shadowcap.ReplayError as error:
            errors.append(error)

    with shadowcap.record(path):
        pass
    with capture(directory):
        (thread := threading.Thread(target=work)).start()
        with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path), capture(directory / "inner"):
            go.set()
            thread.join()
    assert (len(errors), shadowcap.unwrap(service).calls, list(directory.iterdir())) == (1, 0, [])


def test_a_recording_keeps_its_calls_when_the_application_starts_a_capture(directory, path):
    with shadowcap.record(path), capture(directory):
        job("a")
    assert len(read_runs(path)) == 1


def test_a_forked_child_has_files_of_its_own_and_its_parent_s_start_up(run_python, directory):
    run_python("""
        import _thread, os, sys, shadowcap
        from tests.capture.support import job, shop
        shadowcap.capture("captures").start()
        assert _thread._count() == 0
        shop.get("settings")
        job("before")
        for name in ("left", "right"):
            if not os.fork():
                job(name)
                sys.exit() if name == "left" else os._exit(0)
            assert os.wait()[1] == 0
        job("after")
    """)
    runs = read_runs(directory)
    assert sorted(run.arguments["key"] for run in runs) == ["after", "before", "left", "right"]
    assert len(open_journal(directory).parts()) == 3
    for run in runs:
        with shadowcap.replay(directory, run=run.id):
            with shadowcap.scope("start-up", shared=True):
                shop.get("settings")
            job(**run.arguments)


def test_opentelemetry_reports_the_counts(run_python):
    done = run_python("""
        import shadowcap
        from tests.capture.support import job
        session = shadowcap.capture("captures").start()
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        job("a")
        session.flush()
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
            print(metric.name, sum(point.value for point in metric.data.data_points))
    """)
    expected = {"events.accepted 3", "events.durable 3", "events.dropped 0", "exporter.healthy 1"}
    assert {f"shadowcap.{line}" for line in expected} <= set(done.stdout.splitlines())


def test_finalizing_closes_the_segments_and_a_later_run_opens_more(directory):
    with capture(directory):
        shop.get("settings")
        job("first")
        active_captures[-1].finalize_segments()
        assert open_journal(directory).complete
        job("second")
    assert get_completeness(directory) == [True, True]


@pytest.mark.parametrize("substitute", [None, ["store"]])
def test_a_run_that_a_port_starts_is_replayed_only_if_that_port_runs(directory, substitute):
    billing = shadowcap.wrap(lambda key: job(key), resource="billing", name="charge")
    request = shadowcap.entry("request")(lambda: billing("a"))
    with capture(directory, policy=Policy(inner_calls=["billing"])):
        live = request()
    with shadowcap.replay(
        directory, run=read_runs(directory)[0].id, profile=shadowcap.Profile(substitute=substitute)
    ):
        assert request() == live
