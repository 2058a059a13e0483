"""Undoes the filtering and decoding of other recorders, and lists the request fields that a file may lack."""

import re
from typing import Final

from shadowcap._tools.importers.model import Interaction
from shadowcap.adapters._http.content_encoding import create_strict_decoder, parse_codings
from shadowcap.adapters._http.model import Headers, get_header

_FILTER_MARKER: Final = re.compile(rb"\[FILTERED\]|%5BFILTERED%5D|\*\*\*REDACTED\*\*\*")
_FORM_BODY: Final = re.compile(rb"(?:[\w.~%+-]++=[\w.~%+-]*+(?:&|\Z))++")
# The wildcards differ; otherwise a response would echo the live secret that matched the request's wildcard.
_REQUEST_WILDCARD: Final = b"shadowcap-any-900000001"
_RESPONSE_WILDCARD: Final = b"shadowcap-any-900000002"


def normalize_interaction(interaction: Interaction) -> tuple[Interaction, bytes]:
    """Return the normalized `interaction` and its response body. Filter markers become wildcards."""
    head, content = interaction.head, interaction.content
    has_body = interaction.method.upper() != "HEAD" and head.status not in (204, 304)
    if has_body and content is None:
        raise ValueError("its response's body is not in the file; export it again, or exclude it with --only")
    content = content if has_body and content else b""
    if has_body:
        headers, content = _normalize_response(head.headers, content)
        head = head._replace(headers=headers)
    url = _FILTER_MARKER.sub(_REQUEST_WILDCARD, interaction.url.encode()).decode()
    body, headers = _FILTER_MARKER.sub(_REQUEST_WILDCARD, interaction.body), interaction.headers
    if interaction.is_missing_content_type and _FORM_BODY.fullmatch(body):
        headers = [*headers, ("Content-Type", "application/x-www-form-urlencoded")]
    return interaction._replace(url=url, headers=headers, body=body, head=head), content


def _normalize_response(headers: Headers, content: bytes) -> tuple[Headers, bytes]:
    if not _is_encoded(parse_codings(get_header(headers, "content-encoding")), content):
        headers = [
            pair for pair in headers if pair[0].lower() != "content-encoding" or not parse_codings(pair[1])
        ]
        content = _FILTER_MARKER.sub(_RESPONSE_WILDCARD, content)
    size = str(len(content))
    return [(name, size if name.lower() == "content-length" else value) for name, value in headers], content


def _is_encoded(codings: list[str], content: bytes) -> bool:
    """Whether `content` is encoded with `codings`. Some clients decode a body but keep its headers."""
    # Deflate and brotli have no magic number, so text could be mistaken for either.
    if not codings or content.decode(errors="ignore").encode() == content:
        return False
    try:
        create_strict_decoder(codings)(content)
    except ImportError:
        raise ValueError("its body may be in brotli, which needs: pip install brotli") from None
    except Exception:  # each decompression library has its own exception type
        return False
    return True


_CREDENTIAL_HEADERS: Final = ("authorization", "x-api-key", "api-key", "x-auth-token", "x-goog-api-key")
_CREDENTIAL_FIELDS: Final = ("access_token", "api_key", "apikey", "client_secret", "password", "token")
_BROWSER_HEADERS: Final = (
    *("accept", "accept-language", "cache-control", "cookie", "dnt", "origin", "pragma", "sec-gpc"),
    *("priority", "referer", "upgrade-insecure-requests", "x-client-data"),
)
_FILTERED_VALUE: Final = re.compile(r"(?i)(?:\w+ )?\W*(?:dummy|filtered|redacted|scrubbed|x{3,}|\*{3,}|)\W*")


def find_missing_fields(source: str, interactions: list[Interaction]) -> list[str]:
    """Return the request field paths that the file may lack, which replay must exclude from matching.

    A recorder's filter leaves no trace, so a credential that appears in no request may have been removed.
    """
    headers = {name for name in _CREDENTIAL_HEADERS if not _has_header_value(name, interactions)}
    if not _has_header_value("cookie", interactions) or _is_set_cookie_missing(interactions):
        headers.add("cookie")
    if any(interaction.is_missing_content_type for interaction in interactions):
        headers.add("content-type")
    if source == "har" and any(
        get_header(interaction.headers, "user-agent").startswith("Mozilla/") for interaction in interactions
    ):
        names = {name.lower() for interaction in interactions for name, _ in interaction.headers}
        headers.update(
            _BROWSER_HEADERS, (name for name in names if name.startswith(("sec-ch-", "sec-fetch-")))
        )
    fields = [f"headers.{name}" for name in sorted(headers)]
    if "authorization" in headers:
        fields.append("user")
    if source == "vcrpy":  # the other recorders replace a filtered value with a marker
        absent = [
            name
            for name in _CREDENTIAL_FIELDS
            if not any(_has_field(interaction, name) for interaction in interactions)
        ]
        fields += [f"{part}.{name}" for part in ("query", "body") for name in absent]
    return fields


def _has_header_value(name: str, interactions: list[Interaction]) -> bool:
    return not all(
        _FILTERED_VALUE.fullmatch(get_header(interaction.headers, name)[:100]) for interaction in interactions
    )


def _is_set_cookie_missing(interactions: list[Interaction]) -> bool:
    """Whether no response has Set-Cookie, in which case a replayed client has no cookies to send."""
    return not any(get_header(interaction.head.headers, "set-cookie") for interaction in interactions)


def _has_field(interaction: Interaction, name: str) -> bool:
    pattern = re.compile(rb'(?:^|[?&"])%b[="]' % name.encode())
    return bool(pattern.search(interaction.url.encode(errors="replace")) or pattern.search(interaction.body))
