import asyncio
import functools

import pytest

import shadowcap
from shadowcap import IncompleteCapture, MissingCall, OutcomeChanged, Profile, UnusedCalls
from tests.support.fakes import create_store

db = create_store()


@shadowcap.entry("checkout")
def checkout(cart, bonus=0):
    with shadowcap.scope("pricing"):
        return {"price": db.get(cart), "bonus": bonus + checkout.extra}


checkout.extra = 0


def get_run_ids(path):
    return [run.id for run in shadowcap.open_journal(path).runs()]


def test_each_invocation_is_a_run_that_replays_alone(path):
    with shadowcap.record(path):
        db.put("outside")
        live = [checkout(cart) for cart in (7, 8)]
    journal = shadowcap.open_journal(path)
    runs = list(journal.runs())
    assert [(run.name, run.arguments, run.complete) for run in runs] == [
        ("checkout", {"cart": cart}, True) for cart in (7, 8)
    ]
    assert [call.scope for call in journal.calls()] == ["", "checkout/pricing", "checkout/pricing"]
    with shadowcap.replay(path, run=runs[1].id) as replay:
        assert checkout(**runs[1].arguments) == live[1]
    assert replay.fidelity.outcome.counts == {"same": 1}


def test_a_run_that_is_never_entered_does_not_pass(path):
    with shadowcap.record(path):
        shadowcap.entry("idle")(lambda: None)()
    with pytest.raises(UnusedCalls), shadowcap.replay(path, run=get_run_ids(path)[0]) as replay:
        pass
    assert replay.fidelity.outcome.status == "unknown"


def test_a_run_with_other_arguments_or_an_unknown_id_is_refused(path):
    with shadowcap.record(path):
        checkout(7), checkout(8)
    with (
        pytest.raises(MissingCall, match="cart +recorded 7 +now 8"),
        shadowcap.replay(path, run=get_run_ids(path)[0]),
    ):
        checkout(8)
    with pytest.raises(shadowcap.JournalError, match="no run 'nope'"):
        shadowcap.replay(path, run="nope").start()


def test_a_changed_outcome_fails_with_a_diff_unless_it_is_left_to_the_test(path, monkeypatch):
    with shadowcap.record(path):
        checkout(7)
    monkeypatch.setattr(checkout, "extra", 5)
    with (
        pytest.raises(OutcomeChanged, match="return.bonus +recorded 0 +now 5"),
        shadowcap.replay(path) as replay,
    ):
        checkout(7)
    assert replay.fidelity.outcome.status == "failed"
    for profile in Profile(outcome="assert"), Profile(ignore=["return.bonus"]):
        with shadowcap.replay(path, profile=profile) as replay:
            assert checkout(7)["bonus"] == 5
        assert replay.fidelity.outcome.status == "qualified"


def test_a_recorded_failure_is_reproduced(path):
    job = shadowcap.entry("job")(lambda: db.fail("boom"))
    with pytest.raises(KeyError), shadowcap.record(path):
        job()
    with pytest.raises(KeyError, match="boom"), shadowcap.replay(path) as replay:
        job()
    assert replay.fidelity.passed


def test_a_new_crash_is_a_changed_outcome(path, monkeypatch):
    with shadowcap.record(path):
        checkout(7)
    monkeypatch.setattr(checkout, "extra", None)
    with pytest.raises(OutcomeChanged, match="now raises TypeError") as raised, shadowcap.replay(path):
        checkout(7)
    assert isinstance(raised.value.__cause__, TypeError)


def test_an_outcome_that_was_not_captured_is_unknown(path):
    job = shadowcap.entry("job")(lambda: object())
    with shadowcap.record(path):
        job()
    with pytest.raises(OutcomeChanged, match="not captured"), shadowcap.replay(path) as replay:
        job()
    assert replay.fidelity.outcome.status == "unknown"


def test_a_run_started_by_another_links_to_it_and_replays_with_it(path):
    batch = shadowcap.entry("batch")(lambda: [db.put("start"), checkout(1), db.put("end")])
    with shadowcap.record(path):
        live = batch()
    outer, inner = shadowcap.open_journal(path).runs()
    assert inner.parent == outer.id
    with shadowcap.replay(path, run=outer.id):
        assert batch() == live
    with shadowcap.replay(path, run=inner.id):
        assert checkout(1) == live[1]


def test_a_method_can_be_an_entry_point(record_and_replay):
    class Worker:
        @shadowcap.entry
        async def handle(self, job):
            return db.get(job)

    assert record_and_replay(lambda: Worker().handle("a"))[0] == "a"


