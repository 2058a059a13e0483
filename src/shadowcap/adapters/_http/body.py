"""HTTP bodies as the adapters read them: passed through, provided by a test, recorded or replayed.

Body bytes are still content-encoded, and have no chunked framing.
"""

import base64
import hashlib
import re
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate
from typing import Any

from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import to_bytes
from shadowcap._codec.substitutes import Opaque
from shadowcap._errors import JournalError
from shadowcap._interrupts import reraise_interrupt
from shadowcap._redaction.retroactive import ENCODED_BODY_PREFIX
from shadowcap._redaction.secret_registry import StreamSecretMatcher
from shadowcap._runtime.branches import get_running_loop, iteration_counter
from shadowcap._runtime.context import SuppressedContext, override_context
from shadowcap._runtime.engine import BodyChunk, BodySink, BodySource, Engine
from shadowcap.adapters._http.content_encoding import (
    ContentDecoder,
    ContentEncoder,
    StreamEnding,
    decode_stored_body,
    describe_decoded,
    parse_codings,
)
from shadowcap.adapters._http.model import Headers, ResponseHead, get_header

ReadLive = Callable[[], bytes]
ReadLiveAsync = Callable[[], Awaitable[bytes]]

_TARGET_CHUNK_BYTES = 1 << 20
_MAX_CHUNK_BYTES = 16 << 20
# A compressed body that decodes to more than this is stored decoded, and recompressed on replay.
_MAX_VERBATIM_DECODED_BYTES = 16 << 20
_SECRET_WINDOW_BYTES = 20_000  # longer than any known secret
_MAX_PARTIAL_SECRET_BUFFER_BYTES = 1 << 16  # while complete messages end in the prefix of a secret
_MAX_LENGTH_DIGITS = 20
_BODYLESS_STATUSES = (101, 204, 304)
_STREAMING_CONTENT_TYPE = re.compile("event-stream|ndjson|jsonl")
_JSON_LINE = re.compile(rb"\{.*\}\r?\n")
_EVENT_TERMINATORS = (b"\n\n", b"\r\n\r\n", b"\r\r")
_UNSUPPORTED_CHECKSUM_PREFIXES = (
    "x-amz-checksum-crc",
    "x-amz-checksum-xx",
    "x-goog-hash",
    "content-digest",
    "digest",
)


class HttpBody:
    """The body interface. This base class passes reads through without recording them."""

    def __init__(self, suppressed_context: SuppressedContext) -> None:
        self._suppressed_context = suppressed_context

    def read(self, read_live: ReadLive) -> bytes:
        """Return the next bytes, or b"" at the end. `read_live` does the same for the live body."""
        with override_context(self._suppressed_context):
            try:
                data = read_live()
            except BaseException as error:
                self.record_error(error)
                raise
        self._record_read(data, False)
        return data

    async def read_async(self, read_live: ReadLiveAsync) -> bytes:
        iteration = self._get_loop_iteration()
        with override_context(self._suppressed_context):
            try:
                data = await read_live()
            except BaseException as error:
                self.record_error(error)
                raise
        if iteration is not None:
            self._record_read(data, was_suspended=self._get_loop_iteration() != iteration)
        return data

    def add_data(self, data: bytes) -> None:
        """Record live bytes that the client read directly."""
        self._record_read(data, False)

    def add_buffered_data(self, data: bytes, *, is_last: bool, was_suspended: bool) -> None:
        """Record bytes that the client takes from its buffer. Only a read that suspended is ordered."""

    def is_exhausted(self) -> bool:
        """Return whether a replayed body is known to have no more bytes, without reading."""
        return False

    def peek_error(self) -> BaseException | None:
        """On replay, return the error that the next read will raise, if it will raise one."""
        return None

    def mark_complete(self) -> None:
        """Record that the live body ended normally."""

    def record_error(self, error: BaseException, is_ordered: bool = True) -> None:
        """Record that reading the live body raised `error`."""

    def close(self) -> None:
        """Record that the client stopped reading, possibly before the end."""

    def _record_read(self, data: bytes, was_suspended: bool) -> None:
        pass

    def _get_loop_iteration(self) -> object:
        """Return a value that changes when a read suspends, or None if reads are not being recorded."""
        return None


class ProvidedBody(HttpBody):
    """The body of a response that a test supplied with `provide()`."""

    def __init__(self, content: bytes) -> None:
        self._reads = [b"", content]

    def read(self, read_live: ReadLive | None = None) -> bytes:
        return self._reads.pop() if self._reads else b""

    async def read_async(self, read_live: ReadLiveAsync) -> bytes:
        return self.read()


