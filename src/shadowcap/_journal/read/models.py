"""The public `Journal`, `Call` and `Run` classes. Payloads are decoded on access."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any, Final

from shadowcap._codec.comparison import get_comparison_key
from shadowcap._codec.decoder import decode
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._errors import JournalError
from shadowcap._journal.concurrency import cached_property
from shadowcap._journal.format import events
from shadowcap._journal.format.events import (
    ARGUMENTS,
    DURATION,
    FLAGS,
    KIND,
    RESULT,
    RUN,
    START,
    TARGET,
    Event,
    PayloadField,
)
from shadowcap._journal.format.record_decoder import unpack_operation_info, unpack_scalar
from shadowcap._journal.read.file_reader import FileReader, JournalStatus
from shadowcap._journal.read.run_loader import LoadedRun

if TYPE_CHECKING:
    from shadowcap._journal.read.segment_reader import SegmentReader

_EPOCH: Final = datetime.fromtimestamp(0, UTC)


class Journal(ABC):
    """A journal file or a capture directory, as returned by `open_journal()`. It does not need to be closed.

    A file is read as it was when it was opened. Records are decoded on demand, so any member can raise
    `JournalError` if a record is malformed or the file has been replaced since.

    Attributes:
        path: The path or URL that was opened, without credentials.
        session: The id of the session that recorded it: 16 hexadecimal digits. For a directory that has
            several sessions, reading it raises `JournalError`; use `parts()` or `part()`.
    """

    path: str

    if TYPE_CHECKING:  # instance attributes in SessionJournal, and properties in DirectoryJournal

        @property
        def session(self) -> str: ...

        @property
        def reader(self) -> FileReader | SegmentReader: ...

    @property
    @abstractmethod
    def version(self) -> int:
        """The format version that it was recorded in. For a directory, the oldest among its parts."""

    @property
    @abstractmethod
    def artifacts(self) -> dict[str, str]:
        """The recorded versions and settings by name. For a directory, those common to all its parts."""

    @property
    @abstractmethod
    def is_capture(self) -> bool:
        """Whether `capture` wrote it, or wrote the journal that it was extracted from."""

    @property
    @abstractmethod
    def status(self) -> JournalStatus:
        """The worst state of its files: "sealed", "live" (being written), "unsealed" or "corrupt".

        The first access validates every byte.
        """

    @property
    def complete(self) -> bool:
        """Whether it is sealed and has no `problems`."""
        return self.status == "sealed" and not self.problems

    @property
    @abstractmethod
    def problems(self) -> list[str]:
        """A description of each loss or defect."""

    @property
    @abstractmethod
    def read_errors(self) -> list[str]:
        """The error of each file in a directory that could not be opened, among those tried so far."""

    @property
    @abstractmethod
    def losses(self) -> Counter[str]:
        """The number of events that the recorder dropped, by reason."""

    @abstractmethod
    def calls(self, *, run: str | None = None) -> Iterator["Call"]:
        """Iterate over the recorded calls.

        Args:
            run: A run id, to select only that run's calls.

        Returns:
            The calls in order of completion, one session after another.

        Raises:
            JournalError: There is no such run.
        """

    @abstractmethod
    def runs(self) -> Iterator["Run"]:
        """Iterate over the runs, omitting any whose start is lost or has expired.

        Returns:
            The runs in order of start, one session after another.
        """

    @abstractmethod
    def run(self, run_id: str) -> "Run":
        """Look up one run, reading only the frames and segments that may contain it.

        Args:
            run_id: The value of `Run.id`.

        Returns:
            The run.

        Raises:
            JournalError: There is no such run, or its start is lost.
        """

    @abstractmethod
    def parts(self) -> list["Journal"]:
        """Return one journal per session. For a file, that is the journal itself."""

    @abstractmethod
    def part(self, run_id: str) -> "Journal":
        """Find the session that recorded a run.

        Args:
            run_id: The value of `Run.id`.

        Returns:
            The item of `parts()` that contains the run.

        Raises:
            JournalError: There is no such run.
        """

    # The remaining methods are internal. They use run numbers, so they need a single session.

    @abstractmethod
    def load_run(self, number: int) -> LoadedRun:
        """Return the events of run `number`. The most recent run and its descendants are cached."""

    @abstractmethod
    def get_run_problems(self, number: int) -> list[str]:
        """Return why run `number` is incomplete. The root (0) is complete only if the journal is."""

    def iter_event_batches(self, run: int | None = None) -> Iterator[list[Event]]:
        """Yield lists of events that the caller may mutate: all, or those of `run` and its shared events."""
        if run:
            return filter(None, [list(map(Event.copy, self.load_run(run).events))])
        if run is None:
            return self.reader.iter_event_batches()
        return (
            [event for event in batch if not event[RUN] or event[FLAGS] & events.SHARED]
            for batch in self.iter_event_batches()
        )

    def read_payload(self, field: PayloadField) -> bytes:
        """Return the packed value that a payload field contains or references."""
        return self.reader.read_payload(field)

    def format_run_id(self, number: int) -> str:
        """Return the id of run `number`."""
        return f"{self.session}-{number}"

    def get_run_number(self, run_id: str) -> int:
        """Return the number of `run_id`, or raise JournalError if the journal has no event of it."""
        if number := self.find_run_number(run_id):
            return number
        raise self._create_unknown_run_error(run_id)

    def find_run_number(self, run_id: str) -> int:
        """Return the number of `run_id`, or 0 if the journal has no event of it."""
        digits = str(run_id).rpartition("-")[2]
        number = int(digits) if digits.isdecimal() and len(digits) < 20 else 0
        exists = number and run_id == self.format_run_id(number) and self.load_run(number).own_events
        return number if exists else 0

    def _create_unknown_run_error(self, run_id: str) -> JournalError:
        examples = ", ".join(run.id for run in islice(self.runs(), 3))
        hint = f"its runs include {examples}" if examples else "it has no runs"
        return JournalError(f"{self.path} has no run {run_id!r}; {hint}")


class Call:
    """One recorded call, as returned by `Journal.calls()` and `Run.calls()`.

    `receiver`, `arguments`, `result` and `error` are decoded on each access, and raise `JournalError` if the
    payload is lost or malformed.

    Attributes:
        order: The call's 1-based index among the journal's events, which are in order of completion.
        attempt: The number set by `attempt(n)`. Otherwise 1, incremented each time that the branch
            immediately repeats a call that raised.
    """

    __slots__ = (
        "_event",
        "_event_context",
        "_journal",
        "_operation_info",
        "_sequence_numbers",
        "attempt",
        "order",
    )

    def __init__(
        self, journal: Journal, event: Event, order: int, sequence_numbers: "_SequenceNumbers"
    ) -> None:
        self._journal = journal
        self._event = event
        self._sequence_numbers = sequence_numbers
        self._event_context, self._operation_info = journal.reader.decode_event_header(event)
        self.order = order
        self.attempt = self._event_context.attempt or 1

    def __repr__(self) -> str:
        return f"<Call {self.order}: {self.resource + '.' + self.operation!r}>"

    @property
    def resource(self) -> str:
        """The name of the port or service that was called."""
        return self._operation_info.resource

    @property
    def operation(self) -> str:
        """The name of the method or operation that was called."""
        return self._operation_info.operation

    @property
    def scope(self) -> str:
        """The enclosing scope names, starting with the run's, joined by "/". Empty at the root."""
        return self._event_context.scope

    @property
    def branch(self) -> str:
        """The spawn path of the calling task or thread, such as "main/worker#2"."""
        return self._event_context.path

    @property
    def session(self) -> str:
        """The id of the session that recorded the call: 16 hexadecimal digits."""
        return self._journal.session

    @property
    def run(self) -> str | None:
        """The id of the run that made the call, or None if it was made outside any run."""
        return self._journal.format_run_id(self._event[RUN]) if self._event[RUN] else None

    @property
    def sequence(self) -> int:
        """The call's 1-based index among the calls of its branch that have the same key and attempt."""
        return self._sequence_numbers.get_number(self.order)

    @property
    def started(self) -> datetime:
        """The start time, in UTC. Raises `JournalError` if the journal's header is lost."""
        return _get_start_time(self._journal, self._event)

    @property
    def duration(self) -> float:
        """The duration in seconds."""
        return float(self._event[DURATION] / 1e9)

    @property
    def receiver(self) -> Any:
        """The handle, instance or client settings that the call was made on. None for a plain port."""
        return _decode_payload(self._journal, self._event[TARGET])

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that were passed, by parameter name."""
        return _decode_arguments(self._journal, self._event)

    @property
    def result(self) -> Any:
        """The return value, or None if the call raised."""
        return _decode_result(self._journal, self._event)

    @property
    def error(self) -> BaseException | None:
        """The exception that the call raised, or None."""
        return _decode_error(self._journal, self._event)

    @property
    def cancelled(self) -> bool:
        """Whether the call was cancelled."""
        return bool(self._event[FLAGS] & events.CANCELLED)

    @property
    def redacted(self) -> bool:
        """Whether a secret in the arguments or the result was replaced by a placeholder."""
        return bool(self._event[FLAGS] & (events.ARGUMENTS_REDACTED | events.RESULT_REDACTED))

    @property
    def opaque(self) -> bool:
        """Whether part of the arguments or the result could not be stored."""
        return bool(self._event[FLAGS] & (events.ARGUMENTS_OPAQUE | events.RESULT_OPAQUE))

    def _get_key(self) -> Hashable:
        operation_info = self._operation_info
        payloads = (
            _get_payload_key(self._journal, field) for field in (self._event[TARGET], self._event[ARGUMENTS])
        )
        return operation_info.resource, operation_info.operation, operation_info.style, self.scope, *payloads


class Run:
    """One invocation of an entry point, as returned by `Journal.runs()` and `Journal.run()`.

    `arguments`, `result` and `error` are decoded on each access, and raise `JournalError` if the payload is
    lost or malformed.

    Attributes:
        id: The run id, in the form SESSION-NUMBER.
        name: The name of the entry point.
    """

    def __init__(self, journal: Journal, start_event: Event) -> None:
        self._journal = journal
        self._start_event = start_event
        self.id = journal.format_run_id(start_event[RUN])
        try:
            self.name = unpack_operation_info(start_event[events.OPERATION_INFO]).operation
        except ValueError as error:
            raise JournalError(
                f"{journal.path} has an event with a malformed context or operation"
            ) from error

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.name!r}>"

    @property
    def parent(self) -> str | None:
        """The id of the run that started this one, or None."""
        number = unpack_scalar(self._start_event[RESULT], int)
        return self._journal.format_run_id(number) if number else None

    @cached_property
    def problems(self) -> list[str]:
        """The reasons why the run is incomplete. In a capture, this includes the runs that it started."""
        return self._journal.get_run_problems(self._start_event[RUN])

    @property
    def complete(self) -> bool:
        """Whether the run's start, its end and all its events are in the journal."""
        return not self.problems

    @property
    def ended(self) -> bool:
        """False if the run is still in progress, its process exited during it, or its end was lost."""
        return self._end_event is not None

    @property
    def failed(self) -> bool:
        """Whether the run raised, or ended with a failure such as HTTP status 500."""
        return bool(self._end_event and self._end_event[FLAGS] & (events.RAISED | events.FAILED))

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of the entry point, by parameter name."""
        return _decode_arguments(self._journal, self._start_event)

    @property
    def result(self) -> Any:
        """The return value, or None if the run raised or has not ended."""
        return _decode_result(self._journal, self._end_event) if self._end_event else None

    @property
    def error(self) -> BaseException | None:
        """The exception that the run raised, or None."""
        return _decode_error(self._journal, self._end_event) if self._end_event else None

    @property
    def started(self) -> datetime:
        """The start time, in UTC. Raises `JournalError` if the journal's header is lost."""
        return _get_start_time(self._journal, self._start_event)

    @property
    def duration(self) -> float | None:
        """The duration in seconds, or None if the run has not ended."""
        return (
            (self._end_event[START] + self._end_event[DURATION] - self._start_event[START]) / 1e9
            if self._end_event
            else None
        )

    def calls(self) -> Iterator[Call]:
        """Iterate over the run's own calls, excluding those of the runs that it started.

        Returns:
            The calls, in order of completion.

        Raises:
            JournalError: A record is malformed, or the file has changed since it was opened.
        """
        return iter_calls(self._journal, self._start_event[RUN])

    @cached_property
    def _end_event(self) -> Event | None:
        own_events = self._journal.load_run(self._start_event[RUN]).own_events
        return next((event for _, event in own_events if event[KIND] == events.RUN_END), None)


