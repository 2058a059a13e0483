"""Shadow runs, which check that two implementations behave alike, and the rollout scorecard."""

from shadowcap._tools.application.worker_process import Build
from shadowcap.shadow.comparison import compare
from shadowcap.shadow.config import QUIT, ShadowError, ShadowRunConfig, Tick
from shadowcap.shadow.frames import FrameDifference, frame_checksum
from shadowcap.shadow.lane_log import EventRecord, FrameRecord
from shadowcap.shadow.lane_runner import run_lane
from shadowcap.shadow.results import (
    FrameComparison,
    LaneResult,
    ShadowRunResult,
    ShadowVerdict,
    TrafficResult,
)
from shadowcap.shadow.scenario_driver import LabSession
from shadowcap.shadow.scorecard import BenchmarkGate, RolloutScorecard, RolloutVerdict
from shadowcap.shadow.traffic import compare_traffic

__all__ = [
    "QUIT",
    "BenchmarkGate",
    "Build",
    "EventRecord",
    "FrameComparison",
    "FrameDifference",
    "FrameRecord",
    "LabSession",
    "LaneResult",
    "RolloutScorecard",
    "RolloutVerdict",
    "ShadowError",
    "ShadowRunConfig",
    "ShadowRunResult",
    "ShadowVerdict",
    "Tick",
    "TrafficResult",
    "compare",
    "compare_traffic",
    "frame_checksum",
    "run_lane",
]
