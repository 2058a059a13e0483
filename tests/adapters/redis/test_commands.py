"""Commands, pipelines, scripts and locks, replayed after the server has stopped."""

import asyncio

import pytest
import redis
import redis.asyncio
from redis._parsers import _RESP2Parser, _RESP3Parser
from redis.backoff import NoBackoff
from redis.retry import Retry

import shadowcap

DOUBLE_SCRIPT = "return redis.call('incrby', KEYS[1], ARGV[1]) * 2"


def create_client(port, **options):
    return redis.Redis("127.0.0.1", port, **options)


def list_operations(path):
    return [call.operation for call in shadowcap.open_journal(path).calls()]


def catch_redis_error(function, *args):
    with pytest.raises(redis.RedisError) as raised:
        function(*args)
    return type(raised.value).__name__, str(raised.value)


def use_data_types(cache):
    yield cache.set("text", "é", ex=100), cache.get("text"), cache.get("absent"), cache.incrbyfloat("n", 1.5)
    yield cache.mset({"a": 1, "b": memoryview(b"two")}), cache.mget("a", "b", "c"), cache.delete("a", "b")
    yield (
        cache.hset("user", mapping={"name": "Ann", "age": 3}),
        cache.hgetall("user"),
        cache.hget("user", "age"),
    )
    yield (
        cache.sadd("tags", *{"x", "y", "z"}),
        sorted(cache.smembers("tags")),
        sorted(cache.sscan_iter("tags")),
    )
    yield cache.zadd("rank", {"a": 1, "b": 2.5}), cache.zrange("rank", 0, -1, withscores=True)
    yield cache.rpush("jobs", 1, 2), cache.blpop("jobs", 1), cache.brpop("none", 0.01), cache.dump("jobs")
    yield cache.xadd("log", {"what": "up"}, id="1-1"), cache.xread({"log": 0}), cache.info("server")["run_id"]
    yield sorted(cache.scan_iter(count=2)), dict(cache.hscan_iter("user")), cache.ping()
    yield (
        catch_redis_error(cache.incr, "user"),
        catch_redis_error(cache.set, "k", None),
        catch_redis_error(cache.evalsha, "0" * 40, 0),
    )


def use_pipelines(cache):
    for is_atomic in True, False:
        pipeline = cache.pipeline(transaction=is_atomic)
        yield pipeline.incr("visits").hgetall("user").mget([]).execute(), len(pipeline), pipeline.execute()
        yield catch_redis_error(pipeline.incr("visits").incr("user").execute)
        yield [type(item).__name__ for item in pipeline.incr("user").incr("visits").execute(False)]
    with cache.pipeline() as pipeline:
        pipeline.watch("visits")
        yield pipeline.get("visits"), pipeline.watching
        cache.incr("visits")
        pipeline.multi()
        yield catch_redis_error(pipeline.set("visits", 0).execute), pipeline.watching
        pipeline.watch("visits")
        yield pipeline.unwatch(), pipeline.watching, pipeline.watch("visits")

    def multiply_by_ten(pipeline):
        seen = int(pipeline.get("visits"))
        pipeline.multi()
        pipeline.set("visits", seen * 10).get("visits")

    yield cache.transaction(multiply_by_ten, "visits")


def use_scripts_and_locks(cache):
    cache.script_flush()
    double = cache.register_script(DOUBLE_SCRIPT)
    yield double(["count"], [2]), double(["count"], [2]), double(["count"], [1], cache.pipeline()).execute()
    with cache.lock("guard", timeout=5) as lock:
        yield lock.owned(), lock.extend(5), cache.lock("guard", sleep=0.01).acquire(blocking_timeout=0.03)
    yield lock.locked()


def use_all_clients(port):
    pools = [
        redis.ConnectionPool(host="127.0.0.1", port=port, db=database, **options)
        for database, options in enumerate(
            [
                {},
                {"protocol": 2, "decode_responses": True, "health_check_interval": 30},
                {"protocol": 3, "client_name": "shop"},
                {"protocol": 2, "parser_class": _RESP2Parser},
                {"protocol": 3, "parser_class": _RESP3Parser, "decode_responses": True},
            ]
        )
    ]
    clients = [redis.Redis(connection_pool=pool) for pool in pools]
    clients.append(create_client(port, db=5, single_connection_client=True))
    return [
        [*use_data_types(item), *use_pipelines(item), *use_scripts_and_locks(item), item.close()]
        for item in clients
    ]


