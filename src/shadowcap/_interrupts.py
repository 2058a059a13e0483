"""Signal safety: recognises a signal handler's exceptions, and sets context variables atomically."""

import _signal  # type: ignore[import-not-found]
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Final, TypeVar

from shadowcap._native import lib

_CO_VARARGS: Final = 0x04  # as in `inspect`, which is slow to import


def reraise_interrupt(error: BaseException) -> None:
    """Raise `error` again if a signal handler raised it.

    Call it first in an `except` clause that hides failures from the application. A handler can raise any
    class at any bytecode, and the application must receive that exception.
    """
    if is_interrupt(error):
        raise error


def is_interrupt(error: BaseException) -> bool:
    """Return whether the traceback of `error`, below the frame that caught it, has a handler's frame."""
    entry = error.__traceback__ and error.__traceback__.tb_next
    if entry is None:
        return False
    handler_codes = _get_handler_codes()
    while entry is not None:
        if id(entry.tb_frame.f_code) in handler_codes or _has_interrupted_frame_argument(entry.tb_frame):
            return True
        entry = entry.tb_next
    return False


def _get_handler_codes() -> set[int]:
    """Return the ids of the handlers' code objects. `signal.getsignal` would build an enum for each."""
    handlers = filter(callable, map(_signal.getsignal, range(1, _signal.NSIG)))
    codes = (getattr(handler, "__code__", None) for handler in handlers)
    return {id(code) for code in codes if type(code) is CodeType}


def _has_interrupted_frame_argument(frame: FrameType) -> bool:
    """Detect a handler that is wrapped or was uninstalled: the interpreter passes it the calling frame."""
    code = frame.f_code
    has_varargs = bool(code.co_flags & _CO_VARARGS)
    if frame.f_back is None or (code.co_argcount < 2 and not has_varargs):
        return False
    variables = frame.f_locals
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if has_varargs:
        extra_arguments = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += extra_arguments if type(extra_arguments) is tuple else ()
    return any(argument is frame.f_back for argument in arguments)


T = TypeVar("T")

if TYPE_CHECKING:

    class ContextOverride:
        """Sets `variable` to `value` for one `with` block, and resets it even if a signal handler raises.

        native/override.c defines it.
        """

        def __init__(self, variable: ContextVar[T], value: T, /) -> None: ...

        def __enter__(self) -> None: ...

        def __exit__(self, *exc_info: object) -> None: ...


if lib.sc_override_export(__name__.encode()):
    raise ImportError("shadowcap's native ContextOverride type could not be created")
