"""Parses cassetter cassettes, vcrpy cassettes and HTTP Archives (HAR), and detects a file's format."""

import json
import tomllib
from base64 import b64decode
from http.client import responses
from importlib.util import find_spec
from typing import Any, Final
from urllib.parse import unquote_plus, urlencode

from shadowcap._errors import JournalError
from shadowcap._tools.importers.model import (
    Cassette,
    Interaction,
    decode_header_text,
    encode_text,
    get_field,
    parse_headers,
    parse_status,
    parse_timestamp,
    prefix_errors,
)
from shadowcap.adapters._http import ResponseHead
from shadowcap.adapters._http.model import Headers, get_header

_OTHER_PROTOCOLS: Final = {"grpc_interactions": "gRPC call", "ws_interactions": "WebSocket connection"}
# These checksums cover the original bytes, which a re-serialized JSON body does not match.
_CHECKSUM_HEADER_PREFIXES: Final = (
    "content-md5",
    "content-digest",
    "digest",
    "x-amz-crc32",
    "x-amz-checksum-",
    "x-goog-hash",
)


def _is_cassetter_document(document: dict[str, Any]) -> bool:
    match document.get("interactions"):
        case [{"response": {"status": int()}} | {"recorded_at": _}, *_]:
            return True
    return not document.keys().isdisjoint(_OTHER_PROTOCOLS)


def _parse_cassetter(document: dict[str, Any]) -> Cassette:
    interactions, timestamps = [], []
    for number, entry in enumerate(get_field(document, "interactions", list, []), 1):
        with prefix_errors(location := f"interaction {number}"):
            request, response = get_field(entry, "request", dict), get_field(entry, "response", dict)
            interactions.append(_parse_cassetter_interaction(request, response, location))
            if entry.get("recorded_at"):
                timestamps.append(parse_timestamp(entry, "recorded_at"))
    if len(timestamps) == len(interactions):  # the file is sorted by request, and replay checks call order
        interactions = [
            interaction
            for _, interaction in sorted(zip(timestamps, interactions, strict=True), key=lambda pair: pair[0])
        ]
    skipped = [name for key, name in _OTHER_PROTOCOLS.items() for _ in get_field(document, key, list, [])]
    return Cassette("cassetter", interactions, skipped)


def _parse_cassetter_interaction(
    request: dict[str, Any], response: dict[str, Any], location: str
) -> Interaction:
    status, headers = parse_status(response, "status"), parse_headers(response)
    body_type, content = _parse_cassetter_body(response)
    if body_type == "json":
        headers = [pair for pair in headers if not pair[0].lower().startswith(_CHECKSUM_HEADER_PREFIXES)]
    head = ResponseHead(status, responses.get(status, ""), "HTTP/1.1", headers)
    method, url = get_field(request, "method", str), get_field(request, "uri", str)
    return Interaction(
        method, url, parse_headers(request), _parse_cassetter_body(request)[1], head, content, location
    )


def _parse_cassetter_body(message: dict[str, Any]) -> tuple[str, bytes]:
    """Return the type and the bytes of the body of `message`."""
    if "body_type" in message:  # the TOML format, which stores JSON as text
        body_type = get_field(message, "body_type", str)
        return body_type, _decode_cassetter_body(
            "text" if body_type == "json" else body_type, message, "body_content"
        )
    body = get_field(message, "body", dict, {"type": "none"})
    body_type = get_field(body, "type", str)
    return body_type, _decode_cassetter_body(body_type, body, "content")


def _decode_cassetter_body(body_type: str, body: dict[str, Any], key: str) -> bytes:
    if body_type == "none":
        return b""
    if body_type == "text":
        return encode_text(get_field(body, key, str))
    if body_type == "binary":
        return bytes.fromhex(get_field(body, key, str))
    if body_type != "json":
        raise ValueError("a body's type must be json, text, binary or none")
    try:
        return encode_text(json.dumps(body.get(key), ensure_ascii=False, separators=(",", ":")))
    except TypeError as error:
        raise ValueError("a body of the type json contains a value that is not JSON-serializable") from error


