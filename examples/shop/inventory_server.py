"""The inventory service: a real HTTP server on loopback, which prints its port."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

PRICES = {"kettle": 3400, "mug": 650}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sku = self.path.rpartition("/")[2]
        self.reply({"sku": sku, "cents": PRICES[sku]})

    def do_POST(self):
        items = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply({"reservation": f"R-{sum(item['quantity'] for item in items)}"})

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
