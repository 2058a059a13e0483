"""Pub/sub messages replay in order, to the subscriber that received them."""

import asyncio
import threading
from pathlib import Path

import pytest
import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.retry import Retry

import shadowcap


def poll_messages(cache):
    with cache.pubsub() as subscriber:
        subscriber.subscribe("news")
        subscriber.psubscribe("sport.*")
        seen = [subscriber.get_message(timeout=5) for _ in range(2)] + [subscriber.get_message(timeout=0.01)]
        for channel in "news", "sport.ski", "news":
            cache.publish(channel, len(channel))
        subscriber.unsubscribe()
        subscriber.punsubscribe()
        return [message and (message["type"], message["data"]) for message in (*seen, *subscriber.listen())]


def listen_in_thread(cache):
    seen, finished = [], threading.Event()

    def handle_message(message):
        seen.append((message["data"], cache.incr("handled")))
        if len(seen) == 5:
            finished.set()

    subscriber = cache.pubsub()
    subscriber.subscribe(jobs=handle_message)
    subscriber.get_message(timeout=5)
    worker = subscriber.run_in_thread(sleep_time=0.001)
    for number in range(5):
        cache.publish("jobs", number)
    assert finished.wait(20)
    worker.stop()
    worker.join()
    return seen


def listen_after_reconnect(cache):
    with cache.pubsub() as subscriber:
        subscriber.subscribe("news")
        subscriber.get_message(timeout=5)
        cache.client_kill_filter(_type="pubsub")
        repeated = subscriber.get_message(timeout=5)["type"]
        cache.publish("news", "back")
        return repeated, subscriber.get_message(timeout=5)["data"]


async def listen_in_task(port):
    async with redis.asyncio.Redis(host="127.0.0.1", port=port) as cache, cache.pubsub() as subscriber:
        inbox = asyncio.Queue()
        await subscriber.subscribe(jobs=inbox.put_nowait)
        await subscriber.get_message(timeout=5)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(subscriber.get_message(timeout=None), 0.02)
        worker = asyncio.create_task(subscriber.run(poll_timeout=0.001))
        for number in range(3):
            await cache.publish("jobs", number)
            await asyncio.sleep(0.01)
        seen = [(await inbox.get())["data"] for _ in range(3)]
        worker.cancel()
        await asyncio.wait([worker])
        return seen


def run_all_listeners(port):
    clients = [
        redis.Redis(
            "127.0.0.1",
            port,
            protocol=item,
            health_check_interval=30,
            retry=Retry(NoBackoff(), 2),
            retry_on_error=[redis.ConnectionError],
        )
        for item in (2, 3)
    ]
    listeners = poll_messages, listen_in_thread, listen_after_reconnect
    return [listener(cache) for cache in clients for listener in listeners], asyncio.run(listen_in_task(port))


def test_messages_replay_in_their_order_of_delivery(replay_in_subprocess, redis_server):
    (polled, handled, reconnected, *_), awaited = replay_in_subprocess(redis_server, run_all_listeners).live
    assert polled[2:6] == [None, ("message", b"4"), ("pmessage", b"9"), ("message", b"4")]
    assert handled == [(b"%d" % number, number + 1) for number in range(5)]
    assert reconnected == ("subscribe", b"back")
    assert awaited == [b"0", b"1", b"2"]


def create_two_subscribers(port):
    cache = redis.Redis("127.0.0.1", port)
    subscribers = cache.pubsub(), cache.pubsub()
    for subscriber, channel in zip(subscribers, "ab", strict=True):
        subscriber.subscribe(channel)
    return subscribers


def test_one_subscriber_never_gets_anothers_message(redis_server, path):
    with shadowcap.record(path):
        create_two_subscribers(redis_server.port)[0].get_message(timeout=5)
    with pytest.raises(shadowcap.MissingCall, match="subscription"), shadowcap.replay(path):
        create_two_subscribers(redis_server.port)[1].get_message(timeout=5)


def test_waiting_for_a_message_that_was_never_recorded_ends(redis_server, path):
    with shadowcap.record(path):
        create_two_subscribers(redis_server.port)
    profile = shadowcap.Profile(stall_limit=0.1)
    with pytest.raises(shadowcap.MissingCall, match="MESSAGE"), shadowcap.replay(path, profile=profile):
        next(create_two_subscribers(redis_server.port)[0].listen())
    with pytest.raises(shadowcap.MissingCall, match="MESSAGE"), shadowcap.replay(path, profile=profile):
        subscriber = create_two_subscribers(redis_server.port)[0]
        while subscriber.get_message() is None:
            pass


def test_a_daemon_that_outlives_its_replay_receives_no_messages(redis_server, run_python):
    done = run_python(
        f"""
        import queue, sys, threading, time, redis, shadowcap

        with getattr(shadowcap, sys.argv[1])("run.scap"):
            cache, inbox = redis.Redis("127.0.0.1", {redis_server.port}), queue.Queue()
            blocking, polling = cache.pubsub(), cache.pubsub()
            blocking.subscribe("a"), polling.subscribe(b=inbox.put)
            listener = threading.Thread(target=lambda: [*map(inbox.put, blocking.listen())], daemon=True)
            listener.start()
            inbox.get(), polling.get_message(timeout=5)
            worker = polling.run_in_thread(sleep_time=0.001, daemon=True)
            for channel in "ab":
                cache.publish(channel, channel)
                print(inbox.get()["data"])
        time.sleep(0.1)
        print(listener.is_alive(), worker.is_alive())
        worker.stop(), worker.join()
    """,
        "record",
    )
    repeated = run_python(Path(done.args[1]).read_text(), "replay")
    assert repeated.stdout == done.stdout == "b'a'\nb'b'\nTrue True\n"
    assert repeated.stderr == ""


def handle_pushes(port):
    cache, tickets = redis.Redis("127.0.0.1", port, protocol=3), []

    def handle_push(push):
        tickets.append(cache.incr("tickets"))
        return None if push[0] == b"subscribe" else [*push[:2], push[2].upper()]

    with cache.pubsub(push_handler_func=handle_push) as pubsub:
        pubsub.subscribe("news")
        confirmation = pubsub.parse_response()
        cache.publish("news", "hello")
        return confirmation, pubsub.get_message(timeout=60)["data"], tickets


async def handle_pushes_async(port):
    cache, tickets = redis.asyncio.Redis(host="127.0.0.1", port=port, protocol=3), []

    async def handle_push(push):
        tickets.append(await cache.incr("tickets"))
        return None if push[0] == b"subscribe" else [*push[:2], push[2].upper()]

    async with cache, cache.pubsub(push_handler_func=handle_push) as pubsub:
        await pubsub.subscribe("news")
        confirmation = await pubsub.parse_response()
        await cache.publish("news", "hello")
        return confirmation, (await pubsub.get_message(timeout=60))["data"], tickets


@pytest.mark.parametrize("scenario", [handle_pushes, handle_pushes_async])
def test_a_push_handler_runs_on_replay_and_its_calls_are_recorded(
    replay_in_subprocess, redis_server, scenario
):
    assert replay_in_subprocess(redis_server, scenario).live == (None, b"HELLO", [1, 2])
