"""Redacts earlier payloads after a secret that they contain has been identified."""

from typing import Final

from shadowcap._codec import placeholders
from shadowcap._codec.msgpack_io import pack_tree
from shadowcap._redaction.prefilter import SecretPrefilter
from shadowcap._redaction.rewriting import rewrite_payload
from shadowcap._redaction.secret_registry import RECEIVED, SENT, KnownSecret, SecretRegistry

# The start of a payload with a compressed body, which the prefilter cannot search.
ENCODED_BODY_PREFIX: Final = pack_tree({"encoded": None})[:-1]


class RetroactiveRedactor:
    """Redacts late secrets in two passes over all payloads, in journal order.

    First call `inspect_payload` on each. If any call returned True, apply `redact_payload` to each.
    """

    def __init__(self, registry: SecretRegistry, prefilter: SecretPrefilter) -> None:
        self._registry = registry
        self._prefilter = prefilter
        self._seen: set[KnownSecret] = set()
        self._has_reassigned_origin = False

    def may_need_redaction(self, payloads: bytes) -> bool:
        """Return whether any of the concatenated `payloads`, with their record headers, may need a change."""
        return ENCODED_BODY_PREFIX in payloads or self._prefilter.has_needle(payloads)

    def inspect_payload(self, data: bytes, is_received: bool) -> bool:
        """Return whether `data` must change, and update the origin of each secret that first occurs in it."""
        if not self._prefilter.has_needle(data):
            if placeholders.UINT64_TYPE_BYTE not in data and not self._has_reassigned_origin:
                self._seen.update(
                    filter(
                        None,
                        map(self._registry.get_by_placeholder, placeholders.find_text_placeholders(data)),
                    )
                )
                return False
            if not placeholders.has_placeholder(data):
                return False

        def replace_secret(secret: KnownSecret) -> bytes:
            self._assign_origin(secret, is_received)
            return self._registry.get_placeholder(secret)

        def rewrite_text(text: bytes) -> bytes:
            self._seen.update(
                filter(
                    None,
                    map(self._registry.get_by_placeholder, placeholders.PLACEHOLDER_PATTERN().findall(text)),
                )
            )
            return self._renumber_placeholders(self._registry.replace_secrets(text, replace_secret))

        return rewrite_payload(data, rewrite_text) is not data

    def redact_payload(self, data: bytes) -> bytes:
        if not self._prefilter.has_needle(data) and not (
            self._has_reassigned_origin and placeholders.has_placeholder(data)
        ):
            return data
        return rewrite_payload(
            data,
            lambda text: self._renumber_placeholders(
                self._registry.replace_secrets(text, self._registry.get_placeholder)
            ),
        )

    def _assign_origin(self, secret: KnownSecret, is_received: bool) -> None:
        """A secret's first occurrence, not the first one under a name, decides whether it must match."""
        origin = RECEIVED if is_received else SENT
        if secret not in self._seen and secret.origin in (SENT, RECEIVED) and secret.origin != origin:
            secret.origin = origin
            self._has_reassigned_origin = True
        self._seen.add(secret)

    def _renumber_placeholders(self, text: bytes) -> bytes:
        return (
            placeholders.PLACEHOLDER_PATTERN().sub(
                lambda match: self._get_current_placeholder(match[0]), text
            )
            if self._has_reassigned_origin
            else text
        )

    def _get_current_placeholder(self, placeholder: bytes) -> bytes:
        secret = self._registry.get_by_placeholder(placeholder)
        return placeholder if secret is None else self._registry.get_placeholder(secret)
