"""Finds likely secrets in a journal. A finding has the location and kind of a secret, never its value."""

import re
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from shadowcap._codec.msgpack_io import TaggedNode, pack_tree, to_bytes, unpack_tree
from shadowcap._errors import JournalError
from shadowcap._journal.format.events import (
    ARGUMENTS,
    BODY,
    EVENT_CONTEXT,
    KIND,
    OPERATION_INFO,
    RESULT,
    TARGET,
    Event,
    PayloadIndex,
)
from shadowcap._journal.reader import Journal
from shadowcap._redaction.containers import iter_containers
from shadowcap._redaction.redactor import Redactor
from shadowcap._redaction.rewriting import rewrite_payload
from shadowcap._tools.call_view import parse_chunk_header, read_chunk_content

_MAX_DECOMPRESSED_BYTES: Final = 256 << 20

# Credentials with a recognizable format. Each regex starts with a literal, which keeps the search fast.
_CREDENTIAL_REGEXES: Final = {
    "a private key": rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-{5}(?=(?s:.){0,200}?[A-Za-z0-9+/]{40})",
    "an AWS access key": rb"A[KS]IA[A-Z2-7]{16}\b",
    "a GitHub token": rb"g(?:h[opsur]_[A-Za-z0-9]{36}|ithub_pat_\w{60})",
    "a GitLab token": rb"glpat-[\w-]{20}",
    "a Google API key": rb"AIza[\w-]{35}(?![\w-])",
    "a Google OAuth token": rb"ya29\.[\w-]{30}",
    "a Hugging Face token": rb"hf_[A-Za-z0-9]{34}\b",
    "an OpenAI or Anthropic key": rb"sk-(?:(?:ant|proj|svcacct|admin)-[\w-]{40}|[A-Za-z0-9]{40})",
    "a Stripe key": rb"[rs]k_live_[A-Za-z0-9]{20}",
    "a Slack token": rb"xox[abeprs]-[0-9]{8,}-[\w-]{16}",
    "a Slack webhook": rb"hooks\.slack\.com/services/T\w+/B\w+/\w{20}",
    "a SendGrid key": rb"SG\.[\w-]{22}\.[\w-]{43}",
    "an npm token": rb"npm_[A-Za-z0-9]{36}\b",
    "a PyPI token": rb"pypi-AgE[\w-]{50}",
    "a signed JWT": rb"eyJ[\w-]{10,500}+\.eyJ[\w-]{10,20000}+\.[\w-]{20}",
}
_CREDENTIAL_PATTERNS: Final = {name: re.compile(regex) for name, regex in _CREDENTIAL_REGEXES.items()}
_INSIDE_WORD: Final = re.compile(rb"(?<!\\[nrt])(?<!%[0-9A-F]{2})(?<=[A-Za-z0-9])")
_EXAMPLE_CREDENTIAL: Final = re.compile(rb"EXAMPLE|([A-Za-z0-9])\1{9}")


def find_credentials(text: bytes) -> Iterator[str]:
    """Yield the name of each credential format that occurs in `text`, ignoring obvious examples."""
    for name, pattern in _CREDENTIAL_PATTERNS.items():
        for match in pattern.finditer(text):
            is_inside_word = match[0][:1].isalnum() and _INSIDE_WORD.match(text, match.start())
            if not is_inside_word and not _EXAMPLE_CREDENTIAL.search(match[0]):
                yield name
                break


_MAX_CONTAINER_DEPTH: Final = 4
_FILTER_MARKER: Final = re.compile(
    rb"(?i)(?:[\[<]|%5B|\*+)?(?:filtered|redacted|scrubbed)(?:[\]>]|%5D|\*+)?|\*{3,}"
)
_WILDCARD_PLACEHOLDER: Final = b"shadowcap-any-000000000"
_PLAIN_KEY: Final = re.compile(r"[A-Za-z_][A-Za-z_-]{0,29}[0-9]{0,2}")
_NAMED_SECRET_DESCRIPTION: Final = "a value that is named as a secret"

_SecretMatch = tuple[str, str]  # (field path, description)


class ValueScanner:
    """Reports each value that the redactor would replace, or that has a known credential format."""

    def __init__(self, secret_names: tuple[str, ...]) -> None:
        self._redactor = Redactor(secret_names)

    def scan_payload(self, packed: bytes, path: str, depth: int = 0) -> Iterator[_SecretMatch]:
        value = redacted = unpack_tree(packed)
        if (
            self._redactor.redact_sent(unmasked := rewrite_payload(packed, _replace_filter_markers))
            != unmasked
        ):
            value, redacted = unpack_tree(unmasked), unpack_tree(self._redactor.redact_sent(unmasked))
        return self._scan_value(value, redacted, path, depth)

    def _scan_value(self, value: Any, redacted: Any, path: str, depth: int) -> Iterator[_SecretMatch]:
        value_type = type(value)
        if value_type in (str, bytes):
            yield from self._scan_text(to_bytes(value), value != redacted, path, depth)
        elif value_type is not type(redacted) or _count_children(value) != _count_children(redacted):
            yield path, _NAMED_SECRET_DESCRIPTION
        elif value_type is dict:
            for (key, item), (redacted_key, redacted_item) in zip(
                value.items(), redacted.items(), strict=True
            ):
                key_matches = list(self._scan_value(key, redacted_key, f"{path}.*", depth))
                is_plain = not key_matches and type(key) is str and _PLAIN_KEY.fullmatch(key)
                yield from key_matches
                yield from self._scan_value(item, redacted_item, f"{path}.{key if is_plain else '*'}", depth)
        elif value_type is list:
            for index, pair in enumerate(zip(value, redacted, strict=True)):
                yield from self._scan_value(*pair, f"{path}[{index}]", depth)
        elif value_type is TaggedNode:
            for part, redacted_part in zip(value.parts, redacted.parts, strict=True):
                yield from self._scan_value(part, redacted_part, path, depth)
        elif repr(value) != repr(redacted):
            yield path, _NAMED_SECRET_DESCRIPTION

    def _scan_text(self, text: bytes, has_secret_name: bool, path: str, depth: int) -> Iterator[_SecretMatch]:
        for description in list(find_credentials(text)) or [_NAMED_SECRET_DESCRIPTION] * has_secret_name:
            yield path, description
        if depth < _MAX_CONTAINER_DEPTH:
            for encoding, content in iter_containers(text, _MAX_DECOMPRESSED_BYTES):
                for match_path, description in self.scan_payload(pack_tree(content), path, depth + 1):
                    yield match_path, f"{description}, in {encoding}"


