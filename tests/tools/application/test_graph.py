import json
import socket
import threading

import pytest

import shadowcap
from tests.support.commands import record_jobs, run_shadowcap

pytestmark = pytest.mark.usefixtures("in_app_directory")

cards = shadowcap.wrap(lambda cents: "paid", resource="cards", name="charge")
billing = shadowcap.wrap(lambda cents: cards(cents), resource="billing", name="pay")
cache = shadowcap.wrap({"a": 1}, resource="cache[0]")
special_name_port = shadowcap.wrap(lambda value: None, resource='o"d\\d\n', name="take")


@shadowcap.entry
def checkout():
    return cache.get("a"), billing(5), receipt()


@shadowcap.entry
def receipt():
    return cache.copy()


@shadowcap.entry
def report():
    special_name_port(threading.Lock())
    with socket.socket(socket.AF_UNIX) as raw_socket:
        raw_socket.connect_ex("no-such.sock")


def run_workload():
    checkout(), checkout(), report()


@pytest.fixture(scope="module")
def app_directory(tmp_path_factory):
    app_directory = tmp_path_factory.mktemp("graph")
    with shadowcap.capture(app_directory / "captures", policy=shadowcap.Policy(inner_calls=["billing"])):
        run_workload()
    record_jobs(app_directory, "price(1)")
    return app_directory


def run_graph(*arguments, output_format="text", source="captures"):
    result = run_shadowcap("graph", source, "--format", output_format, *arguments)
    assert result.status == 0, result.err
    return result


def get_edges(*arguments, source="captures"):
    document = json.loads(run_graph(*arguments, output_format="json", source=source).out)
    names = {node["id"]: f"{node['resource']}.{node['name']}".lstrip(".") for node in document["nodes"]}
    return {(names[edge["from"]], names[edge["to"]]): edge["count"] for edge in document["edges"]}


def test_graph_lists_the_operations_of_each_entry_point():
    assert get_edges("--exclude", "report") == {
        ("checkout", "billing.pay"): 2,
        ("billing.pay", "cards.charge"): 2,
        ("checkout", "cache[0].get"): 2,
        ("checkout", "receipt"): 2,
        ("receipt", "cache[0].copy"): 2,
    }
    assert (
        "checkout  (2 runs)\n  billing: pay (2)\n  cache[0]: get (2)\n  starts: receipt (2)\n"
        in run_graph().out
    )


@pytest.mark.parametrize(
    ("region", "reached"),
    [
        (
            ["--start", "checkout"],
            {"billing.pay", "cards.charge", "cache[0].get", "receipt", "cache[0].copy"},
        ),
        (["--start", "checkout", "--depth", "1"], {"billing.pay", "cache[0].get", "receipt"}),
        (
            ["--start", "check*", "--exclude", "cache[0].get", "--exclude", "billing"],
            {"receipt", "cache[0].copy"},
        ),
        (["--start", "cards"], {"billing.pay", "cards.charge"}),
    ],
)
def test_subgraph_policy_captures_exactly_that_subgraph(tmp_path, region, reached):
    policy = shadowcap.Policy.from_toml(run_graph(*region, output_format="policy").out)
    with shadowcap.capture(tmp_path, policy=policy):
        run_workload()
    assert {callee for _, callee in get_edges(*region)} == reached
    assert {callee for _, callee in get_edges(source=tmp_path)} - {"receipt"} == reached - {"receipt"}
    assert "report" not in {run.name for run in shadowcap.open_journal(tmp_path).runs()}


def test_blind_spots_are_reported():
    assert run_graph("--start", "checkout", output_format="policy").err == ""
    stderr = run_graph("--exclude", "billing", output_format="policy").err
    assert "checkout will not replay without what the region leaves out: billing.pay" in stderr
    assert "report reaches connection no-such.sock, which goes round every port" in stderr
    assert "take passes values that cannot be captured" in stderr


def test_names_are_escaped_in_dot():
    assert '[label="o\\"d\\\\d\\\\n.take", shape=ellipse' in run_graph(output_format="dot").out


def test_declared_nodes_without_calls_are_listed():
    output = run_graph("--app", "jobs", source="jobs.scap").out
    assert "order  (0 runs)" in output and "order has no recorded run" in output
    assert "(declared, and never called)\n  db: commit, rollback, vacuum, write\n  mail: send\n" in output


def test_live_calls_are_blocked_without_a_journal():
    result = run_shadowcap("graph", "--app", "jobs")
    assert result.status == 2 and "cannot load jobs: MissingCall: db.read" in result.err


def test_pattern_without_a_match_is_rejected():
    result = run_shadowcap("graph", "captures", "--exclude", "biling", "--format", "policy")
    assert (result.status, result.out) == (2, "") and "'biling'" in result.err
