"""The real boto3 against moto, and then with moto paused."""

import gzip
import hashlib
import io
import json
import random
import subprocess
import sys
import uuid
from contextlib import closing, contextmanager

import boto3
import botocore.exceptions
import pytest
import requests
import trustme
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

import shadowcap
from shadowcap import MissingCall
from tests.adapters.aws import ENVIRONMENT, moto_server
from tests.support.fakes import read_journal_bytes

SECRET = "tulip-marker-8f3a91c2"
PART_BYTES = 5 << 20

# Over TLS, botocore streams a body in aws-chunked frames. This server rejects one key's body early.
TLS_S3 = r"""
import ssl, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_expect_100(self):
        if not self.path.endswith("/forbidden"):
            return super().handle_expect_100()
        self.reply(403, b"<Error><Code>AccessDenied</Code></Error>")

    def do_PUT(self):
        while self.rfile.read(int(self.rfile.readline(), 16) + 2) != b"\r\n":
            pass
        self.reply(200, b"")

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("ETag", self.headers["Content-Encoding"])
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass

server = HTTPServer(("127.0.0.1", 0), Handler)
context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
context.load_cert_chain(sys.argv[1])
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
"""


class AwsHarness:
    def __init__(self, moto):
        self.moto, self.session = moto, boto3.Session()

    def create_client(self, service, url=None, verify=None, **config):
        config = Config(proxies={}, **config)
        return self.session.client(service, endpoint_url=url or self.moto.url, verify=verify, config=config)

    @contextmanager
    def replay(self, path):
        with self.moto.pause(), shadowcap.replay(path) as replay:
            yield replay

    def record_and_replay(self, path, scenario):
        with shadowcap.record(path):
            live = scenario()
        with self.replay(path):
            assert scenario() == live
        return live


@pytest.fixture(scope="module")
def aws():
    with moto_server() as moto:
        yield AwsHarness(moto)


@pytest.fixture
def s3(aws):
    with closing(aws.create_client("s3")) as client:
        yield client


@pytest.fixture
def bucket(s3):
    """Creating the bucket also opens a pooled connection."""
    name = uuid.uuid4().hex
    s3.create_bucket(Bucket=name)
    return name


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_an_object_keeps_its_metadata_stream_and_checksum(aws, s3, bucket, path, algorithm):
    content = bytes(range(256)) * 400

    def scenario():
        location = {"Bucket": bucket, "Key": "a b/ü.bin"}
        s3.put_object(
            **location, Body=io.BytesIO(content), Metadata={"owner": "ann"}, ChecksumAlgorithm=algorithm
        )
        response = s3.get_object(**location, ChecksumMode="ENABLED")
        body = response.pop("Body")
        body.set_socket_timeout(10)
        part = s3.get_object(**location, Range="bytes=1-3")["Body"].read()
        return (
            response,
            type(body).__name__,
            b"".join(body.iter_chunks(4096)),
            part,
            s3.head_object(**location),
        )

    response, class_name, body_bytes, part, head = aws.record_and_replay(path, scenario)
    assert (response["Metadata"], class_name, body_bytes, part) == (
        {"owner": "ann"},
        "StreamingChecksumBody",
        content,
        b"\1\2\3",
    )
    assert (head["ContentLength"], head["ETag"]) == (len(content), f'"{hashlib.md5(content).hexdigest()}"')


def test_a_checksum_still_verifies_when_a_secret_was_redacted(aws, s3, bucket, path):
    content = b'{"password": "%b", "price": 1.10}'
    s3.put_object(Bucket=bucket, Key="k", Body=content % SECRET.encode())

    def read():
        body = s3.get_object(Bucket=bucket, Key="k", ChecksumMode="ENABLED")["Body"]
        return type(body).__name__, body.read()

    with shadowcap.record(path):
        assert read() == ("StreamingChecksumBody", content % SECRET.encode())
    with aws.replay(path):
        assert read() == ("StreamingChecksumBody", content % b"shadowcap-secret-000000001")
    assert SECRET.encode() not in read_journal_bytes(path)


