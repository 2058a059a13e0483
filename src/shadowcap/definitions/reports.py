"""The results of a definition check, by run and by workflow version."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from functools import cached_property
from typing import Any, Final, NamedTuple

import attrs

from shadowcap._codec.formatting import escape_unprintable
from shadowcap._errors import ShadowcapError
from shadowcap._redaction.message_masking import mask_secrets
from shadowcap.definitions.stores.base import DefinitionError, RunStatus

_MAX_LISTED_RUNS: Final = 3


class FindingCode(StrEnum):
    """The kind of an incompatibility.

    The cursor is the highest execution group that a run has started.

    Attributes:
        WORKFLOW_MISSING: No candidate has the run's workflow id.
        STAGE_REMOVED: A stage that the run has a record of was removed.
        EXECUTION_GROUP_CHANGED: A recorded stage is in a different group.
        STAGE_ORDER_CHANGED: A recorded stage has a different position.
        STAGE_INSERTED_BEFORE_CURSOR: A new or unstarted stage is at or before the cursor, so it never runs.
        CONFIG_REJECTED: A stored config does not match the candidate's type.
        OUTPUT_REJECTED: A completed stage's output does not match the candidate's type.
        STEP_LEDGER_ORPHANED: A removed stage still has durable steps.
        SNAPSHOT_DRIFT: The snapshots differ in another way, such as in a schema or a dependency.
        STEP_KEY_CHANGED: The body of an unfinished stage no longer reaches a recorded step.
    """

    WORKFLOW_MISSING = "WORKFLOW_MISSING"
    STAGE_REMOVED = "STAGE_REMOVED"
    EXECUTION_GROUP_CHANGED = "EXECUTION_GROUP_CHANGED"
    STAGE_ORDER_CHANGED = "STAGE_ORDER_CHANGED"
    STAGE_INSERTED_BEFORE_CURSOR = "STAGE_INSERTED_BEFORE_CURSOR"
    CONFIG_REJECTED = "CONFIG_REJECTED"
    OUTPUT_REJECTED = "OUTPUT_REJECTED"
    STEP_LEDGER_ORPHANED = "STEP_LEDGER_ORPHANED"
    SNAPSHOT_DRIFT = "SNAPSHOT_DRIFT"
    STEP_KEY_CHANGED = "STEP_KEY_CHANGED"


class Finding(NamedTuple):
    """One incompatibility between a run and a candidate workflow.

    Attributes:
        code: The kind of incompatibility.
        stage_id: The affected stage, or None if the finding concerns the whole workflow.
        message: A description, which names fields but never quotes stored values.
    """

    code: FindingCode
    stage_id: str | None
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class IncompatibleDefinitions(ShadowcapError, AssertionError):
    """A workflow change is incompatible with a stored run, or its compatibility could not be established."""


@attrs.define
class RunReport:
    """The result of checking one run.

    Attributes:
        run_id: The id of the run.
        workflow_id: The id of its workflow.
        version: The workflow version that the run is pinned to, if it is stored.
        status: The status of the run.
        cursor: The highest execution group that the run has started, or None.
        findings: The incompatibilities.
        skipped: The checks that were not applicable. They do not affect `compatible`.
        undecided: The checks that should have been possible but were not. They make `compatible` false.
        recorded_steps: The run's durable step keys by stage id, if a step ledger was given.
    """

    run_id: str
    workflow_id: str
    version: str | None
    status: RunStatus
    cursor: int | None = None
    findings: tuple[Finding, ...] = ()
    skipped: tuple[str, ...] = ()
    undecided: tuple[str, ...] = ()
    recorded_steps: dict[str, list[str]] = attrs.Factory(dict)

    @property
    def compatible(self) -> bool:
        """Whether the run has no findings and no undecided checks."""
        return not self.findings and not self.undecided


@attrs.frozen
class VersionReport:
    """The results for the runs that are pinned to one version of a workflow.

    Attributes:
        workflow_id: The id of the workflow.
        version: The pinned version, or None for runs that have none.
        candidate_version: The version of the candidate, or None if no candidate has this id.
        runs: The report of each run.
    """

    workflow_id: str
    version: str | None
    candidate_version: str | None
    runs: tuple[RunReport, ...] = attrs.field(repr=False)

    @property
    def counts(self) -> dict[RunStatus, int]:
        """The number of runs by status."""
        return dict(Counter(run.status for run in self.runs))

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The distinct findings of all the runs."""
        return tuple(dict.fromkeys(finding for run in self.runs for finding in run.findings))

    @property
    def compatible(self) -> bool:
        """Whether every run is compatible."""
        return all(run.compatible for run in self.runs)

    @property
    def name(self) -> str:
        """The workflow id and version, for display."""
        return escape_unprintable(f"{self.workflow_id} {self.version or '(no version)'}")

    def format_lines(self, attribute: str) -> list[str]:
        """Format the items of one `RunReport` attribute.

        Args:
            attribute: "findings", "undecided" or "skipped".

        Returns:
            One line per distinct item, with the ids of some affected runs.
        """
        run_ids: dict[Finding | str, list[str]] = defaultdict(list)
        for run in self.runs:
            for item in getattr(run, attribute):
                run_ids[item].append(run.run_id)
        return [
            escape_unprintable(mask_secrets(f"{item} ({_format_run_ids(ids)})"))
            for item, ids in run_ids.items()
        ]