def decode_compressed_payload(payload: bytes) -> bytes:
    """Return the serialized chunk `payload` with its content decompressed, so that it can be redacted."""
    if payload.startswith(ENCODED_BODY_PREFIX):
        match decode(payload)["encoded"]:
            case [list(codings), bytes(encoded)]:
                return encode(decode_stored_body(codings, encoded))[0]
    return payload


class RecordedBody(HttpBody):
    """Copies a live body to the journal.

    The client gets each read immediately. The copy is buffered until it can be split outside any secret.
    """

    _buffered_size = 0
    _flush_threshold = _TARGET_CHUNK_BYTES
    _is_finished = False
    _remaining_size: int | None = None
    _decoder: ContentDecoder | None = None
    _recent_text = b""  # the tail of a text/plain body
    _written_size = 0  # in decoded bytes
    # The raw reads of a compressed body, while it can still be stored verbatim.
    _encoded_reads: list[bytes] | None = None
    _message_terminators: tuple[bytes, ...] = ()  # of a streaming content type
    _stream_matcher: StreamSecretMatcher | None = None

    def __init__(
        self,
        engine: Engine,
        suppressed_context: SuppressedContext,
        sink: BodySink,
        head: ResponseHead,
        method: str,
    ) -> None:
        self._suppressed_context = suppressed_context
        self._engine = engine
        self._sink = sink
        self._buffered_reads: list[bytes] = []  # decoded; b"" stands for a cancelled read
        engine.close_callbacks[self] = self.close
        fields = {name.lower(): value for name, value in head.headers}
        if "content-encoding" in fields or _STREAMING_CONTENT_TYPE.search(fields.get("content-type", "")):
            self._configure_decoding(head, fields)
        self._content_type = fields.get("content-type", "")
        # Transfer-Encoding overrides Content-Length, even after a 204 or 304 for some clients.
        is_chunked = "transfer-encoding" in fields
        length = "" if is_chunked else fields.get("content-length", "")
        self._has_length = bool(length)
        if len(fields) < len(head.headers) and length != get_header(head.headers, "content-length"):
            length = ""  # clients disagree on a repeated Content-Length, so the adapter reports the end
        elif head.version == "HTTP/2":
            length = ""  # the stream may still fail after that many bytes
        if length == "0" or method == "HEAD" or (head.status in _BODYLESS_STATUSES and not is_chunked):
            self._finish_body("exhausted")
        elif length.isdecimal() and len(length) < _MAX_LENGTH_DIGITS:
            self._remaining_size = int(length)

    def _configure_decoding(self, head: ResponseHead, fields: dict[str, str]) -> None:
        if stream_type := _STREAMING_CONTENT_TYPE.search(fields.get("content-type", "")):
            self._message_terminators = _EVENT_TERMINATORS if stream_type[0] == "event-stream" else (b"\n",)
            self._stream_matcher = self._engine.redactor.create_stream_matcher()
        # A range from the middle of a compressed object cannot be decoded.
        if head.status != 206 or fields.get("content-range", "").startswith("bytes 0-"):
            self._codings = parse_codings(get_header(head.headers, "content-encoding"))
            if self._codings:
                self._decoder = ContentDecoder(self._codings)
                self._encoded_reads = None if self._message_terminators else []

    def add_buffered_data(self, data: bytes, *, is_last: bool, was_suspended: bool) -> None:
        if data and is_last:
            self._remaining_size = 0
        self._record_read(data, was_suspended, is_ordered=was_suspended)

    def mark_complete(self) -> None:
        self._finish_body("exhausted", is_ordered=True)

    def record_error(self, error: BaseException, is_ordered: bool = True) -> None:
        if isinstance(error, GeneratorExit):
            self.close()
        elif type(error).__name__ != "CancelledError":
            self._finish_body("failed", is_ordered=is_ordered, was_suspended=True, error=error)
        elif not self._is_finished:  # the client may continue reading
            self._sink.write_cancellation()
            self._buffered_reads.append(b"")
            if self._encoded_reads is not None:
                self._encoded_reads.append(b"")

    def close(self) -> None:
        if not self._is_finished:
            self._finish_body("cancelled" if self._buffered_reads[-1:] == [b""] else "closed")

    def _get_loop_iteration(self) -> object:
        if self._is_finished:
            return None
        return iteration_counter.iteration if hasattr(get_running_loop(), "_run_once") else object()

    def _record_read(self, data: bytes, was_suspended: bool, is_ordered: bool = True) -> None:
        if self._is_finished:
            return
        if not data:
            return self._finish_body("exhausted", is_ordered=is_ordered, was_suspended=was_suspended)
        try:
            # Fast path: an uncompressed body that arrives in one read.
            if len(data) == self._remaining_size and not (
                self._buffered_reads or self._decoder or self._message_terminators
            ):
                self._is_finished = True
                self._engine.close_callbacks.pop(self, None)
                return self._sink.write_chunk(
                    BodyChunk(data, (len(data),), "exhausted", is_ordered, was_suspended)
                )
            self._buffer_data(data)
            if self._remaining_size is not None:
                self._remaining_size -= len(data)
                if self._remaining_size <= 0:
                    return self._finish_body(
                        "exhausted", is_ordered=is_ordered, was_suspended=was_suspended, with_last_read=True
                    )
            if self._message_terminators and b"".join(self._buffered_reads[-2:]).endswith(
                self._message_terminators
            ):
                self._write_reads(
                    len(self._buffered_reads),
                    self._buffered_size < _MAX_PARTIAL_SECRET_BUFFER_BYTES,
                    is_ordered=is_ordered,
                    was_suspended=was_suspended,
                )
            elif not (
                self._has_length or self._message_terminators or self._decoder
            ) and self._is_line_boundary(data):
                self._write_reads(len(self._buffered_reads))
            elif self._buffered_size > self._flush_threshold and self._encoded_reads is None:
                self._flush_if_safe()
        except Exception as error:
            self._discard_body(error)
            reraise_interrupt(error)

    def _is_line_boundary(self, data: bytes) -> bool:
        """Return whether `data` completes a log line or a JSON line, which no secret can span."""
        is_line_end, start = data.endswith(b"\n"), self._buffered_reads[0][:1]
        if "json" in self._content_type:
            last_line_index = data.rfind(b"\n", 0, -1) + 1
            return is_line_end and start == b"{" and _JSON_LINE.match(data, last_line_index) is not None
        if not self._content_type.startswith("text/plain"):
            return False
        self._recent_text = recent = (
            self._recent_text[len(data) - _SECRET_WINDOW_BYTES :] + data
            if len(data) < _SECRET_WINDOW_BYTES
            else data
        )
        is_document = start in (b"{", b"[", b"<")
        return is_line_end and not is_document and self._engine.redactor.is_safe_to_split(recent, len(recent))

    def _buffer_data(self, data: bytes, is_last: bool = False) -> None:
        if self._encoded_reads is not None and data:
            self._encoded_reads.append(data)
        if self._decoder is not None:
            data = self._decoder.decode(data, is_last)
        if data:
            self._buffered_reads.append(data)
        self._buffered_size += len(data)
        if self._buffered_size > _MAX_VERBATIM_DECODED_BYTES:
            self._encoded_reads = None

    def _flush_if_safe(self) -> None:
        """Write all but the last buffered reads, unless a secret could span the split."""
        read_count, tail_size = len(self._buffered_reads), 0
        while read_count > 1 and tail_size < _SECRET_WINDOW_BYTES:
            read_count -= 1
            tail_size += len(self._buffered_reads[read_count])
        if tail_size < _SECRET_WINDOW_BYTES:  # the bytes after a single large read are not known yet
            return
        preceding_bytes = b"".join(self._buffered_reads[:read_count])[-_SECRET_WINDOW_BYTES:]
        window = preceding_bytes + b"".join(self._buffered_reads[read_count:])[:_SECRET_WINDOW_BYTES]
        exceeds_max_size = read_count > 1 and self._buffered_size > _MAX_CHUNK_BYTES
        if exceeds_max_size or self._engine.redactor.is_safe_to_split(window, len(preceding_bytes)):
            self._write_reads(read_count)
        self._flush_threshold = self._buffered_size + _TARGET_CHUNK_BYTES

    def _write_reads(self, read_count: int, may_defer: bool = False, **chunk_fields: Any) -> None:
        """Write the first `read_count` buffered reads as one chunk.

        If `may_defer` is true and they end in the prefix of a secret, they stay buffered instead.
        """
        reads = self._buffered_reads[:read_count]
        joined = b"".join(reads)
        data = (
            joined
            if self._stream_matcher is None
            else self._stream_matcher.redact_messages(joined, may_defer)
        )
        if data is None:
            return
        del self._buffered_reads[:read_count]
        self._buffered_size -= len(joined)
        read_sizes, is_redacted = tuple(map(len, reads)), data is not joined
        content: Any = data
        if (decoder := self._decoder) is not None:
            content = (
                describe_decoded(decoder, data) if self._is_finished else {"decoded": [decoder.codings, data]}
            )
            if (
                self._encoded_reads
                and self._engine.redactor.redact_received(packed := encode(content)[0]) is packed
            ):
                read_sizes = tuple(map(len, self._encoded_reads))
                content = {"encoded": [self._codings, b"".join(self._encoded_reads)]}
            elif decoder.codings:
                # Recompression changes the length, so a replay must update Content-Length.
                is_redacted = is_redacted or self._has_length
                content["decoded"][1] = self._write_first_member(decoder, data)
            else:
                content = data
            self._written_size += len(joined)
        self._sink.write_chunk(BodyChunk(content, read_sizes, is_redacted=is_redacted, **chunk_fields))

    def _write_first_member(self, decoder: ContentDecoder, data: bytes) -> bytes:
        """If a second compressed member starts in `data`, write what precedes it. Return the remainder."""
        end = -1 if decoder.first_member_size is None else decoder.first_member_size - self._written_size
        if not 0 <= end < len(data):
            return data
        first, remainder = data[:end], data[end:]
        if self._redact_bytes(data) != self._redact_bytes(first) + self._redact_bytes(remainder):
            return data  # a secret spans the members
        content = {"decoded": [decoder.codings, first], "ending": "member"}
        self._sink.write_chunk(BodyChunk(content))
        return remainder

    def _redact_bytes(self, data: bytes) -> bytes:
        return bytes(decode(self._engine.redactor.redact_received(encode(data)[0])))

    def _finish_body(
        self,
        end_reason: str,
        *,
        is_ordered: bool = False,
        was_suspended: bool = False,
        with_last_read: bool = False,
        error: BaseException | None = None,
    ) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        self._engine.close_callbacks.pop(self, None)
        if self._decoder is not None:
            try:
                self._buffer_data(b"", is_last=True)
            except Exception as recording_error:
                self._discard_body(recording_error)
                return reraise_interrupt(recording_error)
        try:
            if with_last_read:
                return self._write_reads(
                    len(self._buffered_reads),
                    end_reason=end_reason,
                    is_ordered=is_ordered,
                    was_suspended=was_suspended,
                )
            if self._buffered_reads or self._encoded_reads or (self._decoder and self._written_size):
                self._write_reads(len(self._buffered_reads))
            self._sink.write_chunk(BodyChunk(error or b"", (), end_reason, is_ordered, was_suspended))
        except Exception as recording_error:
            self._sink.record_drop(
                f"a body was not captured: the recorder met {type(recording_error).__name__}"
            )
            reraise_interrupt(recording_error)

    def _discard_body(self, error: Exception) -> None:
        """Omit the rest of the body, because bytes that cannot be decoded cannot be searched for secrets."""
        self._is_finished, self._buffered_reads = True, []
        self._engine.close_callbacks.pop(self, None)
        self._sink.write_chunk(
            BodyChunk(Opaque(f"a body that raised {type(error).__name__}"), end_reason="closed")
        )


