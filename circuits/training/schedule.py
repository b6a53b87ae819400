"""Runs one job for each checkpoint, here or on an executor, and saves each result as it comes."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from circuits.core.cache import Entry, cached
from circuits.core.errors import InputError, first_line
from circuits.core.progress import Progress, portion
from circuits.training.series import Source

CONNECT_TIMEOUT = 10

Questions = Mapping[str, Any]
"""What to find out about a checkpoint. Each question's `repr` is part of its answer's key."""

Answers = dict[str, Entry]
Outcome = Answers | str  # or why there are none


@dataclass(frozen=True)
class Schedule:
    job: Callable[..., Outcome]  # takes a source, questions and, when run here, `progress`
    setting: object  # whatever else the answers depend on, as JSON
    executor: futures.Executor | None = None

    def ask(
        self, sources: Sequence[Source], questions: Questions, progress: Progress
    ) -> dict[int, Outcome]:
        """By step. A checkpoint is loaded only for the questions that have no saved answer."""
        saved = {source: self._saved(source, questions) for source in sources}
        outcomes: dict[int, Outcome] = {source.step: saved[source] for source in sources}
        work = {
            source: missing
            for source in sources
            if (missing := {name: q for name, q in questions.items() if name not in saved[source]})
        }
        start = 1 - len(work) / max(1, len(sources))
        with closing(self._finished(work, portion(progress, start, 1))) as finished:
            for source, outcome in finished:
                if isinstance(outcome, str):
                    outcomes[source.step] = outcome
                    continue
                for name, answer in outcome.items():
                    saved[source][name] = cached(self._key(source, questions[name]), answer.copy)
        return outcomes

    def _key(self, source: Source, question: object) -> list[object]:
        return ["timeline", source.name, source.stamp, repr(question), self.setting]

    def _saved(self, source: Source, questions: Questions) -> Answers:
        answers = {}
        for name, question in questions.items():
            with suppress(_NotSavedError):
                answers[name] = cached(self._key(source, question), _not_saved)
        return answers

    def _finished(self, work: Mapping[Source, Questions], progress: Progress) -> Any:
        """A generator of each source with its outcome, as they finish."""
        if self.executor is None:
            for index, (source, questions) in enumerate(work.items()):
                share = portion(progress, index / len(work), (index + 1) / len(work))
                share("Measuring the checkpoints", 0.0)
                yield source, self.job(source, questions, share)
            return
        waiting = {
            self.executor.submit(_attempt, self.job, *item): item[0] for item in work.items()
        }
        try:
            while waiting:
                progress("Waiting for the workers", 1 - len(waiting) / len(work))
                for future in futures.wait(waiting, 1, futures.FIRST_COMPLETED).done:
                    yield waiting.pop(future), _outcome(future)
        finally:
            for future in waiting:
                future.cancel()


class _NotSavedError(Exception):
    pass


def _not_saved() -> Entry:
    raise _NotSavedError


def _attempt(job: Callable[..., Outcome], *arguments: object) -> Outcome | Exception:
    """Runs on a worker. The job's error is returned, so that it is not taken for a lost worker."""
    try:
        return job(*arguments)
    except Exception as error:
        return error


def _outcome(future: futures.Future[Outcome | Exception]) -> Outcome:
    try:
        outcome = future.result()
    except Exception as error:  # each executor has its own errors for a lost worker
        return f"Its worker failed ({type(error).__name__}: {first_line(error)}). Run it again."
    if isinstance(outcome, Exception):
        raise outcome
    # Tensors from another process each hold a file open, and their copies do not.
    return copy.deepcopy(outcome)


@contextmanager
def dask_executor(address: str) -> Iterator[futures.Executor]:
    """Dask gives the jobs of a worker that stops to the others."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "A scheduler needs Dask. Install it with: pip install 'dask[distributed]'."
        ) from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({first_line(error)}). Start one with "
            "`dask scheduler`, and give the address that it prints."
        ) from None
    with client:
        yield client.get_executor(pure=False)
