"""The adapter for the websockets library, and the WebSocket channel that it shares with aiohttp."""

from functools import cache, partial
from importlib import import_module
from types import ModuleType

from shadowcap.adapters import Hook, hook_library

_GUARDED_FUNCTIONS = {"asyncio": ["connect.__init__"], "sync": ["connect", "ClientConnection.__init__"]}


@cache
def create_hooks() -> list[Hook]:
    return [
        hook_library(
            "websockets",
            f"websockets.{client_type}.client",
            partial(_create_library_hooks, client_type),
            doors=guarded_functions,
            versions=("17.4", "19"),
        )
        for client_type, guarded_functions in _GUARDED_FUNCTIONS.items()
    ]


def _create_library_hooks(client_type: str, library: ModuleType) -> list[Hook]:
    from shadowcap.adapters._http.websocket.websockets_common import create_state_hooks

    client_hooks: list[Hook] = import_module(f"{__name__}.websockets_{client_type}").create_client_hooks(
        library
    )
    return client_hooks + create_state_hooks(library.ClientConnection)
