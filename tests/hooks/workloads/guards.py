"""Sockets, event loops and processes, used through each function that a guard patches."""

import asyncio
import contextlib
import multiprocessing
import socket
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import anyio
import trustme
import uvloop


async def echo_line(reader, writer):
    writer.write(await reader.readline())
    await writer.drain()
    writer.close()


async def exchange_lines(server_options=None, **client_options):
    async with await asyncio.start_server(echo_line, "127.0.0.1", 0, **server_options or {}) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), **client_options)
        writer.write(b"a")
        writer.writelines([b"b", b"c"])
        writer.transport.write(b"\n")
        line = await reader.readline()
        writer.close()
        return line


async def send_datagram():
    with socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(
            asyncio.DatagramProtocol, None, remote_addr=receiver.getsockname()
        )
        transport.sendto(b"datagram")
        transport.close()
        await asyncio.sleep(0)
        return receiver.recv(100)


async def exercise_asyncio_transports():
    return await exchange_lines(), await send_datagram()


async def exercise_asyncio_tls():
    import ssl

    authority = trustme.CA()
    server_context, client_context = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("shop.test").configure_cert(server_context)
    authority.configure_trust(client_context)
    return await exchange_lines({"ssl": server_context}, ssl=client_context, server_hostname="shop.test")


async def exercise_anyio_stream():
    async with (
        await asyncio.start_server(echo_line, "127.0.0.1", 0) as server,
        await anyio.connect_tcp(*server.sockets[0].getsockname()) as stream,
    ):
        await stream.send(item=b"line\n")
        return await stream.receive()


async def use_uvloop():
    loop = asyncio.get_running_loop()
    results = [await exchange_lines(), await send_datagram()]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        (await loop.create_connection(protocol_factory=asyncio.Protocol, port=port, host=host))[0].close()
        (await loop.create_connection(asyncio.Protocol, sock=socket.create_connection((host, port))))[
            0
        ].close()
    results.append(await loop.getaddrinfo(port=80, host="127.0.0.1", type=socket.SOCK_STREAM))
    results.append(await loop.getnameinfo(("127.0.0.1", 80), flags=socket.NI_NUMERICHOST))
    with tempfile.TemporaryDirectory() as directory:
        with socket.create_server(f"{directory}/socket", family=socket.AF_UNIX):
            (await loop.create_unix_connection(asyncio.Protocol, path=f"{directory}/socket"))[0].close()
    results.append(await (await asyncio.create_subprocess_exec("true")).wait())
    results.append(await (await asyncio.create_subprocess_shell("exit 3")).wait())
    return results


def exercise_uvloop():
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(use_uvloop())


def exercise_sendfile():
    sender, receiver = socket.socketpair()
    with sender, receiver, open(__file__, "rb") as file:
        return sender.sendfile(file, count=10), receiver.recv(10)


def exercise_gevent_resolver():
    from gevent.resolver.thread import Resolver

    resolver = Resolver()
    with contextlib.closing(resolver):
        return (
            resolver.getaddrinfo("127.0.0.1", 80),
            resolver.gethostbyname("localhost"),
            resolver.gethostbyname_ex("localhost"),
            resolver.gethostbyaddr("127.0.0.1"),
            resolver.getnameinfo(("127.0.0.1", 80), socket.NI_NUMERICHOST),
        )


def exercise_process_pools():
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(1, context) as executor, context.Pool(1) as pool:
        return executor.submit(int, "11", base=2).result(), pool.map(abs, [-1])
