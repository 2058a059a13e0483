"""A read-only run store and step ledger over an application's own SQL tables."""

import json
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any, Final
from urllib.parse import quote

import attrs
import sqlalchemy as sql
from sqlalchemy.exc import SQLAlchemyError

from shadowcap._redaction.message_masking import mask_secrets
from shadowcap.definitions.stores.base import (
    DefinitionError,
    RunStatus,
    StageRecord,
    StoredRun,
    StoreError,
    parse_status,
)
from shadowcap.definitions.stores.sql_tables import RunsTable, SnapshotsTable, StagesTable, StepsTable

_FETCH_BATCH_ROWS: Final = 2000
_RUN_COLUMN_COUNT: Final = 5


class SQLStore:
    """Implements `RunStore` and `StepLedger` with SELECT statements on existing tables.

    Its methods raise `StoreError` if the database cannot be read or has an unknown status.

    Args:
        database: An SQLAlchemy engine or URL. An SQLite URL is opened read-only.
        runs: The table of runs.
        stages: The table of stage records.
        snapshots: The table of workflow snapshots.
        steps: The table of durable steps.
        statuses: Maps stored status values to `RunStatus` names, where they differ.
        schema: The database schema that contains the tables.

    Raises:
        DefinitionError: A value of `statuses` is not a `RunStatus` name.
        StoreError: The URL is invalid, or its driver is not installed.
    """

    def __init__(
        self,
        database: sql.Engine | sql.URL | str,
        *,
        runs: RunsTable = RunsTable(),  # noqa: B008 - all four are frozen
        stages: StagesTable = StagesTable(),  # noqa: B008
        snapshots: SnapshotsTable = SnapshotsTable(),  # noqa: B008
        steps: StepsTable = StepsTable(),  # noqa: B008
        statuses: Mapping[Any, str] | None = None,
        schema: str | None = None,
    ) -> None:
        self._engine = database if isinstance(database, sql.Engine) else _create_engine(database)
        self._runs, self._stages, self._snapshots, self._steps = (
            _TableColumns(table, schema) for table in (runs, stages, snapshots, steps)
        )
        self._first_number = stages.first_number
        self._statuses = _StatusMapping(
            {str(stored_status): parse_status(name) for stored_status, name in (statuses or {}).items()}
        )

    def runs_with_ids(self, run_ids: Collection[str]) -> Iterator[StoredRun]:
        """Yield the stored runs whose id is in `run_ids`, with one query.

        Raises:
            StoreError: The store cannot be read.
        """
        return self._select_runs(_build_in_clause(self._runs["id"], run_ids))

    def runs_with_statuses(self, statuses: Collection[RunStatus]) -> Iterator[StoredRun]:
        """Yield the stored runs whose status is in `statuses`, with two queries.

        Raises:
            StoreError: The store cannot be read.
        """
        # Every stored status is parsed, since a run with an unknown one might be in flight.
        status = self._runs.cast_to_text("status")
        stored_statuses = [
            stored_status for (stored_status,) in self._iter_rows(sql.select(status).distinct())
        ]
        # Selected by exclusion, since a run may meanwhile change to a status that was not in use.
        excluded_statuses = [
            stored_status
            for stored_status in stored_statuses
            if self._statuses[stored_status] not in statuses
        ]
        runs = self._select_runs(sql.or_(status.not_in(excluded_statuses), status.is_(None)))
        return (run for run in runs if run.status in statuses)

    def snapshot(self, workflow_id: str, version: str) -> Mapping[str, Any] | None:
        """Return the snapshot of `workflow_id` at `version`, or None if it is not stored, with one query.

        Raises:
            StoreError: The store cannot be read.
        """
        table = self._snapshots
        conditions = (
            table.cast_to_text("workflow_id") == workflow_id,
            table.cast_to_text("version") == version,
        )
        query = sql.select(table.cast_to_text("snapshot")).where(*conditions).limit(1)
        texts = [text for (text,) in self._iter_rows(query)]
        return _parse_json_object(texts[0], f"the snapshot of {workflow_id} {version}") if texts else None

    def has_runs(self) -> bool:
        """Return whether the store contains any run, with one query.

        Raises:
            StoreError: The store cannot be read.
        """
        return bool(list(self._iter_rows(sql.select(self._runs["id"]).limit(1))))

    def steps(self, run_ids: Collection[str]) -> Iterator[tuple[str, str, str]]:
        """Yield (run id, stage id, step key) for each step of the runs in `run_ids`, with one query.

        Raises:
            StoreError: The store cannot be read.
        """
        steps = self._steps
        query = sql.select(*map(steps.cast_to_text, ("run_id", "stage_id", "key")))
        return self._iter_rows(query.where(_build_in_clause(steps["run_id"], run_ids)).order_by(steps["key"]))

    def _select_runs(self, condition: sql.ColumnElement[bool]) -> Iterator[StoredRun]:
        """Select runs and their stages in a single query, so that they are mutually consistent."""
        runs, stages = self._runs, self._stages
        query = sql.select(
            *map(runs.cast_to_text, ("id", "workflow_id", "version", "status", "config")),
            *map(stages.cast_to_text, ("stage_id", "status")),
            *(sql.cast(stages[name], sql.Integer) - self._first_number for name in ("position", "group")),
            stages.cast_to_text("config"),
            sql.func.coalesce(stages.cast_to_text("output"), "null")
            if stages.has_column("output")
            else sql.null(),
            stages.cast_to_text("output_blob"),
        ).select_from(runs.table.outerjoin(stages.table, stages["run_id"] == runs["id"]))
        rows, statuses = self._iter_rows(query.where(condition).order_by(runs["id"])), self._statuses
        for (run_id, workflow_id, version, status, config), run_rows in groupby(
            rows, itemgetter(*range(_RUN_COLUMN_COUNT))
        ):
            records = [
                StageRecord(stage_id, statuses[stage_status], *other_columns)
                for stage_id, stage_status, *other_columns in map(
                    itemgetter(slice(_RUN_COLUMN_COUNT, None)), run_rows
                )
                if stage_id is not None
            ]
            yield StoredRun(
                run_id, workflow_id, version, statuses[status], records, _parse_configs(run_id, config)
            )

    def _iter_rows(self, query: sql.Executable) -> Iterator[Any]:
        try:
            with self._engine.connect() as connection:
                connection.execution_options(postgresql_readonly=True, yield_per=_FETCH_BATCH_ROWS)
                with connection.execute(query) as result:
                    for rows in result.partitions():
                        yield from rows
        except SQLAlchemyError as error:
            reason = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StoreError(mask_secrets(f"cannot read the store {self._engine.url}: {reason}")) from None


