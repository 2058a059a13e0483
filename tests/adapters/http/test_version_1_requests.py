"""Format 1 holds mocks' responses, fewer headers, and connects without a request. It still replays.

version-1-requests.scap is a recording of `run_scenario` by shadowcap 0.1.0, and is never written again.
"""

import asyncio
from pathlib import Path

import aiohttp
import httpx
import pytest
import requests
import respx

import shadowcap

JOURNAL = Path(__file__).with_name("version-1-requests.scap")
HEADERS = {
    "Priority": "urgent",
    "Referer": "http://shop.test/",
    "Baggage": "tenant=a",
    "X-Correlation-Id": "1",
    "X-Stripe-Client-User-Agent": "{}",
    "Idempotency-Key": "order-1",
    "Content-Type": "multipart/mixed; boundary=edge",
}
PARTS = b"--edge\r\nDate: 1 May\r\n\r\ncontent\r\n--edge--"


def run_scenario(origin, refusing_origin):
    with respx.mock(assert_all_called=False) as router, httpx.Client(trust_env=False) as client:
        router.post("http://mock.test/prices").respond(text="mocked")
        assert client.post("http://mock.test/prices", content=iter([b"a", b"b"])).text == "mocked"
        asyncio.run(post_to_mock())
    with httpx.Client(trust_env=False) as client, pytest.raises(httpx.ConnectError):
        client.get(refusing_origin)
    with requests.Session() as session:
        session.trust_env = False
        assert session.post(f"{origin}/echo", PARTS, headers=HEADERS).content == PARTS
        with pytest.raises(requests.ConnectionError):
            session.post(refusing_origin, "text")
    asyncio.run(fail_to_connect(refusing_origin))


async def post_to_mock():
    async with httpx.AsyncClient(trust_env=False) as client:
        assert (await client.post("http://mock.test/prices", json=[1])).text == "mocked"


async def fail_to_connect(url):
    async with aiohttp.ClientSession() as session:
        with pytest.raises(aiohttp.ClientConnectorError):
            await session.get(url)


def test_the_journal_replays():
    assert shadowcap.open_journal(JOURNAL).version == 1
    with shadowcap.replay(JOURNAL) as replay:
        run_scenario("http://127.0.0.1:9", "http://localhost:9")
    assert replay.fidelity.matching.counts == {"exact": 6}
