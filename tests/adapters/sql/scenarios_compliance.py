"""The DB-API compliance suite must give the same results live, recorded and replayed."""

import unittest
import warnings

import dbapi20

from tests.adapters.sql.suite import scenario


def run_compliance_suite(db):
    class Compliance(dbapi20.DatabaseAPI20Test):
        driver = db.module
        lower_func = "lower" if db.driver.kind == "postgresql" else None

        def _connect(self):
            connections.append(db.connect())
            return connections[-1]

    connections = []  # prevents the garbage collector from closing one that a failing test leaves open
    failures_by_test = {}
    for name in unittest.defaultTestLoader.getTestCaseNames(Compliance):
        result = unittest.TestResult()
        with warnings.catch_warnings(action="ignore"):
            Compliance(name).run(result)
        failures_by_test[name] = [text.splitlines()[-1] for _, text in result.errors + result.failures]
    return failures_by_test


@scenario(setup=run_compliance_suite)
def dbapi_compliance(db):
    failures_by_test = run_compliance_suite(db)
    assert sum(not failures for failures in failures_by_test.values()) >= 20, failures_by_test
    assert db.replay or failures_by_test == db.setup_result
    return failures_by_test
