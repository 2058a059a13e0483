"""Loads one run's events, and the shared events that apply to it, from the files that may contain them."""

from collections.abc import Callable, Iterable
from operator import itemgetter

from shadowcap._journal.concurrency import cached_property
from shadowcap._journal.format.events import ENTRY, FLAGS, KIND, RESULT, SHARED, START, Event
from shadowcap._journal.format.payloads import collect_references
from shadowcap._journal.format.record_decoder import unpack_scalar
from shadowcap._journal.read.completeness import RunCompleteness
from shadowcap._journal.read.file_reader import FileReader
from shadowcap._journal.read.shared_call_index import get_event_identity

IndexedEvent = tuple[int, Event]
# Maps a run number to the files that may contain the run. A string is the reason why a file is unavailable.
RunFileFinder = Callable[[int], Iterable[FileReader | str]]


class LoadedRun:
    """The events of one run. They are cached, so callers must not mutate them."""

    def __init__(self, number: int, find_files: RunFileFinder) -> None:
        self.number = number
        self.own_events: list[IndexedEvent] = []
        self._find_files = find_files
        self._missing_reasons: list[str] = []
        self._readers: list[FileReader] = []
        self._checkpoints: dict[tuple[FileReader, int], None] = {}
        for reader in find_files(number):
            if isinstance(reader, str):
                self._missing_reasons.append(reader)
                continue
            self._readers.append(reader)
            for batch in reader.find_run_batches(number):
                if indexed_events := reader.get_decoded_batch(batch).get_run_events(number):
                    self.own_events += indexed_events
                    self._checkpoints[reader, batch.checkpoint_index] = None

    @cached_property
    def descendants(self) -> list["LoadedRun"]:
        """The runs that this run started, directly or indirectly."""
        run_tree, seen = [self], {self.number, 0}
        for run in run_tree:
            for _, event in run.own_events:
                if event[KIND] == ENTRY and (child := unpack_scalar(event[RESULT], int) or 0) not in seen:
                    seen.add(child)
                    run_tree.append(LoadedRun(child, self._find_files))
        return run_tree[1:]

    @cached_property
    def shared_events(self) -> list[IndexedEvent]:
        """The shared events that apply to this run and its descendants, excluding those in `own_events`."""
        selected: list[IndexedEvent] = []
        for run in (self, *self.descendants):
            start_time = min((event[START] for _, event in run.own_events), default=0)
            for reader, checkpoint_index in run._checkpoints:
                selected += reader.get_shared_events(checkpoint_index).select_for_run(start_time)
            if run is not self:
                selected += [
                    indexed_event for indexed_event in run.own_events if indexed_event[1][FLAGS] & SHARED
                ]
        events_by_order = dict(selected)
        for order, event in self.own_events:
            if event[FLAGS] & SHARED:
                events_by_order.pop(order, None)
        checkpoints = {checkpoint for run in (self, *self.descendants) for checkpoint in run._checkpoints}
        if len(checkpoints) > 1:
            return self._deduplicate_events(events_by_order)
        return list(events_by_order.items())

    @cached_property
    def events(self) -> list[Event]:
        """`own_events` and `shared_events`, in journal order."""
        indexed_events = (
            sorted(self.shared_events + self.own_events, key=itemgetter(0))
            if self.shared_events
            else self.own_events
        )
        return [event for _, event in indexed_events]

    @cached_property
    def problems(self) -> list[str]:
        """The reasons why this run is incomplete, ignoring its descendants."""
        completeness = RunCompleteness()
        for _, event in self.own_events:
            completeness.add_event(event)
        problems = list(self._missing_reasons)
        for reader in self._readers:
            checkpoint_indexes = [
                checkpoint_index for owner, checkpoint_index in self._checkpoints if owner is reader
            ]
            problems += [
                lost_range.reason for lost_range in reader.find_lost_ranges(self.number, checkpoint_indexes)
            ]
        problems += completeness.iter_problems()
        if self._readers and (references := collect_references(self.events)):
            problems += self._readers[0].find_lost_payloads(references)
        return list(dict.fromkeys(problems))

    def _deduplicate_events(self, selected: dict[int, Event]) -> list[IndexedEvent]:
        """Keep the first occurrence of each shared event, since every checkpoint has its own copy."""
        seen = {get_event_identity(event) for _, event in self.own_events if event[FLAGS] & SHARED}
        first_occurrences: dict[object, IndexedEvent] = {}
        for order in sorted(selected):
            first_occurrences.setdefault(get_event_identity(selected[order]), (order, selected[order]))
        return [indexed_event for key, indexed_event in first_occurrences.items() if key not in seen]
