"""`capture()`: a bounded, non-blocking recording for production, with its statistics and metrics."""

import atexit
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Self, Unpack

import attrs
import wrapt

from shadowcap._config import Policy, Rule
from shadowcap._cpython import GIL_REQUIRED_MESSAGE, is_gil_disabled
from shadowcap._foreign_guards import make_absolute
from shadowcap._journal import segments
from shadowcap._journal.segments import SegmentStore, StorageLimits, prepare_export
from shadowcap._journal.segments.health_log import logger
from shadowcap._record.capture.engine import CaptureEngine
from shadowcap._runtime.context import (
    UnsampledContext,
    active_captures,
    active_engines,
    current_context,
    is_orphan,
    suppress_recording,
)
from shadowcap._runtime.engine import Engine
from shadowcap._session.base import Session
from shadowcap._session.options import SessionOptions, build_engine_settings, build_journal_metadata


@attrs.frozen
class CaptureStatistics:
    """A snapshot of one process's capture counters.

    Attributes:
        state: "on", "off", "throttled", "expired" or "stopped".
        runs_recorded: The number of runs that were recorded.
        runs_unsampled: The number of runs that sampling or a rule declined.
        runs_throttled: The number of runs that a rate limit declined.
        accepted: The number of events queued in the ring or written. They survive a killed process.
        durable: The number of events written to a segment.
        dropped: The number of losses.
        drop_reasons: The number of losses, by reason.
        evicted: The number of shared calls that are no longer copied into new segments.
        write_error: Why writing or segment maintenance is failing, or None.
        exporter: The exporter's counters and last error.
        unmatched_rules: The policy's rules that have matched nothing so far.
    """

    state: str
    runs_recorded: int
    runs_unsampled: int
    runs_throttled: int
    accepted: int
    durable: int
    dropped: int
    drop_reasons: Mapping[str, int]
    evicted: int
    write_error: str | None
    exporter: segments.ExportStatistics
    unmatched_rules: tuple[Rule, ...]


def collect_statistics(engine: CaptureEngine | None) -> CaptureStatistics:
    store = engine.output.segments if engine else None
    counts = store.get_statistics() if store else segments.StorageStatistics()
    run_counts = engine.run_counts if engine else Counter()
    return CaptureStatistics(
        engine.rate_limiter.get_state() if engine and not engine.is_closed else "stopped",
        runs_recorded=run_counts["on"],
        runs_unsampled=run_counts["unsampled"],
        runs_throttled=run_counts["throttled"],
        accepted=counts.accepted,
        durable=counts.durable,
        dropped=counts.dropped,
        drop_reasons=counts.drop_reasons,
        evicted=counts.evicted,
        write_error=counts.last_error
        or counts.maintenance_error
        or (engine.output.error if engine else None),
        exporter=counts.exporter,
        unmatched_rules=engine.get_unmatched_rules() if engine else (),
    )


_COUNTERS: dict[str, Callable[[CaptureStatistics], int | dict[str, int]]] = {
    "runs": lambda snapshot: {
        "recorded": snapshot.runs_recorded,
        "unsampled": snapshot.runs_unsampled,
        "throttled": snapshot.runs_throttled,
    },
    "events.accepted": lambda snapshot: snapshot.accepted,
    "events.durable": lambda snapshot: snapshot.durable,
    "events.dropped": lambda snapshot: snapshot.dropped,
    "events.evicted": lambda snapshot: snapshot.evicted,
    "exporter.exported": lambda snapshot: snapshot.exporter.exported,
    "exporter.failures": lambda snapshot: snapshot.exporter.failures,
}
_GAUGES: dict[str, Callable[[CaptureStatistics], int]] = {
    "writer.healthy": lambda snapshot: int(snapshot.write_error is None),
    "exporter.healthy": lambda snapshot: int(snapshot.exporter.last_error is None),
    "exporter.pending": lambda snapshot: snapshot.exporter.pending,
}


@cache
def publish_metrics() -> None:
    """Register the OpenTelemetry instruments, once the application imports the metrics API."""
    wrapt.register_post_import_hook(_add_instruments, "opentelemetry.metrics")


def _add_instruments(metrics: ModuleType) -> None:
    def observe_metric(
        read: Callable[[CaptureStatistics], int | dict[str, int]], options: object
    ) -> Iterator[object]:
        for engine in active_captures[-1:]:
            assert isinstance(engine, CaptureEngine)
            value = read(collect_statistics(engine))
            if isinstance(value, dict):
                yield from (metrics.Observation(count, {"decision": key}) for key, count in value.items())
            else:
                yield metrics.Observation(value)

    meter = metrics.get_meter("shadowcap")
    for create, readers in (
        (meter.create_observable_counter, _COUNTERS),
        (meter.create_observable_gauge, _GAUGES),
    ):
        for name, read in readers.items():
            create(f"shadowcap.{name}", [partial(observe_metric, read)])


