"""The websockets library. Most tests are written once, and drive both its clients."""

import asyncio
import inspect
import json
from contextlib import asynccontextmanager

import pytest
import websockets.asyncio.client
import websockets.sync.client
from websockets import ConnectionClosed, ConnectionClosedError, ConnectionClosedOK, InvalidStatus, State

import shadowcap
from shadowcap import MissingCall, Profile, UnusedCalls
from tests.adapters.http.async_server import SECRET, AsyncServer, ReplayHarness
from tests.support.fakes import read_journal_bytes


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
    return f"ws://{server.address}/ws"


def connect_async(url, **options):
    return websockets.asyncio.client.connect(url, proxy=None, **options)


@asynccontextmanager
async def connect_sync(url, **options):
    with websockets.sync.client.connect(url, proxy=None, **options) as peer:
        yield peer


@pytest.fixture(params=[connect_async, connect_sync], ids=["asyncio", "sync"])
def connect(request):
    return request.param


async def await_if_needed(result):
    return await result if inspect.isawaitable(result) else result


async def collect_items(items):
    return [item async for item in items] if hasattr(items, "__aiter__") else list(items)


async def send_and_receive(peer, message, **options):
    await await_if_needed(peer.send(message, **options))
    return await await_if_needed(peer.recv())


def test_messages_over_tls_are_replayed(harness, server, connect):
    async def scenario():
        async with connect(
            f"wss://{server.tls_address}/ws", ssl=server.ssl_context, subprotocols=["chat"]
        ) as peer:
            replies = [
                await send_and_receive(peer, "é"),
                await send_and_receive(peer, b"\xff"),
                await send_and_receive(peer, b"a", text=True),
            ]
            properties = peer.subprotocol, peer.state, peer.response.status_code, peer.remote_address[0]
        return replies, properties, (peer.state, peer.close_code)

    expected = ["é", b"\xff", "a"], ("chat", State.OPEN, 101, "127.0.0.1"), (State.CLOSED, 1000)
    assert harness.record_and_replay(scenario) == expected
    assert harness.get_inexact_dimensions() == {}
    operations = [call.operation for call in shadowcap.open_journal(harness.path).calls()]
    assert operations == ["GET", *["send", "recv"] * 3, "close"]


def test_sent_messages_are_matched_and_json_by_its_structure(harness, url, connect):
    async def scenario(message):
        async with connect(url) as peer:
            return await send_and_receive(peer, message)

    assert harness.record(scenario, '{"id": 1, "n": [2]}') == '{"id": 1, "n": [2]}'
    assert harness.replay(scenario, '{"n":[2],"id":1}') == '{"id": 1, "n": [2]}'
    with pytest.raises(MissingCall, match="text.id +recorded 1 +now 7"):
        harness.replay(scenario, '{"id": 7, "n": [2]}')
    with pytest.raises(MissingCall):
        harness.replay(scenario, b'{"id": 1, "n": [2]}')
    harness.replay(scenario, '{"id": 7, "n": [2]}', profile=Profile(ignore=["text.id"]))


def test_receiving_more_or_less_than_was_recorded_fails(harness, url, connect):
    async def scenario(count):
        async with connect(url) as peer:
            for _ in range(3):
                await await_if_needed(peer.send("ticket"))
            return [await await_if_needed(peer.recv()) for _ in range(count)]

    assert len(set(harness.record_and_replay(scenario, 2))) == 2
    with pytest.raises(MissingCall):
        harness.replay(scenario, 3)
    with pytest.raises((UnusedCalls, shadowcap.OutOfOrder)):
        harness.replay(scenario, 1)


def test_each_connection_has_its_own_messages(harness, url, connect):
    async def scenario(connection_index):
        async with connect(url) as first, connect(url) as second:
            return await send_and_receive((first, second)[connection_index], "ticket")

    harness.record_and_replay(scenario, 0)
    with pytest.raises(MissingCall):
        harness.replay(scenario, 1)


@pytest.mark.parametrize(
    ("command", "error", "code", "reason"),
    [
        ("goodbye", ConnectionClosedOK, 1000, "done"),
        ("fail", ConnectionClosedError, 4001, "no good"),
        ("vanish", ConnectionClosedError, 1006, ""),
    ],
)
def test_a_close_is_replayed_with_its_code_and_reason(harness, url, connect, command, error, code, reason):
    async def scenario():
        async with connect(url) as peer:
            with pytest.raises(ConnectionClosed) as raised:
                await send_and_receive(peer, command)
            ending = type(raised.value), peer.close_code, peer.close_reason
            with pytest.raises(error):
                await await_if_needed(peer.send("more"))
        return ending, str(raised.value), raised.value.rcvd

    assert harness.record_and_replay(scenario)[0] == (error, code, reason)
    assert harness.get_inexact_dimensions() == {}


