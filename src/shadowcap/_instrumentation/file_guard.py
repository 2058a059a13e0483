"""Reports each change to a file before it happens, so that the session can block or list it.

The files of development tools, logs, devices and temporary files are exempt.
"""

import _io
import fcntl
import os
import posix
import re
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Literal, NamedTuple

from shadowcap._foreign_guards import hide_running_loop, real_os
from shadowcap._instrumentation.caller_filter import get_module_name
from shadowcap._instrumentation.native_patch import Arguments, get_builtin, guard_builtin
from shadowcap._instrumentation.socket_address import choose_target
from shadowcap._interrupts import reraise_interrupt
from shadowcap._runtime.call_site import walk_stack
from shadowcap._runtime.context import (
    CallContext,
    active_captures,
    active_engines,
    current_context,
    is_suppressed,
    report_unrecorded_io,
)
from shadowcap._runtime.engine import Engine, Keywords
from shadowcap._runtime.patching import Hook

__tracebackhide__ = True  # pytest shows the application's frames, not these

# These change files on behalf of their caller.
_INTERMEDIARY_MODULES = tuple(
    """
    os pathlib shutil io codecs contextlib gzip bz2 lzma tarfile zipfile
    _pytest._py blockbuster loguru._ctime_functions matplotlib.cbook
    shadowcap._instrumentation shadowcap.adapters
    """.split()  # noqa: SIM905
)
_LOG_HANDLER_MODULES = ("logging", "concurrent_log_handler", "logbook.handlers", "loguru._file_sink")
_TOOL_MODULES = tuple(
    """
    _frozen_importlib_external importlib._bootstrap_external py_compile
    _pytest coverage execnet hypothesis pytest_cov testmon xdist
    _pydev_bundle _pydevd_bundle debugpy pydevd IPython.core.history
    jinja2.bccache matplotlib.font_manager numba.core.caching
    shadowcap._cli shadowcap._journal shadowcap._tools.verify shadowcap._tools.verify_reports
    shadowcap.pytest_plugin shadowcap.shadow
    """.split()  # noqa: SIM905
)
_TEMPFILE_CREATORS = ("_get_default_tempdir", "_mkstemp_inner", "mkdtemp")
_SQLITE_SUFFIX = re.compile(r"-(journal|wal|shm)$")
_SQLITE_TEMPORARY_PREFIX = "etilqs_"


# "write" changes the content or metadata of a path's target, and "entry" the name in its directory.
FileChangeKind = Literal["write", "entry", "mkdir"]


class FileChange(NamedTuple):
    """A change that a file system call is about to make."""

    kind: FileChangeKind
    path: str | int  # an int is an open descriptor
    directory_descriptor: int | None = None


class _SessionPaths:
    """The paths that one session exempts."""

    def __init__(self, engine: Engine) -> None:
        self.temporary_paths: set[str] = set()
        self.simulated_directories: set[str] = set()


class _PathParameter(NamedTuple):
    """A parameter of a function in `os` that holds a path to be changed."""

    kind: FileChangeKind
    position: int = 0
    name: str = "path"
    directory_keyword: str = "dir_fd"


_SOURCE = _PathParameter("entry", 0, "src", "src_dir_fd")
_DESTINATION = _PathParameter("entry", 1, "dst", "dst_dir_fd")
_PATH_PARAMETERS = {
    **dict.fromkeys(["remove", "unlink", "rmdir", "mkfifo", "mknod", "lchown"], (_PathParameter("entry"),)),
    **dict.fromkeys(
        ["truncate", "chmod", "chown", "utime", "setxattr", "removexattr"], (_PathParameter("write"),)
    ),
    **dict.fromkeys(["ftruncate", "fchmod", "fchown"], (_PathParameter("write", name="fd"),)),
    **dict.fromkeys(["rename", "replace"], (_SOURCE, _DESTINATION)),
    "link": (_SOURCE._replace(kind="write"), _DESTINATION),  # the source can be written through the new name
    "symlink": (_DESTINATION._replace(directory_keyword="dir_fd"),),
    "mkdir": (_PathParameter("mkdir"),),
}
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def create_hooks() -> list[Hook]:
    checks: dict[str, Callable[[Arguments, Keywords], object]] = {
        name: partial(_check_parameters, parameters) for name, parameters in _PATH_PARAMETERS.items()
    }
    checks["open"] = _check_os_open
    return [
        guard_builtin(_io, "open", partial(_check_if_guarded, _check_open)),
        *(
            guard_builtin(posix, name, partial(_check_if_guarded, check))
            for name, check in checks.items()
            if hasattr(posix, name)
        ),
    ]


