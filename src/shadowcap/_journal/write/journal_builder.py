"""Builds a sealed journal from a list of events, such as those of one extracted run."""

import os
from collections.abc import Iterable
from operator import itemgetter

from shadowcap._errors import JournalError
from shadowcap._journal import files, ring_file
from shadowcap._journal.format.events import FLAGS, KIND, PAYLOAD_FIELDS, RUN, SHARED, Event
from shadowcap._journal.format.frames import MAX_RECORDS_BYTES, JournalHeader, pack_record
from shadowcap._journal.format.payloads import PayloadStore, Record
from shadowcap._journal.read.completeness import RunCompleteness, count_losses
from shadowcap._journal.read.integrity_scan import LostRange
from shadowcap._journal.read.models import Journal
from shadowcap._journal.read.run_loader import LoadedRun
from shadowcap._journal.ring import Ring, generate_random_id, get_address
from shadowcap._journal.write.frame_writer import FrameWriter


def write_journal(
    path: str, header: JournalHeader, lost_ranges: list[LostRange], events: list[Event]
) -> None:
    """Write a sealed journal. An existing file at `path` is replaced only once the new one is complete."""
    target_path, session = os.path.realpath(path), int(header["session"], 16)
    if os.path.exists(target_path) and not os.path.isfile(target_path):
        raise JournalError(f"cannot write {path}: it is not a regular file")
    temporary_path = files.get_temporary_path(target_path, generate_random_id())
    try:
        os.makedirs(os.path.dirname(target_path), exist_ok=True)
        with files.create_locked_file(temporary_path) as file:
            try:
                frame_writer = FrameWriter(file, session)
                frame_writer.write_header(header)
                for lost_range in lost_ranges:
                    frame_writer.write_lost_range(*lost_range)
                write_events(frame_writer, session, events)
                frame_writer.write_footer(count_losses(events).total())
                files.sync_file(file)
                files.replace_journal(temporary_path, target_path)
            finally:
                files.remove_file(temporary_path)
    except OSError as error:
        raise JournalError(f"cannot write {path}: {files.describe_error(error)}") from error


def write_events(frame_writer: FrameWriter, session: int, events: Iterable[Event]) -> None:
    """Write `events`, whose payloads must be inline bytes of any size, through a private ring."""
    memory = ring_file.map_memory(4 * MAX_RECORDS_BYTES)
    ring = Ring(memory, session, get_address)
    store = PayloadStore(ring)

    def put_record(record: Record, run: int = 0, flags: int = 0) -> None:
        if ring.put_record(pack_record(record), record[KIND], run, flags, False):
            raise JournalError("the names of an event's scope, branch and operation do not fit in a frame")
        if ring.position - ring.released_position >= MAX_RECORDS_BYTES:
            frame_writer.drain_ring(ring, memory)

    for event in events:
        stored_event = event.copy()
        for index in PAYLOAD_FIELDS:
            stored_event[index] = store.store_payload(event[index], put_record)
        put_record(stored_event, event[RUN], event[FLAGS])
    frame_writer.drain_ring(ring, memory)


def extract_run(journal: Journal, run_id: str, path: str | os.PathLike[str]) -> None:
    """Write a run, its descendants and their shared events to `path`, replacing any existing file.

    Run ids are preserved, and an incomplete run remains incomplete.
    """
    part = journal.part(run_id)
    run = part.load_run(part.get_run_number(run_id))
    run_tree = [run, *run.descendants]
    run_numbers = {member.number for member in run_tree}
    indexed_events = run.shared_events + run.own_events
    indexed_events += [
        indexed_event
        for child in run.descendants
        for indexed_event in child.own_events
        if not indexed_event[1][FLAGS] & SHARED
    ]
    events = [
        _resolve_event(part, event, run_numbers) for _, event in sorted(indexed_events, key=itemgetter(0))
    ]
    header = part.reader.header.copy()
    header.pop("segment", None)
    if not header:
        raise JournalError(f"{part.path} has lost its header, so no run can be extracted from it")
    artifacts = {"capture": "1"} | part.artifacts if part.is_capture else part.artifacts
    lost_ranges = [lost_range for member in run_tree for lost_range in _get_lost_ranges(member)]
    header |= {"artifacts": artifacts, "ring": "none"}
    write_journal(os.fspath(path), header, lost_ranges, [*filter(None, events)])


def _resolve_event(part: Journal, event: Event, run_numbers: set[int]) -> Event | None:
    """Return a copy of `event` with inline payloads, or None if one is lost (see `LoadedRun.problems`)."""
    event = event.copy()
    if event[RUN] not in run_numbers:
        event[RUN] = 0  # otherwise its original run would appear in the extract, as incomplete
    try:
        for index in PAYLOAD_FIELDS:
            event[index] = part.read_payload(event[index])
    except JournalError:
        return None
    return event


def _get_lost_ranges(run: LoadedRun) -> list[LostRange]:
    """Return the problems of `run` that a reader could not derive from the extracted events."""
    completeness = RunCompleteness()
    for _, event in run.own_events:
        completeness.add_event(event)
    derivable_problems = set(completeness.iter_problems()) if run.own_events else set()
    return [
        LostRange(problem, (0, 0, run.number, run.number))
        for problem in run.problems
        if problem not in derivable_problems
    ]
