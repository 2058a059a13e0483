"""Replays clock and random reads by branch, source and calling function. They bypass the call matcher."""

from functools import lru_cache
from typing import Any

from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._journal.format.events import ARGUMENTS, OPERATION_INFO, RESULT, START, OperationInfo
from shadowcap._replay.event_index import EventIndex, parse_operation_info
from shadowcap._replay.fidelity_builder import FidelityBuilder
from shadowcap._replay.state import BranchState

_CLOCK_SOURCES = ("time", "monotonic")


@lru_cache(4096)
def _get_read_key(source: str, caller: str) -> tuple[bytes, bytes]:
    return OperationInfo("entropy", source).pack(), encode(caller)[0]


class ClockAndRandomReplayer:
    """Returns recorded values for clock and random reads. A mismatch is a deviation, not a failure."""

    def __init__(self, event_index: EventIndex, fidelity_builder: FidelityBuilder) -> None:
        self._event_index = event_index
        self._fidelity_builder = fidelity_builder
        self._clock_offsets: dict[str, int] = {}  # recorded time minus real time, by source

    def replay_read(self, branch_state: BranchState, source: str, caller: str, live_value: Any) -> Any:
        """Return the next value that `caller` read from `source`.

        If none is left, return `live_value`. A clock's value is shifted to continue from the recorded time.
        """
        event_index, key = self._event_index, _get_read_key(source, caller)
        reads = branch_state.clock_branch.entropy_reads if branch_state.clock_branch else {}
        while not reads.get(key) and event_index.load_next_frame():
            pass
        if reads.get(key):
            value = decode(event_index.read_payload(reads[key].popleft(), RESULT))
            if type(value) is type(live_value):
                event_index.unused_read_count -= 1
                self._fidelity_builder.add_count("entropy", "served")
                if source in _CLOCK_SOURCES:
                    self._clock_offsets[source] = value - live_value
                return value
        self._fidelity_builder.add_deviation(
            "entropy", "extra", f"{caller} read {source} more often than recorded"
        )
        return (
            live_value + self._get_clock_offset(source, live_value)
            if source in _CLOCK_SOURCES
            else live_value
        )

    def report_unused_reads(self) -> None:
        self._event_index.load_all()
        for recorded_branch in (
            self._event_index.recorded_branches.values() if self._event_index.unused_read_count else ()
        ):
            for events in filter(None, recorded_branch.entropy_reads.values()):
                source, caller = (
                    parse_operation_info(events[0][OPERATION_INFO]).operation,
                    decode(self._event_index.read_payload(events[0], ARGUMENTS)),
                )
                self._fidelity_builder.add_deviation(
                    "entropy", "unused", f"{caller} read {source} less often than recorded", len(events)
                )

    def _get_clock_offset(self, source: str, live_value: int) -> int:
        """Return the offset of clock `source`. Before any read, derive it from the first recorded value."""
        if source not in self._clock_offsets:
            event_index, operation_info = self._event_index, _get_read_key(source, "")[0]
            pending = (
                events
                for recorded_branch in event_index.recorded_branches.values()
                for key, events in recorded_branch.entropy_reads.items()
                if key[0] == operation_info
            )
            first = min(
                (events[0] for events in pending if events), key=lambda event: event[START], default=None
            )
            if first is not None:
                self._clock_offsets[source] = int(event_index.read_number(first, RESULT)) - live_value
            else:
                self._clock_offsets[source] = (
                    event_index.get_start_time_ns() - live_value if source == "time" else 0
                )
        return self._clock_offsets[source]
