"""The public exception classes. Each takes a message as its only argument."""


class ShadowcapError(Exception):
    """The base class of every error that shadowcap defines, except `ReplayAborted`."""


class JournalError(ShadowcapError):
    """A journal cannot be read or written."""


class ReplayError(ShadowcapError):
    """A replay did not reproduce the recording.

    The first failure is raised at the call, and again when the `replay` block ends.
    """


class MissingCall(ReplayError):
    """No recorded call matches the program's call, or one of its arguments cannot be compared."""


class AmbiguousCall(ReplayError):
    """Several branches recorded different results for a call, and the live branch cannot be identified."""


class OutOfOrder(ReplayError):
    """A call overtook another, or the recorded order made no progress within `Profile.stall_limit`."""


class UnusedCalls(ReplayError):
    """The replay ended before the program had made every recorded call."""


class OutcomeChanged(ReplayError):
    """An entry point's return value or exception differs from the recorded one."""


class IncompleteCapture(ReplayError):
    """The journal lacks data that the replay needs: dropped events, omitted payloads or unrecorded I/O."""


class LiveCallBlocked(ReplayError):
    """The program tried to reach a live service during a replay."""


class ReplayAborted(BaseException):
    """Stops a branch that keeps catching replay errors. The `replay` block then raises the first of them.

    It derives from `BaseException`, so that `except Exception` does not catch it.
    """


# Tracebacks should show the name that users import.
for _error in [value for value in globals().values() if isinstance(value, type)]:
    _error.__module__ = "shadowcap"
