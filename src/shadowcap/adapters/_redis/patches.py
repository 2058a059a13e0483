"""Patches single commands, scripts and pipelines.

A pipeline makes one call for each command while it watches keys, and one call for all queued commands.
"""

from collections.abc import Iterator
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from shadowcap._ports.proxy import PortProxy
from shadowcap._runtime.context import SuppressedContext, current_context
from shadowcap.adapters import Hook, Line, patch
from shadowcap.adapters._redis.calls import DeferredParsers, RedisBatch, RedisCommand, get_server_argument
from shadowcap.adapters._redis.commands import SHARED_COMMANDS, parse_command
from shadowcap.adapters._redis.connections import Method, get_endpoint

__tracebackhide__ = True  # pytest shows the application's frames, not these


def create_command_hooks(redis: ModuleType) -> list[Hook]:
    sync, aio, scripts = redis.client, redis.asyncio.client, redis.commands.core
    return [
        patch(sync.Redis, "execute_command", _wrap_execute_command),
        patch(aio.Redis, "execute_command", _wrap_execute_command_async),
        *(patch(package.lock, "uuid", _replace_uuid1) for package in (redis, redis.asyncio)),
        patch(scripts.Script, "__call__", partial(_wrap_script_call, "call")),
        patch(scripts.AsyncScript, "__call__", partial(_wrap_script_call, "call_async")),
    ]


def _replace_uuid1(uuid: ModuleType) -> object:
    """Before redis-py 8 a lock's token is a uuid1, which sessions do not record."""
    return SimpleNamespace(**vars(uuid) | {"uuid1": uuid.uuid4})


def _prepare_command(
    client: Any, args: tuple[object, ...], options: dict[str, object]
) -> tuple[Line, RedisCommand] | None:
    if not args or type(current_context.get()) is SuppressedContext:
        return None
    name, values = parse_command(args)
    endpoint = get_endpoint(client.connection_pool)
    if (channel := endpoint.line(shared=name in SHARED_COMMANDS)) is None:
        return None
    command = RedisCommand(channel, name, values, options, client.response_callbacks.get(args[0]))
    if name not in SHARED_COMMANDS:
        command.arguments |= get_server_argument(channel, endpoint)
    return channel, command


def _wrap_execute_command(original: Method) -> Method:
    @wraps(original)
    def execute_command(client: object, /, *args: object, **options: object) -> object:
        if (prepared := _prepare_command(client, args, options)) is None:
            return original(client, *args, **options)
        channel, command = prepared
        with DeferredParsers(channel.context.engine, client, [command.parser]):
            reply = command.send_call(channel.call, partial(original, client, *args, **options))
        return command.parse_reply(reply)

    return execute_command


def _wrap_execute_command_async(original: Method) -> Method:
    @wraps(original)
    async def execute_command(client: object, /, *args: object, **options: object) -> object:
        if (prepared := _prepare_command(client, args, options)) is None:
            return await original(client, *args, **options)
        channel, command = prepared
        with DeferredParsers(channel.context.engine, client, [command.parser]):
            reply = await command.send_call(channel.call_async, partial(original, client, *args, **options))
        return reply if command.parser is None else await command.parse_reply_async(reply)

    return execute_command


def _wrap_script_call(method_name: str, original: Method) -> Method:
    """Record a script as one call, whether or not it first had to be loaded into the server."""

    def call_script(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(("keys", "args", "client"), args, strict=False)) | kwargs
        target = script.registered_client if arguments.get("client") is None else arguments["client"]
        if isinstance(arguments.get("args"), Iterator):  # it is read twice: here and by redis-py
            args, kwargs = (), arguments | {"args": list(arguments["args"])}
            arguments = kwargs
        keys, values = (list(arguments.get(name) or ()) for name in ("keys", "args"))
        prepared = _is_unbuffered_client(target) and _prepare_command(
            target, ("EVALSHA", script.sha, len(keys), *keys, *values), {}
        )
        live = partial(original, script, *args, **kwargs)
        return prepared[1].send_call(getattr(prepared[0], method_name), live) if prepared else live()

    async def call_script_async(script: object, /, *args: object, **kwargs: object) -> object:
        return await call_script(script, *args, **kwargs)

    return wraps(original)(call_script if method_name == "call" else call_script_async)


def _is_unbuffered_client(client: Any) -> bool:
    """Return whether `client` sends commands immediately. False for a queuing pipeline, cluster or port."""
    if isinstance(client, PortProxy) or not {"connection_pool", "response_callbacks"} <= vars(client).keys():
        return False
    return not hasattr(client, "command_stack") or (client.watching and not client.explicit_transaction)