@pytest.mark.parametrize("change", [{"Body": b"two"}, {"Metadata": {"owner": "bob"}}, {"Key": "other"}])
def test_a_changed_upload_is_a_miss(aws, s3, bucket, path, change):
    upload = {"Bucket": bucket, "Key": "k", "Body": b"one", "Metadata": {"owner": "ann"}}
    with shadowcap.record(path):
        s3.put_object(**upload)
    with pytest.raises(MissingCall), aws.replay(path):
        s3.put_object(**upload | change)


def test_multipart_transfers_replay_from_their_threads(aws, s3, bucket, path):
    content = random.Random(1).randbytes(2 * PART_BYTES + 100)
    config = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES, max_concurrency=3)

    def transfer(content):
        progress, downloaded = [], io.BytesIO()
        s3.upload_fileobj(io.BytesIO(content), bucket, "big", Config=config, Callback=progress.append)
        s3.download_fileobj(bucket, "big", downloaded, Config=config)
        return sum(progress), downloaded.getvalue() == content

    assert aws.record_and_replay(path, lambda: transfer(content)) == (len(content), True)
    assert [call.operation for call in shadowcap.open_journal(path).calls()].count("PUT") == 3
    with pytest.raises(MissingCall), aws.replay(path):
        transfer(content[:PART_BYTES] + b"!" + content[PART_BYTES + 1 :])


def test_service_errors_and_pagination_are_replayed(aws, s3, bucket, path):
    for key in "abc":
        s3.put_object(Bucket=bucket, Key=key, Body=b"")

    def scenario():
        with pytest.raises(s3.exceptions.NoSuchKey) as raised:
            s3.get_object(Bucket=bucket, Key="absent")
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, MaxKeys=2)
        return raised.value.response, [[item["Key"] for item in page["Contents"]] for page in pages]

    assert aws.record_and_replay(path, scenario)[1] == [["a", "b"], ["c"]]


def test_generated_tokens_and_url_signatures_are_ignored(aws, s3, bucket, path):
    s3.put_object(Bucket=bucket, Key="k", Body=b"signed")
    tables, signer = aws.create_client("dynamodb"), aws.create_client("s3", signature_version="s3v4")
    keys = {
        "KeySchema": [{"AttributeName": "id", "KeyType": "HASH"}],
        "AttributeDefinitions": [{"AttributeName": "id", "AttributeType": "S"}],
    }
    tables.create_table(TableName=bucket, BillingMode="PAY_PER_REQUEST", **keys)

    def scenario():
        item = {"id": {"S": "7"}}
        tables.transact_write_items(TransactItems=[{"Put": {"TableName": bucket, "Item": item}}])
        url = signer.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "k"})
        return tables.get_item(TableName=bucket, Key=item)["Item"], requests.get(url).content

    assert aws.record_and_replay(path, scenario) == ({"id": {"S": "7"}}, b"signed")


def test_a_new_process_replays_with_other_credentials_and_none_are_kept(aws, bucket, run_python, tmp_path):
    source = """
        import sys, shadowcap
        mode, url, bucket = sys.argv[1:]
        with getattr(shadowcap, mode)("run.scap"):
            import boto3, io
            s3 = boto3.client("s3", endpoint_url=url)
            s3.upload_fileobj(io.BytesIO(b"hello"), bucket, "k")
            print(s3.get_object(Bucket=bucket, Key="k")["Body"].read())
    """
    assert run_python(source, "record", aws.moto.url, bucket, AWS_SESSION_TOKEN=SECRET).stdout == "b'hello'\n"
    for secret in SECRET, ENVIRONMENT["AWS_SECRET_ACCESS_KEY"], ENVIRONMENT["AWS_ACCESS_KEY_ID"]:
        assert secret.encode() not in read_journal_bytes(tmp_path / "run.scap")
    other_credentials = {"AWS_ACCESS_KEY_ID": "other", "AWS_SECRET_ACCESS_KEY": "other"}
    with aws.moto.pause():
        assert run_python(source, "replay", aws.moto.url, bucket, **other_credentials).stdout == "b'hello'\n"


