"""`replay()`: serves every port call from a journal, and reports the fidelity."""

import json
import os
from collections.abc import Mapping
from typing import Unpack

from shadowcap._codec.field_paths import FieldPaths
from shadowcap._config import Profile
from shadowcap._errors import JournalError, ReplayAborted, ReplayError, ShadowcapError
from shadowcap._fidelity import Fidelity
from shadowcap._journal.reader import Journal, open_journal
from shadowcap._replay.base import ObservedBehavior
from shadowcap._replay.final_checks import finalize_replay
from shadowcap._replay.matcher import CallSelector
from shadowcap._replay.replayer import Replayer
from shadowcap._session.base import Session
from shadowcap._session.options import (
    RECORDED_SETTINGS,
    SessionOptions,
    ValidatedOptions,
    build_engine_settings,
    collect_versions,
    validate_options,
)


class Replay(Session):
    """The session that `replay()` returns. Closing it raises a `ReplayError` unless the fidelity passes.

    Attributes:
        path: The journal file, or the capture directory.
    """

    _engine: Replayer | None
    _journal: Journal | None
    _run: str | None
    _profile: Profile
    _record_again: str | None
    _fidelity: Fidelity | None = None
    protects_files = False
    """Whether to block changes to files even if the journal is not a capture."""

    @property
    def fidelity(self) -> Fidelity:
        """The fidelity of the replay. It is available once the session has closed, also after a failure.

        Raises:
            ShadowcapError: If the replay has not ended.
        """
        fidelity = (self._latest_invocation or self)._fidelity
        if fidelity is None:
            raise ShadowcapError(f"the replay of {self.path} has not ended, so it has no fidelity yet")
        return fidelity

    @property
    def failure(self) -> ReplayError | None:
        """The first failure so far, even if the program caught it, or None."""
        engine = (self._latest_invocation or self)._engine
        return None if engine is None else engine.failures.first_error

    def start_observing(self) -> ObservedBehavior:
        """Return an object that collects the program's calls and outcomes from now on."""
        observed = self._get_open_engine().observed = ObservedBehavior([], {})
        return observed

    def provide(
        self,
        resource: str,
        operation: str,
        result: object = None,
        *,
        error: BaseException | None = None,
        arguments: Mapping[str, object] | None = None,
        times: int | None = 1,
    ) -> None:
        """Supply the outcome of a call that was not recorded. Using it qualifies `matching`.

        Args:
            resource: The resource name of the call.
            operation: The operation name of the call.
            result: The value that the call returns.
            error: An exception that the call raises instead.
            arguments: If given, only calls whose arguments include these items match.
            times: The number of calls to serve, or None for any number.

        Raises:
            ShadowcapError: If the replay is not running.
            ValueError: If `times` is neither a positive integer nor None.
        """
        self._get_open_engine().overrides.add_provided_result(
            CallSelector(resource, operation, arguments, times), result, error
        )

    def skip(
        self,
        resource: str,
        operation: str,
        *,
        arguments: Mapping[str, object] | None = None,
        times: int | None = 1,
    ) -> None:
        """Let the program omit recorded calls, starting with the earliest. This qualifies `matching`.

        Args:
            resource: The resource name of the call.
            operation: The operation name of the call.
            arguments: If given, only calls whose arguments include these items match.
            times: The number of calls to skip, or None for all that match.

        Raises:
            ShadowcapError: If the replay is not running.
            ValueError: If no unused call matches, or `times` is neither a positive integer nor None.
        """
        self._get_open_engine().overrides.skip_calls(CallSelector(resource, operation, arguments, times))

    def _get_open_engine(self) -> Replayer:
        session = self._latest_invocation or self
        if session._engine is None or not session._is_open:
            raise ShadowcapError(f"the replay of {self.path} is not running; call this inside its block")
        return session._engine

    def _open_engine(self) -> Replayer:
        self._latest_invocation = None
        journal = self._journal or open_journal(self.path)
        if self._run is None and journal.is_capture:
            raise JournalError(f"{journal.path} is a capture, which is replayed a run at a time: pass run=")
        journal = journal if self._run is None else journal.part(self._run)
        run = None if self._run is None else journal.get_run_number(self._run)
        recorded = _load_recorded_options(journal)
        names = (*recorded.get("secret_names", ()), *self._options.get("secret_names", ()))
        settings = build_engine_settings(recorded | self._options | {"secret_names": names})
        engine = Replayer(journal, run, self._profile, settings)
        engine.protects_files |= self.protects_files
        engine.messages.record_command = self._record_again or engine.messages.record_command
        return engine

    def _close_engine(self, error: BaseException | None) -> None:
        assert self._engine is not None
        errors = finalize_replay(self._engine, collect_versions(self._options.get("app_version")))
        self._fidelity = self._engine.fidelity_builder.build_fidelity()
        if not errors and not self._fidelity.passed:
            errors = [ReplayError(str(self._fidelity))]
        has_precedence = error is not None and _takes_precedence(
            error, self._engine.failures.first_error is not None
        )
        if raised := errors[0] if errors and not has_precedence else error:
            for line in dict.fromkeys(
                line for get_hints in self._engine.hint_providers for line in get_hints()
            ):
                raised.add_note(line)
        if (
            not errors
            or error is errors[0]
            or (isinstance(error, JournalError) and error is errors[0].__cause__)
        ):
            return
        if error is not None and has_precedence:
            error.add_note(f"The replay did not pass either: {_get_first_line(errors[0])}")
            return
        for other in errors[1:4] if self._engine.failures.first_error is None else ():
            errors[0].add_note(f"  Also: {_get_first_line(other)}")
        raise errors[0]


