"""Decides two rollouts: a rewrite that keeps the behaviour, and one that rounds the tax down."""

import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import quotes

import shadowcap

HERE = Path(__file__).parent.absolute()
REWRITES = {"faithful": "divmod(cents * 19 + 50, 100)[0]", "careless": "int(cents * 0.19)"}


def run_python(*arguments):
    print("\n$ python", *arguments, flush=True)
    print("exit code", subprocess.run([sys.executable, *arguments]).returncode)


with tempfile.TemporaryDirectory() as folder, chdir(folder):
    with shadowcap.record("traffic.scap"):
        for sku, quantity in ("tea", 1), ("tea", 3), ("mug", 2):
            quotes.quote(sku, quantity)
    run_python(HERE / "lanes.py")
    for name, tax in REWRITES.items():
        Path(name).mkdir()
        Path(name, "quotes.py").write_text(
            (HERE / "quotes.py").read_text().replace("(cents * 19 + 50) // 100", tax)
        )
        builds = (
            "--baseline",
            "quotes",
            "--baseline-dir",
            HERE,
            "--candidate",
            "quotes",
            "--candidate-dir",
            name,
        )
        run_python("-m", "shadowcap", "shadow", "traffic.scap", *builds, "--jsonl", "evidence/traffic.jsonl")
        run_python("-m", "shadowcap", "scorecard", "evidence", "--min-scenarios", "2")
