"""Traverses a payload's tree and redacts its secrets, with a fast path over the prefilter's hits."""

from collections.abc import Callable, Iterable, Iterator
from typing import Final

from shadowcap._codec import placeholders, tags
from shadowcap._codec.field_paths import FieldPaths, get_key_name
from shadowcap._codec.msgpack_io import TaggedNode, Tree, pack_tree, to_bytes, unpack_tree
from shadowcap._codec.secret_names import (
    GRANT_TYPE,
    LOGPROB,
    NETLOC,
    SecretNames,
    get_value_key,
    is_metadata_name,
    normalize_name,
)
from shadowcap._redaction.prefilter import SecretPrefilter
from shadowcap._redaction.rewriting import rewrite_text
from shadowcap._redaction.secret_registry import MAX_SECRETS, RECEIVED, SecretRegistry
from shadowcap._redaction.structured_values import redact_entire_value, redact_named_value, redact_netloc
from shadowcap._redaction.text import redact_text

SecretFinder = Callable[[str], Iterable[str]]

DECLARED: Final = ""  # the `parent_secret_key` of a value that a declared field path selects

_NEVER_SECRET_TAGS: Final = (
    tags.REFERENCE,
    tags.OPAQUE,
    tags.STUB,
    tags.CLASS,
    tags.ELLIPSIS,
    tags.NOT_IMPLEMENTED,
)
# Inside a credential these give its expiry or type, which the application needs.
_SECRET_IF_DECLARED_TAGS: Final = (
    tags.DATETIME,
    tags.DATE,
    tags.TIME,
    tags.TIMEDELTA,
    tags.TIMESTAMP,
    tags.ENUM,
)
_LOGPROB_KEYS: Final = {"token", LOGPROB}
_MAX_UNFILTERED_ITEMS: Final = 8
# In a two-column SQL row, a lower-case word such as "auth" is a secret name only with these suffixes.
_TABLE_KEYS: Final = frozenset({"rows", "sql"})
_TABLE_SECRET_SUFFIXES: Final = ("password", "passwd", "passphrase", "secret", "token", "key")


