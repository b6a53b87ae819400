"""The one way to run a circuit: only its edges, or its nodes, carry the clean prompt."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import Circuit, ComputationGraph, NodeGraph
from circuits.core.errors import InputError, UnsupportedModelError
from circuits.core.parts import EMBED, Edge, Node, Part
from circuits.engine.fully_ablated import FullyAblatedRun
from circuits.engine.gates import CircuitPass, Route
from circuits.engine.layouts import Window
from circuits.engine.loop import Network
from circuits.engine.node_gates import NodePass, NodeRoute
from circuits.engine.outputs import Outputs
from circuits.engine.plan import Plan
from circuits.engine.reruns import Rerun
from circuits.models.memory import check_memory
from circuits.tasks.batching import Batch, Columns, by_prompt, map_batches
from circuits.tasks.positions import position_names
from circuits.tasks.readout import Final

AnyRoute = Route | NodeRoute


class CircuitBatch:
    """With `names`, gates have an axis in front, with one gate for each of those positions."""

    def __init__(
        self,
        experiment: Experiment,
        plan: Plan,
        batch: Batch,
        names: Sequence[str] | None = None,
        last: bool = False,
        unit: str = "edge",
    ) -> None:
        """`last` also runs each prompt's last token, where the metric does not read it."""
        model, self.batch = experiment.model, batch
        groups = None if names is None else batch.name_indices(names)
        self.window = Window(experiment.window(batch, last), groups)
        # With every node resampled, a pair of its prompt's length just runs as it is.
        as_it_is = experiment.ablation == "resample" and batch.lined_up is None
        writers = [] if as_it_is else model.full_graph.writers
        clean = experiment.prepare(plan, batch, writers, self.window)
        self.network, self.readout = model.network, clean.readout
        self._rough = model.rough_network
        embed, self.clean = clean.clean.resids[0], clean.clean.resids[model.arch.n_layers]
        given = batch, self.window, embed, clean.replacement
        self.empty = fully_ablated(experiment, *given, unit, as_it_is)

    def run(self, route: AnyRoute, gates: Tensor, alpha: float = 1.0) -> CircuitPass | NodePass:
        """A run for gradients is in the model's chosen precision, and any other is in float32.

        `alpha` is a point on the way from the fully ablated run to this one: of the embedding in a
        circuit of edges, and of every gate in one of nodes.
        """
        network = self._rough if torch.is_grad_enabled() else self.network
        return run_circuit(network, route, gates, self.empty, alpha)

    def read(self, final: Tensor) -> Final:
        return self.window.read(final, self.batch.read)


class KeptCircuit:
    """A circuit, ready to be run on any of an experiment's prompts with all else ablated."""

    def __init__(
        self, experiment: Experiment, full_graph: ComputationGraph, circuit: Circuit
    ) -> None:
        self.experiment, self.full_graph, self.circuit = experiment, full_graph, circuit
        self.route = route(experiment, full_graph, circuit)

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        kept: Sequence[Part],
        removed: Sequence[Part] = (),
        last: bool = False,
        unit: str = "edge",
    ) -> "KeptCircuit":
        """`kept` is all of one `unit`, and `last` is as for `full_graph_of`.

        Nodes are run as the edges out of them if less than a node is removed.
        """
        of_nodes = unit != "edge"
        by_position = of_nodes or any(part.at for part in (*kept, *removed))
        full_graph = full_graph_of(experiment, by_position, last)
        for part in (*kept, *removed):
            check_unit(part, unit)
        if of_nodes and all(isinstance(x.what, Node) and x.what != EMBED for x in removed):
            full_graph = in_units(experiment, full_graph, unit)
        elif of_nodes:
            kept = [*kept, Part(EMBED)]
        return cls(experiment, full_graph, full_graph.circuit(kept) & ~full_graph.circuit(removed))

    def final(self, batch: CircuitBatch) -> Tensor:
        """The last layer's output, in the batch's window."""
        return batch.run(self.route, self.circuit).final()

    def finals_without(self, batch: CircuitBatch, removals: Iterable[Circuit]) -> Iterator[Tensor]:
        """`final` without each of these sets of edges in turn."""
        smaller = (self.circuit & ~removed for removed in removals)
        # Lined up from a pair of another length, a node with no input is recorded and not run.
        if isinstance(self.route, NodeRoute) or batch.batch.lined_up is not None:
            return (KeptCircuit(self.experiment, self.full_graph, x).final(batch) for x in smaller)
        run = partial(Rerun, batch.network, self.route, empty=batch.empty)
        first = run(self.circuit)
        return (run(circuit, first=first).final() for circuit in smaller)

    def measure(
        self, work: Callable[[CircuitBatch, Tensor], Columns], last: bool = False
    ) -> Columns:
        """What `work` finds from `final` on all of the prompts, holding one batch at a time."""
        experiment, model = self.experiment, self.experiment.model
        plan = model.plan(experiment.task.longest, patterns=False)
        check_can_run_circuits(experiment, plan.circuit_bytes * plan.length)

        def run(batch: Batch, plan: Plan) -> Columns:
            ready = CircuitBatch(
                experiment, plan, batch, self.full_graph.positions, last, self.full_graph.unit
            )
            return work(ready, self.final(ready))

        return by_prompt(
            map_batches(
                model, experiment.task, run, tokens=lambda x: x.circuit_tokens, patterns=False
            )
        )


