"""A session inside another neither goes live under a replay nor leaves a journal falsely complete."""

import asyncio
import concurrent.futures
import contextlib
import sqlite3
import threading
import urllib.request

import pytest

import shadowcap
from tests.support.fakes import create_store, read_journal_bytes
from tests.support.random_server import HOSTS, serve_random_bytes


def get_keys(path):
    return [call.arguments["key"] for call in shadowcap.open_journal(path).calls()]


def call_directly(function):
    return function()


def call_in_thread(function):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


def call_in_task(function):
    async def call():
        return function()

    async def spawn():
        return await asyncio.create_task(call())

    return asyncio.run(spawn())


@pytest.mark.parametrize("call", [call_directly, call_in_thread, call_in_task])
def test_a_program_with_a_record_block_replays_from_either_journal(path, call):
    db, inner_path = create_store(), path.with_name("inner.scap")

    @shadowcap.entry("job")
    def run_job(key):
        return db.put(key)

    def run_block():
        return db.put("inner"), run_job("in run"), call_in_thread(lambda: db.put("in thread"))

    def record_block():
        with shadowcap.record(inner_path, overwrite=True) as recording:
            result = run_block()
            recording.flush()
        return result

    def run_program():
        return run_job("before"), call(record_block), db.put("after")

    with shadowcap.record(path):
        live = run_program()
    assert get_keys(path) == ["before", "inner", "in run", "in thread", "after"]
    assert get_keys(inner_path) == ["inner", "in run", "in thread"]
    assert all(run.complete for run in shadowcap.open_journal(path).runs())
    inner_bytes = inner_path.read_bytes()
    with shadowcap.replay(path) as replay:
        assert run_program() == live
    assert replay.fidelity.matching.status == "exact"
    for program in run_block, record_block:
        with shadowcap.replay(inner_path):
            assert program() == live[1]
    assert shadowcap.unwrap(db).calls == 5
    assert inner_path.read_bytes() == inner_bytes


def test_clients_of_both_recordings_replay_from_the_outer_journal(path):
    def query_services(number):
        body = urllib.request.urlopen(f"{url}/{number}", timeout=10).read()
        with contextlib.closing(sqlite3.connect(path.with_name("data.db"))) as connection:
            return body, connection.execute("select ?, random()", (number,)).fetchall()

    def run_program():
        before = query_services(1)
        with shadowcap.record(path.with_name("inner.scap"), overwrite=True, hosts=HOSTS):
            inner = query_services(2)
        return before, inner, query_services(3)

    with serve_random_bytes(16) as url, shadowcap.record(path, hosts=HOSTS):
        live = run_program()
    with shadowcap.replay(path):
        assert run_program() == live


def test_a_thread_from_before_the_replay_cannot_record_live(path):
    db, is_replaying = create_store(), threading.Event()

    def record_call():
        is_replaying.wait()
        with shadowcap.record(path.with_name("inner.scap")):
            db.put("charge")

    with shadowcap.record(path):
        pass
    with concurrent.futures.ThreadPoolExecutor() as pool:
        future = pool.submit(record_call)
        with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
            is_replaying.set()
            future.exception()
    assert shadowcap.unwrap(db).calls == 0
    assert not path.with_name("inner.scap").exists()


def test_a_secret_of_the_outer_recording_reaches_neither_file(path):
    db, inner_path, secret = create_store(), path.with_name("inner.scap"), "k3Jx9-tulip-8f3a91c2-Zq"
    with shadowcap.record(path):
        db.put("login", {"password": secret})
        with shadowcap.record(inner_path):
            db.put("note", secret)
    assert secret.encode() not in read_journal_bytes(path) + read_journal_bytes(inner_path)


@pytest.mark.parametrize("inner_kind", ["other settings", "replay", "left open"])
def test_an_outer_journal_that_lacks_inner_calls_is_incomplete(path, inner_kind):
    db, inner_path = create_store(), path.with_name("inner.scap")
    with shadowcap.record(inner_path):
        db.put("inner")
    inner = {
        "other settings": shadowcap.record(inner_path, overwrite=True, secret_names=["pin"]),
        "replay": shadowcap.replay(inner_path),
        "left open": shadowcap.record(inner_path, overwrite=True),
    }[inner_kind]
    with shadowcap.record(path):
        inner.start()
        if inner_kind != "left open":
            db.put("inner")
            inner.stop()
    if inner_kind == "left open":
        db.put("inner")
        inner.stop()
    assert not shadowcap.open_journal(path).complete
    assert get_keys(inner_path) == ["inner"]
    assert shadowcap.open_journal(inner_path).complete


def test_a_captured_run_with_a_record_block_is_incomplete(path, tmp_path):
    db = create_store()

    @shadowcap.entry("job")
    def run_job(is_nested):
        if is_nested:
            with shadowcap.record(path):
                db.put("inner")

    with shadowcap.capture(tmp_path / "capture"):
        for is_nested in False, True, False:
            run_job(is_nested)
    runs = shadowcap.open_journal(tmp_path / "capture").runs()
    assert [run.complete for run in runs] == [True, False, True]


def test_a_recording_keeps_its_calls_from_a_capture_inside_it(path, tmp_path):
    db = create_store()
    with shadowcap.record(path), shadowcap.capture(tmp_path / "capture"):
        shadowcap.entry("job")(lambda: db.put("inner"))()
    assert get_keys(path) == ["inner"]
    assert shadowcap.open_journal(path).complete


def test_a_capture_that_a_second_one_displaces_is_incomplete(tmp_path):
    db = create_store()
    run_job = shadowcap.entry("job")(lambda key: db.put(key))
    with shadowcap.capture(tmp_path / "first"):
        run_job("outer")
        with shadowcap.capture(tmp_path / "second"):
            run_job("inner")
    first = shadowcap.open_journal(tmp_path / "first")
    assert not first.complete
    assert [run.complete for run in first.runs()] == [True]
    assert get_keys(tmp_path / "second") == ["inner"]


@pytest.mark.parametrize("makes_call", [True, False])
def test_a_forked_child_that_makes_calls_leaves_the_journal_incomplete(run_python, path, makes_call):
    run_python(
        """
        import os, sys, shadowcap
        send = shadowcap.wrap(lambda: None, name="send")
        with shadowcap.record("run.scap", allow=["fork"]):
            if not os.fork():
                sys.argv[1] == "True" and send()
                os._exit(0)
            os.wait()
        """,
        makes_call,
    )
    assert shadowcap.open_journal(path).complete is not makes_call
