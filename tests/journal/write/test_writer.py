import gc
import os
import random
import signal
import stat
import threading
import time

import freezegun
import pytest
import time_machine

from shadowcap._errors import JournalError
from shadowcap._journal import ring, ring_file
from shadowcap._journal.format.events import CALL, DURATION, RESULT, START, EventContext
from shadowcap._journal.reader import open_journal
from shadowcap._journal.ring import get_monotonic_ns
from tests.journal.support import (
    PACKED_CONTEXT,
    PACKED_OPERATION,
    add_event,
    add_run,
    create_prefilter,
    create_writer,
    list_file_names,
    pack,
    push_event,
    read_events,
    read_values,
)


def start_writer(path, *numbers, **options):
    writer = create_writer(path, **options)
    for number in numbers:
        add_event(writer, number)
    return writer


def stall_writer(writer):
    """Block the writer thread before its next write, until the returned event is set."""
    resume, write_frames = threading.Event(), writer._frame_writer.write_frames
    writer._frame_writer.write_frames = lambda record_ranges: resume.wait() and write_frames(record_ranges)
    return resume


def test_a_closed_journal_is_one_private_sealed_file(tmp_path):
    path = tmp_path / "new" / "directory" / "run.scap"
    writer = start_writer(path, 1, 2)
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}
    writer.close()
    journal = open_journal(path)
    assert (journal.status, journal.complete, journal.problems) == ("sealed", True, [])
    assert (journal.session, journal.artifacts, journal.version) == (writer.session, {"python": "3.11.7"}, 2)
    assert read_values(path) == [1, 2]
    assert list_file_names(path.parent) == ["run.scap"]


@pytest.mark.parametrize("result", [b"\xc0", pack("x" * 40_000)], ids=["inline", "by reference"])
def test_an_event_keeps_its_fields_and_gets_times_from_the_sessions_start(path, result):
    writer = create_writer(path)
    start = get_monotonic_ns()
    writer.append(7, 2**40, PACKED_CONTEXT, PACKED_OPERATION, b"\x01", start, 300, b"\x02", result)
    end = get_monotonic_ns()
    writer.close()
    journal = open_journal(path)
    [event] = read_events(journal)
    assert event[:9] == [
        7,
        2**40,
        PACKED_CONTEXT,
        PACKED_OPERATION,
        b"\x01",
        start - writer.ring.epoch,
        event[DURATION],
        300,
        b"\x02",
    ]
    assert journal.read_payload(event[RESULT]) == result
    assert event[START] + event[DURATION] <= end - writer.ring.epoch


def test_a_push_writes_nothing_that_needs_the_slow_path(path):
    writer, prefilter = create_writer(path), create_prefilter()
    assert push_event(writer, prefilter, {"id": 1}, {"name": "kettle"}) == ring.ACCEPTED
    assert push_event(writer, prefilter, {"id": b"bytes"}) == ring.ACCEPTED
    assert push_event(writer, prefilter, {"password": "hunter2"}) == ring.MAY_CONTAIN_SECRET
    assert push_event(writer, prefilter, {}, {"password": "hunter2"}) == ring.MAY_CONTAIN_SECRET
    assert push_event(writer, create_prefilter(), {}, [b"bytes"]) == ring.MAY_CONTAIN_SECRET
    assert push_event(writer, create_prefilter(), {}, b"password=1") == ring.MAY_CONTAIN_SECRET
    assert push_event(writer, prefilter, {}, "x" * 40_000) == ring.TOO_LARGE
    writer.close()
    assert push_event(writer, prefilter, {"id": 2}) == ring.CLOSED
    assert read_values(path) == [{"id": 1}, {"id": b"bytes"}]


def test_a_full_ring_rejects_a_push_and_blocks_an_append(path):
    writer, prefilter = create_writer(path, ring_size=4096), create_prefilter()
    resume, count = stall_writer(writer), 0
    while push_event(writer, prefilter, count) == ring.ACCEPTED:
        count += 1
    waiter = threading.Thread(target=add_event, args=(writer, count))
    waiter.start()
    waiter.join(0.05)
    assert waiter.is_alive()
    resume.set()
    waiter.join()
    writer.close()
    assert read_values(path) == list(range(count + 1))


def test_an_existing_file_is_rejected_and_untouched(path):
    path.write_bytes(b"precious")
    with pytest.raises(JournalError, match="overwrite=True"):
        create_writer(path)
    assert (path.read_bytes(), list_file_names(path.parent)) == (b"precious", ["run.scap"])


def test_a_path_that_cannot_be_a_file_is_rejected(tmp_path, path):
    path.touch()
    with pytest.raises(JournalError, match="not a regular file"):
        create_writer(tmp_path, overwrite=True)
    with pytest.raises(JournalError, match="cannot write"):
        create_writer(path / "inside.scap")


