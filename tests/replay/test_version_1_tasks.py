"""A task's name includes hashes of its coroutine's variables, which may be those of our own wrappers."""

import asyncio
import json
from pathlib import Path

import shadowcap
from tests.replay.version_1_tasks import run_tasks
from tests.support.commands import run_shadowcap

JOURNAL_PATH = Path(__file__).with_name("version-1-tasks.scap")


def read_branch_names(path):
    lines = map(json.loads, run_shadowcap("dump", "--format", "jsonl", path).out.splitlines())
    return {(line["path"], *line["mark"]) for line in lines if "mark" in line}


def test_tasks_get_the_same_names_as_in_the_release_and_replay(path):
    with shadowcap.record(path):
        expected = asyncio.run(run_tasks())
    assert len(read_branch_names(JOURNAL_PATH)) == 19
    assert read_branch_names(path) == read_branch_names(JOURNAL_PATH)
    with shadowcap.replay(JOURNAL_PATH):
        assert asyncio.run(run_tasks()) == expected
