"""grpcio's sync and aio clients, in every shape of call, against a real server."""

import contextlib
import threading

import grpc
import grpc.experimental
from grpc import _plugin_wrapping

from tests.adapters.grpc.conftest import run_grpc_server
from tests.support.grpc_shop import Item, create_stub

_WRAPS_REQUESTS = "arguments", "the request iterator is wrapped, to record each message"
EXCEPTIONS = {
    "grpc._channel._StreamUnaryMultiCallable.*": _WRAPS_REQUESTS,
    "grpc._channel._StreamStreamMultiCallable.__call__": _WRAPS_REQUESTS,
}
METADATA = [("tenant", "north")]


@contextlib.contextmanager
def start_services():
    with run_grpc_server() as server:
        yield f"127.0.0.1:{server.port}"


def create_items():
    return iter([Item(name="a", count=1), Item(name="b", count=2)])


def describe_call(call):
    metadata = call.initial_metadata(), call.trailing_metadata()
    kind = type(call).__module__, type(call).__qualname__
    return kind, call.code(), call.details(), call.debug_error_string(), repr(metadata)


def exercise_blocking_calls(target):
    with grpc.insecure_channel(target) as channel:
        grpc.channel_ready_future(channel).result(timeout=60)
        stub = create_stub(channel)
        _, call = stub.Get.with_call(Item(name="login"), 60, metadata=METADATA)
        total, stream_call = stub.Sum.with_call(create_items())
        try:
            stub.Get(request=Item(name="missing"))
        except grpc.RpcError as error:
            failure = type(error), describe_call(error)
        return (
            type(call),
            describe_call(call),
            total,
            describe_call(stream_call),
            stub.Sum(create_items()),
            failure,
        )


def exercise_futures_and_streams(target):
    with grpc.insecure_channel(target) as channel:
        stub, is_done = create_stub(channel), threading.Event()
        future = stub.Get.future(Item(name="login"), timeout=60, metadata=METADATA)
        future.add_done_callback(lambda call: call is future and is_done.set())
        listing, chat = stub.List(Item(count=2)), stub.Chat(create_items())
        results = future.result(), stub.Sum.future(create_items()).result(), list(listing), list(chat)
        return results, is_done.wait(60), [describe_call(call) for call in (future, listing, chat)]


def exercise_single_threaded_stream(target):
    options = [(grpc.experimental.ChannelOptions.SingleThreadedUnaryStream, 1)]
    with grpc.insecure_channel(target, options) as channel:
        listing = create_stub(channel).List(Item(count=2))
        return list(listing), describe_call(listing)


def exercise_call_credentials(target):
    plugin = _plugin_wrapping._Plugin(lambda context, callback: callback((("tenant", "north"),), None))
    results = []
    plugin(b"url", b"method", lambda *outcome: results.append(outcome))
    return results


async def exercise_aio_calls(target):
    async with grpc.aio.insecure_channel(target) as channel:
        await channel.channel_ready()
        stub = create_stub(channel)
        call = stub.Get(Item(name="login"), metadata=METADATA)
        results = [channel.get_state(), type(call), await call, await call.trailing_metadata()]
        results += [[item async for item in stub.List(Item(count=2))], await stub.Sum(create_items())]
        chat = stub.Chat()
        await chat.write(Item(name="a"))
        return results, await chat.read(), chat.cancel(), await chat.code()
