"""Records and replays aiohttp response bodies, which arrive in a buffer independently of any reader.

Bytes are recorded when the application consumes them, because that is when a replay requests them.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from shadowcap._errors import LiveCallBlocked
from shadowcap._runtime.engine import Engine
from shadowcap.adapters._http import HttpBody
from shadowcap.adapters._http.chunked import frame_chunk
from shadowcap.adapters._http.patching import BoundCall, Method, call_unrecorded

if TYPE_CHECKING:
    from aiohttp import ClientResponse, StreamReader
    from aiohttp.client_proto import ResponseHandler
    from aiohttp.http_parser import DeflateBuffer


class FailedWithinChunk(Exception):
    """Wraps an error that followed a partial chunk from `readchunk`. A replay leaves the chunk open."""


class PayloadObserver:
    """Replaces the `_protocol` of one `StreamReader`, and receives that stream's events.

    The state is kept here because the protocol may serve another request before the stream is read.
    """

    is_compressed = False

    def __init__(self, protocol: ResponseHandler) -> None:
        self._protocol = protocol

    def __getattr__(self, name: str) -> object:
        return getattr(self._protocol, name)

    def on_data(self, data: bytes) -> None:
        """Called when `data` arrives, before content decoding."""

    def on_chunk_end(self) -> None:
        """Called at the end of a chunk of the transfer coding."""

    def read_chunk(self, stream: StreamReader, read: BoundCall) -> object:
        """Wrap `readchunk`, which exposes chunk boundaries to the application."""
        return read()

    def on_buffer_read(self, stream: StreamReader) -> None:
        """Called before the application takes bytes from the buffer."""

    def on_read_nowait(self, stream: StreamReader) -> None:
        """Called before a non-blocking read."""

    def on_exception(self, error: BaseException) -> None:
        """Called when the stream is set to raise `error` on every further read."""

    def wait_for_data(
        self, stream: StreamReader, wait: Callable[[], Awaitable[None]], until_eof: bool
    ) -> Awaitable[None]:
        """Wrap the stream's `wait` for more data, or for the end of the body if `until_eof` is true."""
        return wait()


