"""Records one request, its body and its response as a run, independently of ASGI and WSGI."""

import re
import sys
from asyncio import CancelledError
from collections import deque
from collections.abc import Callable, MutableMapping
from functools import partial
from types import FrameType
from typing import Any, Final, Unpack, cast

from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.formatting import escape_unprintable
from shadowcap._codec.msgpack_io import pack_plain
from shadowcap._errors import ReplayAborted, ReplayError
from shadowcap._instrumentation.caller_filter import get_module_name
from shadowcap._interrupts import reraise_interrupt
from shadowcap._ports.entry import RunContextManager
from shadowcap._redaction.redactor import Redactor
from shadowcap._runtime.branches import get_executor_id
from shadowcap._runtime.context import CallContext, SuppressedContext, active_engines
from shadowcap._runtime.engine import BodyChunk, BodySink, RecordingEngine, ReplayEngine
from shadowcap.adapters._http.body import RecordedBody
from shadowcap.adapters._http.model import ResponseHead
from shadowcap.adapters._http.multipart import MultipartRewriter, find_boundaries
from shadowcap.adapters.inbound.credentials import (
    MAX_AUDITED_CALLS,
    CredentialAudit,
    logger,
    register_content_tokens,
    register_request_tokens,
)
from shadowcap.adapters.inbound.replayed_request import ReplayedRequest
from shadowcap.adapters.inbound.response_body import FileHasher, SentFile, open_file_range
from shadowcap.adapters.inbound.responses import ServedResponse, describe_error, downgrade_outcome
from shadowcap.adapters.inbound.runs import (
    BODY_OPERATION,
    DISCONNECT_OPERATION,
    DisconnectInfo,
    ErrorDescription,
    HeaderMap,
    RecordedRequest,
    RequestOutcome,
    get_body_number,
    get_disconnect_number,
    get_request_operation,
    join_header,
)

__tracebackhide__ = True  # pytest shows the application's frames, not these

_MAX_SAMPLE_BYTES = 65_536

_IN_PROCESS_CLIENT_MODULES = ("httpx.", "httpx2.", "werkzeug.test", "django.test.")

# The key in an ASGI scope or WSGI environ that holds the ReplayedRequest, and later the InboundExchange.
REQUEST_KEY: Final = "shadowcap.request"
MAX_MESSAGES: Final = 10_000  # extension messages per response
_MAX_RUN_PATH_LENGTH = 512
_PLACEHOLDER = re.compile(r"shadowcap-(?:secret|any)-[0-9]{9}")  # a test may send back a replayed placeholder