def _parse_vcrpy(document: dict[str, Any]) -> Cassette:
    interactions = []
    for number, entry in enumerate(get_field(document, "interactions", list), 1):
        with prefix_errors(location := f"interaction {number}"):
            request, response = get_field(entry, "request", dict), get_field(entry, "response", dict)
            interactions.append(_parse_vcrpy_interaction(request, response, location))
    return Cassette("vcrpy", interactions, [])


def _parse_vcrpy_interaction(request: dict[str, Any], response: dict[str, Any], location: str) -> Interaction:
    headers = parse_headers(request)
    body = _parse_vcrpy_request_body(request.get("body"), get_header(headers, "content-type"))
    if "status_code" in response:  # older vcrpy versions use this format for httpx
        status, reason, content = parse_status(response, "status_code"), "", response.get("content")
    else:
        status_line, content = (
            get_field(response, "status", dict),
            get_field(response, "body", dict).get("string"),
        )
        status, reason = parse_status(status_line, "code"), get_field(status_line, "message", str, "")
    head = ResponseHead(
        status, reason, get_field(response, "http_version", str, "HTTP/1.1"), parse_headers(response)
    )
    method, url = get_field(request, "method", str), get_field(request, "uri", str)
    return Interaction(method, url, headers, body, head, _encode_vcrpy_body(content), location)


def _parse_vcrpy_request_body(body: object, content_type: str) -> bytes:
    """Return the bytes of `body`. For aiohttp, vcrpy stores the object that was passed to the client."""
    if type(body) is not dict:
        return _encode_vcrpy_body(body)
    try:
        return encode_text(urlencode(body, doseq=True) if "urlencoded" in content_type else json.dumps(body))
    except TypeError as error:
        raise ValueError("the request's body is neither JSON nor a form") from error


def _encode_vcrpy_body(body: Any) -> bytes:
    if type(body) is list:  # the chunks of an iterator
        return b"".join(map(_encode_vcrpy_body, body))
    if body is not None and type(body) not in (str, bytes):
        raise ValueError("a body must be text or binary")
    return encode_text(body) if type(body) is str else body or b""


_HTTP_VERSIONS: Final = {"H2": "HTTP/2", "HTTP/2": "HTTP/2", "HTTP/2.0": "HTTP/2", "HTTP/1.0": "HTTP/1.0"}
_CP1252_ALIASES: Final = ("iso-8859-1", "latin1", "us-ascii")  # browsers decode these as cp1252


def _parse_har(document: dict[str, Any]) -> Cassette:
    timestamped, skipped = [], []
    for number, entry in enumerate(get_field(get_field(document, "log", dict), "entries", list), 1):
        with prefix_errors(location := f"entry {number}"):
            request, response = get_field(entry, "request", dict), get_field(entry, "response", dict)
            if skip_reason := _get_har_skip_reason(request, response):
                skipped.append(skip_reason)
            else:
                timestamped.append(
                    (
                        parse_timestamp(entry, "startedDateTime"),
                        _parse_har_interaction(request, response, location),
                    )
                )
    return Cassette(
        "har", [interaction for _, interaction in sorted(timestamped, key=lambda pair: pair[0])], skipped
    )


def _get_har_skip_reason(request: dict[str, Any], response: dict[str, Any]) -> str | None:
    if not get_field(request, "url", str).lower().startswith(("http://", "https://")):
        return "non-HTTP request"
    if get_field(response, "status", int) <= 0:
        return "failed request"
    return (
        "CORS preflight" if get_header(_parse_har_headers(request), "access-control-request-method") else None
    )


