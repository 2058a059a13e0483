"""The API for third-party adapters, and the handling of a client that cannot be hooked."""

import re
from pathlib import Path

import pytest

import shadowcap
import shadowcap.adapters
from shadowcap.adapters import Endpoint, Translation, registry

MANUAL = (Path(__file__).parents[2] / "docs/adapters.md").read_text()
LIBRARY = """
__version__ = {version!r}
served = []

class Client:
    address = "kv.invalid:1"

    def get(self, key):
        served.append(key)
        return key.upper()
"""


@pytest.fixture
def install(tmp_path):
    """Put a client library and the manual's adapter for it on the path, as an installer would."""

    def install_version(version, change=lambda adapter: adapter):
        (tmp_path / "tinykv.py").write_text(LIBRARY.format(version=version))
        (tmp_path / "shadowcap_tinykv.py").write_text(
            change(re.search(r"(?s)```python\n(.*?)```", MANUAL)[1])
        )
        (info := tmp_path / "shadowcap_tinykv-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shadowcap-tinykv\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[shadowcap.adapters]\ntinykv = shadowcap_tinykv:hooks\n")

    return install_version


def test_the_public_names():
    expected = "Endpoint Hook Line Translation Unsupported hook_library patch"
    assert shadowcap.adapters.__all__ == expected.split()


def test_an_installed_adapter_is_found_and_records_its_library(install, run_python):
    install("1.4")
    process = run_python("""
        import shadowcap
        with shadowcap.record("run.scap", adapters=["tinykv"]):
            import tinykv
            tinykv.Client().get("a")
        with shadowcap.replay("run.scap"):
            print(tinykv.Client().get("a"), tinykv.served)
        calls = shadowcap.open_journal("run.scap").calls()
        print([(call.resource, call.operation, call.arguments) for call in calls])
    """)
    assert process.stdout == "A ['a']\n[('kv', 'get', {'key': 'a'})]\n"


def test_with_none_installed_a_session_reads_no_package_metadata(run_python):
    process = run_python("""
        import importlib.metadata, sys, shadowcap
        del importlib.metadata.PathDistribution.read_text
        importlib.metadata.Distribution.read_text = lambda *_: print("read")
        with shadowcap.record("run.scap"):
            print({"redis", "grpc"} & set(sys.modules))
    """)
    assert process.stdout == "set()\n"


def test_an_adapter_is_loaded_only_with_its_library(run_python):
    process = run_python("""
        import sys, shadowcap.adapters

        def loaded():
            prefix = "shadowcap.adapters."
            names = {name.removeprefix(prefix) for name in sys.modules if name.startswith(prefix)}
            names -= {"channel", "library_hook", "registry"}
            names -= {"_sql", "_sql.postgres", "_sql.postgres.libpq_guard"}
            return sorted({sys.modules[prefix + name].__package__.removeprefix(prefix) for name in names})

        print({"asyncio", "wrapt"} & set(sys.modules))
        with shadowcap.record("run.scap"):
            print(loaded())
            import aiosqlite  # which is partially imported when it imports sqlite3
            print(loaded())

            async def query():
                async with aiosqlite.connect("shop.db") as database:
                    await (await database.cursor()).execute("SELECT 1")

            sys.modules["asyncio"].run(query())
        print({call.resource for call in shadowcap.open_journal("run.scap").calls()})
    """)
    assert process.stdout.splitlines() == ["set()", "[]", "['_sql', '_sql.sqlite3']", "{'shop.db'}"]
    assert not process.stderr


@pytest.mark.parametrize(("name", "packages"), registry._BUILT_IN_ADAPTERS.items())
def test_the_registry_waits_for_every_module_that_an_adapter_hooks(name, packages):
    hooks = [hook for package in packages for hook in registry._select_package_hooks(name, package, None)]
    assert sorted(hook.name for hook in hooks) == sorted(
        hook.name for hook in registry._create_built_in_hooks(name)
    )


def test_an_adapter_that_cannot_be_loaded_is_logged_and_skipped(install, run_python):
    install("1.4", lambda adapter: "import absent_module")
    process = run_python("import shadowcap\nwith shadowcap.record('run.scap'): pass")
    assert "the adapter tinykv (shadowcap_tinykv:hooks) could not be loaded" in process.stderr


