"""Exports runs and calls as a Parquet table. Importing this module requires the optional pyarrow."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO

import pyarrow
import pyarrow.parquet

from shadowcap._codec.formatting import escape_unprintable
from shadowcap._codec.json_codec import to_json
from shadowcap._journal.format import events
from shadowcap._journal.format.events import ARGUMENTS, RESULT
from shadowcap._tools.call_view import CallView

_ROW_GROUP_SIZE = 20_000
_TEXT = pyarrow.string()
_SCHEMA = pyarrow.schema(
    {
        **dict.fromkeys(["session", "run", "kind", "resource", "operation", "scope", "branch"], _TEXT),
        "started": pyarrow.timestamp("ns", "UTC"),
        "seconds": pyarrow.float64(),
        "outcome": _TEXT,
        "housekeeping": pyarrow.bool_(),
        "arguments": pyarrow.large_string(),
        "result": pyarrow.large_string(),
    }
)
_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def write_parquet(calls: Iterable[CallView], file: IO[bytes]) -> None:
    rows = _build_rows(calls)
    with pyarrow.parquet.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        while group := list(islice(rows, _ROW_GROUP_SIZE)):
            writer.write_table(pyarrow.table(list(zip(*group, strict=True)), schema=_SCHEMA))


def _build_rows(calls: Iterable[CallView]) -> Iterator[tuple[object, ...]]:
    run_starts: dict[str | None, CallView] = {}
    for call in calls:
        if call.kind == events.RUN_START:
            run_starts[call.run_id] = call
        elif call.kind == events.RUN_END:
            yield _build_row("run", run_starts.pop(call.run_id, None), call)
        else:
            yield _build_row("call", call, call)
    yield from (_build_row("run", start, None) for start in run_starts.values())


def _build_row(kind: str, start: CallView | None, end: CallView | None) -> tuple[object, ...]:
    """Return a row in the order of _SCHEMA. For a run, either `start` or `end` may be missing."""
    call = start or end
    assert call is not None
    names = (
        call.operation_info.resource,
        call.operation_info.operation,
        call.event_context.scope,
        call.event_context.path,
    )
    return (
        call.journal.session,
        call.run_id,
        kind,
        *(name if name.isascii() else escape_unprintable(name) for name in names),
        call.start_time_ns,
        end and end.duration_ns / 1e9,
        end.outcome if end else "never ended",
        call.is_shared,
        start and _encode_json(to_json(start.read_payload_with_body(ARGUMENTS))),
        end and _encode_json(to_json(end.read_payload_with_body(RESULT))),
    )