def _create_digest_function(name: str) -> Callable[[bytes], str]:
    return lambda data: base64.b64encode(hashlib.new(name, data, usedforsecurity=False).digest()).decode()


_CONTENT_DERIVED_HEADERS: dict[str, Callable[[bytes], str]] = {
    "content-length": lambda data: str(len(data)),
    "content-md5": _create_digest_function("md5"),
    "x-amz-checksum-crc32": lambda data: base64.b64encode(zlib.crc32(data).to_bytes(4)).decode(),
    "x-amz-checksum-sha1": _create_digest_function("sha1"),
    "x-amz-checksum-sha256": _create_digest_function("sha256"),
    "x-amz-crc32": lambda data: str(zlib.crc32(data)),
}


class ReplayedBody(HttpBody):
    """Returns a recorded body to the client, split into the same reads as when it was recorded."""

    _encoder: ContentEncoder | None = None
    _pending_member = b""  # a complete compressed member, delivered with the start of the next one
    _end_reason: str | None = None
    _error: BaseException | None = None

    def __init__(self, source: BodySource) -> None:
        self._source = source
        # Reads to return, interleaved with the chunks whose sequence numbers must be awaited first.
        self._pending: deque[bytes | BodyChunk] = deque()

    def update_head(self, head: ResponseHead) -> ResponseHead:
        """Return `head` with its length and checksum headers recomputed for the redacted body."""
        chunks = self._source.peek_chunks()
        data = b"".join([read for chunk in chunks for read in self._convert_to_reads(chunk)])
        self._encoder = None
        return head._replace(
            headers=_update_content_headers(
                head.headers, data, is_complete=chunks[-1].end_reason == "exhausted"
            )
        )

    def read(self, read_live: ReadLive | None = None) -> bytes:
        while self._pending or (self._end_reason != "exhausted" and self._load_next_chunk()):
            if isinstance(item := self._pending.popleft(), bytes):
                return item
            self._source.wait_for_chunk(item)
        return b""

    async def read_async(self, read_live: ReadLiveAsync | None = None) -> bytes:
        while self._pending or (self._end_reason != "exhausted" and self._load_next_chunk()):
            if isinstance(item := self._pending.popleft(), bytes):
                return item
            await self._source.wait_for_chunk_async(item)
        return b""

    def is_exhausted(self) -> bool:
        return not self._pending and self._end_reason == "exhausted"

    def peek_error(self) -> BaseException | None:
        return None if self._pending else self._source.peek_error()

    def close(self) -> None:
        self._source.close()

    def _load_next_chunk(self) -> bool:
        """Load chunks until `_pending` has an item. Return False at the end of the body."""
        pending, source = self._pending, self._source
        while not pending and self._end_reason != "exhausted":
            if self._error is not None:
                raise self._error
            chunk = source.take_chunk()
            content, self._end_reason = chunk.content, chunk.end_reason
            if type(content) is bytes and content and len(chunk.read_sizes) == 1 and self._encoder is None:
                pending += (chunk, content) if chunk.is_ordered else (content,)
                break
            if isinstance(content, BaseException):
                self._error = content
            pending += filter(
                None, [read or source.take_cancellation() for read in self._convert_to_reads(chunk)]
            )
            if chunk.is_ordered:
                pending.insert(max(len(pending) - 1, 0), chunk)
        return bool(pending)

    def _convert_to_reads(self, chunk: BodyChunk) -> list[bytes]:
        """Return the reads that `chunk` was made of, recompressed if necessary. b"" is a cancelled read."""
        ending: StreamEnding | None = "complete" if chunk.end_reason == "exhausted" else None
        trailing = b""
        match chunk.content:
            case BaseException():
                return []
            case {"decoded": [list(codings), bytes(data)], "ending": "member"}:
                self._pending_member = (self._encoder or ContentEncoder(codings)).finish(data, "complete")
                self._encoder = None
                return []
            case {"decoded": [list(codings), bytes(data)]}:
                self._encoder = self._encoder or ContentEncoder(codings)
                ending, trailing = chunk.content.get("ending", ending), chunk.content.get("trailing", b"")
            case bytes(data) | {"encoded": [_, bytes(data)]}:
                pass
            case _:
                raise JournalError("a recorded HTTP body has a malformed chunk")
        if self._encoder is None:
            return _split_into_reads(data, chunk.read_sizes, is_unchanged=len(data) == sum(chunk.read_sizes))
        reads = _split_into_reads(data, chunk.read_sizes, is_unchanged=False)
        last_reads = [reads.pop() if reads and reads[-1] else b""] if ending else []
        encoder = self._encoder
        reads = [read and encoder.encode(read, is_last=False) for read in reads]
        if ending is not None:
            self._encoder = None
            reads += filter(None, [encoder.finish(last_reads[0], ending) + to_bytes(trailing)])
        if self._pending_member:
            index = next(index for index, read in enumerate(reads) if read)
            reads[index], self._pending_member = self._pending_member + reads[index], b""
        return reads


def _split_into_reads(data: bytes, sizes: Sequence[int], is_unchanged: bool) -> list[bytes]:
    """Split `data` by the recorded `sizes`. Unless `is_unchanged`, split only at the cancelled reads."""
    reads: list[bytes] = []
    start = 0
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        if is_unchanged or not size:
            reads += filter(None, [data[start:end]])
            start = end
        if not size:
            reads.append(b"")
    return [*reads, data[start:]] if start < len(data) else reads


def _update_content_headers(headers: Headers, data: bytes, is_complete: bool) -> Headers:
    updated = []
    is_chunked = bool(get_header(headers, "transfer-encoding"))
    for name, value in headers:
        key = name.lower()
        if key == "content-length" and is_chunked:  # it does not delimit the body
            updated.append((name, value))
        elif key in _CONTENT_DERIVED_HEADERS and is_complete:
            updated.append((name, _CONTENT_DERIVED_HEADERS[key](data)))
        elif key == "content-length" and value.isdecimal():  # a truncated body must stay shorter than this
            updated.append((name, str(max(int(value), len(data) + 1))))
        elif not key.startswith(_UNSUPPORTED_CHECKSUM_PREFIXES):
            updated.append((name, value))
    return updated
