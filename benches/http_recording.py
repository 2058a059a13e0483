"""HTTP figures beside cassetter, in whichever of its formats is faster. Rows are as in ports.py."""

import os
import subprocess
import sys
from functools import partial

import cassetter

import shadowcap
from benches.http_clients import CLIENTS
from benches.ports import compare_overhead, compare_speedup, format_microseconds, run_in_subprocess
from benches.workloads import time_interleaved

FORMATS = "yaml", "toml"


def record_workload(workload):
    with shadowcap.record("web.scap", overwrite=True):
        workload()


def replay_workload(workload):
    with shadowcap.replay("web.scap"):
        workload()


def record_with_peer(suffix, workload):
    if os.path.exists(f"web.{suffix}"):
        os.remove(f"web.{suffix}")
    with cassetter.use_cassette(f"web.{suffix}", record_mode="once"):
        workload()


def replay_with_peer(suffix, workload):
    with cassetter.use_cassette(f"web.{suffix}", record_mode="none"):
        workload()


def measure_overheads(baseline, run_shadowcap, peer, workload, rounds):
    """Return the seconds that shadowcap and the peer each add to `baseline`."""
    workloads = (
        baseline,
        partial(run_shadowcap, workload),
        *(partial(peer, suffix, workload) for suffix in FORMATS),
    )
    base, shadowcap_seconds, *peer_cost = time_interleaved(*workloads, rounds=rounds)
    return shadowcap_seconds - base, min(peer_cost) - base


def bench_http():
    for name, (workload, fake_transport_workload) in CLIENTS.items():
        for call_count, factor, rounds in (100, 3, 21), (1000, 10, 7):
            batch, format_value = (
                partial(workload, call_count),
                partial(format_microseconds, call_count=call_count),
            )
            shadowcap_cost, peer = measure_overheads(batch, record_workload, record_with_peer, batch, rounds)
            assert sum(1 for _ in shadowcap.open_journal("web.scap").calls()) == call_count
            yield compare_speedup(
                f"{name}: added by recording {call_count:,} calls",
                shadowcap_cost,
                "cassetter",
                peer,
                factor,
                format_value,
            )
        shadowcap_cost, peer = measure_overheads(
            partial(fake_transport_workload, call_count), replay_workload, replay_with_peer, batch, 7
        )
        yield compare_speedup(
            f"{name}: replay above a canned transport", shadowcap_cost, "cassetter", peer, 2, format_value
        )
    sizes = os.path.getsize("web.scap"), min(os.path.getsize(f"web.{suffix}") for suffix in FORMATS)
    yield compare_speedup(
        "Bytes per HTTP call", sizes[0], "cassetter", sizes[1], 4, lambda total: f"{total / 1000:.0f} B"
    )


def bench_long_http():
    workload = CLIENTS["httpx"][0]
    short, long = time_interleaved(
        *(partial(record_workload, partial(workload, call_count)) for call_count in (1000, 100_000)), rounds=1
    )
    yield compare_overhead(
        "httpx: record 100,000 calls, client included",
        long / 100,
        "1,000",
        short,
        1.1,
        partial(format_microseconds, call_count=1000),
    )


DOWNLOAD = """
import httpx, requests, shadowcap
from benches.workloads import get_peak_megabytes
before = get_peak_megabytes()
with shadowcap.{mode}("download.scap"):
    with httpx.stream("GET", "{url}", trust_env=False) as response:
        assert sum(map(len, response.iter_bytes())) == 1 << 30
    with requests.get("{url}", stream=True) as response:
        assert sum(map(len, response.iter_content(8192))) == 1 << 30
print(get_peak_megabytes() - before)
"""
SERVER = """
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.send_header("Content-Length", 1 << 30)
        self.end_headers()
        for _ in range(1024):
            self.wfile.write(os.urandom(1 << 20))
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.handle_request(), server.handle_request()
"""


def bench_download():
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as server:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}/"
        added = [run_in_subprocess(DOWNLOAD.format(mode=mode, url=url))[0] for mode in ("record", "replay")]
        server.kill()
    os.remove("download.scap")
    for verb, megabytes in zip(("recording", "replaying"), added, strict=True):
        yield (
            f"Memory added by {verb} 1 GB downloads",
            f"{megabytes:.0f} MB",
            "",
            "",
            "at most 100 MB",
            megabytes <= 100,
        )


BENCHMARKS = [bench_http, bench_long_http, bench_download]
