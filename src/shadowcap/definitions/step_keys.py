"""Replays a candidate's stage body from a run's journal, to compare its step keys with the recorded ones."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from inspect import iscoroutine
from itertools import islice
from typing import Final

from shadowcap._config import Profile
from shadowcap._errors import ReplayError
from shadowcap._journal.reader import open_journal
from shadowcap._ports.entry import RunContextManager
from shadowcap._runtime.context import get_context
from shadowcap._runtime.patching import Hook, HookHandle
from shadowcap._session.replay import replay
from shadowcap.definitions.contexts import StageMarker, create_stage_entry, is_suspension
from shadowcap.definitions.reports import Finding, FindingCode, RunReport
from shadowcap.definitions.stores.base import RunStatus, RunStore, StoredRun
from shadowcap.definitions.stores.journal import JournalStore
from shadowcap.definitions.stores.run_history import RunDirectory, StageAttempt
from shadowcap.definitions.workflow import Workflow

_REPLAY_PROFILE: Final = Profile(outcome="assert")


class StepKeyChecker:
    """Finds changed step keys. It has no effect unless `store` is a `JournalStore`."""

    def __init__(self, store: RunStore) -> None:
        self._store = store if isinstance(store, JournalStore) else None
        # An async body needs its own event loop, and the calling thread may already be running one.
        self._executor = ThreadPoolExecutor(1)
        self._hooks: dict[Hook, HookHandle] = {}

    def check_run(self, run: StoredRun, workflow: Workflow, report: RunReport) -> None:
        """Check the unfinished stages of `run`. A completed stage never reruns, so its keys may change."""
        if self._store is None or not run.steps:
            return
        for stage_id, status, *_ in run.stages:
            if status == RunStatus.COMPLETED or stage_id not in run.steps or stage_id not in workflow.stages:
                continue
            if workflow[stage_id].body is None:
                report.skipped += (f"stage {stage_id} has no body, so its step keys are not checked",)
            else:
                stage_replay = _StageReplay(
                    self._replay_run, self._store.get_run_directory(run.id), workflow, stage_id
                )
                self._executor.submit(stage_replay.check_keys, report).result()

    def close(self) -> None:
        self._executor.shutdown()
        for patch_handle in self._hooks.values():
            patch_handle.release()

    @contextmanager
    def _replay_run(self, path: str, run: int) -> Iterator[None]:
        assert self._store is not None
        journal = open_journal(path)
        session = replay(
            journal, run=journal.format_run_id(run), profile=_REPLAY_PROFILE, **self._store.options
        )
        session.is_independent = session.protects_files = True
        with session:
            if session.hook_group not in self._hooks:  # installing the hooks costs as much as a replay
                self._hooks[session.hook_group] = session.hook_group.acquire()
            yield


class _ReplayedStage(StageMarker):
    """A stage with the state of one attempt. Placeholders are loaded, since they match on replay."""

    attempt: StageAttempt

    def _get_config_text(self) -> str | None:
        return self.attempt.config

    def _get_step_results(self) -> Mapping[str, str]:
        return dict(islice(super()._get_step_results().items(), self.attempt.completed_step_count))

    def _can_load(self, text: str) -> bool:
        return True


class _StageReplay:
    """Replays the attempts at one stage of one run until every recorded step key has been requested."""

    def __init__(
        self,
        replay_run: Callable[[str, int], AbstractContextManager[None]],
        run_directory: RunDirectory,
        workflow: Workflow,
        stage_id: str,
    ) -> None:
        self._replay_run = replay_run
        self._run_directory = run_directory
        self._workflow = workflow
        self._stage_id = stage_id
        self._stage_history = run_directory.history.stages[stage_id]
        self._requested_keys: dict[str, str] = {}
        self._stop_reason: str | None = "a stage that ran outside its run's recording"

    def check_keys(self, report: RunReport) -> None:
        stage_id, stage_history = self._stage_id, self._stage_history
        attempts = [
            attempt for attempt in map(StageAttempt._make, stage_history.attempts) if attempt.run is not None
        ]
        # First replay it as a resumption, which skips completed steps, so their calls may have changed.
        resumed = [
            attempt._replace(completed_step_count=len(stage_history.results)) for attempt in attempts[-1:]
        ]
        for attempt in resumed + attempts:
            self._replay_attempt(attempt)
            if stage_history.keys.keys() <= self._requested_keys.keys():
                return
        missing_key = next(
            key for key_hash, key in stage_history.keys.items() if key_hash not in self._requested_keys
        )
        new_key = next(
            (key for key_hash, key in self._requested_keys.items() if key_hash not in stage_history.keys),
            None,
        )
        if new_key is None and self._stop_reason is not None:
            report.undecided += (
                f"stage {stage_id} was stopped before step {missing_key!r}, by {self._stop_reason}",
            )
            return
        suffix = "" if new_key is None else f", and asks for {new_key!r}, which would run again"
        message = f"stage {stage_id} does not reach its recorded step {missing_key!r}{suffix}"
        report.findings += (Finding(FindingCode.STEP_KEY_CHANGED, stage_id, message),)

    def _replay_attempt(self, attempt: StageAttempt) -> None:
        assert attempt.run is not None
        stage = _ReplayedStage(
            self._workflow, self._stage_id, self._run_directory.history, self._record_transition
        )
        stage.attempt = attempt
        # Only the keys matter: recorded calls may remain unused, and a killed process's run has no end.
        with (
            suppress(ReplayError),
            self._replay_run(self._run_directory.get_journal_path(attempt.execution_number), attempt.run),
        ):
            self._stop_reason = self._run_body(stage)

    def _run_body(self, stage: _ReplayedStage) -> str | None:
        """Run the body. Return the name of the exception that stopped it, or None."""
        body = self._workflow[self._stage_id].body
        assert body is not None
        try:
            with RunContextManager(create_stage_entry(self._stage_id), (), {}):
                if iscoroutine(result := body(stage)):
                    asyncio.run(result)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return None if is_suspension(error) else type(error).__name__
        return None

    def _record_transition(self, kind: str, step: str, key: str = "", **_: object) -> None:
        if kind == "step":
            context = get_context()
            self._requested_keys[step] = context.engine.redactor.mask_secrets(key) if context else "..."
