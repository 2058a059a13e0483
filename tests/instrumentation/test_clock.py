import asyncio
import dataclasses
import datetime as dt
import logging
import time
import warnings
from time import monotonic, sleep
from time import time as early_time

import attrs
import pydantic
import pytest
import time_machine

import shadowcap

WEEK = dt.timedelta(days=7)
early_now = dt.datetime.now


class DatetimeSubclass(dt.datetime):
    pass


@dataclasses.dataclass
class DataclassWithTime:
    at: dt.datetime = dataclasses.field(default_factory=dt.datetime.now)


@attrs.define
class AttrsWithTime:
    at: float = attrs.Factory(time.time)


class ModelWithTime(pydantic.BaseModel):
    at: dt.datetime = pydantic.Field(default_factory=dt.datetime.now)


def utcnow():
    with warnings.catch_warnings(action="ignore"):
        return DatetimeSubclass.utcnow()


READS = {
    "time": lambda: time.time(),
    "time_ns": lambda: time.time_ns(),
    "monotonic": lambda: monotonic(),
    "monotonic_ns": lambda: time.monotonic_ns(),
    "early time": lambda: early_time(),
    "early now": lambda: early_now(),
    "now in a zone": lambda: dt.datetime.now(tz=dt.timezone(dt.timedelta(hours=9))),
    "subclass": lambda: DatetimeSubclass.now(dt.UTC),
    "utcnow": utcnow,
    "date.today": lambda: dt.date.today(),
    "datetime.today": lambda: DatetimeSubclass.today(),
    "gmtime": lambda: time.gmtime(),
    "localtime": lambda: time.localtime(None),
    "strftime": lambda: time.strftime("%F %T"),
    "ctime": lambda: time.ctime(),
    "dataclass": lambda: DataclassWithTime().at,
    "attrs": lambda: AttrsWithTime().at,
    "pydantic": lambda: ModelWithTime().at,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_is_replayed_a_week_later(path, read):
    unpatched = read()
    with shadowcap.record(path):
        live = read()
    with time_machine.travel(dt.datetime.now(dt.UTC) + WEEK), shadowcap.replay(path) as replay:
        replayed = read()
    assert repr(replayed) == repr(live)
    assert type(live) is type(unpatched)
    assert (replay.fidelity.entropy.status, replay.fidelity.entropy.count) == ("exact", 1)


def test_recording_gives_the_real_time(path):
    before = dt.datetime.now(dt.UTC)
    with shadowcap.record(path):
        seen = [dt.datetime.now(dt.UTC), dt.datetime.now().astimezone(), utcnow().replace(tzinfo=dt.UTC)]
    assert sorted([before, *seen]) == [before, *seen]
    assert seen[-1] <= dt.datetime.now(dt.UTC)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: dt.datetime.now(5),
        lambda: dt.datetime.now(zone=None),
        lambda: time.time(1),
        lambda: time.gmtime("noon"),
        lambda: time.strftime(5),
        lambda: time.strftime(),
        lambda: time.sleep(-1),
        lambda: time.sleep("1"),
        lambda: time.sleep(float("nan")),
        lambda: time.sleep(1e300),
    ],
)
def test_errors_are_the_same(path, misuse):
    with pytest.raises(Exception) as unpatched:
        misuse()
    with shadowcap.record(path), pytest.raises(unpatched.type) as recorded:
        misuse()
    assert str(recorded.value) == str(unpatched.value)


def test_a_token_is_still_valid_a_week_later_in_a_new_process(run_python):
    source = """
        import datetime, sys, time, shadowcap, time_machine

        expires = float(sys.argv[2])
        if sys.argv[1] == "replay":
            time_machine.travel(time.time() + 7 * 86_400).start()
            assert time.time() > expires
        with getattr(shadowcap, sys.argv[1])("run.scap"):
            print(time.time() < expires, datetime.datetime.now(), time.monotonic())
    """
    expires = time.time() + 3600
    recorded = run_python(source, "record", expires).stdout
    assert recorded.startswith("True")
    assert run_python(source, "replay", expires).stdout == recorded


def test_logging_and_the_event_loop_are_not_part_of_the_run(path, caplog):
    async def work(iteration_count):
        for _ in range(iteration_count):
            logging.getLogger("shop").debug("turn")
            await asyncio.sleep(0)
        return time.time()

    with shadowcap.record(path):
        live = asyncio.run(work(2))
    with caplog.at_level(logging.DEBUG, "shop"), shadowcap.replay(path) as replay:
        assert asyncio.run(work(5)) == live
    assert [record.created > live for record in caplog.records if record.name == "shop"] == [True] * 5
    assert (replay.fidelity.entropy.status, replay.fidelity.entropy.count) == ("exact", 1)


