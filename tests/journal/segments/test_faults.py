import errno
import os
import shutil
import tracemalloc

import pytest

from shadowcap._journal import files
from shadowcap._journal.format.events import CALL
from shadowcap._journal.reader import open_journal
from shadowcap._journal.segments import drop_policy, segment_store
from tests.journal.segments.support import (
    add_complete_run,
    add_shared_call,
    begin_run,
    end_run,
    list_complete_runs,
    list_segment_files,
    patch_writes,
    read_completeness,
    read_shared_results,
    rotate_segment,
    simulate_full_disk,
    stall_writes,
    wait_until,
    wait_until_written,
)
from tests.journal.support import add_event


@pytest.mark.parametrize("fault", [stall_writes, simulate_full_disk])
def test_only_the_runs_that_lost_an_event_are_incomplete(start_store, directory, fault):
    store, affected = start_store(buffer_size=4096), {100}
    begin_run(store, 100), begin_run(store, 101)
    wait_until_written(store)
    with fault():
        for run in range(1, 41):
            dropped = store.get_statistics().dropped
            add_complete_run(store, run)
            affected |= {run} if store.get_statistics().dropped > dropped else set()
        add_event(store, "x" * 400, run=100)
    wait_until_written(store)
    end_run(store, 100, 1), end_run(store, 101, 1)  # a count that hides the loss, as a background task's can
    add_complete_run(store, 41)
    store.close()
    journal, statistics = open_journal(directory), store.get_statistics()
    assert 5 < len(affected) < 40
    assert set(list_complete_runs(directory)) == {*range(1, 42), 101} - affected
    assert (journal.status, journal.complete, statistics.last_error) == ("sealed", False, None)
    assert journal.losses == statistics.drop_reasons == {"the buffer was full": statistics.dropped}
    assert (statistics.accepted + statistics.dropped, statistics.durable) == (41 * 3 + 5, statistics.accepted)


def test_a_full_disk_is_reported_and_flush_and_close_do_not_raise(start_store):
    store = start_store()
    with simulate_full_disk():
        add_complete_run(store, 1)
        store.flush()
        statistics = store.get_statistics()
        store.close()
    assert (statistics.accepted, statistics.durable) == (3, 0)
    assert statistics.last_error.endswith("No space left on device")


def test_flush_and_close_time_out_on_a_stalled_disk_and_the_footer_is_written_later(
    start_store, directory, monkeypatch
):
    store = start_store()
    monkeypatch.setattr(segment_store, "DISK_TIMEOUT_SECONDS", 0.05)
    with stall_writes():
        add_complete_run(store, 1)
        store.flush()
        store.close()
        assert store.get_statistics().durable == 0
    wait_until(lambda: store._segment_writer.has_finished)
    assert (open_journal(directory).complete, list_complete_runs(directory)) == (True, [1])


def test_memory_stays_bounded_however_long_the_writer_is_stalled(start_store, directory, monkeypatch):
    monkeypatch.setattr(drop_policy, "RUN_END_MERGE_THRESHOLD", 10)
    monkeypatch.setattr(drop_policy, "MAX_PENDING_RUNS", 50)
    monkeypatch.setattr("shadowcap._journal.segments.shared_checkpoint.MAX_CHECKPOINT_EVENTS", 50)
    store = start_store(buffer_size=4096)
    add_complete_run(store, 1)
    wait_until_written(store)

    def add_runs(runs):
        for run in runs:
            add_complete_run(store, run, "x" * 600)
            add_shared_call(store, run, "result")
            store.record_drop(run, f"reason {run}")
        return tracemalloc.get_traced_memory()[0]

    with stall_writes():
        add_runs(range(2, 1200))
        tracemalloc.start()
        sizes = add_runs(range(1200, 2400)), add_runs(range(2400, 4000))
        tracemalloc.stop()
    wait_until_written(store)
    add_complete_run(store, 4000)
    store.close()
    assert sizes[1] - sizes[0] < 100_000
    assert list_complete_runs(directory) == [1, 4000]
    # Drops in the stalled writer's snapshot may be counted twice, but none may be missing.
    assert (
        0
        <= open_journal(directory).losses.total() - store.get_statistics().dropped
        <= drop_policy.MAX_PENDING_RUNS
    )


def test_a_drop_beyond_max_pending_runs_still_makes_its_run_incomplete(start_store, directory, monkeypatch):
    monkeypatch.setattr(drop_policy, "MAX_PENDING_RUNS", 1)
    store = start_store(buffer_size=4096)
    for run in (1, 2, 3):
        add_complete_run(store, run)
    rotate_segment(store)
    with stall_writes():
        while not store.get_statistics().dropped:
            add_event(store)
        add_event(store, "late" * 50, run=2)
    store.close()
    assert read_completeness(directory) == {1: True, 2: False, 3: True}


