"""Turns a function of a database URL into a scenario whose result must equal that of an unrecorded run."""

from functools import wraps

from tests.adapters.sql.suite import scenario
from tests.support.scenarios import call_scenario


def compare_with_live_run(function):
    @scenario(setup=lambda db: repr(call_scenario(function, db.address.url)))
    @wraps(function)
    def run_scenario(db):
        observed = call_scenario(function, db.address.url)
        assert db.replay or repr(observed) == db.setup_result
        return observed

    run_scenario.__name__ = f"native_api_{function.__name__}"
    return run_scenario
