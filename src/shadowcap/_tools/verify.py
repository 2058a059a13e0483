"""Replays every run of a capture against the current code, in parallel shards."""

import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import cached_property
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, Final, NamedTuple, Self, Unpack

from shadowcap._config import Profile
from shadowcap._errors import ShadowcapError
from shadowcap._journal.read.completeness import describe_losses
from shadowcap._journal.read.storage import open_storage
from shadowcap._journal.reader import Journal, open_journal
from shadowcap._session.options import SessionOptions, validate_options
from shadowcap._tools.application.results import RunResult, Verdict
from shadowcap._tools.application.worker_process import (
    DEFAULT_TIMEOUT_SECONDS,
    Build,
    replay_in_subprocess,
    resolve_source,
)


class VerifyTask(NamedTuple):
    """The parameters that all shards share. It is pickled for Dask workers."""

    build: Build
    source: str
    settings: dict[str, Any]

    def stream_results(
        self, run_ids: Sequence[str], cancel_pipe: Connection | None = None
    ) -> Generator[RunResult]:
        return replay_in_subprocess(
            self.build, self.source, run_ids, cancel_pipe=cancel_pipe, **self.settings
        )

    def collect_results(self, run_ids: Sequence[str]) -> list[RunResult]:
        return list(self.stream_results(run_ids))


class LocalExecutor:
    """Runs one worker process per thread. With a process pool, one run's crash would fail every shard."""

    def __init__(self, worker_count: int | None) -> None:
        usable_cpus = (
            os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        )
        self.worker_count = worker_count or len(usable_cpus)
        self._executor = ThreadPoolExecutor(self.worker_count)
        self._cancel_reader, self._cancel_writer = Pipe(duplex=False)
        self._result_queue: SimpleQueue[RunResult | Future[None]] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cancel_writer.close()
        self._executor.shutdown(cancel_futures=True)
        self._cancel_reader.close()

    def replay_shards(self, task: VerifyTask, shards: list[Sequence[str]]) -> Iterator[RunResult]:
        for run_ids in shards:
            self._executor.submit(self._enqueue_results, task, run_ids).add_done_callback(
                self._result_queue.put
            )
        for _ in shards:
            while not isinstance(item := self._result_queue.get(), Future):
                yield item
            item.result()

    def _enqueue_results(self, task: VerifyTask, run_ids: Sequence[str]) -> None:
        for result in task.stream_results(run_ids, self._cancel_reader):
            self._result_queue.put(result)


class DaskExecutor:
    """Runs shards on the Dask cluster at `scheduler`."""

    def __init__(self, scheduler: str) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise ShadowcapError("a scheduler needs Dask: pip install 'shadowcap[dask]'") from error
        try:
            self._client: Any = Client(scheduler, set_as_default=False, timeout=10)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise ShadowcapError(f"cannot reach the Dask scheduler at {scheduler}: {error}") from error

    @property
    def worker_count(self) -> int:
        return sum(self._client.nthreads().values()) or 1  # an adaptive cluster may have no workers yet

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._client.close()

    def replay_shards(self, task: VerifyTask, shards: list[Sequence[str]]) -> Iterator[RunResult]:
        executor = self._client.get_executor(pure=False)
        for future in as_completed([executor.submit(task.collect_results, run_ids) for run_ids in shards]):
            yield from future.result()


class FailureGroup(NamedTuple):
    """The runs that did not pass for the same reason.

    Attributes:
        verdict: "failed" or "incomplete".
        cause: A one-line description without run-specific values.
        results: The results of those runs, in recorded order.
    """

    verdict: Verdict
    cause: str
    results: Sequence[RunResult]


class Verification:
    """The result of `verify()`.

    Attributes:
        captures: The path or URL that was verified.
        app: The application name that was passed to `verify()`.
        results: One result per run, in recorded order. Each has `run` (the id), `name`, `verdict`, `cause`,
            `message`, `seconds` and `fidelity`.
        problems: Damage and data loss in the capture, other than incomplete runs. A capture without runs is
            reported here.
        counts: The number of runs by verdict.
    """

    def __init__(
        self, captures: str, app: str, results: Sequence[RunResult], problems: Sequence[str]
    ) -> None:
        self.captures = captures
        self.app = app
        self.results = results
        self.problems = [*problems] if results else [*problems, f"{captures} has no runs"]
        self.counts = Counter[str](result.verdict for result in results)

    def __repr__(self) -> str:
        return f"<Verification of {self.app}: {self.verdict}, {dict(self.counts)}>"

    @property
    def verdict(self) -> Verdict:
        """The verdict: "failed" if any run failed, "incomplete" if any data is missing, or "passed"."""
        if self.counts["failed"]:
            return "failed"
        return "incomplete" if self.counts["incomplete"] or self.problems else "passed"

    @property
    def passed(self) -> bool:
        """Whether `verdict` is "passed": there are runs, all of them passed, and there are no `problems`."""
        return self.verdict == "passed"

    @property
    def network_namespace(self) -> bool:
        """Whether every run was replayed in a network namespace that has only loopback."""
        return bool(self.results) and all(result.network_namespace for result in self.results)

    @cached_property
    def causes(self) -> list[FailureGroup]:
        """The runs that did not pass, grouped by cause. Failed groups come first, then larger groups.

        Each group has `verdict`, `cause` and `results`.
        """
        groups: dict[tuple[Verdict, str], list[RunResult]] = {}
        for result in self.results:
            if result.verdict != "passed":
                groups.setdefault((result.verdict, result.cause), []).append(result)
        causes = (FailureGroup(*key, results) for key, results in groups.items())
        return sorted(causes, key=lambda group: (group.verdict != "failed", -len(group.results)))

    def summary(self) -> dict[str, Any]:
        """Return the JSON-serializable "summary" line of `shadowcap verify --jsonl`."""
        return {
            "type": "summary",
            "tool": "verify",
            "verdict": self.verdict,
            "app": self.app,
            "captures": self.captures,
            "runs": len(self.results),
            **{verdict: self.counts[verdict] for verdict in ("passed", "failed", "incomplete")},
            "network_namespace": self.network_namespace,
            "problems": self.problems,
            "causes": [
                {"verdict": verdict, "cause": cause, "count": len(results), "example": results[0].run}
                for verdict, cause, results in self.causes
            ],
        }


