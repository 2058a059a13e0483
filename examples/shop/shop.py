"""A small shop with two ports: an HTTP service and a SQLite file."""

import json
import sqlite3
import uuid
from contextlib import closing
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from http.client import HTTPConnection

import shadowcap


@dataclass(frozen=True)
class Line:
    sku: str
    quantity: int


@dataclass(frozen=True)
class Order:
    id: uuid.UUID
    placed: datetime
    reservation: str
    cents: int


class InventoryClient:
    def __init__(self, address: str, api_key: str) -> None:
        self._address = address
        self._api_key = api_key

    @shadowcap.operation(read_only=True)
    def price(self, sku: str) -> int:
        return self._request("GET", f"/prices/{sku}")["cents"]

    def reserve(self, items: list[Line]) -> str:
        return self._request("POST", "/reservations", json.dumps([asdict(item) for item in items]))[
            "reservation"
        ]

    def _request(self, method: str, path: str, body: str | None = None) -> dict:
        with closing(HTTPConnection(self._address)) as connection:
            connection.request(method, path, body, {"X-Api-Key": self._api_key})
            return json.load(connection.getresponse())


@shadowcap.port(resource="orders-db", ignore=["file"])
class Orders:
    def __init__(self, file: str) -> None:
        self._file = file

    @shadowcap.operation(read_only=True)
    def cart(self, cart_id: int) -> list[Line]:
        with closing(sqlite3.connect(self._file)) as db:
            return [
                Line(*row) for row in db.execute("select sku, quantity from carts where id = ?", (cart_id,))
            ]

    def save(self, order: Order) -> None:
        with closing(sqlite3.connect(self._file)) as db, db:
            db.execute("insert into orders values (?, ?)", (str(order.id), order.cents))


class Shop:
    def __init__(self, inventory: InventoryClient, orders: Orders) -> None:
        self.inventory = inventory
        self.orders = orders

    def to_reserve(self, lines: list[Line]) -> list[Line]:
        return lines

    @shadowcap.entry("checkout")
    def checkout(self, cart_id: int) -> Order:
        lines = self.orders.cart(cart_id)
        with shadowcap.scope("pricing"):
            cents = sum(self.inventory.price(line.sku) * line.quantity for line in lines)
        reservation = self.inventory.reserve(self.to_reserve(lines))
        order = Order(uuid.uuid4(), datetime.now(UTC), reservation, cents)
        self.orders.save(order)
        return order


class ChangedShop(Shop):
    """The next build, which reserves a spare mug."""

    def to_reserve(self, lines: list[Line]) -> list[Line]:
        return [Line(line.sku, line.quantity + (line.sku == "mug")) for line in lines]
