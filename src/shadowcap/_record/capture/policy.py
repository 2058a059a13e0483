"""The run-time form of a `Policy`: its rate limits, and its rules resolved per route and operation."""

import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase, translate
from functools import lru_cache
from math import inf
from typing import Final, NamedTuple, TypeVar

from shadowcap._config import PAYLOAD_CLASSES, Policy, Rule
from shadowcap._foreign_guards import real_os as os
from shadowcap._journal.format.events import OperationInfo
from shadowcap._journal.ring import get_monotonic_ns, get_wall_clock_ns

T = TypeVar("T")

SWITCH_FILE: Final = "OFF"
_NS_PER_SECOND: Final = 10**9


class RateLimiter:
    """Enforces a capture's rates, its expiry and its off switch.

    Each rate is a token bucket, stored as the time at which the events written so far are within the rate.
    """

    def __init__(self, policy: Policy, directory: str) -> None:
        self.enabled = policy.enabled
        self.is_polled_by_writer = False  # if so, a stalled disk cannot block a request
        self._switch_path = os.path.join(directory, SWITCH_FILE)
        self._is_switched_off, self._next_poll_ns = False, 0
        remaining_ns = (
            policy.expires_at.timestamp() * _NS_PER_SECOND - get_wall_clock_ns() if policy.expires_at else inf
        )
        self._deadline_ns = get_monotonic_ns() + min(remaining_ns, (policy.duration or inf) * _NS_PER_SECOND)
        self._ns_per_event = _NS_PER_SECOND / policy.events_per_second if policy.events_per_second else 0.0
        self._ns_per_byte = _NS_PER_SECOND / policy.bytes_per_second if policy.bytes_per_second else 0.0
        self._events_ready_ns = self._bytes_ready_ns = 0.0
        self.has_limits = bool(
            self._ns_per_event or self._ns_per_byte or policy.duration or policy.expires_at
        )

    def poll_switch_file(self) -> None:
        self._next_poll_ns = get_monotonic_ns() + _NS_PER_SECOND
        # exists() would swallow a signal handler's OSError
        self._is_switched_off = os.access(self._switch_path, os.F_OK)

    def get_state(self) -> str:
        """Return "on", "off", "throttled" or "expired"."""
        now_ns = get_monotonic_ns()
        if not self.is_polled_by_writer and now_ns >= self._next_poll_ns:
            self.poll_switch_file()
        if now_ns > self._deadline_ns:
            return "expired"
        if self._is_switched_off or not self.enabled:
            return "off"
        return "throttled" if now_ns < self._events_ready_ns or now_ns < self._bytes_ready_ns else "on"

    def admit_event(self, size: int) -> str | None:
        """Count an event of `size` bytes and return None, or return the reason for dropping it.

        Runs in progress may exceed a rate by one second's worth of events.
        """
        now_ns = get_monotonic_ns()
        if now_ns > self._deadline_ns:
            return "the policy expired"
        events_ready_ns = max(self._events_ready_ns, now_ns - _NS_PER_SECOND) + self._ns_per_event
        bytes_ready_ns = max(self._bytes_ready_ns, now_ns - _NS_PER_SECOND) + self._ns_per_byte * size
        if events_ready_ns > now_ns + _NS_PER_SECOND:
            return "the policy's events_per_second was used up"
        if bytes_ready_ns > now_ns + _NS_PER_SECOND:
            return "the policy's bytes_per_second was used up"
        self._events_ready_ns, self._bytes_ready_ns = events_ready_ns, bytes_ready_ns
        return None


_MAX_CACHED_OPERATIONS = 4096
_METHOD_AND_PATH = re.compile(r"([^\s/]*)\s*(.*)", re.DOTALL)
# Their events describe the run itself, and are not calls to a service.
_RUN_LEVEL_RESOURCES = ("entry", "inbound", "client", "entropy")


class OperationPolicy(NamedTuple):
    """The effective settings for one operation on one route."""

    record: bool
    store: Collection[str]
    max_payload_size: int

    def intersect(self, other: "OperationPolicy") -> "OperationPolicy":
        store = tuple(name for name in self.store if name in other.store)
        return OperationPolicy(
            self.record and other.record, store, min(self.max_payload_size, other.max_payload_size)
        )


