import errno
import io

import msgpack
import pytest
import zstandard

from shadowcap._errors import JournalError
from shadowcap._journal.format import events
from shadowcap._journal.format.events import FLAGS, RESULT
from shadowcap._journal.reader import open_journal
from tests.journal.support import (
    add_event,
    add_run,
    create_writer,
    list_file_names,
    pack,
    read_events,
    read_values,
)


class FakeRedactor:
    def __init__(self):
        self.seen = []

    def may_need_redaction(self, payloads):
        return True

    def inspect_payload(self, payload, is_received):
        self.seen.append((msgpack.unpackb(payload), is_received))
        return b"hunter2" in payload

    def redact_payload(self, payload):
        return payload.replace(b"hunter2", b"*******")


def test_the_redactor_inspects_every_payload_in_order_with_its_direction(path):
    writer, redactor = create_writer(path), FakeRedactor()
    add_event(writer, "arguments", "r" * 50_000, target=pack("receiver"))
    for kind in (
        events.ENTRY,
        events.RUN_START,
        events.RUN_END,
        events.INPUT_STREAM,
    ):
        add_event(writer, kind, None, kind=kind)
    writer.close(redactor)
    assert redactor.seen[:3] == [("receiver", False), ("arguments", False), ("r" * 50_000, True)]
    assert [is_received for _, is_received in redactor.seen[3:]] == [False, True] * 2 + [
        False,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_secret_identified_late_is_redacted_from_every_record_and_file(path, overwrite):
    if overwrite:
        path.write_bytes(b"old")
    writer = create_writer(path, overwrite=overwrite, ring_size=8192)
    add_event(writer, "hunter2", "clean")
    add_event(writer, "clean", "x" * 50_000 + "hunter2")
    add_event(writer, "clean", "y" * 50_000, target=pack("hunter2"))
    add_run(writer, 1)
    writer.close(FakeRedactor())
    journal = open_journal(path)
    assert (journal.complete, journal.session, journal.get_run_problems(1)) == (True, writer.session, [])
    assert read_values(path, RESULT)[:3] == ["clean", "x" * 50_000 + "*******", "y" * 50_000]
    flags = [
        events.ARGUMENTS_REDACTED,
        events.RESULT_REDACTED,
        events.ARGUMENTS_REDACTED,
        0,
    ]
    assert [event[FLAGS] for event in read_events(journal)][:4] == flags
    plain = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(path.read_bytes()), read_across_frames=True)
    assert b"hunter2" not in plain.read()
    assert list_file_names(path.parent) == ["run.scap"]


def test_a_rewrite_of_many_frames_keeps_times_and_losses(path):
    writer = create_writer(path)
    for number in range(3000):
        add_event(writer, number, "hunter2" * 300)
    writer.record_drop(0, "a hook raised")
    writer.flush()
    before = [event[:FLAGS] for event in read_events(open_journal(path))]
    writer.close(FakeRedactor())
    journal = open_journal(path)
    assert [event[:FLAGS] for event in read_events(journal)] == before
    assert journal.problems == ["1 event was not recorded: a hook raised"]


def test_a_failed_rewrite_leaves_no_secret_and_keeps_the_old_file(path):
    class FailingRedactor(FakeRedactor):
        def redact_payload(self, payload):
            raise RuntimeError("broken")

    path.write_bytes(b"old")
    writer = create_writer(path, overwrite=True)
    add_event(writer, "hunter2")
    with pytest.raises(RuntimeError, match="broken"):
        writer.close(FailingRedactor())
    assert (path.read_bytes(), list_file_names(path.parent)) == (b"old", ["run.scap"])


@pytest.mark.parametrize(("value", "is_retained"), [("hunter2", False), ("harmless", True)])
def test_after_a_write_error_the_partial_file_is_kept_only_if_it_has_no_secret(path, value, is_retained):
    def raise_disk_full(record_ranges):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = create_writer(path)
    add_event(writer, value)
    writer.flush()
    writer._frame_writer.write_frames = raise_disk_full
    add_event(writer, "more")
    with pytest.raises(JournalError, match="No space left on device"):
        writer.close(FakeRedactor())
    assert bool(list_file_names(path.parent)) == is_retained
