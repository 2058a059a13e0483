"""The grpcio adapter, sync and aio. It hooks below interceptors; the socket guards cannot see the C core."""

from types import ModuleType

from shadowcap.adapters import Hook, hook_library

_RPC_TYPES = "UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream"
_GUARDED_FUNCTIONS = (
    *("insecure_channel", "secure_channel", "aio.insecure_channel", "aio.secure_channel"),
    *(
        f"_channel._{rpc_type}MultiCallable.{method_name}"
        for rpc_type in _RPC_TYPES
        for method_name in ("__call__", "with_call", "future")
    ),
    *(f"aio._channel.{rpc_type}MultiCallable.__call__" for rpc_type in _RPC_TYPES),
)


def create_hooks() -> list[Hook]:
    return [
        hook_library("grpc", "grpc", _create_library_hooks, doors=_GUARDED_FUNCTIONS, versions=("1.62", "2"))
    ]


def _create_library_hooks(grpc: ModuleType) -> list[Hook]:
    from shadowcap.adapters._grpc import aio, rpc, sync

    return [*rpc.create_channel_hooks(), *sync.create_hooks(), *aio.create_hooks()]
