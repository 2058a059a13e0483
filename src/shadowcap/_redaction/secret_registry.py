"""The secrets that a session has seen, and the search for their later occurrences in text and streams.

A variant is a secret's text or an encoding of it. A secret is searchable if it is long enough to be replaced
wherever it occurs, and not only under a secret name.

There is no lock, because a fork or a signal handler could find it held. Each step is one atomic operation on
a dict or on the prefilter, and two threads that register the same secret each index it before they return.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, count
from typing import Final

from shadowcap._codec import placeholders
from shadowcap._lazy import LazyPattern
from shadowcap._native import lib
from shadowcap._redaction.encodings import list_base64_variants, list_escaped_variants, rewrite_base64
from shadowcap._redaction.prefilter import SecretPrefilter

MAX_SECRETS: Final = 4096
MAX_SECRET_BYTES: Final = 16384
MIN_SEARCHABLE_LENGTH: Final = 12
# A random token cannot be an ordinary word, so a lower limit is safe.
MIN_GENERATED_LENGTH: Final[int] = lib.SC_MIN_NEEDLE_SIZE

PREFIX_BYTES: Final = 4  # A stream is buffered once it ends with this many leading bytes of a secret.

_DELIMITER: Final = LazyPattern(rb"""\\*["']?[ \t]*[:=>]""")

# Origins: where a secret was first seen.
CONFIGURED: Final = "configured"  # in the environment; never evicted
GENERATED: Final = "generated"
SENT: Final = "sent"
RECEIVED: Final = "received"


class KnownSecret:
    """A registered secret, with its variants and placeholders."""

    __slots__ = (
        "base64_variants",
        "is_digest",
        "is_indexed",
        "is_searchable",
        "origin",
        "placeholders",
        "text",
        "variants",
    )

    def __init__(self, text: bytes, origin: str) -> None:
        # An oversized secret is stored as a hash, which still gives it a stable placeholder.
        self.is_digest = len(text) > MAX_SECRET_BYTES and origin != CONFIGURED
        self.text = b"\0%x" % hash(text) if self.is_digest else text
        self.origin = origin
        length = len(text) if origin == GENERATED or text.isascii() else len(text.decode("utf-8", "replace"))
        self.is_searchable = not self.is_digest and length >= (
            MIN_GENERATED_LENGTH if origin == GENERATED else MIN_SEARCHABLE_LENGTH
        )
        self.is_indexed = False
        self.variants: list[bytes] = []
        self.base64_variants: dict[bytes, int] = {}
        self.placeholders: dict[bool, bytes] = {}  # keyed by must_match


ReplaceFunction = Callable[[KnownSecret], bytes]


