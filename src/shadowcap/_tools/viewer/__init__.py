"""Renders a journal and its reports as one self-contained HTML page, from page.html, page.css and page.js."""

import gzip
import json
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

from shadowcap._codec.formatting import format_packed
from shadowcap._codec.json_codec import to_json
from shadowcap._errors import JournalError
from shadowcap._journal.format import events
from shadowcap._journal.format.events import ARGUMENTS, RESULT, PayloadIndex
from shadowcap._journal.reader import Journal
from shadowcap._tools.call_view import CallView, get_problems, iter_calls
from shadowcap._tools.run_summary import summarize_run

_MAX_PAYLOAD_LENGTH = 20_000
_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(", ", ": ")).encode


def render_page(data: dict[str, Any]) -> bytes:
    """Return the page. `data` is embedded as base64, so that recorded text is never parsed as HTML."""
    template, style, script = (
        files(__name__).joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), compresslevel=4, mtime=0)
    parts = {"style": style, "script": script, "data": b64encode(packed).decode()}
    digests = {
        f"{name}_digest": b64encode(sha256(parts[name].encode()).digest()).decode()
        for name in ("style", "script")
    }
    return Template(template).substitute(parts | digests).encode()


class _StringTable:
    """Stores each string once, since calls repeat their names and many of their payloads."""

    def __init__(self) -> None:
        self.indexes: dict[str, int] = {}

    def add_string(self, text: str) -> int:
        return self.indexes.setdefault(text, len(self.indexes))

    def add_payload(self, call: CallView, field: PayloadIndex) -> int:
        try:
            packed = call.read_payload_with_body(field)
            text = _encode_json(to_json(packed)) if len(packed) < _MAX_PAYLOAD_LENGTH else None
            # JSON is fast, but its {"$tag": ...} form for values other than plain data is hard to read.
            if text is None or '{"$' in text:
                text = format_packed(packed, _MAX_PAYLOAD_LENGTH)
            return self.add_string(text)
        except JournalError as error:
            return self.add_string(f"unreadable: {error}")


def build_page_data(
    journal: Journal, run_id: str | None, reports: Iterable[dict[str, Any]]
) -> dict[str, Any]:
    """Return the JSON data for page.js. Strings in calls are replaced with indexes into "texts"."""
    strings = _StringTable()
    calls: dict[str, list[list[object]]] = defaultdict(list)
    payloads: dict[str | None, dict[str, int]] = defaultdict(dict)
    start_times: dict[str, int] = {}
    run_starts: dict[str, CallView] = {}
    for call in iter_calls(journal, run_id):
        owner = call.run_id or call.journal.session
        start_time_ns = start_times.setdefault(owner, call.start_time_ns)
        if call.kind == events.RUN_START:
            run_starts[owner] = call
        elif call.kind == events.RUN_END:
            payloads[owner]["result"] = strings.add_payload(call, RESULT)
        else:
            calls[owner].append(_build_call_row(call, start_time_ns, strings))
    for owner, call in run_starts.items():
        payloads[owner]["arguments"] = strings.add_payload(call, ARGUMENTS)
    runs = [
        {**run, **payloads[run["id"]], "calls": calls.pop(run["id"], [])}
        for run in _build_run_rows(journal, run_id)
    ]
    # The remaining calls were made outside any run, or in a run whose start event is missing.
    orphan_groups = [
        {"id": owner, "name": "(lost start)" if "-" in owner else "(outside runs)", "calls": call_rows}
        for owner, call_rows in calls.items()
    ]
    return {
        "path": journal.path,
        "status": journal.status,
        "problems": get_problems(journal, run_id),
        "runs": [*sorted(runs, key=lambda run: run["started"]), *orphan_groups],
        "texts": list(strings.indexes),
        "reports": list(reports),
    }


def _build_call_row(call: CallView, start_time_ns: int, strings: _StringTable) -> list[object]:
    """Return the fields of `call` in the order of the index constants in page.js."""
    outcome = "shared" if call.is_shared and call.outcome == "returned" else call.outcome
    return [
        (call.start_time_ns - start_time_ns) // 1000,
        (call.duration_ns + call.receive_duration_ns) / 1000,
        *map(strings.add_string, (call.name, call.event_context.path, call.event_context.scope, outcome)),
        strings.add_payload(call, ARGUMENTS),
        strings.add_payload(call, RESULT),
    ]


def _build_run_rows(journal: Journal, run_id: str | None) -> Iterator[dict[str, Any]]:
    for run in journal.runs() if run_id is None else [journal.run(run_id)]:
        summary = summarize_run(run, journal)
        yield {
            "id": summary.run,
            "name": summary.name,
            "started": summary.started.isoformat(" ", "milliseconds"),
            "micros": summary.duration and summary.duration * 1e6,
            "state": summary.state,
            "properties": {
                "status": summary.status,
                "error": summary.error,
                "trace": summary.trace_id,
                "parent": summary.parent,
            },
            "problems": run.problems,
        }


def summarize_report(name: str, lines: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Keep the "run" and "summary" lines of a report. Frame and event lines would make the page too large."""
    lines_by_type: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for line in lines:
        if line["type"] in ("run", "summary"):
            lines_by_type[line["type"]].append(line)
    return {"name": name, "summaries": lines_by_type["summary"], "runs": lines_by_type["run"]}
