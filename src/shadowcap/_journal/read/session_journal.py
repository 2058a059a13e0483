"""The `Journal` of a single session."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final, Self

from shadowcap._errors import JournalError
from shadowcap._journal import files
from shadowcap._journal.concurrency import cached_property
from shadowcap._journal.format import frames
from shadowcap._journal.format.events import KIND, RUN_START
from shadowcap._journal.read.completeness import describe_losses
from shadowcap._journal.read.file_reader import FileReader, JournalStatus
from shadowcap._journal.read.models import Call, Journal, Run, iter_calls, iter_runs
from shadowcap._journal.read.run_loader import LoadedRun

if TYPE_CHECKING:
    from shadowcap._journal.read.segment_reader import SegmentReader

RunCache = dict[tuple[str, int], LoadedRun]  # by session and run number; shared by the parts of a directory
STATUSES_BY_SEVERITY: Final[list[JournalStatus]] = ["sealed", "live", "unsealed", "corrupt"]


class SessionJournal(Journal):
    """The events that one process recorded."""

    session: str
    reader: "FileReader | SegmentReader"

    def __init__(
        self, path: str, session: str, reader: "FileReader | SegmentReader", run_cache: RunCache | None = None
    ) -> None:
        self.path = path
        self.session = session
        self.reader = reader
        self._run_cache = RunCache() if run_cache is None else run_cache

    @classmethod
    def from_file(cls, reader: FileReader) -> Self:
        return cls(reader.snapshot.path, files.format_session_id(reader.snapshot.session), reader)

    def __repr__(self) -> str:
        return f"<Journal {self.path!r}, session {self.session}>"

    @property
    def version(self) -> int:
        version = self.reader.header.get("version", 0)
        return version if version in frames.READABLE_VERSIONS else frames.VERSION

    @property
    def artifacts(self) -> dict[str, str]:
        return self.reader.header.get("artifacts", {})

    @property
    def is_capture(self) -> bool:
        return "capture" in self.artifacts

    @property
    def status(self) -> JournalStatus:
        statuses = (reader.get_status() for reader in self.reader.iter_files())
        return max(statuses, key=STATUSES_BY_SEVERITY.index, default="corrupt")

    @property
    def problems(self) -> list[str]:
        problems = [problem for reader in self.reader.iter_files() for problem in reader.get_problems()]
        return list(dict.fromkeys(problems + describe_losses(self.losses)))

    @property
    def read_errors(self) -> list[str]:
        return []

    @cached_property
    def losses(self) -> Counter[str]:
        return sum((reader.count_losses() for reader in self.reader.iter_files()), Counter[str]())

    def calls(self, *, run: str | None = None) -> Iterator[Call]:
        return iter_calls(self, None if run is None else self.get_run_number(run))

    def runs(self) -> Iterator[Run]:
        return iter_runs(self)

    def run(self, run_id: str) -> Run:
        loaded_run = self.load_run(self.get_run_number(run_id))
        for _, event in loaded_run.own_events:
            if event[KIND] == RUN_START:
                return Run(self, event)
        raise JournalError(f"{self.path} has only part of run {run_id}: {'; '.join(loaded_run.problems)}")

    def parts(self) -> list[Journal]:
        return [self]

    def part(self, run_id: str) -> Journal:
        self.get_run_number(run_id)
        return self

    def load_run(self, number: int) -> LoadedRun:
        loaded_run = self._run_cache.get((self.session, number))
        if loaded_run is None:
            loaded_run = LoadedRun(number, self.reader.iter_run_files)
            self._run_cache.clear()
            self._run_cache.update(
                {(self.session, run.number): run for run in (loaded_run, *loaded_run.descendants)}
            )
        return loaded_run

    def get_run_problems(self, number: int) -> list[str]:
        if number == 0:
            return self.problems
        loaded_run = self.load_run(number)
        problems = list(loaded_run.problems)
        # A capture can retain a run but lose its descendants, which its replay also needs.
        for child in loaded_run.descendants if loaded_run.descendants and self.is_capture else ():
            problems += [
                f"in run {self.format_run_id(child.number)}, which it started: {problem}"
                for problem in child.problems
            ]
        return problems
