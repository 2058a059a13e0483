import asyncio
import contextlib
import itertools
import socket
import threading
import time
import tracemalloc

import httpx
import pytest
import uvicorn
from fastapi import BackgroundTasks, FastAPI, Request, WebSocket
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.testclient import TestClient

import shadowcap
from shadowcap.adapters.asgi import ShadowcapMiddleware
from shadowcap.adapters.inbound import Server, describe, is_request, send_request
from tests.adapters.inbound.support import call_asgi, list_runs, read_stored_bytes, replay_request, stock

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


def create_shop_app(
    placement="outermost", has_inner_middleware=False, price=5, debug=False, event_interval=0.001
):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield {"opening": stock.count("opening")}
        stock.count("closing")

    app = FastAPI(lifespan=lifespan, debug=debug)
    if has_inner_middleware:

        @app.middleware("http")
        async def add_stock_header(request, call_next):
            response = await call_next(request)
            response.headers["x-stock"] = str(await stock.count_async("stamp"))
            return response

        app.add_middleware(GZipMiddleware, minimum_size=1)
    if placement == "added":
        app.add_middleware(ShadowcapMiddleware)

    @app.get("/orders/{number}")
    async def order(number: int):
        return {"number": number, "left": await stock.count_async(number), "lines": [{"price": price}]}

    @app.get("/blocking")
    def blocking():
        return stock.count("blocking")

    @app.get("/opening")
    async def opening(request: Request):
        return request.state.opening

    @app.post("/orders")
    async def create(order: dict, tasks: BackgroundTasks):
        tasks.add_task(stock.count, "afterwards")
        return JSONResponse({"left": stock.count(order["item"])}, 201)

    @app.post("/chunks")
    async def chunks(request: Request):
        try:
            return [len(chunk) async for chunk in request.stream()]
        except ClientDisconnect:
            return stock.count("abandoned")

    @app.get("/broken")
    async def broken():
        return stock.count("broken") // (price - 5)

    @app.get("/events")
    async def events():
        async def generate_events():
            while True:
                yield b"%d\n" % await stock.count_async("event")
                await asyncio.sleep(event_interval)

        return StreamingResponse(generate_events())

    @app.get("/file")
    async def file():
        return FileResponse(__file__)

    @app.websocket("/socket")
    async def echo_uppercase(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text((await websocket.receive_text()).upper())
        await websocket.close()

    return ShadowcapMiddleware(app) if placement == "outermost" else app


def record_request(path, app, *args, **options):
    with shadowcap.record(path):
        return asyncio.run(call_asgi(app, *args, **options))


@pytest.mark.parametrize("has_inner_middleware", [False, True])
@pytest.mark.parametrize("placement", ["outermost", "added"])
def test_each_request_replays_alone_with_or_without_the_middleware(path, placement, has_inner_middleware):
    with shadowcap.record(path), TestClient(create_shop_app(placement, has_inner_middleware)) as client:
        live = [
            client.get("/orders/7?full=1"),
            client.get("/blocking"),
            client.post("/orders", json={"item": "pen"}),
            client.get("/missing"),
            client.get("/file"),
        ]
    assert [run.name for run in list_runs(path)][:3] == ["GET /orders/7", "GET /blocking", "POST /orders"]
    assert [call.arguments["item"] for call in list_runs(path)[2].calls()].count("afterwards") == 1
    for build, (index, response) in itertools.product([placement, "absent"], enumerate(live)):
        replayed_response = replay_request(path, create_shop_app(build, has_inner_middleware), index)
        assert (replayed_response.status, replayed_response.body) == (response.status_code, response.content)


def test_a_session_with_a_test_client_replays(record_and_replay):
    def scenario():
        with TestClient(create_shop_app("added", has_inner_middleware=True)) as client:
            headers = {"traceparent": f"00-{TRACE_ID}-{next(span_ids):016x}-00"}
            responses = [
                client.get("/orders/7", headers=headers),
                client.post("/orders", json={"item": "pen"}),
            ]
            return [response.json() for response in [*responses, client.get("/opening")]]

    span_ids = itertools.count(1)
    assert record_and_replay(scenario)[0]["number"] == 7


def test_a_run_describes_its_request(path):
    with shadowcap.record(path):
        TestClient(create_shop_app()).get(
            "/orders/7", headers={"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-00"}
        )
        shadowcap.entry("GET /job")(lambda path: None)("/job")
    request, job = list_runs(path)
    assert describe(request) == ("GET", "/orders/7", "/orders/{number}", 200, TRACE_ID, None)
    assert is_request(request)
    assert not is_request(job)
    with pytest.raises(ValueError, match="not an HTTP request"):
        describe(job)
    with pytest.raises(shadowcap.ShadowcapError, match="only inside"):
        send_request(create_shop_app(), request)


@pytest.mark.parametrize("has_inner_middleware", [False, True])
def test_a_changed_response_names_the_field(path, has_inner_middleware):
    record_request(
        path,
        create_shop_app(has_inner_middleware=has_inner_middleware),
        "/orders/7",
        headers=[("accept-encoding", "gzip")],
    )
    changed = create_shop_app(has_inner_middleware=has_inner_middleware, price=600)
    with pytest.raises(
        shadowcap.OutcomeChanged, match=r"return\.body\.lines\[0\]\.price +recorded 5 +now 600"
    ):
        replay_request(path, changed)
    assert (
        replay_request(path, changed, profile=shadowcap.Profile(ignore=["return.body.lines"])).status == 200
    )
    response = replay_request(path, changed, profile=shadowcap.Profile(outcome="assert"))
    assert response.json()["lines"] == [{"price": 600}]


@pytest.mark.parametrize("placement", ["outermost", "added"])
def test_an_exception_is_reproduced_until_it_is_fixed(path, placement):
    with pytest.raises(ZeroDivisionError):
        record_request(path, create_shop_app(placement, debug=True), "/broken")
    description = describe(list_runs(path)[0])
    assert (description.status, description.route) == (500, "/broken")
    assert description.error.startswith("ZeroDivisionError: ")
    response = replay_request(path, create_shop_app("absent", debug=True))
    assert (response.status, type(response.error)) == (500, ZeroDivisionError)
    with pytest.raises(shadowcap.OutcomeChanged, match="recorded 500 +now 200"):
        replay_request(path, create_shop_app(price=6))


def test_the_request_body_replays_in_its_recorded_chunks(path):
    assert record_request(path, create_shop_app(), "/chunks", [b"a" * 3, b"b" * 5, b"c"]) == b"[3,5,1,0]"
    assert replay_request(path, create_shop_app()).json() == [3, 5, 1, 0]


def test_a_truncated_request_body_replays_truncated(path):
    record_request(path, create_shop_app(), "/chunks", [b"a" * 3, b"b" * 5], is_body_complete=False)
    assert [call.operation for call in list_runs(path)[0].calls()] == ["count"]
    assert replay_request(path, create_shop_app()).error is None


def test_reading_an_unrecorded_request_body_fails(path):
    record_request(path, create_shop_app(), "/missing", [b"unread"])
    assert b"unread" not in read_stored_bytes(path)
    app = create_shop_app()
    app.post("/missing")(app.routes[-5].endpoint)
    with pytest.raises(shadowcap.MissingCall, match="read further"):
        replay_request(path, app)


@pytest.mark.parametrize(("spec", "has_inner_middleware"), [("2.3", False), ("2.3", True), ("2.4", False)])
def test_an_infinite_stream_ends_at_the_recorded_disconnect(path, spec, has_inner_middleware):
    with contextlib.suppress(ClientDisconnect):
        record_request(
            path,
            create_shop_app(has_inner_middleware=has_inner_middleware),
            "/events",
            chunk_limit=3,
            spec=spec,
        )
    body = list_runs(path)[0].result["body"].encode()
    assert body.count(b"\n") >= 3
    assert replay_request(path, create_shop_app(has_inner_middleware=has_inner_middleware)).body == body


def test_a_poll_for_the_disconnect_sees_it_at_the_recorded_time(path):
    def create_polling_app(disconnected):
        app = FastAPI()

        @app.get("/")
        async def wait(request: Request):
            for poll_index in itertools.count():
                if await request.is_disconnected():
                    return None
                if stock.count(poll_index) and poll_index == 3:
                    disconnected.set()

        return ShadowcapMiddleware(app)

    async def serve_request():
        disconnected, messages = asyncio.Event(), [{"type": "http.request"}]

        async def receive():
            return messages.pop() if messages else await disconnected.wait() and {"type": "http.disconnect"}

        scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}
        await create_polling_app(disconnected)(scope, receive, lambda message: asyncio.sleep(0))

    with shadowcap.record(path):
        asyncio.run(serve_request())
    assert len(list(list_runs(path)[0].calls())) == 4
    assert replay_request(path, create_polling_app(asyncio.Event())).status == 200


