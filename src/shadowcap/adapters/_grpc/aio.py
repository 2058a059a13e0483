"""Hooks the `grpc.aio` client. Its own call classes run unchanged, on a proxy of the core (C) call."""

from __future__ import annotations

import asyncio
import inspect
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, TypeVar

from grpc import _common
from grpc._cython import cygrpc
from grpc.aio import _call

from shadowcap._errors import ReplayError
from shadowcap._runtime.context import suppress_recording
from shadowcap.adapters import Hook, patch
from shadowcap.adapters._grpc.messages import (
    Converter,
    Metadata,
    ReceivedMessage,
    RpcData,
    RpcStatus,
    decode_metadata,
    deserialize_response,
    encode_metadata,
    normalize_request,
)
from shadowcap.adapters._grpc.rpc import (
    Rpc,
    get_channel_target,
    mark_call_observed,
    open_call_channel,
    resolve_endpoint,
)
from shadowcap.adapters._http.patching import Method

__tracebackhide__ = True  # pytest shows the application's frames, not these

T = TypeVar("T")
Observer = Callable[[], None]

_OFFLINE_CHANNEL = SimpleNamespace(call=lambda *args: None)


def create_hooks() -> list[Hook]:
    call_classes = _call.UnaryUnaryCall, _call.UnaryStreamCall, _call.StreamUnaryCall, _call.StreamStreamCall
    return [
        *(patch(call_class, "__init__", _wrap_call_init) for call_class in call_classes),
        patch(_call.Call, "__init__", _wrap_base_init),
        patch(_call.Call, "cancel", _wrap_cancel),
    ]


def _wrap_cancel(original: Method) -> Method:
    """Record only the application's cancellations. gRPC's own, as on channel close, have no fixed order."""

    @wraps(original)
    def cancel(call: _call.Call) -> object:
        caller = sys._getframe()
        while caller.f_code.co_name == "cancel" and caller.f_back:
            caller = caller.f_back
        if type(call._cython_call) is _CoreCallProxy and not caller.f_globals.get("__name__", "").startswith(
            "grpc."
        ):
            call._cython_call.rpc.record_step("cancel")
        return original(call)

    return cancel


def _wrap_call_init(original: Method) -> Method:
    names = list(inspect.signature(original).parameters)[1:]

    @wraps(original)
    def __init__(call: _call.Call, /, *args: object, **kwargs: object) -> None:
        arguments: RpcData = dict(zip(names, args, strict=False)) | kwargs
        endpoint, name = resolve_endpoint(
            get_channel_target(arguments["channel"]), _common.encode(arguments["method"])
        )
        call_channel = open_call_channel(endpoint)
        mark_call_observed(call)
        if call_channel is not None and call_channel.recorded:
            call._shadowcap_core = _CoreCallProxy(
                Rpc(call_channel, endpoint, name, arguments["response_deserializer"]), arguments
            )
            if call_channel.replaying:
                args, kwargs = (), arguments | {"channel": _OFFLINE_CHANNEL}
        original(call, *args, **kwargs)

    return __init__


def _wrap_base_init(original: Method) -> Method:
    """Replace the core call before the subclass creates the task that uses it, which may start eagerly."""

    @wraps(original)
    def __init__(call: _call.Call, /, *args: object, **kwargs: object) -> None:
        original(call, *args, **kwargs)
        if (proxy := vars(call).pop("_shadowcap_core", None)) is not None:
            proxy._live_call, call._cython_call = call._cython_call, proxy
            call._request_serializer = call._response_deserializer = None

    return __init__


