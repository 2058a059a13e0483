"""A Redis GET through redis-py, against a real server on loopback."""

import socket
import subprocess
from contextlib import contextmanager, nullcontext

import shadowcap
from benches.ports import compare_overhead, compare_speedup, format_microseconds
from benches.workloads import time_interleaved

CALL_COUNT = 5000
JOURNAL = "redis.scap"


@contextmanager
def start_redis():
    import redis
    from redis.backoff import ConstantBackoff
    from redis.retry import Retry

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            client = redis.Redis("127.0.0.1", port, retry=Retry(ConstantBackoff(0.05), 200))
            client.mset(
                {f"product:{n}": f'{{"name": "product {n}", "cents": {n}}}' for n in range(CALL_COUNT)}
            )
            yield client
        finally:
            server.kill()


def create_workload(client, session):
    def run_gets():
        with session():
            for number in range(CALL_COUNT):
                client.get(f"product:{number}")

    return run_gets


def bench_redis_get():
    with start_redis() as client:
        live, recorded, replayed = time_interleaved(
            create_workload(client, nullcontext),
            create_workload(client, lambda: shadowcap.record(JOURNAL, overwrite=True)),
            create_workload(client, lambda: shadowcap.replay(JOURNAL)),
            rounds=11,
        )

    def format_value(seconds):
        return format_microseconds(seconds, CALL_COUNT)

    yield compare_overhead("Record a Redis GET", recorded, "live", live, 1.1, format_value)
    yield compare_speedup("Replay a Redis GET", replayed, "live", live, 2, format_value)


BENCHMARKS = [bench_redis_get]
