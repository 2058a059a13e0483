"""Runs a script or a module in this process, as `python` would."""

import atexit
import builtins
import os
import pkgutil
import runpy
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import ModuleType, TracebackType
from typing import Final, NamedTuple

from shadowcap._errors import ShadowcapError

_INTERRUPTED_EXIT_CODE: Final = 130


class ProgramExit(NamedTuple):
    """How a program ended."""

    status: int
    error: BaseException | None  # the uncaught exception, if any


class Program:
    """A script or module. The constructor replaces `__main__`, `sys.argv` and `sys.path[0]`."""

    def __init__(self, arguments: Sequence[str], is_module: bool) -> None:
        name, *rest = arguments
        self._main_module = ModuleType("__main__")
        vars(self._main_module).update(__builtins__=builtins, __annotations__={})
        self._execute = _prepare_module(name) if is_module else self._prepare_script(name)
        sys.argv[:] = ["-m" if is_module else name, *rest]
        sys.modules["__main__"] = self._main_module

    @property
    def has_started(self) -> bool:
        """Whether any of the program's code ran. False if the module was not found."""
        return hasattr(self._main_module, "__file__")

    def run(self) -> ProgramExit:
        """Run the program, then wait for its non-daemon threads and run its exit handlers."""
        try:
            self._execute()
            program_exit = ProgramExit(0, None)
        except SystemExit as system_exit:
            program_exit = ProgramExit(_get_exit_status(system_exit.code), system_exit)
        except BaseException as error:
            program_exit = _report_uncaught_error(error)
        # The interpreter would run these steps itself, but only after the session has ended.
        try:
            threading._shutdown()  # type: ignore[attr-defined]
        except KeyboardInterrupt as error:
            program_exit = _report_uncaught_error(error)
        atexit._run_exitfuncs()
        return program_exit

    def _prepare_script(self, name: str) -> Callable[[], object]:
        path = os.path.abspath(name)
        if pkgutil.get_importer(path) is not None:  # a directory or a zip file
            return _prepare_main_package(name)
        loader = SourceFileLoader("__main__", path)
        try:
            code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
        except OSError as error:
            raise ShadowcapError(f"cannot read {name}: {error.strerror}") from error
        except (SyntaxError, ValueError) as error:
            raise ShadowcapError(f"cannot run {name}: {error}") from error
        _set_first_import_path(os.path.dirname(os.path.realpath(path)))
        vars(self._main_module).update(__file__=path, __cached__=None, __loader__=loader)
        return partial(exec, code, vars(self._main_module))


def _prepare_module(name: str) -> Callable[[], object]:
    _set_first_import_path(os.getcwd())
    # Resolving a submodule would import its package before the session starts.
    package = name.partition(".")[0]
    if not package or (package not in sys.modules and find_spec(package) is None):
        raise ShadowcapError(f"there is no module named {name}")
    return partial(runpy._run_module_as_main, name)  # type: ignore[attr-defined]


def _prepare_main_package(name: str) -> Callable[[], object]:
    path = os.path.abspath(name)
    if not any(module.name == "__main__" for module in pkgutil.iter_modules([path])):
        raise ShadowcapError(f"cannot run {name}: it has no __main__.py")
    sys.path[: not sys.flags.safe_path] = [path]
    return partial(runpy._run_module_as_main, "__main__", False)  # type: ignore[attr-defined]


def _set_first_import_path(directory: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = directory


def _get_exit_status(code: object) -> int:
    if code is None or isinstance(code, int):
        return int(code or 0)
    print(code, file=sys.stderr)
    return 1


def _report_uncaught_error(error: BaseException) -> ProgramExit:
    traceback: TracebackType | None = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_code.co_filename == __file__:
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
    return ProgramExit(_INTERRUPTED_EXIT_CODE if isinstance(error, KeyboardInterrupt) else 1, error)