def create_pipeline_hooks(redis: ModuleType) -> list[Hook]:
    sync, aio = redis.client, redis.asyncio.client
    return [
        patch(sync.Pipeline, "immediate_execute_command", partial(_wrap_immediate_command, redis.WatchError)),
        patch(
            aio.Pipeline,
            "immediate_execute_command",
            partial(_wrap_immediate_command_async, redis.WatchError),
        ),
        patch(sync.Pipeline, "execute", _wrap_pipeline_execute),
        patch(aio.Pipeline, "execute", _wrap_pipeline_execute_async),
        patch(sync.Pipeline, "reset", _wrap_reset),
        patch(aio.Pipeline, "reset", _wrap_reset_async),
    ]


def _update_watching(pipeline: Any, args: tuple[object, ...]) -> None:
    """Set `pipeline.watching` on replay. A live pipeline has already done so."""
    if args[0] == "WATCH" or args[0] in pipeline.UNWATCH_COMMANDS:
        pipeline.watching = args[0] == "WATCH"


def _wrap_immediate_command(watch_error: type[Exception], original: Method) -> Method:
    execute = _wrap_execute_command(original)

    @wraps(original)
    def immediate_execute_command(pipeline: Any, *args: object, **options: object) -> object:
        try:
            reply = execute(pipeline, *args, **options)
        except watch_error:
            if pipeline.watching:  # only on replay, since redis-py resets before it raises
                pipeline.reset()
            raise
        _update_watching(pipeline, args)
        return reply

    return immediate_execute_command


def _wrap_immediate_command_async(watch_error: type[Exception], original: Method) -> Method:
    execute = _wrap_execute_command_async(original)

    @wraps(original)
    async def immediate_execute_command(pipeline: Any, *args: object, **options: object) -> object:
        try:
            reply = await execute(pipeline, *args, **options)
        except watch_error:
            if pipeline.watching:
                await pipeline.reset()
            raise
        _update_watching(pipeline, args)
        return reply

    return immediate_execute_command


def _prepare_batch(
    pipeline: Any, is_atomic: bool, raise_on_error: bool = True, *_: object, **__: object
) -> tuple[Line, RedisBatch] | None:
    endpoint = get_endpoint(pipeline.connection_pool)
    channel = endpoint.line() if pipeline.command_stack or pipeline.watching else None
    if channel is None:
        return None
    commands = [
        RedisCommand(channel, *parse_command(args), options, pipeline.response_callbacks.get(args[0]))
        for args, options in pipeline.command_stack
    ]
    name = "MULTI" if is_atomic or pipeline.explicit_transaction else "PIPELINE"
    batch = RedisBatch(name, commands, watching=pipeline.watching, errors_returned=not raise_on_error)
    batch.arguments |= get_server_argument(channel, endpoint)
    return channel, batch


def _wrap_pipeline_execute(original: Method) -> Method:
    @wraps(original)
    def execute(pipeline: Any, /, *args: Any, **kwargs: Any) -> object:
        if (prepared := _prepare_batch(pipeline, pipeline.transaction, *args, **kwargs)) is None:
            return original(pipeline, *args, **kwargs)
        channel, batch = prepared
        try:
            with DeferredParsers(
                channel.context.engine, pipeline, (command.parser for command in batch.commands)
            ):
                replies = batch.send_call(channel.call, partial(original, pipeline, *args, **kwargs))
        finally:
            if channel.replaying:
                pipeline.reset()
        return list(map(RedisCommand.parse_reply, batch.commands, replies))

    return execute


def _wrap_pipeline_execute_async(original: Method) -> Method:
    @wraps(original)
    async def execute(pipeline: Any, /, *args: Any, **kwargs: Any) -> object:
        if (prepared := _prepare_batch(pipeline, pipeline.is_transaction, *args, **kwargs)) is None:
            return await original(pipeline, *args, **kwargs)
        channel, batch = prepared
        try:
            with DeferredParsers(
                channel.context.engine, pipeline, (command.parser for command in batch.commands)
            ):
                replies = await batch.send_call(
                    channel.call_async, partial(original, pipeline, *args, **kwargs)
                )
        finally:
            if channel.replaying:
                await pipeline.reset()
        return [await parsed for parsed in map(RedisCommand.parse_reply_async, batch.commands, replies)]

    return execute


def _open_unwatch_channel(pipeline: Any) -> Line | None:
    """Return a channel if `reset` would send UNWATCH, which is not recorded. A replay disconnects instead."""
    return (
        get_endpoint(pipeline.connection_pool).line() if pipeline.watching and pipeline.connection else None
    )


def _wrap_reset(original: Method) -> Method:
    @wraps(original)
    def reset(pipeline: Any) -> object:
        if (channel := _open_unwatch_channel(pipeline)) is None:
            return original(pipeline)
        with channel.live():
            if channel.replaying:
                pipeline.watching = False
                pipeline.connection.disconnect()
            return original(pipeline)

    return reset


def _wrap_reset_async(original: Method) -> Method:
    @wraps(original)
    async def reset(pipeline: Any) -> object:
        if (channel := _open_unwatch_channel(pipeline)) is None:
            return await original(pipeline)
        with channel.live():
            if channel.replaying:
                pipeline.watching = False
                await pipeline.connection.disconnect(nowait=True)
            return await original(pipeline)

    return reset