def test_large_bodies_use_bounded_memory_and_are_compared(path):
    def create_echo_app(last_chunk):
        async def app(scope, receive, send):
            await send({"type": "http.response.start", "status": 200, "headers": iter([(b"a", b"b")])})
            while (message := await receive())["more_body"]:
                await send({"type": "http.response.body", "body": message["body"], "more_body": True})
            await send({"type": "http.response.body", "body": last_chunk})

        return ShadowcapMiddleware(app)

    chunk = bytes(range(256)) * 256
    with shadowcap.record(path):
        tracemalloc.start()
        try:
            asyncio.run(call_asgi(create_echo_app(b"end"), "/", [chunk] * 240, chunk_limit=1))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < len(chunk) * 240 * 0.7
    response = replay_request(path, create_echo_app(b"end"))
    assert (len(response.body), response.header("A")) == (len(chunk) * 239 + 3, "b")
    with pytest.raises(shadowcap.OutcomeChanged, match="sha256"):
        replay_request(path, create_echo_app(b"END"))


def test_concurrent_requests_and_a_leaked_context_are_separate_runs(path):
    async def serve_request():
        app, leaked_tasks = create_shop_app(), []

        async def leaking_app(scope, receive, send):
            leaked_tasks.append(asyncio.create_task(call_asgi(app, "/orders/9")))
            await app.app(scope, receive, send)

        first = [call_asgi(app, f"/orders/{number}") for number in range(3)]
        bodies = await asyncio.gather(*first, call_asgi(ShadowcapMiddleware(leaking_app), "/orders/8"))
        return [*bodies, await leaked_tasks[0]]

    with shadowcap.record(path):
        live = asyncio.run(serve_request())
    assert [run.parent for run in list_runs(path)] == [None] * 5
    assert [replay_request(path, create_shop_app(), index).body for index in range(5)] == live


