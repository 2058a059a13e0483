"""Replaces `Connection.wait`, and makes a call for each exchange that a patched generator yields.

An exchange is a tuple `(call, live, serialize)`: the `SqlCall`, psycopg's own generator, and a function that
converts that generator's return value to `ResultData`. On replay, only `call` is set.
"""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import coroutine
from typing import Any, Final, NoReturn

import psycopg
from psycopg.pq.abc import PGconn

from shadowcap._errors import LiveCallBlocked
from shadowcap._interrupts import reraise_interrupt
from shadowcap._record.calls import BlockingCall
from shadowcap._runtime.context import (
    CallContext,
    SuppressedContext,
    current_context,
    override_context,
    report_unrecorded_io,
    suppress_recording,
)
from shadowcap.adapters import Hook, patch
from shadowcap.adapters._sql.connection_state import SqlCall
from shadowcap.adapters._sql.operations import Method
from shadowcap.adapters._sql.postgres.psycopg.connection_state import PsycopgConnectionState, PsycopgGenerator
from shadowcap.adapters._sql.postgres.psycopg.internals import PsycopgConnection, PsycopgPipeline

__tracebackhide__ = True  # pytest shows the application's frames, not these

GeneratorFunction = Callable[..., PsycopgGenerator]

STATE_ATTRIBUTE: Final = "_shadowcap"  # set on the connection

active_states: dict[PGconn, PsycopgConnectionState] = {}
"""The state of each connection whose `wait` is advancing a generator, by `PGconn`."""


def patch_generator(
    owner: object, name: str, handler: GeneratorFunction, find_pgconn: Callable[[Any], PGconn]
) -> Hook:
    """Redirect the generator function `name` to `handler(state, live, *args)` while a driver runs it."""

    def wrap_generator(original: GeneratorFunction) -> GeneratorFunction:
        def run_generator(first: object, /, *args: object, **kwargs: object) -> PsycopgGenerator:
            live = original(first, *args, **kwargs)
            state = active_states.get(find_pgconn(first))
            return (yield from live if state is None else handler(state, live, first, *args, **kwargs))

        return run_generator

    return patch(owner, name, wrap_generator)


def get_pgconn(holder: PsycopgConnection | PsycopgPipeline) -> PGconn:
    return holder.pgconn


