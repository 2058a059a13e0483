"""Responses with unusual framings and encodings, a server that sends them, and each client's reader.

python -m tests.adapters.http.framings serve
python -m tests.adapters.http.framings replay CLIENT ORIGIN DIRECTORY
"""

import asyncio
import gzip
import hashlib
import pickle
import re
import socket
import socketserver
import sys
import threading
import time
import urllib.request
import zlib
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import brotli
import zstandard

import shadowcap

SECRET = b"tulip-marker-8f3a91c2"
CHUNKED = "Transfer-Encoding: chunked"


def make_head(*headers, status="200 OK", version="HTTP/1.1"):
    return "\r\n".join([f"{version} {status}", *headers, "Connection: close", "", ""]).encode()


def make_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def deflate_raw(data):
    return zlib.compress(data, wbits=-15)


def make_encoded_bodies(text):
    """Return (Content-Encoding, body) by name."""
    compress = partial(gzip.compress, mtime=0)
    compressed, second = compress(text), b' ["second"]'
    return {
        "gzip": ("gzip", compressed),
        "gzip, then CRLF": ("gzip", compressed + b"\r\n"),
        "gzip, then one byte": ("gzip", compressed + b"\n"),
        "gzip, then zeros": ("gzip", compressed + bytes(40)),
        "gzip, then text": ("gzip", compress(second) + text),
        "gzip members": ("gzip", compressed + compress(second)),
        "gzip members, reversed": ("gzip", compress(second) + compressed + b"junk"),
        "gzip without its trailer": ("gzip", compressed[:-8]),
        "gzip with a wrong CRC": ("gzip", compressed[:-8] + bytes(8)),
        "gzip twice": ("gzip, gzip", compress(compressed)),
        "gzip once, labelled twice": ("gzip, gzip", compressed),
        "gzip labelled deflate": ("deflate", compressed),
        "gzip labelled br": ("br", compressed),
        "zlib": ("deflate", zlib.compress(text)),
        "zlib, then CRLF": ("deflate", zlib.compress(text) + b"\r\n"),
        "zlib without its checksum": ("deflate", zlib.compress(text)[:-4]),
        "zlib labelled gzip": ("gzip", zlib.compress(text)),
        "raw deflate": ("deflate", deflate_raw(text)),
        "raw deflate, then CRLF": ("deflate", deflate_raw(text) + b"\r\n"),
        "br, then CRLF": ("br", brotli.compress(text) + b"\r\n"),
        "br labelled gzip": ("gzip", brotli.compress(text)),
        "zstd frames": ("zstd", zstandard.compress(text) + zstandard.compress(second)),
        "zstd, then text": ("zstd", zstandard.compress(text) + b"junk"),
        **{
            f"text labelled {coding}": (coding, text) for coding in ("gzip", "deflate", "br", "zstd", "utf-8")
        },
    }


