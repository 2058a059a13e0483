"""Decodes every record and payload, to find the problems that checksums cannot detect."""

from collections import defaultdict
from typing import NamedTuple

from shadowcap._errors import JournalError
from shadowcap._journal.format import frames
from shadowcap._journal.format.events import CALL, KIND, RUN
from shadowcap._journal.format.payloads import collect_references
from shadowcap._journal.read.completeness import RunCompleteness
from shadowcap._journal.read.models import Journal


class ValidationResult(NamedTuple):
    """The counts and problems that `validate_journal()` found."""

    call_count: int
    run_count: int
    problems: list[str]  # in addition to Journal.problems
    run_problems: dict[int, list[str]]  # by run number, for incomplete runs only


def validate_journal(journal: Journal) -> ValidationResult:
    """Validate `journal`, which must contain a single session."""
    completeness_by_run: dict[int, RunCompleteness] = defaultdict(RunCompleteness)
    reasons: dict[int, list[str]] = defaultdict(list)
    call_count, problems = 0, []
    for reader in journal.reader.iter_files():
        references, runs = set(), set()
        for batch in reader.batches:
            try:
                events = reader.read_events(batch)
                for event in events:
                    reader.decode_event_header(event)
                    completeness_by_run[event[RUN]].add_event(event)
                    runs.add(event[RUN])
                    call_count += event[KIND] == CALL and not batch.is_checkpoint
                references |= collect_references(events)
            except JournalError as error:
                problems.append(str(error))
        problems += reader.find_lost_payloads(references)
        for lost_range in reader.recorded_lost_ranges + reader.scan.lost_ranges:
            for run in runs:
                reasons[run] += [lost_range.reason] if frames.may_affect_run(lost_range.summary, run) else []
    completeness_by_run.pop(0, None)
    run_problems = {
        run: [*reasons.get(run, ()), *completeness.iter_problems()]
        for run, completeness in completeness_by_run.items()
    }
    return ValidationResult(
        call_count,
        len(completeness_by_run),
        problems,
        {run: reasons for run, reasons in run_problems.items() if reasons},
    )
