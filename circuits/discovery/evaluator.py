"""Prompts made ready for running circuits on, and the figures that a circuit is judged by."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from circuits.ablation.circuit import CircuitBatch, check_can_run_circuits, circuit_batches, route
from circuits.ablation.experiment import Experiment
from circuits.core.errors import InputError
from circuits.core.progress import Progress, silent, track
from circuits.core.statistics import NO_DIFFERENCE
from circuits.core.wiring import Circuit
from circuits.engine.gates import Route
from circuits.tasks.batching import Batch

STEP_TOKENS = 100  # the window tokens in one step of the search


@dataclass(frozen=True)
class Figures:
    faithfulness: float  # NaN where ablating everything leaves the metric as it was
    kl_recovered: float
    metric: float


@dataclass(frozen=True)
class Scale:
    """What 0 and 1 mean: the empty circuit and the whole model, as means over prompts."""

    full_metric: float
    empty_metric: float
    empty_kl: float

    @classmethod
    def of(cls, experiment: Experiment, ends: Iterable[Tensor]) -> "Scale":
        scale = cls(*_means(ends))
        if not scale.empty_kl > NO_DIFFERENCE:
            raise InputError(
                f"With every edge ablated, the model predicts the same on {experiment.task.name}, "
                "so there is nothing for a circuit to explain. Give each prompt a corrupt pair "
                "that changes the answer."
            )
        return scale

    def figures(self, measured: Iterable[Tensor]) -> Figures:
        metric, kl = _means(measured)
        gap = self.full_metric - self.empty_metric
        share = (metric - self.empty_metric) / gap if abs(gap) > NO_DIFFERENCE else math.nan
        return Figures(share + 0.0, 1 - kl / self.empty_kl, metric)  # −0.0 would print its sign


class Evaluator:
    """Holds all of a task's prompts, in small batches that are each a sample of them."""

    def __init__(self, experiment: Experiment, progress: Progress = silent) -> None:
        self.experiment, self.task, self.wiring = (
            experiment,
            experiment.task,
            experiment.model.wiring,
        )
        plan, self.batches = experiment.model.plan(self.task.longest), []
        for batch in track(_deal(experiment), progress, "Running the prompts"):
            self.batches.append(CircuitBatch(experiment, plan, batch))
            self.batches[-1].readout.keep_clean()
        self.scale = Scale.of(experiment, map(_ends, self.batches))
        self._judged: dict[bytes, Figures] = {}

    def route(self, support: Circuit) -> Route:
        return route(self.experiment, support)

    def judge(self, circuit: Circuit) -> Figures:
        """Runs the circuit for real, with every other edge ablated."""
        name = circuit.flatten().nonzero().numpy().tobytes()
        if name not in self._judged:
            steps = self.route(circuit)
            runs = (_measure(each, each.run(steps, circuit).final()) for each in self.batches)
            self._judged[name] = self.scale.figures(runs)
        return self._judged[name]


def judge_once(
    experiment: Experiment, circuit: Circuit, progress: Progress = silent
) -> tuple[Figures, Scale]:
    """`Evaluator.judge` for a single circuit, holding one batch at a time."""
    steps, ends, measured = route(experiment, circuit), [], []
    plan = experiment.model.plan(experiment.task.longest)
    for each in circuit_batches(experiment, plan, progress=progress):
        ends.append(_ends(each))
        measured.append(_measure(each, each.run(steps, circuit).final()))
    scale = Scale.of(experiment, ends)
    return scale.figures(measured), scale


def _measure(batch: CircuitBatch, final: Tensor) -> Tensor:
    """Each prompt's metric and KL."""
    return torch.stack(batch.readout.measure(batch.read(final), kl=True)[:2])


def _ends(batch: CircuitBatch) -> Tensor:
    """Each prompt's metric in the whole model, then its metric and KL in the empty circuit."""
    full = batch.readout.metric(batch.readout.clean)
    return torch.cat([full[None], _measure(batch, batch.empty.resid)])


def _means(batches: Iterable[Tensor]) -> list[float]:
    return torch.cat(list(batches), -1).cpu().double().mean(-1).tolist()


def _deal(experiment: Experiment) -> list[Batch]:
    """Even batches of about `STEP_TOKENS` window tokens, once it is known that all of them fit."""
    model, task, arch = experiment.model, experiment.task, experiment.model.arch
    whole = Batch(task, range(len(task)), torch.device("cpu"))
    inside = experiment.window(whole)
    total, step = int(inside.sum()), max(STEP_TOKENS, task.longest)
    stream = arch.n_layers * max(arch.d_model, arch.n_heads * arch.d_head)
    kept = stream * (4 * total + 2 * inside.numel()) + len(whole.reading.cells) * arch.d_vocab
    token = 10 * arch.n_heads * stream + 2 * arch.n_layers * arch.n_heads * task.longest
    check_can_run_circuits(experiment, 4 * (kept + step * (token + 4 * arch.d_vocab)))
    count = min(len(task), max(1, round(total / STEP_TOKENS)))
    return [Batch(task, range(first, len(task), count), model.device) for first in range(count)]
