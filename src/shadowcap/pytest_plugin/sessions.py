"""The recording and replay sessions of a pytest process, and the state that they share."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from io import BytesIO
from itertools import count
from pathlib import Path
from shutil import copyfileobj
from tempfile import NamedTemporaryFile, TemporaryDirectory
from time import time_ns
from types import ModuleType
from typing import BinaryIO

import pytest

import shadowcap
from shadowcap._instrumentation.import_hook import create_import_hook
from shadowcap._journal.format import events
from shadowcap._redaction.redactor import Redactor
from shadowcap._replay.replayer import Replayer
from shadowcap._runtime.context import (
    CallContext,
    active_engines,
    current_context,
    get_context,
    suppress_recording,
)
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.patching import Hook, HookHandle, patch
from shadowcap._session.base import Session
from shadowcap._tools.completeness import is_file_effect
from shadowcap.pytest_plugin.report import REPORT_DATA_KEY
from shadowcap.pytest_plugin.settings import (
    PluginSettings,
    build_record_options,
    build_replay_options,
    format_path,
    format_record_command,
)

_NANOSECONDS_PER_DAY = 86_400 * 10**9


class PluginState:
    """The hooks, temporary directory and report data that all sessions of one pytest process share.

    Only one session is active at a time, so that a server's threads join the right one.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.mode: str = config.getoption("shadowcap")
        self.report_data = config.stash[REPORT_DATA_KEY]
        self.fixture_redactors: list[Redactor] = []
        self._engines: list[Engine] = []
        self._patch_handles: dict[Hook, HookHandle] = {}
        self._journal_numbers = count()
        self._fixture_setup_depth = 0

    def start_session(self, session: Session) -> Engine:
        """Start `session` and return its engine. The current session is suspended until it stops."""
        session.is_independent = True
        engine = session.start()._engine
        assert engine is not None
        if self._engines:  # a wider-scoped fixture is set up during a test
            active_engines.remove(self._engines[-1])
        self._engines.append(engine)
        for redactor in self.fixture_redactors:
            engine.redactor.inherit_secrets(redactor)
        engine.is_sleep_live = self._is_sleep_live
        self._retain_hooks(session)
        return engine

    def stop_session(self, session: Session) -> None:
        self._engines.pop()
        try:
            session.stop()
        finally:
            # pytest-asyncio copies contextvars in both directions, which can leave a stale context here.
            current_context.set(None)
            if self._engines:
                active_engines.append(self._engines[-1])
                self.enter_root_context()

    def enter_root_context(self) -> CallContext:
        """Make the root branch of the active session current, and return its context."""
        engine = self._engines[-1]
        return CallContext(engine, engine.root_branch).install()

    @contextmanager
    def track_fixture_setup(self) -> Iterator[None]:
        self._fixture_setup_depth += 1
        try:
            yield
        finally:
            self._fixture_setup_depth -= 1

    def release_hooks(self) -> None:
        while self._patch_handles:
            self._patch_handles.popitem()[1].release()

    def create_temporary_path(self) -> Path:
        return self._temporary_directory / f"{next(self._journal_numbers)}.scap"

    def _is_sleep_live(self, context: CallContext) -> bool:
        """Return whether a sleep in `context` really waits, and is not recorded.

        A fixture sleeps while its server starts, and a test while its subprocess or database works. The
        number of such sleeps varies, so they cannot be part of the recorded order.
        """
        return context.branch is context.engine.root_branch and (
            context.engine.has_live_io or self._fixture_setup_depth > 0
        )

    def _retain_hooks(self, session: Session) -> None:
        """Keep the hooks installed between marked tests, which is faster than reinstalling them."""
        for hook in (_get_anyio_hook(), session.hook_group):
            if hook not in self._patch_handles:
                self._patch_handles[hook] = hook.acquire()

    @cached_property
    def _temporary_directory(self) -> Path:
        directory = TemporaryDirectory(prefix="shadowcap-")
        self.config.add_cleanup(directory.cleanup)
        return Path(directory.name)


class JournalRecording:
    """Records into a temporary file, which replaces the journal at `path` only after a test has passed."""

    failure = None  # only a replay can fail to match

    def __init__(self, state: PluginState, path: Path, settings: PluginSettings) -> None:
        self.path = path
        self._state = state
        self._writes_stable_text: bool = settings["stable_text"]
        self._text_path = Path(f"{path}.txt")
        self._temporary_path = state.create_temporary_path()
        self.session = shadowcap.record(self._temporary_path, **build_record_options(settings))
        self.engine = state.start_session(self.session)

    def stop_session(self) -> None:
        self._state.stop_session(self.session)

    def has_replayable_events(self) -> bool:
        """Return whether the recording has calls, or only clock and random reads without any live I/O."""
        batches = shadowcap.open_journal(self._temporary_path).iter_event_batches()
        kinds = {event[events.KIND] for batch in batches for event in batch if not is_file_effect(event)}
        return bool(kinds & {events.CALL, events.ENTRY}) or kinds == {events.ENTROPY}

    def differs_from_saved(self) -> bool:
        """Return whether the recording's stable dump differs from that of the existing journal."""
        try:
            return _dump_stable_text(self.path) != _dump_stable_text(self._temporary_path)
        except shadowcap.JournalError:  # no readable journal exists that tests could depend on
            return False

    def save_journal(self) -> None:
        if problems := shadowcap.open_journal(self._temporary_path).problems:
            raise shadowcap.IncompleteCapture(f"{self.path} was not saved: {'; '.join(problems)}")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._temporary_path.open("rb") as source:
            _replace_atomically(self.path, source)
        if self._writes_stable_text or self._text_path.exists():
            _replace_atomically(self._text_path, BytesIO(_dump_stable_text(self._temporary_path)))
        self._state.report_data.add_entry("recorded", self.path)

    def remove_saved_journal(self) -> None:
        self.path.unlink(missing_ok=True)
        self._text_path.unlink(missing_ok=True)

    def discard_journal(self) -> None:
        self._temporary_path.unlink(missing_ok=True)


