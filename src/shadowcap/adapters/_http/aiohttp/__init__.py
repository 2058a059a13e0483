"""The aiohttp adapter. It hooks below `ClientSession` and replays through aiohttp's own response parser."""

from functools import cache
from types import ModuleType

from shadowcap.adapters import Hook, hook_library


@cache
def create_hooks() -> list[Hook]:
    guarded_functions = ["ClientSession._request", "BaseConnector.connect"]
    return [
        hook_library(
            "aiohttp", "aiohttp", _create_library_hooks, versions=("3.9", "4"), doors=guarded_functions
        )
    ]


def _create_library_hooks(aiohttp: ModuleType) -> list[Hook]:
    from shadowcap.adapters._http.aiohttp import patches

    return patches.create_method_hooks(aiohttp)
