"""Segment file names, which encode the session, the segment number, the run ranges and the state."""

import re
from collections.abc import Iterable
from enum import IntEnum
from typing import Final, NamedTuple, Self

from shadowcap._journal.format.frames import ALL_RUNS, RunRanges

MAX_NAME_RANGES: Final = 6
_NUMBER_PATTERN: Final = "[0-9]{1,19}"
_RANGE_PATTERN: Final = f"{_NUMBER_PATTERN}(?:-{_NUMBER_PATTERN})?"
_NAME_PATTERN: Final = re.compile(
    rf"([0-9a-f]{{16}})-(?:({_NUMBER_PATTERN})-)?({_NUMBER_PATTERN})"
    rf"(?:\.runs-(none|{_RANGE_PATTERN}(?:_{_RANGE_PATTERN})*)(\.raw|\.sent)?)?\.scap"
)


class SegmentState(IntEnum):
    """The lifecycle of a segment. The state only ever increases."""

    OPEN = 0
    RAW = 1  # sealed, awaiting compaction
    FINAL = 2
    SENT = 3  # exported, and confirmed by the destination


_SUFFIXES: Final = {SegmentState.RAW: ".raw", SegmentState.FINAL: "", SegmentState.SENT: ".sent"}
_STATES_BY_SUFFIX: Final = {suffix: state for state, suffix in _SUFFIXES.items()}


class SegmentName(NamedTuple):
    """A parsed segment file name. `str()` formats it."""

    session: str
    number: int  # from 1
    state: SegmentState = SegmentState.OPEN
    run_ranges: RunRanges = ALL_RUNS
    merged_count: int = 0  # preceding segments that compaction emptied, and that this file replaces

    @property
    def first_number(self) -> int:
        return self.number - self.merged_count

    def __str__(self) -> str:
        first = f"{self.first_number:06d}-" if self.merged_count else ""
        stem = f"{self.session}-{first}{self.number:06d}"
        if self.state is SegmentState.OPEN:
            return f"{stem}.scap"
        runs = (
            "_".join(f"{low}-{high}" if low < high else str(low) for low, high in self.run_ranges) or "none"
        )
        return f"{stem}.runs-{runs}{_SUFFIXES[self.state]}.scap"

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not (match := _NAME_PATTERN.fullmatch(name)):
            return None
        session, first, number, runs, suffix = match.groups()
        if runs is None:
            return cls(session, int(number))
        bounds = [run_range.split("-") for run_range in re.findall(_RANGE_PATTERN, runs)]
        run_ranges = tuple((int(bound[0]), int(bound[-1])) for bound in bounds)
        return cls(
            session,
            int(number),
            _STATES_BY_SUFFIX[suffix or ""],
            run_ranges,
            int(number) - int(first or number),
        )


class SegmentEntry(NamedTuple):
    """A segment file in a directory listing."""

    name: SegmentName
    path: str


def group_paths_by_session(paths: Iterable[str]) -> dict[str, dict[int, SegmentEntry]]:
    """Return the segments in `paths` by session and number. Of duplicates, the later state wins."""
    return group_entries_by_session(
        SegmentEntry(name, path) for path in paths if (name := SegmentName.parse(path.rpartition("/")[2]))
    )


def group_entries_by_session(entries: Iterable[SegmentEntry]) -> dict[str, dict[int, SegmentEntry]]:
    sessions: dict[str, dict[int, SegmentEntry]] = {}
    for segment_entry in sorted(entries):
        sessions.setdefault(segment_entry.name.session, {})[segment_entry.name.number] = segment_entry
    return sessions
