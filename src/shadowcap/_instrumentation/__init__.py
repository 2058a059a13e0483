"""Hooks on the standard library. Each hook finds its session through the caller's context."""

from functools import cache
from importlib import import_module

from shadowcap._runtime.patching import Hook

# Each defines `create_hooks()`. They are installed in this order.
_HOOK_MODULES = (
    "asyncio",
    "threading",
    "synchronization",
    "clock",
    "random",
    "socket_guard",
    "process_guard",
    "file_guard",
    "native_guard",
    "sentry",
)


@cache
def get_all_hooks() -> list[Hook]:
    """Return the hooks of all modules. They are created once per process."""
    return [hook for name in _HOOK_MODULES for hook in import_module(f"{__name__}.{name}").create_hooks()]
