"""A value that cannot be rebuilt exactly fails the replay instead of silently changing its control flow."""

import contextlib
from collections import defaultdict
from datetime import UTC, datetime, timedelta, tzinfo

import dateutil.tz
import psycopg2
import pydantic
import pydantic.v1
import pydantic_core
import pytest

import shadowcap
from tests.support.fakes import read_journal_bytes


def create_port(function):
    return shadowcap.wrap(function, "service", name="call")


def assert_swallowed_failure(path, scenario, expected):
    with shadowcap.record(path):
        scenario()
    with (
        pytest.raises(shadowcap.IncompleteCapture, match=expected),
        shadowcap.replay(path),
        contextlib.suppress(Exception),
    ):
        scenario()


class Account(pydantic.BaseModel):
    age: int = pydantic.Field(gt=0)
    name: str
    plan: str
    password: str = pydantic.Field("", min_length=30)

    @pydantic.field_validator("plan")
    @classmethod
    def check_plan(cls, plan):
        raise pydantic_core.PydanticCustomError("unknown_plan", "no plan {plan}", {"plan": plan})


def test_a_validation_error_is_caught_by_its_own_class(record_and_replay):
    load = create_port(lambda: Account(age=-1, plan="gold"))

    def scenario():
        try:
            load()
        except pydantic.ValidationError as error:
            return str(error), error.errors(), error.title

    assert [entry["type"] for entry in record_and_replay(scenario)[1]] == [
        "greater_than",
        "missing",
        "unknown_plan",
    ]


def test_the_input_of_a_validation_error_is_redacted(path):
    load = create_port(lambda: Account(age=1, name="ann", plan="gold", password="hunter2-secret"))
    with shadowcap.record(path), pytest.raises(pydantic.ValidationError):
        load()
    assert b"hunter2" not in read_journal_bytes(path)
    with shadowcap.replay(path), pytest.raises(pydantic.ValidationError):
        load()


def test_an_exception_with_read_only_members_is_caught_by_its_own_class(record_and_replay):
    def execute():
        error = psycopg2.errors.UniqueViolation("duplicate key")
        error.__setstate__({"pgcode": "23505"})
        raise error

    def scenario():
        try:
            create_port(execute)()
        except psycopg2.errors.UniqueViolation as error:
            return error.pgcode, str(error)

    assert record_and_replay(scenario) == ("23505", "duplicate key")


def test_an_exception_that_cannot_be_rebuilt_fails_the_replay(path):
    def validate():
        raise pydantic_core.PydanticCustomError("code", "message")

    def scenario():
        with contextlib.suppress(ValueError):
            create_port(validate)()

    assert_swallowed_failure(path, scenario, "PydanticCustomError, which cannot be rebuilt")


def test_using_an_unrecorded_attribute_of_an_exception_fails_the_replay(path):
    class Response:
        status = 503

    def fetch():
        error = OSError("unavailable")
        error.response = Response()
        raise error

    def scenario():
        try:
            create_port(fetch)()
        except OSError as error:
            return getattr(error.response, "status", None)

    assert_swallowed_failure(path, scenario, "Response.status is unavailable")


def test_an_unrecorded_default_factory_fails_the_replay(path):
    count = create_port(lambda: defaultdict(lambda: 0, known=1))
    assert_swallowed_failure(path, lambda: count()["known"] + count()["other"], "factory was not recorded")


def describe_summer(zone):
    winter = create_port(lambda: datetime(2024, 1, 15, tzinfo=zone))()
    converted = datetime(2024, 7, 1, tzinfo=UTC).astimezone(winter.tzinfo)
    return winter.isoformat(), (winter + timedelta(180)).isoformat(), converted.isoformat()


def test_a_named_zone_keeps_its_rules(record_and_replay):
    expected = "2024-01-15T00:00:00+01:00", "2024-07-13T00:00:00+02:00", "2024-07-01T02:00:00+02:00"
    assert record_and_replay(describe_summer, dateutil.tz.gettz("Europe/Berlin")) == expected


def test_a_pytz_zone_comes_back_as_itself(record_and_replay):
    timestamp = pytest.importorskip("pytz").timezone("Europe/Berlin").localize(datetime(2024, 7, 1))
    assert record_and_replay(lambda: create_port(lambda: timestamp)().tzinfo) is timestamp.tzinfo


def test_a_zone_with_unknown_rules_fails_the_replay_at_another_date(path):
    class Seasonal(tzinfo):
        def utcoffset(self, when):
            return when and self.dst(when)

        def dst(self, when):
            return timedelta(hours=4 <= when.month <= 9)

    assert_swallowed_failure(path, lambda: describe_summer(Seasonal()), "recorded only for 2024-01-15")


class Order(pydantic.v1.BaseModel, extra="allow"):
    sku: str
    quantity: int = 1
    pin: pydantic.v1.SecretStr | None = None
    _origin: str = pydantic.v1.PrivateAttr("web")


def test_a_pydantic_1_validation_error_keeps_its_entries(record_and_replay):
    def scenario():
        try:
            create_port(lambda: Order(quantity="many"))()
        except pydantic.v1.ValidationError as error:
            return error.errors()

    assert [entry["loc"] for entry in record_and_replay(scenario)] == [("sku",), ("quantity",)]


def test_a_pydantic_1_model_is_data(record_and_replay, path):
    load = create_port(lambda: Order(sku="tea", gift=True, pin="hunter2-secret"))

    def scenario():
        order = load()
        return type(order), order.dict(exclude_unset=True, exclude={"pin"}), order._origin, type(order.pin)

    assert record_and_replay(scenario) == (Order, {"sku": "tea", "gift": True}, "web", pydantic.v1.SecretStr)
    assert b"hunter2" not in read_journal_bytes(path)
