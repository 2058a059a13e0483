"""Codecs for dates, times and time zones."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Final

from shadowcap._codec import tags
from shadowcap._codec.codecs.stdlib import BuildFunction, EncodingPlan
from shadowcap._codec.introspection import SUBSTITUTE_ATTRIBUTE, get_class_name, get_native_base
from shadowcap._codec.substitutes import DecodeContext, ErrorFactory, create_substitute_class
from shadowcap._codec.tags import Tag
from shadowcap._lazy import import_cached

if TYPE_CHECKING:
    from datetime import datetime, time, tzinfo

_PORTABLE_ZONES: Final = ("datetime/timezone", "zoneinfo/ZoneInfo")


class _ZoneSnapshot:
    """The class name, offset and name that a time zone without a codec reports for one datetime."""

    def __init__(self, value: "datetime | time") -> None:
        zone = type(value.tzinfo)
        self.parts = (get_class_name(zone), value.utcoffset(), _get_zone_name(value))


class _VariableZoneSnapshot:
    """A `_ZoneSnapshot` of a zone whose offset depends on the date, plus its IANA key if it has one."""

    def __init__(self, value: "datetime | time") -> None:
        self.parts = (*_ZoneSnapshot(value).parts, _find_zone_key(value.tzinfo))


def _find_zone_key(zone: object) -> str | None:
    """Subclasses of ZoneInfo have `key`, pytz has `zone`, and dateutil has the path of the zone's file."""
    for attribute in ("key", "zone", "_filename"):
        if type(key := getattr(zone, attribute, None)) is str:
            return key.rpartition("zoneinfo/")[2]
    return None


def _has_fixed_offset(zone: "tzinfo") -> bool:
    try:
        return zone.utcoffset(None) is not None
    except (AttributeError, TypeError):
        return False


@cache
def get_unpatched_classes() -> Any:
    """Return the C classes of `datetime`, even while a library such as freezegun has replaced them."""
    datetime_module = import_cached("datetime")
    names = ("datetime", "date", "time", "timedelta", "timezone", "tzinfo")
    return SimpleNamespace(**{name: get_native_base(getattr(datetime_module, name)) for name in names})


def _get_zone_name(value: "datetime | time") -> str | None:
    try:
        name: str | None = value.tzname()
    except NotImplementedError:
        return None
    return name


def _get_encodable_zone(value: Any) -> object:
    """Return `value.tzinfo` if it has a codec, and otherwise a snapshot of it."""
    zone = value.tzinfo
    if zone is None or type(zone) is get_unpatched_classes().timezone:
        return zone
    if get_class_name(type(zone)) in _PORTABLE_ZONES and zone.key is not None:
        return zone
    return _ZoneSnapshot(value) if _has_fixed_offset(zone) else _VariableZoneSnapshot(value)


def _split_datetime(value: "datetime") -> Sequence[object]:
    datetime_class = get_unpatched_classes().datetime
    naive = (
        value
        if value.tzinfo is None
        else datetime_class.combine(datetime_class.date(value), datetime_class.time(value))
    )
    return datetime_class.isoformat(naive), value.fold, _get_encodable_zone(value)


def _split_time(value: "time") -> Sequence[object]:
    return value.replace(tzinfo=None).isoformat(), value.fold, _get_encodable_zone(value)


def _split_timezone(zone: Any) -> Sequence[object]:
    offset, *name = zone.__getinitargs__()
    return offset.total_seconds(), name[0] if name else None


def _build_datetime(_: object, text: str, fold: int, zone: Any) -> object:
    naive = get_unpatched_classes().datetime.fromisoformat(text)
    if zone is not None and isinstance(zone, _define_variable_zone()):
        zone.recorded_time = naive
    value = naive if zone is None else naive.combine(naive, naive.time(), zone)
    return value.replace(fold=fold) if fold else value


def _build_time(_: object, text: str, fold: int, zone: object) -> object:
    return get_unpatched_classes().time.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _build_timezone(_: object, seconds: float, name: str | None) -> object:
    offset = get_unpatched_classes().timedelta(0, seconds)
    return (
        get_unpatched_classes().timezone(offset)
        if name is None
        else get_unpatched_classes().timezone(offset, name)
    )


@cache
def _define_fixed_zone() -> type:
    class FixedZone(get_unpatched_classes().tzinfo):  # type: ignore[misc]
        """A time zone with the recorded offset and name."""

        def __init__(self, offset: object = None, name: str | None = None) -> None:
            self.offset, self.name = offset, name

        def utcoffset(self, _: object) -> object:
            return self.offset

        def tzname(self, _: object) -> str | None:
            return self.name

        def dst(self, _: object) -> object:
            return get_unpatched_classes().timedelta(0)

    setattr(FixedZone, SUBSTITUTE_ATTRIBUTE, None)
    return FixedZone


