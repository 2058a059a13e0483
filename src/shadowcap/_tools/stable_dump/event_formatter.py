"""Formats one call, run or unrecorded I/O event for the stable dump."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import groupby
from typing import Any, Final

from shadowcap._codec.formatting import escape_unprintable
from shadowcap._journal.format import events
from shadowcap._journal.format.events import ARGUMENTS, RESULT, TARGET, PayloadIndex
from shadowcap._runtime.operation import SERVER_FIELD, EndpointId, split_endpoint
from shadowcap._tools.call_view import BodyView, CallView, ResponseView, iter_stable_headers
from shadowcap._tools.normalize_ids import find_reference_ids, format_id_token, unpack_with_handles
from shadowcap._tools.stable_dump.value_formatter import (
    Lines,
    ValueFormatter,
    Verbatim,
    VolatileValues,
    describe_binary,
    indent_lines,
    is_text,
)

_MAX_TEXT_BODY_BYTES: Final = 16 << 20
_READ_METHODS: Final = ("read", "read1", "readinto", "readinto1", "readall")


class EventFormatter:
    """Formats the events of one session. Pass all of them to `index_event` before formatting any."""

    def __init__(self) -> None:
        self._volatile_values = VolatileValues()
        self._values = ValueFormatter(self._volatile_values)
        # By (run number, branch, stream id).
        self._stream_steps: dict[tuple[int, int, int], list[CallView]] = defaultdict(list)
        self._endpoints: dict[str, set[EndpointId]] = defaultdict(set)  # by resource

    def index_event(self, view: CallView) -> None:
        if view.kind == events.CALL:
            if endpoint := split_endpoint(_unpack_field(view, TARGET))[0]:
                self._endpoints[view.operation_info.resource].add(endpoint)
            if view.is_shared:
                self._values.pooled_handles.update(find_reference_ids(view, RESULT, "handle"))
        elif view.kind == events.ENTROPY:
            self._volatile_values.add_value(view.operation_info.operation, _unpack_field(view, RESULT))
        elif view.kind == events.INPUT_STREAM:
            for stream_id in find_reference_ids(view, TARGET, "stream"):
                self._stream_steps[view.run_number, view.event_context.branch, stream_id].append(view)

    def format_call(self, call: CallView) -> Lines:
        endpoint, target = split_endpoint(_unpack_field(call, TARGET))
        details = [
            *self._format_endpoint(call.operation_info.resource, endpoint),
            *self._format_arguments(call),
            *self._format_input_streams(call),
            *self.format_outcome(call),
        ]
        return [*self._format_heading(call, target), *indent_lines(details)]

    def format_run(self, start: CallView) -> Lines:
        heading = f"run {escape_unprintable(start.operation_info.operation)}"
        return [heading, *indent_lines(self._format_arguments(start))]

    def format_outcome(self, call: CallView) -> Lines:
        if call.outcome == "cancelled":
            return ["cancelled"]
        if call.response is not None:
            return self._format_response(call.response)
        label = "raised " if call.outcome == "raised" else "-> "
        result = _unpack_field(call, RESULT)
        if call.flags & events.ARGUMENTS_MUTATED and type(result) is list and len(result) == 2:
            return_value, mutated_arguments = result
            lines = self._values.format_labeled(label, return_value)
            return lines + self._values.format_labeled("filled ", mutated_arguments)
        return self._values.format_labeled(label, result)

    def format_unrecorded_io(self, view: CallView) -> Lines:
        label = "allowed outside ports: " if view.flags & events.IO_ALLOWED else "not through a port: "
        return self._values.format_labeled(label, _unpack_field(view, RESULT))

    def _format_heading(self, call: CallView, target: object) -> Lines:
        operation, context = call.operation_info, call.event_context
        prefix = "" if operation.style == "call" else f"{operation.style} "
        name = escape_unprintable(prefix + operation.resource)
        suffix = f".{operation.operation}" if operation.operation else ""
        suffix += f"  in {context.scope}" if context.scope else ""
        suffix += f"  attempt {context.attempt}" if context.attempt else ""
        *lines, last_line = [name] if target is None else self._values.format_labeled(f"{name} ", target)
        return [*lines, last_line + escape_unprintable(suffix)]

    def _format_endpoint(self, resource: str, endpoint: EndpointId | None) -> Lines:
        """Number `endpoint` if `resource` has several. Its address differs between recordings."""
        if endpoint is None or len(self._endpoints[resource]) == 1:
            return []
        return [f"{SERVER_FIELD} = {format_id_token('endpoint', repr((resource, *endpoint)))}"]

    def _format_arguments(self, call: CallView) -> Iterator[str]:
        arguments = _unpack_field(call, ARGUMENTS)
        if type(arguments) is not dict or not all(type(name) is str for name in arguments):
            yield from self._values.format_value(arguments)
            return
        for name in sorted(arguments):
            yield from self._values.format_labeled(f"{escape_unprintable(name)} = ", arguments[name])

    def _format_input_streams(self, call: CallView) -> Iterator[str]:
        """Format the content of stream arguments. Consecutive reads are joined, since their sizes vary."""
        for stream_id in find_reference_ids(call, ARGUMENTS, "stream"):
            all_steps = self._stream_steps[call.run_number, call.event_context.branch, stream_id]
            for is_read, steps in groupby(all_steps, _is_read):
                chunks = [_unpack_field(step, RESULT) for step in steps]
                if is_read and {*map(type, chunks)} in ({bytes}, {str}):
                    chunks = [chunks[0][:0].join(chunks)]
                for chunk in chunks:
                    yield from self._values.format_labeled("fed ", chunk)

    def _format_response(self, response: ResponseView) -> Lines:
        lines = self._values.format_labeled("-> ", Verbatim(f"{response.status} {response.reason!r}"))
        body_lines = list(self._format_body(response.body))
        for name, value in iter_stable_headers(response.headers, has_body=bool(body_lines)):
            lines += self._values.format_labeled(f"{repr(name)[1:-1]}: ", value)
        lines += body_lines
        return lines if response.body.end in ("exhausted", "failed") else [*lines, "body not read to its end"]

    def _format_body(self, body: BodyView) -> Iterator[str]:
        """Format the content, or only its digest if it is large, and any exception that interrupted it."""
        buffer, size, digest, errors = bytearray(), 0, sha256(), []
        for content in body.iter_contents():
            if type(content) is not bytes:
                errors.append(content)
                continue
            size += len(content)
            digest.update(content)
            if size <= _MAX_TEXT_BODY_BYTES:
                buffer += content
        if size > _MAX_TEXT_BODY_BYTES:
            yield from self._values.format_labeled("body ", describe_binary(size, digest.hexdigest()))
        elif size:
            yield from self._format_content(bytes(buffer))
        for error in errors:
            yield from self._values.format_labeled("body broken by ", error)

    def _format_content(self, content: bytes) -> Lines:
        if not is_text(content):
            return self._values.format_labeled("body ", content)
        text = content.decode()
        if text.lstrip()[:1] in ("{", "["):
            with suppress(ValueError, RecursionError):
                # Numbers keep their source text, so that 1.10 differs from 1.1.
                parsed = json.loads(
                    text, parse_float=Verbatim, parse_int=Verbatim, object_pairs_hook=_build_json_object
                )
                return self._values.format_labeled("body ", parsed)
        return self._values.format_labeled("body ", text)


def _unpack_field(call: CallView, field: PayloadIndex) -> Any:
    return unpack_with_handles(call, call.read_payload(field)) if call.event[field] else None


def _is_read(step: CallView) -> bool:
    request = _unpack_field(step, ARGUMENTS)
    return type(request) is list and any(name in _READ_METHODS for name in request[:1])


def _build_json_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a duplicate key would hide a value")
    return fields
