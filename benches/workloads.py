"""The service that every tool records, and the loops that drive it."""

import dataclasses
import hashlib
import json
import os
import time

import pydantic


@dataclasses.dataclass
class Item:
    id: int
    name: str
    price: float
    stock: int
    active: bool


class ItemModel(pydantic.BaseModel):
    id: int
    name: str
    price: float
    stock: int
    active: bool


PAGE = [{"id": index, "text": os.urandom(40).hex()} for index in range(1000)]
RANDOM_BYTES = os.urandom(1_000_000)


def create_token(number):
    return hashlib.sha256(b"%d" % number).hexdigest()


class Inventory:
    def get(self, key):
        return {"id": key, "name": "widget", "price": 9.5, "stock": key % 7, "active": True}

    async def get_async(self, key):
        return {"id": key, "name": "widget", "price": 9.5, "stock": key % 7, "active": True}

    def search(self, *, text, limit=10, filters=None):
        return [text, limit]

    def item(self, key):
        return Item(key, "widget", 9.5, key % 7, True)

    def model(self, key):
        return ItemModel(id=key, name="widget", price=9.5, stock=key % 7, active=True)

    def page(self, number):
        return {"number": number, "rows": PAGE}

    def private(self, key, api_key):
        return {"id": key}

    def download(self, size):
        return RANDOM_BYTES * (size // len(RANDOM_BYTES))

    def rows(self, count):
        return [{"id": index, "name": f"item {index}", "price": 9.5} for index in range(count)]

    def sessions(self, count):
        return [{"user": index, "access_token": create_token(index)} for index in range(count)]

    def export(self, count):
        return json.dumps(self.sessions(count))


def run_gets(inventory, call_count):
    for key in range(call_count):
        inventory.get(key)


async def run_async_gets(inventory, call_count):
    for key in range(call_count):
        await inventory.get_async(key)


def get_peak_megabytes():
    """Return this process's peak RSS. On Linux, getrusage also counts the parent as it was at the fork."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def time_workload(workload):
    start = time.perf_counter()
    workload()
    return time.perf_counter() - start


def time_interleaved(*workloads, rounds=7):
    """Run `workloads` in alternation for `rounds` rounds, and return the median seconds of each."""
    for workload in workloads:
        workload()
    timings = [[time_workload(workload) for workload in workloads] for _ in range(rounds)]
    return [sorted(column)[rounds // 2] for column in zip(*timings, strict=True)]
