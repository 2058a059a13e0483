import asyncio
import time

import pytest

import shadowcap
from shadowcap import IncompleteCapture, MissingCall, OutcomeChanged, Profile
from tests.support.fakes import Store


class Billing:
    key = "price"
    factor = 2

    def __init__(self):
        self.store = shadowcap.wrap(Store(), resource="store")
        self.call_count = 0

    def total(self):
        self.call_count += 1
        with shadowcap.scope("sum"):
            return self.store.get(self.key)[-1] * self.factor, time.time()

    async def total_async(self):
        first, second = await asyncio.gather(asyncio.to_thread(self.total), asyncio.sleep(0.01, "slept"))
        return first, second


@shadowcap.entry
def bill(asynchronous=False):
    port = shadowcap.wrap(bill.billing, resource="billing/eu")
    return asyncio.run(port.total_async()) if asynchronous else port.total()


@pytest.fixture(autouse=True)
def billing():
    bill.billing = Billing()
    return bill.billing


@pytest.mark.parametrize("asynchronous", [False, True])
def test_one_recording_replays_with_or_without_substitution(path, billing, asynchronous):
    with shadowcap.record(path, inner_calls=["billing*"]):
        live = bill(asynchronous)
    with shadowcap.replay(path):
        assert bill(asynchronous) == live
    assert billing.call_count == 1
    with shadowcap.replay(path, profile=Profile(substitute=["store"])) as replay:
        assert bill(asynchronous) == live
    assert (billing.call_count, shadowcap.unwrap(billing.store).calls) == (2, 1)
    assert replay.fidelity.matching.status == "qualified"


@pytest.mark.parametrize(
    ("change", "error"), [({"key": "cost"}, MissingCall), ({"factor": 3}, OutcomeChanged)]
)
def test_a_change_in_the_outer_port_is_caught_only_when_its_code_runs(path, billing, change, error):
    with shadowcap.record(path, inner_calls=["billing*"]):
        bill()
    vars(billing).update(change)
    with shadowcap.replay(path):
        bill()
    with pytest.raises(error), shadowcap.replay(path, profile=Profile(substitute=["store"])):
        bill()


def test_a_port_whose_inner_calls_were_not_recorded_cannot_run(path, billing):
    with shadowcap.record(path):
        bill()
    with pytest.raises(IncompleteCapture, match="inner_calls=\\['billing/eu'\\]"):
        with shadowcap.replay(path, profile=Profile(substitute=["store"])):
            bill()
    assert billing.call_count == 1
