"""Behaviour specific to http.client and the clients built on it. See test_conformance for the rest."""

import gc
import http.client
import io
import socket
import ssl
import subprocess
import sys
import urllib.request
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import quote

import pytest
import requests
import urllib3
from hypothesis import given
from hypothesis import strategies as st

import shadowcap
from shadowcap import LiveCallBlocked, MissingCall, Profile
from shadowcap.adapters._http.chunked import ChunkedDecoder, frame_chunk
from tests.support.fakes import read_journal_bytes

# /say/BYTES sends those bytes and closes the connection; /hold/BYTES keeps it open. It is also a proxy.
SERVER = r"""
import select, socket, socketserver, sys, threading
from urllib.parse import unquote_to_bytes

class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += self.rfile.readline() or sys.exit()
        method, target, _ = head.split(None, 2)
        if method == b"CONNECT":
            return self.tunnel(int(target.rpartition(b":")[2]), b"refuse" in head)
        if target.endswith(b"/wire"):
            return self.wire(head)
        _, action, reply = target.split(b"/", 2)
        self.wfile.write(unquote_to_bytes(reply))
        if action == b"hold":
            threading.Event().wait(20)

    def wire(self, data):
        while not data.endswith(b"0\r\n\r\n" if b"chunked" in data else b"END"):
            data += self.rfile.read1() or sys.exit()
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + data)

    def tunnel(self, port, refuses):
        if refuses:
            return self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        with socket.create_connection(("127.0.0.1", port)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
server.handle_error = lambda *_: None
refusing = socket.socket()
refusing.bind(("127.0.0.1", 0))
print(server.server_address[1], refusing.getsockname()[1], flush=True)
server.serve_forever()
"""
SECRET = "tulip-marker-8f3a91c2"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\n"


class ScriptedServer:
    def __init__(self, path):
        self.path = path
        self.process = subprocess.Popen([sys.executable, "-IS", "-c", SERVER], stdout=subprocess.PIPE)
        self.port, self.refusing_port = map(int, self.process.stdout.readline().split())
        self.url = f"http://127.0.0.1:{self.port}"

    def make_url(self, reply, action="say"):
        return f"{self.url}/{action}/{quote(reply, '')}"

    def create_connection(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)

    def stop(self):
        if self.process.returncode is None:
            self.process.kill()
            self.process.communicate()

    def record_and_replay(self, scenario):
        """Assert that `scenario` has one result unrecorded, recorded, and replayed without the server."""
        unrecorded = scenario()
        with shadowcap.record(self.path):
            assert scenario() == unrecorded
        self.stop()
        with shadowcap.replay(self.path) as self.replay:
            assert scenario() == unrecorded
        return unrecorded


@pytest.fixture
def server(path):
    server = ScriptedServer(path)
    yield server
    server.stop()


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in "http_proxy", "https_proxy", "all_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def refused_address(server):
    return f"127.0.0.1:{server.refusing_port}"


def get_outcome(action):
    """Return the result of `action`, or the class and message of its error."""
    try:
        return action()
    except shadowcap.ShadowcapError:
        raise
    except Exception as error:
        return type(error), str(error)


def read_until_error(chunks):
    items = []
    return items, get_outcome(lambda: items.extend(chunks()))


def iterate_chunks(url, size=None, **options):
    with requests.get(url, stream=True, **options) as response:
        yield from response.iter_content(size)


def iterate_lines(url, **options):
    with urllib.request.urlopen(url, **options) as response:
        yield from response


