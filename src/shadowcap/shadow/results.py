"""The results of `compare` and `compare_traffic`, with their text reports and evidence summaries."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import ClassVar, Final, Literal, NamedTuple, TypedDict

import attrs

from shadowcap._codec.formatting import escape_unprintable
from shadowcap._fidelity import Fidelity
from shadowcap._redaction.message_masking import mask_secrets
from shadowcap._tools.application.worker_process import Build
from shadowcap.shadow.frames import FrameDifference
from shadowcap.shadow.lane_log import EventRecord, FrameRecord

TrafficVerdict = Literal["MATCH", "DIVERGED", "UNDECIDED"]
_VERDICTS_BY_SEVERITY: Final[tuple[TrafficVerdict, ...]] = ("DIVERGED", "UNDECIDED", "MATCH")
_MAX_LISTED_CAUSES: Final = 20
_MAX_LISTED_DIFFERENCES: Final = 5


class ShadowVerdict(StrEnum):
    """The verdict of `compare`.

    Attributes:
        MATCH: Both lanes captured the same frames, neither raised, and both or neither quit.
        DIVERGED: Any other result.
    """

    MATCH = "MATCH"
    DIVERGED = "DIVERGED"


class FrameComparison(NamedTuple):
    """The comparison of the two lanes' frames at one index.

    Attributes:
        index: The position of the frame, from 0.
        baseline_checksum: The baseline's checksum, or None if it captured no such frame.
        candidate_checksum: The candidate's checksum, or None if it captured no such frame.
        matched: Whether the checksums are equal.
    """

    index: int  # type: ignore[assignment]
    baseline_checksum: int | None
    candidate_checksum: int | None
    matched: bool


@attrs.frozen
class LaneResult:
    """The result of one lane.

    Attributes:
        frames: The captured frames, in order.
        events: The event log, in order.
        anomalies: Descriptions of irregularities, such as a message delivered before `init()`. An anomaly
            alone does not change the verdict.
        has_quit: Whether the model returned `QUIT`.
        error: The exception that ended the lane, formatted and with secrets redacted, or None.
        fidelity: The fidelity of the lane's replay, or None if it had no journal.
    """

    frames: Sequence[FrameRecord]
    events: Sequence[EventRecord]
    anomalies: tuple[str, ...]
    has_quit: bool
    error: str | None
    fidelity: Fidelity | None = attrs.field(repr=False)


class ShadowSummary(TypedDict):
    """The summary line of the evidence from `compare`. Each key is an attribute of `ShadowRunResult`."""

    verdict: str
    scenario_name: str
    seed: int
    frames_compared: int
    diverged_count: int
    first_divergence: int | None
    faults: list[str]
    differences: list[dict[str, str]]


@attrs.frozen
class ShadowRunResult:
    """The result of `compare`. `str()` formats it as a report.

    Attributes:
        verdict: Whether the lanes match.
        scenario_name: The scenario name from the configuration.
        seed: The seed from the configuration.
        frame_comparisons: One comparison for each frame of the longer lane.
        first_divergence: The index of the first frame that differs, or None for a match. If no common frame
            differs, it is the frame count of the shorter lane.
        diverged_count: The number of frames that differ, or that only one lane captured.
        differences: Up to 20 differences in the first frame that differs.
        baseline: The result of the baseline lane.
        candidate: The result of the candidate lane.
        baseline_label: The name of the baseline lane.
        candidate_label: The name of the candidate lane.
        run_total: The number of shadow runs that this process has made, including this one.
        evidence_path: The evidence file, or None with `evidence=False`.
    """

    tool: ClassVar = "shadow"

    verdict: ShadowVerdict
    scenario_name: str
    seed: int
    frame_comparisons: Sequence[FrameComparison]
    first_divergence: int | None
    diverged_count: int
    differences: tuple[FrameDifference, ...]
    baseline: LaneResult
    candidate: LaneResult
    baseline_label: str
    candidate_label: str
    run_total: int
    evidence_path: Path | None

    @property
    def frames_compared(self) -> int:
        """The frame count of the longer lane."""
        return len(self.frame_comparisons)

    @property
    def match_ratio(self) -> float:
        """The fraction of `frames_compared` that match, or 0.0 if there are no frames."""
        return (self.frames_compared - self.diverged_count) / (self.frames_compared or 1)

    @property
    def faults(self) -> list[str]:
        """Descriptions of exceptions, unequal frame counts, or a model that quit in only one lane."""
        lanes = {self.baseline_label: self.baseline, self.candidate_label: self.candidate}
        faults = [f"{label} raised {lane.error}" for label, lane in lanes.items() if lane.error]
        if len(self.baseline.frames) != len(self.candidate.frames):
            counts = (f"{label} captured {len(lane.frames):,}" for label, lane in lanes.items())
            faults.append(f"the numbers of frames differ: {', '.join(counts)}")
        if not faults and self.baseline.has_quit != self.candidate.has_quit:
            faults += (f"only {label} quit" for label, lane in lanes.items() if lane.has_quit)
        return faults

    def summary(self) -> ShadowSummary:
        """Return the JSON-serializable summary that the evidence file and the scorecard use."""
        return {
            "verdict": self.verdict.value,
            "scenario_name": self.scenario_name,
            "seed": self.seed,
            "frames_compared": self.frames_compared,
            "diverged_count": self.diverged_count,
            "first_divergence": self.first_divergence,
            "faults": self.faults,
            "differences": [difference._asdict() for difference in self.differences],
        }

    def __str__(self) -> str:
        matched = self.frames_compared - self.diverged_count
        lines = [
            f"{self.verdict}: {self.scenario_name}, seed {self.seed}; "
            f"{matched:,} of {self.frames_compared:,} frames match"
        ]
        width = max(len(self.baseline_label), len(self.candidate_label))
        for location, old, new in self.differences:
            lines.append(f"  frame {self.first_divergence}, {location}")
            lines += f"    {self.baseline_label:{width}}  {old}", f"    {self.candidate_label:{width}}  {new}"
        lines += (f"  {line}" for fault in self.faults for line in fault.split("\n"))
        return "\n".join(map(escape_unprintable, lines))


def generalize_indexes(path: str) -> str:
    """Replace each list index in the field path `path` with `[*]`."""
    return re.sub(r"\[\d+\]", "[*]", path)


class RunComparison(NamedTuple):
    """The comparison of one recorded run in two builds.

    Attributes:
        run: The run's id.
        name: The run's name.
        verdict: "MATCH", "DIVERGED" or "UNDECIDED".
        cause: A one-line reason, by which the report groups runs. It is empty for a match.
        message: The error message of a failed replay, or "".
        differences: Up to 20 fields that differ and are not noise.
    """

    run: str
    name: str
    verdict: TrafficVerdict
    cause: str
    message: str
    differences: tuple[FrameDifference, ...]

    def to_dict(self) -> dict[str, object]:
        """Return the fields of this run's line in the evidence file."""
        return self._asdict() | {"differences": [difference._asdict() for difference in self.differences]}


