"""Recording of the requests that an ASGI or WSGI application serves, and a client that replays them."""

from typing import TYPE_CHECKING

from shadowcap._lazy import create_lazy_getattr

# Exports are imported lazily, so that commands that only list runs do not import asyncio.
_LAZY_EXPORTS = {
    "Description": "runs",
    "Response": "replayed_request",
    "Server": "client",
    "describe": "runs",
    "is_asgi": "middleware",
    "is_request": "runs",
    "lifespan": "client",
    "send_request": "client",
    "send_request_async": "client",
}

if TYPE_CHECKING:
    from shadowcap.adapters.inbound.client import Server, lifespan, send_request, send_request_async
    from shadowcap.adapters.inbound.middleware import is_asgi
    from shadowcap.adapters.inbound.replayed_request import Response
    from shadowcap.adapters.inbound.runs import Description, describe, is_request
else:
    __getattr__ = create_lazy_getattr(__name__, _LAZY_EXPORTS)

__all__ = [
    "Description",
    "Response",
    "Server",
    "describe",
    "is_asgi",
    "is_request",
    "lifespan",
    "send_request",
    "send_request_async",
]
