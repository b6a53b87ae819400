"""The full graph of a model: who writes to the residual stream, and who can read them.

A value for every edge is a (reader, writer) matrix. Both axes are in the order of computation, so
a reader's possible writers are a prefix of its row. These matrices live on the CPU. By position,
they have an axis in front, for the position at which the writer's output is read.
"""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.parts import EMBED, INTO, KINDS, LOGITS, Edge, Node, Part

Circuit = Bool[Tensor, "... reader writer"]


@dataclass(frozen=True)
class Stage:
    """Nodes that are computed together: one layer's heads, its MLP, or the logits."""

    node: Node  # the first of them
    readers: slice  # for heads: every Q input, then every K, then every V
    writers: slice
    sees: int  # it can read this many writers
    coupled: bool  # a norm after the heads' sum ties each one's output to all the others


class ComputationGraph:
    unit = "edge"
    """What its circuits are sets of."""

    def __init__(
        self, n_heads: int, mlps: Sequence[bool], parallel: bool = False, coupled: bool = False
    ) -> None:
        """`mlps` says which layers have one, and `parallel` that it reads its layer's input."""
        self.writers: list[Node] = [EMBED]
        self.readers: list[tuple[Node, str]] = []
        self.stages: list[Stage] = []
        self._sees: list[int] = []
        for layer, has_mlp in enumerate(mlps):
            before = len(self.writers)
            self._add([Node.head(layer, head) for head in range(n_heads)], before, coupled)
            if has_mlp:
                self._add([Node.mlp(layer)], before if parallel else len(self.writers))
        self._add([LOGITS], len(self.writers))
        self.reader_index = {reader: index for index, reader in enumerate(self.readers)}
        self.writer_index = {writer: index for index, writer in enumerate(self.writers)}
        self.n_edges = sum(self._sees)
        self.positions: tuple[str, ...] | None = None
        self.precedes = torch.ones(1, 1, dtype=torch.bool)

    def by_position(
        self,
        names: Sequence[str],
        precedes: Bool[Tensor, "position position"],
        scored: Bool[Tensor, "position"],
    ) -> "ComputationGraph":
        """The same graph with each edge once for each named position, the prompts' last one last.

        `precedes[a, b]` says that some token at `b` can attend to one at `a`, and `scored` that
        the logits are read there.
        """
        full_graph = copy.copy(self)
        full_graph.positions, full_graph.precedes = tuple(names), precedes
        full_graph.edges = self.edges.repeat(len(names), 1, 1)
        full_graph.edges[~scored, -1] = False
        full_graph.n_edges = int(full_graph.edges.sum())
        return full_graph

    def _add(self, nodes: list[Node], sees: int, coupled: bool = False) -> None:
        first_reader, first_writer = len(self.readers), len(self.writers)
        kinds = KINDS if nodes[0].is_head else (INTO,)
        self.readers += [(node, kind) for kind in kinds for node in nodes]
        self.writers += [node for node in nodes if node != LOGITS]
        self._sees += [sees] * (len(self.readers) - first_reader)
        readers = slice(first_reader, len(self.readers))
        writers = slice(first_writer, len(self.writers))
        self.stages.append(Stage(nodes[0], readers, writers, sees, coupled))

    @cached_property
    def edges(self) -> Circuit:
        """Every edge that exists. Do not change it in place."""
        return torch.arange(len(self.writers)) < torch.tensor(self._sees)[:, None]

    def nothing(self) -> Circuit:
        front = [] if self.positions is None else [len(self.positions)]
        return torch.zeros(*front, len(self.readers), len(self.writers), dtype=torch.bool)

    def edge(self, reader: int, writer: int) -> Edge:
        return Edge(self.writers[writer], *self.readers[reader])

    def part(self, index: int) -> Part:
        """The edge, and any position, at an index into a flattened circuit."""
        position, cell = divmod(index, len(self.readers) * len(self.writers))
        edge = self.edge(*divmod(cell, len(self.writers)))
        return Part(edge, None if self.positions is None else self.positions[position])

    def edges_at(self, indices: Sequence[int]) -> list[Edge]:
        """By their place in `edges.nonzero()`, without making that matrix."""
        starts = [0, *accumulate(self._sees)]
        readers = [bisect_right(starts, index) - 1 for index in indices]
        return [self.edge(r, index - starts[r]) for r, index in zip(readers, indices, strict=True)]

    def sources(self, reader: Node, kind: str) -> list[Node]:
        """The writers that one input can read."""
        return self.writers[: self._sees[self.reader_index[reader, kind]]]

    def check(self, part: Node | Edge) -> None:
        """Refuses an edge that this model lacks, or a node that writes nothing in it."""
        if isinstance(part, Edge):
            self.locate(part)
        elif part == LOGITS:
            raise InputError("logits writes nothing. Name an edge into it, such as L0H0:logits.")
        elif part not in self.writer_index:
            raise InputError(
                f"This model has no {'head ' * part.is_head}{part}. Its nodes run from "
                f"{self.writers[1]} to {self.writers[-1]}, between embed and logits."
            )

    def locate(self, edge: Edge) -> tuple[int, int]:
        """An edge's (reader, writer), checked against the model."""
        for node in (edge.writer, edge.reader):
            if node != LOGITS:
                self.check(node)
        reader, writer = self.reader_index[edge.reader, edge.kind], self.writer_index[edge.writer]
        if writer >= self._sees[reader]:
            raise InputError(
                f"{edge.reader} cannot read {edge.writer}: in this model a layer's MLP runs beside "
                "its heads, and reads only earlier layers."
            )
        return reader, writer

    def circuit(self, parts: Iterable[Part | Edge]) -> Circuit:
        """These edges, and all the edges out of these nodes, each at its position or at all."""
        circuit, names = self.nothing(), self.positions or ()
        cells = self._stacked(circuit).numpy()  # which is much quicker to set one by one
        for what, position in (Part(each) if isinstance(each, Edge) else each for each in parts):
            at = slice(None) if position is None else names.index(position)
            if isinstance(what, Edge):
                cells[at, *self.locate(what)] = True
            else:
                cells[at, :, self.writer_index[what]] = True
        return circuit & self.edges

    def between(self, circuit: Circuit) -> Circuit:
        """Every edge between the nodes that a connected circuit already holds."""
        writers = self._stacked(circuit).any(1)
        writers[:, 0] = True
        readers = torch.ones(len(writers), len(self.readers), dtype=torch.bool)
        for stage in self.stages[:-1]:
            readers[:, stage.readers] = _inputs_of(stage, writers[:, stage.writers], self.precedes)
        return self.edges & (writers[:, None] & readers[:, :, None]).view_as(circuit)

    def connected(self, circuit: Circuit) -> Circuit:
        """The edges that lie on a path from the embedding to the logits."""
        reached = self._reached(self._stacked(circuit), self.precedes, coupling=False)
        return self._reaching_logits(reached, self.precedes, coupling=False).view_as(circuit)

    def effective(self, circuit: Circuit, self_consistent: bool) -> Circuit:
        """The edges that can change the logits, with the positions' axis. A run may skip the rest.

        `self_consistent` says that a node whose inputs are all ablated writes its own ablated
        value, as holds when those values come from a run on another prompt.
        """
        circuit = self._stacked(circuit)
        # Whatever the prompts, the last position comes before no other.
        precedes = torch.ones(len(circuit), len(circuit), dtype=torch.bool)
        precedes[-1, :-1] = False
        circuit = self._reached(circuit, precedes, True) if self_consistent else circuit
        return self._reaching_logits(circuit, precedes, True)

    def _stacked(self, circuit: Circuit) -> Circuit:
        return circuit.view(-1, len(self.readers), len(self.writers))

    def _reached(self, circuit: Circuit, precedes: Tensor, coupling: bool) -> Circuit:
        """Drops the edges out of nodes that nothing from the embedding reaches."""
        reached = torch.zeros(len(circuit), len(self.writers), dtype=torch.bool)
        reached[:, 0] = True
        for stage in self.stages[:-1]:
            inputs = (circuit[:, stage.readers] & reached[:, None]).any(2)
            inputs = inputs.unflatten(1, (3 if stage.node.is_head else 1, -1))
            attended = precedes[:, :, None] & inputs[:, 1:].any(1)[:, None]
            nodes = inputs[:, 0] | attended.any(0)
            reached[:, stage.writers] = nodes.any(1, True) if coupling and stage.coupled else nodes
        return circuit & reached[:, None]

    def _reaching_logits(self, circuit: Circuit, precedes: Tensor, coupling: bool) -> Circuit:
        """Drops the edges into nodes that do not reach the logits."""
        circuit = circuit.clone()
        for stage in reversed(self.stages[:-1]):
            read = circuit[:, stage.readers.stop :, stage.writers].any(1)
            read = read.any(1, True).expand_as(read) if coupling and stage.coupled else read
            circuit[:, stage.readers] &= _inputs_of(stage, read, precedes)[..., None]
        return circuit


