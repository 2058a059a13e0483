"""The rollout scorecard, which turns the release checks' results and a benchmark gate into one verdict."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import attrs

from shadowcap._codec.formatting import escape_unprintable
from shadowcap._redaction.message_masking import mask_secrets
from shadowcap.shadow.config import ShadowError
from shadowcap.shadow.evidence import get_evidence_time, read_evidence

if TYPE_CHECKING:
    from shadowcap.shadow.results import ShadowRunResult, TrafficResult

EvidenceSummary = Mapping[str, Any]
"""A check's summary, possibly read from a file. The evaluators raise if it is malformed."""
_MAX_LISTED_FINDINGS: Final = 20

Measurements = Mapping[str, float] | str | os.PathLike[str]

# For each tool, the summary keys that count all its detail lines and the failed ones.
_TOTAL_KEYS: Final = {
    "shadow": ("frames_compared", "diverged_count"),
    "traffic": ("runs", "diverged"),
    "verify": ("runs", "failed"),
}


class RolloutVerdict(StrEnum):
    """The verdict of `RolloutScorecard.evaluate`.

    Attributes:
        GO: There is enough evidence, and every check passed.
        NO_GO: A check failed. This takes precedence over missing evidence.
        INCONCLUSIVE: No check failed, but evidence is missing, undecided, truncated or stale.
    """

    GO = "GO"
    NO_GO = "NO_GO"
    INCONCLUSIVE = "INCONCLUSIVE"


@attrs.define
class Findings:
    """The reasons for a rollout verdict.

    Attributes:
        failures: Reasons for `NO_GO`.
        inconclusive: Reasons why the evidence is insufficient.
        passes: Descriptions of the checks that passed.
        scenarios: The names of the scenarios for which a shadow run reached a verdict.
    """

    failures: list[str] = attrs.Factory(list)
    inconclusive: list[str] = attrs.Factory(list)
    passes: list[str] = attrs.Factory(list)
    scenarios: set[str] = attrs.Factory(set)

    def merge_findings(self, other: "Findings") -> None:
        self.failures += other.failures
        self.inconclusive += other.inconclusive
        self.passes += other.passes
        self.scenarios |= other.scenarios


class BenchmarkGate:
    """Checks benchmark measurements against budgets, a baseline, or both. Lower values are better.

    Args:
        measurements: Values by benchmark name, or the path of a file from `pytest --benchmark-json`.
        budgets: The maximum value of each benchmark, by its name or its full name.
        baseline: Earlier measurements, in either form that `measurements` accepts.
        tolerance: The fraction by which a measurement may exceed its baseline, such as 0.1 for 10%.
        statistic: The value to read from a file, in seconds: "min", "max", "mean" or "median".

    Attributes:
        source: The path of `measurements`, or None for a mapping.
        measured_at: The time stated in that file, or else its mtime. For a mapping, the time of construction.

    Raises:
        ShadowError: `tolerance`, `statistic` or a budget is invalid, or a file is unreadable or malformed.
    """

    def __init__(
        self,
        measurements: Measurements,
        *,
        budgets: Mapping[str, float] | None = None,
        baseline: Measurements | None = None,
        tolerance: float = 0.1,
        statistic: str = "median",
    ) -> None:
        if not _is_finite_nonnegative(tolerance):
            raise ShadowError(
                f"tolerance must be a non-negative fraction, such as 0.1 for 10%, not {tolerance!r}"
            )
        if statistic not in ("min", "max", "mean", "median"):
            raise ShadowError(f"statistic must be min, max, mean or median, not {statistic!r}")
        self.source = None if isinstance(measurements, Mapping) else os.fspath(measurements)
        self._measurements, stated_time = _load_measurements(measurements, statistic)
        self.measured_at = (
            datetime.now(UTC) if self.source is None else get_evidence_time(self.source, stated_time)
        )
        self._budgets = dict(budgets or {})
        self._baseline = None if baseline is None else _load_measurements(baseline, statistic)[0]
        self._tolerance = tolerance
        for name, budget in self._budgets.items():
            if not _is_finite_nonnegative(budget):
                raise ShadowError(f"the budget of {name} must be finite and non-negative, not {budget!r}")

    @property
    def passed(self) -> bool:
        """Whether there is at least one limit, and every limit has a measurement within it."""
        findings = self.findings()
        return not findings.failures and not findings.inconclusive

    def findings(self) -> Findings:
        """Check each budget and baseline value.

        Returns:
            The descriptions of the results, in the lists `failures`, `inconclusive` and `passes`.
        """
        findings = Findings()
        for name, budget in self._budgets.items():
            self._check_limit(name, budget, f"its budget of {budget:.4g}", findings)
        for name, baseline_value in (self._baseline or {}).items():
            if _is_finite_nonnegative(baseline_value):
                limit_description = f"its baseline of {baseline_value:.4g} plus {self._tolerance * 100:g}%"
                self._check_limit(name, baseline_value * (1 + self._tolerance), limit_description, findings)
            else:
                findings.inconclusive.append(f"benchmark {name} has no usable baseline")
        if self._baseline == {}:
            findings.inconclusive.append("the benchmark baseline is empty")
        elif not self._budgets and not self._baseline:
            findings.inconclusive.append(
                "the benchmark gate has no budget and no baseline, so it checks nothing"
            )
        return findings

    def _check_limit(self, name: str, limit: float, limit_description: str, findings: Findings) -> None:
        values = [
            value
            for full_name, value in self._measurements.items()
            if name in (full_name, _get_short_name(full_name))
        ]
        if not values or not all(map(_is_finite_nonnegative, values)):
            findings.inconclusive.append(f"benchmark {name} has no {'usable ' * bool(values)}measurement")
        worst = max(
            (value for value in values if _is_finite_nonnegative(value) or value == math.inf), default=None
        )
        if worst is not None and worst > limit and not math.isclose(worst, limit):
            findings.failures.append(f"benchmark {name} measured {worst:.4g}, over {limit_description}")
        elif worst is not None:
            findings.passes.append(f"benchmark {name} measured {worst:.4g}, within {limit_description}")