def _check_if_guarded(
    check: Callable[[Arguments, Keywords], object], _: object, args: Arguments, kwargs: Keywords
) -> object:
    context = current_context.get()
    is_guarded = (
        not context.engine.is_capturing
        if isinstance(context, CallContext)
        else len(active_engines) != len(active_captures)
    )
    return check(args, kwargs) if is_guarded and not is_suppressed(context) else NotImplemented


def _get_argument(args: Arguments, kwargs: Keywords, position: int, name: str) -> object:
    return args[position] if position < len(args) else kwargs.get(name)


def _check_parameters(parameters: tuple[_PathParameter, ...], args: Arguments, kwargs: Keywords) -> object:
    for kind, position, name, directory_keyword in parameters:
        path = _decode_path(_get_argument(args, kwargs, position, name))
        is_link_itself = kind == "write" and not kwargs.get("follow_symlinks", True)
        if path is not None:
            change = FileChange("entry" if is_link_itself else kind, path, kwargs.get(directory_keyword))
            if not report_file_change(change, sys._getframe()):
                return None
    return NotImplemented


def _check_os_open(args: Arguments, kwargs: Keywords) -> object:
    flags, unnamed_flags = _get_argument(args, kwargs, 1, "flags"), getattr(os, "O_TMPFILE", -1)
    if isinstance(flags, int) and flags & _WRITING_FLAGS and flags & unnamed_flags != unnamed_flags:
        path = _decode_path(_get_argument(args, kwargs, 0, "path"))
        if path is not None and not report_file_change(
            FileChange("write", path, kwargs.get("dir_fd")), sys._getframe()
        ):
            return get_builtin(posix, "open")(os.devnull, os.O_RDWR)
    return NotImplemented


def _check_open(args: Arguments, kwargs: Keywords) -> object:
    mode = _get_argument(args, kwargs, 1, "mode")
    # An opener decides which file is opened, and calls `os.open` for it.
    if isinstance(mode, str) and mode.strip("rbt") and _get_argument(args, kwargs, 7, "opener") is None:
        path = _decode_path(_get_argument(args, kwargs, 0, "file"))
        if path is not None and not report_file_change(FileChange("write", path), sys._getframe()):
            options = {name: value for name, value in kwargs.items() if name != "file"}
            return get_builtin(_io, "open")(os.devnull, *args[1:], **options)
    return NotImplemented


def _decode_path(path: object) -> str | int | None:
    """Return None for an argument that the function itself will reject."""
    if isinstance(path, int):
        return int(path) if 0 <= path < 2**31 else None
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    return text if text and "\0" not in text else None


def report_file_change(change: FileChange, frame: FrameType | None) -> bool:
    """Report `change`, which `frame` is about to make. Return False if it is to succeed with no effect."""
    caller = _get_caller_module(frame)
    if _is_tool(caller):
        return True
    with hide_running_loop():
        try:
            path = resolve_path(change)
        except (OSError, TypeError) as error:
            reraise_interrupt(error)
            if not isinstance(error, FileNotFoundError):  # a bad descriptor, which the call itself rejects
                return True
            path = str(change.path)  # the working directory was deleted, but ".." still resolves
        exists = os.path.lexists(path)
        if caller == "tempfile":
            if not exists:
                add_temporary_path(path)
            return True
        if _is_exempt(change, path, exists):
            return True
        if _is_log_handler(caller, frame):
            return change.kind != "write" or not _is_simulated(os.path.dirname(path))
        if _is_in_startup() and not exists and change.kind == "mkdir":
            _simulate_directory(path)
        if change.kind == "mkdir" and _is_simulated(path):
            return False
        names = [path, os.path.basename(_remove_sqlite_suffix(path))]
        with suppress(FileNotFoundError):  # the working directory was deleted
            names.insert(0, path.removeprefix(real_os.getcwd() + os.sep))
    report_unrecorded_io("file", choose_target(names))
    return True