class _CoreCallProxy:
    """Replaces `cygrpc._AioCall`, and handles messages where that class handles bytes.

    Its state changes only at a recorded step or a local cancellation, so it changes identically on replay.
    """

    def __init__(self, rpc: Rpc, arguments: RpcData) -> None:
        self.rpc = rpc
        self._loop, self._deadline = arguments["loop"], arguments["deadline"]
        self._serializer: Converter = arguments["request_serializer"]
        self._deserializer: Converter = arguments["response_deserializer"]
        self._live_call: cygrpc._AioCall = None
        self._tasks: list[asyncio.Task[Any]] = []
        self._callbacks: list[Observer] = []
        self._is_cancelled = False
        self._has_started, self._has_ended = asyncio.Event(), asyncio.Event()
        self._initial_metadata: Metadata | None = None
        self._status: cygrpc.AioRpcStatus = None

    def __repr__(self) -> str:
        if self._status is None:
            return "<_AioCall object>"
        code = _common.CYGRPC_STATUS_CODE_TO_STATUS_CODE[self._status.code()]
        return f"<_AioCall of RPC that terminated with {code}: {self._status.details()!r}>"

    def done(self) -> bool:
        return self._status is not None

    def is_ok(self) -> bool:
        return self.done() and self._status.code() == cygrpc.StatusCode.ok

    def cancelled(self) -> bool:
        return self.done() and self._status.code() == cygrpc.StatusCode.cancelled

    def is_locally_cancelled(self) -> bool:
        return self._is_cancelled

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.time())

    def add_done_callback(self, callback: Observer) -> None:
        if self.done():
            callback()
        else:
            self._callbacks.append(callback)

    def cancel(self, details: str) -> None:
        self._is_cancelled = self._is_cancelled or not self.done()
        if self._live_call is not None:
            self._live_call.cancel(details)
        self._set_outcome({"code": "CANCELLED", "details": details})

    def set_internal_error(self, details: str) -> None:
        if self._live_call is not None:
            self._live_call.set_internal_error(details)
        self._set_outcome({"code": "INTERNAL", "details": details})

    async def status(self) -> cygrpc.AioRpcStatus:
        await self._has_ended.wait()
        return self._status

    async def initial_metadata(self) -> object:
        async def call_live() -> RpcData:
            return {"metadata": encode_metadata(await self._live_call.initial_metadata())}

        await self._has_started.wait()
        if self._initial_metadata is None:
            result = await self.rpc.call_step_async("initial_metadata", call_live)
            self._initial_metadata = decode_metadata(result["metadata"])
        return self._initial_metadata

    async def unary_unary(self, request: object, metadata: Metadata, *context: object) -> object:
        async def call_live() -> RpcData:
            return await self._get_outcome(
                await self._live_call.unary_unary(self._serialize_request(request), metadata, *context)
            )

        return await self._await_response(
            self.rpc.start_call_async(
                metadata, {"request": normalize_request(request, self._serializer)}, call_live
            )
        )

    async def stream_unary(self, metadata: Metadata, observer: Observer, *context: object) -> object:
        async def call_live() -> RpcData:
            return await self._get_outcome(await self._tasks[0])

        await self._start_call(
            metadata, {}, lambda started: self._live_call.stream_unary(metadata, started, *context), observer
        )
        return await self._await_response(self.rpc.call_step_async("wait", call_live))

    async def initiate_unary_stream(self, request: object, metadata: Metadata, *context: object) -> None:
        async def start_live(started: Observer) -> None:
            started()
            await self._live_call.initiate_unary_stream(self._serialize_request(request), metadata, *context)

        await self._start_call(
            metadata, {"request": normalize_request(request, self._serializer)}, start_live, lambda: None
        )
        await self._open_stream()

    async def initiate_stream_stream(self, metadata: Metadata, observer: Observer, *context: object) -> None:
        await self._start_call(
            metadata,
            {},
            lambda started: self._live_call.initiate_stream_stream(metadata, started, *context),
            observer,
        )
        await self._open_stream()

    async def receive_serialized_message(self) -> object:
        async def call_live() -> RpcData:
            data = await self._live_call.receive_serialized_message()
            return {} if data is cygrpc.EOF else {"response": self._deserialize_response(data)}

        result = await self.rpc.call_step_async("read", call_live)
        return result["response"].value if result else cygrpc.EOF

    async def send_serialized_message(self, request: object) -> None:
        async def call_live() -> RpcData:
            return await self._send_unless_finished(
                partial(self._live_call.send_serialized_message, self._serialize_request(request))
            )

        if outcome := await self.rpc.call_step_async(
            "write", call_live, request=normalize_request(request, self._serializer)
        ):
            self._set_outcome(outcome)
            raise asyncio.InvalidStateError(_call._RPC_ALREADY_FINISHED_DETAILS)

    async def send_receive_close(self) -> None:
        await self.rpc.call_step_async(
            "done_writing", lambda: self._send_unless_finished(self._live_call.send_receive_close)
        )

    async def _send_unless_finished(self, send: Callable[[], Awaitable[None]]) -> RpcData:
        """Skip `send` if the core call has ended, because a write would overwrite its status."""
        if self._live_call.done():
            return await self._get_outcome(None)
        await send()
        return {}

    def _serialize_request(self, request: object) -> object:
        return _common.serialize(request, self._serializer)

    def _deserialize_response(self, data: bytes) -> ReceivedMessage:
        return _common.deserialize(
            data, partial(deserialize_response, self._deserializer)
        ) or ReceivedMessage(None, data)

    async def _start_call(
        self,
        metadata: Metadata,
        request: RpcData,
        start_live: Callable[[Observer], Awaitable[object]],
        observer: Observer,
    ) -> None:
        """Run the core call in a task, and record the start once it reports that it has started."""

        async def call_live() -> RpcData:
            started = asyncio.Event()
            self._tasks.append(asyncio.ensure_future(start_live(started.set)))
            self._tasks[0].add_done_callback(lambda _: started.set())
            await started.wait()
            if self._tasks[0].done():
                self._tasks[0].result()
            return self.rpc.allocate_call_number()

        try:
            await self._await_step(self.rpc.start_call_async(metadata, request, call_live))
        finally:
            self._has_started.set()
            observer()

    async def _open_stream(self) -> None:
        self._tasks.append(self._loop.create_task(self._watch()))
        await self._await_step(self.initial_metadata())

    async def _watch(self) -> None:
        """Record the status after the stream ends, since it may end with no reader or outlive the session.

        Journals store this coroutine's name as that of its branch, so it must not be renamed.
        """
        if self._live_call is not None:
            with suppress_recording(None):
                await self._live_call.status()
        if not self.done() and self.rpc.has_event_occurred("end of a call"):
            with suppress(ReplayError):  # raised again when the session ends
                self._set_outcome(
                    await self._await_step(self.rpc.call_step_async("wait", partial(self._get_outcome, None)))
                )

    async def _get_outcome(self, data: bytes | None) -> RpcData:
        status = await self._live_call.status()
        code = _common.CYGRPC_STATUS_CODE_TO_STATUS_CODE[status.code()].name
        metadata = (
            encode_metadata(self._live_call._initial_metadata),
            encode_metadata(status.trailing_metadata()),
        )
        rpc_status = RpcStatus(code, status.details(), status.debug_error_string(), *metadata)
        return rpc_status.to_outcome(
            self._deserialize_response(data) if code == "OK" and data is not None else None
        )

    async def _await_response(self, step: Awaitable[RpcData]) -> object:
        outcome = await self._await_step(step)
        self._set_outcome(outcome)
        return outcome["response"].value if "response" in outcome else None

    async def _await_step(self, step: Awaitable[T]) -> T:
        """Await `step`. After a `ReplayError` no status will arrive, so set one to release the waiters."""
        try:
            return await step
        except ReplayError as error:
            self._set_outcome({"code": "INTERNAL", "details": str(error)})
            raise

    def _set_outcome(self, outcome: RpcData) -> None:
        if self.done():
            return
        status = RpcStatus.from_outcome(outcome)
        trailing = decode_metadata(status.trailing_metadata)
        self._status = cygrpc.AioRpcStatus(
            status.status_code.value[0], status.details, trailing, status.debug
        )
        if self._initial_metadata is None:
            self._initial_metadata = decode_metadata(status.initial_metadata)
        self._has_started.set()
        self._has_ended.set()
        while self._callbacks:
            self._callbacks.pop(0)()
