import asyncio
import gc
import io
import os
import tempfile

import pytest

import shadowcap
from shadowcap import MissingCall, UnusedCalls
from tests.support.fakes import create_store

db = create_store()


def take_two(ending):
    rows = db.rows(5)
    items = [next(rows), next(rows)]
    if ending == "closed":
        rows.close()
    elif ending == "exhausted":
        items += rows
    elif ending == "failed":
        with pytest.raises(OSError):
            rows.throw(OSError())
    return items


@pytest.mark.parametrize("ending", ["dropped", "closed", "exhausted", "failed"])
def test_a_stream_keeps_its_items_and_its_end(path, ending):
    with shadowcap.record(path):
        live = take_two(ending)
    with shadowcap.replay(path) as replay:
        assert take_two(ending) == live
    assert replay.fidelity.streams.counts == {ending: 1}
    assert replay.fidelity.streams.status == "exact"


def test_a_stream_is_never_read_ahead(path):
    port = create_store()
    with shadowcap.record(path):
        next(port.rows(5))
    assert shadowcap.unwrap(port).calls == 1


@pytest.mark.parametrize("ending", ["dropped", "closed"])
def test_reading_past_what_was_recorded_is_never_a_clean_end(path, ending):
    with shadowcap.record(path):
        take_two(ending)
    with pytest.raises(MissingCall, match="advanced twice, and no further"), shadowcap.replay(path) as replay:
        list(db.rows(5))
    assert replay.fidelity.streams.status == "failed"


def test_reading_less_than_was_recorded_fails(path):
    with shadowcap.record(path):
        take_two("exhausted")
    with pytest.raises(UnusedCalls), shadowcap.replay(path) as replay:
        take_two("dropped")
    assert replay.fidelity.streams.status == "failed"


def test_an_async_stream_that_was_cancelled_is_cancelled_again(path):
    async def events():
        yield 1
        await asyncio.sleep(30)

    async def scenario():
        seen = []
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                async for event in shadowcap.wrap(events)():
                    seen.append(event)
        gc.collect()
        return seen

    with shadowcap.record(path):
        assert asyncio.run(scenario()) == [1]
    with shadowcap.replay(path) as replay:
        assert asyncio.run(scenario()) == [1]
    assert replay.fidelity.streams.counts == {"cancelled": 1}


class Bucket:
    def put(self, body):
        return len(body.read())

    def put_all(self, files):
        return [len(b"".join(file)) for file in files.values()]

    def first(self, items):
        return next(items)

    def doubled(self, items):
        return (item * 2 for item in items)

    def download(self, into):
        into.write(b"payload")
        into.writelines(iter([b"\n", b"more"]))

    def by_descriptor(self, body):
        return os.pread(body.fileno(), 10, 0)


bucket = shadowcap.wrap(Bucket(), resource="bucket")


def create_temporary_file(content):
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


@pytest.mark.parametrize(
    "send",
    [
        lambda content: bucket.put(io.BytesIO(content)),
        lambda content: bucket.put(create_temporary_file(content)),
        lambda content: bucket.put_all({"a": io.BytesIO(content), "b": create_temporary_file(content)}),
        lambda content: bucket.first(iter([content, b"unread"])),
        lambda content: list(bucket.doubled(iter([b"x", content]))),
    ],
)
def test_a_stream_argument_arrives_complete_and_is_matched_by_content(path, send):
    expected = send(b"one\ntwo")
    with shadowcap.record(path):
        assert send(b"one\ntwo") == expected
    with shadowcap.replay(path):
        assert send(b"one\ntwo") == expected
    with pytest.raises(MissingCall, match="with this stream"), shadowcap.replay(path) as replay:
        send(b"one\nTWO")
    assert replay.fidelity.streams.status == "failed"


def test_a_longer_or_shorter_generator_is_a_miss(path):
    total = shadowcap.wrap(sum)
    with shadowcap.record(path):
        total(iter([1, 2]))
    for items in [1], [1, 2, 3]:
        with pytest.raises(MissingCall, match="with this stream"), shadowcap.replay(path):
            total(iter(items))


def test_replay_leaves_a_generator_where_the_service_left_it(record_and_replay):
    def scenario():
        items = iter("abc")
        return bucket.first(items), list(items)

    assert record_and_replay(scenario) == ("a", ["b", "c"])


def test_a_file_that_the_service_writes_is_written_again(record_and_replay):
    def scenario():
        bucket.download(file := io.BytesIO())
        return file.getvalue()

    assert record_and_replay(scenario) == b"payload\nmore"


def test_a_generator_argument_may_call_ports_of_its_own(record_and_replay, path):
    assert (
        len(record_and_replay(lambda: shadowcap.wrap(list, name="collect")(db.poll() for _ in range(2)))) == 2
    )
    assert [call.operation for call in shadowcap.open_journal(path).calls()] == ["poll", "poll", "collect"]


def test_a_file_read_by_descriptor_cannot_pass(path):
    with shadowcap.record(path):
        assert bucket.by_descriptor(create_temporary_file(b"one")) == b"one"
    with pytest.raises(shadowcap.ReplayError, match="ignore="), shadowcap.replay(path):
        bucket.by_descriptor(create_temporary_file(b"two"))
    with shadowcap.replay(path, profile=shadowcap.Profile(ignore=["body"])):
        assert bucket.by_descriptor(create_temporary_file(b"other")) == b"one"
