"""The client-independent HTTP model: requests, response heads and JSON content.

Header names and values are strings, decoded as Latin-1.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from shadowcap.adapters._http.multipart import MAX_DELIMITER_BYTES, detect_delimiter

_MAX_EXACT_FLOAT_DIGITS = 15

Headers = Sequence[tuple[str, str]]
MAX_STORED_BODY_BYTES = 8 << 20


def _parse_float(digits: str) -> float | Decimal:
    """Return a `Decimal` if a float would lose precision, so that different numbers never compare equal."""
    number = float(digits)
    is_exact = (
        len(digits) <= _MAX_EXACT_FLOAT_DIGITS
        or (shortest_repr := repr(number)) == digits
        or Decimal(shortest_repr) == Decimal(digits)
    )
    return number if is_exact else Decimal(digits)


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    # Servers differ in which duplicate they use, so such a document is compared as text.
    if len(fields) != len(pairs):
        raise ValueError("the JSON object has a duplicate key")
    return fields


_JSON_DECODER = json.JSONDecoder(parse_float=_parse_float, object_pairs_hook=_build_object)


def parse_json_container(text: str) -> Any:
    """Return the JSON object or array in `text`. Return None for other text, or if a key is duplicated."""
    if text.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            return _JSON_DECODER.decode(text)
    return None


class UploadBuffer:
    """Collects a request body as it is sent. Above `MAX_STORED_BODY_BYTES`, only a digest is kept."""

    def __init__(self, is_finished: bool = True, limit: int | None = None) -> None:
        self.is_finished = is_finished
        self.source_error_name: str | None = None  # the exception class that the body's source raised
        self.size = 0
        self._limit = limit
        self._chunks: list[bytes] = []
        self._digest: hashlib._Hash | None = None
        self._delimiter = self._unhashed_tail = b""

    @property
    def has_reached_limit(self) -> bool:
        """Whether a replay has reached the size at which the recorded upload stopped."""
        return self._limit is not None and self.size >= self._limit

    def add_data(self, data: bytes | bytearray | memoryview) -> None:
        data = bytes(data)
        self.size += len(data)
        if self._digest is None and self.size > MAX_STORED_BODY_BYTES:
            data, self._chunks, self._digest = b"".join([*self._chunks, data]), [], hashlib.sha256()
            self._delimiter = detect_delimiter(data)  # it is random, so it is excluded from the digest
        if self._digest is None:
            self._chunks.append(data)
        elif self._delimiter:
            data = (self._unhashed_tail + data).replace(self._delimiter, b"")
            self._digest.update(data[:-MAX_DELIMITER_BYTES])
            self._unhashed_tail = data[-MAX_DELIMITER_BYTES:]
        else:
            self._digest.update(data)

    def get_content(self) -> bytes | dict[str, str]:
        if self._digest is None:
            return b"".join(self._chunks)
        digest = self._digest.copy()
        digest.update(self._unhashed_tail)
        return {"sha256": digest.hexdigest()}


class HttpRequest(NamedTuple):
    """A request as an adapter describes it, before normalization."""

    method: str
    url: str
    headers: Headers
    body: bytes | UploadBuffer = b""


class ResponseHead(NamedTuple):
    """The status line and headers of a response."""

    status: int
    reason: str
    version: str  # such as "HTTP/1.1"
    headers: Headers


def serialize_head(head: ResponseHead) -> bytes:
    lines = [f"{head.version} {head.status} {head.reason}", *map(": ".join, head.headers), "", ""]
    return "\r\n".join(lines).encode("latin-1", "replace")


def get_header(headers: Headers, name: str) -> str:
    """Return the comma-joined values of the header `name`, which must be in lower case."""
    return ", ".join([value for key, value in headers if key.lower() == name])
