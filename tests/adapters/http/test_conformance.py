"""What every HTTP client must do, recorded against real servers and replayed without them."""

import base64
import itertools
import json
import socket
import threading
import time
import urllib.parse
import uuid
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import time_machine

import shadowcap
from shadowcap import MissingCall, Profile
from tests.adapters.http.drivers import DRIVERS, make_driver
from tests.support.fakes import read_journal_bytes

SECRET = "tulip-marker-8f3a91c2"
JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


class ReplayHarness:
    def __init__(self, name, servers, path):
        self.name, self.web, self.path = name, servers, path

    def open_client(self):
        return closing(make_driver(self.name, self.web.ca_path))

    def require_feature(self, feature):
        with self.open_client() as client:
            if not hasattr(client, feature) and feature not in client.codings:
                pytest.skip(f"{self.name} has no {feature}")

    def record(self, scenario, **settings):
        with self.open_client() as client, shadowcap.record(self.path, **settings):
            return scenario(client)

    def replay(self, scenario, **settings):
        with (
            self.open_client() as client,
            self.web.pause(),
            shadowcap.replay(self.path, **settings) as self.session,
        ):
            return scenario(client)

    def record_and_replay(self, scenario):
        live = self.record(scenario)
        assert self.replay(scenario) == live
        return live


@pytest.fixture(params=DRIVERS)
def harness(request, servers, path):
    return ReplayHarness(request.param, servers, path)


def get_error_class(action):
    """Return the class of the error that `action` raises."""
    with pytest.raises(Exception) as raised:
        action()
    assert not isinstance(raised.value, shadowcap.ShadowcapError), raised.value
    return type(raised.value)


def test_status_reason_repeated_headers_and_a_binary_body(harness, servers):
    for origin in servers.raw, servers.tls:
        harness.path.unlink(missing_ok=True)
        response = harness.record_and_replay(
            lambda client, origin=origin: client.send_request("GET", f"{origin}/odd")
        )
        assert response[:2] == (299, "Quite Fine")
        assert response.body == bytes(range(256))
        assert ", ".join(value for name, value in response.headers if name == "x-twice") == "a, b"
        assert harness.session.fidelity.matching.counts == {"exact": 1}
        assert harness.session.fidelity.coverage.count == 0


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
def test_a_compressed_body_is_byte_exact(harness, servers, coding):
    harness.require_feature(coding)
    response = harness.record_and_replay(
        lambda client: client.send_request("GET", f"{servers.raw}/coded?coding={coding}")
    )
    assert response.body == b'{"price": 1.10,  "id": 12345678901234567890123, "note": "plain"}'


@pytest.mark.parametrize("coding", ["identity", "gzip", "br", "zstd"])
def test_only_the_secret_differs_in_a_body_that_held_one(harness, servers, coding):
    if coding != "identity":
        harness.require_feature(coding)

    def scenario(client):
        return client.send_request("GET", f"{servers.raw}/coded?coding={coding}&secret=1").body

    live = harness.record(scenario)
    assert SECRET.encode() in live
    assert b'"encoded"' not in read_journal_bytes(harness.path)
    assert SECRET.encode() not in read_journal_bytes(harness.path)
    assert harness.replay(scenario) == live.replace(SECRET.encode(), b"shadowcap-secret-000000001")


def test_redirects_are_followed_and_cookies_reach_the_jar(harness, servers):
    harness.require_feature("get_cookies")

    def scenario(client):
        response = client.send_request("GET", f"{servers.httpbin}/cookies/set?flavour=oat")
        moved = client.send_request("GET", f"{servers.httpbin}/redirect/2")
        return response.status, response.history, list(client.get_cookies()), moved.history

    assert harness.record_and_replay(scenario) == (200, [302], ["flavour"], [302, 302])


def test_a_cookie_does_not_expire_between_recording_and_replay(harness, servers):
    harness.require_feature("get_cookies")

    def scenario(client):
        client.send_request("POST", f"{servers.raw}/login?user=ann")
        return client.send_request("GET", f"{servers.raw}/odd").status, list(client.get_cookies())

    assert harness.record(scenario) == (299, ["session"])
    with time_machine.travel(time.time() + 7 * 24 * 3600):
        assert harness.replay(scenario) == (299, ["session"])


