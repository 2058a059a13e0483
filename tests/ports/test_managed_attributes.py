"""State of a `@port` instance that its methods change, and callbacks that its constructor takes."""

import copy
import dataclasses
import pickle
import time

import pytest

import shadowcap
from tests.support.fakes import read_journal_bytes


@shadowcap.port(resource="api")
class Api:
    is_throttled = False

    def __init__(self, on_event=None):
        self.on_event = on_event
        self.call_count = 0
        self.history = []
        self.quotas = {}
        self.region = "eu"

    def fetch(self):
        self.call_count += 1
        self.is_throttled = True
        self.internal = "never read by the application"
        self.history.append(self.region)
        self.quotas[self.region] = 9

    def __repr__(self):
        return f"Api({self.call_count})"


def test_attributes_that_methods_change_replay(record_and_replay, path):
    def scenario():
        api = Api()
        before = api.is_throttled, hasattr(api, "internal")
        api.fetch()
        return before, api.is_throttled, api.call_count, api.history, api.quotas, api.region

    assert record_and_replay(scenario) == ((False, False), True, 1, ["eu"], {"eu": 9}, "eu")
    assert b"never read" not in read_journal_bytes(path)
    assert "region" not in [call.operation for call in shadowcap.open_journal(path).calls()]


@pytest.mark.parametrize("change", [lambda api: api.is_throttled, lambda api: setattr(api, "call_count", 7)])
def test_a_new_use_of_such_an_attribute_fails_the_replay(path, change):
    with shadowcap.record(path):
        Api().fetch()
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        (api := Api()).fetch()
        change(api)


def test_the_instance_stays_ordinary(path):
    with shadowcap.record(path):
        (api := Api()).fetch()
        assert repr(api) == "Api(1)"
    assert [call.operation for call in shadowcap.open_journal(path).calls()] == ["fetch"]
    assert vars(pickle.loads(pickle.dumps(api))) == vars(copy.copy(api)) == vars(api)
    del api.is_throttled
    assert (api.is_throttled, Api.is_throttled, hasattr(Api, "history")) == (False, False, False)


def test_capture_leaves_live_attributes_and_their_containers_untouched(tmp_path):
    @shadowcap.port(resource="events")
    class Events:
        def open(self):
            self.lines = iter(["a"])
            self.listeners = [print]

    @shadowcap.entry
    def subscribe():
        (events := Events()).open()
        events.listeners.append(repr)
        return events.lines is vars(events)["lines"], len(vars(events)["listeners"])

    with shadowcap.capture(tmp_path):
        assert subscribe() == (True, 2)


def test_a_slot_that_a_method_assigns_replays(record_and_replay):
    @shadowcap.port(resource="counter")
    @dataclasses.dataclass(slots=True)
    class Counter:
        total: int = 0

        def add(self):
            self.total += 5

    def scenario():
        (counter := Counter()).add()
        return counter.total

    assert record_and_replay(scenario) == 5


@pytest.mark.parametrize("on_event", [lambda: None, {"done": [lambda: None]}])
def test_a_callback_that_the_constructor_took_fails_coverage(path, on_event):
    with shadowcap.record(path):
        Api(on_event).fetch()
    with pytest.raises(shadowcap.IncompleteCapture, match=r'ignore=\["on_event"\]'), shadowcap.replay(path):
        Api(on_event).fetch()


def test_an_ignored_or_standard_library_function_is_no_callback(record_and_replay):
    @shadowcap.port(resource="jobs", ignore=["on_event"])
    class Jobs:
        def __init__(self, on_event, clock, duplicate):
            pass

        def count(self):
            return 3

    assert record_and_replay(lambda: Jobs(lambda: None, time.time, copy.copy).count()) == 3


def test_a_copy_of_a_dataclass_port_has_readable_attributes(record_and_replay):
    @shadowcap.port(resource="counter")
    @dataclasses.dataclass
    class Counter:
        count: int = 0

        def increment(self):
            self.count += 1

    def scenario():
        counter = copy.copy(Counter(4))
        counter.increment()
        return counter.count

    assert record_and_replay(scenario) == 5
