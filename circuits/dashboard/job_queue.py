"""The server's one queue of background jobs, and their results.

A click or a reload stops a page's script but not its job, so the result is there on return. Tabs
that need the same thing share one job.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from circuits.core.errors import InputError
from circuits.core.progress import report_progress, reporting_to

MAX_RUNNING, MAX_WAITING = 2, 6
"""In each lane: the jobs that users ask for, those that pages need in order to draw, and the
loading of models, which both of the others may wait for."""

KEPT = {"result": 96, "large result": 12, "model": 2}
"""How many results of each size are kept. With two models, two tabs do not evict each other."""


class CancelledError(BaseException):
    """Raised inside a job, at its next report of progress."""


class Job:
    """The work is given its job, to which its progress is reported."""

    def __init__(self, title: str, work: Callable[["Job"], Any], asked: bool, size: str) -> None:
        self.title, self.asked, self.size = title, asked, size
        self.lane = "model" if size == "model" else "asked" if asked else "page"
        self.label, self.done = "Waiting for another job to end", 0.0
        self.preview: Any = None  # set by the work, for a page to show before it ends
        self.result: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0
        self.tabs: set[str] = set()  # those that wait for it
        self.place: tuple[str, dict[str, str]] | None = None  # the page and choices that show it
        self.finished, self.cancelled = threading.Event(), threading.Event()
        self._work: Callable[[Job], Any] | None = work  # None once it has started

    def __call__(self, label: str, done: float) -> None:
        if self.cancelled.is_set():
            raise CancelledError
        self.label, self.done = label, min(1.0, max(0.0, done))

    @property
    def waiting(self) -> bool:
        return self._work is not None

    @property
    def stopped(self) -> bool:
        return isinstance(self.error, CancelledError)

    def wait(self) -> Any:
        """From another job: this one's result, with its progress passed on."""
        while not self.finished.wait(0.1):
            report_progress(self.label, 0.0)
        if self.error is not None:
            raise self.error
        return self.result


class JobQueue:
    def __init__(self) -> None:
        self._jobs: OrderedDict[Hashable, Job] = OrderedDict()  # the last used comes last
        self._active: list[Job] = []  # in the order in which they came
        self._lock = threading.RLock()

    def find(self, key: Hashable) -> Job | None:
        with self._lock:
            if key in self._jobs:
                self._jobs.move_to_end(key)
            return self._jobs.get(key)

    def active(self) -> list[Job]:
        with self._lock:
            return list(self._active)

    def start(
        self,
        key: Hashable,
        title: str,
        work: Callable[[Job], Any],
        asked: bool = True,
        size: str = "result",
    ) -> Job:
        """Joins a job with this key that has yet to end, and replaces one that has ended."""
        with self._lock:
            if (job := self.find(key)) and not job.finished.is_set():
                return job
            job = Job(title, work, asked, size)
            waiting = [other for other in self._active if other.waiting and other.lane == job.lane]
            if len(waiting) >= MAX_WAITING and asked:
                raise InputError(
                    f"{MAX_RUNNING} jobs are running and {MAX_WAITING} are waiting, which is the "
                    "limit. Stop one in the sidebar, or wait for one to end."
                )
            if len(waiting) >= MAX_WAITING:  # its page has moved on, or will ask again
                self._jobs = OrderedDict(
                    kept for kept in self._jobs.items() if kept[1] != waiting[0]
                )
                self.stop(waiting[0])
            self._jobs[key] = job
            self._active.append(job)
            self._evict(size)
            self._dispatch()
            return job

    def stop(self, job: Job) -> None:
        with self._lock:
            job.cancelled.set()
            if job.waiting:
                job._work, job.error = None, CancelledError()
                self._end(job)

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._jobs.pop(key, None)

    def _evict(self, size: str) -> None:
        alike = {key: job for key, job in self._jobs.items() if job.size == size}
        ended = [key for key, job in alike.items() if job.finished.is_set()]
        for key in ended[: max(0, len(alike) - KEPT[size])]:
            del self._jobs[key]

    def _dispatch(self) -> None:
        for job in self._active:
            running = sum(not other.waiting and other.lane == job.lane for other in self._active)
            if job.waiting and running < MAX_RUNNING:
                work, job._work, job.label = job._work, None, "Starting"
                threading.Thread(target=self._run, args=(job, work), daemon=True).start()

    def _run(self, job: Job, work: Callable[[Job], Any]) -> None:
        started = time.monotonic()
        try:
            with reporting_to(job):
                job.result = work(job)
        except (InputError, CancelledError) as error:
            job.error = error.with_traceback(None)  # its frames would keep a model in memory
        except BaseException as error:  # raised again in the page that waits for it
            job.error = error
        job.seconds = time.monotonic() - started
        self._end(job)

    def _end(self, job: Job) -> None:
        with self._lock:
            self._active.remove(job)
            job.finished.set()
            self._dispatch()


JOBS = JobQueue()
