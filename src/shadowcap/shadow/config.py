"""The configuration of a shadow run, its exception, and the messages that models exchange with it."""

from enum import Enum
from typing import Final

import attrs

from shadowcap._errors import ShadowcapError


class ShadowError(ShadowcapError, ValueError):
    """A release check has invalid arguments or unreadable evidence, or would compare nothing."""


class _Signal(Enum):
    """The type of `QUIT`."""

    QUIT = "quit"


QUIT: Final = _Signal.QUIT
"""Return this from a model's `update` or `init` to stop the model. Later messages are dropped."""


@attrs.frozen
class Tick:
    """The message that `LabSession.tick` delivers.

    Attributes:
        now_ms: The lane's clock after the tick, in milliseconds since the lane started.
    """

    now_ms: int


def validate_viewport(size: object) -> tuple[int, int]:
    match size:
        case [width, height] if type(width) is type(height) is int and width > 0 and height > 0:
            return width, height
    raise ShadowError(f"viewport must be a positive width and height, such as (80, 24), not {size!r}")


def _validate_labels(labels: object) -> tuple[str, str]:
    match labels:
        case [str(first), str(second)] if first and second and first != second:
            return first, second
    raise ShadowError(f"lane_labels must be two different non-empty strings, not {labels!r}")


@attrs.frozen
class ShadowRunConfig:
    """The configuration that both lanes of a shadow run share.

    Attributes:
        prefix: The start of the evidence file's path, such as "evidence/editor". The scenario name, the seed
            and a digest are appended.
        scenario_name: The name of the scenario in reports. The scorecard counts distinct names.
        seed: The seed of `random` and `uuid.uuid4` in each lane.
        viewport: The width and height that `LabSession.capture_frame` passes to the model's `view`.
        time_step_ms: The number of milliseconds by which `LabSession.tick` advances the clock.
        lane_labels: The names of the baseline and the candidate in reports.

    Raises:
        ShadowError: `scenario_name` is empty, `seed` is not an integer, `viewport` or `time_step_ms` is not
            positive, or `lane_labels` is not two different names.
    """

    prefix: str = attrs.field(converter=str)
    scenario_name: str
    seed: int
    viewport: tuple[int, int] = attrs.field(default=(80, 24), converter=validate_viewport)
    time_step_ms: int = 16
    lane_labels: tuple[str, str] = attrs.field(default=("baseline", "candidate"), converter=_validate_labels)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.scenario_name, str) or not self.scenario_name:
            raise ShadowError(f"scenario_name must be a non-empty string, not {self.scenario_name!r}")
        if type(self.seed) is not int:
            raise ShadowError(f"seed must be an integer, not {self.seed!r}")
        if type(self.time_step_ms) is not int or self.time_step_ms < 1:
            raise ShadowError(f"time_step_ms must be a positive integer, not {self.time_step_ms!r}")
