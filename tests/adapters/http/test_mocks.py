"""In-process mocks are code under test: they run on replay, and only forwarded requests are recorded."""

import asyncio
import http.client
import inspect
import io
import os
import socket
import urllib.request
from contextlib import ExitStack, contextmanager
from unittest import mock

import aiohttp
import aiohttp.test_utils
import aiohttp.web
import httpcore
import httpx
import pytest
import requests
import urllib3

import shadowcap
from shadowcap import MissingCall
from tests.adapters.aws import ENVIRONMENT

URL = "http://127.0.0.1:9/prices"


def get_with_httpx(url):
    with httpx.Client(verify=False, trust_env=False) as client:
        return client.get(url).text


def get_with_async_httpx(url):
    async def get():
        async with httpx.AsyncClient(verify=False, trust_env=False) as client:
            return (await client.get(url)).text

    return asyncio.run(get())


def get_with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url).text


def get_with_urllib(url):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()


def get_with_aiohttp(url):
    async def get():
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            return await response.text()

    return asyncio.run(get())


# Each mock responds to URL with `text`. Those in FORWARDING_MOCKS forward requests to `origin`.


@contextmanager
def mock_with_respx(text, origin):
    with pytest.importorskip("respx").mock(assert_all_called=False) as router:
        router.get(URL).respond(text=text)
        router.route(url__startswith=origin).pass_through()
        yield


@contextmanager
def mock_with_responses(text, origin):
    with pytest.importorskip("responses").RequestsMock(assert_all_requests_are_fired=False) as router:
        router.get(URL, body=text)
        router.add_passthru(origin)
        yield


@contextmanager
def mock_with_requests_mock(text, origin):
    with pytest.importorskip("requests_mock").Mocker(real_http=True) as router:
        router.get(URL, text=text)
        yield


@contextmanager
def mock_with_aioresponses(text, origin):
    if "stream_writer" in inspect.signature(aiohttp.ClientResponse).parameters:
        pytest.skip("aioresponses cannot build the responses of this version of aiohttp")
    with pytest.importorskip("aioresponses").aioresponses(passthrough=[origin]) as router:
        router.get(URL, body=text)
        yield


def patch_httpx_layer(cls, make_response):
    def start(text, origin):
        original = cls.handle_request

        def handle_request(self, request):
            return (
                make_response(200, content=text.encode())
                if request.url.port == 9
                else original(self, request)
            )

        return mock.patch.object(cls, "handle_request", handle_request)

    return start


def mock_pool_with_magic_mock(text, origin):
    response = httpcore.Response(200, content=text.encode())
    return mock.patch.object(httpcore.ConnectionPool, "handle_request", side_effect=lambda request: response)


def mock_network_backend(text, origin):
    backend = httpcore.MockBackend([b"HTTP/1.0 200 OK\r\n\r\n" + text.encode()])
    return mock.patch("httpcore._sync.connection_pool.SyncBackend", lambda: backend)


def patch_backend(cls, stream_class):
    def start(text, origin):
        original = cls.connect_tcp

        def connect_tcp(self, host, port, **options):
            if port != 9:
                return original(self, host, port, **options)
            stream = stream_class([b"HTTP/1.0 200 OK\r\n\r\n" + text.encode()])
            return asyncio.sleep(0, stream) if inspect.iscoroutinefunction(original) else stream

        return mock.patch.object(cls, "connect_tcp", connect_tcp)

    return start


def mock_backend_with_magic_mock(text, origin):
    stream = mock.MagicMock()
    stream.read.side_effect = [b"HTTP/1.0 200 OK\r\n\r\n" + text.encode(), b""]
    return mock.patch.object(httpcore.SyncBackend, "connect_tcp", return_value=stream)


def mock_urlopen(text, origin):
    response = urllib3.HTTPResponse(io.BytesIO(text.encode()), status=200, preload_content=False)
    return mock.patch.object(urllib3.HTTPConnectionPool, "urlopen", lambda *_, **__: response)


def make_socket_class(text):
    class FakeSocket:
        def ignore_call(self, *_):
            pass

        __init__ = connect = sendall = setsockopt = settimeout = close = ignore_call

        def makefile(self, *_):
            return io.BytesIO(b"HTTP/1.0 200 OK\r\n\r\n" + text.encode())

    return FakeSocket


def mock_connect(text, origin):
    def connect(self):
        self.sock = make_socket_class(text)()

    return mock.patch.object(http.client.HTTPConnection, "connect", connect)


