"""Prompts made ready for running circuits on."""

from collections.abc import Iterable

import torch
from torch import Tensor

from circuits.ablation.circuit import CircuitBatch, check_can_run_circuits, circuit_batches, route
from circuits.ablation.experiment import Columns, Experiment
from circuits.core.errors import InputError
from circuits.core.progress import Progress, silent, track
from circuits.core.statistics import NO_DIFFERENCE
from circuits.core.wiring import Circuit, Wiring
from circuits.discovery.figures import ENDS, MEASURED, Figures
from circuits.engine.gates import Route
from circuits.tasks.batching import Batch

STEP_TOKENS = 100  # the window tokens in one step of the search
STEP_TOKENS_BY_POSITION = 220  # of which a step computes only a few


class Evaluator:
    """Holds all of a task's prompts, in small batches that are each a sample of them."""

    def __init__(
        self, experiment: Experiment, wiring: Wiring | None = None, progress: Progress = silent
    ) -> None:
        """`wiring` is the model's own, unless circuits are by position."""
        self.experiment, self.task = experiment, experiment.task
        self.wiring = wiring = wiring or experiment.model.wiring
        plan, self.batches = experiment.model.plan(self.task.longest), []
        step = STEP_TOKENS if wiring.positions is None else STEP_TOKENS_BY_POSITION
        for batch in track(_deal(experiment, step), progress, "Running the prompts"):
            self.batches.append(CircuitBatch(experiment, plan, batch, wiring.positions))
            self.batches[-1].readout.keep_clean()
        self._ends = _gathered(experiment, ((each.batch, _ends(each)) for each in self.batches))
        self.empty_kl = _empty_kl(experiment, self._ends)
        self._judged: dict[bytes, Figures] = {}

    def route(self, support: Circuit) -> Route:
        return route(self.experiment, self.wiring, support)

    def judge(self, circuit: Circuit) -> Figures:
        """Runs the circuit for real, with every other edge ablated."""
        name = circuit.flatten().nonzero().numpy().tobytes()
        if name not in self._judged:
            steps = self.route(circuit)
            runs = ((x.batch, _measure(x, x.run(steps, circuit).final())) for x in self.batches)
            self._judged[name] = _figures(_gathered(self.experiment, runs) | self._ends)
        return self._judged[name]


def judge_once(
    experiment: Experiment, wiring: Wiring, circuit: Circuit, progress: Progress = silent
) -> Figures:
    """`Evaluator.judge` for a single circuit, holding one batch at a time."""
    steps, plan = route(experiment, wiring, circuit), experiment.model.plan(experiment.task.longest)
    batches = circuit_batches(experiment, plan, wiring.positions, progress=progress)
    runs = ((x.batch, _measure(x, x.run(steps, circuit).final()) | _ends(x)) for x in batches)
    columns = _gathered(experiment, runs)
    _empty_kl(experiment, columns)
    return _figures(columns)


def _measure(batch: CircuitBatch, final: Tensor) -> Columns:
    found = batch.readout.measure(batch.read(final), kl=True, agreement=True)
    return dict(zip(MEASURED, found, strict=True))


def _ends(batch: CircuitBatch) -> Columns:
    full, empty = _measure(batch, batch.clean), _measure(batch, batch.empty.resid)
    return dict(
        zip(ENDS, (full["metric"], full["accuracy"], empty["metric"], empty["kl"]), strict=True)
    )


def _gathered(experiment: Experiment, found: Iterable[tuple[Batch, Columns]]) -> Columns:
    columns = Columns()
    for batch, measured in found:
        experiment.gather(columns, batch, measured)
    return columns


def _figures(columns: Columns) -> Figures:
    return Figures({name: values.double().numpy() for name, values in columns.items()})


def _empty_kl(experiment: Experiment, ends: Columns) -> float:
    if not (kl := float(ends["kl_empty"].double().mean())) > NO_DIFFERENCE:
        raise InputError(
            f"With every edge ablated, the model predicts the same on {experiment.task.name}, so "
            "there is nothing for a circuit to explain. Give each prompt a corrupt pair that "
            "changes the answer."
        )
    return kl


def _deal(experiment: Experiment, tokens: int) -> list[Batch]:
    """Even batches of about this many window tokens, once it is known that all of them fit."""
    model, task, arch = experiment.model, experiment.task, experiment.model.arch
    whole = Batch(task, range(len(task)), torch.device("cpu"))
    inside = experiment.window(whole)
    total, step = int(inside.sum()), max(tokens, task.longest)
    stream = arch.n_layers * max(arch.d_model, arch.n_heads * arch.d_head)
    kept = stream * (4 * total + 2 * inside.numel()) + len(whole.reading.cells) * arch.d_vocab
    token = 10 * arch.n_heads * stream + 2 * arch.n_layers * arch.n_heads * task.longest
    check_can_run_circuits(experiment, 4 * (kept + step * (token + 4 * arch.d_vocab)))
    count = min(len(task), max(1, round(total / tokens)))
    return [Batch(task, range(first, len(task), count), model.device) for first in range(count)]
