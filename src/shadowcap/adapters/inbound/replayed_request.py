"""The client's state during the replay of one request, and the response that it receives."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from shadowcap._errors import ReplayAborted, ReplayError, ShadowcapError
from shadowcap._journal.read.models import Run
from shadowcap._runtime.context import get_context
from shadowcap._runtime.engine import ReplayEngine
from shadowcap.adapters._http.body import ReplayedBody
from shadowcap.adapters._http.content_encoding import create_strict_decoder, parse_codings
from shadowcap.adapters._http.model import Headers, ResponseHead, get_header
from shadowcap.adapters.inbound.credentials import format_credential_hint
from shadowcap.adapters.inbound.middleware import has_middleware
from shadowcap.adapters.inbound.runs import (
    BODY_OPERATION,
    DisconnectInfo,
    flatten_headers,
    get_body_number,
    get_outcome,
    get_request,
)

__tracebackhide__ = True  # pytest shows the application's frames, not these

_Application = TypeVar("_Application")


class Response(NamedTuple):
    """The response of an application to a replayed request.

    Attributes:
        status: The status code. If the application sent none, it is 499 after a recorded disconnect with
            no exception, and 500 otherwise.
        headers: The (name, value) pairs, with names in lower case.
        body: The body, up to the recorded disconnect if there was one, with its Content-Encoding decoded.
        error: The exception that escaped the application, or None.
    """

    status: int
    headers: Headers
    body: bytes
    error: BaseException | None

    def header(self, name: str) -> str:
        """Return the values of a header.

        Args:
            name: The header name, in any case.

        Returns:
            All values of the header joined with commas, or "" if it is absent.
        """
        return get_header(self.headers, name.lower())

    @property
    def text(self) -> str:
        """The body decoded as UTF-8, with invalid bytes replaced."""
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        """Return the body parsed as JSON.

        Raises:
            ValueError: The body is not valid JSON.
        """
        return json.loads(self.body)


class ReplayedRequest:
    """Supplies the request recorded in a run to an ASGI or WSGI application, and collects its response."""

    def __init__(self, run: Run) -> None:
        context, request = get_context(), get_request(run)
        if context is None or not isinstance(context.engine, ReplayEngine):
            raise ShadowcapError(
                f"a recorded request is sent only inside `with shadowcap.replay(source, run={run.id!r}):`"
            )
        if request is None:
            raise ValueError(
                f"run {run.id} ({run.name}) is not an HTTP request, or its request was not stored"
            )
        self.name, self.request = run.name, request
        self.headers: Headers = flatten_headers(request["headers"])
        self.outcome = outcome = get_outcome(run)
        if "unconsumed" in outcome:
            context.engine.hint_providers.append(
                lambda: [format_credential_hint(run.name, outcome["unconsumed"])]
            )
        self.adds_middleware = False
        self.disconnect: DisconnectInfo = outcome.get("disconnect", {})
        # The number of response chunks after which the client disconnected.
        self.delivered_chunk_limit = self.disconnect.get("chunks")
        self._body: ReplayedBody | None = None
        if "body" in request:
            body_number = get_body_number(int(run.id.rpartition("-")[2]))
            source = context.engine.create_body_source(context, BODY_OPERATION, body_number)
            self._body = ReplayedBody(source)
            if source.is_redacted:
                self.headers = self._body.update_head(ResponseHead(0, "", "", self.headers)).headers
        self.status = 0
        self.response_headers: Headers = []
        self.chunks: list[bytes] = []

    def wrap_application(
        self, app: _Application, middleware: Callable[[_Application], _Application]
    ) -> _Application:
        """Return `app` wrapped in `middleware`, or `app` itself if it already has a `ShadowcapMiddleware`."""
        self.adds_middleware = not has_middleware(app)
        return middleware(app) if self.adds_middleware else app

    def read_body(self) -> bytes:
        """Return the next recorded chunk of the request body, or b"" at its end."""
        return b"" if self._body is None else self._body.read(bytes)

    def is_body_exhausted(self) -> bool:
        return self._body is None or self._body.is_exhausted()

    def has_disconnected(self) -> bool:
        return self.delivered_chunk_limit is not None and len(self.chunks) >= self.delivered_chunk_limit

    def receive_chunk(self, data: bytes) -> None:
        if data and not self.has_disconnected():
            self.chunks.append(bytes(data))

    def build_response(self, error: BaseException | None) -> Response:
        """Return the response received so far, or raise `error` if it is a replay failure."""
        if isinstance(error, ReplayError | ReplayAborted):
            raise error
        headers = [(name.lower(), value) for name, value in self.response_headers]
        body = b"".join(self.chunks)
        with suppress(Exception):  # a body that does not match its Content-Encoding is returned as sent
            body = create_strict_decoder(parse_codings(get_header(headers, "content-encoding")))(body)
        return Response(self.status or (499 if self.disconnect and not error else 500), headers, body, error)
