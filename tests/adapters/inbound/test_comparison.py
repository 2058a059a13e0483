"""Every part of a response is compared, apart from what the manual lists."""

import asyncio
import json
import re
import threading
import time
import traceback
import tracemalloc
from wsgiref.util import FileWrapper

import flask
import pytest
import time_machine
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from werkzeug.debug import DebuggedApplication

import shadowcap
from shadowcap.adapters import asgi, wsgi
from shadowcap.adapters.inbound import response_body, runs, send_request
from shadowcap.adapters.inbound.response_body import HASH_BLOCK_BYTES, BodyDigest
from tests.adapters.inbound.support import (
    call_asgi,
    call_wsgi,
    list_runs,
    make_sender,
    read_stored_bytes,
    replay_request,
    serve_messages,
)
from tests.conftest import ROOT

START = {"type": "http.response.start", "status": 200}
BODY = {"type": "http.response.body", "body": b"text"}
UUIDS = "0b8e6a52-6f0e-4d55-9d0c-1c7a2f3b4e5d", "7c1d9e40-22aa-4b3c-8f61-90d5e6f7a8b9"
MANUAL = (ROOT / "docs/inbound.md").read_text()


def make_wsgi_app(*headers, status="200 OK", body=b""):
    def app(environ, start_response):
        start_response(status, list(headers))
        return [body]

    return wsgi.ShadowcapMiddleware(app)


def assert_only_change_fails(path, original, changed, match, index=0):
    replay_request(path, original, index)
    with pytest.raises(shadowcap.OutcomeChanged, match=match):
        replay_request(path, changed, index)


def make_trailers(value):
    trailers = {"type": "http.response.trailers", "headers": [(b"grpc-status", value)]}
    return [START | {"trailers": True}, BODY, trailers]


@pytest.mark.parametrize(
    ("original", "changed", "match"),
    [
        (make_trailers(b"0"), make_trailers(b"13"), "grpc-status"),
        (make_trailers(b"0"), make_trailers(b"0")[:2], "grpc-status"),
        (make_trailers(b"0"), [START, *make_trailers(b"0")[1:]], "trailers"),
        ([{"type": "http.response.early_hint", "links": [b"</a>"]}, START, BODY], [START, BODY], "messages"),
        ([START, {"type": "vendor", "n": 1}, BODY], [START, {"type": "vendor", "n": 2}, BODY], "messages"),
        ([START, BODY], [START, BODY | {"more_body": True}], "unfinished"),
    ],
)
def test_a_changed_asgi_message_fails(path, original, changed, match):
    with shadowcap.capture(path):
        asyncio.run(serve_messages(original))
    assert_only_change_fails(path, make_sender(original), make_sender(changed), match)


def test_secrets_in_trailers_and_pushed_headers_are_not_stored(path):
    messages = [
        START | {"trailers": True},
        {"type": "http.response.push", "path": "/", "headers": [(b"authorization", b"Bearer pushed-4711")]},
        BODY,
        {"type": "http.response.trailers", "headers": [(b"x-api-key", b"trailing-4711")]},
    ]
    with shadowcap.capture(path):
        asyncio.run(serve_messages(messages))
    assert b"-4711" not in read_stored_bytes(path)
    assert replay_request(path, make_sender(messages)).body == b"text"


def test_changed_wsgi_early_hints_fail(path):
    def make_app(link):
        def app(environ, start_response):
            environ["wsgi.early_hints"]([("Link", link)])
            return make_wsgi_app().app(environ, start_response)

        return wsgi.ShadowcapMiddleware(app)

    hints = []
    with shadowcap.capture(path):
        call_wsgi(make_app("</a>"), **{"wsgi.early_hints": hints.append})
    assert hints == [[("Link", "</a>")]]
    assert_only_change_fails(path, make_app("</a>"), make_app("</b>"), "link")


