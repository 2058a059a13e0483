"""`@port` on classes and functions: what is recorded, and how instances are keyed."""

import abc
import asyncio
import copy
import dataclasses
import functools
import gc
import inspect
import itertools
import pickle
import weakref

import pytest

import shadowcap
from tests.support.fakes import read_journal_bytes

serial = itertools.count()


@shadowcap.port(resource="billing")
class Billing:
    def __init__(self, region, api_key=None):
        self.region = region

    @shadowcap.operation(name="charge", ignore=["request_id"], secret=["card"])
    async def charge_card(self, card, cents, request_id):
        return self.region, cents, next(serial)

    def balance(self):
        return self.region, self.fee(), next(serial)

    def fee(self):
        return 1

    def itself(self):
        return self

    @property
    def status(self):
        return next(serial)

    @staticmethod
    def version():
        return next(serial)

    @classmethod
    def regions(cls):
        return cls.__name__, next(serial)


def test_every_kind_of_member_is_recorded(record_and_replay):
    def scenario():
        billing = Billing("eu")
        return (
            billing.balance(),
            billing.status,
            Billing.version(),
            billing.regions(),
            billing.itself() is billing,
        )

    assert record_and_replay(scenario)[-1] is True


def test_the_class_keeps_its_signatures_and_its_instances_stay_ordinary():
    billing = Billing("eu")
    assert list(inspect.signature(Billing).parameters) == ["region", "api_key"]
    assert inspect.iscoroutinefunction(billing.charge_card)
    assert vars(pickle.loads(pickle.dumps(billing))) == vars(copy.copy(billing)) == {"region": "eu"}
    assert shadowcap.wrap(billing) is billing


def test_only_the_outermost_call_is_recorded(path):
    with shadowcap.record(path):
        Billing("eu").balance()
    assert [call.operation for call in shadowcap.open_journal(path).calls()] == ["balance"]


def test_an_operation_spec_renames_ignores_and_redacts(path):
    with shadowcap.record(path):
        live = asyncio.run(Billing("eu").charge_card("4242 4242", 500, "first"))
    with shadowcap.replay(path) as replay:
        assert asyncio.run(Billing("eu").charge_card("0000", cents=500, request_id="second")) == live
    (call,) = shadowcap.open_journal(path).calls()
    assert (call.resource, call.operation) == ("billing", "charge")
    assert b"4242 4242" not in read_journal_bytes(path)
    assert replay.fidelity.matching.counts == {"by rule": 1}


def test_instances_are_distinguished_by_their_constructor_arguments(path):
    with shadowcap.record(path):
        live = Billing("eu", api_key="live-key").balance()
    assert b"live-key" not in read_journal_bytes(path)
    with shadowcap.replay(path):
        assert Billing(region="eu", api_key="dummy").balance() == live
    with (
        pytest.raises(shadowcap.MissingCall, match="self.region +recorded 'eu' +now 'us'"),
        shadowcap.replay(path),
    ):
        Billing("us", api_key="dummy").balance()


def test_a_constructor_argument_can_be_ignored(path):
    @shadowcap.port(resource="api", ignore=["url"])
    class Api:
        def __init__(self, url):
            self.url = url

        def get(self):
            return self.url

    with shadowcap.record(path):
        Api("http://127.0.0.1:1").get()
    with shadowcap.replay(path):
        assert Api("http://127.0.0.1:2").get() == "http://127.0.0.1:1"


def test_a_function_can_name_each_instances_resource(path):
    @shadowcap.port(resource=lambda shard: f"shard-{shard.number}")
    @dataclasses.dataclass(frozen=True, slots=True)
    class Shard:
        number: int
        address: str

        def size(self):
            return self.address

    with shadowcap.record(path):
        Shard(1, "a").size(), Shard(2, "b").size()
    assert [call.resource for call in shadowcap.open_journal(path).calls()] == ["shard-1", "shard-2"]
    with shadowcap.replay(path):
        assert (Shard(1, "x").size(), shadowcap.stand_in(Shard, "shard-2").size()) == ("a", "b")


def test_a_dataclass_decorator_may_come_last(path):
    @dataclasses.dataclass
    @shadowcap.port(resource="table")
    class Table:
        name: str

        def size(self):
            return len(self.name)

    with shadowcap.record(path):
        assert Table("abc").size() == 3
    with pytest.raises(shadowcap.MissingCall, match="self.name"), shadowcap.replay(path):
        Table("other").size()


def test_a_stand_in_matches_the_only_instance_or_is_selected_by_arguments(path, tmp_path):
    with shadowcap.record(path):
        live = Billing("eu").balance()
    with shadowcap.replay(path):
        assert shadowcap.stand_in(Billing).balance() == live
    with shadowcap.record(two := tmp_path / "two.scap"):
        live = Billing("eu").balance(), Billing("us").balance()
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(two):
        shadowcap.stand_in(Billing).balance()
    with shadowcap.replay(two):
        fakes = [shadowcap.stand_in(Billing, arguments={"region": region}) for region in ("eu", "us")]
        assert tuple(fake.balance() for fake in fakes) == live


def test_a_subclass_inherits_the_port(record_and_replay):
    class Discounted(Billing):
        def total(self):
            return self.balance(), self.regions()

    assert record_and_replay(lambda: Discounted("eu").total())[1][0] == "Discounted"


