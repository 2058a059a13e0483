"""Runs the command, and records the application in jobs.py, for the tests of the commands that load one."""

import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import BytesIO, TextIOWrapper
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from shadowcap._cli import main


def run_shadowcap(*arguments):
    """Run the `shadowcap` command in this process, and return its status and output."""
    out, err = TextIOWrapper(BytesIO(), "utf-8"), TextIOWrapper(BytesIO(), "utf-8")
    with (
        mock.patch("sys.argv", ["shadowcap", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        with pytest.raises(SystemExit) as exit_info:
            main()
    out, err = (stream.detach().getvalue().decode() for stream in (out, err))
    return SimpleNamespace(status=exit_info.value.code, out=out, err=err)


def record_jobs(directory, statements, session="record('jobs.scap')", **environment):
    """Put jobs.py in `directory`, and run `statements` there in a new process that records its import too."""
    shutil.copy(Path(__file__).with_name("jobs.py"), directory)
    source = f"import shadowcap\nwith shadowcap.{session}:\n from jobs import *\n exec({statements!r})"
    process = subprocess.run(
        [sys.executable, "-c", source],
        cwd=directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert not process.stderr
    (directory / "live.log").unlink()
