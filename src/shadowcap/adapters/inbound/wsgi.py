"""The WSGI middleware, with its proxies of the input stream and the response iterable."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, Self, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from shadowcap._ports.entry import enter_if_declined, restore_context
from shadowcap._runtime.context import (
    CallContext,
    SuppressedContext,
    active_engines,
    current_context,
    override_context,
)
from shadowcap.adapters.inbound.exchange import REQUEST_KEY, InboundExchange, begin_exchange, is_subrequest
from shadowcap.adapters.inbound.middleware import BaseMiddleware
from shadowcap.adapters.inbound.runs import ConnectionInfo, HeaderMap, RecordedRequest, group_headers

__tracebackhide__ = True  # pytest shows the application's frames, not these

_READ_METHODS = frozenset({"read", "read1", "readall", "readinto", "readinto1", "readline", "readlines"})

_T = TypeVar("_T")

# Other environ keys are server internals, or a copy of the whole process environment.
_RECORDED_ENVIRON_KEYS = (
    "AUTH_TYPE",
    "HTTPS",
    "RAW_URI",
    "REMOTE_USER",
    "REQUEST_URI",
    "wsgi.input_terminated",
)


class ShadowcapMiddleware(BaseMiddleware):
    """WSGI middleware that records each request as a run, which lasts until the server closes the response.

    Requests pass through while no session is active. The middleware is a transparent proxy: `isinstance` sees
    the application's class, and every attribute except `app` is read, set and deleted on the application.

    Args:
        app: The WSGI application. Other middleware should be inside it, to be part of the run.

    Attributes:
        app: The wrapped application.
    """

    __slots__ = ()
    app: WSGIApplication

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """Call the application, and return its response iterable. Its exceptions propagate unchanged."""
        if not active_engines or (
            type(outer_context := current_context.get()) is CallContext and is_subrequest(outer_context)
        ):
            return self.app(environ, start_response)
        try:
            if (
                REQUEST_KEY in environ
                or (token := enter_if_declined(f"{environ['REQUEST_METHOD']} {_get_path(environ)}")) is None
            ):
                exchange = begin_exchange(_read_request, environ)
                if exchange is None:
                    return self.app(environ, start_response)
                observer = _WsgiRequestObserver(exchange, outer_context)
                return observer.serve_request(self.app, environ, start_response)
            result = self.app(environ, start_response)
            current_context.reset(token)
            return result
        except BaseException as error:
            restore_context(outer_context, error)
            raise


def _get_path(environ: WSGIEnvironment) -> str:
    path: str = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
    return path if path.isascii() else _decode_wsgi_string(path)


def _decode_wsgi_string(wsgi_string: str) -> str:
    """Decode the UTF-8 bytes that PEP 3333 passes as the Latin-1 `wsgi_string`."""
    return wsgi_string.encode("latin-1", "replace").decode(errors="surrogateescape")


@lru_cache(1024)
def _get_header_name(key: str) -> str | None:
    is_header = key.startswith("HTTP_") or key in ("CONTENT_LENGTH", "CONTENT_TYPE")
    return key.removeprefix("HTTP_").replace("_", "-").lower() if is_header else None


def _read_request(environ: WSGIEnvironment) -> RecordedRequest:
    get = environ.get
    recorded_environ = {key: environ[key] for key in _RECORDED_ENVIRON_KEYS if key in environ}
    # uWSGI's file wrapper is a function, so its result cannot be recognized and is recorded as chunks.
    recorded_environ["wsgi.file_wrapper"] = isinstance(get("wsgi.file_wrapper"), type)
    if "wsgi.early_hints" in environ:
        recorded_environ["wsgi.early_hints"] = True
    connection: ConnectionInfo = {
        "version": get("SERVER_PROTOCOL", "").removeprefix("HTTP/"),
        "scheme": get("wsgi.url_scheme"),
        "client": [environ["REMOTE_ADDR"], get("REMOTE_PORT", "")] if "REMOTE_ADDR" in environ else [],
        "server": [get("SERVER_NAME"), get("SERVER_PORT")],
        "root": _decode_wsgi_string(get("SCRIPT_NAME", "")),
        "environ": recorded_environ,
    }
    headers: HeaderMap = {
        name: str(value) for key, value in environ.items() if (name := _get_header_name(key))
    }
    request: RecordedRequest = {
        "method": environ["REQUEST_METHOD"],
        "path": _get_path(environ),
        "headers": headers,
        "connection": connection,
    }
    if query := get("QUERY_STRING"):
        request["query"] = "?" + query
    return request


def _get_wrapped_file(wrapper: object) -> Any:
    return getattr(wrapper, "filelike", None) or getattr(wrapper, "file", None)  # waitress uses `file`


def _get_only_argument(args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Return the only argument of a call, or None. Its keyword differs between servers."""
    return next(iter(args or kwargs.values()), None)


