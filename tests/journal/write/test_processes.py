"""What happens to a journal when its process is killed, forks, fills the disk or is patched."""

import os
import random
import struct
import subprocess
import time

import pytest

from shadowcap._journal.reader import open_journal
from shadowcap._journal.write.rewrite import recover_journal
from tests.journal.support import (
    TEST_DIRECTORY,
    add_event,
    build_child_command,
    create_writer,
    flip_bit,
    list_file_names,
    read_events,
    read_values,
    run_child,
    write_killed_journal,
)

RECORD_FOREVER = """
import mmap, threading
from support import *
writer, prefilter = create_writer(sys.argv[1], ring_size=int(sys.argv[3])), create_prefilter()
returned = memoryview(mmap.mmap(os.open(sys.argv[2], os.O_RDWR), 24)).cast("q")

def work(name):
    for number in range(10**9):
        value = [name, number, "x" * (40_000 if number % 500 == 499 else number % 90)]
        if push_event(writer, prefilter, value):
            add_event(writer, value)
        returned[name] = number + 1  # one store, where struct.pack_into would clear it first

for name in range(3):
    threading.Thread(target=work, args=(name,)).start()
print("started", flush=True)
"""


def start_recording(path, ring_size):
    counts = path.with_name("returned")
    counts.write_bytes(bytes(24))
    command = build_child_command(RECORD_FOREVER, path, counts, ring_size)
    child = subprocess.Popen(command, cwd=TEST_DIRECTORY, stdout=subprocess.PIPE)
    assert child.stdout.readline() == b"started\n"
    return child, lambda: struct.unpack("3q", counts.read_bytes())


def count_calls_by_thread(path):
    """Return the number of calls per thread, asserting that each appears once and in order."""
    numbers = [[], [], []]
    for name, number, _ in read_values(path):
        numbers[name].append(number)
    assert all(actual == list(range(len(actual))) for actual in numbers)
    return [len(actual) for actual in numbers]


@pytest.mark.parametrize("seed", range(12))
def test_every_returned_call_survives_a_kill_exactly_once(path, mapped_ring, seed):
    rng = random.Random(seed)
    child, returned = start_recording(path, rng.choice([4096, 50_001, 8 << 20]))
    with child:
        time.sleep(rng.uniform(0, 0.15))
        child.kill()
    assert all(
        0 <= actual - returned_count <= 1
        for actual, returned_count in zip(count_calls_by_thread(path), returned(), strict=True)
    )
    journal = open_journal(path)
    assert (journal.status, journal.problems) == ("unsealed", ["the journal has no seal"])


def test_a_live_journal_shows_every_call_that_had_returned(path, mapped_ring):
    child, returned = start_recording(path, 20_000)
    with child:
        try:
            for _ in range(4):
                before = returned()
                assert all(
                    actual >= returned_count
                    for actual, returned_count in zip(count_calls_by_thread(path), before, strict=True)
                )
            for _ in range(30):
                journal = open_journal(path)
                assert (journal.status, journal.problems) == ("live", ["the journal is still being written"])
        finally:
            child.kill()


def test_finished_runs_of_a_killed_process_are_complete(path, mapped_ring):
    journal = open_journal(write_killed_journal(path))
    assert [run.complete for run in journal.runs()] == [True, True, False]
    assert journal.get_run_problems(3) == ["the run's end is not in the journal"]
    assert not journal.complete


def test_a_partially_written_frame_is_recovered_from_the_ring(path, mapped_ring):
    original = write_killed_journal(path).read_bytes()
    expected = read_events(open_journal(path))
    for missing in range(1, 150):
        path.write_bytes(original[:-missing])
        journal = open_journal(path)
        assert (journal.status, read_events(journal), journal.get_run_problems(1)) == (
            "unsealed",
            expected,
            [],
        )


def test_a_damaged_ring_never_gives_a_wrong_event_or_hides_a_loss(path, mapped_ring):
    expected = read_events(open_journal(write_killed_journal(path)))
    [ring] = path.parent.glob("*.ring")
    image = ring.read_bytes()
    for index in range(len(image.rstrip(b"\0"))):
        ring.write_bytes(flip_bit(image, index, index % 8))
        journal = open_journal(path)
        actual = read_events(journal)
        assert actual == expected[: len(actual)]
        assert actual == expected or (journal.status == "corrupt" and journal.get_run_problems(1))


def test_another_sessions_ring_is_not_read(tmp_path, mapped_ring):
    own, other = (
        write_killed_journal(tmp_path / "a" / "run.scap"),
        write_killed_journal(tmp_path / "b" / "run.scap"),
    )
    next(other.parent.glob("*.ring")).replace(next(own.parent.glob("*.ring")))
    journal = open_journal(own)
    assert (journal.status, len(read_events(journal))) == ("corrupt", 4)


