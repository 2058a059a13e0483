"""The lossless JSON Lines format of `dump`. Its keys, kind names and flag names are public and fixed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice, starmap
from typing import Any, Final

import msgpack

from shadowcap._codec.json_codec import dump_json, dump_plain_payloads, to_json
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._errors import JournalError
from shadowcap._journal.format import events
from shadowcap._journal.format.events import (
    ARGUMENTS,
    BODY,
    FLAGS_MASK,
    RESULT,
    Event,
    LoopTiming,
    PayloadField,
)
from shadowcap._journal.reader import Journal
from shadowcap._tools.completeness import summarize_missing_data

_KIND_NAMES: Final = {
    events.CALL: "call",
    events.ENTRY: "entry",
    events.RUN_START: "run_start",
    events.RUN_END: "run_end",
    events.TIMER_SET: "timer_set",
    events.TIMER_FIRED: "timer_fired",
    events.ENTROPY: "entropy",
    events.INPUT_STREAM: "feed",
    events.STREAM_DROPPED: "drop",
    events.UNRECORDED_IO: "gap",
    events.LOSS: "loss",
    events.SPAWN: "spawn",
    events.BODY: "body",
    events.ENDPOINT: "endpoint",
    events.DEPENDENCY: "dependency",
}
_FLAG_NAMES: Final = {
    events.RAISED: "raised",
    events.CANCELLED: "cancelled",
    events.SUSPENDED: "suspended",
    events.AWAITED: "awaited",
    events.READ_ONLY: "read_only",
    events.SHARED: "shared",
    events.ARGUMENTS_REDACTED: "arguments_redacted",
    events.RESULT_REDACTED: "result_redacted",
    events.ARGUMENTS_OPAQUE: "arguments_opaque",
    events.RESULT_OPAQUE: "result_opaque",
    events.ARGUMENTS_MUTATED: "filled",
    events.RERAISED: "reraised",
    events.HAS_INPUT_STREAM: "fed",
    events.IO_ALLOWED: "excused",
    events.STREAM_UNRECORDED: "unseen",
    events.ORDERED: "ordered",
    events.FAILED: "failed",
    events.PROVISIONAL: "provisional",
    events.HAS_NESTED_CALLS: "opened",
}


def get_kind_name(kind: int) -> str:
    return _KIND_NAMES.get(kind) or f"kind_{kind}"


@lru_cache(256)
def get_flag_names(flags: int) -> tuple[str, ...]:
    bits = (1 << index for index in range(flags.bit_length()))
    return tuple(_FLAG_NAMES.get(bit) or f"flag_{bit}" for bit in bits if flags & bit)


KINDS_BY_NAME: Final = {name: kind for kind, name in _KIND_NAMES.items()}
FLAGS_BY_NAME: Final = {name: bit for bit, name in _FLAG_NAMES.items()}


_MAX_CACHED_PREFIXES: Final = 4096
_BATCH_SIZE: Final = 256

# The output keys, in the order of the fields of OperationInfo, EventContext and LoopTiming.
OPERATION_KEYS: Final = ("resource", "operation", "style", "parameters", "defaults")
CONTEXT_KEYS: Final = ("scope", "attempt", "branch", "parent", "path", "mark", "twin", "counted", "threaded")
_LOOP_TIMING_KEYS: Final = ("yields", "turn")


class JsonLinesFormatter:
    """Formats one session. For speed, it works on raw events and builds each line from cached JSON text."""

    def __init__(self, journal: Journal, run: int | None) -> None:
        # an ordered set
        self.read_errors: dict[str, None] = {}
        self._journal = journal
        self._run = run
        self._line_prefixes: dict[tuple[int, bytes, bytes, int], str] = {}
        # The JSON text of the current batch's plain payloads. Looking up a reference raises TypeError.
        self._payload_texts: Mapping[Any, str] = {}

    def format_header(self) -> str:
        journal = self._journal
        header = {**journal.reader.header, "version": journal.version, "session": journal.session}
        return dump_json({"kind": "header", **_convert_fields_to_json(header)}) + "\n"

    def format_events(self, indexed_events: Iterator[tuple[int, Event]]) -> Iterator[str]:
        while batch := list(islice(indexed_events, _BATCH_SIZE)):
            fields = [event[ARGUMENTS] for _, event in batch] + [event[RESULT] for _, event in batch]
            self._payload_texts = dump_plain_payloads([field for field in fields if type(field) is bytes])
            yield from starmap(self.format_event, batch)

    def format_event(self, event_index: int, event: Event) -> str:
        kind, run, event_context, operation_info, target, start, duration, flags, arguments, result = event
        prefix = self._line_prefixes.get(
            (kind, event_context, operation_info, flags & FLAGS_MASK)
        ) or self._build_line_prefix(event)
        run_id = f'"{self._journal.format_run_id(run)}"' if run else "null"
        try:
            arguments_text, result_text = self._payload_texts[arguments], self._payload_texts[result]
        except (KeyError, TypeError):  # a payload is empty, a reference, or not plain data
            pass
        else:
            if not target and flags <= FLAGS_MASK:
                return (
                    f'{prefix},"run":{run_id},"order":{event_index},"start":{start},"duration":{duration}'
                    f',"arguments":{arguments_text},"result":{result_text}}}\n'
                )
        line = f'{prefix},"run":{run_id},"order":{event_index},"start":{start},"duration":{duration}'
        if flags > FLAGS_MASK:
            loop_timing = dict(zip(_LOOP_TIMING_KEYS, LoopTiming.from_flags(flags), strict=True))
            line += f',"pace":{dump_json(loop_timing)}'
        if target:
            line += f',"receiver":{self._format_field(target)}'
        if arguments:
            line += f',"arguments":{self._format_field(arguments)}'
        if not result:
            return line + "}\n"
        result_text = self._format_field(result, _convert_chunk_to_json if kind == BODY else to_json)
        return f'{line},"result":{result_text}}}\n'

    def format_footer(self, problems: list[str]) -> str:
        end = {"kind": "end", "complete": not problems, "problems": problems}
        return dump_json(end | summarize_missing_data(self._journal, self._run)) + "\n"

    def _build_line_prefix(self, event: Event) -> str:
        """Build and cache the start of the line for `event`, which many events share."""
        kind, _, packed_event_context, packed_operation_info, _, _, _, flags, _, _ = event
        flags &= FLAGS_MASK
        event_context, operation_info = self._journal.reader.decode_event_header(event)
        names = _convert_fields_to_json(
            dict(zip(OPERATION_KEYS + CONTEXT_KEYS, operation_info + event_context, strict=True))
        )
        fields = {"kind": get_kind_name(kind), **names, "flags": get_flag_names(flags)}
        if len(self._line_prefixes) >= _MAX_CACHED_PREFIXES:
            self._line_prefixes.clear()
        prefix = dump_json(fields)[:-1]
        self._line_prefixes[kind, packed_event_context, packed_operation_info, flags] = prefix
        return prefix

    def _format_field(self, field: PayloadField, convert: Callable[[bytes], object] = to_json) -> str:
        if type(field) is bytes and (text := self._payload_texts.get(field)):
            return text
        try:
            return dump_json(convert(self._journal.read_payload(field)))
        except JournalError as error:
            self.read_errors[str(error)] = None
            return dump_json({"$unreadable": str(error)})


def _convert_chunk_to_json(packed: bytes) -> object:
    """Convert a body chunk to editable text if it is UTF-8. A chunk is always bytes, so this is lossless."""
    if type(content := unpack_tree(packed)) is bytes:
        with suppress(UnicodeDecodeError):
            return content.decode()
    return to_json(packed)


def _convert_fields_to_json(fields: dict[str, Any]) -> dict[str, Any]:
    converted: dict[str, Any] = to_json(msgpack.packb(fields, unicode_errors="surrogatepass", buf_size=256))
    return converted
