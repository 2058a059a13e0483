"""Tracks a request from `putrequest()` to `getresponse()`, where it is recorded as one call."""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from shadowcap._errors import LiveCallBlocked, ReplayError
from shadowcap._runtime.context import SuppressedContext, active_engines, current_context, is_suppressed
from shadowcap._runtime.patching import Hook
from shadowcap.adapters._http import (
    HttpInterceptor,
    HttpRequest,
    ResponseHead,
    UploadBuffer,
    create_interceptor,
)
from shadowcap.adapters._http.chunked import ChunkedDecoder
from shadowcap.adapters._http.http_client.connection import (
    ADAPTER_NAME,
    OfflineHttpSocket,
    connect_for_request,
    connect_offline,
    get_buffered_body,
    get_origin,
)
from shadowcap.adapters._http.http_client.errors import ResponseNotAwaited, SendFailed
from shadowcap.adapters._http.http_client.response import (
    RecordingResponseFile,
    create_replayed_response,
    get_response_head,
)
from shadowcap.adapters._http.model import Headers, get_header
from shadowcap.adapters._http.patching import BoundCall, patch_methods

if TYPE_CHECKING:
    from http.client import HTTPConnection

_EXCHANGE_ATTRIBUTE = "_shadowcap_exchange"
_MOCK_SOCKET_ATTRIBUTE = "_shadowcap_mock_socket"
_MAX_RESEND_BYTES = 8 << 20


class SentRequestParser:
    """Parses a request from the bytes that a connection sends, the one layer common to all clients."""

    has_started = False
    body_size = 0
    endheaders_body: object = None  # the argument of `endheaders`
    _headers: Headers = ()
    _chunked_decoder: ChunkedDecoder | None = None
    _upload: UploadBuffer | None = None

    def __init__(self, method: str, url: str) -> None:
        self._method = method
        self._url = url

    def add_data(self, data: bytes) -> None:
        if not self.has_started:  # http.client sends the whole head in one call
            self.has_started = True
            head, _, data = data.partition(b"\r\n\r\n")
            self._headers, is_chunked = _parse_header_block(head.partition(b"\r\n")[2])
            if is_chunked:
                self._chunked_decoder = ChunkedDecoder()
        if data:
            self._add_content(data if self._chunked_decoder is None else self._chunked_decoder.decode(data))

    def describe_unsent_request(self, data: bytes) -> HttpRequest:
        """Return the request whose first bytes, `data`, could not be sent."""
        head, _, body = data.partition(b"\r\n\r\n")
        headers, _ = _parse_header_block(head.partition(b"\r\n")[2])
        return HttpRequest(self._method, self._url, headers, body or get_buffered_body(self.endheaders_body))

    def build_request(self) -> HttpRequest:
        decoder = self._chunked_decoder
        if decoder is not None and decoder.partial_line:  # declared as chunked, but sent without framing
            self._add_content(decoder.partial_line)
            decoder.partial_line = b""
        return HttpRequest(self._method, self._url, self._headers, self._upload or b"")

    def _add_content(self, data: bytes) -> None:
        if data:
            self._upload = self._upload or UploadBuffer()
            self._upload.add_data(data)
            self.body_size += len(data)


@lru_cache(128)
def _parse_header_block(block: bytes) -> tuple[Headers, bool]:
    """Return the headers, and whether the body is chunked."""
    lines = block.decode("latin-1").replace("\r\n\t", " ").replace("\r\n ", " ").split("\r\n")
    headers = tuple([line.partition(": ")[::2] for line in lines if line])
    return headers, "chunked" in get_header(headers, "transfer-encoding").lower()