def test_a_missing_ring_is_a_loss_that_may_affect_any_run(path, mapped_ring):
    write_killed_journal(path)
    next(path.parent.glob("*.ring")).unlink()
    [problem] = open_journal(path).get_run_problems(1)
    assert ".ring is missing" in problem


def test_recovery_includes_the_ring_and_stays_incomplete(path, tmp_path, mapped_ring):
    journal = open_journal(write_killed_journal(path))
    recover_journal(journal, str(tmp_path / "elsewhere" / "recovered.scap"))
    recovered = open_journal(tmp_path / "elsewhere" / "recovered.scap")
    assert (recovered.status, recovered.problems) == ("sealed", ["the recording was never closed"])
    assert read_events(recovered) == read_events(journal)
    assert [run.complete for run in recovered.runs()] == [True, True, False]


def test_overwriting_a_killed_journal_removes_its_ring(path):
    create_writer(write_killed_journal(path), overwrite=True).close()
    assert list_file_names(path.parent) == ["run.scap"]


@pytest.mark.parametrize("limit", [10, 30_000])
@pytest.mark.parametrize("ring_size", [4096, 8 << 20])
def test_a_full_disk_is_an_error_at_close_and_keeps_the_old_file(path, limit, ring_size):
    script = f"""
import resource
from shadowcap._errors import JournalError
from support import *
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
writer = create_writer(sys.argv[1], overwrite=True, ring_size={ring_size})
for number in range(3000):
    add_event(writer, number, os.urandom(100))
add_event(writer, os.urandom(100_000))
for method in (writer.flush, writer.close):
    try:
        method()
    except JournalError as error:
        print(error)
"""
    path.write_bytes(b"old")
    assert run_child(script, path).splitlines() == [f"cannot write {path}: File too large"] * 2
    assert path.read_bytes() == b"old"


def test_a_forked_child_does_not_modify_its_parents_journal(path):
    script = """
import threading
from support import *
writer, prefilter = create_writer(sys.argv[1], ring_size=4096), create_prefilter()
thread = threading.Thread(target=lambda: [add_event(writer, number) for number in range(3000)])
thread.start()
for ending in [writer.close, writer.discard] * 5:
    if (pid := os.fork()) == 0:
        assert push_event(writer, prefilter, "child")
        add_event(writer, "child" * 10_000)
        writer.record_drop(0, "child")
        writer.flush()
        ending()
        own = create_writer(sys.argv[1] + ".child", overwrite=True)
        add_event(own, "child")
        own.close()
        sys.exit(0)
    assert os.waitpid(pid, 0)[1] == 0
thread.join()
writer.close()
"""
    run_child(script, path)
    assert open_journal(path).complete
    assert read_values(path) == list(range(3000))
    assert read_values(f"{path}.child") == ["child"]


def test_a_surviving_child_does_not_make_a_dead_parents_journal_live(path):
    script = """
from support import *
writer = create_writer(sys.argv[1])
if os.fork() == 0:
    print("forked", flush=True)
    sys.stdin.read()
os._exit(0)
"""
    command = build_child_command(script, path)
    with subprocess.Popen(
        command, cwd=TEST_DIRECTORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        parent.wait()
        assert open_journal(path).status == "unsealed"


def test_a_process_can_exit_without_closing(path, mapped_ring):
    run_child("from support import *\nadd_event(create_writer(sys.argv[1]), 1)", path)
    assert read_values(path) == [1]


@pytest.mark.parametrize("patch_first", [True, False])
def test_the_writer_is_a_real_thread_under_gevent(path, patch_first):
    steps = ["from gevent import monkey; monkey.patch_all()", "from support import *"]
    script = "\n".join(steps if patch_first else reversed(steps))
    script += """
import gevent
writer, prefilter = create_writer(sys.argv[1], ring_size=4096), create_prefilter()
for number in range(500):
    while push_event(writer, prefilter, number):  # never yields, so a greenlet could not drain the ring
        pass
gevent.joinall([gevent.spawn(add_event, writer, "x" * 20_000) for _ in range(2)], raise_error=True)
writer.close()
"""
    run_child(script, path)
    assert read_values(path) == [*range(500), "x" * 20_000, "x" * 20_000]


def test_a_ring_changed_from_outside_does_not_affect_the_journal(path, mapped_ring):
    writer = create_writer(path)
    drain, writer._frame_writer.drain_ring = writer._frame_writer.drain_ring, lambda *arguments: None
    add_event(writer, "genuine")
    with next(path.parent.glob("*.ring")).open("r+b") as ring:
        os.pwrite(ring.fileno(), b"G", ring.read(4096).index(b"genuine"))
    writer._frame_writer.drain_ring = drain
    writer.close()
    assert (read_values(path), open_journal(path).complete) == (["genuine"], True)
