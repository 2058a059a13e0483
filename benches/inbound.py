"""What the middleware adds to a request, and how fast recorded ones are sent again."""

import asyncio
import io
import tempfile
import time
from itertools import islice
from pathlib import Path

import shadowcap
from benches.ports import compare_speedup

REQUEST_COUNT = 5_000
USER_COUNT = 500
ROUND_COUNT = 5
HEADERS = {
    "host": "shop.example",
    "user-agent": "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "accept": "application/json",
    "accept-encoding": "gzip, br",
    "traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
}
BODY = b'{"id": 7, "status": "paid", "lines": [{"item": "pen", "quantity": 2}], "total": 1250}'


async def asgi_app(scope, receive, send):
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]}
    )
    await send({"type": "http.response.body", "body": BODY})


def wsgi_app(environ, start_response):
    start_response("200 OK", [("Content-Type", "application/json")])
    return [BODY]


def generate_requests(has_token):
    """Each has a path of its own, as those of a real service do."""
    for number in range(REQUEST_COUNT):
        token = (
            {"authorization": f"Bearer {number % USER_COUNT:04}-c6f1b5e09a7d4c3e8f2a"} if has_token else {}
        )
        yield f"/orders/{number}", HEADERS | token


def serve_asgi(app, has_token=False):
    common = {
        "type": "http",
        "asgi": {"version": "3.0"},
        "method": "GET",
        "query_string": b"",
        "scheme": "http",
    }
    scopes = [
        common
        | {"path": path, "headers": [(name.encode(), value.encode()) for name, value in headers.items()]}
        for path, headers in generate_requests(has_token)
    ]

    async def send(message):
        pass

    async def serve_requests():
        start = time.process_time()
        for scope in scopes:
            await app(scope, None, send)
        return time.process_time() - start

    return asyncio.run(serve_requests())


def serve_wsgi(app, has_token=False):
    common = {
        "REQUEST_METHOD": "GET",
        "SCRIPT_NAME": "",
        "wsgi.input": io.BytesIO(),
        "wsgi.url_scheme": "http",
    }
    environs = [
        common | {"PATH_INFO": path} | {f"HTTP_{n.upper().replace('-', '_')}": v for n, v in headers.items()}
        for path, headers in generate_requests(has_token)
    ]
    start = time.process_time()
    for environ in environs:
        app(environ, lambda status, headers: None)
    return time.process_time() - start


def iter_interfaces():
    from shadowcap.adapters import asgi, wsgi

    yield "ASGI", serve_asgi, asgi_app, asgi.ShadowcapMiddleware(asgi_app)
    yield "WSGI", serve_wsgi, wsgi_app, wsgi.ShadowcapMiddleware(wsgi_app)


def measure_overhead(serve, unwrapped, wrapped, has_token=False):
    """Seconds of CPU time for each request, the writer's included."""
    rounds = [(serve(wrapped, has_token), serve(unwrapped, has_token)) for _ in range(ROUND_COUNT)]
    shadowcap_cost, base = map(min, zip(*rounds, strict=True))
    return (shadowcap_cost - base) / REQUEST_COUNT


def format_microseconds(seconds):
    return f"{seconds * 1e6:.2f} µs"


def bench_unsampled_request():
    for name, *apps in iter_interfaces():
        with (
            tempfile.TemporaryDirectory() as directory,
            shadowcap.capture(directory, policy=shadowcap.Policy(sample_rate=0)),
        ):
            cost = measure_overhead(*apps)
        yield f"Unsampled {name} request", format_microseconds(cost), "", "", "at most 3 µs", cost <= 3e-6


def create_traced_app():
    """A server span and one for each message sent, as OpenTelemetry's ASGI middleware makes. No export."""
    from opentelemetry import propagate
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(SpanExporter()))
    tracer = provider.get_tracer("bench")

    async def app(scope, receive, send):
        async def traced_send(message):
            with tracer.start_as_current_span(
                "GET http send", attributes={"asgi.event.type": message["type"]}
            ):
                await send(message)

        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        attributes = {"http.request.method": scope["method"], "url.path": scope["path"], "url.scheme": "http"}
        with tracer.start_as_current_span("GET", propagate.extract(headers), attributes=attributes) as span:
            await asgi_app(scope, receive, traced_send)
            span.set_attribute("http.response.status_code", 200)

    return app


def bench_captured_request():
    span = measure_overhead(serve_asgi, asgi_app, create_traced_app())
    for name, *apps in iter_interfaces():
        for kind, has_token in ("", False), (" with a token", True):
            with tempfile.TemporaryDirectory() as directory, shadowcap.capture(directory):
                cost = measure_overhead(*apps, has_token)
            yield compare_speedup(
                f"Captured {name} request{kind}", cost, "OpenTelemetry spans", span, 3, format_microseconds
            )


def bench_request_replay():
    from shadowcap.adapters.inbound import Server

    for name, serve, unwrapped, wrapped in iter_interfaces():
        with tempfile.TemporaryDirectory() as directory:
            with shadowcap.record(Path(directory, "requests.scap")):
                serve(wrapped)
            journal = shadowcap.open_journal(Path(directory, "requests.scap"))
            first, *runs = islice(journal.runs(), 2001)
            # As in `shadowcap verify`, one replay stays open and keeps the hooks in place.
            with shadowcap.replay(journal, run=first.id), Server(unwrapped) as server:
                server.send_request(first)
                start = time.process_time()
                for run in runs:
                    with shadowcap.replay(journal, run=run.id):
                        server.send_request(run)
                rate = len(runs) / (time.process_time() - start)
        yield (
            f"{name} requests replayed alone",
            f"{rate:,.0f} a second",
            "",
            "",
            "1,000 a second",
            rate >= 1000,
        )


BENCHMARKS = [bench_unsampled_request, bench_captured_request, bench_request_replay]
