"""The httpx and httpx2 adapter. It hooks httpcore, so transports, mocks and instrumentation run on replay."""

from functools import cache
from importlib import import_module
from types import ModuleType

from shadowcap.adapters import Hook, hook_library

_GUARDED_FUNCTIONS = ["HTTPTransport.handle_request", "AsyncHTTPTransport.handle_async_request"]
_SUPPORTED_VERSIONS = {"httpx": ("0.24", "1"), "httpx2": ("2", "3")}


@cache
def create_hooks() -> list[Hook]:
    return [
        hook_library("httpx", name, _create_library_hooks, doors=_GUARDED_FUNCTIONS, versions=versions)
        for name, versions in _SUPPORTED_VERSIONS.items()
    ]


def _create_library_hooks(httpx: ModuleType) -> list[Hook]:
    from shadowcap.adapters._http.httpx.patches import HttpxPatches

    return HttpxPatches(httpx, import_module(httpx.__name__.replace("httpx", "httpcore"))).create_hooks()
