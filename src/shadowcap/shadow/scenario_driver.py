"""`LabSession`, through which a scenario drives a model, and the runtime that executes the model's code."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from inspect import isawaitable, iscoroutine
from itertools import islice
from typing import Any, Final, Literal

from shadowcap._runtime.branches import get_running_loop
from shadowcap.shadow.config import QUIT, ShadowError, ShadowRunConfig, Tick, validate_viewport
from shadowcap.shadow.frames import serialize_frame
from shadowcap.shadow.lane_engine import SeededClock
from shadowcap.shadow.lane_log import EventRecord, FrameRecord, LaneLog

RuntimeChoice = Literal["threads", "asyncio", "uvloop"] | Callable[[], asyncio.AbstractEventLoop] | None
StepGenerator = Generator[Awaitable[object], object, None]
"""One step of a scenario. It yields each awaitable that it depends on, and is sent the result."""

_MAX_FOLLOW_UPS: Final = 100_000


class ScenarioStep:
    """The awaitable that `LabSession` methods return. This base class is a step that has completed."""

    def __await__(self) -> Generator[object, None, None]:
        yield from ()


_COMPLETED_STEP: Final = ScenarioStep()


class _PendingStep(ScenarioStep):
    """A step that is suspended on `awaited`."""

    def __init__(self, runtime: "LaneRuntime", generator: StepGenerator, awaited: Awaitable[object]) -> None:
        self._runtime = runtime
        self._generator = generator
        self.awaited = awaited

    def __await__(self) -> Generator[object, None, None]:
        return self.run_to_completion().__await__()

    async def run_to_completion(self) -> None:
        try:
            while True:
                result = await self.awaited
                try:
                    self.awaited = self._generator.send(result)
                except StopIteration:
                    return
        finally:
            self._runtime.pending_step = None


class LaneRuntime:
    """Runs a model inline, on a worker thread or in an event loop. The thread and the loop start lazily."""

    def __init__(self, choice: RuntimeChoice) -> None:
        if not (choice in (None, "threads", "asyncio", "uvloop") or callable(choice)):
            raise ShadowError(
                f'a runtime must be "threads", "asyncio", "uvloop" or an event loop factory, not {choice!r}'
            )
        library = import_module("uvloop" if choice == "uvloop" else "asyncio")
        make_loop = choice if callable(choice) else library.new_event_loop
        self._runner = asyncio.Runner(loop_factory=make_loop)
        self._has_loop = False
        self._worker = ThreadPoolExecutor(1, "shadowcap-lane") if choice == "threads" else None
        self._uses_event_loop = choice not in (None, "threads")
        self.pending_step: _PendingStep | None = None

    def bind_method(self, method: Callable[..., object]) -> Callable[..., object]:
        """Return a function that calls `method`, on the worker thread if this runtime has one."""
        worker = self._worker
        if worker is not None:
            return lambda *args: worker.submit(method, *args).result()
        return method

    def run_step(self, generator: StepGenerator) -> ScenarioStep:
        """Run `generator` to completion, or return a pending step if it suspends in an async scenario."""
        self.require_idle()
        awaited = (
            asyncio.sleep(0) if self._uses_event_loop and not get_running_loop() else next(generator, None)
        )
        if awaited is None:
            return _COMPLETED_STEP
        step = self.pending_step = _PendingStep(self, generator, awaited)
        if get_running_loop():
            return step
        self.run_awaitable(step)
        return _COMPLETED_STEP

    def run_awaitable(self, awaitable: Awaitable[object]) -> None:
        async def await_result() -> None:
            await awaitable

        if awaitable is not _COMPLETED_STEP:
            self._has_loop = True
            self._runner.run(await_result())

    def get_loop(self) -> asyncio.AbstractEventLoop | None:
        """Return the lane's event loop, or None if it has not used one."""
        return self._runner.get_loop() if self._has_loop else None

    def require_idle(self) -> None:
        """Raise `ShadowError` if the scenario has not awaited its previous step."""
        if self.pending_step is not None:
            raise ShadowError("the model is async, so the scenario must await each step before the next")

    def close(self) -> None:
        if self.pending_step is not None and iscoroutine(self.pending_step.awaited):
            with suppress(RuntimeError):
                self.pending_step.awaited.close()
        self._runner.close()
        if self._worker is not None:
            self._worker.shutdown()