class _WsgiRequestObserver:
    """Reports one WSGI request to its exchange.

    The run's context is current only while application code runs, never while the server's does.
    """

    __slots__ = (
        "_environ",
        "_error",
        "_input",
        "_outer_context",
        "_run_context",
        "_start_response",
        "exchange",
    )

    def __init__(
        self, exchange: InboundExchange, outer_context: CallContext | SuppressedContext | None
    ) -> None:
        self.exchange = exchange
        self._outer_context = outer_context
        self._run_context = current_context.get()  # None after the run has ended
        self._error: BaseException | None = None
        self._input: WsgiInputProxy | None = None

    def serve_request(
        self, app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]:
        self._environ, self._start_response = environ, start_response
        if self.exchange.should_record_body and "wsgi.input" in environ:
            environ["wsgi.input"] = self._input = WsgiInputProxy(environ["wsgi.input"], self.exchange)
        if "wsgi.early_hints" in environ:
            environ["wsgi.early_hints"] = partial(self._send_early_hints, environ["wsgi.early_hints"])
        try:
            result = app(environ, self._observe_start_response)
        except BaseException as error:
            self._error = error
            self._finish_run()
            raise
        if type(result) in (list, tuple):
            for data in result:
                self.exchange.record_sent(data)
            self.exchange.is_complete = True
            self._finish_run()
            return result
        self._run_context = current_context.get()
        current_context.set(self._outer_context)
        engine = self.exchange.context.engine
        if not engine.is_capturing:  # a test client may never close the response
            engine.close_callbacks[self] = self.close
        if self._record_file(result):
            self._finish_on_close(result)
            return result
        return (_SizedResponseIterator if hasattr(result, "__len__") else _ResponseIterator)(self, result)

    def _observe_start_response(self, *args: Any, **kwargs: Any) -> Callable[[bytes], object]:
        write = self._start_response(*args, **kwargs)
        try:
            status = args[0] if args else kwargs["status"]
            headers = args[1] if len(args) > 1 else kwargs.get("headers", kwargs.get("response_headers", ()))
            self.exchange.start_response(int(status[:3]), group_headers(headers), status[4:])
            if rule := getattr(self._environ.get("werkzeug.request"), "url_rule", None):
                self.exchange.route = str(rule)
        except Exception as error:
            self.exchange.report_internal_error(error)
        return partial(self._observe_write, write)

    def _observe_write(self, write: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        self.exchange.record_sent(_get_only_argument(args, kwargs))
        try:
            return write(*args, **kwargs)
        except OSError:
            self.exchange.record_disconnect()
            raise

    def _send_early_hints(self, send: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        result = send(*args, **kwargs)
        try:
            headers = group_headers(_get_only_argument(args, kwargs))
            self.exchange.add_message({"type": "wsgi.early_hints", "headers": headers})
        except Exception as error:
            self.exchange.report_internal_error(error)
        return result

    def _record_file(self, result: Iterable[bytes]) -> bool:
        """Record `result` and return True if it is the server's `wsgi.file_wrapper` around a regular file."""
        wrapper_type, response = self._environ.get("wsgi.file_wrapper"), self.exchange.response
        if response is None or not (isinstance(wrapper_type, type) and isinstance(result, wrapper_type)):
            return False
        # A server stops at Content-Length, which is how an application sends a range of a file.
        return self.exchange.record_sent_file(_get_wrapped_file(result), length=response.get_content_length())

    def _finish_on_close(self, wrapper: Any) -> None:
        """End the run when the server closes `wrapper`.

        The server must get its own wrapper back to use sendfile(), so `close` is patched on the instance.
        """
        self.exchange.is_complete = True
        try:
            wrapper.close = partial(self.close, getattr(wrapper, "close", None))
        except AttributeError:
            self.close()

    def call_in_run(self, function: Callable[[], _T]) -> _T:
        """Call `function`, which is application code, in the run's context."""
        if self._run_context is None:
            return function()
        with override_context(self._run_context):
            try:
                return function()
            except StopIteration:
                self.exchange.is_complete = True
                raise
            except BaseException as error:
                self._error = self._error or error
                raise
            finally:
                self._run_context = current_context.get()

    def close(self, close: Callable[[], object] | None = None) -> None:
        """Call the response's `close`, if given, and end the run."""
        if not self.exchange.is_complete and self._error is None:
            self.exchange.record_disconnect()
        try:
            if close is not None:
                self.call_in_run(close)
        finally:
            if self._run_context is not None:
                self._finish_run()

    def _finish_run(self) -> None:
        error, self._error, self._run_context = self._error, None, None
        self.exchange.context.engine.close_callbacks.pop(self, None)
        self._environ.pop(REQUEST_KEY, None)
        if (hasher := self.exchange.hasher) is not None:
            hasher.wait()
        if self._input is not None:
            self._input.finish_recording()
        self.exchange.finish_run(error)


class _ResponseIterator:
    """A proxy of the response iterable that advances it in the run's context and records each chunk."""

    def __init__(self, observer: _WsgiRequestObserver, result: Any) -> None:
        self._observer = observer
        self._result = result
        self._chunks: Iterator[bytes] | None = None

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_result"), name)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        data = self._observer.call_in_run(self._read_next_chunk)
        self._observer.exchange.record_sent(data)
        return data

    def _read_next_chunk(self) -> bytes:
        if self._chunks is None:
            self._chunks = iter(self._result)
        return next(self._chunks)

    def close(self) -> None:
        self._observer.close(getattr(self._result, "close", None))

    def __del__(self) -> None:
        observer = vars(self).get("_observer")  # a signal handler may have interrupted __init__
        # Other kinds of session close the response when they end.
        if observer and observer.exchange.context.engine.is_capturing:
            observer.close()


class _SizedResponseIterator(_ResponseIterator):
    """Forwards `len()`, which a server may use to compute the Content-Length of a single-chunk response."""

    def __len__(self) -> int:
        return len(self._result)


class WsgiInputProxy:
    """A transparent proxy of `wsgi.input` that records what the application reads from it."""

    __slots__ = ("_exchange", "_lines", "_stream", "_was_short_read")

    def __init__(self, stream: Any, exchange: InboundExchange) -> None:
        self._stream = stream
        self._exchange = exchange
        self._was_short_read = False
        self._lines: Iterator[bytes] | None = None

    def finish_recording(self) -> None:
        """Record the end of the body if the last read returned fewer bytes than requested."""
        if self._was_short_read:
            self._exchange.record_received(b"")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._stream)

    def __getattr__(self, name: str) -> object:
        attribute = getattr(object.__getattribute__(self, "_stream"), name)
        return partial(self._observe_read, name, attribute) if name in _READ_METHODS else attribute

    def __setattr__(self, name: str, value: object) -> None:
        if name in WsgiInputProxy.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._stream, name, value)

    def __enter__(self) -> Self:
        self._stream.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> object:
        return self._stream.__exit__(*exc_info)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if self._lines is None:
            self._lines = iter(self._stream)
        line: bytes = self._observe_read("readline", partial(next, self._lines, b""))
        if not line:
            raise StopIteration
        return line

    def _observe_read(self, name: str, read: Callable[..., _T], /, *args: object, **kwargs: object) -> _T:
        try:
            result = read(*args, **kwargs)
        except TypeError:  # invalid arguments, not a connection error
            raise
        except Exception as error:
            self._exchange.record_receive_error(error)
            raise
        try:
            if result is not None:  # a non-blocking stream has no data yet
                self._record_read(name, _get_only_argument(args, kwargs), result)
        except Exception as error:
            self._exchange.report_internal_error(error)
        return result

    def _record_read(self, name: str, argument: Any, result: Any) -> None:
        """Record the `result` of read method `name`, and detect the end of the body from `argument`."""
        if name == "readlines":
            return self._exchange.record_received(b"".join(result), is_last=(argument or 0) <= 0)
        size = argument
        if name.startswith("readinto"):
            with memoryview(argument) as view, view.cast("B") as buffer:
                size, result = len(buffer), bytes(buffer[:result])
        if size == 0:
            return
        self._exchange.record_received(result)
        if name == "readline":
            self._was_short_read = not result.endswith(b"\n") and size != len(result)
        elif name in ("read", "readall") and (size is None or size < 0):
            self._exchange.record_received(b"")
        elif name != "read1":
            self._was_short_read = len(result) < size