def test_recording_does_not_change_the_sent_bytes(server):
    url = f"{server.url}/wire"

    def send_in_parts():
        with closing(server.create_connection()) as connection:
            connection.putrequest("PUT", "/wire")
            connection.putheader("Folded", "a", "b")
            connection.endheaders()
            for part in io.BytesIO(b"file,"), io.StringIO("text,"), [b"list,"], memoryview(b"END"):
                connection.send(part)
            return connection.getresponse().read()

    def scenario():
        return (
            requests.post(url, data=iter([b"one", b"three"])).content,
            requests.post(url, data=io.BytesIO(b"END")).content,
            urllib.request.urlopen(url, iter([b"two"])).read(),
            send_in_parts(),
        )

    chunked, sized, plain, parts = server.record_and_replay(scenario)
    assert chunked.endswith(b"\r\n\r\n3\r\none\r\n5\r\nthree\r\n0\r\n\r\n")
    assert sized.endswith(b"Content-Length: 3\r\n\r\nEND")
    assert plain.endswith(b"\r\n\r\n3\r\ntwo\r\n0\r\n\r\n")
    assert parts.endswith(b"Folded: a\r\n\tb\r\n\r\nfile,text,list,END")
    bodies = [call.arguments["body"] for call in shadowcap.open_journal(server.path).calls()]
    assert bodies == ["onethree", "END", "two", "file,text,list,END"]


@pytest.mark.parametrize(
    ("reply", "chunks", "error"),
    [
        (CHUNKED + b"2;x=y\r\na\n\r\n3\r\nbc\n\r\n0\r\nTrailer: t\r\n\r\n", [b"a\n", b"bc\n"], None),
        (b"HTTP/1.0 200 OK\r\n\r\na\nbc", [b"a\nbc"], None),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED + b"a\nbcdefg", [b"a\nbcdefg"], None),
        (CHUNKED + b"2\r\na\n\r\n", [b"a\n"], "ChunkedEncodingError"),
        (CHUNKED + b"2\r\na\n\r\n9\r\nbc", [b"a\n"], "ChunkedEncodingError"),
        (SIZED + b"a\nbc", [], "ChunkedEncodingError"),
        (b"", [], "ConnectionError"),
        (b"not HTTP\r\n", [], "ConnectionError"),
    ],
    ids=["chunks", "to close", "continue", "cut between", "cut within", "cut short", "no reply", "no HTTP"],
)
def test_each_read_method_gets_the_same_chunks_and_errors(server, reply, chunks, error):
    url = server.make_url(reply)

    def read_into():
        with urllib.request.urlopen(url) as response:
            buffer = bytearray(3)
            while count := response.readinto(buffer):
                yield bytes(buffer[:count])

    def read_all():
        with urllib.request.urlopen(url) as response:
            yield response.version, response.read()

    def read_with_read1():
        with urllib.request.urlopen(url) as response:
            yield from iter(response.read1, b"")

    readers = lambda: iterate_chunks(url), lambda: iterate_chunks(url, 3), lambda: iterate_lines(url)
    readers += read_into, read_all, read_with_read1
    (items, failure), *_ = server.record_and_replay(lambda: list(map(read_until_error, readers)))
    assert (items, failure and failure[0].__name__) == (chunks, error)
    assert server.replay.fidelity.streams.status == "exact"


def test_a_malformed_chunk_raises_the_same_error(server):
    url = server.make_url(CHUNKED + b"2\r\nab\r\nzz\r\n")

    def scenario():
        items, (error, _) = read_until_error(lambda: iterate_chunks(url))
        return items, error

    assert server.record_and_replay(scenario) == ([b"ab"], requests.exceptions.ChunkedEncodingError)


def test_a_timeout_is_raised_in_its_recorded_phase(server):
    def scenario():
        return (
            read_until_error(lambda: iterate_chunks(server.make_url(b"", "hold"), timeout=0.2)),
            read_until_error(
                lambda: iterate_chunks(server.make_url(CHUNKED + b"1\r\na\r\n", "hold"), timeout=0.2)
            ),
            get_outcome(lambda: requests.get(server.url.replace("http", "https"), timeout=0.2))[0],
        )

    head, body, handshake = server.record_and_replay(scenario)
    assert (head[0], head[1][0]) == ([], requests.ReadTimeout)
    assert (body[0], body[1][0]) == ([b"a"], requests.ConnectionError)
    assert handshake is requests.ReadTimeout


