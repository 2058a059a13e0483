"""A verifier library that cannot be hooked does not break its import, and its use is reported."""

import pytest

SCRIPT = """
import sys, shadowcap, werkzeug.security
exec(sys.argv[1])

@shadowcap.entry
def hash_password():
    return len(werkzeug.security.generate_password_hash("hunter2", "pbkdf2:sha256:1"))

with shadowcap.capture("captures"):
    assert hash_password()
[run] = shadowcap.open_journal("captures").runs()
try:
    with shadowcap.replay("captures", run=run.id):
        pass
except shadowcap.IncompleteCapture:
    print("incomplete")
try:
    with shadowcap.record("run.scap"):
        hash_password()
except shadowcap.ShadowcapError as error:
    print(error)
"""


@pytest.mark.parametrize(
    "change", ["werkzeug.__version__ = '0.16'", "del werkzeug.security.check_password_hash"]
)
def test_an_unsupported_library_raises_under_record_and_makes_a_captured_run_incomplete(run_python, change):
    process = run_python(SCRIPT, change)
    assert process.stdout.startswith("incomplete\nthe verifiers adapter cannot hook werkzeug")
    assert "werkzeug>=1.0,<4" in process.stdout
    assert process.stderr.count("cannot hook") == 1
