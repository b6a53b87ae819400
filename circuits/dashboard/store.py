"""Results, kept outside any session, and the background jobs that compute them.

A click or a reload stops a page's script but not its job, so the result is there on return. Tabs
that ask for the same thing share one job.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from circuits.core.progress import Progress


class CancelledError(BaseException):
    """Raised inside a job, at its next report of progress."""


class Job:
    def __init__(self, work: Callable[[Progress], Any]) -> None:
        self.label, self.done = "Starting", 0.0
        self.result: Any = None
        self.error: BaseException | None = None
        self.finished, self.cancelled = threading.Event(), threading.Event()
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def _run(self, work: Callable[[Progress], Any]) -> None:
        try:
            self.result = work(self._report)
        except BaseException as error:  # raised again in the page that waits for it
            self.error = error
        finally:
            self.finished.set()

    def _report(self, label: str, done: float) -> None:
        if self.cancelled.is_set():
            raise CancelledError
        self.label, self.done = label, min(1.0, max(0.0, done))


class Store:
    """Keeps the `capacity` jobs that were last used, and any that are still running."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._jobs: OrderedDict[Hashable, Job] = OrderedDict()
        self._lock = threading.RLock()

    def find(self, key: Hashable) -> Job | None:
        with self._lock:
            if key in self._jobs:
                self._jobs.move_to_end(key)
            return self._jobs.get(key)

    def start(self, key: Hashable, work: Callable[[Progress], Any]) -> Job:
        with self._lock:
            if job := self.find(key):
                return job
            idle = [old for old, job in self._jobs.items() if job.finished.is_set()]
            for old in idle[: max(0, len(self._jobs) + 1 - self._capacity)]:
                del self._jobs[old]
            self._jobs[key] = Job(work)
            return self._jobs[key]

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._jobs.pop(key, None)


RESULTS = Store(capacity=96)
MODELS = Store(capacity=2)  # two, so that two tabs on different models do not evict each other
