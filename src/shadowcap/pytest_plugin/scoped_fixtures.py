"""Records and replays class-, module-, package- and session-scoped fixtures in separate journals.

Later sessions inherit a fixture's secrets, so that a token from a login fixture is redacted wherever a test
sends it. The token keeps its placeholder there, since that is what the replayed fixture returns.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from zlib import crc32

from _pytest.fixtures import FixtureDef  # public only from pytest 8.1

import shadowcap
from shadowcap._redaction.redactor import Redactor
from shadowcap.pytest_plugin.sessions import JournalRecording, JournalReplay, PluginState
from shadowcap.pytest_plugin.settings import get_fixture_journal_paths, get_node_settings

if TYPE_CHECKING:
    from _pytest.fixtures import SubRequest

_PLACEHOLDER_RANGE_SIZE = 10_000
_PLACEHOLDER_RANGE_COUNT = 99_999

FixtureMode = Literal["live", "record", "replay"]


class ScopedFixture:
    """One instance of a fixture with a wider scope than function, with setup and teardown journals."""

    def __init__(
        self, state: PluginState, definition: FixtureDef[object], request: "SubRequest", mode: FixtureMode
    ) -> None:
        self.mode = mode
        self.failure: BaseException | None = None
        self._state = state
        self._definition = definition
        self._request = request
        self._recordings: list[JournalRecording] = []
        self._redactor: Redactor | None = None
        self._teardown_session: JournalRecording | JournalReplay | None = None
        self._has_teardown_failed = False

    @cached_property
    def _paths(self) -> tuple[Path, Path]:
        return get_fixture_journal_paths(self._definition, self._request)

    @cached_property
    def _has_journal(self) -> bool:
        return any(path.exists() for path in self._paths)

    @contextmanager
    def wrap_setup(self) -> Iterator[None]:
        if self.mode == "live":
            yield
            return
        self._intercept_finalizers()
        journal_session = self._start_session(self._paths[0])
        self._redactor = journal_session.engine.redactor
        self._state.fixture_redactors.append(self._redactor)
        try:
            yield
        except BaseException:
            self._stop_session(journal_session, succeeded=False)
            raise
        self._stop_session(journal_session, succeeded=True)

    def switch_mode(self, mode: FixtureMode) -> None:
        """Tear the fixture down if the next test needs another `mode`, so that pytest sets it up again."""
        if mode == self.mode or (mode, self.mode) == ("live", "record"):
            return
        if self._has_journal or self.failure or (mode, self.mode) == ("record", "live"):
            self._definition.finish(self._request)
        elif self.mode == "replay":  # it made no calls, but its teardown may now have to undo live work
            self.mode = mode

    def save_journals(self) -> None:
        while self._recordings:
            recording = self._recordings.pop(0)
            self._save_recording(recording)
            recording.discard_journal()

    def _save_recording(self, recording: JournalRecording) -> None:
        may_replace = self._state.mode == "record" or not recording.path.exists()
        if not recording.has_replayable_events():
            if may_replace:
                recording.remove_saved_journal()
            return
        if recording.differs_from_saved():
            self._state.report_data.add_entry("changed", recording.path)
        if may_replace:
            recording.save_journal()

    def _start_session(self, path: Path) -> JournalRecording | JournalReplay:
        state, settings = self._state, get_node_settings(self._request.node)
        for used_path in self._paths:
            state.report_data.add_entry("used", used_path)
        journal_session = (
            JournalRecording(state, path, settings)
            if self.mode == "record"
            else JournalReplay(state, path, settings, self._request._pyfuncitem)
        )
        # Threads and tasks that the fixture starts, such as a server's, join each test's session later.
        journal_session.engine.root_branch.is_transient = True
        _assign_placeholder_range(journal_session.engine.redactor, path.name)
        return journal_session

    def _stop_session(self, journal_session: JournalRecording | JournalReplay, succeeded: bool) -> None:
        journal_session.stop_session()
        if isinstance(journal_session, JournalRecording):
            if succeeded:
                self._recordings.append(journal_session)
        elif succeeded or journal_session.engine.failures.first_error is not None:
            journal_session.report_result()
            self.failure = journal_session.failure or (
                journal_session.report_unreadable_journal()
                if journal_session.read_error and not journal_session.is_missing
                else None
            )

    def _intercept_finalizers(self) -> None:
        """Wrap every finalizer: pytest has no hook before a teardown, and a factory can add one any time."""
        add_finalizer = self._request.addfinalizer
        add_finalizer(self._end_teardown)
        vars(self._request)["addfinalizer"] = lambda finalizer: add_finalizer(
            partial(self._run_finalizer, finalizer)
        )

    def _run_finalizer(self, finalizer: Callable[[], object]) -> None:
        __tracebackhide__ = True
        if self.mode == "live":
            finalizer()
            return
        self._teardown_session = self._teardown_session or self._start_session(self._paths[1])
        self._state.enter_root_context()
        try:
            # The calls are shared, since the cleanup depends on which tests ran.
            with shadowcap.scope("teardown", shared=True):
                finalizer()
        except BaseException:
            self._has_teardown_failed = True
            raise

    def _end_teardown(self) -> None:
        __tracebackhide__ = True
        if self._redactor is not None:
            self._state.fixture_redactors.remove(self._redactor)
        if self._teardown_session is not None:
            self.failure = None
            self._stop_session(self._teardown_session, succeeded=not self._has_teardown_failed)
            if self.failure is not None and not self._has_teardown_failed:
                raise self.failure


def _assign_placeholder_range(redactor: Redactor, journal_name: str) -> None:
    """Give `redactor` a range of placeholder numbers for `journal_name`, so that fixtures' tokens differ."""
    first_number = (crc32(journal_name.encode()) % _PLACEHOLDER_RANGE_COUNT + 1) * _PLACEHOLDER_RANGE_SIZE + 1
    redactor.set_next_placeholder_number(first_number)
