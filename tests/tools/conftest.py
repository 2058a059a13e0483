import sys

import pytest

import shadowcap
from shadowcap._cli import main
from tests.tools.support import HttpTestServer


@pytest.fixture
def http_server():
    server = HttpTestServer()
    yield server
    server.stop()


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["shadowcap", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def record_journal(tmp_path):
    def record_workload(name, workload, *args):
        with shadowcap.record(tmp_path / name, hosts={"127.0.0.1:*": "api", "shop.Stock": "stock"}):
            workload(*args)
        return tmp_path / name

    return record_workload
