import subprocess
import sys
import textwrap

import pytest

import shadowcap
from tests.tools.support import HttpTestServer

PORT_SOURCE = """
import sys, shadowcap
send_request = shadowcap.wrap(lambda query: print("live") or 42, resource="oracle", name="send_request")
"""
PRINT_ENVIRONMENT = """
import sys, __main__
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(vars(__main__) is globals(), sorted(globals()))
"""


@pytest.fixture
def write_script(tmp_path):
    def write_file(source, name="app.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)

    return write_file


@pytest.fixture
def run_command(tmp_path):
    def run_python(arguments, command="-m shadowcap"):
        argv = [sys.executable, *command.split(), *arguments.split()]
        result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        return result.returncode, result.stdout, result.stderr

    return run_python


def test_script_that_does_not_import_shadowcap_replays_offline(write_script, run_command):
    write_script("import sys, urllib.request\nprint(urllib.request.urlopen(sys.argv[1]).read()[:11])")
    http_server = HttpTestServer()
    recorded = run_command(f"record -o run.scap --host 127.0.0.1:*=api app.py {http_server.url}/item?id=7")
    http_server.stop()
    assert recorded == (0, """b'{"id": "7",'\n""", "shadowcap: recorded 1 call in run.scap\n")
    status, output, errors = run_command(f"replay run.scap app.py {http_server.url}/item?id=7")
    assert (status, output, errors.splitlines()[0]) == (0, recorded[1], "fidelity: passed")
    status, _, errors = run_command(f"replay run.scap app.py {http_server.url}/item?id=8")
    assert (status, "fidelity: FAILED" in errors) == (1, True)
    assert "shadowcap record --overwrite -o run.scap app.py ..." in errors
    assert run_command(f"replay run.scap --ignore query.id app.py {http_server.url}/item?id=8")[0] == 0


@pytest.mark.parametrize("program", ["kit/app.py", "-m kit.app", "kit"])
def test_program_has_the_same_argv_path_and_globals_as_under_python(write_script, run_command, program):
    write_script(PRINT_ENVIRONMENT, "kit/app.py")
    write_script(PRINT_ENVIRONMENT, "kit/__main__.py")
    arguments = f"{program} --help -o x -- -m"
    expected = run_command(arguments, command="")[:2]
    assert run_command(f"record -o run.scap {arguments}")[:2] == expected
    assert run_command(f"replay run.scap {arguments}")[:2] == expected


@pytest.mark.parametrize("last_statement", ["sys.exit(7)", "sys.exit('why')", "1 / 0", "sys.stdout.close()"])
def test_a_program_ends_as_it_would_under_python(write_script, run_command, tmp_path, last_statement):
    write_script(f"{PORT_SOURCE}send_request(1)\n{last_statement}")
    status, _, errors = run_command("app.py", command="")
    assert run_command("record -o run.scap app.py") == (
        status,
        "live\n",
        f"{errors}shadowcap: recorded 1 call in run.scap\n",
    )
    replayed = run_command("replay run.scap app.py")
    assert (replayed[:2], replayed[2].startswith(f"{errors}fidelity: passed")) == ((status, ""), True)


def test_threads_exit_handlers_and_forks_outlive_the_script(write_script, run_command, tmp_path):
    source = """
        import atexit, os, threading
        if sys.argv[1:] and not os.fork():
            sys.exit()
        atexit.register(send_request, "at exit")
        threading.Thread(target=lambda: threading.main_thread().join() or send_request("in a thread")).start()
        os.chdir("/")
    """
    write_script(PORT_SOURCE + textwrap.dedent(source))
    assert run_command("record -o forked.scap app.py fork")[2].count("shadowcap: recorded 2 calls") == 1
    assert run_command("record -o run.scap app.py")[0] == 0
    calls = shadowcap.open_journal(tmp_path / "run.scap").calls()
    assert [call.arguments["query"] for call in calls] == ["in a thread", "at exit"]
    assert run_command("replay run.scap app.py")[:2] == (0, "")


@pytest.mark.parametrize("change", ["", "try: send_request(2)\nexcept Exception: sys.exit(0)"])
def test_failed_replay_exits_1_regardless_of_the_program_exit_code(write_script, run_command, change):
    write_script(f"{PORT_SOURCE}send_request(1)")
    run_command("record -o run.scap app.py")
    write_script(PORT_SOURCE + change)
    status, output, errors = run_command("replay run.scap app.py")
    assert (status, output) == (1, "")
    assert errors.startswith("shadowcap.MissingCall" if change else "shadowcap.UnusedCalls")


def test_unrecorded_io_makes_the_replay_undecided_unless_it_is_allowed(write_script, run_command):
    write_script("import os, subprocess\nif not os.path.exists('ran'): subprocess.run(['touch', 'ran'])")
    run_command("record -o run.scap app.py")
    assert run_command("replay run.scap app.py")[0] == 3
    assert run_command("replay --allow touch run.scap app.py")[0] == 0


def test_one_run_can_be_replayed(write_script, run_command, tmp_path):
    write_script(
        f"{PORT_SOURCE}job = shadowcap.entry('job')(lambda n: send_request(n))\nfor n in sys.argv[1:]: job(n)"
    )
    run_command("record -o run.scap app.py a b")
    *_, last = shadowcap.open_journal(tmp_path / "run.scap").runs()
    assert run_command(f"replay run.scap --run {last.id} app.py b")[:2] == (0, "")


@pytest.mark.parametrize(
    "arguments",
    [
        "app.py",
        "--overwrite absent.py",
        "--overwrite broken.py",
        "--overwrite -m no",
        "--overwrite -m json.no",
    ],
)
def test_a_program_that_cannot_start_leaves_the_old_journal(write_script, run_command, tmp_path, arguments):
    write_script("print('ran')")
    write_script("def", "broken.py")
    write_script("old", "run.scap")
    status, output, errors = run_command(f"record -o run.scap {arguments}")
    assert (bool(status), output, errors.count("\n")) == (True, "", 1)
    assert (tmp_path / "run.scap").read_text() == "old"
