"""Assigns each live branch to a recorded branch, so that equal calls get their own branch's results.

An assignment starts from the branch's name, which consists of its spawn path and argument hashes. The
branch's calls then confirm or correct it. docs/architecture.md lists the states and invariants.
"""

import re
from collections.abc import Callable
from itertools import islice

from shadowcap._replay.event_index import EventIndex
from shadowcap._replay.state import (
    RECORDED_BRANCH,
    SEQUENCE_NUMBER,
    USED,
    BranchState,
    CallGroup,
    RecordedBranch,
    ReplayEvent,
    SiblingGroup,
    get_first_unused,
)
from shadowcap._runtime.branches import Branch

_PATH_SUFFIX_PATTERN = re.compile(r"#\d+|~\w+")


class AmbiguousBranchError(Exception):
    """Recorded results conflict, and nothing identifies the live branch. The message gives the reason."""


class BranchMatcher:
    """Creates the `BranchState` of each live branch, and chooses among equal calls of several branches."""

    def __init__(
        self,
        event_index: EventIndex,
        on_reassignment: Callable[[], None],
        on_moved_call: Callable[[ReplayEvent], None],
    ) -> None:
        self._event_index = event_index
        self._on_reassignment = on_reassignment
        self._on_moved_call = on_moved_call
        self._sibling_groups: dict[tuple[int, str], SiblingGroup] | None = None

    def assign_main_branch(self, branch: Branch[BranchState]) -> BranchState:
        """Return the confirmed state of a run's first branch."""
        branch_state = BranchState(branch)
        recorded_branch = self._event_index.get_main_branch(branch.run.number)
        recorded_branch.is_started = True
        branch_state.confirm_assignment(recorded_branch)
        return branch_state

    def assign_spawned_branch(self, branch: Branch[BranchState]) -> BranchState:
        """Return the state of a new child branch, assigned by name if its recorded branch is available."""
        sibling_group = self._get_sibling_groups().setdefault(
            (branch.run.number, _PATH_SUFFIX_PATTERN.sub("", branch.path)), SiblingGroup()
        )
        branch_state = BranchState(branch, sibling_group)
        sibling_group.branch_states.append(branch_state)
        recorded_branch = sibling_group.find_by_name(branch_state)
        if recorded_branch is not None and (
            recorded_branch.branch_state is None
            or (recorded_branch.branch_state.is_matched_by_order and not branch_state.is_matched_by_order)
        ):
            branch_state.recorded_branch = branch_state.clock_branch = recorded_branch
            branch_state.is_matched_by_name, recorded_branch.branch_state = True, branch_state
        return branch_state

    def find_unreliable_assignments(self) -> list[BranchState]:
        """Return the branches that received a conflicting result by a name that is no longer reliable."""
        sibling_groups = (self._sibling_groups or {}).values()
        return [
            branch_state
            for sibling_group in sibling_groups
            for branch_state in sibling_group.tentative_branches
            if not branch_state.is_name_reliable
        ]

    def find_positional_assignments(self) -> list[BranchState]:
        """Return the branches that received a conflicting result by their spawn index alone."""
        sibling_groups = (self._sibling_groups or {}).values()
        return [
            branch_state
            for sibling_group in sibling_groups
            for branch_state in sibling_group.tentative_branches
            if sibling_group.has_equal_sibling(branch_state)
        ]

    def choose_event(self, branch_state: BranchState, group: CallGroup) -> ReplayEvent | None:
        """Return the branch's next unused call in `group`, or None, and update its assignment.

        Raises:
            AmbiguousBranchError: The results in `group` conflict, and the branch cannot be identified.
        """
        assigned = branch_state.recorded_branch, branch_state.clock_branch
        own_branch = next((branch for branch in assigned if branch in group.by_branch), None)
        if own_branch is not None and not branch_state.is_confirmed:
            is_taken_by_another = own_branch.is_started and not branch_state.tentative_calls
            if is_taken_by_another or (group.has_conflicting_results and not branch_state.is_name_reliable):
                own_branch = None
        recorded_branch = own_branch or self._find_recorded_branch(branch_state, group)
        event = None if recorded_branch is None else get_first_unused(group.by_branch[recorded_branch])
        if event is None or recorded_branch is None:
            return None
        if recorded_branch is not branch_state.recorded_branch:
            self._reassign_branch(
                branch_state, recorded_branch, event, is_own_branch=recorded_branch is own_branch
            )
        recorded_branch.is_started = True
        if (
            branch_state.is_confirmed
            or len(group.by_branch) == 1
            or (group.has_conflicting_results and own_branch is None)
        ):
            branch_state.confirm_assignment(recorded_branch)
        else:
            branch_state.tentative_calls.append((group, event))
            if group.has_conflicting_results:
                branch_state.sibling_group.tentative_branches.add(branch_state)
                recorded_branch.owner = branch_state
        return event

    def _find_recorded_branch(self, branch_state: BranchState, group: CallGroup) -> RecordedBranch | None:
        """Choose a branch of `group` for a live branch whose own assignment does not apply."""
        if not group.has_conflicting_results:
            while group.unstarted_branches and group.unstarted_branches[0].is_started:
                group.unstarted_branches.popleft()
            if (
                group.unstarted_branches
                and not branch_state.is_confirmed
                and get_first_unused(group.by_branch[group.unstarted_branches[0]])
            ):
                return group.unstarted_branches[0]
            event = get_first_unused(group.unused_events)
            return None if event is None else event[RECORDED_BRANCH]
        compatible_branches = (
            recorded_branch
            for recorded_branch, events in group.by_branch.items()
            if get_first_unused(events)
            and (branch_state.is_confirmed or recorded_branch.owner in (None, branch_state))
            and all(recorded_branch in earlier.by_branch for earlier, _ in branch_state.tentative_calls)
        )
        candidates = list(islice(compatible_branches, 2))
        if len(candidates) > 1:
            reason = (
                "its siblings are not the ones that were recorded"
                if branch_state.is_matched_by_name
                else "no recorded branch has its name"
            )
            raise AmbiguousBranchError(
                f"{len(group.by_branch)} branches made this call and got different results, and {reason}"
            )
        return candidates[0] if candidates else None

    def _reassign_branch(
        self,
        branch_state: BranchState,
        recorded_branch: RecordedBranch,
        event: ReplayEvent,
        is_own_branch: bool,
    ) -> None:
        """Assign `branch_state` to `recorded_branch`, because its call matched `event` of that branch."""
        if branch_state in branch_state.sibling_group.tentative_branches:
            raise AmbiguousBranchError(
                "an earlier result was chosen by this branch's name, and this call contradicts that name"
            )
        if recorded_branch.is_started and not is_own_branch:
            recorded_branch.is_mixed = True
            if branch_state.recorded_branch is not None:
                branch_state.recorded_branch.is_mixed = True
            self._on_moved_call(event)
        elif branch_state.is_confirmed and not is_own_branch:
            self._on_moved_call(event)
        if not branch_state.is_confirmed:
            self._transfer_tentative_calls(branch_state, recorded_branch)
            branch_state.clock_branch = recorded_branch
            if branch_state.is_matched_by_name:
                branch_state.sibling_group.has_reassignment, branch_state.is_matched_by_name = True, False
                self._on_reassignment()
        branch_state.recorded_branch = recorded_branch
        recorded_branch.branch_state = branch_state

    @staticmethod
    def _transfer_tentative_calls(branch_state: BranchState, recorded_branch: RecordedBranch) -> None:
        """Exchange each tentative call for the equal call of `recorded_branch`, which has the same result."""
        for group, used_event in reversed(branch_state.tentative_calls):
            equivalent_event = (
                get_first_unused(group.by_branch[recorded_branch])
                if recorded_branch in group.by_branch
                else None
            )
            if equivalent_event is not None:
                old_branch = used_event[RECORDED_BRANCH]
                equivalent_event[USED], used_event[USED] = True, False
                equivalent_event[SEQUENCE_NUMBER], used_event[SEQUENCE_NUMBER] = (
                    used_event[SEQUENCE_NUMBER],
                    equivalent_event[SEQUENCE_NUMBER],
                )
                old_branch.is_started, old_branch.is_mixed, recorded_branch.is_mixed = False, True, True
                for events in (
                    old_branch.calls,
                    old_branch.writes,
                    group.by_branch[old_branch],
                    group.unused_events,
                ):
                    events.appendleft(used_event)

    def _get_sibling_groups(self) -> dict[tuple[int, str], SiblingGroup]:
        if self._sibling_groups is None:
            self._event_index.load_all()
            self._sibling_groups = {}
            for recorded_branch in self._event_index.recorded_branches.values():
                key = (
                    recorded_branch.run_number,
                    _PATH_SUFFIX_PATTERN.sub("", recorded_branch.event_context.path),
                )
                self._sibling_groups.setdefault(key, SiblingGroup()).recorded_branches.append(recorded_branch)
            for sibling_group in self._sibling_groups.values():
                sibling_group.build_index()
        return self._sibling_groups