@contextmanager
def mock_send_and_getresponse(text, origin):
    def getresponse(self):
        response = http.client.HTTPResponse(make_socket_class(text)())
        response.begin()
        return response

    with mock.patch.multiple(http.client.HTTPConnection, send=lambda *_: None, getresponse=getresponse):
        yield


def mock_socket_class(text, origin):
    cls = make_socket_class(text)
    return mock.patch.multiple(socket, socket=cls, create_connection=lambda *_: cls())


FORWARDING_MOCKS = {
    "respx": (mock_with_respx, get_with_httpx),
    "respx async": (mock_with_respx, get_with_async_httpx),
    "responses": (mock_with_responses, get_with_requests),
    "requests-mock": (mock_with_requests_mock, get_with_requests),
    "aioresponses": (mock_with_aioresponses, get_with_aiohttp),
    "httpx transport": (patch_httpx_layer(httpx.HTTPTransport, httpx.Response), get_with_httpx),
    "httpcore pool": (patch_httpx_layer(httpcore.ConnectionPool, httpcore.Response), get_with_httpx),
    "httpcore connection": (patch_httpx_layer(httpcore.HTTPConnection, httpcore.Response), get_with_httpx),
    "connect_tcp": (patch_backend(httpcore.SyncBackend, httpcore.MockStream), get_with_httpx),
    "connect_tcp async": (
        patch_backend(httpcore.AnyIOBackend, httpcore.AsyncMockStream),
        get_with_async_httpx,
    ),
}
MOCKS = FORWARDING_MOCKS | {
    "connect_tcp MagicMock": (mock_backend_with_magic_mock, get_with_httpx),
    "MagicMock": (mock_pool_with_magic_mock, get_with_httpx),
    "httpcore backend": (mock_network_backend, get_with_httpx),
    "urllib3 pool": (mock_urlopen, get_with_requests),
    "http.client methods": (mock_send_and_getresponse, get_with_urllib),
    "http.client connect": (mock_connect, get_with_urllib),
    "socket class": (mock_socket_class, get_with_urllib),
}
in_both_orders = pytest.mark.parametrize("order", ["before the session", "inside the session"])


@contextmanager
def enter_in_order(order, session, started_mock):
    with ExitStack() as stack:
        for context in (started_mock, session) if order == "before the session" else (session, started_mock):
            stack.enter_context(context)
        yield


def defer_start(start, *arguments):
    """Let a mock look up what it replaces only when it starts."""

    @contextmanager
    def run_mock():
        with start(*arguments):
            yield

    return run_mock()


@in_both_orders
@pytest.mark.parametrize("name", MOCKS)
def test_a_mock_runs_on_replay_and_is_not_recorded(name, order, path):
    start, get = MOCKS[name]
    for session, text in (shadowcap.record, "old"), (shadowcap.replay, "new"):
        with enter_in_order(order, session(path), defer_start(start, text, "http://127.0.0.1:1")):
            assert get(URL) == text
    assert list(shadowcap.open_journal(path).calls()) == []


@in_both_orders
@pytest.mark.parametrize("name", FORWARDING_MOCKS)
def test_a_request_that_a_mock_forwards_is_recorded(name, order, path, servers):
    start, get = FORWARDING_MOCKS[name]

    def run(session, text, route="ticket"):
        with enter_in_order(order, session, defer_start(start, text, servers.raw)):
            return get(URL), get(f"{servers.raw}/{route}")

    _, ticket = run(shadowcap.record(path), "old")
    with servers.pause():
        assert run(replay := shadowcap.replay(path), "new") == ("new", ticket)
        assert (replay.fidelity.coverage.status, replay.fidelity.isolation.status) == ("exact", "exact")
        with shadowcap.replay(path):  # the journal does not depend on the mock
            assert get(f"{servers.raw}/ticket") == ticket
        with pytest.raises(MissingCall):
            run(shadowcap.replay(path), "new", "odd")


@pytest.mark.parametrize("get", [get_with_httpx, get_with_async_httpx])
def test_failures_and_tls_pass_through_a_mock_of_httpcore(get, path, servers):
    def run(session):
        with mock_with_respx("", "http"), session(path):
            with pytest.raises(httpx.ConnectError) as refused:
                get(f"http://127.0.0.1:{closed.getsockname()[1]}/")
            with pytest.raises(httpx.RemoteProtocolError) as broken:
                get(f"{servers.raw}/broken")
            return str(refused.value), str(broken.value), get(f"{servers.tls}/ticket")

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        live = run(shadowcap.record)
        with servers.pause():
            assert run(shadowcap.replay) == live


