"""Drivers for the clients that are built on http.client."""

import ssl
import urllib.error
import urllib.request
from http.cookiejar import CookieJar

import requests
import urllib3

from tests.adapters.http.drivers import DriverResponse

CHUNK_BYTES = 1 << 16


def read_first_lines(lines, count, on_line):
    read_lines = []
    for line in filter(None, (line.rstrip(b"\r\n") for line in lines)):
        read_lines.append(line)
        if len(read_lines) == count:
            return read_lines
        on_line()


def lowercase_names(headers):
    return [(name.lower(), value) for name, value in headers]


class RequestsDriver:
    codings = ("gzip", "br")

    def __init__(self, ca_path):
        self.client = requests.Session()
        self.client.verify, self.client.trust_env = ca_path, False

    def convert_response(self, response):
        history = [item.status_code for item in response.history]
        headers = lowercase_names(response.raw.headers.items())
        return DriverResponse(response.status_code, response.reason, headers, response.content, history)

    def send_request(self, method, url, *, headers=None, body=None, timeout=10):
        return self.convert_response(
            self.client.request(method, url, headers=headers, data=body, timeout=timeout)
        )

    def post_multipart(self, url, fields, files):
        return self.convert_response(self.client.post(url, data=fields, files=files))

    def read_lines(self, url, count, on_line):
        with self.client.get(url, stream=True) as response:
            return read_first_lines(response.iter_lines(), count, on_line)

    def get_body_size(self, url):
        with self.client.get(url, stream=True) as response:
            return sum(map(len, response.iter_content(CHUNK_BYTES)))

    def get_cookies(self):
        return self.client.cookies.get_dict()

    def close(self):
        self.client.close()


class Urllib3Driver:
    codings = ("gzip", "br")

    def __init__(self, ca_path):
        self.client = urllib3.PoolManager(ca_certs=ca_path, retries=urllib3.Retry(connect=0, read=False))

    def convert_response(self, response):
        history = [item.status for item in response.retries.history]
        headers = lowercase_names(response.headers.items())
        return DriverResponse(response.status, response.reason, headers, response.data, history)

    def send_request(self, method, url, *, headers=None, body=None, timeout=10):
        return self.convert_response(
            self.client.request(method, url, headers=headers, body=body, timeout=timeout)
        )

    def post_multipart(self, url, fields, files):
        return self.convert_response(self.client.request("POST", url, fields=fields | files))

    def read_lines(self, url, count, on_line):
        with self.client.request("GET", url, preload_content=False) as response:
            return read_first_lines(response, count, on_line)

    def get_body_size(self, url):
        with self.client.request("GET", url, preload_content=False) as response:
            return sum(map(len, response.stream(CHUNK_BYTES)))

    def close(self):
        self.client.clear()


class RedirectRecorder(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request, file, status, *rest):
        next_request = super().redirect_request(request, file, status, *rest)
        next_request.history = [*request.history, status]
        return next_request

    def http_request(self, request):
        self.history = vars(request).setdefault("history", [])
        return request

    https_request = http_request


class UrllibDriver:
    codings = ()

    def __init__(self, ca_path):
        self.jar, self.redirects = CookieJar(), RedirectRecorder()
        self.client = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca_path)),
            urllib.request.HTTPCookieProcessor(self.jar),
            self.redirects,
        )

    def send_request(self, method, url, *, headers=None, body=None, timeout=10):
        request = urllib.request.Request(url, body, headers or {}, method=method)
        try:
            response = self.client.open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            headers = lowercase_names(response.headers.items())
            return DriverResponse(
                response.status, response.reason, headers, response.read(), self.redirects.history
            )

    def read_lines(self, url, count, on_line):
        with self.client.open(url) as response:
            return read_first_lines(response, count, on_line)

    def get_body_size(self, url):
        with self.client.open(url) as response:
            return sum(map(len, iter(lambda: response.read(CHUNK_BYTES), b"")))

    def get_cookies(self):
        return {cookie.name: cookie.value for cookie in self.jar}

    def close(self):
        self.client.close()
