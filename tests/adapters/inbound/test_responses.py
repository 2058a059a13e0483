"""Responses that contain a secret, or whose body does not pass through the middleware."""

import asyncio
import contextlib
import hashlib
import io
import json
from wsgiref.util import FileWrapper

import flask
import pytest
from fastapi import APIRouter, FastAPI
from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse
from starlette.testclient import TestClient

import shadowcap
from shadowcap.adapters import asgi, wsgi
from shadowcap.adapters.inbound import describe
from tests.adapters.inbound.support import call_asgi, call_wsgi, list_runs, read_stored_bytes, replay_request

TOKEN = "token-of-ada-5f1c09e7b3d2"


def create_app(build_response):
    def app(environ, start_response):
        headers, body = build_response(environ)
        start_response("200 OK", headers)
        return body

    return wsgi.ShadowcapMiddleware(app)


def create_cookie_app(cookie):
    return create_app(lambda environ: ([("Set-Cookie", cookie or environ["HTTP_COOKIE"])], []))


def test_a_setting_cookie_is_not_redacted_in_requests_or_responses(path):
    with shadowcap.capture(path):
        call_wsgi(create_cookie_app(None), HTTP_COOKIE="django_language=de")
        call_wsgi(create_cookie_app("theme=dark"))
    assert replay_request(path, create_cookie_app(None)).header("set-cookie") == "django_language=de"
    with pytest.raises(shadowcap.OutcomeChanged, match="theme=pink"):
        replay_request(path, create_cookie_app("theme=pink"), 1)


def test_a_short_cookie_replays_independently_of_other_requests(path):
    with shadowcap.capture(path):
        call_wsgi(create_cookie_app(None), HTTP_COOKIE="seen=yes")
        call_wsgi(create_cookie_app("seen=yes"))
        call_wsgi(create_cookie_app(None), HTTP_COOKIE=f"seen={TOKEN}")
    assert (
        replay_request(path, create_cookie_app(None), 0).status
        == replay_request(path, create_cookie_app("seen=yes"), 1).status
        == 200
    )
    for index, cookie in (1, "seen="), (2, "seen=yes"):
        with pytest.raises(shadowcap.OutcomeChanged):
            replay_request(path, create_cookie_app(cookie), index)


def test_a_new_cookie_may_come_back_before_its_run_has_ended(path):
    app = create_app(lambda environ: ([("Set-Cookie", f"visitor={TOKEN}")], iter([b"hello"])))
    with shadowcap.capture(path):
        unfinished = app({"REQUEST_METHOD": "GET"}, lambda *_: None)
        call_wsgi(app, HTTP_COOKIE=f"visitor={TOKEN}")
        assert list(unfinished) == [b"hello"]
        unfinished.close()
    assert replay_request(path, app).text == "hello"


@pytest.mark.parametrize("padding", [10, (1 << 20) + (1 << 18) - 10], ids=["stored", "digested"])
def test_a_body_with_a_secret_is_compared_and_its_hash_headers_are_ignored(path, padding):
    def create_page_app(chunk_size, ending=b""):
        def build_response(environ):
            body = b"." * padding + environ["HTTP_X_API_KEY"].encode() + b"." * padding + ending
            chunks = [body[start : start + chunk_size] for start in range(0, len(body), chunk_size)]
            return [("ETag", hashlib.md5(body).hexdigest())], chunks

        return create_app(build_response)

    with shadowcap.capture(path):
        call_wsgi(create_page_app(1 << 16), HTTP_X_API_KEY=TOKEN)
    assert replay_request(path, create_page_app(1 << 22)).status == 200
    with pytest.raises(shadowcap.OutcomeChanged, match=r"return\.body"):
        replay_request(path, create_page_app(1 << 16, b"!"))


@pytest.mark.parametrize("kind", ["disk", "memory", "pathsend"])
def test_another_file_of_the_same_length_is_a_change(path, tmp_path, kind):
    file = tmp_path / "invoice"

    async def send_by_path(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.pathsend", "path": str(file)})

    def wrap_file(environ):
        return [], FileWrapper(file.open("rb") if kind == "disk" else io.BytesIO(file.read_bytes()))

    app = asgi.ShadowcapMiddleware(send_by_path) if kind == "pathsend" else create_app(wrap_file)
    file.write_text("for ada")
    with shadowcap.capture(path):
        if kind == "pathsend":
            asyncio.run(call_asgi(app))
        else:
            assert call_wsgi(app, **{"wsgi.file_wrapper": FileWrapper}) == b"for ada"
    assert replay_request(path, app).text == "for ada"
    file.write_text("for bob")
    with pytest.raises(shadowcap.OutcomeChanged, match=r"return\.body"):
        replay_request(path, app)


def test_a_short_password_in_a_pydantic_error_is_redacted(path):
    class Account(BaseModel):
        age: int
        password: str = Field(min_length=40)

    app = FastAPI()

    @app.post("/")
    async def join(account: Account):
        pass

    with shadowcap.capture(path):
        response = TestClient(asgi.ShadowcapMiddleware(app)).post(
            "/", json={"age": "old", "password": "sh0rt"}
        )
    assert "sh0rt" in response.text
    assert b"sh0rt" not in read_stored_bytes(path)
    assert json.loads(list_runs(path)[0].result["body"])["detail"][0]["input"] == "old"
    assert replay_request(path, app).status == 422


def test_a_request_that_the_server_cancels_is_incomplete_rather_than_a_regression(path):
    async def app(scope, receive, send):
        await asyncio.Event().wait()

    with shadowcap.capture(path), pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(call_asgi(asgi.ShadowcapMiddleware(app)), 0.001))
    assert not list_runs(path)[0].complete


def test_a_call_may_finish_between_a_disconnect_and_the_cancellation_that_follows(path):
    @shadowcap.port(resource="slow")
    async def ignore_cancellation():
        """Simulates a client whose `wait_for` completes in the iteration in which it is cancelled."""
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return b"late"

    async def chunks():
        yield b"first"
        await ignore_cancellation()
        await asyncio.Event().wait()

    async def app(scope, receive, send):
        await StreamingResponse(chunks())(scope, receive, send)

    with shadowcap.record(path):
        asyncio.run(call_asgi(asgi.ShadowcapMiddleware(app), chunk_limit=1))
    assert replay_request(path, app).body == b"first"


def test_an_error_page_names_its_cause_and_another_cause_is_a_change(path):
    def create_failing_app(view):
        app = flask.Flask("failing")
        app.get("/")(view)
        return wsgi.ShadowcapMiddleware(app)

    with shadowcap.capture(path):
        call_wsgi(create_failing_app(lambda: {}["total"]))
    assert describe(list_runs(path)[0]).error == "KeyError: 'total'"
    assert replay_request(path, create_failing_app(lambda: {}["total"])).status == 500
    with pytest.raises(shadowcap.OutcomeChanged, match="ZeroDivisionError"):
        replay_request(path, create_failing_app(lambda: 1 / 0))


def test_a_route_includes_its_router_and_mount_prefixes(path):
    router, inner, app = APIRouter(), FastAPI(), FastAPI()
    router.get("/files/{name:path}")(lambda name: name)
    inner.include_router(router, prefix="/api")
    app.mount("/{tenant}", inner)
    with shadowcap.record(path):
        assert TestClient(asgi.ShadowcapMiddleware(app)).get("/acme/api/files/a/b").json() == "a/b"
    assert describe(list_runs(path)[0]).route == "/{tenant}/api/files/{name:path}"
