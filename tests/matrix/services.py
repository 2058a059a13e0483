"""Starts the servers that the scenarios call."""

import contextlib
import importlib.util
import subprocess
import sys

from tests.conftest import ROOT
from tests.support.databases import find_free_port, start_postgres


@contextlib.contextmanager
def run_server(*command):
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout
        finally:
            process.kill()


@contextlib.contextmanager
def start_services():
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(run_server(sys.executable, "-m", "tests.matrix.echo_server"))
        services = {"http": f"http://127.0.0.1:{int(output.readline())}", "redis": find_free_port()}
        services["postgres"] = stack.enter_context(start_postgres()).url
        command = "redis-server", "--bind", "127.0.0.1", "--port", str(services["redis"]), "--save", ""
        assert any("Ready to accept" in line for line in stack.enter_context(run_server(*command)))
        if importlib.util.find_spec("grpc"):
            output = stack.enter_context(run_server(sys.executable, "-m", "tests.support.grpc_shop"))
            services["grpc"] = int(output.readline())
        yield services
