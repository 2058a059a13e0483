"""The entry point for all redaction in a session."""

import os
import posix
from collections.abc import Iterable, Iterator
from typing import Any, Final

from shadowcap._codec import placeholders
from shadowcap._codec.comparison import find_wildcard_matches
from shadowcap._codec.field_paths import FieldPaths, get_key_name
from shadowcap._codec.msgpack_io import pack_tree, to_bytes, unpack_tree
from shadowcap._codec.secret_names import SecretNames
from shadowcap._redaction.prefilter import SecretPrefilter
from shadowcap._redaction.retroactive import RetroactiveRedactor
from shadowcap._redaction.rewriting import rewrite_payload, rewrite_text
from shadowcap._redaction.secret_registry import (
    CONFIGURED,
    GENERATED,
    MIN_SEARCHABLE_LENGTH,
    RECEIVED,
    SENT,
    SecretRegistry,
    StreamSecretMatcher,
)
from shadowcap._redaction.structured_values import redact_named_value
from shadowcap._redaction.text import redact_text
from shadowcap._redaction.visitor import DECLARED, HitRedactor, RedactingVisitor, SecretFinder

_MASK: Final = b"***"
_MAX_CACHED_VARIABLES: Final = 4096
_secret_free_variables: set[tuple[bytes, bytes]] = set()  # environment entries that need no second scan
_MAX_VALUE_BYTES: Final = 8192


