"""From a ranking of edges to connected circuits of a chosen size."""

from bisect import bisect_right

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.core.computation_graph import Circuit, ComputationGraph
from circuits.core.parts import KINDS, Edge
from circuits.engine.gates import EdgeValues

Ranking = Int[Tensor, "edge"]
"""Edges, best first, as indices into the flattened (reader, writer) matrix."""


def rank(full_graph: ComputationGraph, scores: EdgeValues) -> Ranking:
    """Every edge, highest score first. Ties go to the earlier reader."""
    edges = full_graph.edges.flatten().nonzero()[:, 0]
    return edges[scores.flatten()[edges].argsort(descending=True, stable=True)]


def as_circuit(full_graph: ComputationGraph, edges: Ranking) -> Circuit:
    circuit = full_graph.nothing()
    circuit.view(-1)[edges] = True
    return circuit


def grow(full_graph: ComputationGraph, ranking: Ranking, size: int) -> Circuit:
    """A circuit of at most `size` edges, each on a path from the embedding to the logits.

    It is the connected part of the longest prefix of the ranking that fits, topped up with the
    best remaining edges between the nodes that it holds.
    """

    def connected(length: int) -> Circuit:
        return full_graph.connected(as_circuit(full_graph, ranking[:length]))

    lengths = range(len(ranking) + 1)
    circuit = connected(bisect_right(lengths, size, key=lambda n: int(connected(n).sum())) - 1)
    spare = ranking[(full_graph.between(circuit) & ~circuit).view(-1)[ranking]]
    return circuit | as_circuit(full_graph, spare[: size - int(circuit.sum())])


def random_ranking(full_graph: ComputationGraph, seed: int) -> Ranking:
    generator = torch.Generator().manual_seed(int(seed) % 2**63)
    return rank(full_graph, torch.rand(full_graph.edges.shape, generator=generator))


def random_circuit(full_graph: ComputationGraph, size: int, seed: int) -> Circuit:
    """Connected, and of this size or just over it.

    One more random edge can connect hundreds, so a circuit that is large enough is thinned.
    """
    ranking, room = random_ranking(full_graph, seed), size
    while (circuit := grow(full_graph, ranking, room)).sum() < size and room < len(ranking):
        room *= 2
    for edge in ranking[circuit.flatten()[ranking]].flip(0):
        if circuit.sum() <= size:
            break
        if circuit.view(-1)[edge]:
            thinner = full_graph.connected(circuit & ~as_circuit(full_graph, edge[None]))
            circuit = thinner if thinner.sum() >= size else circuit
    return circuit


def composition_ranking(
    full_graph: ComputationGraph, excess: Float[Tensor, "writer reader kind"]
) -> Ranking:
    """By composition score, which exists only between heads (`excess` is NaN elsewhere).

    So that circuits are connected, a head's edges from the embedding and to the logits rank with
    its best edge. MLPs come last.
    """
    heads = [node for node in full_graph.writers if node.is_head]
    columns = torch.tensor([full_graph.writer_index[head] for head in heads])
    rows = torch.tensor([[full_graph.reader_index[head, kind] for kind in KINDS] for head in heads])
    between = excess.float().nan_to_num(nan=-torch.inf, neginf=-torch.inf)
    best = between.amax((0, 2)).maximum(between.amax((1, 2)))
    scores = torch.full(full_graph.edges.shape, -torch.inf)
    scores[rows, columns[:, None, None]] = between
    scores[rows, 0] = best[:, None]
    scores[-1, columns] = best
    return rank(full_graph, scores)


def main_edges(
    full_graph: ComputationGraph, edges: Ranking, sizes: Float[Tensor, "edge"]
) -> Bool[Tensor, "edge"]:
    """Which of these are a head's largest input, or its largest output at some position."""
    best: dict[object, int] = {}
    order = sizes.argsort(descending=True, stable=True)
    for index, cell in zip(order.tolist(), edges[order].tolist(), strict=True):
        edge, at = full_graph.part(cell)
        assert isinstance(edge, Edge)
        if edge.writer.is_head:
            best.setdefault((edge.writer, at), index)
        if edge.reader.is_head:
            best.setdefault(edge.reader, index)
    main = torch.zeros(len(edges), dtype=torch.bool)
    main[list(best.values())] = True
    return main