# Each shard costs one application start-up, and on a cluster reports no progress until it finishes.
_MIN_SHARD_RUNS: Final = 100
_MAX_SHARD_RUNS: Final = 20_000


def verify(
    captures: str | os.PathLike[str],
    *,
    app: str,
    app_dir: str | os.PathLike[str] = ".",
    profile: Profile | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
    **options: Unpack[SessionOptions],
) -> Verification:
    """Replay every run in `captures` against the current code, in worker processes with live I/O blocked.

    Args:
        captures: The path or URL of a journal or a capture directory.
        app: "module:object" for an ASGI or WSGI application or a factory of one, or a module that imports
            the `@entry` functions. It is imported only in the worker processes.
        app_dir: The directory to import the application from.
        profile: The matching rules for each replay.
        timeout: The maximum duration of one run, in seconds. Start-up is allowed at least 120 seconds.
        jobs: The number of worker processes. The default is one per CPU. Ignored if `scheduler` is set.
        scheduler: The address of a Dask scheduler whose workers replay the runs. Needs the `dask` extra.
        progress: Called with the finished and the total run count, at the start and after each run.
        **options: The settings of `replay()`, such as `hosts`, `allow` and `secret_names`.

    Returns:
        The result of each run and the overall verdict. A failing run does not raise an exception.

    Raises:
        ValueError: `timeout` or `jobs` is out of range.
        JournalError: `captures` cannot be opened.
        ShadowcapError: `app` does not exist, a worker cannot start, or the scheduler is unavailable.
    """
    if not 0 < timeout < 1e6:
        raise ValueError(f"timeout must be between 0 and 1,000,000 seconds, not {timeout!r}")
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be 1 or more, not {jobs!r}")
    source = os.fspath(captures)
    if (directory := open_storage(source)).is_directory() and not directory.list_journals():
        return Verification(directory.name, app, [], [])
    journal = open_journal(source)
    sessions = [[run.id for run in part.runs()] for part in journal.parts()]
    total = sum(map(len, sessions))
    settings: dict[str, Any] = {"profile": profile, "timeout": timeout, **validate_options(options)}
    task = VerifyTask(Build(app, os.path.abspath(app_dir)), resolve_source(source), settings)
    results: dict[str, RunResult] = {}
    progress(0, total)
    with DaskExecutor(scheduler) if scheduler else LocalExecutor(jobs) as executor:
        shards = list(split_into_shards(sessions, executor.worker_count))
        for result in executor.replay_shards(task, shards):
            results[result.run] = result
            progress(len(results), total)
        # A run may depend on a value that a run in another shard cached. Such sessions are replayed
        # again as one shard, so that the verdict does not depend on the worker count.
        split_sessions = (runs for runs in sessions if runs not in shards)
        interdependent_sessions = [
            runs for runs in split_sessions if any(results[run].needs_another_run for run in runs)
        ]
        results.update(
            (result.run, result) for result in executor.replay_shards(task, [*interdependent_sessions])
        )
    ordered_results = [results[run] for runs in sessions for run in runs]
    return Verification(directory.name, app, ordered_results, list_journal_damage(journal))


def list_journal_damage(journal: Journal) -> list[str]:
    """Return the damage and losses in `journal`. They can remove entire runs, which no result then shows."""
    if journal.status == "corrupt":
        return journal.problems
    readers = (reader for part in journal.parts() for reader in part.reader.iter_files())
    reasons = (
        lost_range.reason
        for reader in readers
        for lost_range in reader.recorded_lost_ranges + reader.scan.lost_ranges
    )
    return [*dict.fromkeys(reasons), *describe_losses(journal.losses)]


def split_into_shards(sessions: list[list[str]], worker_count: int) -> Iterator[Sequence[str]]:
    """Split each session's run ids into contiguous shards. Sessions are not mixed: each has its start-up."""
    runs_per_worker = -(-sum(map(len, sessions)) // worker_count)
    max_shard_size = min(max(runs_per_worker, _MIN_SHARD_RUNS), _MAX_SHARD_RUNS)
    for runs in sorted(filter(None, sessions), key=len, reverse=True):
        shard_count = -(-len(runs) // max_shard_size)
        yield from (
            runs[len(runs) * index // shard_count : len(runs) * (index + 1) // shard_count]
            for index in range(shard_count)
        )
