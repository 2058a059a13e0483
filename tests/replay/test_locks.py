"""Branches that race for a lock replay in either order. Branches that waited for each other do not."""

import asyncio
import concurrent.futures
import contextlib
import queue
import threading
import time

import anyio
import pytest
import uvloop

import shadowcap
from tests.support.fakes import create_store

LONG_STALL_LIMIT = shadowcap.Profile(stall_limit=10)


@contextlib.contextmanager
def hold_by_calls(lock):
    lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def hold_pool_item(pool):
    item = pool.get()
    try:
        yield
    finally:
        pool.put(item)


def create_pool(queue_class):
    pool = queue_class()
    pool.put_nowait("connection")
    return pool


def bind_primitive(create, hold=lambda primitive: primitive):
    def create_holder():
        primitive = create()
        return lambda: hold(primitive)

    return create_holder


THREAD_LOCKS = {
    "Lock": bind_primitive(threading.Lock),
    "Lock.acquire": bind_primitive(threading.Lock, hold_by_calls),
    "RLock": bind_primitive(threading.RLock),
    "Condition": bind_primitive(threading.Condition),
    "Semaphore": bind_primitive(threading.Semaphore),
    "BoundedSemaphore.acquire": bind_primitive(threading.BoundedSemaphore, hold_by_calls),
    "Queue": bind_primitive(lambda: create_pool(queue.Queue), hold_pool_item),
    "LifoQueue": bind_primitive(lambda: create_pool(queue.LifoQueue), hold_pool_item),
}


@contextlib.asynccontextmanager
async def hold_async_pool_item(pool):
    item = await pool.get()
    try:
        yield
    finally:
        pool.put_nowait(item)


TASK_LOCKS = {
    "Lock": bind_primitive(asyncio.Lock),
    "Semaphore": bind_primitive(asyncio.Semaphore),
    "Queue": bind_primitive(lambda: create_pool(asyncio.Queue), hold_async_pool_item),
    "anyio.Lock": bind_primitive(anyio.Lock),
}


class AsyncStore:
    async def put(self, key):
        await asyncio.sleep(0.001)
        return key


class Race:
    """Writes under a lock, which `first_key` takes first. Its polling is invisible to a session."""

    def __init__(self, create_lock, first_key):
        self.hold_lock, self.first_key, self.has_first_locked = create_lock(), first_key, False
        self.db, self.async_db = create_store(), shadowcap.wrap(AsyncStore(), resource="async store")

    def wait_for_first(self, key):
        while key != self.first_key and not self.has_first_locked:
            threading.Event().wait(0.001)

    def write(self, key):
        self.wait_for_first(key)
        with self.hold_lock():
            self.has_first_locked = True
            return self.db.put(key), self.db.put(f"commit {key}")

    async def write_async(self, key):
        while key != self.first_key and not self.has_first_locked:
            await asyncio.sleep(0)
        async with self.hold_lock():
            self.has_first_locked = True
            return await self.async_db.put(key), await self.async_db.put(f"commit {key}")


def run_threads(function, keys):
    threads = [threading.Thread(target=call_ignoring_replay_errors, args=(function, key)) for key in keys]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def call_ignoring_replay_errors(function, key):
    with contextlib.suppress(shadowcap.ReplayError):
        function(key)


@pytest.mark.parametrize("lock_name", THREAD_LOCKS)
def test_threads_replay_whichever_takes_the_lock_first(path, lock_name):
    def run_program(first_key):
        race = Race(THREAD_LOCKS[lock_name], first_key)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            return list(pool.map(race.write, "abc"))

    with shadowcap.record(path):
        live = run_program("a")
    with shadowcap.replay(path, profile=LONG_STALL_LIMIT) as replay:
        assert run_program("c") == live
    assert "lock order" in replay.fidelity.order.counts


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("lock_name", TASK_LOCKS)
def test_tasks_replay_whichever_takes_the_lock_first(path, lock_name, run):
    async def run_program(first_key):
        race = Race(TASK_LOCKS[lock_name], first_key)
        return await asyncio.gather(*map(race.write_async, "abc"))

    with shadowcap.record(path):
        live = run(run_program("a"))
    with shadowcap.replay(path, profile=LONG_STALL_LIMIT) as replay:
        assert run(run_program("c")) == live
    assert "lock order" in replay.fidelity.order.counts


def test_a_parent_may_race_with_its_child(path):
    async def run_program(first_key):
        race = Race(TASK_LOCKS["Lock"], first_key)
        child = asyncio.create_task(race.write_async("child"))
        return await race.write_async("parent"), await child

    with shadowcap.record(path):
        live = asyncio.run(run_program("child"))
    with shadowcap.replay(path, profile=LONG_STALL_LIMIT):
        assert asyncio.run(run_program("parent")) == live


