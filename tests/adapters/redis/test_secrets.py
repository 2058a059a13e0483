"""Redis values are redacted by the secret names in their keys, fields and containers."""

import gzip
import json
import lzma
import pickle
import zlib
from dataclasses import dataclass
from datetime import date

import msgpack
import pytest
import redis
import zstandard

import shadowcap
from shadowcap.adapters import Endpoint
from shadowcap.adapters._redis.calls import RedisCommand
from tests.support.fakes import read_journal_bytes


def send_password_commands(port):
    admin = redis.Redis("127.0.0.1", port)
    admin.acl_setuser("ann", enabled=True, passwords=["+hush1"], commands=["+@all"], keys=["*"])
    admin.config_set("masterauth", "hush2")
    admin.execute_command(b"config", "set", "requirepass", "hush3")
    admin.auth("hush3")
    admin.execute_command("HELLO", 3, "AUTH", "ann", "hush1")
    with pytest.raises(redis.RedisError):
        redis.Redis("127.0.0.1", port, password="hush4", retry=None).get("a")
    admin.migrate("127.0.0.1", port, "absent", 1, 10, auth="hush5")
    admin.execute_command("MIGRATE", "127.0.0.1", port, "absent", 1, 10, "AUTH2", "ann", "hush6")
    cache = redis.from_url(f"redis://ann:hush1@127.0.0.1:{port}")
    return cache.config_get("requirepass"), cache.config_get("masterauth"), cache.set("plain", "visible")


def test_passwords_are_removed_from_the_commands_that_take_them(replay_offline, path):
    live, replayed = replay_offline(send_password_commands)
    assert live[0] == {"requirepass": "hush3"}
    assert b"hush" not in read_journal_bytes(path)
    assert b"visible" in read_journal_bytes(path)
    assert replayed[2] is True


def write_secrets(cache):
    cache.set("user:7:api_key", "hush1", ex=60)
    cache.setex("otp:7", 60, 987654)
    cache.mset({"plain": "visible", "refresh_token": "hush2"})
    cache.hset("user:7", mapping={"name": "Ann", "password": "hush3", "pin": "hush4"})
    cache.hset("credentials:7", "github", "hush5")
    cache.set("profile", json.dumps({"name": "Ann", "password": "hush6"}))
    cache.set("oauth:token", json.dumps({"value": "hush7", "expires_in": 60}))
    cache.sadd("api_keys", "hush8")
    cache.rpush("reset:token", "hush9")
    cache.xadd("logins", {"user": "ann", "password": "hush10"}, id="1-1")
    cache.eval("return redis.call('set', KEYS[1], ARGV[1])", 1, "csrf_token", "hush11")


def read_secrets(cache):
    return [
        *(cache.get(key) for key in ("user:7:api_key", "otp:7", "profile", "oauth:token")),
        cache.mget("plain", "refresh_token"),
        cache.hgetall("user:7"),
        cache.hmget("user:7", "name", "password"),
        cache.hget("user:7", "pin"),
        cache.hscan("credentials:7"),
        cache.hvals("credentials:7"),
        cache.smembers("api_keys"),
        cache.blpop(["other", "reset:token"], 1),
        cache.xrange("logins"),
        cache.eval("return redis.call('get', KEYS[1])", 1, "csrf_token"),
        cache.exists("otp:7"),
    ]


