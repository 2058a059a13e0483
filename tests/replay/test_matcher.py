import threading
from unittest import mock

import pytest

import shadowcap
from shadowcap import MissingCall, OutOfOrder, Profile, UnusedCalls
from tests.support.fakes import create_store


@pytest.fixture
def db():
    return create_store()


@pytest.mark.parametrize(
    ("recorded", "changed", "expected_pattern"),
    [([1, 2], [1, 3], "value[1]"), ([{"id": 1}], [{"id": 2}], "value[*].id")],
)
def test_the_ignore_hint_never_covers_an_entire_list(path, db, recorded, changed, expected_pattern):
    with shadowcap.record(path):
        db.put("key", recorded)
    with pytest.raises(MissingCall) as raised, shadowcap.replay(path):
        db.put("key", changed)
    assert f'ignore=["{expected_pattern}"]' in str(raised.value)


def test_identical_calls_get_their_results_in_order_and_one_more_is_a_miss(path, db):
    with shadowcap.record(path):
        live = [db.poll() for _ in range(3)]
    assert [call.sequence for call in shadowcap.open_journal(path).calls()] == [1, 2, 3]
    with pytest.raises(MissingCall, match="recorded 3 times, asked 4 times"), shadowcap.replay(path):
        assert [db.poll() for _ in range(3)] == live
        db.poll()


def test_a_lookup_made_twice_reports_both_counts(path, db):
    with shadowcap.record(path):
        db.get("a")
    with pytest.raises(MissingCall, match="recorded once, asked twice"), shadowcap.replay(path):
        db.get("a"), db.get("a")


def test_arguments_compare_by_value(path, db):
    with shadowcap.record(path):
        live = db.put("a", {"x": 1, "y": {1, 2, 3}}), db.put("b")
    with shadowcap.replay(path) as replay:
        assert (db.put(value={"y": {3, 2, 1}, "x": 1}, key="a"), db.put("b", None, ttl=60)) == live
    assert replay.fidelity.matching.status == "exact"


@pytest.mark.parametrize("other", [1.0, True, "1", b"1", [1], None])
def test_values_of_another_type_differ(path, db, other):
    with shadowcap.record(path):
        db.put("a", 1)
    with pytest.raises(MissingCall, match="value +recorded 1 +now"), shadowcap.replay(path):
        db.put("a", other)


def test_a_changed_default_is_a_changed_call_and_a_new_parameter_is_not(path):
    def get_original(key, limit=10): ...
    def get_with_new_parameter(key, limit=10, fresh=False): ...
    def get_with_new_default(key, limit=20): ...

    with shadowcap.record(path):
        shadowcap.wrap(get_original, "api", name="get")("a")
    with shadowcap.replay(path):
        shadowcap.wrap(get_with_new_parameter, "api", name="get")("a")
    with pytest.raises(MissingCall, match="limit +recorded 10"), shadowcap.replay(path):
        shadowcap.wrap(get_with_new_default, "api", name="get")("a")


def test_a_miss_shows_the_line_the_closest_call_a_diff_and_a_hint(path, db):
    with shadowcap.record(path), shadowcap.scope("checkout"), shadowcap.scope("pricing"):
        db.put("other", 0)
        db.put("cart", [{"quantity": 1}, {"quantity": 2}])
    with pytest.raises(MissingCall) as raised, shadowcap.replay(path):
        with shadowcap.scope("checkout"), shadowcap.scope("pricing"):
            db.put("cart", [{"quantity": 1}, {"quantity": 3}])
    lines = [" ".join(line.split()) for line in str(raised.value).splitlines()]
    assert lines[0] == "store.put was not recorded with these arguments"
    assert "test_matcher.py:" in lines[1]
    assert lines[1].endswith("in scope checkout/pricing")
    assert lines[2:4] == [f"closest call 2 of {path}", "value[1].quantity recorded 2 now 3"]
    assert lines[5].endswith('@operation(ignore=["value[*].quantity"])')


def test_a_new_ignore_rule_works_on_an_old_journal(path, db):
    with shadowcap.record(path):
        live = db.put("a", {"request_id": 1, "n": 2})
    declared = {"put": shadowcap.operation(ignore=["value.request_id"])}
    port_with_rule = shadowcap.wrap(shadowcap.unwrap(db), "store", operations=declared)
    profiles = Profile(ignore=["**.request_id"]), Profile(ignore={"store.p*": ["value.request_id"]})
    for port, profile in [(port_with_rule, None), *((db, profile) for profile in profiles)]:
        with shadowcap.replay(path, profile=profile) as replay:
            assert port.put("a", {"request_id": 9, "n": 2}) == live
        assert replay.fidelity.matching.status == "qualified"
    with pytest.raises(MissingCall), shadowcap.replay(path):
        port_with_rule.put("a", {"request_id": 9, "n": 3})


def test_the_scope_and_the_attempt_are_part_of_the_key(path, db):
    with shadowcap.record(path), shadowcap.scope("a"), shadowcap.attempt(2):
        db.poll()
    with pytest.raises(MissingCall, match="another scope"), shadowcap.replay(path):
        with shadowcap.scope("b"), shadowcap.attempt(2):
            db.poll()
    with pytest.raises(MissingCall, match="another attempt"), shadowcap.replay(path), shadowcap.scope("a"):
        db.poll()


def test_a_write_that_overtakes_is_out_of_order(path, db):
    with shadowcap.record(path):
        db.get("a"), db.put("b")
    with (
        pytest.raises(OutOfOrder, match=r"(?s)store.put.*expected +store.get"),
        shadowcap.replay(path) as replay,
    ):
        db.put("b"), db.get("a")
    assert replay.fidelity.order.status == "failed"


