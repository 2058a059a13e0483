"""Hooks the sync gRPC client: its multi-callables, the call objects that they return, and their callbacks."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial, wraps
from typing import Any

import grpc
from grpc import _channel, _common
from grpc._cython import cygrpc

from shadowcap._errors import ReplayError
from shadowcap._runtime.context import current_context, get_context, suppress_recording
from shadowcap.adapters import Hook, patch
from shadowcap.adapters._grpc.messages import (
    Converter,
    ReceivedMessage,
    RpcData,
    RpcStatus,
    decode_metadata,
    encode_metadata,
    normalize_request,
    pair_response,
)
from shadowcap.adapters._grpc.rpc import Rpc, mark_call_observed, open_call_channel, resolve_endpoint
from shadowcap.adapters._http.patching import Method

__tracebackhide__ = True  # pytest shows the application's frames, not these


class _CallbackBranch:
    """The branch of a request iterator or callback. It runs on a gRPC thread, or a new one on replay."""

    def __init__(self, rpc: Rpc, name: str) -> None:
        parent = get_context()
        self._call_context = parent and parent.spawn_branch(
            name, [("call", rpc.call_number)], is_threaded=True
        )
        self._variable_context = copy_context()
        self._variable_context.run(current_context.set, self._call_context or current_context.get())

    def run(self, function: Callable[[], object]) -> object:
        return self._variable_context.run(function)

    def start_thread(self, function: Callable[[], object]) -> None:
        def run_branch() -> None:
            with suppress(ReplayError):  # raised again when the session ends
                self.run(function)
            if self._call_context is not None:
                self._call_context.engine.on_branch_end(self._call_context.branch)

        with suppress_recording(None):
            threading.Thread(target=run_branch, daemon=True).start()


class _RequestIterator(Iterator[object]):
    """Records each request as gRPC consumes it. A replay consumes the same number of requests."""

    def __init__(self, rpc: Rpc, requests: Iterator[object], serializer: Converter) -> None:
        self._rpc = rpc
        self._requests = requests
        self._serializer = serializer
        self._branch: _CallbackBranch | None = None
        self._has_started = threading.Event()

    def start_branch(self) -> None:
        """Start iterating. The RPC's start must already be recorded, because it precedes every step."""
        if self._rpc.call_number is not None:
            self._branch = _CallbackBranch(self._rpc, "request_iterator")
            if self._rpc.is_replayed:
                self._branch.start_thread(self._consume_all)
        self._has_started.set()

    def __next__(self) -> object:
        if self._branch is None:
            self._has_started.wait()
        return self._branch.run(self._consume_next) if self._branch else next(self._requests)

    def _consume_all(self) -> None:
        with suppress(Exception):  # the recorded status reflects the iterator's error
            while True:
                self._consume_next()

    def _consume_next(self) -> object:
        if not self._rpc.has_event_occurred("request wanted"):
            raise StopIteration
        try:
            request = next(self._requests)
        except StopIteration:
            self._record_step("done_writing")
            raise
        except Exception as error:
            self._record_step("abort", raised=type(error).__name__)
            raise
        self._record_step("write", request=normalize_request(request, self._serializer))
        return request

    def _record_step(self, step: str, **arguments: object) -> None:
        if not self._rpc.has_event_occurred("request taken"):
            raise StopIteration
        self._rpc.call_step(step, dict, **arguments)


def _wrap_handle_event(original: Method) -> Method:
    """Retain the bytes of the latest response, which are recorded unless it is a protobuf message."""

    @wraps(original)
    def handle_event(
        event: cygrpc.BaseEvent, state: _channel._RPCState, /, *args: object, **kwargs: object
    ) -> object:
        for operation in event.batch_operations:
            if operation.type() == cygrpc.OperationType.receive_message and operation.message() is not None:
                state._shadowcap_response = operation.message()
        return original(event, state, *args, **kwargs)

    return handle_event


def _pair_with_bytes(response: object, state: _channel._RPCState) -> ReceivedMessage | None:
    """Pair `response` with its bytes, which are missing only if the session ended before they arrived."""
    return pair_response(response, getattr(state, "_shadowcap_response", None))


