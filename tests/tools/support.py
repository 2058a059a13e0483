"""An HTTP server and workloads to record, and helpers that read a journal as text."""

import gzip
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qs, urlsplit

import httpx

import shadowcap
from shadowcap._tools.stable_dump import format_stable_dump
from tests.journal.support import read_events
from tests.support.fakes import create_store

TOKEN = "marigold-token-5d41402abc4b"
PASSWORD = "hyacinth-password-7c6a180b"
CONTROL_TEXT = "\x1b[2J</script><img src=x onerror=alert(1)>\"'"
HOSTS = {"127.0.0.1:*": "api"}
AMBIGUOUS_YAML_SCALARS = {
    "day": "2020-01-01",
    "at": "12:30",
    "no": "no",
    "e": "1e3",
    "zip": "089",
    "<<": "=",
    "tiny": 1e-7,
}


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    request_counter = count()

    def do_GET(self):
        url = urlsplit(self.path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        getattr(self, url.path[1:])(**{name: values[0] for name, values in parse_qs(url.query).items()})

    do_POST = do_HEAD = do_GET

    def send_body(self, body, *headers, status=200):
        self.send_response(status)
        for header in (("Content-Length", len(body)), ("X-Request-Id", next(self.request_counter)), *headers):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def send_json(self, value, *headers):
        self.send_body(json.dumps(value).encode(), ("Content-Type", "application/json"), *headers)

    def login(self):
        self.send_json({"access_token": TOKEN}, ("Set-Cookie", f"id={TOKEN[::-1]}; Path=/"))

    def item(self, id="0", **_):
        self.send_json({"id": id, "name": "café", **AMBIGUOUS_YAML_SCALARS})

    def echo(self):
        self.send_body(self.body, ("Content-Type", "text/plain"))

    def zipped(self, text="squeezed"):
        body = gzip.compress(json.dumps({"text": text}).encode(), mtime=next(self.request_counter))
        self.send_body(body, ("Content-Encoding", "gzip"), ("Content-Type", "application/json"))

    def image(self):
        self.send_body(bytes(range(256)), ("Content-Type", "image/png"))

    def moved(self):
        self.send_body(b"", ("Location", "/item?id=9"), status=302)

    def events(self):
        """Send the same event stream each time, with a different chunk size."""
        text, size = (
            b"".join(b"data: %d\n\n" % number for number in range(9)),
            9 + next(self.request_counter) % 20,
        )
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in [text[start : start + size] for start in range(0, len(text), size)] + [b""]:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    def log_message(self, *_):
        pass


class HttpTestServer:
    def __init__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler)
        self._server.block_on_close = False
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


def read_stable_dump(path):
    return "\n".join(format_stable_dump(shadowcap.open_journal(path)))


def read_all_text(path):
    journal = shadowcap.open_journal(path)
    payloads = b"".join(
        journal.read_payload(event[field]) for event in read_events(journal) for field in (4, 8, 9)
    )
    return payloads.decode("latin-1") + repr(journal.artifacts) + read_stable_dump(path)


class Database:
    def execute(self, sql, values=()):
        return [[sql, *values]]

    def wait(self, seconds):
        time.sleep(seconds)


def run_checkout(url, quantity=2, extra=False, swapped=False):
    shop = create_store()

    @shadowcap.entry
    def order(cart):
        steps = [lambda: shop.put("stock"), lambda: shop.put("ledger", {"b": 1, "a": 2})]
        rows = shop.rows(1)
        httpx.post(f"{url}/echo", json={"items": [{"quantity": quantity}]})
        list(rows), shadowcap.wrap(Database(), resource="db").execute("one")
        for step in steps[:: -1 if swapped else 1]:
            step()
        return extra and bool(shop.poll())

    order(7)
