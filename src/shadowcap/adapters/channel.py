"""The per-call adapter API: `Endpoint`, its call channel `Line`, and `Translation`."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from shadowcap._codec.encoder import encode
from shadowcap._instrumentation.socket_address import is_own_server
from shadowcap._interrupts import is_interrupt, reraise_interrupt
from shadowcap._journal.format.events import READ_ONLY, SHARED, OperationInfo
from shadowcap._record.endpoints import create_endpoint_target
from shadowcap._runtime.context import CallContext, active_engines, get_call_context, suppress_recording
from shadowcap._runtime.engine import Engine
from shadowcap._runtime.operation import CallTarget, Operation, SerializedValue

__tracebackhide__ = True  # pytest shows the application's frames, not these

CallArguments = dict[str, Any]


class Endpoint:
    """The service that a client connects to.

    On replay, each combination of `address` and `role` of a resource binds to one recorded combination.

    Args:
        adapter: The adapter's name, as given in `adapters=[...]`.
        resource: The service's logical name in the journal. A session's `hosts=` option can override it.
        address: "host:port" or the path of a Unix socket. It is matched against `allow=` and `hosts=`.
        settings: Client settings that affect results. They are part of every call's key.
        role: The user name that the client connects with.

    Attributes:
        adapter: The `adapter` argument.
        resource: The `resource` argument, before `hosts=` is applied.
        address: The `address` argument.
        role: The `role` argument.
    """

    def __init__(
        self,
        adapter: str,
        resource: str,
        address: str = "",
        settings: Mapping[str, object] | None = None,
        *,
        role: str = "",
    ) -> None:
        self.adapter = adapter
        self.resource = resource
        self.address = address
        self.role = role
        self._settings = dict(settings or {})
        self._key = resource, address, role, encode(self._settings)[0]

    def line(self, *, shared: bool = False) -> "Line | None":
        """Open the channel through which one call is recorded or replayed.

        Open a new channel for each call, because a channel holds the caller's current scope and branch.

        Args:
            shared: Whether this is a shared call, which can be replayed in any run, any number of times.

        Returns:
            The channel, or None if the adapter must call the client directly: no session applies to the
            caller, recording is suppressed, or the session has not enabled this adapter.
        """
        context = get_call_context(shared) if active_engines else None
        if context is None or self.adapter not in context.engine.adapters:
            return None
        resolved = context.engine.session_state[_create_endpoint_cache]
        resource, live_reason, target = resolved.get(self._key) or resolved.setdefault(
            self._key, self._resolve_in_session(context.engine)
        )
        if live_reason:
            context.engine.report_unrecorded_io(context, live_reason, self.address, is_allowed=True)
        return (_PassThroughLine if live_reason else Line)(context, resource, target, shared)

    def _resolve_in_session(self, engine: Engine) -> tuple[str, str | None, CallTarget]:
        resource, live_reason = self._resolve_resource(engine)
        if live_reason:
            return resource, live_reason, CallTarget()
        return (
            resource,
            None,
            create_endpoint_target(engine, resource, self.address, self.role, self._settings),
        )

    def _resolve_resource(self, engine: Engine) -> tuple[str, str | None]:
        """Return the resource name in the session of `engine`, and why it is not recorded (None if it is)."""
        for pattern, resource in engine.hosts.items():
            if self._matches_host_pattern(pattern):
                return resource, None
        host, _, port = self.address.lower().rpartition(":")
        if port.isdecimal() and is_own_server(host.strip("[]"), int(port)):
            return self.resource, "own server"
        return self.resource, "connection" if engine.is_allow_listed(self.address) else None

    def _matches_host_pattern(self, pattern: str) -> bool:
        """Return whether the `hosts=` key `pattern` names this endpoint.

        A glob must contain the port or the resource name, so that an HTTP pattern such as "127.0.0.1:*"
        does not match every other service on that host.
        """
        if "/" in pattern and fnmatchcase(f"{self.address}/{self.resource}", pattern):
            return True
        has_port = pattern.rpartition(":")[2].isdecimal()
        return pattern in (self.resource, self.address) or (has_port and fnmatchcase(self.address, pattern))


def _create_endpoint_cache(
    _: Engine,
) -> dict[tuple[str, str, str, bytes], tuple[str, str | None, CallTarget]]:
    """Return a session's cache of `Endpoint._resolve_in_session` results, by `Endpoint._key`."""
    return {}