class _HttpClientExchange:
    """A request in progress on a real connection."""

    def __init__(
        self, interceptor: HttpInterceptor, connection: HTTPConnection, sent_request: SentRequestParser
    ) -> None:
        self.sent_request = sent_request
        self._interceptor = interceptor
        self._live_response: Any = None
        self._has_failed = False
        # A request takes effect even if the response is never read and the connection is never closed.
        self._connection = weakref.ref(connection, lambda _: self.abandon_request())
        interceptor.engine.close_callbacks[self] = self.abandon_request
        vars(connection)[_EXCHANGE_ATTRIBUTE] = self

    def send_data(self, connection: HTTPConnection, data: bytes) -> None:
        """Do the work of `connection.sock.sendall(data)`, after connecting if necessary."""
        if self._prepare_socket(connection, data):
            self._transmit_data(connection, data)
        else:  # the request does not leave the process
            self.detach_from_connection()
            connection.sock.sendall(data)

    def _prepare_socket(self, connection: HTTPConnection, data: bytes) -> bool:
        """Return False if the socket is one that a mock of `connect()` made."""
        sock = connection.sock
        if sock is not None and sock is getattr(connection, _MOCK_SOCKET_ATTRIBUTE, None):
            return False
        if sock is not None and isinstance(sock, OfflineHttpSocket) == self._interceptor.is_replaying:
            return True
        if sock is not None:
            sock.close()
            connection.sock = None
        if connect_for_request(
            self._interceptor, connection, partial(self.sent_request.describe_unsent_request, data)
        ):
            return True
        vars(connection)[_MOCK_SOCKET_ATTRIBUTE] = connection.sock
        return False

    def _transmit_data(self, connection: HTTPConnection, data: bytes) -> None:
        self.sent_request.add_data(data)
        try:
            self._interceptor.call_live(connection.sock.sendall, data)
        except OSError as error:
            self._interceptor.record_connect_error(SendFailed(self.sent_request.body_size), None)
            with suppress(OSError):
                self._finish_with_error(error)
            raise

    def get_response(self, connection: HTTPConnection, getresponse: BoundCall) -> object:
        http_response = self._interceptor.send_request(
            self.sent_request.build_request(), partial(self._receive_head, connection, getresponse)
        )
        if self._live_response is None:
            return create_replayed_response(connection, http_response, getresponse)
        self._live_response.fp = RecordingResponseFile(self._live_response, http_response.body)
        return self._live_response

    def abandon_request(self) -> None:
        """Record a request whose response will never be read."""
        if self.detach_from_connection() and self.sent_request.has_started and not self._has_failed:
            # Closing must not raise. A miss is raised when the replay ends.
            with suppress(ResponseNotAwaited, ReplayError), self._interceptor.suppress_recording():
                self._finish_with_error(ResponseNotAwaited())

    def detach_from_connection(self) -> bool:
        """Return False if the exchange was already detached, possibly by another thread."""
        if self._interceptor.engine.close_callbacks.pop(self, None) is None:
            return False
        if (connection := vars(self).pop("_connection")()) is not None:
            vars(connection).pop(_EXCHANGE_ATTRIBUTE, None)
        return True

    def _receive_head(self, connection: HTTPConnection, getresponse: BoundCall) -> ResponseHead:
        self._live_response = getresponse()
        return get_response_head(self._live_response)

    def _finish_with_error(self, error: Exception) -> None:
        def raise_error() -> NoReturn:
            raise error

        self._has_failed = True
        self._interceptor.send_request(self.sent_request.build_request(), raise_error)


class _ReplayedHttpClientExchange(_HttpClientExchange):
    """A request in progress on an offline connection."""

    _unsent_data: list[bytes] | None = None  # retained for `on_miss="live"`

    def _transmit_data(self, connection: HTTPConnection, data: bytes) -> None:
        sock: Any = connection.sock  # an OfflineHttpSocket
        if not self.sent_request.has_started:
            # The application may have connected earlier, before the request was known.
            connect_offline(
                self._interceptor, connection, partial(self.sent_request.describe_unsent_request, data)
            )
            self._unsent_data = []
        self.sent_request.add_data(data)
        if self._unsent_data is None or self.sent_request.body_size > _MAX_RESEND_BYTES:
            self._unsent_data = None
        else:
            self._unsent_data.append(data)
        if sock.failure_offset is not None and self.sent_request.body_size >= sock.failure_offset:
            sock.failure_offset = None
            self._finish_with_error(BrokenPipeError())  # the recorded error is raised instead

    def get_response(self, connection: HTTPConnection, getresponse: BoundCall) -> object:
        connection.sock = None
        try:
            return super().get_response(connection, getresponse)
        except ConnectionError:
            connection.close()  # as getresponse() does
            raise

    def _receive_head(self, connection: HTTPConnection, getresponse: BoundCall) -> ResponseHead:
        if self._unsent_data is None:
            raise LiveCallBlocked(
                f"cannot send the request to {self._interceptor.resource} live: "
                f"its body exceeds {_MAX_RESEND_BYTES} bytes"
            )
        connection.connect()
        connection.sock.sendall(b"".join(self._unsent_data))
        return super()._receive_head(connection, getresponse)


class _InterceptedSocket:
    """Replaces `connection.sock` during one `send()`, so that its reads of the body's source are recorded."""

    def __init__(self, connection: HTTPConnection, exchange: _HttpClientExchange) -> None:
        self.sock = connection.sock
        self._connection = connection
        self._exchange = exchange

    def __getattr__(self, name: str) -> object:
        return getattr(self.sock, name)

    def sendall(self, data: Any) -> None:
        data = _convert_to_bytes(data)  # `send()` retries as an iterable after a TypeError
        connection = self._connection
        connection.sock = self.sock
        self._exchange.send_data(connection, data)
        if connection.sock is not None:
            self.sock, connection.sock = connection.sock, self

    def close(self) -> None:
        if self.sock is not None:
            self.sock.close()