class RolloutScorecard:
    """Combines shadow runs, verification, definition checks and benchmarks into one `RolloutVerdict`.

    `str()` gives the verdict and its reasons. The arguments are also attributes.

    Args:
        min_shadow_scenarios: The number of distinct scenario names that `GO` requires.
        min_match_ratio: The fraction of frames or runs that must match in each shadow result.
        require_benchmark_pass: Whether `GO` requires a benchmark gate. A gate that is set always applies.
        max_age: The age beyond which an evidence or benchmark file is stale, or None for no limit.

    Raises:
        ShadowError: `min_shadow_scenarios` is not a non-negative integer, or `min_match_ratio` is not
            between 0 and 1.
    """

    def __init__(
        self,
        min_shadow_scenarios: int = 1,
        min_match_ratio: float = 1.0,
        require_benchmark_pass: bool = False,
        *,
        max_age: timedelta | None = None,
    ) -> None:
        if type(min_shadow_scenarios) is not int or min_shadow_scenarios < 0:
            raise ShadowError(f"min_shadow_scenarios must be an integer >= 0, not {min_shadow_scenarios!r}")
        if not _is_finite_nonnegative(min_match_ratio) or min_match_ratio > 1:
            raise ShadowError(f"min_match_ratio must be between 0 and 1, not {min_match_ratio!r}")
        self.min_shadow_scenarios = min_shadow_scenarios
        self.min_match_ratio = min_match_ratio
        self.require_benchmark_pass = require_benchmark_pass
        self.max_age = max_age
        self._added_findings = Findings()
        self._gate: BenchmarkGate | None = None

    def add_shadow_result(self, result: "ShadowRunResult | TrafficResult") -> None:
        """Add the result of a shadow run.

        Args:
            result: The result of `compare` or `compare_traffic`.
        """
        self._evaluate_summary(result.tool, result.summary(), "the shadow result")

    def add_verify_result(self, result: object) -> None:
        """Add the result of `verify`.

        Args:
            result: The result object, or the summary line of its evidence as a mapping.

        Raises:
            ShadowError: The summary is malformed.
        """
        self._evaluate_summary("verify", _get_summary(result), "the verify result")

    def add_definition_report(self, report: object) -> None:
        """Add the result of a definition check.

        Args:
            report: A report from `shadowcap.definitions`, or the summary line of its evidence as a mapping.

        Raises:
            ShadowError: The summary is malformed.
        """
        self._evaluate_summary("definitions", _get_summary(report), "the definition report")

    def set_benchmark_gate(self, gate: BenchmarkGate | Measurements, **limits: Any) -> None:
        """Set the benchmark gate, replacing any earlier one.

        Args:
            gate: A `BenchmarkGate`, or the `measurements` from which to create one.
            **limits: The keyword arguments of `BenchmarkGate`, if `gate` is measurements.

        Raises:
            TypeError: `limits` is given together with a `BenchmarkGate`.
            ShadowError: `BenchmarkGate` rejects the arguments.
        """
        if isinstance(gate, BenchmarkGate) and limits:
            raise TypeError(f"pass {min(limits)}= to BenchmarkGate, or pass measurements instead of the gate")
        self._gate = gate if isinstance(gate, BenchmarkGate) else BenchmarkGate(gate, **limits)

    def add_evidence(self, path: str | os.PathLike[str]) -> None:
        """Add the results in evidence files. A truncated file or an empty directory is inconclusive.

        Args:
            path: An evidence file, or a directory to search recursively for `.jsonl` files.

        Raises:
            ShadowError: A file or directory cannot be read, or a file is not evidence.
        """
        if not os.path.isdir(path):
            return self._add_file(os.fspath(path))
        walk = os.walk(path, onerror=_raise_unreadable)
        files = [
            Path(directory, name) for directory, _, names in walk for name in names if name.endswith(".jsonl")
        ]
        if not files:
            self._added_findings.inconclusive.append(f"{path} contains no .jsonl evidence files")
        for file in sorted(files):
            self._add_file(str(file))

    def evaluate(self) -> RolloutVerdict:
        """Decide the rollout from everything added so far.

        Returns:
            `NO_GO` if a check failed, otherwise `INCONCLUSIVE` if evidence is insufficient, otherwise `GO`.
        """
        findings = self._collect_findings()
        if findings.failures:
            return RolloutVerdict.NO_GO
        return RolloutVerdict.INCONCLUSIVE if findings.inconclusive else RolloutVerdict.GO

    @property
    def reasons(self) -> list[str]:
        """The failures followed by the inconclusive findings, or the passed checks if the verdict is `GO`."""
        findings = self._collect_findings()
        return _sanitize_reasons(findings.failures + findings.inconclusive or findings.passes)

    def to_markdown(self) -> str:
        """Format the scorecard for a CI job summary or a pull request.

        Returns:
            Markdown with the verdict and the failed, incomplete and passed checks, with secrets redacted.
        """
        findings = self._collect_findings()
        lines = [f"## Rollout: {self.evaluate()}"]
        sections = {
            "Failed": findings.failures,
            "Incomplete": findings.inconclusive,
            "Passed": findings.passes,
        }
        for heading, items in sections.items():
            if items:
                lines += [
                    "",
                    f"### {heading}",
                    "",
                    *(f"- {_format_code_span(item)}" for item in _sanitize_reasons(items)),
                ]
        return "\n".join(lines) + "\n"

    def __str__(self) -> str:
        return "\n".join([self.evaluate(), *(f"  {reason}" for reason in self.reasons)])

    def _collect_findings(self) -> Findings:
        findings = Findings()
        findings.merge_findings(self._added_findings)
        if self._gate is not None:
            findings.merge_findings(self._gate.findings())
            if self._gate.source is not None:
                findings.inconclusive += self._check_age(self._gate.source, self._gate.measured_at)
        elif self.require_benchmark_pass:
            findings.inconclusive.append("a benchmark gate is required, and none is set")
        if (count := len(findings.scenarios)) < self.min_shadow_scenarios:
            findings.inconclusive.append(
                f"distinct shadow scenarios: {count}, of the {self.min_shadow_scenarios} needed"
            )
        if not (findings.failures or findings.inconclusive or findings.passes):
            findings.inconclusive.append("there is no evidence")
        return findings

    def _evaluate_summary(self, tool: Any, summary: EvidenceSummary, source: str) -> None:
        try:
            self._added_findings.merge_findings(_EVALUATORS[tool](summary, self.min_match_ratio))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise ShadowError(f"{source} is not a well-formed summary of a release check") from None

    def _add_file(self, path: str) -> None:
        detail_counts: Counter[bool] = Counter()  # since the last summary, by whether they failed
        is_open, is_empty = False, True
        for line in read_evidence(path):
            if line["type"] == "start" and is_open:
                self._report_unfinished(path, detail_counts)
            if line["type"] in ("frame", "run"):
                has_failed = line.get("matched") is False or line.get("verdict") in ("failed", "DIVERGED")
                detail_counts[has_failed] += 1
            elif line["type"] == "summary":
                self._add_summary(path, line, detail_counts)
            is_open, is_empty = line["type"] != "summary", False
        if is_open or is_empty:
            self._report_unfinished(path, detail_counts)

    def _add_summary(self, path: str, summary: EvidenceSummary, detail_counts: Counter[bool]) -> None:
        """Evaluate `summary`, and check that its counts agree with the detail lines before it."""
        self._evaluate_summary(summary.get("tool"), summary, path)
        totals = [summary.get(name) for name in _TOTAL_KEYS.get(summary["tool"], ())] or [0, 0]
        if totals != [detail_counts.total(), detail_counts[True]]:
            self._report_unfinished(path, detail_counts)
        self._added_findings.inconclusive += self._check_age(
            path, get_evidence_time(path, summary.get("finished"))
        )
        detail_counts.clear()

    def _report_unfinished(self, path: str, detail_counts: Counter[bool]) -> None:
        self._added_findings.inconclusive.append(f"{path} is truncated, or has missing lines")
        if detail_counts[True] and self.min_match_ratio == 1:
            self._added_findings.failures.append(
                f"{path}: {detail_counts[True]:,} of the results that it contains failed"
            )
        detail_counts.clear()

    def _check_age(self, path: str, created_at: datetime) -> list[str]:
        """Return a list with the reason if the evidence at `path` is stale, and an empty list otherwise."""
        age = datetime.now(UTC) - created_at
        if self.max_age is None or age <= self.max_age:
            return []
        hours, limit = age / timedelta(hours=1), self.max_age / timedelta(hours=1)
        return [f"{path} is stale: it is {hours:,.1f} hours old, and the limit is {limit:g}"]


