"""Converts a response body or a sent file to the form that is stored: text, bytes or a digest."""

import asyncio
import hashlib
import json
import os
import re
import stat
import threading
import time
from concurrent.futures import Future, wait
from typing import IO, Final, NamedTuple

from shadowcap._codec import placeholders
from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._interrupts import reraise_interrupt
from shadowcap._redaction.redactor import Redactor
from shadowcap._redaction.secret_registry import MAX_SECRET_BYTES
from shadowcap._runtime.branches import get_running_loop
from shadowcap._runtime.context import suppress_recording
from shadowcap.adapters._http.content_encoding import DecodeFunction, create_strict_decoder, parse_codings
from shadowcap.adapters.inbound.runs import BodyContent, HeaderMap, join_header

SentFile = str | os.PathLike[str] | IO[bytes]

HASH_BLOCK_BYTES: Final = 1 << 18
_OVERLAP_BYTES: Final = 3 * MAX_SECRET_BYTES  # the longest secret, with every byte escaped

MAX_STORED_RESPONSE_BYTES: Final = 1 << 20
DEBUG_PAGE: Final = {"sent as": "a traceback"}
UNDECODABLE: Final = {"sent as": "something other than its Content-Encoding"}
TRACEBACK_HEADING: Final = "Traceback (most recent call last)"
_DECODE_CHUNK_BYTES = 1024  # limits how much compressed data expands in one step

_FRAMEWORK_DEBUG_PAGE = re.compile(rb"Django Version:|Werkzeug Debugger|Starlette Debugger")
_OBJECT_ADDRESS = re.compile(r"(?<= at 0x)[0-9a-fA-F]{6,16}\b")
# A frame is a "File" line and the more deeply indented lines after it: source, carets and local variables.
_TEXT_FRAME = re.compile(rb"(?m)^([ |]++)(?:File .*, line \d|\[Previous line repeated ).*\n(?:\1 .*\n)*+")
_JSON_LINE_END = rb'(?:[^"\\]|\\[^n])*+(?:\\n|(?="))'
_JSON_FRAME = re.compile(
    rb'(?:(?<=\\n)|(?<="))([ |]++)(?:File \\"|\[Previous line repeated )%b(?:\1 %b)*+'
    % (_JSON_LINE_END, _JSON_LINE_END)
)

# Measured from the end of the response. gunicorn kills a worker that is unresponsive for 30 seconds.
HASH_TIMEOUT_SECONDS: Final = 10.0


