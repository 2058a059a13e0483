"""Records http.client failures so that a replay raises each in the phase in which it occurred.

Journals refer to these exception classes by name, so they must not be renamed.
"""

from typing import Any

from shadowcap.adapters._http import HttpInterceptor
from shadowcap.adapters._http.interceptor import DescribeRequest

_CONNECTION_PLACEHOLDER = "<connection>"


class SendFailed(Exception):
    """Tells a replay that sending the next request fails. `args[0]` is the body size at the failure."""


class FailedBeyondProxy(Exception):
    """Wraps an error raised after the proxy was reached, which urllib3 does not report as `ProxyError`."""


class ResponseNotAwaited(Exception):
    """The client sent all or part of a request, and never called `getresponse()`."""


def record_connect_failure(
    interceptor: HttpInterceptor, connection: Any, error: Exception, describe_request: DescribeRequest
) -> None:
    # urllib3's errors refer to the connection, which holds key passwords and proxy credentials.
    recorded = _replace_in_error(error, connection, _CONNECTION_PLACEHOLDER)
    if getattr(connection, "_has_connected_to_proxy", False):
        cause, recorded = recorded, FailedBeyondProxy()
        recorded.__cause__ = cause
    interceptor.record_connect_error(recorded, describe_request)


def replay_connect_failure(
    interceptor: HttpInterceptor, connection: Any, describe_request: DescribeRequest
) -> int | None:
    """Raise the connect error that was recorded next. If a send must fail instead, return the body size."""
    error: BaseException
    try:
        interceptor.replay_connect_error(describe_request)
        return None
    except SendFailed as send_failure:
        return int(send_failure.args[0])
    except FailedBeyondProxy as wrapper:
        connection._has_connected_to_proxy = True
        error = wrapper.__cause__ or wrapper
    except Exception as failure:
        error = failure
    raise _replace_in_error(error, _CONNECTION_PLACEHOLDER, connection)


def _replace_in_error(error: BaseException, old: object, new: object) -> BaseException:
    """Return a copy of `error` with `old` replaced by `new`, or `error` itself if it does not hold `old`."""

    def is_old_value(value: object) -> bool:
        return type(value) is type(old) and value == old

    if not any(map(is_old_value, (*error.args, *vars(error).values()))):
        return error
    copy = type(error).__new__(type(error))
    copy.args = tuple(new if is_old_value(value) else value for value in error.args)
    vars(copy).update({name: new if is_old_value(value) else value for name, value in vars(error).items()})
    copy.__cause__ = error.__cause__
    return copy
