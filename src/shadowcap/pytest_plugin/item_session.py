"""The session of one marked test, whose journal includes its function-scoped fixtures.

The journal has a marker at the end of the test body, so that on replay unused calls fail the test itself,
before its teardown runs.
"""

import pytest

from shadowcap._codec.encoder import encode
from shadowcap._errors import UnusedCalls
from shadowcap._journal.format.events import START, OperationInfo
from shadowcap._replay.event_index import EventIndex
from shadowcap._replay.final_checks import get_definite_errors
from shadowcap._replay.replayer import Replayer
from shadowcap._replay.state import RECORDED_BRANCH, ReplayEvent
from shadowcap._runtime.context import CallContext
from shadowcap.pytest_plugin.sessions import JournalRecording, JournalReplay, PluginState
from shadowcap.pytest_plugin.settings import get_node_settings, get_test_journal_path

_MARKER_SOURCE, _MARKER_CALLER = "pytest", "end of test"
_MARKER_KEY = OperationInfo("entropy", _MARKER_SOURCE).pack(), encode(_MARKER_CALLER)[0]


class ItemSession:
    """Records or replays the journal of one marked test `item`."""

    def __init__(self, state: PluginState, item: pytest.Item) -> None:
        self.item = item
        self._state = state
        self._settings = get_node_settings(item)
        self._path = get_test_journal_path(item)
        self.is_recording = state.mode == "record" or (state.mode == "once" and not self._path.exists())
        self._journal_session: JournalRecording | JournalReplay | None = None
        self._has_body_passed = False
        self._has_failed = False

    @property
    def has_passed(self) -> bool:
        return self._has_body_passed and not self._has_failed

    @property
    def failure(self) -> BaseException | None:
        return None if self._journal_session is None else self._journal_session.failure

    def ensure_started(self) -> JournalRecording | JournalReplay:
        """Start the session if necessary. It lies between the setup and teardown of wider-scoped fixtures."""
        if self._journal_session is None:
            if self.is_recording:
                self._journal_session = JournalRecording(self._state, self._path, self._settings)
            else:
                self._journal_session = JournalReplay(self._state, self._path, self._settings, self.item)
            self.item.addfinalizer(self._stop_session)
        return self._journal_session

    def finish_body(self) -> BaseException | None:
        """Mark or check the end of a test body that passed, and return the replay failure, if any."""
        journal_session = self.ensure_started()
        if isinstance(journal_session, JournalRecording):
            mark_end_of_test(self._state.enter_root_context())
            return None
        if journal_session.failure is None:
            check_end_of_test(journal_session.engine)
        return journal_session.failure or (
            journal_session.report_unreadable_journal() if journal_session.read_error else None
        )

    def process_report(self, report: pytest.TestReport) -> None:
        """Update the test's status from `report`. Subtests also report, before the test itself."""
        self._has_failed |= report.failed or (report.skipped and hasattr(report, "wasxfail"))
        if report.when == "call":
            self._has_body_passed = report.passed

    def finalize_journal(self, passed: bool) -> None:
        """Save a recorded journal if the test `passed`, and discard the temporary file."""
        if passed:
            self._state.report_data.add_entry("passed", self._path)
        if isinstance(self._journal_session, JournalRecording):
            try:
                if passed:
                    self._journal_session.save_journal()
                else:
                    self._state.report_data.add_entry("not saved", self._path)
            finally:
                self._journal_session.discard_journal()

    def _stop_session(self) -> None:
        journal_session = self.ensure_started()
        if isinstance(journal_session, JournalRecording):
            journal_session.stop_session()
            return
        pop_end_marker(journal_session.engine)
        journal_session.stop_session()
        has_mismatch = journal_session.engine.failures.first_error is not None
        # Unused calls are expected after a test has failed or was skipped, so they are not reported.
        if self.has_passed or has_mismatch:
            journal_session.report_result()
        if (self.has_passed or (has_mismatch and not self._has_failed)) and (
            failure := journal_session.failure
        ):
            raise failure


def mark_end_of_test(context: CallContext) -> None:
    """Record the end marker. Like a clock read, it has a timestamp and is excluded from call matching."""
    context.engine.read_source(context, _MARKER_SOURCE, _MARKER_CALLER, lambda: True)


def pop_end_marker(engine: Replayer) -> ReplayEvent | None:
    """Remove and return the end marker. Return None for a journal that the plugin did not record."""
    with engine.scheduler.lock:
        engine.event_index.load_all()
        markers = engine.event_index.get_main_branch(0).entropy_reads.pop(_MARKER_KEY, None)
        engine.event_index.unused_read_count -= len(markers or ())
    return markers[0] if markers else None


def check_end_of_test(engine: Replayer) -> None:
    """Add the failures that no call during teardown could resolve to `engine.failures`."""
    marker = pop_end_marker(engine)
    with engine.scheduler.lock:
        overdue = _find_overdue_calls(engine.event_index, marker[START]) if marker else []
        if overdue:
            engine.failures.add_failure(UnusedCalls(engine.messages.describe_unused_calls(overdue)))
        elif engine.failures.recording_problems:
            engine.failures.add_failure(engine.failures.create_incomplete_error())
        elif errors := get_definite_errors(engine):
            engine.failures.add_failure(errors[0])


def _find_overdue_calls(event_index: EventIndex, end_time: int) -> list[ReplayEvent]:
    """Return the unused calls recorded before `end_time` that no live branch can still make."""
    main_branch = event_index.get_main_branch(0)
    other_states = (
        recorded_branch.branch_state
        for recorded_branch in event_index.recorded_branches.values()
        if recorded_branch is not main_branch
    )
    have_others_ended = all(branch_state is None or branch_state.has_ended for branch_state in other_states)
    return [
        event
        for event in event_index.get_unused_calls()
        if event[START] < end_time
        and (
            event[RECORDED_BRANCH] is main_branch
            or (have_others_ended and event[RECORDED_BRANCH].event_context.has_spawn_order)
        )
    ]
