"""Compares the stages that a run has recorded with those of a candidate workflow, ignoring payloads."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shadowcap.definitions.reports import Finding
from shadowcap.definitions.reports import FindingCode as Code
from shadowcap.definitions.stores.base import RunStatus
from shadowcap.definitions.workflow import WorkflowFingerprint

StagePosition = tuple[str, RunStatus, int | None, int | None]  # the first four fields of a StageRecord


class StageDiff(NamedTuple):
    """The structural findings for a run.

    A `schema_drift` finding is reported only if the run has no finding with its key: a code and a stage id.
    """

    cursor: int | None
    findings: tuple[Finding, ...]
    schema_drift: dict[tuple[Code, str | None], Finding]
    undecided: tuple[str, ...]


def compare_stages(
    records: Iterable[StagePosition],
    pinned: WorkflowFingerprint | None,
    candidate: WorkflowFingerprint | None,
) -> StageDiff:
    """Return the structural findings for a run with the stage `records`.

    `pinned` is None if the run's snapshot is not stored, and `candidate` if its workflow was removed.
    """
    positions = [_fill_position(record, pinned or {}) for record in records]
    started_groups = [
        group for _, status, _, group in positions if status != RunStatus.PENDING and group is not None
    ]
    cursor = max(started_groups, default=None)
    if candidate is None:
        return StageDiff(cursor, (Finding(Code.WORKFLOW_MISSING, None, "no candidate has this id"),), {}, ())
    covered_ids = {stage_id for stage_id, *_ in positions}
    findings = list(_find_moves(positions, candidate))
    if any(finding.code != Code.STAGE_ORDER_CHANGED for finding in findings):
        covered_ids.update(pinned or ())  # the resulting shift of later stages is not a separate finding
    unrecorded = {stage_id: stage for stage_id, stage in candidate.items() if stage_id not in covered_ids}
    findings += _find_insertions(pinned or {}, unrecorded, cursor)
    if pinned is None:
        return StageDiff(
            cursor,
            _deduplicate_findings(findings),
            {},
            ("the snapshot that the run is pinned to is not stored",),
        )
    findings += _find_drift(pinned, candidate, {finding.stage_id for finding in findings})
    undecided = (
        f"stage {stage_id} is in no group of the pinned snapshot"
        for stage_id, *_, group in positions
        if group is None
    )
    return StageDiff(
        cursor, _deduplicate_findings(findings), dict(_find_schema_drift(pinned, candidate)), tuple(undecided)
    )


def _deduplicate_findings(findings: list[Finding]) -> tuple[Finding, ...]:
    """Remove duplicates, which arise if a store has one record per attempt at a stage."""
    return tuple(dict.fromkeys(findings))


def _fill_position(record: StagePosition, pinned: WorkflowFingerprint) -> StagePosition:
    """Complete a missing position or group in `record` from the pinned snapshot."""
    stage_id, status, position, group = record
    if stage_id not in pinned:
        return record
    stage = pinned[stage_id]
    return (
        stage_id,
        status,
        stage.position if position is None else position,
        stage.group if group is None else group,
    )


def _find_moves(positions: list[StagePosition], candidate: WorkflowFingerprint) -> Iterator[Finding]:
    for stage_id, _, position, group in positions:
        candidate_stage = candidate.get(stage_id)
        if candidate_stage is None:
            yield Finding(
                Code.STAGE_REMOVED, stage_id, f"stage {stage_id} was removed, but the run has a record of it"
            )
            continue
        if group not in (None, candidate_stage.group):
            message = f"stage {stage_id} moves from group {group} to {candidate_stage.group}"
            yield Finding(Code.EXECUTION_GROUP_CHANGED, stage_id, message)
        if position not in (None, candidate_stage.position):
            message = f"stage {stage_id} moves from position {position} to {candidate_stage.position}"
            yield Finding(Code.STAGE_ORDER_CHANGED, stage_id, message)


def _find_insertions(
    pinned: WorkflowFingerprint, unrecorded: WorkflowFingerprint, cursor: int | None
) -> Iterator[Finding]:
    """Find new stages, and moved unstarted ones, that are at or before `cursor` and so would never run."""
    for stage_id, stage in unrecorded.items():
        if cursor is None or stage.group > cursor:
            continue
        if stage_id not in pinned:
            change = f"new stage {stage_id} is in group {stage.group}"
        elif cursor <= (before := pinned[stage_id].group) != stage.group:
            change = f"stage {stage_id} moves from group {before} to {stage.group}"
        else:
            continue
        yield Finding(Code.STAGE_INSERTED_BEFORE_CURSOR, stage_id, f"{change}, and would never run")


def _find_drift(
    pinned: WorkflowFingerprint, candidate: WorkflowFingerprint, covered: set[str | None]
) -> Iterator[Finding]:
    """Find other structural changes. Only common stages are ranked, so an added stage shifts nothing."""
    common_ids = {stage_id for stage_id in pinned if stage_id in candidate and stage_id not in covered}
    before, after = _rank_stages(pinned, common_ids), _rank_stages(candidate, common_ids)
    for stage_id in pinned:
        if stage_id not in candidate and stage_id not in covered:
            yield _create_drift_finding(stage_id, f"stage {stage_id} was removed before the run reached it")
        if stage_id in common_ids and before[stage_id] != after[stage_id]:
            yield _create_drift_finding(stage_id, f"stage {stage_id} is ordered or grouped differently")
        if stage_id in candidate and not _has_same_dependencies(stage_id, pinned, candidate):
            yield _create_drift_finding(stage_id, f"stage {stage_id} depends on other stages")


def _rank_stages(fingerprints: WorkflowFingerprint, common_ids: set[str]) -> dict[str, tuple[int, int]]:
    stage_ids = [stage_id for stage_id in fingerprints if stage_id in common_ids]
    groups = sorted({fingerprints[stage_id].group for stage_id in stage_ids})
    return {
        stage_id: (rank, groups.index(fingerprints[stage_id].group))
        for rank, stage_id in enumerate(stage_ids)
    }


def _has_same_dependencies(
    stage_id: str, pinned: WorkflowFingerprint, candidate: WorkflowFingerprint
) -> bool:
    """Compare dependencies, ignoring those on a new stage and those that now pass through a new stage."""
    direct = candidate[stage_id].depends_on
    reachable = set(direct)
    for other in reversed(candidate):
        if other in reachable and other not in pinned:
            reachable |= candidate[other].depends_on
    before = pinned[stage_id].depends_on & candidate.keys()
    return direct & pinned.keys() <= before <= reachable


def _find_schema_drift(
    pinned: WorkflowFingerprint, candidate: WorkflowFingerprint
) -> Iterator[tuple[tuple[Code, str | None], Finding]]:
    for stage_id in filter(candidate.__contains__, pinned):
        for payload_name, code in ("config", Code.CONFIG_REJECTED), ("output", Code.OUTPUT_REJECTED):
            if getattr(pinned[stage_id], payload_name) != getattr(candidate[stage_id], payload_name):
                yield (
                    (code, stage_id),
                    _create_drift_finding(stage_id, f"stage {stage_id} has another {payload_name} schema"),
                )


def _create_drift_finding(stage_id: str, message: str) -> Finding:
    return Finding(Code.SNAPSHOT_DRIFT, stage_id, message)
