"""Exports calls as an HTTP Archive (HAR), or in the Trace Event format that Perfetto opens."""

import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote_plus

from shadowcap._codec.decoder import decode
from shadowcap._codec.formatting import format_packed
from shadowcap._errors import JournalError
from shadowcap._journal.format.events import ARGUMENTS, CALL, RESULT, RUN_END
from shadowcap._tools.call_view import CallView, ResponseView
from shadowcap.adapters._http.model import get_header

_NANOSECONDS_PER_DAY = 86_400 * 10**9
_MAX_TRACE_VALUE_LENGTH = 200


def format_har(calls: Iterable[CallView]) -> Iterator[str]:
    """Yield the fragments of a HAR document with the outgoing HTTP calls in `calls`."""
    from importlib.metadata import version  # slow to import

    creator = json.dumps({"name": "shadowcap", "version": version("shadowcap")})
    yield f'{{"log": {{"version": "1.2", "creator": {creator}, "entries": ['
    exchanges = ((call, call.response) for call in calls if call.response is not None)
    for index, (call, response) in enumerate(exchanges):
        try:
            entry = json.dumps(_build_har_entry(call, response))
        except (AttributeError, TypeError, ValueError) as error:
            raise JournalError(f"{call.journal.path} has a malformed exchange: {call.name}") from error
        yield ("," if index else "") + "\n" + entry
    yield "\n]}}\n"


def _build_har_entry(call: CallView, response: ResponseView) -> dict[str, object]:
    wait_ms, receive_ms = call.duration_ns / 1e6, call.receive_duration_ns / 1e6
    headers, body = list(map(tuple, response.headers)), response.body.read_bytes()
    content: dict[str, object] = {"mimeType": get_header(headers, "content-type"), "size": len(body or b"")}
    content |= {"comment": "not captured"} if body is None else _encode_content(body)
    request = _build_har_request(call.operation_info.operation, decode(call.read_payload(ARGUMENTS)))
    common = {"httpVersion": response.version, "cookies": [], "headersSize": -1, "bodySize": -1}
    return {
        "startedDateTime": call.start_time.isoformat(),
        "time": wait_ms + receive_ms,
        "request": {**request, **common},
        "response": {
            "status": response.status,
            "statusText": response.reason,
            "headers": _build_name_value_list(headers),
            "content": content,
            "redirectURL": get_header(headers, "location"),
            **common,
        },
        "cache": {},
        "timings": {"send": 0, "wait": wait_ms, "receive": receive_ms},
        "_run": call.run_id,
    }


def _build_har_request(method: str, arguments: Any) -> dict[str, object]:
    """Rebuild the request from `arguments`. A journal stores its normalized fields, not its bytes."""
    if not isinstance(arguments, dict):  # a policy omitted the request
        arguments = {}
    query = _flatten_fields(arguments.get("query", {}))
    headers = _flatten_fields(arguments.get("headers", {}))
    request = {
        "method": method,
        "url": arguments.get("url", "") + (f"?{_encode_form(query)}" if query else ""),
        "headers": _build_name_value_list(headers),
        "queryString": _build_name_value_list(query),
    }
    if "body" in arguments:
        content_type = get_header(headers, "content-type")
        request["postData"] = {"mimeType": content_type, **_build_post_data(arguments["body"], content_type)}
    return request


def _build_post_data(body: object, content_type: str) -> Mapping[str, object]:
    if isinstance(body, str | bytes):
        return _encode_content(body) if isinstance(body, bytes) else {"text": body}
    if isinstance(body, dict) and "multipart" in content_type:
        return {"params": _build_name_value_list(_flatten_fields(body))}
    if isinstance(body, dict) and "x-www-form-urlencoded" in content_type:
        return {"text": _encode_form(_flatten_fields(body))}
    return {"text": json.dumps(body, default=str)}


def _flatten_fields(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    return [
        (name, item) for name, value in fields.items() for item in (value if type(value) is list else [value])
    ]


def _encode_form(pairs: Iterable[tuple[str, object]]) -> str:
    fields = ([name] if value is None else [name, str(value)] for name, value in pairs)
    return "&".join(
        "=".join(quote_plus(part, errors="surrogateescape") for part in field) for field in fields
    )


def _build_name_value_list(pairs: Iterable[tuple[str, object]]) -> list[dict[str, str]]:
    return [{"name": name, "value": "" if value is None else str(value)} for name, value in pairs]


def _encode_content(content: bytes) -> dict[str, str]:
    try:
        return {"text": content.decode()}
    except UnicodeDecodeError:
        return {"text": b64encode(content).decode(), "encoding": "base64"}


def format_trace(calls: Iterable[CallView]) -> Iterator[str]:
    """Yield the fragments of a Trace Event document with one slice per run and per call."""
    yield '{"displayTimeUnit": "ms", "traceEvents": ['
    for index, event in enumerate(_build_trace_events(calls)):
        yield ("," if index else "") + "\n" + json.dumps(event)
    yield "\n]}\n"


def _build_trace_events(calls: Iterable[CallView]) -> Iterator[dict[str, object]]:
    """Map each session to a process and each branch to a thread, so that slices always nest."""
    processes: dict[str, int] = {}
    threads: dict[tuple[int, int, int], int] = {}
    time_base_ns = None
    for call in calls:
        if time_base_ns is None:  # a float of microseconds since the epoch would lose the fraction
            time_base_ns = (call.start_time_ns // _NANOSECONDS_PER_DAY - 1) * _NANOSECONDS_PER_DAY
        session = call.journal.session
        if session not in processes:
            processes[session] = len(processes) + 1
            yield {"ph": "M", "name": "process_name", "pid": processes[session], "args": {"name": session}}
        branch = processes[session], call.run_number, call.event_context.branch
        ids = {"pid": branch[0], "tid": threads.get(branch, len(threads) + 1)}
        if branch not in threads:
            threads[branch] = ids["tid"]
            name = (f"run {call.run_number} " if call.run_number else "") + call.event_context.path
            yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": name}}
        if call.kind in (CALL, RUN_END):
            times = {"ts": (call.start_time_ns - time_base_ns) / 1000, "dur": call.duration_ns / 1000}
            yield {"ph": "X", **_describe_slice(call), **times, **ids}


def _describe_slice(call: CallView) -> dict[str, object]:
    result = format_packed(call.read_payload(RESULT), _MAX_TRACE_VALUE_LENGTH)
    details = {"outcome": call.outcome, "result": result, "run": call.run_id}
    if call.kind == RUN_END:
        return {"name": call.operation_info.operation, "cat": "run", "args": details}
    arguments = format_packed(call.read_payload(ARGUMENTS), _MAX_TRACE_VALUE_LENGTH)
    details |= {"arguments": arguments, "scope": call.event_context.scope}
    return {"name": call.name, "cat": "call", "args": details}
