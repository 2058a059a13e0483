"""The cost of a port call. Each benchmark yields rows of (title, cost, reference, ratio, target, is_met)."""

import asyncio
import os
import subprocess
import sys
import threading
from functools import partial

import shadowcap
from benches import recorders
from benches.workloads import Inventory, run_async_gets, run_gets, time_interleaved

CALL_COUNT = 100_000
workload = partial(run_gets, call_count=CALL_COUNT)


def format_microseconds(seconds, call_count=CALL_COUNT):
    return f"{seconds / call_count * 1e6:.2f} µs"


def compare_speedup(name, shadowcap_cost, peer_name, peer, factor, format_value=format_microseconds):
    ratio = peer / shadowcap_cost
    return (
        name,
        format_value(shadowcap_cost),
        f"{peer_name} {format_value(peer)}",
        f"{ratio:.1f}x less" if ratio >= 1 else f"{1 / ratio:.1f}x more",
        f"{factor}x",
        ratio >= factor,
    )


def compare_overhead(name, shadowcap_cost, base_name, base, factor, format_value=format_microseconds):
    ratio = shadowcap_cost / base
    return (
        name,
        format_value(shadowcap_cost),
        f"{base_name} {format_value(base)}",
        f"{ratio:.2f}x",
        f"at most {factor}x",
        ratio <= factor,
    )


def bench_recording():
    shadowcap_cost, cassette, spans = time_interleaved(
        partial(recorders.record_workload, workload),
        partial(recorders.run_with_cassette_fn, "record", workload),
        partial(recorders.run_with_spans, workload),
    )
    yield compare_speedup("Record", shadowcap_cost, "cassette-fn", cassette, 5)
    yield compare_speedup("Record", shadowcap_cost, "OpenTelemetry span", spans, 8)


def bench_replaying():
    recorders.record_workload(workload)
    recorders.run_with_cassette_fn("record", workload)
    shadowcap_cost, cassette = time_interleaved(
        partial(recorders.replay_workload, workload),
        partial(recorders.run_with_cassette_fn, "replay", workload),
    )
    yield compare_speedup("Replay, load included", shadowcap_cost, "cassette-fn", cassette, 2)


def bench_journal_size():
    small_workload = partial(run_gets, call_count=10_000)
    recorders.record_workload(small_workload)
    shadowcap_cost, peer = (
        os.path.getsize(recorders.JOURNAL),
        recorders.measure_playback_bytes(small_workload),
    )
    yield compare_speedup(
        "Bytes per call", shadowcap_cost, "playback-studio", peer, 4, lambda total: f"{total / 10_000:.1f} B"
    )


def bench_no_session():
    @shadowcap.port(resource="inventory")
    class Decorated(Inventory):
        pass

    ports = {"wrap()": recorders.inventory, "@port class": Decorated()}
    unwrapped, *timings = time_interleaved(
        *(partial(workload, port) for port in (Inventory(), *ports.values())), rounds=15
    )
    for name, shadowcap_cost in zip(ports, timings, strict=True):
        added = shadowcap_cost - unwrapped
        row = (
            f"No session, {name}",
            format_microseconds(shadowcap_cost),
            f"bare {format_microseconds(unwrapped)}",
            f"+{format_microseconds(added)}",
        )
        yield *row, "at most +0.3 µs", added / CALL_COUNT <= 0.3e-6


def bench_contention():
    large_workload = partial(recorders.record_workload, partial(run_gets, call_count=5 * CALL_COUNT))

    def run_contended():
        running = [True]

        def spin_until_stopped():
            while running:
                pass

        thread = threading.Thread(target=spin_until_stopped)
        thread.start()
        large_workload()
        running.clear()
        thread.join()

    busy, alone = time_interleaved(run_contended, large_workload, rounds=5)
    yield compare_overhead("Record beside a CPU-bound thread", busy / 5, "alone", alone / 5, 3)


def bench_async_call():
    def run_in_loop(inventory):
        asyncio.run(run_async_gets(inventory, CALL_COUNT))

    awaited, synchronous = time_interleaved(
        partial(recorders.record_workload, run_in_loop), partial(recorders.record_workload, workload)
    )
    yield compare_overhead("Record an async call", awaited, "sync", synchronous, 1.5)


LONG_RUN = """
from functools import partial
from benches.recorders import record_workload, replay_workload
from benches.workloads import get_peak_megabytes, run_gets, time_interleaved, time_workload
before = get_peak_megabytes()
(short,) = time_interleaved(partial(record_workload, partial(run_gets, call_count=10**4)), rounds=21)
long = time_workload(partial(record_workload, partial(run_gets, call_count=10**7)))
added = get_peak_megabytes() - before
replayed = time_workload(partial(replay_workload, partial(run_gets, call_count=10**7)))
record_workload(partial(run_gets, call_count=10**4))
(short_replay,) = time_interleaved(partial(replay_workload, partial(run_gets, call_count=10**4)), rounds=21)
print(short, long, added, short_replay, replayed)
"""


def run_in_subprocess(source):
    root = os.path.dirname(os.path.dirname(__file__))
    process = subprocess.check_output([sys.executable, "-c", source], env={**os.environ, "PYTHONPATH": root})
    return [float(number) for number in process.split()]


def bench_long_session():
    short, long, added, short_replay, replayed = run_in_subprocess(LONG_RUN)
    format_value = partial(format_microseconds, call_count=1)
    yield compare_overhead(
        "Record 10 million calls", long / 10**7, "10 thousand", short / 10**4, 1.1, format_value
    )
    yield compare_overhead(
        "Replay 10 million calls", replayed / 10**7, "10 thousand", short_replay / 10**4, 1.1, format_value
    )
    yield "Memory added by recording them", f"{added:.0f} MB", "", "", "at most 50 MB", added <= 50


def bench_many_tasks():
    def time_tasks(count):
        async def run_task(inventory, number):
            await asyncio.sleep(number % 7 / 1000)
            await inventory.get_async(0)
            await inventory.get_async(number)

        async def main(inventory):
            await asyncio.gather(*(run_task(inventory, number) for number in range(count)))

        recorders.record_workload(lambda inventory: asyncio.run(main(inventory)))
        (elapsed,) = time_interleaved(
            partial(recorders.replay_workload, lambda inventory: asyncio.run(main(inventory))), rounds=3
        )
        return elapsed / count

    format_value = partial(format_microseconds, call_count=1)
    yield compare_overhead(
        "Replay 10,000 tasks, per task",
        time_tasks(10_000),
        "1,000 tasks",
        time_tasks(1000),
        1.5,
        format_value,
    )


def bench_import():
    def time_import(module):
        source = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        return sorted(run_in_subprocess(source)[0] for _ in range(11))[5]

    format_value = lambda seconds: f"{seconds * 1e3:.0f} ms"  # noqa: E731
    yield compare_speedup(
        "import shadowcap", time_import("shadowcap"), "cassetter", time_import("cassetter"), 2, format_value
    )


BENCHMARKS = [
    bench_recording,
    bench_replaying,
    bench_journal_size,
    bench_no_session,
    bench_contention,
    bench_async_call,
    bench_long_session,
    bench_many_tasks,
    bench_import,
]