class NodeGraph(ComputationGraph):
    """The full graph by position with one edge out of each node, into a stream that all read.

    So its circuits are sets of (node, position) pairs. The embedding is always in the stream.
    """

    def __init__(
        self, of_edges: ComputationGraph, n_neurons: Callable[[int], int] | None = None
    ) -> None:
        """With `n_neurons`, which counts a layer's, each MLP gives way to its neurons."""
        vars(self).update(vars(of_edges))
        self.of_edges, self.readers = of_edges, [(LOGITS, INTO)]
        self.unit = "node" if n_neurons is None else "neuron"
        if n_neurons is not None:
            self.writers, self.stages = [EMBED], []
            for stage in of_edges.stages:
                nodes, layer, first = (
                    of_edges.writers[stage.writers],
                    stage.node.layer,
                    len(self.writers),
                )
                if stage.node.is_mlp:
                    nodes = [Node.neuron(layer, index) for index in range(n_neurons(layer))]
                self.writers += nodes
                self.stages.append(replace(stage, writers=slice(first, len(self.writers))))
            self.writer_index = {writer: index for index, writer in enumerate(self.writers)}
        scored = of_edges.edges[:, -1].any(1)
        self.edges = self.nothing()
        self.edges[self.precedes[:, scored].any(1), :, 1:] = True
        self.n_edges = int(self.edges.sum())

    def part(self, index: int) -> Part:
        position, writer = divmod(index, len(self.writers))
        return Part(self.writers[writer], self.positions and self.positions[position])  # type: ignore[arg-type]

    def between(self, circuit: Circuit) -> Circuit:
        return circuit

    def connected(self, circuit: Circuit) -> Circuit:
        return circuit

    def edges_among(self, nodes: Circuit, embedded: Iterable[int]) -> Circuit:
        """The edges that join these nodes, the embedding at these positions, and the logits."""
        writers, graph = nodes.clone(), self.of_edges
        writers[list(embedded), :, 0] = True
        return graph.connected(graph.between(writers & graph.edges) & writers)


def _inputs_of(
    stage: Stage, read: Bool[Tensor, "position node"], precedes: Bool[Tensor, "position position"]
) -> Bool[Tensor, "position reader"]:
    """The inputs that nodes use, if they are read at these positions. K and V are used earlier."""
    earlier = (precedes[:, :, None] & read).any(1)
    return torch.cat([read, earlier, earlier], 1) if stage.node.is_head else read
