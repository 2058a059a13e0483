"""The worker process that `replay_in_subprocess` starts.

The worker receives a `WorkerJob`, and then sends: whether it entered a network namespace, None when the
application has started, and one result per run. A `ShadowcapError` can replace any of these messages.
"""

import _thread
import ctypes
import faulthandler
import fcntl
import gc
import os
import pickle
import re
import resource
import select
import socket
import struct
import sys
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Final

from shadowcap._codec.formatting import escape_unprintable
from shadowcap._errors import IncompleteCapture, JournalError, ReplayError, ShadowcapError
from shadowcap._fidelity import Fidelity
from shadowcap._journal.read.models import Run
from shadowcap._journal.reader import Journal, open_journal
from shadowcap._ports.entry import get_declared_entries
from shadowcap._ports.operation_spec import get_declared_ports
from shadowcap._redaction.message_masking import mask_secrets
from shadowcap._replay.base import ObservedBehavior
from shadowcap._replay.keys import LiveCall
from shadowcap._runtime import scopes
from shadowcap._runtime.context import suppress_recording
from shadowcap._tools.application.loader import (
    Application,
    NoSuchApplication,
    find_opaque_arguments,
    get_uncaptured_arguments_error,
)
from shadowcap._tools.application.results import (
    PACKAGE_DIRECTORY,
    EntryOutcome,
    ObservedBuildCall,
    RunResult,
    Verdict,
    get_verdict,
    summarize_cause,
)
from shadowcap._tools.application.worker_process import NETWORK_NEEDED_EXIT_CODE, WorkerJob, resolve_source
from shadowcap._tools.run_summary import get_entry_name

_MAX_TRACEBACK_FRAMES: Final = 3
_RUN_SPECIFIC_PREFIX: Final = re.compile(
    r"^(in run \S+, which it started: )?(\d+ events? \w+ not recorded: )?"
)
_EVENT_COUNT_PROBLEM: Final = re.compile(r"^the run made \d+ events.*")
_MAX_CACHED_FIDELITIES: Final = 1024

# Linux constants for unshare(2) and netdevice(7).
_CLONE_NEWUSER: Final = 0x10000000
_CLONE_NEWNET: Final = 0x40000000
_SIOCSIFFLAGS: Final = 0x8914
_IFF_UP: Final = 1

_pickled_fidelities: dict[object, bytes] = {}


def check_run(application: Application, run: Run, entry_name: str, observe: bool) -> RunResult:
    """Replay `run` in `application`. If `observe` is set, the result includes its calls and outcome."""
    try:
        invoke, session = application.prepare_invocation(run), application.create_run_replay(run)
        start_time = perf_counter()
        session.start()
    except (ReplayError, JournalError) as error:
        return build_error_result(run.id, entry_name, error)
    observed = session.start_observing() if observe else None
    invoke()
    try:
        session.stop()
        result = RunResult(
            run.id, entry_name, "passed", "", "", perf_counter() - start_time, session.fidelity
        )
    except JournalError as error:
        return build_error_result(run.id, entry_name, error)
    except ReplayError as error:
        failure, fidelity = get_uncaptured_arguments_error(run) or error, session.fidelity
        cause = summarize_cause(failure, fidelity).replace(
            escape_unprintable(run.name), escape_unprintable(entry_name)
        )
        verdict, seconds = get_verdict(failure, fidelity), perf_counter() - start_time
        if fidelity.values.counts.get("opaque") and _has_opaque_call_arguments(run):
            verdict = "incomplete"  # the recorded build would fail to match these calls too
        result = RunResult(run.id, entry_name, verdict, cause, _format_error(failure), seconds, fidelity)
    # A background failure cannot be attributed to a run, so the verdict is neither "passed" nor "failed".
    if result.verdict == "passed" and (background_failure := application.pop_background_failure()):
        cause = f"outside any run: {summarize_cause(background_failure)}"
        result = result._replace(verdict="incomplete", cause=cause, message=_format_error(background_failure))
    return result if observed is None else _add_observations(result, observed)


def _has_opaque_call_arguments(run: Run) -> bool:
    return any(find_opaque_arguments(call.arguments) for call in run.calls())


def _add_observations(result: RunResult, observed: ObservedBehavior) -> RunResult:
    # The outermost run ends last.
    outcomes = [EntryOutcome(*outcome) for outcome in observed.outcomes.values()]
    return result._replace(
        outcome=outcomes[-1] if outcomes else None, calls=tuple(map(_build_observed_call, observed.calls))
    )


def _build_observed_call(call: LiveCall) -> ObservedBuildCall:
    operation, context = call.operation, call.context
    return ObservedBuildCall(
        operation.resource, operation.name, context.scope, context.branch.path, call.arguments, call.is_shared
    )


def build_incomplete_result(run: Run, entry_name: str) -> RunResult:
    summary = "the recording is incomplete"
    reason = _EVENT_COUNT_PROBLEM.sub("events are missing", _RUN_SPECIFIC_PREFIX.sub("", run.problems[-1]))
    return RunResult(
        run.id, entry_name, "incomplete", f"{summary}: {reason}", "\n  ".join([summary, *run.problems])
    )


def build_error_result(
    run_id: str, entry_name: str, error: BaseException, cause_prefix: str = ""
) -> RunResult:
    is_recording_incomplete = isinstance(error, IncompleteCapture | JournalError)
    verdict: Verdict = "incomplete" if is_recording_incomplete else "failed"
    return RunResult(
        run_id, entry_name, verdict, mask_secrets(cause_prefix + summarize_cause(error)), _format_error(error)
    )