def test_every_kind_of_client_replays_in_a_new_process(replay_in_subprocess, redis_server):
    report = replay_in_subprocess(redis_server, use_all_clients)
    assert report.live[0][0] == (True, "é".encode(), None, 1.5)
    assert report.live[1][0] == (True, "é", None, 1.5)
    assert [name for name, _ in report.live[0][8]] == ["ResponseError", "DataError", "NoScriptError"]
    assert report.live[0][16] == (("WatchError", "Watched variable changed."), False)
    assert report.live[0][-4:-1] == [(4, 8, [10]), (True, True, False), False]
    assert report.matching["status"] == report.values["status"] == report.coverage["status"] == "exact"


async def use_async_client(port):
    async with redis.asyncio.Redis(host="127.0.0.1", port=port, decode_responses=True) as cache:
        seen = [await asyncio.gather(*(cache.incr("ticket") for _ in range(5)))]
        seen += [await asyncio.gather(cache.blpop("jobs", 5), cache.rpush("jobs", "one"))]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(cache.blpop("jobs", 0), 0.05)
        async with cache.pipeline() as pipeline:
            await pipeline.watch("ticket")
            await cache.incr("ticket")
            pipeline.multi()
            with pytest.raises(redis.WatchError):
                await pipeline.set("ticket", 0).execute()
            seen += [await pipeline.set("a", 1).get("a").execute(), await pipeline.watch("a")]
        async with cache.lock("guard", timeout=5) as lock:
            seen += [await lock.owned(), await cache.register_script(DOUBLE_SCRIPT)(["count"], [2])]
        seen += [sorted([key async for key in cache.scan_iter()])]
    async with redis.asyncio.Redis(host="127.0.0.1", port=port, single_connection_client=True) as single:
        return *seen, await single.get("a")


def test_the_async_client_replays_in_a_new_process(replay_in_subprocess, redis_server):
    tickets, *rest = replay_in_subprocess(redis_server, use_async_client).live
    assert sorted(tickets) == [1, 2, 3, 4, 5]
    assert rest[1:] == [[True, "1"], True, True, 4, ["a", "count", "ticket"], b"1"]


def test_a_warm_pool_and_script_cache_leave_the_same_journal_as_cold_ones(redis_server, tmp_path):
    cache = create_client(redis_server.port, client_name="shop", health_check_interval=30)
    for name in "cold", "warm":
        with shadowcap.record(tmp_path / name):
            double = cache.register_script(DOUBLE_SCRIPT)
            double(["count"], [1]), double(["count"], [1], cache.pipeline()).execute(), cache.get("count")
    assert (
        list_operations(tmp_path / "cold")
        == list_operations(tmp_path / "warm")
        == ["EVALSHA", "MULTI", "GET"]
    )


def test_a_live_connection_stays_unused_in_a_replay(redis_server, path):
    cache = create_client(redis_server.port)
    with shadowcap.record(path):
        cache.incr("visits")
    watching = cache.pipeline()
    watching.watch("visits")
    with shadowcap.replay(path):
        assert cache.incr("visits") == 1
        watching.reset()
    with pytest.raises(shadowcap.MissingCall, match=r"redis\.DECRBY"), shadowcap.replay(path):
        cache.decr("visits")
    counts = cache.info("commandstats")
    assert counts["cmdstat_incrby"]["calls"] == 1
    assert not counts.keys() & {"cmdstat_decrby", "cmdstat_unwatch"}


def test_the_resource_is_the_database_and_not_its_address(redis_server, path):
    with shadowcap.record(path):
        create_client(redis_server.port).get("a"), create_client(redis_server.port, db=2).get("a")
    assert [call.resource for call in shadowcap.open_journal(path).calls()] == ["redis", "redis/2"]
    with shadowcap.replay(path):
        create_client(1).get("a"), redis.from_url("unix:///nowhere?db=2").get("a")


