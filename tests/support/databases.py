"""Real PostgreSQL and MariaDB servers, on free loopback ports.

with postgres() as server:
    psycopg.connect(server.url)
"""

import atexit
import getpass
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

import pytest

HOST, USER, PASSWORD, DATABASE = "127.0.0.1", "shop_user", "pw-of-the-database-4711", "shop"

_IS_ROOT = os.geteuid() == 0
_MARIADB_OPTIONS = [
    "--innodb-log-file-size=4M",
    "--innodb-buffer-pool-size=16M",
    "--innodb-flush-log-at-trx-commit=0",
    "--innodb-doublewrite=0",
    "--innodb-use-native-aio=0",
    f"--user={getpass.getuser()}",
]


class DatabaseServer:
    """A running server with an empty database. Stopping it deletes its data."""

    host, user, password, database = HOST, USER, PASSWORD, DATABASE

    def __init__(self, scheme, directory, port, command, ready_message, stop_signal, **options):
        self.port, self.url = port, f"{scheme}://{USER}:{PASSWORD}@{HOST}:{port}/{DATABASE}"
        self._directory, self._stop_signal = directory, stop_signal
        log = directory / "log"
        with log.open("w") as output:
            self._process = subprocess.Popen(command, cwd=directory, stdout=output, stderr=output, **options)
        atexit.register(self.stop)
        deadline = time.monotonic() + 120
        while ready_message not in (log_text := log.read_text()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"{command[0]} did not start:\n{log_text}")
            time.sleep(0.01)

    def stop(self):
        self._process.send_signal(self._stop_signal)
        self._process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop()


def start_postgres():
    directory, port = _copy_template(_create_postgres_template(), _get_postgres_owner()), find_free_port()
    settings = ["fsync=off", "shared_buffers=16MB", "unix_socket_directories=", "max_prepared_transactions=4"]
    command = [_find_postgres_program("postgres"), "-D", directory / "data", "-h", HOST, "-p", str(port)]
    command += [f"--{setting}" for setting in settings]
    ready_message = "ready to accept connections"
    return DatabaseServer(
        "postgresql", directory, port, command, ready_message, signal.SIGQUIT, user=_get_postgres_owner()
    )


def start_mariadb():
    directory, port = _copy_template(_create_mariadb_template(), None), find_free_port()
    (directory / "init.sql").write_text(
        f"CREATE DATABASE {DATABASE} CHARACTER SET utf8mb4;\n"
        f"CREATE USER {USER}@'{HOST}' IDENTIFIED BY '{PASSWORD}';\n"
        f"GRANT ALL ON *.* TO {USER}@'{HOST}';\n"
    )
    command = [
        find_program("mariadbd", "mariadb-server"),
        "--no-defaults",
        *_MARIADB_OPTIONS,
        "--skip-name-resolve",
    ]
    command += [
        f"--datadir={directory}/data",
        f"--socket={directory}/socket",
        f"--init-file={directory}/init.sql",
    ]
    command += [f"--bind-address={HOST}", f"--port={port}", f"--tmpdir={directory}"]
    return DatabaseServer("mysql", directory, port, command, "ready for connections", signal.SIGKILL)


def find_free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@cache
def _create_postgres_template():
    initdb, owner = _find_postgres_program("initdb"), _get_postgres_owner()
    directory = _create_temporary_directory(owner)
    (directory / "password").write_text(PASSWORD)
    options = {"cwd": directory, "user": owner, "check": True, "capture_output": True, "text": True}
    settings = [
        "--auth=md5",  # SCRAM would be most of the cost of each connection
        "--pwfile=password",
        "--encoding=UTF8",
        "--locale=C",
        "--wal-segsize=1",
    ]
    subprocess.run([initdb, "-D", "data", "-U", USER, "--no-sync", *settings], **options)
    single_user_command = [_find_postgres_program("postgres"), "--single", "-F", "-D", "data", "postgres"]
    subprocess.run(single_user_command, input=f"ALTER DATABASE template1 RENAME TO {DATABASE}", **options)
    return directory


@cache
def _create_mariadb_template():
    install, directory = (
        find_program("mariadb-install-db", "mariadb-server"),
        _create_temporary_directory(None),
    )
    command = [
        install,
        "--no-defaults",
        f"--datadir={directory}/data",
        f"--tmpdir={directory}",
        "--skip-test-db",
    ]
    subprocess.run([*command, *_MARIADB_OPTIONS], check=True, capture_output=True)
    return directory


def _get_postgres_owner():
    return "postgres" if _IS_ROOT else None  # PostgreSQL refuses to run as root


def _find_postgres_program(name):
    return find_program(name, "postgresql", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))


def find_program(name, package, *directories):
    path = shutil.which(name, path=os.pathsep.join([*directories, os.environ.get("PATH", ""), "/usr/sbin"]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}: apt-get install {package}")
    return path


def _create_temporary_directory(owner):
    directory = Path(tempfile.mkdtemp(prefix="shadowcap-db-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    if owner:
        shutil.chown(directory, owner)
    return directory


def _copy_template(template, owner):
    directory = _create_temporary_directory(owner)
    subprocess.run(["cp", "-a", template / "data", directory], check=True)
    return directory
