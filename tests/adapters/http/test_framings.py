"""Each client's outcome is the same live and replayed, for every framing and encoding."""

import pickle
import subprocess
import sys

import pytest

import shadowcap
from tests.adapters.http.framings import READERS, SECRET, get_outcome, get_responses
from tests.conftest import ROOT
from tests.support.fakes import read_journal_bytes

COMMAND = [sys.executable, "-m", "tests.adapters.http.framings"]
SIGNATURES = b"\x1f\x8b", b"\x28\xb5"
PLACEHOLDER = b"shadowcap-secret-000000001"


def record_all(client, directory):
    """Return the server's origin and the outcomes by name. The server is stopped afterwards."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "serve"], cwd=ROOT, **pipes) as server:
        origin, outcomes = f"http://127.0.0.1:{int(server.stdout.readline())}", {}
        for name in get_responses():
            # These clients decode no content, so they would see the bytes of a recompressed body.
            if client.split()[0] != "urllib" or not is_recompressed(name):
                with shadowcap.record(directory / f"{name}.scap"):
                    outcomes[name] = get_outcome(client, origin, name)
    return origin, outcomes


def is_recompressed(name):
    return name.startswith(("secret", "recompressed"))


def select_comparable(name, outcome):
    """A recompressed body has another length and other chunks, and an error may quote its bytes."""
    status, _, body, error = outcome
    if not is_recompressed(name):
        return outcome
    if body.startswith(SIGNATURES):  # the client left it compressed
        body = body[:2]
    return status, body.replace(SECRET, PLACEHOLDER).replace(b"|", b""), error and error[0]


@pytest.mark.parametrize("client", READERS)
def test_a_response_is_replayed_as_the_client_decoded_it(client, tmp_path):
    pytest.importorskip(client.split()[0])
    origin, live = record_all(client, tmp_path)
    process = subprocess.run([*COMMAND, "replay", client, origin, tmp_path], cwd=ROOT, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    replayed = pickle.loads(process.stdout)
    differences = [
        f"{name}:\n  live     {live[name]}\n  replayed {replayed[name]}"
        for name in live
        if select_comparable(name, live[name]) != select_comparable(name, replayed[name])
    ]
    assert not differences, "\n".join(differences)
    assert live["close-delimited"][::2] == (200, b"hello world")
    for name in filter(lambda name: name.startswith("secret"), live):
        content = read_journal_bytes(tmp_path / f"{name}.scap")
        assert SECRET not in content, name
        assert b"\xa7encoded" not in content, name  # the key of a body that is stored compressed
