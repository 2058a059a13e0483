"""`record()`: one lossless journal for a test or a script."""

import atexit
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Self, Unpack

from shadowcap._errors import ShadowcapError
from shadowcap._foreign_guards import hide_running_loop, make_absolute
from shadowcap._journal.write.writer import JournalWriter
from shadowcap._ports.entry import RunContextManager
from shadowcap._record.recorder import NESTED_RECORDING_OPERATION, NestedRecorder, Recorder
from shadowcap._runtime.context import CallContext, active_engines, current_context, get_context, is_orphan
from shadowcap._runtime.engine import Engine, ReplayEngine
from shadowcap._runtime.synchronization import peek_context
from shadowcap._session.base import Session
from shadowcap._session.options import (
    SessionOptions,
    build_engine_settings,
    build_journal_metadata,
    serialize_settings,
)

_SHARED_OPTIONS = ("adapters", "hosts", "secret_names", "find_secrets")


class Recording(Session):
    """The session that `record()` returns.

    Inside a replay it records nothing and does not touch its file. The replay serves its calls.

    Attributes:
        path: The journal file.
    """

    _engine: Recorder | None
    _overwrite = False
    _inner_calls: tuple[str, ...] = ()
    _is_discarded = False
    _replayed_block: ExitStack | None = None
    source: str | None = None
    """The format that the calls are imported from, or None for a live recording."""
    missing_fields: tuple[str, ...] = ()
    """The request fields that the `source` format does not preserve. A replay ignores them."""

    def start(self) -> Self:
        """Create the journal and start recording, unless a replay is open.

        Returns:
            This session.

        Raises:
            JournalError: If the file exists and `overwrite` is False, or it cannot be created.
            ShadowcapError: If the session has been started before, or if the GIL is disabled.
        """
        self.is_independent |= self.source is not None
        if self.is_independent or not _is_under_replay():
            return super().start()
        self._replayed_block = ExitStack()
        context = get_context()
        # The block is a run only in an outer recording's journal, not in the one that it wrote itself.
        if (
            context is not None
            and isinstance(context.engine, ReplayEngine)
            and context.engine.is_next_operation(context, NESTED_RECORDING_OPERATION)
        ):
            run_manager = RunContextManager(NESTED_RECORDING_OPERATION, (), {})
            self._replayed_block.callback(run_manager.__exit__, None, None, None)
            CallContext(context.engine, run_manager.context.branch).install()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._replayed_block is not None:
            self._replayed_block.close()
        super().__exit__(*exc_info)

    def flush(self) -> None:
        """Wait until every call so far would survive a power loss.

        Raises:
            ShadowcapError: If the session has not been started.
        """
        if self._replayed_block is not None:
            return
        if self._engine is None:
            raise ShadowcapError(f"the recording of {self.path} has not been started")
        with hide_running_loop():
            self._engine.writer.flush()

    def discard(self) -> None:
        """Stop recording and delete the new journal. A file that was to be overwritten is kept."""
        self._is_discarded = True
        self.stop()

    def _open_engine(self) -> Recorder:
        settings = build_engine_settings(self._options)
        metadata = build_journal_metadata(self._options, self._inner_calls)
        if self.source is not None:
            metadata = {"source": self.source, "unheld": "\n".join(self.missing_fields)}
            metadata |= serialize_settings(self._options)
        writer = self._writer = JournalWriter(
            make_absolute(self.path), artifacts=metadata, overwrite=self._overwrite
        )
        atexit.register(self.stop)  # finalizes the journal of a script that never calls stop()
        if self._caller_context is not None and self._can_share_events(self._caller_context.engine):
            engine: Recorder = NestedRecorder(writer, settings, self._caller_context)
        else:
            engine = Recorder(writer, settings, self._inner_calls)
        engine.shared_settings = self._get_shared_settings()
        return engine

    def _get_shared_settings(self) -> list[object]:
        return [self._inner_calls, *map(self._options.get, _SHARED_OPTIONS)]

    def _can_share_events(self, outer: Engine) -> bool:
        """Return whether `outer` is a recording that names and redacts calls as this one does."""
        return (
            not self._inner_calls
            and isinstance(outer, Recorder)
            and outer.shared_settings == self._get_shared_settings()
        )

    def _close_engine(self, error: BaseException | None) -> None:
        assert self._engine is not None
        atexit.unregister(self.stop)
        try:
            if self._is_discarded:
                self._engine.is_closed = True
                self._writer.discard()
            else:
                self._engine.close()
        finally:
            if isinstance(self._engine, NestedRecorder):
                self._engine.end_outer_run()

    def _create_copy(self) -> Self:
        duplicate = super()._create_copy()
        duplicate._replayed_block = None
        return duplicate


def _is_under_replay() -> bool:
    """Return whether a replay would serve or block a call from the current context."""
    if (context := peek_context()) is not None:
        return context.engine.is_replaying
    has_outlived_replay = isinstance(current_context.get(), CallContext) and not is_orphan()
    return has_outlived_replay or (is_orphan() and any(engine.is_replaying for engine in active_engines))


def record(
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    inner_calls: Iterable[str] = (),
    **options: Unpack[SessionOptions],
) -> Recording:
    """Create a session that records the calls of every port and supported client library into a journal.

    Args:
        path: The journal file to write.
        overwrite: Whether to replace an existing file, once the new journal is sealed.
        inner_calls: Names or glob patterns of the resources whose own calls are recorded too.
        **options: These keywords, which `replay()` and `capture()` also take:

            - `adapters`: The client libraries, or groups such as "sql", to hook. The default is all.
            - `hosts`: Resource names by host pattern, such as `{"127.0.0.1:*": "api"}`.
            - `allow`: Hosts and programs that stay live, and may be used outside ports.
            - `allow_local`: The same for all subprocesses, and loopback sockets that no adapter records.
            - `secret_names`: Additional field names whose values are redacted.
            - `find_secrets`: A function that returns the additional secrets in a string.
            - `app_version`: The application's version, which the `artifacts` dimension compares.

    Returns:
        The session, which has not been started. Use it as a context manager or a decorator.

    Raises:
        TypeError: If `inner_calls` or an option has the wrong type, or an option is unknown.
        ValueError: If an adapter is unknown.
    """
    if isinstance(inner_calls, str):
        raise TypeError(f"inner_calls= takes a list: write inner_calls=[{inner_calls!r}]")
    recording = Recording(path, **options)
    recording._overwrite, recording._inner_calls = overwrite, tuple(inner_calls)
    return recording
