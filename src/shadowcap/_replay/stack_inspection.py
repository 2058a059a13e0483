"""Determines from the stacks of live branches what each one is blocked on.

Locks are C objects that cannot be hooked, so this inspects frames. An unrecognized wait is `UNKNOWN`, and
only the stall timeout ends it.
"""

import asyncio
import dis
import gc
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import cached_property, lru_cache
from itertools import pairwise
from types import CodeType, CoroutineType, FrameType
from typing import Any
from weakref import ref

from shadowcap._runtime.branches import Branch, job_branch_paths
from shadowcap._runtime.call_site import walk_stack
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.synchronization import get_primitive_state

FramePositions = Mapping[int, tuple[int, int]]
"""By thread id, the innermost frame's id and instruction offset."""

_PRIMITIVE_MODULES = ("threading", "queue", "concurrent.futures.", "shadowcap._instrumentation.")
_ACQUIRE_METHODS = ("acquire", "acquire_lock", "__enter__")
_CALL_OPCODES = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_CHILD_WAIT_FUNCTIONS = ("to_thread", "run_sync_in_worker_thread", "TaskGroup.__aexit__")
_TASK_VARIABLE_BY_LOOP_RUNNER = {"BaseEventLoop.run_until_complete": "future", "Runner.run": "task"}


class WaitState(Enum):
    """What a live branch is waiting for."""

    RUNNING = auto()
    ON_SCHEDULER = auto()
    ON_LOCK = auto()  # or on a semaphore or pool that another branch has taken from
    ON_BRANCH = auto()  # only another live branch can wake it
    UNKNOWN = auto()
    ENDED = auto()


