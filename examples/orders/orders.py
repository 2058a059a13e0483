"""An order service on PostgreSQL, Redis and a payment API. It has one bug, and knows nothing of shadowcap."""

import os
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
import jwt
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from psycopg_pool import AsyncConnectionPool
from pydantic import BaseModel, PositiveInt
from redis.asyncio import Redis

DATABASE_URL = os.environ.get("DATABASE_URL", "postgresql://postgres@127.0.0.1/orders")
REDIS_URL = os.environ.get("REDIS_URL", "redis://127.0.0.1")
PAYMENTS_URL = os.environ.get("PAYMENTS_URL", "http://127.0.0.1:8001")
JWT_SECRET = os.environ.get("JWT_SECRET", "a key for trying this example out, and no more")
JWT_KEY = jwt.Key.load(JWT_SECRET, "HS256")

MAX_ORDERS_PER_MINUTE = 100_000


@asynccontextmanager
async def lifespan(app):
    async with (
        AsyncConnectionPool(DATABASE_URL, open=False) as database,
        Redis.from_url(REDIS_URL) as redis,
        httpx.AsyncClient(base_url=PAYMENTS_URL) as payments,
    ):
        async with database.connection() as connection:
            products = await connection.execute("SELECT sku, cents FROM products")
            prices = dict(await products.fetchall())
        yield {"database": database, "redis": redis, "payments": payments, "prices": prices}


app = FastAPI(lifespan=lifespan)


async def authenticate_customer(
    bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
) -> str:
    try:
        return jwt.decode(bearer.credentials, JWT_KEY, algorithms=["HS256"])["sub"]
    except jwt.InvalidTokenError:
        raise HTTPException(401, "Sign in again") from None


Customer = Annotated[str, Depends(authenticate_customer)]


class Order(BaseModel):
    sku: str
    quantity: PositiveInt
    method: str = "card"


@app.post("/orders")
async def create_order(order: Order, customer: Customer, request: Request):
    state = request.state
    if order.sku not in state.prices:
        raise HTTPException(404, "No such product")
    await limit_rate(state.redis, customer)
    cents = state.prices[order.sku] * order.quantity
    async with state.database.connection() as connection:
        inserted = await connection.execute(
            "INSERT INTO orders (customer, sku, quantity, cents) VALUES (%s, %s, %s, %s) RETURNING id",
            (customer, order.sku, order.quantity, cents),
        )
        (number,) = await inserted.fetchone()
        charge = {"order": number, "cents": cents, "method": order.method}
        receipt = (await state.payments.post("/charges", json=charge)).raise_for_status().json()
        paid_with = receipt["card"]["brand"]
    return {"order": number, "cents": cents, "paid_with": paid_with}


@app.get("/orders/{number}")
async def get_order(number: int, customer: Customer, request: Request):
    async with request.state.database.connection() as connection:
        cursor = await connection.execute(
            "SELECT sku, quantity, cents FROM orders WHERE id = %s AND customer = %s", (number, customer)
        )
        row = await cursor.fetchone()
    if row is None:
        raise HTTPException(404, "No such order")
    return dict(zip(("sku", "quantity", "cents"), row, strict=True))


async def limit_rate(redis, customer):
    order_count = await redis.incr(f"placed:{customer}")
    if order_count == 1:
        await redis.expire(f"placed:{customer}", 60)
    if order_count > MAX_ORDERS_PER_MINUTE:
        raise HTTPException(429, "Too many orders")
