"""Hooks that make each thread and executor job a child branch of the code that started it.

Which jobs `concurrent.futures.wait` and `as_completed` return depends on timing, so that is recorded like a
clock read.
"""

import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, _base, thread
from contextvars import Context
from functools import cache, partial, wraps
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from shadowcap._instrumentation.import_hook import create_import_hook
from shadowcap._instrumentation.native_patch import patch_code
from shadowcap._ports.handles import Handle
from shadowcap._ports.proxy import PortProxy, get_live_object
from shadowcap._runtime.branches import get_executor_id, job_branch_paths
from shadowcap._runtime.context import (
    CallContext,
    SuppressedContext,
    current_context,
    get_context,
    override_context,
    pending_job,
)
from shadowcap._runtime.patching import Hook, patch
from shadowcap._runtime.synchronization import record_join

FuturesByName = dict[str, Future[object]]
_TIMED_OUT = ""  # recorded instead of a job's name


_submission = threading.local()  # links a call of submit() to the work item that it creates


@cache
def create_hooks() -> list[Hook]:
    return [
        patch(threading.Thread, "start", _wrap_thread_start),
        patch(ThreadPoolExecutor, "submit", _wrap_submit),
        patch(thread._WorkItem, "__init__", _wrap_work_item_init),
        create_import_hook("anyio._backends._asyncio", _create_anyio_hooks),
        patch_code(_base.wait, _intercept_wait),
        patch_code(_base.as_completed, _intercept_as_completed),
    ]


