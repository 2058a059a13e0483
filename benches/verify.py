"""The speed of `verify`, and what capture costs the service in examples/orders.

`python -m benches.verify [SECONDS]` is a soak, which prints that service's memory over time.
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import shadowcap

RUN_COUNT = 10_000
ROUND_COUNT = 5
CONNECTION_COUNT = 4

_JOBS = """
import shadowcap
from fastapi import FastAPI

stock = shadowcap.wrap(lambda sku: {"sku": sku, "left": 3}, resource="stock", name="get")
app = FastAPI()

@shadowcap.entry
def reorder(sku):
    return stock(sku)["left"] < 5

@app.get("/stock/{sku}")
async def show(sku: int):
    return stock(sku)
"""
_RECORD = f"""
import asyncio, httpx, shadowcap, simple
from shadowcap.adapters.asgi import ShadowcapMiddleware

async def visit():
    transport = httpx.ASGITransport(ShadowcapMiddleware(simple.app))
    async with httpx.AsyncClient(transport=transport, base_url="http://shop") as client:
        for sku in range({RUN_COUNT}):
            await client.get(f"/stock/{{sku}}")

with shadowcap.capture("jobs"):
    for sku in range({RUN_COUNT}):
        simple.reorder(sku)
with shadowcap.capture("requests"):
    asyncio.run(visit())
"""
_ORDER = """
wrk.method = "POST"
wrk.body = '{"sku": "tea", "quantity": 2}'
wrk.headers["Content-Type"] = "application/json"
wrk.headers["Authorization"] = "Bearer TOKEN"
function done(summary, latency)
  local errors = summary.errors
  io.write(string.format("result %d %d %d %d\\n", summary.requests, summary.duration, latency:percentile(99),
    errors.status + errors.connect + errors.read + errors.write + errors.timeout))
end
"""


def bench_verify():
    from shadowcap._tools.verify import verify

    Path("simple.py").write_text(_JOBS)
    subprocess.run([sys.executable, "-c", _RECORD], check=True)
    for captures, description in (("jobs", "entry point"), ("requests", "FastAPI request")):
        start_time = _get_cpu_seconds()
        verification = verify(captures, app="simple:app", jobs=1)
        rate = RUN_COUNT / (_get_cpu_seconds() - start_time)
        assert verification.passed and len(verification.results) == RUN_COUNT, verification.causes
        work = f"`verify`, {description} with one call, start-up included"
        yield work, f"{rate:,.0f} runs/s per core", "", "", "1,000", rate >= 1000


def bench_service():
    """The three servers are loaded in alternation, so that a change in the machine's speed affects all."""
    from tests.support.orders import start_dependencies, start_uvicorn

    directory = Path("orders").absolute()
    with start_dependencies(directory) as environment, ExitStack() as stack:
        environment["PYTHONPATH"] = str(Path(__file__).parent.parent)
        apps = {"orders:app": {}, "production:app": {}, "benches.traced:create_app": {"UVICORN_FACTORY": "1"}}
        servers = [
            stack.enter_context(start_uvicorn(app, directory, environment | overrides))
            for app, overrides in apps.items()
        ]
        _, *rounds = (
            [_run_load(server, 1, environment) for server in servers] for _ in range(ROUND_COUNT + 1)
        )
    runs = list(shadowcap.open_journal(directory / "captures").runs())
    assert len(runs) >= sum(round_results[1].requests for round_results in rounds) and all(
        run.complete for run in runs[::50]
    )

    def get_median(field, server):
        return median(getattr(round_results[server], field) for round_results in rounds)

    def get_ratio(field, server):
        return median(
            getattr(round_results[server], field) / getattr(round_results[0], field)
            for round_results in rounds
        )

    rates = [f"{get_median('rate', server):,.0f} requests/s" for server in (0, 1)]
    throughput_ratio = get_ratio("rate", 1)
    yield (
        "Order service, throughput",
        rates[1],
        f"no capture {rates[0]}",
        f"{throughput_ratio:.0%}",
        "95%",
        throughput_ratio >= 0.95,
    )
    latencies, latency_ratio = (
        [f"{get_median('p99', server) * 1e3:.1f} ms" for server in (0, 1)],
        get_ratio("p99", 1),
    )
    yield (
        "Order service, p99",
        latencies[1],
        f"no capture {latencies[0]}",
        f"{latency_ratio:.2f}x",
        "at most 1.1x",
        latency_ratio <= 1.1,
    )
    shadowcap_cost, peer_cost = (
        (get_ratio("cpu", server) - 1) * get_median("cpu", 0) * 1e6 for server in (1, 2)
    )
    cells = (
        f"{shadowcap_cost:.0f} µs",
        f"OpenTelemetry {peer_cost:.0f} µs",
        f"{shadowcap_cost / peer_cost:.2f}x",
    )
    yield "Order service, CPU added to a request", *cells, "at most 0.33x", shadowcap_cost <= peer_cost / 3


def run_soak(seconds):
    import psutil

    from tests.support.orders import start_dependencies, start_uvicorn

    with (
        tempfile.TemporaryDirectory() as directory,
        start_dependencies(directory) as environment,
        start_uvicorn("production:app", directory, environment) as server,
    ):
        print("| Seconds | Requests | Private memory, MiB | Captures, MiB |\n| --- | --- | --- | --- |")
        start_time, requests = time.monotonic(), 0
        while (elapsed := time.monotonic() - start_time) < seconds:
            step = max(1, round(seconds / 20))
            requests += _run_load(server, step, environment).requests
            memory = psutil.Process(server.pid).memory_info()
            stored = sum(path.stat().st_size for path in Path(directory, "captures").glob("*.scap"))
            sizes = f"{(memory.rss - memory.shared) / 2**20:.1f} | {stored / 2**20:.1f}"
            print(f"| {elapsed + step:.0f} | {requests:,} | {sizes} |", flush=True)


class _LoadResult(NamedTuple):
    requests: int
    rate: float
    p99: float
    cpu: float  # the server's seconds for each request


def _run_load(server, seconds, environment):
    import jwt
    import psutil

    token = jwt.encode({"sub": os.urandom(4).hex()}, jwt.Key.load(environment["JWT_SECRET"], "HS256"))
    script = server.log.with_suffix(".lua")
    script.write_text(_ORDER.replace("TOKEN", token))
    command = [
        "wrk",
        "-t1",
        f"-c{CONNECTION_COUNT}",
        f"-d{seconds}s",
        "--timeout=60s",
        "-s",
        script,
        f"{server.url}/orders",
    ]
    process = psutil.Process(server.pid)
    start_time = sum(process.cpu_times()[:2])
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    cpu = sum(process.cpu_times()[:2]) - start_time
    requests, micros, p99, errors = map(int, re.search(r"result (.*)", report)[1].split())
    assert not errors, server.log.read_text()[-2000:]
    return _LoadResult(requests, requests / micros * 1e6, p99 / 1e6, cpu / requests)


def _get_cpu_seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


BENCHMARKS = [bench_verify, bench_service]

if __name__ == "__main__":
    run_soak(float(sys.argv[1]) if sys.argv[1:] else 600)
