"""The settings of a capture (`Policy`, `Rule`) and of a replay (`Profile`)."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from typing import Any, Final, Literal, Self, TypeVar

import attrs

PAYLOAD_CLASSES: Final = ("plain", "redacted", "opaque")
_QUANTITY_PATTERN: Final = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*")
_BYTES_PER_UNIT: Final = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SECONDS_PER_UNIT: Final = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}

T = TypeVar("T")


class _InvalidSetting(Exception):
    """Raised by a parser. The message describes the values that the setting accepts."""


def _define_setting(default: object, convert: Callable[[object], object], **options: Any) -> Any:
    """Return an attrs field that applies `convert`, and raises ValueError for an invalid value."""

    def convert_setting(value: object, field: "attrs.Attribute[object]") -> object:
        try:
            return value if value is None and default is None else convert(value)
        except _InvalidSetting as expected:
            description = repr(value) if field.repr else f"this {type(value).__name__}"
            raise ValueError(f"{field.name} must be {expected}, not {description}") from None

    return attrs.field(
        default=default, converter=attrs.Converter(convert_setting, takes_field=True), **options
    )


def _require_valid(is_valid: object, value: T, expected: str) -> T:
    if not is_valid:
        raise _InvalidSetting(expected)
    return value


def _parse_quantity(value: object, units: Mapping[str, float]) -> float:
    """Parse a number or a string with one of `units`. Otherwise return NaN, which fails range checks."""
    if isinstance(value, str) and (parts := _QUANTITY_PATTERN.fullmatch(value.lower())) and parts[2] in units:
        return float(parts[1]) * units[parts[2]]
    return value if type(value) is int or type(value) is float else float("nan")


def _create_size_parser(minimum: int = 1, maximum: int = 2**62) -> Callable[[object], int]:
    def parse_size(value: object) -> int:
        size, limit = _parse_quantity(value, _BYTES_PER_UNIT), f" to {maximum}" if maximum < 2**62 else ""
        return int(
            _require_valid(minimum <= size <= maximum, size, f'bytes from {minimum}{limit}, or as in "8 MiB"')
        )

    return parse_size


def _parse_seconds(value: object) -> float:
    seconds = (
        value.total_seconds() if isinstance(value, timedelta) else _parse_quantity(value, _SECONDS_PER_UNIT)
    )
    return float(_require_valid(0 < seconds < 1e9, seconds, 'seconds above 0, or as in "10m"'))


def _parse_fraction(value: object) -> float:
    return float(
        _require_valid(0 <= (number := _parse_quantity(value, {})) <= 1, number, "a number from 0 to 1")
    )


def _parse_rate(value: object) -> float:
    return float(
        _require_valid(0 < (number := _parse_quantity(value, {})) < 1e15, number, "a number above 0")
    )


def _parse_bool(value: object) -> object:
    return _require_valid(type(value) is bool, value, "true or false")


def _parse_string(value: object) -> object:
    return _require_valid(isinstance(value, str) and value, value, "a non-empty string")


def _parse_pattern(value: object) -> str:
    return str(_parse_string(value.strip() if isinstance(value, str) else value))


def _parse_list(value: object, expected: str) -> tuple[object, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise _InvalidSetting(expected)
    return tuple(value)


def _parse_patterns(value: object) -> tuple[object, ...]:
    patterns = _parse_list(value, "a list of patterns")
    return _require_valid(all(isinstance(item, str) for item in patterns), patterns, "a list of patterns")


def _parse_payload_classes(value: object) -> tuple[str, ...]:
    expected = f"a list with items from {', '.join(PAYLOAD_CLASSES)}"
    names = _parse_list(value, expected)
    _require_valid(all(item in PAYLOAD_CLASSES for item in names), value, expected)
    return tuple(item for item in PAYLOAD_CLASSES if item in names)


def _parse_datetime(value: object) -> object:
    is_aware = isinstance(value, datetime) and value.utcoffset() is not None
    return _require_valid(is_aware, value, "a date and time with a zone, as 2030-01-31T18:00:00Z")


def _parse_table(value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise _InvalidSetting("a table")
    return dict(value)


def _build_from_settings(cls: type[T], settings: Mapping[str, object]) -> T:
    setting_names = list(attrs.fields_dict(cls))  # type: ignore[arg-type]
    for name in settings.keys() - set(setting_names):
        from difflib import get_close_matches

        close_matches = get_close_matches(str(name), setting_names, 1)
        hint = (
            f"did you mean {close_matches[0]}?" if close_matches else f"there are {', '.join(setting_names)}"
        )
        raise ValueError(f"there is no setting {name!r}; {hint}")
    return cls(**settings)


@attrs.frozen(kw_only=True)
class Rule:
    """Overrides policy settings for the runs or calls that match its shell-style patterns.

    Each setting is taken from the first matching rule that defines it. None means "not defined".

    Attributes:
        route: A pattern for a run's name, such as "POST /orders*". `/{id}` and `/<id>` mean `/*`, and a
            path without a method matches every method.
        resource: A pattern for a call's resource.
        operation: A pattern for a call's operation.
        record: Whether to record the matching runs or calls.
        sample_rate: The fraction of matching runs to keep, from 0 to 1. Only for a rule with just a `route`.
        store: The payload classes to store, as in `Policy.store`.
        max_payload_size: The size limit of one payload, as in `Policy.max_payload_size`.

    Raises:
        ValueError: A value is invalid, the rule has no pattern or no setting, or `sample_rate` is combined
            with `resource` or `operation`.
    """

    route: str | None = _define_setting(None, _parse_pattern)
    resource: str | None = _define_setting(None, _parse_pattern)
    operation: str | None = _define_setting(None, _parse_pattern)
    record: bool | None = _define_setting(None, _parse_bool)
    sample_rate: float | None = _define_setting(None, _parse_fraction)
    store: Iterable[str] | None = _define_setting(None, _parse_payload_classes)
    max_payload_size: int | str | None = _define_setting(None, _create_size_parser())

    def __attrs_post_init__(self) -> None:
        if self.route is None and not self.is_for_calls:
            raise ValueError("a rule needs a route, a resource or an operation")
        if self.is_for_calls and self.sample_rate is not None:
            raise ValueError("sample_rate is for whole runs, so its rule can have only a route")
        if (self.record, self.sample_rate, self.store, self.max_payload_size) == (None,) * 4:
            raise ValueError("a rule needs record, sample_rate, store or max_payload_size")

    @property
    def is_for_calls(self) -> bool:
        """Whether the rule selects individual calls, by `resource` or `operation`."""
        return self.resource is not None or self.operation is not None


def _parse_rules(value: object) -> tuple[Rule, ...]:
    rules = []
    for index, rule in enumerate(_parse_list(value, "a list of rules")):
        try:
            rules.append(rule if isinstance(rule, Rule) else _build_from_settings(Rule, _parse_table(rule)))
        except ValueError as error:
            raise ValueError(f"rules[{index}]: {error}") from None
    return tuple(rules)


@attrs.frozen(kw_only=True)
class Policy:
    """The settings of a capture: what is recorded, within which limits, and where it is exported.

    A size is a number of bytes or a string such as "8 MiB". A duration is a number of seconds, a `timedelta`
    or a string such as "10m". The attributes hold bytes and seconds. Rates and `duration` apply per process.
    A run that lacks any payload, even by the policy's choice, is incomplete and never passes a replay.

    Attributes:
        enabled: Whether the capture starts switched on. See `Capture.pause` and `Capture.resume`.
        sample_rate: The fraction of runs to keep, from 0 to 1. Shared calls are always kept.
        keep_failed: Keep failed and unfinished runs regardless of `sample_rate`. Every run is then recorded,
            and the unsampled ones are removed when their segment is compacted.
        keep_slower_than: Keep runs that take longer than this duration, in the same way.
        outside_runs: Whether to keep calls made outside any run. By default they are kept only if there is
            no sampling and no rule that limits a route.
        inner_calls: Patterns for the ports whose own nested calls are recorded too.
        handles: Patterns for the classes whose instances become handles, such as "stripe.*".
        store: The payload classes to store: "plain", "redacted" (a secret was removed) and "opaque" (a part
            could not be encoded). By default all three.
        max_payload_size: A larger argument, result, exception or body chunk is omitted. By default 16 MiB.
        events_per_second: No new run is recorded while the event rate exceeds this. By default unlimited.
        bytes_per_second: The same limit, as a size per second.
        duration: Stop permanently after this duration. Runs in progress are truncated.
        expires_at: Stop permanently at this timezone-aware datetime.
        buffer_size: The size of the ring buffer, from 4 KiB to 1 GiB. By default 8 MiB.
        segment_size: The size at which a segment is sealed, at least 1 KiB. By default 32 MiB.
        segment_age: The age at which a segment is sealed. By default 5 minutes.
        disk_budget: The size limit of the whole directory, at least 4 KiB. The oldest segments are deleted
            first. By default 1 GiB.
        min_free_space: The disk space to leave free; 0 disables the check. By default a tenth of the volume,
            up to 1 GiB.
        export_to: An fsspec URL to which sealed segments are copied.
        export_options: Options for that fsspec file system.
        export: The payload classes that may be exported. By default all three.
        delete_exported: Delete a local segment once its copy is confirmed.
        rules: `Rule` objects, or mappings with the same keys, in order of precedence.

    Raises:
        ValueError: A value is invalid, or `delete_exported` or `export_options` is set without `export_to`.
    """

    enabled: bool = _define_setting(True, _parse_bool)
    sample_rate: float = _define_setting(1.0, _parse_fraction)
    keep_failed: bool = _define_setting(False, _parse_bool)
    keep_slower_than: Any = _define_setting(None, _parse_seconds)
    outside_runs: bool | None = _define_setting(None, _parse_bool)
    inner_calls: Iterable[str] = _define_setting((), _parse_patterns)
    handles: Iterable[str] = _define_setting((), _parse_patterns)
    store: Iterable[str] = _define_setting(PAYLOAD_CLASSES, _parse_payload_classes)
    max_payload_size: Any = _define_setting(16 << 20, _create_size_parser())
    events_per_second: float | None = _define_setting(None, _parse_rate)
    bytes_per_second: Any = _define_setting(None, _create_size_parser())
    duration: Any = _define_setting(None, _parse_seconds)
    expires_at: datetime | None = _define_setting(None, _parse_datetime)
    buffer_size: Any = _define_setting(8 << 20, _create_size_parser(4096, 1 << 30))
    segment_size: Any = _define_setting(32 << 20, _create_size_parser(1024))
    segment_age: Any = _define_setting(300.0, _parse_seconds)
    disk_budget: Any = _define_setting(1 << 30, _create_size_parser(4096))
    min_free_space: Any = _define_setting(None, _create_size_parser(0))
    export_to: str | None = _define_setting(None, _parse_string, repr=False)
    export_options: Mapping[str, Any] | None = _define_setting(None, _parse_table, repr=False, hash=False)
    export: Iterable[str] = _define_setting(PAYLOAD_CLASSES, _parse_payload_classes)
    delete_exported: bool = _define_setting(False, _parse_bool)
    rules: Iterable[Any] = _define_setting((), _parse_rules)

    def __attrs_post_init__(self) -> None:
        if self.export_to is None and (self.delete_exported or self.export_options):
            raise ValueError("delete_exported and export_options need export_to")

    @classmethod
    def from_toml(cls, text: str) -> Self:
        """Parse a policy from TOML.

        Args:
            text: A TOML document whose keys are the attributes of `Policy`.

        Returns:
            The policy, with defaults for missing keys.

        Raises:
            ValueError: The TOML is malformed, or has an unknown key or an invalid value.
        """
        import tomllib

        return _build_from_settings(cls, tomllib.loads(text))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a policy from a TOML file.

        Args:
            path: A UTF-8 file in the format of `from_toml`.

        Returns:
            The policy, with defaults for missing keys.

        Raises:
            OSError: The file cannot be read.
            ValueError: Its content is invalid. The message starts with `path`.
        """
        try:
            with open(path, encoding="utf-8-sig") as file:
                return cls.from_toml(file.read())
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None

    def to_toml(self) -> str:
        """Return a TOML document with the settings that differ from the defaults."""
        import tomli_w

        return tomli_w.dumps(attrs.asdict(self, filter=lambda field, value: value != field.default))


