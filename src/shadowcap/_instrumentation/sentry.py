"""Keeps the Sentry SDK's own effects out of recordings, and disables them while a replay is open.

Its events hold random ids and are sent from worker threads, so no replay could match them.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType

from shadowcap._instrumentation.import_hook import create_import_hook
from shadowcap._runtime.context import active_engines, suppress_recording
from shadowcap._runtime.patching import Hook, patch

# capture_* queues an event, and _send_request sends it. Which class defines which depends on the version.
_TRANSPORT_METHODS = {
    "HttpTransport": ("capture_event", "capture_envelope", "_send_request"),
    "BaseHttpTransport": ("capture_envelope", "_send_request"),
    "AsyncHttpTransport": ("capture_envelope",),
}


def create_hooks() -> list[Hook]:
    return [create_import_hook("sentry_sdk", _create_sdk_hooks)]


def _create_sdk_hooks(sdk: ModuleType) -> list[Hook]:
    transport_hooks = [
        patch(owner, method, _wrap_unrecorded)
        for name, methods in _TRANSPORT_METHODS.items()
        if (owner := getattr(sdk.transport, name, None))
        for method in methods
        if method in vars(owner)
    ]
    return [patch(sdk.utils, "get_git_revision", _wrap_unrecorded), *transport_hooks]


def _wrap_unrecorded(original: Callable[..., object]) -> Callable[..., object]:
    @wraps(original)
    def call_unrecorded(*args: object, **kwargs: object) -> object:
        if any(engine.is_replaying for engine in tuple(active_engines)):
            return None
        with suppress_recording(None):
            return original(*args, **kwargs)

    return call_unrecorded
