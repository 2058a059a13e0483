"""runs, verify, graph and RecordedRun on HTTP requests, whose run names contain their paths."""

import json
import shutil
import sys
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from starlette.testclient import TestClient
from werkzeug.test import Client

import shadowcap
from shadowcap._tools.graph import CallGraph, GraphNode, Subgraph
from shadowcap._tools.verify import verify
from shadowcap.adapters import asgi, wsgi
from shadowcap.testing import RecordedRun
from tests.support import web
from tests.support.commands import record_jobs, run_shadowcap

pytestmark = pytest.mark.usefixtures("in_app_directory")
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


def send_requests():
    with TestClient(asgi.ShadowcapMiddleware(web.api)) as client:
        client.get("/items/tea", headers={"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-00"})
        client.get("/items/tea/picture")
        for name in ("rum", "%1B[31m"):
            with suppress(TypeError):
                client.get(f"/items/{name}")


@pytest.fixture(scope="module")
def app_directory(tmp_path_factory):
    app_directory = tmp_path_factory.mktemp("requests")
    shutil.copy(web.__file__, app_directory)
    with shadowcap.capture(app_directory / "captures"):
        send_requests()
    with shadowcap.record(app_directory / "site.scap"):
        Client(wsgi.ShadowcapMiddleware(web.create_flask_app())).get("/items/tea").close()
    record_jobs(
        app_directory,
        "import time; shadowcap.entry('nap')(time.sleep)(1); price(1); crash()",
        "capture('captures')",
    )
    return app_directory


def list_runs(*arguments):
    result = run_shadowcap("runs", "captures", "--format", "jsonl", *arguments)
    assert result.status == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def test_runs_are_listed_oldest_first_across_processes():
    assert [(row["entry"], row["state"], row["status"], row["complete"]) for row in list_runs()] == [
        ("GET /items/{name}", "ok", 200, True),
        ("GET /items/{name}/picture", "ok", 200, True),
        *[("GET /items/{name}", "failed", 500, True)] * 2,
        ("nap", "ok", None, True),
        ("price", "ok", None, True),
        ("crash", "crashed", None, False),
    ]


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["--errors"], ["GET /items/rum", "GET /items/\\x1b[31m", "crash"]),
        (["--trace", TRACE_ID.upper()], ["GET /items/tea"]),
        (["--name", "/items/{name}/picture"], ["GET /items/tea/picture"]),
        (["--name", "GET */r*", "--errors"], ["GET /items/rum"]),
        (["--name", "nap", "--slow"], ["nap"]),
        (["--name", "nap", "--slow", "999ms"], ["nap"]),
        (["--slow", "999"], []),
    ],
)
def test_runs_can_be_filtered(arguments, names):
    assert [row["name"] for row in list_runs(*arguments)] == names


def test_run_list_shows_the_error_and_escapes_control_characters():
    lines = run_shadowcap("runs", "captures", "--errors").out.splitlines()
    assert "500      GET /items/\\x1b[31m  TypeError: unsupported operand" in lines[1]
    assert lines[2].endswith("crashed  crash  (incomplete)")


def test_run_in_progress_is_not_listed_as_an_error(tmp_path):
    @shadowcap.entry
    def list_own_run():
        with shadowcap.bypass():
            return [run_shadowcap("runs", tmp_path, *options).out for options in ([], ["--errors"])]

    with shadowcap.capture(tmp_path):
        all_runs, errors = list_own_run()
    assert "running" in all_runs and not errors


@pytest.mark.parametrize("arguments", [["--slow", "fast"], ["--trace", "12"]])
def test_invalid_filter_is_rejected(arguments):
    result = run_shadowcap("runs", "captures", *arguments)
    assert result.status == 2 and arguments[0] in result.err