def _parse_ignore_rules(
    ignore: Iterable[str] | Mapping[str, Iterable[str]],
) -> tuple[tuple[str, tuple[str, ...]], ...]:
    rules = ignore if isinstance(ignore, Mapping) else {"*": ignore}
    for paths in rules.values():
        if isinstance(paths, str):
            raise TypeError(f"ignore= takes lists of field paths: write [{paths!r}]")
    return tuple((pattern, tuple(paths)) for pattern, paths in rules.items())


@attrs.frozen(init=False)
class Profile:
    """The settings of a replay. The defaults are the strictest, and no setting lets an incomplete run pass.

    Args:
        ignore: Field paths that are excluded from the comparison of every call, or a mapping from patterns
            such as "billing.*" to such paths. A pattern matches "resource.operation" or the resource.
        on_miss: "fail" raises `MissingCall` for an unrecorded call. "live" sends it to the real service.
        authority: The reason why `on_miss="live"` is allowed. Required with that setting.
        outcome: "match" compares an entry point's outcome with the recorded one. "assert" leaves that to
            the test.
        stall_limit: The number of seconds that a replay may wait for the recorded order without progress.
        substitute: The resources to serve from the journal. Other ports run their real code, against the
            calls that were recorded inside them. By default the outermost calls are served.

    Raises:
        TypeError: `substitute`, `ignore` or a value of `ignore` is a string and not a list.
        ValueError: `on_miss` or `outcome` is unknown, `authority` is missing, or `stall_limit` is not a
            positive finite number.
    """

    ignore: tuple[tuple[str, tuple[str, ...]], ...]
    on_miss: Literal["fail", "live"] = attrs.field(validator=attrs.validators.in_(("fail", "live")))
    authority: str | None
    outcome: Literal["match", "assert"] = attrs.field(validator=attrs.validators.in_(("match", "assert")))
    stall_limit: float
    substitute: tuple[str, ...] | None

    def __init__(
        self,
        *,
        ignore: Iterable[str] | Mapping[str, Iterable[str]] = (),
        on_miss: Literal["fail", "live"] = "fail",
        authority: str | None = None,
        outcome: Literal["match", "assert"] = "match",
        stall_limit: float = 5.0,
        substitute: Iterable[str] | None = None,
    ) -> None:
        if on_miss == "live" and not (isinstance(authority, str) and authority.strip()):
            raise ValueError('on_miss="live" needs authority="why this is allowed"')
        if not isinstance(stall_limit, int | float) or not 0 < stall_limit < float("inf"):
            raise ValueError(f"stall_limit must be a positive number of seconds, not {stall_limit!r}")
        if isinstance(substitute, str):
            raise TypeError(f"substitute= takes a list of resources: write [{substitute!r}]")
        resources = None if substitute is None else tuple(substitute)
        self.__attrs_init__(_parse_ignore_rules(ignore), on_miss, authority, outcome, stall_limit, resources)

    def get_ignored_paths(self, resource: str, operation: str) -> tuple[str, ...]:
        """Return the field paths of `ignore` that apply to one kind of call.

        Args:
            resource: The call's resource.
            operation: The call's operation.
        """
        names = (f"{resource}.{operation}", resource)
        return tuple(
            path
            for pattern, paths in self.ignore
            if any(fnmatchcase(name, pattern) for name in names)
            for path in paths
        )
