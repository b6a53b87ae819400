"""The full graph of a model: who writes to the residual stream, and who can read them.

A value for every edge is a (reader, writer) matrix. Both axes are in the order of computation, so
a reader's possible writers are a prefix of its row. These matrices live on the CPU.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.core.errors import InputError
from circuits.core.parts import EMBED, INTO, KINDS, LOGITS, Edge, Node

Circuit = Bool[Tensor, "reader writer"]


@dataclass(frozen=True)
class Stage:
    """Nodes that are computed together: one layer's heads, its MLP, or the logits."""

    node: Node  # the first of them
    readers: slice  # for heads: every Q input, then every K, then every V
    writers: slice
    sees: int  # it can read this many writers
    coupled: bool  # a norm after the heads' sum ties each one's output to all the others


class Wiring:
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
            self._add([Node(layer, head) for head in range(n_heads)], before, coupled)
            if has_mlp:
                self._add([Node.mlp(layer)], before if parallel else len(self.writers))
        self._add([LOGITS], len(self.writers))
        self.reader_index = {reader: index for index, reader in enumerate(self.readers)}
        self.writer_index = {writer: index for index, writer in enumerate(self.writers)}
        self.n_edges = sum(self._sees)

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
        return torch.zeros(len(self.readers), len(self.writers), dtype=torch.bool)

    def edge(self, reader: int, writer: int) -> Edge:
        return Edge(self.writers[writer], *self.readers[reader])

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

    def circuit(self, edges: Iterable[Edge]) -> Circuit:
        circuit = self.nothing()
        cells = torch.tensor([self.locate(edge) for edge in edges], dtype=torch.long).view(-1, 2)
        circuit[cells.unbind(1)] = True
        return circuit

    def between(self, circuit: Circuit) -> Circuit:
        """Every edge between the nodes that a connected circuit already holds."""
        writers, readers = circuit.any(0), torch.ones(len(self.readers), dtype=torch.bool)
        writers[0] = True
        for stage in self.stages[:-1]:
            readers[stage.readers].view(-1, len(writers[stage.writers]))[:] = writers[stage.writers]
        return self.edges & writers & readers[:, None]

    def connected(self, circuit: Circuit) -> Circuit:
        """The edges that lie on a path from the embedding to the logits."""
        return self._reaching_logits(self._reached(circuit, coupling=False), coupling=False)

    def effective(self, circuit: Circuit, self_consistent: bool) -> Circuit:
        """The edges that can change the logits. A run may skip the rest.

        `self_consistent` says that a node whose inputs are all ablated writes its own ablated
        value, as holds when those values come from a run on another prompt.
        """
        return self._reaching_logits(
            self._reached(circuit, True) if self_consistent else circuit, True
        )

    def _reached(self, circuit: Circuit, coupling: bool) -> Circuit:
        """Drops the edges out of nodes that nothing from the embedding reaches."""
        reached = torch.zeros(len(self.writers), dtype=torch.bool)
        reached[0] = True
        for stage in self.stages[:-1]:
            inputs = (circuit[stage.readers] & reached).view(
                -1, *reached[stage.writers].shape, len(reached)
            )
            reached[stage.writers] = (
                inputs.any() if coupling and stage.coupled else inputs.any(2).any(0)
            )
        return circuit & reached

    def _reaching_logits(self, circuit: Circuit, coupling: bool) -> Circuit:
        """Drops the edges into nodes that do not reach the logits."""
        circuit = circuit.clone()
        for stage in reversed(self.stages[:-1]):
            read = circuit[stage.readers.stop :, stage.writers].any(0)
            if not (coupling and stage.coupled and read.any()):
                circuit[stage.readers].view(-1, len(read), len(self.writers))[:, ~read] = False
        return circuit
