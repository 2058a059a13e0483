"""Runs a scenario in a baseline lane and a candidate lane, and compares their frames."""

from collections.abc import Sequence
from functools import partial
from itertools import compress, count
from operator import ne
from os import PathLike
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Final, Unpack

from shadowcap._config import Profile
from shadowcap._session.options import SessionOptions
from shadowcap.shadow.config import ShadowError, ShadowRunConfig
from shadowcap.shadow.evidence import begin_lane_evidence, finish_lane_evidence
from shadowcap.shadow.frames import FrameDifference, diff_frames, frame_checksum
from shadowcap.shadow.lane_log import LazySequence
from shadowcap.shadow.lane_runner import LaneRunner, LaneSetup, ModelFactory, Scenario
from shadowcap.shadow.results import FrameComparison, ShadowRunResult, ShadowVerdict
from shadowcap.shadow.scenario_driver import RuntimeChoice
from shadowcap.shadow.unhandled_errors import compare_background_errors

_MAX_FRAME_MEMORY_BYTES: Final = 8 << 20  # compressed, for each lane
_run_numbers = count(1)


def compare(
    config: ShadowRunConfig,
    model_factory: ModelFactory,
    scenario: Scenario,
    candidate_factory: ModelFactory | None = None,
    *,
    runtimes: tuple[RuntimeChoice, RuntimeChoice] = (None, None),
    journal: str | PathLike[str] | None = None,
    profile: Profile | None = None,
    evidence: bool = True,
    **options: Unpack[SessionOptions],
) -> ShadowRunResult:
    """Run `scenario` against a baseline model and then a candidate model, and compare the captured frames.

    Each lane has a clock and random values that follow from `config`. An exception in a lane is not raised:
    it makes the verdict `DIVERGED`.

    Args:
        config: The scenario name, seed, viewport, time step and evidence path prefix.
        model_factory: Creates the baseline model, which has `update(message)`, `view(width, height)` and
            optionally `init()`.
        scenario: A function or coroutine function that drives a `LabSession`. It is called once per lane.
        candidate_factory: Creates the candidate model. Defaults to `model_factory`.
        runtimes: Where `init` and `update` run in each lane: None for the scenario's thread, "threads" for a
            worker thread, "asyncio", "uvloop", or a function that creates an event loop.
        journal: A journal from which each lane's ports are replayed. Without one they are live, or belong to
            an enclosing `record()` or `replay()`.
        profile: The matching rules for replaying `journal`.
        evidence: Whether to write an evidence file.
        **options: Session options, such as `secret_names` and `allow`, as for `shadowcap.replay`.

    Returns:
        The verdict, the comparison of each frame and the result of each lane.

    Raises:
        ShadowError: `runtimes` is invalid, both lanes got the same model object, no frame other than None was
            captured, or the evidence file cannot be written.
        TypeError: A factory or `scenario` is not callable, or an option is unknown.
        JournalError: `journal` cannot be read.
    """
    if isinstance(runtimes, str) or len(runtimes) != 2:
        raise ShadowError(
            f'runtimes must have one item for each lane, such as ("threads", "asyncio"), not {runtimes!r}'
        )
    setup = LaneSetup(config, scenario, journal, profile, options)
    factories = model_factory, model_factory if candidate_factory is None else candidate_factory
    evidence_path = (
        begin_lane_evidence(config, setup.redactor, (*factories, *runtimes, scenario)) if evidence else None
    )
    with (
        SpooledTemporaryFile(_MAX_FRAME_MEMORY_BYTES) as baseline_file,
        SpooledTemporaryFile(_MAX_FRAME_MEMORY_BYTES) as candidate_file,
    ):
        baseline = LaneRunner(setup, factories[0], runtimes[0], baseline_file)
        candidate = LaneRunner(setup, factories[1], runtimes[1], candidate_file)
        baseline.run()
        candidate.run(used_model=baseline.model)
        errors = compare_background_errors(baseline.monitor, candidate.monitor)
        baseline.error, candidate.error = baseline.error or errors[0], candidate.error or errors[1]
        _validate_lanes(baseline, candidate)
        result = _build_result(setup, baseline, candidate, evidence_path)
    if evidence_path is not None:
        finish_lane_evidence(evidence_path, result, (baseline.log, candidate.log), setup.redactor)
    return result


def _validate_lanes(baseline: LaneRunner, candidate: LaneRunner) -> None:
    """Raise `ShadowError` if the comparison of `baseline` and `candidate` would be vacuous."""
    if baseline.model is candidate.model is not None:
        raise ShadowError(
            "the factory returned the same object for both lanes; each needs a model of its own"
        )
    if baseline.error is None and candidate.error is None:
        checksums = baseline.log.checksums + candidate.log.checksums
        if not checksums:
            raise ShadowError("the scenario captured no frame, so it compares nothing; call capture_frame()")
        if checksums.count(frame_checksum(None)) == len(checksums):
            raise ShadowError("every frame is None, so the scenario compares nothing; return one from view()")


def _build_result(
    setup: LaneSetup, baseline: LaneRunner, candidate: LaneRunner, evidence_path: Path | None
) -> ShadowRunResult:
    baseline_checksums, candidate_checksums = baseline.log.checksums, candidate.log.checksums
    min_count, max_count = sorted((len(baseline_checksums), len(candidate_checksums)))
    first_divergence = next(compress(count(), map(ne, baseline_checksums, candidate_checksums)), None)
    differences: tuple[FrameDifference, ...] = ()
    has_raised = baseline.error is not None or candidate.error is not None
    if first_divergence is not None:
        differences = diff_frames(
            baseline.log.frames[first_divergence], candidate.log.frames[first_divergence], setup.redactor
        )
    elif min_count != max_count or has_raised or baseline.log.has_quit != candidate.log.has_quit:
        first_divergence = min_count
    return ShadowRunResult(
        verdict=ShadowVerdict.MATCH if first_divergence is None else ShadowVerdict.DIVERGED,
        scenario_name=setup.config.scenario_name,
        seed=setup.config.seed,
        frame_comparisons=LazySequence(
            max_count, partial(_compare_frame, baseline_checksums, candidate_checksums)
        ),
        first_divergence=first_divergence,
        diverged_count=sum(map(ne, baseline_checksums, candidate_checksums)) + max_count - min_count,
        differences=differences,
        baseline=baseline.build_result(),
        candidate=candidate.build_result(),
        baseline_label=setup.config.lane_labels[0],
        candidate_label=setup.config.lane_labels[1],
        run_total=next(_run_numbers),
        evidence_path=evidence_path,
    )


def _compare_frame(
    baseline_checksums: Sequence[int], candidate_checksums: Sequence[int], index: int
) -> FrameComparison:
    baseline_checksum, candidate_checksum = (
        checksums[index] if index < len(checksums) else None
        for checksums in (baseline_checksums, candidate_checksums)
    )
    return FrameComparison(
        index, baseline_checksum, candidate_checksum, baseline_checksum == candidate_checksum
    )