class StackSnapshot:
    """The stacks of all threads at one moment."""

    def __init__(
        self, engine: Engine, branches: Collection[Branch], previous_positions: FramePositions
    ) -> None:
        self._engine = engine
        self._branches = branches
        self._previous_positions = previous_positions
        self._frames = sys._current_frames()
        self.positions = {thread_id: (id(frame), frame.f_lasti) for thread_id, frame in self._frames.items()}

    def get_state(self, branch: Branch) -> WaitState:
        executor_id = branch.executor_id
        if executor_id is None:  # a job that has not started
            return WaitState.RUNNING if self._can_start_job else WaitState.ON_BRANCH
        if isinstance(executor_id, ref):
            task = executor_id()
            if task is None:
                return WaitState.ENDED
            return self._get_task_state(branch, task) if asyncio.isfuture(task) else WaitState.UNKNOWN
        if not isinstance(executor_id, int):
            return WaitState.UNKNOWN
        for frame in walk_stack(self._frames.get(executor_id)):
            variable = _TASK_VARIABLE_BY_LOOP_RUNNER.get(frame.f_code.co_qualname)
            if variable and isinstance(task := frame.f_locals.get(variable), asyncio.Task):
                return WaitState.RUNNING if task.done() else self._get_task_state(branch, task)
        return self._get_thread_state(branch, executor_id)

    def _get_thread_state(self, branch: Branch, thread_id: int) -> WaitState:
        if thread_id not in self._frames:
            return WaitState.ENDED
        if not self._is_stationary(thread_id):
            return WaitState.RUNNING
        locals_by_function: dict[str, Mapping[str, Any]] = {}  # of the standard library's frames
        for frame in walk_stack(self._frames[thread_id]):
            module = frame.f_globals.get("__name__", "")
            if module in _PRIMITIVE_MODULES or module.startswith(_PRIMITIVE_MODULES[2:]):
                if not module.startswith("shadowcap."):
                    locals_by_function.setdefault(frame.f_code.co_qualname, frame.f_locals)
            elif module.startswith("shadowcap.") and not locals_by_function:
                return WaitState.RUNNING
            elif locals_by_function.keys() <= {
                "Condition.__enter__"
            } and frame.f_lasti in _find_acquire_offsets(frame.f_code):
                return WaitState.ON_LOCK
            elif dis.opname[frame.f_code.co_code[frame.f_lasti]] != "CALL_FUNCTION_EX":
                break  # it is not a wrapper that forwards its arguments
        return self._get_wait_state(branch, locals_by_function)

    def _get_wait_state(
        self, branch: Branch, locals_by_function: Mapping[str, Mapping[str, Any]]
    ) -> WaitState:
        """Classify a thread that is blocked in the standard library functions in `locals_by_function`."""
        if join_locals := locals_by_function.get("Thread.join"):
            is_join = join_locals.get("timeout") is None and join_locals["self"].ident in self._executor_ids
            return WaitState.ON_BRANCH if is_join else WaitState.UNKNOWN
        wait_locals = locals_by_function.get("Condition.wait")
        if wait_locals is None:
            return WaitState.UNKNOWN
        if _is_notified(wait_locals):
            return WaitState.RUNNING
        pool_locals = locals_by_function.get("Semaphore.acquire") or locals_by_function.get("Queue.get")
        if pool_locals and self._has_holder(branch, pool_locals["self"]):
            return WaitState.ON_LOCK
        futures = [
            locals_by_function[name]["self"]
            for name in ("Future.result", "Future.exception")
            if name in locals_by_function
        ]
        futures += (
            locals_by_function.get("wait", {}).get("not_done")
            or locals_by_function.get("as_completed", {}).get("pending")
            or ()
        )
        paths = {job_branch_paths.get(future) for future in futures if not future.done()}
        is_internal = (paths and paths <= self._branch_paths) or not self._external_threads
        return WaitState.ON_BRANCH if is_internal and wait_locals["timeout"] is None else WaitState.UNKNOWN

    def _get_task_state(self, branch: Branch, task: Any) -> WaitState:
        if task.done():
            return WaitState.ENDED
        if getattr(task.get_coro(), "cr_running", False):
            thread_id = getattr(task.get_loop(), "_thread_id", None)
            return WaitState.RUNNING if thread_id is None else self._get_thread_state(branch, thread_id)
        awaited = task._fut_waiter
        if awaited is None or awaited.done():
            return WaitState.RUNNING
        futures = getattr(awaited, "_children", [awaited])
        for frame in _walk_awaits(task.get_coro()):
            name, module = frame.f_code.co_qualname, frame.f_globals.get("__name__", "")
            is_asyncio = module.startswith("asyncio.")
            if is_asyncio and name in ("Semaphore.acquire", "Queue.get"):
                is_pool = self._has_holder(branch, frame.f_locals["self"])
                return WaitState.ON_LOCK if is_pool else WaitState.UNKNOWN
            if frame.f_code.co_name == "acquire":
                return WaitState.ON_LOCK
            if name.endswith(_CHILD_WAIT_FUNCTIONS) and module.startswith(("asyncio.", "anyio.")):
                return WaitState.ON_BRANCH if branch.id in self._parent_ids else WaitState.UNKNOWN
            if is_asyncio and name == "_wait":
                futures = frame.f_locals["fs"]
            elif is_asyncio and name == "wait_for" and asyncio.isfuture(frame.f_locals["fut"]):
                futures = [frame.f_locals["fut"]]
        pending = [future for future in list(futures) if not future.done()]
        if pending and all(ref(future) in self._executor_ids for future in pending):
            return WaitState.ON_BRANCH
        if len(pending) == 1 and isinstance(pending[0], asyncio.Task):  # it may continue this branch
            state = self._get_task_state(branch, pending[0])
            return WaitState.RUNNING if state is WaitState.ENDED else state
        return WaitState.UNKNOWN

    def _is_stationary(self, thread_id: int) -> bool:
        """Return whether the thread is at the same instruction as in the previous snapshot."""
        return self._previous_positions.get(thread_id) == self.positions[thread_id]

    def _has_holder(self, branch: Branch, pool: object) -> bool:
        holders = get_primitive_state(self._engine, branch, pool).holders
        return any(holders.get(other.id) for other in self._branches if other is not branch)

    @cached_property
    def _executor_ids(self) -> set[object]:
        return {branch.executor_id for branch in self._branches}

    @cached_property
    def _branch_paths(self) -> set[str]:
        return {branch.path for branch in self._branches}

    @cached_property
    def _parent_ids(self) -> set[int]:
        return {branch.parent_id for branch in self._branches}

    @cached_property
    def _external_threads(self) -> list[tuple[threading.Thread, FrameType | None]]:
        """Each thread that is neither a live branch nor an idle pool worker, with its innermost frame."""
        threads = (
            (thread, self._frames.get(thread.ident or 0))
            for thread in threading.enumerate()
            if thread.ident not in self._executor_ids
        )
        return [(thread, frame) for thread, frame in threads if frame is None or not _is_idle_worker(frame)]

    @cached_property
    def _can_start_job(self) -> bool:
        """Whether a thread is starting, or a pool's worker is between two jobs."""
        return any(_is_about_to_run_job(thread, frame) for thread, frame in self._external_threads)


