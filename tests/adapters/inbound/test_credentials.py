import asyncio
import base64
import gzip
import json
import time

import jwt
import pytest
import time_machine
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.testclient import TestClient

import shadowcap
from shadowcap.adapters import asgi, wsgi
from tests.adapters.inbound.auth_apps import (
    API_KEY,
    DUMMY_SIGNING_KEY,
    PASSWORD,
    REFRESH_TOKEN,
    SIGNING_KEY,
    create_fastapi_app,
    create_flask_app,
)
from tests.adapters.inbound.support import call_asgi, call_wsgi, list_runs, read_stored_bytes, replay_request

LOGIN = {"user": "ada", "password": PASSWORD, "refresh_token": REFRESH_TOKEN}
WEEK_SECONDS = 7 * 24 * 3600

pytestmark = pytest.mark.filterwarnings("ignore:Passing a key that is not")


@pytest.fixture(params=["record", "capture"])
def session(request):
    return getattr(shadowcap, request.param)


def make_bearer_header(token):
    return {"authorization": f"Bearer {token}"}


def exercise_fastapi_app(key=SIGNING_KEY):
    client = TestClient(create_fastapi_app(key))
    expired_login = client.post("/login", json=LOGIN | {"seconds": -5})
    login = client.post("/login", json=LOGIN)
    token = login.json()["granted"]
    client_token = jwt.encode({"sub": "bob", "aud": "shop", "exp": int(time.time()) + 60}, key)
    other_tokens = [jwt.encode({"sub": name, "aud": "shop"}, key) for name in ("cy", "di")]
    responses = [
        client.get("/me", headers=make_bearer_header(token)),
        client.get("/me", headers=make_bearer_header(client_token)),
        client.get("/me", headers=make_bearer_header(expired_login.json()["granted"])),
        client.get("/me", headers=make_bearer_header(client_token[:-9] + "A" * 9)),
        client.get(f"/link/{other_tokens[0]}"),
        client.get("/assertion", headers={"x-identity": other_tokens[1]}),
        client.get("/session"),
        client.get("/basic", auth=("ada", PASSWORD)),
        client.get("/basic", auth=("ada", "wrong")),
    ]
    assert jwt.decode(token, key, ["HS256"], audience="shop")["sub"] == "ada"
    signatures = [
        item.rpartition(".")[2] for item in (token, client_token, *other_tokens, client.cookies["session"])
    ]
    return [(item.status_code, item.json()) for item in responses], signatures


def exercise_flask_app(key=SIGNING_KEY):
    client = create_flask_app(key).test_client()
    login = client.post("/login", data=LOGIN, content_type="multipart/form-data", buffered=True)
    link, cookie = login.json["link"], login.headers["set-cookie"].partition(";")[0]
    targets = ["/session", link, f"{link}?age=-1", link[:-9] + "A" * 9]
    responses = [client.get(target, buffered=True) for target in targets]
    signatures = [item.rpartition(".")[2] for item in (link, cookie)]
    return [(item.status_code, item.data.decode()) for item in responses], signatures


def assert_redacted(path, *secrets):
    content = read_stored_bytes(path)
    assert b"POST /" in content
    assert [secret for secret in secrets if secret.encode() in content] == []


def test_tokens_and_sessions_of_fastapi_replay_a_week_later_with_a_dummy_key(path, session):
    with session(path):
        live, signatures = exercise_fastapi_app()
    assert [status for status, _ in live] == [200, 200, 401, 401, 200, 200, 200, 200, 200]
    assert_redacted(
        path,
        SIGNING_KEY,
        PASSWORD,
        REFRESH_TOKEN,
        *signatures,
        base64.b64encode(b"ada:hunter2").decode()[:-4],
    )
    with time_machine.travel(time.time() + WEEK_SECONDS):
        replayed_response = [
            replay_request(path, create_fastapi_app(DUMMY_SIGNING_KEY), index)
            for index in range(len(live) + 2)
        ]
    assert [(item.status, item.json()) for item in replayed_response[2:]] == live
    assert "GET /link/***" in [run.name for run in list_runs(path)]
    assert not any("unconsumed" in run.result for run in list_runs(path)[2:6:4])


