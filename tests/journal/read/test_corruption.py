import os
import random
import zlib
from contextlib import suppress

import pytest
import zstandard

from shadowcap._errors import JournalError
from shadowcap._journal.format import frames
from shadowcap._journal.format.events import CALL, RESULT, RUN, RUN_END, SHARED
from shadowcap._journal.format.frames import FRAME_HEADER_BYTES, FrameHeader
from shadowcap._journal.read.validation import validate_journal
from shadowcap._journal.reader import open_journal
from shadowcap._journal.write.frame_writer import FrameWriter
from shadowcap._journal.write.rewrite import recover_journal
from tests.journal.support import (
    PACKED_CONTEXT,
    PACKED_OPERATION,
    add_event,
    add_run,
    create_writer,
    flip_bit,
    pack,
    read_events,
    split_frames,
    start_run,
    write_three_runs,
)

EVENT = [CALL, 1, PACKED_CONTEXT, PACKED_OPERATION, b"", 0, 0, 0, b"\x80", b"\xc0"]


def list_complete_runs(journal):
    return [run for run in (1, 2, 3) if not journal.get_run_problems(run)]


def write_raw_journal(path, packed, summary=(0, 1, 1, 1)):
    """Write a journal with valid checksums around the arbitrary bytes `packed`."""
    with path.open("wb", buffering=0) as file:
        frame_writer = FrameWriter(file, 7)
        frame_writer.write_header(
            {"session": "7", "collector": "test", "started": 0, "artifacts": {}, "ring": "memory"}
        )
        frame_writer.write_frames([(packed, summary, 0, 100)])
        frame_writer.write_footer(0)
    return open_journal(path)


@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.mkdir(), "has no .scap files"),
        (os.mkfifo, "is not a regular file"),
        (lambda path: path.write_text("interactions: []\n"), "is not a shadowcap journal"),
        (lambda path: path.write_bytes(zstandard.compress(b"other")), "is not a shadowcap journal"),
        (lambda path: path.write_bytes(FrameHeader(3, *[0] * 11).pack()), "format 3, .* upgrade shadowcap"),
    ],
)
def test_an_invalid_file_raises_a_one_line_error_with_its_path(path, create_file, message):
    create_file(path)
    with pytest.raises(JournalError, match=message) as raised:
        open_journal(path)
    assert str(path) in str(raised.value)
    assert "\n" not in str(raised.value)


def test_truncation_at_any_byte_preserves_the_earlier_frames(path):
    original = write_three_runs(path).read_bytes()
    expected, parts = read_events(open_journal(path)), split_frames(original)
    ends = [len(b"".join(parts[: run + 1])) for run in (1, 2, 3)]
    for size in reversed(range(len(original))):
        os.truncate(path, size)
        if size < FRAME_HEADER_BYTES:
            with pytest.raises(JournalError, match=r"truncated|empty"):
                open_journal(path)
            continue
        journal = open_journal(path)
        assert read_events(journal) == [event for event in expected if ends[event[RUN] - 1] <= size]
        assert (journal.status, journal.complete) == ("unsealed", False)
        assert all(ends[run - 1] <= size for run in list_complete_runs(journal))


def test_any_flipped_bit_loses_its_own_frame_and_no_other(path):
    original = write_three_runs(path).read_bytes()
    expected = read_events(open_journal(path))
    owners = [number for number, part in enumerate(split_frames(original)) for _ in part]
    with path.open("r+b", buffering=0) as file:
        for index, frame in enumerate(owners):
            for bit in range(8):
                os.pwrite(file.fileno(), flip_bit(original, index, bit), 0)
                journal = open_journal(path)
                assert read_events(journal) == [event for event in expected if event[RUN] != frame]
                assert (journal.status, journal.complete) == ("corrupt", False)
            if frame <= 3:
                assert list_complete_runs(open_journal(path)) == [run for run in (1, 2, 3) if run != frame]


