import contextlib
import gc
import io
import itertools
import sys
from wsgiref.util import FileWrapper
from wsgiref.validate import validator

import flask
import pytest

import shadowcap
from shadowcap.adapters.inbound import describe
from shadowcap.adapters.wsgi import ShadowcapMiddleware
from tests.adapters.inbound.support import call_wsgi, list_runs, read_stored_bytes, replay_request, stock

TEXT_HEADERS = [("Content-Type", "text/plain")]


def create_shop_app(placement="inside"):
    app = flask.Flask("shop")

    @app.route("/orders/<name>", methods=["GET", "POST", "PUT"])
    def order(name):
        request = flask.request
        return {
            "name": name,
            "left": stock.count(name),
            "url": request.url,
            "sent": request.get_data(as_text=True),
        }

    @app.get("/events")
    def events():
        response = flask.Response(f"{stock.count('event')}\n" for _ in itertools.count())
        response.call_on_close(lambda: stock.count("closed"))
        return response

    @app.get("/broken")
    def broken():
        return str(stock.count("broken") / 0)

    @app.get("/file")
    def file():
        return flask.send_file(__file__)

    if placement == "inside":
        app.wsgi_app = ShadowcapMiddleware(app.wsgi_app)
    return ShadowcapMiddleware(app) if placement == "outermost" else app


def record_request(path, app, *args, **options):
    with shadowcap.record(path):
        return call_wsgi(app, *args, **options)


@pytest.mark.parametrize("placement", ["inside", "outermost"])
@pytest.mark.parametrize("build", ["inside", "outermost", "absent"])
def test_each_request_replays_alone_wherever_the_middleware_is(path, placement, build):
    app = create_shop_app(placement)
    with shadowcap.record(path):
        live = [
            call_wsgi(app, "/orders/caf\xc3\xa9", QUERY_STRING="a=%20b", SCRIPT_NAME="/shop"),
            call_wsgi(app, "/orders/pen", "POST", b"two\nlines"),
            call_wsgi(app, "/orders/pen", "OPTIONS"),
            call_wsgi(app, "/events", chunk_limit=3),
            call_wsgi(app, "/broken"),
        ]
    runs = list_runs(path)
    assert describe(runs[0])[:4] == ("GET", "/shop/orders/café", "/orders/<name>", 200)
    assert [call.arguments["item"] for call in runs[3].calls()] == ["event"] * 3 + ["closed"]
    assert describe(runs[4]).status == 500
    assert [replay_request(path, create_shop_app(build), index).body for index in range(5)] == live


def test_a_test_client_that_closes_no_response_replays(record_and_replay):
    def scenario():
        client = create_shop_app().test_client()
        responses = [client.get("/orders/pen"), client.post("/orders/ink", data="1"), client.get("/events")]
        return responses[0].json, responses[1].json, responses[2].status_code, stock.count("the test's own")

    assert record_and_replay(scenario)[1]["sent"] == "1"


def test_the_server_gets_its_own_file_wrapper_back(path):
    results = []

    def server(environ, start_response):
        results.append(create_shop_app()(environ, start_response))
        return results[0]

    live = record_request(path, server, "/file", **{"wsgi.file_wrapper": FileWrapper})
    assert type(results[0]) is FileWrapper
    assert results[0].filelike.closed
    assert replay_request(path, create_shop_app()).body == live


def test_write_and_exc_info_conform_to_wsgi(path):
    def app(environ, start_response):
        start_response("200 OK", TEXT_HEADERS)
        try:
            raise KeyError(stock.count("pen"))
        except KeyError as error:
            start_response("503 Unavailable", TEXT_HEADERS, sys.exc_info())(f"{error} ".encode())
        yield b"sorry"

    live = record_request(
        path, validator(ShadowcapMiddleware(validator(app))), QUERY_STRING="", SCRIPT_NAME=""
    )
    response = replay_request(path, validator(app))
    assert (response.status, response.body) == (503, live)
    assert list_runs(path)[0].result["body"] == live.decode()


def test_a_list_response_and_len_are_preserved(path):
    class Sized(list):
        pass

    def serve(result):
        app = ShadowcapMiddleware(
            lambda environ, start_response: start_response("200 OK", TEXT_HEADERS) and result
        )
        return app({"REQUEST_METHOD": "GET", "PATH_INFO": "/"}, lambda *_: print)

    plain = [b"one"]
    with shadowcap.record(path):
        assert serve(plain) is plain
        assert len(serve(Sized(plain))) == 1
        assert not hasattr(serve(iter(plain)), "__len__")


