"""Decodes the containers whose content a text search cannot scan: compression, base64, pickle and msgpack.

There are three levels, and each caller passes its own size limit:

- `create_decompressor` and `StreamCompressor` process a stream chunk by chunk.
- `decompress`, `compress` and `iter_containers` process complete data.
- `decode_value` and `decode_nested` convert a value to a form that the redactor can search and change, and
  `encode_nested` converts that form back.

Modules that only some formats need are imported on first use.
"""

import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Final, Literal, Protocol

import msgpack
import zstandard

from shadowcap._codec.msgpack_io import pack_plain, to_bytes
from shadowcap._codec.placeholders import find_text_placeholders
from shadowcap._errors import JournalError
from shadowcap._interrupts import reraise_interrupt
from shadowcap._lazy import LazyPattern, import_cached
from shadowcap._redaction.encodings import decode_base64

if TYPE_CHECKING:
    from shadowcap._redaction.redactor import Redactor

# The formats that a signature identifies, and those that can be processed as a stream.
Compression = Literal["zlib", "gzip", "bzip2", "xz", "zstd"]
StreamCompression = Literal["zlib", "gzip", "raw-deflate", "zstd", "brotli"]

GZIP_SIGNATURE: Final = b"\x1f\x8b\x08"

_SIGNATURES: Final[dict[Compression, tuple[bytes, ...]]] = {
    "zlib": (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"),
    "gzip": (GZIP_SIGNATURE,),
    "bzip2": (b"BZh",),
    "xz": (b"\xfd7zXZ",),
    "zstd": (b"\x28\xb5\x2f\xfd",),
}
_MODULE_NAMES: Final = {"zlib": "zlib", "gzip": "gzip", "bzip2": "bz2", "xz": "lzma", "zstd": "zstandard"}
_WINDOW_BITS: Final = {"zlib": 15, "gzip": 31, "raw-deflate": -15}
_READ_SIZE_BYTES: Final = 1 << 20


class Decompressor(Protocol):
    """Decompresses one member of a stream. Each library raises its own exception class for corrupt data."""

    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /) -> bytes: ...


def create_decompressor(compression: StreamCompression) -> Decompressor:
    if compression == "brotli":
        return _BrotliDecompressor()
    if compression == "zstd":
        return zstandard.ZstdDecompressor().decompressobj()
    return zlib.decompressobj(_WINDOW_BITS[compression])


class _BrotliDecompressor:
    """Adapts brotli's decompressor to the `Decompressor` protocol."""

    unused_data = b""  # brotli raises an error for data after the end of the stream

    def __init__(self) -> None:
        self._decompressor = import_cached(_get_brotli_module_name()).Decompressor()
        self.decompress: Callable[[bytes], bytes] = self._decompressor.process

    @property
    def eof(self) -> bool:
        return bool(self._decompressor.is_finished())


def is_brotli_available() -> bool:
    return find_spec(_get_brotli_module_name()) is not None


def _get_brotli_module_name() -> str:
    return "brotli" if find_spec("brotli") else "brotlicffi"


class StreamCompressor:
    """Compresses at a fast level, and flushes after each chunk so that it can be decompressed on arrival."""

    def __init__(self, compression: StreamCompression) -> None:
        self._compression = compression
        if compression == "brotli":
            self._compressor = import_cached(_get_brotli_module_name()).Compressor(quality=1)
        elif compression == "zstd":
            self._compressor = zstandard.ZstdCompressor().compressobj()
        else:
            self._compressor = zlib.compressobj(1, wbits=_WINDOW_BITS[compression])

    def compress_chunk(self, data: bytes, is_last: bool) -> bytes:
        compressor = self._compressor
        if self._compression == "brotli":
            output = compressor.process(data) + (compressor.finish() if is_last else compressor.flush())
        else:
            mode = zstandard.COMPRESSOBJ_FLUSH_BLOCK if self._compression == "zstd" else zlib.Z_SYNC_FLUSH
            output = compressor.compress(data) + (compressor.flush() if is_last else compressor.flush(mode))
        return bytes(output)


def detect_compression(data: bytes) -> Compression | None:
    """Return the format whose signature `data` starts with. Other data can start with one by chance."""
    for compression, signatures in _SIGNATURES.items():
        if data.startswith(signatures):
            return compression
    return None


