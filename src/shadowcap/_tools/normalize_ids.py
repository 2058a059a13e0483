"""Renumbers handles, streams, endpoints and secrets from 1, so that two recordings can be compared.

Recorded ids depend on timing and on earlier runs. `IdNumbering` replaces them with numbers in order of first
appearance. diff applies it to the values of a run, through `RunNumbering`. The stable dump must sort its
output before the order of appearance is known, so it writes id tokens, which `BlockRenderer` numbers last.
"""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import count, groupby, product
from typing import Any, Final

from shadowcap._codec import placeholders, tags
from shadowcap._codec.msgpack_io import TaggedNode, unpack_tree
from shadowcap._journal.format.events import ARGUMENTS, RESULT, TARGET, PayloadIndex
from shadowcap._redaction.rewriting import rewrite_payload
from shadowcap._runtime.operation import SERVER_FIELD, EndpointId, split_endpoint
from shadowcap._tools.call_view import CallView

_PACKED_SERVICE_KEY: Final = b"\xa7service"  # a key in the target of every gRPC call
_may_contain_handle: Final = re.compile(b"handle|\xa4call").search

# Formatted values never contain control characters, so recorded text cannot forge an id token.
_ID_TOKEN: Final = re.compile("\0([^\1]*)\1([^\0]*)\0")
_TOKEN_IDENTITY: Final = re.compile("\1[^\0]*\0")

_IdToken = tuple[str, str]  # (kind, identity)


class IdNumbering(dict[Hashable, int]):
    """Maps the recorded ids of one kind to 1, 2, 3 and so on. Indexing an unseen id assigns its number."""

    def __missing__(self, recorded_id: Hashable) -> int:
        number = self[recorded_id] = len(self) + 1
        return number


def unpack_with_handles(call: CallView, payload: bytes) -> Any:
    """Unpack a `payload` of `call`. A gRPC stream number is an id too, so it becomes a handle reference."""
    match value := unpack_tree(payload):
        case {"call": int(number)} if _PACKED_SERVICE_KEY in call.read_payload(TARGET):
            return value | {"call": TaggedNode(tags.REFERENCE, ["handle", [-number, "stream"]])}
    return value


def find_reference_ids(call: CallView, field: PayloadIndex, kind: str) -> list[int]:
    """Return the recorded ids of the "handle" or "stream" references in `field` of `call`."""
    payload = call.read_payload(field)
    if kind.encode() not in payload:
        return []
    return [fields[0] for fields in _iter_reference_fields(unpack_tree(payload), kind)]


def _iter_reference_fields(value: object, kind: str) -> Iterator[list[Any]]:
    """Yield the mutable field list of each `kind` reference in the tree `value`. Item 0 is the id."""
    match value:
        case TaggedNode(tag=tags.REFERENCE, parts=[reference_kind, [int(), *_] as fields]) if (
            reference_kind == kind
        ):
            yield fields
        case TaggedNode(parts=items) | list(items):
            for item in items:
                yield from _iter_reference_fields(item, kind)
        case dict():
            yield from _iter_reference_fields(list(value.values()), kind)


class RunNumbering:
    """Numbers the ids in the values of one run, in the order of `calls`."""

    def __init__(self, calls: Iterable[CallView]) -> None:
        self._handles = IdNumbering()
        self._secrets = IdNumbering()
        self._endpoints: dict[str, IdNumbering] = defaultdict(IdNumbering)  # by resource
        self._call_counts: dict[Hashable, Counter[object]] = defaultdict(Counter)  # by endpoint
        for call in calls:
            if endpoint := split_endpoint(self.normalize_field(call, TARGET))[0]:
                self._get_endpoint_number(call, endpoint)
                self._call_counts[endpoint][call.name, hash(call.read_payload(ARGUMENTS))] += 1
            has_body = call.response is not None and bool(call.response.body.chunks)
            for field in (ARGUMENTS, RESULT):
                payload = call.read_payload(field)
                if has_body or _may_contain_handle(payload) or placeholders.has_placeholder(payload):
                    self.normalize_field(call, field)

    def align_endpoints(self, reference: "RunNumbering") -> None:
        """Give each endpoint the number of the same one in `reference`, or else of the most similar one."""

        def get_similarity(pair: tuple[Hashable, Hashable]) -> tuple[bool, int]:
            return pair[0] == pair[1], (self._call_counts[pair[0]] & reference._call_counts[pair[1]]).total()

        for resource, numbers in self._endpoints.items():
            unpaired, aligned = dict(reference._endpoints[resource]), {}
            new_numbers = count(len(unpaired) + 1)
            for endpoint, other in sorted(product(numbers, unpaired), key=get_similarity, reverse=True):
                if endpoint not in aligned and other in unpaired:
                    aligned[endpoint] = unpaired.pop(other)
            numbers.update({endpoint: aligned.get(endpoint) or next(new_numbers) for endpoint in numbers})

    def get_target_fields(self, call: CallView) -> dict[str, object]:
        """Return the target of `call` as "self", and its endpoint number as "server" unless that is 1."""
        if not call.event[TARGET]:
            return {}
        endpoint, target = split_endpoint(self.normalize_field(call, TARGET))
        fields: dict[str, object] = {} if target is None else {"self": target}
        if endpoint is not None and (number := self._get_endpoint_number(call, endpoint)) > 1:
            fields[SERVER_FIELD] = number
        return fields

    def normalize_field(self, call: CallView, field: PayloadIndex) -> Any:
        """Return `field` of `call` as a tree, including any HTTP body, with its ids renumbered."""
        payload = call.read_payload_with_body(field)
        if placeholders.has_placeholder(payload):
            payload = rewrite_payload(payload, self._renumber_placeholders)
        value = unpack_with_handles(call, payload)
        if _may_contain_handle(payload):
            for fields in _iter_reference_fields(value, "handle"):
                fields[0] = self._handles[fields[0]]
        return value

    def _get_endpoint_number(self, call: CallView, endpoint: EndpointId) -> int:
        return self._endpoints[call.operation_info.resource][endpoint]

    def _renumber_placeholders(self, text: bytes) -> bytes:
        text = placeholders.WILDCARD_PATTERN().sub(b"<secret>", text)
        return placeholders.MUST_MATCH_PATTERN().sub(
            lambda match: b"<secret %d>" % self._secrets[match[0]], text
        )


