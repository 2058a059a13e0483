"""Unhandled exceptions in a lane's background work, which do not affect its frames."""

import asyncio
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from multiprocessing.pool import ThreadPool

import pytest
import uvloop

from shadowcap.shadow import ShadowVerdict, compare, run_lane, unhandled_errors

MATCH, DIVERGED = ShadowVerdict.MATCH, ShadowVerdict.DIVERGED


def submit_job(model, work):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(work)


def wait_for_job(model, work):
    with ThreadPoolExecutor(1) as executor:
        wait([executor.submit(work)], return_when=FIRST_EXCEPTION)


def submit_slow_job(model, work):
    model.executor = ThreadPoolExecutor(1)
    model.executor.submit(lambda: (threading.Event().wait(0.05), work()))


def apply_in_pool(model, work):
    with ThreadPool(1) as pool:
        pool.apply_async(work).wait()


def map_in_pool(model, work):
    with ThreadPool(1) as pool:
        pool.map_async(lambda _: work(), [1])
        pool.close()
        pool.join()


def add_done_callback(model, work):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).add_done_callback(lambda _: work())


def start_timer_thread(model, work):
    threading.Timer(0.05, work).start()


def drop_finalizer(model, work):
    cycle = type("Finalized", (), {"__del__": lambda self: work()})()
    cycle.itself = cycle


async def keep_future(model, work):
    model.future = asyncio.Future()
    try:
        model.future.set_result(work())
    except ZeroDivisionError as error:
        model.future.set_exception(error)


async def run_in_executor(model, work):
    model.future = asyncio.get_running_loop().run_in_executor(None, work)


async def start_slow_task(model, work):
    async def sleep_and_work():
        await asyncio.sleep(0.05)
        work()

    model.task = asyncio.create_task(sleep_and_work())


async def schedule_callback(model, work):
    asyncio.get_running_loop().call_later(0.05, work)


def run_own_loop(model, work, run=asyncio.run):
    run(keep_future(model, work))


def run_own_uvloop(model, work):
    run_own_loop(model, work, uvloop.run)


def create_model(start, work=None):
    class Model:
        def update(self, message):
            return start(self, work)

        def view(self, width, height):
            return "saved"

    return Model


def run_save_scenario(session):
    session.send("save")
    session.capture_frame()


def divide_by_zero():
    return 1 / 0


@pytest.mark.parametrize(
    "start",
    [
        *(submit_job, wait_for_job, submit_slow_job, add_done_callback, start_timer_thread, drop_finalizer),
        *(apply_in_pool, map_in_pool),
        *(keep_future, run_in_executor, start_slow_task, schedule_callback, run_own_loop, run_own_uvloop),
    ],
)
def test_an_unhandled_error_diverges_unless_both_lanes_have_it(config, start):
    working, failing = create_model(start, int), create_model(start, divide_by_zero)
    result = compare(config, working, run_save_scenario, failing)
    assert (result.verdict, result.baseline.error) == (DIVERGED, None)
    assert result.candidate.error.startswith("ZeroDivisionError")
    result = compare(config, failing, run_save_scenario)
    assert result.verdict is MATCH
    assert "both lanes had the background failure ZeroDivisionError" in result.candidate.anomalies[0]


def test_different_failures_diverge(config):
    first, second = create_model(submit_job, divide_by_zero), create_model(submit_job, lambda: {}["key"])
    assert compare(config, first, run_save_scenario, second).verdict is DIVERGED
    with pytest.raises(ZeroDivisionError):
        run_lane(config, first, run_save_scenario)


def test_a_failure_that_the_model_reads_is_no_divergence(config):
    def read_failure(model, work):
        with ThreadPoolExecutor(1) as executor:
            executor.submit(work).exception()

    result = compare(
        config, create_model(submit_job, int), run_save_scenario, create_model(read_failure, divide_by_zero)
    )
    assert result.verdict is MATCH


def test_a_pool_failure_that_the_model_reads_is_no_divergence(config):
    def read_failures(model, work):
        with ThreadPool(1) as pool, pytest.raises(ZeroDivisionError):
            pool.apply_async(work, error_callback=repr).wait()
            pool.apply(work)

    result = compare(
        config, create_model(submit_job, int), run_save_scenario, create_model(read_failures, divide_by_zero)
    )
    assert result.verdict is MATCH


def test_work_that_only_the_candidate_leaves_running_diverges(config, monkeypatch):
    async def start_endless_task(model, work):
        model.task = asyncio.create_task(asyncio.Event().wait())

    monkeypatch.setattr(unhandled_errors, "COMPLETION_TIMEOUT_SECONDS", 0.02)
    idle, busy = create_model(lambda *_: None), create_model(start_endless_task)
    assert (
        "still running when the lane ended: the task Event.wait"
        in compare(config, idle, run_save_scenario, busy).candidate.error
    )
    assert compare(config, busy, run_save_scenario).verdict is MATCH