@cache
def get_responses():
    """Return, by name, the segments that the server sends before it closes the connection."""
    hello_chunk, world_chunk, end = make_chunk(b"hello"), make_chunk(b" world"), make_chunk(b"")
    chunked, filler = make_head(CHUNKED), b"".join(b"%d," % (number**3) for number in range(2000))
    responses = {
        "chunked with a short Content-Length": [
            make_head(CHUNKED, "Content-Length: 5") + hello_chunk,
            world_chunk,
            end,
        ],
        "chunked with Content-Length 0": [
            make_head("Content-Length: 0", CHUNKED) + hello_chunk,
            world_chunk + end,
        ],
        "chunked with a long Content-Length": [make_head(CHUNKED, "Content-Length: 99") + hello_chunk + end],
        "chunked after gzip": [make_head("Transfer-Encoding: gzip, chunked") + hello_chunk + end],
        "identity transfer coding": [
            make_head("Transfer-Encoding: identity", "Content-Length: 2") + b"hello"
        ],
        "chunk extensions and trailers": [
            chunked + b"5;a=b\r\nhello\r\n" + world_chunk + b"0\r\nSum: 1\r\n\r\n"
        ],
        "chunk in two segments": [chunked + b"b\r\nhello", b" world\r\n" + world_chunk, end],
        "chunk size with 0x": [chunked + b"0x5\r\nhello\r\n" + world_chunk + end],
        "chunk with a wrong terminator": [chunked + b"5\r\nhello!!" + world_chunk + end],
        "chunk lines with LF": [chunked + b"5\nhello\n0\n\n"],
        "closed before any chunk": [chunked],
        "closed between chunks": [chunked + hello_chunk],
        "closed in a size line": [chunked + hello_chunk + b"6"],
        "closed after a size line": [chunked + hello_chunk + b"6\r\n"],
        "closed in a chunk": [chunked + hello_chunk + b"6\r\n wo"],
        "closed before a terminator": [chunked + hello_chunk + b"6\r\n world"],
        "closed in the trailers": [chunked + hello_chunk + b"0\r\nSum: 1"],
        "malformed chunk size": [chunked + hello_chunk + b"zz\r\n"],
        "not chunked at all": [chunked + b"hello\nworld\n"],
        "equal Content-Lengths": [make_head("Content-Length: 5", "Content-Length: 5") + b"hello"],
        "rising Content-Lengths": [
            make_head("Content-Length: 5", "Content-Length: 11") + b"hello",
            b" world",
        ],
        "falling Content-Lengths": [
            make_head("Content-Length: 11", "Content-Length: 5") + b"hello",
            b" world",
        ],
        "Content-Length as a list": [make_head("Content-Length: 5, 5") + b"hello", b" world"],
        "short Content-Length": [make_head("Content-Length: 5") + b"hello", b" world"],
        "long Content-Length": [make_head("Content-Length: 50") + b"hello"],
        "negative Content-Length": [make_head("Content-Length: -1") + b"hello"],
        "close-delimited": [make_head() + b"hello", b" world"],
        "close-delimited and empty": [make_head(version="HTTP/1.0")],
        "folded header": [make_head("X-Long: a", "\tb", "Content-Length: 5") + b"hello"],
        "HEAD with Content-Length": [make_head("Content-Length: 5", "Content-Encoding: gzip")],
        "HEAD, chunked": [chunked],
        "204 with Content-Length": [make_head("Content-Length: 5", status="204 No Content")],
        "204, chunked": [make_head(CHUNKED, status="204 No Content") + hello_chunk + end],
        "304 with Content-Length": [make_head("Content-Length: 5", status="304 Not Modified")],
        "304, chunked": [make_head(CHUNKED, "Content-Encoding: gzip", status="304 Not Modified")],
        "100 first": [b"HTTP/1.1 100 Continue\r\n\r\n", make_head("Content-Length: 5") + b"hello"],
        "103 first": [b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n", make_head() + b"hello"],
        "lines of text": [make_head("Content-Type: text/plain") + b"one\n", b"two\nthr", b"ee\n"],
    }
    bodies = make_encoded_bodies(b'{"note": "plain"}') | {
        "gzip cut in half": ("gzip", gzip.compress(filler, mtime=0)[:4000]),
        "gzip with a corrupt block": ("gzip", gzip.compress(filler, mtime=0)[:4000] + b"\xff" * 900),
        "empty, labelled gzip": ("gzip", b""),
        "binary labelled gzip": ("gzip", bytes(range(256))),
    }
    with_secret = make_encoded_bodies(b'{"access_token": "%b"}' % SECRET)
    bodies |= {f"secret in {name}": body for name, body in with_secret.items()}
    for name, (coding, body) in bodies.items():
        responses[name] = [make_head(f"Content-Encoding: {coding}", f"Content-Length: {len(body)}") + body]
    members = [make_chunk(gzip.compress(b"data: %d\n\n" % number, mtime=0)) for number in range(3)]
    events = make_head(CHUNKED, "Content-Encoding: gzip", "Content-Type: text/event-stream")
    responses["recompressed events, a member each"] = [events, *members, end]
    large = gzip.compress(b"0123456789" * (1700 << 10), 9, mtime=0) + b"\r\n"
    responses["recompressed large body"] = [
        make_head("Content-Encoding: gzip", f"Content-Length: {len(large)}") + large
    ]
    return responses


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        index = int(self.rfile.readline().split()[1][1:])
        while self.rfile.readline().strip():
            pass
        for position, segment in enumerate(list(get_responses().values())[index]):
            time.sleep(0.01 if position else 0)
            self.wfile.write(segment)
        self.connection.shutdown(socket.SHUT_WR)
        self.rfile.read()


def run_server():
    get_responses()
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_address[1], flush=True)
    sys.stdin.read()  # returns when the parent process exits


