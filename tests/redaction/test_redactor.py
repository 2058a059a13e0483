"""Only secrets are replaced, and their placeholders match on replay."""

import base64
import collections
import dataclasses
import datetime
import decimal
import json
import random
import re
import threading
import urllib.parse
import uuid

import pydantic
import pytest
from google.protobuf import any_pb2, struct_pb2, wrappers_pb2
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowcap._codec.comparison import find_differences
from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.field_paths import FieldPaths
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._codec.secret_names import is_secret_name
from shadowcap._codec.substitutes import Reference
from shadowcap._native import lib
from shadowcap._redaction.message_masking import mask_secrets
from shadowcap._redaction.prefilter import SecretPrefilter
from shadowcap._redaction.redactor import Redactor
from shadowcap._redaction.secret_registry import MAX_SECRETS

LONG_SECRET = "c0rrect-h0rse-battery"
PUNCTUATED_SECRET = 'p@ss w/rd+"é"&more;x'
WILDCARD, MUST_MATCH = "shadowcap-any-000000001", "shadowcap-secret-000000001"


@dataclasses.dataclass
class Login:
    user: str
    password: object


class Header(str):
    pass


Metadatum = collections.namedtuple("Metadatum", "key value")


def pack_value(value):
    return encode(value)[0]


def redact_sent(value, redactor=None, secret=None):
    return decode((redactor or Redactor()).redact_sent(pack_value(value), secret))


def redact_received(value, redactor=None, **options):
    return decode((redactor or Redactor()).redact_received(pack_value(value), **options))


def may_contain_secret(redactor, data):
    return bool(lib.sc_scan_payload(redactor.prefilter_pointer, data, len(data)) & lib.SC_SCAN_SECRET)


def encode_base64(text):
    return base64.b64encode(text.encode()).decode()


