"""Classifies unrecorded I/O events, and summarizes a recording's missing data for `dump` and `pack`."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from shadowcap._journal.format.events import (
    FLAGS,
    IO_ALLOWED,
    KIND,
    OPERATION_INFO,
    RUN,
    UNRECORDED_IO,
    Event,
    OperationInfo,
)
from shadowcap._journal.read.completeness import RunCompleteness
from shadowcap._journal.read.file_reader import FileReader
from shadowcap._journal.reader import Journal


def is_disallowed_io(event: Event) -> bool:
    """Whether `event` reports unrecorded I/O that neither `bypass()` nor an allow-list covers."""
    return bool(event[KIND] == UNRECORDED_IO and not event[FLAGS] & IO_ALLOWED)


def is_file_effect(event: Event) -> bool:
    """Whether `event` only reports a changed file. The path often differs between recordings."""
    return bool(
        event[KIND] == UNRECORDED_IO and OperationInfo.unpack(event[OPERATION_INFO]).resource == "file"
    )


def _iter_run_and_io_events(journal: Journal, only_run: int | None) -> Iterator[Event]:
    """Yield at least all run events and unrecorded I/O events. Frames without runs are not fully decoded."""
    reader = journal.reader
    if only_run is not None or not isinstance(reader, FileReader):
        return (event for _, event in reader.enumerate_events(only_run))
    return chain.from_iterable(
        reader.read_events(batch) if batch.summary[3] else reader.filter_events(batch, [UNRECORDED_IO])
        for batch in reader.batches
    )


def summarize_missing_data(journal: Journal, only_run: int | None) -> dict[str, object]:
    """Return the "incomplete_runs" and "escapes" fields of a JSON Lines dump, omitting empty ones."""
    checkers: dict[int, RunCompleteness] = defaultdict(RunCompleteness)
    unrecorded_io_count = 0
    for event in _iter_run_and_io_events(journal, only_run):
        if event[RUN]:
            checkers[event[RUN]].add_event(event)
        if event[KIND] == UNRECORDED_IO:
            unrecorded_io_count += is_disallowed_io(event)
    runs = [journal.format_run_id(run) for run, checker in checkers.items() if any(checker.iter_problems())]
    return {
        name: value for name, value in (("incomplete_runs", runs), ("escapes", unrecorded_io_count)) if value
    }
