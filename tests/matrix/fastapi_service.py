"""A FastAPI service on PostgreSQL, Redis and HTTP, configured by environment variables."""

import contextlib
import json
import os

import shadowcap
from tests.matrix.instrumentation import Telemetry

if os.environ["INSTRUMENTATION"] == "before":
    Telemetry().start()
shadowcap.capture("captures").start()
if os.environ["INSTRUMENTATION"] == "after":
    Telemetry().start()


def create_application():
    import fastapi
    import httpx
    import psycopg2
    import pydantic
    import redis

    from shadowcap.adapters.asgi import ShadowcapMiddleware

    services = json.loads(os.environ["SERVICES"])
    application = fastapi.FastAPI()
    cache = redis.Redis(host="127.0.0.1", port=services["redis"])

    class Order(pydantic.BaseModel):
        item: str
        quantity: int

    @application.post("/orders", status_code=201)
    def create_order(order: Order, tasks: fastapi.BackgroundTasks):
        with contextlib.closing(psycopg2.connect(services["postgres"])) as connection:
            cursor = connection.cursor()
            cursor.execute("select %s * %s, now()", [order.quantity, int(os.environ["PRICE"])])
            total, created = cursor.fetchone()
        tasks.add_task(cache.incr, order.item)
        return {"total": total, "created": created}

    @application.get("/items/{name}")
    async def get_item(name: str):
        async with httpx.AsyncClient(verify=False) as client:
            return (await client.get(f"{services['http']}/items/{name}")).json()

    return ShadowcapMiddleware(application)


application = create_application()