def test_sessions_and_links_of_flask_replay_a_week_later_with_a_dummy_key(path, session):
    with session(path):
        live, signatures = exercise_flask_app()
    assert live[1:] == [(200, "ada"), (410, "expired for ada"), (403, "forged")]
    assert_redacted(path, SIGNING_KEY, PASSWORD, REFRESH_TOKEN, *signatures)
    with time_machine.travel(time.time() + WEEK_SECONDS):
        replayed_response = [
            replay_request(path, create_flask_app(DUMMY_SIGNING_KEY), index) for index in range(len(live) + 1)
        ]
    assert [(item.status, item.text) for item in replayed_response[1:]] == live


@pytest.mark.parametrize("exercise_app", [exercise_fastapi_app, exercise_flask_app])
def test_a_test_with_its_own_client_replays_a_week_later_with_a_dummy_key(path, exercise_app):
    with shadowcap.record(path):
        live, _ = exercise_app()
    with time_machine.travel(time.time() + WEEK_SECONDS), shadowcap.replay(path):
        assert exercise_app(DUMMY_SIGNING_KEY)[0] == live


def test_a_test_with_its_own_client_runs_the_real_verifier(path):
    def get_status(key):
        token = jwt.encode({"sub": "ada", "aud": "shop"}, SIGNING_KEY)
        return TestClient(create_fastapi_app(key)).get(f"/link/{token}").status_code

    with shadowcap.record(path):
        assert get_status(SIGNING_KEY) == 200
    with pytest.raises(shadowcap.OutcomeChanged, match="recorded 200 +now 401"), shadowcap.replay(path):
        get_status(DUMMY_SIGNING_KEY)


def test_jwt_calls_outside_a_request_are_not_recorded(path):
    @shadowcap.entry
    def job():
        return jwt.decode(jwt.encode({"sub": "ada"}, SIGNING_KEY), SIGNING_KEY, ["HS256"])

    with shadowcap.record(path):
        job()
    assert list(shadowcap.open_journal(path).calls()) == []


def test_changed_verifier_arguments_raise_missing_call(path):
    with shadowcap.record(path):
        exercise_fastapi_app()
    with pytest.raises(shadowcap.MissingCall, match="audience +recorded 'shop' +now 'other'"):
        replay_request(path, create_fastapi_app(DUMMY_SIGNING_KEY, audience="other"), 2)


def test_a_key_that_was_fetched_for_an_earlier_request_is_in_each_run(path):
    private_key = ec.generate_private_key(ec.SECP256R1())
    public_jwk = json.loads(jwt.algorithms.ECAlgorithm.to_jwk(private_key.public_key())) | {"kid": "one"}
    token = jwt.encode({"sub": "ada"}, private_key, "ES256", {"kid": "one"})

    def create_app(keys):
        client = jwt.PyJWKClient("http://127.0.0.1:9/keys")
        client.fetch_data = lambda: {"keys": keys}

        def app(environ, start_response):
            bearer_token = environ["HTTP_AUTHORIZATION"].removeprefix("Bearer ")
            claims = jwt.decode(bearer_token, client.get_signing_key_from_jwt(bearer_token).key, ["ES256"])
            return start_response("200 OK", []) and [claims["sub"].encode()]

        return wsgi.ShadowcapMiddleware(app)

    with shadowcap.record(path):
        call_wsgi(create_app([public_jwk]), HTTP_AUTHORIZATION=f"Bearer {token}")
    assert replay_request(path, create_app([])).body == b"ada"


def test_an_unknown_verifier_is_named_once_for_each_route_and_when_its_replay_fails(path, caplog):
    client = TestClient(create_fastapi_app(SIGNING_KEY))
    with shadowcap.capture(path):
        for number in range(3):
            client.get(f"/own/{number}", headers={"x-api-key": API_KEY})
        client.get("/forward", headers=make_bearer_header("opaque-4f9a1c77e0") | {"cookie": "theme=dark"})
        client.get("/forward", headers={"authorization": "Basic YWRhOmh1bnRlcjI="})
        client.get("/basic", auth=("ada", PASSWORD))
    [warning] = [item.getMessage() for item in caplog.records if item.name == "shadowcap"]
    assert warning.startswith(
        "GET /own/{number}: no recorded verifier consumed the credential in the x-api-key"
    )
    assert "@shadowcap.port" in warning
    with pytest.raises(shadowcap.ReplayError) as raised:
        replay_request(path, create_fastapi_app(DUMMY_SIGNING_KEY), 2)
    assert "no recorded verifier consumed" in "".join(raised.value.__notes__)
    assert [
        replay_request(path, create_fastapi_app(DUMMY_SIGNING_KEY), index).status for index in (3, 4, 5)
    ] == [200] * 3


