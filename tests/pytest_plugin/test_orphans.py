MODULE = """
    pytestmark = pytest.mark.shadowcap
    @pytest.fixture(scope="module")
    def shared(): get("/a")
    def test_stays(): pass
"""


def list_orphans(run):
    return run.summary.partition("no test uses:\n")[2].split()


def test_orphans_are_listed_only_without_test_selection(project):
    project.write(MODULE + "    def test_goes(shared): pass")
    for name in "test_deleted.py", "test_optional.py":
        project.write(MODULE, name)
    project.record()
    project.write(MODULE)
    (project.root / "test_deleted.py").unlink()
    orphaned = ["journals/test_deleted/test_stays.scap", "journals/test_it/test_goes.scap"]
    assert list_orphans(project.replay()) == [
        orphaned[0],
        "journals/test_it/fixtures/shared.scap",
        orphaned[1],
    ]
    assert list_orphans(project.replay("-k", "stays")) == []
    assert list_orphans(project.replay("test_it.py::test_stays")) == []
    assert list_orphans(project.replay("test_optional.py")) == orphaned[:1]
    project.write("pytest.importorskip('not_installed')", "test_optional.py")
    assert list_orphans(project.replay()) == orphaned


def test_an_old_journal_is_stale_and_still_replays(project):
    project.write(MODULE)
    project.record()
    project.configure("max_age_days = 1e-9")
    assert project.replay().summary.endswith("  journals/test_it/test_stays.scap  recorded 0 days ago\n")
