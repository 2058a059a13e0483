"""Imports and starts a user's application under a replay session, and invokes its recorded runs."""

import asyncio
import atexit
import inspect
import os
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from contextvars import Context
from functools import lru_cache, partial, reduce
from importlib import import_module
from types import MethodType, ModuleType
from typing import Any, NamedTuple, Unpack

from shadowcap._codec.comparison import find_opaque_paths
from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._codec.substitutes import Reference
from shadowcap._config import Profile
from shadowcap._errors import IncompleteCapture, ReplayAborted, ReplayError, ShadowcapError, UnusedCalls
from shadowcap._journal.read.models import Run
from shadowcap._journal.reader import Journal
from shadowcap._ports.arguments import get_port_reference
from shadowcap._ports.entry import get_declared_entries
from shadowcap._runtime.scopes import scope
from shadowcap._session.options import SessionOptions
from shadowcap._session.replay import Replay, replay
from shadowcap.adapters import inbound

__tracebackhide__ = True  # hides this module's frames from pytest tracebacks

_Parameter = inspect.Parameter


def bind_entry_point(run: Run, module_objects: Sequence[object]) -> Callable[[], object]:
    """Return the `@entry` function of `run`, bound to its recorded arguments.

    `module_objects` are the globals of the application's module. They supply port arguments and `self`.
    """
    function = _resolve_entry_point(run.name, module_objects)
    arguments = {
        name: _resolve_port(run, value, module_objects) if type(value) is Reference else value
        for name, value in run.arguments.items()
    }
    positional, keywords = _split_arguments(function, arguments)
    return partial(function, *positional, **keywords)


def find_opaque_arguments(arguments: dict[str, Any]) -> list[str]:
    """Return the field paths in `arguments` whose values were not captured."""
    return [path for path, _ in find_opaque_paths(unpack_tree(encode(arguments)[0]))]


def get_uncaptured_arguments_error(run: Run) -> IncompleteCapture | None:
    """Return an error if an argument of `run` was not captured, which could explain a failed replay."""
    if names := ", ".join(find_opaque_arguments(run.arguments)):
        return IncompleteCapture(
            f"{run.name} cannot be called again, since {names} was not captured\n"
            "  Register a codec for its type with register_codec, and record again."
        )
    return None


def _resolve_port(run: Run, reference: Reference, module_objects: Sequence[object]) -> object:
    for candidate in module_objects:
        if get_port_reference(None, candidate) == reference:  # type: ignore[arg-type]
            return candidate
    raise IncompleteCapture(f"{run.name} was passed a {reference.kind} that the application's module lacks")


def _resolve_entry_point(name: str, module_objects: Sequence[object]) -> Callable[..., Any]:
    """Return the entry point `name`. `self` is not recorded, so a method is bound to its only instance."""
    function = get_declared_entries().get(name)
    if function is None:
        raise UnusedCalls(f"the application has no entry point named {name}")
    first_parameter = next(iter(_get_parameters(function)), None)
    if first_parameter is None or first_parameter.name not in ("self", "cls"):
        return function
    owners = {
        id(candidate): candidate
        for candidate in module_objects
        if _is_method_owner(candidate, function, first_parameter.name)
    }
    if len(owners) != 1:
        raise IncompleteCapture(
            f"{name} is a method, and the application's module has {len(owners)} objects to call it on\n"
            "  Select one: --app module:object"
        )
    return MethodType(function, *owners.values())


