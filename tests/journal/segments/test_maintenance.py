import os

from shadowcap._journal.format.events import FAILED, RAISED
from shadowcap._journal.read.validation import validate_journal
from shadowcap._journal.reader import open_journal
from shadowcap._journal.segments import compaction
from tests.journal.segments.support import (
    add_complete_run,
    add_shared_call,
    begin_run,
    end_run,
    get_run_number,
    list_complete_runs,
    list_segment_files,
    read_completeness,
    read_shared_results,
    rotate_segment,
    wait_until,
    wait_until_written,
)
from tests.journal.support import add_event, pack


def wait_until_compacted(directory):
    return wait_until(lambda: not any(".raw." in name for name in os.listdir(directory)))


def test_compaction_keeps_what_failed_was_slow_never_ended_or_was_sampled(start_store, directory):
    store, random_bytes = start_store(keep_failed=True, keep_slower_than=5.0), os.urandom(200_000)
    store.ring.epoch = store.ring.epoch - 10 * 10**9
    add_complete_run(store, 1, random_bytes, provisional=True)
    add_complete_run(store, 2, "x" * 50_000, provisional=True, flags=RAISED)
    add_complete_run(store, 3, provisional=True, flags=FAILED)
    add_complete_run(store, 4, provisional=True, duration=10)
    begin_run(store, 5, provisional=True)
    add_complete_run(store, 6)
    store.close()
    [path], journal = list_segment_files(directory), open_journal(directory)
    assert read_completeness(directory) == {2: True, 3: True, 4: True, 5: False, 6: True}
    assert path.stat().st_size < 5000
    assert journal.complete
    assert "compaction has removed" in journal.get_run_problems(0)[0]


def test_a_segment_that_is_to_be_compacted_holds_a_bounded_number_of_events(
    start_store, directory, monkeypatch
):
    monkeypatch.setattr("shadowcap._journal.segments.segment_writer._MAX_RAW_EVENTS", 6)
    store = start_store(keep_failed=True)
    for run in range(1, 6):
        add_complete_run(store, run)
        wait_until_written(store)
    store.close()
    assert [list_complete_runs(path) for path in list_segment_files(directory)] == [[1, 2], [3, 4], [5]]


def test_a_failed_run_is_retained_only_with_keep_failed(start_store, directory):
    store = start_store(keep_slower_than=500.0)
    add_complete_run(store, 1, provisional=True, flags=RAISED)
    store.close()
    assert read_completeness(directory) == {}


def test_a_run_tree_is_retained_or_excluded_together_within_and_across_segments(
    start_store, directory, monkeypatch
):
    monkeypatch.setattr(compaction, "GRACE_PERIOD_SECONDS", 1000)
    store = start_store(keep_failed=True)
    for root, spans_segments, flags in [(1, False, 0), (3, False, RAISED), (5, True, 0), (7, True, RAISED)]:
        begin_run(store, root, provisional=True)
        if spans_segments:
            rotate_segment(store)
        begin_run(store, root + 1, parent=root, provisional=True)
        if spans_segments:
            rotate_segment(store)
        end_run(store, root + 1, flags=flags)
        end_run(store, root, 2)
    rotate_segment(store)
    wait_until_compacted(directory)
    store.close()
    assert read_completeness(directory) == {3: True, 4: True, 7: True, 8: True}
    assert not validate_journal(*open_journal(directory).parts()).run_problems


def test_a_run_that_exceeds_the_grace_period_is_retained_completely(start_store, directory, monkeypatch):
    monkeypatch.setattr(compaction, "GRACE_PERIOD_SECONDS", 0)
    store = start_store(keep_failed=True)
    begin_run(store, 1, provisional=True)
    add_complete_run(store, 2, provisional=True)
    rotate_segment(store)
    wait_until_compacted(directory)
    add_event(store, run=2)  # a late event of a run that is gone
    begin_run(store, 3, parent=1, provisional=True)
    end_run(store, 3), end_run(store, 1, 2)
    store.close()
    assert read_completeness(directory) == {1: True, 3: True}
    assert not validate_journal(*open_journal(directory).parts()).run_problems


