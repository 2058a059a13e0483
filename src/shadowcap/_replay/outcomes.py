"""Compares what each entry point returns or raises with the recording."""

from functools import partial
from typing import Any

from shadowcap._codec.comparison import Difference, find_differences, find_opaque_paths
from shadowcap._codec.encoder import encode
from shadowcap._codec.field_paths import FieldPaths
from shadowcap._codec.formatting import format_packed
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._errors import OutcomeChanged, ReplayAborted, ReplayError
from shadowcap._journal.format.events import FLAGS, RAISED, RESULT, RESULT_REDACTED
from shadowcap._ports.arguments import get_port_reference, redact_result
from shadowcap._replay.base import ReplayerBase
from shadowcap._runtime.branches import ActiveRun
from shadowcap._runtime.operation import Operation


class OutcomeChecker:
    """Compares the outcome of each run with its RUN_END event."""

    def __init__(self, engine: ReplayerBase) -> None:
        self._engine = engine
        self.active_runs: dict[int, Operation] = {}
        self.first_error: OutcomeChanged | None = None

    def check_outcome(self, ended_run: ActiveRun, operation: Operation, outcome: Any, raised: bool) -> None:
        """Add the comparison to the fidelity, and store any difference in `first_error`."""
        engine = self._engine
        event_index, fidelity_builder = engine.event_index, engine.fidelity_builder
        run_number = ended_run.number
        del self.active_runs[run_number]
        packed, opaque = encode(outcome, partial(get_port_reference, engine))
        redacted = ended_run.redact_outcome(packed) if ended_run.redact_outcome else packed
        live = redact_result(engine.redactor.redact_sent, operation, redacted)
        if engine.observed:
            engine.observed.outcomes[run_number] = live, raised, operation.ignore
        while run_number not in event_index.run_ends and event_index.load_next_frame():
            pass
        end_event = event_index.run_ends.pop(run_number, None)
        if end_event is None:
            return fidelity_builder.add_unknown(
                "outcome", "not recorded", f"the recording of {operation.name} has no end"
            )
        if raised and isinstance(outcome, ReplayError | ReplayAborted):
            return fidelity_builder.add_unknown(
                "outcome", "not reached", f"{operation.name} was stopped by the replay's failure"
            )
        if engine.profile.outcome == "assert":
            return fidelity_builder.add_deviation(
                "outcome", "left to the test", f"the outcome of {operation.name} was not compared"
            )
        recorded = event_index.read_payload(end_event, RESULT)
        if end_event[FLAGS] & RESULT_REDACTED:
            fidelity_builder.add_deviation(
                "values", "redacted", f"secrets were removed from the outcome of {operation.name}"
            )
        if raised != bool(end_event[FLAGS] & RAISED):
            mismatches = [
                Difference("return", _describe_outcome(recorded, not raised), _describe_outcome(live, raised))
            ]
            return self._report_difference(operation, mismatches, outcome if raised else None, opaque=False)
        if live == recorded and not opaque:
            return fidelity_builder.add_count("outcome", "same")
        recorded_fields, live_fields = (
            {"return": operation.normalize_outcome(unpack_tree(item))} for item in (recorded, live)
        )
        self._compare_outcomes(operation, recorded_fields, live_fields, outcome if raised else None)

    def _compare_outcomes(
        self, operation: Operation, recorded: object, live: object, error: BaseException | None
    ) -> None:
        engine = self._engine
        ignore = FieldPaths(
            operation.ignore + engine.profile.get_ignored_paths(operation.resource, operation.name)
        )
        if mismatches := find_differences(recorded, live, ignore):
            opaque = {path for side in (recorded, live) for path, _ in find_opaque_paths(side, ignore)}
            self._report_difference(
                operation,
                mismatches,
                error,
                opaque=all(difference.path in opaque for difference in mismatches),
            )
        elif find_differences(recorded, live):
            engine.fidelity_builder.add_deviation(
                "outcome", "same by rule", f"{operation.name} differs only in ignored fields"
            )
        else:
            engine.fidelity_builder.add_count("outcome", "same")

    def _report_difference(
        self, operation: Operation, mismatches: list[Difference], error: BaseException | None, opaque: bool
    ) -> None:
        failure = OutcomeChanged(
            self._engine.messages.describe_changed_outcome(operation, mismatches, opaque)
        )
        failure.__cause__ = error
        summary = str(failure).partition("\n")[0]
        if opaque:
            self._engine.fidelity_builder.add_unknown("outcome", "not captured", summary)
        else:
            self._engine.fidelity_builder.add_failure("outcome", "changed", summary)
        self.first_error = self.first_error or failure


def _describe_outcome(packed: bytes, raised: bool) -> str:
    return f"raises {format_packed(packed, 60)}" if raised else format_packed(packed, 60)
