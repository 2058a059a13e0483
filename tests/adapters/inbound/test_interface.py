"""The middleware is transparent to the application and the server."""

import asyncio
import copy
import inspect
import io
from unittest import mock

import flask
import pytest
import uvicorn
from fastapi import Depends, FastAPI
from gunicorn.http.body import Body
from starlette.testclient import TestClient

import shadowcap
from shadowcap.adapters import asgi, wsgi
from tests.adapters.inbound.support import call_wsgi, replay_request, serve_messages


def get_database():
    return "production"


def make_api():
    api = FastAPI()
    api.get("/database", name="database")(lambda database=Depends(get_database): database)  # noqa: B008
    return api


def test_attributes_are_assigned_and_deleted_on_the_application():
    api = make_api()
    app = asgi.ShadowcapMiddleware(api)
    with mock.patch.object(app, "dependency_overrides", {get_database: lambda: "test"}):
        assert TestClient(app).get("/database").json() == "test"
    assert TestClient(app).get("/database").json() == "production"
    app.region = "eu"
    assert api.region == vars(app)["region"] == "eu"
    assert "region" in dir(app)
    del app.region
    assert not hasattr(api, "region")


def test_a_subclass_keeps_its_own_attributes():
    class CountingMiddleware(wsgi.ShadowcapMiddleware):
        def __init__(self, app):
            self.name = "counting"
            super().__init__(app)
            self.request_count = 0

    middleware = CountingMiddleware(flask.Flask("site").wsgi_app)
    middleware.request_count += 1
    assert (middleware.name, middleware.request_count) == ("counting", 1)


def test_inspection_sees_the_application():
    site = flask.Flask("site")
    app = wsgi.ShadowcapMiddleware(site)
    assert isinstance(app, flask.Flask)
    assert isinstance(app, wsgi.ShadowcapMiddleware)
    assert inspect.signature(app) == inspect.signature(site)
    assert wsgi.ShadowcapMiddleware(site.wsgi_app).__name__ == "wsgi_app"
    assert type(copy.copy(app)) is wsgi.ShadowcapMiddleware


def test_a_mounted_middleware_exposes_its_routes():
    outer = FastAPI()
    outer.mount("/v1", asgi.ShadowcapMiddleware(make_api()))
    assert outer.url_path_for("database") == "/v1/database"
    assert TestClient(outer).get("/v1/database").json() == "production"


async def function_app(scope, receive, send):
    pass


@pytest.mark.parametrize("app", [make_api(), function_app], ids=["instance", "function"])
def test_uvicorn_detects_asgi_3(app):
    config = uvicorn.Config(asgi.ShadowcapMiddleware(app), log_config=None)
    config.load()
    assert config.interface == "asgi3"


def test_asgi_messages_reach_the_server_unchanged(path):
    messages = [
        {"type": "http.response.early_hint", "links": (b"</a.css>; rel=preload",)},
        {"type": "http.response.push", "path": "/a.css", "headers": ((b"accept", b"text/css"),)},
        {"type": "http.response.start", "status": 200, "headers": ((b"a", b"b"),), "trailers": True},
        {"type": "vendor.flush", "level": 2},
        {"type": "http.response.body", "body": b"text"},
        {"type": "http.response.trailers", "headers": ((b"grpc-status", b"0"),)},
    ]
    expected = copy.deepcopy(messages)
    with shadowcap.capture(path):
        actual = asyncio.run(serve_messages(messages))
    assert actual == expected
    assert list(map(id, actual)) == list(map(id, messages))


def test_an_iterator_in_a_message_still_reaches_the_server(path):
    hint = {"type": "http.response.early_hint", "links": iter([b"</a.css>"])}
    start = {"type": "http.response.start", "status": 200, "headers": iter([(b"a", b"b")])}
    with shadowcap.capture(path):
        actual = asyncio.run(serve_messages([hint, start]))
    assert (list(actual[0]["links"]), list(actual[1]["headers"])) == ([b"</a.css>"], [(b"a", b"b")])


@pytest.mark.parametrize(
    "read",
    [
        lambda stream: stream.read(size=2) + stream.readline(size=100) + stream.read(size=None),
        lambda stream: b"".join(stream.readlines(size=None)),
        lambda stream: next(stream) + b"".join(stream),
    ],
)
def test_wsgi_input_takes_the_keywords_of_the_servers_stream(path, read):
    def app(environ, start_response):
        start_response(status="200 OK", headers=[])(data=b">")
        return [read(environ["wsgi.input"])]

    written = []
    environ = {"REQUEST_METHOD": "POST", "CONTENT_LENGTH": "7", "wsgi.input": Body(io.BytesIO(b"one\ntwo"))}
    with shadowcap.capture(path):
        chunks = wsgi.ShadowcapMiddleware(app)(
            environ, lambda status, headers: lambda data: written.append(data)
        )
    assert b"".join(written + chunks) == replay_request(path, app).body == b">one\ntwo"


def test_wsgi_input_has_the_type_and_attributes_of_the_servers_stream(path):
    def app(environ, start_response):
        start_response("200 OK", [])
        with environ["wsgi.input"] as stream:
            assert isinstance(stream, io.BufferedIOBase)
            assert not hasattr(stream, "readall")
            stream.label = "upload"
            return [io.TextIOWrapper(stream).read().encode()]

    stream = io.BytesIO(b"text")
    with shadowcap.capture(path):
        body = call_wsgi(wsgi.ShadowcapMiddleware(app), "/", "POST", b"text", **{"wsgi.input": stream})
    assert body == replay_request(path, app).body == b"text"
    assert (stream.label, stream.closed) == ("upload", True)
