"""Threads, sleeps and a `cached_property` that are fork-safe, and unaffected by gevent or other patches."""

import _thread
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from importlib.machinery import BuiltinImporter
from importlib.util import module_from_spec
from typing import TYPE_CHECKING, Final

from shadowcap._foreign_guards import real_os as os
from shadowcap._journal.ring import get_monotonic_ns

# In Python 3.11, functools.cached_property shares one lock among all instances, so a child that is forked
# while another thread holds it would deadlock. This replacement takes no lock.
if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        def __init__(self, compute: Callable[[object], object]) -> None:
            self._compute = compute
            self.__doc__ = compute.__doc__

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            value = instance.__dict__[self._compute.__name__] = self._compute(instance)
            return value


if TYPE_CHECKING:
    unpatched_thread = _thread
else:
    # Patches modify the imported module. A second instance of it has the interpreter's original functions.
    unpatched_thread = module_from_spec(_thread.__spec__)
    BuiltinImporter.exec_module(unpatched_thread)


_running_threads: set[object] = set()  # a key for each thread from start_thread()
_fork_filters: list[object] = []  # the entry that was added to `warnings.filters`, if any


def start_thread(function: Callable[[], None]) -> None:
    """Run `function`, which must be safe across `os.fork()`, on a thread that `threading` does not list."""

    def run_thread() -> None:
        try:
            function()
        finally:
            _running_threads.discard(run_thread)

    _running_threads.add(run_thread)
    try:
        unpatched_thread.start_new_thread(run_thread, ())
    except RuntimeError:
        _running_threads.discard(run_thread)
        raise


def _filter_fork_warning() -> None:
    """Suppress Python's warning about `fork()` with threads if every other thread is from start_thread().

    Some versions warn after the parent's fork handlers have run, so the filter stays until the next fork.
    """
    with suppress(ValueError, IndexError):
        warnings.filters.remove(_fork_filters.pop())  # type: ignore[attr-defined]
    with suppress(FileNotFoundError, PermissionError):
        if _running_threads and len(os.listdir("/proc/self/task")) <= len(_running_threads) + 1:
            message = rf"This process \(pid={os.getpid()}\) is multi-threaded, use of fork"
            warnings.filterwarnings("ignore", message, DeprecationWarning)
            _fork_filters.append(warnings.filters[0])


os.register_at_fork(after_in_child=_running_threads.clear)
if sys.version_info >= (3, 12):
    os.register_at_fork(before=_filter_fork_warning)


def sleep_unpatched(seconds: float) -> None:
    """Sleep for `seconds` without calling `time.sleep`, which may be patched."""
    lock = unpatched_thread.allocate_lock()
    lock.acquire()
    lock.acquire(timeout=seconds)


ThreadContext = Callable[[], AbstractContextManager[object]]
_POLL_INTERVAL_SECONDS: Final = 0.001
_SLEEP_TO_WORK_RATIO: Final = 3
_MAX_YIELD_SECONDS: Final = 0.05


def wait_until(condition: Callable[[], object], deadline: int) -> bool:
    """Poll `condition` until it is true. Return False if `deadline` (monotonic nanoseconds) passes first."""
    while not condition():
        if get_monotonic_ns() >= deadline:
            return False
        sleep_unpatched(_POLL_INTERVAL_SECONDS)
    return True


def compute_deadline(seconds: float) -> int:
    """Return the monotonic time, in nanoseconds, that is `seconds` from now."""
    return get_monotonic_ns() + int(seconds * 1e9)


def start_thread_in_context(function: Callable[[], None], context: ThreadContext) -> None:
    def run_in_context() -> None:
        with context():
            function()

    start_thread(run_in_context)


class WorkerThread:
    """Runs `job` repeatedly on a background thread. `job` returns the delay in seconds until its next run."""

    def __init__(self, job: Callable[[], float]) -> None:
        self.is_stopping = False
        self._job = job
        self._is_running = False
        self._work_start_ns = get_monotonic_ns()
        self._wakeup_lock = unpatched_thread.allocate_lock()
        self._wakeup_lock.acquire()

    def start(self, context: ThreadContext) -> None:
        self._is_running = True
        try:
            start_thread_in_context(self._run_loop, context)
        except RuntimeError:
            self._is_running = False
            raise

    def wake(self) -> None:
        with suppress(RuntimeError):  # a wakeup is already pending
            self._wakeup_lock.release()

    def stop(self, deadline: int) -> None:
        """Run the job one last time, and wait for the thread to exit until `deadline`."""
        self.is_stopping = True
        self.wake()
        wait_until(lambda: not self._is_running, deadline)

    def yield_gil(self) -> None:
        """Sleep in proportion to the time worked, so that the application holds the GIL most of the time."""
        if not self.is_stopping:
            work_seconds = (get_monotonic_ns() - self._work_start_ns) / 1e9
            sleep_unpatched(min(work_seconds * _SLEEP_TO_WORK_RATIO, _MAX_YIELD_SECONDS))
        self._work_start_ns = get_monotonic_ns()

    def _run_loop(self) -> None:
        try:
            while not self.is_stopping:
                self._work_start_ns = get_monotonic_ns()
                self._wakeup_lock.acquire(timeout=self._job())
            self._job()
        finally:
            self._is_running = False
