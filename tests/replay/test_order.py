"""Results and timers are released in their recorded order, without the recorded waiting."""

import asyncio
import concurrent.futures
import queue
import random
import threading
import time
from concurrent.futures import FIRST_COMPLETED, as_completed, wait

import pytest
import uvloop

import shadowcap
from shadowcap import OutOfOrder, Profile
from tests.support.fakes import create_store

SHORT_STALL_LIMIT = Profile(stall_limit=0.3)


class SlowService:
    def work(self, name, seconds=None):
        time.sleep(random.random() / 100 if seconds is None else seconds)
        return name

    async def fetch(self, name, seconds=None):
        await asyncio.sleep(random.random() / 100 if seconds is None else seconds)
        return name

    async def fail_with(self, key):
        await asyncio.sleep(0.01)
        raise KeyError(key)


slow = shadowcap.wrap(SlowService(), resource="slow")


async def get_completion_order():
    return [await done for done in asyncio.as_completed([slow.fetch(index) for index in range(15)])]


async def get_limited_completion_order():
    limit = asyncio.Semaphore(3)

    async def fetch(index):
        async with limit:
            return await slow.fetch(index)

    return [await done for done in asyncio.as_completed(map(fetch, range(15)))]


async def collect_first_completed_tasks():
    pending, rounds = {asyncio.create_task(slow.fetch(index)) for index in range(15)}, []
    while pending:
        done, pending = await asyncio.wait(pending, return_when=FIRST_COMPLETED)
        rounds.append(sorted(task.result() for task in done))
    return rounds


