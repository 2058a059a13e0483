"""Truncating, overwriting or deleting a session's files never kills the process."""

import os
import signal

import pytest

import shadowcap
from tests.capture.support import job, read_runs, shop
from tests.journal.segments.support import run_python, wait_until

PRELUDE = """
import faulthandler, glob, mmap, os, resource, signal, sys, shadowcap
from tests.capture.support import job
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def truncate_files(pattern="*"):
    for path in glob.glob(f"{sys.argv[1]}/{pattern}"):
        os.truncate(path, 0)
"""

DAMAGE = {
    "truncate": lambda path: os.truncate(path, 0),
    "halve": lambda path: os.truncate(path, path.stat().st_size // 2),
    "overwrite": lambda path: path.write_bytes(b"x" * path.stat().st_size),
    "delete": lambda path: path.unlink(),
}


def get_complete_keys(directory):
    return [run.arguments["key"] for run in read_runs(directory) if run.complete]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_capture_resumes_and_a_run_that_lost_a_call_is_not_complete(directory, damage):
    @shadowcap.entry
    def spanning_job(key):
        shop.put(os.getrandom(20_000))
        wait_until(lambda: session.flush() or session.statistics().durable == session.statistics().accepted)
        for path in list(directory.iterdir()):
            damage(path)
        session.flush()
        shop.put("after the damage")

    with shadowcap.capture(directory) as session:
        spanning_job("spanning")
        for key in range(200):
            job(key)
    assert get_complete_keys(directory) == list(range(200))
    assert not shadowcap.open_journal(directory).complete


@pytest.mark.parametrize(
    "setup",
    [
        "",
        "faulthandler.enable()",
        "signal.signal(signal.SIGBUS, lambda *arguments: os._exit(7))",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    ],
)
def test_a_returned_call_survives_a_kill_after_the_ring_file_was_truncated(directory, setup):
    script = f"""
session = shadowcap.capture(sys.argv[1]).start()
job("first")
session.flush()
{setup}
truncate_files("*.ring")
job("second")
session.flush()
job("third")
os.kill(os.getpid(), signal.SIGKILL)
"""
    run_python("-c", PRELUDE + script, directory, status=-signal.SIGKILL)
    assert get_complete_keys(directory) == ["first", "second", "third"]


@pytest.mark.parametrize("enabled_when", ["before", "after", "never"])
def test_the_application_keeps_its_own_bus_errors(directory, tmp_path, enabled_when):
    script = f"""
report = open(sys.argv[2], "w")
{"faulthandler.enable(report)" * (enabled_when == "before")}
session = shadowcap.capture(sys.argv[1]).start()
job("first")
{"faulthandler.enable(report)" * (enabled_when == "after")}
session.flush()
truncate_files()
job("second")
with open(sys.argv[2] + ".data", "w+b") as file:
    file.truncate(4096)
    mapping = mmap.mmap(file.fileno(), 4096)
    file.truncate(0)
    assert os.path.getsize(sys.argv[2]) == 0
    mapping[0] = 1
"""
    run_python("-c", PRELUDE + script, directory, tmp_path / "report", status=-signal.SIGBUS)
    assert ("Bus error" in (tmp_path / "report").read_text()) == (enabled_when != "never")


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_recording_is_complete_whatever_happens_to_its_ring_file(tmp_path, damage):
    with shadowcap.record(tmp_path / "run.scap"):
        damage(next(tmp_path.glob("*.ring")))
        for key in range(200):
            job(key)
    assert get_complete_keys(tmp_path / "run.scap") == list(range(200))
    assert os.listdir(tmp_path) == ["run.scap"]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_recording_whose_journal_was_damaged_raises_when_it_stops(tmp_path, damage):
    session = shadowcap.record(tmp_path / "run.scap").start()
    job("first")
    session.flush()
    damage(tmp_path / "run.scap")
    job("second")
    with pytest.raises(shadowcap.JournalError, match="while it was being written"):
        session.stop()


def test_a_payload_larger_than_the_ring_survives_a_kill(directory):
    script = """
from shadowcap._journal.segments import drop_policy
from tests.capture.support import shop
drop_policy._STALL_TIMEOUT_SECONDS = 60
shadowcap.capture(sys.argv[1]).start()
download = shadowcap.wrap(lambda: b"a " * 5_000_000, "storage", name="download")
shadowcap.entry("fatal")(lambda: [download(), os.kill(os.getpid(), signal.SIGKILL)])()
"""
    run_python("-c", PRELUDE + script, directory, status=-signal.SIGKILL)
    [run] = read_runs(directory)
    assert [call.result for call in run.calls()] == [b"a " * 5_000_000]
