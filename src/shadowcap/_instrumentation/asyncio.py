"""Hooks on asyncio and uvloop that make each task a branch, and each timer an ordered event."""

import asyncio
import sys
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import Context
from functools import cache, partial, wraps
from itertools import chain
from types import CoroutineType, FrameType, ModuleType
from typing import Any

from shadowcap._instrumentation.caller_filter import get_module_name, is_infrastructure
from shadowcap._instrumentation.import_hook import create_import_hook
from shadowcap._instrumentation.native_patch import patch_code
from shadowcap._runtime.branches import describe_coroutine, get_running_loop, iteration_counter
from shadowcap._runtime.context import (
    CallContext,
    SuppressedContext,
    active_engines,
    current_context,
    get_context,
    is_orphan,
    override_context,
    pending_task_contexts,
)
from shadowcap._runtime.patching import Hook, patch

_CreateTask = Callable[..., asyncio.Task[object]]
_FutureSet = set[asyncio.Future[object]]

_ASYNC_FRAMEWORK_PACKAGES = frozenset(
    {"asyncio", "anyio", "uvloop", "async_timeout", "contextlib", "shadowcap"}
)
_TASK_WAKE_CALLBACKS = frozenset({"_set_result_unless_cancelled", "_release_waiter"})
_WAITING_SPAWNER_CODES = (
    asyncio.wait_for.__code__,
    asyncio.Runner.run.__code__,
    asyncio.BaseEventLoop.run_until_complete.__code__,
)


@cache
def create_hooks() -> list[Hook]:
    return [
        patch(asyncio.BaseEventLoop, "create_task", _wrap_create_task),
        patch(asyncio.BaseEventLoop, "call_at", partial(_wrap_set_timer, is_absolute=True)),
        patch(asyncio.BaseEventLoop, "_run_once", _wrap_run_once),
        patch(asyncio.tasks, "_wait", _wrap_wait),
        patch_code(asyncio.as_completed, _intercept_as_completed),
        create_import_hook("uvloop", _create_uvloop_hooks),
    ]


def _create_uvloop_hooks(uvloop: ModuleType) -> list[Hook]:
    return [
        patch(uvloop.Loop, "create_task", _wrap_create_task),
        patch(uvloop.Loop, "call_later", partial(_wrap_set_timer, is_absolute=False)),
    ]


def _wrap_create_task(original: _CreateTask) -> Callable[..., object]:
    @wraps(original)
    def create_task(loop: asyncio.AbstractEventLoop, /, *args: object, **options: Any) -> object:
        coro = args[0] if args else options.get("coro")
        parent = None if _is_external_accept(coro) else get_context()
        if parent is None:
            return _create_suppressed_task(original, loop, args, options)
        is_continuation = _is_spawner_waiting(sys._getframe(1))
        if is_continuation:
            child = CallContext(parent.engine, parent.branch, parent.scope_stack, is_continuation=True)
        else:
            child = parent.spawn_branch(*describe_coroutine(_unwrap_coroutine(coro)), is_threaded=False)
        with override_context(child):
            task = original(loop, *args, **options)
        if options.get("context") is not None:
            pending_task_contexts[task] = child
        if not is_continuation:
            child.branch.executor_id = weakref.ref(task)
            task.add_done_callback(lambda _: parent.engine.on_branch_end(child.branch), context=Context())
        return task

    return create_task


def _is_external_accept(coroutine: object) -> bool:
    """Return whether a server that predates the session is accepting a connection.

    Its clients may reuse a connection instead, so this task must not affect branch names.
    """
    return (
        type(coroutine) is CoroutineType
        and coroutine.__name__ == "_accept_connection2"
        and is_orphan()
        and all(engine.format_version > 1 for engine in active_engines)
    )


def _create_suppressed_task(
    original: _CreateTask, loop: asyncio.AbstractEventLoop, args: tuple[object, ...], options: dict[str, Any]
) -> object:
    """Create a task that inherits a SuppressedContext even if it is given its own Context, as by a Runner."""
    context, suppressed_context = options.get("context"), current_context.get()
    if (
        context is None
        or not isinstance(suppressed_context, SuppressedContext)
        or context.get(current_context) is suppressed_context
    ):
        return original(loop, *args, **options)
    token = context.run(current_context.set, suppressed_context)
    task = original(loop, *args, **options)
    task.add_done_callback(lambda _: current_context.reset(token), context=context)
    return task


def _is_spawner_waiting(frame: FrameType | None) -> bool:
    """Return whether the task continues its caller's branch: in asyncio.run(), or 3.11's wait_for()."""
    while frame is not None and frame.f_code.co_name.endswith("ensure_future"):
        frame = frame.f_back
    return frame is not None and frame.f_code in _WAITING_SPAWNER_CODES


