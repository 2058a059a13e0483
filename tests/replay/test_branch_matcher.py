"""Equal calls from many branches each get their own branch's result, or the replay fails."""

import asyncio
import concurrent.futures
import itertools
import random
import threading
import time

import anyio
import anyio.to_thread
import pytest
import uvloop

import shadowcap
from shadowcap import AmbiguousCall, MissingCall

WORKER_INDEXES = range(20)


class Tickets:
    def __init__(self):
        self._numbers = itertools.count()

    def take(self, label=None):
        time.sleep(random.random() / 200)
        return next(self._numbers)

    async def take_async(self, label=None):
        await asyncio.sleep(random.random() / 200)
        return next(self._numbers)

    async def same(self):
        await asyncio.sleep(random.random() / 200)
        return "same"


tickets = shadowcap.wrap(Tickets(), resource="tickets")
preexisting_pool = concurrent.futures.ThreadPoolExecutor(4)


def take_tickets(index, results):
    results[index] = tickets.take(), tickets.take()


async def take_tickets_async(index, results):
    results[index] = await tickets.take_async(), await tickets.take_async()


async def spawn_with_gather(order, results):
    await asyncio.gather(*(take_tickets_async(index, results) for index in order))


async def spawn_with_task_group(order, results):
    async with asyncio.TaskGroup() as group:
        for index in order:
            group.create_task(take_tickets_async(index, results))


async def spawn_with_as_completed(order, results):
    for done in asyncio.as_completed([take_tickets_async(index, results) for index in order]):
        await done


async def spawn_with_task_class(order, results):
    await asyncio.wait([asyncio.Task(take_tickets_async(index, results)) for index in order])


async def spawn_with_wait_for(order, results):
    async def take_with_timeout(index):
        results[index] = await asyncio.wait_for(tickets.take_async(), 5)

    await asyncio.gather(*map(take_with_timeout, order))


async def spawn_with_to_thread(order, results):
    await asyncio.gather(*(asyncio.to_thread(take_tickets, index, results) for index in order))


async def spawn_with_run_in_executor(order, results):
    loop = asyncio.get_running_loop()
    await asyncio.gather(*(loop.run_in_executor(None, take_tickets, index, results) for index in order))


async def spawn_anyio_tasks(order, results):
    async with anyio.create_task_group() as group:
        for index in order:
            group.start_soon(take_tickets_async, index, results)


async def spawn_anyio_threads(order, results):
    async with anyio.create_task_group() as group:
        for index in order:
            group.start_soon(anyio.to_thread.run_sync, take_tickets, index, results)


def spawn_threads(order, results):
    threads = [threading.Thread(target=take_tickets, args=(index, results)) for index in order]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]


def spawn_closures(order, results):
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        for index in order:
            pool.submit(lambda index=index: take_tickets(index, results))


def spawn_in_preexisting_pool(order, results):
    concurrent.futures.wait([preexisting_pool.submit(take_tickets, index, results) for index in order])


ASYNC_SPAWNERS = [
    spawn_with_gather,
    spawn_with_task_group,
    spawn_with_as_completed,
    spawn_with_task_class,
    spawn_with_wait_for,
    spawn_anyio_tasks,
    spawn_anyio_threads,
]
POOL_SPAWNERS = [spawn_with_to_thread, spawn_with_run_in_executor, spawn_in_preexisting_pool]


def collect_tickets(spawn, order, runner=asyncio.run):
    results = {}
    outcome = spawn(order, results)
    if asyncio.iscoroutine(outcome):
        runner(outcome)
    return results


@pytest.mark.parametrize("spawn", [*ASYNC_SPAWNERS, *POOL_SPAWNERS, spawn_threads, spawn_closures])
@pytest.mark.parametrize("backwards", [False, True], ids=["same order", "spawned backwards"])
def test_twenty_branches_get_their_own_results_in_the_recorded_order(path, spawn, backwards):
    preexisting_pool.submit(int).result()
    with shadowcap.record(path):
        live = collect_tickets(spawn, WORKER_INDEXES)
    with shadowcap.replay(path) as replay:
        replayed = collect_tickets(spawn, WORKER_INDEXES[::-1] if backwards else WORKER_INDEXES)
    assert len(live) == 20
    assert replayed == live
    assert replay.fidelity.matching.status == "exact"
    if spawn in ASYNC_SPAWNERS[:-1]:
        assert list(replayed) == list(live)


@pytest.mark.parametrize(
    "spawn", [spawn_with_gather, spawn_with_task_group, spawn_with_wait_for, spawn_with_to_thread]
)
def test_under_uvloop(path, spawn):
    with shadowcap.record(path):
        live = collect_tickets(spawn, WORKER_INDEXES, uvloop.run)
    with shadowcap.replay(path):
        assert collect_tickets(spawn, WORKER_INDEXES, uvloop.run) == live
    with shadowcap.replay(path):
        assert collect_tickets(spawn, WORKER_INDEXES, asyncio.run) == live


def run_anonymous_tasks(body, order):
    """Spawn tasks whose arguments do not identify them."""

    async def run(index_holder):
        return index_holder[0], await body(index_holder[0])

    async def main():
        return dict(await asyncio.gather(*(run([index]) for index in order)))

    return asyncio.run(main())


