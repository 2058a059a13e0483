"""The settings and statistics of a capture's storage."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from shadowcap._config import PAYLOAD_CLASSES


class StorageLimits(NamedTuple):
    """The storage settings of a `Policy`. Sizes are in bytes and durations in seconds."""

    buffer_size: int = 8 << 20
    segment_size: int = 64 << 20
    segment_age: float = 60.0
    disk_budget: int = 1 << 30  # shared by all processes that write to the directory
    min_free_space: int | None = None  # None for a default that depends on the volume's size
    keep_failed: bool = False
    keep_slower_than: float | None = None
    export_to: str | None = None
    export_options: Mapping[str, object] = MappingProxyType({})
    export_payloads: frozenset[str] = frozenset(PAYLOAD_CLASSES)
    delete_exported: bool = False


class ExportStatistics(NamedTuple):
    """The state of a process's segment export.

    Attributes:
        exported: The number of segments that the destination has confirmed.
        pending: The number of segments that are waiting to be exported.
        failures: The number of failed attempts.
        last_error: The most recent error, or None after a success.
        last_success: The Unix time of the most recent success, in seconds.
    """

    exported: int = 0
    pending: int = 0
    failures: int = 0
    last_error: str | None = None
    last_success: float | None = None


class StorageStatistics(NamedTuple):
    """The counters of a process's `SegmentStore`."""

    accepted: int = 0  # events
    durable: int = 0  # accepted events that have been written to a segment
    dropped: int = 0
    drop_reasons: Mapping[str, int] = MappingProxyType({})
    segments: int = 0  # opened by this process
    evicted: int = 0  # shared events removed from the checkpoint because of its size limits
    last_error: str | None = None  # from writing; reset to None after a success
    maintenance_error: str | None = None  # from crash recovery, compaction or retention
    exporter: ExportStatistics = ExportStatistics()
