"""Seeded concurrent programs with random delays: each replays to the same state, and no change passes."""

import asyncio
import collections
import concurrent.futures
import contextlib
import itertools
import queue
import random
import threading
import time

import pytest

import shadowcap


class Counter:
    """Its delays are not seeded, so each recording races differently."""

    def __init__(self):
        self._serial = itertools.count()

    def add(self, key):
        time.sleep(random.random() / 500)
        return self._get_result(key)

    async def add_async(self, key):
        await asyncio.sleep(random.choice([0, 0.001, random.random() / 500]))
        return self._get_result(key)

    def _get_result(self, key):
        if key == "bad":
            raise KeyError(next(self._serial))
        return next(self._serial)


def generate_steps(generator, kinds, depth, numbers):
    steps = []
    for _ in range(generator.randint(1, 4)):
        kind = generator.choice(kinds if depth else ["call", "call", "sleep"])
        if kind == "call":
            steps.append((kind, (next(numbers), generator.choice(["a", "a", "b", "bad"]))))
        elif kind == "sleep":
            steps.append((kind, generator.random() / 500))
        else:
            steps.append(
                (
                    kind,
                    [
                        generate_steps(generator, kinds, depth - 1, numbers)
                        for _ in range(generator.randint(2, 3))
                    ],
                )
            )
    return steps


class Program:
    def __init__(self, seed, kinds):
        numbers = itertools.count()
        generator = random.Random(seed)
        self.steps = [(kinds[-1], [generate_steps(generator, kinds, 2, numbers) for _ in range(3)])]
        self.counter = shadowcap.wrap(Counter(), resource="counter")
        self.changed_number = self.change = None
        self.log = []

    def keys(self, number, key):
        if number != self.changed_number:
            return [key]
        return {"argument": ["other"], "repeated": [key, key], "removed": []}[self.change]

    async def run_tasks(self, steps):
        for kind, detail in steps:
            if kind == "call":
                for key in self.keys(*detail):
                    try:
                        self.log.append((detail[0], await self.counter.add_async(key)))
                    except KeyError as error:
                        self.log.append((detail[0], repr(error)))
            elif kind == "sleep":
                await asyncio.sleep(detail)
                self.log.append((None, detail))
            elif kind == "limit":
                with contextlib.suppress(TimeoutError):
                    await self.run_with_timeout(detail[0])
            elif kind == "race":
                tasks = [asyncio.create_task(self.run_tasks(branch)) for branch in detail]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                [task.cancel() for task in tasks]
                await asyncio.wait(tasks)
            else:
                await asyncio.gather(*map(self.run_tasks, detail))

    async def run_with_timeout(self, steps):
        # timeout(0.003) sets no timer at all if a busy machine lets that long go by before it is entered.
        async with asyncio.timeout(None) as timeout:
            timer = asyncio.get_running_loop().call_later(0.003, timeout._on_timeout)
            try:
                await self.run_tasks(steps)
            finally:
                timer.cancel()

    def run_threads(self, steps):
        for kind, detail in steps:
            if kind == "call":
                for key in self.keys(*detail):
                    try:
                        self.log.append((detail[0], self.counter.add(key)))
                    except KeyError as error:
                        self.log.append((detail[0], repr(error)))
            elif kind == "sleep":
                time.sleep(detail)
            else:
                with concurrent.futures.ThreadPoolExecutor(3) as pool:
                    list(pool.map(self.run_threads, detail))

    def run_and_get_state(self, mode):
        self.log = []
        if mode == "threads":
            self.run_threads(self.steps)
            # Python may switch threads between a call's return and the append, even while recording.
            return sorted(self.log, key=lambda entry: entry[0])
        asyncio.run(self.run_tasks(self.steps))
        return self.log


STEP_KINDS = {
    "tasks": ["call", "call", "sleep", "gather"],
    "cancelling tasks": ["call", "call", "sleep", "limit", "race", "gather"],
    "threads": ["call", "call", "sleep", "pool"],
}