def test_compaction_keeps_just_the_shared_events_that_kept_runs_need(start_store, directory, monkeypatch):
    monkeypatch.setattr("shadowcap._journal.segments.segment_writer._CHECKPOINT_INTERVAL_BYTES", 3000)
    store = start_store(keep_failed=True)
    add_shared_call(store, "config", "c" * 50_000, scope="start-up")
    for run in range(1, 201):
        begin_run(store, run, provisional=True)
        add_shared_call(store, "cursor", f"cursor {run}", run=run, result_handle=run)
        add_shared_call(store, "ping", f"ping {run}", run=run, target_handle=run)
        end_run(store, run, 3, RAISED * (run % 50 == 0))
        if run in (70, 99):
            rotate_segment(store)
    store.close()
    journal = open_journal(directory)
    assert read_completeness(directory) == dict.fromkeys((50, 100, 150, 200), True)
    for run in (50, 100, 150, 200):
        pings = [f"{prefix} {index}" for index in (run - 1, run) for prefix in ("cursor", "ping")]
        assert read_shared_results(journal, run) == ["c" * 50_000, *pings]
    assert len(read_shared_results(journal, None)) < 20


def test_compaction_preserves_loss_events(start_store, directory):
    store = start_store(keep_failed=True)
    for run, flags in ((1, 0), (2, RAISED)):
        store.record_drop(run, "a hook raised")
        add_complete_run(store, run, provisional=True, flags=flags)
    store.close()
    assert (read_completeness(directory), open_journal(directory).losses) == (
        {2: False},
        {"a hook raised": 2},
    )


def test_segments_that_compaction_empties_become_one_file(start_store, directory):
    store = start_store(keep_failed=True)
    for run in range(1, 9):
        add_shared_call(store, "token", run)
        add_complete_run(store, run, provisional=True, flags=RAISED * (run == 4))
        rotate_segment(store)
    store.close()
    names = [path.name[17:] for path in list_segment_files(directory)]
    assert names == ["000001-000003.runs-none.scap", "000004.runs-4.scap", "000005-000009.runs-none.scap"]
    assert (open_journal(directory).complete, read_completeness(directory)) == (True, {4: True})


def test_a_segment_that_expires_after_the_capture_was_opened_is_missing_and_not_damaged(
    start_store, directory
):
    store = start_store()
    begin_run(store, 1)
    rotate_segment(store)
    end_run(store, 1), add_complete_run(store, 2)
    store.close()
    journal = open_journal(directory)
    list_segment_files(directory)[0].unlink()
    assert journal.part(f"{store.session}-1").get_run_problems(1)
    assert (journal.status, journal.complete, journal.run(f"{store.session}-2").complete) == (
        "sealed",
        False,
        True,
    )


def test_processes_share_one_budget_and_the_oldest_segments_are_deleted(start_store, directory):
    limits = {"buffer_size": 1 << 16, "disk_budget": 400_000}
    first, second = start_store(**limits), start_store(**limits)
    begin_run(first, 1000)
    for run in range(1, 41):
        for store in (first, second):
            add_complete_run(store, run, os.urandom(8000))
            wait_until_written(store)
    end_run(first, 1000)
    first.close(), second.close()
    assert 100_000 < sum(path.stat().st_size for path in directory.iterdir()) <= 400_000
    for part in open_journal(directory).parts():
        runs = list(part.runs())
        assert [get_run_number(run) for run in runs] == list(range(41 - len(runs), 41))
        assert runs and all(run.complete for run in runs)
        assert not part.complete
    assert open_journal(directory).part(f"{first.session}-1000").get_run_problems(1000)


def test_unrelated_files_in_the_directory_are_not_deleted(start_store, directory):
    directory.mkdir()
    others = [directory / name for name in ("notes.txt", "kept.scap", "shadowcap-0123456789abcdef.ring")]
    for path in others:
        path.write_bytes(bytes(5000))
        os.utime(path, (0, 0))
    store = start_store(disk_budget=1000)
    add_complete_run(store, 1, os.urandom(5000))
    store.close()
    assert all(path.exists() for path in others)


def test_a_secret_identified_late_is_redacted_from_earlier_segments(start_store, directory):
    class FakeRedactor:
        may_need_redaction = staticmethod(lambda payloads: b"hunter2" in payloads)
        inspect_payload = staticmethod(lambda payload, is_received: b"hunter2" in payload)
        redact_payload = staticmethod(lambda payload: pack("gone") if b"hunter2" in payload else payload)

    store = start_store()
    add_shared_call(store, "config", "hunter2")
    add_complete_run(store, 1, "hunter2" * 10_000)
    rotate_segment(store)
    add_complete_run(store, 2)
    store.close(FakeRedactor())
    assert [call.result for call in open_journal(directory).calls()] == ["gone", "gone", "result"]
    assert (read_shared_results(open_journal(directory), 2), list_complete_runs(directory)) == (
        ["gone"],
        [1, 2],
    )
