"""Records and replays RPCs and channel state, for both the sync and the aio client.

An RPC that is complete when it returns is recorded as one call. Any other is recorded as a start call that
assigns it a number, followed by one call per step, such as `Watch.read`.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Awaitable, Callable, Iterator
from functools import lru_cache, partial, wraps
from itertools import count
from typing import Any

import grpc
from grpc import _channel, _common, _plugin_wrapping, _utilities, aio

from shadowcap._errors import LiveCallBlocked
from shadowcap._runtime.context import report_unrecorded_io, suppress_recording
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.operation import ENDPOINT_MASK
from shadowcap.adapters import Endpoint, Hook, Line, patch
from shadowcap.adapters._grpc.messages import (
    Converter,
    Metadata,
    ResponseTranslation,
    RpcData,
    RpcFailed,
    select_key_metadata,
)
from shadowcap.adapters._http.patching import Method

__tracebackhide__ = True  # pytest shows the application's frames, not these

_TARGET_SCHEME = re.compile(r"(?:dns|ipv4|ipv6|unix):(?://[^/]*)?")

_READY = grpc.ChannelConnectivity.READY
_OBSERVED_ATTRIBUTE = "_shadowcap_is_observed"
_targets_by_channel_id: dict[int, bytes] = {}  # a core channel does not support weak references


@lru_cache(1024)
def resolve_endpoint(target: bytes, method: bytes = b"/grpc/") -> tuple[Endpoint, str]:
    """Return the endpoint of the service, and the unqualified method name."""
    service, _, name = method.decode(errors="replace").lstrip("/").rpartition("/")
    address = _TARGET_SCHEME.sub("", target.decode(errors="replace"), count=1)
    if not target.startswith(b"unix"):
        address = address.lstrip("/")
        address += "" if re.search(r":\d+$", address) else ":443"
    # With hosts=, several services may share one resource.
    return Endpoint("grpc", service or "grpc", address, {"service": service}), name


def open_call_channel(endpoint: Endpoint, shared: bool = False) -> Line | None:
    """Return the channel for one call. If there is none, report unrecorded I/O as the socket guards would."""
    call_channel = endpoint.line(shared=shared)
    if call_channel is None:
        report_unrecorded_io("connection", endpoint.address)
    return call_channel


def _create_call_counter(_: Engine) -> Iterator[int]:
    return count(1)


class Rpc:
    """One RPC, whose start and steps are each recorded or replayed as a call."""

    def __init__(self, call_channel: Line, endpoint: Endpoint, name: str, deserializer: Converter) -> None:
        self._endpoint = endpoint
        self._name = name
        self._engine = call_channel.context.engine
        self._translation = ResponseTranslation(deserializer)
        self.is_replayed = call_channel.replaying
        self.call_number: int | None = None

    def _open_call_channel(self) -> Line | None:
        call_channel = open_call_channel(self._endpoint)
        if self.is_replayed and (call_channel is None or call_channel.context.engine is not self._engine):
            raise LiveCallBlocked(
                f"the {self._name} RPC was started in the replay of {self._engine.name}, which has ended"
            )
        return call_channel

    def allocate_call_number(self) -> RpcData:
        """Return the result to record for the start call, with a new call number."""
        return {"call": next(self._engine.session_state[_create_call_counter])}

    def start_call(self, metadata: Metadata, request: RpcData, live: Callable[[], RpcData]) -> RpcData:
        return self._store_call_number(
            self._dispatch_call(self._name, self._add_metadata(request, metadata), live)
        )

    async def start_call_async(
        self, metadata: Metadata, request: RpcData, live: Callable[[], Awaitable[RpcData]]
    ) -> RpcData:
        return self._store_call_number(
            await self._dispatch_call_async(self._name, self._add_metadata(request, metadata), live)
        )

    def call_step(self, name: str, live: Callable[[], RpcData], **arguments: object) -> RpcData:
        return self._dispatch_call(f"{self._name}.{name}", {"call": self.call_number} | arguments, live)

    async def call_step_async(
        self, name: str, live: Callable[[], Awaitable[RpcData]], **arguments: object
    ) -> RpcData:
        return await self._dispatch_call_async(
            f"{self._name}.{name}", {"call": self.call_number} | arguments, live
        )

    def record_step(self, name: str) -> None:
        """Record or replay a step that has no result, unless the RPC's session has ended."""
        call_channel = self._endpoint.line()
        if (
            self.call_number is not None
            and call_channel is not None
            and call_channel.context.engine is self._engine
        ):
            self.call_step(name, dict)

    def has_event_occurred(self, event: str) -> bool:
        """Record that gRPC reached `event`, or on replay return whether it did.

        That depends on timing, so it is recorded like a clock read.
        """
        call_channel = self._endpoint.line()
        if call_channel is None or call_channel.context.engine is not self._engine:
            return not self.is_replayed
        return bool(
            self._engine.read_source(call_channel.context, event, "grpc", lambda: not self.is_replayed)
        )

    def _store_call_number(self, result: RpcData) -> RpcData:
        self.call_number = result.get("call")
        return result

    def _dispatch_call(self, name: str, arguments: RpcData, live: Callable[[], RpcData]) -> RpcData:
        try:
            if (call_channel := self._open_call_channel()) is None:
                return live()
            result: RpcData = call_channel.call(
                name, self._adjust_arguments(call_channel, arguments), live, translation=self._translation
            )
        except RpcFailed as failure:
            return failure.status
        return result

    async def _dispatch_call_async(
        self, name: str, arguments: RpcData, live: Callable[[], Awaitable[RpcData]]
    ) -> RpcData:
        try:
            if (call_channel := self._open_call_channel()) is None:
                return await live()
            result: RpcData = await call_channel.call_async(
                name, self._adjust_arguments(call_channel, arguments), live, translation=self._translation
            )
        except RpcFailed as failure:
            return failure.status
        return result

    def _adjust_arguments(self, call_channel: Line, arguments: RpcData) -> RpcData:
        """Replace the call number if the RPC started in another session, where it has another meaning."""
        return (
            arguments
            if call_channel.context.engine is self._engine
            else arguments | {"call": "of an earlier session"}
        )

    def _add_metadata(self, request: RpcData, metadata: Metadata) -> RpcData:
        try:
            key_metadata = select_key_metadata(metadata, self._engine.format_version)
        except (TypeError, ValueError, AttributeError):  # gRPC raises its own error for malformed metadata
            key_metadata = {"malformed": True}
        return request | {"metadata": key_metadata} if key_metadata else request