def test_empty_bodies(harness, servers):
    def scenario(client):
        responses = (
            client.send_request("HEAD", f"{servers.httpbin}/html"),
            client.send_request("DELETE", f"{servers.httpbin}/status/204"),
        )
        return [(response.status, response.body) for response in responses]

    assert harness.record_and_replay(scenario) == [(200, b""), (204, b"")]


def test_errors_keep_their_classes(harness, servers):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        refused_address = f"127.0.0.1:{unused.getsockname()[1]}"

        def scenario(client):
            return [
                get_error_class(lambda: client.send_request("GET", f"http://{refused_address}/")),
                get_error_class(
                    lambda: client.send_request("POST", f"https://{refused_address}/", body=b"x")
                ),
                get_error_class(lambda: client.send_request("GET", f"{servers.raw}/silent", timeout=0.2)),
                get_error_class(lambda: client.send_request("GET", f"{servers.raw}/broken")),
                client.send_request("GET", f"{servers.raw}/odd").status,
            ]

        assert len(set(harness.record_and_replay(scenario))) >= 3
        assert harness.session.fidelity.isolation.count == 0


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_request_that_failed_to_connect_is_still_compared(harness, scheme):
    def send(method="POST", route="pay", headers=JSON, body=b'{"amount": 1}'):
        url = f"{scheme}://127.0.0.1:{unused.getsockname()[1]}/{route}"

        def scenario(client):
            try:
                client.send_request(method, url, headers=headers, body=body)
            except shadowcap.ShadowcapError:
                raise
            except Exception as error:
                return type(error)

        return scenario

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert harness.record_and_replay(send(headers=JSON | {"X-Api-Key": SECRET})) is not None
        assert SECRET.encode() not in read_journal_bytes(harness.path)
        harness.path.unlink()
        harness.record(send())
        changes = {
            "method": "PUT",
            "route": "refund",
            "headers": JSON | {"Tenant": "b"},
            "body": b'{"amount": 2}',
        }
        for name, value in changes.items():
            with pytest.raises(MissingCall):
                harness.replay(send(**{name: value}))


def test_events_are_not_buffered_and_an_infinite_stream_can_be_closed(harness, servers):
    stream_id = uuid.uuid4().hex

    def acknowledge_event():
        with shadowcap.bypass(), socket.create_connection(servers.raw[7:].split(":")) as connection:
            connection.sendall(f"GET /release?gate={stream_id} HTTP/1.1\r\n\r\n".encode())

    url = f"{servers.raw}/events?gate={stream_id}"
    expected = [b"data: 0", b"data: 1", b"data: 2"]
    assert harness.record(lambda client: client.read_lines(url, 3, acknowledge_event)) == expected
    assert harness.replay(lambda client: client.read_lines(url, 3, int)) == expected
    with pytest.raises(shadowcap.ReplayError):
        harness.replay(lambda client: client.read_lines(url, 4, int), profile=Profile(stall_limit=0.3))


def test_a_large_body_streams(harness, servers):
    assert (
        harness.record_and_replay(lambda client: client.get_body_size(f"{servers.raw}/large?megabytes=20"))
        == 20 << 20
    )


def make_post_scenario(servers, body, headers=JSON, query=""):
    return lambda client: (
        client.send_request("POST", f"{servers.httpbin}/anything{query}", headers=headers, body=body).status
    )


def test_json_forms_and_queries_compare_by_structure(harness, servers):
    def scenario(document, form, query):
        return lambda client: (
            make_post_scenario(servers, document, query=query)(client),
            make_post_scenario(servers, form, FORM)(client),
        )

    harness.record(scenario(b'{"a": 1, "b": [2]}', b"x=1&y=a+b", "?p=1&q=2"))
    assert harness.replay(scenario(b'{"b":[2],"a":1}', b"y=a%20b&x=1", "?q=2&p=1")) == (200, 200)


