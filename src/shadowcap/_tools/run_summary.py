"""Summarizes a run: its entry point, state and error."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Final, Literal, NamedTuple

from shadowcap._errors import JournalError
from shadowcap._journal.read.models import Run
from shadowcap._journal.reader import Journal
from shadowcap.adapters.inbound.runs import Description, describe, get_outcome, is_request

_REQUEST_NAME: Final = re.compile(r"[A-Z-]+ /")
# Used when the framework does not report a route.
_ID_PATH_SEGMENT: Final = re.compile(r"(?<=/)(?:\d+|[0-9a-fA-F-]{16,})(?=/|$)")

RunSummaryState = Literal["ok", "failed", "crashed", "running", "unfinished"]


class RunSummary(NamedTuple):
    """One row of `shadowcap runs`. The field names are keys in `runs --format jsonl`."""

    run: str
    name: str
    entry: str
    parent: str | None
    started: datetime
    duration: float | None
    state: RunSummaryState
    status: int | None
    error: str | None
    trace_id: str | None
    complete: bool


def get_request_description(run: Run) -> Description | None:
    try:
        return describe(run) if is_request(run) else None
    except JournalError:  # a payload is missing, which `run.problems` reports
        return None


def _get_response_fields(run: Run) -> Mapping[str, Any]:
    """Return the response fields of `run`, which are available even if a policy omitted the request."""
    try:
        return get_outcome(run) if _REQUEST_NAME.match(run.name) else {}
    except JournalError:
        return {}


def get_entry_name(run: Run) -> str:
    """Return the name that all runs of an entry point share. For a request, the route replaces the path."""
    if not _REQUEST_NAME.match(run.name):
        return run.name
    method, response = run.name.partition(" ")[0], _get_response_fields(run)
    if response.get("route") is not None:
        return f"{method} {response['route']}"
    return f"{method} (no route)" if response.get("status") == 404 else _ID_PATH_SEGMENT.sub("{id}", run.name)


def get_run_state(run: Run, journal: Journal) -> RunSummaryState:
    if run.ended:
        return "failed" if run.failed else "ok"
    states: dict[str, RunSummaryState] = {"live": "running", "unsealed": "crashed"}
    return states.get(journal.part(run.id).status, "unfinished")


def summarize_run(run: Run, journal: Journal) -> RunSummary:
    request = get_request_description(run)
    error, trace_id = (request.error, request.trace_id) if request else (None, None)
    return RunSummary(
        run.id,
        run.name,
        get_entry_name(run),
        run.parent,
        run.started,
        run.duration,
        get_run_state(run, journal),
        _get_response_fields(run).get("status"),
        error or _format_run_error(run),
        trace_id,
        run.complete,
    )


def _format_run_error(run: Run) -> str | None:
    try:
        error = run.error
    except JournalError:
        return None
    return None if error is None else f"{type(error).__name__}: {error}".removesuffix(": ")
