"""Records the iterator of an `executemany` or a COPY without reading ahead of the driver.

After a failure, a program may continue with the remaining items. So the driver runs first, and the call is
written afterwards with the items that the driver consumed. `CaptureBudget` limits how many are buffered.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import inf
from typing import Any

from shadowcap._runtime.context import CallContext
from shadowcap.adapters._sql.connection_state import SqlConnectionState, copy_parameters
from shadowcap.adapters._sql.operations import is_next_operation

__tracebackhide__ = True  # pytest shows the application's frames, not these

_BUFFER_TYPES = (str, bytes, bytearray, memoryview)

MAX_CAPTURED_ROWS = 100_000
MAX_CAPTURED_BYTES = 16 << 20


class CaptureBudget:
    """Limits how much of one statement's bulk data a capture buffers. Other sessions have no limit."""

    def __init__(self, context: CallContext) -> None:
        is_limited = context.engine.is_capturing
        self._remaining_rows = MAX_CAPTURED_ROWS if is_limited else inf
        self._remaining_bytes = MAX_CAPTURED_BYTES if is_limited else inf
        self.is_exceeded = False

    def try_reserve(self, item: object) -> bool:
        """Count `item`, a row or a block, and return whether it fits in the budget."""
        if self._remaining_bytes is not inf and not self.is_exceeded:
            self._remaining_rows -= not isinstance(item, _BUFFER_TYPES)
            self._remaining_bytes -= _estimate_size(item, depth=3)
            self.is_exceeded = self._remaining_rows < 0 or self._remaining_bytes < 0
        return not self.is_exceeded

    def try_reserve_all(self, items: Iterable[object]) -> bool:
        return self._remaining_bytes is inf or all(map(self.try_reserve, items))


def _estimate_size(value: object, depth: int) -> int:
    if isinstance(value, _BUFFER_TYPES):
        return len(value)
    if depth and isinstance(value, list | tuple | dict):
        members = value.values() if isinstance(value, dict) else value
        return sum([_estimate_size(member, depth - 1) for member in members])
    return 8


def report_oversize_input(state: SqlConnectionState, context: CallContext, operation_name: str) -> None:
    context.engine.report_unrecorded_io(
        context, "database", f"{state.database.resource} (a very large {operation_name})"
    )


class ParameterStream:
    """The rows of an `executemany`, or the blocks of a COPY. `send(items)` runs the live statement."""

    def __init__(
        self,
        state: SqlConnectionState,
        context: CallContext,
        items: Iterable[object],
        send: Callable[[Any], object],
        operation_name: str = "executemany",
    ) -> None:
        self._connection_state, self._context, self._operation_name = state, context, operation_name
        self._budget = CaptureBudget(context)
        self._consumed_count_call = state.build_call(context, "taken", {}, None)
        self._is_exhausted = False
        self._iterator_errors: list[Exception] = []
        self._driver_errors: list[BaseException] = []
        self._deferred_send: Callable[[], object] | None = None
        self.items: list[Any] = []
        if isinstance(items, list | tuple):
            self._deferred_send = partial(send, items)
            if self._budget.try_reserve_all(items):
                self.items = list(items)
        elif context.engine.is_replaying:
            self._consume_as_recorded(self._copy_items(iter(items)))
        else:
            self._send_and_record(send, self._copy_items(iter(items)))

    def run_call(self, perform: Callable[[Callable[[], None]], object]) -> None:
        """Call `perform(live)` to record or replay the call, then raise the iterator's error, if any."""
        if self._budget.is_exceeded:
            report_oversize_input(self._connection_state, self._context, self._operation_name)
            self._finish_live_call()
        else:
            perform(self._finish_live_call)
        if self._iterator_errors:
            raise self._iterator_errors.pop()

    def _finish_live_call(self) -> None:
        """Send a list or a tuple now. An iterator was sent already, so only its driver error is left."""
        if self._deferred_send is not None:
            self._deferred_send()
        elif self._driver_errors:
            raise self._driver_errors.pop()

    def _copy_items(self, items: Iterator[object]) -> Iterator[object]:
        try:
            for item in items:
                if self._budget.try_reserve(item):  # copy the row, since the application may reuse it
                    self.items.append(copy_parameters(item) if type(item) in (list, dict) else item)
                else:
                    self.items.clear()
                yield item
        except Exception as error:
            self._iterator_errors.append(error)
            self._is_exhausted = True
            raise
        self._is_exhausted = True

    def _send_and_record(self, send: Callable[[Any], object], items: Iterator[object]) -> None:
        """Run the statement. If the driver stops before the end of `items`, record how many it consumed."""
        try:
            send(items)
        except BaseException as error:
            if error not in self._iterator_errors:
                self._driver_errors.append(error)
                self._iterator_errors.clear()
        if not self._is_exhausted:
            self._connection_state.make_call(
                self._context, self._consumed_count_call, lambda *_: len(self.items)
            )

    def _consume_as_recorded(self, items: Iterator[object]) -> None:
        count_operation, max_count = self._consumed_count_call[0], inf
        while True:
            if (
                max_count is inf
                and count_operation is not None
                and is_next_operation(self._context, count_operation)
            ):
                max_count = self._connection_state.make_call(
                    self._context, self._consumed_count_call, lambda *_: 0
                )
            if len(self.items) >= max_count:
                return
            try:
                next(items)
            except Exception:  # exhausted, or the error is saved and raised after the call
                return
