"""The state of one aiohttp request, from acquiring a connection until the response head."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from shadowcap._errors import LiveCallBlocked
from shadowcap.adapters._http import HttpInterceptor, HttpRequest, HttpResponse, ResponseHead, UploadBuffer
from shadowcap.adapters._http.aiohttp.streams import (
    PayloadObserver,
    RecordingPayloadObserver,
    ReplayingPayloadObserver,
)
from shadowcap.adapters._http.model import serialize_head
from shadowcap.adapters._http.websocket.channel import (
    OfflineTransport,
    normalize_accept_header,
    restore_accept_header,
)

if TYPE_CHECKING:
    from types import ModuleType

    from aiohttp import BaseConnector, ClientRequest, ClientResponse, StreamReader
    from aiohttp.client_proto import ResponseHandler
    from aiohttp.connector import Connection
    from aiohttp.http import RawResponseMessage

ReadMessage = Callable[[], Awaitable[tuple["RawResponseMessage", "StreamReader"]]]
"""Returns the next parsed response message and the stream of its body."""

_EXCHANGE_ATTRIBUTE = "_shadowcap_exchange"
_CONTINUE_HEAD = ResponseHead(100, "Continue", "HTTP/1.1", [])


def get_exchange(protocol: object) -> AiohttpExchange | None:
    return getattr(protocol, _EXCHANGE_ATTRIBUTE, None)


class AiohttpExchange(ABC):
    """One request in progress. It is stored on the connection's protocol until the connection is released."""

    def __init__(self, aiohttp: ModuleType, interceptor: HttpInterceptor, request: ClientRequest) -> None:
        self.interceptor = interceptor
        self.body_number = 0  # identifies the response body
        self._aiohttp = aiohttp
        self._request = request
        self._is_body_sent = False
        self._upload_stopped = asyncio.Event()
        self._body = _get_request_body(aiohttp, interceptor, request) if interceptor.is_recorded else b""

    def attach_to_connection(self, connection: Connection) -> None:
        protocol = connection.protocol
        setattr(protocol, _EXCHANGE_ATTRIBUTE, self)
        connection.add_callback(partial(delattr, protocol, _EXCHANGE_ATTRIBUTE))

    async def write_body(self, chunk: bytes, write: Callable[[], Awaitable[None]]) -> None:
        """Copy `chunk` and call `write`. At the recorded size limit, block until cancelled."""
        upload = self._body
        if isinstance(upload, UploadBuffer) and not upload.has_reached_limit:
            upload.add_data(chunk)
        if isinstance(upload, UploadBuffer) and upload.has_reached_limit:
            self._upload_stopped.set()
            await asyncio.Event().wait()
        await write()

    @abstractmethod
    def create_payload_observer(self, protocol: ResponseHandler) -> PayloadObserver: ...

    @abstractmethod
    async def read_head(self, read: ReadMessage) -> tuple[RawResponseMessage, StreamReader]: ...

    async def _send_request(self, send: Callable[[bool], Awaitable[ResponseHead]]) -> HttpResponse:
        """Record or replay the request. The argument of `send` is whether to return a 100 Continue head."""
        if self._request._continue is not None and isinstance(self._body, UploadBuffer):
            # A rejected body is never produced, so `Expect: 100-continue` is a separate call.
            response = await self.interceptor.send_request_async(
                self._build_request(b""), partial(send, True)
            )
            if response.head.status != 100:
                return response
            response.body.close()
        if self.interceptor.is_replaying:
            await self._produce_body()

        async def send_body() -> ResponseHead:
            try:
                return await send(False)
            finally:
                self._update_upload_state()

        response = await self.interceptor.send_request_async(self._build_request(self._body), send_body)
        self.body_number = response.body_number
        return response

    async def _produce_body(self) -> None:
        """Wait until the writer task has produced the body, which is needed to match the request."""
        self._resolve_continue_future()
        has_reached_limit = isinstance(self._body, UploadBuffer) and self._body.has_reached_limit
        if (writer := self._request._writer) is not None and not has_reached_limit:
            writer.add_done_callback(lambda _: self._upload_stopped.set())
            await self._upload_stopped.wait()
        self._update_upload_state()

    def _update_upload_state(self) -> None:
        if isinstance(upload := self._body, UploadBuffer):
            has_declared_length = self._request.headers.get("Content-Length") == str(upload.size)
            upload.is_finished = has_declared_length or (self._is_body_sent and not upload.has_reached_limit)

    def mark_body_sent(self) -> None:
        self._is_body_sent = True

    def _resolve_continue_future(self) -> None:
        continue_future = self._request._continue
        if continue_future is not None and not continue_future.done():
            continue_future.set_result(True)

    def _build_request(self, body: bytes | UploadBuffer) -> HttpRequest:
        return _describe_request(self._request, body)


