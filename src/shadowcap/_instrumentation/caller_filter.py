"""Decides whether application code made a clock or random read, and names the calling function."""

import os
import sys
from functools import lru_cache
from types import FrameType

from shadowcap._runtime.context import CallContext, get_context

# Reads in these modules are attributed to their caller. Reads in infrastructure modules are not recorded.
_TRANSPARENT_MODULES = frozenset(
    """
    _pydatetime collections contextlib copy dataclasses datetime email functools gzip random sched secrets
    statistics tarfile typing uuid zipfile
    http.cookies urllib3.util.retry
    attr attrs msgspec pydantic pydantic_core time_machine wrapt shadowcap._instrumentation.random
    """.split()  # noqa: SIM905
)
_INFRASTRUCTURE_MODULES = sys.stdlib_module_names | frozenset(
    """
    shadowcap anyio eventlet gevent greenlet trio uvloop
    aiohappyeyeballs h11 h2 httpcore httpcore2 requests.sessions urllib3
    asyncpg grpc psycopg.waiting psycopg_pool pymysql
    daphne granian gunicorn hypercorn uvicorn waitress
    _pytest coverage execnet freezegun hypothesis pluggy pytest pytest_asyncio pytest_benchmark pytest_cov
    pytest_timeout xdist
    _pydev_bundle _pydevd_bundle debugpy ipykernel pydevd pyinstrument
    logbook loguru pythonjsonlogger rich structlog tqdm
    datadog ddtrace elasticapm logfire newrelic opentelemetry prometheus_client sentry_sdk statsd
    """.split()  # noqa: SIM905
)

seen_infrastructure_modules: set[str] = set()
"""The infrastructure modules seen so far. The C stubs skip calls from them without entering Python."""


def find_application_caller(frame: FrameType | None) -> tuple[CallContext, str] | None:
    """Return the context and the caller's name for a read in `frame`, or None if it is not recorded."""
    caller = get_caller_name(frame)
    context = None if caller is None else get_context()
    return None if context is None or caller is None else (context, caller)


def get_caller_name(frame: FrameType | None) -> str | None:
    """Return "module.function" for the application code at or above `frame`, or None for infrastructure."""
    while frame is not None:
        module, code = get_module_name(frame), frame.f_code
        is_application = _is_application(module)
        # Older time-machine stays installed outside `travel()`, where its functions only forward a read.
        # Its methods read the clock to compute the mocked time.
        if is_application is False or (module == "time_machine" and "." in code.co_qualname):
            return None
        # Dataclasses and attrs compile their constructors in the application's own module.
        if is_application and not (code.co_name == "__init__" and code.co_filename.startswith("<")):
            return _get_stable_name(
                _get_main_module_name(frame) if module == "__main__" else module, code.co_qualname
            )
        frame = frame.f_back
    return None


def get_module_name(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else ""


def is_infrastructure(module: str) -> bool:
    return _is_application(module) is False


@lru_cache(4096)
def _is_application(module: str) -> bool | None:
    """Return None for a transparent module, whose caller decides."""
    package = module.partition(".")[0]
    if package in _TRANSPARENT_MODULES or module in _TRANSPARENT_MODULES:
        return None
    if package in _INFRASTRUCTURE_MODULES or module in _INFRASTRUCTURE_MODULES:
        seen_infrastructure_modules.add(module)
        return False
    return True


def _get_main_module_name(frame: FrameType) -> str:
    """Return the name that `__main__` would have if a test imported it."""
    spec = frame.f_globals.get("__spec__")
    return spec.name if spec else _get_file_stem(frame.f_code.co_filename)


@lru_cache(64)
def _get_file_stem(path: str) -> str:
    return os.path.basename(path).removesuffix(".py")


@lru_cache(4096)
def _get_stable_name(module: str, function: str) -> str:
    # Since Python 3.12 a comprehension has no frame of its own.
    while function.endswith(("<listcomp>", "<setcomp>", "<dictcomp>")):
        function = function.rpartition(".")[0].removesuffix(".<locals>")
    return f"{module}.{function or '<module>'}"
