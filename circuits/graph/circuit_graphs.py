"""Whatever names a circuit, as a graph and as a list of parts."""

import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from typing import Any, NamedTuple

import networkx as nx

from circuits.core.errors import InputError
from circuits.core.parts import EMBED, INTO, KINDS, LOGITS, Edge, Node, Part, parse_parts
from circuits.graph.build import Graph, Key, Record, new_graph, positions_of, unit_of
from circuits.graph.queries import strength
from circuits.graph.verbs import load_graph

CircuitLike = Any
"""A graph or its file, the result of `discover` or `evaluate_circuit`, or a list of edges."""

_EVERYWHERE: tuple[str | None] = (None,)


def as_graph(circuit: CircuitLike) -> Graph:
    if isinstance(circuit, str | os.PathLike):
        return load_graph(circuit)
    graph = circuit if isinstance(circuit, nx.MultiDiGraph) else getattr(circuit, "graph", None)
    if isinstance(graph, nx.MultiDiGraph):
        return graph
    return new_graph({}, edge_records(parse_edges(circuit)).items())


def parse_edges(names: Any) -> list[Part]:
    parts = parse_parts(names)
    for part in parts:
        if not isinstance(part.what, Edge):
            raise InputError(
                f"{part} is not an edge, and a circuit is made of edges. Write the writer, the "
                "reader and, into a head, Q, K or V, as in L4H11:L5H1:K or L9H9:logits."
            )
    return parts


def circuit_parts(graph: Graph) -> list[Part]:
    """Each edge, or each node of a circuit of nodes, at each of its positions if it has any."""
    if unit_of(graph) != "edge":
        nodes = ((Node.parse(name), positions_of(data)) for name, data in graph.nodes(data=True))
        kept = sorted((node, names) for node, names in nodes if node not in (EMBED, LOGITS))
        return [Part(node, at) for node, names in kept for at in names or _EVERYWHERE]
    edges = graph.edges(keys=True, data="at")
    return [Part(Edge.parse(key), at) for *key, names in edges for at in names or [None]]


def node_weights(graph: Graph) -> dict[Part, float]:
    """The size of each node's score at each position. Among edges, that of its outputs."""

    def size(data: Record, at: str | None) -> float:
        own = data["scores"].get(at) if at and isinstance(data.get("scores"), dict) else None
        return strength(data if own is None else {"score": own})

    if unit_of(graph) != "edge":
        return {part: size(graph.nodes[str(part.what)], part.at) for part in circuit_parts(graph)}
    weights: dict[Part, float] = defaultdict(float)
    for writer, _, data in graph.edges(data=True):
        for at in positions_of(data) or _EVERYWHERE:
            weights[Part(Node.parse(writer), at)] += size(data, at)
    written = {part.what for part in weights} | {LOGITS}
    weights |= {Part(node): 0.0 for node in map(Node.parse, graph) if node not in written}
    return {part: weight for part, weight in weights.items() if part.what != EMBED}


def whole_mlp(node: Node) -> Node:
    return Node.mlp(node.layer) if node.is_neuron else node


def with_every_edge(graph: Graph) -> Graph:
    """A circuit of nodes as one of edges, which has no positions and keeps MLPs whole."""
    kept = sorted({EMBED, LOGITS, *(whole_mlp(Node.parse(name)) for name in graph)})
    parallel = graph.graph.get("parallel_attn_mlp")
    edges = (
        (Edge(writer, reader, kind).key, dict[str, Any]())
        for writer, reader in combinations(kept, 2)
        if writer.depth < reader.depth and not (parallel and writer.layer == reader.layer)
        for kind in (KINDS if reader.is_head else (INTO,))
    )
    own = ("unit", "version", "order", "n_edges")
    return new_graph({key: value for key, value in graph.graph.items() if key not in own}, edges)


class Use(NamedTuple):
    """One edge at one position."""

    edge: Edge
    at: str
    weight: float  # its share of the circuit's attribution to the KL, plus that to the metric


def uses(graph: Graph) -> list[Use]:
    """Both count, since the KL hardly sees the edges that choose between two likely tokens."""
    sizes = {
        (Edge.parse(key), at): [abs(data.get(x, {}).get(at, 0.0)) for x in ("kl_shares", "scores")]
        for *key, data in graph.edges(keys=True, data=True)
        for at in data.get("at", ())
    }
    totals = [sum(column) or 1.0 for column in zip(*sizes.values(), strict=True)]
    return [
        Use(*pair, kl / totals[0] + metric / totals[1] + 1e-9)
        for pair, (kl, metric) in sizes.items()
    ]


def edge_records(parts: Iterable[Part]) -> dict[Key, Record]:
    """By edge, with its positions as `at` unless it is kept at all of them."""
    positions: dict[Key, list] = {}
    for what, at in parts:
        assert isinstance(what, Edge)
        positions.setdefault(what.key, []).append(at)
    return {key: {} if None in names else {"at": names} for key, names in positions.items()}


def describe_size(graph: Graph) -> str:
    if unit_of(graph) != "edge":
        parts = circuit_parts(graph)
        return f"{len(parts):,} {'(node, position) pairs' if any(x.at for x in parts) else 'nodes'}"
    if not any(at for *_, at in graph.edges(data="at")):
        return f"{graph.number_of_edges():,} edges"
    return f"{len(circuit_parts(graph)):,} (edge, position) pairs"