class Translation:
    """Converts a call's result or exception to serializable data for the journal, and back.

    Subclass it and pass an instance to `Line.call`. Each method returns its argument by default. While
    recording, the caller always gets the original result or exception. If `store` or `store_error` raises
    an `Exception`, the caller is unaffected and the call is marked as not captured.
    """

    def store(self, result: Any) -> Any:
        """Convert a live result while recording.

        Args:
            result: The value that the `live` callback returned. It must not be modified.

        Returns:
            The data to write to the journal.
        """
        return result

    def restore(self, stored: Any) -> Any:
        """Rebuild a result on replay.

        Args:
            stored: The data that `store` returned, after redaction, or a value that a test provided.

        Returns:
            The value for `Line.call` to return.
        """
        return stored

    def store_error(self, error: Exception) -> Exception:
        """Convert a live exception while recording.

        Args:
            error: The exception that the `live` callback raised. It must not be modified.

        Returns:
            The exception to write to the journal, which is the one that a replay raises.
        """
        return error


class Line:
    """The channel through which an adapter records or replays one call. Get it from `Endpoint.line`.

    Attributes:
        resource: The endpoint's resource name in this session, after `hosts=` is applied.
        recorded: False if calls run live in every mode, because the address is in `allow=` or belongs to a
            server in this process.
    """

    __slots__ = ("_flags", "_target", "context", "resource")
    recorded = True

    def __init__(self, context: CallContext, resource: str, target: CallTarget, shared: bool) -> None:
        self.context = context
        self.resource = resource
        self._target = target
        self._flags = SHARED if shared else 0

    @property
    def replaying(self) -> bool:
        """Whether results come from the journal. If so, the adapter must skip I/O such as connecting."""
        return self.recorded and self.context.engine.is_replaying

    def live(self) -> AbstractContextManager[None]:
        """Suppress recording for real I/O that is not a call, such as connecting.

        Returns:
            A context manager. In its block nothing is recorded, and the I/O guards are disabled.
        """
        return suppress_recording(self.context.engine)

    def _get_operation(self, name: str, read_only: bool) -> Operation:
        return _create_operation(self.resource, name, self._flags | (READ_ONLY if read_only else 0))

    def call(
        self,
        name: str,
        arguments: CallArguments,
        live: Callable[[], object],
        *,
        read_only: bool = False,
        translation: Translation | None = None,
    ) -> Any:
        """Record or replay one call.

        Args:
            name: The operation's name.
            arguments: The serializable arguments by name. A replay matches the call by them.
            live: Performs the real call. A replay runs it only for a miss under `on_miss="live"`.
            read_only: Whether the call has no side effects, so that a replay may reorder it among reads.
            translation: Converts a result or an exception that is not serializable.

        Returns:
            The result of `live`, or on replay the recorded result.

        Raises:
            ReplayError: On replay, the call was not recorded, is out of order, or was captured incompletely.
            Exception: The exception that `live` raised, or on replay the recorded one.
        """
        if translation is not None:
            with _TranslatedCall(translation) as translated_call:
                translated_call.stored_result = self.call(
                    name, arguments, lambda: translated_call.run_live(live), read_only=read_only
                )
            return translated_call.get_result()
        context, operation = self.context, self._get_operation(name, read_only)
        return context.engine.call(
            context, operation, self._target, lambda _: live(), _serialize_arguments(arguments), {}
        )

    async def call_async(
        self,
        name: str,
        arguments: CallArguments,
        live: Callable[[], Awaitable[object]],
        *,
        read_only: bool = False,
        translation: Translation | None = None,
    ) -> Any:
        """Record or replay one asynchronous call.

        Args:
            name: The operation's name.
            arguments: The serializable arguments by name. A replay matches the call by them.
            live: Returns an awaitable that performs the real call. A replay runs it only for a miss under
                `on_miss="live"`.
            read_only: Whether the call has no side effects, so that a replay may reorder it among reads.
            translation: Converts a result or an exception that is not serializable.

        Returns:
            The awaited result of `live`, or on replay the recorded result.

        Raises:
            ReplayError: On replay, the call was not recorded, is out of order, or was captured incompletely.
            Exception: The exception that `live` raised, or on replay the recorded one.
        """
        if translation is not None:
            with _TranslatedCall(translation) as translated_call:
                translated_call.stored_result = await self.call_async(
                    name, arguments, lambda: translated_call.run_live_async(live), read_only=read_only
                )
            return translated_call.get_result()
        context, operation = self.context, self._get_operation(name, read_only)
        return await context.engine.call_async(
            context, operation, self._target, lambda _: live(), _serialize_arguments(arguments), {}
        )