class RecordingPayloadObserver(PayloadObserver):
    """Records a live body."""

    def __init__(self, protocol: ResponseHandler) -> None:
        super().__init__(protocol)
        self._body: HttpBody | None = None  # None until the head is recorded
        self._unrecorded_data: list[bytes] = []
        self._chunk_ends: deque[int] = deque()  # the number of `_unrecorded_data` items in each chunk
        self._open_chunk_item_count = 0
        self._is_chunked = False
        # During `readchunk`, how many more chunks may be recorded.
        self._remaining_chunk_count: int | None = None
        self._has_read_open_chunk = False
        self._waiter_count = 0

    def __del__(self) -> None:
        if self._body is not None:
            self._record_open_chunk()
            self._body.close()

    def attach_body(self, stream: StreamReader, body: HttpBody, is_chunked: bool) -> None:
        self._body, self._is_chunked = body, is_chunked
        if (error := stream.exception()) is not None:
            self.on_exception(error)
        else:
            stream.on_eof(partial(self._on_eof, stream))

    def on_data(self, data: bytes) -> None:
        if data:
            self._unrecorded_data.append(data)
            self._open_chunk_item_count += 1

    def on_chunk_end(self) -> None:
        if self._open_chunk_item_count:
            self._chunk_ends.append(self._open_chunk_item_count)
            self._open_chunk_item_count = 0

    async def read_chunk(self, stream: StreamReader, read: BoundCall) -> object:
        """Record at most one complete chunk per call, because a replay frames each read as a chunk."""
        self._remaining_chunk_count = 1 if self._is_chunked else None
        try:
            self._record_buffered_data(stream, was_suspended=False)
            result = await read()
            self._has_read_open_chunk = self._remaining_chunk_count == 1
            return result
        finally:
            self._remaining_chunk_count = None

    def on_buffer_read(self, stream: StreamReader) -> None:
        self._record_buffered_data(stream, was_suspended=False)

    def on_exception(self, error: BaseException) -> None:
        if self._body is None or self._waiter_count:
            return
        if _is_release_error(error):
            self._record_open_chunk()
            self._body.close()
        else:
            self._body.record_error(self._describe_failure(error), is_ordered=False)

    async def wait_for_data(
        self, stream: StreamReader, wait: Callable[[], Awaitable[None]], until_eof: bool
    ) -> None:
        self._record_buffered_data(stream, was_suspended=False)
        self._waiter_count += 1
        try:
            await wait()
        except BaseException as error:
            if self._body is not None and self._waiter_count == 1:  # aiohttp only rejects a second reader
                if error is stream.exception():
                    self._body.record_error(self._describe_failure(error))
                else:
                    self._body.record_error(_get_cancellation_cause(error) or error, is_ordered=False)
            raise
        finally:
            self._waiter_count -= 1
        self._record_buffered_data(stream, was_suspended=True)

    def _on_eof(self, stream: StreamReader) -> None:
        if stream.at_eof() and not self._waiter_count:  # no further read will touch the buffer
            self._record_buffered_data(stream, was_suspended=False)

    def _record_buffered_data(self, stream: StreamReader, was_suspended: bool) -> None:
        if self._body is None or self._remaining_chunk_count == 0:
            return
        if self._remaining_chunk_count and self._chunk_ends:
            self._remaining_chunk_count, self._has_read_open_chunk = 0, False
            item_count = self._chunk_ends.popleft()
            data = b"".join(self._unrecorded_data[:item_count])
            del self._unrecorded_data[:item_count]
            self._body.add_buffered_data(
                data, is_last=stream.is_eof() and not self._unrecorded_data, was_suspended=was_suspended
            )
        elif stream.is_eof() or (self._unrecorded_data and self._remaining_chunk_count is None):
            self._body.add_buffered_data(
                self._pop_unrecorded_data(), is_last=stream.is_eof(), was_suspended=was_suspended
            )

    def _describe_failure(self, error: BaseException) -> BaseException:
        if not self._record_open_chunk():
            return error
        wrapper = FailedWithinChunk()
        wrapper.__cause__ = error
        return wrapper

    def _record_open_chunk(self) -> bool:
        """Record the partial chunk that `readchunk` returned. Return whether there was one."""
        if self._body is None or not (self._has_read_open_chunk and self._unrecorded_data):
            return False
        self._body.add_data(self._pop_unrecorded_data())
        return True

    def _pop_unrecorded_data(self) -> bytes:
        data, self._unrecorded_data = b"".join(self._unrecorded_data), []
        self._open_chunk_item_count, self._has_read_open_chunk = 0, False
        self._chunk_ends.clear()
        return data


class ReplayingPayloadObserver(PayloadObserver):
    """Feeds the next recorded read to the parser whenever the stream's buffer is empty."""

    def __init__(self, protocol: ResponseHandler, engine: Engine) -> None:
        super().__init__(protocol)
        self._engine = engine

    def attach_body(
        self, stream: StreamReader, body: HttpBody, is_chunked: bool, live_response: ClientResponse | None
    ) -> None:
        # Nothing feeds the stream after the session closes, so a read would block forever.
        self._engine.close_callbacks[self] = partial(_fail_unfinished_stream, stream)
        stream.on_eof(self._remove_close_callback)
        self._body = body
        self._is_chunked = is_chunked
        self._live_response = live_response

    def on_read_nowait(self, stream: StreamReader) -> None:
        if not (stream._buffer or stream.is_eof() or stream.exception()):
            if self._live_response is None:
                self._feed_parser(stream, self._body.read(bytes))
            elif (data := self._live_response.content.read_nowait()) or self._live_response.content.at_eof():
                self._feed_parser(stream, data)

    def on_exception(self, error: BaseException) -> None:
        self._remove_close_callback()
        self._body.close()
        if self._live_response is not None:
            call_unrecorded(self._live_response.release)

    async def wait_for_data(
        self, stream: StreamReader, wait: Callable[[], Awaitable[None]], until_eof: bool
    ) -> None:
        while not stream.is_eof():
            with stream._timer:
                try:
                    data = await self._body.read_async(self._read_live)
                except FailedWithinChunk as wrapper:
                    stream.set_exception(cause := wrapper.__cause__ or wrapper)
                    raise cause from cause.__cause__
                except Exception as error:
                    stream.set_exception(error)
                    raise
            self._feed_parser(stream, data)
            if (failure := stream.exception()) is not None:
                raise failure
            if not until_eof:
                return

    def _remove_close_callback(self) -> None:
        self._engine.close_callbacks.pop(self, None)

    def _read_live(self) -> Awaitable[bytes]:
        assert self._live_response is not None  # a replayed body never calls this
        return self._live_response.content.readany()

    def _feed_parser(self, stream: StreamReader, data: bytes) -> None:
        protocol = self._protocol
        if data and self._is_chunked:
            is_open = isinstance(self._body.peek_error(), FailedWithinChunk)
            protocol.data_received(b"%x\r\n%b" % (len(data) + 1, data) if is_open else frame_chunk(data))
        elif data:
            protocol.data_received(data)
        # A paused parser still buffers bytes, which `connection_lost` would discard.
        if not stream.is_eof() and (not data or (self._body.is_exhausted() and not protocol._reading_paused)):
            if self._is_chunked:
                protocol.data_received(frame_chunk(b""))
            else:
                protocol.connection_lost(None)


