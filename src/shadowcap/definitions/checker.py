"""Checks stored runs against candidate workflows."""

from collections.abc import Iterable
from contextlib import closing
from functools import cache

from shadowcap.definitions.payload_validation import PayloadValidator
from shadowcap.definitions.reports import DefinitionReport, Finding, FindingCode, RunReport
from shadowcap.definitions.stage_diff import StageDiff, StagePosition, compare_stages
from shadowcap.definitions.step_keys import StepKeyChecker
from shadowcap.definitions.stores.base import (
    IN_FLIGHT_STATUSES,
    BlobStore,
    DefinitionError,
    RunStore,
    StepLedger,
    StoredRun,
    StoreError,
    parse_status,
)
from shadowcap.definitions.workflow import Workflow, WorkflowFingerprint, parse_snapshot

Candidates = Workflow | Iterable[Workflow]


def shadow_runs(
    store: RunStore,
    candidates: Candidates,
    run_ids: Iterable[str],
    step_ledger: StepLedger | None = None,
    blob_store: BlobStore | None = None,
) -> DefinitionReport:
    """Check whether specific runs, whatever their status, could continue under the candidate workflows.

    Args:
        store: The store that contains the runs.
        candidates: The workflows to be deployed. Each run is checked against the one with its workflow id.
        run_ids: The ids of the runs to check.
        step_ledger: The source of durable step keys. Without it, `STEP_LEDGER_ORPHANED` is not checked.
        blob_store: The source of outputs that are stored by reference. Without it, those are skipped.

    Returns:
        A report with one `RunReport` per distinct id, in the order of `run_ids`.

    Raises:
        DefinitionError: `run_ids` is empty or a string, or `candidates` has a duplicate id or an item that
            is not a `Workflow`.
        StoreError: A store cannot be read, or a run id is unknown.
    """
    if isinstance(run_ids, str):
        raise DefinitionError(f"run_ids takes a list: write [{run_ids!r}]")
    requested = list(dict.fromkeys(map(str, run_ids)))
    if not requested:
        raise DefinitionError("no run id was given, so nothing can be checked; shadow_versions needs none")
    checker = _DefinitionChecker(store, candidates)
    reports = checker.check_runs(store.runs_with_ids(requested), step_ledger, blob_store)
    if unknown := [run_id for run_id in requested if run_id not in reports]:
        more = f", nor {len(unknown) - 1:,} more of the requested runs" * (len(unknown) > 1)
        raise StoreError(f"the store has no run {unknown[0]!r}{more}")
    return DefinitionReport(tuple(reports[run_id] for run_id in requested), checker.versions)


def shadow_versions(
    store: RunStore,
    candidates: Candidates,
    *,
    statuses: Iterable[str] = IN_FLIGHT_STATUSES,
    step_ledger: StepLedger | None = None,
    blob_store: BlobStore | None = None,
    allow_empty: bool = False,
) -> DefinitionReport:
    """Check whether every run with one of `statuses` could continue under the candidate workflows.

    Args:
        store: The store that contains the runs.
        candidates: The workflows to be deployed. Each run is checked against the one with its workflow id.
        statuses: Case-insensitive status names. The default is PENDING, RUNNING and SUSPENDED.
        step_ledger: The source of durable step keys. Without it, `STEP_LEDGER_ORPHANED` is not checked.
        blob_store: The source of outputs that are stored by reference. Without it, those are skipped.
        allow_empty: Accept a store that has no runs at all. By default the result is undecided, because
            an empty store is probably the wrong one.

    Returns:
        A report whose `versions` groups the runs by workflow version.

    Raises:
        DefinitionError: `statuses` is empty or has an unknown name, or `candidates` has a duplicate id or
            an item that is not a `Workflow`.
        StoreError: A store cannot be read.
    """
    requested_statuses = {
        parse_status(name) for name in ([statuses] if isinstance(statuses, str) else statuses)
    }
    if not requested_statuses:
        raise DefinitionError("statuses is empty, so nothing can be checked")
    checker = _DefinitionChecker(store, candidates)
    reports = checker.check_runs(store.runs_with_statuses(requested_statuses), step_ledger, blob_store)
    is_unexpectedly_empty = not (reports or allow_empty or store.has_runs())
    reason = "the store holds no runs at all; if it is the right one, pass allow_empty=True or --allow-empty"
    return DefinitionReport(tuple(reports.values()), checker.versions, (reason,) * is_unexpectedly_empty)


