"""Observes joins, futures, events, conditions, queues and semaphores. See `_runtime.synchronization`."""

import asyncio
import inspect
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial, wraps
from typing import Any

from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._runtime.branches import BranchSignal, PrimitiveState, job_branch_paths
from shadowcap._runtime.call_site import is_application_frame
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.engine import Function
from shadowcap._runtime.patching import Hook, patch
from shadowcap._runtime.synchronization import get_primitive_state, peek_context, receive_signals

Observer = Callable[[CallContext, Any, Any], None]
"""Takes the caller's context, the object whose method was called, and the queue item, if any."""


@cache
def create_hooks() -> list[Hook]:
    def patch_methods(observe: Function, observer: Observer, owner: type, *names: str) -> list[Hook]:
        if owner.__module__.startswith("gevent."):  # monkey patching has put an immutable C type there
            return []
        return [patch(owner, name, partial(observe, observer)) for name in names]

    patch_before, patch_after = (
        partial(patch_methods, _observe_before),
        partial(patch_methods, _observe_after),
    )
    return [
        *patch_after(_on_wait, threading.Thread, "join"),
        *patch_before(_on_signal, threading.Event, "set"),
        *patch_after(_on_wait, threading.Event, "wait"),
        patch(
            threading.Barrier,
            "wait",
            lambda wait: _observe_before(_on_signal, _observe_after(_on_wait, wait)),
        ),
        *patch_before(_on_notify, threading.Condition, "notify", "notify_all"),
        *patch_after(_on_condition_wait, threading.Condition, "wait", "wait_for"),
        *patch_before(_on_signal, Future, "set_result", "set_exception"),
        patch(Future, "result", _observe_result),
        patch(Future, "exception", _observe_result),
        *patch_after(_on_acquire, threading.Semaphore, "acquire", "__enter__"),
        *patch_before(_on_release, threading.Semaphore, "release"),
        *patch_before(_on_release, threading.BoundedSemaphore, "release"),
        *patch_after(_on_acquire, queue.Queue, "get"),
        *patch_before(_on_release, queue.Queue, "put"),
        *patch_before(
            lambda context, self, _: _on_signal(context, self.all_tasks_done), queue.Queue, "task_done"
        ),
        *patch_after(lambda context, self, _: _on_wait(context, self.all_tasks_done), queue.Queue, "join"),
        *patch_before(_on_signal, asyncio.Event, "set"),
        *patch_after(_on_wait, asyncio.Event, "wait"),
        *patch_before(_on_notify, asyncio.Condition, "notify", "notify_all"),
        *patch_after(_on_condition_wait, asyncio.Condition, "wait", "wait_for"),
        *patch_after(_on_acquire, asyncio.Semaphore, "acquire"),
        *patch_before(_on_release, asyncio.Semaphore, "release"),
        *patch_after(_on_acquire, asyncio.Queue, "get_nowait"),
        *patch_before(_on_release, asyncio.Queue, "put_nowait"),
        *patch_before(
            lambda context, self, _: _on_signal(context, self._finished), asyncio.Queue, "task_done"
        ),
        patch(asyncio.futures, "_copy_future_state", _observe_executor_result),
    ]


def _observe_before(observer: Observer, original: Function) -> Function:
    @wraps(original)
    def observe_and_call(self: object, /, *args: object, **kwargs: object) -> object:
        if (context := peek_context()) is not None:
            observer(context, self, args[0] if args else kwargs.get("item"))
        return original(self, *args, **kwargs)

    return observe_and_call


def _observe_after(observer: Observer, original: Function) -> Function:
    def observe_result(self: object, result: object) -> object:
        is_timeout = result is False and not _is_queue(self)
        if not is_timeout and (context := peek_context()) is not None:
            observer(context, self, result)
        return result

    def call_and_observe(self: object, /, *args: object, **kwargs: object) -> object:
        return observe_result(self, original(self, *args, **kwargs))

    async def await_and_observe(self: object, /, *args: object, **kwargs: object) -> object:
        return observe_result(self, await original(self, *args, **kwargs))

    return wraps(original)(
        await_and_observe if inspect.iscoroutinefunction(inspect.unwrap(original)) else call_and_observe
    )


def _observe_result(original: Function) -> Function:
    @wraps(original)
    def get_result(self: Future[object], /, *args: object, **kwargs: object) -> object:
        try:
            return original(self, *args, **kwargs)
        finally:
            if (context := peek_context()) is not None and Future.done(self):
                _on_result(context, self)
            del self  # the traceback of its exception must not keep the future alive

    return get_result


def _observe_executor_result(original: Function) -> Function:
    @wraps(original)
    def copy_future_state(source: object, destination: object) -> object:
        for context in _get_waiting_contexts(destination):
            _on_result(context, source)
        return original(source, destination)

    return copy_future_state


def _get_waiting_contexts(future: object) -> list[CallContext]:
    """Return the contexts that await an asyncio future. With none, its creator found the job finished."""
    callbacks = getattr(future, "_callbacks", None) or ()
    # asyncio adds this one for the creator, whether or not that waits.
    contexts = [
        context
        for callback, context in callbacks
        if getattr(callback, "__name__", "") != "_call_check_cancel"
    ]
    return list(filter(None, map(peek_context, contexts or [None])))


def _get_state(context: CallContext, primitive: object) -> PrimitiveState:
    return get_primitive_state(context.engine, context.branch, primitive)


def _on_signal(context: CallContext, primitive: object, item: object = None) -> None:
    _get_state(context, primitive).send_signal(context.branch)


def _on_wait(context: CallContext, primitive: object, item: object = None) -> None:
    receive_signals(context, _get_state(context, primitive).get_signals())


def _on_notify(context: CallContext, condition: object, item: object) -> None:
    if _is_called_by_application():
        _on_signal(context, condition)


def _on_condition_wait(context: CallContext, condition: object, item: object) -> None:
    if _is_called_by_application():
        _on_wait(context, condition)


def _is_called_by_application() -> bool:
    """Libraries build pools and semaphores on conditions, and those imply no order between calls."""
    frame = sys._getframe(2)
    while frame.f_globals is globals() and frame.f_back is not None:
        frame = frame.f_back
    return is_application_frame(frame)


def _is_queue(primitive: object) -> bool:
    return isinstance(primitive, (queue.Queue, asyncio.Queue))


def _on_result(context: CallContext, future: object) -> None:
    if type(future) is Future and future in job_branch_paths:
        receive_signals(
            context, [BranchSignal(context.run.number, job_branch_paths[future], get_monotonic_ns())]
        )
    else:
        _on_wait(context, future)


def _on_acquire(context: CallContext, primitive: object, item: object) -> None:
    state = _get_state(context, primitive)
    state.record_acquire(context.branch, item if _is_queue(primitive) else None)
    signals = state.get_signals()
    if signals and _is_queue(primitive):
        signals[0] = signals[0]._replace(is_item=True)
    receive_signals(context, signals)


def _on_release(context: CallContext, primitive: object, item: object) -> None:
    _get_state(context, primitive).record_release(context.branch, item if _is_queue(primitive) else None)
