"""The checks that run when a replay ends."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain

from shadowcap._codec.decoder import decode
from shadowcap._errors import (
    AmbiguousCall,
    IncompleteCapture,
    OutcomeChanged,
    ReplayAborted,
    ReplayError,
    UnusedCalls,
)
from shadowcap._journal.concurrency import sleep_unpatched
from shadowcap._journal.format.events import (
    ARGUMENTS,
    CALL,
    FLAGS,
    IO_ALLOWED,
    KIND,
    OPERATION_INFO,
    RESULT,
    RUN,
)
from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._ports.operation_spec import CLOSE_METHODS, NEXT_METHODS
from shadowcap._replay.error_messages import format_message, format_omitted_count
from shadowcap._replay.event_index import parse_operation_info
from shadowcap._replay.fidelity_builder import FidelityBuilder
from shadowcap._replay.replayer import Replayer
from shadowcap._replay.state import RecordedBranch, get_first_unused
from shadowcap._runtime.patching import skipped_hooks

_MISSING_FROM_IMPORTED_JOURNALS = {
    "capture": "proof that nothing was lost",
    "coverage": "effects other than HTTP",
    "order": "branches or timers",
    "streams": "how bodies were read",
    "entropy": "clock or random reads",
    "artifacts": "versions",
    "outcome": "the program's outcome",
}


def finalize_replay(engine: Replayer, artifacts: Mapping[str, str]) -> list[ReplayError]:
    """Close `engine`, complete its fidelity counts, and return its errors, the most specific first."""
    with suppress(ReplayError):  # `engine.failures` has stored it
        engine.input_streams.execute_remaining_steps(None)
    _wait_for_threads(engine)
    for close in list(engine.close_callbacks.values()):
        with suppress(ReplayError, ReplayAborted):
            close()
    with engine.scheduler.lock:
        engine.is_closed = True
        engine.event_index.load_all()
        errors = list(
            chain(
                _check_completeness(engine),
                _check_coverage(engine, engine.fidelity_builder),
                _check_matching(engine),
                _check_outcomes(engine),
            )
        )
        engine.scheduler.disable_ordering(
            UnusedCalls(f"the replay of {engine.name} ended while a call waited to be cancelled")
        )
    engine.clock_and_random.report_unused_reads()
    _add_final_counts(engine)
    _compare_artifacts(engine, artifacts)
    first_error = engine.failures.first_error
    return (
        errors
        if first_error is None
        else [first_error, *(error for error in errors if str(error) != str(first_error))]
    )


def _wait_for_threads(engine: Replayer) -> None:
    """Wait for unjoined threads with unused calls. A replay has no latency, so its block can end first."""
    scheduler = engine.scheduler
    engine.on_branch_end(engine.root_branch)
    scheduler.release_token()
    progress, last_progress_time = scheduler.progress, get_monotonic_ns()
    while (
        not scheduler.is_single_branch
        and not scheduler.is_disabled
        and get_monotonic_ns() - last_progress_time < engine.profile.stall_limit * 1e9
    ):
        with scheduler.lock:
            if not any(map(_is_thread_with_unused_calls, engine.event_index.recorded_branches.values())):
                return
        sleep_unpatched(0.001)
        if scheduler.progress != progress:
            progress, last_progress_time = scheduler.progress, get_monotonic_ns()


def _is_thread_with_unused_calls(recorded_branch: RecordedBranch) -> bool:
    branch_state = recorded_branch.branch_state
    is_live_thread = (
        branch_state is not None
        and not branch_state.has_ended
        and branch_state.branch.is_threaded
        and branch_state.branch.has_spawn_order
    )
    return (
        is_live_thread
        and recorded_branch.event_context.path != "main"
        and get_first_unused(recorded_branch.calls) is not None
    )


def _check_completeness(engine: Replayer) -> Iterator[ReplayError]:
    for problem in engine.failures.recording_problems:
        engine.fidelity_builder.add_failure("capture", "problems", problem)
    if engine.failures.recording_problems:
        yield engine.failures.create_incomplete_error()
    else:
        engine.fidelity_builder.add_count("capture", "whole runs", len(engine.event_index.run_starts) or 1)


def get_definite_errors(engine: Replayer) -> list[ReplayError]:
    """Return the errors that no later call can resolve, without ending the replay."""
    with engine.scheduler.lock:
        engine.event_index.load_all()
        discarded_builder = FidelityBuilder()
        errors = [
            *_check_coverage(engine, discarded_builder),
            *_check_branch_assignments(engine, discarded_builder),
        ]
    return errors if engine.outcomes.first_error is None else [*errors, engine.outcomes.first_error]


def _check_coverage(engine: Replayer, fidelity_builder: FidelityBuilder) -> Iterator[ReplayError]:
    event_index, targets_by_description = engine.event_index, {}
    for event in event_index.unrecorded_io_events:
        effect, call_site = (decode(event_index.read_payload(event, field)) for field in (RESULT, ARGUMENTS))
        resource, target = parse_operation_info(event[OPERATION_INFO])[:2]
        if resource == "file":
            fidelity_builder.add_deviation("coverage", "files", f"{effect} was changed, and is not compared")
        elif resource == "unchecked":
            fidelity_builder.add_deviation("coverage", "unchecked", effect)
        elif resource == "skipped hook":
            fidelity_builder.add_deviation("coverage", "skipped hooks", effect)
        elif event[FLAGS] & IO_ALLOWED or engine.is_io_allowed(resource, target):
            fidelity_builder.add_deviation(
                "coverage", "allowed", f"{effect} at {call_site} was not recorded, as allowed"
            )
        else:
            fidelity_builder.add_failure("coverage", "escapes", f"{effect} at {call_site} bypassed the ports")
            targets_by_description[f"  {effect}, at {call_site}"] = target
    if targets_by_description:
        targets = list(dict.fromkeys(targets_by_description.values()))[:8]
        yield IncompleteCapture(
            format_message(
                "the recording has I/O that no port recorded",
                list(targets_by_description)[:8],
                format_omitted_count(len(targets_by_description) - 8),
                "Make the client a port with shadowcap.wrap(...), and record again.",
                f"If it is intended: allow={targets!r}, or with shadowcap.bypass(): ...",
            )
        )
    if engine.failures.coverage_error:
        yield engine.failures.coverage_error


def _check_branch_assignments(engine: Replayer, fidelity_builder: FidelityBuilder) -> Iterator[ReplayError]:
    for branch_state in engine.matcher.branch_matcher.find_unreliable_assignments()[:1]:
        summary = f"{branch_state.branch.path} was matched by its name, but its siblings are not as recorded"
        fidelity_builder.add_failure("matching", "ambiguous", summary)
        yield AmbiguousCall(format_message(summary, engine.messages.format_branch_name_hint()))


def _check_matching(engine: Replayer) -> Iterator[ReplayError]:
    fidelity_builder = engine.fidelity_builder
    yield from _check_branch_assignments(engine, fidelity_builder)
    engine.overrides.report_unused_results()
    engine.matcher.shared_calls.report_skipped_writes()
    for branch_state in engine.matcher.branch_matcher.find_positional_assignments():
        reason = f"{branch_state.branch.path} was matched by its spawn index among equal siblings"
        fidelity_builder.add_deviation("order", "by position", reason)
    unused = engine.event_index.get_unused_calls()
    for event in unused:
        operation_info = parse_operation_info(event[OPERATION_INFO])
        fidelity_builder.add_failure(
            "matching",
            "unused",
            f"{operation_info.resource}.{operation_info.operation} was recorded and not made",
        )
        if event[KIND] == CALL and operation_info.operation in NEXT_METHODS | CLOSE_METHODS:
            fidelity_builder.add_failure(
                "streams",
                "left early",
                f"a stream of {operation_info.resource} was not read or closed as far as recorded",
            )
    for input_stream in engine.input_streams.open_streams:
        fidelity_builder.add_failure(
            "streams",
            "left early",
            f"a stream passed to {input_stream.operation} was not read as far as recorded",
        )
        yield UnusedCalls(f"a stream passed to {input_stream.operation} was not read as far as recorded")
    outcome_error = engine.outcomes.first_error
    if outcome_error is not None and outcome_error.__cause__ is not None:
        yield outcome_error  # a new exception comes first, because it explains the unused calls
    if unused:
        yield UnusedCalls(engine.messages.describe_unused_calls(unused))
    for waiter in engine.scheduler.waiters.values():
        if waiter.awaits_cancellation:
            summary = (
                f"{engine.messages.describe_event(waiter.event)} is not cancelled, as it was when recorded"
            )
            fidelity_builder.add_failure("order", "broken", summary)
            yield UnusedCalls(summary)


def _check_outcomes(engine: Replayer) -> Iterator[ReplayError]:
    outcomes = engine.outcomes
    if outcomes.first_error is not None and outcomes.first_error.__cause__ is None:
        yield outcomes.first_error
    for operation in outcomes.active_runs.values():
        engine.fidelity_builder.add_unknown(
            "outcome", "not reached", f"{operation.name} was still running when the replay ended"
        )
        yield OutcomeChanged(f"{operation.name} was still running when the replay ended")
    for end_event in engine.event_index.run_ends.values():
        if end_event[RUN] not in outcomes.active_runs:
            engine.fidelity_builder.add_unknown(
                "outcome",
                "not reached",
                f"a run of {parse_operation_info(end_event[OPERATION_INFO]).operation} was not replayed",
            )


def _add_final_counts(engine: Replayer) -> None:
    fidelity_builder = engine.fidelity_builder
    fidelity_builder.add_count("matching", "exact", engine.fast_path_call_count)
    fidelity_builder.add_count("values", "exact", engine.fast_path_call_count)
    fidelity_builder.add_count("order", "calls", engine.fast_path_call_count)
    for name in engine.substituted_class_names:
        fidelity_builder.add_deviation(
            "values", "substituted", f"{name} is not loaded, so a substitute class was used"
        )
    for name, reason in list(skipped_hooks.items()):
        fidelity_builder.add_deviation(
            "isolation", "skipped hooks", f"the hook on {name} could not be installed: {reason}"
        )
    dropped, recorded = (
        fidelity_builder.get_total("streams", "dropped"),
        engine.event_index.dropped_handle_count,
    )
    if dropped != recorded and engine.failures.first_error is None:
        reason = f"{recorded} streams were dropped unfinished in the recording, and {dropped} now"
        fidelity_builder.add_deviation("streams", "held differently", reason)


def _compare_artifacts(engine: Replayer, artifacts: Mapping[str, str]) -> None:
    recorded = engine.event_index.journal.artifacts
    if (source := recorded.get("source")) == "edited":
        engine.fidelity_builder.add_deviation(
            "capture", "edited", "the journal was edited after it was recorded"
        )
        source = recorded.get("imported_from")
    if source is not None:
        for dimension, description in _MISSING_FROM_IMPORTED_JOURNALS.items():
            engine.fidelity_builder.add_deviation(
                dimension, "not held", f"the {source} format never held {description}"
            )
    for name in recorded.keys() & artifacts.keys():
        if recorded[name] == artifacts[name]:
            engine.fidelity_builder.add_count("artifacts", "same")
        else:
            engine.fidelity_builder.add_deviation(
                "artifacts", "changed", f"{name} was {recorded[name]}, and is {artifacts[name]} now"
            )