def test_reads_in_a_port_or_a_bypass_are_live(path):
    port = shadowcap.wrap(lambda: time.time() > 0, resource="clock", name="check")

    def work():
        port()
        with shadowcap.bypass():
            return time.time()

    with shadowcap.record(path):
        live = work()
    with shadowcap.replay(path) as replay:
        assert work() > live
    assert (replay.fidelity.entropy.status, replay.fidelity.entropy.count) == ("exact", 0)


def test_an_extra_read_continues_from_the_recorded_time(path):
    def work(reads):
        return [time.time() for _ in range(reads)]

    with time_machine.travel(1_000_000_000), shadowcap.record(path):
        (live,) = work(1)
    with shadowcap.replay(path) as replay:
        first, extra = work(2)
    assert first == live <= extra < live + 3600
    assert replay.fidelity.entropy.status == "qualified"
    assert "test_clock.test_an_extra_read_continues_from_the_recorded_time.<locals>.work read" in str(
        replay.fidelity.entropy.reasons
    )


def test_a_recorded_sleep_does_not_wait_again(path):
    def sleep_and_return(seconds):
        sleep(seconds)
        return "rested"

    with shadowcap.record(path):
        sleep_and_return(0.001)
    with shadowcap.replay(path):
        assert sleep_and_return(100_000) == "rested"


def test_every_hook_is_removed(path):
    with shadowcap.record(path) as session:
        pass
    states = {receipt.name: receipt.state for receipt in session.receipts}
    assert {"time.time", "datetime.now", "Random.random", "socket.connect", "posix.fork"} <= states.keys()
    assert set(states.values()) == {"removed"}


def test_sessions_and_other_clock_libraries_start_and_stop_in_any_order(run_python):
    source = """
        import datetime, itertools, sys, time, freezegun, time_machine, shadowcap

        THEN = datetime.datetime(2001, 1, 1, 12, tzinfo=datetime.UTC)
        make = {"travel": time_machine.travel, "freeze": freezegun.freeze_time}[sys.argv[1]]

        def read_clocks():
            return time.time(), datetime.datetime.now(), datetime.date.today()

        for steps in sorted(set(itertools.permutations("sssstttt")), reverse=True)[::3]:
            running = {}
            for step in steps:
                if step in running:
                    running.pop(step).stop()
                else:
                    running[step] = make(THEN) if step == "t" else shadowcap.record("a.scap", overwrite=True)
                    running[step].start()
                seconds, now, today = read_clocks()
                assert {seconds < 10**9, now.year == 2001, today.year == 2001} == {"t" in running}, steps
            with shadowcap.record("b.scap", overwrite=True) as session:
                live = read_clocks()
            with shadowcap.replay("b.scap"):
                assert read_clocks() == live, steps
            assert all(receipt.removed for receipt in session.receipts), steps
        print("done")
    """
    assert run_python(source, "travel").stdout == run_python(source, "freeze").stdout == "done\n"


def test_a_session_outlives_a_time_travel_that_began_before_it(path):
    def work(session):
        travel = time_machine.travel(1_000_000_000)
        travel.start()
        with session:
            travel.stop()
            return time.time()

    assert work(shadowcap.record(path)) == work(shadowcap.replay(path)) > 1_100_000_000


def test_a_hook_under_a_later_time_travel_stays_inert(run_python):
    source = """
        import time, shadowcap, time_machine

        with shadowcap.record("run.scap") as session:
            time_machine.travel(5, tick=False).start()
            print(time.time())
        print(time.time(), *[item.state for item in session.receipts if item.name == "time.time"])
    """
    assert run_python(source).stdout == "5.0\n5.0 inert\n"


@pytest.mark.parametrize("early", ["patch_all()", "pass"])
def test_the_clock_replays_under_gevent(run_python, early):
    source = f"""
        from gevent.monkey import patch_all
        {early}
        import random, sys, time, gevent, shadowcap
        shadowcap.record, patch_all()

        def work():
            time.sleep(0.001)
            return time.time(), random.random()

        with getattr(shadowcap, sys.argv[1])("run.scap"):
            print(work())
    """
    assert run_python(source, "record").stdout == run_python(source, "replay").stdout
