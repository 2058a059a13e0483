"""Reports process starts, signals and process pool jobs. Arguments are omitted: they may hold secrets."""

import _posixsubprocess
import os
import posix
from collections.abc import Callable
from functools import partial, wraps
from sys import _getframe
from types import FrameType, ModuleType

from shadowcap._instrumentation.caller_filter import get_module_name
from shadowcap._instrumentation.import_hook import create_import_hook
from shadowcap._instrumentation.native_patch import Arguments, guard_builtin
from shadowcap._native import lib
from shadowcap._runtime.context import get_context, report_unrecorded_io
from shadowcap._runtime.patching import Hook, patch

SHELL = "sh"

_LAUNCHER_MODULES = ("os", "subprocess", "gevent.os", "gevent.subprocess")
# These wrap `subprocess.Popen`, so their frames appear between two of its own.
_POPEN_WRAPPER_MODULES = ("sentry_sdk.integrations.stdlib", "sentry_sdk.utils", "blockbuster.blockbuster")
# These run programs to query the platform. multiprocessing is guarded earlier, before it creates pipes.
_EXEMPT_PACKAGES = ("platform", "ctypes", "uuid", "_osx_support", "multiprocessing", "execnet")
# These fork and then execute, and hold the program in a variable.
_PROGRAM_VARIABLES = {("os", "_spawnvef"): "file", ("gevent.subprocess", "_execute_child"): "executable"}
# By module: the class and the method that starts a process, or that every job for a pool passes through.
_PROCESS_METHODS = {
    "multiprocessing.process": ("BaseProcess", "start"),
    "multiprocessing.pool": ("Pool", "_check_running"),
    "concurrent.futures.process": ("ProcessPoolExecutor", "submit"),
    "joblib.externals.loky.process_executor": ("ProcessPoolExecutor", "submit"),
}


def create_hooks() -> list[Hook]:
    return [
        _create_process_guard(_posixsubprocess, "fork_exec", _get_first_executable),
        _create_process_guard(posix, "system", lambda _: SHELL),
        *(_create_process_guard(posix, name, lambda _: "fork") for name in ("fork", "forkpty")),
        *(
            _create_process_guard(posix, name, _get_path_argument)
            for name in ("execv", "execve", "posix_spawn", "posix_spawnp")
        ),
        *(guard_builtin(posix, name, _check_signal) for name in ("kill", "killpg")),
        *(
            create_import_hook(module, partial(_create_method_hooks, *method))
            for module, method in _PROCESS_METHODS.items()
        ),
    ]


def report_signal(pid: int) -> None:
    """Report a signal to `pid`. One to a child is allowed, since its parent must be able to stop it."""
    if not lib.sc_is_child(abs(pid)):
        report_unrecorded_io("process", "kill")
    elif (context := get_context()) is not None:
        context.engine.report_unrecorded_io(context, "process", "kill", is_allowed=True)


def _check_signal(_: object, args: Arguments, kwargs: dict[str, object]) -> object:
    match args:
        case (int(pid), int(signal_number)) if signal_number and pid != os.getpid() and abs(pid) < 2**31:
            report_signal(pid)
    return NotImplemented


def report_process(program: object) -> None:
    path = os.fsdecode(program) if isinstance(program, str | bytes | os.PathLike) else "exec"
    # A whole command line passed as the program fails to start, but its arguments must not be stored.
    report_unrecorded_io("process", os.path.basename(path).partition(" ")[0])


def _create_process_guard(owner: ModuleType, name: str, get_program: Callable[[Arguments], object]) -> Hook:
    def check_call(_: object, args: Arguments, kwargs: dict[str, object]) -> object:
        frame, launched_program = _find_launch_caller(_getframe(1))
        # A launcher's program was reported at its fork, in the parent.
        is_reported = launched_program is not None and name.startswith("exec")
        if not is_reported and get_module_name(frame).partition(".")[0] not in _EXEMPT_PACKAGES:
            report_process(launched_program or get_program(args or (kwargs.get("path"),)))
        return NotImplemented

    return guard_builtin(owner, name, check_call)


def _find_launch_caller(frame: FrameType) -> tuple[FrameType, object]:
    """Return the frame that requested the process, and the program if a launcher's frame holds it."""
    program = None
    while frame.f_back is not None and get_module_name(frame) in _LAUNCHER_MODULES + _POPEN_WRAPPER_MODULES:
        if variable := _PROGRAM_VARIABLES.get((get_module_name(frame), frame.f_code.co_name)):
            program = frame.f_locals[variable]
        frame = frame.f_back
    return frame, program


def _get_path_argument(arguments: Arguments) -> object:
    return arguments[0] if arguments else None


def _get_first_executable(arguments: Arguments) -> object:
    match arguments:
        case (_, (candidate, *_), *_):
            return candidate
    return None


def _create_method_hooks(class_name: str, method_name: str, library: ModuleType) -> list[Hook]:
    def guard_method(original: Callable[..., object]) -> Callable[..., object]:
        @wraps(original)
        def report_and_call(*args: object, **kwargs: object) -> object:
            if not (args and isinstance(args[0], getattr(library, "ThreadPool", ()))):
                report_unrecorded_io("process", "multiprocessing")
            return original(*args, **kwargs)

        return report_and_call

    return [patch(getattr(library, class_name), method_name, guard_method)]
