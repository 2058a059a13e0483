"""Disk and exporter faults never reach an application under `capture`."""

import errno
import itertools
import json
import random
import shutil
import signal
from unittest import mock

import pytest

import shadowcap
from shadowcap import IncompleteCapture, Policy, capture, open_journal
from shadowcap._runtime.context import active_captures
from tests.adapters.aws import moto_server
from tests.capture.support import job, read_runs, read_segment_bytes, replay_run, shop
from tests.journal.segments.support import (
    list_segment_files,
    run_python,
    simulate_full_disk,
    stall_writes,
    wait_until,
)

_seeds = itertools.count()
PRELUDE = """
import json, os, signal, sys, shadowcap
from tests.capture.support import job
"""


def get_complete_keys(directory):
    return [run.arguments["key"] for run in read_runs(directory) if run.complete]


def create_random_text(size):
    return random.Random(next(_seeds)).randbytes(size).hex()


def is_flushed(session):
    session.flush()
    numbers = session.statistics()
    return numbers.durable == numbers.accepted and not numbers.write_error


@pytest.mark.parametrize("fault", [stall_writes, simulate_full_disk])
def test_every_job_returns_and_exactly_those_that_lost_an_event_are_incomplete(directory, fault):
    intact_keys = ["before"]
    with capture(directory, policy=Policy(buffer_size=4096)) as session:
        job("before")
        wait_until(lambda: is_flushed(session))
        with fault():
            for key in range(50):
                dropped = session.statistics().dropped
                assert job(key)[0] == key
                intact_keys += [key] * (session.statistics().dropped == dropped)
        wait_until(lambda: is_flushed(session))
        job("after")
    assert 2 < len(intact_keys) < 50
    assert get_complete_keys(directory) == [*intact_keys, "after"]
    assert all(replay_run(directory, run).passed for run in read_runs(directory) if run.complete)


def test_capture_resumes_after_the_file_size_limit_is_lifted(directory):
    script = """
import resource
from tests.capture.test_fault_tolerance import is_flushed, wait_until, create_random_text
session = shadowcap.capture(sys.argv[1], policy=shadowcap.Policy(buffer_size=65536)).start()
job("before")
wait_until(lambda: is_flushed(session))
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
results = [job(create_random_text(500)) for _ in range(100)]
error = wait_until(lambda: session.statistics().write_error)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
wait_until(lambda: is_flushed(session))
job("after")
print(json.dumps([len(results), error]))
"""
    result_count, error = json.loads(run_python("-c", PRELUDE + script, directory))
    keys = get_complete_keys(directory)
    assert (result_count, keys[0], keys[-1], open_journal(directory).status) == (
        100,
        "before",
        "after",
        "sealed",
    )
    assert error.endswith("File too large")
    assert 2 < len(keys) < 100


def test_a_run_replays_with_its_start_up_after_the_directory_was_deleted(directory):
    with capture(directory) as session:
        settings = shop.put("settings")
        job("lost")
        wait_until(lambda: is_flushed(session))
        shutil.rmtree(directory, ignore_errors=True)
        job("kept")
    [run] = read_runs(directory)
    with shadowcap.replay(directory, run=run.id):
        with shadowcap.scope("start-up", shared=True):
            assert shop.put("settings") == settings
        assert job("kept") == run.result


def test_a_payload_larger_than_the_buffer_replays(directory):
    with capture(directory, policy=Policy(buffer_size=4096)):
        job(create_random_text(50_000))
    assert [replay_run(directory, run).passed for run in read_runs(directory)] == [True]


def test_a_run_that_spans_segments_replays_until_one_of_them_is_gone(directory):
    values = [create_random_text(2000) for _ in range(3)]

    @shadowcap.entry
    def spanning():
        for step in range(3):
            shop.put(step, values[step])
            for _ in range(3):  # a rotation follows the first
                session.flush()

    with capture(directory, policy=Policy(segment_size=1024)) as session:
        spanning()
    [run] = read_runs(directory)
    assert replay_run(directory, run, spanning).passed
    list_segment_files(directory)[1].unlink()
    with pytest.raises(IncompleteCapture):
        replay_run(directory, run, spanning)


