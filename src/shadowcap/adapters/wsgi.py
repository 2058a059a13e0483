"""The WSGI middleware, which records each request as a run."""

from shadowcap.adapters.inbound.wsgi import ShadowcapMiddleware

__all__ = ["ShadowcapMiddleware"]
