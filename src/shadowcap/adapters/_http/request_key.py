"""Normalizes a request into the arguments by which a replay matches it."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._interrupts import reraise_interrupt
from shadowcap._journal.format.frames import VERSION
from shadowcap._redaction.redactor import Redactor
from shadowcap._redaction.structured_values import parse_basic_auth_user
from shadowcap.adapters._http.content_encoding import create_strict_decoder, decode_aws_chunked, parse_codings
from shadowcap.adapters._http.model import (
    MAX_STORED_BODY_BYTES,
    Headers,
    HttpRequest,
    UploadBuffer,
    parse_json_container,
)
from shadowcap.adapters._http.multipart import (
    MultipartPart,
    find_boundaries,
    parse_multipart,
    remove_boundary,
)

# docs/http.md has the same list. All other headers are compared, to avoid false passes.
IGNORED_HEADERS = """
    accept-encoding connection content-length date expect keep-alive proxy-connection
    sec-websocket-extensions sec-websocket-key te transfer-encoding user-agent
    content-md5 x-amz-checksum-crc32 x-amz-checksum-crc32c x-amz-checksum-crc64nvme x-amz-checksum-mode
    x-amz-checksum-sha1 x-amz-checksum-sha256 x-amz-content-sha256 x-amz-decoded-content-length
    x-amz-sdk-checksum-algorithm x-amz-trailer
    b3 newrelic sentry-trace traceparent tracestate uber-trace-id x-amzn-trace-id x-b3-*
    x-cloud-trace-context x-datadog-* x-request-id x-trace-id
    amz-sdk-* x-amz-date x-amz-user-agent x-goog-api-client x-ms-client-request-id x-ms-date
    x-stainless-* x-stripe-client-*
    """.split()  # noqa: SIM905
IGNORED_CREDENTIALS = ("proxy-authorization", "x-amz-security-token")
# Format 1 journals omit these too, so they cannot be compared.
_ALSO_IGNORED_IN_FORMAT_1 = """
    baggage correlation-id priority referer request-id sec-ch-* sec-fetch-* x-amz-checksum-* x-correlation-id
    """.split()  # noqa: SIM905
_GENERATED_KEY_PATTERN = re.compile(r"(stainless-python-retry-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

_SIGNATURE_PARAMETERS = frozenset(
    "algorithm credential date expires security-token signature signedheaders".split()  # noqa: SIM905
)
_PRESIGNED_URL_PARAMETERS = {
    "X-Amz-Signature": {f"x-amz-{name}" for name in _SIGNATURE_PARAMETERS},
    "X-Goog-Signature": {f"x-goog-{name}" for name in _SIGNATURE_PARAMETERS},
    "AWSAccessKeyId": {"awsaccesskeyid", "expires", "signature", "x-amz-security-token"},
}
_AWS_IDEMPOTENCY_FIELDS = frozenset({"clientrequesttoken", "clienttoken", "idempotencytoken"})
UNFINISHED_KEY = "unfinished"


class _NormalizedHeaders(NamedTuple):
    """The normalized headers of a request. Instances are cached and shared, so they must not be modified."""

    headers: dict[str, str]
    content_type: str  # with its boundary
    user: str | None  # of Basic authentication, whose credential matches any value
    is_aws: bool
    secrets: bytes | None  # the serialized IGNORED_CREDENTIALS headers


@lru_cache(128)
def _normalize_headers(
    sent_headers: tuple[tuple[str, str], ...], authority: str, format_version: int
) -> _NormalizedHeaders:
    """Cached, because a client repeats the same headers. `authority` is host:port."""
    headers = select_key_headers(sent_headers, format_version)
    secrets = {name: headers.pop(name) for name in IGNORED_CREDENTIALS if name in headers}
    if "host" in headers and _is_default_host(headers["host"], authority):
        del headers["host"]
    content_type, authorization = headers.get("content-type", ""), headers.get("authorization", "")
    if "boundary" in content_type:
        headers["content-type"] = remove_boundary(content_type)
    if is_aws := authorization.startswith("AWS"):
        del headers["authorization"]
    user = parse_basic_auth_user(authorization)
    return _NormalizedHeaders(headers, content_type, user, is_aws, encode(secrets)[0] if secrets else None)


def _is_default_host(host_header: str, authority: str) -> bool:
    """Return whether `host_header` only repeats the URL, instead of selecting a virtual host."""
    return host_header.lower() in (authority, authority.rpartition(":")[0])


@lru_cache(1024)
def _normalize_header_name(name: str, format_version: int) -> str | None:
    name = name.lower()
    patterns = IGNORED_HEADERS + (_ALSO_IGNORED_IN_FORMAT_1 if format_version == 1 else [])
    return None if any(fnmatchcase(name, pattern) for pattern in patterns) else name


def _is_generated_key(value: object, format_version: int) -> bool:
    """Return whether the idempotency key `value` is SDK-generated. Format 1 journals omit every such key."""
    return format_version == 1 or (type(value) is str and _GENERATED_KEY_PATTERN.fullmatch(value) is not None)


def select_key_headers(headers: Headers, format_version: int = VERSION) -> dict[str, str]:
    """Return the headers that are compared with a journal in `format_version`, by lower-case name."""
    selected: dict[str, str] = {}
    for name, value in headers:
        if (key := _normalize_header_name(name, format_version)) is not None:
            selected[key] = (
                f"{selected[key]}{'; ' if key == 'cookie' else ', '}{value}" if key in selected else value
            )
    if selected.get("accept") == "*/*":  # equivalent to no Accept header
        del selected["accept"]
    if "cookie" in selected:
        selected["cookie"] = "; ".join(sorted(pair.strip() for pair in selected["cookie"].split(";")))
    if baggage := _select_application_baggage(selected.pop("baggage", "")):
        selected["baggage"] = baggage
    if (
        "idempotency-key" in selected
        and _is_generated_key(selected["idempotency-key"], format_version)
        and any(name.lower().startswith(("x-stainless-", "x-stripe-")) for name, _ in headers)
    ):
        del selected["idempotency-key"]
    return selected


def _select_application_baggage(baggage: str) -> str:
    """Drop Sentry's members, which describe the trace. The application sets the others."""
    members = map(str.strip, baggage.split(",")) if baggage else ()
    return ",".join(sorted(member for member in members if member and not member.startswith("sentry-")))


