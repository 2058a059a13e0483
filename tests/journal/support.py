"""Helpers that write journals through JournalWriter, and inspect or corrupt them."""

import subprocess
import sys
from pathlib import Path

import msgpack

from shadowcap._journal.format.events import ARGUMENTS, CALL, RUN_END, RUN_START, EventContext, OperationInfo
from shadowcap._journal.format.frames import FRAME_HEADER_BYTES, FrameHeader
from shadowcap._journal.reader import open_journal
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._journal.write.writer import JournalWriter
from shadowcap._native import ffi, lib

TEST_DIRECTORY = Path(__file__).parent  # children run here, and import this module as `support`
PACKED_CONTEXT = EventContext().pack()
PACKED_OPERATION = OperationInfo("inventory", "get").pack()
pack = msgpack.packb


def create_writer(path, **options):
    return JournalWriter(str(path), artifacts={"python": "3.11.7"}, **options)


def create_prefilter():
    return ffi.gc(lib.sc_prefilter_new(b"password", 8, 0), lib.sc_prefilter_free)


def add_event(
    writer,
    arguments=None,
    result=None,
    *,
    kind=CALL,
    run=0,
    event_context=PACKED_CONTEXT,
    operation_info=PACKED_OPERATION,
    target=b"",
    flags=0,
):
    writer.append(
        kind,
        run,
        event_context,
        operation_info,
        target,
        get_monotonic_ns(),
        flags,
        pack(arguments),
        pack(result),
    )


def push_event(writer, prefilter, arguments=None, result=None):
    return writer.push(
        writer.ring,
        prefilter,
        0,
        PACKED_CONTEXT,
        PACKED_OPERATION,
        b"",
        get_monotonic_ns(),
        0,
        pack(arguments),
        pack(result),
    )


def start_run(writer, run, parent=0):
    add_event(
        writer,
        {"cart": run},
        parent,
        kind=RUN_START,
        run=run,
        operation_info=OperationInfo("", "checkout").pack(),
    )


def add_run(writer, run, calls=2):
    start_run(writer, run)
    for number in range(calls):
        add_event(writer, {"id": number}, f"item {number}", run=run)
    add_event(writer, calls + 1, "done", kind=RUN_END, run=run)


def write_three_runs(path):
    """Write a sealed journal whose frames 1 to 3 each contain one run."""
    writer = create_writer(path)
    for run in (1, 2, 3):
        add_run(writer, run)
        writer.flush()
    writer.close()
    return path


def read_events(journal, run=None):
    return [event for batch in journal.iter_event_batches(run) for event in batch]


def read_values(path, field=ARGUMENTS):
    journal = open_journal(path)
    return [msgpack.unpackb(journal.read_payload(event[field])) for event in read_events(journal)]


def split_frames(data):
    parts = []
    while data:
        size = FrameHeader.unpack(data[:FRAME_HEADER_BYTES]).size
        parts.append(data[:size])
        data = data[size:]
    return parts


def flip_bit(data, index, bit=0):
    return data[:index] + bytes([data[index] ^ 1 << bit]) + data[index + 1 :]


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def build_child_command(script, *arguments):
    return [sys.executable, "-c", f"import os, sys\n{script}", *map(str, arguments)]


def run_child(script, *arguments, status=0):
    completed = subprocess.run(
        build_child_command(script, *arguments),
        cwd=TEST_DIRECTORY,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert completed.returncode == status, completed.stderr
    return completed.stdout


def write_killed_journal(path, overwrite=False):
    """Kill a writer with run 1 in a frame, and with run 2 and the start of run 3 still in the ring."""
    script = f"""
from support import *
writer = create_writer(sys.argv[1], overwrite={overwrite}, ring_size=4096)
add_run(writer, 1)
writer.flush()
writer._frame_writer.drain_ring = lambda *arguments: None
add_run(writer, 2)
start_run(writer, 3)
os.kill(os.getpid(), 9)
"""
    run_child(script, path, status=-9)
    return path
