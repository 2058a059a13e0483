"""Detection of credentials in inbound requests.

`CredentialAudit` finds credentials that no port consumed: code that checks one will reject its placeholder
on replay. The `register_*_tokens` functions find signed tokens that have no secret name, such as the one
in a password reset link. A capture cannot rewrite what it has written, so such tokens are recognized by
their format before the request is recorded.
"""

import logging
import re
from collections import deque
from collections.abc import Iterator
from typing import Final

from shadowcap._codec import placeholders
from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.formatting import escape_unprintable
from shadowcap._codec.secret_names import is_secret_name
from shadowcap._redaction.encodings import decode_base64
from shadowcap._redaction.redactor import Redactor
from shadowcap._runtime.engine import Engine
from shadowcap.adapters.inbound.runs import RecordedRequest, flatten_headers, join_header

MAX_AUDITED_CALLS: Final = 64  # calls of a run whose arguments are searched for a credential
_MAX_REQUEST_SHAPES = 4096
_AUTHORIZATION = "the authorization header"
SESSION_COOKIE = re.compile(r"(?i)(?!.*[cx]srf).*(?:sess|auth|token|jwt|sid|remember|login)")

logger = logging.getLogger("shadowcap")

_JWT_PATTERN: Final = r"eyJ[\w-]{8,}+\.[\w-]{2,}+\.[\w-]{16,}+"
_SIGNED_TOKEN_PATTERNS: Final = (
    _JWT_PATTERN,
    r"\.?[\w-]++(?:\.[\w-]{6})?\.[\w-]{27}",  # itsdangerous
    r"\.?[\w-]++(?:(?::|%3A)\w{6})?(?::|%3A)[\w-]{43}",  # django.core.signing
    r"[0-9a-z]{6}-[0-9a-f]{32}",  # Django's PasswordResetTokenGenerator
)
_TOKEN_IN_URL: Final = re.compile(rf"(?<=[/=])(?:{'|'.join(_SIGNED_TOKEN_PATTERNS)})(?![^/&?])", re.ASCII)
_TOKEN_IN_CONTENT: Final = re.compile(rb"(?<![\w-])" + _JWT_PATTERN.encode())
_MIN_TOKEN_URL_LENGTH: Final = 32


class CredentialAudit:
    """Finds unconsumed credentials in one session's requests. Each request shape is audited once."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._unconsumed_by_shape: dict[object, list[str]] = {}
        self._warned_routes: set[str] = set()
        self._consumed: set[str] = set()

    def find_unconsumed(
        self, request: RecordedRequest, route: str | None, body: bytes, sent_arguments: deque[bytes]
    ) -> list[str]:
        """Return the locations in `request` of credentials that were passed to no recorded call.

        `body` is the start of the request body, and `sent_arguments` holds the redacted arguments of the
        run's calls.
        """
        headers = request["headers"]
        cookie_separator_count = join_header(headers, "cookie").count(";") if "cookie" in headers else None
        request_shape = request["method"], route, "query" in request, cookie_separator_count, *headers
        unconsumed = self._unconsumed_by_shape.get(request_shape)
        if (
            unconsumed is None
            and len(self._unconsumed_by_shape) < _MAX_REQUEST_SHAPES
            and len(sent_arguments) < MAX_AUDITED_CALLS
        ):
            unconsumed = self._unconsumed_by_shape[request_shape] = self._audit_request(
                request, body, b"".join(sent_arguments)
            )
            if unconsumed and self._engine.is_capturing:
                self._warn_once(f"{request['method']} {route or 'a route'}", unconsumed)
        return unconsumed or []

    def _audit_request(self, request: RecordedRequest, body: bytes, arguments: bytes) -> list[str]:
        """Return the locations of the credentials in `request` and `body` that `arguments` does not contain.

        Clients send a session cookie or a JWT to every route. Once one route has consumed it, the other
        routes are assumed to ignore it.
        """
        is_jwt = " eyJ" in join_header(request["headers"], "authorization")
        unconsumed = []
        for name, text in _iter_credential_candidates(request, body, self._engine.redactor):
            if not _is_unconsumed(text, arguments):
                if name.startswith("the cookie") or (is_jwt and name == _AUTHORIZATION):
                    self._consumed.add(name)
            elif name not in self._consumed or (name == _AUTHORIZATION and not is_jwt):
                unconsumed.append(name)
        return unconsumed

    def _warn_once(self, route: str, unconsumed: list[str]) -> None:
        if route not in self._warned_routes:
            self._warned_routes.add(route)
            logger.warning("%s", format_credential_hint(route, unconsumed))


def format_credential_hint(route: str, unconsumed: list[str]) -> str:
    """Return the warning for a `route` whose credentials at the `unconsumed` locations reached no port."""
    return (
        escape_unprintable(
            f"{route}: no recorded verifier consumed the credential in {' or '.join(unconsumed)}. "
        )
        + "It is redacted in the journal, so code that checks it will reject it on replay. "
        + 'Make the function that checks it a port: @shadowcap.port(resource="auth")'
    )


def _iter_credential_candidates(
    request: RecordedRequest, body: bytes, redactor: Redactor
) -> Iterator[tuple[str, bytes]]:
    """Yield the location and the redacted text of each part of a request that can hold a credential."""
    redacted = decode(redactor.redact_received(encode({**request, "body": body})[0]))
    for name, value in flatten_headers(redacted["headers"]):
        if name == "cookie":
            cookies = (cookie.strip().partition("=") for cookie in value.split(";"))
            yield from (
                (f"the cookie {cookie_name}", cookie_value.encode())
                for cookie_name, _, cookie_value in cookies
                if SESSION_COOKIE.match(cookie_name)
            )
        elif name not in ("referer", "proxy-authorization"):
            yield f"the {name} header", value.encode(errors="replace")
    yield "the URL", (redacted["path"] + redacted.get("query", "")).encode(errors="replace")
    yield "the body", redacted["body"]


def _is_unconsumed(text: bytes, arguments: bytes) -> bool:
    """Return whether `text` has a placeholder that the serialized call `arguments` do not contain."""
    decoded = decode_base64(text[6:]) if text[:6].lower() == b"basic " else None
    contained_placeholders = placeholders.PLACEHOLDER_PATTERN().findall(decoded or text)
    return text not in arguments and not all(
        placeholder in arguments for placeholder in contained_placeholders
    )


def register_request_tokens(request: RecordedRequest, redactor: Redactor) -> None:
    """Register signed tokens in the URL of `request`, and JWTs in its headers, as secrets."""
    url = request["path"] + request.get("query", "")
    if len(url) >= _MIN_TOKEN_URL_LENGTH:
        for token in _TOKEN_IN_URL.findall(url):
            redactor.register_secret(token.replace("%3A", ":"), received=True)
    for name, value in request["headers"].items():
        if ("eyJ" in value or type(value) is list) and not is_secret_name(name):
            register_content_tokens(str(value).encode(errors="replace"), redactor)


def register_content_tokens(content: bytes, redactor: Redactor) -> None:
    """Register each JWT in `content` as a secret."""
    for token in _TOKEN_IN_CONTENT.findall(content) if b"eyJ" in content else ():
        redactor.register_secret(token, received=True)
