"""Prompts made ready for running many circuits on."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from circuits.ablation.circuit import (
    AnyRoute,
    CircuitBatch,
    KeptCircuit,
    check_can_run_circuits,
    route,
)
from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import Circuit, ComputationGraph, NodeGraph
from circuits.core.devices import halving
from circuits.core.errors import InputError
from circuits.core.progress import track
from circuits.core.statistics import NO_DIFFERENCE
from circuits.discovery.metrics import ENDS, MEASURED, CircuitMetrics, copies_in
from circuits.discovery.sampled_kl import ROWS
from circuits.engine.plan import Plan
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.readout import Final
from circuits.tasks.task import Task

T = TypeVar("T")

STEP_TOKENS = 100  # the window tokens in one step of the search, on a CPU
STEP_TOKENS_BY_POSITION = 165  # of which a step computes only a few
_STEP_BYTES = 3 * 10**9  # a large model's steps take fewer tokens than those, to stay under this
_ROWS_AT_ONCE = 128  # of several runs' logits, for one larger product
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
        self.full_graph = full_graph or experiment.model.full_graph
        count, self._keep = plan_batches(experiment, self.full_graph, searched)
        self.batches: list[CircuitBatch] = []
        self.ends = self._hold(count)
        """By prompt: the measurements of the whole model and of the empty circuit."""
        self.empty_kl = _empty_kl(self.task, self.ends)
        self._judged: dict[bytes, CircuitMetrics] = {}

    def of(self, full_graph: ComputationGraph) -> "Evaluator":
        """The same prompts, for another graph with the same positions."""
        other = copy.copy(self)
        other.full_graph, other._judged = full_graph, {}
        return other

    @property
    def embedded(self) -> frozenset[int]:
        """The positions at which ablation changes the embedding."""
        return frozenset().union(*(each.empty.changed for each in self.batches))

    def route(self, support: Circuit) -> AnyRoute:
        return route(self.experiment, self.full_graph, support)

    def judge(self, circuit: Circuit) -> CircuitMetrics:
        """Runs the circuit for real, with all else ablated."""
        name = circuit.flatten().nonzero().numpy().tobytes()
        if name not in self._judged:
            kept = KeptCircuit(self.experiment, self.full_graph, circuit)
            found = self.retrying(
                lambda: by_prompt((x.batch, _measure(x, kept.final(x))) for x in self.batches)
            )
            self._judged[name] = _metrics(self.task, found | self.ends)
        return self._judged[name]

    def judge_without(
        self, circuit: Circuit, removals: Collection[Callable[[], Circuit]], label: str
    ) -> list[CircuitMetrics]:
        """A circuit of edges without each of these sets of them. Each is made when it is needed."""
        kept = KeptCircuit(self.experiment, self.full_graph, circuit)

        def runs(batch: CircuitBatch) -> Columns:
            finals = kept.finals_without(batch, (make() for make in track(removals, label)))
            reads = map(batch.read, finals)
            together = max(1, _ROWS_AT_ONCE // len(batch.batch.reading.cells))
            stacks = iter(lambda: [*islice(reads, together)], [])
            found = [_measure_read(batch, torch.stack(each)) for each in stacks]
            return {name: torch.cat([each[name] for each in found]) for name in MEASURED}

        if not removals:
            return []
        found = self.retrying(lambda: by_prompt((x.batch, runs(x)) for x in track(self.batches)))
        by_run = ({x: found[x][index] for x in MEASURED} for index in range(len(removals)))
        return [_metrics(self.task, each | self.ends) for each in by_run]

    def retrying(self, work: Callable[[], T]) -> T:
        """Work on `batches`, begun again on smaller ones whenever the device runs out of memory."""
        for attempt, _ in enumerate(halving(0)):
            if attempt and len(self.batches) < len(self.task):
                self._hold(min(len(self.task), 2 * len(self.batches)))
            with suppress(torch.OutOfMemoryError):
                return work()
        raise AssertionError("halving ends with an error")

    def _hold(self, count: int) -> Columns:
        names = self.full_graph.positions

        def prepare(batch: Batch, plan: Plan) -> tuple[CircuitBatch, Columns]:
            ready = CircuitBatch(self.experiment, plan, batch, names, unit=self.full_graph.unit)
            if self._keep:
                ready.readout.keep_clean()
            return ready, _ends(ready)

        def dealt() -> Iterator[tuple[Batch, Columns]]:
            model, plain = self.experiment.model, self.full_graph.positions is None
            rows = [*range(len(self.task))] if plain else self.task.shuffled_rows()
            for first in track(range(count)):
                own = rows[first::count]
                for batch, (ready, ends) in map_batches(
                    model, self.task, prepare, rows=own, tokens=lambda _: 2**31, patterns=False
                ):
                    self.batches.append(ready)
                    yield batch, ends

        self.batches.clear()
        return by_prompt(dealt())


def judge_once(kept: KeptCircuit) -> CircuitMetrics:
    """`Evaluator.judge` for a single circuit, holding one batch at a time."""
    columns = kept.measure(lambda batch, final: _measure(batch, final) | _ends(batch))
    _empty_kl(kept.experiment.task, columns)
    return _metrics(kept.experiment.task, columns)


def _measure(batch: CircuitBatch, final: Tensor) -> Columns:
    return _measure_read(batch, batch.read(final))


def _measure_read(batch: CircuitBatch, read: Final) -> Columns:
    found = batch.readout.measure(read, kl=True, agreement=True)
    return dict(zip(MEASURED, found, strict=True))


def _ends(batch: CircuitBatch) -> Columns:
    full, empty = _measure(batch, batch.clean), _measure(batch, batch.empty.resid)
    ends = full["metric"], full["accuracy"], empty["metric"], empty["kl"]
    return dict(zip(ENDS, ends, strict=True))


def _metrics(task: Task, columns: Columns) -> CircuitMetrics:
    per_prompt = {name: values.double().numpy() for name, values in columns.items()}
    return CircuitMetrics(per_prompt, copies_in(task))


def _empty_kl(task: Task, ends: Columns) -> float:
    if not (kl := float(ends["kl_empty"].double().mean())) > NO_DIFFERENCE:
        raise InputError(
            f"With every edge ablated, the model predicts the same on {task.name}, so there is "
            "nothing for a circuit to explain. Give each prompt a corrupt pair that changes the "
            "answer."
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


def plan_batches(
    experiment: Experiment, full_graph: ComputationGraph, searched: bool
) -> tuple[int, bool]:
    """How many even batches to make, once it is known that all of them fit in memory; and whether
    there is room to keep the model's own log-probabilities too."""
    model, task, arch = experiment.model, experiment.task, experiment.model.arch
    plan = model.plan(task.longest)
    least = STEP_TOKENS if full_graph.positions is None else STEP_TOKENS_BY_POSITION
    tokens = step_tokens(plan, least) if searched else max(least, plan.circuit_tokens)
    token_bytes = _gradient_bytes(plan) if searched else plan.circuit_bytes
    if searched and isinstance(full_graph, NodeGraph):  # the edges among a few nodes cost most
        token_bytes = 2 * plan.circuit_bytes
        tokens = min(tokens, max(1, _STEP_BYTES // token_bytes)) if tokens == least else tokens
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
    return min(len(task), max(1, round(total / tokens))), keep