def test_tasks_that_start_their_calls_in_another_order(path):
    def create_delayed_body(delays):
        async def body(index):
            for _ in range(delays[index]):
                await asyncio.sleep(0)
            return await tickets.take_async()

        return body

    with shadowcap.record(path):
        live = run_anonymous_tasks(create_delayed_body(WORKER_INDEXES), WORKER_INDEXES)
    with shadowcap.replay(path):
        assert run_anonymous_tasks(create_delayed_body(WORKER_INDEXES[::-1]), WORKER_INDEXES) == live


async def take_in_scope(index):
    with shadowcap.scope(f"job {index}"):
        return await tickets.take_async()


async def identify_by_first_call(index):
    return await tickets.take_async(index), await tickets.take_async()


async def identify_after_equal_results(index):
    return await tickets.same(), await tickets.take_async(index), await tickets.take_async()


async def identify_after_sleep(index):
    await asyncio.sleep(index / 2000)
    return await identify_by_first_call(index)


@pytest.mark.parametrize(
    "body", [take_in_scope, identify_by_first_call, identify_after_equal_results, identify_after_sleep]
)
def test_a_scope_or_its_calls_identify_a_branch_whose_name_is_wrong(path, body):
    with shadowcap.record(path):
        live = run_anonymous_tasks(body, WORKER_INDEXES)
    for order in WORKER_INDEXES[::-1], random.Random(1).sample(WORKER_INDEXES, 20):
        with shadowcap.replay(path, profile=shadowcap.Profile(stall_limit=1)):
            assert run_anonymous_tasks(body, order) == live


def test_a_result_given_by_a_name_that_proves_wrong_is_ambiguous(path):
    async def identify_by_last_call(index):
        return await tickets.take_async(), await tickets.take_async(index)

    with shadowcap.record(path):
        run_anonymous_tasks(identify_by_last_call, WORKER_INDEXES)
    with pytest.raises(AmbiguousCall, match="scope"), shadowcap.replay(path) as replay:
        run_anonymous_tasks(identify_by_last_call, WORKER_INDEXES[::-1])
    assert "ambiguous" in replay.fidelity.matching.counts


def test_names_are_not_used_once_a_sibling_was_reassigned(path):
    async def identify_first_two(index):
        return await tickets.take_async(index if index < 2 else None)

    with shadowcap.record(path):
        run_anonymous_tasks(identify_first_two, range(4))
    for order in [1, 0, 3, 2], [2, 3, 0, 1]:
        with pytest.raises(AmbiguousCall), shadowcap.replay(path):
            run_anonymous_tasks(identify_first_two, order)


def test_a_branch_never_takes_a_siblings_unused_result(path):
    def create_polling_body(counts):
        async def body(index):
            return [await tickets.same() for _ in range(counts[index])]

        return body

    with shadowcap.record(path):
        run_anonymous_tasks(create_polling_body([3, 3]), range(2))
    with pytest.raises(MissingCall, match="recorded 3 times, asked 4"), shadowcap.replay(path):
        run_anonymous_tasks(create_polling_body([4, 3]), range(2))
    with (
        pytest.raises(shadowcap.ReplayError),
        shadowcap.replay(path, profile=shadowcap.Profile(stall_limit=0.3)),
    ):
        run_anonymous_tasks(create_polling_body([4, 2]), range(2))


def test_an_argument_that_differs_from_run_to_run_does_not_hide_the_rest(path):
    async def fetch(url, index):
        return index, await tickets.take_async()

    async def main(url, order):
        return sorted(await asyncio.gather(*(fetch(url, index) for index in order)))

    with shadowcap.record(path):
        live = asyncio.run(main("http://127.0.0.1:1111", WORKER_INDEXES))
    with shadowcap.replay(path):
        assert asyncio.run(main("http://127.0.0.1:2222", WORKER_INDEXES[::-1])) == live


def test_what_a_port_spawns_is_part_of_its_call(path):
    async def fan_out():
        first = await asyncio.gather(tickets.take_async(), asyncio.to_thread(tickets.take))
        thread = threading.Thread(target=tickets.take)
        thread.start()
        thread.join()
        return first

    with shadowcap.record(path):
        asyncio.run(shadowcap.wrap(fan_out)())
    assert [call.operation for call in shadowcap.open_journal(path).calls()] == ["fan_out"]


def test_a_call_that_moves_to_a_thread_only_qualifies_the_order(path):
    with shadowcap.record(path):
        live = tickets.take("a"), tickets.take("b"), tickets.take("c")
    with shadowcap.replay(path) as replay:
        assert (
            tickets.take("a"),
            preexisting_pool.submit(tickets.take, "b").result(),
            tickets.take("c"),
        ) == live
    assert replay.fidelity.order.status == "qualified"


def test_a_thread_that_is_not_joined_finishes_before_the_block_ends(path):
    def start():
        thread = threading.Thread(target=lambda: (sum(range(500_000)), tickets.take()))
        thread.start()
        return thread

    with shadowcap.record(path):
        start().join()
    with shadowcap.replay(path):
        thread = start()
    thread.join()


def test_a_port_may_use_a_runner_from_before_the_session(path):
    with asyncio.Runner() as runner:
        runner.run(asyncio.sleep(0))
        port = shadowcap.wrap(lambda: runner.run(tickets.take_async()), name="outer")
        with shadowcap.record(path):
            port(), runner.run(tickets.take_async())
    assert [call.operation for call in shadowcap.open_journal(path).calls()] == ["outer", "take_async"]
