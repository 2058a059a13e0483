"""Converts a command or a pipeline into a recorded call.

The application's parsers and push handlers are deferred: the journal holds the unprocessed reply, and the
callback runs after the call, also on replay.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import cache, partial, wraps
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from redis.client import CaseInsensitiveDict

from shadowcap._journal.format.events import SHARED
from shadowcap._redaction.containers import decode_nested, encode_nested
from shadowcap._runtime.engine import Engine
from shadowcap.adapters import Endpoint, Hook, Line, Translation, patch
from shadowcap.adapters._redis.commands import READ_ONLY_COMMANDS, build_arguments
from shadowcap.adapters._redis.connections import Method
from shadowcap.adapters._redis.secrets import find_command_secrets, hash_secret_ids
from shadowcap.adapters.channel import CallArguments

_BUILTIN_PARSER_MODULES = ("redis._parsers", "redis.utils", "redis.client", "builtins")

# A client's `response_callbacks`, and those of its parsers that are deferred in this context.
_deferred_parsers: ContextVar[tuple[object, list[Method]]] = ContextVar("shadowcap_redis_parsers")


def is_custom_parser(parser: object, options: dict[str, object]) -> bool:
    """Return whether `parser` is, or would call, code that is not part of redis-py's core client."""
    is_builtin = (getattr(parser, "__module__", None) or "").startswith(_BUILTIN_PARSER_MODULES)
    return not is_builtin or options.get("score_cast_func", float) is not float


class DeferredParsers:
    """In the block, each of `parsers` returns a reply of `client` unparsed if `is_custom_parser` is true."""

    def __init__(self, engine: Engine, client: Any, parsers: Iterable[Method | None]) -> None:
        self._engine = engine
        self._client = client
        self._parsers = [parser for parser in parsers if parser is not None]

    def __enter__(self) -> None:
        if not self._parsers:
            return
        # Installed on demand: most programs never need these hooks, which slow down every command.
        for hook in _create_lookup_hooks():
            if hook not in self._engine.close_callbacks:
                self._engine.close_callbacks[hook] = hook.acquire().release
        self._callbacks = self._client.response_callbacks
        if not isinstance(self._callbacks, CaseInsensitiveDict):  # a module's pipeline, which has one caller
            self._client.response_callbacks = CaseInsensitiveDict(self._callbacks)
        self._token = _deferred_parsers.set((self._client.response_callbacks, self._parsers))

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        if self._parsers:
            self._client.response_callbacks = self._callbacks
            # A coroutine that is garbage-collected while suspended exits in another context.
            if error_type is not GeneratorExit:
                _deferred_parsers.reset(self._token)


@cache
def _create_lookup_hooks() -> list[Hook]:
    return [patch(CaseInsensitiveDict, name, _wrap_lookup) for name in ("get", "__getitem__")]


def _wrap_lookup(original: Method) -> Method:
    @wraps(original)
    def get_parser(callbacks: object, /, *args: object, **kwargs: object) -> object:
        parser = original(callbacks, *args, **kwargs)
        owner, parsers = _deferred_parsers.get((None, []))
        return partial(_parse_unless_custom, parser) if callbacks is owner and parser in parsers else parser

    return get_parser


def _parse_unless_custom(parser: Method, reply: object, /, **options: object) -> object:
    return reply if is_custom_parser(parser, options) else parser(reply, **options)


class DeferredPushes:
    """In the block, RESP3 push messages are appended to `messages` and not passed to the push handler."""

    def __init__(self, pubsub: Any) -> None:
        self.messages: list[object] = []
        self._handler = pubsub.push_handler_func
        parser = getattr(pubsub.connection, "_parser", None) if self._handler is not None else None
        # The async client awaits the handler only in newer versions.
        is_awaited = iscoroutinefunction(getattr(parser, "handle_push_response", None))
        self._collector = self._collect_message_async if is_awaited else self._collect_message
        self._attributes = getattr(parser, "__dict__", {})  # the attribute's name depends on the version

    def __enter__(self) -> None:
        self._replace_handler(self._handler, self._collector)

    def __exit__(self, *exc_info: object) -> None:
        self._replace_handler(self._collector, self._handler)
        del self._collector  # a reference cycle would delay the collection of the connection

    def _replace_handler(self, old: object, new: object) -> None:
        self._attributes.update({name: new for name, value in self._attributes.items() if value is old})

    def _collect_message(self, message: object) -> object:
        self.messages.append(message)
        return message

    async def _collect_message_async(self, message: object) -> object:
        return self._collect_message(message)


