"""Format 1 journals name the adapters' own exception classes by module path, and still replay.

version-1-errors.scap is a recording of `run_scenario` by shadowcap 0.1.0, and is never written again.
"""

import http.client
import itertools
from contextlib import closing
from pathlib import Path

import grpc
import pytest
import requests
import urllib3

import shadowcap

JOURNAL = Path(__file__).with_name("version-1-errors.scap")


def run_scenario(port):
    """The server on `port` accepts a proxy's CONNECT, and closes every connection after the request head."""
    origin = f"http://127.0.0.1:{port}"
    with requests.Session() as session, pytest.raises(requests.ConnectionError):
        session.trust_env = False
        session.put(origin, itertools.repeat(bytes(65536)))
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/", b"paid")
    with urllib3.ProxyManager(origin, retries=False) as manager, pytest.raises(urllib3.exceptions.SSLError):
        manager.request("GET", f"https://127.0.0.1:{port}/")
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        with pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary("/shop.Stock/Get")(b"")
        assert raised.value.code() is grpc.StatusCode.UNAVAILABLE


def test_the_journal_replays_with_the_current_exception_classes():
    journal = shadowcap.open_journal(JOURNAL)
    assert journal.version == 1
    with shadowcap.replay(JOURNAL) as replay:
        run_scenario(9)
    assert (replay.fidelity.matching.status, replay.fidelity.values.status) == ("exact", "exact")
    error_names = {type(call.error).__name__ for call in journal.calls()}
    assert error_names >= {"SendFailed", "ResponseNotAwaited", "FailedBeyondProxy", "RpcFailed"}