@pytest.mark.parametrize(
    ("pattern", "resource"),
    [
        ("127.0.0.1:*", "redis"),
        ("127.0.0.1", "redis"),
        ("127.0.0.1:*/redis", "named"),
        ("*:{port}", "named"),
        ("redis", "named"),
    ],
)
def test_hosts_renames_a_database_only_by_its_port_or_its_name(redis_server, path, pattern, resource):
    with shadowcap.record(path, hosts={pattern.format(port=redis_server.port): "named"}):
        create_client(redis_server.port).get("a")
    assert [call.resource for call in shadowcap.open_journal(path).calls()] == [resource]


def test_a_command_matches_regardless_of_case_and_argument_types(redis_server, path):
    cache = create_client(redis_server.port)
    with shadowcap.record(path):
        cache.set("a", b"1", ex=5), cache.get("a")
    with shadowcap.replay(path):
        cache.execute_command(b"set", "a", bytearray(b"1"), "EX", 5)
        assert cache.execute_command("get a") == b"1"


def test_a_captured_run_replays_alone_among_unsampled_ones(redis_server, tmp_path):
    cache = create_client(redis_server.port)

    def visit_page(page):
        with cache.lock("guard", timeout=5):
            return cache.ping(), cache.incr(page), cache.pipeline().get(page).execute()

    sampled, unsampled = shadowcap.entry("sampled")(visit_page), shadowcap.entry("unsampled")(visit_page)
    (tmp_path / "policy.toml").write_text('[[rules]]\nroute = "unsampled"\nrecord = false')
    with shadowcap.capture(tmp_path / "captures", policy=tmp_path / "policy.toml"):
        live = [entry("home") for entry in (unsampled, sampled, unsampled, sampled)]
    redis_server.stop()
    cache = create_client(1)
    _, last = shadowcap.open_journal(tmp_path / "captures").runs()
    with shadowcap.replay(tmp_path / "captures", run=last.id):
        assert sampled("home") == live[3] == (True, 4, [b"4"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda cache: cache.hset("user", mapping={"age": 4, "name": "Ann"}),
            r"fields\.age +recorded 3 +now 4",
        ),
        (
            lambda cache: create_client(1, decode_responses=True).hset(
                "user", mapping={"name": "Ann", "age": 3}
            ),
            "decode_",
        ),
        (lambda cache: cache.get("user"), "redis.GET"),
    ],
)
def test_a_changed_command_is_a_miss(redis_server, path, change, message):
    cache = create_client(redis_server.port)
    with shadowcap.record(path):
        cache.hset("user", mapping={"name": "Ann", "age": 3})
    with pytest.raises(shadowcap.MissingCall, match=message), shadowcap.replay(path):
        change(cache)


def test_reads_may_be_reordered_but_not_across_a_write(redis_server, path):
    cache = create_client(redis_server.port)
    with shadowcap.record(path):
        cache.get("a"), cache.get("b"), cache.set("a", 1), cache.get("c")
    with shadowcap.replay(path) as replay:
        cache.get("b"), cache.get("a"), cache.set("a", 1), cache.get("c")
    assert replay.fidelity.order.status == "qualified"
    with pytest.raises(shadowcap.OutOfOrder), shadowcap.replay(path):
        cache.get("c")


def test_a_command_can_be_provided_and_skipped_by_its_name(redis_server, path):
    cache = create_client(redis_server.port)
    with shadowcap.record(path):
        cache.set("old", 1)
    with shadowcap.replay(path) as replay:
        replay.skip("redis", "SET", arguments={"key": "old"})
        replay.provide("redis", "GET", b"7", arguments={"key": "new"})
        assert cache.get("new") == b"7"


def test_the_applications_own_parsers_run_again(redis_server, path):
    def read_values(parser):
        cache = create_client(redis_server.port)
        cache.set_response_callback("GET", lambda reply: parser(reply))
        ranks = cache.zrange("rank", 0, -1, withscores=True, score_cast_func=parser)
        return cache.get("n"), cache.pipeline().get("n").exists("n").execute(), ranks[0][1]

    create_client(redis_server.port).pipeline().set("n", 7).zadd("rank", {"a": 2}).execute()
    assert read_values(float) == (7.0, [7.0, 1], 2.0)
    with shadowcap.record(path):
        assert read_values(lambda reply: float(reply)) == (7.0, [7.0, 1], 2.0)
    with shadowcap.replay(path):
        assert read_values(lambda reply: -float(reply)) == (-7.0, [-7.0, 1], -2.0)


