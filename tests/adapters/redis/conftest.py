import socket
import subprocess
import time
from types import SimpleNamespace

import pytest

import shadowcap
from tests.support.scenarios import call_scenario


@pytest.fixture
def replay_offline(path, redis_server):
    """Record `scenario(port)`, stop the server, and replay in this process. Returns both results."""

    def record_and_replay(scenario, **options):
        with shadowcap.record(path, **options):
            live = call_scenario(scenario, redis_server.port)
        redis_server.stop()
        with shadowcap.replay(path, **options):
            return live, call_scenario(scenario, redis_server.port)

    return record_and_replay


@pytest.fixture
def sentinel(redis_server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = tmp_path / "sentinel.conf"
    settings.write_text(
        f"bind 127.0.0.1\nport {port}\nsentinel monitor orders 127.0.0.1 {redis_server.port} 1\n"
    )
    process = subprocess.Popen(
        ["redis-server", settings, "--sentinel"], cwd=tmp_path, stdout=subprocess.DEVNULL
    )
    for _ in range(1000):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.01)

    def stop():
        process.kill()
        process.wait()
        redis_server.stop()

    yield SimpleNamespace(port=port, stop=stop)
    stop()
