"""An in-process ASGI and WSGI server that runs an application's lifespan and sends it recorded requests."""

import asyncio
import io
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, NotRequired, Self, TypedDict, TypeVar
from urllib.parse import quote
from wsgiref.util import FileWrapper

from shadowcap._errors import ReplayError, ShadowcapError
from shadowcap._journal.read.models import Run
from shadowcap._runtime import scopes
from shadowcap._runtime.context import CallContext, ScopeEntry, get_context
from shadowcap.adapters._http.model import Headers
from shadowcap.adapters.inbound import asgi, wsgi
from shadowcap.adapters.inbound.exchange import REQUEST_KEY
from shadowcap.adapters.inbound.middleware import is_asgi
from shadowcap.adapters.inbound.replayed_request import ReplayedRequest, Response

if TYPE_CHECKING:
    from wsgiref.types import WSGIApplication, WSGIEnvironment

    from _typeshed import OptExcInfo

__tracebackhide__ = True  # pytest shows the application's frames, not these

_T = TypeVar("_T")
_LifespanEventName = Literal["startup", "shutdown"]


def send_request(app: Any, run: Run) -> Response:
    """Send the request recorded in `run` to `app`, and return the response.

    Call it inside `with shadowcap.replay(source, run=run.id)`. An ASGI application runs in a new event loop,
    and its lifespan does not run: use `Server` for that.

    Args:
        app: An ASGI or WSGI application, with or without `ShadowcapMiddleware`.
        run: A run for which `is_request` is true.

    Returns:
        The response. An exception that escaped `app` is in `Response.error`, and is not raised.

    Raises:
        TypeError: `app` is not callable.
        ValueError: `run` is not an HTTP request, or its request was not stored.
        ShadowcapError: No replay is active.
        ReplayError: The application does not match the recording.
    """
    if is_asgi(app):
        return asyncio.run(_serve_asgi(app, ReplayedRequest(run), {}))
    return _serve_wsgi(app, ReplayedRequest(run))


async def send_request_async(app: Any, run: Run, state: dict[str, Any] | None = None) -> Response:
    """Send the request recorded in `run` to `app` on the running event loop, and return the response.

    Call it inside `with shadowcap.replay(source, run=run.id)`. A WSGI application is called synchronously.

    Args:
        app: An ASGI or WSGI application, with or without `ShadowcapMiddleware`.
        run: A run for which `is_request` is true.
        state: The state that `lifespan` yielded. The request gets a shallow copy as `scope["state"]`.

    Returns:
        The response. An exception that escaped `app` is in `Response.error`, and is not raised.

    Raises:
        TypeError: `app` is not callable.
        ValueError: `run` is not an HTTP request, or its request was not stored.
        ShadowcapError: No replay is active.
        ReplayError: The application does not match the recording.
    """
    replayed = ReplayedRequest(run)
    return await _serve_asgi(app, replayed, state or {}) if is_asgi(app) else _serve_wsgi(app, replayed)


class Server:
    """A context manager that keeps an application started on one event loop, across requests and replays.

    Entering it runs the ASGI lifespan's startup, and leaving it runs the shutdown and closes the loop. Both
    raise what `lifespan` raises.

    Args:
        app: An ASGI or WSGI application, with or without `ShadowcapMiddleware`.

    Attributes:
        app: The application.
        state: The lifespan state. It is empty before startup, and for a WSGI application.
    """

    def __init__(self, app: Any) -> None:
        self.app = app
        self.state: dict[str, Any] = {}
        self._runner = asyncio.Runner()
        self._exit_stack = AsyncExitStack()

    def __enter__(self) -> Self:
        try:
            self.state = self._run_coroutine(self._exit_stack.enter_async_context(lifespan(self.app)))
        except BaseException:
            self._runner.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._runner:
            self._run_coroutine(self._exit_stack.aclose())

    def send_request(self, run: Run) -> Response:
        """Send the request recorded in `run` to the application, with the lifespan state.

        Call it inside `with shadowcap.replay(source, run=run.id)`.

        Args:
            run: A run for which `is_request` is true.

        Returns:
            The response. An exception that escaped the application is in `Response.error`.

        Raises:
            ValueError: `run` is not an HTTP request, or its request was not stored.
            ShadowcapError: No replay is active.
            ReplayError: The application does not match the recording.
        """
        if not is_asgi(self.app):
            return send_request(self.app, run)
        return self._run_coroutine(_serve_asgi(self.app, ReplayedRequest(run), self.state))

    def _run_coroutine(self, coroutine: Awaitable[_T]) -> _T:
        # Runner.run() would reuse the contextvars of its first call, and so that call's session.
        return self._runner.get_loop().run_until_complete(coroutine)


