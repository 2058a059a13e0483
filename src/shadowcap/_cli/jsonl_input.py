"""Parses and validates the output of `dump --format jsonl` after manual editing."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Final

from shadowcap._cli.jsonl import CONTEXT_KEYS, FLAGS_BY_NAME, KINDS_BY_NAME, OPERATION_KEYS
from shadowcap._codec.json_codec import from_json
from shadowcap._codec.msgpack_io import TaggedNode, unpack_tree
from shadowcap._errors import JournalError
from shadowcap._journal.format import frames
from shadowcap._journal.format.events import (
    BODY,
    CALL,
    DURATION,
    MAX_LOOP_ITERATION,
    START,
    Event,
    EventContext,
    LoopTiming,
    OperationInfo,
)
from shadowcap._tools.call_view import parse_chunk_header
from shadowcap._tools.pack import EditedJournal, EndRecord

_KEYS: Final = {
    *("kind", "flags", "pace", "run", "order", "start", "duration", "receiver", "arguments", "result"),
    *OPERATION_KEYS,
    *CONTEXT_KEYS,
}
_TYPE_NAMES: Final = {
    str: "text",
    int: "a whole number, from 0",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_CALL_STYLES: Final = ("call", "get", "set", "delete")
_SESSION_ID: Final = re.compile("[0-9a-f]{16}")
_RUN_ID: Final = re.compile("[0-9a-f]{16}-([1-9][0-9]{0,17})")

Fields = dict[str, Any]


def parse_json_lines(name: str, lines: Iterable[str]) -> EditedJournal:
    """Parse `lines`. Raises JournalError with the file `name` and the line number if one is invalid."""
    header, end_record = None, None
    events: list[Event] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        with _prefix_errors(f"{name}, line {number}"):
            fields = _parse_object(line)
            if header is None:
                header = _parse_header(fields)
            elif fields.get("kind") != "end":
                events.append(_parse_event(fields, events[-1][START] + events[-1][DURATION] if events else 0))
            elif end_record is None:
                end_record = _parse_end_record(fields)
            else:
                raise ValueError('there is an "end" line before this one')
    if header is None or end_record is None:
        raise JournalError(f'{name} has no "end" line, which says whether the recording is complete')
    return EditedJournal(header, events, end_record)


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise JournalError(f"{location}, column {error.colno}: not one line of JSON ({error.msg})") from error
    except (JournalError, RecursionError, ValueError) as error:
        raise JournalError(f"{location}: {error}") from error


def _parse_object(line: str) -> Fields:
    fields = json.loads(line.rstrip("\n"), object_pairs_hook=_reject_duplicate_keys)
    if type(fields) is not dict:
        raise ValueError("each line must be a JSON object")
    return fields


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> Fields:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("an object has the same key twice")
    return fields


def _get_field(fields: Fields, key: str, expected_type: type, default: object = None) -> Any:
    value = fields.get(key, default)
    if type(value) is not expected_type or (isinstance(value, int) and not 0 <= value < 2**63):
        raise ValueError(
            f'"{key}" must be {_TYPE_NAMES[expected_type]}' if key in fields else f'"{key}" is missing'
        )
    return value


def _get_list_field(fields: Fields, key: str, item_type: type, default: object = None) -> list[Any]:
    return [
        _get_field({f"{key}[]": item}, f"{key}[]", item_type)
        for item in _get_field(fields, key, list, default)
    ]


def _parse_header(fields: Fields) -> frames.JournalHeader:
    if fields.get("kind") != "header":
        raise ValueError('the first line must be the "header" that `dump --format jsonl` prints')
    if (version := _get_field(fields, "version", int)) not in frames.READABLE_VERSIONS:
        raise ValueError(f"this shadowcap writes only versions 1 to {frames.VERSION} of the format")
    if not _SESSION_ID.fullmatch(_get_field(fields, "session", str)):
        raise ValueError('"session" must be 16 hex digits')
    artifacts = _get_field(fields, "artifacts", dict, {})
    return {
        "version": version,
        "session": fields["session"],
        "collector": _get_field(fields, "collector", str, "unknown"),
        "started": _get_field(fields, "started", int, 0),
        "artifacts": {name: _get_field(artifacts, name, str) for name in artifacts},
        "ring": "none",
    }


def _parse_end_record(fields: Fields) -> EndRecord:
    _reject_unknown_keys(fields, {"kind", "complete", "problems", "incomplete_runs", "escapes"})
    problems = _get_list_field(fields, "problems", str)
    if not _get_field(fields, "complete", bool):
        problems = problems or ["the recording was incomplete"]
    runs = list(map(_parse_run_number, _get_list_field(fields, "incomplete_runs", str, [])))
    return EndRecord(problems, runs, _get_field(fields, "escapes", int, 0))


def _reject_unknown_keys(fields: Fields, keys: set[str]) -> None:
    for key in sorted(fields.keys() - keys):
        raise ValueError(f'"{key[:40]}" is not a key of this kind of line')


def _parse_event(fields: Fields, default_start: int) -> Event:
    kind = _look_up_name(KINDS_BY_NAME, "kind", _get_field(fields, "kind", str))
    _reject_unknown_keys(fields, _KEYS)
    run = 0 if fields.get("run") is None else _parse_run_number(_get_field(fields, "run", str))
    times = _get_field(fields, "start", int, default_start), _get_field(fields, "duration", int, 0)
    target = _encode_field(fields, "receiver") if "receiver" in fields else b""
    arguments = _encode_field({"arguments": {}} | fields, "arguments")
    result = _encode_field(fields, "result")
    if kind == CALL and type(unpack_tree(arguments)) is not dict:
        raise ValueError('a call\'s "arguments" must be an object')
    if kind == BODY:
        _validate_chunk(arguments, result)
    event_context, operation_info = _parse_event_context(fields), _parse_operation_info(fields)
    flags = _parse_flags(fields)
    return Event((kind, run, event_context, operation_info, target, *times, flags, arguments, result))


def _validate_chunk(chunk_header: bytes, content: bytes) -> None:
    parse_chunk_header(chunk_header)
    match unpack_tree(content):
        case (
            str()
            | bytes()
            | TaggedNode()
            | {"encoded": [list(), bytes()]}
            | {"decoded": [list(), str() | bytes()]}
        ):
            return
    raise ValueError('a body\'s "result" must be text or bytes; write JSON as text')


def _look_up_name(numbers: dict[str, int], category: str, name: str) -> int:
    if name not in numbers:
        raise ValueError(f'"{name[:40]}" is not a {category} of event')
    return numbers[name]


def _parse_run_number(run_id: str) -> int:
    if not (match := _RUN_ID.fullmatch(run_id)):
        raise ValueError("a run's id must be the session, a hyphen and a number")
    return int(match[1])


def _parse_flags(fields: Fields) -> int:
    timing_fields = _get_field(fields, "pace", dict, {})
    loop_timing = LoopTiming(
        _get_field(timing_fields, "yields", int, 0), _get_field(timing_fields, "turn", int, 0)
    )
    if loop_timing.yield_count > 15 or loop_timing.iteration > MAX_LOOP_ITERATION:
        raise ValueError('"pace" is out of range')
    return loop_timing.bits + sum(
        {_look_up_name(FLAGS_BY_NAME, "flag", name) for name in _get_list_field(fields, "flags", str, [])}
    )


def _parse_event_context(fields: Fields) -> bytes:
    names = fields | {key: _decode_field(fields, key) for key in ("scope", "path") if key in fields}
    values = (
        _get_list_field(names, key, int, [])
        if key == "mark"
        else _get_field(names, key, type(default), default)
        for key, default in zip(CONTEXT_KEYS, EventContext(), strict=True)
    )
    return EventContext._make(values).pack()


def _parse_operation_info(fields: Fields) -> bytes:
    names: Fields = {key: _decode_field(fields, key) for key in OPERATION_KEYS if key in fields}
    defaults = _get_list_field(names, "defaults", list, [])
    if not all(len(pair) == 2 and type(pair[0]) is str for pair in defaults):
        raise ValueError('"defaults" must be pairs of a name and a value')
    if (style := names.get("style", "call")) not in _CALL_STYLES:
        raise ValueError(f'"style" must be one of {", ".join(_CALL_STYLES)}')
    name_fields = _get_field(names, "resource", str), _get_field(names, "operation", str), style
    try:
        return OperationInfo(
            *name_fields, tuple(_get_list_field(names, "parameters", str, [])), tuple(defaults)
        ).pack()
    except TypeError as error:
        raise ValueError('"defaults" must hold plain values') from error


def _decode_field(fields: Fields, key: str) -> Any:
    return unpack_tree(_encode_field(fields, key))


def _encode_field(fields: Fields, key: str) -> bytes:
    value = fields.get(key)
    if type(value) is dict and list(value) == ["$unreadable"]:
        raise ValueError(f'"{key}" was lost from the recording; write a value for it, or delete the line')
    try:
        return from_json(value)
    except JournalError as error:
        raise ValueError(f'in "{key}", {error}') from error
