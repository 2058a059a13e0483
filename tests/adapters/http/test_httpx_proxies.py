"""httpx through a proxy's tunnel, with and without a wrapper on httpcore's pool."""

import asyncio
import ssl

import httpcore
import httpx
import pytest

import shadowcap
from tests.adapters.http.test_http_client import SECRET, server  # noqa: F401
from tests.support.fakes import read_journal_bytes


def get_twice(url, **options):
    with httpx.Client(**options) as client:
        return [client.get(url).status_code for _ in range(2)]


def get_concurrently(url, **options):
    async def get_all():
        async with httpx.AsyncClient(**options) as client:
            requests = [client.get(url, headers={"Index": index}) for index in "01"]
            responses = await asyncio.gather(*requests, return_exceptions=True)
        if isinstance(responses[-1], Exception):
            raise responses[-1]
        return [response.status_code for response in responses]

    return asyncio.run(get_all())


@pytest.fixture(params=["unpatched", "wrapped"])
def pool_wrapper(request, monkeypatch):
    handle_request = httpcore.ConnectionPool.handle_request
    handle_async_request = httpcore.AsyncConnectionPool.handle_async_request

    async def forward_async(*arguments):
        return await handle_async_request(*arguments)

    if request.param == "wrapped":
        monkeypatch.setattr(httpcore.ConnectionPool, "handle_request", lambda *args: handle_request(*args))
        monkeypatch.setattr(httpcore.AsyncConnectionPool, "handle_async_request", forward_async)


@pytest.mark.usefixtures("pool_wrapper")
@pytest.mark.parametrize("get", [get_twice, get_concurrently])
def test_requests_and_failures_through_a_tunnel_replay(server, servers, get):  # noqa: F811
    trusting_context = ssl.create_default_context(cafile=servers.ca_path)
    distrusting_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    proxy = f"http://ann:{SECRET}@127.0.0.1:{server.port}"

    def get_outcome(proxy, context):
        try:
            return get(f"{servers.tls}/odd", proxy=proxy, verify=context, trust_env=False)
        except httpx.TransportError as error:
            return type(error)

    def scenario():
        return [
            get_outcome(proxy, trusting_context),
            get_outcome(proxy, distrusting_context),
            get_outcome(httpx.Proxy(proxy, headers={"Action": "refuse"}), trusting_context),
            get_outcome(f"http://127.0.0.1:{server.refusing_port}", trusting_context),
        ]

    assert server.record_and_replay(scenario) == [
        [299, 299],
        httpx.ConnectError,
        httpx.ProxyError,
        httpx.ConnectError,
    ]
    assert {call.operation for call in shadowcap.open_journal(server.path).calls()} == {"GET"}
    assert SECRET.encode() not in read_journal_bytes(server.path)