class BodyDigest:
    """An incremental SHA-256 digest that is the same whether a secret or its placeholder was sent."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._hash = hashlib.sha256()
        self._hashed_bytes = 0
        self._pending = bytearray()

    def add_data(self, data: bytes) -> None:
        for start in range(0, len(data), HASH_BLOCK_BYTES):
            self._pending += data[start : start + HASH_BLOCK_BYTES]
            if len(self._pending) >= HASH_BLOCK_BYTES:
                text = self._normalize_pending()
                self._update_hash(text[:-_OVERLAP_BYTES])
                self._pending = bytearray(text[-_OVERLAP_BYTES:])  # the block may end inside a secret

    def get_result(self) -> dict[str, object]:
        """Return the size and hash of the data so far. More data may be added afterwards."""
        text, final_hash = self._normalize_pending(), self._hash.copy()
        final_hash.update(text)
        return {"bytes": self._hashed_bytes + len(text), "sha256": final_hash.hexdigest()}

    def _normalize_pending(self) -> bytes:
        text = self._redactor.replace_known_secrets(bytes(self._pending))
        return (
            placeholders.WILDCARD_PATTERN().sub(b"***", text)
            if placeholders.find_text_placeholders(text)
            else text
        )

    def _update_hash(self, text: bytes) -> None:
        self._hashed_bytes += len(text)
        self._hash.update(text)


class ResponseBodyCollector:
    """Collects a body, decoded so that it can be searched for secrets. A large body becomes a digest."""

    __slots__ = (
        "_chunks",
        "_decoded_bytes",
        "_decoder",
        "_digest",
        "_encoded_hash",
        "_has_file",
        "_redactor",
        "sent_bytes",
    )

    def __init__(self, headers: HeaderMap, redactor: Redactor) -> None:
        self._redactor = redactor
        self._decoder: DecodeFunction | None = None
        self._digest: BodyDigest | None = None
        self._encoded_hash: hashlib._Hash | None = None  # used if decoding fails
        self._has_file = False
        self._chunks: list[bytes] = []
        self._decoded_bytes = 0
        self.sent_bytes = 0  # before decoding
        if "content-encoding" in headers:
            self._decoder = create_strict_decoder(parse_codings(join_header(headers, "content-encoding")))
            self._encoded_hash = hashlib.sha256()

    def add_data(self, data: bytes) -> None:
        self.sent_bytes += len(data)
        if self._encoded_hash is None:
            return self._store_decoded(bytes(data))
        self._encoded_hash.update(data)
        if self._decoder is None:
            return
        try:
            for start in range(0, len(data), _DECODE_CHUNK_BYTES):
                self._store_decoded(self._decoder(data[start : start + _DECODE_CHUNK_BYTES]))
        except Exception as error:
            reraise_interrupt(error)
            self._decoder = None

    def begin_file(self, length: int) -> BodyDigest:
        """Return the digest to which the next `length` bytes are to be added. Files are not decoded."""
        self.sent_bytes += length
        self._has_file, self._encoded_hash = True, None
        return self._ensure_digest()

    def _store_decoded(self, data: bytes) -> None:
        self._decoded_bytes += len(data)
        if self._decoded_bytes <= MAX_STORED_RESPONSE_BYTES and self._digest is None:
            self._chunks.append(data)
        else:
            self._ensure_digest().add_data(data)

    def _ensure_digest(self) -> BodyDigest:
        if self._digest is None:
            self._digest = BodyDigest(self._redactor)
            self._digest.add_data(b"".join(self._chunks))
            self._chunks = []
        return self._digest

    def get_content(self, status: int, has_exception: bool) -> BodyContent:
        """Return the body as it is stored in the outcome of a response with `status`.

        `has_exception` says whether the outcome holds the exception that an error page would show.
        """
        if self._encoded_hash is not None and self._decoder is None:
            return UNDECODABLE | {"sha256": self._encoded_hash.hexdigest()}
        if self._digest is not None:
            return {"file": self._digest.get_result()} if self._has_file else self._digest.get_result()
        data = b"".join(self._chunks)
        if (status >= 500 or has_exception) and _has_traceback(data):
            # A debug page lists local variables and settings, which may be secret and vary between runs.
            is_framework_page = _FRAMEWORK_DEBUG_PAGE.search(data) is not None
            if is_framework_page and has_exception:
                return DEBUG_PAGE
            data = _remove_frames(data)
            if is_framework_page or data.lstrip().startswith(b"<") or b'class="traceback' in data:
                digest = BodyDigest(self._redactor)
                digest.add_data(data)
                return DEBUG_PAGE | digest.get_result()
        if len(self._chunks) > 1:  # a stream may split a secret across messages
            data = self._redactor.create_stream_matcher().redact_messages(data, may_defer=False) or data
        if status in (400, 422) and b'"loc"' in data:
            data = _redact_validation_errors(data, self._redactor)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data


def mask_addresses(text: str) -> str:
    """Remove the addresses from reprs such as `<Order object at 0x7f3a5c>`."""
    return _OBJECT_ADDRESS.sub("", text)


def _has_traceback(data: bytes) -> bool:
    return TRACEBACK_HEADING.encode() in data or b'class="traceback' in data


def _remove_frames(data: bytes) -> bytes:
    """Remove traceback frames from `data`, since their paths and line numbers differ between builds."""
    data = _JSON_FRAME.sub(b"", _TEXT_FRAME.sub(b"", data))
    # In a JSON list of lines, each removed frame leaves an empty string, and the stack's depth varies.
    return mask_addresses(re.sub(rb'(?<=",) ?"",(?: ?"",)*+', b"", data).decode("latin-1")).encode("latin-1")


def _redact_validation_errors(data: bytes, redactor: Redactor) -> bytes:
    """Redact the values of secret fields that pydantic quotes in the validation errors in `data`.

    Each error has the rejected value under "input", and the field's name in "loc".
    """

    def redact_input(validation_error: dict[str, object]) -> dict[str, object]:
        match validation_error:
            case {"loc": [*names], "input": str() | int() | float() as value}:
                name = next(
                    (part for part in names if type(part) is str and redactor.is_secret_name(part)), None
                )
                if name is not None:
                    redacted = decode(redactor.redact_received(encode({name: value})[0]))
                    validation_error["input"] = redacted[name]
        return validation_error

    try:
        return json.dumps(json.loads(data, object_hook=redact_input), separators=(",", ":")).encode()
    except (ValueError, RecursionError):
        return data


class FileRange(NamedTuple):
    """The part of a file that a server sends."""

    descriptor: int  # a duplicate, since the application may close or delete the file
    offset: int
    length: int


def open_file_range(file: SentFile, offset: int | None, length: int | None) -> FileRange:
    """Open `length` bytes of `file` at `offset`, which defaults to a file object's current position."""
    if isinstance(file, str | os.PathLike):
        path_or_descriptor: str | os.PathLike[str] | int = file
        offset = offset or 0
    else:
        offset = file.tell() if offset is None else offset
        path_or_descriptor = file.fileno()
    file_status = os.stat(path_or_descriptor)
    if not stat.S_ISREG(file_status.st_mode):
        raise OSError("the response's file is not a regular file")
    available_bytes = max(file_status.st_size - offset, 0)
    length = available_bytes if length is None else min(length, available_bytes)
    if isinstance(path_or_descriptor, int):
        return FileRange(os.dup(path_or_descriptor), offset, length)
    return FileRange(os.open(path_or_descriptor, os.O_RDONLY), offset, length)


