"""Redacts a secret from the records that were written before it was identified."""

from collections.abc import Iterator
from typing import Final, Protocol

from shadowcap._errors import JournalError
from shadowcap._journal.format import events
from shadowcap._journal.format.events import ARGUMENTS, FLAGS, KIND, PAYLOAD_FIELDS, RESULT, Event
from shadowcap._journal.format.frames import CONTAINS_CHUNKS
from shadowcap._journal.read.file_reader import FileReader
from shadowcap._journal.read.storage import FileSnapshot
from shadowcap._journal.write.frame_writer import FrameWriter
from shadowcap._journal.write.journal_builder import write_events

_KINDS_WITH_RECEIVED_ARGUMENTS: Final = (events.INPUT_STREAM,)
_KINDS_WITH_SENT_RESULT: Final = (events.RUN_END, events.INPUT_STREAM)


class JournalRedactor(Protocol):
    """The interface of `RetroactiveRedactor`: inspect every payload in order, then redact each one."""

    def may_need_redaction(self, payloads: bytes, /) -> bool:
        """Return whether any payload that is entirely within `payloads` may contain a secret."""

    def inspect_payload(self, payload: bytes, is_received: bool, /) -> bool:
        """Return whether `payload` needs redaction."""

    def redact_payload(self, payload: bytes, /) -> bytes: ...


def needs_redaction(redactor: JournalRedactor, path: str) -> bool:
    """Return whether the journal at `path` contains a secret, inspecting every payload if necessary."""
    has_secret = False
    reader = FileReader(FileSnapshot(path))
    if not reader.scan.errors and passes_prefilter(redactor, reader):
        return False
    for event in _iter_all_events(reader):
        has_secret |= inspect_event(redactor, reader, event)
    return has_secret


def passes_prefilter(redactor: JournalRedactor, reader: FileReader) -> bool:
    """Return True if no frame can contain a secret, which is the usual case.

    A secret may span two chunks of a large payload, so a file with chunks never passes.
    """
    if any(batch.summary[0] & CONTAINS_CHUNKS for batch in reader.batches):
        return False
    return not any(
        packed is None or redactor.may_need_redaction(packed)
        for packed in map(reader.read_packed_records, reader.batches)
    )


def inspect_event(redactor: JournalRedactor, reader: FileReader, event: Event) -> bool:
    has_secret = False
    for index in PAYLOAD_FIELDS:
        if event[index] and redactor.inspect_payload(
            reader.read_payload(event[index]), is_received_field(event[KIND], index)
        ):
            has_secret = True
    return has_secret


def is_received_field(kind: int, index: int) -> bool:
    """Return whether field `index` of an event of `kind` contains data that the application received."""
    if index == RESULT:
        return kind not in _KINDS_WITH_SENT_RESULT
    return index == ARGUMENTS and kind in _KINDS_WITH_RECEIVED_ARGUMENTS


def write_redacted_copy(redactor: JournalRedactor, path: str, frame_writer: FrameWriter) -> None:
    """Write a redacted copy of the unsealed journal at `path`, without a footer."""
    reader = FileReader(FileSnapshot(path))
    frame_writer.write_header(reader.header)
    write_events(
        frame_writer,
        reader.snapshot.session,
        (redact_event(redactor, reader, event) for event in _iter_all_events(reader)),
    )


def redact_event(redactor: JournalRedactor, reader: FileReader, event: Event) -> Event:
    for index in PAYLOAD_FIELDS:
        payload = reader.read_payload(event[index])
        event[index] = redactor.redact_payload(payload) if payload else payload
        if event[index] != payload:
            event[FLAGS] |= events.RESULT_REDACTED if index == RESULT else events.ARGUMENTS_REDACTED
    return event


def _iter_all_events(reader: FileReader) -> Iterator[Event]:
    # Skipping a damaged frame would hide the loss, because the copy would appear complete.
    if reader.scan.errors:
        raise JournalError(f"{reader.snapshot.path} was damaged while recording: {reader.scan.errors[0]}")
    for batch in reader.iter_event_batches():
        yield from batch