@pytest.mark.parametrize(
    ("original", "changed"),
    [
        (make_wsgi_app(("Age", "30")), make_wsgi_app(("Age", "90"))),
        (make_wsgi_app(("Request-Id", "order-7")), make_wsgi_app(("Request-Id", "order-8"))),
        (make_wsgi_app(("X-Runtime", "python")), make_wsgi_app(("X-Runtime", "ruby"))),
        (make_wsgi_app(("Content-MD5", "a")), make_wsgi_app(("Content-MD5", "b"))),
        (make_wsgi_app(("Content-Length", "41")), make_wsgi_app(("Content-Length", "42"))),
        (
            make_wsgi_app(("Content-Length", "2"), body=b"ab"),
            make_wsgi_app(("Content-Length", "1"), body=b"ab"),
        ),
        (
            make_wsgi_app(("ETag", "v1"), body=b'{"token": "a"}'),
            make_wsgi_app(("ETag", "v2"), body=b'{"token": "a"}'),
        ),
        (make_wsgi_app(status="400 Out of stock"), make_wsgi_app(status="400 Card declined")),
        tuple(make_wsgi_app(("Content-Encoding", "gzip"), body=body) for body in (b"plain a", b"plain b")),
        *(
            (make_wsgi_app(("Set-Cookie", original)), make_wsgi_app(("Set-Cookie", changed)))
            for original, changed in [
                ("role=user", "role=admin"),
                ("cart=3", "cart=4"),
                ("auth=no", "auth=yes"),
                ("view=size:large&sort:price", "view=size:small&sort:price"),
                ("a=b; Expires=Tue, 01 Jan 2030 00:00:00 GMT", "a=b; Expires=Wed, 01 Jan 2031 00:00:00 GMT"),
            ]
        ),
    ],
)
def test_application_data_in_any_part_of_a_response_is_compared(path, original, changed):
    with shadowcap.capture(path):
        call_wsgi(original)
    assert_only_change_fails(path, original, changed, "return")


def get_listed_headers(condition):
    [row] = [line for line in MANUAL.splitlines() if line.startswith(f"| {condition}")]
    return {name.lower() for name in re.findall(r"`([\w-]+)`", row.split("|")[2])}


def test_the_manual_lists_exactly_the_headers_that_are_ignored():
    assert get_listed_headers("Always") == runs.IGNORED_HEADERS
    assert get_listed_headers("The value looks like a random id") == runs.ID_HEADERS
    assert get_listed_headers("The value is a duration") == runs.DURATION_HEADERS
    assert get_listed_headers("The response is a file") == runs.FILE_HEADERS
    assert get_listed_headers("The value looks like a hash") == runs.BODY_HASH_HEADERS
    assert get_listed_headers("Only the order") == runs.UNORDERED_HEADERS


def test_the_listed_headers_may_change(path):
    def make_app(index):
        names = (runs.IGNORED_HEADERS | runs.ID_HEADERS) - {"content-length"}
        durations = [(name, ("0.0042", "17 ms")[index]) for name in runs.DURATION_HEADERS]
        return make_wsgi_app(*((name, UUIDS[index]) for name in names), *durations)

    with shadowcap.capture(path):
        call_wsgi(make_app(0))
    assert replay_request(path, make_app(1)).header("x-request-id") == UUIDS[1]


def test_echoing_another_short_cookie_fails(path):
    def make_app(source):
        def app(environ, start_response):
            start_response("200 OK", [("Set-Cookie", f"role={flask.Request(environ).cookies[source]}")])
            return []

        return wsgi.ShadowcapMiddleware(app)

    with shadowcap.capture(path):
        call_wsgi(make_app("role"), HTTP_COOKIE="role=user; requested=admin")
    assert_only_change_fails(path, make_app("role"), make_app("requested"), "cookie")


def test_a_relative_expiry_replays_weeks_later_and_another_lifetime_fails(path):
    def make_app(lifetime):
        async def app(scope, receive, send):
            response = Response()
            response.set_cookie("seen", "yes", expires=lifetime)
            await response(scope, receive, send)

        return asgi.ShadowcapMiddleware(app)

    with shadowcap.capture(path):
        asyncio.run(call_asgi(make_app(60)))
    with time_machine.travel(time.time() + 21 * 24 * 3600):
        assert_only_change_fails(path, make_app(60), make_app(3600), "set-cookie")


