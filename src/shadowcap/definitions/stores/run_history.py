"""Rebuilds a run's state from the transitions in its journals, and caches the result in an index file."""

import json
import os
import re
import zlib
from contextlib import suppress
from hashlib import sha256
from typing import Any, Final, NamedTuple

import attrs
import msgpack

from shadowcap._errors import JournalError
from shadowcap._journal import files
from shadowcap._journal.format.frames import NO_RUNS
from shadowcap._journal.reader import Journal, open_journal
from shadowcap._journal.write.rewrite import collect_lost_ranges
from shadowcap.definitions.stores.base import RunStatus, StageRecord, StoredRun, StoreError

TRANSITION_RESOURCE: Final = "shadowcap.workflow"
_STATUSES_BY_NAME: Final = dict(RunStatus.__members__)  # much faster than calling the enum
_INDEX_FILE_NAME: Final = "index"
_JOURNAL_NAME_PATTERN: Final = re.compile(r"[0-9]+\.scap")
_READ_CHUNK_BYTES: Final = 1 << 16

# A recorded state change. Each value is keyed by its stage id or step key, so that redaction by name applies.
Transition = dict[str, Any]
# A journal's modification time and checksum, which validate the index. A copied file has a different time.
FileSignature = tuple[int, int]


def hash_identifier(text: str) -> str:
    """Return a digest of a run id or a step key, which stays comparable even if the text is redacted."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class StageAttempt(NamedTuple):
    """One attempt at a stage: run number `run` in the journal of execution `execution_number`."""

    execution_number: int
    run: int | None
    config: str | None
    completed_step_count: int


@attrs.define
class StageHistory:
    """The state of one stage. `keys` and `results` (JSON text) are keyed by the hash of the step key."""

    record: StageRecord
    keys: dict[str, str] = attrs.Factory(dict)
    results: dict[str, str] = attrs.Factory(dict)
    attempts: tuple[tuple[int, int | None, str | None, int], ...] = ()  # the fields of each StageAttempt


@attrs.define
class RunHistory:
    """The state of one run. Resuming pins it to the new version. `snapshot` and configs are JSON text."""

    transition_count: int = 0
    run_id: str = ""
    workflow_id: str = ""
    version: str = ""
    snapshot: str = ""
    config: dict[str, str] = attrs.Factory(dict)
    status: RunStatus = RunStatus.PENDING
    stages: dict[str, StageHistory] = attrs.Factory(dict)
    incomplete_reason: str | None = None

    def to_state(self) -> list[object]:
        """Return the state as msgpack-serializable data, for `from_state()`."""
        *fields, stages, _ = attrs.astuple(self, recurse=False)
        return [*fields, [attrs.astuple(stage, recurse=False) for stage in stages.values()]]

    @classmethod
    def from_state(cls, state: Any) -> "RunHistory":
        history = cls(*state[:-2])
        history.status = _STATUSES_BY_NAME[state[-2]]
        for (stage_id, status, *record), *other_fields in state[-1]:
            history.stages[stage_id] = StageHistory(
                StageRecord(stage_id, _STATUSES_BY_NAME[status], *record), *other_fields
            )
        return history

    def apply_transition(self, transition: Transition, execution_number: int) -> None:
        self.transition_count += 1
        stage_id = transition.get("stage", "")
        match transition["kind"]:
            case "open":
                self.run_id, self.version, self.status = (
                    transition["run_id"],
                    transition["version"],
                    RunStatus(transition["status"]),
                )
                self.workflow_id, self.snapshot = (
                    transition["snapshot"]["workflow_id"],
                    json.dumps(transition["snapshot"]),
                )
                self.config |= {
                    stage_id: json.dumps(value) for stage_id, value in transition["config"].items()
                }
            case "close":
                self.status = RunStatus(transition["status"])
            case "stage":
                config = _dump_single_value(transition["config"]) or self.get_config(stage_id)
                record = StageRecord(
                    stage_id, RunStatus.RUNNING, transition["position"], transition["group"], config
                )
                stage = self.stages.setdefault(stage_id, StageHistory(record))
                stage.record = record
                stage.attempts += (
                    StageAttempt(execution_number, transition["run"], config, len(stage.results)),
                )
            case "stage end":
                stage = self.stages[stage_id]
                stage.record = stage.record._replace(
                    status=RunStatus(transition["status"]),
                    output=_dump_single_value(transition["output"]),
                    output_blob=transition["blob"],
                )
            case "step":
                self.stages[stage_id].keys[transition["step"]] = transition["key"]
            case "step end":
                self.stages[stage_id].results[transition["step"]] = (
                    _dump_single_value(transition["result"]) or "null"
                )
            case _:
                raise ValueError(f"unknown transition kind {transition['kind']!r}")

    def get_config(self, stage_id: str) -> str | None:
        stage = self.stages.get(stage_id)
        return (stage.record.config if stage else None) or self.config.get(stage_id)

    def to_stored_run(self) -> StoredRun:
        records = [stage.record for stage in self.stages.values()]
        return StoredRun(
            self.run_id,
            self.workflow_id,
            self.version,
            self.status,
            records,
            self.config,
            self.incomplete_reason,
            self.get_step_keys(),
        )

    def get_step_keys(self) -> dict[str, list[str]]:
        """Return the step keys by stage id, omitting stages that have none."""
        return {stage_id: list(stage.keys.values()) for stage_id, stage in self.stages.items() if stage.keys}


def _dump_single_value(mapping: dict[str, object]) -> str | None:
    return next(map(json.dumps, mapping.values()), None)


def create_read_error(error: OSError) -> StoreError:
    return StoreError(f"cannot read the store: {error.filename}: {error.strerror}")


class RunDirectory:
    """The journals of one run, loaded on construction. A missing directory has an empty history."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.is_live = False
        self._signatures: list[FileSignature] = []
        try:
            self.history = self._read_index() or RunHistory()
            # The index lacks a journal only if its process is still running or was killed.
            if not self._signatures or os.access(self.get_journal_path(self.next_execution_number), os.F_OK):
                for _ in range(len(self._signatures), _count_journals(path)):
                    self._load_journal(self.get_journal_path(self.next_execution_number))
        except OSError as error:
            raise create_read_error(error) from None
        if self.history.incomplete_reason and not self.history.transition_count:
            raise StoreError(f"cannot read the store: the journal in {path} is truncated")

    @property
    def next_execution_number(self) -> int:
        return len(self._signatures) + 1

    def get_journal_path(self, execution_number: int) -> str:
        return f"{self.path}/{execution_number}.scap"

    def write_index(self) -> None:
        """Write the checksummed index, which is only a cache. Built from the journals, it has no secrets."""
        if self.is_live or self.history.incomplete_reason:
            return
        packed = msgpack.packb([self._signatures, self.history.to_state()], unicode_errors="surrogatepass")
        with (
            suppress(OSError),
            open(
                f"{self.path}/{_INDEX_FILE_NAME}",
                "wb",
                opener=lambda name, flags: os.open(name, flags, 0o600),
            ) as file,
        ):
            file.write(zlib.crc32(packed).to_bytes(4) + packed)

    def _read_index(self) -> RunHistory | None:
        try:
            index = _read_file(f"{self.path}/{_INDEX_FILE_NAME}")
        except OSError:
            return None
        if index[:4] != zlib.crc32(packed := index[4:]).to_bytes(4):
            return None
        signatures, state = msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass")
        for execution_number, (modified_ns, checksum) in enumerate(signatures, 1):
            journal_path = self.get_journal_path(execution_number)
            if (
                os.stat(journal_path).st_mtime_ns != modified_ns
                and zlib.crc32(_read_file(journal_path)) != checksum
            ):
                return None
        self._signatures += signatures
        return RunHistory.from_state(state)

    def _load_journal(self, path: str) -> None:
        file_stat = os.stat(path)
        self._signatures.append((file_stat.st_mtime_ns, zlib.crc32(_read_file(path))))
        try:
            is_complete = (
                self._apply_journal(open_journal(path)) if file_stat.st_size else self._is_being_created(path)
            )
        except (JournalError, LookupError, TypeError, ValueError) as error:
            raise StoreError(f"cannot read the store: {path}: {error}") from None
        reason = "the run's last journal is truncated, so the run may have progressed further"
        self.history.incomplete_reason = None if is_complete or self.is_live else reason

    def _apply_journal(self, journal: Journal) -> bool:
        """Apply the transitions in `journal`. Return whether it contains all that were recorded."""
        if journal.status == "corrupt":
            raise JournalError(journal.problems[0])
        transitions = [
            call.arguments["mark"] for call in journal.calls() if call.resource == TRANSITION_RESOURCE
        ]
        for transition in transitions:
            if transition["number"] != self.history.transition_count:
                raise JournalError("some of the run's transitions are lost")
            self.history.apply_transition(transition, len(self._signatures))
        self.is_live = journal.status == "live"
        if transitions and transitions[-1]["kind"] == "close":
            return True
        # The journal of a killed process is complete if its ring survived, or was merged in by recovery.
        lost_ranges = (
            lost_range for reader in journal.reader.iter_files() for lost_range in collect_lost_ranges(reader)
        )
        return all(lost_range.summary[1:] == NO_RUNS[1:] for lost_range in lost_ranges)

    def _is_being_created(self, path: str) -> bool:
        """Return whether an empty journal is live: a recorder creates it, locks it, and then writes."""
        with files.open_for_reading(path) as file:
            self.is_live = files.is_being_written(file) or bool(file.read(1))
        return self.is_live


def _count_journals(path: str) -> int:
    try:
        return sum(1 for name in os.listdir(path) if _JOURNAL_NAME_PATTERN.fullmatch(name))
    except FileNotFoundError:
        return 0


def _read_file(path: str) -> bytes:
    """Read a file without `open()`, whose overhead would double the cost of checking a run."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, _READ_CHUNK_BYTES), b""))
    finally:
        os.close(descriptor)