def build_request_key(
    request: HttpRequest, authority: str, origin: str, target: str, redactor: Redactor, format_version: int
) -> dict[str, Any]:
    """Return the call arguments of `request`.

    `authority` is host:port, `origin` is scheme://resource, and `target` is the rest of the URL.
    """
    path, _, query = target.partition("#")[0].partition("?")
    arguments: dict[str, Any] = {"url": origin + (path or "/")}
    headers, content_type, user, is_aws, secrets = _normalize_headers(
        tuple(request.headers), authority, format_version
    )
    if secrets:  # register them as secrets, since an error response may echo them
        redactor.redact_sent(secrets)
    if query:
        arguments["query"] = _parse_query(query, redactor)
    if body := request.body:
        if content := _get_body_content(body):
            encoding = headers.get("content-encoding")
            arguments["body"] = _parse_body(content, content_type, encoding, redactor, format_version)
        if type(body) is UploadBuffer and not body.is_finished:
            arguments[UNFINISHED_KEY] = body.source_error_name or body.size
    if is_aws:
        for part in ("query", "body"):
            if type(arguments.get(part)) is dict:
                arguments[part] = {
                    name: value
                    for name, value in arguments[part].items()
                    if name.lower() not in _AWS_IDEMPOTENCY_FIELDS
                    or not _is_generated_key(value, format_version)
                }
    elif user is not None:
        arguments["user"] = user
    arguments["headers"] = headers.copy()
    return arguments


def _parse_query(query: str, redactor: Redactor) -> Mapping[str, object]:
    fields = _parse_form(query, redactor)
    for signature, names in _PRESIGNED_URL_PARAMETERS.items():
        if signature in fields:
            fields = _exclude_fields(fields, names)
    return fields


def _parse_form(text: str, redactor: Redactor) -> Mapping[str, object]:
    # Some names, such as "sig", are secret only in a query string, so redact before parsing.
    packed = encode("?" + text)[0]
    if redactor.may_contain_secret(packed) and (redacted := redactor.redact_sent(packed)) is not packed:
        text = decode(redacted)[1:]
    pairs = list(map(_parse_form_field, filter(None, text.split("&"))))
    return fields if len(fields := dict(pairs)) == len(pairs) else _group_by_name(pairs)


def _parse_form_field(text: str) -> tuple[str, str | None]:
    name, separator, value = text.partition("=")
    if "%" in text or "+" in text:
        name, value = (unquote_plus(part, errors="surrogateescape") for part in (name, value))
    return name, value if separator else None


def _group_by_name(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, list[object]] = {}
    for name, value in pairs:
        fields.setdefault(name, []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _exclude_fields(fields: Mapping[str, object], names: Iterable[str]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name.lower() not in names}


def _get_body_content(body: bytes | UploadBuffer) -> bytes | dict[str, str]:
    if isinstance(body, UploadBuffer):
        return body.get_content()
    if len(body) <= MAX_STORED_BODY_BYTES:
        return body
    upload = UploadBuffer()
    upload.add_data(body)
    return upload.get_content()


def _parse_body(
    content: bytes | dict[str, str],
    content_type: str,
    encoding: str | None,
    redactor: Redactor,
    format_version: int,
) -> object:
    if isinstance(content, dict):  # a digest
        return content
    if encoding:
        try:
            if "aws-chunked" in encoding:
                content = decode_aws_chunked(content)
            content = create_strict_decoder(parse_codings(encoding))(content)
        except Exception as error:  # not encoded as declared, so the raw bytes are compared
            reraise_interrupt(error)
    if content_type and (boundaries := find_boundaries(content_type)):
        return _parse_multipart_body(content, boundaries[0], redactor, format_version)
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return content
    if (structure := parse_json_container(text)) is not None:
        return structure
    # urllib labels every body as a form by default.
    return _parse_form(text, redactor) if "x-www-form-urlencoded" in content_type and "=" in text else text


def _parse_multipart_body(content: bytes, boundary: bytes, redactor: Redactor, format_version: int) -> object:
    if (parts := parse_multipart(content, boundary)) is None:
        return content.replace(boundary, b"boundary")
    return _group_by_name(_describe_part(part, redactor, format_version) for part in parts)


def _describe_part(part: MultipartPart, redactor: Redactor, format_version: int) -> tuple[str, object]:
    """Return the part's name and value: a string for a plain text field, and otherwise a dict."""
    parameters, headers, content_type, content = part
    fields: dict[str, Any] = dict(parameters)
    fields |= select_key_headers(headers, format_version) if format_version == 1 else _group_by_name(headers)
    name = fields.pop("name", "")
    if not fields and (content_type is None or content_type.startswith("text/plain")):
        return name, content.decode(errors="surrogateescape")
    media_type = content_type or ""
    value = (
        content if "filename" in fields else _parse_body(content, media_type, None, redactor, format_version)
    )
    return name, {**fields, "type": remove_boundary(media_type), "content": value}
