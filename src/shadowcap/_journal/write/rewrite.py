"""Copies a journal into a new sealed file, optionally transforming its events, and recovers damaged ones."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from typing import Final

from shadowcap._errors import JournalError
from shadowcap._foreign_guards import real_os as os
from shadowcap._journal import files
from shadowcap._journal.format import frames
from shadowcap._journal.format.events import PAYLOAD_FIELDS, Event, PayloadReference
from shadowcap._journal.format.frames import JournalHeader, SegmentInfo, pack_record
from shadowcap._journal.format.payloads import Record, split_payloads
from shadowcap._journal.format.segment_name import MAX_NAME_RANGES, SegmentName, SegmentState
from shadowcap._journal.read.file_reader import FileReader
from shadowcap._journal.read.frame_reader import RecordBatch
from shadowcap._journal.read.integrity_scan import LostRange
from shadowcap._journal.read.models import Journal
from shadowcap._journal.ring import RecordRange, generate_random_id, summarize_records
from shadowcap._journal.write.frame_writer import FrameWriter

_CHUNK_BYTES: Final = 32 << 10

BatchTransform = Callable[[RecordBatch], Iterable[Event]]  # returns the events that replace a batch


class FrameBuilder:
    """Packs events with inline payloads into as few frames as possible, without a ring."""

    def __init__(self, frame_writer: FrameWriter) -> None:
        self._frame_writer = frame_writer
        self._references: dict[bytes, PayloadReference] = {}
        self._records: list[Record] = []
        self._packed = bytearray()
        self._content_flags = self._start = self._end = 0

    def add_events(self, events: Iterable[Event], start: int, end: int, content_flags: int = 0) -> None:
        """Add `events`, which are assigned to the ring positions from `start` to `end`."""
        if content_flags != self._content_flags:
            self.flush()
        if not self._records:
            self._start = self._end = start
        self._content_flags = content_flags
        for resolved_event in events:
            event, chunks, new_references = split_payloads(
                resolved_event, _CHUNK_BYTES, (start, end + 1), self._references
            )
            self._references |= new_references
            records: list[Record] = [*chunks, event]
            for record in records:
                packed = pack_record(record)
                if len(self._packed) + len(packed) > frames.MAX_RECORDS_BYTES:
                    self._end = start
                    self.flush()
                self._records.append(record)
                self._packed += packed
        self._end = end

    def flush(self) -> None:
        if self._records and (summary := summarize_records(self._records)):
            record_range: RecordRange = (
                bytes(self._packed),
                (summary[0] | self._content_flags, *summary[1:]),
                self._start,
                self._end,
            )
            self._frame_writer.write_frames([record_range])
        self._records, self._packed, self._start = [], bytearray(), self._end


def resolve_payloads(reader: FileReader, event: Event) -> Event:
    """Replace each payload reference in `event` with its bytes, in place."""
    for index in PAYLOAD_FIELDS:
        event[index] = reader.read_payload(event[index])
    return event


def copy_journal(
    reader: FileReader,
    file: FileIO,
    transform: BatchTransform | None = None,
    segment_fields: SegmentInfo | None = None,
) -> FrameWriter:
    """Copy everything except the footer, and record known losses. `segment_fields` extend the header."""
    frame_writer = FrameWriter(file, reader.snapshot.session, catalog=bool(reader.segment))
    header: JournalHeader = reader.header.copy() or {
        "version": reader.snapshot.version,
        "session": files.format_session_id(reader.snapshot.session),
        "collector": "unknown",
        "started": 0,
        "artifacts": {},
    }
    header["ring"] = "none"
    if reader.segment:
        header["segment"] = reader.segment | (segment_fields or {})
    frame_writer.write_header(header)
    for lost_range in collect_lost_ranges(reader):
        frame_writer.write_lost_range(*lost_range)
    frame_builder = FrameBuilder(frame_writer)
    for batch in reader.batches:
        if transform:
            events = (resolve_payloads(reader, event) for event in transform(batch))
            frame_builder.add_events(
                events, batch.start, batch.end, batch.summary[0] & frames.CONTAINS_CHECKPOINT
            )
        elif (packed := reader.read_packed_records(batch)) is not None:
            # Ring positions are preserved, because payload references depend on them.
            frame_writer.write_frames([(packed, batch.summary, batch.start, batch.end)])
    frame_builder.flush()
    return frame_writer


def copy_footer(reader: FileReader, frame_writer: FrameWriter) -> None:
    is_continued = not reader.index.is_last if reader.index else reader.end_position is not None
    extra_fields = {"continued": True} if is_continued else {}
    frame_writer.write_footer(reader.count_losses().total(), **extra_fields)


def collect_lost_ranges(reader: FileReader) -> list[LostRange]:
    """Return every loss and defect of the file, in the form that a sealed copy must record."""
    lost_ranges = reader.recorded_lost_ranges + reader.scan.lost_ranges
    reasons = list(reader.scan.errors)
    if not reader.header:
        reasons.append("the header is lost")
    if not reader.index and reader.end_position is None:
        reasons.append("the recording was never closed")
    known_reasons = {lost_range.reason for lost_range in lost_ranges}
    return lost_ranges + [
        LostRange(reason, frames.NO_RUNS) for reason in reasons if reason not in known_reasons
    ]


@contextmanager
def create_temporary_file(path: str, min_free_space: int = 0) -> Iterator[tuple[FileIO, str]]:
    """Yield a new locked file and its path. It is removed on exit unless the block has renamed it."""
    temporary_path = files.get_temporary_path(path, generate_random_id())
    file = files.create_locked_file(temporary_path)
    file.min_free_space = min_free_space
    files.locked_files.add(file)
    try:
        yield file, temporary_path
    finally:
        files.close_file(file)
        if os.path.lexists(temporary_path):
            files.remove_file(temporary_path)


def recover_journal(journal: Journal, path: str) -> None:
    """Write a sealed copy to `path`. The source is unchanged, and its losses are recorded in the copy."""
    [reader] = journal.reader.iter_files()
    _recover_file(reader, path)


def recover_directory(journal: Journal, directory: str) -> None:
    """Write a sealed copy of each readable file of `journal` into `directory`."""
    for reader in (reader for part in journal.parts() for reader in part.reader.iter_files()):
        relative_path = reader.snapshot.path.removeprefix(journal.path).lstrip("/")
        path = os.path.join(directory, os.path.normpath(f"/{relative_path}").lstrip("/"))
        if name := SegmentName.parse(os.path.basename(path)):
            with _translate_write_errors(path):
                write_segment(
                    reader, os.path.dirname(path), name._replace(state=max(name.state, SegmentState.FINAL))
                )
        else:
            _recover_file(reader, path)


def write_segment(
    reader: FileReader,
    directory: str,
    name: SegmentName,
    transform: BatchTransform | None = None,
    *,
    min_free_space: int = 0,
    segment_fields: SegmentInfo | None = None,
) -> str:
    """Write a sealed copy of a segment, with its run ranges in the file name, and return its path."""
    open_path = os.path.join(directory, str(name._replace(state=SegmentState.OPEN)))
    with create_temporary_file(open_path, min_free_space) as (file, temporary_path):
        frame_writer = copy_journal(reader, file, transform, segment_fields)
        copy_footer(reader, frame_writer)
        files.sync_file(file)
        has_lost_frames = reader.scan.lost_ranges and (reader.index or reader.end_position is not None)
        run_ranges = (
            name.run_ranges
            if has_lost_frames or not reader.segment
            else frame_writer.get_run_ranges(MAX_NAME_RANGES)
        )
        path = os.path.join(directory, str(name._replace(run_ranges=run_ranges)))
        os.replace(temporary_path, path)
    files.sync_directory(path)
    return path


def _recover_file(reader: FileReader, path: str) -> None:
    with _translate_write_errors(path), files.create_locked_file(path) as file:
        try:
            copy_footer(reader, copy_journal(reader, file))
            files.sync_file(file)
        except BaseException:
            files.remove_file(path)
            raise


@contextmanager
def _translate_write_errors(path: str) -> Iterator[None]:
    try:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        yield
    except OSError as error:
        raise JournalError(f"cannot write {path}: {files.describe_error(error)}") from error