def compress(compression: Compression, data: bytes) -> bytes:
    compressed: bytes = import_cached(_MODULE_NAMES[compression]).compress(data)
    return compressed


def decompress(compression: Compression, data: bytes, max_size: int) -> bytes | None:
    """Return the content of all members of `data`, up to `max_size` bytes or to the first error.

    Return None if an error precedes any content, as when `data` only resembles the format.
    """
    if compression in ("zlib", "gzip"):
        # A single valid member needs one call. zlib data never has more.
        decompressor = zlib.decompressobj(_WINDOW_BITS[compression])
        try:
            content = decompressor.decompress(data, max_size)
        except zlib.error:
            content = None
        if compression == "zlib" or (content is not None and not decompressor.unused_data):
            return content
    return _read_members(compression, data, max_size)


def _read_members(compression: Compression, data: bytes, max_size: int) -> bytes | None:
    module = import_cached(_MODULE_NAMES[compression])
    library_error = getattr(module, "LZMAError", zstandard.ZstdError)
    if compression == "zstd":
        reader = module.ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True)
    else:
        reader = module.open(io.BytesIO(data))
    content = bytearray()
    try:
        with reader:
            while (remaining_size := max_size - len(content)) and (
                chunk := reader.read1(min(remaining_size, _READ_SIZE_BYTES))
            ):
                content += chunk
    except (EOFError, OSError, zlib.error, library_error) as error:
        reraise_interrupt(error)
        return bytes(content) or None
    return bytes(content)


_MIN_BASE64_LENGTH: Final = 24
_WRAPPED_BASE64: Final = LazyPattern(
    rb"[\w+/-]{%d,}+(?:(?:\r?\n|(?:\\r)?\\n)[\w+/-]{2,76}+(?![\w+/-]))*+" % _MIN_BASE64_LENGTH
)
_LINE_BREAK: Final = LazyPattern(rb"\r?\n|(?:\\r)?\\n")
_ASCII_TEXT: Final = LazyPattern(rb"[\t\n\r -~]{16}")


def iter_containers(data: bytes, max_size: int) -> Iterator[tuple[str, bytes]]:
    """Yield the format and the content of `data` if it is compressed, and of each base64 run in it.

    Base64 counts only if its content is text or compressed. Nested containers are not decoded.
    Raise JournalError if `data` decompresses to more than `max_size` bytes.
    """
    if (compression := detect_compression(data)) and (content := decompress(compression, data, max_size + 1)):
        if len(content) > max_size:
            raise JournalError(f"a value expands to more than {max_size >> 20} MiB")
        yield compression, content
    for match in _WRAPPED_BASE64().finditer(data):
        # A line break may wrap the base64 text or end it.
        lines = _LINE_BREAK().split(match[0])
        for run in {b"".join(lines), *(line for line in lines if len(line) >= _MIN_BASE64_LENGTH)}:
            content = decode_base64(run[: len(run) - (len(run) % 4 == 1)])
            if content and (detect_compression(content) or _ASCII_TEXT().match(content)):
                yield "base64", content


# A decoded value is recorded as {name: content, format key: None}. The format is a key because a value
# beneath a secret name would be redacted. Journals contain these keys, so they must not change.
_VERBATIM_KEY: Final = "(as it is)"
_JSON_TEXT_KEY: Final = "(JSON text)"
_JSON_BYTES_KEY: Final = "(JSON bytes)"
_PICKLE_KEY: Final = "(pickle)"
_PREFIXED_PICKLE_KEY: Final = "(after a mark)"
_MSGPACK_KEY: Final = "(msgpack)"
_SET_KEY: Final = "(a set)"
_TRUNCATED_KEY: Final = "(truncated)"
_BAD_CHECKSUM_KEY: Final = "(bad checksum)"
_CONCATENATED_KEY: Final = "(concatenated)"
_COMPRESSION_KEYS: Final[dict[Compression, str]] = {
    "zlib": "(zlib)",
    "gzip": "(gzip)",
    "xz": "(xz)",
    "zstd": "(zstd)",
}