class SecretRegistry:
    """Holds the environment's secrets and an LRU cache of MAX_SECRETS others."""

    def __init__(self, prefilter: SecretPrefilter) -> None:
        self._prefilter = prefilter
        self._configured: dict[bytes, KnownSecret] = {}
        self._recent: OrderedDict[bytes, KnownSecret] = OrderedDict()
        # The int is set for a base64 variant: its distance from the start of its 4-character group.
        self._variants: dict[bytes, tuple[KnownSecret, int | None]] = {}
        self._by_placeholder: dict[bytes, KnownSecret] = {}
        self.get_by_placeholder: Callable[[bytes], KnownSecret | None] = self._by_placeholder.get
        self._counters = {True: count(1), False: count(1)}
        self._variants_by_prefix: dict[bytes, set[bytes]] = {}  # of searchable secrets
        # Already in the prefilter. Their prefix and base64 indexes are rarely needed, so are built lazily.
        self._pending_index: dict[KnownSecret, None] = {}
        self.searchable_variant_count = 0  # increases with each new variant to search for

    @property
    def has_searchable_secrets(self) -> bool:
        return bool(self._pending_index or self._variants_by_prefix)

    def set_next_number(self, first: int, kinds: tuple[bool, ...]) -> None:
        self._counters |= {must_match: count(first) for must_match in kinds}

    def advance_number_past(self, number: int) -> None:
        self._counters[True] = count(max(next(self._counters[True]), number + 1))

    def inherit_secrets(self, other: "SecretRegistry") -> None:
        for secret in list(other._recent.values()):
            if not secret.is_digest:
                inherited = self.register_secret(secret.text, secret.origin)
                if secret.origin == inherited.origin == RECEIVED:
                    inherited.placeholders.setdefault(True, other.get_placeholder(secret))

    def get_by_variant(self, variant: bytes) -> KnownSecret | None:
        entry = self._variants.get(variant)
        return entry[0] if entry and entry[1] is None else None

    def register_secret(self, text: bytes, origin: str, variant: bytes | None = None) -> KnownSecret:
        secret = (
            self.get_by_variant(variant or text)
            or self.get_by_variant(text)
            or self._get_or_create_secret(text, origin)
        )
        if not secret.is_indexed:
            self._index_secret(secret)
        if variant is not None and variant not in self._variants and len(variant) <= MAX_SECRET_BYTES:
            self._add_variant(secret, variant)
        self._mark_used(secret)
        return secret

    def get_placeholder(self, secret: KnownSecret) -> bytes:
        """Numbers are assigned on first use, so that they do not depend on unused environment variables."""
        must_match = secret.origin == RECEIVED
        if must_match not in secret.placeholders:
            created = placeholders.create_placeholder(
                secret.text, next(self._counters[must_match]), must_match
            )
            self._by_placeholder[secret.placeholders.setdefault(must_match, created)] = secret
        return secret.placeholders[must_match]

    def replace_secrets(self, text: bytes, replace: ReplaceFunction, skip_names: bool = False) -> bytes:
        """Return `text` with every variant of a searchable secret replaced by the result of `replace`.

        A secret may equal a name, such as "access_token". `skip_names` keeps it where it names a value.
        """
        if len(text) < MIN_GENERATED_LENGTH or not self._prefilter.has_needle(text):
            return text
        chunks, position = [], 0
        for start, end, secret, base64_offset in self._iter_occurrences(text):
            if end <= position or (skip_names and self._is_used_as_name(text, start, end)):
                continue
            self._mark_used(secret)
            rewritten = None
            if base64_offset is not None and start - base64_offset >= position:
                rewritten = rewrite_base64(
                    text, start - base64_offset, lambda raw: self.replace_secrets(raw, replace)
                )
            if base64_offset is None or rewritten is None:
                chunks += [text[position:start], replace(secret)]
                position = end
            else:
                chunks += [text[position : start - base64_offset], rewritten[0]]
                position = max(rewritten[1], end)
        return b"".join([*chunks, text[position:]])

    def find_secrets(self, text: bytes) -> list[KnownSecret]:
        return [secret for _, _, secret in self.find_secret_spans(text)]

    def find_secret_spans(self, text: bytes) -> list[tuple[int, int, KnownSecret]]:
        """Return (start, end, secret) for each searchable secret in `text`, except base64 variants."""
        if not self._prefilter.has_needle(text):
            return []
        return [
            (start, end, secret)
            for start, end, secret, base64_offset in self._iter_occurrences(text)
            if base64_offset is None
        ]

    def ends_with_secret_prefix(self, text: bytes) -> bool:
        """Return whether `text` ends with a proper prefix of a searchable secret."""
        self._index_pending()
        variants_by_prefix = self._variants_by_prefix
        return any(
            len(variant) > len(text) - index and variant.startswith(text[index:])
            for index in [
                index
                for index in range(len(text) - PREFIX_BYTES + 1)
                if text[index : index + PREFIX_BYTES] in variants_by_prefix
            ]
            for variant in tuple(variants_by_prefix.get(text[index : index + PREFIX_BYTES], ()))
        )

    def _is_used_as_name(self, text: bytes, start: int, end: int) -> bool:
        delimiter = _DELIMITER().match(text, end)
        if delimiter is None:
            return False
        nearby = text[start : delimiter.end()]
        return self._prefilter.find_next_candidate(nearby, len(nearby) - 1) < len(nearby)

    def _iter_occurrences(self, text: bytes) -> Iterator[tuple[int, int, KnownSecret, int | None]]:
        placeholder_offsets = {
            index
            for match in placeholders.PLACEHOLDER_PATTERN().finditer(text)
            for index in range(*match.span())
        }
        for start, end in sorted(
            self._prefilter.iter_needle_spans(text), key=lambda span: (span[0], -span[1])
        ):
            if text[start:end] not in self._variants:
                self._index_pending()
            entry = self._variants.get(text[start:end])
            if entry is not None and not placeholder_offsets.issuperset(range(start, end)):
                yield start, end, *entry

    def _get_or_create_secret(self, text: bytes, origin: str) -> KnownSecret:
        created = KnownSecret(text, origin)
        if origin == CONFIGURED:
            return self._configured.setdefault(created.text, created)
        secret = self._recent.setdefault(created.text, created)
        while len(self._recent) > MAX_SECRETS:
            self._evict_secret(self._recent.popitem(last=False)[1])
        return secret

    def _index_secret(self, secret: KnownSecret) -> None:
        self._add_variant(secret, secret.text)
        for variant in list_escaped_variants(secret.text):
            self._add_variant(secret, variant)
        if secret.is_searchable:
            self._prefilter.add_base64(secret.text)
        secret.is_indexed = True

    def _add_variant(self, secret: KnownSecret, variant: bytes) -> None:
        self._variants[variant] = (secret, None)
        secret.variants.append(variant)
        if secret.is_searchable:
            self._pending_index[secret] = None
            self._prefilter.add_needle(variant)
            if secret.origin != GENERATED:  # A generated secret cannot occur in earlier payloads.
                self.searchable_variant_count += 1

    def _index_pending(self) -> None:
        for secret in list(self._pending_index):
            variant_count = len(secret.variants)
            for variant in secret.variants:
                self._variants_by_prefix.setdefault(variant[:PREFIX_BYTES], set()).add(variant)
            secret.base64_variants = list_base64_variants(secret.text)
            for variant, base64_offset in secret.base64_variants.items():
                if self.get_by_variant(variant) is None:
                    self._variants[variant] = (secret, base64_offset)
            if variant_count == len(secret.variants):  # otherwise another thread has added a variant
                self._pending_index.pop(secret, None)

    def _mark_used(self, secret: KnownSecret) -> None:
        if secret.origin != CONFIGURED:
            try:
                self._recent.move_to_end(secret.text)
            except KeyError:  # Another thread has just evicted it.
                return

    def _evict_secret(self, secret: KnownSecret) -> None:
        self._pending_index.pop(secret, None)
        if secret.is_searchable and secret.is_indexed:
            self._prefilter.remove_base64(secret.text)
        for variant in (*secret.variants, *secret.base64_variants):
            if self._variants.get(variant, (None,))[0] is secret:
                self._prefilter.remove_needle(variant)
                self._variants.pop(variant, None)
                if same_prefix := self._variants_by_prefix.get(variant[:PREFIX_BYTES]):
                    same_prefix.discard(variant)
                    if not same_prefix:
                        self._variants_by_prefix.pop(variant[:PREFIX_BYTES], None)
        for placeholder in tuple(secret.placeholders.values()):
            self._by_placeholder.pop(placeholder, None)