class InboundExchange:
    """The state of one request's run, which the ASGI or WSGI middleware updates.

    Its methods raise only replay failures and exceptions from signal handlers. Any other error marks the run
    as incomplete, and does not reach the application.
    """

    __slots__ = (
        "_active_run",
        "_cause",
        "_chunk_count",
        "_delivered_chunk_limit",
        "_disconnect",
        "_messages",
        "_recorded_outcome",
        "_replayed",
        "_request",
        "_request_body",
        "context",
        "is_complete",
        "is_from_journal",
        "response",
        "route",
    )

    def __init__(
        self, active_run: RunContextManager, request: RecordedRequest, replayed: ReplayedRequest | None
    ) -> None:
        self.context = active_run.context
        self.route: str | None = None
        self.is_from_journal = replayed is not None  # false if a live client sent the request
        self.is_complete = False  # the application has sent the whole body
        self.response: ServedResponse | None = None
        self._replayed = replayed
        self._active_run = active_run
        self._request = request
        self._recorded_outcome: RequestOutcome = {} if replayed is None else replayed.outcome
        self._messages: list[dict[str, object]] = []
        self._request_body: RequestBodyRecorder | None = None
        # The exception that a framework rendered as an error page.
        self._cause: ErrorDescription | None = None
        self._chunk_count = 0
        self._disconnect: DisconnectInfo | None = None
        self._delivered_chunk_limit = None if replayed is None else replayed.delivered_chunk_limit
        run = self.context.run
        run.request = self
        if not self.context.engine.is_replaying:
            run.sent_arguments = deque(maxlen=MAX_AUDITED_CALLS)

    @property
    def should_record_body(self) -> bool:
        return "body" in self._request and not self.is_from_journal

    def record_received(self, data: bytes, is_last: bool = False) -> None:
        """Record `data`, which the application read from the request body. Empty `data` marks the end."""
        self._update_request_body(RequestBodyRecorder.add_data, data, is_last)

    def record_receive_error(self, error: BaseException) -> None:
        self._update_request_body(RequestBodyRecorder.record_error, error)

    def _update_request_body(self, method: Callable[..., None], *args: object) -> None:
        try:
            if self._request_body is None:
                self._request_body = RequestBodyRecorder(self.context, self._request["headers"])
            method(self._request_body, *args)
        except Exception as error:
            self.report_internal_error(error)

    @property
    def hasher(self) -> FileHasher | None:
        """The hasher of a file being sent. Wait for it before adding to the body and before `finish_run`."""
        return None if self.response is None else self.response.hasher

    def start_response(self, status: int, headers: HeaderMap, reason: str = "") -> ServedResponse:
        self.response = ServedResponse(
            self.context, self._request, self._recorded_outcome, status, reason, headers
        )
        return self.response

    def record_sent(self, data: bytes) -> None:
        try:
            if data and self.response is not None:
                self._count_chunk(self.response)
                self.response.add_data(data)
        except Exception as error:
            self.report_internal_error(error)

    def record_sent_file(self, file: SentFile, offset: int | None = None, length: int | None = None) -> bool:
        """Record a `file` that the server sends itself. Return False if it is not a readable regular file."""
        try:
            if self.response is not None:
                file_range = open_file_range(file, offset, length)
                self._count_chunk(self.response)
                self.response.add_file(file_range)
        except Exception as error:
            reraise_interrupt(error)
            return False
        return self.response is not None

    def _count_chunk(self, response: ServedResponse) -> None:
        self._stop_hasher()
        if self._chunk_count == self._delivered_chunk_limit:
            response.mark_undelivered(self._cause is not None)
        else:
            self._chunk_count += 1

    def _stop_hasher(self) -> None:
        if self.response is not None and (hasher := self.response.hasher) is not None:
            self.response.hasher = None
            if failure_reason := hasher.stop():
                self._mark_incomplete(failure_reason)

    def add_message(self, message: dict[str, object]) -> None:
        """Record an extension `message`, which carries neither the response's headers nor its body."""
        if len(self._messages) < MAX_MESSAGES:
            self._messages.append(message)
        else:
            self._mark_incomplete(f"the response has more than {MAX_MESSAGES} extension messages")

    def record_error_page(self, error: BaseException) -> None:
        """Record `error`, which a framework caught and rendered as an error page."""
        self._cause = describe_error(error)

    def record_disconnect(self, **details: Unpack[DisconnectInfo]) -> bool:
        """Record that the client disconnected before the response ended. Return False if already recorded."""
        if self._disconnect is not None:
            return False
        self._disconnect = {"chunks": self._chunk_count, **details}
        if self._delivered_chunk_limit is None:
            self._delivered_chunk_limit = self._chunk_count
        return True

    async def sequence_disconnect(self, was_suspended: bool) -> None:
        """Record or replay the disconnect as an event, so that it keeps its order relative to the calls."""
        context, body_number = self.context, get_disconnect_number(self.context.run.number)
        if isinstance(context.engine, RecordingEngine):
            chunk = BodyChunk(end_reason="closed", is_ordered=True, was_suspended=was_suspended)
            context.engine.create_body_sink(context, DISCONNECT_OPERATION, body_number).write_chunk(chunk)
        elif (
            isinstance(context.engine, ReplayEngine)
            and self._replayed is not None
            and "poll" in self._replayed.disconnect
        ):
            source = context.engine.create_body_source(context, DISCONNECT_OPERATION, body_number)
            await source.wait_for_chunk_async(source.take_chunk())

    def finish_run(self, error: BaseException | None) -> None:
        """End the run with the response as its outcome. `error` is the exception that escaped, if any."""
        active_run = self._active_run
        try:
            if self._request_body is not None:
                self._request_body.close()
            self._stop_hasher()
            outcome = self._build_outcome(error)
            if self.context.engine.format_version == 1:
                outcome = downgrade_outcome(outcome, self._recorded_outcome)
            active_run.result = outcome
            self._audit_credentials(outcome)
            active_run.failed = outcome["status"] >= 500 or "error" in outcome
            # A replay cannot reproduce the cancellation.
            if type(error) is CancelledError and self.context.engine.is_capturing:
                self._mark_incomplete("the server cancelled the request")
        except Exception as internal_error:
            self.report_internal_error(internal_error)
        finally:
            self.context.run.request = self.context.run.sent_arguments = None
            active_run.__exit__(
                None, error if error is not None and self._is_unexpected_error(error) else None, None
            )

    def _is_unexpected_error(self, error: BaseException) -> bool:
        """Return whether the engine gets `error` as an exception, to report it with its traceback."""
        is_new_error = self.is_from_journal and "error" not in self._recorded_outcome
        return is_new_error or isinstance(error, ReplayError | ReplayAborted)

    def _audit_credentials(self, outcome: RequestOutcome) -> None:
        engine, sent_arguments = self.context.engine, self.context.run.sent_arguments
        # A rejected request is rejected on replay too.
        if sent_arguments is None or 400 <= outcome["status"] < 500:
            return
        audit = engine.session_state[CredentialAudit]
        if unconsumed := audit.find_unconsumed(
            self._request,
            self.route,
            self._request_body.sample if self._request_body else b"",
            sent_arguments,
        ):
            outcome["unconsumed"] = unconsumed

    def _build_outcome(self, error: BaseException | None) -> RequestOutcome:
        response, is_disconnected = self.response, self._disconnect is not None
        status = response.status if response else 500 if error is not None or not is_disconnected else 499
        outcome: RequestOutcome = {"format": 2, "status": status, "route": self.route}
        if response is not None and not (
            error is not None and status >= 500 and self._is_error_page_unrecorded()
        ):
            has_exception = error is not None or self._cause is not None
            outcome |= response.build_fields(has_exception, self.is_complete, is_disconnected)
        if self._messages:
            outcome["messages"] = self._messages
        if error is not None:
            outcome["error"] = describe_error(error)
        elif self._cause is not None:
            outcome["cause"] = self._cause
        if self._disconnect is not None:
            outcome["disconnect"] = self._disconnect
        return outcome

    def _is_error_page_unrecorded(self) -> bool:
        """Return whether the recording ran inside the framework's error handler, and the replay outside."""
        has_added_middleware = self._replayed is not None and self._replayed.adds_middleware
        return (
            has_added_middleware
            and "error" in self._recorded_outcome
            and "body" not in self._recorded_outcome
        )

    def report_internal_error(self, error: Exception) -> None:
        """Mark the run as incomplete because the middleware itself raised `error`."""
        self._mark_incomplete(f"a request was not captured: the middleware raised {type(error).__name__}")
        reraise_interrupt(error)

    def _mark_incomplete(self, reason: str) -> None:
        if isinstance(self.context.engine, RecordingEngine):
            self.context.engine.create_body_sink(self.context, BODY_OPERATION, 0).record_drop(reason)