def make_file_app(transport, file, offset=0):
    async def asgi_app(scope, receive, send):
        await send(START)
        if transport == "pathsend":
            return await send({"type": "http.response.pathsend", "path": str(file)})
        with file.open("rb") as stream:
            await send(
                {"type": "http.response.zerocopysend", "file": stream, "offset": offset, "more_body": True}
            )
        await send(BODY)

    def wsgi_app(environ, start_response):
        start_response("200 OK", [])
        return environ["wsgi.file_wrapper"](file.open("rb"))

    return wsgi.ShadowcapMiddleware(wsgi_app) if transport == "wsgi" else asgi.ShadowcapMiddleware(asgi_app)


def serve_file(transport, file):
    app = make_file_app(transport, file)
    if transport == "wsgi":
        app({"REQUEST_METHOD": "GET", "wsgi.file_wrapper": FileWrapper}, lambda *_: None).close()
    else:
        asyncio.run(call_asgi(app))
    return app


@pytest.fixture
def large_file(tmp_path):
    (tmp_path / "export").write_bytes(bytes(64 * HASH_BLOCK_BYTES))
    return tmp_path / "export"


@pytest.mark.parametrize("transport", ["wsgi", "pathsend", "zerocopysend"])
def test_the_last_byte_of_a_file_is_compared_in_bounded_memory(path, large_file, transport):
    with shadowcap.capture(path):
        call_wsgi(make_wsgi_app())  # opens the journal
        tracemalloc.start()
        app = serve_file(transport, large_file)
        peak_size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_size < large_file.stat().st_size / 2
    assert replay_request(path, app, 1).body.startswith(large_file.read_bytes())
    large_file.write_bytes(large_file.read_bytes()[:-1] + b"!")
    with pytest.raises(shadowcap.OutcomeChanged, match="sha256"):
        replay_request(path, app, 1)


def test_another_range_of_a_file_fails(path, large_file):
    with shadowcap.capture(path):
        app = serve_file("zerocopysend", large_file)
    assert_only_change_fails(path, app, make_file_app("zerocopysend", large_file, offset=1), "sha256")


@pytest.fixture
def hashing_allowed(monkeypatch):
    """Hashing a file waits for this event."""
    event, add = threading.Event(), BodyDigest.add_data
    monkeypatch.setattr(
        BodyDigest, "add_data", lambda self, data: data and event.wait(30) and add(self, data)
    )
    yield event
    event.set()


@pytest.mark.parametrize("is_modified", [False, True])
def test_a_file_is_sent_before_it_is_hashed(path, large_file, hashing_allowed, is_modified):
    async def send(message):
        if message["type"] == "http.response.pathsend":
            large_file.write_bytes(b"replaced") if is_modified else large_file.unlink()
            asyncio.get_running_loop().call_soon(hashing_allowed.set)

    app = make_file_app("pathsend", large_file)
    with shadowcap.capture(path):
        asyncio.run(app({"type": "http", "method": "GET", "path": "/"}, None, send))
    [run] = list_runs(path)
    assert run.complete is not is_modified
    assert is_modified or run.result["body"]["file"]["bytes"] == 64 * HASH_BLOCK_BYTES


def test_a_file_that_is_not_hashed_in_time_makes_the_run_incomplete(
    path, large_file, hashing_allowed, monkeypatch
):
    monkeypatch.setattr(response_body, "HASH_TIMEOUT_SECONDS", 0.01)
    with shadowcap.capture(path):
        serve_file("wsgi", large_file)
    assert "not hashed in time" in list_runs(path)[0].problems[0]


def test_a_response_completed_after_a_disconnect_is_compared(path):
    def make_app(ending):
        async def app(scope, receive, send):
            await receive()
            await send(START)
            await send(BODY | {"more_body": True})
            await receive()
            await send(BODY | {"body": ending})

        return asgi.ShadowcapMiddleware(app)

    with shadowcap.capture(path):
        assert asyncio.run(call_asgi(make_app(b" paid"), chunk_limit=1)) == b"text"
    assert_only_change_fails(path, make_app(b" paid"), make_app(b" declined"), "declined")


