CHANGING_TESTS = """
    import asyncio, contextlib, socket, threading, unittest
    pytestmark = pytest.mark.shadowcap
    NEW = "NEW" in os.environ
    PATH = "/new" if NEW else "/old"

    def swallow():
        with contextlib.suppress(Exception): get(PATH)

    @pytest.fixture
    def cleanup():
        yield
        get("/cleanup")

    @pytest.fixture
    def lazy_cleanup():
        yield
        NEW or get("/cleanup")

    @pytest.fixture
    def swallowing(): swallow()

    @pytest.fixture(scope="module")
    def scoped_swallowing(): swallow()

    def test_miss(): get(PATH)
    def test_swallowed(): swallow()
    def test_swallowed_in_fixture(swallowing): pass
    def test_swallowed_in_scoped_fixture(scoped_swallowing): pass
    def test_scoped_fixture_again(scoped_swallowing): pass
    def test_swallowed_in_thread():
        thread = threading.Thread(target=swallow)
        thread.start(), thread.join()
    def test_skipped_after_miss():
        try: get(PATH)
        except Exception: pytest.skip("the service is down")
    def test_unused(cleanup): NEW or get("/old")
    def test_unused_in_job(): NEW or asyncio.run(asyncio.to_thread(get, "/old"))
    class Case(unittest.TestCase):
        def test_swallowed(self): swallow()

    def test_other_outcome(): shadowcap.entry("job")(lambda: PATH)()
    def test_unused_in_teardown(lazy_cleanup): pass
    def test_skipped_call(shadowcap_session):
        port = shadowcap.wrap(len, resource="len", name="len")
        shadowcap_session.skip("len", "len") if NEW else port("abc")
    def test_own_failure():
        assert not NEW, "its own fault"
        get("/old")
"""


def test_a_replay_that_differs_fails_the_test_itself(project):
    project.write(CHANGING_TESTS)
    project.record()
    run = project.replay("-v", status=1, NEW="1")
    assert run.outcomes.pop("test_unused_in_teardown") == "PASSED ERROR"
    assert run.outcomes.pop("test_skipped_call") == "PASSED"
    assert list(run.outcomes.values()) == ["FAILED"] * 12, run.output
    assert "record again: pytest --shadowcap=record test_it.py::test_miss" in run.output
    assert "its own fault" in run.output
    assert '@pytest.mark.shadowcap(ignore=["url"])' in run.output
    assert '@pytest.mark.shadowcap(outcome="assert")' in run.output
    assert "shadowcap_session.skip(" in run.output
    assert "Profile(" not in run.output and " replay.skip(" not in run.output
    stale = run.summary.partition("Stale journals")[2]
    assert "test_unused.scap  1 recorded call was not made" in stale
    assert "fixtures/scoped_swallowing.scap" in stale
    assert "test_own_failure" not in stale


def test_a_damaged_journal_fails_its_test_and_no_other(project):
    project.write("""
        pytestmark = pytest.mark.shadowcap
        @pytest.fixture
        def call(): get("/a")
        def test_garbage(): pass
        def test_truncated(call): pass
        def test_complete(call): pass
    """)
    project.record()
    directory = project.root / "journals/test_it"
    (directory / "test_garbage.scap").write_text("version https://git-lfs\n")
    (directory / "test_truncated.scap").write_bytes((directory / "test_truncated.scap").read_bytes()[:-20])
    run = project.replay(status=1)
    assert run.outcomes == {"test_garbage": "FAILED", "test_truncated": "FAILED", "test_complete": "PASSED"}


def test_only_local_sockets_and_programs_stay_live_and_that_can_be_turned_off(project):
    project.write("""
        import socket, subprocess
        def use_local():
            with socket.create_server(("127.0.0.1", 0)) as server:
                socket.create_connection(server.getsockname()).close()
            assert subprocess.check_output(["echo", "live"]) == b"live\\n"

        @pytest.mark.shadowcap
        def test_default(): use_local()

        @pytest.mark.shadowcap(allow_local=False)
        def test_strict(): use_local()

        # This is how the guards ask whether a connection may be made. No socket is involved.
        from shadowcap._instrumentation.socket_address import report_connection
        @pytest.mark.shadowcap
        def test_remote(): "REPLAY" in os.environ and report_connection(("192.0.2.1", 80))
        @pytest.mark.shadowcap(allow=["192.0.2.1"])
        def test_allowed(): report_connection(("192.0.2.1", 80))

        @pytest.mark.shadowcap(allow_local=False)
        def test_unrecorded_io(): "REPLAY" in os.environ or use_local()
    """)
    project.record()
    run = project.replay(status=1, REPLAY="1")
    assert run.outcomes == {
        **dict.fromkeys(["test_default", "test_allowed"], "PASSED"),
        **dict.fromkeys(["test_strict", "test_remote", "test_unrecorded_io"], "FAILED"),
    }
    assert "LiveCallBlocked: connection 192.0.2.1:80 would be live" in run.output
    assert "isolation qualified in 2: " in run.summary