@asynccontextmanager
async def lifespan(app: Any) -> AsyncIterator[dict[str, Any]]:
    """Run the ASGI lifespan of `app` around an `async with` block, as a server does.

    Startup runs on entry and shutdown on exit, both in the shared scope "start-up". Nothing runs for a
    WSGI application, or for one that does not support the lifespan protocol.

    Args:
        app: An ASGI or WSGI application.

    Yields:
        The lifespan state, to pass to `send_request_async`.

    Raises:
        TypeError: `app` is not callable.
        ShadowcapError: Startup or shutdown failed.
        ReplayError: A call made during startup or shutdown does not match the journal.
    """
    state: dict[str, Any] = {}
    if not is_asgi(app):
        yield state
        return
    driver = _LifespanDriver(app, state)
    try:
        await driver.send_event("startup")
        try:
            yield state
        finally:
            await driver.send_event("shutdown")
    finally:
        driver.task.cancel()


class _LifespanMessage(TypedDict, total=False):
    """A `lifespan.*` message in either direction. Only a failure has `message`."""

    type: str
    message: str


class _LifespanDriver:
    """Runs an application's lifespan in a task, and sends it the startup and shutdown events."""

    def __init__(self, app: asgi.AsgiApplication, state: dict[str, object]) -> None:
        self._events: asyncio.Queue[tuple[_LifespanEventName, CallContext | None]] = asyncio.Queue()
        self._replies: asyncio.Queue[_LifespanMessage | None] = asyncio.Queue()
        self._has_called_receive = False
        self._error: Exception | None = None
        self._context = get_context()
        self.task = asyncio.create_task(self._run_app(app, state))

    async def send_event(self, event: _LifespanEventName) -> None:
        """Send `event` to the application, wait for its reply, and raise if the reply is a failure."""
        if self.task.done():
            return
        self._events.put_nowait((event, get_context()))
        reply = await self._replies.get() or {}
        if isinstance(self._error, ReplayError):
            raise self._error
        # An application without lifespan support raises before it calls receive(), which is not a failure.
        if reply.get("type", "").endswith(".failed") or (self._error and self._has_called_receive):
            reason = reply.get("message") or repr(self._error)
            raise ShadowcapError(f"the application's {event} failed: {reason}") from self._error

    async def _run_app(self, app: asgi.AsgiApplication, state: dict[str, object]) -> None:
        lifespan_scope = {
            "type": "lifespan",
            "asgi": {"version": "3.0", "spec_version": "2.0"},
            "state": state,
        }
        try:
            with scopes.scope(asgi.STARTUP_SCOPE_NAME, shared=True):
                await app(lifespan_scope, self._receive, self._replies.put)
        except Exception as error:
            self._error = error
        finally:
            self._replies.put_nowait(None)

    _run_app.__name__ = "_live"  # journals store this name in the path of the task's branch

    async def _receive(self) -> _LifespanMessage:
        self._has_called_receive = True
        event, context = await self._events.get()
        if context is not None and (self._context is None or self._context.engine is not context.engine):
            # The session that ran startup has ended, so shutdown runs in the session that requested it.
            branch = context.spawn_branch("lifespan", (), is_threaded=False).branch
            CallContext(context.engine, branch, (ScopeEntry(asgi.STARTUP_SCOPE_NAME, shared=True),)).install()
        return {"type": f"lifespan.{event}"}


class _HttpReceiveEvent(TypedDict):
    """A message that an ASGI application receives during an HTTP request."""

    type: Literal["http.request", "http.disconnect"]
    body: NotRequired[bytes]
    more_body: NotRequired[bool]


