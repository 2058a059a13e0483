"""The conformance suite's driver for aiohttp."""

import asyncio
import ssl

import aiohttp

from tests.adapters.http.drivers import DriverResponse


class AiohttpDriver:
    codings = ("gzip", "br")

    def __init__(self, ca_path):
        async def open_session():
            connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ca_path))
            return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.CookieJar(unsafe=True))

        self.loop = asyncio.new_event_loop()
        self.run = self.loop.run_until_complete
        self.session = self.run(open_session())

    def request(self, method, url, **options):
        async def send():
            async with self.session.request(method, url, **options) as response:
                headers = [(name.lower(), value) for name, value in response.headers.items()]
                history = [item.status for item in response.history]
                return DriverResponse(
                    response.status, response.reason, headers, await response.read(), history
                )

        return self.run(send())

    def send_request(self, method, url, *, headers=None, body=None, timeout=10):
        async def iterate_chunks():
            for chunk in body:
                yield chunk

        data = body if body is None or isinstance(body, bytes) else iterate_chunks()
        return self.request(method, url, headers=headers, data=data, timeout=aiohttp.ClientTimeout(timeout))

    def post_multipart(self, url, fields, files):
        form = aiohttp.FormData(fields)
        for name, (filename, content) in files.items():
            form.add_field(name, content, filename=filename)
        return self.request("POST", url, data=form)

    def read_lines(self, url, count, on_line):
        async def read_body():
            lines = []
            async with self.session.get(url) as response:
                async for line in response.content:
                    if line.strip():
                        lines.append(line.strip())
                        if len(lines) == count:
                            return lines
                        on_line()

        return self.run(read_body())

    def get_body_size(self, url):
        async def read_body():
            async with self.session.get(url) as response:
                return sum([len(chunk) async for chunk in response.content.iter_any()])

        return self.run(read_body())

    def get_cookies(self):
        return {cookie.key: cookie.value for cookie in self.session.cookie_jar}

    def close(self):
        self.run(self.session.close())
        self.loop.close()