def _replace_filter_markers(text: bytes) -> bytes:
    """Replace other tools' markers, such as "[FILTERED]", with a placeholder, so they are not reported."""
    return _FILTER_MARKER.sub(_WILDCARD_PLACEHOLDER, text) if _FILTER_MARKER.search(text) else text


def _count_children(value: Any) -> int:
    return len(value) if type(value) in (dict, list) else len(value.parts) if type(value) is TaggedNode else 0


_PAYLOAD_FIELDS: Final[dict[str, PayloadIndex]] = {
    "receiver": TARGET,
    "arguments": ARGUMENTS,
    "result": RESULT,
}
_BODY_OVERLAP_BYTES: Final = 32 << 10  # longer than any secret
_MAX_BUFFERED_BODY_BYTES: Final = 64 << 20


class SecretFinding(NamedTuple):
    """The location and kind of one likely secret."""

    path: str
    event_index: int  # 0 for the header
    field: str
    description: str


class JournalScanner:
    """Scans the header, events and bodies of one session."""

    def __init__(self, journal: Journal, secret_names: tuple[str, ...] = ()) -> None:
        self.scan_errors: list[str] = []
        """The reasons why parts of the journal could not be scanned."""
        self._journal = journal
        self._value_scanner = ValueScanner(secret_names)
        self._path = journal.path  # the file being scanned
        self._scanned_headers: set[bytes] = set()
        self._bodies: dict[int, tuple[int, bytearray]] = {}  # body number -> (first event index, content)

    def find_secrets(self) -> list[SecretFinding]:
        """Return the distinct findings, and fill `scan_errors`."""
        findings = []
        for file in self._journal.reader.iter_files():
            self._path = file.snapshot.path
            reasons = [lost_range.reason for lost_range in file.recorded_lost_ranges]
            findings += self._collect_findings(
                0, self._value_scanner.scan_payload(pack_tree([file.header, reasons]), "header")
            )
            for event_index, event in file.enumerate_events(None):
                findings += self._collect_findings(event_index, self._scan_event(event, event_index))
            self.scan_errors += file.scan.errors
        for event_index, content in self._bodies.values():
            findings += self._collect_findings(
                event_index, self._value_scanner.scan_payload(pack_tree(bytes(content)), "body")
            )
        return list(dict.fromkeys(findings))

    def _collect_findings(self, event_index: int, matches: Iterator[_SecretMatch]) -> list[SecretFinding]:
        findings = []
        try:
            for field, description in matches:
                findings.append(SecretFinding(self._path, event_index, field, description))
        except JournalError as error:
            self.scan_errors.append(f"event {event_index}: {error}")
        return findings

    def _scan_event(self, event: Event, event_index: int) -> Iterator[_SecretMatch]:
        for name, packed in (("site", event[OPERATION_INFO]), ("origin", event[EVENT_CONTEXT])):
            if packed not in self._scanned_headers:
                self._scanned_headers.add(packed)
                yield from self._value_scanner.scan_payload(packed, name)
        if event[KIND] == BODY:
            yield from self._scan_chunk(event, event_index)
            return
        for name, field in _PAYLOAD_FIELDS.items():
            if event[field]:
                yield from self._value_scanner.scan_payload(self._journal.read_payload(event[field]), name)

    def _scan_chunk(self, chunk: Event, event_index: int) -> Iterator[_SecretMatch]:
        """Buffer `chunk` and scan the body when it ends, since a secret may span chunks."""
        number, _, end = parse_chunk_header(self._journal.read_payload(chunk[ARGUMENTS]))
        content = read_chunk_content(self._journal, chunk)
        if type(content) is not bytes:
            yield from self._value_scanner.scan_payload(pack_tree(content), "body")
            return
        _, buffer = self._bodies.setdefault(number, (event_index, bytearray()))
        buffer += content
        if end or len(buffer) > _MAX_BUFFERED_BODY_BYTES:
            body = bytes(buffer)
            del buffer[:-_BODY_OVERLAP_BYTES]
            if end:
                del self._bodies[number]
            yield from self._value_scanner.scan_payload(pack_tree(body), "body")
