from importlib.metadata import version

import pytest

ASYNC = """
    import asyncio, uuid
    pytestmark = [pytest.mark.shadowcap, MARK]

    @pytest.fixture(scope="module")
    def anyio_backend(): return "asyncio"

    @MODULE_FIXTURE
    async def session():
        async with httpx.AsyncClient(base_url=API, verify=False) as session:
            await session.get("/open")
            yield session
            await session.get("/close")

    @FUNCTION_FIXTURE
    async def around(session):
        yield (await session.get("/before")).json()
        await session.get("/after")

    @pytest.mark.parametrize("number", range(2))
    async def test_tasks(session, around, number):
        name = uuid.uuid4().hex
        await asyncio.sleep(0.01)
        responses = await asyncio.gather(session.get("/" + name), session.get("/b"))
        assert [around, *(response.json() for response in responses)] == ["before", name, "b"]

    async def test_independent():
        name = uuid.uuid4().hex
        assert get("/" + name) == name

    async def test_unused(around): "NEW" in os.environ or get("/old")
"""
PLUGINS = {
    "anyio.pytest_plugin": """MARK = pytest.mark.anyio
    MODULE_FIXTURE, FUNCTION_FIXTURE = pytest.fixture(scope="module"), pytest.fixture""",
    "pytest_asyncio.plugin": """import pytest_asyncio
    MARK = pytest.mark.asyncio(loop_scope="module")
    MODULE_FIXTURE = pytest_asyncio.fixture(scope="module", loop_scope="module")
    FUNCTION_FIXTURE = pytest_asyncio.fixture(loop_scope="module")""",
}
if version("pytest-asyncio").startswith("0.21."):  # the release for pytest 7 has no loop_scope
    PLUGINS["pytest_asyncio.plugin"] = """import pytest_asyncio
    MARK = pytest.mark.asyncio
    MODULE_FIXTURE, FUNCTION_FIXTURE = pytest_asyncio.fixture(scope="module"), pytest_asyncio.fixture
    @pytest.fixture(scope="module")
    def event_loop():
        yield (loop := asyncio.new_event_loop())
        loop.close()"""


@pytest.mark.parametrize("plugin", PLUGINS)
def test_async_tests_and_fixtures_replay_in_any_order(project, plugin):
    project.write(f"\n    {PLUGINS[plugin]}{ASYNC}")
    project.record(plugins=[plugin])
    assert project.list_call_paths("test_it/test_unused") == ["/before", "/old", "/after"]
    assert project.list_call_paths("test_it/fixtures/session") == ["/open"]
    assert project.list_call_paths("test_it/fixtures/session.teardown") == ["/close"]
    order = [
        f"test_it.py::{name}"
        for name in ("test_independent", "test_tasks[1]", "test_unused", "test_tasks[0]")
    ]
    assert "6 of 6 exact" in project.replay(*order, plugins=[plugin]).summary
    run = project.replay("-k", "unused", plugins=[plugin], status=1, NEW="1")
    assert run.outcomes == {"test_unused": "FAILED"}


APP = """
    import socket, threading, time, fastapi, fastapi.testclient, uvicorn
    pytestmark = pytest.mark.shadowcap
    app = fastapi.FastAPI()

    @app.get("/sync/{name}")
    def in_thread(name: str): return os.environ["BUILD"] + get("/" + name)

    @app.get("/async/{name}")
    async def on_loop(name: str):
        async with httpx.AsyncClient(verify=False) as outbound:
            return os.environ["BUILD"] + (await outbound.get(f"{API}/{name}")).json()

    def embedded():
        with fastapi.testclient.TestClient(app) as browser: yield browser

    def served():
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        while not server.started: time.sleep(0.01)
        url = "http://127.0.0.1:%d" % listener.getsockname()[1]
        with httpx.Client(base_url=url, verify=False) as browser:
            yield browser
        server.should_exit = True
        thread.join()

    browser = pytest.fixture(globals()[os.environ["KIND"]], scope=os.environ["SCOPE"], name="browser")

    @pytest.mark.parametrize("name", ["a", "b"])
    def test_app(browser, name):
        for route in "sync", "async":
            assert browser.get(f"/{route}/{name}").json() == os.environ["BUILD"] + name
            time.sleep(0.12)
"""


@pytest.mark.parametrize("scope", ["function", "session"])
@pytest.mark.parametrize("kind", ["embedded", "served"])
def test_the_tests_own_app_really_runs_and_only_its_service_is_replayed(project, kind, scope):
    project.write(APP)
    project.record(KIND=kind, SCOPE=scope, BUILD="old")
    assert project.list_call_paths("test_it/test_app-b-*") == ["/b", "/b"]
    project.replay("test_it.py::test_app[b]", "test_it.py::test_app[a]", KIND=kind, SCOPE=scope, BUILD="new")


def test_a_sleep_that_may_wait_for_something_live_is_real(project):
    project.write("""
        import subprocess, threading, time
        pytestmark = pytest.mark.shadowcap

        @pytest.fixture
        def started():
            event = threading.Event()
            threading.Timer(0.05, event.set).start()
            time.sleep(0.5)
            return event.is_set()

        def test_fixture(started): assert started
        def test_process():
            with subprocess.Popen(["sleep", "0.05"]) as process:
                time.sleep(0.5)
                assert process.poll() == 0
    """)
    project.record()
    assert list(project.replay().outcomes.values()) == ["PASSED"] * 2