def test_entry_points_in_threads_may_race_for_a_lock(path):
    def run_program(first_key):
        race = Race(THREAD_LOCKS["Lock"], first_key)
        run_threads(shadowcap.entry("write")(lambda key: race.write(key)), "ab")

    with shadowcap.record(path):
        run_program("a")
    with shadowcap.replay(path, profile=LONG_STALL_LIMIT):
        run_program("b")


def order_by_join(race):
    run_threads(race.write, "a")
    run_threads(race.write, "b")


def order_by_sibling_join(race):
    first = threading.Thread(target=call_ignoring_replay_errors, args=(race.write, "a"))
    first.start()
    run_threads(lambda key: (first.join(), race.write(key)), "b")


def order_by_result(race):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        pool.submit(race.write, "a").result()
        pool.submit(race.write, "b")


def order_by_wait(race):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        concurrent.futures.wait([pool.submit(race.write, "a")])
        pool.submit(race.write, "b")


def order_by_shutdown(race):
    for key in "ab":
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(race.write, key)


def order_by_signal(create, send, receive):
    def run_program(race):
        primitive = create()
        run_threads(
            lambda key: (
                (race.write(key), send(primitive)) if key == "a" else (receive(primitive), race.write(key))
            ),
            "ab",
        )

    return run_program


def order_by_condition(race):
    condition, written_keys = threading.Condition(), []

    def write_in_order(key):
        with condition:
            condition.wait_for(lambda: key == "a" or written_keys)
        race.write(key)
        with condition:
            written_keys.append(key)
            condition.notify_all()

    run_threads(write_in_order, "ab")


def order_by_follow_up_job(race):
    jobs, is_first_taken = queue.Queue(), threading.Event()
    jobs.put(("a", 1))

    def process_job(worker_name):
        if worker_name == "b":
            is_first_taken.wait()
        key, depth = jobs.get()
        is_first_taken.set()
        race.write(key)
        jobs.put(("b", depth + 1))

    run_threads(process_job, "ab")


THREAD_ORDERINGS = {
    "Condition": order_by_condition,
    "follow-up job": order_by_follow_up_job,
    "join": order_by_join,
    "sibling join": order_by_sibling_join,
    "result": order_by_result,
    "wait": order_by_wait,
    "shutdown": order_by_shutdown,
    "Event": order_by_signal(threading.Event, lambda item: item.set(), lambda item: item.wait()),
    "Queue": order_by_signal(queue.Queue, lambda item: item.put(False), lambda item: item.get()),
    "Semaphore": order_by_signal(
        lambda: threading.Semaphore(0), lambda item: item.release(), lambda item: item.acquire()
    ),
    "Barrier": order_by_signal(
        lambda: threading.Barrier(2), lambda item: item.wait(), lambda item: item.wait()
    ),
}


@pytest.mark.parametrize("ordering_name", THREAD_ORDERINGS)
def test_writes_that_no_longer_wait_for_each_other_fail_under_a_lock(path, ordering_name):
    run_ordered = THREAD_ORDERINGS[ordering_name]
    with shadowcap.record(path):
        run_ordered(Race(THREAD_LOCKS["Lock"], "a"))
    with shadowcap.replay(path, profile=LONG_STALL_LIMIT):
        run_ordered(Race(THREAD_LOCKS["Lock"], "a"))
    with (
        pytest.raises(shadowcap.OutOfOrder, match="waited for in the recording"),
        shadowcap.replay(path, profile=LONG_STALL_LIMIT),
    ):
        race = Race(THREAD_LOCKS["Lock"], "b")
        if ordering_name in ("result", "wait", "shutdown"):
            with concurrent.futures.ThreadPoolExecutor(2) as pool:
                [pool.submit(race.write, key) for key in "ab"]
        else:
            run_threads(race.write, "ab")


@pytest.mark.parametrize("was_concurrent", [False, True])
def test_threads_that_are_joined_in_another_order_fail(path, was_concurrent):
    with shadowcap.record(path):
        race = Race(THREAD_LOCKS["Lock"], "a")
        run_threads(race.write, "ab") if was_concurrent else order_by_join(race)
    with pytest.raises(shadowcap.OutOfOrder), shadowcap.replay(path, profile=LONG_STALL_LIMIT):
        race = Race(THREAD_LOCKS["Lock"], "b")
        run_threads(race.write, "b")
        run_threads(race.write, "a")


async def order_by_await(race):
    await asyncio.create_task(race.write_async("a"))
    await asyncio.create_task(race.write_async("b"))


async def order_by_task_groups(race):
    for key in "ab":
        async with asyncio.TaskGroup() as group:
            group.create_task(race.write_async(key))


async def order_by_sibling_await(race):
    async def write_after(task):
        await task
        await asyncio.create_task(race.write_async("b"))

    await asyncio.create_task(write_after(asyncio.create_task(race.write_async("a"))))


