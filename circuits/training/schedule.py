"""Runs one job for each checkpoint, here or on an executor, and saves each result as it comes."""

from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from circuits.core.cache import Entry, cached
from circuits.core.cluster import LostWorkerError, as_finished
from circuits.core.progress import portion, track
from circuits.training.series import Source

Questions = Mapping[str, Any]
"""What to find out about a checkpoint. Each question's `repr` is part of its answer's key."""

Answers = dict[str, Entry]
Outcome = Answers | str  # or why there are none


@dataclass(frozen=True)
class Schedule:
    job: Callable[..., Outcome]  # takes a source and questions
    setting: object  # whatever else the answers depend on, as JSON
    executor: futures.Executor | None = None

    def ask(self, sources: Sequence[Source], questions: Questions) -> dict[int, Outcome]:
        """By step. A checkpoint is loaded only for the questions that have no saved answer."""
        saved = {source: self._saved(source, questions) for source in sources}
        outcomes: dict[int, Outcome] = {source.step: saved[source] for source in sources}
        work = {
            source: missing
            for source in sources
            if (missing := {name: q for name, q in questions.items() if name not in saved[source]})
        }
        start = 1 - len(work) / max(1, len(sources))
        with portion(start, 1), closing(self._finished(work)) as finished:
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

    def _finished(self, work: Mapping[Source, Questions]) -> Any:
        """A generator of each source with its outcome, as they finish."""
        if self.executor is None:
            for source, questions in track(work.items(), "Measuring the checkpoints"):
                yield source, self.job(source, questions)
            return
        jobs = {source: partial(self.job, source, asked) for source, asked in work.items()}
        with closing(as_finished(self.executor, jobs)) as finished:
            for source, outcome in finished:
                lost = isinstance(outcome, LostWorkerError)
                yield source, f"Its worker failed ({outcome}). Run it again." if lost else outcome


class _NotSavedError(Exception):
    pass


def _not_saved() -> Entry:
    raise _NotSavedError