def test_a_mock_of_the_backend_raises_its_own_errors_on_replay(path):
    for session, text in (shadowcap.record, "old"), (shadowcap.replay, "new"):
        outcomes = [httpcore.ConnectError(text), httpcore.MockStream([b"HTTP/1.0 200 OK\r\n\r\nretried"])]
        with mock.patch.object(httpcore.SyncBackend, "connect_tcp", side_effect=outcomes), session(path):
            with pytest.raises(httpx.ConnectError, match=text):
                get_with_httpx(URL)
            assert get_with_httpx(URL) == "retried"


@pytest.mark.parametrize("name", ["connect_tcp", "connect_tcp async"])
def test_a_real_failure_beneath_a_mock_of_the_backend_is_recorded(name, path):
    start, get = FORWARDING_MOCKS[name]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for session in shadowcap.record, shadowcap.replay:
            with start("", ""), session(path), pytest.raises(httpx.ConnectError):
                get(f"http://127.0.0.1:{closed.getsockname()[1]}/")
    assert len(list(shadowcap.open_journal(path).calls())) == 1


def test_requests_that_queue_for_a_connection_pass_through_a_mock(path, servers):
    async def get_all():
        async with httpx.AsyncClient(limits=httpx.Limits(max_connections=2), trust_env=False) as client:
            responses = await asyncio.gather(
                *(client.get(f"{servers.raw}/ticket", headers={"Index": str(index)}) for index in range(12))
            )
        return [response.text for response in responses]

    with mock_with_respx("", servers.raw):
        with shadowcap.record(path):
            live = asyncio.run(get_all())
        with servers.pause(), shadowcap.replay(path):
            assert asyncio.run(get_all()) == live
    assert len(list(shadowcap.open_journal(path).calls())) == 12


def test_a_mock_that_resolves_a_host_to_its_own_server_runs_on_replay(path):
    async def get(text):
        async def respond(request):
            return aiohttp.web.Response(text=text)

        async def resolve_host(connector, host, port, traces=None):
            address = {
                "host": "127.0.0.1",
                "port": server.port,
                "family": socket.AF_INET,
                "proto": 0,
                "flags": 0,
            }
            return [{"hostname": host, **address}]

        with mock.patch.object(aiohttp.TCPConnector, "_resolve_host", resolve_host):
            async with (
                aiohttp.test_utils.RawTestServer(respond) as server,
                aiohttp.ClientSession() as session,
            ):
                return await (await session.get(URL)).text()

    for session, text in (shadowcap.record, "old"), (shadowcap.replay, "new"):
        with session(path):
            assert asyncio.run(get(text)) == text
    assert list(shadowcap.open_journal(path).calls()) == []


def test_a_mock_that_stops_inside_the_session_leaves_requests_recorded(path, servers):
    def run(session):
        with ExitStack() as started:
            started.enter_context(mock_with_respx("", servers.raw))
            with session(path):
                started.close()
                return get_with_httpx(f"{servers.raw}/ticket")

    live = run(shadowcap.record)
    with servers.pause():
        assert run(shadowcap.replay) == live


def test_a_hook_that_a_mock_removed_is_installed_again_by_the_next_session(path, servers):
    with ExitStack() as started:
        started.enter_context(mock_with_respx("", servers.raw))
        with shadowcap.record(path):
            started.close()
    # Only the hook on the pool can send a miss live.
    with shadowcap.replay(path, profile=shadowcap.Profile(on_miss="live", authority="a test server")):
        assert get_with_httpx(f"{servers.raw}/ticket").isdecimal()


def test_pytest_httpx_runs_on_replay(request, path):
    pytest.importorskip("pytest_httpx")
    httpx_mock = request.getfixturevalue("httpx_mock")
    for session, text in (shadowcap.record, "old"), (shadowcap.replay, "new"):
        for _ in range(2):
            httpx_mock.add_response(url=URL, text=text)
        with session(path):
            assert (get_with_httpx(URL), get_with_async_httpx(URL)) == (text, text)
    assert list(shadowcap.open_journal(path).calls()) == []


@in_both_orders
def test_moto_runs_on_replay(order, path):
    moto, boto3 = pytest.importorskip("moto"), pytest.importorskip("boto3")
    for session, name in (shadowcap.record, "old"), (shadowcap.replay, "new"):
        with mock.patch.dict(os.environ, ENVIRONMENT), enter_in_order(order, session(path), moto.mock_aws()):
            client = boto3.client("sqs")
            assert client.create_queue(QueueName=name)["QueueUrl"].endswith(name)
    assert list(shadowcap.open_journal(path).calls()) == []