def _is_exempt(change: FileChange, path: str, exists: bool) -> bool:
    if change.kind == "mkdir" and exists:  # it fails, as `makedirs(exist_ok=True)` expects
        return True
    if change.kind == "write" and _is_stream_or_unnamed_file(
        change.path if type(change.path) is int else path
    ):
        return True
    return path.startswith(f"/proc/{real_os.getpid()}/") or _is_temporary(path)


def resolve_path(change: FileChange) -> str:
    """Return the absolute path that `change` affects, resolving symbolic links unless one is changed."""
    path = change.path
    if isinstance(path, int):
        return _get_descriptor_path(path)
    if change.directory_descriptor is not None and not os.path.isabs(path):
        path = os.path.join(_get_descriptor_path(change.directory_descriptor), path)
    directory, name = os.path.split(path)
    if change.kind == "write" or name in ("", os.curdir, os.pardir):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(directory), name)


def _get_descriptor_path(descriptor: int) -> str:
    real_os.fstat(descriptor)  # raises if it is not open
    if hasattr(fcntl, "F_GETPATH"):
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.path.realpath(f"/proc/self/fd/{descriptor}")


def _is_in_startup() -> bool:
    context = current_context.get()
    return (
        isinstance(context, CallContext)
        and context.engine.protects_files
        and any(entry.shared for entry in context.scope_stack)
    )


def _simulate_directory(path: str) -> None:
    """Treat `path` as created. Applications create log and upload directories that a new checkout lacks."""
    for engine in active_engines:
        if engine.protects_files:
            engine.session_state[_SessionPaths].simulated_directories.add(path)


def _is_simulated(path: str) -> bool:
    return any(path in engine.session_state[_SessionPaths].simulated_directories for engine in active_engines)


def _get_caller_module(frame: FrameType | None) -> str:
    """Return the name of the innermost module on the stack that is not an intermediary."""
    if any(map(_is_creating_temporary_path, walk_stack(frame))):
        return "tempfile"  # another library's wrapper of `os.open` or `os.mkdir` may be the direct caller
    modules = map(get_module_name, walk_stack(frame))
    return next((module for module in modules if not _is_in_packages(module, _INTERMEDIARY_MODULES)), "")


def _is_tool(module: str) -> bool:
    # The top-level module of matplotlib creates its cache directory.
    return _is_in_packages(module, _TOOL_MODULES) or module == "matplotlib"


def _is_log_handler(module: str, frame: FrameType | None) -> bool:
    """A handler's subclass or rotator may be in any module, and runs beneath `Handler.handle`."""
    return _is_in_packages(module, _LOG_HANDLER_MODULES) or any(
        caller.f_code.co_qualname == "Handler.handle" and get_module_name(caller) == "logging"
        for caller in walk_stack(frame)
    )


def _is_stream_or_unnamed_file(path: str | int) -> bool:
    """Return whether `path`, or that descriptor, is a device, stdout, stderr or a file without a name."""
    try:
        status = real_os.stat(path)
        is_named_file = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
        if stat.S_ISCHR(status.st_mode) or not status.st_nlink or (type(path) is int and not is_named_file):
            return True
        return any(os.path.samestat(status, real_os.fstat(descriptor)) for descriptor in (1, 2))
    except OSError as error:
        reraise_interrupt(error)
        return False


def add_temporary_path(path: str) -> None:
    """Exempt `path` in every open session, so that later runs of the application can use it."""
    for engine in active_engines:
        if not engine.is_capturing:
            engine.session_state[_SessionPaths].temporary_paths.add(path)


def _is_temporary(path: str) -> bool:
    """Whether `tempfile` created `path`, a directory above it, or the SQLite database that it belongs to."""
    if os.path.basename(path).startswith(_SQLITE_TEMPORARY_PREFIX):
        return True
    candidates = {path, _remove_sqlite_suffix(path)}
    while path := path.rpartition(os.sep)[0]:
        candidates.add(path)
    engines = [engine for engine in active_engines if engine.protects_files] or active_engines
    return any(candidates & engine.session_state[_SessionPaths].temporary_paths for engine in engines)


def _remove_sqlite_suffix(path: str) -> str:
    """Return the path of the database, if `path` is one of the files that SQLite keeps beside it."""
    return _SQLITE_SUFFIX.sub("", path)


def _is_creating_temporary_path(frame: FrameType) -> bool:
    return frame.f_code.co_name in _TEMPFILE_CREATORS and get_module_name(frame) == "tempfile"


def _is_in_packages(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)