@pytest.mark.parametrize("name", ["run.scap", "n" * 255], ids=["short", "longest"])
def test_the_old_file_stays_until_the_new_one_is_sealed(tmp_path, name):
    path = tmp_path / name
    start_writer(path, "old").close()
    writer = start_writer(path, "new", overwrite=True)
    writer.flush()
    assert read_values(path) == ["old"]
    writer.close()
    assert (read_values(path), list_file_names(tmp_path)) == (["new"], [name])


def test_discarding_removes_only_what_was_written(path):
    start_writer(path, "first").discard()
    assert list_file_names(path.parent) == []
    start_writer(path, "old").close()
    start_writer(path, "new", overwrite=True).discard()
    assert (read_values(path), list_file_names(path.parent)) == (["old"], ["run.scap"])


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_writers_on_one_path_each_publish_a_complete_journal(path, order):
    writers = {name: start_writer(path, name, overwrite=True) for name in "ab"}
    for name in order:
        add_event(writers[name], name)
        writers[name].close()
        assert open_journal(path).complete
        assert read_values(path) == [name, name]
    assert list_file_names(path.parent) == ["run.scap"]


def test_a_displaced_writer_without_overwrite_reports_its_new_path(path):
    first = start_writer(path, "first")
    start_writer(path, "second", overwrite=True).close()
    with pytest.raises(JournalError, match="another recording has replaced") as raised:
        first.close()
    assert read_values(path) == ["second"]
    assert read_values(str(raised.value).rpartition(" ")[2]) == ["first"]


def test_a_journal_deleted_while_recording_is_an_error_at_close(path):
    writer = start_writer(path, 1)
    path.unlink()
    with pytest.raises(JournalError, match="moved or deleted"):
        writer.close()
    assert list_file_names(path.parent) == []


def test_a_later_chdir_does_not_move_the_journal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start_writer("run.scap", "old").close()
    writer = start_writer("run.scap", "new", overwrite=True)
    monkeypatch.chdir("/")
    writer.close()
    assert (read_values(tmp_path / "run.scap"), list_file_names(tmp_path)) == (["new"], ["run.scap"])


def test_every_method_is_a_no_op_after_close(path):
    writer = start_writer(path, 1)
    writer.close()
    sealed = path.read_bytes()
    add_event(writer, 2)
    add_event(writer, "x" * 100_000)
    writer.record_drop(0, "late")
    for method in (writer.flush, writer.close, writer.discard):
        method()
    assert path.read_bytes() == sealed


def test_the_ring_has_no_file_on_a_network_file_system(path, monkeypatch):
    monkeypatch.setattr(ring_file, "is_network_file", lambda file: True)
    writer = start_writer(path, 1)
    assert list_file_names(path.parent) == ["run.scap"]
    writer.close()
    assert open_journal(path).reader.header["ring"] == "memory"
    assert read_values(path) == [1]


def test_payloads_far_larger_than_the_ring_pass_and_are_stored_once(path):
    payload = random.Random(1).randbytes(300_000)
    writer = start_writer(path, payload, "between", payload, ring_size=8192)
    writer.close()
    assert read_values(path) == [payload, "between", payload]
    assert path.stat().st_size < 1.5 * len(payload)


def test_small_calls_take_at_most_27_bytes(path):
    writer = create_writer(path)
    for number in range(20_000):
        item = {
            "id": number,
            "name": f"item {number}",
            "price": number * 7 % 1000,
            "stock": True,
            "tag": "new",
        }
        add_event(writer, {"id": number}, item)
    writer.close()
    assert path.stat().st_size / 20_000 <= 27


