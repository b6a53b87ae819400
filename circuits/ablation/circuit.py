"""The one way to run a circuit: only its edges, or its nodes, carry the clean prompt."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from circuits.ablation.experiment import Experiment
from circuits.core.computation_graph import Circuit, ComputationGraph, NodeGraph
from circuits.core.errors import UnsupportedModelError
from circuits.core.parts import EMBED, Node, Part
from circuits.engine.fully_ablated import FullyAblatedRun
from circuits.engine.gates import CircuitPass, Route
from circuits.engine.layouts import Window
from circuits.engine.node_gates import NodePass, NodeRoute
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
        self.empty = FullyAblatedRun(
            self.network, self.window, embed, clean.replacement, clean.where, as_it_is
        )

    def run(self, route: AnyRoute, gates: Tensor, alpha: float = 1.0) -> CircuitPass | NodePass:
        """A run for gradients is in the model's chosen precision, and any other is in float32.

        `alpha` is a point on the way from the fully ablated run to this one: of the embedding in a
        circuit of edges, and of every gate in one of nodes.
        """
        network = self._rough if torch.is_grad_enabled() else self.network
        if isinstance(route, NodeRoute):
            return NodePass(network, route, gates * alpha, self.empty)
        return CircuitPass(network, route, gates, self.empty, alpha)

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
        as_edges: bool = False,
    ) -> "KeptCircuit":
        """`kept` is all edges or all nodes, and `last` is as for `full_graph_of`.

        Nodes are run as the edges out of them if `as_edges`, or if less than a node is removed.
        """
        of_nodes = any(isinstance(part.what, Node) for part in kept)
        by_position = of_nodes or any(part.at for part in (*kept, *removed))
        full_graph = full_graph_of(experiment, by_position, last)
        if (
            of_nodes
            and not as_edges
            and all(isinstance(x.what, Node) and x.what != EMBED for x in removed)
        ):
            full_graph = NodeGraph(full_graph)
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
            ready = CircuitBatch(experiment, plan, batch, self.full_graph.positions, last)
            return work(ready, self.final(ready))

        return by_prompt(
            map_batches(
                model, experiment.task, run, tokens=lambda x: x.circuit_tokens, patterns=False
            )
        )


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