def test_a_refused_connection_is_retried_and_reported_as_it_was(server, refused_address):
    def scenario():
        with pytest.raises(urllib3.exceptions.MaxRetryError) as raised:
            urllib3.request("GET", f"http://{refused_address}/", retries=2)
        reason = raised.value.reason
        urllib_error = get_outcome(lambda: urllib.request.urlopen(f"http://{refused_address}/"))
        return type(reason), str(reason), reason.conn.host, type(reason.__cause__), urllib_error[0]

    error, _, host, cause, urllib_error = server.record_and_replay(scenario)
    assert (error, host, cause) == (
        urllib3.exceptions.NewConnectionError,
        "127.0.0.1",
        ConnectionRefusedError,
    )
    assert urllib_error is urllib.error.URLError
    assert server.replay.fidelity.matching.counts == {"exact": 4}
    assert server.replay.fidelity.values.status == "exact"


def test_each_thread_gets_its_own_response_or_error(server, refused_address):
    urls = [server.make_url(SIZED + b"number %d" % number) for number in range(4)] + [
        f"http://{refused_address}/"
    ] * 2

    def scenario():
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda url: get_outcome(lambda: requests.get(url).text), urls))

    results = server.record_and_replay(scenario)
    assert results[:4] == ["number 0", "number 1", "number 2", "number 3"]
    assert [error for error, _ in results[4:]] == [requests.ConnectionError] * 2


def test_a_connect_error_is_replayed_despite_a_pooled_connection(servers, path):
    with requests.Session() as session:
        session.verify, session.trust_env = servers.ca_path, False

        def fetch_status():
            return get_outcome(lambda: session.get(f"{servers.tls}/odd", timeout=0.3).status_code)

        with servers.pause(), shadowcap.record(path):
            live = fetch_status()
        assert live[0] is requests.ReadTimeout
        assert session.get(f"{servers.tls}/odd").status_code == 299
        with servers.pause(), shadowcap.replay(path):
            assert fetch_status() == live
        assert session.get(f"{servers.tls}/odd").status_code == 299


def test_certificate_errors_and_warnings_are_replayed(server, servers):
    def get_warnings(verify):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", urllib3.exceptions.InsecureRequestWarning)
            status = requests.get(f"{servers.tls}/odd", verify=verify).status_code
        return status, [item.category for item in caught]

    def scenario():
        return (
            get_outcome(lambda: requests.get(f"{servers.tls}/odd")),
            get_warnings(False),
            get_warnings(servers.ca_path),
        )

    (error, text), unverified, verified = server.record_and_replay(scenario)
    assert error is requests.exceptions.SSLError
    assert "CERTIFICATE_VERIFY_FAILED" in text
    assert (unverified, verified) == ((299, [urllib3.exceptions.InsecureRequestWarning]), (299, []))


def test_the_proxy_is_not_part_of_the_request_key(server, servers):
    proxy = f"http://ann:{SECRET}@127.0.0.1:{server.port}"

    def scenario(proxies):
        context = ssl.create_default_context(cafile=servers.ca_path)
        handlers = urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=context)
        return (
            requests.get(f"{servers.tls}/odd", proxies=proxies, verify=servers.ca_path).status_code,
            urllib.request.build_opener(*handlers).open(f"{servers.tls}/odd").status,
            requests.post(f"{servers.raw}/wire", b"END", proxies=proxies).text.partition("\r\n")[0],
        )

    live = server.record_and_replay(lambda: scenario({"http": proxy, "https": proxy}))
    assert live == (299, 299, f"POST {servers.raw}/wire HTTP/1.1")
    urls = [call.arguments["url"] for call in shadowcap.open_journal(server.path).calls()]
    assert urls == [f"{servers.tls}/odd", f"{servers.tls}/odd", f"{servers.raw}/wire"]
    assert SECRET.encode() not in read_journal_bytes(server.path)
    with servers.pause(), shadowcap.replay(server.path):
        assert scenario({}) == live


