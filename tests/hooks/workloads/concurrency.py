"""Threads, executors, tasks, timers, and the functions of `random` and time-machine that have hooks."""

import asyncio
import concurrent.futures
import random
import threading
import time

import anyio
import time_machine
import uvloop

EXCEPTIONS = {
    "asyncio.base_events.BaseEventLoop.call_at": (
        "arguments",
        "the callback is wrapped to record that it fired",
    ),
    "uvloop.Loop.call_later": ("arguments", "the callback is wrapped to record that it fired"),
    "anyio.*.run_sync_in_worker_thread": ("arguments", "the function is wrapped to run as a branch"),
    "*.as_completed": ("arguments", "the iterable is wrapped to observe the order"),
    "concurrent.futures._base.wait": ("arguments", "handles among the futures are unwrapped"),
    "random.Random.*": ("arguments", "it draws indexes into the sequence, which are one record"),
}


def exercise_threads():
    results = []
    thread = threading.Thread(target=results.append, args=("thread",))
    thread.start()
    thread.join()
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(dict, self=index, fn=index, function=index) for index in range(3)]
        done, pending = concurrent.futures.wait(fs=futures, timeout=60)
        results += sorted(future.result()["self"] for future in concurrent.futures.as_completed(fs=futures))
    return results, len(done), len(pending), "run" in vars(thread)


async def use_event_loop():
    loop, fired = asyncio.get_running_loop(), asyncio.Queue()
    loop.call_at(loop.time() + 0.001, fired.put_nowait, "positional")
    loop.call_at(when=loop.time() + 0.01, callback=lambda: fired.put_nowait("call_at"))
    loop.call_later(delay=0.02, callback=lambda: fired.put_nowait("call_later"))
    tasks = [loop.create_task(coro=asyncio.sleep(0.001, index), name=f"task-{index}") for index in range(2)]
    done, _ = await asyncio.wait(tasks)
    completed = [await item for item in asyncio.as_completed([asyncio.sleep(0, "completed")])]
    in_thread = await anyio.to_thread.run_sync(int, "7")
    return sorted([await fired.get() for _ in range(3)]), len(done), completed, in_thread


def exercise_asyncio():
    return asyncio.run(use_event_loop())


def exercise_uvloop():
    return uvloop.run(use_event_loop())


def exercise_random():
    generator, items = random.Random(7), list(range(100))
    generator.shuffle(items)
    return items, generator.sample(items, 40), generator.choices(items, k=40), generator.choices(items, items)


def exercise_time_machine():
    with time_machine.travel(0, tick=False):
        return time.time()
