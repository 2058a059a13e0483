"""The table and column names that `SQLStore` reads. Importing this module does not need SQLAlchemy."""

import attrs


@attrs.frozen
class RunsTable:
    """The table with one row per run.

    Attributes:
        name: The name of the table.
        id: The column of run ids.
        workflow_id: The column of workflow ids.
        version: The column of pinned `Workflow.version` values.
        status: The column of run statuses.
        config: The column of JSON objects that map stage ids to configs, or None if there is none.
    """

    name: str = "workflow_runs"
    id: str = "id"
    workflow_id: str = "workflow_id"
    version: str = "version"
    status: str = "status"
    config: str | None = None


@attrs.frozen
class StagesTable:
    """The table of stage records. A column that is None need not exist.

    Attributes:
        name: The name of the table.
        run_id: The column of run ids.
        stage_id: The column of stage ids.
        status: The column of stage statuses.
        config: The column of JSON configs.
        output: The column of JSON outputs.
        output_blob: The column of `BlobStore` references.
        position: The column of stage positions. If None, the pinned snapshot supplies them.
        group: The column of execution groups. If None, the pinned snapshot supplies them.
        first_number: The stored value of the first position and of the first group.
    """

    name: str = "workflow_stages"
    run_id: str = "run_id"
    stage_id: str = "stage_id"
    status: str = "status"
    config: str | None = "config"
    output: str | None = "output"
    output_blob: str | None = None
    position: str | None = None
    group: str | None = None
    first_number: int = 0


@attrs.frozen
class SnapshotsTable:
    """The table with one row per deployed workflow version.

    Attributes:
        name: The name of the table.
        workflow_id: The column of workflow ids.
        version: The column of `Workflow.version` values.
        snapshot: The column of `Workflow.snapshot` values, as JSON.
    """

    name: str = "workflow_snapshots"
    workflow_id: str = "workflow_id"
    version: str = "version"
    snapshot: str = "snapshot"


@attrs.frozen
class StepsTable:
    """The table with one row per durable step.

    Attributes:
        name: The name of the table.
        run_id: The column of run ids.
        stage_id: The column of stage ids.
        key: The column of step keys.
    """

    name: str = "workflow_steps"
    run_id: str = "run_id"
    stage_id: str = "stage_id"
    key: str = "step_key"
