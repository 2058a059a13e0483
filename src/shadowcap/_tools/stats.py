"""Counts, errors, latency and sizes by operation, and N+1 query detection.

For speed, the events of each frame are grouped by operation and aggregated in bulk.
"""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from math import ceil
from operator import itemgetter
from typing import NamedTuple

from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._journal.format.events import (
    ARGUMENTS,
    BODY,
    CALL,
    DURATION,
    FAILED,
    FLAGS,
    INPUT_STREAM,
    KIND,
    OPERATION_INFO,
    RAISED,
    RESULT,
    RUN,
    RUN_END,
    SHARED,
    Event,
    OperationInfo,
)
from shadowcap._journal.reader import Journal

MIN_REPEAT_COUNT = 10
_MAX_RUNS_EXAMINED = 200  # per operation; the runs with the most calls come first
_MAX_EVENTS_EXAMINED = 20_000  # per run
_SQL_LITERAL = re.compile(r"'(?:[^']|'')*'|(?<![\w$])\d+(?:\.\d+)?\b")
_URL_ID_SEGMENT = re.compile(r"(?<=/)[^/]*\d[^/]*(?<!/v\d)")
_STREAMING_OPERATION = re.compile(
    r"(.+\.)?(__\w+__|fetch\w*|read\w*|recv|receive|send|write|close|cursor|MESSAGE)", re.IGNORECASE
)
_get_run_number, _get_duration = itemgetter(RUN), itemgetter(DURATION)
_ERROR_FLAGS = RAISED | FAILED
_ITERATOR_OPERATIONS = ("__next__", "__anext__")  # these raise at the end of iteration
# A packed response head starts with its status as a 16-bit integer.
_SERVER_ERROR_PREFIXES = tuple(b"\x85\xa6status\xcd" + status.to_bytes(2) for status in range(500, 600))
_HTTP_METHODS = frozenset({"DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT"})
_MAX_RUN_NAMES = 1000

RepeatCandidate = tuple[int, Journal, int, bytes]  # (call count, session, run number, packed OperationInfo)


class RepeatedQuery(NamedTuple):
    """A query pattern that repeats within runs. The field names are keys in `stats --format json`."""

    resource: str
    operation: str
    pattern: str
    runs: int  # how many of the examined runs repeat it
    most: int  # the highest call count in one run
    distinct: int  # distinct arguments in that run
    example: str | None  # the id of that run


class OperationStats(NamedTuple):
    """Statistics for one operation. The field names are keys in `stats --format json`.

    Times are in seconds. `sent` and `received` are in bytes before compression.
    """

    resource: str
    operation: str
    calls: int
    errors: int
    p50: float
    p95: float
    p99: float
    slowest: float
    total: float
    sent: int
    received: int


class JournalStats(NamedTuple):
    """The result of `compute_stats`. The field names are keys in `stats --format json`."""

    operations: list[OperationStats]
    runs: list[OperationStats]
    repeats: list[RepeatedQuery]
    losses: dict[str, int]
    problems: list[str]


class _StatsAccumulator:
    """The running totals for one operation. Durations are in nanoseconds."""

    def __init__(self) -> None:
        self.durations = array("Q")
        self.errors = self.sent = self.received = 0

    def build_row(self, resource: str, operation: str) -> OperationStats:
        sorted_durations = sorted(self.durations)
        count, total = len(sorted_durations), sum(sorted_durations) / 1e9
        p50, p95, p99, slowest = (
            sorted_durations[ceil(count * quantile) - 1] / 1e9 for quantile in (0.5, 0.95, 0.99, 1)
        )
        return OperationStats(
            resource, operation, count, self.errors, p50, p95, p99, slowest, total, self.sent, self.received
        )


def compute_stats(journal: Journal) -> JournalStats:
    calls: dict[tuple[str, str], _StatsAccumulator] = defaultdict(_StatsAccumulator)
    runs: dict[tuple[str, str], _StatsAccumulator] = defaultdict(_StatsAccumulator)
    repeat_candidates = []
    for part in journal.parts():
        call_counts_by_run: dict[bytes, Counter[int]] = defaultdict(Counter)
        for batch in part.iter_event_batches():
            for kind, events in _group_events(batch):
                _accumulate_events(part, kind, events, calls, runs, call_counts_by_run)
        repeat_candidates += [
            (call_count, part, run, packed_operation_info)
            for packed_operation_info, counts in call_counts_by_run.items()
            for run, call_count in counts.items()
            if call_count >= MIN_REPEAT_COUNT
        ]
    return JournalStats(
        _build_rows(calls),
        _build_rows(runs),
        find_repeated_queries(repeat_candidates),
        dict(journal.losses),
        journal.problems,
    )


def _group_events(batch: list[Event]) -> Iterator[tuple[int, list[Event]]]:
    by_kind: dict[int, dict[bytes, list[Event]]] = defaultdict(lambda: defaultdict(list))
    for event in batch:
        by_kind[event[KIND]][event[OPERATION_INFO]].append(event)
    for kind in sorted(by_kind.keys() & {CALL, BODY, INPUT_STREAM, RUN_END}):
        yield from ((kind, events) for events in by_kind[kind].values())


