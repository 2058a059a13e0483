"""Writes a journal from edited events: relinks bodies, recounts events and redacts new secrets."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from shadowcap._codec import placeholders
from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import pack_tree, to_bytes, unpack_tree
from shadowcap._journal.format import frames
from shadowcap._journal.format.events import (
    ARGUMENTS,
    ARGUMENTS_REDACTED,
    BODY,
    CALL,
    FLAGS,
    KIND,
    PAYLOAD_FIELDS,
    RESULT,
    RESULT_REDACTED,
    RUN,
    RUN_END,
    Event,
    PayloadIndex,
)
from shadowcap._journal.format.frames import JournalHeader
from shadowcap._journal.read.completeness import count_losses, describe_losses
from shadowcap._journal.read.integrity_scan import LostRange
from shadowcap._journal.write.journal_builder import write_journal
from shadowcap._journal.write.retroactive_redaction import is_received_field
from shadowcap._redaction.redactor import Redactor
from shadowcap._redaction.rewriting import rewrite_payload
from shadowcap._tools.call_view import decompress_chunk, get_body_number, parse_chunk_header
from shadowcap._tools.completeness import is_disallowed_io


class EndRecord(NamedTuple):
    """The "end" line of a dump: what was missing from the recording before it was edited."""

    problems: list[str]
    incomplete_runs: list[int]
    unrecorded_io_count: int


class EditedJournal(NamedTuple):
    """The parsed contents of a JSON Lines dump."""

    header: JournalHeader
    events: list[Event]  # payloads are inline, never references
    end_record: EndRecord


def pack_journal(edited: EditedJournal, path: str, secret_names: tuple[str, ...] = ()) -> None:
    """Write `edited` to `path`. The journal is marked as edited, and stays incomplete if it was."""
    events = relink_bodies(edited.events)
    _update_event_counts(events)
    redact_events(events, secret_names)
    write_journal(path, _mark_as_edited(edited.header), _build_lost_ranges(edited.end_record, events), events)


def _mark_as_edited(header: JournalHeader) -> JournalHeader:
    artifacts = header["artifacts"] | {"source": "edited"}
    if (source := header["artifacts"].get("source", "edited")) != "edited":
        artifacts["imported_from"] = source
    return {**header, "artifacts": artifacts}


def _update_event_counts(events: list[Event]) -> None:
    """Update the event count in each RUN_END event, so that a deleted event is not reported as lost."""
    counts: Counter[int] = Counter()
    for event in events:
        if event[KIND] == RUN_END:
            event[ARGUMENTS] = encode(counts[event[RUN]])[0]
        else:
            counts[event[RUN]] += 1


def _build_lost_ranges(end_record: EndRecord, events: list[Event]) -> list[LostRange]:
    """Return a lost range for each problem in `end_record` that `events` no longer report."""
    reported_losses = describe_losses(count_losses(events))
    reasons = [problem[:500] for problem in end_record.problems if problem not in reported_losses]
    if sum(map(is_disallowed_io, events)) < end_record.unrecorded_io_count:
        reasons.append("an effect went round the ports, and its line was deleted")
    lost_ranges = [LostRange(reason, frames.ANY_RUN) for reason in reasons]
    for run in end_record.incomplete_runs:
        lost_ranges.append(LostRange(f"run {run} was incomplete before it was edited", (0, 0, run, run)))
    return lost_ranges


def relink_bodies(events: list[Event]) -> list[Event]:
    """Return `events` without the bodies of deleted calls. A copied call gets a new body number."""
    results = {id(event): unpack_tree(_get_payload(event, RESULT)) for event in events if event[KIND] == CALL}
    unused_numbers = count(max((get_body_number(head) or 0 for head in results.values()), default=0) + 1)
    body_numbers: dict[int, int] = {}  # original number -> the number assigned to its latest call
    retained = []
    for event in events:
        if (number := get_body_number(results.get(id(event)))) is not None:
            body_numbers[number] = next(unused_numbers) if number in body_numbers else number
            event[RESULT] = pack_tree(results[id(event)] | {"body": body_numbers[number]})
        if event[KIND] != BODY or _relink_chunk(event, body_numbers):
            retained.append(event)
    return retained


def _relink_chunk(chunk: Event, body_numbers: dict[int, int]) -> bool:
    """Update the body number of `chunk` in place. Return False if its call was deleted."""
    number, sizes, end = parse_chunk_header(_get_payload(chunk, ARGUMENTS))
    if number not in body_numbers:
        return False
    content, data = _convert_content_to_bytes(unpack_tree(_get_payload(chunk, RESULT)))
    if data is not None and len(data) != sum(size for size in sizes if type(size) is int):
        chunk[FLAGS] |= RESULT_REDACTED  # replay then adjusts Content-Length and checksums to the body
    chunk[ARGUMENTS], chunk[RESULT] = pack_tree([body_numbers[number], sizes, end]), pack_tree(content)
    return True


def _convert_content_to_bytes(content: Any) -> tuple[Any, bytes | None]:
    match content:
        case str() | bytes():
            return to_bytes(content), to_bytes(content)
        case {"decoded": [codings, str() | bytes() as data]}:
            return content | {"decoded": [codings, to_bytes(data)]}, to_bytes(data)
    return content, None


class _OffsetRedactor(Redactor):
    """Numbers new placeholders above `used_numbers`, so that two secrets never share a placeholder."""

    def __init__(self, names: tuple[str, ...], used_numbers: set[int]) -> None:
        super().__init__(names)
        first_number = max(used_numbers, default=0) + 1
        self.set_next_placeholder_number(first_number, include_wildcards=True)


def redact_events(events: list[Event], names: tuple[str, ...]) -> None:
    """Redact in place the secrets that an edit introduced. `names` are additional secret names."""
    redactor = _OffsetRedactor(names, _find_placeholder_numbers(events))
    for event, field, payload in _iter_payloads(events):
        redact = redactor.redact_received if is_received_field(event[KIND], field) else redactor.redact_sent
        _replace_payload(event, field, payload, redact(payload))
    retroactive_redactor = redactor.create_retroactive_redactor()
    needs_redaction = [
        retroactive_redactor.inspect_payload(data, is_received_field(event[KIND], field))
        for event, field, data in _iter_payloads(events)
    ]
    if any(needs_redaction):
        for event, field, payload in _iter_payloads(events):
            _replace_payload(event, field, payload, retroactive_redactor.redact_payload(payload))


def _get_payload(event: Event, field: PayloadIndex) -> bytes:
    payload = event[field]
    assert isinstance(payload, bytes)  # parsed events have no payload references
    return payload


def _iter_payloads(events: list[Event]) -> Iterator[tuple[Event, PayloadIndex, bytes]]:
    for event in events:
        for field in PAYLOAD_FIELDS:
            if payload := _get_payload(event, field):
                is_content = event[KIND] == BODY and field == RESULT
                yield event, field, _decompress_content(payload) if is_content else payload


def _decompress_content(content: bytes) -> bytes:
    match unpack_tree(content):
        case {"encoded": [list(codings), bytes(data)]}:
            return pack_tree(decompress_chunk(codings, data))
    return content


def _replace_payload(event: Event, field: PayloadIndex, original: bytes, redacted: bytes) -> None:
    if redacted != original:
        event[field] = redacted
        event[FLAGS] |= RESULT_REDACTED if field == RESULT else ARGUMENTS_REDACTED


def _find_placeholder_numbers(events: list[Event]) -> set[int]:
    used_numbers: set[int] = set()

    def collect_numbers(text: bytes) -> bytes:
        used_numbers.update(
            int(placeholder[-9:]) for placeholder in placeholders.PLACEHOLDER_PATTERN().findall(text)
        )
        return text

    for _, _, payload in _iter_payloads(events):
        if placeholders.has_placeholder(payload):
            rewrite_payload(payload, collect_numbers)
    return used_numbers
