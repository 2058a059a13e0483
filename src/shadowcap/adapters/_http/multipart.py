"""The multipart parser (RFC 2046), for complete request bodies and for streamed ones."""

import re
from collections.abc import Callable
from typing import NamedTuple

MAX_DELIMITER_BYTES = 80
_MAX_FIELD_BYTES = 20_000  # longer than any secret
_BOUNDARY_PARAMETER = re.compile(r';\s*boundary="?([^";]+)"?', re.IGNORECASE)
_NAME_PARAMETER = re.compile(r'(?i)[;\s](name|filename\*?)=(?:"((?:[^"\\\r\n]|\\.)*)|([^;\r\n]*))')
_EXTRA_HEADER = re.compile(r"(?im)^(?!content-(?:type|disposition|length):)([\w-]+):[ \t]*([^\r\n]*)")
_CONTENT_TYPE_HEADER = re.compile(r"(?im)^content-type:\s*([^\r\n]*)")


def find_boundaries(content_type: str) -> list[bytes]:
    """Return the value of each `boundary` parameter in `content_type`."""
    return [boundary.encode("latin-1") for boundary in _BOUNDARY_PARAMETER.findall(content_type)]


def remove_boundary(content_type: str) -> str:
    """Return `content_type` without its `boundary` parameter, which clients generate at random."""
    return _BOUNDARY_PARAMETER.sub("", content_type)


def detect_delimiter(body: bytes) -> bytes:
    """Return the delimiter line that `body` starts with, or b"" if there is none."""
    return body[:MAX_DELIMITER_BYTES].partition(b"\r\n")[0] if body.startswith(b"--") else b""


class MultipartPart(NamedTuple):
    """One part of a multipart body. Header and parameter names are in lower case."""

    parameters: list[tuple[str, str]]  # name, filename and filename*
    extra_headers: list[tuple[str, str]]  # all but Content-Type, Content-Disposition and Content-Length
    content_type: str | None
    content: bytes


def parse_part(data: bytes) -> MultipartPart:
    """Parse the bytes between two delimiters, without the line break that precedes the second."""
    raw_head, _, content = data.partition(b"\r\n\r\n")
    head = raw_head.decode(errors="surrogateescape")
    content_type = _CONTENT_TYPE_HEADER.search(head)
    return MultipartPart(
        [(name.lower(), quoted or bare) for name, quoted, bare in _NAME_PARAMETER.findall(head)],
        [(name.lower(), value) for name, value in _EXTRA_HEADER.findall(head)],
        content_type[1] if content_type else None,
        content,
    )


def parse_multipart(body: bytes, boundary: bytes) -> list[MultipartPart] | None:
    """Return the parts of a complete `body`, or None if it has no closing delimiter."""
    _, *parts = (b"\r\n" + body).split(b"\r\n--" + boundary)
    if not parts or not parts[-1].startswith(b"--"):
        return None
    return list(map(parse_part, parts[:-1]))


class MultipartRewriter:
    """Replaces field values in a streamed body, and leaves every other byte unchanged.

    `rewrite_field(name, value)` returns the new value, or None to keep it. It is called for each named part
    under `_MAX_FIELD_BYTES`, including a last one that is truncated.
    """

    def __init__(self, boundary: bytes, rewrite_field: Callable[[str, bytes], bytes | None]) -> None:
        self._delimiter = b"--" + boundary
        self._rewrite_field = rewrite_field
        self._pending = b""
        self.is_altered = False

    def rewrite_chunk(self, data: bytes, is_last: bool) -> bytes:
        """Return the next rewritten bytes. Unless `is_last`, a part that may continue stays buffered."""
        data, self._pending = self._pending + data, b""
        if not is_last:
            start = data.rfind(self._delimiter, -_MAX_FIELD_BYTES)
            split_index = start if start >= 0 else -len(self._delimiter)
            data, self._pending = data[:split_index], data[split_index:]
        preamble, *parts = data.split(self._delimiter)
        return self._delimiter.join([preamble, *map(self._rewrite_part, parts)])

    def _rewrite_part(self, data: bytes) -> bytes:
        if len(data) >= _MAX_FIELD_BYTES:
            return data
        stripped = data.removesuffix(b"\r\n")  # a truncated part lacks the line break
        part = parse_part(stripped)
        name = next((value for key, value in part.parameters if key == "name"), None)
        if name is None or b"\r\n\r\n" not in stripped:
            return data
        name = name.partition(";")[0].encode(errors="surrogateescape").decode(errors="replace")
        if (value := self._rewrite_field(name, part.content)) is None:
            return data
        self.is_altered = True
        return stripped.removesuffix(part.content) + value + data[len(stripped) :]
