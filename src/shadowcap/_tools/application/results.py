"""The result of replaying one run, as picklable data that a worker process can send to its parent."""

import os
import re
from pathlib import Path
from typing import Final, Literal, NamedTuple

from shadowcap._errors import IncompleteCapture, OutcomeChanged, UnusedCalls
from shadowcap._fidelity import Fidelity, Status

PACKAGE_DIRECTORY: Final = os.path.join(Path(__file__).parents[2], "")  # used to filter tracebacks

Verdict = Literal["passed", "failed", "incomplete"]

_ARGUMENTS_PATTERN: Final = re.compile(r" \{.*[}…]")
_RUN_ID_PATTERN: Final = re.compile(r"\brun [0-9a-f]+-\d+")
_ANOTHER_RUN: Final = "another run"
_INDEX_PATTERN: Final = re.compile(r"\[\d+\]")
_FIELD_PATTERN: Final = re.compile(r"^    (\S+) {3,}recorded ", re.MULTILINE)
_CALL_SITE_PATTERN: Final = re.compile(r"^  called at  (.*?:\d+)", re.MULTILINE)
_MAX_CAUSE_FIELDS: Final = 3


class ObservedBuildCall(NamedTuple):
    """A call that the build made. `arguments` is packed and redacted."""

    resource: str
    operation: str
    scope: str
    branch: str
    arguments: bytes
    shared: bool


class EntryOutcome(NamedTuple):
    """The entry point's return value or exception, packed and redacted."""

    packed: bytes
    raised: bool
    ignore: tuple[str, ...] = ()  # field paths that the entry point itself ignores


class RunResult(NamedTuple):
    """The result of replaying one run.

    Attributes:
        run: The run id.
        name: The entry point or route, such as "GET /orders/{id}".
        verdict: "passed", "failed" or "incomplete".
        cause: One line that is equal for all runs with the same failure reason. Empty if the run passed.
        message: The full error message, with secrets masked. Empty if the run passed.
        seconds: The duration of the replay. 0 if the run was not replayed to its end.
        fidelity: The fidelity of the replay. None if the run was not replayed to its end.
        outcome: The entry point's outcome. Set only for shadow comparisons.
        calls: The calls that the build made. Set only for shadow comparisons.
        network_namespace: Whether the worker ran in a network namespace that has only loopback.
    """

    run: str
    name: str
    verdict: Verdict
    cause: str = ""
    message: str = ""
    seconds: float = 0.0
    fidelity: Fidelity | None = None
    outcome: EntryOutcome | None = None
    calls: tuple[ObservedBuildCall, ...] = ()
    network_namespace: bool = False

    @property
    def needs_another_run(self) -> bool:
        """Whether the run failed on a call that was recorded in a different run."""
        return f"but in {_ANOTHER_RUN}" in self.cause


def get_verdict(error: BaseException, fidelity: Fidelity) -> Verdict:
    """Return "failed", or "incomplete" if data missing from the recording could explain `error`."""
    has_failed_dimension = any(dimension.status is Status.FAILED for dimension in fidelity)
    return "failed" if has_failed_dimension and not isinstance(error, IncompleteCapture) else "incomplete"


def summarize_cause(error: BaseException, fidelity: Fidelity | None = None) -> str:
    """Return a one-line grouping key for `error`, without values, counts or run ids."""
    text = str(error)
    cause = text.partition("\n")[0]
    if fidelity is not None and isinstance(error, UnusedCalls):
        cause = next((reason for reason in fidelity.matching.reasons if reason.endswith("not made")), cause)
    cause = _RUN_ID_PATTERN.sub(_ANOTHER_RUN, _ARGUMENTS_PATTERN.sub("", cause))
    if isinstance(error, OutcomeChanged) and error.__cause__ is not None:
        cause += f": it raises {type(error.__cause__).__name__}"
    elif fields := list(
        dict.fromkeys(_INDEX_PATTERN.sub("[*]", field) for field in _FIELD_PATTERN.findall(text))
    ):
        cause += f": {', '.join(fields[:_MAX_CAUSE_FIELDS])}"
    call_site = _CALL_SITE_PATTERN.search(text)
    return f"{type(error).__name__}: {cause}" + (f", at {call_site[1]}" if call_site else "")
