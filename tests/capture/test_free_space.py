"""A capture leaves free space on its volume, and logs each failure and recovery once."""

import json
import logging
import os
import subprocess
import sys
import threading

import pytest

import shadowcap
from shadowcap import Policy, capture
from tests.capture.support import job, read_runs, shop
from tests.journal.segments.support import ROOT, simulate_full_disk, wait_until

VOLUME_SIZE = 12 << 20
PRELUDE = """
import json, os, sys, shadowcap
from tests.capture.support import job, read_runs
from tests.journal.segments.support import wait_until
volume = sys.argv[1]
def get_free_space():
    status = os.statvfs(volume)
    return status.f_bavail * status.f_frsize
def write_until_error(session):
    while not session.statistics().write_error:
        job(os.getrandom(30_000))
        session.flush()
"""


@pytest.fixture
def run_on_small_volume(tmp_path):
    """Run a script in a mount namespace in which `tmp_path` is a tmpfs of VOLUME_SIZE bytes."""
    mount = f'mount -t tmpfs -o size={VOLUME_SIZE} tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "-m", "sh", "-c", mount, tmp_path]
    if sys.platform != "linux" or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs Linux and root")

    def run(script):
        command = [*prefix, sys.executable, "-c", PRELUDE + script, tmp_path]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_several_processes_leave_a_tenth_of_the_volume_free(run_on_small_volume):
    free_space = run_on_small_volume("""
session = shadowcap.capture(volume + "/captures").start()
for _ in range(3):
    if not os.fork():
        write_until_error(session)
        session.stop()
        os._exit(0)
assert [os.wait()[1] for _ in range(3)] == [0] * 3
print(get_free_space())
""")
    assert free_space >= VOLUME_SIZE // 10


def test_a_capture_resumes_when_space_is_freed(run_on_small_volume):
    free_space, last_run = run_on_small_volume("""
with open(volume + "/application.db", "wb") as file:
    file.write(bytes(5 << 20))
policy = shadowcap.Policy(min_free_space="4 MiB", buffer_size="1 MiB")
with shadowcap.capture(volume + "/captures", policy=policy) as session:
    write_until_error(session)
    assert "min_free_space" in session.statistics().write_error
    free_space = get_free_space()
    os.unlink(volume + "/application.db")
    wait_until(lambda: not session.statistics().write_error)
    job("after")
last = read_runs(volume + "/captures")[-1]
print(json.dumps([free_space, [last.arguments["key"], last.complete]]))
""")
    assert 4 << 20 <= free_space < 6 << 20
    assert last_run == ["after", True]


def test_compaction_does_not_write_into_the_reserve_and_resumes(run_on_small_volume):
    error, kept_keys = run_on_small_volume("""
import contextlib
policy = shadowcap.Policy(sample_rate=0, keep_failed=True, buffer_size="64 KiB", min_free_space="4 MiB")
with shadowcap.capture(volume + "/captures", policy=policy) as session:
    job("unsampled")
    with contextlib.suppress(ValueError):
        job(os.getrandom(200_000), fails=True)
    session.flush()
    with open(volume + "/application.db", "wb") as file:
        file.write(bytes(get_free_space() - (4 << 20) - 50_000))
error = session.statistics().write_error
assert get_free_space() >= 4 << 20 and len(read_runs(volume + "/captures")) == 2
os.unlink(volume + "/application.db")
with shadowcap.capture(volume + "/captures", policy=shadowcap.Policy(buffer_size="1 MiB")):
    job("next process")
print(json.dumps([error, sorted(len(run.arguments["key"]) for run in read_runs(volume + "/captures"))]))
""")
    assert "min_free_space" in error
    assert kept_keys == [len("next process"), 200_000]


def test_a_full_disk_under_a_sparse_ring_file_does_not_kill_the_process(run_on_small_volume):
    assert run_on_small_volume("""
import contextlib, glob
with shadowcap.capture(volume + "/captures") as session:
    job("first")
    session.flush()
    [ring] = glob.glob(volume + "/captures/*.ring")
    size = os.path.getsize(ring)
    os.truncate(ring, 4096), os.truncate(ring, size)
    with contextlib.suppress(OSError), open(volume + "/application.db", "wb", 0) as file:
        while True:
            file.write(bytes(1 << 20))
    for key in range(500):
        job(key)
    os.unlink(volume + "/application.db")
print(sum(run.complete for run in read_runs(volume + "/captures")))
""") == 501  # fmt: skip


def get_messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "shadowcap"]


def test_a_write_error_and_the_recovery_are_logged_once_each(directory, caplog):
    thread_count = threading.active_count()
    with capture(directory) as session:
        job("before")
        session.flush()
        with simulate_full_disk():
            for key in range(3):
                job(key)
                wait_until(lambda: session.flush() or session.statistics().write_error)
        wait_until(lambda: len(get_messages(caplog)) >= 2)
    failure, recovery = get_messages(caplog)
    assert "writing failed" in failure
    assert failure.endswith("No space left on device")
    assert recovery == f"capture into {directory}: writing has recovered"
    assert threading.active_count() == thread_count


def test_an_export_error_and_the_recovery_are_logged_once_each(directory, tmp_path, caplog):
    (tmp_path / "parent").touch()
    with capture(
        directory, policy=Policy(export_to=str(tmp_path / "parent/out"), segment_age=0.001)
    ) as session:
        job("first")
        wait_until(lambda: session.statistics().exporter.failures >= 2)
        (tmp_path / "parent").unlink()
        wait_until(lambda: len(get_messages(caplog)) >= 2)
    failure, recovery = get_messages(caplog)
    assert ("export failed" in failure, recovery.endswith("export has recovered")) == (True, True)


def test_a_log_handler_that_blocks_and_calls_a_port_neither_stalls_the_writer_nor_is_recorded(directory):
    has_started, may_return = threading.Event(), threading.Event()

    class BlockingHandler(logging.Handler):
        def emit(self, record):
            shop.put("from the handler")
            has_started.set()
            may_return.wait()

    logger, handler = logging.getLogger("shadowcap"), BlockingHandler()
    logger.addHandler(handler)
    try:
        with capture(directory) as session:
            with simulate_full_disk():
                job("first")
                assert has_started.wait(60)
            job("second")
            wait_until(lambda: session.flush() or session.statistics().durable == 6)
            may_return.set()
    finally:
        may_return.set()
        logger.removeHandler(handler)
    assert [call.arguments["key"] for call in shadowcap.open_journal(directory).calls()] == [
        "first",
        "second",
    ]
    assert all(run.complete for run in read_runs(directory))


@pytest.mark.skipif(
    sys.version_info < (3, 12) or sys.platform != "linux", reason="the warning is from Python 3.12"
)
@pytest.mark.parametrize("has_own_thread", [False, True])
def test_fork_warns_only_about_threads_of_the_application(directory, has_own_thread):
    script = f"""
import os, sys, threading, warnings, shadowcap
with shadowcap.capture(sys.argv[1]), warnings.catch_warnings(record=True, action="always") as caught:
    shadowcap.entry("job")(lambda: 1)()
    if {has_own_thread}:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    if not os.fork():
        os._exit(0)
    os.wait()
print(len(caught))
"""
    output = subprocess.check_output([sys.executable, "-c", script, os.fspath(directory)], text=True)
    assert int(output) == has_own_thread
