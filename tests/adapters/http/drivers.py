"""A common interface to every HTTP client, so that the same tests run against all of them.

A driver is created before any session, with the path of the CA certificate to trust. It has:

- `send_request(method, url, *, headers, body, timeout) -> DriverResponse`, which follows redirects, stores
  cookies and decodes the body. `body` is bytes or an iterator of bytes.
- `read_lines(url, count, on_line) -> list[bytes]`: the first `count` non-empty lines of a streamed GET,
  without line endings. It calls `on_line()` between lines, and then closes the response.
- `get_body_size(url) -> int` of a streamed GET.
- `post_multipart(url, fields, files) -> DriverResponse`, where `files` maps names to (file name, bytes).
- `get_cookies() -> dict`, `close()`, and `codings`: the content codings that it decodes.

A driver omits the methods that its client does not support.
"""

import asyncio
import ssl
from importlib import import_module
from typing import NamedTuple

DRIVERS = {
    "aiohttp": ("tests.adapters.http.drivers_aiohttp", "AiohttpDriver"),
    "httpx": ("tests.adapters.http.drivers", "HttpxDriver"),
    "httpx async": ("tests.adapters.http.drivers", "AsyncHttpxDriver"),
    "httpx2": ("tests.adapters.http.drivers", "Httpx2Driver"),
    "httpx2 async": ("tests.adapters.http.drivers", "AsyncHttpx2Driver"),
    "requests": ("tests.adapters.http.drivers_http_client", "RequestsDriver"),
    "urllib3": ("tests.adapters.http.drivers_http_client", "Urllib3Driver"),
    "urllib.request": ("tests.adapters.http.drivers_http_client", "UrllibDriver"),
}


def make_driver(name, ca_path):
    module, cls = DRIVERS[name]
    return getattr(import_module(module), cls)(ca_path)


class DriverResponse(NamedTuple):
    status: int
    reason: str
    headers: list  # (lower-case name, value), repeats kept
    body: bytes
    history: list  # the statuses of the redirects


class HttpxDriver:
    library = "httpx"
    codings = ("gzip", "br", "zstd")

    def __init__(self, ca_path, class_name="Client"):
        context = ssl.create_default_context(cafile=ca_path)
        self.client = getattr(import_module(self.library), class_name)(
            verify=context, follow_redirects=True, trust_env=False
        )

    def run(self, outcome):
        return outcome

    def convert_body(self, body):
        return body

    def convert_response(self, response):
        history = [item.status_code for item in response.history]
        headers = response.headers.multi_items()
        return DriverResponse(
            response.status_code, response.reason_phrase, headers, response.content, history
        )

    def send_request(self, method, url, *, headers=None, body=None, timeout=10):
        request = self.client.request(
            method, url, headers=headers, content=self.convert_body(body), timeout=timeout
        )
        return self.convert_response(self.run(request))

    def post_multipart(self, url, fields, files):
        return self.convert_response(self.run(self.client.post(url, data=fields, files=files)))

    def read_lines(self, url, count, on_line):
        lines = []
        with self.client.stream("GET", url) as response:
            for line in filter(None, response.iter_lines()):
                lines.append(line.encode())
                if len(lines) == count:
                    return lines
                on_line()

    def get_body_size(self, url):
        with self.client.stream("GET", url) as response:
            return sum(map(len, response.iter_bytes()))

    def get_cookies(self):
        return dict(self.client.cookies)

    def close(self):
        self.client.close()


class AsyncHttpxDriver(HttpxDriver):
    def __init__(self, ca_path):
        super().__init__(ca_path, "AsyncClient")
        self.runner = asyncio.Runner()
        self.run = self.runner.run

    def convert_body(self, body):
        async def iterate_chunks():
            for chunk in body:
                yield chunk

        return body if body is None or isinstance(body, bytes) else iterate_chunks()

    def read_lines(self, url, count, on_line):
        async def read_body():
            lines = []
            async with self.client.stream("GET", url) as response:
                async for line in response.aiter_lines():
                    if line:
                        lines.append(line.encode())
                        if len(lines) == count:
                            return lines
                        on_line()

        return self.run(read_body())

    def get_body_size(self, url):
        async def read_body():
            async with self.client.stream("GET", url) as response:
                return sum([len(chunk) async for chunk in response.aiter_bytes()])

        return self.run(read_body())

    def close(self):
        self.run(self.client.aclose())
        self.runner.close()


class Httpx2Driver(HttpxDriver):
    library = "httpx2"
    codings = ("gzip", "br")


class AsyncHttpx2Driver(AsyncHttpxDriver):
    library = "httpx2"
    codings = ("gzip", "br")
