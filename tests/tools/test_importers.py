import asyncio
import base64
import gzip
import io
import json
import os
import subprocess
import sys

import aiohttp
import cassetter
import httpx
import pytest
import requests
import vcr

import shadowcap
from tests.journal.support import list_file_names
from tests.tools.support import AMBIGUOUS_YAML_SCALARS, PASSWORD, TOKEN, read_all_text

API_KEY = "juniper-key-0cc175b9c0f1"


def send_requests(client, url, routes=("zipped", "image", "events", "moved"), quantity=2):
    """Log in and send authorized requests with an httpx or requests `client`."""
    token = client.post(f"{url}/login", json={"user": "ann", "password": PASSWORD}).json()["access_token"]
    headers = {"Authorization": f"Bearer {token}", "X-API-Key": API_KEY}
    item = client.get(f"{url}/item", params={"api_key": API_KEY}, headers=headers).json()
    echoed = client.post(f"{url}/echo", data={"quantity": quantity}, headers=headers).text
    bodies = [client.get(f"{url}/{route}").content for route in routes]
    return item, echoed, [json.loads(body) if body.startswith(b"{") else body for body in bodies]


def create_client(library):
    return httpx.Client(follow_redirects=True) if library == "httpx" else requests.Session()


FILTERS = {
    "filter_headers": ["authorization", "cookie", ("x-api-key", "DUMMY")],
    "filter_query_parameters": ["api_key"],
    "filter_post_data_parameters": ["password"],
}
RECORDERS = {
    "vcrpy.yaml": vcr.use_cassette,
    "vcrpy.filtered.yaml": lambda path: vcr.use_cassette(path, **FILTERS),
    "vcrpy.json": lambda path: vcr.use_cassette(path, serializer="json", decode_compressed_response=True),
    "cassetter.yaml": lambda path: cassetter.use_cassette(path, intercept=["httpx", "urllib3"]),
    "cassetter.toml": lambda path: cassetter.use_cassette(path, intercept=["httpx", "urllib3"]),
}


@pytest.mark.parametrize("library", ["httpx", "requests"])
@pytest.mark.parametrize("name", RECORDERS)
def test_a_cassette_replays_under_the_real_client_without_its_secrets(
    run_cli, tmp_path, http_server, name, library
):
    cassette = tmp_path / name
    routes = ("zipped", "events", "moved") + ("image",) * (cassette.suffix != ".json")
    with RECORDERS[name](str(cassette)), create_client(library) as client:
        live_results = send_requests(client, http_server.url, routes)
    http_server.stop()
    journal, source = cassette.with_suffix(".scap"), name.partition(".")[0]
    assert run_cli("import", cassette) == (0, f"{journal}: {len(routes) + 4} calls from {source}\n", "")
    with shadowcap.replay(journal) as replay, create_client(library) as client:
        assert send_requests(client, http_server.url, routes) == live_results
    assert live_results[0].items() >= AMBIGUOUS_YAML_SCALARS.items()
    assert replay.fidelity.capture.status == "qualified"
    assert shadowcap.open_journal(journal).artifacts["source"] == source
    assert [
        secret for secret in (PASSWORD, TOKEN, TOKEN[::-1], API_KEY) if secret in read_all_text(journal)
    ] == []
    assert run_cli("scan", journal) == (0, "", "")
    with pytest.raises(shadowcap.MissingCall, match=r"body\.quantity"):
        with shadowcap.replay(journal), create_client(library) as client:
            send_requests(client, http_server.url, routes, quantity=3)


def write_vcrpy(path, body, *headers, request=None):
    response = {"status": {"code": 200, "message": "OK"}, "headers": dict(headers), "body": {"string": body}}
    request = {"method": "GET", "uri": "http://127.0.0.1:9/a", "body": None, "headers": {}, **(request or {})}
    document = {"version": 1, "interactions": [{"request": request, "response": response}]}
    path.write_text(vcr.serializers.yamlserializer.serialize(document))
    return path


@pytest.mark.parametrize("coding", ["gzip", "deflate", "br", "zstd"])
@pytest.mark.parametrize("body", [b'{"a": "plain"}', b"\x89PNG\xff" * 9], ids=["text", "binary"])
def test_body_stored_decoded_replays_despite_its_content_encoding(run_cli, path, coding, body):
    headers = ("Content-Encoding", [coding]), ("Content-Length", ["3"])
    assert run_cli("import", write_vcrpy(path.with_suffix(".yaml"), body, *headers))[0] == 0
    with shadowcap.replay(path):
        response = httpx.get("http://127.0.0.1:9/a")
    assert (response.content, response.headers["content-length"]) == (body, str(len(body)))


