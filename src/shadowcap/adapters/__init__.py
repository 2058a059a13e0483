"""The public API for writing adapters, which record a client library without changes to the application.

An adapter is a function that returns a list of `Hook` objects, registered in the entry-point group
`shadowcap.adapters`. It uses `hook_library` to wait for its library's import, `patch` to wrap the library's
methods, and `Endpoint.line` to record or replay each call. See docs/adapters.md for an example.
"""

from typing import TYPE_CHECKING

from shadowcap._lazy import create_lazy_getattr
from shadowcap._runtime.patching import Hook, patch

# Imported lazily, because commands that only read a journal do not need these modules.
_LAZY_EXPORTS = {
    "Unsupported": "library_hook",
    "hook_library": "library_hook",
    "Endpoint": "channel",
    "Line": "channel",
    "Translation": "channel",
}

if TYPE_CHECKING:
    from shadowcap.adapters.channel import Endpoint, Line, Translation
    from shadowcap.adapters.library_hook import Unsupported, hook_library
else:
    __getattr__ = create_lazy_getattr(__name__, _LAZY_EXPORTS)

__all__ = ["Endpoint", "Hook", "Line", "Translation", "Unsupported", "hook_library", "patch"]