SECRET_NAMES = """
    password Password db_password newPassword passwd api_key apiKey X-API-Key APIKEY Authorization token
    Proxy-Authorization access_token GITHUB_TOKEN client_secret SECRET_KEY aws_secret_access_key
    Set-Cookie private_key credentials MYSQL_PWD DB_PASS X-Amz-Security-Token X-Amz-Signature
    videos_token auth DD-APPLICATION-KEY X-App-Key x-functions-key SSECustomerKey
    x-amz-server-side-encryption-customer-key X-Session-Id Mcp-Session-Id JSESSIONID Stripe-Signature
    X-Hub-Signature-256 X-Shopify-Hmac-Sha256 credentials[value] user[password][first] tokenValue
    new_password1 password_confirm _csrf
"""
PLAIN_NAMES = """
    key next_page_token NextToken pageToken max_tokens password_changed_at has_password PWD OLDPWD
    SSH_AUTH_SOCK token_type tokens author bypass pass public_key secret_name idempotency_token eos_token
    ClientRequestToken signature oauth session_id sessionId X-Signature-Timestamp token0 value max_token_value
    credentials[expires_at] tokens[0] code zipcode
"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_value_under_a_secret_name_is_removed(name):
    assert is_secret_name(name)
    assert redact_sent({"a": [{name: "x"}]}) == {"a": [{name: WILDCARD}]}
    assert redact_sent(f"a=1 {name}=x b=2") == f"a=1 {name}={WILDCARD} b=2"


@pytest.mark.parametrize("name", PLAIN_NAMES.split())
def test_a_value_under_another_name_is_unchanged(name):
    assert not is_secret_name(name)
    data = pack_value({name: "x", "text": f"a {name}=x"})
    assert Redactor().redact_sent(data) is data


@pytest.mark.parametrize(
    "create_value",
    [
        lambda secret: {b"password": secret.encode()},
        lambda secret: {Header("X-Api-Key"): secret},
        lambda secret: {"password": bytearray(secret.encode())},
        lambda secret: {"password": Header(secret)},
        lambda secret: Login("ann", secret),
        lambda secret: urllib.parse.urlsplit(f"https://ann:{secret}@host/"),
        lambda secret: pydantic.PostgresDsn(f"postgres://ann:{secret}@db/shop"),
        lambda secret: [*range(20), ("token", secret), {"a": f"token={secret}"}],
        lambda secret: [("Accept", "*/*"), ("Authorization", f"Bearer {secret}")],
        lambda secret: [[b"cookie", f"id={secret}".encode()]],
        lambda secret: (Metadatum("x-api-key", secret),),
        lambda secret: [{"name": "DB_PASSWORD", "value": secret}],
        lambda secret: {"credentials": {"a": [(secret,)], "b": None, "c": True, "d": datetime.date.min}},
        lambda secret: {"Set-Cookie": f"id={secret}; Path=/; Expires=Wed, 21 Oct 2026 07:28:00 GMT; Secure"},
        lambda secret: {"token": {"id": secret, "expires_at": "2030-01-01T00:00:00Z", "expires_in": 60}},
        lambda secret: {"Name": "/shop/db", "Value": secret, "Type": "SecureString", "Version": 3},
        lambda secret: {"ParameterValue": secret, "ParameterKey": "DbPassword", "Kept": "yes"},
        lambda secret: {"grant_type": "authorization_code", "code": secret, "client_id": "shop"},
        lambda secret: {"a": json.dumps({"password": secret, "b": "é"}).encode("utf-16")},
        lambda secret: f"<a><b>some</b><token>{secret}</token></a>".encode("utf-16-be") + b"x",
        lambda secret: {"rows": [("token", secret), ("db_password", secret)]},
        lambda secret: {"value": pydantic.SecretStr(secret)},
        lambda secret: struct_pb2.Struct(fields={"token": struct_pb2.Value(string_value=secret)}),
    ],
)
def test_only_the_secret_changes_in_a_structure(create_value):
    assert redact_sent(create_value("s3")) == create_value(WILDCARD)
    assert redact_received(create_value("s3")) == create_value(MUST_MATCH)


TEXTS = r"""
postgres://ann:§@db:5432/shop
redis://:§@cache
see "https:\/\/ann:§@host\/path"
password=§ host=db
host=db password='§' port=1
host=db password = §
Server=db;PWD=§;Port=1
Server=db;Password=§;Port=1
https://host/a?x=1&access_token=§&y=2#top
https://host/a?sv=1&sig=§
<Url>https://host/a?sv=1&amp;sig=§&amp;se=2</Url>
<Url>https://host/a?sv=1&amp;token=§&amp;se=2</Url>
{"url": "https://host/a?sv=1\u0026sig=§\u0026se=2"}
user%5Bpassword%5D=§&a=1
{"a": 1.10, "password": "§", "b": 12345678901234567890123}
{"password":"§"}
{"credentials": {"id": "§", "more": [null, "§"]}, "after": "x"}
{"Credentials": {"SecretKey": "§", "Expiration": 1.7E9, "token_type": "Bearer", "id": "§"}}
{"body": "{\"password\": \"§\"}"}
{'api_key': b'§'}
{"url": "https://host/?token=§"}
Login(user='ann', password='§')
connect(password=§, port=1)
failed (password=§)
Authorization: Bearer §
sent Authorization: Bearer § and got 401
b'GET / HTTP/1.1\r\nX-Api-Key: §\r\nHost: h'
curl -H 'Cookie: id=§; other=§' host
Invalid API token: §
  password: §