class LiveAiohttpExchange(AiohttpExchange):
    """A request on a real connection."""

    def create_payload_observer(self, protocol: ResponseHandler) -> PayloadObserver:
        return RecordingPayloadObserver(protocol)

    async def read_head(self, read: ReadMessage) -> tuple[RawResponseMessage, StreamReader]:
        message: Any = None
        stream: Any = None

        async def receive_head(should_return_continue: bool) -> ResponseHead:
            nonlocal message, stream
            while True:
                message, stream = await read()
                if not 100 <= message.code < 200 or message.code == 101:
                    head = _convert_head(message.code, message)
                    if head.status == 101:
                        return normalize_accept_header(head, self._build_request(b""))
                    return head
                self._resolve_continue_future()
                if should_return_continue:
                    return _CONTINUE_HEAD

        body = (await self._send_request(receive_head)).body
        if stream is self._aiohttp.EMPTY_PAYLOAD:
            body.add_buffered_data(b"", is_last=True, was_suspended=False)
        else:
            stream._protocol.attach_body(stream, body, message.chunked)
        return message, stream


class ReplayedAiohttpExchange(AiohttpExchange):
    """A request whose recorded response is fed to the parser of an offline connection."""

    def __init__(
        self,
        aiohttp: ModuleType,
        interceptor: HttpInterceptor,
        request: ClientRequest,
        connect: Callable[[], Awaitable[Connection]],
    ) -> None:
        super().__init__(aiohttp, interceptor, request)
        self._connect = connect
        self._protocol = aiohttp.client_proto.ResponseHandler(request.loop)
        # Set if the request is a miss under `on_miss="live"`.
        self._live_response: ClientResponse | None = None

    def create_offline_connection(self, connector: BaseConnector) -> Connection:
        request, protocol = self._request, self._protocol
        protocol.connection_made(OfflineTransport((request.host, request.port or 0)))
        protocol.force_close()  # keeps it out of the connection pool
        connection: Connection = self._aiohttp.connector.Connection(
            connector, request.connection_key, protocol, request.loop
        )
        self.attach_to_connection(connection)
        return connection

    def create_payload_observer(self, protocol: ResponseHandler) -> PayloadObserver:
        return ReplayingPayloadObserver(protocol, self.interceptor.engine)

    async def read_head(self, read: ReadMessage) -> tuple[RawResponseMessage, StreamReader]:
        head, body, _ = await self._send_request(self._send_live)
        self._protocol.data_received(serialize_head(restore_accept_header(head, self._build_request(b""))))
        message, stream = await read()
        if stream is self._aiohttp.EMPTY_PAYLOAD:
            body.close()
        else:
            assert isinstance(stream._protocol, ReplayingPayloadObserver)
            stream._protocol.attach_body(stream, body, message.chunked, self._live_response)
        return message, stream

    async def _send_live(self, should_return_continue: bool) -> ResponseHead:
        request = self._request
        if should_return_continue:
            return _CONTINUE_HEAD
        is_consumed = getattr(request.body, "consumed", isinstance(self._body, UploadBuffer))
        if "Upgrade" in request.headers or is_consumed:
            raise LiveCallBlocked(
                f"cannot send the request to {self.interceptor.resource} live: "
                "it is a WebSocket upgrade, or its body is already consumed"
            )
        connection = await self._connect()
        assert connection.protocol is not None
        connection.protocol.set_response_params(
            skip_payload=request.method == "HEAD",
            read_until_eof=True,
            auto_decompress=False,
            read_timeout=self._protocol._read_timeout,
        )
        try:
            self._live_response = await (await request.send(connection)).start(connection)
        except BaseException:
            connection.close()
            raise
        return _convert_head(self._live_response.status, self._live_response)


def _get_request_body(
    aiohttp: ModuleType, interceptor: HttpInterceptor, request: ClientRequest
) -> bytes | UploadBuffer:
    """Return an in-memory body in full, even if the server responds early, or a buffer for a streamed one."""
    if (body := _get_buffered_body(aiohttp, request)) is not None:
        return body
    return interceptor.create_upload_buffer(request.method) if request.body else b""


def _get_buffered_body(aiohttp: ModuleType, request: ClientRequest) -> bytes | None:
    value = request.body._value if isinstance(request.body, aiohttp.BytesPayload) else None
    return value if isinstance(value, bytes) else None


def describe_unsent_request(aiohttp: ModuleType, request: ClientRequest) -> HttpRequest:
    """Describe a request that failed to connect. A streamed body is omitted, since it was never read."""
    return _describe_request(request, _get_buffered_body(aiohttp, request) or b"")


def _describe_request(request: ClientRequest, body: bytes | UploadBuffer) -> HttpRequest:
    # The body is captured before `compress=` is applied.
    excluded_header = "content-encoding" if request.compress else None
    headers = [
        (str(name), _convert_to_latin1(value))
        for name, value in request.headers.items()
        if name.lower() != excluded_header
    ]
    return HttpRequest(request.method, str(request.url), headers, body)


def _convert_head(status: int, message: Any) -> ResponseHead:
    """Convert `message`, a `RawResponseMessage` or a started `ClientResponse`, to a `ResponseHead`."""
    headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in message.raw_headers]
    return ResponseHead(
        status, _convert_to_latin1(message.reason), "HTTP/{}.{}".format(*message.version), headers
    )


def _convert_to_latin1(text: str) -> str:
    """Convert header text that aiohttp decoded as UTF-8 to the model's Latin-1 form."""
    return str(text) if text.isascii() else text.encode(errors="surrogateescape").decode("latin-1")