_MAX_VALUE_BYTES: Final = 64 << 20  # A value that decompresses to this size is recorded compressed.
_PICKLE_SIGNATURES: Final = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_PREFIXED_PICKLE_SIGNATURE: Final = b"!\x80"  # written by cachelib, and so by Flask-Caching
_MSGPACK_MAP_SIGNATURES: Final = (*(bytes([byte]) for byte in range(0x81, 0x90)), b"\xde")
_FIRST_BYTES: Final = frozenset(
    signature[:1]
    for signatures in (
        (*_PICKLE_SIGNATURES, _PREFIXED_PICKLE_SIGNATURE, *_MSGPACK_MAP_SIGNATURES),
        *(signatures for compression, signatures in _SIGNATURES.items() if compression in _COMPRESSION_KEYS),
    )
    for signature in signatures
)


def decode_value(secret_name: str | None, value: object, redactor: "Redactor") -> object:
    """Return the form in which to record `value`, labelled with `secret_name` if there is one."""
    if type(value) is bytes and value[:1] in _FIRST_BYTES:
        try:
            if (decoded := _decode_container(secret_name, value, redactor)) is not None:
                return decoded
        except Exception as error:  # The signature matched by chance, or more data follows the first value.
            reraise_interrupt(error)
            if secret_name is None and len(parts := _split_concatenated(value)) > 1:
                decoded_parts = [decode_value(None, part, redactor) for part in parts]
                if decoded_parts != parts:
                    return {"parts": decoded_parts, _CONCATENATED_KEY: None}
    if secret_name is None or value is None:
        return value
    if (type(value) is str or type(value) is bytes) and to_bytes(value[:1]) in (b"{", b"[", b'"'):
        with suppress(ValueError, RecursionError):
            format_key = _JSON_TEXT_KEY if type(value) is str else _JSON_BYTES_KEY
            return {secret_name: json.loads(value), format_key: None}
    return {secret_name: value, _VERBATIM_KEY: None}


def _decode_container(secret_name: str | None, data: bytes, redactor: "Redactor") -> dict[str, object] | None:
    """Return None if `data` cannot contain a secret. It then replays byte for byte."""
    if data.startswith(_PICKLE_SIGNATURES):
        from shadowcap._redaction import pickles

        if secret_name or pickles.may_contain_secret_name(data, redactor) or _needs_decoding(data, redactor):
            chunks = pickles.split_pickle(data, secret_name, redactor.is_secret_name)
            chunks[1::2] = decode_nested(chunks[1::2], redactor)
            return {"pieces": chunks, _PICKLE_KEY: None}
    elif data.startswith(_PREFIXED_PICKLE_SIGNATURE):
        if (pickled := _decode_container(secret_name, data[1:], redactor)) is not None:
            return {"content": pickled, _PREFIXED_PICKLE_KEY: None}
    elif data.startswith(_MSGPACK_MAP_SIGNATURES):
        unpacked = msgpack.unpackb(data, strict_map_key=False, ext_hook=_reject_extension)
        if secret_name or _needs_decoding(unpacked, redactor):
            return {secret_name or "content": unpacked, _MSGPACK_KEY: None}
    elif (compression := detect_compression(data)) and compression in _COMPRESSION_KEYS:
        content = decompress(compression, data, _MAX_VALUE_BYTES)
        if content is not None and len(content) < _MAX_VALUE_BYTES:
            decoded = decode_value(secret_name, content, redactor)
            if decoded is not content or _needs_decoding(content, redactor):
                recorded = {"content": decoded, _COMPRESSION_KEYS[compression]: None}
                damage_key = _get_damage_key(compression, data)
                return {"content": recorded, damage_key: None} if damage_key else recorded
    return None


def _get_damage_key(compression: Compression, data: bytes) -> str | None:
    """Return how to damage `data` after recompression, if it is invalid, so that it fails on replay too."""
    if compression == "zstd":  # `zstandard.decompress` rejects valid frames that omit their size
        decompressor = zstandard.ZstdDecompressor().decompressobj()
        with suppress(zstandard.ZstdError):
            decompressor.decompress(data)
        return None if decompressor.eof else _TRUNCATED_KEY
    try:
        import_cached(_MODULE_NAMES[compression]).decompress(data)
    except Exception as error:
        reraise_interrupt(error)
        return _BAD_CHECKSUM_KEY if isinstance(error, OSError) else _TRUNCATED_KEY  # gzip.BadGzipFile
    return None


