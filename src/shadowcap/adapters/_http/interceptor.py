"""The interceptor through which an HTTP adapter records or replays one request, and host resolution."""

import _socket
import re
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import pack_plain, unpack_tree
from shadowcap._errors import JournalError
from shadowcap._instrumentation.socket_address import is_own_server
from shadowcap._interrupts import reraise_interrupt
from shadowcap._journal.format.events import READ_ONLY, OperationInfo
from shadowcap._record.endpoints import create_endpoint_target
from shadowcap._runtime.context import (
    CallContext,
    SuppressedContext,
    active_engines,
    current_context,
    get_call_context,
    override_context,
    suppress_recording,
)
from shadowcap._runtime.engine import Engine, RecordingEngine, ReplayEngine
from shadowcap._runtime.operation import CallTarget, Operation, SerializedValue
from shadowcap.adapters._http.body import (
    HttpBody,
    ProvidedBody,
    RecordedBody,
    ReplayedBody,
    decode_compressed_payload,
)
from shadowcap.adapters._http.model import Headers, HttpRequest, ResponseHead, UploadBuffer
from shadowcap.adapters._http.request_key import UNFINISHED_KEY, build_request_key
from shadowcap.adapters.channel import AdapterOperation

__tracebackhide__ = True  # pytest shows the application's frames, not these

T = TypeVar("T")

_URL_PATTERN = re.compile(r"([^:/?#]*)://([^/?#]*@)?([^/?#]*)(.*)", re.DOTALL)
_GREEN_THREAD_PACKAGES = ("eventlet", "gevent")
_DEFAULT_PORTS = {"http": "80", "ws": "80", "https": "443", "wss": "443"}
_LOOPBACK_HOST = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")
_READ_ONLY_METHODS = ("GET", "HEAD", "OPTIONS")
_MAX_CACHE_ENTRIES = 1024  # a capture may contact any number of hosts
_CONNECT_OPERATION = "connect"  # cannot collide with a method, since those are upper case


class _HttpOperation(AdapterOperation):
    """A request method on a resource, displayed as "GET api"."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"{self.name} {self.resource}"


class _OperationsByMethod(dict[str, Operation]):
    """The operations of one resource, shared by all sessions."""

    def __init__(self, resource: str) -> None:
        self._resource = resource

    def __missing__(self, name: str) -> Operation:
        operation = _HttpOperation(
            OperationInfo(self._resource, name), flags=READ_ONLY if name in _READ_ONLY_METHODS else 0
        )
        return self.setdefault(name, operation) if len(self) < _MAX_CACHE_ENTRIES else operation


_get_resource_operations = lru_cache(_MAX_CACHE_ENTRIES)(_OperationsByMethod)


class HttpHost:
    """A host's resource name and call target in one session."""

    __slots__ = ("address", "live_reason", "operations", "origin", "resource", "suppressed_context", "target")

    def __init__(self, engine: Engine, scheme: str, authority: str) -> None:
        name, _, port = authority.rpartition(":") if re.search(r":\d+$", authority) else (authority, "", "")
        default_port = _DEFAULT_PORTS.get(scheme, "")
        self.address = f"{name}:{port or default_port}"
        self.live_reason: str | None = None  # why the host is not recorded; None if it is
        configured_resource = _find_configured_resource(engine, self.address, name)
        self.resource = configured_resource or (name if port in ("", default_port) else self.address)
        if configured_resource is None and is_own_server(name.strip("[]"), int(port or default_port or 0)):
            self.live_reason = "own server"
        elif configured_resource is None and engine.is_allow_listed(self.address):
            self.live_reason = "connection"
        self.origin = f"{scheme}://{self.resource}"
        self.operations = _get_resource_operations(self.resource)
        self.suppressed_context = SuppressedContext(engine)
        self.target = CallTarget()  # unless `hosts=` names it, the resource identifies the host
        if configured_resource is not None:
            # A program may start any number of test servers, each on a new port.
            is_exclusive = not _LOOPBACK_HOST.fullmatch(name)
            self.target = create_endpoint_target(
                engine, configured_resource, self.address, is_exclusive=is_exclusive
            )