def get_server_argument(channel: Line, endpoint: Endpoint) -> CallArguments:
    """Return the `server` argument that format 1 journals have instead of endpoints.

    It numbers a resource's addresses in the order of the branch's first use.
    """
    context, resource = channel.context, channel.resource
    if context.engine.format_version > 1 or resource != endpoint.resource or context.flags & SHARED:
        return {}
    # Format 1 does not distinguish Sentinel's primary from its replicas.
    address = (
        "" if endpoint.address.startswith("sentinel-") and ":" not in endpoint.address else endpoint.address
    )
    counts, key = context.branch.counters, (__name__, resource, address)
    if key not in counts:
        counts[key] = context.branch.next_index((__name__, resource)) + 1
    return {"server": counts[key]} if counts[key] > 1 else {}


class RedisCommand(Translation):
    """One command. Its reply is recorded parsed, unless the parser is the application's or a Redis module's.

    Such a parser is code under test or creates objects, so the raw reply is recorded and `parser` runs later.
    """

    __slots__ = ("arguments", "name", "options", "parser", "redactor", "secrets")

    def __init__(
        self,
        channel: Line,
        name: str,
        values: list[object],
        options: dict[str, object],
        parser: Method | None,
    ) -> None:
        is_raw = parser is not None and is_custom_parser(parser, options)
        self.name, self.options, self.parser = name, options, parser if is_raw else None
        self.redactor = redactor = channel.context.engine.redactor
        self.secrets = find_command_secrets(name, values, redactor, is_raw)
        values = values if self.secrets is None else self.secrets.values
        self.arguments = build_arguments(
            name, [hash_secret_ids(value, redactor) for value in decode_nested(values, redactor)]
        )
        if is_raw:
            self.arguments["raw"] = True

    def store(self, result: object) -> object:
        return decode_nested(
            result if self.secrets is None else self.secrets.label_reply(result), self.redactor
        )

    def restore(self, stored: object) -> object:
        return encode_nested(stored)

    def store_error(self, error: Exception) -> Exception:
        return error if self.secrets is None else self.secrets.mask_error(error)

    def send_call(self, call: Method, live: Callable[[], object]) -> Any:
        """Record or replay the command through `call`, which is `Line.call` or `Line.call_async`."""
        return call(
            self.name, self.arguments, live, read_only=self.name in READ_ONLY_COMMANDS, translation=self
        )

    def parse_reply(self, reply: object) -> object:
        if self.parser is None or isinstance(reply, Exception):
            return reply
        options = {name: value for name, value in self.options.items() if name not in _DRIVER_OPTIONS}
        return self.parser(reply, **options)

    async def parse_reply_async(self, reply: object) -> object:
        parsed = self.parse_reply(reply)
        return await parsed if self.parser and isawaitable(parsed) else parsed


_DRIVER_OPTIONS = ("keys", "NEVER_DECODE", "EMPTY_RESPONSE")


class RedisBatch(Translation):
    """The queued commands of a pipeline or a transaction, recorded as one call."""

    def __init__(self, name: str, commands: Sequence[RedisCommand], **flags: bool) -> None:
        self.name = name
        self.commands = commands
        self.arguments: CallArguments = {
            "commands": [{"command": command.name} | command.arguments for command in commands]
        }
        self.arguments |= {name: True for name, is_set in flags.items() if is_set}

    def store(self, result: Any) -> object:
        return [
            self.store_error(reply) if isinstance(reply, Exception) else command.store(reply)
            for command, reply in zip(self.commands, result, strict=True)
        ]

    def restore(self, stored: Any) -> object:
        return [command.restore(reply) for command, reply in zip(self.commands, stored, strict=True)]

    def store_error(self, error: Exception) -> Exception:
        for command in self.commands:
            error = command.store_error(error)
        return error

    def send_call(self, call: Method, live: Callable[[], object]) -> Any:
        read_only = "watching" not in self.arguments and all(
            command.name in READ_ONLY_COMMANDS for command in self.commands
        )
        return call(self.name, self.arguments, live, read_only=read_only, translation=self)
