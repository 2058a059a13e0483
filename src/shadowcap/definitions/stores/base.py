"""The store protocols, the records that they return, and a blob store that uses fsspec."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from os import PathLike
from types import MappingProxyType
from typing import Any, Final, NamedTuple, Protocol

from shadowcap._errors import ShadowcapError
from shadowcap._redaction.message_masking import mask_secrets


class DefinitionError(ShadowcapError, ValueError):
    """A workflow definition, or an argument of a check or a store, is invalid."""


class StoreError(DefinitionError):
    """A store cannot be read, lacks a requested run, or has a run whose state forbids the operation."""


class RunStatus(StrEnum):
    """The status of a run or a stage. PENDING, RUNNING and SUSPENDED runs are in flight."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    SUSPENDED = "SUSPENDED"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    SKIPPED = "SKIPPED"


IN_FLIGHT_STATUSES: Final = (RunStatus.PENDING, RunStatus.RUNNING, RunStatus.SUSPENDED)
_STATUSES_BY_NAME: Final = {**RunStatus.__members__, "CANCELED": RunStatus.CANCELLED}


def parse_status(name: object) -> RunStatus:
    status = _STATUSES_BY_NAME.get(str(name).upper())
    if status is None:
        raise DefinitionError(f"there is no status {name!r}; there are {', '.join(RunStatus)}")
    return status


class StageRecord(NamedTuple):
    """The stored state of one stage of a run.

    Attributes:
        stage_id: The id of the stage.
        status: The status of the stage.
        position: Its 0-based index in the workflow. If None, the run's pinned snapshot supplies it.
        group: Its 0-based execution group. If None, the run's pinned snapshot supplies it.
        config: Its config as JSON text, or None if that is not stored.
        output: Its output as JSON text, or None if that is not stored.
        output_blob: A `BlobStore` reference to its output, which takes precedence over `output`.
    """

    stage_id: str
    status: RunStatus
    position: int | None = None
    group: int | None = None
    config: str | None = None
    output: str | None = None
    output_blob: str | None = None


class StoredRun(NamedTuple):
    """The stored state of one run.

    Attributes:
        id: The id of the run.
        workflow_id: The id of its workflow.
        version: The `Workflow.version` that it is pinned to, or None if that is unknown.
        status: The status of the run.
        stages: The records of its stages.
        config: Configs as JSON text by stage id, for stages that have not started.
        doubt: A reason why this record may be incomplete. It makes the run undecided.
        steps: Durable step keys by stage id. A store that is also the step ledger can set this to avoid a
            separate `StepLedger.steps()` call.
    """

    id: str
    workflow_id: str
    version: str | None
    status: RunStatus
    stages: Sequence[StageRecord] = ()
    config: Mapping[str, str] = MappingProxyType({})
    doubt: str | None = None
    steps: dict[str, list[str]] | None = None


class RunStore(Protocol):
    """The source of the runs to check. A method that cannot read must raise, never return partial data."""

    def runs_with_ids(self, run_ids: Collection[str]) -> Iterable[StoredRun]:
        """Load runs by id.

        Args:
            run_ids: The ids to look up.

        Returns:
            Each matching run, once. Unknown ids are omitted.
        """

    def runs_with_statuses(self, statuses: Collection[RunStatus]) -> Iterable[StoredRun]:
        """Load runs by status.

        Args:
            statuses: The statuses to select.

        Returns:
            Each run that has one of them, once.
        """

    def snapshot(self, workflow_id: str, version: str) -> Mapping[str, Any] | None:
        """Load the snapshot of a workflow version.

        Args:
            workflow_id: The id of the workflow.
            version: A `Workflow.version`.

        Returns:
            The `Workflow.snapshot` of that version, or None if it is not stored.
        """

    def has_runs(self) -> bool:
        """Return whether the store contains any run, in any status."""


class StepLedger(Protocol):
    """The source of the durable steps that runs have recorded."""

    def steps(self, run_ids: Collection[str]) -> Iterable[tuple[str, str, str]]:
        """Load the durable steps of some runs.

        Args:
            run_ids: The ids of the runs.

        Returns:
            A (run id, stage id, step key) tuple for each step of those runs, and of no others.
        """


class BlobStore(Protocol):
    """The source of stage outputs that are stored by reference."""

    def read(self, references: Sequence[str]) -> Iterable[bytes | None]:
        """Read blobs. Raise if one exists but cannot be read.

        Args:
            references: Values of `StageRecord.output_blob`.

        Returns:
            The JSON of each reference, in order, or None for a blob that has expired.
        """


class FsspecBlobStore:
    """A `BlobStore` that reads JSON files through fsspec.

    Args:
        url: The URL or path of the root directory.
        **storage_options: Options for the fsspec file system.

    Raises:
        DefinitionError: fsspec is not installed.
        StoreError: The directory does not exist or cannot be read.
    """

    def __init__(self, url: str | PathLike[str], **storage_options: object) -> None:
        try:
            from fsspec import url_to_fs
        except ImportError:
            raise DefinitionError("blobs need fsspec: pip install 'shadowcap[definitions]'") from None
        self._display_name = mask_secrets(str(url))
        try:
            self._filesystem, self._root = url_to_fs(str(url), **storage_options)
            exists = self._filesystem.isdir(self._root)
        except Exception as error:  # each fsspec implementation has its own exception types
            raise self._create_read_error(error) from None
        if not exists:  # otherwise every blob would appear to have expired
            raise StoreError(f"the blob store {self._display_name} does not exist")

    def read(self, references: Sequence[str]) -> list[bytes | None]:
        """Read blobs.

        Args:
            references: Paths relative to the root directory, or absolute paths or URLs below it.

        Returns:
            The content of each file, in order, or None for a file that does not exist.

        Raises:
            StoreError: A reference is outside the root directory, or a file cannot be read.
        """
        paths = list(map(self._resolve_path, references))
        blobs = self._filesystem.cat_ranges(
            paths, [None] * len(paths), [None] * len(paths), on_error="return"
        )
        for blob in blobs:
            if isinstance(blob, BaseException) and not isinstance(blob, FileNotFoundError):
                raise self._create_read_error(blob)
        return [None if isinstance(blob, FileNotFoundError) else blob for blob in blobs]

    def _resolve_path(self, reference: str) -> str:
        """Return the path for `reference`, which is untrusted and must stay below the root directory."""
        root = self._root.rstrip("/") + "/"
        is_absolute = "://" in reference or reference.startswith("/")
        path: str = self._filesystem._strip_protocol(reference) if is_absolute else root + reference
        if not path.startswith(root) or ".." in path[len(root) :].split("/"):
            raise StoreError(
                f"the blob {mask_secrets(reference)!r} is outside the blob store {self._display_name}"
            )
        return path

    def _create_read_error(self, error: BaseException) -> StoreError:
        return StoreError(
            mask_secrets(f"cannot read the blob store {self._display_name}: {type(error).__name__}: {error}")
        )