def test_a_read_may_not_overtake_a_write(path, db):
    with shadowcap.record(path):
        db.get("x"), db.put("a"), db.get("a")
    with pytest.raises(OutOfOrder), shadowcap.replay(path):
        db.get("a")


def test_reads_in_set_order_pass_under_another_hash_seed(run_python):
    source = """
        import sys, shadowcap
        from tests.support.fakes import create_store
        db = create_store()
        with getattr(shadowcap, sys.argv[1])("run.scap") as session:
            results = {key: db.get(key) for key in set("abcdefghij")}
            db.put("done")
        print(sorted(results.items()))
        print(sys.argv[1] == "replay" and session.fidelity.order.status)
    """
    live = run_python(source, "record", PYTHONHASHSEED="1").stdout.splitlines()
    assert run_python(source, "replay", PYTHONHASHSEED="2").stdout.splitlines() == [live[0], "qualified"]


def test_unused_calls_fail_at_the_end(path, db):
    with shadowcap.record(path):
        db.put("a"), db.put("b")
    with pytest.raises(UnusedCalls, match="store.put {'key': 'b'}"), shadowcap.replay(path) as replay:
        db.put("a")
    assert replay.fidelity.matching.counts == {"exact": 1, "unused": 1}


def test_an_expected_exception_does_not_hide_unused_calls(path, db):
    with shadowcap.record(path):
        db.put("a")
    with pytest.raises(UnusedCalls), shadowcap.replay(path):
        raise ValueError("raised too early")


def test_a_failed_assertion_takes_precedence_over_unused_calls(path, db):
    with shadowcap.record(path):
        db.put("a")
    with pytest.raises(AssertionError) as raised, shadowcap.replay(path):
        raise AssertionError("the test's own")
    assert "1 recorded call was not made" in raised.value.__notes__[0]


def test_a_swallowed_failure_is_raised_again(path, db):
    with shadowcap.record(path):
        db.put("a")
    with pytest.raises(MissingCall) as final_error, shadowcap.replay(path) as replay:
        with pytest.raises(MissingCall) as first_error:
            db.put("b")
        db.put("a")
    assert final_error.value is first_error.value
    assert not replay.fidelity.passed


def test_a_retry_loop_that_keeps_missing_is_stopped(path, db):
    with shadowcap.record(path):
        pass
    with pytest.raises(MissingCall), shadowcap.replay(path):
        while True:
            try:
                db.poll()
            except Exception:
                continue
    assert shadowcap.unwrap(db).calls == 0


def test_going_live_requires_an_authority_and_is_reported(path, db):
    with pytest.raises(ValueError, match="authority"):
        Profile(on_miss="live")
    with shadowcap.record(path):
        db.put("a")
    with shadowcap.replay(path, profile=Profile(on_miss="live", authority="staging is ours")) as replay:
        assert (db.put("a"), db.put("b")) == (["a", 1], ["b", 2])
    assert replay.fidelity.isolation.status == "qualified"
    assert "staging is ours" in replay.fidelity.isolation.reasons[0]


def test_a_test_can_provide_a_new_call_and_skip_an_old_one(path, db):
    with shadowcap.record(path):
        db.put("begin"), db.put("rollback"), db.put("close")
    with shadowcap.replay(path) as replay:
        replay.skip("store", "put", arguments={"key": "rollback"})
        replay.provide("store", "put", "committed", arguments={"key": "commit"})
        assert [db.put(key) for key in ("begin", "commit", "close")] == [
            ["begin", 1],
            "committed",
            ["close", 3],
        ]
        with pytest.raises(ValueError, match="no such unused call"):
            replay.skip("store", "get")
    assert replay.fidelity.matching.status == "qualified"
    with pytest.raises(MissingCall), shadowcap.replay(path) as replay:
        replay.provide("store", "poll", 1)
        db.poll(), db.poll()


def test_an_opaque_argument_fails_until_it_is_ignored(path, db):
    with shadowcap.record(path):
        live = db.put("a", threading.Lock())
    with (
        pytest.raises(MissingCall, match=r'(?s)ignore=\["value"\].*register_codec'),
        shadowcap.replay(path) as replay,
    ):
        db.put("a", threading.Lock())
    assert replay.fidelity.values.status == "failed"
    with shadowcap.replay(path, profile=Profile(ignore=["value"])):
        assert db.put("a", mock.Mock()) == live


def test_a_callback_fails_coverage_unless_it_is_declared(path):
    def for_each(callback):
        callback(1)

    with shadowcap.record(path):
        shadowcap.wrap(for_each)(lambda item: None)
    with pytest.raises(shadowcap.IncompleteCapture, match="callbacks=True"), shadowcap.replay(path) as replay:
        shadowcap.wrap(for_each)(lambda item: None)
    assert replay.fidelity.coverage.status == "failed"
    with shadowcap.replay(path):
        shadowcap.wrap(for_each, operations={"for_each": shadowcap.operation(callbacks=True)})(
            lambda item: None
        )


def test_recorded_text_cannot_write_to_the_terminal_through_an_error(path, db):
    with shadowcap.record(path), shadowcap.scope("\x1b[2J"):
        db.put("\x1b[31m")
    with pytest.raises(MissingCall) as raised, shadowcap.replay(path):
        db.put("\x1b[31m")
    assert "\x1b" not in str(raised.value)


def test_a_replay_that_spans_many_frames(path, db):
    with shadowcap.record(path):
        for index in range(60_000):
            db.put(index)
    with shadowcap.replay(path) as replay:
        assert all(db.put(index) == [index, index + 1] for index in range(60_000))
    assert replay.fidelity.matching.counts == {"exact": 60_000}