@pytest.mark.parametrize(
    ("body", "headers", "query", "expected_diff"),
    [
        (b'{"items": [{"quantity": 3}]}', JSON, "?p=1", r"body.items\[0\].quantity +recorded 2 +now 3"),
        (b'{"items": [{"quantity": 2}]}', JSON, "?p=2", "query.p +recorded '1' +now '2'"),
        (
            b'{"items": [{"quantity": 2}]}',
            JSON | {"Range": "bytes=1-"},
            "?p=1",
            "headers.range +recorded absent",
        ),
    ],
    ids=["body", "query", "header"],
)
def test_a_changed_request_is_a_miss_with_a_diff_until_a_rule_ignores_it(
    harness, servers, body, headers, query, expected_diff
):
    harness.record(make_post_scenario(servers, b'{"items": [{"quantity": 2}]}', query="?p=1"))
    with pytest.raises(MissingCall, match=expected_diff):
        harness.replay(make_post_scenario(servers, body, headers, query))
    rules = Profile(ignore=["body.items[*].quantity", "query.p", "headers.range"])
    assert harness.replay(make_post_scenario(servers, body, headers, query), profile=rules) == 200


def test_reads_may_be_reordered(harness, servers):
    def fetch_in_order(*routes):
        return lambda client: {
            route: client.send_request("GET", f"{servers.raw}/{route}").body for route in routes
        }

    live = harness.record(fetch_in_order("ticket", "odd", "coded?coding=gzip"))
    assert harness.replay(fetch_in_order("coded?coding=gzip", "odd", "ticket")) == live
    assert harness.session.fidelity.order.status == "qualified"


def test_volatile_headers_are_ignored(harness, servers):
    def make_scenario(value):
        names = (
            "User-Agent",
            "Date",
            "traceparent",
            "X-Request-Id",
            "X-Stainless-Retry-Count",
            "amz-sdk-request",
        )
        return make_post_scenario(servers, b"{}", JSON | dict.fromkeys(names, value))

    harness.record(make_scenario("1"))
    assert harness.replay(make_scenario("2")) == 200


def test_multipart_compares_by_its_parts(harness, servers):
    harness.require_feature("post_multipart")

    def upload(content):
        fields = {"title": "a", "password": SECRET}
        return lambda client: (
            client.post_multipart(f"{servers.raw}/odd", fields, {"file": ("a.bin", content)}).status
        )

    assert harness.record_and_replay(upload(b"\0one")) == 299
    assert SECRET.encode() not in read_journal_bytes(harness.path)
    with pytest.raises(MissingCall, match="body.file.content"):
        harness.replay(upload(b"\0two"))


def test_a_streamed_request_body_is_sent_completely_and_compared(harness, servers):
    def send(*chunks):
        return lambda client: (
            client.send_request("POST", f"{servers.raw}/echo", headers=JSON, body=iter(chunks)).body
        )

    assert harness.record(send(b"[1,", b"2]")) == b"[1,2]"
    assert harness.replay(send(b"[1", b",2]")) == b"[1,2]"
    with pytest.raises(MissingCall):
        harness.replay(send(b"[1,", b"3]"))


def test_an_infinite_upload_that_the_server_aborts_has_the_same_outcome(harness, servers):
    def upload(client):
        try:
            return client.send_request(
                "POST", f"{servers.raw}/refuse", body=itertools.repeat(bytes(65536))
            ).status
        except Exception as error:
            return type(error)

    harness.record_and_replay(upload)


def test_planted_secrets_reach_neither_the_journal_nor_the_ring(harness, servers):
    def scenario(secrets):
        def encode_credentials(secret):
            return base64.b64encode(f"ann:{secret}".encode()).decode()

        def run(client):
            url, planted = f"{servers.httpbin}/anything", iter(secrets)
            for headers in (
                {"Authorization": f"Basic {encode_credentials(next(planted))}"},
                {"X-Api-Key": next(planted)},
            ):
                client.send_request("GET", url, headers=headers)
            client.send_request("GET", url, headers={"Cookie": f"session={next(planted)}"})
            client.send_request(
                "GET", f"{url}?access_token={urllib.parse.quote(next(planted), '')}&sig={next(planted)}"
            )
            make_post_scenario(servers, urllib.parse.urlencode({"password": next(planted)}).encode(), FORM)(
                client
            )
            make_post_scenario(servers, json.dumps({"a": [{"client_secret": next(planted)}]}).encode())(
                client
            )
            make_post_scenario(
                servers, f"<a><password>{next(planted)}</password></a>".encode(), {"Content-Type": "text/xml"}
            )(client)
            client.send_request("GET", f"{servers.raw}/split")
            return b"".join(file.read_bytes() for file in harness.path.parent.glob("*.ring"))

        return run

    secrets = [f"{SECRET}-{number}" + "/x=" * (number in (3, 5)) for number in range(8)]
    written = harness.record(scenario(secrets)) + read_journal_bytes(harness.path)
    assert b"/anything" in written
    assert SECRET[:9].encode() not in written
    assert base64.b64encode(f"ann:{secrets[0]}".encode()) not in written
    harness.replay(scenario([f"a-dummy-value-{number}" for number in range(8)]))