def test_a_secret_is_removed_from_a_body_that_was_stored_compressed(run_cli, path):
    body = gzip.compress(json.dumps({"token": TOKEN}).encode())
    run_cli("import", write_vcrpy(path.with_suffix(".yaml"), body, ("Content-Encoding", ["gzip"])))
    with shadowcap.replay(path):
        assert httpx.get("http://127.0.0.1:9/a").json() == {"token": "shadowcap-secret-000000001"}


def test_credential_in_the_cassette_must_still_be_sent(run_cli, path):
    request = {"headers": {"Authorization": [f"Bearer {TOKEN}"]}}
    run_cli("import", write_vcrpy(path.with_suffix(".yaml"), "", request=request))
    with pytest.raises(shadowcap.MissingCall, match="authorization"), shadowcap.replay(path):
        httpx.get("http://127.0.0.1:9/a")


def make_har_entry(
    second, url, text="", *, method="GET", status=200, request_headers=(), content=(), **request
):
    browser = {":authority": "x", "User-Agent": "Mozilla/5.0", "Accept-Language": "en", "Origin": "http://a"}
    headers = {**browser, "Cookie": f"id={TOKEN}", "sec-fetch-mode": "cors", **dict(request_headers)}
    response_headers = {
        "content-encoding": "br",
        "content-length": "7",
        "content-type": "text/plain; charset=latin-1",
    }
    return {
        "startedDateTime": f"2026-03-02T09:14:0{second}.000Z",
        "request": {"method": method, "url": url, "headers": make_har_pairs(headers), **request},
        "response": {
            "status": status,
            "statusText": "",
            "httpVersion": "h2",
            "headers": make_har_pairs(response_headers),
            "content": {"size": len(text), "text": text, **dict(content)},
        },
    }


def make_har_pairs(fields):
    return [{"name": name, "value": value} for name, value in fields.items()]


def write_har(path, *entries):
    path.write_text(json.dumps({"log": {"version": "1.2", "entries": entries}}), encoding="utf-8-sig")
    return path


def test_a_browsers_archive_replays_under_a_client(run_cli, path):
    url, form = "http://127.0.0.1:9", "application/x-www-form-urlencoded"
    post_data = {"mimeType": form, "params": make_har_pairs({"name": "a+b", "password": PASSWORD})}
    archive = write_har(
        path.with_suffix(".har"),
        make_har_entry(
            3, f"{url}/api/logo", base64.b64encode(b"\xff\0").decode(), content={"encoding": "base64"}
        ),
        make_har_entry(
            2,
            f"{url}/api/login",
            "café",
            method="POST",
            request_headers={"Content-Type": form},
            postData=post_data,
        ),
        make_har_entry(
            1, f"{url}/api/login", method="OPTIONS", request_headers={"Access-Control-Request-Method": "POST"}
        ),
        make_har_entry(4, f"{url}/api/blocked", status=0),
        make_har_entry(5, "data:image/png;base64,AAAA"),
        make_har_entry(6, f"{url}/font.woff", content={"size": 900}),
    )
    status, _, errors = run_cli("import", archive)
    assert (status, "entry 6: its response's body is not in the file" in errors) == (2, True)
    status, output, _ = run_cli("import", archive, "--only", "*/api/*", "--host", "127.0.0.1:*=api")
    assert (status, output.splitlines()[:2]) == (
        0,
        [f"{path}: 2 calls from har", "  left out: 1 CORS preflight"],
    )
    with shadowcap.replay(path), httpx.Client(base_url="http://127.0.0.1:7/api") as client:
        assert client.post("/login", data={"name": "a b", "password": "dummy"}).text == "café"
        assert client.get("/logo", headers={"Authorization": "Bearer dummy"}).content == b"\xff\0"
    assert PASSWORD not in read_all_text(path) and TOKEN not in read_all_text(path)