class RouteRules:
    """The rules that apply to the runs of one route. Each setting comes from the first rule that has it."""

    def __init__(self, policy_rules: "PolicyRules", rule_indexes: frozenset[int]) -> None:
        self._policy_rules = policy_rules
        self.rule_indexes = rule_indexes
        self._rules = [
            rule
            for index, rule in enumerate(policy_rules.rules)
            if rule.route is None or index in rule_indexes
        ]
        run_rules = [rule for rule in self._rules if not rule.is_for_calls]
        policy_rules.matched_rules.update(run_rules)
        self.record: bool = _get_first_setting(run_rules, "record", True)
        self.sample_rate: float = _get_first_setting(
            run_rules, "sample_rate", policy_rules.policy.sample_rate
        )
        self.run_policy = self._merge_rules(run_rules, self.record)
        self.get_operation_policy: Callable[[bytes], OperationPolicy] = lru_cache(_MAX_CACHED_OPERATIONS)(
            self._resolve_operation_policy
        )
        self.restricts_payloads = any(rule.route and _limits_payloads(rule) for rule in self._rules)

    def _resolve_operation_policy(self, packed_info: bytes) -> OperationPolicy:
        operation_info = OperationInfo.unpack(packed_info)
        if operation_info.resource == "entry":  # a run's arguments are also written in the run that starts it
            return self._policy_rules.get_route_rules(operation_info.operation, self).run_policy
        if operation_info.resource in _RUN_LEVEL_RESOURCES:
            return self.run_policy
        rules = [rule for rule in self._rules if _rule_matches(rule, operation_info)]
        self._policy_rules.matched_rules.update(rules)
        return self._merge_rules(
            rules, _get_first_setting((rule for rule in rules if rule.is_for_calls), "record", True)
        )

    def _merge_rules(self, rules: list[Rule], record: bool) -> OperationPolicy:
        policy = self._policy_rules.policy
        max_payload_size = _get_first_setting(rules, "max_payload_size", policy.max_payload_size)
        return OperationPolicy(
            record, tuple(_get_first_setting(rules, "store", policy.store)), max_payload_size
        )


class PolicyRules:
    """All rules of a policy, with a cache of `RouteRules` and the set of rules that have matched."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.rules: list[Rule] = list(policy.rules)
        self.matched_rules: set[Rule] = set()
        self._patterns = [
            (index, _compile_route_pattern(rule.route)) for index, rule in enumerate(self.rules) if rule.route
        ]
        self._get_rules_by_indexes = lru_cache(None)(lambda rule_indexes: RouteRules(self, rule_indexes))
        self.default: RouteRules = self._get_rules_by_indexes(frozenset())
        self.restricts_calls = policy.store != PAYLOAD_CLASSES or any(map(_limits_payloads, self.rules))
        self.records_all_runs = policy.sample_rate == 1 and not any(
            rule.route
            and (rule.record is False or rule.sample_rate not in (None, 1) or _limits_payloads(rule))
            for rule in self.rules
        )

    def get_unmatched_rules(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule not in self.matched_rules)

    def get_route_rules(self, name: str, parent: RouteRules | None = None) -> RouteRules:
        """Return the rules for a run called `name`, combined with those of its `parent` run."""
        if not self._patterns:
            return self.default
        rule_indexes = frozenset([index for index, matches in self._patterns if matches(name)])
        rules: RouteRules = self._get_rules_by_indexes(
            rule_indexes | parent.rule_indexes if parent else rule_indexes
        )
        return rules


def _compile_route_pattern(route: str) -> Callable[[str], object]:
    """Return a predicate for run names. `route` may use framework syntax, such as "GET /users/{id}"."""
    pattern = re.sub(r"(?<=/)(\{[^/]*\}|<[^/]*>)", "*", route)
    pattern = f"* {pattern}" if pattern.startswith("/") else pattern
    method, path = _METHOD_AND_PATH.findall(pattern)[0]
    matches_name = re.compile(translate(pattern)).match
    matches_request = re.compile(translate(f"{method.upper()} {path}" if path else method.upper())).match

    def matches_route(name: str) -> object:
        name_method, separator, name_path = name.partition(" /")
        return matches_name(name) or (separator and matches_request(f"{name_method.upper()} /{name_path}"))

    return matches_route


def _limits_payloads(rule: Rule) -> bool:
    return rule.is_for_calls or rule.store is not None or rule.max_payload_size is not None


def _get_first_setting(rules: Iterable[Rule], setting: str, default: T) -> T:
    return next((value for rule in rules if (value := getattr(rule, setting)) is not None), default)


def _rule_matches(rule: Rule, operation_info: OperationInfo) -> bool:
    """Match `rule`, also in the recorded case: upper for HTTP methods and Redis commands, lower for hosts."""
    resource, operation = rule.resource or "*", rule.operation or "*"
    return (
        fnmatchcase(operation_info.resource, resource)
        or fnmatchcase(operation_info.resource, resource.lower())
    ) and (
        fnmatchcase(operation_info.operation, operation)
        or fnmatchcase(operation_info.operation, operation.upper())
    )