class LabSession:
    """The object through which a scenario drives one lane's model. `compare` and `run_lane` create it.

    An async scenario must await `init`, `send`, `inject_event`, `inject_events` and `tick`, and may await a
    capture. A synchronous scenario ignores their results, even with an async model. Exceptions from the model
    propagate to the scenario.

    Attributes:
        config: The configuration of the shadow run.
        model: The lane's model.
    """

    def __init__(
        self, config: ShadowRunConfig, model: Any, runtime: LaneRuntime, clock: SeededClock, log: LaneLog
    ) -> None:
        self.config = config
        self.model = model
        self._update = runtime.bind_method(model.update)
        self._runtime = runtime
        self._clock = clock
        self._log = log
        self._has_started = False

    @property
    def now_ms(self) -> int:
        """The lane's clock, in milliseconds since the lane started."""
        return self._clock.now_ms

    @property
    def has_quit(self) -> bool:
        """Whether the model has returned `QUIT`."""
        return self._log.has_quit

    @property
    def frame_records(self) -> Sequence[FrameRecord]:
        """The frames captured so far."""
        return self._log.get_frame_records()

    @property
    def event_log(self) -> Sequence[EventRecord]:
        """The events logged so far."""
        return self._log.get_event_records()

    def init(self) -> ScenarioStep:
        """Call the model's `init`, if it has one, and deliver the follow-up messages that it returns.

        Returns:
            An awaitable for an async scenario.

        Raises:
            ShadowError: The previous step was not awaited, or there are 100,000 follow-ups.
        """
        return self._runtime.run_step(self._initialize_model())

    def send(self, message: object) -> ScenarioStep:
        """Pass `message` to the model's `update`, and then deliver its follow-ups in FIFO order.

        Args:
            message: The value to deliver. It is dropped if the model has quit.

        Returns:
            An awaitable for an async scenario.

        Raises:
            ShadowError: The previous step was not awaited, or there are 100,000 follow-ups.
        """
        return self._runtime.run_step(self._deliver_messages("message", (message,)))

    def inject_event(self, event: object) -> ScenarioStep:
        """Deliver an external event, such as a key press. It is like `send`, but is logged as "event".

        Args:
            event: The value to pass to the model's `update`.

        Returns:
            An awaitable for an async scenario.

        Raises:
            ShadowError: As for `send`.
        """
        return self.inject_events((event,))

    def inject_events(self, events: Iterable[object]) -> ScenarioStep:
        """Deliver several external events in order, each with its follow-ups.

        Args:
            events: The values to pass to the model's `update`.

        Returns:
            An awaitable for an async scenario.

        Raises:
            ShadowError: As for `send`.
        """
        return self._runtime.run_step(self._deliver_messages("event", events))

    def tick(self) -> ScenarioStep:
        """Advance the clock by `config.time_step_ms`, and deliver a `Tick`.

        Returns:
            An awaitable for an async scenario.

        Raises:
            ShadowError: As for `send`.
        """
        self._clock.now_ms += self.config.time_step_ms
        return self._runtime.run_step(self._deliver_messages("tick", (Tick(self._clock.now_ms),)))

    def capture_frame(self) -> FrameRecord:
        """Render the model with `view(*config.viewport)`, and add the frame to those that are compared.

        Returns:
            The frame's index, timestamp and checksum.

        Raises:
            ShadowError: The previous step was not awaited, or the frame contains an object that has no codec.
        """
        return self._capture_frame(*self.config.viewport)

    def capture_frame_at(self, width: int, height: int) -> FrameRecord:
        """Capture a frame like `capture_frame`, with another viewport.

        Args:
            width: The width to pass to the model's `view`.
            height: The height to pass to the model's `view`.

        Returns:
            The frame's index, timestamp and checksum.

        Raises:
            ShadowError: `width` or `height` is not a positive integer, or as for `capture_frame`.
        """
        return self._capture_frame(*validate_viewport((width, height)))

    def _capture_frame(self, width: int, height: int) -> FrameRecord:
        self._runtime.require_idle()
        self._clock.read_count = 0
        return self._log.add_frame(self._clock.now_ms, serialize_frame(self.model.view(width, height)))

    def _initialize_model(self) -> StepGenerator:
        if self._has_started:
            self._log.anomalies["init() was called on a model that had begun"] = None
        self._has_started = True
        self._log.add_event(self.now_ms, "init")
        if hasattr(self.model, "init"):
            yield from self._deliver_follow_ups(self._runtime.bind_method(self.model.init)())

    def _deliver_messages(self, kind: str, messages: Iterable[object]) -> StepGenerator:
        if not self._has_started and hasattr(self.model, "init"):
            self._log.anomalies["a message was delivered before init()"] = None
        self._has_started = True
        for message in messages:
            self._clock.read_count = 0
            if self._log.has_quit:
                self._log.anomalies["messages were dropped, since the model had quit"] = None
                return
            self._log.add_event(self._clock.now_ms, kind, None if kind == "tick" else message)
            outcome = self._update(message)
            if outcome is not None:
                yield from self._deliver_follow_ups(outcome)

    def _deliver_follow_ups(self, outcome: Any) -> StepGenerator:
        """Deliver the messages in `outcome`, a result of `update`, and their follow-ups, in FIFO order."""
        queue: deque[object] = deque()
        for _ in range(_MAX_FOLLOW_UPS):
            while isinstance(outcome, Future) or isawaitable(outcome):
                outcome = outcome.result() if isinstance(outcome, Future) else (yield outcome)
            if outcome is not None:
                is_sequence = isinstance(outcome, list | Iterator)
                queue.extend(islice(outcome, _MAX_FOLLOW_UPS) if is_sequence else [outcome])
            if not queue:
                return
            message = queue.popleft()
            if message is QUIT:
                self._log.has_quit = True
                return self._log.add_event(self.now_ms, "quit")
            self._log.add_event(self.now_ms, "follow-up", message)
            outcome = self._update(message)
        raise ShadowError(
            f"one message led to {_MAX_FOLLOW_UPS:,} follow-ups; update() is in an infinite loop"
        )
