"""Allows or denies the system calls of C libraries, which `native/guard.c` intercepts.

Most decisions are made on a helper thread, while the calling thread waits without the GIL. This module also
handles a library's background threads, which can outlive a replay or block its main thread.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import os
import sys
from _thread import RLock
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Final, Literal, NamedTuple

from shadowcap._errors import ReplayAborted, ReplayError
from shadowcap._instrumentation import socket_address
from shadowcap._instrumentation.caller_filter import get_module_name
from shadowcap._instrumentation.file_guard import (
    FileChange,
    FileChangeKind,
    add_temporary_path,
    report_file_change,
    resolve_path,
)
from shadowcap._instrumentation.process_guard import report_process, report_signal
from shadowcap._instrumentation.socket_guard import is_checked_in_python
from shadowcap._journal.concurrency import sleep_unpatched
from shadowcap._native import lib
from shadowcap._record.recorder import Recorder
from shadowcap._replay.replayer import Replayer
from shadowcap._runtime import scopes
from shadowcap._runtime.call_site import native_caller_frame
from shadowcap._runtime.context import (
    CallContext,
    SuppressedContext,
    active_engines,
    current_context,
    get_context,
    is_orphan,
    is_suppressed,
)
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.patching import Hook

__tracebackhide__ = True  # pytest shows the application's frames, not these

# Only `interrupt_main` simulates this signal. Platforms that lack it have no guard on C libraries.
_ABORT_SIGNAL = getattr(_signal, "SIGRTMAX", None)
_QUEUED_SEND_SECONDS: Final = 0.25


SystemCallKind = (
    FileChangeKind
    | Literal["connect", "send", "send to", "lookup", "resolved", "process", "signal", "temporary"]
)

_FILE_CALL_KINDS: Final = ("write", "entry", "mkdir")
# These access only the machine's own state: users and groups, the clock of `uuid1`, and the font cache.
_SYSTEM_LIBRARIES: Final = ("libnss_", "libuuid", "libfontconfig")
# These have already checked the server by name, and cancel a recorded statement over a separate connection.
_LIBPQ_CALLER_PREFIXES: Final = (
    "psycopg.",
    "shadowcap.adapters._sql.postgres.psycopg",
    "shadowcap.adapters._sql.postgres.fake_server",
    "shadowcap.adapters._sql.postgres.libpq_guard",
)
_SQL_COMMON_PACKAGE: Final = "shadowcap.adapters._sql"  # its modules call libpq too, unlike other drivers

_engines: set[Engine] = set()
_mode_lock = RLock()
os.register_at_fork(after_in_child=_mode_lock._at_fork_reinit)  # type: ignore[attr-defined]


class _SystemCall(NamedTuple):
    """A system call that guard.c has intercepted."""

    kind: SystemCallKind
    subject: bytes  # a `sockaddr`, a host name, a program or a path
    detail: int  # the local port of a send, the port of a lookup, a pid, or a path's `dir_fd`
    library: str
    frame: FrameType | None


class _PendingAbort:
    """The error that the signal handler is to raise in the main thread of one session."""

    def __init__(self, engine: Engine) -> None:
        self.error: ReplayAborted | None = None


def create_hooks() -> list[Hook]:
    """Return the hook that restores the imports. `open_session` rebinds them, so a capture never does."""
    return [Hook("imports of C libraries", lambda: None, _restore_imports)]


def open_session(engine: Engine) -> None:
    """Start guarding C libraries for `engine`, if it is a recording or a replay."""
    if engine.is_capturing or not isinstance(engine, Recorder | Replayer):
        return
    _engines.add(engine)
    _update_mode()
    lib.sc_guard_rebind(True)
    if isinstance(engine, Replayer):
        _install_abort_handler(engine)
        engine.close_callbacks[_report_unobserved_calls] = partial(
            _report_unobserved_calls, engine, lib.sc_guard_get_timeout_count()
        )


def close_session(engine: Engine) -> None:
    _engines.discard(engine)
    _update_mode()


def _restore_imports() -> bool:
    lib.sc_guard_rebind(False)
    return True


def _update_mode() -> None:
    with _mode_lock:  # otherwise another thread's outdated mode could be set last
        lib.sc_guard_set_mode(_compute_mode(), id(_decide_system_call))


def _compute_mode() -> int:
    mode = 0
    for engine in tuple(_engines):
        if not engine.is_closed:
            mode |= lib.SC_REPLAYING if engine.is_replaying else lib.SC_RECORDING
            mode |= lib.SC_PROTECTING_FILES if engine.protects_files else 0
    return mode


def _report_unobserved_calls(engine: Replayer, initial_timeout_count: int) -> None:
    lib.sc_guard_rebind(True)
    _wait_for_queued_sends(engine)
    if not lib.sc_guard_is_complete():
        reason = (
            "not all system calls were intercepted: a library has Go code, or the platform is unsupported"
        )
        engine.fidelity_builder.add_deviation("isolation", "unobserved", reason)
    if lib.sc_guard_is_listing_suspended():
        reason = "files that C libraries changed are not all listed, because another thread kept the GIL"
        engine.fidelity_builder.add_deviation("coverage", "files", reason)
    if timeout_count := lib.sc_guard_get_timeout_count() - initial_timeout_count:
        reason = "a system call of a C library was blocked unchecked, because another thread kept the GIL"
        engine.fidelity_builder.add_failure("isolation", "blocked", reason, timeout_count)


def _decide_system_call(
    kind: SystemCallKind,
    subject: bytes,
    detail: int,
    library: bytes,
    context: Context | None,
    frame: FrameType | None,
) -> int:
    """Return the decision for guard.c. `context` and `frame` are None on a thread that C code started."""
    call = _SystemCall(kind, subject, detail, os.fsdecode(library), frame)
    call_context = context.get(current_context) if context else None
    is_allowed = Context().run(_check_call, call, call_context)
    # A bypass can end before the file is closed, so a decision made in one is not cached.
    is_cacheable = not (subject or is_suppressed(call_context) or scopes.open_live_blocks)
    decision: int = lib.SC_DENY if not is_allowed else lib.SC_EXEMPT if is_cacheable else lib.SC_ALLOW
    return decision


def _check_call(call: _SystemCall, call_context: CallContext | SuppressedContext | None) -> bool:
    if call.kind == "resolved":
        address, _, name = os.fsdecode(call.subject).partition(" ")
        socket_address.register_addresses(name, [address])
    elif call.kind == "temporary":
        add_temporary_path(resolve_path(FileChange("entry", os.fsdecode(call.subject))))
    elif not _is_guarded_elsewhere(call):
        native_caller_frame.set(call.frame)
        current_context.set(call_context)
        contexts = _find_report_contexts(call, call_context)
        decisions = [_report_in_context(context, call) for context in contexts]  # each replay must fail
        return all(decisions)
    return True


def _is_guarded_elsewhere(call: _SystemCall) -> bool:
    if os.path.basename(call.library).startswith(_SYSTEM_LIBRARIES) or _is_called_from(call, "uuid"):
        return True
    if "/grpc/_cython/" in call.library:  # its threads maintain connections that the adapter allowed
        return all("grpc" in engine.adapters for engine in active_engines)
    if _is_uvloop(call):
        return call.kind not in ("send", "send to", "signal")
    if call.frame is None or call.kind in _FILE_CALL_KINDS:
        return False
    module = get_module_name(call.frame)
    is_from_postgres_adapter = (
        module.startswith(_LIBPQ_CALLER_PREFIXES) or module.rpartition(".")[0] == _SQL_COMMON_PACKAGE
    )
    return is_from_postgres_adapter or (call.kind == "send" and is_checked_in_python(call.frame))


def _is_called_from(call: _SystemCall, module: str) -> bool:
    return call.frame is not None and get_module_name(call.frame) == module


def _is_uvloop(call: _SystemCall) -> bool:
    return "/uvloop/" in call.library


def _find_report_contexts(
    call: _SystemCall, call_context: CallContext | SuppressedContext | None
) -> list[CallContext]:
    """Return the contexts to report `call` in: the caller's, or one per session that it may belong to."""
    if is_suppressed(call_context):
        return []
    # uvloop sends later, in the context of the code that runs the loop.
    if call.frame is not None and not _is_uvloop(call):
        if isinstance(call_context, CallContext) and not is_orphan():
            return [] if call_context.engine.is_capturing else [call_context]
        engines = sorted(
            (engine for engine in active_engines if not engine.is_capturing),
            key=lambda engine: engine.is_replaying,
        )
        return [CallContext(engine, engine.orphan_parent) for engine in engines]
    replay_contexts = [
        CallContext(engine, engine.orphan_parent) for engine in active_engines if engine.is_replaying
    ]
    if not scopes.open_live_blocks and not _has_concurrent_recording(replay_contexts):
        return replay_contexts
    for context in replay_contexts:
        context.engine.report_unrecorded_io(
            context, "C library", os.path.basename(call.library), is_allowed=True
        )
    return []


