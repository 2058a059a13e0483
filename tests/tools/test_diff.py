import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx

import shadowcap
from shadowcap.adapters.wsgi import ShadowcapMiddleware
from tests.support.fakes import create_store
from tests.tools.support import run_checkout


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_diff_finds_nothing_between_two_recordings_of_the_same_behaviour(
    record_journal, run_cli, http_server
):
    first = record_journal("a.scap", run_checkout, http_server.url)
    second = record_journal("b.scap", lambda: (create_store().ping(), run_checkout(http_server.url)))
    assert run_cli("diff", first, second)[:2] == (0, "0 differences; 7 calls and 1 run aligned\n")


def test_diff_aligns_calls_and_names_the_fields(record_journal, run_cli, http_server):
    first, second = (
        record_journal("a.scap", run_checkout, http_server.url),
        record_journal("b.scap", run_checkout, http_server.url, 3, True),
    )
    exit_code, out, _ = run_cli("diff", first, second, "--format", "jsonl")
    changes = [
        (item["kind"], item["call"].rpartition(".")[2], item["fields"]) for item in parse_json_lines(out)
    ]
    assert exit_code == 1
    assert changes == [
        ("changed", "", [{"path": "return", "a": "False", "b": "True"}]),
        (
            "changed",
            "POST",
            [{"path": f"{prefix}body.items[0].quantity", "a": "2", "b": "3"} for prefix in ("", "return.")],
        ),
        ("only in B", "poll", []),
    ]
    assert "quantity" not in run_cli("diff", first, second, "--ignore", "**.quantity")[1]


def test_diff_compares_stream_arguments_and_an_argument_named_outcome(record_journal, run_cli):
    upload = shadowcap.wrap(lambda lines, outcome: len(list(lines)), "files", name="upload")

    def send(line, outcome):
        upload(iter([line]), outcome)

    first = record_journal("a.scap", send, "old", "won")
    assert run_cli("diff", first, record_journal("b.scap", send, "old", "won"))[0] == 0
    exit_code, out, _ = run_cli("diff", first, record_journal("c.scap", send, "new", "won"))
    assert (exit_code, "A 'old'   B 'new'" in out) == (1, True)
    exit_code, out, _ = run_cli("diff", first, record_journal("d.scap", send, "old", "lost"))
    assert (exit_code, "A 'won'   B 'lost'" in out) == (1, True)


def test_diff_reports_reordered_writes(record_journal, run_cli, http_server):
    first, second = (
        record_journal("a.scap", run_checkout, http_server.url),
        record_journal("b.scap", run_checkout, http_server.url, 2, False, True),
    )
    assert "moved     store.put {'key': 'ledger'" in run_cli("diff", first, second)[1]


def test_diff_renumbers_handles_and_secrets_in_each_run(record_journal, run_cli):
    tokens = iter(["first-token-0123456789", "other-token-0123456789"])
    login = shadowcap.wrap(lambda: {"access_token": next(tokens)}, name="login")

    @shadowcap.entry
    def job():
        shop = create_store()
        list(shop.rows(1)), shop.put("key", login()["access_token"])

    path = record_journal("a.scap", lambda: (job(), job()))
    assert (
        run_cli("diff", path, path, "--runs", *(item.id for item in shadowcap.open_journal(path).runs()))[0]
        == 0
    )


def test_diff_of_incomplete_journals_is_undecided(record_journal, run_cli):
    path = record_journal("a.scap", create_store().poll)
    path.write_bytes(path.read_bytes()[:-10])
    assert run_cli("diff", path, path)[0] == 3


def test_diff_compares_the_body_of_a_served_request(record_journal, run_cli):
    def app(environ, start_response):
        environ["wsgi.input"].read()
        start_response("204 No Content", [])
        return []

    def post(quantity):
        client = httpx.Client(transport=httpx.WSGITransport(ShadowcapMiddleware(app)))
        client.post("http://shop/orders", json={"quantity": quantity})

    assert (
        "body.quantity   A 2   B 3"
        in run_cli("diff", record_journal("a.scap", post, 2), record_journal("b.scap", post, 3))[1]
    )


def test_diff_of_uncaptured_values_is_undecided(record_journal, run_cli):
    take = shadowcap.wrap(lambda value, size: None, name="take")
    first, second = (record_journal(f"{size}.scap", take, threading.Lock(), size) for size in (1, 2))
    exit_code, out, err = run_cli("diff", first, first)
    assert (exit_code, out.startswith("0 differences"), "was not compared" in err) == (3, True, True)
    exit_code, out, _ = run_cli("diff", first, second, "--format", "jsonl")
    assert (exit_code, json.loads(out)["fields"]) == (1, [{"path": "size", "a": "1", "b": "2"}])


def test_omitted_body_is_not_treated_as_empty(run_cli, http_server, tmp_path):
    for name, limit in (("whole", 10_000), ("cut", 1000)):
        policy = shadowcap.Policy(max_payload_size=limit)
        with shadowcap.capture(tmp_path / name, policy=policy, hosts={"127.0.0.1:*": "api"}):
            shadowcap.entry("job")(
                lambda: httpx.post(f"{http_server.url}/echo", json="x" * 2000).status_code
            )()
    assert run_cli("diff", tmp_path / "whole", tmp_path / "cut")[0] == 3
    run_cli("export", tmp_path / "cut", "-o", tmp_path / "cut.har")
    (entry,) = json.loads((tmp_path / "cut.har").read_text())["log"]["entries"]
    assert "text" not in entry["response"]["content"]
    assert "max_payload_size" in run_cli("view", tmp_path / "cut", "-o", tmp_path / "cut.html")[2]


def test_grpc_stream_is_renumbered_and_its_reads_are_not_repeated_queries(record_journal, run_cli):
    def stream_responses(request, context):
        return iter([request] * 12)

    with ThreadPoolExecutor(1) as pool:
        methods = {"List": grpc.unary_stream_rpc_method_handler(stream_responses)}
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("shop.Stock", methods)])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()

        @shadowcap.entry
        def job():
            with grpc.insecure_channel(address) as channel:
                return len(list(channel.unary_stream("/shop.Stock/List")(b"")))

        path = record_journal("a.scap", lambda: (job(), job()))
        server.stop(None)
    run_ids = [item.id for item in shadowcap.open_journal(path).runs()]
    assert run_cli("diff", path, path, "--runs", *run_ids)[:2] == (
        0,
        "0 differences; 14 calls and 1 run aligned\n",
    )
    assert json.loads(run_cli("stats", path, "--format", "json")[1])["repeats"] == []
    assert "call = <stream 2>" in run_cli("dump", path, "--stable")[1]