def test_overlapping_runs_never_see_each_others_calls(path):
    @shadowcap.entry("request")
    async def request(name):
        first = db.poll()
        await asyncio.sleep(0.001)
        return name, first, db.poll()

    async def serve(names):
        return sorted(await asyncio.gather(*map(request, names)))

    with shadowcap.record(path):
        live = asyncio.run(serve("abc"))
    with shadowcap.replay(path):
        assert asyncio.run(serve("cba")) == live
    with shadowcap.replay(path, run=get_run_ids(path)[1]):
        assert asyncio.run(request("b")) == live[1]


def create_memoized_job(shared):
    @functools.cache
    def settings():
        with shadowcap.scope("settings", shared=shared):
            return db.get("settings"), list(db.rows(2))

    return shadowcap.entry("job")(lambda name: (name, settings()))


def test_a_lookup_memoized_in_another_run_reports_that_run(path):
    job = create_memoized_job(shared=False)
    with shadowcap.record(path):
        job("a"), job("b")
    first, second = get_run_ids(path)
    with (
        pytest.raises(MissingCall, match=rf"(?s)in run {first}.*shared=True"),
        shadowcap.replay(path, run=second),
    ):
        create_memoized_job(shared=False)("b")


def test_a_shared_scope_serves_every_run_any_number_of_times(path):
    job = create_memoized_job(shared=True)
    with shadowcap.record(path):
        live = job("a"), job("b")
    with shadowcap.replay(path, run=get_run_ids(path)[1]):
        assert create_memoized_job(shared=True)("b") == live[1]
    with shadowcap.replay(path):
        assert (create_memoized_job(shared=True)("a"), create_memoized_job(shared=True)("b")) == live
    with shadowcap.replay(path):
        assert (job("a"), job("b")) == live


def test_a_reusable_operation_gives_the_latest_result_before_the_run(path):
    def job(pings):
        return shadowcap.entry("job")(lambda: [db.ping() for _ in range(pings)])

    with shadowcap.record(path):
        db.ping()
        latest = db.ping()
        job(0)()
        db.ping()
    with shadowcap.replay(path, run=get_run_ids(path)[0], profile=Profile(outcome="assert")):
        assert job(2)() == [latest, latest]


KILLED_PROGRAM = """
    import os, shadowcap
    from tests.replay.test_runs import checkout, db
    shadowcap.record("run.scap").start()
    checkout(7)
    shadowcap.entry("fatal")(lambda: (db.put("last words"), os.kill(os.getpid(), 9)))()
"""


@pytest.mark.parametrize(
    "profile",
    [None, Profile(outcome="assert"), Profile(on_miss="live", authority="a test")],
    ids=["strict", "assert", "live"],
)
def test_after_a_kill_a_finished_run_passes_and_an_unfinished_one_never_does(run_python, path, profile):
    assert run_python(KILLED_PROGRAM, check=False).returncode == -9
    finished, fatal = get_run_ids(path)
    with shadowcap.replay(path, run=finished):
        assert checkout(7)["price"] == [7, 1]
    with (
        pytest.raises(IncompleteCapture, match="end"),
        shadowcap.replay(path, run=fatal, profile=profile) as replay,
    ):
        assert shadowcap.entry("fatal")(lambda: db.put("last words"))() == ["last words", 2]
    assert replay.fidelity.capture.status == "failed"


def test_no_truncation_or_flipped_bit_ever_passes(path, tmp_path):
    with shadowcap.record(path) as recording:
        for cart in range(3):
            checkout(cart)
            recording.flush()
    original, damaged = path.read_bytes(), tmp_path / "damaged.scap"
    flips = (
        original[:index] + bytes([original[index] ^ 1 << index % 8]) + original[index + 1 :]
        for index in range(len(original))
    )
    for data in [*(original[:length] for length in range(len(original))), *flips]:
        damaged.write_bytes(data)
        with pytest.raises((IncompleteCapture, shadowcap.JournalError)), shadowcap.replay(damaged):
            for cart in range(3):
                checkout(cart)


@pytest.mark.parametrize(("outcome", "is_suggested"), [("text", False), ({"stamp": 1}, True)])
def test_ignoring_is_suggested_for_a_field_and_never_for_the_entire_outcome(path, outcome, is_suggested):
    outcomes = iter([outcome, {"stamp": 2}])
    run_job = shadowcap.entry("job")(lambda: next(outcomes))
    with shadowcap.record(path):
        run_job()
    with pytest.raises(shadowcap.OutcomeChanged) as raised, shadowcap.replay(path):
        run_job()
    assert ("ignore=" in str(raised.value)) is is_suggested