def _has_concurrent_recording(replay_contexts: list[CallContext]) -> bool:
    executor_ids = [context.engine.root_branch.executor_id for context in replay_contexts]
    return any(
        not engine.is_replaying
        and not engine.is_capturing
        and engine.root_branch.executor_id not in executor_ids
        for engine in active_engines
    )


def _report_in_context(context: CallContext, call: _SystemCall) -> bool:
    """Report `call` to the session of `context`, and return whether it may proceed."""
    if context.engine.is_closed:  # a thread that outlived its replay is denied
        current_context.set(context)
    else:
        copy = CallContext(context.engine, context.branch, context.scope_stack)
        copy.inner_context = copy
        copy.build_event_context().activate()
    try:
        if call.kind in _FILE_CALL_KINDS:
            directory_descriptor = call.detail if call.subject and call.detail >= 0 else None
            change = FileChange(call.kind, os.fsdecode(call.subject) or call.detail, directory_descriptor)
            return report_file_change(change, call.frame)
        _REPORTERS[call.kind](call)
    except ReplayError:  # the replay has stored the failure
        return False
    except ReplayAborted as error:
        _request_abort(context.engine, error)
        return False
    return True


def _report_address(call: _SystemCall) -> None:
    address = _parse_address(call.subject)
    if isinstance(address, tuple):
        if call.kind == "send" and socket_address.was_accepted(call.detail, address):
            return
        if socket_address.is_own_server(*address) and (context := get_context()) is not None:
            return context.engine.report_unrecorded_io(
                context, "own server", f"{address[0]}:{address[1]}", is_allowed=True
            )
    socket_address.report_connection(address)