<a><ns:Password>§</ns:Password></a>
<a><Credentials> <Id>§</Id><Expiration>2030</Expiration><b><c>§</c></b> </Credentials><d>x</d></a>
{"xml": "<Password>§<\/Password>"}
<wsse:Password Type="http://host/profile#PasswordText">§</wsse:Password>
<a><Token xmlns='urn:a' id='1'>§</Token><b class="token">x</b></a>
{"environment": [{"name": "DB_PASSWORD", "value": "§"}, {"name": "HOST", "value": "db"}]}
<property name="db.password" value="§"/>
/login?next=%2Fa%3Faccess_token%3D§%26b%3D1&c=2
state=%7B%22password%22%3A+%22§%22%2C+%22a%22%3A+1%7D
{"url": "https://host/a?sv\u003d1\u0026sig\u003d§\u0026se\u003d2", "a": 1}
{"xml": "\u003cPassword\u003e§\u003c/Password\u003e"}
{"SecretString": "{\"password\": \"§\",\n \"host\":\"§\", \"tls\": true}", "Name": "a"}
<input password="§"/>
UPDATE users SET password = '§' WHERE id = 1
aws_secret_access_key = §
[["user", "ann"], ["password", "§"], ["b", "c"]]
{"headers":[["Authorization","Bearer §"]]}
failed with [('api_key', '§'), ('a', 'b')]
{"log": "[[\"password\", \"§\"]]"}
{"value": "§", "name": "password"}
[{"key": "a", "value": "b"}, {"key": "token", "tags": ["x"], "api_key": "§", "value": "§"}]
{"log": "{\"name\": \"password\", \"kind\": 1, \"value\": \"§\"}"}
{"Parameter":{"ARN":"arn:aws:ssm:a","Name":"/shop/db","Type":"SecureString","Value":"§","Version":1}}
{"Parameters": [{"Value": "§", "Type": "SecureString"}, {"Type": "String", "Value": "plain"}]}
{"SecretValues":[{"Name":"shop/db-secret","SecretString":"§","VersionId":"a"},{"SecretBinary":"§"}]}
<a><p><Name>host</Name><Value>db</Value></p><p><Name>password</Name> <Value>§</Value></p></a>
<a><Name>host</Name><Value>db</Value><Name>password</Name><Value>§</Value></a>
<m><x:ParameterValue>§</x:ParameterValue><x:ParameterKey>DbPassword</x:ParameterKey></m>
<input value="§" type="password" required><input name="user" value="ann">
<entry key="db.password">§</entry>
<meta name="csrf-token" content="§">
{"log": "[\n  [\n    \"password\",\n    \"§\"\n  ]\n]"}
{"SecretString": "{\"db\": {\"word\": \"§\", \"others\": [\"§\"]}}", "Name": "a"}
{"a": "{\"b\": \"{\\\"password\\\": \\\"§\\\", \\\"c\\\": 1}\"}"}
{"a": "{\u0022password\u0022:\u0022§\u0022,\u0022b\u0022:1}"}
<div data-user="{&quot;token&quot;:&quot;§&quot;,&quot;id&quot;:7}">
<a>{&#34;name&#34;: &#34;password&#34;, &#34;value&#34;: &#34;§&#34;}</a>
<Result>&lt;Password&gt;§&lt;/Password&gt;&lt;a&gt;b&lt;/a&gt;</Result>
grant_type=authorization_code&code=§&redirect_uri=a
credentials%5Bvalue%5D=§&a=1
{"password": "§
"""


@pytest.mark.parametrize("template", TEXTS.strip("\n").splitlines())
def test_only_the_secret_changes_in_a_text(template):
    text, redacted, redactor = template.replace("§", "s3cr3t"), template.replace("§", WILDCARD), Redactor()
    assert redact_sent([text, text.encode()], redactor) == [redacted, redacted.encode()]
    assert redact_sent(redacted, redactor) == redact_sent(redacted) == redacted
    assert mask_secrets(text) == template.replace("§", "***")


@pytest.mark.parametrize(
    "text",
    [
        "postgres://ann:p@ss@db/shop",
        "postgres://ann:p/ss#1@db/shop",
        "password='p ss' host=db",
        "password=p;ss,ss host=db",
        "Server=db;Password=p ss;Port=1",
        "Server=db;PWD={p;ss};Port=1",
        r'{"password": "p\"ss"}',
        '{"password":\n  "pss"}',
        "https://ghp_ssssssssssssssssssss@host/repo",
        'Authorization: Digest username="ann", response="ssss"',
        "Authorization: Custom ssss",
        "X-Api-Key:ssss\r\n",
        *('{"password"\n  : "ssss"}', '{"password": "{ssss"}', "password={ssss1} a=b", '{"token": "<ssss"}'),
        *("Location: /back?code=ssssssssssss&state=a", '{"next": "/b?state=a&code=ssssssssssss"}'),
        "/in?next=%2Fback%3Fcode%3Dssssssssssss%26state%3Da",
        '--a\r\nContent-Disposition: form-data; name="password"\r\nX-A: b\r\n\r\nss\r\nss\r\n--a--',
    ],
)
def test_a_secret_that_contains_delimiters_is_removed_entirely(text):
    assert "ss" not in redact_sent(text).lower().replace("password", "")


@pytest.mark.parametrize(
    "value",
    [
        *(
            "SELECT * FROM users WHERE password = ?",
            "WHERE password=%s AND token = $1",
            "WHERE token = :token",
        ),
        'SELECT 1 FROM a JOIN b ON a.token = b.token WHERE "a"."password" = "b"."password"',
        "INSERT INTO t VALUES (1) ON CONFLICT DO UPDATE SET a=1, password=excluded.password",
        "UPDATE t SET password = crypt(?, gen_salt('bf')), token = NULL",
        *("has_password=True", "password=None", "password=&a=1", "password= host=db", "if password == other"),
        *('{"password": null, "token": "", "secret": false}', '{"url": "/?token=", "a": "b"}', "token:42"),
        *("Invalid token: signature has expired", "Enter password: ", "http://host:80/ann@example.org"),
        *("postgres://ann@db/shop", "<b>password</b> reset", "<label for=password>Password</label>"),
        *('{"label": "Password: ", "Token:": "b"}', 'input("Password: ")\nprint("done")'),
        *("password={password}", "token={{ vault.token }}", "password=${PASSWORD}", "token=<Token at 0x1>"),
        *('{"required": ["password", "email"]}', 'INSERT INTO t ("password", "email") VALUES (?, ?)'),
        *('[["password", "email", "name"]]', "/shops?state=CA&code=94110", "/items?code=ABCDEF-123456789"),
        *('{"name": "auth", "value": 12, "unit": "ms"}', '{"type": "token", "value": "the"}'),
        *('[{"name": "password"}, {"name": "user", "value": "ann"}]', '<a name="token">Tokens</a>'),
        *('<input name="password" type="password"><input value="Go">', '{"code": "E1", "state": "open"}'),
        "Access denied for user 'ann'@'db' (using password: YES)",
        {"rows": [("cookie", 3), ("auth", "0001_initial")]},
        {"name": "auth", "value": 12, "unit": "ms"},
        {"Name": "/shop/host", "Type": "String", "Value": "db"},
        "Ann has no password at all".encode("utf-16"),
        {"password": None, "token": "", "secret": b"", "auth": False, "credentials": {}},
        {"fields": ["password", "email"], "kind": "password", "links": [("Forgot password", "/reset")]},
        {"token": Reference("handle", ("password=x",))},
    ],
)
def test_a_value_without_a_secret_is_unchanged(value):
    data = pack_value(value)
    assert Redactor().redact_sent(data) is data


@pytest.mark.parametrize("echo", ["tulip&amp;&lt;marker&apos;1", r"tulip\u0026\u003cmarker'1"])
def test_a_known_secret_is_found_where_markup_is_escaped(echo):
    redactor = Redactor()
    redact_sent({"password": "tulip&<marker'1"}, redactor)
    assert redact_received(f"refused {echo}", redactor) == f"refused {WILDCARD}"


def test_an_exceptions_text_is_redacted():
    result = redact_received(OSError(111, "cannot reach postgres://ann:pw@db"))
    assert (type(result), str(result)) == (
        ConnectionRefusedError,
        f"[Errno 111] cannot reach postgres://ann:{MUST_MATCH}@db",
    )


def test_placeholders_keep_the_type():
    value = {"otp": 123456, "token": uuid.UUID(int=2**100), "secret": decimal.Decimal("1.5")}
    result = redact_received(value)
    assert [type(item) for item in result.values()] == [int, uuid.UUID, decimal.Decimal]
    assert not set(result.values()) & set(value.values())
    assert redact_sent(result) == result
    assert json.loads(redact_sent('{"password": 1234}'))["password"] != 1234


def test_a_secret_is_found_in_a_packed_message_and_fits_a_narrow_field():
    def create_value(secret):
        any_message = any_pb2.Any()
        any_message.Pack(struct_pb2.Struct(fields={"token": struct_pb2.Value(string_value=secret)}))
        return any_message

    assert redact_received(create_value("s3")) == create_value(MUST_MATCH)
    assert redact_received({"otp": wrappers_pb2.Int32Value(value=123456)}) == {
        "otp": wrappers_pb2.Int32Value(value=1)
    }


def test_declared_paths_and_entire_results_are_removed():
    value = {"card": {"number": "4", "expires": datetime.date.min}, "items": [Login("4", None)], "cents": 5}
    result = redact_sent(value, secret=FieldPaths(["card", "items[*].user"]))
    assert result == {
        "card": {"number": result["items"][0].user, "expires": "shadowcap-any-000000002"},
        "items": [Login("7310520947000000001", None)],
        "cents": 5,
    }
    assert redact_received(["a"], is_entirely_secret=True) == [MUST_MATCH]


def test_users_names_add_to_the_defaults():
    result = redact_sent(
        {"user_SSN": "a", "password": "a", "text": "ssn=a", "classn": "a"}, Redactor(["ssn"])
    )
    assert result == {"user_SSN": WILDCARD, "password": WILDCARD, "text": f"ssn={WILDCARD}", "classn": "a"}


def test_a_hook_adds_secrets_and_its_exception_propagates():
    redactor = Redactor(hook=lambda text: re.findall(r"\d{4}", text))
    once = redact_sent(["pin 1234"], redactor)
    assert once == ["pin 7310520947000000001"] == redact_sent(once, redactor)
    with pytest.raises(ZeroDivisionError):
        redact_sent("a", Redactor(hook=lambda text: 1 / 0))


@pytest.mark.parametrize(
    "escape",
    [str, urllib.parse.quote, urllib.parse.quote_plus, lambda text: json.dumps(text)[1:-1]],
)
def test_a_long_secret_is_removed_wherever_it_recurs(escape):
    value = {
        "a": f"<{escape(PUNCTUATED_SECRET)}>",
        escape(PUNCTUATED_SECRET): 1,
        "b": f"token={escape(PUNCTUATED_SECRET)} x",
        "password": PUNCTUATED_SECRET,
    }
    result = redact_sent(value)
    placeholder = result["password"]
    assert placeholder.startswith("shadowcap-any-")
    assert result == {
        "a": f"<{placeholder}>",
        placeholder: 1,
        "b": f"token={placeholder} x",
        "password": placeholder,
    }


def test_a_secret_that_equals_a_secret_name_still_acts_as_that_name():
    redactor = Redactor()
    redactor.register_secret("access_token")
    assert redact_sent("access_token=x", redactor) == f"shadowcap-any-000000002={WILDCARD}"


@pytest.mark.parametrize("before", ["", "a", "ab", "abc?>~"])
@pytest.mark.parametrize("encoder", [base64.b64encode, base64.urlsafe_b64encode])
def test_a_long_secret_is_removed_inside_base64(before, encoder):
    redactor = Redactor()
    redact_received({"token": LONG_SECRET}, redactor)
    result = redact_sent(
        b"blob " + encoder(f"{before}{LONG_SECRET}???{LONG_SECRET}!".encode()) + b" end", redactor
    )
    assert result == b"blob " + encoder(f"{before}{MUST_MATCH}???{MUST_MATCH}!".encode()) + b" end"


def test_overlapping_secrets_are_both_removed():
    redactor = Redactor()
    for secret in "abcdefghijklmn", "abcdefghijklmnop", "klmnopqrstuvwxyz":
        redactor.register_secret(secret)
    assert redact_sent("<abcdefghijklmnopqrstuvwxyz>", redactor) == f"<{WILDCARD}shadowcap-any-000000002>"


def test_a_long_secret_is_removed_where_it_recurs_in_utf_16():
    redactor = Redactor()
    redactor.register_secret(LONG_SECRET)
    assert redact_received(
        f"refused {LONG_SECRET}".encode("utf-16"), redactor
    ) == f"refused {WILDCARD}".encode("utf-16")


def test_each_of_many_users_keeps_a_placeholder_of_their_own():
    redactor, requests = (
        Redactor(),
        [{"headers": {"cookie": f"id={LONG_SECRET * (n % 20)}{n}"}} for n in range(50)],
    )
    first = [redact_received(request, redactor) for request in requests]
    assert [redact_received(request, redactor) for request in requests] == first
    assert len(set(map(str, first))) == 50


def test_only_a_preference_cookie_with_an_alphabetic_value_is_unchanged():
    settings = "django_language=pt-br; NEXT_LOCALE=de; userTz=Europe/Oslo; theme=dark"
    assert redact_sent({"cookie": settings}) == {"cookie": settings}
    for cookie in "access=letmein", "cvv=123", "quartz=abc", "lang_id=abc", "lang=a1", f"tz={'a' * 33}":
        assert (
            redact_sent({"cookie": cookie})["cookie"]
            .partition("=")[2]
            .startswith(("shadowcap-any-", "731052"))
        )
    redactor, request = Redactor(), {"cookie": "theme=correct-horse"}
    assert redact_sent(request, redactor) == request
    redact_sent({"password": "correct-horse"}, redactor)
    assert redact_sent(request, redactor) == {"cookie": f"theme={WILDCARD}"}


def test_a_short_secret_is_removed_only_where_it_is_named():
    value = {"password": "postgres", "sql": "SELECT 'postgres'"}
    assert redact_sent(value) == value | {"password": WILDCARD}


def test_the_environment_is_known_from_the_start(monkeypatch, tmp_path):
    monkeypatch.setenv("SHOP_API_KEY", LONG_SECRET)
    monkeypatch.setenv("DATABASE_URL", "postgres://ann:long%40enough-password@db/shop")
    monkeypatch.setenv("PWD", "/a/long/working/directory")
    monkeypatch.setenv("SHOP_CREDENTIALS", str(tmp_path))
    non_secrets = ["/a/long/working/directory", str(tmp_path)]
    assert redact_received([LONG_SECRET, "long@enough-password", *non_secrets]) == [
        WILDCARD,
        "shadowcap-any-000000002",
        *non_secrets,
    ]
    assert mask_secrets(f"bad key {LONG_SECRET}") == "bad key ***"


@pytest.mark.parametrize(
    "create_request",
    [
        lambda token: {"token": token},
        lambda token: {"headers": {"Authorization": f"Bearer {token}", "Cookie": f"a=b; id={token}"}},
        lambda token: {"Authorization": "Basic " + encode_base64(f"ann:{token}")},
        lambda token: {"url": f"https://host/?token={token}"},
    ],
)
@pytest.mark.parametrize("tokens", [(LONG_SECRET, LONG_SECRET[::-1]), ("a1", "b2"), (123456, 654321)])
def test_a_received_secret_must_match_on_replay(create_request, tokens):
    recorder = Redactor()
    own_token, other_token = (redact_received({"token": token}, recorder)["token"] for token in tokens)
    recorded = unpack_tree(recorder.redact_sent(pack_value(create_request(tokens[0]))))
    assert (
        find_differences(recorded, unpack_tree(Redactor().redact_sent(pack_value(create_request(own_token)))))
        == []
    )
    assert (
        find_differences(
            recorded, unpack_tree(Redactor().redact_sent(pack_value(create_request(other_token))))
        )
        != []
    )


def test_the_password_of_a_basic_header_is_registered():
    header = {"Authorization": "Basic " + encode_base64(f"ann:{LONG_SECRET}"), "echo": LONG_SECRET}
    assert redact_sent(header) == {"Authorization": f"Basic {WILDCARD}", "echo": "shadowcap-any-000000002"}
    assert redact_received(header) == {
        "Authorization": "Basic " + encode_base64(f"ann:{MUST_MATCH}"),
        "echo": MUST_MATCH,
    }


def test_an_echo_of_a_fresh_token_is_the_live_token_on_replay():
    recorder, replayer = Redactor(), Redactor()
    recorder.register_secret(LONG_SECRET)
    arguments = recorder.redact_sent(pack_value({"url": f"/state/{LONG_SECRET}", "otp": 1234}))
    result = recorder.redact_received(pack_value({"echo": (f"got {LONG_SECRET}",), "otp": 1234}))
    replayer.register_secret("a-fresh-live-token")
    assert not replayer.bound_values
    replayer.bind_wildcards(
        arguments, replayer.redact_sent(pack_value({"otp": 99, "url": "/state/a-fresh-live-token"}))
    )
    assert decode(replayer.restore_wildcards(result)) == {"echo": ("got a-fresh-live-token",), "otp": 99}


def test_masking_uses_the_registered_secrets_and_registers_none():
    redactor = Redactor()
    redactor.register_secret(LONG_SECRET.encode())
    assert (
        redactor.mask_secrets(f"{LONG_SECRET} password=another-long-one another-long-one")
        == "*** password=*** ***"
    )
    assert redact_sent("another-long-one", redactor) == "another-long-one"


def redact_retroactively(*payloads):
    redactor = Redactor()
    redactor.mark_started()
    journal = [
        (redactor.redact_received if is_received else redactor.redact_sent)(pack_value(value))
        for value, is_received in payloads
    ]
    assert redactor.has_late_secrets
    retroactive = redactor.create_retroactive_redactor()
    changes = [
        retroactive.inspect_payload(data, is_received)
        for data, (_, is_received) in zip(journal, payloads, strict=True)
    ]
    assert changes == [retroactive.redact_payload(data) != data for data in journal]
    return [decode(retroactive.redact_payload(data)) for data in journal]


def test_a_late_secret_that_was_first_received_must_match_throughout():
    assert redact_retroactively((LONG_SECRET, True), ({"token": LONG_SECRET}, False), ("other", True)) == [
        MUST_MATCH,
        {"token": MUST_MATCH},
        "other",
    ]


def test_a_late_secret_that_was_first_sent_is_a_wildcard_throughout():
    assert redact_retroactively(
        (LONG_SECRET, False), (LONG_SECRET, True), ({"token": LONG_SECRET}, False)
    ) == [WILDCARD, WILDCARD, {"token": WILDCARD}]
    assert redact_retroactively((LONG_SECRET, False), ({"token": LONG_SECRET}, True)) == [
        WILDCARD,
        {"token": WILDCARD},
    ]


def test_a_short_or_previously_registered_secret_is_not_late():
    redactor = Redactor()
    redactor.register_secret(LONG_SECRET)
    redactor.mark_started()
    redact_sent({"password": "short", "token": LONG_SECRET}, redactor)
    assert not redactor.has_late_secrets


def test_the_registry_evicts_the_least_recently_used_secrets(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", LONG_SECRET)
    redactor, generator = Redactor(), random.Random(1)
    secrets = [generator.randbytes(12).hex() for _ in range(3 * MAX_SECRETS)]
    for secret in secrets:
        redactor.register_secret(secret)
    assert not may_contain_secret(redactor, pack_value(secrets[:-MAX_SECRETS]))
    assert all(
        may_contain_secret(redactor, pack_value(secret)) for secret in [LONG_SECRET, *secrets[-MAX_SECRETS:]]
    )


def test_threads_agree_on_each_placeholder():
    redactor, results = Redactor(), []
    payload = [
        {"token": f"{LONG_SECRET}{number}.", "echo": f"{LONG_SECRET}{number}."} for number in range(300)
    ]
    threads = [
        threading.Thread(target=lambda: results.append(redact_sent(payload, redactor))) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [results[0]] * 4
    assert len({entry["echo"] for entry in results[0] if entry["echo"] == entry["token"]}) == 300


def test_the_prefilter_does_not_flag_ordinary_data():
    value = {"id": 1, "kind": "password", "url": "https://host:80/a?b=c", "mail": "a@b.c", "at": "12:30"}
    assert not may_contain_secret(Redactor(), pack_value([value, json.dumps(value)]))


fragments = st.sampled_from(
    [
        *(
            "password",
            "Api-Key",
            "cookie",
            "Authorization",
            "ssn",
            "sig",
            "Bearer ",
            "Basic ",
            "db://",
            "%5D",
        ),
        *("name", "value", "&quot;", '[["', '", "', '": "', "code="),
        *(
            LONG_SECRET,
            encode_base64(LONG_SECRET),
            WILDCARD,
            MUST_MATCH,
            "a",
            "1",
            "é",
            *"=:@&?;,'\"\\<>/{}[]() \n",
        ),
    ]
)
texts = st.lists(fragments, max_size=9).map("".join)
keys = fragments | texts | texts.map(str.encode) | fragments.map(Header)
payloads = st.recursive(
    keys | st.integers(0, 9),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(keys, inner) | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(payloads)
def test_the_prefilter_has_no_false_negatives_and_redaction_is_idempotent(value):
    redactor, data = Redactor(["ssn"]), pack_value(value)
    redactor.register_secret(LONG_SECRET)
    is_flagged = may_contain_secret(redactor, data)
    redacted = redactor.redact_sent(data, FieldPaths(["forces_the_search"]))
    assert is_flagged or redacted is data
    assert LONG_SECRET.encode() not in redacted
    assert redactor.redact_sent(redacted) is redacted


record_keys = st.sampled_from(
    ["api_key", "token", "name", "value", "logprob", "netloc", "grant_type", "code"]
)
leaves = fragments | texts | texts.map(str.encode) | st.sampled_from([None, True, 7, "ann:pw@db"])
records = st.recursive(
    leaves,
    lambda inner: st.dictionaries(record_keys | fragments, inner, max_size=4) | st.tuples(inner, inner),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(records, min_size=1, max_size=2))
def test_redacting_only_the_prefilter_hits_equals_a_full_visit(values):
    fast, general = Redactor(), Redactor()
    general._hit_redactor.redact_hits = lambda data, visitor: None
    for data in [pack_value({"token": LONG_SECRET}), *map(pack_value, values * 2)]:
        assert fast.redact_received(data) == general.redact_received(data)


def test_base64_that_two_secrets_share_is_removed_until_both_are_evicted():
    redactor, older, newer = Redactor(), f"{LONG_SECRET}-1", f"{LONG_SECRET}-2"
    for secret in older, newer, *(f"filler-{number:08}" for number in range(MAX_SECRETS - 1)):
        redactor.register_secret(secret)
    assert redact_sent(older, redactor) == older
    for before in "", "a", "ab":
        assert (
            base64.b64decode(redact_sent(encode_base64(before + newer), redactor)).decode()
            == before + WILDCARD
        )


def test_the_prefilter_holds_exactly_its_needles_when_many_share_a_suffix():
    prefilter, generator, expected_needles = (
        SecretPrefilter(("token",), always_match=False),
        random.Random(3),
        set(),
    )
    needles = [b"<%d-ending-%d>" % (number, number % 3) for number in range(300)]
    for step in range(6000):
        needle = generator.choice(needles)
        if generator.random() < (0.8 if step // 1000 % 2 == 0 else 0.02):
            prefilter.add_needle(needle)
            expected_needles.add(needle)
        else:
            prefilter.remove_needle(needle)
            expected_needles.discard(needle)
        if step % 50 == 0:
            assert set(filter(prefilter.has_needle, needles)) == expected_needles


def test_the_prefilter_finds_a_secret_at_every_offset_and_accepts_any_bytes():
    redactor, generator = Redactor(), random.Random(2)
    redactor.register_secret("twelve-chars")
    for before in range(20):
        for after in range(10):
            assert may_contain_secret(redactor, pack_value("x" * before + "twelve-chars" + "y" * after))
    payload = pack_value({"a": [("password", 1.5, b"db://u:p")], "b": "x" * 40})
    assert all(may_contain_secret(redactor, payload[:size]) for size in range(len(payload)))
    for _ in range(20_000):
        may_contain_secret(redactor, generator.randbytes(generator.randrange(24)))


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "chunk",
    [
        '"token":[',
        "a://b:",
        "select where, token=b ",
        "<token><![CDATA[",
        ";pwd={ ",
        '{"name":"token",',
        "<name>token</name>",
        "&code=",
        "token&quot;:",
    ],
)
def test_repetitive_text_is_searched_in_bounded_time(chunk):
    assert redact_sent(chunk * 800 + f" password={LONG_SECRET}").count(LONG_SECRET) == 0


def test_binary_data_that_contains_a_short_name_by_chance_is_unchanged():
    noise = encode(
        (b"\xfe\x9d" * 9).join([b"", b"}HiJwT=abcdefghijkl ", b" a://b:c@d ", b" jwt%3Dab ", b""])
    )[0]
    assert Redactor().redact_received(noise) is noise
    assert b"\xe9\xe8\xe0" not in Redactor().redact_received(
        encode(b"\xfe" * 30 + b" password=\xe9\xe8\xe0x")[0]
    )
