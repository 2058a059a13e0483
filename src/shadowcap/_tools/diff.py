"""Aligns the runs and calls of two journals by key, and finds the fields that differ."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeVar

from shadowcap._codec.comparison import Difference, find_differences, find_opaque_paths, get_comparison_key
from shadowcap._codec.field_paths import FieldPaths
from shadowcap._codec.formatting import format_packed
from shadowcap._journal.format import events
from shadowcap._journal.format.events import ARGUMENTS, RESULT, TARGET
from shadowcap._tools.call_view import CallView, iter_stable_headers
from shadowcap._tools.normalize_ids import RunNumbering
from shadowcap.adapters.inbound.runs import INBOUND_RESOURCE as INBOUND
from shadowcap.adapters.inbound.runs import get_request_operation

T = TypeVar("T")
_Fields = tuple[dict[str, object], dict[str, object]]  # (argument fields, outcome fields)

_UNCAPTURED_KEY = "(all arguments)"  # replaces the arguments if they were not captured


class JournalChange(NamedTuple):
    """One difference. The field names are keys in `diff --format jsonl`."""

    kind: str  # "changed", "moved", "only in A" or "only in B"
    run: str  # the run name; empty outside any run
    call: str  # empty if the change is to the run itself
    shown: str  # the arguments, truncated
    fields: list[Difference]


class _DiffRun:
    """The calls of one run, or of the code outside any run, in one of the two journals."""

    def __init__(self) -> None:
        self.start: CallView | None = None
        self.end: CallView | None = None
        self.calls: list[CallView] = []
        self.stream_steps: list[CallView] = []

    @property
    def name(self) -> str:
        return self.start.operation_info.operation if self.start else ""

    @cached_property
    def numbering(self) -> RunNumbering:
        return RunNumbering(filter(None, [self.start, *self.calls, *self.stream_steps, self.end]))


class JournalComparison:
    """Compares two journals. The counts are final once `find_changes` is exhausted."""

    def __init__(self, ignore: tuple[str, ...] = ()) -> None:
        self._ignore = FieldPaths(ignore)
        self._request_ignore = FieldPaths(ignore + get_request_operation("").ignore)
        self.aligned_call_count = self.aligned_run_count = 0  # present in both journals
        self.uncaptured_count = 0  # comparisons that skipped a value which was not captured

    def find_changes(
        self, first: Iterable[CallView], second: Iterable[CallView], is_single_run: bool = False
    ) -> Iterator[JournalChange]:
        """Yield the changes from `first` to `second`. `is_single_run` pairs runs whatever their names."""
        (root, runs), (other_root, other_runs) = _group_by_run(first), _group_by_run(second)
        yield from self._compare_calls(root, other_root)
        yield from self._compare_streams(root, other_root)
        keys: list[Callable[[_DiffRun], Hashable]] = [
            self._get_run_key,
            lambda run: is_single_run or run.name,
        ]
        pairs, *unpaired = _align_items(runs, other_runs, [(key, key) for key in keys])
        for run, other in pairs:
            self.aligned_run_count += 1
            yield from self._compare_runs(run, other)
        for side, unpaired_runs in zip("AB", unpaired, strict=True):
            yield from (
                JournalChange(f"only in {side}", run.name, "", _format_arguments(run.start), [])
                for run in unpaired_runs
            )

    def _get_run_key(self, run: _DiffRun) -> Hashable:
        return run.name, get_comparison_key(
            self._get_argument_fields(run, run.start), self._get_ignored_paths(run)
        )

    def _get_ignored_paths(self, run: _DiffRun) -> FieldPaths:
        is_request = run.start is not None and run.start.operation_info.resource == INBOUND
        return self._request_ignore if is_request else self._ignore

    def _compare_runs(self, run: _DiffRun, other: _DiffRun) -> Iterator[JournalChange]:
        fields_a, fields_b = (
            (self._get_argument_fields(side, side.start), _get_outcome_fields(side, side.end))
            for side in (run, other)
        )
        if fields := self._find_captured_differences(fields_a, fields_b, self._get_ignored_paths(run)):
            yield JournalChange("changed", run.name, "", _format_arguments(run.start), fields)
        yield from self._compare_calls(run, other)
        yield from self._compare_streams(run, other)

    def _compare_streams(self, run: _DiffRun, other: _DiffRun) -> Iterator[JournalChange]:
        """Compare what each operation read from or wrote to its iterator and file arguments."""
        streams, other_streams = _group_stream_steps(run), _group_stream_steps(other)
        self.uncaptured_count += any(
            call.flags & events.STREAM_UNRECORDED for call in run.calls + other.calls
        )
        for name in streams | other_streams:
            fields_a: _Fields = {}, {"stream": streams.get(name, [])}
            fields_b: _Fields = {}, {"stream": other_streams.get(name, [])}
            if fields := self._find_captured_differences(fields_a, fields_b, self._ignore):
                yield JournalChange("changed", run.name, name, "", fields)

    def _compare_calls(self, run: _DiffRun, other: _DiffRun) -> Iterator[JournalChange]:
        def make_key_function(side: _DiffRun) -> Callable[[CallView], Hashable]:
            return lambda call: (
                _get_operation_key(call),
                get_comparison_key(self._get_argument_fields(side, call), self._ignore),
            )

        if _are_identical(run.calls, other.calls):
            self.aligned_call_count += len(run.calls)
            return
        other.numbering.align_endpoints(run.numbering)
        key_functions = [
            (make_key_function(run), make_key_function(other)),
            (_get_operation_key, _get_operation_key),
        ]
        pairs, *unpaired = _align_items(run.calls, other.calls, key_functions)
        self.aligned_call_count += len(pairs)
        for call, other_call in pairs:
            fields_a = self._get_argument_fields(run, call), _get_outcome_fields(run, call)
            fields_b = self._get_argument_fields(other, other_call), _get_outcome_fields(other, other_call)
            if fields := self._find_captured_differences(fields_a, fields_b, self._ignore):
                yield JournalChange("changed", run.name, call.name, _format_arguments(call), fields)
        for side, unpaired_calls in zip("AB", unpaired, strict=True):
            yield from (
                JournalChange(f"only in {side}", run.name, call.name, _format_arguments(call), [])
                for call in unpaired_calls
            )
        yield from (
            JournalChange("moved", run.name, call.name, _format_arguments(call), [])
            for call in _find_reordered_calls(pairs)
        )

    def _find_captured_differences(
        self, fields_a: _Fields, fields_b: _Fields, ignore: FieldPaths
    ) -> list[Difference]:
        """Return the differences, except at values that were not captured, which are counted instead."""
        has_arguments = _UNCAPTURED_KEY not in fields_a[0] and _UNCAPTURED_KEY not in fields_b[0]
        sides = [_merge_fields(*fields) if has_arguments else fields[1] for fields in (fields_a, fields_b)]
        all_differences = find_differences(sides[0], sides[1], ignore)
        opaque = (
            {path for side in sides for path, _ in find_opaque_paths(side, ignore)}
            if all_differences
            else set()
        )
        self.uncaptured_count += bool(opaque) or not has_arguments
        return [difference for difference in all_differences if difference.path not in opaque]

    @staticmethod
    def _get_argument_fields(run: _DiffRun, call: CallView | None) -> dict[str, object]:
        if call is None:
            return {_UNCAPTURED_KEY: None}
        arguments = run.numbering.normalize_field(call, ARGUMENTS)
        fields = (
            {**dict(call.operation_info.defaults), **arguments}
            if type(arguments) is dict
            else {_UNCAPTURED_KEY: arguments}
        )
        return fields | run.numbering.get_target_fields(call)


def _merge_fields(arguments: dict[str, object], outcome: dict[str, object]) -> dict[str, object]:
    """Merge `arguments` and `outcome`, renaming any argument that has the name of an outcome field."""
    return {
        f"(argument {name})" if name in outcome else name: value for name, value in arguments.items()
    } | outcome


def _group_by_run(calls: Iterable[CallView]) -> tuple[_DiffRun, list[_DiffRun]]:
    """Return the calls outside any run, and the runs. Shared calls may repeat, so they are excluded."""
    runs: dict[str | None, _DiffRun] = defaultdict(_DiffRun)
    for call in calls:
        if call.kind == events.RUN_START:
            runs[call.run_id].start = call
        elif call.kind == events.RUN_END:
            runs[call.run_id].end = call
        elif not call.is_shared:
            run = runs[call.run_id]
            (run.stream_steps if call.kind == events.INPUT_STREAM else run.calls).append(call)
    for run in runs.values():
        run.calls.sort(key=lambda call: (call.event_context.path, call.start_offset_ns))
    return runs.pop(None, _DiffRun()), list(runs.values())


def _group_stream_steps(run: _DiffRun) -> dict[str, list[object]]:
    steps: dict[str, list[object]] = defaultdict(list)
    for step in sorted(
        run.stream_steps, key=lambda step: (step.event_context.path, step.read_payload(TARGET))
    ):
        steps[step.name].append([run.numbering.normalize_field(step, field) for field in (ARGUMENTS, RESULT)])
    return steps


def _are_identical(calls: list[CallView], others: list[CallView]) -> bool:
    """Whether the two lists are equal byte for byte, which makes unpacking them unnecessary."""

    def get_content(call: CallView) -> object:
        payloads = call.read_payload(TARGET), call.read_payload(ARGUMENTS), call.read_payload(RESULT)
        body = call.response and call.response.body.chunks and call.response.body.read_bytes()
        return call.operation_info, call.event_context.scope, call.outcome, *payloads, body

    return len(calls) == len(others) and all(
        get_content(a) == get_content(b) and not a.is_opaque for a, b in zip(calls, others, strict=True)
    )


def _align_items(
    left: list[T],
    right: list[T],
    key_functions: list[tuple[Callable[[T], Hashable], Callable[[T], Hashable]]],
) -> tuple[list[tuple[T, T]], list[T], list[T]]:
    """Return (pairs, unpaired from `left`, unpaired from `right`).

    Each item of `key_functions` pairs, in order, the remaining items that have equal keys.
    """
    matches_by_id: dict[int, T] = {}
    for left_key, right_key in key_functions:
        candidates: dict[Hashable, deque[T]] = defaultdict(deque)
        for item in right:
            candidates[right_key(item)].append(item)
        for item in left:
            if id(item) not in matches_by_id and (matches := candidates.get(left_key(item))):
                matches_by_id[id(item)] = matches.popleft()
        paired_ids = set(map(id, matches_by_id.values()))
        right = [item for item in right if id(item) not in paired_ids]
    pairs = [(item, matches_by_id[id(item)]) for item in left if id(item) in matches_by_id]
    return pairs, [item for item in left if id(item) not in matches_by_id], right


def _find_reordered_calls(pairs: list[tuple[CallView, CallView]]) -> Iterator[CallView]:
    """Yield calls that swapped order within a branch. As in replay, the order of two reads is ignored."""
    for (previous, other_previous), (call, other_call) in pairwise(pairs):
        is_same_branch = (
            previous.event_context.path == call.event_context.path
            and other_previous.event_context.path == other_call.event_context.path
        )
        are_reads = previous.flags & call.flags & events.READ_ONLY
        if is_same_branch and not are_reads and other_call.start_offset_ns < other_previous.start_offset_ns:
            yield call


def _get_operation_key(call: CallView) -> Hashable:
    return call.operation_info[:3], call.event_context.scope


def _get_outcome_fields(run: _DiffRun, call: CallView | None) -> dict[str, object]:
    if call is None:
        return {"outcome": "never ended"}
    result = run.numbering.normalize_field(call, RESULT)
    if call.response is not None:
        headers = iter_stable_headers(result["headers"], has_body=result["body"] != "")
        result["headers"] = _group_headers(headers)
    elif call.operation_info.resource == INBOUND:
        result = get_request_operation("").normalize_outcome(result)
    return {"outcome": call.outcome, "return": result}


def _group_headers(headers: Iterable[tuple[str, object]]) -> dict[str, object]:
    """Map each header name to its value, or to a list of values if it is repeated."""
    grouped = defaultdict(list)
    for name, value in headers:
        grouped[name].append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in grouped.items()}


def _format_arguments(call: CallView | None) -> str:
    return format_packed(call.read_payload(ARGUMENTS), 100) if call else ""