def test_iteration_stops_at_a_clean_close(harness, url, connect):
    async def scenario():
        async with connect(url) as peer:
            for message in "a", "b", "goodbye":
                await await_if_needed(peer.send(message))
            received = await collect_items(peer)
            await await_if_needed(peer.wait_closed())
        return received

    assert harness.record_and_replay(scenario) == ["a", "b"]


def test_refusals_redirects_and_failures_to_connect(harness, server, connect):
    async def get_error(url):
        with pytest.raises((OSError, InvalidStatus)) as raised:
            async with connect(url):
                pass
        return raised.value

    async def scenario():
        refusal = (await get_error(f"ws://{server.address}/forbidden")).response
        errors = [
            await get_error(url)
            for url in (f"ws://{server.refused_address}/", f"wss://{server.tls_address}/ws")
        ]
        async with connect(f"ws://{server.address}/moved") as peer:
            path = peer.request.path
        return refusal.status_code, bytes(refusal.body), [type(error).__name__ for error in errors], path

    outcome = harness.record_and_replay(scenario)
    assert outcome == (403, b"keep out", ["ConnectionRefusedError", "SSLCertVerificationError"], "/ws")


def test_a_handshake_can_time_out(harness, server, connect):
    async def scenario():
        with pytest.raises(TimeoutError) as raised:
            async with connect(f"ws://{server.address}/silent", open_timeout=0.1):
                pass
        return str(raised.value)

    assert "handshake" in harness.record_and_replay(scenario)


def test_a_receive_that_timed_out_does_so_again(harness, url, connect):
    async def scenario():
        async with connect(url) as peer:
            with pytest.raises(TimeoutError):
                peer.recv(0.05) if connect is connect_sync else await asyncio.wait_for(peer.recv(), 0.05)
            return await send_and_receive(peer, "still here")

    assert harness.record_and_replay(scenario) == "still here"
    assert harness.get_inexact_dimensions() == {}


def test_keepalive_pings_are_not_recorded(harness, url, connect):
    async def scenario(interval):
        async with connect(url, ping_interval=interval) as peer:
            await await_if_needed(peer.send("ping me"))
            await asyncio.sleep(0.2)
            return await send_and_receive(peer, "awake"), peer.latency > 0

    assert harness.record(scenario, 0.02) == ("awake", True)
    assert harness.replay(scenario, 0.05)[0] == "awake"
    assert harness.get_inexact_dimensions() == {}


@pytest.mark.parametrize(("query", "has_pong"), [("", True), ("?deaf", False)])
def test_an_application_ping_gets_a_pong_only_if_one_was_recorded(harness, url, connect, query, has_pong):
    async def scenario():
        async with connect(url + query) as peer:
            pong = await await_if_needed(peer.ping("are you there"))
            if connect is connect_sync:
                return pong.wait(0.3)
            return bool((await asyncio.wait([pong], timeout=0.3))[0])

    assert harness.record_and_replay(scenario) is has_pong


def test_secrets_are_redacted_and_still_match(harness, url, connect):
    async def scenario(key, password):
        headers = {"Authorization": f"Bearer {key}-1"}
        async with connect(f"{url}?api_key={key}-2", additional_headers=headers) as peer:
            await send_and_receive(peer, json.dumps({"password": password}))
            token = json.loads(await send_and_receive(peer, "login"))["access_token"]
            return await send_and_receive(peer, f"resume {token}")

    assert harness.record(scenario, "tulip-key-0123456789", "tulip") == f"resume {SECRET}"
    assert b"tulip" not in read_journal_bytes(harness.path)
    assert harness.replay(scenario, "a-dummy-key-0123456789", "dummy").startswith("resume shadowcap-secret-")


def test_a_fragmented_message_is_compared_as_one(harness, url, connect):
    async def scenario(*fragments):
        async with connect(url) as peer:
            await await_if_needed(peer.send(iter(fragments)))
            return await collect_items(peer.recv_streaming())

    assert harness.record(scenario, "a", "bc") == ["abc"]
    assert harness.replay(scenario, "ab", "c") == ["abc"]
    with pytest.raises(MissingCall):
        harness.replay(scenario, "a", "b")


