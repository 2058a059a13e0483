"""A run store and step ledger with one directory per run, and one journal per execution of the run."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final, Unpack

from shadowcap._redaction.message_masking import mask_secrets
from shadowcap._session.options import SessionOptions, validate_options
from shadowcap._session.record import record
from shadowcap.definitions.contexts import (
    RunExecution,
    RunMarker,
    get_exit_status,
    is_suspension,
    serialize_value,
)
from shadowcap.definitions.stores.base import DefinitionError, RunStatus, StoredRun, StoreError
from shadowcap.definitions.stores.run_history import RunDirectory, create_read_error, hash_identifier
from shadowcap.definitions.workflow import Workflow, replace_schemas_with_digests, validate_id

_RUN_DIRECTORY_PATTERN: Final = re.compile("[0-9a-f]{32}")


class JournalStore:
    """Records workflow runs as journals, and implements `RunStore` and `StepLedger` over them.

    Args:
        directory: The root directory, which is created when the first run is recorded.
        **options: Options of `shadowcap.record`. They also apply when a stage is replayed.

    Attributes:
        directory: The absolute path of the root directory.
        options: The validated options.
    """

    def __init__(self, directory: str | os.PathLike[str], **options: Unpack[SessionOptions]) -> None:
        self.directory = Path(directory).absolute()
        self.options = validate_options(options)
        self._snapshots: dict[tuple[str, str], str] = {}

    @contextmanager
    def run(
        self, workflow: Workflow, run_id: str, config: Mapping[str, object] | None = None
    ) -> Iterator[RunMarker]:
        """Start or resume a run, pin it to `workflow.version`, and record the calls in the `with` block.

        The run becomes COMPLETED if the block ends normally, FAILED if it raises an `Exception`, and
        SUSPENDED after `suspend()`, an exit or a cancellation. If the process dies, it stays RUNNING.

        Args:
            workflow: The workflow of the run.
            run_id: A non-empty id, which must not contain a secret.
            config: Configs by stage id, which are validated and stored.

        Yields:
            The run.

        Raises:
            DefinitionError: `run_id` is invalid, or `config` names an unknown stage.
            StoreError: The run is running elsewhere, is COMPLETED or CANCELLED, belongs to another workflow,
                or cannot be read.
            JournalError: The journal cannot be written.
            pydantic.ValidationError: A config does not match its stage's type.
        """
        with self._begin_execution(workflow, run_id, config, RunStatus.RUNNING) as execution:
            status = RunStatus.COMPLETED
            try:
                yield RunMarker(workflow, run_id, execution, resumed=execution.history.transition_count > 1)
            except BaseException as error:
                status = get_exit_status(error)
                if not is_suspension(error):
                    raise
            finally:
                execution.record_transition("close", status=status.value)

    def enqueue(self, workflow: Workflow, run_id: str, config: Mapping[str, object] | None = None) -> None:
        """Record a run as PENDING, without starting it.

        Args:
            workflow: The workflow of the run.
            run_id: A non-empty id, which must not contain a secret.
            config: Configs by stage id, which are validated and stored.

        Raises:
            DefinitionError: As for `run()`, which lists the other exceptions too.
        """
        with self._begin_execution(workflow, run_id, config, RunStatus.PENDING) as execution:
            execution.record_transition("close", status=RunStatus.PENDING.value)

    def cancel(self, run_id: str) -> None:
        """Record a run as CANCELLED, so that it cannot be resumed.

        Args:
            run_id: The id of the run.

        Raises:
            StoreError: The run is unknown, is running elsewhere, or is already COMPLETED or CANCELLED.
        """
        if not self.get_run_directory(run_id).history.transition_count:
            raise StoreError(f"the store has no run {run_id!r}")
        with self._open_execution(run_id) as execution:
            execution.record_transition("close", status=RunStatus.CANCELLED.value)

    def runs_with_ids(self, run_ids: Collection[str]) -> Iterator[StoredRun]:
        """Yield the stored runs whose id is in `run_ids`.

        Raises:
            StoreError: The store cannot be read.
        """
        self._list_names()  # raises if the store is missing, which differs from an unknown id
        return (
            self._load_stored_run(run_directory)
            for run_directory in map(self.get_run_directory, run_ids)
            if run_directory.history.transition_count
        )

    def runs_with_statuses(self, statuses: Collection[RunStatus]) -> Iterator[StoredRun]:
        """Yield the stored runs whose status is in `statuses`.

        Raises:
            StoreError: The store cannot be read.
        """
        return (
            self._load_stored_run(run_directory)
            for run_directory in self._iter_run_directories()
            if run_directory.history.status in statuses
        )

    def snapshot(self, workflow_id: str, version: str) -> Mapping[str, Any] | None:
        """Return the snapshot of `workflow_id` at `version`, or None if no run loaded so far has it.

        Each schema in it is only a digest.
        """
        text = self._snapshots.get((workflow_id, version))
        return None if text is None else json.loads(text)

    def has_runs(self) -> bool:
        """Return whether the store contains any run.

        Raises:
            StoreError: The store cannot be read.
        """
        return any(self._iter_run_directories())

    def steps(self, run_ids: Collection[str]) -> Iterator[tuple[str, str, str]]:
        """Yield (run id, stage id, step key) for each stored step of the runs in `run_ids`.

        Raises:
            StoreError: The store cannot be read.
        """
        for run_id in run_ids:
            for stage_id, keys in self.get_run_directory(run_id).history.get_step_keys().items():
                yield from ((run_id, stage_id, key) for key in keys)

    def get_run_directory(self, run_id: str) -> RunDirectory:
        """Return the directory of `run_id`, which is empty if the run is unknown. For internal use."""
        return RunDirectory(f"{self.directory}/{hash_identifier(run_id)}")

    @contextmanager
    def _begin_execution(
        self, workflow: Workflow, run_id: str, config: Mapping[str, object] | None, status: RunStatus
    ) -> Iterator[RunExecution]:
        if mask_secrets(validate_id("a run's id", run_id)) != run_id:
            raise DefinitionError("a run's id is stored, so it must not contain a secret")
        stored_configs = {
            name: serialize_value(value, workflow[name], "config") for name, value in (config or {}).items()
        }
        version_fields = {
            "version": workflow.version,
            "snapshot": replace_schemas_with_digests(workflow.snapshot),
        }
        with self._open_execution(run_id, workflow.id) as execution:
            execution.record_transition(
                "open", run_id=run_id, status=status.value, config=stored_configs, **version_fields
            )
            yield execution

    @contextmanager
    def _open_execution(self, run_id: str, workflow_id: str | None = None) -> Iterator[RunExecution]:
        run_directory = self.get_run_directory(run_id)
        history = run_directory.history
        if run_directory.is_live:
            raise StoreError(f"run {run_id} is running elsewhere")
        if history.status in (RunStatus.COMPLETED, RunStatus.CANCELLED):
            raise StoreError(f"run {run_id} is {history.status}; only suspend() leaves a run to be resumed")
        if history.transition_count and workflow_id not in (None, history.workflow_id):
            raise StoreError(f"run {run_id} belongs to workflow {history.workflow_id}")
        os.makedirs(run_directory.path, 0o700, exist_ok=True)
        try:
            # If two processes resume concurrently, only one of them can create this file.
            with record(
                run_directory.get_journal_path(run_directory.next_execution_number), **self.options
            ) as recording:
                yield RunExecution(recording, history, run_directory.next_execution_number)
        finally:
            with suppress(StoreError):  # any later reader raises the same error
                RunDirectory(run_directory.path).write_index()

    def _load_stored_run(self, run_directory: RunDirectory) -> StoredRun:
        history = run_directory.history
        self._snapshots[history.workflow_id, history.version] = history.snapshot
        return history.to_stored_run()

    def _iter_run_directories(self) -> Iterator[RunDirectory]:
        for name in sorted(filter(_RUN_DIRECTORY_PATTERN.fullmatch, self._list_names())):
            run_directory = RunDirectory(f"{self.directory}/{name}")
            if run_directory.history.transition_count:
                if hash_identifier(run_directory.history.run_id) != name:
                    raise StoreError(
                        f"{run_directory.path} contains a run whose id does not match the directory name"
                    )
                yield run_directory

    def _list_names(self) -> list[str]:
        try:
            return os.listdir(self.directory)
        except OSError as error:
            raise create_read_error(error) from None
