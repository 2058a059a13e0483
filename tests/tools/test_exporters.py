import json
import os
import threading

import duckdb
import httpx
import pytest

import shadowcap
from tests.conftest import ROOT
from tests.support.fakes import create_store
from tests.tools.support import CONTROL_TEXT, run_checkout


def test_parquet_export_can_be_queried(record_journal, run_cli, http_server, tmp_path):
    out = tmp_path / "calls.parquet"
    assert run_cli("export", record_journal("a.scap", run_checkout, http_server.url), "-o", out)[0] == 0
    table = duckdb.read_parquet(str(out))
    assert table.aggregate("kind, count(*)").order("kind").fetchall() == [("call", 7), ("run", 1)]
    posted = table.filter("operation = 'POST'").project("result->>'$.body.items[0].quantity', outcome")
    assert posted.fetchall() == [("2", "returned")]
    documented = (ROOT / "docs/inspecting.md").read_text().split("```sql")[1].split("```")[0]
    assert ("db", "one", 1) in [
        row[:3] for row in duckdb.sql(documented.replace("calls.parquet", str(out))).fetchall()
    ]
    assert os.stat(out).st_mode & 0o777 == 0o600


def test_a_har_file_imports_again_and_replays(record_journal, run_cli, http_server, tmp_path):
    def send_requests():
        return [
            httpx.get(f"{http_server.url}/item", params={"id": "a&b é"}).text,
            httpx.get(f"{http_server.url}/zipped").json(),
            httpx.get(f"{http_server.url}/image").content,
            httpx.post(f"{http_server.url}/echo", data={"a": ["1", "2"]}).text,
            httpx.post(f"{http_server.url}/echo", json={"a": 1.5}).text,
        ]

    live_results = send_requests()
    assert run_cli("export", record_journal("a.scap", send_requests), "-o", tmp_path / "a.har")[0] == 0
    http_server.stop()
    assert run_cli("import", tmp_path / "a.har", "-o", tmp_path / "b.scap")[0] == 0
    with shadowcap.replay(tmp_path / "b.scap", hosts={"127.0.0.1:*": "api"}):
        assert send_requests() == live_results


def test_a_trace_nests_calls_in_their_run_and_gives_each_branch_a_thread(record_journal, run_cli, tmp_path):
    shop = create_store()

    @shadowcap.entry
    def job():
        shop.poll()
        (thread := threading.Thread(target=shop.put, args=[CONTROL_TEXT])).start()
        thread.join()

    run_cli("export", record_journal("a.scap", job), "-o", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    poll, put, run_slice = (event for event in events if event["ph"] == "X")
    assert (run_slice["name"], poll["name"]) == ("job", "store.poll")
    assert run_slice["tid"] == poll["tid"] != put["tid"]
    assert run_slice["ts"] <= poll["ts"] <= poll["ts"] + poll["dur"] <= run_slice["ts"] + run_slice["dur"]


@pytest.mark.parametrize("command", ["export", "view"])
def test_existing_output_is_kept_and_a_failure_writes_no_file(record_journal, run_cli, tmp_path, command):
    path, out = record_journal("a.scap", create_store().poll), tmp_path / "out.json"
    assert run_cli(command, path, "-o", out, "--run", "none")[0] == 2
    assert list(tmp_path.iterdir()) == [path]
    out.write_text("mine")
    assert (run_cli(command, path, "-o", out)[0], out.read_text()) == (2, "mine")
    assert run_cli(command, path, "-o", out, "--overwrite")[0] == 0
