"""The adapter for redis-py, sync and async. Each command is one call, including its retries."""

from types import ModuleType

from shadowcap.adapters import Hook, Unsupported, hook_library

_VERSIONS = "5", "9"
_GUARDED_FUNCTIONS = "Redis.execute_command", "Pipeline.execute", "Pipeline.watch", "PubSub.execute_command"
_GUARDED_CLUSTER_FUNCTIONS = (
    *("RedisCluster.__init__", "RedisCluster.execute_command", "RedisCluster.pubsub"),
    "ClusterPipeline.execute",
)


def create_hooks() -> list[Hook]:
    # Importing the package imports all of its clients, the async ones too.
    guarded = [
        f"{module}.{function}" for module in ("client", "asyncio.client") for function in _GUARDED_FUNCTIONS
    ]
    guarded_cluster = [
        f"{module}.{function}"
        for module in ("cluster", "asyncio.cluster")
        for function in _GUARDED_CLUSTER_FUNCTIONS
    ]
    return [
        hook_library("redis", "redis", _create_client_hooks, doors=guarded, versions=_VERSIONS),
        hook_library("redis", "redis", _reject_cluster_clients, doors=guarded_cluster),
    ]


def _create_client_hooks(redis: ModuleType) -> list[Hook]:
    from shadowcap.adapters._redis import connections, patches, pubsub  # these import redis-py

    return [
        *patches.create_command_hooks(redis),
        *connections.create_connection_hooks(redis),
        *patches.create_pipeline_hooks(redis),
        *pubsub.create_pubsub_hooks(redis),
    ]


def _reject_cluster_clients(redis: ModuleType) -> list[Hook]:
    raise Unsupported(
        "Redis Cluster is not supported",
        'Make the client a port: shadowcap.wrap(RedisCluster, resource="cache")(host=...).',
    )
