"""Ordinary uses of each library, written to run on its releases from 2024 on.

Each takes the addresses of the services and an `item`, which it sends to one of them.
"""

import asyncio
import concurrent.futures
import contextlib
import datetime
import importlib.util
import json
import random
import sqlite3
import threading
import time
import urllib.request
import uuid

import aiohttp
import anyio
import fastapi
import fastapi.testclient
import flask
import httpx
import psycopg
import psycopg2
import psycopg_pool
import pydantic
import redis
import redis.asyncio
import requests
import sqlalchemy
import time_machine
import uvloop

import shadowcap

SCENARIOS = {}
get_length = shadowcap.wrap(len, resource="lengths", name="get_length")


def add_scenario(function):
    SCENARIOS[function.__name__.removeprefix("use_")] = function
    return function


@add_scenario
def use_threads(services, item):
    results = []
    thread = threading.Thread(target=lambda: results.append(get_length(item)))
    thread.start()
    thread.join()
    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        results += executor.map(get_length, [item * count for count in range(5)])
    return results


async def call_in_tasks_and_threads(item):
    results = await asyncio.gather(*(asyncio.to_thread(get_length, item * count) for count in range(3)))

    async def append_length():
        await anyio.sleep(0.001)
        results.append(await anyio.to_thread.run_sync(get_length, item))

    async with anyio.create_task_group() as group:
        group.start_soon(append_length)
        group.start_soon(append_length)
    return results


@add_scenario
def use_asyncio(services, item):
    return asyncio.run(call_in_tasks_and_threads(item))


@add_scenario
def use_uvloop(services, item):
    return uvloop.run(call_in_tasks_and_threads(item))


@add_scenario
def use_time_machine(services, item):
    before = time.time()
    get_length([item, before, random.random(), uuid.uuid4()])
    with time_machine.travel(datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC), tick=False):
        travelled = datetime.datetime.now(datetime.UTC).isoformat()
    return travelled, get_length([datetime.datetime.now()]), time.time() >= before


@add_scenario
def use_urllib(services, item):
    with urllib.request.urlopen(f"{services['http']}/echo", item.encode()) as response:
        return response.status, json.load(response)


@add_scenario
def use_requests(services, item):
    with requests.Session() as session:
        created = session.post(f"{services['http']}/echo", json={"item": item})
        return created.json(), session.get(f"{services['http']}/echo", params={"page": 2}).json()


@add_scenario
def use_httpx(services, item):
    async def post():
        async with httpx.AsyncClient(verify=False) as client:
            return (await client.post(f"{services['http']}/echo", data={"item": item})).json()

    return httpx.get(f"{services['http']}/echo", params={"item": item}, verify=False).json(), asyncio.run(
        post()
    )


@add_scenario
def use_aiohttp(services, item):
    async def post():
        async with aiohttp.ClientSession() as session:
            async with session.post(f"{services['http']}/echo", json={"item": item}) as response:
                return response.status, await response.json()

    return asyncio.run(post())


@add_scenario
def use_redis(services, item):
    async def get():
        async with redis.asyncio.Redis(host="127.0.0.1", port=services["redis"]) as client:
            return await client.get("item")

    with redis.Redis(host="127.0.0.1", port=services["redis"]) as client:
        replies = client.set("item", item), client.pipeline().append("item", "s").get("item").execute()
    return replies, asyncio.run(get())


def insert_and_select(connection, item, parameter="%s"):
    with contextlib.closing(connection):
        cursor = connection.cursor()
        cursor.execute("create temporary table items (name text, quantity int)")
        cursor.executemany(f"insert into items (name, quantity) values ({parameter}, 2)", [(item,), ("mug",)])
        connection.commit()
        cursor.execute("select name, quantity from items order by name")
        return cursor.fetchone(), cursor.fetchall(), [column[0] for column in cursor.description]


@add_scenario
def use_sqlite3(services, item):
    return insert_and_select(sqlite3.connect("shop.db"), item, "?")


@add_scenario
def use_psycopg2(services, item):
    return insert_and_select(psycopg2.connect(services["postgres"]), item)


@add_scenario
def use_psycopg(services, item):
    async def select():
        async with await psycopg.AsyncConnection.connect(services["postgres"]) as connection:
            return await (await connection.execute("select upper(%s)", [item])).fetchall()

    with psycopg_pool.ConnectionPool(services["postgres"], min_size=1, open=True) as pool:
        with pool.connection() as connection:
            pooled = connection.execute("select length(%s)", [item]).fetchall()
    return insert_and_select(psycopg.connect(services["postgres"]), item), pooled, asyncio.run(select())


@add_scenario
def use_sqlalchemy(services, item):
    engine = sqlalchemy.create_engine(services["postgres"].replace("://", "+psycopg2://"))
    with engine.begin() as connection:
        row = connection.execute(sqlalchemy.text("select upper(:item)"), {"item": item}).one()
    engine.dispose()
    return tuple(row)


@add_scenario
def use_django(services, item):
    from django.contrib.auth.models import Group
    from django.db import connection, transaction

    with contextlib.closing(connection), transaction.atomic():
        with connection.cursor() as cursor:
            cursor.execute("create temporary table auth_group (id serial primary key, name text)")
        Group.objects.create(name=item)
        return list(Group.objects.filter(name__startswith=item).values_list())


class Order(pydantic.BaseModel):
    item: str


@add_scenario
def use_fastapi(services, item):
    application = fastapi.FastAPI()

    @application.post("/orders")
    def create_order(order: Order):
        return requests.post(f"{services['http']}/echo", json={"item": order.item}).json()

    with fastapi.testclient.TestClient(application) as client:
        return client.post("/orders", json={"item": item}).json(), client.post("/orders").status_code


@add_scenario
def use_flask(services, item):
    application = flask.Flask("shop")
    application.secret_key = "key-of-the-flask-scenario"

    @application.get("/items/<name>")
    def get_item(name):
        flask.session["viewed"] = name
        return {"length": get_length(name)}

    with application.test_client().get(f"/items/{item}") as response:
        return response.json


def use_asyncpg(services, item):
    import asyncpg

    async def select():
        connection = await asyncpg.connect(services["postgres"])
        rows = await connection.fetch("select upper($1)", item)
        await connection.close()
        return [tuple(row) for row in rows]

    return asyncio.run(select())


def use_grpc(services, item):
    import grpc

    from tests.support.grpc_shop import Item, create_stub

    with grpc.insecure_channel(f"127.0.0.1:{services['grpc']}") as channel:
        stub = create_stub(channel)
        return stub.Get(Item(name=item)).name, [reply.count for reply in stub.List(Item(count=3))]


for module_name, scenario in {"asyncpg": use_asyncpg, "grpc": use_grpc}.items():
    if importlib.util.find_spec(module_name):
        add_scenario(scenario)
