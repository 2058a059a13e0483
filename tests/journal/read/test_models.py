from datetime import UTC, datetime, timedelta

import pytest

from shadowcap._codec.encoder import encode
from shadowcap._errors import JournalError
from shadowcap._journal.format import events
from shadowcap._journal.format.events import (
    ARGUMENTS,
    CALL,
    RAISED,
    RUN,
    RUN_END,
    SHARED,
    EventContext,
    OperationInfo,
)
from shadowcap._journal.format.frames import FRAME_HEADER_BYTES
from shadowcap._journal.read.storage import FileView
from shadowcap._journal.reader import open_journal
from shadowcap._journal.ring import get_monotonic_ns
from tests.journal.support import (
    PACKED_CONTEXT,
    PACKED_OPERATION,
    add_event,
    add_run,
    create_writer,
    pack,
    read_events,
    start_run,
    write_three_runs,
)


def add_failed_event(writer, arguments, event_context=PACKED_CONTEXT, kind=CALL, run=0):
    writer.append(
        kind,
        run,
        event_context,
        PACKED_OPERATION,
        b"",
        get_monotonic_ns(),
        RAISED,
        pack(arguments),
        encode(KeyError("gone"))[0],
    )


def test_a_call_exposes_its_operation_context_payloads_and_times(path):
    before = datetime.now(UTC)
    writer = create_writer(path)
    event_context = EventContext("checkout/pricing", branch=4, path="main/worker#2").pack()
    add_event(writer, kind=events.ENTROPY)
    add_event(
        writer,
        {"id": 7},
        [1],
        run=3,
        event_context=event_context,
        target=pack("eu"),
        flags=events.RESULT_REDACTED,
    )
    add_failed_event(writer, {"id": 8})
    add_event(
        writer,
        {"buffer": b"."},
        [1, {"buffer": b"x"}],
        flags=events.ARGUMENTS_MUTATED | events.ARGUMENTS_OPAQUE,
    )
    writer.close()
    call, failed, mutating = open_journal(path).calls()
    assert (call.resource, call.operation, call.scope) == ("inventory", "get", "checkout/pricing")
    assert (call.run, call.session, call.branch) == (f"{writer.session}-3", writer.session, "main/worker#2")
    assert (call.receiver, call.arguments, call.result, call.error) == ("eu", {"id": 7}, [1], None)
    assert (call.order, call.redacted, call.opaque, call.cancelled) == (2, True, False, False)
    assert before <= call.started <= call.started + timedelta(seconds=call.duration) <= datetime.now(UTC)
    assert (failed.run, failed.receiver, failed.result, repr(failed.error)) == (
        None,
        None,
        None,
        "KeyError('gone')",
    )
    assert (mutating.result, mutating.opaque) == (1, True)


def test_attempt_increments_only_when_a_branch_repeats_the_call_that_just_failed(path):
    writer, other = create_writer(path), EventContext(branch=1).pack()
    add_failed_event(writer, {"a": 1, "b": 2})
    add_event(writer, {"a": 1, "b": 2}, event_context=other)
    add_failed_event(writer, {"b": 2, "a": 1})
    add_event(writer, {"a": 1, "b": 2})
    add_failed_event(writer, {"a": 1, "b": 2})
    add_failed_event(writer, {"a": 9})
    add_event(writer, {"a": 9}, event_context=EventContext(attempt=7).pack())
    writer.close()
    assert [call.attempt for call in open_journal(path).calls()] == [1, 1, 2, 3, 1, 1, 7]


def test_sequence_numbers_equal_calls_per_branch_in_any_access_order(path):
    writer = create_writer(path)
    add_event(writer, {"a": 1, "b": 2})
    add_event(writer, {"a": 1.0, "b": 2})
    add_event(writer, {"a": 1, "b": 2}, event_context=EventContext(branch=1).pack())
    add_event(writer, {"a": 1, "b": 2}, operation_info=OperationInfo("inventory", "put").pack())
    add_event(writer, {"b": 2, "a": 1})
    writer.close()
    calls = list(open_journal(path).calls())
    assert [call.sequence for call in reversed(calls)] == [2, 1, 1, 1, 1]