def _accumulate_events(
    part: Journal,
    kind: int,
    events: list[Event],
    calls: dict[tuple[str, str], _StatsAccumulator],
    runs: dict[tuple[str, str], _StatsAccumulator],
    call_counts_by_run: dict[bytes, Counter[int]],
) -> None:
    name = resource, operation = part.reader.decode_event_header(events[0])[1][:2]
    if kind == INPUT_STREAM:
        calls[name].sent += _sum_payload_sizes(events, RESULT)
        return
    if kind == RUN_END:
        name = resource, _generalize_run_name(operation)
        accumulator = runs[name if name in runs or len(runs) < _MAX_RUN_NAMES else (resource, "(others)")]
    else:
        accumulator = calls[name]
    accumulator.received += _sum_payload_sizes(events, RESULT)
    if kind == BODY:
        return
    accumulator.durations.fromlist(list(map(_get_duration, events)))
    accumulator.errors += _count_errors(events, operation)
    if kind == CALL:
        accumulator.sent += _sum_payload_sizes(events, ARGUMENTS)
        call_counts_by_run[events[0][OPERATION_INFO]].update(map(_get_run_number, events))


def _generalize_run_name(run_name: str) -> str:
    """Replace the ids in a request path with "*", so that requests to one route are grouped."""
    first, *rest = run_name.split("/")
    return "/".join([first, *("*" if _is_id(path_segment) else path_segment for path_segment in rest)])


def _is_id(path_segment: str) -> bool:
    return path_segment.isdigit() or (len(path_segment) > 7 and any(map(str.isdigit, path_segment)))


def _count_errors(events: list[Event], operation: str) -> int:
    if operation in _ITERATOR_OPERATIONS:
        return sum(not _is_stop_iteration(event[RESULT]) for event in events if event[FLAGS] & _ERROR_FLAGS)
    raised_count = len([event for event in events if event[FLAGS] & _ERROR_FLAGS])
    if operation not in _HTTP_METHODS:
        return raised_count
    return raised_count + sum(
        type(event[RESULT]) is bytes and event[RESULT].startswith(_SERVER_ERROR_PREFIXES) for event in events
    )


def _is_stop_iteration(error: object) -> bool:
    return type(error) is bytes and (b"StopIteration" in error or b"StopAsyncIteration" in error)


def _sum_payload_sizes(events: list[Event], field: int) -> int:
    payloads = list(map(itemgetter(field), events))
    try:
        return len(b"".join(payloads))
    except TypeError:  # a large payload is stored as a reference, which includes its size
        return sum(len(payload) if type(payload) is bytes else payload[1] for payload in payloads)


def _build_rows(accumulators: dict[tuple[str, str], _StatsAccumulator]) -> list[OperationStats]:
    rows: Iterable[OperationStats] = (
        accumulator.build_row(*name) for name, accumulator in accumulators.items() if accumulator.durations
    )
    return sorted(rows, key=lambda row: -row.total)


def find_repeated_queries(candidates: list[RepeatCandidate]) -> list[RepeatedQuery]:
    """Return the query patterns that occur at least MIN_REPEAT_COUNT times in a run, most calls first."""
    examined_counts: Counter[bytes] = Counter()
    occurrences: dict[tuple[str, str, str], list[tuple[int, int, str]]] = defaultdict(list)
    for _, part, run_number, packed_operation_info in sorted(candidates, key=lambda candidate: -candidate[0]):
        operation_info = OperationInfo.unpack(packed_operation_info)
        examined_counts[packed_operation_info] += 1
        if (
            examined_counts[packed_operation_info] > _MAX_RUNS_EXAMINED
            or operation_info.style != "call"
            or _STREAMING_OPERATION.fullmatch(operation_info.operation)
        ):
            continue
        for pattern, arguments in _group_arguments_by_pattern(
            part, run_number, packed_operation_info
        ).items():
            if len(arguments) >= MIN_REPEAT_COUNT:
                example = part.format_run_id(run_number) if run_number else ""
                occurrences[operation_info.resource, operation_info.operation, pattern].append(
                    (len(arguments), len(set(arguments)), example)
                )
    repeats = (
        RepeatedQuery(*name, len(runs), *max(runs)[:2], max(runs)[2] or None)
        for name, runs in occurrences.items()
    )
    return sorted(repeats, key=lambda repeat: -repeat.most * repeat.runs)


def _group_arguments_by_pattern(
    part: Journal, run_number: int, packed_operation_info: bytes
) -> dict[str, list[bytes]]:
    arguments_by_pattern: dict[str, list[bytes]] = defaultdict(list)
    events = chain.from_iterable(part.iter_event_batches(run_number or None))
    expected_key = packed_operation_info, CALL, run_number
    for event in islice(events, _MAX_EVENTS_EXAMINED):
        if (event[OPERATION_INFO], event[KIND], event[RUN]) == expected_key and not event[FLAGS] & SHARED:
            arguments = part.read_payload(event[ARGUMENTS])
            arguments_by_pattern[_get_query_pattern(unpack_tree(arguments))].append(arguments)
    return arguments_by_pattern


def _get_query_pattern(arguments: object) -> str:
    """Return the SQL text or URL in `arguments` with literals and ids masked, or "" if there is none."""
    match arguments:
        case (
            {"sql": str(text)} | {"statement": str(text)} | {"query": str(text)} | {"args": [str(text), *_]}
        ) if " " in text:
            return _SQL_LITERAL.sub("?", " ".join(text.split()))
        case {"url": str(url)}:
            scheme, _, rest = url.rpartition("://")
            return (
                f"{scheme}://{_URL_ID_SEGMENT.sub('*', rest)}" if scheme else _URL_ID_SEGMENT.sub("*", rest)
            )
    return ""