def _read_counts(summary: EvidenceSummary, *names: str) -> list[int]:
    counts = [summary[name] for name in names]
    if not all(type(count) is int and count >= 0 for count in counts):
        raise ValueError(names)
    return counts


def _format_truncated(prefix: str, lines: Sequence[str]) -> list[str]:
    """Return up to `_MAX_LISTED_FINDINGS` of `lines` with `prefix`, and a count of the omitted ones."""
    listed = [f"{prefix}: {line}" for line in lines[:_MAX_LISTED_FINDINGS]]
    if (omitted_count := len(lines) - _MAX_LISTED_FINDINGS) > 0:
        listed.append(f"{prefix}: and {omitted_count:,} more")
    return listed


def _evaluate_ratio(
    findings: Findings, subject: str, matched: int, total: int, min_ratio: float, reason: str
) -> None:
    """Apply `min_ratio` to one result, so that matches in other results cannot outweigh its divergence."""
    text = f"{subject}: {matched:,} of {total:,} match"
    if matched == total:
        findings.passes.append(text)
    elif matched / total < min_ratio or not matched:
        findings.failures.append(f"{text}, and {min_ratio * 100:g}% must; {reason}")
    else:
        findings.passes.append(f"{text}, as {min_ratio * 100:g}% must; {reason}")


