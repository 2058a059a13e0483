"""Replays runs in a worker process, which is restarted if a run hangs, exits or may corrupt its state."""

import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice
from multiprocessing.connection import Connection, Pipe
from typing import Any, Final, NamedTuple

from shadowcap._config import Profile
from shadowcap._errors import ShadowcapError
from shadowcap._journal.read.storage import is_url
from shadowcap._journal.reader import open_journal
from shadowcap._tools.application.results import PACKAGE_DIRECTORY, RunResult
from shadowcap._tools.run_summary import get_entry_name

DEFAULT_TIMEOUT_SECONDS: Final = 60.0
# The exit code of a worker in a network namespace whose application deliberately uses the network.
NETWORK_NEEDED_EXIT_CODE: Final = 101
_MIN_STARTUP_TIMEOUT_SECONDS: Final = 120.0
_EXIT_TIMEOUT_SECONDS: Final = 5.0
_BATCH_DELAY_SECONDS: Final = 0.01  # lets results accumulate: a wakeup costs more than reading a result
_MAX_CONFIRMED_CAUSES: Final = 20  # each confirmation costs one application start-up
_MAX_STACK_FRAMES: Final = 10


class Build(NamedTuple):
    """One version of an application, for `compare_traffic`.

    Attributes:
        app: "module:object" for an ASGI or WSGI application, or a module that imports `@entry` functions.
        directory: The directory to import the application from.
        python: The path of the interpreter, which must have the same version of shadowcap installed.
            None selects the current interpreter.
    """

    app: str
    directory: str = "."
    python: str | None = None


class WorkerJob(NamedTuple):
    """The parameters that the parent sends to a worker process."""

    app: str
    directory: str
    source: str
    run_ids: Sequence[str]
    profile: Profile | None = None
    observe: bool = False
    options: Mapping[str, Any] = {}
    lists_declarations: bool = False  # send the application's entry points and ports, and replay nothing
    use_namespace: bool = False


class WorkerExited(Exception):
    """The worker exited or timed out. `args` is (description, the worker's stderr)."""

    def build_results(self, source: str, run_ids: Sequence[str], subject: str = "") -> Iterator[RunResult]:
        journal = open_journal(source)
        for run_id in run_ids:
            name = get_entry_name(journal.run(run_id))
            cause = f"{subject or name} {self.args[0]}"
            yield RunResult(
                run_id, name, "failed", cause, f"{cause}\n{_truncate_stacks(self.args[1])}".strip()
            )


class _NetworkNeeded(Exception):
    """The worker exited with NETWORK_NEEDED_EXIT_CODE."""


class ReplayCancelled(Exception):
    """The caller closed the write end of `cancel_pipe`."""


def resolve_source(source: str) -> str:
    """Return the path or URL `source` in a form that does not depend on the working directory."""
    return source if is_url(source) else os.path.abspath(source)


def replay_in_subprocess(
    build: Build,
    source: str,
    run_ids: Sequence[str],
    *,
    profile: Profile | None = None,
    observe: bool = False,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    hash_seed: int | None = None,
    cancel_pipe: Connection | None = None,
    **options: Any,
) -> Generator[RunResult]:
    """Yield one result per run, in order. Start-up is replayed from the process that recorded the first run.

    Closing the other end of `cancel_pipe` raises ReplayCancelled, even during a run. `timeout` is in seconds
    per run. `options` are passed to `replay()`.
    """
    pending_run_ids = deque(run_ids)
    confirmed_causes: set[str] = set()
    job = WorkerJob(
        build.app, os.path.abspath(build.directory), source, list(pending_run_ids), profile, observe, options
    )
    job = job._replace(use_namespace=not _needs_network(source, options))
    while pending_run_ids:
        try:
            with closing(
                _WorkerProcess(build.python or sys.executable, job, hash_seed, cancel_pipe)
            ) as worker:
                results = islice(
                    worker.receive_results(timeout), len(job.run_ids) - len(pending_run_ids), None
                )
                for result in _take_reliable_results(results, confirmed_causes):
                    pending_run_ids.popleft()
                    yield result._replace(network_namespace=worker.has_namespace)
            job = job._replace(run_ids=list(pending_run_ids))
        except _NetworkNeeded:  # finished runs are replayed again to rebuild their in-memory state
            job = job._replace(use_namespace=False)


def _needs_network(source: str, options: Mapping[str, Any]) -> bool:
    """Whether the worker needs the network. Any `allow` pattern but an absolute path may require it."""
    allows_network = any(not pattern.startswith("/") for pattern in options.get("allow", ()))
    return allows_network or bool(options.get("allow_local")) or is_url(source)


def load_declarations(
    build: Build, source: str, first_run_id: str | None
) -> tuple[list[str], dict[str, list[str]]]:
    """Start the application in a worker. Return its entry point names, and operation names by resource."""
    job = WorkerJob(
        build.app,
        os.path.abspath(build.directory),
        source,
        [first_run_id] if first_run_id else [],
        lists_declarations=True,
    )
    with closing(_WorkerProcess(build.python or sys.executable, job)) as worker:
        try:
            return worker.receive_message(_MIN_STARTUP_TIMEOUT_SECONDS)  # type: ignore[no-any-return]
        except WorkerExited as error:
            raise ShadowcapError(f"cannot load {build.app}: its start-up {error.args[0]}") from None


