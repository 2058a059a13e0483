import json
import queue
import threading

import grpc
import pytest

import shadowcap
from tests.support.fakes import read_journal_bytes
from tests.support.grpc_shop import Item, create_stub, start_server


def create_channel(port, *options):
    return grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0), *options])


def iterate_items(*names):
    return (Item(name=name, count=len(name)) for name in names)


def get_error_details(function, *args, **kwargs):
    with pytest.raises(grpc.RpcError) as raised:
        function(*args, **kwargs)
    error = raised.value
    assert isinstance(error, grpc.Call)
    assert error.cancelled() or error.exception() is error
    return error.code().name, error.details(), dict(error.trailing_metadata()), str(error)


def call_unary(stub):
    reply, call = stub.Get.with_call(Item(name="tea"), metadata=[("tenant", "ann")], timeout=30)
    yield reply.name, call.code().name, [(item.key, item.value) for item in call.initial_metadata()]
    yield get_error_details(stub.Get, Item(name="missing"))
    yield get_error_details(stub.Get, request=Item(name="slow"), timeout=0.05)
    yield get_error_details(stub.Get, "no message")


def call_futures(stub):
    first, second = stub.Get.future(Item(name="a")), stub.Get.future(Item(name="missing"))
    callback_results = queue.Queue()
    first.add_done_callback(
        lambda future: callback_results.put((future.result().name, stub.Get(Item(name="b")).name))
    )
    yield second.exception().code().name, first.result().name, first.done(), callback_results.get(timeout=30)
    slow = stub.Get.future(Item(name="slow"))
    with pytest.raises(grpc.FutureTimeoutError):
        slow.result(0.01)
    yield slow.running(), slow.cancel(), slow.cancelled(), slow.cancel()
    with pytest.raises(grpc.FutureCancelledError):
        slow.result()


def call_response_streams(stub):
    complete_stream = stub.List(Item(count=3))
    yield (
        dict(complete_stream.initial_metadata()),
        [item.count for item in complete_stream],
        complete_stream.code().name,
    )
    failed_stream = stub.List(Item(name="missing", count=1))
    yield next(failed_stream).count, get_error_details(next, failed_stream)
    cancelled_stream, ended = stub.List(Item(name="slow", count=5)), threading.Event()
    cancelled_stream.add_done_callback(lambda _: ended.set())
    yield (
        next(cancelled_stream).count,
        next(cancelled_stream).count,
        cancelled_stream.is_active(),
        cancelled_stream.cancel(),
        ended.wait(30),
        get_error_details(next, cancelled_stream)[0],
    )
    yield next(stub.List(Item(name="slow", count=5))).count


