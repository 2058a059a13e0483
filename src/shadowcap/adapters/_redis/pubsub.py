"""Patches pub/sub. Each message is one call.

The number of empty polls depends on timing, so the status of each read is recorded like a clock read. A
subscriber that is still waiting when the session ends then leaves no call incomplete.
"""

import asyncio
import threading
from collections.abc import Iterator
from functools import partial, wraps
from inspect import isawaitable
from types import ModuleType
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from shadowcap._errors import LiveCallBlocked
from shadowcap._journal.concurrency import sleep_unpatched
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._redaction.containers import decode_value, encode_nested
from shadowcap._replay.replayer import Replayer
from shadowcap._replay.scheduler import is_debugging
from shadowcap._runtime.branches import ActiveRun
from shadowcap._runtime.context import CallContext, current_context
from shadowcap._runtime.engine import Engine
from shadowcap.adapters import Hook, Line, Translation, patch
from shadowcap.adapters._redis.calls import DeferredPushes, get_server_argument
from shadowcap.adapters._redis.commands import get_text, parse_command, to_unordered
from shadowcap.adapters._redis.connections import Method, get_endpoint
from shadowcap.adapters._redis.secrets import find_secret_name

__tracebackhide__ = True  # pytest shows the application's frames, not these

_NO_MESSAGE, _MESSAGE, _INTERRUPTED, _NOT_RECORDED = "nothing", "message", "interrupted", ""
_PUSH = "push"  # a message that goes to `push_handler_func`
_POLL_INTERVAL_SECONDS, _IDLE_INTERVAL_SECONDS = 0.005, 0.25


def create_pubsub_hooks(redis: ModuleType) -> list[Hook]:
    sync, aio = redis.client.PubSub, redis.asyncio.client.PubSub
    return [
        patch(sync, "execute_command", _wrap_execute_command),
        patch(aio, "execute_command", _wrap_execute_command_async),
        patch(sync, "parse_response", _wrap_parse_response),
        patch(aio, "parse_response", _wrap_parse_response_async),
    ]


class _SubscriptionState(NamedTuple):
    """The session state of one PubSub object."""

    run: ActiveRun | None
    first_channel: str
    stall_timer: "_StallTimer"


def _create_subscription_states(_: Engine) -> WeakKeyDictionary[object, _SubscriptionState]:
    return WeakKeyDictionary()


class _Subscription(Translation):
    """One PubSub object in one run, identified by its first Redis channel."""

    def __init__(self, call_channel: Line, pubsub: Any, channels: list[object]) -> None:
        self._call_channel = call_channel
        subscriptions = call_channel.context.engine.session_state[_create_subscription_states]
        state = subscriptions.get(pubsub)
        if state is None or state.run is not call_channel.context.run:
            subscribed = [*pubsub.channels, *pubsub.patterns, *getattr(pubsub, "shard_channels", ())]
            first_channel = min(map(get_text, subscribed or channels), default="")
            state = subscriptions[pubsub] = _SubscriptionState(
                call_channel.context.run, first_channel, _StallTimer()
            )
        self._stall_timer = state.stall_timer
        self.arguments = {"subscription": state.first_channel}

    def store(self, result: object) -> object:
        if type(result) is not list or not get_text(result[0]).endswith("message"):
            return result
        redactor = self._call_channel.context.engine.redactor
        return [
            *result[:-1],
            decode_value(find_secret_name(result[-2], redactor.is_secret_name), result[-1], redactor),
        ]

    def restore(self, stored: object) -> object:
        return encode_nested(stored)

    def record_or_replay_status(self, status: str = _NOT_RECORDED) -> str:
        """Record the `status` of a read and return it. On replay, return the recorded status."""
        context = self._call_channel.context
        recorded: str = context.engine.read_source(context, "pub/sub", "redis.PubSub", lambda: status)
        return recorded

    def make_message_call(self, call: Method, live: Method) -> Any:
        return call("MESSAGE", self.arguments, live, translation=self)

    def iter_wait_intervals(
        self, status: str, block: bool = True, timeout: float | None = 0
    ) -> Iterator[float]:
        """On replay, yield the seconds to sleep while no message is recorded, until the replay stalls."""
        engine = cast(Replayer, self._call_channel.context.engine)
        while status in (_NOT_RECORDED, _INTERRUPTED) and not self.is_stalled():
            engine.scheduler.release_token()
            yield _POLL_INTERVAL_SECONDS if block or timeout is None else min(timeout, _POLL_INTERVAL_SECONDS)
            if engine.is_closed and _is_orphaned_daemon():
                return
            if engine.is_closed:
                raise LiveCallBlocked(
                    f"a subscriber was still listening when the replay of {engine.name} ended"
                )
            if status == _NOT_RECORDED and not block:
                return

    def is_stalled(self) -> bool:
        return self._stall_timer.has_expired(cast(Replayer, self._call_channel.context.engine))


