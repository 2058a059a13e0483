"""Content-Encoding: bodies are decoded to search for secrets, and encoded again if one was redacted."""

import io
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

from shadowcap._interrupts import reraise_interrupt
from shadowcap._redaction.containers import (
    GZIP_SIGNATURE,
    StreamCompression,
    StreamCompressor,
    create_decompressor,
    is_brotli_available,
)

DecodeFunction = Callable[[bytes], bytes]
StreamEnding = Literal["complete", "truncated", "corrupt"]

MAX_DECODED_BYTES = 1 << 30
_SUPPORTED_CODINGS = frozenset({"gzip", "x-gzip", "deflate", "br", "zstd"})
_COMPRESSIONS: dict[str, StreamCompression] = {
    "gzip": "gzip",
    "x-gzip": "gzip",
    "deflate": "zlib",
    "raw-deflate": "raw-deflate",
    "br": "brotli",
    "zstd": "zstd",
}
_INPUT_SLICE_BYTES = 4096  # bounds the output of one decompressor call
_MAX_RETAINED_BYTES = 16 << 20
_SIGNATURE_BYTES = 4
_CODINGS_WITHOUT_SIGNATURE = ("br", "raw-deflate")
_TEXT_SAMPLE_BYTES = 64
_ASCII_TEXT = re.compile(rb"[\t\n\r -~]*")
_INVALID_BLOCK = b"\xff" * 8  # after a flush, every coding rejects it


def parse_codings(content_encoding: str) -> list[str]:
    """Return the codings in the order of application. Unknown ones are ignored, as clients do."""
    return [name for name in content_encoding.lower().replace(",", " ").split() if name in _SUPPORTED_CODINGS]


def create_strict_decoder(codings: list[str]) -> DecodeFunction:
    """Return an incremental decoding function that raises on malformed input."""
    return ContentDecoder(codings, is_strict=True).decode


def decode_aws_chunked(data: bytes) -> bytes:
    """Decode `aws-chunked`, the framing in which AWS SDKs stream an upload and its checksum."""
    stream, chunks = io.BytesIO(data), []
    while size := int(stream.readline().partition(b";")[0] or b"0", 16):
        chunks.append(stream.read(size))
        stream.readline()
    return b"".join(chunks)


class ContentDecoder:
    """An incremental decoder that decodes as much as any client could, even if the coding is mislabelled.

    Bytes after the compressed data, or after the first error in it, are collected in `trailing`.
    """

    def __init__(self, codings: list[str], is_strict: bool = False) -> None:
        self._stages = [_CodingDecoder(coding, is_strict) for coding in reversed(codings)]

    def decode(self, data: bytes, is_last: bool = False) -> bytes:
        for stage in self._stages:
            data = stage.decode(data, is_last)
        return data

    @property
    def codings(self) -> list[str]:
        """The detected codings, which may differ from the declared ones."""
        return [stage.coding for stage in reversed(self._stages) if stage.coding is not None]

    @property
    def ending(self) -> StreamEnding:
        return next((stage.ending for stage in self._stages if stage.ending != "complete"), "complete")

    @property
    def trailing(self) -> bytes:
        return b"".join(stage.trailing for stage in reversed(self._stages))

    @property
    def first_member_size(self) -> int | None:
        """The decoded size of the first member, once that has ended. Some clients decode no further."""
        return self._stages[-1].first_member_size if self._stages else None


class _CodingDecoder:
    """Decodes one coding. A body may consist of several members, each a complete compressed stream."""

    def __init__(self, declared_coding: str, is_strict: bool) -> None:
        self.coding: str | None = declared_coding  # None if the data is not compressed
        self.trailing = bytearray()
        self.first_member_size: int | None = None
        self._declared_coding = declared_coding
        self._is_strict = is_strict
        self._prefix: bytes | None = b""  # buffered until the coding is detected
        self._member: _MemberDecoder | None = None
        self._has_stopped = False

    @property
    def ending(self) -> StreamEnding:
        return "complete" if self._member is None else "corrupt" if self._has_stopped else "truncated"

    def decode(self, data: bytes, is_last: bool) -> bytes:
        if self._prefix is not None:
            data, self._prefix = self._prefix + data, None
            if not self._detect_coding(data, is_last):
                self._prefix = data
                return b""
        if self.coding is None:
            return _reject_embedded_gzip(data)
        decoded = bytearray()
        for start in range(0, len(data), _INPUT_SLICE_BYTES):
            decoded += self._decode_slice(self.coding, data[start : start + _INPUT_SLICE_BYTES])
            if len(decoded) > MAX_DECODED_BYTES:
                raise ValueError(f"one body chunk decodes to more than {MAX_DECODED_BYTES} bytes")
        # A decoder that has no signature to check may reject other data only after some bytes.
        member = self._member
        if (
            member
            and self._has_stopped
            and not member.decoded_size
            and self.coding in _CODINGS_WITHOUT_SIGNATURE
        ):
            data, self.coding, self._member = bytes(member.input + self.trailing), None, None
            self.trailing.clear()
            return bytes(decoded) + _reject_embedded_gzip(data)
        if is_last:
            self._discard_invalid_member()
            _reject_embedded_gzip(bytes(self.trailing))
        return bytes(decoded)

    def _detect_coding(self, data: bytes, is_last: bool) -> bool:
        """Set `coding`, or return False if that needs more data."""
        declared_coding = self._declared_coding
        if self._is_strict:
            # Some servers send "deflate" without the zlib header.
            if declared_coding == "deflate" and data and data[0] & 15 != zlib.DEFLATED:
                self.coding = "raw-deflate"
            return bool(data)
        # Raw deflate and brotli have no signature, so their decoders would accept the start of a text.
        is_text = _ASCII_TEXT.fullmatch(data, 0, _TEXT_SAMPLE_BYTES) is not None
        if len(data) < (_TEXT_SAMPLE_BYTES if is_text else _SIGNATURE_BYTES) and not is_last:
            return False
        candidates = () if is_text else _list_candidates(declared_coding)
        self.coding = next(
            (coding for coding in candidates if _is_valid_prefix(coding, data[:_SIGNATURE_BYTES])), None
        )
        return True

    def _decode_slice(self, coding: str, data: bytes) -> bytes:
        decoded = b""
        while data and not self._has_stopped:
            member = self._member = self._member or _MemberDecoder(coding)
            try:
                output, data = member.decode(data)
            except Exception as error:  # each library has its own exception class
                reraise_interrupt(error)
                if self._is_strict:
                    raise
                output, data = member.decode_until_error(data)
                self._has_stopped = not member.is_finished
            decoded += output
            if member.is_finished:
                self._member = None
                if self.first_member_size is None:
                    self.first_member_size = member.decoded_size
        if self._has_stopped:
            self._discard_invalid_member()
            self.trailing += data
            if len(self.trailing) > _MAX_RETAINED_BYTES:
                raise ValueError("more than 16 MiB follow the end of a body's compressed data")
        return decoded

    def _discard_invalid_member(self) -> None:
        """Treat bytes that follow a member and decode to nothing as trailing bytes."""
        member = self._member
        if member is None or self.first_member_size is None:
            return
        if not member.decoded_size and not member.input.startswith(GZIP_SIGNATURE):
            self.trailing += member.input
            self._member = None


