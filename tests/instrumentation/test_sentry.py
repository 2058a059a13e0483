"""Sentry's own effects are neither recorded nor repeated on replay."""

from tests.matrix.django_sentry import parse_items, serve_sentry

SCRIPT = """
import sys, sentry_sdk, shadowcap

with getattr(shadowcap, sys.argv[1])("run.scap"):
    sentry_sdk.init(dsn=sys.argv[2], auto_enabling_integrations=False)
    sentry_sdk.capture_message(sys.argv[1])
    sentry_sdk.flush(timeout=60)
"""


def test_events_are_sent_under_record_and_dropped_on_replay(run_python):
    with serve_sentry() as (dsn, requests):
        run_python(SCRIPT, "record", dsn)
        run_python(SCRIPT, "replay", dsn)
    assert [payload["message"] for kind, payload in parse_items(requests) if kind == "event"] == ["record"]
