"""The chunked transfer coding of HTTP/1.1."""

import re

_STANDARD_FRAMING = re.compile(rb"(\r\n)?([0-9a-fA-F]+\r\n)?")
_MAX_LINE_BYTES = 1 << 16
_TERMINATOR_BYTES = 2


class BrokenChunk(EOFError):
    """A chunked body was truncated, or has a malformed size line.

    `args` lets a replay reproduce the server's framing. It holds the size of the last content read, the
    number of bytes missing from that chunk, and the framing bytes that followed the read.
    """


class ChunkedDecoder:
    """An incremental decoder that accepts the same input as http.client.

    Bytes after a malformed size line are returned unchanged.
    """

    def __init__(self) -> None:
        self.remaining_size = 0  # of the current chunk
        self.has_last_chunk = False
        self.is_done = False  # the trailer section has ended too
        self.is_malformed = False
        self.partial_line = b""  # an incomplete size line or trailer
        self.framing = b""  # all bytes since the last content byte
        self._remaining_terminator_size = 0

    @property
    def has_unusual_framing(self) -> bool:
        """Whether the body is unfinished, and `framing` is more than a terminator and a plain size line."""
        return not self.is_done and _STANDARD_FRAMING.fullmatch(self.framing) is None

    def decode(self, data: bytes) -> bytes:
        """Return the content bytes in `data`."""
        content, position = [], 0
        while position < len(data) and not (self.is_done or self.is_malformed):
            if self.remaining_size:
                end = min(position + self.remaining_size, len(data))
                self.remaining_size -= end - position
                content.append(data[position:end])
                self.framing, self._remaining_terminator_size = b"", _TERMINATOR_BYTES
            elif self._remaining_terminator_size:
                end = min(position + self._remaining_terminator_size, len(data))
                self._remaining_terminator_size -= end - position
                self.framing += data[position:end]
            else:
                end = data.find(b"\n", position) + 1 or len(data)
                self._add_to_line(data[position:end])
            position = end
        if self.is_malformed:
            content += self.partial_line, data[position:]
            self.partial_line = b""
        return b"".join(content)

    def _add_to_line(self, data: bytes) -> None:
        self.partial_line += data
        self.framing += data
        if len(self.partial_line) > _MAX_LINE_BYTES:
            self.is_malformed = True
        elif not data.endswith(b"\n"):
            return
        elif self.has_last_chunk:
            self.is_done, self.partial_line = self.partial_line in (b"\r\n", b"\n"), b""
        elif (size := _parse_size(self.partial_line)) < 0:
            self.is_malformed = True
        else:
            self.remaining_size, self.has_last_chunk, self.partial_line = size, not size, b""


def _parse_size(line: bytes) -> int:
    """Return a negative number if `line` is malformed."""
    try:
        return int(line.partition(b";")[0], 16)
    except ValueError:
        return -1


def frame_broken_chunk(data: bytes, error: BrokenChunk) -> bytes:
    """Frame `data`, the last read of a body, so that the client's parser fails as it did live."""
    read_size, missing_size, framing = error.args
    # Redaction merges reads, so `data` may start with earlier ones.
    start = max(len(data) - read_size, 0)
    earlier_reads, last_read = data[:start], data[start:]
    last_chunk = last_read and b"%x\r\n%b" % (len(last_read) + missing_size, last_read)
    return (earlier_reads and frame_chunk(earlier_reads)) + last_chunk + bytes(framing)


def frame_chunk(data: bytes) -> bytes:
    """Return `data` framed as one chunk. Empty `data` gives the last chunk."""
    return b"%x\r\n%b\r\n" % (len(data), data)
