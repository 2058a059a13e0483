"""Runs a scenario against one model, with a simulated clock and seeded randomness."""

from asyncio import CancelledError
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from contextvars import copy_context
from inspect import isawaitable
from os import PathLike, sep
from os.path import dirname
from tempfile import TemporaryFile
from traceback import extract_tb
from typing import IO, Final, Unpack

import attrs

from shadowcap._config import Profile
from shadowcap._errors import ReplayAborted
from shadowcap._redaction.redactor import Redactor
from shadowcap._runtime.branches import get_running_loop
from shadowcap._runtime.context import get_context
from shadowcap._session.base import Session
from shadowcap._session.options import SessionOptions, build_engine_settings, validate_options
from shadowcap._session.replay import Replay, replay
from shadowcap.shadow.config import ShadowRunConfig
from shadowcap.shadow.lane_engine import PassThroughSession, SeededClock
from shadowcap.shadow.lane_log import LaneLog
from shadowcap.shadow.results import LaneResult
from shadowcap.shadow.scenario_driver import LabSession, LaneRuntime, RuntimeChoice
from shadowcap.shadow.unhandled_errors import BackgroundMonitor

ModelFactory = Callable[[], object]
Scenario = Callable[[LabSession], object]

_PACKAGE_DIRECTORY: Final = dirname(dirname(__file__)) + sep
_LANE_ERROR_TYPES: Final = (Exception, BaseExceptionGroup, SystemExit, CancelledError, ReplayAborted)


@attrs.frozen
class LaneSetup:
    """The arguments that both lanes of a comparison share."""

    config: ShadowRunConfig
    scenario: Scenario
    journal: str | PathLike[str] | None
    profile: Profile | None
    options: SessionOptions
    redactor: Redactor = attrs.field(init=False)

    @redactor.default
    def _create_redactor(self) -> Redactor:
        return build_engine_settings(validate_options(self.options)).redactor

    def __attrs_post_init__(self) -> None:
        if not callable(self.scenario):
            raise TypeError(f"scenario must be a function that takes a LabSession, not {self.scenario!r}")


class LaneRunner:
    """Runs one lane, and stores its model, log and error. Frame contents are written to `file`."""

    def __init__(
        self, setup: LaneSetup, factory: ModelFactory, runtime: RuntimeChoice, file: IO[bytes]
    ) -> None:
        if not callable(factory):
            raise TypeError(f"a model factory must be a class or a function, not a {type(factory).__name__}")
        self._setup = setup
        self._factory = factory
        self._runtime = LaneRuntime(runtime)
        self._session: Session | None = None
        self.log = LaneLog(file, setup.redactor)
        self.model: object = None
        self.error: BaseException | None = None
        self.monitor = BackgroundMonitor()

    def run(self, used_model: object = None) -> None:
        """Run the scenario, unless the factory returns `used_model`, which is the other lane's model.

        A lane needs its own event loop, so it runs in a new thread if the caller's loop is running.
        """
        if not get_running_loop():
            return copy_context().run(self._run_in_session, used_model)
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(lambda: copy_context().run(self._run_in_session, used_model)).result()

    def build_result(self) -> LaneResult:
        error = None if self.error is None else self._setup.redactor.mask_secrets(_format_error(self.error))
        common_errors = (
            f"both lanes had the background failure {description}"
            for description in self.monitor.common_errors
        )
        anomalies = (
            *self.log.anomalies,
            *map(self._setup.redactor.mask_secrets, common_errors),
            *([f"the lane raised {error}"] if error else []),
        )
        fidelity = self._session.fidelity if isinstance(self._session, Replay) else None
        return LaneResult(
            self.log.get_frame_records(),
            self.log.get_event_records(),
            anomalies,
            self.log.has_quit,
            error,
            fidelity,
        )

    def _run_in_session(self, used_model: object) -> None:
        session = self._session = self._create_session()
        exit_stack = ExitStack()
        if session is not None:
            # Outside the `try`: an unreadable journal is the caller's error, not a divergence.
            exit_stack.enter_context(session)
        try:
            with exit_stack:
                self._run_scenario(used_model)
        except _LANE_ERROR_TYPES as error:
            self.error = error

    def _create_session(self) -> Session | None:
        """Return the lane's session, or None to use the caller's."""
        setup = self._setup
        if setup.journal is not None:
            session = replay(setup.journal, profile=setup.profile, **setup.options)
            session.is_independent = True
            return session
        context = get_context()
        if (
            context is not None
            and not context.engine.is_capturing
            and "read_source" not in vars(context.engine)
        ):
            return None  # ports stay in the caller's record() or replay(), so that nothing goes live
        return PassThroughSession(setup.config.scenario_name, **(setup.options | {"adapters": []}))

    def _run_scenario(self, used_model: object) -> None:
        context, runtime, clock = get_context(), self._runtime, SeededClock(self._setup.config.seed)
        assert context is not None
        try:
            with (
                clock.patch_engine(context.engine),
                self.monitor.watch_engine(context.engine),
                closing(runtime),
            ):
                self.model = self._factory()
                if self.model is not used_model or used_model is None:
                    driver = LabSession(self._setup.config, self.model, runtime, clock, self.log)
                    if isawaitable(scenario_result := self._setup.scenario(driver)):
                        runtime.run_awaitable(scenario_result)
                    runtime.require_idle()
                    self.monitor.wait_for_work(runtime.get_loop())
        finally:
            self._setup.redactor.inherit_secrets(context.engine.redactor)


def _format_error(error: BaseException) -> str:
    """Return the type, message and notes of `error`, and its last frame outside shadowcap."""
    lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    frames = [
        frame
        for frame in extract_tb(error.__traceback__)
        if not frame.filename.startswith(_PACKAGE_DIRECTORY)
    ]
    return "\n".join(lines + [f"  at {frame.filename}:{frame.lineno}" for frame in frames[-1:]])


def run_lane(
    config: ShadowRunConfig,
    model_factory: ModelFactory,
    scenario: Scenario,
    *,
    runtime: RuntimeChoice = None,
    **options: Unpack[SessionOptions],
) -> LaneResult:
    """Run `scenario` against one model, without a comparison or an evidence file.

    Inside `shadowcap.record()`, this records a journal that `compare(journal=...)` can replay.

    Args:
        config: The seed, viewport and time step.
        model_factory: Creates the model.
        scenario: A function or coroutine function that drives a `LabSession`.
        runtime: Where the model's `init` and `update` run, as for an item of `runtimes` in `compare`.
        **options: Session options, such as `secret_names` and `allow`, as for `shadowcap.replay`.

    Returns:
        The lane's frames, events and anomalies.

    Raises:
        ShadowError: `runtime` is invalid.
        TypeError: `model_factory` or `scenario` is not callable, or an option is unknown.
        Exception: The exception that ended the lane, or else the first one that its background work did not
            handle.
    """
    with TemporaryFile() as file:
        lane = LaneRunner(LaneSetup(config, scenario, None, None, options), model_factory, runtime, file)
        lane.run()
    if (error := lane.error or next(iter(lane.monitor.errors), None)) is not None:
        raise error
    return lane.build_result()
