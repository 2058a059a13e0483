"""The data model that all import formats share, and validating accessors for parsed documents."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

from shadowcap._errors import JournalError
from shadowcap.adapters._http import HttpRequest, ResponseHead
from shadowcap.adapters._http.model import Headers, get_header

_TYPE_NAMES = {str: "text", int: "an integer", dict: "a mapping", list: "a list"}


class Interaction(NamedTuple):
    """One HTTP request (`method` to `body`) and its response (`head` and `content`)."""

    method: str
    url: str
    headers: Headers
    body: bytes
    head: ResponseHead
    content: bytes | None  # None if the file omits it
    location: str  # position in the file, for error messages; the URL could contain a secret

    @property
    def request(self) -> HttpRequest:
        return HttpRequest(self.method, self.url, self.headers, self.body)

    @property
    def is_missing_content_type(self) -> bool:
        """Whether the request was recorded before aiohttp added Content-Type and User-Agent."""
        return bool(self.body) and not any(
            get_header(self.headers, name) for name in ("content-type", "user-agent")
        )


class Cassette(NamedTuple):
    """The contents of one imported file. `source` is "vcrpy", "cassetter" or "har"."""

    source: str
    interactions: list[Interaction]
    skipped: list[str]  # one description per entry that is not imported


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Re-raise a ValueError or JournalError as a JournalError that starts with `location`."""
    try:
        yield
    except (JournalError, ValueError) as error:
        raise JournalError(f"{location}: {error}") from error


def get_field(fields: object, key: str, expected_type: type, default: object = None) -> Any:
    """Return `fields[key]`, or `default` if it is missing or null. Raises ValueError on a type mismatch."""
    if type(fields) is not dict:
        raise ValueError(f'"{key}" is missing')
    value = default if fields.get(key) is None else fields[key]
    if type(value) is not expected_type:
        raise ValueError(
            f'"{key}" is missing' if value is None else f'"{key}" must be {_TYPE_NAMES[expected_type]}'
        )
    return value


def parse_status(fields: object, key: str) -> int:
    status: int = get_field(fields, key, int)
    if not 100 <= status <= 999:
        raise ValueError(f'"{key}" is not an HTTP status')
    return status


def parse_headers(message: object) -> Headers:
    """Parse `message["headers"]`, which maps each name to a value or a list of values."""
    header_items = get_field(message, "headers", dict, {}).items()
    return [
        (decode_header_text(name), decode_header_text(value))
        for name, values in header_items
        for value in (values if type(values) is list else [values])
    ]


def decode_header_text(value: object) -> str:
    if type(value) is bytes:
        return value.decode("latin-1")
    if type(value) not in (str, int):
        raise ValueError("a header must be text")
    text = str(value)
    return text if max(text, default="") <= "\xff" else encode_text(text).decode("latin-1")


def encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def parse_timestamp(fields: object, key: str) -> datetime:
    text = get_field(fields, key, str)
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f'"{key}" must be an ISO 8601 time') from None
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
