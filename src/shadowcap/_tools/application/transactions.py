"""Allows a fixed build to commit the transactions that the recorded failure rolled back, and no others."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from shadowcap._codec.decoder import decode
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._errors import UnusedCalls
from shadowcap._journal.format.events import ARGUMENTS, CALL, FLAGS, KIND, RAISED, READ_ONLY, SHARED
from shadowcap._journal.read.models import Run
from shadowcap._journal.reader import Journal
from shadowcap._ports.operation_spec import CLOSE_METHODS
from shadowcap._replay.keys import LiveCall
from shadowcap._session.replay import Replay

COMMIT: Final = "commit"
ROLLBACK: Final = "rollback"
TRANSACTION_END_OPERATIONS: Final = (COMMIT, ROLLBACK)
_ROLLBACK_TO: Final = re.compile(r"^\s*ROLLBACK\s+TO\b", re.IGNORECASE)
_RELEASE: Final = re.compile(r"\s*RELEASE\b", re.IGNORECASE)


class _TransactionStep(NamedTuple):
    """A write, a commit or a rollback."""

    operation: str
    arguments: dict[str, object]
    raised: bool

    @property
    def sql(self) -> str:
        return str(self.arguments.get("sql", ""))


class RolledBackTransactions:
    """The rollbacks after a run's last write to `resource`. The instance is false if there are none."""

    def __init__(self, resource: str, steps: Sequence[_TransactionStep]) -> None:
        self.resource = resource
        self._end_steps = [step for step in steps if step.operation in TRANSACTION_END_OPERATIONS]
        self._final_operations = _get_operations_after_last_write([step.operation for step in steps])
        # A commit after the last write would have persisted the writes.
        self._has_lost_writes = (
            len(self._final_operations) < len(steps) and COMMIT not in self._final_operations
        )
        self._final_savepoint_rollbacks = _find_final_savepoint_rollbacks(steps)
        self._savepoint_rollback_counts = Counter(step.sql for step in steps if _ROLLBACK_TO.match(step.sql))

    def __bool__(self) -> bool:
        return ROLLBACK in self._final_operations

    def allow_commit(self, replay: Replay) -> None:
        """Configure `replay` to accept a commit or a rollback in place of each recorded rollback.

        Earlier rollbacks can have the same arguments, so `check_calls` must validate the sequence afterwards.
        """
        replay.skip(self.resource, ROLLBACK, times=None)
        for operation, arguments, _ in self._end_steps:
            if operation == ROLLBACK:
                transaction_arguments = {
                    name: value for name, value in arguments.items() if name == "transaction"
                }
                replay.provide(self.resource, ROLLBACK, arguments=transaction_arguments)
                replay.provide(self.resource, COMMIT, arguments=transaction_arguments)
        for sql, operation in {step.sql: step.operation for step in self._final_savepoint_rollbacks}.items():
            replay.skip(self.resource, operation, arguments={"sql": sql}, times=None)
            replay.provide(
                self.resource, operation, arguments={"sql": sql}, times=self._savepoint_rollback_counts[sql]
            )
            replay.provide(self.resource, operation, arguments={"sql": _ROLLBACK_TO.sub("RELEASE", sql)})

    def check_calls(self, calls: Iterable[LiveCall], has_succeeded: bool) -> None:
        """Raise UnusedCalls unless `calls` end each transaction as recorded, apart from the final rollbacks.

        If `has_succeeded`, the writes that the recorded run rolled back must now be committed.
        """
        resource_calls = [
            call for call in calls if call.operation.resource == self.resource and not call.is_shared
        ]
        operations = [
            call.operation.name
            for call in resource_calls
            if _is_transaction_step(call.operation.name, call.operation.flags)
        ]
        actual_ends = [name for name in operations if name in TRANSACTION_END_OPERATIONS]
        recorded_ends = [step.operation for step in self._end_steps]
        earlier_count = len(recorded_ends) - len(self._final_operations)
        final_operations = _get_operations_after_last_write(operations)
        if (
            len(actual_ends) != len(recorded_ends)
            or actual_ends[:earlier_count] != recorded_ends[:earlier_count]
            or len(final_operations) < len(self._final_operations)
        ):
            raise UnusedCalls(
                f"the transactions of {self.resource} do not end as recorded\n"
                f"  recorded   {', '.join(recorded_ends)}, "
                f"with {len(self._final_operations)} after the last write\n"
                f"  now        {', '.join(actual_ends) or 'none'}, "
                f"with {len(final_operations)} after the last write"
            )
        if (
            has_succeeded
            and self._has_lost_writes
            and (COMMIT not in final_operations or self._still_rolls_back_savepoints(resource_calls))
        ):
            raise UnusedCalls(
                f"the run succeeds, but still rolls back its writes to {self.resource}\n"
                f"  If that is intended: run.skip({self.resource!r}, 'rollback'); "
                f"run.provide({self.resource!r}, 'rollback')"
            )

    def _still_rolls_back_savepoints(self, calls: list[LiveCall]) -> bool:
        actual_counts = Counter(str(unpack_tree(call.arguments).get("sql")) for call in calls)
        earlier_counts = self._savepoint_rollback_counts - Counter(
            step.sql for step in self._final_savepoint_rollbacks
        )
        return any(
            actual_counts[step.sql] != earlier_counts[step.sql] for step in self._final_savepoint_rollbacks
        )


def find_rolled_back_transactions(journal: Journal, run: Run) -> list[RolledBackTransactions]:
    """Return one item for each resource on which `run` rolled back after its last write."""
    steps: dict[str, list[_TransactionStep]] = defaultdict(list)
    for resource, step in _read_steps(journal.part(run.id), run):
        steps[resource].append(step)
    return [
        transactions
        for resource in steps
        if (transactions := RolledBackTransactions(resource, steps[resource]))
    ]


def _read_steps(journal: Journal, run: Run) -> Iterator[tuple[str, _TransactionStep]]:
    loaded_run = journal.load_run(journal.get_run_number(run.id))
    indexed_events = [pair for member in (loaded_run, *loaded_run.descendants) for pair in member.own_events]
    for _, event in sorted(indexed_events, key=lambda pair: pair[0]):
        operation_info = journal.reader.decode_event_header(event)[1]
        if (
            event[KIND] == CALL
            and not event[FLAGS] & SHARED
            and _is_transaction_step(operation_info.operation, event[FLAGS])
        ):
            arguments = decode(journal.read_payload(event[ARGUMENTS]))
            yield (
                operation_info.resource,
                _TransactionStep(operation_info.operation, arguments, bool(event[FLAGS] & RAISED)),
            )


def _find_final_savepoint_rollbacks(steps: Sequence[_TransactionStep]) -> list[_TransactionStep]:
    """Return the ROLLBACK TO statements after the last write, or none if that write itself raised."""
    rollbacks = []
    for step in reversed(steps):
        if _ROLLBACK_TO.match(step.sql):
            rollbacks.append(step)
        elif step.operation not in TRANSACTION_END_OPERATIONS and not _RELEASE.match(step.sql):
            return [] if step.raised else rollbacks
    return rollbacks


def _is_transaction_step(operation: str, flags: int) -> bool:
    return operation in TRANSACTION_END_OPERATIONS or not (flags & READ_ONLY or operation in CLOSE_METHODS)


def _get_operations_after_last_write(operations: list[str]) -> list[str]:
    write_indexes = [
        index for index, operation in enumerate(operations) if operation not in TRANSACTION_END_OPERATIONS
    ]
    return operations[write_indexes[-1] + 1 :] if write_indexes else operations