def test_a_failing_exporter_is_reported_and_never_captured(directory, tmp_path):
    (tmp_path / "file").touch()
    policy = Policy(export_to=str(tmp_path / "file" / "out"), delete_exported=True, segment_age=0.001)
    with capture(directory, policy=policy) as session:
        job("first")
        wait_until(lambda: session.statistics().exporter.failures)
        job("second")
    assert session.statistics().exporter.pending == len(list_segment_files(directory))
    assert (get_complete_keys(directory), open_journal(directory).complete) == (["first", "second"], True)


def test_an_export_to_s3_leaves_no_trace_and_replays_from_its_url(directory, monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    monkeypatch.setattr("shadowcap._journal.segments.segment_store.CLOSE_TIMEOUT_SECONDS", 60)
    with moto_server() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        s3fs.S3FileSystem(skip_instance_cache=True).mkdir("shop")
        with capture(directory, policy=Policy(export_to="s3://shop/captures", segment_age=0.001)) as session:
            shop.put("settings")  # start-up includes all threads until the first run
            wait_until(lambda: session.statistics().exporter.exported)
            job("first")
        [run] = read_runs("s3://shop/captures")
        assert replay_run("s3://shop/captures", run).passed
    assert session.statistics().accepted == 4


@pytest.mark.parametrize(
    ("death", "status"),
    [
        ("os.kill(os.getpid(), 15)", -signal.SIGTERM),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL),
        ("os._exit(3)", 3),
    ],
)
def test_a_run_that_ends_its_process_is_kept_with_every_call_that_returned(directory, death, status):
    script = f"""
from tests.capture.support import shop
handlers = [signal.getsignal(number) for number in signal.valid_signals()]
session = shadowcap.capture(sys.argv[1], policy=shadowcap.Policy(sample_rate=0, keep_failed=True)).start()
job("fine")
session.flush()
assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
shadowcap.entry("fatal")(lambda: [shop.put("last words"), {death}])()
"""
    run_python("-c", PRELUDE + script, directory, status=status)
    with capture(directory):
        job("next process")
    runs = {run.name: run for run in read_runs(directory)}
    assert (open_journal(directory).status, get_complete_keys(directory)) == ("sealed", ["next process"])
    assert (runs["fatal"].ended, [call.arguments for call in runs["fatal"].calls()]) == (
        False,
        [{"key": "last words"}],
    )


def test_no_memory_for_the_ring_is_reported_and_not_raised(directory):
    with capture(directory) as session:
        with mock.patch("mmap.mmap", side_effect=OSError(errno.ENOMEM, "Cannot allocate memory")):
            assert job("lost")[0] == "lost"
        assert session.statistics().write_error == "cannot begin to capture: Cannot allocate memory"
        job("kept")
    assert (get_complete_keys(directory), session.statistics().write_error) == (["kept"], None)
    assert not open_journal(directory).complete


def test_a_process_for_each_job_leaves_only_one_ring_file(directory):
    script = """
from shadowcap._journal.segments import segment_store
segment_store._OPEN_TIMEOUT_SECONDS = 60
shadowcap.capture(sys.argv[1], policy=shadowcap.Policy(buffer_size=4096)).start()
for key in range(6):
    if not os.fork():
        job(key)
        os._exit(0)
    os.wait()
"""
    run_python("-c", PRELUDE + script, directory)
    assert (sorted(get_complete_keys(directory)), len(list(directory.glob("*.ring")))) == (list(range(6)), 1)


def test_a_secret_that_was_learned_late_is_redacted_when_a_server_shuts_down(directory):
    with capture(directory):
        job("correct-horse-battery")
        job({"password": "correct-horse-battery"})
        active_captures[-1].finalize_segments()
        assert b"correct-horse" not in read_segment_bytes(directory)


def test_a_worker_of_multiprocessing_finalizes_its_segment(directory):
    script = """
import multiprocessing
shadowcap.capture(sys.argv[1]).start()
(worker := multiprocessing.get_context("fork").Process(target=job, args=["forked"])).start()
worker.join()
"""
    run_python("-c", PRELUDE + script, directory)
    assert (get_complete_keys(directory), open_journal(directory).complete) == (["forked"], True)