class _SequenceNumbers:
    """Computes `Call.sequence` in a separate, lazy pass over the calls."""

    def __init__(self, journal: Journal, run: int | None) -> None:
        self._calls = iter_calls(journal, run)
        self._counts: Counter[Hashable] = Counter()
        self._by_order: dict[int, int] = {}

    def get_number(self, order: int) -> int:
        while order not in self._by_order:
            call = next(self._calls)
            key = call._event[RUN], call._event_context.branch, call.attempt, call._get_key()
            self._counts[key] += 1
            self._by_order[call.order] = self._counts[key]
        return self._by_order[order]


def iter_calls(journal: Journal, run: int | None) -> Iterator[Call]:
    """Yield the calls of `run`, or of all runs if None, numbering consecutive retries as attempts."""
    sequence_numbers = _SequenceNumbers(journal, run)
    last_failed_calls: dict[tuple[int, int], Call] = {}  # by run and branch
    for order, event in journal.reader.enumerate_events(run):
        if event[KIND] != events.CALL:
            continue
        call = Call(journal, event, order, sequence_numbers)
        branch = event[RUN], call._event_context.branch
        failed_call = last_failed_calls.pop(branch, None)
        if failed_call and not call._event_context.attempt and failed_call._get_key() == call._get_key():
            call.attempt = failed_call.attempt + 1
        if event[FLAGS] & events.RAISED:
            last_failed_calls[branch] = call
        yield call