class _DefinitionChecker:
    """Applies the stage, payload, step key and ledger checks to a sequence of runs."""

    def __init__(self, store: RunStore, candidates: Candidates) -> None:
        self._store = store
        self._workflows = _index_workflows(candidates)
        self.versions = {name: workflow.version for name, workflow in self._workflows.items()}
        self._fingerprints = {
            name: parse_snapshot(workflow.snapshot, name) for name, workflow in self._workflows.items()
        }
        # Cached, because many runs share the same version and stage positions.
        self._get_pinned = cache(self._load_pinned)
        self._get_stage_diff = cache(self._compare_stages)

    def check_runs(
        self, runs: Iterable[StoredRun], ledger: StepLedger | None, blob_store: BlobStore | None
    ) -> dict[str, RunReport]:
        reports: dict[str, RunReport] = {}
        steps: dict[str, dict[str, list[str]]] = {}
        payload_validator, schema_drifts = PayloadValidator(blob_store), []
        with closing(StepKeyChecker(self._store)) as step_key_checker:
            for run in runs:
                if run.id in reports:
                    raise StoreError(f"the store has two runs with the id {run.id!r}")
                stage_diff = self._get_stage_diff(
                    run.workflow_id, run.version, tuple([record[:4] for record in run.stages])
                )
                undecided = stage_diff.undecided if run.doubt is None else (*stage_diff.undecided, run.doubt)
                report = reports[run.id] = RunReport(
                    *run[:4], stage_diff.cursor, stage_diff.findings, (), undecided
                )
                if (workflow := self._workflows.get(run.workflow_id)) is not None:
                    payload_validator.check_run(run, workflow, report)
                    step_key_checker.check_run(run, workflow, report)
                if stage_diff.schema_drift:
                    schema_drifts.append((report, stage_diff))
                if run.steps is not None and ledger is self._store:  # type: ignore[comparison-overlap]
                    steps[run.id] = run.steps
        payload_validator.flush_blobs()
        for report, stage_diff in schema_drifts:
            _add_schema_drift(report, stage_diff)
        if ledger is not None:
            steps |= _read_ledger_steps(ledger, [run_id for run_id in reports if run_id not in steps])
        for run_id, keys in steps.items():
            self._add_steps(reports[run_id], keys)
        return reports

    def _load_pinned(self, workflow_id: str, version: str | None) -> WorkflowFingerprint | None:
        if version is not None and version == self.versions.get(workflow_id):
            return self._fingerprints[workflow_id]
        snapshot = None if version is None else self._store.snapshot(workflow_id, version)
        return None if snapshot is None else parse_snapshot(snapshot, f"{workflow_id} {version}")

    def _compare_stages(
        self, workflow_id: str, version: str | None, records: tuple[StagePosition, ...]
    ) -> StageDiff:
        return compare_stages(
            records, self._get_pinned(workflow_id, version), self._fingerprints.get(workflow_id)
        )

    def _add_steps(self, report: RunReport, keys: dict[str, list[str]]) -> None:
        report.recorded_steps = keys
        fingerprints = self._fingerprints.get(report.workflow_id)
        for stage_id in keys:
            if fingerprints is not None and stage_id not in fingerprints:
                _add_orphan_finding(report, stage_id)


def _read_ledger_steps(ledger: StepLedger, run_ids: list[str]) -> dict[str, dict[str, list[str]]]:
    steps: dict[str, dict[str, list[str]]] = {run_id: {} for run_id in run_ids}
    for run_id, stage_id, key in ledger.steps(run_ids) if run_ids else ():
        if run_id not in steps:
            raise StoreError(f"the step ledger returned a step of run {run_id!r}, which was not requested")
        steps[run_id].setdefault(stage_id, []).append(key)
    return steps


def _index_workflows(candidates: Candidates) -> dict[str, Workflow]:
    workflows: dict[str, Workflow] = {}
    for workflow in candidates if isinstance(candidates, Iterable) else [candidates]:
        if not isinstance(workflow, Workflow):
            raise DefinitionError(
                f"candidates takes a Workflow or a list of them, not a {type(workflow).__name__}"
            )
        if workflows.setdefault(workflow.id, workflow) is not workflow:
            raise DefinitionError(f"two candidates have the id {workflow.id!r}")
    return workflows


def _add_schema_drift(report: RunReport, stage_diff: StageDiff) -> None:
    covered = {finding[:2] for finding in report.findings}
    report.findings += tuple([drift for key, drift in stage_diff.schema_drift.items() if key not in covered])


def _add_orphan_finding(report: RunReport, stage_id: str) -> None:
    message = f"stage {stage_id} was removed, but still has durable steps"
    other_findings = (
        finding for finding in report.findings if finding[:2] != (FindingCode.SNAPSHOT_DRIFT, stage_id)
    )
    report.findings = (*other_findings, Finding(FindingCode.STEP_LEDGER_ORPHANED, stage_id, message))
