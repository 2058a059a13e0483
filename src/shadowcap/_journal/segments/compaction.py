"""Tail sampling: rewrites a sealed segment without the provisional runs that neither failed nor were slow."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Final

from shadowcap._errors import JournalError
from shadowcap._foreign_guards import real_os as os
from shadowcap._journal import files
from shadowcap._journal.format.events import (
    DURATION,
    ENTRY,
    FAILED,
    FLAGS,
    KIND,
    LOSS,
    PROVISIONAL,
    RAISED,
    RESULT,
    RUN,
    RUN_END,
    RUN_START,
    SHARED,
    START,
    Event,
    copy_to_root,
)
from shadowcap._journal.format.frames import RetentionRules
from shadowcap._journal.format.record_decoder import unpack_scalar
from shadowcap._journal.format.segment_name import SegmentEntry, SegmentState
from shadowcap._journal.read.directory_reader import SegmentJournal
from shadowcap._journal.read.file_reader import FileReader
from shadowcap._journal.read.frame_reader import RecordBatch
from shadowcap._journal.read.models import Journal
from shadowcap._journal.read.segment_reader import SegmentCache, SegmentReader
from shadowcap._journal.read.shared_call_index import get_event_identity
from shadowcap._journal.read.storage import FileSnapshot, LocalStorage
from shadowcap._journal.ring import collect_run_numbers, get_wall_clock_ns
from shadowcap._journal.segments.directory import DirectoryListing, rename_segment, supersede_segment
from shadowcap._journal.write.rewrite import write_segment

GRACE_PERIOD_SECONDS: Final = 5.0  # how long a sealed segment waits for its runs to end
_MAX_SPANNING_RUNS: Final = 1 << 16
_RUNS_PER_GIL_YIELD: Final = 1000


class CompactionDeferred(Exception):
    """The segment cannot be compacted yet: a run is still in progress, or another process has locked it."""


class RunOutcomes:
    """The start times, parent-child relations and outcomes of the runs in one segment."""

    def __init__(self, reader: FileReader, yield_gil: Callable[[], None]) -> None:
        self.start_times: dict[int, int] = {}
        self.parents: dict[int, int] = {}  # provisional runs only
        self.children: dict[int, list[int]] = defaultdict(list)
        self.retention_by_run: dict[int, bool] = {}  # ended runs only
        self._retention_rules: RetentionRules = reader.segment["keep"]
        for batch in reader.batches:
            for event in reader.filter_events(batch, (RUN_START, RUN_END, ENTRY)):
                self._add_event(event)
            yield_gil()

    def should_retain(self, end_event: Event) -> bool:
        slow_threshold = self._retention_rules["slower_than"]
        has_failed = self._retention_rules["failed"] and end_event[FLAGS] & (RAISED | FAILED)
        return bool(has_failed or (slow_threshold is not None and end_event[DURATION] > slow_threshold * 1e9))

    def _add_event(self, event: Event) -> None:
        kind, run = event[KIND], event[RUN]
        if kind == RUN_END:
            self.retention_by_run[run] = self.should_retain(event)
        elif kind == RUN_START:
            self.start_times[run] = event[START]
            if event[FLAGS] & PROVISIONAL:
                self.parents[run] = unpack_scalar(event[RESULT], int) or 0
        elif run:
            self.children[run].append(unpack_scalar(event[RESULT], int) or 0)


class TailSampler:
    """Selects the runs to exclude from one session's segments, which it must be given in order.

    A run and its descendants are retained or excluded together. If the outcome is unknown, they are retained.
    """

    def __init__(self, yield_gil: Callable[[], None]) -> None:
        self.yield_gil = yield_gil
        self._outcomes_cache: dict[int, RunOutcomes] = {}  # for the segment whose compaction is deferred
        self._recently_excluded: set[int] = set()  # from the previous segment; late events may follow
        self._spanning_runs: dict[int, None] = {}  # excluded earlier, with events in later segments

    def get_run_outcomes(self, reader: FileReader) -> RunOutcomes:
        number = reader.segment["number"]
        self._outcomes_cache = {
            number: self._outcomes_cache.get(number) or RunOutcomes(reader, self.yield_gil)
        }
        return self._outcomes_cache[number]

    def select_excluded_runs(
        self, run_outcomes: RunOutcomes, remaining_segments: Journal, *, can_wait: bool
    ) -> set[int]:
        """Return the runs to exclude. With `can_wait`, raise CompactionDeferred if one has not ended."""
        already_excluded = self._recently_excluded | self._spanning_runs.keys()
        selected: set[int] = set()
        # Unfinished runs first, so that a deferral happens before any other work.
        for count, run in enumerate(
            sorted(run_outcomes.parents, key=run_outcomes.retention_by_run.__contains__), 1
        ):
            parent = run_outcomes.parents[run]
            if count % _RUNS_PER_GIL_YIELD == 0:
                self.yield_gil()
            if run not in already_excluded and (not parent or parent in already_excluded):
                selected.update(self._select_run_tree(run, run_outcomes, remaining_segments, can_wait))
        return selected | already_excluded

    def store_excluded_runs(self, excluded_runs: set[int], run_outcomes: RunOutcomes) -> None:
        self._outcomes_cache = {}
        newly_excluded = excluded_runs - self._recently_excluded - self._spanning_runs.keys()
        self._spanning_runs |= dict.fromkeys(
            run for run in newly_excluded if run not in run_outcomes.retention_by_run
        )
        self._spanning_runs = dict.fromkeys(list(self._spanning_runs)[-_MAX_SPANNING_RUNS:])
        self._recently_excluded = newly_excluded | (excluded_runs & run_outcomes.retention_by_run.keys())

    def _select_run_tree(
        self, root: int, run_outcomes: RunOutcomes, remaining_segments: Journal, can_wait: bool
    ) -> list[int]:
        """Return `root` and its descendants if all can be excluded, or else an empty list."""
        run_tree = [root]
        for run in run_tree:
            if run_outcomes.retention_by_run.get(run):
                return []
            if run not in run_outcomes.retention_by_run or run not in run_outcomes.parents:
                return self._select_spanning_run_tree(root, run_outcomes, remaining_segments, can_wait)
            run_tree += [child for child in run_outcomes.children.get(run, ()) if child > run]
        return run_tree

    def _select_spanning_run_tree(
        self, root: int, run_outcomes: RunOutcomes, remaining_segments: Journal, can_wait: bool
    ) -> list[int]:
        loaded_run = remaining_segments.load_run(root)
        run_tree = [loaded_run, *loaded_run.descendants]
        events = [
            event for run in run_tree for _, event in run.own_events if event[KIND] in (RUN_START, RUN_END)
        ]
        end_events = [event for event in events if event[KIND] == RUN_END]
        is_sampled = any(event[KIND] == RUN_START and not event[FLAGS] & PROVISIONAL for event in events)
        if is_sampled or any(map(run_outcomes.should_retain, end_events)):
            return []
        if len(end_events) < len(run_tree) and can_wait:
            raise CompactionDeferred
        return [run.number for run in run_tree] if len(end_events) == len(run_tree) else []


def compact_segment(
    segment_entry: SegmentEntry,
    listing: DirectoryListing,
    sampler: TailSampler,
    *,
    is_live: bool,
    min_free_space: int = 0,
) -> None:
    """Compact a segment that the caller has locked. A damaged segment is only renamed."""
    name, cache = segment_entry.name, SegmentCache()
    remaining_entries = {
        number: entry for number, entry in listing.sessions[name.session].items() if number >= name.number
    }
    remaining_segments = SegmentJournal(
        listing.directory,
        name.session,
        SegmentReader(LocalStorage(listing.directory), remaining_entries, cache),
    )
    can_wait = (
        is_live and get_wall_clock_ns() - os.stat(segment_entry.path).st_mtime_ns < GRACE_PERIOD_SECONDS * 1e9
    )
    try:
        with suppress(JournalError):
            if _rewrite_segment(segment_entry, remaining_segments, sampler, can_wait, min_free_space):
                return
        rename_segment(segment_entry, name._replace(state=SegmentState.FINAL))
    finally:
        for reader in cache.values():
            reader.clear_caches()


def _rewrite_segment(
    segment_entry: SegmentEntry,
    remaining_segments: SegmentJournal,
    sampler: TailSampler,
    can_wait: bool,
    min_free_space: int,
) -> bool:
    """Rewrite the segment without its excluded runs. Return False if there are none."""
    reader = remaining_segments.reader.get_segment(segment_entry.name.number)
    if reader is None or "keep" not in reader.segment or not reader.index or reader.scan.lost_ranges:
        return False
    run_outcomes = sampler.get_run_outcomes(reader)
    excluded_runs = sampler.select_excluded_runs(run_outcomes, remaining_segments, can_wait=can_wait)
    run_filter = _RunFilter(reader, run_outcomes, excluded_runs, sampler.yield_gil)
    if run_filter.excluded_runs:
        final_name = segment_entry.name._replace(state=SegmentState.FINAL)
        path = write_segment(
            reader,
            remaining_segments.path,
            final_name,
            run_filter.filter_batch,
            min_free_space=min_free_space,
            segment_fields={"left_out": len(run_filter.excluded_runs)},
        )
        supersede_segment(segment_entry.path, path)
    sampler.store_excluded_runs(excluded_runs, run_outcomes)
    return bool(run_filter.excluded_runs)


def merge_empty_segments(listing: DirectoryListing, session: str, state: SegmentState) -> None:
    """Merge consecutive empty segments, which would otherwise fill the directory if runs rarely fail."""
    previous_entry: SegmentEntry | None = None
    for segment_entry in listing.sessions.get(session, {}).values():
        if segment_entry.name.run_ranges or segment_entry.name.state is not state:
            continue
        if (
            previous_entry
            and previous_entry.name.number + 1 == segment_entry.name.first_number
            and _is_segment_empty(previous_entry)
        ):
            merged_count = segment_entry.name.number - previous_entry.name.first_number
            segment_entry = rename_segment(
                segment_entry, segment_entry.name._replace(merged_count=merged_count)
            )
            files.remove_file(previous_entry.path)
        previous_entry = segment_entry


@lru_cache(4096)
def _is_segment_empty(segment_entry: SegmentEntry) -> bool:
    reader = FileReader(FileSnapshot(segment_entry.path, include_ring=False))
    return bool(reader.index and not reader.batches and not reader.recorded_lost_ranges)


class _RunFilter:
    """Removes excluded runs from a segment, keeping the shared events that the remaining runs need."""

    def __init__(
        self,
        reader: FileReader,
        run_outcomes: RunOutcomes,
        excluded_runs: set[int],
        yield_gil: Callable[[], None],
    ) -> None:
        self._reader = reader
        self._yield_gil = yield_gil
        self._retained_runs: dict[int, set[int]] = {}  # by checkpoint index
        self.excluded_runs: set[int] = set()
        for batch in reader.batches:
            runs = collect_run_numbers(reader.read_packed_records(batch) or b"") - {0}
            self._retained_runs.setdefault(batch.checkpoint_index, set()).update(runs - excluded_runs)
            self.excluded_runs |= runs & excluded_runs
            yield_gil()
        self._required_shared = set(self._iter_required_shared(run_outcomes)) if self.excluded_runs else set()

    def filter_batch(self, batch: RecordBatch) -> Iterator[Event]:
        retained_runs = self._retained_runs[batch.checkpoint_index]
        needs_shared = bool(
            retained_runs or (batch.is_checkpoint and self._retained_runs.get(batch.checkpoint_index - 1))
        )
        for event in self._reader.filter_events(batch, [LOSS], SHARED * needs_shared, retained_runs | {0}):
            if event[RUN] in retained_runs:
                yield event
            elif event[FLAGS] & SHARED:
                if needs_shared and get_event_identity(event) in self._required_shared:
                    yield copy_to_root(event)
            elif event[KIND] != ENTRY or unpack_scalar(event[RESULT], int) not in self.excluded_runs:
                yield copy_to_root(event)
        self._yield_gil()

    def _iter_required_shared(self, run_outcomes: RunOutcomes) -> Iterator[object]:
        for checkpoint_index, runs in self._retained_runs.items():
            if runs:
                shared_index = self._reader.get_shared_events(checkpoint_index).call_index
                start_times = sorted(run_outcomes.start_times.get(run, 0) for run in runs)
                yield from (
                    get_event_identity(shared_index.events[index])
                    for index in shared_index.select_for_runs(start_times)
                )
                self._yield_gil()
