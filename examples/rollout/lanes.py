"""Shows that a basket screen behaves the same when its work moves from a thread to asyncio."""

import asyncio
import random
import uuid
from datetime import UTC, datetime

from shadowcap.shadow import ShadowRunConfig, Tick, compare


class Basket:
    def __init__(self):
        self.id, self.lines = uuid.uuid4(), []

    def update(self, message):
        if not isinstance(message, Tick):
            self.lines.append(f"{message:<10}{random.randint(100, 999)} cents")

    def view(self, width, height):
        return "\n".join([f"{self.id}  {datetime.now(UTC):%H:%M:%S.%f}", *self.lines][:height])


class AsyncBasket(Basket):
    async def update(self, message):
        await asyncio.sleep(0)
        super().update(message)


def add_items(session):
    session.init()
    for item in "tea", "mug", "spoon":
        session.send(item)
        session.tick()
        session.capture_frame()


if __name__ == "__main__":
    config = ShadowRunConfig("evidence/basket", "shopping", seed=7, lane_labels=("threads", "asyncio"))
    print(compare(config, Basket, add_items, AsyncBasket, runtimes=("threads", "asyncio")))