@pytest.mark.parametrize("mode", STEP_KINDS)
@pytest.mark.parametrize("seed", range(15))
def test_a_program_replays_to_the_same_state_and_any_change_is_caught(path, mode, seed):
    program = Program(seed, STEP_KINDS[mode])
    with shadowcap.record(path):
        live = program.run_and_get_state(mode)
    with shadowcap.replay(path):
        assert program.run_and_get_state(mode) == live
    generator = random.Random(seed)
    call_numbers = [number for number, _ in live if number is not None]
    # Next to an equal call that was cancelled, an added or removed call can yield the same calls.
    changes = ["argument"] if mode == "cancelling tasks" else ["argument", "repeated", "removed"]
    for program.change in changes if call_numbers else []:
        program.changed_number = generator.choice(call_numbers)
        with (
            pytest.raises(shadowcap.ReplayError),
            shadowcap.replay(path, profile=shadowcap.Profile(stall_limit=0.1)),
        ):
            program.run_and_get_state(mode)


class LockProgram:
    """Stages of workers, each of which writes under one lock. A stage is joined before the next starts."""

    def __init__(self, seed):
        generator, numbers = random.Random(seed), itertools.count()
        self.stages = [
            [next(numbers) for _ in range(generator.randint(2, 4))] for _ in range(generator.randint(2, 3))
        ]
        self.write_counts = [generator.randint(1, 3) for _ in range(next(numbers))]
        self.counter = shadowcap.wrap(Counter(), resource="counter")

    def run(self, mode, stages, lock_order):
        """The workers take the lock in `lock_order`, through primitives that no session records."""
        self.successors, self.results = dict(itertools.pairwise([None, *lock_order, None])), {}
        if mode == "tasks":
            asyncio.run(self.run_tasks(stages))
            return self.results
        lock = threading.Lock()
        self.start_signals = collections.defaultdict(
            queue.SimpleQueue, {item: queue.SimpleQueue() for item in lock_order}
        )
        self.start_signals[self.successors[None]].put(None)
        for stage in stages:
            with concurrent.futures.ThreadPoolExecutor(len(stage)) as pool:
                [pool.submit(self.write, worker, lock) for worker in stage]
        return self.results

    def write(self, worker, lock):
        self.start_signals[worker].get()
        with lock:
            self.start_signals[self.successors[worker]].put(None)
            self.results[worker] = [self.counter.add(worker) for _ in range(self.write_counts[worker])]

    async def run_tasks(self, stages):
        lock = asyncio.Lock()
        self.start_signals = collections.defaultdict(asyncio.Future)
        self.start_signals[self.successors[None]].set_result(None)
        for stage in stages:
            await asyncio.gather(*(self.write_async(worker, lock) for worker in stage))

    async def write_async(self, worker, lock):
        await self.start_signals[worker]
        async with lock:
            self.start_signals[self.successors[worker]].set_result(None)
            self.results[worker] = [
                await self.counter.add_async(worker) for _ in range(self.write_counts[worker])
            ]


@pytest.mark.parametrize("mode", ["threads", "tasks"])
@pytest.mark.parametrize("seed", range(8))
def test_any_lock_order_within_a_stage_passes_and_none_across_stages_does(path, mode, seed):
    program, generator = LockProgram(seed), random.Random(seed)
    profile = shadowcap.Profile(stall_limit=10)

    def shuffle_stages(stages):
        return [worker for stage in stages for worker in generator.sample(stage, len(stage))]

    with shadowcap.record(path):
        live = program.run(mode, program.stages, shuffle_stages(program.stages))
    with shadowcap.replay(path, profile=profile):
        assert program.run(mode, program.stages, shuffle_stages(program.stages)) == live

    first, second, *rest = program.stages
    crossing_order = shuffle_stages(program.stages)
    crossing_order.insert(generator.randrange(len(first)), crossing_order.pop(len(first)))
    without_join = [first + second, *rest], crossing_order
    swapped = [second, first, *rest], shuffle_stages([second, first, *rest])
    for stages, lock_order in without_join, swapped:
        with pytest.raises(shadowcap.OutOfOrder), shadowcap.replay(path, profile=profile):
            program.run(mode, stages, lock_order)
