"""Every container format, through every adapter that decodes it and through `scan`."""

import base64
import bz2
import gzip
import http.server
import io
import json
import lzma
import pickle
import threading
import zlib
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import brotli
import httpx
import itsdangerous
import msgpack
import pytest
import redis
import zstandard

import shadowcap
from shadowcap._redaction.containers import compress, decompress, iter_containers
from shadowcap.adapters.wsgi import ShadowcapMiddleware
from tests.adapters.inbound.support import call_wsgi
from tests.support.commands import run_shadowcap
from tests.support.fakes import read_journal_bytes
from tests.support.random_server import HOSTS

SECRET = "tulip-marker-8f3a91c2"
# zstd would store a shorter document verbatim, and the secret would be found without decompressing it.
DOCUMENT = {"note": " ".join(f"visible {number**3}" for number in range(200)), "password": SECRET}


class Container(NamedTuple):
    encode: Callable[[dict], bytes]
    decode: Callable[[bytes], dict]


def wrap_container(inner, encode, decode):
    return Container(lambda value: encode(inner.encode(value)), lambda data: inner.decode(decode(data)))


def compress_in_two_members(compress_member):
    """Split before the secret, so that only the second member contains it."""
    return lambda data: compress_member(data[:100]) + compress_member(data[100:])


def decompress_zstd_frames(data):
    return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()


def create_appended_container(encode, decode_all, compress_member=bytes, decompress_members=bytes):
    """The document follows another value, as after two APPEND commands."""

    def decode(data):
        first, document = decode_all(io.BytesIO(decompress_members(data)))
        assert first["user"] == 1
        return document

    def encode_both(document):
        return compress_member(encode({"user": 1, "api_key": SECRET[::-1]})) + compress_member(
            encode(document)
        )

    return Container(encode_both, decode)


def load_two_pickles(stream):
    return pickle.load(stream), pickle.load(stream)


JSON = Container(lambda value: json.dumps(value).encode(), json.loads)
PICKLE = Container(pickle.dumps, pickle.loads)
CONTAINERS = {
    "zlib": wrap_container(JSON, zlib.compress, zlib.decompress),
    "gzip": wrap_container(JSON, gzip.compress, gzip.decompress),
    "bzip2": wrap_container(JSON, bz2.compress, bz2.decompress),
    "xz": wrap_container(JSON, lzma.compress, lzma.decompress),
    "zstd": wrap_container(JSON, zstandard.compress, decompress_zstd_frames),
    "brotli": wrap_container(JSON, brotli.compress, brotli.decompress),
    "raw-deflate": wrap_container(
        JSON, lambda data: zlib.compress(data, wbits=-15), lambda data: zlib.decompress(data, -15)
    ),
    "gzip-members": wrap_container(JSON, compress_in_two_members(gzip.compress), gzip.decompress),
    "xz-members": wrap_container(JSON, compress_in_two_members(lzma.compress), lzma.decompress),
    "zstd-members": wrap_container(JSON, compress_in_two_members(zstandard.compress), decompress_zstd_frames),
    "base64": wrap_container(
        JSON, base64.urlsafe_b64encode, lambda data: base64.urlsafe_b64decode(data + b"==")
    ),
    "pickle": PICKLE,
    "prefixed-pickle": wrap_container(PICKLE, lambda data: b"!" + data, lambda data: data[1:]),
    "zlib-pickle": wrap_container(PICKLE, zlib.compress, zlib.decompress),
    "msgpack": Container(msgpack.packb, msgpack.unpackb),
    "pickles": create_appended_container(pickle.dumps, load_two_pickles),
    "msgpack-maps": create_appended_container(msgpack.packb, msgpack.Unpacker),
    "gzip-pickles": create_appended_container(pickle.dumps, load_two_pickles, gzip.compress, gzip.decompress),
    "xz-msgpack-maps": create_appended_container(
        msgpack.packb, msgpack.Unpacker, lzma.compress, lzma.decompress
    ),
}
CONTAINERS["base64-zlib"] = wrap_container(CONTAINERS["zlib"], base64.b64encode, base64.b64decode)

CONTENT_ENCODINGS = {
    "zlib": "deflate",
    "raw-deflate": "deflate",
    "gzip": "gzip",
    "gzip-members": "gzip",
    "zstd": "zstd",
    "zstd-members": "zstd",
    "brotli": "br",
}


@contextmanager
def open_redis_reader(name, request):
    port = request.getfixturevalue("redis_server").port
    with redis.Redis("127.0.0.1", port) as client:
        client.set("document", CONTAINERS[name].encode(DOCUMENT))
        yield lambda: CONTAINERS[name].decode(client.get("document"))


