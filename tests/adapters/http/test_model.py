"""The shared HTTP model, through httpx."""

import asyncio
import base64
import gc
import gzip
import io
import itertools
import json
import os
import re
import secrets
import zlib

import httpx
import pytest
import zstandard

import shadowcap
from shadowcap import MissingCall
from shadowcap.adapters._http import HttpRequest, ResponseHead, create_interceptor
from tests.support.fakes import create_store, read_journal_bytes

SECRET = "tulip-marker-8f3a91c2"


@pytest.fixture
def client():
    with httpx.Client(trust_env=False) as client:
        yield client


def send_request(reads, headers=(), url="http://127.0.0.1:9/", status=200, **request):
    """Pass a fixed response through the model, as an adapter does, and return its reads."""
    request = HttpRequest("GET", url, request.get("sent", []), request.get("body", b""))
    response = create_interceptor("httpx", url).send_request(
        request, lambda: ResponseHead(status, "OK", "HTTP/1.1", list(headers))
    )
    live = iter(reads)
    return list(iter(lambda: response.body.read(lambda: next(live, b"")), b""))


def test_twenty_identical_requests_each_get_their_own_response_in_order(servers, path):
    async def scenario(order):
        done = []
        async with httpx.AsyncClient(trust_env=False) as client:

            async def run_worker(index):
                response = await client.get(f"{servers.raw}/ticket")
                done.append((index, response.text))

            await asyncio.gather(*map(run_worker, order))
        return done

    with shadowcap.record(path):
        live = asyncio.run(scenario(range(20)))
    with servers.pause(), shadowcap.replay(path):
        assert asyncio.run(scenario(range(19, -1, -1))) == live


def test_a_timeout_while_waiting_for_the_head_or_the_body_happens_again(servers, record_and_replay):
    async def scenario():
        received = []
        async with httpx.AsyncClient(trust_env=False) as client:
            for url in f"{servers.raw}/silent", f"{servers.raw}/events?gate=never":
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0.3), client.stream("GET", url) as response:
                        async for chunk in response.aiter_bytes():
                            received.append(chunk)
        return received

    assert record_and_replay(scenario) == [b"data: 0\n\n"]


def test_other_calls_may_come_between_the_reads_of_a_body(servers, client, record_and_replay):
    db = create_store()

    def scenario():
        with client.stream("GET", f"{servers.raw}/large?megabytes=3") as response:
            return [db.put(len(chunk)) for chunk in response.iter_raw()]

    assert sum(size for size, _ in record_and_replay(scenario)) == 3 << 20


def test_a_body_that_was_left_open_keeps_what_was_read(servers, client, path):
    def read_first_chunk():
        chunks = client.send(
            client.build_request("GET", f"{servers.raw}/large?megabytes=5"), stream=True
        ).iter_raw()
        return next(chunks), chunks

    with shadowcap.record(path):
        live, _retained = read_first_chunk()
    with pytest.raises(MissingCall, match="read further"), shadowcap.replay(path) as replay:
        replayed, remaining_chunks = read_first_chunk()
        assert replayed == live
        next(remaining_chunks)
    assert replay.fidelity.streams.status == "failed"


def test_a_secret_named_later_is_redacted_from_a_compressed_body(servers, client, path):
    def scenario():
        text = client.get(f"{servers.raw}/coded?coding=gzip").text
        client.get(f"{servers.raw}/odd", headers={"X-Api-Key": str(json.loads(text)["id"])})
        return text

    with shadowcap.record(path):
        live = scenario()
    assert live[23:46] == "12345678901234567890123"
    assert b"encoded" not in read_journal_bytes(path)
    assert live[23:46].encode() not in read_journal_bytes(path)
    with shadowcap.replay(path):
        assert scenario().startswith(live[:23])


