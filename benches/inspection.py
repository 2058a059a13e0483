"""The commands that read journals, from the process's start to its exit."""

import subprocess
import sys
from functools import partial

import shadowcap
from benches.workloads import Inventory, run_gets, time_interleaved


def run_command(*arguments):
    subprocess.run(
        [sys.executable, "-m", "shadowcap", *arguments],
        check=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def record_journal(call_count):
    with shadowcap.record(f"{call_count}.scap", overwrite=True):
        run_gets(shadowcap.wrap(Inventory(), resource="inventory"), call_count)
    return f"{call_count}.scap"


def bench_reading():
    path = record_journal(1_000_000)
    for arguments, target in ((["stats"], 1_000_000), (["dump", "--format", "jsonl"], 200_000)):
        (seconds,) = time_interleaved(partial(run_command, *arguments, path), rounds=3)
        rate = 1_000_000 / seconds
        yield (
            f"`{' '.join(arguments)}`, a million calls",
            f"{rate:,.0f} a second",
            "",
            "",
            f"{target:,}",
            rate >= target,
        )


def bench_startup():
    path = record_journal(3)
    with open("empty.py", "w"):
        pass
    commands = [
        *([name, path] for name in ("check", "dump", "runs", "scan", "stats", "graph")),
        ["diff", path, path],
        ["export", path, "-o", "out.json", "--overwrite"],
        ["view", path, "--overwrite"],
        ["record", "--overwrite", "-o", "empty.scap", "empty.py"],
        ["replay", "empty.scap", "empty.py"],
    ]
    times = time_interleaved(*(partial(run_command, *arguments) for arguments in commands), rounds=5)
    for arguments, seconds in zip(commands, times, strict=True):
        yield (
            f"`{arguments[0]}`, a tiny journal",
            f"{seconds * 1e3:.0f} ms",
            "",
            "",
            "150 ms",
            seconds <= 0.15,
        )


BENCHMARKS = [bench_reading, bench_startup]
