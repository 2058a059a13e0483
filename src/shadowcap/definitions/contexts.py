"""The objects that application code uses inside a run, a stage or a step, both live and in a replay."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from threading import RLock
from typing import TYPE_CHECKING, Any, Final, NoReturn

from shadowcap._journal.format.events import OperationInfo
from shadowcap._ports.api import wrap
from shadowcap._ports.entry import RunContextManager
from shadowcap._ports.operation_spec import operation
from shadowcap._runtime.context import get_context
from shadowcap._runtime.operation import Operation
from shadowcap._session.record import Recording
from shadowcap.definitions.payload_validation import has_redacted_secret
from shadowcap.definitions.stores.base import DefinitionError, RunStatus
from shadowcap.definitions.stores.run_history import (
    TRANSITION_RESOURCE,
    RunHistory,
    Transition,
    hash_identifier,
)
from shadowcap.definitions.workflow import Stage, Workflow, create_type_adapter, validate_id

if TYPE_CHECKING:
    from pydantic import TypeAdapter

UNSET: Final = object()


class Suspended(BaseException):
    """Raised by `suspend()`, and suppressed by the `JournalStore.run()` block."""


def is_suspension(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_suspension, error.exceptions))
    return isinstance(error, Suspended)


def create_stage_entry(stage_id: str) -> Operation:
    """Return the entry point of a stage. Each attempt is a journal run, so it can be replayed alone."""
    return Operation(OperationInfo("entry", f"stage {stage_id}"))


@cache
def _get_default_adapter() -> "TypeAdapter[object]":
    return create_type_adapter(Any)


def serialize_value(value: object, stage: Stage | None = None, payload_name: str = "") -> object:
    """Validate `value` against the "config" or "output" type of `stage`, and return it as JSON data."""
    adapter = (stage and stage.adapters.get(payload_name)) or _get_default_adapter()
    return adapter.dump_python(adapter.validate_python(value), mode="json", by_alias=True, round_trip=True)


class StepMarker:
    """A durable step, as yielded by `StageMarker.step()`.

    Attributes:
        key: The key of the step.
        done: Whether an earlier attempt completed the step.
    """

    def __init__(self, key: str, done: bool, load: Callable[[], object]) -> None:
        self.key = key
        self.done = done
        self._load = load
        self._result = UNSET if done else None

    @property
    def result(self) -> Any:
        """The step's result, which is stored as JSON data when the block ends. Assign to it to set it.

        If the step is `done`, this is the stored result, and reading it raises `DefinitionError` if it
        contained a secret.
        """
        return self._load() if self._result is UNSET else self._result

    @result.setter
    def result(self, value: object) -> None:
        self._result = value


class StageMarker:
    """A stage of a run, as yielded by `RunMarker.stage()` and passed to `Stage.body`.

    Attributes:
        id: The id of the stage.
        done: Whether an earlier attempt completed the stage.
        output_blob: A reference to an output in a `BlobStore`. Set it instead of a large `output`.
    """

    def __init__(
        self,
        workflow: Workflow,
        stage_id: str,
        history: RunHistory,
        record_transition: Callable[..., None],
        config: object = UNSET,
    ) -> None:
        self.id = stage_id
        stage_history = history.stages.get(stage_id)
        self.done = stage_history is not None and stage_history.record.status == RunStatus.COMPLETED
        self.output_blob = stage_history.record.output_blob if stage_history and self.done else None
        self._workflow = workflow
        self._history = history
        self._record_transition = record_transition
        self._config = config
        self._output = UNSET if self.done else None

    @property
    def config(self) -> Any:
        """The config given to `RunMarker.stage()`, or else the stored one, as an instance of its type.

        Raises:
            DefinitionError: The stored config contained a secret.
            pydantic.ValidationError: The config does not match `Stage.config`.
        """
        stage = self._workflow[self.id]
        if self._config is UNSET:
            return self._load_value(
                self._get_config_text(), f"the config of stage {self.id}", stage, "config"
            )
        return stage.adapters["config"].validate_python(self._config) if stage.config else self._config

    @property
    def output(self) -> Any:
        """The stage's output, which is validated and stored when the block ends. Assign to it to set it.

        If the stage is `done`, this is `output_of(id)`.
        """
        return self.output_of(self.id) if self._output is UNSET else self._output

    @output.setter
    def output(self, value: object) -> None:
        self._output = value

    def output_of(self, stage_id: str) -> Any:
        """Load the stored output of a completed stage.

        Args:
            stage_id: The id of a stage of the same run.

        Returns:
            The output, as an instance of that stage's output type, or as JSON data if it has none.

        Raises:
            DefinitionError: The stage is unknown or has not completed, or its output is a blob or contained
                a secret.
            pydantic.ValidationError: The stored output does not match the type.
        """
        stage, stage_history = self._workflow[stage_id], self._history.stages.get(stage_id)
        if stage_history is None or stage_history.record.status != RunStatus.COMPLETED:
            raise DefinitionError(f"stage {stage_id} has not completed, so it has no output")
        if stage_history.record.output_blob is not None:
            raise DefinitionError(
                f"the output of stage {stage_id} is the blob {stage_history.record.output_blob}"
            )
        return self._load_value(
            stage_history.record.output, f"the output of stage {stage_id}", stage, "output"
        )

    @contextmanager
    def step(self, key: str) -> Iterator[StepMarker]:
        """Record a durable step. The `with` block always runs, so skip its work if `step.done` is true.

        Args:
            key: A non-empty string that identifies the step within the stage, across attempts.

        Yields:
            The step. It is recorded as completed if the block ends without an exception.

        Raises:
            DefinitionError: `key` is not a non-empty string, or the run's block has already ended.
        """
        key_hash = hash_identifier(validate_id("a step's key", key))
        stored_result = self._get_step_results().get(key_hash)
        step = StepMarker(
            key,
            stored_result is not None,
            lambda: self._load_value(stored_result, f"the result of step {key}"),
        )
        self._record_transition("step", stage=self.id, step=key_hash, key=key)
        yield step
        if not step.done:
            self._record_transition(
                "step end", stage=self.id, step=key_hash, result={key: serialize_value(step.result)}
            )

    def suspend(self) -> NoReturn:
        """Exit the `JournalStore.run()` block immediately, leaving the run SUSPENDED and resumable."""
        raise Suspended

    def _get_config_text(self) -> str | None:
        return self._history.get_config(self.id)

    def _get_step_results(self) -> Mapping[str, str]:
        return self._history.stages[self.id].results

    def _can_load(self, text: str) -> bool:
        return not has_redacted_secret(text)

    def _load_value(
        self, text: str | None, description: str, stage: Stage | None = None, payload_name: str = ""
    ) -> object:
        if text is None:
            return None
        if not self._can_load(text):
            raise DefinitionError(
                f"{description} held a secret, which a journal does not store; supply it again"
            )
        adapter = stage and stage.adapters.get(payload_name)
        return adapter.validate_json(text) if adapter else json.loads(text)


# Transitions are recorded as calls to this function, so its parameter name is part of the stored format.
@operation(reusable=True)  # the replay of a stage is not required to repeat these calls
def _discard_transition(mark: Transition) -> None:
    pass


_write_transition: Final = wrap(_discard_transition, resource=TRANSITION_RESOURCE, name="mark")


def get_exit_status(error: BaseException | None) -> RunStatus:
    """Return the status after a block exits with `error`. An interrupted run is still in flight."""
    if error is None:
        return RunStatus.COMPLETED
    is_failure = isinstance(error, Exception | BaseExceptionGroup) and not is_suspension(error)
    return RunStatus.FAILED if is_failure else RunStatus.SUSPENDED


class RunExecution:
    """One process's execution of a run, from its start or resumption to its end or suspension."""

    def __init__(self, recording: Recording, history: RunHistory, number: int) -> None:
        context = get_context()
        assert context is not None
        self.engine = context.engine
        self.history = history
        self._number = number
        self._recording = recording
        self._context = copy_context()
        self._lock = RLock()

    def record_transition(self, kind: str, **details: object) -> None:
        """Durably write a state transition to the journal and apply it to `history`. Thread-safe."""
        with self._lock:
            if self.engine.is_closed:
                raise DefinitionError(
                    "a stage or a step was used after its run's block ended, or in a forked process"
                )
            transition = {"kind": kind, "number": self.history.transition_count, **details}
            self._context.copy().run(_write_transition, transition)
            self._recording.flush()
            self.history.apply_transition(transition, self._number)