USE = """
    import shadowcap

    def attempt(session, use):
        try:
            with session:
                import tinykv
                use(tinykv.Client())
        except shadowcap.ShadowcapError as error:
            print(type(error).__name__, repr(" ".join([str(error), *getattr(error, "__notes__", ())])))
        else:
            print("passed")

    def swallow(client):
        try:
            client.get("swallowed")
        except Exception:
            pass

    job = shadowcap.entry("job")(lambda key: __import__("tinykv").Client().get(key) if key else None)
    attempt(shadowcap.record("idle.scap"), lambda client: None)
    attempt(shadowcap.record("off.scap", adapters=["http"]), lambda client: client.get("off"))
    attempt(shadowcap.record("port.scap"), lambda client: shadowcap.wrap(client).get("port"))
    attempt(shadowcap.record("used.scap"), lambda client: client.get("recorded"))
    attempt(shadowcap.replay("idle.scap"), swallow)
    attempt(shadowcap.replay("used.scap"), lambda client: None)
    attempt(shadowcap.capture("captures"), lambda client: (job("first"), job(""), job("third")))
    for run in shadowcap.open_journal("captures").runs():
        session = shadowcap.replay("captures", run=run.id)
        try:
            with session:
                job("")
        except shadowcap.ReplayError:
            pass
        print(session.fidelity.coverage.status)
    print(__import__("tinykv").served)
"""


@pytest.mark.parametrize(
    ("version", "change", "reason"),
    [
        ("2.0", lambda adapter: adapter, "has not been tested"),
        (
            "1.4",
            lambda adapter: adapter.replace("recorded_get)]", "recorded_get), patch(tinykv, 'gone', id)]"),
            "gone",
        ),
        ("1.4", lambda adapter: adapter.replace("patch(tinykv.Client", "patch(tinykv.Gone"), "Gone"),
    ],
    ids=["untested", "fails to install", "fails to be made"],
)
def test_a_version_that_cannot_be_hooked_is_never_used_silently(
    install, run_python, tmp_path, version, change, reason
):
    install(version, change)
    process = run_python(USE)
    idle, off, port, recorded, replayed, later, captured, *coverage, served = process.stdout.splitlines()
    assert [idle, off, port, captured] == ["passed"] * 4
    for message, error in (recorded, "ShadowcapError"), (replayed, "LiveCallBlocked"):
        assert re.match(rf"{error} .*tinykv {version}: .*{reason}.*Install a supported tinykv>=1,<2", message)
    assert re.match(rf"IncompleteCapture .*unsupported client tinykv {version}", later)
    assert coverage == ["failed", "exact", "failed"]
    assert served == "['off', 'port', 'first', 'third']"
    assert process.stderr.count(f"shadowcap cannot hook tinykv {version}") == 1
    runs = shadowcap.open_journal(tmp_path / "captures").runs()
    assert [run.complete for run in runs] == [False, True, False]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["http"], "aiohttp http.client httpx websockets"),
        (["SQLAlchemy"], "asyncpg psycopg psycopg2 pymysql sqlite3"),
        (["django", "redis"], "psycopg psycopg2 pymysql redis sqlite3"),
        (["boto3", "requests", "grpcio"], "grpc http.client"),
    ],
)
def test_groups_and_aliases_name_adapters(names, expected):
    assert registry.resolve_adapter_names(names) == expected.split()


def test_an_unknown_adapter_is_refused_with_the_choices(path):
    with pytest.raises(ValueError, match="no adapter 'reddis'; there are .*redis"):
        shadowcap.record(path, adapters=["reddis"])


def test_the_manual_lists_every_adapter():
    assert set(re.findall(r"(?m)^\| \[`(.+?)`\]", MANUAL)) == set(registry.ADAPTERS)


def test_a_failing_translation_never_reaches_the_caller(path):
    class Broken(Translation):
        def store(self, result):
            raise ValueError

    def call():
        return Endpoint("redis", "kv").line().call("get", {}, lambda: "live", translation=Broken())

    with shadowcap.record(path):
        assert call() == "live"
    with pytest.raises(shadowcap.IncompleteCapture), shadowcap.replay(path):
        call()
