"""Runs the shared scenarios against every driver."""

import pytest
import zstandard

from tests.adapters.sql.suite import get_driver_scenarios, load_drivers, run_suite
from tests.support.databases import PASSWORD

DRIVERS = load_drivers()
MISMATCHES = ("MissingCall", "OutOfOrder", "UnusedCalls", "OutcomeChanged", "LiveCallBlocked")


@pytest.mark.parametrize("driver", DRIVERS)
def test_every_scenario_replays_and_every_change_is_detected(driver, tmp_path, subtests):
    report = run_suite(DRIVERS[driver], tmp_path)
    for name, function in get_driver_scenarios(DRIVERS[driver]).items():
        with subtests.test(name):
            recorded, replayed = report.recorded[name], report.replayed[name]
            assert "result" in recorded, recorded["error"]
            assert "result" in replayed, replayed["error"]
            assert replayed["result"] == recorded["result"]
        for change in function.changes:
            with subtests.test(f"{name}: {change}"):
                changed = report.replayed[f"{name}:{change}"]
                assert changed.get("kind") in MISMATCHES, changed.get("error", "the change passed")
                assert "hush" not in changed["error"].rpartition("\nshadowcap")[2]
        with subtests.test(f"{name}: secrets"):
            with zstandard.open(report.directory / f"{name}.scap") as file:
                journal = file.read()
            # Every secret in a scenario contains "hush".
            for secret in (b"hush", b"hush".hex().encode(), PASSWORD.encode()):
                assert secret not in journal, journal[max(journal.find(secret) - 200, 0) :][:300]
