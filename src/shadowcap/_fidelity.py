"""The fidelity of a replay: ten separate dimensions, without a combined score."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Any

import attrs


class Status(StrEnum):
    """The result of one fidelity dimension.

    Attributes:
        EXACT: Everything matched the recording, or there was nothing to check.
        QUALIFIED: There were deviations that do not fail the replay.
        FAILED: A deviation failed the replay.
        UNKNOWN: The check was impossible, which also fails the replay.
    """

    EXACT = "exact"
    QUALIFIED = "qualified"
    FAILED = "failed"
    UNKNOWN = "unknown"


@attrs.frozen
class Dimension:
    """One dimension of a `Fidelity`.

    Attributes:
        name: The name of the `Fidelity` attribute, such as "matching".
        status: The result.
        counts: The number of checked items in each category.
        reasons: Up to ten descriptions of deviations.
    """

    name: str
    status: Status
    counts: Mapping[str, int]
    reasons: tuple[str, ...]

    @property
    def count(self) -> int:
        """The total number of checked items."""
        return sum(self.counts.values())


@attrs.frozen
class Fidelity:
    """How closely a replay reproduced its recording. It covers one process.

    Iteration yields the dimensions, indexing by name returns one, and `str()` formats them as a table.

    Attributes:
        capture: Whether the journal is complete and undamaged.
        coverage: Whether all I/O went through ports and adapters during the recording.
        matching: Whether each live call matched a recorded call, and each recorded call was used.
        values: Whether recorded values were rebuilt without placeholders, substitutes or opaque parts.
        order: Whether calls, locks and timers followed the recorded order.
        streams: Whether streams had the recorded content and were read to the same position.
        entropy: Whether the numbers of clock and random reads equal the recorded ones.
        isolation: Whether the replay attempted or made live I/O.
        artifacts: Whether Python, the packages and the application have the recorded versions.
        outcome: Whether the entry point returned or raised what was recorded.
    """

    capture: Dimension
    coverage: Dimension
    matching: Dimension
    values: Dimension
    order: Dimension
    streams: Dimension
    entropy: Dimension
    isolation: Dimension
    artifacts: Dimension
    outcome: Dimension

    @property
    def passed(self) -> bool:
        """Whether every dimension is exact or qualified."""
        return all(dimension.status in (Status.EXACT, Status.QUALIFIED) for dimension in self)

    def __iter__(self) -> Iterator[Dimension]:
        return iter(attrs.astuple(self, recurse=False))

    def __getitem__(self, name: str) -> Dimension:
        return {dimension.name: dimension for dimension in self}[name]

    def to_dict(self) -> dict[str, Any]:
        """Return `passed`, and under "dimensions" the status, counts and reasons of each, by name."""
        dimensions = {
            dimension.name: {
                "status": dimension.status.value,
                "counts": dict(dimension.counts),
                "reasons": list(dimension.reasons),
            }
            for dimension in self
        }
        return {"passed": self.passed, "dimensions": dimensions}

    def to_json(self) -> str:
        """Return the result of `to_dict` as a JSON string."""
        import json

        return json.dumps(self.to_dict())

    def __str__(self) -> str:
        lines = [f"fidelity: {'passed' if self.passed else 'FAILED'}"]
        for dimension in self:
            counts = ", ".join(f"{count} {category}" for category, count in dimension.counts.items())
            lines.append(f"  {dimension.name:<10} {dimension.status.value:<10} {counts or '0'}")
            lines.extend(f"{'':24}- {reason}" for reason in dimension.reasons)
        return "\n".join(lines)