def _split_arguments(
    function: Callable[..., Any], arguments: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Split recorded `arguments` into (args, kwargs). Keywords are used wherever the signature allows."""
    keywords, positional = dict(arguments), list[Any]()
    parameters = _get_parameters(function)
    has_var_positional = any(
        parameter.kind is _Parameter.VAR_POSITIONAL and parameter.name in keywords for parameter in parameters
    )
    last_kind = _Parameter.VAR_POSITIONAL if has_var_positional else _Parameter.POSITIONAL_ONLY
    for parameter in parameters:
        if parameter.kind > last_kind or parameter.name not in keywords:
            break
        value = keywords.pop(parameter.name)
        positional += value if parameter.kind is _Parameter.VAR_POSITIONAL else [value]
    return positional, {name.removeprefix("**"): value for name, value in keywords.items()}


@lru_cache(1024)
def _get_parameters(function: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    return tuple(inspect.signature(function).parameters.values())


def _is_method_owner(candidate: object, function: Callable[..., Any], first_parameter_name: str) -> bool:
    is_class = issubclass(type(candidate), type)
    if is_class != (first_parameter_name == "cls"):
        return False
    member = inspect.getattr_static(candidate if is_class else type(candidate), function.__name__, None)
    return getattr(member, "__func__", member) is function


class NoSuchApplication(ShadowcapError):
    """The application name does not resolve, or the object is not an ASGI or WSGI application."""


class Reply(NamedTuple):
    """The outcome of `RecordedRun.invoke()`.

    Attributes:
        result: The HTTP response, or the entry point's return value. None if the invocation raised.
        error: The exception that the application raised, or None. If the application converted an
            exception into an error response, as Django and Flask do, this is the last one that it logged.
    """

    result: Any = None
    error: BaseException | None = None

    @property
    def status(self) -> int | None:
        """The HTTP status code, or None if `result` is not an HTTP response."""
        return self.result.status if isinstance(self.result, inbound.Response) else None

    @property
    def failed(self) -> bool:
        """Whether `error` is set or `status` is 500 or higher."""
        return self.error is not None or (self.status or 0) >= 500

    def raise_for_failure(self) -> None:
        """Raise if the run failed, and otherwise return None.

        Raises:
            BaseException: `error`, with its original traceback, if it is set.
            AssertionError: `error` is None and `status` is 500 or higher.
        """
        if self.error is not None:
            raise self.error
        if self.failed:
            raise AssertionError(f"the application responded with status {self.status}")


class Application:
    """The application `name`: "module:object", or a module that imports `@entry` functions.

    Start-up calls are replayed as they were recorded before the run `first_run_id`. That session stays open
    until `close()`, to serve the threads and tasks that start-up created and to block I/O between runs.
    """

    def __init__(
        self,
        name: str,
        directory: str,
        journal: Journal,
        first_run_id: str | None,
        profile: Profile | None = None,
        **options: Unpack[SessionOptions],
    ) -> None:
        self.name = name
        self._directory = os.path.abspath(directory)
        self._journal = journal
        self._options = options
        self._first_run_id = first_run_id
        self._profile = profile
        self._context = Context()
        self._runner = asyncio.Runner()
        self._lifespan_stack = AsyncExitStack()
        self._has_reported_failure = False
        self._app: Any = None
        self._lifespan_state: dict[str, Any] = {}
        self._module_objects: list[object] = []

    def start(self) -> None:
        """Import and start the application. Raises its start-up error, or a replay error that it caught."""
        self._session = self._context.run(self._start_session)
        # Exit handlers run in reverse order, so these two enclose the application's own in a replay session.
        exit_stack = ExitStack()
        atexit.register(exit_stack.close)
        try:
            self._context.run(self._load_application)
        except BaseException:
            self.close()
            raise
        finally:
            atexit.register(lambda: exit_stack.callback(_stop_ignoring_errors, self._start_session()))

    def pop_background_failure(self) -> ReplayError | None:
        """Return the first replay failure of a thread or task outside any run. Later calls return None."""
        failure = None if self._has_reported_failure else self._session.failure
        self._has_reported_failure |= failure is not None
        return failure

    def close(self) -> None:
        self._context.run(self._shut_down)

    def create_run_replay(self, run: Run, profile: Profile | None = None) -> Replay:
        return self._create_replay(run.id, profile or self._profile)

    def prepare_invocation(self, run: Run) -> Callable[[], Reply]:
        """Return a function that sends the request of `run`, or calls its entry point, under replay."""
        if not inbound.is_request(run):
            return partial(self._invoke, bind_entry_point(run, self._module_objects))
        if self._app is None:
            raise NoSuchApplication(
                f"cannot replay HTTP requests: {self.name} is not an ASGI or WSGI application; "
                "name one as module:object"
            )
        if inbound.is_asgi(self._app):
            return partial(
                self._invoke, partial(inbound.send_request_async, self._app, run, self._lifespan_state)
            )
        return partial(self._invoke, partial(inbound.send_request, self._app, run))

    def _invoke(self, call: Callable[[], object]) -> Reply:
        try:
            result = call()
            result = self._run_coroutine(result) if isinstance(result, Coroutine) else result
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return Reply(error=error)
        return Reply(result, result.error if isinstance(result, inbound.Response) else None)

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self._runner.get_loop().run_until_complete(coroutine)

    def _start_session(self) -> Replay:
        return self._create_replay(self._first_run_id, self._profile).start()

    def _create_replay(self, run_id: str | None, profile: Profile | None) -> Replay:
        session = replay(
            self._journal, run=run_id, profile=profile, record_again="capture this build", **self._options
        )
        session.protects_files = True
        return session

    def _load_application(self) -> None:
        module_name, _, attribute = self.name.partition(":")
        if self._directory not in sys.path:
            sys.path.insert(0, self._directory)
        self._runner.get_loop()  # a module may request the event loop at import time
        try:
            with scope("start-up", shared=True):
                module = self._import_module(module_name)
                app_object = _resolve_attribute(module, attribute) if attribute else None
                self._module_objects = [app_object, *vars(module).values()]
                self._app = _resolve_web_application(app_object)
                if self._app is not None:
                    self._lifespan_state = self._run_coroutine(
                        self._lifespan_stack.enter_async_context(inbound.lifespan(self._app))
                    )
        finally:
            if self._session.failure is not None:  # any other exception is a consequence of this one
                raise self._session.failure from None

    def _import_module(self, name: str) -> ModuleType:
        try:
            return import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise NoSuchApplication(f"there is no module {name} in {self._directory}") from None

    def _shut_down(self) -> None:
        try:
            # Shutdown is seldom recorded. Its calls are blocked, which does not count as a failure.
            with suppress(Exception, ReplayAborted), self._runner:
                self._run_coroutine(self._lifespan_stack.aclose())
        finally:
            _stop_ignoring_errors(self._session)


def _resolve_attribute(module: ModuleType, path: str) -> object:
    try:
        return reduce(getattr, path.split("."), module)
    except AttributeError:
        raise NoSuchApplication(f"the module {module.__name__} has no {path}") from None


def _resolve_web_application(app_object: object) -> Any:
    """Return `app_object`, or its result if it is a factory, if that is an ASGI or WSGI app. Else None."""
    if not callable(app_object) or any(app_object is entry for entry in get_declared_entries().values()):
        return None
    is_sync_function = inspect.isfunction(app_object) and not inbound.is_asgi(app_object)
    app = app_object() if is_sync_function and _accepts_argument_count(app_object, 0) else app_object
    return app if callable(app) and _accepts_argument_count(app, 3 if inbound.is_asgi(app) else 2) else None


def _accepts_argument_count(function: Callable[..., object], argument_count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(argument_count))
    except (TypeError, ValueError):
        return False
    return True


def _stop_ignoring_errors(session: Replay) -> None:
    # this session does not replay the run, so the run's calls are reported as unused
    with suppress(ShadowcapError):
        session.stop()
