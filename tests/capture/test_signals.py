"""An exception from a signal handler reaches the application, and never stops later recording."""

import gc
import io
import signal
import sys
from contextlib import closing, suppress
from functools import partial

import pytest

import shadowcap
from shadowcap._interrupts import is_interrupt
from shadowcap.adapters import asgi, wsgi
from tests.capture.interruption import interrupt_everywhere
from tests.capture.support import read_runs

live_calls = []


def read_row(key):
    live_calls.append(key)
    return {"key": key}


async def read_row_async(key):
    return read_row(key)


read = shadowcap.wrap(read_row, "store", name="read")
read_async = shadowcap.wrap(read_row_async, "store", name="read_async")


def call_with_scalar(key):
    read(key)


def call_with_containers(key):
    read((key, {1}))


def call_in_scope(key):
    with shadowcap.scope("pricing"):
        read(key)


def call_async(key):
    with suppress(StopIteration):
        read_async(key).send(None)


def enter_bypass(key):
    with shadowcap.bypass():
        pass


WORKLOADS = [call_with_scalar, call_with_containers, call_in_scope, call_async, enter_bypass]


@shadowcap.entry("probe")
def probe(index):
    return read("probe")


@pytest.fixture(params=["capture", "record"])
def session(request, tmp_path):
    return getattr(shadowcap, request.param)(tmp_path / "journal.scap")


@pytest.mark.parametrize(
    ("workload", "error_class", "granularity"),
    [
        *((workload, TimeoutError, "line") for workload in WORKLOADS),
        (call_with_scalar, KeyboardInterrupt, "line"),
        (call_with_scalar, ValueError, "opcode"),
    ],
)
def test_runs_after_an_interrupted_run_are_complete(session, workload, error_class, granularity):
    job, live_counts, locations = shadowcap.entry("job")(lambda index: workload(index)), {}, {}
    with session:
        job(-1)
        live_calls.clear()
        for index, location in interrupt_everywhere(job, error_class, granularity):
            live_counts[index], locations[index] = len(live_calls), location
            probe(index)
            live_calls.clear()
    runs = read_runs(session.path)
    probes = {run.arguments["index"]: run for run in runs if run.name == "probe"}
    for index, location in locations.items():
        assert index in probes, location
        assert probes[index].complete, location
        assert [call.scope for call in probes[index].calls()] == ["probe"], location
    for run in runs:
        if run.name == "job" and run.complete and (index := run.arguments["index"]) in locations:
            assert len(list(run.calls())) >= live_counts[index], locations[index]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_run_that_handles_the_exception_records_its_later_calls(session, workload):
    @shadowcap.entry("job")
    def job():
        workload(-1)
        locations = []
        for _, location in interrupt_everywhere(workload):
            locations.append(location)
            read(f"after {location} {len(locations)}")
        return [f"after {location} {number}" for number, location in enumerate(locations, 1)]

    with session:
        expected_keys = job()
    [run] = read_runs(session.path)
    later_calls = [call for call in run.calls() if str(call.arguments["key"]).startswith("after")]
    assert [(call.arguments["key"], call.scope) for call in later_calls] == [
        (key, "job") for key in expected_keys
    ]


def test_an_interrupted_first_event_does_not_stop_the_capture(tmp_path):
    def capture_first_run(index):
        trace = sys.gettrace()
        sys.settrace(None)
        with shadowcap.capture(tmp_path / str(index), policy=shadowcap.Policy(buffer_size=4096)):
            try:
                sys.settrace(trace)
                probe("first")
            finally:
                sys.settrace(None)
                probe("second")

    for index, location in interrupt_everywhere(capture_first_run, step=13):
        runs = read_runs(tmp_path / str(index))
        assert any(run.complete and run.arguments == {"index": "second"} for run in runs), location


