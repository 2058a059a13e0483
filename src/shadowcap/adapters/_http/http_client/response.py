"""File objects that record and replay the body of an `http.client.HTTPResponse`."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from shadowcap.adapters._http import HttpBody, HttpResponse, ResponseHead
from shadowcap.adapters._http.chunked import BrokenChunk, ChunkedDecoder, frame_broken_chunk, frame_chunk
from shadowcap.adapters._http.http_client.connection import NoOpSocket
from shadowcap.adapters._http.model import serialize_head

if TYPE_CHECKING:
    from http.client import HTTPConnection, HTTPResponse

    from _typeshed import WriteableBuffer

T = TypeVar("T")


def get_response_head(response: HTTPResponse) -> ResponseHead:
    version = "HTTP/1.0" if response.version == 10 else "HTTP/1.1"
    return ResponseHead(response.status, response.reason, version, list(response.headers.raw_items()))


class RecordingResponseFile(io.BufferedIOBase):
    """Replaces a response's `fp`, which urllib3 reads directly. It records without reading ahead."""

    def __init__(self, response: HTTPResponse, body: HttpBody) -> None:
        self._file = response.fp
        self._body = body
        self._chunked_decoder = ChunkedDecoder() if response.chunked else None
        self._remaining_size: int | None = response.length  # None if the body ends with its connection
        self._last_read_size = 0

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._file.fileno())

    def read(self, size: int | None = -1) -> bytes:
        data: bytes = self._read_live(self._file.read, size)
        # A short read means that the connection closed. A non-blocking socket may return None.
        self._record_data(data or b"", is_last=len(data or b"") != size)
        return data

    def readinto(self, buffer: WriteableBuffer) -> int:
        count: int = self._read_live(self._file.readinto, buffer)
        with memoryview(buffer) as view:
            self._record_data(view.cast("B")[: count or 0].tobytes(), is_last=(count or 0) != view.nbytes)
        return count

    def read1(self, size: int = -1) -> bytes:
        data: bytes = self._read_live(self._file.read1, size)
        self._record_data(data, is_last=not data and size != 0)
        return data

    def readline(self, size: int | None = -1) -> bytes:
        line: bytes = self._read_live(self._file.readline, size)
        self._record_data(line, is_last=not line.endswith(b"\n") and len(line) != size)
        return line

    def peek(self, size: int = 0) -> bytes:
        data: bytes = self._read_live(self._file.peek, size)
        # In a chunked body, the next read reports the failure.
        self._record_data(b"", is_last=not data and self._chunked_decoder is None)
        return data

    def close(self) -> None:
        super().close()
        if (decoder := self._chunked_decoder) is not None and decoder.has_unusual_framing:
            # Clients differ in the framing that they accept, so a replay gives the parser the same bytes.
            self._body.record_error(BrokenChunk(self._last_read_size, 0, decoder.framing), is_ordered=False)
        self._body.close()
        self._file.close()

    def _read_live(self, read: Callable[..., T], argument: object) -> T:
        try:
            return read(argument)
        except BaseException as error:
            self._body.record_error(error)
            raise

    def _record_data(self, data: bytes, is_last: bool) -> None:
        if self._chunked_decoder is not None:
            return self._record_chunked_data(self._chunked_decoder, data, is_last)
        if data:
            self._body.add_data(data)
        if self._remaining_size is not None:
            self._remaining_size -= len(data)
        if self._remaining_size == 0 or (is_last and self._remaining_size is None):
            self._body.mark_complete()
        elif is_last:
            self._body.record_error(EOFError("the connection closed before the end of the body"))

    def _record_chunked_data(self, decoder: ChunkedDecoder, data: bytes, is_last: bool) -> None:
        content = decoder.decode(data)
        if content and not decoder.is_malformed:
            self._last_read_size = len(content)
            self._body.add_data(content)
        if decoder.is_done or (is_last and decoder.has_last_chunk):
            self._body.mark_complete()
        elif is_last or decoder.is_malformed:
            # A size line after the last content is replayed verbatim, with the size that it declares.
            missing_size = 0 if decoder.framing else decoder.remaining_size
            self._body.record_error(
                BrokenChunk(self._last_read_size, missing_size, decoder.framing), is_ordered=False
            )


class _ResponseHeadSocket(NoOpSocket):
    """A socket from which http.client parses a recorded status line and headers."""

    def __init__(self, head: ResponseHead) -> None:
        self._head = head if head.version == "HTTP/1.0" else head._replace(version="HTTP/1.1")

    def makefile(self, *_: object) -> io.BytesIO:
        return io.BytesIO(serialize_head(self._head))


class _ReplayedResponseFile(io.RawIOBase):
    """Replaces a response's `fp` on replay, and restores the chunked framing."""

    _sock = NoOpSocket()  # botocore uses it to set a stream's timeout

    def __init__(self, body: HttpBody, is_chunked: bool) -> None:
        self._body = body
        self._is_chunked = is_chunked
        self._unread = memoryview(b"")
        self._is_finished = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread and not self._is_finished:
            self._unread = memoryview(self._read_next())
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def close(self) -> None:
        super().close()
        self._body.close()

    def _read_next(self) -> bytes:
        try:
            data = self._body.read(bytes)
        except EOFError as error:  # the client decides whether a truncated body is an error
            self._is_finished = True
            return frame_broken_chunk(b"", error) if isinstance(error, BrokenChunk) else b""
        self._is_finished = not data
        if not self._is_chunked:
            return data
        if not isinstance(next_error := self._body.peek_error(), BrokenChunk):
            return frame_chunk(data)
        self._is_finished = True
        with suppress(BrokenChunk):
            self._body.read(bytes)
        return frame_broken_chunk(data, next_error)


def create_replayed_response(
    connection: HTTPConnection, http_response: HttpResponse, getresponse: Callable[[], HTTPResponse]
) -> HTTPResponse:
    """Let the client's own `getresponse` parse the recorded head, and attach the recorded body."""
    connection.sock = _ResponseHeadSocket(http_response.head)
    try:
        response = getresponse()
    finally:
        connection.sock = None
    response.fp = io.BufferedReader(_ReplayedResponseFile(http_response.body, response.chunked))
    return response