def get_type_structure(value):
    if isinstance(value, dict):
        return {key: get_type_structure(item) for key, item in value.items()}
    return type(value), [get_type_structure(item) for item in value] if isinstance(
        value, list | tuple | set
    ) else None


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("queued", [False, True])
def test_values_under_secret_names_are_removed_from_commands_and_replies(
    redis_server, tmp_path, protocol, queued
):
    cache = redis.Redis("127.0.0.1", redis_server.port, protocol=protocol)

    def run_commands(send_commands):
        if not queued:
            return send_commands(cache)
        send_commands(pipeline := cache.pipeline())
        return pipeline.execute()

    for send_commands in write_secrets, read_secrets:
        path = tmp_path / send_commands.__name__
        with shadowcap.record(path, secret_names=["pin"]):
            live = run_commands(send_commands)
        assert b"hush" not in read_journal_bytes(path)
        assert b"987654" not in read_journal_bytes(path)
        assert b"visible" in read_journal_bytes(path)
        with shadowcap.replay(path, secret_names=["pin"]):
            replayed = run_commands(send_commands)
    assert live[0] == b"hush1"
    assert get_type_structure(replayed) == get_type_structure(live)
    assert replayed[0].startswith(b"shadowcap-secret-")
    assert replayed[1].isdigit()
    assert json.loads(replayed[2])["name"] == "Ann"
    assert json.loads(replayed[3])["expires_in"] == 60
    assert (replayed[4][0], replayed[6][0], replayed[8][0]) == (b"visible", b"Ann", 0)
    assert (replayed[11][0], replayed[14]) == (b"reset:token", 1)


def test_errors_raw_replies_and_messages_do_not_quote_a_secret(replay_offline, path):
    def scenario(port):
        cache = redis.Redis("127.0.0.1", port, protocol=2)
        cache.set("text", 1)
        with pytest.raises(redis.ResponseError, match="WRONGTYPE") as raised:
            cache.pipeline().hset("text", "password", "hush1").execute()
        cache.hset("user", "password", "hush2")
        cache.set_response_callback("HGETALL", lambda reply: reply)
        with cache.pubsub() as subscriber:
            subscriber.subscribe("new:token")
            subscriber.get_message(timeout=5)
            cache.publish("new:token", "hush3")
            return str(raised.value), cache.hgetall("user"), subscriber.get_message(timeout=5)["data"]

    live, replayed = replay_offline(scenario)
    assert live[1:] == ([b"password", b"hush2"], b"hush3")
    assert "hush1" in live[0]
    assert b"hush" not in read_journal_bytes(path)
    assert replayed[1][0] == b"password"


def test_a_pickled_secret_can_still_be_unpickled(replay_offline, path):
    def scenario(port):
        cache = redis.Redis("127.0.0.1", port)
        cache.set(":1:access_token", pickle.dumps({"value": "hush1", "expires_in": 60}))
        return pickle.loads(cache.get(":1:access_token"))

    live, replayed = replay_offline(scenario)
    assert live == replayed == {"value": "hush1", "expires_in": 60}
    assert b"hush" not in read_journal_bytes(path)


def test_sending_another_tenants_token_is_a_miss(redis_server, path):
    cache = redis.Redis("127.0.0.1", redis_server.port)
    cache.mset({"token:1": "first-tenants-value", "token:2": "second-tenants-value"})
    with shadowcap.record(path):
        cache.set("current:token", cache.mget("token:1", "token:2")[0])
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        cache.set("current:token", cache.mget("token:1", "token:2")[1])


@dataclass
class Account:
    name: str
    password: str
    credentials: dict
    joined: date


def create_account():
    credentials = {"value": "hush2", "pin": 987654, "token_type": "bearer", "issued": date(2020, 1, 2)}
    return Account("visible", "hush1", credentials, date(2020, 1, 1))


@pytest.mark.parametrize("protocol", [2, 3, 5])
@pytest.mark.parametrize("compression", [None, zlib, gzip, lzma, zstandard])
def test_secrets_are_removed_from_inside_a_pickle_which_can_still_be_read(path, protocol, compression):
    def get_reply(key):
        channel = Endpoint("redis", "redis").line()
        return RedisCommand(channel, "GET", [key], {}, None).send_call(channel.call, lambda: data)

    data = pickle.dumps([create_account(), ("Authorization", "Bearer hush3")], protocol)
    data = compression.compress(data) if compression else data
    with shadowcap.record(path):
        assert get_reply("accounts") is data
    assert b"hush" not in read_journal_bytes(path)
    assert b"visible" in read_journal_bytes(path)
    with shadowcap.replay(path):
        data = get_reply("accounts")
    account, (header, value) = pickle.loads(compression.decompress(data) if compression else data)
    assert (account.name, account.joined, header) == ("visible", date(2020, 1, 1), "Authorization")
    assert account.password.startswith("shadowcap-secret-")
    assert value.startswith("Bearer shadowcap-secret-")
    assert (account.credentials["token_type"], account.credentials["issued"]) == ("bearer", date(2020, 1, 2))
    assert account.credentials["pin"] > 987654


