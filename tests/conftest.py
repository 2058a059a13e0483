import inspect
import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import shadowcap
from tests.support.scenarios import call_scenario

ROOT = Path(__file__).parent.parent


class Service:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def stop(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.scap"


@pytest.fixture
def service():
    process = subprocess.Popen([sys.executable, ROOT / "tests/support/server.py"], stdout=subprocess.PIPE)
    service = Service(process, int(process.stdout.readline()))
    yield service
    if process.returncode is None:
        service.stop()


@pytest.fixture
def redis_server(tmp_path):
    if shutil.which("redis-server") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Redis: apt-get install redis-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    server = Service(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL), port)
    for _ in range(1000):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.01)
    yield server
    server.stop()


@pytest.fixture
def run_python(tmp_path):
    """Run source code in a new process, in the test's directory."""

    def run_source(source, *args, check=True, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        process = subprocess.run(
            [sys.executable, script, *map(str, args)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not check or process.returncode == 0, process.stderr
        return process

    return run_source


@pytest.fixture
def replay_in_subprocess(path):
    """Record `scenario(port)` against a live server, stop it, and replay in a new process."""

    def record_then_replay(server, scenario, *args, replay_args=None, passes=True):
        with shadowcap.record(path):
            live = call_scenario(scenario, server.port, *args)
        server.stop()
        arguments = json.dumps([server.port, *(args if replay_args is None else replay_args)])
        module = [sys.executable, "-m", "tests.support.scenarios"]
        command = [*module, inspect.getfile(inspect.unwrap(scenario)), scenario.__name__, path, arguments]
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
        assert process.returncode == 0, process.stderr
        report = json.loads(process.stdout)
        assert report["fidelity"]["passed"] is passes, report["error"]
        assert (report["error"] is None) is passes
        if passes:
            assert report["result"] == repr(live)
        return SimpleNamespace(live=live, error=report["error"], **report["fidelity"]["dimensions"])

    return record_then_replay


@pytest.fixture
def record_and_replay(path):
    """Record a function and replay it in this process. Returns the result, which must be the same."""

    def run_twice(function, *args):
        with shadowcap.record(path):
            live = call_scenario(function, *args)
        with shadowcap.replay(path):
            replayed = call_scenario(function, *args)
        assert replayed == live
        return replayed

    return run_twice