@pytest.fixture
def tls_s3(aws, tmp_path):
    certificate_authority, ca_path, chain_path = (
        trustme.CA(),
        tmp_path / "authority.pem",
        tmp_path / "chain.pem",
    )
    certificate_authority.cert_pem.write_to_path(ca_path)
    certificate_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(chain_path)
    with subprocess.Popen([sys.executable, "-c", TLS_S3, chain_path], stdout=subprocess.PIPE) as server:
        url = f"https://127.0.0.1:{int(server.stdout.readline())}"
        yield server, aws.create_client("s3", url, str(ca_path), retries={"total_max_attempts": 2})
        server.kill()


def test_a_body_is_compared_whether_the_server_accepts_or_rejects_it(tls_s3, path):
    server, s3 = tls_s3

    def scenario(accepted, refused):
        tag = s3.put_object(Bucket="bucket", Key="allowed", Body=io.BytesIO(accepted))["ETag"]
        with pytest.raises(botocore.exceptions.ClientError, match="AccessDenied"):
            s3.put_object(Bucket="bucket", Key="forbidden", Body=io.BytesIO(refused))
        return tag

    with shadowcap.record(path):
        assert scenario(b"one", b"two") == "aws-chunked"
    server.kill()
    with shadowcap.replay(path):
        assert scenario(b"one", b"two") == "aws-chunked"
    for changed in (b"uno", b"two"), (b"one", b"dos"):
        with pytest.raises(MissingCall), shadowcap.replay(path):
            scenario(*changed)


def test_a_secret_in_a_compressed_and_streamed_upload_is_redacted(tls_s3, path):
    server, s3 = tls_s3

    def upload(password):
        body = gzip.compress(json.dumps({"password": password, "user": "ann"}).encode())
        s3.put_object(Bucket="bucket", Key="k", Body=body, ContentEncoding="gzip")

    with shadowcap.record(path):
        upload(SECRET)
    server.kill()
    body = next(shadowcap.open_journal(path).calls()).arguments["body"]
    assert body == {"password": "shadowcap-any-000000001", "user": "ann"}
    with shadowcap.replay(path):
        upload("a dummy")


def test_an_unreachable_endpoint_replays_its_retries_and_error(tls_s3, path):
    server, s3 = tls_s3
    server.kill()
    server.wait()
    for session in shadowcap.record(path), shadowcap.replay(path):
        with session, pytest.raises(botocore.exceptions.EndpointConnectionError):
            s3.list_buckets()
    assert session.fidelity.matching.counts == {"exact": 2}


def test_stored_secrets_are_redacted_and_other_values_are_kept(aws, path):
    store, manager = aws.create_client("ssm"), aws.create_client("secretsmanager")
    store.put_parameter(Name="/shop/host", Value="db.internal", Type="String")
    store.put_parameter(Name="/shop/read", Value=f"{SECRET}-1", Type="SecureString")
    manager.create_secret(Name="shop", SecretString=json.dumps({"db": {"word": f"{SECRET}-2"}}))

    def scenario():
        store.put_parameter(Name="/shop/written", Value=f"{SECRET}-3", Type="SecureString")
        parameters = store.get_parameters(Names=["/shop/host", "/shop/read"], WithDecryption=True)[
            "Parameters"
        ]
        stored = json.loads(manager.get_secret_value(SecretId="shop")["SecretString"])
        return sorted([stored["db"]["word"], *(item["Value"] for item in parameters)])

    with shadowcap.record(path):
        scenario()
    assert SECRET.encode() not in read_journal_bytes(path)
    with aws.replay(path):
        assert scenario() == ["db.internal", "shadowcap-secret-000000001", "shadowcap-secret-000000002"]
