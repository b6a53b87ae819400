"""Questions asked of a graph, and the smaller graphs that get drawn in its place."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from circuits.core.parts import is_head, node_order
from circuits.graph.build import Graph, Key, Record
from circuits.graph.experiments import ExperimentKey, choose_experiment, verification_in

Folding = Literal["role", "layer"]


@dataclass(frozen=True)
class Merged:
    """What a folded graph's node stands for. No file can hold one."""

    members: list[str]


def strength(data: Record) -> float:
    """An edge's weight in a drawing: its excess, else the size of its effect or its score."""
    if data.get("excess") is not None:
        return float(data["excess"])
    sizes = (data[name] for name in ("effect", "score") if data.get(name) is not None)
    return abs(float(next(sizes, 0.0)))


def members(name: str, data: Record) -> list[str]:
    """The nodes that a drawn node stands for, the earliest first."""
    return data["merged"].members if isinstance(data.get("merged"), Merged) else [name]


def edge_name(key: Key) -> str:
    return ":".join(key)


def edge_table(graph: Graph, experiment: ExperimentKey | None = None) -> pd.DataFrame:
    """A row for each edge, the strongest first, with its verdict in one experiment.

    By default that is the experiment which is the newest on most edges.
    """
    experiment = experiment or choose_experiment(graph)
    own = ["score", "excess", "z", *(["effect"] * has_own_effects(graph, experiment)), "note"]
    tested = ("verdict", "effect", "output_change", "exact", "task", "ablation")
    rows = []
    for *key, data in graph.edges(keys=True, data=True):
        record = verification_in(data, experiment) or {}
        row = dict(zip(("writer", "reader", "kind"), key, strict=True), strength=strength(data))
        row |= {"at": ", ".join(data["at"])} if "at" in data else {}
        row |= {name: data[name] for name in own if name in data}
        rows.append(row | {name: record[name] for name in tested if name in record})
    table = pd.DataFrame(rows, columns=None if rows else ["writer", "reader", "kind", "strength"])
    return table.sort_values("strength", ascending=False, kind="stable", ignore_index=True)


def has_own_effects(graph: Graph, experiment: ExperimentKey | None) -> bool:
    """False if the `effect` on the graph's edges was measured in another experiment."""
    return experiment is None or ExperimentKey.of(graph.graph) == experiment


def subgraph(graph: Graph, keys: Iterable[Key]) -> Graph:
    part = Graph()
    part.graph.update(graph.graph)
    part.add_edges_from((*key, graph.edges[key]) for key in keys)
    part.add_nodes_from((name, graph.nodes[name]) for name in list(part))
    return part


def strongest(graph: Graph, count: int) -> Graph:
    edges = graph.edges(keys=True, data=True)
    kept = heapq.nlargest(count, edges, key=lambda edge: strength(edge[3]))
    return subgraph(graph, (edge[:3] for edge in kept))


def around(graph: Graph, node: str) -> Graph:
    """What feeds a node, and what it feeds."""
    return subgraph(graph, [*graph.in_edges(node, keys=True), *graph.out_edges(node, keys=True)])


def folded(graph: Graph, by: Folding) -> Graph:
    """For drawing only: heads merged by layer or by label, with their edges' strengths summed."""

    def group(name: str) -> str:
        if not is_head(name):
            return name
        if by == "layer":
            return f"Layer {node_order(name)[0]:.0f}"
        label = graph.nodes[name].get("label")
        return f"{label} heads" if label else name

    small = Graph()
    small.graph.update(graph.graph)
    groups = defaultdict(list)
    for name in sorted(graph, key=node_order):
        groups[group(name)].append(name)
    for merged, names in groups.items():
        data = graph.nodes[merged] if merged in graph else {"merged": Merged(names)}
        small.add_nodes_from([(merged, data)])
    for writer, reader, kind, data in graph.edges(keys=True, data=True):
        key = group(writer), group(reader), kind
        if key[0] != key[1]:
            before = small.get_edge_data(*key, default={"score": 0.0, "count": 0})
            small.add_edge(
                *key, score=before["score"] + abs(strength(data)), count=before["count"] + 1
            )
    return small
