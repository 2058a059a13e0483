"""Collects unhandled exceptions from a lane's threads, futures, tasks, callbacks and finalizers."""

import asyncio
import gc
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, _base
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from time import perf_counter
from typing import Any, Final, ParamSpec, TypeVar
from weakref import WeakSet

from shadowcap._instrumentation.import_hook import create_import_hook
from shadowcap._runtime.context import CallContext, SuppressedContext, current_context
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.patching import Hook, patch
from shadowcap.shadow.config import ShadowError
from shadowcap.shadow.lane_engine import PassThroughEngine

COMPLETION_TIMEOUT_SECONDS = 2.0  # for background work, after the scenario ends
_POLL_INTERVAL_SECONDS: Final = 0.002
_ADDRESS: Final = re.compile(r"0x[0-9a-f]+")
_POOL_PACKAGES: Final = ("concurrent.futures.", "multiprocessing.", "anyio.")

_P = ParamSpec("_P")
_T = TypeVar("_T")

_active_monitors: Final[list["BackgroundMonitor"]] = []


class BackgroundMonitor:
    """Tracks the background work of one lane.

    `errors` lists the unhandled exceptions, and `unfinished_work` the work that outlasted the timeout.
    """

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self.unfinished_work: list[str] = []
        self.common_errors: list[str] = []  # describes the errors that the other lane had too
        self.engine: Engine | None = None
        self.preexisting_threads: set[threading.Thread] = set()
        self.threads: WeakSet[threading.Thread] = WeakSet()
        self.futures: WeakSet[Future[object]] = WeakSet()
        self.unread_errors: dict[Future[object], BaseException] = {}
        self.pool_results: set[Any] = set()  # multiprocessing ApplyResult objects that were not read
        self.loops: set[asyncio.AbstractEventLoop] = set()

    @contextmanager
    def watch_engine(self, engine: Engine) -> Iterator[None]:
        """Track the work that code under `engine` starts within the block."""
        self.engine = engine
        self.preexisting_threads = set(threading.enumerate()) - {threading.current_thread()}
        with ExitStack() as cleanup:
            for hook in _create_hooks():
                cleanup.callback(hook.acquire().release)
            if not _active_monitors:
                # Earlier garbage is then not attributed to the lane, and collecting the lane's is fast.
                gc.freeze()
            _active_monitors.append(self)
            cleanup.callback(self._stop_watching)
            yield
            self._collect_unread_errors()

    def _stop_watching(self) -> None:
        _active_monitors.remove(self)
        if not _active_monitors:
            gc.unfreeze()

    def add_error(self, error: BaseException, location: str) -> None:
        error.add_note(f"  in {location}, where it was not handled")
        self.errors.append(error)

    def wait_for_work(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Wait for background work, since it may still fail. `loop` is the lane's event loop, if any."""
        # A journal has no calls for a task that was cancelled when its lane was recorded.
        runs_loop = loop is not None and isinstance(self.engine, PassThroughEngine)
        deadline = perf_counter() + COMPLETION_TIMEOUT_SECONDS
        while self._list_pending_work(loop if runs_loop else None) and perf_counter() < deadline:
            if loop is not None and runs_loop:
                loop.run_until_complete(asyncio.sleep(_POLL_INTERVAL_SECONDS))
            else:
                threading.Event().wait(_POLL_INTERVAL_SECONDS)
        self.unfinished_work = self._list_pending_work(loop)

    def _list_pending_work(self, loop: asyncio.AbstractEventLoop | None) -> list[str]:
        names = [f"the thread {thread.name}" for thread in list(self.threads) if thread.is_alive()]
        names += ["an executor job" for future in list(self.futures) if not future.done()]
        names += ["a pool job" for result in list(self.pool_results) if not result.ready()]
        if loop is not None:
            coroutines = (task.get_coro() for task in asyncio.all_tasks(loop))
            names += [
                f"the task {getattr(coroutine, '__qualname__', type(coroutine).__name__)}"
                for coroutine in coroutines
            ]
            handles = (*getattr(loop, "_ready", ()), *getattr(loop, "_scheduled", ()))
            if not names and not all(handle.cancelled() for handle in handles):
                names.append("a loop callback")
        return names

    def _collect_unread_errors(self) -> None:
        # asyncio reports an exception only when its future is collected, and the model may still refer to it.
        for instance in gc.get_objects() if self.loops else ():
            if (
                issubclass(type(instance), asyncio.Future)
                and instance._log_traceback
                and instance.get_loop() in self.loops
            ):
                self.add_error(instance.exception(), "a task or a future")
        for error in list(self.unread_errors.values()):
            self.add_error(error, "a future")
        for result in list(self.pool_results):
            if result.ready() and not result._success and result._error_callback is None:
                self.add_error(result._value, "a pool job")
        gc.collect()  # runs the finalizers of objects in reference cycles


def compare_background_errors(
    baseline: BackgroundMonitor, candidate: BackgroundMonitor
) -> list[BaseException | None]:
    """Return each lane's first failure that the other lane did not have with the same type and text."""
    monitors = baseline, candidate
    counts = [Counter(map(_describe_error, monitor.errors)) for monitor in monitors]
    baseline.common_errors = candidate.common_errors = list(counts[0] & counts[1])
    errors = [
        next((error for error in monitor.errors if _describe_error(error) in own_counts - other_counts), None)
        for monitor, own_counts, other_counts in zip(monitors, counts, reversed(counts), strict=True)
    ]
    if errors[1] is None and len(candidate.unfinished_work) > len(baseline.unfinished_work):
        errors[1] = ShadowError(
            f"work was still running when the lane ended: {', '.join(candidate.unfinished_work)}"
        )
    return errors


def _describe_error(error: BaseException) -> str:
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return "; ".join([_ADDRESS.sub("0x", f"{type(error).__name__}: {error}"), *map(_describe_error, members)])


def _find_monitors() -> list[BackgroundMonitor]:
    """Return the monitors of the lanes that the running code belongs to. Code in a port belongs to none."""
    context = current_context.get()
    if isinstance(context, CallContext):
        return [monitor for monitor in _active_monitors if monitor.engine is context.engine]
    if isinstance(context, SuppressedContext):
        return []
    return [
        monitor
        for monitor in _active_monitors
        if threading.current_thread() not in monitor.preexisting_threads
    ]


def _observe_calls(observe: Callable[..., object]) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Return a wrapper factory for `patch` that passes each call's arguments to `observe` first."""

    def make_wrapper(original: Callable[_P, _T]) -> Callable[_P, _T]:
        @wraps(original)
        def observe_and_call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            observe(*args, **kwargs)
            return original(*args, **kwargs)

        return observe_and_call

    return make_wrapper


def _track_thread(thread: threading.Thread) -> None:
    target = getattr(thread, "_target", None) or type(thread)
    # A pool's workers stay alive while the pool exists, so its futures are tracked instead.
    if not str(getattr(target, "__module__", "")).startswith(_POOL_PACKAGES):
        for monitor in _find_monitors():
            monitor.threads.add(thread)


def _track_future(future: Future[object]) -> None:
    for monitor in _find_monitors():
        monitor.futures.add(future)


def _watch_pool_results(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def initialize_result(result: object, *args: object, **kwargs: object) -> None:
        original(result, *args, **kwargs)
        for monitor in _find_monitors():
            monitor.pool_results.add(result)

    return initialize_result


def _track_loop(loop: asyncio.AbstractEventLoop) -> None:
    for monitor in _find_monitors():
        monitor.loops.add(loop)


def _track_future_error(future: Future[object], exception: BaseException | None) -> None:
    for monitor in _active_monitors:
        if exception is not None and future in monitor.futures and not future.done():
            monitor.unread_errors[future] = exception


def _track_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    for monitor in _active_monitors:
        if "exception" in context and loop in monitor.loops:
            monitor.add_error(context["exception"], "a task, a future or a loop callback")


def _watch_reads(original: Callable[..., object]) -> Callable[..., object]:
    @wraps(original)
    def read_result(future: Future[object], *args: object, **kwargs: object) -> object:
        try:
            return original(future, *args, **kwargs)
        finally:
            # `concurrent.futures.wait` checks for an exception without passing it to the application.
            is_probe = original.__name__ == "exception" and sys._getframe(1).f_globals is vars(_base)
            if future.done() and not is_probe:
                for monitor in _active_monitors:
                    monitor.unread_errors.pop(future, None)

    return read_result


def _watch_pool_reads(original: Callable[..., object]) -> Callable[..., object]:
    @wraps(original)
    def read_result(result: Any, *args: object, **kwargs: object) -> object:
        try:
            return original(result, *args, **kwargs)
        finally:
            for monitor in _active_monitors if result.ready() else ():
                monitor.pool_results.discard(result)

    return read_result


def _watch_callbacks(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def add_done_callback(future: Future[object], fn: Callable[[Future[object]], object]) -> None:
        monitors = _find_monitors()

        def run_callback(finished: Future[Any]) -> None:
            try:
                fn(finished)
            except Exception as error:
                for monitor in monitors:
                    monitor.add_error(error, "a done callback")
                raise

        original(future, run_callback if monitors else fn)

    return add_done_callback


def _watch_thread_errors(original: Callable[[Any], object]) -> Callable[[Any], object]:
    def handle_thread_error(arguments: Any) -> object:
        monitors = [
            monitor for monitor in _active_monitors if arguments.thread not in monitor.preexisting_threads
        ]
        for monitor in monitors if arguments.exc_type is not SystemExit else ():
            monitor.add_error(arguments.exc_value, "a thread")
        return None if monitors else original(arguments)

    return handle_thread_error


def _watch_unraisable_errors(
    original: Callable[["sys.UnraisableHookArgs"], object],
) -> Callable[["sys.UnraisableHookArgs"], object]:
    def handle_unraisable_error(arguments: "sys.UnraisableHookArgs") -> object:
        monitors = _find_monitors()
        for monitor in monitors:
            monitor.add_error(arguments.exc_value or arguments.exc_type(), "a finalizer")
        return None if monitors else original(arguments)

    return handle_unraisable_error


def _create_loop_hooks(cls: type) -> list[Hook]:
    return [
        patch(cls, "run_forever", _observe_calls(_track_loop)),
        patch(cls, "call_exception_handler", _observe_calls(_track_loop_error)),
    ]


def _create_pool_hooks(cls: type) -> list[Hook]:
    return [
        patch(cls, "__init__", _watch_pool_results),
        patch(cls, "get", _watch_pool_reads),
        patch(cls, "successful", _watch_pool_reads),
    ]


@cache
def _create_hooks() -> list[Hook]:
    return [
        patch(threading, "excepthook", _watch_thread_errors),
        patch(sys, "unraisablehook", _watch_unraisable_errors),
        patch(threading.Thread, "start", _observe_calls(_track_thread)),
        patch(Future, "__init__", _observe_calls(_track_future)),
        patch(Future, "set_exception", _observe_calls(_track_future_error)),
        patch(Future, "result", _watch_reads),
        patch(Future, "exception", _watch_reads),
        patch(Future, "add_done_callback", _watch_callbacks),
        *_create_loop_hooks(asyncio.BaseEventLoop),
        create_import_hook("multiprocessing.pool", lambda pool: _create_pool_hooks(pool.ApplyResult)),
        create_import_hook("uvloop", lambda uvloop: _create_loop_hooks(uvloop.Loop)),
    ]