class RedactingVisitor:
    """Redacts one payload. `parent_secret_key` is the nearest enclosing secret name, or None."""

    __slots__ = ("_hook", "_in_table", "_names", "_origin", "_prefilter", "_registry", "has_redacted_text")

    def __init__(
        self,
        registry: SecretRegistry,
        prefilter: SecretPrefilter,
        names: SecretNames,
        hook: SecretFinder | None,
        origin: str,
    ) -> None:
        self._registry = registry
        self._prefilter = prefilter
        self._names = names
        self._hook = hook
        self._origin = origin
        self._in_table = False
        self.has_redacted_text = False

    def replace_secret(self, text: bytes, variant: bytes) -> bytes:
        if (
            self._origin != RECEIVED
            and self._registry.get_by_variant(text) is None
            and self._contains_received_secret(variant)
        ):
            # On replay this value is built around a placeholder, so it must be recorded in that form.
            return redact_entire_value(
                self._registry.replace_secrets(variant, self._registry.get_placeholder), self
            )
        return self._registry.get_placeholder(self._registry.register_secret(text, self._origin, variant))

    def must_match(self, text: bytes) -> bool:
        secret = self._registry.get_by_variant(text)
        is_received = self._origin == RECEIVED or (secret is not None and secret.origin == RECEIVED)
        return is_received or bool(placeholders.MUST_MATCH_PATTERN().search(text))

    def register_secret(self, text: bytes) -> None:
        if text and not placeholders.PLACEHOLDER_PATTERN().search(text):
            self._registry.register_secret(text, self._origin)

    def visit_value(self, value: Tree, parent_secret_key: str | None, paths: FieldPaths | None) -> Tree:
        if paths is not None and paths.is_match:
            parent_secret_key, paths = parent_secret_key or DECLARED, None
        if type(value) is str or type(value) is bytes:
            if parent_secret_key is None and not self._prefilter.may_contain_secret_text(value):
                return value
            return rewrite_text(
                value,
                self.visit_text
                if parent_secret_key is None
                else lambda raw: redact_named_value(raw, parent_secret_key, self),
            )
        if type(value) is dict:
            return self._visit_map(value, parent_secret_key, paths)
        if type(value) is list:
            return self._visit_items(value, parent_secret_key, paths)
        if type(value) is TaggedNode:
            return self._visit_node(value, parent_secret_key, paths)
        if parent_secret_key is not None and (type(value) is int or type(value) is float):
            return self._redact_number(repr(value))
        return value

    def visit_text(self, text: bytes) -> bytes:
        if self._hook is not None:
            text = self._replace_hook_secrets(self._hook(text.decode("utf-8", "replace")), text)
        text = self._registry.replace_secrets(text, self._registry.get_placeholder, skip_names=True)
        redacted = redact_text(text, self._prefilter, self._names, self)
        self.has_redacted_text |= redacted is not text
        return redacted

    def _replace_hook_secrets(self, secrets: Iterable[str], text: bytes) -> bytes:
        for secret in sorted(map(to_bytes, secrets), key=len, reverse=True):
            chunks = placeholders.PLACEHOLDER_PATTERN().split(text)
            if secret and any(secret in chunk for chunk in chunks[::2]):
                redacted = self.replace_secret(secret, secret)
                chunks[::2] = [chunk.replace(secret, redacted) for chunk in chunks[::2]]
                text = b"".join(chunks)
        return text

    def _contains_received_secret(self, text: bytes) -> bool:
        return any(secret.origin == RECEIVED for secret in self._registry.find_secrets(text))

    def _visit_map(
        self, value: dict[Tree, Tree], parent_secret_key: str | None, paths: FieldPaths | None
    ) -> dict[Tree, Tree]:
        if isinstance(netloc := value.get(NETLOC), (str, bytes)):
            value = value | {NETLOC: rewrite_text(netloc, lambda raw: redact_netloc(raw, self))}
        if parent_secret_key is None:
            value = value | {
                key: self.visit_value(value[key], name, None) for key, name in self._iter_labelled_keys(value)
            }
        if LOGPROB in value and parent_secret_key is None and paths is None:
            return value | self._visit_map(
                {key: value[key] for key in value if key not in _LOGPROB_KEYS}, None, None
            )
        was_in_table, self._in_table = self._in_table, not _TABLE_KEYS.isdisjoint(value)
        visited = {
            self.visit_value(key, None, None): self.visit_value(
                item, self.get_secret_key(key, parent_secret_key), paths and paths.descend_into(key)
            )
            for key, item in value.items()
        }
        self._in_table = was_in_table
        return visited

    def _iter_labelled_keys(self, entries: dict[Tree, Tree]) -> Iterator[tuple[str, str]]:
        """Yield each key whose value a sibling entry marks as secret, with the secret name that applies."""
        if GRANT_TYPE in entries and "code" in entries:
            yield "code", "code"
        keys = {
            normalize_name(key): key for key in entries if type(key) is str and key[-5:].lower() == "value"
        }
        for label, label_value in entries.items() if keys else ():
            if (
                type(label) is str
                and (name := get_key_name(label_value))
                and self._names.is_secret_label(label, name)
            ):
                key = keys.get(get_value_key(label), keys.get("value"))
                # A number in a record with more entries is a metric, not a secret.
                if key is not None and (len(entries) == 2 or type(entries[key]) not in (int, float)):
                    yield key, name

    def get_secret_key(self, key: Tree, parent_secret_key: str | None) -> str | None:
        """Return the secret name for the value of `key`, in a map whose own is `parent_secret_key`."""
        name = get_key_name(key)
        if parent_secret_key == DECLARED or name is None:
            return parent_secret_key
        if name in self._names:
            return name
        return None if parent_secret_key is None or is_metadata_name(name) else parent_secret_key

    def _visit_items(
        self, items: list[Tree], parent_secret_key: str | None, paths: FieldPaths | None
    ) -> list[Tree]:
        if parent_secret_key is None and paths is None and len(items) > _MAX_UNFILTERED_ITEMS:
            # The prefilter rejects most rows of a large result far faster than a visit would.
            may_contain_secret = self._prefilter.may_contain_secret
            return [
                self._visit_items([item], None, None)[0] if may_contain_secret(pack_tree(item)) else item
                for item in items
            ]
        return [
            self.visit_value(item, parent_secret_key, paths and paths.descend_into(index))
            for index, item in enumerate(
                items if parent_secret_key is not None else map(self._redact_pair, items)
            )
        ]

    def _redact_pair(self, item: Tree) -> Tree:
        """Redact the value of a (name, value) pair, as in a list of headers."""
        if type(item) is TaggedNode and item.tag is tags.TUPLE:
            return TaggedNode(item.tag, self._redact_pair_items(item.parts))
        return self._redact_pair_items(item) if type(item) is list else item

    def _redact_pair_items(self, pair: list[Tree]) -> list[Tree]:
        name = get_key_name(pair[0]) if len(pair) == 2 else None
        if name is None or " " in name or name not in self._names:
            return pair
        if self._in_table and name.isalpha() and name.islower() and not name.endswith(_TABLE_SECRET_SUFFIXES):
            return pair
        return [pair[0], self.visit_value(pair[1], name, None)]

    def _visit_node(self, node: TaggedNode, parent_secret_key: str | None, paths: FieldPaths | None) -> Tree:
        tag = node.tag
        if tag in _NEVER_SECRET_TAGS:
            return node
        if tag is tags.BIG_INT and self._registry.get_by_variant(
            to_bytes(str(node.parts[0]).removeprefix("0x"))
        ):
            return self._redact_atom(node)
        if tag in _SECRET_IF_DECLARED_TAGS and parent_secret_key != DECLARED:
            parent_secret_key = None
        elif parent_secret_key is not None and (tag.shape == tags.ATOM or tag is tags.ENUM):
            return self._redact_atom(node)
        if tag.shape == tags.SEQUENCE:
            return node.with_contents(self._visit_items(node.parts, parent_secret_key, paths))
        if tag.shape == tags.UNORDERED:
            items = node.parts if parent_secret_key is not None else map(self._redact_pair, node.parts)
            return node.with_contents(
                [
                    self.visit_value(item, parent_secret_key, paths and paths.descend_into(None))
                    for item in items
                ]
            )
        return node.with_contents(
            [self.visit_value(part, parent_secret_key, paths) for part in node.contents]
        )

    def _redact_atom(self, node: TaggedNode) -> Tree:
        if node.tag is tags.BIG_INT and len(digits := str(node.parts[0])) < 1000:
            return self._redact_number(str(int(digits, 16)))
        if node.tag is tags.DECIMAL:
            number = self._redact_number(str(node.parts[0]))
            return TaggedNode(tags.DECIMAL, [str(number)]) if type(number) is int else number
        return redact_entire_value(pack_tree(node), self).decode()

    def _redact_number(self, digits: str) -> int | str:
        redacted = redact_entire_value(digits.encode(), self)
        return int(redacted) if redacted.isdigit() and int(redacted) < 2**64 else redacted.decode()


