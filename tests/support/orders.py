"""The service in examples/orders, with everything that it depends on, on free loopback ports."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg

from tests.support.databases import HOST, find_free_port, find_program, start_postgres

EXAMPLE = Path(__file__).parents[2] / "examples" / "orders"
JWT_SECRET = "the-signing-key-of-production-0123456789"


@contextmanager
def start_dependencies(directory):
    """Copy the example to `directory`, start its services, and yield the environment that names them."""
    shutil.copytree(
        EXAMPLE, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("captures", "test_*")
    )
    with ExitStack() as stack:
        database, redis = stack.enter_context(start_postgres()), find_free_port()
        with psycopg.connect(database.url) as connection:
            connection.execute((EXAMPLE / "schema.sql").read_text())
        command = [
            find_program("redis-server", "redis-server"),
            "--bind",
            HOST,
            "--port",
            str(redis),
            "--save",
            "",
        ]
        stack.enter_context(_start_server(command, redis, directory, os.environ))
        payments = stack.enter_context(start_uvicorn("payments:app", directory, os.environ))
        yield os.environ | {
            "DATABASE_URL": database.url,
            "REDIS_URL": f"redis://{HOST}:{redis}",
            "PAYMENTS_URL": payments.url,
            "JWT_SECRET": JWT_SECRET,
        }


@contextmanager
def start_uvicorn(app, directory, environment, workers=1):
    port = find_free_port()
    command = [sys.executable, "-m", "uvicorn", app, "--port", str(port), "--no-access-log"]
    # A busy machine must not make uvicorn treat a worker as dead.
    command += ["--workers", str(workers), "--timeout-worker-healthcheck", "120"]
    with _start_server(command, port, directory, environment) as server:
        server.url = f"http://{HOST}:{port}"
        _wait_until(server, lambda: server.log.read_text().count("startup complete") >= workers)
        yield server


@contextmanager
def _start_server(command, port, directory, environment):
    log = Path(directory, f"{port}.log")
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=directory, env=environment, stdout=output, stderr=output)
    server.log = log
    try:
        _wait_until(server, lambda: _is_listening(port))
        yield server
    finally:
        server.terminate()
        server.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _wait_until(server, is_ready):
    deadline = time.monotonic() + 120
    while not is_ready():
        assert server.poll() is None and time.monotonic() < deadline, server.log.read_text()
        time.sleep(0.02)
