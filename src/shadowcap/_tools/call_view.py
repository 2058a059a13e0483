"""The view of a recorded call that the timeline, the stable dump, diff, the exporters and the viewer share.

A journal stores an HTTP exchange as a CALL event, whose result is the response head with a body number,
followed by BODY events with that number. The body of a request that the application served has the negated
run number instead. This module joins those events, so that no tool needs to know the layout.

The HTTP adapter is imported only when a body is decoded, to keep the start-up of `shadowcap dump` fast.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, Final, Literal

from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import pack_tree, unpack_tree
from shadowcap._errors import JournalError
from shadowcap._journal.format import events
from shadowcap._journal.format.events import (
    ARGUMENTS,
    DURATION,
    FLAGS,
    KIND,
    RESULT,
    RUN,
    START,
    Event,
    PayloadIndex,
)
from shadowcap._journal.reader import Journal

CallOutcome = Literal["returned", "raised", "failed", "cancelled"]

_PACKED_NONE: Final = b"\xc0"
_RESPONSE_HEAD_PREFIX: Final = 0x85  # a msgpack map of five entries
_PACKED_REASON_KEY: Final = b"\xa6reason"
_OPAQUE_FLAGS: Final = events.ARGUMENTS_OPAQUE | events.RESULT_OPAQUE
_CALL_KINDS: Final = frozenset({events.CALL, events.RUN_START, events.RUN_END})
_EPOCH: Final = datetime.fromtimestamp(0, UTC)

# Response headers that differ between otherwise identical responses.
_VOLATILE_HEADERS: Final = frozenset(
    """
    age alt-svc connection content-length date expires keep-alive nel report-to reporting-endpoints server
    server-timing transfer-encoding via
    cf-cache-status cf-ray traceparent tracestate x-amz-cf-id x-amz-cf-pop x-amz-id-2 x-cache x-cache-hits
    x-cloud-trace-context x-runtime x-served-by x-timer
    """.split()  # noqa: SIM905
)
_VOLATILE_HEADER_SUFFIXES: Final = (
    *("request-id", "requestid", "trace-id", "correlation-id"),
    *("response-time", "process-time", "processing-ms", "service-time"),
)


class BodyView:
    """The BODY events of one HTTP request or response."""

    __slots__ = ("_journal", "chunks", "end")

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.chunks: list[Event] = []
        self.end: str | None = None  # "exhausted", "closed", "failed" or "cancelled"; None if still open

    def iter_contents(self) -> Iterator[object]:
        """Yield the decompressed bytes of each chunk, or the value stored instead, such as an exception."""
        return (read_chunk_content(self._journal, chunk) for chunk in self.chunks)

    def read_bytes(self) -> bytes | None:
        """Return the decompressed body, or None if any chunk was not captured."""
        if any(
            chunk[FLAGS] & (events.RESULT_OPAQUE | events.RAISED) == events.RESULT_OPAQUE
            for chunk in self.chunks
        ):
            return None
        return b"".join(content for content in self.iter_contents() if type(content) is bytes)

    def decode_value(self) -> object:
        """Return the body as parsed JSON, text or bytes. If it was not captured, return an opaque object."""
        from shadowcap.adapters._http.model import parse_json_container

        if (content := self.read_bytes()) is None:
            return object()
        try:
            text = content.decode()
        except UnicodeDecodeError:
            return content
        return text if (container := parse_json_container(text)) is None else container


class ResponseView:
    """The response of an outgoing HTTP call. `headers` holds [name, value] lists, and is not validated."""

    __slots__ = ("body", "headers", "reason", "status", "version")

    def __init__(self, journal: Journal, head: dict[str, Any]) -> None:
        self.status: int = head["status"]
        self.reason: str = head["reason"]
        self.version: str = head["version"]
        self.headers: list[Any] = head["headers"]
        self.body = BodyView(journal)


class CallView:
    """One event with its decoded header: usually a call, or the start or end of a run.

    Payloads are read on demand. `iter_calls` and `iter_event_views` also set `response` for an outgoing HTTP
    call, and `request_body` for the start of a run.
    """

    __slots__ = ("event", "event_context", "journal", "kind", "operation_info", "request_body", "response")

    def __init__(self, journal: Journal, event: Event) -> None:
        self.journal = journal
        self.event = event
        self.kind = event[KIND]
        self.event_context, self.operation_info = journal.reader.decode_event_header(event)
        self.response: ResponseView | None = None
        self.request_body: BodyView | None = None

    @property
    def name(self) -> str:
        return f"{self.operation_info.resource}.{self.operation_info.operation}"

    @property
    def flags(self) -> int:
        return self.event[FLAGS]

    @property
    def is_shared(self) -> bool:
        return bool(self.event[FLAGS] & events.SHARED)

    @property
    def is_opaque(self) -> bool:
        """Whether a policy omitted any of its values, or one could not be captured."""
        body = self.response.body if self.response else self.request_body
        return any(event[FLAGS] & _OPAQUE_FLAGS for event in (self.event, *(body.chunks if body else ())))

    @property
    def outcome(self) -> CallOutcome:
        flags = self.event[FLAGS]
        if flags & events.CANCELLED:
            return "cancelled"
        if flags & events.RAISED:
            return "raised"
        return "failed" if flags & events.FAILED else "returned"

    @property
    def run_number(self) -> int:
        """The number of its run within the session, or 0 outside any run."""
        return self.event[RUN]

    @property
    def run_id(self) -> str | None:
        return self.journal.format_run_id(self.event[RUN]) if self.event[RUN] else None

    @property
    def start_offset_ns(self) -> int:
        """The start time, in nanoseconds since the session began."""
        return self.event[START]

    @property
    def start_time_ns(self) -> int:
        """The start time, in nanoseconds since the Unix epoch."""
        return int(self.journal.reader.header.get("started", 0) + self.event[START])

    @property
    def start_time(self) -> datetime:
        return _EPOCH + timedelta(microseconds=self.start_time_ns // 1000)

    @property
    def duration_ns(self) -> int:
        """The duration of the call, which for HTTP ends with the response head."""
        return self.event[DURATION]

    @property
    def receive_duration_ns(self) -> int:
        """The time from the response head to the last body chunk, or 0 if there is no chunk."""
        if self.response is None or not self.response.body.chunks:
            return 0
        return max(self.response.body.chunks[-1][START] - self.event[START] - self.event[DURATION], 0)

    def read_payload(self, field: PayloadIndex) -> bytes:
        """Return the packed value of `field` as it is stored. An empty field reads as None."""
        return self.journal.read_payload(self.event[field]) or _PACKED_NONE

    def read_payload_with_body(self, field: PayloadIndex) -> bytes:
        """Like `read_payload`, but with the decoded HTTP body under the key "body".

        The request body of a run is complete only after the iterator has passed the end of the run.
        """
        packed = self.read_payload(field)
        if field == RESULT and self.response is not None:
            return _insert_body(packed, self.response.body)
        if field == ARGUMENTS and self.request_body is not None and self.request_body.chunks:
            return _insert_body(packed, self.request_body)
        return packed


def _insert_body(packed: bytes, body: BodyView) -> bytes:
    value = body.decode_value()
    fields = unpack_tree(packed)
    return pack_tree({**fields, "body": unpack_tree(encode(value)[0])}) if type(fields) is dict else packed


class _BodyLinker:
    """Creates the views of one session, and attaches each BODY event to the call or run that owns it."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._request_bodies: dict[int, BodyView] = {}  # by run number, until the run ends
        self.open_calls: dict[int, CallView] = {}  # by body number, until the body ends

    def create_view(self, event: Event) -> CallView:
        view = CallView(self._journal, event)
        if view.kind == events.CALL:
            result = view.read_payload(RESULT)
            # The byte checks avoid unpacking most other results.
            if result[0] == _RESPONSE_HEAD_PREFIX and _PACKED_REASON_KEY in result:
                head = unpack_tree(result)
                if (body_number := get_body_number(head)) is not None:
                    view.response = ResponseView(self._journal, head)
                    self.open_calls[body_number] = view
        elif view.kind == events.RUN_START:
            view.request_body = self._request_bodies[event[RUN]] = BodyView(self._journal)
        elif view.kind == events.RUN_END:
            self._request_bodies.pop(event[RUN], None)
        return view

    def add_chunk(self, chunk: Event) -> CallView | None:
        """Attach `chunk` to its body. Return the call if this chunk ends its response."""
        body_number, _, end = parse_chunk_header(self._journal.read_payload(chunk[ARGUMENTS]))
        if body_number < 0 and (body := self._request_bodies.get(chunk[RUN])):
            body.chunks.append(chunk)
            body.end = end
        elif (call := self.open_calls.get(body_number)) and call.response:
            call.response.body.chunks.append(chunk)
            call.response.body.end = end
            if end is not None:
                return self.open_calls.pop(body_number)
        return None