def test_wrapping_twice_makes_one_run(path):
    live = record_request(path, ShadowcapMiddleware(create_shop_app("added")), "/orders/7")
    assert len(list_runs(path)) == 1
    assert replay_request(path, create_shop_app("added")).body == live


def test_start_up_serves_every_request_and_the_server_outlives_each_replay(path):
    with shadowcap.record(path), TestClient(create_shop_app()) as client:
        live = [client.get("/opening").json(), client.get("/blocking").json()]
    runs, bodies = list_runs(path), []
    with contextlib.ExitStack() as stack:
        for run in runs:
            with shadowcap.replay(path, run=run.id):
                server = server if bodies else stack.enter_context(Server(create_shop_app("absent")))  # noqa: F821
                bodies.append(server.send_request(run).json())
                if run is runs[-1]:
                    stack.close()
    assert bodies == live


def test_a_failed_start_up_is_reported():
    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield 1 / 0

    with pytest.raises(shadowcap.ShadowcapError, match="(?s)startup failed.*ZeroDivisionError"):
        Server(FastAPI(lifespan=lifespan)).__enter__()


def test_a_websocket_passes_through(path):
    with shadowcap.record(path), TestClient(create_shop_app()).websocket_connect("/socket") as websocket:
        websocket.send_text("hello")
        assert websocket.receive_text() == "HELLO"
    assert list_runs(path) == []


def test_an_unrecordable_message_reaches_the_server_and_marks_the_run_incomplete(path):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [("not", "bytes")]})
        await send({"type": "http.response.body", "body": b"served"})

    assert record_request(path, ShadowcapMiddleware(app)) == b"served"
    assert not list_runs(path)[0].complete


@pytest.mark.parametrize("session", ["record", "capture"])
def test_an_in_process_subrequest_is_part_of_the_run(path, session):
    app = create_shop_app("added", has_inner_middleware=True)

    @app.get("/both")
    async def get_both_orders():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop") as client:
            return [
                response.json()
                for response in await asyncio.gather(client.get("/orders/1"), client.get("/orders/2"))
            ]

    with getattr(shadowcap, session)(path):
        live = asyncio.run(call_asgi(app, "/both"))
    assert len(list_runs(path)) == 1
    assert replay_request(path, app).body == live


def test_a_server_whose_thread_has_no_context_is_recorded(path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(
            uvicorn.Config(create_shop_app(has_inner_middleware=True), log_config=None, lifespan="off")
        )
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                client.get("/missing")
                with shadowcap.record(path):
                    live = [client.post("/orders", json={"item": "x" * 200_000}), client.get("/blocking")]
                    while server.server_state.tasks:
                        time.sleep(0.001)
        finally:
            server.should_exit = True
            thread.join()
    assert [
        replay_request(path, create_shop_app(has_inner_middleware=True), index).body for index in (0, 1)
    ] == [response.content for response in live]


def test_a_capture_is_sealed_at_shutdown_even_if_the_application_has_no_lifespan(path):
    async def app(scope, receive, send):
        if scope["type"] != "http":
            raise ValueError(f"only HTTP, not {scope['type']}")
        await JSONResponse(None)(scope, receive, send)

    with shadowcap.capture(path):
        with TestClient(ShadowcapMiddleware(app)) as client:
            client.get("/")
        assert shadowcap.open_journal(path).status == "sealed"


@pytest.mark.parametrize("has_inner_middleware", [False, True])
def test_a_disconnect_in_any_event_loop_iteration_replays(path, has_inner_middleware):
    async def serve_request(iteration_count):
        messages = [{"type": "http.request"}]

        async def receive():
            for _ in range(0 if messages else iteration_count):
                await asyncio.sleep(0)
            return messages.pop() if messages else {"type": "http.disconnect"}

        async def send(message):
            pass

        scope = {"type": "http", "method": "GET", "path": "/events", "query_string": b"", "headers": []}
        await app(scope, receive, send)

    app = create_shop_app(has_inner_middleware=has_inner_middleware, event_interval=1e-9)
    with shadowcap.capture(path):
        for iteration_count in range(24):
            asyncio.run(serve_request(iteration_count))
    bodies = [replay_request(path, app, index).text for index in range(24)]
    assert bodies == [run.result.get("body", "") for run in list_runs(path)]
    assert len({body.count("\n") for body in bodies}) > 2
