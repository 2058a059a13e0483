"""Kills a program under `record` or `capture` at random, and replays runs that had returned.

python -m tests.session.crash_campaign 1000
"""

import mmap
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import shadowcap
from tests.journal.segments.crash_campaign import (
    MAX_RUNS,
    THREAD_COUNT,
    get_expected_result,
    kill_after,
    run_in_child,
)

service = shadowcap.wrap(get_expected_result, resource="service")


@shadowcap.entry
def job(number):
    return len(service(number))


def run_jobs_until_killed(session, returned):
    def work(first):
        for number in range(first, MAX_RUNS, THREAD_COUNT):
            job(number)
            returned[number] = returned[0] = 1
            time.sleep(0.0002)

    session.start()
    job(0)
    session.flush()
    for first in range(1, THREAD_COUNT + 1):
        threading.Thread(target=work, args=(first,)).start()
    time.sleep(60)  # it ends by itself if the campaign is interrupted


def run_round(directory, seed):
    rng, returned, path = random.Random(seed), mmap.mmap(-1, MAX_RUNS), directory / "journal"
    policy = shadowcap.Policy(segment_size=rng.choice([2000, 50_000]))
    session = shadowcap.capture(path, policy=policy) if seed % 2 else shadowcap.record(path)
    child = run_in_child(run_jobs_until_killed, session, returned)
    while not returned[0]:
        time.sleep(0.001)
    kill_after(child, rng.uniform(0, 0.08), rng.choice([signal.SIGKILL, signal.SIGTERM]))
    journal = shadowcap.open_journal(path)
    assert journal.status == "unsealed", journal.problems
    complete_runs = [(run.arguments["number"], run) for run in journal.runs() if run.complete]
    returned_numbers = {number for number in range(MAX_RUNS) if returned[number]}
    assert (
        len(dict(complete_runs)) == len(complete_runs) and returned_numbers <= dict(complete_runs).keys()
    ), journal.problems
    for number, run in rng.sample(complete_runs, min(3, len(complete_runs))):
        with shadowcap.replay(journal, run=run.id):
            assert job(number) == len(get_expected_result(number))
    return len(returned_numbers)


def run_campaign(rounds):
    returned_count = 0
    for seed in range(rounds):
        directory = Path(tempfile.mkdtemp(prefix=f"crash-{seed}-"))  # stays after a failure
        returned_count += run_round(directory, seed)
        shutil.rmtree(directory)
    print(f"{rounds} kills; all {returned_count} runs that had returned were complete")


if __name__ == "__main__":
    run_campaign(int(sys.argv[1]))
