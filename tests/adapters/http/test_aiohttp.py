"""Behaviour specific to aiohttp. See test_conformance for the rest."""

import asyncio
import io
import json
from functools import partial
from urllib.parse import quote

import aiohttp
import pytest
import uvloop
from aiohttp import ClientSession, ClientTimeout, TCPConnector, WSMsgType, web

import shadowcap
from shadowcap import LiveCallBlocked, MissingCall, Profile
from tests.adapters.http.async_server import SECRET, AsyncServer, ReplayHarness
from tests.support.fakes import read_journal_bytes

# aiohttp 3.9 has one class for both.
READ_TIMEOUT = getattr(aiohttp, "SocketTimeoutError", aiohttp.ServerTimeoutError)
CONNECT_TIMEOUT = getattr(aiohttp, "ConnectionTimeoutError", aiohttp.ServerTimeoutError)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = AsyncServer(tmp_path_factory.mktemp("server"))
    yield server
    server.stop()


@pytest.fixture
def harness(server, path):
    return ReplayHarness(server, path)


@pytest.fixture
def url(server):
    return f"http://{server.address}"


async def fetch_body(url, method="GET", **options):
    async with ClientSession() as session, session.request(method, url, **options) as response:
        return await response.read()


async def get_error(url, **options):
    try:
        await fetch_body(url, **options)
    except (aiohttp.ClientError, TimeoutError) as error:
        return type(error), str(error)


def make_raw_url(url, response):
    return f"{url}/raw?bytes={quote(json.dumps(response))}"


def test_tls_and_its_failures(harness, server):
    async def scenario():
        return (
            await fetch_body(f"https://{server.tls_address}/forbidden", ssl=server.ssl_context),
            (await get_error(f"https://{server.tls_address}/forbidden"))[0],
            (await get_error(f"https://{server.address}/forbidden"))[0],
        )

    expected = b"keep out", aiohttp.ClientConnectorCertificateError, aiohttp.ClientConnectorSSLError
    assert harness.record_and_replay(scenario) == expected
    assert harness.get_inexact_dimensions() == {}


def test_a_refused_connection_keeps_its_details_among_other_tasks(harness, server, url):
    async def get_connect_error(address):
        with pytest.raises(aiohttp.ClientConnectorError) as raised:
            await fetch_body(f"http://{address}/")
        return f"{raised.value.host}:{raised.value.port}", type(raised.value.os_error), str(raised.value)

    async def scenario(address):
        return await asyncio.gather(
            fetch_body(f"{url}/ticket"), get_connect_error(address), fetch_body(f"{url}/ticket")
        )

    assert harness.record_and_replay(scenario, server.refused_address)[1][:2] == (
        server.refused_address,
        ConnectionRefusedError,
    )
    assert list(harness.get_inexact_dimensions()) == ["order"]
    assert all("by its spawn index" in reason for reason in harness.get_inexact_dimensions()["order"])


def test_a_proxy_password_is_not_recorded_with_a_connect_error(harness, server, url):
    error, _ = harness.record_and_replay(
        lambda: get_error(url, proxy=f"http://ann:{SECRET}@{server.refused_address}")
    )
    assert error is aiohttp.ClientProxyConnectionError
    assert SECRET.encode() not in read_journal_bytes(harness.path)


@pytest.mark.parametrize("route", ["silent", "lines?end=never"])
@pytest.mark.parametrize(("limit", "error"), [("total", TimeoutError), ("sock_read", READ_TIMEOUT)])
def test_a_timeout_before_or_during_the_body_is_replayed(harness, url, route, limit, error):
    async def scenario():
        return await get_error(f"{url}/{route}", timeout=ClientTimeout(**{limit: 0.15}))

    assert harness.record_and_replay(scenario)[0] is error
    assert harness.get_inexact_dimensions() == {}


@pytest.mark.parametrize(("limit", "error"), [("total", TimeoutError), ("connect", CONNECT_TIMEOUT)])
def test_a_connect_timeout_is_replayed(harness, server, limit, error):
    async def scenario():
        return await get_error(
            f"https://{server.unresponsive_address}/", timeout=ClientTimeout(**{limit: 0.1})
        )

    assert harness.record_and_replay(scenario)[0] is error
    assert harness.get_inexact_dimensions() == {}