def _unwrap_coroutine(coroutine: Any) -> object:
    """Return the application's coroutine, which anyio wraps in one of its own."""
    if getattr(coroutine, "__qualname__", "") == "TaskHandle._run_coro" and coroutine.cr_frame is not None:
        return getattr(coroutine.cr_frame.f_locals.get("self"), "_coro", coroutine)
    return coroutine


def _wrap_set_timer(original: Callable[..., object], *, is_absolute: bool) -> Callable[..., object]:
    @wraps(original)
    def set_timer(loop: asyncio.AbstractEventLoop, /, *args: object, **options: object) -> object:
        if type(current_value := current_context.get()) is SuppressedContext and not (
            current_value.owner and current_value.owner.is_closed
        ):
            return original(loop, *args, **options)  # a timeout inside a port
        # The parameters that were not passed by position.
        keywords = ("when" if is_absolute else "delay", "callback")[len(args) :]
        values: list[Any] = [*args, *map(options.get, keywords)]
        when, callback, *callback_args = values
        context = (
            get_context()
            if type(when) in (int, float) and callable(callback) and loop is get_running_loop()
            else None
        )
        frame = _find_calling_frame(sys._getframe(1)) if context else None
        # A web server's periodic and keep-alive timers are not part of the run.
        if context is None or (frame and is_infrastructure(get_module_name(frame))):
            return original(loop, *args, **options)
        delay = when - loop.time() if is_absolute else when
        for keyword in keywords:
            del options[keyword]

        def schedule_timer(seconds: float, function: Callable[[], None]) -> object:
            timer_argument = when if seconds is delay else seconds + (loop.time() if is_absolute else 0)
            return original(loop, timer_argument, function, **options)

        is_waker = callback_args and getattr(callback, "__name__", "") in _TASK_WAKE_CALLBACKS
        future = callback_args[0] if is_waker else None
        return context.engine.set_timer(
            context,
            _get_function_name(frame),
            delay,
            schedule_timer,
            partial(callback, *callback_args),
            future,
        )

    return set_timer


def _wrap_run_once(original: Callable[..., object]) -> Callable[..., object]:
    @wraps(original)
    def run_once(*args: object, **kwargs: object) -> object:
        iteration_counter.iteration += 1
        return original(*args, **kwargs)

    return run_once


def _wrap_wait(original: Callable[..., Awaitable[tuple[_FutureSet, _FutureSet]]]) -> Callable[..., object]:
    @wraps(original)
    async def wait_with_checkpoint(*args: object, **kwargs: object) -> object:
        done, pending = await original(*args, **kwargs)
        context = get_context() if len(done) + len(pending) > 1 else None
        if context is None:
            return done, pending
        # The set of finished tasks depends on the completion order, so this point gets a sequence number.
        await context.engine.run_checkpoint(
            context, _get_function_name(_find_calling_frame(sys._getframe(1)))
        )
        finished = {future for future in pending if future.done()}
        return done | finished, pending - finished

    return wait_with_checkpoint


def _intercept_as_completed(
    original: Callable[..., object], fs: Any, *args: object, **options: object
) -> object:
    """Start the coroutines in the given order. asyncio puts them in a set, whose order is arbitrary."""
    is_ordered = isinstance(fs, list | tuple | Iterator) and not asyncio.iscoroutine(fs)
    if is_ordered and get_running_loop() and get_context() is not None:
        fs = chain(_start_in_order(fs))  # Python 3.11 takes a bare generator for a coroutine
    return original(fs, *args, **options)


def _start_in_order(awaitables: Iterable[Awaitable[object]]) -> Iterator[asyncio.Future[object]]:
    """Create the tasks lazily, so that they start when asyncio would start them."""
    yield from map(asyncio.ensure_future, dict.fromkeys(awaitables))


def _get_function_name(frame: FrameType | None) -> str:
    return str(frame.f_code.co_qualname) if frame else "asyncio"


def _find_calling_frame(frame: FrameType | None) -> FrameType | None:
    """Return the frame that sets a timer, or None in a task that runs only asyncio's code."""
    while frame is not None:
        if frame.f_code.co_name in ("_run", "run_until_complete"):
            if frame.f_globals.get("__name__", "").startswith("asyncio."):
                break
        elif frame.f_globals.get("__name__", "").partition(".")[0] not in _ASYNC_FRAMEWORK_PACKAGES:
            return frame
        frame = frame.f_back
    return None
