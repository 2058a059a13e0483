"""Starting and stopping sessions, their hooks, and their isolation from each other."""

import asyncio
import concurrent.futures
import json
import queue
import threading

import pytest

import shadowcap
from tests.support.fakes import create_store


@pytest.fixture
def db():
    return create_store()


def test_sessions_work_as_decorators_async_blocks_and_by_start_and_stop(path, db):
    live = shadowcap.record(path)(db.poll)()

    @shadowcap.replay(str(path))
    async def decorated():
        return db.poll()

    async def in_block():
        async with shadowcap.replay(path):
            return db.poll()

    assert asyncio.run(decorated()) == asyncio.run(decorated()) == asyncio.run(in_block()) == live
    session = shadowcap.replay(path).start()
    assert db.poll() == live
    session.stop()
    assert session.fidelity.passed
    assert db.poll() == [2]


def test_an_existing_journal_is_replaced_only_on_request(path, db):
    with shadowcap.record(path):
        db.put("old")
    with pytest.raises(shadowcap.JournalError, match="overwrite=True"):
        shadowcap.record(path).start()
    with shadowcap.record(path, overwrite=True):
        db.put("new")
        assert next(shadowcap.open_journal(path).calls()).arguments == {"key": "old"}
    assert next(shadowcap.open_journal(path).calls()).arguments == {"key": "new"}
    assert list(path.parent.iterdir()) == [path]


def test_a_script_that_never_stops_its_recording_still_finalizes_it(run_python, path):
    run_python("import shadowcap; shadowcap.record('run.scap').start(); shadowcap.wrap(len)('abc')")
    assert shadowcap.open_journal(path).complete


def test_every_hook_is_listed_in_receipts_and_removed(path, tmp_path):
    originals = threading.Thread.start, asyncio.BaseEventLoop.create_task, concurrent.futures.wait.__code__
    with shadowcap.record(path) as outer:
        assert threading.Thread.start is not originals[0]
        with shadowcap.record(tmp_path / "inner.scap") as inner:
            pass
        assert {receipt.state for receipt in inner.receipts} == {"shared"}
        assert {receipt.state for receipt in outer.receipts} == {"installed"}
    assert "threading.Thread.start" in [receipt.name for receipt in outer.receipts]
    assert all(receipt.removed for receipt in outer.receipts + inner.receipts)
    assert (
        threading.Thread.start,
        asyncio.BaseEventLoop.create_task,
        concurrent.futures.wait.__code__,
    ) == originals


def test_a_hook_beneath_another_patch_is_reported_as_inert(run_python):
    done = run_python("""
        import threading, shadowcap
        with shadowcap.record("run.scap") as session:
            ours = threading.Thread.start
            threading.Thread.start = lambda self: ours(self)
        threading.Thread(target=print, args=["ran"]).start()
        (receipt,) = [item for item in session.receipts if item.name == "threading.Thread.start"]
        assert (receipt.state, receipt.removed) == ("inert", False)
    """)
    assert done.stdout == "ran\n"


def test_overlapping_sessions_never_see_each_others_calls(tmp_path, db):
    barrier = threading.Barrier(2)

    def session(kind, name):
        with kind(tmp_path / name):
            barrier.wait()
            results = [db.poll() for _ in range(50)]
            barrier.wait()
        return results

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        live = list(pool.map(session, [shadowcap.record] * 2, "ab"))
        assert list(pool.map(session, [shadowcap.replay] * 2, "ab")) == live


def test_a_thread_from_one_replay_cannot_call_during_the_next(path, db):
    with shadowcap.record(empty := path.with_name("empty.scap")):
        pass
    with shadowcap.record(path):
        live = db.poll()
    go, errors = threading.Event(), []

    def poll_after_replay():
        go.wait()
        with pytest.raises(shadowcap.LiveCallBlocked) as raised:
            db.poll()
        errors.append(str(raised.value))

    with shadowcap.replay(empty):
        thread = threading.Thread(target=poll_after_replay)
        thread.start()
    with shadowcap.replay(path):
        go.set()
        thread.join()
        assert db.poll() == live
    assert "empty.scap is closed" in errors[0]
    assert shadowcap.unwrap(db).calls == 1


def test_a_thread_with_no_context_joins_the_one_session_and_cannot_go_live_between_two(path, db):
    requests, replies = queue.Queue(), queue.Queue()

    def serve():
        for _ in iter(requests.get, None):
            try:
                replies.put(db.poll())
            except shadowcap.ReplayError as error:
                replies.put(error)

    def request_poll():
        requests.put("poll")
        return replies.get()

    threading.Thread(target=serve, daemon=True).start()
    with shadowcap.record(path):
        live = request_poll()
    with shadowcap.replay(path):
        assert request_poll() == live
    with pytest.raises(shadowcap.ReplayError), shadowcap.replay(path), shadowcap.replay(path):
        assert isinstance(request_poll(), shadowcap.LiveCallBlocked)
    assert request_poll() == [2]
    requests.put(None)


def test_a_forked_child_cannot_go_live_during_a_replay(run_python):
    done = run_python("""
        import os, warnings, shadowcap
        warnings.simplefilter("ignore")
        live = shadowcap.wrap(lambda: "live", name="live")
        with shadowcap.record("run.scap"): pass
        with shadowcap.replay("run.scap", allow=["fork"]):
            if not os.fork():
                try: print(live(), flush=True)
                except shadowcap.LiveCallBlocked: print("blocked", flush=True)
                os._exit(0)
            os.wait()
    """)
    assert done.stdout == "blocked\n"


def test_the_fidelity_is_an_object_json_and_a_table(path, db):
    with shadowcap.record(path, app_version="1.0"):
        db.poll()
    with shadowcap.replay(path, app_version="1.1") as replay:
        db.poll()
        with pytest.raises(shadowcap.ShadowcapError, match="has not ended"):
            _ = replay.fidelity
    fidelity = replay.fidelity
    names = [
        "capture",
        "coverage",
        "matching",
        "values",
        "order",
        "streams",
        "entropy",
        "isolation",
        "artifacts",
        "outcome",
    ]
    assert [dimension.name for dimension in fidelity] == names
    assert (fidelity.streams.status, fidelity["streams"].count) == ("exact", 0)
    assert fidelity.passed
    assert fidelity.artifacts.reasons == ("application was 1.0, and is 1.1 now",)
    assert json.loads(fidelity.to_json())["dimensions"]["artifacts"]["status"] == "qualified"
    assert "matching   exact      1 exact" in str(fidelity)


def test_a_missing_journal_fails_before_the_block_runs(path):
    with pytest.raises(shadowcap.JournalError, match="run.scap"):
        shadowcap.replay(path).start()
    assert create_store().poll() == [1]
