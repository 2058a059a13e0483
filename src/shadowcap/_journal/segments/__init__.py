"""The storage behind `capture`: one ring, a series of segment files, and directory maintenance."""

from shadowcap._journal.segments.config import ExportStatistics, StorageLimits, StorageStatistics
from shadowcap._journal.segments.exporter import prepare_export
from shadowcap._journal.segments.segment_store import SegmentStore

__all__ = ["ExportStatistics", "SegmentStore", "StorageLimits", "StorageStatistics", "prepare_export"]