def test_a_connect_timeout_keeps_its_class(path, monkeypatch, refused_address):
    def time_out(*_, **__):
        raise TimeoutError("timed out")

    def scenario():
        return get_outcome(lambda: requests.get(f"http://{refused_address}/", timeout=3))[0]

    with monkeypatch.context() as patched, shadowcap.record(path):
        patched.setattr(urllib3.util.connection, "create_connection", time_out)
        assert scenario() is requests.ConnectTimeout
    with shadowcap.replay(path) as replay:
        assert scenario() is requests.ConnectTimeout
    assert replay.fidelity.values.status == "exact"


def test_only_proxy_failures_raise_a_proxy_error(server, servers, refused_address):
    def get_error_name(proxy, url, **headers):
        headers["Proxy-Authorization"] = SECRET
        with urllib3.ProxyManager(proxy, proxy_headers=headers, retries=False) as manager:
            return get_outcome(lambda: manager.request("GET", url))[0].__name__

    def scenario():
        return [
            get_error_name(f"http://{refused_address}", servers.tls),
            get_error_name(f"http://{refused_address}", servers.raw),
            get_error_name(server.url, servers.tls, Please="refuse"),
            get_error_name(server.url, servers.tls),  # whose certificate is not trusted
        ]

    assert server.record_and_replay(scenario) == ["ProxyError", "ProxyError", "ProxyError", "SSLError"]
    assert SECRET.encode() not in read_journal_bytes(server.path)


@pytest.mark.parametrize(
    ("reply", "action", "expected"),
    [
        (b"HTTP/1.1 413 Large\r\nContent-Length: 0\r\n\r\n", "say", 413),
        (b"", "hold", requests.ConnectionError),
    ],
    ids=["refused", "stalled"],
)
def test_an_upload_fails_at_its_recorded_size(server, reply, action, expected):
    def upload(fill_byte):
        items = []

        def iterate_forever():
            while True:
                items.append(fill_byte)
                yield fill_byte * 65536

        result = get_outcome(
            lambda: requests.put(server.make_url(reply, action), iterate_forever(), timeout=0.3).status_code
        )
        return result, len(items)

    with shadowcap.record(server.path):
        live = upload(b"a")
    server.stop()
    assert expected in (live[0] if action == "hold" else [live[0]])
    with shadowcap.replay(server.path):
        assert upload(b"a") == live
    with pytest.raises(MissingCall), shadowcap.replay(server.path):
        upload(b"b")


@pytest.mark.parametrize("ending", ["closed", "dropped", "left open"])
def test_a_request_whose_response_is_never_read_is_compared(server, ending):
    connections = []

    def notify(body):
        connections.append(server.create_connection())
        connections[-1].request("POST", "/hold/", body)
        if ending == "closed":
            connections[-1].close()
        elif ending == "dropped":
            connections.pop()

    with shadowcap.record(server.path):
        notify(b"paid")
    server.stop()
    with shadowcap.replay(server.path) as replay:
        notify(b"paid")
    assert replay.fidelity.matching.counts == {"exact": 1}
    with pytest.raises(MissingCall, match="paid"), shadowcap.replay(server.path):
        notify(b"refunded")
    for connection in connections:
        connection.close()


def test_a_body_read_from_the_responses_own_file_is_recorded(server):
    def scenario():
        with urllib.request.urlopen(server.make_url(b"HTTP/1.0 200 OK\r\n\r\na\nb\nc")) as response:
            return next(response.fp), response.fp.readlines()

    assert server.record_and_replay(scenario) == (b"a\n", [b"b\n", b"c"])


def test_a_dropped_response_is_closed(server):
    def scenario():
        first = urllib.request.urlopen(server.make_url(SIZED + b"abcdefgh")).read(2)
        gc.collect()
        return first

    assert server.record_and_replay(scenario) == b"ab"
    assert server.replay.fidelity.streams.counts == {"closed": 1}


def fetch_ticket(connection):
    connection.request("GET", "/ticket")
    return int(connection.getresponse().read())


def test_one_connection_passes_between_replays_and_live_requests(servers, path):
    with closing(http.client.HTTPConnection(servers.raw[7:])) as connection:
        with shadowcap.record(path):
            live = fetch_ticket(connection), fetch_ticket(connection)
        with servers.pause(), shadowcap.replay(path):
            assert (fetch_ticket(connection), fetch_ticket(connection)) == live
            connection.connect()
            connection.sock.settimeout(5)
        assert fetch_ticket(connection) == live[1] + 1


