"""Reads and writes evidence files: JSON Lines with a start line, detail lines and a summary of each check."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import attrs

from shadowcap._codec.json_codec import to_json
from shadowcap._redaction.redactor import Redactor
from shadowcap._tools.journal_names import make_safe_filename
from shadowcap.shadow.config import ShadowError, ShadowRunConfig
from shadowcap.shadow.lane_log import NO_MESSAGE, LaneLog
from shadowcap.shadow.results import ShadowRunResult

EvidenceLine = dict[str, Any]
"""A line read from a file. Only its "type" has been validated."""

_comparison_counts: Counter[str] = Counter()


def format_line(line_type: str, **fields: object) -> str:
    return json.dumps({"type": line_type, **fields}) + "\n"


def begin_evidence(path: str | os.PathLike[str], tool: str, **settings: object) -> None:
    """Replace the file at `path` with a start line for `tool`.

    Call it before the check, so that a crash leaves unfinished evidence instead of an earlier verdict.
    """
    if os.fspath(path).endswith(".scap"):
        raise ShadowError(f"{path} has the journal suffix .scap; use another path for the evidence")
    write_lines(path, [format_line("start", tool=tool, **settings)])


def finish_evidence(
    path: str | os.PathLike[str], tool: str, details: Iterable[str], summary: Mapping[str, object]
) -> None:
    """Append the formatted `details` lines and the `summary` line of `tool` to the file at `path`."""
    finished_at = datetime.now(UTC).isoformat(timespec="seconds")
    write_lines(
        path, chain(details, [format_line("summary", tool=tool, **summary, finished=finished_at)]), "a"
    )


def write_lines(path: str | os.PathLike[str], lines: Iterable[str], mode: str = "w") -> None:
    """Write `lines` to `path`. A new file is accessible only to its owner."""
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(
            path, mode, encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)
        ) as file:
            file.writelines(lines)
    except OSError as error:
        raise ShadowError(f"cannot write {path}: {error.strerror}") from None


def read_evidence(path: str | os.PathLike[str]) -> Iterator[EvidenceLine]:
    """Yield the lines of the evidence file at `path`. A truncated last line has the type "cut"."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for line_number, text in enumerate(file, 1):
                if not text.isspace():
                    yield _parse_line(text, f"line {line_number} of {path}")
    except OSError as error:
        raise ShadowError(f"cannot read {path}: {error.strerror}") from None


def _parse_line(text: str, location: str) -> EvidenceLine:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = {"type": "cut"} if text.startswith("{") and not text.endswith("\n") else None
    if type(parsed) is not dict or type(parsed.get("type")) is not str:
        raise ShadowError(f"{location} is not evidence from compare(), shadow, verify or definitions")
    return parsed


def get_evidence_time(path: str | os.PathLike[str], stated_time: Any) -> datetime:
    """Return `stated_time` parsed, or the file's mtime if it is invalid. Copying a file changes its mtime."""
    try:
        return datetime.fromisoformat(stated_time).astimezone(UTC)
    except (TypeError, ValueError, OverflowError):
        return datetime.fromtimestamp(os.path.getmtime(path), UTC)


def begin_lane_evidence(config: ShadowRunConfig, redactor: Redactor, compared: Iterable[object]) -> Path:
    """Start the evidence file of a comparison of the `compared` callables, and return its path.

    Each comparison has its own file, so that a match cannot overwrite another comparison's divergence. The
    paths are the same each time a program runs.
    """
    name = redactor.mask_secrets(config.scenario_name)
    identity = repr([attrs.astuple(config)[1:], *map(_get_qualified_name, compared)])
    _comparison_counts[comparison_key := os.path.abspath(config.prefix) + identity] += 1
    stem = make_safe_filename(
        f"{name}-{config.seed}", digest_salt=f"{identity} {_comparison_counts[comparison_key]}"
    )
    separator = "" if config.prefix.endswith("/") or not config.prefix else "-"
    path = Path(f"{config.prefix}{separator}{stem}.jsonl").absolute()
    settings = attrs.asdict(config, filter=attrs.filters.exclude("prefix")) | {"scenario_name": name}
    begin_evidence(path, "shadow", **settings)
    return path


def _get_qualified_name(value: object) -> str:
    if not callable(value):
        return str(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def finish_lane_evidence(
    path: Path, result: ShadowRunResult, logs: tuple[LaneLog, LaneLog], redactor: Redactor
) -> None:
    name = redactor.mask_secrets(result.scenario_name)
    finish_evidence(
        path, "shadow", _format_detail_lines(result, logs), result.summary() | {"scenario_name": name}
    )


def _format_detail_lines(result: ShadowRunResult, logs: tuple[LaneLog, LaneLog]) -> Iterator[str]:
    labels = result.baseline_label, result.candidate_label
    for label, log, lane in zip(labels, logs, (result.baseline, result.candidate), strict=True):
        yield from _format_event_lines(json.dumps(label), log)
        yield from (format_line("anomaly", lane=label, text=text) for text in lane.anomalies)
        if lane.fidelity is not None:
            yield format_line("fidelity", lane=label, **lane.fidelity.to_dict())
    yield from _format_frame_lines(*logs)


# Event and frame lines use f-strings, since json.dumps for each would take longer than running the lanes.
def _format_event_lines(quoted_label: str, log: LaneLog) -> Iterator[str]:
    for index, event in enumerate(log.events):
        now_ms, kind, packed = log.unpack_event(event)
        message = "null" if packed == NO_MESSAGE else json.dumps(to_json(packed))
        yield (
            f'{{"type": "event", "lane": {quoted_label}, "index": {index}, "timestamp_ms": {now_ms}, '
            f'"kind": "{kind}", "message": {message}}}\n'
        )


def _format_frame_lines(baseline: LaneLog, candidate: LaneLog) -> Iterator[str]:
    checksums = zip_longest(baseline.checksums, candidate.checksums)
    frame_pairs = zip_longest(_format_lane_frames(baseline), _format_lane_frames(candidate), fillvalue="null")
    for index, (pair, (baseline_json, candidate_json)) in enumerate(zip(checksums, frame_pairs, strict=True)):
        yield (
            f'{{"type": "frame", "index": {index}, "baseline": {baseline_json}, '
            f'"candidate": {candidate_json}, "matched": {"true" if pair[0] == pair[1] else "false"}}}\n'
        )


def _format_lane_frames(log: LaneLog) -> Iterator[str]:
    # Checksums are strings, since many JSON parsers round 64-bit integers.
    for now_ms, checksum in zip(log.timestamps, log.checksums, strict=True):
        yield f'{{"timestamp_ms": {now_ms}, "checksum": "{checksum:016x}"}}'