def _build_other_zone(context: DecodeContext, name: str, offset: object, zone_name: str | None) -> object:
    context.report_substitution(name)
    return create_substitute_class(name, _define_fixed_zone())(offset, zone_name)


@cache
def _define_variable_zone() -> Any:
    class VariableZone(get_unpatched_classes().tzinfo):  # type: ignore[misc]
        """Applies the IANA `rules`. Without them, only the offset at `recorded_time` is known."""

        def __init__(self, offset: object = None, name: str | None = None) -> None:
            self.offset, self.name = offset, name
            self.rules: tzinfo | None = None
            self.key: str | None = None
            self.recorded_time: datetime | None = None
            self.create_error: ErrorFactory | None = None

        def _get_rules(self, value: "datetime | None") -> "tzinfo | None":
            if (
                value is not None
                and value.replace(tzinfo=None) != self.recorded_time
                and not self.rules
                and self.create_error
            ):
                raise self.create_error(
                    f"the offset of the time zone {type(self).__name__} was recorded only for "
                    f"{self.recorded_time}, not for {value.replace(tzinfo=None)}; use zoneinfo.ZoneInfo"
                )
            return self.rules

        def utcoffset(self, value: "datetime | None") -> object:
            if value is None or value.replace(tzinfo=None) == self.recorded_time:
                return value and self.offset
            return rules.utcoffset(value) if (rules := self._get_rules(value)) else self.offset

        def tzname(self, value: "datetime | None") -> str | None:
            if value is None or value.replace(tzinfo=None) == self.recorded_time:
                return self.name
            return rules.tzname(value) if (rules := self._get_rules(value)) else self.name

        def dst(self, value: "datetime | None") -> object:
            return (
                rules.dst(value)
                if (rules := self._get_rules(value))
                else get_unpatched_classes().timedelta(0)
            )

        def fromutc(self, value: "datetime") -> object:
            if self.rules is None:
                return super().fromutc(value)
            return self.rules.fromutc(value.replace(tzinfo=self.rules)).replace(tzinfo=self)

        def __deepcopy__(self, _: object) -> object:
            return self

    setattr(VariableZone, SUBSTITUTE_ATTRIBUTE, None)
    return VariableZone


def _build_variable_zone(
    context: DecodeContext, name: str, offset: object, zone_name: str | None, key: str | None
) -> object:
    pytz = sys.modules.get("pytz") if name.startswith("pytz.") else None
    if pytz is not None and key in pytz.all_timezones_set:
        # pytz has one object for each offset that a zone has had.
        for (known_offset, _, known_name), variant in pytz.timezone(key)._tzinfos.items():
            if (known_offset, known_name) == (offset, zone_name):
                return variant
    context.report_substitution(name)
    zone = create_substitute_class(name, _define_variable_zone())(offset, zone_name)
    zone.key, zone.create_error = key, context.create_error
    if key is not None and not name.startswith("pytz."):
        with suppress(KeyError, ValueError, OSError):  # The key is not in this machine's database.
            zone.rules = import_cached("zoneinfo").ZoneInfo(key)
    return zone


_DATETIME_PLAN: Final[EncodingPlan] = (tags.DATETIME, _split_datetime)
_DATE_PLAN: Final[EncodingPlan] = (tags.DATE, lambda value: (value.isoformat(),))

PLANS: Final[dict[str, EncodingPlan]] = {
    "datetime/datetime": _DATETIME_PLAN,
    "datetime/date": _DATE_PLAN,
    # A frozen clock must not change how a call's arguments compare.
    "freezegun.api/FakeDatetime": _DATETIME_PLAN,
    "freezegun.api/FakeDate": _DATE_PLAN,
    "datetime/time": (tags.TIME, _split_time),
    "datetime/timedelta": (tags.TIMEDELTA, lambda value: (value.days, value.seconds, value.microseconds)),
    "datetime/timezone": (tags.TIMEZONE, _split_timezone),
    "zoneinfo/ZoneInfo": (tags.ZONE, lambda zone: (str.strip(zone.key),)),
    get_class_name(_ZoneSnapshot): (tags.OTHER_ZONE, lambda snapshot: snapshot.parts),
    get_class_name(_VariableZoneSnapshot): (tags.VARIABLE_ZONE, lambda snapshot: snapshot.parts),
}

BUILDERS: Final[dict[Tag, BuildFunction]] = {
    tags.DATETIME: _build_datetime,
    tags.DATE: lambda _, text: get_unpatched_classes().date.fromisoformat(text),
    tags.TIME: _build_time,
    tags.TIMEDELTA: lambda _, days, seconds, microseconds: get_unpatched_classes().timedelta(
        days, seconds, microseconds
    ),
    tags.TIMEZONE: _build_timezone,
    tags.ZONE: lambda _, key: import_cached("zoneinfo").ZoneInfo(key),
    tags.OTHER_ZONE: _build_other_zone,
    tags.VARIABLE_ZONE: _build_variable_zone,
}