class _PassThroughLine(Line):
    """The channel to an allowed host or an in-process server. Its calls run live in every mode."""

    __slots__ = ()
    recorded = False

    def call(
        self, name: str, arguments: CallArguments, live: Callable[[], object], **options: object
    ) -> object:
        with self.live():
            return live()

    async def call_async(
        self, name: str, arguments: CallArguments, live: Callable[[], Awaitable[object]], **options: object
    ) -> object:
        with self.live():
            return await live()


class _TranslatedCall:
    """Passes the translated outcome of a call to the engine, and keeps the original for the caller."""

    def __init__(self, translation: Translation) -> None:
        self._translation = translation
        self.stored_result: object = None
        self._results: list[object] = []
        self._errors: list[Exception] = []

    def run_live(self, live: Callable[[], object]) -> object:
        try:
            result = live()
        except Exception as error:
            stored_error = self._translate_error(error)
        else:
            return self._translate_result(result)
        raise stored_error

    async def run_live_async(self, live: Callable[[], Awaitable[object]]) -> object:
        try:
            result = await live()
        except Exception as error:
            stored_error = self._translate_error(error)
        else:
            return self._translate_result(result)
        raise stored_error

    def _translate_result(self, result: object) -> object:
        self._results.append(result)
        try:
            return self._translation.store(result)
        except Exception as error:
            reraise_interrupt(error)
            return object()  # not serializable, so the engine marks the call as not captured

    def _translate_error(self, error: Exception) -> Exception:
        self._errors.append(error)
        try:
            return self._translation.store_error(error)
        except Exception as translation_error:
            reraise_interrupt(translation_error)
            return RuntimeError(object())

    def __enter__(self) -> "_TranslatedCall":
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        """Suppress the translated form of a live exception, but never an exception from a signal handler."""
        return bool(self._errors) and isinstance(error, Exception) and not is_interrupt(error)

    def get_result(self) -> object:
        if self._errors:
            raise self._errors.pop()
        return self._results.pop() if self._results else self._translation.restore(self.stored_result)


class AdapterOperation(Operation):
    """An adapter's operation. It has no `@operation` decorator, so only a profile can ignore its fields."""

    __slots__ = ()
    may_return_coroutine = False

    def format_ignore_hint(self, paths: str) -> str:
        return f"Profile(ignore={paths})"


@lru_cache(4096)
def _create_operation(resource: str, name: str, flags: int) -> Operation:
    return AdapterOperation(OperationInfo(resource, name), flags=flags)


def _serialize_arguments(arguments: CallArguments) -> tuple[SerializedValue]:
    return (SerializedValue(lambda: encode(arguments)[0], False),)
