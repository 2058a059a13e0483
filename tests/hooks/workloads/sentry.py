"""Sentry's release detection and transports."""

import contextlib

import sentry_sdk

from tests.matrix.django_sentry import parse_items, serve_sentry

EXCEPTIONS = {
    "sentry_sdk.transport.AsyncHttpTransport.*": (
        "unreached",
        "it is experimental, and has the same wrapper",
    ),
}


@contextlib.contextmanager
def start_services():
    with serve_sentry() as server:
        yield server


def exercise_sentry(server):
    dsn, requests = server
    requests.clear()
    client = sentry_sdk.Client(dsn, default_integrations=False)
    client.capture_event({"message": "hello"})
    client.close(timeout=60)
    return [payload["message"] for item_type, payload in parse_items(requests) if item_type == "event"]