async def _serve_asgi(
    app: asgi.AsgiApplication, replayed: ReplayedRequest, state: dict[str, object]
) -> Response:
    connection = _ReplayedAsgiConnection(replayed)
    try:
        app = replayed.wrap_application(app, asgi.ShadowcapMiddleware)
        await app(_build_scope(replayed, state), connection.receive, connection.send)
    except Exception as error:
        return replayed.build_response(error)
    return replayed.build_response(None)


def _build_scope(replayed: ReplayedRequest, state: dict[str, object]) -> dict[str, object]:
    request = replayed.request
    connection, path = request["connection"], request["path"]
    scope: dict[str, object] = {
        "type": "http",
        "asgi": dict(connection.get("asgi") or {"version": "3.0"}),
        "http_version": connection.get("version") or "1.1",
        "scheme": connection.get("scheme") or "http",
        "method": request["method"],
        "root_path": connection.get("root") or "",
        "path": path,
        "raw_path": (connection.get("raw_path") or quote(path, errors="surrogateescape")).encode("latin-1"),
        "query_string": request.get("query", "")[1:].encode("latin-1"),
        "headers": [(name.encode("latin-1"), value.encode("latin-1")) for name, value in replayed.headers],
        "client": tuple(connection.get("client") or ()) or None,
        "server": tuple(connection.get("server") or ()) or None,
        "state": dict(state),
        REQUEST_KEY: replayed,
    }
    if "extensions" in connection:
        scope["extensions"] = {name: {} for name in connection["extensions"]}
    return scope


def _read_file(file: IO[bytes], offset: int | None, count: int | None) -> bytes:
    """Read `count` bytes of `file`. Like `os.sendfile`, advance its position only if `offset` is None."""
    position = file.tell()
    start = position if offset is None else offset
    size = os.fstat(file.fileno()).st_size
    data = os.pread(file.fileno(), size if count is None else min(count, size), start)
    if offset is None:
        file.seek(position + len(data))
    return data


class _ReplayedAsgiConnection:
    """The server's side of one replayed ASGI request, including the recorded client disconnect."""

    def __init__(self, replayed: ReplayedRequest) -> None:
        self._replayed = replayed
        self._poll_count = -1  # receive() calls since the body ended, or -1 before its end
        self._has_response_started = self._is_response_complete = False
        self._state_changed = asyncio.Event()

    async def receive(self) -> _HttpReceiveEvent:
        replayed = self._replayed
        disconnect_poll = replayed.disconnect.get("poll")
        if (
            self._poll_count < 0
            and not self._is_response_complete
            and (disconnect_poll != -1 or "body" in replayed.request)
        ):
            with suppress(ConnectionAbortedError):
                data = replayed.read_body()
                self._poll_count = 0 if not data or replayed.is_body_exhausted() else -1
                return {"type": "http.request", "body": data, "more_body": self._poll_count < 0}
        # A polling application gets http.disconnect from the same receive() call as in the recording.
        is_disconnect_due = disconnect_poll is not None and self._poll_count >= disconnect_poll
        self._poll_count += self._poll_count >= 0
        while not (self._is_response_complete or (is_disconnect_due and self._has_disconnected())):
            self._state_changed.clear()
            await self._state_changed.wait()
        return {"type": "http.disconnect"}

    def _has_disconnected(self) -> bool:
        return self._replayed.has_disconnected() and (
            self._has_response_started or not self._replayed.disconnect["answered"]
        )

    async def send(self, message: asgi.AsgiMessage) -> None:
        replayed, message_type = self._replayed, message["type"]
        if message_type == "http.response.start":
            replayed.status, self._has_response_started = message["status"], True
            headers = message.get("headers", ())
            replayed.response_headers = [
                (name.decode("latin-1"), value.decode("latin-1")) for name, value in headers
            ]
        elif message_type == "http.response.body":
            replayed.receive_chunk(message.get("body", b""))
            self._is_response_complete = not message.get("more_body")
        elif message_type == "http.response.pathsend":
            replayed.receive_chunk(Path(message["path"]).read_bytes())
            self._is_response_complete = True
        elif message_type == "http.response.zerocopysend":
            replayed.receive_chunk(_read_file(message["file"], message.get("offset"), message.get("count")))
            self._is_response_complete = not message.get("more_body")
        self._state_changed.set()
        if replayed.has_disconnected():
            if replayed.disconnect.get("refused"):
                raise ConnectionResetError("the client has disconnected")
            if replayed.disconnect.get("sending"):  # the disconnect arrived while send() was suspended
                await asyncio.sleep(0)


