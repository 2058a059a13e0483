"""Converts a served response or an exception to the outcome of its run, also for journal format 1."""

import re
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Final

from shadowcap._codec.encoder import encode
from shadowcap._runtime.context import CallContext
from shadowcap.adapters.inbound.cookies import CookieChecksums
from shadowcap.adapters.inbound.response_body import (
    DEBUG_PAGE,
    TRACEBACK_HEADING,
    UNDECODABLE,
    FileHasher,
    FileRange,
    ResponseBodyCollector,
    mask_addresses,
)
from shadowcap.adapters.inbound.runs import (
    BodyContent,
    ErrorDescription,
    HeaderMap,
    RecordedRequest,
    RequestOutcome,
    group_headers,
    join_header,
    list_values,
)

_FORMAT_1_FILE_PREFIX_BYTES: Final = 1 << 18  # format 1 hashed only this prefix of a file

_SHORT_COOKIE = re.compile(r'([^=]*)="?[^;"]{1,11}"?(?:;|$)')
_HEX_NUMBER = re.compile(r"\b0x[0-9a-f]{6,16}\b")

# Python 3.13 renamed four phrases, and frameworks differ in which they send.
_STANDARD_REASONS: Final = {
    *(f"{status.value} {status.phrase}".lower() for status in HTTPStatus),
    *("413 content too large", "413 request entity too large"),
    *("414 uri too long", "414 request-uri too long"),
    *("416 range not satisfiable", "416 requested range not satisfiable"),
    *("422 unprocessable content", "422 unprocessable entity"),
}


class ServedResponse:
    """The response that an application is sending. `recorded` is the outcome being replayed, or empty."""

    __slots__ = (
        "_body",
        "_cookie_checksums",
        "_delivered_body",
        "_engine",
        "_reason",
        "_recorded_outcome",
        "hasher",
        "headers",
        "status",
        "trailers",
    )

    def __init__(
        self,
        context: CallContext,
        request: RecordedRequest,
        recorded: RequestOutcome,
        status: int,
        reason: str,
        headers: HeaderMap,
    ) -> None:
        engine = context.engine
        self.status = status
        self.headers = headers
        self.trailers: list[tuple[str, str]] | None = None  # a list, if the response announced trailers
        self.hasher: FileHasher | None = None
        self._engine = engine
        self._reason = reason
        self._recorded_outcome = recorded
        self._body = ResponseBodyCollector(headers, engine.redactor)
        self._delivered_body: BodyContent | None = None  # set only if data was sent after a disconnect
        self._cookie_checksums: list[str] = []
        if "set-cookie" in headers:
            self._cookie_checksums = CookieChecksums(context, request, recorded).compute_checksums(headers)
            # Register the cookie as a secret now: the client may send it back before this run ends.
            engine.redactor.redact_sent(encode({"set-cookie": headers["set-cookie"]})[0])

    def add_data(self, data: bytes) -> None:
        self._body.add_data(data)

    def add_file(self, file_range: FileRange) -> None:
        if self._engine.format_version == 1:
            self._body = ResponseBodyCollector(self.headers, self._engine.redactor)
            file_range = file_range._replace(length=min(file_range.length, _FORMAT_1_FILE_PREFIX_BYTES))
        digest = self._body.begin_file(file_range.length)
        self.hasher = FileHasher(file_range, digest, may_use_thread=not self._engine.is_replaying)

    def mark_undelivered(self, has_exception: bool) -> None:
        """Mark the rest of the body as sent after the client disconnected."""
        if self._delivered_body is None:
            self._delivered_body = self._body.get_content(self.status, has_exception)

    def get_content_length(self) -> int | None:
        declared_length = join_header(self.headers, "content-length")
        return int(declared_length) if declared_length.isdecimal() else None

    def build_fields(self, has_exception: bool, is_complete: bool, is_disconnected: bool) -> RequestOutcome:
        """Return the outcome fields that describe the response. Fields with default values are omitted."""
        body = self._body.get_content(self.status, has_exception)
        fields: RequestOutcome = {"headers": self.headers, "body": body}
        if self._delivered_body is not None:
            fields["body"] = self._delivered_body
        if (full_body := self._get_full_body(body, is_complete)) is not None:
            fields["full_body"] = full_body
        if self.trailers is not None:
            fields["trailers"] = group_headers(self.trailers)
        if self._reason and f"{self.status} {self._reason}".lower() not in _STANDARD_REASONS:
            fields["reason"] = self._reason
        if self._cookie_checksums:
            fields["cookie_checksums"] = self._cookie_checksums
        if not is_disconnected:
            if not is_complete:
                fields["unfinished"] = True
            elif "content-length" in self.headers and self.get_content_length() != self._body.sent_bytes:
                fields["declared_length"] = self.headers["content-length"]
        return fields

    def _get_full_body(self, body: BodyContent, is_complete: bool) -> BodyContent | None:
        """Return the outcome's "full_body", which includes data sent after a disconnect, or None to omit it.

        The point at which a disconnect cancels a stream is a race, so only a completed body is stored.
        """
        if not self._recorded_outcome:
            return body if is_complete and self._delivered_body is not None else None
        if (expected := self._recorded_outcome.get("full_body")) is None:
            return None
        if type(body) is not type(expected) or type(body) is dict or body == expected:
            return body
        # A middleware may complete a stream whose producer was cancelled, in either run.
        is_stream = "content-length" not in self.headers
        if (_has_prefix(expected, body) and (is_stream or not is_complete)) or (
            is_stream and _has_prefix(body, expected)
        ):
            self._engine.report_uncompared(
                "the end of a stream, which the client never received, was not compared"
            )
            return expected
        return body