def _take_reliable_results(results: Iterator[RunResult], confirmed_causes: set[str]) -> Iterator[RunResult]:
    """Yield `results` up to a failure that an earlier failure may have caused, such as by leaking a lock.

    Each cause must occur once in a worker that has had no previous failure, and is then added to
    `confirmed_causes`.
    """
    is_clean = True
    for result in results:
        is_new = result.cause not in confirmed_causes and len(confirmed_causes) < _MAX_CONFIRMED_CAUSES
        if result.verdict == "failed" and is_new and not is_clean:
            return
        if result.verdict != "passed" and result.seconds:  # 0 seconds means that no application code ran
            confirmed_causes.add(result.cause)
            is_clean = False
        yield result


class _WorkerProcess:
    """The parent's handle on one worker process."""

    def __init__(
        self, python: str, job: WorkerJob, hash_seed: int | None = None, cancel_pipe: Connection | None = None
    ) -> None:
        self._python, self._job = python, job
        self.has_namespace = False
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115 - closed in close()
        self._pipe, worker_pipe = Pipe()
        self._poller = select.poll()  # Connection.poll() builds a selector on every call
        self._poller.register(self._pipe, select.POLLIN)
        if cancel_pipe is not None:
            self._poller.register(cancel_pipe, select.POLLIN)
        command = [python, "-P", "-m", "shadowcap._tools.application.worker", str(worker_pipe.fileno())]
        try:
            with worker_pipe:
                self._process = subprocess.Popen(
                    command,
                    env=None if hash_seed is None else os.environ | {"PYTHONHASHSEED": str(hash_seed)},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=self._stderr_file,
                    pass_fds=[worker_pipe.fileno()],
                )
        except OSError as error:
            self._pipe.close()
            self._stderr_file.close()
            raise ShadowcapError(f"cannot run {python}: {error.strerror}") from error
        with suppress(ConnectionError):  # the worker has exited, which receive_message() reports
            self._pipe.send(job)

    def receive_results(self, timeout: float) -> Iterator[RunResult]:
        """Yield results until the last run, or until the run during which the worker exited or timed out."""
        job, startup_timeout = self._job, max(timeout, _MIN_STARTUP_TIMEOUT_SECONDS)
        self._wait_for_handshake(startup_timeout)
        try:
            self.receive_message(startup_timeout)
        except WorkerExited as error:
            yield from error.build_results(job.source, job.run_ids, "start-up")
            return
        for run_id in job.run_ids:
            try:
                *leading_fields, fidelity, outcome, calls = self.receive_message(timeout)
            except WorkerExited as error:
                yield from error.build_results(job.source, [run_id])
                return
            yield RunResult._make(
                (*leading_fields, fidelity and _unpickle_fidelity(fidelity), outcome, calls, False)
            )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        self._stderr_file.close()

    def _wait_for_handshake(self, startup_timeout: float) -> None:
        """Receive the first message. No application code has run yet, so a failure is a setup error."""
        try:
            self.has_namespace = bool(self.receive_message(startup_timeout))
        except WorkerExited as error:
            reason = error.args[1].rpartition("\n")[2] or error.args[0]
            raise ShadowcapError(f"cannot replay in {self._python}: {reason}") from None

    def receive_message(self, timeout: float) -> Any:
        if not (ready := self._poller.poll(0)):
            time.sleep(_BATCH_DELAY_SECONDS)
            ready = self._poller.poll(timeout * 1000)
        if any(descriptor != self._pipe.fileno() for descriptor, _ in ready):
            raise ReplayCancelled
        if not ready:
            self._process.send_signal(signal.SIGABRT)  # faulthandler then dumps the stacks
            self._wait_for_exit()
            raise WorkerExited(f"did not end within {timeout:g} s", self._read_stderr())
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            if self.has_namespace and self._wait_for_exit() == NETWORK_NEEDED_EXIT_CODE:
                raise _NetworkNeeded from None
            raise WorkerExited(
                f"ended the process with {_format_exit_status(self._wait_for_exit())}", self._read_stderr()
            ) from None
        if isinstance(message, ShadowcapError):
            raise message
        return message

    def _wait_for_exit(self) -> int:
        try:
            return self._process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def _read_stderr(self) -> str:
        self._stderr_file.seek(0)
        text = self._stderr_file.read().decode(errors="replace").partition("\nExtension modules:")[0]
        return text.removeprefix("Fatal Python error: Aborted").strip()


# Most runs have identical fidelities, which the cache stores once.
_unpickle_fidelity = lru_cache(256)(pickle.loads)


def _truncate_stacks(stacks: str) -> str:
    """Keep the innermost frames of each thread in `stacks` that has frames outside shadowcap."""
    threads = (
        [line for line in stack.split("\n") if PACKAGE_DIRECTORY not in line]
        for stack in stacks.split("\n\n")
    )
    return "\n".join(line for lines in threads if len(lines) > 1 for line in lines[: 1 + _MAX_STACK_FRAMES])


def _format_exit_status(status: int) -> str:
    return f"exit code {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
