import json

import httpx
import pytest

import shadowcap
from shadowcap._journal.format import events as format_events
from shadowcap._journal.read.validation import validate_journal
from tests.journal.support import (
    add_event,
    create_writer,
    list_file_names,
    read_events,
    start_run,
    write_killed_journal,
    write_three_runs,
)
from tests.tools.support import HOSTS, PASSWORD, TOKEN, read_all_text

send_request = shadowcap.wrap(
    lambda query: {"answer": query, "token": TOKEN}, resource="oracle", name="send_request"
)


@shadowcap.entry("consult")
def consult(count):
    for number in range(count):
        send_request(number)


@pytest.fixture
def edit_and_pack(run_cli, path):
    """Return a function that dumps the journal, applies `edit_lines`, packs it and returns the new path."""

    def dump_and_pack(edit_lines=lambda lines: None):
        lines = [json.loads(line) for line in run_cli("dump", path, "--format", "jsonl")[1].splitlines()]
        edit_lines(lines)
        source = path.with_name("edited.jsonl")
        source.write_text("".join(json.dumps(line) + "\n" for line in lines))
        status, _, errors = run_cli("pack", source)
        assert (status, errors) == (0, "")
        return source.with_suffix(".scap")

    return dump_and_pack


def select_lines(lines, kind="call"):
    return [line for line in lines if line["kind"] == kind]


def read_inline_events(path):
    journal = shadowcap.open_journal(path)
    return [[*event[:8], *map(journal.read_payload, event[8:])] for event in read_events(journal)]


def test_an_unedited_dump_packs_to_the_same_events_marked_as_edited(edit_and_pack, path, http_server):
    with shadowcap.record(path, hosts=HOSTS), httpx.Client(base_url=http_server.url) as client:
        consult(2)
        send_request({1: (b"\xff", float("nan"), "\udc80", "x" * 100_000)})
        for route in ("/login", "/zipped", "/image", "/events"):
            client.get(route)
    packed = edit_and_pack()
    assert read_inline_events(packed) == read_inline_events(path)
    journal = shadowcap.open_journal(packed)
    assert (journal.complete, journal.artifacts["source"]) == (True, "edited")
    assert packed.stat().st_mode & 0o777 == 0o600


def test_calls_can_be_changed_deleted_and_added(edit_and_pack, path):
    with shadowcap.record(path):
        consult(3)
        send_request("old")

    def edit_lines(lines):
        *_, last_in_run, outside = select_lines(lines)
        lines.remove(last_in_run)
        for line in select_lines(lines, "entry") + select_lines(lines, "run_start"):
            line["arguments"] = {"count": 2}
        outside["result"] = "changed"
        added = {
            "kind": "call",
            "resource": "oracle",
            "operation": "send_request",
            "arguments": {"query": "new"},
        }
        lines.insert(-1, added | {"result": 42})

    with shadowcap.replay(edit_and_pack(edit_lines)) as replay:
        consult(2)
        assert (send_request("old"), send_request("new")) == ("changed", 42)
    assert replay.fidelity.capture.status == "qualified"


def test_body_is_edited_as_text_and_stays_linked_to_its_call(edit_and_pack, path, http_server):
    with shadowcap.record(path, hosts=HOSTS):
        for word in ("first", "second"):
            httpx.post(f"{http_server.url}/echo", content=word)
    http_server.stop()

    def edit_lines(lines):
        (first, second), (_, body) = select_lines(lines), select_lines(lines, "body")
        lines.remove(first)
        lines[-1:-1] = [second, body | {"result": body["result"] + ", and longer"}]

    packed = edit_and_pack(edit_lines)
    with shadowcap.replay(packed):
        responses = [httpx.post(f"{http_server.url}/echo", content="second") for _ in range(2)]
    assert [(response.text, response.headers["content-length"]) for response in responses] == [
        ("second", "6"),
        ("second, and longer", "18"),
    ]
    assert "first" not in read_all_text(packed)


