"""The Python interface of native/secret_prefilter.c."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from operator import is_
from typing import Any

from shadowcap._codec.msgpack_io import to_bytes
from shadowcap._native import ffi, lib

_scan: Callable[[object, bytes, int], int] = lib.sc_scan_payload
_may_contain_secret_text: Callable[[object, bytes, int], int] = lib.sc_may_contain_secret
_has_needle: Callable[[object, bytes, int], int] = lib.sc_has_needle
_find_hits: Callable[[object, bytes, int], Any] = lib.sc_find_hits
_SCAN_SECRET: int = lib.SC_SCAN_SECRET


def _check_allocation(pointer: object) -> object:
    if not pointer:
        raise MemoryError
    return pointer


@lru_cache(16)
def _create_name_template(suffixes: tuple[str, ...]) -> object:
    """Return a cached native prefilter whose index of `suffixes` other prefilters share."""
    names = to_bytes(",".join(suffixes))
    return ffi.gc(_check_allocation(lib.sc_prefilter_new(names, len(names), False)), lib.sc_prefilter_free)


class SecretPrefilter:
    """Detects secret names and needles (the byte strings of known secrets). False positives are possible."""

    def __init__(self, suffixes: tuple[str, ...], always_match: bool) -> None:
        template = _create_name_template(suffixes)
        pointer = ffi.gc(
            _check_allocation(lib.sc_prefilter_derive(template, always_match)), lib.sc_prefilter_free
        )
        # The outer destructor only keeps `template`, whose names the pointer borrows, alive. Both are C
        # callables, since an exception that a signal handler raises in a Python finalizer is discarded.
        self.pointer: Any = ffi.gc(pointer, partial(is_, template))

    def add_needle(self, needle: bytes) -> None:
        if not lib.sc_prefilter_add(self.pointer, needle, len(needle)):
            raise MemoryError

    def remove_needle(self, needle: bytes) -> None:
        lib.sc_prefilter_remove(self.pointer, needle, len(needle))

    def add_base64(self, secret: bytes) -> None:
        if not lib.sc_prefilter_add_base64(self.pointer, secret, len(secret)):
            raise MemoryError

    def remove_base64(self, secret: bytes) -> None:
        lib.sc_prefilter_remove_base64(self.pointer, secret, len(secret))

    def find_hits(self, packed: bytes) -> list[int] | None:
        """Return a flat list of (key start, value start, value end) for the values that may be secret.

        Return None if some value cannot be redacted independently of the rest of `packed`.
        """
        hits = _find_hits(self.pointer, packed, len(packed))
        return None if (count := hits.count) < 0 else ffi.unpack(hits.bounds, count)

    def may_contain_secret(self, packed: bytes) -> bool:
        return _scan(self.pointer, packed, len(packed)) & _SCAN_SECRET != 0

    def may_contain_secret_text(self, text: str | bytes) -> bool:
        raw = text if isinstance(text, bytes) else text.encode("utf-8", "surrogatepass")
        return _may_contain_secret_text(self.pointer, raw, len(raw)) != 0

    def find_next_candidate(self, text: bytes, start: int) -> int:
        """Return the next delimiter after a secret name or before URL user info, or else len(text)."""
        position: int = lib.sc_find_secret_delimiter(self.pointer, text, len(text), start)
        return position

    def has_needle(self, text: bytes) -> bool:
        return _has_needle(self.pointer, text, len(text)) != 0

    def iter_needle_spans(self, text: bytes) -> Iterator[tuple[int, int]]:
        end = 0
        while (span := lib.sc_find_needle(self.pointer, text, len(text), end)).end:
            end = span.end
            yield span.start, end
