"""Replaying a suite of 500 three-call httpx tests, from pytest's start to its exit."""

import json
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benches.ports import compare_speedup
from benches.workloads import time_interleaved

MODULE_COUNT, TESTS_PER_MODULE = 20, 25
BODY = json.dumps(
    {"rows": [{"id": row, "name": f"item {row}", "price": row * 7} for row in range(25)]}
).encode()

CONFTEST = """
import httpx, pytest

@pytest.fixture(scope="session")
def client():
    with httpx.Client(base_url={url!r}) as client:
        yield client
"""
TEST = """
@pytest.mark.{marker}
def test_{number}(client):
    for call in range(3):
        assert len(client.get(f"/items/{number}/{{call}}").json()["rows"]) == 25
"""

# The plugin, how a test is marked, and the flag that records. TOML is cassetter's faster format.
TOOLS = {
    "ours": ("shadowcap.pytest_plugin", "shadowcap", "--shadowcap=record"),
    "cassetter": ("cassetter.pytest_plugin", 'vcr("test_{number}.toml")', "--record-mode=all"),
}


class ItemsHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(BODY)))
        self.end_headers()
        self.wfile.write(BODY)

    def log_message(self, *args):
        pass


def write_suite(directory, marker, url):
    directory.mkdir()
    (directory / "pytest.ini").touch()
    (directory / "conftest.py").write_text(CONFTEST.format(url=url))
    for module in range(MODULE_COUNT):
        numbers = range(module * TESTS_PER_MODULE, (module + 1) * TESTS_PER_MODULE)
        tests = (TEST.format(marker=marker.format(number=number), number=number) for number in numbers)
        (directory / f"test_part{module}.py").write_text("import pytest\n" + "".join(tests))


def run_pytest(name, *args):
    command = [sys.executable, "-m", "pytest", "-q", "-p", TOOLS[name][0], *args]
    # An installed package has its bytecode, so a checkout must be allowed its own.
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}
    process = subprocess.run(command, cwd=name, env=environment, capture_output=True, text=True)
    assert f"{MODULE_COUNT * TESTS_PER_MODULE} passed" in process.stdout and not process.returncode, (
        process.stdout[-3000:]
    )


def record_suites():
    with ThreadingHTTPServer(("127.0.0.1", 0), ItemsHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, (_, marker, flag) in TOOLS.items():
            write_suite(Path(name), marker, f"http://127.0.0.1:{server.server_port}")
            run_pytest(name, flag)
        server.shutdown()


def bench_pytest_suite():
    record_suites()
    shadowcap_cost, peer = time_interleaved(*(partial(run_pytest, name) for name in TOOLS), rounds=5)
    yield compare_speedup(
        "Replay 500 three-call tests",
        shadowcap_cost,
        "cassetter",
        peer,
        1,
        lambda elapsed: f"{elapsed:.2f} s",
    )


BENCHMARKS = [bench_pytest_suite]
