import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from datetime import date
from importlib.metadata import version

import pytest

from shadowcap._cli import main
from shadowcap._codec.encoder import encode
from shadowcap._codec.json_codec import from_json
from shadowcap._journal.format import events as format_events
from shadowcap._journal.format.events import ARGUMENTS, RESULT, EventContext, OperationInfo
from shadowcap._journal.reader import open_journal
from shadowcap._journal.ring import get_monotonic_ns
from tests.journal.support import (
    PACKED_CONTEXT,
    PACKED_OPERATION,
    add_event,
    add_run,
    create_writer,
    flip_bit,
    list_file_names,
    pack,
    read_events,
    split_frames,
    start_run,
    write_killed_journal,
    write_three_runs,
)

COMMAND = [sys.executable, "-m", "shadowcap"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.scap"


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["shadowcap", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def session_id(path):
    writer = create_writer(path)
    add_run(writer, 1, calls=1)
    error, _ = encode(ValueError("declined"))
    operation_info, event_context = (
        OperationInfo("billing", "charge").pack(),
        EventContext("pay", 2, path="main/worker#1").pack(),
    )
    writer.append(
        format_events.CALL,
        0,
        event_context,
        operation_info,
        b"",
        get_monotonic_ns(),
        format_events.RAISED,
        pack({"cents": 5}),
        error,
    )
    add_event(
        writer,
        {},
        3,
        operation_info=OperationInfo("billing", "balance", "get").pack(),
        flags=format_events.SHARED,
    )
    writer.close()
    return writer.session


def damage_run_two(path):
    frames = split_frames(write_three_runs(path).read_bytes())
    path.write_bytes(b"".join([*frames[:2], flip_bit(frames[2], 100), *frames[3:]]))
    return path


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_the_timeline_shows_where_each_event_happened_and_its_outcome(run_cli, path, session_id):
    status, output, errors = run_cli("dump", path)
    heading, _, *lines = output.splitlines()
    assert (status, errors) == (0, "")
    assert heading.startswith(f"session {session_id}, began ") and heading.endswith(" UTC, python 3.11.7")
    assert [line.split(None, 4)[4] for line in lines] == [
        f"run 1 main  run {session_id}-1 began: checkout {{'cart': 1}}",
        "run 1 main  inventory.get {'id': 0} -> 'item 0'",
        f"run 1 main  run {session_id}-1 ended -> 'done'",
        "main/worker#1 in pay attempt 2  billing.charge {'cents': 5} raised ValueError('declined')",
        "main  get billing.balance {} -> 3  (shared)",
    ]


KIND_NAMES = """
    call entry run_start run_end timer_set timer_fired entropy feed drop gap loss spawn body endpoint
    dependency
""".split()  # noqa: SIM905
FLAG_NAMES = """
    raised cancelled suspended awaited read_only shared arguments_redacted result_redacted arguments_opaque
    result_opaque filled reraised fed excused unseen ordered failed provisional opened
""".split()  # noqa: SIM905


def test_every_kind_and_flag_is_shown_by_name(run_cli, path):
    kinds, flags = KIND_NAMES, FLAG_NAMES
    constants = [name for name, value in vars(format_events).items() if name.isupper() and type(value) is int]
    constants = [name for name in constants if "LOOP" not in name and name != "FLAGS_MASK"]
    assert len(constants[constants.index("CALL") : constants.index("RAISED")]) == len(kinds)
    assert len(constants[constants.index("RAISED") :]) == len(flags)
    writer = create_writer(path)
    for kind in [*range(1, len(kinds) + 1), 63]:
        add_event(writer, 1, 2, kind=kind, flags=2 ** len(flags) - 1)
    writer.close()
    lines = parse_json_lines(run_cli("dump", path, "--format", "jsonl")[1])[1:-1]
    assert [line["kind"] for line in lines] == [*kinds, "kind_63"]
    assert lines[0]["flags"] == flags
    timeline = run_cli("dump", path)[1]
    assert (len(timeline.splitlines()), timeline.count("kind_")) == (len(lines) + 2, 1)


def test_json_lines_are_lossless(run_cli, path):
    writer = create_writer(path)
    event_context, operation_info = (
        EventContext("a/b", 2, 5, 4, "main/w#1", (7, 8)),
        OperationInfo("db", "run", "call", ("sql",), (("n", 1),)),
    )
    result, _ = encode({"when": date(2024, 2, 29), 1: (b"\xff", float("nan"), 2**80), "big": "x" * 50_000})
    writer.append(
        1,
        3,
        event_context.pack(),
        operation_info.pack(),
        pack("eu"),
        get_monotonic_ns(),
        format_events.READ_ONLY,
        pack({"a": -0.0}),
        result,
    )
    writer.close()
    journal = open_journal(path)
    [event] = read_events(journal)
    header, line, end = parse_json_lines(run_cli("dump", path, "--format", "jsonl")[1])
    assert header == {"kind": "header", **journal.reader.header}
    assert (from_json(line.pop("arguments")), from_json(line.pop("result"))) == (event[ARGUMENTS], result)
    assert line == {
        "resource": "db",
        "operation": "run",
        "style": "call",
        "parameters": ["sql"],
        "defaults": [["n", 1]],
        "scope": "a/b",
        "attempt": 2,
        "branch": 5,
        "parent": 4,
        "path": "main/w#1",
        "mark": [7, 8],
        "twin": 0,
        "counted": True,
        "threaded": True,
        "kind": "call",
        "run": f"{writer.session}-3",
        "order": 1,
        "receiver": "eu",
        "flags": ["read_only"],
        "start": event[format_events.START],
        "duration": event[format_events.DURATION],
    }
    assert end == {
        "kind": "end",
        "complete": True,
        "problems": [],
        "incomplete_runs": [f"{writer.session}-3"],
    }


@pytest.mark.parametrize(
    ("options", "event_indexes"),
    [
        ("--run {session}-1", [1, 2, 3]),
        ("--resource billing", [4, 5]),
        ("--resource billing --resource inventory --operation get --operation balance", [2, 3, 5]),
        ("--errors", [4]),
        ("--errors --resource inventory", []),
    ],
)
def test_filters_select_events(run_cli, path, session_id, options, event_indexes):
    status, output, _ = run_cli(
        "dump", path, "--format", "jsonl", *options.format(session=session_id).split()
    )
    assert (status, [line["order"] for line in parse_json_lines(output)[1:-1]]) == (0, event_indexes)


def test_dump_prints_the_readable_events_and_reports_the_damage(run_cli, path):
    status, output, errors = run_cli("dump", damage_run_two(path))
    assert (status, len(output.splitlines())) == (1, 2 + 8)
    assert f"shadowcap: {path}: frame 2 is missing or damaged, with 4 events\n" in errors
    assert run_cli("dump", path, "--run", open_journal(path).format_run_id(1))[0] == 0


@pytest.mark.parametrize("output_format", ["text", "jsonl"])
def test_an_unreadable_value_does_not_stop_the_dump(run_cli, path, output_format):
    writer = create_writer(path)
    writer.append(
        format_events.CALL, 0, PACKED_CONTEXT, PACKED_OPERATION, b"", get_monotonic_ns(), 0, b"\x80", b"\xc1"
    )
    add_event(writer, "after")
    writer.close()
    status, output, errors = run_cli("dump", path, "--format", output_format)
    assert (status, "unreadable" in output, "after" in output, errors.count("\n")) == (1, True, True, 1)


def run_on_terminal(*arguments):
    controller, terminal = pty.openpty()
    environment = {"TERM": "xterm-256color", "PYTHONUTF8": "1"}
    with subprocess.Popen([*COMMAND, *arguments], stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        output = b""
        with suppress(OSError):  # Linux signals the end of a pty's output with EIO
            while chunk := os.read(controller, 65536):
                output += chunk
    os.close(controller)
    return output.decode()


@pytest.mark.parametrize("arguments", [["dump"], ["dump", "--format", "jsonl"], ["check"]])
def test_control_characters_are_escaped_on_a_terminal(path, arguments):
    text = "\x1b]0;title\x07\x9b2J\u202e\x7f[blink]{name}\nforged"
    writer = create_writer(path)
    event_context, operation_info = (
        EventContext(text + "\udc80", path=text).pack(),
        OperationInfo(text, text, text).pack(),
    )
    add_event(
        writer,
        {text: text},
        text,
        event_context=event_context,
        operation_info=operation_info,
        target=pack(text),
    )
    writer.record_drop(0, text)
    writer.close()
    output = run_on_terminal(*arguments, path)
    assert "[blink]{name}" in output
    assert ("\x1b[0m" in output) == ("jsonl" not in arguments)
    assert [code for code in ("\x1b]", "\x07", "\x9b", "\u202e", "\x7f", "\nforged") if code in output] == []


def test_dump_exits_silently_on_a_broken_pipe(path):
    writer = create_writer(path)
    for number in range(20_000):
        add_event(writer, number)
    writer.close()
    with subprocess.Popen([*COMMAND, "dump", path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as dump:
        dump.stdout.readline()
        dump.stdout.close()
        assert (dump.stderr.read(), dump.wait()) == (b"", 0)


def test_check_passes_a_complete_journal(run_cli, path):
    assert run_cli("check", write_three_runs(path)) == (0, f"{path}: sealed, complete; 6 calls, 3 runs\n", "")


def test_check_reports_every_file_and_exits_with_the_worst(run_cli, tmp_path):
    good, bad = write_three_runs(tmp_path / "good"), damage_run_two(tmp_path / "bad")
    status, output, _ = run_cli("check", bad, good)
    assert status == 1
    assert output.startswith(f"{bad}: corrupt, incomplete; 4 calls, 2 runs\n  frame 2 is missing or damaged")
    status, output, errors = run_cli("check", tmp_path / "absent", good)
    assert (status, str(good) in output, errors) == (
        2,
        True,
        f"shadowcap: {tmp_path}/absent does not exist\n",
    )


def test_check_is_undecided_on_a_live_journal_and_reports_an_unfinished_run(run_cli, path):
    writer = create_writer(path)
    start_run(writer, 1)
    assert run_cli("check", path)[0] == 3
    writer.close()
    status, output, _ = run_cli("check", path)
    assert (status, output.splitlines()[1]) == (
        1,
        f"  run {writer.session}-1: the run's end is not in the journal",
    )


@pytest.mark.parametrize("command", ["check", "recover"])
def test_temporary_file_of_a_killed_overwrite_is_reported(run_cli, path, command):
    write_killed_journal(write_three_runs(path), overwrite=True)
    [temporary_file] = path.parent.glob("*.part")
    assert f"shadowcap recover {temporary_file}" in run_cli(command, path)[1]
    path.unlink()
    assert str(temporary_file) in run_cli(command, path)[2]
    assert run_cli("recover", temporary_file, "-o", path)[0] == 0
    assert read_events(open_journal(path))[1][RESULT] == pack("item 0")


def test_recover_writes_a_new_file_that_still_reports_the_loss(run_cli, path):
    damaged = damage_run_two(path).read_bytes()
    status, output, _ = run_cli("recover", path)
    recovered = path.with_name("run.recovered.scap")
    assert (status, output.splitlines()[0]) == (0, f"{recovered}: sealed, incomplete; 8 events")
    assert (path.read_bytes(), recovered.stat().st_mode & 0o777) == (damaged, 0o600)
    assert run_cli("check", recovered)[0] == 1


def test_recover_never_overwrites_a_file(run_cli, path):
    damaged = damage_run_two(path).read_bytes()
    status, _, errors = run_cli("recover", path, "-o", path)
    assert (status, "--output" in errors) == (2, True)
    assert (path.read_bytes(), list_file_names(path.parent)) == (damaged, ["run.scap"])


@pytest.mark.parametrize(
    "arguments",
    ["frobnicate", "dump", "dump {path} --format xml", "dump {path} --run 7", "check {path.parent}/none"],
)
def test_invalid_usage_prints_one_line_and_exits_2(run_cli, path, session_id, arguments):
    status, output, errors = run_cli(*arguments.format(path=path).split())
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("shadowcap: ")


def test_help_and_version(run_cli):
    assert run_cli("--version") == (0, f"shadowcap {version('shadowcap')}\n", "")
    assert all(
        name in run_cli()[1] for name in ("check", "dump", "import", "pack", "record", "recover", "scan")
    )


def test_rich_is_not_loaded_when_the_output_is_piped(path, session_id):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "dump", path]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert ("click" in imported, "rich" in imported) == (True, False)
