"""Records scenarios against a driver in one process, and replays them in another with the server stopped.

A file named driver_*.py in this directory adds drivers to the suite, by listing them in `DRIVERS`.
"""

import inspect
import json
import subprocess
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import shadowcap

SUITE_DIRECTORY = Path(__file__).parent
ADDRESS_FIELDS = ("host", "port", "user", "password", "database", "url")


@dataclass
class Driver:
    name: str
    module: str  # a DB-API module, for its errors, type objects and paramstyle
    start_server: Callable  # returns an object with the attributes in ADDRESS_FIELDS, and stop()
    connect: Callable  # takes such an address, and returns a DB-API connection that is not in autocommit
    kind: str  # "postgresql", "mysql" or "sqlite"
    sqlalchemy: str | None = None  # the scheme of a URL
    sqlalchemy_async: str | None = None
    django: str | None = None  # the last part of ENGINE
    initialize: Callable = lambda: None  # runs first in each process
    scenarios: list = field(default_factory=list)  # in addition to the shared scenarios
    excluded: tuple = ()  # the names of shared scenarios, or of their files, that it cannot run


def scenario(*, setup=None, changes=(), requires=None):
    """Mark a function of a `ScenarioDatabase` as a scenario. Its result must have the same repr on replay.

    `setup` runs before the recording. Each item of `changes` is assigned to `db.change` for a separate
    replay, which must fail. `requires` names a field of `Driver` that must be set.
    """

    def mark_function(function):
        function.setup, function.changes, function.requires = setup, changes, requires
        return function

    return mark_function


class ScenarioDatabase:
    """The argument of a scenario. On replay, `address` has a different port and password."""

    def __init__(self, driver, address, replay=None, change=None):
        self.driver, self.address, self.replay, self.change = driver, address, replay, change
        self.resource = Path(address.database).name
        self.setup_result = None  # None on replay

    @property
    def module(self):
        return import_module(self.driver.module)

    def connect(self):
        return self.driver.connect(self.address)

    def format_sql(self, text):
        return text if self.driver.kind == "sqlite" else text.replace("?", "%s")

    def execute(self, connection, text, *values):
        cursor = connection.cursor()
        cursor.execute(self.format_sql(text), *([values] if values else []))
        return cursor

    def fetch_rows(self, connection, text, *values):
        return [tuple(row) for row in self.execute(connection, text, *values).fetchall()]

    def build_url(self, scheme):
        return f"{scheme}:{self.address.url.partition(':')[2]}"


def load_drivers(name="*"):
    files = sorted(SUITE_DIRECTORY.glob(f"driver_{name}.py"))
    modules = [import_module(f"tests.adapters.sql.{file.stem}") for file in files]
    return {driver.name: driver for module in modules for driver in module.DRIVERS}


def find_scenarios(module):
    return [
        function
        for function in vars(module).values()
        if inspect.isfunction(function) and hasattr(function, "changes")
    ]


def get_driver_scenarios(driver):
    files = [
        file.stem
        for file in sorted(SUITE_DIRECTORY.glob("scenarios_*.py"))
        if file.stem not in driver.excluded
    ]
    shared = [
        function for name in files for function in find_scenarios(import_module(f"tests.adapters.sql.{name}"))
    ]
    return {
        function.__name__: function
        for function in shared + driver.scenarios
        if function.__name__ not in driver.excluded
        and (function.requires is None or getattr(driver, function.requires))
    }


def run_suite(driver, directory):
    """Return the outcome of each scenario in the recording and in each of its replays."""
    server = driver.start_server()
    try:
        address = {name: getattr(server, name) for name in ADDRESS_FIELDS}
        recorded = _run_in_subprocess("record", driver, directory, address)
    finally:
        server.stop()
    replay_address = json.dumps(address)
    if driver.kind != "sqlite":
        replay_address = replay_address.replace(str(server.port), str(server.port - 1)).replace(
            server.password, "dummy"
        )
    return SimpleNamespace(
        directory=directory,
        recorded=recorded,
        replayed=_run_in_subprocess("replay", driver, directory, json.loads(replay_address)),
    )


def _run_in_subprocess(mode, driver, directory, address):
    command = [sys.executable, "-m", "tests.adapters.sql", mode, driver.name, directory, json.dumps(address)]
    process = subprocess.run(
        command, cwd=SUITE_DIRECTORY.parents[2], capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr
    return json.loads((directory / f"{mode}.json").read_text())


def _capture_outcome(function, *args):
    try:
        return {"result": repr(function(*args))}
    except Exception as error:
        return {"error": traceback.format_exc(), "kind": type(error).__name__}


def _record_scenario(function, database, path):
    database.setup_result = function.setup and function.setup(database)
    with shadowcap.record(path):
        return function(database)


def _replay_scenario(function, database, path):
    with shadowcap.replay(path) as database.replay:
        return function(database)


def main(mode, name, directory, address):
    driver, address, report = load_drivers(name)[name], SimpleNamespace(**json.loads(address)), {}
    driver.initialize()
    for name, function in get_driver_scenarios(driver).items():
        path = Path(directory, f"{name}.scap")
        for change in [None, *(function.changes if mode == "replay" else ())]:
            database = ScenarioDatabase(driver, address, change=change)
            step = _record_scenario if mode == "record" else _replay_scenario
            report[f"{name}:{change}" if change else name] = _capture_outcome(step, function, database, path)
    Path(directory, f"{mode}.json").write_text(json.dumps(report))
