"""A batch made ready for running circuits on: only the circuit's edges carry the clean prompt."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.errors import UnsupportedModelError
from circuits.engine.gates import CircuitPass, FullyAblatedRun, Route
from circuits.engine.layouts import Window
from circuits.engine.plan import Plan
from circuits.models.memory import check_memory
from circuits.tasks.batching import Batch, map_batches
from circuits.tasks.positions import position_names
from circuits.tasks.readout import Final

T = TypeVar("T")


class CircuitBatch:
    """With `names`, gates have an axis in front, with one gate for each of those positions."""

    def __init__(
        self,
        experiment: Experiment,
        plan: Plan,
        batch: Batch,
        names: Sequence[str] | None = None,
        last: bool = False,
    ) -> None:
        """`last` also runs each prompt's last token, where the metric does not read it."""
        model, self.batch = experiment.model, batch
        groups = None if names is None else batch.name_indices(names)
        self.window = Window(experiment.window(batch, last), groups)
        clean = experiment.prepare(plan, batch, model.full_graph.writers, self.window)
        self.network, self.readout = model.network, clean.readout
        self._rough = model.rough_network
        embed, self.clean = clean.clean.resids[0], clean.clean.resids[model.arch.n_layers]
        self.empty = FullyAblatedRun(
            self.network, self.window, embed, clean.replacement, clean.where
        )

    def run(self, route: Route, gates: Tensor, alpha: float = 1.0) -> CircuitPass:
        """A run for gradients is in the model's chosen precision, and any other is in float32."""
        network = self._rough if torch.is_grad_enabled() else self.network
        return CircuitPass(network, route, gates, self.empty, alpha)

    def read(self, final: Tensor) -> Final:
        return self.window.read(final, self.batch.read)


def route(experiment: Experiment, full_graph: ComputationGraph, support: Circuit) -> Route:
    """What to compute for gates that are open only within `support`."""
    return Route(full_graph, support, experiment.ablation == "resample", experiment.model.device)


def full_graph_of(
    experiment: Experiment, by_position: bool, last: bool = False
) -> ComputationGraph:
    """The model's full graph, by the task's named positions if asked.

    `last` says that the logits at each prompt's last token are read, whatever the metric.
    """
    task, full_graph = experiment.task, experiment.model.full_graph
    if not by_position:
        return full_graph
    names, batch = position_names(task), Batch(task, range(len(task)), torch.device("cpu"))
    labels = batch.name_indices(names)
    named = labels[..., None] == torch.arange(len(names))
    precedes = torch.einsum("spa,spb->ab", (named.cumsum(1) > 0).float(), named.float()) > 0
    scored = named[batch.read].any(0)
    scored[-1] |= last
    return full_graph.by_position(names, precedes, scored)


def map_circuit_batches(
    experiment: Experiment,
    work: Callable[[CircuitBatch], T],
    names: Sequence[str] | None = None,
    last: bool = False,
) -> Iterator[tuple[Batch, T]]:
    """What `work` finds on all of the task's prompts, holding one batch at a time."""
    model, task = experiment.model, experiment.task
    plan = model.plan(task.longest, patterns=False)
    check_can_run_circuits(experiment, plan.circuit_bytes * plan.length)
    return map_batches(
        model,
        task,
        lambda batch, plan: work(CircuitBatch(experiment, plan, batch, names, last)),
        tokens=lambda plan: plan.circuit_tokens,
        patterns=False,
    )


def check_can_run_circuits(experiment: Experiment, needed: int) -> None:
    """Refuses, before any work, a model that has no full graph or a task too large for memory."""
    model, task = experiment.model, experiment.task
    attention = model.attention(0)
    if attention.post_norm.kind != "none" and attention.o.bias is not None:
        raise UnsupportedModelError(
            f"{model.name} adds a bias between its heads and the norm that follows them, so its "
            "layers are not sums of heads. Use another model."
        )
    count = f"{len(task):,} prompt{'s' * (len(task) > 1)}"
    what = f"Running circuits on {count} of up to {task.longest:,} tokens"
    check_memory(needed, model.device, what, "Use fewer or shorter prompts.")
