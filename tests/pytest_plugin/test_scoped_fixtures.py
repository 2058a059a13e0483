import zstandard

XDIST = ["xdist.plugin"]
LOGINS = """
    @pytest.fixture(scope="session")
    def ann():
        token = get("/login")["access_token"]
        yield token
        get("/logout", headers={"authorization": f"Bearer {token}"})

    @pytest.fixture(scope="session")
    def bob(): return get("/login")["access_token"]
"""
USES_LOGINS = """
    pytestmark = pytest.mark.shadowcap

    @pytest.mark.parametrize("number", range(3))
    def test_header(ann, bob, number):
        token = bob if "SWAP" in os.environ else ann
        assert get("/me", headers={"authorization": f"Bearer {token}"}) == "me"

    def test_path(ann): assert get(f"/revoke/{ann}") == "revoke"
"""


def test_a_login_fixture_is_recorded_once_and_its_token_never(project):
    project.configure("stable_text = true")
    project.write(LOGINS, "conftest.py")
    project.write(USES_LOGINS)
    project.record()
    assert project.list_call_paths("fixtures/ann") == ["/login"]
    assert project.list_call_paths("fixtures/ann.teardown") == ["/logout"]
    assert project.list_call_paths("test_it/test_header-0-*") == ["/me"]
    for content in project.read_journals().values():
        decompressed = zstandard.ZstdDecompressor().stream_reader(content, read_across_frames=True).read()
        assert b"127.0.0.1" in decompressed and b"planted-token" not in decompressed
    texts = [path.read_text() for path in project.root.rglob("*.scap.txt")]
    assert len(texts) == 7 and not any("planted-token" in text for text in texts)
    project.replay("test_it.py::test_path", "test_it.py::test_header[2]")
    swapped = project.replay("-k", "header", status=1, SWAP="1")
    assert list(swapped.outcomes.values()) == ["FAILED"] * 3


def test_workers_record_and_replay_with_one_summary(project):
    project.write(LOGINS, "conftest.py")
    project.write(USES_LOGINS)
    assert project.record("-n2", plugins=XDIST).summary == "journals: 7 recorded\n"
    (project.root / "journals/test_it/test_gone.scap").touch()
    summary = project.replay("-n2", plugins=XDIST).summary
    assert summary.startswith("journals: 7 replayed\nfidelity: 0 of 7 exact")
    assert "values qualified in 7" in summary
    assert summary.endswith("no test uses:\n  journals/test_it/test_gone.scap\n")


def test_an_unmarked_test_never_gets_a_replayed_value_nor_a_marked_one_a_live_value(project):
    project.write("""
        @pytest.fixture(scope="module")
        def ticket(): return get("/ticket")
        @pytest.fixture(scope="module")
        def derived(ticket): return ticket
        @pytest.fixture(scope="module")
        def quiet(): print("quiet is set up")

        def test_first(derived, quiet): print("got", derived)
        @pytest.mark.shadowcap
        def test_marked(derived, quiet): print("got", derived)
        def test_last(derived, quiet): print("got", derived)
    """)

    def get_tickets(run):
        assert run.output.count("quiet is set up") == 1
        return [part.split()[0] for part in run.output.split("got ")[1:]]

    assert get_tickets(project.record("-s")) == ["1", "1", "1"]
    assert get_tickets(project.run("-s")) == ["2", "1", "3"]


def test_a_fixture_from_getfixturevalue_is_set_up_again_between_marked_and_unmarked_tests(project):
    project.write("""
        @pytest.fixture(scope="module")
        def ticket():
            yield get("/ticket")
            get("/return")

        def test_first(request): print("got", request.getfixturevalue("ticket"))
        @pytest.mark.shadowcap
        def test_marked(request): print("got", request.getfixturevalue("ticket"), get("/marked"))
        def test_last(request): print("got", request.getfixturevalue("ticket"))
    """)

    def get_tickets(run):
        return [part.split()[0] for part in run.output.split("got ")[1:]]

    assert get_tickets(project.record("-s")) == ["1", "3", "3"]  # the service numbers every request
    assert project.list_call_paths("test_it/test_marked") == ["/marked"]
    assert get_tickets(project.run("-s")) == ["6", "3", "8"]


def test_each_parameter_and_each_override_has_its_own_journal(project):
    project.write("@pytest.fixture(scope='module')\ndef name(): return get('/base')", "conftest.py")
    project.write("""
        pytestmark = pytest.mark.shadowcap
        @pytest.fixture(scope="module")
        def name(name): return name + get("/override")
        @pytest.fixture(scope="session", params=["eu", "us"])
        def region(request): return request.param
        @pytest.fixture(scope="module")
        def bucket(region):
            yield get("/" + region)
            get("/drop" + region)

        def test_bucket(bucket, region, name): assert (bucket, name) == (region, "baseoverride")
    """)
    project.record()
    assert len([name for name in project.read_journals() if "/fixtures/" in name]) == 6
    project.replay("-k", "us")
    assert "Orphaned" not in project.replay().summary


def test_a_fixture_serves_one_test_alone_with_its_handles_ids_and_late_finalizers(project):
    project.write("""
        import sqlite3, uuid
        pytestmark = pytest.mark.shadowcap

        @pytest.fixture(scope="module")
        def database():
            connection = shadowcap.wrap(sqlite3.connect, resource="db")(":memory:")
            yield connection
            connection.close()
        @pytest.fixture(scope="module")
        def prefix(): return uuid.uuid4().hex
        @pytest.fixture(scope="module")
        def late(): return get("/late")
        @pytest.fixture(scope="module")
        def make(request):
            return lambda name: request.addfinalizer(lambda: get("/delete" + name))

        @pytest.mark.parametrize("name", ["a", "b"])
        def test_make(request, database, prefix, make, name):
            make(name)
            assert get("/" + prefix) == prefix
            assert request.getfixturevalue("late") == "late"
            assert database.execute("select ?", [name]).fetchone() == (name,)
    """)
    project.record()
    assert project.list_call_paths("test_it/fixtures/make.teardown") == ["/deleteb", "/deletea"]
    assert project.list_call_paths("test_it/fixtures/late") == ["/late"]
    project.replay("test_it.py::test_make[b]")


def test_a_fixture_journal_changes_only_with_a_passing_test_and_is_reported(project):
    tests = """
        pytestmark = pytest.mark.shadowcap
        @pytest.fixture(scope="module")
        def ticket(): return get("/ticket")
        def test_a(ticket): assert "FAIL" not in os.environ
    """
    project.write(tests)
    project.record()
    before = project.read_journals()
    project.record(status=1, FAIL="1")
    assert project.read_journals() == before
    project.write(tests + "    def test_b(ticket): assert ticket == 3")
    summary = project.run("--shadowcap=once").summary
    assert before.items() < project.read_journals().items()
    assert summary.endswith("without xdist:\n  journals/test_it/fixtures/ticket.scap\n")
