"""Decodes and validates untrusted records. Malformed input raises ValueError, unless stated otherwise."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, Final, TypeVar

import msgpack

from shadowcap._errors import JournalError
from shadowcap._journal.format import frames
from shadowcap._journal.format.events import EVENT_CONTEXT, OPERATION_INFO, Event, EventContext, OperationInfo
from shadowcap._journal.format.frames import FrameHeader, JournalHeader, RunRanges
from shadowcap._journal.ring import RecordSummary, summarize_records
from shadowcap._native import lib

_NIL: Final = b"\xc0"
_MIN_RECORD_BYTES: Final = 7
_EVENT_FIELD_COUNT: Final = 10
_HEADER_FIELDS: Final = {"session": str, "collector": str, "started": int, "artifacts": dict, "ring": str}
_SEGMENT_FIELDS: Final = {"number": int, "position": int, "events_before": int, "previous": list}
_FOOTER_FIELDS: Final = {"frames": int, "events": int, "lost": int, "index_size": int}

_HeaderField = TypeVar("_HeaderField", EventContext, OperationInfo)
_Scalar = TypeVar("_Scalar", int, str)


def unpack_records(packed: bytes, summary: RecordSummary | None = None) -> list[Any]:
    """Decode events and chunks. They must match `summary`, or lookups by run would miss some of them."""
    if not packed and summary is None:
        return []
    unpacker = msgpack.Unpacker(
        max_buffer_size=len(packed) + 1, max_array_len=_EVENT_FIELD_COUNT, max_map_len=0, max_ext_len=0
    )
    unpacker.feed(packed)
    unpacker.feed(_NIL)  # sentinel: it is decoded as a separate value only if the last record is complete
    records = list(islice(unpacker, len(packed) // _MIN_RECORD_BYTES + 1))
    is_complete = unpacker.tell() > len(packed) and records and records.pop() is None
    actual_summary = summarize_records(records) if is_complete else None
    if not actual_summary or (
        summary and actual_summary != (summary[0] & ~frames.CONTAINS_CHECKPOINT, *summary[1:])
    ):
        raise ValueError("the records do not match the frame header")
    return records


def unpack_header(frame_header: FrameHeader, body: bytes) -> JournalHeader:
    header: JournalHeader = _validate_fields(
        _unpack_metadata_record(frame_header, body, frames.HEADER), _HEADER_FIELDS
    )
    if not all(type(text) is str for pair in header["artifacts"].items() for text in pair):
        raise ValueError("the artifacts are not strings")
    if "segment" in header:
        _validate_run_ranges(_validate_fields(header["segment"], _SEGMENT_FIELDS)["previous"])
    return header


def unpack_footer(frame_header: FrameHeader, body: bytes) -> dict[str, int]:
    record = _unpack_metadata_record(frame_header, body, frames.FOOTER)
    footer: dict[str, int] = _validate_fields(record, _FOOTER_FIELDS)
    return footer


def unpack_index(frame_header: FrameHeader, body: bytes) -> list[FrameHeader]:
    packed = _unpack_metadata_record(frame_header, body, frames.INDEX)
    if type(packed) is not bytes:
        raise ValueError("the index record is not bytes")
    size = frames.FRAME_HEADER_BYTES
    frame_headers = [
        FrameHeader.unpack(packed[offset : offset + size]) for offset in range(0, len(packed), size)
    ]
    if not all(frame_headers):
        raise ValueError("the index contains an invalid frame header")
    return [frame_header for frame_header in frame_headers if frame_header]


def unpack_lost_range(frame_header: FrameHeader, body: bytes) -> str:
    reason = _unpack_metadata_record(frame_header, body, frames.LOST_RANGE)
    if type(reason) is not str:
        raise ValueError("the reason of a lost range is not a string")
    return reason


def unpack_catalog(frame_header: FrameHeader, body: bytes) -> dict[int, RunRanges]:
    entries = _unpack_metadata_record(frame_header, body, frames.CATALOG)
    if type(entries) is not list or not all(type(entry) is list and len(entry) == 2 for entry in entries):
        raise ValueError("the catalog is not a list of pairs")
    return {number: _validate_run_ranges(run_ranges) for number, run_ranges in entries if type(number) is int}


def _validate_run_ranges(run_ranges: Any) -> RunRanges:
    with suppress(TypeError):
        if all(type(low) is type(high) is int for low, high in run_ranges):
            return [(low, high) for low, high in run_ranges]
    raise ValueError("a run range is not a pair of integers")


@lru_cache(1024)
def unpack_event_context(packed: bytes) -> EventContext:
    return _unpack_header_field(EventContext, packed, (str, int, int, int, str))


@lru_cache(1024)
def unpack_operation_info(packed: bytes) -> OperationInfo:
    return _unpack_header_field(OperationInfo, packed, (str, str, str))


def decode_event_header(event: Event, path: str) -> tuple[EventContext, OperationInfo]:
    """Return the context and operation of `event`. Raise JournalError, naming `path`, if malformed."""
    try:
        return unpack_event_context(event[EVENT_CONTEXT]), unpack_operation_info(event[OPERATION_INFO])
    except ValueError as error:
        raise JournalError(f"{path} has an event with a malformed context or operation") from error


def unpack_scalar(payload: object, expected_type: type[_Scalar]) -> _Scalar | None:
    """Decode a payload field. Return None unless it contains a value of exactly `expected_type`."""
    try:
        value = msgpack.unpackb(payload, max_array_len=0, max_map_len=0, unicode_errors="surrogatepass")
    except (TypeError, ValueError):
        return None
    return value if type(value) is expected_type else None


def _unpack_metadata_record(frame_header: FrameHeader, body: bytes, kind: int) -> Any:
    packed = frames.decompress_body(frame_header, body)
    _check_shape(packed)
    record = msgpack.unpackb(packed, max_ext_len=0)
    if type(record) is not list or len(record) != 2 or record[0] != kind:
        raise ValueError(f"the frame does not contain one record of kind {kind}")
    return record[1]


def _validate_fields(content: Any, types: Mapping[str, type]) -> Any:
    if type(content) is not dict or any(
        type(content.get(name)) is not expected_type for name, expected_type in types.items()
    ):
        raise ValueError("a required field is missing or has the wrong type")
    if any(expected_type is int and not 0 <= content[name] < 2**63 for name, expected_type in types.items()):
        raise ValueError("an integer field is out of range")
    return content


def _check_shape(packed: bytes) -> None:
    # The native check allocates nothing, whereas msgpack allocates whatever length an array declares.
    if lib.sc_get_shape(packed, len(packed)) & lib.SC_SHAPE_INVALID:
        raise ValueError("the data is not one msgpack value of bounded depth")


def _unpack_header_field(
    field_type: type[_HeaderField], packed: bytes, types: tuple[type, ...]
) -> _HeaderField:
    _check_shape(packed)
    try:
        value = field_type.unpack(packed)
    except TypeError as error:
        raise ValueError(f"{field_type.__name__} has the wrong number of fields") from error
    if tuple(map(type, value))[: len(types)] != types:
        raise ValueError(f"{field_type.__name__} has a field of the wrong type")
    return value
