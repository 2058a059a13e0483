"""Logs the first failure of each background activity, and its recovery."""

import logging
import threading
from collections import deque
from typing import Final

from shadowcap._journal.concurrency import WorkerThread, unpatched_thread

logger: Final = logging.getLogger("shadowcap")

_MAX_PENDING_MESSAGES: Final = 64
_IDLE_INTERVAL_SECONDS: Final = 3600.0


class HealthLog:
    """Log handlers run on a separate thread, so one that blocks or takes a lock never delays the writer."""

    def __init__(self, directory: str) -> None:
        self.worker = WorkerThread(self._log_pending)
        self._directory = directory
        self._failing_activities: set[str] = set()
        self._pending: deque[str] = deque(maxlen=_MAX_PENDING_MESSAGES)

    def report_status(self, activity: str, error: str | None) -> None:
        """Queue a message if `activity` has begun to fail with `error`, or has succeeded after failing."""
        if (error is not None) == (activity in self._failing_activities):
            return
        self._failing_activities ^= {activity}
        status = "has recovered" if error is None else f"failed, and will be retried: {error}"
        self._pending.append(f"capture into {self._directory}: {activity} {status}")
        self.worker.wake()

    def _log_pending(self) -> float:
        while self._pending:
            try:
                logger.warning("%s", self._pending.popleft())
            finally:
                # A log record registers its thread, and an application that joins all threads would fail.
                threading._active.pop(unpatched_thread.get_ident(), None)  # type: ignore[attr-defined]
        return _IDLE_INTERVAL_SECONDS
