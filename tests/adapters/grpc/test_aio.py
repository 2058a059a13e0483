import asyncio

import grpc
import pytest
from google.protobuf import any_pb2, empty_pb2
from google.protobuf.unknown_fields import UnknownFieldSet

import shadowcap
from tests.support.fakes import read_journal_bytes
from tests.support.grpc_shop import Item, create_status_details, create_stub

EARLY_ENDS = "NOT_FOUND", "INTERNAL"  # gRPC reports INTERNAL if a write races with the status


def create_channel(port, **options):
    return grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)], **options)


async def iterate_items(*names):
    for name in names:
        await asyncio.sleep(0.001)
        yield Item(name=name, count=len(name))


async def get_error_details(awaitable):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await awaitable
    error = raised.value
    return error.code().name, error.details(), list(error.trailing_metadata()), str(error)


async def call_unary(stub):
    call = stub.Get(Item(name="tea"), metadata=[("tenant", "ann")], timeout=30)
    yield list(await call.initial_metadata()), (await call).name, (await call.code()).name
    yield await get_error_details(stub.Get(Item(name="missing")))
    yield await get_error_details(stub.Get(Item(name="slow"), timeout=0.05))
    yield [item.count for item in await asyncio.gather(*(stub.Get(Item()) for _ in range(4)))]
    slow = stub.Get(Item(name="slow"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(slow, 0.02)
    yield slow.cancelled(), (await slow.code()).name


async def call_response_streams(stub):
    complete_stream = stub.List(Item(count=3))
    yield (
        list(await complete_stream.initial_metadata()),
        [item.count async for item in complete_stream],
        (await complete_stream.code()).name,
    )
    failed_stream = stub.List(Item(name="missing", count=1))
    yield (await failed_stream.read()).count, await get_error_details(failed_stream.read())
    cancelled_stream, ended = stub.List(Item(name="slow", count=5)), []
    cancelled_stream.add_done_callback(ended.append)
    yield (
        (await cancelled_stream.read()).count,
        cancelled_stream.done(),
        cancelled_stream.cancel(),
        ended == [cancelled_stream],
        (await cancelled_stream.code()).name,
    )
    with pytest.raises(asyncio.CancelledError):
        await cancelled_stream.read()
    yield (await stub.List(Item(count=0)).code()).name


async def call_request_streams(stub):
    yield (
        (await stub.Sum(iterate_items("a", "bc"))).count,
        (await get_error_details(stub.Sum(iterate_items("missing", *"abcdef"))))[0] in EARLY_ENDS,
    )
    sum_call = stub.Sum()
    await sum_call.write(Item(count=4))
    await sum_call.done_writing()
    yield (await sum_call).count, [item.name async for item in stub.Chat(iterate_items("x", "y"))]
    chat_call = stub.Chat()
    for name in "ab":
        await chat_call.write(Item(name=name))
        yield (await chat_call.read()).name
    await chat_call.done_writing()
    yield await chat_call.read() is grpc.aio.EOF, (await chat_call.code()).name


async def call_each_rpc_type(stub):
    return {
        scenario.__name__: [step async for step in scenario(stub)]
        for scenario in (call_unary, call_response_streams, call_request_streams)
    }


async def add_tenant(self, continuation, details, request):
    return await continuation(details._replace(metadata=grpc.aio.Metadata(("tenant", "bo"))), request)


class UnaryTenant(grpc.aio.UnaryUnaryClientInterceptor):
    intercept_unary_unary = add_tenant


class StreamTenant(grpc.aio.StreamStreamClientInterceptor):
    intercept_stream_stream = add_tenant


async def call_all_rpc_types(port):
    async with (
        create_channel(port) as plain,
        create_channel(port, interceptors=[UnaryTenant(), StreamTenant()]) as intercepted,
    ):
        await plain.channel_ready()
        return [await call_each_rpc_type(create_stub(channel)) for channel in (plain, intercepted)]


def test_every_rpc_type_replays_in_a_new_process(replay_in_subprocess, stoppable_server):
    report = replay_in_subprocess(stoppable_server, call_all_rpc_types)
    for results, tenant in zip(report.live, ("ann", "bo"), strict=True):
        assert results["call_unary"][0] == ([("shop", tenant), ("mark-bin", b"\0\xff")], "tea", "OK")
        assert results["call_unary"][1][:3] == ("NOT_FOUND", "no such item", [("reason", "sold out")])
        assert results["call_unary"][2][0] == "DEADLINE_EXCEEDED"
        assert len(set(results["call_unary"][3])) == 4
        assert results["call_unary"][4] == (True, "CANCELLED")
        assert results["call_response_streams"][0] == ([("total", "3")], [0, 1, 2], "OK")
        assert results["call_response_streams"][2:] == [(0, False, True, True, "CANCELLED"), "OK"]
        assert results["call_request_streams"] == [(3, True), (4, ["X", "Y"]), "A", "B", (True, "OK")]
    assert report.matching["status"] == report.values["status"] == "exact"


async def get_item(stub, name):
    return await stub.Get(Item(name=name))


async def sum_items(stub, name):
    return await stub.Sum(iterate_items("first", name))


async def list_items(stub, name):
    return [item async for item in stub.List(Item(name=name, count=1))]


async def call_chat(stub, name):
    call = stub.Chat(metadata=[("tenant", name)])
    await call.write(Item())
    await call.done_writing()
    return [item async for item in call]


@pytest.mark.parametrize("call_rpc", [get_item, sum_items, list_items, call_chat])
def test_a_changed_request_is_a_miss_on_a_channel_from_before_the_session(port, path, call_rpc):
    async def scenario():
        async with create_channel(port) as channel:
            stub = create_stub(channel)
            with shadowcap.record(path):
                live = await call_rpc(stub, "tea")
            with shadowcap.replay(path):
                assert await call_rpc(stub, "tea") == live
            with pytest.raises(shadowcap.MissingCall, match="recorded 'tea' +now 'jam'"):
                with shadowcap.replay(path, profile=shadowcap.Profile(stall_limit=1)):
                    await call_rpc(stub, "jam")

    asyncio.run(scenario())


def test_calls_made_one_after_another_keep_their_order(port, path):
    async def call_in_order(*names):
        async with create_channel(port) as channel:
            return [await get_item(create_stub(channel), name) for name in names]

    with shadowcap.record(path):
        asyncio.run(call_in_order("reserve", "charge"))
    with (
        pytest.raises(shadowcap.OutOfOrder),
        shadowcap.replay(path, profile=shadowcap.Profile(stall_limit=0.5)),
    ):
        asyncio.run(call_in_order("charge", "reserve"))


def test_concurrent_captured_runs_each_replay_alone(port, tmp_path):
    @shadowcap.entry("order")
    async def place_order(name):
        return [await call_rpc(stubs[-1], name) for call_rpc in (get_item, sum_items, list_items, call_chat)]

    async def place_orders(address, names):
        async with create_channel(address) as channel:
            stubs.append(create_stub(channel))
            return await asyncio.gather(*map(place_order, names)) if names[1:] else await place_order(names)

    stubs = []
    with shadowcap.capture(tmp_path):
        live = asyncio.run(place_orders(port, "abc"))
    for run, name, expected in zip(shadowcap.open_journal(tmp_path).runs(), "abc", live, strict=True):
        with shadowcap.replay(tmp_path, run=run.id):
            assert asyncio.run(place_orders(1, name)) == expected


@pytest.mark.parametrize(
    ("recorded", "error"), [(True, shadowcap.UnusedCalls), (False, shadowcap.MissingCall)]
)
def test_cancelling_an_idle_stream_is_compared(port, path, recorded, error):
    async def read_stream(should_cancel):
        async with create_channel(port) as channel:
            call = create_stub(channel).List(Item(name="slow", count=1))
            await call.read()
            return should_cancel and call.cancel()

    with shadowcap.record(path):
        asyncio.run(read_stream(recorded))
    with shadowcap.replay(path):
        assert asyncio.run(read_stream(recorded)) is recorded
    with pytest.raises(error, match=r"List\.cancel"), shadowcap.replay(path):
        asyncio.run(read_stream(not recorded))


def test_secrets_are_redacted_from_status_details_which_can_still_be_parsed(port, path):
    async def get_details():
        async with create_channel(port) as channel:
            return dict((await get_error_details(get_item(create_stub(channel), "denied")))[2])[
                "grpc-status-details-bin"
            ]

    with shadowcap.record(path):
        assert asyncio.run(get_details()) == create_status_details()
    assert b"hush" not in read_journal_bytes(path)
    with shadowcap.replay(path):
        status = UnknownFieldSet(empty_pb2.Empty.FromString(asyncio.run(get_details())))
    code, message, known, unknown = (field.data for field in status)
    item = Item.FromString(any_pb2.Any.FromString(known).value)
    assert (code, message, item.name) == (7, b"denied", "visible")
    assert item.password.startswith("shadowcap-secret-")
    assert any_pb2.Any.FromString(unknown).TypeName() == "shop.Reason"
