"""Fuzz targets and their seed inputs. No input may raise anything other than a ShadowcapError."""

import asyncio
import random
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

import msgpack
import zstandard

import shadowcap
from shadowcap._codec.comparison import find_differences, get_comparison_key
from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.formatting import format_packed
from shadowcap._codec.json_codec import from_json, to_json
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._journal.ring import summarize_records
from shadowcap._journal.write.frame_writer import FrameWriter
from shadowcap._tools.call_view import iter_calls
from shadowcap._tools.diff import JournalComparison
from shadowcap._tools.exporters import format_har
from shadowcap._tools.stable_dump import format_stable_dump
from shadowcap._tools.stats import compute_stats
from shadowcap._tools.viewer import build_page_data
from tests.codec.test_codec import VALUES
from tests.support.fakes import create_store

SAMPLES = [
    Path(__file__).parents[1] / directory / "version-1.scap" for directory in ("journal", "adapters/http")
]


@shadowcap.entry
def program():
    shop = create_store()
    shop.ping(), shop.put("key", {"password": "a long enough secret"}), list(shop.rows(1))
    time.time(), random.random(), time.sleep(0.001)
    with suppress(KeyError):
        shop.fail()
    asyncio.run(asyncio.to_thread(shop.get, 1))


def fuzz_value(data, directory):
    for operation in (decode, format_packed, lambda data: from_json(to_json(data)), _compare_with_itself):
        with suppress(shadowcap.ShadowcapError):
            operation(data)


def _compare_with_itself(data):
    get_comparison_key(unpack_tree(data)), find_differences(unpack_tree(data), unpack_tree(data))


def fuzz_file(data, directory):
    (directory / "fuzzed.scap").write_bytes(data)
    _read_journal(directory / "fuzzed.scap")


def fuzz_records(data, directory, artifacts=()):
    """Wrap `data` in valid frames, so that it passes the checksums."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    try:
        summary = summarize_records(list(unpacker))
    except (ValueError, msgpack.UnpackException):
        return
    if summary is None:
        return
    with FileIO(directory / "fuzzed.scap", "w") as journal:
        frame_writer = FrameWriter(journal, 1)
        frame_writer.write_header(
            {
                "version": 1,
                "session": "1",
                "collector": "",
                "started": 0,
                "artifacts": dict(artifacts),
                "ring": "",
            }
        )
        frame_writer.write_frames([(data, summary, 0, len(data))])
        frame_writer.write_footer(0)
    _read_journal(directory / "fuzzed.scap")
    with suppress(shadowcap.ShadowcapError, shadowcap.ReplayAborted):
        with shadowcap.replay(directory / "fuzzed.scap", profile=shadowcap.Profile(stall_limit=0.02)):
            with suppress(Exception, asyncio.CancelledError):  # a call may raise whatever was recorded
                create_store().poll()


def _read_journal(path):
    readers = [
        lambda journal: (journal.status, journal.problems),
        lambda journal: [(run.problems, run.duration, run.arguments, run.result) for run in journal.runs()],
        lambda journal: [(call.sequence, call.started, call.result, call.error) for call in journal.calls()],
        compute_stats,
        lambda journal: list(format_stable_dump(journal)),
        lambda journal: list(format_har(iter_calls(journal, None))),
        lambda journal: list(
            JournalComparison().find_changes(iter_calls(journal, None), iter_calls(journal, None))
        ),
        lambda journal: build_page_data(journal, None, []),
    ]
    for read in readers:
        with suppress(shadowcap.ShadowcapError):
            read(shadowcap.open_journal(path))


def create_seeds(target, directory):
    if target is fuzz_value:
        return [encode(item)[0] for item in VALUES]
    with shadowcap.record(directory / "seed.scap", overwrite=True):
        program()
    journals = [path.read_bytes() for path in (directory / "seed.scap", *SAMPLES)]
    if target is fuzz_file:
        return journals
    plain = (zstandard.ZstdDecompressor().stream_reader(item, read_across_frames=True) for item in journals)
    events = [[item for item in msgpack.Unpacker(stream) if len(item) == 10] for stream in plain]
    return [
        b"".join(map(msgpack.packb, seed_events[index : index + 12]))
        for seed_events in events
        for index in range(0, len(seed_events), 4)
    ]


TARGETS = {"value": fuzz_value, "file": fuzz_file, "records": fuzz_records}
