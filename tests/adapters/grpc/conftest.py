import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.conftest import ROOT, Service


@contextmanager
def run_grpc_server():
    command = [sys.executable, "-m", "tests.support.grpc_shop"]
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    server = Service(process, int(process.stdout.readline()))
    yield server
    if process.returncode is None:
        server.stop()


@pytest.fixture
def stoppable_server():
    """A server that the test may stop."""
    with run_grpc_server() as server:
        yield server


@pytest.fixture(scope="module")
def port():
    with run_grpc_server() as server:
        yield server.port
