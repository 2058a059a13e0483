import asyncio
import contextvars
import ctypes.util
import multiprocessing
import os
import platform
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from os import system

import anyio
import pytest
import uvloop

import shadowcap

LOOPS = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.fixture
def address(listener):
    return listener.getsockname()


@contextmanager
def expect_blocked(path, effect, **options):
    with pytest.raises(shadowcap.LiveCallBlocked, match=effect), shadowcap.replay(path, **options) as replay:
        yield
    assert replay.fidelity.isolation.status == "failed"


def get_coverage_failures(path):
    with pytest.raises(shadowcap.ReplayError), shadowcap.replay(path) as replay:
        pass
    assert replay.fidelity.coverage.status == "failed"
    return " ".join(replay.fidelity.coverage.reasons)


def has_no_traffic(sock):
    sock.setblocking(False)
    try:
        sock.accept() if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) else sock.recv(1)
    except BlockingIOError:
        return True
    return False


def count_descriptors():
    return len(os.listdir("/dev/fd"))


def test_a_raw_connection_is_unrecorded_io_when_recording(path, address):
    with shadowcap.record(path), socket.create_connection(address) as client:
        assert client.getpeername() == address
    assert f"connection 127.0.0.1:{address[1]}" in get_coverage_failures(path)


def test_a_blocked_connection_sends_nothing_and_leaks_no_descriptor(empty_journal, listener, address):
    with expect_blocked(empty_journal, f"127.0.0.1:{address[1]}"):
        before = count_descriptors()
        with pytest.raises(shadowcap.LiveCallBlocked) as raised:
            socket.create_connection(address)
        after = count_descriptors()
    assert (after, raised.type) == (before, shadowcap.LiveCallBlocked)
    assert has_no_traffic(listener)


def test_a_raw_connection_is_blocked_in_a_new_process(run_python, empty_journal, listener, address):
    source = f"""
        import shadowcap
        with shadowcap.replay("run.scap"):
            import ftplib
            ftplib.FTP().connect(*{address})
    """
    assert "LiveCallBlocked" in run_python(source, check=False).stderr
    assert has_no_traffic(listener)


@pytest.mark.parametrize("allow", ["localhost", "127.0.0.1", "localhost:{}", "127.0.0.*:{}"])
@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_an_allowed_host_is_reached_by_name_or_address(path, address, host, allow):
    for session in shadowcap.record, shadowcap.replay:
        with session(path, allow=[allow.format(address[1])]) as opened_session, socket.socket() as client:
            client.connect((host, address[1]))
            client.sendall(b"hello")
    assert opened_session.fidelity.isolation.status == "qualified"


def test_allowing_one_port_does_not_allow_another(empty_journal, address):
    with expect_blocked(empty_journal, "connection", allow=[f"localhost:{address[1] + 1}"]):
        socket.create_connection(address)


def test_a_bypass_goes_live(empty_journal, listener, address):
    with shadowcap.replay(empty_journal), shadowcap.bypass():
        socket.create_connection(address).close()
    assert not has_no_traffic(listener)


def test_a_thread_with_no_context_is_blocked(empty_journal, listener, address):
    errors = []

    def connect():
        with pytest.raises(shadowcap.LiveCallBlocked) as error:
            socket.create_connection(address)
        errors.append(error.type)

    with expect_blocked(empty_journal, "connection"):
        thread = threading.Thread(target=connect)
        contextvars.Context().run(thread.start)
        thread.join()
    assert errors == [shadowcap.LiveCallBlocked]
    assert has_no_traffic(listener)


SENDS = {
    "send": lambda sock: sock.send(b"x"),
    "sendall": lambda sock: sock.sendall(b"x"),
    "sendmsg": lambda sock: sock.sendmsg([b"x"]),
    "makefile": lambda sock: sock.makefile("wb", buffering=0).write(b"x"),
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
def test_a_send_on_an_earlier_connection_is_blocked(empty_journal, listener, address, send):
    with socket.create_connection(address) as client, listener.accept()[0] as accepted:
        with expect_blocked(empty_journal, f"127.0.0.1:{address[1]}"):
            send(client)
        assert has_no_traffic(accepted)


def test_a_send_on_an_earlier_tls_connection_is_blocked(empty_journal, listener, address):
    contexts = [ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)]
    for context in contexts:  # an anonymous cipher needs no certificate
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers("aNULL:@SECLEVEL=0")
    with ThreadPoolExecutor(1) as pool:
        accepting = pool.submit(lambda: contexts[0].wrap_socket(listener.accept()[0], server_side=True))
        client = contexts[1].wrap_socket(socket.create_connection(address), server_hostname="shop.test")
    with client, accepting.result() as accepted:
        with expect_blocked(empty_journal, f"shop.test:{address[1]}"):
            accepted.sendall(b"hi")
            client.sendall(b"no")
        with shadowcap.replay(empty_journal, allow=["shop.test"]):
            client.sendall(b"ok")
        assert (client.recv(9), accepted.recv(9)) == (b"hi", b"ok")


