"""Ordinary clients of the test service, which know nothing of shadowcap."""

import asyncio
import json
import socket


class ServiceError(Exception):
    def __init__(self, *, reason):
        super().__init__(f"the service said {reason}")
        self.reason = reason


def encode_request(operation, value):
    return json.dumps([operation, value]).encode() + b"\n"


def parse_reply(line):
    if not line:
        raise ConnectionResetError("the service hung up")
    reply = json.loads(line)
    if isinstance(reply, dict) and "error" in reply:
        raise ServiceError(reason=reply["error"])
    return reply


class Connection:
    def __init__(self, port):
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._lines = self._socket.makefile("rb")

    def send_request(self, operation, value=0):
        self._socket.sendall(encode_request(operation, value))
        return self.read_reply()

    def read_reply(self):
        return parse_reply(self._lines.readline())

    def close(self):
        self._lines.close()
        self._socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


class Client:
    def __init__(self, port):
        self._port = port

    def connect(self):
        return Connection(self._port)

    def send_request(self, operation, value=0):
        with self.connect() as connection:
            return connection.send_request(operation, value)

    def count(self, total):
        with self.connect() as connection:
            yield connection.send_request("count", total)
            for _ in range(total - 1):
                yield connection.read_reply()

    def upload(self, chunks):
        return self.send_request("echo", "".join(chunks))


class AsyncConnection:
    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer

    async def send_request(self, operation, value=0):
        self._writer.write(encode_request(operation, value))
        return await self.read_reply()

    async def read_reply(self):
        return parse_reply(await self._reader.readline())

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        self._writer.close()


class AsyncClient:
    def __init__(self, port):
        self._port = port

    async def connect(self):
        return AsyncConnection(*await asyncio.open_connection("127.0.0.1", self._port))

    async def send_request(self, operation, value=0):
        async with await self.connect() as connection:
            return await connection.send_request(operation, value)

    async def count(self, total):
        async with await self.connect() as connection:
            yield await connection.send_request("count", total)
            for _ in range(total - 1):
                yield await connection.read_reply()

    async def upload(self, chunks):
        return await self.send_request("echo", "".join([chunk async for chunk in chunks]))
