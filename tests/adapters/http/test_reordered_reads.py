"""Every HTTP client may make its reads in another order, and may not move one across a write."""

import time

import pytest

import shadowcap
from tests.adapters.http.drivers import DRIVERS
from tests.adapters.http.test_conformance import ReplayHarness

LONG_STALL_LIMIT = shadowcap.Profile(stall_limit=10)
READS = ["/bytes/200000?seed=1", "/redirect/2", "/gzip", "/stream/3", "/status/204"]


@pytest.fixture(params=DRIVERS)
def harness(request, servers, path):
    return ReplayHarness(request.param, servers, path)


def make_scenario(servers, requests):
    def send_request(client, request):
        method, _, target = request.rpartition(" ")
        if target == "/gzip":
            time.sleep(0.001)  # as a rate limiter does
        return client.send_request(method or "GET", servers.httpbin + target).body

    return lambda client: {request: send_request(client, request) for request in requests}


def test_reads_with_bodies_redirects_and_sleeps_may_be_reordered(harness, servers):
    live = harness.record(make_scenario(servers, READS))
    for requests in READS[::-1], READS[2:] + READS[:2], READS[1:] + READS[:1]:
        assert harness.replay(make_scenario(servers, requests), profile=LONG_STALL_LIMIT) == live
        assert "reads reordered" in harness.session.fidelity.order.counts


def test_an_omitted_read_is_unused_and_a_read_may_not_pass_a_write(harness, servers):
    harness.record(make_scenario(servers, ["/gzip", "/get", "POST /post", "/ip"]))
    with pytest.raises(shadowcap.UnusedCalls, match="/gzip"):
        harness.replay(make_scenario(servers, ["/get"]), profile=LONG_STALL_LIMIT)
    assert "broken" not in harness.session.fidelity.order.counts
    for requests in ["/get", "/gzip", "/ip", "POST /post"], ["/get", "POST /post", "/gzip", "/ip"]:
        with pytest.raises(shadowcap.OutOfOrder):
            harness.replay(make_scenario(servers, requests), profile=LONG_STALL_LIMIT)
