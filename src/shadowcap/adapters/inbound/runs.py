"""The schema of a request's run: its operation, arguments and outcome, and how outcomes are compared."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Final, NamedTuple, NotRequired, TypedDict, cast

from shadowcap._codec.encoder import encode
from shadowcap._codec.msgpack_io import Tree, pack_plain, unpack_tree
from shadowcap._codec.placeholders import PLACEHOLDER_PATTERN, has_placeholder
from shadowcap._journal.format.events import OperationInfo
from shadowcap._journal.read.models import Run
from shadowcap._runtime.operation import Operation
from shadowcap.adapters._http.model import parse_json_container

HeaderMap = dict[str, str | list[str]]
"""Header values by lower-case name. A repeated header has a list of values."""

BodyContent = str | bytes | Mapping[str, object]
"""A stored response body, or a mapping with its digest or the reason why it was not stored."""

# docs/inbound.md lists each of these sets, and a test compares the two.
IGNORED_HEADERS: Final = frozenset(
    """
    connection content-length date keep-alive server server-timing transfer-encoding
    sentry-trace traceparent traceresponse tracestate x-amzn-trace-id
    """.split()  # noqa: SIM905
)
ID_HEADERS: Final = frozenset(
    {"correlation-id", "request-id", "x-correlation-id", "x-request-id", "x-trace-id"}
)
DURATION_HEADERS: Final = frozenset({"x-process-time", "x-response-time", "x-runtime"})
FILE_HEADERS: Final = frozenset({"etag", "last-modified"})  # a checkout changes file modification times
BODY_HASH_HEADERS: Final = frozenset({"content-md5", "etag"})
UNORDERED_HEADERS: Final = frozenset(
    {"access-control-allow-headers", "access-control-allow-methods", "allow", "vary"}
)
_IGNORED_IN_FORMAT_1 = IGNORED_HEADERS | ID_HEADERS | DURATION_HEADERS | {"age", "content-md5"}

_UNCOMPARED_FIELDS = ("format", "route", "short", "unconsumed")
_DURATION = re.compile(r"[\d.:]+(?:e-\d+)? ?(?:[mnuµ]?s|secs?|seconds)?")
_TOKEN = re.compile(
    r"[\w+/-]{20}|(?=[\w+/-]*[a-z])(?=[\w+/-]*[A-Z])[\w+/-]{12}|(?=[a-zA-Z]*\d)[a-zA-Z\d]{12}", re.ASCII
)
_COOKIE_DATE = re.compile(r"(?i)(;\s*expires=)(?![^;]*1970)[^;]*")
_REDACTED_COOKIE_VALUE = re.compile(f"=[^;]*?{PLACEHOLDER_PATTERN().pattern.decode()}[^;]*")

INBOUND_RESOURCE: Final = "inbound"

# A test's client generates these anew each time. They are stored, but ignored when requests are matched.
_VOLATILE_HEADERS = """
    baggage content-length content-type host origin referer sentry-trace traceparent tracestate
    user-agent x-amzn-trace-id x-correlation-id x-request-id
""".split()  # noqa: SIM905
_IGNORED_REQUEST_FIELDS = ("connection", *(f"headers.{name}" for name in _VOLATILE_HEADERS))
_INFO_PREFIX, _, _INFO_SUFFIX = OperationInfo(INBOUND_RESOURCE, "?").pack().partition(pack_plain("?"))

_TEMPLATE_OPERATION = Operation(OperationInfo(INBOUND_RESOURCE, "request"), ignore=_IGNORED_REQUEST_FIELDS)

BODY_OPERATION: Final = Operation(OperationInfo("client", "request"))
DISCONNECT_OPERATION: Final = Operation(OperationInfo("client", "disconnect"))

_RUN_NAME = re.compile(r"\S+ .*", re.DOTALL)
_TRACE_PARENT = re.compile(r"\s*(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class ConnectionInfo(TypedDict, total=False):
    """What is recorded of an ASGI scope or a WSGI environ besides the HTTP request."""

    version: str | None
    scheme: str | None
    client: list[str | int | None]
    server: list[str | int | None]
    root: str | None
    asgi: dict[str, str] | None
    raw_path: str
    extensions: list[str]
    environ: dict[str, object]


class RecordedRequest(TypedDict):
    """The arguments of a request's run."""

    method: str
    path: str
    headers: HeaderMap
    connection: ConnectionInfo
    query: NotRequired[str]  # includes the leading "?"
    body: NotRequired[bool]  # present if the request may have a body, which is stored as chunks