def _restore_state(outcome: RpcData, state: _channel._RPCState = None) -> _channel._RPCState:
    """Set `state`, or a new `_RPCState`, to that of a call that ended with `outcome`."""
    status, state = RpcStatus.from_outcome(outcome), state or _channel._RPCState((), None, None, None, None)
    state.initial_metadata = decode_metadata(status.initial_metadata)
    state.trailing_metadata = decode_metadata(status.trailing_metadata)
    state.details, state.cancelled = status.details, status.cancelled
    # gRPC leaves it None for a call that failed locally.
    state.debug_error_string = status.debug or ("" if status.code == "OK" else None)
    if "response" in outcome and state.response is None:
        state.response = outcome["response"].value
    state.code, state.callbacks = status.status_code, None
    return state


def _get_outcome(state: _channel._RPCState) -> RpcData:
    """Return the outcome of a finished live call, or raise `RpcFailed`."""
    with state.condition:
        details, debug = (_common.decode(text) or "" for text in (state.details, state.debug_error_string))
        metadata = encode_metadata(state.initial_metadata), encode_metadata(state.trailing_metadata)
        status = RpcStatus(state.code.name, details, debug, *metadata, state.cancelled)
        return status.to_outcome(_pair_with_bytes(state.response, state))


def _wrap_blocking_accessor(method: Callable[[Rendezvous], object]) -> Callable[[Rendezvous], object]:
    def get_value(call: Rendezvous) -> object:
        call.wait_until_finished(None)
        return method(call)

    return get_value


def _wrap_timed_accessor(method: Callable[[Rendezvous], object]) -> Method:
    def get_value(call: Rendezvous, timeout: float | None = None) -> object:
        if not call.wait_until_finished(timeout):
            raise grpc.FutureTimeoutError()
        return method(call)

    return get_value


_GrpcRendezvous = _channel._MultiThreadedRendezvous