class HttpHostCache(dict[tuple[str, str], HttpHost]):
    """One session's hosts, by scheme and authority."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        engine.decode_payload = decode_compressed_payload  # needed from the first HTTP request on

    def __missing__(self, key: tuple[str, str]) -> HttpHost:
        if len(self) >= _MAX_CACHE_ENTRIES:
            self.clear()
        return self.setdefault(key, HttpHost(self._engine, key[0].lower(), key[1].lower()))


def _find_configured_resource(engine: Engine, *names: str) -> str | None:
    for pattern, resource in engine.hosts.items():
        if any(name == pattern or fnmatchcase(name, pattern.lower()) for name in names):
            return resource
    return None


DescribeRequest = Callable[[], HttpRequest] | None
"""Returns the request that a connection is opened for. None if the client connects before it is known."""


class HttpResponse(NamedTuple):
    """A response as an adapter gets it, whether live or replayed."""

    head: ResponseHead
    body: HttpBody
    body_number: int = 0  # unique in the session, and the same on replay


class HttpInterceptor:
    """The interceptor interface. This base class serves allowed hosts and in-process servers, unrecorded."""

    is_recorded = False
    is_replaying = False

    def __init__(self, context: CallContext, host: HttpHost, url: re.Match[str]) -> None:
        self._context = context
        self._host = host
        self._url = url
        # Under capture, this differs from `context` for a call outside any run.
        self._caller_context = current_context.get()
        self.engine: Engine = context.engine

    @property
    def resource(self) -> str:
        return self._host.resource

    def suppress_recording(self) -> AbstractContextManager[None]:
        """Return a context manager for real I/O, in which recording and the guards are disabled."""
        return suppress_recording(self.engine)

    def call_live(self, function: Callable[..., T], *args: object) -> T:
        """Call `function(*args)` with recording suppressed."""
        with override_context(self._host.suppressed_context):
            return function(*args)

    @contextmanager
    def resume_recording(self) -> Iterator[None]:
        """Restore the caller's context during live I/O, for application code such as a body generator."""
        caller_context = self._caller_context
        with override_context(caller_context):
            if isinstance(caller_context, CallContext) and not caller_context.engine.is_closed:
                CallContext(
                    caller_context.engine, caller_context.branch, caller_context.scope_stack
                ).install()
            yield

    def record_connect_error(self, error: BaseException, describe_request: DescribeRequest) -> None:
        """Record that connecting raised `error`."""

    def replay_connect_error(self, describe_request: DescribeRequest) -> None:
        """Raise the recorded connect error, if that is the branch's next recorded call."""

    async def record_connect_error_async(
        self, error: BaseException, describe_request: DescribeRequest
    ) -> None:
        """Like `record_connect_error`, for an awaited failure or cancellation."""

    async def replay_connect_error_async(self, describe_request: DescribeRequest) -> None:
        """Like `replay_connect_error`, but await the error's recorded position or the cancellation."""

    def is_request_expected(self, method: str) -> bool:
        """Return whether the next recorded call is a `method` request to this host, or a connect error."""
        return False

    def create_upload_buffer(self, method: str) -> UploadBuffer:
        """Return a buffer for a streamed body. On replay, its limit is where the recorded upload stopped."""
        return UploadBuffer(is_finished=False)

    def send_request(self, request: HttpRequest, send: Callable[[], ResponseHead]) -> HttpResponse:
        """Record or replay `request`. `send` performs it live, and is not called on replay."""
        return HttpResponse(self.call_live(send), HttpBody(self._host.suppressed_context))

    async def send_request_async(
        self, request: HttpRequest, send: Callable[[], Awaitable[ResponseHead]]
    ) -> HttpResponse:
        with self.suppress_recording():
            return HttpResponse(await send(), HttpBody(self._host.suppressed_context))


def create_interceptor(adapter: str, url: str) -> HttpInterceptor | None:
    """Return the interceptor for one request to `url`, or None if the client must be called directly."""
    context = get_call_context() if active_engines else None
    if (
        context is None
        or adapter not in (engine := context.engine).adapters
        or not (url_match := _URL_PATTERN.match(url))
    ):
        return None
    if _is_socket_mocked() and engine.format_version > 1:
        return None
    host = engine.session_state[HttpHostCache][url_match[1], url_match[3]]
    if host.live_reason:
        engine.report_unrecorded_io(context, host.live_reason, host.address, is_allowed=True)
        return HttpInterceptor(context, host, url_match)
    return (_ReplayingInterceptor if engine.is_replaying else _RecordingInterceptor)(context, host, url_match)


def _is_socket_mocked() -> bool:
    """Return whether `socket.socket` is neither a real socket class nor a green-thread wrapper of one."""
    cls = socket.socket
    return (
        not issubclass(cls if isinstance(cls, type) else _socket.socket, _socket.socket)
        and cls.__module__.partition(".")[0] not in _GREEN_THREAD_PACKAGES
    )


