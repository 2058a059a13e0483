"""Records a checkout against live services, stops them, and replays two builds."""

import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path

from shop import InventoryClient, Orders, Shop

import shadowcap

HERE = Path(__file__).resolve().parent
SCHEMA = """
    create table carts (id, sku, quantity);
    create table orders (id, cents);
    insert into carts values (7, 'kettle', 1), (7, 'mug', 2);
"""


def print_heading(title):
    print(f"\n== {title}", flush=True)


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=False).returncode


def record_checkout():
    with closing(sqlite3.connect("shop.db")) as db:
        db.executescript(SCHEMA)
    with subprocess.Popen([sys.executable, HERE / "inventory_server.py"], stdout=subprocess.PIPE) as server:
        try:
            client = InventoryClient(f"127.0.0.1:{int(server.stdout.readline())}", api_key="demo-key")
            shop = Shop(shadowcap.wrap(client, resource="inventory"), Orders("shop.db"))
            with shadowcap.record("checkout.scap"):
                print(shop.checkout(7))
        finally:
            server.kill()
    os.remove("shop.db")


def main():
    print_heading("Record a checkout against a live HTTP server and a SQLite file")
    record_checkout()
    print_heading("The journal")
    run_python("-m", "shadowcap", "dump", "checkout.scap")
    print_heading("The server is stopped and the database is gone. Replay in a new process")
    same = run_python(HERE / "replay.py", "checkout.scap", "Shop")
    print_heading("Replay a changed build")
    changed = run_python(HERE / "replay.py", "checkout.scap", "ChangedShop")
    if (same, changed) != (0, 1):
        sys.exit("The same build should have passed, and the changed one failed.")
    print_heading("The same build passed, and the changed one was caught")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