class Noise(NamedTuple):
    """A field that differed between the two replays in the baseline.

    Attributes:
        name: The name of the affected runs.
        frame: "outcome", or "resource.operation" for an argument of a call.
        path: The field path, with `[*]` for list indexes.
        runs: The number of runs in which the field differed.
    """

    name: str
    frame: str
    path: str
    runs: int


class ScenarioSummary(TypedDict):
    """The number of runs of one name with each verdict. `why` gives the cause of the last divergence."""

    DIVERGED: int
    UNDECIDED: int
    MATCH: int
    why: str


class TrafficSummary(TypedDict):
    """The summary line of the evidence from `compare_traffic`."""

    verdict: TrafficVerdict
    captures: str
    baseline: dict[str, str | None]
    candidate: dict[str, str | None]
    runs: int
    diverged: int
    scenarios: dict[str, ScenarioSummary]
    noise: list[dict[str, str | int]]
    problems: list[str]


@attrs.frozen
class TrafficResult:
    """The result of `compare_traffic`. `str()` formats it as a report.

    Attributes:
        captures: The path or URL of the recordings, with secrets redacted.
        baseline: The baseline build, with an absolute directory.
        candidate: The candidate build, with an absolute directory.
        runs: The comparison of each recorded run.
        noise: The fields that vary within the baseline, most frequent first.
        problems: Descriptions of data that the recordings have lost.
    """

    tool: ClassVar = "traffic"

    captures: str = attrs.field(converter=mask_secrets)
    baseline: Build
    candidate: Build
    runs: tuple[RunComparison, ...] = attrs.field(repr=False)
    noise: tuple[Noise, ...]
    problems: tuple[str, ...]

    @property
    def verdict(self) -> TrafficVerdict:
        """The worst verdict of any run. It is at best "UNDECIDED" if there are `problems` or no runs."""
        verdicts: set[TrafficVerdict] = {run.verdict for run in self.runs}
        verdicts.add("UNDECIDED" if self.problems or not self.runs else "MATCH")
        return min(verdicts, key=_VERDICTS_BY_SEVERITY.index)

    def summary(self) -> TrafficSummary:
        """Return the JSON-serializable summary that the evidence file and the scorecard use."""
        scenarios: dict[str, ScenarioSummary] = defaultdict(
            lambda: ScenarioSummary(DIVERGED=0, UNDECIDED=0, MATCH=0, why="")
        )
        for run in self.runs:
            scenarios[run.name][run.verdict] += 1
            if run.verdict == "DIVERGED":
                scenarios[run.name]["why"] = f"in run {run.run}, {run.cause}"
        return {
            "verdict": self.verdict,
            "captures": self.captures,
            "baseline": self.baseline._asdict(),
            "candidate": self.candidate._asdict(),
            "runs": len(self.runs),
            "diverged": sum(run.verdict == "DIVERGED" for run in self.runs),
            "scenarios": dict(scenarios),
            "noise": [noisy_field._asdict() for noisy_field in self.noise],
            "problems": list(self.problems),
        }

    def __str__(self) -> str:
        counts = Counter(run.verdict for run in self.runs)
        lines = [*self._format_causes()]
        lines += (
            f"noise in {_format_run_count(runs)} of {name}: {frame} {path}"
            for name, frame, path, runs in self.noise
        )
        lines += self.problems
        lines += ["the candidate is the baseline itself"] * (self.baseline == self.candidate)
        totals = ", ".join(
            f"{counts[verdict]:,} {verdict.lower()}" for verdict in reversed(_VERDICTS_BY_SEVERITY)
        )
        lines.append(f"{self.verdict}: {_format_run_count(len(self.runs))}; {totals}")
        return "\n".join(map(escape_unprintable, lines))

    def _format_causes(self) -> Iterator[str]:
        groups: dict[tuple[TrafficVerdict, str], list[RunComparison]] = defaultdict(list)
        for run in self.runs:
            if run.verdict != "MATCH":
                groups[run.verdict, run.cause].append(run)
        ranked = sorted(
            groups.values(), key=lambda runs: (_VERDICTS_BY_SEVERITY.index(runs[0].verdict), -len(runs))
        )
        for runs in ranked[:_MAX_LISTED_CAUSES]:
            example = runs[0]
            yield f"{_format_run_count(len(runs))} {example.verdict.lower()}: {example.cause}"
            yield f"  for example {example.name}, run {example.run}"
            yield from example.message.split("\n")[1:]
            for location, old, new in example.differences[:_MAX_LISTED_DIFFERENCES]:
                yield f"    {location}   baseline {old}   candidate {new}"
        if len(ranked) > _MAX_LISTED_CAUSES:
            yield f"and {len(ranked) - _MAX_LISTED_CAUSES:,} more causes, which the evidence lists"


def _format_run_count(count: int) -> str:
    return f"{count:,} run{'s' * (count != 1)}"
