"""A response cookie's value is compared, except for parts whose checksum would reveal a short secret."""

import base64
import hashlib
import secrets
import sys

import flask
import pytest

import shadowcap
from shadowcap._instrumentation.random import _register_generated_secret
from shadowcap.adapters.inbound import send_request
from shadowcap.adapters.wsgi import ShadowcapMiddleware
from tests.adapters.inbound.support import call_wsgi, list_runs, read_stored_bytes, replay_request


def make_app(name, compute_value):
    def app(environ, start_response):
        response = flask.Response()
        response.set_cookie(name, str(compute_value(flask.Request(environ).cookies)))
        return response(environ, start_response)

    return ShadowcapMiddleware(app)


def make_constant_app(name, value):
    return make_app(name, lambda cookies: value)


def replay_outcome_status(path, app, index=0):
    run = list_runs(path)[index]
    with shadowcap.replay(path, run=run.id) as session:
        send_request(app, run)
    return session.fidelity.outcome.status


def encode_base64(text):
    return base64.b64encode(text.encode()).decode()


@pytest.mark.parametrize("name", ["code", "verify"])
@pytest.mark.parametrize(
    "values",
    [
        ("482913", "771204"),
        ("4711", "0815"),
        ("737", "102"),
        ("48-29-13", "77-12-04"),
        ("A7K9QZ", "P2M4XW"),
        ("KQZXTP", "WMBRJD"),
        ("xkqzpt", "hdwnvc"),
        ("alice@example.com:482913", "alice@example.com:771204"),
        ('{"user": "alice", "pin": "4711"}', '{"user": "alice", "pin": "0815"}'),
        (encode_base64("alice@example.com:482913"), encode_base64("alice@example.com:771204")),
    ],
)
def test_the_journal_does_not_depend_on_a_code_and_the_outcome_is_qualified(path, name, values):
    with shadowcap.capture(path):
        for value in values:
            call_wsgi(make_constant_app(name, value))
    first, second = (run.result.get("cookie_checksums") for run in list_runs(path))
    assert first == second
    assert replay_outcome_status(path, make_constant_app(name, values[0])) == "qualified"


@pytest.mark.parametrize(
    ("original", "changed"),
    [
        ("auditor", "admin"),
        ("USER", "ADMIN"),
        ("readOnly", "readWrite"),
        ("0", "1"),
        ("41", "42"),
        ("GBP", "CHF"),
        ("compact-layout-with-large-fonts", "compact-layout-with-small-fonts"),
        ("sku-1041:2|sku-2210:1", "sku-1042:2|sku-2210:1"),
        ("3f2a9c0d17b84e6f90a1c2d3e4f5a6b7", "3f2a9c0d17b84e6f90a1c2d3e4f5a6b8"),
        (encode_base64('{"items": [1, 2], "gift": true}'), encode_base64('{"items": [1, 3], "gift": true}')),
    ],
)
def test_a_changed_word_flag_or_long_value_fails(path, original, changed):
    with shadowcap.capture(path):
        for _ in range(2):  # the second time, the redactor knows the value
            call_wsgi(make_constant_app("state", original))
    assert len(original) < 7 or original.encode() not in read_stored_bytes(path)
    for index in range(2):
        assert replay_outcome_status(path, make_constant_app("state", original), index) == "exact"
        with pytest.raises(shadowcap.OutcomeChanged, match="cookie"):
            replay_request(path, make_constant_app("state", changed), index)


def test_a_changed_word_beside_a_code_fails(path):
    with shadowcap.capture(path):
        call_wsgi(make_constant_app("state", "user:482913"))
    with pytest.raises(shadowcap.OutcomeChanged, match="cookie"):
        replay_request(path, make_constant_app("state", "admin:482913"))