def fully_ablated(
    experiment: Experiment,
    batch: Batch,
    window: Window,
    embed: Tensor,
    replacement: Outputs,
    unit: str,
    as_it_is: bool = False,
) -> FullyAblatedRun:
    """With every neuron at zero, an MLP still writes its bias."""
    model, ablation, neurons = experiment.model, experiment.ablation, None
    mlps = [node for node in model.full_graph.writers if node.is_mlp]
    if unit == "neuron" and ablation == "mean":
        one_each = (Node.neuron(node.layer, 0) for node in mlps)
        experiment.means.take(model, frozenset([*model.full_graph.writers, *one_each]))
        neurons = experiment.means.of_neurons(batch, window)
    elif unit == "neuron" and ablation == "zero":
        zeros = {x.layer: embed.new_zeros(1, model.n_neurons(x.layer)) for x in mlps}
        blocks: Any = model.network.blocks
        biases = {layer: blocks[layer].mlp.write(values)[0] for layer, values in zeros.items()}
        replacement = replace(replacement, mlps=biases)
        neurons = zeros, torch.zeros_like(window.positions)
    where = window.select(batch.after_first if ablation == "mean" else batch.real)
    given = model.network, window, embed, replacement, where
    return FullyAblatedRun(*given, as_it_is, neurons, queries=not window.grouped)


def run_circuit(
    network: Network, route: AnyRoute, gates: Tensor, empty: FullyAblatedRun, alpha: float = 1.0
) -> CircuitPass | NodePass:
    if isinstance(route, NodeRoute):
        return NodePass(network, route, gates * alpha, empty)
    return CircuitPass(network, route, gates, empty, alpha)


def in_units(experiment: Experiment, of_edges: ComputationGraph, unit: str) -> ComputationGraph:
    """A full graph by position, as the one whose circuits are sets of this unit."""
    if unit == "edge":
        return of_edges
    return NodeGraph(of_edges, experiment.model.n_neurons if unit == "neuron" else None)


def check_unit(part: Part, unit: str) -> None:
    """Refuses a part that a circuit of this unit has no place for."""
    ends = part.what[:2] if isinstance(part.what, Edge) else [part.what]
    if unit != "neuron" and any(node.is_neuron or node.is_resid for node in ends):
        raise InputError(f"This circuit is of heads and whole MLPs, so it has no {part}.")
    if unit == "neuron" and not (len(ends) == 1 and (ends[0].is_head or ends[0].is_neuron)):
        raise InputError(f"This circuit is of heads and neurons, so it has no {part}.")


def route(experiment: Experiment, full_graph: ComputationGraph, support: Circuit) -> AnyRoute:
    """What to compute for gates that are open only within `support`."""
    if isinstance(full_graph, NodeGraph):
        return NodeRoute(full_graph, support, experiment.model.device)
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
