"""Requests in journal format 1 replay, although it holds less of a response.

`format-1.scap` holds `serve_requests()`, recorded by the last release that wrote that format.
"""

import asyncio
import contextlib
import itertools
import traceback
from http.cookies import SimpleCookie
from pathlib import Path

import pytest

import shadowcap
from shadowcap.adapters.asgi import ShadowcapMiddleware
from tests.adapters.inbound.support import call_asgi, replay_request

JOURNAL = Path(__file__).with_name("format-1.scap")
PATHS = ["/cookies", "/trailers", "/file", "/traceback", "/exception", "/undecodable", "/disconnect"]
request_ids = itertools.count()


def make_app(file, region=b"eu"):
    async def app(scope, receive, send):
        name, status, body = scope["path"][1:], 200, b"text"
        headers = [(b"x-region", region), (b"x-request-id", b"%d" % next(request_ids))]
        if name == "cookies":
            cookie = SimpleCookie("role=user")
            cookie["role"]["expires"] = 60
            headers.append((b"set-cookie", cookie["role"].OutputString().encode()))
        elif name == "undecodable":
            headers.append((b"content-encoding", b"gzip"))
        elif name in ("traceback", "exception"):
            status, body = (
                500,
                b"Traceback (most recent call last):\n" + "".join(traceback.format_stack()).encode(),
            )
        await receive()
        await send({"type": "http.response.start", "status": status, "headers": headers, "trailers": True})
        if name == "file":
            return await send({"type": "http.response.pathsend", "path": str(file)})
        if name == "disconnect":
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await receive()
        await send({"type": "http.response.body", "body": body})
        await send({"type": "http.response.trailers", "headers": [(b"grpc-status", b"0")]})
        if name == "exception":
            raise ValueError(f"block 0xabc123 in {region}")

    file.write_bytes(bytes(range(256)) * 2048)
    return ShadowcapMiddleware(app)


def serve_requests(file):
    for path in PATHS:
        with contextlib.suppress(ValueError):
            asyncio.run(call_asgi(make_app(file), path, chunk_limit=1))


@pytest.mark.parametrize("index", range(len(PATHS)), ids=PATHS)
def test_an_unchanged_application_passes_and_a_changed_one_fails(tmp_path, index):
    assert shadowcap.open_journal(JOURNAL).version == 1
    next(request_ids)
    replay_request(JOURNAL, make_app(tmp_path / "file"), index)
    with pytest.raises(shadowcap.OutcomeChanged, match="us"):
        replay_request(JOURNAL, make_app(tmp_path / "file", b"us"), index)
