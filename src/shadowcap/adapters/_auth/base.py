"""Wrappers that record one library function as a port, without storing its keys in the journal."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any, Final, cast

from shadowcap._codec.encoder import encode, try_pack_data
from shadowcap._codec.placeholders import WILDCARD_PATTERN, has_placeholder
from shadowcap._errors import ReplayError
from shadowcap._instrumentation.native_patch import patch_code
from shadowcap._instrumentation.random import is_generating_secret
from shadowcap._interrupts import reraise_interrupt
from shadowcap._journal.format.events import READ_ONLY, OperationInfo
from shadowcap._redaction.containers import decompress
from shadowcap._redaction.encodings import decode_base64
from shadowcap._runtime.context import CallContext, current_context, get_context
from shadowcap._runtime.engine import Engine, RecordingEngine
from shadowcap._runtime.operation import CallTarget, Operation, SerializedValue
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters.library_hook import hook_library

if TYPE_CHECKING:
    from shadowcap.adapters.inbound.exchange import InboundExchange

__tracebackhide__ = True  # pytest shows the application's frames, not these

LibraryFunction = Callable[..., Any]

# These are recorded only within a request. The other libraries also receive placeholders in jobs and tests,
# since sessions and password hashes come from a database.
_REQUEST_ONLY_RESOURCES = ("itsdangerous", "jwt")
_NO_TARGET = CallTarget()
_is_running_live = ContextVar("shadowcap.verifiers", default=False)

# The first supported and the first unsupported version of each package.
_SUPPORTED_VERSIONS: Final = {
    "argon2": ("19.1", "27"),
    "bcrypt": ("3.1", "6"),
    "django": ("4.2", "7"),
    "flask": ("2.0", "4"),
    "itsdangerous": ("1.1", "3"),
    "jwt": ("2.0", "3"),
    "passlib": ("1.7", "2"),
    "pwdlib": ("0.2", "1"),
    "werkzeug": ("1.0", "4"),
}

_MAX_PAYLOAD_BYTES = 16 << 20


class _SyncOperation(Operation):
    """An operation whose result is never a coroutine."""

    __slots__ = ()
    may_return_coroutine = False


class Verifier:
    """Records calls to a library function as operation `name` of `resource`.

    `select_arguments` has the signature of the function, and returns the arguments to record. `secret` lists
    field paths to redact. A subclass overrides the `encode_*` and `decode_*` methods if a result or an error
    cannot be stored unchanged.
    """

    can_run_live = True  # the real function works on replay, as it needs only its arguments and its key

    def __init__(
        self, resource: str, name: str, select_arguments: LibraryFunction, secret: Iterable[str] = ()
    ) -> None:
        self._select_arguments = select_arguments
        self._needs_request = resource in _REQUEST_ONLY_RESOURCES
        self._operation = _SyncOperation(OperationInfo(resource, name), flags=READ_ONLY, secret=secret)

    def encode_result(self, result: Any) -> object:
        return result

    def decode_result(self, stored: Any) -> object:
        return stored

    def encode_error(self, error: Exception) -> Exception:
        return error

    def decode_error(self, stored: Exception) -> Exception:
        return stored

    def patch_attribute(self, owner: type, name: str) -> Hook:
        """Return a hook that replaces attribute `name` of `owner` with a recording wrapper."""

        def make_wrapper(original: LibraryFunction) -> LibraryFunction:
            return wraps(original)(lambda *args, **kwargs: self(original, *args, **kwargs))

        return patch(owner, name, make_wrapper)

    def patch_function(self, function: LibraryFunction) -> Hook:
        """Return a hook that patches the code of `function`, so that existing references are recorded too."""
        return patch_code(function, self)

    def __call__(self, original: LibraryFunction, /, *args: object, **kwargs: object) -> Any:
        context = _get_recording_context(self._needs_request)
        try:
            arguments = self._select_arguments(*args, **kwargs) if context else {}
        except Exception as error:  # let the library raise its own error for invalid arguments
            reraise_interrupt(error)
            context = None
        if context is None:
            return original(*args, **kwargs)
        dispatch = self._replay_call if context.engine.is_replaying else self._record_call
        return dispatch(context, arguments, lambda: original(*args, **kwargs))

    def _call_engine(
        self, context: CallContext, call_live: LibraryFunction, arguments: dict[str, object]
    ) -> object:
        if (packed := try_pack_data(arguments)) is None:
            return context.engine.call(context, self._operation, _NO_TARGET, call_live, (), arguments)
        return context.engine.call(
            context, self._operation, _NO_TARGET, call_live, (SerializedValue.from_bytes(packed),), {}
        )

    def _record_call(
        self, context: CallContext, arguments: dict[str, object], function: Callable[[], object]
    ) -> object:
        """Call `function` exactly once and record it. A recording error only marks the run as incomplete."""
        results: list[object] = []
        errors: list[Exception] = []

        def call_live(*_: object, **__: object) -> object:
            try:
                results.append(function())
            except Exception as error:
                errors.append(error)
                if (stored_error := self.encode_error(error)) is error:
                    raise  # `raise ... from` would set __suppress_context__ on the application's exception
                raise stored_error from error.__cause__
            stored = self.encode_result(results[0])
            if not context.engine.is_capturing:
                self._redact_to_wildcards(context.engine, stored)
            return stored

        try:
            self._call_engine(context, call_live, arguments)
        except Exception as error:
            if not errors and isinstance(context.engine, RecordingEngine):
                reason = f"{self._operation} was not captured: {type(error).__name__}"
                context.engine.create_body_sink(context, self._operation, 0).record_drop(reason)
            reraise_interrupt(error)
        if errors:
            raise errors.pop()
        return results[0] if results else function()

    def _replay_call(
        self, context: CallContext, arguments: dict[str, object], function: Callable[[], object]
    ) -> object:
        """Replay the call. If a test's own client sent real credentials, `function` decides the result."""
        engine, stored = context.engine, None
        exchange = get_exchange(context)
        is_live_client = exchange is None or not exchange.is_from_journal
        should_run_live = is_live_client and self.can_run_live and not has_placeholder(encode(arguments)[0])
        try:
            stored = self._call_engine(context, lambda *_, **__: self.encode_result(function()), arguments)
        except ReplayError:
            raise
        except Exception as error:
            if not should_run_live:
                raise self.decode_error(error) from error.__cause__
        if is_live_client:
            # The application may compare two results, so a secret must be real in all of them or in none.
            recorded = encode({"return": stored})[0]
            served_wildcards = engine.session_state[_create_served_wildcards]
            wildcards = WILDCARD_PATTERN().findall(recorded)
            if should_run_live and served_wildcards.isdisjoint(wildcards):
                return self._run_live(engine, function, recorded)
            served_wildcards.update(wildcards)
        return self.decode_result(stored)

    def _run_live(self, engine: Engine, function: Callable[[], object], recorded: bytes) -> object:
        """Call `function` during a replay, and bind the wildcards in `recorded` to the secrets it returns."""
        token = _is_running_live.set(True)
        try:
            result = function()
        finally:
            _is_running_live.reset(token)
        engine.redactor.bind_wildcards(
            recorded, self._redact_to_wildcards(engine, self.encode_result(result))
        )
        return result

    def _redact_to_wildcards(self, engine: Engine, stored: Any) -> bytes:
        """Redact the secrets in `stored` to wildcards, since a test recomputes them on replay."""
        return engine.redactor.redact_sent(encode({"return": stored})[0], self._operation.secret)


