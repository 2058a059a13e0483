"""System calls that C code makes are blocked on replay, and are reported as unrecorded I/O in a recording."""

import asyncio
import ctypes
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
import uvloop

import shadowcap
from shadowcap._instrumentation import native_guard
from shadowcap._native import lib
from tests.instrumentation.conftest import LINKER_OPTIONS
from tests.instrumentation.test_guards import expect_blocked, get_coverage_failures, has_no_traffic

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="imports are rebound on Linux only")

SERVER = """
import select, socket, sys
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
listener.setblocking(False)
connections, byte_count = [], 0
for _ in sys.stdin:
    while select.select([listener], [], [], 0)[0]:
        connections.append(listener.accept()[0])
    for connection in select.select(connections, [], [], 0)[0]:
        byte_count += len(connection.recv(65536))
    print(len(connections), byte_count, flush=True)
"""


@pytest.fixture
def server():
    """A server in another process. `count_traffic()` returns the connections and bytes that it has had."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-S", "-c", SERVER], **pipes) as process:

        def count_traffic():
            print(file=process.stdin, flush=True)
            return tuple(map(int, process.stdout.readline().split()))

        port = int(process.stdout.readline())
        yield SimpleNamespace(port=port, address=("127.0.0.1", port), count_traffic=count_traffic)


@pytest.fixture
def client(library_paths):
    return ctypes.CDLL(library_paths["full RELRO"])


def post_with_curl_cffi(port):
    from curl_cffi import requests

    requests.post(f"http://127.0.0.1:{port}/", data="x", timeout=5)


def post_with_pycurl(port):
    import pycurl

    handle = pycurl.Curl()
    handle.setopt(pycurl.URL, f"http://127.0.0.1:{port}/")
    handle.setopt(pycurl.TIMEOUT, 5)
    handle.perform()


def produce_with_librdkafka(port):
    from confluent_kafka import Producer

    errors = []
    producer = Producer({"bootstrap.servers": f"127.0.0.1:{port}", "error_cb": errors.append, "log_level": 0})
    producer.produce("orders", b"x")
    for _ in range(100):
        if errors:
            break
        producer.poll(0.1)
    producer.purge()
    producer.flush(0)


@pytest.mark.parametrize("send", [post_with_curl_cffi, post_with_pycurl, produce_with_librdkafka])
def test_a_library_that_is_imported_during_the_replay_is_blocked(run_python, empty_journal, server, send):
    source = f"""
        import contextlib, shadowcap
        from tests.instrumentation.test_native_guard import {send.__name__} as send
        with shadowcap.replay("run.scap"), contextlib.suppress(Exception):
            send({server.port})
    """
    assert f"LiveCallBlocked: connection 127.0.0.1:{server.port}" in run_python(source, check=False).stderr
    assert server.count_traffic() == (0, 0)


@pytest.mark.parametrize("linking", LINKER_OPTIONS)
@pytest.mark.parametrize("function", ["connect_to", "connect_from_thread"])
@pytest.mark.parametrize("loader", [ctypes.CDLL, ctypes.PyDLL], ids=["GIL released", "GIL held"])
def test_a_connection_is_blocked_only_during_the_replay(
    empty_journal, server, library_paths, linking, function, loader
):
    if (function, loader) == ("connect_from_thread", ctypes.PyDLL):
        expected_message = "connection|kept the GIL"  # no decision can be made, and it must not deadlock
    else:
        expected_message = f"connection 127.0.0.1:{server.port}"
    connect = getattr(loader(library_paths[linking]), function)
    with (
        pytest.raises(shadowcap.ReplayError, match=expected_message),
        shadowcap.replay(empty_journal) as replay,
    ):
        error = connect(server.port)
    assert (error, replay.fidelity.isolation.status) == (errno.EPERM, "failed")
    assert server.count_traffic() == (0, 0)
    assert connect(server.port) == 0


def test_the_error_names_the_calling_line(empty_journal, server, client):
    with expect_blocked(empty_journal, rf"called at .*test_native_guard.py:{sys._getframe().f_lineno + 1}\b"):
        client.connect_to(server.port)


def test_a_plugin_that_c_code_loads_is_blocked(empty_journal, server, client, library_paths, tmp_path):
    plugin = shutil.copy(library_paths["lazy binding"], tmp_path / "plugin.so")
    connect = client.connect_from_plugin
    with expect_blocked(empty_journal, "connection"):
        connect(bytes(plugin), server.port)
    assert server.count_traffic() == (0, 0)


def test_dlsym_still_searches_from_its_caller(empty_journal, client):
    with shadowcap.replay(empty_journal):
        assert client.find_own_symbol() == 0


def test_the_imports_are_restored_after_the_last_session(run_python, empty_journal, library_paths):
    source = f"""
        import ctypes, shadowcap
        get_address = ctypes.CDLL({str(library_paths["full RELRO"])!r}).get_connect_address
        get_address.restype = ctypes.c_void_p
        original = get_address()
        with shadowcap.replay("run.scap"):
            print(get_address() == original)
        print(get_address() == original)
        with shadowcap.capture("captures"):
            print(get_address() == original)
    """
    assert run_python(source).stdout.split() == ["False", "True", "True"]


def send_file(client, descriptor):
    with open(__file__, "rb") as file:
        os.sendfile(descriptor, file.fileno(), 0, 1)


SENDS = {
    "send": lambda client, descriptor: client.send_byte(descriptor),
    "function pointer": lambda client, descriptor: client.write_through_pointer(descriptor),
    "libc through ctypes": lambda client, descriptor: ctypes.CDLL(None).write(descriptor, b"x", 1),
    "os.write": lambda client, descriptor: os.write(descriptor, b"x"),
    "os.writev": lambda client, descriptor: os.writev(descriptor, [b"x"]),
    "os.sendfile": send_file,
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
def test_a_send_on_an_earlier_connection_is_blocked(empty_journal, server, client, send):
    with socket.create_connection(server.address) as connection:
        with expect_blocked(empty_journal, f"127.0.0.1:{server.port}"), suppress(OSError):
            send(client, connection.fileno())
        assert server.count_traffic() == (1, 0)
        with shadowcap.replay(empty_journal, allow=["localhost"]):
            send(client, connection.fileno())
        assert server.count_traffic() == (1, 1)


def test_a_uvloop_transport_cannot_write_to_an_earlier_connection(empty_journal, server):
    async def write():
        transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, *server.address)
        with expect_blocked(empty_journal, f"127.0.0.1:{server.port}"):
            transport.write(b"x")
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        transport.close()

    uvloop.run(write())
    assert server.count_traffic() == (1, 0)


def test_a_datagram_is_blocked(empty_journal, client):
    with socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        with expect_blocked(empty_journal, f"127.0.0.1:{receiver.getsockname()[1]}"):
            client.send_datagram(receiver.getsockname()[1])
        assert has_no_traffic(receiver)


def test_a_lookup_is_blocked_and_an_allowed_name_covers_its_address(empty_journal, server, client):
    name = b"127.0.1"  # which resolves with no DNS
    with expect_blocked(empty_journal, "lookup 127.0.1:80"):
        assert (client.look_up(b"localhost"), client.look_up(name)) == (0, errno.ENOENT)
    with shadowcap.replay(empty_journal, allow=["127.0.1"]):
        assert (client.look_up(name), client.connect_to(server.port)) == (0, 0)


@pytest.mark.parametrize("function", ["connect_to", "connect_from_thread"])
@pytest.mark.parametrize("options", [{"allow": ["localhost"]}, {"allow_local": True}], ids=str)
def test_an_allowed_connection_qualifies_the_replay(empty_journal, server, client, function, options):
    with shadowcap.replay(empty_journal, **options) as replay:
        assert getattr(client, function)(server.port) == 0
    assert replay.fidelity.isolation.status == "qualified"


@pytest.mark.parametrize("function", ["connect_to", "connect_from_thread"])
def test_a_bypass_is_live_until_it_ends(empty_journal, server, client, function):
    connect = getattr(client, function)
    with expect_blocked(empty_journal, "connection"):
        with shadowcap.bypass():
            errors = [connect(server.port)]
        errors.append(connect(server.port))
    assert errors == [0, errno.EPERM]


def test_a_live_port_may_connect(empty_journal, server, client):
    connect = shadowcap.wrap(lambda: client.connect_from_thread(server.port), "broker", name="connect")
    with shadowcap.replay(empty_journal, profile=shadowcap.Profile(on_miss="live", authority="a test")):
        assert connect() == 0


def test_a_server_in_the_process_may_be_called_and_may_respond(empty_journal, client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
            with shadowcap.replay(empty_journal) as server_replay:
                assert client.send_byte(accepted.fileno()) == 0
        with shadowcap.replay(empty_journal) as client_replay:
            assert client.connect_from_thread(listener.getsockname()[1]) == 0
    assert (server_replay.fidelity.isolation.status, client_replay.fidelity.isolation.status) == (
        "exact",
        "qualified",
    )


def test_a_recording_in_another_thread_stays_live(empty_journal, tmp_path, server, client):
    errors, barrier = [], threading.Barrier(2, timeout=30)

    @shadowcap.port(resource="broker")
    def connect():
        return [client.connect_to(server.port), client.connect_from_thread(server.port)]

    def record():
        with shadowcap.record(tmp_path / "other.scap"):
            barrier.wait()
            barrier.wait()
            errors.extend(connect())

    thread = threading.Thread(target=record)
    thread.start()
    barrier.wait()  # a recording that starts during a replay would be part of it
    with shadowcap.replay(empty_journal) as replay:
        barrier.wait()
        thread.join()
    assert (errors, replay.fidelity.isolation.status) == ([0, 0], "qualified")


def test_a_recorded_connection_is_unrecorded_io_unless_a_port_made_it(path, tmp_path, server, client):
    with shadowcap.record(path):
        assert client.connect_to(server.port) == 0
    assert (
        f"connection 127.0.0.1:{server.port} at tests/instrumentation/test_native_guard.py"
        in get_coverage_failures(path)
    )

    @shadowcap.port(resource="broker")
    def connect():
        return client.connect_to(server.port), client.connect_from_thread(server.port)

    for session in shadowcap.record, shadowcap.replay:
        with session(tmp_path / "port.scap") as opened_session:
            assert connect() == (0, 0)
    assert (opened_session.fidelity.coverage.status, opened_session.fidelity.isolation.status) == (
        "exact",
        "exact",
    )


@pytest.mark.parametrize(("function", "program"), [("system", "sh"), ("spawn", "touch"), ("vfork", "fork")])
def test_a_process_is_blocked_unless_allowed(empty_journal, client, tmp_path, monkeypatch, function, program):
    monkeypatch.chdir(tmp_path)
    start = getattr(client, f"touch_with_{function}")
    with expect_blocked(empty_journal, f"process {program}"):
        start()
    assert not os.path.exists("started")
    with shadowcap.replay(empty_journal, allow=[program]):
        assert start() == 0
    assert os.path.exists("started")


def test_a_failed_rebind_is_not_exact(empty_journal, monkeypatch):
    functions = {name: getattr(lib, name) for name in dir(lib)} | {"sc_guard_is_complete": lambda: False}
    monkeypatch.setattr(native_guard, "lib", SimpleNamespace(**functions))
    with shadowcap.replay(empty_journal) as replay:
        pass
    assert replay.fidelity.isolation.status == "qualified"


def test_a_go_library_is_not_exact(run_python, empty_journal, tmp_path):
    note = r"""
        __attribute__((section(".note.go.buildid"), aligned(4), used))
        static const struct { int name_size, size, type; char name[4], id[4]; } note = {4, 4, 4, "Go", "abc"};
    """
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "go.so"]
    subprocess.run(command, input=note, text=True, check=True)
    source = f"""
        import ctypes, shadowcap
        for library in None, {str(tmp_path / "go.so")!r}:
            with shadowcap.replay("run.scap") as replay:
                ctypes.CDLL(library)
            print(replay.fidelity.isolation.status)
    """
    assert run_python(source).stdout.split() == ["exact", "qualified"]


def test_a_flush_is_interrupted_and_its_message_is_never_delivered(run_python, empty_journal, server):
    source = f"""
        import contextlib, signal, shadowcap
        from confluent_kafka import Producer
        settings = {{"bootstrap.servers": "127.0.0.1:{server.port}", "log_level": 0}}
        settings |= {{"reconnect.backoff.ms": 10, "reconnect.backoff.max.ms": 10}}
        profile = shadowcap.Profile(stall_limit=0.1)
        with contextlib.suppress(shadowcap.LiveCallBlocked), shadowcap.replay("run.scap", profile=profile):
            producer = Producer(settings)
            producer.produce("orders", b"x")
            try:
                producer.flush()
            except shadowcap.ReplayAborted:
                print("aborted")
        print(producer.flush(1.5), signal.getsignal(signal.SIGRTMAX) == signal.SIG_DFL)
    """
    assert run_python(source).stdout.split() == ["aborted", "1", "True"]
    assert server.count_traffic() == (0, 0)


def test_a_message_that_is_not_flushed_fails_the_replay(run_python, empty_journal, server):
    source = f"""
        import contextlib, shadowcap
        from confluent_kafka import Producer
        from shadowcap._instrumentation import native_guard
        native_guard._QUEUED_SEND_SECONDS = 2  # for a slow machine
        with contextlib.suppress(shadowcap.LiveCallBlocked), shadowcap.replay("run.scap") as replay:
            producer = Producer({{"bootstrap.servers": "127.0.0.1:{server.port}", "log_level": 0}})
            producer.produce("orders", b"x")
        print(replay.fidelity.isolation.status, producer.flush(0.5))
    """
    assert run_python(source).stdout.split() == ["failed", "1"]
    assert server.count_traffic() == (0, 0)


def test_a_call_that_is_only_listed_waits_for_the_gil_once(empty_journal, tmp_path, library_paths):
    overwrite = ctypes.PyDLL(library_paths["full RELRO"]).overwrite_from_thread  # which keeps the GIL
    with shadowcap.replay(empty_journal) as replay:
        start_time = os.times().elapsed
        errors = [overwrite(bytes(tmp_path / "file")) for _ in range(40)]
        elapsed_seconds = os.times().elapsed - start_time
    assert errors == [0] * 40
    assert elapsed_seconds < 10
    assert any("not all listed" in reason for reason in replay.fidelity.coverage.reasons)


def test_an_interrupt_during_a_decision_reaches_the_program(path, tmp_path, monkeypatch):
    monkeypatch.setattr(native_guard, "report_file_change", lambda *_: signal.raise_signal(signal.SIGUSR1))
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with shadowcap.record(path), pytest.raises(KeyboardInterrupt):
            ctypes.PyDLL(None).mkdir(bytes(tmp_path / "created"), 0o700)
            os.getpid()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert (tmp_path / "created").is_dir()


def test_a_session_that_closes_late_does_not_turn_off_the_guard(
    empty_journal, tmp_path, server, client, monkeypatch
):
    is_closing, is_replaying = threading.Event(), threading.Event()

    def set_mode_late(mode, handler):
        if not mode and not is_closing.is_set():
            is_closing.set()
            is_replaying.wait(0.5)
        lib.sc_guard_set_mode(mode, handler)

    functions = {name: getattr(lib, name) for name in dir(lib)} | {"sc_guard_set_mode": set_mode_late}
    monkeypatch.setattr(native_guard, "lib", SimpleNamespace(**functions))
    thread = threading.Thread(target=lambda: shadowcap.record(tmp_path / "other.scap").start().stop())
    thread.start()
    assert is_closing.wait(30)
    with expect_blocked(empty_journal, "connection"):
        is_replaying.set()
        thread.join()
        client.connect_to(server.port)
    assert server.count_traffic() == (0, 0)