def create_exchange_hooks(library: ModuleType) -> list[Hook]:
    return patch_methods(
        {
            library.HTTPConnection: {
                "putrequest": _handle_putrequest,
                "endheaders": _handle_endheaders,
                "send": _handle_send,
                "getresponse": _handle_getresponse,
                "close": _handle_close,
            }
        }
    )


def _handle_putrequest(
    call_original: BoundCall, connection: HTTPConnection, method: str, url: str, *_: object, **__: object
) -> object:
    result = call_original()
    if active_engines:
        url = get_origin(connection) + url if url and url[0] == "/" else _make_absolute_url(connection, url)
        if (interceptor := create_interceptor(ADAPTER_NAME, url)) is not None:
            exchange_class = _ReplayedHttpClientExchange if interceptor.is_replaying else _HttpClientExchange
            exchange_class(interceptor, connection, SentRequestParser(method, url))
    return result


def _make_absolute_url(connection: HTTPConnection, target: str) -> str:
    """Return the absolute URL of `target`, which already is one if the request goes to a proxy."""
    return target if target and "://" in target else f"{get_origin(connection)}/{target or ''}"


def _handle_endheaders(
    call_original: BoundCall,
    connection: HTTPConnection,
    message_body: object = None,
    *_: object,
    **__: object,
) -> object:
    if (exchange := getattr(connection, _EXCHANGE_ATTRIBUTE, None)) is not None:
        exchange.sent_request.endheaders_body = message_body
    return call_original()


def _handle_send(call_original: BoundCall, connection: HTTPConnection, *_: object, **__: object) -> object:
    exchange = getattr(connection, _EXCHANGE_ATTRIBUTE, None)
    if (
        exchange is None
        # Recording is suppressed during a proxy's CONNECT, for example.
        or (type(context := current_context.get()) is SuppressedContext and is_suppressed(context))
        or (connection.sock is None and not connection.auto_open and type(exchange) is _HttpClientExchange)
    ):
        return call_original()
    connection.sock = intercepted = _InterceptedSocket(connection, exchange)
    try:
        return call_original()
    finally:
        if connection.sock is intercepted:
            connection.sock = intercepted.sock


def _convert_to_bytes(data: Any) -> bytes:
    return data if type(data) is bytes else memoryview(data).tobytes()


def _handle_getresponse(
    call_original: BoundCall, connection: HTTPConnection, *args: object, **kwargs: object
) -> object:
    exchange = getattr(connection, _EXCHANGE_ATTRIBUTE, None)
    if args or kwargs:  # urllib3 1.26 passes `buffering`, and calls again after the TypeError
        return call_original()
    if exchange is None or not exchange.sent_request.has_started or _has_unread_response(connection):
        return call_original()
    return (
        exchange.get_response(connection, call_original)
        if exchange.detach_from_connection()
        else call_original()
    )


def _has_unread_response(connection: Any) -> bool:
    """Return whether the previous response is unread, so that `getresponse()` raises and can be retried."""
    last_response = connection._HTTPConnection__response
    return last_response is not None and not last_response.isclosed()


def _handle_close(call_original: BoundCall, connection: HTTPConnection) -> object:
    result = call_original()
    if (exchange := getattr(connection, _EXCHANGE_ATTRIBUTE, None)) is not None:
        exchange.abandon_request()
    return result


def create_botocore_hooks(library: ModuleType) -> list[Hook]:
    """Hook botocore, which sends `Expect: 100-continue` and withholds the body until the server responds."""
    return patch_methods(
        {library.AWSConnection: {"_send_output": _handle_botocore_send_output, "send": _handle_botocore_send}}
    )


def _handle_botocore_send_output(
    call_original: BoundCall, connection: Any, *_: object, **__: object
) -> object:
    if isinstance(getattr(connection, _EXCHANGE_ATTRIBUTE, None), _ReplayedHttpClientExchange):
        connection._expect_header_set = False
    return call_original()


def _handle_botocore_send(
    call_original: BoundCall, connection: Any, *args: object, **kwargs: object
) -> object:
    # botocore drops a body that the server rejected early. A replay sends it, so it must be in the key.
    if (
        connection._response_received
        and (exchange := getattr(connection, _EXCHANGE_ATTRIBUTE, None)) is not None
    ):
        exchange.sent_request.add_data(_convert_to_bytes(*args, *kwargs.values()))
    return call_original()
