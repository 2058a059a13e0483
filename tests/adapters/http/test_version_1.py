"""HTTP exchanges in format 1 stay readable and replayable. The journal must never be recorded again."""

import asyncio
import gzip
import json
from pathlib import Path

import aiohttp
import httpx
import pytest
import requests

import shadowcap

JOURNAL = Path(__file__).with_name("version-1.scap")


def scenario(origin):
    with httpx.Client(base_url=origin, trust_env=False) as client:
        assert client.get("/odd").content == bytes(range(256))
        assert client.get("/coded?coding=br").json()["note"] == "plain"
        assert len(client.get("/large?megabytes=3").content) == 3 << 20
        token = client.get("/coded?coding=gzip&secret=1").json()["access_token"]
        assert client.get("/whoami", headers={"Authorization": f"Bearer {token}"}).status_code == 200
        with client.stream("POST", "/completions", json={"model": "m", "stream": True}) as response:
            assert list(response.iter_lines())[-2] == "data: [DONE]"
        with pytest.raises(httpx.RemoteProtocolError):
            client.get("/broken")
    with requests.Session() as session:
        session.trust_env = False
        echo = session.post(f"{origin}/echo?coding=gzip", json={"a": [1.5]}, auth=("ann", "pw"), stream=True)
        assert json.loads(gzip.decompress(echo.raw.read())) == {"a": [1.5]}
        assert session.post(f"{origin}/login?user=ann", files={"file": ("a.txt", b"text")}).cookies
    asyncio.run(cancelled_read(origin))


async def cancelled_read(origin):
    async with aiohttp.ClientSession() as session, session.get(f"{origin}/events?gate=old") as response:
        assert await response.content.readany() == b"data: 0\n\n"
        reading = asyncio.create_task(response.content.readany())
        await asyncio.sleep(0)
        reading.cancel()
        await asyncio.wait([reading])


def test_the_journal_is_complete():
    journal = shadowcap.open_journal(JOURNAL)
    assert journal.complete
    assert [call.result["status"] for call in journal.calls()] == [299] + [200] * 9


def test_the_journal_replays():
    with shadowcap.replay(JOURNAL) as replay:
        scenario("http://127.0.0.1:9")
    assert replay.fidelity.streams.counts == {"exhausted": 8, "failed": 1, "cancelled": 1}