class RunMarker:
    """A workflow run, as yielded by `JournalStore.run()`.

    Attributes:
        id: The id of the run.
        resumed: Whether the run was started or enqueued before.
    """

    def __init__(self, workflow: Workflow, run_id: str, execution: RunExecution, resumed: bool) -> None:
        self.id = run_id
        self.resumed = resumed
        self._workflow = workflow
        self._execution = execution

    @contextmanager
    def stage(self, stage_id: str, config: object = UNSET) -> Iterator[StageMarker]:
        """Record a stage. The `with` block always runs, so skip its work if `stage.done` is true.

        Args:
            stage_id: The id of a stage of the run's workflow.
            config: The stage's config. By default, the one that is already stored for the stage.

        Yields:
            The stage. It is recorded as completed if the block ends without an exception.

        Raises:
            DefinitionError: The stage is unknown, or the run's block has already ended.
            pydantic.ValidationError: `config` or the stage's output does not match its type.
        """
        definition, execution = self._workflow[stage_id], self._execution
        stage = StageMarker(self._workflow, stage_id, execution.history, execution.record_transition, config)
        if stage.done:
            yield stage
            return
        position, group = self._workflow.positions[stage_id]
        stored_config = {} if config is UNSET else {stage_id: serialize_value(config, definition, "config")}
        status, output = RunStatus.COMPLETED, {}
        with RunContextManager(create_stage_entry(stage_id), (), {}) as running:
            is_recorded = (
                running.caller_context is not None and running.caller_context.engine is execution.engine
            )
            run = running.context.run.number if is_recorded else None
            execution.record_transition(
                "stage", stage=stage_id, position=position, group=group, config=stored_config, run=run
            )
            try:
                yield stage
                if stage.output_blob is None:
                    output = {stage_id: serialize_value(stage.output, definition, "output")}
            except BaseException as error:
                status = get_exit_status(error)
                raise
            finally:
                execution.record_transition(
                    "stage end", stage=stage_id, status=status.value, output=output, blob=stage.output_blob
                )

    def suspend(self) -> NoReturn:
        """Exit the `JournalStore.run()` block immediately, leaving the run SUSPENDED and resumable."""
        raise Suspended