def test_a_pool_reconnects_after_a_replay(servers, path):
    with shadowcap.record(path):
        pass
    with urllib3.connection_from_url(servers.raw) as pool:
        with servers.pause(), shadowcap.replay(path):
            connection = pool._get_conn()
            connection.connect()
            pool._put_conn(connection)
        assert pool.request("GET", "/odd").status == 299


def test_a_second_request_may_be_sent_before_the_first_response_is_read(servers, record_and_replay):
    def scenario():
        with closing(http.client.HTTPConnection(servers.raw[7:])) as connection:
            connection.request("POST", "/echo", b"first")
            first = connection.getresponse()
            first.peek()  # otherwise its buffer could also consume the second response
            connection.request("POST", "/echo", b"second")
            early = get_outcome(connection.getresponse)[0]
            return early, first.read(), connection.getresponse().read()

    assert record_and_replay(scenario) == (http.client.ResponseNotReady, b"first", b"second")


def test_a_subclass_that_connects_by_itself_is_covered(server):
    def scenario():
        class Custom(http.client.HTTPConnection):
            def connect(self):
                self.sock = socket.create_connection(("127.0.0.1", server.port))

        with closing(Custom("daemon.test")) as connection:
            connection.connect()
            connection.request("GET", server.make_url(SIZED + b"abcdefgh").removeprefix(server.url))
            return connection.getresponse().read()

    assert server.record_and_replay(scenario) == b"abcdefgh"


def test_non_http_bytes_are_blocked_on_replay(server):
    with shadowcap.record(server.path):
        pass
    with pytest.raises(LiveCallBlocked), shadowcap.replay(server.path):
        server.create_connection().send(b"PING\r\n")


def test_a_miss_is_sent_live_if_the_profile_allows_it(servers, path):
    with shadowcap.record(path):
        pass
    with shadowcap.replay(path, profile=Profile(on_miss="live", authority="a test server")) as replay:
        assert requests.post(f"{servers.tls}/echo", iter([b"a", b"b"]), verify=servers.ca_path).text == "ab"
    assert replay.fidelity.isolation.status == "qualified"


def test_a_download_records_and_replays_in_constant_memory(servers, run_python):
    source = """
        import sys, requests, shadowcap
        with getattr(shadowcap, sys.argv[1])("run.scap"), requests.get(sys.argv[2], stream=True) as response:
            size = sum(map(len, response.iter_content(1 << 16)))
        print(size >> 20, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    for mode in "record", "replay":
        size, peak = map(int, run_python(source, mode, f"{servers.raw}/large?megabytes=256").stdout.split())
        assert size == 256
        assert peak < 128 << 10


def test_the_patched_classes_are_restored(path):
    classes = http.client.HTTPConnection, http.client.HTTPSConnection, urllib3.connection.HTTPSConnection
    before = [dict(vars(item)) for item in (*classes, http.client)]
    with shadowcap.record(path):
        pass
    assert [dict(vars(item)) for item in (*classes, http.client)] == before


@given(st.lists(st.binary(min_size=1)), st.integers(1, 20))
def test_chunked_decoding_is_independent_of_read_sizes(chunks, step):
    wire, decoder = b"".join(map(frame_chunk, [*chunks, b""])), ChunkedDecoder()
    content = [decoder.decode(wire[start : start + step]) for start in range(0, len(wire), step)]
    assert (b"".join(content), decoder.is_done) == (b"".join(chunks), True)


@pytest.mark.parametrize("body", [b"no frames", b"no\nframes"])
def test_a_body_that_is_wrongly_declared_chunked_is_recorded(server, body):
    with shadowcap.record(server.path), closing(server.create_connection()) as connection:
        connection.request("POST", "/hold/", body, {"Transfer-Encoding": "chunked"})
    assert next(shadowcap.open_journal(server.path).calls()).arguments["body"] == body.decode()