def test_a_datagram_is_blocked(empty_journal):
    with socket.socket(type=socket.SOCK_DGRAM) as server, socket.socket(type=socket.SOCK_DGRAM) as client:
        server.bind(("127.0.0.1", 0))
        with expect_blocked(empty_journal, f"127.0.0.1:{server.getsockname()[1]}"):
            client.sendto(b"x", server.getsockname())
        assert has_no_traffic(server)


def test_a_unix_socket_is_named_by_its_path(empty_journal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        socket.create_server("db.sock", family=socket.AF_UNIX),
        expect_blocked(empty_journal, "connection db.sock"),
    ):
        socket.socket(socket.AF_UNIX).connect("db.sock")


def test_a_lookup_is_blocked_unless_it_is_local(empty_journal):
    with expect_blocked(empty_journal, "lookup shop.invalid:443"):
        assert socket.getaddrinfo("127.0.0.1", 80) and socket.gethostbyname("localhost") == "127.0.0.1"
        # The flag keeps the resolver from asking anyone, should the guard fail.
        socket.getaddrinfo("shop.invalid", 443, flags=socket.AI_NUMERICHOST)


def test_an_allowed_name_covers_the_address_that_it_has(empty_journal, address):
    with shadowcap.replay(empty_journal, allow=["127.1"]) as replay:  # a name that resolves with no DNS
        socket.create_connection(("127.1", address[1])).close()
    assert f"connection 127.1:{address[1]}" in str(replay.fidelity.isolation.reasons)


def test_serving_and_socket_pairs_are_not_unrecorded_io(empty_journal, listener, address):
    with socket.create_connection(address) as early, listener.accept()[0] as accepted_early:
        late = socket.create_connection(address)
        with late, shadowcap.replay(empty_journal) as replay:
            accepted_early.sendall(b"early")
            with listener.accept()[0] as accepted_late:
                listener.close()
                accepted_late.sendall(b"late")
            left, right = socket.socketpair()
            with left, right, socket.create_server(("127.0.0.1", 0)):
                left.send(b"pair")
                assert (early.recv(9), late.recv(9), right.recv(9)) == (b"early", b"late", b"pair")
    assert replay.fidelity.isolation.status == "exact"


@LOOPS
def test_a_loop_cannot_connect(empty_journal, listener, address, run):
    async def connect():
        with expect_blocked(empty_journal, f"127.0.0.1:{address[1]}"):
            await asyncio.open_connection(*address)

    run(connect())
    assert has_no_traffic(listener)


@LOOPS
def test_a_loop_cannot_write_to_an_earlier_connection(empty_journal, listener, address, run):
    async def write():
        _, writer = await asyncio.open_connection(*address)
        async with await anyio.connect_tcp(*address) as stream:
            with listener.accept()[0] as first, listener.accept()[0] as second:
                with expect_blocked(empty_journal, "connection"):
                    writer.write(b"x")
                with expect_blocked(empty_journal, "connection"):
                    await stream.send(b"x")
                assert has_no_traffic(first) and has_no_traffic(second) and not writer.is_closing()
        writer.close()

    run(write())


@LOOPS
def test_what_a_loop_does_for_a_port_is_not_unrecorded_io(path, run):
    size = 8_000_000  # more than the socket takes at once, so the loop sends the rest later

    async def main():
        received = asyncio.Queue()

        async def serve(reader, writer):
            writer.write(b"hello")
            received.put_nowait(len(await reader.readexactly(size)))
            writer.close()

        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            writers = []

            @shadowcap.port(resource="sink")
            async def upload():
                _, writer = await asyncio.open_connection("127.1", server.sockets[0].getsockname()[1])
                writers.append(writer)
                writer.write(bytes(size))

            with shadowcap.record(path):
                await upload()
                assert await received.get() == size
            writers[0].close()
            with shadowcap.replay(path) as replay:
                await upload()
        return replay.fidelity

    assert run(main()).coverage.status == "exact"


def run_subprocess_in_loop(run, start, *command):
    async def main():
        await (await start(*command)).wait()

    return run(main())


def touch_in_fork(file):
    if (child := os.fork()) == 0:
        file.touch()
        os._exit(0)
    os.waitpid(child, 0)


def touch_in_process(file):
    process = multiprocessing.get_context("fork").Process(target=file.touch)
    process.start()
    process.join()


