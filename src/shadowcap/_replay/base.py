"""The base class of the replay engine, which creates and connects the engine's components."""

from typing import NamedTuple

from shadowcap._config import Profile
from shadowcap._errors import ReplayError
from shadowcap._journal.reader import Journal
from shadowcap._replay.error_messages import ErrorMessages
from shadowcap._replay.event_index import EventIndex, SubstitutionFilter
from shadowcap._replay.fidelity_builder import FailureTracker, FidelityBuilder
from shadowcap._replay.keys import LiveCall
from shadowcap._replay.matcher import CallMatcher
from shadowcap._replay.order import OrderEnforcer
from shadowcap._replay.state import BranchState
from shadowcap._runtime.engine import EngineSettings, ReplayEngine


class ObservedBehavior(NamedTuple):
    """The calls and outcomes of the live program, whether or not they matched the recording."""

    calls: list[LiveCall]
    # By run: the packed and redacted outcome, whether it was raised, and the entry point's ignore rules.
    outcomes: dict[int, tuple[bytes, bool, tuple[str, ...]]]


class ReplayerBase(ReplayEngine[BranchState]):
    """Creates the event index, the matcher, the scheduler and the collectors of a replay's result.

    Attributes:
        observed: If set, it receives every live call and outcome, and the fast path is disabled.
        substituted_class_names: The recorded classes that are not loaded, and were decoded as substitutes.
    """

    def __init__(self, journal: Journal, run: int | None, profile: Profile, settings: EngineSettings) -> None:
        super().__init__(journal.path, settings)
        self.format_version = journal.version
        self.protects_files = journal.is_capture
        self.profile = profile
        self.observed: ObservedBehavior | None = None
        self.substituted_class_names: list[str] = []
        substitution = SubstitutionFilter(journal, profile.substitute)
        self._runs_real_code = substitution.runs_real_code if profile.substitute is not None else None
        self.event_index = event_index = EventIndex(journal, run, substitution)
        self.fidelity_builder = fidelity_builder = FidelityBuilder()
        self.messages = messages = ErrorMessages(event_index)
        self.order = order = OrderEnforcer(
            self, event_index, fidelity_builder, messages, profile.stall_limit, self._handle_order_failure
        )
        self.scheduler = order.scheduler
        self.matcher = CallMatcher(event_index, profile, self.redactor, order, fidelity_builder, messages)
        self.failures = FailureTracker(event_index, self.scheduler, fidelity_builder, profile.stall_limit)

    def _handle_order_failure(self, error: ReplayError) -> None:
        self.fidelity_builder.add_failure("order", "broken", str(error).partition("\n")[0])
        self.failures.add_failure(error)
