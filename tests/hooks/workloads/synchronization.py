"""Joins, futures, events, conditions, semaphores and queues, between threads and between tasks."""

import asyncio
import concurrent.futures
import queue
import threading


def exercise_thread_primitives():
    event, barrier, items = threading.Event(), threading.Barrier(2), queue.Queue()
    future, failed_future = concurrent.futures.Future(), concurrent.futures.Future()

    def produce():
        items.put("item", timeout=10)
        future.set_result("result")
        failed_future.set_exception(KeyError("key"))
        event.set()
        barrier.wait(timeout=10)

    thread = threading.Thread(target=produce)
    thread.start()
    results = [items.get(block=True), future.result(timeout=10), repr(failed_future.exception())]
    items.task_done()
    items.join()
    results.append(event.wait(timeout=10))
    barrier.wait()
    thread.join(timeout=10)
    with (condition := threading.Condition()):
        condition.notify(n=1)
        condition.notify_all()
        results += [condition.wait(0), condition.wait_for(lambda: "ready", timeout=10)]
    for semaphore in threading.Semaphore(), threading.BoundedSemaphore():
        with semaphore:
            results.append(semaphore.acquire(blocking=False))
    return results


async def exercise_task_primitives():
    event, semaphore, items = asyncio.Event(), asyncio.Semaphore(), asyncio.Queue()

    async def produce():
        async with semaphore:
            await items.put(await asyncio.to_thread(int, "7"))
        event.set()

    task = asyncio.create_task(produce())
    results = [await event.wait(), await items.get()]
    items.task_done()
    await task
    condition = asyncio.Condition()

    async def notify():
        async with condition:
            condition.notify_all()

    async with condition:
        task = asyncio.create_task(notify())
        results += [await condition.wait(), await condition.wait_for(lambda: "ready")]
    await task
    return results
