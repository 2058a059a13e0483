"""The program that made version-1.scap, in which every result that was not data is a handle."""

import re
import sqlite3
import tempfile
from datetime import datetime

import dateutil.tz
import pydantic

import shadowcap


class Customer:
    def __init__(self, name):
        self.name = name

    def greet(self):
        return f"hello {self.name}"


class Age(pydantic.BaseModel):
    years: int


@shadowcap.port(resource="shop")
class Shop:
    def __init__(self, on_event):
        self.call_count = 0

    def find(self):
        self.call_count += 1
        return [Customer("Ann"), re.match("a+", "aab")]

    def save(self, customer, moment, file):
        return len(list(file))

    def validate(self):
        return Age(years="old")


def run_program():
    shop = Shop(lambda: None)
    assert shop.call_count == 0
    customer, match = shop.find()
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"a\nb\n")
        file.seek(0)
        line_count = shop.save(
            customer, datetime(2024, 1, 1, tzinfo=dateutil.tz.gettz("Europe/Berlin")), file
        )
    connection = shadowcap.wrap(sqlite3.connect, "db")(":memory:")
    connection.row_factory = sqlite3.Row
    try:
        shop.validate()
    except ValueError:
        return customer.greet(), match.end(), line_count, connection.execute("select 7 as n").fetchone()["n"]