async def order_by_async_event(race):
    event = asyncio.Event()

    async def write_in_order(key):
        if key == "b":
            await event.wait()
        await race.write_async(key)
        event.set()

    await asyncio.gather(*map(write_in_order, "ab"))


async def order_by_async_condition(race):
    condition = asyncio.Condition()

    async def write_in_order(key):
        if key == "b":
            async with condition:
                await condition.wait()
        await race.write_async(key)
        async with condition:
            condition.notify()

    await asyncio.gather(*map(write_in_order, "ab"))


@pytest.mark.parametrize(
    ("run_ordered", "run"),
    [
        (order_by_async_condition, asyncio.run),
        (order_by_await, asyncio.run),
        (order_by_await, uvloop.run),
        (order_by_task_groups, asyncio.run),
        (order_by_sibling_await, asyncio.run),
        (order_by_async_event, asyncio.run),
    ],
)
def test_tasks_that_no_longer_wait_for_each_other_fail_under_a_lock(path, run_ordered, run):
    async def run_unordered(race):
        await asyncio.gather(*map(race.write_async, "ab"))

    with shadowcap.record(path):
        run(run_ordered(Race(TASK_LOCKS["Lock"], "a")))
    with (
        pytest.raises(shadowcap.OutOfOrder, match="waited for in the recording"),
        shadowcap.replay(path, profile=LONG_STALL_LIMIT),
    ):
        run(run_unordered(Race(TASK_LOCKS["Lock"], "b")))


@pytest.mark.parametrize("run_in_thread", [asyncio.to_thread, anyio.to_thread.run_sync])
def test_awaited_jobs_may_race_only_if_they_were_concurrent(path, run_in_thread):
    async def run_program(first_key, is_concurrent):
        race = Race(THREAD_LOCKS["Lock"], first_key)
        jobs = (run_in_thread(race.write, key) for key in "ab")
        return await asyncio.gather(*jobs) if is_concurrent else [await job for job in jobs]

    with shadowcap.record(path):
        live = asyncio.run(run_program("a", True))
    with shadowcap.replay(path, profile=LONG_STALL_LIMIT):
        assert asyncio.run(run_program("b", True)) == live
    with shadowcap.record(path, overwrite=True):
        asyncio.run(run_program("a", False))
    with pytest.raises(shadowcap.OutOfOrder), shadowcap.replay(path, profile=LONG_STALL_LIMIT):
        asyncio.run(run_program("b", True))


def test_blocking_writes_in_awaited_tasks_keep_their_order(path):
    db = create_store()

    async def write(key):
        db.put(key)

    async def run_program(keys):
        for key in keys:
            await asyncio.create_task(write(key))

    with shadowcap.record(path):
        asyncio.run(run_program(["reserve", "charge"]))
    with pytest.raises(shadowcap.OutOfOrder), shadowcap.replay(path, profile=LONG_STALL_LIMIT):
        asyncio.run(run_program(["charge", "reserve"]))


def test_workers_on_a_queue_may_share_a_client_under_a_lock(path):
    def run_program():
        db, lock, jobs, results = create_store(), threading.Lock(), queue.Queue(), {}

        def process_jobs(name):
            for job in iter(jobs.get, None):
                with lock:
                    results[job] = db.put(job)
                    time.sleep(0.001)

        for job in [*range(30), None, None, None]:
            jobs.put(job)
        run_threads(process_jobs, "abc")
        return results

    with shadowcap.record(path):
        live = run_program()
    for _ in range(3):
        with shadowcap.replay(path, profile=LONG_STALL_LIMIT):
            assert run_program() == live


def test_a_worker_may_not_swap_the_writes_of_one_job(path):
    def run_program(steps):
        db, lock, jobs = create_store(), threading.Lock(), queue.Queue()

        def process_jobs(name):
            for job in iter(jobs.get, None):
                for step in steps:
                    with lock:
                        db.put(f"{step} {job}")

        for job in [*range(6), None, None]:
            jobs.put(job)
        run_threads(process_jobs, "ab")

    with shadowcap.record(path):
        run_program(["reserve", "charge"])
    with pytest.raises(shadowcap.OutOfOrder), shadowcap.replay(path, profile=LONG_STALL_LIMIT):
        run_program(["charge", "reserve"])


def test_a_task_that_polls_for_a_blocked_one_does_not_stall_the_replay(path):
    db = shadowcap.wrap(AsyncStore(), resource="async store")

    async def run_program(lock_order):
        lock, pending_keys = asyncio.Lock(), list(lock_order)

        async def write(key):
            while pending_keys[0] != key:
                await asyncio.sleep(0)
            async with lock:
                pending_keys.pop(0)
                return await db.put(key)

        return await asyncio.gather(*map(write, "abc"))

    with shadowcap.record(path):
        live = asyncio.run(run_program("abc"))
    with shadowcap.replay(path, profile=LONG_STALL_LIMIT):
        assert asyncio.run(run_program("cba")) == live
