"""An HTTP server in this process that answers each GET with new random bytes."""

import contextlib
import http.server
import os
import threading

HOSTS = {"127.0.0.1:*": "api"}


@contextlib.contextmanager
def serve_random_bytes(size):
    """Yield the server's URL. Its bodies are generated in advance, so that no session sees its thread."""
    bodies = [os.urandom(size) for _ in range(4)]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Length", str(size))
            self.end_headers()
            self.wfile.write(bodies.pop())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
