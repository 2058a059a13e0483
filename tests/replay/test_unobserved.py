"""A difference that a replay tolerates or cannot observe is never reported as exact."""

import asyncio

import pytest

import shadowcap
from tests.support.fakes import create_store


@pytest.mark.parametrize(
    ("write_count", "reason"), [(0, "shared writes skipped"), (1, None), (2, "shared writes repeated")]
)
def test_a_write_in_a_shared_scope_is_exact_only_if_it_is_made_as_often(path, write_count, reason):
    db = create_store()

    @shadowcap.entry("job")
    def run_job():
        with shadowcap.scope("cache", shared=True):
            for _ in range(counts[0]):
                db.put("key")
            for _ in range(counts[1]):
                db.get("key")
        for _ in range(counts[1]):
            db.ping()

    counts = 1, 1
    with shadowcap.record(path):
        run_job()
    counts = write_count, 0
    with shadowcap.replay(path) as replay:
        run_job()
    matching = replay.fidelity.matching
    assert matching.status == ("qualified" if reason else "exact")
    assert len(matching.reasons) == bool(reason)
    assert reason is None or reason in matching.counts


@pytest.mark.parametrize("has_own_argument", [True, False])
def test_equal_siblings_that_are_matched_by_spawn_index_qualify_the_order(path, has_own_argument):
    db = create_store()

    async def poll(worker_index):  # other tests declare "number" secret, which hides it from branch matching
        return db.poll()

    async def run_program():
        return await asyncio.gather(*(poll(index * has_own_argument) for index in range(3)))

    with shadowcap.record(path):
        live = asyncio.run(run_program())
    with shadowcap.replay(path) as replay:
        assert asyncio.run(run_program()) == live
    assert replay.fidelity.order.status == ("exact" if has_own_argument else "qualified")


def test_a_provided_call_that_is_not_made_is_reported(path):
    with shadowcap.record(path):
        pass
    with shadowcap.replay(path) as replay:
        replay.provide("store", "poll")
    assert replay.fidelity.matching.reasons == ("the result provided for store.poll was not used",)


def test_inner_calls_may_name_a_resource_that_looks_like_a_pattern(path):
    db = create_store()
    service = shadowcap.wrap(lambda: db.put("inner"), "service[eu]", name="send")
    with shadowcap.record(path, inner_calls=["service[eu]"]):
        live = service()
    with shadowcap.replay(path, profile=shadowcap.Profile(substitute=["store"])) as replay:
        assert service() == live
    assert "real code" in replay.fidelity.matching.counts