class _TableColumns:
    """The columns of one table, keyed by the field names of `table_spec`. A missing column is NULL."""

    def __init__(
        self, table_spec: RunsTable | StagesTable | SnapshotsTable | StepsTable, schema: str | None
    ) -> None:
        self._names = attrs.asdict(table_spec, filter=lambda _, value: isinstance(value, str))
        name = self._names.pop("name")
        self.table = sql.table(name, *map(sql.column, set(self._names.values())), schema=schema).alias()

    def has_column(self, field: str) -> bool:
        return field in self._names

    def __getitem__(self, field: str) -> sql.ColumnElement[Any]:
        return self.table.c[self._names[field]] if self.has_column(field) else sql.null()

    def cast_to_text(self, field: str) -> sql.ColumnElement[str]:
        """Cast a column, which may be a number, a UUID, an enum or JSON, to text."""
        return sql.cast(self[field], sql.Text)


class _StatusMapping(dict[str | None, RunStatus]):
    """Maps stored status values to a RunStatus, parsing those that were not configured."""

    def __missing__(self, stored_status: str | None) -> RunStatus:
        try:
            return self.setdefault(stored_status, parse_status(stored_status))
        except DefinitionError:
            raise StoreError(
                f"the store has the status {stored_status!r}, which is unknown; "
                f"map it, as in statuses={{{stored_status!r}: 'RUNNING'}}"
            ) from None


def _build_in_clause(column: sql.ColumnElement[Any], values: Collection[str]) -> sql.ColumnElement[bool]:
    """Have SQLAlchemy render `values` as quoted literals, since databases limit the number of parameters."""
    return column.in_(sql.bindparam(None, list(values), sql.String, expanding=True, literal_execute=True))


def _parse_configs(run_id: str, text: str | None) -> dict[str, str]:
    if text is None or text == "null":
        return {}
    return {
        name: json.dumps(config)
        for name, config in _parse_json_object(text, f"the config of run {run_id}").items()
    }


def _parse_json_object(text: str | None, description: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "")
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise StoreError(f"{description} is not a JSON object")
    return value


def _create_engine(database: sql.URL | str) -> sql.Engine:
    try:
        url = sql.make_url(database)
        if url.get_backend_name() == "sqlite" and "uri" not in url.query:
            # Read-only mode stops SQLite from creating a missing file.
            url = url.set(database=f"file:{quote(url.database or '')}")
            url = url.update_query_dict({"mode": "ro", "uri": "true"})
        return sql.create_engine(url, poolclass=sql.NullPool)
    except (SQLAlchemyError, ImportError, ValueError) as error:
        raise StoreError(
            f"cannot use the store's URL: {type(error).__name__}; check its form and driver"
        ) from None