@attrs.frozen(slots=False)
class DefinitionReport:
    """The result of `shadow_runs()` or `shadow_versions()`. `str()` formats it by version.

    Attributes:
        runs: The report of each checked run.
        candidate_versions: The version of each candidate, by workflow id.
        undecided: The reasons, concerning the store as a whole, why compatibility is not established.
        accepted: The finding codes that were passed to `accepting()`.
    """

    runs: tuple[RunReport, ...] = attrs.field(repr=lambda runs: f"<{len(runs):,}>")
    candidate_versions: Mapping[str, str]
    undecided: tuple[str, ...] = ()
    accepted: tuple[FindingCode, ...] = ()

    @property
    def compatible(self) -> bool:
        """Whether every run is compatible and nothing is undecided."""
        return not self.undecided and all(run.compatible for run in self.runs)

    @cached_property
    def versions(self) -> tuple[VersionReport, ...]:
        """The runs, grouped by workflow id and pinned version."""
        groups: dict[tuple[str, str | None], list[RunReport]] = defaultdict(list)
        for run in self.runs:
            groups[run.workflow_id, run.version].append(run)
        return tuple(
            VersionReport(*key, self.candidate_versions.get(key[0]), tuple(groups[key]))
            for key in sorted(groups, key=str)
        )

    def accepting(self, *codes: str) -> "DefinitionReport":
        """Accept some kinds of finding, for a change that is known to be safe.

        Args:
            *codes: Names of `FindingCode` members.

        Returns:
            A copy of this report without the findings that have those codes.

        Raises:
            DefinitionError: A code is unknown.
        """
        if unknown := set(codes) - FindingCode.__members__.keys():
            raise DefinitionError(f"there is no finding {min(unknown)!r}; there are {', '.join(FindingCode)}")
        runs = tuple(
            attrs.evolve(
                run, findings=tuple(finding for finding in run.findings if finding.code not in codes)
            )
            if run.findings
            else run
            for run in self.runs
        )
        return attrs.evolve(self, runs=runs, accepted=(*self.accepted, *map(FindingCode, codes)))

    def summary(self) -> dict[str, Any]:
        """Return the report as JSON data, in the format that the rollout scorecard reads."""
        return {
            "compatible": self.compatible,
            "runs": len(self.runs),
            "candidates": dict(self.candidate_versions),
            "problems": self._format_version_lines("findings"),
            "undecided": [*self.undecided, *self._format_version_lines("undecided")],
            "skipped": self._format_version_lines("skipped"),
            "accepted": list(self.accepted),
        }

    def __str__(self) -> str:
        return "\n".join(self.format_lines(self.versions, with_skipped=True))

    def format_lines(self, versions: Iterable[VersionReport], with_skipped: bool) -> Iterator[str]:
        """Format the report for display.

        Args:
            versions: The versions to list after the overall result.
            with_skipped: Whether to include the skipped checks.

        Yields:
            The lines, without line terminators.
        """
        affected_count = sum(bool(run.findings) for run in self.runs)
        total = f"{len(self.runs):,} run{'s' * (len(self.runs) != 1)}"
        if affected_count:
            yield f"incompatible: {affected_count:,} of {total} affected"
        else:
            yield f"{'compatible' if self.compatible else 'undecided'}: {total} checked"
        yield from (f"  accepted: {code}" for code in self.accepted)
        yield from (f"  {reason}" for reason in self.undecided)
        for version in versions:
            yield f"{version.name}: " + ", ".join(
                f"{count:,} {status}" for status, count in version.counts.items()
            )
            yield from (f"  {line}" for line in version.format_lines("findings"))
            yield from (f"  undecided: {line}" for line in version.format_lines("undecided"))
            yield from (f"  skipped: {line}" for line in version.format_lines("skipped") if with_skipped)

    def _format_version_lines(self, attribute: str) -> list[str]:
        return [
            f"{version.name}: {line}" for version in self.versions for line in version.format_lines(attribute)
        ]


def _format_run_ids(run_ids: list[str]) -> str:
    more = f" and {len(run_ids) - _MAX_LISTED_RUNS:,} more" if len(run_ids) > _MAX_LISTED_RUNS else ""
    return f"run{'s' * (len(run_ids) > 1)} {', '.join(run_ids[:_MAX_LISTED_RUNS])}{more}"


def assert_shadow_compatible(report: DefinitionReport) -> None:
    """Assert that a report is compatible.

    Args:
        report: The result of `shadow_runs()` or `shadow_versions()`.

    Raises:
        IncompatibleDefinitions: It is not. The message has one line per problem, grouped by version.
    """
    __tracebackhide__ = True
    if not report.compatible:
        incompatible_versions = [version for version in report.versions if not version.compatible]
        raise IncompatibleDefinitions(
            "\n".join(report.format_lines(incompatible_versions, with_skipped=False))
        )