def test_a_secret_split_between_fragments_is_redacted(harness, url, connect):
    async def scenario():
        async with connect(url, compression=None) as peer:
            await await_if_needed(peer.send("split"))
            fragments = await collect_items(peer.recv_streaming())
            await send_and_receive(peer, fragments)
            return json.loads("".join(fragments))

    assert harness.record(scenario) == {"access_token": SECRET}
    assert SECRET[:9].encode() not in read_journal_bytes(harness.path)
    assert SECRET[9:].encode() not in read_journal_bytes(harness.path)
    assert harness.replay(scenario) == {"access_token": "shadowcap-secret-000000001"}


def test_a_broadcast_is_not_recorded_and_is_blocked_on_replay(harness, url, connect):
    async def scenario(message):
        async with connect(url) as peer:
            if message:
                inspect.getmodule(type(peer).__base__).broadcast([peer], message)

    harness.record(scenario, None)
    with pytest.raises(shadowcap.LiveCallBlocked):
        harness.replay(scenario, "new")


def test_concurrent_senders_and_receivers_keep_their_order(harness, url):
    async def scenario():
        received = []

        async def receive_messages(number, peer):
            async for message in peer:
                received.append((number, message))

        async def run_client(number):
            async with connect_async(url) as peer:
                listener = asyncio.create_task(receive_messages(number, peer))
                for message in "ticket", "ticket", "ticket", "goodbye":
                    await peer.send(message)
                await listener

        await asyncio.gather(*map(run_client, range(4)))
        return received

    assert len(harness.record_and_replay(scenario)) == 12
    assert harness.get_inexact_dimensions() == {}


def test_a_connection_from_before_the_session_is_covered_and_works_afterwards(harness, url, connect):
    async def scenario():
        async with connect(url, ping_interval=0.02) as peer:
            with shadowcap.record(harness.path):
                live = await send_and_receive(peer, "ticket")
                await asyncio.sleep(0.1)
            with shadowcap.replay(harness.path):
                assert await send_and_receive(peer, "ticket") == live
                await asyncio.sleep(0.1)
            assert int(await send_and_receive(peer, "ticket")) == int(live) + 1

    asyncio.run(scenario())


def test_a_replayed_connection_closes_when_its_replay_ends(harness, url, connect):
    async def scenario():
        for session in shadowcap.record, shadowcap.replay:
            with session(harness.path):
                opening = connect(url)
                peer = await opening.__aenter__()
            if session is shadowcap.replay:
                with pytest.raises(ConnectionClosedError):
                    await await_if_needed(peer.recv())
            await opening.__aexit__(None, None, None)

    asyncio.run(scenario())


def test_a_new_process_replays_with_the_server_stopped(tmp_path, run_python):
    source = """
        import asyncio, sys, shadowcap
        mode, url = sys.argv[1:]
        with getattr(shadowcap, mode)("run.scap"):
            import aiohttp, websockets, websockets.sync.client

            async def main():
                async with websockets.connect(url, proxy=None) as peer:
                    await peer.send("ticket")
                    print(await peer.recv())
                async with aiohttp.ClientSession() as session, session.ws_connect(url) as peer:
                    await peer.send_str("ticket")
                    print(await peer.receive_str())

            asyncio.run(main())
            with websockets.sync.client.connect(url, proxy=None) as peer:
                peer.send("ticket")
                print(peer.recv())
    """
    server = AsyncServer(tmp_path)
    try:
        assert run_python(source, "record", f"ws://{server.address}/ws").stdout == "0\n1\n2\n"
    finally:
        server.stop()
    assert run_python(source, "replay", f"ws://{server.address}/ws").stdout == "0\n1\n2\n"


def test_a_closure_that_the_application_only_polls_for_happens_again(harness, url, connect):
    async def scenario():
        async with connect(url) as peer:
            await await_if_needed(peer.send("fail"))
            for _ in range(3000):
                if peer.state is State.CLOSED:
                    break
                await asyncio.sleep(0.01)
            return peer.state, peer.close_code, peer.close_reason

    assert harness.record_and_replay(scenario) == (State.CLOSED, 4001, "no good")
    assert harness.get_inexact_dimensions() == {}
