"""The ASGI middleware, which records each HTTP request as a run."""

from shadowcap.adapters.inbound.asgi import ShadowcapMiddleware

__all__ = ["ShadowcapMiddleware"]
