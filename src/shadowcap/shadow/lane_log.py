"""The frames and events of one lane, stored compactly and exposed as lazy sequences."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from io import BytesIO
from itertools import chain
from typing import IO, Any, Final, NamedTuple, TypeVar, overload

import msgpack
import zstandard

from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import pack_plain
from shadowcap._redaction.redactor import Redactor
from shadowcap.shadow.frames import compute_fnv1a

T = TypeVar("T")

_CHUNK_BYTES: Final = 1 << 18
_ITEM_OVERHEAD_BYTES: Final = 64

EVENT_KINDS: Final = ("init", "message", "event", "tick", "follow-up", "quit")
_KIND_NUMBERS: Final = {kind: number for number, kind in enumerate(EVENT_KINDS)}
_EVENT_HEADER: Final = struct.Struct("<qB")
NO_MESSAGE: Final = pack_plain(None)


class CompressedList:
    """An append-only list of byte strings, which is compressed into `file` one chunk at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._compress = zstandard.ZstdCompressor(-1).compress
        self._chunk_offsets: list[int] = [0]
        self._first_indexes: list[int] = [0]  # the index of each chunk's first item
        self._open_chunk: list[bytes] = []
        self._remaining_bytes = _CHUNK_BYTES
        self._cached_chunk: tuple[int, list[bytes]] = -1, []

    def __len__(self) -> int:
        return self._first_indexes[-1] + len(self._open_chunk)

    def append(self, item: bytes) -> None:
        self._open_chunk.append(item)
        self._remaining_bytes -= len(item) + _ITEM_OVERHEAD_BYTES
        if self._remaining_bytes < 0:
            self._file.seek(self._chunk_offsets[-1])
            self._chunk_offsets.append(
                self._chunk_offsets[-1] + self._file.write(self._compress(msgpack.packb(self._open_chunk)))
            )
            self._first_indexes.append(len(self))
            self._open_chunk, self._remaining_bytes = [], _CHUNK_BYTES

    def __getitem__(self, index: int) -> bytes:
        chunk_index = bisect_right(self._first_indexes, index) - 1
        return self._load_chunk(chunk_index)[index - self._first_indexes[chunk_index]]

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(map(self._load_chunk, range(len(self._chunk_offsets))))

    def _load_chunk(self, chunk_index: int) -> list[bytes]:
        if chunk_index == len(self._chunk_offsets) - 1:
            return self._open_chunk
        if self._cached_chunk[0] != chunk_index:
            self._file.seek(self._chunk_offsets[chunk_index])
            compressed = self._file.read(
                self._chunk_offsets[chunk_index + 1] - self._chunk_offsets[chunk_index]
            )
            self._cached_chunk = chunk_index, msgpack.unpackb(zstandard.decompress(compressed))
        return self._cached_chunk[1]


class LazySequence(Sequence[T]):
    """A read-only sequence of `size` items, each created on access by `make_item(index)`."""

    def __init__(self, size: int, make_item: Callable[[int], T]) -> None:
        self._indexes = range(size)
        self._make_item = make_item

    def __len__(self) -> int:
        return len(self._indexes)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return list(map(self._make_item, self._indexes[index]))
        return self._make_item(self._indexes[index])

    def __iter__(self) -> Iterator[T]:
        return map(self._make_item, self._indexes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LazySequence | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 10 else f"<{len(self):,} items, from {self[0]!r}>"


class FrameRecord(NamedTuple):
    """A captured frame.

    Attributes:
        index: The position of the frame in its lane, from 0.
        timestamp_ms: The lane's clock at the capture, in milliseconds.
        checksum: The frame's `frame_checksum`.
    """

    index: int  # type: ignore[assignment]
    timestamp_ms: int
    checksum: int

    def __await__(self) -> Generator[None, None, "FrameRecord"]:
        """Return the record itself, so that an async scenario can await a capture like any other step."""
        yield from ()
        return self


class EventRecord(NamedTuple):
    """An entry in a lane's event log.

    Attributes:
        index: The position of the event in its lane, from 0.
        timestamp_ms: The lane's clock at the event, in milliseconds.
        kind: "init", "message", "event", "tick", "follow-up" or "quit".
        message: A copy of the message from before its delivery, with secrets redacted. It is None for "init",
            "tick" and "quit".
    """

    index: int  # type: ignore[assignment]
    timestamp_ms: int
    kind: str
    message: Any


class LaneLog:
    """The log of one lane. Frame contents go to `file`, which is needed only until the comparison ends."""

    def __init__(self, file: IO[bytes], redactor: Redactor) -> None:
        self.redactor = redactor
        self.checksums = array("Q")
        self.timestamps = array("q")
        self.frames = CompressedList(file)
        self.events = CompressedList(BytesIO())
        self.has_quit = False
        self.anomalies: dict[str, None] = {}  # an ordered set

    def add_frame(self, now_ms: int, frame: bytes) -> FrameRecord:
        record = FrameRecord(len(self.checksums), now_ms, compute_fnv1a(frame))
        self.checksums.append(record.checksum)
        self.timestamps.append(now_ms)
        self.frames.append(frame)
        return record

    def add_event(self, now_ms: int, kind: str, message: object = None) -> None:
        packed = NO_MESSAGE if message is None else self.redactor.redact_sent(encode(message)[0])
        self.events.append(_EVENT_HEADER.pack(now_ms, _KIND_NUMBERS[kind]) + packed)

    def unpack_event(self, event: bytes) -> tuple[int, str, bytes]:
        """Return the timestamp, kind and packed message of a stored `event`."""
        now_ms, kind = _EVENT_HEADER.unpack_from(event)
        packed = event[_EVENT_HEADER.size :]
        # Redact again, since a later message may have revealed that a value in this one is a secret.
        return (
            now_ms,
            EVENT_KINDS[kind],
            packed if packed == NO_MESSAGE else self.redactor.redact_sent(packed),
        )

    def get_frame_records(self) -> LazySequence[FrameRecord]:
        return LazySequence(
            len(self.checksums),
            lambda index: FrameRecord(index, self.timestamps[index], self.checksums[index]),
        )

    def get_event_records(self) -> LazySequence[EventRecord]:
        def build_record(index: int) -> EventRecord:
            now_ms, kind, packed = self.unpack_event(self.events[index])
            return EventRecord(index, now_ms, kind, decode(packed))

        return LazySequence(len(self.events), build_record)