def test_a_drop_during_rotation_is_recorded_in_the_segment_of_its_run(start_store, directory):
    store, once = start_store(buffer_size=4096), [None]

    def begin_run_with_drops(original_write, frame_writer, data):
        if once and frame_writer.size and not once.pop():
            begin_run(store, 1)
            while not store.get_statistics().dropped:
                add_event(store)
            store.record_drop(1, "a hook raised")
        return original_write(frame_writer, data)

    segment_writer, create_boundary = store._segment_writer, store._segment_writer._create_boundary
    segment_writer._create_boundary = lambda: (
        add_event(store) or create_boundary()
    )  # so that the old segment has something left to write
    with patch_writes(begin_run_with_drops):
        rotate_segment(store)
    end_run(store, 1)
    store.close()
    list_segment_files(directory)[0].unlink()
    assert read_completeness(directory) == {1: False}


def test_a_dropped_shared_call_is_still_available_to_later_runs(start_store, directory):
    store = start_store(buffer_size=4096)
    add_shared_call(store, "token", "old")
    with stall_writes():
        while not store.get_statistics().dropped:
            add_event(store)
        add_shared_call(store, "token", "new" * 50)
    wait_until_written(store)
    add_complete_run(store, 1)
    store.close()
    assert (read_shared_results(open_journal(directory), 1), list_complete_runs(directory)) == (
        ["new" * 50],
        [1],
    )


def test_capture_begins_when_its_directory_can_be_written(start_store, directory, mapped_ring):
    directory.write_text("in the way")
    store = start_store()
    add_complete_run(store, 1)
    assert "File exists" in store.get_statistics().last_error
    directory.unlink()
    wait_until_written(store)
    assert list_complete_runs(directory) == [1]
    assert open_journal(directory).parts()[0].reader.header["ring"] == "mapped"


def test_writing_continues_in_a_segment_while_the_next_cannot_be_created(start_store, directory, monkeypatch):
    def raise_read_only(path):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    store = start_store(segment_size=1)
    with monkeypatch.context() as patch:
        patch.setattr(files, "create_locked_file", raise_read_only)
        for run in (1, 2):
            add_complete_run(store, run)
            wait_until(lambda run=run: store.get_statistics().durable == 3 * run)
        assert "Read-only" in wait_until(lambda: store.get_statistics().last_error)
    wait_until_written(store)
    assert (list_complete_runs(list_segment_files(directory)[0]), store.get_statistics().segments) == (
        [1, 2],
        2,
    )


def test_a_deleted_directory_is_recreated_with_the_checkpoint_and_the_ring(
    start_store, directory, mapped_ring
):
    store, large = start_store(), os.urandom(50_000)
    add_shared_call(store, "config", "c", scope="start-up")
    add_complete_run(store, 1, large)
    begin_run(store, 2)
    wait_until_written(store)
    shutil.rmtree(directory, ignore_errors=True)
    wait_until_written(store)
    next(directory.glob("*.ring")).unlink()  # the deletion may reach it only after the new segment is made
    wait_until_written(store)
    end_run(store, 2)
    add_complete_run(store, 3, large)
    journal = open_journal(directory)
    assert (read_completeness(directory), read_shared_results(journal, 3)) == ({3: True}, ["c"])
    with pytest.raises(Exception, match="only part of run .*start is not in the journal"):
        journal.run(f"{store.session}-2")


def test_a_payload_larger_than_the_ring_is_stored_and_an_oversized_one_affects_only_its_run(
    start_store, directory
):
    store, large = start_store(buffer_size=4096), os.urandom(300_000)
    add_complete_run(store, 1, large)
    add_complete_run(store, 2)
    wait_until_written(store)
    add_complete_run(store, 3, bytes(17 << 20))
    add_complete_run(store, 4)
    store.close()
    assert read_completeness(directory) == {1: True, 2: True, 3: False, 4: True}
    assert next(open_journal(directory).calls()).result == large
    assert store.get_statistics().drop_reasons == {"a payload was too large for the buffer": 1}


@pytest.mark.parametrize("flags", [0, 32, None])
def test_a_malformed_event_is_counted_and_affects_no_other_run(start_store, directory, flags):
    store = start_store()
    store.append(CALL, 1, "not bytes", b"", b"", 0, flags, b"", b"")
    rotate_segment(store)
    add_complete_run(store, 2)
    store.close()
    assert (store.get_statistics().dropped, read_completeness(directory)) == (1, {2: True})


def test_events_after_the_close_are_ignored(start_store, directory):
    store = start_store()
    store.close()
    add_complete_run(store, 1), add_shared_call(store, 1, 1), store.record_drop(1, "late"), store.flush()
    assert (store.get_statistics().dropped, open_journal(directory).complete) == (0, True)
