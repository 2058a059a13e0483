"""A concurrent program still replays from a journal in format 1, which holds no dependencies."""

import asyncio
import concurrent.futures
import threading
from pathlib import Path

import pytest

import shadowcap
from tests.support.fakes import create_store

JOURNAL_PATH = Path(__file__).with_name("version-1.scap")


def run_program(thread_keys="ab"):
    db, lock = create_store(), threading.Lock()

    def write(key):
        with lock:
            return db.put(key)

    async def write_async(key):
        return write(key)

    async def run_tasks():
        return await asyncio.gather(*map(write_async, "cd")), await asyncio.to_thread(write, "e")

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = [pool.submit(write, key).result() for key in thread_keys]
    return results, asyncio.run(run_tasks())


def test_the_unchanged_program_replays():
    assert shadowcap.open_journal(JOURNAL_PATH).version == 1
    with shadowcap.replay(JOURNAL_PATH) as replay:
        assert run_program() == ([["a", 1], ["b", 2]], ([["c", 3], ["d", 4]], ["e", 5]))
    assert replay.fidelity.matching.status == "exact"
    assert "out of turn" not in replay.fidelity.order.counts


def test_swapped_writes_fail():
    with pytest.raises(shadowcap.OutOfOrder), shadowcap.replay(JOURNAL_PATH):
        run_program("ba")
