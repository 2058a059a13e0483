"""Endpoints under the pytest plugin and in a comparison of two builds. Both start new processes."""

import textwrap

from shadowcap.shadow import Build, compare_traffic
from tests.pytest_plugin.conftest import project as project

CLIENTS = """
    import os, redis, shadowcap
    def connect(name):
        host, _, port = os.environ[name].partition(":")
        return redis.Redis(host, int(port))
"""


def get_addresses(server):
    return {"PRIMARY": f"127.0.0.1:{server.port}", "REPLICA": f"localhost:{server.port}"}


def test_clients_of_a_session_fixture_bind_in_each_test(project, redis_server):
    project.configure('adapters = ["redis"]')
    project.write(CLIENTS + """
    pytestmark = pytest.mark.shadowcap

    @pytest.fixture(scope="session")
    def clients():
        primary, replica = connect("PRIMARY"), connect("REPLICA")
        primary.set("n", 0), replica.get("n")
        yield primary, replica
        replica.delete("cached"), primary.delete("n")

    def test_read(clients): assert clients[1].get("n") == b"0"

    def test_write(clients):
        clients[1].get("n")
        assert clients["MOVED" in os.environ].incr("n") == 1
    """)  # fmt: skip
    project.record(**get_addresses(redis_server))
    redis_server.stop()
    in_ci = {"PRIMARY": "127.0.0.1:1", "REPLICA": "127.0.0.1:2"}
    project.replay(**in_ci)
    project.replay("-k", "write", **in_ci)
    moved = project.replay(status=1, MOVED="1", **in_ci)
    assert moved.outcomes == {"test_read": "PASSED", "test_write": "FAILED"}
    assert "another endpoint" in moved.output


def test_a_build_that_moves_a_write_diverges(tmp_path, run_python, redis_server, monkeypatch):
    source = textwrap.dedent(CLIENTS + """
    @shadowcap.entry
    def read(): return connect("REPLICA").get("n")

    @shadowcap.entry
    def write(): return connect("REPLICA").get("n"), connect("PRIMARY").incr("n")
    """)  # fmt: skip
    for name, text in ("deployed", source), ("changed", source.replace('"PRIMARY"', '"REPLICA"')):
        (tmp_path / name).mkdir()
        (tmp_path / name / "app.py").write_text(text)
    program = source + "with shadowcap.capture('captured'): read(), write()"
    run_python(program, **get_addresses(redis_server))
    redis_server.stop()
    monkeypatch.setenv("PRIMARY", "127.0.0.1:1"), monkeypatch.setenv("REPLICA", "127.0.0.1:2")
    builds = (Build("app", str(tmp_path / name)) for name in ("deployed", "changed"))
    comparison = compare_traffic(tmp_path / "captured", *builds)
    assert {run.name: run.verdict for run in comparison.runs} == {"read": "MATCH", "write": "DIVERGED"}
