"""Prompts made ready for running circuits on."""

import torch
from torch import Tensor

from circuits.ablation.circuit import (
    CircuitBatch,
    check_can_run_circuits,
    map_circuit_batches,
    route,
)
from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.errors import InputError
from circuits.core.progress import track
from circuits.core.statistics import NO_DIFFERENCE
from circuits.discovery.metrics import ENDS, MEASURED, CircuitMetrics
from circuits.discovery.sampled_kl import ROWS
from circuits.engine.gates import Route
from circuits.engine.plan import Plan
from circuits.tasks.batching import Batch, Columns, by_prompt

STEP_TOKENS = 100  # the window tokens in one step of the search, on a CPU
STEP_TOKENS_BY_POSITION = 165  # of which a step computes only a few
_BYTES_A_GATE = 40  # its two attributions, a step's value and gradient, and its place in the orders


class Evaluator:
    """Holds all of a task's prompts, in small batches that are each a sample of them."""

    def __init__(
        self,
        experiment: Experiment,
        full_graph: ComputationGraph | None = None,
        searched: bool = True,
    ) -> None:
        """`full_graph` is the model's own, unless circuits are by position.

        Prompts that are not `searched` need no gradients, and go in larger batches.
        """
        self.experiment, self.task = experiment, experiment.task
        self.full_graph = full_graph = full_graph or experiment.model.full_graph
        plan, self.batches = experiment.model.plan(self.task.longest), []
        batches, keep = deal(experiment, full_graph, searched)
        for batch in track(batches, "Running the prompts"):
            self.batches.append(CircuitBatch(experiment, plan, batch, full_graph.positions))
            if keep:
                self.batches[-1].readout.keep_clean()
        self._ends = by_prompt((each.batch, _ends(each)) for each in self.batches)
        self.empty_kl = _empty_kl(experiment, self._ends)
        self._judged: dict[bytes, CircuitMetrics] = {}

    def route(self, support: Circuit) -> Route:
        return route(self.experiment, self.full_graph, support)

    def judge(self, circuit: Circuit) -> CircuitMetrics:
        """Runs the circuit for real, with every other edge ablated."""
        name = circuit.flatten().nonzero().numpy().tobytes()
        if name not in self._judged:
            steps = self.route(circuit)
            runs = ((x.batch, _measure(x, x.run(steps, circuit).final())) for x in self.batches)
            self._judged[name] = _figures(by_prompt(runs) | self._ends)
        return self._judged[name]


def judge_once(
    experiment: Experiment, full_graph: ComputationGraph, circuit: Circuit
) -> CircuitMetrics:
    """`Evaluator.judge` for a single circuit, holding one batch at a time."""
    steps = route(experiment, full_graph, circuit)

    def work(batch: CircuitBatch) -> Columns:
        return _measure(batch, batch.run(steps, circuit).final()) | _ends(batch)

    columns = by_prompt(map_circuit_batches(experiment, work, full_graph.positions))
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


def _figures(columns: Columns) -> CircuitMetrics:
    return CircuitMetrics({name: values.double().numpy() for name, values in columns.items()})


def _empty_kl(experiment: Experiment, ends: Columns) -> float:
    if not (kl := float(ends["kl_empty"].double().mean())) > NO_DIFFERENCE:
        raise InputError(
            f"With every edge ablated, the model predicts the same on {experiment.task.name}, so "
            "there is nothing for a circuit to explain. Give each prompt a corrupt pair that "
            "changes the answer."
        )
    return kl


def step_tokens(plan: Plan, least: int) -> int:
    """A CPU gains most from many small steps. A GPU takes as long over a batch that fills it."""
    if plan.device.type == "cpu":
        return least
    return max(least, min(plan.circuit_tokens, plan.budget // 2 // _gradient_bytes(plan)))


def _gradient_bytes(plan: Plan) -> int:
    """For each token of a run of every edge that keeps its gradients: each head has its inputs."""
    width = max(plan.d_model, plan.n_heads * plan.d_head)
    return 4 * plan.n_layers * plan.n_heads * (10 * width + 2 * plan.length)


def deal(
    experiment: Experiment, full_graph: ComputationGraph, searched: bool
) -> tuple[list[Batch], bool]:
    """Even batches, once it is known that all of them fit in memory; and whether there is room
    to keep the model's own log-probabilities too."""
    model, task, arch = experiment.model, experiment.task, experiment.model.arch
    plan = model.plan(task.longest)
    least = STEP_TOKENS if full_graph.positions is None else STEP_TOKENS_BY_POSITION
    tokens = step_tokens(plan, least) if searched else max(least, plan.circuit_tokens)
    token_bytes = _gradient_bytes(plan) if searched else plan.circuit_bytes
    whole = Batch(task, range(len(task)), torch.device("cpu"))
    inside = experiment.window(whole)
    total = int(inside.sum())
    step = max(min(tokens, total), task.longest)
    stream = arch.n_layers * max(arch.d_model, arch.n_heads * arch.d_head)
    held = 4 * stream * (4 * total + 2 * inside.numel()) + _BYTES_A_GATE * full_graph.edges.numel()
    working = step * token_bytes + 16 * min(step, ROWS) * arch.d_vocab
    logits = 4 * len(whole.reading.cells) * arch.d_vocab
    keep = logits <= plan.scratch / 2  # the held-out prompts take as much again
    check_can_run_circuits(experiment, held + working + logits * keep)
    count = min(len(task), max(1, round(total / tokens)))
    rows = (range(first, len(task), count) for first in range(count))
    return [Batch(task, each, model.device) for each in rows], keep
