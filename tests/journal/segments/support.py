"""Helpers that write captures without an engine, and read back their contents."""

import errno
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import msgpack

from shadowcap._codec.encoder import encode
from shadowcap._codec.substitutes import Reference
from shadowcap._journal.format.events import (
    CALL,
    ENTRY,
    FLAGS,
    PROVISIONAL,
    RESULT,
    RUN_END,
    RUN_START,
    SHARED,
    EventContext,
    OperationInfo,
)
from shadowcap._journal.reader import open_journal
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._journal.segments import SegmentStore, StorageLimits
from shadowcap._journal.write.frame_writer import FrameWriter
from shadowcap._ports.handles import pack_reference
from tests.journal.support import PACKED_CONTEXT, PACKED_OPERATION, add_event, pack, read_events

ROOT = Path(__file__).parents[3]


def create_store(directory, parent=None, **limits):
    store = SegmentStore(
        str(directory), StorageLimits(**limits), artifacts=lambda: {"python": "3.11.7"}, parent=parent
    )
    wait_until(lambda: store._segment_writer.step_count)
    return store


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (actual := condition()):
        assert time.monotonic() < deadline, "the condition was not met within 60 seconds"
        time.sleep(0.005)
    return actual


def wait_until_written(store):
    """Wait until all events are written, and any resulting rotation has finished."""
    segment_writer = store._segment_writer
    steps = segment_writer.step_count + 2
    wait_until(
        lambda: (
            store.ring.wake_writer()
            or (
                segment_writer.step_count >= steps
                and not segment_writer.error
                and not segment_writer._needs_rotation()
            )
        )
    )
    steps = segment_writer.step_count + 1
    wait_until(lambda: store.ring.wake_writer() or segment_writer.step_count >= steps)


def rotate_segment(store):
    """Force a rotation after the events that were added so far."""
    segment_writer, count = store._segment_writer, store.get_statistics().segments
    segment_writer._needs_rotation = lambda: segment_writer.segment_count == count
    wait_until_written(store)
    del segment_writer._needs_rotation


def begin_run(store, run, parent=0, provisional=False):
    operation_info = OperationInfo("", "checkout").pack()
    if parent:
        add_event(store, {}, run, kind=ENTRY, run=parent, operation_info=operation_info)
    add_event(
        store,
        {"cart": run},
        parent,
        kind=RUN_START,
        run=run,
        operation_info=operation_info,
        flags=PROVISIONAL * provisional,
    )


def end_run(store, run, event_count=1, flags=0, duration=0.0):
    store.append(
        RUN_END,
        run,
        PACKED_CONTEXT,
        PACKED_OPERATION,
        b"",
        get_monotonic_ns() - int(duration * 1e9),
        flags,
        pack(event_count),
        pack("done"),
    )


def add_complete_run(store, run, result="result", *, provisional=False, flags=0, duration=0.0):
    begin_run(store, run, provisional=provisional)
    add_event(store, {"id": run}, result, run=run)
    end_run(store, run, 2, flags, duration)


def add_shared_call(store, key, result, *, run=0, scope="shared", target_handle=None, result_handle=None):
    """Add a shared call, optionally on handle `target_handle`, or returning handle `result_handle`."""
    target = pack_reference(Reference("handle", (target_handle, "Cursor"))) if target_handle else b""
    packed_result = (
        result_handle
        and encode(
            [result, object()], lambda _: Reference("handle", (result_handle, "Cursor", "db", "", True))
        )[0]
    )
    event_context = EventContext(scope).pack()
    store.append(
        CALL,
        run,
        event_context,
        PACKED_OPERATION,
        target,
        get_monotonic_ns(),
        SHARED,
        pack(key),
        packed_result or pack(result),
    )


def read_shared_results(journal, run):
    """Return the results of the shared events that apply to `run`."""
    [part] = journal.parts()
    shared = [event for event in read_events(part, run) if event[FLAGS] & SHARED]
    results = [msgpack.unpackb(part.read_payload(event[RESULT])) for event in shared]
    return [result[0] if type(result) is list else result for result in results]


def get_run_number(run):
    return int(run.id.rpartition("-")[2])


def read_completeness(source):
    """Return whether each run is complete, by run number."""
    return {get_run_number(run): run.complete for run in open_journal(source).runs()}


def list_complete_runs(source):
    return [run for run, is_complete in read_completeness(source).items() if is_complete]


def list_segment_files(directory):
    return sorted(directory.glob("*.scap"))


def patch_writes(write):
    original_write = FrameWriter._append_bytes
    return mock.patch.object(
        FrameWriter, "_append_bytes", lambda frame_writer, data: write(original_write, frame_writer, data)
    )


@contextmanager
def stall_writes():
    resume = threading.Event()
    with patch_writes(
        lambda original_write, frame_writer, data: resume.wait() and original_write(frame_writer, data)
    ):
        try:
            yield
        finally:
            resume.set()


class FullFile:
    def __init__(self, file):
        self.truncate, self.seek, self._file = file.truncate, file.seek, file

    def write(self, data):
        self._file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def simulate_full_disk():
    def write_half(original_write, frame_writer, data):
        file, frame_writer._file = frame_writer._file, FullFile(frame_writer._file)
        try:
            return original_write(frame_writer, data)
        finally:
            frame_writer._file = file

    return patch_writes(write_half)


def run_python(*arguments, status=0):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", *map(str, arguments)]
    completed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=150)
    assert completed.returncode == status, completed.stderr
    return completed.stdout