class _ThreadJob:
    """Runs a function in a new child branch, or else in the spawner's suppressed or closed context."""

    __slots__ = ("context",)

    def __init__(self, function: object, args: object, kwargs: object) -> None:
        parent = get_context()
        self.context: CallContext | SuppressedContext | None = current_context.get()
        if parent is not None:
            self.context = parent.spawn_branch(*_describe_job(function, args, kwargs), is_threaded=True)

    def run(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        context = self.context
        branch = context.branch if isinstance(context, CallContext) and not context.engine.is_closed else None
        if branch is not None:
            branch.executor_id = get_executor_id()
        outer_context, pending_job.context = getattr(pending_job, "context", None), context
        try:
            with override_context(context):
                return function(*args, **kwargs)
        finally:
            pending_job.context = outer_context
            self.end_branch()

    async def join(self, result: Awaitable[object]) -> object:
        """Await the job's `result`, and record that the caller's later calls depend on the job."""
        try:
            return await result
        finally:
            if isinstance(self.context, CallContext):
                record_join(self.context.branch.path)

    def end_branch(self) -> None:
        if isinstance(self.context, CallContext) and not self.context.engine.is_closed:
            self.context.engine.on_branch_end(self.context.branch)


def _wrap_thread_start(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def start_thread(self: Any, /, *args: object, **kwargs: object) -> None:
        target = getattr(self, "_target", None)
        # A pool starts workers at arbitrary times and reuses them, so its jobs are the branches instead.
        is_pool_worker = target is thread._worker or type(self).__module__.startswith("anyio.")
        if is_pool_worker or current_context.get() is None or getattr(self, "_ident", 0) is not None:
            return original(self, *args, **kwargs)
        function = type(self) if target is None else target
        job = _ThreadJob(function, getattr(self, "_args", ()), getattr(self, "_kwargs", {}))
        restore_run = _override_run(self, job)
        try:
            return original(self, *args, **kwargs)
        except Exception:
            if self._ident is None:
                restore_run(self)
                job.end_branch()
            raise

    return start_thread


def _override_run(instance: threading.Thread, job: _ThreadJob) -> Callable[[threading.Thread], None]:
    """Make `instance.run` execute as `job`, and return the function that undoes that.

    Other libraries assign `run` too, before or after this. Sentry calls the `__func__` of what it finds with
    the thread, so the override is a bound method.
    """
    assigned_run = vars(instance).get("run")

    def restore_run(self: threading.Thread) -> None:
        if getattr(vars(self).get("run"), "__func__", None) is run:
            del vars(self)["run"]
            vars(self).update({} if assigned_run is None else {"run": assigned_run})

    def run(self: threading.Thread, /, *args: object, **kwargs: object) -> object:
        restore_run(self)
        return job.run(assigned_run or partial(type(self).run, self), *args, **kwargs)

    vars(instance)["run"] = MethodType(run, instance)
    return restore_run


def _wrap_submit(original: Callable[..., Future[object]]) -> Callable[..., Future[object]]:
    @wraps(original)
    def submit_job(self: ThreadPoolExecutor, /, *args: object, **kwargs: object) -> Future[object]:
        # The jobs of an InterpreterPoolExecutor are pickled, and run where there is no session.
        is_local = type(self).__module__ != "concurrent.futures.interpreter"
        _submission.call = (args[0], args[1:], kwargs) if args and is_local else None
        try:
            return original(self, *args, **kwargs)
        finally:
            _submission.call = None

    return submit_job


def _wrap_work_item_init(original: Callable[..., None]) -> Callable[..., None]:
    """Attach the job inside submit(), so that other wrappers of submit() see the caller's function."""

    @wraps(original)
    def init_work_item(item: Any, /, *args: object, **kwargs: object) -> None:
        original(item, *args, **kwargs)
        if (call := getattr(_submission, "call", None)) is None:
            return
        job = _ThreadJob(*call)
        if sys.version_info >= (3, 14):
            item.task = partial(job.run, item.task[0]), *item.task[1:]
        else:
            item.fn = partial(job.run, item.fn)
        if isinstance(job.context, CallContext):
            job_branch_paths[item.future] = job.context.branch.path

    return init_work_item


def _create_anyio_hooks(backend: ModuleType) -> list[Hook]:
    def wrap_method(original: Any) -> object:
        @wraps(original.__func__)
        def run_sync(cls: type, func: Any, args: object, *rest: Any, **options: Any) -> object:
            job = _ThreadJob(func, args, {})
            return job.join(original.__func__(cls, partial(job.run, func), args, *rest, **options))

        return classmethod(run_sync)

    def wrap_function(original: Any) -> object:
        @wraps(original)
        def run_sync(func: Callable[..., object], *args: object, **options: object) -> object:
            job = _ThreadJob(func, args, {})
            return job.join(original(partial(job.run, func), *args, **options))

        return run_sync

    if hasattr(backend, "AsyncIOBackend"):
        return [patch(backend.AsyncIOBackend, "run_sync_in_worker_thread", wrap_method)]
    return [patch(backend, "run_sync_in_worker_thread", wrap_function)]  # anyio 3


def _describe_job(function: Any, args: Any, kwargs: Any) -> tuple[str, Iterable[tuple[str, object]]]:
    """Return the name and the named arguments of the function that a job runs, without its wrappers."""
    # A thread's `_args` may be an iterator, which must not be consumed, or any value of a subclass.
    args = tuple(args) if type(args) in (tuple, list) else ()
    kwargs = dict(kwargs) if type(kwargs) is dict else {}
    while True:
        if type(function) is partial:
            function, args, kwargs = function.func, function.args + args, function.keywords | kwargs
        elif type(function) is MethodType:
            function, args = function.__func__, (function.__self__, *args)
        elif type(function) is BuiltinMethodType and type(function.__self__) is Context and args:
            function, args = args[0], args[1:]
        else:
            break
    if type(function) is not FunctionType:
        return function.__name__ if type(function) is type else type(function).__name__, [("args", args)]
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    defaults = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    cells = ((name, cell) for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True))
    captured = {name: _get_cell_contents(cell) for name, cell in cells}
    passed = dict(defaults) | dict(zip(names, args, strict=False)) | kwargs
    return function.__name__, [*passed.items(), ("args", args[len(names) :]), *captured.items()]


def _get_cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _index_futures_by_name(futures: set[Future[object]]) -> FuturesByName | None:
    """Return `futures` by branch path or handle number, or None unless all of them have one."""
    for future in futures:
        if isinstance(future, PortProxy) and isinstance(handle := future._shadowcap_, Handle):
            job_branch_paths[get_live_object(future)] = f"handle {handle.number}"
    jobs = {
        job_branch_paths[get_live_object(future)]: future
        for future in futures
        if get_live_object(future) in job_branch_paths
    }
    return jobs if len(jobs) == len(futures) > 0 else None


def _get_live_futures(futures: Iterable[Future[object]]) -> list[Future[object]]:
    """Unwrap a port's futures, since waiting uses their private state. Replayed ones are omitted."""
    return [future for future in map(get_live_object, futures) if not isinstance(future, PortProxy)]


def _get_replayed_names(jobs: FuturesByName) -> list[str]:
    return [name for name, future in jobs.items() if not _get_live_futures([future])]


def _intercept_wait(original: Any, fs: Iterable[Future[object]], *args: object, **kwargs: object) -> object:
    futures, caller = set(fs), sys._getframe(2).f_code.co_qualname
    context, jobs = get_context(), _index_futures_by_name(futures)
    if context is None or jobs is None:
        return original(futures, *args, **kwargs)
    result = original(_get_live_futures(futures), *args, **kwargs)
    finished = sorted([*(job_branch_paths[future] for future in result.done), *_get_replayed_names(jobs)])
    names = context.engine.read_source(context, "finished jobs", caller, lambda: finished)
    if not all(type(name) is str and name in jobs for name in names):
        names = finished
    done = {jobs[name] for name in names}
    if context.engine.is_replaying:  # a job that had finished in the recording may still be running
        original(_get_live_futures(done))
    return type(result)(done, futures - done)


def _intercept_as_completed(
    original: Any, fs: Iterable[Future[object]], *args: object, **kwargs: object
) -> Iterator[Any]:
    futures, caller = set(fs), sys._getframe(1).f_code.co_qualname.partition(".<locals>.<listcomp>")[0]
    jobs = _index_futures_by_name(futures)
    completions = original(futures if jobs is None else _get_live_futures(futures), *args, **kwargs)
    del futures, fs
    if jobs is None:
        yield from completions
        return
    total, finished = len(jobs), deque(_get_replayed_names(jobs))  # in order

    def get_earliest_finished() -> str:
        while not finished or finished[0] not in jobs:
            if finished:
                finished.popleft()
                continue
            try:
                finished.append(job_branch_paths[next(completions)])
            except (TimeoutError, StopIteration):
                return _TIMED_OUT
        return finished[0]

    while jobs:
        context = get_context()
        name = (
            get_earliest_finished()
            if context is None
            else context.engine.read_source(context, "finished job", caller, get_earliest_finished)
        )
        name = name if name in jobs or name == _TIMED_OUT else get_earliest_finished()
        if name == _TIMED_OUT:
            raise TimeoutError(f"{len(jobs)} (of {total}) futures unfinished")
        if context is not None and context.engine.is_replaying:
            list(original(_get_live_futures([jobs[name]])))
        yield jobs.pop(name)
