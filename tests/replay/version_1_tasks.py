"""Tasks whose coroutines are shadowcap's own wrappers. Release 0.1.0 recorded version-1-tasks.scap."""

import asyncio
import itertools

import shadowcap


class Cursor:
    def __init__(self, counter):
        self._counter = counter

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pass

    async def fetch(self, key):
        return key, next(self._counter)


class Client:
    def __init__(self):
        self._counter = itertools.count()

    async def get(self, key):
        return key, next(self._counter)

    def get_deferred(self, key):
        return self.get(key)

    def open_cursor(self):
        return Cursor(self._counter)


@shadowcap.port(resource="decorated")
class DecoratedClient:
    async def get(self, key):
        return key


async def run_tasks():
    client, decorated = shadowcap.wrap(Client(), resource="client"), DecoratedClient()

    @shadowcap.entry("job")
    async def run_job(key):
        return await client.get(key)

    @shadowcap.scope("pricing")
    async def get_in_scope(key):
        return await client.get(key)

    async with client.open_cursor() as cursor:
        functions = client.get, client.get_deferred, decorated.get, cursor.fetch, run_job, get_in_scope
        return [
            await asyncio.gather(function(1), function(2), function(key="three")) for function in functions
        ]
