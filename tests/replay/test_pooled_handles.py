import pytest

import shadowcap
from tests.support.fakes import Store

connect = shadowcap.wrap(lambda database: Store(), resource="db", name="connect")


def create_pool(size, database="orders"):
    with shadowcap.scope("pool", shared=True):
        return [connect(database) for _ in range(size)]


def test_any_connection_of_a_pool_matches_any_other(path):
    with shadowcap.record(path):
        first, second = create_pool(2)
        live = first.put("a"), second.put("b"), first.put("c")
    with shadowcap.replay(path):
        connections = create_pool(5)
        assert (connections[4].put("a"), connections[4].put("b"), connections[2].put("c")) == live


def test_a_connection_of_another_pool_does_not(path):
    with shadowcap.record(path):
        create_pool(1, "archive")
        create_pool(1)[0].put("a")
    with pytest.raises(shadowcap.MissingCall, match="on this object"), shadowcap.replay(path):
        create_pool(1, "archive")[0].put("a")


def test_a_pooled_connection_follows_the_current_replay(path):
    connections = []

    @shadowcap.entry
    def job(key):
        connections.extend([] if connections else create_pool(1))
        return connections[0].put(key)

    with shadowcap.record(path):
        job("a"), job("b")
    connections.clear()
    for run in shadowcap.open_journal(path).runs():
        with shadowcap.replay(path, run=run.id):
            assert job(**run.arguments) == run.result
    with pytest.raises(shadowcap.LiveCallBlocked):
        connections[0].put("c")


log_in = shadowcap.wrap(lambda password: Store(), resource="db", name="log_in")


def create_pools(*passwords):
    with shadowcap.scope("pool", shared=True):
        return [log_in(password) for password in passwords]


def test_connections_with_different_credentials_are_different_pools(path):
    with shadowcap.record(path):
        writer, _, _ = create_pools("password-of-writer", "password-of-writer", "password-of-reader")
        writer.put("a")
    with shadowcap.replay(path):
        create_pools("first-dummy-value", "second-dummy-value", "first-dummy-value")[2].put("a")
    with pytest.raises(shadowcap.MissingCall, match="on this object"), shadowcap.replay(path):
        create_pools("password-of-writer", "password-of-reader")[1].put("a")


def test_a_new_credential_does_not_join_a_recorded_pool(path):
    with shadowcap.record(path):
        create_pools("password-of-writer")[0].put("a")
    with pytest.raises(shadowcap.MissingCall, match="more credentials"), shadowcap.replay(path):
        create_pools("password-of-writer", "password-of-reader")[1].put("a")
