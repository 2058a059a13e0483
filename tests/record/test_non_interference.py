"""Recording never changes the live call, whatever happens to the recorder."""

import asyncio
import gc
import threading
from unittest import mock

import pytest

import shadowcap
from tests.support.fakes import create_store


def read_operation_names(path):
    return [call.operation for call in shadowcap.open_journal(path).calls()]


def test_the_same_exception_object_is_raised(path):
    error = ValueError("mine")

    def fail():
        raise error

    with shadowcap.record(path), pytest.raises(ValueError) as raised:
        shadowcap.wrap(fail)()
    assert raised.value is error
    assert error.__context__ is None


def test_values_are_snapshots(path):
    retained = [1]
    take = shadowcap.wrap(lambda items: (items.clear(), retained)[1], name="take")
    with shadowcap.record(path):
        take(["sent"]).append(2)
    (call,) = shadowcap.open_journal(path).calls()
    assert (call.arguments, call.result) == ({"items": ["sent"]}, [1])


def test_a_cyclic_result_reaches_the_caller_and_is_marked(path):
    cycle = []
    cycle.append(cycle)
    get = shadowcap.wrap(lambda: cycle, name="get")
    with shadowcap.record(path):
        assert get() is cycle
    assert next(shadowcap.open_journal(path).calls()).opaque
    with pytest.raises(shadowcap.IncompleteCapture, match="not captured"), shadowcap.replay(path) as replay:
        get()
    assert replay.fidelity.values.status == "failed"


def test_a_failing_redaction_hook_is_counted_against_the_run(path):
    db = create_store()
    job = shadowcap.entry("job")(lambda key: db.put(key * 2))

    def find_secrets(text):
        return [1 / 0] if text == "badbad" else []

    with shadowcap.record(path, find_secrets=find_secrets):
        assert (job("bad"), job("ok")) == (["badbad", 1], ["okok", 2])
    journal = shadowcap.open_journal(path)
    assert [run.complete for run in journal.runs()] == [False, True]
    assert not journal.complete
    assert "badbad" not in repr([(call.arguments, call.result) for call in journal.calls()])


def test_a_finalizer_that_calls_a_port_during_encoding_is_recorded_too(path):
    db = create_store()

    class Garbage:
        def __del__(self):
            db.poll()

    class CollectsOnEncode:
        pass

    shadowcap.register_codec(
        CollectsOnEncode, lambda value: gc.collect() * 0, lambda data: CollectsOnEncode()
    )
    with shadowcap.record(path):
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        db.put("a", CollectsOnEncode())
    assert read_operation_names(path) == ["poll", "put"]


def test_calls_from_a_signal_handler_never_corrupt_others(run_python, path):
    run_python("""
        import signal, shadowcap
        from tests.support.fakes import create_store
        db, echo = create_store(), shadowcap.wrap(lambda value: {"value": value}, name="echo")
        signal.signal(signal.SIGALRM, lambda *_: db.put("tick", [1, (2,)]))
        with shadowcap.record("run.scap"):
            signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
            for index in range(50_000):
                echo(index)
            signal.setitimer(signal.ITIMER_REAL, 0)
    """)
    calls = list(shadowcap.open_journal(path).calls())
    assert [call.result["value"] for call in calls if call.operation == "echo"] == list(range(50_000))
    assert {repr(call.arguments["value"]) for call in calls if call.operation == "put"} == {"[1, (2,)]"}


def test_a_fork_records_nothing_twice_and_does_not_hang(run_python, path):
    done = run_python("""
        import os, threading, warnings, shadowcap
        warnings.simplefilter("ignore")
        echo = shadowcap.wrap(lambda value: value, name="echo")
        with shadowcap.record("run.scap"):
            other = threading.Thread(target=lambda: [echo(index) for index in range(30_000)])
            other.start()
            children = []
            for _ in range(5):
                if not (child := os.fork()):
                    print(echo("child"), flush=True)
                    raise SystemExit
                children.append(child)
            for child in children:
                assert os.waitpid(child, 0)[1] == 0
            other.join()
    """)
    assert done.stdout.count("child") == 5
    journal = shadowcap.open_journal(path)
    assert journal.status == "sealed"
    assert [call.result for call in journal.calls()] == list(range(30_000))


def test_a_full_disk_is_an_error_at_close_and_the_calls_succeed(run_python):
    done = run_python("""
        import os, resource, signal, shadowcap
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        echo = shadowcap.wrap(lambda value: value, name="echo")
        values = [os.urandom(500).hex() for _ in range(20_000)]
        try:
            with shadowcap.record("run.scap"):
                print([echo(value) for value in values] == values)
        except shadowcap.JournalError as error:
            print(error)
    """)
    assert done.stdout.startswith("True\ncannot write ")


@pytest.mark.parametrize("patch_first", [True, False])
def test_under_gevent_each_greenlet_gets_its_own_results(run_python, patch_first):
    source = f"""
        import sys, _thread, warnings
        warnings.simplefilter("ignore")
        from gevent import monkey
        if {patch_first}: monkey.patch_all()
        import shadowcap
        from tests.support.fakes import create_store
        db = create_store()
        assert _thread._count() == 0
        if not {patch_first}: monkey.patch_all()
        import gevent
        def work(name):
            with shadowcap.scope(name):
                first = db.poll()
                gevent.sleep(0.001)
                return first, db.poll()
        with getattr(shadowcap, sys.argv[1])("run.scap"):
            print([job.get() for job in [gevent.spawn(work, name) for name in "abc"]])
        print(shadowcap.unwrap(db).calls)
    """
    live = run_python(source, "record").stdout.splitlines()
    assert run_python(source, "replay").stdout.splitlines() == [live[0], "0"]


def test_leaving_an_abandoned_generators_scope_never_raises(record_and_replay):
    db, errors = create_store(), []

    async def pages():
        with shadowcap.scope("pages"):
            yield db.poll()
            yield db.poll()

    async def scenario():
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))
        page = await anext(pages())
        gc.collect()
        await asyncio.sleep(0.001)
        return page

    assert record_and_replay(scenario) == [1]
    assert errors == []


def test_a_call_that_is_still_running_at_the_end_makes_the_journal_incomplete(path):
    started, release = threading.Event(), threading.Event()
    slow = shadowcap.wrap(lambda: (started.set(), release.wait()), name="slow")
    with shadowcap.record(path):
        thread = threading.Thread(target=slow)
        thread.start()
        started.wait()
    release.set()
    thread.join()
    assert "had not returned" in shadowcap.open_journal(path).problems[0]


def test_a_thread_starts_whatever_its_arguments_are(path):
    class Strict(type):
        def __getattr__(cls, name):
            raise KeyError(name)

    class Setting(metaclass=Strict):
        pass

    class Worker(threading.Thread):
        def __init__(self):
            super().__init__()
            self._args = object()

        def run(self):
            ran.append("subclass")

    ran = []
    with shadowcap.record(path):
        for thread in (
            Worker(),
            threading.Thread(target=ran.append, args=iter(["iterator"])),
            threading.Thread(target=lambda setting: ran.append("strict"), args=[Setting()]),
        ):
            thread.start()
            thread.join()
    assert ran == ["subclass", "iterator", "strict"]


def test_a_port_can_be_mocked_while_recording(path):
    db = create_store()
    with shadowcap.record(path), mock.patch.object(db, "get", return_value=4):
        assert db.get("a") == 4
