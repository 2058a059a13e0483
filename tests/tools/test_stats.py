import json
from contextlib import suppress

import shadowcap
from tests.support.fakes import create_store
from tests.tools.support import CONTROL_TEXT, Database


def test_stats_count_errors_latency_and_bytes(record_journal, run_cli):
    def workload():
        db, shop = shadowcap.wrap(Database(), resource="db"), create_store()
        for seconds in [0] * 98 + [0.05] * 2:
            db.wait(seconds)
        list(shop.rows(2)), shop.put("x" * 200_000)
        with suppress(KeyError):
            shop.fail()

    exit_code, out, _ = run_cli("stats", record_journal("a.scap", workload), "--format", "json")
    rows = {row["operation"]: row for row in json.loads(out)["operations"]}
    assert (exit_code, rows["wait"]["calls"], rows["fail"]["errors"], rows["__next__"]["errors"]) == (
        0,
        100,
        1,
        0,
    )
    assert rows["wait"]["p50"] < 0.05 <= rows["wait"]["p99"] <= rows["wait"]["slowest"]
    assert 200_000 < rows["put"]["sent"] < 200_020


def test_stats_report_a_repeated_query_but_not_distinct_queries(record_journal, run_cli):
    db = shadowcap.wrap(Database(), resource="db")

    @shadowcap.entry
    def orders():
        for number in range(12):
            db.execute(f"select * from items where id = {number}")
            db.execute(f"select * from {'abcdefghijkl'[number]}")

    exit_code, out, _ = run_cli("stats", record_journal("a.scap", lambda: (orders(), orders())))
    assert exit_code == 0
    assert out.count("select") == 1
    assert "where id = ?\n    up to 12 times, with 12 different arguments, in 2 runs" in out


def test_stats_report_losses_and_escape_control_characters(tmp_path, run_cli):
    port = shadowcap.wrap(Database(), resource=CONTROL_TEXT)
    with shadowcap.capture(tmp_path, policy=shadowcap.Policy(max_payload_size=50)):
        shadowcap.entry(CONTROL_TEXT)(lambda: len(port.execute("x" * 99)))()
    exit_code, out, _ = run_cli("stats", tmp_path)
    assert (exit_code, "max_payload_size" in out, "\x1b" in out, "\\x1b[2J" in out) == (1, True, False, True)