def _fail_unfinished_stream(stream: StreamReader) -> None:
    stream.set_exception(LiveCallBlocked("the body of a response was read after its replay ended"))


def _is_release_error(error: BaseException) -> bool:
    """Return whether `error` is the one that aiohttp sets on a stream when its response is released."""
    from aiohttp import ClientConnectionError

    return type(error) is ClientConnectionError and error.args == ("Connection closed",)


def _get_cancellation_cause(error: BaseException) -> BaseException | None:
    """Return the cancellation behind a `total` timeout. Its timer is recorded, and fires again on replay."""
    cause = error.__cause__
    return cause if isinstance(error, TimeoutError) and isinstance(cause, CancelledError) else None


def handle_encoded_data(
    call_original: BoundCall, decompressor: DeflateBuffer, chunk: bytes, *_: object, **__: object
) -> object:
    if isinstance(observer := getattr(decompressor.out, "_protocol", None), PayloadObserver):
        observer.is_compressed = True
        observer.on_data(chunk)
    return call_original()


def _handle_feed_data(
    call_original: BoundCall, stream: StreamReader, data: bytes, *_: object, **__: object
) -> object:
    if isinstance(stream._protocol, PayloadObserver) and not stream._protocol.is_compressed:
        stream._protocol.on_data(data)
    return call_original()


def _handle_chunk_end(call_original: BoundCall, stream: StreamReader) -> object:
    if isinstance(stream._protocol, PayloadObserver):
        stream._protocol.on_chunk_end()
    return call_original()


def _handle_readchunk(call_original: BoundCall, stream: StreamReader) -> object:
    if isinstance(stream._protocol, PayloadObserver):
        return stream._protocol.read_chunk(stream, call_original)
    return call_original()


def _handle_buffer_read(call_original: BoundCall, stream: StreamReader, *_: object, **__: object) -> object:
    if isinstance(stream._protocol, PayloadObserver):
        stream._protocol.on_buffer_read(stream)
    return call_original()


def _handle_read_nowait(call_original: BoundCall, stream: StreamReader, *_: object, **__: object) -> object:
    if isinstance(stream._protocol, PayloadObserver):
        stream._protocol.on_read_nowait(stream)
    return call_original()


def _handle_set_exception(
    call_original: BoundCall, stream: StreamReader, exc: BaseException, *_: object, **__: object
) -> object:
    if isinstance(stream._protocol, PayloadObserver):
        stream._protocol.on_exception(exc)
    return call_original()


def _handle_wait(
    call_original: BoundCall, stream: StreamReader, *_: object, until_eof: bool = False, **__: object
) -> object:
    if isinstance(stream._protocol, PayloadObserver):
        return stream._protocol.wait_for_data(stream, call_original, until_eof)
    return call_original()


READER_WRAPPERS: dict[str, Method] = {
    "feed_data": _handle_feed_data,
    "end_http_chunk_receiving": _handle_chunk_end,
    "readchunk": _handle_readchunk,
    "_read_nowait_chunk": _handle_buffer_read,
    "read_nowait": _handle_read_nowait,
    "set_exception": _handle_set_exception,
    "_wait": _handle_wait,
    "wait_eof": partial(_handle_wait, until_eof=True),
}
