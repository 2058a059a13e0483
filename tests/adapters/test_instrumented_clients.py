"""Redis and gRPC beside Sentry's and OpenTelemetry's instrumentation, installed in either order."""

import pytest

from tests.adapters.grpc.conftest import stoppable_server as stoppable_server

PROGRAM = """
    import asyncio, contextlib, sys
    import grpc, redis, redis.asyncio, sentry_sdk, shadowcap
    from opentelemetry import trace
    from opentelemetry.instrumentation.grpc import GrpcAioInstrumentorClient, GrpcInstrumentorClient
    from opentelemetry.instrumentation.redis import RedisInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from sentry_sdk.integrations.grpc import GRPCIntegration
    from sentry_sdk.integrations.redis import RedisIntegration
    from tests.support.grpc_shop import Item, create_stub

    mode, order, redis_port, grpc_target = sys.argv[1:]
    exporter, breadcrumbs = InMemorySpanExporter(), []

    def instrument():
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        for instrumentor in RedisInstrumentor, GrpcInstrumentorClient, GrpcAioInstrumentorClient:
            instrumentor().instrument()
        sentry_sdk.init(
            release="1",
            traces_sample_rate=1,
            default_integrations=False,
            integrations=[RedisIntegration(), GRPCIntegration()],
            before_breadcrumb=lambda crumb, hint: breadcrumbs.append(crumb.get("message")),
        )

    async def call_async():
        async with redis.asyncio.Redis(host="127.0.0.1", port=redis_port) as cache:
            results = [await cache.get("n"), await cache.pipeline().get("n").execute()]
        async with grpc.aio.insecure_channel(grpc_target) as channel:
            stub = create_stub(channel)
            listed = [item.count async for item in stub.List(Item(count=2))]
            return results, (await stub.Get(Item(name="tea"))).name, listed

    def call_sync():
        cache = redis.Redis("127.0.0.1", redis_port)
        cache.set_response_callback("GET", lambda reply, **_: int(reply))
        results = [cache.set("n", 1), cache.get("n"), cache.pipeline().incr("n").get("n").execute()]
        with grpc.insecure_channel(grpc_target) as channel:
            stub = create_stub(channel)
            results += [stub.Get(Item(name="tea")).name, stub.Get.future(Item(name="jam")).result().name]
            results += [[item.count for item in stub.List(Item(count=2))]]
            results += [stub.Sum(iter([Item(count=3)])).count]
            try:
                stub.Get(Item(name="missing"))
            except grpc.RpcError as error:
                return results, error.code(), error.trailing_metadata()

    if order == "before":
        instrument()
    with contextlib.nullcontext() if mode == "live" else getattr(shadowcap, mode)("run.scap"):
        if order == "after":
            instrument()
        print(call_sync(), asyncio.run(call_async()))
    print(sorted(span.name for span in exporter.get_finished_spans()), breadcrumbs)
"""


@pytest.mark.parametrize("order", ["before", "after"])
def test_results_and_spans_are_unchanged_and_the_run_replays(
    run_python, redis_server, stoppable_server, order
):
    arguments = order, redis_server.port, f"127.0.0.1:{stoppable_server.port}"
    expected = run_python(PROGRAM, "live", *arguments).stdout
    results, telemetry = expected.splitlines()
    assert "'/shop.Stock/Sum'" in telemetry and "'SET'" in telemetry and "SET 'n'" in telemetry
    assert run_python(PROGRAM, "record", *arguments).stdout == expected
    redis_server.stop(), stoppable_server.stop()
    assert run_python(PROGRAM, "replay", *arguments).stdout.splitlines()[0] == results
