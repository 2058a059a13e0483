"""Computes matching keys from recorded arguments, with the ignore rules and defaults of the live program."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from shadowcap._codec.comparison import Difference, find_differences, get_comparison_key
from shadowcap._codec.field_paths import FieldPaths
from shadowcap._codec.msgpack_io import Tree, unpack_tree
from shadowcap._codec.placeholders import has_wildcard
from shadowcap._config import Profile
from shadowcap._journal.format.events import (
    ARGUMENTS,
    AWAITED,
    CALL,
    ENTRY,
    EVENT_CONTEXT,
    FLAGS,
    OPERATION_INFO,
    SHARED,
    START,
    TARGET,
    Event,
)
from shadowcap._ports.arguments import ArgumentSnapshot
from shadowcap._ports.class_port import InstanceTarget
from shadowcap._replay.event_index import EventIndex, parse_operation_info
from shadowcap._replay.state import BranchState, CallGroup, ReplayEvent
from shadowcap._runtime.context import CallContext
from shadowcap._runtime.operation import SERVER_FIELD, CallTarget, EndpointTarget, Operation, split_endpoint

_NO_DEFAULT = object()


class LiveCall:
    """A call that the program makes during a replay, with its arguments serialized and redacted."""

    __slots__ = ("arguments", "context", "kind", "operation", "snapshot", "target", "target_key")

    def __init__(
        self,
        context: CallContext[BranchState],
        operation: Operation,
        target: CallTarget | None,
        target_key: bytes,
        arguments: bytes,
        snapshot: ArgumentSnapshot | None = None,
    ) -> None:
        self.kind = ENTRY if target is None else CALL
        self.context = context
        self.operation = operation
        self.target = target
        self.target_key = target_key
        self.arguments = arguments
        self.snapshot = snapshot

    @property
    def is_shared(self) -> bool:
        return self.kind == CALL and bool((self.operation.flags | self.context.flags) & SHARED)


class _KeyTable(NamedTuple):
    """The recorded calls of one operation in one run, grouped by key."""

    groups: dict[Hashable, CallGroup]
    with_wildcards: list[CallGroup]
    has_awaited_call: bool


class KeyIndex:
    """Finds and compares the recorded calls of one live operation by key."""

    def __init__(
        self, event_index: EventIndex, operation: Operation, target: CallTarget | None, profile: Profile
    ) -> None:
        self._event_index = event_index
        self._operation = operation
        self._tables: dict[object, _KeyTable] = {}
        self.ignore_rules = operation.ignore + profile.get_ignored_paths(operation.resource, operation.name)
        self.ignore_rules += tuple(event_index.journal.artifacts.get("unheld", "").splitlines())
        if isinstance(target, InstanceTarget):
            self.ignore_rules += target.ignore
        self.ignored_paths = FieldPaths(self.ignore_rules) if self.ignore_rules else None
        server_rule = self.ignored_paths and self.ignored_paths.descend_into(SERVER_FIELD)
        self.ignores_endpoint = isinstance(target, EndpointTarget) and bool(
            server_rule and server_rule.is_match
        )

    def find_group(self, live_call: LiveCall) -> CallGroup | None:
        """Return the recorded calls that have the key of `live_call`, or None."""
        groups, with_wildcards, _ = self._get_table(live_call)
        scope_key = self.get_scope_key(live_call.context.scope, live_call.context.attempt)
        live_fields = self.get_live_fields(live_call)
        group = groups.get((scope_key, get_comparison_key(live_fields, self.ignored_paths)))
        if group is not None:
            return group
        # A value that was redacted in the recording may be plain text now, so a hash lookup can miss it.
        for group in with_wildcards:
            event = group.events[0]
            if self.get_scope_key(*event[EVENT_CONTEXT][:2]) == scope_key and not self.find_differences(
                event, live_fields
            ):
                return group
        return None

    def was_ever_awaited(self, live_call: LiveCall) -> bool:
        return self._get_table(live_call).has_awaited_call

    def get_scope_key(self, scope: str, attempt: int) -> tuple[str, int]:
        return ("", 0) if self._operation.flags & SHARED else (scope, attempt)

    def find_differences(self, event: Event | ReplayEvent, live_fields: Tree) -> list[Difference]:
        return find_differences(self.get_recorded_fields(event), live_fields, self.ignored_paths)

    def get_live_fields(self, live_call: LiveCall) -> Tree:
        return self._normalize_fields(live_call.target_key, live_call.arguments, ())

    def get_recorded_fields(self, event: Event | ReplayEvent) -> Tree:
        read_payload = self._event_index.read_payload
        defaults = (
            parse_operation_info(event[OPERATION_INFO]).defaults
            if event[OPERATION_INFO] != self._operation.packed_info
            else ()
        )
        return self._normalize_fields(read_payload(event, TARGET), read_payload(event, ARGUMENTS), defaults)

    def _normalize_fields(
        self, target: bytes, arguments: bytes, recorded_defaults: tuple[tuple[str, Tree], ...]
    ) -> Tree:
        """Return the fields to compare: add `recorded_defaults`, and drop values equal to live defaults."""
        fields: Tree = unpack_tree(arguments)
        if type(fields) is not dict:
            return fields
        if (
            self.ignored_paths
            and get_comparison_key(fields.get("query"), self.ignored_paths.descend_into("query"))
            == frozenset()
        ):
            fields.pop("query", None)  # with all its parameters ignored, it equals no query
        defaults: Mapping[Any, object] = self._operation.defaults
        if defaults or recorded_defaults:
            # A removed parameter that was never passed is not a change.
            filled = {name: value for name, value in recorded_defaults if name in defaults} | fields
            fields = {
                name: value
                for name, value in filled.items()
                if not _is_same_value(defaults.get(name, _NO_DEFAULT), value)
            }
        endpoint, target_fields = split_endpoint(unpack_tree(target)) if target else (None, None)
        if target and (endpoint is None or target_fields):
            if "self" in fields:
                fields["*self"] = fields["self"]
            fields["self"] = target_fields
        if endpoint is not None and self.ignores_endpoint:
            fields.setdefault(SERVER_FIELD, str(endpoint))  # so that the fidelity reports the rule's use
        return fields

    def _get_table(self, live_call: LiveCall) -> _KeyTable:
        run = None if live_call.is_shared else live_call.context.run.number
        if run not in self._tables:
            event_index, operation = self._event_index, self._operation
            name = operation.resource, operation.name, operation.style
            event_index.load_shared_calls() if run is None else event_index.load_all()
            events = (
                event_index.shared_calls.get(name)
                if run is None
                else event_index.by_name.get((run, live_call.kind, *name))
            )
            self._tables[run] = self._build_table(events or [])
        return self._tables[run]

    def _build_table(self, events: list[ReplayEvent]) -> _KeyTable:
        groups: dict[Hashable, CallGroup] = {}
        with_wildcards = []
        for event in sorted(events, key=lambda event: event[START]):
            key = (
                self.get_scope_key(*event[EVENT_CONTEXT][:2]),
                get_comparison_key(self.get_recorded_fields(event), self.ignored_paths),
            )
            group = groups.get(key)
            if group is None:
                group = groups[key] = CallGroup()
                if any(
                    has_wildcard(self._event_index.read_payload(event, field))
                    for field in (ARGUMENTS, TARGET)
                ):
                    with_wildcards.append(group)
            target = self._event_index.read_payload(event, TARGET)
            group.add_event(event, split_endpoint(unpack_tree(target))[0] if target else None)
        return _KeyTable(groups, with_wildcards, any(event[FLAGS] & AWAITED for event in events))


def _is_same_value(default: object, value: object) -> bool:
    return type(default) is type(value) and repr(default) == repr(value)
