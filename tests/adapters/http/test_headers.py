"""A request header is ignored only if docs/http.md lists it."""

import json
import re
import uuid

import pytest

import shadowcap
from shadowcap import MissingCall
from shadowcap.adapters._http.request_key import IGNORED_CREDENTIALS, IGNORED_HEADERS
from tests.adapters.http.test_model import send_request
from tests.conftest import ROOT

STAINLESS, STRIPE = ("X-Stainless-Lang", "python"), ("X-Stripe-Client-User-Agent", "{}")
AWS = ("Authorization", "AWS4-HMAC-SHA256 Credential=dummy")


def get_documented_names():
    """Return the names in the first table of the section, in lower case."""
    section = (ROOT / "docs/http.md").read_text().partition("### Ignored headers\n")[2]
    table = re.search(r"(?m)(^\|.*\n)+", section)[0]
    return [name.lower() for name in re.findall("`([^`]+)`", table)]


def is_ignored(path, recorded, now):
    with shadowcap.record(path, overwrite=True):
        send_request([], **recorded)
    try:
        with shadowcap.replay(path):
            send_request([], **now)
    except MissingCall:
        return False
    return True


def test_the_manual_and_the_code_have_the_same_list():
    assert sorted(get_documented_names()) == sorted([*IGNORED_HEADERS, *IGNORED_CREDENTIALS])


def test_each_listed_header_is_ignored(path):
    names = [name.replace("*", "other") for name in get_documented_names()]
    assert is_ignored(path, *({"sent": [(name, value) for name in names]} for value in ("one", "two")))


@pytest.mark.parametrize(
    "name",
    [
        *("Priority", "Referer", "Baggage", "Request-Id", "Correlation-Id", "X-Correlation-Id"),
        *("Sec-Fetch-Site", "Sec-CH-UA", "X-Amz-Checksum-Type", "Idempotency-Key", "X-Date"),
    ],
)
def test_a_header_that_can_carry_application_data_is_compared(path, name):
    assert not is_ignored(path, {"sent": [(name, "a=1")]}, {"sent": [(name, "a=2")]})


@pytest.mark.parametrize(
    ("recorded", "now", "expected"),
    [
        ([("Baggage", "sentry-trace_id=1,tenant=a")], [("Baggage", "tenant=a, sentry-release=2")], True),
        ([("Baggage", "sentry-trace_id=1")], [], True),
        ([("Baggage", "sentry-trace_id=1,tenant=a")], [("Baggage", "sentry-trace_id=1,tenant=b")], False),
        ([("Accept", "*/*"), ("Host", "127.0.0.1:9")], [], True),
        ([STAINLESS, ("Idempotency-Key", f"stainless-python-retry-{uuid.UUID(int=1)}")], [], True),
        ([STRIPE, ("Idempotency-Key", str(uuid.UUID(int=1)))], [], True),
        ([STRIPE, ("Idempotency-Key", "order-1")], [STRIPE, ("Idempotency-Key", "order-2")], False),
        ([("Idempotency-Key", str(uuid.UUID(int=1)))], [], False),
    ],
)
def test_some_headers_are_ignored_only_with_certain_values(path, recorded, now, expected):
    assert is_ignored(path, {"sent": recorded}, {"sent": now}) is expected


@pytest.mark.parametrize(
    ("make_token", "expected"),
    [(lambda number: str(uuid.UUID(int=number)), True), ("order-{}".format, False)],
)
def test_an_aws_client_token_is_compared_unless_it_is_a_uuid(path, make_token, expected):
    bodies = (json.dumps({"ClientRequestToken": make_token(number)}).encode() for number in (1, 2))
    assert is_ignored(path, *({"sent": [AWS], "body": body} for body in bodies)) is expected


def test_every_header_of_a_part_is_compared(path):
    def make_request(day):
        body = b"--edge\r\nDate: %d May\r\n\r\ncontent\r\n--edge--" % day
        return {"sent": [("Content-Type", "multipart/mixed; boundary=edge")], "body": body}

    assert is_ignored(path, make_request(1), make_request(1))
    assert not is_ignored(path, make_request(1), make_request(2))
