"""On a free-threaded build the extension enables the GIL, and no session runs without it."""

import os
import subprocess
import sys
import sysconfig

import pytest

import shadowcap

RECORD_ON_THREADS = """
import sys, threading, shadowcap
read = shadowcap.wrap(lambda index: (index, "x" * 16_000), "store", name="read")
with getattr(shadowcap, sys.argv[1])("run.scap"):
    threads = [threading.Thread(target=lambda: [read(index) for index in range(500)]) for _ in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
print(sys._is_gil_enabled())
"""
requires_free_threading = pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded build of Python"
)


def run_session(name, directory, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHON_GIL"} | variables
    command = [sys.executable, "-c", RECORD_ON_THREADS, name]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@requires_free_threading
def test_the_extension_enables_the_gil_and_threads_record_a_complete_journal(tmp_path):
    process = run_session("record", tmp_path)
    assert process.stdout == "True\n", process.stderr
    journal = shadowcap.open_journal(tmp_path / "run.scap")
    assert (journal.complete, sum(1 for _ in journal.calls())) == (True, 4000)


@requires_free_threading
@pytest.mark.parametrize(("name", "return_code"), [("record", 1), ("replay", 1), ("capture", 0)])
def test_with_the_gil_forced_off_only_capture_lets_the_program_run(tmp_path, name, return_code):
    process = run_session(name, tmp_path, PYTHON_GIL="0")
    assert (process.returncode, process.stderr.count("requires the GIL")) == (return_code, 1), process.stderr
    assert os.listdir(tmp_path) == []
