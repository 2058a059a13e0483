"""Selects the shared events that apply to a run: the latest result of each call, and its dependent events."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Final

import msgpack

from shadowcap._codec.tags import REFERENCE
from shadowcap._errors import JournalError
from shadowcap._journal.concurrency import cached_property
from shadowcap._journal.format.events import (
    ARGUMENTS,
    BODY,
    CALL,
    DURATION,
    EVENT_CONTEXT,
    FLAGS,
    HAS_INPUT_STREAM,
    INPUT_STREAM,
    KIND,
    OPERATION_INFO,
    RESULT,
    START,
    TARGET,
    Event,
    PayloadIndex,
    PayloadReference,
)
from shadowcap._journal.format.record_decoder import unpack_event_context

_UINT_PATTERN: Final = rb"([\x00-\x7f]|\xcc.|\xcd..|\xce....|\xcf.{8})"
_REFERENCE_PATTERN: Final = re.escape(msgpack.packb(REFERENCE.marker))
_HANDLE_PATTERN: Final = re.compile(_REFERENCE_PATTERN + rb"\xa6handle[\x91-\x9f]" + _UINT_PATTERN, re.DOTALL)
_STREAM_PATTERN: Final = re.compile(_REFERENCE_PATTERN + rb"\xa6stream[\x91-\x9f]" + _UINT_PATTERN, re.DOTALL)
_BODY_PATTERN: Final = re.compile(rb"\xa4body" + _UINT_PATTERN, re.DOTALL)
_BODY_CHUNK_PATTERN: Final = re.compile(rb"\x93" + _UINT_PATTERN, re.DOTALL)

# Identifies a handle, a body or a stream argument. The first item is the kind of its dependent events.
OwnerKey = tuple[int | bytes, ...]


def get_event_identity(event: Event) -> tuple[int, int, int]:
    """Return a key that is equal for a shared event and its copies in checkpoints."""
    return event[START], event[DURATION], event[KIND]


def parse_target_handle(target: bytes) -> bytes | None:
    """Return the packed handle number in a call's `target`, or None if it is not a handle."""
    match = _HANDLE_PATTERN.match(target, 1)
    return match[1] if match else None


def find_result_handles(result: bytes) -> list[bytes]:
    return _HANDLE_PATTERN.findall(result)


class SharedCallIndex:
    """An index of shared events. Its methods take and return indexes into `events`."""

    def __init__(
        self, events: list[Event], read_payload: Callable[[PayloadReference], bytes] = bytes
    ) -> None:
        self.events = events
        self._read_payload = read_payload
        self._calls_by_key: dict[Hashable, list[int]] = defaultdict(list)
        self._events_by_owner: dict[OwnerKey, list[int]] = defaultdict(list)
        for index, event in enumerate(events):
            if owner := self._get_owner_key(event):
                self._events_by_owner[owner].append(index)
            else:
                key = event[KIND], get_scope_and_branch(event[EVENT_CONTEXT])[0], event[OPERATION_INFO]
                self._calls_by_key[
                    key, self._read_field(event, TARGET), self._read_field(event, ARGUMENTS)
                ].append(index)

    def select_for_run(self, start_time: int) -> list[int]:
        """Select, for each call, the last occurrence before `start_time`, or else the first occurrence."""
        call_indexes = [
            indexes[max(bisect_left(call_start_times, start_time) - 1, 0)]
            for call_start_times, indexes in self._repeated_calls
        ]
        return self._invariant_indexes + self.add_dependents(call_indexes)

    def select_for_runs(self, start_times: list[int]) -> set[int]:
        """Return the union of `select_for_run()` over `start_times`, which must be sorted."""
        call_indexes = []
        for call_start_times, indexes in self._repeated_calls:
            counts = [
                0,
                *(bisect_right(start_times, start) for start in call_start_times[1:]),
                len(start_times),
            ]
            call_indexes += [
                index for position, index in enumerate(indexes) if counts[position] < counts[position + 1]
            ]
        return {*self._invariant_indexes, *self.add_dependents(call_indexes)}

    def select_latest(self) -> list[int]:
        """Select the last occurrence of each call, in journal order."""
        return sorted(
            max(reversed(indexes), key=self._get_start_time) for indexes in self._calls_by_key.values()
        )

    def add_dependents(self, call_indexes: Iterable[int]) -> list[int]:
        """Return `call_indexes` plus the calls on their handles, their bodies and their input streams."""
        indexes, seen = list(call_indexes), set()
        for index in indexes if self._events_by_owner else ():
            for owner in self._iter_created_owners(self.events[index]):
                if owner not in seen:
                    seen.add(owner)
                    indexes += self._events_by_owner.get(owner, ())
        return indexes

    def find_orphans(self) -> list[int]:
        """Return the body and input stream events whose call is not in `events`."""
        chunk_owners = [owner for owner in self._events_by_owner if owner[0] != CALL]
        created_owners = (
            {owner for event in self.events for owner in self._iter_created_owners(event)}
            if chunk_owners
            else ()
        )
        return [
            index
            for owner in chunk_owners
            if owner not in created_owners
            for index in self._events_by_owner[owner]
        ]

    @cached_property
    def _invariant_indexes(self) -> list[int]:
        unique_calls = (indexes[0] for indexes in self._calls_by_key.values() if len(indexes) == 1)
        return self.add_dependents(unique_calls) + self.find_orphans()

    @cached_property
    def _repeated_calls(self) -> list[tuple[list[int], list[int]]]:
        ordered = (
            sorted(indexes, key=self._get_start_time)
            for indexes in self._calls_by_key.values()
            if len(indexes) > 1
        )
        return [(list(map(self._get_start_time, indexes)), indexes) for indexes in ordered]

    def _get_start_time(self, index: int) -> int:
        return self.events[index][START]

    def _get_owner_key(self, event: Event) -> OwnerKey | None:
        kind = event[KIND]
        if kind == BODY and (match := _BODY_CHUNK_PATTERN.match(self._read_field(event, ARGUMENTS))):
            return BODY, match[1]
        if kind == INPUT_STREAM and (match := _STREAM_PATTERN.match(self._read_field(event, TARGET), 1)):
            return INPUT_STREAM, match[1], get_scope_and_branch(event[EVENT_CONTEXT])[1]
        if event[TARGET] and (handle := parse_target_handle(self._read_field(event, TARGET))):
            return CALL, handle
        return None

    def _iter_created_owners(self, event: Event) -> Iterator[OwnerKey]:
        if event[KIND] != CALL:
            return
        result = self._read_field(event, RESULT)
        for number in find_result_handles(result):
            yield CALL, number
        for number in _BODY_PATTERN.findall(result):
            yield BODY, number
        for number in (
            _STREAM_PATTERN.findall(self._read_field(event, ARGUMENTS))
            if event[FLAGS] & HAS_INPUT_STREAM
            else ()
        ):
            yield INPUT_STREAM, number, get_scope_and_branch(event[EVENT_CONTEXT])[1]

    def _read_field(self, event: Event, index: PayloadIndex) -> bytes:
        field = event[index]
        if isinstance(field, bytes):
            return field
        with suppress(JournalError):  # a lost payload is reported in the run's problems
            return self._read_payload(field)
        return bytes(field[0])


@lru_cache(1024)
def get_scope_and_branch(packed: bytes) -> tuple[tuple[str, int], int]:
    """Return ((scope, attempt), branch) from a packed EventContext. The pair is part of a call's key."""
    try:
        event_context = unpack_event_context(packed)
    except ValueError:
        return ("", 0), 0
    return (event_context.scope, event_context.attempt), event_context.branch
