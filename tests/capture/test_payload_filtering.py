"""A payload that the policy forbids reaches neither the disk nor the export, by any path."""

import contextvars
import threading
import uuid

import pytest

import shadowcap
from shadowcap import Policy, Rule, capture, open_journal
from shadowcap.adapters.wsgi import ShadowcapMiddleware
from tests.capture.support import get_completeness, job, read_runs, read_segment_bytes, shop
from tests.support.fakes import Store


@pytest.mark.parametrize("limit", ["store", "export"])
def test_paths_random_values_and_spawn_arguments_are_plain_data(directory, tmp_path, limit):
    uuids = []

    def app(environ, start_response):
        uuids.append(uuid.uuid4())
        (thread := threading.Thread(target=shop.put, args=(1234,))).start()
        thread.join()
        start_response("200 OK", [])
        return [b"private"]

    request = {"REQUEST_METHOD": "GET", "PATH_INFO": "/patients/private", "wsgi.url_scheme": "http"}
    with capture(directory, policy=Policy(export_to=str(tmp_path / "out"), **{limit: []})):
        assert ShadowcapMiddleware(app)(request, lambda *args: None) == [b"private"]
    journal, data = open_journal(tmp_path / "out"), read_segment_bytes(tmp_path / "out")
    assert [(run.name, run.complete) for run in journal.runs()] == [("GET /***", False)]
    assert not any(item in data for item in (b"private", uuids[0].bytes[:6], uuids[0].hex[:8].encode()))
    assert {
        journal.reader.decode_event_header(event)[0].argument_hashes
        for batch in journal.iter_event_batches()
        for event in batch
    } == {()}


def test_a_payload_of_two_classes_needs_both_to_be_allowed(directory):
    with capture(directory, policy=Policy(store=["plain", "opaque"])):
        job({"password": "hunter2hunter2", "name": "private", "lock": threading.Lock()})
    assert b"private" not in read_segment_bytes(directory)


@pytest.mark.parametrize("setting", [{"store": []}, {"record": False}])
def test_a_rule_for_an_operation_covers_the_stream_that_it_returns(directory, setting):
    class Cards(Store):
        def numbers(self):
            yield "private"

    cards = shadowcap.wrap(Cards())
    listing = shadowcap.entry("listing")(lambda: len(list(cards.numbers())))
    other = shadowcap.entry("other")(lambda: len(list(cards.rows(1))))
    with capture(directory, policy=Policy(rules=[Rule(operation="numbers", **setting)])):
        assert (listing(), other()) == (1, 1)
    assert get_completeness(directory) == [False, True]
    assert b"private" not in read_segment_bytes(directory)


def call_in_thread():
    contextvars.Context().run(shop.put, "private")  # as a worker that takes jobs from a queue does


def call_in_shared_scope():
    with shadowcap.scope("cache", shared=True):
        shop.get("private")


def call_in_nested_run():
    job("private")


@pytest.mark.parametrize("work", [call_in_thread, call_in_shared_scope, call_in_nested_run])
def test_a_route_s_rule_holds_for_the_work_of_its_unsampled_runs(directory, work):
    rules = [Rule(route="job", sample_rate=1), Rule(route="pay", sample_rate=0, store=[])]
    with capture(directory, policy=Policy(rules=rules)):
        shadowcap.entry("pay")(work)()
        job("public")
    assert b"public" in read_segment_bytes(directory)
    assert b"private" not in read_segment_bytes(directory)


@pytest.mark.parametrize(("outside_runs", "is_captured"), [(None, False), (True, True)])
def test_the_threads_of_unsampled_runs_are_not_captured_without_outside_runs(
    directory, outside_runs, is_captured
):
    with capture(directory, policy=Policy(sample_rate=0, outside_runs=outside_runs)):
        shadowcap.entry("pay")(call_in_thread)()
    assert (b"private" in read_segment_bytes(directory)) is is_captured


def test_start_up_is_bounded_in_a_process_with_no_runs(directory, monkeypatch):
    monkeypatch.setattr("shadowcap._record.capture.policy_filter.MAX_CHECKPOINT_EVENTS", 3)
    with capture(directory, policy=Policy(sample_rate=0.5)):
        for key in range(10):
            shop.put(key)
    assert [call.arguments["key"] for call in open_journal(directory).calls()] == [0, 1, 2]
    assert read_runs(directory) == []
