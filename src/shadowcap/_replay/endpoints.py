"""Binds live endpoints and pool credentials one-to-one to recorded ones. See docs/endpoints.md.

Each live endpoint has, in each run, a set of candidates among the recorded ones. Each matched call narrows
that set.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, takewhile

from shadowcap._codec import placeholders
from shadowcap._codec.comparison import find_wildcard_matches
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._errors import MissingCall
from shadowcap._journal.format.events import (
    ARGUMENTS,
    CALL,
    CANCELLED,
    ENDPOINT,
    EVENT_CONTEXT,
    FLAGS,
    KIND,
    OPERATION_INFO,
    RAISED,
    READ_ONLY,
    RESULT,
    RUN,
    START,
    TARGET,
    Event,
)
from shadowcap._journal.format.frames import CONTAINS_SHARED
from shadowcap._replay.error_messages import ErrorMessages, format_message
from shadowcap._replay.event_index import EventIndex, parse_operation_info
from shadowcap._replay.keys import KeyIndex, LiveCall
from shadowcap._replay.state import RECORDED_BRANCH, USED, CallGroup, ReplayEvent, get_first_unused
from shadowcap._runtime.operation import ENDPOINT_MASK, EndpointId, EndpointTarget, split_endpoint

EndpointSet = frozenset[EndpointId]

_POOLED_HANDLE = b"\xa6handle\x96"  # a packed handle reference with the sixth field, its pool

CredentialSet = frozenset[bytes]


class _EndpointTie:
    """Interchangeable calls that were recorded on several endpoints, so matching one binds nothing yet."""

    def __init__(self, endpoints_by_event: dict[int, EndpointId]) -> None:
        self.event_ids = endpoints_by_event.keys()
        self.recorded_counts = Counter(endpoints_by_event.values())
        self.live_counts: Counter[EndpointId] = Counter()

    def count_call(self, live: EndpointId) -> EndpointSet:
        """Return the recorded endpoints that got at least as many of these calls as `live` has."""
        self.live_counts[live] += 1
        count = self.live_counts[live]
        return frozenset(endpoint for endpoint, total in self.recorded_counts.items() if total >= count)


class _EndpointBindings:
    """The endpoint bindings of one resource in one run."""

    def __init__(self) -> None:
        self.candidates: dict[EndpointId, EndpointSet] = {}
        self.ties: dict[CallGroup, list[_EndpointTie]] = {}  # those with unused calls
        self.recorded_keys: dict[bytes, bytes] = {}  # recorded TARGET fields, by the live field

    def get_available_candidates(self, live: EndpointId, initial: EndpointSet) -> EndpointSet:
        """Return the candidates of `live`, without each set of N that N other live endpoints have."""
        candidates = self.candidates.get(live)
        if candidates is not None and len(candidates) == 1:
            return candidates & initial
        counts = Counter(endpoints for other, endpoints in self.candidates.items() if other != live)
        taken = (endpoints for endpoints, count in counts.items() if count >= len(endpoints))
        return (initial if candidates is None else candidates & initial).difference(*taken)


class EndpointBinder:
    """Restricts matching to the recorded calls of the endpoint that a live endpoint is bound to.

    Its methods, except `get_recorded_key`, are called with the scheduler's lock held.
    """

    def __init__(self, event_index: EventIndex, messages: ErrorMessages) -> None:
        self._event_index = event_index
        self._messages = messages
        self._bindings: dict[tuple[int, str, bool], _EndpointBindings] = defaultdict(_EndpointBindings)
        self._pool_credentials = PoolCredentialBinder(event_index, messages)
        self._initial_candidates: dict[tuple[str, EndpointId], EndpointSet] = {}

    def get_recorded_key(self, target: EndpointTarget, run: int) -> bytes | None:
        """Return the TARGET field of the recorded calls, if `target` is already bound in `run`."""
        bindings = self._bindings.get((run, target.resource, False))
        return None if bindings is None or bindings.ties else bindings.recorded_keys.get(target.key)

    def match_target(self, live_call: LiveCall, key_index: KeyIndex, event: ReplayEvent) -> bool:
        """Return whether `event` certainly has the target of `live_call`. If so, bind its endpoint."""
        target, recorded_key = live_call.target, self._event_index.read_payload(event, TARGET)
        if not isinstance(target, EndpointTarget):
            return recorded_key == live_call.target_key
        bindings = self._get_bindings(live_call, target)
        endpoint, settings = split_endpoint(unpack_tree(recorded_key) if recorded_key else None)
        if bindings.ties or settings != (unpack_tree(target.settings_key) if target.settings_key else None):
            return False
        if endpoint is not None:
            if key_index.ignores_endpoint:
                return recorded_key == target.key
            self._add_undeclared(target.resource, [endpoint])
            candidates = self._get_candidates(live_call, target)
            if not self._is_exempt(target):
                if candidates != {endpoint}:
                    return False
                bindings.candidates[target.endpoint] = candidates
            elif endpoint not in candidates:
                return False
        bindings.recorded_keys[target.key] = recorded_key
        return True

    def choose_event(
        self,
        live_call: LiveCall,
        key_index: KeyIndex,
        group: CallGroup,
        choose: Callable[[CallGroup], ReplayEvent | None],
    ) -> ReplayEvent | None:
        """Call `choose` with the calls of `group` that the live endpoint may match, and bind it."""
        target = self._get_checked_target(live_call, key_index, group)
        if target is None:
            return choose(
                self._pool_credentials.filter_group(live_call, key_index, group)
                if live_call.is_shared
                else group
            )
        candidates = self._get_candidates(live_call, target).intersection(group.by_endpoint)
        if not candidates:
            return None
        if self._is_exempt(target):
            return choose(group.filter_endpoints(candidates))
        bindings = self._get_bindings(live_call, target)
        if live_call.is_shared:
            first = next(
                candidate
                for candidate in self._rank_shared_endpoints(live_call, group)
                if candidate in candidates
            )
            outcome = _get_outcome_key(group.by_endpoint[first][0])
            bindings.candidates[target.endpoint] = frozenset(
                candidate
                for candidate in candidates
                if _get_outcome_key(group.by_endpoint[candidate][0]) == outcome
            )
            return choose(group.filter_endpoints(frozenset([first])))
        ties = bindings.ties.get(group, [])
        tied = (tie.recorded_counts for tie in ties if not candidates.isdisjoint(tie.recorded_counts))
        eligible = candidates.union(*tied)
        event = choose(group.filter_endpoints(eligible))
        if event is None or _overtakes_other_endpoint(event, group, eligible):
            return None
        if len(eligible) > 1:
            candidates &= self._count_tied_call(live_call, target, group, eligible, event)
        if not candidates:
            return None
        bindings.candidates[target.endpoint] = candidates
        return event

    def explain_miss(self, live_call: LiveCall, key_index: KeyIndex) -> str | None:
        """Return the error message for a call that was recorded for another endpoint, or else None."""
        group = key_index.find_group(live_call)
        if group is None or (target := self._get_checked_target(live_call, key_index, group)) is None:
            return None
        candidates, messages = self._get_candidates(live_call, target), self._messages
        others = [
            (candidate, events)
            for candidate, events in group.by_endpoint.items()
            if candidate not in candidates
        ]
        unused = [candidate for candidate, events in others if not all(event[USED] for event in events)]
        if not unused and not candidates.isdisjoint(group.by_endpoint):
            return None
        recorded, live = (unused or [others[0][0]])[0], target.endpoint
        bound = self._get_bindings(live_call, target).candidates
        owners = [other for other, candidate in bound.items() if candidate == {recorded} and other != live]
        return format_message(
            f"{live_call.operation} was recorded for another endpoint",
            messages.format_call_site(live_call),
            f"call       {messages.describe_event(group.by_endpoint[recorded][0])}",
            f"  server   recorded {recorded}   now {live}",
            [f"bound      {other} is the recorded {recorded}" for other in owners if other != recorded],
            [
                f"bound      {live} is the recorded {candidate}"
                for candidate in bound.get(live, ())
                if candidate != live
            ],
            messages.format_record_hint(),
            "If this environment has fewer or more servers: " + messages.format_setting('ignore=["server"]'),
        )

    def _get_checked_target(
        self, live_call: LiveCall, key_index: KeyIndex, group: CallGroup
    ) -> EndpointTarget | None:
        """Return None if endpoints are not compared, as in format 1 and in imported journals."""
        target = live_call.target
        if not isinstance(target, EndpointTarget) or not group.by_endpoint or key_index.ignores_endpoint:
            return None
        self._add_undeclared(target.resource, group.by_endpoint)
        return target

    def _add_undeclared(self, resource: str, endpoints: Iterable[EndpointId]) -> None:
        """Register `endpoints` from calls, since a resource with one endpoint has no `endpoint` event."""
        if not self._recorded_endpoints[resource]:
            self._recorded_endpoints[resource].update(endpoints)

    def _rank_shared_endpoints(self, live_call: LiveCall, group: CallGroup) -> Iterator[EndpointId | None]:
        """Yield the endpoints that a shared call may be meant for, the most likely first.

        If one branch recorded it for all endpoints, as at start-up, they come in the same order again.
        Otherwise each was loaded on demand, and this run needs the ones that it uses later.
        """
        first_events = {endpoint: events[0] for endpoint, events in group.by_endpoint.items()}
        if len({event[EVENT_CONTEXT].branch for event in first_events.values()}) > 1:
            recorded_branch, run = (
                live_call.context.branch.state.recorded_branch,
                live_call.context.run.number,
            )
            upcoming = (
                event for event in (recorded_branch.calls if recorded_branch else ()) if not event[USED]
            )
            run_events = (event for event in group.events if run and event[RUN] == run)
            for event in chain(upcoming, run_events):
                if event[TARGET]:
                    yield split_endpoint(unpack_tree(self._event_index.read_payload(event, TARGET)))[0]
        yield from first_events

    def _get_bindings(self, live_call: LiveCall, target: EndpointTarget) -> _EndpointBindings:
        """Shared calls bind separately, because whether a run makes them depends on the earlier runs."""
        return self._bindings[live_call.context.run.number, target.resource, live_call.is_shared]

    def _get_candidates(self, live_call: LiveCall, target: EndpointTarget) -> EndpointSet:
        key = resource, live = target.resource, target.endpoint
        if key not in self._initial_candidates:
            self._initial_candidates[key] = _select_compatible(live, self._recorded_endpoints[resource])
        candidates = self._initial_candidates[key]
        if self._is_exempt(target):
            return candidates
        for is_shared in (False, True) if live_call.is_shared else (False,):
            bindings = self._bindings[live_call.context.run.number, resource, is_shared]
            candidates = bindings.get_available_candidates(live, candidates)
        return candidates

    def _is_exempt(self, target: EndpointTarget) -> bool:
        """Return whether `target` may match an endpoint that another live endpoint is bound to."""
        return not (target.is_exclusive or target.endpoint in self._recorded_endpoints[target.resource])

    def _count_tied_call(
        self,
        live_call: LiveCall,
        target: EndpointTarget,
        group: CallGroup,
        eligible: EndpointSet,
        event: ReplayEvent,
    ) -> EndpointSet:
        """Return the recorded endpoints that `target` can be, given that it matched `event`."""
        all_ties = self._get_bindings(live_call, target).ties
        ties = all_ties.setdefault(group, [])
        tie = next((tie for tie in ties if id(event) in tie.event_ids), None)
        if tie is None:
            is_branch_known, write_counts = live_call.context.branch.state.is_confirmed, self._write_counts
            tie = _EndpointTie(
                {
                    id(other): endpoint
                    for endpoint in eligible
                    for other in group.by_endpoint[endpoint]
                    if not other[USED]
                    and _get_outcome_key(other) == _get_outcome_key(event)
                    and write_counts[id(other)] == write_counts[id(event)]
                    and (other[RECORDED_BRANCH] is event[RECORDED_BRANCH] or not is_branch_known)
                    and not any(id(other) in earlier.event_ids for earlier in ties)
                }
            )
            ties.append(tie)
        endpoints = tie.count_call(target.endpoint)
        if len(tie.recorded_counts) == 1 or tie.live_counts.total() == tie.recorded_counts.total():
            ties.remove(tie)
        if not ties:
            del all_ties[group]
        return endpoints

    @cached_property
    def _write_counts(self) -> dict[int, int]:
        """By event id, the number of earlier writes in its branch. Calls do not move past a write."""
        counts: dict[int, int] = {}
        counts_by_branch: Counter[object] = Counter()
        for event in sorted(chain(*self._event_index.by_name.values()), key=lambda event: event[START]):
            counts[id(event)] = counts_by_branch[event[RECORDED_BRANCH]]
            counts_by_branch[event[RECORDED_BRANCH]] += not event[FLAGS] & READ_ONLY
        return counts

    @cached_property
    def _recorded_endpoints(self) -> dict[str, set[EndpointId]]:
        """The recorded endpoints, by resource."""
        endpoints = defaultdict(set)
        for event in self._read_endpoint_events():
            if event[KIND] == ENDPOINT:
                match unpack_tree(self._event_index.read_payload(event, ARGUMENTS)):
                    case {"address": str(address), "role": str(role)}:
                        endpoints[parse_operation_info(event[OPERATION_INFO]).resource].add(
                            EndpointId(address, role)
                        )
            elif event[KIND] == CALL and event[TARGET]:
                endpoint, _ = split_endpoint(unpack_tree(self._event_index.read_payload(event, TARGET)))
                if endpoint is not None:
                    endpoints[parse_operation_info(event[OPERATION_INFO]).resource].add(endpoint)
        return endpoints

    def _read_endpoint_events(self) -> Iterator[Event]:
        """For a single run yield its calls too, because a capture may lack `endpoint` events."""
        journal = self._event_index.journal
        for run in self._event_index.selected_runs:
            yield from chain.from_iterable(journal.iter_event_batches(run))
        for file_reader in () if self._event_index.selected_runs else journal.reader.iter_files():
            for batch in file_reader.batches:
                if batch.summary[0] & CONTAINS_SHARED:
                    yield from file_reader.filter_events(batch, [ENDPOINT])


class PoolCredentialBinder:
    """Binds the credentials of a shared call that returns pooled handles one-to-one to recorded ones.

    A wildcard matches any credential, so otherwise connections with different credentials would share a pool.
    """

    def __init__(self, event_index: EventIndex, messages: ErrorMessages) -> None:
        self._event_index = event_index
        self._messages = messages
        self._recorded: dict[CallGroup, list[CallGroup]] = {}
        self._bound: dict[CallGroup, dict[CredentialSet, CallGroup]] = {}

    def filter_group(self, live_call: LiveCall, key_index: KeyIndex, group: CallGroup) -> CallGroup:
        """Return the calls of `group` that have the credentials of `live_call`, or raise MissingCall."""
        if group not in self._recorded:
            self._recorded[group] = self._split_by_credentials(group)
        if not (recorded := self._recorded[group]):
            return group
        matches = find_wildcard_matches(
            key_index.get_recorded_fields(group.events[0]), key_index.get_live_fields(live_call)
        )
        live, bound = frozenset(text for _, text in matches), self._bound.setdefault(group, {})
        if live not in bound:
            unbound = [subgroup for subgroup in recorded if subgroup not in bound.values()]
            if not unbound:
                count = len(recorded)
                summary = f"{live_call.operation} was called with more credentials than the {count} recorded"
                raise MissingCall(
                    format_message(
                        summary,
                        self._messages.format_call_site(live_call),
                        self._messages.format_record_hint(),
                    )
                )
            run = live_call.context.run.number
            in_run = (subgroup for subgroup in unbound if any(event[RUN] == run for event in subgroup.events))
            bound[live] = next(in_run, unbound[0])
        return bound[live]

    def _split_by_credentials(self, group: CallGroup) -> list[CallGroup]:
        """Return a group per set of credentials, in order of first use. Format 1 does not split pools."""
        read_payload = self._event_index.read_payload
        if self._event_index.journal.version < 2 or not any(
            _POOLED_HANDLE in read_payload(event, RESULT) for event in group.events
        ):
            return []
        groups: dict[CredentialSet, CallGroup] = {}
        for event in group.events:
            wildcards = placeholders.WILDCARD_PATTERN().findall(
                read_payload(event, TARGET) + read_payload(event, ARGUMENTS)
            )
            groups.setdefault(frozenset(wildcards), CallGroup()).add_event(event)
        return list(groups.values()) if all(groups) else []


def _select_compatible(live: EndpointId, recorded: Iterable[EndpointId]) -> EndpointSet:
    """An address or a role that occurs in `recorded` binds only to itself. A masked one is not compared."""
    compatible = all_endpoints = frozenset(recorded)
    for index, value in enumerate(live):
        same = {candidate for candidate in all_endpoints if candidate[index] == value}
        if same and value and ENDPOINT_MASK not in value:
            compatible &= same
    return compatible


def _overtakes_other_endpoint(event: ReplayEvent, group: CallGroup, eligible: EndpointSet) -> bool:
    """Whether `event` is out of order only because the same call was due on another endpoint."""
    calls = event[RECORDED_BRANCH].calls
    due_event = get_first_unused(calls)
    if due_event is event or not any(
        other is due_event
        for endpoint in group.by_endpoint.keys() - eligible
        for other in group.by_endpoint[endpoint]
    ):
        return False
    earlier = takewhile(lambda other: other is not event, calls)
    return any(not (other[USED] or other[FLAGS] & READ_ONLY) for other in earlier)


def _get_outcome_key(event: ReplayEvent) -> object:
    return event[FLAGS] & (RAISED | CANCELLED), event[RESULT]