def _split_concatenated(data: bytes) -> list[bytes]:
    """Return the pickles or msgpack maps that `data` consists of, or [] if it contains anything else."""
    offsets = [0]
    try:
        if data.startswith(_PICKLE_SIGNATURES):
            signatures: tuple[bytes, ...] = _PICKLE_SIGNATURES
            stream, generate_opcodes = io.BytesIO(data), import_cached("pickletools").genops
            while data.startswith(signatures, offsets[-1]):
                *_, (_, _, stop_offset) = generate_opcodes(stream)
                offsets.append(stop_offset + 1)
        else:
            signatures, unpacker = _MSGPACK_MAP_SIGNATURES, msgpack.Unpacker(io.BytesIO(data))
            while data.startswith(signatures, offsets[-1]):
                unpacker.skip()
                offsets.append(unpacker.tell())
    except (ValueError, msgpack.UnpackException) as error:
        reraise_interrupt(error)
    return [data[start:end] for start, end in pairwise(offsets)] if offsets[-1] == len(data) else []


def _needs_decoding(content: object, redactor: "Redactor") -> bool:
    """Return whether `content` may contain a secret, or the placeholder that replaces one on replay."""
    packed = pack_plain(content)
    return redactor.may_contain_secret(packed) or bool(find_text_placeholders(packed))


def _reject_extension(code: int, data: bytes) -> None:
    raise ValueError(f"msgpack extension type {code} cannot be recorded")


def decode_nested(value: Any, redactor: "Redactor") -> Any:
    """Apply `decode_value` to the bytes in `value` that are still encoded. Without any, return `value`."""
    cls = type(value)
    if cls is bytes:
        return decode_value(None, value, redactor) if value[:1] in _FIRST_BYTES else value
    if cls not in (list, tuple, set, dict) or _get_format_key(value):
        return value
    items = list(value.values() if cls is dict else value)
    decoded_items = [item if type(item) is str else decode_nested(item, redactor) for item in items]
    if decoded_items == items:
        return value
    if cls is set:
        return create_decoded_set(decoded_items)
    return dict(zip(value, decoded_items, strict=True)) if cls is dict else cls(decoded_items)


def create_decoded_set(members: list[object]) -> dict[str, object]:
    """Return the recorded form of a set of decoded values, which are unhashable."""
    return {"members": members, _SET_KEY: None}


def encode_nested(value: Any) -> Any:
    """Reverse `decode_value` and `decode_nested`."""
    cls = type(value)
    if cls in (list, tuple):
        return cls(map(encode_nested, value))
    if cls is not dict:
        return value
    if format_key := _get_format_key(value):
        return _ENCODERS[format_key](next(iter(value.values())))
    return {key: encode_nested(item) for key, item in value.items()}


def _get_format_key(value: object) -> str | None:
    if type(value) is not dict or len(value) != 2:
        return None
    _, format_key = value
    return format_key if value[format_key] is None and format_key in _ENCODERS else None


def _encode_pickle(chunks: list[object]) -> bytes:
    from shadowcap._redaction import pickles

    return pickles.join_pickle(encode_nested(chunks))


def _encode_with_bad_checksum(content: object) -> bytes:
    data = bytearray(encode_nested(content))
    data[-8] ^= 1  # the CRC in the gzip trailer
    return bytes(data)


def _create_compressing_encoder(compression: Compression) -> Callable[[object], bytes]:
    return lambda content: compress(compression, encode_nested(content))


_ENCODERS: Final[dict[str, Callable[[Any], object]]] = {
    _VERBATIM_KEY: lambda value: value,
    _JSON_TEXT_KEY: json.dumps,
    _JSON_BYTES_KEY: lambda value: json.dumps(value).encode(),
    _PICKLE_KEY: _encode_pickle,
    _PREFIXED_PICKLE_KEY: lambda content: b"!" + encode_nested(content),
    _MSGPACK_KEY: msgpack.packb,
    _CONCATENATED_KEY: lambda parts: b"".join(encode_nested(parts)),
    _TRUNCATED_KEY: lambda content: encode_nested(content)[:-1],
    _BAD_CHECKSUM_KEY: _encode_with_bad_checksum,
    _SET_KEY: lambda members: set(encode_nested(members)),
    **{key: _create_compressing_encoder(compression) for compression, key in _COMPRESSION_KEYS.items()},
}