class ErrorDescription(TypedDict):
    """An exception in an outcome. `exceptions` lists the members of an exception group."""

    type: str
    message: str
    exceptions: NotRequired[list["ErrorDescription"]]


class DisconnectInfo(TypedDict, total=False):
    """The point at which the client disconnected."""

    chunks: int  # response chunks sent before the disconnect
    poll: int  # index of the receive() call after the body that reported it, or -1 during the body
    answered: bool  # the response had started
    sending: bool  # a send() call was in progress
    refused: bool  # send() raised OSError


class RequestOutcome(TypedDict, total=False):
    """The result of a request's run."""

    format: int  # absent in journal format 1
    status: int
    reason: str  # a nonstandard reason phrase
    route: str | None
    headers: HeaderMap
    trailers: HeaderMap
    body: BodyContent  # as far as the client received it
    full_body: BodyContent  # including data sent after a disconnect
    declared_length: str | list[str]  # a Content-Length that differs from the body's length
    unfinished: bool
    messages: list[dict[str, object]]  # extension messages
    cookie_checksums: list[str]
    short: list[str]  # format 1 only: the names of cookies with short values
    error: ErrorDescription  # escaped the application
    cause: ErrorDescription  # was rendered as an error page
    disconnect: DisconnectInfo
    unconsumed: list[str]  # locations of credentials that no port consumed


class Description(NamedTuple):
    """A summary of the request and the response in a run, as returned by `describe`.

    Attributes:
        method: The request method.
        path: The request path, without the query.
        route: The framework's path template, such as "/orders/{id}", or None if it is unknown.
        status: The response status, or None if the run did not end.
        trace_id: The trace id in a valid `traceparent` header, or None.
        error: The exception that escaped or became an error page, such as "KeyError: 'total'", or None.
    """

    method: str
    path: str
    route: str | None
    status: int | None
    trace_id: str | None
    error: str | None


def is_request(run: Run) -> bool:
    """Return whether `run` is an HTTP request.

    Args:
        run: A run from `Journal.runs()`.

    Returns:
        True if the middleware recorded `run` and its request is stored. False for an `@entry` run.
    """
    return _RUN_NAME.fullmatch(run.name) is not None and get_request(run) is not None


def get_request(run: Run) -> RecordedRequest | None:
    """Return the request stored in `run`, or None if it has none."""
    match run.arguments:
        case {"method": str(), "path": str(), "headers": dict(), "connection": dict()} as request:
            return cast("RecordedRequest", dict(request))
    return None


def get_outcome(run: Run) -> RequestOutcome:
    """Return the outcome stored in `run`, which is empty if the run did not end."""
    outcome = run.result
    return cast("RequestOutcome", outcome) if type(outcome) is dict else {}


def describe(run: Run) -> Description:
    """Summarize the request and the response in `run`.

    Args:
        run: A run for which `is_request` is true.

    Returns:
        The method, path, route, status, trace id and error.

    Raises:
        ValueError: `run` is not an HTTP request, or its request was not stored.
    """
    request, outcome = get_request(run), get_outcome(run)
    if request is None:
        raise ValueError(f"run {run.id} ({run.name}) is not an HTTP request, or its request was not stored")
    trace_match = _TRACE_PARENT.match(join_header(request["headers"], "traceparent"))
    error = outcome.get("error") or outcome.get("cause")
    return Description(
        request["method"],
        request["path"],
        outcome.get("route"),
        outcome.get("status"),
        trace_match and trace_match[1],
        f"{error['type']}: {error['message']}".removesuffix(": ") if error else None,
    )


class _RequestOperation(Operation):
    """The entry point operation of a request, named after its method and path.

    Paths contain ids, so most names occur once. To make instances cheap, every attribute that does not depend
    on the name is a class attribute.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.packed_info = _INFO_PREFIX + pack_plain(name) + _INFO_SUFFIX

    def __str__(self) -> str:
        return self.name

    def format_ignore_hint(self, paths: str) -> str:
        return f"Profile(ignore={paths})"

    format_outcome_ignore_hint = format_ignore_hint

    def normalize_outcome(self, outcome: object) -> Any:
        return normalize_outcome(outcome)


for _field in Operation.__slots__:
    setattr(_RequestOperation, _field, getattr(_TEMPLATE_OPERATION, _field))

get_request_operation = lru_cache(1024)(_RequestOperation)


def get_body_number(run_number: int) -> int:
    """Return the number of a run's request body. It is negative, since calls number their bodies from 1."""
    return -run_number


