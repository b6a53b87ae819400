"""Sends an experiment's work to other processes, each of which loads the model for itself."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from circuits.core.cluster import LostWorkerError, as_finished
from circuits.core.devices import analysis_mode
from circuits.core.errors import InputError
from circuits.models.loading import load
from circuits.models.model import Model

if TYPE_CHECKING:
    from circuits.ablation.experiment import Experiment

T = TypeVar("T")

_ONE_AT_A_TIME = threading.Lock()  # a worker's threads would each take the whole memory budget
_latest: dict[str, "Experiment"] = {}  # a worker's last one, with its model and means


@dataclass(frozen=True)
class _Recipe:
    """An experiment, with the model's name in place of the model."""

    source: str
    fingerprint: str
    options: dict[str, Any]
    make: Callable[[Model], "Experiment"]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def run(self, job: Callable[["Experiment"], T]) -> T:
        with _ONE_AT_A_TIME, analysis_mode():
            if self.token not in _latest:
                _latest.clear()
                model = load(self.source, **self.options)
                if model.fingerprint != self.fingerprint:
                    raise InputError(
                        f"On a worker, {self.source} holds other weights than it does here. Give "
                        "every worker the same files, under the same name."
                    )
                _latest[self.token] = self.make(model)
            return job(_latest[self.token])


def on_workers(
    workers: Executor, experiment: "Experiment", jobs: Sequence[Callable[["Experiment"], T]]
) -> Iterator[T]:
    """Each job's result, in the jobs' order. A job must be picklable."""
    model = experiment.model
    if model.source is None:
        raise InputError(
            f"Workers load a model by its name, and {model.name} was given as an object. Save it "
            "in a folder that they can read, and give that."
        )
    recipe = _Recipe(
        model.source, model.fingerprint, model.placement.options(), experiment.recipe()
    )
    sent = {index: partial(recipe.run, job) for index, job in enumerate(jobs)}
    early, due = dict[int, T](), 0
    with closing(as_finished(workers, sent)) as finished:
        for index, outcome in finished:
            if isinstance(outcome, LostWorkerError):
                raise InputError(f"A worker failed ({outcome}). Run it again.")
            early[index] = outcome
            while due in early:
                yield early.pop(due)
                due += 1
