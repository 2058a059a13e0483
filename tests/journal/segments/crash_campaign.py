"""Kills a busy capture at random moments, and checks that no event that was accepted is missing.

python -m tests.journal.segments.crash_campaign 1000
"""

import mmap
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from shadowcap._journal.format.events import RAISED
from shadowcap._journal.read.validation import validate_journal
from shadowcap._journal.reader import open_journal
from tests.journal.segments.support import (
    add_complete_run,
    add_shared_call,
    create_store,
    get_run_number,
    list_segment_files,
    read_shared_results,
)

THREAD_COUNT = 3
MAX_RUNS = 3000
COMPLETE, INCOMPLETE = 1, 2


def get_expected_result(run):
    return random.Random(run % 7).randbytes(40_000 if run % 11 == 0 else run % 500)


def is_retained(run, is_compacting):
    return not is_compacting or run % 3 == 0


def capture_until_killed(directory, returned, limits):
    """`returned` is shared with the parent. A byte is set once its run's last event has been appended."""
    store = create_store(directory, **limits)
    record_drop = store._drop_policy.drops.record_drop
    incomplete_runs = set()
    store._drop_policy.drops.record_drop = lambda run, *more, **keywords: (
        incomplete_runs.add(run) or record_drop(run, *more, **keywords)
    )
    add_shared_call(store, "config", "start-up", scope="start-up")

    def produce_runs(first):
        for run in range(first, MAX_RUNS, THREAD_COUNT):
            add_shared_call(store, "token", run)
            add_complete_run(
                store, run, get_expected_result(run), provisional=True, flags=RAISED * (run % 3 == 0)
            )
            returned[run] = INCOMPLETE if run in incomplete_runs else COMPLETE
            time.sleep(0.0002)

    for first in range(1, THREAD_COUNT + 1):
        threading.Thread(target=produce_runs, args=(first,)).start()
    returned[0] = COMPLETE
    time.sleep(60)  # it ends by itself if the campaign is interrupted


def run_in_child(function, *arguments):
    if not (child := os.fork()):
        try:
            function(*arguments)
        finally:
            os._exit(0)
    return child


def kill_after(child, seconds, signal_number):
    time.sleep(seconds)
    os.kill(child, signal_number)
    os.waitpid(child, 0)


def check_capture(directory, session, returned, is_compacting):
    journal = open_journal(directory)
    [part] = [part for part in journal.parts() if part.session == session]
    assert journal.status != "corrupt", journal.problems
    assert not validate_journal(part).problems
    runs = [(get_run_number(run), run) for run in part.runs()]
    complete = {index: run for index, run in runs if run.complete}
    assert len(dict(runs)) == len(runs), "a run is listed twice"
    expected_runs = {
        run for run in range(1, MAX_RUNS) if returned[run] == COMPLETE and is_retained(run, is_compacting)
    }
    assert expected_runs <= complete.keys(), (sorted(expected_runs - complete.keys()), journal.problems)
    for index, run in complete.items():
        assert returned[index] != INCOMPLETE
        assert [call.result for call in run.calls()] == [get_expected_result(index)]
        assert "start-up" in read_shared_results(part, index)
    return len(expected_runs)


def run_round(directory, seed):
    rng, returned = random.Random(seed), mmap.mmap(-1, MAX_RUNS)
    is_compacting = rng.random() < 0.5
    limits = {
        "buffer_size": rng.choice([1 << 17, 1 << 20]),  # each holds the largest payload
        "segment_size": rng.choice([2000, 50_000]),
        "keep_failed": is_compacting,
    }
    child = run_in_child(capture_until_killed, directory, returned, limits)
    while not returned[0]:
        time.sleep(0.001)
    kill_after(child, rng.uniform(0, 0.08), rng.choice([signal.SIGKILL, signal.SIGTERM]))
    session = list_segment_files(directory)[0].name[:16]
    expected_runs = check_capture(directory, session, returned, is_compacting)

    def recover_directory():
        create_store(directory, **limits).close()

    kill_after(run_in_child(recover_directory), rng.uniform(0, 0.02), signal.SIGKILL)
    check_capture(directory, session, returned, is_compacting)
    os.waitpid(run_in_child(recover_directory), 0)
    check_capture(directory, session, returned, is_compacting)
    assert open_journal(directory).status == "sealed"
    return expected_runs


def run_campaign(rounds, first_seed=0):
    expected_runs = 0
    for seed in range(first_seed, first_seed + rounds):
        directory = Path(tempfile.mkdtemp(prefix=f"crash-{seed}-"))  # kept after a failure
        expected_runs += run_round(directory, seed)
        shutil.rmtree(directory)
    print(f"{rounds} kills; all {expected_runs} runs that had returned were complete")


if __name__ == "__main__":
    run_campaign(*map(int, sys.argv[1:]))