def _evaluate_shadow(summary: EvidenceSummary, min_ratio: float) -> Findings:
    findings, name = Findings(), str(summary["scenario_name"])
    total, diverged = _read_counts(summary, "frames_compared", "diverged_count")
    subject = f"shadow run {name}, seed {summary['seed']}"
    if summary["faults"]:
        findings.failures += _format_truncated(
            subject, [fault.partition("\n")[0] for fault in summary["faults"]]
        )
    elif not total or diverged > total or (summary["verdict"] == "MATCH") != (diverged == 0):
        findings.inconclusive.append(f"{subject}: its counts contradict its verdict")
    else:
        changes = (
            "{where}: {baseline} became {candidate}".format_map(difference)
            for difference in summary["differences"]
        )
        reason = f"frame {summary['first_divergence']}, {next(changes, 'differs')}"
        _evaluate_ratio(findings, f"frames of {subject}", total - diverged, total, min_ratio, reason)
        findings.scenarios.add(name)
    return findings


def _evaluate_traffic(summary: EvidenceSummary, min_ratio: float) -> Findings:
    findings = Findings(inconclusive=_format_truncated("shadow traffic", summary["problems"]))
    for name, scenario in summary["scenarios"].items():
        matched, diverged, undecided = _read_counts(scenario, "MATCH", "DIVERGED", "UNDECIDED")
        if undecided:
            findings.inconclusive.append(f"shadow runs of {name}: {undecided:,} could not be decided")
        if matched or diverged:
            _evaluate_ratio(
                findings, f"shadow runs of {name}", matched, matched + diverged, min_ratio, scenario["why"]
            )
            findings.scenarios.add(name)
    if summary["baseline"] == summary["candidate"]:
        findings.inconclusive.append("shadow traffic: the candidate was the baseline itself")
    if not summary["scenarios"]:
        findings.inconclusive.append("shadow traffic: no run was compared")
    return findings