@pytest.mark.parametrize(
    ("response", "error"),
    [
        ("", aiohttp.ServerDisconnectedError),
        ("nonsense\r\n\r\n", aiohttp.ClientResponseError),
    ],
)
def test_a_missing_or_malformed_head_raises_the_same_error(harness, url, response, error):
    async def scenario():
        return (await get_error(make_raw_url(url, response)))[0]

    assert harness.record_and_replay(scenario) is error


def test_a_partial_head_is_a_disconnection_and_records_no_secret(harness, url):
    async def scenario():
        with pytest.raises(aiohttp.ServerDisconnectedError):
            await fetch_body(f"{url}/half")

    harness.record_and_replay(scenario)
    assert SECRET.encode() not in read_journal_bytes(harness.path)


def test_a_replay_does_not_depend_on_connection_reuse(harness, server):
    async def scenario(open_session, is_warm):
        url = f"https://{server.tls_address}/forbidden"
        async with ClientSession(timeout=ClientTimeout(sock_read=5)) as session:
            if is_warm:
                await (await session.get(url, ssl=server.ssl_context)).read()
            with open_session(harness.path) as harness.session:
                text = await (await session.get(url, ssl=server.ssl_context)).text()
                await session.close()
        return text

    for is_warm in True, False:
        assert asyncio.run(scenario(partial(shadowcap.record, overwrite=True), is_warm)) == "keep out"
        assert asyncio.run(scenario(shadowcap.replay, not is_warm)) == "keep out"
        assert harness.get_inexact_dimensions() == {}


def test_a_body_that_ends_with_its_connection_and_a_head_that_is_not_ascii(harness, url):
    async def scenario():
        async with ClientSession() as session:
            response = await session.get(
                make_raw_url(url, "HTTP/1.0 200 \xc3\xa9\r\nX-A: \xff\r\n\r\nall of it")
            )
            return response.version, response.reason, response.raw_headers, await response.read()

    assert harness.record_and_replay(scenario) == ((1, 0), "é", ((b"X-A", b"\xff"),), b"all of it")


def test_a_truncated_body_returns_its_data_and_then_raises(harness, url):
    async def scenario():
        lines = []
        async with ClientSession() as session, session.get(f"{url}/lines?end=break&pause=0.05") as response:
            with pytest.raises(aiohttp.ClientPayloadError) as raised:
                async for line in response.content:
                    lines.append(line)
        return b"".join(lines), str(raised.value)

    assert harness.record_and_replay(scenario)[0] == b"line 0\n\nline 1\n\nline 2\n\n"


def test_a_body_that_failed_before_the_first_read_only_raises(harness, url):
    async def scenario():
        async with ClientSession() as session, session.get(f"{url}/lines?end=break&pause=0.02") as response:
            await asyncio.sleep(0.3)
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.content.readline()

    harness.record_and_replay(scenario)
    assert harness.get_inexact_dimensions() == {}


def test_bodies_may_be_read_late_in_any_order_or_never(harness, url):
    async def scenario():
        async with ClientSession(connector=TCPConnector(limit=1)) as session:
            first, _, third = [await session.get(f"{url}/ticket") for _ in range(3)]
        return int(await third.read()) - int(await first.read())

    assert harness.record_and_replay(scenario) == 2
    assert harness.get_inexact_dimensions() == {}


async def read_by_chunks(content):
    return [chunk async for chunk, _ in content.iter_chunks() if chunk]


async def read_by_size(content):
    return [chunk async for chunk in content.iter_chunked(5)]


async def read_until_eof(content):
    chunks = []
    while not content.at_eof():
        chunks.append(await content.readany())
    return chunks


async def read_after_eof(content):
    await content.wait_eof()
    return [content.read_nowait()]


async def read_without_waiting(content):
    await asyncio.sleep(0.3)
    return [content.read_nowait()]