def begin_exchange(
    read_request: Callable[[Any], RecordedRequest], scope_or_environ: MutableMapping[str, Any]
) -> InboundExchange | None:
    """Start the run of the request that `read_request` extracts from `scope_or_environ`.

    Return None if the request is not to be recorded.
    """
    replayed = scope_or_environ.get(REQUEST_KEY)
    if type(replayed) is InboundExchange:  # an outer ShadowcapMiddleware already records it
        return None
    try:
        request = read_request(scope_or_environ) if replayed is None else replayed.request
        name = _prepare_live_request(request) if replayed is None else replayed.name
    except Exception as error:
        reraise_interrupt(error)
        logger.warning("a request was not recorded: the middleware raised %s", type(error).__name__)
        return None
    arguments = cast("dict[str, Any]", request)  # a TypedDict is not assignable to dict
    active_run = RunContextManager(get_request_operation(name), (), arguments, inbound=True)
    if active_run.caller_context is None:
        return None
    exchange = scope_or_environ[REQUEST_KEY] = InboundExchange(active_run, request, replayed)
    return exchange


def _prepare_live_request(request: RecordedRequest) -> str:
    """Register the tokens in a live `request`, mark whether it may have a body, and return the run name."""
    headers, path = request["headers"], request["path"]
    length = headers.get("content-length")
    if length != "0" and (
        length or "transfer-encoding" in headers or request["method"] not in ("GET", "HEAD")
    ):
        request["body"] = True
    path = path if path.isprintable() else escape_unprintable(path)
    for engine in active_engines:
        register_request_tokens(request, engine.redactor)
        if engine.redactor.may_contain_secret(pack_plain(path)):
            path = engine.redactor.mask_secrets(path)
    if "shadowcap-" in path:
        path = _PLACEHOLDER.sub("***", path)
    return f"{request['method']} {path[:_MAX_RUN_PATH_LENGTH]}"