MARKER = "marker-7e3f19c0d4"
PART = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
FORM = PART % (b"password", MARKER.encode()) + b"--b--\r\n"
PADDING = PART % (b"file", b"x" * ((1 << 20) - 50))
JSON = json.dumps({"user": {"password": MARKER}}).encode()


@pytest.mark.parametrize(
    ("headers", "body", "size"),
    [
        ({"content-type": "application/json"}, JSON, 3),
        ({"content-type": "application/json", "content-encoding": "gzip"}, gzip.compress(JSON), 3),
        ({"content-type": "application/x-www-form-urlencoded"}, f"a=1&password={MARKER}".encode(), 3),
        ({"content-type": "application/x-www-form-urlencoded"}, f"password1={MARKER}&b=2".encode(), 3),
        ({"content-type": "multipart/form-data; boundary=b"}, FORM, 3),
        ({"content-type": "multipart/form-data; boundary=b"}, PADDING + FORM + b" " * 40_000, 1 << 20),
    ],
    ids=["json", "gzip", "form", "numbered", "multipart", "large"],
)
def test_no_secret_of_a_request_or_its_response_is_stored(path, session, headers, body, size):
    async def app(scope, receive, send):
        size = 0
        while (message := await receive())["more_body"]:
            size += len(message["body"])
        assert size + len(message["body"]) == int(dict(scope["headers"])[b"content-length"])
        response_headers = [(b"set-cookie", b"a=cookie-one; Path=/"), (b"Set-Cookie", b"b=cookie-two")]
        response_headers += [(b"content-encoding", b"gzip"), (b"location", b"/next?access_token=in-location")]
        await send({"type": "http.response.start", "status": 200, "headers": response_headers})
        await send({"type": "http.response.body", "body": gzip.compress(b'{"token": "in-body"}')})

    request_headers = [
        *headers.items(),
        ("content-length", str(len(body))),
        ("authorization", "Bearer in-header"),
    ]
    request_headers += [("cookie", "a=first-crumb"), ("cookie", "b=second-crumb")]
    chunks = [body[start : start + size] for start in range(0, len(body), size)]
    with session(path):
        asyncio.run(
            call_asgi(
                asgi.ShadowcapMiddleware(app), "/", chunks, request_headers, query_string=b"api_key=in-query"
            )
        )
        [ring] = path.parent.rglob("*.ring")
        assert_redacted(ring, MARKER[7:], "cookie-one", "-crumb", "in-body", "in-header", "in-query")
    assert_redacted(
        path,
        MARKER[7:],
        "cookie-one",
        "cookie-two",
        "-crumb",
        "in-location",
        "in-body",
        "in-header",
        "in-query",
    )
    assert "token" in list_runs(path)[0].result["body"]
    assert replay_request(path, app).json() == {"token": "in-body"}


def test_a_test_sends_its_own_credentials_after_a_service_has_returned_others(record_and_replay):
    vault = shadowcap.wrap(lambda: {"password": "from-the-vault"}, resource="vault", name="read")

    def scenario():
        vault()
        client = TestClient(create_fastapi_app(SIGNING_KEY))
        return client.get("/forward", headers=make_bearer_header("from-the-test")).json(), client.post(
            "/login", json=LOGIN
        ).is_success

    assert record_and_replay(scenario) == ("forwarded", True)


def test_a_failure_to_record_a_verifier_only_marks_the_run_incomplete(path, monkeypatch):
    token = jwt.encode({"sub": "ada", "aud": "shop"}, SIGNING_KEY)
    monkeypatch.setattr("shadowcap.adapters._auth.base.try_pack_data", lambda arguments: 1 / 0)
    with shadowcap.capture(path):
        assert TestClient(create_fastapi_app(SIGNING_KEY)).get(f"/link/{token}").json() == "ada"
    assert not list_runs(path)[0].complete


def test_routes_that_ignore_a_token_which_another_checks_are_not_named(path, caplog):
    client = TestClient(
        create_fastapi_app(SIGNING_KEY),
        headers=make_bearer_header(jwt.encode({"sub": "ada", "aud": "shop"}, SIGNING_KEY)),
    )
    with shadowcap.capture(path):
        assert [client.get(target).status_code for target in ("/me", "/openapi.json")] == [200, 200]
    assert [item for item in caplog.records if item.name == "shadowcap"] == []
