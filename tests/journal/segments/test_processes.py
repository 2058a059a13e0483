import os
import re

import pytest

from shadowcap._journal.reader import open_journal
from tests.journal.segments.support import (
    list_complete_runs,
    list_segment_files,
    read_completeness,
    read_shared_results,
    run_python,
)


def run_script(script, directory, *, before="", status=0):
    imports = "import os, sys\nfrom tests.journal.segments.support import *\n"
    return run_python("-c", before + imports + script, directory, status=status)


def test_no_returned_event_is_lost_whenever_the_process_is_killed(mapped_ring):
    frame_writer = run_python("-m", "tests.journal.segments.crash_campaign", 8)
    assert int(re.search(r"all (\d+) runs", frame_writer)[1]) > 0


def test_crash_recovery_seals_and_compacts_with_the_dead_process_policy(start_store, directory, mapped_ring):
    script = """
store = create_store(sys.argv[1], keep_failed=True)
add_complete_run(store, 1, provisional=True)
add_complete_run(store, 2)
begin_run(store, 3, provisional=True)
os._exit(7)
"""
    run_script(script, directory, status=7)
    assert (open_journal(directory).status, read_completeness(directory)) == (
        "unsealed",
        {1: True, 2: True, 3: False},
    )
    start_store().close()
    assert (open_journal(directory).status, read_completeness(directory)) == ("sealed", {2: True, 3: False})
    assert sorted(directory.iterdir()) == list_segment_files(directory)


def test_a_run_end_is_never_stored_without_the_loss_events_of_its_run(directory, mapped_ring):
    script = """
store = create_store(sys.argv[1], buffer_size=4096)
store._segment_writer._write_step = lambda: None
wait_until_written(store)
begin_run(store, 1)
while not store.get_statistics().dropped:
    add_event(store)
store.record_drop(1, "a hook raised")
writer = store._segment_writer
writer._segment.drain_ring(store.ring, writer.memory, store.ring.position)
end_run(store, 1)
os._exit(0)
"""
    run_script(script, directory)
    [run] = open_journal(directory).runs()
    assert (run.ended, run.problems) == (True, ["1 event was not recorded: a hook raised"])


def test_a_forked_child_has_its_own_files_and_its_parents_shared_events(directory):
    script = """
parent = create_store(sys.argv[1])
add_shared_call(parent, "config", "c", scope="start-up")
add_shared_call(parent, "token", "parent's")
add_complete_run(parent, 1, "before")
if not (pid := os.fork()):
    add_complete_run(parent, 9), add_shared_call(parent, "token", "stray"), parent.flush(), parent.close()
    child = create_store(sys.argv[1], parent)
    add_complete_run(child, 1, "child")
    add_shared_call(child, "token", "child's")
    add_complete_run(child, 2, "child")
    child.close()
    os._exit(0)
os.waitpid(pid, 0)
add_complete_run(parent, 2, "after")
parent.close()
print(parent.session)
"""
    session = run_script(script, directory).strip()
    journal = open_journal(directory)
    parent, child = sorted(journal.parts(), key=lambda part: part.session != session)
    assert journal.complete
    assert [call.result for call in parent.calls()] == ["c", "parent's", "before", "after"]
    assert [read_shared_results(child, run) for run in (1, 2)] == [["c", "parent's"], ["c", "child's"]]
    times = [call.started for call in child.calls()]
    assert (len(times), times) == (5, sorted(times))


def test_a_forked_child_does_not_inherit_the_segment_lock(directory):
    script = """
parent = create_store(sys.argv[1])
reading, writing = os.pipe()
if os.fork():
    os._exit(0)
os.close(writing), os.read(reading, 1)
print(wait_until(lambda: open_journal(sys.argv[1]).status == "unsealed"))
"""
    assert run_script(script, directory) == "True\n"


def test_the_writer_is_a_real_thread_under_gevent(directory):
    pytest.importorskip("gevent")
    script = """
import signal
store = create_store(sys.argv[1], segment_size=1)
add_complete_run(store, 1)
while store.get_statistics().segments < 2:  # never yields to another greenlet
    pass
store.close()
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
"""
    run_script(script, directory, before="from gevent import monkey; monkey.patch_all()\n")
    assert (open_journal(directory).complete, list_complete_runs(directory)) == (True, [1])


def test_orphan_ring_and_temporary_files_are_removed(start_store, directory):
    directory.mkdir()
    for name in ("shadowcap-0123456789abcdef.ring", "0123456789abcdef-000001.scap.0123456789abcdef.part"):
        (directory / name).touch()
        os.utime(directory / name, (0, 0))
    start_store().close()
    assert sorted(directory.iterdir()) == list_segment_files(directory)
