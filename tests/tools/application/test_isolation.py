"""File and network isolation under `verify`, during start-up and during a run."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import shadowcap
from tests.instrumentation.test_guards import has_no_traffic

APPLICATION = """
import logging, os, socket, tempfile, shadowcap

os.makedirs("var/log", exist_ok=True)
logging.basicConfig(filename="var/log/app.log")
scratch = tempfile.TemporaryDirectory()
job_count = 0
exec(os.environ.get("START_UP", ""))

@shadowcap.entry
def handle_job():
    global job_count
    job_count += 1
    logging.error("job")
    os.makedirs("var/log", exist_ok=True)
    with open(f"{scratch.name}/job", "w") as file:
        file.write("content")
    exec(os.environ.get("RUN", ""))
    return job_count
"""

CAPTURE = """
import shadowcap
with shadowcap.capture("../captures"):
    import service
    service.handle_job(), service.handle_job()
"""

HAS_NAMESPACES = sys.platform == "linux" and not os.system(f"unshare {'-rn' if os.geteuid() else '-n'} true")
needs_namespaces = pytest.mark.skipif(not HAS_NAMESPACES, reason="the kernel refuses a network namespace")


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    production = tmp_path_factory.mktemp("isolation") / "production"
    production.mkdir()
    (production / "service.py").write_text(APPLICATION)
    subprocess.run([sys.executable, "-c", CAPTURE], cwd=production, check=True)
    return production.with_name("captures")


@pytest.fixture
def verify_build(captures, tmp_path, monkeypatch):
    """Return a function that verifies a fresh checkout, with extra statements at start-up and in each run."""
    (tmp_path / "service.py").write_text(APPLICATION)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def verify(start_up="", run="", **options):
        monkeypatch.setenv("START_UP", start_up)
        monkeypatch.setenv("RUN", run)
        return shadowcap.verify(captures, app="service", jobs=1, **options)

    return verify


def test_startup_directory_and_log_creation_is_simulated(verify_build):
    verification = verify_build()
    assert verification.passed, verification.causes
    assert os.listdir() == ["service.py"]


@pytest.mark.parametrize("stage", ["start_up", "run"])
def test_file_deletion_is_blocked(verify_build, stage):
    Path("upload").write_text("content")
    verification = verify_build(**{stage: "try: os.remove('upload')\nexcept Exception: pass"})
    assert (verification.verdict, Path("upload").exists()) == ("failed", True)
    assert "LiveCallBlocked: file upload" in verification.causes[0].cause


def test_file_deletion_is_blocked_when_verifying_a_recording(run_python, tmp_path, monkeypatch):
    (tmp_path / "service.py").write_text(APPLICATION)
    monkeypatch.chdir(tmp_path)
    run_python("import service, shadowcap\nwith shadowcap.record('run.scap'): service.handle_job()")
    Path("upload").write_text("content")
    monkeypatch.setenv("RUN", "os.remove('upload')")
    verification = shadowcap.verify("run.scap", app="service", jobs=1)
    assert (verification.verdict, Path("upload").exists()) == ("failed", True)
    assert "LiveCallBlocked: file upload" in verification.causes[0].cause


def test_an_extracted_test_fails_if_a_background_thread_is_blocked(verify_build, captures, run_python):
    source = f"""
        import shadowcap.testing
        first = next(iter(shadowcap.open_journal({str(captures)!r}).runs())).id
        with shadowcap.testing.RecordedRun({str(captures)!r}, first, app="service") as run, run.replay():
            run.invoke()
    """
    start_worker = (
        "import threading; job = threading.Event()\n"
        "worker = threading.Thread(target=lambda: job.wait() and os.remove('service.py')); worker.start()"
    )
    result = run_python(source, check=False, START_UP=start_worker, RUN="job.set(); worker.join()")
    assert (result.returncode, os.path.exists("service.py")) == (1, True)
    assert "LiveCallBlocked: file service.py" in result.stderr


@needs_namespaces
def test_a_worker_has_only_its_own_loopback(verify_build):
    with socket.create_server(("127.0.0.1", 0)) as listener:  # the same port is free in the namespace
        checks = f"socket.create_server({listener.getsockname()}); assert os.getuid() == {os.getuid()}"
        verification = verify_build(start_up=checks)
    assert verification.passed, verification.causes
    assert verification.summary()["network_namespace"] is True


@pytest.mark.parametrize(
    ("statement", "options"),
    [("{}", {"allow": ["localhost"]}), ("{}", {"allow_local": True}), ("with shadowcap.bypass(): {}", {})],
)
def test_allowed_connection_reaches_the_network(verify_build, statement, options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = statement.format(f"socket.create_connection({listener.getsockname()}).close()")
        verification = verify_build(run=f"if job_count == 2:\n {connect}", **options)
        assert not has_no_traffic(listener)
    assert verification.passed, verification.causes
    assert (len(verification.results), verification.network_namespace) == (2, False)
