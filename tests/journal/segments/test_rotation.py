import io
import os
import random
import shutil
import stat
import threading

import msgpack
import pytest
import zstandard

from shadowcap._errors import JournalError
from shadowcap._journal.format.events import BODY, FAILED, RAISED, SHARED
from shadowcap._journal.read.validation import validate_journal
from shadowcap._journal.reader import open_journal
from shadowcap._journal.segments import shared_checkpoint
from shadowcap._journal.write.journal_builder import extract_run
from tests.journal.segments.support import (
    add_complete_run,
    add_shared_call,
    begin_run,
    create_store,
    end_run,
    list_complete_runs,
    list_segment_files,
    read_completeness,
    read_shared_results,
    rotate_segment,
    wait_until,
    wait_until_written,
)
from tests.journal.support import add_event, flip_bit


def test_segments_are_readable_individually_and_as_one_journal(start_store, directory):
    store, large = start_store(), os.urandom(100_000)
    for run in (1, 2, 3):
        add_complete_run(store, run, large)
        rotate_segment(store)
    store.close()
    journal, paths = open_journal(directory), list_segment_files(directory)
    assert (journal.status, journal.complete, journal.is_capture) == ("sealed", True, True)
    assert [call.result for call in journal.calls()] == [large] * 3
    assert sorted(directory.iterdir()) == paths
    for run, path in zip((1, 2, 3), paths, strict=False):
        standalone = open_journal(shutil.copy(path, directory.parent / "alone.scap"))
        assert (
            standalone.complete,
            list_complete_runs(standalone.path),
            next(standalone.calls()).result,
        ) == (True, [run], large)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        stream = zstandard.ZstdDecompressor().stream_reader(
            io.BytesIO(path.read_bytes()), read_across_frames=True
        )
        assert [record[0] for record in msgpack.Unpacker(stream)][-3:] == [69, 66, 67]


def test_a_large_payload_is_stored_once_in_a_segment(start_store, directory):
    store, large = start_store(), os.urandom(2_000_000)
    for run in range(1, 4):
        add_complete_run(store, run, large)
    store.close()
    assert list_complete_runs(directory) == [1, 2, 3]
    assert sum(path.stat().st_size for path in directory.iterdir()) < 2_100_000


def test_segments_rotate_by_size(start_store, directory):
    store = start_store(segment_size=10_000)
    for run in range(1, 10):
        add_complete_run(store, run, os.urandom(4000))
        wait_until_written(store)
    store.close()
    assert [list_complete_runs(path) for path in list_segment_files(directory)] == [
        [1, 2, 3],
        [4, 5, 6],
        [7, 8, 9],
        [],
    ]


def test_segments_rotate_by_age_but_not_while_idle(start_store, directory):
    store = start_store(segment_age=0.01)
    add_shared_call(store, "token", "t")
    wait_until(lambda: store.get_statistics().segments == 2)
    steps = store._segment_writer.step_count
    wait_until(lambda: store._segment_writer.step_count > steps + 20)
    assert len(list_segment_files(directory)) == 2


def test_a_run_that_spans_segments_is_complete_only_with_all_of_them(start_store, directory):
    store = start_store()
    begin_run(store, 1)
    for run in (2, 3):
        rotate_segment(store)
        add_event(store, {"step": run}, "x" * 50_000, run=1)
        add_complete_run(store, run)
    end_run(store, 1, 3)
    rotate_segment(store)
    add_event(store, {"step": "late"}, run=1)
    rotate_segment(store)
    add_complete_run(store, 4)
    store.close()
    run = open_journal(directory).run(f"{store.session}-1")
    assert (run.complete, [call.arguments["step"] for call in run.calls()]) == (True, [2, 3, "late"])
    paths = list_segment_files(directory)
    assert read_completeness(paths[0]) == {1: False}
    paths[3].unlink()
    assert read_completeness(directory) == {1: False, 2: True, 3: True, 4: True}
    assert open_journal(directory).problems == [f"session {store.session}: segment 4 is missing"]


def test_a_live_capture_shows_what_is_still_in_the_ring(start_store, directory, mapped_ring):
    store = start_store()
    add_complete_run(store, 1)
    rotate_segment(store)
    journal = open_journal(directory)
    add_complete_run(store, 2)
    assert (open_journal(directory).status, list_complete_runs(directory)) == ("live", [1, 2])
    store.close()
    assert [run.complete for run in journal.runs()] == [True, True]  # its files have been renamed since


