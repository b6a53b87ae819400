"""The full graph of a model: who writes to the residual stream, and who can read them.

A value for every edge is a (reader, writer) matrix. Both axes are in the order of computation, so
a reader's possible writers are a prefix of its row. These matrices live on the CPU.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.core.parts import EMBED, INTO, KINDS, LOGITS, Node
from circuits.engine.network import Network

Circuit = Bool[Tensor, "reader writer"]
EdgeKey = tuple[str, str, str]
"""(source, target, key), as in a graph."""


@dataclass(frozen=True)
class Stage:
    """Nodes that are computed together: one layer's heads, its MLP, or the logits."""

    part: Literal["heads", "mlp", "logits"]
    layer: int
    readers: slice  # for heads: every Q input, then every K, then every V
    writers: slice
    sees: int  # it can read this many writers
    coupled: bool = False  # a norm after the heads' sum ties each one's output to all the others


class Wiring:
    def __init__(self, network: Network) -> None:
        self.writers: list[str] = [str(EMBED)]
        self.readers: list[tuple[str, str]] = []
        self.stages: list[Stage] = []
        for layer, block in enumerate(network.blocks):
            before = len(self.writers)
            heads = [str(Node(layer, head)) for head in range(block.attention.n_heads)]
            self._add("heads", layer, heads, before, block.attention.post_norm.kind != "none")
            if block.mlp is not None:
                sees = before if block.mlp.parallel else len(self.writers)
                self._add("mlp", layer, [str(Node.mlp(layer))], sees)
        self._add("logits", len(network.blocks), [str(LOGITS)], len(self.writers))

    def _add(
        self,
        part: Literal["heads", "mlp", "logits"],
        layer: int,
        nodes: list[str],
        sees: int,
        coupled: bool = False,
    ) -> None:
        first_reader, first_writer = len(self.readers), len(self.writers)
        keys = KINDS if part == "heads" else (INTO,)
        self.readers += [(node, key) for key in keys for node in nodes]
        self.writers += [] if part == "logits" else nodes
        readers = slice(first_reader, len(self.readers))
        writers = slice(first_writer, len(self.writers))
        self.stages.append(Stage(part, layer, readers, writers, sees, coupled))

    @cached_property
    def edges(self) -> Circuit:
        """Every edge that exists. Do not change it in place."""
        edges = self.nothing()
        for stage in self.stages:
            edges[stage.readers, : stage.sees] = True
        return edges

    @cached_property
    def n_edges(self) -> int:
        return int(self.edges.sum())

    @cached_property
    def reader_index(self) -> dict[tuple[str, str], int]:
        return {reader: index for index, reader in enumerate(self.readers)}

    @cached_property
    def writer_index(self) -> dict[str, int]:
        return {writer: index for index, writer in enumerate(self.writers)}

    def nothing(self) -> Circuit:
        return torch.zeros(len(self.readers), len(self.writers), dtype=torch.bool)

    def key(self, reader: int, writer: int) -> EdgeKey:
        return self.writers[writer], *self.readers[reader]

    def between(self, circuit: Circuit) -> Circuit:
        """Every edge between the nodes that a connected circuit already holds."""
        writers, readers = circuit.any(0), torch.ones(len(self.readers), dtype=torch.bool)
        writers[0] = True
        for stage in self.stages[:-1]:
            readers[stage.readers].view(-1, len(writers[stage.writers]))[:] = writers[stage.writers]
        return self.edges & writers & readers[:, None]

    def connected(self, circuit: Circuit) -> Circuit:
        """The edges that lie on a path from the embedding to the logits."""
        return self._heard(self._moved(circuit, coupling=False), coupling=False)

    def effective(self, circuit: Circuit, settled: bool) -> Circuit:
        """The edges that can change the logits. A run may skip the rest.

        `settled` says that a node whose inputs are all ablated writes its own ablated value, as
        holds when those values come from a run on another prompt.
        """
        return self._heard(self._moved(circuit, True) if settled else circuit, True)

    def _moved(self, circuit: Circuit, coupling: bool) -> Circuit:
        """Drops the edges out of nodes that nothing from the embedding reaches."""
        moved = torch.zeros(len(self.writers), dtype=torch.bool)
        moved[0] = True
        for stage in self.stages[:-1]:
            fed = (circuit[stage.readers] & moved).view(-1, *moved[stage.writers].shape, len(moved))
            moved[stage.writers] = fed.any() if coupling and stage.coupled else fed.any(2).any(0)
        return circuit & moved

    def _heard(self, circuit: Circuit, coupling: bool) -> Circuit:
        """Drops the edges into nodes that do not reach the logits."""
        circuit = circuit.clone()
        for stage in reversed(self.stages[:-1]):
            heard = circuit[stage.readers.stop :, stage.writers].any(0)
            if not (coupling and stage.coupled and heard.any()):
                circuit[stage.readers].view(-1, len(heard), len(self.writers))[:, ~heard] = False
        return circuit
