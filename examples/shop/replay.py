"""Replays the journal against one build of the shop: python replay.py JOURNAL Shop|ChangedShop"""

import sys

import shop

import shadowcap

journal, build = sys.argv[1:]
inventory = shadowcap.stand_in(shop.InventoryClient, resource="inventory")
store = getattr(shop, build)(inventory, shop.Orders("no such file"))

try:
    with shadowcap.replay(journal) as replay:
        print(store.checkout(7))
except shadowcap.ReplayError as error:
    print(f"shadowcap.{type(error).__name__}: {error}")
print(replay.fidelity)
sys.exit(0 if replay.fidelity.passed else 1)
