"""Determines from a run's events whether the run is complete, and counts dropped events."""

from collections import Counter
from collections.abc import Iterable, Iterator

from shadowcap._journal.format.events import ARGUMENTS, KIND, LOSS, RESULT, RUN_END, RUN_START, Event
from shadowcap._journal.format.record_decoder import unpack_scalar


class RunCompleteness:
    """Accumulates the events of one run, and compares their number with the count in its RUN_END."""

    __slots__ = ("_event_count", "_expected_count", "_has_end", "_has_start", "_loss_events")

    def __init__(self) -> None:
        self._has_start = self._has_end = False
        self._event_count = 0
        self._expected_count: int | None = None
        self._loss_events: list[Event] = []

    def add_event(self, event: Event) -> None:
        kind = event[KIND]
        if kind == RUN_END:
            self._has_end, self._expected_count = True, unpack_scalar(event[ARGUMENTS], int)
            return
        self._event_count += 1
        if kind == RUN_START:
            self._has_start = True
        elif kind == LOSS:
            self._loss_events.append(event)

    def iter_problems(self) -> Iterator[str]:
        if not self._has_start:
            yield "the run's start is not in the journal"
        if not self._has_end:
            yield "the run's end is not in the journal"
        elif self._expected_count is None:
            yield "the run's end does not say how many events it made"
        elif self._event_count < self._expected_count:
            yield f"the run made {self._expected_count} events, and the journal has {self._event_count}"
        yield from describe_losses(count_losses(self._loss_events))


def count_losses(events: Iterable[Event]) -> Counter[str]:
    """Return the number of dropped events by reason, from the LOSS events in `events`."""
    losses: Counter[str] = Counter()
    for event in events:
        if event[KIND] == LOSS:
            reason = unpack_scalar(event[RESULT], str) or "no reason was given"
            losses[reason] += max(unpack_scalar(event[ARGUMENTS], int) or 1, 1)
    return losses


def describe_losses(losses: Counter[str]) -> list[str]:
    return [
        f"{count} {'event was' if count == 1 else 'events were'} not recorded: {reason}"
        for reason, count in losses.items()
    ]
