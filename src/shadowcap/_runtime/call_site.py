"""Walks the stack, and finds the line of application code that made a call."""

import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

from shadowcap._foreign_guards import real_os
from shadowcap._interrupts import reraise_interrupt

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB_DIRECTORY = os.path.dirname(os.__file__) + os.sep

native_caller_frame: ContextVar[FrameType | None] = ContextVar("shadowcap.native_caller", default=None)
"""The innermost frame of another thread, while a guard evaluates that thread's call into a C library."""


def get_call_site() -> str:
    """Return "file:line" of the innermost application frame, or else of the innermost library frame."""
    library_location = ""
    frame: FrameType | None = native_caller_frame.get() or sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if _is_library_path(path):
            if not library_location and not path.startswith(_PACKAGE_DIRECTORY):
                library_location = f"{path.rpartition('-packages' + os.sep)[2]}:{frame.f_lineno}"
        elif path.startswith("<") and frame.f_globals.get("__name__") != "__main__":
            pass  # frozen or generated code
        elif not path.startswith((_PACKAGE_DIRECTORY, _STDLIB_DIRECTORY)):
            return f"{_shorten_path(path)}:{frame.f_lineno}"
        frame = frame.f_back
    return library_location or "an unknown line"


def walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_application_frame(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return not (_is_library_path(path) or path.startswith((_PACKAGE_DIRECTORY, _STDLIB_DIRECTORY)))


def _is_library_path(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def _shorten_path(path: str) -> str:
    try:
        return path.removeprefix(real_os.getcwd() + os.sep)
    except OSError as error:  # the working directory was deleted
        reraise_interrupt(error)
        return path
