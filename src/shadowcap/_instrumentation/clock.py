"""Hooks that pass the application's clock reads and sleeps to its session."""

import _datetime  # type: ignore[import-not-found]
import time
from collections.abc import Callable
from functools import cache, partial
from sys import _getframe
from types import BuiltinFunctionType, FrameType, ModuleType, SimpleNamespace
from typing import Any

from shadowcap._cpython import TPFLAGS_IMMUTABLETYPE
from shadowcap._instrumentation.caller_filter import find_application_caller, seen_infrastructure_modules
from shadowcap._instrumentation.import_hook import create_import_hook
from shadowcap._instrumentation.native_patch import Arguments, BuiltinPatch, get_builtin, patch_builtin
from shadowcap._runtime.context import CallContext, current_context
from shadowcap._runtime.patching import Hook, patch

_NS_PER_SECOND = 10**9
_MAX_SLEEP_SECONDS = 10**9  # beyond this, time.sleep may overflow

_CLOCKS = {"time": get_builtin(time, "time_ns"), "monotonic": get_builtin(time, "monotonic_ns")}
_real_sleep = get_builtin(time, "sleep")
_gmtime = get_builtin(time, "gmtime")
_localtime = get_builtin(time, "localtime")
_strftime = get_builtin(time, "strftime")
_ctime = get_builtin(time, "ctime")

_patch_clock = partial(patch_builtin, ignored=seen_infrastructure_modules, inside_ports=False)


@cache
def create_hooks() -> list[Hook]:
    date, datetime = _get_builtin_base(_datetime.date), _get_builtin_base(_datetime.datetime)
    patches = [
        _patch_clock(time, "time", before=partial(_intercept_seconds, "time")),
        _patch_clock(time, "time_ns", before=partial(_intercept_nanoseconds, "time")),
        _patch_clock(time, "monotonic", before=partial(_intercept_seconds, "monotonic")),
        _patch_clock(time, "monotonic_ns", before=partial(_intercept_nanoseconds, "monotonic")),
        _patch_clock(time, "gmtime", before=partial(_intercept_conversion, _gmtime)),
        _patch_clock(time, "localtime", before=partial(_intercept_conversion, _localtime)),
        _patch_clock(time, "ctime", before=partial(_intercept_conversion, _ctime)),
        _patch_clock(time, "strftime", before=_intercept_strftime),
        _patch_clock(time, "sleep", before=_intercept_sleep),
        _patch_clock(date, "today", before=_intercept_today),
        # The originals of these two run first, so that they raise their own errors and deprecation warning.
        _patch_clock(datetime, "now", after=partial(_intercept_now, vars(datetime)["fromtimestamp"])),
        _patch_clock(datetime, "utcnow", after=_intercept_utcnow),
    ]
    cookie_jar = create_import_hook(
        "http.cookiejar", lambda module: [patch(module, "time", _create_session_time_module)]
    )
    return [
        *patches,
        cookie_jar,
        create_import_hook("_time_machine", partial(_create_time_machine_hooks, patches)),
    ]


def _create_time_machine_hooks(patches: list[BuiltinPatch], library: ModuleType) -> list[Hook]:
    # Older releases have no `unpatch`.
    return [patch(library, "unpatch", partial(_wrap_unpatch, patches))] if hasattr(library, "unpatch") else []


def _create_session_time_module(module: ModuleType) -> SimpleNamespace:
    """Return a `time` module for http.cookiejar that follows the recorded time, without recording reads.

    Recorded cookies must not expire before a replay.
    """

    def get_session_time() -> float:
        context = current_context.get()
        return float(time.time() + (context.engine.clock_offset if isinstance(context, CallContext) else 0))

    return SimpleNamespace(**{**vars(module), "time": get_session_time})


def _get_builtin_base(cls: type) -> type:
    """Return the built-in class of `cls`. freezegun puts subclasses in every module, even `_datetime`."""
    return next(base for base in cls.__mro__ if base.__flags__ & TPFLAGS_IMMUTABLETYPE)


def _wrap_unpatch(patches: list[BuiltinPatch], unpatch: Callable[[], None]) -> Callable[[], None]:
    """Reinstall `patches` after `unpatch`: ending a `travel()` that predates the session removes them."""

    def unpatch_and_reinstall() -> None:
        unpatch()
        for hook in patches:
            hook.reinstall()

    return unpatch_and_reinstall


def _read_clock(source: str, frame: FrameType) -> int | None:
    reader = find_application_caller(frame)
    if reader is None:
        return None
    context, caller = reader
    nanoseconds: int = context.engine.read_source(context, source, caller, _CLOCKS[source])
    return nanoseconds


def _intercept_nanoseconds(source: str, _: object, __: Arguments) -> object:
    now = _read_clock(source, _getframe(1))
    return NotImplemented if now is None else now


def _intercept_seconds(source: str, _: object, __: Arguments) -> object:
    now = _read_clock(source, _getframe(1))
    return NotImplemented if now is None else now / _NS_PER_SECOND


def _intercept_conversion(convert: Callable[[int], object], _: object, arguments: Arguments) -> object:
    is_current_time = not arguments or (len(arguments) == 1 and arguments[0] is None)
    now = _read_clock("time", _getframe(1)) if is_current_time else None
    return NotImplemented if now is None else convert(now // _NS_PER_SECOND)


def _intercept_strftime(_: object, arguments: Arguments) -> object:
    now = _read_clock("time", _getframe(1)) if len(arguments) == 1 else None
    return NotImplemented if now is None else _strftime(arguments[0], _localtime(now // _NS_PER_SECOND))


def _intercept_today(cls: Any, _: Arguments) -> object:
    # The real function follows a mock of time.time.
    now = _read_clock("time", _getframe(1)) if isinstance(time.time, BuiltinFunctionType) else None
    return NotImplemented if now is None else cls.fromtimestamp(now // 1000 / 10**6)


def _intercept_now(
    fromtimestamp: Callable[..., object], _: type, arguments: Arguments, live_value: object
) -> object:
    now = _read_clock("time", _getframe(1))
    return live_value if now is None else fromtimestamp(type(live_value), now // 1000 / 10**6, *arguments)


def _intercept_utcnow(_: type, __: Arguments, live_value: Any) -> object:
    now = _read_clock("time", _getframe(1))
    return (
        live_value
        if now is None
        else type(live_value)(*_gmtime(now // _NS_PER_SECOND)[:6], now % _NS_PER_SECOND // 1000, None)
    )


def _intercept_sleep(_: object, arguments: Arguments) -> object:
    (delay,) = arguments
    is_wait = isinstance(delay, int | float) and 0 < delay < _MAX_SLEEP_SECONDS
    reader = find_application_caller(_getframe(1)) if is_wait else None
    if reader is None:
        return NotImplemented
    context, caller = reader
    context.engine.sleep(context, caller, delay, _real_sleep)
    return None