def test_requests_to_one_route_fail_for_one_cause(tmp_path):
    with shadowcap.capture(tmp_path / "captures"):
        send_requests()
    (tmp_path / "web.py").write_text(Path(web.__file__).read_text().replace("stock(name) - 1", "stock(name)"))
    verification = verify(tmp_path / "captures", app="web:api", app_dir=tmp_path)
    assert [len(cause.results) for cause in verification.causes] == [2, 1]
    assert all("the outcome of GET /items/{name} is not" in cause.cause for cause in verification.causes)


def test_paths_with_no_known_route_are_grouped_too(path):
    def plain_wsgi_app(environ, start_response):
        start_response("200 OK" if "orders" in environ["PATH_INFO"] else "404 Not Found", [])
        return []

    with shadowcap.record(path):
        for target in ("/v2/orders/7", f"/v2/orders/{TRACE_ID}", "/wp-login", "/.env"):
            Client(wsgi.ShadowcapMiddleware(plain_wsgi_app)).get(target).close()
    output = run_shadowcap("graph", path).out
    assert output.startswith("GET (no route)  (2 runs)\nGET /v2/orders/{id}  (2 runs)\n")
    assert "GET (no route) has no route that a policy can select" in output


def test_factory_is_called_and_the_exception_that_flask_handles_is_reported(path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("atexit.register", lambda function: function)
    with shadowcap.record(path):
        Client(wsgi.ShadowcapMiddleware(web.create_flask_app())).get("/items/rum").close()
    (failed_run,) = shadowcap.open_journal(path).runs()
    with RecordedRun(path, failed_run.id, app="tests.support.web:create_flask_app") as run, run.replay():
        reply = run.invoke()
    with pytest.raises(TypeError) as raised:
        reply.raise_for_failure()
    assert (reply.status, raised.traceback[-1].path.name) == (500, "web.py")


def test_requests_need_an_application():
    Path("plain.py").write_text("app = 1")
    result = run_shadowcap("verify", "site.scap", "--app", "plain:app")
    assert result.status == 2 and "plain:app is not an ASGI or WSGI application" in result.err


def test_route_policy_does_not_capture_longer_routes(tmp_path):
    result = run_shadowcap("graph", "captures", "--start", "GET /items/{name}", "--format", "policy")
    with shadowcap.capture(tmp_path, policy=shadowcap.Policy.from_toml(result.out)):
        send_requests()
    captured = [
        (run.name[:11], run.complete, len([*run.calls()])) for run in shadowcap.open_journal(tmp_path).runs()
    ]
    assert captured == [("GET /items/", True, 1)] * 3


def test_request_omitted_by_policy_keeps_its_route_and_status(tmp_path):
    with shadowcap.capture(tmp_path, policy=shadowcap.Policy(max_payload_size=200)):
        TestClient(asgi.ShadowcapMiddleware(web.api)).get("/items/tea")
    row = json.loads(run_shadowcap("runs", tmp_path, "--format", "jsonl").out)
    assert (row["entry"], row["status"], row["complete"]) == ("GET /items/{name}", 200, False)
    output = run_shadowcap("graph", tmp_path).out
    assert "max_payload_size" in output and "register_codec" not in output


@pytest.mark.parametrize(
    ("route", "target"),
    [
        ("/users/(?P<pk>[^/.]+)/$", "/users/{}/"),
        (r"/users/(?P<pk>[^/.]+)\.(?P<format>[a-z0-9]+)/?$", "/users/{}.json"),
        ("/users/<int(min=1):id>", "/under/a/prefix/users/{}"),
    ],
)
def test_policy_matches_the_paths_of_each_route_syntax(route, target):
    graph, entry = CallGraph(), GraphNode("entry", f"GET {route}")
    graph.nodes[entry], graph.example_run_names[entry] = 1, f"GET {target.format(7)}"
    rule, _ = [candidate for candidate in Subgraph(graph).build_policy().rules if candidate.route]
    assert fnmatchcase(f"GET {target.format(8)}", rule.route) and not fnmatchcase("GET /teams/8/", rule.route)
