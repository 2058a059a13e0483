"""redis-py, sync and async, against a real server."""

import contextlib
import subprocess

import redis
import redis.asyncio

from tests.support.databases import HOST, find_free_port

EXCEPTIONS = {"redis.*cluster.*": ("unreached", "these only refuse a cluster, which cannot be recorded")}


@contextlib.contextmanager
def start_services():
    port = find_free_port()
    command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "eady to accept connections" in line)
            yield port
        finally:
            server.kill()


def exercise_commands(port):
    with redis.Redis(HOST, port, single_connection_client=1) as client:
        client.flushall()
        client.set_response_callback("GET", lambda reply, **_: ("parsed", reply))
        script = client.register_script("return {KEYS[1], ARGV[1]}")
        with client.lock("lock", timeout=60):
            client.zadd("rank", {"a": 2})
        scores = client.zrange("rank", 0, -1, withscores=True, score_cast_func=int)
        return client.set("n", 1), client.get("n"), scores, script(("k",), args=("v",)), script(keys=["k"])


def exercise_pipelines(port):
    with redis.Redis(HOST, port) as client, client.pipeline() as pipeline:
        client.set_response_callback("GET", lambda reply, **_: ("parsed", reply))
        results = pipeline.set("n", 1).get("n").execute(), pipeline.get("n").execute(raise_on_error=False)
        pipeline.watch("n")
        return results, pipeline.get("n")


def exercise_subscriptions(port):
    with redis.Redis(HOST, port, protocol=3) as client:
        with client.pubsub(push_handler_func=lambda push: [*push[:2], "handled"]) as pubsub:
            pubsub.subscribe("news")
            confirmation = pubsub.get_message(timeout=60)
            client.publish("news", "hello")
            return confirmation, pubsub.parse_response(), pubsub.parse_response(block=False)


async def exercise_async_commands(port):
    async with redis.asyncio.Redis(host=HOST, port=port, single_connection_client=True) as client:
        client.set_response_callback("GET", lambda reply, **_: ("parsed", reply))
        script = client.register_script("return KEYS[1]")
        results = [await client.set("n", 1), await client.get("n"), await script(keys=("k",))]
        async with client.pipeline() as pipeline:
            results += await pipeline.get("n").execute()
            await pipeline.watch("n")
            return results, await pipeline.get("n")


async def exercise_async_subscriptions(port):
    async def handle_push(push):
        return [*push[:2], "handled"]

    async with redis.asyncio.Redis(host=HOST, port=port, protocol=3) as client:
        async with client.pubsub(push_handler_func=handle_push) as pubsub:
            await pubsub.subscribe("news")
            return await pubsub.parse_response()