def iter_event_views(session: Journal) -> Iterator[CallView]:
    """Yield a view of every event of one session, in journal order. Bodies fill in as iteration proceeds."""
    linker = _BodyLinker(session)
    for _, event in session.reader.enumerate_events(None):
        if event[KIND] == events.BODY:
            linker.add_chunk(event)
        yield linker.create_view(event)


def iter_calls(journal: Journal, run_id: str | None, with_streams: bool = False) -> Iterator[CallView]:
    """Yield the calls, run starts and run ends of every session, or only those of the run `run_id`.

    They are in completion order, and an HTTP call completes with its response body. `with_streams` adds the
    reads and writes of stream arguments.
    """
    kinds = _CALL_KINDS | {events.INPUT_STREAM} if with_streams else _CALL_KINDS
    for session in journal.parts() if run_id is None else [journal.part(run_id)]:
        linker = _BodyLinker(session)
        run_number = None if run_id is None else session.get_run_number(run_id)
        for _, event in session.reader.enumerate_events(run_number):
            if event[KIND] == events.BODY:
                if (completed_call := linker.add_chunk(event)) is not None:
                    yield completed_call
            elif event[KIND] in kinds and (view := linker.create_view(event)).response is None:
                yield view
        yield from linker.open_calls.values()


def get_problems(journal: Journal, run_id: str | None) -> list[str]:
    """Return the reasons why the data that `iter_calls` yields for these arguments is incomplete."""
    return journal.problems if run_id is None else journal.run(run_id).problems