class Capture(Session):
    """The session that `capture()` returns.

    It does nothing while a replay is open, so an application under test does not need to disable it.

    Attributes:
        path: The capture directory.
        policy: The policy in effect.
    """

    _engine: CaptureEngine | None
    policy: Policy

    def start(self) -> Self:
        """Start capturing, unless a replay is open or the GIL is disabled. The latter logs a warning.

        Returns:
            This session.

        Raises:
            ShadowcapError: If it has been started before.
        """
        if is_gil_disabled():
            logger.warning("nothing is captured into %s: %s", self.path, GIL_REQUIRED_MESSAGE)
            return self
        return self if any(engine.is_replaying for engine in active_engines) else super().start()

    def pause(self) -> None:
        """Stop recording new runs in this process. Runs in progress continue."""
        if self._engine is not None:
            self._engine.rate_limiter.enabled = False

    def resume(self) -> None:
        """Record new runs again, after `pause()` or with `Policy(enabled=False)`."""
        if self._engine is not None:
            self._engine.rate_limiter.enabled = True

    def flush(self) -> None:
        """Wait until every call so far would survive a power loss, or for a few seconds at most."""
        if self._engine is not None:
            self._engine.writer.flush()

    def statistics(self) -> CaptureStatistics:
        """Return a snapshot of this process's run and event counters, without reading the journal."""
        return collect_statistics((self._latest_invocation or self)._engine)

    def _open_engine(self) -> CaptureEngine:
        limits = _build_limits(self.policy)
        prepare_export(limits)
        directory = os.path.normpath(make_absolute(self.path))  # a daemon may change its working directory
        with suppress(OSError):  # the writer keeps trying, and reports it
            os.makedirs(directory, mode=0o700, exist_ok=True)
        atexit.register(self.stop)
        publish_metrics()
        return CaptureEngine(
            directory,
            self.policy,
            build_engine_settings(self._options),
            partial(self._open_segments, directory, limits),
        )

    def _open_segments(
        self, directory: str, limits: StorageLimits, parent: SegmentStore | None
    ) -> SegmentStore:
        # multiprocessing workers end with os._exit(), which skips atexit functions.
        if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
            assert self._engine is not None
            multiprocessing.util.Finalize(None, self._engine.finalize_segments, exitpriority=-100)
        return SegmentStore(
            directory,
            limits,
            artifacts=lambda: (
                build_journal_metadata(self._options, self.policy.inner_calls) | {"capture": "1"}
            ),
            parent=parent,
            thread_context=partial(suppress_recording, None),
        )

    def _enter_context(self, engine: Engine) -> None:
        assert isinstance(engine, CaptureEngine)
        active_captures.append(engine)
        if is_orphan():
            current_context.set(engine.unsampled_context)

    def _close_engine(self, error: BaseException | None) -> None:
        assert self._engine is not None
        atexit.unregister(self.stop)
        self._engine.close()

    def _leave_context(self, engine: Engine) -> None:
        assert isinstance(engine, CaptureEngine)
        active_captures.remove(engine)
        if isinstance(context := current_context.get(), UnsampledContext) and context.owner is engine:
            current_context.set(self._outer_context)


def _build_limits(policy: Policy) -> StorageLimits:
    return StorageLimits(
        buffer_size=policy.buffer_size,
        segment_size=policy.segment_size,
        segment_age=policy.segment_age,
        disk_budget=policy.disk_budget,
        min_free_space=policy.min_free_space,
        keep_failed=policy.keep_failed,
        keep_slower_than=policy.keep_slower_than,
        export_to=policy.export_to,
        export_options=policy.export_options or {},
        export_payloads=frozenset(policy.export),
        delete_exported=policy.delete_exported,
    )


def capture(
    directory: str | os.PathLike[str],
    *,
    policy: Policy | str | os.PathLike[str] | None = None,
    **options: Unpack[SessionOptions],
) -> Capture:
    """Create a session that captures runs into a directory of segments.

    Call `start()` on it before the application's start-up code runs.

    Args:
        directory: A local directory, which several processes may share. It is created if necessary.
        policy: A `Policy`, or the path of a TOML file. The default is `Policy()`.
        **options: `adapters`, `hosts`, `allow`, `allow_local`, `secret_names`, `find_secrets` and
            `app_version`, as for `record()`.

    Returns:
        The session, which has not been started.

    Raises:
        TypeError: If `policy` or an option has the wrong type, or an option is unknown.
        ValueError: If `directory` is a URL, the policy file is invalid, or an adapter is unknown.
    """
    session = Capture(directory, **options)
    if "://" in session.path:
        raise ValueError("capture() writes to a local directory; for a URL, use Policy(export_to=...)")
    if not isinstance(policy, Policy | str | os.PathLike | None):
        raise TypeError(
            f"policy= takes a shadowcap.Policy or the path of a TOML file, not a {type(policy).__name__}"
        )
    session.policy = (
        policy if isinstance(policy, Policy) else Policy() if policy is None else Policy.load(policy)
    )
    return session