PROCESS_STARTERS = {
    "run": ("touch", lambda file: subprocess.run(["touch", file], capture_output=True)),
    "shell": ("sh", lambda file: subprocess.run(f"touch {file}", shell=True)),
    "system": ("sh", lambda file: system(f"touch {file}")),
    "posix_spawn": ("touch", lambda file: os.waitpid(os.posix_spawnp("touch", ["touch", file], {}), 0)),
    "spawn": ("touch", lambda file: os.spawnlp(os.P_WAIT, "touch", "touch", file)),
    "asyncio": (
        "touch",
        lambda file: run_subprocess_in_loop(asyncio.run, asyncio.create_subprocess_exec, "touch", file),
    ),
    "uvloop": (
        "touch",
        lambda file: run_subprocess_in_loop(uvloop.run, asyncio.create_subprocess_exec, "touch", file),
    ),
    "uvloop shell": (
        "sh",
        lambda file: run_subprocess_in_loop(uvloop.run, asyncio.create_subprocess_shell, f"touch {file}"),
    ),
    "fork": ("fork", touch_in_fork),
    "multiprocessing": ("multiprocessing", touch_in_process),
}


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize(("program", "start"), PROCESS_STARTERS.values(), ids=PROCESS_STARTERS)
def test_a_process_is_unrecorded_io_and_is_blocked_unless_allowed(empty_journal, tmp_path, program, start):
    file, recorded = tmp_path / "private-argument", tmp_path / "gap.scap"
    with expect_blocked(empty_journal, f"process {program}"):
        start(file)
    assert not file.exists()
    with shadowcap.replay(empty_journal, allow=[program]):
        start(file)
    file.unlink()
    with shadowcap.record(recorded):
        start(file)
    assert file.exists()
    assert f"process {program}" in (reasons := get_coverage_failures(recorded))
    assert file.name not in reasons


@pytest.mark.parametrize("name", ["run", "multiprocessing"])
def test_a_blocked_process_leaks_no_pipe(empty_journal, tmp_path, name):
    with expect_blocked(empty_journal, "process"):
        before = count_descriptors()
        with pytest.raises(shadowcap.LiveCallBlocked) as raised:
            PROCESS_STARTERS[name][1](tmp_path / "file")
        after = count_descriptors()
    assert (after, raised.type) == (before, shadowcap.LiveCallBlocked)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_job_for_an_earlier_process_pool_is_blocked(empty_journal, tmp_path):
    file, context = tmp_path / "file", multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context) as executor, context.Pool(1) as pool:
        assert executor.submit(abs, -1).result() == 1
        with expect_blocked(empty_journal, "process multiprocessing"):
            executor.submit(file.touch).result()
        with expect_blocked(empty_journal, "process multiprocessing"):
            pool.map(os.mkdir, [file])
    assert not file.exists()


def test_a_job_for_a_thread_pool_is_not_unrecorded_io(empty_journal):
    with ThreadPool(1) as pool, shadowcap.replay(empty_journal) as replay:
        assert pool.apply(abs, [-1]) == 1
    assert replay.fidelity.isolation.status == "exact"


def test_a_signal_to_another_process_is_blocked(run_python, empty_journal):
    source = """
        import os, signal, shadowcap
        with shadowcap.replay("run.scap"):
            os.kill(os.getppid(), 0)
            os.kill(os.getppid(), signal.SIGUSR1)
    """
    received = []
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: received.append(True))
    try:
        stderr = run_python(source, check=False).stderr
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert ("LiveCallBlocked: process kill" in stderr, "script.py:5" in stderr, received) == (True, True, [])


def test_an_allowed_program_can_be_stopped(empty_journal):
    with shadowcap.replay(empty_journal, allow=["sleep"]), subprocess.Popen(["sleep", "60"]) as child:
        child.terminate()
    assert child.returncode == -signal.SIGTERM


def test_exec_is_blocked(run_python, empty_journal):
    source = """
        import os, shadowcap
        with shadowcap.replay("run.scap"):
            os.execvp("echo", ["echo", "live"])
    """
    done = run_python(source, check=False)
    assert (done.stdout, "process echo" in done.stderr) == ("", True)


def test_the_standard_library_may_query_the_platform(empty_journal):
    with shadowcap.replay(empty_journal) as replay:
        platform.architecture(sys.executable)
        platform._Processor.from_subprocess()
        assert "libc" in ctypes.util.find_library("c")
    assert replay.fidelity.isolation.status == "exact"


def test_the_guards_hold_under_gevent(run_python, empty_journal, listener, address):
    source = f"""
        from gevent import monkey
        monkey.patch_all()
        import socket, subprocess, shadowcap

        for attempt in (
            lambda: socket.create_connection({address}),
            lambda: socket.getaddrinfo("127.1", 80),
            lambda: subprocess.run(["echo", "live"]),
        ):
            try:
                with shadowcap.replay("run.scap") as replay:
                    attempt()
            except shadowcap.LiveCallBlocked:
                print(*replay.fidelity.isolation.reasons)
    """
    effects = f"connection 127.0.0.1:{address[1]}", "lookup 127.1:80", "process echo"
    assert run_python(source).stdout.splitlines() == [f"{effect} was blocked" for effect in effects]
    assert has_no_traffic(listener)


def test_any_name_of_loopback_keeps_a_hooked_client_live(path, service):
    from urllib.request import urlopen

    with shadowcap.record(path, allow=["localhost"]), suppress(OSError):
        urlopen(f"http://127.0.0.1:{service.port}/").close()
    journal = shadowcap.open_journal(path)
    assert (list(journal.calls()), sum(map(len, journal.iter_event_batches()))) == ([], 1)
