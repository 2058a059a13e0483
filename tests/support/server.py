"""A small TCP service that tests start on loopback: one JSON request a line, one or more replies."""

import itertools
import json
import socketserver
import sys
import time

tickets = itertools.count(1)
failures = {}


def generate_replies(operation, value):
    if operation == "ticket":
        time.sleep(value)
        yield next(tickets)
    elif operation == "flaky":
        failures[value] = failures.get(value, 0) + 1
        yield {"error": "busy"} if failures[value] < 3 else f"{value} done"
    elif operation == "count":
        yield from range(value)
    elif operation == "fail":
        yield {"error": value}
    elif operation == "hang up":
        raise ConnectionError
    else:
        yield value


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        try:
            for line in self.rfile:
                for reply in generate_replies(*json.loads(line)):
                    self.wfile.write(json.dumps(reply).encode() + b"\n")
        except ConnectionError:
            pass


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


if __name__ == "__main__":
    with Server(("127.0.0.1", 0), Handler) as server:
        sys.stdout.write(f"{server.server_address[1]}\n")
        sys.stdout.flush()
        server.serve_forever()