def iter_runs(journal: Journal) -> Iterator[Run]:
    """Yield the runs in order of start. Reading one frame ahead finds nearly every RUN_END cheaply."""
    pending_runs: dict[int, Run] = {}
    for reader in journal.reader.iter_files():
        for batch in filter(lambda batch: batch.summary[3], reader.batches):
            previous_runs, pending_runs = pending_runs, {}
            for event in reader.filter_events(batch, (events.RUN_START, events.RUN_END)):
                if event[KIND] == events.RUN_START:
                    pending_runs[event[RUN]] = Run(journal, event)
                elif run := pending_runs.get(event[RUN]) or previous_runs.get(event[RUN]):
                    vars(run).setdefault("_end_event", event)
            yield from previous_runs.values()
    yield from pending_runs.values()


def _get_payload_key(journal: Journal, field: PayloadField) -> Hashable:
    try:
        return get_comparison_key(unpack_tree(journal.read_payload(field))) if field else None
    except JournalError:  # a lost or malformed payload must still compare equal to itself
        return field if isinstance(field, bytes) else field[0]


def _decode_payload(journal: Journal, field: PayloadField) -> Any:
    return decode(journal.read_payload(field)) if field else None


def _decode_arguments(journal: Journal, event: Event) -> dict[str, Any]:
    arguments: dict[str, Any] = _decode_payload(journal, event[ARGUMENTS])
    return arguments


def _decode_result(journal: Journal, event: Event) -> Any:
    if event[FLAGS] & events.RAISED:
        return None
    result = _decode_payload(journal, event[RESULT])
    if not event[FLAGS] & events.ARGUMENTS_MUTATED:
        return result
    if not isinstance(result, list | tuple) or len(result) != 2:
        raise JournalError(f"{journal.path} has a call with a malformed result")
    return result[0]


def _decode_error(journal: Journal, event: Event) -> BaseException | None:
    return _decode_payload(journal, event[RESULT]) if event[FLAGS] & events.RAISED else None


def _get_start_time(journal: Journal, event: Event) -> datetime:
    if not journal.reader.header:
        raise JournalError(f"{journal.path} has lost its header, so its start time is unknown")
    return _EPOCH + timedelta(microseconds=(journal.reader.header["started"] + event[START]) // 1000)