def get_disconnect_number(run_number: int) -> int:
    """Return the body number of a run's disconnect, an empty body that is ordered but never matched."""
    return -run_number - (1 << 48)


def group_headers(pairs: Iterable[tuple[str, str]]) -> HeaderMap:
    headers: HeaderMap = {}
    for name, value in pairs:
        name = name.lower()
        headers[name] = [*list_values(headers[name]), value] if name in headers else value
    return headers


def list_values(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def join_header(headers: HeaderMap, name: str) -> str:
    value = headers.get(name, "")
    return value if isinstance(value, str) else ", ".join(value)


def flatten_headers(headers: HeaderMap) -> list[tuple[str, str]]:
    return [(name, value) for name, values in headers.items() for value in list_values(values)]


def is_token(text: str) -> bool:
    """Return whether `text` contains something that looks like a random id or a hash."""
    return _TOKEN.search(text) is not None


def normalize_outcome(outcome: object) -> Any:
    """Return the fields of `outcome` that are compared, with headers normalized and a JSON body parsed."""
    if type(outcome) is not dict:
        return outcome
    normalized = {name: value for name, value in outcome.items() if name not in _UNCOMPARED_FIELDS}
    for name in normalized.keys() & {"headers", "trailers"}:
        if type(normalized[name]) is dict:
            normalized[name] = _normalize_headers(normalized[name], outcome)
    for name in normalized.keys() & {"body", "full_body"}:
        normalized[name] = _parse_body(normalized[name])
    return normalized | {"disconnect": True} if "disconnect" in normalized else normalized


def _normalize_headers(headers: HeaderMap, outcome: Mapping[str, Any]) -> HeaderMap:
    body, is_format_1 = outcome.get("body"), "format" not in outcome
    ignored = set(_IGNORED_IN_FORMAT_1 if is_format_1 else IGNORED_HEADERS)
    ignored.update(name for name in ID_HEADERS if is_token(join_header(headers, name)))
    ignored.update(name for name in DURATION_HEADERS if _DURATION.fullmatch(join_header(headers, name)))
    if (type(body) is dict and "file" in body) or {"accept-ranges", "last-modified"} <= headers.keys():
        ignored |= FILE_HEADERS
        if is_format_1:  # format 1 hashed only a prefix of a file
            ignored.remove("content-length")
    compared = {name: value for name, value in headers.items() if name not in ignored}
    if type(body) is dict or has_placeholder(encode(body)[0]):
        # These headers depend on the exact bytes, and a placeholder differs from its secret even in length.
        for name in compared.keys() & BODY_HASH_HEADERS:
            if is_format_1 or is_token(join_header(compared, name)):
                del compared[name]
        vary = [
            name
            for name in join_header(compared, "vary").split(",")
            if name.strip().lower() != "accept-encoding"
        ]
        compared |= {"content-encoding": "", "vary": ",".join(vary)}
    for name in compared.keys() & UNORDERED_HEADERS:
        compared[name] = ", ".join(sorted(join_header(compared, name).replace(",", " ").split()))
    if "set-cookie" in compared:
        compared["set-cookie"] = _normalize_cookies(list_values(compared["set-cookie"]), outcome)
    return compared


def _normalize_cookies(cookies: list[str], outcome: Mapping[str, Any]) -> list[str]:
    """Sort `cookies` by name, and mask the placeholders of those that are compared by checksum.

    The kind of placeholder that a constant value gets depends on which other requests contained it.
    """
    if "format" in outcome:
        masked_names = [checksum.partition(" ")[2] for checksum in outcome.get("cookie_checksums", ())]
    else:  # format 1 has no checksums, and did not record the clock that http.cookies reads
        masked_names = outcome.get("short", [])
        cookies = [_COOKIE_DATE.sub(r"\1date", cookie) for cookie in cookies]
    cookies = [
        _REDACTED_COOKIE_VALUE.sub("=***", cookie, 1) if cookie.partition("=")[0] in masked_names else cookie
        for cookie in cookies
    ]
    return sorted(cookies, key=lambda cookie: cookie.partition("=")[0])


def _parse_body(body: Tree) -> Tree:
    structure = parse_json_container(body) if type(body) is str else None
    return body if structure is None else unpack_tree(encode(structure)[0])
