"""The HTTP and WebSocket clients, with positional and keyword arguments."""

import http.client
import io
import pathlib
import tempfile
from contextlib import closing, contextmanager
from importlib import import_module
from types import SimpleNamespace

import aiohttp
import botocore.awsrequest
import pytest
import urllib3
import websockets.asyncio.client
import websockets.sync.client

from tests.adapters.http.async_server import AsyncServer

_HTTP2 = "it needs an HTTP/2 server, and shares its hook with HTTP11Connection"
EXCEPTIONS = {
    "httpcore*HTTP2Connection.*": ("unreached", _HTTP2),
    "httpcore*Socks5Connection.*": ("unreached", "it shares its hook with TunnelHTTPConnection"),
    "http.client.HTTPConnection.__init_subclass__": ("unreached", "the harness cannot wrap that of `object`"),
}


@contextmanager
def start_services():
    with tempfile.TemporaryDirectory() as directory:
        server = AsyncServer(pathlib.Path(directory))
        try:
            yield SimpleNamespace(
                server=server, url=f"http://{server.address}", secure_url=f"https://{server.tls_address}"
            )
        finally:
            server.stop()


def exercise_http_client(services):
    bodies = []
    plain = http.client.HTTPConnection(services.server.address)
    secure = http.client.HTTPSConnection(services.server.tls_address, context=services.server.ssl_context)
    for connection in plain, secure:
        with closing(connection):
            connection.putrequest(method="POST", url="/echo", skip_accept_encoding=True)
            connection.putheader("Content-Length", "10")
            connection.endheaders(message_body=b"a,")
            connection.send(io.BytesIO(b"bc,"))
            connection.send(data=iter([b"d", b"e,", b"fg"]))
            bodies.append(connection.getresponse().read())
    return bodies


def exercise_urllib3(services):
    with urllib3.PoolManager(ssl_context=services.server.ssl_context) as manager:
        urls = services.url, services.url, services.secure_url, services.secure_url
        return [manager.request("POST", f"{url}/echo", body=b"text").data for url in urls]


def exercise_botocore(services):
    host, port = services.server.address.split(":")
    with botocore.awsrequest.AWSHTTPConnectionPool(host, int(port)) as pool:
        return pool.urlopen("POST", "/echo", io.BytesIO(b"text"), {"Expect": b"100-continue"}).data


def exercise_httpx(services):
    bodies = []
    for httpx in map(import_module, ("httpx", "httpx2")):
        with httpx.Client(verify=services.server.ssl_context, trust_env=False) as client:
            bodies.append(client.post(f"{services.url}/echo", content=iter([b"a", b"b"])).text)
            bodies.append(client.get(f"{services.secure_url}/lines").text)
        with (
            httpx.Client(proxy=f"http://{services.server.refused_address}") as client,
            pytest.raises(httpx.ConnectError),
        ):
            client.get(services.secure_url)
    return bodies


async def exercise_async_httpx(services):
    bodies = []
    for httpx in map(import_module, ("httpx", "httpx2")):
        async with httpx.AsyncClient(verify=services.server.ssl_context, trust_env=False) as client:
            bodies.append((await client.post(f"{services.url}/echo", content=b"text")).text)
        async with httpx.AsyncClient(proxy=f"http://{services.server.refused_address}") as client:
            with pytest.raises(httpx.ConnectError):
                await client.get(services.secure_url)
    return bodies


async def exercise_aiohttp(services):
    async def produce_body():
        yield b"a"
        yield b"b" * 100_000

    async with aiohttp.ClientSession() as session:
        async with session.post(f"{services.url}/echo", data=produce_body()) as response:
            results = [len(await response.read())]
        async with session.get(f"{services.url}/lines?gzip&pause=0.02") as response:
            await response.content.wait_eof()
            results.append(response.content.read_nowait(n=-1))
        async with session.get(f"{services.url}/lines?pause=0.02") as response:
            results.append(b"".join([chunk async for chunk, _ in response.content.iter_chunks()]))
        async with session.ws_connect(f"{services.url}/ws", heartbeat=60) as websocket:
            await websocket.send_str(data="text")
            await websocket.send_bytes(b"bytes", compress=None)
            await websocket.send_frame(b"frame", opcode=aiohttp.WSMsgType.TEXT)
            await websocket.ping()
            await websocket.pong(message=b"")
            results += [(await websocket.receive(timeout=30)).data for _ in range(3)]
    return results


async def exercise_async_websockets(services):
    async with websockets.asyncio.client.connect(
        f"ws://{services.server.address}/ws", proxy=None
    ) as websocket:
        await websocket.send(message="text")
        await websocket.send(["a", "b"])
        results = [
            await websocket.recv(decode=False),
            "".join([part async for part in websocket.recv_streaming()]),
        ]
        await (await websocket.ping())
        await websocket.pong(data=b"")
        await websocket.close(code=1000)
        await websocket.wait_closed()
    return results


def exercise_sync_websockets(services):
    url, trust = f"wss://{services.server.tls_address}/ws", services.server.ssl_context
    with websockets.sync.client.connect(url, ssl=trust, proxy=None) as websocket:
        websocket.send("text")
        websocket.send(["a", "b"], text=True)
        results = [websocket.recv(timeout=30), "".join(websocket.recv_streaming())]
        results.append(websocket.ping().wait(30))
        websocket.pong()
        websocket.close(reason="done")
        results.append(websocket.wait_closed())
    return results
