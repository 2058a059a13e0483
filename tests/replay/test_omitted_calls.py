"""A call that no branch can make is reported without waiting for the stall limit."""

import _thread
import asyncio
import concurrent.futures
import inspect
import queue
import threading

import anyio
import pytest

import shadowcap

LONG_STALL_LIMIT = shadowcap.Profile(stall_limit=10)


class Service:
    """The call with key "second" finishes last."""

    def __init__(self):
        self._has_first = threading.Event()

    def put(self, key):
        if key == "second":
            self._has_first.wait()
            threading.Event().wait(0.05)
        self._has_first.set()

    async def put_async(self, key):
        await asyncio.to_thread(self.put, key)


KEYS = ["first", "second"]


def run_in_threads(put, keys):
    threads = [threading.Thread(target=put, args=(key,)) for key in keys]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]


def run_in_pool(put, keys):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(put, keys))


def run_in_pool_with_queued_jobs(put, keys):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        concurrent.futures.wait([*(pool.submit(put, key) for key in keys), pool.submit(int)])


async def run_in_gather(put, keys):
    await asyncio.gather(*map(put, keys))


async def run_in_task_group(put, keys):
    async with asyncio.TaskGroup() as group:
        for key in keys:
            group.create_task(put(key))


async def run_in_anyio_task_group(put, keys):
    async with anyio.create_task_group() as group:
        for key in keys:
            group.start_soon(put, key)


async def run_in_wait(put, keys):
    await asyncio.wait([asyncio.create_task(put(key)) for key in keys])


@pytest.mark.parametrize("is_spawned", [True, False])
@pytest.mark.parametrize(
    "spawn",
    [
        run_in_threads,
        run_in_pool,
        run_in_pool_with_queued_jobs,
        run_in_gather,
        run_in_task_group,
        run_in_anyio_task_group,
        run_in_wait,
    ],
)
def test_an_omitted_call_is_named_without_a_stall(path, spawn, is_spawned):
    service = shadowcap.wrap(Service(), resource="service")

    def run_program(keys, omitted_key):
        def put(key):
            return key == omitted_key or service.put(key)

        async def put_async(key):
            return key == omitted_key or await service.put_async(key)

        is_async = inspect.iscoroutinefunction(spawn)
        asyncio.run(spawn(put_async, keys)) if is_async else spawn(put, keys)

    with shadowcap.record(path):
        run_program(KEYS, None)
    with (
        pytest.raises(shadowcap.UnusedCalls, match="(?s)1 recorded call was not made.*'first'"),
        shadowcap.replay(path, profile=LONG_STALL_LIMIT) as replay,
    ):
        run_program(KEYS if is_spawned else KEYS[1:], "first")
    assert "broken" not in replay.fidelity.order.counts  # which a stall would count


def test_unrelated_threads_do_not_delay_the_report_of_an_omitted_call(path):
    service, is_registered = shadowcap.wrap(Service(), resource="service"), threading.Event()
    # The first leaves a dummy Thread without a stack. The second has no application frame, like Sentry's.
    _thread.start_new_thread(lambda: (threading.current_thread(), is_registered.set()), ())
    background_thread = threading.Timer(60, int)
    background_thread.start()
    # The third has a C function as its target, like gRPC's poller, so `Thread.run` is its innermost frame.
    requests = queue.SimpleQueue()
    threading.Thread(target=requests.get, daemon=True).start()
    try:
        is_registered.wait()
        with shadowcap.record(path):
            run_in_pool_with_queued_jobs(lambda key: service.put(key), KEYS)
        with pytest.raises(shadowcap.UnusedCalls), shadowcap.replay(path, profile=LONG_STALL_LIMIT) as replay:
            run_in_pool_with_queued_jobs(lambda key: key == "first" or service.put(key), KEYS)
    finally:
        background_thread.cancel()
        requests.put(None)
    assert "broken" not in replay.fidelity.order.counts


def test_a_slow_branch_is_not_mistaken_for_one_that_omits_its_call(path):
    service = shadowcap.wrap(Service(), resource="service")

    def run_program(delay):
        timer = threading.Timer(delay, int)
        with shadowcap.bypass():
            timer.start()
        thread = threading.Thread(target=service.put, args=("second",))
        thread.start()
        timer.join()
        service.put("first")
        thread.join()

    with shadowcap.record(path):
        run_program(0)
    with shadowcap.replay(path, profile=LONG_STALL_LIMIT) as replay:
        run_program(0.4)
    assert replay.fidelity.order.status == "exact"