async def race_and_cancel():
    tasks = [asyncio.create_task(slow.fetch(index, 0.005 * (1 + index // 2))) for index in range(6)]
    done, pending = await asyncio.wait(tasks, return_when=FIRST_COMPLETED)
    [task.cancel() for task in pending]
    await asyncio.wait(tasks)
    return sorted(task.result() for task in done), [task.cancelled() for task in tasks]


async def run_queue_tasks():
    jobs, done = asyncio.Queue(), []
    [jobs.put_nowait(index) for index in range(20)]

    async def run_worker(name):
        while not jobs.empty():
            done.append((name, await slow.fetch(jobs.get_nowait()), await slow.fetch("commit")))

    await asyncio.gather(*map(run_worker, "abcd"))
    return done


async def run_actor_with_timers():
    inbox, loop = asyncio.Queue(), asyncio.get_running_loop()

    async def send_results(name):
        for index in range(5):
            inbox.put_nowait(await slow.fetch(f"{name}{index}"))

    async def tick():
        for index in range(5):
            await asyncio.sleep(0.004)
            inbox.put_nowait(f"tick{index}")

    loop.call_later(0.007, inbox.put_nowait, "alarm")
    senders = asyncio.gather(send_results("a"), send_results("b"), tick())
    seen = [await inbox.get() for _ in range(16)]
    await senders
    return seen


async def run_with_timeouts():
    outcomes = []
    for seconds in 0.001, 30:
        try:
            outcomes.append(await asyncio.wait_for(slow.fetch("wait_for", seconds), 0.1))
        except TimeoutError:
            outcomes.append("cut off")
        try:
            async with asyncio.timeout(0.1):
                outcomes.append(await slow.fetch("timeout", seconds))
        except TimeoutError:
            outcomes.append("cut off")
    assert outcomes == ["wait_for", "timeout", "cut off", "cut off"]
    return outcomes


async def fail_task_group():
    tasks = []
    try:
        async with asyncio.TaskGroup() as group:
            calls = slow.fail_with("both"), slow.fetch("same turn", 0.01), slow.fetch("late", 30)
            tasks += map(group.create_task, calls)
    except* KeyError:
        pass
    return [task.cancelled() for task in tasks]


@pytest.mark.parametrize("runner", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize(
    "scenario",
    [
        get_completion_order,
        get_limited_completion_order,
        collect_first_completed_tasks,
        race_and_cancel,
        run_queue_tasks,
        run_actor_with_timers,
        run_with_timeouts,
        fail_task_group,
    ],
)
def test_async_races_resolve_as_recorded(path, scenario, runner):
    with shadowcap.record(path):
        live = runner(scenario())
    for _ in range(3):
        with shadowcap.replay(path):
            assert runner(scenario()) == live


def append_from_threads():
    done = []
    threads = [
        threading.Thread(target=lambda n=n: done.append(slow.work(n, (n * 7 % 10) / 100))) for n in range(10)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    return done


def collect_completed_futures():
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        return [
            future.result() for future in as_completed([pool.submit(slow.work, index) for index in range(15)])
        ]


def collect_first_completed_futures():
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        pending, rounds = {pool.submit(slow.work, index) for index in range(15)}, []
        while pending:
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            rounds.append(sorted(future.result() for future in done))
    return rounds


def run_queue_threads():
    jobs, done = queue.Queue(), []

    def run_worker():
        for job in iter(jobs.get, None):
            done.append((slow.work(job), slow.work("commit")))

    threads = [threading.Thread(target=run_worker) for _ in range(4)]
    [thread.start() for thread in threads]
    [jobs.put(job) for job in [*range(20), *[None] * 4]]
    [thread.join() for thread in threads]
    return sorted(done)


@pytest.mark.parametrize(
    "scenario",
    [append_from_threads, collect_completed_futures, collect_first_completed_futures, run_queue_threads],
)
def test_thread_races_resolve_as_recorded(path, scenario):
    with shadowcap.record(path):
        live = scenario()
    for _ in range(3):
        with shadowcap.replay(path):
            assert scenario() == live


def test_a_recorded_sleep_does_not_wait_and_an_unrecorded_one_does(path):
    async def scenario(back_off, heartbeat):
        beats = []

        async def beat():
            await asyncio.sleep(heartbeat)
            beats.append("beat")

        beating = heartbeat and asyncio.create_task(beat())
        await asyncio.sleep(back_off)
        await slow.fetch("retry")
        return beats, beating and not beating.done()

    with shadowcap.record(path):
        asyncio.run(scenario(0.001, 0))
    with shadowcap.replay(path) as replay:
        assert asyncio.run(scenario(3600, 3600)) == ([], True)
    assert {"timers changed", "timers not recorded"} <= set(replay.fidelity.order.counts)


def test_a_removed_sleep_does_not_block_later_calls(path):
    async def sleep_and_fetch(name, seconds):
        if seconds:
            await asyncio.sleep(seconds)
        return await slow.fetch(name)

    async def scenario(seconds):
        return await asyncio.gather(sleep_and_fetch("a", seconds), sleep_and_fetch("b", seconds))

    with shadowcap.record(path):
        asyncio.run(scenario(0.002))
    with shadowcap.replay(path, profile=Profile(stall_limit=3600)) as replay:
        assert asyncio.run(scenario(0)) == ["a", "b"]
    assert replay.fidelity.order.counts["timers not set"] == 2


def test_a_timeout_that_was_not_reached_is_not_reached_on_a_slow_replay(path):
    async def scenario(delay):
        async with asyncio.timeout(0.2):
            await asyncio.to_thread(threading.Event().wait, delay)
            return await slow.fetch("in time", 0)

    with shadowcap.record(path):
        asyncio.run(scenario(0))
    with shadowcap.replay(path):
        assert asyncio.run(scenario(0.4)) == "in time"


async def fetch_concurrently():
    return await asyncio.gather(slow.fetch("first", 0.03), slow.fetch("second", 0.001))


def test_code_that_cannot_follow_the_order_stalls_and_names_both_calls(path):
    async def fetch_sequentially():
        return [await asyncio.create_task(slow.fetch(*call)) for call in [("first", 0.03), ("second", 0.001)]]

    with shadowcap.record(path):
        asyncio.run(fetch_concurrently())
    expected = r"(?s)waiting +slow.fetch {'name': 'first'.*expected +slow.fetch {'name': 'second'"
    with (
        pytest.raises(OutOfOrder, match=expected),
        shadowcap.replay(path, profile=SHORT_STALL_LIMIT) as replay,
    ):
        asyncio.run(fetch_sequentially())
    assert replay.fidelity.order.status == "failed"


def test_a_thread_that_cannot_follow_the_order_stalls(path):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        with shadowcap.record(path):
            list(pool.map(slow.work, "ab", [0.05, 0]))
        with (
            pytest.raises(OutOfOrder, match="stall_limit"),
            shadowcap.replay(path, profile=SHORT_STALL_LIMIT),
        ):
            pool.submit(slow.work, "a", 0.05).result(timeout=30)  # after which it could still submit "b"


def test_a_call_that_nothing_cancels_any_more_does_not_hang(path):
    async def fetch_with_timeout():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow.fetch("endless", 30), 0.01)

    with shadowcap.record(path):
        asyncio.run(fetch_with_timeout())
    with (
        pytest.raises(OutOfOrder, match="nothing cancels it"),
        shadowcap.replay(path, profile=SHORT_STALL_LIMIT),
    ):
        asyncio.run(slow.fetch("endless", 30))


def test_cancelling_a_call_that_finished_is_caught(path):
    async def cancel_first_call():
        first = asyncio.create_task(slow.fetch("first", 0.03))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.gather(first, slow.fetch("second", 0.001), return_exceptions=True)

    with shadowcap.record(path):
        asyncio.run(fetch_concurrently())
    with pytest.raises(OutOfOrder, match="finished in the recording"), shadowcap.replay(path):
        asyncio.run(cancel_first_call())


def test_the_stall_limit_is_suspended_under_a_debugger(run_python):
    done = run_python("""
        import concurrent.futures, io, pdb, threading, shadowcap
        from tests.replay.test_order import SHORT_STALL_LIMIT, slow

        class SlowInput(io.StringIO):
            def readline(self):
                threading.Event().wait(1)
                return "continue\\n"

        def scenario(debug):
            with concurrent.futures.ThreadPoolExecutor() as pool:
                later = pool.submit(slow.work, "later", 0.05)
                if debug:
                    pdb.Pdb(stdin=SlowInput(), stdout=io.StringIO(), nosigint=True).set_trace()
                return slow.work("sooner", 0), later.result()

        with shadowcap.record("run.scap"):
            scenario(False)
        with shadowcap.replay("run.scap", profile=SHORT_STALL_LIMIT):
            print(scenario(True))
    """)
    assert done.stdout == "('sooner', 'later')\n"


def test_jobs_that_are_awaited_one_by_one_keep_their_order_unless_they_read(path):
    port = create_store()

    async def run_flow(method, *keys):
        for key in keys:
            await asyncio.to_thread(method, key)

    with shadowcap.record(path):
        asyncio.run(run_flow(port.put, "reserve", "charge"))
    with (
        pytest.raises(shadowcap.OutOfOrder),
        shadowcap.replay(path, profile=shadowcap.Profile(stall_limit=0.5)),
    ):
        asyncio.run(run_flow(port.put, "charge", "reserve"))
    with shadowcap.record(path, overwrite=True):
        asyncio.run(run_flow(port.get, "a", "b"))
    with shadowcap.replay(path):
        asyncio.run(run_flow(port.get, "b", "a"))


def test_a_write_that_moves_into_a_new_task_may_not_overtake(path):
    port = create_store()

    async def put(key):
        return port.put(key)

    async def put_concurrently():
        await asyncio.gather(put("charge"), put("reserve"))

    with shadowcap.record(path):
        port.put("reserve")
        port.put("charge")
    with pytest.raises(shadowcap.OutOfOrder), shadowcap.replay(path):
        asyncio.run(put_concurrently())


def test_a_wait_for_jobs_that_timed_out_times_out_again(record_and_replay):
    can_return = threading.Event()
    slow = shadowcap.wrap(lambda: can_return.wait(30), "service", name="slow")

    def run_flow():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            job = pool.submit(slow)
            done = concurrent.futures.wait([job], timeout=0.02).done
            try:
                return len(done), len(list(concurrent.futures.as_completed([job], timeout=0.02)))
            except TimeoutError as error:
                return len(done), str(error)
            finally:
                can_return.set()

    assert record_and_replay(run_flow) == (0, "1 (of 1) futures unfinished")


def test_futures_that_a_port_returns_can_be_waited_for(record_and_replay):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        send = shadowcap.wrap(
            lambda seconds: pool.submit(SlowService().work, seconds, seconds), "bus", name="send"
        )

        def run_flow():
            futures = [send(0.2), send(0.0), send(0.1)]
            done, _ = wait(futures, return_when=FIRST_COMPLETED)
            return len(done), [(futures.index(item), item.result()) for item in as_completed(futures)]

        assert len(record_and_replay(run_flow)[1]) == 3
