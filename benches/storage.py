"""Reading from a large capture, and the cost of its compaction."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import time

import msgpack

import shadowcap

LOAD_ONE = """
import sys, time
from shadowcap._journal.read import directory_reader
from shadowcap import open_journal

start_time = time.perf_counter()
part = open_journal("large").part(sys.argv[1])
number = part.get_run_number(sys.argv[1])
assert sum(map(len, part.iter_event_batches(number))) > 50 and not part.get_run_problems(number)
print(time.perf_counter() - start_time)
"""


def write_capture(directory, should_stop, payload_size, **limits):
    """A service with 50 start-up calls, a ping before each request, and one connection that stays open."""
    from shadowcap._journal.format import events
    from shadowcap._journal.format.events import CALL, RUN_END, RUN_START, SHARED, EventContext, OperationInfo
    from shadowcap._journal.ring import get_monotonic_ns
    from shadowcap._journal.segments import SegmentStore, StorageLimits

    segments = SegmentStore(directory, StorageLimits(disk_budget=1 << 40, **limits), artifacts=dict)
    operation_info, pack, append, ring = (
        OperationInfo("orders-db", "execute").pack(),
        msgpack.packb,
        segments.append,
        segments.ring,
    )
    rows = [pack(os.urandom(payload_size)) for _ in range(4099)]
    startup_context, ping_context = EventContext("start-up").pack(), EventContext("ping").pack()
    for key in range(50):
        append(
            CALL,
            0,
            startup_context,
            operation_info,
            b"",
            get_monotonic_ns(),
            SHARED,
            pack({"setting": key}),
            rows[key],
        )
    run = 0
    while not should_stop(run := run + 1, ring.position):
        event_context, arguments = EventContext("request", branch=run).pack(), pack({"order": run})
        append(
            RUN_START,
            run,
            event_context,
            operation_info,
            b"",
            get_monotonic_ns(),
            events.PROVISIONAL,
            arguments,
            b"\0",
        )
        append(CALL, run, ping_context, operation_info, b"", get_monotonic_ns(), SHARED, b"\x80", b"\x01")
        for call in range(5):
            append(
                CALL,
                run,
                event_context,
                operation_info,
                b"",
                get_monotonic_ns(),
                0,
                arguments,
                rows[(run * 5 + call) % len(rows)],
            )
        append(
            RUN_END,
            run,
            event_context,
            operation_info,
            b"",
            get_monotonic_ns(),
            events.FAILED * (run % 100 == 0),
            b"\x07",
            b"\xc0",
        )
        if run % 50 == 0:
            append(CALL, 1, event_context, operation_info, b"", get_monotonic_ns(), 0, arguments, b"\xc0")
        while ring.position - ring.released_position > 4 << 20:
            time.sleep(0.001)
    segments.close()
    assert not segments.get_statistics().dropped
    return segments.session, run - 1


def bench_large_capture():
    session, runs = write_capture("large", lambda _, position: position > 1.17e9, 1000)
    size = sum(entry.stat().st_size for entry in os.scandir("large"))
    sampled_runs = random.Random(0).sample(range(2, runs), 7)
    commands = ([sys.executable, "-c", LOAD_ONE, f"{session}-{run}"] for run in sampled_runs)
    elapsed = statistics.median(float(subprocess.check_output(command)) for command in commands)
    shutil.rmtree("large")
    work = f"Open a capture of {size / 1e9:.2f} GB and {runs:,} runs, and load one"
    yield work, f"{elapsed * 1e3:.0f} ms", "", "", "under 100 ms", size >= 1e9 and elapsed < 0.1


def bench_run_loading():
    _, runs = write_capture("many", lambda run, _: run > 30_000, 100, segment_size=4 << 20)
    journal = shadowcap.open_journal("many")
    start_time = time.process_time()
    ids = [(run.id, run.failed)[0] for run in journal.runs()]
    listed = time.process_time()
    for run_id in ids:
        part = journal.part(run_id)
        number = part.get_run_number(run_id)
        assert list(part.iter_event_batches(number)) and not part.get_run_problems(number)
    listing, loading = (listed - start_time) / runs * 1e6, (time.process_time() - listed) / runs * 1e6
    yield "List a run with its outcome", f"{listing:.1f} µs", "", "", "under 20 µs", listing < 20
    yield (
        "Load and check a run with 52 shared events",
        f"{loading:.0f} µs",
        "",
        "",
        "under 300 µs",
        loading < 300,
    )


def bench_compaction():
    def measure_cost(directory, **limits):
        start_time = time.process_time()
        _, runs = write_capture(directory, lambda run, _: run > 50_000, 100, segment_size=4 << 20, **limits)
        return (time.process_time() - start_time) / runs * 1e6

    elapsed = measure_cost("compacted", keep_failed=True) - measure_cost("whole")
    assert sum(1 for _ in shadowcap.open_journal("compacted").runs()) < 1000
    yield "Compact a run away, keeping 1 in 100", f"{elapsed:.0f} µs", "", "", "under 50 µs", elapsed < 50


BENCHMARKS = [bench_large_capture, bench_run_loading, bench_compaction]