def _load_recorded_options(journal: Journal) -> ValidatedOptions:
    recorded = {name: text for name, text in journal.artifacts.items() if name in RECORDED_SETTINGS}
    try:
        return validate_options({name: json.loads(text) for name, text in recorded.items()})  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise JournalError(
            f"{journal.path} was recorded with settings that cannot be used: {error}"
        ) from error


def _takes_precedence(error: BaseException, after_failure: bool) -> bool:
    """Return whether `error` is an interrupt or a test's own failure, which explains any unused calls."""
    if isinstance(error, KeyboardInterrupt):
        return True
    is_test_failure = isinstance(error, AssertionError) or not isinstance(
        error, Exception | SystemExit | BaseExceptionGroup | ReplayAborted
    )
    return is_test_failure and not after_failure


def _get_first_line(error: ReplayError) -> str:
    return str(error).partition("\n")[0]


def replay(
    path: str | os.PathLike[str] | Journal,
    *,
    run: str | None = None,
    profile: Profile | None = None,
    record_again: str | None = None,
    **options: Unpack[SessionOptions],
) -> Replay:
    """Create a session that serves the calls of every port and supported client library from a journal.

    The session raises a `JournalError` on starting if the journal cannot be read, and a `ReplayError` on
    closing unless the fidelity passes.

    Args:
        path: A journal file, a capture directory, or an open `Journal`.
        run: The id of the only run to replay, with the runs that it started. A capture requires it.
        profile: The matching rules. The default is `Profile()`.
        record_again: The command that error messages suggest for recording the journal again.
        **options: As for `record()`. `adapters` and `hosts` default to the recorded values, and
            `secret_names` adds to the recorded names.

    Returns:
        The session, which has not been started. Use it as a context manager or a decorator.

    Raises:
        TypeError: If `profile` or an option has the wrong type, or an option is unknown.
        ValueError: If a field path in `profile.ignore` is malformed, or an adapter is unknown.
    """
    if profile is not None and not isinstance(profile, Profile):
        raise TypeError(f"profile= takes a shadowcap.Profile, not {profile!r}")
    session = Replay(path.path if isinstance(path, Journal) else path, **options)
    session._journal = path if isinstance(path, Journal) else None
    session._record_again = record_again
    session._run, session._profile = run, profile or Profile()
    FieldPaths(path for _, paths in session._profile.ignore for path in paths)  # raises for a malformed path
    return session