class _StallTimer:
    """Measures how long a replay has made no progress while a subscriber kept polling."""

    progress, last_progress_ns, last_check_ns = -1, 0, 0

    def has_expired(self, engine: Replayer) -> bool:
        limit_ns = engine.profile.stall_limit * 1e9
        if engine.scheduler.progress != self.progress or get_monotonic_ns() - self.last_check_ns > limit_ns:
            self.progress, self.last_progress_ns = engine.scheduler.progress, get_monotonic_ns()
        self.last_check_ns = get_monotonic_ns()
        return self.last_check_ns - self.last_progress_ns > limit_ns and not is_debugging()


def _send_command(
    method_name: str, original: Method, pubsub: Any, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    call_channel, live = (
        get_endpoint(pubsub.connection_pool).line(),
        partial(original, pubsub, *args, **kwargs),
    )
    if call_channel is None or not args:
        return live()
    name, channels = parse_command(args)
    arguments = _Subscription(call_channel, pubsub, channels).arguments | {"channels": to_unordered(channels)}
    arguments |= get_server_argument(call_channel, get_endpoint(pubsub.connection_pool))
    return getattr(call_channel, method_name)(name, arguments, live)


def _wrap_execute_command(original: Method) -> Method:
    @wraps(original)
    def execute_command(pubsub: object, /, *args: object, **kwargs: object) -> object:
        return _send_command("call", original, pubsub, args, kwargs)

    return execute_command


def _wrap_execute_command_async(original: Method) -> Method:
    @wraps(original)
    async def execute_command(pubsub: object, /, *args: object, **kwargs: object) -> object:
        return await _send_command("call_async", original, pubsub, args, kwargs)

    return execute_command


def _wrap_parse_response(original: Method) -> Method:
    @wraps(original)
    def parse_response(pubsub: Any, /, *args: Any, **kwargs: Any) -> object:
        call_channel, live = (
            get_endpoint(pubsub.connection_pool).line(),
            partial(original, pubsub, *args, **kwargs),
        )
        if call_channel is None:
            return live()
        subscription = _Subscription(call_channel, pubsub, [])
        if not call_channel.replaying:
            live_read = _LiveRead(subscription if call_channel.recorded else None, DeferredPushes(pubsub))
            with call_channel.live(), live_read, live_read.pushes:
                live_read.reply = live()
            for message in live_read.get_discarded_pushes():
                with call_channel.live():
                    pubsub.push_handler_func(message)
            reply = (
                subscription.make_message_call(call_channel.call, live_read.get_reply)
                if live_read.record_status()
                else live_read.get_reply()
            )
            return pubsub.push_handler_func(reply) if live_read.is_push else reply
        if threading.current_thread().daemon:
            call_channel.context.engine.close_callbacks[pubsub] = partial(_install_idle_reader, pubsub)
        status = subscription.record_or_replay_status()
        for seconds in subscription.iter_wait_intervals(status, *args, **kwargs):
            sleep_unpatched(seconds)
        if call_channel.context.engine.is_closed:
            return None
        if status not in (_MESSAGE, _PUSH) and not subscription.is_stalled():
            return None
        reply = subscription.make_message_call(call_channel.call, live)
        return pubsub.push_handler_func(reply) if status == _PUSH and pubsub.push_handler_func else reply

    return parse_response


def _is_orphaned_daemon() -> bool:
    context = current_context.get()
    has_replay_ended = (
        isinstance(context, CallContext) and context.engine.is_replaying and context.engine.is_closed
    )
    return has_replay_ended and threading.current_thread().daemon


def _install_idle_reader(pubsub: Any) -> None:
    """Make later reads of `pubsub` return None, since a daemon thread may outlive the replay's hooks."""

    def parse_response(block: bool = True, timeout: float = 0) -> object:
        if not _is_orphaned_daemon():
            return type(pubsub).parse_response(pubsub, block, timeout)
        sleep_unpatched(
            _IDLE_INTERVAL_SECONDS if block or timeout is None else min(timeout, _IDLE_INTERVAL_SECONDS)
        )
        return None

    pubsub.parse_response = parse_response


def _wrap_parse_response_async(original: Method) -> Method:
    @wraps(original)
    async def parse_response(pubsub: Any, /, *args: Any, **kwargs: Any) -> object:
        call_channel, live = (
            get_endpoint(pubsub.connection_pool).line(),
            partial(original, pubsub, *args, **kwargs),
        )
        if call_channel is None:
            return await live()
        subscription = _Subscription(call_channel, pubsub, [])
        if not call_channel.replaying:
            live_read = _LiveRead(subscription if call_channel.recorded else None, DeferredPushes(pubsub))
            with call_channel.live(), live_read, live_read.pushes:
                live_read.reply = await live()
            for message in live_read.get_discarded_pushes():
                with call_channel.live():
                    await _handle_push_async(pubsub, message)
            reply = (
                await subscription.make_message_call(call_channel.call_async, live_read.get_reply_async)
                if live_read.record_status()
                else live_read.get_reply()
            )
            return await _handle_push_async(pubsub, reply) if live_read.is_push else reply
        status = subscription.record_or_replay_status()
        for seconds in (
            subscription.iter_wait_intervals(status, *args, **kwargs) if status != _NO_MESSAGE else [0]
        ):
            with call_channel.live():
                await asyncio.sleep(seconds)
        if status not in (_MESSAGE, _PUSH) and not subscription.is_stalled():
            return None
        reply = await subscription.make_message_call(call_channel.call_async, live)
        return (
            await _handle_push_async(pubsub, reply) if status == _PUSH and pubsub.push_handler_func else reply
        )

    return parse_response


async def _handle_push_async(pubsub: Any, message: object) -> object:
    result = pubsub.push_handler_func(message)
    return await result if isawaitable(result) else result


class _LiveRead:
    """Holds the reply or exception of one live read, which is recorded only after it has ended."""

    def __init__(self, subscription: _Subscription | None, pushes: DeferredPushes) -> None:
        self._subscription = subscription
        self.pushes = pushes
        self.reply: object = None
        self._error: BaseException | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        self._error = error
        return not isinstance(error, GeneratorExit)

    @property
    def is_push(self) -> bool:
        return any(message is self.reply for message in self.pushes.messages)

    def get_discarded_pushes(self) -> list[object]:
        """Return the pushes that redis-py did not return, such as the reply to a health check."""
        return [message for message in self.pushes.messages if message is not self.reply]

    def record_status(self) -> bool:
        """Record the read's status, and return whether its outcome must also be recorded as a call."""
        if self._subscription is None:
            return False
        if self._error is None:
            status = _NO_MESSAGE if self.reply is None else _PUSH if self.is_push else _MESSAGE
        else:
            status = _MESSAGE if isinstance(self._error, Exception) else _INTERRUPTED
        return self._subscription.record_or_replay_status(status) in (_MESSAGE, _PUSH)

    def get_reply(self) -> object:
        if self._error is not None:
            raise self._error
        return self.reply

    async def get_reply_async(self) -> object:
        return self.get_reply()