class _SessionInterceptor(HttpInterceptor):
    """The logic that the recording and the replaying interceptors share."""

    is_recorded = True

    def _serialize_request(self, request: HttpRequest, includes_method: bool = False) -> bytes:
        host, url, engine = self._host, self._url, self.engine
        if request.url != url.string:  # the interceptor was created from the origin only
            url = _URL_PATTERN.match(request.url) or url
        if url[2]:  # user info, which a response may echo
            engine.redactor.redact_sent(encode(url.string[: url.end(2)])[0])
        arguments = build_request_key(
            request, host.address, host.origin, url[4], engine.redactor, engine.format_version
        )
        if includes_method:
            arguments["method"] = request.method.upper()
        if "body" not in arguments:
            try:
                return pack_plain(arguments)
            except (TypeError, ValueError):  # a str subclass, or text with surrogates
                pass
        return encode(arguments)[0]

    def _call_engine(
        self, engine_method: Callable[..., T], method: str, function: Callable[..., object], *args: object
    ) -> T:
        context = self._context if current_context.get() is self._context else self._refresh_context()
        return engine_method(context, self._host.operations[method], self._host.target, function, args, {})

    def _refresh_context(self) -> CallContext:
        """Return the caller's context. The interceptor may have been created in another scope or task."""
        context = current_context.get()
        if (
            context is not self._context
            and isinstance(context, CallContext)
            and context.engine is self.engine
        ):
            self._context, self._caller_context = get_call_context() or self._context, current_context.get()
        return self._context


class _RecordingInterceptor(_SessionInterceptor):
    """Sends a request live, and records its response head and body."""

    engine: RecordingEngine

    def record_connect_error(self, error: BaseException, describe_request: DescribeRequest) -> None:
        def raise_error(*_: SerializedValue) -> None:
            raise error

        traceback = error.__traceback__
        with suppress(type(error)):
            self._call_engine(
                self.engine.call,
                _CONNECT_OPERATION,
                raise_error,
                *self._make_connect_arguments(describe_request),
            )
        error.__traceback__ = traceback

    async def record_connect_error_async(
        self, error: BaseException, describe_request: DescribeRequest
    ) -> None:
        async def raise_error(*_: SerializedValue) -> None:
            raise error

        traceback = error.__traceback__
        with suppress(type(error)):
            await self._call_engine(
                self.engine.call_async,
                _CONNECT_OPERATION,
                raise_error,
                *self._make_connect_arguments(describe_request),
            )
        error.__traceback__ = traceback

    def _make_connect_arguments(self, describe_request: DescribeRequest) -> list[SerializedValue]:
        if describe_request is None:
            return []
        return [SerializedValue(lambda: self._serialize_request(describe_request(), True), is_deferred=True)]

    def send_request(self, request: HttpRequest, send: Callable[[], ResponseHead]) -> HttpResponse:
        method = request.method.upper()
        self._call_engine(
            self.engine.call, method, lambda _: self._describe_head(send()), self._prepare_arguments(request)
        )
        return self._create_response(method)

    async def send_request_async(
        self, request: HttpRequest, send: Callable[[], Awaitable[ResponseHead]]
    ) -> HttpResponse:
        async def send_and_describe(_: SerializedValue) -> dict[str, object]:
            return self._describe_head(await send())

        method = request.method.upper()
        await self._call_engine(
            self.engine.call_async, method, send_and_describe, self._prepare_arguments(request)
        )
        return self._create_response(method)

    def _prepare_arguments(self, request: HttpRequest) -> SerializedValue:
        serialize_request = partial(self._serialize_request, request)
        try:
            # A streamed body is known only after it is sent, so its serialization is deferred.
            return SerializedValue(serialize_request, type(request.body) is UploadBuffer)
        except Exception as error:  # deferred, it recurs in the engine, which hides it from the application
            reraise_interrupt(error)
            return SerializedValue(serialize_request, True)

    def _describe_head(self, head: ResponseHead) -> dict[str, object]:
        status, reason, version, headers = self._head = head
        self._body_number = body_number = self.engine.allocate_body_number()
        header_pairs = list(map(list, headers))
        return {
            "status": int(status),
            "reason": reason,
            "version": version,
            "headers": header_pairs,
            "body": body_number,
        }

    def _create_response(self, method: str) -> HttpResponse:
        engine, host, head = self.engine, self._host, self._head
        sink = engine.create_body_sink(self._context, host.operations[method], self._body_number)
        return HttpResponse(
            head, RecordedBody(engine, host.suppressed_context, sink, head, method), self._body_number
        )


