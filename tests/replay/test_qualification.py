"""Each hard case, sync and async, against a real service that is stopped before a new process replays."""

import asyncio
import concurrent.futures
import socket

import pytest

import shadowcap
from tests.support.clients import AsyncClient, Client, ServiceError


def create_client(port):
    return shadowcap.wrap(Client(port), resource="service")


def create_async_client(port):
    return shadowcap.wrap(AsyncClient(port), resource="service")


def make_identical_calls(port):
    service = create_client(port)
    with concurrent.futures.ThreadPoolExecutor(10) as pool:
        return list(pool.map(lambda _: service.send_request("ticket", 0.01), range(20)))


async def make_identical_calls_async(port):
    service = create_async_client(port)
    return await asyncio.gather(*(service.send_request("ticket", 0.01) for _ in range(20)))


@pytest.mark.parametrize("scenario", [make_identical_calls, make_identical_calls_async])
def test_parallel_calls_with_identical_arguments(replay_in_subprocess, service, scenario):
    report = replay_in_subprocess(service, scenario)
    assert sorted(report.live) == list(range(1, 21))
    assert report.matching["counts"] == {"exact": 20}


def retry_until_success(port):
    service, errors = create_client(port), []
    while True:
        try:
            return errors, service.send_request("flaky", "job")
        except ServiceError as error:
            errors.append((error.reason, str(error)))


async def retry_until_success_async(port):
    service, errors = create_async_client(port), []
    while True:
        try:
            return errors, await service.send_request("flaky", "job")
        except ServiceError as error:
            errors.append((error.reason, str(error)))
            await asyncio.sleep(0.01 * 2 ** len(errors))


@pytest.mark.parametrize("scenario", [retry_until_success, retry_until_success_async])
def test_retries_and_thrown_errors(replay_in_subprocess, service, path, scenario):
    assert replay_in_subprocess(service, scenario).live == (
        [("busy", "the service said busy")] * 2,
        "job done",
    )
    assert [call.attempt for call in shadowcap.open_journal(path).calls()] == [1, 2, 3]


def cancel_call(port):
    service = create_client(port)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running, queued = (pool.submit(service.send_request, "ticket", 0.3) for _ in range(2))
        service.send_request("echo", "meanwhile")
        return queued.cancel(), running.result()


async def cancel_call_async(port):
    service = create_async_client(port)
    try:
        await asyncio.wait_for(service.send_request("ticket", 30), 0.05)
    except TimeoutError:
        return True, await service.send_request("ticket")


@pytest.mark.parametrize("scenario", [cancel_call, cancel_call_async])
def test_cancellation(replay_in_subprocess, service, scenario):
    assert replay_in_subprocess(service, scenario).live == (True, 1)


def read_partial_stream(port):
    service = create_client(port)
    numbers = service.count(5)
    items = [next(numbers), next(numbers)]
    numbers.close()
    return items, service.upload(chunk for chunk in "abc")


async def read_partial_stream_async(port):
    async def generate_chunks():
        for chunk in "abc":
            await asyncio.sleep(0.001)
            yield chunk

    service = create_async_client(port)
    numbers = service.count(5)
    items = [await anext(numbers), await anext(numbers)]
    await numbers.aclose()
    return items, await service.upload(generate_chunks())


@pytest.mark.parametrize("scenario", [read_partial_stream, read_partial_stream_async])
def test_partial_streams(replay_in_subprocess, service, scenario):
    report = replay_in_subprocess(service, scenario)
    assert report.live == ([0, 1], "abc")
    assert report.streams["counts"] == {"closed": 1, "arguments": 1}


def reconnect(port):
    service, results = create_client(port), []
    for operation in "hang up", "ticket":
        with service.connect() as connection:
            try:
                results += [connection.send_request("ticket"), connection.send_request(operation)]
            except ConnectionResetError as error:
                results.append(str(error))
    return results


async def reconnect_async(port):
    service, results = create_async_client(port), []
    for operation in "hang up", "ticket":
        async with await service.connect() as connection:
            try:
                results += [await connection.send_request("ticket"), await connection.send_request(operation)]
            except ConnectionResetError as error:
                results.append(str(error))
    return results


@pytest.mark.parametrize("scenario", [reconnect, reconnect_async])
def test_reconnect(replay_in_subprocess, service, scenario):
    assert replay_in_subprocess(service, scenario).live == ["the service hung up", 2, 3]


def call_unwrapped(port):
    return shadowcap.unwrap(create_client(port)).send_request("ticket")


async def call_unwrapped_async(port):
    return await shadowcap.unwrap(create_async_client(port)).send_request("ticket")


@pytest.mark.parametrize("scenario", [call_unwrapped, call_unwrapped_async])
def test_an_unwrapped_client_shows_in_coverage_and_is_blocked(replay_in_subprocess, service, scenario):
    report = replay_in_subprocess(service, scenario, passes=False)
    assert report.live == 1
    assert report.error.startswith(f"LiveCallBlocked: connection 127.0.0.1:{service.port}")
    assert (report.coverage["status"], report.isolation["status"]) == ("failed", "failed")


def create_large_text():
    return "".join(map(str, range(2_000_000)))


def echo_large_text(port):
    return create_client(port).send_request("echo", create_large_text()) == create_large_text()


async def echo_large_text_async(port):
    return (
        await shadowcap.wrap(
            lambda text: asyncio.to_thread(Client(port).send_request, "echo", text), name="send_request"
        )(create_large_text())
        == create_large_text()
    )


@pytest.mark.parametrize("scenario", [echo_large_text, echo_large_text_async])
def test_a_payload_larger_than_the_ring(replay_in_subprocess, service, scenario):
    assert replay_in_subprocess(service, scenario).live is True


class DelegatingClient:
    def __init__(self, inner):
        self.inner = inner

    def send_request(self, operation):
        return self.inner.send_request(operation)


def call_nested_ports(port):
    inner = shadowcap.wrap(create_client(port), resource="again")
    return shadowcap.wrap(DelegatingClient(inner), resource="outer").send_request("ticket")


async def call_nested_ports_async(port):
    return await shadowcap.wrap(DelegatingClient(create_async_client(port)), resource="outer").send_request(
        "ticket"
    )


@pytest.mark.parametrize("scenario", [call_nested_ports, call_nested_ports_async])
def test_one_effect_under_nested_ports_is_one_record(replay_in_subprocess, service, path, scenario):
    report = replay_in_subprocess(service, scenario)
    assert [(call.resource, call.result) for call in shadowcap.open_journal(path).calls()] == [("outer", 1)]
    assert report.coverage["status"] == "exact"


@pytest.mark.parametrize("scenario", [make_identical_calls, make_identical_calls_async])
def test_every_hook_leaves_a_cleanup_receipt(service, path, scenario):
    def get_patchable_attributes():
        return dict(vars(socket.socket)), dict(vars(asyncio.BaseEventLoop))

    before = get_patchable_attributes()
    for session in shadowcap.record(path), shadowcap.replay(path):
        with session:
            assert get_patchable_attributes() != before
            asyncio.run(outcome) if asyncio.iscoroutine(outcome := scenario(service.port)) else None
        assert len(session.receipts) > 5
        assert [receipt for receipt in session.receipts if not receipt.removed] == []
        assert get_patchable_attributes() == before
