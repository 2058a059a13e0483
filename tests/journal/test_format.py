"""Reads journals with nothing but docs/format.md and stock libraries."""

import hashlib
import io
import random
import struct
import zlib

import msgpack
import pytest
import zstandard

from shadowcap._journal.format import events
from tests.journal.support import TEST_DIRECTORY, add_event, add_run, create_writer, write_killed_journal


def read_frames(data, expected_version=2):
    while data:
        magic, length, tag, version, session, number, content_flags = struct.unpack_from("<II4sHQIH", data)
        count, low, high, start, end, size, body_size, body_crc, crc = struct.unpack_from("<I4Q4I", data, 28)
        body, frame_header, data = data[80 : 80 + body_size], data[:80], data[80 + body_size :]
        assert (magic, length, tag, version) == (0x184D2A5C, 72, b"SCAP", expected_version)
        assert (zlib.crc32(frame_header[:76]), zlib.crc32(body)) == (crc, body_crc)
        decompressed = zstandard.decompress(body)
        assert len(decompressed) == size
        actual = list(msgpack.Unpacker(io.BytesIO(decompressed)))
        runs = [record[1] for record in actual if record[0] < 64]
        assert (count, low, high) == (len(runs), min(filter(None, runs), default=0), max(runs, default=0))
        yield {
            "session": session,
            "number": number,
            "holds": content_flags,
            "start": start,
            "end": end,
            "header": frame_header,
            "records": actual,
        }


def read_payload(field, frames):
    if isinstance(field, bytes):
        return msgpack.unpackb(field)
    digest, size, start, end = field
    payload = b""
    for frame in frames:
        if frame["start"] < end and frame["end"] > start:
            for record in frame["records"]:
                if record[:3] == [64, digest, len(payload)]:
                    payload += record[3]
    assert (len(payload), hashlib.sha256(payload).digest()) == (size, digest)
    return msgpack.unpackb(payload)


def update_checksum(state, word):
    state = (state ^ word) * 0x9E3779B97F4A7C15 % 2**64
    return (state << 29 | state >> 35) % 2**64


def read_ring(image, session, position):
    magic, owner, capacity, header_field = struct.unpack_from("<8s3Q", image)
    assert (magic, owner, capacity) == (b"SCAPRING", session, len(image) - 64)
    unwrapped = image[64:] * 2
    while position < header_field:
        checksum, run, size, content_flags = struct.unpack_from("<QQII", unwrapped, position % capacity)
        record = unwrapped[position % capacity + 24 :][:size]
        state = session
        words = struct.unpack(f"<{size // 8 + 1}Q", record + bytes(8 - size % 8))
        for word in (position, run, content_flags << 32 | size, *words):
            state = update_checksum(state, word)
        assert state == checksum
        yield msgpack.unpackb(record)
        position += 24 + size


@pytest.fixture
def large():
    return random.Random(0).randbytes(1_500_000)


@pytest.fixture
def sealed(path, large):
    writer = create_writer(path)
    add_run(writer, 1, calls=1)
    add_event(writer, {}, large)
    writer.close()
    return path.read_bytes()


def test_an_independent_reader_gets_the_header_events_index_and_footer(sealed, large):
    frames = list(read_frames(sealed))
    assert [frame["number"] for frame in frames] == list(range(len(frames)))
    assert [frames[index]["holds"] for index in (0, -2, -1)] == [16, 32, 64]
    header, *middle, index, footer = (record for frame in frames for record in frame["records"])
    assert header[0] == 65
    assert header[1].keys() == {"version", "session", "collector", "started", "artifacts", "ring"}
    assert int(header[1]["session"], 16) == frames[0]["session"]
    recorded = [record for record in middle if record[0] < 64]
    assert [read_payload(event[9], frames) for event in recorded] == [0, "item 0", "done", large]
    assert msgpack.unpackb(recorded[1][3])[:3] == ["inventory", "get", "call"]
    assert index == [66, b"".join(frame["header"] for frame in frames[:-2])]
    index_size = sealed.rindex(frames[-1]["header"]) - sealed.rindex(frames[-2]["header"])
    assert footer == [67, {"frames": len(frames) - 1, "events": 4, "lost": 0, "index_size": index_size}]


def test_an_independent_reader_gets_the_unflushed_ring_records(path, mapped_ring):
    last = list(read_frames(write_killed_journal(path).read_bytes()))[-1]
    image = path.with_name(f"shadowcap-{last['session']:016x}.ring").read_bytes()
    unflushed = read_ring(image, last["session"], last["end"])
    assert [record[:2] for record in unflushed] == [[3, 2], [1, 2], [1, 2], [4, 2], [3, 3]]


def test_stock_zstd_turns_a_journal_into_plain_msgpack(sealed):
    decompressed = (
        zstandard.ZstdDecompressor().stream_reader(io.BytesIO(sealed), read_across_frames=True).read()
    )
    expected = [record for frame in read_frames(sealed) for record in frame["records"]]
    assert list(msgpack.Unpacker(io.BytesIO(decompressed))) == expected


# The names that the format specifies, where the identifier in the code differs.
FORMAT_NAMES = {
    "target": "receiver",
    "input_stream": "feed",
    "stream_dropped": "drop",
    "unrecorded_io": "gap",
    "arguments_mutated": "filled",
    "has_input_stream": "fed",
    "io_allowed": "excused",
    "stream_unrecorded": "unseen",
    "has_nested_calls": "opened",
    "argument_hashes": "mark",
    "duplicate_index": "twin",
    "has_spawn_order": "counted",
    "is_thread": "threaded",
}
LOOP_TIMING_CONSTANTS = {"LOOP_TIMING_SHIFT", "MAX_LOOP_ITERATION", "FLAGS_MASK"}


def test_the_format_page_covers_every_kind_flag_and_field():
    page = (TEST_DIRECTORY.parents[1] / "docs" / "format.md").read_text()
    entries = [
        (value, name.lower())
        for name, value in vars(events).items()
        if name.isupper() and type(value) is int and name not in LOOP_TIMING_CONSTANTS
    ]
    for record_type in (events.OperationInfo, events.EventContext):
        entries += enumerate(record_type._fields)
    rows = [f"| {value} | `{FORMAT_NAMES.get(name, name)}` |" for value, name in entries]
    assert [row for row in rows if row not in page] == []
