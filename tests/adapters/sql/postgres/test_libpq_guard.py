"""The socket guards cannot see libpq, so its drivers are guarded while their adapters are disabled."""

import os
from contextlib import closing

import psycopg
import psycopg2
import pytest

import shadowcap
from shadowcap.adapters._sql.postgres.libpq_guard import _get_configured_addresses
from tests.support.databases import start_postgres


@pytest.fixture(scope="module")
def server():
    with start_postgres() as started:
        yield started


def run_query(connection):
    (cursor := connection.cursor()).execute("SELECT 7")
    return cursor.fetchone()


@pytest.mark.parametrize("driver", [psycopg, psycopg2])
@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_driver_whose_adapter_is_disabled_is_unrecorded_io(server, path, driver, is_earlier):
    def use_driver():
        return run_query(earlier) if is_earlier else driver.connect(server.url).close()

    with closing(driver.connect(server.url)) as earlier:
        with shadowcap.record(path, adapters=["http"], allow_local=True):
            live = use_driver()
        with shadowcap.replay(path, allow_local=True) as replay:
            assert use_driver() == live
        assert replay.fidelity.isolation.status == "qualified"
        with (
            pytest.raises(shadowcap.LiveCallBlocked, match=f"127.0.0.1:{server.port}"),
            shadowcap.replay(path),
        ):
            use_driver()
        assert run_query(earlier) == (7,)


@pytest.mark.parametrize(
    ("settings", "environment", "servers"),
    [
        ({}, {}, [("", "")]),
        ({}, {"PGHOST": "db", "PGPORT": "6"}, [("db", "6")]),
        ({"host": "localhost,db", "port": "6"}, {}, [("localhost", "6"), ("db", "6")]),
        ({"host": "localhost", "hostaddr": "db"}, {}, [("db", "")]),
        ({"service": "orders"}, {"PGHOST": "localhost"}, [("orders", "")]),
    ],
)
def test_every_address_that_libpq_might_try_is_reported(monkeypatch, settings, environment, servers):
    monkeypatch.setattr(os, "environ", environment)
    assert _get_configured_addresses(settings) == servers
