"""Tracks happens-before edges between branches, so that a replay can tell a race from a dependency.

A join, an event or a message orders two branches. A lock does not, since either may acquire it first.
"""

from collections.abc import Iterable
from contextvars import Context
from weakref import WeakKeyDictionary

from shadowcap._journal.ring import get_monotonic_ns
from shadowcap._runtime.branches import Branch, BranchSignal, PrimitiveState
from shadowcap._runtime.context import CallContext, current_context
from shadowcap._runtime.engine import Engine


def get_primitive_state(engine: Engine, branch: Branch, primitive: object) -> PrimitiveState:
    # A capture stores the states per run, so that they are freed with the run.
    run = branch.run if engine.is_capturing else engine.root_branch.run
    if run.sync_states is None:
        run.sync_states = WeakKeyDictionary()
    try:
        return run.sync_states.get(primitive) or run.sync_states.setdefault(primitive, PrimitiveState())
    except TypeError:  # a subclass that is not hashable
        return PrimitiveState()


def peek_context(variables: Context | None = None) -> CallContext | None:
    """Return the open call context in `variables`, by default the caller's, without starting a branch."""
    context = current_context.get() if variables is None else variables.get(current_context)
    return (
        context
        if isinstance(context, CallContext) and not (context.engine.is_closed or context.run.is_finished)
        else None
    )


def record_join(branch_path: str) -> None:
    """Record that the caller has waited for the end of the branch `branch_path` of its own run."""
    if (context := peek_context()) is not None:
        receive_signals(context, [BranchSignal(context.run.number, branch_path, get_monotonic_ns())])


def receive_signals(context: CallContext, signals: Iterable[BranchSignal]) -> None:
    """Record a dependency of the context's branch on each new signal from another branch."""
    branch = context.branch
    for signal in signals:
        sender = signal.run_number, signal.branch_path
        is_new = signal.is_item or branch.counters.get(sender) != signal.time
        if is_new and sender != (branch.run.number, branch.path):
            branch.counters[sender] = signal.time
            context.engine.record_dependency(branch, signal)