def test_directory_is_mirrored_and_an_invalid_file_does_not_stop_the_import(run_cli, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/bad.yaml").write_text("name: no cassette")
    write_vcrpy(tmp_path / "in/deep/good.yml", "hello")
    status, output, errors = run_cli("import", tmp_path / "in", "-o", tmp_path / "out")
    assert (status, output) == (2, f"{tmp_path}/out/deep/good.scap: 1 call from vcrpy\n")
    assert errors == f"shadowcap: {tmp_path}/in/bad.yaml: not a vcrpy or cassetter cassette, nor a HAR file\n"
    assert "pass --overwrite" in run_cli("import", tmp_path / "in/deep", "-o", tmp_path / "out/deep")[2]


def test_inputs_with_the_same_output_path_are_rejected(run_cli, tmp_path):
    files = [write_vcrpy(tmp_path / name, "") for name in ("a.yaml", "a.yml")]
    assert run_cli("import", *files, "--overwrite")[0] == 2
    assert list_file_names(tmp_path) == ["a.yaml", "a.yml"]


EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.yaml",
            "interactions: !!python/object/apply:os.mkdir [made]",
            "line 1: not YAML that can be read",
        ),
        ("a.yaml", f"a: b\npassword: {PASSWORD}: x", "line 2: "),
        ("a.yaml", "[" * 100_000, "nest"),
        ("a.yaml", EXPONENTIAL_ALIASES, "expands to more than"),
        ("a.yaml", "interactions: [{request: {}}]", 'interaction 1: "response" is missing'),
        ("a.json", '{"interactions": [', "line 1 column 19"),
        ("a.toml", "[[interactions]\n", "line 1"),
        ("a.har", '{"log": {"entries": [7]}}', 'entry 1: "request" is missing'),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_input_prints_one_line_and_writes_no_file(
    run_cli, tmp_path, monkeypatch, name, text, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    status, output, errors = run_cli("import", name)
    assert (status, output, errors.count("\n"), list_file_names(tmp_path)) == (2, "", 1, [name])
    assert message in errors and PASSWORD not in errors


@pytest.mark.parametrize("recorder", [vcr, cassetter], ids=["vcrpy", "cassetter"])
def test_bodies_that_aiohttp_sent_match_though_their_type_was_not_stored(
    run_cli, path, http_server, recorder
):
    bodies = [{"json": {"a": 1}}, {"data": {"a": "1 2"}}]

    async def post_bodies():
        async with aiohttp.ClientSession() as session:
            return [await (await session.post(f"{http_server.url}/echo", **body)).read() for body in bodies]

    with recorder.use_cassette(str(path.with_suffix(".yaml"))):
        live_results = asyncio.run(post_bodies())
    http_server.stop()
    run_cli("import", path.with_suffix(".yaml"))
    with shadowcap.replay(path):
        assert [httpx.post(f"{http_server.url}/echo", **body).content for body in bodies] == live_results


SUITE = """
import httpx, pytest
pytestmark = pytest.mark.{marker}

def test_plain():
    assert httpx.get("{url}/item?id=1").json()["id"] == "1"

class TestShop:
    @pytest.mark.parametrize("id", ["1.5", "B"])
    def test_item(self, id):
        assert httpx.get("{url}/item", params={{"id": id}}).json()["id"] == id
"""


def test_pytest_suite_migrates_with_one_command_and_a_new_marker(run_cli, tmp_path, http_server):
    def is_suite_passing(marker, *options):
        (tmp_path / "test_shop.py").write_text(SUITE.format(marker=marker, url=http_server.url))
        command = [sys.executable, "-m", "pytest", *options]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return "3 passed" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert is_suite_passing("vcr", "-p", "pytest_recording.plugin", "--record-mode=once")
    http_server.stop()
    assert run_cli("import", "--pytest", tmp_path / "cassettes")[0] == 0
    assert is_suite_passing("shadowcap", "-p", "shadowcap.pytest_plugin")


@pytest.mark.parametrize("body", [io.BytesIO(b"abc"), iter([b"a", b"bc"])], ids=["file", "iterator"])
def test_a_request_body_that_was_stored_as_a_python_object_is_read_as_data(run_cli, path, body):
    run_cli("import", write_vcrpy(path.with_suffix(".yaml"), "", request={"method": "PUT", "body": body}))
    assert next(shadowcap.open_journal(path).calls()).arguments["body"] == "abc"


def test_invalid_http_method_is_rejected(run_cli, tmp_path):
    cassette = write_vcrpy(tmp_path / "a.yaml", "", request={"method": "GET."})
    assert run_cli("import", cassette) == (
        2,
        "",
        f'shadowcap: {cassette}: interaction 1: "GET." is not an HTTP method\n',
    )


def test_without_pyyaml_the_error_names_the_extra(run_cli, tmp_path, monkeypatch):
    cassette = write_vcrpy(tmp_path / "a.yaml", "")
    monkeypatch.setitem(sys.modules, "yaml", None)
    assert "pip install 'shadowcap[import]'" in run_cli("import", cassette)[2]
