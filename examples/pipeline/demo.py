"""Suspends an order, checks three changes against it, and resumes it in another process."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as folder:

    def run_python(*arguments):
        print("\n$ python", *arguments, flush=True)
        print("exit code", subprocess.run([sys.executable, *arguments], cwd=folder).returncode)

    shutil.copy(Path(__file__).with_name("orders.py"), folder)
    run_python("orders.py", "order-17")
    for change in "with_receipt", "with_fraud_check", "with_renamed_step":
        run_python("-m", "shadowcap", "definitions", "runs", "--candidate", f"orders:{change}")
    run_python("orders.py", "order-17", "approved")
