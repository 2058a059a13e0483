"""An application of `@entry` functions, for the commands that load one. $BUILD names what is changed in it.

Each live call of its port appends a line to live.log in the current directory.
"""

import asyncio
import atexit
import ctypes
import logging
import os
import socket
import sqlite3
import sys
import threading
from contextlib import suppress

import shadowcap

BUILD = os.environ.get("BUILD", "").split()


class Database:
    def _log_live_call(self, call):
        handler = logging.FileHandler("live.log")  # a replay would block any other write, and hide the call
        handler.handle(logging.makeLogRecord({"msg": call}))
        handler.close()

    @shadowcap.operation(read_only=True)
    def read(self, key):
        self._log_live_call(f"read {key}")
        return int(os.environ.get("RATE", 2)) if key == "rate" else len(str(key))

    def write(self, key, value, note=None):
        self._log_live_call("write")

    def commit(self):
        self._log_live_call("commit")

    def rollback(self):
        self._log_live_call("rollback")

    def vacuum(self):
        self._log_live_call("vacuum")


database = shadowcap.wrap(Database(), resource="db")
mail = shadowcap.wrap(lambda text: len(text), resource="mail", name="send")
lock = threading.Lock()

with shadowcap.scope("start-up", shared=True):
    RATE = database.read("rate")
    if "new-start-up" in BUILD:
        with suppress(Exception):
            database.read("flags")
if "broken" in BUILD:
    raise RuntimeError("no settings")
if "exits-on-import" in BUILD:
    os._exit(4)
if "worker" in BUILD:
    work_requested = threading.Event()
    worker = threading.Thread(target=lambda: work_requested.wait() and database.vacuum())
    worker.start()
if "exit-handler" in BUILD:
    atexit.register(database.vacuum)


@shadowcap.entry("price")
def price(item):
    if not lock.acquire(blocking=False):
        raise RuntimeError("the lock was left held")
    print("noise on stdout")
    _inject_fault(item)
    key = f"{item}!" if "other-key" in BUILD and item % 2 else item
    try:
        total = database.read(key) * RATE
    finally:
        lock.release()
    return {"total": total + ("other-total" in BUILD and item == 4), "build": "noisy" in BUILD}


def _inject_fault(item):
    if f"hang-{item}" in BUILD:
        threading.Event().wait()
    if "worker" in BUILD and item == 3:
        work_requested.set()
        worker.join()
    if f"exit-{item}" in BUILD:
        sys.exit(0)
    if f"die-{item}" in BUILD:
        os._exit(0)
    if f"segfault-{item}" in BUILD:
        ctypes.string_at(0)
    if f"raise-{item}" in BUILD:
        raise ValueError("<b>\x1b[31m")
    if f"connect-{item}" in BUILD:
        with suppress(Exception), socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))):
            pass


@shadowcap.entry("order")
def order(name):
    database.write("draft", name)
    database.commit() if "commits-the-draft" in BUILD else database.rollback()
    if "commits-early" in BUILD:
        database.commit()
    database.write("order", "other" if "other-write" in BUILD else name)
    try:
        if "no-mail" not in BUILD:
            mail("ordered")
        if "fixed" not in BUILD:
            raise KeyError(name)
    except KeyError:
        database.rollback()
        raise
    if "new-call" in BUILD:
        database.read("stock")
    if "still-rolls-back" in BUILD:
        database.rollback()
    elif not {"no-commit", "commits-early"} & set(BUILD):
        database.commit()
    return "ordered"


@shadowcap.entry("nested")
def nested():
    connection = sqlite3.connect("shop.db")
    with connection:
        connection.execute("CREATE TABLE items (name)")
        connection.execute("INSERT INTO items (name) VALUES ('outer')")
        connection.execute("SAVEPOINT inner")
        try:
            connection.execute("INSERT INTO items (name) VALUES ('inner')")
            if "fixed" not in BUILD:
                raise KeyError("inner")
        except KeyError:
            connection.execute("ROLLBACK TO SAVEPOINT inner")
            if "swallowed" not in BUILD:
                raise
        else:
            connection.execute("RELEASE SAVEPOINT inner")


@shadowcap.entry("basket")
async def basket(first, /, *rest, extra=0, **notes):
    await asyncio.sleep(0)
    return sum(price(item)["total"] for item in (first, *rest)) + extra, notes


@shadowcap.entry("audit")
def audit(port, context=None):
    return port.read("audit"), context and context.locked()


@shadowcap.entry("crash")
def crash():
    database.write("last", "words")
    os._exit(9)


class Consumer:
    @shadowcap.entry("consume")
    def consume(self, message):
        return mail(message)


consumer = Consumer()
