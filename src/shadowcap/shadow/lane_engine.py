"""The pass-through session and engine of a lane, and its simulated clock and seeded random source."""

import random
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Final
from uuid import UUID

from shadowcap._runtime.branches import ActiveRun, Branch
from shadowcap._runtime.context import CallContext, suppress_recording
from shadowcap._runtime.engine import Engine, Function, Keywords, Positionals, ScheduleTimer
from shadowcap._runtime.operation import CallTarget, Operation
from shadowcap._session.base import Session
from shadowcap._session.options import build_engine_settings
from shadowcap.shadow.config import ShadowError

EPOCH_MS: Final = 1_704_067_200_000  # 2024-01-01, UTC
STALL_TIMEOUT_SECONDS = 30.0
_MIN_POLLING_READS: Final = 10


class PassThroughSession(Session):
    """The session of a lane without a journal. Its ports are live, and nothing is recorded."""

    def _open_engine(self) -> Engine:
        return PassThroughEngine(self.path, build_engine_settings(self._options))

    def _close_engine(self, error: BaseException | None) -> None:
        pass


class PassThroughEngine(Engine):
    """Calls ports directly. Inside a port the clock and entropy are real, as they are during a recording."""

    is_replaying = False

    def call(
        self,
        context: CallContext,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> object:
        with suppress_recording(self):
            return target.wrap_result(function(*args, **kwargs))

    async def call_async(
        self,
        context: CallContext,
        operation: Operation,
        target: CallTarget,
        function: Function,
        args: Positionals,
        kwargs: Keywords,
    ) -> object:
        with suppress_recording(self):
            return target.wrap_result(await function(*args, **kwargs))

    def start_run(
        self,
        context: CallContext,
        operation: Operation,
        args: Positionals,
        kwargs: Keywords,
        inbound: bool = False,
    ) -> Branch:
        return Branch(ActiveRun(0), is_transient=False)

    def end_run(
        self, context: CallContext, operation: Operation, outcome: object, raised: bool, failed: bool = False
    ) -> None:
        pass

    def read_source(
        self, context: CallContext, source: str, caller: str, read_live: Callable[[], object]
    ) -> object:
        return read_live()

    def sleep(self, context: CallContext, caller: str, delay: float, sleep: Callable[[float], None]) -> None:
        sleep(delay)

    def set_timer(
        self,
        context: CallContext,
        caller: str,
        delay: float,
        schedule: ScheduleTimer,
        callback: Callable[[], None],
        wakeup_future: object,
    ) -> object:
        return schedule(delay, callback)

    async def run_checkpoint(self, context: CallContext, caller: str) -> None:
        pass

    def report_unrecorded_io(
        self, context: CallContext | None, kind: str, target: str, is_allowed: bool = False
    ) -> None:
        pass


class SeededClock:
    """A lane's simulated clock and seeded random source.

    All branches share one random stream, so work that moves to a thread gets the same numbers.
    """

    def __init__(self, seed: int) -> None:
        self.now_ms = 0
        self.read_count = 0  # clock reads since the scenario's last step
        self._first_read_time = 0.0
        self._random = random.Random(seed)
        self._uuid_random = random.Random(f"ids {seed}")

    @contextmanager
    def patch_engine(self, engine: Engine) -> Iterator[None]:
        """Serve the clock and entropy reads of `engine` for the duration of the block."""
        outer_state = random.getstate()
        random.seed()  # discards an earlier lane's seed, and the cached value of gauss()
        vars(engine).update(read_source=self._read_source, keeps_seeds=True)
        try:
            yield
        finally:
            del vars(engine)["read_source"], vars(engine)["keeps_seeds"]
            random.seed()
            random.setstate(outer_state)

    def _read_source(
        self, context: CallContext, source: str, caller: str, read_live: Callable[[], object]
    ) -> object:
        if source == "random":
            return self._random.random()
        if source in ("time", "monotonic"):
            self._check_clock_polling(caller)
            return (self.now_ms + (EPOCH_MS if source == "time" else 0)) * 10**6
        if source == "uuid4":
            return str(UUID(int=self._uuid_random.getrandbits(128), version=4))
        function, _, arguments = source.partition("(")
        if not arguments:  # not a random draw: for example, the set of finished jobs
            return read_live()
        return self._draw_random(function, *map(int, re.findall(r"\d+", arguments)))

    def _draw_random(self, function: str, size: int, count: int = 0) -> int | bytes:
        if function == "getrandbits":
            return self._random.getrandbits(size)
        if function == "shuffle":
            self._random.shuffle(indexes := list(range(size)))
        else:
            indexes = getattr(self._random, function)(range(size), k=count)
        return struct.pack(f"<{len(indexes)}q", *indexes)

    def _check_clock_polling(self, caller: str) -> None:
        """Raise `ShadowError` if `caller` seems to be waiting for the clock, which only `tick()` advances."""
        self.read_count += 1
        if self.read_count == 1:
            self._first_read_time = perf_counter()
        elif (
            self.read_count > _MIN_POLLING_READS
            and perf_counter() - self._first_read_time > STALL_TIMEOUT_SECONDS
        ):
            raise ShadowError(
                f"{caller} has polled the clock for {STALL_TIMEOUT_SECONDS:g} s; "
                "in a lane it moves only when the scenario calls tick()"
            )