def test_a_missing_ring_affects_only_the_runs_in_the_open_segment(
    start_store, directory, tmp_path, mapped_ring
):
    store = start_store()
    add_complete_run(store, 1)
    rotate_segment(store)
    add_complete_run(store, 2)
    wait_until_written(store)
    copy = shutil.copytree(directory, tmp_path / "copy", ignore=shutil.ignore_patterns("*.ring"))
    assert read_completeness(copy) == {1: True, 2: False}
    create_store(copy).close()
    assert (open_journal(copy).status, read_completeness(copy)) == ("sealed", {1: True, 2: False})


def test_reading_many_segments_keeps_few_files_open(start_store, directory, monkeypatch):
    monkeypatch.setattr("shadowcap._journal.read.storage._MAX_PRELOAD_BYTES", 0)
    for _ in range(30):
        add_complete_run(store := start_store(), 1, "x" * 40_000)
        store.close()
    before = len(os.listdir("/dev/fd"))
    calls = [call for run in open_journal(directory).runs() if run.complete for call in run.calls()]
    assert [call.result for call in calls] == ["x" * 40_000] * 30
    assert len(os.listdir("/dev/fd")) < before + 15


def test_runs_report_whether_they_ended_or_failed(start_store, directory):
    store = start_store()
    for run, flags in enumerate((0, RAISED, FAILED), 1):
        add_complete_run(store, run, flags=flags)
    begin_run(store, 4)
    store.close()
    runs = list(open_journal(directory).runs())
    assert [(run.ended, run.failed) for run in runs] == [
        (True, False),
        (True, True),
        (True, True),
        (False, False),
    ]
    assert [run.problems for run in runs] == [[], [], [], ["the run's end is not in the journal"]]


def test_a_directory_has_a_part_for_each_process(start_store, directory):
    first, second = start_store(), start_store()
    add_complete_run(first, 1, "first")
    add_complete_run(second, 1, "second")
    first.close(), second.close()
    journal = open_journal(directory)
    assert {part.session for part in journal.parts()} == {first.session, second.session}
    assert journal.part(f"{second.session}-1").session == second.session
    assert [call.result for call in journal.calls(run=f"{first.session}-1")] == ["first"]
    with pytest.raises(JournalError, match="has no run .*-2'; its runs include"):
        journal.run(f"{first.session}-2")
    with pytest.raises(JournalError, match="2 processes; name one run"):
        journal.iter_event_batches()


def test_corruption_affects_only_the_runs_in_the_damaged_segments(start_store, directory):
    store = start_store()
    for run in (1, 2, 3):
        add_complete_run(store, run, os.urandom(5000))
        rotate_segment(store)
    store.close()
    _, second, third, _ = list_segment_files(directory)
    second.write_bytes(flip_bit(second.read_bytes(), 2500))
    third.write_bytes(b"not a journal")
    journal = open_journal(directory)
    assert (journal.status, list_complete_runs(directory), len(journal.read_errors)) == ("corrupt", [1], 1)


def test_a_run_gets_the_latest_shared_results_before_its_start(start_store, directory):
    store = start_store()
    add_shared_call(store, "config", "c", scope="start-up")
    add_shared_call(store, "token", "old")
    add_complete_run(store, 1)
    add_shared_call(store, "token", "new", run=7)
    rotate_segment(store)
    add_complete_run(store, 2)
    add_shared_call(store, "token", "newest")
    add_complete_run(store, 3)
    store.close()
    journal = open_journal(directory)
    assert [read_shared_results(journal, run) for run in (1, 2, 3)] == [
        ["c", "old"],
        ["c", "new"],
        ["c", "newest"],
    ]
    assert read_shared_results(journal, None) == ["c", "old", "new", "newest"]
    list_segment_files(directory)[0].unlink()
    assert read_shared_results(open_journal(directory), None) == ["c", "new", "newest"]
    assert (read_shared_results(open_journal(directory), 2), read_completeness(directory)) == (
        ["c", "new"],
        {2: True, 3: True},
    )