def test_a_reconnect_is_not_recorded_and_a_connection_error_is_replayed(redis_server, path):
    cache, admin = (
        create_client(redis_server.port, retry=Retry(NoBackoff(), 2)),
        create_client(redis_server.port),
    )

    def reconnect_and_fail(stop):
        cache.set("a", 1)
        admin.client_kill_filter(_type="normal", skipme=True)
        value = cache.get("a")
        stop()
        return value, catch_redis_error(cache.get, "a")

    with shadowcap.record(path):
        live = reconnect_and_fail(redis_server.stop)
    with shadowcap.replay(path):
        assert reconnect_and_fail(lambda: None) == live
    assert (live[0], live[1][0]) == (b"1", "ConnectionError")
    assert list_operations(path) == ["SET", "CLIENT KILL", "GET", "GET"]


def test_the_number_of_pings_is_insignificant(redis_server, path):
    with shadowcap.record(path):
        create_client(redis_server.port).ping()
    for ping_count in 0, 3:
        with shadowcap.replay(path):
            assert [create_client(1).ping() for _ in range(ping_count)] == [True] * ping_count


def test_a_wrapped_client_is_recorded_once(redis_server, path):
    cache = shadowcap.wrap(create_client(redis_server.port), resource="cache")
    with shadowcap.record(path):
        cache.set("a", 1)
    assert [(call.resource, call.operation) for call in shadowcap.open_journal(path).calls()] == [
        ("cache", "set")
    ]


def test_an_allowed_server_stays_live(redis_server, path):
    cache = create_client(redis_server.port)
    with shadowcap.record(path, allow=["127.0.0.1"]):
        assert cache.incr("visits") == 1
    with shadowcap.replay(path, allow=["127.0.0.1"]):
        assert cache.pipeline().incr("visits").execute() == [2]


def test_a_direct_connection_is_blocked_on_replay(redis_server, path):
    pool = create_client(redis_server.port).connection_pool
    with shadowcap.record(path):
        pass
    with pytest.raises(shadowcap.LiveCallBlocked), shadowcap.replay(path):
        pool.make_connection().send_command("SET", "a", 1)
    assert create_client(redis_server.port).get("a") is None


@pytest.mark.parametrize("cluster", [redis.RedisCluster, redis.asyncio.RedisCluster])
def test_a_cluster_is_refused_with_a_remedy(redis_server, path, cluster):
    with shadowcap.record(path), pytest.raises(shadowcap.ShadowcapError, match="(?s)Cluster is not.*wrap"):
        cluster("127.0.0.1", redis_server.port)


def use_sentinel(port):
    master = redis.Sentinel([("127.0.0.1", port)]).master_for("orders")
    with master.pubsub() as subscriber:
        subscriber.subscribe("news")
        return master.incr("visits"), subscriber.get_message(timeout=5)["type"]


def test_a_sentinels_master_is_named_by_its_service(replay_in_subprocess, sentinel, path):
    assert replay_in_subprocess(sentinel, use_sentinel).live == (1, "subscribe")
    assert {call.resource for call in shadowcap.open_journal(path).calls()} == {"orders"}


def test_a_command_for_one_server_does_not_match_another_servers(redis_server, path):
    first, second = create_client(redis_server.port), redis.Redis("localhost", redis_server.port)
    with shadowcap.record(path):
        first.set("a", 1), second.get("a"), second.pipeline().get("a").execute()
    with shadowcap.replay(path):
        (
            create_client(1).set("a", 1),
            create_client(2).get("a"),
            create_client(2).pipeline().get("a").execute(),
        )
    with pytest.raises(shadowcap.MissingCall, match="server"), shadowcap.replay(path):
        first.set("a", 1), first.get("a")
    with shadowcap.replay(path, profile=shadowcap.Profile(ignore=["server"])):
        first.set("a", 1), first.get("a"), first.pipeline().get("a").execute()


def test_a_write_to_a_sentinels_replica_is_a_miss(sentinel, path):
    sentinels = redis.Sentinel([("127.0.0.1", sentinel.port)])
    with shadowcap.record(path):
        sentinels.master_for("orders").incr("n")
    with pytest.raises(shadowcap.MissingCall, match="sentinel-replica"), shadowcap.replay(path):
        sentinels.slave_for("orders").incr("n")