def test_every_timeout_from_a_real_timer_reaches_the_application(session):
    job, raised_count, caught_count, is_armed = shadowcap.entry("job")(call_with_containers), 0, 0, False

    def raise_timeout(*arguments):
        nonlocal raised_count, is_armed
        if is_armed:
            is_armed, raised_count = False, raised_count + 1
            raise TimeoutError

    previous_handler = signal.signal(signal.SIGPROF, raise_timeout)
    with session:
        job(0)
        gc.collect()  # Python discards an exception that is raised in a finalizer of earlier tests' garbage
        signal.setitimer(signal.ITIMER_PROF, 0.0003, 0.00037)
        try:
            while raised_count < 100:
                try:
                    is_armed = True
                    job(0)
                    is_armed = False
                except TimeoutError:
                    caught_count += 1
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, previous_handler)
        probe(0)
    assert caught_count == raised_count
    assert [run.complete for run in read_runs(session.path) if run.name == "probe"] == [True]


def test_collecting_a_finished_session_runs_no_python_finalizer(tmp_path):
    gc.collect()
    with shadowcap.record(tmp_path / "run.scap"):
        probe(0)
    with shadowcap.capture(tmp_path / "captures"):
        probe(0)
    finalizers = []
    sys.setprofile(lambda frame, event, argument: event == "call" and finalizers.append(frame.f_code))
    try:
        gc.collect()
    finally:
        sys.setprofile(None)
    assert [code for code in finalizers if code.co_filename.startswith(shadowcap.__path__[0])] == []


def test_an_interrupted_flush_does_not_stop_a_recording(tmp_path):
    with shadowcap.record(tmp_path / "run.scap") as recording:
        assert list(interrupt_everywhere(lambda index: recording.flush()))
        probe(0)
    assert [run.complete for run in read_runs(recording.path)] == [True]


def raise_without_arguments(number, frame):
    del number, frame
    raise TimeoutError


def raise_after_uninstalling(message, *arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError(message)


@pytest.mark.parametrize("handler", [raise_without_arguments, partial(raise_after_uninstalling, "late")])
def test_an_exception_from_a_handler_is_distinguished_from_one_of_the_same_class(handler):
    def raise_timeout(first, second):
        raise TimeoutError

    previous_handler = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError) as from_handler:
            signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(TimeoutError) as from_function:
            raise_timeout(1, None)
        assert (is_interrupt(from_handler.value), is_interrupt(from_function.value)) == (True, False)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)


def serve_wsgi(path):
    def application(environ, start_response):
        read(environ["wsgi.input"].read(2))
        start_response("200 OK", [])
        return (chunk for chunk in [b"done"])

    environ = {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": path,
        "CONTENT_LENGTH": "2",
        "wsgi.input": io.BytesIO(b"ab"),
    }
    with closing(wsgi.ShadowcapMiddleware(application)(environ, lambda *arguments: None)) as chunks:
        list(chunks)


def test_a_response_that_is_closed_inside_a_port_does_not_change_that_context(session):
    def application(environ, start_response):
        start_response("200 OK", [])
        yield b"done"

    with session:
        chunks = wsgi.ShadowcapMiddleware(application)({"REQUEST_METHOD": "GET"}, lambda *arguments: None)
        assert list(chunks) == [b"done"]
        shadowcap.wrap(lambda: chunks.close() or read("inner"), "store", name="outer")()
    [run] = read_runs(session.path)
    assert (run.complete, list(run.calls())) == (True, [])


def serve_asgi(path):
    async def application(scope, receive, send):
        read((await receive())["body"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"done"})

    async def receive():
        return {"type": "http.request", "body": b"ab"}

    async def send(message):
        pass

    scope = {"type": "http", "method": "POST", "path": path, "headers": []}
    with suppress(StopIteration):
        asgi.ShadowcapMiddleware(application)(scope, receive, send).send(None)


@pytest.mark.parametrize("serve", [serve_wsgi, serve_asgi])
def test_requests_after_an_interrupted_request_are_complete_runs(session, serve):
    with session:
        serve("/first")
        locations = {}
        for index, location in interrupt_everywhere(lambda index: serve("/interrupted")):
            locations[f"POST /after/{index}"] = location
            serve(f"/after/{index}")
    complete_names = {
        run.name for run in read_runs(session.path) if run.complete and len(list(run.calls())) == 1
    }
    assert [location for name, location in locations.items() if name not in complete_names] == []