def _has_prefix(body: BodyContent, prefix: BodyContent) -> bool:
    """Return whether `body` starts with `prefix`. A digest has no prefix."""
    return not isinstance(body, Mapping) and not isinstance(prefix, Mapping) and body[: len(prefix)] == prefix


def describe_error(error: BaseException) -> ErrorDescription:
    """Return the type and message of `error` without memory addresses, as stored in an outcome."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:  # a task group wrapped it
        error = error.exceptions[0]
    error_type, message = type(error), ""
    with suppress(Exception):
        message = mask_addresses(str(error))
    name = f"{error_type.__module__}.{error_type.__qualname__}".removeprefix("builtins.")
    description: ErrorDescription = {"type": name, "message": message}
    if isinstance(error, BaseExceptionGroup):
        description["exceptions"] = sorted(map(describe_error, error.exceptions), key=str)
    return description


def downgrade_outcome(outcome: RequestOutcome, recorded: RequestOutcome) -> RequestOutcome:
    """Reduce a replayed `outcome` to what journal format 1 stored, for comparison with `recorded`."""
    downgraded: RequestOutcome = {"status": outcome["status"], "route": outcome["route"]}
    if "body" in outcome and not ("error" in outcome and outcome["status"] >= 500):
        downgraded["headers"] = outcome["headers"]
        downgraded["body"] = _downgrade_body(outcome["body"], outcome["status"])
    if "error" in outcome:
        downgraded["error"] = _downgrade_error(outcome["error"])
    if "cause" in outcome:
        downgraded["cause"] = _downgrade_error(outcome["cause"])
    if "disconnect" in outcome:
        downgraded["disconnect"] = outcome["disconnect"]
    if cookies := downgraded.get("headers", {}).get("set-cookie"):
        names = [match[1] for cookie in list_values(cookies) if (match := _SHORT_COOKIE.match(cookie))]
        downgraded["short"] = names + recorded.get("short", [])
    return downgraded


def _downgrade_error(error: ErrorDescription) -> ErrorDescription:
    return {"type": error["type"], "message": _HEX_NUMBER.sub("0x", error["message"])}


def _downgrade_body(body: BodyContent, status: int) -> BodyContent:
    if type(body) is dict and "sent as" in body:
        return DEBUG_PAGE if body["sent as"] == DEBUG_PAGE["sent as"] else UNDECODABLE
    return DEBUG_PAGE if status >= 500 and type(body) is str and TRACEBACK_HEADING in body else body