# Each reader appends the status and the headers to `received`, and then each chunk of the body.


def read_with_urllib(method, url, received, size=None):
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    with opener.open(urllib.request.Request(url, method=method), timeout=20) as response:
        received += response.status, response.getheaders()
        received += iter(partial(response.read, size), b"")


def read_with_requests(method, url, received):
    with import_module("requests").Session() as session:
        session.trust_env = False
        with session.request(method, url, stream=True, timeout=20) as response:
            received += response.status_code, list(response.headers.items())
            received += response.iter_content(None)


def read_with_urllib3(method, url, received):
    with import_module("urllib3").PoolManager(retries=False, timeout=20) as manager:
        response = manager.request(method, url)
        received += response.status, list(response.headers.items()), response.data


def read_with_httpx(method, url, received, library="httpx"):
    client = import_module(library).Client(verify=False, trust_env=False, timeout=20)
    with client, client.stream(method, url) as response:
        received += response.status_code, response.headers.multi_items()
        received += response.iter_bytes()


async def read_with_async_httpx(method, url, received):
    client = import_module("httpx").AsyncClient(verify=False, trust_env=False, timeout=20)
    async with client, client.stream(method, url) as response:
        received += response.status_code, response.headers.multi_items()
        async for chunk in response.aiter_bytes():
            received.append(chunk)


async def read_with_aiohttp(method, url, received, by_chunk=False):
    aiohttp = import_module("aiohttp")
    # Some versions never report a malformed chunk to the reader, and wait for the timeout.
    session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5))
    async with session, session.request(method, url) as response:
        received += response.status, list(response.headers.items())
        if not by_chunk or response.content is aiohttp.EMPTY_PAYLOAD:
            return received.append(await response.read())
        async for chunk, is_chunk_end in response.content.iter_chunks():
            received.append(chunk + b"|" * is_chunk_end)


READERS = {
    "urllib": read_with_urllib,
    "urllib by size": partial(read_with_urllib, size=4),
    "requests": read_with_requests,
    "urllib3": read_with_urllib3,
    "httpx": read_with_httpx,
    "httpx async": read_with_async_httpx,
    "httpx2": partial(read_with_httpx, library="httpx2"),
    "aiohttp": read_with_aiohttp,
    "aiohttp by chunk": partial(read_with_aiohttp, by_chunk=True),
}


def get_outcome(client, origin, name):
    """Return the status, the headers, the received part of the body, and the error's class and details."""
    index, received, error = list(get_responses()).index(name), [], None
    try:
        pending = READERS[client]("HEAD" if name.startswith("HEAD") else "GET", f"{origin}/{index}", received)
        if pending is not None:
            asyncio.run(pending)
    except shadowcap.ShadowcapError:
        raise
    except Exception as raised:
        message = re.sub("0x[0-9a-f]{8,}", "", str(raised))
        error = type(raised).__name__, message, getattr(raised.__cause__, "partial", None)
    status, headers, *chunks = received or (None, None)
    body = b"".join(chunks)
    headers = headers and [(str(name), value) for name, value in headers]
    return status, headers, body if len(body) < 1 << 20 else hashlib.sha256(body).digest(), error


def replay_all(client, origin, directory):
    outcomes = {}
    for path in Path(directory).glob("*.scap"):
        try:
            with shadowcap.replay(path):
                outcomes[path.stem] = get_outcome(client, origin, path.stem)
        except shadowcap.ShadowcapError as error:
            outcomes[path.stem] = None, None, b"", (type(error).__name__, str(error), None)
    sys.stdout.buffer.write(pickle.dumps(outcomes))


if __name__ == "__main__":
    {"serve": run_server, "replay": replay_all}[sys.argv[1]](*sys.argv[2:])
