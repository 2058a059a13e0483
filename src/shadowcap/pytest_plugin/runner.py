"""The pytest hooks that run marked tests, and the fixtures that they use, in sessions."""

from collections.abc import Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import pytest
from _pytest.fixtures import FixtureDef  # public only from pytest 8.1

from shadowcap._runtime.context import suppress_recording
from shadowcap.pytest_plugin.item_session import ItemSession
from shadowcap.pytest_plugin.scoped_fixtures import FixtureMode, ScopedFixture
from shadowcap.pytest_plugin.sessions import PluginState
from shadowcap.pytest_plugin.settings import is_marked

if TYPE_CHECKING:
    from _pytest.fixtures import SubRequest

_T = TypeVar("_T")
HookWrapper = Generator[None, _T, _T]


class RunnerPlugin:
    """Starts and stops the sessions of marked tests and of wider-scoped fixtures."""

    def __init__(self, session: pytest.Session) -> None:
        self.item_session: ItemSession | None = None
        self._state = PluginState(session.config)
        self._active_fixtures: dict[FixtureDef[object], ScopedFixture] = {}
        self._fixtures_to_save: list[ScopedFixture] = []
        marked_items = filter(is_marked, session.items if self._state.mode != "replay" else ())
        self._definitions_to_record = {
            definition for item in marked_items for definition in _list_fixture_definitions(item)
        }

    @pytest.hookimpl(specname="pytest_runtest_setup")
    def pytest_begin_test(self, item: pytest.Item) -> None:
        """Prepare the session of `item`. Runs after pytest applies skip marks, before any fixture setup."""
        self.item_session = ItemSession(self._state, item) if is_marked(item) else None
        for definition in _list_fixture_definitions(item):
            if definition in self._active_fixtures:
                self._active_fixtures[definition].switch_mode(self._fixture_mode)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> HookWrapper[object]:
        __tracebackhide__ = True
        return (yield from self._prefer_replay_failure())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: FixtureDef[object], request: "SubRequest"
    ) -> HookWrapper[object]:
        __tracebackhide__ = True
        if request.scope == "function":
            if self.item_session is not None:
                self.item_session.ensure_started()
            with self._state.track_fixture_setup():
                return (yield)
        # Recording does not affect an unmarked test, and avoids a second setup for the marked ones.
        mode = (
            "record"
            if self.item_session is None and fixturedef in self._definitions_to_record
            else self._fixture_mode
        )
        fixture = self._active_fixtures[fixturedef] = ScopedFixture(self._state, fixturedef, request, mode)
        request.addfinalizer(partial(self._active_fixtures.pop, fixturedef))
        vars(fixturedef)["execute"] = partial(self._execute_fixture, fixturedef)
        with self._state.track_fixture_setup(), fixture.wrap_setup():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> HookWrapper[object]:
        __tracebackhide__ = _has_traceback
        if self.item_session is None:
            return (yield)
        self.item_session.ensure_started()
        result = yield from self._prefer_replay_failure()
        if failure := self._get_failure() or self.item_session.finish_body():
            raise failure
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> HookWrapper[pytest.TestReport]:
        report = yield
        if self.item_session is not None:
            self.item_session.process_report(report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> HookWrapper[object]:
        __tracebackhide__ = True
        fixtures, is_teardown_clean = list(self._iter_used_fixtures()), False
        try:
            result = yield
            is_teardown_clean = True
            return result
        finally:
            if nextitem is None or not is_marked(nextitem):
                self._state.release_hooks()
            self._finalize_journals(fixtures, is_teardown_clean)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self) -> HookWrapper[object]:
        try:
            return (yield)
        finally:
            self._state.release_hooks()

    def _execute_fixture(self, definition: FixtureDef[object], request: "SubRequest") -> object:
        """Wrap `FixtureDef.execute`, since pytest has no hook for a cached value in `getfixturevalue()`."""
        __tracebackhide__ = True
        if definition in self._active_fixtures:
            with suppress_recording(None):  # a live fixture's teardown is not part of the running test
                self._active_fixtures[definition].switch_mode(self._fixture_mode)
        return type(definition).execute(definition, request)

    @property
    def _fixture_mode(self) -> FixtureMode:
        return (
            "live" if self.item_session is None else "record" if self.item_session.is_recording else "replay"
        )

    def _finalize_journals(self, fixtures: list[ScopedFixture], is_teardown_clean: bool) -> None:
        """Save the journals of the finished test, and of the fixtures that a passing test has used."""
        item_session, self.item_session = self.item_session, None
        if item_session is not None:
            passed = item_session.has_passed and is_teardown_clean
            item_session.finalize_journal(passed)
            if passed and item_session.is_recording:
                self._fixtures_to_save += [
                    fixture for fixture in fixtures if fixture not in self._fixtures_to_save
                ]
        for fixture in self._fixtures_to_save:
            fixture.save_journals()
        self._fixtures_to_save = [
            fixture for fixture in self._fixtures_to_save if fixture in self._active_fixtures.values()
        ]

    def _prefer_replay_failure(self) -> HookWrapper[object]:
        """Replace any exception of the wrapped hook, including a skip, with the replay failure, if any."""
        __tracebackhide__ = _has_traceback
        try:
            return (yield)
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as error:
            failure = self._get_failure()
            if failure is None or failure is error:
                raise
            raise failure from None

    def _get_failure(self) -> BaseException | None:
        if self.item_session is None:
            return None
        failures = (fixture.failure for fixture in self._iter_used_fixtures())
        return next(filter(None, failures), None) or self.item_session.failure

    def _iter_used_fixtures(self) -> Iterator[ScopedFixture]:
        if self.item_session is not None:
            definitions = _list_fixture_definitions(self.item_session.item)
            yield from (
                self._active_fixtures[definition]
                for definition in definitions
                if definition in self._active_fixtures
            )


def _has_traceback(exception_info: pytest.ExceptionInfo[BaseException] | None) -> bool:
    """Return whether to hide a frame. pytest complains if all are hidden, even with `pytrace=False`."""
    return exception_info is None or getattr(exception_info.value, "pytrace", True)


def _list_fixture_definitions(item: pytest.Item) -> list[FixtureDef[object]]:
    """Return the fixtures that `item` depends on, including those that it has requested dynamically."""
    request = getattr(item, "_request", None)
    if not request:
        return []
    definitions = list(request._fixture_defs.values())
    for name, override_chain in request._arg2fixturedefs.items():
        for definition in reversed(override_chain or ()):  # pytest 7 lists `request` with None
            definitions.append(definition)
            if name not in definition.argnames:  # it does not use the fixture that it overrides
                break
    return list(dict.fromkeys(definitions))
