"""The real aiobotocore, recorded against moto and replayed once that has stopped."""

import asyncio
import json

import pytest
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore.exceptions import ClientError, EndpointConnectionError

import shadowcap
from tests.adapters.aws import ENVIRONMENT, moto_server
from tests.support.fakes import read_journal_bytes

SECRET = "tulip-marker-8f3a91c2"
CONTENT = bytes(range(256)) * 4096
SESSION = get_session()


def create_client(service, url, **config):
    return SESSION.create_client(service, endpoint_url=url, config=AioConfig(proxies={}, **config))


async def put_and_get_object(url, content=CONTENT):
    async with create_client("s3", url) as s3:
        await s3.create_bucket(Bucket="objects")
        location = {"Bucket": "objects", "Key": "a b"}
        await s3.put_object(**location, Body=content, Metadata={"owner": "ann"}, ChecksumAlgorithm="SHA256")
        response = await s3.get_object(**location, ChecksumMode="ENABLED")
        async with response["Body"] as body:
            received = b"".join([chunk async for chunk in body.iter_chunks(100_000)])
        with pytest.raises(ClientError) as raised:
            await s3.get_object(Bucket="objects", Key="missing")
    return (
        received,
        response["Metadata"],
        type(response["Body"]).__name__,
        raised.value.response["Error"]["Code"],
    )


async def put_and_get_secret(url):
    async with create_client("s3", url) as s3:
        await s3.create_bucket(Bucket="settings")
        location = {"Bucket": "settings", "Key": "app.json"}
        await s3.put_object(**location, Body=json.dumps({"password": SECRET}), ChecksumAlgorithm="CRC32")
        response = await s3.get_object(**location, ChecksumMode="ENABLED")
        return json.loads(await response["Body"].read()), "ChecksumCRC32" in response


async def transfer_concurrently(url):
    async def put_and_get(key):
        await s3.put_object(Bucket="many", Key=key, Body=key.upper())
        finished.append(await (await s3.get_object(Bucket="many", Key=key))["Body"].read())

    finished = []
    async with create_client("s3", url, max_pool_connections=3) as s3:
        await s3.create_bucket(Bucket="many")
        await asyncio.gather(*map(put_and_get, "abcdef"))
    return finished


async def call_unreachable_endpoint(url):
    async with create_client("s3", url, retries={"total_max_attempts": 2}) as s3:
        with pytest.raises(EndpointConnectionError) as raised:
            await s3.list_buckets()
    return str(raised.value)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Record every scenario, and yield a function that replays one, and the live results."""
    directory, live = tmp_path_factory.mktemp("journals"), {}

    def record(scenario):
        with shadowcap.record(directory / scenario.__name__):
            live[scenario] = asyncio.run(scenario(moto.url))
        assert ENVIRONMENT["AWS_ACCESS_KEY_ID"].encode() not in read_journal_bytes(
            directory / scenario.__name__
        )
        assert SECRET.encode() not in read_journal_bytes(directory / scenario.__name__)

    def replay(scenario, *args):
        with shadowcap.replay(directory / scenario.__name__):
            return asyncio.run(scenario(moto.url, *args))

    with moto_server() as moto:
        for scenario in put_and_get_object, put_and_get_secret, transfer_concurrently:
            record(scenario)
        moto.stop()
        record(call_unreachable_endpoint)
        yield replay, live


def test_an_object_keeps_its_metadata_and_streams_with_its_checksum_verified(recorded):
    replay, live = recorded
    assert replay(put_and_get_object) == live[put_and_get_object]
    assert live[put_and_get_object] == (CONTENT, {"owner": "ann"}, "AioStreamingChecksumBody", "NoSuchKey")


def test_another_upload_is_a_miss(recorded):
    replay, _ = recorded
    with pytest.raises(shadowcap.MissingCall, match="body"):
        replay(put_and_get_object, CONTENT[::-1])


def test_a_checksum_still_verifies_once_a_secret_is_redacted(recorded):
    replay, live = recorded
    assert live[put_and_get_secret] == ({"password": SECRET}, True)
    settings, has_checksum = replay(put_and_get_secret)
    assert has_checksum
    assert list(settings) == ["password"]


def test_concurrent_transfers_finish_in_their_recorded_order(recorded):
    replay, live = recorded
    assert replay(transfer_concurrently) == live[transfer_concurrently]
    assert sorted(live[transfer_concurrently]) == [b"A", b"B", b"C", b"D", b"E", b"F"]


def test_retries_end_in_the_same_error(recorded):
    replay, live = recorded
    assert replay(call_unreachable_endpoint) == live[call_unreachable_endpoint]
    assert "Could not connect" in live[call_unreachable_endpoint]
