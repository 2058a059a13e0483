"""An aiohttp server for WebSockets and faulty responses, and a harness that records against it."""

import asyncio
import json
import signal
import socket
import ssl
import subprocess
import sys
from itertools import count
from pathlib import Path

import trustme
from aiohttp import WSMsgType, web

import shadowcap
from tests.support.scenarios import call_scenario

ROOT = Path(__file__).parents[3]
SECRET = "tulip-marker-8f3a91c2"
routes = web.RouteTableDef()
ticket_numbers = count()


@routes.get("/ws")
async def serve_websocket(request):
    """Run the commands below, and echo any other message."""
    peer = web.WebSocketResponse(protocols=["chat"], autoping="deaf" not in request.query)
    await peer.prepare(request)
    async for message in peer:
        match message.data:
            case "ticket":
                await asyncio.sleep((ticket := next(ticket_numbers)) * 7 % 5 / 500)
                await peer.send_str(str(ticket))
            case "login":
                await peer.send_json({"access_token": SECRET})
            case "goodbye":
                await peer.close(code=1000, message=b"done")
            case "fail":
                await peer.close(code=4001, message=b"no good")
            case "vanish":
                request.transport.abort()
            case "ping me":
                await peer.ping()
            case "split":
                chunks = b'{"access_token": "' + SECRET[:9].encode(), SECRET[9:].encode() + b'"}', b""
                for first_byte, chunk in zip((0x01, 0x00, 0x80), chunks, strict=True):
                    request.transport.write(bytes([first_byte, len(chunk)]) + chunk)
            case data if message.type is WSMsgType.TEXT:
                await peer.send_str(data)
            case data if message.type is WSMsgType.BINARY:
                await peer.send_bytes(data)
    return peer


@routes.get("/forbidden")
async def serve_forbidden(request):
    return web.Response(status=403, text="keep out")


@routes.get("/moved")
async def serve_redirect(request):
    raise web.HTTPFound("/ws")


@routes.get("/ticket")
async def serve_ticket(request):
    await asyncio.sleep((number := next(ticket_numbers)) * 7 % 5 / 500)
    return web.Response(text=str(number))


@routes.get("/lines")
async def serve_lines(request):
    """Send `count` lines, and then end as the query parameter `end` specifies."""
    response = web.StreamResponse(headers={"Content-Type": request.query.get("type", "text/plain")})
    if "gzip" in request.query:
        response.enable_compression(web.ContentCoding.gzip)
    await response.prepare(request)
    for number in range(int(request.query.get("count", 3))):
        await response.write(b"line %d\n\n" % number * int(request.query.get("repeat", 1)))
        await asyncio.sleep(float(request.query.get("pause", 0)))
    if request.query.get("end") == "break":
        request.transport.close()
    elif request.query.get("end") == "never":
        await asyncio.sleep(60)
    return response


@routes.route("*", "/raw")
async def serve_raw_bytes(request):
    request.transport.write(json.loads(request.query["bytes"]).encode("latin-1"))
    request.transport.close()
    return web.Response()


@routes.get("/half")
async def serve_partial_head(request):
    request.transport.write(f"HTTP/1.1 200 OK\r\nSet-Cookie: id={SECRET}\r\nX-Half: a".encode())
    request.transport.close()
    return web.Response()


@routes.get("/silent")
async def serve_nothing(request):
    await asyncio.sleep(60)


async def handle_expect(request):
    if "refuse" in request.query:
        return web.Response(status=403, text="rejected")
    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")


@routes.post("/echo", expect_handler=handle_expect)
async def serve_echo(request):
    return web.Response(body=await request.read())


async def run_servers(chain_path):
    application = web.Application()
    application.add_routes(routes)
    runner = web.AppRunner(application)
    await runner.setup()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(chain_path)
    for tls in None, context:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    refused_socket = socket.socket()
    refused_socket.bind(("127.0.0.1", 0))
    unresponsive_socket = socket.create_server(("127.0.0.1", 0))
    print(
        *(
            port
            for _, port in [
                *runner.addresses,
                refused_socket.getsockname(),
                unresponsive_socket.getsockname(),
            ]
        ),
        flush=True,
    )
    await asyncio.to_thread(sys.stdin.read)  # returns when the parent process exits


class AsyncServer:
    def __init__(self, directory):
        certificate_authority, chain_path = trustme.CA(), directory / "chain.pem"
        certificate_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(chain_path)
        self.ssl_context = ssl.create_default_context(cadata=certificate_authority.cert_pem.bytes().decode())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, chain_path], cwd=ROOT, text=True, **pipes
        )
        ports = self.process.stdout.readline().split()
        self.address, self.tls_address, self.refused_address, self.unresponsive_address = (
            f"127.0.0.1:{port}" for port in ports
        )

    def stop(self):
        if self.process.returncode is None:
            self.process.kill()
            self.process.communicate()


class ReplayHarness:
    """Replays with the server paused, because starting one per test is too slow."""

    def __init__(self, server, path):
        self.server, self.path = server, path

    def record(self, scenario, *args):
        with shadowcap.record(self.path, overwrite=True):
            return call_scenario(scenario, *args)

    def replay(self, scenario, *args, **settings):
        self.server.process.send_signal(signal.SIGSTOP)
        try:
            with shadowcap.replay(self.path, **settings) as self.session:
                return call_scenario(scenario, *args)
        finally:
            self.server.process.send_signal(signal.SIGCONT)

    def record_and_replay(self, scenario, *args):
        live = self.record(scenario, *args)
        assert self.replay(scenario, *args) == live
        return live

    def get_inexact_dimensions(self):
        dimensions = "coverage", "matching", "order", "streams", "entropy", "isolation"
        dimensions_by_name = {name: getattr(self.session.fidelity, name) for name in dimensions}
        return {
            name: dimension.reasons
            for name, dimension in dimensions_by_name.items()
            if dimension.status != "exact"
        }


if __name__ == "__main__":
    asyncio.run(run_servers(sys.argv[1]))
