"""Lets shadowcap's own I/O bypass the guards and mocks that a test installs for the application."""

import os as _os
import posix
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    real_os = _os
else:
    # Mocks replace attributes of `os`, and pyfakefs replaces each global that refers to that module.
    real_os = SimpleNamespace(
        **vars(_os) | {name: value for name, value in vars(posix).items() if callable(value)}
    )


@contextmanager
def hide_running_loop() -> Iterator[None]:
    """Permit blocking calls in the block: a detector such as blockbuster raises only under a running loop."""
    events = sys.modules.get("asyncio.events")
    loop = events and events._get_running_loop()
    if events is None or loop is None:
        yield
        return
    try:
        events._set_running_loop(None)
        yield
    finally:
        events._set_running_loop(loop)


@contextmanager
def suspend_foreign_guards() -> Iterator[None]:
    """Apply `hide_running_loop` and pause pyfakefs, which would later unload modules imported in the block.

    The pause affects all threads, so use it only for imports and for opening and closing a session.
    """
    patchers = sys.modules.get("pyfakefs.fake_filesystem_unittest")
    patcher = getattr(getattr(patchers, "Patcher", None), "PATCHER", None)
    with hide_running_loop():
        if patcher is None or not getattr(patcher, "_patching", False):
            yield
            return
        patcher.pause()
        try:
            yield
        finally:
            patcher.resume()


def make_absolute(path: str) -> str:
    """Like `os.path.abspath`, but it neither calls a mocked `os.getcwd` nor collapses `..`."""
    return path if path.startswith("/") else f"{real_os.getcwd()}/{path}"
