"""Replays one recorded run inside a test. The tests that `shadowcap extract` generates import this module."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self, Unpack

import attrs

from shadowcap._config import Profile
from shadowcap._errors import ShadowcapError
from shadowcap._journal.reader import open_journal
from shadowcap._session.options import SessionOptions
from shadowcap._session.replay import Replay
from shadowcap._tools.application.loader import Application, Reply
from shadowcap._tools.application.transactions import (
    TRANSACTION_END_OPERATIONS,
    RolledBackTransactions,
    find_rolled_back_transactions,
)

__all__ = ["RecordedRun", "Reply"]

__tracebackhide__ = True  # hides this module's frames from pytest tracebacks


class RecordedRun:
    """One recorded run, and the application that replays it.

    Use it as a context manager. On entry, the application is imported and started, and its start-up calls are
    replayed from the journal. Live I/O is blocked until exit. The run can be replayed any number of times:

        with RecordedRun("checkout.scap", run_id, app="shop.main:app") as run:
            with run.replay():
                reply = run.invoke()
            assert not reply.failed

    Python imports a module only once, so if the application is already imported, its import-time calls are
    not replayed.

    Args:
        journal: The path or URL of a journal or a capture directory.
        run: The run id, as `shadowcap runs` prints it.
        app: "module:object" for an ASGI or WSGI application or a factory of one, or a module that imports
            the `@entry` functions.
        app_dir: The directory to import the application from. It is added to `sys.path`.
        profile: The matching rules for the replays. The default is `Profile()`.
        **options: The settings of `shadowcap.replay()`, such as `hosts`, `allow` and `secret_names`.

    Attributes:
        recorded: The run, as `Journal.run()` returns it.

    Raises:
        JournalError: `journal` cannot be opened, or does not contain `run`.
    """

    def __init__(
        self,
        journal: str | os.PathLike[str],
        run: str,
        *,
        app: str,
        app_dir: str | os.PathLike[str] = ".",
        profile: Profile | None = None,
        **options: Unpack[SessionOptions],
    ) -> None:
        self._journal = open_journal(journal)
        self.recorded = self._journal.run(run)
        self._profile = profile or Profile()
        self._application = Application(app, os.fspath(app_dir), self._journal, run, self._profile, **options)
        self._replay: Replay | None = None
        self._rolled_back: list[RolledBackTransactions] = []
        self._reply: Reply | None = None

    def __enter__(self) -> Self:
        """Import and start the application, and return this object.

        An exception from the application's import or start-up propagates.

        Raises:
            ReplayError: Start-up made a call that was not recorded, even if the application caught the error.
            ShadowcapError: The module or the object in `app` does not exist.
        """
        self._application.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Shut the application down and stop blocking live I/O. Errors during shutdown are ignored."""
        self._application.close()

    def replay(self) -> AbstractContextManager[Replay]:
        """Return a context manager in which `invoke()` must reproduce the recorded calls and outcome.

        Returns:
            A context manager that yields the `Replay` session.

        Raises:
            ReplayError: The run differs from the recording, the recording is incomplete, or a background
                thread of the application made a call that was blocked. Raised by the `with` statement.
            ShadowcapError: The run is an HTTP request, and `app` is not an ASGI or WSGI application.
        """
        return self._open_replay(self._profile, [])

    @contextmanager
    def replay_fixed(self) -> Iterator[Replay]:
        """Return a context manager like `replay()`, for a build in which the recorded failure is fixed.

        The outcome is not compared, so the test must check the reply. The transactions that the run rolled
        back after its last write to a resource may be committed instead. They must be committed if they
        contain writes and the run now succeeds, with a status below 400.

        Returns:
            A context manager that yields the `Replay` session.

        Raises:
            UnusedCalls: The transactions do not end as required.
            ReplayError: As for `replay()`, except for a changed outcome.
            ShadowcapError: The run is an HTTP request, and `app` is not an ASGI or WSGI application.
        """
        profile = attrs.evolve(self._profile, outcome="assert", ignore=dict(self._profile.ignore))
        with self._open_replay(
            profile, find_rolled_back_transactions(self._journal, self.recorded)
        ) as replay:
            observed = replay.start_observing()
            yield replay
        reply = self._reply
        if reply is not None and not reply.failed:
            for transactions in self._rolled_back:
                transactions.check_calls(observed.calls, has_succeeded=(reply.status or 0) < 400)

    def invoke(self) -> Reply:
        """Send the recorded request, or call the entry point with the recorded arguments.

        Returns:
            The response or return value. An exception from the application, except KeyboardInterrupt, is
            stored in `Reply.error` instead of being raised.

        Raises:
            ShadowcapError: Called outside a `replay()` or `replay_fixed()` block.
        """
        replay = self._get_active_replay()
        for transactions in self._rolled_back:
            transactions.allow_commit(replay)
        with _capture_logged_errors() as logged_errors:
            reply = self._invoke()
        if reply.failed and reply.error is None and logged_errors:
            reply = reply._replace(error=logged_errors[-1])
        self._reply = reply
        return reply

    def provide(self, resource: str, operation: str, result: Any = None, **options: Any) -> None:
        """Supply the result of a call that was not recorded, such as one that a fix adds.

        Providing "commit" or "rollback" disables the automatic transaction handling of `replay_fixed()` for
        `resource`. Call this before `invoke()`.

        Args:
            resource: The resource name of the call.
            operation: The operation name of the call.
            result: The value that the call returns.
            **options: As for `Replay.provide`: `error` is an exception to raise instead, `arguments` is a
                subset of arguments that the call must have, and `times` is the number of calls (default 1,
                None for any number).

        Raises:
            ShadowcapError: Called outside a `replay()` or `replay_fixed()` block.
        """
        self._prepare_override(resource, operation).provide(resource, operation, result, **options)

    def skip(self, resource: str, operation: str, **options: Any) -> None:
        """Allow the build to omit a recorded call, such as one that a fix removes.

        Skipping "commit" or "rollback" disables the automatic transaction handling of `replay_fixed()` for
        `resource`. Call this before `invoke()`.

        Args:
            resource: The resource name of the call.
            operation: The operation name of the call.
            **options: As for `Replay.skip`: `arguments` is a subset of arguments that the call must have,
                and `times` is the number of calls, earliest first (default 1, None for all).

        Raises:
            ShadowcapError: Called outside a `replay()` or `replay_fixed()` block.
        """
        self._prepare_override(resource, operation).skip(resource, operation, **options)

    @contextmanager
    def _open_replay(self, profile: Profile, rolled_back: list[RolledBackTransactions]) -> Iterator[Replay]:
        self._invoke = self._application.prepare_invocation(self.recorded)
        self._rolled_back, self._reply = rolled_back, None
        self._application.pop_background_failure()  # discard a failure from before this block
        try:
            with self._application.create_run_replay(self.recorded, profile) as self._replay:
                yield self._replay
            if background_failure := self._application.pop_background_failure():
                raise background_failure
        finally:
            self._replay = None

    def _get_active_replay(self) -> Replay:
        if self._replay is None:
            raise ShadowcapError("call this inside `with run.replay():` or `with run.replay_fixed():`")
        return self._replay

    def _prepare_override(self, resource: str, operation: str) -> Replay:
        """Return the active session. An explicit commit or rollback override replaces the automatic ones."""
        self._rolled_back = [
            transactions
            for transactions in self._rolled_back
            if transactions.resource != resource or operation not in TRANSACTION_END_OPERATIONS
        ]
        return self._get_active_replay()


@contextmanager
def _capture_logged_errors() -> Iterator[list[BaseException]]:
    """Collect exceptions logged at ERROR level. Django and Flask log those that they convert to a 500."""
    errors: list[BaseException] = []
    previous_factory = logging.getLogRecordFactory()

    def create_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = previous_factory(*args, **kwargs)
        if record.levelno >= logging.ERROR and record.exc_info and record.exc_info[1]:
            errors.append(record.exc_info[1])
        return record

    logging.setLogRecordFactory(create_record)
    try:
        yield errors
    finally:
        if logging.getLogRecordFactory() is create_record:
            logging.setLogRecordFactory(previous_factory)