def _serve_wsgi(app: "WSGIApplication", replayed: ReplayedRequest) -> Response:
    def write_chunk(data: bytes) -> None:
        replayed.receive_chunk(data)
        if replayed.has_disconnected():
            raise BrokenPipeError("the client has disconnected")

    def start_response(
        status: str, headers: Headers, exc_info: "OptExcInfo | None" = None
    ) -> Callable[[bytes], None]:
        if exc_info and exc_info[1] is not None and replayed.chunks:
            raise exc_info[1]
        replayed.status, replayed.response_headers = int(status[:3]), list(headers)
        return write_chunk

    try:
        app = replayed.wrap_application(app, wsgi.ShadowcapMiddleware)
        _consume_response(app(_build_environ(replayed), start_response), replayed)
    except Exception as error:
        return replayed.build_response(error)
    return replayed.build_response(None)


def _consume_response(result: Iterable[bytes], replayed: ReplayedRequest) -> None:
    """Iterate over the WSGI response `result` up to the recorded disconnect, and close it."""
    try:
        for data in () if replayed.has_disconnected() else result:
            replayed.receive_chunk(data)
            if replayed.has_disconnected():
                break
    finally:
        if hasattr(result, "close"):
            result.close()


def _build_environ(replayed: ReplayedRequest) -> "WSGIEnvironment":
    request = replayed.request
    connection = request["connection"]
    root = connection.get("root") or ""
    host, port = connection.get("server") or ("localhost", 80)
    environ: WSGIEnvironment = {
        "REQUEST_METHOD": request["method"],
        "SCRIPT_NAME": _encode_wsgi_string(root),
        "PATH_INFO": _encode_wsgi_string(request["path"].removeprefix(root)),
        "QUERY_STRING": request.get("query", "")[1:],
        "SERVER_NAME": host,
        "SERVER_PORT": str(port),
        "SERVER_PROTOCOL": f"HTTP/{connection.get('version') or '1.1'}",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": connection.get("scheme") or "http",
        "wsgi.input": _WsgiInputReader(_ReplayedWsgiInput(replayed)),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": False,
        "wsgi.multiprocess": False,
        "wsgi.run_once": False,
        **connection.get("environ", {"wsgi.input_terminated": True}),
        REQUEST_KEY: replayed,
    }
    if environ.pop("wsgi.file_wrapper", False):
        environ["wsgi.file_wrapper"] = FileWrapper
    if environ.pop("wsgi.early_hints", False):
        environ["wsgi.early_hints"] = lambda headers: None
    if client := connection.get("client"):
        environ |= {"REMOTE_ADDR": client[0], "REMOTE_PORT": str(client[1])}
    for name, value in replayed.headers:
        key = name.upper().replace("-", "_")
        key = key if key in ("CONTENT_LENGTH", "CONTENT_TYPE") else f"HTTP_{key}"
        environ[key] = (
            f"{environ[key]}{'; ' if name == 'cookie' else ','}{value}" if key in environ else value
        )
    return environ


def _encode_wsgi_string(text: str) -> str:
    """Return the UTF-8 bytes of `text` as the Latin-1 string that PEP 3333 requires."""
    return text.encode(errors="surrogateescape").decode("latin-1")


class _WsgiInputReader(io.BufferedReader):
    """A buffered reader that also accepts sizes by keyword, as gunicorn's input stream does."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size)

    def readline(self, size: int | None = -1) -> bytes:
        return super().readline(size)

    def readlines(self, hint: int | None = -1, size: int | None = None) -> list[bytes]:
        return super().readlines(size or hint or -1)


class _ReplayedWsgiInput(io.RawIOBase):
    """A raw stream over the recorded request body."""

    def __init__(self, replayed: ReplayedRequest) -> None:
        self._replayed = replayed
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unread = self._unread or memoryview(self._replayed.read_body())
        size = min(len(buffer), len(unread))
        buffer[:size], self._unread = unread[:size], unread[size:]
        return size
