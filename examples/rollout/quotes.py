"""The service as it runs today."""

import os

import shadowcap


@shadowcap.port(resource="catalog")
class Catalog:
    def price(self, sku: str) -> int:
        return {"tea": 333, "mug": 1250}[sku]


catalog = Catalog()


@shadowcap.entry("quote")
def quote(sku: str, quantity: int) -> dict[str, int]:
    cents = catalog.price(sku) * quantity
    return {"cents": cents, "tax": (cents * 19 + 50) // 100, "worker": os.getpid()}
