"""Large payloads, which are stored once, in chunks, and referenced by digest."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Final

from shadowcap._journal.format.events import PAYLOAD_FIELDS, Event, PayloadField, PayloadReference
from shadowcap._journal.format.frames import CHUNK
from shadowcap._journal.ring import Ring

MAX_PAYLOAD_BYTES: Final = 1 << 32
MAX_CACHED_DIGESTS: Final = 8192
_get_payload_fields: Final = itemgetter(*PAYLOAD_FIELDS)

if TYPE_CHECKING:

    class Chunk(tuple[int, bytes, int, bytes]):
        """The record [CHUNK, digest, offset, data]. Like Event, it is a list at run time."""

else:
    Chunk = list

Record = Event | Chunk
ReferenceKey = tuple[Any, ...]  # a PayloadReference in hashable form


class PayloadStore:
    """Queues each large payload once. It takes no lock: at worst, two threads both store a payload."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._references: dict[bytes, PayloadReference] = {}

    def store_payload(self, payload: PayloadField, put_record: Callable[[Chunk], object]) -> PayloadField:
        """Return `payload` if it is small, or else a reference. New chunks are passed to `put_record`."""
        chunk_size = self._ring.max_inline
        if len(payload) <= chunk_size or isinstance(payload, list):
            return payload
        digest = hashlib.sha256(payload).digest()
        if reference := self._references.get(digest):
            return reference
        start = self._ring.position
        for chunk in iter_chunks(payload, digest, chunk_size):
            put_record(chunk)
        if len(self._references) >= MAX_CACHED_DIGESTS:
            self._references.clear()
        self._references[digest] = reference = [digest, len(payload), start, self._ring.position]
        return reference


def iter_chunks(payload: bytes, digest: bytes, size: int) -> Iterator[Chunk]:
    offsets = range(0, len(payload), size)
    return (Chunk((CHUNK, digest, offset, payload[offset : offset + size])) for offset in offsets)


def split_payloads(
    event: Event, chunk_size: int, position_range: tuple[int, int], references: dict[bytes, PayloadReference]
) -> tuple[Event, list[Chunk], dict[bytes, PayloadReference]]:
    """Replace the payloads above `chunk_size` with references, reusing those in `references`.

    Returns a copy of `event`, the new chunks, which must be written within `position_range`, and the new
    references by digest.
    """
    event, chunks, new_references = event.copy(), list[Chunk](), dict[bytes, PayloadReference]()
    for index in PAYLOAD_FIELDS:
        if len(payload := event[index]) > chunk_size and not isinstance(payload, list):
            digest = hashlib.sha256(payload).digest()
            reference = references.get(digest) or new_references.get(digest)
            if not reference:
                reference = new_references[digest] = [digest, len(payload), *position_range]
                chunks += iter_chunks(payload, digest, chunk_size)
            event[index] = reference
    return event, chunks, new_references


def collect_references(events: list[Event]) -> set[ReferenceKey]:
    fields = list(chain.from_iterable(map(_get_payload_fields, events)))
    if list not in map(type, fields):
        return set()
    return {tuple(field) for field in fields if type(field) is list}


def assemble_payload(reference: PayloadReference, chunks: Iterable[Chunk]) -> bytes | None:
    """Join the matching `chunks`. Return None if the size or the digest differs from `reference`."""
    digest, size, _, _ = reference
    if size > MAX_PAYLOAD_BYTES:
        return None
    parts, length = [], 0
    for _, chunk_digest, offset, part in chunks:
        if chunk_digest == digest and offset == length:
            parts.append(part)
            length += len(part)
            if length >= size:
                break
    payload = b"".join(parts)
    return payload if length == size and hashlib.sha256(payload).digest() == digest else None