_MAX_CACHED_ENTRY_BYTES: Final = 4096
_SINGLE_ENTRY_MAP_HEADER: Final = b"\x81"


class HitRedactor:
    """Redacts only the values that the prefilter reports. Credentials recur, so the results are cached."""

    def __init__(self, registry: SecretRegistry, prefilter: SecretPrefilter) -> None:
        self._get_by_placeholder = registry.get_by_placeholder
        self._prefilter = prefilter
        # By packed map entry: its redacted value, and the placeholders in that value.
        self._entry_cache: dict[bytes, tuple[bytes, list[bytes]]] = {}

    def redact_hits(self, data: bytes, visitor: RedactingVisitor) -> bytes | None:
        """Return the same bytes as a visit of the entire payload, or None if that visit is necessary."""
        bounds = self._prefilter.find_hits(data)
        if bounds is None:
            return None
        chunks: list[bytes] = []
        position = 0
        while bounds:
            key_start, start, end, *bounds = bounds
            if key_start == start:
                redacted = pack_tree(visitor.visit_value(unpack_tree(data[start:end]), None, None))
            elif (cached := self._entry_cache.get(data[key_start:end])) and all(
                map(self._get_by_placeholder, cached[1])
            ):
                redacted = cached[0]  # None of its secrets has been evicted.
            else:
                redacted = self._redact_entry(data[key_start:end], visitor)
            chunks += data[position:start], redacted
            position = end
        chunks.append(data[position:])
        return b"".join(chunks)

    def _redact_entry(self, entry: bytes, visitor: RedactingVisitor) -> bytes:
        ((key, value),) = unpack_tree(_SINGLE_ENTRY_MAP_HEADER + entry).items()
        parent_secret_key = visitor.get_secret_key(key, None)
        redacted = pack_tree(visitor.visit_value(value, parent_secret_key, None))
        if parent_secret_key is not None and len(entry) < _MAX_CACHED_ENTRY_BYTES:
            if len(self._entry_cache) >= MAX_SECRETS:
                self._entry_cache = {}
            self._entry_cache[entry] = redacted, placeholders.PLACEHOLDER_PATTERN().findall(redacted)
        return redacted
