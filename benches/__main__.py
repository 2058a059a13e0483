"""Prints the tables of docs/performance.md. Arguments select benchmarks, as `http` selects `bench_http`."""

import compileall
import contextlib
import logging
import sys
import tempfile
from importlib import import_module
from pkgutil import iter_modules

import benches
import shadowcap
from benches.shapes import bench_shapes


def find_benchmarks():
    names = (module.name for module in iter_modules(benches.__path__) if module.name != "__main__")
    return [
        benchmark
        for name in names
        for benchmark in getattr(import_module(f"benches.{name}"), "BENCHMARKS", ())
    ]


def print_table(headings, rows):
    for row in [headings, ["---"] * len(headings)]:
        print("| " + " | ".join(row) + " |")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
    print()


def main(names):
    logging.disable(logging.WARNING)  # OpenTelemetry warns for each span that its full queue drops
    compileall.compile_dir(
        shadowcap.__path__[0], quiet=1
    )  # as installing does, so that new processes start warm
    selected = [
        benchmark
        for benchmark in find_benchmarks()
        if not names or benchmark.__name__.removeprefix("bench_") in names
    ]
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        rows = (
            (*row, "met" if is_met else "MISSED") for benchmark in selected for *row, is_met in benchmark()
        )
        print_table(["Work", "shadowcap", "Beside", "Ratio", "Target", ""], rows)
        if not names or "shapes" in names:
            print_table(["Call, in µs", "Record", "cassette-fn", "Replay", "cassette-fn"], bench_shapes())


main(sys.argv[1:])