@pytest.mark.parametrize(
    "generate_value",
    [
        lambda: secrets.randbelow(900_000) + 100_000,
        lambda: secrets.token_hex(4),
        lambda: secrets.token_urlsafe(8),
        lambda: "".join(secrets.choice("aeioubdklm") for _ in range(6)),
        secrets.token_urlsafe,
        lambda: hashlib.sha256(secrets.token_bytes()).hexdigest(),
    ],
)
def test_a_random_value_replays(path, generate_value):
    app = make_app("visitor", lambda cookies: generate_value())
    with shadowcap.capture(path):
        for _ in range(20):
            call_wsgi(app)
    assert {replay_outcome_status(path, app, index) for index in range(20)} == {"qualified"}


@pytest.mark.parametrize(
    "token",
    [
        "ZZ_Ivg",
        "cNJl_-_f",
        "ytjF5Qw-DAE",
        "4sl-_E-Pa5A",
        "KEM_S9Nv67_W",
        "B--CyV8os84RyNMvwagq9DnpIYPeLvC40U7GW9b2WAk",
    ],
)
@pytest.mark.parametrize("is_recorded", [True, False], ids=["recorded", "replayed"])
def test_the_punctuation_of_a_random_token_does_not_affect_its_checksum(
    path, monkeypatch, token, is_recorded
):
    raw = base64.urlsafe_b64decode(token + "==")
    other_raw = (b"qZ7" * 11)[: len(raw)]  # its base64 has no punctuation
    raw_values = iter([raw, other_raw] if is_recorded else [other_raw, raw])

    def read_fixed_bytes(size):
        value = next(raw_values)
        _register_generated_secret(value, sys._getframe(1))  # as the hook on os.urandom does
        return value

    monkeypatch.setattr("random._urandom", read_fixed_bytes)
    app = make_app("visitor", lambda cookies: secrets.token_urlsafe(len(raw)))
    with shadowcap.capture(path):
        call_wsgi(app)
    assert replay_outcome_status(path, app) == "qualified"


def test_a_value_that_is_signed_with_another_key_replays(path):
    def make_signing_app(role, key):
        return make_constant_app("state", f"{role}|{hashlib.sha256(key + role.encode()).hexdigest()}")

    with shadowcap.capture(path):
        call_wsgi(make_signing_app("user", b"production"))
    assert replay_outcome_status(path, make_signing_app("user", b"dummy")) == "qualified"
    with pytest.raises(shadowcap.OutcomeChanged, match="cookie"):
        replay_request(path, make_signing_app("admin", b"dummy"))


@pytest.mark.parametrize(
    ("name", "compute_value"),
    [
        ("visits", lambda cookies: int(cookies["visits"]) + 1),
        ("visits", lambda cookies: int(cookies["visits"]) - 1),
        ("visits", lambda cookies: int(cookies["visits"]) * 2),
        ("next", lambda cookies: int(cookies["account"]) + 10),
        ("recent", lambda cookies: cookies["recent"] + "|socks"),
        ("recent", lambda cookies: "socks," + cookies["recent"]),
    ],
)
def test_a_value_computed_from_a_request_cookie_replays_and_is_qualified(path, name, compute_value):
    app = make_app(name, compute_value)
    counts = [3, 4, 3, 250]
    with shadowcap.capture(path):
        for count in counts:
            call_wsgi(app, HTTP_COOKIE=f"visits={count}; account=77; recent=shoes")
    assert {replay_outcome_status(path, app, index) for index in range(len(counts))} == {"qualified"}


@pytest.mark.parametrize("increments", [(1, 0), (0, 1)])
def test_a_counter_that_stops_or_starts_counting_fails(path, increments):
    original, changed = (
        make_app("visits", lambda cookies, step=step: int(cookies["visits"]) + step) for step in increments
    )
    with shadowcap.capture(path):
        call_wsgi(original, HTTP_COOKIE="visits=3")
    with pytest.raises(shadowcap.OutcomeChanged, match="cookie"):
        replay_request(path, changed)