class _ReplayingInterceptor(_SessionInterceptor):
    """Matches a request against the journal, and returns the recorded response."""

    engine: ReplayEngine[object]
    is_replaying = True

    def replay_connect_error(self, describe_request: DescribeRequest) -> None:
        if (arguments := self._make_connect_arguments(describe_request)) is not None:
            self._call_engine(self.engine.call, _CONNECT_OPERATION, _skip_connect, *arguments)

    async def replay_connect_error_async(self, describe_request: DescribeRequest) -> None:
        if (arguments := self._make_connect_arguments(describe_request)) is not None:
            await self._call_engine(
                self.engine.call_async, _CONNECT_OPERATION, _skip_connect_async, *arguments
            )

    def _make_connect_arguments(self, describe_request: DescribeRequest) -> list[SerializedValue] | None:
        """Return None unless the next recorded call is a connect error."""
        expected = self.engine.peek_next_call(
            self._refresh_context(), self._host.operations[_CONNECT_OPERATION]
        )
        if expected is None:
            return None
        if not unpack_tree(expected[0]):  # no request was known, or the journal is in format 1
            return []
        if describe_request is None:
            return None
        return [SerializedValue(partial(self._serialize_request, describe_request(), True), False)]

    def is_request_expected(self, method: str) -> bool:
        operations = self._host.operations
        return any(
            self.engine.is_next_operation(self._refresh_context(), operations[name])
            for name in (method.upper(), _CONNECT_OPERATION)
        )

    def create_upload_buffer(self, method: str) -> UploadBuffer:
        expected = self.engine.peek_next_call(self._refresh_context(), self._host.operations[method.upper()])
        arguments = unpack_tree(expected[0]) if expected and UNFINISHED_KEY.encode() in expected[0] else None
        limit = arguments.get(UNFINISHED_KEY) if type(arguments) is dict else None
        return UploadBuffer(is_finished=False, limit=limit if type(limit) is int else None)

    def send_request(self, request: HttpRequest, send: Callable[[], ResponseHead]) -> HttpResponse:
        method = request.method.upper()
        arguments = SerializedValue(partial(self._serialize_request, request), False)
        result = self._call_engine(self.engine.call, method, lambda _: _LiveResponseHead(send()), arguments)
        return self._create_response(method, result)

    async def send_request_async(
        self, request: HttpRequest, send: Callable[[], Awaitable[ResponseHead]]
    ) -> HttpResponse:
        async def send_live(_: SerializedValue) -> _LiveResponseHead:
            return _LiveResponseHead(await send())

        method = request.method.upper()
        arguments = SerializedValue(partial(self._serialize_request, request), False)
        return self._create_response(
            method, await self._call_engine(self.engine.call_async, method, send_live, arguments)
        )

    def _create_response(self, method: str, result: Any) -> HttpResponse:
        operation = self._host.operations[method]
        if type(result) is dict and type(body_number := result.get("body")) is int and len(result) == 5:
            source = self.engine.create_body_source(self._context, operation, body_number)
            head = ResponseHead(result["status"], result["reason"], result["version"], result["headers"])
            body = ReplayedBody(source)
            return HttpResponse(body.update_head(head) if source.is_redacted else head, body, body_number)
        match result:
            case _LiveResponseHead(head):
                return HttpResponse(head, HttpBody(self._host.suppressed_context))
            case {"status": int(status)}:
                return _create_provided_response(status, result.get("headers", {}), result.get("body", b""))
        raise JournalError(
            f'the result of {operation} must be an HTTP response, such as {{"status": 200, "body": b""}}'
        )


class _LiveResponseHead(NamedTuple):
    """The response head of a request that was sent live because of `on_miss="live"`."""

    head: ResponseHead


def _create_provided_response(
    status: int, headers: Mapping[str, str] | Headers, body: bytes | str
) -> HttpResponse:
    content = body.encode() if isinstance(body, str) else body
    header_pairs = [*dict(headers).items(), ("Content-Length", str(len(content)))]
    return HttpResponse(ResponseHead(status, "", "HTTP/1.1", header_pairs), ProvidedBody(content))


def _skip_connect(*_: SerializedValue) -> None:
    pass


async def _skip_connect_async(*_: SerializedValue) -> None:
    pass
