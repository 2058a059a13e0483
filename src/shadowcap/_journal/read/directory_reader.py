"""The `Journal` of a capture directory, and of the segments that one process wrote in it."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Self

from shadowcap._errors import JournalError
from shadowcap._journal import files
from shadowcap._journal.concurrency import cached_property
from shadowcap._journal.format.frames import VERSION
from shadowcap._journal.format.segment_name import SegmentEntry, SegmentName, group_paths_by_session
from shadowcap._journal.read.completeness import describe_losses
from shadowcap._journal.read.file_reader import FileReader, JournalStatus
from shadowcap._journal.read.models import Call, Journal, Run
from shadowcap._journal.read.run_loader import LoadedRun
from shadowcap._journal.read.segment_reader import SegmentCache, SegmentReader
from shadowcap._journal.read.session_journal import STATUSES_BY_SEVERITY, RunCache, SessionJournal
from shadowcap._journal.read.storage import JOURNAL_SUFFIX, LocalStorage


class SegmentJournal(SessionJournal):
    """Some or all of the segments of one session."""

    reader: SegmentReader

    @classmethod
    def from_file(cls, reader: FileReader) -> Self:
        path, session = reader.snapshot.path, files.format_session_id(reader.snapshot.session)
        name = SegmentName(session, reader.segment["number"])
        entries, cache = {name.number: SegmentEntry(name, path)}, {(session, name.number): reader}
        return cls(path, session, SegmentReader(LocalStorage(path), entries, cache))

    @property
    def is_capture(self) -> bool:
        return True

    @property
    def read_errors(self) -> list[str]:
        return list(self.reader.read_errors.values())

    def get_run_problems(self, number: int) -> list[str]:
        if number:
            return super().get_run_problems(number)
        segments = [reader.segment for reader in self.reader.iter_files()]
        is_compacted = any(segment.get("left_out") for segment in segments)
        compacted = ["compaction has removed runs that neither failed nor were slow"] * is_compacted
        return list(dict.fromkeys(self.problems + self._describe_missing_segments() + compacted))

    def _describe_missing_segments(self) -> list[str]:
        problems = [
            f"segment {first} is missing" if first == last else f"segments {first} to {last} are missing"
            for first, last in self.reader.missing_ranges
        ]
        last = self.reader.get_segment(self.reader.last_number)
        if not last or (last.index and not last.index.is_last):
            problems.append("its last segments are missing")
        return problems


class _ProcessJournal(SegmentJournal):
    """All the segments of one session in a directory. A missing segment is reported as a problem."""

    @property
    def status(self) -> JournalStatus:
        return self._scan_results[0]

    @property
    def problems(self) -> list[str]:
        return self._scan_results[1] + self._describe_missing_segments() + describe_losses(self.losses)

    @cached_property
    def losses(self) -> Counter[str]:
        return self._scan_results[2]

    @cached_property
    def _scan_results(self) -> tuple[JournalStatus, list[str], Counter[str]]:
        """The status, problems and losses, computed in one pass since each segment may need a download."""
        statuses, problems, losses = list[JournalStatus](), [], Counter[str]()
        for number in list(self.reader.entries):
            reader = self.reader.get_segment(number)
            if number not in self.reader.entries:
                continue
            statuses.append(reader.get_status() if reader else "corrupt")
            losses.update(reader.count_losses() if reader else ())
            found = reader.get_problems() if reader else [self.reader.read_errors[number]]
            problems += [f"segment {number}: {problem}" for problem in dict.fromkeys(found)]
        return max(statuses, key=STATUSES_BY_SEVERITY.index, default="sealed"), problems, losses


class DirectoryJournal(Journal):
    """All the journals in a directory. Members that refer to one session require it to have exactly one."""

    def __init__(self, storage: LocalStorage) -> None:
        self.path = storage.name
        self._storage = storage
        paths, cache, run_cache = storage.list_journals(), SegmentCache(), RunCache()
        if not paths:
            raise JournalError(f"{self.path} has no {JOURNAL_SUFFIX} files")
        self._processes = {
            session: _ProcessJournal(self.path, session, SegmentReader(storage, entries, cache), run_cache)
            for session, entries in group_paths_by_session(paths).items()
        }
        self._plain_paths = [path for path in paths if not SegmentName.parse(path.rpartition("/")[2])]
        self._read_errors: list[str] = []

    def __repr__(self) -> str:
        return f"<Journal {self.path!r}>"

    @property
    def session(self) -> str:
        return self._get_only_part().session

    @property
    def reader(self) -> FileReader | SegmentReader:
        return self._get_only_part().reader

    @property
    def version(self) -> int:
        return min((part.version for part in self.parts()), default=VERSION)

    @property
    def artifacts(self) -> dict[str, str]:
        first, *others = [part.artifacts for part in self.parts()] or [{}]
        return {
            name: text
            for name, text in first.items()
            if all(artifacts.get(name) == text for artifacts in others)
        }

    @property
    def is_capture(self) -> bool:
        return bool(self._processes) or any(part.is_capture for part in self._plain_journals)

    @property
    def status(self) -> JournalStatus:
        statuses = [part.status for part in self.parts()]
        return "corrupt" if self._read_errors else max(statuses, key=STATUSES_BY_SEVERITY.index)

    @property
    def problems(self) -> list[str]:
        found = [
            f"{self.get_part_name(part)}: {problem}" for part in self.parts() for problem in part.problems
        ]
        return found + self._read_errors

    @property
    def read_errors(self) -> list[str]:
        return [reason for part in self.parts() for reason in part.read_errors] + self._read_errors

    @cached_property
    def losses(self) -> Counter[str]:
        return sum((part.losses for part in self.parts()), Counter[str]())

    def calls(self, *, run: str | None = None) -> Iterator[Call]:
        if run is not None:
            return self.part(run).calls(run=run)
        return chain.from_iterable(part.calls() for part in self.parts())

    def runs(self) -> Iterator[Run]:
        return chain.from_iterable(part.runs() for part in self.parts())

    def run(self, run_id: str) -> Run:
        return self.part(run_id).run(run_id)

    def load_run(self, number: int) -> LoadedRun:
        return self._get_only_part().load_run(number)

    def get_run_problems(self, number: int) -> list[str]:
        return self._get_only_part().get_run_problems(number) + ([] if number else self._read_errors)

    def parts(self) -> list[Journal]:
        return [*self._processes.values(), *self._plain_journals]

    def part(self, run_id: str) -> Journal:
        process = self._processes.get(str(run_id).partition("-")[0])
        if process and process.find_run_number(run_id):
            return process
        for part in self._plain_journals:
            if part.find_run_number(run_id):
                return part
        if process and process.reader.read_errors:
            reason = next(iter(process.reader.read_errors.values()))
            raise JournalError(f"{self.path} has no run {run_id!r} that can be read: {reason}")
        raise self._create_unknown_run_error(run_id)

    def get_part_name(self, part: Journal) -> str:
        return f"session {part.session}" if part.path == self.path else part.path

    @cached_property
    def _plain_journals(self) -> list[Journal]:
        """The journals whose file names are not segment names."""
        journals: list[Journal] = []
        for path in self._plain_paths:
            try:
                reader = FileReader(self._storage.open_snapshot(path))
                journals.append((SegmentJournal if reader.segment else SessionJournal).from_file(reader))
            except JournalError as error:
                self._read_errors.append(str(error))
        return journals

    def _get_only_part(self) -> Journal:
        parts = self.parts()
        if len(parts) != 1:
            raise JournalError(
                f"{self.path} contains the journals of {len(parts)} processes; name one run, or one file"
            )
        return parts[0]
