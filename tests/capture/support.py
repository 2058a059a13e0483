"""A small application, and functions that read and replay its captures."""

import shadowcap
from tests.support.fakes import create_store, read_journal_bytes

shop = create_store()


@shadowcap.entry
def job(key, fails=False):
    result = shop.put(key)
    if fails:
        raise ValueError(key)
    return result


def read_runs(directory):
    return list(shadowcap.open_journal(directory).runs())


def get_completeness(directory):
    return [run.complete for run in read_runs(directory)]


def read_segment_bytes(directory):
    return b"".join(map(read_journal_bytes, directory.glob("*.scap")))


def replay_run(directory, run, function=job):
    with shadowcap.replay(directory, run=run.id) as replay:
        assert function(**run.arguments) == run.result
    return replay.fidelity