def get_body_number(result: object) -> int | None:
    """Return the body number in the unpacked call result `result`, or None if it is not a response head."""
    match result:
        case {"status": int(), "reason": str(), "version": str(), "headers": list(), "body": int(number)}:
            return number
    return None


def parse_chunk_header(packed: bytes) -> tuple[int, list[object], str | None]:
    """Parse the arguments of a BODY event into (body number, read sizes, how the body ended)."""
    match unpack_tree(packed):
        case [int(number), list(sizes), str() | None as end]:
            return number, sizes, end
    raise JournalError("the arguments of a body chunk must be [number, sizes, end]")


def read_chunk_content(journal: Journal, chunk: Event) -> object:
    """Return the decompressed bytes of the BODY event `chunk`, or the value stored in their place."""
    match content := unpack_tree(journal.read_payload(chunk[RESULT])):
        case {"decoded": [list(), bytes(data)]}:
            return data
        case {"encoded": [list(codings), bytes(data)]}:
            return decompress_chunk(codings, data)["decoded"][1]
    return content


def decompress_chunk(codings: list[str], data: bytes) -> dict[str, Any]:
    """Convert the content of a chunk from the "encoded" storage form to the "decoded" form."""
    from shadowcap.adapters._http.content_encoding import decode_stored_body

    try:
        return decode_stored_body(codings, data)
    except Exception as error:  # each decompression library has its own exception type
        raise JournalError(f"a body cannot be decompressed ({type(error).__name__})") from error


def iter_stable_headers(headers: Iterable[object], has_body: bool) -> Iterator[tuple[str, object]]:
    """Yield the (lowercase name, value) pairs that are equal in identical responses, sorted by name."""
    pairs = [(str(pair[0]).lower(), pair[1]) for pair in headers if type(pair) is list and len(pair) == 2]
    for name, value in sorted(pairs, key=lambda pair: pair[0]):
        is_head_length = name == "content-length" and not has_body and value != "0"  # of a HEAD request
        if is_head_length or not _is_volatile_header(name):
            yield name, _strip_cookie_expiry(value) if name == "set-cookie" and type(value) is str else value


def _is_volatile_header(name: str) -> bool:
    is_quota = "ratelimit" in name.replace("-", "") and ("remaining" in name or "reset" in name)
    return is_quota or name in _VOLATILE_HEADERS or name.endswith(_VOLATILE_HEADER_SUFFIXES)


def _strip_cookie_expiry(header_value: str) -> str:
    """Remove the date from the Expires attribute, unless it is in 1970, which deletes the cookie."""
    cookie, *attributes = header_value.split(";")
    for index, attribute in enumerate(attributes):
        if attribute.strip().lower().startswith("expires=") and "1970" not in attribute:
            attributes[index] = " expires"
    return ";".join([cookie, *attributes])