@pytest.mark.parametrize(
    ("arrangement", "runs", "problem"),
    [
        ("01345", [1, 3], "frame 2 is missing or damaged, with 4 events"),
        ("021345", [1, 2, 3], "frame 1 is out of order"),
        ("0122345", [1, 2, 3], "frame 2 is repeated"),
        ("01f345", [1, 3], "from another journal"),
        ("01f2345", [1, 2, 3], "from another journal"),
        ("12345", [1, 2, 3], "the header is lost"),
        ("01235", [1, 2, 3], "frame 4 is missing"),
        ("013", [1, 3], "frame 2 is missing"),
        ("012345012345", [1, 2, 3], "frame 0 is repeated"),
        ("012345x", [1, 2, 3], "damaged or out of place"),
        ("x012345", [1, 2, 3], "damaged or out of place"),
    ],
)
def test_rearranged_frames_are_detected_and_never_read_twice(path, arrangement, runs, problem):
    parts = dict(zip("012345", split_frames(write_three_runs(path).read_bytes()), strict=True))
    parts |= {"f": split_frames(write_three_runs(path.with_name("other")).read_bytes())[2], "x": b"junk"}
    expected = read_events(open_journal(path))
    path.write_bytes(b"".join(parts[name] for name in arrangement))
    journal = open_journal(path)
    assert read_events(journal) == [event for event in expected if event[RUN] in runs]
    assert journal.status == "corrupt"
    assert problem in "\n".join(journal.problems)
    assert set(list_complete_runs(journal)) <= set(runs)


@pytest.mark.parametrize("seed", range(4))
def test_random_corruption_never_adds_events_and_is_still_reported_after_recovery(path, tmp_path, seed):
    rng, original = random.Random(seed), write_three_runs(path).read_bytes()
    expected = read_events(open_journal(path))
    for attempt in range(40):
        start, source = rng.randrange(FRAME_HEADER_BYTES, len(original)), rng.randrange(len(original))
        patch = rng.choice([b"", rng.randbytes(9), original[source : source + 300]])
        damaged = original[:start] + patch + original[start + rng.randrange(1, 300) :]
        path.write_bytes(damaged)
        journal = open_journal(path)
        actual, complete_runs = read_events(journal), list_complete_runs(journal)
        assert actual == [event for event in expected if event in actual]
        assert journal.complete == (damaged == original)
        for generation in range(2):
            recover_journal(journal, copy := str(tmp_path / f"{attempt}-{generation}"))
            journal = open_journal(copy)
            assert (journal.status, journal.complete) == ("sealed", damaged == original)
            assert (read_events(journal), list_complete_runs(journal)) == (actual, complete_runs)


@pytest.mark.parametrize(
    ("add_late_event", "incomplete_runs"),
    [
        (lambda writer: add_event(writer, run=1), [1]),
        (lambda writer: add_event(writer, flags=SHARED), [1, 2, 3]),
        (lambda writer: add_event(writer), []),
    ],
    ids=["background", "shared", "root"],
)
def test_a_lost_frame_makes_the_runs_that_it_may_affect_incomplete(path, add_late_event, incomplete_runs):
    writer = create_writer(path)
    for run in (1, 2, 3):
        add_run(writer, run)
    writer.flush()
    add_late_event(writer)
    writer.close()
    parts = split_frames(path.read_bytes())
    del parts[-3]
    path.write_bytes(b"".join(parts))
    assert list_complete_runs(open_journal(path)) == [run for run in (1, 2, 3) if run not in incomplete_runs]


def test_a_lost_chunk_makes_every_run_that_references_it_incomplete(path):
    writer, payload = create_writer(path), random.Random(0).randbytes(100_000)
    add_event(writer, {}, payload)
    writer.flush()
    start_run(writer, 1)
    add_event(writer, 1, payload, kind=RUN_END, run=1)
    add_run(writer, 2)
    writer.close()
    path.write_bytes(flip_bit(path.read_bytes(), 50_000))
    journal = open_journal(path)
    assert (journal.get_run_problems(1), journal.get_run_problems(2)) == (
        ["a payload of 100005 bytes is lost"],
        [],
    )
    with pytest.raises(JournalError, match="lost a payload"):
        journal.read_payload(read_events(journal, 1)[-1][RESULT])


def test_a_journal_inside_a_payload_is_not_parsed_as_frames(path):
    inner = write_three_runs(path.with_name("inner")).read_bytes()
    writer, random_bytes = create_writer(path), random.Random(0).randbytes(15_000)
    add_event(writer, random_bytes + inner)
    writer.flush()
    add_event(writer, "after")
    writer.close()
    parts = split_frames(path.read_bytes())
    path.write_bytes(b"".join([parts[0], flip_bit(parts[1], 3), *parts[2:]]))
    assert [event[RUN] for event in read_events(open_journal(path))] == [0]


