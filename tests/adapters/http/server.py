"""Runs httpbin, and a server with the routes that httpbin lacks, and prints their ports."""

import gzip
import json
import logging
import ssl
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import brotli
import httpbin
import zstandard
from werkzeug.serving import make_server

SECRET = "tulip-marker-8f3a91c2"
COMPRESSORS = {"gzip": gzip.compress, "br": brotli.compress, "zstd": zstandard.compress, "identity": bytes}
JSON_TEMPLATE = b'{"price": 1.10,  "id": 12345678901234567890123, "%b": "%b"}'
semaphores = {}


class RouteHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == "/refuse":  # without reading the body
            self.close_connection = True
            return self.send_body(b"too large", ("Connection", "close"), status=413)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding") and (
            chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]
        ):
            self.body += chunk
        try:
            getattr(self, "serve_" + url.path.rpartition("/")[2])(
                **{name: values[0] for name, values in parse_qs(url.query).items()}
            )
        except ConnectionError:
            self.close_connection = True

    do_POST = do_GET

    def send_head(self, *headers, status=200, reason=None):
        self.send_response(status, reason)
        for header in headers:
            self.send_header(*header)
        self.end_headers()

    def send_body(self, body, *headers, **status):
        self.send_head(("Content-Length", len(body)), *headers, **status)
        self.wfile.write(body)

    def send_chunked_head(self, content_type):
        self.send_head(("Transfer-Encoding", "chunked"), ("Content-Type", content_type))

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def serve_echo(self, coding="identity"):
        self.send_body(COMPRESSORS[coding](self.body), ("Content-Encoding", coding))

    def serve_completions(self):
        """Imitate OpenAI's chat API."""
        common = {"id": "c1", "created": 1, "model": "m"}
        chunks = [{**common, "choices": [{"index": 0, "delta": {"content": word}}]} for word in ("Hel", "lo")]
        complete_response = {
            **common,
            "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello"}}],
        }
        self.send_model_response(
            complete_response,
            [b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks] + [b"data: [DONE]\n\n"],
        )

    def serve_messages(self):
        """Imitate Anthropic's messages API."""
        usage = {"input_tokens": 1, "output_tokens": 2}
        message = {
            "id": "m1",
            "type": "message",
            "role": "assistant",
            "model": "m",
            "content": [],
            "usage": usage,
        }
        deltas = ({"type": "text_delta", "text": word} for word in ("Hel", "lo"))
        events = [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "message_stop"},
        ]
        lines = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]
        self.send_model_response({**message, "content": [{"type": "text", "text": "Hello"}]}, lines)

    def send_model_response(self, complete_response, events):
        request = json.loads(self.body)
        if request["model"] == "busy" and self.headers["X-Stainless-Retry-Count"] == "0":
            return self.send_body(b"{}", ("Retry-After-Ms", 200), status=429)
        if not request.get("stream"):
            return self.send_body(
                json.dumps(complete_response).encode(), ("Content-Type", "application/json"), ("X-Left", 9)
            )
        self.send_chunked_head("text/event-stream")
        for event in [*events, b""]:
            self.send_chunk(event)

    def serve_odd(self):
        self.send_body(bytes(range(256)), ("X-Twice", "a"), ("X-Twice", "b"), status=299, reason="Quite Fine")

    def serve_coded(self, coding, secret=""):
        body = JSON_TEMPLATE % ((b"access_token", SECRET.encode()) if secret else (b"note", b"plain"))
        self.send_body(
            COMPRESSORS[coding](body), ("Content-Encoding", coding), ("Content-Type", "application/json")
        )

    def serve_split(self):
        self.send_chunked_head("application/json")
        for chunk in b'{"access_to', b'ken": "' + SECRET[:9].encode(), SECRET[9:].encode() + b'"}', b"":
            self.send_chunk(chunk)
            threading.Event().wait(0.02)

    def serve_events(self, gate):
        """Send each event only after the client acknowledges the previous one through /release."""
        self.send_chunked_head("text/event-stream")
        for number in range(1000):
            self.send_chunk(b"data: %d\n\n" % number)
            semaphores.setdefault(gate, threading.Semaphore(0)).acquire()

    def serve_release(self, gate):
        semaphores.setdefault(gate, threading.Semaphore(0)).release()
        self.send_body(b"")

    def serve_broken(self):
        self.send_head(("Content-Length", 100))
        self.wfile.write(b"half")
        self.close_connection = True

    def serve_silent(self):
        threading.Event().wait(30)

    def serve_large(self, megabytes):
        self.send_head(("Content-Length", int(megabytes) << 20))
        for number in range(int(megabytes)):
            self.wfile.write(b"%016d" % number * 65536)

    def serve_login(self, user):
        expiry = formatdate(time.time() + 3600, usegmt=True)
        body = json.dumps({"access_token": f"{SECRET}-of-{user}"}).encode()
        self.send_body(body, ("Set-Cookie", f"session={SECRET}-cookie-{user}; Path=/; Expires={expiry}"))

    def serve_whoami(self):
        self.send_body(self.headers["Authorization"].rpartition("-")[2].encode())

    def serve_ticket(self):
        number = next(self.server.tickets)
        threading.Event().wait(number * 7 % 5 / 500)
        self.send_body(b"%d" % number)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    tickets = iter(range(10**9))

    def handle_error(self, *args):
        pass


if __name__ == "__main__":
    logging.disable()
    plain, secure = Server(("127.0.0.1", 0), RouteHandler), Server(("127.0.0.1", 0), RouteHandler)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(sys.argv[1])
    secure.socket = context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
    servers = make_server("127.0.0.1", 0, httpbin.app, threaded=True), plain, secure
    print(*(server.server_address[1] for server in servers), flush=True)
    for server in servers:
        threading.Thread(target=server.serve_forever).start()
    threading.Event().wait()  # from Python 3.12, no thread can start once the main one has ended