@pytest.mark.parametrize(
    "read",
    [
        lambda stream: stream.read(),
        lambda stream: stream.read(0) + stream.read(2) + stream.readline() + stream.read(100),
        lambda stream: b"".join(stream),
        lambda stream: b"".join(stream.readlines()),
        lambda stream: bytes((buffer := bytearray(100))[: stream.readinto(buffer)]) and bytes(buffer[:13]),
    ],
)
@pytest.mark.parametrize("length", ["13", ""])
def test_every_read_method_records_the_body(path, read, length):
    def app(environ, start_response):
        start_response("200 OK", TEXT_HEADERS)
        return [read(environ["wsgi.input"])]

    record_request(path, ShadowcapMiddleware(app), "/", "POST", b"one\ntwo\nthree", CONTENT_LENGTH=length)
    assert replay_request(path, app).body == b"one\ntwo\nthree"


def test_the_body_is_never_read_ahead(path):
    def app(environ, start_response):
        start_response("200 OK", TEXT_HEADERS)
        return [environ["wsgi.input"].read(4)]

    stream = io.BytesIO(b"readthe rest")
    record_request(path, ShadowcapMiddleware(app), "/", "POST", CONTENT_LENGTH="12", **{"wsgi.input": stream})
    assert stream.tell() == 4
    assert b"the rest" not in read_stored_bytes(path)
    assert replay_request(path, app).body == b"read"


def test_a_read_error_in_the_middle_of_the_response_replays(path):
    class Broken:
        def read(self, size):
            raise TimeoutError("the client stalled")

    def app(environ, start_response):
        start_response("200 OK", TEXT_HEADERS)
        yield b"begun"
        yield environ["wsgi.input"].read(5)

    with contextlib.suppress(TimeoutError):
        record_request(
            path, ShadowcapMiddleware(app), "/", "POST", CONTENT_LENGTH="5", **{"wsgi.input": Broken()}
        )
    assert describe(list_runs(path)[0]).error == "TimeoutError: the client stalled"
    response = replay_request(path, app)
    assert (response.body, type(response.error)) == (b"begun", TimeoutError)


def create_static_app(*headers, body=b"", status="200 OK"):
    return ShadowcapMiddleware(
        lambda environ, start_response: start_response(status, list(headers)) and [body]
    )


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        (create_static_app(("Date", "then"), ("Server", "a")), create_static_app(("Date", "now")), True),
        (create_static_app(body=b'{"a": 1, "b": [2]}'), create_static_app(body=b'{"b":[2],"a":1}'), True),
        (create_static_app(("Allow", "GET, PUT")), create_static_app(("Allow", "PUT, GET")), True),
        (create_static_app(body=b'{"a": 1}'), create_static_app(body=b'{"a": 1.0}'), False),
        (create_static_app(body=b'{"a": 1}'), create_static_app(body=b'{"a": true}'), False),
        (create_static_app(body=b"<p>a</p>"), create_static_app(body=b"<p>b</p>"), False),
        (create_static_app(("Location", "/a")), create_static_app(("Location", "/b")), False),
        (create_static_app(("Set-Cookie", "a=b; HttpOnly")), create_static_app(("Set-Cookie", "a=b")), False),
        (create_static_app(), create_static_app(status="201 Created"), False),
    ],
)
def test_only_significant_response_changes_fail(path, old, new, is_same):
    record_request(path, old)
    with contextlib.nullcontext() if is_same else pytest.raises(shadowcap.OutcomeChanged):
        replay_request(path, new)


def test_a_new_exception_is_reported_with_its_traceback(path):
    record_request(path, create_shop_app(), "/orders/pen")
    with pytest.raises(shadowcap.OutcomeChanged) as raised:
        replay_request(path, lambda environ, start_response: 1 / 0)
    assert type(raised.value.__cause__) is ZeroDivisionError


def test_a_capture_ends_the_run_of_a_response_that_was_dropped(path):
    with shadowcap.capture(path):
        live = create_shop_app().test_client().get("/orders/pen").json
        gc.collect()
    assert replay_request(path, create_shop_app()).json() == live