class _MemberDecoder:
    """Decompresses one complete compressed stream."""

    def __init__(self, coding: str) -> None:
        self.is_finished = False
        self.decoded_size = 0
        self.input = bytearray()  # the consumed input, up to _MAX_RETAINED_BYTES
        self._coding = coding
        self._decompressor = create_decompressor(_COMPRESSIONS[coding])

    def decode(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the output, and the part of `data` that follows the member."""
        output = self._decompressor.decompress(data)
        self.is_finished = self._decompressor.eof
        self.decoded_size += len(output)
        if len(self.input) < _MAX_RETAINED_BYTES:
            self.input += data
        return output, self._decompressor.unused_data if self.is_finished else b""

    def decode_until_error(self, data: bytes) -> tuple[bytes, bytes]:
        """Retry `data` byte by byte after `decode` raised, because a failed call discards its output."""
        if len(self.input) >= _MAX_RETAINED_BYTES:
            raise ValueError("a body's compressed data is corrupt after more than 16 MiB")
        self._decompressor, decoded = create_decompressor(_COMPRESSIONS[self._coding]), bytearray()
        for start in range(0, len(self.input), _INPUT_SLICE_BYTES):
            self._decompressor.decompress(bytes(self.input[start : start + _INPUT_SLICE_BYTES]))
        index = 0
        try:
            while index < len(data) and not self.is_finished:
                decoded += self.decode(data[index : index + 1])[0]
                index += 1
        except Exception as error:
            reraise_interrupt(error)
        return bytes(decoded), data[index:]


def _list_candidates(declared_coding: str) -> Iterator[str]:
    """Yield the possible codings of data labelled `declared_coding`, those with a signature first."""
    if declared_coding in ("gzip", "x-gzip", "zstd"):
        yield declared_coding
    yield from ("gzip", "zstd")
    if declared_coding != "br":  # zlib's header is too short to tell it from brotli
        yield "deflate"
    if declared_coding == "deflate":
        yield "raw-deflate"
    if declared_coding == "br" or is_brotli_available():
        yield "br"


def _is_valid_prefix(coding: str, signature: bytes) -> bool:
    member = _MemberDecoder(coding)
    try:
        member.decode(signature)
    except Exception as error:
        reraise_interrupt(error)
        return False
    return True


def _reject_embedded_gzip(undecoded: bytes) -> bytes:
    """Return `undecoded`. Raise `ValueError` if it has gzip data, in which no secret could be found."""
    if GZIP_SIGNATURE in undecoded:
        raise ValueError("a body has gzip data at an offset where no decoder expects it")
    return undecoded


def describe_decoded(decoder: ContentDecoder, data: bytes) -> dict[str, Any]:
    """Return the journal's form of `data`, which is the last output of `decoder`."""
    content: dict[str, Any] = {"decoded": [decoder.codings, data]}
    if decoder.ending != "complete" or decoder.trailing:
        content |= {"ending": decoder.ending, "trailing": decoder.trailing}
    return content


def decode_stored_body(codings: list[str], encoded: bytes) -> dict[str, Any]:
    """Return the journal's decoded form of a body that was stored verbatim."""
    decoder = ContentDecoder(codings)
    return describe_decoded(decoder, decoder.decode(encoded, is_last=True))


class ContentEncoder:
    """An incremental encoder that flushes after each chunk, so that each is decodable on arrival."""

    def __init__(self, codings: list[str]) -> None:
        self._compressors = [StreamCompressor(_COMPRESSIONS[coding]) for coding in codings]

    def encode(self, data: bytes, is_last: bool) -> bytes:
        for compressor in self._compressors:
            data = compressor.compress_chunk(data, is_last)
        return data

    def finish(self, data: bytes, ending: StreamEnding) -> bytes:
        """Encode the last chunk, so that a decoder ends in the state `ending`."""
        return self.encode(data, ending == "complete") + (_INVALID_BLOCK if ending == "corrupt" else b"")