def _format_error(error: BaseException) -> str:
    lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    application_error = error.__cause__ if isinstance(error, ReplayError) else error
    frames = traceback.extract_tb(application_error.__traceback__) if application_error else []
    frames = [frame for frame in frames if not frame.filename.startswith((PACKAGE_DIRECTORY, "<frozen"))]
    innermost = frames[::-1][:_MAX_TRACEBACK_FRAMES]
    lines += (f"  raised in  {frame.filename}:{frame.lineno}, {frame.name}" for frame in innermost)
    return mask_secrets("\n".join(lines))


def enter_network_namespace() -> bool:
    """Move this single-threaded process into a loopback-only network namespace. Return True on success."""
    if sys.platform != "linux":
        return False
    # A security module can deny a later step, and unshare() is irreversible, so test in a forked child first.
    if (pid := os.fork()) == 0:
        try:
            _unshare_network()
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(pid, 0)[1] != 0:
        return False
    _unshare_network()
    return True


def _unshare_network() -> None:
    user_id, group_id = os.geteuid(), os.getegid()
    # In a user namespace, root would lose its access to other users' files.
    flags = _CLONE_NEWNET | (_CLONE_NEWUSER if user_id else 0)
    if ctypes.CDLL(None, use_errno=True).unshare(flags):  # `os.unshare` needs Python 3.12
        raise OSError(ctypes.get_errno(), "unshare failed")
    if user_id:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user_id} {user_id} 1")
        Path("/proc/self/gid_map").write_text(f"{group_id} {group_id} 1")
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _replay_runs(pipe: Connection, job: WorkerJob, journal: Journal, has_namespace: bool) -> None:
    pipe.send(has_namespace)
    runs = map(partial(_read_run, journal), job.run_ids)
    first_run_id = next((run.id for run in runs if not isinstance(run, RunResult)), None)
    application = _create_application(job, journal, first_run_id)
    startup_error = _start_application(application) if first_run_id else None
    gc.freeze()  # each replay leaves reference cycles; keep the application's objects out of their collection
    pipe.send(None)
    for run in map(partial(_read_run, journal), job.run_ids):
        if isinstance(run, RunResult):
            result = run
        elif startup_error is not None:
            result = build_error_result(run.id, get_entry_name(run), startup_error, "start-up: ")
        else:
            result = check_run(application, run, get_entry_name(run), job.observe)
        *leading_fields, fidelity, outcome, calls, _ = result
        pipe.send_bytes(
            pickle.dumps((*leading_fields, fidelity and _pickle_fidelity(fidelity), outcome, calls))
        )


def _pickle_fidelity(fidelity: Fidelity) -> bytes:
    """Pickle `fidelity` through a cache, since most runs have identical fidelities."""
    key = tuple([(dimension.status, dimension.reasons, *dimension.counts.items()) for dimension in fidelity])
    if key not in _pickled_fidelities:
        if len(_pickled_fidelities) > _MAX_CACHED_FIDELITIES:
            _pickled_fidelities.clear()
        _pickled_fidelities[key] = pickle.dumps(fidelity)
    return _pickled_fidelities[key]


def _read_run(journal: Journal, run_id: str) -> Run | RunResult:
    """Return the run, or its final result if it is incomplete or unreadable."""
    try:
        # Reading may download a segment, which the start-up replay session would block.
        with suppress_recording(None):
            run = journal.run(run_id)
            return run if run.complete else build_incomplete_result(run, get_entry_name(run))
    except JournalError as error:
        return build_error_result(run_id, "", error)


def _start_application(application: Application) -> BaseException | None:
    try:
        application.start()
    except NoSuchApplication:
        raise
    except BaseException as error:
        return error
    return None


def _send_declarations(pipe: Connection, job: WorkerJob, journal: Journal) -> None:
    if startup_error := _start_application(_create_application(job, journal, next(iter(job.run_ids), None))):
        raise ShadowcapError(mask_secrets(f"cannot load {job.app}: {summarize_cause(startup_error)}"))
    pipe.send((list(get_declared_entries()), get_declared_ports()))


def _create_application(job: WorkerJob, journal: Journal, first_run_id: str | None) -> Application:
    if os.path.isdir(job.directory):  # on a cluster, the application may be installed instead
        os.chdir(job.directory)
    return Application(job.app, job.directory, journal, first_run_id, job.profile, **job.options)


def _exit_on_parent_hangup(pipe: Connection) -> None:
    """Exit when the parent closes `pipe`, so that a hung run does not outlive a killed parent."""
    poller = select.poll()
    poller.register(pipe, select.POLLHUP)
    poller.poll()
    os._exit(1)


def _main() -> None:
    pipe = Connection(int(sys.argv.pop()))
    os.set_inheritable(pipe.fileno(), False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold recorded data
    # The parent reads tracebacks from stderr. Application output may contain secrets, so it is discarded.
    traceback_file = os.fdopen(os.dup(2), "w")
    faulthandler.enable(traceback_file)
    os.dup2(1, 2)
    try:
        job: WorkerJob = pipe.recv()
        has_namespace = job.use_namespace and enter_network_namespace()
        if has_namespace:
            scopes.live_block_callbacks.append(partial(os._exit, NETWORK_NEEDED_EXIT_CODE))
        _thread.start_new_thread(_exit_on_parent_hangup, (pipe,))
        journal = open_journal(resolve_source(job.source))
        if job.lists_declarations:
            _send_declarations(pipe, job, journal)
        else:
            _replay_runs(pipe, job, journal, has_namespace)
    except ShadowcapError as error:
        pipe.send(ShadowcapError(str(error)))
    except BaseException:
        traceback.print_exc(file=traceback_file)
        traceback_file.flush()
        os._exit(1)
    os._exit(0)  # the application's threads and exit handlers must not run after the replay session ends


if __name__ == "__main__":
    _main()