def test_a_login_and_authorised_calls_replay_but_not_with_another_users_token(harness, servers):
    def scenario(token_owner):
        def run(client):
            responses = {
                user: client.send_request("POST", f"{servers.raw}/login?user={user}")
                for user in ("ann", "bob")
            }
            token = json.loads(responses[token_owner].body)["access_token"]
            return client.send_request(
                "GET", f"{servers.raw}/whoami", headers={"Authorization": f"Bearer {token}"}
            ).body

        return run

    assert harness.record_and_replay(scenario("ann")) == b"ann"
    assert SECRET.encode() not in read_journal_bytes(harness.path)
    with pytest.raises(MissingCall, match="headers.authorization"):
        harness.replay(scenario("bob"))


def test_a_named_host_may_change_its_port(harness, servers):
    harness.record(
        lambda client: client.send_request("GET", f"{servers.raw}/odd"), hosts={"127.0.0.1:*": "api"}
    )
    assert next(shadowcap.open_journal(harness.path).calls()).resource == "api"
    assert harness.replay(lambda client: client.send_request("GET", f"{servers.httpbin}/odd").status) == 299


def test_a_pooled_connection_is_recorded_and_works_live_afterwards(harness, servers):
    def fetch_ticket(client):
        return int(client.send_request("GET", f"{servers.raw}/ticket").body)

    with harness.open_client() as client:
        fetch_ticket(client)
        with shadowcap.record(harness.path):
            live = fetch_ticket(client)
        with servers.pause(), shadowcap.replay(harness.path):
            assert fetch_ticket(client) == live
        assert fetch_ticket(client) == live + 1


def test_a_server_in_this_process_runs_on_replay(harness):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.append(self.path)
            self.send_response(204)
            self.end_headers()

    served = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            harness.record_and_replay(
                lambda client: client.send_request("GET", f"http://127.0.0.1:{server.server_port}/a").status
            )
        finally:
            server.shutdown()
    assert served == ["/a", "/a"]


def test_a_capture_holds_the_requests_of_start_up_and_of_runs(harness, servers, tmp_path):
    def send(word):
        with harness.open_client() as client:
            return client.send_request("POST", f"{servers.raw}/echo", body=iter([word, b"!"])).body

    job, directory = shadowcap.entry("job")(send), tmp_path / "captures"
    with shadowcap.capture(directory) as capture:
        assert [send(b"start"), job(b"run")] == [b"start!", b"run!"]
        assert not capture._engine.close_callbacks
    journal = shadowcap.open_journal(directory)
    assert {call.arguments["body"] for call in journal.calls() if call.operation == "POST"} == {
        "start!",
        "run!",
    }
    with servers.pause(), shadowcap.replay(directory, run=next(iter(journal.runs())).id):
        assert job(b"run") == b"run!"


def test_a_request_inside_a_port_is_not_recorded_separately(harness, servers):
    harness.record_and_replay(
        lambda client: shadowcap.wrap(
            lambda: client.send_request("GET", f"{servers.raw}/odd").status, name="status"
        )()
    )
    assert [call.operation for call in shadowcap.open_journal(harness.path).calls()] == ["status"]


def test_every_client_replays_in_a_new_process_with_the_servers_stopped(stoppable_servers, run_python):
    source = """
        import sys, shadowcap
        from tests.adapters.http.drivers import DRIVERS, make_driver
        mode, authority, *origins = sys.argv[1:]
        with getattr(shadowcap, mode)("run.scap"):
            for name in DRIVERS:
                client = make_driver(name, authority)
                print(name, [client.send_request("GET", f"{origin}/ticket") for origin in origins])
                client.close()
    """
    arguments = stoppable_servers.ca_path, stoppable_servers.raw, stoppable_servers.tls
    live = run_python(source, "record", *arguments).stdout
    stoppable_servers.stop()
    assert run_python(source, "replay", *arguments).stdout == live
    assert live.count("status=200") == 2 * len(DRIVERS)