class FileHasher:
    """Adds `file_range` to `digest`, and closes its descriptor.

    A range of more than one block is hashed in a thread if `may_use_thread`, so as not to delay the response.
    """

    def __init__(self, file_range: FileRange, digest: BodyDigest, may_use_thread: bool) -> None:
        self._range = file_range
        self._digest = digest
        self._file_version = self._get_file_version()
        self._is_abandoned = False
        self._future: Future[str | None] = Future()
        self._future.set_running_or_notify_cancel()
        if not may_use_thread or file_range.length <= HASH_BLOCK_BYTES:
            self._hash_file()
            return
        try:
            with suppress_recording(None):
                threading.Thread(target=self._hash_file, name="shadowcap-file-hasher", daemon=True).start()
        except RuntimeError:
            os.close(file_range.descriptor)
            raise

    def wait(self) -> None:
        with suppress_recording(None):
            wait([self._future], HASH_TIMEOUT_SECONDS)

    async def wait_async(self) -> None:
        if self._future.done() or not get_running_loop():  # trio cannot await the future
            return self.wait()
        with suppress_recording(None):
            await asyncio.wait([asyncio.wrap_future(self._future)], timeout=HASH_TIMEOUT_SECONDS)

    def stop(self) -> str | None:
        """Stop hashing. Return the reason why the digest is unusable, or None if it is complete."""
        if self._future.done():
            return self._future.result()
        self._is_abandoned = True
        return "the response's file was not hashed in time"

    def _hash_file(self) -> None:
        try:
            failure_reason = self._hash_blocks()
        except Exception as error:
            reraise_interrupt(error)
            failure_reason = f"the response's file could not be read: {type(error).__name__}"
        finally:
            os.close(self._range.descriptor)
        self._future.set_result(failure_reason)

    def _hash_blocks(self) -> str | None:
        descriptor, offset, length = self._range
        for start in range(0, length, HASH_BLOCK_BYTES):
            if self._is_abandoned:
                break
            if start:
                time.sleep(0)  # under gevent this thread is a greenlet, which has to yield
            self._digest.add_data(os.pread(descriptor, min(HASH_BLOCK_BYTES, length - start), offset + start))
        return (
            None
            if self._get_file_version() == self._file_version
            else "the response's file changed as it was sent"
        )

    def _get_file_version(self) -> tuple[int, int]:
        file_status = os.fstat(self._range.descriptor)
        return file_status.st_size, file_status.st_mtime_ns