def test_a_function_is_a_port_with_or_without_settings(record_and_replay):
    @shadowcap.port
    def bare():
        return next(serial)

    @shadowcap.port(resource="mail", ignore=["stamp"])
    def send(text, stamp):
        return text, stamp

    assert record_and_replay(lambda: (bare(), send("hi", next(serial))))[1][0] == "hi"
    assert shadowcap.unwrap(send)("a", 1) == ("a", 1)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: shadowcap.operation(ignore="request_id"), "list"),
        (lambda: shadowcap.operation(ignore=["a[["]), "not a field path"),
        (lambda: shadowcap.port("billing"), "resource="),
        (lambda: shadowcap.wrap(len, resource=""), "non-empty"),
        (lambda: shadowcap.wrap([], operations={"pop": {"read_only": True}}), "shadowcap.operation"),
        (lambda: shadowcap.operation(name="x")(shadowcap.port(inspect.stack)), "below @port"),
        (lambda: shadowcap.entry("job")(lambda: (yield)), "generator"),
        (
            lambda: shadowcap.operation(secret=["numbr"])(lambda number: None),
            "'numbr', which is not a parameter",
        ),
        (lambda: shadowcap.scope(""), "non-empty"),
        (lambda: shadowcap.attempt(0), "from 1"),
        (lambda: shadowcap.stand_in([]), "class or a function"),
    ],
)
def test_invalid_usage_raises_immediately(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


@shadowcap.port(resource="cards")
class Cards(abc.ABC):
    @abc.abstractmethod
    @shadowcap.operation(secret=["number"])
    def save(self, number): ...


class RegionalCards(Cards):
    def __init__(self, region):
        self.region = region

    def save(self, number):
        return next(serial)

    @property
    def total(self):
        return next(serial)


def test_a_subclasss_own_methods_are_recorded_under_the_rules_that_they_override(record_and_replay, path):
    record_and_replay(lambda: (RegionalCards("eu").save("4111-1111"), RegionalCards("eu").total))
    assert b"4111-1111" not in read_journal_bytes(path)
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        RegionalCards("us").save("4111-1111")
    with pytest.raises(TypeError, match="abstract"):
        Cards()


@pytest.mark.parametrize("slots", [False, True])
def test_a_subclass_may_be_a_dataclass_or_name_another_resource(record_and_replay, path, slots):
    @dataclasses.dataclass(slots=slots)
    class Shelf(Cards):
        row: int

        def save(self, number):
            return self.row, next(serial)

    @shadowcap.port(resource="archive")
    class Archive(RegionalCards):
        pass

    shelf = Shelf(1)
    record_and_replay(lambda: (shelf.save("1"), Archive("eu").save("2")))
    assert [call.resource for call in shadowcap.open_journal(path).calls()] == ["cards", "archive"]


def test_cached_properties_and_dispatching_methods_do_not_run_on_replay(record_and_replay):
    @shadowcap.port(resource="server")
    class Server:
        @functools.cached_property
        def version(self):
            return next(serial)

        @functools.singledispatchmethod
        def send(self, message):
            return next(serial)

        def greet(self):
            return self.version

    def scenario():
        server = Server()
        first = server.greet(), server.version
        del server.version
        return *first, server.version, server.send(1)

    greeted, cached, renewed, _ = record_and_replay(scenario)
    assert greeted == cached != renewed


def test_a_resource_may_be_named_by_a_property(record_and_replay, path):
    @shadowcap.port(resource=lambda self: self.name)
    class Queue:
        def __init__(self, name):
            self._name = name

        @property
        def name(self):
            return self._name

        def size(self):
            return next(serial)

    record_and_replay(lambda: Queue("jobs").size())
    calls = shadowcap.open_journal(path).calls()
    assert [(call.resource, call.operation) for call in calls] == [("jobs", "size")]


def test_an_instance_does_not_keep_its_owner_alive():
    class Shop:
        def __init__(self):
            self.billing = Billing(self)

    shop = weakref.ref(Shop())
    gc.collect()
    assert shop() is None


def test_an_instance_is_keyed_by_its_arguments_as_they_were_given(path):
    with shadowcap.record(path):
        billing = Billing(regions := ["eu"])
        regions.append("us")
        billing.fee()
    with shadowcap.replay(path):
        Billing(["eu"]).fee()


def test_an_instance_that_is_passed_to_a_port_is_distinguished_from_its_siblings(path):
    transfer = shadowcap.wrap(lambda to: None, "bank", name="transfer")
    with shadowcap.record(path):
        transfer(Billing("eu", api_key="tulip"))
    assert b"tulip" not in read_journal_bytes(path)
    with shadowcap.replay(path):
        transfer(Billing("eu", api_key="dummy"))
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        transfer(Billing("us", api_key="dummy"))


def test_a_slotted_dataclass_is_distinguished_by_the_fields_that_it_keeps(path):
    @dataclasses.dataclass(slots=True, weakref_slot=True)
    @shadowcap.port(resource="shelf")
    class Shelf:
        row: int
        verbose: dataclasses.InitVar[bool]

        def count(self):
            return 1

    with shadowcap.record(path):
        Shelf(1, False).count()
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        Shelf(2, False).count()


def test_a_decorated_method_keeps_its_decorators_own_methods():
    @shadowcap.port(resource="rates")
    class Rates:
        @functools.cache  # noqa: B019
        def rate(self):
            return next(serial)

    rates = Rates()
    first = rates.rate()
    rates.rate.cache_clear()
    assert rates.rate() != first
