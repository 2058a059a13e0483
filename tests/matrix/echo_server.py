"""An HTTP server that answers with the request's target and body, compressed if the client accepts that."""

import gzip
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class EchoHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"target": self.path, "body": request_body.decode()}).encode()
        self.send_response(200)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), EchoHandler)
    print(server.server_port, flush=True)
    server.serve_forever()
