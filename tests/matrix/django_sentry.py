"""A loopback server that collects what sentry-sdk sends."""

import gzip
import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class EnvelopeHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers["Content-Encoding"], body))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serve_sentry():
    """Yield a DSN, and the list that receives the requests sent to it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), EnvelopeHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://public@127.0.0.1:{server.server_port}/1", server.requests
        finally:
            server.shutdown()


def parse_items(requests):
    """Yield the type and the payload of each envelope item."""
    for path, encoding, body in requests:
        if encoding == "br":
            import brotli

            body = brotli.decompress(body)
        elif encoding == "gzip":
            body = gzip.decompress(body)
        if path.endswith("/store/"):  # sentry-sdk 1.x sends errors without an envelope
            yield "event", json.loads(body)
        else:
            _, *lines = map(json.loads, body.splitlines())
            yield from (
                (header["type"], payload) for header, payload in zip(lines[::2], lines[1::2], strict=True)
            )


def count_events(requests):
    """Count the errors, transactions and spans, without their ids and timestamps."""
    counts = Counter()
    for item_type, payload in parse_items(requests):
        if item_type == "event":
            errors = tuple((error["type"], error["value"]) for error in payload["exception"]["values"])
            counts["error", payload["request"]["method"], errors] += 1
        elif item_type == "transaction":
            # sentry-sdk 1.x traces its own uploads, in whichever transaction is open at the time.
            all_spans = [(span["op"], span["description"]) for span in payload["spans"]]
            spans = tuple(span for span in all_spans if "/api/1/" not in span[1])
            status = payload["contexts"]["trace"].get("status")
            counts["transaction", payload["transaction"], status, spans] += 1
        elif item_type == "span":  # sentry-sdk 3 streams spans in batches
            for span in payload["items"]:
                counts["transaction" if span.get("is_segment") else "span", span["name"], span["status"]] += 1
    return counts
