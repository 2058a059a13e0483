import asyncio
import io
from wsgiref.util import setup_testing_defaults

import zstandard

import shadowcap
from shadowcap.adapters.asgi import ShadowcapMiddleware
from shadowcap.adapters.inbound import send_request


@shadowcap.port(resource="stock")
class Stock:
    """Returns a new count on each call, so that a live call during a replay is detected."""

    calls = 0

    def count(self, item):
        Stock.calls += 1
        return Stock.calls

    async def count_async(self, item):
        await asyncio.sleep(0)
        Stock.calls += 1
        return Stock.calls

    def forward(self, token):
        return "forwarded"


stock = Stock()


def list_runs(path):
    return list(shadowcap.open_journal(path).runs())


def replay_request(path, app, index=0, **options):
    run = list_runs(path)[index]
    with shadowcap.replay(path, run=run.id, **options):
        return send_request(app, run)


def read_stored_bytes(path):
    """Return the decompressed bytes of the journal at `path`, or of every file under it."""
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    return b"".join(_decompress(file.read_bytes()) for file in files)


def _decompress(data):
    if not data.startswith(b"\x28\xb5\x2f\xfd") and data[1:4] != b"\x2a\x4d\x18":
        return data
    return zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True).read()


def call_wsgi(app, path="/", method="GET", body=b"", chunk_limit=None, **overrides):
    """Serve one request, as a server would. The client disconnects after `chunk_limit` chunks."""
    environ = {"PATH_INFO": path, "REQUEST_METHOD": method, "wsgi.input": io.BytesIO(body)}
    environ |= {"CONTENT_LENGTH": str(len(body))} if body else {}
    environ |= overrides
    setup_testing_defaults(environ)
    chunks = []
    result = app(environ, lambda status, headers, exc_info=None: chunks.append)
    try:
        for chunk in result:
            chunks.append(chunk)
            if len(chunks) == chunk_limit:
                break
    finally:
        getattr(result, "close", bool)()
    return b"".join(chunks)


async def call_asgi(
    app, path="/", chunks=(), headers=(), chunk_limit=None, spec="2.3", is_body_complete=True, **overrides
):
    """Serve one request, as a server would. The client disconnects after `chunk_limit` chunks."""
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": spec},
        "method": "POST" if chunks else "GET",
        "path": path,
        "query_string": b"",
        "headers": [(name.encode(), value.encode()) for name, value in headers],
    } | overrides
    pending_chunks, sent_chunks, response_done = list(chunks or [b""]), [], asyncio.Event()

    async def receive():
        if pending_chunks:
            return {
                "type": "http.request",
                "body": pending_chunks.pop(0),
                "more_body": bool(pending_chunks) or not is_body_complete,
            }
        if is_body_complete:
            await response_done.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if response_done.is_set() and spec == "2.4":
            raise ConnectionResetError
        if message["type"] == "http.response.body" and not response_done.is_set():
            sent_chunks.append(message.get("body", b""))
            if len(sent_chunks) == chunk_limit or not message.get("more_body"):
                response_done.set()

    await app(scope, receive, send)
    return b"".join(sent_chunks)


def make_sender(messages):
    """Return an ASGI application that sends `messages`."""

    async def app(scope, receive, send):
        for message in messages:
            await send(message)

    return ShadowcapMiddleware(app)


async def serve_messages(messages):
    """Serve one request with `make_sender(messages)`, and return what reached the server."""
    queue = asyncio.Queue()
    await make_sender(messages)({"type": "http", "method": "GET", "path": "/"}, None, queue.put)
    return [queue.get_nowait() for _ in range(queue.qsize())]
