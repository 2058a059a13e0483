"""Accumulates the result of a replay: the counts and reasons of its fidelity, and its errors."""

from asyncio import CancelledError
from collections import Counter
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from shadowcap._errors import IncompleteCapture, LiveCallBlocked, ReplayAborted, ReplayError
from shadowcap._foreign_guards import hide_running_loop
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._replay.error_messages import format_message, format_omitted_count
from shadowcap._replay.event_index import EventIndex
from shadowcap._replay.scheduler import Scheduler
from shadowcap._replay.state import BranchState
from shadowcap._runtime.operation import Operation

if TYPE_CHECKING:
    from shadowcap._fidelity import Fidelity

_MAX_REASONS = 10
_EXACT, _QUALIFIED, _UNKNOWN, _FAILED = range(4)
_STATUSES = ("exact", "qualified", "unknown", "failed")

_MAX_RETRIES = 25
_MAX_SLOW_RETRIES = 3
_EXPECTED_ERRORS = (ReplayError, ReplayAborted, CancelledError, SystemExit, KeyboardInterrupt)


class FidelityBuilder:
    """Collects counts and reasons by dimension. A dimension's status is the worst one that was added."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._worst_statuses: dict[str, int] = {}
        self._reasons: dict[str, dict[str, int]] = {}

    def add_count(self, dimension: str, counter_name: str, count: int = 1) -> None:
        if count:
            self._counts[dimension, counter_name] += count

    def get_total(self, dimension: str, *counter_names: str) -> int:
        return sum(self._counts[dimension, counter_name] for counter_name in counter_names)

    def add_deviation(self, dimension: str, counter_name: str, reason: str, count: int = 1) -> None:
        """Count a difference that does not fail the replay, which makes `dimension` qualified."""
        self._add_reason(_QUALIFIED, dimension, counter_name, reason, count)

    def add_unknown(self, dimension: str, counter_name: str, reason: str) -> None:
        self._add_reason(_UNKNOWN, dimension, counter_name, reason, 1)

    def add_failure(self, dimension: str, counter_name: str, reason: str, count: int = 1) -> None:
        self._add_reason(_FAILED, dimension, counter_name, reason, count)

    def _add_reason(self, status: int, dimension: str, counter_name: str, reason: str, count: int) -> None:
        self.add_count(dimension, counter_name, count)
        worst_status = self._worst_statuses.get(dimension, _EXACT)
        self._worst_statuses[dimension] = max(status, worst_status)
        reasons = self._reasons.setdefault(dimension, {})
        if len(reasons) < _MAX_REASONS or status > worst_status:
            reasons[reason] = max(status, reasons.get(reason, status))

    def build_fidelity(self) -> "Fidelity":
        reasons = tuple((name, tuple(statuses.items())) for name, statuses in self._reasons.items())
        return _build_fidelity(tuple(self._counts.items()), reasons)


@lru_cache(256)  # runs of one entry point usually have equal counts
def _build_fidelity(
    counts: tuple[tuple[tuple[str, str], int], ...],
    reasons: tuple[tuple[str, tuple[tuple[str, int], ...]], ...],
) -> "Fidelity":
    import attrs

    from shadowcap._fidelity import Dimension, Fidelity, Status

    def build_dimension(name: str) -> Dimension:
        ranked_reasons = sorted(dict(reasons).get(name, ()), key=lambda pair: -pair[1])
        status = Status(_STATUSES[ranked_reasons[0][1] if ranked_reasons else _EXACT])
        dimension_counts = {counter_name: count for (owner, counter_name), count in counts if owner == name}
        return Dimension(name, status, dimension_counts, tuple(reason for reason, _ in ranked_reasons))

    return Fidelity(*(build_dimension(field.name) for field in attrs.fields(Fidelity)))


class FailureTracker:
    """Stores a replay's first error, so that it is raised at the end even if the application swallows it.

    As a context manager, it stores any unexpected exception that leaves the block, and does not suppress it.
    """

    def __init__(
        self,
        event_index: EventIndex,
        scheduler: Scheduler,
        fidelity_builder: FidelityBuilder,
        stall_timeout: float,
    ) -> None:
        self._fidelity_builder = fidelity_builder
        self._event_index = event_index
        self._scheduler = scheduler
        self._retry_timeout_ns = stall_timeout * 1e9
        self._first_error_time_ns = 0
        self._branchless_failure_count = 0
        self.first_error: ReplayError | None = None
        self.coverage_error: IncompleteCapture | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.add_internal_error(error)

    def add_internal_error(self, error: BaseException) -> None:
        """Fail the replay: the program may swallow `error`, and the interrupted call was not checked."""
        if isinstance(error, _EXPECTED_ERRORS):
            return
        summary = f"the replay of {self._event_index.journal.path} was interrupted by {type(error).__name__}"
        self._fidelity_builder.add_failure("matching", "internal errors", summary)
        failure = ReplayError(summary)
        failure.__cause__ = error
        self._store_error(failure)

    def _store_error(self, error: ReplayError) -> None:
        if self.first_error is None:
            self.first_error, self._first_error_time_ns = error, get_monotonic_ns()
            self._scheduler.disable_ordering(error)

    @cached_property
    def recording_problems(self) -> list[str]:
        """The reasons why the recording is incomplete, if it is."""
        event_index = self._event_index
        event_index.load_all()
        with hide_running_loop():
            problems = [
                problem
                for run in event_index.selected_runs or [0]
                for problem in event_index.journal.get_run_problems(run)
            ]
        return list(dict.fromkeys(problems))

    def create_incomplete_error(self) -> IncompleteCapture:
        summary = f"{self._event_index.journal.path} is incomplete, so its replay cannot pass"
        return IncompleteCapture(
            format_message(
                summary, self.recording_problems[:8], format_omitted_count(len(self.recording_problems) - 8)
            )
        )

    def add_failure(self, error: ReplayError, branch_state: BranchState | None = None) -> BaseException:
        """Store `error`, and return the exception to raise at the call.

        That is IncompleteCapture if the recording has problems, and ReplayAborted after repeated failures.
        """
        try:
            if not isinstance(error, LiveCallBlocked) and self.recording_problems:
                # A lost event looks like a change in the program, so report the loss instead.
                original_summary, error = str(error).partition("\n")[0], self.create_incomplete_error()
                error.add_note(f"  The first error: {original_summary}")
        finally:
            self._store_error(error)
        if branch_state is None:
            count = self._branchless_failure_count = self._branchless_failure_count + 1
        else:
            count = branch_state.failure_count = branch_state.failure_count + 1
        if count > _MAX_RETRIES or (
            count > _MAX_SLOW_RETRIES
            and get_monotonic_ns() - self._first_error_time_ns > self._retry_timeout_ns
        ):
            return ReplayAborted(f"the program keeps retrying after: {self.first_error}")
        return error

    def report_skipped_callback(self, operation: Operation, callback: str) -> None:
        """Fail the coverage dimension, because a replayed call does not invoke its `callback` argument."""
        reason = f"{operation} was given the callback {callback}, which a replay does not run"
        self._fidelity_builder.add_failure("coverage", "callbacks", reason)
        hint = "If its effects do not matter, declare it: @operation(callbacks=True)"
        self.coverage_error = self.coverage_error or IncompleteCapture(format_message(reason, hint))