def test_secret_added_by_an_edit_is_redacted_with_a_new_placeholder(edit_and_pack, path):
    with shadowcap.record(path):
        send_request(1), send_request(2), send_request(3)

    def edit_lines(lines):
        _, early, late = select_lines(lines)
        early["result"], late["result"] = f"it is {PASSWORD}", {"password": PASSWORD}

    packed = edit_and_pack(edit_lines)
    assert PASSWORD not in read_all_text(packed)
    old, early, late = (call.result for call in shadowcap.open_journal(packed).calls())
    assert early == f"it is {late['password']}"
    assert late["password"] != old["token"]


def test_a_killed_recording_stays_incomplete_without_its_unfinished_run(edit_and_pack, path):
    write_killed_journal(path)
    journal = shadowcap.open_journal(edit_and_pack(lambda lines: lines.pop(-2)))
    assert (journal.complete, journal.problems[0]) == (False, "the journal has no seal")


def test_deleting_a_loss_event_keeps_the_problem(edit_and_pack, path):
    writer = create_writer(path)
    add_event(writer, {})
    writer.record_drop(0, "no room")
    writer.close()
    packed = edit_and_pack(lambda lines: lines.remove(*select_lines(lines, "loss")))
    assert shadowcap.open_journal(packed).problems == ["1 event was not recorded: no room"]


def test_deleting_an_unrecorded_io_event_keeps_the_journal_incomplete(edit_and_pack, path):
    writer = create_writer(path)
    add_event(writer, "app.py:1", "connection db:5432", kind=format_events.UNRECORDED_IO)
    writer.close()
    assert not shadowcap.open_journal(edit_and_pack(lambda lines: lines.pop(1))).complete


def test_run_with_missing_events_stays_incomplete(edit_and_pack, path):
    writer = create_writer(path)
    start_run(writer, 1)
    add_event(writer, 5, "done", kind=format_events.RUN_END, run=1)
    writer.close()
    assert list(validate_journal(shadowcap.open_journal(edit_and_pack())).run_problems) == [1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"id":0}', '"id":0,}', "line 3, column "),
        ('"id":0}', '"id":0,"id":1}', "line 3: an object has the same key twice"),
        ('"result":"item 0"', '"reslt":"item 0"', 'line 3: "reslt" is not a key'),
        ('"item 0"', '{"$bytes":"?"}', 'line 3: in "result", '),
        ('"item 0"', '{"$unreadable":"lost"}', 'line 3: "result" was lost'),
        ('"kind":"call"', '"kind":"cal"', 'line 3: "cal" is not a kind'),
        ('"flags":[]', '"flags":["x\\u001b"]', 'line 2: "x\\x1b" is not a flag'),
        ('"style":"call"', '"style":"Call"', 'line 2: "style" must be one of'),
        ('"kind":"call"', '"kind":"body"', "line 3: the arguments of a body chunk must be"),
        ('"attempt":0', '"attempt":"0"', 'line 2: "attempt" must be a whole number'),
        ('{"kind":"header"', '{"kind":"call"', "line 1: the first line must be"),
        ('{"kind":"end","complete":true,"problems":[]}', "", 'has no "end" line'),
    ],
)
def test_error_has_the_line_number_and_keeps_the_old_journal(run_cli, path, old, new, message):
    before, source = write_three_runs(path).read_bytes(), path.with_suffix(".jsonl")
    source.write_text(run_cli("dump", path, "--format", "jsonl")[1].replace(old, new))
    status, output, errors = run_cli("pack", source, "--overwrite")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert (path.read_bytes(), list_file_names(path.parent)) == (before, ["run.jsonl", "run.scap"])


def test_an_existing_journal_is_replaced_only_on_request(run_cli, path):
    source = write_three_runs(path).with_suffix(".jsonl")
    text = run_cli("dump", path, "--format", "jsonl")[1]
    source.write_text(text.replace("\n", "\r\n\r\n"), encoding="utf-8-sig")
    assert "pass --overwrite" in run_cli("pack", source)[2]
    assert run_cli("pack", source, "--overwrite") == (0, f"{path}: sealed, complete; 12 events\n", "")