def call_request_streams(stub):
    yield stub.Sum(iterate_items("a", "bc")).count, stub.Sum.future(iterate_items()).result().count
    yield (
        get_error_details(stub.Sum, iterate_items("missing", *"abcdefgh"))[0],
        get_error_details(stub.Sum, (1 // 0 for _ in "a"))[0],
    )
    outbox = queue.Queue()
    replies = stub.Chat(iter(outbox.get, None))
    for name in "ab":
        outbox.put(Item(name=name))
        yield next(replies).name
    outbox.put(None)
    yield list(replies), [item.name for item in stub.Chat(stub.Get(item) for item in iterate_items("x", "y"))]


class TenantInterceptor(grpc.UnaryUnaryClientInterceptor, grpc.StreamStreamClientInterceptor):
    seen = 0

    def intercept_unary_unary(self, continuation, details, request):
        self.seen += 1
        return continuation(details._replace(metadata=[("tenant", "bo")]), request)

    intercept_stream_stream = intercept_unary_unary


def call_through_interceptor(channel):
    stub = create_stub(grpc.intercept_channel(channel, tenant := TenantInterceptor()))
    shop = dict(stub.Get.with_call(Item())[1].initial_metadata())["shop"]
    return (
        shop,
        get_error_details(stub.Get, Item(name="missing"))[0],
        next(stub.Chat(iterate_items("a"))).name,
        tenant.seen,
    )


def call_all_rpc_types(port):
    with create_channel(port) as channel, create_channel(port, ("SingleThreadedUnaryStream", 1)) as single:
        grpc.channel_ready_future(channel).result(30)
        results = {
            scenario.__name__: list(scenario(create_stub(channel)))
            for scenario in (call_unary, call_futures, call_response_streams, call_request_streams)
        }
        plain = [item.count for item in create_stub(single).List(Item(count=2))]
        return results, call_through_interceptor(channel), plain


def test_every_rpc_type_replays_in_a_new_process(replay_in_subprocess, stoppable_server):
    report = replay_in_subprocess(stoppable_server, call_all_rpc_types)
    results, intercepted_result, plain = report.live
    assert results["call_unary"][0] == ("tea", "OK", [("shop", "ann"), ("mark-bin", b"\0\xff")])
    assert results["call_unary"][1][:3] == ("NOT_FOUND", "no such item", {"reason": "sold out"})
    assert [item[0] for item in results["call_unary"][2:]] == ["DEADLINE_EXCEEDED", "INTERNAL"]
    assert results["call_futures"] == [("NOT_FOUND", "a", True, ("a", "b")), (True, True, True, False)]
    assert results["call_response_streams"][0] == ({"total": "3"}, [0, 1, 2], "OK")
    assert results["call_response_streams"][2] == (0, 1, True, True, True, "CANCELLED")
    assert results["call_request_streams"] == [(3, 0), ("NOT_FOUND", "UNKNOWN"), "A", "B", ([], ["X", "Y"])]
    assert (intercepted_result, plain) == (("bo", "NOT_FOUND", "A", 3), [0, 1])
    assert report.matching["status"] == report.values["status"] == "exact"


def test_a_stub_from_before_the_session_never_goes_live(port, path):
    stub = create_stub(create_channel(port))
    with shadowcap.record(path):
        served = stub.Get(Item(name="tea"), timeout=30, metadata=[("traceparent", "1")]).count
    with shadowcap.replay(path):
        assert stub.Get(Item(name="tea"), timeout=1, metadata=[("traceparent", "2")]).count == served
    with pytest.raises(shadowcap.MissingCall, match=r"request\.count +recorded"), shadowcap.replay(path):
        stub.Get(Item(name="tea", count=2))
    with pytest.raises(shadowcap.MissingCall, match="tenant"), shadowcap.replay(path):
        stub.Get(Item(name="tea"), metadata=[("tenant", "bo")])
    assert stub.Get(Item()).count == served + 1


def test_grpc_is_guarded_when_its_adapter_is_off(port, path):
    stub = create_stub(create_channel(port))
    with shadowcap.record(path, adapters=["http"]):
        served = stub.Get(Item()).count
    with pytest.raises(shadowcap.LiveCallBlocked), shadowcap.replay(path, adapters=["http"]):
        stub.Get(Item())
    assert stub.Get(Item()).count == served + 1


def test_a_stream_from_before_the_session_is_not_read_in_a_replay(port, path):
    earlier = create_stub(create_channel(port)).List(Item(count=3))
    with shadowcap.record(path):
        pass
    with pytest.raises(shadowcap.LiveCallBlocked, match="before the session"), shadowcap.replay(path):
        next(earlier)


@pytest.mark.parametrize("names", [("a", "changed"), ("a",), ("a", "b", "c")])
def test_a_request_stream_is_matched_by_its_content(port, path, names):
    stub = create_stub(create_channel(port))
    with shadowcap.record(path):
        stub.Sum(iterate_items("a", "b"))
    with pytest.raises((shadowcap.MissingCall, shadowcap.OutOfOrder), match=r"Sum\.(write|done_writing)"):
        with shadowcap.replay(path, profile=shadowcap.Profile(stall_limit=1)):
            stub.Sum(iterate_items(*names))


def test_one_stream_never_gets_anothers_messages(port, path):
    stub = create_stub(create_channel(port))
    with shadowcap.record(path):
        next([stub.List(Item(count=1)), stub.List(Item(count=2))][0])
    with pytest.raises(shadowcap.MissingCall, match=r"List\.read"), shadowcap.replay(path):
        next([stub.List(Item(count=1)), stub.List(Item(count=2))][1])


def test_secrets_are_redacted_from_fields_and_metadata(port, path):
    def log_in(marker):
        metadata = [("authorization", f"Bearer {marker}1"), ("api-key-bin", f"{marker}2".encode())]
        reply, call = stub.Get.with_call(Item(name="login", password=f"{marker}3"), metadata=metadata)
        stub.Sum(iter([Item(password=f"{marker}4")]))
        return reply.password, dict(call.trailing_metadata())["session-token-bin"]

    stub = create_stub(create_channel(port))
    with shadowcap.record(path):
        assert log_in("hush") == ("hush9", b"hush8\xff")
    assert b"hush" not in read_journal_bytes(path)
    with shadowcap.replay(path):
        password, token = log_in("dummy")
    assert password.startswith("shadowcap-secret-")
    assert token.startswith(b"shadowcap-secret-")


def test_json_requests_compare_by_structure_and_the_deserializer_runs_on_replay(port, path):
    def call_with_serializer(request, read):
        method = create_channel(port).unary_unary("/shop.Stock/Get", lambda item: json.dumps(item).encode())
        raw = create_channel(port).unary_unary("/shop.Stock/Get", None, read)
        return get_error_details(method, request)[0], raw(Item(name="tea").SerializeToString())

    with shadowcap.record(path):
        code, data = call_with_serializer({"a": 1, "b": 2}, bytes)
    with shadowcap.replay(path):
        assert call_with_serializer({"b": 2, "a": 1}, bytes.hex) == (code, data.hex())


def test_a_reply_can_be_provided_by_service_and_method(path):
    with shadowcap.record(path):
        pass
    with shadowcap.replay(path) as replay:
        replay.provide("shop.Stock", "Get", Item(count=7))
        assert create_stub(create_channel(1)).Get(Item()).count == 7


def test_a_captured_run_replays_alone(port, tmp_path):
    @shadowcap.entry("order")
    def place_order(name):
        return stub.Get(Item(name=name)).count, [item.name for item in stub.Chat(iterate_items(name, "end"))]

    stub = create_stub(create_channel(port))
    with shadowcap.capture(tmp_path):
        live = [place_order(name) for name in "ab"]
    stub = create_stub(create_channel(1))
    with shadowcap.replay(tmp_path, run=list(shadowcap.open_journal(tmp_path).runs())[1].id):
        assert place_order("b") == live[1]


def test_a_server_in_this_process_is_code_under_test(path):
    server, server_port = start_server()
    stub = create_stub(create_channel(server_port))
    try:
        with shadowcap.record(path):
            assert (stub.Get(Item()).count, len(list(stub.Chat(iterate_items("a"))))) == (1, 1)
        with shadowcap.replay(path):
            assert (stub.Get(Item()).count, len(list(stub.Chat(iterate_items("a"))))) == (2, 1)
    finally:
        server.stop(None).wait()
