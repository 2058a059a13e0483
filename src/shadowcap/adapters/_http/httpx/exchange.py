"""Converts one httpcore request and its response to and from the HTTP model."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import starmap
from typing import TYPE_CHECKING, Any, NoReturn

from shadowcap._errors import ShadowcapError
from shadowcap.adapters._http import (
    HttpBody,
    HttpInterceptor,
    HttpRequest,
    HttpResponse,
    ResponseHead,
    UploadBuffer,
)
from shadowcap.adapters._http.model import Headers

if TYPE_CHECKING:
    from types import ModuleType

    import httpcore

__tracebackhide__ = True  # pytest shows the application's frames, not these


class _HttpxUploadStream:
    """Copies a streamed request body as it is sent."""

    def __init__(self, interceptor: HttpInterceptor, stream: Any, upload: UploadBuffer) -> None:
        self._interceptor = interceptor
        self._stream = stream
        self._upload = upload

    def __iter__(self) -> Iterator[bytes]:
        chunks = iter(self._stream)
        while not self._upload.has_reached_limit:
            with self._run_source():
                data = next(chunks, None)
            if not self._add_chunk(data):
                return
            yield data or b""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        while not self._upload.has_reached_limit:
            with self._run_source():
                data = await anext(chunks, None)
            if not self._add_chunk(data):
                return
            yield data or b""

    def drain(self) -> None:
        with self._suppress_source_error():
            for _ in self:
                pass

    async def drain_async(self) -> None:
        with self._suppress_source_error():
            async for _ in self:
                pass

    def _add_chunk(self, data: bytes | None) -> bool:
        if data is None:
            self._upload.is_finished = True
        else:
            self._upload.add_data(data)
        return data is not None

    @contextmanager
    def _run_source(self) -> Iterator[None]:
        try:
            with self._interceptor.resume_recording():
                yield
        except Exception as error:
            self._upload.source_error_name = type(error).__name__
            raise

    @contextmanager
    def _suppress_source_error(self) -> Iterator[None]:
        """Suppress an error from the body's source, which the replayed call raises as its outcome."""
        try:
            yield
        except ShadowcapError:
            raise
        except Exception:
            if self._upload.source_error_name is None:  # raised by something else
                raise


def get_url(request: httpcore.Request) -> str:
    url = request.url
    host, target = url.host.decode("latin-1"), url.target.decode("latin-1")
    if request.method == b"CONNECT" and not target.startswith("/"):
        return f"https://{target}"
    if target.startswith(("http://", "https://")):  # a request to a proxy has an absolute URL
        return str(target)
    authority = (f"[{host}]" if ":" in host else host) + (f":{url.port}" if url.port else "")
    # httpcore rejects a URL without a scheme, and "" gets no interceptor.
    return f"{url.scheme.decode()}://{authority}/{target.removeprefix('/')}" if url.scheme else ""