def test_containers_with_secrets_are_decoded_and_others_replay_byte_for_byte(
    replay_offline, path, monkeypatch
):
    monkeypatch.setenv("SHOP_API_KEY", "hush-from-the-environment")
    values = {
        "plain": zlib.compress(pickle.dumps(["visible"] * 50), 1),
        "nearly": b"\x80\x04 not a pickle.",
        "pickled": pickle.dumps(create_account()),
        "echo": pickle.dumps({"note": "hush-from-the-environment"}),
        "msgpack": msgpack.packb({"csrf_token": "hush4", "user": 7}),
        "marked": b"!"
        + pickle.dumps({"inner": pickle.dumps(create_account()), "auth": ("hush6", bytearray(b"hush7"))}),
        "setting": pickle.dumps([{"name": "password", "value": b"hush8"}], 2),
        "json": gzip.compress(b'{"password": "hush5", "user": 7}'),
    }

    def scenario(port):
        cache = redis.Redis("127.0.0.1", port)
        for key, value in values.items():
            cache.set(key, value)
        cache.pipeline().hset("all", mapping=values).rpush("list", *values.values()).execute()
        cache.sadd("set", values["pickled"])
        cache.set("copy", cache.get("pickled"))
        return (
            [*map(cache.get, values)],
            cache.mget(*values),
            cache.lrange("list", 0, -1),
            cache.smembers("set"),
        )

    live, (get_values, mget_values, list_values, (member,)) = replay_offline(scenario)
    assert live[0] == list(values.values())
    assert b"hush" not in read_journal_bytes(path)
    assert get_values[:5] == mget_values[:5] == list_values[:5]
    assert get_values[:2] == live[0][:2]
    assert pickle.loads(member).name == "visible"
    assert pickle.loads(get_values[3]) == {"note": "hush-from-the-environment"}
    assert msgpack.unpackb(get_values[4])["user"] == json.loads(gzip.decompress(get_values[7]))["user"] == 7
    assert pickle.loads(pickle.loads(get_values[5][1:])["inner"]).name == "visible"
    assert pickle.loads(get_values[6]) == [{"name": "password", "value": b"hush8"}]


def test_a_session_id_is_removed_from_its_key_and_still_compared(redis_server, path):
    cache = redis.Redis("127.0.0.1", redis_server.port)

    def scenario(session_id):
        (
            cache.set(f"session:{session_id}", "cart"),
            cache.set(f":1:django.contrib.sessions.cache{session_id}", "cart"),
        )
        cache.rename(f"session:{session_id}", f"shop:sess:{session_id}:old".encode())
        return [cache.get(key) for key in cache.scan_iter()], cache.delete(
            "other", f"shop:sess:{session_id}:old"
        )

    with shadowcap.record(path):
        live = scenario("hush0123456789abcdef")
    assert b"hush" not in read_journal_bytes(path)
    with shadowcap.replay(path):
        assert scenario("hush0123456789abcdef") == live == ([b"cart", b"cart"], 1)
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        scenario("hush0123456789-other")


def test_keys_that_hold_secrets_match_in_any_order(replay_offline):
    def scenario(port):
        cache = redis.Redis("127.0.0.1", port)
        with shadowcap.scope("fill", shared=True):
            cache.eval("redis.call('rpush', 'api_keys', 'z' .. ARGV[1], 'a' .. ARGV[1])", 0, "-" * 20)
        return cache.delete(*(b"uses:" + key for key in cache.lrange("api_keys", 0, -1)))

    assert replay_offline(scenario) == (0, 0)
