"""Checks, before a deployment, whether a change to a workflow is compatible with its in-flight runs."""

from typing import TYPE_CHECKING

from shadowcap.definitions.checker import shadow_runs, shadow_versions
from shadowcap.definitions.contexts import RunMarker, StageMarker, StepMarker
from shadowcap.definitions.reports import (
    DefinitionReport,
    Finding,
    FindingCode,
    IncompatibleDefinitions,
    RunReport,
    VersionReport,
    assert_shadow_compatible,
)
from shadowcap.definitions.stores.base import (
    BlobStore,
    DefinitionError,
    FsspecBlobStore,
    RunStatus,
    RunStore,
    StageRecord,
    StepLedger,
    StoredRun,
    StoreError,
)
from shadowcap.definitions.stores.journal import JournalStore
from shadowcap.definitions.stores.sql_tables import RunsTable, SnapshotsTable, StagesTable, StepsTable
from shadowcap.definitions.workflow import Stage, Workflow

if TYPE_CHECKING:
    from shadowcap.definitions.stores.sql import SQLStore
else:

    def __getattr__(name: str) -> object:
        if name != "SQLStore":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from shadowcap.definitions.stores.sql import SQLStore  # SQLAlchemy is optional

        return SQLStore


__all__ = [
    "BlobStore",
    "DefinitionError",
    "DefinitionReport",
    "Finding",
    "FindingCode",
    "FsspecBlobStore",
    "IncompatibleDefinitions",
    "JournalStore",
    "RunMarker",
    "RunReport",
    "RunStatus",
    "RunStore",
    "RunsTable",
    "SQLStore",
    "SnapshotsTable",
    "Stage",
    "StageMarker",
    "StageRecord",
    "StagesTable",
    "StepLedger",
    "StepMarker",
    "StepsTable",
    "StoreError",
    "StoredRun",
    "VersionReport",
    "Workflow",
    "assert_shadow_compatible",
    "shadow_runs",
    "shadow_versions",
]