class HttpxExchange:
    """Performs one request, and then serves as the stream of its response."""

    response_class: type[httpcore.Response]
    buffered_streams: tuple[type, ...]
    _upload: _HttpxUploadStream | None = None
    _live_response: httpcore.Response | None = None
    _stream: Any = None
    _body: HttpBody

    def __init__(self, interceptor: HttpInterceptor, request: httpcore.Request) -> None:
        self._interceptor = interceptor
        self._live_request = request
        method = request.method.decode("latin-1")
        body: bytes | UploadBuffer
        if isinstance(request.stream, self.buffered_streams):
            body = b"".join(request.stream)  # type: ignore[arg-type]
        else:
            body = interceptor.create_upload_buffer(method)
            self._upload = _HttpxUploadStream(interceptor, request.stream, body)
        self._request = HttpRequest(
            method, get_url(request), _decode_headers_cached(tuple(request.headers)), body
        )

    def send_request(self, send: Callable[[], httpcore.Response]) -> httpcore.Response:
        """Return an httpcore response. `send` returns the live one."""
        request, stream = self._live_request, self._live_request.stream
        if self._upload is not None and self._interceptor.is_replaying:
            self._upload.drain()
        request.stream = self._upload or stream
        try:
            return self._make_response(
                self._interceptor.send_request(self._request, lambda: self._get_head(send()))
            )
        finally:
            request.stream = stream

    async def send_request_async(self, send: Callable[[], Awaitable[httpcore.Response]]) -> httpcore.Response:
        async def receive_head() -> ResponseHead:
            return self._get_head(await send())

        request, stream = self._live_request, self._live_request.stream
        if self._upload is not None and self._interceptor.is_replaying:
            await self._upload.drain_async()
        request.stream = self._upload or stream
        try:
            return self._make_response(
                await self._interceptor.send_request_async(self._request, receive_head)
            )
        finally:
            request.stream = stream

    def record_error(self, error: BaseException) -> None:
        """Record `error`, which was raised before anything was sent, as the outcome of the request."""
        with suppress(type(error)):
            self._interceptor.send_request(self._request, partial(_raise_error, error))

    async def record_error_async(self, error: BaseException) -> None:
        with suppress(type(error)):
            await self._interceptor.send_request_async(self._request, partial(_raise_error, error))

    def __del__(self) -> None:
        """Close a dropped response's body, which the session would otherwise retain."""
        if self._stream is not None and self._live_response is None:
            self._body.close()

    def _get_head(self, live_response: httpcore.Response) -> ResponseHead:
        self._live_response, self._stream = live_response, live_response.stream
        extensions = live_response.extensions
        reason, version = extensions.get("reason_phrase", b""), extensions.get("http_version", b"HTTP/1.1")
        return ResponseHead(
            live_response.status,
            reason.decode("latin-1"),
            version.decode("latin-1"),
            _decode_headers(live_response.headers),
        )

    def _make_response(self, http_response: HttpResponse) -> httpcore.Response:
        self._body = http_response.body
        if (live_response := self._live_response) is not None:
            live_response.stream = self
            self._live_response = None  # avoids a reference cycle, so a dropped response is freed at once
            return live_response
        status, reason, version, headers = http_response.head
        extensions = {"http_version": version.encode("latin-1")}
        if reason or version != "HTTP/2":
            extensions["reason_phrase"] = reason.encode("latin-1", "replace")
        response = self.response_class(status, content=self, extensions=extensions)
        response.headers = list(starmap(_encode_header, headers))
        return response

    def __iter__(self) -> Iterator[bytes]:
        read_live = partial(next, filter(None, self._stream or ()), b"")
        while data := self._body.read(read_live):
            yield data

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._live_chunks = self._stream and aiter(self._stream)
        return self

    async def __anext__(self) -> bytes:
        if data := await self._body.read_async(self._read_live_chunk):
            return data
        raise StopAsyncIteration

    async def _read_live_chunk(self) -> bytes:
        async for data in self._live_chunks:
            if data:
                return data  # type: ignore[no-any-return]
        return b""

    def close(self) -> None:
        self._body.close()
        if self._stream is not None:
            self._interceptor.call_live(self._stream.close)

    async def aclose(self) -> None:
        self._body.close()
        if self._stream is not None:
            with self._interceptor.suppress_recording():
                await self._stream.aclose()


def make_exchange_class(httpx: ModuleType, httpcore: ModuleType) -> type[HttpxExchange]:
    """Return a subclass of httpx's stream classes, which httpx checks for with `isinstance`."""
    buffered_streams = httpx.ByteStream, type(httpcore.Request("GET", "http://localhost/").stream)
    attributes = {"response_class": httpcore.Response, "buffered_streams": buffered_streams}
    return type("HttpxExchange", (HttpxExchange, httpx.SyncByteStream, httpx.AsyncByteStream), attributes)


def _raise_error(error: BaseException) -> NoReturn:
    raise error


def _decode_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return list(starmap(_decode_header, headers))


# Most of a server's headers are the same in each response.
@lru_cache(512)
def _decode_header(name: bytes, value: bytes) -> tuple[str, str]:
    return name.decode("latin-1"), value.decode("latin-1")


@lru_cache(512)
def _encode_header(name: str, value: str) -> tuple[bytes, bytes]:
    return name.encode("latin-1"), value.encode("latin-1", "replace")


_decode_headers_cached = lru_cache(128)(_decode_headers)