class Redactor:
    """Replaces the secrets in payloads, never in the application's objects. Thread-safe and re-entrant.

    `names` adds to the default secret names. `hook` returns further secrets for each string.
    """

    def __init__(self, names: Iterable[str] = (), hook: SecretFinder | None = None) -> None:
        self._names = SecretNames(names)
        self._hook = hook
        self._prefilter = SecretPrefilter(
            self._names.list_prefilter_suffixes(), always_match=hook is not None
        )
        self._registry = SecretRegistry(self._prefilter)
        self._hit_redactor = HitRedactor(self._registry, self._prefilter)
        self._variant_count_at_start: int | None = None
        self.prefilter_pointer: Any = self._prefilter.pointer
        self.may_contain_secret = self._prefilter.may_contain_secret
        self.bound_values: dict[bytes, bytes] = {}
        self._matched_wildcards: dict[bytes, bytes] = {}
        self._read_environment()

    @property
    def has_late_secrets(self) -> bool:
        """Whether a searchable secret was registered after `mark_started`, and may be in past data."""
        return (
            self._variant_count_at_start is not None
            and self._registry.searchable_variant_count != self._variant_count_at_start
        )

    def is_secret_name(self, name: str) -> bool:
        """Return whether `name` is a default secret name or one of the session's."""
        return name in self._names

    def mark_started(self) -> None:
        """Record that payloads are being written from now on, for `has_late_secrets`."""
        if self._variant_count_at_start is None:
            self._variant_count_at_start = self._registry.searchable_variant_count

    def register_secret(self, secret: str | bytes, *, received: bool = False) -> None:
        """Register a secret that the application generated or, if `received`, may get from a port later."""
        if secret:
            self._registry.register_secret(to_bytes(secret), RECEIVED if received else GENERATED)

    def set_next_placeholder_number(self, first: int, *, include_wildcards: bool = False) -> None:
        """Number new placeholders from `first`, to keep them distinct from another redactor's."""
        self._registry.set_next_number(first, (True, False) if include_wildcards else (True,))

    def inherit_secrets(self, other: "Redactor") -> None:
        """Register the secrets of `other`. A must-match secret keeps its placeholder."""
        self._registry.inherit_secrets(other._registry)

    def redact_sent(self, data: bytes, secret_paths: FieldPaths | None = None) -> bytes:
        """Redact a payload that the application sends. A secret first seen here becomes a wildcard."""
        return self._redact_payload(data, SENT, secret_paths or None, None)

    def redact_received(
        self, data: bytes, secret_paths: FieldPaths | None = None, is_entirely_secret: bool = False
    ) -> bytes:
        """Redact a payload that the application receives. A secret first seen here must match when sent."""
        return self._redact_payload(
            data, RECEIVED, secret_paths or None, DECLARED if is_entirely_secret else None
        )

    def redact_sent_entry(self, data: bytes, secret_paths: FieldPaths | None = None) -> bytes:
        """Redact arguments that consist of a name and its value, as in `headers[name] = value`."""
        arguments = unpack_tree(data)
        if (name := self._find_secret_name(arguments)) is None:
            return self.redact_sent(data, secret_paths)
        for container, key in list(_iter_argument_locations(arguments))[1:]:
            container[key] = unpack_tree(self._redact_payload(pack_tree(container[key]), SENT, None, name))
        redacted = self.redact_sent(pack_tree(arguments), secret_paths)
        return data if redacted == data else redacted

    def redact_received_entry(
        self, arguments: bytes, data: bytes, secret_paths: FieldPaths | None = None
    ) -> bytes:
        """Redact the result `data`, whose name is the first of `arguments`, as in `headers[name]`."""
        return self._redact_payload(
            data, RECEIVED, secret_paths or None, self._find_secret_name(unpack_tree(arguments))
        )

    def _find_secret_name(self, arguments: Any) -> str | None:
        name = next(
            (get_key_name(container[key]) for container, key in _iter_argument_locations(arguments)), None
        )
        return name if name is not None and " " not in name and name in self._names else None

    def bind_wildcards(self, recorded_data: bytes, live_data: bytes) -> list[tuple[bytes, bytes]]:
        """Bind each recorded wildcard to the live value at its position in a matching payload.

        Return each recorded wildcard with the redacted live text that it matched.
        """
        if recorded_data == live_data and placeholders.UINT64_TYPE_BYTE not in live_data:
            matches = [
                (wildcard, wildcard) for wildcard in placeholders.WILDCARD_PATTERN().findall(live_data)
            ]
        else:
            matches = find_wildcard_matches(unpack_tree(recorded_data), unpack_tree(live_data))
        for wildcard, live in matches:
            if self._matched_wildcards.get(wildcard) != live:
                self._matched_wildcards[wildcard] = live
                value = placeholders.WILDCARD_PATTERN().sub(
                    lambda match: self._get_secret_text(match[0]), live
                )
                if not placeholders.PLACEHOLDER_PATTERN().search(value):
                    self.bound_values[wildcard] = value
        return matches

    def restore_wildcards(self, data: bytes) -> bytes:
        """Replace the wildcards in the recorded result `data` with their bound live values."""
        # A test's own request contains live secrets, which the recording numbered after these.
        for placeholder in placeholders.MUST_MATCH_PATTERN().findall(data):
            self._registry.advance_number_past(int(placeholder[-9:]))
        if not self.bound_values or not placeholders.has_wildcard(data):
            return data
        return rewrite_payload(
            data,
            lambda text: placeholders.WILDCARD_PATTERN().sub(
                lambda match: self.bound_values.get(match[0], match[0]), text
            ),
        )

    def is_safe_to_split(self, text: bytes, offset: int) -> bool:
        """Return whether scanning `text[:offset]` and `text[offset:]` separately finds every secret."""
        if any(start < offset < end for start, end in self._prefilter.iter_needle_spans(text)):
            return False
        return self._prefilter.find_next_candidate(text, max(offset - _MAX_VALUE_BYTES, 0)) >= min(
            offset + _MAX_VALUE_BYTES, len(text)
        )

    def mask_secrets(self, text: str) -> str:
        """Replace the secrets in the message `text` with `***`, without registering them."""
        return str(rewrite_text(text, self._mask_bytes))

    def replace_known_secrets(self, text: bytes) -> bytes:
        """Return `text` with a placeholder for each searchable secret registered so far."""
        return self._registry.replace_secrets(text, self._registry.get_placeholder)

    def create_retroactive_redactor(self) -> RetroactiveRedactor:
        return RetroactiveRedactor(self._registry, self._prefilter)

    def create_stream_matcher(self) -> StreamSecretMatcher:
        return StreamSecretMatcher(self._registry)

    def _redact_payload(
        self, data: bytes, origin: str, paths: FieldPaths | None, parent_secret_key: str | None
    ) -> bytes:
        redacted = data
        if paths is not None or parent_secret_key is not None or self._prefilter.may_contain_secret(data):
            visitor = RedactingVisitor(self._registry, self._prefilter, self._names, self._hook, origin)
            previous_variant_count = self._registry.searchable_variant_count
            redacted = self._visit_payload(data, visitor, paths, parent_secret_key)
            if (
                visitor.has_redacted_text
                and self._registry.searchable_variant_count != previous_variant_count
            ):
                # Visit again: the first pass may have split a secret, as at a space, before registering it.
                redacted = self._visit_payload(data, visitor, paths, parent_secret_key)
            if self._prefilter.has_needle(redacted):
                redacted = rewrite_payload(redacted, self.replace_known_secrets)
        if self._variant_count_at_start is None:
            self.mark_started()
        return data if redacted == data else redacted

    def _visit_payload(
        self, data: bytes, visitor: RedactingVisitor, paths: FieldPaths | None, parent_secret_key: str | None
    ) -> bytes:
        fast_result = (
            self._hit_redactor.redact_hits(data, visitor)
            if paths is None and parent_secret_key is None
            else None
        )
        return fast_result or pack_tree(visitor.visit_value(unpack_tree(data), parent_secret_key, paths))

    def _get_secret_text(self, placeholder: bytes) -> bytes:
        secret = self._registry.get_by_placeholder(placeholder)
        return placeholder if secret is None or secret.is_digest else secret.text

    def _mask_bytes(self, text: bytes) -> bytes:
        if self._prefilter.find_next_candidate(text, 0) == len(text) and not self._prefilter.has_needle(text):
            return text
        replacer = _MaskingReplacer()
        text = self._registry.replace_secrets(text, lambda _: _MASK, skip_names=True)
        text = redact_text(text, self._prefilter, self._names, replacer)
        text = self._registry.replace_secrets(text, lambda _: _MASK)
        for secret in sorted(replacer.secrets, key=len, reverse=True):
            if len(secret) >= MIN_SEARCHABLE_LENGTH:
                text = text.replace(secret, _MASK)
        return text

    def _read_environment(self) -> None:
        replacer = _MaskingReplacer()
        # posix.environ backs os.environ, and can be read without decoding each entry.
        for variable in list(posix.environ.items()):
            if variable not in _secret_free_variables or self._names.has_extra:
                self._read_variable(*variable, replacer)
        for secret in replacer.secrets:
            self._registry.register_secret(secret, CONFIGURED)

    def _read_variable(self, raw_name: bytes, text: bytes, replacer: "_MaskingReplacer") -> None:
        name, previous_count = raw_name.decode(errors="replace"), len(replacer.secrets)
        if name in self._names and not _is_existing_path(text):
            redact_named_value(text, name, replacer)
        redact_text(text, self._prefilter, self._names, replacer)
        if (
            len(replacer.secrets) == previous_count
            and name not in self._names
            and len(_secret_free_variables) < _MAX_CACHED_VARIABLES
        ):
            _secret_free_variables.add((raw_name, text))


def _iter_argument_locations(arguments: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key of each argument, including each item of `*args`."""
    for name, value in arguments.items() if type(arguments) is dict else ():
        if type(value) is list:
            yield from ((value, index) for index in range(len(value)))
        else:
            yield arguments, name


def _is_existing_path(value: bytes) -> bool:
    """A variable such as GOOGLE_APPLICATION_CREDENTIALS holds the path of a secret, not the secret."""
    return os.path.isabs(value) and os.path.exists(value)


class _MaskingReplacer:
    """A `SecretReplacer` that substitutes `***` and collects the secrets in a list."""

    def __init__(self) -> None:
        self.secrets: list[bytes] = []

    def replace_secret(self, text: bytes, variant: bytes) -> bytes:
        self.secrets += [text, variant]
        return _MASK

    def must_match(self, text: bytes) -> bool:
        return False

    def register_secret(self, text: bytes) -> None:
        if text:
            self.secrets.append(text)
