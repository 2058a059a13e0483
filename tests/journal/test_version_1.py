"""A journal in format 1 stays readable, and replayable, for good."""

import asyncio
import datetime
import decimal
import io
import random
import time
from pathlib import Path

import pytest

import shadowcap

JOURNAL = Path(__file__).with_name("version-1.scap")
WHEN = datetime.datetime(2027, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)


class Service:
    def get(self, key, fresh=False):
        return {"key": key, "price": decimal.Decimal("1.10"), "at": WHEN, "tags": {"a"}, "raw": (b"\xff",)}

    def login(self, password):
        return {"access_token": "issued-by-the-service"}

    def rows(self):
        yield from ["x" * 100_000, "y"]

    def upload(self, body):
        return len(body.read())

    async def ticket(self, delay):
        await asyncio.sleep(delay)
        return delay

    def fail(self):
        raise FileNotFoundError(2, "gone", "a.txt")


def scenario(service):
    async def worker(delay):
        await asyncio.sleep(0.001)
        return await service.ticket(delay)

    async def race():
        return [await done for done in asyncio.as_completed([worker(0.05), worker(0.01)])]

    @shadowcap.entry("job")
    def job(key):
        with shadowcap.scope("reading"), pytest.raises(FileNotFoundError, match="gone: 'a.txt'"):
            service.fail()
        service.login("a password")
        lengths = [len(row) for row in service.rows()]
        return service.get(key), lengths, service.upload(io.BytesIO(b"abc")), time.time(), random.random()

    return job(7), asyncio.run(race())


def test_it_opens_as_complete():
    journal = shadowcap.open_journal(JOURNAL)
    assert (journal.version, journal.status, journal.complete) == (1, "sealed", True)
    assert [(run.name, run.arguments, run.complete) for run in journal.runs()] == [("job", {"key": 7}, True)]
    calls = {call.operation: call for call in journal.calls()}
    assert list(calls) == ["fail", "login", "rows", "__next__", "get", "upload", "ticket"]
    assert calls["get"].result == Service().get(7)
    assert (calls["fail"].scope, calls["fail"].error.filename) == ("job/reading", "a.txt")


def test_it_replays():
    with shadowcap.replay(JOURNAL) as replay:
        job, race = scenario(shadowcap.stand_in(Service, resource="service"))
    assert job[:3] == (Service().get(7), [100_000, 1], 3)
    assert race == [0.01, 0.05]
    assert replay.fidelity.entropy.counts == {"served": 2}
    assert replay.fidelity.order.status == "exact"