def test_the_response_of_an_exception_handler_is_compared(path):
    def make_app(code):
        handlers = {Exception: lambda request, error: JSONResponse({"code": code}, 500)}
        app = Starlette(routes=[Route("/", lambda request: 1 / 0)], exception_handlers=handlers)
        return asgi.ShadowcapMiddleware(app)

    with shadowcap.capture(path), pytest.raises(ZeroDivisionError):
        asyncio.run(call_asgi(make_app("retry")))
    assert_only_change_fails(path, make_app("retry"), make_app("fatal"), r"body\.code")


def raise_at_depth(depth, error):
    if depth:
        raise_at_depth(depth - 1, error)
    raise error


@pytest.mark.parametrize(
    "render",
    [
        lambda code: f"{code}\n{traceback.format_exc()}",
        lambda code: f"<h1>{code}</h1><pre>{traceback.format_exc()}</pre>",
        lambda code: json.dumps({"trace": traceback.format_exc(), "code": code}),
    ],
    ids=["text", "html", "json"],
)
def test_the_frames_of_a_traceback_may_change_and_the_rest_of_its_body_may_not(path, render):
    def make_app(depth, error, code):
        def app(environ, start_response):
            try:
                raise_at_depth(depth, error)
            except Exception:
                start_response("500 Internal Server Error", [])
                return [render(code).encode()]

        return wsgi.ShadowcapMiddleware(app)

    with shadowcap.capture(path):
        call_wsgi(make_app(0, KeyError("total"), "retry"))
    assert b"raise_at_depth" not in read_stored_bytes(path)
    for changed in make_app(0, KeyError("price"), "retry"), make_app(0, KeyError("total"), "fatal"):
        assert_only_change_fails(path, make_app(9, KeyError("total"), "retry"), changed, "body")


def test_the_exception_behind_a_debug_page_is_compared(path):
    def make_app(error):
        flask_app = flask.Flask("site")
        flask_app.debug = True
        flask_app.get("/")(lambda: raise_at_depth(0, error))
        return wsgi.ShadowcapMiddleware(DebuggedApplication(flask_app))

    with shadowcap.capture(path):
        call_wsgi(make_app(ValueError("block 0xabc123")))
    assert b"Werkzeug Debugger" not in read_stored_bytes(path)
    assert_only_change_fails(
        path, make_app(ValueError("block 0xabc123")), make_app(ValueError("block 0xabc124")), "0xabc124"
    )


def test_each_exception_of_a_group_is_compared(path):
    def make_app(error):
        return wsgi.ShadowcapMiddleware(
            lambda *_: raise_at_depth(0, ExceptionGroup("tasks", [OSError(), error]))
        )

    with shadowcap.capture(path), pytest.raises(ExceptionGroup):
        call_wsgi(make_app(KeyError()))
    assert_only_change_fails(path, make_app(KeyError()), make_app(IndexError()), "IndexError")


def test_a_stream_may_end_earlier_after_a_disconnect_but_not_differ(path):
    """BaseHTTPMiddleware completes a stream whose producer the disconnect cancelled, at any chunk."""

    def make_app(*chunks):
        bodies = [BODY | {"body": chunk, "more_body": True} for chunk in chunks]

        async def app(scope, receive, send):
            await receive()
            for message in START, bodies[0]:
                await send(message)
            await receive()
            for message in *bodies[1:], BODY | {"body": b""}:
                await send(message)

        return asgi.ShadowcapMiddleware(app)

    with shadowcap.capture(path):
        asyncio.run(call_asgi(make_app(b"a", b"b", b"c"), chunk_limit=1))
    [run] = list_runs(path)
    for chunks in (b"a", b"b"), (b"a", b"b", b"c", b"d"):
        with shadowcap.replay(path, run=run.id) as session:
            send_request(make_app(*chunks), run)
        assert session.fidelity.outcome.status == "qualified"
    assert_only_change_fails(path, make_app(b"a", b"b", b"c"), make_app(b"a", b"x"), "full_body")