# Matches a JSON key with its string value, or the data of a server-sent event that is not a JSON container.
_FRAGMENT: Final = LazyPattern(
    rb'(?m)"([\w-]*+)": ?"((?:[^"\\\n]++|\\.)++)"|^data: ?+(?![{\[])"?+([^\r\n]+?)"?\r?$'
)
_MAX_PREFIX_BYTES: Final = 512
_MAX_KEYS: Final = 256
_MIN_REPEATED_VALUE_BYTES: Final = 8


class StreamSecretMatcher:
    """Redacts known secrets that are split across stream messages, such as a language model's deltas.

    The strings under one key are treated as one continuous text. Messages are buffered once they end with
    PREFIX_BYTES bytes of a secret, so a shorter prefix may already have been emitted.
    """

    def __init__(self, registry: SecretRegistry) -> None:
        self._registry = registry
        self._emitted_tails: dict[bytes | None, bytes] = {}  # the end of the emitted text, by key

    def redact_messages(self, messages: bytes, may_defer: bool) -> bytes | None:
        """Return the redacted `messages`, or None if `may_defer` and they end inside a possible secret."""
        if not self._registry.has_searchable_secrets:
            return messages
        spans: dict[bytes | None, list[tuple[int, int]]] = defaultdict(list)
        for match in _FRAGMENT().finditer(messages):
            spans[match[1]].append(match.span(match.lastindex or 0))
        edits, tails = [], {}
        for key, key_spans in spans.items():
            new_text, previous_text = (
                b"".join([messages[start:end] for start, end in key_spans]),
                self._emitted_tails.get(key, b""),
            )
            if new_text == previous_text and len(new_text) >= _MIN_REPEATED_VALUE_BYTES:
                continue  # a constant field, such as the id in every message
            previous_text = previous_text[1 - PREFIX_BYTES :]
            if may_defer and self._registry.ends_with_secret_prefix(
                (previous_text + new_text)[-_MAX_PREFIX_BYTES:]
            ):
                return None
            edits += self._compute_edits(previous_text + new_text, len(previous_text), key_spans)
            tails[key] = (
                new_text[-_MAX_PREFIX_BYTES:] if len(new_text) >= PREFIX_BYTES else previous_text + new_text
            )
        self._emitted_tails = self._emitted_tails | tails if len(self._emitted_tails) < _MAX_KEYS else tails
        for start, end, replacement in sorted(edits, reverse=True):
            messages = messages[:start] + replacement + messages[end:]
        return messages

    def _compute_edits(
        self, text: bytes, emitted_size: int, key_spans: list[tuple[int, int]]
    ) -> list[tuple[int, int, bytes]]:
        """Return edits that put a secret's placeholder in its first fragment and empty the others."""
        edits, position = [], 0
        for start, end, secret in self._registry.find_secret_spans(text):
            offsets = accumulate(
                (span_end - span_start for span_start, span_end in key_spans), initial=emitted_size
            )
            ranges = [
                (
                    span_start + max(start - offset, position - offset, 0),
                    min(span_start + end - offset, span_end),
                )
                for (span_start, span_end), offset in zip(key_spans, offsets, strict=False)
            ]
            ranges = [(span_start, span_end) for span_start, span_end in ranges if span_start < span_end]
            if len(ranges) > 1 or start < emitted_size:
                placeholder, position = self._registry.get_placeholder(secret), end
                edits += [
                    (*edit_range, b"" if index else placeholder) for index, edit_range in enumerate(ranges)
                ]
        return edits
