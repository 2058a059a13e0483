"""Other kinds of call than the headline one, beside cassette-fn where it can store them."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Thread

import shadowcap
from benches import recorders
from benches.ports import compare_overhead, run_in_subprocess
from benches.workloads import create_token, time_interleaved

API_KEY = "bench-0123456789abcdef"

# The number of calls, one call, and whether cassette-fn can record it.
SHAPES = {
    "keyword arguments": (20_000, lambda port, n: port.search(text="widget", limit=n), True),
    "a dict as argument": (20_000, lambda port, n: port.search(text="w", filters={"ids": [n, 2]}), True),
    "a secret as argument": (20_000, lambda port, n: port.private(n, API_KEY), True),
    "a new secret in each call": (10_000, lambda port, n: port.private(n, create_token(n)), True),
    "100 KB result": (200, lambda port, n: port.page(n), True),
    "three calls a journal": (3, lambda port, n: port.get(n), True),
    "dataclass result": (20_000, lambda port, n: port.item(n), False),
    "pydantic result": (20_000, lambda port, n: port.model(n), False),
    "100 MB result": (1, lambda port, n: port.download(100_000_000), False),
    "time.time()": (20_000, lambda port, n: time.time(), False),
    "uuid4()": (20_000, lambda port, n: uuid.uuid4(), False),
}


def bench_shapes():
    """Yield rows of (shape, record, cassette-fn's, replay, cassette-fn's), in µs a call."""
    for name, (call_count, call, has_peer) in SHAPES.items():

        def workload(port, call_count=call_count, call=call):
            for number in range(call_count):
                call(port, number)

        workloads = [
            partial(recorders.record_workload, workload),
            partial(recorders.replay_workload, workload),
        ]
        workloads += [
            partial(recorders.run_with_cassette_fn, mode, workload)
            for mode in ("record", "replay")
            if has_peer
        ]
        record, replay, *peer = (
            f"{item / call_count * 1e6:,.1f}" for item in time_interleaved(*workloads, rounds=5)
        )
        peer = peer or ["", ""]
        yield name, record, peer[0], replay, peer[1]


def call_in_threads(port, size):
    def workload(number):
        for call in range(50):
            port.get(number * 50 + call)

    workers = [Thread(target=workload, args=[number]) for number in range(size)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def call_in_pool(port, size):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(port.get, range(size)))


def call_in_runs(port, size):
    checkout = shadowcap.entry("checkout")(lambda key: port.get(key))
    for key in range(size):
        checkout(key)


# The scaled quantity, its base size, and the workload for a given size.
SCALED_WORKLOADS = {
    "bytes in a result": (10_000_000, lambda port, size: port.download(size)),
    "rows in a result": (20_000, lambda port, size: port.rows(size)),
    "secrets in a result": (400, lambda port, size: port.sessions(size)),
    "secrets in a text": (400, lambda port, size: port.export(size)),
    "calls with new secrets": (
        1000,
        lambda port, size: [port.private(n, create_token(n)) for n in range(size)],
    ),
    "threads": (20, call_in_threads),
    "jobs in a pool": (200, call_in_pool),
    "runs": (500, call_in_runs),
}
MAX_SCALING_RATIO = 1.5  # only the smaller workload fits in the CPU caches


def bench_scaling():
    for name, (size, workload) in SCALED_WORKLOADS.items():
        sized = [partial(workload, size=item) for item in (size, size * 10)]
        workloads = [
            partial(tool, item)
            for item in sized
            for tool in (recorders.record_workload, recorders.replay_workload)
        ]
        times = time_interleaved(*workloads, rounds=3)
        for verb, base_cost, large in zip(("Record", "Replay"), times[:2], times[2:], strict=True):
            title, base = f"{verb} {size * 10:,} {name}", f"ten times {size:,}"
            yield compare_overhead(
                title,
                large,
                base,
                base_cost * 10,
                MAX_SCALING_RATIO,
                lambda elapsed: f"{elapsed * 1e3:,.0f} ms",
            )


LARGE_RESULT = """
from benches import recorders
from benches.workloads import get_peak_megabytes
before = get_peak_megabytes()
recorders.{mode}_workload(lambda port: port.download({size}))
print(get_peak_megabytes() - before)
"""


def bench_memory_scaling():
    base_cost, large = (
        [run_in_subprocess(LARGE_RESULT.format(mode=mode, size=size))[0] for mode in ("record", "replay")]
        for size in (10_000_000, 100_000_000)
    )
    for verb, small, big in zip(("recording", "replaying"), base_cost, large, strict=True):
        title = f"Memory added by {verb} a 100 MB result, itself included"
        yield compare_overhead(title, big, "ten times 10 MB", small * 10, 1, lambda added: f"{added:,.0f} MB")


BENCHMARKS = [bench_scaling, bench_memory_scaling]