class GeneratorDriver:
    """Advances one psycopg generator from exchange to exchange.

    A recording calls the connection's original `wait` once, with a generator that records each exchange. A
    replay has no I/O to wait for, and never calls it.
    """

    __slots__ = (
        "_connection_state",
        "_context",
        "_error",
        "_generator",
        "_is_aborted",
        "_is_recorded",
        "_live_generator",
        "_outer_error",
        "_serialize",
        "call",
        "value",
    )

    def __init__(
        self, state: PsycopgConnectionState, context: CallContext, generator: PsycopgGenerator
    ) -> None:
        self._connection_state, self._context, self._generator = state, context, generator
        self._error: BaseException | None = None
        self._outer_error = sys.exception()  # the exception that the application is handling, if any
        self._is_aborted, self._is_recorded = False, True
        self.value: object = None

    def drive(self, wait: Callable[[PsycopgGenerator], object]) -> object:
        state, context = self._connection_state, self._context
        if not context.engine.is_replaying:
            recording = self._record_exchanges(current_context.get(), BlockingCall(self._run_exchange))
            with suppress_recording(context.engine):
                try:
                    return wait(recording)
                except BaseException as error:
                    self._abort_exchange(recording, error)
                    raise
        while self._advance_generator():
            try:
                self.value = state.make_call(context, self.call, _reject_live_call)
            except BaseException as error:
                self._error = error
        return self.value

    async def drive_async(self, wait: Callable[[PsycopgGenerator], Awaitable[object]]) -> object:
        state, context = self._connection_state, self._context
        if not context.engine.is_replaying:
            recording = self._record_exchanges(current_context.get(), self._run_exchange)
            with suppress_recording(context.engine):
                try:
                    return await wait(recording)
                except BaseException as error:
                    self._abort_exchange(recording, error)
                    raise
        while self._advance_generator():
            try:
                self.value = await state.make_call_async(context, self.call, _reject_live_call)
            except GeneratorExit:
                raise
            except BaseException as error:
                self._error = error
        return self.value

    def _record_exchanges(
        self, context: CallContext | SuppressedContext | None, exchange: Method
    ) -> PsycopgGenerator:
        """Record each exchange. psycopg's wait states are yielded through the recorder's coroutine."""
        with override_context(context):
            while self._advance_generator():
                call: SqlCall = self.call if self._is_recorded else (None, {})
                try:
                    yield from self._connection_state.make_call_async(
                        self._context, call, exchange
                    ).__await__()
                except BaseException as error:
                    if self._is_aborted:
                        raise
                    if error is not self._outer_error:
                        self._error = self._error or error
            return self.value

    def _abort_exchange(self, recording: PsycopgGenerator, error: BaseException) -> None:
        """Record `error`, which `wait` raised, as the outcome of the current exchange."""
        self._is_aborted, traceback = True, error.__traceback__
        with suppress(type(error), psycopg.Error):
            recording.throw(error)
        error.__traceback__ = traceback

    @coroutine
    def _run_exchange(self, *_: object, **__: object) -> PsycopgGenerator:
        """Run the live generator, save its outcome for psycopg, and return or raise the journal form."""
        state = self._connection_state
        state.notice_buffer.messages = []
        try:
            try:
                self.value = yield from self._live_generator
            except psycopg.Error as error:
                self._error = error
            interrupt = sys.exception()
            if interrupt is not self._outer_error and not isinstance(interrupt, Exception | None):
                # `wait` has cancelled the statement and is draining it. The caller gets the interrupt, so
                # a replay stops here, and what psycopg does after a success is not part of the run.
                self._outer_error, self._is_recorded = interrupt, self._error is not None
                raise interrupt
            if isinstance(self._error, psycopg.Error):
                raise state.copy_redacted_error(self._error, self.call) from None
            return self._serialize_result()
        finally:
            state.notice_buffer.messages = None

    def _serialize_result(self) -> object:
        if self.call[0] is None:
            return None
        try:
            return self._connection_state.serialize_result(self._serialize(self.value), self.call)
        except Exception as error:
            reraise_interrupt(error)
            self._connection_state.report_unrecorded_result(self._context, self.call)
            return None

    def _advance_generator(self) -> bool:
        """Send the last outcome to the generator. Return False if it finished, or else load its exchange."""
        state, generator = self._connection_state, self._generator
        pgconn, state.context = state.pgconn, self._context
        active_states[pgconn] = state
        try:
            step = generator.send(self.value) if self._error is None else generator.throw(self._error)
        except StopIteration as finished:
            self.value = finished.value
            return False
        finally:
            self._error = None
            active_states.pop(pgconn, None)
        self.value = None
        self.call, self._live_generator, self._serialize = (
            step if type(step) is tuple else self._handle_unhooked_generator(step)
        )
        return True

    def _handle_unhooked_generator(self, wait_state: object) -> tuple[SqlCall, PsycopgGenerator, None]:
        """Report and continue a generator that is not patched and has yielded `wait_state`."""
        report_unrecorded_io("database", self._connection_state.name)
        if self._connection_state.fake_server is not None:
            _reject_live_call()
        generator, self._generator = self._generator, _echo_sent_value()
        next(self._generator)
        return (None, {}), _resume_generator(generator, wait_state), None


def _reject_live_call(*_: object, **__: object) -> NoReturn:
    raise LiveCallBlocked("a replayed psycopg connection cannot make a live call")


def _resume_generator(generator: PsycopgGenerator, wait_state: object) -> PsycopgGenerator:
    try:
        while True:
            wait_state = generator.send((yield wait_state))
    except StopIteration as finished:
        return finished.value


def _echo_sent_value() -> PsycopgGenerator:
    return (yield)