def _dump_stable_text(journal_path: Path) -> bytes:
    from shadowcap._tools.stable_dump import format_stable_dump  # only recording needs it

    lines = format_stable_dump(shadowcap.open_journal(journal_path))
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")


def _replace_atomically(path: Path, source: BinaryIO) -> None:
    """Replace `path` with `source`, so that readers and other xdist workers never see a partial file."""
    with NamedTemporaryFile(dir=path.parent, prefix=".", suffix=".tmp", delete=False) as temporary_file:
        try:
            copyfileobj(source, temporary_file)
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
            os.replace(temporary_file.name, path)
        except BaseException:
            os.unlink(temporary_file.name)
            raise


class JournalReplay:
    """Replays the journal at `path`, and converts its failures for pytest.

    If the journal cannot be read, it replays an empty one, so that no call is live and the test can skip.
    """

    def __init__(self, state: PluginState, path: Path, settings: PluginSettings, item: pytest.Item) -> None:
        self.path = path
        self.read_error: str | None = None
        self.is_missing = False
        self._state = state
        self._settings = settings
        self._record_command = format_record_command(item)
        self._stop_error: shadowcap.ShadowcapError | None = None
        try:
            self._start_session(path)
        except shadowcap.JournalError as error:
            self.is_missing = not path.exists()
            self.read_error = (
                f"{format_path(state.config, path)} is missing" if self.is_missing else str(error)
            )
            self._start_session(self._create_empty_journal())

    @property
    def failure(self) -> BaseException | None:
        """The first replay failure so far, even if the program caught it."""
        error = self.engine.failures.first_error or self._stop_error
        if error is None or (self.is_missing and isinstance(error, shadowcap.LiveCallBlocked)):
            return error
        if self.read_error:
            return self.report_unreadable_journal()
        return (
            error
            if error.__traceback__ and error is self.engine.failures.first_error
            else _convert_to_pytest_failure(error)
        )

    def report_unreadable_journal(self) -> BaseException:
        """Add the unreadable journal to the report, and return the exception that fails the test."""
        self._state.report_data.add_entry(
            "missing" if self.is_missing else "stale", self.path, "it cannot be read"
        )
        return pytest.fail.Exception(
            f"shadowcap: {self.read_error}\n  To record it: {self._record_command}", pytrace=False
        )

    def stop_session(self) -> None:
        try:
            self._state.stop_session(self.session)
        except shadowcap.ShadowcapError as error:
            self._stop_error = error

    def report_result(self) -> None:
        """Add the replay's fidelity to the report, and list the journal if it is stale."""
        if self.read_error:
            return
        report_data, error = self._state.report_data, self.engine.failures.first_error or self._stop_error
        if not isinstance(error, shadowcap.JournalError):
            report_data.add_fidelity(self.path, self.session.fidelity)
        if error is not None and not isinstance(error, shadowcap.LiveCallBlocked):
            report_data.add_entry("stale", self.path, str(error).partition("\n")[0])
        elif "max_age_days" in self._settings:
            age_days = (time_ns() - self.engine.event_index.get_start_time_ns()) / _NANOSECONDS_PER_DAY
            if age_days > self._settings["max_age_days"]:
                report_data.add_entry("stale", self.path, f"recorded {age_days:.0f} days ago")

    def _start_session(self, path: Path) -> None:
        self.session = shadowcap.replay(
            path, record_again=self._record_command, **build_replay_options(self._settings)
        )
        engine = self._state.start_session(self.session)
        assert isinstance(engine, Replayer)
        engine.messages.path = format_path(self._state.config, self.path)
        engine.messages.setting_template = "@pytest.mark.shadowcap({})"
        engine.messages.session_variable = "shadowcap_session"
        self.engine = engine

    def _create_empty_journal(self) -> Path:
        # Not cached, since a replay's clock starts at its journal's start time.
        path = self._state.create_temporary_path()
        with suppress_recording(None):
            shadowcap.record(path, **build_record_options(self._settings)).start().stop()
        return path


def _convert_to_pytest_failure(error: BaseException) -> BaseException:
    """Return `error` as a failure without a traceback, for an error that test code did not raise."""
    text = "\n".join([f"shadowcap.{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    return pytest.fail.Exception(text, pytrace=False)


@cache
def _get_anyio_hook() -> Hook:
    """Return the hook that runs anyio's tests and fixtures on their caller's branch.

    anyio runs them all in one long-lived task, which otherwise keeps the context of the first one.
    """
    return create_import_hook("anyio._backends._asyncio", _patch_anyio_runner)


def _patch_anyio_runner(backend: ModuleType) -> list[Hook]:
    if not hasattr(backend.TestRunner, "_call_in_runner_task"):
        return []  # anyio 3 starts a task for each call, from the caller's context
    return [patch(backend.TestRunner, "_call_in_runner_task", _propagate_caller_context)]


def _propagate_caller_context(original: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
    async def call_in_runner_task(
        runner: object, function: Callable[..., Awaitable[object]], /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        context = get_context()
        if context is None:
            return await original(runner, function, *args, **kwargs)

        async def run_in_caller_context() -> object:
            __tracebackhide__ = True
            CallContext(context.engine, context.branch, context.scope_stack).install()
            try:
                return await function(*args, **kwargs)
            finally:
                current_context.set(None)

        with suppress_recording(None):  # the runner's task is not a branch of the test
            return await original(runner, run_in_caller_context)

    return call_in_runner_task