def _is_notified(variables: Mapping[str, Any]) -> bool:
    """Return whether the frame of `Condition.wait` with the local `variables` has been notified."""
    return variables.get("waiter") not in list(variables["self"]._waiters)


def _is_about_to_run_job(thread: threading.Thread, frame: FrameType | None) -> bool:
    if frame is None:  # a dummy represents a thread that C code started, and outlives it
        return not isinstance(thread, threading._DummyThread)
    frames = list(walk_stack(frame))
    # A thread's branch starts before its `run` does, so after that only a pool's worker can start one.
    has_entered_run = any(caller.f_code.co_qualname in ("Thread.run", "Timer.run") for caller in frames)
    is_background_thread = has_entered_run and not any(map(_is_pool_worker, frames))
    return not is_background_thread and _has_no_application_frame(frames)


def _is_pool_worker(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_worker" and frame.f_globals["__name__"] == "concurrent.futures.thread"


def _is_idle_worker(frame: FrameType) -> bool:
    if frame.f_code.co_qualname == "Condition.wait":
        is_anyio = any(caller.f_code.co_qualname == "WorkerThread.run" for caller in walk_stack(frame))
        return is_anyio and not _is_notified(frame.f_locals)
    return (
        _is_pool_worker(frame) and "work_item" not in frame.f_locals and frame.f_locals["work_queue"].empty()
    )


def _has_no_application_frame(frames: Iterable[FrameType]) -> bool:
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    return packages <= {
        "threading",
        "queue",
        "concurrent",
        "anyio",
        "shadowcap",
        "sentry_sdk",
        "opentelemetry",
    }


def _walk_awaits(awaitable: Any) -> Iterator[FrameType]:
    while True:
        if type(awaitable) is CoroutineType:
            frame, awaitable = awaitable.cr_frame, awaitable.cr_await
        elif type(awaitable).__name__ == "async_generator_asend":  # as in an asynccontextmanager
            generator = gc.get_referents(awaitable)[0]
            frame, awaitable = generator.ag_frame, generator.ag_await
        else:
            return
        if frame is not None:
            yield frame


@lru_cache(256)
def _find_acquire_offsets(code: CodeType) -> frozenset[int]:
    """Return the offsets of the instructions that enter a `with` block or call an `acquire` method."""
    offsets: set[int] = set()
    is_acquiring = code.co_name == "enter_context"
    for instruction, next_instruction in pairwise(dis.get_instructions(code)):
        name = instruction.opname
        if name.startswith("LOAD_") and (
            instruction.argval in _ACQUIRE_METHODS or instruction.argrepr == "__enter__"
        ):
            is_acquiring = True
        if name == "BEFORE_WITH" or (is_acquiring and name in ("PRECALL", *_CALL_OPCODES)):
            offsets.update(range(instruction.offset, next_instruction.offset))  # with its inline cache
        if name in _CALL_OPCODES and code.co_name != "enter_context":
            is_acquiring = False
    return frozenset(offsets)