@pytest.mark.parametrize(
    "read", [read_by_chunks, read_by_size, read_until_eof, read_after_eof, read_without_waiting]
)
@pytest.mark.parametrize("query", ["pause=0.02", "gzip"])
def test_every_read_method_returns_the_body(harness, url, read, query):
    async def scenario():
        async with ClientSession() as session, session.get(f"{url}/lines?{query}") as response:
            return b"".join(await read(response.content))

    assert harness.record_and_replay(scenario) == b"line 0\n\nline 1\n\nline 2\n\n"
    assert harness.get_inexact_dimensions() == {}


def test_a_compressed_body_larger_than_the_buffer(harness, url):
    async def scenario():
        async with ClientSession() as session, session.get(f"{url}/lines?gzip&repeat=300000") as response:
            return sum([len(chunk) async for chunk in response.content.iter_chunked(65536)])

    assert harness.record_and_replay(scenario) == 3 * 8 * 300000


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_concurrent_requests_and_events_keep_their_responses_and_order(harness, url, run):
    async def scenario():
        received = []

        async def fetch_ticket(index):
            async with session.get(f"{url}/ticket") as response:
                received.append((index, await response.text()))

        async def read_stream(pause):
            async with session.get(f"{url}/lines?type=text/event-stream&count=5&pause={pause}") as response:
                async for line in response.content:
                    received.append((pause, line))

        async with ClientSession(connector=TCPConnector(limit=6)) as session:
            await asyncio.gather(read_stream(0.004), read_stream(0.007), *map(fetch_ticket, range(12)))
        return received

    assert len(harness.record_and_replay(lambda: run(scenario()))) == 32
    assert harness.get_inexact_dimensions() == {}


def test_an_endless_stream_ends_when_its_reader_is_cancelled(harness, url):
    async def scenario():
        lines = []

        async def read_stream():
            async with ClientSession() as session, session.get(f"{url}/lines?end=never") as response:
                async for line in response.content:
                    lines.append(line)

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(read_stream(), 0.3)
        return len(lines)

    assert harness.record_and_replay(scenario) == 6
    assert harness.get_inexact_dimensions() == {}


def test_reading_can_continue_after_a_cancelled_read(harness, url):
    async def scenario():
        async with ClientSession() as session, session.get(f"{url}/lines?count=2&pause=0.3") as response:
            await response.content.readany()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(response.content.readany(), 0.02)
            return await response.content.readany()

    assert harness.record(scenario) == b"line 1\n\n"
    assert harness.replay(scenario) == b"line 1\n\n"
    assert harness.get_inexact_dimensions() == {}


def test_a_body_read_after_its_replay_fails(harness, url):
    with asyncio.Runner() as runner:

        async def start_request():
            async with ClientSession() as session:
                return await session.get(f"{url}/ticket")

        harness.record(lambda: runner.run(start_request()))
        response = harness.replay(lambda: runner.run(start_request()))
        with pytest.raises(LiveCallBlocked, match="after its replay ended"):
            runner.run(response.read())


@pytest.mark.parametrize("options", [{}, {"chunked": True}, {"compress": True}, {"expect100": True}], ids=str)
@pytest.mark.parametrize("kind", [bytes, io.BytesIO])
def test_a_request_body_is_compared_for_every_send_option(harness, url, kind, options):
    async def scenario(body):
        return await fetch_body(f"{url}/echo", "POST", data=kind(body), **options)

    assert harness.record_and_replay(scenario, b"one") == b"one"
    assert harness.get_inexact_dimensions() == {}
    with pytest.raises(MissingCall, match="body +recorded 'one' +now 'two'"):
        harness.replay(scenario, b"two")


def test_a_body_that_the_server_refused_is_not_produced(harness, url):
    async def scenario():
        produced = []

        async def iterate_chunks():
            produced.append(True)
            yield b"large"

        return await fetch_body(f"{url}/echo?refuse", "POST", data=iterate_chunks(), expect100=True), produced

    assert harness.record_and_replay(scenario) == (b"rejected", [])


def test_a_response_stream_can_be_a_request_body(harness, url):
    async def scenario():
        async with ClientSession() as session, session.get(f"{url}/lines?pause=0.01") as source:
            return await fetch_body(f"{url}/echo", "POST", data=source.content)

    assert harness.record_and_replay(scenario) == b"line 0\n\nline 1\n\nline 2\n\n"
    assert harness.get_inexact_dimensions() == {}