@pytest.mark.parametrize(
    "packed",
    [
        pack(5),
        pack(EVENT[:-1]),
        pack(EVENT)[:-1],
        pack(EVENT) + b"\x9a",
        pack(EVENT) + b"\xc1",
        pack(EVENT) * 2,
        pack([CALL, 2, *EVENT[2:]]),
        pack([*EVENT[:-1], [b"digest", 1]]),
        b"\xdd\xff\xff\xff\xff" * 3,
        b"\xc6\xff\xff\xff\xff" * 3,
        b"\x91" * 100_000,
        *(
            pack([*EVENT[:index], invalid_value, *EVENT[index + 1 :]])
            for index in range(10)
            for invalid_value in (None, -1, "text", {}, True)
        ),
    ],
    ids=lambda packed: f"{zlib.crc32(packed):x}",
)
def test_malformed_records_with_valid_checksums_are_a_journal_error(path, packed):
    journal = write_raw_journal(path, packed)
    for read in (journal.iter_event_batches, journal.calls, lambda: journal.get_run_problems(1)):
        with pytest.raises(JournalError, match="malformed records in frame 1"):
            list(read())
    assert validate_journal(journal).problems
    with suppress(JournalError):  # listing decodes only RUN_START and RUN_END events
        assert not list(journal.runs())


@pytest.mark.parametrize(
    "header_field", [b"", b"\x01", b"\xdd\xff\xff\xff\xff", pack([1, 2]), pack([""] * 30), b"\x81\x90\0"]
)
@pytest.mark.parametrize("field", [2, 3])
def test_a_malformed_context_or_operation_is_a_journal_error(path, field, header_field):
    journal = write_raw_journal(path, pack([*EVENT[:field], header_field, *EVENT[field + 1 :]]))
    with pytest.raises(JournalError, match="malformed context or operation"):
        list(journal.calls())


def test_a_reference_to_an_oversized_payload_allocates_nothing(path):
    journal = write_raw_journal(path, pack([*EVENT[:-1], [bytes(32), 2**62, 0, 2**62]]))
    with pytest.raises(JournalError, match="lost a payload"):
        journal.read_payload(read_events(journal)[0][RESULT])


def test_a_frame_larger_than_its_header_declares_is_rejected(path):
    header = split_frames(write_three_runs(path).read_bytes())[0]
    body = zstandard.compress(bytes(8 * frames.MAX_RECORDS_BYTES))
    frame_header = FrameHeader.unpack(header[:FRAME_HEADER_BYTES])._replace(
        number=1, content_flags=0, event_count=1, body_size=len(body), body_checksum=zlib.crc32(body)
    )
    path.write_bytes(header + frame_header.pack() + body)
    with pytest.raises(JournalError, match="malformed"):
        read_events(open_journal(path))


@pytest.mark.parametrize("replace", [os.replace, lambda new, old: old.write_bytes(new.read_bytes())])
def test_a_replaced_file_is_not_mixed_with_the_one_that_was_opened(path, replace, monkeypatch):
    monkeypatch.setattr("shadowcap._journal.read.storage._MAX_PRELOAD_BYTES", 0)
    batches = open_journal(write_three_runs(path)).iter_event_batches()
    next(batches)
    replace(write_three_runs(path.with_name("other")), path)
    with pytest.raises(JournalError, match="changed since it was opened"):
        next(batches)


def test_a_small_file_is_read_once(path):
    journal = open_journal(write_three_runs(path))
    path.unlink()
    assert (journal.complete, len(read_events(journal))) == (True, 12)


def test_damage_after_a_journal_was_found_complete_is_an_error(path, monkeypatch):
    monkeypatch.setattr("shadowcap._journal.read.storage._MAX_PRELOAD_BYTES", 0)
    journal = open_journal(write_three_runs(path))
    assert journal.complete
    path.write_bytes(flip_bit(path.read_bytes(), 400))
    with pytest.raises(JournalError, match="changed since it was opened"):
        read_events(journal)
