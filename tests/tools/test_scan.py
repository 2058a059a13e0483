import base64
import gzip
import json
import lzma
import random
import string
import uuid
import zlib

import httpx
import pytest
import zstandard

import shadowcap
from shadowcap._journal.format import events
from shadowcap._journal.format.events import EventContext
from tests.journal.support import add_event, create_writer, flip_bit, split_frames, write_three_runs
from tests.tools.support import HOSTS, PASSWORD


def make_random_text(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


# Generated at run time, so that secret scanners find no token in this file.
GITHUB_TOKEN = "ghp_" + make_random_text(36)
CREDENTIALS = {
    "a GitHub token": GITHUB_TOKEN,
    "an AWS access key": "AKIA" + make_random_text(16, string.ascii_uppercase),
    "an OpenAI or Anthropic key": "sk-ant-" + make_random_text(90),
    "a Stripe key": "sk_live_" + make_random_text(24),
    "a signed JWT": f"eyJ{make_random_text(20)}.eyJ{make_random_text(30)}.{make_random_text(43)}",
    "a private key": f"-----BEGIN RSA PRIVATE {'KEY'}-----\n{make_random_text(64)}\n",
}


@pytest.fixture
def scan_result(run_cli, path):
    """Return a function that writes a result to a journal without redaction, and scans it."""

    def write_and_scan(result, *options, **event):
        writer = create_writer(path, overwrite=True)
        add_event(writer, {}, result, **event)
        writer.close()
        status, output, errors = run_cli("scan", path, *options)
        assert (status, errors) == (1 if output else 0, "")
        return [line.removeprefix(f"{path}: ") for line in output.splitlines()]

    return write_and_scan


@pytest.mark.parametrize("description", CREDENTIALS)
def test_known_credential_format_is_found_under_any_name(scan_result, description):
    assert scan_result({"rows": [{"note": f"use {CREDENTIALS[description]}"}]}) == [
        f"event 1, result.rows[0].note: {description}"
    ]


@pytest.mark.parametrize(
    ("result", "field"),
    [
        ({"password": PASSWORD}, "result.password"),
        ({"otp": 123456}, "result.otp"),
        ([["Authorization", f"Bearer {PASSWORD}"]], "result[0][1]"),
        (f"postgres://ann:{PASSWORD}@db/shop", "result"),
    ],
)
def test_value_with_a_secret_name_is_found(scan_result, result, field):
    assert scan_result(result) == [f"event 1, {field}: a value that is named as a secret"]


@pytest.mark.parametrize(
    ("encode_container", "encodings"),
    [
        (gzip.compress, "gzip"),
        (lambda data: gzip.compress(data)[:-8], "gzip"),
        (zlib.compress, "zlib"),
        (lzma.compress, "xz"),
        (zstandard.compress, "zstd"),
        (lambda data: f"data:;base64,{base64.b64encode(data).decode()}", "base64"),
        (lambda data: base64.encodebytes(b"some padding, " * 5 + data), "base64"),
        (lambda data: json.dumps([base64.b64encode(gzip.compress(data)).decode()]), "gzip, in base64"),
    ],
)
def test_a_secret_is_found_inside_compression_and_base64(scan_result, encode_container, encodings):
    findings = scan_result(
        encode_container(json.dumps({"note": "word " * 99, "api_key": PASSWORD, "more": "ab" * 99}).encode())
    )
    assert findings[-1] == f"event 1, result: a value that is named as a secret, in {encodings}"


def test_a_secret_is_not_printed_when_it_is_a_key_or_a_scope(scan_result):
    findings = scan_result(
        {GITHUB_TOKEN: {"password": PASSWORD}}, event_context=EventContext(GITHUB_TOKEN).pack()
    )
    assert findings == [
        "event 1, origin[0]: a GitHub token",
        "event 1, result.*: a GitHub token",
        "event 1, result.*.password: a value that is named as a secret",
    ]


def test_secret_is_found_across_body_chunks(run_cli, path):
    writer = create_writer(path)
    add_event(writer, [1, [20], None], GITHUB_TOKEN[:20].encode(), kind=events.BODY)
    add_event(writer, [1, [20], "exhausted"], GITHUB_TOKEN[20:].encode(), kind=events.BODY)
    writer.close()
    assert run_cli("scan", path)[:2] == (1, f"{path}: event 2, body: a GitHub token\n")


def test_a_token_that_the_recorder_could_not_know_is_found_in_a_compressed_response(
    run_cli, path, http_server
):
    with shadowcap.record(path, hosts=HOSTS):
        httpx.get(f"{http_server.url}/zipped", params={"text": GITHUB_TOKEN})
    status, output, _ = run_cli("scan", path.parent)
    assert (status, GITHUB_TOKEN in output) == (1, False)
    assert output.splitlines()[1] == f"{path}: event 2, body: a GitHub token"


def test_a_recording_with_its_secrets_removed_is_clean(run_cli, path, http_server):
    with shadowcap.record(path, hosts=HOSTS), httpx.Client(base_url=http_server.url) as client:
        token = client.post("/login", json={"password": PASSWORD}).json()["access_token"]
        client.get("/item", params={"api_key": PASSWORD}, auth=("ann", token))
        client.get("/image", headers={"Authorization": f"Bearer {token}"})
    assert run_cli("scan", path) == (0, "", "")


def test_ordinary_data_has_no_findings(scan_result):
    blob = random.Random(1).randbytes(200_000)
    harmless = {
        "ids": [
            str(uuid.UUID(int=7)),
            blob[:32].hex(),
            "task-" + make_random_text(48),
            "AKIA" + "IOSFODNN7EXAMPLE",
        ],
        "next_page_token": make_random_text(40),
        "max_tokens": 100,
        "password": "[FILTERED]",
        "url": "https://host/?token=%5BFILTERED%5D&page=2",
        "sql": "select * from users where password = ?",
        "help": "It starts with -----BEGIN PRIVATE KEY----- and looks like ghp_" + "x" * 36,
        "files": [blob, base64.b64encode(blob).decode(), gzip.compress(blob), b"x^ is not zlib"],
    }
    assert scan_result(harmless) == []


def test_secret_names_can_be_added_and_findings_ignored(scan_result):
    result = {"pin": "1234", "rows": [GITHUB_TOKEN]}
    assert len(scan_result(result, "--secret-name", "pin")) == 2
    assert scan_result(result, "--ignore", "result.rows[*]: a GitHub") == []


def test_unreadable_data_is_not_reported_as_clean(run_cli, path):
    frames = split_frames(write_three_runs(path).read_bytes())
    path.write_bytes(b"".join([*frames[:2], flip_bit(frames[2], 100), *frames[3:]]))
    status, _, errors = run_cli("scan", path)
    assert (status, "was not searched in full" in errors) == (3, True)
    assert run_cli("scan", path.with_name("absent.scap"))[0] == 2