@pytest.mark.skipif(not hasattr(aiohttp.Payload, "consumed"), reason="this aiohttp cannot send a file twice")
def test_a_miss_is_sent_live_if_the_profile_allows_it(harness, url):
    async def scenario():
        return await fetch_body(f"{url}/lines?gzip"), await fetch_body(
            f"{url}/echo", "POST", data=io.BytesIO(b"new")
        )

    harness.record(int)
    with shadowcap.replay(harness.path, profile=Profile(on_miss="live", authority="a test")):
        assert asyncio.run(scenario()) == (b"line 0\n\nline 1\n\nline 2\n\n", b"new")


def test_an_aiohttp_server_in_this_process_runs_on_replay(harness):
    served = []

    async def serve_websocket(request):
        peer = web.WebSocketResponse()
        await peer.prepare(request)
        served.append(await peer.receive_str())
        await peer.send_str("welcome")
        await peer.close()
        return peer

    async def scenario():
        runner = web.ServerRunner(web.Server(serve_websocket))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with ClientSession() as session:
            async with session.ws_connect(f"ws://127.0.0.1:{runner.addresses[0][1]}") as peer:
                await peer.send_str("hello")
                reply = await peer.receive_str()
        await runner.cleanup()
        return reply

    assert harness.record_and_replay(scenario) == "welcome"
    assert served == ["hello", "hello"]


def test_websocket_messages_are_replayed_and_compared(harness, server):
    async def scenario(document):
        options = {"ssl": server.ssl_context, "protocols": ["chat"], "compress": 15, "heartbeat": 0.4}
        async with (
            ClientSession() as session,
            session.ws_connect(f"wss://{server.tls_address}/ws", **options) as peer,
        ):
            await peer.send_json(document)
            await peer.send_bytes(b"\xff")
            await peer.ping()
            received = [await peer.receive_json(), await peer.receive_bytes()]
            with pytest.raises(TimeoutError):
                await peer.receive(timeout=0.05)
            await asyncio.sleep(0.5)
        return received, peer.protocol, peer.closed

    assert harness.record_and_replay(scenario, {"a": 1, "b": 2}) == (
        [{"a": 1, "b": 2}, b"\xff"],
        "chat",
        True,
    )
    assert harness.get_inexact_dimensions() == {}
    harness.replay(scenario, {"b": 2, "a": 1})
    with pytest.raises(MissingCall, match="text.b +recorded 2 +now 3"):
        harness.replay(scenario, {"a": 1, "b": 3})


@pytest.mark.parametrize(
    ("command", "kind", "code"), [("fail", WSMsgType.CLOSE, 4001), ("vanish", WSMsgType.CLOSED, 1006)]
)
def test_a_websocket_close_is_replayed(harness, url, command, kind, code):
    async def scenario():
        async with ClientSession() as session, session.ws_connect(f"{url}/ws") as peer:
            await peer.send_str(command)
            message = await peer.receive()
            with pytest.raises(ConnectionResetError):
                await peer.send_str("more")
            return message.type, peer.close_code, peer.closed

    assert harness.record_and_replay(scenario) == (kind, code, True)


def test_a_websockets_secrets_are_redacted_and_still_match(harness, url):
    async def scenario():
        async with ClientSession() as session, session.ws_connect(f"{url}/ws") as peer:
            await peer.send_str("login")
            await peer.send_json({"resume": (await peer.receive_json())["access_token"]})
            return await peer.receive_json()

    assert harness.record(scenario) == {"resume": SECRET}
    assert SECRET.encode() not in read_journal_bytes(harness.path)
    assert harness.replay(scenario) == {"resume": "shadowcap-secret-000000001"}


def test_a_rejected_handshake_is_replayed_and_a_live_one_is_blocked(harness, url):
    async def scenario(route):
        async with ClientSession() as session:
            with pytest.raises(aiohttp.WSServerHandshakeError) as raised:
                await session.ws_connect(f"{url}/{route}")
        return raised.value.status

    assert harness.record_and_replay(scenario, "forbidden") == 403
    harness.record(int)
    with pytest.raises(LiveCallBlocked):
        harness.replay(scenario, "ws", profile=Profile(on_miss="live", authority="a test"))