def test_a_secret_is_found_wherever_a_large_body_is_split(path):
    filler, reads = os.urandom(32_000).hex().encode(), []
    for number in range(80):
        reads += [filler + b' "password": "tulip-', b'%08d" ' % number]
    with shadowcap.record(path):
        assert send_request(reads) == reads
    assert b"tulip" not in read_journal_bytes(path)
    assert b"00000017" not in read_journal_bytes(path).replace(b"secret-000000017", b"")


@pytest.mark.parametrize("split_index", [5, 20])
def test_a_secret_is_found_between_two_large_reads(path, split_index):
    text, filler = b'"password": "%b"' % SECRET.encode(), b" " * (17 << 20 if split_index == 20 else 2 << 20)
    with shadowcap.record(path):
        send_request([filler + text[:split_index], text[split_index:] + filler])
    assert SECRET[-8:].encode() not in read_journal_bytes(path)


def test_compressed_events_are_replayed_individually(path):
    compressor = zstandard.ZstdCompressor().compressobj()
    events = [b"data: 1\n\n", b'data: {"token": "%b"}\n\n' % SECRET.encode()]
    reads = [
        compressor.compress(event) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for event in events
    ]
    headers = ("Content-Encoding", "zstd"), ("Content-Type", "text/event-stream")
    with shadowcap.record(path):
        send_request([*reads, compressor.flush()], headers)
    with shadowcap.replay(path):
        decompressor = zstandard.ZstdDecompressor().decompressobj()
        replayed = list(filter(None, map(decompressor.decompress, send_request([], headers))))
    assert replayed == [events[0], events[1].replace(SECRET.encode(), b"shadowcap-secret-000000001")]
    assert decompressor.eof


def test_a_secret_named_later_is_redacted_from_trailing_bytes(path):
    headers, body = [("Content-Encoding", "gzip")], gzip.compress(b"text") + b" " + SECRET.encode()
    for session in shadowcap.record, shadowcap.replay:
        with session(path):
            decompressor = zlib.decompressobj(31)
            assert decompressor.decompress(b"".join(send_request([body], headers))) == b"text"
            send_request([], sent=[("X-Api-Key", decompressor.unused_data.decode().strip())])
    assert SECRET.encode() not in read_journal_bytes(path)


def test_a_secret_is_found_where_it_spans_two_gzip_members(path):
    text = b'{"access_token": "%b"}' % SECRET.encode()
    headers, body = [("Content-Encoding", "gzip")], gzip.compress(text[:25]) + gzip.compress(text[25:])
    with shadowcap.record(path):
        send_request([body], headers)
    assert SECRET[-8:].encode() not in read_journal_bytes(path)
    with shadowcap.replay(path):
        assert (
            gzip.decompress(b"".join(send_request([], headers)))
            == b'{"access_token": "shadowcap-secret-000000001"}'
        )