class Signer(Verifier):
    """Records a function whose result is a secret.

    The result is stored under a secret name, since that finds a repeated value much faster than a field path.
    """

    def _record_call(
        self, context: CallContext, arguments: dict[str, object], function: Callable[[], object]
    ) -> object:
        token = is_generating_secret.set(context.engine.is_capturing)
        try:
            return super()._record_call(context, arguments, function)
        finally:
            is_generating_secret.reset(token)

    def encode_result(self, result: object) -> object:
        return {"secret": result}

    def decode_result(self, stored: dict[str, object]) -> object:
        return stored["secret"]

    def _redact_to_wildcards(self, engine: Engine, stored: Any) -> bytes:
        # Register the whole result, or its random salt would become a separate secret.
        if type(stored["secret"]) in (str, bytes):
            engine.redactor.register_secret(stored["secret"])
        return super()._redact_to_wildcards(engine, stored)


class Unsigner(Verifier):
    """Records a function that returns a signed value, or a tuple of the value and its signing time."""

    def encode_result(self, result: object) -> object:
        return (parse_payload(result[0]), *result[1:]) if type(result) is tuple else parse_payload(result)

    def decode_result(self, stored: object) -> object:
        return (
            (serialize_payload(stored[0]), *stored[1:])
            if type(stored) is tuple
            else serialize_payload(stored)
        )

    def encode_error(self, error: Any) -> Any:
        if getattr(error, "payload", None) is not None:
            error = copy(error)
            error.payload = parse_payload(error.payload)
        return error

    def decode_error(self, stored: Exception) -> Exception:
        if hasattr(stored, "payload"):
            stored.payload = serialize_payload(stored.payload)
        return stored


def _create_served_wildcards(_: Engine) -> set[bytes]:
    """Create a session's set of the wildcards that replayed results have returned instead of real secrets."""
    return set()


def get_exchange(context: CallContext) -> "InboundExchange | None":
    """Return the exchange of the request that `context` belongs to, or None outside a request."""
    return cast("InboundExchange | None", context.run.request)  # isinstance() would import the middleware


def _get_recording_context(needs_request: bool) -> CallContext | None:
    """Return the context in which to record or replay a verifier call, or None to call the library."""
    context = get_context() if type(current_context.get()) is CallContext else None
    if (
        context is None
        or (needs_request and context.run.request is None)
        or "verifiers" not in context.engine.adapters
    ):
        return None
    return None if _is_running_live.get() else context


def hook_module(module: str, make_hooks: Callable[[ModuleType], list[Hook]], *guarded: str) -> Hook:
    """Install `make_hooks(module)` on import. If that fails, guard the functions named in `guarded`."""
    package = module.partition(".")[0]
    return hook_library("verifiers", module, make_hooks, doors=guarded, versions=_SUPPORTED_VERSIONS[package])


def parse_payload(value: object) -> object:
    """Decode a signed `value` that holds JSON, so that the secrets in a session can be redacted.

    Serializers write the JSON in base64, with a leading dot if it is compressed.
    """
    with suppress(ValueError, TypeError, RecursionError):
        text = value.decode() if type(value) is bytes else str(value)
        data = decode_base64(text.removeprefix(".").encode())
        if data and text.startswith("."):
            data = decompress("zlib", data, _MAX_PAYLOAD_BYTES)
        if data and data[:1] in (b"{", b"[", b'"'):
            return {"json": json.loads(data), "as": type(value).__name__}
    return value if type(value) is bytes else str(value)


def serialize_payload(value: object) -> object:
    """Invert `parse_payload`. Both standard and URL-safe base64 decoders accept the output."""
    if type(value) is not dict:
        return value
    data = b64encode(json.dumps(value["json"], separators=(",", ":")).encode())
    return data if value["as"] == "bytes" else data.decode()