def is_subrequest(context: CallContext) -> bool:
    """Return whether a new request was sent in-process by the request that `context` belongs to.

    A subrequest is code under test, and so part of the outer run. A request that merely inherited a copy of
    `context` is a separate run.
    """
    outer_exchange = context.run.request
    if not isinstance(outer_exchange, InboundExchange) or context.engine.is_closed:
        return False
    if context.branch is outer_exchange.context.branch and context.branch.executor_id == get_executor_id():
        return True
    frame: FrameType | None = sys._getframe()
    while frame is not None and not get_module_name(frame).startswith(_IN_PROCESS_CLIENT_MODULES):
        frame = frame.f_back
    return frame is not None


class RequestBodyRecorder:
    """A `BodySink` that records a request body as the application reads it.

    On replay it writes nothing, but it registers the same secrets as the recording did.
    """

    def __init__(self, context: CallContext, headers: HeaderMap) -> None:
        engine = context.engine
        self.number = body_number = get_body_number(context.run.number)
        self.sample = b""  # the start of the body, for the credential audit
        self._redactor = engine.redactor
        self._sink: BodySink | None = None
        if isinstance(engine, RecordingEngine):
            self._sink = engine.create_body_sink(context, BODY_OPERATION, body_number)
        self._multipart_rewriter: MultipartRewriter | None = None
        content_type = join_header(headers, "content-type")
        if content_type.lower().startswith("multipart/") and (boundaries := find_boundaries(content_type)):
            self._multipart_rewriter = MultipartRewriter(
                boundaries[-1], partial(_redact_field, engine.redactor)
            )
        framing_headers = [
            (name, join_header(headers, name)) for name in ("content-length", "content-encoding")
        ]
        self._recorded_body = RecordedBody(
            engine, SuppressedContext(engine), self, ResponseHead(0, "", "", framing_headers), "POST"
        )

    def add_data(self, data: bytes, is_last: bool = False) -> None:
        """Record `data`. Empty `data` marks the end of the body."""
        self._recorded_body.add_buffered_data(data, is_last=is_last, was_suspended=False)

    def record_error(self, error: BaseException) -> None:
        self._recorded_body.record_error(error, is_ordered=False)

    def close(self) -> None:
        self._recorded_body.close()

    def write_chunk(self, chunk: BodyChunk) -> None:
        if self._multipart_rewriter is not None:
            chunk = self._redact_form_fields(chunk, self._multipart_rewriter)
        if type(chunk.content) is bytes:
            register_content_tokens(chunk.content, self._redactor)
            self.sample = self.sample or chunk.content[:_MAX_SAMPLE_BYTES]
        if self._sink is not None:
            self._sink.write_chunk(chunk)
        else:
            self._redactor.redact_received(encode(chunk.content)[0])

    def write_cancellation(self) -> None:
        """Do nothing: a cancelled read transferred no data, and a replay does not wait for it."""

    def record_drop(self, reason: str) -> None:
        if self._sink is not None:
            self._sink.record_drop(reason)

    def _redact_form_fields(self, chunk: BodyChunk, rewriter: MultipartRewriter) -> BodyChunk:
        match chunk.content:
            case bytes(data):
                content = rewriter.rewrite_chunk(data, is_last=chunk.end_reason is not None)
                return chunk._replace(content=content, is_redacted=rewriter.is_altered)
            case {"decoded": [codings, bytes(data)]}:
                content = rewriter.rewrite_chunk(data, is_last=True)
                return chunk._replace(
                    content={"decoded": [codings, content]}, is_redacted=rewriter.is_altered
                )
        return chunk


def _redact_field(redactor: Redactor, name: str, value: bytes) -> bytes | None:
    """Return the redacted `value` of a multipart form field, or None if it holds no secret.

    The field's `name` is too far from its value for a text search.
    """
    packed = encode({name: value})[0]
    if (redacted := redactor.redact_received(packed)) is packed:
        return None
    [redacted_value] = decode(redacted).values()
    return bytes(redacted_value)
