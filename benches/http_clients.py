"""HTTP clients over a fake network, so that a server's variance does not hide a recorder's overhead."""

import asyncio
import io
import json
import random
from unittest import mock

import httpcore
import httpx
import requests
import urllib3

URL = "http://api.test/items"
_WORDS = "kettle mug spoon plate steel white large small kitchen garden sale new".split()  # noqa: SIM905


def _create_document(generator):
    def create_item():
        return {
            "id": generator.randrange(10**6),
            "name": " ".join(generator.choices(_WORDS, k=5)),
            "price": generator.randrange(10**4) / 100,
        }

    return json.dumps(
        {"id": f"{generator.getrandbits(128):032x}", "items": [create_item() for _ in range(13)]}
    ).encode()


_generator = random.Random(1)
BODIES = [_create_document(_generator) for _ in range(1000)]  # about 1 KB each


class ResponseSource:
    def __init__(self):
        self.response_count = 0

    def create_response(self):
        self.response_count += 1
        body = BODIES[self.response_count % len(BODIES)]
        return [
            ("Content-Type", "application/json"),
            ("Content-Length", str(len(body))),
            ("Server", "canned"),
        ], body

    def create_response_bytes(self):
        headers, body = self.create_response()
        head = "".join(f"{name}: {value}\r\n" for name, value in headers)
        return f"HTTP/1.1 200 OK\r\n{head}\r\n".encode() + body


class FakePool(ResponseSource):
    def handle_request(self, request):
        headers, body = self.create_response()
        return httpcore.Response(200, headers=headers, content=body, extensions={"reason_phrase": b"OK"})

    async def handle_async_request(self, request):
        return self.handle_request(request)


class FakeSocket(ResponseSource):
    def sendall(self, data): ...
    def settimeout(self, seconds): ...
    def close(self): ...

    def makefile(self, mode):
        return io.BufferedReader(io.BytesIO(self.create_response_bytes()))


class FakeBackend(ResponseSource):
    """httpcore's network backend and its one stream. A fake pool would be a mock, which is not recorded."""

    def connect_tcp(self, *args, **kwargs):
        return self

    def read(self, max_bytes, timeout=None):
        return self.create_response_bytes()

    def write(self, buffer, timeout=None): ...
    def get_extra_info(self, name): ...
    def close(self): ...


class AsyncFakeBackend(FakeBackend):
    async def connect_tcp(self, *args, **kwargs):
        return self

    async def read(self, max_bytes, timeout=None):
        return self.create_response_bytes()

    async def write(self, buffer, timeout=None): ...
    async def aclose(self): ...


class FakeAdapter(requests.adapters.HTTPAdapter, ResponseSource):
    response_count = 0

    def send(self, request, **options):
        headers, body = self.create_response()
        return self.build_response(
            request, urllib3.HTTPResponse(io.BytesIO(body), headers, 200, preload_content=False)
        )


def _create_httpx_client(client_class, backend, pool):
    client = client_class(verify=False, trust_env=False)
    client._transport._pool._network_backend = backend
    client._transport._pool = pool or client._transport._pool
    return client


def run_httpx(call_count, pool=None):
    client = _create_httpx_client(httpx.Client, FakeBackend(), pool)
    for number in range(call_count):
        client.get(f"{URL}/{number}").json()


def run_async_httpx(call_count, pool=None):
    async def send_requests():
        client = _create_httpx_client(httpx.AsyncClient, AsyncFakeBackend(), pool)
        for number in range(call_count):
            (await client.get(f"{URL}/{number}")).json()

    asyncio.run(send_requests())


def run_requests(call_count, adapter=None):
    session = requests.Session()
    session.trust_env = False
    if adapter is not None:
        session.mount("http://", adapter)
    with (
        mock.patch("urllib3.util.connection.create_connection", lambda *args, **kwargs: FakeSocket()),
        mock.patch("urllib3.connection.wait_for_read", lambda *args, **kwargs: False),
    ):
        for number in range(call_count):
            session.get(f"{URL}/{number}").json()


# By client: the workload, and the same over a fake transport, which is the baseline for a replay.
CLIENTS = {
    "httpx": (run_httpx, lambda call_count: run_httpx(call_count, FakePool())),
    "async httpx": (run_async_httpx, lambda call_count: run_async_httpx(call_count, FakePool())),
    "requests": (run_requests, lambda call_count: run_requests(call_count, FakeAdapter())),
}