@contextmanager
def open_http_reader(name, request):
    body = CONTAINERS[name].encode(DOCUMENT)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Encoding", CONTENT_ENCODINGS[name])
            self.end_headers()
            self.wfile.write(body)

    def read_document():
        with httpx.stream("GET", f"http://127.0.0.1:{server.server_port}", trust_env=False) as response:
            return CONTAINERS[name].decode(b"".join(response.iter_raw()))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield read_document
        finally:
            server.shutdown()


@contextmanager
def open_signed_payload_reader(name, request):
    """itsdangerous marks a compressed payload with a leading dot."""
    serializer = itsdangerous.URLSafeSerializer("a-signing-key")
    payload = (b"." if name == "base64-zlib" else b"") + CONTAINERS[name].encode(DOCUMENT).rstrip(b"=")
    token = serializer.make_signer().sign(payload).decode()
    documents = []

    def app(environ, start_response):
        documents.append(serializer.loads(environ["HTTP_X_AUTH_TOKEN"]))
        start_response("200 OK", [])
        return []

    def read_document():
        call_wsgi(ShadowcapMiddleware(app), HTTP_X_AUTH_TOKEN=token)
        return documents.pop()

    yield read_document


REDIS_CONTAINERS = (
    *("zlib", "gzip", "xz", "zstd", "gzip-members", "xz-members", "zstd-members"),
    *("pickle", "prefixed-pickle", "zlib-pickle", "msgpack"),
    *("pickles", "msgpack-maps", "gzip-pickles", "xz-msgpack-maps"),
)
SCAN_CONTAINERS = (
    *("zlib", "gzip", "bzip2", "xz", "zstd", "gzip-members", "xz-members", "zstd-members"),
    *("base64", "base64-zlib"),
)


@pytest.mark.parametrize(
    ("open_reader", "name"),
    [
        *((open_redis_reader, name) for name in REDIS_CONTAINERS),
        *((open_http_reader, name) for name in CONTENT_ENCODINGS),
        *((open_signed_payload_reader, name) for name in ("base64", "base64-zlib")),
    ],
)
def test_an_adapter_redacts_inside_a_container_and_replays_a_valid_one(path, request, open_reader, name):
    hosts = HOSTS if open_reader is open_http_reader else {}
    with open_reader(name, request) as read_document:
        with shadowcap.record(path, hosts=hosts):
            assert read_document() == DOCUMENT
        with shadowcap.replay(path, hosts=hosts):
            replayed = read_document()
    assert b"visible" in read_journal_bytes(path)
    assert SECRET.encode() not in read_journal_bytes(path)
    assert SECRET[::-1].encode() not in read_journal_bytes(path)
    assert run_shadowcap("scan", path).status == 0
    assert replayed["note"] == DOCUMENT["note"]
    if open_reader is open_signed_payload_reader:  # The test sends the real token, so the real verifier runs.
        assert replayed == DOCUMENT
    else:
        assert replayed["password"].startswith("shadowcap-secret-")


@pytest.mark.parametrize(
    ("module", "damage", "error_class"),
    [
        (gzip, lambda data: data[:-8] + bytes(4) + data[-4:], gzip.BadGzipFile),
        (gzip, lambda data: data[:-2], EOFError),
        (zlib, lambda data: data[:-2], zlib.error),
        (lzma, lambda data: data[:-2], lzma.LZMAError),
    ],
)
def test_a_damaged_redis_value_is_redacted_and_still_fails_to_decompress(
    path, redis_server, module, damage, error_class
):
    with redis.Redis("127.0.0.1", redis_server.port) as client:
        client.set("document", damage(module.compress(JSON.encode(DOCUMENT))))
        for session in shadowcap.record(path), shadowcap.replay(path):
            with session, pytest.raises(error_class):
                module.decompress(client.get("document"))
    assert b"visible" in read_journal_bytes(path)
    assert SECRET.encode() not in read_journal_bytes(path)


@pytest.mark.parametrize("name", SCAN_CONTAINERS)
def test_scan_finds_a_secret_inside_a_container(path, name):
    with shadowcap.record(path):
        shadowcap.wrap(lambda: CONTAINERS[name].encode(DOCUMENT), "storage", name="load")()
    result = run_shadowcap("scan", path)
    assert result.status == 1
    assert f"in {name.partition('-')[0]}" in result.out


@pytest.mark.parametrize("compression", ["zlib", "gzip", "bzip2", "xz", "zstd"])
def test_decompression_stops_at_the_size_limit_and_rejects_a_false_signature(compression):
    data = compress(compression, bytes(3 << 20))
    assert decompress(compression, data, 1000) == bytes(1000)
    assert decompress(compression, data + b"trailing bytes", 4 << 20) == bytes(3 << 20)
    assert decompress(compression, data[:4] + b"\xff" * 30, 1000) in (None, b"")
    with pytest.raises(shadowcap.JournalError, match="more than 2 MiB"):
        list(iter_containers(data, 2 << 20))