def test_many_threads_keep_their_own_order_through_a_tiny_ring(path):
    writer, prefilter = create_writer(path, ring_size=4096), create_prefilter()

    def produce_events(name):
        for number in range(300):
            value = [name, number, "x" * (3000 if number % 50 == 0 else 5)]
            if push_event(writer, prefilter, value):
                add_event(writer, value)

    threads = [threading.Thread(target=produce_events, args=(name,)) for name in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    writer.close()
    actual = read_values(path)
    for name in range(6):
        assert [number for owner, number, _ in actual if owner == name] == list(range(300))


def test_a_loss_makes_the_journal_and_only_its_run_incomplete(path):
    writer = create_writer(path)
    add_run(writer, 1)
    add_run(writer, 2)
    writer.record_drop(2, "a hook raised")
    writer.record_drop(2, "a hook raised")
    writer.close()
    journal = open_journal(path)
    assert (journal.status, journal.complete) == ("sealed", False)
    assert journal.problems == journal.get_run_problems(2) == ["2 events were not recorded: a hook raised"]
    assert journal.get_run_problems(1) == []


@pytest.mark.parametrize(
    ("run", "event_context", "result"),
    [
        (1, PACKED_CONTEXT, None),
        (-1, PACKED_CONTEXT, b""),
        (2**70, PACKED_CONTEXT, b""),
        (1, EventContext("s" * 2**20).pack(), b""),
    ],
    ids=["not bytes", "negative", "huge run", "huge scope"],
)
def test_an_event_that_cannot_be_stored_is_a_loss_and_not_an_exception(path, run, event_context, result):
    writer = create_writer(path)
    writer.append(CALL, run, event_context, PACKED_OPERATION, b"", get_monotonic_ns(), 0, b"", result)
    writer.close()
    [problem] = open_journal(path).problems
    assert problem.startswith("1 event was not recorded")


def test_a_finalizer_on_the_writers_thread_can_overfill_the_ring(path):
    writer = create_writer(path, ring_size=4096)
    expected = [*range(500), "x" * 20_000]
    thread_ids = []

    class AppendingFinalizer:
        def __del__(self):
            for value in expected:
                add_event(writer, value)
            thread_ids.append(threading.get_ident())

    garbage, write_frames = [AppendingFinalizer()], writer._frame_writer.write_frames
    writer._frame_writer.write_frames = lambda record_ranges: garbage.clear() or write_frames(record_ranges)
    add_event(writer, "first")
    writer.flush()
    writer.close()
    assert thread_ids != [threading.get_ident()]
    assert read_values(path) == ["first", *expected]
    assert open_journal(path).complete


def test_a_finalizer_that_blocks_the_writer_on_the_callers_lock_is_no_deadlock(path, monkeypatch):
    monkeypatch.setattr("shadowcap._journal.write.producer._STALL_TIMEOUT_NS", 5_000_000)
    writer = create_writer(path, ring_size=4096)
    resume = stall_writer(writer)
    for number in range(80):
        add_event(writer, number)
    resume.set()
    writer.close()
    assert read_values(path) == list(range(80))


def test_finalizers_and_signal_handlers_can_append_in_the_middle_of_an_append(path):
    writer, expected = create_writer(path, ring_size=4096), []

    def add_value(value):
        expected.append(value)
        add_event(writer, value)

    class Cycle:
        def __init__(self, number):
            self.me, self.number = self, number

        def __del__(self):
            add_value(f"finalizer {self.number} " * 60)

    thresholds = gc.get_threshold()
    previous = signal.signal(signal.SIGPROF, lambda *_: add_value(f"signal {len(expected)}"))
    gc.set_threshold(5)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        for number in range(300):
            Cycle(number)
            add_value(f"call {number} " * 300)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        gc.set_threshold(*thresholds)
        signal.signal(signal.SIGPROF, previous)
    gc.collect()
    writer.close()
    assert sorted(read_values(path)) == sorted(expected)


def test_an_interrupt_while_blocked_propagates_and_counts_as_a_drop(path, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    writer = create_writer(path, ring_size=4096)
    resume = stall_writer(writer)
    monkeypatch.setattr("shadowcap._journal.write.producer.sleep_unpatched", interrupt)
    with pytest.raises(KeyboardInterrupt):
        add_event(writer, "x" * 10_000)
    resume.set()
    writer.close()
    [problem] = open_journal(path).problems
    assert "interrupted" in problem


@pytest.mark.parametrize("freeze", [freezegun.freeze_time, time_machine.travel])
def test_frozen_clocks_and_patched_threads_do_not_affect_the_writer(path, monkeypatch, freeze):
    before = time.time_ns()
    with freeze("2001-01-01"), monkeypatch.context() as patch:
        for name in ("time.sleep", "_thread.start_new_thread", "threading.Thread.start", "os.urandom"):
            patch.setattr(name, None)
        start_writer(path, *range(500), ring_size=4096).close()
    assert read_values(path) == list(range(500))
    assert open_journal(path).reader.header["started"] >= before


def test_no_file_stays_open_after_writing_or_between_reads(path):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    start_writer(path, 1).close()
    batches = open_journal(path).iter_event_batches()
    next(batches)
    assert len(os.listdir("/dev/fd")) == before


def test_flags_that_are_a_bool_are_stored_as_a_number_beside_a_large_payload(path):
    writer = create_writer(path)
    add_event(writer, "x" * 50_000, flags=False)
    writer.close()
    assert read_values(path) == ["x" * 50_000]


def test_an_encoded_result_may_hold_bytes_but_no_secret(path):
    writer, prefilter = create_writer(path), create_prefilter()
    fields = writer.ring, prefilter, 0, PACKED_CONTEXT, PACKED_OPERATION, b"", get_monotonic_ns(), 0, pack({})
    statuses = [writer.push(*fields, pack([cell]), True) for cell in (b"cell", b"password=1")]
    writer.close()
    assert statuses == [ring.ACCEPTED, ring.MAY_CONTAIN_SECRET]
