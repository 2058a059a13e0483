import shlex

STYLES = """
    import unittest
    pytestmark = pytest.mark.shadowcap

    @pytest.fixture
    def around():
        yield get("/before")
        get("/after")

    def test_fixture(around): assert (around, get("/body")) == ("before", "body")
    def test_no_calls(): pass

    @pytest.mark.parametrize("name", ["a", "b"])
    def test_each(name): assert get("/" + name) == name

    class TestGroup:
        def test_fixture(self): assert get("/method") == "method"

    class Case(unittest.TestCase):
        @classmethod
        def setUpClass(cls): cls.shared = get("/class")
        def setUp(self): self.own = get("/own")
        def tearDown(self): get("/down")
        def test_case(self): self.assertEqual((self.shared, self.own), ("class", "own"))
"""


def test_every_style_of_test_replays_with_the_service_stopped(project):
    project.write(STYLES)
    assert "journals: 7 recorded" in project.record().summary
    assert project.list_call_paths("test_it/test_fixture") == ["/before", "/body", "/after"]
    assert project.list_call_paths("test_it/Case-test_case-*") == ["/own", "/down"]
    assert project.list_call_paths("test_it/fixtures/Case-*") == ["/class"]
    run = project.replay()
    assert list(run.outcomes.values()) == ["PASSED"] * 6
    assert run.summary == "journals: 7 replayed\nfidelity: 7 of 7 exact in every dimension\n"


def test_a_missing_journal_fails_with_a_command_that_records_it(project):
    project.write("""
        pytestmark = pytest.mark.shadowcap
        @pytest.mark.parametrize("text", ["it's a $name"])
        def test_call(text): get("/a")
        def test_no_calls(): pass
        def test_skips_itself(): pytest.skip()
    """)
    run = project.run(status=1)
    assert list(run.outcomes.values()) == ["FAILED", "FAILED"]
    assert "journals/test_it/test_no_calls.scap is missing" in run.output
    assert (project.api.seen, project.read_journals(), run.summary) == ([], {}, "journals: 2 missing\n")
    command = run.output.partition("To record it: pytest ")[2].splitlines()[0]
    project.run(*shlex.split(command))
    assert project.list_call_paths("test_it/*") == ["/a"]


def test_once_records_only_what_is_missing_and_off_touches_nothing(project):
    first = "pytestmark = pytest.mark.shadowcap\ndef test_a(): get('/a')\n"
    project.write(first)
    project.run("--shadowcap=once")
    before = project.read_journals()
    project.write(first + "def test_b(shadowcap_session): get('/b'); print('is', type(shadowcap_session))")
    assert "Recording'>" in project.run("--shadowcap=once", "-s").output
    assert project.api.seen == ["/a", "/b"]
    after = project.read_journals()
    assert len(after) == 2 and before.items() < after.items()
    assert "is <class 'NoneType'>" in project.run("--shadowcap=off", "-s").output
    assert (project.api.seen, project.read_journals()) == (["/a", "/b", "/a", "/b"], after)


def test_only_a_test_that_passes_replaces_its_journal(project):
    project.write("""
        import unittest
        pytestmark = pytest.mark.shadowcap
        AGAIN = "AGAIN" in os.environ

        @pytest.fixture(autouse=True)
        def call(): get("/a")

        @pytest.fixture
        def bad_teardown():
            yield
            assert not AGAIN

        def test_passes(): AGAIN or get("/removed")
        def test_fails(): assert not AGAIN
        def test_skips(): AGAIN and pytest.skip()
        def test_xfails(): AGAIN and pytest.xfail()
        def test_teardown(bad_teardown): pass
        @pytest.mark.xfail(AGAIN, reason="", strict=True)
        def test_strict(): pass
        class Case(unittest.TestCase):
            def test_fails(self): self.assertFalse(AGAIN)
            def test_subtest(self):
                with self.subTest(): self.assertFalse(AGAIN)
    """)
    project.record()
    before = project.read_journals()
    run = project.record(status=1, AGAIN="1")
    changed = [name for name, content in project.read_journals().items() if content != before[name]]
    assert changed == ["journals/test_it/test_passes.scap"]
    assert project.list_call_paths("test_it/test_passes") == ["/a"]
    assert "journals: 1 recorded, 7 not saved" in run.summary
    assert len(list((project.root / "journals/test_it").iterdir())) == 8


def test_every_test_id_gets_a_unique_file_in_the_journal_directory(project):
    ids = ["a", "A", "a/b", "a_b", "a-b", "../../up", "..", "é", "日本", "x" * 400, "x" * 401, "\0", " ", ""]
    project.write(f"""
        @pytest.mark.shadowcap
        @pytest.mark.parametrize("number", range({len(ids)}), ids={ids!r})
        def test_id(number): assert get(f"/{{number}}") == str(number)
    """)
    project.record()
    names = {name.lower() for name in project.read_journals()}
    assert len(names) == len(ids)
    assert all(name.rpartition("/")[0] == "journals/test_it" and len(name) < 120 for name in names)
    project.replay()


def test_with_no_marked_test_no_engine_is_loaded(project):
    (project.root / "pyproject.toml").write_text("[tool.pytest.ini_options]")
    project.write("""
        import sys
        def test_live():
            assert get("/a") == "a"
            assert "shadowcap._session" not in sys.modules
    """)
    assert project.record().summary == ""
    assert project.read_journals() == {}


def test_it_loads_beside_other_recorders(project):
    project.write("@pytest.mark.shadowcap\ndef test_a(): get('/a')")
    project.record(plugins=["pytest_recording.plugin"])
    assert project.replay(plugins=["cassetter.pytest_plugin"]).outcomes == {"test_a": "PASSED"}