def _evaluate_verify(summary: EvidenceSummary, min_ratio: float) -> Findings:
    runs, passed, failed, incomplete = _read_counts(summary, "runs", "passed", "failed", "incomplete")
    subject = f"verify of {summary['app']}"
    findings = Findings(inconclusive=_format_truncated(subject, summary["problems"]))
    if failed or summary["verdict"] == "failed":
        causes = "; ".join(cause["cause"] for cause in summary["causes"][:3] if cause["verdict"] == "failed")
        findings.failures.append(f"{subject}: {failed:,} of {runs:,} runs failed; {causes}")
    elif incomplete or not runs or passed != runs or summary["verdict"] != "passed":
        findings.inconclusive.append(f"{subject}: incomplete, with {passed:,} of {runs:,} runs passed")
    else:
        findings.passes.append(f"{subject}: all {runs:,} runs passed")
    return findings


def _evaluate_definitions(summary: EvidenceSummary, min_ratio: float) -> Findings:
    (runs,) = _read_counts(summary, "runs")
    findings = Findings(
        _format_truncated("definitions", summary["problems"]),
        _format_truncated("definitions", summary["undecided"]),
    )
    if not findings.failures and not findings.inconclusive:
        if summary["compatible"] is not True:
            raise ValueError("compatible")
        accepted = f", accepting {', '.join(summary['accepted'])}" if summary["accepted"] else ""
        findings.passes.append(f"definitions: compatible with {runs:,} runs{accepted}")
    return findings


_EVALUATORS: Final[dict[str, Callable[[EvidenceSummary, float], Findings]]] = {
    "shadow": _evaluate_shadow,
    "traffic": _evaluate_traffic,
    "verify": _evaluate_verify,
    "definitions": _evaluate_definitions,
}


def _is_finite_nonnegative(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _get_short_name(name: str) -> str:
    """Return the pytest-benchmark name in the full `name`. Several files may use the same short name."""
    path, bracket, parameters = name.partition("[")
    return path.rpartition("::")[2] + bracket + parameters


def _load_measurements(source: Measurements, statistic: str) -> tuple[dict[str, Any], object]:
    """Return the measurements in `source` by name, and the time that its file states."""
    if isinstance(source, Mapping):
        return dict(source), None
    try:
        with open(source, "rb") as file:
            document = json.load(file)
        benchmarks = document["benchmarks"]
        pairs = [
            (str(benchmark.get("fullname") or benchmark["name"]), benchmark["stats"].get(statistic))
            for benchmark in benchmarks
        ]
    except OSError as error:
        raise ShadowError(f"cannot read {source}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ShadowError(f"{source} is not the JSON that pytest --benchmark-json writes") from None
    if len(dict(pairs)) < len(pairs):
        raise ShadowError(f"{source} has two benchmarks with the same name")
    return dict(pairs), document.get("datetime")


def _get_summary(result: object) -> Any:
    return result.summary() if hasattr(result, "summary") and not isinstance(result, Mapping) else result


def _raise_unreadable(error: OSError) -> None:
    raise ShadowError(f"cannot read {error.filename}: {error.strerror}")


def _sanitize_reasons(reasons: list[str]) -> list[str]:
    return [escape_unprintable(mask_secrets(reason)) for reason in dict.fromkeys(reasons)]


def _format_code_span(text: str) -> str:
    """Return `text` as a Markdown code span, so that it cannot become a link, image, mention or HTML."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}"
