"""Maps connection pools to endpoints, and patches the connects and disconnects outside any command."""

from collections.abc import Callable
from functools import lru_cache, wraps
from types import ModuleType
from typing import Any

from shadowcap._record.endpoints import create_endpoint_target
from shadowcap._runtime.context import suppress_recording
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.operation import CallTarget
from shadowcap.adapters import Endpoint, Hook, patch
from shadowcap.adapters._redis.commands import get_text

Method = Callable[..., Any]

# These options change the format of replies, so a client with other values must not match the recording.
_DEFAULT_REPLY_OPTIONS = {"decode_responses": False, "encoding": "utf-8", "legacy_responses": True}
_IN_PROCESS_ENDPOINT = Endpoint("", "")  # fakeredis is code under test; no adapter has this name
_GENERIC_ENDPOINT = Endpoint("redis", "redis")
_SENTINEL_PRIMARY, _SENTINEL_REPLICA = "sentinel-primary", "sentinel-replica"


class _SentinelEndpoint(Endpoint):
    """An endpoint whose address is `_SENTINEL_PRIMARY` or `_SENTINEL_REPLICA`: the server can change."""

    def _resolve_in_session(self, engine: Engine) -> tuple[str, str | None, CallTarget]:
        resolved = super()._resolve_in_session(engine)
        # With both in the journal, each binds only to itself, even if the recording used just one.
        for address in _SENTINEL_PRIMARY, _SENTINEL_REPLICA:
            create_endpoint_target(engine, resolved[0], address, self.role)
        return resolved


def get_endpoint(pool: object) -> Endpoint:
    attributes: dict[str, Endpoint] = getattr(pool, "__dict__", {})
    return attributes.get("_shadowcap_endpoint") or attributes.setdefault(
        "_shadowcap_endpoint", _create_pool_endpoint(pool)
    )


def _create_pool_endpoint(pool: object) -> Endpoint:
    options, connection_class = (
        getattr(pool, "connection_kwargs", None),
        getattr(pool, "connection_class", None),
    )
    bases = getattr(connection_class, "__mro__", ())
    if type(options) is not dict or any(base.__module__.startswith("fakeredis") for base in bases):
        return _IN_PROCESS_ENDPOINT
    settings = {
        name: options[name]
        for name, default in _DEFAULT_REPLY_OPTIONS.items()
        if options.get(name, default) != default
    }
    if options.get("protocol") in (3, "3"):  # by default, replies have the RESP2 format
        settings["protocol"] = 3
    service, database = getattr(pool, "service_name", None), str(options.get("db") or 0)
    resource = str(service or "redis")
    if database != "0":  # hosts= may map all databases of a server to one name
        resource, settings["db"] = f"{resource}/{database}", database
    address = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
    if service:
        address = _SENTINEL_PRIMARY if getattr(pool, "is_master", True) else _SENTINEL_REPLICA
    role = get_text(options.get("username") or getattr(options.get("credential_provider"), "username", None))
    return _get_cached_endpoint(resource, str(address), role, *settings.items())


@lru_cache(1024)
def _get_cached_endpoint(resource: str, address: str, role: str, *settings: tuple[str, object]) -> Endpoint:
    """Cached because a session keeps state for each endpoint, and a program may create a pool per request."""
    endpoint_class = _SentinelEndpoint if address in (_SENTINEL_PRIMARY, _SENTINEL_REPLICA) else Endpoint
    return endpoint_class("redis", resource, address, dict(settings), role=role)


def create_connection_hooks(redis: ModuleType) -> list[Hook]:
    return [
        patch(redis.Redis, "__init__", _wrap_init),
        patch(redis.asyncio.Redis, "initialize", _wrap_initialize),
        patch(redis.asyncio.client.PubSub, "connect", _wrap_connect),
        patch(redis.asyncio.ConnectionPool, "disconnect", _wrap_disconnect),
    ]


def _wrap_init(original: Method) -> Method:
    """Wrap the constructor, which connects if `single_connection_client` is set. A replay must not."""

    @wraps(original)
    def __init__(client: object, *args: object, **options: object) -> object:
        channel = _GENERIC_ENDPOINT.line(shared=True) if options.get("single_connection_client") else None
        if channel is None:
            return original(client, *args, **options)
        with channel.live():
            if channel.replaying:
                options["single_connection_client"] = False
            return original(client, *args, **options)

    return __init__


async def _connect_unrecorded(original: Method, owner: Any) -> object:
    if (channel := get_endpoint(owner.connection_pool).line(shared=True)) is None:
        return await original(owner)
    with channel.live():
        return owner if channel.replaying else await original(owner)


def _wrap_initialize(original: Method) -> Method:
    @wraps(original)
    async def initialize(client: Any) -> object:
        return await (
            _connect_unrecorded(original, client) if client.single_connection_client else original(client)
        )

    return initialize


def _wrap_connect(original: Method) -> Method:
    @wraps(original)
    async def connect(pubsub: object) -> None:
        await _connect_unrecorded(original, pubsub)

    return connect


def _wrap_disconnect(original: Method) -> Method:
    """`disconnect` starts one task per connection. Their number varies, so they are not recorded."""

    @wraps(original)
    async def disconnect(*args: object, **kwargs: object) -> object:
        with suppress_recording(None):
            return await original(*args, **kwargs)

    return disconnect