def _parse_address(sockaddr: bytes) -> tuple[str, int] | bytes:
    """Return the host and port in a Linux `sockaddr`, or the path of a Unix socket."""
    family, port = int.from_bytes(sockaddr[:2], sys.byteorder), int.from_bytes(sockaddr[2:4], "big")
    if family == _socket.AF_UNIX:  # an abstract name begins with a null byte
        return sockaddr[2:3] + sockaddr[3:].partition(b"\0")[0]
    packed = sockaddr[4:8] if family == _socket.AF_INET else sockaddr[8:24]
    return _socket.inet_ntop(family, packed).removeprefix("::ffff:"), port


_REPORTERS: dict[str, Callable[[_SystemCall], None]] = {
    **dict.fromkeys(["connect", "send", "send to"], _report_address),
    "lookup": lambda call: socket_address.report_lookup(call.subject, call.detail),
    "process": lambda call: report_process(call.subject),
    "signal": lambda call: report_signal(call.detail),
}


def _wait_for_queued_sends(engine: Replayer) -> None:
    """Keep the guard on while a Kafka client, which sends after `produce()` has returned, tries to send."""
    if "confluent_kafka" in sys.modules and _has_kafka_thread():
        reason = "a Kafka client outlived the replay, and may send what it has queued"
        engine.fidelity_builder.add_deviation("isolation", "unobserved", reason)
        if not any(other.is_replaying and other is not engine for other in active_engines):
            sleep_unpatched(_QUEUED_SEND_SECONDS)


def _has_kafka_thread() -> bool:
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            if path.read_bytes().startswith(b"rdk:"):
                return True
    return False


def _install_abort_handler(engine: Engine) -> None:
    """Handle the signal until `engine` closes, unless it already has a handler."""
    if _ABORT_SIGNAL and _signal.getsignal(_ABORT_SIGNAL) == _signal.SIG_DFL:
        _set_abort_handler(_raise_pending_abort)
        engine.close_callbacks[_set_abort_handler] = partial(_set_abort_handler, _signal.SIG_DFL)


def _request_abort(engine: Engine, error: ReplayAborted) -> None:
    """Raise `error` in the main thread, if that thread is running in `engine`.

    It may be waiting for a thread that retries a blocked call, as in Kafka's `flush()`. Only a signal
    handler can raise there.
    """
    if _ABORT_SIGNAL and _signal.getsignal(_ABORT_SIGNAL) is _raise_pending_abort:
        engine.session_state[_PendingAbort].error = error
        _thread.interrupt_main(_ABORT_SIGNAL)


def _set_abort_handler(handler: object) -> None:
    with suppress(ValueError):  # only the main thread may set one
        _signal.signal(_ABORT_SIGNAL, handler)


def _raise_pending_abort(*_: object) -> None:
    context = current_context.get()
    if isinstance(context, CallContext) and not context.engine.is_closed:
        pending = context.engine.session_state[_PendingAbort]
        error, pending.error = pending.error, None
        if error is not None:
            raise error