def test_a_checkpoint_includes_the_handle_calls_and_bodies_of_a_shared_call(start_store, directory):
    store, large = start_store(), "x" * 100_000
    for handle in (1, 300):
        add_shared_call(store, "cursor", f"cursor {handle}", result_handle=handle)
        for row in "ab":
            add_shared_call(store, "fetch", f"{row}{handle}", target_handle=handle)
        add_shared_call(store, "get", {"body": handle})
        add_event(store, [handle, [], "exhausted"], large + str(handle), kind=BODY, flags=SHARED)
    rotate_segment(store)
    add_complete_run(store, 1)
    store.close()
    standalone = open_journal(list_segment_files(directory)[1])
    assert read_shared_results(standalone, 1) == ["cursor 300", "a300", "b300", {"body": 300}, large + "300"]
    assert list_complete_runs(standalone.path) == [1]


def test_start_up_is_the_last_to_be_evicted(start_store, directory, monkeypatch):
    monkeypatch.setattr(shared_checkpoint, "MAX_CHECKPOINT_EVENTS", 4)
    store = start_store()
    add_shared_call(store, "config", "c", scope="start-up")
    for key in range(100):
        add_shared_call(store, key, key)
    assert len(store._checkpoint.events) <= 13
    rotate_segment(store)
    add_complete_run(store, 1)
    store.close()
    marker = "some shared calls were not retained: the checkpoint size limit was exceeded"
    assert (set(read_shared_results(open_journal(directory), 1)), store.get_statistics().evicted) == (
        {"c", marker, 98, 99},
        98,
    )


def test_concurrent_runs_stay_complete_with_their_own_results_across_rotation(
    start_store, directory, monkeypatch
):
    monkeypatch.setattr("shadowcap._journal.segments.segment_writer._CHECKPOINT_INTERVAL_BYTES", 5000)
    store, payloads = (
        start_store(segment_size=30_000),
        [os.urandom(size) for size in (5, 500, 40_000, 41_000)],
    )

    def produce_runs(first):
        rng = random.Random(first)
        for run in range(first, 401, 4):
            add_shared_call(store, first, run)
            add_complete_run(store, run, rng.choice(payloads))
            if run % 10 < 2:
                store.flush()

    threads = [threading.Thread(target=produce_runs, args=(first,)) for first in (1, 2, 3, 4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    store.close()
    journal = open_journal(directory)
    assert len(list_segment_files(directory)) > 3
    assert (
        sorted(list_complete_runs(directory))
        == sorted(read_shared_results(journal, None))
        == list(range(1, 401))
    )
    assert all(read_shared_results(journal, run).count(run) == 1 for run in range(1, 401))
    assert all(not validate_journal(open_journal(path)).problems for path in list_segment_files(directory))


def test_an_extract_has_the_run_its_children_and_their_shared_events(start_store, directory, path):
    store, large = start_store(), "x" * 100_000
    add_shared_call(store, "token", "old")
    add_shared_call(store, "token", large, run=9)
    add_complete_run(store, 1)
    begin_run(store, 2)
    rotate_segment(store)
    begin_run(store, 3, parent=2)
    add_shared_call(store, "ping", "pong", run=3)
    end_run(store, 3, 2)
    end_run(store, 2, 2)
    add_shared_call(store, "token", "later")
    store.close()
    extract_run(open_journal(directory), f"{store.session}-2", path)
    extract = open_journal(path)
    assert (extract.complete, extract.is_capture, read_completeness(path)) == (True, True, {2: True, 3: True})
    assert (read_shared_results(extract, None), extract.session) == ([large, "pong"], store.session)
    assert not validate_journal(extract).run_problems


def test_an_extract_of_an_incomplete_run_is_incomplete(start_store, directory, path):
    store = start_store()
    add_complete_run(store, 1)
    begin_run(store, 2)
    end_run(store, 2, 2)
    rotate_segment(store)
    add_event(store, run=1)
    begin_run(store, 3, parent=2)
    end_run(store, 3)
    rotate_segment(store)
    store.close()
    list_segment_files(directory)[1].unlink()
    for run in (1, 2):
        extract_run(open_journal(directory), f"{store.session}-{run}", path)
        assert read_completeness(path) == {run: False}