@pytest.mark.parametrize(
    ("content_type", "line"), [("application/json", b'{"event": %d}\n'), ("text/plain", b"event %d\n")]
)
def test_the_lines_of_a_stream_survive_a_kill(run_python, tmp_path, content_type, line):
    source = """
        import os, signal, sys, shadowcap
        from shadowcap.adapters._http import HttpRequest, ResponseHead, create_interceptor
        url = "http://127.0.0.1:9/"
        head = ResponseHead(200, "OK", "HTTP/1.1", [("Content-Type", sys.argv[1])])
        with shadowcap.record("run.scap"):
            interceptor = create_interceptor("httpx", url)
            body = interceptor.send_request(HttpRequest("GET", url, []), lambda: head).body
            for number in 1, 2:
                body.read(lambda: sys.argv[2].encode() % number)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_python(source, content_type, line.decode(), check=False).returncode == -9
    dumped = run_python("from shadowcap._cli import main; main()", "dump", "run.scap", check=False)
    assert len(re.findall(r"event[\": ]+[12]", dumped.stdout)) == 2


def test_a_body_that_cannot_be_searched_is_omitted(path):
    damaged = [b"junk" + gzip.compress(SECRET.encode(), 0)]
    with shadowcap.record(path):
        assert send_request(damaged, [("Content-Encoding", "gzip")]) == damaged
    assert SECRET.encode() not in read_journal_bytes(path)
    with pytest.raises(shadowcap.IncompleteCapture), shadowcap.replay(path):
        send_request([], [("Content-Encoding", "gzip")])


@pytest.mark.parametrize("name", ["X-Amz-Security-Token", "Proxy-Authorization"])
def test_an_ignored_credential_is_redacted_where_it_is_echoed(path, name):
    with shadowcap.record(path):
        send_request([b"<Token-0>%b</Token-0>" % SECRET.encode()], sent=[(name, SECRET)])
    assert SECRET.encode() not in read_journal_bytes(path)
    with shadowcap.replay(path):
        send_request([])


def test_a_urls_password_is_removed_where_it_is_echoed(path):
    with shadowcap.record(path):
        send_request([b"refused " + SECRET.encode()], url=f"https://ann:{SECRET}@127.0.0.1:9/")
    assert SECRET.encode() not in read_journal_bytes(path)


def test_a_signed_url_replays_with_another_signature_and_date(path):
    def fetch_signed(signature, date):
        query = f"X-Amz-Credential={signature}%2Fs3&X-Amz-Date={date}&X-Amz-Signature={signature}&part=1"
        return send_request([b"object"], url=f"https://ann:{signature}@bucket.example/key?{query}")

    with shadowcap.record(path):
        fetch_signed(SECRET, 1)
    assert SECRET.encode() not in read_journal_bytes(path)
    with shadowcap.replay(path):
        assert fetch_signed("other", 2) == [b"object"]


def test_a_number_that_changed_past_a_floats_precision_is_a_miss(path):
    with shadowcap.record(path):
        send_request([], body=b"[1.10, 1.000000000000000001]")
    with shadowcap.replay(path):
        send_request([], body=b"[1.1, 1.000000000000000001]")
    with pytest.raises(MissingCall), shadowcap.replay(path):
        send_request([], body=b"[1.10, 1.000000000000000002]")


def test_a_large_multipart_upload_compares_by_digest_whatever_its_boundary(servers, client, path):
    def upload(last):
        return client.post(
            f"{servers.raw}/odd", files={"file": io.BytesIO(bytes(9 << 20) + last)}
        ).status_code

    with shadowcap.record(path):
        upload(b"a")
    with shadowcap.replay(path):
        assert upload(b"a") == 299
    with pytest.raises(MissingCall, match="body.sha256"), shadowcap.replay(path):
        upload(b"b")


@pytest.mark.parametrize(
    "head",
    [
        b'Content-Disposition: form-data; name="a;%d"',
        b'Content-Disposition: form-data; name="a"; filename="b;%d.txt"',
        b"Content-Disposition: form-data; name=a; filename*=utf-8''%d.txt",
        b"Content-Range: bytes %d-9/10",
    ],
)
def test_a_changed_name_or_header_of_a_part_is_a_miss(path, head):
    def upload(number):
        body = b"--edge\r\n%b\r\n\r\ncontent\r\n--edge--" % (head % number)
        send_request([], sent=[("Content-Type", "multipart/mixed; boundary=edge")], body=body)

    with shadowcap.record(path):
        upload(1)
    with shadowcap.replay(path):
        upload(1)
    with pytest.raises(MissingCall), shadowcap.replay(path):
        upload(2)


def test_a_fresh_token_that_the_service_echoes_equals_the_live_one(servers, client, record_and_replay):
    def scenario():
        state = secrets.token_urlsafe()
        return client.post(f"{servers.raw}/echo?coding=gzip", json={"state": state}).json() == {
            "state": state
        }

    assert record_and_replay(scenario) is True


def test_a_request_bodys_generator_may_call_ports(servers, client, record_and_replay):
    counter = shadowcap.wrap(itertools.count().__next__, name="count")
    assert (
        record_and_replay(
            lambda: client.post(f"{servers.raw}/echo", content=(b"%d" % counter() for _ in "ab")).text
        )
        == "01"
    )


def test_an_in_process_transport_is_the_code_under_test(servers, client, record_and_replay, path):
    def app(request):
        handled_paths.append(request.url.path)
        return httpx.Response(200, text=client.get(f"{servers.raw}/ticket").text)

    handled_paths = []
    record_and_replay(lambda: httpx.Client(transport=httpx.MockTransport(app)).get("http://app/page").text)
    assert handled_paths == ["/page", "/page"]
    assert len(list(shadowcap.open_journal(path).calls())) == 1


def test_a_test_can_provide_a_response_or_let_a_miss_go_live(servers, client, path):
    with shadowcap.record(path, hosts={"127.0.0.1:*": "api"}):
        pass
    with shadowcap.replay(
        path, profile=shadowcap.Profile(on_miss="live", authority="our own server")
    ) as replay:
        replay.provide("api", "POST", {"status": 201, "headers": {"X-New": "1"}, "body": "made"})
        response = client.post(f"{servers.raw}/echo")
        assert (response.status_code, response.headers["x-new"], response.text) == (201, "1", "made")
        assert client.post(f"{servers.raw}/echo", content=b"live").text == "live"


def test_an_allowed_host_stays_live(servers, client, path):
    with shadowcap.record(path, allow=["127.0.0.1"]):
        first = int(client.get(f"{servers.raw}/ticket").text)
    with shadowcap.replay(path, allow=["127.0.0.1"]) as replay:
        assert int(client.get(f"{servers.raw}/ticket").text) == first + 1
    assert replay.fidelity.isolation.status == "qualified"


def test_a_replay_takes_its_adapters_from_the_journal(servers, client, path):
    with shadowcap.record(path, adapters=[]):
        client.get(f"{servers.raw}/odd")
    assert list(shadowcap.open_journal(path).calls()) == []
    with pytest.raises(shadowcap.LiveCallBlocked), shadowcap.replay(path):
        client.get(f"{servers.raw}/odd")
    with pytest.raises(ValueError, match="no adapter 'htpx'"):
        shadowcap.record(path, adapters=["htpx"])


def test_a_library_imported_during_the_session_is_hooked(servers, run_python):
    source = """
        import sys, shadowcap
        with getattr(shadowcap, sys.argv[1])("run.scap"):
            import httpx
            print(httpx.get(sys.argv[2], trust_env=False).text)
    """
    live = run_python(source, "record", f"{servers.raw}/ticket").stdout
    with servers.pause():
        assert run_python(source, "replay", f"{servers.raw}/ticket").stdout == live


FORM = [("Content-Type", "application/x-www-form-urlencoded")]


@pytest.mark.parametrize(
    ("recorded", "now"),
    [
        ({"sent": [("Host", "a.test")]}, {"sent": [("Host", "b.test")]}),
        ({"url": "http://127.0.0.1:9/?a"}, {"url": "http://127.0.0.1:9/?a="}),
        ({"sent": FORM, "body": b"select 1+2"}, {"sent": FORM, "body": b"select 1 2"}),
        ({"body": b'{"to": "ann", "to": "bob"}'}, {"body": b'{"to": "eve", "to": "bob"}'}),
        ({"body": b"token=abcdef|amount=1"}, {"body": b"token=abcdef|amount=2"}),
        ({"body": b'{"password": {"type": "string"}}'}, {"body": b'{"password": {"type": "integer"}}'}),
    ],
)
def test_similar_requests_do_not_match(path, recorded, now):
    with shadowcap.record(path):
        send_request([], **recorded)
    with pytest.raises(MissingCall), shadowcap.replay(path):
        send_request([], **now)


def test_language_model_tokens_are_not_secrets(path):
    entry = {"token": "Hello", "logprob": -0.1, "top_logprobs": [{"token": "Hi", "logprob": -2.0}]}
    body, logprobs = json.dumps(entry).encode(), shadowcap.wrap(lambda: entry, name="logprobs")
    for session in shadowcap.record, shadowcap.replay:
        with session(path):
            assert (send_request([body]), logprobs()) == ([body], entry)


def make_basic_auth(credentials):
    return [("Authorization", "Basic " + base64.b64encode(credentials.encode()).decode())]


def test_basic_authentication_matches_any_password_but_only_its_own_user(path):
    with shadowcap.record(path):
        send_request([], sent=make_basic_auth(f"ann:{SECRET}"))
    with shadowcap.replay(path):
        send_request([], sent=make_basic_auth("ann:dummy"))
    with pytest.raises(MissingCall, match="user +recorded 'ann' +now 'bob'"), shadowcap.replay(path):
        send_request([], sent=make_basic_auth(f"bob:{SECRET}"))


@pytest.mark.parametrize("password", ["", "X", "api_token"])
def test_an_api_key_sent_as_the_user_name_is_a_secret(path, password):
    with shadowcap.record(path):
        send_request([], sent=make_basic_auth(f"{SECRET}:{password}"))
    assert SECRET.encode() not in read_journal_bytes(path)
    with shadowcap.replay(path):
        send_request([], sent=make_basic_auth(f"dummy:{password}"))


def test_a_compressed_object_can_be_fetched_in_ranges(path):
    compressed = gzip.compress(os.urandom(600).hex().encode())

    def fetch_ranges():
        return b"".join(
            read
            for start in (0, 300, 600)
            for read in send_request(
                [compressed[start : start + 300]],
                [("Content-Encoding", "gzip"), ("Content-Range", f"bytes {start}-{start + 299}/*")],
                status=206,
            )
        )

    for session in shadowcap.record, shadowcap.replay:
        with session(path):
            assert fetch_ranges() == compressed


@pytest.mark.parametrize("size", [2, 5, 13])
@pytest.mark.parametrize(
    ("content_type", "template"),
    [
        ("text/event-stream", b'data: {"id": "chat-00000001", "delta": {"content": "%b"}}\n\n'),
        ("text/event-stream", b"data: %b\n\n"),
        ("application/x-ndjson", b'{"response":"%b","done":false}\n'),
    ],
)
def test_a_known_secret_is_found_when_it_spans_stream_messages(path, content_type, template, size):
    text = f"tulips_and_{SECRET}_and_tulip".encode()
    events = [template % text[start : start + size] for start in range(0, len(text), size)]

    def get_streamed_text(key):
        reads = send_request(events, [("Content-Type", content_type)], sent=[("X-Api-Key", key)])
        return b"".join(re.findall(re.escape(template).replace(b"%b", b"(.*)"), b"".join(reads)))

    with shadowcap.record(path):
        assert get_streamed_text(SECRET) == text
    with shadowcap.replay(path):
        assert re.fullmatch(b"tulips_and_t?u?l?a-dummy-key_and_tulip", get_streamed_text("a-dummy-key"))


def test_a_response_that_is_dropped_unread_is_not_held_until_the_session_ends(servers, path):
    with shadowcap.record(path) as recording, httpx.Client(trust_env=False) as client:
        client.send(client.build_request("GET", f"{servers.raw}/odd"), stream=True)
        gc.collect()
        assert not recording._engine.close_callbacks


def test_an_upload_whose_source_raises_does_so_again_or_is_a_miss(servers, client, path):
    def upload(is_broken):
        def iterate_chunks():
            yield b"some"
            if is_broken:
                raise LookupError("no more")

        with pytest.raises(LookupError, match="no more"):
            client.post(f"{servers.raw}/echo", content=iterate_chunks())

    for session in shadowcap.record, shadowcap.replay:
        with session(path):
            upload(is_broken=True)
    with pytest.raises(MissingCall, match="unfinished"), shadowcap.replay(path):
        upload(is_broken=False)
