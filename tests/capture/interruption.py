"""Raises an exception at a chosen bytecode or line of shadowcap, as a signal handler can."""

import dis
import gc
import os
import sys
from itertools import count

import shadowcap

PACKAGE_DIRECTORY = os.path.dirname(shadowcap.__file__)


class Interrupter:
    """A trace function that raises `error_class` at the event with the index `event_index`."""

    def __init__(self, event_index, error_class, granularity):
        self.location = None
        self._remaining_count = event_index
        self._error_class = error_class
        self._granularity = granularity

    def trace(self, frame, event, argument):
        if event == "call":
            if not frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY) or is_in_finalizer(frame):
                return None
            frame.f_trace_opcodes = self._granularity == "opcode"
        elif event == self._granularity and not is_try_bookkeeping(frame):
            self._remaining_count -= 1
            if self._remaining_count < 0:
                self.location = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                raise self._error_class("interrupted")
        return self.trace


def is_in_finalizer(frame):
    """Python discards an exception in a finalizer, whoever raises it."""
    while frame is not None and frame.f_code.co_name != "__del__":
        frame = frame.f_back
    return frame is not None


def is_try_bookkeeping(frame):
    """These bytecodes implement `try` and are outside its protection. No signal handler runs at them."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in (
        "NOP",
        "PUSH_EXC_INFO",
        "POP_EXCEPT",
        "RERAISE",
        "COPY",
    )


def interrupt_everywhere(function, error_class=TimeoutError, granularity="line", step=1):
    """Call `function(index)` once for each event, and yield the index and the location of the exception."""
    sys._getframe().f_trace_opcodes = granularity == "opcode"  # Python 3.12 needs this before settrace()
    for index in count(0, step):
        interrupter, previous_trace, was_raised = (
            Interrupter(index, error_class, granularity),
            sys.gettrace(),
            False,
        )
        gc.disable()
        sys.settrace(interrupter.trace)
        try:
            function(index)
        except error_class:
            was_raised = True
        finally:
            sys.settrace(previous_trace)
            gc.enable()
        if interrupter.location is None:
            assert index > 10, "the trace function saw too few events"
            return
        assert was_raised, f"the exception at {interrupter.location} did not reach the caller"
        yield index, interrupter.location