def create_channel_hooks() -> list[Hook]:
    """Record connecting as a shared call, and guard streams that were opened before the session."""
    return [
        patch(_channel.Channel, "subscribe", _wrap_subscribe),
        patch(_utilities._ChannelReadyFuture, "result", _wrap_ready_result),
        patch(aio._channel.Channel, "channel_ready", _wrap_channel_ready),
        patch(aio._channel.Channel, "__init__", _wrap_channel_init),
        patch(aio._channel.Channel, "get_state", _wrap_get_state),
        patch(_plugin_wrapping._Plugin, "__call__", _wrap_credentials_plugin),
        patch(_channel._MultiThreadedRendezvous, "_next", _wrap_stream_method),
        patch(_channel._SingleThreadedRendezvous, "_next", _wrap_stream_method),
        patch(aio._call._StreamResponseMixin, "_read", _wrap_stream_method),
        patch(aio._call._StreamRequestMixin, "_write", _wrap_stream_method),
    ]


def mark_call_observed(call: object) -> object:
    """Mark `call` as started during the session, whether or not it is recorded."""
    if isinstance(call, _channel._Rendezvous | aio._call.Call):
        setattr(call, _OBSERVED_ATTRIBUTE, True)
    return call


def _wrap_stream_method(original: Method) -> Method:
    @wraps(original)
    def call_guarded(call: object, /, *args: object, **kwargs: object) -> object:
        if not hasattr(call, _OBSERVED_ATTRIBUTE):
            report_unrecorded_io("stream", "of gRPC, opened before the session")
        return original(call, *args, **kwargs)

    return call_guarded


def _wrap_channel_init(original: Method) -> Method:
    @wraps(original)
    def __init__(channel: _channel.Channel | aio.Channel, /, *args: object, **kwargs: object) -> None:
        original(channel, *args, **kwargs)
        _targets_by_channel_id[id(channel._channel)] = _common.encode(args[0] if args else kwargs["target"])
        weakref.finalize(channel, _targets_by_channel_id.pop, id(channel._channel), None)

    return __init__


def get_channel_target(core_channel: object) -> bytes:
    """Return the target of an aio core channel, which exposes it only in recent versions.

    A channel with an unknown target gets a unique masked address, so that it never binds by name.
    """
    return (
        getattr(core_channel, "target", None)
        or _targets_by_channel_id.get(id(core_channel))
        or f"{ENDPOINT_MASK}{id(core_channel):x}".encode()
    )


def _open_shared_call_channel(channel: _channel.Channel | aio.Channel) -> Line | None:
    while not isinstance(channel, _channel.Channel | aio.Channel) and hasattr(channel, "_channel"):
        channel = channel._channel  # unwrap an intercepted channel
    target = (
        get_channel_target(channel._channel)
        if isinstance(channel, aio.Channel)
        else getattr(channel, "_target", "")
    )
    return open_call_channel(resolve_endpoint(_common.encode(target))[0], shared=True)


def _wrap_subscribe(original: Method) -> Method:
    @wraps(original)
    def subscribe(channel: _channel.Channel, /, *args: Any, **kwargs: Any) -> None:
        if (call_channel := _open_shared_call_channel(channel)) is not None and call_channel.replaying:
            (args[0] if args else kwargs["callback"])(_READY)
        else:
            with suppress_recording(None):
                original(channel, *args, **kwargs)

    return subscribe


def _wrap_get_state(original: Method) -> Method:
    @wraps(original)
    def get_state(channel: _channel.Channel | aio.Channel, /, *args: object, **kwargs: object) -> object:
        call_channel = _open_shared_call_channel(channel)
        return (
            _READY
            if call_channel is not None and call_channel.replaying
            else original(channel, *args, **kwargs)
        )

    return get_state


def _wrap_ready_result(original: Method) -> Method:
    @wraps(original)
    def result(future: _utilities._ChannelReadyFuture, /, *args: object, **kwargs: object) -> object:
        call_channel = _open_shared_call_channel(future._channel)
        live = partial(original, future, *args, **kwargs)
        return live() if call_channel is None else call_channel.call("ready", {}, live)

    return result


def _wrap_channel_ready(original: Method) -> Method:
    @wraps(original)
    async def channel_ready(channel: _channel.Channel | aio.Channel) -> None:
        call_channel, live = _open_shared_call_channel(channel), partial(original, channel)
        await (live() if call_channel is None else call_channel.call_async("ready", {}, live))

    return channel_ready


def _wrap_credentials_plugin(original: Method) -> Method:
    """Suppress recording: the C core requests credentials on its own threads, and a replay needs none."""

    @wraps(original)
    def __call__(*args: object, **kwargs: object) -> object:
        with suppress_recording(None):
            return original(*args, **kwargs)

    return __call__