def _parse_har_interaction(request: dict[str, Any], response: dict[str, Any], location: str) -> Interaction:
    version = _HTTP_VERSIONS.get(get_field(response, "httpVersion", str, "").upper(), "HTTP/1.1")
    # HAR stores every body decoded.
    response_headers = [
        pair for pair in _parse_har_headers(response) if pair[0].lower() != "content-encoding"
    ]
    head = ResponseHead(
        parse_status(response, "status"),
        get_field(response, "statusText", str, ""),
        version,
        response_headers,
    )
    method, url = get_field(request, "method", str), get_field(request, "url", str)
    content = _parse_har_content(
        get_field(response, "content", dict), get_header(response_headers, "content-type")
    )
    # Browsers do not store the body of a redirect.
    is_redirect = bool(get_header(response_headers, "location")) and head.status // 100 == 3
    body = _parse_har_post_data(get_field(request, "postData", dict, {}))
    return Interaction(
        method, url, _parse_har_headers(request), body, head, b"" if is_redirect else content, location
    )


def _parse_har_headers(message: dict[str, Any]) -> Headers:
    headers = []
    for header_fields in get_field(message, "headers", list, []):
        name, value = get_field(header_fields, "name", str), get_field(header_fields, "value", str, "")
        if not name.startswith(":"):  # skip HTTP/2 pseudo-headers
            # Firefox joins repeated headers with line breaks.
            headers += [(decode_header_text(name), decode_header_text(line)) for line in value.split("\n")]
    return headers


def _parse_har_post_data(data: dict[str, Any]) -> bytes:
    if text := get_field(data, "text", str, ""):
        return b64decode(text) if data.get("encoding") == "base64" else encode_text(text)
    pairs = [
        (get_field(parameter, "name", str), get_field(parameter, "value", str, ""))
        for parameter in get_field(data, "params", list, [])
    ]
    if pairs and "multipart" in get_field(data, "mimeType", str, ""):
        raise ValueError("its multipart body is stored without its text")
    return encode_text(urlencode([(unquote_plus(name), unquote_plus(value)) for name, value in pairs]))


def _parse_har_content(content: dict[str, Any], content_type: str) -> bytes | None:
    text: str = get_field(content, "text", str, "")
    if not text:
        return None if get_field(content, "size", int, 0) > 0 else b""
    if content.get("encoding") == "base64":
        return b64decode("".join(text.split()), validate=True)
    # The text was converted to Unicode, and the client will decode it with the charset in `content_type`.
    charset = content_type.lower().partition("charset=")[2].partition(";")[0].strip(' "')
    try:
        return text.encode("cp1252" if charset in _CP1252_ALIASES else charset or "utf-8")
    except (LookupError, UnicodeError):
        raise ValueError(
            "its content cannot be encoded with the charset in its Content-Type header"
        ) from None


CASSETTE_SUFFIXES: Final = (".yaml", ".yml", ".json", ".toml", ".har")


def read_cassette(path: str) -> Cassette:
    """Parse the file at `path` in any supported format. Raises JournalError if it is invalid."""
    try:
        with open(path, "rb") as file, prefix_errors(path):
            return _parse_cassette(_parse_document(path.lower(), file.read()))
    except OSError as error:
        raise JournalError(f"cannot read {path}: {error.strerror}") from error
    except RecursionError as error:
        raise JournalError(f"{path} is nested too deeply") from error


def _parse_document(path: str, data: bytes) -> object:
    if path.endswith(".toml"):
        with prefix_errors("not TOML"):
            return tomllib.loads(data.decode("utf-8-sig"))
    # cassetter writes YAML for every suffix except .toml.
    if path.endswith((".har", ".json")) and not data.startswith(b"version:"):
        with prefix_errors("not JSON"):
            return json.loads(data)
    if find_spec("yaml") is None:
        raise ValueError("reading YAML needs PyYAML: pip install 'shadowcap[import]'")
    from shadowcap._tools.importers.yaml_loader import load_yaml

    return load_yaml(data)


def _parse_cassette(document: object) -> Cassette:
    if type(document) is dict and "log" in document:
        return _parse_har(document)
    if type(document) is dict and _is_cassetter_document(document):
        return _parse_cassetter(document)
    if type(document) is dict and "interactions" in document:
        return _parse_vcrpy(document)
    raise ValueError("not a vcrpy or cassetter cassette, nor a HAR file")