class Rendezvous(_channel._Rendezvous):  # type: ignore[misc]
    """A call's future, response stream and error. gRPC's accessors run on a state set only by recorded steps.

    Each branch records its own wait for the end of the call, so its steps do not depend on another's timing.
    """

    def __init__(self, rpc: Rpc, deadline: float | None) -> None:
        super().__init__(_channel._RPCState((), None, None, None, None), None, None, deadline)
        self.live_call: _channel._Rendezvous = None
        self._rpc = rpc
        self._notified_branches: set[object] = set()
        self._unrecorded_callbacks: list[Callable[[], object]] = []

    def __del__(self) -> None:
        """Override the base class's cancellation: the live call has its own finalizer."""

    def set_outcome(self, outcome: RpcData) -> None:
        self._notified_branches.add(_get_current_branch())
        with self._state.condition:
            _restore_state(outcome, self._state)
            callbacks, self._unrecorded_callbacks = self._unrecorded_callbacks, []
        for callback in callbacks:
            _run_callback(callback)

    def raise_if_failed(self) -> Rendezvous:
        if self.code() is not grpc.StatusCode.OK:
            raise _channel._InactiveRpcError(self._state)
        return self

    def _is_known_finished(self) -> bool:
        branch = _get_current_branch()
        return self._state.code is not None and (
            branch in self._notified_branches or branch is None or self._rpc.call_number is None
        )

    def wait_until_finished(self, timeout: float | None) -> bool:
        def call_live() -> RpcData:
            with suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
                if timeout is None:
                    self.live_call.code()
                elif timeout > 0:
                    self.live_call.exception(timeout)
            return _get_outcome(self.live_call._state) if self.live_call.done() else {}

        if not self._is_known_finished() and (outcome := self._rpc.call_step("wait", call_live)):
            self.set_outcome(outcome)
        return self._is_known_finished()

    code = _wrap_blocking_accessor(_GrpcRendezvous.code)
    details = _wrap_blocking_accessor(_GrpcRendezvous.details)
    debug_error_string = _wrap_blocking_accessor(_GrpcRendezvous.debug_error_string)
    trailing_metadata = _wrap_blocking_accessor(_GrpcRendezvous.trailing_metadata)
    result = _wrap_timed_accessor(_GrpcRendezvous.result)
    exception = _wrap_timed_accessor(_GrpcRendezvous.exception)
    traceback = _wrap_timed_accessor(_GrpcRendezvous.traceback)

    def done(self) -> bool:
        return self.wait_until_finished(0)

    def running(self) -> bool:
        return not self.wait_until_finished(0)

    is_active = running

    def cancelled(self) -> bool:
        return self.wait_until_finished(0) and bool(self._state.cancelled)

    def initial_metadata(self) -> object:
        if self._is_known_finished():
            return self._state.initial_metadata
        result = self._rpc.call_step(
            "initial_metadata", lambda: {"metadata": encode_metadata(self.live_call.initial_metadata())}
        )
        return decode_metadata(result["metadata"])

    def cancel(self) -> bool:
        if self._is_known_finished():
            return False
        outcome = self._rpc.call_step(
            "cancel", lambda: _get_outcome(self.live_call._state) if self.live_call.cancel() else {}
        )
        if outcome:
            self.set_outcome(outcome)
        return bool(outcome)

    def _next(self) -> object:
        def call_live() -> RpcData:
            try:
                return {"response": _pair_with_bytes(next(self.live_call), self.live_call._state)}
            except (StopIteration, grpc.RpcError):
                return _get_outcome(self.live_call._state)

        if not self._is_known_finished():
            result = self._rpc.call_step("read", call_live)
            if "code" not in result:
                return result["response"].value
            self.set_outcome(result)
        if self._state.code is grpc.StatusCode.OK:
            raise StopIteration
        raise self

    def add_done_callback(self, fn: Callable[[Rendezvous], object]) -> None:
        if not self.add_callback(partial(fn, self)):
            fn(self)

    def add_callback(self, callback: Callable[[], object]) -> bool:
        """Run `callback` in a separate branch, which first waits for the end of the call."""
        if self._is_known_finished():
            return False

        def run_when_finished() -> None:
            if self._rpc.has_event_occurred("end of a call"):
                self.wait_until_finished(None)
                return _run_callback(callback)
            with self._state.condition:
                if self._state.code is None:
                    return self._unrecorded_callbacks.append(callback)
            _run_callback(callback)

        callback_branch = _CallbackBranch(self._rpc, "done_callback")
        if self._rpc.is_replayed:
            callback_branch.start_thread(run_when_finished)
        else:
            with suppress_recording(None):
                self.live_call.add_done_callback(lambda _: callback_branch.run(run_when_finished))
        return True


@cache
def _create_subclass(base: type) -> type[Rendezvous]:
    """Return a `Rendezvous` subclass named like `base`, whose name appears in errors and tracebacks."""
    return type(base.__name__, (Rendezvous, base), {"__module__": base.__module__})


def _create_rendezvous(rpc: Rpc, deadline: float | None, target: object) -> Rendezvous:
    """Return an instance of the class that gRPC's callable `target` returns."""
    is_single_threaded = isinstance(target, _channel._SingleThreadedUnaryStreamMultiCallable)
    return _create_subclass(_channel._SingleThreadedRendezvous if is_single_threaded else _GrpcRendezvous)(
        rpc, deadline
    )


def _get_current_branch() -> object:
    context = get_context()
    return context and context.branch