def format_id_token(kind: str, identity: object) -> str:
    """Return a token that `BlockRenderer` replaces with "<kind N>"."""
    return f"\0{kind}\1{identity}\0"


def strip_identities(text: str) -> str:
    """Return `text` without the identities in its id tokens, for use as a sort key."""
    return _TOKEN_IDENTITY.sub("", text)


@dataclasses.dataclass(eq=False)
class TextBlock:
    """Lines that may contain id tokens, and the blocks that are indented below them."""

    lines: list[str]
    children: list["TextBlock"] = dataclasses.field(default_factory=list)
    is_ordered: bool = True  # False if a race determined the order of `children`

    def get_text(self) -> str:
        parts = [child.get_text() for child in self.children]
        return "\n".join([*self.lines, *(parts if self.is_ordered else sorted(parts, key=strip_identities))])


class BlockRenderer:
    """Sorts the unordered blocks below `root`, and numbers the id tokens of each kind in output order."""

    def __init__(self, root: TextBlock) -> None:
        self._root = root
        self._numbers: dict[str, IdNumbering] = defaultdict(IdNumbering)  # by kind
        usages: dict[_IdToken, list[str]] = defaultdict(list)
        for text in _iter_block_texts(root):
            usage = strip_identities(text)
            for token in set(_ID_TOKEN.findall(text)):
                usages[token].append(usage)
        # Blocks with equal text are ordered by where else their tokens appear.
        ranked = sorted(usages, key=lambda token: sorted(usages[token]))
        equal_groups = groupby(ranked, key=lambda token: sorted(usages[token]))
        self._ranks = {token: rank for rank, (_, group) in enumerate(equal_groups) for token in group}

    def render_lines(self) -> Iterator[str]:
        return self._render_block(self._root, "")

    def _render_block(self, block: TextBlock, indent: str) -> Iterator[str]:
        for line in block.lines:
            yield indent + _ID_TOKEN.sub(self._replace_token, line)
        for child in block.children if block.is_ordered else self._sort_blocks(block.children):
            yield from self._render_block(child, indent + "  " * bool(block.lines))

    def _sort_blocks(self, blocks: list[TextBlock]) -> Iterator[TextBlock]:
        texts = {block: block.get_text() for block in blocks}
        keys = {block: strip_identities(text) for block, text in texts.items()}
        for _, equal_blocks in groupby(sorted(blocks, key=keys.__getitem__), keys.__getitem__):
            yield from sorted(
                equal_blocks,
                key=lambda block: list(map(self._get_token_sort_key, _ID_TOKEN.findall(texts[block]))),
            )

    def _get_token_sort_key(self, token: _IdToken) -> tuple[float, int]:
        kind, identity = token
        return self._numbers[kind].get(identity, float("inf")), self._ranks[token]

    def _replace_token(self, match: re.Match[str]) -> str:
        kind, identity = match.groups()
        return f"<{kind} {self._numbers[kind][identity]}>"


def _iter_block_texts(block: TextBlock) -> Iterator[str]:
    yield "\n".join(block.lines)
    for child in block.children:
        yield from _iter_block_texts(child)