def test_a_run_has_its_input_outcome_parent_and_calls(path):
    writer = create_writer(path)
    add_run(writer, 1)
    start_run(writer, 2, parent=1)
    add_failed_event(writer, 1, kind=RUN_END, run=2)
    start_run(writer, 3)
    writer.close()
    journal = open_journal(path)
    first, failed, unfinished = journal.runs()
    assert (first.id, first.name, first.parent) == (f"{writer.session}-1", "checkout", None)
    assert (first.arguments, first.result, first.error, first.complete) == ({"cart": 1}, "done", None, True)
    assert first.duration >= 0
    assert [call.result for call in first.calls()] == ["item 0", "item 1"]
    assert [call.order for call in journal.calls(run=first.id)] == [2, 3]
    assert (failed.parent, failed.error.args, failed.complete) == (first.id, ("gone",), True)
    assert (unfinished.complete, unfinished.duration, unfinished.result) == (False, None, None)


def test_a_run_needs_its_start_its_end_and_at_least_its_count(path):
    writer = create_writer(path)
    add_run(writer, 1)
    add_event(writer, run=1)
    start_run(writer, 2)
    add_event(writer, 2, kind=RUN_END, run=2)
    add_event(writer, 0, kind=RUN_END, run=3)
    start_run(writer, 4)
    add_event(writer, "many", kind=RUN_END, run=4)
    writer.close()
    assert [open_journal(path).get_run_problems(run) for run in (1, 2, 3, 4)] == [
        [],
        ["the run made 2 events, and the journal has 1"],
        ["the run's start is not in the journal"],
        ["the run's end does not say how many events it made"],
    ]


def test_a_runs_batches_have_its_events_and_the_shared_ones_as_fresh_lists(path):
    writer = create_writer(path)
    add_event(writer, "connect", flags=SHARED)
    add_event(writer, "root")
    writer.flush()
    add_event(writer, "mine", run=1)
    add_event(writer, "theirs", run=2)
    add_event(writer, "refresh", run=2, flags=SHARED)
    add_event(writer, "both", run=1, flags=SHARED)
    writer.close()
    journal = open_journal(path)
    read_events(journal, 1)[1].clear()
    assert [event[ARGUMENTS] for event in read_events(journal, 1)] == [
        *map(pack, ["connect", "mine", "refresh", "both"])
    ]
    assert [event[ARGUMENTS] for event in read_events(journal, 0)] == [
        *map(pack, ["connect", "root", "refresh", "both"])
    ]


def test_one_run_loads_without_reading_the_others(path, monkeypatch):
    monkeypatch.setattr("shadowcap._journal.read.storage._MAX_PRELOAD_BYTES", 0)
    journal, read, body = open_journal(write_three_runs(path)), set(), FileView.read_frame_body
    monkeypatch.setattr(
        FileView,
        "read_frame_body",
        lambda self, index, frame_header: read.add(frame_header.number) or body(self, index, frame_header),
    )
    number = journal.get_run_number(journal.format_run_id(2))
    assert [event[RUN] for event in read_events(journal, number)] == [2] * 4
    assert (journal.get_run_problems(number), read) == ([], {2})


def test_an_index_can_span_several_frames(path, monkeypatch):
    monkeypatch.setattr("shadowcap._journal.write.frame_writer._INDEX_FRAME_BYTES", FRAME_HEADER_BYTES)
    journal = open_journal(write_three_runs(path))
    assert (journal.complete, len(journal.reader.index.frame_headers)) == (True, 9)


@pytest.mark.parametrize(
    "run_id", ["", "2", "{session}-9", "{session}-0", "{session}-02", "0123456789abcdef-1"]
)
def test_the_error_for_an_unknown_run_id_lists_valid_ones(path, run_id):
    journal = open_journal(write_three_runs(path))
    with pytest.raises(JournalError, match=f"its runs include {journal.session}-1, {journal.session}-2"):
        journal.calls(run=run_id.format(session=journal.session))
