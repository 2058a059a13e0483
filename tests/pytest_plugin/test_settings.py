import pytest

from shadowcap.pytest_plugin.settings import read_project_settings


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("ignor = []", "unknown key 'ignor'. Did you mean ignore?"),
        ("stable-text = true", "Did you mean stable_text?"),
        ('ignore = "query.ts"', "ignore must be a list of field paths"),
        ('ignore = ["body["]', "body["),
        ('stable_text = "yes"', "stable_text must be true or false, not 'yes'"),
        ("stall_limit = true", "stall_limit must be a positive number of seconds"),
        ('hosts = ["api"]', "hosts must be a table"),
        ('adapters = ["htpx"]', "there is no adapter 'htpx'"),
        ('directory = "../up"', "directory must be a directory name"),
        ("ignore = [", "Invalid value"),
    ],
)
def test_a_bad_project_setting_is_named(tmp_path, table, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.shadowcap]\n{table}")
    with pytest.raises(pytest.UsageError) as raised:
        read_project_settings(tmp_path)
    assert message in str(raised.value) and "pyproject.toml" in str(raised.value)


def test_settings_are_read_from_a_parent_directory_with_bom_and_crlf(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes(b'\xef\xbb\xbf[tool.shadowcap]\r\ndirectory = "tapes"\r\n')
    assert read_project_settings(tmp_path / "tests")["directory"] == "tapes"


def test_a_bad_marker_stops_its_test_before_it_runs(project):
    project.write("""
        @pytest.mark.shadowcap(ignor=["a"])
        def test_key(): get("/a")
        @pytest.mark.shadowcap("name.scap")
        def test_positional(): get("/a")
        @pytest.mark.shadowcap(directory="here")
        def test_project_only(): get("/a")
    """)
    run = project.record(status=1)
    assert (list(run.outcomes.values()), project.api.seen) == (["ERROR"] * 3, [])
    assert "@pytest.mark.shadowcap: unknown key 'ignor'" in run.output
    assert "it takes only keywords, not 'name.scap'" in run.output
    assert "directory can be set only in [tool.shadowcap]" in run.output


def test_project_module_and_test_settings_are_merged(project):
    project.configure("""
        directory = "tapes"
        stable_text = true
        ignore = ["query.a"]
        hosts = { "127.0.0.1:*" = "api" }
    """)
    project.write("""
        pytestmark = pytest.mark.shadowcap(ignore={"api": ["query.b"]})
        def call(): get("/x", params=dict.fromkeys("abc", os.environ["NOISE"]))
        @pytest.mark.shadowcap(ignore=["query.c"])
        def test_all_ignored(): call()
        def test_one_counts(): call()

        HTTP = {"aiohttp", "http.client", "httpx", "websockets"}
        def test_only_http(shadowcap_session): assert shadowcap_session._engine.adapters == HTTP
        @pytest.mark.shadowcap(adapters=["sqlite3"])
        def test_asked(shadowcap_session): assert shadowcap_session._engine.adapters == HTTP | {"sqlite3"}
    """)
    project.record(NOISE="1")
    text = project.root / "tapes/test_it/test_all_ignored.scap.txt"
    first = text.read_text()
    project.record(NOISE="1")
    assert text.read_text() == first and "api.GET" in first
    project.api.url = project.api.url.rpartition(":")[0] + ":1"
    run = project.replay(status=1, NOISE="2")
    assert [name for name, outcome in run.outcomes.items() if outcome != "PASSED"] == ["test_one_counts"]
