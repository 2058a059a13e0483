"""`dump --stable`: text that is identical for any two recordings of the same behavior.

Calls are grouped by run and branch, so that their completion order does not affect the output.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final

from shadowcap._codec.formatting import escape_unprintable
from shadowcap._journal.format import events
from shadowcap._journal.format.events import RESULT, TARGET
from shadowcap._journal.format.record_decoder import unpack_scalar
from shadowcap._journal.read.validation import validate_journal
from shadowcap._journal.reader import Journal
from shadowcap._tools.call_view import CallView, iter_event_views
from shadowcap._tools.completeness import is_file_effect
from shadowcap._tools.normalize_ids import BlockRenderer, TextBlock, find_reference_ids
from shadowcap._tools.stable_dump.event_formatter import EventFormatter

_SPAWN_SUFFIX: Final = re.compile(r"#[0-9]+|(?<=~)[0-9a-f]{8}")
_MAIN_BRANCH: Final = "main"
_MAX_RUN_DEPTH: Final = 50  # more deeply nested runs are listed at the top level, to bound the recursion

_CallsByBranch = dict[int, list[CallView]]  # for the branches that share a name


def format_stable_dump(journal: Journal) -> Iterator[str]:
    """Yield printable lines without line endings. Raises JournalError if a recorded value is unreadable."""
    if source := journal.artifacts.get("source"):
        yield f"source: {escape_unprintable(source)}"
    root_block = _EventTreeBuilder(iter_event_views(journal)).build_tree()
    yield from BlockRenderer(root_block).render_lines()
    for problem in _list_problems(journal):
        yield f"incomplete: {escape_unprintable(problem)}"


def _list_problems(journal: Journal) -> list[str]:
    report = validate_journal(journal)
    run_problems = {problem for problems in report.run_problems.values() for problem in problems}
    return sorted({*journal.problems, *report.problems, *run_problems})


class _EventTreeBuilder:
    """Arranges the events of one session as text blocks, nested by run and branch."""

    def __init__(self, views: Iterable[CallView]) -> None:
        self._formatter = EventFormatter()
        # By run number and branch name. A run is removed when its block is built.
        self._runs: dict[int, dict[str, _CallsByBranch]] = defaultdict(lambda: defaultdict(dict))
        self._run_starts: dict[int, CallView] = {}
        self._run_ends: dict[int, CallView] = {}
        self._shared_calls: list[CallView] = []
        self._unrecorded_io: list[CallView] = []
        for view in views:
            self._formatter.index_event(view)
            self._add_event(view)

    def build_tree(self) -> TextBlock:
        sections = self._build_branch_blocks(run_number=0, depth=0)
        top_level_runs = []
        while self._runs:
            run_number = next(iter(self._runs))
            top_level_runs.append(self._build_run_block(self._run_starts.get(run_number), run_number, 0))
        sections += _build_unordered_section([], top_level_runs)
        shared_calls = _build_distinct_blocks(map(self._formatter.format_call, self._shared_calls))
        sections += _build_unordered_section(["shared:"], shared_calls)
        unrecorded_io = _build_distinct_blocks(map(self._formatter.format_unrecorded_io, self._unrecorded_io))
        sections += _build_unordered_section([], unrecorded_io)
        return TextBlock([], sections)

    def _add_event(self, view: CallView) -> None:
        branch_name = _SPAWN_SUFFIX.sub("", view.event_context.path)
        branch = 0 if branch_name == _MAIN_BRANCH else view.event_context.branch
        # An event of any kind registers its run and its branch.
        calls = self._runs[view.run_number][branch_name].setdefault(branch, [])
        if view.kind == events.CALL and view.is_shared:
            self._shared_calls.append(view)
        elif view.kind in (events.CALL, events.ENTRY):
            calls.append(view)
        elif view.kind == events.RUN_START:
            self._run_starts[view.run_number] = view
        elif view.kind == events.RUN_END:
            self._run_ends[view.run_number] = view
        elif view.kind == events.UNRECORDED_IO and not is_file_effect(view.event):
            self._unrecorded_io.append(view)

    def _build_run_block(self, start: CallView | None, run_number: int, depth: int) -> TextBlock:
        end = self._run_ends.get(run_number)
        outcome_block = TextBlock(self._formatter.format_outcome(end) if end else ["never ended"])
        heading = self._formatter.format_run(start) if start else ["run"]
        return TextBlock(heading, [*self._build_branch_blocks(run_number, depth), outcome_block])

    def _build_branch_blocks(self, run_number: int, depth: int) -> list[TextBlock]:
        branches = self._runs.pop(run_number, {})
        blocks = [self._build_call_block(call, depth) for call in branches.pop(_MAIN_BRANCH, {}).get(0, [])]
        for name, siblings in sorted(branches.items()):
            heading = f"branch {escape_unprintable(name.removeprefix('main/'))}"
            first_calls, *other_siblings = siblings.values()
            if other_siblings:
                groups = [
                    group for calls in siblings.values() for group in self._group_by_handle(calls, depth)
                ]
                blocks += _build_unordered_section([f"{heading}, several at once:"], groups)
            elif first_calls:
                children = [self._build_call_block(call, depth) for call in first_calls]
                blocks.append(TextBlock([f"{heading}:"], children))
        return blocks

    def _group_by_handle(self, calls: list[CallView], depth: int) -> list[TextBlock]:
        """Group each call with the later calls on the handles that it returned.

        A race determines which worker takes which job, so no other order among `calls` is stable.
        """
        groups: list[TextBlock] = []
        groups_by_handle: dict[int, TextBlock] = {}
        for call in calls:
            target_ids = find_reference_ids(call, TARGET, "handle")
            group = next(filter(None, map(groups_by_handle.get, target_ids)), None)
            if group is None:
                groups.append(group := TextBlock([]))
            group.children.append(self._build_call_block(call, depth))
            for handle_id in find_reference_ids(call, RESULT, "handle"):
                groups_by_handle.setdefault(handle_id, group)
        return groups

    def _build_call_block(self, call: CallView, depth: int) -> TextBlock:
        """Return the block for a CALL event, or for an ENTRY event and the run that it started."""
        if call.kind == events.CALL:
            return TextBlock(self._formatter.format_call(call))
        run_number = unpack_scalar(call.event[RESULT], int)
        if run_number in self._runs and depth < _MAX_RUN_DEPTH:
            return self._build_run_block(call, run_number, depth + 1)
        return TextBlock(self._formatter.format_run(call))


def _build_unordered_section(heading: list[str], blocks: list[TextBlock]) -> list[TextBlock]:
    return [TextBlock(heading, blocks, is_ordered=False)] if blocks else []


def _build_distinct_blocks(entries: Iterable[list[str]]) -> list[TextBlock]:
    """Deduplicate `entries`. Shared calls repeat with timing, and unrecorded I/O is reported per branch."""
    return [TextBlock(list(lines)) for lines in dict.fromkeys(map(tuple, entries))]
