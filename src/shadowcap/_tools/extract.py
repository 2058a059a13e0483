"""Generates the pytest module that `shadowcap extract` writes for one recorded run."""

import os
import re
from pathlib import Path
from string import Template
from typing import Final

from shadowcap._tools.run_summary import RunSummary

# Recorded text is inserted only as a string literal, never in a comment, a docstring or an identifier.
_MODULE_TEMPLATE: Final = Template('''\
"""A recorded run, replayed with live I/O blocked. `pytest --trace` steps through it in the debugger."""

from pathlib import Path

import pytest

from shadowcap.testing import RecordedRun

HERE = Path(__file__).parent
RECORDED = $recorded


@pytest.fixture(scope="module")
def run():
    journal = HERE / $journal
    with RecordedRun(journal, $run, app=$app, app_dir=HERE / $app_dir) as run:
        yield run
''')
_PASSING_RUN_TESTS: Final = '''

def test_replays_as_recorded(run):
    """The build makes the recorded calls and no others, and has the recorded outcome."""
    with run.replay():
        reply = run.invoke()
    assert not reply.failed, RECORDED
'''
_FAILING_RUN_TESTS: Final = '''

def test_reproduces_the_failure(run):
    """The build makes the recorded calls, and fails as recorded. Delete this once the bug is fixed."""
    with run.replay():
        reply = run.invoke()
    assert reply.failed, RECORDED


def test_the_failure_is_fixed(run):
    """The build makes the recorded calls, but may commit where it rolled back, and does not fail.

    Until then, `pytest --pdb` stops where the application raised.
    """
    with run.replay_fixed():
        # Stub a call that the fix adds:    run.provide("resource", "operation", result)
        # Skip a call that the fix removes: run.skip("resource", "operation")
        reply = run.invoke()
    reply.raise_for_failure()
'''
_MAX_NAME_LENGTH: Final = 40
_MAX_SUMMARY_LENGTH: Final = 200


def get_default_test_name(run_summary: RunSummary) -> str:
    """Return a test file name built from the entry point name and the run id."""
    words = "_".join(re.findall(r"[a-z0-9]+", run_summary.entry.lower()))[:_MAX_NAME_LENGTH].strip("_")
    session, _, number = run_summary.run.rpartition("-")
    return "_".join(filter(None, ["test", words, session[:6], number])) + ".py"


def _format_string_literal(text: str) -> str:
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'


def generate_test_module(
    run_summary: RunSummary, test_file: Path, journal: Path, app: str, app_dir: str
) -> str:
    """Return the source of `test_file`. Paths in it are relative to that file."""
    summary = " ".join(
        str(part)
        for part in (run_summary.name, run_summary.status or run_summary.state, run_summary.error)
        if part
    )
    fields = {
        "recorded": f"{run_summary.started:%Y-%m-%d %H:%M:%SZ} {summary[:_MAX_SUMMARY_LENGTH]}",
        "journal": journal.name,
        "run": run_summary.run,
        "app": app,
        "app_dir": os.path.relpath(os.path.realpath(app_dir), test_file.parent.resolve()),
    }
    preamble = _MODULE_TEMPLATE.substitute(
        {name: _format_string_literal(text) for name, text in fields.items()}
    )
    return preamble + (_PASSING_RUN_TESTS if run_summary.state == "ok" else _FAILING_RUN_TESTS)