def _run_callback(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:
        logging.getLogger("grpc._channel").exception("Exception in callback %r", callback)


class _RpcInvocation:
    """One call of a multi-callable. `original` gets `args` and `kwargs` unchanged, except for iterators."""

    def __init__(
        self, rpc: Rpc, original: Method, target: Any, args: tuple[object, ...], kwargs: RpcData
    ) -> None:
        self._rpc = rpc
        self._target = target
        self._original = partial(original, target)
        self._args, self._kwargs = list(args), kwargs
        self._blocking_result: tuple[_channel._RPCState, object] | None = None
        self._metadata = self._get_argument(2, "metadata") or ()
        if isinstance(self._metadata, Iterator):  # both gRPC and the key have to read it
            self._metadata = tuple(self._metadata)
            self._set_argument(2, "metadata", self._metadata)

    def block_on_request(self) -> tuple[_channel._RPCState, object]:
        """Return the result of `_blocking`: the final state, and the core call (None on replay)."""
        outcome = self._start_with_request(self._call_blocking)
        return self._blocking_result or (_restore_state(outcome), None)

    def block_on_stream(self) -> tuple[_channel._RPCState, object]:
        self._start_with_stream(self._rpc.allocate_call_number)
        outcome = self._rpc.call_step("wait", self._call_blocking)
        return self._blocking_result or (_restore_state(outcome), None)

    def send_request(self) -> Rendezvous:
        call = self._create_rendezvous()
        result = self._start_with_request(partial(self._begin_call, call))
        if "call" not in result:
            call.set_outcome(result)
            call.raise_if_failed()
        return call

    def send_stream(self) -> Rendezvous:
        call = self._create_rendezvous()
        self._start_with_stream(partial(self._begin_call, call))
        return call

    def _get_argument(self, index: int, name: str) -> Any:
        return self._args[index] if index < len(self._args) else self._kwargs.get(name)

    def _set_argument(self, index: int, name: str, value: object) -> None:
        if index < len(self._args):
            self._args[index] = value
        elif name in self._kwargs:
            self._kwargs[name] = value

    def _create_rendezvous(self) -> Rendezvous:
        timeout = self._get_argument(1, "timeout")
        return _create_rendezvous(self._rpc, None if timeout is None else time.time() + timeout, self._target)

    def _start_with_request(self, live: Callable[[], RpcData]) -> RpcData:
        request = normalize_request(self._get_argument(0, "request"), self._target._request_serializer)
        return self._rpc.start_call(self._metadata, {"request": request}, live)

    def _start_with_stream(self, live: Callable[[], RpcData]) -> None:
        requests = _RequestIterator(
            self._rpc, self._get_argument(0, "request_iterator"), self._target._request_serializer
        )
        self._set_argument(0, "request_iterator", requests)
        try:
            self._rpc.start_call(self._metadata, {}, live)
        finally:
            requests.start_branch()

    def _call_blocking(self) -> RpcData:
        try:
            self._blocking_result = self._original(*self._args, **self._kwargs)
        except _channel._InactiveRpcError as error:  # the request could not be serialized
            self._blocking_result = error._state, None
        return _get_outcome(self._blocking_result[0])

    def _begin_call(self, call: Rendezvous) -> RpcData:
        try:
            call.live_call = self._original(*self._args, **self._kwargs)
        except _channel._InactiveRpcError as error:  # the request could not be serialized
            return _get_outcome(error._state)
        return self._rpc.allocate_call_number()


def create_hooks() -> list[Hook]:
    unary_unary, stream_unary = _channel._UnaryUnaryMultiCallable, _channel._StreamUnaryMultiCallable
    send_request, send_stream = (
        partial(_wrap_multicallable, method)
        for method in (_RpcInvocation.send_request, _RpcInvocation.send_stream)
    )
    return [
        # `__call__` and `with_call` both use `_blocking`, and build gRPC's own call object or error from it.
        patch(unary_unary, "_blocking", partial(_wrap_multicallable, _RpcInvocation.block_on_request)),
        patch(stream_unary, "_blocking", partial(_wrap_multicallable, _RpcInvocation.block_on_stream)),
        patch(unary_unary, "future", send_request),
        patch(stream_unary, "future", send_stream),
        patch(_channel._UnaryStreamMultiCallable, "__call__", send_request),
        patch(_channel._SingleThreadedUnaryStreamMultiCallable, "__call__", send_request),
        patch(_channel._StreamStreamMultiCallable, "__call__", send_stream),
        patch(_channel, "_handle_event", _wrap_handle_event),
    ]


def _wrap_multicallable(perform: Callable[[_RpcInvocation], object], original: Method) -> Method:
    @wraps(original)
    def invoke_rpc(target: Any, /, *args: object, **kwargs: object) -> object:
        endpoint, name = resolve_endpoint(target._target, target._method)
        call_channel = open_call_channel(endpoint)
        if call_channel is None or not call_channel.recorded:
            return mark_call_observed(original(target, *args, **kwargs))
        rpc = Rpc(call_channel, endpoint, name, target._response_deserializer)
        return perform(_RpcInvocation(rpc, original, target, args, kwargs))

    return invoke_rpc
